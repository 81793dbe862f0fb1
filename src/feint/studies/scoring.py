"""Scores a run's examples on other models, defences and a detector, and tabulates the scores."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint import metrics
from feint.core import validation
from feint.core.auxiliary import compute_logits
from feint.core.criteria import Goal
from feint.core.result import Status
from feint.defences import Defence, FeatureSqueezing
from feint.engine.model import Model
from feint.errors import FeintError
from feint.evaluation.report import Rate, Report
from feint.io.images import ImageSet
from feint.io.run_reader import StoredRun
from feint.report.tables import BoxPlot, Cell, Table
from feint.studies.randomness import RandomnessResult

BATCH_SIZE = 64

VictimKey = tuple[str, Defence | None]
"""A model's name, and the defence in front of it."""

_METRIC_NAMES = ("L0", "L1", "L2", "Linf", "PSNR", "SSIM", "CIEDE2000", "NIMA change")


@dataclass(frozen=True)
class ScoredRun:
    """The scores of one attack on one source model.

    Attributes:
        clean_accuracy: Each victim's accuracy on the originals.
        success_rate: Each victim's error rate on the examples whose originals it classifies
            correctly, whether or not they fooled the source.
        metrics: Distances and perceptual metrics of the successful examples, by name.
        false_alarm_rate: The originals that the detector flags.
        undetected_rate: The successful examples that it does not flag.
        adaptive_reports: The same attack, run through each defence.
    """

    source: str
    title: str
    report: Report
    clean_accuracy: Mapping[VictimKey, Rate]
    success_rate: Mapping[VictimKey, Rate]
    metrics: Mapping[str, list[float]]
    false_alarm_rate: Rate
    undetected_rate: Rate
    adaptive_reports: Mapping[Defence, Report]


