"""Calls a model in microbatches that fit in memory, and counts the queries of each image."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn

from feint.engine.device import disable_backend, is_out_of_memory, move_scores, repair_cudnn_getter
from feint.engine.function_overrides import OverrideMode, Overrides
from feint.engine.model import Model
from feint.errors import FeintError
from feint.ops.tensors import is_async_device

T = TypeVar("T")

_MIN_BATCH_SIZE_STEP = 32


class ModelFailure(FeintError):
    """A predict function raised, or changed its output shape, after a successful call."""


class MicrobatchRunner:
    """Splits batches and calls the model.

    Attributes:
        queries: The number of model passes of each image, shape (images,).
        microbatch_size: The maximum number of rows per call. It is halved on out-of-memory errors.
        memory_format: The input layout of reference passes.
        class_count: The expected number of outputs, or 0 before the clean pass.
        largest_microbatch: The rows of the largest call in the latest `map_microbatches`.
        current_rows: The rows of the call in progress.
        is_padded: Whether the backend pads microbatches, so that they should be full-sized.
    """

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.device, self.dtype = model, device, model.get_dtype()
        self.queries = torch.zeros(0, dtype=torch.long)
        self.microbatch_size, self.class_count = 1, 0
        self.memory_format = torch.contiguous_format
        self.largest_microbatch, self.current_rows = range(0), slice(0)
        self.has_recurrent_layer = self.is_padded = False

    def map_microbatches(
        self,
        run: Callable[[Tensor, slice], T],
        images: Tensor,
        index: Tensor,
        pass_count: int = 1,
        max_padded_size: int = 0,
    ) -> list[T]:
        """Call `run(microbatch, rows)`, and charge each row's queries to its image in `index`.

        `run` pads up to `max_padded_size` rows itself, so their number is not rounded.
        """
        self.queries.index_add_(0, index, torch.full_like(index, pass_count))
        outputs, start, self.largest_microbatch = [], 0, range(0)
        while start < len(images):
            size = self._select_size(len(images) - start, max_padded_size)
            rows = self.current_rows = slice(start, start + size)
            try:
                outputs.append(run(images if size == len(images) else images[rows], rows))
                self.largest_microbatch = max(
                    self.largest_microbatch, range(start, start + size), key=len
                )
                start += size
            except (RuntimeError, MemoryError) as error:
                if repair_cudnn_getter(error):
                    continue
                if size == 1 or not is_out_of_memory(error):
                    raise
                self.microbatch_size = size // 2
        return outputs

    def compute_reference_scores(self, images: Tensor, index: Tensor) -> Tensor:
        """Run the unmodified model on a batch of any size, and count the queries."""

        def run(microbatch: Tensor, _: slice) -> Tensor:
            scores = self._call_model(self.copy_input(microbatch, self.memory_format))
            return move_scores(scores, self.device)

        return concatenate_parts(self.map_microbatches(run, images, index))

    def compute_scores(self, microbatch: Tensor, overrides: Overrides) -> Tensor:
        """Run the model once under `overrides`. The caller counts the queries."""
        microbatch = self.copy_input(microbatch, torch.contiguous_format)
        # cuDNN does not support the backward pass of a recurrent layer that ran in eval mode.
        needs_native_kernels = self.has_recurrent_layer and torch.is_grad_enabled()
        with (
            disable_backend(torch.backends.cudnn) if needs_native_kernels else nullcontext(),
            OverrideMode(overrides) if overrides else nullcontext(),
        ):
            scores = self._call_model(microbatch)
        return move_scores(scores, self.device)

    def copy_input(self, images: Tensor, memory_format: torch.memory_format) -> Tensor:
        """Always copy, because some models normalize their input in place."""
        return images.to(self.dtype or images.dtype, memory_format=memory_format, copy=True)

    def _select_size(self, row_count: int, max_padded_size: int) -> int:
        if self.is_padded or row_count <= max_padded_size:
            return min(row_count, self.microbatch_size)
        if is_async_device(self.device):
            return round_down_batch_size(min(row_count, self.microbatch_size))
        return math.ceil(row_count / math.ceil(row_count / self.microbatch_size))  # equal sizes

    def _call_model(self, images: Tensor) -> Tensor:
        if not self.class_count or (self.model.access == "gradients" and torch.is_grad_enabled()):
            return self.model.forward(images)
        try:
            scores = self.model.forward(images)
        except Exception as error:
            # An exception in a module is a bug, so its traceback is kept.
            if is_out_of_memory(error) or isinstance(self.model.net, nn.Module):
                raise
            raise ModelFailure(f"{type(error).__name__}: {str(error).rstrip('.')}") from error
        if max(scores.shape[1], 2) != self.class_count:
            raise ModelFailure(
                f"it returned {scores.shape[1]} scores per image, not {self.class_count}"
            )
        return scores


def round_down_batch_size(row_count: int) -> int:
    """Round to one of four sizes per power of two, because cuDNN builds a plan for each size."""
    step = max(_MIN_BATCH_SIZE_STEP, 2 ** row_count.bit_length() // 8)
    return int(row_count - row_count % step) or row_count


def concatenate_parts(parts: Sequence[Tensor]) -> Tensor:
    """Like `torch.cat`, but does not copy a single tensor."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
