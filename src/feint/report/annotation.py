"""Blind human annotation, which tests whether adversarial examples keep their true class."""

import math
import random
import re
import secrets
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from os import PathLike
from pathlib import Path

from feint.core import validation
from feint.core.files import write_atomically
from feint.core.result import Status
from feint.core.vector_goal import VectorGoal
from feint.errors import FeintError
from feint.evaluation.report import Rate
from feint.io.formatting import format_list
from feint.io.run_format import FORMAT_VERSION, Sample, encode_json, write_csv
from feint.io.run_reader import StoredRun, load_run, read_record
from feint.io.spreadsheet import Spreadsheet, read_spreadsheet
from feint.report.gallery import convert_to_pil, encode_image
from feint.report.pages import render_template

_UNSURE = "unsure"
_PREFIX_LETTERS = "bcdfghjklmnpqrstvwxz"


def export_sheet(
    run: StoredRun | str | PathLike[str],
    out: str | PathLike[str],
    *,
    key: str | PathLike[str] | None = None,
    pictures: int = 100,
    originals: float = 0.25,
    class_names: Sequence[str] | None = None,
    seed: int | None = None,
) -> Path:
    """Write a blind, shuffled annotation sheet of a run's successful adversarial examples.

    Clean originals are mixed in as controls. No source image appears twice, and file names, order
    and file sizes do not reveal which images are adversarial. Images are rounded to 8 bits.

    Args:
        run: A finished run with labels, or its directory.
        out: A new or empty directory for `sheet.html`, `answers.csv` and the images.
        key: The answer key to write, outside `out`. Defaults to `OUT.key.json`.
        pictures: The maximum number of images on the sheet.
        originals: The fraction of them that are clean controls, in [0, 1).
        class_names: The model's class names in index order, if the run records none.
        seed: The seed of the selection and the order. Defaults to an unpredictable one.

    Returns:
        The path of the answer key, which the annotators must not see.

    Raises:
        FeintError: The run has no labels or no successful example, or `out` or `key` is in use.

    Example:
        >>> attacks.PGD(eps=0.3)(model, images, labels).save("run")
        >>> feint.report.export_sheet("run", "sheet", pictures=4).name
        'sheet.key.json'
    """
    run = run if isinstance(run, StoredRun) else load_run(run)
    if isinstance(run.config.goal, VectorGoal):
        raise FeintError(
            f"A sheet needs one class per image, and the run has {type(run.config.goal).__name__}."
        )
    directory = Path(out).expanduser().resolve()
    key_path = Path(f"{directory}.key.json" if key is None else key).expanduser()
    _check_output_paths(directory, key_path)
    validation.check_count("pictures", pictures)
    if not 0 <= originals < 1:
        raise FeintError(f"originals must be a fraction in [0, 1), such as 0.25, got {originals}.")
    seed = secrets.randbits(63) if seed is None else seed
    # Seeding with the run gives each run's sheet other file names, so answers cannot be mixed up.
    generator = random.Random(f"{seed} {run.summary['hashes']} {run.summary['settings']}")
    successful = _select_successful_samples(run)
    samples = generator.sample(successful, count := min(pictures, len(successful)))
    prefix = "".join(generator.choices(_PREFIX_LETTERS, k=4))
    controls = set(generator.sample(range(count), min(math.ceil(count * originals), count - 1)))
    # The adversarial predictions are among the choices, so that the list reveals no answer.
    columns = ("label", "prediction")
    classes = {_get_class_name(row, column, class_names) for row in samples for column in columns}
    choices = sorted(classes, key=lambda name: (name.isdigit() and len(name), name.casefold()))

    for sample in samples:  # fail on a damaged run before anything is written
        run.read_image_pair(sample)
    entries = {}
    for index, sample in enumerate(samples):
        file, is_adversarial = f"{prefix}-{index + 1:0{len(str(count))}}.png", index not in controls
        image = convert_to_pil(run.read_image_pair(sample)[is_adversarial])
        # Perturbed images compress worse, so compressed file sizes would identify them.
        content = encode_image(image, "png", compress_level=0)
        write_atomically(directory / "pictures" / file, content)
        label = _get_class_name(sample, "label", class_names)
        entries[file] = {"name": sample["name"], "class": label, "adversarial": is_adversarial}
    rows = ({"picture": file, "answer": ""} for file in entries)
    write_csv(directory / "answers.csv", ("picture", "answer"), rows)
    page = render_template("sheet", files=entries, choices=choices, unsure=_UNSURE)
    write_atomically(directory / "sheet.html", page.encode())
    record = {"run": str(run.path), "seed": seed, "choices": choices, "pictures": entries}
    write_atomically(key_path, encode_json({"format_version": FORMAT_VERSION, **record}))
    return key_path


