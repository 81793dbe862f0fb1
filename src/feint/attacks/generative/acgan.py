"""Unrestricted adversarial examples from the latent space of an AC-GAN."""

from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from feint.attacks.generative.base import (
    SOURCE_CLASS_LOST,
    MinConfidence,
    SampleAttack,
    Sampler,
    predicts_classes,
)
from feint.core import rules
from feint.core.batch import Batch
from feint.core.criteria import Criterion, split_logits
from feint.core.driver import SearchDriver
from feint.core.fields import FromFile, Steps
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.errors import FeintError
from feint.ops.norms import normalize_direction

_JITTER_DECAY = 0.275  # the jitter at a step is proportional to (1 + step) ** -_JITTER_DECAY


@dataclass(frozen=True, kw_only=True)
class ACGAN(SampleAttack):
    """Searches a conditional generator's latent space for an image that the model misclassifies.

    [Song et al., 2018](https://arxiv.org/abs/1805.07894). The search maximizes the log-probability
    of the target or, without one, of the most probable wrong class. One penalty keeps the latents
    near their start, and another keeps the generator's auxiliary head on the source class. It needs
    gradients, and has no Lp budget.

    There is no input image: DATA gives only the source classes, and `generate` takes them directly.
    A sample is a success only if the auxiliary head still predicts its source class. One that fools
    the model and loses its class is undecided. The head is only a model, so inspect the examples.

    `weights` comes from `feint train acgan`, or is your own module with `latent_size`,
    `forward(latents, classes)`, which returns NCHW images in [0, 1], and `classify(images)`, which
    returns logits.

    Departures from the paper:

    - A small convolutional GAN, with the logistic loss, a one-sided gradient penalty and one critic
      step, replaces a residual Wasserstein GAN with five. It trains in minutes on a CPU.
    - The generator uses running statistics, not batch statistics, so samples are independent.
    - Adam stops each sample at its first success that the auxiliary head accepts, instead of
      filtering the samples after 1,000 steps of gradient descent.

    Example:
        >>> gan = feint.nets.load("acgan.safetensors")  # doctest: +SKIP
        >>> attack = attacks.ACGAN(weights=gan)  # doctest: +SKIP
        >>> result = attack.generate(model, [0, 0, 1], targets=2, seed=0)  # doctest: +SKIP
    """

    weights: Annotated[nn.Module, "A generator from `feint train acgan`.", FromFile.NETWORK]
    steps: Steps = 300
    step_size: Annotated[float, "Adam's learning rate in the latent space."] = 0.1
    latent_slack: Annotated[float, "The change of each latent value that is not penalized."] = 0.1
    latent_weight: Annotated[float, "Weight of the penalty on changes beyond latent_slack."] = 1.0
    class_weight: Annotated[float, "Weight of the auxiliary head's loss."] = 30.0
    min_confidence: MinConfidence = 0.99
    jitter: Annotated[float, "Initial standard deviation of the noise in each latent step."] = 0.01
    max_noise: Annotated[float, "Also optimize pixel noise of this Linf norm, such as 0.1."] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        has_latents = isinstance(getattr(self.weights, "latent_size", None), Integral)
        has_head = callable(getattr(self.weights, "classify", None))
        if not (isinstance(self.weights, nn.Module) and has_latents and has_head):
            kind = getattr(self.weights, "kind", type(self.weights).__name__)
            raise FeintError(
                f"weights must be a conditional generator, not {kind}. Train one with `feint train "
                "acgan` and load it with feint.nets.load, or pass your own module with "
                "latent_size, forward(latents, classes) and classify(images)."
            )
        if self.max_noise > 1:
            raise FeintError(
                f"max_noise={self.max_noise} exceeds the pixel range [0, 1]. "
                f"Did you mean {self.max_noise}/255?"
            )

    @property
    def generator(self) -> nn.Module:
        return self.weights

    def _search_microbatch(self, driver: SearchDriver, batch: Batch, sampler: Sampler) -> None:
        driver.run(_LatentSearch(self, sampler, self.steps), batch, early_stop=True, submit=False)


@dataclass(frozen=True)
class _LatentState(SearchState):
    """`images` stays the unperturbed sample, which a row returns if it runs out of queries."""

    start: Tensor
    latents: Tensor
    noise: Tensor  # before the tanh
    optimizer_state: Any = None


