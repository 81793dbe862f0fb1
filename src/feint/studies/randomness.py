"""Repeats a stochastic attack on each image, to measure how its outcome varies with the seed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.core import validation
from feint.core.attack import Attack
from feint.core.task import Classifier
from feint.core.vector_goal import VectorGoal
from feint.engine.model import check_single_label
from feint.errors import FeintError
from feint.evaluation.report import Rate
from feint.runs.runner import run_attack

_MAX_VALUES_PER_CALL = 2**23


@dataclass(frozen=True)
class RandomnessResult:
    """The outcome of every repeat. Each tensor has shape (images, repeats).

    Attributes:
        success: True where the repeat turned a correctly classified image adversarial.
        trials: The trials that it used, or its queries if the attack does not count trials.
        prediction: The predicted class of its output.
    """

    success: Tensor
    trials: Tensor
    prediction: Tensor

    def get_success_rate(self, index: int) -> Rate:
        """Return the rate of successful repeats on the image at `index`."""
        return Rate(int(self.success[index].sum()), self.success.shape[1])

    def list_trial_counts(self, index: int) -> list[int]:
        """Return the trials of each successful repeat on the image at `index`."""
        return self.trials[index, self.success[index]].tolist()

    def list_adversarial_classes(self, index: int) -> list[int]:
        """Return the distinct predictions of the successful repeats on the image at `index`."""
        return sorted(set(self.prediction[index, self.success[index]].tolist()))


def randomness_study(
    attack: Attack,
    model: Classifier,
    images: Any,
    labels: Any = None,
    *,
    repeats: int = 20,
    **options: Any,
) -> RandomnessResult:
    """Attack each image several times, with independent random draws.

    Args:
        attack: A stochastic attack.
        model: The classifier.
        images: A tensor or an array of shape (batch, channels, height, width), in [0, 1].
        labels: Class indices of shape (batch,). Defaults to the clean predictions.
        repeats: The number of repeats per image.
        **options: Passed to `run_attack`.

    Returns:
        The success, trial count and prediction of every repeat.

    Example:
        >>> attack = attacks.Square(eps=0.1, queries=20)
        >>> feint.randomness_study(attack, model, images, labels, repeats=3).success.shape
        torch.Size([8, 3])
    """
    validation.check_count("repeats", repeats)
    check_single_label(model, "randomness_study")
    if isinstance(goal := options.get("goal"), VectorGoal):
        raise FeintError(f"randomness_study does not support goal={type(goal).__name__}.")
    images = validation.check_images(images)
    if not (image_count := len(images)):
        raise FeintError("There are no images to repeat the attack on.")
    if labels is not None:
        labels = validation.check_integers("labels", labels, image_count)
    outputs, batch_size = [], max(1, _MAX_VALUES_PER_CALL // images[0].numel())
    # Random draws depend on the image id, so each repeat gets its own id.
    for ids in torch.arange(image_count * repeats).split(batch_size):
        indices = ids // repeats
        batch_labels = None if labels is None else labels[indices]
        result = run_attack(attack, model, images[indices], batch_labels, ids=ids, **options).result
        trials = attack.trials(result) if hasattr(attack, "trials") else result.queries
        outputs.append((result.success & result.correct, trials, result.prediction))
    return RandomnessResult(
        *(torch.cat(parts).view(image_count, repeats).cpu() for parts in zip(*outputs, strict=True))
    )
