"""Writes a run directory shard by shard, so that an interrupted run can be resumed.

The stored names (`units/`, `unit_size`) call a shard a unit.
"""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from feint.core.config import RunConfig
from feint.core.files import LOCK_FILE_NAME, lock_directory, write_atomically
from feint.core.goal_selection import STORABLE_GOALS
from feint.core.multi_label import MultiLabelGoal
from feint.core.result import Result, Status
from feint.core.vector_goal import VectorGoal
from feint.engine.model import ModelOrigin
from feint.errors import FeintError
from feint.evaluation.report import Report
from feint.io import run_format
from feint.io.images.label_sets import format_label_set
from feint.io.run_format import SUMMARY_FILE_NAME, UNFINISHED_FILE_NAME, Sample, encode_json
from feint.io.run_reader import parse_report, read_record

OVERWRITE_ADVICE = "A run never overwrites another. Choose another directory, or remove this one."

_UNBROKEN_EXAMPLE_COUNT = 4  # per shard of an evaluation, for the gallery
_IGNORED_FILE_NAMES = (
    *(LOCK_FILE_NAME, f".{UNFINISHED_FILE_NAME}.part"),
    *(".DS_Store", "Thumbs.db", "desktop.ini"),
)
# The model and the data may move, since hashes identify them. The draws are found during the run.
_UNCOMPARED_SETTINGS = {"model", "data", "draws", "defense_configs"}


