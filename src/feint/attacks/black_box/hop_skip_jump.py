"""The HopSkipJump attack, which needs only the predicted label."""

import math
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from feint.attacks.black_box.finite_differences import build_probes, sample_signs
from feint.attacks.black_box.oracle import NO_START, Oracle
from feint.core import validation
from feint.core.attack import MinimalAttack
from feint.core.batch import Batch, copy_rows, select_rows
from feint.core.driver import SearchDriver
from feint.core.fields import FromFile, Range
from feint.core.task import Task
from feint.errors import FeintError, add_error_context
from feint.ops.norms import broadcast_per_sample, compute_norm, normalize_direction

_MAX_NOISE_ATTEMPTS = 500
_START_BISECTION_STEPS = 6
_QUERIES_PER_DIRECTION, _MAX_DIRECTIONS = 15, 100  # for the search for a nearer starting point
_DIRECTION_RADIUS = 0.9  # of the distance so far
_INITIAL_PROBES, _MIN_PROBES = 40, 3
_PROBE_LENGTH = 0.15  # of the L2 distance
_MOMENTUM = 0.6
_MAX_STEP_ATTEMPTS = 8


@dataclass(frozen=True, kw_only=True)
class HopSkipJump(MinimalAttack):
    """Minimizes the distance along the decision boundary, using only the predicted label.

    [Chen, Jordan and Wainwright, 2020](https://arxiv.org/abs/1904.02144). From any adversarial
    image it bisects to the decision boundary, estimates the normal from the decisions at nearby
    probes, steps along the normal, and bisects again. It ignores any scores, and runs in float32.

    Each image tries `starts`, nearest first, and then up to 500 noise images. Noise reaches few
    classes, so a targeted run usually needs `starts`. An image without an adversarial starting
    point is undecided, with the reason "no starting point".

    Distances are upper bounds that decrease slowly with `queries`, especially on large images and
    stochastic models. If the model has gradients, `DDN` and `FMN` need far fewer passes.

    Departures from the paper:

    - The initial noise has cells of many sizes, since a model tends to assign all fine noise to one
      class, which may be the image's own.
    - A fifteenth of the queries, at most 100, test other noise directions at 0.9 of the distance,
      since a nearer starting point saves many iterations.
    - Probes are random signs with 0.15 of the distance as their length. Longer probes need fewer
      bisection steps.
    - Iteration k takes `40 * sqrt(k)` probes instead of `100 * sqrt(k)`, and the last takes the
      remaining queries. The normal has a momentum of 0.6, which reuses earlier probes.
    - In Linf the step follows the normal instead of its signs, which would weight uncertain values
      like certain ones.
    - The step is halved at most 7 times, and the nearest example of all iterations is returned.
    - With `eight_bit` every query is quantized, and a probe moves each value by at least one level.

    Example:
        >>> result = attacks.HopSkipJump(queries=100, starts=images)(model, images, labels)
        >>> result.distance.shape
        torch.Size([8])
    """

    norms: ClassVar[tuple[str, ...]] = ("l2", "linf")
    requires_gradients: ClassVar[bool] = False
    requires_scores: ClassVar[bool] = False

    queries: Annotated[
        int,
        "The search's queries for each image, excluding the clean and verification passes.",
        Range(1),
    ] = 10_000
    starts: Annotated[
        Tensor | None,
        "Starting images, for example of the target class. Each one that is tried takes a query.",
        FromFile.IMAGES,
    ] = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.starts is not None:
            with add_error_context("The images in starts are invalid:"):
                starts = validation.copy_as_float(validation.check_images(self.starts))
            object.__setattr__(self, "starts", starts)

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        if self.starts is not None and self.starts.shape[1:] != task.shape[1:]:
            raise FeintError(
                f"The starts have shape {tuple(self.starts.shape[1:])} (channels, height, width), "
                f"but the images have {task.shape[1:]}."
            )

    @property
    def max_passes(self) -> int:
        return self.queries

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        run_hop_skip_jump(driver, batch, self.queries, starts=self.starts)


