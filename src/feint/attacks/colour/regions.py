"""ColorFool's semantic regions, from a segmenter or from the user's masks."""

import copy
import zlib
from collections.abc import Callable, Iterable
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core import validation
from feint.core.auxiliary import isolate_network
from feint.core.fields import hash_tensors
from feint.engine.model import Model
from feint.errors import FeintError
from feint.nets.trainers.segmenter import OTHER, REGIONS, UNLABELED, check_masks
from feint.ops.quantization import LEVELS

Segment = Callable[[Tensor], Any]
"""Maps images to masks (batch, height, width) or probabilities (batch, regions, height, width)."""

_MAX_PROBABILITY = 1.001  # allows for round-off


class RegionMasks:
    """A segmenter for `ColorFool` that looks up the user's own masks.

    It identifies each image by its pixels, so the order and batching of later calls do not matter.

    Args:
        images: The images that will be attacked: a tensor, or what `load_images` returns.
        masks: For each image, integers of shape (height, width): 0 for other, 1 for person, 2 for
            sky, 3 for vegetation and 4 for water. 255 counts as other.

    Raises:
        FeintError: The number, shapes or values of `masks` do not match `images`.

    Example:
        >>> regions = RegionMasks(images, torch.full((8, 8, 8), 2))  # only sky
        >>> result = attacks.ColorFool(steps=10, regions=regions)(model, images, labels)
    """

    def __init__(self, images: Any, masks: Iterable[Any]) -> None:
        self._masks: dict[str, bytes] = {}  # compressed, so that a large dataset's fit in memory
        if not hasattr(images, "read"):
            images = validation.check_images(images)
        remaining = iter(masks)
        for index in range(len(images)):
            if (mask := next(remaining, None)) is None:
                raise FeintError(f"There are only {index} masks, for {len(images)} images.")
            (image,), errors = validation.read_images(images, [index])
            if errors:
                continue
            mask = check_masks(validation.convert_to_tensor("masks", mask))
            if mask.shape not in (image.shape[1:], (1, *image.shape[1:])):
                raise FeintError(
                    f"Mask {index} has shape {tuple(mask.shape)}, but its image's height and width "
                    f"are {tuple(image.shape[1:])}."
                )
            compressed = zlib.compress(mask.cpu().numpy().tobytes())
            if self._masks.setdefault(_hash_image(image), compressed) != compressed:
                raise FeintError(f"Image {index} duplicates an earlier image, with another mask.")
        if next(remaining, None) is not None:
            raise FeintError(f"There are more masks than the {len(images)} images.")

    def __len__(self) -> int:
        return len(self._masks)

    def __call__(self, images: Tensor) -> Tensor:
        """Return the masks of `images`, shape (batch, height, width)."""
        try:
            masks = b"".join(zlib.decompress(self._masks[_hash_image(image)]) for image in images)
        except KeyError:
            raise FeintError(
                "An image has no mask. Pass the same images to RegionMasks and to the attack."
            ) from None
        return torch.frombuffer(bytearray(masks), dtype=torch.uint8).view(images[:, 0].shape)

    def fingerprint(self) -> str:
        """Return a SHA-256 digest of the images and their masks, for a run's settings."""
        digest = sha256()
        for key, compressed in sorted(self._masks.items()):
            digest.update(key.encode() + zlib.decompress(compressed))
        return digest.hexdigest()


def _hash_image(image: Tensor) -> str:
    levels = validation.copy_as_float(image).float().mul(LEVELS).round().to(torch.uint8)
    return hash_tensors([image.new_tensor(image.shape, dtype=torch.long), levels])


def compute_region_probabilities(segment: Segment | None, images: Tensor) -> Tensor:
    """Return shape (batch, regions, height, width). Without a segmenter, every pixel is "other"."""
    if segment is None:
        return _convert_to_probabilities(images.new_full(images[:, 0].shape, OTHER), images)
    if isinstance(segment, nn.Module) and Model(segment).get_device(images.device) != images.device:
        segment = copy.deepcopy(segment).to(images.device)
    dtype = next(Model(segment).parameters(), images).dtype
    with isolate_network(segment, images.device):
        # One image at a time: round-off that depends on the batch would move the outlines.
        return torch.cat(
            [
                _convert_to_probabilities(segment(image.to(dtype, copy=True)), image)
                for image in images.split(1)
            ]
        )


def _convert_to_probabilities(output: Any, images: Tensor) -> Tensor:
    output = validation.convert_to_tensor("The segmenter's output", output).to(images.device)
    count, _, height, width = images.shape
    if output.shape == (count, height, width):
        masks = check_masks(output).long()
        masks = masks.masked_fill(masks == UNLABELED, OTHER)
        return F.one_hot(masks, len(REGIONS)).movedim(3, 1).to(images).contiguous()
    shape = count, len(REGIONS), height, width
    if output.shape != shape or not ((output >= 0) & (output <= _MAX_PROBABILITY)).all():
        raise FeintError(
            f"The segmenter must return masks of shape {(count, height, width)}, or probabilities "
            f"of shape {shape} for {', '.join(REGIONS)}. It returned shape {tuple(output.shape)}, "
            f"with values from {output.min():.3g} to {output.max():.3g}."
        )
    probabilities: Tensor = output.to(images)
    return probabilities
