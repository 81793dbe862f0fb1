"""The Jacobian-based saliency map attack (JSMA)."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import torch
from torch import Tensor

from feint.core.attack import MinimalAttack
from feint.core.batch import Batch, select_rows
from feint.core.constraints import FeasibleSet
from feint.core.criteria import Criterion, log_odds_loss
from feint.core.driver import SearchDriver
from feint.core.fields import Count, DistanceNorm, Range
from feint.ops.norms import compute_norm, normalize_direction

Direction = Literal["both", "increase", "decrease"]

_CANDIDATE_COUNTS = (16, 128, 1024)  # features whose pairs are compared, in successive attempts
_MAX_TABLE_ENTRIES = 2**22


@dataclass(frozen=True, kw_only=True)
class JSMA(MinimalAttack):
    """Greedily changes the most salient pixels until the image is adversarial.

    Jacobian-based saliency map attack ([Papernot et al., 2016](https://arxiv.org/abs/1511.07528)).
    Each step differentiates two terms: the output for the class to reach or leave, and those for
    the other classes. The pair of features that improves both terms, with the largest product of
    the two gains, moves by `theta`. A value can be selected again until it reaches 0 or 1. This is
    the classic L0 baseline: `SigmaZero` finds sparser examples.

    With `weighted`, the outputs are probabilities. The two terms then have the same gradient, and
    a step takes one pass. On logits it takes two, for any number of classes.

    With `eight_bit`, `theta` is rounded to a whole level. Pass images that are already quantized,
    or the distance also counts the pixels that rounding changes.

    Departures from the paper:

    - The defaults differ. The paper's attack is targeted, with
      `JSMA(direction="increase", weighted=False, growth=0, count="values")`.
    - With `direction="both"`, each step also refines the features that have already changed, which
      costs nothing in L0. They follow the gradient, by at most `theta / 2`. That corrects moves
      that the gradient predicted badly, such as those of all three channels of a pixel at once.
    - If no pair improves both terms, as on a model with a single logit, the features with the
      largest total gain move. The paper stops there.
    - After a success, the more salient half of the last step is tried alone.
    - Pairs are compared among the best features, so memory is linear in the pixel count. The
      result is exact unless a bound on the other pairs needs more than 1,024 features.

    Example:
        >>> result = attacks.JSMA()(model, images, labels, targets=(labels + 1) % 4)
        >>> changed_pixel_counts = result.distance
    """

    accepts_vector_goals = False

    norms: ClassVar[tuple[str, ...]] = ("l0",)

    norm: DistanceNorm = "l0"
    steps: Annotated[int, "The maximum number of steps."] = 500
    theta: Annotated[
        float,
        "How far a selected value moves in a step.",
        Range(above=0, max=1, advice="To lower values, pass direction='decrease'."),
    ] = 1.0
    gamma: Annotated[
        float, "The maximum fraction of the pixels or values to change.", Range(above=0, max=1)
    ] = 1.0
    direction: Annotated[
        Direction, "The direction of changes. With 'both', changed features are also refined."
    ] = "both"
    pairs: Annotated[bool, "Select the most salient pair of features, not a single one."] = True
    growth: Annotated[
        float, "Step n also changes the next floor(n * growth) features, by total gain."
    ] = 0.2
    weighted: Annotated[
        bool, "Use probabilities instead of logits, and weight each value by how far it can move."
    ] = True
    count: Count = "pixels"

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        images = half_step = batch.feasible_set.center
        driver.quantize_failures(batch)
        pass_count = 1 if self.weighted else 2
        for step in range(self.steps):
            if (is_active := driver.enforce_query_budget(batch, images, pass_count)) is not None:
                batch, images, half_step = select_rows((batch, images, half_step), is_active)
            if not batch:
                return
            logits, gradients = self._compute_gradients(driver, batch, images)
            driver.verify_candidates(batch, images, logits)
            is_active = driver.get_active_mask(batch)
            if not is_active.all():
                driver.submit(batch, half_step, ~is_active & _are_different(half_step, images))
            images, half_step, has_moved = self._take_step(
                batch.feasible_set, images, gradients, int(step * self.growth)
            )
            is_active &= has_moved
            if not is_active.all():
                batch, images, half_step = select_rows((batch, images, half_step), is_active)
        driver.submit(batch, images)

    def _compute_gradients(
        self, driver: SearchDriver, batch: Batch, images: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the logits, and the gradients of the distinct terms, stacked on axis 0."""
        if self.weighted:  # the log-odds have the probability's direction, but do not saturate
            observation = driver.compute_gradient(batch, images, log_odds_loss)
            return observation.logits, observation.gradient[None]
        row_count = len(batch)
        rows = torch.arange(2 * row_count, device=images.device)
        batch, images = select_rows((batch, images), rows % row_count)
        criterion = _TermCriterion(
            batch.criterion.labels, original=batch.criterion, is_own_class=rows < row_count
        )
        batch = replace(batch, criterion=criterion)
        observation = driver.compute_gradient(batch, images, _compute_term)
        return observation.logits[:row_count], observation.gradient.unflatten(0, (2, row_count))

    def _take_step(
        self, feasible_set: FeasibleSet, images: Tensor, gradients: Tensor, extra_count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images after a step and after its better half, and a mask of moving rows."""
        moved = self._move_all_values(feasible_set, images, gradients)
        moves = moved - images
        gains = gradients * (moves if self.weighted else moves.sign())
        sizes, changes = moves.abs(), (images - feasible_set.center).abs_()
        if feasible_set.norm == "l0":
            gains, sizes, changes = gains.sum(2), sizes.sum(1, keepdim=True), changes.sum(1)
        can_move, changes = sizes.flatten(1) > 0, changes.flatten(1)
        indices, is_selected = self._select_features(gains.flatten(2), can_move, extra_count)
        is_new = is_selected & (changes.gather(1, indices) == 0)
        changed_counts = changes.sign().sum(1, keepdim=True) + is_new.cumsum(1)
        max_count = math.floor(self.gamma * can_move.shape[1] + 1e-9)
        is_selected &= ~is_new | (changed_counts <= max_count)

        if self.direction == "both":
            is_changed = changes.view_as(sizes) > 0
            images = self._refine_values(feasible_set, images, gradients.sum(0) * is_changed)

        def apply_moves(count: int) -> Tensor:
            mask = torch.zeros_like(can_move).scatter_(
                1, indices[:, :count], is_selected[:, :count]
            )
            return moved.where(mask.view_as(sizes), images)

        count = indices.shape[1]
        return apply_moves(count), apply_moves((count + 1) // 2), is_selected.any(1)

    def _refine_values(self, feasible_set: FeasibleSet, images: Tensor, gradient: Tensor) -> Tensor:
        """Return `images` after a step along `gradient` whose largest component is `theta / 2`."""
        images = images.add(normalize_direction(gradient, "linf"), alpha=self.theta / 2)
        return feasible_set.quantize(feasible_set.clip(images))

    def _move_all_values(
        self, feasible_set: FeasibleSet, images: Tensor, gradients: Tensor
    ) -> Tensor:
        """Return the value that each feature takes if it is selected."""
        theta = self.theta
        if feasible_set.is_quantized:
            theta = max(round(theta * feasible_set.levels), 1) / feasible_set.levels
        if self.direction != "both":
            return feasible_set.clip(images + (theta if self.direction == "increase" else -theta))
        # A changed value moves further from the clean image, which prevents oscillation.
        signs = (images - feasible_set.center).sign_().mul_(2).add_(gradients.sum(0).sign_())
        return feasible_set.clip(images.add(signs.sign_(), alpha=theta))

    def _select_features(
        self, gains: Tensor, can_move: Tensor, extra_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return each row's feature indices, best first, and a mask of those to change."""
        count = min(1 + self.pairs, can_move.shape[1])
        gains.masked_fill_(~can_move, -math.inf)
        if self.weighted:  # saliency is the squared gain, so the best features form the best pair
            best = gains[0].topk(min(count + extra_count, can_move.shape[1]))
            return best.indices, best.values > 0
        own, others = gains
        totals = own + others
        indices, is_salient = (find_best_pair if count == 2 else _find_best_feature)(own, others)
        if not is_salient.all():
            indices = indices.where(is_salient[:, None], totals.topk(count).indices)
        best_totals, order = totals.gather(1, indices).sort(dim=1, descending=True, stable=True)
        extra = totals.scatter_(1, indices, -math.inf).topk(min(extra_count, own.shape[1] - count))
        return (
            torch.cat([indices.gather(1, order), extra.indices], 1),
            torch.cat([is_salient[:, None] | (best_totals > 0), extra.values > 0], 1),
        )


@dataclass(frozen=True, kw_only=True)
class _TermCriterion(Criterion):
    """Marks which of the two terms of the saliency map each row differentiates."""

    original: Criterion
    is_own_class: Tensor

    def compute_margin(self, logits: Tensor) -> Tensor:
        return self.original.compute_margin(logits)


def _compute_term(logits: Tensor, criterion: Criterion) -> Tensor:
    assert isinstance(criterion, _TermCriterion)
    original = criterion.original
    signed = -logits if original.targets is None else logits
    own = signed.gather(1, original.classes[:, None])[:, 0]
    return own.where(criterion.is_own_class, own - signed.sum(1))


def find_best_pair(own: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Find each row's most salient pair of features.

    A product is at most the square of the mean of its factors. Features are therefore ranked by
    their mean gain, and the candidate list grows until that bound excludes all other pairs.

    Args:
        own: Each feature's gain for the class to reach or leave, shape (batch, features). It is
            minus infinity for a feature that cannot be selected.
        others: The same for the other classes.

    Returns:
        Feature indices of shape (batch, 2), and a mask of the rows with a positive saliency.
    """
    own, others = _normalize_gains(own), _normalize_gains(others)
    means = (own + others) / 2
    pairs, saliency = own.new_zeros((len(own), 2), dtype=torch.long), own.new_zeros(len(own))
    is_active = (own.amax(1) > 0) & (others.amax(1) > 0)
    for size in (min(count, own.shape[1]) for count in _CANDIDATE_COUNTS):
        if not is_active.any():
            break
        for rows in is_active.nonzero().flatten().split(_MAX_TABLE_ENTRIES // size**2):
            top_means, indices = means[rows].topk(size)
            top_gains = own[rows[:, None], indices], others[rows[:, None], indices]
            table = _compute_saliency(*(gains[:, None] + gains[..., None] for gains in top_gains))
            saliency[rows], best = table.triu_(1).flatten(1).max(1)
            pairs[rows] = indices.gather(1, torch.stack([best // size, best % size], 1))
            may_improve = top_means[:, 0] + top_means[:, -1] > saliency[rows].sqrt()
            is_active[rows] = may_improve & (size < own.shape[1])
    return pairs, saliency > 0


def _find_best_feature(own: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    saliency, indices = _compute_saliency(_normalize_gains(own), _normalize_gains(others)).max(1)
    return indices[:, None], saliency > 0


def _compute_saliency(own: Tensor, others: Tensor) -> Tensor:
    """Return the product of the gains where both are positive. It overwrites its arguments."""
    return own.clamp_min_(0).mul_(others.clamp_min_(0))


def _normalize_gains(gains: Tensor) -> Tensor:
    """Scale each row's maximum to 1, which prevents underflow and tightens the bound on pairs."""
    max_gain = gains.amax(1, keepdim=True)
    return gains / max_gain.where(max_gain > 0, 1)


def _are_different(first: Tensor, second: Tensor) -> Tensor:
    return compute_norm(first - second, "linf") > 0
