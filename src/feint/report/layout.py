"""Splits the columns of a table that is wider than a page or a terminal."""

from bisect import bisect_left
from collections.abc import Sequence

from feint.evaluation.report import Rate
from feint.report.export import Cell, format_cell
from feint.report.tables import Table

MAX_UNBROKEN_LENGTH = 16
"""On a page, a longer word may be broken across lines."""

# Widths in CSS pixels, which follow style.css. The page is that of a window 1,100 pixels wide.
_PAGE_WIDTH, _ROW_HEADING_WIDTH, _RATE_WIDTH = 1016, 104, 100
_CHARACTER_WIDTH, _SMALL_CHARACTER_WIDTH, _CELL_PADDING = 9, 8, 12


def group_columns(widths: Sequence[int], max_width: int) -> list[list[int]]:
    """Return groups of column indices that fit `max_width`. Each starts with the row headings.

    The groups are as few as possible, and of similar widths. A column that is too wide on its own
    still gets a group.
    """
    group_count = len(_fill_groups(widths, max_width))
    min_width = bisect_left(
        range(max_width), True, key=lambda width: len(_fill_groups(widths, width)) <= group_count
    )
    return _fill_groups(widths, min_width)


def _fill_groups(widths: Sequence[int], max_width: int) -> list[list[int]]:
    groups = [[0]]
    for index in range(1, len(widths)):
        if len(groups[-1]) > 1 and sum(widths[i] for i in (*groups[-1], index)) > max_width:
            groups.append([0])
        groups[-1].append(index)
    return groups


def group_page_columns(table: Table) -> list[list[int]]:
    """Return groups of column indices that fit a page, with text wrapped at every space."""
    columns = zip(table.columns, *table.rows, strict=True)
    widths = [max(map(_estimate_width, cells)) + _CELL_PADDING for cells in columns]
    return group_columns([_ROW_HEADING_WIDTH, *widths[1:]], _PAGE_WIDTH)


def get_max_word_length(text: str) -> int:
    return max(map(len, text.split()), default=0)


def _estimate_width(cell: Cell) -> int:
    if isinstance(cell, Rate):
        return max(_RATE_WIDTH, len(f"{cell.count:,} of {cell.total:,}") * _SMALL_CHARACTER_WIDTH)
    length = get_max_word_length(format_cell(cell))
    character_width = _SMALL_CHARACTER_WIDTH if cell is None else _CHARACTER_WIDTH
    return min(length, MAX_UNBROKEN_LENGTH) * character_width
