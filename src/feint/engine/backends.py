"""The ways to run a model during a search: eager, with optimized weights, or as a graph.

A backend is selected from the trace, the hardware and a comparison with the unmodified model.
Timings are never used, so runs are reproducible.
"""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.engine import fusion
from feint.engine.cuda_graphs import CapturedPass
from feint.engine.device import has_bfloat16, is_out_of_memory
from feint.engine.function_overrides import Overrides
from feint.engine.microbatching import MicrobatchRunner
from feint.engine.model import Model
from feint.engine.model_inspection import LayerTracer
from feint.engine.model_state import PARALLEL_WRAPPERS, ModelStateGuard
from feint.engine.optimized_weights import OptimizedWeights, WeightBuffers
from feint.engine.surrogate_gradients import build_surrogate_overrides
from feint.errors import FeintError

logger = logging.getLogger(__name__)

Forward = Callable[[Tensor, Overrides], Tensor]
"""Maps images and function overrides to logits."""
LossFunction = Callable[[Tensor], Tensor]
"""Maps logits of shape (batch, classes) to losses of shape (batch,)."""

COMPILER: Any = "inductor"
"""The `backend` argument of `torch.compile`."""

_MIN_PADDED_SIZE = 16
_MIN_CAPTURED_SIZE = 8
# Activation elements per pass. Above it the kernels outlast their launches, and a graph would only
# hold on to memory.
_MAX_CAPTURED_ACTIVATIONS = 2**29
_VALIDATION_IMAGE_COUNT = 4
_TOLERANCES = {torch.bfloat16: 0.05, torch.float32: 1e-3}  # relative to the range of the scores


@dataclass
class BackendCache:
    """What is reused between calls on one module. It holds no reference to the module.

    Attributes:
        signature: A summary of the trace for which the other attributes were built.
        graphs: Compiled functions, by padded batch size and kind of pass.
        captures: CUDA graphs, likewise. None stands for a failed capture.
        capture_signature: The calls and addresses that `captures` replay.
    """

    signature: Any = None
    weight_buffers: WeightBuffers = field(default_factory=dict)
    graphs: dict[Any, Callable[..., Any]] = field(default_factory=dict)
    captures: dict[Any, CapturedPass | None] = field(default_factory=dict)
    capture_signature: Any = None


class EagerBackend:
    """Runs the model's own code and weights. The other backends extend it.

    Attributes:
        allows_tf32: Whether search passes run under `enable_tf32`.
        max_padded_size: The largest batch that `run_graph` pads.
    """

    description = "eager"
    weight_dtype: torch.dtype | None = None
    overrides: Overrides = {}  # noqa: RUF012
    allows_tf32 = False
    max_padded_size = 0

    def __init__(self, runner: MicrobatchRunner, reason: str = "") -> None:
        self.runner = runner
        self.description += reason and f" ({reason})"

    def compute_scores(self, images: Tensor, overrides: Overrides) -> Tensor:
        return self.runner.compute_scores(images, overrides)

    def run_graph(
        self,
        forward: Forward,
        images: Tensor,
        compute_loss: LossFunction | None = None,
        temperatures: Tensor | None = None,
    ) -> tuple[Tensor, ...] | None:
        """Return the logits, plus any loss and gradient. None means: run eagerly."""
        return None


