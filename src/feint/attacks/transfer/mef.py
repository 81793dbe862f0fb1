"""MEF: the mean gradient over a neighborhood, sampled along each sample's earlier gradients."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

from torch import Tensor

from feint.attacks.transfer.parts import (
    GradientFunction,
    ObservationMean,
    Part,
    PartChain,
    Position,
    differentiate_transform,
)
from feint.attacks.transfer.recipe import Decay, Recipe
from feint.core.batch import Batch
from feint.core.criteria import Loss
from feint.core.fields import Range, Steps
from feint.core.search import Observation
from feint.ops.norms import broadcast_per_sample, normalize_direction

Samples = Annotated[int, "The number of points in the neighborhood per step.", Range(1)]
NoiseRadius = Annotated[float, "The radius of the uniform noise, as a multiple of eps."]
Lookahead = Annotated[float, "The offset along a sample's memory, as a multiple of eps."]
MemoryDecay = Annotated[float, "The factor with which a memory is subtracted in its update."]


@dataclass(frozen=True, kw_only=True)
class NeighborhoodSampling(Part):
    """The part `"mef"`: the mean gradient of nearby points. `MEF` describes the fields."""

    name: ClassVar[str] = "mef"
    position: ClassVar[Position] = Position.NEIGHBORHOOD

    samples: Samples = 20
    noise_radius: NoiseRadius = 2.0
    lookahead: Lookahead = 0.15
    memory_decay: MemoryDecay = 0.9

    def count_passes(self, inner_passes: int) -> int:
        return self.samples * inner_passes

    def wrap(self, chain: PartChain, batch: Batch, inner: GradientFunction) -> GradientFunction:
        clean_images = chain.driver.clean_images
        memories, shape = (
            clean_images.new_zeros(self.samples, *clean_images.shape),
            clean_images.shape[1:],
        )

        def compute_gradient(batch: Batch, images: Tensor, loss: Loss) -> Observation:
            eps, mean = (
                broadcast_per_sample(batch.feasible_set.eps, images),
                ObservationMean(images),
            )
            if batch.feasible_set.norm == "l2":
                eps = eps / math.sqrt(shape.numel())
            for index, memory in enumerate(memories):
                sample, previous = batch.fork("neighborhood").fork(index), memory[batch.index]
                noise = sample.random_keys.uniform(shape).to(images).mul_(2).sub_(1)
                offset = eps * (self.noise_radius * noise + self.lookahead * previous)
                observation = differentiate_transform(offset.add, inner, sample, images, loss)
                direction = normalize_direction(observation.gradient, "l1") * shape.numel()
                memory[batch.index] = direction - self.memory_decay * previous
                mean.add(observation)
            return mean.compute_mean()

        return compute_gradient


@dataclass(frozen=True, kw_only=True)
class MEF(Recipe):
    """MI-FGSM on the mean gradient of a neighborhood, which finds flat maxima that transfer.

    Qiu, Duan, Zhao and Wang, 2024 (<https://arxiv.org/abs/2405.16181>). Each sample is the iterate
    plus uniform noise and a multiple of that sample's memory, without clipping. The memory then
    becomes the sample's gradient, scaled to a mean magnitude of 1, minus `memory_decay` times
    itself. It takes `steps * samples` passes, and stores `samples` tensors of the batch's size. The
    default `step_size` is `2 * eps / steps`.

    Departures from the paper:

    - With `norm="l2"`, the offsets are multiples of `eps` over the root of the number of values.
    - The loss is the log-odds, so samples that are already misclassified keep their weight.

    Example:
        >>> attacks.MEF(eps=16 / 255, samples=2)(model, images, labels, seed=0).images.shape
        torch.Size([8, 3, 8, 8])
    """

    steps: Steps = 20
    decay: Decay = 0.5
    samples: Samples = NeighborhoodSampling.samples
    noise_radius: NoiseRadius = NeighborhoodSampling.noise_radius
    lookahead: Lookahead = NeighborhoodSampling.lookahead
    memory_decay: MemoryDecay = NeighborhoodSampling.memory_decay

    def default_step(self) -> float:
        return 2 / self.steps

    def build_parts(self) -> list[Part]:
        offsets = {"noise_radius": self.noise_radius, "lookahead": self.lookahead}
        return [
            NeighborhoodSampling(samples=self.samples, memory_decay=self.memory_decay, **offsets)
        ]
