"""Validates a study, runs its attacks, and writes its directory."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from feint.core import validation
from feint.core.attack import Attack
from feint.core.fields import hash_tensors
from feint.defences import Defence, FeatureSqueezing, FunctionDefence
from feint.engine.ensemble import Ensemble, check_same_classes
from feint.engine.model import Model, check_single_label
from feint.errors import FeintError, add_error_context
from feint.io.images import ImageSet, load_images
from feint.io.images.preprocessing import count_classes
from feint.io.models.nima import load_nima
from feint.io.run_format import build_file_stems
from feint.io.run_reader import StoredRun
from feint.ops.quantization import LEVELS
from feint.report.tables import Table
from feint.runs.runner import ExecutionOptions, run_attack, select_evaluation
from feint.studies import scoring
from feint.studies.config import Study, list_run_names, read_study
from feint.studies.directory import (
    RUNS_DIRECTORY_NAME,
    load_finished_run,
    lock_study_directory,
    write_results,
)
from feint.studies.randomness import randomness_study
from feint.studies.sweep import Sweep, run_sweep
from feint.studies.sweep_report import SweepReport, build_robustness_table

_PROBE_IMAGE_COUNT = 2  # on which a function that is given as a defense is tested


@dataclass(frozen=True, repr=False)
class StudyReport:
    """The results of a study.

    Attributes:
        tables: By title: "Measures" and "Transfer", and where they apply "Robust accuracy",
            "Defences", "Detection" and "Randomness of ATTACK on MODEL".
        runs: By title, such as "PGD on ResNet-18" or "Linf 4/255 on ResNet-18".
    """

    tables: Mapping[str, Table]
    runs: Mapping[str, StoredRun]


def study(
    plan: Study | str | PathLike[str],
    out: str | PathLike[str],
    *,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
    command: str | None = None,
) -> StudyReport:
    """Compare attacks across models and defences.

    The same call resumes an interrupted study, and an extended study reuses its finished runs.

    Args:
        plan: A `Study`, or the path of a TOML study file.
        out: The output directory, for `report.html`, `study.json` and the runs under `runs/`.
        workers: The number of local worker processes for the attacks.
        scheduler: A Dask client or scheduler address for the attacks.
        progress: Whether to show a progress bar.
        command: The command line to record in each run's summary.

    Returns:
        The tables and the runs.

    Raises:
        FeintError: The models' classes differ, the images have no labels, `detector_data` overlaps
            with `data`, or `out` holds other files. These are checked before any attack runs.

    Example:
        >>> fgsm = attacks.FGSM(eps=8 / 255)
        >>> plan = feint.Study(
        ...     models={"CNN": model}, attacks={"FGSM": fgsm}, data=images, labels=labels
        ... )
        >>> list(feint.study(plan, "study").runs)
        ['FGSM on CNN']
    """
    execution = ExecutionOptions(workers=workers, scheduler=scheduler)
    directory = Path(out).expanduser()
    plan = plan if isinstance(plan, Study) else read_study(Path(plan).expanduser())
    runner = _StudyRunner(plan, directory)
    with lock_study_directory(directory, plan.title), execution.connect() as client:
        tables = runner.run_attacks(scheduler=client, progress=progress, command=command)
        write_results(directory, plan.title, runner.runs, tables)
    return StudyReport({table.title: table for table in tables}, runner.runs)


class _StudyRunner:
    """Loads and validates every input on construction, before any attack runs."""

    def __init__(self, plan: Study, directory: Path) -> None:
        self.plan, self.directory = plan, directory
        self.models = {
            name: model if isinstance(model, Model) else Model(model)
            for name, model in plan.models.items()
        }
        for model in self.models.values():
            check_single_label(model, "a study")
        sources = {name: self.models[name] for name in plan.sources or self.models}
        self.labels = None if _get_loaded_images(plan.data) is None else plan.labels
        self.images = {name: self._load_images(model) for name, model in sources.items()}
        for images in self.images.values():
            _check_models(self.models, images.shape)
        self.attacks: dict[tuple[str, str], Any] = {
            (source, name): attack if isinstance(attack, Attack | Sweep) else attack(model)
            for source, model in sources.items()
            for name, attack in plan.attacks.items()
        }
        for (source, _), attack in self.attacks.items():
            model = self.models[source]
            if isinstance(attack, Sweep):
                eps, norm = attack.eps[0], attack.norm
                attack = select_evaluation(model, eps, norm)(eps, norm, attack.effort)
            attack.create_task(model, self.images[source], self.labels)
        self.defenses = [self._build_defense(defense) for defense in plan.defences]
        detectors = {source: self._fit_detector(source) for source in sources}
        nima, self.nima_note = _load_nima(plan.nima)
        self.scorers = {
            source: scoring.Scorer(
                source, self.images[source], self._build_victims(source), detector, nima
            )
            for source, detector in detectors.items()
        }
        self.runs: dict[str, StoredRun] = {}
        self.sweep_cells: dict[str, dict[str, tuple[SweepReport, float]]] = {}

    def run_attacks(self, **options: Any) -> list[Table]:
        """Run and score every attack, and return the tables. `options` go to each run."""
        plan, scored_runs = self.plan, []
        options["seed"] = plan.seed
        is_16_bit = any(isinstance(x, ImageSet) and x.bit_depth == 16 for x in self.images.values())
        attack_options = options | {"sixteen_bit" if is_16_bit else "eight_bit": plan.eight_bit}
        for (source, name), attack in self.attacks.items():
            run = partial(self._run_attack, attack, name, source, options=attack_options)
            if isinstance(attack, Sweep):  # an evaluation is over real-valued images
                run = partial(self._run_sweep, attack, name, source, options=options)
            undefended_runs = run(None)
            is_adaptive = plan.adaptive is None or name in plan.adaptive
            defended_runs = {defense: run(defense) for defense in self.defenses if is_adaptive}
            for heading, stored_run in undefended_runs.items():
                adaptive = {d: runs[heading].report for d, runs in defended_runs.items()}
                title = _format_title(heading, source, None)
                scored_runs.append(self.scorers[source].score_run(title, stored_run, adaptive))
        tables = [build_robustness_table(self.sweep_cells)] if self.sweep_cells else []
        tables += [
            scoring.build_metric_table(scored_runs, self.nima_note),
            scoring.build_transfer_table(scored_runs, list(self.models)),
        ]
        if self.defenses:
            tables.append(scoring.build_defense_table(scored_runs, self.defenses))
        if plan.detector_data is not None:
            tables.append(scoring.build_detection_table(scored_runs))
        return tables + [self._repeat_attack(name, attack_options) for name in plan.repeated]

    def _run_attack(
        self, attack: Any, name: str, source: str, defense: Defence | None, options: Any
    ) -> dict[str, StoredRun]:
        """Return the attack's only run, by its `name`."""
        title, model = _format_title(name, source, defense), self._get_model(source, defense)
        out = self._get_run_directory(title)
        report = run_attack(attack, model, self.images[source], self.labels, out=out, **options)
        self.runs[title] = load_finished_run(out, report)
        return {name: self.runs[title]}

    def _run_sweep(
        self, sweep: Any, name: str, source: str, defense: Defence | None, options: Any
    ) -> dict[str, StoredRun]:
        """Return the run of each budget, by its column heading, and add it to `sweep_cells`."""
        headings = list_run_names(name, sweep)
        titles = {eps: _format_title(text, source, defense) for eps, text in headings.items()}
        paths = {eps: self._get_run_directory(title) for eps, title in titles.items()}
        model, images = self._get_model(source, defense), self.images[source]
        with add_error_context(f"{_format_title(name, source, defense)}:"):
            report = run_sweep(sweep, model, images, self.labels, paths.get, **options)
        stored_reports = {}  # without pixel data, so that memory does not grow with the runs
        for eps, title in titles.items():
            self.runs[title] = load_finished_run(paths[eps], report.reports[eps])
            stored_reports[eps] = self.runs[title].report
        row = self.sweep_cells.setdefault(_format_model_name(source, defense), {})
        row |= {heading: (SweepReport(stored_reports), eps) for eps, heading in headings.items()}
        return {heading: self.runs[titles[eps]] for eps, heading in headings.items()}

    def _get_model(self, source: str, defense: Defence | None) -> Model:
        return self.models[source] if defense is None else defense.wrap(self.models[source])

    def _get_run_directory(self, title: str) -> Path:
        # The checksum separates titles that differ only in case or in replaced characters.
        (stem,) = build_file_stems([f"{title.replace('/', '_')}.run"])
        return self.directory / RUNS_DIRECTORY_NAME / f"{stem} {crc32(ascii(title).encode()):08x}"

    def _repeat_attack(self, name: str, options: Mapping[str, Any]) -> Table:
        source = next(iter(self.images))
        run = self.runs[title := f"{name} on {source}"]
        samples = [row for row in run.samples if row["correct"] == "True" and row["file"]]
        if not (samples := samples[: self.plan.repeated_images]):
            raise FeintError(f"{source} classifies no image correctly, so {name} cannot repeat.")
        result = randomness_study(
            self.attacks[source, name],
            self.models[source],
            torch.stack([run.read_image_pair(sample)[0] for sample in samples]),
            [int(sample["label"]) for sample in samples],
            repeats=self.plan.repeats,
            **options,
        )
        return scoring.build_randomness_table(title, result, [row["name"] for row in samples])

    def _load_images(self, model: Model) -> ImageSet | Tensor:
        plan = self.plan
        if (images := _get_loaded_images(plan.data)) is None:
            images = load_images(
                plan.data,
                model,
                labels=plan.labels,
                label_column=plan.label_column,
                one_based=plan.one_based,
                limit=plan.limit,
                seed=plan.seed,
            )
        elif plan.label_column is not None or plan.one_based:
            raise FeintError("label_column and one_based apply to data that is not yet loaded.")
        elif plan.limit is not None:
            raise FeintError("limit applies to data that is not yet loaded. Pass fewer images.")
        if not len(images):
            raise FeintError("A study needs at least one image.")
        if self.labels is None and (isinstance(images, Tensor) or images.labels is None):
            raise FeintError("A study needs labels, to measure each model's accuracy.")
        return images

    def _build_defense(self, defense: Defence | Callable[[Tensor], Any]) -> Defence:
        if isinstance(defense, Defence):
            return defense
        source, images = next(iter(self.images.items()))
        batch, _ = validation.read_images(images, range(min(len(images), _PROBE_IMAGE_COUNT)))
        device = self.models[source].get_device(batch.device)
        return FunctionDefence.from_function(defense, batch.to(device))

    def _build_victims(self, source: str) -> dict[scoring.VictimKey, Model]:
        source_model = self.models[source]
        # A single-member ensemble resizes the images to its member's input size.
        victims: dict[scoring.VictimKey, Model] = {
            (name, None): m if m is source_model or m.access == "labels" else Ensemble([m])
            for name, m in self.models.items()
        }
        return victims | {(source, d): d.wrap(source_model) for d in self.defenses}

    def _fit_detector(self, source: str) -> FeatureSqueezing | None:
        plan, model, data = self.plan, self.models[source], self.plan.detector_data
        if data is None:
            return None
        if (images := _get_loaded_images(data)) is None:
            images = load_images(data, model, limit=plan.detector_limit, seed=plan.seed)
        if not set(_hash_images(images)).isdisjoint(_hash_images(self.images[source])):
            raise FeintError(
                "detector_data shares images with data, which would bias the detector's results. "
                "Give it held-out clean images."
            )
        return FeatureSqueezing.fit(model, images)


