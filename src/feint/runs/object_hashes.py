"""Hashes the code and the settings that a model or an attack uses, equally in any process.

The traversal starts at `forward` or `__call__`, and follows each attribute, global and closure
variable whose name the reachable bytecode reads. A name that this bytecode assigns to, such as a
call counter or a cache, is runtime state and is left out. So are paths and devices.
"""

import dis
import inspect
import os
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from hashlib import sha256
from itertools import islice, pairwise
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.fields import hash_tensors
from feint.core.files import is_library_file
from feint.engine.model import Model

_ENTRY_POINTS = ("forward", "backward", "__call__")
_MUTATING_METHOD = re.compile(
    r"append|extend|insert|add|remove|discard|update|setdefault|pop\w*|clear|[a-z]\w*_"
)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_UNHASHED_PACKAGES = ("torch", "feint")  # the names of their classes and functions identify them
_MAX_ITEMS = 10_000  # per container


def hash_objects(roots: Iterable[Any], hashed_tensors: Iterable[Any] = ()) -> dict[str, str]:
    """Return the SHA-256 of the `code` and of the `settings` that are reachable from `roots`.

    Args:
        hashed_tensors: Tensors to skip, because another hash covers them.
    """
    roots = list(roots)
    # The first traversal finds the runtime state, which the second one excludes from the start.
    first = _Traversal(roots, set(), set())
    second = _Traversal(roots, first.assigned_names, first.mutated_names)
    skipped_ids = set(map(id, hashed_tensors))
    settings = [
        (path, _format_value(value))
        for path, value in second.settings
        if id(value) not in skipped_ids
    ]
    return {
        name: sha256(ascii(sorted(entries)).encode()).hexdigest()
        for name, entries in {"code": second.code, "settings": settings}.items()
    }