@dataclass
class RunWriter:
    """Writes one run, inside the context of `lock`.

    A shard's record is written after its images, and `summary.json` after all shards. So a
    directory without a summary is an unfinished run, and a shard without a record is repeated.

    Attributes:
        hashes: The SHA-256 of the weights and of the data. With `config`, they identify the run.
        names: The name of each image.
        origin: The arguments that loaded the model.
        command: The command line that started the run.
        shard_size: The size that the run began with, which `lock` reads if it is stored.
        signature: The code hashes and reference outputs that identify the model and the attack.
            `lock` reads them if they are stored.
    """

    path: Path
    config: RunConfig
    hashes: Mapping[str, str | None]
    names: Sequence[str]
    class_names: Sequence[str] = ()
    origin: ModelOrigin | None = None
    command: str | None = None
    shard_size: int | None = None
    signature: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if type(self.config.goal) not in STORABLE_GOALS:
            raise FeintError(
                f"A run directory cannot store the custom goal {type(self.config.goal).__name__}, "
                "so the run could not be verified. Save the tensors of the result instead."
            )
        self.path = self.path.expanduser()
        self._stems = run_format.build_file_stems(self.names)
        self._settings = json.loads(encode_json(self.config.to_json()))

    @property
    def is_finished(self) -> bool:
        return (self.path / SUMMARY_FILE_NAME).exists()

    @contextmanager
    def lock(self) -> Iterator[Self]:
        """Lock the directory, which must be empty or hold this same run."""
        if self.path.is_file():
            raise FeintError(f"{self.path} is a file. The run needs a new or empty directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        self._check_same_run()  # before the lock file is created in an unrelated directory
        try:
            with lock_directory(self.path):
                self._check_same_run()
                yield self
        finally:
            if self.is_finished:  # a finished run is read-only
                (self.path / LOCK_FILE_NAME).unlink(missing_ok=True)

    def _check_same_run(self) -> None:
        record_path = self.path / (SUMMARY_FILE_NAME if self.is_finished else UNFINISHED_FILE_NAME)
        if not record_path.exists():
            if any(entry.name not in _IGNORED_FILE_NAMES for entry in self.path.iterdir()):
                raise FeintError(f"{self.path} already holds other files. {OVERWRITE_ADVICE}")
            return
        record = read_record(record_path)
        self.shard_size, self.signature = record.get("unit_size"), record.get("signature", {})
        if differences := "; ".join(self._find_differences(record)):
            raise FeintError(
                f"{self.path} holds a different run: {differences}. {OVERWRITE_ADVICE}"
            )

    def _find_differences(self, record: Mapping[str, Any]) -> Iterator[str]:
        for name, digest in self.hashes.items():
            # "data" covers the image set, whose own hash earlier runs do not have.
            if name != "image set" and record["hashes"].get(name) != digest:
                yield f"the {name} differ{'s' * (name != 'weights')}"
        stored = json.loads(encode_json(RunConfig.from_json(record["settings"]).to_json()))
        current = self._settings
        for name in sorted((stored.keys() | current.keys()) - _UNCOMPARED_SETTINGS):
            if (before := stored.get(name)) != (after := current.get(name)):
                yield f"{name} was {before!s:.80} and is now {after!s:.80}"
        if (stored["access"], current["access"]) == ("scores", "gradients"):
            yield "black_box=True (--black-box) keeps the stored access"
        if (stored_version := record["versions"]["feint"]) != version("feint"):
            yield f"it was made by Feint {stored_version}"

    def read_shards(self) -> Iterator[tuple[int, Report, list[Sample]]]:
        """Yield the index, the report and the samples of each finished shard, in order."""
        for path in sorted(self.path.glob("units/[0-9]*.json"), key=lambda path: int(path.stem)):
            record = read_record(path)
            config = replace(self.config, vote_draws=record["settings"].get("draws"))
            yield int(path.stem), parse_report(record, record["samples"], config), record["samples"]

    def write_shard(self, shard_index: int, indices: Tensor, report: Report) -> list[Sample]:
        """Write the images and the record of the shard that has the image `indices`."""
        # This waits for the first shard, so that a refused command leaves the directory unused.
        if not (self.path / UNFINISHED_FILE_NAME).exists():
            self._write_record(
                UNFINISHED_FILE_NAME, {"unit_size": self.shard_size, **self._describe(self.config)}
            )
        result, image_indices = report.result, indices.tolist()
        names = [self.names[index] for index in image_indices]
        samples = run_format.format_samples(result, names, self.class_names)

        def write_images(row: int, subdirectory: str) -> None:
            stem = self._stems[image_indices[row]]
            for column, path, image in (
                ("file", f"{subdirectory}/{stem}", result.images[row]),
                ("original_file", f"originals/{stem}", result.originals[row]),
            ):
                samples[row][column] = run_format.write_example(self.path, path, image)

        subdirectories = _select_saved_rows(result)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(write_images, subdirectories, subdirectories.values()))
        record = {"settings": {"draws": result.config.vote_draws}, "samples": samples}
        self._write_record(f"units/{shard_index}.json", run_format.format_run_log(report) | record)
        return samples

    def write_summary(self, report: Report, samples: Sequence[Sample]) -> None:
        """Write the tables and then `summary.json`, which marks the run as finished."""
        (self.path / "images").mkdir(exist_ok=True)
        run_format.write_csv(self.path / "samples.csv", run_format.COLUMNS, samples)
        png_rows = [
            {"file": sample["file"].removeprefix("images/"), "label": sample["label"]}
            for sample in samples
            if sample["file"].startswith("images/") and sample["file"].endswith(".png")
        ]
        if isinstance(self.config.goal, MultiLabelGoal):
            for row in png_rows:
                row["label"] = format_label_set(run_format.parse_classes(row["label"]).tolist())
        if png_rows and self.config.is_labeled:  # so that `images/` loads as a dataset
            run_format.write_csv(self.path / "images/labels.csv", ("file", "label"), png_rows)
        summary = run_format.summarize_report(report) | run_format.format_run_log(report)
        self._write_record(SUMMARY_FILE_NAME, summary | self._describe(report.result.config))

    def remove_partial_files(self) -> None:
        """Remove the files that only an unfinished run needs."""
        if (self.path / "units").exists():
            shutil.rmtree(self.path / "units")
        (self.path / UNFINISHED_FILE_NAME).unlink(missing_ok=True)

    def _describe(self, config: RunConfig) -> dict[str, Any]:
        return {
            "settings": config.to_json(),
            "model": self.origin and asdict(self.origin),
            "hashes": self.hashes,
            "command": self.command,
            "versions": run_format.get_versions(),
            "signature": self.signature,
        }

    def _write_record(self, name: str, record: Mapping[str, Any]) -> None:
        is_vector_goal = isinstance(self.config.goal, VectorGoal)
        number = run_format.VECTOR_FORMAT_VERSION if is_vector_goal else run_format.FORMAT_VERSION
        content = encode_json({"format_version": number, **record})
        write_atomically(self.path / name, content)


def _select_saved_rows(result: Result) -> dict[int, str]:
    """Return the subdirectory of each saved row. An evaluation omits most unbroken images."""
    if result.config.run_kind == "attack":
        return dict.fromkeys(np.flatnonzero(result.status != Status.ERROR).tolist(), "images")
    broken = np.flatnonzero(result.status == Status.BROKEN).tolist()
    unbroken = np.flatnonzero(result.status == Status.NOT_BROKEN)[:_UNBROKEN_EXAMPLE_COUNT].tolist()
    return dict.fromkeys(broken, "images") | dict.fromkeys(unbroken, "survivors")
