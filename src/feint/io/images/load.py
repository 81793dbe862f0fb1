"""`load_images` and the `ImageSet` that it returns."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from feint.core.criteria import Goal
from feint.core.source_space import SOURCE_OPTION
from feint.core.vector_goal import VectorGoal
from feint.core.warning_log import attach_warnings
from feint.engine.model import Model, Preprocessing
from feint.errors import FeintError
from feint.io.formatting import format_list, format_size, summarize_error
from feint.io.images.archives import list_archive, reject_packed_archive
from feint.io.images.classes import ClassMatcher, convert_one_based
from feint.io.images.datasets import list_dataset
from feint.io.images.decoding import decode_image
from feint.io.images.directories import list_directory, list_file
from feint.io.images.label_sets import encode_label_sets, is_multi_label
from feint.io.images.label_table import read_ratings
from feint.io.images.parquet import find_parquet_files, list_parquet
from feint.io.images.preprocessing import infer_preprocessing, read_region_mask, resize_mask
from feint.io.images.sampling import ImageIds, check_sample_size, select_ids
from feint.io.images.source_files import SourceImages, complete_preprocessing
from feint.io.images.stores import Column, Listing, Store

_DECODER_THREAD_COUNT = min(8, os.cpu_count() or 1)


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """Images and labels from `load_images`. Pixels are decoded on each access, and not cached.

    Attributes:
        source: The path of the source, or the class name of the dataset.
        description: The preprocessing, and any notes on skipped files or assumed class indices.
        names: Each image's path relative to the source directory, or its row index.
        ids: Each image's index in the whole source, shape (N,). `select` preserves them.
        labels: The model's class indices, shape (N,), or None for unlabeled images. For a
            multi-label model, 0 or 1 with the shape (N, labels).
        load_warnings: The warnings issued during loading, which are stored with a run.

    Example:
        >>> dataset = torch.utils.data.TensorDataset(images, labels)
        >>> subset = feint.load_images(dataset, model).select([5, 2])
        >>> subset.ids.tolist(), subset.shape
        ([5, 2], (2, 3, 8, 8))
    """

    source: str
    description: str
    names: list[str]
    ids: Tensor
    labels: Tensor | None
    _store: Store
    _preprocessing: Preprocessing
    _targets: "_TargetColumn | None"
    load_warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"<ImageSet: {len(self)} image(s) from {self.source}, {self.description}>"

    @property
    def targets(self) -> Tensor | None:
        """The target class indices, shape (N,), or None. They are validated on access."""
        if self._targets is None:
            return None
        return torch.tensor(self._targets.resolve(self.ids.tolist()), dtype=torch.int64)

    @property
    def images(self) -> Tensor:
        """All images, as float32 NCHW in [0, 1]. An unreadable image raises `FeintError`."""
        images, errors = self.read(range(len(self)))
        if errors:
            listed = format_list(f"{self.names[row]} ({error})" for row, error in errors.items())
            raise FeintError(f"Cannot read {listed} in {self.source}. Replace or remove them.")
        return images

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of `images`, without decoding them."""
        channels, size = self._preprocessing.channels, self._preprocessing.size
        assert channels is not None
        assert size is not None
        return len(self), channels, *size

    @property
    def bit_depth(self) -> int:
        """16 if any image header declares more than 8 bits per channel, and otherwise 8."""
        with warnings.catch_warnings(action="ignore"):  # Pillow warns about large images
            headers = map(self._store.read_header, self.ids.tolist())
            return 16 if any(header and header.bit_depth == 16 for header in headers) else 8

    def fingerprint(self) -> str:
        """Return the hexadecimal SHA-256 of the names, labels, preprocessing and stored images."""
        return self.compute_hashes()[0]

    def compute_hashes(self) -> tuple[str, str]:
        """Return `fingerprint()`, and a hash of only the ids and the stored images, in id order."""
        labels, ids = None if self.labels is None else self.labels.tolist(), self.ids.tolist()
        header = ascii((self.names, labels, self._preprocessing)).encode()
        digests = list(map(self._store.compute_digest, ids))
        content = ascii(sorted(zip(ids, digests, strict=True))).encode()
        return sha256(b"".join([header, *digests])).hexdigest(), sha256(content).hexdigest()

    def read_mask(self, path: str | os.PathLike[str]) -> Tensor:
        """Read a perturbation mask, for the `mask` option of an attack.

        Args:
            path: An image, which is resized and cropped like the other images, or a binary `.npy`
                array of the model's input size. White or 1 marks the pixels that may change.

        Returns:
            A boolean tensor of shape (1, 1, H, W) or (1, C, H, W).

        Raises:
            FeintError: The file is unreadable, or the mask is empty or has another shape.
        """
        if not (path := Path(path).expanduser()).is_file():
            raise FeintError(f"There is no mask file {path}.")
        try:
            mask = _decode_mask(path, self._preprocessing)
        except Exception as error:  # decoders raise many exception types
            raise FeintError(f"Cannot use the mask {path}: {summarize_error(error)}.") from error
        channels, size = self.shape[1], self.shape[2:]
        if mask.shape not in (size, (1, *size), (channels, *size)):
            raise FeintError(
                f"The mask {path} has the shape {mask.shape}, but the model's input is "
                f"{format_size(size)}. Save it with the shape {size} or {(channels, *size)}."
            )
        if not mask.any():  # every image would count as robust
            raise FeintError(
                f"The mask {path} allows no pixel to change. Set those that may to white, or 1."
            )
        return torch.from_numpy(mask).reshape(1, -1, *size)

    def read_region_masks(self, directory: Path, advice: str = "") -> Iterator[Tensor]:
        """Yield each image's segmentation mask, resized and cropped like the image.

        Args:
            directory: Holds the mask `NAME.png` for each image `NAME.jpg`.
            advice: Text that is appended to the error for missing masks.
        """
        paths = [(directory / name).with_suffix(".png") for name in self.names]
        if missing := [path for path in paths if not path.is_file()]:
            raise FeintError(f"{len(missing)} mask(s) are missing: {format_list(missing)}.{advice}")
        for path, index in zip(paths, self.ids.tolist(), strict=True):
            yield read_region_mask(path, self._store.read_header(index), self._preprocessing)

    def read_ratings(self, path: Path, max_rating: int) -> tuple["ImageSet", Tensor]:
        """Return the rated images, and their vote counts of shape (N, max_rating).

        Args:
            path: A table with a file column, and either a rating column or one per rating.
            max_rating: The highest rating. The lowest is 1.
        """
        indices, votes = read_ratings(path, self.names, max_rating)
        return self.select(indices), votes

    def select(self, positions: Sequence[int] | Tensor) -> "ImageSet":
        """Return a subset, without decoding any image.

        Args:
            positions: Indices into this set, in the order of the result.
        """
        rows = [int(position) for position in positions]
        labels = None if self.labels is None else self.labels[rows]
        return replace(self, names=[self.names[r] for r in rows], ids=self.ids[rows], labels=labels)

    def open_source_files(self, model: Model) -> SourceImages:
        """Return these images at the sizes of their files, for `threat_space="source"`."""
        if self._store.is_resized:
            raise FeintError(
                f"{SOURCE_OPTION} needs the source pixels, and the PIL images of {self.source} "
                "were resized during loading. Load its files, or let it return tensors."
            )

        def read(positions: Sequence[int], preprocessing: Preprocessing) -> Any:
            return replace(self, _preprocessing=preprocessing).read(positions)

        headers = map(self._store.read_header, self.ids.tolist())
        preprocessing = complete_preprocessing(model.preprocessing, self.shape[1:])
        return SourceImages.from_headers(headers, self.names, preprocessing, read)

    def read(self, positions: Sequence[int] | Tensor) -> tuple[Tensor, dict[int, str]]:
        """Decode a batch in parallel, tolerating unreadable images.

        Args:
            positions: Indices into this set.

        Returns:
            A float32 batch of shape (len(positions), C, H, W), and an error message for each row
            of the batch that is unreadable. Those rows are zero.
        """
        ids = self.select(positions).ids.tolist()
        batch = np.zeros((len(ids), *self.shape[1:]), np.float32)
        store = self._store.prefetch(ids)

        def decode_row(row: int) -> str | None:
            try:
                pixels = store.read_pixels(ids[row], self._preprocessing)
            except MemoryError:
                raise
            except Exception as error:  # decoders raise many exception types
                return summarize_error(error)
            batch[row] = pixels.transpose(2, 0, 1)
            if pixels.dtype.kind == "u":
                batch[row] /= np.iinfo(pixels.dtype).max
            return None

        # Warning filters are global, so a background thread must not change them.
        is_main = threading.current_thread() is threading.main_thread()
        warning_filter = warnings.catch_warnings(action="ignore") if is_main else nullcontext()
        with warning_filter, ThreadPoolExecutor(_DECODER_THREAD_COUNT) as pool:
            errors = list(pool.map(decode_row, range(len(ids))))
        return torch.from_numpy(batch), {row: error for row, error in enumerate(errors) if error}


