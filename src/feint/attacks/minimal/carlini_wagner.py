"""Carlini and Wagner's L2, Linf and L0 attacks."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, TypeVar

import torch
from torch import Tensor

from feint.attacks.minimal import penalty
from feint.attacks.minimal.penalty import MAX_ESTIMATED_CONSTANT, ConstantSearch
from feint.core import rules
from feint.core.attack import MinimalAttack
from feint.core.batch import Batch
from feint.core.constraints import FeasibleSet
from feint.core.driver import SearchDriver
from feint.core.fields import Count
from feint.core.minimum_norm import run_minimum_norm
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.ops.norms import broadcast_per_sample, compute_norm, normalize_direction
from feint.ops.projections import keep_largest
from feint.ops.quantization import quantize_down

_CHECKS_PER_ROUND, _MIN_CHECK_INTERVAL = 20, 5
_FIRST_L2_INTERVAL_FRACTION = 0.8  # of the check interval, in the first L2 round
_MOMENTUM, _FIRST_L2_MOMENTUM = 0.9, 0.5  # Adam's beta 1, and its value in the first L2 round
_RESTART_STEP = 8  # an L2 row without an example by this step restarts with `_MOMENTUM`
_MIN_IMPROVEMENT = 0.01  # of the loss between two checks; less is a stall
_MAX_STALLS = 2  # in a round
_STALL_DECAY = 0.3  # of the learning rate, which may be the cause of the stall
_L2_DECAY, _LINF_DECAY, _MIN_DECAY = 0.6, 0.7, 0.1  # of the learning rate, from round to round
_RATE_FRACTION = 0.3  # of the scale, in Linf and L0
_MAX_L2_SCALE, _MAX_LINF_SCALE = 0.1, 0.2  # in the first round
_MIN_QUANTIZED_SCALE = 0.3  # in levels
_SUCCESS_WINDOW = 15  # the last steps of an L2 round, in which an example makes it a success
_MAX_PENALTY_GAP = 0.02  # of the squared distance over the minimum loss, in a converged L2 round
_MAX_DISTANCE_GAP = 0.05  # between the last iterate and the best example, in a converged L2 round
_MIN_ALIGNMENT = 0.95  # the cosine of the perturbation and the gradient at a stationary point
_MIN_LINEAR_ALIGNMENT = 0.98  # the same cosine, above which the iterate's distance is not checked
_MIN_DESCENT = 0.05  # of the best distance; an L2 round that gains more is far from a minimum
_THRESHOLD_DROP = 0.1  # relative to the Linf distance
_L0_CONSTANT_GROWTH = 2**0.2  # per step without a success, since fewer pixels need a larger c


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(MinimalAttack):
    """Minimizes the distance plus c times a hinge loss with Adam, in L2, Linf or L0.

    [Carlini and Wagner, 2017](https://arxiv.org/abs/1608.04644). The hinge is zero once the goal is
    met, and the paper's confidence is the goal's `margin`. Each image has its own c, optimizer
    state and rounds, and takes at most `steps * rounds` steps.

    - L2 penalizes the squared norm. c grows tenfold until a round succeeds, and is then bisected.
    - Linf penalizes the excess over a threshold. A success sets the threshold 10% below the
      distance. A failed round doubles c and halves that decrease.
    - L0 solves the L2 problem on the free pixels. A success freezes the less useful half of the
      changed pixels. A failed round returns to the last success and halves that fraction.

    In Linf and L0, only failed rounds count toward `rounds`.

    Departures from the paper:

    - The default is 5 rounds of 100 steps instead of 9 of 10,000, which the changes below allow.
    - The initial c and learning rate come from each image's first gradient, since distances vary a
      hundredfold between data sets. The rate then follows the distance found.
    - The rate decays within a round, and in L2 and Linf between rounds. Otherwise Adam oscillates
      around the decision boundary.
    - Projection replaces the tanh change of variables, under which values at 0 or 1 barely move.
    - An L2 round continues from the last, and log c is bisected. Only an example in its last 15
      steps makes it a success, since the first steps can cross the boundary at any c.
    - Adam's momentum is 0.5 in the first L2 round, where 0.9 overshoots the boundary for many
      steps. Later rounds use 0.9, which converges faster along a curved boundary. An image
      without an example after 8 steps is far from linear, and restarts with 0.9 in all rounds.
      With `first_constant` or without `early_abort`, no round can be skipped, and all use 0.9.
    - `early_abort` acts on each image, not on the batch. An improvement below 1% in a twentieth of
      `steps` (at least 5, and a fifth fewer at a momentum of 0.5) is a stall. The first stall
      lowers the rate, and the second ends a round.
    - In L2, `early_abort` also skips the remaining rounds once the best example minimizes the loss,
      the perturbation is parallel to the gradient, and the round has gained at most 5%. Unless
      their cosine exceeds 0.98, the round must also end within 5% of the best distance. With
      `first_constant` it runs all rounds, since too large a c also passes those checks.
    - Linf applies its penalty as a proximal step, so values do not oscillate around the threshold.
      Any nearer example counts, and there is no floor of 1/256 without `eight_bit`.
    - L0 freezes a fraction of the n pixels, ranked by change times gradient, instead of at most
      0.3 sqrt(n), which takes over 1,000 solves on a large image.
    - L0 doubles c every five steps without a success instead of after a failed solve, and has no
      confidence of its own.

    Example:
        >>> attack = attacks.CarliniWagner(steps=10, rounds=2)
        >>> result = attack(model, images, labels, goal=feint.Goal(margin=1))
        >>> result.distance.shape
        torch.Size([8])
    """

    norms: ClassVar[tuple[str, ...]] = ("l2", "linf", "l0")

    steps: Annotated[int, "The maximum number of steps in a round."] = 100
    rounds: penalty.Rounds = 5
    step_size: Annotated[
        float | None,
        "Adam's initial learning rate in a round. By default it scales with the distance.",
    ] = None
    first_constant: penalty.FirstConstant = None
    early_abort: Annotated[
        bool, "End an image's round once its loss stalls, and its L2 search once it has converged."
    ] = True
    count: Count = "pixels"

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        search_class: Any = {"l2": _L2Search, "linf": _LinfSearch, "l0": _L0Search}[self.norm]
        run_minimum_norm(driver, search_class(self.max_passes, self), batch)


@dataclass(frozen=True)
class _PlateauTracker:
    """Each row's step within its round, and the stalls of its loss. It is updated in place."""

    step_count: Tensor
    stall_count: Tensor
    min_loss: Tensor
    checked_loss: Tensor

    def update(self, loss: Tensor, steps: int, early_abort: bool, interval: Tensor | int) -> Tensor:
        """Count a step, and return a mask of the rows whose round has ended."""
        self.step_count.add_(1)
        if early_abort:
            self.min_loss.copy_(self.min_loss.fmin(loss))
            is_due = self.step_count % interval == 0
            is_stalled = self.min_loss >= (1 - _MIN_IMPROVEMENT) * self.checked_loss
            self.stall_count.add_(is_due & is_stalled)
            self.checked_loss.copy_(self.min_loss.where(is_due, self.checked_loss))
        return (self.step_count >= steps) | (self.stall_count >= _MAX_STALLS)

    def compute_decay(self, steps: int) -> Tensor:
        cosine = (self.step_count * (math.pi / 2 / steps)).cos().square()
        return cosine * _STALL_DECAY**self.stall_count

    def reset_rows(self, mask: Tensor) -> None:
        for tensor, value in zip(vars(self).values(), (0, 0, math.inf, math.inf), strict=True):
            tensor.masked_fill_(mask, value)


@dataclass(frozen=True)
class _State(SearchState):
    """`constant` and `scale`, the expected change of a value, are estimated in the first step."""

    moments: rules.Moments
    plateau: _PlateauTracker
    round_count: Tensor
    scale: Tensor
    constant: ConstantSearch  # only L2 uses its bounds

    @staticmethod
    def create(batch: Batch) -> "_State":
        center, zeros = batch.feasible_set.center, torch.zeros_like(batch.feasible_set.eps)
        plateau = _PlateauTracker(*(zeros + value for value in (0, 0, math.inf, math.inf)))
        moments, constant = rules.Moments.zeros_like(center), ConstantSearch.from_value(zeros)
        return _State(center.clone(), moments, plateau, zeros, zeros, constant)


_StateT = TypeVar("_StateT", bound=_State)


@dataclass
class _AdamSearch(IterativeSearch[_StateT]):
    """What the three norms share. Each row starts its next round as soon as one ends."""

    steps: int
    attack: CarliniWagner

    def _set_estimates(self, state: _StateT, scale: Tensor, constant: Tensor) -> _StateT:
        if self.attack.first_constant is not None:
            constant = torch.full_like(constant, self.attack.first_constant)
        return replace(state, scale=scale, constant=ConstantSearch.from_value(constant))

    def _get_check_interval(self, state: _StateT) -> Tensor | int:
        return max(self.attack.steps // _CHECKS_PER_ROUND, _MIN_CHECK_INTERVAL)

    def _get_momentum(self, state: _StateT) -> Any:
        """Return Adam's beta 1, as a float or as one value per row that broadcasts to images."""
        return _MOMENTUM

    def _check_round_end(self, state: _StateT, loss: Tensor) -> Tensor:
        interval = self._get_check_interval(state)
        return state.plateau.update(loss, self.attack.steps, self.attack.early_abort, interval)

    def _take_adam_step(
        self, state: _StateT, direction: Tensor, base_rate: Tensor, is_restart: Tensor
    ) -> Tensor:
        """Update `state.images` in place, without clipping, and return the learning rates."""
        if is_restart.any():
            state.plateau.reset_rows(is_restart)
            state.moments.forget(is_restart)
        direction, _ = rules.adam(self._get_momentum(state))(direction, state.moments)
        rate = (self.attack.step_size or base_rate) * state.plateau.compute_decay(self.attack.steps)
        state.images.addcmul_(direction, broadcast_per_sample(rate, direction))
        return rate


@dataclass(frozen=True)
class _L2State(_State):
    steps_since_success: Tensor
    previous_distance: Tensor  # the best distance at the end of the previous round
    has_low_momentum: Tensor  # in the first round, unless the row has restarted


class _L2Search(_AdamSearch[_L2State]):
    @property
    def _can_skip_rounds(self) -> bool:
        return self.attack.early_abort and self.attack.first_constant is None

    def init_state(self, batch: Batch) -> _L2State:
        infinity = torch.full_like(batch.feasible_set.eps, math.inf)
        return _L2State(
            **vars(_State.create(batch)),
            steps_since_success=infinity,
            previous_distance=infinity.clone(),
            has_low_momentum=torch.full_like(infinity, self._can_skip_rounds, dtype=torch.bool),
        )

    def _get_check_interval(self, state: _L2State) -> Tensor:
        fraction = torch.where(state.has_low_momentum, _FIRST_L2_INTERVAL_FRACTION, 1)
        return (fraction * super()._get_check_interval(state)).round()

    def _get_momentum(self, state: _L2State) -> Tensor:
        momentum = torch.where(state.has_low_momentum, _FIRST_L2_MOMENTUM, _MOMENTUM)
        return broadcast_per_sample(momentum.to(state.images), state.images)

    def step(self, batch: Batch, state: _L2State, observation: Observation) -> _L2State:
        feasible_set, hinge = batch.feasible_set, _compute_hinge(observation)
        if observation.step == 0:
            step = penalty.estimate_linear_step(feasible_set, observation.gradient, hinge, "l2")
            scale = _compute_l2_scale(feasible_set, compute_norm(step, "l2"))
            constant = 2 * penalty.estimate_constant(step, observation.gradient)
            state = self._set_estimates(state, scale.clamp_max(_MAX_L2_SCALE), constant)
        delta = state.images - feasible_set.center
        quantized_delta = feasible_set.quantize(state.images) - feasible_set.center
        loss = quantized_delta.square_().flatten(1).sum(1) + state.constant.value * hinge
        has_ended = self._check_round_end(state, loss)
        state.steps_since_success.add_(1).masked_fill_(observation.is_adversarial, 0)
        if has_ended.any():
            state = self._end_round(feasible_set, state, observation, has_ended)
        direction = _compute_hinge_direction(observation, state.constant.value).sub_(delta, alpha=2)
        rate = state.scale * (_L2_DECAY**state.round_count).clamp_min(_MIN_DECAY)
        self._take_adam_step(state, direction, rate, has_ended)
        if observation.step == _RESTART_STEP:
            is_restart = state.has_low_momentum & observation.best_distance.isinf()
            state.plateau.reset_rows(is_restart)
            state.moments.forget(is_restart)
            state.has_low_momentum.masked_fill_(is_restart, False)
            state.images[is_restart] = feasible_set.center[is_restart]
        is_done = state.round_count >= self.attack.rounds
        return replace(state, images=feasible_set.clip(state.images), is_done=is_done)

    def _end_round(
        self, feasible_set: FeasibleSet, state: _L2State, observation: Observation, mask: Tensor
    ) -> _L2State:
        """Return the state with the next round's c and scale in the masked rows."""
        best, previous = observation.best_distance, state.previous_distance
        delta = state.images - feasible_set.center
        larger = _compute_l2_scale(feasible_set, 3 * compute_norm(delta, "l2")).maximum(state.scale)
        scale = _compute_l2_scale(feasible_set, best).where(best.isfinite(), larger)
        is_success = mask & (state.steps_since_success < _SUCCESS_WINDOW)
        is_descending = previous.isfinite() & (best < (1 - _MIN_DESCENT) * previous)
        round_count = state.round_count + mask
        if self._can_skip_rounds:
            has_converged = _check_convergence(feasible_set, state, observation)
            round_count.masked_fill_(is_success & ~is_descending & has_converged, math.inf)
        return replace(
            state,
            round_count=round_count,
            previous_distance=best.where(mask, previous),
            scale=scale.clamp_max(1).where(mask, state.scale),
            constant=state.constant.update(is_success, mask),
            has_low_momentum=state.has_low_momentum & ~mask,
            steps_since_success=state.steps_since_success.masked_fill(mask, math.inf),
        )


def _check_convergence(
    feasible_set: FeasibleSet, state: _L2State, observation: Observation
) -> Tensor:
    """Return a mask of the rows whose best example is a local minimum, at the end of a round.

    The hinge is an exact penalty: if an adversarial example minimizes the loss, c is large enough,
    and a larger c has the same minimum. A stalled loss does not imply a minimum, since it also
    stalls where the steps overshoot a curved boundary. The last iterate must be stationary, and
    either near the best example or on the boundary's normal.
    """
    best, center = observation.best_distance, feasible_set.center
    is_exact = best.square() <= (1 + _MAX_PENALTY_GAP) * state.plateau.min_loss
    is_interior = (state.images > feasible_set.low) & (state.images < feasible_set.high)
    delta, gradient = (
        normalize_direction(values * is_interior, "l2")
        for values in (state.images - center, observation.gradient)
    )
    distance = compute_norm(feasible_set.quantize(state.images) - center, "l2")
    is_near_best = (distance - best).abs() <= _MAX_DISTANCE_GAP * best
    min_alignment = torch.where(is_near_best, _MIN_ALIGNMENT, _MIN_LINEAR_ALIGNMENT)
    has_converged: Tensor = is_exact & (penalty.compute_dot(delta, gradient) > min_alignment)
    return has_converged


class _LinfSearch(_AdamSearch[_State]):
    def init_state(self, batch: Batch) -> _State:
        return _State.create(batch)

    def step(self, batch: Batch, state: _State, observation: Observation) -> _State:
        feasible_set, gradient = batch.feasible_set, observation.gradient
        hinge, best = _compute_hinge(observation), observation.best_distance
        if observation.step == 0:
            step = penalty.estimate_linear_step(feasible_set, gradient, hinge, "linf")
            scale = compute_norm(step, "linf").clamp_max(_MAX_LINF_SCALE)
            # No value benefits from exceeding the threshold until c is 20 times as large.
            constant = (0.05 / compute_norm(gradient, "linf")).clamp_max(MAX_ESTIMATED_CONSTANT)
            state = self._set_estimates(state, scale, constant)
        has_ended = self._check_round_end(state, hinge)
        has_failed = has_ended & ~observation.is_best
        round_count = state.round_count + has_failed
        constant = (state.constant.value * (1 + has_failed)).clamp_max(MAX_ESTIMATED_CONSTANT)
        scale = best.where(best.isfinite(), state.scale * (1 + 2 * has_failed)).clamp_max(1)
        threshold = (best * (1 - _THRESHOLD_DROP * 0.5**round_count)).clamp_max(1)
        if feasible_set.is_quantized:
            levels = feasible_set.levels
            threshold = quantize_down(threshold, levels).minimum(best - 1 / levels)
            # At one level, a row stops after a further round, in case the verifier rejects it.
            round_count.masked_fill_(has_failed & (threshold < 0.5 / levels), math.inf)
            threshold = threshold.clamp_min(1 / levels)

        direction = _compute_hinge_direction(observation, constant)
        rate = _RATE_FRACTION * scale * (_LINF_DECAY**round_count).clamp_min(_MIN_DECAY)
        rate = self._take_adam_step(state, direction, rate, has_ended | observation.is_best)
        # The proximal step of the penalty, divided by the hinge's gradient as Adam's step was.
        delta = state.images - feasible_set.center
        excess = delta.abs().sub_(broadcast_per_sample(threshold, delta)).clamp_min_(0)
        max_step = broadcast_per_sample(rate / constant, delta) / gradient.abs().clamp_min_(1e-30)
        return replace(
            state,
            images=feasible_set.clip(
                state.images.sub_(excess.clamp_max_(max_step).copysign_(delta))
            ),
            round_count=round_count,
            scale=scale,
            constant=replace(state.constant, value=constant),
            is_done=round_count >= self.attack.rounds,
        )


@dataclass(frozen=True)
class _L0State(_State):
    free_mask: Tensor
    last_success: Tensor
    utility: Tensor  # each value's contribution to the margin at the last success


class _L0Search(_AdamSearch[_L0State]):
    def init_state(self, batch: Batch) -> _L0State:
        center = batch.feasible_set.center
        return _L0State(
            **vars(_State.create(batch)),
            free_mask=torch.ones_like(center),
            last_success=center.clone(),
            utility=torch.zeros_like(center),
        )

    def step(self, batch: Batch, state: _L0State, observation: Observation) -> _L0State:
        feasible_set, gradient = batch.feasible_set, observation.gradient
        hinge = _compute_hinge(observation)
        if observation.step == 0:
            step = penalty.estimate_linear_step(feasible_set, gradient, hinge, "l2")
            constant = 4 * penalty.estimate_constant(step, gradient)
            state = self._set_estimates(state, compute_norm(step, "linf").clamp_max(1), constant)
        has_ended = self._check_round_end(state, hinge) | observation.is_best
        larger = (state.constant.value * _L0_CONSTANT_GROWTH).clamp_max(MAX_ESTIMATED_CONSTANT)
        constant = state.constant.value.where(has_ended, larger)
        scale = state.scale.maximum(compute_norm(state.images - feasible_set.center, "linf"))
        if has_ended.any():
            state = _freeze_pixels(feasible_set, state, observation, has_ended)
        direction = gradient * broadcast_per_sample(constant, gradient)
        direction.sub_(state.images - feasible_set.center, alpha=2).mul_(state.free_mask)
        self._take_adam_step(state, direction, _RATE_FRACTION * scale, has_ended)
        return replace(
            state,
            images=feasible_set.clip(state.images),
            scale=scale,
            constant=replace(state.constant, value=constant),
            is_done=state.round_count >= self.attack.rounds,
        )


def _freeze_pixels(
    feasible_set: FeasibleSet, state: _L0State, observation: Observation, has_ended: Tensor
) -> _L0State:
    """Restart the rows `has_ended` from the most useful pixels of their last success."""
    center, is_best, best = feasible_set.center, observation.is_best, observation.best_distance
    has_failed = has_ended & ~is_best
    round_count = state.round_count + has_failed
    images, gradient = state.images[is_best], observation.gradient[is_best]
    state.last_success[is_best] = images
    # Frozen values rank last, by gradient. They are freed if the verifier rejects this success.
    utility = ((images - center[is_best]) * gradient).clamp_min_(0)
    state.utility[is_best] = utility + 1e-9 * gradient.abs()
    state.free_mask[has_failed & best.isinf()] = 1  # the verifier has rejected every success
    rows = (has_ended & best.isfinite()).nonzero().flatten()
    if len(rows):
        frozen_fraction = 0.5 ** (1 + round_count[rows])
        count = (best[rows] * (1 - frozen_fraction)).ceil().minimum(best[rows] - 1)
        is_free = keep_largest(state.utility[rows].sqrt(), count, feasible_set.norm) > 0
        is_free = is_free.any(1, keepdim=True) if feasible_set.norm == "l0" else is_free
        state.free_mask[rows] = is_free.to(state.free_mask)
        state.images[rows] = state.last_success[rows].where(is_free, center[rows])
    # At one pixel, a row stops after a further round, in case the verifier rejects it.
    return replace(state, round_count=round_count.masked_fill_(has_failed & (best <= 1), math.inf))


def _compute_hinge(observation: Observation) -> Tensor:
    return -observation.loss.to(observation.images).clamp_max(0)


def _compute_hinge_direction(observation: Observation, constant: Tensor) -> Tensor:
    """Return minus the gradient of c times the hinge."""
    weight = constant * ~observation.is_adversarial
    return observation.gradient * broadcast_per_sample(weight, observation.gradient)


def _compute_l2_scale(feasible_set: FeasibleSet, distance: Tensor) -> Tensor:
    """Return the change per value if an L2 `distance` is spread evenly over the free values."""
    free_count = (feasible_set.high > feasible_set.low).flatten(1).sum(1)
    scale = distance / free_count.to(distance).sqrt()
    if feasible_set.is_quantized:  # a few values change by a whole level, and the rest by none
        return scale.clamp_min(_MIN_QUANTIZED_SCALE / feasible_set.levels)
    return scale
