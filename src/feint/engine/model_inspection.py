"""Infers a model's layers, cost and properties by tracing its clean forward pass."""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from feint.engine.converted_network import ConvertedNetwork, use_conversions
from feint.engine.device import move_scores
from feint.engine.function_overrides import ADDITIONS, OUTPUT_ACTIVATIONS
from feint.engine.microbatching import MicrobatchRunner
from feint.engine.model import get_batch_sizes
from feint.engine.model_state import ModelStateGuard, get_rng_states
from feint.errors import FeintError

_MAX_TRACED_INPUT_SIZE = 2**19  # elements
# Elements per microbatch in the largest activation, and in all activations together.
_CPU_ACTIVATION_LIMITS = 6_500_000, 10**8  # keeps each activation near the cache size
_ACCELERATOR_ACTIVATION_LIMITS = 2**27, 2**30  # for each `_ACCELERATOR_MEMORY_UNIT`
_ACCELERATOR_MEMORY_UNIT = 2**34  # bytes
_CONSTANT_TYPES = (
    *(int, float, str, NoneType, EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_ASSUMED_EXPANSION = 16  # largest activation over input size in a ResNet


@dataclass
class BatchNorm:
    """The arguments of `F.batch_norm` after its input."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    def compute_affine_map(self, input_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the scale and shift per channel that equal adding `input_bias` and normalizing."""
        scale = (self.running_var + self.eps).rsqrt()
        scale = scale if self.weight is None else scale * self.weight
        shift = -self.running_mean if input_bias is None else input_bias - self.running_mean
        return scale, scale * shift if self.bias is None else scale * shift + self.bias


@dataclass(eq=False, repr=False)
class Call:
    """A traced call, and the calls that read its output.

    Attributes:
        is_residual_addition: Whether it adds two tensors of one shape.
    """

    function: Any = None
    is_residual_addition: bool = False
    consumers: list["Call"] = field(default_factory=list)


@dataclass
class Layer:
    """A convolution or linear layer, and the batch norm that can be folded into it, if any.

    Attributes:
        call: Of the batch norm if there is one, and otherwise of the layer.
    """

    weight: Tensor
    bias: Tensor | None
    norm: BatchNorm | None = None
    call: Call = field(default_factory=Call)


class LayerTracer(TorchFunctionMode):
    """Records the forward pass over `batch_size` images inside this context, without altering it.

    Attributes:
        mac_count: Multiply-accumulate operations in `layers`, per image.
        max_activation_size, total_activation_size: Element counts per image.
        norm_calls: The call of each batch norm in eval mode, by the id of its running mean.
        call_counts: How often each torch function was called on a tensor.
        call_depths: Each function with one output per image, and the number of `layers` before it.
        calls: Each function and its arguments, with the address of each tensor that the pass did
            not create. Only CUDA graphs need it, so it is empty without `records_calls`.
    """

    def __init__(self, batch_size: int, records_calls: bool = False) -> None:
        self.batch_size, self._records_calls = batch_size, records_calls
        self.layers: list[Layer] = []
        self.mac_count, self.max_activation_size, self.total_activation_size = 0, 1, 1
        self.call_counts: Counter[Any] = Counter()
        self.call_depths: list[tuple[Any, int]] = []
        self.calls: list[Any] = []
        self.has_sparse_operand = False
        self._created_ids: set[int] = set()
        self._created_tensors: list[weakref.ref[Tensor]] = []
        self.norm_calls: dict[int, Call] = {}
        self._use_counts: Counter[int] = Counter()  # by the id of a weight or running mean
        self._following_norms: dict[Call, BatchNorm] = {}
        self._outputs: dict[int, tuple[Tensor, Call]] = {}  # the references prevent id reuse
        self._output_op: tuple[str, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if operands := list(_flatten_tensors([*args, *kwargs.values()])):
            self.call_counts[func] += 1
        returns_tensors = isinstance(output, Tensor | tuple) and not isinstance(output, torch.Size)
        if not (returns_tensors or func is Tensor.__setitem__):
            return output
        if self._records_calls:
            self.calls.append((func, self._describe_argument([*args, *kwargs.items()])))
            self._record_created_tensors(output, operands)
        call = Call(func)
        for tensor in operands:
            self.has_sparse_operand |= tensor.layout != torch.strided
            if id(tensor) in self._outputs:
                self._outputs[id(tensor)][1].consumers.append(call)
        if isinstance(output, Tensor) and args:
            self._record_call(call, args, kwargs, output)
        return output

    def add_input(self, images: Tensor) -> None:
        """Leave the address of `images` out of `calls`."""
        self._created_ids.add(id(images))

    def list_retained_addresses(self) -> list[int]:
        """The addresses of tensors that the pass created and the model keeps, as in a cache."""
        tensors = (reference() for reference in self._created_tensors)
        return [
            tensor.data_ptr()
            for tensor in tensors
            if tensor is not None and tensor.layout == torch.strided
        ]

    def _record_created_tensors(self, output: Any, operands: list[Tensor]) -> None:
        operand_ids = set(map(id, operands))
        for tensor in _flatten_tensors([output]):
            if id(tensor) not in operand_ids:
                self._created_ids.add(id(tensor))
                self._created_tensors.append(weakref.ref(tensor))

    def _describe_argument(self, value: Any) -> Any:
        """A value that a kernel would copy from the host compares unequal to everything."""
        if isinstance(value, Tensor):
            if id(value) in self._created_ids:
                return Tensor
            is_addressable = value.is_cuda and value.layout == torch.strided
            return (value.data_ptr(), value.shape, value.stride()) if is_addressable else object()
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        if isinstance(value, list | tuple):
            return [self._describe_argument(item) for item in value]
        return value if isinstance(value, _CONSTANT_TYPES) else object()

    def _record_call(self, call: Call, args: Any, kwargs: Any, output: Tensor) -> None:
        func, size = call.function, output.numel() // self.batch_size
        is_tracked = id(output) in self._outputs  # later calls read what an in-place call wrote
        if output.shape[:1] == (self.batch_size,):
            self.call_depths.append((func, len(self.layers)))
        if output.ndim and len(output) % self.batch_size == 0:
            self.max_activation_size = max(self.max_activation_size, size)
        if func in (F.conv2d, F.linear):
            self.total_activation_size += size
            self._output_op = "layer", output
            # A weight that is recomputed in each pass has no identity to look it up by.
            if len(args) > 1 and isinstance(args[1], nn.Parameter):
                bias = args[2] if len(args) > 2 else kwargs.get("bias")
                self.layers.append(Layer(args[1], bias, call=call))
                self._use_counts[id(args[1])] += 1
                self.mac_count += size * args[1].shape[1:].numel()
                is_tracked = output.ndim == 2 or func is F.conv2d
        elif func is F.batch_norm:
            norm = BatchNorm(*args[1:], **kwargs)
            self._use_counts[id(norm.running_mean)] += 1
            if is_tracked := not norm.training:
                self.norm_calls[id(norm.running_mean)] = call
                if id(args[0]) in self._outputs:
                    self._following_norms[self._outputs[id(args[0])][1]] = norm
        elif func in ADDITIONS and len(args) == 2 and not kwargs:
            shapes = {getattr(operand, "shape", None) for operand in args}
            call.is_residual_addition = len(shapes) == 1
            is_tracked |= call.is_residual_addition
        elif func in OUTPUT_ACTIVATIONS:
            self._output_op = OUTPUT_ACTIVATIONS[func], output
        if is_tracked:
            self._outputs[id(output)] = output, call

    def finish_trace(self, scores: Tensor) -> str | None:
        """Find the foldable batch norms, and name the operation that produced `scores`."""
        # A weight that several calls share has no single set of consumers.
        self.norm_calls |= {key: Call() for key in self.norm_calls if self._use_counts[key] > 1}
        for layer in self.layers:
            norm, consumers = self._following_norms.get(layer.call), layer.call.consumers
            if self._use_counts[id(layer.weight)] > 1:
                layer.call = Call()
            elif norm and len(consumers) == self._use_counts[id(norm.running_mean)] == 1:
                layer.norm, layer.call = norm, consumers[0]
        self._outputs.clear()
        # An exported graph calls ATen operators. Its batch may be padded or split, and then the
        # input of the last operation does not match the scores row for row.
        is_exported = any(getattr(func, "namespace", None) == "aten" for func in self.call_counts)
        output_op, self._output_op = self._output_op, None
        if output_op is None or is_exported:
            return None
        name, output = output_op
        is_scores = output.numel() == scores.numel() and torch.allclose(
            output.to(scores).flatten(), scores.flatten(), rtol=0, atol=0, equal_nan=True
        )
        # An in-place `sigmoid_` modifies both tensors, so their equality proves nothing.
        return name if is_scores and not self.call_counts[Tensor.sigmoid_] else None


def _flatten_tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _flatten_tensors(value)


@dataclass(frozen=True)
class ModelProperties:
    """What the clean pass shows about a model.

    Attributes:
        output_op: The operation that produces the scores: "layer", "softmax", "log_softmax",
            "sigmoid", or None if it was not recognized.
        round_off: The change of a logit between batch sizes, relative to the largest logit.
    """

    trace: LayerTracer = field(default_factory=lambda: LayerTracer(0))
    output_op: str | None = None
    is_stochastic: bool = False
    round_off: float = 0.0

    @property
    def called_functions(self) -> list[object]:
        return list(self.trace.call_counts)


def inspect_model(
    runner: MicrobatchRunner, guard: ModelStateGuard, images: Tensor
) -> tuple[Tensor, ModelProperties]:
    """Trace the clean pass of the first images, configure `runner`, and return their scores."""

    def run_traced(microbatch: Tensor, _: slice) -> tuple[Tensor, LayerTracer, str | None]:
        trace = LayerTracer(len(microbatch), records_calls=device.type == "cuda")
        has_gradients = runner.model.access == "gradients"
        with guard.register_called_modules(), use_conversions(has_gradients), trace:
            trace.add_input(microbatch)
            scores = runner.model.forward(runner.copy_input(microbatch, runner.memory_format))
        output_op = trace.finish_trace(scores)
        if has_gradients and any(isinstance(module, ConvertedNetwork) for module in guard.modules):
            # The trace is of the conversion, but the clean scores must be the original's.
            scores = runner.model.forward(runner.copy_input(microbatch, runner.memory_format))
        return move_scores(scores, device), trace, output_op

    device, image_size = runner.device, images[0].numel()
    max_size = max(1, _MAX_TRACED_INPUT_SIZE // image_size)
    runner.microbatch_size = min(max_size, runner.model.max_batch or max_size)
    traced, rng_states = images[: runner.microbatch_size], get_rng_states(device)
    try:
        passes = runner.map_microbatches(
            run_traced, traced, torch.arange(len(traced), device=device)
        )
    except FeintError:
        raise
    except Exception as error:
        _check_exported_modules(guard)
        raise FeintError(
            f"The model fails on images of shape {tuple(images.shape[1:])} (channels, height, "
            f"width), in a batch of {len(traced)}: {error}"
        ) from error
    # A pass that initializes CUDA appends that generator's state.
    is_stochastic = rng_states != get_rng_states(device)[: len(rng_states)]
    scores, (_, trace, output_op) = torch.cat([scores for scores, _, _ in passes]), passes[0]
    if len(passes) == 1:  # otherwise an out-of-memory error has set the size
        runner.microbatch_size = _select_microbatch_size(runner, trace, image_size)
    runner.has_recurrent_layer = _has_recurrent_layer(trace, guard)
    epsilon = max(torch.finfo(dtype).eps for dtype in (scores.dtype, runner.dtype or images.dtype))
    round_off = epsilon * (2 if epsilon > 1e-4 else 64)  # half precision accumulates in float32
    return scores, ModelProperties(trace, output_op, is_stochastic, round_off)


def _select_microbatch_size(runner: MicrobatchRunner, trace: LayerTracer, image_size: int) -> int:
    is_cpu, max_batch = runner.device.type == "cpu", runner.model.max_batch
    max_size, total_size = _CPU_ACTIVATION_LIMITS if is_cpu else _ACCELERATOR_ACTIVATION_LIMITS
    if runner.device.type == "cuda":
        memory = torch.cuda.get_device_properties(runner.device).total_memory
        factor = min(max(memory // _ACCELERATOR_MEMORY_UNIT, 1), 4)
        max_size, total_size = max_size * factor, total_size * factor
    if trace.layers:
        size = min(max_size // trace.max_activation_size, total_size // trace.total_activation_size)
    else:  # the activations of an opaque model are unknown
        size = max_size // (image_size if max_batch else _ASSUMED_EXPANSION * image_size)
    return max(1, min(size, max_batch or size))


def _check_exported_modules(guard: ModelStateGuard) -> None:
    """Reject an export with restricted batch sizes, unless a `Model` pads its batches."""
    if any(getattr(module, "batch_sizes", None) for module in guard.modules):
        return
    for sizes in filter(None, map(get_batch_sizes, guard.modules)):
        raise FeintError(
            "The model calls a torch.export module that accepts only batch sizes from "
            f"{sizes[0]} to {sizes[-1]}. Call feint.Model(module) instead, which pads and "
            "splits batches, or export it with a dynamic batch dimension."
        )


def _has_recurrent_layer(trace: LayerTracer, guard: ModelStateGuard) -> bool:
    """The trace contains operators such as `lstm` and `lstm.input`, except inside TorchScript."""
    names = {getattr(func, "__name__", "").partition(".")[0] for func in trace.call_counts}
    return bool(names & {"lstm", "gru", "rnn_tanh", "rnn_relu"}) or any(
        module.original_name in ("LSTM", "GRU", "RNN")
        for module in guard.modules
        if isinstance(module, torch.jit.ScriptModule)
    )
