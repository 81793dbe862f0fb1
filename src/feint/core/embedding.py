"""The goal and the criterion for embedding models, which are compared by cosine similarity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core import validation
from feint.core.criteria import Criterion
from feint.core.vector_goal import VectorGoal
from feint.engine.model import Model
from feint.errors import FeintError

NO_MATCH = -1
"""The prediction for an embedding that is not above the threshold for any reference."""


@dataclass(frozen=True)
class CosineThreshold(Criterion):
    """Met when the similarity to the row's reference crosses `threshold` by at least `margin`.

    It must rise above `threshold` if there are `targets`, and otherwise fall below it. The outputs
    and `references` are unit vectors, of shape (batch, dimensions).
    """

    references: Tensor = field(kw_only=True)
    threshold: float = field(kw_only=True)

    def compute_similarity(self, embeddings: Tensor) -> Tensor:
        """Return the cosine similarity of each row to its reference, shape (batch,)."""
        return (embeddings * self.references).sum(1)

    def compute_margin(self, logits: Tensor) -> Tensor:
        excess = self.compute_similarity(logits) - self.threshold
        return (-excess if self.targets is None else excess) - self.margin

    def is_correct(self, logits: Tensor) -> Tensor:
        is_match = self.compute_similarity(logits) > self.threshold
        return is_match if self.targets is None else ~is_match


@dataclass(frozen=True)
class EmbeddingGoal(VectorGoal):
    """The goal for an embedding model: dodge the image's own reference, or impersonate another.

    An image matches a reference if their cosine similarity is above `threshold`. `labels` and
    `targets` are indices into `references`. Without `targets`, an image is correct if it matches
    the reference of its label, by default the nearest one, and the attack must undo that match.
    With `targets`, it is correct if it does not match the target, and the attack must make it.

    The result's prediction is the nearest matching reference, or -1 if there is none. Its
    confidence is the cosine similarity to the target or, without one, to the label's reference.

    Attributes:
        references: Embeddings of shape (references, dimensions). They need not be normalized.
        threshold: The cosine similarity that a match must exceed.
        names: One name per reference, for matching labels and for reports.
        margin: The required distance from `threshold`, in cosine similarity.

    Example:
        >>> goal = feint.EmbeddingGoal(model(images[:1]), threshold=0.9)
        >>> attacks.PGD(eps=0.2)(model, images[1:], targets=0, goal=goal).success.shape
        torch.Size([7])
    """

    kind = "embedding"

    references: Any = field(repr=False)
    threshold: float
    names: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        references = validation.convert_to_tensor("references", self.references).cpu().double()
        if references.ndim != 2 or not len(references) or references.shape[1] < 2:
            raise FeintError(
                "references must be embeddings of shape (references, dimensions), not "
                f"{tuple(references.shape)}. For image files, use feint.load_embedding_goal."
            )
        if not (references.isfinite().all() and references.any(1).all()):
            raise FeintError("Each row of references must be finite and nonzero.")
        if not (isinstance(self.threshold, Real) and -1 < self.threshold < 1):
            raise FeintError(
                f"threshold must be a cosine similarity above -1 and below 1, not "
                f"{self.threshold!r}."
            )
        if isinstance(self.names, str) or len(self.names) not in (0, len(references)):
            raise FeintError(
                f"names must list one name for each of the {len(references)} references, not "
                f"{self.names!r}."
            )
        vars(self).update(
            references=tuple(map(tuple, references.tolist())),
            threshold=float(self.threshold),
            names=tuple(map(str, self.names)),
        )

    def bind_model(self, model: Model) -> tuple[Model, Self]:
        names = self.names or map(str, range(len(self.references)))
        return self.declare_embeddings(model, tuple(names)), self

    @classmethod
    def declare_embeddings(cls, model: Model, names: tuple[str, ...] | None) -> Model:
        """Return a copy of `model` that outputs embeddings, with `names` as its class names."""
        if model.outputs not in (None, "embeddings"):
            raise FeintError(
                f"EmbeddingGoal needs embeddings, and the model has outputs={model.outputs!r}. "
                "Load it with outputs='embeddings'."
            )
        return cls._copy_model(model, outputs="embeddings", class_names=names, wordnet_ids=None)

    def check_labels(self, name: str, value: Any, image_count: int) -> Tensor:
        indices = validation.convert_to_tensor(name, value)
        indices = indices.expand(image_count) if not indices.ndim else indices
        indices = validation.check_integers(name, indices, image_count)
        self.check_output_size(len(self.references[0]), {name: indices})
        return indices

    def check_output_size(self, size: int, labels: Mapping[str, Tensor | None]) -> None:
        if size != (dimension_count := len(self.references[0])):
            raise FeintError(
                f"references has {dimension_count} dimensions, and the model's output has {size}."
            )
        for name, indices in labels.items():
            if indices is not None and ((indices < 0) | (indices >= len(self.references))).any():
                raise FeintError(
                    f"{name} run from {int(indices.min())} to {int(indices.max())}, out of range "
                    f"for the references 0 to {len(self.references) - 1}."
                )

    def build_criterion(self, labels: Tensor, targets: Tensor | None = None) -> Criterion:
        """Return the criterion for `labels` and `targets`, which are indices into `references`."""
        references = self._unit_references.to(labels.device)[labels if targets is None else targets]
        return CosineThreshold(
            labels, targets, margin=self.margin, references=references, threshold=self.threshold
        )

    def build_error_criterion(self, labels: Tensor, targets: Tensor | None) -> Criterion:
        return replace(self.build_criterion(labels, targets), margin=0.0)

    def infer_labels(self, logits: Tensor) -> Tensor:
        return self._compute_similarities(logits).argmax(-1)

    def compute_predictions(self, logits: Tensor, criterion: Criterion) -> tuple[Tensor, Tensor]:
        assert isinstance(criterion, CosineThreshold)
        similarity, nearest = self._compute_similarities(logits).max(1)
        prediction = nearest.where(similarity > self.threshold, NO_MATCH)
        return prediction, criterion.compute_similarity(logits)

    def matches_prediction(self, outputs: Tensor, prediction: Tensor, tolerance: float) -> bool:
        scores = [*self._compute_similarities(outputs).tolist(), self.threshold]  # at NO_MATCH
        is_in_range = NO_MATCH <= prediction < len(self.references)
        return bool(is_in_range and scores[int(prediction)] >= max(scores) - tolerance)

    def format_prediction(self, prediction: Any, class_names: Sequence[str]) -> str:
        if prediction == NO_MATCH:
            return "no match"
        return str(self.names[prediction]) if self.names else f"reference {prediction}"

    def format_confidence(self, confidence: float) -> str:
        return f"cosine similarity {confidence:.3f}"

    def describe(self, is_targeted: bool) -> str:
        action = "impersonating" if is_targeted else "dodging"
        return f"Embedding, {action} a reference at the cosine threshold {self.threshold:g}"

    @cached_property
    def _unit_references(self) -> Tensor:
        return F.normalize(torch.tensor(self.references, dtype=torch.float64), dim=1).float()

    def _compute_similarities(self, embeddings: Tensor) -> Tensor:
        return embeddings @ self._unit_references.to(embeddings).T
