"""Frozen channels-last weights with folded batch norms, which replace a model's during a pass.

They are substituted by function overrides, so they work with any forward code and need neither a
graph capture nor a `deepcopy` of the model.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.engine import frozen_layers
from feint.engine.function_overrides import Overrides, to_pair
from feint.engine.fusion import FusedLayers
from feint.engine.model_inspection import BatchNorm, Layer

WeightBuffers = dict[tuple[Any, ...], dict[Any, Tensor]]
"""Storage for optimized weights, by layer index, dtypes, shape and device. It never aliases the
model's tensors, and keeps its addresses for CUDA graphs."""

_MAX_IMAGE_CHANNELS = 4  # an activation with at most this many channels is treated as an image
_MAX_POLYPHASE_CHANNELS = 16


class _OptimizedLayer:
    """Writes the current weights of `layer`, with its batch norm folded in, to `buffers`."""

    def __init__(
        self,
        layer: Layer,
        dtype: torch.dtype,
        output_dtype: torch.dtype,
        buffers: dict[Any, Tensor],
    ) -> None:
        self._buffers, self.output_dtype, self.call = buffers, output_dtype, layer.call
        weight, bias = layer.weight.detach(), layer.bias
        if norm := layer.norm:
            scale, bias = norm.compute_affine_map(bias)
            weight = weight * scale.view(-1, *[1] * (weight.ndim - 1))
        if norm or weight.ndim == 4 or weight.dtype != dtype:
            weight = self._store("weight", weight, dtype)
        # The forward pass may compute the bias, which then has a new address in each trace.
        self.weight, self.bias = weight, None if bias is None else self._store("bias", bias, dtype)
        self._phases: dict[int, Tensor] = {}
        for stride in [key for key in buffers if isinstance(key, int)]:  # a graph may read them
            self.get_phase_kernels(stride)

    def get_phase_kernels(self, stride: int) -> Tensor:
        if stride not in self._phases:
            kernels = frozen_layers.build_phase_kernels(self.weight, stride)
            self._phases[stride] = self._store(stride, kernels, self.output_dtype)
        return self._phases[stride]

    def _store(self, key: str | int, values: Tensor, dtype: torch.dtype) -> Tensor:
        if key not in self._buffers:
            layout = torch.channels_last if values.ndim == 4 else torch.contiguous_format
            self._buffers[key] = torch.empty_like(values, dtype=dtype, memory_format=layout)
        return self._buffers[key].copy_(values)


class OptimizedWeights:
    """Function overrides that run the traced `layers` in `dtype`.

    bfloat16 has 8 significant bits, which would erase a small perturbation and round the logits.
    The layers that read an image, and the last layer, therefore stay in float32.

    Args:
        buffers: Storage to reuse, which is extended as needed. Its values are overwritten.

    Attributes:
        fused_layers: If set, it adds the convolutions' biases and runs the other batch norms.
    """

    @torch.no_grad()
    def __init__(self, layers: list[Layer], dtype: torch.dtype, buffers: WeightBuffers) -> None:
        self.dtype, self._device_type = dtype, layers[0].weight.device.type
        self.fused_layers: FusedLayers | None = None
        self._folded_norms = {id(layer.norm.running_mean) for layer in layers if layer.norm}
        self._layers: dict[int, _OptimizedLayer] = {}
        outputs_image = True
        for index, layer in enumerate(layers):
            weight, is_last, is_conv = layer.weight, layer is layers[-1], layer.weight.ndim == 4
            # One input channel could also be a depthwise convolution inside the network.
            reads_image = outputs_image or (is_conv and weight.shape[1] == 3)
            outputs_image = reads_image and len(weight) <= _MAX_IMAGE_CHANNELS
            weight_dtype = torch.float32 if reads_image or is_last else dtype
            output_dtype = torch.float32 if outputs_image or is_last else dtype
            dtypes = weight_dtype, output_dtype
            storage = buffers.setdefault((index, dtypes, weight.shape, weight.device), {})
            self._layers[id(weight)] = _OptimizedLayer(layer, *dtypes, storage)

    @property
    def overrides(self) -> Overrides:
        return {
            F.conv2d: self._run_conv2d,
            F.linear: self._run_linear,
            F.batch_norm: self._run_batch_norm,
            F.scaled_dot_product_attention: frozen_layers.run_attention,
            Tensor.view: frozen_layers.view_or_reshape,
        }

    def scope_autocast(self) -> torch.autocast:
        """The context for a pass. The layers enable autocast for the operations between them."""
        return torch.autocast(self._device_type, torch.bfloat16, enabled=False, cache_enabled=False)

    def _set_autocast(self, dtype: torch.dtype) -> None:
        if self.dtype != torch.float32:
            torch.set_autocast_enabled(self._device_type, dtype != torch.float32)

    def _run_conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if (layer := self._layers.get(id(weight))) is None:
            return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
        weight, stride, fused = layer.weight, to_pair(stride), self.fused_layers
        bias = None if fused else layer.bias
        self._set_autocast(weight.dtype)
        output: Tensor
        is_regular = to_pair(dilation) == (1, 1) and not isinstance(padding, str)
        if is_regular and groups == 1 and self._prefers_polyphase(weight, stride):
            phases = layer.get_phase_kernels(stride[0])
            arguments = input, weight, bias, phases, stride[0], to_pair(padding)
            output = frozen_layers.PolyphaseConv2d.apply(*arguments)
        elif (
            fused
            and is_regular
            and (stride, input.ndim) == ((1, 1), 4)
            and weight.shape == (groups, 1, *(2 * size + 1 for size in to_pair(padding)))
        ):
            output = frozen_layers.DepthwiseConv2d.apply(input.to(weight.dtype), weight, padding)
        else:
            output = F.conv2d(
                input.to(weight.dtype), weight, bias, stride, padding, dilation, groups
            )
        self._set_autocast(layer.output_dtype)
        output = output.to(layer.output_dtype)
        return fused.add_bias(output, layer.bias, layer.call) if fused else output

    def _prefers_polyphase(self, weight: Tensor, stride: tuple[int, int]) -> bool:
        reads_image, is_strided = weight.shape[1] <= _MAX_IMAGE_CHANNELS, stride[0] > 1
        if not stride[0] == stride[1] <= weight.shape[2]:
            return False
        if self._device_type == "cuda":
            return reads_image and is_strided
        has_few_channels = weight.shape[1] <= _MAX_POLYPHASE_CHANNELS
        return self._device_type == "cpu" and has_few_channels and (is_strided or reads_image)

    def _run_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if (layer := self._layers.get(id(weight))) is None:
            return F.linear(input, weight, bias)
        self._set_autocast(layer.weight.dtype)
        output = F.linear(input.to(layer.weight.dtype), layer.weight, layer.bias)
        self._set_autocast(layer.output_dtype)
        return output.to(layer.output_dtype)

    def _run_batch_norm(self, input: Tensor, running_mean: Any, *args: Any, **kwargs: Any) -> Any:
        if id(running_mean) in self._folded_norms:
            return input
        if fused := self.fused_layers:
            output = fused.run_batch_norm(input, BatchNorm(running_mean, *args, **kwargs))
            if output is not None:
                return output
        return F.batch_norm(input, running_mean, *args, **kwargs)
