"""The spatial attack: a grid search over rotations and translations."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np
import torch
from torch import Tensor

from feint.core.attack import UnrestrictedAttack
from feint.core.batch import Batch
from feint.core.criteria import Criterion
from feint.core.driver import SearchDriver
from feint.core.fields import Range
from feint.core.random_search import RandomSearch
from feint.ops.transforms import apply_affine

_DEFAULT_SHIFT_FRACTION = 18 / 224  # of the height or width
_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, kw_only=True)
class Spatial(UnrestrictedAttack):
    """Finds the worst-case rotation and translation by grid search.

    Engstrom et al., 2019 (<https://arxiv.org/abs/1712.02779>). It needs only labels, has no Lp
    budget, and returns the transformation with the largest margin even if that is not adversarial.
    Sampling is bilinear, with zero padding. A transformation can move the subject out of view, so
    inspect the examples.

    Departures from the paper:

    - The default grid of 775 transformations is that of the Unrestricted Adversarial Examples
      challenge (Brown et al., 2018), without the challenge's `border=0.15`.

    Example:
        >>> attack = attacks.Spatial(max_angle=10, angles=3, shifts=3, early_stop=True)
        >>> attack(model, images, labels).images.shape
        torch.Size([8, 3, 8, 8])
    """

    requires_gradients: ClassVar[bool] = False
    requires_scores: ClassVar[bool] = False

    max_angle: Annotated[
        float,
        "The maximum rotation in either direction, in degrees.",
        Range(0, 180, advice="It is in degrees."),
    ] = 30.0
    max_shift: Annotated[
        float | None, "The maximum translation along each axis, in pixels. By default 8% of it."
    ] = None
    angles: Annotated[int, "The number of angles in the grid.", Range(1)] = 31
    shifts: Annotated[int, "The number of translations in the grid, along each axis.", Range(1)] = 5
    border: Annotated[
        float,
        "First downscale to leave this fraction black on each side.",
        Range(0, below=0.5, advice="It is a fraction of a side."),
    ] = 0.0
    early_stop: Annotated[
        bool, "Return the first adversarial transformation instead of the worst. It is faster."
    ] = False

    @property
    def max_passes(self) -> int:
        return self.angles * self.shifts**2

    def get_limits(self, height: int, width: int) -> tuple[float, float, float]:
        """Return the maximum angle, horizontal shift and vertical shift for this image size."""
        if self.max_shift is None:
            return self.max_angle, _DEFAULT_SHIFT_FRACTION * width, _DEFAULT_SHIFT_FRACTION * height
        return self.max_angle, self.max_shift, self.max_shift

    def build_grid(self, height: int, width: int) -> Tensor:
        """Return rows of (angle, horizontal shift, vertical shift), in low-discrepancy order."""
        counts = self.angles, self.shifts, self.shifts
        axes = [
            torch.from_numpy(np.unique(np.linspace(-limit, limit, count) * (count > 1)))
            for limit, count in zip(self.get_limits(height, width), counts, strict=True)
        ]
        grid = torch.cartesian_prod(*axes)
        return grid[torch.from_numpy(np.argsort(np.arange(len(grid)) * _INVERSE_GOLDEN_RATIO % 1))]

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        grid = self.build_grid(*driver.clean_images.shape[2:]).to(batch.feasible_set.center)

        def propose(batch: Batch, _: Tensor, step: int, __: Tensor) -> Tensor:
            images = apply_affine(batch.feasible_set.center, grid[step, None], 1 - 2 * self.border)
            return batch.feasible_set.clip(images)

        def compute_margin(logits: Tensor, criterion: Criterion) -> Tensor:
            return replace(criterion, margin=0).compute_margin(logits)

        if not self.early_stop:  # an unreachable margin makes each row search the whole grid
            batch = replace(batch, criterion=replace(batch.criterion, margin=math.inf))
        search = RandomSearch(propose=propose, loss=compute_margin, steps=len(grid))
        driver.run(search, batch, early_stop=True)
