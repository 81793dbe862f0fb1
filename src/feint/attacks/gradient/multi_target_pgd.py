"""Multi-target PGD, the gradient attack behind `feint.evaluate`."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from feint.attacks import target_selection
from feint.attacks.gradient import annealed_pgd
from feint.attacks.gradient.apgd import run_apgd
from feint.attacks.gradient.restarts import do_restarts_disagree, run_restarts
from feint.attacks.gradient.schedules import (
    SCHEDULES,
    Schedule,
    ScheduleName,
    StageConfig,
)
from feint.core import criteria
from feint.core.attack import BoundedAttack
from feint.core.batch import Batch, select_best_rows, select_rows
from feint.core.driver import OUT_OF_QUERIES, ZERO_GRADIENTS, SearchDriver
from feint.core.progress import AttackRecord
from feint.errors import check_choice

_BFLOAT16_ERROR = 0.005  # of the range of the logits
# The stopping rule, in multiples of the linear gain and of the gain.
_LINEAR_FACTOR, _FINAL_SLACK = 2.0, 0.03
# A run that converges to a vertex has no linear gain, although an earlier one saw other maxima.
_INHERITED_LINEAR_GAIN = 0.3
_MAX_JOINT_GAIN = 0.6  # see `measure_joint_gain`


@dataclass(frozen=True, kw_only=True)
class MultiTargetPGD(BoundedAttack):
    """Targeted PGD on a surrogate gradient, with more effort for the targets that come closer.

    This is the gradient attack of [`evaluate`][feint.evaluate], without its diagnostics. It builds
    on the MultiTargeted attack of Gowal, Uesato, Qin, Huang, Mann and Kohli, 2019
    (<https://arxiv.org/abs/1910.09338>), in two ways.

    The forward pass is exact, and the backward pass differentiates a ReLU as `sigmoid(x / t)` and
    max pooling as `softmax(x / t)`, so it includes units that the budget could activate. For each
    image and layer, the temperature `t` starts at the root mean square change of the layer's input
    under one full step. It is annealed to zero with the step size.

    After an untargeted run, each remaining image screens its most reachable target classes for a
    few steps. A run continues, and its target enters a later stage, only while an optimistic
    projection of its margin reaches the boundary. An image's effort therefore does not depend on
    the rest of the batch. An image stops at its first adversarial example. A full search without
    one returns the clean image.

    Example:
        >>> result = attacks.MultiTargetPGD(eps=0.1)(model, images, labels)
        >>> result.success_rate
        1.0
    """

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")

    schedule: Annotated[ScheduleName, "The stages to run: quick, standard or thorough."] = (
        "standard"
    )

    def __post_init__(self) -> None:
        check_choice("schedule", self.schedule, ScheduleName)
        super().__post_init__()

    @property
    def max_passes(self) -> int:
        return SCHEDULES[self.schedule].pass_estimate

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        MultiTargetSearch(driver, batch, SCHEDULES[self.schedule]).run()
        driver.quantize_failures(batch)


@dataclass(frozen=True)
class _TargetPairs:
    """Pairs of an image and a target class, sorted by the image's `row` in the batch."""

    row: Tensor
    target_classes: Tensor | None
    clean_margin: Tensor
    margin: Tensor  # the best so far
    linear_gain: Tensor
    worst_margin: Tensor  # of the latest restarts, and minus infinity before any


class MultiTargetSearch:
    """One run of `MultiTargetPGD` on a batch with one row per image."""

    _pairs: _TargetPairs

    def __init__(self, driver: SearchDriver, batch: Batch, schedule: Schedule) -> None:
        self._driver, self._batch, self._schedule = driver, batch, schedule
        # The search's own logits replace these, since a saturated softmax has lost their order.
        self._clean_logits = driver.clean_logits[batch.index]
        self._attacked_logits = self._clean_logits.clone()
        self._temperatures = self._clean_logits[:, :0]
        self._reset_pairs()
        self._has_progressed = torch.zeros_like(batch.index, dtype=torch.bool)
        self._is_low_precision, self._run_count = driver.is_low_precision, 0
        self._threshold_factor = schedule.l1_factor if batch.feasible_set.norm == "l1" else 1

    def run(self) -> None:
        """Run all the stages, each on the images without an adversarial example so far."""
        driver, schedule = self._driver, self._schedule
        screening, *later_stages = schedule.get_stages(self._batch.feasible_set.norm)
        steps = schedule.untargeted_steps
        record = AttackRecord("multitargetpgd", "soft margin", steps + 1)
        with driver.record_stage("Untargeted PGD", len(self._batch), steps + 3, 0.15, record):
            self._run_untargeted()
        image_count = int(driver.get_active_mask(self._batch).sum())
        record = self._describe_stage(screening)
        with driver.record_stage(screening.name, image_count, 4 * screening.steps, 0.25, record):
            self._screen_targets(screening)
        stages = [(stage, self._run_stage) for stage in later_stages]
        if schedule.l1_stage and self._batch.feasible_set.norm == "l1":
            stages.append((schedule.l1_stage, self._run_l1_stage))
        for stage, run_stage in stages:
            selected = self._select_pairs(stage)
            image_count = len(self._pairs.row[selected].unique())
            record, fraction = self._describe_stage(stage), 0.45 / len(stages)
            with (
                driver.record_stage(stage.name, image_count, 2 * stage.steps, fraction, record),
                driver.use_float32() if stage.uses_float32 else nullcontext(),
            ):
                run_stage(selected, stage)

    def compute_margin_reduction(self) -> Tensor:
        """Return the fraction of each clean margin that was closed, or 0 for no progress."""
        batch, pairs, undecided = self._batch, self._pairs, self._driver.get_undecided()
        clean_margin = batch.criterion.compute_margin(self._clean_logits)
        best_margin = clean_margin.scatter_reduce(0, pairs.row, pairs.margin, "amax")
        fraction = (1 - best_margin / clean_margin).nan_to_num(0, 1, 1).clamp_min(1e-9)
        has_progressed = self._has_progressed.clone()
        if OUT_OF_QUERIES in undecided:  # an unfinished run is no evidence against the gradient
            has_progressed |= undecided[OUT_OF_QUERIES][batch.index]
        return fraction * (has_progressed & ~undecided[ZERO_GRADIENTS][batch.index])

    def _describe_stage(self, stage: StageConfig) -> AttackRecord:
        attack = "apgd" if stage is self._schedule.l1_stage else "multitargetpgd"
        targets = target_selection.count_targets(self._driver, self._batch, stage.target_count)
        loss = "target margin" if targets else "soft margin"
        return AttackRecord(attack, loss, stage.steps, stage.restarts * stage.generations, targets)

    def _run_untargeted(self) -> None:
        schedule, norm = self._schedule, self._batch.feasible_set.norm
        starts = self._batch.feasible_set.center.clone()
        groups = target_selection.split_into_groups(self._batch, self._pairs.row)
        measured = [pair for rows in groups if len((pair := self._take_full_step(rows, starts))[0])]
        width = min((temperatures.shape[1] for _, temperatures in measured), default=0)
        self._temperatures = self._clean_logits.new_zeros(len(self._batch), width)
        factor = schedule.l1_temperature if norm == "l1" else 1
        for rows, temperatures in measured:
            self._temperatures[rows] = temperatures[:, :width] * factor
        self._reset_pairs()
        self._run_untargeted_stage(self._find_active_pairs(), starts)
        if norm != "linf" and width:
            # High temperatures help in L2 and L1, but make a deep model's surrogate too smooth.
            pairs, high_temperatures = self._pairs, self._temperatures
            min_gain = (pairs.margin - pairs.clean_margin) * (
                schedule.min_l2_gain if norm == "l2" else 1
            )
            self._temperatures = high_temperatures * schedule.low_temperature
            self._run_untargeted_stage(self._find_active_pairs(), starts)
            is_better = pairs.margin - pairs.clean_margin > min_gain
            self._temperatures = self._temperatures.where(is_better[:, None], high_temperatures)
        if self._driver.is_low_precision:  # bfloat16 can hide the progress within a tiny budget
            active = self._find_active_pairs()
            with self._driver.use_float32():
                self._run_untargeted_stage(active[~self._has_progressed[active]], None)

    def _take_full_step(self, rows: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Write one full step along the true gradient to `starts`. Return rows and temperatures."""
        driver, batch = self._driver, select_rows(self._batch, rows)
        is_active = driver.enforce_query_budget(batch, batch.feasible_set.center, pass_count=3)
        if is_active is not None:
            batch, rows = select_rows((batch, rows), is_active)
        if not batch:
            return rows, self._temperatures[:0]
        center = batch.feasible_set.center
        observation = driver.compute_gradient(batch, center, criteria.log_odds_loss)
        self._clean_logits[rows], gradient = observation.logits, observation.gradient
        # Where the true gradient is zero the surrogate may not be, and any direction will do.
        if (is_zero := gradient.flatten(1).abs().amax(1) == 0).any():
            random_keys = select_rows(batch.random_keys, is_zero).fork("swing")
            gradient[is_zero] = random_keys.normal(center.shape[1:]).to(gradient)
        starts[rows] = images = annealed_pgd.take_projected_step(
            batch.feasible_set, center, gradient
        )
        if not driver.has_nonsmooth_ops:
            return rows, self._temperatures[rows]
        logits, temperatures = annealed_pgd.measure_temperatures(driver, batch, images)
        driver.verify_candidates(batch, images, logits)
        return rows, temperatures

    def _run_untargeted_stage(self, selected: Tensor, starts: Tensor | None) -> None:
        """Run from `starts`, or from the clean images. Each image still has one pair."""
        driver, pairs, steps = self._driver, self._pairs, self._schedule.untargeted_steps
        for rows, _, batch in self._iterate_groups(selected, 1):
            images = batch.feasible_set.center if starts is None else starts[rows]
            start = self._build_start_points(batch, rows, images)
            for positions, state in annealed_pgd.run_annealed_pgd(driver, batch, start, steps):
                done = rows[positions]
                baseline = state.first_margin if starts is None else pairs.clean_margin[done]
                self._record_progress(done, state, baseline)
                is_best = state.best_margin >= pairs.margin[done]
                self._attacked_logits[done[is_best]] = state.logits[is_best]
                pairs.linear_gain[done] = state.linear_gain.to(pairs.margin)
                pairs.margin[done] = pairs.margin[done].fmax(state.best_margin.to(pairs.margin))

    def _screen_targets(self, stage: StageConfig) -> None:
        batch = self._batch
        row, target_classes, margin = target_selection.select_reachable_targets(
            self._driver,
            batch,
            (self._clean_logits, self._attacked_logits),
            stage.target_count,
            self._driver.get_active_mask(batch),
        )
        attacked_margins = batch.criterion.compute_target_margins(self._attacked_logits)
        if target_classes is not None and attacked_margins is not None:
            best_margin = margin.fmax(attacked_margins[row, target_classes])
            inherited = self._pairs.linear_gain[row], self._pairs.worst_margin[row]
            self._pairs = _TargetPairs(row, target_classes, margin, best_margin, *inherited)
        pairs, active = self._pairs, self._find_active_pairs()
        is_best = select_best_rows(pairs.row[active], pairs.margin[active])
        is_near = (
            is_best | (self._find_near_pairs(stage) | self._find_unpredictable_pairs())[active]
        )
        if attacked_margins is not None:
            far = active[~is_near]
            is_near |= self._test_far_pairs(far, attacked_margins)[pairs.row[active]]
        self._run_stage(active[is_near], stage)

    def _test_far_pairs(self, far: Tensor, margins: Tensor) -> Tensor:
        """Mask the images for which one of the `far` pairs may have a large enough gradient."""
        driver, pairs, weights = self._driver, self._pairs, torch.zeros_like(margins)
        deficits = -pairs.clean_margin[far].to(weights)
        weights[pairs.row[far], select_rows(pairs.target_classes, far)] = deficits.reciprocal()
        needs_screening = weights.any(1)
        is_tested = needs_screening & (
            driver.get_remaining_queries(self._batch) > driver.eot_samples
        )
        rows = is_tested.nonzero().flatten()
        for positions in target_selection.split_into_groups(self._batch, rows):
            group = select_rows((self._batch, weights), rows[positions])
            gain = annealed_pgd.measure_joint_gain(driver, *group)
            needs_screening[rows[positions]] = gain * self._schedule.tolerance > _MAX_JOINT_GAIN
        return needs_screening

    def _compute_gains(self) -> Tensor:
        """Return, for each pair, the largest increase of a margin among its image's pairs."""
        pairs = self._pairs
        gains = pairs.margin.new_zeros(len(self._batch))
        return gains.scatter_reduce(0, pairs.row, pairs.margin - pairs.clean_margin, "amax")[
            pairs.row
        ]

    def _estimate_margin_error(self) -> Tensor | float:
        if not self._is_low_precision:
            return 0.0
        logit_range = self._clean_logits.amax(1) - self._clean_logits.amin(1)
        return _BFLOAT16_ERROR * logit_range[self._pairs.row]

    def _estimate_gains(self, stage: StageConfig) -> Tensor:
        """Return, for each pair, the most that `stage` is expected to add to its margin."""
        expected_gain = stage.gain_factor * self._compute_gains()
        expected_gain += stage.linear_factor * self._pairs.linear_gain
        return expected_gain * self._threshold_factor + self._estimate_margin_error()

    def _find_unpredictable_pairs(self) -> Tensor:
        """Mask the pairs whose margin cannot be projected: it is noisy, or has not moved yet."""
        return ~self._has_progressed[self._pairs.row] | self._driver.is_stochastic

    def _find_near_pairs(self, stage: StageConfig) -> Tensor:
        pairs = self._pairs
        best_margin = pairs.margin + self._estimate_margin_error()
        is_near = pairs.margin + self._estimate_gains(stage) > 0
        return is_near & do_restarts_disagree(stage, pairs.worst_margin, best_margin)

    def _select_pairs(self, stage: StageConfig) -> Tensor:
        """Return the best of the near pairs of each image."""
        pairs, active = self._pairs, self._find_active_pairs()
        near = active[self._find_near_pairs(stage)[active]]
        scores = (pairs.margin + stage.linear_factor / 2 * pairs.linear_gain)[near]
        if stage.target_count > 1:  # on a rugged loss, large linear gains would displace it
            is_nearest = select_best_rows(pairs.row[near], pairs.margin[near])
            scores = scores.masked_fill(is_nearest, math.inf)
        return near[target_selection.select_top_pairs(pairs.row[near], scores, stage.target_count)]

    def _run_stage(self, selected: Tensor, stage: StageConfig) -> None:
        """Run `stage` for the `selected` pairs, and keep the best margin of each."""
        if not len(selected):
            return
        driver, pairs = self._driver, self._pairs
        factor = self._threshold_factor * self._schedule.tolerance
        slack, gains = factor * self._compute_gains(), self._estimate_gains(stage)
        final_slack = _FINAL_SLACK * slack + self._estimate_margin_error()
        rules = annealed_pgd.StoppingRule(
            factor * _LINEAR_FACTOR,
            stage.slack_factor * (slack + factor * pairs.linear_gain),
            final_slack.masked_fill(self._find_unpredictable_pairs(), math.inf),
        )
        for indices, restart, batch in self._iterate_groups(selected, stage.restarts):
            rows, rule = pairs.row[indices], select_rows(rules, indices)
            if stage.restarts == 1:
                margin, linear_gain = self._run_from_clean_images(batch, rows, rule, stage.steps)
                inherited = _INHERITED_LINEAR_GAIN * pairs.linear_gain[indices]
                pairs.linear_gain[indices] = linear_gain.to(inherited).fmax(inherited)
            else:
                arguments = self._temperatures[rows], rule, gains[indices], stage
                margin = run_restarts(driver, batch.fork(restart), *arguments).to(pairs.margin)
                pairs.worst_margin.scatter_reduce_(0, indices, margin, "amin", include_self=False)
            pairs.margin.scatter_reduce_(0, indices, margin.to(pairs.margin), "amax")

    def _run_l1_stage(self, selected: Tensor, stage: StageConfig) -> None:
        loss = partial(annealed_pgd.compute_annealed_loss, annealing=0)
        for _, restart, batch in self._iterate_groups(selected, stage.restarts):
            run_apgd(self._driver, batch.fork(restart), loss, stage.steps, three_radii=True)

    def _run_from_clean_images(
        self, batch: Batch, rows: Tensor, rule: annealed_pgd.StoppingRule, steps: int
    ) -> tuple[Tensor, Tensor]:
        """Return the best margin and the linear gain of each row of `batch`."""
        start = self._build_start_points(batch, rows, batch.feasible_set.center)
        margin = torch.full_like(start.step_size, -math.inf)
        linear_gain, start = torch.zeros_like(margin), replace(start, stopping_rule=rule)
        for positions, state in annealed_pgd.run_annealed_pgd(self._driver, batch, start, steps):
            margin[positions], linear_gain[positions] = state.best_margin, state.linear_gain
            self._record_progress(rows[positions], state, state.first_margin)
        return margin, linear_gain

    def _build_start_points(
        self, batch: Batch, rows: Tensor, images: Tensor
    ) -> annealed_pgd.StartPoints:
        step_size = torch.ones_like(batch.feasible_set.eps)
        return annealed_pgd.StartPoints(images, self._temperatures[rows], step_size)

    def _record_progress(
        self, rows: Tensor, state: annealed_pgd.AnnealedState, baseline: Tensor
    ) -> None:
        round_off = self._driver.compute_round_off(self._batch.index[rows], state.logits)
        self._has_progressed[rows[state.best_margin > baseline + round_off]] = True

    def _iterate_groups(
        self, selected: Tensor, restarts: int
    ) -> Iterator[tuple[Tensor, Tensor, Batch]]:
        """Yield, for the rows of each group, their pairs, their restarts and a batch."""
        self._run_count += 1
        repeated, pairs = selected.repeat_interleave(restarts), self._pairs
        rows = pairs.row[repeated]
        for positions in target_selection.split_into_groups(self._batch, rows, restarts):
            group = select_rows((pairs.row, pairs.target_classes), repeated[positions])
            batch = target_selection.build_target_batch(self._batch, *group)
            # An earlier group may have broken the image, if its targets are in separate groups.
            if len(positions) > restarts or self._driver.get_active_mask(batch).any():
                yield repeated[positions], positions % restarts, batch.fork(self._run_count)

    def _reset_pairs(self) -> None:
        """Start with one untargeted pair for each image."""
        rows = torch.arange(len(self._batch), device=self._batch.index.device)
        margin = self._batch.criterion.compute_margin(self._clean_logits)
        linear_gain, worst_margin = torch.zeros_like(margin), torch.full_like(margin, -math.inf)
        self._pairs = _TargetPairs(rows, None, margin, margin.clone(), linear_gain, worst_margin)

    def _find_active_pairs(self) -> Tensor:
        return self._driver.get_active_mask(self._batch)[self._pairs.row].nonzero().flatten()
