"""The fast minimum-norm (FMN) attack."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from feint.attacks.minimal.adaptive_schedule import AdaptiveSchedule, EarlyAbort
from feint.core.attack import MinimalAttack
from feint.core.batch import Batch
from feint.core.constraints import FeasibleSet
from feint.core.driver import SearchDriver
from feint.core.fields import Count, Steps
from feint.core.minimum_norm import run_minimum_norm
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.ops.norms import (
    DUAL_NORMS,
    broadcast_per_sample,
    compute_norm,
    normalize_direction,
    project_l2_ball,
)
from feint.ops.projections import keep_largest, project_l1_ball
from feint.ops.tensors import is_async_device

_INITIAL_GAMMA, _FINAL_GAMMA = 0.05, 0.001  # the relative change of the radius in a step
_FINAL_STEP_FRACTION = 0.01
_OVERSHOOT = 1.02  # a linear estimate tends to end just before the decision boundary
_GRADIENT_EXPONENT = 0.3  # in the ranking of L0 changes


@dataclass(frozen=True, kw_only=True)
class FMN(MinimalAttack):
    """Minimizes the L2, Linf, L1 or L0 distance with gradient steps in a ball of adaptive radius.

    Fast minimum-norm attack ([Pintor et al., 2021](https://arxiv.org/abs/2102.12827)). Each step
    follows the gradient of the logit margin and projects onto a ball around the clean image. The
    radius shrinks while the iterate is adversarial, and grows otherwise. To measure a model,
    prefer `feint.evaluate` without `eps`, which finds smaller perturbations.

    Departures from the paper:

    - The step size is proportional to the radius in L2 and Linf. It starts at 2 in L1 and at 5 in
      L0. The paper's 1 suits only some radii and image sizes.
    - L1 projects onto the intersection of the ball and [0, 1], since clipping afterwards wastes
      part of the radius.
    - L0 ranks changes by their size times the gradient to the power 0.3, and drops those that
      lower the margin. A ranking by size alone keeps changes that no longer help.
    - `early_abort` shortens the schedule of a converged image, to no fewer than 25 steps.

    Example:
        >>> result = attacks.FMN(norm="l1", steps=20)(model, images, labels)
        >>> result.distance.shape
        torch.Size([8])
    """

    norms: ClassVar[tuple[str, ...]] = ("l2", "linf", "l1", "l0")

    steps: Steps = 100
    count: Count = "pixels"
    early_abort: EarlyAbort = True

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        run_fmn(driver, batch, self.steps, self.early_abort)


def run_fmn(driver: SearchDriver, batch: Batch, steps: int, early_abort: bool = False) -> None:
    """Run FMN in the norm of `batch`, and verify the nearest adversarial iterate of each image."""
    run_minimum_norm(driver, _FMNSearch(steps, early_abort), batch)


@dataclass(frozen=True)
class _FMNState(SearchState):
    radius: Tensor
    schedule: AdaptiveSchedule


@dataclass
class _FMNSearch(IterativeSearch[_FMNState]):
    steps: int
    early_abort: bool

    def init_state(self, batch: Batch) -> _FMNState:
        feasible_set = batch.feasible_set
        schedule = AdaptiveSchedule.create(feasible_set, self.steps, self.early_abort)
        return _FMNState(feasible_set.center, torch.zeros_like(feasible_set.eps), schedule)

    def step(self, batch: Batch, state: _FMNState, observation: Observation) -> _FMNState:
        feasible_set, gradient = batch.feasible_set, observation.gradient
        delta = state.images - feasible_set.center
        radius = _update_radius(feasible_set, state, observation, delta)
        step_size = _compute_max_step_size(feasible_set, radius)
        step_size = step_size * state.schedule.anneal(1, _FINAL_STEP_FRACTION)
        delta.addcmul_(normalize_direction(gradient, "l2"), broadcast_per_sample(step_size, delta))
        delta = _project_delta(feasible_set, delta, radius, gradient)
        images = feasible_set.clip(delta.add_(feasible_set.center))
        schedule = state.schedule.advance(observation.best_distance)
        return _FMNState(images, radius, schedule, is_done=schedule.get_done_mask(observation.step))


def _update_radius(
    feasible_set: FeasibleSet, state: _FMNState, observation: Observation, delta: Tensor
) -> Tensor:
    norm, radius, best = feasible_set.norm, state.radius, observation.best_distance
    gamma = state.schedule.anneal(_INITIAL_GAMMA, _FINAL_GAMMA)
    smaller, larger = radius * (1 - gamma), radius * (1 + gamma)
    if norm not in DUAL_NORMS:  # an L0 radius is an integer
        smaller = smaller.floor().minimum(radius - 1).minimum(best).clamp_min(1)
        larger = larger.floor().maximum(radius + 1)
    else:
        if not feasible_set.is_quantized:  # otherwise `best` is a norm after rounding
            smaller = smaller.minimum(best)
        if is_async_device(best.device) or best.isinf().any():
            slope = compute_norm(observation.gradient, DUAL_NORMS[norm])
            remaining = (observation.loss.to(radius) / slope).nan_to_num(0, 0, 0).abs()
            estimate = (compute_norm(delta, norm) + remaining) * _OVERSHOOT
            larger = torch.where(best.isinf(), estimate.maximum(larger), larger)
    value_count = delta[0].numel()
    max_radius = {"linf": 1.0, "l2": math.sqrt(value_count)}.get(norm, value_count)
    return torch.where(observation.is_adversarial, smaller, larger).clamp_max(max_radius)


def _compute_max_step_size(feasible_set: FeasibleSet, radius: Tensor) -> Tensor | float:
    """Return the L2 length of a step, before annealing."""
    if feasible_set.norm == "linf":
        return 2 * radius * math.sqrt(feasible_set.center[0].numel())
    if feasible_set.norm == "l2":
        return 1.5 * radius
    return 2 if feasible_set.norm == "l1" else 5


def _project_delta(
    feasible_set: FeasibleSet, delta: Tensor, radius: Tensor, gradient: Tensor
) -> Tensor:
    if feasible_set.norm == "linf":
        bound = broadcast_per_sample(radius, delta)
        return delta.clamp_(-bound, bound)
    if feasible_set.norm == "l2":
        return project_l2_ball(delta, radius)
    if feasible_set.norm == "l1":
        return project_l1_ball(delta, radius, feasible_set.compute_slack(delta))
    delta = feasible_set.clip(delta.add_(feasible_set.center)).sub_(feasible_set.center)
    utility = (gradient * delta.sign()).clamp_min_(0).pow_(_GRADIENT_EXPONENT).mul_(delta)
    return delta * (keep_largest(utility, radius, feasible_set.norm) != 0)
