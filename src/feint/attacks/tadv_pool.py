"""The pool of images from which tAdv selects a texture source for each image."""

import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core import validation
from feint.core.auxiliary import freeze_like
from feint.core.criteria import Criterion
from feint.core.fields import hash_tensors
from feint.errors import FeintError, add_error_context
from feint.ops.quantization import LEVELS, are_quantized

_THUMBNAIL_SIZE = 112  # the maximum side of an image when it is embedded
_READ_BATCH_SIZE = 16
_PRIORITY_WEIGHT = 3  # exceeds the difference between any two cosines


class TexturePool:
    """Images in a tensor or in files, with optional labels.

    Files are read on demand. The labels and embeddings stay on the CPU.
    """

    def __init__(self, images: Any, labels: Any, extractor: nn.Module) -> None:
        with add_error_context("The pool cannot be used:"):
            self._images = images if hasattr(images, "read") else validation.check_images(images)
            self._labels = labels
            if labels is not None:
                self._labels = validation.check_integers("labels", labels, len(self)).cpu()
        self.channel_count = self._images.shape[1]
        self._extractor = extractor
        self._search_index: tuple[Tensor, ...] = ()

    def __len__(self) -> int:
        return len(self._images)

    def fingerprint(self) -> str:
        """Return a SHA-256 digest of the images and labels, for a run's settings."""
        if isinstance(self._images, Tensor):
            return hash_tensors([self._images, self._labels])
        return hash_tensors([torch.tensor(list(self._images.fingerprint().encode())), self._labels])

    def warn_about_missing_classes(self, labels: Tensor | None, targets: Tensor | None) -> None:
        """Warn if some image with these `labels` and `targets` has no source of the right class."""
        if self._labels is None:
            problem = "has no labels, so each source is the nearest other image, of any class"
        elif targets is not None:
            if not (missing_count := int((~torch.isin(targets.cpu(), self._labels)).sum())):
                return
            problem = (
                f"has no image of the target class for {missing_count} of {len(targets)} image(s), "
                "so their source is the nearest image of another class"
            )
        else:
            classes = self._labels.unique()
            if len(classes) != 1 or (labels is not None and (labels.cpu() != classes).all()):
                return
            problem = "has only one class, so images of that class get no texture from another"
        warnings.warn(f"TAdv's pool {problem}. Consider passing another pool.", stacklevel=4)

    def select_sources(self, images: Tensor, criterion: Criterion) -> Tensor:
        """Return the pool index of each image's source, by priority and then by cosine similarity.

        In descending priority: the target class, another class, another image, the image itself.
        """
        extractor = freeze_like(self._extractor, images.new_empty(0, dtype=torch.float32))
        embeddings, checksums, is_readable = self._get_search_index(extractor, images.device)
        queries = [_embed_images(extractor, part) for part in images.split(_READ_BATCH_SIZE)]
        priorities = torch.ones(len(images), len(self), device="cpu")
        if self._labels is not None:
            priorities += self._labels != criterion.labels.cpu()[:, None]
            if criterion.targets is not None:
                priorities += self._labels == criterion.targets.cpu()[:, None]
        priorities *= checksums != _compute_checksums(images)[:, None]
        scores = _PRIORITY_WEIGHT * priorities.double() + torch.cat(queries) @ embeddings.T
        return scores.where(is_readable, -torch.inf).argmax(1)

    def read_images(self, indices: Tensor) -> Tensor:
        return self._read_batch(indices)[0]

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the pixels and the search index, because a worker cannot read the files."""
        if len(self):
            self._get_search_index(
                freeze_like(self._extractor, torch.empty(0)), torch.device("cpu")
            )
        if isinstance(self._images, Tensor) or not len(self):
            return vars(self)
        parts = [
            _convert_to_uint8(images) if are_quantized(images).all() else images
            for images, _ in self._iterate_batches()
        ]
        if len({part.dtype for part in parts}) > 1:
            parts = [validation.copy_as_float(part) for part in parts]
        return vars(self) | {"_images": torch.cat(parts)}

    def _get_search_index(self, extractor: nn.Module, device: torch.device) -> tuple[Tensor, ...]:
        """Return the embeddings, checksums and mask of readable images, which are computed once."""
        if not self._search_index:
            entries = [
                (_embed_images(extractor, images.to(device)), _compute_checksums(images), mask)
                for images, mask in self._iterate_batches()
            ]
            self._search_index = tuple(map(torch.cat, zip(*entries, strict=True)))
        _, _, is_readable = self._search_index
        if not is_readable.any():
            raise FeintError("None of the images in TAdv's pool can be read.")
        return self._search_index

    def _iterate_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self._read_batch, torch.arange(len(self), device="cpu").split(_READ_BATCH_SIZE))

    def _read_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images, and a mask of those that are readable."""
        images, errors = validation.read_images(self._images, indices.tolist())
        is_readable = torch.ones_like(indices, dtype=torch.bool)
        is_readable[list(errors)] = False
        return images, is_readable


@torch.no_grad()
def _embed_images(extractor: nn.Module, images: Tensor) -> Tensor:
    """Return the spatial mean of the deepest feature map, as unit vectors."""
    images, max_side = images.float(), max(images.shape[2:])
    if max_side > _THUMBNAIL_SIZE:
        size = [max(1, side * _THUMBNAIL_SIZE // max_side) for side in images.shape[2:]]
        images = F.interpolate(images, size, mode="bilinear", antialias=True)
    maps = extractor(images)
    is_list = isinstance(maps, list | tuple) and len(maps) > 1
    if not (is_list and all(isinstance(item, Tensor) and item.ndim == 4 for item in maps)):
        raise FeintError("TAdv's extractor must return a list of two or more NCHW feature maps.")
    return F.normalize(maps[-1].mean((2, 3)).cpu().double())


def _convert_to_uint8(images: Tensor) -> Tensor:
    return (images * LEVELS).round().to("cpu", torch.uint8).contiguous()


def _compute_checksums(images: Tensor) -> Tensor:
    checksums = [zlib.crc32(image.numpy().data) for image in _convert_to_uint8(images)]
    return torch.tensor(checksums, device="cpu")
