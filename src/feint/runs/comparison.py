"""`compare`: a paired comparison of runs on the same images."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from feint.core.result import Status
from feint.errors import FeintError
from feint.evaluation.report import LOWER_END_TITLE, TITLES, Rate, Report, format_budget
from feint.io.formatting import ExportFormat, format_list
from feint.io.run_reader import StoredRun
from feint.report.export import Cell
from feint.report.tables import Table, format_norm, get_robustness_metric
from feint.runs.paired_runs import NamedRun, RunSource, check_same_images

if TYPE_CHECKING:
    from pandas import DataFrame

_ROBUST = "robust"


@dataclass(frozen=True)
class McNemarTest:
    """The exact McNemar test of two runs, on the images that both have decided.

    Attributes:
        only_first: The number of images that are robust in the first run, and not in the second.
        only_second: The number of images that are robust in the second run, and not in the first.
        excluded_count: The number of images that are undecided or an error in either run.

    Example:
        >>> from feint.runs.comparison import McNemarTest
        >>> McNemarTest(only_first=0, only_second=6).p_value
        0.03125
    """

    only_first: int
    only_second: int
    excluded_count: int = 0

    @property
    def p_value(self) -> float:
        """The two-sided p-value for equal robustness. It is 1 without discordant images."""
        from scipy.special import betainc  # slow to import, and only comparisons need it

        smaller, larger = sorted((self.only_first, self.only_second))
        # The regularized incomplete beta function gives the binomial distribution's lower tail.
        return 1.0 if smaller == larger else min(1.0, 2 * float(betainc(larger, smaller + 1, 0.5)))


@dataclass(frozen=True, repr=False)
class Comparison:
    """The return value of `compare`.

    Attributes:
        table: A row for each run, with its rates and its test against the first run.
        differences: A row for each image that is robust in some of the runs and not in all.
        tests: The test of each pair of runs, by their names in either order.
    """

    table: Table
    differences: Table
    tests: Mapping[tuple[str, str], McNemarTest]

    def export(self, format: ExportFormat) -> str:
        """Return `table` as "csv", "markdown", "latex" or "json" text."""
        return self.table.export(format)

    def to_dataframe(self) -> "DataFrame":
        """Return `table` as a pandas data frame."""
        return self.table.to_dataframe()

    def __repr__(self) -> str:
        return self.export("markdown").rstrip()

    def _repr_markdown_(self) -> str:
        return self.export("markdown")


def compare(
    *runs: RunSource | Sequence[RunSource] | Mapping[str, RunSource], eps: float | None = None
) -> Comparison:
    """Compare runs on the same images, image by image.

    The runs may differ in the model, the attack and the threat model. Images are paired by id.
    An undecided image or an error is not robust, and is excluded from the tests of its run.

    Args:
        *runs: Two or more runs, or one list of them, or one dict of them by name. A run is a run
            directory, a `Report`, a `Result` or the return value of `load_run`. The first is the
            baseline.
        eps: The budget at which minimum-norm runs are compared. Other runs have their own.

    Returns:
        The table of runs, the images on which they differ, and the test of each pair.

    Raises:
        FeintError: The runs have different images or labels, or `eps` is missing or unused.

    Example:
        >>> runs = {
        ...     "FGSM": attacks.FGSM(eps=8 / 255)(model, images, labels),
        ...     "No attack": attacks.FGSM(eps=0)(model, images, labels),
        ... }
        >>> feint.compare(runs).tests["FGSM", "No attack"].only_first
        0
    """
    sources = runs[0] if len(runs) == 1 and isinstance(runs[0], Mapping | list | tuple) else runs
    if len(sources) < 2:
        raise FeintError(f"A comparison needs at least 2 runs, not {len(sources)}.")
    by_name = sources if isinstance(sources, Mapping) else _assign_names(sources)
    named_runs = [NamedRun.load(str(name), source) for name, source in by_name.items()]
    _check_eps(named_runs, eps)
    notes = [check_same_images(first, second) for first, second in combinations(named_runs, 2)]
    outcomes = {run.name: _get_outcomes(run, eps) for run in named_runs}
    tests = {
        (first, second): _run_mcnemar_test(outcomes[first], outcomes[second])
        for first, second in permutations(outcomes, 2)
    }
    table = _build_run_table(named_runs, outcomes, tests, eps, list(filter(None, notes)))
    return Comparison(table, _build_difference_table(named_runs, outcomes), tests)


@dataclass(frozen=True)
class _Outcomes:
    """The ids of a run's robust images, and of its undecided images and errors."""

    robust: frozenset[int]
    unresolved: frozenset[int]


