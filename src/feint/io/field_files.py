"""Builds an attack or a trainer from its flags, and loads the files that they name."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Protocol, TypeVar, get_args

from feint.core.criteria import Goal
from feint.core.fields import FromFile
from feint.engine.model import Model
from feint.io.images import ImageSet, load_images
from feint.io.models import load_model
from feint.io.regions import load_regions
from feint.nets.registry import load

T = TypeVar("T")


class DataFlags(Protocol):
    """The data and device options of a command or a study."""

    @property
    def data(self) -> str: ...
    @property
    def labels(self) -> Path | None: ...
    @property
    def label_column(self) -> str | None: ...
    @property
    def one_based(self) -> bool: ...
    @property
    def limit(self) -> int | None: ...
    @property
    def seed(self) -> int: ...
    @property
    def device(self) -> str | None: ...


def load_data(
    flags: DataFlags, model: Model, limit: int | None, goal: Goal | None = None
) -> ImageSet:
    """Load the images that `flags` name, and select among them by `limit`, `first` and `ids`."""
    selection = {name: getattr(flags, name, None) for name in ("first", "ids")}
    return _load_labeled(flags, model, limit=limit, goal=goal, **selection)


def _load_labeled(flags: DataFlags, model: Model, **selection: Any) -> ImageSet:
    return load_images(
        flags.data,
        model,
        labels=flags.labels,
        label_column=flags.label_column,
        one_based=flags.one_based,
        seed=flags.seed,
        **selection,
    )


def validate_settings(cls: Any, settings: Mapping[str, Any]) -> None:
    """Construct `cls` if it needs no files, so that invalid settings fail before any download."""
    if not get_file_fields(cls):
        cls(**settings)


def build_from_flags(
    cls: type[T], settings: Mapping[str, Any], flags: DataFlags, model: Model
) -> T:
    """Construct the dataclass `cls`, replacing each path in `settings` by the loaded object."""
    values = dict(settings)
    for name, file_type in get_file_fields(cls).items():
        if (loaded := _load_field(file_type, values.pop(name), flags, model)) is not None:
            values[name] = loaded
    return cls(**values)


def get_file_fields(cls: Any) -> dict[str, FromFile]:
    """Return the `FromFile` annotation of each field that has one."""
    markers = ((field.name, marker) for field in fields(cls) for marker in get_args(field.type))
    return {name: marker for name, marker in markers if isinstance(marker, FromFile)}


def _load_field(file_type: FromFile, source: str | None, flags: DataFlags, model: Model) -> Any:
    """Return None if the flag is absent and the field keeps its default."""
    if source is None:
        return _load_labeled(flags, model) if file_type is FromFile.POOL else None
    if file_type is FromFile.NETWORK:
        return load(source)
    if file_type is FromFile.REGIONS:
        return load_regions(source, load_data(flags, model, flags.limit))
    if file_type is FromFile.MODEL:
        return load_model(source, device=flags.device)
    if file_type is FromFile.MODELS:
        members = [] if source == "none" else filter(None, map(str.strip, source.split(",")))
        return tuple(load_model(member, device=flags.device) for member in members)
    images = load_images(source, model)
    return images.images if file_type is FromFile.IMAGES else images
