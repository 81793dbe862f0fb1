# mypy: ignore-errors
"""Triton kernels for the memory-bound layers of a frozen model, with their input gradients.

They compute in float32, and use no atomic operation, so their results are reproducible. Importing
this module imports Triton, which PyTorch's CUDA builds for Linux include.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 2048  # elements per program


@triton.jit
def _load_preactivation(x, scale, shift, offsets, mask, channel_count):
    values = tl.load(x + offsets, mask).to(tl.float32)
    if scale is not None:
        values *= tl.load(scale + offsets % channel_count).to(tl.float32)
    if shift is not None:
        values += tl.load(shift + offsets % channel_count).to(tl.float32)
    return values


@triton.jit
def _epilogue_forward(
    x,
    scale,
    shift,
    residual,
    output,
    size,
    channel_count,
    activation: tl.constexpr,
    block_size: tl.constexpr,
):
    offsets = tl.program_id(0) * block_size + tl.arange(0, block_size)
    mask = offsets < size
    values = _load_preactivation(x, scale, shift, offsets, mask, channel_count)
    if residual is not None:
        values += tl.load(residual + offsets, mask).to(tl.float32)
    if activation == "relu":
        values = tl.where(values < 0, 0.0, values)  # unlike `tl.maximum`, it keeps NaN
    elif activation == "silu":
        values *= tl.sigmoid(values)
    tl.store(output + offsets, values, mask)


@triton.jit
def _epilogue_backward(
    gradient,
    saved,
    scale,
    shift,
    output,
    size,
    channel_count,
    activation: tl.constexpr,
    block_size: tl.constexpr,
):
    offsets = tl.program_id(0) * block_size + tl.arange(0, block_size)
    mask = offsets < size
    values = tl.load(gradient + offsets, mask).to(tl.float32)
    if activation == "relu":
        values = tl.where(tl.load(saved + offsets, mask).to(tl.float32) > 0, values, 0.0)
    elif activation == "silu":
        preactivation = _load_preactivation(saved, scale, shift, offsets, mask, channel_count)
        sigmoid = tl.sigmoid(preactivation)
        values *= sigmoid * (1 + preactivation * (1 - sigmoid))
    if scale is not None:
        values *= tl.load(scale + offsets % channel_count).to(tl.float32)
    tl.store(output + offsets, values, mask)


def _launch_epilogue(kernel, *tensors: Tensor | None, activation: str | None) -> None:
    size, channel_count = tensors[0].numel(), tensors[0].shape[1]
    with torch.cuda.device_of(tensors[0]):
        grid = (triton.cdiv(size, _BLOCK_SIZE),)
        kernel[grid](*tensors, size, channel_count, activation, _BLOCK_SIZE)


class Epilogue(torch.autograd.Function):
    """`activation(x * scale + shift + residual)`, for channels-last `x` and `residual`.

    `scale` and `shift` have one constant per channel. `activation` is "relu", "silu" or None. A
    `residual` excludes `scale` and "silu", so that it has the gradient of `x`.
    """

    @staticmethod
    def forward(ctx, x, scale, shift, residual, activation, is_in_place):
        output = x if is_in_place else torch.empty_like(x)
        if is_in_place:
            ctx.mark_dirty(x)
        _launch_epilogue(
            _epilogue_forward, x, scale, shift, residual, output, activation=activation
        )
        ctx.save_for_backward({"relu": output, "silu": x}.get(activation), scale, shift)
        ctx.activation, ctx.has_residual = activation, residual is not None
        return output

    @staticmethod
    def backward(ctx, gradient):
        (saved, scale, shift), output = ctx.saved_tensors, gradient
        if ctx.activation or scale is not None:
            gradient = gradient.contiguous(memory_format=torch.channels_last)
            output = torch.empty_like(gradient)
            arguments = gradient, saved, scale, shift, output
            _launch_epilogue(_epilogue_backward, *arguments, activation=ctx.activation)
        return output, None, None, output if ctx.has_residual else None, None, None


@triton.jit
def _layer_norm(
    x,
    weight,
    bias,
    gradient,
    output,
    row_count,
    width,
    eps,
    block_height: tl.constexpr,
    block_width: tl.constexpr,
):
    """Write the output or, given its `gradient`, the input gradient."""
    rows = tl.program_id(0) * block_height + tl.arange(0, block_height)[:, None]
    columns = tl.arange(0, block_width)[None, :]
    offsets, mask = rows * width + columns, (rows < row_count) & (columns < width)
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    centered = tl.where(mask, values - tl.sum(values, 1)[:, None] / width, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centered * centered, 1)[:, None] / width + eps)
    normalized = centered * inverse_deviation
    scale = tl.load(weight + columns, columns < width, other=0.0)
    if gradient is None:
        values = normalized * scale + tl.load(bias + columns, columns < width)
    else:
        values = tl.load(gradient + offsets, mask, other=0.0).to(tl.float32) * scale
        projection = normalized * tl.sum(values * normalized, 1)[:, None]
        values -= (tl.sum(values, 1)[:, None] + projection) / width
        values *= inverse_deviation
    tl.store(output + offsets, values, mask)


def _launch_layer_norm(x, weight, bias, gradient, output, eps: float) -> Tensor:
    width, row_count = len(weight), x.numel() // len(weight)
    block_width = triton.next_power_of_2(width)
    block_height = max(_BLOCK_SIZE // block_width, 1)
    with torch.cuda.device_of(x):
        _layer_norm[(triton.cdiv(row_count, block_height),)](
            x, weight, bias, gradient, output, row_count, width, eps, block_height, block_width
        )
    return output


class LayerNorm(torch.autograd.Function):
    """`F.layer_norm` over the last axis of a contiguous `x`, with an output of `dtype`."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps, dtype):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _launch_layer_norm(x, weight, bias, None, torch.empty_like(x, dtype=dtype), eps)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        arguments = x, weight, None, gradient.contiguous(), torch.empty_like(x), ctx.eps
        return _launch_layer_norm(*arguments), None, None, None, None