class Scorer:
    """Scores the runs on one source model, and caches the outputs on their common originals."""

    def __init__(
        self,
        source: str,
        images: ImageSet | Tensor,
        victims: Mapping[VictimKey, Model],
        detector: FeatureSqueezing | None,
        nima: Any,
    ) -> None:
        self._source, self._victims, self._detector, self._nima = source, victims, detector, nima
        self._images = images
        self._cache: dict[Hashable, Tensor] = {}

    def score_run(
        self, title: str, run: StoredRun, adaptive_reports: Mapping[Defence, Report]
    ) -> ScoredRun:
        rows = [row for row, sample in enumerate(run.samples) if sample["status"] != Status.ERROR]
        flags: defaultdict[Hashable, list[bool]] = defaultdict(list)
        metric_values: defaultdict[str, list[float]] = defaultdict(list)
        for start in range(0, len(rows), BATCH_SIZE):
            batch = [run.samples[row] for row in rows[start : start + BATCH_SIZE]]
            originals, images = self._read_images(run, rows[start : start + BATCH_SIZE])
            ids = tuple(sample["id"] for sample in batch)
            labels = torch.tensor([int(sample["label"]) for sample in batch])
            criterion = Goal().build_criterion(labels)
            for key, victim in self._victims.items():
                logits = self._compute_cached((key, ids), compute_logits, victim, originals)
                if labels.max() >= (class_count := logits.shape[1]):
                    raise FeintError(f"{key[0]} has {class_count} classes, too few for the labels.")
                is_correct = criterion.is_correct(logits)
                is_fooled = criterion.compute_margin(compute_logits(victim, images)) > 0
                flags["correct", key] += is_correct.tolist()
                flags["fooled", key] += is_fooled[is_correct].tolist()
            is_successful = torch.tensor([sample["status"] == Status.BROKEN for sample in batch])
            pair = originals[is_successful], images[is_successful]
            batch_metrics = metrics.measure(*pair)
            if self._nima is not None:
                batch_metrics["NIMA change"] = metrics.nima_change(*pair, self._nima)
            for name, values in batch_metrics.items():
                metric_values[name] += values.tolist()
            if detector := self._detector:
                flags["flagged"] += self._compute_cached(ids, detector.flags, originals).tolist()
                flags["undetected"] += (~detector.flags(pair[1])).tolist()

        def compute_rate(key: Hashable) -> Rate:
            return Rate(sum(flags[key]), len(flags[key]))

        return ScoredRun(
            self._source,
            title,
            run.report,
            {key: compute_rate(("correct", key)) for key in self._victims},
            {key: compute_rate(("fooled", key)) for key in self._victims},
            metric_values,
            compute_rate("flagged"),
            compute_rate("undetected"),
            adaptive_reports,
        )

    def _read_images(self, run: StoredRun, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the clean and the returned images of `rows`.

        An evaluation saves few images without an example. The clean image replaces each of those.
        """
        unsaved_rows = [row for row in rows if not run.samples[row]["file"]]
        clean = validation.read_images(self._images, unsaved_rows)[0].cpu()
        pairs = {row: (image, image) for row, image in zip(unsaved_rows, clean, strict=True)}
        ordered = [pairs.get(row) or run.read_image_pair(run.samples[row]) for row in rows]
        originals, images = map(torch.stack, zip(*ordered, strict=True))
        return originals, images

    def _compute_cached(self, key: Hashable, function: Callable[..., Tensor], *args: Any) -> Tensor:
        if key not in self._cache:
            self._cache[key] = function(*args)
        return self._cache[key]


def build_metric_table(runs: Sequence[ScoredRun], nima_note: str) -> Table:
    def build_row(run: ScoredRun) -> list[Cell]:
        report, result = run.report, run.report.result
        medians = [_compute_median(run.metrics.get(name, [])) for name in _METRIC_NAMES]
        queries = _compute_median(result.queries[result.correct].tolist())
        seconds = sum(stage.seconds for stage in report.stages) / len(result)
        return [run.title, report.rates["success_rate"], *medians, queries, seconds]

    note = (
        "The success rate and the median query count are over the correctly classified images. The "
        f"other metrics are medians over the successful examples. L0 counts pixels. {nima_note}"
    )
    columns = ["Attack", "Success", *_METRIC_NAMES, "Queries", "Seconds per image"]
    return Table("Measures", note.strip(), columns, [build_row(run) for run in runs])


def build_transfer_table(runs: Sequence[ScoredRun], models: Sequence[str]) -> Table:
    rows: dict[str, Sequence[Cell]] = {}
    for run in runs:  # in order of source
        accuracies = (run.clean_accuracy[name, None] for name in models)
        errors = [Rate(rate.total - rate.count, rate.total) for rate in accuracies]
        rows.setdefault(f"Clean error, on the images of {run.source}", errors)
        rows[run.title] = [run.success_rate[name, None] for name in models]
    note = (
        "Each model's error rate on the examples whose originals it classifies correctly. Examples "
        "that failed on their source model are included."
    )
    white_box = tuple((list(rows).index(run.title), 1 + models.index(run.source)) for run in runs)
    cells = [[key, *rows[key]] for key in rows]
    return Table("Transfer", note, ["Examples", *models], cells, white_box_cells=white_box)


def build_defense_table(runs: Sequence[ScoredRun], defenses: Sequence[Defence]) -> Table:
    def build_row(run: ScoredRun, defense: Defence) -> list[Cell]:
        adaptive = run.adaptive_reports.get(defense)
        return [
            f"{run.title}, {defense!r}",
            run.clean_accuracy[run.source, None],
            run.clean_accuracy[run.source, defense],
            run.success_rate[run.source, defense],
            None if adaptive is None else adaptive.rates["success_rate"],
        ]

    note = (
        "Both success rates are over the images that the defended model classifies correctly. Only "
        "the adaptive attack, which optimizes through the defence, measures its robustness."
    )
    columns = ["Attack and defence", "Clean accuracy", "Clean accuracy, defended"]
    columns += ["Success, non-adaptive", "Success, adaptive"]
    rows = [build_row(run, defense) for run in runs for defense in defenses]
    return Table("Defences", note, columns, rows)


def build_detection_table(runs: Sequence[ScoredRun]) -> Table:
    note = (
        "Feature squeezing, calibrated on held-out clean images to a 5% false alarm rate. "
        "Undetectability is the fraction of successful examples that it does not flag. The attacks "
        "are not adapted to the detector."
    )
    rows = [(run.title, run.false_alarm_rate, run.undetected_rate) for run in runs]
    return Table("Detection", note, ["Attack", "False alarms", "Undetectability"], rows)


def build_randomness_table(title: str, result: RandomnessResult, names: Sequence[str]) -> Table:
    trials = {name: result.list_trial_counts(index) for index, name in enumerate(names)}
    rows = []
    for index, name in enumerate(names):
        rate, classes = result.get_success_rate(index), result.list_adversarial_classes(index)
        rows.append((name, rate, _compute_median(trials[name]), len(classes)))
    return Table(
        f"Randomness of {title}",
        "Each image is attacked repeatedly with independent random draws. Trial counts are over "
        "the successful repeats.",
        ["Image", "Success", "Median trials", "Distinct final classes"],
        rows,
        BoxPlot("Trials", {name: counts for name, counts in trials.items() if counts}),
    )


def _compute_median(values: Sequence[float]) -> float | None:
    return statistics.median(values) if values else None
