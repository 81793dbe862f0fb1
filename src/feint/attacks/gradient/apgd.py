"""Auto-PGD: projected gradient steps whose size adapts to each image."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from feint.core.attack import GradientAttack
from feint.core.batch import Batch, BestIterate, copy_rows
from feint.core.constraints import FeasibleSet
from feint.core.criteria import Loss, resolve_loss
from feint.core.driver import SearchDriver
from feint.core.fields import Steps
from feint.core.search import IterativeSearch, Observation, SearchState, State
from feint.errors import FeintError
from feint.ops.norms import (
    broadcast_per_sample,
    compute_norm,
    get_steepest_direction,
    normalize_direction,
)
from feint.ops.projections import select_largest_signs


@dataclass(frozen=True, kw_only=True)
class APGD(GradientAttack):
    """PGD with momentum, and a step size that halves whenever an image's loss stalls.

    Croce and Hein, 2020 (<https://arxiv.org/abs/2003.01690>). In L1 it takes the sparse steps of
    Croce and Hein, 2021 (<https://arxiv.org/abs/2103.01208>). It returns each image's best iterate.

    Departures from the paper:

    - An adversarial iterate is preferred to one with a higher loss that is not adversarial.
    - In L1, the number of values in a step is rounded down instead of up. Otherwise a step never
      shrinks to one value, and misses a linear model's optimum.

    Example:
        >>> result = attacks.APGD(eps=0.1, steps=20, loss="dlr")(model, images, labels)
        >>> result.success_rate
        1.0
    """

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")
    accepts_start: ClassVar[bool] = True

    steps: Steps = 100
    three_radii: Annotated[bool, "In L1, first run 30% of the steps each at 3 and 2 times eps."] = (
        False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.three_radii and self.norm != "l1":
            raise FeintError(f"three_radii needs norm='l1', not {self.norm!r}.")

    @property
    def starts_at_random(self) -> bool:
        return True

    def run(self, driver: SearchDriver, batch: Batch, restart: int) -> None:
        run_apgd(
            driver, batch, resolve_loss(self.loss), self.steps, self.early_stop, self.three_radii
        )


def run_apgd(
    driver: SearchDriver,
    batch: Batch,
    loss: Loss,
    steps: int,
    early_stop: bool = True,
    three_radii: bool = False,
) -> None:
    """Run APGD once. Rows may share an image, and `three_radii` applies to L1 alone."""
    feasible_set, start = batch.feasible_set, _select_start(batch)
    if feasible_set.norm != "l1":
        driver.run(MomentumAPGD(loss, steps + 1, start), batch, early_stop=early_stop)
        return
    wide_steps = min(math.ceil(SparseAPGD.wide_fraction * steps), (steps - 1) // 2)
    phases = (
        {3: wide_steps, 2: wide_steps, 1: steps - 2 * wide_steps} if three_radii else {1: steps}
    )
    for radius, step_count in phases.items():
        search, is_final = SparseAPGD(loss, step_count + 1, start, radius, three_radii), radius == 1
        result = driver.run(search, batch, early_stop=early_stop and is_final, submit=is_final)
        batch, start = result.batch, result.state.highest.images


def _select_start(batch: Batch) -> Tensor:
    """Return a copy of the given start, or a random one. `SparseAPGD` projects it for L1."""
    feasible_set = batch.feasible_set
    if batch.start is not None:
        return batch.start.clone()
    if feasible_set.norm == "l1":
        return batch.random_keys.normal(feasible_set.center.shape[1:]) + feasible_set.center
    return feasible_set.sample_point(batch.random_keys, on_surface=True)


def list_checkpoints(steps: int) -> dict[int, int]:
    """Map each step after which progress is checked to the length of the interval that it ends."""
    interval, decrement, min_interval = (max(int(part * steps), 1) for part in (0.22, 0.03, 0.06))
    checkpoints, step = {}, interval
    while step <= steps:
        checkpoints[step] = interval
        interval = max(interval - decrement, min_interval)
        step += interval
    return checkpoints


@dataclass(frozen=True)
class _State(SearchState):
    highest: BestIterate  # by loss alone: the point that a stalled row restarts from
    highest_gradient: Tensor
    step_size: Tensor

    def update_highest(self, observation: Observation) -> None:
        is_highest = self.highest.update(self.images, observation.loss)
        copy_rows((self.highest_gradient,), (observation.gradient,), is_highest)

    def restore_highest(self, gradient: Tensor, mask: Tensor) -> None:
        copy_rows((self.images, gradient), (self.highest.images, self.highest_gradient), mask)


@dataclass(frozen=True)
class _MomentumState(_State):
    previous_images: Tensor
    previous_loss: Tensor
    step_count: Tensor
    increase_count: Tensor  # of the loss, since the last checkpoint
    was_halved: Tensor  # at the last checkpoint
    checkpoint_loss: Tensor


@dataclass
class _APGDSearch(IterativeSearch[State]):
    loss: Loss
    steps: int
    start: Tensor

    def observe(self, driver: SearchDriver, batch: Batch, state: State, step: int) -> Observation:
        observation = driver.compute_gradient(batch, state.images, self.loss)
        observation.is_adversarial = batch.criterion.compute_margin(observation.logits) > 0
        return observation


@dataclass
class MomentumAPGD(_APGDSearch[_MomentumState]):
    """APGD in Linf and L2."""

    step_weight: ClassVar[float] = 0.75  # the rest of each update repeats the previous one
    min_increase_fraction: ClassVar[float] = 0.75

    def __post_init__(self) -> None:
        checkpoints = list_checkpoints(self.steps - 1)
        intervals = [checkpoints.get(step, 0) for step in range(self.steps)]
        self._intervals = torch.tensor(intervals, device=self.start.device)

    def init_state(self, batch: Batch) -> _MomentumState:
        eps = batch.feasible_set.eps
        return _MomentumState(
            images=self.start,
            best=BestIterate.from_images(self.start),
            highest=BestIterate.from_images(self.start),
            highest_gradient=torch.zeros_like(self.start),
            step_size=2 * eps,
            previous_images=self.start.clone(),
            previous_loss=torch.full_like(eps, math.inf),
            step_count=torch.zeros_like(batch.index),
            increase_count=torch.zeros_like(batch.index),
            was_halved=torch.ones_like(eps, dtype=torch.bool),
            checkpoint_loss=torch.full_like(eps, -math.inf),
        )

    def step(self, batch: Batch, state: _MomentumState, observation: Observation) -> _MomentumState:
        feasible_set, images = batch.feasible_set, state.images
        interval = self._intervals[state.step_count]
        state.update_highest(observation)
        increase_count = state.increase_count + (observation.loss > state.previous_loss)
        has_stalled = ~state.was_halved & (state.highest.score <= state.checkpoint_loss)
        has_stalled |= increase_count <= self.min_increase_fraction * interval
        is_checkpoint = interval > 0
        is_halved = is_checkpoint & has_stalled
        state.restore_highest(observation.gradient, is_halved)
        step_size = torch.where(is_halved, state.step_size / 2, state.step_size)
        direction = get_steepest_direction(observation.gradient, feasible_set.norm)
        moved = feasible_set.project(
            images.addcmul(broadcast_per_sample(step_size, images), direction)
        )
        weight = torch.where(state.step_count > 0, self.step_weight, 1).to(images)
        extrapolated = torch.lerp(state.previous_images, images, 2)
        return replace(
            state,
            images=feasible_set.project(
                extrapolated.lerp_(moved, broadcast_per_sample(weight, images))
            ),
            step_size=step_size,
            previous_images=images,
            previous_loss=observation.loss,
            step_count=state.step_count + 1,
            increase_count=increase_count * ~is_checkpoint,
            was_halved=has_stalled.where(is_checkpoint, state.was_halved),
            checkpoint_loss=state.highest.score.where(is_checkpoint, state.checkpoint_loss),
        )


@dataclass(frozen=True)
class _SparseState(_State):
    update_size: Tensor  # the number of values that a step changes
    support_size: Tensor  # of the best perturbation, at the last checkpoint


@dataclass
class SparseAPGD(_APGDSearch[_SparseState]):
    """APGD in L1, in `radius` times the budget. Its steps are as sparse as the best iterate."""

    radius: int
    is_warm_start: bool

    wide_fraction: ClassVar[float] = 0.3  # of the steps, at each of the two larger radii
    checkpoint_fraction: ClassVar[float] = 0.04  # of the steps, between checkpoints
    first_update_fraction: ClassVar[float] = 0.2  # of the values, after a random start
    update_sparsity: ClassVar[float] = 1.5  # the support's size over that of an update
    stable_fraction: ClassVar[float] = 0.95  # a support that keeps this much has stopped shrinking
    step_decay: ClassVar[float] = 1.5
    min_step_size: ClassVar[float] = 0.1  # of eps

    def init_state(self, batch: Batch) -> _SparseState:
        feasible_set = self._scale(batch.feasible_set)
        images = feasible_set.project(self.start)
        support_size = torch.full_like(feasible_set.eps, images.shape[1:].numel())
        update_size = support_size * self.first_update_fraction
        if self.is_warm_start:
            support_size = compute_norm(images - feasible_set.center, "l0_values")
            update_size = support_size / self.update_sparsity
        return _SparseState(
            images=images,
            best=BestIterate.from_images(images if self.radius == 1 else feasible_set.center),
            highest=BestIterate.from_images(images),
            highest_gradient=torch.zeros_like(images),
            step_size=feasible_set.eps,
            update_size=update_size,
            support_size=support_size,
        )

    def observe(
        self, driver: SearchDriver, batch: Batch, state: _SparseState, step: int
    ) -> Observation:
        if self.radius == 1:
            return super().observe(driver, batch, state, step)
        observation = driver.compute_gradient(batch, state.images, self.loss)
        observation.score = torch.full_like(observation.loss, -math.inf)  # outside the budget
        return observation

    def step(self, batch: Batch, state: _SparseState, observation: Observation) -> _SparseState:
        feasible_set, gradient = self._scale(batch.feasible_set), observation.gradient
        state.update_highest(observation)
        interval = max(int(self.checkpoint_fraction * (self.steps - 1)), 1)
        if observation.step and observation.step % interval == 0:
            support_size = compute_norm(state.highest.images - feasible_set.center, "l0_values")
            is_sparser = support_size < self.stable_fraction * state.support_size
            decayed = (state.step_size / self.step_decay).maximum(
                feasible_set.eps * self.min_step_size
            )
            state.restore_highest(gradient, is_sparser)
            state = replace(
                state,
                step_size=feasible_set.eps.where(is_sparser, decayed),
                update_size=support_size / self.update_sparsity,
                support_size=support_size,
            )
        direction = normalize_direction(
            select_largest_signs(gradient, state.update_size.long()), "l1"
        )
        moved = state.images.addcmul(broadcast_per_sample(state.step_size, direction), direction)
        return replace(state, images=feasible_set.project(moved))

    def _scale(self, feasible_set: FeasibleSet) -> FeasibleSet:
        return replace(feasible_set, eps=feasible_set.eps * self.radius)
