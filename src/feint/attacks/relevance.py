"""Layer-wise relevance propagation (LRP) for transformers, on an unmodified model.

The rules are those of Chefer, Gur and Wolf, 2021: https://arxiv.org/abs/2012.09838. Relevance
travels through the autograd graph in place of the gradient. Reshaping and indexing therefore need
no rule, and any other operation without one passes relevance as it passes a gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from feint.ops.norms import broadcast_per_sample

Rule = Callable[..., Sequence[Tensor]]
"""Maps the relevance of an operation's output, and its operands, to the operands' relevance."""

# Operations are matched by name, which covers their function, method and in-place forms.
_ADDITIONS = {"add", "radd", "iadd"}
_PRODUCTS = {"matmul", "bmm"}
_TRANSPARENT_OPERATIONS = {
    *("mul", "rmul", "imul", "div", "truediv", "clamp_min", "log"),
    *("relu", "gelu", "silu", "sigmoid", "tanh", "softmax", "log_softmax"),
    *("layer_norm", "rms_norm", "batch_norm"),
}


class RelevanceGraph:
    """Attaches LRP rules to a forward pass, which then gives both gradients and relevance."""

    def __init__(self) -> None:
        self.is_propagating_relevance = False

    def call_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return `function(*args, **kwargs)`, with the rule for that torch function attached."""
        full_name = getattr(function, "__name__", "")
        name = full_name.strip("_")
        has_rule = name in {"linear", *_ADDITIONS, *_PRODUCTS, *_TRANSPARENT_OPERATIONS}
        if not (has_rule and any(map(_requires_grad, args[:2]))) or kwargs.get("out") is not None:
            return function(*args, **kwargs)
        if full_name in (f"{name}_", "__iadd__", "__imul__") or kwargs.get("inplace"):
            operands = (args[0].clone(), *args[1:2])  # the rule needs the overwritten values
            output = function(args[0].clone(), *args[1:], **kwargs)
            return args[0].copy_(self._attach_by_name(name, output, operands))
        return self._attach_by_name(name, function(*args, **kwargs), args[:2])

    def attach_attention(self, attention: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Return `attention`, the softmax of scaled query-key products, with its rule attached."""
        return self._attach_by_name("matmul", attention, (query, key.mT))

    def differentiate(
        self, score: Tensor, tensors: list[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the gradients of `score`, shape (batch,), for `tensors`, and their relevance."""
        run_backward = partial(torch.autograd.grad, score.sum(), tensors, materialize_grads=True)
        gradients = run_backward(retain_graph=True)
        self.is_propagating_relevance = True
        try:
            return gradients, run_backward()
        finally:
            self.is_propagating_relevance = False

    def _attach_by_name(self, name: str, output: Tensor, operands: Sequence[Any]) -> Tensor:
        rule: Rule
        if name == "linear" and len(operands) == 2:
            rule = partial(_propagate_linear, weight=operands[1].detach())
            operands = operands[:1]
        elif name in _PRODUCTS:
            if not all(operand.shape[:-2] == output.shape[:-2] for operand in operands):
                return output
            rule = _propagate_product
        else:  # constants, and parameters that are broadcast, get no relevance
            operands = [x for x in operands if _requires_grad(x) and x.shape == output.shape]
            is_residual = name in _ADDITIONS and len(operands) == 2
            rule = _propagate_sum if is_residual else _propagate_evenly
        if not (operands and output.requires_grad):
            return output
        attached: Tensor = _RuleFunction.apply(self, rule, output, *operands)
        return attached


class _RuleFunction(torch.autograd.Function):
    """The identity on `output`. Gradients go to `output`, and relevance to the operands."""

    @staticmethod
    def forward(
        context: Any, graph: RelevanceGraph, rule: Rule, output: Tensor, *operands: Tensor
    ) -> Tensor:
        context.graph, context.rule = graph, rule
        context.operands = [operand.detach() for operand in operands]
        return output.clone()

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        if not context.graph.is_propagating_relevance:
            return None, None, incoming, *[None] * len(context.operands)
        operands = (operand.to(incoming.dtype) for operand in context.operands)
        return None, None, None, *context.rule(incoming, *operands)


def _propagate_evenly(relevance: Tensor, *operands: Tensor) -> list[Tensor]:
    return [relevance / len(operands)] * len(operands)


def _propagate_linear(relevance: Tensor, inputs: Tensor, *, weight: Tensor) -> list[Tensor]:
    """Share each output's relevance among the inputs, by their positive contributions to it."""
    weight = weight.to(inputs.dtype)
    pairs = [(inputs.clamp_min(0), weight.clamp_min(0)), (inputs.clamp_max(0), weight.clamp_max(0))]
    ratio = _divide(relevance, torch.add(*(values @ weights.T for values, weights in pairs)))
    return [torch.add(*(values * (ratio @ weights) for values, weights in pairs))]


def _propagate_product(relevance: Tensor, left: Tensor, right: Tensor) -> list[Tensor]:
    """Share relevance among the terms of `left @ right`. Each factor gets half of a term's."""
    ratio = _divide(relevance, 2 * left @ right)
    return [left * (ratio @ right.mT), right * (left.mT @ ratio)]


def _propagate_sum(relevance: Tensor, first: Tensor, second: Tensor) -> list[Tensor]:
    """Share relevance between two branches, rescaled so that their totals cannot cancel."""
    ratio = _divide(relevance, first + second)
    shares = [first * ratio, second * ratio]
    total, *totals = (values.reshape(len(values), -1).sum(1) for values in (relevance, *shares))
    scale = _divide(total, totals[0].abs() + totals[1].abs())
    return [
        share * broadcast_per_sample(scale * share_total.sign(), share)
        for share, share_total in zip(shares, totals, strict=True)
    ]


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator / denominator).nan_to_num_(0, 0, 0)


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
