"""Imports a Python file that the user names, for its model or its attack."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from zlib import crc32

from feint.errors import FeintError
from feint.io.formatting import summarize_error

PYTHON_SOURCE = re.compile(r"(?P<file>.+\.py)(?::(?P<name>\w*))?")
"""A file and the name of a definition in it, such as `my_net.py:build`."""

_imported_siblings: dict[str, Path] = {}
"""The directory of each module that a previously loaded file imported from beside itself."""


@contextmanager
def import_python_file(file: Path) -> Iterator[ModuleType]:
    """Run `file`, and yield its module.

    Raises:
        FeintError: `file` does not exist, or it or the body of this context raised an exception.
    """
    if not file.is_file():
        raise FeintError(f"There is no file {file}.")
    try:
        with _allow_sibling_imports(file.resolve().parent):
            yield _import_file(file.resolve())
    except FeintError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file.resolve())]
        raise FeintError(
            f"{file} failed{f' at line {lines[-1]}' if lines else ''} with "
            f"{type(error).__name__}: {summarize_error(error)}."
        ) from error


def _import_file(file: Path) -> ModuleType:
    # A unique name prevents a file called model.py or random.py from replacing another module.
    spec = spec_from_file_location(f"feint_model_{crc32(bytes(file)):x}", file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _allow_sibling_imports(directory: Path) -> Iterator[None]:
    """Prepend `directory` to `sys.path` permanently, as Python does for a script.

    Two models may each have a `layers.py`, so the siblings of other files are unloaded first.
    """
    for name, module_directory in list(_imported_siblings.items()):
        if module_directory != directory:
            sys.modules.pop(name, None)
            del _imported_siblings[name]
    sys.path[:] = [str(directory), *(entry for entry in sys.path if entry != str(directory))]
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            top_level_path = directory / name.partition(".")[0]
            spec = getattr(sys.modules.get(top_level_path.name), "__spec__", None)
            locations = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
            if str(top_level_path) in locations or f"{top_level_path}.py" in locations:
                _imported_siblings[name] = directory
