"""`load_model`: resolve a source, load its weights and apply overrides."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feint.core.files import parse_document
from feint.core.warning_log import attach_warnings
from feint.defences import Defended
from feint.engine.converted_network import ConvertedNetwork
from feint.engine.device import move_model, select_device
from feint.engine.ensemble import Ensemble
from feint.engine.model import Arrays, ChannelOrder, Layout, Model, ModelOrigin, Preprocessing
from feint.engine.outputs import OutputKind
from feint.errors import FeintError
from feint.io.formatting import format_list, wrap_errors
from feint.io.images.archives import reject_packed_archive
from feint.io.images.preprocessing import check_class_names
from feint.io.models.checkpoints import (
    Checkpoint,
    find_training_checkpoint,
    list_weights_files,
)
from feint.io.models.from_onnx import add_gradients, load_onnx
from feint.io.models.from_programs import detect_program_format, load_program
from feint.io.models.from_python import load_python
from feint.io.models.zero_shot import ZeroShotClassifier, build_prompts, is_zero_shot
from feint.io.python_files import PYTHON_SOURCE

_TORCHVISION = re.compile(r"torchvision[:/](?P<name>.+)")
_HUB_ID = re.compile(r"(?:hf[-_]hub:)?(?P<id>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>\w[\w./-]*))?")
_BARE_NAME = re.compile(r"\w+([.:][\w-]+)?")
_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pkl")


@attach_warnings
def load_model(
    source: str | PathLike[str],
    *,
    weights: str | PathLike[str] | None = None,
    weights_key: str | None = None,
    device: str | torch.device | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    outputs: OutputKind | None = None,
    input_range: tuple[float, float] | None = None,
    layout: Layout | None = None,
    channel_order: ChannelOrder | None = None,
    arrays: Arrays | None = None,
    max_batch: int | None = None,
    size: int | Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    prompt_template: str | None = None,
    black_box: bool = False,
) -> Model:
    """Load a classifier in eval mode, with its preprocessing and class names.

    Checkpoints are read without running code, and every weight of the network must be present. A
    Python, TorchScript or `.pt2` file can run code, so name only one that you trust. The global
    random state is preserved. Each keyword from `mean` onward overrides the source's value.

    Args:
        source: A timm or transformers model, as a directory or a hub id with an optional
            "@revision"; "torchvision:resnet18"; a TorchScript or `.pt2` file;
            an `.onnx` file; or "my_net.py:build", where `build()` returns a module, a function
            or a `Model`. Several sources joined by "+" give an `Ensemble`, and the keywords then
            apply to each member.
        weights: A safetensors file or PyTorch checkpoint that replaces the source's weights.
        weights_key: The state dict to load from a checkpoint, such as "state_dict". By default,
            as in timm, the EMA weights ("state_dict_ema" or "model_ema") if it has them.
            "state_dict/teacher" selects the submodule `teacher` of that state dict.
        device: By default, the accelerator if there is one.
        mean: The per-channel mean that is subtracted from the input.
        std: The per-channel standard deviation that the input is divided by.
        outputs: The type of the network's output, such as "logits". "embeddings" loads a
            transformers model without a classifier head.
        input_range: The pixel range that the network expects, such as (0, 255).
        layout: The axis order that the network expects, "nchw" or "nhwc".
        channel_order: "bgr" if the network expects that order. `mean` and `std` are then BGR too.
        arrays: The array type that a predict function expects, such as "numpy".
        max_batch: The maximum number of images per call of the network.
        size: The input size, as a side length or as (height, width).
        class_names: One name per class, in the order of the scores. For CLIP and SigLIP they are
            required, and define the classes of a zero-shot classifier.
        prompt_template: The text of each class of a zero-shot classifier, with "{}" for its name.
            By default "This is a photo of {}.", as in transformers.
        black_box: Only query the model. An `.onnx` file is then not converted for gradients.

    Returns:
        A `Model` that takes NCHW images in [0, 1].

    Raises:
        FeintError: The source is unknown or has no classifier head, or the weights are ambiguous,
            unsafe to unpickle or for another architecture.

    Example:
        >>> from pathlib import Path
        >>> code = "from torch import nn; net = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))"
        >>> _ = Path("my_net.py").write_text(code)
        >>> feint.load_model("my_net.py:net", device="cpu")(images).shape
        torch.Size([8, 4])
        >>> resnet = feint.load_model("timm/resnet18.a1_in1k")  # doctest: +SKIP
    """
    device = select_device(device)
    settings: dict[str, Any] = {
        "mean": mean,
        "std": std,
        "outputs": outputs,
        "input_range": input_range,
        "layout": layout,
        "channel_order": channel_order,
        "arrays": arrays,
        "max_batch": max_batch,
        "size": size,
        "class_names": class_names,
        "prompt_template": prompt_template,
        "black_box": black_box or None,
    }
    if len(members := _split_ensemble(str(source))) > 1:
        if weights is not None or weights_key is not None:
            raise FeintError("An ensemble takes no weights (--model-weights) or weights_key.")
        ensemble = Ensemble([load_model(name, device=device, **settings) for name in members])
        is_converted = any(isinstance(module, ConvertedNetwork) for module in ensemble.modules())
        if is_converted and ensemble.access != "gradients":  # as `verify_run` will load it
            settings["black_box"] = True
            return load_model(source, device=device, **settings)
        return _set_origin(ensemble.eval(), source, None, settings)
    # Tensors created in inference mode do not support autograd.
    with _preserve_rng_state(), torch.inference_mode(False):
        model, key = _load_with_weights(str(source), weights, weights_key, settings, device)
        move_model(model, device).eval()
        if model.access == "gradients" and (size is not None or class_names is not None):
            input_size, channels = model.preprocessing.size, model.preprocessing.channels
            if input_size is not None and channels is not None:
                check_class_names(model, channels, input_size)
    return _set_origin(model, source, weights, {**settings, "weights_key": key})


def _set_origin(model: Model, source: object, weights: object, keywords: dict[str, Any]) -> Model:
    given = {name: value for name, value in keywords.items() if value is not None}
    model.origin = ModelOrigin(str(source), None if weights is None else str(weights), given)
    return model


def _load_with_weights(
    source: str,
    weights: str | PathLike[str] | None,
    key: str | None,
    settings: dict[str, Any],
    device: torch.device,
) -> tuple[Model, str | None]:
    """Return the model, named after its weights, and their key in a nested checkpoint."""
    files = list_weights_files(source) if weights is None else []
    if weights is None:
        checkpoint = find_training_checkpoint(files, key)
    else:
        checkpoint = Checkpoint(Path(weights).expanduser(), key)
    if checkpoint is None and key is not None:
        raise FeintError(
            f"weights_key={key!r} selects weights in a training checkpoint, and {source} has none. "
            "Give one with weights= (--model-weights)."
        )
    load = _load_encoder if settings["outputs"] == "embeddings" else _load_source
    model = load(source, checkpoint, device, settings)
    overrides = dict(settings)
    is_prompted = any(isinstance(module, ZeroShotClassifier) for module in model.modules())
    if overrides.pop("prompt_template") is not None and (
        not is_prompted or PYTHON_SOURCE.fullmatch(source)
    ):
        raise FeintError(
            f"prompt_template (--prompt-template) applies to a CLIP or SigLIP model from the hub "
            f"or a directory, and {source} is not one."
        )
    name = source if checkpoint is None else f"{source} with {checkpoint.describe_choice()}"
    if len(files) > 1:
        name += f" ({files[0].name}, not {format_list(file.name for file in files[1:])})"
    key = checkpoint.key if checkpoint and checkpoint.is_nested else None
    model = apply_overrides(model, name=name, **overrides)
    if Path(source).suffix.lower() == ".onnx" and settings["arrays"] != "numpy":
        add_gradients(model, Path(source).expanduser(), device)
    if checkpoint and checkpoint.is_multi_label:
        model.problem_type = "multi_label_classification"
    return model, key


def _split_ensemble(source: str) -> list[str]:
    """Split `source` at "+", except within an existing path such as c++/net.py."""
    parts, members = source.split("+"), []
    while parts:
        ends = range(len(parts), 1, -1)
        end = next((end for end in ends if _is_existing_path("+".join(parts[:end]))), 1)
        members.append("+".join(parts[:end]).strip())
        del parts[:end]
    if len(members) > 1 and not all(members):
        raise FeintError(f"{source} needs a model on each side of every +.")
    return members


def contains_program_file(source: str) -> bool:
    """Return whether `load_model(source)` would load a TorchScript or `torch.export` file."""
    if len(members := _split_ensemble(source)) > 1:
        return any(map(contains_program_file, members))
    return detect_program_format(Path(source).expanduser()) is not None


def _is_existing_path(source: str) -> bool:
    match = PYTHON_SOURCE.fullmatch(source)
    with suppress(OSError):  # several sources may be too long for a file name
        return Path(match["file"] if match else source).expanduser().exists()
    return False


def _load_source(
    source: str, weights: Checkpoint | None, device: torch.device, settings: dict[str, Any]
) -> Model:
    path = Path(source).expanduser()
    if match := PYTHON_SOURCE.fullmatch(source):
        return load_python(Path(match["file"]).expanduser(), match["name"], weights)
    if path.is_dir():
        return _load_repository(path, None, weights, settings)
    if path.suffix.lower() == ".onnx":
        if weights is not None:
            raise FeintError("An .onnx file contains its weights, so weights= does not apply.")
        return load_onnx(path, device)
    if program_format := detect_program_format(path):
        if weights is not None:
            raise FeintError(f"{source} contains its weights, so weights= does not apply.")
        return load_program(path, program_format, device)
    if path.suffix.lower() == ".pt2":
        raise FeintError(f"{source} is missing, or is not a file from torch.export.save.")
    reject_packed_archive(path)
    if path.is_file() or path.suffix in _WEIGHTS_SUFFIXES:
        raise FeintError(
            f"{source} does not define an architecture. Name one, as in my_net.py:build or "
            "torchvision:resnet18, and give the weights file with weights= (--model-weights)."
        )
    if (match := _TORCHVISION.fullmatch(source)) or _BARE_NAME.fullmatch(source):
        from feint.io.models.from_model_zoos import load_torchvision

        return load_torchvision(match["name"] if match else source, weights)
    if match := _HUB_ID.fullmatch(source):
        return _load_repository(match["id"], match["revision"], weights, settings)
    raise FeintError(
        f"There is no directory {source}. A model is a directory, a hub id such as "
        "timm/resnet18.a1_in1k, torchvision:resnet18, or my_net.py:build."
    )


def _load_encoder(
    source: str, weights: Checkpoint | None, device: torch.device, settings: dict[str, Any]
) -> Model:
    """Load a model for `outputs="embeddings"`. A file defines its own outputs."""
    path = Path(source).expanduser()
    if PYTHON_SOURCE.fullmatch(source) or path.is_file():
        return _load_source(source, weights, device, settings)
    if find_spec("transformers") is None:
        raise FeintError(f"{source} needs transformers: pip install 'feint[transformers]'.")
    from feint.io.models.encoders import load_transformers_encoder

    if not path.is_dir() and (match := _HUB_ID.fullmatch(source)):
        return load_transformers_encoder(match["id"], weights, match["revision"])
    return load_transformers_encoder(str(path), weights)


@contextmanager
def _preserve_rng_state() -> Iterator[None]:
    """Restore the RNG states, which weight initialization and user code change."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus, device_type="cuda"), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def _load_repository(
    location: Path | str, revision: str | None, weights: Checkpoint | None, settings: dict[str, Any]
) -> Model:
    """Load from a directory, or from the hub if `location` is a string."""
    pinned_location = f"{location}@{revision}" if revision else location
    if isinstance(location, Path):
        config_path = location / "config.json"
    else:
        context = f"{pinned_location} is not a directory, and its download from the hub failed"
        config_path = download_hub_file(location, "config.json", context, revision)
    if not config_path.is_file():
        raise FeintError(
            f"{location} has no config.json, so it is not a timm or transformers model. "
            "For a custom network, use my_net.py:build."
        )
    with wrap_errors(f"Cannot load {pinned_location}", is_download=True):
        config = parse_document(json.loads, config_path.read_bytes())
        if "architecture" in config:
            from feint.io.models.from_model_zoos import load_timm

            return load_timm(pinned_location, weights)
        if "model_type" not in config:
            raise FeintError(f"The config.json of {location} is neither timm's nor transformers'.")
        if find_spec("transformers") is None:
            raise FeintError(f"{location} needs transformers: pip install 'feint[transformers]'.")
        from feint.io.models.from_transformers import converts_to_bgr, load_transformers

        prompts = None
        if is_zero_shot(config, weights):
            prompts = build_prompts(location, settings["class_names"], settings["prompt_template"])
        model = load_transformers(str(location), weights, revision, prompts)
    if settings["channel_order"] is not None and converts_to_bgr(model):
        raise FeintError(
            f"The image processor of {location} already converts to BGR. "
            "Omit channel_order (--channel-order)."
        )
    return model


