"""The map from the pixels of a source file to the model's input, for a budget on the source."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from feint.ops.quantization import LEVELS, quantize


@dataclass(frozen=True)
class Preprocessor:
    """The model's preprocessing for source images of one shape, and a differentiable copy of it.

    Apart from rounding and clipping, resizing and cropping are linear and separable, so the copy
    is a product with one matrix per axis.

    Attributes:
        preprocess_pixels: The real preprocessing, from and to a uint8 array in HWC order.
        row_weights: Shape (input height, source height).
        column_weights: Shape (input width, source width).
        channel_weights: Shape (1, 3) for a conversion from RGB to grayscale, and otherwise None.
        visible_box: The part of the source that the crop keeps: top, left, height and width.
    """

    preprocess_pixels: Callable[[NDArray[np.uint8]], NDArray[Any]]
    row_weights: Tensor
    column_weights: Tensor
    channel_weights: Tensor | None
    visible_box: tuple[int, int, int, int]

    def to(self, device: torch.device) -> Self:
        """Return a preprocessor whose matrices are on `device`."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
        return replace(self, **moved)

    def compute_exact_inputs(self, images: Tensor) -> Tensor:
        """Run the real preprocessing on the 8-bit pixels that files of `images` would hold."""
        inputs = []
        for image in images.detach():
            planes = (image * LEVELS).round_().to(torch.uint8).cpu().numpy()
            inputs.append(self.preprocess_pixels(np.stack(list(planes), axis=2)))
        levels = torch.from_numpy(np.stack(inputs)).permute(0, 3, 1, 2).contiguous()
        return (levels.to(images.dtype) / LEVELS).to(images.device)

    def compute_search_inputs(self, images: Tensor) -> Tensor:
        """Run the copy on the device of `images`. Like Pillow, it rounds after each operation."""
        if self.channel_weights is not None:
            images = _round_pixels(_mix_channels(self.channel_weights, images))
        images = _round_pixels(images @ self.column_weights.to(images).T)
        return _round_pixels(self.row_weights.to(images) @ images)

    def backpropagate(self, gradient: Tensor) -> Tensor:
        """Map a gradient from the model's input to the source, straight through the rounding."""
        if self.channel_weights is not None:
            gradient = _mix_channels(self.channel_weights.T, gradient)
        return self.row_weights.to(gradient).T @ gradient @ self.column_weights.to(gradient)


def _mix_channels(weights: Tensor, images: Tensor) -> Tensor:
    return torch.einsum("oc,nchw->nohw", weights.to(images), images)


def _round_pixels(images: Tensor) -> Tensor:
    return quantize(images.clamp_(0, 1))
