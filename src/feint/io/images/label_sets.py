"""Reads the labels of a multi-label model: a list in each cell, or a column for each label."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

from feint.engine.model import MULTI_LABEL, Model, Preprocessing
from feint.errors import FeintError
from feint.io.formatting import format_list
from feint.io.images.classes import ClassMatcher, convert_one_based, is_class_name, parse_index
from feint.io.images.label_table import TARGET_HEADINGS, LabelTable
from feint.io.images.preprocessing import count_classes
from feint.io.images.stores import Column
from feint.io.spreadsheet import normalize_heading

_SEPARATORS = (r"[;|]", ",", r"\s+")  # in order of precedence
_BOOLEAN_CELLS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def is_multi_label(model: Model | None) -> bool:
    return model is not None and model.find_problem_type() == MULTI_LABEL


@dataclass(frozen=True)
class _LabelSetTable(LabelTable):
    """A table with a list of labels per cell, or a column per label in `indicator_headings`."""

    indicator_headings: Sequence[str] = ()

    def get_pairs(self) -> frozenset[tuple[str, str]]:
        return frozenset(zip(self.files, self._read_labels().values, strict=True))

    def read_columns(self) -> tuple[list[str], Column, Column | None]:
        self.check_rows()
        targets = (
            Column(self.get_values(name), f"the target column of {self.path}")
            for name in TARGET_HEADINGS
            if name in self.headings and name not in (self.label_heading, *self.indicator_headings)
        )
        return self.get_column((self.file_heading,)), self._read_labels(), next(targets, None)

    def _read_labels(self) -> Column:
        if not self.indicator_headings:
            if self.headings.count(heading := self.label_heading or "") > 1:
                raise FeintError(f"{self.path} has two columns called {heading}. Remove one.")
            if not any(values := self.get_values(heading)):
                raise FeintError(
                    f"The column {heading} of {self.path} is empty. If no image has a label, write "
                    "[] in each cell."
                )
            return Column(values, f"the label column of {self.path}")
        rows = zip(*map(self._read_indicators, self.indicator_headings), strict=True)
        values = [format_label_set(states) for states in rows]
        return Column(values, f"the label columns of {self.path}", are_indices=True)

    def _read_indicators(self, heading: str) -> list[int]:
        states = []
        for line, cell in zip(self.rows, self.get_column((heading,)), strict=True):
            if (state := _BOOLEAN_CELLS.get(cell.lower(), parse_index(cell))) not in (0, 1):
                raise FeintError(
                    f"Line {line} of {self.path} has {cell!r} in the column {heading}, and needs "
                    "0 or 1."
                )
            states.append(int(state == 1))
        return states


def adapt_label_table(table: LabelTable, model: Model | None) -> LabelTable:
    """Return a table that reads sets of labels if `model` is multi-label, and otherwise `table`."""
    if model is None or not is_multi_label(model) or isinstance(table, _LabelSetTable):
        return table
    location = table.path, table.headings, table.rows, table.file_heading
    if table.label_heading:
        return _LabelSetTable(*location, table.label_heading)
    headings = [normalize_heading(name) for name in model.class_names or ()]
    if not set(headings) & set(table.headings):
        return table
    if missing := [heading for heading in headings if heading not in table.headings]:
        raise FeintError(f"{table.path} has no column for the labels {format_list(missing)}.")
    if len(set(headings)) < len(headings):
        raise FeintError(
            f"Some class_names differ only in case or punctuation, so the columns of {table.path} "
            "are ambiguous. List label indices in a column called labels."
        )
    return _LabelSetTable(*location, headings[0], headings)


def format_label_set(states: Sequence[int]) -> str:
    """Return the cell that lists the indices at which `states` is 1."""
    return ";".join(str(index) for index, state in enumerate(states) if state)


def encode_label_sets(
    column: Column, model: Model, preprocessing: Preprocessing, one_based: bool
) -> list[list[int]]:
    """Return 0 or 1 for each row of `column` and each of the model's labels."""
    assert preprocessing.channels is not None
    assert preprocessing.size is not None

    @cache
    def split_cell(cell: str) -> tuple[str, ...]:
        for name in (cell, cell := cell.strip("[]'\" ")):  # pandas saves a list as its repr
            if name and (name in (model.class_names or ()) or is_class_name(name, model)):
                return (name,)
        for separator in _SEPARATORS:
            if len(parts := re.split(separator, cell)) > 1:
                return tuple(label for part in parts for label in split_cell(part.strip()))
        return (cell,) if cell else ()

    label_lists = [split_cell(cell) for cell in column.values]
    rows = [row for row, labels in enumerate(label_lists) for _ in labels]
    flat = replace(column, values=[label for labels in label_lists for label in labels])
    flat = convert_one_based(flat) if one_based else flat
    matcher = ClassMatcher(model, preprocessing)
    has_class_list = column.class_list and model.class_names and not column.are_indices
    if any(column.rows_by_class_names) or has_class_list:  # indices into the source's own classes
        indices = matcher.assign_indices(flat)[0]
    else:
        indices = list(map(matcher.look_up_indices(flat).__getitem__, flat.values))
    label_count = count_classes(model, preprocessing.channels, preprocessing.size)
    if max(indices, default=0) >= label_count:
        raise FeintError(
            f"There is a label {max(indices)} in {column.origin}, but the model's labels run from "
            f"0 to {label_count - 1}."
        )
    states = torch.zeros(len(label_lists), label_count, dtype=torch.long)
    states[rows, indices] = 1
    for cell, labels, count in zip(column.values, label_lists, states.sum(1).tolist(), strict=True):
        if count != len(labels):
            raise FeintError(
                f"{cell!r} in {column.origin} repeats a label. List each label of the image once, "
                "or give each label a column of 0 and 1."
            )
    return states.tolist()
