"""Checks that a stored run was made by the same model and attack, and restores its results.

Hashes cover the weights, the code and the settings. No hash covers an opaque function, so the
model is also queried again, on a few clean images and stored examples.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.core import validation
from feint.core.attack import Attack
from feint.core.criteria import Goal
from feint.core.executor import Job, ShardOutput, describe_random_stream, replay_clean_logits
from feint.core.fields import hash_tensors
from feint.core.files import is_library_file
from feint.core.majority_vote import VOTE_DRAWS
from feint.core.result import Status
from feint.core.task import Task
from feint.core.vector_goal import VectorGoal
from feint.engine.model import Model
from feint.engine.prepared_model import prepare_model
from feint.errors import FeintError
from feint.evaluation.base import Evaluation
from feint.evaluation.report import Report
from feint.evaluation.surrogate import SurrogateEvaluation
from feint.io.images import ImageSet
from feint.io.run_format import Sample, parse_classes, read_example
from feint.io.run_writer import OVERWRITE_ADVICE, RunWriter
from feint.runs.object_hashes import hash_objects

CONFIDENCE_TOLERANCE = 0.005
LOGIT_TOLERANCE = 1e-3
"""Relative to the largest logit. It allows for the round-off of another device."""

_MAX_REFERENCE_IMAGES = 16
_MAX_REFERENCE_CLASSES = 4
_MAX_REQUERIED_EXAMPLES = 8
_MAX_T_STATISTIC = 7.0  # by chance once in 10 million comparisons, with 32 degrees of freedom

_HASH_DIFFERENCES = {
    "model code": "the model's code differs",
    "model settings": "the settings of the model's modules, or the weights that it uses, differ",
    "attack code": "the code of the attack, of its loss or of its networks differs",
    "attack settings": "the settings of the attack's loss or networks differ",
}


def hash_inputs(task: Task) -> dict[str, str | None]:
    """Hash the weights, and the images with all their per-image data.

    "image set" covers only the images, so that `compare` recognizes them in another model's run.
    """
    source = task.source
    if isinstance(source, ImageSet):
        images, image_set = source.compute_hashes()
    else:
        images = image_set = hash_tensors([source])
    # A mask that is broadcast over the images is hashed only once.
    mask = task.mask if task.mask is None or task.mask.stride(0) else task.mask[:1]
    search_inputs = task.start, task.soft_labels, *task.loss_data.values()
    annotations = hash_tensors([task.ids, task.labels, task.targets, mask, *search_inputs])
    data = sha256(f"{images}{annotations}".encode()).hexdigest()
    return {"weights": hash_weights(task.model), "data": data, "image set": image_set}


def hash_weights(model: Model) -> str | None:
    """Return None for a function, whose weights are not accessible."""
    if file_hash := getattr(model.net, "weights_hash", None):
        return str(file_hash)
    weights = list(model.state_dict().values())
    return hash_tensors(weights) if weights else None


def hash_code_and_settings(model: Model, attack: Attack) -> dict[str, str]:
    """Hash the model, and the attack's losses, networks and user-defined methods."""
    groups = {
        "model": hash_objects([model], model.state_dict(keep_vars=True).values()),
        "attack": hash_objects(_list_attack_roots(attack)),
    }
    return {
        f"{owner} {name}": digest
        for owner, digests in groups.items()
        for name, digest in digests.items()
    }


def _list_attack_roots(attack: Attack) -> list[Any]:
    if isinstance(attack, Evaluation):
        roots = [root for extra in attack.extra_attacks for root in _list_attack_roots(extra)]
        return [*roots, attack.surrogate] if isinstance(attack, SurrogateEvaluation) else roots
    values = [getattr(attack, field.name) for field in fields(attack)]
    roots = [value for value in values if callable(value) or isinstance(value, list | tuple)]
    roots += [
        method
        for attack_class in type(attack).__mro__
        for method in filter(inspect.isfunction, vars(attack_class).values())
        if not (is_library_file(method.__code__.co_filename) or method.__name__.startswith("__"))
    ]
    # Constants and properties of the user's classes. The run's settings cover the fields.
    covered_names = {*dir(Attack), *(field.name for field in fields(attack))}
    return roots + [
        member
        for attack_class in type(attack).__mro__
        if attack_class.__module__.partition(".")[0] != "feint"
        for name, member in vars(attack_class).items()
        if not (name in covered_names or name.startswith("__") or inspect.isfunction(member))
    ]


