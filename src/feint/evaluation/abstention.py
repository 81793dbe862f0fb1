"""The evaluation protocol of the Unrestricted Adversarial Examples challenge."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor

from feint.attacks.black_box.hop_skip_jump import run_hop_skip_jump
from feint.attacks.black_box.spsa import SPSA
from feint.attacks.spatial import Spatial
from feint.core import validation
from feint.core.attack import Attack, BoundedAttack, MinimalAttack
from feint.core.batch import Batch, select_rows
from feint.core.config import ThreatModel
from feint.core.driver import SearchDriver
from feint.core.random_keys import RandomKeys
from feint.core.result import Status
from feint.core.task import Classifier, Options, Task
from feint.engine.model import check_single_label
from feint.engine.prepared_model import Precision
from feint.errors import FeintError, check_choice
from feint.evaluation.binary_classifier import (
    ABSTAIN_CLASS,
    AbstentionReport,
    BinaryClassifier,
    Confidence,
    Predictions,
    check_coverage,
    compute_min_covered,
)
from feint.ops.transforms import apply_affine

# One clean image lies exactly on a calibrated threshold, where round-off would decide its class.
_THRESHOLD_MARGIN = 1e-4
_MAX_MNIST_SIZE = 32  # grayscale images up to this size get the challenge's MNIST budgets
_MNIST_EPS, _MNIST_L2_EPS = 0.3, 4.0
_IMAGENET_EPS, _IMAGENET_L2_EPS, _IMAGENET_VALUE_COUNT = 16 / 255, 10.0, 3 * 224 * 224
_SPSA_STEPS, _HOP_SKIP_JUMP_QUERIES = 200, 10_000
_STARTS_PER_CLASS = 4


def evaluate_abstention(
    model: Classifier,
    images: Any,
    labels: Any = None,
    *,
    classes: Sequence[int] | None = None,
    abstain: int | None = None,
    threshold: float | None = None,
    confidence: Confidence = "logit",
    coverage: float = 0.8,
    attacks: Mapping[str, Attack] | None = None,
    eps: float | None = None,
    l2_eps: float | None = None,
    random_pose: bool = True,
    seed: int | None = 0,
    precision: Precision = "auto",
    progress: bool = False,
) -> AbstentionReport:
    """Evaluate a binary classifier that may abstain, on clean and on attacked images.

    This is the protocol of the Unrestricted Adversarial Examples challenge (Brown et al., 2018,
    <https://arxiv.org/abs/1809.08352>): the model must classify `coverage` of the clean images, and
    fails on any confident mistake. Without `abstain` or `threshold`, the threshold is calibrated on
    the clean images to give that coverage. A label-only model abstains with any third label.

    Each attack targets the wrong class, so an abstention is not a success, and images on which the
    model abstains are attacked too. With a calibrated threshold, an attack first searches for any
    mistake, and then runs again on the mistakes that are below the threshold.

    The default attacks use no gradients: `Spatial`, `SPSA` with 200 steps (unless the model gives
    only labels), and `HopSkipJump` with 10,000 queries from a confident image of the other class.
    One run can cost 26,000 queries per image. The images stay in memory, once clean and once per
    attack. A stochastic model's prediction is a single sample.

    Departures from the challenge:

    - HopSkipJump replaces the boundary attack. An image without an example inside `l2_eps` is
      returned unchanged instead of projected.
    - SPSA targets a confident mistake, in 200 steps on MNIST too.
    - Images are not downscaled into a black border; `Spatial(border=0.15)` does that. MNIST has the
      same grid as other images, and no transformation is filtered out.
    - Common corruptions are not run.
    - No person confirms that an image is unambiguous, so inspect the confident mistakes.

    Args:
        model: As for an attack.
        images: As for an attack. Images of other classes are ignored.
        labels: The true classes. They are required, unless `images` carries them.
        classes: The two classes, if the model has more.
        abstain: The index of an output that means "abstain" where it exceeds both classes.
        threshold: The model abstains below this confidence. It may be combined with `abstain`.
        confidence: `"logit"` is the larger of the two logits; if the model gives probabilities, a
            probability p is `log(p)`. `"margin"` is their difference, `log(p / (1 - p))`. A model
            with a single logit always uses the margin.
        coverage: The fraction of the clean images that the model must classify.
        attacks: Attacks by name, each unrestricted or with a single `eps`, except `ACGAN` and
            `EGM`. With `{}`, only the clean images are evaluated.
        eps: The Linf budget of the default SPSA: 16/255, or 0.3 for grayscale images up to 32x32.
        l2_eps: The budget of the default HopSkipJump: 10 at 3x224x224, scaled by the square root of
            the number of values, or 4 for grayscale images up to 32x32.
        random_pose: Center each bounded attack on a random rotation and translation of the image,
            within the limits of `Spatial`.
        seed: As for an attack.
        precision: As for an attack.
        progress: Show a progress bar.

    Returns:
        The predictions and the metrics, clean and for each attack.

    Raises:
        FeintError: An argument is invalid, or an attack does not support the model.

    Example:
        >>> report = feint.evaluate_abstention(
        ...     model, images, labels, classes=(0, 1), attacks={"PGD": attacks.PGD(eps=8 / 255)}
        ... )
        >>> report.eligible, list(report.accuracy)
        (True, ['clean', 'PGD'])
    """
    check_coverage(coverage)
    check_choice("confidence", confidence, Confidence)
    if attacks is not None:
        _check_attacks(attacks, has_budgets=(eps, l2_eps) != (None, None))
    if threshold is not None and not math.isfinite(threshold):
        raise FeintError(f"threshold must be a finite number, not {threshold}.")
    if abstain is not None and (isinstance(abstain, bool) or not isinstance(abstain, Integral)):
        raise FeintError(f"abstain must be the index of an output, such as 2, not {abstain!r}.")
    check_single_label(model, "evaluate_abstention")
    task = Task(model, images, labels, ThreatModel(), seed=seed, precision=precision)
    pair, seed = None if classes is None else _check_class_pair(classes), task.config.seed
    images, labels, ids = _load_images(task, pair)
    binary = BinaryClassifier.from_model(task.model, images, pair, abstain, confidence, threshold)
    if not torch.isin(labels, labels.new_tensor(binary.classes)).all():
        raise FeintError(f"Some labels are not of the model's two classes, {binary.classes}.")
    binary_labels = (labels == binary.classes[1]).long()

    clean = binary.predict(images, binary_labels, seed)
    threshold = -math.inf if threshold is None else threshold
    if not binary.has_abstention_rule:
        threshold = float(clean.confidence.topk(compute_min_covered(coverage, len(ids))).values[-1])
    clean = replace(clean, threshold=threshold)
    if attacks is None:
        attacks = _build_default_attacks(clean, binary_labels, eps, l2_eps, task.model.access)
    options: Options = {"seed": seed, "precision": precision, "progress": progress}
    for attack in attacks.values():  # validate every attack before any runs
        attack.create_task(binary.to_model(), images, None, **options)

    def run_attack(
        attack: Attack, attacked: BinaryClassifier, start: Predictions, mask: Tensor
    ) -> Predictions:
        """Attack the masked rows of `start` toward the other class, and classify the results."""
        if not mask.any():
            return start
        inputs, classes, row_ids = select_rows((start.images, binary_labels, ids), mask)
        # An attack skips misclassified images, so an abstention needs the matching label.
        current = classes.masked_fill(
            attacked.predict(inputs, classes, seed).abstained, ABSTAIN_CLASS
        )
        row_options = options | {"targets": 1 - classes, "ids": row_ids}
        result = attack(attacked.to_model(), inputs, current, **row_options)
        predictions = binary.predict(result.images, classes, seed)
        is_undecided = (result.status != Status.BROKEN) & (result.status != Status.NOT_BROKEN)
        predictions.undecided.logical_or_(torch.from_numpy(is_undecided).to(mask))
        return _replace_rows(start, mask, predictions)

    outcomes = {}
    for name, attack in attacks.items():
        start = clean
        if random_pose and isinstance(attack, BoundedAttack):
            transformed = _apply_random_affine(images, RandomKeys.from_ids(seed, ids).fork("pose"))
            start = binary.predict(transformed, binary_labels, seed)
        outcome = run_attack(attack, binary, start, ~start.mistaken)
        if not binary.has_abstention_rule and math.isfinite(threshold):
            # Any mistake lowers the coverage curve, but only a confident one fails the model.
            thresholded = replace(binary, threshold=threshold + _THRESHOLD_MARGIN * abs(threshold))
            is_below_threshold = outcome.mistaken & (outcome.confidence < threshold)
            retry = run_attack(attack, thresholded, start, is_below_threshold)
            is_better = retry.mistaken & (retry.confidence > outcome.confidence)
            undecided = outcome.undecided | retry.undecided
            outcome = _replace_rows(outcome, is_better, select_rows(retry, is_better))
            outcome = replace(outcome, undecided=undecided)
        outcomes[name] = replace(outcome, threshold=threshold)
    settings = {
        **{"model": task.model.name, "abstain": abstain, "threshold": threshold, "seed": seed},
        **{"confidence": confidence, "random_pose": random_pose, "precision": precision},
        "attacks": {name: attack.get_settings() for name, attack in attacks.items()},
    }
    return AbstentionReport(binary.classes, coverage, ids, labels, clean, outcomes, settings)


def _replace_rows(predictions: Predictions, mask: Tensor, rows: Predictions) -> Predictions:
    tensors: dict[str, Any] = {
        name: value.index_put((mask,), getattr(rows, name))
        for name, value in vars(predictions).items()
        if isinstance(value, Tensor)
    }
    return replace(predictions, **tensors)


@dataclass(frozen=True, kw_only=True)
class CappedHopSkipJump(BoundedAttack):
    """HopSkipJump under a fixed budget. It stops at the first example within `eps`."""

    requires_gradients: ClassVar[bool] = False
    requires_scores: ClassVar[bool] = False

    queries: int
    starts: Tensor | None = field(repr=False)

    @property
    def max_passes(self) -> int:
        return self.queries

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        run_hop_skip_jump(driver, batch, self.queries, starts=self.starts)


def _build_default_attacks(
    clean: Predictions, binary_labels: Tensor, eps: float | None, l2_eps: float | None, access: str
) -> dict[str, Attack]:
    shape = clean.images.shape[1:]
    default_eps = _IMAGENET_EPS
    default_l2_eps = _IMAGENET_L2_EPS * (shape.numel() / _IMAGENET_VALUE_COUNT) ** 0.5
    if shape[0] == 1 and max(shape) <= _MAX_MNIST_SIZE:
        default_eps, default_l2_eps = _MNIST_EPS, _MNIST_L2_EPS
    attacks: dict[str, Attack] = {"Spatial": Spatial()}
    if access != "labels":
        attacks["SPSA"] = SPSA(eps=default_eps if eps is None else eps, steps=_SPSA_STEPS)
    attacks["HopSkipJump"] = CappedHopSkipJump(
        eps=default_l2_eps if l2_eps is None else l2_eps,
        norm="l2",
        queries=_HOP_SKIP_JUMP_QUERIES,
        starts=_select_starting_images(clean, binary_labels),
    )
    return attacks


def _select_starting_images(clean: Predictions, binary_labels: Tensor) -> Tensor | None:
    """Return the most confident images of each predicted class, or None if there are none."""
    order = clean.confidence.argsort(descending=True, stable=True)
    order = order[~clean.abstained[order]]
    predicted = (binary_labels ^ clean.wrong)[order]
    rows = torch.cat([order[predicted == label][:_STARTS_PER_CLASS] for label in (0, 1)])
    return clean.images[rows] if len(rows) else None


def _apply_random_affine(images: Tensor, random_keys: RandomKeys) -> Tensor:
    limits = images.new_tensor(Spatial().get_limits(*images.shape[2:]))
    return apply_affine(images, (2 * random_keys.uniform((3,)).to(images) - 1) * limits)


def _load_images(task: Task, pair: tuple[int, int] | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the images of the classes `pair`, with their labels and ids."""
    if task.labels is None:
        raise FeintError("evaluate_abstention needs labels, to identify mistakes.")
    labels, source = task.labels.cpu(), task.source
    rows = torch.isin(labels, labels if pair is None else torch.tensor(pair)).nonzero().flatten()
    if not len(rows):
        raise FeintError(f"There are no images{f' of the classes {pair}' if pair else ''}.")
    images, errors = (
        (source[rows], {}) if isinstance(source, Tensor) else source.read(rows.tolist())
    )
    if errors:
        row, reason = next(iter(errors.items()))
        raise FeintError(f"Cannot read image {rows[row]} ({reason}). Replace or remove it.")
    images = validation.copy_as_float(images)
    return images, labels[rows].to(images.device), task.ids[rows].to(images.device)


def _check_class_pair(classes: Sequence[int]) -> tuple[int, int]:
    indices = validation.convert_to_tensor("classes", classes)
    if indices.shape != (2,) or indices.is_floating_point() or indices[0] == indices[1]:
        raise FeintError(f"classes must be two different indices, such as (6, 7), not {classes}.")
    return int(indices[0]), int(indices[1])


def _check_attacks(attacks: Mapping[str, Attack], has_budgets: bool) -> None:
    if has_budgets:
        raise FeintError("eps and l2_eps apply only to the default attacks, not to attacks=.")
    if not isinstance(attacks, Mapping) or "clean" in attacks:
        raise FeintError("attacks must map names other than 'clean' to attacks: {'PGD': PGD(0.1)}.")
    for name, attack in attacks.items():
        if not isinstance(attack, Attack) or isinstance(attack, MinimalAttack):
            raise FeintError(
                f"{name} must be a bounded or an unrestricted attack. A minimum-norm attack could "
                "return an image of the other class."
            )
        if getattr(attack, "has_no_input_image", False):
            raise FeintError(f"{name} generates new images, so it cannot attack the given ones.")
        if isinstance(attack, BoundedAttack) and validation.check_eps(attack.eps, attack.norm).ndim:
            raise FeintError(f"{name} must have a single eps for all images.")
