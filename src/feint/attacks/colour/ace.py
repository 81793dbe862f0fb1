"""ACE: adversarial color enhancement with piecewise linear tone curves."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core import rules
from feint.core.attack import UnrestrictedAttack
from feint.core.batch import Batch, BestIterate
from feint.core.driver import SearchDriver
from feint.core.fields import EarlyStop, Range, Steps
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.ops.norms import broadcast_per_sample
from feint.ops.tensors import is_async_device

# The paper's step sizes: 0.01 for Adam with 64 pieces, and 1 for a max_slope of 16.
_PAPER_PIECES, _ADAM_STEP_SCALE, _BOUNDED_STEP_SCALE = 64, 0.64, 1 / 15
_ADAM_WARMUP_START, _BOUNDED_WARMUP_START, _WARMUP_GROWTH = 0.1, 0.02, 1.1
_PENALTY_DECAY = 0.97  # per step, until an image's first success
_MIN_INCREMENT = 1e-12  # keeps the sum of a channel's increments positive
# The margin that counts as a success during the search, over the range of the logits.
_MIN_MARGIN, _MIN_LOW_PRECISION_MARGIN = 1e-4, 0.01


@dataclass(frozen=True, kw_only=True)
class ACE(UnrestrictedAttack):
    """Optimizes a color filter: one monotonic tone curve for each channel.

    Adversarial Color Enhancement, later named AdvCF
    ([Zhao, Liu and Larson, 2020](https://arxiv.org/abs/2002.01008)). Each curve is piecewise linear
    and maps 0 to 0 and 1 to 1. The attack maximizes the logit margin over the increments of the
    pieces. It needs gradients and RGB images, and has no Lp budget. There are two variants:

    - Penalized, the default: Adam, with `penalty` times the squared distance of the increments
      from those of the identity. With `early_stop=False` it returns the successful iterate with the
      smallest penalty.
    - Bounded, if `max_slope` is set: L2-normalized steps, with every slope between `1 / max_slope`
      and `max_slope`. With `early_stop=False` it perturbs every image and returns the last iterate.

    Steep curves cause banding in smooth areas. Inspect the examples: a person may no longer see
    the original class.

    Departures from the paper:

    - Each image stops at its first success, not when the loss of the whole batch converges.
    - The step size starts at 1/10 of its value (1/50 if bounded) and grows by 10% per step. Full
      steps overshoot, so that the first success would have extreme colors.
    - The penalty's weight decays by 3% per step until an image's first success, so that it cannot
      prevent one.
    - The bounded variant takes up to 500 steps instead of 100.

    Example:
        >>> result = attacks.ACE(steps=40, max_slope=16)(model, images, labels)
        >>> bool(result.success.any())
        True
    """

    requires_rgb: ClassVar[bool] = True

    pieces: Annotated[
        int,
        "Linear pieces in each curve. Fewer give smoother curves and a weaker attack.",
        Range(2, advice="A curve of one piece is the identity."),
    ] = _PAPER_PIECES
    max_slope: Annotated[
        float | None,
        "Bound the slopes by this and its inverse, with no penalty. The paper has 16.",
        Range(above=1),
    ] = None
    penalty: Annotated[float, "Weight of the distance from the identity curve, in logits."] = 5.0
    steps: Steps = 500
    step_size: Annotated[
        float | None,
        "The step size after warmup. By default 0.64 / pieces or, with max_slope, "
        "(max_slope - 1) / 15 * sqrt(64 / pieces).",
    ] = None
    early_stop: EarlyStop = True

    @property
    def perturbs_every_image(self) -> bool:
        return self.max_slope is not None and not self.early_stop

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        search = _CurveSearch(self, driver.clean_images[batch.index])
        result = driver.run(search, batch, early_stop=self.early_stop, submit=False)
        images, best = result.state.images, result.state.best
        if best is not None:
            images = best.images.where(broadcast_per_sample(best.is_adversarial, images), images)
        driver.submit(result.batch, images)


@dataclass(frozen=True)
class ToneCurves:
    """Applies piecewise linear curves to fixed images.

    The curves are given by positive `increments` of shape (batch, 3, pieces), which are normalized
    to a sum of 1 in each channel.

    Attributes:
        piece_index: The piece that contains each clean value, shape (batch, 3, pixels).
        offset: The position of the value within that piece, in [0, 1].
        order: The pixel indices sorted by piece. None on a CPU.
        bounds: Where each piece starts and ends in `order`, shape (batch, 3, pieces + 1).
    """

    piece_index: Tensor
    offset: Tensor
    order: Tensor | None = None
    bounds: Tensor | None = None

    @staticmethod
    def from_images(images: Tensor, pieces: int) -> "ToneCurves":
        scaled = images.flatten(2) * pieces
        piece_index = scaled.long().clamp_max_(pieces - 1)
        offset = scaled.sub_(piece_index)
        if not is_async_device(images.device):
            return ToneCurves(piece_index, offset)
        sorted_index, order = piece_index.contiguous().sort(dim=2, stable=True)
        edges = torch.arange(pieces + 1, device=images.device).repeat(*order.shape[:2], 1)
        return ToneCurves(piece_index, offset, order, torch.searchsorted(sorted_index, edges))

    def apply(self, increments: Tensor) -> Tensor:
        """Return the filtered images, shape (batch, 3, pixels)."""
        heights = _normalize_increments(increments)
        starts = (heights.cumsum(2) - heights).gather(2, self.piece_index)
        return starts.addcmul_(heights.gather(2, self.piece_index), self.offset)

    def pull_back(self, increments: Tensor, image_gradient: Tensor, weight: Tensor) -> Tensor:
        """Return the gradient of the loss minus `weight` times the penalty, for `increments`."""
        heights, image_gradient = _normalize_increments(increments), image_gradient.flatten(2)
        # A piece's height adds in full to the values in later pieces, and by `offset` to its own.
        sums = self._add_by_piece(torch.zeros_like(heights), image_gradient)
        gradient = sums.sum(2, keepdim=True) - sums.cumsum(2)
        self._add_by_piece(gradient, image_gradient * self.offset)
        gradient -= 2 * weight * (heights - 1 / heights.shape[2])
        gradient -= (gradient * heights).sum(2, keepdim=True)
        return gradient / increments.sum(2, keepdim=True)

    def _add_by_piece(self, totals: Tensor, values: Tensor) -> Tensor:
        """Add each pixel's entry of `values` to its piece's entry of `totals`, in place.

        On an accelerator, `scatter_add_` uses atomic additions, whose order is nondeterministic.
        """
        if self.order is None or self.bounds is None:
            return totals.scatter_add_(2, self.piece_index, values)
        prefix_sums = F.pad(values.gather(2, self.order).cumsum(2), (1, 0))
        return totals.add_(prefix_sums.gather(2, self.bounds).diff(dim=2))


def _normalize_increments(increments: Tensor) -> Tensor:
    return increments / increments.sum(2, keepdim=True)


@dataclass(frozen=True)
class _CurveState(SearchState):
    curves: ToneCurves
    increments: Tensor
    penalty_weight: Tensor
    optimizer_state: Any = None


class _CurveSearch(IterativeSearch[_CurveState]):
    is_locally_linear = True

    def __init__(self, attack: ACE, clean: Tensor) -> None:
        self.attack, self.clean, self.steps, pieces = attack, clean, attack.steps, attack.pieces
        if attack.max_slope is None:
            self.rule, warmup_start = rules.adam(), _ADAM_WARMUP_START
            self.penalty, self.bounds = attack.penalty, (_MIN_INCREMENT, torch.inf)
            step_size = _ADAM_STEP_SCALE / pieces
        else:
            self.rule, warmup_start = rules.normalise("l2"), _BOUNDED_WARMUP_START
            self.penalty, self.bounds = 0.0, (1 / pieces, attack.max_slope / pieces)
            step_size = _BOUNDED_STEP_SCALE * (attack.max_slope - 1)
            step_size *= (_PAPER_PIECES / pieces) ** 0.5
        self.step_size = clean.new_tensor(attack.step_size or step_size)
        growth = _WARMUP_GROWTH ** torch.arange(self.steps, dtype=torch.float64, device="cpu")
        self.warmup_factors = (warmup_start * growth).clamp_max_(1).to(clean)

    def init_state(self, batch: Batch) -> _CurveState:
        clean, pieces = self.clean, self.attack.pieces
        curves = ToneCurves.from_images(clean, pieces)
        increments = clean.new_full((len(batch), 3, pieces), 1 / pieces)
        images = batch.feasible_set.clip(curves.apply(increments).view_as(clean))
        weight = clean.new_full((len(batch), 1, 1), self.penalty)
        tracks_best = self.attack.max_slope is None and not self.attack.early_stop
        best = BestIterate.from_images(images) if tracks_best else None
        return _CurveState(images, curves, increments, weight, best=best)

    def observe(
        self, driver: SearchDriver, batch: Batch, state: _CurveState, step: int
    ) -> Observation:
        observation = super().observe(driver, batch, state, step)
        if state.best is not None:
            logits, heights = observation.logits, _normalize_increments(state.increments)
            fraction = _MIN_LOW_PRECISION_MARGIN if driver.is_low_precision else _MIN_MARGIN
            min_margin = fraction * (logits.amax(1) - logits.amin(1))
            observation.is_adversarial = batch.criterion.compute_margin(logits) > min_margin
            penalty = (heights - 1 / self.attack.pieces).square().sum((1, 2))
            observation.score = torch.where(observation.is_adversarial, -penalty, observation.loss)
        return observation

    def step(self, batch: Batch, state: _CurveState, observation: Observation) -> _CurveState:
        gradient, weight = observation.gradient, state.penalty_weight * _PENALTY_DECAY
        if state.best is not None:  # only the penalty moves a row that is adversarial
            gradient *= ~broadcast_per_sample(observation.is_adversarial, gradient)
            weight = state.penalty_weight.where(state.best.is_adversarial[:, None, None], weight)
        gradient = state.curves.pull_back(state.increments, gradient, state.penalty_weight)
        direction, optimizer_state = self.rule(gradient, state.optimizer_state)
        direction = direction * self.warmup_factors[observation.step]
        increments = torch.addcmul(state.increments, self.step_size, direction)
        images = state.curves.apply(increments.clamp_(*self.bounds)).view_as(state.images)
        return replace(
            state,
            images=batch.feasible_set.clip(images),
            increments=increments,
            penalty_weight=weight,
            optimizer_state=optimizer_state,
        )
