"""The `Study` dataclass, and the reader of TOML study files."""

import inspect
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from difflib import get_close_matches
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from torch import Tensor

from feint import attacks, defences
from feint.core import validation
from feint.core.attack import Attack
from feint.core.files import parse_document
from feint.core.task import Classifier
from feint.defences import Defence, format_function_name
from feint.engine.model import Model
from feint.errors import FeintError
from feint.io.field_files import build_from_flags, get_file_fields, validate_settings
from feint.io.formatting import split_budgets
from feint.io.models import load_model
from feint.io.python_files import PYTHON_SOURCE, import_python_file
from feint.io.spreadsheet import read_class_names
from feint.report.tables import format_norm
from feint.studies.sweep import Sweep
from feint.studies.sweep_report import format_budget_heading

_EVALUATE = "evaluate"
_STRING_KEYS = ("data", "labels", "title", "detector_data", "nima")
_LIST_KEYS = ("sources", "adaptive", "repeated")
_REQUIRED_KEYS = {"models": "source", "attacks": "attack", "defences": "defence"}
_TUPLE_ELEMENT_TYPES = {"mean": float, "std": float, "input_range": float, "size": int}
_TYPE_NAMES = {str: "a quoted string", int: "an integer", float: "a number", bool: "true or false"}


@dataclass(frozen=True, kw_only=True)
class Study:
    """The plan that `study` runs. Its fields are also the keys of a TOML study file.

    Every attack runs, untargeted, on every source model. Its examples are then scored on every
    model and behind every defence.

    Attributes:
        models: The classifiers, by name. They must have the same classes in the same order.
        attacks: By name, each an attack, a function that builds one for a `Model`, or a `Sweep`.
        data: A source for `load_images`, an `ImageSet`, or a tensor or an array of shape
            (batch, channels, height, width).
        labels: Class indices if `data` is already loaded, otherwise a label table.
        label_column: Passed to `load_images`.
        one_based: Passed to `load_images`.
        limit: Passed to `load_images`.
        seed: The seed of the image sample and of the attacks.
        eight_bit: Whether examples are quantized, to 8 bits or for 16-bit images to 16. A `Sweep`
            always searches real-valued images, as `evaluate` does.
        title: The heading of the page.
        sources: The names of the models to attack. Defaults to all.
        defences: Input filters, each evaluated in front of every source model. Each is a `Defence`,
            or a function from images to images, as for `defences.FunctionDefence.from_function`.
        adaptive: The names of the attacks that also run through each defence. Defaults to all.
        detector_data: Clean images, disjoint from `data`, that calibrate the feature-squeezing
            detector.
        detector_limit: The maximum number of images to load from `detector_data`.
        nima: A NIMA network, or a source for `load_nima`, such as "aesthetic".
        repeated: The names of the attacks for `randomness_study`, on the first source model.
        repeats: The number of repeats per image.
        repeated_images: The number of correctly classified images to repeat them on.

    Example:
        >>> plan = feint.Study(
        ...     models={"CNN": model},
        ...     attacks={"PGD": attacks.PGD(eps=4 / 255)},
        ...     defences=[feint.defences.JPEG(75)],
        ...     data=images,
        ...     labels=labels,
        ... )
    """

    models: Mapping[str, Classifier]
    attacks: Mapping[str, Attack | Sweep | Callable[[Model], Attack]]
    data: Any
    labels: Any = None
    label_column: str | None = None
    one_based: bool = False
    limit: int | None = None
    seed: int = 0
    eight_bit: bool = True
    title: str = "Robustness study"
    sources: Sequence[str] | None = None
    defences: Sequence[Defence | Callable[[Tensor], Any]] = ()
    adaptive: Sequence[str] | None = None
    detector_data: Any = None
    detector_limit: int = 200
    nima: Any = None
    repeated: Sequence[str] = ()
    repeats: int = 20
    repeated_images: int = 8

    def __post_init__(self) -> None:
        for name in ("models", "attacks"):
            if not isinstance(getattr(self, name), Mapping):
                raise FeintError(f'A study takes its {name} by name, as {{"a name": ...}}.')
        for defense in self.defences:
            if not callable(defense) or isinstance(defense, type):
                raise FeintError(
                    "Expected a defence such as defences.JPEG(75), or a function from images to "
                    f"images, got {defense!r}."
                )
        if not (self.models and self.attacks):
            raise FeintError("A study needs at least one model and one attack.")
        _check_names("sources", self.sources or (), self.models)
        _check_names("adaptive", self.adaptive or (), self.attacks)
        _check_names("repeated", self.repeated, self.attacks)
        for name in ("repeats", "repeated_images", "detector_limit"):
            validation.check_count(name, getattr(self, name))
        for name in self.repeated:
            if isinstance(self.attacks[name], Sweep):
                raise FeintError(f"repeated takes single attacks, and {name!r} is an evaluation.")
        defense_names = [
            repr(defense) if isinstance(defense, Defence) else format_function_name(defense)
            for defense in self.defences
        ]
        if duplicate := _find_duplicate(defense_names):
            raise FeintError(
                f"The study lists the same defence twice, or two functions called {duplicate}."
            )
        run_names = [
            run_name
            for name, attack in self.attacks.items()
            for run_name in (
                list_run_names(name, attack).values() if isinstance(attack, Sweep) else [name]
            )
        ]
        if duplicate := _find_duplicate(run_names):
            raise FeintError(f"Two runs are called {duplicate}. Give each attack its own name.")


