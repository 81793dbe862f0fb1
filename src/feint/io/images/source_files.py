"""Reads images at the sizes of their files, and builds the preprocessor for each size."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from feint.core.source_space import SOURCE_OPTION, Shape
from feint.engine.model import Preprocessing
from feint.engine.preprocessor import Preprocessor
from feint.errors import FeintError
from feint.io.formatting import format_list
from feint.io.images.decoding import LUMA_WEIGHTS, MAX_PIXELS, Header
from feint.io.images.preprocessing import (
    apply_resize_and_crop,
    compute_crop_offset,
    compute_resized_size,
    describe_resizing,
    get_resampling_filter,
)

MAX_SOURCE_PIXELS = 50_000_000
_IMPULSES_PER_CHUNK = 256

Reader = Callable[[Sequence[int], Preprocessing], tuple[Tensor, dict[int, str]]]


@dataclass(frozen=True)
class SourceImages:
    """Implements `SourceFiles`. Create it with `from_headers`.

    Attributes:
        preprocessing: The model's, with `size` and `channels` set.
    """

    shapes: Sequence[Shape]
    input_shape: Shape
    preprocessing: Preprocessing
    _read: Reader
    _unreadable_positions: frozenset[int]

    @staticmethod
    def from_headers(
        lazy_headers: Iterable[Header | None],
        names: Sequence[str],
        preprocessing: Preprocessing,
        read: Reader,
    ) -> "SourceImages":
        """Raise `FeintError` for images that have 16 bits or exceed `MAX_SOURCE_PIXELS`."""
        with warnings.catch_warnings(action="ignore"):  # Pillow warns about large images
            headers = {
                position: header
                for position, header in enumerate(lazy_headers)
                if header and prod(compute_resized_size(*header.size, preprocessing)) <= MAX_PIXELS
            }
        _check_headers({names[position]: header for position, header in headers.items()})
        assert preprocessing.channels is not None
        assert preprocessing.size is not None
        channels = max([preprocessing.channels, *(header.channels for header in headers.values())])
        shapes = [
            (channels, *(headers[position].size if position in headers else preprocessing.size))
            for position in range(len(names))
        ]
        input_shape = preprocessing.channels, *preprocessing.size
        unreadable_positions = frozenset(range(len(names))).difference(headers)
        return SourceImages(shapes, input_shape, preprocessing, read, unreadable_positions)

    def read(self, positions: Sequence[int]) -> tuple[Tensor, dict[int, str]]:
        """Decode images of one shape without resizing them, as `ImageSet.read` does."""
        channels, height, width = self.shapes[positions[0]]
        # An unreadable image has the model's size, and its error may depend on the resizing.
        is_unreadable = not self._unreadable_positions.isdisjoint(positions)
        preprocessing = self.preprocessing if is_unreadable else Preprocessing((height, width))
        return self._read(positions, replace(preprocessing, channels=channels))

    def build_preprocessor(self, shape: Sequence[int]) -> Preprocessor:
        return build_preprocessor(self.preprocessing, shape)

    def describe(self, input_description: str) -> str:
        """Replace the preprocessing in an `ImageSet.description`, and keep its notes."""
        resizing = describe_resizing(self.preprocessing)
        resizing += ", in grey" * any(shape[0] > self.input_shape[0] for shape in self.shapes)
        notes = input_description.split("; ")[1:]
        return "; ".join([f"perturbed at their own size, then {resizing}", *notes])


def complete_preprocessing(declared: Preprocessing, input_shape: Sequence[int]) -> Preprocessing:
    """Take the size and the channels that a model does not declare from `input_shape`."""
    channels, height, width = input_shape
    size = declared.size or (height, width)
    return replace(declared, size=size, channels=declared.channels or channels)


def build_preprocessor(preprocessing: Preprocessing, shape: Sequence[int]) -> Preprocessor:
    """Return the preprocessor for images of `shape`. `preprocessing` needs a size and channels."""
    channels, height, width = shape
    assert preprocessing.size is not None
    resized_size = compute_resized_size(height, width, preprocessing)
    (row_weights, top, visible_height), (column_weights, left, visible_width) = (
        _measure_axis(*lengths, preprocessing)
        for lengths in zip((height, width), resized_size, preprocessing.size, strict=True)
    )
    is_converted = channels == 3 and preprocessing.channels == 1
    return Preprocessor(
        partial(_preprocess_pixels, preprocessing),
        torch.from_numpy(row_weights),
        torch.from_numpy(column_weights),
        torch.tensor([LUMA_WEIGHTS]) if is_converted else None,
        (top, left, visible_height, visible_width),
    )


def _preprocess_pixels(preprocessing: Preprocessing, pixels: NDArray[np.uint8]) -> NDArray[Any]:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image = image.convert("L") if preprocessing.channels == 1 else image
    return np.atleast_3d(np.asarray(apply_resize_and_crop(image, preprocessing)))


def _measure_axis(
    length: int, resized_length: int, crop_length: int, preprocessing: Preprocessing
) -> tuple[NDArray[np.float32], int, int]:
    """Return the matrix of one axis, and the start and length of the range that the crop keeps."""
    offset = compute_crop_offset(resized_length - crop_length, preprocessing)
    resampling_filter = get_resampling_filter(preprocessing)
    weights = _measure_weights(length, resized_length, offset, crop_length, resampling_filter)
    start, stop = (
        round(min(max(edge / resized_length, 0), 1) * length)
        for edge in (offset, offset + crop_length)
    )
    return weights, start, stop - start


@lru_cache(16)
def _measure_weights(
    length: int,
    resized_length: int,
    offset: int,
    crop_length: int,
    resampling_filter: Image.Resampling,
) -> NDArray[np.float32]:
    """Return Pillow's response to each unit impulse, so the weights are its own for any filter."""
    responses = []
    for start in range(0, length, _IMPULSES_PER_CHUNK):
        count = min(_IMPULSES_PER_CHUNK, length - start)
        impulses = Image.fromarray(np.eye(count, length, start, dtype=np.float32))
        resized = impulses.resize((resized_length, count), resampling_filter)
        responses.append(np.asarray(resized.crop((offset, 0, offset + crop_length, count))))
    return np.concatenate(responses).T.copy()


def _check_headers(headers: Mapping[str, Header]) -> None:
    if names := [name for name, header in headers.items() if header.bit_depth != 8]:
        raise FeintError(
            f"{SOURCE_OPTION} needs 8-bit images, and these have more bits: {format_list(names)}."
        )
    if names := [name for name, (size, *_) in headers.items() if prod(size) > MAX_SOURCE_PIXELS]:
        raise FeintError(
            f"{SOURCE_OPTION} accepts up to {MAX_SOURCE_PIXELS // 10**6} megapixels per image, and "
            f"these have more: {format_list(names)}."
        )
