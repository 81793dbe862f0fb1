"""Finds and reads weights files without running code, and loads their state dicts strictly."""

import argparse
import json
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from feint.errors import FeintError
from feint.io.formatting import format_list, summarize_error
from feint.io.models.from_programs import detect_program_format
from feint.io.models.state_prefixes import find_prefixes, strip_prefix

State = Mapping[str, Any]

EMA_KEYS = ("state_dict_ema", "model_ema")  # in timm's order of preference
NON_EMA_KEYS = ("state_dict", "model_state_dict", "model", "net", "params")

_ROOT_KEY = "/"
_MAX_DEPTH = 3
# Both in timm's order of preference. The standard files are formats of the same weights.
_STANDARD_FILES = (
    *("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth"),
    *("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors"),
    *("open_clip_pytorch_model.bin", "open_clip_pytorch_model.pth"),
)
_SUFFIXES = (".safetensors", ".pth", ".pth.tar", ".bin")
_LIGHTNING_KEY = "pytorch-lightning_version"


@dataclass
class Checkpoint:
    """A weights file, which is read on first use, and the user's `weights_key`."""

    path: Path
    requested_key: str | None = None

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def content(self) -> Any:
        return _read_file(self.path)

    @cached_property
    def states(self) -> dict[str, State]:
        """Each state dict in the file, by its key. "/" joins nested keys."""
        if not (states := dict(_find_states(self.content))):
            raise FeintError(
                f"{self.path} holds no state dict. Use torch.save(model.state_dict(), path)."
            )
        return states

    @cached_property
    def key(self) -> str:
        """The requested key, or timm's choice. Any other ambiguity raises FeintError."""
        if self.requested_key is None:
            return self._select_default_key()
        if not self.find_state(self.requested_key):
            raise FeintError(
                f"{self.path} has no weights under weights_key={self.requested_key!r}. "
                f"Its keys are {format_list(self.states, 8)}."
            )
        return self.requested_key

    @property
    def state(self) -> State:
        # torch's AveragedModel, as in torchvision's model_ema, adds the counter n_averaged.
        return {k: value for k, value in self.find_state(self.key).items() if k != "n_averaged"}

    def find_state(self, key: str) -> State:
        """Return the state dict, or its submodule as in "state_dict/teacher". Empty if absent."""
        if key in self.states:
            return self.states[key]
        parent_key, _, submodule = key.rpartition("/")
        return strip_prefix(self.states.get(parent_key or _ROOT_KEY, {}), f"{submodule}.")

    @property
    def is_nested(self) -> bool:
        """Whether the weights are under a key, as in a training checkpoint."""
        return self.key != _ROOT_KEY

    @property
    def is_lightning(self) -> bool:
        return _is_lightning_checkpoint(self.content)

    @property
    def is_multi_label(self) -> bool:
        """Whether timm trained more than one output with `--task multilabel`."""
        if getattr(self.content.get("args"), "task", None) != "multilabel":
            return False
        return len([weight for weight in self.state.values() if weight.ndim > 1][-1]) > 1

    def describe_choice(self) -> str:
        """Return the path and, if the file has several state dicts, the used and unused keys."""
        others = [key for key in self._list_weight_keys() if key != self.key]
        return f"{self.path} ({self.key}, not {format_list(others)})" if others else str(self.path)

    def _list_weight_keys(self) -> list[str]:
        """Return the keys of the state dicts with a matrix, which metrics and RNG states lack."""
        return [key for key, state in self.states.items() if _count_matrix_shapes(state)]

    def _select_default_key(self) -> str:
        ema_key = next((key for key in EMA_KEYS if key in self.states), None)
        non_ema_key = next((key for key in NON_EMA_KEYS if key in self.states), None)
        weight_keys = self._list_weight_keys() or list(self.states)
        key = ema_key or non_ema_key or weight_keys[0]
        alternatives = [other for other in weight_keys if other not in (key, non_ema_key)]
        if ema_key or non_ema_key:  # other shapes, such as a discriminator's, are no alternative
            shapes = {name: _count_matrix_shapes(state) for name, state in self.states.items()}
            alternatives = [k for k in alternatives if shapes[key] <= shapes[k]]
        if alternatives:
            raise FeintError(
                f"{self.path} holds several sets of weights: {format_list(weight_keys, 8)}. "
                "Choose one with weights_key= (--weights-key)."
            )
        return key


