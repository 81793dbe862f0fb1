"""PNA: a backward pass that treats the attention maps as constants."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.transfer.parts import GradientFunction, Part, PartChain, Position
from feint.core.batch import Batch
from feint.core.criteria import Loss
from feint.core.driver import SearchDriver
from feint.core.layer_access import get_called_functions, override_functions
from feint.core.search import Observation

_SOFTMAX_FUNCTIONS = {torch.softmax, Tensor.softmax, F.softmax}
_MATRIX_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.einsum}
_ATTENTION_FUNCTIONS = {F.scaled_dot_product_attention, F.multi_head_attention_forward}


def has_attention(driver: SearchDriver) -> bool:
    """Return whether the model calls an attention function, or a softmax and a matrix product."""
    functions = set(get_called_functions(driver))
    is_explicit = functions & _SOFTMAX_FUNCTIONS and functions & _MATRIX_PRODUCTS
    return bool(is_explicit or functions & _ATTENTION_FUNCTIONS)


def _run_attention(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.scaled_dot_product_attention(query.detach(), key.detach(), *args, **kwargs)


def _run_softmax(softmax: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_attention = input.ndim == 4 and input.shape[2] == input.shape[3] > 1
    return softmax(input.detach() if is_attention else input, *args, **kwargs)


_OVERRIDES: dict[Any, Any] = {
    F.scaled_dot_product_attention: _run_attention,
    **{func: partial(_run_softmax, func) for func in _SOFTMAX_FUNCTIONS},
}


@dataclass(frozen=True, kw_only=True)
class ConstantAttention(Part):
    """The part `"pna"`: no gradient passes through a transformer's attention maps.

    Wei, Chen, Goldblum, Wu, Goldstein and Jiang, 2022 (<https://arxiv.org/abs/2109.04176>). It has
    no effect on a CNN, or inside `nn.MultiheadAttention`.
    """

    name: ClassVar[str] = "pna"
    position: ClassVar[Position] = Position.FEATURES

    def wrap(self, chain: PartChain, batch: Batch, inner: GradientFunction) -> GradientFunction:
        if not has_attention(chain.driver):
            return inner

        def compute_gradient(batch: Batch, images: Tensor, loss: Loss) -> Observation:
            with override_functions(_OVERRIDES):
                return inner(batch, images, loss)

        return compute_gradient