def check_same_model(
    task: Task,
    job: Job,
    writer: RunWriter,
    samples: Sequence[Sample],
    code_hashes: Mapping[str, str],
) -> None:
    """Raise `FeintError` if another model or attack produced the stored `samples`."""

    def find_differences(signature: Mapping[str, Any]) -> Iterator[str]:
        if not signature:
            yield "it does not record its model's code and settings (`feint report` still reads it)"
        if signature["outputs"]:
            reference = _ReferenceOutputs(**signature["outputs"])
            device = task.model.get_device(task.device)
            if reference.random_stream != describe_random_stream(task.model, device):
                reference = replace(reference, device_tolerance=LOGIT_TOLERANCE)
            indices = task.split_indices(signature["unit_size"])[reference.unit]
            for name in _find_changed_images(task, job, writer.path, samples, reference, indices):
                yield f"the output for {name} has changed, so the model's weights or code differ"
        for name, digest in code_hashes.items():
            if signature["hashes"].get(name) != digest:
                yield _HASH_DIFFERENCES[name]

    if difference := next(find_differences(writer.signature), None):
        raise FeintError(f"{writer.path} holds a different run: {difference}. {OVERWRITE_ADVICE}")


def restore_report(
    task: Task,
    directory: Path,
    samples: Sequence[Sample],
    report: Report,
    indices: Tensor | slice = slice(None),
) -> Report:
    """Mark a report as stored, and read its images if the task's images are a tensor.

    The clean image replaces an example that was not saved.
    """
    result = report.result
    if isinstance(task.source, Tensor):
        originals = validation.copy_as_float(task.source[indices])
        images = originals.clone()
        for row, sample in enumerate(samples):
            if sample["file"]:
                images[row] = read_example(directory, sample["file"])
        result = replace(result, images=images, originals=originals)
    return replace(report, result=result.to(task.device), stored_count=len(samples))


@dataclass(frozen=True)
class _ReferenceOutputs:
    """Statistics of the clean logits of a shard, so recording them costs no queries.

    Attributes:
        unit: The index of the shard.
        rows: Indices into the shard.
        classes: For each row, the classes with the highest logits.
        round_off: The error of a logit between batch sizes, relative to the largest logit.
        random_stream: What determines the draws of the global generators, apart from the seed.
        mean: The mean over the draws, for each of `rows` and `classes`.
        variance: The corresponding variance.
        dispersion: The mean and variance of the absolute deviation from the median logits.
        device_tolerance: The further relative error to allow, if the hardware has changed.
    """

    unit: int
    rows: list[int]
    classes: list[list[int]]
    draw_count: int
    round_off: float
    random_stream: str
    mean: list[list[float]]
    variance: list[list[float]]
    dispersion: list[float]
    device_tolerance: float = 0.0

    @property
    def tolerance(self) -> float:
        """The absolute difference in a logit that round-off can explain."""
        max_logit = max(abs(value) for row in self.mean for value in row)
        return (self.device_tolerance + 4 * self.round_off) * max_logit

    def matches_row(self, index: int, logits: Tensor) -> bool:
        """Compare a deterministic model's `logits` for the image `rows[index]`."""
        classes, expected = self.classes[index], torch.tensor(self.mean[index])
        return max(classes) < len(logits) and bool(
            (logits[classes] - expected).abs().max() <= self.tolerance
        )

    def matches_draws(self, logits: Tensor, *, is_exact: bool) -> bool:
        """Compare a stochastic model's `logits` of shape (draws, rows, classes).

        Args:
            is_exact: `logits` has the same draws as the reference.
                Otherwise Welch's test compares the means, and Brown-Forsythe's the dispersion.
        """
        classes = torch.tensor(self.classes)
        if classes.max() >= logits.shape[2]:
            return False

        def is_close(before: Any, after: Any, before_variance: Any, after_variance: Any) -> bool:
            variance = torch.tensor(before_variance) + torch.tensor(after_variance)
            margin = (variance / self.draw_count).sqrt() * (0 if is_exact else _MAX_T_STATISTIC)
            difference = torch.tensor(after) - torch.tensor(before)
            return bool((difference.abs() <= self.tolerance + margin).all())

        current = replace(self, **_compute_statistics(logits, classes))
        before, after = self.dispersion, current.dispersion
        has_same_mean = is_close(self.mean, current.mean, self.variance, current.variance)
        return has_same_mean and is_close(before[0], after[0], before[1], after[1])


