"""Equivalents of torch functions with frozen weights, which have faster input gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def build_phase_kernels(weight: Tensor, stride: int) -> Tensor:
    """Return the kernel that maps the output gradient to all phases of the input gradient."""
    out_channels, in_channels, height, width = weight.shape
    padded = F.pad(weight, (0, -width % stride, 0, -height % stride))
    rows, columns = padded.shape[2] // stride, padded.shape[3] // stride
    phases = padded.reshape(out_channels, in_channels, rows, stride, columns, stride).flip(2, 4)
    return phases.permute(3, 5, 1, 0, 2, 4).reshape(-1, out_channels, rows, columns)


class PolyphaseConv2d(torch.autograd.Function):
    """`F.conv2d` with frozen weights, and a faster input gradient for few input channels.

    oneDNN vectorizes over channels, so a gradient with three of them leaves most SIMD lanes idle.
    The stride x stride phases of the gradient are separate convolutions, which fill the lanes
    when stacked as channels. cuDNN gains likewise. The output and its gradient have the dtype of
    `phases`.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, phases: Tensor, stride: int, padding: Any
    ) -> Tensor:
        ctx.geometry = phases, stride, padding, x.shape[2:]
        x = x.to(weight.dtype, memory_format=torch.channels_last)
        return F.conv2d(x, weight, bias, stride, padding).to(phases.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        phases, stride, (top, left), (height, width) = ctx.geometry
        full_padding = phases.shape[2] - 1, phases.shape[3] - 1
        padded = _interleave_phases(F.conv2d(gradient, phases, padding=full_padding), stride)
        missing = left + width - padded.shape[3], top + height - padded.shape[2]
        if max(missing) > 0:  # the stride skipped the last pixels
            padded = F.pad(padded, (0, max(missing[0], 0), 0, max(missing[1], 0)))
        return padded[:, :, top : top + height, left : left + width], *[None] * 5


def _interleave_phases(phases: Tensor, stride: int) -> Tensor:
    """A pixel shuffle. With this channel order it is four times as fast as `F.pixel_shuffle`."""
    batch_size, _, rows, columns = phases.shape
    blocks: Tensor = phases.permute(0, 2, 3, 1).unflatten(3, (stride, -1)).transpose(2, 3)
    return blocks.reshape(batch_size, rows * stride, columns * stride, -1).permute(0, 3, 1, 2)


class DepthwiseConv2d(torch.autograd.Function):
    """With stride 1, the input gradient is a forward convolution, which cuDNN runs faster."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, padding: tuple[int, int]) -> Tensor:
        ctx.weight, ctx.padding = weight, padding
        return F.conv2d(x, weight, padding=padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.weight.flip(2, 3)
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        return F.conv2d(gradient, weight, padding=ctx.padding, groups=len(weight)), None, None


def view_or_reshape(tensor: Tensor, *shape: Any, **kwargs: Any) -> Tensor:
    """`x.view(len(x), -1)` is common, and fails on channels-last activations."""
    if kwargs or isinstance(shape[0], torch.dtype):
        return tensor.view(*shape, **kwargs)
    return tensor.reshape(*shape)


def run_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """On a CPU, the fused kernel's bfloat16 backward pass is far slower than two matmuls."""
    options = [*args, *(option for name, option in kwargs.items() if name != "scale")]
    has_options = any(isinstance(option, Tensor) or option for option in options)
    if has_options or not query.is_cpu or query.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(query, key, value, *args, **kwargs)
    scale = kwargs.get("scale") or query.shape[-1] ** -0.5
    scores: Tensor = (query * scale) @ key.mT
    return scores.softmax(-1) @ value