def run_hop_skip_jump(
    driver: SearchDriver, batch: Batch, queries: int, *, starts: Tensor | None = None
) -> Tensor:
    """Spend up to `queries` on each image, and verify its nearest example.

    With a finite `eps`, an image stops at its first example within `eps`, and no other is verified.
    `batch` must have one row per image.

    Returns:
        Shape (shard images, 2): each distance after half of `queries`, and at the end.
    """
    with driver.use_float32():  # bfloat16's noise on the boundary exceeds the length of a probe
        oracle = Oracle.create(driver, batch.fork("hop skip jump"), queries)
        _find_starting_points(oracle, starts)
        _improve_starting_points(oracle, min(queries // _QUERIES_PER_DIRECTION, _MAX_DIRECTIONS))
        driver.mark_undecided(NO_START, batch.index[oracle.distance.isinf()])
        distances = _search_boundary(select_rows(oracle, oracle.distance.isfinite()), queries)
    driver.quantize_failures(batch)
    return distances


def _find_starting_points(oracle: Oracle, starts: Tensor | None) -> None:
    """Query `starts`, nearest first, and then noise, until each row has an adversarial image."""
    center, nearest = oracle.box.center, oracle.nearest
    starts = center[:0] if starts is None else starts.to(center)
    order = torch.cdist(center.flatten(1), starts.flatten(1)).argsort(stable=True)
    for attempt in range(len(starts) + _MAX_NOISE_ATTEMPTS):
        is_missing = oracle.distance.isinf() & (oracle.remaining_queries > 0)
        if not is_missing.any():
            break
        missing = select_rows(oracle, is_missing)
        if attempt < len(starts):
            missing.query_points(starts[order[is_missing, attempt]])
        else:
            missing.query_points(_sample_noise(missing, attempt))
        nearest.images[is_missing] = missing.nearest.images
        nearest.score[is_missing] = missing.nearest.score
    oracle.query_limit.masked_fill_(oracle.distance.isinf(), 0)


def _improve_starting_points(oracle: Oracle, direction_count: int) -> None:
    """Bisect to the boundary, and then test other noise directions at one query each."""
    box = oracle.box
    _bisect_to_boundary(oracle, oracle.nearest.images, _START_BISECTION_STEPS)
    for attempt in range(direction_count):
        signs = (_sample_noise(oracle, -1 - attempt) - 0.5).sign_()
        direction = normalize_direction(box.compute_slack(signs).sign_().mul_(signs), box.norm)
        radius = _DIRECTION_RADIUS * oracle.distance.nan_to_num(posinf=0)
        oracle.query_points(box.center.addcmul(direction, broadcast_per_sample(radius, direction)))


def _sample_noise(oracle: Oracle, attempt: int) -> Tensor:
    """Return uniform noise in cells whose height and width depend on `attempt`."""
    center = oracle.box.center
    _, channels, height, width = center.shape
    y_shift = attempt % height.bit_length()
    x_shift = (attempt + attempt // height.bit_length()) % width.bit_length()
    shape = channels, ((height - 1) >> y_shift) + 1, ((width - 1) >> x_shift) + 1
    cells = oracle.batch.random_keys.fork("noise").fork(attempt).uniform(shape).to(center)
    cells = cells.index_select(2, torch.arange(height, device=center.device) >> y_shift)
    return cells.index_select(3, torch.arange(width, device=center.device) >> x_shift)


def _search_boundary(oracle: Oracle, queries: int) -> Tensor:
    """Iterate until every row is at its query limit. Return what `run_hop_skip_jump` returns."""
    norm, sqrt_dimension = oracle.box.norm, math.sqrt(oracle.box.center.shape[1:].numel())
    # Just near enough to the boundary that probes fall on both sides of it.
    bisection_steps = math.ceil(math.log2(sqrt_dimension / _PROBE_LENGTH))
    reserved = bisection_steps + 2  # the queries that an iteration takes after its probes
    points, iteration = oracle.nearest.images.clone(), 0
    normal = torch.zeros_like(points)
    distances = points.new_full((len(oracle.driver.clean_images), 2), math.inf)
    while oracle.batch:
        iteration += 1
        points = _bisect_to_boundary(oracle, points, bisection_steps)
        is_first_half = (2 * oracle.remaining_queries >= queries) | (iteration == 1)
        distances[oracle.batch.index[is_first_half], 0] = oracle.distance[is_first_half]
        distances[oracle.batch.index, 1] = oracle.distance
        oracle.submit_nearest(oracle.remaining_queries < reserved + _MIN_PROBES)
        if not (is_active := oracle.remaining_queries >= reserved + _MIN_PROBES).all():
            oracle, points, normal = select_rows((oracle, points, normal), is_active)
        if not oracle.batch:
            break
        available = oracle.remaining_queries - reserved
        scheduled = int(_INITIAL_PROBES * math.sqrt(iteration))
        probe_counts = torch.where(available < 1.5 * scheduled + reserved, available, scheduled)
        estimate = _estimate_normal(oracle, points, probe_counts, iteration)
        normal = normalize_direction(estimate, "l2").add_(normal, alpha=_MOMENTUM)
        step_size = compute_norm(points - oracle.box.center, norm) / math.sqrt(iteration)
        if norm == "linf":  # the L2 norm of the paper's sign vector
            step_size *= sqrt_dimension
        step = normalize_direction(normal, "l2").mul_(broadcast_per_sample(step_size, points))
        points = _take_step(oracle, points, step)
    return distances


def _bisect_to_boundary(oracle: Oracle, points: Tensor, steps: int) -> Tensor:
    """Move adversarial `points` toward the clean images, by scaling in L2 and clipping in Linf."""
    center, norm = oracle.box.center, oracle.box.norm
    delta = points - center
    distance = broadcast_per_sample(compute_norm(delta, norm), delta)

    def interpolate_points(fraction: Tensor) -> Tensor:
        fraction = broadcast_per_sample(fraction, delta)
        if norm == "l2":
            return (delta * fraction).add_(center)
        return delta.clamp(-fraction * distance, fraction * distance).add_(center)

    high = torch.ones_like(oracle.nearest.score)
    for step in range(1, steps + 1):
        middle = high - 2.0**-step
        high = middle.where(oracle.query_points(interpolate_points(middle)), high)
    return interpolate_points(high)


def _estimate_normal(
    oracle: Oracle, points: Tensor, probe_counts: Tensor, iteration: int
) -> Tensor:
    """Return the covariance of the decision with random signs, from `probe_counts` probes."""
    box, value_count, device = oracle.box, points[0].numel(), points.device
    distance = broadcast_per_sample(compute_norm(points - box.center, "l2"), points)
    radius = distance * _PROBE_LENGTH / value_count**0.5
    if box.is_quantized:
        radius = radius.clamp_min(1 / box.levels)
    high, low = oracle.render_images(points + radius), oracle.render_images(points - radius)
    center, radius = (high + low) / 2, (high - low) / 2
    sign_sums = points.new_zeros(len(points), 2, value_count)  # of all and of adversarial probes
    successes, row_indices = points.new_zeros(len(points)), torch.arange(len(points), device=device)
    random_keys = oracle.batch.random_keys.fork(iteration)
    for rows, offset, signs in sample_signs(random_keys, points, int(probe_counts.max())):
        is_queried = offset + torch.arange(signs.shape[1], device=device) < probe_counts[rows, None]
        probes = build_probes(center[rows], radius[rows], signs)
        probes = probes if is_queried.all() else probes[is_queried.flatten()]
        if not len(probes):
            continue
        probe_rows = row_indices[rows].repeat_interleave(is_queried.sum(1))
        is_adversarial = torch.zeros_like(is_queried)
        is_adversarial[is_queried] = oracle.classify_images(box.quantize(probes), probe_rows)
        sign_sums[rows] += torch.stack([is_queried, is_adversarial], 1).to(signs) @ signs
        successes[rows] += is_adversarial.sum(1)
    # If all decisions are equal the covariance is zero, and the paper uses the uncentered mean.
    is_mixed = (successes > 0) & (successes < probe_counts)
    baseline = torch.where(is_mixed, successes / probe_counts, 0.5)
    return (sign_sums[:, 1] - baseline[:, None] * sign_sums[:, 0]).view(points.shape) * radius


def _take_step(oracle: Oracle, points: Tensor, step: Tensor) -> Tensor:
    """Halve each row's `step` until it ends on an adversarial point. If none does, do not move."""
    result, is_pending = points.clone(), oracle.remaining_queries > 0
    for attempt in range(_MAX_STEP_ATTEMPTS):
        trial = oracle.box.clip(points.add(step, alpha=2.0**-attempt))
        is_adversarial = oracle.query_points(trial, is_pending)
        copy_rows((result,), (trial,), is_adversarial)
        is_pending &= ~is_adversarial
        if not is_pending.any():
            break
    return result