def summarize_clean_logits(output: ShardOutput) -> dict[str, Any] | None:
    """Return the reference outputs as JSON values, or None if no image has finite logits."""
    logits = output.clean_logits
    rows = logits.isfinite().all(2).all(0).nonzero().flatten()[:_MAX_REFERENCE_IMAGES]
    if not len(rows):
        return None
    logits = logits[:, rows].cpu()
    classes = logits.mean(0).topk(min(_MAX_REFERENCE_CLASSES, logits.shape[2])).indices
    return {
        "unit": output.index,
        "rows": rows.tolist(),
        "classes": classes.tolist(),
        "draw_count": len(logits),
        "round_off": output.round_off,
        "random_stream": output.random_stream,
        **_compute_statistics(logits, classes),
    }


def _compute_statistics(logits: Tensor, classes: Tensor) -> dict[str, Any]:
    selected = logits.cpu().double().gather(2, classes.expand(len(logits), -1, -1))
    deviations = (selected - selected.median(0).values).abs().mean((1, 2))
    correction = int(len(logits) > 1)
    return {
        "mean": selected.mean(0).tolist(),
        "variance": selected.var(0, correction=correction).tolist(),
        "dispersion": [float(deviations.mean()), float(deviations.var(correction=correction))],
    }


def _find_changed_images(
    task: Task,
    job: Job,
    directory: Path,
    samples: Sequence[Sample],
    reference: _ReferenceOutputs,
    shard_indices: Tensor,
) -> Iterator[str]:
    """Yield the name of a queried image whose output differs from the stored one."""
    is_stochastic = reference.draw_count > 1
    ids = task.ids[shard_indices[reference.rows]].tolist()
    rows = list(range(len(ids)))
    examples = [sample for sample in samples if sample["file"]]
    if (max_queries := job.config.max_queries) is not None:
        spare_ids = {int(row["id"]) for row in samples if int(row["queries"]) + 2 <= max_queries}
        spare_rows = [row for row in rows if ids[row] in spare_ids]
        spare_examples = [sample for sample in examples if int(sample["id"]) in spare_ids]
        if spare_rows or spare_examples:
            rows, examples = spare_rows, spare_examples

    if is_stochastic:
        if _has_changed_draws(task, job, shard_indices, reference):
            yield "a clean image"
    elif rows:
        (shard,) = task.prefetch_shards({reference.unit: shard_indices[reference.rows][rows]})
        for index in _find_mismatches(
            task,
            validation.copy_as_float(task.compute_model_inputs(shard.images)),
            lambda index, logits: reference.matches_row(rows[index], logits),
        ):
            yield f"the clean image with id {ids[rows[index]]}"

    def matches_example(index: int, logits: Tensor) -> bool:
        if isinstance(job.config.goal, VectorGoal):
            tolerance = (
                math.inf
                if is_stochastic
                else CONFIDENCE_TOLERANCE + reference.round_off * float(logits.abs().max())
            )
            return _matches_vector_outputs(examples[index], logits, job.config.goal, tolerance)
        if is_stochastic:
            return _matches_outcome(examples[index], logits, job.config.goal)
        return _matches_confidence(examples[index], logits, reference.round_off)

    # Adversarial examples are nearest to the decision boundary, so they come first.
    examples.sort(key=lambda sample: sample["status"] != Status.BROKEN)
    if examples := examples[:_MAX_REQUERIED_EXAMPLES]:
        files = (read_example(directory, sample["file"])[None] for sample in examples)
        images = torch.cat(list(map(task.compute_model_inputs, files)))
        for index in _find_mismatches(task, images, matches_example):
            yield examples[index]["file"]


