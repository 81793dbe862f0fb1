"""Lists a torch `Dataset` or `DataLoader` by iterating it once into a temporary file.

This fixes its order and random transforms, and keeps user code out of the decoder threads.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils import data

from feint.core import validation
from feint.engine.model import Preprocessing
from feint.engine.model_state import isolate_rng
from feint.errors import FeintError
from feint.io.formatting import format_list
from feint.io.images.decoding import normalize_mode
from feint.io.images.preprocessing import describe_resizing, resize_and_crop
from feint.io.images.stores import ClassNames, Column, Listing, TemporaryStore, group_rows
from feint.ops.quantization import LEVELS, are_quantized

_IMAGE_KEYS = ("pixel_values", "image", "img", "images", "x")
_LABEL_KEYS = ("label", "labels", "y", "target")
_WRAPPER_SAMPLE_SIZE = 32

_Item = tuple[Any, Any, ClassNames]
"""An image, its label, and the class list that the label indexes."""


def list_dataset(
    source: Any, preprocessing: Preprocessing, seed: int, label_column: str | None
) -> Listing:
    if isinstance(source, Mapping):  # such as a Hugging Face DatasetDict
        raise FeintError(
            f"The {type(source).__name__} holds the splits {format_list(source, 6)}. Pass one."
        )
    label_keys = _LABEL_KEYS if label_column is None else (label_column,)
    store, labels, class_names_per_row, note = TemporaryStore(), [], [], None
    with isolate_rng(torch.device("cpu"), seed):
        for image, label, class_names in _iterate_items(source, label_keys):
            if isinstance(image, Image.Image):
                resized = resize_and_crop(normalize_mode(image), preprocessing)
                if resized.size != image.size:
                    note, store.is_resized = f"first {describe_resizing(preprocessing)}", True
                store.append(np.atleast_3d(np.asarray(resized)))
            else:
                store.append(_convert_image(image))
            labels.append(_format_label(label))
            class_names_per_row.append(class_names)
    origin = f"the labels of the {type(source).__name__}"
    if not labels:
        raise FeintError(f"The {type(source).__name__} holds no images.")
    present_labels = [label for label in labels if label is not None]
    column = None
    if set(present_labels) - {"-1"}:  # Hugging Face and timm label a test split with -1
        column = Column(present_labels, origin, rows_by_class_names=group_rows(class_names_per_row))
    return Listing(store, [str(index) for index in range(len(labels))], column, note=note)


def _iterate_items(source: Any, label_keys: Sequence[str]) -> Iterator[_Item]:

    if isinstance(source, data.DataLoader):
        yield from _iterate_loader(source, label_keys)
    elif isinstance(source, data.ChainDataset):
        for part in source.datasets:
            yield from _iterate_items(part, label_keys)
    elif _is_map_style(source):
        for index, names in enumerate(_list_class_names(source, label_keys)):
            yield *_unpack_item(source[index], label_keys), names
    else:
        names = _get_class_names(source, label_keys)
        yield from ((*_unpack_item(item, label_keys), names) for item in source)


def _iterate_loader(loader: data.DataLoader[Any], label_keys: Sequence[str]) -> Iterator[_Item]:
    dataset, is_batched = loader.dataset, loader.batch_sampler is not None

    def split_batch(batch: Any) -> Iterable[tuple[Any, Any]]:
        images, labels = _unpack_item(batch, label_keys)
        if not is_batched:
            return [(images, labels)]
        return zip(images, [None] * len(images) if labels is None else labels, strict=True)

    if _is_map_style(dataset):
        names_per_item = _list_class_names(dataset, label_keys)
        class_lists = set(group_rows(names_per_item))
    else:
        parts = dataset.datasets if isinstance(dataset, data.ChainDataset) else [dataset]
        class_lists = {_get_class_names(part, label_keys) for part in parts}
    if len(class_lists) <= 1:
        names = next(iter(class_lists), ())
        yield from ((*item, names) for batch in loader for item in split_batch(batch))
        return
    if not _is_map_style(dataset):
        raise FeintError(
            "The DataLoader chains datasets with different class lists. Pass its ChainDataset."
        )
    # A batch does not record which part each item is from, so the sampler is run here.
    for indices in loader.batch_sampler or ([index] for index in loader.sampler):
        items = [dataset[index] for index in indices]
        batch = loader.collate_fn(items if is_batched else items[0])
        for item, index in zip(split_batch(batch), indices, strict=True):
            yield *item, names_per_item[index]


def _is_map_style(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and not isinstance(
        dataset, data.IterableDataset | data.DataLoader
    )


def _unpack_item(item: Any, label_keys: Sequence[str]) -> tuple[Any, Any]:
    """Return the image and the label of an item or a batch."""
    if not isinstance(item, Mapping):
        if label_keys != _LABEL_KEYS:
            raise FeintError(f"label_column={label_keys[0]!r} needs items that are dicts.")
        if isinstance(item, tuple | list):
            return item[0], item[1] if len(item) > 1 else None
        return item, None
    image, label = (
        next((item[key] for key in keys if key in item), None) for keys in (_IMAGE_KEYS, label_keys)
    )
    if image is None or (label is None and (len(item) > 1 or label_keys != _LABEL_KEYS)):
        raise FeintError(
            f"The dataset's items have the keys {format_list(item, 6)}. Name them image and "
            "label, or name the label's key with label_column=."
        )
    return image, label


def _convert_image(image: Any) -> NDArray[Any]:
    """Validate `image` and return it in HWC order, as uint8 if that is lossless."""
    tensor = validation.convert_to_tensor("Each image of the dataset", image).cpu()
    batch = validation.check_images(tensor[None, None] if tensor.ndim == 2 else tensor[None])
    batch = validation.copy_as_float(batch).float()
    batch = (batch * LEVELS).round().byte() if are_quantized(batch) else batch
    return batch[0].permute(1, 2, 0).numpy()


def _format_label(label: Any) -> str | None:
    if label is None or isinstance(label, str):
        return label
    values = validation.convert_to_tensor("Each label of the dataset", label)
    if values.numel() != 1:
        raise FeintError("Each label of the dataset must be one class. For one-hot, use argmax.")
    return str(values.item() + 0)  # True is class 1


def _get_class_names(dataset: Any, label_keys: Sequence[str]) -> ClassNames:
    """Return the names that a torchvision, timm or Hugging Face dataset gives its indices."""
    names = getattr(dataset, "classes", None) or getattr(dataset, "categories", None)
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        feature = next((features[key] for key in label_keys if key in features), None)
        names = getattr(feature, "names", names)
    owner = getattr(dataset, "reader", dataset)
    mapping = getattr(owner, "class_to_idx", None) or getattr(owner, "class_name_to_idx", None)
    # A mapping with gaps, such as timm's `class_map`, already gives the model's indices.
    if isinstance(mapping, Mapping) and set(mapping.values()) == set(range(len(mapping))):
        names = names or sorted(mapping, key=mapping.__getitem__)
    if not isinstance(names, list | tuple) or not _preserves_indices(dataset, len(names)):
        return ()
    return tuple(", ".join(name) if isinstance(name, tuple) else str(name) for name in names)


def _preserves_indices(dataset: Any, class_count: int) -> bool:
    """False if `target_transform` renumbers the classes, so that the names no longer apply."""
    if (transform := getattr(dataset, "target_transform", None)) is None:
        return True
    try:
        return all(int(transform(index)) == index for index in range(class_count))
    except Exception:  # the transform is defined only for the labels that occur
        return False


def _list_class_names(dataset: Any, label_keys: Sequence[str]) -> list[ClassNames]:
    """Return the class list of each item of a map-style dataset, through any nesting."""
    if isinstance(dataset, data.ConcatDataset):
        return [names for part in dataset.datasets for names in _list_class_names(part, label_keys)]
    if isinstance(dataset, data.Subset):
        inner_names = _list_class_names(dataset.dataset, label_keys)
        return [inner_names[index] for index in dataset.indices]
    names = _get_class_names(dataset, label_keys)
    if not names and (inner := _find_wrapped_dataset(dataset, label_keys)) is not None:
        return _list_class_names(inner, label_keys)
    return [names] * len(dataset)


def _find_wrapped_dataset(wrapper: Any, label_keys: Sequence[str]) -> Any:
    """Return the dataset whose labels `wrapper` returns unchanged on a sample, or None."""

    def get_labels(dataset: Any) -> list[str | None]:
        indices = range(0, len(dataset), max(1, len(dataset) // _WRAPPER_SAMPLE_SIZE))
        return [_format_label(_unpack_item(dataset[index], label_keys)[1]) for index in indices]

    for inner in getattr(wrapper, "__dict__", {}).values():
        is_dataset = isinstance(inner, data.Dataset) or hasattr(inner, "features")
        if is_dataset and _is_map_style(inner) and len(inner) == len(wrapper):
            with suppress(FeintError):  # the inner items have another structure
                has_names = any(_list_class_names(inner, label_keys))
                if has_names and get_labels(inner) == get_labels(wrapper):
                    return inner
    return None
