"""Loads Hugging Face transformers classifiers, from the hub or a directory.

The same settings have different meanings in different image processor classes. They therefore
only give candidates for the preprocessing, and one must reproduce the processor on test images.
"""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoModelForImageClassification

from feint.engine.model import Model, Preprocessing
from feint.errors import FeintError
from feint.io.formatting import describe_connection_error, format_list
from feint.io.images.preprocessing import LibraryPreprocessing, resize_and_crop
from feint.io.models.checkpoints import (
    Checkpoint,
    build_missing_weights_error,
    check_wrapper_entries,
)
from feint.io.models.from_model_zoos import infer_wordnet_ids
from feint.io.models.state_prefixes import find_prefixes, strip_prefix
from feint.io.models.zero_shot import ClassPrompts, build_zero_shot_classifier
from feint.nets.network import silence_transformers

_AVERAGED_KEY = re.compile(r"(?i)(?<![a-z])(ema|swa|shadow|averaged)(?![a-z])")


def load_transformers(
    location: str,
    weights: Checkpoint | None,
    revision: str | None,
    prompts: ClassPrompts | None,
    encoder_class: Any = None,
) -> Model:
    with silence_transformers():
        config = _read_config(
            location, revision, needs_head=weights is None and not (prompts or encoder_class)
        )
        processor = _read_processor(location, revision)
        auto_class = encoder_class or (AutoModel if prompts else AutoModelForImageClassification)
        net = _read_network(location, revision, config, weights, auto_class)
        if prompts:
            net = build_zero_shot_classifier(net, prompts, location, revision)
        channels = 1 if getattr(config, "num_channels", 3) == 1 else 3
        preprocessing, mean, std, is_bgr = _infer_processing(processor, channels, location)
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    names = list(prompts.class_names) if prompts else names
    is_named = len(names) > 1 and names[0] != "LABEL_0"  # transformers' placeholder
    return Model(
        nn.Sequential(_ToBgr(), net) if is_bgr else net,
        mean=mean,
        std=std,
        outputs="logits",
        class_names=names if is_named else None,
        wordnet_ids=infer_wordnet_ids(names),
        preprocessing=preprocessing,
    )


