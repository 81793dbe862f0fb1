"""Resizes and crops images as the model's library does, and infers an undeclared input shape."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from feint.engine.model import Model, Preprocessing
from feint.engine.model_state import isolate_model
from feint.errors import FeintError
from feint.io.formatting import format_list, format_size, summarize_error, wrap_errors
from feint.io.images.decoding import MAX_PIXELS, DecodedImage, Header
from feint.nets.trainers.segmenter import check_masks


@dataclass(frozen=True)
class LibraryPreprocessing(Preprocessing):
    """Adds the options in which timm and transformers differ from torchvision.

    Attributes:
        keep_ratio: Cover a (height, width) in `resize` while preserving the aspect ratio.
        crop_rounds_down: Round the crop offset down, instead of to the nearest even integer.
    """

    keep_ratio: bool = False
    crop_rounds_down: bool = False


def preprocess_image(image: DecodedImage, preprocessing: Preprocessing) -> NDArray[Any]:
    """Return the model's input in HWC order. A grayscale image keeps a single channel."""
    if preprocessing.channels == 1:
        image = image.convert("L")
    return np.atleast_3d(np.asarray(resize_and_crop(image, preprocessing)))


def resize_and_crop(image: DecodedImage, preprocessing: Preprocessing) -> DecodedImage:
    """Transform `image` to `preprocessing.size`, unless it already has that size."""
    if preprocessing.size == image.size[::-1]:
        return image
    return apply_resize_and_crop(image, preprocessing)


def apply_resize_and_crop(image: DecodedImage, preprocessing: Preprocessing) -> DecodedImage:
    """Transform `image` as the model's library does, whatever its size."""
    height, width = compute_resized_size(*image.size[::-1], preprocessing)
    if height * width > MAX_PIXELS:
        raise FeintError(f"its aspect ratio gives a resized size of {height}x{width}")
    image = image.resize((width, height), get_resampling_filter(preprocessing))
    if preprocessing.size is None:
        return image
    crop_height, crop_width = preprocessing.size
    top = compute_crop_offset(height - crop_height, preprocessing)
    left = compute_crop_offset(width - crop_width, preprocessing)
    return image.crop((left, top, left + crop_width, top + crop_height))


def resize_mask(mask: DecodedImage, preprocessing: Preprocessing) -> NDArray[Any]:
    """Resize and crop `mask` like an image, with nearest-neighbor interpolation."""
    return np.array(resize_and_crop(mask, replace(preprocessing, interpolation="nearest")))


def read_region_mask(path: Path, header: Header | None, preprocessing: Preprocessing) -> Tensor:
    """Read the pixel values or palette indices of the mask for the image with this `header`."""
    try:
        with Image.open(path, formats=["PNG"]) as mask:
            size = mask.height, mask.width
            if mask.mode not in ("L", "P"):
                raise FeintError(f"it must be 8-bit grey or have a palette, and it is {mask.mode}")
            if header and size not in (header.size, tuple(preprocessing.size or ())):
                image_size = format_size(header.size)
                raise FeintError(f"it is {format_size(size)}, and its image is {image_size}")
            return check_masks(torch.from_numpy(resize_mask(mask, preprocessing)))
    except Exception as error:  # decoders raise many exception types
        raise FeintError(f"Cannot use the mask {path}: {summarize_error(error)}.") from error


def describe_resizing(preprocessing: Preprocessing) -> str:
    """Describe the effect of `resize_and_crop` on an image of another size."""
    size, resize = preprocessing.size, preprocessing.resize
    crop = "" if size is None else f" and centre-cropped to {format_size(size)}"
    if cover_size := _get_cover_size(preprocessing):
        return f"resized to cover {format_size(cover_size)}{crop}"
    if isinstance(resize, int):
        return f"resized to {resize} on the shorter side{crop}"
    assert resize is not None
    return f"resized to {format_size(resize)}{'' if resize == size else crop}"


