"""Success criteria, and the losses that attacks maximize to meet them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.errors import FeintError

LossName = Literal["ce", "dlr", "kl", "margin"]
UserLoss = Callable[..., Tensor]

_SATURATED_LOG_ODDS = 50
_LOSS_DATA_ADVICE = (
    "A loss gets any subset of the images, so pass its per-image tensors to the attack as "
    "loss_data={'name': tensor}, and take them as keyword arguments."
)


@dataclass(frozen=True)
class Criterion(ABC):
    """Defines when a model's output counts as adversarial, for each row of a batch.

    A subclass is a frozen dataclass that implements `compute_margin`. Its tensor fields have the
    sample on the first axis, and follow their rows through microbatches, restarts and early
    stopping. Select it with a [`Goal`][feint.Goal].

    Attributes:
        labels: True classes, shape (batch,).
        targets: The classes that a targeted attack must reach, shape (batch,), or None.
        top_k: The number of predictions that count.
        margin: The required margin, in logits.
        target_classes: For each row, the column of `compute_target_margins` that a
            multi-target search pursues, or None. Reaching any other column is a success too.
        clean_logits: The model's logits for the clean images. They are set before the search.
        soft_labels: Class probabilities of shape (batch, classes) for the loss, or None. `labels`
            is then their argmax.
        loss_data: Per-image tensors for the loss, by name.
    """

    labels: Tensor
    targets: Tensor | None = None
    top_k: int = 1
    margin: float = 0.0
    target_classes: Tensor | None = None
    clean_logits: Tensor | None = field(default=None, kw_only=True)
    soft_labels: Tensor | None = field(default=None, kw_only=True)
    loss_data: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)

    @property
    def classes(self) -> Tensor:
        """The target classes or, without them, the labels."""
        return self.labels if self.targets is None else self.targets

    @abstractmethod
    def compute_margin(self, logits: Tensor) -> Tensor:
        """Return a margin of shape (batch,) that is positive exactly for adversarial outputs."""

    def compute_loss(self, logits: Tensor, name: LossName) -> Tensor:
        """Return the loss to maximize, shape (batch,). By default every `name` gives the margin."""
        return self.compute_target_margin(logits)

    def compute_soft_margin(self, logits: Tensor, temperature: Tensor) -> Tensor:
        """Return the margin as a soft maximum over the targets. `temperature` is (batch, 1)."""
        margins = self.compute_target_margins(logits)
        if margins is None:
            return self.compute_margin(logits)
        return (margins / temperature).logsumexp(1) * temperature[:, 0]

    def is_correct(self, logits: Tensor) -> Tensor:
        """Return a mask of shape (batch,), True where the model's output is correct."""
        return self.compute_margin(logits) <= 0

    def compute_target_margins(self, logits: Tensor) -> Tensor | None:
        """Return the margin of each separate way to succeed, or None if there is only one.

        The shape is (batch, targets), with minus infinity in the columns that do not apply.
        """
        return None

    def compute_target_margin(self, logits: Tensor) -> Tensor:
        """Return the margin of `target_classes` or, without them, `compute_margin`."""
        if self.target_classes is None or (margins := self.compute_target_margins(logits)) is None:
            return self.compute_margin(logits)
        return _gather_classes(margins, self.target_classes)


