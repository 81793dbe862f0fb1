"""The file formats of a run directory: `summary.json`, `samples.csv` and the example images."""

import csv
import json
import math
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from io import BytesIO, StringIO
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.core.config import RunConfig
from feint.core.files import write_atomically
from feint.core.multi_label import MultiLabelGoal
from feint.core.result import Result, Status
from feint.core.vector_goal import VectorGoal
from feint.errors import FeintError
from feint.evaluation.report import TITLES, Report
from feint.io.images.decoding import SixteenBitImage, decode_image
from feint.ops.quantization import LEVELS, LEVELS_16_BIT, are_quantized

FORMAT_VERSION = 1
VECTOR_FORMAT_VERSION = 2
"""Of a multi-label or embedding run, which a reader of version 1 would misread."""
SUMMARY_FILE_NAME = "summary.json"
UNFINISHED_FILE_NAME = "unfinished.json"

Sample = dict[str, str]
"""A row of `samples.csv`, by column name."""

COLUMNS = (
    *("id", "name", "label", "label_name", "target"),
    *("clean_prediction", "clean_prediction_name", "clean_confidence"),
    *("prediction", "prediction_name", "confidence"),
    *("status", "reason", "correct", "success", "robust", "on_grid", "distance", "queries"),
    *("file", "original_file"),
)

_INTEGER_FIELDS = {"id": "ids", "label": "labels", "queries": "queries"}  # by column
_PREDICTION_FIELDS = ("clean_prediction", "prediction")
_CONFIDENCE_FIELDS = ("clean_confidence", "confidence")
_BOOLEAN_FIELDS = ("correct", "success", "robust", "on_grid")
_ESCAPED_PREFIXES = (*"=+-@\t\r'",)  # a spreadsheet would evaluate such a cell as a formula
_MAX_COMPONENT_LENGTH = 55  # at four bytes per character, a suffix still fits in a file name


def summarize_report(report: Report) -> dict[str, Any]:
    """Return the entries of `summary.json` that follow from `report`."""
    rates = {name: rate for name, rate in report.rates.items() if rate.total}
    accuracy_range = report.robust_accuracy_range if "robust_accuracy" in rates else None
    return {
        "threat": report.threat,
        "images": len(report.result),
        **{name: rates[name].fraction if name in rates else None for name in TITLES},
        "robust_accuracy_range": accuracy_range,
        **(_summarize_distances(report) if report.is_minimal else {}),
        "broken_by_queries": {
            queries: rate.count for queries, rate in report.success_by_queries.items()
        },
        "conclusive": report.conclusive,
        "rates": {
            name: {**asdict(rate), "interval": rate.interval} for name, rate in rates.items()
        },
        "statuses": {status: report.result.count(status) for status in Status},
    }


def _summarize_distances(report: Report) -> dict[str, Any]:
    median, (budgets, accuracies) = report.median_distance, report.curve
    return {
        "median_distance": None if median == math.inf else median,  # JSON has no infinity
        "curve": {"eps": budgets.tolist(), "accuracy": accuracies.nan_to_num().tolist()},
    }


def format_run_log(report: Report) -> dict[str, Any]:
    """Return what was recorded during the search, for `summary.json` or a shard's record."""
    return {
        "findings": report.findings,
        "warnings": report.warnings,
        "stages": [asdict(stage) for stage in report.stages],
        "backends": report.backends,
        "diagnostics": report.diagnostics,
    }


def get_versions() -> dict[str, str]:
    packages = {package: version(package) for package in ("feint", "torch", "pillow")}
    return {"python": platform.python_version(), **packages}


def encode_json(value: Any) -> bytes:
    # A setting may be a NumPy or PyTorch scalar.
    text = json.dumps(value, indent=2, allow_nan=False, default=lambda number: number.tolist())
    return f"{text}\n".encode()


def format_samples(
    result: Result, names: Sequence[str], class_names: Sequence[str]
) -> list[Sample]:
    """Return a row for each image, with `file` and `original_file` empty."""

    def format_field(field: str, format_spec: str = "") -> list[str]:
        return [
            " ".join(map(str, value)) if isinstance(value, list) else format(value, format_spec)
            for value in getattr(result, field).tolist()
        ]

    def get_class_names(field: str) -> list[str]:
        classes = getattr(result, field).tolist()
        if isinstance(goal := result.config.goal, VectorGoal):
            return [goal.format_prediction(value, class_names) for value in classes]
        return [class_names[index] if index < len(class_names) else "" for index in classes]

    columns = {
        "name": list(names),
        "label_name": get_class_names("labels"),
        "distance": format_field("distance", ".9g"),
        **({} if result.targets is None else {"target": format_field("targets")}),
        **{column: format_field(field) for column, field in _INTEGER_FIELDS.items()},
        **{field: format_field(field) for field in (*_BOOLEAN_FIELDS, "status", "reason")},
    }
    all_columns = {
        **columns,
        **{field: format_field(field) for field in _PREDICTION_FIELDS},
        **{f"{field}_name": get_class_names(field) for field in _PREDICTION_FIELDS},
        **{field: format_field(field, ".4f") for field in _CONFIDENCE_FIELDS},
    }
    samples = []
    for row, status in enumerate(result.status):
        filled = columns if status == Status.ERROR else all_columns
        samples.append({name: filled[name][row] if name in filled else "" for name in COLUMNS})
    return samples


