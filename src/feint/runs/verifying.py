"""Verifies a stored run against its model, from the saved files alone.

Each `_check_*` function yields a message for each mismatch. A run directory is untrusted input, so
no code is run that only its summary names.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.core import majority_vote
from feint.core.config import INTERFACE_FIELDS, DefenseConfig
from feint.core.criteria import Goal
from feint.core.result import Status
from feint.core.task import MAX_SHARD_VALUES, Classifier
from feint.core.vector_goal import VectorGoal
from feint.defences import REGISTRY, Defence
from feint.engine.model import Model, ModelOrigin
from feint.engine.prepared_model import PreparedModel, prepare_model
from feint.errors import FeintError
from feint.evaluation.report import format_budget
from feint.io.images.source_files import build_preprocessor, complete_preprocessing
from feint.io.models import load_model
from feint.io.models.checkpoints import (
    EMA_KEYS,
    NON_EMA_KEYS,
    Checkpoint,
    is_weights_file_ambiguous,
    list_weights_files,
)
from feint.io.models.load import apply_overrides, contains_program_file
from feint.io.run_format import Sample, encode_json, parse_classes, summarize_report
from feint.io.run_reader import StoredRun, load_run
from feint.ops.norms import compute_norm
from feint.ops.quantization import LEVELS, LEVELS_16_BIT, are_quantized, quantize
from feint.runs.resumption import CONFIDENCE_TOLERANCE, LOGIT_TOLERANCE, hash_weights

PathType = str | PathLike[str]

# A stochastic model's majority outcome has a smaller fraction less than once in 10,000 votes.
_MIN_DRAW_FRACTION = 0.1
# It matches more than `load_model` would run, so that it covers any syntax for an ensemble.
_PYTHON_FILE_PATTERN = re.compile(r"\.py(?!\w)")
_RELOADED_KEYWORDS = (
    "arrays",
    "max_batch",
    "size",
    "class_names",
    "prompt_template",
    "channel_order",
    *INTERFACE_FIELDS,
)


@dataclass(frozen=True)
class Verification:
    """The outcome of `verify_run`.

    Attributes:
        checked: The number of images whose files were read and classified again.
        mismatches: A message for each stored value that was not reproduced.
        unchecked: What cannot be checked from the run directory.
    """

    checked: int
    mismatches: tuple[str, ...]
    unchecked: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether there are no mismatches."""
        return not self.mismatches


def verify_run(
    run: StoredRun | PathType,
    model: Classifier | PathType | None = None,
    *,
    weights: PathType | None = None,
    device: str | None = None,
) -> Verification:
    """Check each saved image's distance, budget and predictions, and the summary's metrics.

    Args:
        run: A run directory, or the return value of `load_run`.
        model: A model, which is used unchanged, or a source for `load_model`, which gets the run's
            normalization and defenses. By default the recorded source, unless that is a Python,
            TorchScript or `.pt2` file.
        weights: A checkpoint that replaces the recorded one.
        device: The device to load the model on.

    Returns:
        The mismatches, and what could not be checked.

    Raises:
        FeintError: The run or its model cannot be loaded.

    Example:
        >>> attacks.FGSM(eps=8 / 255)(model, images, labels).save("run")
        >>> feint.verify_run("run", model).passed
        True
    """
    run = run if isinstance(run, StoredRun) else load_run(run)
    if model is None or isinstance(model, str | PathLike):
        model = _reload_model(run, model, weights, device)
    model = model if isinstance(model, Model) else Model(model)
    if isinstance(run.config.goal, VectorGoal):
        model = run.config.goal.bind_model(model)[0]
    expected, actual = run.summary["hashes"]["weights"], hash_weights(model)
    if expected is not None and actual != expected:
        message = f"The weights have the SHA-256 {actual}, not the run's {expected}."
        return Verification(0, (message,))

    mismatches, checked_count = [*_check_summary(run), *_check_statuses(run.samples)], 0
    with prepare_model(model, torch.device("cpu"), run.config.seed, "full") as engine:
        for rows, originals, images in _read_batches(run, mismatches):
            clean, attacked = (_draw_logits(run, engine, batch) for batch in (originals, images))
            round_off = engine.properties.round_off
            for index, row in enumerate(rows):
                messages = [
                    *_check_pixels(run, row, originals[index, None], images[index, None]),
                    *_check_predictions(run, row, clean[:, index], attacked[:, index], round_off),
                ]
                mismatches += [f"{run.samples[row]['name']}: {message}." for message in messages]
            checked_count += len(rows)
    return Verification(checked_count, tuple(mismatches), tuple(_list_unchecked(run)))


