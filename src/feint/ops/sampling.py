"""Bilinear sampling whose gradient is deterministic on every device."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.ops.tensors import is_async_device

_FIXED_POINT_BITS = 62  # of an int64 accumulator, less the bits of the number of terms


def sample_bilinear(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sample `images` with zero padding, differentiably with respect to `images` only.

    Args:
        images: Shape (batch, channels, height, width).
        x: Horizontal positions, shape (batch, rows, columns). Pixel i spans [i, i + 1].
        y: Vertical positions, likewise.
    """
    sample = _BilinearSample.apply if is_async_device(images.device) else _sample_grid
    return sample(images, x.detach(), y.detach())


def _sample_grid(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    height, width = images.shape[2:]
    grid = torch.stack([x * (2 / width), y * (2 / height)], 3).sub_(1)
    return F.grid_sample(images.to(grid.dtype), grid, align_corners=False).to(images.dtype)


class _BilinearSample(torch.autograd.Function):
    """Accumulates the gradient in fixed point, since an integer sum is independent of the order."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, x: Tensor, y: Tensor) -> Tensor:
        ctx.shape, ctx.positions = images.shape, (x.flatten(1) - 0.5, y.flatten(1) - 0.5)
        return _sample_grid(images, x, y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (count, channels, height, width), (x, y) = ctx.shape, ctx.positions
        values = gradient.flatten(2).to(x.dtype)
        peak = values.abs().amax((1, 2), keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
        scale = 2.0 ** (_FIXED_POINT_BITS - x.shape[1].bit_length())
        values = values / peak * scale
        total = values.new_zeros(count, channels, height * width, dtype=torch.long)
        for column, row in product((x.floor(), x.floor() + 1), (y.floor(), y.floor() + 1)):
            is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            weight = (1 - (x - column).abs()) * (1 - (y - row).abs()) * is_inside
            index = (row.long() * width + column.long()) * is_inside
            total.scatter_add_(
                2, index[:, None].expand_as(values), (values * weight[:, None]).long()
            )
        return (total.to(x.dtype) / scale * peak).to(gradient.dtype).view(ctx.shape), None, None
