"""AC-GAN: a class-conditional GAN with an auxiliary classifier (Odena et al., 2017).

https://arxiv.org/abs/1610.09585
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.fields import Range
from feint.errors import FeintError
from feint.nets.context import TrainingContext, TrainingStep, take_optimizer_step
from feint.nets.network import Network
from feint.nets.training import BatchSize, LearningRate, Steps, Trainer

_MAX_COARSE_SIDE = 8
_HIDDEN_SIZE = 256
_CLASS_GAIN = 3
_GENERATOR_LR_FACTOR = 0.5  # relative to the critic's learning rate
_PENALTY_INTERVAL = 4  # lazy regularization: the weight is multiplied by the interval
_EMA_DECAY = 0.998  # of the exponential moving average of the weights
_MAX_SAMPLE_CLASSES, _SAMPLES_PER_CLASS = 16, 16


class Permute(nn.Module):
    """Permutes dimensions next to a linear layer, so that channels-last maps need no copy."""

    def __init__(self, dims: Sequence[int]) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, features: Tensor) -> Tensor:
        return features.permute(*self.dims)


class ConditionalGAN(Network):
    """`gan(latents, classes)` generates images, and `classify` is the auxiliary classifier."""

    kind = "acgan"

    def __init__(self, *, classes: int, shape: Sequence[int], latent_size: int, width: int) -> None:
        super().__init__(classes=classes, shape=list(shape), latent_size=latent_size, width=width)
        self.classes, self.latent_size = classes, latent_size
        channels, *self._size = shape
        stage_count = max(1, math.ceil(math.log2(max(self._size) / _MAX_COARSE_SIDE)))
        widths = [width * min(2**level, 8) for level in range(stage_count)]
        coarse_size = [math.ceil(side / 2**stage_count) for side in self._size]
        self.generator = _build_generator(
            latent_size + classes, coarse_size, [*(2 * size for size in reversed(widths)), channels]
        )
        pad_bottom, pad_right = (-side % 2**stage_count for side in self._size)
        self.critic = nn.Sequential(nn.ZeroPad2d((0, pad_right, 0, pad_bottom)))
        for in_channels, out_channels in pairwise([channels, *widths]):
            self.critic.extend([nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.LeakyReLU(0.2)])
        hidden = nn.Linear(widths[-1] * math.prod(coarse_size), _HIDDEN_SIZE)
        self.critic.extend([Permute([0, 2, 3, 1]), nn.Flatten(), hidden])
        self.critic.extend([nn.LeakyReLU(0.2), nn.Linear(_HIDDEN_SIZE, 1 + classes)])

    def forward(self, latents: Tensor, classes: Tensor) -> Tensor:
        # One-hot, because a learned embedding dominates the latents and causes mode collapse.
        condition = _CLASS_GAIN * F.one_hot(classes, self.classes).to(latents)
        outputs: Tensor = self.generator(torch.cat([latents, condition], 1))
        return outputs[..., : self._size[0], : self._size[1]].to(latents.dtype).sigmoid()

    def discriminate(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-odds that each image is real, and its class logits."""
        scores = self.critic(2 * images - 1).to(images.dtype)
        return scores[:, 0], scores[:, 1:]

    def classify(self, images: Tensor) -> Tensor:
        return self.discriminate(images)[1]


def _build_generator(
    input_size: int, coarse_size: Sequence[int], widths: Sequence[int]
) -> nn.Sequential:
    first = nn.Linear(input_size, _HIDDEN_SIZE, bias=False)
    # Large weights change slowly under batch norm, which keeps this layer at full rank.
    nn.init.normal_(first.weight, std=0.3)
    layers = nn.Sequential(
        *(first, nn.BatchNorm1d(_HIDDEN_SIZE), nn.ReLU()),
        nn.Linear(_HIDDEN_SIZE, widths[0] * math.prod(coarse_size), bias=False),
        *(nn.Unflatten(1, (*coarse_size, widths[0])), Permute([0, 3, 1, 2])),
    )
    for in_channels, out_channels in pairwise(widths):
        upsample = nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1)
        layers.extend([nn.BatchNorm2d(in_channels), nn.ReLU(), upsample])
    return layers