@attach_warnings
def load_images(
    source: str | os.PathLike[str] | Dataset[Any] | DataLoader[Any],
    model: Model | None = None,
    *,
    labels: str | os.PathLike[str] | None = None,
    label_column: str | None = None,
    one_based: bool = False,
    limit: int | None = None,
    first: int | None = None,
    ids: ImageIds | None = None,
    seed: int = 0,
    goal: Goal | None = None,
) -> ImageSet:
    """List the images of a source, and map their labels to the model's class indices.

    Labels may be class indices, class names or WordNet ids. Files are decoded on demand. A dataset
    is iterated once into a temporary file, which fixes its order and its random transforms.

    Args:
        source: A directory with one subdirectory per class, with a label table, or without
            labels; an image file; an npz archive; Parquet files, as a file, a directory or a glob
            pattern; or a `Dataset` or `DataLoader` of images in [0, 1].
        model: Supplies the preprocessing and the class names. Without it, images keep their size.
        labels: A table (CSV, TSV, xlsx, JSON Lines or a headerless list) with the columns file,
            label and optionally target. By default, the table in the directory. If it is `source`
            itself, tables are ignored and each subdirectory is a class.
        label_column: The column, array or item key that holds the labels. For a headerless list,
            the column number, counted from 1.
        one_based: Whether the labels and targets are class indices that start at 1.
        limit: The maximum number of images. The sample is stratified by class, and is a subset of
            any larger sample with the same seed.
        first: The maximum number of images, taken from the start instead of sampled.
        ids: The images to load: indices into the source, or file names, or the path of a list, of
            a table or of a run directory. `limit` and `first` then select among them.
        seed: The seed of that sample, and of a dataset's shuffling and transforms.
        goal: With a `MultiLabelGoal`, or a multi-label `problem_type`, each image has a set of
            labels. With an `EmbeddingGoal`, the labels name its references.

    Returns:
        The selected images, in the order of `ids`, or else of the source.

    Raises:
        FeintError: The source is unreadable or mixes splits, a label matches no single class, or
            a file that may hold labels cannot be used.

    Example:
        >>> import numpy as np
        >>> np.savez("test.npz", images=images.numpy(), labels=labels.numpy())
        >>> feint.load_images("test.npz", model, limit=4).shape
        (4, 3, 8, 8)
    """
    check_sample_size(limit, first)
    if model is not None and not isinstance(model, Model):
        model = Model(model)
    if isinstance(goal, VectorGoal):
        if model is None:
            raise FeintError(f"goal is a {type(goal).__name__}, so load_images needs the model.")
        model = goal.bind_model(model)[0]
    has_label_sets = is_multi_label(model)
    label_column = None if label_column is None else str(label_column)
    if isinstance(source, str | os.PathLike):
        table_path = Path(labels).expanduser() if labels else None
        listing = list_path(Path(source).expanduser(), table_path, label_column, model)
    else:
        _reject_table(labels, "the dataset")
        preprocessing = model.preprocessing if model else Preprocessing()
        listing = list_dataset(source, preprocessing, seed, label_column)
        source = type(source).__name__
    column, image_count = listing.labels, len(listing.names)
    if column is not None:
        column = convert_one_based(column) if one_based and not has_label_sets else column
        _check_length(column, image_count)
    elif one_based:
        raise FeintError(f"one_based=True (--one-based) is set, but {source} has no labels.")
    classes = column.values if column else [""] * image_count
    ids = select_ids(listing.names, classes, ids=ids, first=first, limit=limit, seed=seed)
    names = {index: listing.names[index] for index in ids}
    with warnings.catch_warnings(action="ignore"):  # Pillow warns about sizes that Feint checks
        preprocessing, description = infer_preprocessing(listing.store.read_header, names, model)

    matcher = ClassMatcher(model, preprocessing)
    indices: list[Any]
    encode = None
    if model is not None and has_label_sets:
        encode = partial(
            encode_label_sets, model=model, preprocessing=preprocessing, one_based=one_based
        )
        indices, note = encode(column) if column else [], None
    else:
        indices, note = matcher.assign_indices(column) if column else ([], None)
    assumed: dict[str, Any] = (
        dict(zip(column.values, indices, strict=True)) if column and note else {}
    )
    targets = None
    if listing.targets is not None:
        targets = _TargetColumn(listing.targets, image_count, matcher, assumed, one_based, encode)
    return ImageSet(
        source=str(source),
        description="; ".join(filter(None, (description, note, listing.note))),
        names=list(names.values()),
        ids=torch.tensor(ids),
        labels=torch.tensor([indices[index] for index in ids]) if column else None,
        _store=listing.store,
        _preprocessing=preprocessing,
        _targets=targets,
    )


