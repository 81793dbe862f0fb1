"""Converts a classifier's output to logits of shape (batch, classes)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from feint.errors import FeintError

OutputKind = Literal["logits", "probabilities", "log_probabilities", "labels", "embeddings"]
ScoreKind = OutputKind | Literal["label_probabilities"]
"""`"label_probabilities"` are those of a multi-label model, which do not sum to 1."""

_DEFAULT_CLASS_COUNT = 1024  # for a model that returns labels and has no `class_names`
_SCORE_KEYS = ("logits", "scores", "probabilities", "probs")


def unwrap_scores(output: Any, batch_size: int) -> Tensor:
    """Extract the class scores from a tensor, array, tuple, dict or result object."""
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        named = [output[key] for key in _SCORE_KEYS if key in output]
        output = named[0] if named else _select_scores(dict(output), batch_size)
    elif isinstance(output, list) and output and isinstance(output[0], list | float):
        output = torch.tensor(output)  # parsed JSON
    elif isinstance(output, tuple | list):
        output = _select_scores(dict(enumerate(output)), batch_size)
    if isinstance(output, np.ndarray):
        output = torch.tensor(np.ascontiguousarray(output))
    if not isinstance(output, Tensor):
        raise FeintError(f"The model returned a {type(output).__name__}, not class scores.")
    if not _has_score_shape(output, batch_size):
        raise FeintError(
            f"The model returned shape {tuple(output.shape)} for {batch_size} image(s), but class "
            f"scores have shape ({batch_size}, classes). Does it end in a classifier head?"
        )
    if not output.is_floating_point():
        raise FeintError(
            f"The model returned {output.dtype} values, which look like labels. "
            "Return its scores, or declare outputs='labels' (--outputs labels)."
        )
    return output if output.ndim == 2 else output.reshape(batch_size, -1)


def encode_one_hot(output: Any, batch_size: int, class_names: Sequence[str] | None) -> Tensor:
    """Convert one class index or name per image to one-hot scores."""
    labels = np.asarray(output.cpu() if isinstance(output, Tensor) else output)
    if labels.size != batch_size:
        raise FeintError(f"The model returned shape {labels.shape}, not {batch_size} label(s).")
    index_by_name = {name: index for index, name in enumerate(class_names or ())}
    class_count = len(index_by_name) or _DEFAULT_CLASS_COUNT
    indices = [index_by_name.get(label, label) for label in labels.ravel().tolist()]
    for index in indices:
        if index not in range(class_count):
            raise FeintError(
                f"The model returned the label {index!r}, which is neither a class name nor a "
                f"number from 0 to {class_count - 1}. Pass its classes as class_names=."
            )
    return torch.zeros(batch_size, class_count).scatter_(
        1, torch.tensor(indices).long()[:, None], 1
    )


def _has_score_shape(value: Any, batch_size: int) -> bool:
    if not isinstance(value, Tensor | np.ndarray):
        return False
    if batch_size == 1 and value.ndim < 2:  # `.squeeze()` drops the axis of a batch of one
        return True
    return tuple(value.shape[:1]) == (batch_size,) and all(size == 1 for size in value.shape[2:])


def _select_scores(entries: dict[Any, Any], batch_size: int) -> Any:
    keys = [key for key, value in entries.items() if _has_score_shape(value, batch_size)]
    if len(keys) != 1:
        raise FeintError(
            f"The model returned the entries {list(entries)}, of which {len(keys)} could be the "
            "class scores. Wrap it in a function that returns only the scores."
        )
    return entries[keys[0]]


def infer_output_kind(scores: Tensor, output_op: str | None) -> OutputKind:
    """Infer the kind of `scores` from their values and the operation that produced them."""
    if output_op in ("softmax", "sigmoid"):
        return "probabilities"
    scores = scores[~scores.isnan().any(1)].float()
    if output_op == "layer" or not len(scores):
        return "logits"
    is_in_unit_interval = bool(((scores >= 0) & (scores <= 1)).all())
    if scores.shape[1] == 1:
        if is_in_unit_interval:
            raise FeintError(
                "The model gives one score per image, always between 0 and 1, so it could be a "
                "logit or a probability. Declare it with feint.Model(net, outputs='logits') or "
                "outputs='probabilities' (--outputs on the command line)."
            )
        return "logits"
    if is_in_unit_interval and (scores.sum(1) - 1).abs().max() < 0.01:
        return "probabilities"
    return "log_probabilities" if scores.logsumexp(1).abs().max() < 1e-3 else "logits"


def infer_multi_label_kind(
    scores: Tensor, declared: OutputKind | None, output_op: str | None
) -> ScoreKind:
    """Return whether a multi-label model's `scores` are logits or probabilities."""
    if scores.shape[1] < 2 or output_op in ("softmax", "log_softmax"):
        cause = "has a single output" if scores.shape[1] < 2 else f"ends in a {output_op}"
        raise FeintError(f"The model {cause}, so it is not multi-label. Use the default goal.")
    is_in_unit_interval = not ((scores < 0) | (scores > 1)).any()
    if declared is None and output_op is None and is_in_unit_interval:
        raise FeintError(
            "The scores of the multi-label model are all between 0 and 1, so they could be logits "
            "or probabilities. Declare them with outputs='logits' or outputs='probabilities' "
            "(--outputs)."
        )
    if declared == "probabilities" or (declared is None and output_op == "sigmoid"):
        return "label_probabilities"
    return "logits"


def to_logits(scores: Tensor, kind: ScoreKind, masking_level: float | None = None) -> Tensor:
    """Convert to logits of at least two classes, in at least float32. Embeddings are normalized.

    Logits below `masking_level` stay the lowest, but are raised so that they do not set the scale.
    """
    logits = _convert_scores(scores, kind)
    if masking_level is None:
        return logits
    is_masked, values = (logits <= masking_level) & logits.isfinite(), logits.detach()
    high, low = values.amax(1, True), values.masked_fill(is_masked, math.inf).amin(1, True)
    return torch.where(is_masked, low - (high - low) - high.abs() - 1, logits)


def _convert_scores(scores: Tensor, kind: ScoreKind) -> Tensor:
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    tiny = torch.finfo(scores.dtype).tiny  # a probability of 0 must give a finite logit
    if kind == "embeddings":
        return torch.nn.functional.normalize(scores, dim=1, eps=tiny)
    if kind == "label_probabilities":
        complement = (1 - scores).clamp_min(torch.finfo(scores.dtype).eps / 2)
        return scores.clamp_min(tiny).log() - complement.log()
    if scores.shape[1] == 1:
        if kind == "logits":
            return torch.cat([torch.zeros_like(scores), scores], 1)
        probability = scores if kind == "probabilities" else scores.exp()
        scores, kind = torch.cat([1 - probability, probability], 1), "probabilities"
    if kind == "probabilities":
        return scores.clamp_min(tiny).log()
    if kind == "log_probabilities":
        return scores.masked_fill(scores == -math.inf, math.log(tiny))
    return scores


def find_masking_level(logits: Tensor) -> float | None:
    """Return the threshold below which a logit masks its class, as -1e9 does, or None."""
    level = float(logits.nan_to_num(0, 0, 0).min()) / 2
    is_unmasked = ~(logits <= level)
    if level > -100 or is_unmasked.sum(1).min() < 2:
        return None
    return level if logits[is_unmasked].nan_to_num(0, 0, 0).abs().max() < -level / 50 else None
