"""The `Model` wrapper, which adapts a classifier's input and output formats."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from feint.engine.estimators import adapt_estimator
from feint.engine.model_state import set_training_mode, unbind_wrapper_forward
from feint.engine.outputs import OutputKind, encode_one_hot, unwrap_scores
from feint.errors import FeintError, check_choice

Layout = Literal["nchw", "nhwc"]
ChannelOrder = Literal["rgb", "bgr"]
Arrays = Literal["torch", "numpy"]
Access = Literal["gradients", "scores", "labels"]

MULTI_LABEL = "multi_label_classification"
"""The `problem_type` of a model with an independent score for each label."""


@dataclass(frozen=True)
class Preprocessing:
    """How `load_images` converts an image file to the model's input. Budgets apply after it.

    Attributes:
        size: Height and width of the model's input. None keeps each image's size.
        resize: The size before the center crop to `size`: the shorter side, or height and width.
        interpolation: The name of a Pillow resampling filter, in lower case.
        channels: 1 or 3. None keeps the channels of the files.

    Example:
        >>> preprocessing = feint.Preprocessing(size=(224, 224), resize=256)
        >>> feint.Model(model, preprocessing=preprocessing).preprocessing.size
        (224, 224)
    """

    size: tuple[int, int] | None = None
    resize: int | tuple[int, int] | None = None
    interpolation: str = "bilinear"
    channels: int | None = None


@dataclass(frozen=True)
class ModelOrigin:
    """The arguments of `load_model`, which a run records so that its model can be loaded again."""

    source: str
    weights: str | None = None
    keywords: dict[str, Any] = field(default_factory=dict)


class Model(nn.Module):
    """Wraps a classifier so that it takes float NCHW images in [0, 1] and returns a tensor.

    A module that was compiled with `torch.compile` runs compiled during a search. If an export from
    `torch.export` restricts the batch size, batches are split and padded to fit it.

    Args:
        net: A module, a function, an exported program or a fitted scikit-learn classifier. It may
            return a tensor, an array, a tuple, a dict or an object with `.logits`.
        mean: Per-channel mean, subtracted after scaling to `input_range`.
        std: Per-channel standard deviation, which the input is then divided by.
        outputs: The kind of scores. By default it is inferred from the clean images' scores.
            "labels", one class index or name per image, is never inferred, nor is "embeddings".
        arrays: The array type that `net` takes. With "numpy" it is a black box.
        black_box: Never differentiate `net`, even though it takes tensors.
        max_batch: The maximum batch size that `net` accepts.
        input_range: The values that `net` expects for black and white, such as (0, 255).
        layout: The axis order that `net` expects.
        channel_order: The channel order that `net` expects, which is also that of `mean` and `std`.
            The images are always RGB.
        class_names: One name per class, for matching labels and for reports.
        wordnet_ids: One WordNet id per class, for matching labels.
        preprocessing: How `load_images` prepares files for this model.
        name: The model's name in reports.

    Raises:
        FeintError: If `net` is not a supported classifier, or an argument is invalid.

    Example:
        >>> wrapped = feint.Model(model, mean=0.5, std=0.25, class_names=["a", "b", "c", "d"])
        >>> wrapped(images).shape
        torch.Size([8, 4])
        >>> feint.Model(model, black_box=True).access
        'scores'
    """

    origin: ModelOrigin | None = None
    """How `load_model` loaded it. None for a model from elsewhere, and for a copy."""
    has_approximate_gradients = False
    """Whether a non-differentiable stage uses a straight-through gradient."""
    batch_sizes: range | None = None
    """The batch sizes that an export or a trace in `net` accepts, if they are restricted."""
    problem_type: str | None = None
    """As in a transformers config, if the checkpoint that it was loaded from states one."""

    def __init__(
        self,
        net: Any,
        *,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        outputs: OutputKind | None = None,
        arrays: Arrays = "torch",
        black_box: bool = False,
        max_batch: int | None = None,
        input_range: tuple[float, float] = (0.0, 1.0),
        layout: Layout = "nchw",
        channel_order: ChannelOrder = "rgb",
        class_names: Sequence[str] | None = None,
        wordnet_ids: Sequence[str] | None = None,
        preprocessing: Preprocessing | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        name = name or str(getattr(net, "__name__", type(net).__name__))
        if isinstance(net, torch.export.ExportedProgram):
            net = net.module()
        net = unbind_wrapper_forward(net)
        if estimator := adapt_estimator(net, black_box, only_labels=outputs == "labels"):
            net, class_names = estimator.predict, class_names or estimator.class_names
            if estimator.outputs:
                arrays, outputs = "numpy", estimator.outputs
        if not callable(net):
            raise FeintError(
                f"The model must be a module or a function, not a {type(net).__name__}. "
                "To load one by name or path, use feint.load_model."
            )
        if outputs is not None:
            check_choice("outputs", outputs, OutputKind)
        check_choice("layout", layout, Layout)
        check_choice("channel_order", channel_order, ChannelOrder)
        check_choice("arrays", arrays, Arrays)
        if max_batch is not None and not (isinstance(max_batch, int) and max_batch > 0):
            raise FeintError(f"max_batch must be a positive integer, not {max_batch!r}.")
        self.net: Callable[[Any], Any] = net
        self.training = getattr(net, "training", False) is True
        self.arrays, self.black_box, self.max_batch = arrays, black_box, max_batch
        self.owner = getattr(net, "__self__", None)  # the module behind a method like `predict`
        self.batch_sizes = _find_batch_sizes(net) or _find_batch_sizes(self.owner)
        self.outputs, self.layout, self.name, self.input_range = outputs, layout, name, input_range
        self.channel_order = channel_order
        self.class_names = None if class_names is None else tuple(class_names)
        self.wordnet_ids = None if wordnet_ids is None else tuple(wordnet_ids)
        self.preprocessing = preprocessing or Preprocessing()
        self.mean = _parse_channel_values("mean", mean)
        self.std = _parse_channel_values("std", std)
        if self.std is not None and min(self.std) <= 0:
            raise FeintError(f"std must be positive, but it is {self.std}.")
        bounds = _parse_numbers(input_range)
        if len(bounds) != 2 or not bounds[0] < bounds[1]:
            raise FeintError(
                f"input_range must be (black, white) with black < white, not {input_range}."
            )

    @property
    def access(self) -> Access:
        """The information available to an attack: "gradients", "scores" or "labels"."""
        if self.outputs == "labels":
            return "labels"
        return "scores" if self.black_box or self.arrays == "numpy" else "gradients"

    def __getstate__(self) -> dict[str, Any]:
        # A copy may be modified, and then its origin would load a different model.
        return {**super().__getstate__(), "origin": None}  # type: ignore[no-untyped-call]

    def get_settings(self) -> dict[str, Any]:
        """Return the arguments that affect the outputs, for a run's record."""
        names = "mean", "std", "input_range", "layout", "channel_order", "outputs"
        return {name: getattr(self, name) for name in names}

    def find_problem_type(self) -> str | None:
        """Return "regression" or `MULTI_LABEL` if any submodule has that `problem_type`."""
        for module in self.modules():
            config = module if isinstance(module, Model) else getattr(module, "config", None)
            problem_type = getattr(config, "problem_type", None)
            # A single output that is trained with a sigmoid is a binary classifier.
            is_multi_label = problem_type == MULTI_LABEL and getattr(config, "num_labels", 0) != 1
            if is_multi_label or problem_type == "regression":
                return problem_type
        return None

    def get_device(self, default: torch.device) -> torch.device:
        """Return the device of the model's tensors, or `default` if it has none."""
        tensor = next(chain(self.parameters(), self.buffers()), None)
        return default if tensor is None else tensor.device

    def get_dtype(self) -> torch.dtype | None:
        """Return the dtype of the first floating-point parameter, or None if there is none."""
        return next(
            (weight.dtype for weight in self.parameters() if weight.is_floating_point()), None
        )

    def train(self, mode: bool = True) -> Self:
        set_training_mode(self, mode, super().train)
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Map images of shape (batch, channels, height, width) to scores, (batch, classes)."""
        if self.batch_sizes is None or len(images) in self.batch_sizes:
            return self._compute_scores(images)
        scores = []
        for batch in images.split(self.batch_sizes[-1]):  # a short batch repeats its images
            rows = torch.arange(max(len(batch), self.batch_sizes[0]), device=batch.device)
            scores.append(self._compute_scores(batch[rows % len(batch)])[: len(batch)])
        return torch.cat(scores)

    def _compute_scores(self, images: Tensor) -> Tensor:
        if self.channel_order == "bgr":
            if images.shape[1] != 3:
                raise FeintError(
                    f"channel_order='bgr' needs 3 channels, but the images have {images.shape[1]}."
                )
            images = images.flip(1)
        black, white = self.input_range
        if (black, white) != (0, 1):
            images = images * (white - black) + black
        if self.mean is not None:
            images = images - _broadcast_channels("mean", self.mean, images)
        if self.std is not None:
            images = images / _broadcast_channels("std", self.std, images)
        if self.layout == "nhwc":
            images = images.permute(0, 2, 3, 1).contiguous()
        output = self.net(images.detach().cpu().numpy() if self.arrays == "numpy" else images)
        if self.outputs == "labels":
            return encode_one_hot(output, len(images), self.class_names)
        return unwrap_scores(output, len(images))


def get_batch_sizes(module: Any) -> range | None:
    """Return the batch sizes that an exported `module` is restricted to, or None."""
    if not (hasattr(module, "range_constraints") and hasattr(module, "graph")):
        return None
    inputs = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    example = next((value for value in inputs if isinstance(value, Tensor) and value.ndim), None)
    if example is None:
        return None
    size: Any = example.shape[0]
    if isinstance(size, int):
        return range(size, size + 1)
    if (bounds := dict(module.range_constraints).get(size.node.expr)) is None:
        return None
    # PyTorch records a lower bound of 2 for a dynamic size, and accepts 1 as well.
    min_size = int(bounds.lower) if bounds.lower > 2 else 1
    max_size = int(min(bounds.upper, sys.maxsize - 1))
    return None if (min_size, max_size + 1) == (1, sys.maxsize) else range(min_size, max_size + 1)


def _find_batch_sizes(net: Any) -> range | None:
    """Search `net` for a restricted export. A nested `Model` pads its own batches."""
    if isinstance(net, Model) or not isinstance(net, nn.Module):
        return None
    return get_batch_sizes(net) or next(filter(None, map(_find_batch_sizes, net.children())), None)


def _parse_channel_values(
    name: str, values: Sequence[float] | float | None
) -> tuple[float, ...] | None:
    if values is None:
        return None
    if not (numbers := _parse_numbers(values)):
        raise FeintError(f"{name} must hold one finite number per channel, not {values!r}.")
    return numbers


def _parse_numbers(values: Any) -> tuple[float, ...]:
    """Return an empty tuple unless all `values` are finite numbers."""
    try:
        numbers = torch.as_tensor(values, dtype=torch.float64, device="cpu").flatten()
    except (TypeError, ValueError):
        return ()
    return tuple(numbers.tolist()) if numbers.isfinite().all() else ()


def _broadcast_channels(name: str, values: tuple[float, ...], images: Tensor) -> Tensor:
    if len(values) not in (1, images.shape[1]):
        raise FeintError(
            f"{name} has {len(values)} values, but the images have {images.shape[1]} channel(s)."
        )
    # `torch.compile` traces the tensor as a constant, and warns about an `lru_cache`.
    create = _create_tensor if torch.compiler.is_compiling() else _get_cached_tensor
    return create(values, images.dtype, images.device)


def _create_tensor(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor([[[value]] for value in values], dtype=dtype, device=device)


# Cached, because each copy to an accelerator synchronizes with it.
_get_cached_tensor = lru_cache(64)(torch.inference_mode(False)(_create_tensor))


def check_single_label(model: Any, caller: str) -> None:
    """Reject a regression, multi-label or embedding model, which `caller` does not support."""
    model = model if isinstance(model, Model) else Model(model)
    if model.outputs == "embeddings":
        raise FeintError(
            f"{model.name} returns embeddings, and {caller} needs class scores. evaluate and the "
            "attacks take goal=feint.EmbeddingGoal(...) (--reference-images)."
        )
    if (problem_type := model.find_problem_type()) is None:
        return
    kind, logit = "multi-label", "model(images)[:, index]"
    if problem_type == "regression":
        kind, logit = "regression", "model(images)[:, index] - threshold"
    raise FeintError(
        f"{model.name} is a {kind} model (problem_type={problem_type!r}), and {caller} needs one "
        "class index per image. To test one output as a binary "
        f"classifier, pass the function `lambda images: {logit}` with labels 0 and 1."
    )
