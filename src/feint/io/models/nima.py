"""`load_nima`: published NIMA weights in Keras's or pyiqa's layout, or a Feint checkpoint."""

import hashlib
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import torch
from torch import Tensor

from feint.core.files import write_atomically
from feint.errors import FeintError
from feint.io.formatting import wrap_errors
from feint.io.models.checkpoints import Checkpoint, load_weights
from feint.io.models.load import download_hub_file
from feint.nets import registry
from feint.nets.trainers.nima import Nima

_BASE_URL = (
    "https://raw.githubusercontent.com/idealo/image-quality-assessment/"
    "dceaf7c2d218bc6e80b21d6e147e3b56a21b7f31/models/MobileNet"
)
_PUBLISHED_FILES = {  # (file name, SHA-256)
    "aesthetic": (
        "weights_mobilenet_aesthetic_0.07.hdf5",
        "e563ad91b3d47410e45f7238f07ab8f6abd1bd0c4b18a4b0af9c681a21a91cb2",
    ),
    "technical": (
        "weights_mobilenet_technical_0.11.hdf5",
        "78c8bb95098fd27695de4147465f4fd504d0ca5e11699a487534854b5aeb3036",
    ),
}
_TIMEOUT_SECONDS = 30
_MAX_DOWNLOAD_BYTES = 2**25

_KERAS_SUFFIXES = (".hdf5", ".h5")
_KERAS_BATCH_NORM_NAMES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_MOBILENET_STAGE_DEPTHS = (1, 2, 2, 6, 2)

_PYIQA_FILE = "NIMA_InceptionV2_ava-b0c77c00.pth"
_PYIQA_KEY_PREFIXES = {"base_model.": "body.", "classifier.2.": "head."}

_SYMMETRIC_RANGE = {"mean": [0.5] * 3, "std": [0.5] * 3}
_IMAGENET_RANGE = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
# The settings of `Nima` for each backbone, by a layer that only that backbone has.
_BACKBONES: dict[str, dict[str, Any]] = {
    "conv_stem": {"architecture": "mobilenetv1_100", "size": 224, "is_keras": True}
    | _SYMMETRIC_RANGE,
    "conv2d_1a": {"architecture": "inception_resnet_v2", "size": 299} | _SYMMETRIC_RANGE,
    "features_0": {"architecture": "vgg16", "size": 224} | _IMAGENET_RANGE,
}


def load_nima(source: str | PathLike[str] = "aesthetic") -> Nima:
    """Load a NIMA network, which predicts the distribution of an image's ratings from 1 to 10.

    See Talebi and Milanfar, [NIMA: Neural Image Assessment](https://arxiv.org/abs/1709.05424).

    The named weights are the Apache-2.0 MobileNets of
    [idealo/image-quality-assessment](https://github.com/idealo/image-quality-assessment). They are
    downloaded from a fixed commit into PyTorch's cache (`TORCH_HOME`), and their SHA-256 is checked
    on every load. Images of another size than the network's are resized and center-cropped.

    Args:
        source: One of:

            - `"aesthetic"` (trained on AVA) or `"technical"` (trained on TID2013);
            - a Keras `.hdf5` file in the layout of those weights;
            - a `.safetensors` checkpoint from `feint train nima`;
            - a `.pth` file in pyiqa's layout, on Inception-ResNet-v2 or VGG-16, or its hub location
              as `"owner/repository"` or `"owner/repository:file"`.

    Returns:
        The network, in eval mode. Its `predict_mean_rating(images)` gives the score of each image.

    Raises:
        FeintError: The download fails or has another hash, or the file is no NIMA network.

    Example:
        >>> scores = feint.load_nima().predict_mean_rating(images)  # doctest: +SKIP
    """
    path = _resolve_source(str(source))
    if path.suffix == ".safetensors":
        network = registry.load(path, Nima.kind)
        assert isinstance(network, Nima)
        return network
    is_keras = path.suffix.lower() in _KERAS_SUFFIXES
    state = _read_keras_state(path) if is_keras else _read_pyiqa_state(path)
    for layer_name, settings in _BACKBONES.items():
        if any(key.startswith(f"body.{layer_name}.") for key in state):
            with torch.random.fork_rng([]):
                network = Nima(**settings)
            load_weights(network, state, path)
            network.origin = {"published": str(source)}
            return network.requires_grad_(False).eval()
    raise FeintError(f"{path} holds no NIMA on Inception-ResNet-v2 or VGG-16, in pyiqa's layout.")