@dataclass(frozen=True, kw_only=True)
class ACGANTrainer(Trainer[ConditionalGAN]):
    """Trains a class-conditional GAN on DATA, for `feint attack acgan` and `feint train egm`.

    The critic has an auxiliary classifier and a gradient penalty. The checkpoint holds a moving
    average of the weights. The defaults are tuned for MNIST.
    """

    network = ConditionalGAN
    needs_labels = True

    steps: Steps = 7000
    learning_rate: LearningRate = 1.5e-3
    batch_size: Annotated[BatchSize, Range(2, advice="The generator uses batch norm.")] = 64
    width: Annotated[int, "Channels of the critic's first layer. Scales all layers.", Range(1)] = 16
    latent_size: Annotated[int, "Dimension of the latent vector.", Range(1)] = 64
    penalty_weight: Annotated[float, "Weight of the critic's gradient penalty."] = 1.0
    class_weight: Annotated[float, "Weight of the generator's classification loss."] = 0.3
    head_radius: Annotated[float, "L2 radius of the classifier's adversarial training."] = 1.5

    def begin(self, context: TrainingContext) -> TrainingStep[ConditionalGAN]:
        data = context.data
        assert data.labels is not None
        class_count = data.count_classes()
        if (data.labels == (label := class_count - 1)).all():
            raise FeintError(f"acgan needs at least two classes, and every label is {label}.")
        gan = ConditionalGAN(
            classes=class_count, shape=data.shape, latent_size=self.latent_size, width=self.width
        ).to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        ema = copy.deepcopy(gan).eval()
        generator_optimizer, critic_optimizer = (
            torch.optim.Adam(part.parameters(), betas=(0.5, 0.99), fused=True)
            for part in (gan.generator, gan.critic)
        )

        def step(step_index: int) -> dict[str, Tensor]:
            indices = data.sample_indices(self.batch_size)
            real, labels = data.get_images(indices), data.get_labels(indices).long()
            with context.autocast():
                fakes = gan(real.new_empty(len(real), self.latent_size).normal_(), labels)
                critic_loss, class_loss = self._compute_critic_losses(gan, real, fakes, labels)
                loss = critic_loss + class_loss
                if step_index % _PENALTY_INTERVAL == 0:
                    penalty = compute_gradient_penalty(gan, real, fakes.detach())
                    loss = loss + _PENALTY_INTERVAL * self.penalty_weight * penalty
            learning_rate = self.rate(step_index)
            take_optimizer_step(critic_optimizer, loss, learning_rate)
            with context.autocast():
                real_logits, logits = gan.discriminate(fakes)
            generator_loss = F.softplus(-real_logits).mean()
            loss = generator_loss + self.class_weight * F.cross_entropy(logits, labels)
            take_optimizer_step(generator_optimizer, loss, _GENERATOR_LR_FACTOR * learning_rate)
            _update_ema(ema, gan, min(_EMA_DECAY, step_index / (step_index + 10)))
            return {"critic": critic_loss, "head": class_loss, "generator": generator_loss}

        def generate_samples() -> list[Tensor]:
            latents = torch.randn(_SAMPLES_PER_CLASS, self.latent_size, device=context.device)
            classes = torch.arange(min(class_count, _MAX_SAMPLE_CLASSES), device=context.device)
            return [ema(latents, label.expand(_SAMPLES_PER_CLASS)) for label in classes]

        # The keys are stored in unfinished checkpoints.
        state = {"gan": gan, "drawing": generator_optimizer, "judging": critic_optimizer}
        return TrainingStep(ema, step, state, generate_samples)

    def _compute_critic_losses(
        self, gan: ConditionalGAN, real: Tensor, fakes: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the discrimination loss, and the classification loss on real images."""
        count = len(real)
        # The attack optimizes against the classifier, so add a quarter batch of FGM examples.
        subset = slice(-(-count // 4) if self.head_radius else 0)
        adversarial = _perturb_l2(gan, real[subset], labels[subset], self.head_radius)
        real_logits, logits = gan.discriminate(torch.cat([fakes.detach(), real, adversarial]))
        critic = F.softplus(real_logits[:count]) + F.softplus(-real_logits[count : 2 * count])
        return critic.mean(), F.cross_entropy(logits[count:], torch.cat([labels, labels[subset]]))


def compute_gradient_penalty(gan: ConditionalGAN, real: Tensor, fakes: Tensor) -> Tensor:
    """Return the one-sided penalty max(0, |gradient| - 1) ** 2 on random interpolates."""
    interpolated = real.lerp(fakes, torch.rand_like(real[:, :1, :1, :1])).requires_grad_()
    real_logits, _ = gan.discriminate(interpolated)
    (gradient,) = torch.autograd.grad(real_logits.sum(), interpolated, create_graph=True)
    return F.relu(gradient.flatten(1).norm(dim=1) - 1).square().mean()


def _perturb_l2(gan: ConditionalGAN, images: Tensor, labels: Tensor, radius: float) -> Tensor:
    """Take one L2 gradient step of length `radius` against the auxiliary classifier."""
    images = images.clone().requires_grad_()
    loss = F.cross_entropy(gan.classify(images), labels, reduction="sum")
    direction = F.normalize(torch.autograd.grad(loss, images)[0].flatten(1))
    return (images.detach() + radius * direction.view(images.shape)).clamp(0, 1)


@torch.no_grad()
def _update_ema(ema: nn.Module, network: nn.Module, decay: float) -> None:
    pairs = zip(ema.state_dict().values(), network.state_dict().values(), strict=True)
    for average, current in pairs:
        if average.is_floating_point():
            average.lerp_(current, 1 - decay)
