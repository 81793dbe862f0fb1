"""The output of every reader: a store that decodes images on demand, and unresolved labels."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import file_digest, sha256
from io import BytesIO
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feint.engine.model import Preprocessing
from feint.errors import FeintError
from feint.io.images.decoding import (
    Header,
    SixteenBitImage,
    decode_image,
    get_suffix,
    is_supported,
    read_header,
)
from feint.io.images.preprocessing import preprocess_image
from feint.ops.quantization import LEVELS, LEVELS_16_BIT

_READ_LOCK = Lock()
_LEVEL_TOLERANCE = 1e-3  # in 8-bit levels: above round-off, and below one 16-bit level

ClassNames = tuple[str, ...]


class Store(ABC):
    """Random access to the images of a source."""

    is_resized = False
    """Whether images were resized before they were stored, so that the source pixels are lost."""

    @abstractmethod
    def read_header(self, index: int) -> Header | None:
        """Return the image's stored size and channels, or None if it is unreadable."""

    @abstractmethod
    def read_pixels(self, index: int, preprocessing: Preprocessing) -> NDArray[Any]:
        """Return the preprocessed image in HWC order, as uint8, uint16 or floats in [0, 1]."""

    @abstractmethod
    def compute_digest(self, index: int) -> bytes:
        """Return the SHA-256 of the image before preprocessing."""

    def prefetch(self, indices: Sequence[int]) -> "Store":
        """Return a store from which several threads can read `indices` in any order."""
        return self


@dataclass(frozen=True)
class FileStore(Store):
    """Image files, given by their paths relative to `directory`."""

    directory: Path
    names: list[str]

    def read_header(self, index: int) -> Header | None:
        name = self.names[index]
        return read_header(self.directory / name) if is_supported(name) else None

    def read_pixels(self, index: int, preprocessing: Preprocessing) -> NDArray[Any]:
        # Pillow would decode the TIFF thumbnail of a RAW file.
        if not is_supported(name := self.names[index]):
            raise FeintError(f"{get_suffix(name)} files are not supported, so convert it to PNG")
        return preprocess_image(decode_image(self.directory / name), preprocessing)

    def compute_digest(self, index: int) -> bytes:
        try:
            with (self.directory / self.names[index]).open("rb") as file:
                return file_digest(file, sha256).digest()
        except OSError:  # read_pixels reports the cause
            return b""


@dataclass(frozen=True)
class ArrayStore(Store):
    """An NHWC array of uint8, uint16 or floats in [0, 1]."""

    images: NDArray[Any]

    @cached_property
    def bit_depth(self) -> int:
        """Floats count as 8-bit if they are multiples of 1/255."""
        if self.images.dtype.kind != "f":
            return 8 * self.images.dtype.itemsize
        levels = (image * LEVELS for image in self.images)
        errors = (np.abs(values - np.rint(values)).max() for values in levels)
        return 16 if any(error > _LEVEL_TOLERANCE for error in errors) else 8

    def read_header(self, index: int) -> Header:
        _, height, width, channels = self.images.shape
        return Header((height, width), channels, self.bit_depth)

    def read_pixels(self, index: int, preprocessing: Preprocessing) -> NDArray[Any]:
        image: NDArray[Any] = self.images[index]
        height, width, channels = image.shape
        if (height, width) == preprocessing.size and channels in (1, preprocessing.channels):
            return image  # floats are not quantized
        if self.bit_depth == 16:
            levels = image * LEVELS_16_BIT if image.dtype.kind == "f" else image
            return preprocess_image(SixteenBitImage.from_levels(levels), preprocessing)
        if image.dtype != np.uint8:
            image = np.rint(image * LEVELS).astype(np.uint8)
        image = image[..., 0] if channels == 1 else image
        return preprocess_image(Image.fromarray(image), preprocessing)

    def compute_digest(self, index: int) -> bytes:
        return sha256(self.images[index].tobytes()).digest()


@dataclass(frozen=True)
class EncodedStore(Store):
    """Encoded image files. `read_bytes` may be stateful, so calls to it are serialized."""

    read_bytes: Callable[[int], bytes]

    def read_header(self, index: int) -> Header | None:
        return read_header(BytesIO(self._read_locked(index)))

    def read_pixels(self, index: int, preprocessing: Preprocessing) -> NDArray[Any]:
        return preprocess_image(decode_image(BytesIO(self._read_locked(index))), preprocessing)

    def compute_digest(self, index: int) -> bytes:
        return sha256(self._read_locked(index)).digest()

    def prefetch(self, indices: Sequence[int]) -> Store:
        contents = {index: self._read_locked(index) for index in sorted(indices)}
        return EncodedStore(contents.__getitem__)

    def _read_locked(self, index: int) -> bytes:
        with _READ_LOCK:
            return self.read_bytes(index)


class TemporaryStore(Store):
    """HWC arrays of any size, appended to a temporary file."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        self._entries: list[tuple[int, tuple[int, ...], np.dtype[Any]]] = []

    def append(self, pixels: NDArray[Any]) -> None:
        self._entries.append((self._file.tell(), pixels.shape, pixels.dtype))
        self._file.write(pixels.tobytes())

    def read_header(self, index: int) -> Header:
        _, (height, width, channels), dtype = self._entries[index]
        return Header((height, width), channels, 8 if dtype == np.uint8 else 16)

    def read_pixels(self, index: int, preprocessing: Preprocessing) -> NDArray[Any]:
        return ArrayStore(self._read_array(index)[None]).read_pixels(0, preprocessing)

    def compute_digest(self, index: int) -> bytes:
        return sha256(self._read_array(index).data).digest()

    def _read_array(self, index: int) -> NDArray[Any]:
        offset, shape, dtype = self._entries[index]
        with _READ_LOCK:
            self._file.seek(offset)
            content = self._file.read(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(content, dtype).reshape(shape)

    def __del__(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class ClassList:
    """Class names that are stored with the images, in a text file or an array."""

    path: Path
    names: ClassNames


@dataclass(frozen=True)
class Column:
    """The unresolved class of each image.

    Attributes:
        values: Class indices, class names or WordNet ids, as text.
        origin: The location for error messages, such as "the label column of labels.csv".
        all_values: Every possible value, if known. It includes empty class directories.
        rows_by_class_names: The dataset's class lists, each with the rows that index it.
        class_list: The class list that is stored beside the images.
        are_indices: Numeric values are indices, even if the model has numeric class names.
    """

    values: list[str]
    origin: str
    all_values: tuple[str, ...] = ()
    rows_by_class_names: Mapping[ClassNames, list[int]] = field(default_factory=dict)
    class_list: ClassList | None = None
    are_indices: bool = False


@dataclass(frozen=True)
class Listing:
    """The contents of a source. `note` tells the user which images or labels were selected."""

    store: Store
    names: list[str]
    labels: Column | None = None
    targets: Column | None = None
    note: str | None = None

    def attach_class_list(self, class_list: ClassList | None) -> "Listing":
        labels = self.labels and replace(self.labels, class_list=class_list)
        targets = self.targets and replace(self.targets, class_list=class_list)
        return replace(self, labels=labels, targets=targets)


def group_rows(class_names_per_row: Iterable[ClassNames]) -> dict[ClassNames, list[int]]:
    """Build `Column.rows_by_class_names`, hashing a list once per run of consecutive rows."""
    groups: dict[ClassNames, list[int]] = defaultdict(list)
    for _, run in groupby(enumerate(class_names_per_row), key=lambda pair: id(pair[1])):
        rows, class_names = zip(*run, strict=True)
        groups[class_names[0]].extend(rows)
    return dict(groups)