def download_hub_file(
    repository: str, file: str, context: str, revision: str | None = None
) -> Path:
    """Return the cached `file` of a hub repository. `context` starts the error message."""
    from huggingface_hub import hf_hub_download

    advice = "Check the name, the connection and your access to it."
    with wrap_errors(context, advice, is_download=True):
        return Path(hf_hub_download(repository, file, revision=revision))


def apply_overrides(model: Model, *, size: int | Sequence[int] | None, **settings: Any) -> Model:
    """Return a shallow copy of `model` with each setting that is not None applied."""
    if isinstance(model, Defended):  # the defense takes raw pixels, so apply them to its model
        assert isinstance(model.net, Model)
        return model.defence.wrap(apply_overrides(model.net, size=size, **settings))
    overrides = {key: value for key, value in settings.items() if value is not None}
    if isinstance(overrides.get("class_names"), str):
        raise FeintError("class_names must be a list with one name per class, not a string.")
    # The constructor checks the values. Copying preserves a subclass of Model.
    checked = Model(model.net, **overrides)
    model = copy(model)
    for key in overrides:
        setattr(model, key, getattr(checked, key))
    if size is not None:
        model.preprocessing = _rescale_preprocessing(model.preprocessing, _parse_size(size))
    return model


def _parse_size(size: int | Sequence[int]) -> tuple[int, int]:
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(side, int) and side > 0 for side in sides):
        raise FeintError(f"size must be a number of pixels, or a height and width, not {size!r}.")
    return sides[0], sides[-1]


def _rescale_preprocessing(preprocessing: Preprocessing, size: tuple[int, int]) -> Preprocessing:
    """Change the input size, and keep the crop fraction."""
    old_size, resize = preprocessing.size, preprocessing.resize
    if old_size is None or resize is None:
        resize = None
    elif isinstance(resize, int):
        resize = resize * size[0] // min(old_size) if size[0] == size[1] else None
    else:
        resize = (resize[0] * size[0] // old_size[0], resize[1] * size[1] // old_size[1])
    return preprocessing if size == old_size else replace(preprocessing, size=size, resize=resize)
