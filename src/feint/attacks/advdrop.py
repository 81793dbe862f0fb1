"""AdvDrop: JPEG-like quantization with a learned step size for every DCT coefficient."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from feint.core.attack import UnrestrictedAttack
from feint.core.batch import Batch, select_rows
from feint.core.criteria import Criterion, resolve_loss
from feint.core.driver import SearchDriver
from feint.core.fields import LossChoice, Restarts, Steps
from feint.core.result import Result
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.errors import FeintError
from feint.ops.norms import normalize_direction
from feint.ops.quantization import LEVELS
from feint.ops.transforms import block_dct, inverse_block_dct

_LEVEL_SHIFT = 128  # JPEG centers pixel values before the DCT
_INITIAL_SOFTNESS = 0.1
_INITIAL_QUANT = 40  # larger values blur more than necessary, and smaller ones converge slowly
_STEPS_PER_MAX_QUANT = 25


@dataclass(frozen=True, kw_only=True)
class AdvDrop(UnrestrictedAttack):
    """Removes image detail by learning a quantization step for each DCT coefficient.

    Duan, Chen, Niu, Yang, Qin and He, 2021 (<https://arxiv.org/abs/2108.09034>). As in JPEG, each
    channel is split into 8x8 blocks, and each DCT coefficient is rounded to a multiple of its entry
    in a quantization table. There is no color conversion and no Lp budget. Before clipping, no
    coefficient changes by more than `max_quant / 2`. The first run starts with every entry at 40,
    or at the nearer bound, and restarts use random tables. Each image stops at its first success;
    pass `goal=feint.Goal(margin=5)` for more confident examples.

    Rounding is a sawtooth function of the table, so a run can stall, mainly on images of a few
    blocks, where more `restarts` help more than more `steps`. In a constant block only the mean can
    change, and a block that a `mask` divides is not exactly quantized. JPEG cannot store a table
    for each block, so save the examples as PNG.

    Departures from the paper:

    - The model always sees the hard-rounded, clipped image that is returned. Soft rounding, with a
      softness annealed from 0.1 toward 0, supplies only the gradient. The authors evaluate the
      soft-rounded image before clipping.
    - Sign steps have momentum and scale with `max_quant`. The authors use `step_size=1, decay=0`.
    - `max_quant` is 100, since the 40 of the authors' demo fails on many small images.
    - Images are padded to whole blocks by edge replication and not with zeros, so any size works.
    - Each image stops independently of its batch.

    Example:
        >>> result = attacks.AdvDrop(steps=10)(model, images, labels, eight_bit=True, seed=0)
        >>> attacks.AdvDrop.information_dropped(result).shape
        torch.Size([8])
    """

    max_quant: Annotated[
        float, "The maximum quantization step, on the 0 to 255 scale. Lower is less visible."
    ] = 100.0
    min_quant: Annotated[float, "The minimum quantization step."] = 5.0
    steps: Steps = 150
    restarts: Restarts = 1
    step_size: Annotated[
        float | None, "The change of a table entry in each step. By default max_quant / 25."
    ] = None
    decay: Annotated[float, "The decay factor of the momentum."] = 0.7
    loss: LossChoice = "ce"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.min_quant < self.max_quant:
            raise FeintError(
                f"min_quant must lie between 0 and max_quant, but they are {self.min_quant:g} and "
                f"{self.max_quant:g}. Both are on the 0 to 255 scale."
            )

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        coefficients = _compute_coefficients(driver.clean_images)
        for restart in range(self.restarts):
            is_active = driver.get_active_mask(batch) & ~driver.has_error[batch.index]
            if batch := select_rows(batch, is_active):
                search = _TableSearch(self, self.steps, coefficients[batch.index], restart > 0)
                driver.run(search, batch.fork(restart), early_stop=True)

    @staticmethod
    def information_dropped(result: Result) -> Tensor:
        """Return the net fraction of each image's DCT coefficients that an attack removed.

        A coefficient counts if its magnitude is at least one 8-bit level. `feint attack advdrop`
        prints the median over the successes.

        Args:
            result: The result of any attack.

        Returns:
            Shape (batch,): 0 for an unchanged image, 1 for constant mid-gray, and negative if the
            attack added detail.
        """
        return _compute_dropped_fraction(result.originals, result.images)

    def get_extra_metrics(self) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
        return {"Information dropped": _compute_dropped_fraction}


@dataclass(frozen=True)
class _TableState(SearchState):
    coefficients: Tensor
    tables: Tensor
    velocity: Tensor


@dataclass
class _TableSearch(IterativeSearch[_TableState]):
    """Sign steps with momentum on the quantization tables."""

    attack: AdvDrop
    steps: int
    coefficients: Tensor
    random_start: bool

    is_locally_linear = True

    def init_state(self, batch: Batch) -> _TableState:
        low, high, coefficients = self.attack.min_quant, self.attack.max_quant, self.coefficients
        if self.random_start:
            draws = batch.random_keys.uniform(coefficients.shape[1:]).to(coefficients)
            tables = low + (high - low) * draws
        else:
            tables = torch.full_like(coefficients, _INITIAL_QUANT).clamp_(low, high)
        images = _render_images(batch, coefficients, tables)
        return _TableState(images, coefficients, tables, torch.zeros_like(tables))

    def compute_loss(self, logits: Tensor, criterion: Criterion) -> Tensor:
        return resolve_loss(self.attack.loss)(logits, criterion)

    def step(self, batch: Batch, state: _TableState, observation: Observation) -> _TableState:
        attack, softness = self.attack, _INITIAL_SOFTNESS * (1 - observation.step / self.steps)
        # The gradient passes straight through the clipping, and omits a constant factor.
        gradient = compute_quantization_derivative(state.coefficients / state.tables, softness)
        gradient.mul_(block_dct(observation.gradient, padding="constant"))
        velocity = normalize_direction(gradient, "l1").add_(state.velocity, alpha=attack.decay)
        step_size = attack.step_size or attack.max_quant / _STEPS_PER_MAX_QUANT
        tables = state.tables.add_(velocity.sign(), alpha=step_size)
        tables.clamp_(attack.min_quant, attack.max_quant)
        images = _render_images(batch, state.coefficients, tables)
        return replace(state, images=images, tables=tables, velocity=velocity)


def compute_quantization_derivative(ratios: Tensor, softness: float) -> Tensor:
    """Return the derivative of q * r(c / q) with respect to q, at `ratios` u = c / q.

    It is r(u) - u * r'(u). The soft rounding r is a piecewise tanh that is exact at integers, and
    tends to hard rounding as `softness` tends to 0.
    """
    steepness, amplitude = math.log(2 / softness - 1), 0.5 / (1 - softness)
    midpoints = ratios.floor().add_(0.5)
    tanh = (ratios - midpoints).mul_(steepness).tanh_()
    rounded = midpoints.add_(tanh, alpha=amplitude)
    return rounded.addcmul_(ratios, tanh.square_().sub_(1), value=steepness * amplitude)


def _compute_coefficients(images: Tensor) -> Tensor:
    return block_dct(images * LEVELS - _LEVEL_SHIFT)


def _render_images(batch: Batch, coefficients: Tensor, tables: Tensor) -> Tensor:
    quantized = (coefficients / tables).round_().mul_(tables)
    images = inverse_block_dct(quantized, batch.feasible_set.center.shape[2:])
    return batch.feasible_set.clip(images.add_(_LEVEL_SHIFT).div_(LEVELS))


def _compute_dropped_fraction(originals: Tensor, images: Tensor) -> Tensor:
    # The noise of 8-bit rounding stays below the threshold of one level.
    before, after = (
        (_compute_coefficients(pixels).abs() >= 1).flatten(1).sum(1)
        for pixels in (originals, images)
    )
    return (before - after) / before.clamp_min(1)
