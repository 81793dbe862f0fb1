"""Runs an `.onnx` file with onnxruntime, and takes its gradients from a checked conversion."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feint.engine.converted_network import ConvertedNetwork
from feint.engine.device import move_model
from feint.engine.model import Layout, Model, Preprocessing
from feint.errors import FeintError
from feint.io.formatting import wrap_errors
from feint.io.models.onnx_check import check_conversion, list_probe_shapes
from feint.io.models.onnx_conversion import ConversionError, OnnxModule, convert_graph

_DTYPES = {"float": np.float32, "double": np.float64, "float16": np.float16, "uint8": np.uint8}
# A protobuf entry with the key "location", up to the length of its value.
_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")


def load_onnx(path: Path, device: torch.device) -> Model:
    """Load the graph as a black box. `add_gradients` converts it."""
    if not path.is_file():
        raise FeintError(f"There is no file {path}.")
    session = _create_session(path, path, device)
    inputs = session.get_inputs()
    if len(inputs) != 1 or not _is_batch_of_images(inputs[0]):
        found = ", ".join(f"{node.name}: {node.type} {node.shape}" for node in inputs)
        raise FeintError(f"{path} must take one batch of images, but its inputs are {found}.")
    batch_size, *sides = (side if isinstance(side, int) else None for side in inputs[0].shape)
    layout, preprocessing = infer_input_format(sides)
    output, returns_labels = _select_output(path, session.get_outputs())

    graph, dtype = path.read_bytes(), _DTYPES[_get_element_type(inputs[0])]
    weights = _read_external_weights(graph, path.parent)
    marker = torch.empty(0, device=device)
    predict = _Predict(
        graph, weights, inputs[0].name, output, dtype, batch_size, len(sides), marker
    )
    predict.session = session
    return Model(
        predict,
        arrays="numpy",
        layout=layout,
        max_batch=batch_size,
        outputs="labels" if returns_labels else None,
        input_range=(0, 255 if dtype is np.uint8 else 1),
        preprocessing=preprocessing,
    )


def add_gradients(model: Model, path: Path, device: torch.device) -> None:
    """Pair a model from `load_onnx` with its conversion, or warn of the reason that it has none."""
    predict = model.net
    if not isinstance(predict, _Predict) or model.black_box or model.outputs == "labels":
        return
    try:
        module = _convert_and_check(model, predict, path, device)
    except Exception as error:  # the converter raises arbitrary exceptions
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        if not isinstance(error, ConversionError):
            reason = f"its conversion to PyTorch raised {type(error).__name__}: {reason}"
        warnings.warn(
            f"{path.name} has no gradients and is only queried, because {reason}. Queries may "
            "overstate robustness. If you have a similar PyTorch model, pass it as surrogate.",
            stacklevel=4,
        )
        return
    model.net, model.arrays = ConvertedNetwork(predict, module), "torch"
    model.has_approximate_gradients = module.is_uint8
    if module.batch_size is None and model.max_batch == predict.batch_size:
        model.max_batch = None  # `predict` splits batches itself


def _convert_and_check(
    model: Model, predict: "_Predict", path: Path, device: torch.device
) -> OnnxModule:
    module = convert_graph(path, predict.output, predict.image_ndim, predict.dtype is np.uint8)
    like = torch.empty(0, dtype=torch.float64 if predict.dtype is np.float64 else torch.float32)
    module.register_buffer("input_marker", like)
    move_model(module, device)
    shapes = _list_input_shapes(model, predict.session.get_inputs()[0].shape[1:])
    check_conversion(module, predict, shapes, predict.batch_size, module.get_buffer("input_marker"))
    return module


def _list_input_shapes(model: Model, declared: Sequence[Any]) -> list[list[int]]:
    """Return candidates for the shape of one image as `model.net` receives it."""
    size, channels = model.preprocessing.size or (None, None), model.preprocessing.channels
    if len(declared) == 1 and isinstance(declared[0], int):
        return [[1, 1, declared[0]]]
    if model.layout == "nhwc":
        return list_probe_shapes([*size, channels], channel_axis=2)
    return list_probe_shapes([channels, *size], channel_axis=0)


@dataclass
class _Predict:
    """A predict function that holds the files' bytes, so that it can be pickled for a worker."""

    graph: bytes = field(repr=False)
    weights: dict[str, bytes] = field(repr=False)
    """The external data files, by their paths relative to the graph."""
    input: str
    output: str
    dtype: Any
    batch_size: int | None
    image_ndim: int
    device_marker: torch.Tensor
    """An empty tensor. A worker maps it to its own device, which then selects the provider."""

    @cached_property
    def session(self) -> Any:
        device = self.device_marker.device
        if not self.weights:
            return _create_session(self.graph, "the model", device)
        with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            for name, data in {**self.weights, "feint.onnx": self.graph}.items():
                Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
                Path(directory, name).write_bytes(data)
            return _create_session(Path(directory, "feint.onnx"), "the model", device)

    @property
    def weights_hash(self) -> str:
        digest = sha256(self.graph)
        for data in self.weights.values():
            digest.update(data)
        return digest.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    def __call__(self, images: NDArray[Any]) -> NDArray[Any]:
        if self.image_ndim < 3:
            images = images.reshape(len(images), -1) if self.image_ndim == 1 else images.squeeze(1)
        if self.dtype is np.uint8:
            images = _round_to_uint8_range(images)
        images = images.astype(self.dtype, copy=False)
        if self.batch_size is None or self.batch_size == len(images):
            return self._run_session(images)
        batch_count = math.ceil(len(images) / self.batch_size)
        batches = np.resize(images, (batch_count, self.batch_size, *images.shape[1:]))
        # A graph with batch size 1 may omit the batch axis from its output.
        outputs = [self._run_session(batch).reshape(self.batch_size, -1) for batch in batches]
        return np.concatenate(outputs)[: len(images)]

    def _run_session(self, images: NDArray[Any]) -> NDArray[Any]:
        outputs: NDArray[Any] = self.session.run([self.output], {self.input: images})[0]
        return outputs


