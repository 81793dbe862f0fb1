"""Smooth surrogate gradients for ReLU, its variants and max pooling. The forward pass is exact.

The true gradient ignores an inactive unit, although a perturbation could activate it. Here the
derivative of ReLU is sigmoid(x / t), and max pooling distributes its gradient by softmax(x / t).
The temperature t is set per image and operation, from the RMS change of the operation's input.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.engine.function_overrides import RELUS, Overrides, to_pair
from feint.ops.norms import broadcast_per_sample, compute_norm

_MIN_EXPONENT = -12  # lower exponents lead to subnormal gradients, which are slow to multiply
_MIN_TEMPERATURE = 1e-20
_MAX_OFFSET = 2

_Slope = Callable[[Tensor], Tensor]

# Below, `beta` is the inverse temperature.


def _compute_softplus_slope(beta: Tensor, x: Tensor) -> Tensor:
    return (x * beta).clamp_min_(_MIN_EXPONENT).sigmoid_()


def _compute_silu_slope(beta: Tensor, x: Tensor) -> Tensor:
    z = (x * beta).clamp_(_MIN_EXPONENT, -_MIN_EXPONENT)
    sigmoid = z.sigmoid()
    return z.addcmul_(z, sigmoid, value=-1).add_(1).mul_(sigmoid)


def _compute_leaky_relu_slope(
    x: Tensor, relu_slope: _Slope, negative_slope: float = 0.01, *_: Any, **__: Any
) -> Tensor:
    return relu_slope(x).mul_(1 - negative_slope).add_(negative_slope)


def _compute_hardtanh_slope(
    x: Tensor, relu_slope: _Slope, min_val: float = -1.0, max_val: float = 1.0, *_: Any, **__: Any
) -> Tensor:
    return relu_slope(x - min_val).sub_(relu_slope(x - max_val))


_SLOPES: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys(RELUS, lambda x, relu_slope, *_, **__: relu_slope(x)),
    F.leaky_relu: _compute_leaky_relu_slope,
    F.hardtanh: _compute_hardtanh_slope,
    F.relu6: lambda x, relu_slope, *_, **__: _compute_hardtanh_slope(x, relu_slope, 0, 6),
}
MAX_POOLS = (F.max_pool2d, torch.max_pool2d)
NONSMOOTH_OPS = (*_SLOPES, *MAX_POOLS)


class PreactivationRecorder:
    """Compares two passes under `overrides`, with a call of `start_second_pass` between them.

    Attributes:
        rms_deltas: For each nonsmooth operation in call order, the RMS change of its input per row.
    """

    def __init__(self, batch_size: int) -> None:
        self.overrides: Overrides = {op: partial(self._record, op) for op in NONSMOOTH_OPS}
        self.rms_deltas: list[Tensor] = []
        self._batch_size = batch_size
        self._inputs: list[Tensor] = []
        self._first_pass: Iterator[Tensor] | None = None

    def start_second_pass(self) -> None:
        self._first_pass = iter(self._inputs)

    def _record(self, op: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if input.shape[:1] == (self._batch_size,):
            if self._first_pass is None:
                self._inputs.append(input.clone())
            else:
                first = next(self._first_pass, input)
                delta = (input - (first if first.shape == input.shape else input)).float()[
                    ..., None
                ]
                self.rms_deltas.append(compute_norm(delta, "l2") / math.sqrt(delta[0].numel()))
        return op(input, *args, **kwargs)


def build_surrogate_overrides(temperatures: Tensor | None) -> Overrides:
    """Return the overrides for one pass.

    Args:
        temperatures: Shape (batch, nonsmooth operations). With a third axis of size 2, each has a
            frequency f too, and the sigmoid of unit i is shifted by 2 sin(f i) temperatures. With
            one of size 1, the derivative of SiLU replaces the sigmoid. The shape selects the form
            because it is part of the key of a captured or compiled pass.
    """
    if temperatures is None:
        return {}
    frequencies: list[Tensor] = []
    compute_relu_slope = _compute_softplus_slope
    if temperatures.shape[2:] == (1,):
        temperatures, compute_relu_slope = temperatures[..., 0], _compute_silu_slope
    elif temperatures.ndim == 3:
        temperatures, frequencies = temperatures[..., 0], list(temperatures[..., 1].unbind(1))
    betas = list(temperatures.clamp_min(_MIN_TEMPERATURE).reciprocal().unbind(1))

    def apply_surrogate(op: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
        def run_op(x: Tensor) -> Any:
            return op(x, *args, **kwargs)

        beta = betas.pop(0) if betas and input.shape[:1] == temperatures.shape[:1] else None
        frequency = frequencies.pop(0) if frequencies and beta is not None else None
        if beta is None or not input.requires_grad:
            return run_op(input)
        beta = broadcast_per_sample(beta.to(input), input)
        # The autograd functions work in place, which is faster but cannot be traced.
        is_traced = torch.compiler.is_compiling()
        if op in _SLOPES:
            shifted = input.detach()
            if frequency is not None:
                units = torch.arange(input.shape[1:].numel(), device=input.device)
                offsets = (frequency.to(input.device)[:, None] * units).sin_().to(input.dtype)
                shifted = shifted.addcdiv(offsets.view(input.shape), beta, value=_MAX_OFFSET)
            slope = _SLOPES[op](shifted, partial(compute_relu_slope, beta), *args, **kwargs)
            return (_trace_activation if is_traced else _Activation.apply)(input, slope, run_op)
        if input.ndim == 4 and (window := _parse_window(*args, **kwargs)):
            return (_trace_max_pool if is_traced else _MaxPool.apply)(input, beta, window, run_op)
        return run_op(input)

    return {op: partial(apply_surrogate, op) for op in NONSMOOTH_OPS}


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor, run_op: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.slope, output = slope, run_op(x)
        if output is x:
            ctx.mark_dirty(x)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.slope.mul_(gradient), None, None


def _trace_activation(x: Tensor, slope: Tensor, run_op: Callable[[Tensor], Tensor]) -> Tensor:
    constant = x.detach().clone()
    zero, value = slope * (x - constant), run_op(constant)
    return x.copy_(value + zero) if value is constant else value + zero


def _parse_window(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[tuple[int, int], ...] | None:
    """Return the kernel size, stride and padding, or None if the true gradient is kept."""
    if return_indices or to_pair(dilation) != (1, 1):
        return None
    return to_pair(kernel_size), to_pair(stride or kernel_size), to_pair(padding)


def _compute_pooling_weights(x: Tensor, output: Tensor, beta: Tensor, window: Any) -> Any:
    """Return the padded input, and its slice and unnormalized softmax weight per kernel offset."""
    (height, width), (row_step, column_step), (top, left) = window
    rows, columns = output.shape[2] * row_step, output.shape[3] * column_step
    padded = F.pad(x, (left, left + column_step, top, top + row_step), value=-math.inf)
    slices = [
        (..., slice(row, row + rows, row_step), slice(column, column + columns, column_step))
        for row in range(height)
        for column in range(width)
    ]
    exponents = ((padded[index].detach() - output).mul_(beta) for index in slices)
    return padded, slices, [exponent.clamp_min_(_MIN_EXPONENT).exp_() for exponent in exponents]


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, beta: Tensor, window: Any, run_op: Any) -> Any:
        output, (top, left) = run_op(x), window[2]
        ctx.padded, ctx.slices, ctx.weights = _compute_pooling_weights(x, output, beta, window)
        ctx.interior = ..., slice(top, top + x.shape[2]), slice(left, left + x.shape[3])
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        normalized, input_gradient = gradient / sum(ctx.weights), ctx.padded.zero_()
        for index, weight in zip(ctx.slices, ctx.weights, strict=True):
            input_gradient[index].addcmul_(weight, normalized)
        return input_gradient[ctx.interior], None, None, None


def _trace_max_pool(x: Tensor, beta: Tensor, window: Any, run_op: Any) -> Any:
    output = run_op(x.detach())
    padded, slices, weights = _compute_pooling_weights(x, output, beta, window)
    zeros = (padded - padded.detach()).masked_fill(padded.isinf(), 0)
    terms = [weight * zeros[index] for index, weight in zip(slices, weights, strict=True)]
    return output + sum(terms) / sum(weights)