def _assign_names(sources: Sequence[Any]) -> dict[str, RunSource]:
    """Name each run by its directory, or by its whole path if two directories have one name."""
    paths = [source.path if isinstance(source, StoredRun) else source for source in sources]
    paths = [Path(path) if isinstance(path, str | PathLike) else None for path in paths]
    name_counts = Counter(path.name for path in paths if path)
    names = [
        f"Run {number}"
        if path is None
        else (path.name if path.name and name_counts[path.name] == 1 else str(path))
        for number, path in enumerate(paths, 1)
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise FeintError(f"The run {format_list(repeated)} is given twice.")
    return dict(zip(names, sources, strict=True))


def _check_eps(runs: Sequence[NamedRun], eps: float | None) -> None:
    minimum_norm_names = [run.name for run in runs if run.report.is_minimal]
    if eps is None and minimum_norm_names:
        raise FeintError(
            f"{format_list(minimum_norm_names)} searched for minimum-norm perturbations. Give the "
            "budget at which to compare as eps= (--eps)."
        )
    if eps is not None and not minimum_norm_names:
        raise FeintError("eps= (--eps) applies to minimum-norm runs, and each run has a budget.")
    if eps is not None and not (isinstance(eps, Real) and 0 <= eps < math.inf):
        raise FeintError(f"eps must be a finite number of at least 0, not {eps!r}.")
    for run in runs:
        if eps and eps > 1 and run.report.is_minimal and _get_norm(run.report) == "linf":
            raise FeintError(f"A Linf eps is at most 1. Did you mean {eps:g}/255?")


def _get_norm(report: Report) -> str:
    return report.result.config.threat_model.norm


def _get_outcomes(run: NamedRun, eps: float | None) -> _Outcomes:
    result = run.report.result.to("cpu")
    is_unresolved = torch.from_numpy(np.isin(result.status, (Status.UNDECIDED, Status.ERROR)))
    is_robust = result.robust
    if eps is not None and run.report.is_minimal:
        is_robust = result.correct & ~is_unresolved & (result.distance > eps)
    return _Outcomes(*(frozenset(result.ids[mask].tolist()) for mask in (is_robust, is_unresolved)))


def _run_mcnemar_test(first: _Outcomes, second: _Outcomes) -> McNemarTest:
    excluded = first.unresolved | second.unresolved
    return McNemarTest(
        len(first.robust - second.robust - excluded),
        len(second.robust - first.robust - excluded),
        len(excluded),
    )


def _build_run_table(
    runs: Sequence[NamedRun],
    outcomes: Mapping[str, _Outcomes],
    tests: Mapping[tuple[str, str], McNemarTest],
    eps: float | None,
    image_notes: Sequence[str],
) -> Table:
    baseline, reports = runs[0].name, [run.report for run in runs]
    columns: dict[str, Sequence[Cell]] = {"Run": [run.name for run in runs]}
    notes = []
    threats = [_describe_threat(report, eps) for report in reports]
    if len(set(threats)) == 1:
        notes.append(f"{threats[0]}.")
    else:
        columns["Threat model"] = threats
        notes.append("The threat models differ.")
    if len({report.result.config.preprocessing for report in reports} - {None}) > 1:
        notes.append("The models resize or crop the images differently.")
    if "clean_accuracy" in reports[0].rates:
        columns[TITLES["clean_accuracy"]] = [report.rates["clean_accuracy"] for report in reports]
    unresolved_counts = [report.unresolved_count for report in reports]
    columns[_get_metric_title(reports)] = [
        Rate(len(outcomes[run.name].robust), len(run.rows)) for run in runs
    ]
    if any(unresolved_counts):
        columns["Undecided or error"] = unresolved_counts
        notes.append(
            "Not conclusive: undecided images and errors are not counted as robust, and are "
            "excluded from the tests."
        )
    paired = [tests[baseline, run.name] for run in runs[1:]]
    columns["Lost"] = ["", *(test.only_first for test in paired)]
    columns["Gained"] = ["", *(test.only_second for test in paired)]
    columns["McNemar p"] = ["", *(test.p_value for test in paired)]
    notes.append(
        f"Lost images are robust in {baseline} and not in the row's run, and gained ones the "
        "reverse. The McNemar test is exact and two-sided"
        + (", without a correction for multiple tests." if len(paired) > 1 else ".")
    )
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Table("Comparison", " ".join([*notes, *image_notes]), list(columns), rows)


def _describe_threat(report: Report, eps: float | None) -> str:
    """Return the goal and the budget: the threat model's sentence without the image's shape."""
    threat = report.threat
    if report.result.config.threat_model.space == "source":
        threat = threat.rpartition(", before ")[0]
    else:
        threat = threat.rpartition(", on the ")[0]
    if report.is_minimal:
        norm = _get_norm(report)
        threat += f", at {format_norm(norm)} budget {format_budget(eps, norm)}"
    return threat


def _get_metric_title(reports: Sequence[Report]) -> str:
    if not reports[0].result.config.is_labeled:
        return TITLES["prediction_stability"]
    if any(r.is_minimal or get_robustness_metric(r) != "robust_accuracy" for r in reports):
        return TITLES["accuracy_under_attack"]
    is_range = any(report.unresolved_count for report in reports)
    return LOWER_END_TITLE if is_range else TITLES["robust_accuracy"]


def _build_difference_table(runs: Sequence[NamedRun], outcomes: Mapping[str, _Outcomes]) -> Table:
    robust_sets = [outcome.robust for outcome in outcomes.values()]
    differing_ids = frozenset.union(*robust_sets) - frozenset.intersection(*robust_sets)
    file_names = {key: name for run in runs for key, name in run.file_names.items()}

    def describe_outcome(run: NamedRun, image_id: int) -> str:
        is_robust = image_id in outcomes[run.name].robust
        return _ROBUST if is_robust else str(run.report.result.status[run.rows[image_id]])

    rows: list[list[Cell]] = [
        [file_names.get(key, str(key)), key, *(describe_outcome(run, key) for run in runs)]
        for key in sorted(differing_ids)
    ]
    return Table("Images on which the runs differ", "", ["Image", "Id", *outcomes], rows)