@dataclass(frozen=True)
class _TopKCriterion(Criterion):
    def compute_loss(self, logits: Tensor, name: LossName) -> Tensor:
        if name == "ce":
            return self._compute_log_odds(logits)
        if self.target_classes is None:
            difference = self.compute_margin(logits)
        else:
            difference = self._compute_target_difference(logits, self.target_classes)
        is_targeted = self.targets is not None or self.target_classes is not None
        return difference / _compute_dlr_scale(logits, is_targeted) if name == "dlr" else difference

    def compute_soft_margin(self, logits: Tensor, temperature: Tensor) -> Tensor:
        return self._compute_log_odds(logits / temperature) * temperature[:, 0]

    def is_correct(self, logits: Tensor) -> Tensor:
        if self.top_k == 1:
            return logits.argmax(1) == self.labels
        return (logits.topk(self.top_k).indices == self.labels[:, None]).any(1)

    def compute_target_margin(self, logits: Tensor) -> Tensor:
        if self.target_classes is None:
            return self.compute_margin(logits)
        difference = self._compute_target_difference(logits, self.target_classes)
        return difference - self.margin if self.margin else difference

    def _compute_target_difference(self, logits: Tensor, classes: Tensor) -> Tensor:
        return _gather_classes(logits, classes) - _gather_classes(logits, self.labels)

    def _compute_logit_gap(self, logits: Tensor) -> Tensor:
        """The logit of `classes` minus the k-th largest of the other logits."""
        own, others = split_logits(logits, self.classes)
        return own - (others.amax(1) if self.top_k == 1 else others.topk(self.top_k).values[:, -1])

    @abstractmethod
    def _compute_log_odds(self, logits: Tensor) -> Tensor:
        """Cross-entropy as log-odds, which has its gradient direction and does not saturate."""


@dataclass(frozen=True)
class Misclassification(_TopKCriterion):
    """Met when the label is not among the `top_k` predictions, by at least `margin`."""

    def compute_margin(self, logits: Tensor) -> Tensor:
        return -self._compute_logit_gap(logits) - self.margin

    def compute_target_margins(self, logits: Tensor) -> Tensor | None:
        if self.top_k > 1:
            return None
        own, others = split_logits(logits, self.labels)
        return others - own[:, None] - self.margin

    def _compute_log_odds(self, logits: Tensor) -> Tensor:
        own, others = split_logits(logits, self.labels)
        if self.top_k > 1:  # k classes must overtake the label, so follow the lowest of them
            return -(-others.topk(self.top_k).values).logsumexp(1) - own
        return others.logsumexp(1) - own


@dataclass(frozen=True)
class TargetedMisclassification(_TopKCriterion):
    """Met when the target is among the `top_k` predictions, by at least `margin`."""

    def compute_margin(self, logits: Tensor) -> Tensor:
        return self._compute_logit_gap(logits) - self.margin

    def _compute_log_odds(self, logits: Tensor) -> Tensor:
        own, others = split_logits(logits, self.classes)
        return own - others.logsumexp(1)


@dataclass(frozen=True)
class Goal:
    """Selects a stricter success criterion than a changed prediction.

    For a criterion of your own, subclass it and override `build_criterion`.

    Attributes:
        top_k: The label must leave the `top_k` predictions, or the target must enter them.
        margin: The required margin, in logits. It is Carlini and Wagner's confidence.

    Example:
        >>> result = attacks.PGD(eps=0.2)(model, images, labels, goal=feint.Goal(top_k=2))
        >>> bool(result.success.any())
        True
    """

    top_k: int = 1
    margin: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.top_k, int) or self.top_k < 1:
            raise FeintError(f"top_k must be a positive integer, not {self.top_k!r}.")
        if not 0 <= self.margin < math.inf:
            raise FeintError(f"margin must be 0 or more, not {self.margin!r}.")

    def build_criterion(self, labels: Tensor, targets: Tensor | None = None) -> Criterion:
        """Return the criterion for a batch with these `labels` and `targets`, shape (batch,)."""
        criterion_class = Misclassification if targets is None else TargetedMisclassification
        return criterion_class(labels, targets, self.top_k, self.margin)

    def infer_labels(self, logits: Tensor) -> Tensor:
        """Return the labels of unlabeled images, from `logits` of shape (..., classes)."""
        return logits.argmax(-1)

    def compute_predictions(self, logits: Tensor, criterion: Criterion) -> tuple[Tensor, Tensor]:
        """Return the prediction and the confidence that a result records for each row."""
        return logits.argmax(1), logits.softmax(1).amax(1)

    def format_confidence(self, confidence: float) -> str:
        """Return the caption for a confidence from `compute_predictions`."""
        return f"confidence {confidence:.1%}"


Loss = Callable[[Tensor, Criterion], Tensor]
"""Maps logits of shape (batch, classes) to the values to maximize, shape (batch,)."""