def _find_mismatches(
    task: Task, images: Tensor, matches: Callable[[int, Tensor], bool]
) -> list[int]:
    """Return the index of the first image whose logits match in no draw, or an empty list.

    A mismatch is queried again, since even a model that appeared deterministic may be stochastic.
    """
    with prepare_model(
        task.model, task.device, task.config.seed, "full", allows_validation=False
    ) as engine:
        images = images.to(engine.device)
        for row, logits in enumerate(engine.start_shard(images)):
            index = torch.tensor([row], device=engine.device)
            redraws = (
                engine.compute_reference_logits(images[index], index)[0] for _ in range(VOTE_DRAWS)
            )
            if not any(matches(row, draw.cpu()) for draw in chain([logits], redraws)):
                return [row]
    return []


def _has_changed_draws(task: Task, job: Job, indices: Tensor, reference: _ReferenceOutputs) -> bool:
    """Compare exactly under common random numbers, and otherwise statistically."""
    (shard,) = task.prefetch_shards({reference.unit: indices})  # draws depend on the whole shard
    logits = replay_clean_logits(job, shard)[:, reference.rows]
    if reference.matches_draws(logits, is_exact=True):
        return False
    if not reference.matches_draws(logits, is_exact=False):
        return True
    if reference.random_stream != describe_random_stream(job.model, logits.device):
        return False
    # A private generator gives other draws in each replay, and the global ones the same draws.
    return torch.equal(logits, replay_clean_logits(job, shard)[:, reference.rows])


def _matches_outcome(sample: Sample, logits: Tensor, goal: Goal) -> bool:
    if max(int(sample["label"]), int(sample["target"] or 0)) >= len(logits):
        return False
    labels = torch.tensor([int(sample["label"])])
    targets = torch.tensor([int(sample["target"])]) if sample["target"] else None
    return _matches_margin(
        sample, float(goal.build_criterion(labels, targets).compute_margin(logits[None]))
    )


def _matches_vector_outputs(
    sample: Sample, outputs: Tensor, goal: VectorGoal, tolerance: float
) -> bool:
    """Compare the confidence. A stochastic model has no finite `tolerance`, only an outcome."""
    labels = parse_classes(sample["label"])[None]
    targets = parse_classes(sample["target"])[None] if sample["target"] else None
    goal.check_output_size(len(outputs), {"labels": labels, "targets": targets})
    criterion = goal.build_criterion(labels, targets)
    if tolerance == math.inf:
        return _matches_margin(sample, float(criterion.compute_margin(outputs[None])))
    confidence = float(goal.compute_predictions(outputs[None], criterion)[1])
    return abs(confidence - float(sample["confidence"])) <= tolerance


def _matches_margin(sample: Sample, margin: float) -> bool:
    if sample["success"] == "True":
        return margin > 0
    return sample["robust"] != "True" or margin <= 0


def _matches_confidence(sample: Sample, logits: Tensor, round_off: float) -> bool:
    if (prediction := int(sample["prediction"])) >= len(logits):
        return False
    tolerance = CONFIDENCE_TOLERANCE + round_off * float(logits.abs().max())
    return abs(float(logits.softmax(0)[prediction]) - float(sample["confidence"])) <= tolerance
