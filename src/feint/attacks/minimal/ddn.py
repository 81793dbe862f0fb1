"""The decoupled direction and norm (DDN) attack."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from feint.attacks.minimal.adaptive_schedule import AdaptiveSchedule, EarlyAbort
from feint.attacks.minimal.penalty import compute_dot
from feint.core.attack import MinimalAttack
from feint.core.batch import Batch
from feint.core.criteria import Criterion, log_odds_loss
from feint.core.driver import SearchDriver
from feint.core.fields import Range, Steps
from feint.core.minimum_norm import run_minimum_norm
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.ops.norms import broadcast_per_sample, normalize_direction

_MIN_INITIAL_RADIUS = 1e-3
_INITIAL_GROWTH = 4  # times gamma, until the first adversarial iterate
_FINAL_STEP_FRACTION = 0.01


@dataclass(frozen=True, kw_only=True)
class DDN(MinimalAttack):
    """Minimizes the L2 distance with gradient steps on a sphere of adaptive radius.

    Decoupled direction and norm ([Rony et al., 2019](https://arxiv.org/abs/1811.09600)). Each step
    follows the cross-entropy gradient and projects onto a sphere around the clean image. The
    radius shrinks while the iterate is adversarial, and grows otherwise. Cross-entropy weights all
    classes, so on a low-confidence image the distance can exceed that of `FMN`.

    Departures from the paper:

    - The initial radius and step size are twice a linear estimate of the distance, and at most 1.
      From the paper's 1, 100 steps cannot reach the small distances of large images.
    - The radius grows four times as fast until the first adversarial iterate, so that a low
      estimate costs few steps.
    - `early_abort` shortens the schedule of a converged image, to no fewer than 25 steps.

    Example:
        >>> result = attacks.DDN(steps=20)(model, images, labels)
        >>> result.distance.shape
        torch.Size([8])
    """

    steps: Steps = 100
    gamma: Annotated[
        float,
        "The fraction by which the radius shrinks or grows in a step.",
        Range(above=0, below=1),
    ] = 0.05
    early_abort: EarlyAbort = True

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        run_minimum_norm(driver, _DDNSearch(self.steps, self.gamma, self.early_abort), batch)


@dataclass(frozen=True)
class _DDNState(SearchState):
    radius: Tensor
    max_step_size: Tensor
    has_succeeded: Tensor
    schedule: AdaptiveSchedule


@dataclass
class _DDNSearch(IterativeSearch[_DDNState]):
    steps: int
    gamma: float
    early_abort: bool

    def init_state(self, batch: Batch) -> _DDNState:
        ones = torch.ones_like(batch.feasible_set.eps)
        schedule = AdaptiveSchedule.create(batch.feasible_set, self.steps, self.early_abort)
        return _DDNState(batch.feasible_set.center, ones, ones, ones == 0, schedule)

    def compute_loss(self, logits: Tensor, criterion: Criterion) -> Tensor:
        return log_odds_loss(logits, criterion)

    def step(self, batch: Batch, state: _DDNState, observation: Observation) -> _DDNState:
        center, radius, max_step_size = batch.feasible_set.center, state.radius, state.max_step_size
        direction = normalize_direction(observation.gradient, "l2")
        if observation.step == 0:
            slope = compute_dot(direction, observation.gradient)
            distance = batch.criterion.compute_margin(observation.logits).to(slope) / slope
            distance = distance.nan_to_num(1, 1, 1).abs()
            radius = max_step_size = (2 * distance).clamp(_MIN_INITIAL_RADIUS, 1)

        has_succeeded = state.has_succeeded | observation.is_adversarial
        growth = torch.where(has_succeeded, 1 + self.gamma, 1 + _INITIAL_GROWTH * self.gamma)
        radius = radius * torch.where(observation.is_adversarial, 1 - self.gamma, growth)
        max_step_size = max_step_size.where(
            has_succeeded, radius.maximum(max_step_size).clamp_max(1)
        )

        step_size = max_step_size * state.schedule.anneal(1, _FINAL_STEP_FRACTION)
        delta = (state.images - center).addcmul_(direction, broadcast_per_sample(step_size, center))
        delta = normalize_direction(delta, "l2").mul_(broadcast_per_sample(radius, center))
        images = batch.feasible_set.clip(delta.add_(center))
        schedule = state.schedule.advance(observation.best_distance)
        is_done = schedule.get_done_mask(observation.step)
        return _DDNState(images, radius, max_step_size, has_succeeded, schedule, is_done=is_done)
