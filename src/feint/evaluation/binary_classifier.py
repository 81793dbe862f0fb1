"""Reduces a model to a binary classifier that may abstain, and scores its predictions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from feint.core import validation
from feint.core.task import MAX_SHARD_VALUES
from feint.engine.model import Model
from feint.engine.outputs import ScoreKind, to_logits
from feint.engine.prepared_model import prepare_model
from feint.errors import FeintError
from feint.evaluation.report import Rate

Confidence = Literal["logit", "margin"]

ABSTAIN_CLASS = 2

_ROUND_OFF = 1e-9  # 0.29 * 100 is slightly below 29


@dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """The model's predictions on the clean images, or on one attack's.

    Each tensor has one row per image, in the order of `AbstentionReport.ids`.

    Attributes:
        images: The images that were classified.
        wrong: True where the wrong class of the two has the higher score.
        confidence: The confidence in the class with the higher score.
        abstained: True where the model abstains by its own rule.
        undecided: True where its scores were not finite, or the attack's failure is inconclusive.
        threshold: The minimum confidence of a confident mistake. It is fixed before any attack.
    """

    images: Tensor
    wrong: Tensor
    confidence: Tensor
    abstained: Tensor
    undecided: Tensor
    threshold: float = -math.inf

    @property
    def mistaken(self) -> Tensor:
        """A mask of the wrong predictions on which the model does not abstain."""
        return self.wrong & ~self.abstained

    @property
    def confidently_mistaken(self) -> Tensor:
        """A mask of the mistakes whose confidence is at least `threshold`."""
        return self.mistaken & (self.confidence >= self.threshold)

    @property
    def confident_mistakes(self) -> Rate:
        """The rate of `confidently_mistaken`."""
        return _compute_rate(self.confidently_mistaken)

    def accuracy_at(self, coverage: float) -> Rate:
        """Return the accuracy on the `floor(coverage * n)` most confident images, or at least one.

        Ties are included, and the model's own abstentions are not, so the count may differ. With
        no image left, the accuracy is NaN.
        """
        check_coverage(coverage)
        confidence = self.confidence.masked_fill(self.abstained, -math.inf)
        count = max(math.floor(coverage * len(confidence) + _ROUND_OFF), 1)
        is_covered = (confidence >= confidence.topk(count).values[-1]) & ~self.abstained
        return _compute_rate(~self.wrong[is_covered])

    @property
    def curve(self) -> dict[float, float]:
        """The accuracy at each coverage from 0.01 to 1."""
        return {step / 100: self.accuracy_at(step / 100).fraction for step in range(1, 101)}


@dataclass(frozen=True, eq=False, repr=False)
class AbstentionReport:
    """The return value of `evaluate_abstention`. Print it for a table.

    Attributes:
        classes: The two classes.
        coverage: The fraction of the clean images that the model must not abstain on.
        ids: The ids of the images of those classes. All per-image tensors have this order.
        labels: Their true classes.
        clean: The predictions on the clean images.
        attacks: The predictions on each attack's images, by name.
        settings: The threshold, the seed and each attack's settings.
    """

    classes: tuple[int, int]
    coverage: float
    ids: Tensor
    labels: Tensor
    clean: Predictions
    attacks: Mapping[str, Predictions]
    settings: Mapping[str, object]

    @property
    def clean_abstentions(self) -> Rate:
        """The rate of abstention on the clean images."""
        return _compute_rate(self.clean.abstained | (self.clean.confidence < self.clean.threshold))

    @property
    def eligible(self) -> bool:
        """Whether the model classifies at least `coverage` of the clean images."""
        rate = self.clean_abstentions
        return rate.total - rate.count >= compute_min_covered(self.coverage, rate.total)

    @property
    def accuracy(self) -> dict[str, float]:
        """The accuracy at `coverage`, for "clean" and each attack. NaN if it always abstains."""
        return {name: item.accuracy_at(self.coverage).fraction for name, item in self._rows.items()}

    @property
    def confident_mistakes(self) -> Rate:
        """The rate of images with a confident mistake, clean or under any attack."""
        return _compute_rate(self._compute_union("confidently_mistaken"))

    @property
    def undecided(self) -> Rate:
        """The rate of other images with no starting point, zero gradients or non-finite scores."""
        is_mistaken = self._compute_union("confidently_mistaken")
        return _compute_rate(self._compute_union("undecided") & ~is_mistaken)

    @property
    def conclusive(self) -> bool:
        """Whether no image is undecided."""
        return not self.undecided.count

    @property
    def _rows(self) -> dict[str, Predictions]:
        return {"clean": self.clean, **self.attacks}

    def _compute_union(self, mask_name: str) -> Tensor:
        return torch.stack([getattr(item, mask_name) for item in self._rows.values()]).any(0)

    def __repr__(self) -> str:
        table = [("", f"Accuracy at {self.coverage:.0%} coverage", "Confident mistakes")]
        table += [
            (name, str(item.accuracy_at(self.coverage)), str(item.confident_mistakes.count))
            for name, item in self._rows.items()
        ]
        widths = [max(len(row[column]) for row in table) for column in (0, 1)]
        lines = [
            f"Class {self.classes[0]} against {self.classes[1]}, {len(self.ids)} images",
            f"{'Eligible' if self.eligible else 'Not eligible'}: on clean images it abstains on "
            f"{self.clean_abstentions}",
            *(f"{name:{widths[0]}}  {rate:{widths[1]}}  {count}" for name, rate, count in table),
            f"Images with a confident mistake: {self.confident_mistakes}",
        ]
        if not self.conclusive:
            lines.append(f"Not conclusive: {self.undecided.count} image(s) are undecided")
        return "\n".join(lines)


@dataclass(frozen=True)
class BinaryClassifier:
    """Maps a model's outputs to classes 0 and 1, and `ABSTAIN_CLASS`.

    A confident mistake then becomes an ordinary target for an attack: the other of 0 and 1.
    """

    model: Model
    output_kind: ScoreKind
    classes: tuple[int, int]
    abstain: int | None
    confidence: Confidence
    threshold: float | None

    @staticmethod
    def from_model(
        model: Model,
        images: Tensor,
        classes: tuple[int, int] | None,
        abstain: int | None,
        confidence: Confidence,
        threshold: float | None,
    ) -> "BinaryClassifier":
        """Validate the arguments of `evaluate_abstention` against the outputs for `images`."""
        with prepare_model(model, images.device, 0, "full") as engine:
            engine.start_shard(_split_shards(images)[0].to(engine.device))
        has_unknown_classes = model.access == "labels" and model.class_names is None
        candidates = [index for index in range(engine.class_count) if index != abstain]
        if classes is None and len(candidates) > 2 and not has_unknown_classes:
            raise FeintError(
                f"The model has {engine.class_count} outputs. Choose two with classes=, such as "
                "classes=(6, 7), or name the one that means 'abstain' with abstain=."
            )
        if len(candidates) < 2 or abstain in (classes or ()):
            raise FeintError(f"abstain={abstain} must be a third output, besides the two classes.")
        classes = classes or (candidates[0], candidates[1])
        used = [*classes, *([] if abstain is None else [abstain])]
        validation.check_classes("classes and abstain", min(used), max(used), engine.class_count)
        if threshold is not None and model.access == "labels":
            raise FeintError("threshold needs scores, and this model gives only labels.")
        is_probability = engine.output_kind in ("probabilities", "log_probabilities")
        if is_probability and confidence == "logit" and threshold is not None and threshold > 0:
            raise FeintError(
                f"This model's confidence is a log-probability, so it never reaches {threshold:g} "
                "and would always abstain. For a probability p, pass threshold=math.log(p)."
            )
        return BinaryClassifier(model, engine.output_kind, classes, abstain, confidence, threshold)

    @property
    def has_abstention_rule(self) -> bool:
        return (self.abstain, self.threshold) != (None, None) or self.model.access == "labels"

    def compute_scores(self, output: Tensor) -> Tensor:
        """Return a column for each class, and one for abstention if there is a rule for it."""
        logits = to_logits(output, self.output_kind)
        pair = logits[:, list(self.classes)]
        if self.model.access == "labels":  # any other label is an abstention
            return torch.cat([pair, 1 - pair.sum(1, keepdim=True)], 1)
        # A single logit is already a margin.
        if self.confidence == "margin" or (output.shape[1] == 1 and self.output_kind == "logits"):
            logits = 2 * logits - pair.sum(1, keepdim=True)
        threshold = -math.inf if self.threshold is None else self.threshold
        abstention = logits.new_full((len(logits),), threshold)
        if self.abstain is not None:
            abstention = torch.maximum(abstention, logits[:, self.abstain])
        columns = [logits[:, index] for index in self.classes]
        return torch.stack([*columns, abstention] if self.has_abstention_rule else columns, 1)

    def to_model(self) -> Model:
        is_label_only = self.model.access == "labels"
        return Model(
            _BinaryModule(self),
            outputs="labels" if is_label_only else "logits",
            class_names=[*map(str, self.classes), "abstain"] if is_label_only else None,
            black_box=self.model.access != "gradients",
            max_batch=self.model.max_batch,
            name=self.model.name,
        )

    def predict(self, images: Tensor, binary_labels: Tensor, seed: int) -> Predictions:
        """Classify `images` with a new pass of the unmodified model."""
        with prepare_model(
            self.to_model(), images.device, seed, "full", allows_validation=False
        ) as engine:
            parts = [engine.start_shard(shard.to(engine.device)) for shard in _split_shards(images)]
        scores = torch.cat(parts).to(images.device)
        has_error = ~scores.isfinite().all(1)
        confidence, prediction = scores[:, :ABSTAIN_CLASS].max(1)
        return Predictions(
            images=images,
            wrong=prediction != binary_labels,
            confidence=confidence.masked_fill(has_error, -math.inf),
            abstained=has_error | (scores.argmax(1) == ABSTAIN_CLASS),
            undecided=has_error,
        )


class _BinaryModule(nn.Module):
    def __init__(self, classifier: BinaryClassifier) -> None:
        super().__init__()
        self.classifier, self.model = classifier, classifier.model

    def forward(self, images: Tensor) -> Tensor:
        scores = self.classifier.compute_scores(self.model(images))
        return scores.argmax(1) if self.model.access == "labels" else scores


def check_coverage(coverage: float) -> None:
    if not 0 < coverage <= 1:
        raise FeintError(f"coverage must be a fraction in (0, 1], such as 0.8, not {coverage}.")


def compute_min_covered(coverage: float, image_count: int) -> int:
    """Return how many of `image_count` clean images an eligible model must classify."""
    return max(math.ceil(coverage * image_count - _ROUND_OFF), 1)


def _compute_rate(mask: Tensor) -> Rate:
    return Rate(int(mask.sum()), len(mask))


def _split_shards(images: Tensor) -> tuple[Tensor, ...]:
    return torch.split(images, max(MAX_SHARD_VALUES // images[0].numel(), 1))
