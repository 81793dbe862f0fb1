"""The table types of a page, the tables that summarize runs, and the formatting of their cells."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_low
from typing import TYPE_CHECKING

from feint.core.embedding import EmbeddingGoal
from feint.core.multi_label import MultiLabelGoal
from feint.core.result import Status
from feint.errors import FeintError
from feint.evaluation.report import (
    LOWER_END_TITLE,
    TITLES,
    UPPER_END_TITLE,
    Rate,
    Report,
    describe_budget,
    describe_goal,
    format_threat,
)
from feint.io.formatting import ExportFormat
from feint.io.run_format import Sample
from feint.io.run_reader import StoredRun
from feint.ops.quantization import LEVELS
from feint.report.export import Cell as Cell
from feint.report.export import build_dataframe, export_tables

if TYPE_CHECKING:
    from pandas import DataFrame

ROBUSTNESS_METRICS = ("robust_accuracy", "accuracy_under_attack", "prediction_stability")
"""The rates that count robust images. A fixed-budget run reports exactly one of them."""

WHITE_BOX_LEGEND = "* White-box: the attack ran on this model itself. Elsewhere it is transfer."

_MAX_NAME_LENGTH = 100
_MAX_UNRESOLVED_ROWS = 10


@dataclass(frozen=True)
class BoxPlot:
    """A box plot below a `Table`. Each box spans the quartiles, and its whiskers the extremes.

    Attributes:
        axis: The label of the value axis.
        series: The values of each box, by name. Infinite and NaN values are ignored.

    Example:
        >>> plot = feint.report.BoxPlot("Queries", {"PGD": [12, 22, 22], "Square": [40, 310]})
    """

    axis: str
    series: Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Table:
    """A table of results, for a page or for export.

    Attributes:
        title: The heading of its section.
        note: A paragraph above the table. It may be empty.
        columns: The column headings.
        rows: One cell per column, of which the first is the row's heading. A cell is a string, a
            number or a `Rate`, which is shown with its count and confidence interval. None and
            NaN are shown as "not measured".
        box_plot: A plot below the table.
        white_box_cells: The (row, column) indices of the cells of a transfer matrix in which the
            model is the attacked one. The page and the terminal mark them.

    Raises:
        FeintError: A row's length differs from the number of columns.

    Example:
        >>> table = feint.report.Table("Cost", "", ["Attack", "Queries"], [["PGD", 22]])
    """

    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    box_plot: BoxPlot | None = None
    white_box_cells: Collection[tuple[int, int]] = ()

    def __post_init__(self) -> None:
        for row in self.rows:
            if len(row) != len(self.columns):
                raise FeintError(
                    f"The table {self.title!r} has {len(self.columns)} columns, "
                    f"and a row of {len(row)} cells."
                )

    def export(self, format: ExportFormat) -> str:
        """Return the table as "csv", "markdown", "latex" or "json" text. See `export_tables`.

        Example:
            >>> table = feint.report.Table("", "", ["Attack", "Queries"], [["PGD", 22]])
            >>> print(table.export("markdown"), end="")
            | Attack | Queries |
            | :-- | --: |
            | PGD | 22 |
        """
        return export_tables([self], format)

    def to_dataframe(self) -> "DataFrame":
        """Return the table as a pandas data frame.

        A column of rates "X" becomes the fraction "X", and "X count", "X total", "X CI low" and
        "X CI high", the endpoints of the exact 95% confidence interval.

        Raises:
            FeintError: pandas is not installed.

        Example:
            >>> table = feint.report.Table("Cost", "", ["Attack", "Queries"], [["PGD", 22]])
            >>> table.to_dataframe()["Queries"].tolist()
            [22]
        """
        return build_dataframe(self)


def get_robustness_metric(report: Report) -> str:
    """Return the entry of `ROBUSTNESS_METRICS` that a fixed-budget run reports."""
    return next(name for name in report.rates if name in ROBUSTNESS_METRICS)


def truncate_text(text: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}…"


def format_class(sample: Sample, column: str) -> str:
    """Name the class in `column`, which is "label", "prediction" or "clean_prediction"."""
    return truncate_text(sample[f"{column}_name"]) or f"class {sample[column]}"


def format_norm(norm: str) -> str:
    return "L0 (values)" if norm == "l0_values" else norm.capitalize()


def format_distance(distance: float, norm: str) -> str:
    if distance == math.inf:
        return "none found"
    if norm == "linf":
        return f"{distance * LEVELS:.3g}/255"
    return f"{distance:,.0f}" if distance >= 1000 else f"{distance:.4g}"


def build_class_table(run: StoredRun) -> Table:
    report, config = run.report, run.report.result.config
    samples_by_class = defaultdict(list)
    for sample in run.samples:
        if config.is_labeled or sample["status"] != Status.ERROR:
            samples_by_class[tuple(map(int, sample["label"].split()))].append(sample)

    keyed_rows = []
    for label, samples in samples_by_class.items():
        distances = [float(row["distance"]) for row in samples if row["correct"] == "True"]
        robustness: Cell = None
        if report.is_minimal:
            sort_key = median_low(distances or [-math.inf])
            robustness = format_distance(sort_key, config.threat_model.norm) if distances else None
        else:
            robustness = Rate(sum(row["robust"] == "True" for row in samples), len(samples))
            sort_key = robustness.fraction
        clean = [Rate(len(distances), len(samples))] if config.is_labeled else []
        success = Rate(sum(row["status"] == Status.BROKEN for row in samples), len(distances))
        cells: list[Cell] = [format_class(samples[0], "label"), *clean, robustness, success]
        keyed_rows.append((sort_key, label, cells))

    nouns: dict[type, str] = {MultiLabelGoal: "label set", EmbeddingGoal: "reference"}
    noun = nouns.get(type(config.goal), "class")
    columns = [
        *(
            [noun.capitalize(), TITLES["clean_accuracy"]]
            if config.is_labeled
            else [f"Predicted {noun}"]
        ),
        "Median distance" if report.is_minimal else TITLES[get_robustness_metric(report)],
        TITLES["success_rate"],
    ]
    note = "Least robust first. A class with few images has a wide confidence interval."
    return Table("Per class", note, columns, [cells for *_, cells in sorted(keyed_rows)])


def build_query_table(report: Report) -> Table:
    rows = [(f"{queries:,}", rate) for queries, rate in report.success_by_queries.items()]
    return Table("By queries", "", ("Query budget", TITLES["success_rate"]), rows)


def build_budget_table(report: Report, budgets: Iterable[float]) -> Table:
    norm = report.result.config.threat_model.norm
    rows = [(format_distance(eps, norm), report.accuracy_at(eps)) for eps in budgets]
    return Table("By budget", "", (f"{format_norm(norm)} budget", "Accuracy"), rows)


def build_unresolved_table(run: StoredRun) -> Table:
    """Tabulate the first undecided images and errors."""
    rows = [
        (truncate_text(sample["name"]), sample["status"], sample["reason"])
        for sample in run.samples
        if sample["reason"]
    ]
    note = "samples.csv lists the others." if len(rows) > _MAX_UNRESOLVED_ROWS else ""
    return Table("Unresolved", note, ("Image", "Status", "Reason"), rows[:_MAX_UNRESOLVED_ROWS])


def describe_common_threat(reports: Mapping[str, Report]) -> str:
    """Return one sentence for the threat models of `reports`. The comparison has what varies."""
    configs = [report.result.config for report in reports.values()]
    varying = _build_threat_columns(reports)
    return format_threat(
        "With each run's goal" if "Goal" in varying else describe_goal(configs[0]),
        "within each run's budget" if "Budget" in varying else describe_budget(configs[0]),
        configs,
    )


def _build_threat_columns(reports: Mapping[str, Report]) -> dict[str, dict[str, str]]:
    """Return, by heading and by run, the parts of the threat model that differ between runs."""
    configs = {title: report.result.config for title, report in reports.items()}
    columns = {
        "Goal": {title: describe_goal(config) for title, config in configs.items()},
        "Budget": {
            title: describe_budget(config).removeprefix("with ").replace(" budget ", " ")
            for title, config in configs.items()
        },
    }
    return {heading: cells for heading, cells in columns.items() if len(set(cells.values())) > 1}


def build_comparison_table(reports: Mapping[str, Report]) -> Table:
    """Tabulate each run's rates, with a column for every rate that any of them reports."""
    names = [name for name in TITLES if any(name in report.rates for report in reports.values())]
    titles = dict(TITLES)
    if any(report.unresolved_count and report.robust_accuracy_range for report in reports.values()):
        names.insert(names.index("robust_accuracy") + 1, "upper_end")
        titles |= {"robust_accuracy": LOWER_END_TITLE, "upper_end": UPPER_END_TITLE}

    threat_columns = _build_threat_columns(reports)

    def build_row(title: str, report: Report) -> list[Cell]:
        result, rates, norm = report.result, report.rates, report.result.config.threat_model.norm
        if "robust_accuracy" in rates:
            rates["upper_end"] = report.add_unresolved(rates["robust_accuracy"])
        distance = None
        if distances := result.distance[result.success & result.correct].tolist():
            distance = f"{format_norm(norm)} {format_distance(median(distances), norm)}"
        threat = (cells[title] for cells in threat_columns.values())
        return [title, *threat, *(rates.get(name) for name in names), distance]

    return Table(
        "Results per attack",
        "The success rate is over the correctly classified images, and the median distance over "
        "the successful examples. Attacks under different threat models are not comparable.",
        ["Attack", *threat_columns, *(titles[name] for name in names), "Median distance"],
        [build_row(title, report) for title, report in reports.items()],
    )
