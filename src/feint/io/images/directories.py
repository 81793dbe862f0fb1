"""Lists a directory of images, and finds its label table, class directories and class list."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from feint.engine.model import Model
from feint.errors import FeintError
from feint.io.formatting import format_list
from feint.io.images import layout
from feint.io.images.classes import WORDNET_ID, parse_index
from feint.io.images.decoding import IMAGE_SUFFIXES, get_suffix, is_supported, read_header
from feint.io.images.label_sets import adapt_label_table
from feint.io.images.label_table import FileIndex, LabelTable, parse_label_table, read_label_table
from feint.io.images.stores import ClassList, Column, FileStore, Listing
from feint.io.spreadsheet import TABLE_SUFFIXES, UNSUPPORTED_SUFFIXES, normalize_heading, read_text

_IGNORE_TABLES_ADVICE = "give the image directory itself as labels= (--labels)"

_MIN_DISTINCT_FRACTION = 0.9  # a class list may repeat a few homonyms
_LIST_SUFFIXES = (".txt", ".lst", ".list")
_OTHER_TABLE_SUFFIXES = (*UNSUPPORTED_SUFFIXES, ".parquet")
_DATA_SUFFIXES = (".json", ".xml", ".yaml", ".yml", ".mat", ".npy", ".npz", ".pkl", ".pt", ".h5")
_LABEL_STEM = re.compile(r"(?i)label|annot|truth|solution|metadata|target|class|(^|_)gt($|_)")
# `feint train nima` reads the ratings.
_UNRELATED_STEM = re.compile(r"(?i)ratings$|readme|licen[cs]e|credits|attribution")
_CLASS_LIST_STEM = re.compile(
    r".*(classes|classnames|classlist|labels|labelnames|categories|synsets|synset(words|mapping))"
)


def list_directory(
    directory: Path, table_path: Path | None, label_column: str | None, model: Model | None
) -> Listing:
    """List `directory`. If it is also `table_path`, skip its tables and the check for splits."""
    names, skipped = _list_image_names(directory)
    supported = list(filter(is_supported, names))
    table = note = None
    if table_path is None:
        table, note = _find_label_table(directory, FileIndex(supported), label_column, model)
        _check_single_split(directory, supported, table, model)
    elif not (table_path.is_dir() and table_path.samefile(directory)):
        table = read_label_table(table_path, FileIndex(names), label_column)
    if table is not None:
        table = adapt_label_table(table, model)
        listing = _list_table(directory, names, table, allow_unlisted=table_path is not None)
    else:
        _reject_label_column(label_column, directory)
        listing = _list_class_directories(directory, names)
    skipped += sorted(set(names) - set(supported) - set(listing.names))
    skipped_note = f"{len(skipped)} file(s) of an unsupported type skipped ({format_list(skipped)})"
    notes = (note, listing.note, skipped_note if skipped else None)
    listing = replace(listing, note="; ".join(filter(None, notes)) or None)
    if listing.labels is None or (table is None and table_path is not None):
        return listing
    directories = [directory, table.path.parent] if table else [directory]
    return listing.attach_class_list(_find_class_list(directories))


def list_file(
    path: Path, table_path: Path | None, label_column: str | None, model: Model | None
) -> Listing:
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        raise FeintError(f"{path} is not an image, an .npz file or a directory.")
    if table_path is None:
        _reject_label_column(label_column, path)
        return Listing(FileStore(path.parent, [path.name]), [path.name])
    table = read_label_table(table_path, FileIndex([path.name]), label_column)
    return _list_table(
        path.parent, [path.name], adapt_label_table(table, model), allow_unlisted=False
    )


def _list_image_names(directory: Path) -> tuple[list[str], list[str]]:
    """Return the relative paths of the images, and of the unsupported files that are skipped."""
    names, skipped = [], []
    for path in layout.iterate_files(directory):
        suffix = get_suffix(path.name)
        is_image = suffix in IMAGE_SUFFIXES or not is_supported(path.name)
        if is_image or (not suffix and path.is_file() and read_header(path)):
            names.append(path.relative_to(directory).as_posix())
        elif suffix == ".npy":  # an image, or any other array
            skipped.append(path.relative_to(directory).as_posix())
    stems = {name.rpartition(".")[0] for name in names if is_supported(name)}
    if not stems:
        others = [*names, *skipped]
        detail = f" Convert its {len(others)} unsupported file(s): {format_list(others)}."
        raise FeintError(
            f"{directory} holds no image files (such as JPEG, PNG, WebP or TIFF)."
            + (detail if others else "")
        )
    # The RAW file that a camera stores beside a JPEG is not another image.
    duplicates = {n for n in names if not is_supported(n) and n.rpartition(".")[0] in stems}
    return [name for name in names if name not in duplicates], skipped + sorted(duplicates)


def _check_single_split(
    directory: Path, names: Sequence[str], table: LabelTable | None, model: Model | None
) -> None:
    if table is None:
        if splits := layout.find_split_directories(names, model):
            raise FeintError(
                f"{directory} holds splits rather than classes ({format_list(splits, 5)}). Give "
                f"one of them, such as {directory / splits[-1]}. If its subdirectories are the "
                f"classes, {_IGNORE_TABLES_ADVICE}."
            )
        return
    columns = [table.get_values(name) for name in layout.SPLIT_HEADINGS if name in table.headings]
    directories = [name.split("/")[0] for name in names if "/" in name]
    if layout.are_several_splits(directories) and layout.find_split_directories(names, model):
        columns.append(directories)
    for values in filter(layout.are_several_splits, columns):
        raise FeintError(
            f"{table.path} covers several splits ({format_list(sorted(set(values)), 5)}). Name a "
            "table of one split with labels= (--labels), or name this one to merge them."
        )


def _list_class_directories(directory: Path, names: list[str]) -> Listing:
    top_level = [name for name in names if "/" not in name]
    nested = [name for name in names if "/" in name]
    if not (top_images := list(filter(is_supported, top_level))):
        values = [name.split("/")[0] for name in nested]
        classes = tuple(path.name for path in layout.list_subdirectories(directory))
        labels = Column(values, f"the subdirectories of {directory}", classes)
        return Listing(FileStore(directory, nested), nested, labels)
    if any(map(is_supported, nested)):
        raise FeintError(
            f"{directory} has images both in subdirectories and at the top level "
            f"({format_list(top_images)}). Move each into a class directory, "
            "or list them all in a labels.csv."
        )
    return Listing(FileStore(directory, top_level), top_level)


def _list_table(root: Path, names: list[str], table: LabelTable, allow_unlisted: bool) -> Listing:
    files, labels, targets = table.read_columns()
    listed = FileIndex(names).match_files(files, table.path)
    unlisted = sorted(filter(is_supported, set(names) - set(listed)))
    if unlisted and not allow_unlisted:
        raise FeintError(
            f"{table.path} has no row for {format_list(unlisted)}. Add the rows, or name the table "
            "with labels= (--labels) to load only the images that it lists."
        )
    note = f"{len(unlisted)} image(s) not in {table.path.name} left out" if unlisted else None
    return Listing(FileStore(root, listed), listed, labels, targets, note)


def _reject_label_column(label_column: str | None, source: Path) -> None:
    if label_column is not None:
        raise FeintError(
            f"label_column is {label_column!r}, but {source} has no table with that column. "
            "Name one with labels= (--labels)."
        )


def _find_label_table(
    directory: Path, index: FileIndex, label_column: str | None, model: Model | None
) -> tuple[LabelTable | None, str | None]:
    """Return the table that labels `index.names`, or else a note on the tables not used.

    Raises:
        FeintError: There are several label tables, or a file that may hold labels is unusable.
    """
    has_class_directories = all("/" in name for name in index.names)
    paths = _list_candidates(directory)
    parsable = list(filter(_is_parsable, paths))
    preferred = [p for p in parsable if p.stem.lower() == "labels" and p.parent == directory]
    parsed = {path: parse_label_table(path, index, label_column) for path in preferred or parsable}
    parsed = {path: table and adapt_label_table(table, model) for path, table in parsed.items()}
    tables = [table for table in parsed.values() if table and table.label_heading]
    # A workbook and its CSV export are one table.
    if len({table.get_pairs() for table in tables}) > 1:
        raise FeintError(
            f"{directory} has several label tables ({format_list(t.path.name for t in tables)}). "
            f"Choose one with labels= (--labels). To ignore all,  {_IGNORE_TABLES_ADVICE}."
        )
    if tables:
        return tables[0], None
    for path in preferred or paths:
        if _may_hold_labels(path, table := parsed.get(path), index, has_class_directories):
            columns = f" Its columns are {format_list(table.headings, 8)}." if table else ""
            raise FeintError(
                f"{path} may hold labels, but is not a CSV, xlsx or JSON Lines table with the "
                f"columns file and {label_column or 'label'}.{columns} Save it as one, or name its "
                f"label column with label_column= (--label-column). To ignore it, "
                f"{_IGNORE_TABLES_ADVICE}."
            )
    if not has_class_directories and (table := _find_outer_table(directory, index, label_column)):
        return table, f"labels from {table.path.name}"
    unused = [path.name for path, table in parsed.items() if table]
    return None, f"{format_list(unused)} not used for labels" if unused else None


def _find_class_list(directories: Sequence[Path]) -> ClassList | None:
    """Return the class list in `directories`, such as classes.txt or LOC_synset_mapping.txt."""
    paths = chain.from_iterable(map(layout.list_entries, dict.fromkeys(directories)))
    class_lists = {found.names: found for path in paths if (found := _parse_class_list(path))}
    if len(class_lists) > 1:
        listed = format_list(class_list.path for class_list in class_lists.values())
        raise FeintError(f"There are several class lists ({listed}). Keep one beside the images.")
    return next(iter(class_lists.values()), None)


def _parse_class_list(path: Path) -> ClassList | None:
    is_text = path.suffix.lower() in (".txt", ".names") and path.is_file()
    if not (is_text and _CLASS_LIST_STEM.fullmatch(normalize_heading(path.stem))):
        return None
    lines = [line.strip() for line in read_text(path).strip().split("\n")]
    names = [re.sub(rf"^{number}[\s:,]+", "", line) for number, line in enumerate(lines)]
    words = [word for line in lines[:2] for word in re.split(r"[\s,;|]", line)]
    # A file of labels has file names, repeated lines or a number at the end of each line.
    has_files = any(get_suffix(word) in IMAGE_SUFFIXES for word in words)
    has_repeats = len(set(names)) < max(2, _MIN_DISTINCT_FRACTION * len(names))
    has_labels = all(re.search(r"(^|[\s,;|])(\d+|n\d{8})$", name) for name in names[1:])
    if has_files or has_repeats or (has_labels and not all(map(WORDNET_ID.fullmatch, names))):
        return None
    return ClassList(path, tuple(names))


def _list_candidates(directory: Path) -> list[Path]:
    """Return the files that may be tables, in `directory` and its subdirectories without images."""
    paths = layout.list_entries(directory)
    for subdirectory in layout.list_subdirectories(directory):
        if not layout.contains_images(subdirectory):
            paths += [path for path in layout.list_entries(subdirectory) if _has_label_name(path)]
    suffixes = (*TABLE_SUFFIXES, *_LIST_SUFFIXES, *_OTHER_TABLE_SUFFIXES, *_DATA_SUFFIXES)
    image_stems = {path.stem for path in paths if get_suffix(path.name) in IMAGE_SUFFIXES}
    return [
        path
        for path in paths
        if (path.suffix.lower() in suffixes or path.stem.lower() == "labels")
        and get_suffix(path.name) not in IMAGE_SUFFIXES
        and (path.stem not in image_stems or path.suffix.lower() in TABLE_SUFFIXES)  # a sidecar
        and path.is_file()
        and not _UNRELATED_STEM.match(path.stem)
        and not _parse_class_list(path)
    ]


def _is_parsable(path: Path) -> bool:
    return path.suffix.lower() in (*TABLE_SUFFIXES, *_LIST_SUFFIXES)


def _has_label_name(path: Path) -> bool:
    return bool(_LABEL_STEM.search(path.stem) or layout.find_split_word(path.stem))


def _may_hold_labels(
    path: Path, table: LabelTable | None, index: FileIndex, has_class_directories: bool
) -> bool:
    if not has_class_directories:
        is_table = path.suffix.lower() in (*TABLE_SUFFIXES, *_OTHER_TABLE_SUFFIXES)
        return is_table or table is not None or _has_label_name(path)
    if table is None:
        return bool(re.search(r"(?i)^labels$|annot|truth", path.stem))
    # Beside class directories, only a column of classes that may contradict them matters.
    classes = {name.split("/")[0] for name in index.names}
    directories = [re.split(r"[/\\]", file)[-2:][0] for file in table.files]
    for heading in set(table.headings) - {table.file_heading}:
        cells = table.get_values(heading)
        are_classes = all(
            cell in classes
            or WORDNET_ID.fullmatch(cell)
            or parse_index(cell) in range(len(classes) + 1)
            for cell in filter(None, cells)
        )
        if any(cells) and cells != directories and (are_classes or _LABEL_STEM.search(heading)):
            return True
    return False


def _find_outer_table(
    directory: Path, index: FileIndex, label_column: str | None
) -> LabelTable | None:
    """Return the table that is named after `directory` and stored outside it, such as val.csv."""
    directory = directory.absolute()
    # Kaggle stores LOC_val_solution.csv above ILSVRC/Data/CLS-LOC/val.
    is_kaggle = directory.match("ILSVRC/Data/CLS-LOC/*")
    parent = directory.parents[3] if is_kaggle else directory.parent
    expected_stem = re.compile(
        rf"(?i)(LOC_)?{re.escape(directory.name)}([_.-]?(labels?|annotations?|solution|list))?"
    )
    try:
        paths = list(filter(Path.is_file, filter(_is_parsable, layout.list_entries(parent))))
    except PermissionError:
        return None
    tables = [
        table
        for path in paths
        if expected_stem.fullmatch(path.stem) or path.stem.lower() == "labels"
        if (table := parse_label_table(path, index, label_column))
        and any(cell in index for cell in table.files)
    ]
    matches = [t for t in tables if t.label_heading and expected_stem.fullmatch(t.path.stem)]
    if len(matches) == 1:
        return matches[0]
    if tables:  # the table may describe a sibling directory whose files have the same names
        raise FeintError(
            f"{tables[0].path} may hold the labels of {directory}. Name it with labels= "
            f"(--labels). To ignore it, {_IGNORE_TABLES_ADVICE}."
        )
    return None
