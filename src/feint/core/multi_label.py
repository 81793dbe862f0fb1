"""The goal and the criteria for multi-label models, which have one logit per label."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from feint.core import validation
from feint.core.criteria import Criterion, LossName
from feint.core.vector_goal import VectorGoal
from feint.engine.model import MULTI_LABEL, Model
from feint.errors import FeintError

# A search scales its temperature for a soft maximum. All terms of a soft minimum must end above
# zero, so there its bias adds to the distance, and the temperature has to be lower.
_SOFT_MINIMUM_TEMPERATURE_FACTOR = 0.2


@dataclass(frozen=True)
class _MultiLabelCriterion(Criterion):
    """`labels`, `targets` and `thresholds`, which are logits, have the shape (batch, labels)."""

    thresholds: Tensor = field(kw_only=True)

    def compute_loss(self, logits: Tensor, name: LossName) -> Tensor:
        if name == "ce" and self.target_classes is None:
            return self._compute_log_odds(logits)
        return self.compute_target_margin(logits)

    def is_correct(self, logits: Tensor) -> Tensor:
        return ((logits > self.thresholds) == self.labels).all(1)

    def compute_label_margins(self, logits: Tensor, states: Tensor) -> Tensor:
        """Return each logit's distance from its threshold, positive on the side of `states`."""
        return (logits - self.thresholds) * (2 * states - 1) - self.margin

    @abstractmethod
    def _compute_log_odds(self, logits: Tensor) -> Tensor:
        """The log-odds of success, to first order in the odds of each label."""


@dataclass(frozen=True)
class AnyLabelFlip(_MultiLabelCriterion):
    """Met when at least one label is predicted wrongly, by at least `margin`."""

    def compute_margin(self, logits: Tensor) -> Tensor:
        return self.compute_target_margins(logits).amax(1)

    def compute_target_margins(self, logits: Tensor) -> Tensor:
        return self.compute_label_margins(logits, 1 - self.labels)

    def _compute_log_odds(self, logits: Tensor) -> Tensor:
        return self.compute_target_margins(logits).logsumexp(1) + self.margin


@dataclass(frozen=True)
class TargetedLabelFlip(_MultiLabelCriterion):
    """Met when every label is predicted as in `targets`, by at least `margin`."""

    def compute_margin(self, logits: Tensor) -> Tensor:
        return self.compute_label_margins(logits, self.classes).amin(1)

    def compute_soft_margin(self, logits: Tensor, temperature: Tensor) -> Tensor:
        temperature = temperature * _SOFT_MINIMUM_TEMPERATURE_FACTOR
        margins = self.compute_label_margins(logits, self.classes)
        return -(-margins / temperature).logsumexp(1) * temperature[:, 0]

    def _compute_log_odds(self, logits: Tensor) -> Tensor:
        return self.margin - (-self.compute_label_margins(logits, self.classes)).logsumexp(1)


