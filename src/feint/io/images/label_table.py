"""Reads tables of labels or ratings, and matches their rows to image files."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from feint.errors import FeintError
from feint.io import spreadsheet
from feint.io.formatting import format_list
from feint.io.images.classes import WORDNET_ID, is_index
from feint.io.images.decoding import IMAGE_SUFFIXES, get_suffix
from feint.io.images.stores import Column
from feint.io.spreadsheet import Rows, Spreadsheet, normalize_heading, parse_rows, read_spreadsheet

# Headings in order of preference, without case, spaces or punctuation.
FILE_HEADINGS = (
    *("file", "filename", "filepath", "path", "image", "imagename", "imagepath", "imagefile"),
    *("img", "imgname", "imgpath", "fname", "imageid", "id"),
)
_BOXES_HEADING = (
    "predictionstring"  # Kaggle's ILSVRC tables: a WordNet id and 4 coordinates per box
)
_LABEL_HEADINGS = (
    *("label", "truelabel", "labels", "class", "classname", "classid", "category", "trueclass"),
    *("groundtruth", "labelid", "labelname", "classindex", "wnid", "synset", _BOXES_HEADING),
)
TARGET_HEADINGS = ("target", "targetlabel", "targetclass", "targetedlabel", "targetedclass")
_RATING_HEADINGS = ("rating", "score", "mos")
_MAX_VOTES = 1e9
_MAX_PREAMBLE_ROWS = 20
_FILE_AND_REMAINDER = re.compile(
    rf"(?i)(.+?(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))}))\s+(.+)"
)

_NamesByParts = dict[tuple[str, ...], list[str]]


class FileIndex:
    """Looks up a table cell among relative file paths, in time independent of their number.

    A cell may omit the extension, and may add or omit leading directories.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._exact_names = set(names)

    def __contains__(self, cell: str) -> bool:
        return bool(cell) and any(self._find_candidates(cell))

    def match_files(self, cells: Sequence[str], table_path: Path | str) -> list[str]:
        """Return one distinct file per cell. `table_path` is used in error messages."""
        found = [(cell, list(islice(self._find_candidates(cell), 2))) for cell in cells]
        if missing := [cell for cell, matches in found if not matches]:
            raise FeintError(
                f"{table_path} lists {len(missing)} image(s) that are not there: "
                f"{format_list(missing)}. Add the files, or remove the rows."
            )
        for cell, matches in found:
            if len(matches) > 1:
                raise FeintError(
                    f"{cell} in {table_path} could be {format_list(self._find_candidates(cell))}. "
                    "Give its full path."
                )
        listed = [matches[0] for _, matches in found]
        if repeated := [name for name, count in Counter(listed).items() if count > 1]:
            raise FeintError(f"{table_path} lists {format_list(repeated)} twice. Keep one row.")
        return listed

    def _find_candidates(self, cell: str) -> Iterator[str]:
        if cell in self._exact_names:
            yield cell
            return
        by_path, by_suffix = self._indexes
        parts = _normalize_path(cell).parts
        if parts in by_path:
            yield from by_path[parts]
            return
        yield from by_suffix.get(parts, ())
        for start in range(1, len(parts)):
            yield from by_path.get(parts[start:], ())

    @cached_property
    def _indexes(self) -> tuple[_NamesByParts, _NamesByParts]:
        """The names by full path, and by each proper suffix of the path's components."""
        by_path: _NamesByParts = defaultdict(list)
        by_suffix: _NamesByParts = defaultdict(list)
        for name in self.names:
            path = _normalize_path(name)
            for parts in {path.parts, path.with_suffix("").parts}:
                by_path[parts].append(name)
                for start in range(1, len(parts)):
                    by_suffix[parts[start:]].append(name)
        return by_path, by_suffix


def _normalize_path(name: str) -> PurePosixPath:
    """Normalize the separators and case of Windows, and the decomposed accents of macOS."""
    return PurePosixPath(unicodedata.normalize("NFKC", name).casefold().replace("\\", "/"))