class _Traversal:
    """Collects `code` and `settings` as (path, value) pairs.

    With `is_opaque`, a value belongs to a predict function, whose integers, flags and strings are
    as often retry limits or credentials as settings. Only its floats and tensors are collected.
    """

    def __init__(self, roots: list[Any], assigned_names: set[str], mutated_names: set[str]) -> None:
        self.code: list[tuple[str, str]] = []
        self.settings: list[tuple[str, Any]] = []
        self.assigned_names, self.mutated_names = assigned_names, mutated_names
        self._read_names = set(_ENTRY_POINTS)
        self._visited: dict[int, Any] = {}  # holding each object prevents reuse of its id
        self._namespaces: list[tuple[str, dict[str, Any], bool]] = []
        self._queue = deque((str(index), root, False) for index, root in enumerate(roots))
        while self._queue:
            while self._queue:
                self._visit_value(*self._queue.popleft())
            for path, members, is_opaque in self._namespaces:
                for name in sorted(members.keys() & self._read_names):
                    self._enqueue_variable(path, name, members.pop(name), is_opaque)

    def _enqueue_variable(self, path: str, name: str, value: Any, is_opaque: bool) -> None:
        is_mutable = isinstance(value, list | dict | set | Tensor | np.ndarray)
        if isinstance(value, cached_property):
            self.assigned_names.add(name)
            self._queue.append((f"{path}.{name}", value.func, is_opaque))
        elif not (
            name in self.assigned_names
            or (is_mutable and name in self.mutated_names)
            or "device" in name.lower()
        ):
            self._queue.append((f"{path}.{name}", value, is_opaque))

    def _visit_value(self, path: str, value: Any, is_opaque: bool) -> None:
        if isinstance(value, float | np.floating | Tensor | np.ndarray):
            self.settings.append((path, value))
        elif value is None or isinstance(value, int | str | np.generic | Enum | torch.dtype):
            if not (is_opaque or (isinstance(value, str) and os.sep in value)):
                self.settings.append((path, value))
        elif isinstance(value, tuple) or id(value) not in self._visited:
            self._visited[id(value)] = value
            children = self._visit_object(path, value, is_opaque)
            self._queue += ((f"{path}/{key}", child, is_opaque) for key, child in children)

    def _visit_object(self, path: str, value: Any, is_opaque: bool) -> Iterable[tuple[Any, Any]]:
        """Return the children that count whether or not their names are read."""
        if isinstance(value, nn.Module):
            self._visit_module(path, value)
        elif isinstance(value, list | tuple):
            return enumerate(value[:_MAX_ITEMS])
        elif isinstance(value, dict):
            items = islice(value.items(), _MAX_ITEMS)
            return [(key, item) for key, item in items if isinstance(key, str | int)]
        elif isinstance(value, set | frozenset):
            return enumerate(sorted((item for item in value if type(item) in (str, int)), key=repr))
        elif isinstance(value, partial):
            return enumerate((value.func, value.args, value.keywords))
        elif isinstance(value, MethodType):
            return enumerate((value.__func__, value.__self__))
        elif isinstance(value, staticmethod | classmethod):
            return enumerate((value.__func__,))
        elif isinstance(value, property):
            return enumerate((value.fget,))
        elif isinstance(value, FunctionType):
            return self._visit_function(path, value, is_opaque)
        elif isinstance(value, ModuleType):
            if _is_local_module(value):
                self._add_namespace(path, vars(value), is_opaque)
            else:
                self.code.append((path, value.__name__))
        elif isinstance(value, type):
            self.code.append((path, value.__name__))
            if value is not nn.Module and _get_package(value) not in sys.stdlib_module_names:
                self._add_namespace(path, vars(value), is_opaque)
                return enumerate(value.__bases__)
        elif inspect.isroutine(value) or isinstance(value, np.ufunc):
            self.code.append((path, getattr(value, "__name__", "")))
            return enumerate((getattr(value, "__wrapped__", None),))
        elif isinstance(value, Namespace | SimpleNamespace) or _is_inspectable(value):
            self._add_namespace(path, getattr(value, "__dict__", {}), is_opaque)
            return enumerate((type(value),))
        return ()

    def _visit_module(self, path: str, module: nn.Module) -> None:
        is_wrapper = isinstance(module, Model)
        self.code.append((path, type(module).__name__))
        if isinstance(module, torch.jit.ScriptModule):
            source = getattr(module, "code", "")
            self.code.append((path, re.sub(r"___torch_mangle_\d+\.", "", source)))
        else:
            self._queue.append((f"{path}/class", type(module), is_wrapper))
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        self.settings += [
            (f"{path}.{name}", tensor)
            for name, tensor in tensors
            if name not in self.assigned_names
        ]
        self._queue += ((f"{path}.{name}", child, False) for name, child in module.named_children())
        for name in ("_forward_pre_hooks", "_forward_hooks"):  # PyTorch has no public accessor
            hooks = tuple(filter(_replaces_value, vars(module).get(name, {}).values()))
            self._queue.append((f"{path}.{name}", hooks, False))
        # Pruning and weight normalization recompute `weight` from `weight_orig` or `weight_v`.
        derived_names = {name.rpartition("_")[0] for name, _ in tensors}
        attributes = {
            name: value
            for name, value in vars(module).items()
            if name not in _MODULE_INTERNALS
            and not (name in derived_names and isinstance(value, Tensor))
        }
        self._add_namespace(path, attributes, is_wrapper)

    def _visit_function(
        self, path: str, function: FunctionType, is_opaque: bool
    ) -> Iterable[tuple[Any, Any]]:
        code = function.__code__
        is_library = is_library_file(code.co_filename)
        if is_library and hasattr(function, "__wrapped__"):
            return enumerate((function.__wrapped__,))
        is_hashed = not is_library or _get_package(function) not in _UNHASHED_PACKAGES
        self.code.append((path, _format_code(code) if is_hashed else function.__name__))
        global_names = set[str]().union(*map(self._scan_bytecode, _walk_code(code)))
        if is_library:
            return ()
        variables = {
            name: function.__globals__[name] for name in global_names & function.__globals__.keys()
        }
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                variables[name] = cell.cell_contents
        self._add_namespace(path, variables, is_opaque)
        return enumerate((function.__defaults__, function.__kwdefaults__))

    def _scan_bytecode(self, code: CodeType) -> set[str]:
        """Update the sets of names, and return the globals that `code` reads."""
        instructions = list(dis.get_instructions(code))
        names = {*code.co_names, *code.co_freevars}
        self._read_names |= names | {text for text in code.co_consts if isinstance(text, str)}
        for previous, current in pairwise(instructions):
            # An autograd function copies settings to its `ctx`, which does not modify them.
            is_attribute = current.opname == "STORE_ATTR" and "ctx" not in str(previous.argval)
            is_nonlocal = current.opname == "STORE_DEREF" and current.argval in code.co_freevars
            if is_attribute or is_nonlocal or current.opname == "STORE_GLOBAL":
                self.assigned_names.add(current.argval)
            elif _is_mutation(current):
                self.mutated_names |= names
        return {current.argval for current in instructions if current.opname == "LOAD_GLOBAL"}

    def _add_namespace(self, path: str, members: Mapping[str, Any], is_opaque: bool) -> None:
        selected = {
            name: value
            for name, value in members.items()
            if name in _ENTRY_POINTS or not name.startswith("__")
        }
        self._namespaces.append((path, selected, is_opaque))


def _is_mutation(instruction: dis.Instruction) -> bool:
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return bool(_MUTATING_METHOD.fullmatch(instruction.argval))
    return instruction.opname in ("STORE_SUBSCR", "STORE_SLICE")


def _replaces_value(hook: Any) -> bool:
    """Whether a hook returns a new input or output. One that only records does not count."""
    instructions = list(dis.get_instructions(hook)) if isinstance(hook, FunctionType) else []
    return not any(map(_is_mutation, instructions)) and any(
        current.opname == "RETURN_VALUE" and previous.opname != "LOAD_CONST"
        for previous, current in pairwise(instructions)
    )


def _get_package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _is_local_module(module: ModuleType | None) -> bool:
    """A notebook's `__main__` has no file, and neither has a module that was never registered."""
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return file is not None and not is_library_file(file)


def _is_inspectable(instance: Any) -> bool:
    """Other library objects, such as sessions and generators, consist of runtime state."""
    instance_class = type(instance)
    is_third_party = _get_package(instance_class) not in sys.stdlib_module_names
    is_transform = callable(instance) and is_third_party
    return is_transform or _is_local_module(sys.modules.get(instance_class.__module__))


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _format_code(code: Any) -> str:
    """Bytecode and constants, without the file name and the line numbers."""
    if isinstance(code, CodeType):
        return ascii((code.co_code, code.co_names, *map(_format_code, code.co_consts)))
    return ascii(sorted(map(ascii, code)) if isinstance(code, frozenset) else code)


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return "" if value.dtype.hasobject else sha256(value.tobytes()).hexdigest()
    if isinstance(value, Tensor):
        return "" if nn.parameter.is_lazy(value) else hash_tensors([value])
    return ascii(value)
