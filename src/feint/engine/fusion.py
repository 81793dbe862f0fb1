"""Runs a bias or batch norm, a residual addition and an activation as one kernel on CUDA.

Separately, each reads and writes the whole activation, and together they take longer than a
bfloat16 convolution. The trace shows which calls have a single consumer. The first call of such a
chain does the work of the later ones, or hands its bias on, and marks its output accordingly.
"""

import logging
import os
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.engine.function_overrides import ADDITIONS, RELUS, Overrides
from feint.engine.model_inspection import BatchNorm, Call, LayerTracer

logger = logging.getLogger(__name__)

_ACTIVATIONS: dict[Any, str] = {**dict.fromkeys(RELUS, "relu"), F.silu: "silu"}
_MAX_SIZE = 2**31 - 2**16  # elements; the kernels have 32-bit offsets
_MAX_LAYER_NORM_WIDTH = 2**13  # a row has to fit in registers
# Attributes that mark a tensor for its consumer
_IS_ACTIVATED, _DEFERRED_BIAS = "feint_is_activated", "feint_deferred_bias"


def load_kernels(device: torch.device) -> Any:
    """Return `triton_kernels` if they are enabled and run on `device`, and otherwise None."""
    is_enabled = os.environ.get("FEINT_FUSED_KERNELS") == "1"  # they are not timed on a GPU yet
    return _import_kernels(device) if is_enabled and device.type == "cuda" else None


@cache
def _import_kernels(device: torch.device) -> Any:
    """Triton, or the C compiler that it needs, may be missing."""
    try:
        from feint.engine import triton_kernels

        x = torch.zeros(1, 16, 1, 1, dtype=torch.bfloat16, device=device)
        triton_kernels.Epilogue.apply(x, None, x.flatten(), None, "relu", False)
    except Exception as error:
        logger.info("Running without fused kernels, because Triton failed: %s", error)
        return None
    return triton_kernels


class FusedLayers:
    """Function overrides for a bfloat16 pass, built on the `kernels` from `load_kernels`.

    Attributes:
        other_overrides: Those of the current pass. The functions in it are not fused.
    """

    def __init__(self, kernels: Any, trace: LayerTracer) -> None:
        self._kernels, self._norm_calls = kernels, trace.norm_calls
        self.other_overrides: Overrides = {}
        self.overrides: Overrides = {
            **{function: partial(_skip_if_activated, function) for function in _ACTIVATIONS},
            **{function: partial(self._run_addition, function) for function in ADDITIONS},
            F.layer_norm: self._run_layer_norm,
            Tensor.mul: _multiply_without_promotion,
        }

    def add_bias(self, output: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        """Finish the convolution `call`, whose `output` still lacks the `bias`."""
        if not _is_supported(output):
            return output if bias is None else output + bias.view(-1, 1, 1).to(output.dtype)
        consumer = self._get_fusable_consumer(call)
        if bias is not None and consumer and consumer.is_residual_addition:
            output = output.contiguous(memory_format=torch.channels_last)
            setattr(output, _DEFERRED_BIAS, (bias, consumer))
            return output
        return output if bias is None else self._run_epilogue(output, call, shift=bias)

    def run_batch_norm(self, x: Tensor, norm: BatchNorm) -> Tensor | None:
        """Return None for a batch norm that cannot be fused."""
        call = self._norm_calls.get(id(norm.running_mean))
        # Adaptive normalization computes its weight from the input, and needs that gradient too.
        if not (call and _is_supported(x) and _are_parameters(norm.weight, norm.bias)):
            return None
        with torch.no_grad():
            scale, shift = norm.compute_affine_map()
        return self._run_epilogue(x, call, scale, shift)

    def _get_fusable_consumer(self, call: Call) -> Call | None:
        consumer = call.consumers[0] if len(call.consumers) == 1 else None
        return None if consumer is None or consumer.function in self.other_overrides else consumer

    def _run_epilogue(
        self,
        x: Tensor,
        call: Call,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        residual: Tensor | None = None,
        is_in_place: bool = False,
    ) -> Tensor:
        consumer = self._get_fusable_consumer(call)
        activation = consumer and _ACTIVATIONS.get(consumer.function)
        if residual is not None:
            residual = residual.contiguous(memory_format=torch.channels_last)
            activation = activation if activation == "relu" else None
        x = x.contiguous(memory_format=torch.channels_last)
        arguments = x, scale, shift, residual, activation, is_in_place
        output: Tensor = self._kernels.Epilogue.apply(*arguments)
        setattr(output, _IS_ACTIVATED, bool(activation))
        return output

    def _run_addition(self, function: Any, *operands: Any, **kwargs: Any) -> Any:
        marks = [getattr(operand, "__dict__", {}).pop(_DEFERRED_BIAS, None) for operand in operands]
        if not (deferred := [mark for mark in marks if mark]):
            return function(*operands, **kwargs)
        (bias, call), (x, residual) = deferred[0], operands
        bias = bias if len(deferred) == 1 else bias + deferred[1][0]
        is_in_place = function is Tensor.add_
        # An operand that is broadcast over the batch has the same shape in a trace of one image.
        if x.shape != residual.shape or (is_in_place and not marks[0]):
            return function(x, residual).add_(bias.view(-1, 1, 1))
        return self._run_epilogue(x, call, None, bias, residual, is_in_place)

    def _run_layer_norm(
        self,
        input: Tensor,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> Any:
        """PyTorch's kernel is slow for narrow rows, and autocast would copy them to float32."""
        if (
            all(isinstance(part, nn.Parameter) and part.ndim == 1 for part in (weight, bias))
            and len(weight) <= _MAX_LAYER_NORM_WIDTH
            and 0 < input.numel() <= _MAX_SIZE
            and torch.is_autocast_enabled(input.device.type)  # past the float32 input layers
        ):
            arguments = weight.detach().contiguous(), bias.detach().contiguous(), eps
            return self._kernels.LayerNorm.apply(input.contiguous(), *arguments, torch.bfloat16)
        return F.layer_norm(input, normalized_shape, weight, bias, eps)


def _is_supported(x: Tensor) -> bool:
    return x.ndim == 4 and 0 < x.numel() <= _MAX_SIZE


def _are_parameters(*tensors: Tensor | None) -> bool:
    return all(tensor is None or isinstance(tensor, nn.Parameter) for tensor in tensors)


def _skip_if_activated(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return input if vars(input).pop(_IS_ACTIVATED, False) else function(input, *args, **kwargs)


def _multiply_without_promotion(input: Tensor, other: Any) -> Tensor:
    """Keep a layer scale from promoting all later activations to float32."""
    if isinstance(other, Tensor):
        small, large = sorted((input, other), key=Tensor.numel)
        if (small.dtype, large.dtype) == (torch.float32, torch.bfloat16):
            return large * small.to(large.dtype)
    return input.mul(other)
