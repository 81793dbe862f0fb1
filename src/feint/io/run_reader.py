"""Reads a finished run from its directory."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from feint.core.config import RunConfig
from feint.core.files import parse_document
from feint.core.progress import AttackRecord, Stage
from feint.errors import FeintError
from feint.evaluation.report import Report
from feint.io.run_format import (
    COLUMNS,
    FORMAT_VERSION,
    SUMMARY_FILE_NAME,
    UNFINISHED_FILE_NAME,
    VECTOR_FORMAT_VERSION,
    Sample,
    parse_samples,
    read_example,
    read_samples,
)

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, repr=False)
class StoredRun:
    """A finished run, as `load_run` returns it.

    Attributes:
        path: The run directory.
        summary: The content of `summary.json`.
        samples: The rows of `samples.csv`.
        report: The run's metrics. Its result has no pixel data, which `image` reads on demand.
    """

    path: Path
    summary: Mapping[str, Any]
    samples: Sequence[Sample]
    report: Report

    @property
    def config(self) -> RunConfig:
        """The configuration of the run."""
        return self.report.result.config

    def to_dataframe(self) -> "DataFrame":
        """Return `Result.to_dataframe()`, with the names and files of `samples.csv` added."""
        frame = self.report.to_dataframe()
        text_columns = [name for name in COLUMNS if name.endswith(("name", "file"))]
        frame = frame.assign(**{name: [row[name] for row in self.samples] for name in text_columns})
        return frame[[name for name in COLUMNS if name in frame]]

    def image(self, file: str) -> Tensor:
        """Read a sample's `file` or `original_file`, as CHW floats in [0, 1]."""
        return read_example(self.path, file)

    def read_image_pair(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """Read a sample's clean image and its returned image, and check their shape."""
        shape, files = self.config.image_shape, (sample["original_file"], sample["file"])
        original, returned = map(self.image, files)
        if self.config.threat_model.space == "source" and original.ndim == 3:
            shape = 3 if len(original) == 3 else shape[0], *original.shape[1:]
        for file, image in zip(files, (original, returned), strict=True):
            if image.shape != shape or not image.is_floating_point():
                raise FeintError(f"{self.path / file} does not hold an image of the shape {shape}.")
        return original, returned


def load_run(folder: str | PathLike[str]) -> StoredRun:
    """Open a finished run.

    Args:
        folder: A run directory, from `out=`, `--out` or `Result.save`.

    Returns:
        The run's `summary`, `samples` and `report`.

    Raises:
        FeintError: The run is missing, unfinished, damaged or of a newer format.

    Example:
        >>> attacks.FGSM(eps=8 / 255)(model, images, labels).save("run")
        >>> run = feint.load_run("run")
        >>> run.image(run.samples[0]["file"]).shape
        torch.Size([3, 8, 8])
    """
    path = Path(folder).expanduser()
    if not (path / SUMMARY_FILE_NAME).is_file():
        if (path / UNFINISHED_FILE_NAME).exists():
            raise FeintError(f"The run in {path} is unfinished. Repeat its command to resume it.")
        if (path / "study.json").exists():
            raise FeintError(f"{path} holds a study. Name a subdirectory of {path / 'runs'}.")
        raise FeintError(f"{path} is not a run directory: it has no summary.json.")
    summary = read_record(path / SUMMARY_FILE_NAME)
    try:
        samples = read_samples(path / "samples.csv")
        if len(samples) != summary["images"]:
            raise ValueError(f"samples.csv has {len(samples)} rows for {summary['images']} images")
        return StoredRun(path, summary, samples, parse_report(summary, samples))
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise FeintError(f"The run in {path} is damaged or edited: {error!r}.") from error


def parse_report(
    record: Mapping[str, Any], samples: Sequence[Sample], config: RunConfig | None = None
) -> Report:
    """Return the report of a summary, or of a shard's record with the run's `config`."""
    return Report(
        parse_samples(samples, config or RunConfig.from_json(record["settings"])),
        tuple(map(_parse_stage, record["stages"])),
        tuple(record["findings"]),
        tuple(record.get("warnings", ())),
        backends=tuple(record.get("backends", ())),
        diagnostics=dict(record.get("diagnostics", {})),
    )


def _parse_stage(record: dict[str, Any]) -> Stage:
    stage = Stage(**record)
    stage.attacks = tuple(AttackRecord(**attack) for attack in record.get("attacks", ()))
    return stage


def read_record(path: Path) -> dict[str, Any]:
    """Read a JSON file of a run or a study, and check its format version."""
    try:
        record: dict[str, Any] = parse_document(json.loads, path.read_bytes())
        format_version = record["format_version"]
    except (KeyError, TypeError, ValueError) as error:
        raise FeintError(f"{path} is damaged or not Feint's. A run never overwrites it.") from error
    if format_version not in (FORMAT_VERSION, VECTOR_FORMAT_VERSION):
        raise FeintError(
            f"{path} has format version {format_version}, and this Feint reads up to "
            f"{VECTOR_FORMAT_VERSION}. Upgrade it."
        )
    return record
