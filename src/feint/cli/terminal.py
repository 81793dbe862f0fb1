"""Terminal output. User-supplied text is never interpreted as markup or as a control sequence."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, JustifyMethod
from rich.control import Control
from rich.segment import ControlType
from rich.table import Column, Table
from rich.text import Text

from feint.io.formatting import ExportFormat, escape_unprintable

if TYPE_CHECKING:
    from feint import Report
    from feint.attacks import Attack
    from feint.evaluation.report import Rate
    from feint.report import Judgement
    from feint.report.export import TableData
    from feint.report.tables import Cell
    from feint.report.tables import Table as ResultTable
    from feint.runs.comparison import Comparison
    from feint.runs.verifying import Verification
    from feint.studies.runner import StudyReport
    from feint.studies.sweep_report import SweepReport

_MAX_LISTED_ERRORS = 10
_MAX_LISTED_DIFFERENCES = 10

_MAX_COLUMN_FRACTION = 0.35  # of the terminal's width; longer cells wrap
_COLUMN_GAP = 3  # the padding and the separator
_BUDGET_DECILES = (1, 3, 5, 7, 9)
_RATE_COLUMNS = ("Rate", "95% interval")
_LEVEL_STYLES = {"Info": "bold blue", "Warning": "bold yellow"}


def print_line(line: str, style: str | None = None) -> None:
    Console(soft_wrap=True).print(_escape_text(line), style=style)


def print_diagnostic(level: str, message: object) -> None:
    """Print "level: message" to stderr, over the progress bar if there is one."""
    console = Console(stderr=True, soft_wrap=True)
    if console.is_terminal:
        console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))
    lines = map(_escape_text, str(message).strip().split("\n"))
    heading = Text.assemble((f"{level}: ", _LEVEL_STYLES.get(level, "bold red")))
    console.print(heading + Text("\n  ").join(lines))


@contextmanager
def reserve_stdout(export_format: ExportFormat | None) -> Iterator[None]:
    """Redirect stdout to stderr if `--format` is given, so that stdout holds only the export."""
    with redirect_stdout(sys.stderr if export_format else sys.stdout):
        yield


def print_export(tables: Iterable["TableData"], export_format: ExportFormat) -> None:
    """Write `tables` to stdout. Call it outside `reserve_stdout`."""
    from feint.report.export import export_tables

    sys.stdout.write(export_tables(tables, export_format))


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_diagnostic(record.levelname.capitalize(), record.getMessage())


@contextmanager
def show_log_records() -> Iterator[None]:
    """Print the records of the "feint" logger, from INFO up, while the context is active."""
    logger, handler = logging.getLogger("feint"), _LogHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)


def print_report(
    report: "Report", names: Sequence[str], out: Path | None, extra_lines: Sequence[str] = ()
) -> None:
    """Print a run's configuration, metrics and diagnostics. `names` has one name per image."""
    _print_config(report)
    _print_metrics(report)
    for line in extra_lines:
        print_line(line)
    for finding in report.findings:
        Console().print(_escape_text(finding), style="yellow")
    for message in report.warnings:
        print_line(f"Warning: {message}", "yellow")
    if report.stored_notice:
        print_line(report.stored_notice, "bold")
    if not report.conclusive:
        print_line("Not conclusive. These images are not counted as robust:", "bold yellow")
        for reason, count in report.doubts().items():
            print_line(f"  {count} {reason}")
        for index in (report.result.status == "error").nonzero()[0][:_MAX_LISTED_ERRORS]:
            print_line(f"    {names[index]}: {report.result.reason[index]}")
    if out is not None:
        _print_output_path(out)


def _print_config(report: "Report", shows_threat: bool = True) -> None:
    config = report.result.config
    preprocessing = f", {config.preprocessing}" if config.preprocessing else ""
    rows = {
        "Model": config.model.name,
        "Images": f"{len(report.result):,}{preprocessing}",
        "Attack": config.attack_name,
        "Threat model": report.threat if shows_threat else None,
    }
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for title, text in rows.items():
        if text is not None:
            table.add_row(title, _escape_text(text))
    Console().print(table)