class _ToBgr(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.flip(1)


def converts_to_bgr(model: Model) -> bool:
    """Return whether `model` reverses the channels because its image processor does."""
    return any(isinstance(module, _ToBgr) for module in model.modules())


def _read_config(location: str, revision: str | None, needs_head: bool) -> Any:
    try:
        config = AutoConfig.from_pretrained(location, revision=revision, trust_remote_code=False)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise FeintError(
            f"{location} requires its own code (trust_remote_code), which Feint never runs. "
            "If you trust it, load it in my_net.py:build."
        ) from error
    architectures = config.architectures or []
    if (
        needs_head
        and architectures
        and not any("ImageClassification" in name for name in architectures)
    ):
        raise FeintError(
            f"{location} is a {architectures[0]}, with no classifier head for images. "
            "Use a checkpoint that was fine-tuned for image classification, or load it with "
            "outputs='embeddings'."
        )
    return config


def _read_processor(location: str, revision: str | None) -> Any:
    try:
        # Both keywords select Pillow: newer versions of transformers renamed use_fast.
        return AutoImageProcessor.from_pretrained(
            location, revision=revision, trust_remote_code=False, backend="pil", use_fast=False
        )
    except OSError as error:
        if describe_connection_error(error):
            raise
        raise FeintError(
            f"{location} has no readable preprocessor_config.json, so its preprocessing is "
            "unknown. Save the image processor beside the model with save_pretrained."
        ) from error


def _read_network(
    location: str, revision: str | None, config: Any, weights: Checkpoint | None, auto_class: Any
) -> Any:
    config.dtype = torch.float32  # otherwise the weights are cast to the config's dtype
    options = {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
    if weights is None:
        net, info = auto_class.from_pretrained(
            location, revision=revision, trust_remote_code=False, weights_only=True, **options
        )
    else:
        # Only from_pretrained translates the keys of a saved file into those of the modules.
        with torch.device("meta"):
            empty = auto_class.from_config(config, trust_remote_code=False)
        prefixes = find_prefixes(weights.state, empty.state_dict())
        state = strip_prefix(weights.state, prefixes[0])
        check_wrapper_entries(weights.state, state, prefixes, weights)
        net, info = type(empty).from_pretrained(None, state_dict=state, **options)
    if missing := [key for key in info["missing_keys"] if "num_batches_tracked" not in key]:
        raise build_missing_weights_error(weights or location, sorted(missing))
    if info["mismatched_keys"]:
        raise FeintError(
            f"The shapes in {weights or location} do not fit the config.json of {location}. "
            "Save the trained model with save_pretrained, and load that directory."
        )
    unused = [key for key in info["unexpected_keys"] if "num_batches_tracked" not in key]
    _check_unused_keys(sorted(unused), weights or location)
    return net


def _check_unused_keys(keys: list[str], origin: object) -> None:
    """Reject a second set of weights, and warn about others, such as those of a pooler."""
    if averaged := list(filter(_AVERAGED_KEY.search, keys)):
        raise FeintError(
            f"{origin} holds a second set of weights, such as an EMA ({format_list(averaged)}). "
            "Save the set to evaluate as a separate state dict, under the model's own keys."
        )
    if keys:
        message = f"{origin} has weights that the model does not use: {format_list(keys)}."
        warnings.warn(message, stacklevel=2)


def _infer_processing(
    processor: Any, channels: int, location: str
) -> tuple[Preprocessing, list[float], list[float], bool]:
    """Return the processor's resizing, its mean and std, and whether its output is BGR."""
    mode = "L" if channels == 1 else "RGB"
    unsupported_error = FeintError(
        f"Feint cannot reproduce the {type(processor).__name__} of {location}. Build the model "
        "in my_net.py:build, and return a feint.Model with its preprocessing."
    )

    def process_image(image: Image.Image) -> NDArray[Any]:
        batch = processor(image.convert(mode), return_tensors="np")
        if "pixel_values" not in batch or batch["pixel_values"].shape[1:-2] != (channels,):
            raise unsupported_error
        return np.asarray(batch["pixel_values"][0], np.float64).transpose(1, 2, 0)

    def measure_color(color: str) -> NDArray[Any]:
        flat = process_image(Image.new("RGB", (64, 64), color))
        center: NDArray[Any] = flat[flat.shape[0] // 2, flat.shape[1] // 2]
        return center

    black, white, red = measure_color("black"), measure_color("white"), measure_color("red")
    mean, std = -black / (white - black), 1 / (white - black)
    is_bgr = channels == 3 and bool(np.isclose(red[2], white[2]))
    order = slice(None, None, -1 if is_bgr else 1)
    rng = np.random.default_rng(0)
    noise = [
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).convert(mode)
        for size in ((97, 142), (151, 90))
    ]
    expected = [((process_image(image) * std + mean) * 255)[..., order] for image in noise]
    first, second = ((int(pixels.shape[0]), int(pixels.shape[1])) for pixels in expected)
    resample = getattr(processor, "resample", None)
    interpolation = "bilinear" if resample is None else Image.Resampling(resample).name.lower()
    for resize in _list_resize_candidates(processor):
        candidate = LibraryPreprocessing(
            size=first if first == second else None,
            resize=resize,
            interpolation=interpolation,
            channels=channels,
            crop_rounds_down=True,
        )
        actual = (np.atleast_3d(np.asarray(resize_and_crop(image, candidate))) for image in noise)
        if all(map(np.array_equal, actual, map(np.rint, expected))):
            return candidate, _round_values(mean[order]), _round_values(std[order]), is_bgr
    raise unsupported_error


def _list_resize_candidates(processor: Any) -> Iterator[int | tuple[int, int] | None]:
    size = getattr(processor, "size", None) or {}
    # ConvNeXt and PoolFormer enlarge by their crop_pct before they crop, and LeViT by 256/224.
    for crop_fraction in (1, getattr(processor, "crop_pct", None) or 224 / 256):
        if shorter_side := size.get("shortest_edge"):
            yield int(shorter_side / crop_fraction)
            yield shorter_side, shorter_side
        elif size.get("height"):
            yield int(size["height"] / crop_fraction), int(size["width"] / crop_fraction)
            yield int(size["height"] / crop_fraction)
    yield None


def _round_values(values: NDArray[Any]) -> list[float]:
    """Remove the processor's float32 round-off, so that 0.48500001 becomes 0.485."""
    return [float(f"{value:.6g}") for value in values]
