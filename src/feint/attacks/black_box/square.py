"""The Square attack."""

import math
from bisect import bisect_left
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Annotated, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core import criteria
from feint.core.attack import BoundedAttack
from feint.core.batch import Batch
from feint.core.constraints import FeasibleSet
from feint.core.driver import SearchDriver
from feint.core.fields import Range
from feint.core.progress import AttackRecord
from feint.core.random_keys import RandomKeys
from feint.core.random_search import LocalRandomSearch
from feint.ops.norms import broadcast_per_sample, compute_norm, normalize_direction

Queries = Annotated[int, "The maximum number of Square's proposals for each image.", Range(1)]

PAPER_QUERIES = 10_000
_HALVING_STEPS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of the area, in the paper
_INITIAL_AREA = 0.8
_INITIAL_TILES = 5  # along the shorter side, in L2 and L1
_MIN_NORM = 1e-12


@dataclass(frozen=True, kw_only=True)
class Square(BoundedAttack):
    """Runs a random search that changes one square at a time, using only the model's scores.

    [Andriushchenko et al., 2020](https://arxiv.org/abs/1912.00049), and for L1
    [Croce and Hein, 2021](https://arxiv.org/abs/2103.01208). Each query proposes a change inside a
    random square, which is kept if it increases the loss. The squares shrink as the search
    proceeds. The attack returns each image's first adversarial proposal, or its best.

    Where bfloat16 is available the search starts in it, and measures the round-off with one query
    at steps 16, 32, 64 and so on. It switches to float32 once proposals change the loss by less
    than twice that.

    Departures from the paper:

    - The schedule of square sizes spans three times `queries`, up to 10,000. Compressed into a
      short run, the paper's schedule spends most queries on single pixels.
    - Squares reach the last row and column, and always intersect the mask.
    - Each image has its own random numbers, so no result depends on the batch.
    - In Linf, a proposal that would change nothing takes the opposite signs instead of a new draw.

    Example:
        >>> result = attacks.Square(eps=0.1, queries=50)(model, images, labels)
        >>> result.success.shape
        torch.Size([8])
    """

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")
    requires_gradients: ClassVar[bool] = False

    queries: Queries = 5000
    first_area: Annotated[
        float, "The fraction of the image in the first squares.", Range(above=0, max=1)
    ] = _INITIAL_AREA

    @property
    def max_passes(self) -> int:
        return self.queries

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        run_square_attack(
            driver,
            batch,
            self.queries,
            first_area=self.first_area,
            horizon=compute_schedule_horizon(self.queries),
            allow_low_precision=True,
        )


def compute_schedule_horizon(queries: int) -> int:
    """Return a schedule length that keeps a run of `queries` from shrinking its squares early."""
    return max(min(3 * queries, PAPER_QUERIES), queries)


def describe_square(batch: Batch, queries: int) -> AttackRecord:
    """Return the record of `run_square_attack` on `batch`."""
    return AttackRecord("square", "margin" if batch.criterion.targets is None else "ce", queries)


