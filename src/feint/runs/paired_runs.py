"""Aligns the images of two runs by id, and checks that they are the same images."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from feint.core.result import Result, Status
from feint.errors import FeintError
from feint.evaluation.report import Report
from feint.io.formatting import format_list
from feint.io.run_reader import StoredRun, load_run

RunSource = str | PathLike[str] | StoredRun | Report | Result

_PIXEL_TOLERANCE = 1e-6  # float32 against float64; a 16-bit level is 1.5e-5


@dataclass(frozen=True)
class NamedRun:
    """A run in memory or on disk, whose images are addressed by id."""

    name: str
    report: Report
    stored: StoredRun | None = None

    @classmethod
    def load(cls, name: str, source: RunSource) -> "NamedRun":
        if isinstance(source, str | PathLike):
            source = load_run(source)
        if isinstance(source, StoredRun):
            return cls(name, source.report, source)
        if not isinstance(source, Report | Result):
            raise FeintError(
                f"{name} is a {type(source).__name__}. A run is a run directory, a Report or a "
                "Result."
            )
        return cls(name, source if isinstance(source, Report) else Report(source))

    @cached_property
    def rows(self) -> dict[int, int]:
        """The index into the result of each id."""
        rows = {image_id: row for row, image_id in enumerate(self.report.result.ids.tolist())}
        if len(rows) < len(self.report.result):
            raise FeintError(f"{self.name} has repeated ids, so its images cannot be paired.")
        return rows

    @cached_property
    def file_names(self) -> dict[int, str]:
        """The file name of each id. Empty unless the run is stored, and its images are files."""
        samples = self.stored.samples if self.stored else ()
        return {int(row["id"]): row["name"] for row in samples if row["name"] != row["id"]}

    def get_hash(self, name: str) -> str | None:
        return self.stored.summary.get("hashes", {}).get(name) if self.stored else None

    def has_original(self, image_id: int) -> bool:
        result, row = self.report.result, self.rows[image_id]
        if self.stored:
            return bool(self.stored.samples[row]["original_file"])
        return bool(result.originals.numel()) and result.status[row] != Status.ERROR

    def read_original(self, image_id: int) -> Tensor:
        if self.stored:
            return self.stored.image(self.stored.samples[self.rows[image_id]]["original_file"])
        return self.report.result.originals[self.rows[image_id]].cpu()


def check_same_images(first: NamedRun, second: NamedRun) -> str | None:
    """Raise `FeintError` unless both runs have the same images and labels, in any order.

    Returns:
        A note if the runs do not record enough to compare every image, and otherwise None.
    """
    configs = first.report.result.config, second.report.result.config
    pair = f"{first.name} and {second.name}"

    def create_error(cause: str) -> FeintError:
        return FeintError(f"{pair} are runs on different images: {cause}")

    if first.rows.keys() != second.rows.keys():
        raise create_error(
            f"they have {len(first.rows):,} and {len(second.rows):,} images, and "
            f"{len(first.rows.keys() & second.rows.keys()):,} ids in common. To repeat a run on "
            "the images of another, give that run's directory as ids= (--ids)."
        )
    for image_id, name in first.file_names.items():
        if (other_name := second.file_names.get(image_id, name)) != name:
            raise create_error(f"the id {image_id} is {name} in one and {other_name} in the other.")
    if configs[0].is_labeled != configs[1].is_labeled:
        raise FeintError(f"Only one of {pair} has labels, so they measure different things.")
    if configs[0].is_labeled and (relabeled_ids := _list_relabeled_ids(first, second)):
        raise create_error(f"the labels differ for the id(s) {format_list(relabeled_ids)}.")

    hashes = {name: (first.get_hash(name), second.get_hash(name)) for name in ("data", "image set")}
    if any(digest and digest == other for digest, other in hashes.values()):
        return None
    has_same_preprocessing = len({config.preprocessing for config in configs} - {None}) < 2
    compared_count = 0
    if configs[0].image_shape == configs[1].image_shape:
        for image_id in filter(second.has_original, filter(first.has_original, first.rows)):
            difference = first.read_original(image_id) - second.read_original(image_id)
            if torch.all(difference.abs() <= _PIXEL_TOLERANCE):
                compared_count += 1
            elif has_same_preprocessing:
                raise create_error(f"the pixels differ for the id {image_id}.")
            else:
                compared_count = 0
                break
    elif has_same_preprocessing:
        raise create_error(f"the shapes are {configs[0].image_shape} and {configs[1].image_shape}.")
    if compared_count == len(first.rows):
        return None
    sources = [config.data_source for config in configs]
    # A tensor is hashed after preprocessing, and the images of a source before it.
    if all(hashes["image set"]) and bool(sources[0]) == bool(sources[1]):
        raise create_error("the hashes of their images differ.")
    if not compared_count and len({source and Path(source).resolve() for source in sources}) > 1:
        raise FeintError(
            f"{pair} read {' and '.join(source or 'a tensor' for source in sources)}, and record "
            "nothing that shows these to be the same images. Run both on one source."
        )
    return (
        f"{pair} have the same ids and labels, but only {compared_count:,} of {len(first.rows):,} "
        "images could be compared pixel by pixel."
    )


def _list_relabeled_ids(first: NamedRun, second: NamedRun) -> list[int]:
    labels, other_labels = (run.report.result.labels.tolist() for run in (first, second))
    return [key for key, row in first.rows.items() if labels[row] != other_labels[second.rows[key]]]
