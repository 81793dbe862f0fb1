"""The choice of the constant c, for attacks that minimize `distance + c * loss`."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from feint.core.constraints import FeasibleSet
from feint.core.fields import Range
from feint.ops.norms import broadcast_per_sample, compute_norm, get_steepest_direction

MAX_ESTIMATED_CONSTANT = 1e12
_MAX_CONSTANT = 1e15  # Adam squares it, in float32
_GROWTH_FACTOR = 10
_MAX_DOUBLINGS = 8  # of the unconstrained step, to make up for clipping and quantization
_BISECTION_STEPS = 6

Rounds = Annotated[int, "Rounds of the search over c, the weight of the model's loss."]
FirstConstant = Annotated[
    float | None,
    "The initial value of c. By default it is estimated for each image.",
    Range(above=0, max=_MAX_CONSTANT),
]


@dataclass(frozen=True)
class ConstantSearch:
    """A bisection for the smallest c that gives an adversarial example, for each row.

    Attributes:
        value: The current c, shape (batch,).
        low: The largest c that has failed, or 0.
        high: The smallest c that has succeeded, or infinity.
    """

    value: Tensor
    low: Tensor
    high: Tensor

    @staticmethod
    def from_value(value: Tensor) -> "ConstantSearch":
        """Start a search at `value`, without bounds."""
        return ConstantSearch(value, torch.zeros_like(value), torch.full_like(value, math.inf))

    def update(self, is_success: Tensor, mask: Tensor | None = None) -> "ConstantSearch":
        """Return the search after a round of the masked rows, by default of all rows.

        c grows tenfold until the first success. Then log c is bisected, since c is known only to
        within orders of magnitude.
        """
        mask = torch.ones_like(is_success) if mask is None else mask
        low = torch.where(~is_success & mask, self.value, self.low)
        high = torch.where(is_success & mask, self.value, self.high)
        middle = torch.where(low > 0, low, high / _GROWTH_FACTOR).sqrt() * high.sqrt()
        value = torch.where(high.isinf(), (low * _GROWTH_FACTOR).clamp_max(_MAX_CONSTANT), middle)
        return ConstantSearch(value.where(mask, self.value), low, high)


def estimate_linear_step(
    feasible_set: FeasibleSet, gradient: Tensor, hinge: Tensor, norm: str
) -> Tensor:
    """Return the steepest step in `norm` that raises a linear model's margin by `hinge`.

    Its length makes up for clipping and quantization, but it is neither clipped nor quantized.
    """
    center, direction = feasible_set.center, get_steepest_direction(gradient, norm)
    size = (hinge / compute_dot(direction, gradient)).nan_to_num(1, 1, 1).clamp(1e-6, 1e3)
    if feasible_set.is_quantized:  # a shorter step rounds to zero
        max_component = compute_norm(direction, "linf").clamp_min(1e-3)
        size = size.maximum(0.5 / feasible_set.levels / max_component)
    size = size * 2**_MAX_DOUBLINGS
    for depth in range(1, _BISECTION_STEPS + 1):
        shorter = size * 2 ** (-_MAX_DOUBLINGS / 2**depth)
        images = center.addcmul(broadcast_per_sample(shorter, direction), direction)
        delta = feasible_set.quantize(feasible_set.clip(images)).sub_(center)
        size = torch.where(compute_dot(delta, gradient) >= hinge, shorter, size)
    return direction * broadcast_per_sample(size, direction)


def estimate_constant(step: Tensor, gradient: Tensor) -> Tensor:
    """Return the c for which `step` minimizes `|step|^2 - c * dot(gradient, step)`."""
    constant = 2 * compute_norm(step, "l2") / compute_norm(gradient, "l2")
    return constant.nan_to_num(1, 1, 1).clamp(1e-12, MAX_ESTIMATED_CONSTANT)


def compute_dot(first: Tensor, second: Tensor) -> Tensor:
    """Return the inner product of each pair of rows, shape (batch,)."""
    return (first * second).flatten(1).sum(1)
