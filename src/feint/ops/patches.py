"""Pastes square patches into images, differentiably and deterministically."""

import math
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def compute_patch_side(area: float, height: int, width: int) -> float:
    """Return the side in pixels of a square that covers the fraction `area` of an image."""
    return math.sqrt(area * height * width)


def compute_max_area(height: int, width: int, max_angle: float) -> float:
    """Return the largest area fraction of a square that fits at every angle up to `max_angle`."""
    angle = math.radians(min(max_angle, 45))
    return (min(height, width) / (math.cos(angle) + math.sin(angle))) ** 2 / (height * width)


def sample_placements(
    uniform: Tensor, height: int, width: int, area: float, min_scale: float, max_angle: float
) -> Tensor:
    """Map `uniform` draws of shape (batch, 4) to placements that lie entirely inside the image.

    Returns:
        Shape (batch, 4): the side in pixels, the counterclockwise angle in radians, and the
        center's distance in pixels from the left and from the top edge.
    """
    side = compute_patch_side(area, height, width) * (min_scale + (1 - min_scale) * uniform[:, 0])
    angle = math.radians(max_angle) * (2 * uniform[:, 1] - 1)
    extent = side * (angle.cos().abs() + angle.sin().abs())
    x = extent / 2 + (width - extent) * uniform[:, 2]
    y = extent / 2 + (height - extent) * uniform[:, 3]
    return torch.stack([side, angle, x, y], 1)


def paste_patches(images: Tensor, patches: Tensor, placements: Tensor) -> Tensor:
    """Blend a bilinearly warped patch into each image.

    Args:
        images: Shape (batch, channels, height, width).
        patches: Shape (batch or 1, channels, side, side).
        placements: Shape (batch, 4), as `sample_placements` returns them.
    """
    patches = patches.expand(len(images), -1, -1, -1)
    layers = torch.cat([patches, torch.ones_like(patches[:, :1])], 1)
    warped: Tensor = _PatchWarp.apply(layers, placements.to(images), *images.shape[2:])
    return warped[:, :-1].addcmul(images, 1 - warped[:, -1:].detach())


def _map_to_patch(x: Tensor, y: Tensor, placements: Tensor) -> tuple[Tensor, Tensor]:
    """Map pixel indices of the image to patch coordinates, whose edges are at -1 and 1."""
    side, angle, center_x, center_y = placements.T[..., None, None]
    cos, sin = 2 * angle.cos() / side, 2 * angle.sin() / side
    x, y = x + 0.5 - center_x, y + 0.5 - center_y
    return cos * x - sin * y, sin * x + cos * y


def _map_to_image(u: Tensor, v: Tensor, placements: Tensor) -> tuple[Tensor, Tensor]:
    """Invert `_map_to_patch`."""
    side, angle, center_x, center_y = placements.T[..., None, None]
    cos, sin = angle.cos() * side / 2, angle.sin() * side / 2
    return cos * u + sin * v + center_x - 0.5, cos * v - sin * u + center_y - 0.5


class _PatchWarp(torch.autograd.Function):
    """`F.grid_sample`, with a backward pass that gathers where PyTorch's adds atomically."""

    @staticmethod
    def forward(ctx: Any, patches: Tensor, placements: Tensor, height: int, width: int) -> Tensor:
        ctx.save_for_backward(placements)
        ctx.resolution = patches.shape[3]
        indices = torch.arange(max(height, width), dtype=patches.dtype, device=patches.device)
        grid = torch.stack(_map_to_patch(indices[:width], indices[:height, None], placements), 3)
        return F.grid_sample(patches, grid, align_corners=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (placements,), resolution = ctx.saved_tensors, ctx.resolution
        count, channels, height, width = gradient.shape
        indices = torch.arange(resolution, dtype=gradient.dtype, device=gradient.device)
        centers = (2 * indices + 1) / resolution - 1
        # A patch pixel contributes to the image pixels within `radius` of its own position.
        radius = math.sqrt(2) * float(placements[:, 0].max()) / resolution
        positions = _map_to_image(centers, centers[:, None], placements)
        left, top = ((position - radius).ceil() for position in positions)
        total = gradient.new_zeros(count, channels, resolution**2)
        for row, column in product(range(int(2 * radius) + 1), repeat=2):
            x, y = left + column, top + row
            u, v = _map_to_patch(x, y, placements)
            weight = (1 - (u - centers).abs() * (resolution / 2)).clamp_min(0)
            weight *= (1 - (v - centers[:, None]).abs() * (resolution / 2)).clamp_min(0)
            weight *= (x >= 0) & (x < width) & (y >= 0) & (y < height)
            index = y.long().clamp(0, height - 1) * width + x.long().clamp(0, width - 1)
            values = gradient.flatten(2).gather(2, index.view(count, 1, -1).expand_as(total))
            total.addcmul_(values, weight.view(count, 1, -1))
        return total.unflatten(2, (resolution, resolution)), None, None, None
