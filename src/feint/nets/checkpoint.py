"""The files that training writes: a safetensors checkpoint, and a PNG grid of samples.

A checkpoint holds the weights, and a JSON header from which the network is rebuilt.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image, PngImagePlugin
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional as F

from feint.core.fields import hash_tensors
from feint.core.files import parse_document, write_atomically
from feint.errors import FeintError
from feint.nets.network import Network
from feint.ops.quantization import LEVELS

FORMAT_VERSION = 1
_WEIGHT_PREFIX = "network."
_PNG_SOFTWARE_TAG = "feint train"
_MIN_SAMPLE_SIDE = 56  # smaller samples are upscaled by an integer factor
_SAMPLE_PADDING = 2


@dataclass(frozen=True)
class Header:
    """A checkpoint's metadata. The field names are JSON keys.

    Attributes:
        kind: The network kind.
        settings: Keyword arguments of the network's constructor.
        frozen: The hash of each pretrained submodule.
        origin: The training provenance, as in `Network.origin`.
        unfinished: The step count and serialized training state, or None after the last step.
    """

    kind: str
    settings: dict[str, Any]
    frozen: dict[str, str]
    origin: dict[str, Any]
    unfinished: dict[str, Any] | None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    header: Header
    tensors: dict[str, Tensor]

    def load_weights(self, network: Network) -> None:
        """Load the weights and `origin` into a network that was built from the same settings."""
        if _hash_frozen_modules(network) != self.header.frozen:
            raise FeintError(
                f"{self.path} was trained with other pretrained weights than its settings now "
                f"load ({self.header.settings}). Train it again."
            )
        weights = {
            key.removeprefix(_WEIGHT_PREFIX): tensor
            for key, tensor in self.tensors.items()
            if key.startswith(_WEIGHT_PREFIX)
        }
        stored_shapes, expected_shapes = (
            {key: tuple(tensor.shape) for key, tensor in state.items()}
            for state in (weights, network.get_stored_state())
        )
        if differences := list_differences(stored_shapes, expected_shapes):
            raise FeintError(
                f"The weights in {self.path} do not match this version's {network.kind}: "
                f"{differences[0]}. Train it again."
            )
        network.load_state_dict(weights, strict=False)
        network.origin = self.header.origin


def write_checkpoint(
    path: Path,
    network: Network,
    unfinished: dict[str, Any] | None = None,
    training_tensors: Mapping[str, Tensor] | None = None,
) -> None:
    """Write atomically. Parameters are cast to `network.stored_as` unless `unfinished` is set."""
    keys_to_cast = set() if unfinished else dict(network.named_parameters()).keys()
    weights = {
        _WEIGHT_PREFIX + key: tensor.to(network.stored_as) if key in keys_to_cast else tensor
        for key, tensor in network.get_stored_state().items()
    }
    tensors = {  # copied, because safetensors rejects tensors that share memory
        key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in {**weights, **(training_tensors or {})}.items()
    }
    header = Header(
        network.kind, network.settings, _hash_frozen_modules(network), network.origin, unfinished
    )
    record = {"format_version": FORMAT_VERSION, **normalize_json(asdict(header))}
    record["sha256"] = _compute_checksum(record, tensors)
    write_atomically(path, safetensors.torch.save(tensors, {"feint": json.dumps(record)}))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint, and verify its format version and checksum."""
    if not path.is_file():
        raise FeintError(f"There is no checkpoint file {path}.")
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("feint")
            if text is None:
                raise FeintError(f"{path} is a safetensors file, but not from `feint train`.")
            tensors = {key: file.get_tensor(key).clone() for key in file.offset_keys()}
        record = dict(parse_document(json.loads, text))
    except FeintError:
        raise
    except (SafetensorError, ValueError, TypeError) as error:
        raise FeintError(f"{path} is not a checkpoint, or it is corrupt: {error}.") from error
    if record.get("format_version") != FORMAT_VERSION:
        raise FeintError(
            f"{path} has format version {record.get('format_version')}, and this Feint reads "
            f"version {FORMAT_VERSION}. Use the version of Feint that wrote it, or train it again."
        )
    if record.pop("sha256", None) != _compute_checksum(record, tensors):
        raise FeintError(f"{path} is corrupt: its content does not match its checksum.")
    del record["format_version"]
    return Checkpoint(path, Header(**record), tensors)


