"""Chooses the target classes of an untargeted attack, and batches one search for each."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.batch import Batch, select_best_rows, select_rows
from feint.core.driver import SearchDriver
from feint.ops.norms import broadcast_per_sample

_CPU_GROUP_VALUES = 2**20  # pixel values optimized at once, so that the state stays in the cache
_ACCELERATOR_GROUP_FACTOR = 64
_MIN_GROUP_SIZE = 32
_MAX_GROUPED_IMAGE_VALUES = 2**20

_PROBE_COUNT = 8
_MIN_PROBED_CLASSES = 11  # with fewer, the standard schedule tries every target
_MIN_PROBE_AMPLITUDE = 2 / 255  # so that a model that rounds its input responds
_MAX_COSINE = 0.95  # classes whose margins correlate more strongly count as one target


def count_targets(driver: SearchDriver, batch: Batch, max_count: int) -> int | None:
    """Return `max_count`, capped at the wrong classes. None if the goal has no separate targets."""
    margins = batch.criterion.compute_target_margins(driver.clean_logits[batch.index])
    return None if margins is None or not batch else min(max_count, _count_targets(margins))


def iterate_ranked_targets(driver: SearchDriver, batch: Batch, ranks: range) -> Iterator[Batch]:
    """Yield batches with a row for each image and target, as targeted APGD and FAB use them.

    Args:
        driver: The search driver.
        batch: One row per image.
        ranks: The targets by their clean logit, where 0 is the highest after the label's. A
            criterion without separate targets has only rank 0.
    """
    margins = batch.criterion.compute_target_margins(driver.clean_logits[batch.index])
    if margins is None:
        if batch and 0 in ranks:
            yield batch
        return
    ranks = range(ranks.start, min(ranks.stop, _count_targets(margins)))
    if batch and ranks and not driver.returns_logits:
        # A saturated softmax has lost the order of the classes, and its input has not.
        if (is_active := driver.enforce_query_budget(batch, batch.feasible_set.center)) is not None:
            batch = select_rows(batch, is_active)
        if batch:
            logits = driver.compute_logits(batch, batch.feasible_set.center)
            margins = batch.criterion.compute_target_margins(logits)
    if not (batch and ranks) or margins is None:
        return
    targets = margins.topk(ranks.stop).indices[:, ranks.start :]
    group_values = _get_group_values(margins) // 2
    group_count = -(-batch.feasible_set.center.numel() * len(ranks) // group_values)
    for rows in torch.arange(len(batch), device=margins.device).chunk(group_count):
        group = select_rows(batch, rows.repeat_interleave(len(ranks)))
        yield group.with_targets(targets[rows].flatten())


def select_reachable_targets(
    driver: SearchDriver,
    batch: Batch,
    logits: tuple[Tensor, Tensor],
    count: int,
    is_eligible: Tensor | bool = True,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Choose the `count` targets of each image that its budget reaches most easily.

    Args:
        driver: The search driver.
        batch: One row per image.
        logits: Of the clean images, and after an untargeted attack.
        count: The number of targets for each image.
        is_eligible: The rows that may spend queries on the choice.

    Returns:
        For each image-target pair, its row of `batch` in ascending order, its class and its clean
        margin. A criterion without separate targets has one pair per row, and no classes.
    """
    rows = torch.arange(len(batch), device=batch.index.device)
    margins, attacked_margins = map(batch.criterion.compute_target_margins, logits)
    if margins is None or attacked_margins is None:
        return rows, None, batch.criterion.compute_margin(logits[0])
    count = min(count, _count_targets(margins))
    # An attack can bring forward classes that start far behind.
    attacked_targets = attacked_margins.topk(-(-count // 3)).indices
    targets = margins.scatter(1, attacked_targets, math.inf).topk(count).indices
    if count < _count_targets(margins) and margins.shape[1] >= _MIN_PROBED_CLASSES:
        is_probed = (driver.get_remaining_queries(batch) > 4 * _PROBE_COUNT) & is_eligible
        if is_probed.any():
            changes = _probe_margins(driver, select_rows(batch, is_probed))
            probed = margins[is_probed], attacked_margins[is_probed]
            targets[is_probed] = _rank_by_reachability(*probed, changes, count)
    return rows.repeat_interleave(count), targets.flatten(), margins.gather(1, targets).flatten()


def build_target_batch(batch: Batch, rows: Tensor, target_classes: Tensor | None) -> Batch:
    """Return a batch with one row for each image-target pair."""
    batch = select_rows(batch, rows)
    return batch if target_classes is None else batch.with_targets(target_classes)


def select_top_pairs(rows: Tensor, scores: Tensor, count: int) -> Tensor:
    """Return a mask of the `count` pairs with the highest `scores` for each of the `rows`."""
    is_selected, scores = (
        torch.zeros_like(rows, dtype=torch.bool),
        scores.nan_to_num(-1e30, 1e30, -1e30),
    )
    for _ in range(count if len(rows) else 0):
        is_selected |= select_best_rows(rows, scores.masked_fill(is_selected, -math.inf))
    return is_selected


def split_into_groups(batch: Batch, rows: Tensor, restarts: int = 1) -> list[Tensor]:
    """Split the positions in the sorted `rows` evenly, keeping equal rows in one group.

    For images too large for that, a group is the `restarts` adjacent rows of one target.
    """
    if not len(rows):
        return []
    center = batch.feasible_set.center
    if center[0].numel() > _MAX_GROUPED_IMAGE_VALUES:
        return list(torch.arange(len(rows), device=rows.device).split(restarts))
    group_size = max(_get_group_values(center) // center[0].numel(), _MIN_GROUP_SIZE)
    group_count = -(-len(rows) // group_size)
    groups = torch.searchsorted(rows, rows) * group_count // len(rows)
    positions = torch.arange(len(rows), device=rows.device)
    return list(positions.split(groups.unique_consecutive(return_counts=True)[1].tolist()))


def _get_group_values(like: Tensor) -> int:
    return _CPU_GROUP_VALUES * (1 if like.is_cpu else _ACCELERATOR_GROUP_FACTOR)


def _count_targets(margins: Tensor) -> int:
    """The number of columns that apply to every row."""
    return int((margins != -math.inf).sum(1).min()) if len(margins) else 0


def _probe_margins(driver: SearchDriver, batch: Batch) -> Tensor:
    """Return the change of each target's margin under random signs: (batch, targets, probes)."""
    feasible_set, random_keys = batch.feasible_set, batch.random_keys.fork("reachability")
    center, eps = feasible_set.center, feasible_set.eps.nan_to_num(posinf=0)
    amplitude = (eps * (feasible_set.norm == "linf")).clamp_min(_MIN_PROBE_AMPLITUDE)
    amplitude = broadcast_per_sample(amplitude, center)
    amplitude = amplitude if feasible_set.mask is None else amplitude * feasible_set.mask

    def compute_margins(images: Tensor) -> Tensor:
        with driver.use_float32(), driver.fix_random_numbers(batch):
            margins = batch.criterion.compute_target_margins(
                driver.query_logits(batch.index, images)
            )
        assert margins is not None
        return margins

    signs = (random_keys.fork(1 + index).signs(center.shape[1:]) for index in range(_PROBE_COUNT))
    margins = [compute_margins((center + amplitude * sign).clamp_(0, 1)) for sign in signs]
    return (torch.stack(margins, 2) - compute_margins(center)[..., None]).nan_to_num_(0, 0, 0)


def _rank_by_reachability(
    margins: Tensor, attacked_margins: Tensor, changes: Tensor, count: int
) -> Tensor:
    """Return `count` distinct targets for each row, shape (batch, count).

    The size of a margin's `changes` estimates the norm of its gradient, so the clean margin over
    it is a first-order distance. Two targets in three have the smallest distance, and the third
    has had the largest fraction of its margin closed by the untargeted attack. Classes that
    correlate with an earlier target come last.
    """
    sensitivity = changes.norm(dim=2)
    distances = -margins / (sensitivity + 1e-6 * sensitivity.amax(1, keepdim=True) + 1e-20)
    remaining = (attacked_margins / margins).nan_to_num(math.inf)
    ranks = [values.argsort(stable=True).argsort() for values in (remaining, distances, distances)]
    # Noise moves all margins one way on average, which is no sign of two similar classes.
    directions = F.normalize(changes - changes.mean(2, keepdim=True), dim=2, eps=1e-30)
    rows = torch.arange(len(margins), device=margins.device)
    penalty, targets = torch.zeros_like(margins).masked_fill_(margins == -math.inf, math.inf), []
    for index in range(count):
        target = (ranks[index % 3] + penalty).argmin(1)
        is_similar = (directions @ directions[rows, target, :, None])[..., 0] > _MAX_COSINE
        penalty += (is_similar & (margins <= margins[rows, target, None])) * margins.shape[1]
        penalty[rows, target] = math.inf
        targets.append(target)
    return torch.stack(targets, 1)