@dataclass
class _TargetColumn:
    """Resolves targets on demand, so that an invalid target does not stop an untargeted run.

    `assumed` holds the indices that were assumed for the labels, which the targets must share.
    """

    column: Column
    image_count: int
    matcher: ClassMatcher
    assumed: Mapping[str, int]
    one_based: bool
    encode_label_sets: Callable[[Column], list[list[int]]] | None = None

    def resolve(self, ids: list[int]) -> list[int] | list[list[int]]:
        _check_length(self.column, self.image_count)
        if self.encode_label_sets:
            label_sets = self.encode_label_sets(self.column)
            return [label_sets[index] for index in ids]
        if any(self.column.rows_by_class_names):
            return [self._all_indices[index] for index in ids]
        values = [self.column.values[index] for index in ids]
        column = replace(self.column, values=values, rows_by_class_names={})
        column = convert_one_based(column) if self.one_based else column
        others = replace(column, values=[v for v in column.values if v not in self.assumed])
        if column.class_list and others.values:
            mapping = dict(zip(others.values, self.matcher.assign_indices(others)[0], strict=True))
        else:
            mapping = self.matcher.look_up_indices(others)
        mapping |= self.assumed
        return [mapping[value] for value in column.values]

    @cached_property
    def _all_indices(self) -> list[int]:
        """Indices into a dataset's class lists are resolved for all rows, as the labels are."""
        column = convert_one_based(self.column) if self.one_based else self.column
        return self.matcher.assign_indices(column)[0]


