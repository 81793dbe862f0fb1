"""The interface to a model for logits and input gradients, and the cache behind it."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError

from feint.engine import backends, surrogate_gradients
from feint.engine.backends import BackendCache, CompiledBackend, EagerBackend
from feint.engine.bpda import BPDA, HeadRecorder
from feint.engine.consistency import SHAPE_ERRORS, ConsistencyCheck, build_state_error
from feint.engine.converted_network import use_conversions
from feint.engine.device import (
    disable_backend,
    disable_tf32,
    enable_tf32,
    has_bfloat16,
    retain_freed_memory,
    use_deterministic_cudnn,
)
from feint.engine.function_overrides import LogitRecorder, Overrides
from feint.engine.microbatching import MicrobatchRunner, concatenate_parts
from feint.engine.model import MULTI_LABEL, Model
from feint.engine.model_inspection import ModelProperties, inspect_model
from feint.engine.model_state import ModelStateGuard, isolate_model
from feint.engine.outputs import (
    ScoreKind,
    find_masking_level,
    infer_multi_label_kind,
    infer_output_kind,
    to_logits,
)
from feint.engine.preprocessor import Preprocessor
from feint.engine.surrogate_gradients import NONSMOOTH_OPS

logger = logging.getLogger(__name__)

Precision = Literal["auto", "full"]
T = TypeVar("T")

Objective = Callable[[Tensor, slice], Tensor]
"""Maps the logits of a microbatch, and its slice of the batch, to one loss per row."""

_MIN_QUERIES_FOR_OPTIMIZATION = 10  # validation costs a shard's first images up to two queries
_MIN_QUERIES_FOR_EARLY_CHECK = 4  # a clean pass, the check, one step and its verification
_MIN_BATCH_MACS = 2**24  # for a smaller shard, optimizing the weights costs more than it saves
# For a smaller pass, oneDNN takes longer to generate its kernels for the batch size than they save.
_MAX_SMALL_ROWS, _MAX_SMALL_MACS = 12, 2**25
_MIN_FORWARD_MACS = 2**21  # per image; below it, float32 weights speed up only the backward pass

_caches: WeakKeyDictionary[nn.Module, BackendCache] = WeakKeyDictionary()


class PreparedModel:
    """Runs a model and counts its queries. Create it with `prepare_model`.

    `compute_reference_logits` runs the unmodified model eagerly. The other passes use the selected
    backend, so their results are approximate and only guide a search.

    The backend's weight buffers and compiled graphs are cached for as long as the user's module
    lives. `start_shard` traces the clean pass to check that they still apply, and refreshes the
    weights, so a warm cache changes neither results nor query counts.

    Attributes:
        bpda: The operations whose derivative is replaced in the backward pass.
        uses_head_logits: Whether search logits are the classifier head's output.
        preprocessor: If set, all methods take source images, and return gradients for them.
            Reference passes run the real preprocessing, and search passes its copy.
    """

    def __init__(
        self,
        model: Model,
        guard: ModelStateGuard,
        device: torch.device,
        precision: Precision,
        allows_validation: bool,
        max_queries: int | None = None,
    ) -> None:
        self.model, self.device, self.precision = model, device, precision
        self.properties, self.bpda, self.uses_head_logits = ModelProperties(), BPDA(), False
        self.output_kind: ScoreKind = model.outputs or "logits"
        self.guard, self._allows_validation = guard, allows_validation
        self._max_queries = math.inf if max_queries is None else max_queries
        self._runner = MicrobatchRunner(model, device)
        self._backend = self._eager_backend = EagerBackend(self._runner)
        self._cache = BackendCache()
        self._cache_key: nn.Module | None = None
        self._pending_check: tuple[ConsistencyCheck, Tensor] | None = None
        self._masking_level: float | None = None
        self._allows_surrogates = True
        self.preprocessor: Preprocessor | None = None

    @property
    def queries(self) -> Tensor:
        return self._runner.queries

    @property
    def current_rows(self) -> slice:
        return self._runner.current_rows

    @property
    def class_count(self) -> int:
        return self._runner.class_count

    @property
    def backend_description(self) -> str:
        """The backend, and the reason for a fallback, such as "eager (precision='full')"."""
        return self._backend.description

    @property
    def weight_dtype(self) -> torch.dtype | None:
        """The dtype of the optimized weights, or None if the backend uses the model's own."""
        return self._backend.weight_dtype

    @property
    def is_low_precision(self) -> bool:
        """Whether search logits are computed in bfloat16 or TF32, with few significant digits."""
        return self.weight_dtype == torch.bfloat16 or self._backend.allows_tf32

    @property
    def has_nonsmooth_ops(self) -> bool:
        return any(op in self.properties.trace.call_counts for op in NONSMOOTH_OPS)

    @property
    def has_vector_outputs(self) -> bool:
        """Whether the outputs are embeddings or the scores of independent labels."""
        return self.model.outputs == "embeddings" or self.model.problem_type == MULTI_LABEL

    @property
    def uses_internal_logits(self) -> bool:
        """Whether search logits come from inside the model, such as the input of its softmax."""
        return self.uses_head_logits or self.properties.output_op not in (None, "layer")

    def use_float32(self) -> AbstractContextManager[None]:
        """Inside this context, search passes have float32 accuracy."""
        return self._use_backend(self._float32_backend) if self.is_low_precision else nullcontext()

    def start_shard(self, images: Tensor) -> Tensor:
        """Reset the query counts, select the backend, and return the reference logits."""
        images = self._compute_exact_inputs(images)
        runner, index = self._runner, torch.arange(len(images), device=self.device)
        runner.queries, runner.is_padded = torch.zeros_like(index), False
        scores, self.properties = inspect_model(runner, self.guard, images)
        checked_rows = runner.largest_microbatch
        self._acquire_cache(images)
        self._backend = self._select_backend(images, scores)
        logger.info("Backend for %s: %s", self.model.name, self.backend_description)
        if (start := len(scores)) < len(images):
            try:
                remaining_scores = runner.compute_reference_scores(images[start:], index[start:])
                scores = torch.cat([scores, remaining_scores])
            except SHAPE_ERRORS as error:
                if self.guard.find_changed_tensors():
                    raise build_state_error(self.guard, error) from error
                raise
            rows = runner.largest_microbatch
            checked_rows = max(checked_rows, range(start + rows.start, start + rows.stop), key=len)
        declared, output_op = self.model.outputs, self.properties.output_op
        if self.model.problem_type == MULTI_LABEL and declared != "embeddings":
            self.output_kind = infer_multi_label_kind(scores, declared, output_op)
        else:
            self.output_kind = declared or infer_output_kind(scores, output_op)
        has_class_logits = self.output_kind == "logits" and not self.has_vector_outputs
        self._masking_level = find_masking_level(scores) if has_class_logits else None
        logits = to_logits(scores, self.output_kind, self._masking_level)
        if self._allows_validation and not self.properties.is_stochastic:
            self._pending_check = self._build_check(images, checked_rows), logits
            if self._max_queries >= _MIN_QUERIES_FOR_EARLY_CHECK:
                self.run_pending_check()
        self._validate_captures()  # after the check, which detects a private random generator
        runner.class_count = logits.shape[1]
        return logits

    def run_pending_check(self) -> None:
        """Check the clean logits for randomness and batch dependence, unless `start_shard` has.

        If `max_queries` is too low for that, call it after the search, to use a spare query.
        """
        if self._pending_check is not None:
            (check, logits), self._pending_check = self._pending_check, None
            offset = self.output_kind != "logits"
            self.properties = check.check_logits(self.properties, logits, offset)

    def check_draws(self, images: Tensor, draws: Tensor) -> None:
        """Reject a stochastic model that also depends on its batch.

        Args:
            images: The whole shard.
            draws: The logits of the latest passes over it, shape (draws, images, classes). As many
                queries are reserved for the final verification.
        """
        images = self._compute_exact_inputs(images)
        check = self._build_check(images, self._runner.largest_microbatch, len(draws))
        check.check_draws(draws, self.output_kind != "logits")

    def compute_reference_logits(self, images: Tensor, index: Tensor) -> Tensor:
        """Run the unmodified model. `index` gives the image that each row's query is charged to."""
        return self._compute_input_logits(self._compute_exact_inputs(images), index)

    def _compute_exact_inputs(self, images: Tensor) -> Tensor:
        return self.preprocessor.compute_exact_inputs(images) if self.preprocessor else images

    def _compute_search_inputs(self, images: Tensor) -> Tensor:
        return self.preprocessor.compute_search_inputs(images) if self.preprocessor else images

    def _compute_input_logits(self, images: Tensor, index: Tensor) -> Tensor:
        scores = self._runner.compute_reference_scores(images, index)
        return to_logits(scores, self.output_kind, self._masking_level)

    def compute_logits(self, images: Tensor, index: Tensor) -> Tensor:
        """Return approximate logits from the backend."""
        images = self._compute_search_inputs(images)

        def run(microbatch: Tensor, _: slice) -> Tensor:
            outputs = self._run_graph(microbatch)
            return outputs[0] if outputs else self._compute_head_logits(microbatch, {})

        with self._adapt_to_small_pass(len(images), needs_gradient=False):
            return concatenate_parts(self._map_search_pass(run, images, index))

    def compute_gradient(
        self,
        images: Tensor,
        index: Tensor,
        objective: Objective,
        temperatures: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, the objective, and its gradient with respect to `images`.

        `temperatures`, of shape (batch, nonsmooth operations), enable surrogate gradients.
        """
        images = self._compute_search_inputs(images)
        gradient = torch.empty_like(images)

        def run(microbatch: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            selected = None if temperatures is None else temperatures[rows]
            arguments = microbatch, lambda logits: objective(logits, rows), selected
            outputs = self._run_graph(*arguments) or self._run_autograd(*arguments)
            logits, loss, gradient[rows] = outputs
            return logits, loss

        with self._adapt_to_small_pass(len(images), needs_gradient=True):
            try:
                parts = self._map_search_pass(run, images, index)
            except CheckpointError:  # checkpointing recomputes activations without the overrides
                self._backend = EagerBackend(self._runner, "the model uses checkpointing")
                self._allows_surrogates = False
                logger.info("Falling back to %s", self.backend_description)
                parts = self._map_search_pass(run, images, index)
        logits, losses = map(concatenate_parts, zip(*parts, strict=True))
        gradient.nan_to_num_(0, 0, 0)
        if self.preprocessor:
            return logits, losses, self.preprocessor.backpropagate(gradient)
        return logits, losses, gradient

    def measure_preactivations(
        self, clean: Tensor, perturbed: Tensor, index: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the logits of `perturbed`, and the RMS change of each nonsmooth operation's input.

        The changes have shape (batch, nonsmooth operations). It costs two queries per row.
        """
        clean, perturbed = map(self._compute_search_inputs, (clean, perturbed))

        def compare(microbatch: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            recorder = surrogate_gradients.PreactivationRecorder(len(microbatch))
            self._compute_head_logits(clean[rows], recorder.overrides)
            recorder.start_second_pass()
            logits = self._compute_head_logits(microbatch, recorder.overrides)
            # A function may run its layers on another device than that of its input.
            columns = [delta.to(self.device) for delta in recorder.rms_deltas]
            # The additional column lets a model without nonsmooth operations be stacked.
            return logits, torch.stack([*columns, logits.new_zeros(len(logits))], 1)

        logits, deltas = zip(*self._map_search_pass(compare, perturbed, index, 2), strict=True)
        op_count = min(part.shape[1] for part in deltas) - 1
        rms_deltas = concatenate_parts([part[:, :op_count] for part in deltas])
        return concatenate_parts(logits), rms_deltas.nan_to_num_(0, 0, 0)

    def compute_search_logits(self, images: Tensor, overrides: Overrides) -> Tensor:
        """Run one differentiable pass of the backend, without microbatching or counting queries.

        This is the `forward` of `backends.compute_input_gradient`. It is traceable, except with
        optimized weights.
        """
        has_activation = self.properties.output_op not in (None, "layer")
        # An embedding, or a multi-label score that is declared a logit, includes its activation.
        is_final = self.has_vector_outputs and self.output_kind != "label_probabilities"
        recorder = LogitRecorder() if has_activation and not is_final else None
        overrides = {**overrides, **recorder.overrides} if recorder else overrides
        scores, kind = self._backend.compute_scores(images, overrides), self.output_kind
        if recorder and recorder.logits is not None:
            scores, kind = recorder.logits.reshape(scores.shape).to(scores), "logits"
        return to_logits(scores, kind, self._masking_level)

    def release_cache(self) -> None:
        """Make the cache available to the next `PreparedModel` of the same module."""
        if self._cache_key is not None:
            _caches[self._cache_key], self._cache_key = self._cache, None

    def _acquire_cache(self, images: Tensor) -> None:
        """Remove the module's cache from `_caches`, so that concurrent calls never share one."""
        self.release_cache()
        # `Model` wrappers may be created per call. For a function, the key is a module it calls.
        key = next((module for module in self.guard.modules if not isinstance(module, Model)), None)
        trace, cache = self.properties.trace, None if key is None else _caches.pop(key, None)
        shapes = [(layer.weight.shape, layer.norm is None) for layer in trace.layers]
        signature = trace.call_counts, shapes, images.shape[1:], images.dtype, self.device
        self._cache = cache if cache and cache.signature == signature else BackendCache(signature)
        self._cache_key = key
        vars(self).pop("_float32_backend", None)

    def _select_backend(self, images: Tensor, scores: Tensor) -> EagerBackend:
        runner, trace, is_full = self._runner, self.properties.trace, self.precision == "full"
        compiled = backends.select_compiled_backend(
            runner, self.guard.modules, self._cache, self._max_queries < math.inf, is_full
        )
        if isinstance(compiled, CompiledBackend):
            return compiled if is_full else self._allow_tf32(compiled)
        if is_full or not self._allows_validation:
            backend = EagerBackend(runner, f"precision={self.precision!r}")
        elif self.model.access != "gradients":
            backend = EagerBackend(runner, "the model is a black box")
        elif self._max_queries < _MIN_QUERIES_FOR_OPTIMIZATION:
            backend = EagerBackend(runner, f"max_queries < {_MIN_QUERIES_FOR_OPTIMIZATION}")
        elif trace.layers and trace.mac_count * len(images) < _MIN_BATCH_MACS:
            backend = EagerBackend(runner, "too small to optimize")
        else:
            arguments = runner, self.guard, trace, self._cache, images, scores
            with use_conversions():
                backend = backends.select_optimized_backend(*arguments)
            backend = backend if backend.weight_dtype else self._allow_tf32(backend)
        backend.description += compiled and f", not compiled: {compiled}"
        return backend

    def _allow_tf32(self, backend: EagerBackend) -> EagerBackend:
        has_tf32 = self.device.type == "cuda" and has_bfloat16(self.device)
        if has_tf32 and self.model.access == "gradients":
            backend.allows_tf32 = True
            backend.description += " with TF32"
        return backend

    def _validate_captures(self) -> None:
        """Enable CUDA graphs where they apply, and discard those that would replay another pass."""
        properties, signature = self.properties, None
        if self.weight_dtype and self.device.type == "cuda" and self._max_queries == math.inf:
            signature = backends.describe_captured_pass(self.guard, properties.trace)
        if signature and not properties.is_stochastic:
            signature = signature, self.output_kind, self._masking_level
            if signature != self._cache.capture_signature:
                self._cache.capture_signature, self._cache.captures = signature, {}
            self._backend.max_padded_size = backends.get_max_captured_size(properties.trace)
            self._backend.description += " and CUDA graphs"

    def _map_search_pass(
        self, run: Callable[[Tensor, slice], T], images: Tensor, index: Tensor, pass_count: int = 1
    ) -> list[T]:
        max_padded_size = self._backend.max_padded_size
        with (
            enable_tf32() if self._backend.allows_tf32 else nullcontext(),
            use_conversions(self.model.access == "gradients"),
        ):
            return self._runner.map_microbatches(run, images, index, pass_count, max_padded_size)

    @contextmanager
    def _adapt_to_small_pass(self, row_count: int, needs_gradient: bool) -> Iterator[None]:
        """On a CPU, skip the float32 optimizations whose overhead exceeds their gain."""
        mac_count = self.properties.trace.mac_count
        with ExitStack() as stack:
            if self.device.type == "cpu" and mac_count and not self.is_low_precision:
                is_small = row_count <= _MAX_SMALL_ROWS and mac_count * row_count < _MAX_SMALL_MACS
                if is_small and (needs_gradient or self.weight_dtype):
                    stack.enter_context(disable_backend(torch.backends.mkldnn))
                prefers_eager = is_small or (not needs_gradient and mac_count < _MIN_FORWARD_MACS)
                if prefers_eager and self.weight_dtype:
                    stack.enter_context(self._use_backend(self._eager_backend))
            yield

    @contextmanager
    def _use_backend(self, backend: EagerBackend) -> Iterator[None]:
        previous, self._backend = self._backend, backend
        try:
            yield
        finally:
            if self._backend is backend:  # a fallback inside the context stays in effect
                self._backend = previous

    @cached_property
    def _float32_backend(self) -> EagerBackend:
        """It needs no validation, because the same layers passed it in bfloat16."""
        if self.weight_dtype is None:
            return self._eager_backend
        trace = self.properties.trace
        backend = backends.OptimizedWeightsBackend(self._runner, trace, torch.float32, self._cache)
        backend.max_padded_size = self._backend.max_padded_size // 2
        return backend

    def _build_check(self, images: Tensor, rows: range, reserved: int = 0) -> ConsistencyCheck:
        compute_logits, max_queries = self._compute_input_logits, self._max_queries - reserved
        return ConsistencyCheck(self._runner, self.guard, compute_logits, images, rows, max_queries)

    def _run_graph(self, images: Tensor, *args: Any) -> tuple[Tensor, ...] | None:
        """Return None if the pass has to run eagerly, as it does under BPDA."""
        if self.uses_head_logits or self.bpda != BPDA():
            return None
        return self._backend.run_graph(self.compute_search_logits, images, *args)

    def _run_autograd(
        self, images: Tensor, compute_loss: backends.LossFunction, temperatures: Tensor | None
    ) -> tuple[Tensor, ...]:
        temperatures = temperatures if self._allows_surrogates else None
        surrogates = surrogate_gradients.build_surrogate_overrides(temperatures)
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            overrides = {**surrogates, **self.bpda.build_overrides(images, self._backend.overrides)}
            inputs = images.detach() if self.bpda.preprocessing else images
            logits = self._compute_head_logits(inputs, overrides, self.bpda.postprocessing)
            loss = compute_loss(logits)
        return logits.detach(), loss.detach(), backends.backpropagate(loss, images)

    def _compute_head_logits(
        self, images: Tensor, overrides: Overrides, differentiates_head: bool = False
    ) -> Tensor:
        """Like `compute_search_logits`, but bypasses post-processing where that is enabled."""
        if not (self.uses_head_logits or differentiates_head):
            return self.compute_search_logits(images, overrides)
        base = {**self._backend.overrides, **overrides}
        recorder = HeadRecorder((len(images), self.class_count), base)
        logits = self.compute_search_logits(images, {**overrides, **recorder.overrides}).detach()
        if not recorder.outputs:
            return logits
        head = recorder.combine_outputs(logits)
        if self.uses_head_logits:  # post-processing is kept where it changes the prediction
            is_same = (head.argmax(1) == logits.argmax(1)) & logits.isfinite().all(1)
            logits = torch.where(is_same[:, None], head.detach(), logits)
        return logits + (head - head.detach())


@contextmanager
def prepare_model(
    model: Model,
    images_device: torch.device,
    seed: int,
    precision: Precision,
    allows_validation: bool = True,
    max_queries: int | None = None,
) -> Iterator[PreparedModel]:
    """Isolate `model` on its own device, or on `images_device` if it has no tensors.

    Checking consistency and validating optimized weights cost queries. `allows_validation` allows
    both, within each image's `max_queries`.
    """
    device = model.get_device(images_device)
    with (
        isolate_model(model, device, seed) as guard,
        retain_freed_memory(),
        disable_tf32(),
        use_deterministic_cudnn(),
    ):
        prepared = PreparedModel(model, guard, device, precision, allows_validation, max_queries)
        yield prepared
        prepared.release_cache()
