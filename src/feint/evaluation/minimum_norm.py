"""Evaluations that look for each image's smallest adversarial perturbation."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from feint.attacks import target_selection
from feint.attacks.black_box.hop_skip_jump import run_hop_skip_jump
from feint.attacks.gradient import annealed_pgd
from feint.attacks.minimal.fmn import run_fmn
from feint.attacks.minimal.sigma_zero import run_sigma_zero
from feint.core.batch import Batch, select_rows
from feint.core.constraints import FeasibleSet
from feint.core.driver import NoGradientError, SearchDriver
from feint.core.minimum_norm import MinimumNormTracker
from feint.core.progress import AttackRecord
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.evaluation import black_box, diagnostics
from feint.evaluation.base import Evaluation, QueryBasedEvaluation
from feint.evaluation.multiplier_search import build_ball, run_multiplier_search
from feint.evaluation.presets import Preset, RadiusStageConfig
from feint.ops.norms import broadcast_per_sample, compute_norm

_DIAGNOSTIC_EPS = 8 / 255  # in Linf
# A target's screening ends if even these multiples of the linear gain and of the sum fall short.
_LINEAR_FACTOR, _PROJECTION_FACTOR = 2, 1.7
_DROPPED_RADIUS_FACTOR = 4  # the radius that such a target is assigned, over the first example's
_NOT_FOUND = "no example was found at any distance"
_WRONG_GRADIENT = "the gradient fails a finite-difference test"
_NO_FALLBACK_FINDING = (
    "The gradients fail a finite-difference test, and this norm has no black-box search. The "
    "smallest perturbations may be much smaller than those found."
)


class MinimumNormEvaluation(Evaluation):
    """FMN and a multi-target radius search, or in L0 sigma-zero and FMN.

    HopSkipJump takes over wherever the gradient fails.
    """

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        center, norm = batch.feasible_set.center, batch.feasible_set.norm
        eps = torch.full_like(batch.feasible_set.eps, _DIAGNOSTIC_EPS)
        ball = FeasibleSet.from_images(center, eps, "linf", batch.feasible_set.mask)
        diagnostics.select_gradient(driver, replace(batch, feasible_set=ball))
        with suppress(NoGradientError):
            run_search = _run_sparse_search if norm == "l0" else _run_dense_search
            run_search(driver, batch, preset := self.select_gradient_preset(driver))
            if norm != "l0":
                run_multiplier_search(driver, batch, preset.multiplier_steps)
        remaining, finding = driver.select_active(batch), black_box.NO_GRADIENT
        has_fallback, has_examples = norm in ("linf", "l2"), len(remaining) < len(batch)
        driver.progress.record_diagnostic("gradient_progress", not remaining)
        driver.progress.record_diagnostic("gradient_check", None)  # until it runs
        if has_examples and not diagnostics.check_gradient(
            driver, replace(batch, feasible_set=ball)
        ):
            remaining, finding = batch, black_box.MISLEADING_GRADIENT
            if not has_fallback:
                driver.add_finding(_NO_FALLBACK_FINDING)
                driver.mark_undecided(_WRONG_GRADIENT, batch.index)
        if remaining and has_fallback:
            driver.add_finding(finding)
            queries = self.preset.black_box_queries
            record = AttackRecord("hopskipjump", steps=queries)
            with driver.record_stage("HopSkipJump", len(remaining), queries, 0.03, record):
                run_hop_skip_jump(driver, remaining, queries)
        driver.quantize_failures(batch)
        driver.mark_undecided(_NOT_FOUND, driver.select_active(batch).index)


class L0BudgetEvaluation(MinimumNormEvaluation):
    """In L0, an attack succeeds if the smallest perturbation that it finds is within the budget."""

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        eps = batch.feasible_set.eps
        unbounded = replace(batch.feasible_set, eps=torch.full_like(eps, math.inf))
        with driver.use_separate_candidates(minimized_norm="l0") as inner:
            super().search(inner, replace(batch, feasible_set=unbounded))
            inner.verifier.is_success[batch.index] &= -inner.get_verified_scores(batch) <= eps
        for reason, mask in inner.get_undecided().items():
            driver.mark_undecided(reason, mask.nonzero().flatten())


class BlackBoxMinimumNormEvaluation(QueryBasedEvaluation):
    """RayS or HopSkipJump, for a model that can only be queried."""

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        queries = self.plan_queries(driver, batch)
        for name, search, rows, limit in black_box.plan_decision_searches(driver, batch, queries):
            record = AttackRecord(name.lower(), steps=limit)
            with driver.record_stage(name, len(rows), limit, 0.98, record):
                search(driver, rows, limit)
        driver.mark_undecided(_NOT_FOUND, batch.index)


def _run_sparse_search(driver: SearchDriver, batch: Batch, preset: Preset) -> None:
    record = AttackRecord("sigmazero", "margin", preset.sparse_steps)
    with driver.record_stage("Sigma-zero", len(batch), preset.sparse_steps, 0.7, record):
        run_sigma_zero(driver, batch, preset.sparse_steps)
    if batch := select_rows(batch, driver.get_verified_scores(batch) < -1):  # over one pixel
        _run_fmn(driver, batch, preset.sparse_steps // 3, 0.25)


def _run_fmn(driver: SearchDriver, batch: Batch, steps: int, fraction: float) -> None:
    record = AttackRecord("fmn", "margin", steps)
    with driver.record_stage("FMN", len(batch), steps, fraction, record):
        run_fmn(driver, batch, steps)


def _run_dense_search(driver: SearchDriver, batch: Batch, preset: Preset) -> None:
    """Find a first example with FMN, then shrink it toward each of the most reachable targets."""
    record = AttackRecord("fmn", "margin", preset.fmn_steps)
    with driver.record_stage("FMN", len(batch), preset.fmn_steps, 0.1, record):
        run_fmn(driver, batch, preset.fmn_steps)
        if failed := driver.select_active(batch):  # bfloat16 may have shown false examples
            with driver.use_float32():
                _run_fmn(driver, failed, 3 * preset.fmn_steps, 0)
        if not (batch := select_rows(batch, driver.get_remaining_queries(batch) > 3)):
            return
        tracker, feasible_set = MinimumNormTracker(driver, batch), batch.feasible_set
        # Without an example, the distance to a gray image sets the scale.
        gray = feasible_set.clip(torch.full_like(feasible_set.center, 0.5))
        has_failed = broadcast_per_sample(driver.get_active_mask(batch), gray)
        examples = gray.where(has_failed, driver.get_verified_images(batch))
        clean_logits = driver.compute_logits(batch, feasible_set.center)
        logits, temperatures = annealed_pgd.measure_temperatures(driver, batch, examples)
        rows, target_classes, clean_margins = target_selection.select_reachable_targets(
            driver, batch, (clean_logits, logits), preset.radius_stages[0].target_count
        )
        radii = compute_norm(examples - feasible_set.center, feasible_set.norm)[rows]
    # A projected margin is too rough in L1, and too noisy for a stochastic model.
    can_project = feasible_set.norm != "l1" and not driver.is_stochastic
    for stage in preset.radius_stages:
        targets = target_selection.count_targets(driver, batch, stage.target_count)
        loss = "target margin" if targets else "soft margin"
        fraction = 0.85 / len(preset.radius_stages)
        record = AttackRecord("radius_search", loss, stage.steps, targets=targets)
        with driver.record_stage(stage.name, len(batch), stage.steps, fraction, record):
            min_radii = radii.new_full((len(batch),), math.inf).scatter_reduce(
                0, rows, radii, "amin"
            )
            is_selected = target_selection.select_top_pairs(rows, -radii, stage.target_count)
            selected = (is_selected & (radii <= min_radii[rows] * stage.max_ratio)).nonzero()[:, 0]
            for positions in target_selection.split_into_groups(batch, rows[selected]):
                group = selected[positions]
                targeted = target_selection.build_target_batch(
                    batch, *select_rows((rows, target_classes), group)
                )
                start = targeted.feasible_set.center
                if stage.step_size < 1:
                    is_known = broadcast_per_sample(
                        tracker.get_distances(targeted).isfinite(), start
                    )
                    start = tracker.get_candidates(targeted).where(
                        is_known, driver.get_verified_images(targeted)
                    )
                state = _RadiusState(
                    start, radii[group], clean_margins[group], temperatures[rows[group]]
                )
                search = _RadiusSearch(stage, state, tracker, stage.is_screening and can_project)
                result = driver.run(search, targeted, tracker=tracker)
                if stage.is_screening:
                    radii[group] *= _DROPPED_RADIUS_FACTOR
                radii[group[result.rows]] = result.state.radius
            if stage is preset.radius_stages[-1]:
                tracker.finalize()


@dataclass(frozen=True)
class _RadiusState(SearchState):
    radius: Tensor
    clean_margin: Tensor
    temperatures: Tensor


@dataclass
class _RadiusSearch(IterativeSearch[_RadiusState]):
    """Annealed PGD in a ball whose radius follows a linear estimate of the boundary's distance."""

    stage: RadiusStageConfig
    start: _RadiusState
    tracker: MinimumNormTracker
    stops_early: bool

    def __post_init__(self) -> None:
        self.steps = self.stage.steps + 1

    def init_state(self, batch: Batch) -> _RadiusState:
        return self.start

    def observe(
        self, driver: SearchDriver, batch: Batch, state: _RadiusState, step: int
    ) -> Observation:
        annealing = 1 - step / self.steps
        images = build_ball(batch.feasible_set, state.radius).quantize(state.images)
        loss = partial(annealed_pgd.compute_annealed_loss, annealing=annealing)
        temperatures = state.temperatures * (self.stage.temperature * annealing**3)
        return driver.compute_gradient(batch, images, loss, temperatures)

    def step(self, batch: Batch, state: _RadiusState, observation: Observation) -> _RadiusState:
        annealing, radius = 1 - observation.step / self.steps, state.radius
        if observation.step:
            required = self.tracker.required_margin[batch.index] - state.clean_margin
            closed = batch.criterion.compute_target_margin(observation.logits) - state.clean_margin
            ratio = torch.where(closed > 0, required / closed, math.inf).to(radius)
            # The last step of a screening run estimates the radius, and so may change it more.
            is_estimate = self.stage.is_screening and observation.step == self.stage.steps
            max_ratio = 4 if is_estimate else 1.002 + 0.3 * annealing**2
            radius = radius * (ratio * 1.0005).clamp(1 / max_ratio, max_ratio)
        ball, step_size = (
            build_ball(batch.feasible_set, radius),
            self.stage.step_size * annealing**2,
        )
        images = annealed_pgd.take_projected_step(
            ball, state.images, observation.gradient, step_size
        )
        is_done = None
        if self.stops_early and observation.step < self.stage.steps:
            margin = batch.criterion.compute_target_margin(observation.logits)
            gain = annealed_pgd.compute_linear_gain(ball, observation, images, step_size)
            projected_gain = margin - state.clean_margin + _LINEAR_FACTOR * gain
            # After a success the radius shrinks, which makes the linear gain negative.
            is_done = (projected_gain * _PROJECTION_FACTOR < -state.clean_margin) & (margin <= 0)
        return replace(state, images=images, radius=radius, is_done=is_done)
