"""The fast adaptive boundary (FAB) attack."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from torch import Tensor

from feint.attacks.target_selection import iterate_ranked_targets
from feint.core.attack import MinimalAttack
from feint.core.batch import Batch, BestIterate, select_best_rows, select_rows
from feint.core.constraints import FeasibleSet
from feint.core.criteria import Criterion
from feint.core.driver import SearchDriver
from feint.core.fields import Range, Steps
from feint.ops.norms import DUAL_NORMS, broadcast_per_sample, compute_norm
from feint.ops.projections import project_onto_hyperplane

_OVERSHOOT = 1.05  # the paper's eta
_MAX_BIAS = 0.1  # alpha_max
_BACKWARD_STEP = 0.1  # 1 - beta
# Multiples of the round-off. An example must also hold on the verifier's logits.
_MIN_MARGIN, _TARGET_MARGIN = 1.5, 3


@dataclass(frozen=True, kw_only=True)
class FAB(MinimalAttack):
    """Minimizes the distance by projecting onto the linearized boundary of each likely class.

    Fast adaptive boundary attack ([Croce and Hein, 2020](https://arxiv.org/abs/1907.02044)), in its
    targeted form. Each step projects the iterate and the clean image onto the linearized decision
    boundary, interpolates between the projections, and moves back toward the clean image after a
    success. A step takes two model passes, in float32, since bfloat16 cannot resolve it.

    Departures from the paper:

    - It makes one run for each target class, with no restarts and no final line search, as in
      AutoAttack.
    - With `targets` or a top-k goal, one run toward that goal replaces the runs toward single
      classes, which would not meet it.
    - It steps beyond the boundary by a few times the round-off, and with `eight_bit` by half a
      level more, so that an example holds at any batch size and after quantization.

    Example:
        >>> result = attacks.FAB(norm="linf", steps=5, rivals=2)(model, images, labels)
        >>> result.distance.shape
        torch.Size([8])
    """

    norms: ClassVar[tuple[str, ...]] = ("l2", "linf", "l1")

    steps: Steps = 100
    rivals: Annotated[
        int, "The number of target classes, taken in order of their logits.", Range(1)
    ] = 9

    @property
    def max_passes(self) -> int:
        return 2 * self.steps * self.rivals

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        run_fab(driver, batch, self.steps, self.rivals)


def run_fab(driver: SearchDriver, batch: Batch, steps: int, rivals: int) -> None:
    """Verify each image's nearest example or, with a finite `eps`, its first one within `eps`."""
    with driver.use_float32():
        for targeted_batch in iterate_ranked_targets(driver, batch, range(rivals)):
            _search_boundary(driver, targeted_batch, steps)


def _search_boundary(driver: SearchDriver, batch: Batch, steps: int) -> None:
    """Make one run for each row. Iterates may exceed `eps`, but candidates may not."""
    is_bounded, images = bool(batch.feasible_set.eps.isfinite().all()), batch.feasible_set.center
    unbounded = replace(batch, feasible_set=batch.feasible_set.with_eps())
    nearest = BestIterate.from_images(driver.clean_images)  # scores are minus distances
    nearest.images[batch.index] = images

    def get_candidates() -> Tensor:
        return batch.feasible_set.clip(nearest.images[batch.index])

    for _ in range(steps):
        if (is_active := driver.enforce_query_budget(batch, get_candidates(), 2)) is not None:
            batch, unbounded, images = select_rows((batch, unbounded, images), is_active)
        if not batch:
            return
        box = unbounded.feasible_set
        observation = driver.compute_gradient(unbounded, images, _compute_target_margin)
        round_off = driver.compute_round_off(batch.index, observation.logits)
        target_margin = observation.loss - _TARGET_MARGIN * round_off
        images = _take_projected_step(box, images, target_margin, observation.gradient)

        logits, candidates = driver.compute_logits(unbounded, images), box.quantize(images)
        margin = batch.criterion.compute_margin(logits)
        distance = compute_norm(candidates - box.center, box.norm)
        is_valid = margin > _MIN_MARGIN * driver.compute_round_off(batch.index, logits)
        is_valid &= distance <= batch.feasible_set.eps
        is_nearest = nearest.update_at(batch.index, candidates, -distance, is_valid)
        is_adversarial = broadcast_per_sample((margin > 0).to(images), images)
        images = images.lerp(box.center, is_adversarial * _BACKWARD_STEP)
        if is_bounded and is_nearest.any():
            driver.submit(batch, get_candidates(), is_nearest)
            is_active = driver.get_active_mask(batch)
            batch, unbounded, images = select_rows((batch, unbounded, images), is_active)
    driver.submit(batch, get_candidates(), select_best_rows(batch.index, batch.feasible_set.eps))


def _compute_target_margin(logits: Tensor, criterion: Criterion) -> Tensor:
    return criterion.compute_target_margin(logits)


def _take_projected_step(
    box: FeasibleSet, images: Tensor, margin: Tensor, gradient: Tensor
) -> Tensor:
    """Interpolate the projections of `images` and the clean images onto the linearized boundary."""

    def project_point(point: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
        gain = -margin.to(point).nan_to_num(0, 0, 0)
        step = project_onto_hyperplane(gradient, gain, point - box.low, box.high - point, box.norm)
        return point.add(step, alpha=_OVERSHOOT), compute_norm(step, box.norm)

    if box.is_quantized:  # without half a level more, rounding would undo the last small steps
        margin = margin - compute_norm(gradient, DUAL_NORMS[box.norm]) / (2 * box.levels)
    clean_margin = margin + (box.center - images).mul_(gradient).flatten(1).sum(1)
    projection, distance = project_point(images, margin)
    clean_projection, clean_distance = project_point(box.center, clean_margin)
    bias = (distance / (distance + clean_distance)).nan_to_num_(0).clamp_max_(_MAX_BIAS)
    return box.clip(projection.lerp_(clean_projection, broadcast_per_sample(bias, images)))
