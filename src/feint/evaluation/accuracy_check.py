"""Stops an evaluation whose clean accuracy suggests wrong labels or wrong preprocessing."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from feint.core import validation
from feint.core.criteria import Criterion
from feint.core.executor import ShardOutput
from feint.core.result import Status
from feint.core.verifier import Verifier
from feint.errors import FeintError

_MIN_IMAGE_COUNT = 20
_OVERRIDE_HINT = "To continue anyway, pass check_accuracy=False (--no-check-accuracy)."


def check_clean_accuracy(verifier: Verifier) -> None:
    """Raise `FeintError` if the labels look 1-based, or if the accuracy is near chance."""
    _check_logits(
        verifier.criterion,
        verifier.clean_logits,
        ~verifier.has_error,
        verifier.is_correct,
        verifier.engine.has_vector_outputs,
    )


def check_first_outputs(outputs: Iterable[ShardOutput]) -> Iterator[ShardOutput]:
    """Yield `outputs`, and apply the check once they hold enough images. It is for small shards."""
    parts, image_count = [], 0
    for output in outputs:
        result = output.result
        if image_count < _MIN_IMAGE_COUNT:
            is_valid = torch.from_numpy(result.status != Status.ERROR)
            columns = result.labels, output.clean_logits[0], is_valid, result.correct
            parts.append([column.cpu()[is_valid] for column in columns])
            image_count += int(is_valid.sum())
            if image_count >= _MIN_IMAGE_COUNT:
                nonempty_parts = [part for part in parts if len(part[0])]
                labels, logits, is_valid, is_correct = map(
                    torch.cat, zip(*nonempty_parts, strict=True)
                )
                criterion = result.config.goal.build_criterion(labels)
                _check_logits(criterion, logits, is_valid, is_correct)
        yield output


def _check_logits(
    criterion: Criterion,
    logits: Tensor,
    is_valid: Tensor,
    is_correct: Tensor,
    has_vector_outputs: bool = False,
) -> None:
    count, correct_count = int(is_valid.sum()), int(is_correct.sum())
    if count < _MIN_IMAGE_COUNT:
        return
    if has_vector_outputs:  # there is no chance level
        if not correct_count:
            raise FeintError(
                f"The model is correct on none of {count} clean images. Likely causes: labels in "
                "another order than the model's, a wrong threshold, or a missing or repeated "
                f"normalization (mean, std, input_range). {_OVERRIDE_HINT}"
            )
        return
    predictions = logits[is_valid].argmax(1)
    if validation.looks_one_based(criterion.labels[is_valid], predictions):
        raise FeintError(f"{validation.ONE_BASED} {_OVERRIDE_HINT}")
    chance = criterion.top_k / logits.shape[1]
    if correct_count / count <= chance + min(0.08, 2 * chance + 0.02):
        raise FeintError(
            f"The model classifies only {correct_count} of {count} clean images correctly, which "
            "is about chance. Likely causes: labels in another order than the model's classes, a "
            "missing or repeated normalization (mean, std, input_range), or untrained weights. "
            f"{_OVERRIDE_HINT}"
        )
