"""Overrides torch functions during a forward pass, without modifying the model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

Overrides = Mapping[Callable[..., Any], Callable[..., Any]]

RELUS = (F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
ADDITIONS = (torch.add, Tensor.add, Tensor.add_)
OUTPUT_ACTIVATIONS: dict[Callable[..., Any], str] = {
    getattr(owner, name): name
    for name in ("softmax", "log_softmax", "sigmoid")
    for owner in (torch, Tensor, F)
}


class OverrideMode(TorchFunctionMode):
    """Inside this context, a call of a key of `overrides` runs the corresponding value."""

    def __init__(self, overrides: Overrides) -> None:
        self.overrides = overrides

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.overrides.get(func, func)(*args, **(kwargs or {}))


class LogitRecorder:
    """Records the input of the last softmax or sigmoid, whose output may be saturated."""

    def __init__(self) -> None:
        self.logits: Tensor | None = None
        self.overrides = {func: partial(self._record, func) for func in OUTPUT_ACTIVATIONS}

    def _record(self, activation: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.logits = input
        return activation(input, *args, **kwargs)


def to_pair(value: Any) -> tuple[int, int]:
    """Expand a size argument of a 2D torch function to (height, width)."""
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
