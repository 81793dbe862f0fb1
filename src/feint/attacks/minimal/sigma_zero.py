"""The sigma-zero attack on the L0 norm."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from feint.core import rules
from feint.core.attack import MinimalAttack
from feint.core.batch import Batch
from feint.core.driver import SearchDriver
from feint.core.fields import Count, DistanceNorm, Steps
from feint.core.minimum_norm import run_minimum_norm
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.ops.norms import broadcast_per_sample, normalize_direction

_SIGMA = 1e-3
_INITIAL_THRESHOLD = 0.3
_THRESHOLD_RATE = 0.01
_FINAL_STEP_SIZE = 0.1
_PAPER_STEPS = 1000
_MIN_PLATEAU_STEPS = 15


@dataclass(frozen=True, kw_only=True)
class SigmaZero(MinimalAttack):
    """Minimizes the number of changed pixels with Adam on a smooth approximation of L0.

    [Cinà et al., 2024](https://arxiv.org/abs/2402.01879). Adam follows the logit margin and the
    approximation of L0, and changes below a threshold are set to zero. The threshold rises while
    the iterate is adversarial, and falls otherwise. It finds sparser examples than `JSMA`.

    With `eight_bit`, pass images that are already quantized. Otherwise rounding changes nearly
    every pixel, and the distance counts those changes.

    Departures from the paper:

    - The margin's gradient is normalized before the L0 term is added, so the scale of the logits
      has no effect.
    - Below the paper's 1,000 steps the threshold moves faster, by `sqrt(1000 / steps)`, so that it
      converges within the run.
    - In the second half of the run, an iterate keeps fewer changes than the sparsest example so
      far. Other iterates could not improve the result.
    - An image stops at one change or, in the second half, after an eighth of `steps` (at least 15)
      without a sparser example.
    - It accepts targets, and by default counts pixels. A pixel's change is the root mean square
      over its channels. The paper counts channel values, like `count="values"`.

    Example:
        >>> result = attacks.SigmaZero(steps=20)(model, images, labels)
        >>> changed_pixel_counts = result.distance
    """

    norms: ClassVar[tuple[str, ...]] = ("l0",)

    norm: DistanceNorm = "l0"
    steps: Steps = 300
    count: Count = "pixels"

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        run_sigma_zero(driver, batch, self.steps)


def run_sigma_zero(driver: SearchDriver, batch: Batch, steps: int) -> None:
    """Run sigma-zero, and verify the sparsest adversarial iterate of each image."""
    get_verified_scores = driver.get_verified_scores if driver.is_low_precision else None
    run_minimum_norm(driver, _SigmaZeroSearch(steps, get_verified_scores), batch)


@dataclass(frozen=True)
class _SigmaZeroState(SearchState):
    moments: rules.Moments
    threshold: Tensor
    best_distance: Tensor
    stalled_steps: Tensor


@dataclass
class _SigmaZeroSearch(IterativeSearch[_SigmaZeroState]):
    """With `get_verified_scores`, a row stops only after its best example has been verified."""

    steps: int
    get_verified_scores: Callable[[Batch], Tensor] | None

    def init_state(self, batch: Batch) -> _SigmaZeroState:
        center, zeros = batch.feasible_set.center, torch.zeros_like(batch.feasible_set.eps)
        moments = rules.Moments.zeros_like(center)
        return _SigmaZeroState(center, moments, zeros + _INITIAL_THRESHOLD, zeros + math.inf, zeros)

    def step(
        self, batch: Batch, state: _SigmaZeroState, observation: Observation
    ) -> _SigmaZeroState:
        feasible_set, is_adversarial = batch.feasible_set, observation.is_adversarial
        center, norm, best = feasible_set.center, feasible_set.norm, observation.best_distance
        gradient, delta = normalize_direction(observation.gradient, "linf"), state.images - center
        ascent = gradient * broadcast_per_sample((~is_adversarial).to(gradient), gradient)
        denominator = _pool_channels(delta.square(), norm).add_(_SIGMA).square_()
        ascent.addcdiv_(delta, denominator, value=-2 * _SIGMA / delta[0].numel())
        direction, moments = rules.adam()(normalize_direction(ascent, "linf"), state.moments)
        step_size = rules.anneal_cosine(1, _FINAL_STEP_SIZE, observation.step, self.steps)
        delta = feasible_set.clip(state.images.add(direction, alpha=step_size)).sub_(center)

        rate = _THRESHOLD_RATE * max(1, _PAPER_STEPS / self.steps) ** 0.5 * step_size
        threshold = (state.threshold + (2 * is_adversarial - 1) * rate).clamp_(0, 1)
        # In the first half, a limit would keep the search near its first example.
        is_second_half = observation.step >= self.steps // 2
        max_count = best - 1 if is_second_half else torch.full_like(best, math.inf)
        delta *= _select_changes(delta, gradient, threshold, max_count, norm)
        images = feasible_set.clip(delta.add_(center))

        is_stalled = (best == state.best_distance) & max_count.isfinite()
        stalled_steps = (state.stalled_steps + 1) * is_stalled
        is_done = (best <= 1) | (stalled_steps >= max(self.steps // 8, _MIN_PLATEAU_STEPS))
        if self.get_verified_scores:
            is_done &= self.get_verified_scores(batch) == -best
        return _SigmaZeroState(images, moments, threshold, best, stalled_steps, is_done=is_done)


def _select_changes(
    delta: Tensor, gradient: Tensor, threshold: Tensor, max_count: Tensor, norm: str
) -> Tensor:
    """Return 1 for the `max_count` most useful changes that reach `threshold`, and 0 elsewhere."""
    mask = _pool_channels(delta.square(), norm).ge_(broadcast_per_sample(threshold.square(), delta))
    rows = (mask.flatten(1).sum(1) > max_count).nonzero().flatten()
    if len(rows):
        # A utility lies in [-1, 1], so adding 3 ranks the changes in `mask` above all others.
        utility = _pool_channels(delta * gradient, norm).add_(mask, alpha=3)[rows].flatten(1)
        counts = max_count[rows, None].long().clamp_min_(1)
        min_utility = utility.topk(int(counts.max())).values.gather(1, counts - 1)
        mask[rows] = utility.ge_(min_utility).view(-1, *mask.shape[1:])
    return mask


def _pool_channels(values: Tensor, norm: str) -> Tensor:
    """Average over the channels if `norm` counts pixels."""
    return values.mean(1, keepdim=True) if norm == "l0" and values.shape[1] > 1 else values
