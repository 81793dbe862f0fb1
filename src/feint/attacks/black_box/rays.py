"""The RayS attack, which needs only the predicted label."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, product
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from feint.attacks.black_box.oracle import NO_START, Oracle
from feint.core.attack import MinimalAttack
from feint.core.batch import Batch, copy_rows, select_rows
from feint.core.driver import SearchDriver
from feint.core.fields import DistanceNorm, Range
from feint.ops.norms import broadcast_per_sample

_MAX_START_ATTEMPTS = 200
_TOLERANCE = 0.15  # of the radius, times the square root of the block's fraction of the image
_MIN_GAIN = 0.25  # of the tolerance
_DECREMENT_GROWTH = 3


@dataclass(frozen=True, kw_only=True)
class RayS(MinimalAttack):
    """Minimizes the Linf distance by flipping blocks of signs, using only the predicted label.

    [Chen and Gu, 2020](https://arxiv.org/abs/2006.12792). The perturbation is a radius times a
    vector of signs. One query tests whether flipping a block of signs gives an example at a smaller
    radius, and only then is the new radius searched. Once every block has been tried, the blocks
    are halved. It draws no random signs, ignores any scores, and runs in float32.

    It starts from black and white images. An image for which 200 of them are not adversarial is
    undecided, with the reason "no starting point". That is common with a target, for which
    `HopSkipJump` takes `starts`. Blocks outside a mask still take their query.

    Departures from the paper:

    - Blocks are nearly square tiles of one channel, instead of ranges of the flattened image.
    - The radius decreases in growing steps before it is bisected, since most flips gain little.
    - The tolerance of that search shrinks with the block, instead of being 0.001 in L2, and a flip
      must gain a quarter of it.
    - After single values it returns to the largest blocks, and it stops if no flip is accepted.

    Example:
        >>> result = attacks.RayS(queries=50)(model, images, labels)
        >>> result.distance.shape
        torch.Size([8])
    """

    norms: ClassVar[tuple[str, ...]] = ("linf",)
    requires_gradients: ClassVar[bool] = False
    requires_scores: ClassVar[bool] = False

    norm: DistanceNorm = "linf"
    queries: Annotated[
        int,
        "The search's queries for each image, excluding the clean and verification passes.",
        Range(1),
    ] = 10_000

    @property
    def max_passes(self) -> int:
        return self.queries

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        run_rays(driver, batch, self.queries)


@dataclass(frozen=True)
class _RayState:
    """Each row is either refining its radius or testing a block, so all rows share every pass.

    Attributes:
        signs: The direction, with the shape of the images.
        radius: The smallest radius at which `signs` was adversarial, or 1 before the first example.
        benign_radius: The largest radius at which it was not.
        tolerance: The row is refining while the two differ by more than this fraction.
        decrement: The fraction by which the next refinement lowers `radius` at most.
        block_index: The number of blocks tested.
        rejection_count: The number of blocks tested since the last accepted one.
    """

    signs: Tensor
    radius: Tensor
    benign_radius: Tensor
    tolerance: Tensor
    decrement: Tensor
    block_index: Tensor
    rejection_count: Tensor


def run_rays(driver: SearchDriver, batch: Batch, queries: int) -> Tensor:
    """Spend up to `queries` on each image, and verify its nearest example.

    With a finite `eps`, an image stops at its first example within `eps`, and no other is verified.
    `batch` must have one row per image.

    Returns:
        Shape (shard images, 2): each distance after half of `queries`, and at the end.
    """
    center = batch.feasible_set.center
    blocks = batch.index.new_tensor(list(islice(_generate_blocks(center.shape[1:]), queries)))
    distances = center.new_full((len(driver.clean_images), 2), math.inf)
    ones, counts = center.new_ones(len(batch)), torch.zeros_like(batch.index)
    # The first block is the whole image, so the first direction is all ones.
    state = _RayState(-torch.ones_like(center), ones, ones, ones, ones, counts, counts)
    oracle, step = Oracle.create(driver, batch.fork("rays"), queries), 0
    with driver.use_float32():  # bfloat16's noise on the boundary exceeds the gain of a flip
        while oracle.batch:
            state, step = _take_step(oracle, state, blocks), step + 1
            index, distance = oracle.batch.index, oracle.distance
            distances[index, int(2 * step > queries) :] = distance[:, None].to(distances)
            is_done = (oracle.remaining_queries <= 0) | (state.rejection_count >= len(blocks))
            if step == _MAX_START_ATTEMPTS:
                is_done |= distance.isinf()
            if is_done.any():
                driver.mark_undecided(NO_START, index[is_done & distance.isinf()])
                oracle.submit_nearest(is_done)
                oracle, state = select_rows((oracle, state), ~is_done)
    driver.quantize_failures(batch)
    return distances


def _take_step(oracle: Oracle, state: _RayState, blocks: Tensor) -> _RayState:
    """Make one query for each row: of a smaller radius, or of its next block's flip."""
    is_testing = state.radius - state.benign_radius <= state.tolerance * state.radius
    block, shape = blocks[state.block_index % len(blocks)], state.signs.shape[1:]
    is_flipped = _build_block_mask(block * is_testing[:, None, None], shape)
    signs = torch.where(is_flipped, -state.signs, state.signs)
    block_fraction = (block[..., 1] - block[..., 0]).prod(1).to(signs) / shape.numel()
    tolerance = _TOLERANCE * block_fraction.sqrt()
    testing_radius = state.radius * (1 - _MIN_GAIN * tolerance * oracle.distance.isfinite())
    midpoint = (state.radius + state.benign_radius) / 2
    refining_radius = midpoint.maximum(state.radius * (1 - state.decrement))
    radius = torch.where(is_testing, testing_radius, refining_radius)
    points = oracle.box.center.addcmul(signs, broadcast_per_sample(radius, signs))
    is_adversarial = oracle.query_points(points)
    is_accepted = is_testing & is_adversarial
    copy_rows((state.signs,), (signs,), is_accepted)
    benign_radius = torch.where(is_testing | is_adversarial, state.benign_radius, radius)
    return _RayState(
        signs=state.signs,
        radius=torch.where(is_adversarial, radius, state.radius),
        benign_radius=benign_radius.masked_fill_(is_accepted, 0),
        tolerance=torch.where(is_accepted, tolerance, state.tolerance),
        decrement=torch.where(is_accepted, tolerance, state.decrement * _DECREMENT_GROWTH),
        block_index=state.block_index + is_testing,
        rejection_count=(state.rejection_count + is_testing).masked_fill_(is_accepted, 0),
    )


def _generate_blocks(shape: Sequence[int]) -> Iterator[tuple[tuple[int, int], ...]]:
    """Yield a (start, stop) pair per axis: for the image, and then for ever finer tiles."""
    channels, height, width = shape
    if channels > 1:
        yield (0, channels), (0, height), (0, width)
    counts = [channels, 1, 1]
    while True:
        edges = (
            [index * size // count for index in range(count + 1)]
            for size, count in zip(shape, counts, strict=True)
        )
        yield from product(*map(pairwise, edges))
        if counts == list(shape):
            return
        axis = 1 if height / counts[1] > width / counts[2] else 2
        counts[axis] = min(2 * counts[axis], shape[axis])


def _build_block_mask(blocks: Tensor, shape: Sequence[int]) -> Tensor:
    """Convert `blocks` of shape (batch, 3, 2) to masks of shape (batch, *shape)."""
    indices = torch.arange(max(shape), device=blocks.device)
    is_inside = (indices >= blocks[..., :1]) & (indices < blocks[..., 1:])
    channels, rows, columns = (is_inside[:, axis, :size] for axis, size in enumerate(shape))
    return channels[:, :, None, None] & rows[:, None, :, None] & columns[:, None, None]
