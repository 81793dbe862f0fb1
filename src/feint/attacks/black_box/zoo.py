"""The zeroth-order optimization (ZOO) attack."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from torch import Tensor

from feint.attacks.black_box.attack_space import (
    AttackSpace,
    CoordinateHistory,
    compute_importance,
    estimate_derivatives,
)
from feint.attacks.black_box.finite_differences import FLAT_SCORES
from feint.attacks.minimal.penalty import (
    ConstantSearch,
    FirstConstant,
    Rounds,
)
from feint.core.attack import MinimalAttack
from feint.core.batch import Batch, copy_rows, select_rows
from feint.core.driver import SearchDriver
from feint.core.fields import Range
from feint.core.minimum_norm import MinimumNormTracker
from feint.core.rules import anneal_cosine
from feint.ops.norms import broadcast_per_sample, compute_norm
from feint.ops.quantization import LEVELS

Solver = Literal["adam", "newton"]
Hierarchy = Literal["stall", "steps", "off"]

# The default number of coordinates in a step
_STEPS_PER_SWEEP, _MIN_COORDINATES, _MAX_COORDINATES = 12, 8, 128
_MIN_STEPS = 16  # that `max_queries` should cover
# The update
_INITIAL_FRACTION, _FINAL_FRACTION = 0.7, 0.35  # of the optimal step on a linear model
_UNIFORM_STEPS = 4  # before the perturbation is used for importance sampling
_BETA1, _BETA2 = 0.3, 0.999  # a whole sweep passes between the updates of a coordinate
_ADAM_EPSILON = 3  # in RMS slopes; a tiny one would move all coordinates equally, as for Linf
_SLOPE_SMOOTHING = 0.3
# The initial c
_STEPS_TO_BOUNDARY = 3  # on a linear model
_MIN_STEP_SIZE = 1e-5  # for an image that is already on the decision boundary
# The line search
_LINE_SEARCH_QUERIES = 3
_OVERSHOOT = 0.002  # of the clean image's margin
_MAX_SHRINK, _MAX_GROWTH = 0.5, 0.25  # of the perturbation, in one secant step
# Progress
_MIN_IMPROVEMENT = 0.04
_STALL_INTERVAL, _MIN_SWEEPS = 4, 0.3  # for the hierarchy
_MIN_COVERAGE = 0.7  # of the coordinates, for `early_abort`


@dataclass(frozen=True, kw_only=True)
class ZOO(MinimalAttack):
    """Minimizes the L2 distance by coordinate descent, using only the model's scores.

    Zeroth-order optimization ([Chen et al., 2017](https://arxiv.org/abs/1708.03999)). The objective
    is the squared distance plus c times a hinge on the log-probabilities, so logits and
    probabilities give the same attack. Each step estimates the derivatives along some coordinates
    by finite differences, in float32, and updates those. It takes one query per coordinate with
    Adam or two with Newton, and up to three more. The defaults take at most about 12,600 per image.

    Three techniques serve large images:

    - Attack-space reduction: the coordinates are those of a small array, which is upsampled
      bilinearly. To turn it off, set `first_side` to the image's longer side.
    - Hierarchy: the array's side doubles, up to the image's, and Adam restarts. An image has
      stalled when, after 0.3 updates per coordinate, four steps reduce its distance (or its hinge,
      before the first example) by less than 4%.
    - Importance sampling: each channel is divided into up to 8 x 8 regions. A coordinate is
      selected in proportion to the largest change in its region, within bounds.

    The distance is an upper bound, and on large images several times that of a white-box attack.
    An image is undecided if no probe changes its scores, as behind a saturated softmax: raise
    `spacing` for rounded scores, or use `HopSkipJump`. For a stochastic model use `SPSA`, since
    noise dominates a single difference.

    Departures from the paper:

    - One-sided differences of the margin, 2/255 apart and toward 0.5, replace central differences
      of the objective, 1e-4 apart. Adam needs half the queries, round-off does not dominate
      Newton's curvature, and no probe leaves [0, 1].
    - After an image's first example, two queries per step rescale its perturbation to the decision
      boundary, and the hinge's weight at most balances the distance. Beyond the boundary a probe
      would measure only the distance.
    - The coordinates with the longest idle time, weighted by importance, replace independent
      draws, which repeat some and miss others. Importance is updated in every step from the fifth.
    - Adam has an epsilon of three RMS slopes, a momentum of 0.3, and a decaying rate that follows
      the distance. A coordinate gets few updates, so the first must be proportional to its slope.
    - The floor of Newton's curvature is that of the distance, independent of the scale of scores.
    - Rounds are short, so each continues from the last, and the initial c comes from the first
      slopes. A round succeeds if half of the steps in its second half cross the boundary.
    - Projection replaces the tanh change of variables, so that values at 0 or 1 can move.
    - Each image's space grows when it stalls instead of at fixed steps, and its perturbation is not
      resampled, which would change the image.

    Example:
        >>> result = attacks.ZOO(early_stop=True)(model, images, labels, max_queries=200)
        >>> bool((result.queries <= 200).all())
        True
    """

    requires_gradients: ClassVar[bool] = False

    steps: Annotated[int, "Steps in a round."] = 12
    rounds: Rounds = 8
    coordinates: Annotated[
        int | None,
        "Coordinates in a step. By default a twelfth of the image's values, from 8 to 128, and few "
        "enough that max_queries covers 16 steps.",
        Range(1),
    ] = None
    solver: Annotated[Solver, "Adam takes one query per coordinate, and Newton two."] = "adam"
    step_size: Annotated[
        float | None,
        "Adam's rate in pixel units, or the fraction of Newton's step. By default it adapts.",
    ] = None
    first_constant: FirstConstant = None
    spacing: Annotated[
        float, "How far a finite difference moves a pixel.", Range(above=0, max=0.25)
    ] = 2 / LEVELS
    first_side: Annotated[
        int, "The longer side of the first attack space, up to that of the image.", Range(1)
    ] = 32
    hierarchy: Annotated[Hierarchy, "When the attack space doubles its side."] = "stall"
    level_steps: Annotated[
        int, "The steps between doublings, with hierarchy 'steps'.", Range(1)
    ] = 32
    importance: Annotated[bool, "Prefer coordinates where the perturbation is large."] = True
    early_abort: Annotated[
        bool, "Stop on an image once a round in its last attack space improves by less than 4%."
    ] = True
    early_stop: Annotated[bool, "Stop on an image at its first adversarial example."] = False

    @property
    def max_passes(self) -> int:
        return self.steps * self.rounds * (self._queries_per_coordinate + _LINE_SEARCH_QUERIES)

    @property
    def _queries_per_coordinate(self) -> int:
        return 2 if self.solver == "newton" else 1

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        with driver.use_float32():  # one coordinate changes the logits less than bfloat16 does
            tracker = MinimumNormTracker(driver, batch)
            is_active = driver.enforce_query_budget(batch, batch.feasible_set.center, 2)
            if batch := batch if is_active is None else select_rows(batch, is_active):
                self._run_descent(driver, tracker, batch)
            tracker.finalize()

    def _run_descent(self, driver: SearchDriver, tracker: MinimumNormTracker, batch: Batch) -> None:
        center = batch.feasible_set.center
        count = self._choose_coordinate_count(center[0].numel(), driver.max_queries)
        # The tracker may verify a candidate after any step.
        pass_count = count * self._queries_per_coordinate + _LINE_SEARCH_QUERIES + 1
        margin, _ = _query_margin(driver, tracker, batch, center)
        state = _ZOOState.create(batch, self.first_side, margin, self.first_constant)
        for step in range(self.steps * self.rounds):
            is_active = driver.enforce_query_budget(
                batch, tracker.get_candidates(batch), pass_count
            )
            if is_active is not None:
                batch, state = select_rows((batch, state), is_active)
            if not batch:
                return
            has_example = tracker.get_distances(batch).isfinite()
            self._update_coordinates(driver, batch, state, has_example, count, step)
            driver.mark_undecided(FLAT_SCORES, batch.index)
            driver.mark_undecided(FLAT_SCORES, batch.index[state.rms_slope > 0], is_undecided=False)
            state.margin, is_adversarial = _query_margin(driver, tracker, batch, state.images)
            _scale_to_boundary(driver, tracker, batch, state)
            distance = tracker.get_distances(batch)
            is_done = self._update_schedule(batch, state, distance, is_adversarial, step)
            is_done |= driver.has_error[batch.index]
            if is_done.any():
                # Verified now, so that they are kept if the model fails before the others finish.
                driver.submit(batch, tracker.get_candidates(batch), is_done & distance.isfinite())
                batch, state = select_rows((batch, state), ~is_done)

    def _choose_coordinate_count(self, value_count: int, max_queries: int | None) -> int:
        count = min(max(value_count // _STEPS_PER_SWEEP, _MIN_COORDINATES), _MAX_COORDINATES)
        if max_queries is not None:
            probe_count = max_queries // _MIN_STEPS - _LINE_SEARCH_QUERIES
            count = min(count, max(probe_count // self._queries_per_coordinate, 1))
        return min(self.coordinates or count, value_count)

    def _update_coordinates(
        self,
        driver: SearchDriver,
        batch: Batch,
        state: "_ZOOState",
        has_example: Tensor,
        count: int,
        step: int,
    ) -> None:
        """Select `count` coordinates, and take a descent step on the objective divided by c."""
        space, delta = state.space, state.images - batch.feasible_set.center
        importance = (
            compute_importance(delta) if self.importance and step >= _UNIFORM_STEPS else None
        )
        indices = space.select_coordinates(count, state.history, importance)
        is_newton = self.solver == "newton"
        slopes, curvature = estimate_derivatives(
            driver, batch, space, indices, state.images, state.margin, self.spacing, is_newton
        )
        state.history.record_visits(indices)
        state.record_slopes(slopes, estimate_constant=self.first_constant is None)
        # On the boundary any weight up to c is a subgradient, and more than this one overshoots.
        balancing_weight = 2 * compute_norm(delta, "l2").square() / state.clean_hinge
        constant = state.constant.value
        weight = balancing_weight.fmin(constant).where(has_example, constant)[:, None]
        direction = slopes - 2 * space.downsample(delta).gather(1, indices) / weight
        fraction = anneal_cosine(_INITIAL_FRACTION, _FINAL_FRACTION, step, self.steps * self.rounds)
        if curvature is not None:  # where the hinge is concave, only the distance has curvature
            update = (
                direction / (2 / weight - curvature.clamp_max(0)) * (self.step_size or fraction)
            )
        else:
            update = _compute_adam_direction(state.history, indices, direction, state.rms_slope)
            if self.step_size:
                update *= self.step_size / space.compute_peaks(indices)
            else:
                update *= fraction * weight / 2 * state.rms_slope[:, None]
        images = state.images + space.upsample(indices, update.nan_to_num_(0))
        state.images = batch.feasible_set.clip(images)

    def _update_schedule(
        self, batch: Batch, state: "_ZOOState", distance: Tensor, is_adversarial: Tensor, step: int
    ) -> Tensor:
        """Advance the search over c and the hierarchy. Return a mask of the finished rows."""
        step_count, is_done = step + 1, distance.isfinite() if self.early_stop else distance == 0
        progress = _Progress(distance, state.margin)
        if step % self.steps >= self.steps // 2:
            state.success_count += is_adversarial
        if step_count % self.steps == 0:
            state.constant = state.constant.update(state.success_count >= self.steps / 4)
            state.success_count.zero_()
            if self.early_abort:
                is_used = state.space.area > 0
                coverage = (is_used & (state.history.visit_count > 0)).sum(1) / is_used.sum(1)
                has_converged = progress.is_stalled_since(state.last_round) & distance.isfinite()
                is_last_space = state.space.is_full_resolution | (self.hierarchy == "off")
                is_done |= has_converged & is_last_space & (coverage >= _MIN_COVERAGE)
            state.last_round = progress
        if self.hierarchy == "steps" and step_count % self.level_steps == 0:
            state.double_resolution(batch, torch.ones_like(is_done))
        elif self.hierarchy == "stall" and step_count % _STALL_INTERVAL == 0:
            sweeps = state.history.visit_count.sum(1) / (state.space.area > 0).sum(1)
            is_stalled = progress.is_stalled_since(state.last_check)
            state.double_resolution(batch, is_stalled & (sweeps >= _MIN_SWEEPS))
            state.last_check = progress
        return is_done


@dataclass(frozen=True)
class _Progress:
    distance: Tensor
    margin: Tensor

    def is_stalled_since(self, earlier: "_Progress") -> Tensor:
        """Return a mask of the rows whose distance or, without one, hinge has barely decreased."""
        factor = 1 - _MIN_IMPROVEMENT
        is_hinge_stalled = self.distance.isfinite() | (self.margin <= factor * earlier.margin)
        return (self.distance >= factor * earlier.distance) & is_hinge_stalled


@dataclass
class _ZOOState:
    space: AttackSpace
    history: CoordinateHistory
    images: Tensor
    margin: Tensor
    clean_hinge: Tensor
    rms_slope: Tensor  # a moving average
    constant: ConstantSearch
    success_count: Tensor  # adversarial steps in the second half of the round, before rescaling
    last_check: _Progress
    last_round: _Progress

    @staticmethod
    def create(batch: Batch, side: int, margin: Tensor, constant: float | None) -> "_ZOOState":
        space = AttackSpace.create(batch, torch.full_like(batch.index, side))
        progress = _Progress(torch.full_like(margin, math.inf), margin)
        return _ZOOState(
            space=space,
            history=CoordinateHistory.zeros_like(space.area),
            images=batch.feasible_set.center,
            margin=margin,
            clean_hinge=margin.neg().clamp_min(0),
            rms_slope=torch.zeros_like(margin),
            constant=ConstantSearch.from_value(torch.full_like(margin, constant or 1)),
            success_count=torch.zeros_like(margin),
            last_check=progress,
            last_round=progress,
        )

    def record_slopes(self, slopes: Tensor, estimate_constant: bool) -> None:
        """Update `rms_slope`. With `estimate_constant`, a row's first nonzero slopes set its c."""
        is_first, mean_square = self.rms_slope == 0, slopes.square().mean(1)
        smoothed = self.rms_slope.square().lerp(mean_square, _SLOPE_SMOOTHING)
        self.rms_slope = mean_square.where(is_first, smoothed).sqrt()
        if estimate_constant and is_first.any():
            step_size = self.clean_hinge / (_STEPS_TO_BOUNDARY * slopes.shape[1] * self.rms_slope)
            value = (2 * step_size.clamp_min(_MIN_STEP_SIZE) / self.rms_slope).nan_to_num(1, 1, 1)
            estimate = ConstantSearch.from_value(value)
            copy_rows(tuple(vars(self.constant).values()), tuple(vars(estimate).values()), is_first)

    def double_resolution(self, batch: Batch, mask: Tensor) -> None:
        """Double the side of the masked rows' attack space, and restart their Adam."""
        mask = mask & ~self.space.is_full_resolution
        if mask.any():
            self.space = AttackSpace.create(batch, self.space.side * (1 + mask))
            self.history.reset_rows(mask)


def _compute_adam_direction(
    history: CoordinateHistory, indices: Tensor, gradient: Tensor, rms_slope: Tensor
) -> Tensor:
    """Update the moments at `indices`, and return a direction of about 1 for a typical slope."""
    visit_count = history.visit_count.gather(1, indices)
    mean = history.mean.gather(1, indices).lerp_(gradient, 1 - _BETA1)
    square = history.square.gather(1, indices).lerp_(gradient.square(), 1 - _BETA2)
    history.mean.scatter_(1, indices, mean)
    history.square.scatter_(1, indices, square)
    denominator = (square / (1 - _BETA2**visit_count)).sqrt_() + _ADAM_EPSILON * rms_slope[:, None]
    return (_ADAM_EPSILON + 1) * mean / (1 - _BETA1**visit_count) / denominator


def _query_margin(
    driver: SearchDriver, tracker: MinimumNormTracker, batch: Batch, images: Tensor
) -> tuple[Tensor, Tensor]:
    """Query and record `images`. Return their margins, and a mask of the adversarial ones."""
    logits = driver.compute_logits(batch, images)
    return batch.criterion.compute_margin(logits).to(images), tracker.record(batch, images, logits)


def _scale_to_boundary(
    driver: SearchDriver, tracker: MinimumNormTracker, batch: Batch, state: _ZOOState
) -> None:
    """Rescale the perturbations of rows that have an example, with the secant method."""
    rows = tracker.get_distances(batch).isfinite().nonzero().flatten()
    if not len(rows):
        return
    batch, images, margin = select_rows((batch, state.images, state.margin), rows)
    center, clean_logits = batch.feasible_set.center, driver.clean_logits[batch.index]
    clean_margin = batch.criterion.compute_margin(clean_logits).to(margin)
    round_off = driver.compute_round_off(batch.index, clean_logits).to(margin)
    target_margin = _OVERSHOOT * clean_margin.abs() + 3 * round_off
    delta, scale = images - center, torch.ones_like(margin)
    slope = chord = margin - clean_margin
    for _ in range(_LINE_SEARCH_QUERIES - 1):
        change = ((target_margin - margin) / slope).nan_to_num(0, 0, 0)
        change = change.clamp(-_MAX_SHRINK * scale, _MAX_GROWTH * scale)
        scale, last_margin = scale + change, margin
        images = batch.feasible_set.clip(center.addcmul(delta, broadcast_per_sample(scale, delta)))
        margin, _ = _query_margin(driver, tracker, batch, images)
        # The slope stays near the chord's, since quantization makes the margin discontinuous.
        slope = ((margin - last_margin) / change).nan_to_num(0).clamp(chord / 4, chord * 4)
    state.images[rows], state.margin[rows] = images, margin
