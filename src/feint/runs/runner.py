"""`run_attack` and `evaluate`: runs that can be stored, resumed and distributed over workers."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from feint.core import validation
from feint.core.attack import Attack
from feint.core.config import ThreatModel, ThreatSpace
from feint.core.criteria import Goal
from feint.core.executor import Job, ShardOutput, execute_shards
from feint.core.fields import Eps, hash_tensors
from feint.core.progress import Stage
from feint.core.result import Result, Status
from feint.core.task import Classifier, Options, Task
from feint.core.vector_goal import VectorGoal
from feint.core.warning_log import record_run_warnings
from feint.engine.model import Model
from feint.engine.prepared_model import Precision
from feint.errors import FeintError
from feint.evaluation.accuracy_check import check_clean_accuracy, check_first_outputs
from feint.evaluation.base import Evaluation
from feint.evaluation.extra_attacks import ExtraAttacks, build_extra_attacks
from feint.evaluation.fixed_budget import BlackBoxEvaluation, WhiteBoxEvaluation
from feint.evaluation.minimum_norm import (
    BlackBoxMinimumNormEvaluation,
    L0BudgetEvaluation,
    MinimumNormEvaluation,
)
from feint.evaluation.nested_budgets import skip_robust_images
from feint.evaluation.presets import Effort
from feint.evaluation.report import Report, join_reports
from feint.evaluation.surrogate import SurrogateEvaluation
from feint.io.images import ImageSet, load_images
from feint.io.run_format import Sample
from feint.io.run_reader import load_run
from feint.io.run_writer import RunWriter
from feint.ops.norms import Norm, parse_norm
from feint.report.pages import PAGE_FILE_NAME, write_page
from feint.runs import resumption


def evaluate(
    model: Classifier,
    images: Any,
    labels: Any = None,
    *,
    eps: Eps | None = None,
    norm: Norm = "linf",
    effort: Effort = "standard",
    extra_attacks: ExtraAttacks = (),
    surrogate: Classifier | None = None,
    targets: Any = None,
    goal: Goal | None = None,
    mask: Any = None,
    seed: int | None = 0,
    ids: Any = None,
    eight_bit: bool = False,
    sixteen_bit: bool = False,
    threat_space: ThreatSpace = "input",
    max_queries: int | None = None,
    precision: Precision = "auto",
    check_accuracy: bool = True,
    progress: bool = False,
    out: str | Path | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    unit_size: int | None = None,
    command: str | None = None,
    _larger_run: Report | None = None,  # set by a sweep
) -> Report:
    """Measure the model's accuracy under the worst perturbation within `eps`.

    The attacks are chosen from the norm and from the access that the model gives. The arguments
    that are not listed here are those of `Attack.__call__` and `run_attack`.

    Args:
        model: A `feint.Model`, or a module or function that takes images in [0, 1].
        images: A tensor of shape (images, channels, height, width), or a source for `load_images`.
        labels: The true classes, shape (images,). By default, those of the source.
        eps: The budget in [0, 1] pixel units, as a number or per image. For L0, a pixel count.
            Without it, each image's minimum perturbation is searched, which gives `Report.curve`.
        norm: The norm of the budget or of the distances.
        effort: The preset that determines the number of steps, targets and restarts.
        extra_attacks: Attacks to run after the preset's, for the worst case of each image. Each is
            an attack with this `norm` and `eps`, a minimum-norm attack in this `norm`, or a
            function for [`FunctionAttack`][feint.attacks.FunctionAttack].
        surrogate: For a black box, a differentiable model with the same classes. Its adversarial
            examples are tried first, and only the remaining images are searched by queries.
            It needs `eps`.
        check_accuracy: Stop if clean accuracy is near chance, which usually means wrong labels.

    Returns:
        The clean and robust accuracy with confidence intervals, and the result for each image.

    Raises:
        FeintError: An argument is invalid, or `out` holds a different run.

    Example:
        >>> report = feint.evaluate(model, images, labels, eps=4 / 255, effort="quick")
        >>> report.robust_accuracy <= report.clean_accuracy
        True
    """
    norm = parse_norm(norm)
    if (eight_bit or sixteen_bit) and eps is not None and threat_space == "input":
        raise FeintError(
            "With an eps, the evaluation is over real-valued images, and the report also counts "
            "the examples that survive as 8-bit files. eight_bit applies only without an eps, as "
            "does sixteen_bit."
        )
    execution = ExecutionOptions(out, workers, scheduler, unit_size, command)
    images = open_images(images, model, goal)
    model = model if isinstance(model, Model) else Model(model)
    extras = build_extra_attacks(extra_attacks, ThreatModel(eps, norm))
    attack = select_evaluation(model, eps, norm)(eps, norm, effort, extras)
    if surrogate is not None:
        attack = SurrogateEvaluation.from_evaluation(attack, surrogate, goal)
    task = attack.create_task(
        model,
        images,
        labels,
        targets=targets,
        goal=goal,
        mask=mask,
        seed=seed,
        ids=ids,
        eight_bit=eight_bit,
        sixteen_bit=sixteen_bit,
        threat_space=threat_space,
        max_queries=max_queries,
        precision=precision,
        progress=progress,
    )
    job = attack.create_job(task)
    if check_accuracy and task.config.is_labeled:
        job = replace(job, check_first_shard=check_clean_accuracy)
    if _larger_run is not None:
        job = skip_robust_images(job, _larger_run)
    return _Run(attack, task, job, execution).execute()


def run_attack(
    attack: Attack,
    model: Classifier,
    images: Any,
    labels: Any = None,
    *,
    out: str | Path | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    unit_size: int | None = None,
    command: str | None = None,
    **options: Unpack[Options],
) -> Report:
    """Run an attack in shards, which can be stored, resumed and distributed over workers.

    The result does not depend on the number of workers, or on interruptions.

    Args:
        attack: The attack to run.
        model: A `feint.Model`, or a module or function that takes images in [0, 1].
        images: A tensor of shape (images, channels, height, width), or a source for `load_images`.
        labels: The true classes, shape (images,). By default, those of the source.
        out: The run directory. Repeating the call resumes an interrupted run there. If the images
            come from `load_images`, the examples are only in that directory, and not in
            `report.result.images`.
        workers: The number of local worker processes. Each gets its own GPU, if there are several.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`, instead of `workers`.
        unit_size: The maximum number of images per shard. The default is about a minute of work,
            estimated from the model's operation count, and gives 16 shards or more from 2,000
            images on. For efficient batches it is at least 8 images, or 40 for `evaluate`.
        command: The command line to record in `summary.json`.
        **options: Those of `Attack.__call__`. `seed` defaults to 0, so that a call can be resumed.

    Returns:
        The metrics, and the result for each image.

    Raises:
        FeintError: An argument is invalid, or `out` holds a different run.

    Example:
        >>> attack = attacks.PGD(eps=8 / 255)
        >>> feint.run_attack(attack, model, images, labels, out="run").stored_count
        0
        >>> feint.run_attack(attack, model, images, labels, out="run").stored_count
        8
    """
    options.setdefault("seed", 0)
    execution = ExecutionOptions(out, workers, scheduler, unit_size, command)
    task = attack.create_task(
        model, open_images(images, model, options.get("goal")), labels, **options
    )
    return _Run(attack, task, attack.create_job(task), execution).execute()


def save_result(result: Result, path: Path) -> None:
    """Implement `Result.save`."""
    if len(result) and not result.images.numel():
        raise FeintError(
            "This result has no images: they are in the directory given as out=. Without out=, "
            "source images of mixed sizes are not kept."
        )
    hashes = {
        "weights": None,
        "data": hash_tensors([result.originals, result.ids, result.labels, result.targets]),
        "set of examples": hash_tensors([result.images, result.prediction]),
    }
    is_one_based = not isinstance(result.config.goal, VectorGoal) and validation.looks_one_based(
        result.labels, result.clean_prediction
    )
    report = Report(result, warnings=(validation.ONE_BASED,) * is_one_based)
    names = list(map(str, result.ids.tolist()))
    with RunWriter(path, result.config, hashes, names).lock() as writer:
        if not writer.is_finished:
            writer.write_summary(report, writer.write_shard(0, torch.arange(len(names)), report))
        _finalize_directory(writer)


@dataclass(frozen=True)
class ExecutionOptions:
    """Where a run is executed and stored. See `run_attack`."""

    out: str | Path | None = None
    workers: int | None = None
    scheduler: Any = None
    unit_size: int | None = None
    command: str | None = None

    def __post_init__(self) -> None:
        for name in ("workers", "unit_size"):
            if getattr(self, name) is not None:
                validation.check_count(name, getattr(self, name))
        if self.workers is not None and self.scheduler is not None:
            raise FeintError("Give either workers or a scheduler, not both.")

    def connect(self) -> AbstractContextManager[Any]:
        """Return a context that yields a Dask client, or None to execute in this process."""
        if self.workers is None and self.scheduler is None:
            return nullcontext()
        try:
            from feint.runs.cluster import connect  # Dask is optional
        except ImportError as error:
            raise FeintError("Workers need Dask: install Feint's dask extra.") from error
        return connect(self.workers, self.scheduler)


class _Run:
    """Executes the shards of a job that are not yet stored, and joins all their reports."""

    def __init__(self, attack: Attack, task: Task, job: Job, options: ExecutionOptions) -> None:
        self.image_set = task.source if isinstance(task.source, ImageSet) else None
        if self.image_set is not None:
            source, description = self.image_set.source, self.image_set.description
            if task.source_files:
                description = task.source_files.describe(description)
            config = replace(job.config, data_source=source, preprocessing=description)
            job = replace(job, config=config)
        self.attack, self.task, self.job, self.options = attack, task, job, options
        self.warnings: Sequence[str] = ()
        self.sizing_queries = 0

    def execute(self) -> Report:
        task, options = self.task, self.options
        with record_run_warnings(task.source, *task.model.modules()) as self.warnings:
            if options.out is None:
                shards = task.split_indices(self._choose_shard_size())
                outputs = self._execute_shards(dict(enumerate(shards)))
                reports = {}
                for output in outputs:
                    report = self._build_report(output)
                    reports[output.index] = (
                        _drop_pixels(report) if task.has_mixed_shapes else report
                    )
                return self._join(reports, shards)
            writer = RunWriter(
                Path(options.out),
                self.job.config,
                resumption.hash_inputs(task),
                self.image_set.names if self.image_set else list(map(str, task.ids.tolist())),
                task.model.class_names or (),
                task.model.origin,
                options.command,
            )
            code_hashes = resumption.hash_code_and_settings(task.model, self.attack)
            with writer.lock():
                execute = self._load_finished if writer.is_finished else self._execute_remaining
                report = execute(writer, code_hashes)
                _finalize_directory(writer)
            return report

    def _choose_shard_size(self) -> int:
        if self.options.unit_size:
            return self.options.unit_size
        run_kind, max_passes = self.attack.run_kind, self.attack.max_passes
        shard_size, self.sizing_queries = self.task.estimate_shard_size(run_kind, max_passes)
        return shard_size

    def _load_finished(self, writer: RunWriter, code_hashes: Mapping[str, str]) -> Report:
        run = load_run(writer.path)
        resumption.check_same_model(self.task, self.job, writer, run.samples, code_hashes)
        return resumption.restore_report(self.task, writer.path, run.samples, run.report)

    def _execute_remaining(self, writer: RunWriter, code_hashes: Mapping[str, str]) -> Report:
        task = self.task
        # Also when resuming, so that the first image has the same query count either way.
        shard_size = self._choose_shard_size()
        writer.shard_size = writer.shard_size or shard_size
        if self.options.unit_size not in (None, writer.shard_size):
            raise FeintError(f"The run in {writer.path} has a unit_size of {writer.shard_size}.")
        shards, stored = task.split_indices(writer.shard_size), list(writer.read_shards())
        if stored or writer.signature:
            stored_samples = [sample for *_, rows in stored for sample in rows]
            resumption.check_same_model(task, self.job, writer, stored_samples, code_hashes)
        else:
            writer.signature = {
                "hashes": code_hashes,
                "unit_size": writer.shard_size,
                "outputs": None,
            }
        reports: dict[int, Report] = {}
        samples: dict[int, Sample] = {}
        for index, report, rows in stored:
            reports[index] = resumption.restore_report(
                task, writer.path, rows, report, shards[index]
            )
            samples.update(zip(shards[index].tolist(), rows, strict=True))
        remaining = {index: shard for index, shard in enumerate(shards) if index not in reports}
        with closing(self._execute_shards(remaining)) as outputs:
            for output in outputs:
                if not writer.signature["outputs"]:
                    writer.signature["outputs"] = resumption.summarize_clean_logits(output)
                index, report = output.index, self._build_report(output)
                rows = writer.write_shard(index, shards[index], report)
                samples.update(zip(shards[index].tolist(), rows, strict=True))
                reports[index] = _drop_pixels(report) if self.image_set else report
        report = self._join(reports, shards)
        writer.write_summary(report, [samples[index] for index in sorted(samples)])
        return report

    def _execute_shards(self, shards: Mapping[int, Tensor]) -> Generator[ShardOutput, None, None]:
        if not shards:
            return
        with self.options.connect() as client:
            dispatch = None
            if client is not None:
                from feint.runs.cluster import dispatch_shards

                dispatch = partial(dispatch_shards, client)
            with closing(execute_shards(self.task, self.job, shards, dispatch)) as outputs:
                # A shard of source files may hold too few images for the check.
                is_pooled = self.task.source_files and self.job.check_first_shard
                yield from check_first_outputs(outputs) if is_pooled else outputs

    def _build_report(self, output: ShardOutput) -> Report:
        result, stages = output.result.to(self.task.device), output.stages
        if output.index == 0:
            result.queries[0] += self.sizing_queries
        if not stages and self.attack.run_kind == "attack":  # the whole shard is a single stage
            attacked, queries = int(result.correct.sum()), int(result.queries.sum())
            counts = attacked, result.count(Status.BROKEN), queries
            stages = (Stage(type(self.attack).__name__, *counts, output.seconds),)
        messages = tuple(self.warnings)
        report = Report(result, stages, output.findings, messages, backends=(output.backend,))
        return replace(report, diagnostics=output.diagnostics)

    def _join(self, reports: Mapping[int, Report], shards: Sequence[Tensor]) -> Report:
        if shards:
            report = join_reports([reports[index] for index in range(len(shards))], shards)
        else:
            report = Report(Result.create_empty(self.job.config, self.task.device))
        return replace(report, warnings=tuple(dict.fromkeys([*report.warnings, *self.warnings])))


def open_images(images: Any, model: Any, goal: Goal | None = None) -> Any:
    """Load a path, a Dataset or a DataLoader as an `ImageSet`. Return anything else unchanged."""
    is_source = isinstance(images, str | PathLike | Dataset | DataLoader)
    is_source |= hasattr(images, "features")  # a Hugging Face dataset
    return load_images(images, model, goal=goal) if is_source else images


def _drop_pixels(report: Report) -> Report:
    empty = report.result.images.new_empty(len(report.result), 0, 0, 0)
    return replace(report, result=replace(report.result, images=empty, originals=empty))


def _finalize_directory(writer: RunWriter) -> None:
    """Complete a run that has its summary. It is idempotent, since a kill can interrupt it."""
    if not (writer.path / PAGE_FILE_NAME).exists():
        write_page(load_run(writer.path))
    writer.remove_partial_files()


def select_evaluation(model: Model, eps: Eps | None, norm: Norm) -> type[Evaluation]:
    if model.access != "gradients":
        return BlackBoxMinimumNormEvaluation if eps is None else BlackBoxEvaluation
    if eps is None:
        return MinimumNormEvaluation
    return L0BudgetEvaluation if norm == "l0" else WhiteBoxEvaluation
