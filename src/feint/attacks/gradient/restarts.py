"""Restarts of annealed PGD, from random points and from mutations of the best iterate."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.gradient.annealed_pgd import StartPoints, StoppingRule, run_annealed_pgd
from feint.attacks.gradient.schedules import StageConfig
from feint.core.batch import Batch, BestIterate, select_rows
from feint.core.driver import SearchDriver

_MUTATED_MOMENTUM = 0.7
_LAST_GENERATION_FRACTION = 0.4
_OFFSET_FRACTION = 0.35
_PATCH_PROBABILITY = 0.5
_PATCH_SIZE = 4  # in pixels


def run_restarts(
    driver: SearchDriver,
    batch: Batch,
    temperatures: Tensor,
    rule: StoppingRule,
    expected_gain: Tensor,
    stage: StageConfig,
) -> Tensor:
    """Run from random starts, then from mutations of the best iterate.

    Args:
        driver: The search driver.
        batch: The `stage.restarts` rows of each image-target pair are adjacent.
        temperatures: Each row's base temperatures.
        rule: Ends a run early.
        expected_gain: Shape (batch,). A pair enters the next generation if a fraction of it, which
            falls with each generation, would reach the boundary.
        stage: The numbers of steps, restarts and generations.

    Returns:
        Each row's best margin.
    """
    steps, restarts, generations = stage.steps, stage.restarts, stage.generations
    rows = torch.arange(len(batch), device=temperatures.device)
    best = BestIterate.from_images(batch.feasible_set.center)
    latest_margin = best.score.clone()
    quantile = (rows % restarts + batch.random_keys.fork("place").uniform()) / restarts
    active, runs, start = rows, batch, _sample_start_points(batch, temperatures, quantile)
    for generation in range(generations):
        if generation:
            parents = (
                best.score.view(-1, restarts).argmax(1)[rows // restarts] + rows - rows % restarts
            )
            fraction = _LAST_GENERATION_FRACTION ** (generation / (generations - 1))
            is_near = best.score[parents] + fraction * expected_gain > 0
            worst_margin = latest_margin.view(-1, restarts).amin(1)[rows // restarts]
            is_near &= do_restarts_disagree(stage, worst_margin, best.score[parents])
            if not len(active := rows[driver.get_active_mask(batch) & is_near]):
                break
            runs = select_rows(batch, active).fork(generation)
            start = _mutate_start_points(runs, temperatures[active], best.images[parents[active]])
        if restarts > 2:
            has_offsets = quantile[active] > 1 - _OFFSET_FRACTION
            start = _add_offsets(runs, start, temperatures[active], has_offsets[:, None])
        start = replace(start, stopping_rule=select_rows(rule, active))
        for positions, state in run_annealed_pgd(driver, runs, start, steps, tracks_images=True):
            assert state.best is not None
            latest_margin[active[positions]] = score = state.best.score
            best.update_at(active[positions], state.best.images, score, score.isfinite())
    return best.score


def do_restarts_disagree(stage: StageConfig, worst_margin: Tensor, best_margin: Tensor) -> Tensor:
    """Mask the pairs that meet `stage.min_restart_ratio`, or whose `best_margin` is positive."""
    return (best_margin >= 0) | ~(worst_margin > stage.min_restart_ratio * best_margin)


def _sample_start_points(batch: Batch, temperatures: Tensor, quantile: Tensor) -> StartPoints:
    """Random starts. `quantile`, from 0 to 1, spreads a target's restarts over temperatures."""
    min_factor = 0.03 if batch.feasible_set.norm == "l1" else 0.15
    temperatures = temperatures * _interpolate_log(min_factor, 4, quantile)[:, None]
    step_size, is_linf = torch.ones_like(batch.feasible_set.eps), batch.feasible_set.norm == "linf"
    return StartPoints(_sample_images(batch), temperatures, step_size, uses_rprop=is_linf)


def _mutate_start_points(batch: Batch, temperatures: Tensor, parents: Tensor) -> StartPoints:
    """Starts that keep 40% to 95% of their parent's values, with random hyperparameters."""
    feasible_set, random_keys = batch.feasible_set, batch.random_keys
    quantiles = random_keys.fork("traits").uniform((4,)).to(feasible_set.eps)
    kept, temperature, step_size, momentum = quantiles.unbind(1)
    is_kept = random_keys.fork("genes").uniform(parents.shape[1:]) < 0.4 + 0.55 * kept.view(
        -1, 1, 1, 1
    )
    jitter = _interpolate_log(0.4, 2.5, random_keys.fork("layers").uniform(temperatures.shape[1:]))
    images = feasible_set.project(torch.where(is_kept, parents, _sample_images(batch)))
    temperatures = temperatures * jitter * _interpolate_log(0.04, 1.2, temperature)[:, None]
    if feasible_set.norm == "linf":
        step_size = _interpolate_log(0.25, 1, step_size)
        return StartPoints(images, temperatures, step_size, uses_rprop=True)
    # Momentum follows a ridge but explores less, so a quarter of the runs use it.
    momentum = (momentum < 0.25).to(step_size) * _MUTATED_MOMENTUM
    return StartPoints(images, temperatures, _interpolate_log(0.05, 0.35, step_size), momentum)


def _add_offsets(
    batch: Batch, start: StartPoints, temperatures: Tensor, has_offsets: Tensor
) -> StartPoints:
    """Give some runs a high temperature and offsets, which favor a random set of active units."""
    random_keys = batch.random_keys.fork("offsets")
    quantile = random_keys.uniform((1,)).to(temperatures)
    frequencies = 1 + 2 * random_keys.fork(0).uniform(temperatures.shape[1:]).to(temperatures)
    high_temperatures = temperatures * _interpolate_log(1.5, 4, quantile)
    return replace(
        start,
        temperatures=high_temperatures.where(has_offsets, start.temperatures),
        frequencies=frequencies * has_offsets,
    )


def _sample_images(batch: Batch) -> Tensor:
    feasible_set = batch.feasible_set
    if feasible_set.norm == "linf":
        # A network averages independent noise away. Patches of one sign reach other local maxima.
        channels, *size = feasible_set.center.shape[1:]
        noise = batch.random_keys.normal([channels, *(-(-side // _PATCH_SIZE) for side in size)])
        signs = F.interpolate(noise, size, mode="bilinear").sign_().to(feasible_set.center)
        patches = feasible_set.low.lerp(feasible_set.high, signs.clamp_min_(0))
        has_patches = batch.random_keys.fork("patches").uniform((1, 1, 1)) < _PATCH_PROBABILITY
        return patches.where(has_patches, feasible_set.sample_point(batch.random_keys))
    if feasible_set.norm == "l2":
        return feasible_set.sample_point(batch.random_keys)
    # A uniform draw from an L1 ball barely moves any value. This one lies near a vertex.
    noise = batch.random_keys.normal(feasible_set.center.shape[1:])
    return feasible_set.project(feasible_set.center + noise)


def _interpolate_log(low: float, high: float, quantile: Tensor) -> Tensor:
    return low * torch.pow(high / low, quantile)