def _round_to_uint8_range(images: NDArray[Any]) -> NDArray[Any]:
    images = images.round()
    if images.min() < 0 or images.max() > 255:  # a cast would wrap around
        raise FeintError(
            f"The graph takes uint8 from 0 to 255, but its input ranges from "
            f"{images.min():g} to {images.max():g}. Omit mean, std and input_range."
        )
    return images


def _read_external_weights(graph: bytes, directory: Path) -> dict[str, bytes]:
    """Read the graph's external data files in `directory`. onnxruntime cannot list them."""
    names = set()
    for match in _LOCATION.finditer(graph):
        size = sum((byte & 127) << 7 * index for index, byte in enumerate(match[1]))
        names.add(Path(graph[match.end() : match.end() + size].decode(errors="replace")))
    local_names = sorted(name for name in names if not name.anchor and ".." not in name.parts)
    paths = {name.as_posix(): directory / name for name in local_names}
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}


def _create_session(graph: Path | bytes, name: object, device: torch.device) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise FeintError("An .onnx file needs onnxruntime: install Feint's onnx extra.") from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # workers share a machine's cores
    # Spinning threads would compete with the attack for CPU time between queries.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = _select_providers(onnxruntime.get_available_providers(), device)
    with wrap_errors(f"onnxruntime cannot load {name}"):
        return onnxruntime.InferenceSession(graph, options, providers=providers)


def _select_providers(available: list[str], device: torch.device) -> list[Any]:
    """onnxruntime may have a GPU even where PyTorch has none, and `device` is then the CPU."""
    prefers_cpu = device.type != "cuda" and torch.cuda.is_available()
    if prefers_cpu or "CUDAExecutionProvider" not in available:
        return ["CPUExecutionProvider"]
    options = {"device_id": device.index or 0, "use_tf32": 0}  # the defaults are 0 and 1
    return [("CUDAExecutionProvider", options), "CPUExecutionProvider"]


def _get_element_type(node: Any) -> str:
    return str(node.type).removeprefix("tensor(").removesuffix(")")


def _is_batch_of_images(node: Any) -> bool:
    """Accept flat, NHW and 4-D inputs. A 3-D input with 3 at either end is one RGB image."""
    shape = node.shape
    is_gray = len(shape) == 3 and 3 not in (shape[0], shape[2])
    return _get_element_type(node) in _DTYPES and (len(shape) in (2, 4) or is_gray)


def infer_input_format(sides: Sequence[int | None]) -> tuple[Layout, Preprocessing]:
    """Return the layout and size that an exported input has, given its `sides` after the batch."""
    if len(sides) == 1:
        return "nchw", Preprocessing()
    sides = [1, *sides] if len(sides) == 2 else sides
    is_nhwc = sides[2] in (1, 3) and sides[0] not in (1, 3)
    channels, height, width = (sides[2], *sides[:2]) if is_nhwc else sides
    size = (height, width) if height and width else None
    return "nhwc" if is_nhwc else "nchw", Preprocessing(size=size, channels=channels)


def _select_output(path: Path, outputs: list[Any]) -> tuple[str, bool]:
    """Return the output's name, and whether it holds labels. Scores are preferred."""

    def get_sample_shapes(*types: str) -> dict[str, list[Any]]:
        nodes = (node for node in outputs if _get_element_type(node) in types)
        return {node.name: [side for side in node.shape[1:] if side != 1] for node in nodes}

    labels = get_sample_shapes("int64", "int32", "string")
    floats = get_sample_shapes("float", "double", "float16")
    # Floats with the shape of the labels are their confidences, and not per-class scores.
    scores = [name for name in floats if name == "logits" or floats[name] not in labels.values()]
    named = [name for name in scores if name in ("logits", "scores", "probabilities", "probs")]
    selected = named[:1] or scores or list(labels)
    if len(selected) != 1:
        raise FeintError(
            f"{path} has the outputs {', '.join(node.name for node in outputs)}, and the "
            "class scores are ambiguous. Export only that output, or name it logits."
        )
    return selected[0], not scores
