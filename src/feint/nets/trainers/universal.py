"""The universal perturbation and its trainer (Shafahi et al., 2020).

https://arxiv.org/abs/1811.11304
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from torch import Tensor

from feint.core.fields import Range
from feint.nets.pattern import Pattern, PatternTrainer
from feint.nets.training import LearningRate, Steps, check_training_eps


class Perturbation(Pattern):
    """A tile that repeats across the image. The values 0 and 1 stand for -eps and eps."""

    kind = "universal"


def add_tiles(images: Tensor, tiles: Tensor, eps: Tensor | float) -> Tensor:
    """Add `tiles` of a `Perturbation`, repeated from the top left corner, without clipping."""
    height, width = images.shape[2:]
    repeats = math.ceil(height / tiles.shape[2]), math.ceil(width / tiles.shape[3])
    return images + eps * (2 * tiles - 1).tile(repeats)[..., :height, :width]


@dataclass(frozen=True, kw_only=True)
class PerturbationTrainer(PatternTrainer[Perturbation]):
    """Fits one perturbation for all images against MODEL, for `feint attack universalperturbation`.

    It maximizes the mean cross-entropy, clipped so that the images that are already adversarial do
    not dominate. With --target it maximizes the mean log-probability of that class. Without
    labels, the clean predictions serve as labels.
    """

    network = Perturbation

    eps: Annotated[float, "The Linf budget, in [0, 1] pixel units."]
    tile: Annotated[
        int, "The period in pixels. From the image's size on, nothing repeats.", Range(1)
    ] = 64
    steps: Steps = 400
    learning_rate: LearningRate = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_training_eps(self.eps)

    def build_pattern(self, image_shape: Sequence[int]) -> Perturbation:
        channels, height, width = image_shape
        shape = channels, min(self.tile, height), min(self.tile, width)
        return Perturbation(shape=shape, target=self.target)

    def apply_pattern(self, pattern: Perturbation, images: Tensor) -> Tensor:
        return add_tiles(images, pattern.values, self.eps).clamp(0, 1)
