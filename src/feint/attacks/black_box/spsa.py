"""The simultaneous perturbation stochastic approximation (SPSA) attack."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from feint.attacks.black_box.finite_differences import FLAT_SCORES, build_probes, sample_signs
from feint.core import rules
from feint.core.attack import BoundedAttack
from feint.core.batch import Batch, select_rows
from feint.core.driver import SearchDriver
from feint.core.fields import Range, Steps, StepSize
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.ops.norms import broadcast_per_sample, normalize_direction

_INITIAL_STEP_FRACTION = 0.5  # of eps
_FINAL_STEP_FRACTION = 0.1  # of the initial step size


@dataclass(frozen=True, kw_only=True)
class SPSA(BoundedAttack):
    """Runs projected Adam on a gradient that is estimated from the model's scores.

    Simultaneous perturbation stochastic approximation
    ([Uesato et al., 2018](https://arxiv.org/abs/1802.05666)). Each step estimates the gradient of
    the logit margin from central differences along random sign vectors, in float32, and takes
    `2 * samples + 1` queries. The attack returns each image's first adversarial iterate, or its
    last. `Square` usually needs far fewer queries.

    Probes stay inside [0, 1] and the mask, but may exceed `eps` by `radius`. Raise `radius` for a
    model that quantizes its input or adds noise. An image is undecided if no probe changes its
    scores (raise `radius`, or use `HopSkipJump`), or if `max_queries` does not cover its next step
    (lower `samples`).

    Departures from the paper:

    - The step size starts at `eps / 2` and falls to a tenth of that along a cosine curve. The
      paper's is constant.
    - In L2, Adam's direction is scaled to unit norm.

    Example:
        >>> result = attacks.SPSA(eps=0.1, steps=3, samples=16)(model, images, labels)
        >>> result.success.shape
        torch.Size([8])
    """

    requires_gradients: ClassVar[bool] = False

    steps: Steps = 100
    samples: Annotated[int, "Random directions per step. Each takes two queries.", Range(1)] = 64
    radius: Annotated[
        float, "How far a probe moves each value, in [0, 1] pixel units.", Range(above=0, max=1)
    ] = 0.01
    step_size: StepSize = None

    @property
    def max_passes(self) -> int:
        return 3 * self.steps  # the probes on each side are one batch

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        with driver.use_float32():  # a difference of bfloat16 scores is mostly round-off
            driver.run(_SPSASearch(self), batch, early_stop=True)


@dataclass(frozen=True)
class _SPSAState(SearchState):
    moments: rules.Moments


class _SPSASearch(IterativeSearch[_SPSAState]):
    """Even steps estimate the gradient and move. Odd steps query the new iterate.

    The driver can therefore stop an adversarial row before its next estimate.
    """

    def __init__(self, attack: SPSA) -> None:
        self.attack = attack
        self.steps, self.passes_per_step = 2 * attack.steps - 1, 2 * attack.samples + 1

    def init_state(self, batch: Batch) -> _SPSAState:
        center = batch.feasible_set.center
        return _SPSAState(center, rules.Moments.zeros_like(center))

    def observe(
        self, driver: SearchDriver, batch: Batch, state: _SPSAState, step: int
    ) -> Observation:
        if step % 2:
            logits, gradient = driver.compute_logits(batch, state.images), state.images[:, :0]
        else:
            logits = driver.clean_logits[batch.index]  # not adversarial, so nothing is verified
            gradient = self._estimate_gradient(driver, batch.fork(step // 2), state.images)
            if step == 0:
                driver.mark_undecided(FLAT_SCORES, batch.index)
            driver.mark_undecided(
                FLAT_SCORES, batch.index[gradient.flatten(1).any(1)], is_undecided=False
            )
        return Observation(
            state.images, logits, self.compute_loss(logits, batch.criterion), gradient
        )

    def step(self, batch: Batch, state: _SPSAState, observation: Observation) -> _SPSAState:
        if observation.step % 2:
            return state
        attack, eps = self.attack, batch.feasible_set.eps
        gradient = normalize_direction(observation.gradient, "l2")
        direction, moments = rules.adam()(gradient, state.moments)
        if attack.norm == "l2":
            direction = normalize_direction(direction, "l2")
        step_size = _INITIAL_STEP_FRACTION * eps
        if attack.step_size is not None:
            step_size.fill_(attack.step_size)
        step_size *= rules.anneal_cosine(
            1, _FINAL_STEP_FRACTION, observation.step // 2, attack.steps
        )
        images = state.images.addcmul(broadcast_per_sample(step_size, direction), direction)
        return _SPSAState(batch.feasible_set.project(images), moments)

    def _estimate_gradient(self, driver: SearchDriver, batch: Batch, images: Tensor) -> Tensor:
        """Return the gradient of the margin, up to a positive factor."""
        feasible_set = batch.feasible_set
        min_radius = 1 / feasible_set.levels if feasible_set.is_quantized else 0
        box = replace(feasible_set, center=feasible_set.quantize(images))
        box = box.with_eps(max(self.attack.radius, min_radius), "linf")
        center, radius = (box.high + box.low) / 2, (box.high - box.low) / 2
        row_indices = torch.arange(len(batch), device=images.device)
        gradient = torch.zeros_like(images).flatten(1)
        for rows, _, signs in sample_signs(batch.random_keys, images, self.attack.samples):
            probe_rows = row_indices[rows].repeat_interleave(signs.shape[1])
            index, criterion = select_rows((batch.index, batch.criterion), probe_rows)
            margins = []
            for offset in (radius[rows], -radius[rows]):
                probes = box.quantize(build_probes(center[rows], offset, signs))
                margins.append(self.compute_loss(driver.query_logits(index, probes), criterion))
            differences = (margins[0] - margins[1]).nan_to_num_(0, 0, 0).to(signs)
            gradient[rows] += (differences.view(len(signs), 1, -1) @ signs)[:, 0]
        return gradient.view(images.shape) * radius
