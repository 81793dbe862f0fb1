"""Loads an attack that the user's Python file defines."""

import inspect
from dataclasses import fields
from pathlib import Path
from typing import get_type_hints

from feint.attacks.function_attack import AttackFunction
from feint.core.attack import Attack
from feint.errors import FeintError
from feint.io.python_files import import_python_file


def load_attack_definition(file: Path, name: str | None) -> type[Attack] | Attack | AttackFunction:
    """Run `file`, and return the attack class, the attack or the function that it calls `name`."""
    if file.is_file() and not name:
        raise FeintError(f"Name the attack's class or function, as in {file}:MyAttack.")
    with import_python_file(file) as module:
        definition: AttackFunction | None = getattr(module, str(name), None)
        if definition is None:
            raise FeintError(f"{file} has no class or function {name}.")
        is_other_class = isinstance(definition, type) and not issubclass(definition, Attack)
        if is_other_class or not callable(definition):
            raise FeintError(
                f"{file}:{name} must be a subclass of an attack in feint.extension, an instance of "
                "one, or a function from (model, images, labels) to images."
            )
        if inspect.isabstract(definition):
            methods = ", ".join(sorted(vars(definition)["__abstractmethods__"]))
            raise FeintError(f"{file}:{name} does not implement {methods}.")
        if isinstance(definition, type):
            _resolve_field_types(definition)
    return definition


def _resolve_field_types(attack_class: type[Attack]) -> None:
    """Evaluate the annotations that `from __future__ import annotations` has left as strings."""
    if unresolved := [field for field in fields(attack_class) if isinstance(field.type, str)]:
        hints = get_type_hints(attack_class, include_extras=True)
        for field in unresolved:
            field.type = hints[field.name]
