"""Measures how adversarial examples transfer to a model that the attack never queried."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.auxiliary import compute_victim_logits
from feint.core.result import Result
from feint.core.task import Classifier
from feint.core.vector_goal import VectorGoal
from feint.engine.ensemble import Ensemble
from feint.engine.model import Model
from feint.errors import FeintError


@dataclass(frozen=True)
class Transfer:
    """The outcome of an attack's images on a victim.

    Attributes:
        correct: Shape (batch,), True where the victim classifies the clean image correctly.
        success: Shape (batch,), True where, in addition, the returned image meets the attack's
            goal on the victim.
    """

    correct: Tensor
    success: Tensor

    @property
    def rate(self) -> float:
        """The fraction of successes among the `correct` images, or NaN if there are none."""
        return float(self.success.sum() / self.correct.sum())

    def compute_score(self, distance: Tensor) -> float:
        """Return the mean of 1 / `distance` over the `correct` images, with 0 for a failure.

        This is the score of Liu, Zhang and Zhang, 2023 (<https://arxiv.org/abs/2201.01102>). It
        compares attacks that spend different budgets on different images.

        Args:
            distance: Shape (batch,), the size of each perturbation. The paper measures Linf in
                8-bit levels. An image with a distance of 0 or NaN counts as a failure.

        Returns:
            The score, or NaN if no image is `correct`.

        Raises:
            FeintError: `distance` does not have one value per image.

        Example:
            >>> result = attacks.DTMIFGSM(eps=16 / 255)(model, images, labels, seed=0)
            >>> transfer(result, model).compute_score(255 * result.distance) >= 0
            True
        """
        if distance.shape != self.success.shape:
            raise FeintError(
                f"distance must have one value per image, shape {tuple(self.success.shape)}, not "
                f"{tuple(distance.shape)}."
            )
        rewards = torch.where(self.success & (distance > 0), 1 / distance, 0)
        return float(rewards.sum() / self.correct.sum())


def transfer(result: Result, victim: Classifier) -> Transfer:
    """Evaluate the images of `result` on `victim`.

    Args:
        result: The result of any attack. Its labels, targets and goal define success.
        victim: A `feint.Model`, module or function. If it declares an input size, the images are
            resized to it.

    Returns:
        Per-image masks, and the transfer rate.

    Raises:
        FeintError: `result` has no images, or `victim` lacks a class or gives non-finite scores.

    Example:
        >>> result = attacks.DTMIFGSM(eps=16 / 255)(model, images, labels, seed=0)
        >>> 0 <= transfer(result, model).rate <= 1
        True
    """
    if not result.images.numel():
        raise FeintError("result holds no images to evaluate on the victim.")
    if isinstance(goal := result.config.goal, VectorGoal):
        raise FeintError(f"transfer needs class scores, and result has a {type(goal).__name__}.")
    model = victim if isinstance(victim, Model) else Model(victim)
    model = model if model.access == "labels" else Ensemble([model])  # which resizes its input
    clean_logits, logits = compute_victim_logits(model, result)
    criterion = result.config.goal.build_criterion(result.labels, result.targets)
    class_count = logits.shape[1]
    if (max_class := int(criterion.classes.max())) >= class_count:
        raise FeintError(f"{model.name} has {class_count} classes, and so no class {max_class}.")
    if not (clean_logits.isfinite().all() and logits.isfinite().all()):
        raise FeintError(f"{model.name} gave NaN or infinite scores, so it has no transfer rate.")
    correct = criterion.is_correct(clean_logits)
    return Transfer(correct, correct & (criterion.compute_margin(logits) > 0))
