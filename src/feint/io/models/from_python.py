"""Loads a model that a function in the user's Python file builds."""

import inspect
from pathlib import Path
from typing import Any

from torch import nn

from feint.engine.model import Model
from feint.errors import FeintError
from feint.io.models.checkpoints import Checkpoint, load_weights
from feint.io.python_files import import_python_file


def load_python(file: Path, name: str | None, weights: Checkpoint | None) -> Model:
    if file.is_file() and not name:
        raise FeintError(f"Name the function that builds the model, as in {file}:build.")
    with import_python_file(file) as module:
        built = _call_builder(module, str(name), file)
    if not callable(built):
        raise FeintError(
            f"{file}:{name} returned a {type(built).__name__}. "
            "It must return a module, a function or a feint.Model."
        )
    model = built if isinstance(built, Model) else Model(built)
    if weights is not None:
        if not isinstance(model.net, nn.Module):
            raise FeintError(f"{file}:{name} returns a function, which cannot load weights.")
        load_weights(model.net, weights.state, weights)
    return model


def _call_builder(module: Any, name: str, file: Path) -> Any:
    builder = getattr(module, name, None)
    if not callable(builder):
        raise FeintError(f"{file} has no function {name}.")
    if isinstance(builder, nn.Module):
        return builder
    try:
        inspect.signature(builder).bind()
    except TypeError as error:
        raise FeintError(
            f"{file}:{name} needs arguments. Name a function that takes none and returns the model."
        ) from error
    return builder()
