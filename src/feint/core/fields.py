"""The hyperparameters of attacks and trainers: their types, validation and description."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from hashlib import sha256
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
import torch
from torch import Tensor, nn

from feint.core import validation
from feint.core.criteria import LossName, UserLoss
from feint.errors import FeintError, check_choice
from feint.ops.norms import Norm
from feint.ops.tensors import split_into_strided

_MAX_LISTED_VALUES = 64

Counted = Literal["pixels", "values"]

# The string in each annotation is the help text of the command-line flag.
Eps = Annotated[float | Sequence[float] | Tensor, "The budget, in [0, 1] pixel units."]
BudgetNorm = Annotated[Norm, "The norm of the budget."]
DistanceNorm = Annotated[Norm, "The norm to minimize."]
Count = Annotated[Counted, "The unit that L0 counts. An RGB pixel has three values."]
Steps = Annotated[int, "The number of steps per run."]
StepSize = Annotated[float | None, "The step size. By default it is proportional to eps."]
Restarts = Annotated[int, "The total number of runs. Later runs skip the broken images."]
EarlyStop = Annotated[bool, "Stop on each image once it is broken, and skip misclassified ones."]
LossChoice = Annotated[LossName | UserLoss, "The loss to maximize."]


class FromFile(Enum):
    """The last item of a field's `Annotated`, if its flag takes a name or a path to load.

    Attributes:
        IMAGES: A tensor of images, preprocessed for the model.
        IMAGE_SET: Images with labels, as `load_images` returns them.
        POOL: An image set that defaults to all of the command's DATA.
        MODEL: A classifier.
        MODELS: A comma-separated list of classifiers.
        NETWORK: A checkpoint from `feint train`.
        REGIONS: A segmenter, a directory of masks for the command's DATA, or `none`.
    """

    IMAGES = auto()
    IMAGE_SET = auto()
    POOL = auto()
    MODEL = auto()
    MODELS = auto()
    NETWORK = auto()
    REGIONS = auto()

    @property
    def metavar(self) -> str:
        """The placeholder for the flag's value in `--help`."""
        names = {"MODEL": "MODEL", "MODELS": "MODEL,MODEL", "NETWORK": "FILE", "REGIONS": "SOURCE"}
        return names.get(self.name, "DATA")


@dataclass(frozen=True)
class Range:
    """The valid values of a numeric field. It follows the help text in the field's `Annotated`.

    A field of type `int` also rejects other numbers, and an optional field accepts None.

    Attributes:
        min: The inclusive lower bound.
        max: The inclusive upper bound.
        above: The exclusive lower bound.
        below: The exclusive upper bound.
        advice: A sentence to append to the error message.

    Example:
        >>> from typing import Annotated
        >>> from feint.extension import Range
        >>> Radius = Annotated[float, "The radius of a probe.", Range(above=0, max=1)]
    """

    min: float = -math.inf
    max: float = math.inf
    above: float = -math.inf
    below: float = math.inf
    advice: str = ""

    def check_value(self, name: str, value: Any, is_integer: bool = False) -> None:
        """Raise `FeintError` unless the `value` of the field `name` is in this range."""
        is_number = isinstance(value, Integral if is_integer else Real | Tensor)
        if is_number and self.min <= value <= self.max and self.above < value < self.below:
            return
        bounds = {"at least": self.min, "above": self.above}
        bounds |= {"at most": self.max, "below": self.below}
        conditions = [f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound)]
        raise FeintError(
            f"{name} must be {'an integer' if is_integer else 'a finite number'} that is "
            f"{' and '.join(conditions)}, not {value!r}. {self.advice}".rstrip()
        )


def check_fields(instance: Any, default_range: Range | None = None) -> None:
    """Validate each field of a dataclass against its `Range`, `Literal` or network type.

    `default_range` applies to the numbers in all other fields.
    """
    for item in fields(instance):
        name, value = item.name, getattr(instance, item.name, None)
        is_annotated = get_origin(item.type) is Annotated
        annotation, *metadata = get_args(item.type) if is_annotated else [item.type]
        types = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else ()
        if value is None and NoneType in types:
            continue
        value_type = types[0] if types[1:] == (NoneType,) else annotation
        if ranges := [marker for marker in metadata if isinstance(marker, Range)]:
            ranges[-1].check_value(name, value, is_integer=value_type is int)
        elif get_origin(value_type) is Literal:
            check_choice(name, value, value_type)
        elif FromFile.NETWORK in metadata and hasattr(value_type, "kind"):
            validation.check_kind(name, value, value_type)
        elif default_range and isinstance(value, Real):
            default_range.check_value(name, value)


def describe_value(value: Any) -> Any:
    """Return a JSON value that identifies `value`. Networks and large tensors are hashed."""
    if isinstance(value, nn.Module):
        name = getattr(value, "name", type(value).__name__)
        return f"{name}, sha256 {hash_tensors(value.state_dict().values())}"
    if isinstance(value, list | tuple):
        return [describe_value(item) for item in value]
    if hasattr(value, "fingerprint"):
        return f"{len(value)} images, sha256 {value.fingerprint()}"
    if isinstance(value, Tensor | np.ndarray):
        if (tensor := torch.as_tensor(value)).numel() <= _MAX_LISTED_VALUES:
            return tensor.tolist()
        return f"{'x'.join(map(str, tensor.shape))} values, sha256 {hash_tensors([tensor])}"
    return getattr(value, "__name__", repr(value)) if callable(value) else value


def hash_tensors(tensors: Iterable[Any]) -> str:
    """Return the SHA-256 of the tensors' bytes. Quantized tensors and non-tensors are skipped."""
    digest = sha256()
    for tensor in tensors:
        if isinstance(tensor, Tensor) and not tensor.is_quantized:
            for part in split_into_strided(tensor.detach().cpu()):
                digest.update(part.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
