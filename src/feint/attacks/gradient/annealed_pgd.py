"""PGD on a surrogate gradient, with the step size and the temperature annealed to zero.

These are the runs that `MultiTargetPGD` is made of.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from feint.core.batch import Batch, BestIterate
from feint.core.constraints import FeasibleSet
from feint.core.criteria import Criterion
from feint.core.driver import SearchDriver
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.ops.norms import broadcast_per_sample, normalize_direction
from feint.ops.projections import project_l2_ball_in_box

# An L2 or L1 budget can be spent on a few units, and changes those far more than the average.
_SPARSE_TEMPERATURE_FACTOR = 4
_L2_STEP_FACTOR = 2.5  # the projection onto the sphere shortens a step
_RPROP_DECREASE, _RPROP_INCREASE = 0.7, 1.25
_MAX_SHORT_RUN_STEPS = 4


@dataclass(frozen=True)
class StoppingRule:
    """Ends a run once even an optimistic projection of its margin is negative.

    The projection is the current margin plus a multiple of the linear gain, or the best margin if
    that is higher, plus a slack that falls with the fourth power of the annealing factor.

    Attributes:
        linear_factor: The multiple of the linear gain.
        initial_slack: Added in the first step, shape (batch,).
        final_slack: Added in every step, shape (batch,).
    """

    linear_factor: float
    initial_slack: Tensor
    final_slack: Tensor


@dataclass(frozen=True)
class StartPoints:
    """How each row's run begins.

    Attributes:
        images: The first iterates.
        temperatures: Shape (batch, nonsmooth operations).
        step_size: The first step, shape (batch,), where 1 is the diameter of the ball.
        momentum: The decay of the momentum, shape (batch,), or None without any.
        frequencies: Of the offsets that randomize the surrogate gradient, in the shape of
            `temperatures`. Zero gives no offsets.
        uses_rprop: Whether each value has its own step size, which shrinks where the sign of its
            gradient alternates. It is for Linf, and excludes `momentum`.
        stopping_rule: Without one, every run takes all its steps.
    """

    images: Tensor
    temperatures: Tensor
    step_size: Tensor
    momentum: Tensor | None = None
    frequencies: Tensor | None = None
    uses_rprop: bool = False
    stopping_rule: StoppingRule | None = None


@dataclass(frozen=True)
class AnnealedState(SearchState):
    """The state of `AnnealedPGD`. The margins are those of each row's target.

    Attributes:
        linear_gain: The increase of the margin that the gradient predicts for a step of full size,
            as of the last step in the first two thirds of the run. It stays large where the
            loss is far from linear, and so has other local maxima.
    """

    start: StartPoints
    velocity: Tensor
    step_count: Tensor
    first_margin: Tensor
    best_margin: Tensor
    linear_gain: Tensor
    logits: Tensor


@dataclass
class AnnealedPGD(IterativeSearch[AnnealedState]):
    """Takes `gradient_steps` steps from `start`, and scores the last iterate with a forward pass.

    As the annealing factor a falls linearly from 1 to 0, the temperature follows a^3 and the step
    size a^2, or a^1.5 in a short run. In L1 only a long step changes the support, so there the step
    size follows a.
    """

    start: StartPoints
    gradient_steps: int
    class_count: int
    tracks_images: bool = False
    _annealing: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.steps = self.gradient_steps + 1
        self._has_surrogate = bool(self.start.temperatures.any())
        factors = (
            1 - torch.arange(self.steps, dtype=torch.float64, device="cpu") / self.gradient_steps
        )
        exponent = 1.5 if self.gradient_steps <= _MAX_SHORT_RUN_STEPS else 2
        self._annealing = torch.stack([factors, factors**exponent], 1).to(self.start.step_size)

    def init_state(self, batch: Batch) -> AnnealedState:
        images, margin = self.start.images, torch.full_like(self.start.step_size, -math.inf)
        has_velocity = self.start.uses_rprop or self.start.momentum is not None
        return AnnealedState(
            images=images,
            start=replace(self.start, images=images[:, :0]),
            velocity=torch.zeros_like(images) if has_velocity else images[:, :0],
            step_count=torch.zeros_like(batch.index),
            first_margin=margin,
            best_margin=margin.clone(),
            linear_gain=torch.zeros_like(margin),
            is_done=torch.zeros_like(margin, dtype=torch.bool)
            if self.start.stopping_rule
            else None,
            logits=margin.new_zeros(len(batch), self.class_count),
            best=BestIterate.from_images(images) if self.tracks_images else None,
        )

    def observe(
        self, driver: SearchDriver, batch: Batch, state: AnnealedState, step: int
    ) -> Observation:
        if step == self.gradient_steps:
            logits = driver.compute_logits(batch, state.images)
            observation = Observation(state.images, logits, logits[:, 0], state.images[:, :0])
        else:
            annealing = 1 - step / self.gradient_steps
            temperatures = state.start.temperatures * annealing**3 if self._has_surrogate else None
            if temperatures is not None and state.start.frequencies is not None:
                temperatures = torch.stack([temperatures, state.start.frequencies], 2)
            loss = partial(compute_annealed_loss, annealing=annealing)
            observation = driver.compute_gradient(batch, state.images, loss, temperatures)
            if batch.criterion.target_classes is not None:  # the loss is the target's margin
                observation.score = observation.loss
                return observation
        observation.score = batch.criterion.compute_target_margin(observation.logits)
        return observation

    def step(self, batch: Batch, state: AnnealedState, observation: Observation) -> AnnealedState:
        images, velocity, direction = state.images, state.velocity, observation.gradient
        assert observation.score is not None
        best_margin = state.best_margin.fmax(observation.score)
        linear_gain, is_done = state.linear_gain, state.is_done
        if direction.numel():
            if state.start.momentum is not None:
                momentum = broadcast_per_sample(state.start.momentum, velocity)
                direction = velocity = normalize_direction(direction, "l1").addcmul_(
                    velocity, momentum
                )
            annealing, decay = self._annealing[state.step_count].unbind(1)
            norm = batch.feasible_set.norm
            step_size = state.start.step_size * (annealing if norm == "l1" else decay)
            if state.start.uses_rprop:
                velocity = update_rprop(velocity, direction)
                length = broadcast_per_sample(2 * batch.feasible_set.eps * step_size, images)
                images = batch.feasible_set.clip(images.addcmul(length, velocity))
            else:
                length = step_size * _L2_STEP_FACTOR if norm == "l2" else step_size
                images = take_projected_step(batch.feasible_set, images, direction, length)
            gain = compute_linear_gain(batch.feasible_set, observation, images, step_size)
            linear_gain = gain.to(linear_gain).where(annealing > 0.3, linear_gain)
            if rule := state.start.stopping_rule:
                projection = best_margin.fmax(observation.score + rule.linear_factor * gain)
                is_done = projection + rule.initial_slack * annealing**4 + rule.final_slack < 0
        return replace(
            state,
            images=images,
            is_done=is_done,
            linear_gain=linear_gain,
            velocity=velocity,
            step_count=state.step_count + 1,
            first_margin=best_margin.where(state.step_count == 0, state.first_margin),
            best_margin=best_margin,
            logits=observation.logits,
        )


def update_rprop(previous: Tensor, gradient: Tensor) -> Tensor:
    """Return the signed step of each value, at most 1, after the `previous` one (or zeros)."""
    signs = gradient.sign()
    agreement = signs * previous
    sizes = torch.maximum(agreement * _RPROP_INCREASE, agreement * -_RPROP_DECREASE)
    return sizes.masked_fill_(agreement == 0, 1).clamp_max_(1).mul_(signs)


def compute_linear_gain(
    feasible_set: FeasibleSet,
    observation: Observation,
    next_images: Tensor,
    step_size: Tensor | float,
) -> Tensor:
    """In Linf, the Frank-Wolfe gap. Otherwise the predicted gain of the step, over its size."""
    if feasible_set.norm != "linf":
        return observation.predict_gain(next_images) / step_size
    is_rising = observation.gradient.sign().clamp_min_(0)
    return observation.predict_gain(feasible_set.low.lerp(feasible_set.high, is_rising))


def compute_annealed_loss(
    logits: Tensor, criterion: Criterion, annealing: float | Tensor
) -> Tensor:
    """Return the target's margin or, without one, a soft maximum that sharpens with `annealing`."""
    if criterion.target_classes is not None:
        return criterion.compute_target_margin(logits)
    temperature = logits.detach().std(1, keepdim=True).clamp_min(1e-30) * (0.03 + 0.4 * annealing)
    return criterion.compute_soft_margin(logits, temperature)