def log_odds_loss(logits: Tensor, criterion: Criterion) -> Tensor:
    """Cross-entropy as log-odds: the same gradient direction, but it does not saturate.

    Soft labels have no log-odds, so for them it is the cross-entropy itself.
    """
    if criterion.soft_labels is not None:
        return F.cross_entropy(logits, criterion.soft_labels.to(logits.dtype), reduction="none")
    return criterion.compute_loss(logits, "ce")


def margin_loss(logits: Tensor, criterion: Criterion) -> Tensor:
    """The logit margin, toward `criterion.target_classes` if it is set."""
    return criterion.compute_loss(logits, "margin")


def dlr_loss(logits: Tensor, criterion: Criterion) -> Tensor:
    """The difference of logits ratio (Croce and Hein, 2020), invariant to shift and scale."""
    return criterion.compute_loss(logits, "dlr")


def kl_loss(logits: Tensor, criterion: Criterion) -> Tensor:
    """The Kullback-Leibler divergence of the clean prediction from this one, as TRADES uses it.

    Its gradient is zero at the clean image, so it needs a random start. A targeted attack has a
    one-hot distribution to approach, for which the divergence is the cross-entropy.
    """
    is_targeted = criterion.targets is not None or criterion.target_classes is not None
    if is_targeted or criterion.clean_logits is None:
        return log_odds_loss(logits, criterion)
    clean = criterion.clean_logits.softmax(1).to(logits.dtype)
    return F.kl_div(logits.log_softmax(1), clean, reduction="none").sum(1)


def cross_entropy_loss(logits: Tensor, criterion: Criterion) -> Tensor:
    """`F.cross_entropy`, including its round-off, except where its gradient would vanish."""
    log_odds = log_odds_loss(logits, criterion)
    is_single_class = criterion.top_k == 1 and criterion.soft_labels is None
    if not (is_single_class and isinstance(criterion, _TopKCriterion)):
        return log_odds
    loss = F.cross_entropy(logits, criterion.classes, reduction="none")
    loss = loss if criterion.targets is None else -loss
    return torch.where(log_odds.abs() < _SATURATED_LOG_ODDS, loss, log_odds)


def resolve_loss(loss: LossName | UserLoss) -> Loss:
    """Return a named loss, or a user's, which is maximized on labels and minimized on targets."""
    if isinstance(loss, str):
        return {"ce": log_odds_loss, "dlr": dlr_loss, "kl": kl_loss, "margin": margin_loss}[loss]

    def compute_user_loss(logits: Tensor, criterion: Criterion) -> Tensor:
        labels = criterion.classes if criterion.soft_labels is None else criterion.soft_labels
        try:
            values = loss(logits, labels, **criterion.loss_data)
        except (IndexError, RuntimeError, ValueError) as error:
            error.add_note(f"The loss raised this for {len(logits)} image(s). {_LOSS_DATA_ADVICE}")
            raise
        if not isinstance(values, Tensor) or values.shape != criterion.classes.shape[:1]:
            raise FeintError(
                "loss(logits, labels) must return one value per image. "
                f"For a PyTorch loss, pass reduction='none'. {_LOSS_DATA_ADVICE}"
            )
        return values if criterion.targets is None else -values

    return compute_user_loss


def split_logits(logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's logit for its class, and the row with that logit at minus infinity."""
    return _gather_classes(logits, classes), logits.scatter(1, classes.unsqueeze(1), -math.inf)


def _gather_classes(values: Tensor, classes: Tensor) -> Tensor:
    return values.gather(1, classes.unsqueeze(1)).squeeze(1)


def _compute_dlr_scale(logits: Tensor, is_targeted: bool) -> Tensor:
    """The denominator of the DLR loss, or 1 if there are too few classes for it."""
    min_class_count = 4 if is_targeted else 3
    if logits.shape[1] < min_class_count:
        return torch.ones_like(logits[:, 0])
    largest = logits.topk(min_class_count).values
    return largest[:, 0] - largest[:, 2:].mean(1) + 1e-12