def _resolve_source(source: str) -> Path:
    """Return the local weights file for `source`, downloading it if necessary."""
    if source in _PUBLISHED_FILES:
        return _download_published_file(*_PUBLISHED_FILES[source])
    if (path := Path(source).expanduser()).is_file():
        return path
    repository, _, file = source.partition(":")
    suffixes = (".pth", ".pt", ".safetensors", *_KERAS_SUFFIXES)
    if repository.count("/") != 1 or repository.endswith(suffixes):
        raise FeintError(
            f"There is no file {source}. The named NIMA weights are {list(_PUBLISHED_FILES)}."
        )
    return download_hub_file(repository, file or _PYIQA_FILE, f"Cannot load NIMA from {source}")


def _download_published_file(file_name: str, expected_hash: str) -> Path:
    """Return the cached file. It is downloaded if it is missing or has another SHA-256."""
    path, url = Path(torch.hub.get_dir(), "checkpoints", file_name), f"{_BASE_URL}/{file_name}"
    advice = "Download the file yourself, and pass its path."
    with wrap_errors(f"Cannot download NIMA's weights from {url}", advice, is_download=True):
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == expected_hash:
            return path
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(_MAX_DOWNLOAD_BYTES)
        if (actual_hash := hashlib.sha256(content).hexdigest()) != expected_hash:
            raise FeintError(f"{url} has SHA-256 {actual_hash}, not {expected_hash}. {advice}")
        write_atomically(path, content)
    return path


def _read_pyiqa_state(path: Path) -> dict[str, Tensor]:
    return {
        new_prefix + key.removeprefix(old_prefix): tensor
        for key, tensor in Checkpoint(path).state.items()
        for old_prefix, new_prefix in _PYIQA_KEY_PREFIXES.items()
        if key.startswith(old_prefix)
    }


def _read_keras_state(path: Path) -> dict[str, Tensor]:
    """Convert Keras's MobileNet v1 with one dense layer to the keys and axis order of `Nima`."""
    import h5py

    # The timm names of a convolution and its batch norm, by the Keras name of the convolution.
    layers = {"conv1": ("conv_stem", "bn1")}
    blocks = [
        f"blocks.{stage}.{index}"
        for stage, depth in enumerate(_MOBILENET_STAGE_DEPTHS)
        for index in range(depth)
    ]
    for number, block in enumerate(blocks, 1):
        layers[f"conv_dw_{number}"] = f"{block}.conv_dw", f"{block}.bn1"
        layers[f"conv_pw_{number}"] = f"{block}.conv_pw", f"{block}.bn2"

    advice = "Expected Keras weights of NIMA on MobileNet v1."
    with wrap_errors(f"Cannot read {path}", advice), h5py.File(path, "r") as file:

        def read_tensor(layer: str, name: str) -> Tensor:
            if (key := f"{layer}/{layer}/{name}:0") not in file:
                raise FeintError(f"{path} has no dataset {key}. {advice}")
            return torch.from_numpy(file[key][()])

        state = {
            "head.weight": read_tensor("dense_1", "kernel").T,
            "head.bias": read_tensor("dense_1", "bias"),
        }
        for layer, (convolution, batch_norm) in layers.items():
            if layer.startswith("conv_dw"):  # (height, width, channels, 1)
                kernel = read_tensor(layer, "depthwise_kernel").permute(2, 3, 0, 1)
            else:  # (height, width, input channels, output channels)
                kernel = read_tensor(layer, "kernel").permute(3, 2, 0, 1)
            state[f"body.{convolution}.weight"] = kernel
            for name, keras_name in _KERAS_BATCH_NORM_NAMES.items():
                state[f"body.{batch_norm}.{name}"] = read_tensor(f"{layer}_bn", keras_name)
    return state
