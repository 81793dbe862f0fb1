"""A network that another runtime executes, paired with its conversion to PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

_USES_CONVERSION = ContextVar("uses_conversion", default=False)


@contextmanager
def use_conversions(is_enabled: bool = True) -> Iterator[None]:
    """Inside this context, each `ConvertedNetwork` runs only its conversion."""
    token = _USES_CONVERSION.set(is_enabled)
    try:
        yield
    finally:
        _USES_CONVERSION.reset(token)


class ConvertedNetwork(nn.Module):
    """Returns the scores of `predict`, with the gradient of `conversion`.

    Only search passes, which run under `use_conversions`, skip `predict`. So the verifier never
    sees the scores of the conversion.

    Args:
        predict: The original runtime, as a function on NumPy arrays.
        conversion: A differentiable module that approximates `predict`.
    """

    def __init__(self, predict: Callable[[Any], Any], conversion: nn.Module) -> None:
        super().__init__()
        self.predict, self.conversion = predict, conversion

    @property
    def weights_hash(self) -> str | None:
        """The hash of the original weights, which does not depend on the converter."""
        return getattr(self.predict, "weights_hash", None)

    def forward(self, images: Tensor) -> Tensor:
        if _USES_CONVERSION.get():
            scores: Tensor = self.conversion(images)
            return scores
        scores = torch.as_tensor(self.predict(images.detach().cpu().numpy())).to(images.device)
        if not (images.requires_grad and torch.is_grad_enabled()):
            return scores
        converted_scores: Tensor = self.conversion(images).reshape(scores.shape)
        return scores + (converted_scores - converted_scores.detach()).nan_to_num(0).to(scores)
