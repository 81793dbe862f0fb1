"""Converts an ONNX graph to a differentiable module, with onnx2pytorch."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


class ConversionError(Exception):
    """The graph has no usable conversion. The message is the reason, as a clause."""


class OnnxModule(nn.Module):
    """Runs a converted graph on a batch of any size.

    Attributes:
        is_uint8: Whether the graph takes uint8. Its rounding has a straight-through gradient.
        has_float16: Whether the original graph computes in float16. This module does not.
        batch_size: If set, batches are padded and split to this size.
    """

    def __init__(self, graph: nn.Module, image_ndim: int, is_uint8: bool, has_float16: bool):
        super().__init__()
        self.graph, self.image_ndim = graph, image_ndim
        self.is_uint8, self.has_float16 = is_uint8, has_float16
        self.batch_size: int | None = None

    def forward(self, images: Tensor) -> Tensor:
        if self.image_ndim < 3:
            images = images.flatten(1) if self.image_ndim == 1 else images.squeeze(1)
        if self.is_uint8:
            images = images + (images.round() - images).detach()
        if self.batch_size in (None, len(images)):
            return self._run_graph(images)
        rows = torch.arange(len(images) + -len(images) % self.batch_size, device=images.device)
        batches = images[rows % len(images)].split(self.batch_size)
        return torch.cat(list(map(self._run_graph, batches)))[: len(images)]

    def _run_graph(self, images: Tensor) -> Tensor:
        # onnx2pytorch's Gather indexes with a list, and its Slice with ends of up to 2**63 - 1.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using a non-tuple sequence|Truncating the start")
            scores: Tensor = self.graph(images)
        return scores.reshape(len(images), -1)


def convert_graph(path: Path, output_name: str, image_ndim: int, is_uint8: bool) -> OnnxModule:
    """Convert the part of the graph that computes `output_name`. The result is not yet checked."""
    try:
        import onnx
        import onnx.inliner
        from onnx2pytorch import ConvertModel
    except ImportError as error:
        raise ConversionError(
            "onnx2pytorch is not installed (pip install 'feint[onnx]')"
        ) from error
    model = onnx.load(path, format="protobuf")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    _prune_graph(model.graph, output_name)
    _fold_weight_aliases(model.graph)
    has_float16 = _replace_float16_casts(model.graph, onnx.TensorProto)
    with warnings.catch_warnings(action="ignore"):
        # Otherwise an unknown operator calls the function of `torch` that has its name.
        warnings.filterwarnings("error", "No explicit conversion")
        graph = ConvertModel(model)
    del model.graph.initializer[:]  # the module has copied them, and keeps `model`
    for tensor in (*graph.parameters(), *graph.buffers()):
        if tensor.dtype == torch.float16:
            tensor.data, has_float16 = tensor.data.float(), True
    return OnnxModule(graph, image_ndim, is_uint8, has_float16).eval().requires_grad_(False)


def _prune_graph(graph: Any, output_name: str) -> None:
    """Remove the other outputs, and the nodes that only they need."""
    for index in reversed(range(len(graph.output))):
        if graph.output[index].name != output_name:
            del graph.output[index]
    required_names = {output_name}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if required_names.isdisjoint(node.output):
            del graph.node[index]
        elif any(attribute.HasField("g") for attribute in node.attribute):
            return  # a subgraph may read any earlier value
        else:
            required_names.update(node.input)


def _fold_weight_aliases(graph: Any) -> None:
    """Exporters store equal weights once, but onnx2pytorch needs each as an initializer."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Identity" and node.input[0] in initializers:
            alias = graph.initializer.add()
            alias.CopyFrom(initializers[node.input[0]])
            alias.name = node.output[0]
            del graph.node[index]


def _replace_float16_casts(graph: Any, types: Any) -> bool:
    """Cast to float32 instead, and return whether there was such a cast."""
    attributes = [
        attribute
        for node in graph.node
        for attribute in node.attribute
        if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", types.FLOAT16)
    ]
    for attribute in attributes:
        attribute.i = types.FLOAT
    return bool(attributes)
