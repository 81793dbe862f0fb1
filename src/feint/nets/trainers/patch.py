"""The adversarial patch and its trainer (Brown et al., 2017).

https://arxiv.org/abs/1712.09665
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from feint.core.fields import Range
from feint.errors import FeintError
from feint.nets.pattern import Pattern, PatternTrainer
from feint.nets.training import LearningRate, Steps
from feint.ops import patches

AREA_RANGE = Range(above=0, max=1, advice="It is a fraction of the image.")
SCALE_RANGE = Range(above=0, max=1)
ANGLE_RANGE = Range(0, 180, advice="It is in degrees.")


class Patch(Pattern):
    """A square patch, with the distribution of placements that it was fitted for."""

    kind = "patch"

    def __init__(
        self,
        *,
        shape: Sequence[int],
        target: int | None,
        area: float,
        min_scale: float,
        max_angle: float,
    ) -> None:
        super().__init__(
            shape=shape, target=target, area=area, min_scale=min_scale, max_angle=max_angle
        )


def check_patch_area(height: int, width: int, area: float, max_angle: float) -> None:
    """Raise `FeintError` unless the patch covers a pixel, and fits the image at every angle."""
    max_area = patches.compute_max_area(height, width, max_angle)
    if area > max_area or patches.compute_patch_side(area, height, width) < 1:
        raise FeintError(
            f"area is {area:g}, and on {height}x{width} images with max_angle={max_angle:g} it "
            f"must be between {1 / (height * width):.3g} and {max_area:.3g}."
        )


@dataclass(frozen=True, kw_only=True)
class PatchTrainer(PatternTrainer[Patch]):
    """Fits one patch for all images against MODEL, for `feint attack adversarialpatch`.

    Each step pastes the patch into a minibatch at random positions, scales and rotations. With
    --target it maximizes the mean log-probability of that class, and otherwise the mean clipped
    cross-entropy.
    """

    network = Patch

    area: Annotated[float, "The fraction of the image that it covers at most.", AREA_RANGE] = 0.1
    min_scale: Annotated[float, "Its smallest side, over its largest.", SCALE_RANGE] = 0.8
    max_angle: Annotated[float, "The maximum rotation, in degrees.", ANGLE_RANGE] = 20.0
    steps: Steps = 800
    learning_rate: LearningRate = 0.25

    def build_pattern(self, image_shape: Sequence[int]) -> Patch:
        channels, height, width = image_shape
        check_patch_area(height, width, self.area, self.max_angle)
        side = round(patches.compute_patch_side(self.area, height, width))
        return Patch(
            shape=(channels, side, side),
            target=self.target,
            area=self.area,
            min_scale=self.min_scale,
            max_angle=self.max_angle,
        )

    def apply_pattern(self, pattern: Patch, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        placements = patches.sample_placements(
            torch.rand(count, 4), height, width, self.area, self.min_scale, self.max_angle
        )
        return patches.paste_patches(images, pattern.values, placements)