def _check_output_paths(directory: Path, key: Path) -> None:
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise FeintError(f"{directory} is in use. The sheet needs a new or empty directory.")
    if key.resolve().is_relative_to(directory):
        raise FeintError(f"The key must be outside {directory}, which the annotators receive.")
    if key.exists():
        raise FeintError(f"{key} exists, and may be the key of another sheet. Choose another name.")


def _select_successful_samples(run: StoredRun) -> list[Sample]:
    if not run.report.result.config.is_labeled:
        raise FeintError(f"The run in {run.path} had no labels, so the true classes are unknown.")
    if samples := [sample for sample in run.samples if sample["status"] == Status.BROKEN]:
        return samples
    raise FeintError(f"The run in {run.path} has no adversarial example to annotate.")


def _get_class_name(sample: Sample, column: str, class_names: Sequence[str] | None) -> str:
    if class_names is None:
        return sample[f"{column}_name"] or sample[column]
    if (index := int(sample[column])) >= len(class_names):
        raise FeintError(f"There are {len(class_names)} class names, too few for class {index}.")
    return class_names[index]


@dataclass(frozen=True, repr=False)
class Judgement:
    """The rates at which every annotator chose the true class, as `read_judgement` returns them.

    Attributes:
        judges: The number of annotators.
        adversarial: The rate on the adversarial examples.
        originals: The rate on the clean controls.
    """

    judges: int
    adversarial: Rate
    originals: Rate

    def __repr__(self) -> str:
        return (
            f"Unanimous for the true class, with {self.judges} annotator(s)\n"
            f"Adversarial: {self.adversarial}\nOriginals: {self.originals}"
        )


def read_judgement(key: str | PathLike[str], *answers: str | PathLike[str]) -> Judgement:
    r"""Score the annotators' answers to a sheet from `export_sheet`.

    Args:
        key: The sheet's answer key.
        *answers: Completed copies of `answers.csv`. Each column whose heading starts with "answer"
            is one annotator. Case is ignored, and "tabby" matches the class "tabby, tabby cat".

    Returns:
        The rates at which the annotators were unanimous for the true class.

    Raises:
        FeintError: An image is missing or repeated, or an answer is blank or not on the sheet.

    Example:
        >>> from pathlib import Path
        >>> attacks.PGD(eps=0.3)(model, images, labels).save("run")
        >>> key = feint.report.export_sheet("run", "sheet", pictures=4)
        >>> rows = [f"{path.name},unsure" for path in Path("sheet/pictures").iterdir()]
        >>> _ = Path("ana.csv").write_text("\n".join(["picture,answer", *rows]))
        >>> feint.report.read_judgement(key, "ana.csv").adversarial.fraction
        0.0
    """
    choices, labels, adversarial = _read_key(_require_file(key))
    paths = [_require_file(path) for path in answers]
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise FeintError("Name each annotator's table of answers, and each only once.")
    annotators = [column for path in paths for column in _read_answers(path, list(labels), choices)]

    def compute_rate(files: set[str]) -> Rate:
        count = sum(all(labels[file] in chosen[file] for chosen in annotators) for file in files)
        return Rate(count, len(files))

    controls = labels.keys() - adversarial
    return Judgement(len(annotators), compute_rate(adversarial), compute_rate(controls))


