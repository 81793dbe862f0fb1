"""Selects images of a source: a nested stratified sample, the first ones, or a list of ids."""

import operator
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Any

from feint.core.validation import check_count
from feint.errors import FeintError
from feint.io import spreadsheet
from feint.io.formatting import format_list
from feint.io.images.label_table import FILE_HEADINGS, FileIndex

ImageIds = Iterable[int] | Iterable[str] | str | os.PathLike[str]

_ID_HEADINGS = ("index", "id", "ids", "imageid")
# In order of preference. A file name stays valid when images are added to the source.
_HEADINGS = (*(name for name in FILE_HEADINGS if name not in _ID_HEADINGS), "name", *_ID_HEADINGS)
_INTEGER = re.compile(r"([0-9]{1,18})(\.0+)?")


def check_sample_size(limit: int | None, first: int | None) -> None:
    for name, count in (("limit", limit), ("first", first)):
        if count is not None:
            check_count(name, count)
    if limit is not None and first is not None:
        raise FeintError(
            f"Give either limit={limit} (--limit), a random sample, or first={first} (--first)."
        )


def select_ids(
    names: Sequence[str],
    classes: Sequence[str],
    *,
    ids: ImageIds | None,
    first: int | None,
    limit: int | None,
    seed: int,
) -> list[int]:
    """Return the ids that `load_images` selects, given each image's name and class."""
    selected = list(range(len(names))) if ids is None else _resolve_ids(ids, names)
    classes = [classes[index] for index in selected]
    if first is not None:
        _warn_if_grouped(classes, first)
        return selected[:first]
    if limit is not None and limit < len(selected):
        return [selected[index] for index in sorted(_order_stratified(classes, seed)[:limit])]
    return selected


def _order_stratified(classes: Sequence[str], seed: int) -> list[int]:
    """Return a permutation of which every prefix is a stratified sample.

    Each class is shuffled and spaced evenly around a circle, so any arc holds the classes in
    proportion. The permutation starts at a random image. Every image therefore has the same
    inclusion probability, and accuracy on a prefix is unbiased.
    """
    rng = Random(seed)
    indices_by_class = defaultdict(list)
    for index in rng.sample(range(len(classes)), len(classes)):
        indices_by_class[classes[index]].append(index)
    angles = {}
    for indices in indices_by_class.values():
        offset = rng.random()
        angles.update({index: (rank + offset) / len(indices) for rank, index in enumerate(indices)})
    order, start = sorted(angles, key=angles.__getitem__), rng.randrange(len(classes))
    return order[start:] + order[:start]


def _warn_if_grouped(classes: Sequence[str], first: int) -> None:
    class_count, selected_count = len(set(classes)), len(set(classes[:first]))
    is_grouped = sum(1 for _ in groupby(classes)) == class_count
    if is_grouped and selected_count < min(class_count, first):
        warnings.warn(
            f"The images are ordered by class, so the first {first:,} cover only "
            f"{selected_count:,} of {class_count:,} classes. limit= (--limit) samples all classes.",
            stacklevel=2,
        )


def _resolve_ids(ids: ImageIds, names: Sequence[str]) -> list[int]:
    entries: list[Any]
    if isinstance(ids, str | os.PathLike):
        origin, entries = str(ids), _read_entries(Path(ids).expanduser(), names)
    elif isinstance(values := ids.tolist() if hasattr(ids, "tolist") else ids, Iterable):
        origin, entries = "ids", list(values)
    else:
        raise FeintError(f"ids must be a list of ids or of file names, or a path, not {ids!r}.")
    if not entries:
        raise FeintError(f"{origin} lists no image.")
    if all(isinstance(entry, str) for entry in entries):
        id_by_name = {name: index for index, name in enumerate(names)}
        return [id_by_name[name] for name in FileIndex(names).match_files(entries, origin)]
    for entry in entries:
        if isinstance(entry, bool) or not hasattr(entry, "__index__"):
            raise FeintError(f"ids must hold only integers or only file names, but has {entry!r}.")
    indices = list(map(operator.index, entries))
    if invalid := [index for index in indices if not 0 <= index < len(names)]:
        raise FeintError(
            f"{origin} lists {format_list(invalid)}, but the ids of the {len(names):,} images are "
            f"0 to {len(names) - 1}."
        )
    if repeated := [index for index, count in Counter(indices).items() if count > 1]:
        raise FeintError(f"{origin} lists {format_list(repeated)} twice. List each image once.")
    return indices


def _read_entries(path: Path, names: Sequence[str]) -> list[Any]:
    """Return the ids or the file names in a list, in a table or in a run directory."""
    path = path / "samples.csv" if path.is_dir() else path
    try:
        heading, cells = _read_column(path)
    except OSError as error:
        raise FeintError(f"Cannot read the ids in {path}: {error.strerror}.") from error
    file_index = FileIndex(names)
    numbers = [int(match[1]) for cell in cells if (match := _INTEGER.fullmatch(cell))]
    has_ids = bool(numbers) and heading in (None, *_ID_HEADINGS)
    texts = [cell for cell in cells if not _INTEGER.fullmatch(cell)]
    if has_ids and texts and not all(cell in file_index for cell in cells):
        raise FeintError(
            f"{path} mixes ids with the text {format_list(texts)}. List only ids, or only names."
        )
    if texts or not has_ids:
        # samples.csv escapes a name that a spreadsheet would evaluate with an apostrophe.
        return [cell if cell in file_index else cell.removeprefix("'") for cell in cells]
    if heading != "index" and all(cell in file_index for cell in cells):
        for cell, number in zip(cells, numbers, strict=True):
            (name,) = file_index.match_files([cell], path)
            if number >= len(names) or names[number] != name:
                raise FeintError(
                    f"{cell} in {path} could be an id or the file {name}. Give the column the "
                    "heading index for ids, or file for file names."
                )
    return numbers


def _read_column(path: Path) -> tuple[str | None, list[str]]:
    """Return the heading and the cells of the column that lists images. A list has no heading."""
    parses = list(spreadsheet.parse_rows(path))
    if table := spreadsheet.find_header(path, parses, lambda row: bool({*row} & {*_HEADINGS})):
        table.check_rows()
        return next(name for name in _HEADINGS if name in table.headings), table.get_column(
            _HEADINGS
        )
    if path.suffix.lower() in spreadsheet.WORKBOOK_SUFFIXES and sum(map(bool, parses)) > 1:
        raise FeintError(f"{path} has several sheets. Give the list the heading id or file.")
    rows = next(filter(None, parses), {})
    rows = {line: [*filter(None, row)] for line, row in rows.items() if not row[0].startswith("#")}
    if len(rows) > 1 and (lines := [line for line, row in rows.items() if len(row) > 1]):
        raise FeintError(
            f"Line {lines[0]} of {path} has several cells. List one image per line, or give its "
            "column the heading id or file."
        )
    return None, [cell for row in rows.values() for cell in row]