def list_path(
    path: Path, table_path: Path | None, label_column: str | None, model: Model | None
) -> Listing:
    try:
        if files := find_parquet_files(path):
            _reject_table(table_path, path)
            return list_parquet(files, label_column)
        if path.is_dir():
            return list_directory(path, table_path, label_column, model)
        if not path.exists():
            raise FeintError(f"There is no directory or file {path}.")
        reject_packed_archive(path)
        if path.suffix.lower() != ".npz":
            return list_file(path, table_path, label_column, model)
        _reject_table(table_path, path)
        return list_archive(path, label_column)
    except OSError as error:
        raise FeintError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _reject_table(table_path: object, source: object) -> None:
    if table_path is not None:
        raise FeintError(f"A label table applies only to image files. Store labels in {source}.")


def _check_length(column: Column, image_count: int) -> None:
    if len(column.values) != image_count:
        raise FeintError(
            f"There are {len(column.values)} values in {column.origin}, for {image_count} images. "
            "Give one class per image."
        )


def _decode_mask(path: Path, preprocessing: Preprocessing) -> NDArray[np.bool_]:
    if path.suffix.lower() != ".npy":
        gray = resize_mask(decode_image(path).convert("L"), preprocessing)
        # Segmentation tools save the values 0 and 1, instead of black and white.
        threshold: int = 0 if gray.max() == 1 else np.iinfo(gray.dtype).max // 2
        return gray > threshold
    with path.open("rb") as file:
        values = np.lib.format.read_array(file, allow_pickle=False)
    if values.dtype.kind not in "biuf" or not np.isin(values, (0, 1)).all():
        raise FeintError("it must hold only 0 and 1, or False and True")
    return values.astype(bool)