@dataclass(frozen=True)
class LabelTable(Spreadsheet):
    """A table that lists images. In a headerless list, the headings are the numbers from 1.

    `label_heading` is None if no column is known to hold the labels.
    """

    file_heading: str
    label_heading: str | None = None

    @property
    def files(self) -> list[str]:
        return self.get_values(self.file_heading)

    def get_pairs(self) -> frozenset[tuple[str, str]]:
        """Return the (file, label) pairs of a table that has a label column."""
        return frozenset(zip(self.files, self.get_values(self.label_heading or ""), strict=True))

    def get_values(self, heading: str) -> list[str]:
        """Return a column without validating it."""
        return self.get_column((heading,), required=False)

    def read_columns(self) -> tuple[list[str], Column, Column | None]:
        """Validate the rows, and return the files, the labels and the targets."""
        if (heading := self.label_heading) is None:
            raise FeintError(
                f"{self.path} has the columns {format_list(self.headings, 8)}, and needs the "
                "columns file and label. Name the labels with label_column= (--label-column)."
            )
        self.check_rows()
        files, values = self.get_column((self.file_heading,)), self.get_column((heading,))
        if heading == _BOXES_HEADING:
            values = list(map(self._parse_boxes, self.rows, values))
        targets = (
            Column(self.get_values(name), f"the target column of {self.path}")
            for name in TARGET_HEADINGS
            if name in self.headings and name != heading
        )
        return files, Column(values, f"the label column of {self.path}"), next(targets, None)

    def _parse_boxes(self, line: int, cell: str) -> str:
        if len(wordnet_ids := set(WORDNET_ID.findall(cell))) != 1:
            raise FeintError(
                f"Line {line} of {self.path} names {len(wordnet_ids)} WordNet ids, and needs one."
            )
        return str(wordnet_ids.pop())


def read_label_table(path: Path, index: FileIndex, label_column: str | None) -> LabelTable:
    if table := parse_label_table(path, index, label_column):
        return table
    raise FeintError(
        f"{path} needs a row of headings with the columns file and {label_column or 'label'}, or "
        "a file name and its label on each line."
    )


def parse_label_table(path: Path, index: FileIndex, label_column: str | None) -> LabelTable | None:
    """Return None if `path` has neither the standard headings nor the names of images."""
    label_headings = _LABEL_HEADINGS if label_column is None else (normalize_heading(label_column),)

    def are_headings(cells: list[str]) -> bool:
        return bool(set(cells) & set(FILE_HEADINGS) and set(cells) & set(label_headings))

    # Splitting at spaces would find headings in a title such as "file and label".
    if sheet := spreadsheet.find_header(path, parse_rows(path), are_headings):
        file_heading = next(name for name in FILE_HEADINGS if name in sheet.headings)
        table = LabelTable(path, sheet.headings, sheet.rows, file_heading)
    elif found := _find_table_by_content(path, index, label_column):
        table = found
    else:
        return None
    headings = [name for name in label_headings if name in table.headings]
    has_both = headings[:2] == ["label", "truelabel"]
    if has_both and table.get_values("label") != table.get_values("truelabel"):
        raise FeintError(
            f"The columns label and true label of {path} differ. Choose one with label_column= "
            "(--label-column)."
        )
    return replace(table, label_heading=headings[0]) if headings else table


def _find_table_by_content(
    path: Path, index: FileIndex, label_column: str | None
) -> LabelTable | None:
    """Locate the file column by its cells. The row above the first image, if any, is the header."""
    tables = []
    for rows in _parse_with_whitespace(path):
        rows = {line: row for line, row in rows.items() if row[0] in index or row[0][:1] != "#"}
        previous: list[str] = []
        for line, row in islice(rows.items(), _MAX_PREAMBLE_ROWS):
            is_file = [get_suffix(cell) in IMAGE_SUFFIXES or cell in index for cell in row]
            # A number after the first column is a value, even if an image has it as its name.
            columns = [n for n, cell in enumerate(row) if is_file[n] and not (n and cell.isdigit())]
            if columns:
                body = {number: cells for number, cells in rows.items() if number >= line}
                tables.append(_build_table(path, previous, body, columns[0], label_column))
                break
            previous = row
    tables = [table for table in tables if len(table.headings) > 1] or tables[:1]
    if len(tables) > 1 and path.suffix.lower() in spreadsheet.WORKBOOK_SUFFIXES:
        raise FeintError(f"{path} lists images on {len(tables)} sheets. Save one separately.")
    return next(iter(tables), None)