@dataclass(kw_only=True)
class _LatentObservation(Observation):
    latent_gradient: Tensor
    noise_gradient: Tensor | None


@dataclass
class _LatentSearch(IterativeSearch[_LatentState]):
    attack: ACGAN
    sampler: Sampler
    steps: int

    def init_state(self, batch: Batch) -> _LatentState:
        samples = batch.feasible_set.center
        start = self.sampler.recover_latents(samples, batch.random_keys, batch.criterion.labels)
        return _LatentState(samples, start, start, torch.zeros_like(samples))

    def observe(
        self, driver: SearchDriver, batch: Batch, state: _LatentState, step: int
    ) -> Observation:
        attack, sources, feasible_set = self.attack, batch.criterion.labels, batch.feasible_set
        inputs = [tensor.detach().requires_grad_() for tensor in (state.latents, state.noise)]
        latents, noise = inputs
        with torch.enable_grad():
            images = generated = self.sampler.network(latents, sources)
            if not generated.requires_grad:
                raise FeintError("The latent search needs gradients, and the generator gives none.")
            if attack.max_noise:
                images = generated + attack.max_noise * noise.tanh()
            images = images.clamp(feasible_set.low, feasible_set.high)
            head_output = self.sampler.classify_images(generated)
            latent_penalty = ((latents - state.start).abs() - attack.latent_slack).relu().mean(1)
            source_score = head_output.gather(1, sources[:, None])[:, 0]
            regularizer = attack.class_weight * source_score - attack.latent_weight * latent_penalty
        observation = driver.compute_gradient(batch, images.detach(), log_probability_loss)
        output_gradients = observation.gradient, torch.ones_like(regularizer)
        latent_gradient, noise_gradient = torch.autograd.grad(
            (images, regularizer), inputs, output_gradients, allow_unused=True
        )
        self._reject_lost_classes(driver, batch, observation, head_output.detach())
        return _LatentObservation(
            **vars(observation), latent_gradient=latent_gradient, noise_gradient=noise_gradient
        )

    def step(self, batch: Batch, state: _LatentState, observation: Any) -> _LatentState:
        attack, step, noise = self.attack, observation.step, state.noise
        direction, moments = rules.adam()(observation.latent_gradient, state.optimizer_state)
        jitter = batch.random_keys.fork("jitter").fork(step).normal(direction.shape[1:])
        update = attack.step_size * direction + attack.jitter / (1 + step) ** _JITTER_DECAY * jitter
        if observation.noise_gradient is not None:
            noise = noise + normalize_direction(observation.noise_gradient, "l2")
        return _LatentState(state.images, state.start, state.latents + update, noise, moments)

    def _reject_lost_classes(
        self, driver: SearchDriver, batch: Batch, observation: Observation, head_output: Tensor
    ) -> None:
        """Hide the adversarial rows that have lost their class from the driver's verification.

        They are replaced by their unperturbed samples. The auxiliary head must accept both the
        generator's output and the final pixels.
        """
        is_adversarial = batch.criterion.compute_margin(observation.logits) > 0
        if not is_adversarial.any():
            return
        sources, min_confidence = batch.criterion.labels, self.attack.min_confidence
        is_valid = is_adversarial & predicts_classes(head_output, sources, min_confidence)
        if len(rows := is_valid.nonzero().flatten()):
            images = batch.feasible_set.quantize(observation.images)[rows]
            is_valid[rows] = predicts_classes(self.sampler.classify_images(images), sources[rows])
        if not (is_lost := is_adversarial & ~is_valid).any():
            return
        driver.mark_undecided(SOURCE_CLASS_LOST, batch.index[is_lost])
        samples, sample_logits = batch.feasible_set.center, driver.clean_logits[batch.index]
        observation.images = samples.where(is_lost[:, None, None, None], observation.images)
        observation.logits = sample_logits.where(is_lost[:, None], observation.logits)


def log_probability_loss(logits: Tensor, criterion: Criterion) -> Tensor:
    """The log-probability of the target or, without one, of the k-th most probable wrong class."""
    own, others = split_logits(logits.log_softmax(1), criterion.classes)
    return others.topk(criterion.top_k).values[:, -1] if criterion.targets is None else own