def list_run_names(name: str, sweep: Sweep) -> dict[float, str]:
    """Name each budget of the sweep `name`: "quick Linf 4/255" for "quick" or "quick Linf"."""
    prefix = re.sub(rf"(?i)(^|\s){sweep.norm}$", "", name)
    return {eps: f"{prefix} {format_budget_heading(eps, sweep.norm)}".strip() for eps in sweep.eps}


def _find_duplicate(names: Sequence[str]) -> str | None:
    return next((name for name in names if names.count(name) > 1), None)


def _check_names(location: str, names: Iterable[str], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            advice = f"Choose from {', '.join(valid_names)}."
            if matches := get_close_matches(str(name), list(valid_names), n=1):
                advice = f"Did you mean {matches[0]!r}?"
            raise FeintError(f"Unknown name {name!r} in {location}. {advice}")


def read_study(path: Path, device: str | None = None) -> Study:
    """Read a TOML study file. Every key is validated before any model is loaded on `device`."""
    try:
        document = parse_document(tomllib.loads, path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FeintError(
            f"Cannot read {path} as UTF-8 TOML: {error}. A string, or a fraction such as "
            '"4/255", goes in quotes. A path takes forward slashes.'
        ) from error
    types = {field.name: field.type for field in fields(Study)} | dict.fromkeys(_STRING_KEYS, str)
    values = _validate_keys(document, types, str(path))
    entries = {key: _parse_entries(key, values.pop(key, [])) for key in _REQUIRED_KEYS}
    if "data" not in values:
        raise FeintError(f'{path} needs the images, as data = "images/", above its first table.')
    for key, value in values.items():
        if key in _LIST_KEYS:
            values[key] = list(map(str, _wrap_in_list(value)))
        else:
            values[key] = _convert_value(key, value, types[key])
        if key in _STRING_KEYS and key != "title":
            values[key] = _resolve_path(path.parent, values[key])
    defaults = {"labels": None, "label_column": None, "limit": None, "one_based": False, "seed": 0}
    data_flags = SimpleNamespace(**defaults | values, device=device)
    values["defences"] = [_parse_defense(entry, path.parent) for entry in entries["defences"]]
    builders = []
    for entry in entries["attacks"]:
        if _normalize_class_name(entry["attack"]) == _EVALUATE:
            builders += _parse_sweeps(entry)
        else:
            builders.append(_parse_attack(entry, path.parent, data_flags))
    values["attacks"] = _index_by_name("attacks", builders)
    models = [_parse_model(entry, path.parent, device) for entry in entries["models"]]
    loaders = _index_by_name("models", models)
    Study(**values, models=loaders)  # runs `__post_init__` before any download
    return Study(**values, models={name: load() for name, load in loaders.items()})


def _parse_entries(key: str, value: Any) -> list[dict[str, Any]]:
    """Parse an array of tables, in which a string is short for a table with the required key."""
    required_key, entries = _REQUIRED_KEYS[key], []
    for item in _wrap_in_list(value):
        table = item if isinstance(item, dict) else {required_key: item}
        entries.append(entry := {_normalize_key(name): table[name] for name in table})
        if not isinstance(entry.get(required_key), str):
            raise FeintError(
                f'Each of [[{key}]] needs {required_key} = "...", and one has {", ".join(entry)}.'
            )
    return entries


def _parse_model(entry: dict[str, Any], directory: Path, device: str | None) -> tuple[str, Any]:
    """Return a model's name, and a function that loads it."""
    valid_keys = [*inspect.signature(load_model).parameters, "name"]
    keywords = _validate_keys(entry, valid_keys, f"the model {entry['source']}")
    name = str(keywords.pop("name", entry["source"]))
    for key, value in keywords.items():
        if key in ("source", "weights"):
            keywords[key] = _resolve_path(directory, value)
        elif key in _TUPLE_ELEMENT_TYPES:
            keywords[key] = _parse_tuple(key, value)
        elif key == "class_names" and isinstance(value, str):
            keywords[key] = read_class_names(Path(_resolve_path(directory, value)).expanduser())
    keywords.setdefault("device", device)
    return name, partial(load_model, **keywords)


def _parse_tuple(key: str, value: Any) -> tuple[Any, ...]:
    """Parse a number, a list, or a string as on the command line: "0.5,0.4,0.3" or "32x64"."""
    if isinstance(value, str):
        value = re.split(r"[,xX\s]+", value.strip())
    elements = _wrap_in_list(value)
    if key == "input_range" and len(elements) != 2:
        raise FeintError(f"input_range must be [min, max], such as [0, 255], got {value!r}.")
    return tuple(_convert_value(key, element, _TUPLE_ELEMENT_TYPES[key]) for element in elements)


def _parse_attack(entry: dict[str, Any], directory: Path, data_flags: Any) -> tuple[str, Any]:
    """Return an attack's name, and a function that builds it for a model."""
    registry = {**attacks.REGISTRY, _EVALUATE: Sweep}  # so that a misspelling of it is recognized
    attack_class = _look_up_class("attacks", entry.pop("attack"), registry)
    name, file_fields = str(entry.pop("name", attack_class.__name__)), get_file_fields(attack_class)
    settings = _parse_fields(attack_class, entry, file_fields)
    for key in file_fields:
        sources = settings.get(key)
        paths = (_resolve_path(directory, source) for source in _wrap_in_list(sources))
        settings[key] = sources and ",".join(paths)
    validate_settings(attack_class, settings)
    return name, partial(build_from_flags, attack_class, settings, data_flags)


def _parse_sweeps(entry: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return the name and the sweep for each norm of an entry with `attack = "evaluate"`."""
    del entry["attack"]
    name = entry.pop("name", None)
    settings = _parse_fields(Sweep, entry, ["eps"])
    eps = settings.pop("eps")
    if isinstance(eps, dict) and ("norm" in settings or not eps):
        raise FeintError(
            'evaluate takes either norm with a list, as in eps = ["2/255", "4/255"], or only a '
            'table, as in eps = { Linf = ["4/255"], L2 = [0.5] }.'
        )
    budgets_by_norm = eps if isinstance(eps, dict) else {settings.pop("norm", "linf"): eps}
    sweeps = []
    for norm, budgets in budgets_by_norm.items():
        items = split_budgets(budgets) if isinstance(budgets, str) else _wrap_in_list(budgets)
        values = [_convert_value("eps", item, float) for item in items]
        sweep = Sweep(eps=values, norm=norm, **settings)
        words = [name] if name and len(budgets_by_norm) == 1 else [name, format_norm(sweep.norm)]
        sweeps.append((" ".join(map(str, filter(None, words))), sweep))
    return sweeps


def _parse_defense(entry: dict[str, Any], directory: Path) -> Any:
    """Return one of Feint's filters, or what `file.py:name` names, with the other keys bound."""
    if match := PYTHON_SOURCE.fullmatch(_resolve_path(directory, entry["defence"])):
        source, name = entry.pop("defence"), match["name"]
        with import_python_file(Path(match["file"]).expanduser()) as module:
            function = getattr(module, name or "", None)
            if not callable(function):
                raise FeintError(f"{source} names no function. Write it as my_filters.py:blur.")
            if isinstance(function, type):
                return function(**entry)
        return partial(function, **entry) if entry else function
    defense_class = _look_up_class("defences", entry.pop("defence"), defences.REGISTRY)
    return defense_class(**_parse_fields(defense_class, entry, ()))


def _look_up_class(location: str, name: str, registry: Mapping[str, Any]) -> Any:
    _check_names(location, [key := _normalize_class_name(name)], registry)
    return registry[key]


def _parse_fields(cls: Any, entry: Mapping[str, Any], raw_keys: Collection[str]) -> dict[str, Any]:
    """Return the keywords of the dataclass `cls`. The values of `raw_keys` are not converted."""
    init_fields = {field.name: field for field in fields(cls) if field.init}
    location = _EVALUATE if cls is Sweep else cls.__name__
    values = _validate_keys(entry, init_fields, location)
    for name, field in init_fields.items():
        if name not in values and field.default is MISSING:
            raise FeintError(f"{location} needs a value for {name}.")
    return {
        name: value if name in raw_keys else _convert_value(name, value, init_fields[name].type)
        for name, value in values.items()
    }


def _validate_keys(
    table: Mapping[str, Any], valid_keys: Collection[str], location: str
) -> dict[str, Any]:
    """Return `table` with normalized keys, and reject duplicate or unknown ones."""
    values = {_normalize_key(key): value for key, value in table.items()}
    if len(values) < len(table):
        raise FeintError(f"A key of {location} is given twice, in two spellings.")
    for key in values.keys() - set(valid_keys):
        if key in (field.name for field in fields(Study)):
            raise FeintError(f"{key} is not a key of {location}. Move it above the first table.")
    _check_names(f"the keys of {location}", values, valid_keys)
    return values


def _convert_value(key: str, value: Any, annotation: Any) -> Any:
    """Convert `value` to `annotation`, or to the first member of a union, as the CLI does."""
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation = get_args(annotation)[0]
    if get_origin(annotation) is Literal:
        return value.strip().lower() if isinstance(value, str) else value
    if annotation in (int, float) and not isinstance(value, bool):
        with suppress(ValueError, ZeroDivisionError):
            numerator, slash, denominator = str(value).partition("/")
            number = Fraction(numerator) / Fraction(denominator if slash else 1)
            if annotation is float or number.denominator == 1:
                return annotation(number)
    if annotation in _TYPE_NAMES and type(value) is not annotation:
        raise FeintError(f"{key} must be {_TYPE_NAMES[annotation]}, got {value!r}.")
    return value


def _index_by_name(key: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if (name := _find_duplicate(names)) is not None:
        raise FeintError(f'Two of [[{key}]] are called {name}. Give each its own name = "...".')
    return dict(pairs)


def _resolve_path(directory: Path, source: object) -> str:
    """Resolve `source` against `directory` if it exists there. A hub id is returned unchanged."""
    prefix = re.split(r":\w+$|[^/]*\*", str(source))[0]  # without a function name or a glob
    return str(directory / str(source) if (directory / prefix).exists() else source)


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _normalize_class_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _normalize_key(key: str) -> str:
    return re.sub(r"[-\s]+", "_", key.strip()).lower()