def _require_file(name: str | PathLike[str]) -> Path:
    if not (path := Path(name).expanduser()).is_file():
        raise FeintError(f"There is no file {path}.")
    return path


def _read_key(path: Path) -> tuple[list[str], dict[str, str], set[str]]:
    """Return the choices, the true class of each file, and the adversarial files."""
    try:
        record = read_record(path)
        entries = record["pictures"].items()
        labels = {file: entry["class"] for file, entry in entries}
        return record["choices"], labels, {file for file, entry in entries if entry["adversarial"]}
    except (AttributeError, FeintError, KeyError, TypeError) as error:
        raise FeintError(f"{path} is not a sheet's key. Name the .key.json file first.") from error


def _read_answers(
    path: Path, files: Sequence[str], choices: Sequence[str]
) -> Iterator[dict[str, set[str]]]:
    """Yield, for each annotator, the classes that match the answer for each file."""

    def find_answer_columns(headings: Sequence[str]) -> list[int]:
        return [index for index, heading in enumerate(headings) if heading.startswith("answer")]

    table = read_spreadsheet(
        path, lambda row: "picture" in row and bool(find_answer_columns(row)), "picture and answer"
    )
    table.check_rows()
    file_by_line, classes_by_answer = _match_files(table, files), _index_choices(choices)
    for column in find_answer_columns(table.headings):
        answers = {}
        for line, cell in table.get_cells(column).items():
            if (answer := _normalize_answer(cell)) not in classes_by_answer:
                matches = get_close_matches(answer, list(classes_by_answer), n=1)
                problem = f"the answer {cell!r}, which is not on the sheet" if cell else "no answer"
                raise FeintError(
                    f"Line {line} of {path} has {problem}. Write one of its classes, or {_UNSURE}."
                    + (f" Did you mean {matches[0]!r}?" if matches else "")
                )
            answers[file_by_line[line]] = classes_by_answer[answer]
        yield answers


def _match_files(table: Spreadsheet, files: Sequence[str]) -> dict[int, str]:
    """Map lines to files. Each must occur once, since omitting hard images would raise the rate."""
    known_files, lines = set(files), dict[str, int]()
    for line, cell in zip(table.rows, table.get_column(("picture",)), strict=True):
        file = f"{cell.lower().removesuffix('.png')}.png"
        if file not in known_files:
            raise FeintError(f"Line {line} of {table.path} names {cell}, which is not in the key.")
        if lines.setdefault(file, line) != line:
            raise FeintError(
                f"Lines {lines[file]} and {line} of {table.path} both name {cell}. Give each "
                "annotator a file, or a column such as answer 2."
            )
    if missing := [file for file in files if file not in lines]:
        raise FeintError(f"{table.path} has no row for {format_list(missing)}.")
    return {line: file for file, line in lines.items()}


def _index_choices(choices: Sequence[str]) -> dict[str, set[str]]:
    """Map normalized answers to classes. Full names take precedence over synonyms."""
    by_name, by_synonym = defaultdict(set), defaultdict(set)
    for name in choices:
        by_name[_normalize_answer(name)].add(name)
        for synonym in name.split(","):
            by_synonym[_normalize_answer(synonym)].add(name)
    index: dict[str, set[str]] = {**by_synonym, _UNSURE: set(), **by_name}
    return {answer: names for answer, names in index.items() if answer}


def _normalize_answer(answer: str) -> str:
    """Fold case and spacing, and remove the leading quote or trailing zeros of a spreadsheet."""
    folded = unicodedata.normalize("NFKC", answer).casefold().removeprefix("'")
    return re.sub(r"^(\d+)[.,]00?$", r"\1", " ".join(folded.replace("_", " ").split()))