def parse_classes(cell: str) -> Tensor:
    """Return a class index, or the 0 or 1 of each label of a multi-label run. Empty is -1."""
    values = [int(value) for value in cell.split()] or [-1]
    return torch.tensor(values if len(values) > 1 else values[0])


def parse_samples(samples: Sequence[Sample], config: RunConfig) -> Result:
    """Return a result without pixel data. An error has the prediction -1 and the confidence NaN."""

    def parse_integers(column: str) -> Tensor:
        if isinstance(config.goal, MultiLabelGoal) and samples and column not in ("id", "queries"):
            label_count = len(samples[0]["label"].split())
            cells = [row[column].split() or ["-1"] * label_count for row in samples]
            return torch.tensor([list(map(int, states)) for states in cells])
        return torch.tensor([int(row[column] or -1) for row in samples], dtype=torch.long)

    fields: dict[str, Any] = {
        **{field: parse_integers(column) for column, field in _INTEGER_FIELDS.items()},
        **{field: parse_integers(field) for field in _PREDICTION_FIELDS},
        **dict.fromkeys(("images", "originals"), torch.empty(len(samples), 0, 0, 0)),
    }
    for field in (*_CONFIDENCE_FIELDS, "distance"):
        fields[field] = torch.tensor([float(row[field] or "nan") for row in samples])
    for field in _BOOLEAN_FIELDS:
        fields[field] = torch.tensor([row[field] == "True" for row in samples], dtype=torch.bool)
    for field in ("status", "reason"):
        fields[field] = np.array([row[field] for row in samples], dtype=str)
    targets = parse_integers("target") if config.is_targeted else None
    return Result(**fields, targets=targets, config=config)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write `format_csv` of a header and `rows` as UTF-8."""
    text = format_csv([columns, *([row[column] for column in columns] for row in rows)])
    write_atomically(path, text.encode(errors="backslashreplace"))


def format_csv(rows: Iterable[Iterable[Any]], line_terminator: str = "\r\n") -> str:
    """Return CSV text, and escape the cells that a spreadsheet would evaluate."""
    text = StringIO()
    writer = csv.writer(text, lineterminator=line_terminator)
    writer.writerows(map(_escape_cell, row) for row in rows)
    return text.getvalue()


def _escape_cell(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_ESCAPED_PREFIXES) else cell


def read_samples(path: Path) -> list[Sample]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = csv.DictReader(file, restval="")
        return [{column: row[column].removeprefix("'") for column in COLUMNS} for row in rows]


def build_file_stems(names: Sequence[str]) -> list[str]:
    """Return a unique, portable relative path without a suffix for each name."""
    stems, used_stems = [], set()
    for index, name in enumerate(names):
        *directories, file = PurePosixPath(name).parts or ("",)
        # A directory's name must not collide with that of a file in its parent.
        parts = [re.sub(r"(?i)\.(?=(png|npy|csv)$)", "_", _sanitize(part)) for part in directories]
        stem = "/".join([*parts, _sanitize(PurePosixPath(file).stem)])
        while stem.casefold() in used_stems:
            stem += f"_{index}"
        used_stems.add(stem.casefold())
        stems.append(stem)
    return stems


def _sanitize(component: str) -> str:
    # A leading dot hides a file or names the parent. The other leading signs start a formula.
    sanitized = re.sub(r'^[.=+\-@ ]|[\x00-\x1f\ud800-\udfff<>:"/\\|?*]', "_", component)
    return sanitized[:_MAX_COMPONENT_LENGTH] or "_"


def write_example(directory: Path, stem: str, image: Tensor) -> str:
    """Write a CHW image losslessly, as an 8-bit PNG, a 16-bit PNG or a float array.

    Returns:
        The file's path relative to `directory`.
    """
    image, content, name = image.cpu(), BytesIO(), f"{stem}.png"
    if len(image) in (1, 3) and are_quantized(image[None]):
        pixels = (image * LEVELS).round().to(torch.uint8).permute(1, 2, 0).squeeze(2)
        Image.fromarray(pixels.numpy()).save(content, "PNG", compress_level=1)
    elif len(image) in (1, 3) and are_quantized(image[None], LEVELS_16_BIT):
        levels = (image * LEVELS_16_BIT).permute(1, 2, 0).numpy()
        content.write(SixteenBitImage.from_levels(levels).encode_png())
    else:
        name = f"{stem}.npy"
        np.save(content, image.numpy(), allow_pickle=False)
    write_atomically(directory / name, content.getvalue())
    return name


def read_example(directory: Path, name: str) -> Tensor:
    """Read a file from `write_example`. `name` is untrusted, and must stay inside `directory`."""
    path = directory / name
    if not path.resolve().is_relative_to(directory.resolve()):
        raise FeintError(f"{name} is outside the run directory {directory}.")
    try:
        if path.suffix == ".npy":
            return torch.from_numpy(np.load(path, allow_pickle=False))
        pixels = np.atleast_3d(np.asarray(decode_image(path)))
        levels = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)
        return levels / int(np.iinfo(pixels.dtype).max)
    except (OSError, EOFError, ValueError) as error:
        raise FeintError(f"{path} is missing or damaged: {error}") from error