class OptimizedWeightsBackend(EagerBackend):
    """Runs the model's code on `OptimizedWeights`, refreshed from its current parameters.

    Batches of up to `max_padded_size` rows are padded and replayed as CUDA graphs.

    Args:
        kernels: From `fusion.load_kernels`, to fuse the layers between the convolutions.
    """

    def __init__(
        self,
        runner: MicrobatchRunner,
        trace: LayerTracer,
        dtype: torch.dtype,
        cache: BackendCache,
        kernels: Any = None,
    ) -> None:
        super().__init__(runner)
        self._weights = OptimizedWeights(trace.layers, dtype, cache.weight_buffers)
        self.weight_dtype, self.overrides = dtype, self._weights.overrides
        self.description = f"optimized weights ({str(dtype).removeprefix('torch.')})"
        self.allows_tf32 = runner.device.type == "cuda" and dtype == torch.bfloat16
        self._cache, self._fused_layers = cache, kernels and fusion.FusedLayers(kernels, trace)
        self.description += ", fused kernels" if kernels else ""

    def compute_scores(self, images: Tensor, overrides: Overrides) -> Tensor:
        # BPDA and the caller's own overrides read or replace the outputs of single layers.
        is_observed = F.conv2d in overrides or torch.overrides.has_torch_function((images,))
        fused = self._weights.fused_layers = None if is_observed else self._fused_layers
        if fused:
            fused.other_overrides, overrides = overrides, {**fused.overrides, **overrides}
        with self._weights.scope_autocast():
            return self.runner.compute_scores(images, {**self.overrides, **overrides})

    def run_graph(
        self,
        forward: Forward,
        images: Tensor,
        compute_loss: LossFunction | None = None,
        temperatures: Tensor | None = None,
    ) -> tuple[Tensor, ...] | None:
        if len(images) > self.max_padded_size or torch.overrides.has_torch_function((images,)):
            return None

        def run_forward(images: Tensor, temperatures: Tensor | None = None) -> Tensor:
            return forward(images, build_surrogate_overrides(temperatures))

        inputs = [images] if temperatures is None else [images, temperatures]
        size = min(_round_up_batch_size(len(images)), self.runner.microbatch_size)
        key = self.weight_dtype, size, compute_loss is None, *(part.shape[1:] for part in inputs)
        if key not in (captures := self._cache.captures):
            padded = [_pad_rows(part, size) for part in inputs]
            try:
                captures[key] = CapturedPass(run_forward, padded, compute_loss is not None)
            except Exception as error:  # the eager pass raises it again if the model is at fault
                if is_out_of_memory(error):
                    raise
                logger.info("Running without a CUDA graph, because its capture failed: %s", error)
                captures[key] = None
        if (capture := captures[key]) is None:
            return None
        return capture.replay(inputs, compute_loss and partial(_run_loss, compute_loss))


def _round_up_batch_size(row_count: int) -> int:
    """Round up to a power of two or, above 64, to one of two sizes for each power of two."""
    power = max(_MIN_CAPTURED_SIZE, 1 << (row_count - 1).bit_length())
    return power * 3 // 4 if 64 < row_count <= power * 3 // 4 else power


def get_max_captured_size(trace: LayerTracer) -> int:
    """Return the largest batch that is worth replaying as a CUDA graph."""
    return _MAX_CAPTURED_ACTIVATIONS // trace.total_activation_size


def describe_captured_pass(guard: ModelStateGuard, trace: LayerTracer) -> Any:
    """Return what a CUDA graph of the model depends on, or None if a replay would be wrong.

    A replay runs no Python code, so it would skip hooks and other side effects.
    """
    if not is_fully_traced(guard) or _wraps_function(guard.modules):
        return None
    parameter_addresses = [tensor.data_ptr() for tensor in guard.modules[0].parameters()]
    return trace.calls, trace.list_retained_addresses(), parameter_addresses


def is_fully_traced(guard: ModelStateGuard) -> bool:
    """Whether no hook, assigned attribute or TorchScript module can read an activation."""
    is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in guard.modules)
    return not (is_scripted or guard.has_side_effects())


def _wraps_function(modules: list[nn.Module]) -> bool:
    return any(
        isinstance(module, Model) and not isinstance(module.net, nn.Module) for module in modules
    )


def select_optimized_backend(
    runner: MicrobatchRunner,
    guard: ModelStateGuard,
    trace: LayerTracer,
    cache: BackendCache,
    images: Tensor,
    scores: Tensor,
) -> EagerBackend:
    """Return the fastest backend that reproduces the `scores` of the first images.

    The comparison also runs with a warm `cache`, so that query counts do not depend on the cache.
    """
    if not trace.layers:
        return EagerBackend(runner, "no layers traced")
    if trace.has_sparse_operand:  # most sparse kernels have no bfloat16 backward pass
        return EagerBackend(runner, "the model has sparse tensors")
    if any(layer.weight.dtype != torch.float32 for layer in trace.layers):
        return EagerBackend(runner, "the weights are not float32")
    expected = scores[:_VALIDATION_IMAGE_COUNT]
    scale = expected.max() - expected.min() if expected.shape[1] > 1 else expected.abs().max()
    for dtype in [torch.bfloat16] * has_bfloat16(runner.device) + [torch.float32]:
        kernels = fusion.load_kernels(runner.device) if dtype == torch.bfloat16 else None
        kernels = kernels if kernels and is_fully_traced(guard) else None
        backend = OptimizedWeightsBackend(runner, trace, dtype, cache, kernels)
        runner.queries[: len(expected)] += 1
        try:
            max_error = (backend.compute_scores(images[: len(expected)], {}) - expected).abs().max()
        except (RuntimeError, TypeError, MemoryError, AssertionError, ValueError) as error:
            reason = f"{backend.description} raised {type(error).__name__}"
        else:
            if max_error <= _TOLERANCES[dtype] * scale:
                # It speeds up a CPU's reference passes. cuDNN's float32 kernels are channels-first.
                calls = trace.call_counts
                if images.is_cpu and calls[F.batch_norm] and not calls[Tensor.view]:
                    runner.memory_format = torch.channels_last
                return backend
            reason = f"{backend.description} changed the logits"
        logger.info("Falling back: %s", reason)
    cache.weight_buffers.clear()
    cache.captures.clear()
    return EagerBackend(runner, reason)