def _read_batches(run: StoredRun, errors: list[str]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Yield saved rows with their clean and returned images. Append read errors to `errors`."""
    saved_rows = [row for row, sample in enumerate(run.samples) if sample["file"]]
    batch_size = max(1, MAX_SHARD_VALUES // math.prod(run.config.image_shape))
    if run.config.threat_model.space == "source":  # each file has its own size
        batch_size = 1
    for start in range(0, len(saved_rows), batch_size):
        rows, images = [], list[Tensor]()
        for row in saved_rows[start : start + batch_size]:
            try:
                images += run.read_image_pair(run.samples[row])
                rows.append(row)
            except FeintError as error:
                errors.append(str(error))
        if any(image.dtype == torch.float64 for image in images):
            # PNG files are read as float32, so a float64 run has to quantize them again.
            images = [
                image if image.dtype == torch.float64 else quantize(image.double(), LEVELS_16_BIT)
                for image in images
            ]
        if rows:
            yield rows, torch.stack(images[::2]), torch.stack(images[1::2])


def _draw_logits(run: StoredRun, engine: PreparedModel, images: Tensor) -> Tensor:
    """Return logits of shape (draws, images, classes). A deterministic model has one draw."""
    if run.config.threat_model.space == "source":
        preprocessing = complete_preprocessing(engine.model.preprocessing, run.config.image_shape)
        images = build_preprocessor(preprocessing, images.shape[1:]).compute_exact_inputs(images)
    images = images.to(engine.device)
    logits = engine.start_shard(images)[None]
    if run.config.vote_draws:
        index = torch.arange(len(images), device=engine.device)
        draws = majority_vote.draw_logits(engine, images, index, majority_vote.VOTE_DRAWS)
        logits = logits if (draws == draws[0]).all() else draws
    return logits.cpu()


def _list_unchecked(run: StoredRun) -> Iterator[str]:
    if unsaved_count := sum(not sample["file"] for sample in run.samples):
        yield f"{unsaved_count:,} image(s) that the run did not save"
    if run.summary["hashes"]["weights"] is None:
        yield "the weights, of which the run has no hash"
    if run.config.is_masked:
        yield "the mask, which the run does not store"
    if run.config.vote_draws:
        yield "exact predictions and confidences, since the model is stochastic"


def _check_summary(run: StoredRun) -> Iterator[str]:
    expected = json.loads(encode_json(summarize_report(run.report)))
    expected.pop("curve", None)
    if "robust_accuracy_range" not in run.summary:  # optional in format 1
        del expected["robust_accuracy_range"]
    if "run_kind" not in run.summary["settings"]:  # earlier runs rounded the budget in any norm
        eps, norm = run.config.threat_model.eps, run.config.threat_model.norm
        if isinstance(eps, float | int) and format_budget(eps, "linf").endswith("/255"):
            rounded = f"budget {eps * LEVELS:.3g}/255"
            expected["threat"] = expected["threat"].replace(
                f"budget {format_budget(eps, norm)}", rounded
            )
    for name, value in expected.items():
        if not _is_close(run.summary.get(name), value):
            yield f"summary.json: {name} does not follow from samples.csv."


def _is_close(stored: Any, expected: Any) -> bool:
    """The last digits of a metric depend on the run's dtype and on SciPy's version."""
    if isinstance(stored, dict) and isinstance(expected, dict):
        has_same_keys = stored.keys() == expected.keys()
        return has_same_keys and all(_is_close(stored[key], expected[key]) for key in stored)
    if isinstance(stored, list) and isinstance(expected, list):
        return len(stored) == len(expected) and all(map(_is_close, stored, expected))
    if isinstance(stored, float) and isinstance(expected, float):
        return math.isclose(stored, expected, rel_tol=1e-6)
    return bool(stored == expected)


def _check_statuses(samples: Sequence[Sample]) -> Iterator[str]:
    for sample in samples:
        correct, success, robust = (
            sample[column] == "True" for column in ("correct", "success", "robust")
        )
        is_consistent = {
            Status.ALREADY_WRONG.value: not (correct or robust),
            Status.BROKEN.value: correct and success and not robust,
            Status.NOT_BROKEN.value: correct and not success,
            Status.UNDECIDED.value: correct and not (success or robust),
            Status.ERROR.value: not (success or robust),
        }
        if not is_consistent.get(sample["status"]):
            yield f"{sample['name']}: its status contradicts correct, success or robust."
        if sample["status"] == Status.BROKEN and not sample["file"]:
            yield f"{sample['name']}: it is counted as broken, and has no file."


def _check_pixels(run: StoredRun, row: int, original: Tensor, image: Tensor) -> Iterator[str]:
    sample, threat_model = run.samples[row], run.config.threat_model
    if not all(((pixels >= 0) & (pixels <= 1)).all() for pixels in (original, image)):
        yield "it has pixels outside [0, 1]"
    distance = float(compute_norm(image - original, threat_model.norm))
    expected = float(sample["distance"])
    # Each value may have one rounding error, and those accumulate under the norm.
    value_count = image.numel()
    rounding = {"l2": value_count**0.5, "l1": value_count / 8}.get(threat_model.norm, 1) * 5e-7
    is_failure = threat_model.minimize and sample["success"] != "True" and expected == math.inf
    if not (is_failure or math.isclose(distance, expected, rel_tol=1e-4, abs_tol=rounding)):
        yield f"its distance is {distance:.6g}, not {expected:.6g}"
    eps = threat_model.get_eps(row)
    if eps is not None and not distance <= eps * (1 + 1e-5) + rounding:
        yield f"its distance of {distance:.6g} is over the budget of {eps:.6g}"
    if sample["on_grid"] == "True" and not are_quantized(image):
        yield "it is counted as an 8-bit image, and is not quantized"


def _check_predictions(
    run: StoredRun, row: int, clean: Tensor, attacked: Tensor, round_off: float
) -> Iterator[str]:
    """`clean` and `attacked` are the logits of one image, with the shape (draws, classes)."""
    sample, goal, is_targeted = run.samples[row], run.config.goal, run.config.is_targeted
    columns = ["label", "clean_prediction", "prediction", *["target"] * is_targeted]
    classes = [parse_classes(sample[column]) for column in columns]
    labels, *_, targets = (value.expand(len(clean), *value.shape) for value in classes)
    if isinstance(goal, VectorGoal):
        given_targets = targets if is_targeted else None
        goal.check_output_size(clean.shape[1], {"labels": labels, "targets": given_targets})
        misclassification = goal.build_error_criterion(labels, given_targets)
    elif all(0 <= int(value) < clean.shape[1] for value in classes):
        misclassification = Goal(goal.top_k).build_criterion(labels)
    else:
        yield f"it names a class that is not among the model's {clean.shape[1]}"
        return
    slack = max(LOGIT_TOLERANCE, round_off) * float(torch.cat([clean, attacked]).abs().max())
    criterion = goal.build_criterion(labels, targets if is_targeted else None)
    clean_margin, margin = map(misclassification.compute_margin, (clean, attacked))
    goal_margin = criterion.compute_margin(attacked)

    def is_refuted(holds_per_draw: Tensor) -> bool:
        return float(holds_per_draw.float().mean()) < _MIN_DRAW_FRACTION

    if sample["correct"] == "True" and is_refuted(clean_margin <= slack):
        yield "the model is wrong on the original"
    if sample["correct"] != "True" and is_refuted(clean_margin >= -slack):
        yield "the model is right on the original"
    if sample["success"] == "True" and is_refuted(goal_margin > 0):  # a tie is no success
        yield "the example does not fool the model"
    if sample["success"] != "True" and is_refuted(goal_margin <= slack):
        yield "it fools the model, and is not counted as a success"
    if sample["robust"] == "True" and is_refuted(margin <= slack):
        yield "it is counted as robust, and the model is wrong on it"
    if len(clean) > 1:
        return
    for column, prefix, (logits,) in (("original_file", "clean_", clean), ("file", "", attacked)):
        file, prediction = sample[column], parse_classes(sample[f"{prefix}prediction"])
        predicted, confidence = goal.compute_predictions(logits[None], criterion)
        if isinstance(goal, VectorGoal):
            actual, is_match = float(confidence), goal.matches_prediction(logits, prediction, slack)
        else:
            actual = float(logits.softmax(0)[prediction])
            is_match = bool(logits[prediction] >= logits.max() - slack)
        expected = float(sample[f"{prefix}confidence"])
        tolerance = CONFIDENCE_TOLERANCE + round_off * float(logits.abs().max())
        if not is_match:
            seen, stored = predicted[0].tolist(), prediction.tolist()
            yield f"the model sees class {seen} in {file}, not {stored}"
        elif not abs(actual - expected) <= tolerance:
            yield f"the confidence for {file} is {actual:.4f}, not {expected:.4f}"


def _reload_model(
    run: StoredRun, source: PathType | None, weights: PathType | None, device: str | None
) -> Model:
    """Load the run's model with its normalization and defenses. The arguments override its own."""
    origin = ModelOrigin(**run.summary.get("model") or {"source": ""})
    # The user's source may include the weights. The comparison of hashes confirms it.
    if origin.weights and (source is None or Path(origin.weights).expanduser().exists()):
        weights = weights or origin.weights
    keywords = {key: value for key, value in origin.keywords.items() if key in _RELOADED_KEYWORDS}
    keywords["black_box"] = run.config.model.access != "gradients"
    is_recorded_source, source = source is None, source or _check_recorded_source(origin.source)
    weights, key = _select_weights(str(source), weights, origin)
    try:
        model = load_model(source, weights=weights, weights_key=key, device=device, **keywords)
    except FeintError as error:
        if not is_recorded_source:
            raise
        raise FeintError(
            f"The run's model does not load here. {error} "
            "If it has moved, name it with --model or --model-weights."
        ) from error
    model = apply_overrides(model, size=None, **run.config.model.get_interface())
    included_count = len(model.get_settings().get("defenses", ()))  # applied by the source itself
    for defense in run.config.model.defenses[included_count:]:
        model = _build_defense(defense).wrap(model)
    return model


def _select_weights(
    source: str, weights: PathType | None, origin: ModelOrigin
) -> tuple[PathType | None, str | None]:
    """Return the `weights` and `weights_key` that load the run's weights.

    A run that records no key used the non-EMA weights of its `weights` file. Without such a file
    it used those that timm selects in the model's directory.
    """
    files = list_weights_files(source) if weights is None else [Path(weights).expanduser()]
    if not files:
        return None, None
    key = origin.keywords.get("weights_key")
    default_keys = NON_EMA_KEYS if origin.weights else EMA_KEYS + NON_EMA_KEYS
    with suppress(FeintError):  # load_model reports an unreadable file
        checkpoint = Checkpoint(files[0])
        if key:
            key = key if checkpoint.find_state(key) else None
        else:
            key = next((key for key in default_keys if key in checkpoint.states), None)
    return files[0] if is_weights_file_ambiguous(files) else weights, key


def _check_recorded_source(source: object) -> str:
    if not source:
        raise FeintError(
            "This run does not record where its model came from. Name it with --model, "
            "as in --model my_net.py:build."
        )
    if _PYTHON_FILE_PATTERN.search(str(source)) or contains_program_file(str(source)):
        raise FeintError(
            f"This run's model is built by {source}. Feint never runs code that only a run "
            "directory names. If you trust that file, name it yourself with --model."
        )
    return str(source)


def _build_defense(config: DefenseConfig) -> Defence:
    with suppress(KeyError, TypeError):
        defense = REGISTRY[config.name.lower()](**config.parameters)
        if repr(defense) == config.description:  # a user's class may have the same name
            return defense
    raise FeintError(
        f"This run's model is behind {config.description}, which is not one of Feint's filters. "
        "With --model, name a function that returns the model behind it."
    )