def _print_metrics(report: "Report") -> None:
    from feint.report.metric_table import select_budgets

    stage_rows = [
        (s.name, f"{s.attacked:,}", f"{s.broken:,}", f"{s.queries:,}", f"{s.seconds:.1f}")
        for s in report.stages
        if s.attacked
    ]
    if stage_rows:
        _print_table(("Stage", "Attacked", "Successful", "Queries", "Seconds"), stage_rows)
    rates = [row for row in report.list_titled_rates() if row[2].total]
    _print_table(
        ("", "Count", *_RATE_COLUMNS),
        [(title, *_format_rate(rate)) for _, title, rate in rates],
        bold_titles=[title for name, title, _ in rates if name == "robust_accuracy"],
    )
    if report.median_distance is not None:
        print_line(f"{report.median_distance_title}: {report.median_distance:.4g}")
        budgets = select_budgets(report)
        rows = [(f"{eps:g}", *_format_rate(report.accuracy_at(eps))) for eps in budgets]
        _print_table(("Budget", "Robust", *_RATE_COLUMNS), rows)
    if success_rates := report.success_by_queries:
        rows = [(f"{queries:,}", *_format_rate(rate)) for queries, rate in success_rates.items()]
        _print_table(("Query budget", "Successful", *_RATE_COLUMNS), rows)


def print_sweep(sweep: "SweepReport", out: Path | None) -> None:
    """Print a row for each budget, and each distinct diagnostic of the runs."""
    from feint.evaluation.nested_budgets import list_model_findings

    table, reports = sweep.table, list(sweep.reports.values())
    _print_config(reports[0], shows_threat=False)
    if clean_rate := reports[0].rates.get("clean_accuracy"):
        print_line(f"Clean accuracy: {clean_rate}")
    rows, diagnostics = [], [table.note]
    for (budget, *_, queries), (eps, report) in zip(table.rows, sweep.reports.items(), strict=True):
        rows.append((str(budget), *_format_rate(sweep.get_robust_range(eps)[0]), f"{queries:,}"))
        diagnostics += [f"{budget}: {count} {reason}" for reason, count in report.doubts().items()]
        diagnostics += list_model_findings(report)
        diagnostics += [f"Warning: {message}" for message in report.warnings]
        if report.stored_notice:
            diagnostics.append(f"{budget}: {report.stored_notice}")
    print_line(table.title, "bold")
    _print_table(("Budget", "Count", *_RATE_COLUMNS, "Queries"), rows)
    for line in filter(None, dict.fromkeys(diagnostics)):
        print_line(line, "yellow")
    if out is not None:
        _print_output_path(out)


def print_control_comparison(report: "Report", control: "Report", control_directory: Path) -> None:
    """Print the success rate and the fooling rate of a fitted pattern and of its random control."""
    from feint.evaluation.report import Rate

    success_rows, change_rows = [], []
    for name, run in (("fitted", report), ("random control", control)):
        is_changed = run.result.prediction != run.result.clean_prediction
        is_changed = is_changed.any(1) if is_changed.ndim == 2 else is_changed  # multi-label
        change_rate = Rate(int(is_changed.sum()), len(is_changed))
        success_rows.append((f"Attack success, {name}", *_format_rate(run.rates["success_rate"])))
        change_rows.append((f"Changed predictions, {name}", *_format_rate(change_rate)))
    _print_table(("", "Count", *_RATE_COLUMNS), success_rows + change_rows)
    _print_output_path(control_directory)


def print_study(report: "StudyReport", out: Path) -> None:
    for table in report.tables.values():
        print_result_table(table)
    for title, run in report.runs.items():
        if run.report.stored_notice:
            print_line(f"{title}: {run.report.stored_notice}")
        for reason, count in run.report.doubts().items():
            print_line(f"{title}: {count} {reason}", "yellow")
    _print_output_path(out)


def print_comparison(comparison: "Comparison", lists_all_images: bool) -> None:
    _print_cells(comparison.table)
    Console().print(_escape_text(comparison.table.note))
    differences = comparison.differences
    print_line("")
    print_line(f"{differences.title}: {len(differences.rows):,}", "bold")
    rows = differences.rows if lists_all_images else differences.rows[:_MAX_LISTED_DIFFERENCES]
    if rows:
        _print_cells(replace(differences, rows=rows))
    if omitted_count := len(differences.rows) - len(rows):
        print_line(f"--differences lists the other {omitted_count:,}.")


def _print_cells(data: "TableData") -> None:
    """Print a table in which a rate, its count and its interval take a line each."""
    from feint.evaluation.report import Rate
    from feint.report.export import format_cell, is_text_column

    def render_cell(cell: "Cell") -> Text:
        if isinstance(cell, Rate) and cell.total:
            count, fraction, interval = _format_rate(cell)
            return Text.assemble(fraction, (f"\n{count}\n{interval}", "dim"))
        return _escape_text(format_cell(cell))

    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for index, heading in enumerate(data.columns):
        justify: JustifyMethod = "left" if is_text_column(data, index) else "right"
        table.add_column(_escape_text(heading), justify=justify, overflow="fold")
    for row in data.rows:
        table.add_row(*map(render_cell, row))
    Console().print(table)