def compute_input_gradient(
    forward: Forward,
    images: Tensor,
    differentiate: Callable[[Tensor], tuple[Tensor, Tensor]],
    temperatures: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits, the loss and the input gradient. It is pure, and compiles as one graph.

    Args:
        forward: For example `PreparedModel.compute_search_logits`.
        images: Shape (batch, channels, height, width).
        differentiate: Maps the logits to the loss per row and its gradient with respect to them.
            For a traceable loss, use `partial(differentiate_loss, compute_loss)`.
        temperatures: Of the surrogate gradients, shape (batch, nonsmooth operations).
    """
    overrides = build_surrogate_overrides(temperatures)
    logits, backward, *_ = torch.func.vjp(lambda inputs: forward(inputs, overrides), images)
    loss, logit_gradient = differentiate(logits)
    return logits, loss, backward(logit_gradient)[0]


def differentiate_loss(compute_loss: LossFunction, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss per row, and its gradient with respect to `logits`."""
    loss, backward, *_ = torch.func.vjp(compute_loss, logits)
    return loss, backward(torch.ones_like(loss))[0]


def backpropagate(outputs: Tensor, inputs: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the gradient of the weighted sum of `outputs`, or zeros if autograd finds no path."""
    if not outputs.requires_grad:
        return torch.zeros_like(inputs)
    weights = torch.ones_like(outputs) if weights is None else weights
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)[0]


def _run_loss(compute_loss: LossFunction, logits: Tensor) -> tuple[Tensor, Tensor]:
    """As `differentiate_loss`, for a loss that need not be traceable."""
    with torch.enable_grad():
        inputs = logits.detach().requires_grad_()
        loss = compute_loss(inputs)
    return loss.detach().to(logits.dtype), backpropagate(loss, inputs)


def _differentiate_padded(compute_loss: LossFunction, row_count: int, logits: Tensor) -> Any:
    return tuple(
        _pad_rows(part, len(logits)) for part in _run_loss(compute_loss, logits[:row_count])
    )


_loss_callback: ContextVar[Callable[[Tensor], tuple[Tensor, Tensor]]] = ContextVar("loss_callback")


# As a custom operator, the loss is one opaque node of the graph. Tracing it instead would recompile
# the model for each loss, and for each number of rows in the labels that the loss captures.
@torch.library.custom_op("feint::differentiate_loss", mutates_args=())
def _call_loss(logits: Tensor) -> tuple[Tensor, Tensor]:
    return _loss_callback.get()(logits)


_call_loss.register_fake(
    lambda logits: (logits.new_empty(logits.shape[0]), logits.new_empty(logits.shape))
)


def _compute_logits(forward: Forward, images: Tensor, overrides: Overrides) -> tuple[Tensor]:
    return (forward(images, overrides),)


def _pad_rows(tensor: Tensor, size: int) -> Tensor:
    """Return a contiguous copy with `size` rows, which repeats the last row."""
    return torch.cat(
        [tensor, tensor[-1:].expand(size - len(tensor), *tensor.shape[1:])]
    ).contiguous()


class CompiledBackend(EagerBackend):
    """Runs the forward pass and the input gradient as one `torch.compile` graph.

    The weights are inputs of the graph, and PyTorch's guards detect changed attributes and
    submodules. Batches are padded to a power of two if `runner.is_padded`.
    """

    description = "compiled"

    def __init__(self, runner: MicrobatchRunner, cache: BackendCache) -> None:
        super().__init__(runner)
        self._graphs, self._has_failed = cache.graphs, False
        self._loss_thread = ThreadPoolExecutor(1)

    def run_graph(
        self,
        forward: Forward,
        images: Tensor,
        compute_loss: LossFunction | None = None,
        temperatures: Tensor | None = None,
    ) -> tuple[Tensor, ...] | None:
        # Under the caller's own overrides, the loss may depend on intermediate activations.
        if self._has_failed or torch.overrides.has_torch_function((images,)):
            return None
        size = row_count = len(images)
        if self.runner.is_padded:
            size = max(_MIN_PADDED_SIZE, 2 ** (row_count - 1).bit_length())
            size = min(size, self.runner.microbatch_size)
        temperatures = None if temperatures is None else _pad_rows(temperatures, size)
        differentiate = compute_loss and partial(_differentiate_padded, compute_loss, row_count)
        try:
            with torch.compiler.set_stance("default"):
                outputs = self._run_pass(
                    forward, _pad_rows(images, size), differentiate, temperatures
                )
        except Exception as error:  # the eager pass raises it again if the model is at fault
            if is_out_of_memory(error):
                raise
            logger.warning("Falling back to eager, because compilation failed: %s", error)
            self.description = f"eager (compilation raised {type(error).__name__})"
            self._has_failed = True
            return None
        return tuple(output[:row_count] for output in outputs)

    def _run_pass(
        self, forward: Forward, images: Tensor, differentiate: Any, temperatures: Any
    ) -> Any:
        if not differentiate:
            return self._call_compiled(_compute_logits, forward, images, {})
        stream = None if images.is_cpu else torch.accelerator.current_stream(images.device)

        def call_in_thread(logits: Tensor) -> Any:
            """PyTorch disables autograd and view tracking in a thread that runs an operator."""
            if stream:
                self._loss_thread.submit(torch.accelerator.set_stream, stream)
            return self._loss_thread.submit(differentiate, logits).result()

        token = _loss_callback.set(call_in_thread)
        try:
            return self._call_compiled(
                compute_input_gradient, forward, images, _call_loss, temperatures
            )
        finally:
            _loss_callback.reset(token)

    def _call_compiled(self, function: Any, forward: Forward, images: Tensor, *args: Any) -> Any:
        key = function, len(images), args[-1] is None
        if key in self._graphs:
            with suppress(Exception):  # such as the recompilation limit, which a new copy resets
                return self._graphs[key](forward, images, *args)
        # PyTorch stores graphs on the code object and limits their number, so each key gets a copy.
        copy = FunctionType(function.__code__.replace(), globals())
        self._graphs[key] = torch.compile(copy, backend=COMPILER, fullgraph=True, dynamic=False)
        return self._graphs[key](forward, images, *args)


class UserCompiledBackend(CompiledBackend):
    """Runs the modules that the user has compiled, with the user's own compiler options."""

    description = "compiled (by the user)"

    def _run_pass(
        self, forward: Forward, images: Tensor, differentiate: Any, temperatures: Any
    ) -> Any:
        if not differentiate:
            return (forward(images, {}),)
        with ExitStack() as stack, torch.enable_grad():
            # Otherwise the compiled backward pass also computes the gradients of the weights.
            for parameter in self.runner.model.parameters():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
            logits = forward(images.requires_grad_(), build_surrogate_overrides(temperatures))
            loss, logit_gradient = differentiate(logits)
            return logits.detach(), loss, backpropagate(logits, images, logit_gradient)


def select_compiled_backend(
    runner: MicrobatchRunner,
    modules: list[nn.Module],
    cache: BackendCache,
    is_metered: bool,
    is_full_precision: bool,
) -> CompiledBackend | str:
    """Return a compiled backend, or else why it cannot be used ("" if none was requested)."""
    requested = os.environ.get("FEINT_BACKEND") or "auto"
    if requested not in ("auto", "compiled"):
        raise FeintError(f"FEINT_BACKEND must be 'auto' or 'compiled', not {requested!r}.")
    # PyTorch has no public test for `torch.compile(module)` or for `module.compile()`.
    is_user_compiled = any(
        type(module).__name__ == "OptimizedModule" or vars(module).get("_compiled_call_impl")
        for module in modules
    )
    if not is_user_compiled and (requested == "auto" or is_full_precision):
        return ""
    if any(isinstance(module, PARALLEL_WRAPPERS) for module in modules):
        return "the model has a data-parallel wrapper"
    if _wraps_function(modules):
        return "the model is a function"
    runner.is_padded = runner.model.access == "gradients" and not is_metered
    if is_user_compiled:  # without padding, PyTorch makes the batch dimension dynamic
        return UserCompiledBackend(runner, cache)
    return CompiledBackend(runner, cache) if runner.is_padded else "queries are metered"