def run_square_attack(
    driver: SearchDriver,
    batch: Batch,
    queries: int,
    *,
    first_area: float = _INITIAL_AREA,
    horizon: int | None = None,
    allow_low_precision: bool = False,
) -> Tensor:
    """Query an initial point and then `queries` proposals.

    Args:
        driver: Runs the search.
        batch: One row per image.
        queries: The maximum number of proposals.
        first_area: The fraction of the image that the first squares cover.
        horizon: The queries that the schedule of square sizes spans, by default `queries`.
        allow_low_precision: Use bfloat16 for as long as it resolves the effect of a proposal.

    Returns:
        For each image of the shard, the increase of its loss over the last half of the queries.
    """
    is_linf = batch.feasible_set.norm == "linf"
    initialize = _initialize_stripes if is_linf else _initialize_tiles
    update = _resample_square if is_linf else _move_mass
    _, channels, height, width = batch.feasible_set.center.shape

    def propose_images(batch: Batch, best: Tensor, step: int, random_numbers: Tensor) -> Tensor:
        if step == 0:
            return initialize(batch.feasible_set, batch.random_keys.fork("start"))
        halvings = bisect_left(_HALVING_STEPS, (step - 1) * PAPER_QUERIES // (horizon or queries))
        side = round(math.sqrt(first_area / 2**halvings * height * width))
        side = max(side, 1) if is_linf else max(side | 1, 3)  # the pattern needs a center pixel
        return update(batch.feasible_set, best, min(side, height, width), random_numbers)

    search = LocalRandomSearch(
        propose=propose_images,
        loss=criteria.margin_loss if batch.criterion.targets is None else criteria.log_odds_loss,
        steps=1 + queries,
        random_count=3 + channels,  # two positions, a transposition, and a sign per channel
    )
    with nullcontext() if allow_low_precision else driver.use_float32():
        result = driver.run(search, batch.fork("square"), early_stop=True)
    gain = result.state.best.score - result.state.halfway_loss
    return gain.new_zeros(len(driver.clean_images)).index_copy_(0, result.batch.index, gain)


# Linf


def _initialize_stripes(feasible_set: FeasibleSet, random_keys: RandomKeys) -> Tensor:
    """Set each column of each channel to its lower or upper bound."""
    _, channels, _, width = feasible_set.center.shape
    is_high = random_keys.uniform((channels, 1, width)) < 0.5
    return torch.where(is_high, feasible_set.high, feasible_set.low)


def _resample_square(
    feasible_set: FeasibleSet, best: Tensor, side: int, random_numbers: Tensor
) -> Tensor:
    """Set each channel of one square to its lower or upper bound."""
    square = _sample_square(feasible_set, side, random_numbers[:, 0])
    current, low, high = (
        images.flatten(2).gather(2, square)
        for images in (best, feasible_set.low, feasible_set.high)
    )
    is_high = (random_numbers[:, 3:, None] < 0.5).to(best.dtype)
    is_unchanged = compute_norm(low.lerp(high, is_high) - current, "linf") == 0
    is_high = torch.where(broadcast_per_sample(is_unchanged, is_high), 1 - is_high, is_high)
    return best.flatten(2).scatter(2, square, low.lerp_(high, is_high)).view(best.shape)


# L2 and L1


def _initialize_tiles(feasible_set: FeasibleSet, random_keys: RandomKeys) -> Tensor:
    """Tile the image with the pattern, in random orientations and signs."""
    _, channels, height, width = feasible_set.center.shape
    side = max(min(height, width) // _INITIAL_TILES, 1)
    bits = random_keys.uniform((1 + channels, height // side, 1, width // side, 1)) < 0.5
    pattern = _build_pattern(side, feasible_set.norm).to(feasible_set.center)
    tiles = torch.where(bits[:, :1], pattern[:, None], pattern.T[:, None])
    tiles = torch.where(bits[:, 1:], tiles, -tiles).flatten(4).flatten(2, 3)
    left, top = width % side // 2, height % side // 2
    padding = left, width % side - left, top, height % side - top
    return _scale_to_budget(feasible_set, F.pad(tiles, padding))


def _move_mass(
    feasible_set: FeasibleSet, best: Tensor, side: int, random_numbers: Tensor
) -> Tensor:
    """Clear the perturbation in one square, and add its mass to another as the pattern."""
    power, channels = 2 if feasible_set.norm == "l2" else 1, best.shape[1]

    def compute_mass(values: Tensor) -> Tensor:
        return (values.square() if power == 2 else values.abs()).sum(2, keepdim=True)

    def scale_to_mass(values: Tensor, mass: Tensor | float) -> Tensor:
        return values * (mass / compute_mass(values).clamp_min(_MIN_NORM**power)) ** (1 / power)

    delta = (best - feasible_set.center).flatten(2)
    budget = broadcast_per_sample(feasible_set.eps**power, delta)
    slack = (budget - compute_mass(delta).sum(1, keepdim=True)).clamp_min(0)
    destination = _sample_square(feasible_set, side, random_numbers[:, 0])
    source = _sample_square(feasible_set, side, random_numbers[:, 1])
    current = delta.gather(2, destination)
    delta.scatter_(2, destination, 0)  # so that an overlap counts once
    mass = compute_mass(current) + compute_mass(delta.gather(2, source)) + slack / channels
    if feasible_set.norm == "l1":  # the excess makes the projection sparsify the other pixels
        mass *= channels
    pattern = _build_pattern(side, feasible_set.norm).to(best)
    patterns = pattern.flatten().where(random_numbers[:, 2:3, None] < 0.5, pattern.T.flatten())
    signs = (random_numbers[:, 3:, None] - 0.5).sign_()
    values = scale_to_mass(scale_to_mass(current, 1.0).addcmul_(patterns, signs), mass)
    delta.scatter_(2, source, 0).scatter_(2, destination, values)
    return _scale_to_budget(feasible_set, delta.view(best.shape))


def _scale_to_budget(feasible_set: FeasibleSet, delta: Tensor) -> Tensor:
    if feasible_set.mask is not None:
        delta *= feasible_set.mask
    if feasible_set.norm == "l1":
        return feasible_set.project(delta.add_(feasible_set.center))
    scale = feasible_set.eps / compute_norm(delta, "l2").clamp_min(_MIN_NORM)
    delta *= broadcast_per_sample(scale, delta)
    return feasible_set.clip(delta.add_(feasible_set.center))


@cache
def _build_pattern(side: int, norm: str) -> Tensor:
    """Return the paper's eta: a positive peak above a negative one, of unit norm."""

    def build_peak(height: int) -> Tensor:
        y, x = ((torch.arange(size) - size // 2).abs() for size in (height, side))
        rings = torch.arange(side // 2 + 1, 0, -1, dtype=torch.float64)
        ring_values = (rings ** (-2 if norm == "l2" else -4)).cumsum(0).flip(0)
        return normalize_direction(ring_values[torch.maximum(y[:, None], x)][None], norm)

    half = side // 2
    peaks = [build_peak(half), -build_peak(side - half)] if half else [build_peak(1)]
    return normalize_direction(torch.cat(peaks, 1), norm)[0]


# Square positions


def _sample_square(feasible_set: FeasibleSet, side: int, random_number: Tensor) -> Tensor:
    """Return the flat pixel indices of a random square that intersects the mask, per channel."""
    row_count, channels, height, width = feasible_set.center.shape
    if feasible_set.mask is None:
        column_count = width - side + 1
        position = (random_number * ((height - side + 1) * column_count)).long()
        corner = position + position // column_count * (side - 1)
    else:
        counts = feasible_set.mask.any(1).expand(row_count, height, width).flatten(1).cumsum(1)
        center = (counts <= random_number[:, None] * counts[:, -1:]).sum(1)
        top = (center // width - side // 2).clamp_(0, height - side)
        corner = top * width + (center % width - side // 2).clamp_(0, width - side)
    indices = corner[:, None, None] + _build_offsets(side, width, corner.device)
    return indices.expand(-1, channels, -1)


@cache
def _build_offsets(side: int, width: int, device: torch.device) -> Tensor:
    offsets = torch.arange(side, device=device)
    return (offsets[:, None] * width + offsets).flatten()
