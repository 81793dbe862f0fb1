"""Exports tables as CSV, Markdown, LaTeX, JSON and pandas data frames."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

from feint.core.dataframes import create_dataframe
from feint.errors import check_choice
from feint.evaluation.report import Rate
from feint.io.formatting import ExportFormat, escape_unprintable
from feint.io.run_format import encode_json, format_csv

if TYPE_CHECKING:
    from pandas import DataFrame

Cell = str | int | float | Rate | None

_RATE_SUFFIXES = ("", " count", " total", " CI low", " CI high")
# An underscore between two alphanumeric characters cannot start or end emphasis.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_MARKDOWN_LIST_MARKER = re.compile(r"^(\d*)([-+.)])(?=\s|-|$)")
_LATEX_LIGATURE = re.compile(r"([-',])(?=\1)")
_LATEX_ESCAPES = str.maketrans(
    {
        **{char: f"\\{char}" for char in "&%$#_{}"},
        **{char: f"{{{char}}}" for char in "[]*"},  # \\ and \midrule would take them as arguments
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


class TableData(Protocol):
    """The fields of `feint.report.Table` that an export contains."""

    @property
    def title(self) -> str: ...
    @property
    def note(self) -> str: ...
    @property
    def columns(self) -> Sequence[str]: ...
    @property
    def rows(self) -> Sequence[Sequence[Cell]]: ...


def export_tables(tables: Iterable[TableData], format: ExportFormat) -> str:
    """Return tables as one text document.

    Args:
        tables: `Table` objects, such as `StudyReport.tables.values()`.
        format: One of:

            - "csv": The columns of `Table.to_dataframe`, without the note. If there are several
              tables, each starts with its title, and an empty line separates them.
            - "markdown": A heading, a pipe table and the note, for each table.
            - "latex": A `table` float for each. It needs the packages booktabs and graphicx.
              Non-ASCII characters are kept, so non-Latin scripts need XeLaTeX or LuaLaTeX.
            - "json": An array of objects with `title`, `note`, `columns` and `rows`. A rate is an
              object with `count`, `total`, `fraction` and `interval`. NaN and infinity are null.

    Returns:
        The document. CSV and JSON have unrounded numbers.

    Raises:
        FeintError: `format` is unknown.

    Example:
        >>> table = feint.report.Table("Cost", "", ["Attack", "Queries"], [["PGD", 22]])
        >>> print(feint.report.export_tables([table], "csv"), end="")
        Attack,Queries
        PGD,22
    """
    check_choice("format", format, ExportFormat)
    tables = list(tables)
    if format == "json":
        return encode_json([serialize_table(table) for table in tables]).decode()
    if format == "csv":
        return "\n".join(_render_csv(table, has_title=len(tables) > 1) for table in tables)
    return "\n".join(map(_render_latex if format == "latex" else _render_markdown, tables))


def build_dataframe(table: TableData) -> "DataFrame":
    columns, rows = _flatten_rates(table)
    return create_dataframe(rows, columns)


def serialize_table(table: TableData) -> dict[str, Any]:
    """Return the JSON object of a table."""

    def serialize_cell(cell: Cell) -> Any:
        if isinstance(cell, Rate):
            fraction, interval = (cell.fraction, cell.interval) if cell.total else (None, None)
            return asdict(cell) | {"fraction": fraction, "interval": interval}
        return None if _is_missing(cell) or cell in (math.inf, -math.inf) else cell

    rows = [list(map(serialize_cell, row)) for row in table.rows]
    return {"title": table.title, "note": table.note, "columns": list(table.columns), "rows": rows}


def format_cell(cell: Cell) -> str:
    """Return a cell as rounded, unescaped text."""
    if _is_missing(cell) and cell != "":
        return "not measured"
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.4g}"
    return f"{cell:,}" if type(cell) is int else str(cell)


def is_text_column(table: TableData, index: int) -> bool:
    """Whether the column at `index` is left-aligned, as the row headings are."""
    return index == 0 or all(isinstance(row[index], str) for row in table.rows)


def _is_missing(cell: Cell) -> bool:
    return cell in (None, "") or (isinstance(cell, float) and math.isnan(cell))


def _flatten_rates(table: TableData) -> tuple[list[str], list[list[Any]]]:
    """Return headings and rows in which each column of rates is replaced by numeric columns."""
    columns: list[str] = []
    rows: list[list[Any]] = [[] for _ in table.rows]
    for index, heading in enumerate(table.columns):
        cells = [row[index] for row in table.rows]
        suffixes = _RATE_SUFFIXES if any(isinstance(cell, Rate) for cell in cells) else ("",)
        columns += [heading + suffix for suffix in suffixes]
        for row, cell in zip(rows, cells, strict=True):
            values: list[Any] = [None if _is_missing(cell) else cell]
            if isinstance(cell, Rate) and cell.total:
                values = [cell.fraction, cell.count, cell.total, *cell.interval]
            elif isinstance(cell, Rate):
                values = [None, cell.count, cell.total]
            row += values + [None] * (len(suffixes) - len(values))
    return columns, rows


def _render_csv(table: TableData, has_title: bool) -> str:
    columns, rows = _flatten_rates(table)
    lines = [*([[table.title]] if has_title else []), columns, *rows]
    printable_lines = (
        [escape_unprintable(cell) if isinstance(cell, str) else cell for cell in line]
        for line in lines
    )
    return format_csv(printable_lines, line_terminator="\n")


def _render_markdown(table: TableData) -> str:
    def render_row(cells: Iterable[Cell]) -> str:
        return f"| {' | '.join(_escape_markdown(format_cell(cell)) for cell in cells)} |"

    alignments = (":--" if is_text_column(table, i) else "--:" for i in range(len(table.columns)))
    lines = [render_row(table.columns), render_row(alignments), *map(render_row, table.rows)]
    blocks = [
        f"### {_escape_markdown(table.title)}" if table.title else "",
        "\n".join(lines),
        _MARKDOWN_LIST_MARKER.sub(r"\1\\\2", _escape_markdown(table.note.strip())),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escape_unprintable(text))


def _render_latex(table: TableData) -> str:
    """Render a float in which each row of rates is followed by a row of their intervals."""
    totals = {cell.total for row in table.rows for cell in row if _has_interval(cell)}

    def render_value(cell: Cell) -> str:
        if not _has_interval(cell):
            return escape_latex(format_cell(cell))
        count = f" ({cell.count}/{cell.total})" if len(totals) > 1 else ""
        return escape_latex(f"{cell.fraction:.1%}{count}")

    def render_interval(cell: Cell) -> str:
        if not _has_interval(cell):
            return ""
        low, high = cell.interval
        return rf"{{\scriptsize [{low * 100:.1f}, {high * 100:.1f}]}}"

    def render_row(render_cell: Callable[[Cell], str], cells: Iterable[Cell]) -> str:
        return " & ".join(map(render_cell, cells)) + r" \\"

    body = []
    for row in table.rows:
        body.append(render_row(render_value, row))
        if any(map(_has_interval, row)):
            body.append(render_row(render_interval, row) + r" \addlinespace[3pt]")
    sentences = [f"{table.title.rstrip('.')}." if table.title else "", table.note]
    if len(totals) == 1:
        sentences.append(f"Rates are over {max(totals):,} images.")
    if totals:
        sentences.append("Brackets give exact 95% confidence intervals.")
    alignments = "".join(
        "l" if is_text_column(table, i) else "r" for i in range(len(table.columns))
    )
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{escape_latex(' '.join(filter(None, sentences)))}}}",
        r"\medskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        render_row(render_value, table.columns),
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _has_interval(cell: Cell) -> TypeGuard[Rate]:
    return isinstance(cell, Rate) and cell.total > 0


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets `text` literally."""
    return _LATEX_LIGATURE.sub(r"\1{}", escape_unprintable(text).translate(_LATEX_ESCAPES))