def print_result_table(table: "ResultTable") -> None:
    """Print `table`. Columns that do not fit the terminal continue below."""
    from feint.report.layout import group_columns
    from feint.report.tables import WHITE_BOX_LEGEND

    rows = [list(map(_format_cell, row)) for row in table.rows]
    if table.white_box_cells:
        for row_index, row in enumerate(rows):
            for index in range(1, len(row)):
                row[index] += "*" if (row_index, index) in table.white_box_cells else " "
    max_width = Console().width - 1
    # Headings wrap, so only their longest word counts.
    widths = [
        max(_escape_text(text).cell_len for text in ("", *heading.split(), *cells)) + _COLUMN_GAP
        for heading, *cells in zip(table.columns, *rows, strict=True)
    ]
    widths = [min(width, int(max_width * _MAX_COLUMN_FRACTION)) for width in widths]
    print_line(table.title, "bold")
    for indices in group_columns(widths, max_width):
        _print_table(
            [table.columns[index] for index in indices],
            ([row[index] for index in indices] for row in rows),
            widths=[widths[index] - _COLUMN_GAP for index in indices],
        )
    if table.white_box_cells:
        print_line(WHITE_BOX_LEGEND)
        print_line("")


def print_verification(verification: "Verification") -> None:
    for subject in verification.unchecked:
        print_line(f"Not checked: {subject}.")
    if mismatches := verification.mismatches:
        listed = map(escape_unprintable, mismatches[:_MAX_LISTED_ERRORS])
        ellipsis = ["..."] if len(mismatches) > _MAX_LISTED_ERRORS else []
        lines = [f"{len(mismatches):,} mismatch(es).", *listed, *ellipsis]
        print_diagnostic("Failed", "\n".join(lines))
    else:
        print_line(f"Verified: {verification.checked:,} saved image(s) match the record.", "bold")


def print_judgement(judgement: "Judgement") -> None:
    print_line(f"Images for which all {judgement.judges} annotator(s) chose the true class:")
    rows = [("Adversarial", *_format_rate(judgement.adversarial))]
    if judgement.originals.total:
        rows.append(("Originals", *_format_rate(judgement.originals)))
    _print_table(("", "Count", *_RATE_COLUMNS), rows, bold_titles=["Adversarial"])


def print_predictions(report: "Report", names: Sequence[str], class_names: Sequence[str]) -> None:
    predictions = zip(names, report.result.clean_prediction, report.result.prediction, strict=True)
    rows = [
        (name, *(class_names[index].split(",")[0] for index in indices))
        for name, *indices in predictions
    ]
    _print_table(("Image", "Clean prediction", "Adversarial prediction"), rows, justify="left")


def print_attacks(attacks: Mapping[str, "type[Attack]"]) -> None:
    rows = [
        (name, ", ".join(attack.norms), (attack.__doc__ or "").partition("\n")[0])
        for name, attack in attacks.items()
    ]
    _print_table(("Attack", "Norms", "Description"), rows, justify="left")


def _print_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    justify: JustifyMethod = "right",
    bold_titles: Sequence[str] = (),
    widths: Sequence[int] = (),
) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, heading in enumerate(headings):
        table.add_column(
            _escape_text(heading),
            justify=justify if index else "left",
            overflow="fold",
            width=widths[index] if widths else None,
        )
    for row in rows:
        table.add_row(*map(_escape_text, row), style="bold" if row[0] in bold_titles else "")
    Console().print(table)


def _print_output_path(out: Path) -> None:
    print_line(f"Saved to {out}. Open {out / 'report.html'}")


def _format_rate(rate: "Rate") -> tuple[str, ...]:
    low, high = rate.interval
    return f"{rate.count} / {rate.total}", f"{rate.fraction:.1%}", f"{low:.1%} to {high:.1%}"


def _format_cell(cell: "Cell") -> str:
    from feint.evaluation.report import Rate
    from feint.report.export import format_cell

    if not isinstance(cell, Rate):
        return "n/a" if cell is None else format_cell(cell)
    return f"{cell.fraction:.1%} ({cell.count}/{cell.total})" if cell.total else "0 of 0"


def _escape_text(text: str) -> Text:
    return Text(escape_unprintable(text))
