"""Evaluations that decide, for each image, whether an adversarial example lies within `eps`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import Tensor

from feint.attacks.black_box.square import describe_square
from feint.attacks.gradient.annealed_pgd import take_projected_step
from feint.attacks.gradient.multi_target_pgd import MultiTargetSearch
from feint.core import criteria
from feint.core.batch import Batch, select_rows
from feint.core.driver import NoGradientError, SearchDriver
from feint.core.progress import AttackRecord
from feint.engine.bpda import BPDA
from feint.evaluation import black_box, diagnostics
from feint.evaluation.base import Evaluation, QueryBasedEvaluation
from feint.evaluation.multiplier_search import run_multiplier_search
from feint.evaluation.presets import Preset
from feint.evaluation.quantization import quantize_examples

_MAX_ALTERNATIVES = 2  # further gradients to search with, once the selected one has failed
_APPROXIMATE_PROBE_FRACTION = 0.1  # of Square's queries, to compare with an approximate gradient


class WhiteBoxEvaluation(Evaluation):
    """Multi-target PGD, checks of its gradient, and Square wherever those checks fail."""

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        if driver.engine.preprocessor and not (batch := _run_single_step(driver, batch)):
            return
        gains = diagnostics.select_gradient(driver, batch)
        reduction = _run_gradient_search(driver, batch, self.select_gradient_preset(driver))
        needs_fallback = driver.get_active_mask(batch) & (reduction <= 0)
        driver.progress.record_diagnostic("gradient_progress", not needs_fallback.any())
        if needs_fallback.any():
            driver.add_finding(black_box.NO_GRADIENT)
        searched = select_rows((batch, reduction), driver.get_active_mask(batch) & (reduction > 0))
        is_validated = diagnostics.check_gradient(driver, searched[0])
        driver.progress.record_diagnostic("black_box_comparison", None)  # until it runs
        if not is_validated or self._is_square_competitive(driver, *searched):
            driver.add_finding(black_box.MISLEADING_GRADIENT)
            selected_gain = gains.pop(driver.engine.bpda, -math.inf)
            for bpda in sorted(gains, key=gains.__getitem__, reverse=True)[:_MAX_ALTERNATIVES]:
                is_better = gains[bpda] > selected_gain
                is_validated |= self._search_with_bpda(driver, batch, bpda, reduction, is_better)
            needs_fallback = driver.get_active_mask(batch)
        if count := int(needs_fallback.sum()):
            queries = self.preset.black_box_queries
            remaining, reduction = select_rows((batch, reduction), needs_fallback)
            record = describe_square(batch, queries)
            with driver.record_stage("Black-box search", count, queries, 0.05, record):
                black_box.run_fallback(driver, remaining, queries, reduction, is_validated)
        success_count, steps = (
            int((~driver.get_active_mask(batch)).sum()),
            self.preset.quantization_steps,
        )
        record = AttackRecord("quantized_pgd", "margin", steps)
        with driver.record_stage("8-bit rounding", success_count, steps, 0.05, record):
            quantize_examples(driver, batch, steps)

    def _is_square_competitive(self, driver: SearchDriver, batch: Batch, reduction: Tensor) -> bool:
        queries, is_exact = self.preset.probe_queries, not diagnostics.is_approximate(driver)
        if not is_exact:
            queries = int(self.preset.black_box_queries * _APPROXIMATE_PROBE_FRACTION)
        rows = diagnostics.sample_rows(driver, batch, min_queries=queries + 4)
        if not len(rows):
            if batch:
                driver.add_finding("max_queries left no room to compare the gradient with Square.")
            return False
        record = describe_square(batch, queries)
        with driver.record_stage("Black-box probe", len(rows), queries, 0.03, record):
            sample, reduction = select_rows((batch, reduction), rows)
            return black_box.compare_with_gradient(driver, sample, reduction, queries, is_exact)

    def _search_with_bpda(
        self, driver: SearchDriver, batch: Batch, bpda: BPDA, reduction: Tensor, is_better: bool
    ) -> bool:
        """Search the survivors with `bpda`, update `progress`, and return whether to trust it."""
        driver.engine.bpda, is_active = bpda, driver.get_active_mask(batch)
        if not is_active.any():
            return True
        new_reduction = _run_gradient_search(driver, select_rows(batch, is_active), self.preset)
        reduction[is_active] = reduction[is_active].maximum(new_reduction)
        if is_better:
            diagnostics.report_bpda(driver)
        if diagnostics.is_approximate(driver):
            return is_better
        return diagnostics.check_gradient(driver, driver.select_active(batch))


class BlackBoxEvaluation(QueryBasedEvaluation):
    """Square for a model that returns scores, and otherwise RayS or HopSkipJump."""

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        queries = self.plan_queries(driver, batch)
        if driver.model.access == "scores":
            with self._record_search(driver, batch, "Square", describe_square(batch, queries)):
                black_box.run_square(driver, batch, queries)
            black_box.check_scores(driver, batch)
            is_stalled = black_box.compute_margin_reduction(driver, batch) <= 0
            driver.mark_undecided(black_box.NO_PROGRESS, batch.index[is_stalled])
            return
        for name, search, rows, limit in black_box.plan_decision_searches(driver, batch, queries):
            with self._record_search(driver, rows, name, AttackRecord(name.lower(), steps=limit)):
                black_box.run_decision_search(search, driver, rows, limit)

    @contextmanager
    def _record_search(
        self, driver: SearchDriver, batch: Batch, name: str, attack: AttackRecord
    ) -> Iterator[None]:
        """Record a stage that ends by rounding its examples to 8 bits."""
        with driver.record_stage(name, len(batch), attack.steps or 0, 0.98, attack):
            yield
            quantize_examples(driver, batch, self.preset.quantization_steps)


def _run_single_step(driver: SearchDriver, batch: Batch) -> Batch:
    """Verify one full gradient step, and return the rows that it does not break.

    A shard of source files often holds one image, for which the diagnostics cost more than this.
    """
    record = AttackRecord("fgsm", "log odds", 1)
    with driver.record_stage("Single step", len(batch), 2, 0.02, record), suppress(NoGradientError):
        rows = select_rows(batch, driver.get_remaining_queries(batch) > driver.verification_cost)
        if rows:
            center = rows.feasible_set.center
            gradient = driver.compute_gradient(rows, center, criteria.log_odds_loss).gradient
            driver.submit(rows, take_projected_step(rows.feasible_set, center, gradient))
    return driver.select_active(batch)


def _run_gradient_search(driver: SearchDriver, batch: Batch, preset: Preset) -> Tensor:
    """Return the fraction of each clean margin that was closed: 0 without a usable gradient."""
    search = MultiTargetSearch(driver, batch, preset.multi_target_pgd)
    try:
        search.run()
        run_multiplier_search(driver, driver.select_active(batch), preset.multiplier_steps)
    except NoGradientError:
        return search.compute_margin_reduction().zero_()
    return search.compute_margin_reduction()