@dataclass(frozen=True)
class MultiLabelGoal(VectorGoal):
    """The goal for a multi-label model: flip any label, or chosen labels while the others hold.

    `labels` and `targets` are 0 or 1, with the shape (images, labels), as are the predictions of
    the result. An image is correct if all of its labels are. The result's confidence is the sigmoid
    of the smallest distance between a logit and its threshold. A model whose `problem_type` is
    `"multi_label_classification"` gets this goal by default.

    Attributes:
        thresholds: The probability above which a label is predicted, for all labels or per label.
        flip: The indices or names of the labels that must flip, while all others keep their value.
            Without `flip` and without `targets`, any one flip is a success.
        margin: The required distance from the thresholds, in logits.

    Example:
        >>> goal = feint.MultiLabelGoal(thresholds=0.7, flip=[2])
        >>> attacks.PGD(eps=0.2)(model, images, goal=goal).prediction.shape
        torch.Size([8, 4])
    """

    kind = "multi_label"

    thresholds: float | Sequence[float] = 0.5
    flip: Sequence[int | str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        values = validation.convert_to_tensor("thresholds", self.thresholds).double()
        if values.ndim > 1 or not (values.numel() and ((values > 0) & (values < 1)).all()):
            raise FeintError(
                "thresholds must be a probability above 0 and below 1, or one per label, not "
                f"{self.thresholds!r}."
            )
        flip: Any = self.flip.tolist() if hasattr(self.flip, "tolist") else self.flip
        flip = flip if isinstance(flip, list | tuple | set | range) else [flip]
        for label in flip:
            is_index = (
                isinstance(label, Integral) and not isinstance(label, bool) and int(label) >= 0
            )
            if not (is_index or isinstance(label, str)):
                raise FeintError(f"flip must list label indices from 0 or names, not {label!r}.")
        vars(self)["thresholds"] = tuple(values.tolist()) if values.ndim else float(values)
        vars(self)["flip"] = tuple(flip)

    def bind_model(self, model: Model) -> tuple[Model, Self]:
        if model.outputs not in (None, "logits", "probabilities"):
            raise FeintError(
                "MultiLabelGoal needs a logit or a probability for each label, and the model has "
                f"outputs={model.outputs!r}."
            )
        names = model.class_names or ()
        for label in self.flip:
            if isinstance(label, str) and names.count(label) != 1:
                raise FeintError(
                    f"flip has {label!r}, which occurs {names.count(label)} times in the model's "
                    "class_names. Give a unique name, or an index."
                )
        flip = {names.index(label) if isinstance(label, str) else int(label) for label in self.flip}
        return self._copy_model(model, problem_type=MULTI_LABEL), replace(self, flip=sorted(flip))

    def check_labels(self, name: str, value: Any, image_count: int) -> Tensor:
        if name == "targets" and self.flip:
            raise FeintError(f"Give either targets or flip={list(self.flip)}, not both.")
        states = validation.convert_to_tensor(name, value)
        if states.ndim != 2 or len(states) != image_count:
            raise FeintError(
                f"For a multi-label model, {name} must have the shape ({image_count}, labels), not "
                f"{tuple(states.shape)}. For a label table, pass goal= to load_images too. To "
                "flip chosen labels, use MultiLabelGoal(flip=...) (--flip)."
            )
        if ((states != 0) & (states != 1)).any():
            raise FeintError(f"For a multi-label model, {name} must contain only 0 and 1.")
        return states.long()

    def check_output_size(self, size: int, labels: Mapping[str, Tensor | None]) -> None:
        counts = {name: rows.shape[1] for name, rows in labels.items() if rows is not None}
        if isinstance(self.thresholds, tuple):
            counts["thresholds"] = len(self.thresholds)
        for name, count in counts.items():
            if count != size:
                raise FeintError(f"{name} is for {count} labels, and the model has {size}.")
        if any(int(label) >= size for label in self.flip):
            raise FeintError(
                f"flip={list(self.flip)} is out of range for a model whose labels are 0 to "
                f"{size - 1}."
            )

    def build_criterion(self, labels: Tensor, targets: Tensor | None = None) -> Criterion:
        """Return the criterion for `labels` and `targets` of shape (batch, labels)."""
        if targets is None and self.flip:
            targets, columns = labels.clone(), list(map(int, self.flip))
            targets[:, columns] = 1 - labels[:, columns]
        thresholds = self._build_logit_thresholds(labels.device).expand(labels.shape)
        criterion_class = AnyLabelFlip if targets is None else TargetedLabelFlip
        return criterion_class(labels, targets, margin=self.margin, thresholds=thresholds)

    def build_error_criterion(self, labels: Tensor, targets: Tensor | None) -> Criterion:
        return MultiLabelGoal(self.thresholds).build_criterion(labels)

    def infer_labels(self, logits: Tensor) -> Tensor:
        return (logits > self._build_logit_thresholds(logits.device)).long()

    def compute_predictions(self, logits: Tensor, criterion: Criterion) -> tuple[Tensor, Tensor]:
        distances = (logits - self._build_logit_thresholds(logits.device)).abs()
        return self.infer_labels(logits), distances.amin(1).sigmoid()

    def matches_prediction(self, outputs: Tensor, prediction: Tensor, tolerance: float) -> bool:
        criterion = self.build_error_criterion(prediction[None], None)
        return bool(criterion.compute_margin(outputs[None]) <= tolerance)

    def format_prediction(self, prediction: Any, class_names: Sequence[str]) -> str:
        names = [
            class_names[index] if index < len(class_names) else f"label {index}"
            for index, state in enumerate(prediction)
            if state
        ]
        return "; ".join(names) or "no label"

    def describe(self, is_targeted: bool) -> str:
        condition = "all labels match the targets" if is_targeted else "any label flips"
        if self.flip:
            condition = f"the labels {list(self.flip)} flip while the others hold"
        if isinstance(self.thresholds, float):
            return f"Multi-label, {condition}, at the threshold {self.thresholds:g}"
        return f"Multi-label, {condition}, at per-label thresholds"

    def _build_logit_thresholds(self, device: torch.device) -> Tensor:
        return torch.tensor(self.thresholds, dtype=torch.float64).logit().float().to(device)