def _build_table(
    path: Path, header: list[str], rows: Rows, file_column: int, label_column: str | None
) -> LabelTable:
    if sum(map(bool, header)) > 1 and len(header) > file_column:
        headings = [normalize_heading(cell) for cell in header]
        headings[file_column] = headings[file_column] or "file"
        return LabelTable(path, headings, rows, headings[file_column])
    first_row = next(iter(rows.values()))
    filled = [str(number) for number, cell in enumerate(first_row, 1) if cell]
    headings = [str(number) for number in range(1, int(filled[-1]) + 1)]
    others = filled[1:] if filled[0] == str(file_column + 1) else []
    # Further columns are ambiguous, unless a WordNet id comes first, as in Tiny-ImageNet.
    has_wordnet_id = others and WORDNET_ID.fullmatch(first_row[int(others[0]) - 1])
    is_unambiguous = len(others) == 1 or has_wordnet_id
    label_heading = others[0] if is_unambiguous and label_column is None else None
    return LabelTable(path, headings, rows, str(file_column + 1), label_heading)


def _parse_with_whitespace(path: Path) -> Iterator[Rows]:
    yield from parse_rows(path)
    if path.suffix.lower() not in spreadsheet.WORKBOOK_SUFFIXES + spreadsheet.JSON_LINES_SUFFIXES:
        lines = enumerate(map(str.strip, spreadsheet.read_text(path).split("\n")), 1)
        yield {line: _split_at_whitespace(text) for line, text in lines if text}


def _split_at_whitespace(text: str) -> list[str]:
    """Split a line, but keep the spaces inside a file name and inside a class name."""
    if not (match := _FILE_AND_REMAINDER.fullmatch(text)):
        return text.split()
    words = match[2].split()
    has_columns = any(is_index(word) or WORDNET_ID.fullmatch(word) for word in words)
    return [match[1], *(words if has_columns else [match[2]])]


def read_ratings(path: Path, names: Sequence[str], max_rating: int) -> tuple[list[int], Tensor]:
    """Return the indices into `names` of the rated images, and their votes for each rating."""
    if not path.is_file():
        raise FeintError(f"There is no table of ratings {path}. Name it with ratings= (--ratings).")
    vote_headings = [str(rating) for rating in range(1, max_rating + 1)]

    def are_headings(cells: list[str]) -> bool:
        has_ratings = set(cells) >= set(vote_headings) or set(cells) & set(_RATING_HEADINGS)
        return bool(has_ratings and set(cells) & set(FILE_HEADINGS))

    def parse_numbers(headings: Sequence[str], minimum: float, maximum: float) -> Tensor:
        values = []
        for line, cell in zip(table.rows, table.get_column(headings), strict=True):
            # A comma before three digits may be a thousands separator.
            is_number = re.fullmatch(r"\d+(\.\d+|,(?!\d{3}$)\d+)?", cell)
            if not (is_number and minimum <= (value := float(cell.replace(",", "."))) <= maximum):
                raise FeintError(
                    f"Line {line} of {path} has {cell!r}, and needs a decimal number from "
                    f"{minimum:g} to {maximum:g}."
                )
            values.append(value)
        return torch.tensor(values)

    table = read_spreadsheet(path, are_headings, f"file and either rating or 1 to {max_rating}")
    table.check_rows()
    if set(table.headings) >= set(vote_headings):
        votes = torch.stack([parse_numbers([name], 0, _MAX_VOTES) for name in vote_headings], 1)
    else:  # a fractional rating is split linearly between the two adjacent ratings
        ratings = parse_numbers(_RATING_HEADINGS, 1, max_rating)[:, None]
        votes = (1 - (ratings - torch.arange(1, max_rating + 1)).abs()).clamp_min(0)
    files = table.get_column(FILE_HEADINGS)
    file_indices = {file: index for index, file in enumerate(dict.fromkeys(files))}
    matched = FileIndex(names).match_files(list(file_indices), path)
    totals = votes.new_zeros(len(matched), max_rating)
    totals.index_add_(0, torch.tensor([file_indices[file] for file in files]), votes)
    name_indices = {name: index for index, name in enumerate(names)}
    return [name_indices[name] for name in matched], totals
