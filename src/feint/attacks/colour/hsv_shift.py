"""Semantic adversarial examples: random shifts of hue and saturation."""

from dataclasses import dataclass
from typing import Annotated

from torch import Tensor

from feint.attacks.colour.base import ColorSampler, RandomColorAttack
from feint.core.fields import Range
from feint.core.random_keys import RandomKeys
from feint.ops.color import hsv_to_rgb, rgb_to_hsv


@dataclass(frozen=True, kw_only=True)
class HSVShift(RandomColorAttack):
    """Shifts the hue and saturation of the whole image at random, and preserves its value.

    Semantic adversarial examples
    ([Hosseini and Poovendran, 2018](https://arxiv.org/abs/1804.00499)). Trial `i`, counted from 0,
    rotates the hue by a uniform angle and shifts the saturation by up to
    `max_saturation * i / steps` in either direction. Each trial is one query, and an image stops
    at its first success. The attack needs only labels and RGB images, and has no Lp budget.

    Gray pixels have hue 0, so they all get the same tint. Late trials have strong color casts, in
    which a person may no longer see the original class. A random search rarely reaches a target
    among many classes. A `mask` that frees only some channels also changes the value.

    Departures from the paper:

    - A failed search returns the trial with the largest margin instead of the last.

    Example:
        >>> attack = attacks.HSVShift(steps=20)
        >>> result = attack(model, images, labels, seed=0)
        >>> attack.trials(result).shape
        torch.Size([8])
    """

    max_saturation: Annotated[
        float,
        "The largest saturation shift, from 0 to 1. With 0, only the hue changes.",
        Range(0, 1),
    ] = 1.0

    def _create_sampler(self, images: Tensor) -> ColorSampler:
        hue, saturation, value = rgb_to_hsv(images).chunk(3, 1)
        return _HSVSampler(hue, saturation, value, self.max_saturation)


@dataclass(frozen=True)
class _HSVSampler:
    hue: Tensor
    saturation: Tensor
    value: Tensor
    max_saturation: float

    def sample_images(self, random_keys: RandomKeys, trial: int, trial_count: int) -> Tensor:
        hue_shift, uniform = random_keys.uniform((2, 1, 1)).to(self.hue).chunk(2, 1)
        shift = (2 * uniform - 1) * (self.max_saturation * trial / trial_count)
        return hsv_to_rgb(self.hue + hue_shift, (self.saturation + shift).clamp_(0, 1), self.value)