def _count_matrix_shapes(state: State) -> Counter[torch.Size]:
    return Counter(v.shape for v in state.values() if isinstance(v, Tensor) and v.ndim > 1)


def _find_states(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, State]]:
    if isinstance(value, list | tuple) and keys:
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return
    if any(isinstance(item, Tensor) for item in value.values()):
        yield "/".join(keys) or _ROOT_KEY, {str(name): item for name, item in value.items()}
    if len(keys) < _MAX_DEPTH and "param_groups" not in value:  # an optimizer's moments
        for key, item in value.items():
            yield from _find_states(item, (*keys, str(key)))


def _read_file(path: Path) -> Any:
    if not path.is_file():
        raise FeintError(f"There is no weights file {path}.")
    _reject_zip_archive(path)
    try:
        return load_file(path) if path.suffix == ".safetensors" else _unpickle_weights(path)
    except UnpicklingError as error:
        unsafe_names, content = [], None
        with suppress(Exception), torch.serialization.safe_globals(_list_metadata_globals()):
            unsafe_names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        with suppress(Exception):
            content = _unpickle_weights(path, unsafe_names)
        names = format_list(unsafe_names)
        if _is_lightning_checkpoint(content):  # its hyperparameters may be objects of any class
            message = f"{path} has objects other than tensors, which are not loaded: {names}."
            warnings.warn(message, stacklevel=2)
            return content
        raise FeintError(
            f"{path} contains objects other than tensors{f' ({names})' if names else ''}, and "
            "unpickling them could run arbitrary code. Use torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:
        cause = summarize_error(error)
        raise FeintError(f"{path} is not a readable state dict: {cause}.") from error


class _SkippedObject:
    """Replaces a pickled class or function, so that it is neither imported nor called."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()  # the restricted unpickler can set both its items and its attributes


class _SkippedArray:
    """Replaces a pickled NumPy array, whose state is a tuple instead of attributes."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _unpickle_weights(path: Path, skipped_names: Iterable[str] = ()) -> Any:
    substitutes = [
        (_SkippedArray if name.startswith("numpy.") else _SkippedObject, name)
        for name in skipped_names
    ]
    with torch.serialization.safe_globals([*_list_metadata_globals(), *substitutes]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _is_lightning_checkpoint(content: Any) -> bool:
    return isinstance(content, Mapping) and _LIGHTNING_KEY in content


def _reject_zip_archive(path: Path) -> None:
    """`torch.save` also writes a zip archive, which differs by its member data.pkl."""
    if program_format := detect_program_format(path):
        raise FeintError(
            f"{path} is a {program_format} file, not a state dict. If you trust it, give it as "
            "the model, without weights= (--model-weights)."
        )
    with suppress(OSError, BadZipFile), ZipFile(path) as archive:
        members = archive.namelist()
        if not any(member.endswith("/data.pkl") for member in members):
            raise FeintError(
                f"{path} is a zip archive ({format_list(members) or 'empty'}), not a PyTorch "
                "checkpoint. Extract it, and give the weights file with weights= (--model-weights)."
            )


def _list_metadata_globals() -> list[Any]:
    """Return the types of the arguments and metrics that training scripts save beside weights."""
    build_scalar = np.float64(0).__reduce__()[0]
    type_codes = "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]
    allowed = {
        argparse.Namespace,
        (build_scalar, "numpy.core.multiarray.scalar"),  # as NumPy 1 pickles it
        (build_scalar, "numpy._core.multiarray.scalar"),
        np.dtype,
        *(type(np.dtype(code)) for code in type_codes),
    }
    # Leaving safe_globals removes its entries, even those that the caller had added before.
    return list(allowed - set(torch.serialization.get_safe_globals()))


def load_weights(net: nn.Module, state: State, origin: object) -> None:
    """Load `state` into `net`. A missing, unexpected or misshapen weight raises FeintError."""
    # Updating the network's own dict keeps the version metadata that some layers require.
    merged = net.state_dict(keep_vars=True)
    wrapper_state, prefixes = state, find_prefixes(state, merged)
    state = strip_prefix(state, prefixes[0])
    if not prefixes[0] and isinstance(origin, Checkpoint) and origin.is_lightning:
        # The network's layers are attributes of the LightningModule, beside its loss and metrics.
        child_names = {key.partition(".")[0] for key in merged}
        state = {key: state[key] for key in state if key.partition(".")[0] in child_names}
    supplied = {id(merged[key]) for key in state if key in merged}  # tied weights are saved once
    absent = (key for key, value in merged.items() if id(value) not in supplied)
    if missing := [key for key in absent if not key.endswith("num_batches_tracked")]:
        raise build_missing_weights_error(origin, missing)
    if unexpected := [key for key in state if key not in merged]:
        raise FeintError(
            f"{origin} is for another network: this one has no {format_list(unexpected)}. "
            "Name the architecture that the weights were trained with."
        )
    check_wrapper_entries(wrapper_state, state, prefixes, origin)
    merged.update(state)
    try:
        net.load_state_dict(merged)
    except RuntimeError as error:
        detail = str(error).partition("\n")[2].strip().partition("\n")[0]
        raise FeintError(f"{origin} does not fit this network: {detail}") from error


def build_with_weights(build: Callable[..., nn.Module], state: State, origin: object) -> nn.Module:
    """Call `build` with the class count of `state`, and load `state` into the result."""
    net = build()
    expected = net.state_dict()
    head_key = next(key for key in reversed(expected) if expected[key].ndim > 1)
    saved = state.get(find_prefixes(state, expected)[0] + head_key)
    if saved is not None and len(saved) != len(expected[head_key]):
        net = build(num_classes=len(saved))
    load_weights(net, state, origin)
    return net


def build_missing_weights_error(origin: object, missing: list[str]) -> FeintError:
    return FeintError(
        f"{origin} has no weights for {format_list(missing)}, which would remain "
        "randomly initialized. Use a checkpoint of this architecture, with its classifier head."
    )


def check_wrapper_entries(
    wrapper_state: State, state: State, prefixes: list[str], origin: object
) -> None:
    """Check the entries of `wrapper_state` other than `state`, which is under `prefixes[0]`.

    Another layer may be a second network or the actual classifier head, so it raises FeintError.
    Other entries, such as the class weights of a loss, give a warning.
    """
    used_keys = {prefixes[0] + key for key in state}
    unused = {key: value for key, value in wrapper_state.items() if key not in used_keys}
    weights = {key: unused[key] for key in unused if "weight" in key or "params" in key}
    if layer_keys := [key for key in weights if getattr(weights[key], "ndim", 0) > 1]:
        advice = "Build the module that has all of them in my_net.py:build."
        if isinstance(origin, Checkpoint) and prefixes[0]:
            parent = f"{origin.key}{'/' if origin.key in origin.states else '.'}"
            keys = [f"{parent if origin.is_nested else ''}{prefix[:-1]}" for prefix in prefixes]
            advice += (
                f" Or select the network with weights_key= (--weights-key): {', '.join(keys)}."
            )
        raise FeintError(
            f"{origin} has layers outside this network: {format_list(layer_keys)}. {advice}"
        )
    if unused:
        message = f"{origin} has entries that the model does not use: {format_list(unused, 8)}."
        warnings.warn(message, stacklevel=2)


def list_weights_files(source: str) -> list[Path]:
    """Return the file that timm reads in the directory `source`, then those that it ignores."""
    directory = Path(source).expanduser()
    with suppress(OSError, ValueError, TypeError, RecursionError):  # load_model reports the cause
        if "architecture" in json.loads((directory / "config.json").read_bytes()):
            standard = [directory / name for name in _STANDARD_FILES if (directory / name).exists()]
            files = [path for suffix in _SUFFIXES for path in sorted(directory.glob(f"*{suffix}"))]
            others = [path for path in files if path not in standard and path.name[0] != "."]
            return standard[:1] + others
    return []


def is_weights_file_ambiguous(files: list[Path]) -> bool:
    """Return whether timm would select one of several files by alphabetical order."""
    return len(files) > 1 and files[0].name not in _STANDARD_FILES


def find_training_checkpoint(files: list[Path], key: str | None) -> Checkpoint | None:
    """Return None for a flat state dict, which timm must load because it converts old keys."""
    if is_weights_file_ambiguous(files):
        raise FeintError(
            f"{files[0].parent} holds several weights files: {format_list(f.name for f in files)}. "
            "Choose one with weights= (--model-weights)."
        )
    if not files or files[0].suffix == ".safetensors":
        return None
    checkpoint = Checkpoint(files[0], key)
    return checkpoint if checkpoint.is_nested else None
