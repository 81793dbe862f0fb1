"""ColorFool: random CIELAB shifts that keep sensitive regions in their natural color ranges."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.colour.base import ColorSampler, RandomColorAttack
from feint.attacks.colour.regions import Segment, compute_region_probabilities
from feint.core.fields import FromFile, describe_value
from feint.core.random_keys import RandomKeys
from feint.errors import FeintError
from feint.nets.segmenters import load_default_segmenter
from feint.nets.trainers.segmenter import (
    OTHER,
    PERSON,
    REGION_SOURCES_HELP,
    REGIONS,
    SKY,
    VEGETATION,
    WATER,
)
from feint.ops.color import lab_to_rgb, rgb_to_lab

_MAX_CHROMA = 127
_FEATHER_RADIUS = 0.02  # as a fraction of the shorter side
# The natural signs of a region's a and b: positive is red and yellow, negative is green and blue.
_NATURAL_SIGNS = {SKY: (-1, -1), VEGETATION: (-1, 1), WATER: (-1, -1)}


@dataclass(frozen=True, kw_only=True)
class ColorFool(RandomColorAttack):
    """Shifts the color of each semantic region at random in CIELAB, and preserves lightness.

    [Shamsabadi, Sanchez-Matilla and Cavallaro, 2020](https://arxiv.org/abs/1911.10891). Trial `n`,
    counted from 1, draws a shift of a and b for each region and scales it by `n / steps`. Each
    trial is one query, and an image stops at its first success. The attack needs only labels and
    RGB images, and has no Lp budget.

    | Region | Mask value | Range of the shift |
    |---|---|---|
    | Other | 0 or 255 | Up to 127 in either direction. It is feathered near other regions. |
    | Person | 1 | None. These pixels are returned bit for bit. |
    | Sky | 2 | Toward green and blue, or back until a pixel would turn red or yellow. |
    | Vegetation | 3 | Toward green and yellow, or back until a pixel would turn red or blue. |
    | Water | 4 | As for sky. |

    A pixel belongs to its most probable region. That probability scales the shifts of sky,
    vegetation and water. `regions` takes one of these:

    - "default": `openmmlab/upernet-convnext-tiny`, trained on ADE20K, under the MIT license. It
      needs `pip install 'feint[transformers]'`. If it cannot be loaded, the attack raises an error.
    - `feint.nets.segmenters.load_segmenter(name)`: a file from `feint train segmenter`, or a
      Hugging Face model that `AutoModelForSemanticSegmentation` loads. The model's classes are
      matched to regions by their full names, with a warning if a region has none.
    - `feint.attacks.colour.regions.RegionMasks(images, masks)`, or
      `feint.io.regions.load_regions(directory, images)`. In the directory, `PATH.png` is the mask
      of the image `PATH.jpg`: 8-bit gray or palette, at the size of the file or the model's input.
    - A function from images to masks, or to the probabilities of the five regions.
    - "none" or None: one shift for the whole image, people included.

    Only the people that the segmenter finds are protected, and images unlike its training set get
    patchy colors. Late trials have strong color casts, in which a person may no longer see the
    original class. Lightness changes where a color is clipped to the sRGB gamut, or a `mask` frees
    only some channels. A random search rarely reaches a target among many classes.

    Departures from the paper:

    - Any segmenter, run once at its own size, replaces a dilated ResNet-50 with pyramid pooling
      that is averaged over four sizes.
    - Trees, plants and fields count as vegetation. The authors' code counts only grass.
    - People do not change. In the authors' code they shift slightly near their outline.
    - It recolors the model's input instead of the file at its original size.
    - A failed search returns the trial with the largest margin instead of the last.

    Example:
        >>> from feint.attacks.colour.regions import RegionMasks
        >>> masks = torch.zeros(8, 8, 8, dtype=torch.long)
        >>> masks[:, :2] = 1  # the top two rows show a person
        >>> attack = attacks.ColorFool(steps=20, regions=RegionMasks(images, masks))
        >>> result = attack(model, images, labels, seed=0)
        >>> torch.equal(result.images[:, :, :2], images[:, :, :2])
        True
    """

    regions: Annotated[
        Segment | Literal["default", "none"] | None,
        "A segmenter from the hub, a directory or `feint train segmenter`; a directory of masks; "
        "or none. By default, an ADE20K model from the hub.",
        FromFile.REGIONS,
    ] = "default"

    def __post_init__(self) -> None:
        super().__post_init__()
        regions = self.regions
        is_keyword = isinstance(regions, str) and regions in ("default", "none")
        if not (regions is None or is_keyword or callable(regions)):
            raise FeintError(
                f"regions cannot be this {type(regions).__name__}. {REGION_SOURCES_HELP}"
            )

    def get_settings(self) -> dict[str, Any]:
        segmenter = self._get_segmenter()
        regions = "none" if segmenter is None else describe_value(segmenter)
        return super().get_settings() | {"regions": regions}

    def _get_segmenter(self) -> Segment | None:
        if isinstance(self.regions, str):
            return load_default_segmenter() if self.regions == "default" else None
        return self.regions

    def _create_sampler(self, images: Tensor) -> ColorSampler:
        lab = rgb_to_lab(images)
        probabilities = compute_region_probabilities(self._get_segmenter(), images)
        confidence, region_index = probabilities.max(1, keepdim=True)
        masks = region_index == torch.arange(len(REGIONS), device=images.device).view(-1, 1, 1)
        weights = masks * confidence
        weights[:, OTHER] = _feather_mask(masks[:, OTHER].to(images))
        person_mask, ranges = masks[:, PERSON, None].to(images), _compute_shift_ranges(lab, masks)
        return _RegionSampler(images, lab, weights.flatten(2), person_mask, *ranges)


@dataclass(frozen=True)
class _RegionSampler:
    clean: Tensor
    lab: Tensor
    weights: Tensor  # (batch, regions, pixels), nonzero only in a pixel's own region
    person_mask: Tensor
    low: Tensor  # the bounds of the shifts, shape (batch, 3, regions)
    high: Tensor

    def sample_images(self, random_keys: RandomKeys, trial: int, trial_count: int) -> Tensor:
        shifts = self.low.lerp(self.high, random_keys.uniform(self.low.shape[1:]).to(self.low))
        lab = self.lab.flatten(2).baddbmm(shifts, self.weights, alpha=(trial + 1) / trial_count)
        images = lab_to_rgb(lab.clamp_(-_MAX_CHROMA, _MAX_CHROMA).view(self.lab.shape))
        return images.lerp_(self.clean, self.person_mask)  # undoes the round-off of the conversion


def _compute_shift_ranges(lab: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Bound the shifts so that a and b stay in range and keep their sign in sensitive regions."""
    low = lab.new_zeros(len(lab), 3, len(REGIONS))
    high = torch.zeros_like(low)
    low[:, 1:, OTHER], high[:, 1:, OTHER] = -_MAX_CHROMA, _MAX_CHROMA
    for region, natural_signs in _NATURAL_SIGNS.items():
        signs, is_outside = lab.new_tensor(natural_signs), ~masks[:, region, None]
        chroma = lab[:, 1:] * signs.view(2, 1, 1)
        min_chroma = chroma.masked_fill(is_outside, math.inf).amin((2, 3)).clamp(0, _MAX_CHROMA)
        max_chroma = chroma.masked_fill(is_outside, -_MAX_CHROMA).amax((2, 3))
        bounds = torch.stack([-min_chroma, _MAX_CHROMA - max_chroma]) * signs
        low[:, 1:, region], high[:, 1:, region] = bounds.amin(0), bounds.amax(0)
    return low, high


def _feather_mask(mask: Tensor) -> Tensor:
    """Fade `mask` to zero toward its boundary, which hides a segmenter's inexact outlines."""
    radius = int(_FEATHER_RADIUS * min(mask.shape[1:]))
    blurred = F.avg_pool2d(mask, 2 * radius + 1, 1, radius, count_include_pad=False)
    return (2 * blurred - 1).clamp_(0, 1) * mask