def _format_model_name(source: str, defense: Defence | None) -> str:
    return source if defense is None else f"{source} behind {defense!r}"


def _format_title(name: str, source: str, defense: Defence | None) -> str:
    return f"{name} on {_format_model_name(source, defense)}"


def _get_loaded_images(data: Any) -> ImageSet | Tensor | None:
    """Return `data` as images, or None if it is a source that `load_images` has to read."""
    if isinstance(data, Tensor | np.ndarray):
        return validation.check_images(data)
    return data if isinstance(data, ImageSet) else None


def _load_nima(source: Any) -> tuple[Any, str]:
    """Return the NIMA network or None, and a note about it for the table of metrics."""
    if source is None:
        return None, "NIMA is not measured, since the study names no weights."
    if not isinstance(source, str | PathLike):
        return source, ""
    try:
        return load_nima(source), f"NIMA's weights: {source}."
    except FeintError as error:
        warnings.warn(note := f"NIMA is not measured. {error}", stacklevel=4)
        return None, note


def _check_models(models: Mapping[str, Model], shape: Sequence[int]) -> None:
    """Check that all models accept images of NCHW `shape`, and have the same classes."""
    for first, second in combinations(models, 2):
        try:
            check_same_classes(models[first], models[second])
        except FeintError:
            message = f"{first} and {second} must have the same classes in the same order."
            raise FeintError(message) from None
    class_counts = {}
    for name, model in models.items():
        if model.access != "labels":  # a predicted label does not reveal the class count
            channels = model.preprocessing.channels or shape[1]
            size = model.preprocessing.size or (shape[2], shape[3])
            with add_error_context(f"{name}:"):
                class_counts[name] = count_classes(model, channels, size)
    if len(set(class_counts.values())) > 1:
        counts = ", ".join(f"{name} has {count}" for name, count in class_counts.items())
        raise FeintError(f"A study's models must have the same classes, but {counts}.")


def _hash_images(images: ImageSet | Tensor) -> Iterator[str]:
    """Hash the 8-bit pixels of each readable image, which do not depend on how it was stored."""
    for start in range(0, len(images), scoring.BATCH_SIZE):
        stop = min(start + scoring.BATCH_SIZE, len(images))
        batch, unreadable = validation.read_images(images, range(start, stop))
        for index, pixels in enumerate((batch * LEVELS).round().byte()):
            if index not in unreadable:
                yield hash_tensors([pixels])