def list_differences(stored: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} is {stored.get(key)} in the file, expected {expected.get(key)}"
        for key in {**stored, **expected}
        if stored.get(key) != expected.get(key)
    ]


def normalize_json(value: Any) -> Any:
    """Round-trip `value` through JSON: tuples and arrays become lists, and paths become strings."""
    text = json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return json.loads(text)


def _hash_frozen_modules(network: Network) -> dict[str, str]:
    return {
        name: hash_tensors(tensor for _, tensor in sorted(module.state_dict().items()))
        for name, module in network.get_frozen_modules().items()
    }


def _compute_checksum(record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    hashes = {key: hash_tensors([tensor]) for key, tensor in tensors.items()}
    return sha256(json.dumps([record, hashes], sort_keys=True).encode()).hexdigest()


def serialize_state(state: Any, tensors: dict[str, Tensor]) -> Any:
    """Convert a nested state to JSON without pickle, and add its tensors to `tensors`."""
    if isinstance(state, Tensor):
        key = f"training.{len(tensors)}"
        tensors[key] = state
        # A fused optimizer needs its moments in the memory format of their parameter.
        is_channels_last = state.ndim == 4 and not state.is_contiguous()
        return {"channels_last" if is_channels_last else "tensor": key}
    if isinstance(state, Mapping):
        return {"dict": [[key, serialize_state(item, tensors)] for key, item in state.items()]}
    if isinstance(state, list | tuple):
        container = "list" if isinstance(state, list) else "tuple"
        return {container: [serialize_state(item, tensors) for item in state]}
    return state


def deserialize_state(layout: Any, tensors: Mapping[str, Tensor]) -> Any:
    match layout:
        case {"tensor": key}:
            return tensors[key]
        case {"channels_last": key}:
            return tensors[key].contiguous(memory_format=torch.channels_last)
        case {"dict": entries}:
            return {key: deserialize_state(item, tensors) for key, item in entries}
        case {"list": entries}:
            return [deserialize_state(item, tensors) for item in entries]
        case {"tuple": entries}:
            return tuple(deserialize_state(item, tensors) for item in entries)
    return layout


def get_sample_grid_path(checkpoint_path: Path) -> Path:
    return checkpoint_path.with_suffix(".samples.png")


def check_sample_grid_path(path: Path) -> None:
    """Raise if `path` exists and was not written by `write_sample_grid`."""
    try:
        with Image.open(path) as image:
            can_overwrite = image.info.get("Software") == _PNG_SOFTWARE_TAG
    except OSError:
        can_overwrite = not path.exists()
    if not can_overwrite:
        raise FeintError(
            f"The sample grid would overwrite {path}. Move it, or choose another path for out."
        )


def write_sample_grid(path: Path, batches: Sequence[Tensor]) -> None:
    """Write a PNG with one row per batch of images in [0, 1]."""
    rows = [_tile_horizontally(batch) for batch in batches]
    width = max(row.shape[2] for row in rows)
    grid = torch.cat([F.pad(row, (0, width - row.shape[2]), value=1) for row in rows], 1)
    metadata, content = PngImagePlugin.PngInfo(), BytesIO()
    metadata.add_text("Software", _PNG_SOFTWARE_TAG)
    pixels = (grid * LEVELS).round().to(torch.uint8).permute(1, 2, 0).numpy()
    Image.fromarray(pixels).save(content, "PNG", pnginfo=metadata, compress_level=1)
    write_atomically(path, content.getvalue())


def _tile_horizontally(images: Tensor) -> Tensor:
    images = images.detach().float().cpu().nan_to_num().clamp(0, 1)
    if images.shape[1] != 3:
        images = images.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    images = F.interpolate(images, scale_factor=max(1, _MIN_SAMPLE_SIDE // max(images.shape[2:])))
    return torch.cat(list(F.pad(images, (0, _SAMPLE_PADDING, 0, _SAMPLE_PADDING), value=1)), 2)
