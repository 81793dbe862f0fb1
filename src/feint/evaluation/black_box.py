"""Query-based search in an evaluation: its convergence test, and its comparison with gradients."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from feint.attacks.black_box.hop_skip_jump import run_hop_skip_jump
from feint.attacks.black_box.oracle import NO_START
from feint.attacks.black_box.rays import run_rays
from feint.attacks.black_box.square import compute_schedule_horizon, run_square_attack
from feint.core.batch import Batch, select_rows
from feint.core.driver import ZERO_GRADIENTS, SearchDriver

DecisionSearch = Callable[[SearchDriver, Batch, int], Tensor]
"""`run_rays` or `run_hop_skip_jump`."""

MISLEADING_GRADIENT = (
    "The gradients mislead: they fail a finite-difference test, or random search does as well "
    "without them. Every remaining image got a black-box search, which is weaker than a true "
    "gradient would be."
)
NO_GRADIENT = (
    "The model gives no usable gradient for some or all images. They got a black-box search, "
    "which is weaker than a true gradient would be."
)
NO_PROGRESS = "no search made any progress"
_NOT_CONVERGED = "the search had not converged, and more queries might break it"
_LOCAL_OPTIMUM = "the scores mislead the search: they do not rise with the size of a perturbation"
_NEAR_BOUNDARY = "the search came near enough that a true gradient might have broken it"

# Square beats a gradient if it closes this multiple of the margin that the gradient closed.
_MIN_EXACT_RATIO, _MIN_APPROXIMATE_RATIO = 1.1, 0.7
_MIN_CLEAR_ADVANTAGE, _NEAR_REDUCTION = 0.05, 0.2  # of the clean margin
_EXTRAPOLATION_FACTOR = 6  # three more query budgets
_RAYS_PLATEAU_RATIO = 1.2  # RayS stops progressing at up to about this multiple of the minimum
_PERTURBATION_SCALES = (1.0, 1.15, 1.3, 1.5)


def run_square(driver: SearchDriver, batch: Batch, queries: int) -> Tensor:
    """Run Square, and return a mask of the rows on which it had not converged.

    Such a row is undecided: its progress over the last half of `queries`, kept up for three more
    budgets, would meet the criterion.
    """
    late_gain = run_square_attack(driver, batch, queries, horizon=compute_schedule_horizon(queries))
    margin = _compute_best_margin(driver, batch)
    is_unconverged = margin + _EXTRAPOLATION_FACTOR * late_gain[batch.index] > 0
    _mark_unconverged(driver, batch, is_unconverged)
    return is_unconverged


def _mark_unconverged(driver: SearchDriver, batch: Batch, is_unconverged: Tensor) -> None:
    driver.mark_undecided(_NOT_CONVERGED, batch.index[is_unconverged])
    is_active = driver.get_active_mask(batch)
    has_passed = not is_unconverged[is_active].any() if is_active.any() else None
    driver.progress.record_diagnostic("convergence", has_passed)


def check_scores(driver: SearchDriver, batch: Batch) -> None:
    """Mark the rows as undecided if scaling up their best perturbation lowers most margins.

    Square has then stopped at a local optimum of the scores instead of at the budget, as it does
    under post-processing that reverses the margin's trend. Each scale takes one query per row.
    """
    batch = driver.select_active(batch)
    sample = select_rows(batch, driver.get_remaining_queries(batch) >= len(_PERTURBATION_SCALES))
    if not sample:
        driver.progress.record_diagnostic("score_monotonicity", None)
        return
    center, images, margins = sample.feasible_set.center, driver.get_verified_images(sample), []
    for scale in _PERTURBATION_SCALES:
        scaled = center.lerp(images, scale).clamp_(0, 1)
        with driver.fix_random_numbers(sample):
            logits = driver.query_logits(sample.index, scaled, is_exact=True)
        margins.append(sample.criterion.compute_margin(logits))
    round_off = driver.compute_round_off(sample.index, logits)
    is_lower = (torch.stack(margins).diff(dim=0) < -round_off).any(0)
    is_misleading = bool(is_lower.float().mean() >= 0.5)
    driver.progress.record_diagnostic("score_monotonicity", not is_misleading)
    if is_misleading:
        driver.mark_undecided(_LOCAL_OPTIMUM, batch.index)


def prefers_rays(driver: SearchDriver, batch: Batch) -> bool:
    """Return whether this is the setting in which RayS measures stronger than HopSkipJump."""
    is_whole_linf_ball = batch.feasible_set.norm == "linf" and batch.feasible_set.mask is None
    return is_whole_linf_ball and batch.criterion.targets is None and not driver.is_stochastic


def plan_decision_searches(
    driver: SearchDriver, batch: Batch, queries: int
) -> Iterator[tuple[str, DecisionSearch, Batch, int]]:
    """Yield the name, the function, the rows and the queries of each search, to be run in turn.

    HopSkipJump takes over an image on which RayS ends within half of `queries`, because it has no
    starting point or is at a local optimum.
    """
    if prefers_rays(driver, batch):
        halfway_counts = driver.get_query_counts(batch) + queries // 2
        yield "RayS", run_rays, batch, queries
        is_unfinished = driver.get_active_mask(batch) | batch.feasible_set.eps.isinf()
        has_queries = driver.get_query_counts(batch) < halfway_counts
        batch, queries = select_rows(batch, is_unfinished & has_queries), queries // 2
    if batch:
        yield "HopSkipJump", run_hop_skip_jump, batch, queries


def run_decision_search(
    search: DecisionSearch, driver: SearchDriver, batch: Batch, queries: int
) -> None:
    """Run `search` within a budget, with the same test. Progress is eps over the distance."""
    distances = search(driver, batch, queries)[batch.index]
    halfway, final = (batch.feasible_set.eps[:, None] / distances).unbind(1)
    is_unconverged = final + _EXTRAPOLATION_FACTOR * (final - halfway) >= 1
    if search is run_rays:
        is_unconverged |= final * _RAYS_PLATEAU_RATIO >= 1
    _mark_unconverged(driver, batch, is_unconverged)
    # An earlier search of these images may have had no starting point.
    driver.mark_undecided(NO_START, batch.index[distances[:, 1].isfinite()], is_undecided=False)


def compare_with_gradient(
    driver: SearchDriver, sample: Batch, gradient_reduction: Tensor, queries: int, is_exact: bool
) -> bool:
    """Return whether Square beats the gradient in most rows, or clearly in 1 row of 4.

    On a certified network the loss is so flat that Square beats an exact gradient in about 1 row
    of 10, but only by a few percent of the margin.
    """
    with driver.use_separate_candidates() as square_driver:
        run_square_attack(square_driver, sample, queries)
    reduction = _compute_search_reduction(square_driver, sample)
    min_ratio = _MIN_EXACT_RATIO if is_exact else _MIN_APPROXIMATE_RATIO
    is_further = is_clear = reduction > min_ratio * gradient_reduction
    if is_exact:
        is_clear = is_further & (reduction > gradient_reduction + _MIN_CLEAR_ADVANTAGE)
    is_competitive = bool(is_further.float().mean() > 0.5 or is_clear.float().mean() >= 0.25)
    driver.progress.record_diagnostic("black_box_comparison", not is_competitive)
    return is_competitive


def run_fallback(
    driver: SearchDriver, batch: Batch, queries: int, gradient_reduction: Tensor, is_validated: bool
) -> None:
    """Run Square. Where the gradient was no better, progress over `_NEAR_REDUCTION` is undecided.

    Args:
        driver: The search driver.
        batch: The images without an adversarial example.
        queries: For each image.
        gradient_reduction: The fraction of each clean margin that the gradient search closed.
        is_validated: Whether a gradient of that search is trusted where it beats Square.
    """
    is_unconverged = run_square(driver, batch, queries)
    reduction, is_stalled = compute_margin_reduction(driver, batch), gradient_reduction <= 0
    is_decided = ~is_stalled & is_validated
    is_decided &= _compute_search_reduction(driver, batch) < _MIN_EXACT_RATIO * gradient_reduction
    driver.mark_undecided(
        _NOT_CONVERGED, batch.index[is_decided & is_unconverged], is_undecided=False
    )
    # On a stochastic model, what looks like progress is only the most favorable draw.
    has_progressed = (reduction > 0) & (not driver.is_stochastic)
    driver.mark_undecided(
        ZERO_GRADIENTS, batch.index[is_stalled & has_progressed], is_undecided=False
    )
    driver.mark_undecided(NO_PROGRESS, batch.index[is_stalled & ~has_progressed])
    is_near = reduction.maximum(gradient_reduction) > _NEAR_REDUCTION
    driver.mark_undecided(_NEAR_BOUNDARY, batch.index[~is_decided & is_near])


def compute_margin_reduction(driver: SearchDriver, batch: Batch) -> Tensor:
    """Return the fraction of each clean margin that the best candidate closes, beyond round-off."""
    verifier, index = driver.verifier, batch.index
    clean_margin = batch.criterion.compute_margin(driver.clean_logits[index])
    margin = verifier.compute_verified_margin(index, verifier.logits[index])
    return (margin - clean_margin) / clean_margin.abs()


def _compute_search_reduction(driver: SearchDriver, batch: Batch) -> Tensor:
    """The same fraction in the logits that the search sees, which may precede the scores."""
    clean_logits = driver.clean_logits[batch.index]
    if driver.engine.uses_internal_logits and (driver.get_remaining_queries(batch) > 1).all():
        clean_logits = driver.compute_logits(batch, batch.feasible_set.center)
    return 1 - _compute_best_margin(driver, batch) / batch.criterion.compute_margin(clean_logits)


def _compute_best_margin(driver: SearchDriver, batch: Batch) -> Tensor:
    """Return the margin of each best candidate, in the logits that the search sees."""
    margin = batch.criterion.compute_margin(driver.verifier.logits[batch.index])
    if (
        driver.engine.uses_internal_logits
        and (has_queries := driver.get_remaining_queries(batch) > 0).any()
    ):
        batch = select_rows(batch, has_queries)
        logits = driver.compute_logits(batch, driver.get_verified_images(batch))
        margin[has_queries] = batch.criterion.compute_margin(logits)
    return margin
