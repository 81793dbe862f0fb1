"""The output directory of a study or a sweep: `study.json`, `report.html` and `runs/`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from feint.core.files import lock_directory, write_atomically
from feint.errors import FeintError
from feint.evaluation.report import Report
from feint.io.run_format import FORMAT_VERSION, encode_json
from feint.io.run_reader import StoredRun, load_run, read_record
from feint.report.export import serialize_table
from feint.report.pages import write_study_page
from feint.report.tables import Table

RUNS_DIRECTORY_NAME = "runs"

_RECORD_FILE_NAME = "study.json"


@contextmanager
def lock_study_directory(directory: Path, title: str) -> Iterator[None]:
    """Lock an empty directory or that of any study. Each run checks its own subdirectory."""
    record = directory / _RECORD_FILE_NAME
    is_in_use = directory.is_file() or any(directory.glob("[!.]*"))
    if is_in_use and not (record.is_file() and "tables" in read_record(record)):
        raise FeintError(
            f"{directory} holds other files. A study or a sweep needs a new or empty directory."
        )
    directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory):
        if not record.exists():
            _write_record(directory, title, None)
        yield


def load_finished_run(path: Path, report: Report) -> StoredRun:
    """Load the run that returned `report`, and keep its `stored_count`."""
    run = load_run(path)
    return replace(run, report=replace(run.report, stored_count=report.stored_count))


def write_results(
    directory: Path, title: str, runs: Mapping[str, StoredRun], tables: Sequence[Table]
) -> None:
    """Write the page, and then the tables into `study.json`."""
    write_study_page(directory, title, runs, tables)
    _write_record(directory, title, [asdict(table) | serialize_table(table) for table in tables])


def _write_record(directory: Path, title: str, tables: list[dict[str, Any]] | None) -> None:
    record = {"format_version": FORMAT_VERSION, "title": title, "tables": tables}
    write_atomically(directory / _RECORD_FILE_NAME, encode_json(record))
