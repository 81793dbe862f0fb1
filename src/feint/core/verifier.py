"""The verifier, which alone decides whether a candidate is an adversarial example."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core import majority_vote
from feint.core.batch import select_rows
from feint.core.config import RunConfig
from feint.core.constraints import FeasibleSet
from feint.core.criteria import Criterion
from feint.core.result import Result, Status
from feint.engine.prepared_model import PreparedModel
from feint.ops.norms import compute_norm
from feint.ops.quantization import LEVELS, LEVELS_16_BIT, are_quantized, quantize

_MAX_REPEATED_EXAMPLES = 16
_PIXEL_ROUND_OFF = 5e-7


class Verifier:
    """Keeps, for each image of a shard, the best candidate that the unmodified model has scored.

    Images and logits are only ever updated together, so every outcome comes from a pass of the
    user's model over exactly the pixels that are returned.

    Attributes:
        minimized_norm: If set, the best candidate is the nearest adversarial one in this norm.
            Otherwise it is the one with the largest margin.
        has_error: The model gave NaN or infinite outputs for the image or for a candidate.
        is_correct: The model is correct on the clean image.
        is_success: A candidate has met the criterion.
        candidate_score: The best candidate's margin, or minus its distance.
        cost: The queries that `submit` takes for an image.
    """

    def __init__(
        self,
        engine: PreparedModel,
        clean_images: Tensor,
        clean_logits: Tensor,
        criterion: Criterion,
        minimized_norm: str | None = None,
    ) -> None:
        self.engine, self.criterion, self.minimized_norm = engine, criterion, minimized_norm
        self.clean_images, self.clean_logits = clean_images, clean_logits
        self.images, self.logits = clean_images.clone(), clean_logits.clone()
        self.has_error = ~clean_logits.isfinite().all(1)
        self.is_correct = criterion.is_correct(clean_logits) & ~self.has_error
        self.is_success = torch.zeros_like(self.is_correct)
        self.candidate_score = torch.full_like(clean_logits[:, 0], -math.inf)
        self.cost = majority_vote.CANDIDATE_DRAWS if engine.properties.is_stochastic else 1

    def submit(self, index: Tensor, images: Tensor) -> Tensor:
        """Score one candidate for each of the distinct images `index`, and keep the better ones.

        Returns:
            Each candidate's verified margin, which is positive for an adversarial example.
        """
        logits = self._query(index, images, majority_vote.CANDIDATE_DRAWS, rank=0)
        is_finite = logits.isfinite().all(1)
        self.has_error[index] |= ~is_finite
        score = margin = self.compute_verified_margin(index, logits).where(is_finite, -math.inf)
        if self.minimized_norm:
            clean = self.clean_images[index]
            distance = compute_norm(images - clean, self.minimized_norm).to(margin.dtype)
            # Among failures only the rounded clean image is kept: a quantized search returns it.
            rounded = torch.stack([quantize(clean, levels) for levels in (LEVELS, LEVELS_16_BIT)])
            is_rounded = (images == rounded).flatten(2).all(2).any(0) & is_finite
            score = torch.full_like(margin, -math.inf)
            score.masked_fill_(is_rounded, torch.finfo(margin.dtype).min)
            score = torch.where(margin > 0, -distance, score)
        candidates = index, images, logits, score, margin > 0
        is_better = score > self.candidate_score[index]
        self._store(*(candidates if is_better.all() else select_rows(candidates, is_better)))
        return margin

    def compute_round_off(self, index: Tensor, logits: Tensor) -> Tensor:
        """Return the error that another batch size could cause in the margin of `logits`."""
        scale = torch.maximum(logits.abs(), self.clean_logits[index].abs()).amax(1)
        if self.engine.output_kind != "logits":
            scale = scale + 1  # the rounding of a probability, after the logarithm
        return scale * self.engine.properties.round_off

    def compute_verified_margin(self, index: Tensor, logits: Tensor) -> Tensor:
        """Return the margin beyond round-off, so that a success holds at any batch size."""
        margin = select_rows(self.criterion, index).compute_margin(logits)
        return margin - self.compute_round_off(index, logits)

    def check_repeatability(self, max_queries: int | None) -> None:
        """Mark the model as stochastic if a repeated query changes the outcome for an example.

        Labels and saturated probabilities hide noise everywhere but near the decision boundary.
        """
        engine = self.engine
        is_saturated = engine.output_kind != "logits" and bool((self.clean_logits == 0).any())
        if engine.properties.is_stochastic or not (engine.output_kind == "labels" or is_saturated):
            return
        is_eligible = self.is_success & (engine.queries < (max_queries or math.inf))
        if len(index := is_eligible.nonzero().flatten()[:_MAX_REPEATED_EXAMPLES]):
            logits = engine.compute_reference_logits(self.images[index], index)
            if (select_rows(self.criterion, index).compute_margin(logits) <= 0).any():
                engine.properties = replace(engine.properties, is_stochastic=True)

    def copy_without_candidates(self, minimized_norm: str | None = None) -> "Verifier":
        """Return a verifier of the same images, for a search whose candidates are kept apart."""
        clean = self.clean_images, self.clean_logits
        return Verifier(self.engine, *clean, self.criterion, minimized_norm)

    def merge_candidates(self, other: "Verifier") -> None:
        """Take over the adversarial examples that `other` has verified."""
        index = other.is_success.nonzero().flatten()
        candidates = other.images, other.logits, other.candidate_score, other.is_success
        self._store(index, *select_rows(candidates, index))

    def build_result(
        self,
        feasible_set: FeasibleSet,
        eps: Tensor,
        undecided: Mapping[str, Tensor],
        ids: Tensor,
        config: RunConfig,
    ) -> Result:
        """Return the outcome for each image.

        Args:
            feasible_set: The constraints, which are checked once more.
            eps: Each image's budget.
            undecided: For each reason to distrust a failed search, a mask of its images.
            ids: The images' ids.
            config: The run's configuration.
        """
        distance = compute_norm(self.images - self.clean_images, feasible_set.norm)
        self._check_feasible(feasible_set, distance, eps)
        index, criterion = torch.arange(len(ids), device=distance.device), self.criterion
        if self.engine.properties.is_stochastic:  # draws that the search has not seen
            count = majority_vote.VOTE_DRAWS
            self.logits = self._query(index, self.images, count, rank=count // 2)
            self.has_error |= ~self.logits.isfinite().all(1)
        success = self.compute_verified_margin(index, self.logits) > 0
        success &= self.logits.isfinite().all(1)
        # An error on another candidate does not undo a success, but it does invalidate a distance.
        has_error = self.has_error & ~(success & self.is_correct)
        if self.minimized_norm:
            has_error = self.has_error
            distance = distance.where(success | ~(self.is_correct | has_error), math.inf)
        is_unbroken = self.is_correct & ~success & ~has_error
        is_still_correct = criterion.is_correct(self.logits)
        is_on_boundary = criterion.compute_margin(self.logits) > 0
        if criterion.targets is None and not criterion.margin:
            is_on_boundary |= ~is_still_correct
        undecided = {
            **undecided,
            "the best candidate is within round-off of the boundary": is_on_boundary,
        }
        reasons = {"the model gave NaN or infinite scores": has_error}
        reasons |= {reason: mask & is_unbroken for reason, mask in undecided.items()}
        has_reason = torch.stack(list(reasons.values())).any(0)
        statuses = {
            Status.ERROR: has_error,
            Status.ALREADY_WRONG: ~self.is_correct,
            Status.BROKEN: success,
            Status.UNDECIDED: has_reason,
        }
        (clean_prediction, clean_confidence), (prediction, confidence) = (
            config.goal.compute_predictions(logits, criterion)
            for logits in (self.clean_logits, self.logits)
        )
        return Result(
            images=self.images,
            originals=self.clean_images,
            ids=ids,
            labels=criterion.labels,
            targets=criterion.targets,
            clean_prediction=clean_prediction,
            prediction=prediction,
            clean_confidence=clean_confidence,
            confidence=confidence,
            correct=self.is_correct,
            success=success & ~has_error,
            robust=is_unbroken & ~has_reason & is_still_correct,
            status=_select_first_key(statuses, default=Status.NOT_BROKEN),
            reason=_select_first_key(reasons, default=""),
            on_grid=are_quantized(self.images),
            distance=distance,
            queries=self.engine.queries,
            config=config,
        )

    def _store(
        self, index: Tensor, images: Tensor, logits: Tensor, score: Tensor, is_success: Tensor
    ) -> None:
        self.images[index], self.logits[index] = images, logits
        self.candidate_score[index], self.is_success[index] = score, is_success

    def _query(self, index: Tensor, images: Tensor, draw_count: int, rank: int) -> Tensor:
        """Return the model's logits. For a stochastic model, the draw of this `rank` by margin."""
        if not self.engine.properties.is_stochastic:
            return self.engine.compute_reference_logits(images, index)
        draws = majority_vote.draw_logits(self.engine, images, index, draw_count)
        return majority_vote.select_draw(draws, select_rows(self.criterion, index), rank)

    def _check_feasible(self, feasible_set: FeasibleSet, distance: Tensor, eps: Tensor) -> None:
        # Each value may be off by one rounding, and those errors accumulate under the norm.
        size = self.images[0].numel()
        tolerance = {"l2": size**0.5, "l1": size / 8}.get(feasible_set.norm, 1) * _PIXEL_ROUND_OFF
        is_feasible = bool((distance <= eps * (1 + 1e-5) + tolerance).all())
        min_value, max_value = self.images.aminmax()
        if feasible_set.mask is not None:
            outside = (self.images - self.clean_images) * ~feasible_set.mask
            is_feasible &= bool(outside.abs().max() <= _PIXEL_ROUND_OFF)
        if not (is_feasible and min_value >= 0 and max_value <= 1):
            raise AssertionError("The attack left its budget, its mask or [0, 1].")


def _select_first_key(masks: Mapping[Any, Tensor], default: str) -> Any:
    """Return, for each image, the first key whose mask is True there."""
    values = torch.stack(list(masks.values())).cpu().numpy()
    keys = np.array([*map(str, masks), str(default)])
    return keys[np.where(values.any(0), values.argmax(0), -1)]