def take_projected_step(
    feasible_set: FeasibleSet, images: Tensor, gradient: Tensor, step_size: Tensor | float = 1
) -> Tensor:
    """Take one steepest-ascent step and project.

    A `step_size` of 1 is the ball's diameter. In L1 it moves the steepest value by 1.5 times the
    most that the budget and [0, 1] allow, so that the projection can change the support.
    """
    if feasible_set.norm == "l1":  # values that the box would clip must not set the scale
        can_move = torch.where(gradient > 0, images < feasible_set.high, images > feasible_set.low)
        diameter = 1.5 * feasible_set.eps.clamp_max(1)
        direction = normalize_direction(gradient * can_move, "linf")
    else:
        diameter, is_linf = 2 * feasible_set.eps, feasible_set.norm == "linf"
        direction = gradient.sign() if is_linf else normalize_direction(gradient, "l2")
    moved = direction.mul_(broadcast_per_sample(diameter * step_size, images)).add_(images)
    if feasible_set.norm != "l2":
        return feasible_set.project(moved)
    delta = moved.sub_(feasible_set.center)
    delta = project_l2_ball_in_box(delta, feasible_set.eps, feasible_set.compute_slack(delta))
    return feasible_set.clip(delta + feasible_set.center)


def measure_temperatures(
    driver: SearchDriver, batch: Batch, images: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the logits of `images`, and how much they change each nonsmooth operation's input."""
    logits, changes = driver.measure_preactivations(batch, images)
    is_linf = batch.feasible_set.norm == "linf"
    return logits, changes if is_linf else changes * _SPARSE_TEMPERATURE_FACTOR


def measure_joint_gain(driver: SearchDriver, batch: Batch, weights: Tensor) -> Tensor:
    """Return the first-order gain of a weighted sum of the targets' margins, from one pass.

    With the reciprocal of each target's deficit as its weight, the gain is about 1 or more if any
    of them is within reach. The margins are centered, so that the label's logit cancels.

    Args:
        weights: Shape (batch, targets).
    """

    def compute_loss(logits: Tensor, criterion: Criterion) -> Tensor:
        margins = criterion.compute_target_margins(logits)
        assert margins is not None
        margins = margins.nan_to_num(0, 0, 0)
        return ((margins - margins.mean(1, keepdim=True)) * criterion.loss_data["weights"]).sum(1)

    batch = replace(batch, criterion=replace(batch.criterion, loss_data={"weights": weights}))
    center = batch.feasible_set.center
    observation = driver.compute_gradient(batch, center, compute_loss)
    return observation.predict_gain(
        take_projected_step(batch.feasible_set, center, observation.gradient)
    )


def run_annealed_pgd(
    driver: SearchDriver, batch: Batch, start: StartPoints, steps: int, tracks_images: bool = False
) -> list[tuple[Tensor, AnnealedState]]:
    """Return the positions and final states of the rows without an example, in groups."""
    search = AnnealedPGD(start, steps, driver.clean_logits.shape[1], tracks_images)
    result = driver.run(search, batch, early_stop=True, submit=False)
    return [*result.finished_early, (result.rows, result.state)]