def infer_preprocessing(
    read_header: Callable[[int], Header | None], names: Mapping[int, str], model: Model | None
) -> tuple[Preprocessing, str]:
    """Return the model's preprocessing with `size` and `channels` set, and its description.

    `names` maps the index of each image to its name. Headers are read lazily.
    """

    def iterate_headers() -> Iterator[tuple[str, Header]]:
        return ((name, header) for index, name in names.items() if (header := read_header(index)))

    declared = Preprocessing() if model is None else model.preprocessing
    get_resampling_filter(declared)  # otherwise a misspelled name makes every file unreadable
    if (size := declared.size) is None:
        names_by_size = {
            compute_resized_size(*header.size, declared): name for name, header in iterate_headers()
        }
        if not names_by_size:
            raise FeintError(
                f"None of the images can be read ({format_list(names.values())}). They are "
                "corrupt, in a format that Pillow cannot read, or larger than 100 megapixels."
            )
        if len(names_by_size) > 1:
            sizes = (f"{name} is {format_size(size)}" for size, name in names_by_size.items())
            raise FeintError(
                f"The images differ in size ({format_list(sizes)}), and no model declares an "
                "input size. Set it with load_model's size= (--size)."
            )
        (size,) = names_by_size
    if all(header.size == size for _, header in iterate_headers()):
        description = f"taken at their own size of {format_size(size)}"
    else:
        description = describe_resizing(declared)
    has_color = any(header.channels == 3 for _, header in iterate_headers())
    channels = declared.channels or _infer_channels(model, 3 if has_color else 1, size)
    if has_color and channels == 1:
        description += ", in grey"
    return replace(declared, size=size, channels=channels), description


def count_classes(model: Model, channels: int, size: tuple[int, int]) -> int:
    """Count the classes with one forward pass. Raise FeintError if `model` rejects the shape."""
    weights = (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
    weight = next(weights, torch.empty(0))  # may be sparse, so `new_full` does not apply
    image = torch.full((1, channels, *size), 0.5, dtype=weight.dtype, device=weight.device)
    context = f"The model fails on {format_size(size)} images with {channels} channel(s)"
    advice = "Set its input size with size= (--size)."
    with wrap_errors(context, advice), isolate_model(model, image.device, seed=0):
        scores = model(image)
    if model.outputs == "embeddings" and model.class_names:  # the names of the references
        return len(model.class_names)
    return max(2, int(scores.shape[1]))  # a single score is a binary logit


def check_class_names(model: Model, channels: int, size: tuple[int, int]) -> None:
    """Raise FeintError unless `model.class_names` is None or has one name per output."""
    class_count = count_classes(model, channels, size)
    if model.class_names is not None and len(model.class_names) != class_count:
        raise FeintError(
            f"class_names has {len(model.class_names)} names, but the model has {class_count} "
            "classes. Name every class, in the order of the model's scores."
        )


def _infer_channels(model: Model | None, file_channels: int, size: tuple[int, int]) -> int:
    """Return `file_channels`, unless `model` is built for another count and accepts it.

    An RGB model often accepts one channel by broadcasting. Perturbations would then be
    grayscale, which overstates its robustness.
    """
    if model is None:
        return file_channels
    convolutions = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    channels = next((layer.in_channels for layer in convolutions), file_channels)
    if 3 in (len(model.mean or ()), len(model.std or ())):
        channels = 3
    if channels == file_channels or channels not in (1, 3):
        return file_channels
    try:
        count_classes(model, channels, size)
    except FeintError:
        return file_channels  # the model converts between grayscale and RGB internally
    return channels


def get_resampling_filter(preprocessing: Preprocessing) -> Image.Resampling:
    filters = {choice.name.lower(): choice for choice in Image.Resampling}
    if (name := preprocessing.interpolation) not in filters:
        raise FeintError(f"interpolation must be one of {', '.join(filters)}, not {name!r}.")
    return filters[name]


def compute_resized_size(height: int, width: int, preprocessing: Preprocessing) -> tuple[int, int]:
    if cover_size := _get_cover_size(preprocessing):
        ratio = min(height / cover_size[0], width / cover_size[1])
        return round(height / ratio), round(width / ratio)
    resize = preprocessing.resize
    if isinstance(resize, int):
        longer_side = int(resize * max(height, width) / min(height, width))
        return (longer_side, resize) if width <= height else (resize, longer_side)
    return resize or (height, width)


def _get_cover_size(preprocessing: Preprocessing) -> tuple[int, int] | None:
    if preprocessing.resize is None:
        return preprocessing.size
    keep_ratio = isinstance(preprocessing, LibraryPreprocessing) and preprocessing.keep_ratio
    return preprocessing.resize if keep_ratio and isinstance(preprocessing.resize, tuple) else None


def compute_crop_offset(margin: int, preprocessing: Preprocessing) -> int:
    if isinstance(preprocessing, LibraryPreprocessing) and preprocessing.crop_rounds_down:
        return margin // 2
    # A negative margin is zero padding. As in torchvision, an odd pixel is padded last.
    return round(margin / 2) if margin >= 0 else -(-margin // 2)
