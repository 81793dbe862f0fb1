"""The base of the goals for models whose output is not a score per exclusive class."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from torch import Tensor

from feint.core.criteria import Criterion, Goal
from feint.engine.ensemble import Ensemble
from feint.engine.model import Model
from feint.errors import FeintError


@dataclass(frozen=True)
class VectorGoal(Goal, ABC):
    """A goal that also defines the format of the labels and of the predictions.

    Attributes:
        kind: Its name in `summary.json`.
    """

    kind: ClassVar[str]

    top_k: int = field(default=1, init=False, repr=False)
    margin: float = field(default=0.0, kw_only=True)

    def to_json(self) -> dict[str, Any]:
        """Return `kind` and the constructor's arguments."""
        arguments = {item.name: getattr(self, item.name) for item in fields(self) if item.init}
        return {"kind": self.kind, **arguments}

    @abstractmethod
    def bind_model(self, model: Model) -> tuple[Model, Self]:
        """Return a model that declares this kind of output, and the goal with names resolved."""

    @abstractmethod
    def check_labels(self, name: str, value: Any, image_count: int) -> Tensor:
        """Return the argument `name`, which is "labels" or "targets", with a row per image."""

    @abstractmethod
    def check_output_size(self, size: int, labels: Mapping[str, Tensor | None]) -> None:
        """Raise `FeintError` unless the goal and `labels` fit a model with `size` outputs."""

    @abstractmethod
    def build_error_criterion(self, labels: Tensor, targets: Tensor | None) -> Criterion:
        """Return the criterion that is met where the model's output is not correct."""

    @abstractmethod
    def matches_prediction(self, outputs: Tensor, prediction: Tensor, tolerance: float) -> bool:
        """Return whether one image's `outputs` give `prediction`, up to `tolerance`."""

    @abstractmethod
    def format_prediction(self, prediction: Any, class_names: Sequence[str]) -> str:
        """Return the name of one image's label or prediction, given as a Python value."""

    @abstractmethod
    def describe(self, is_targeted: bool) -> str:
        """Return the start of the sentence that states the threat model."""

    @classmethod
    def _copy_model(cls, model: Model, **attributes: Any) -> Model:
        """Return a shallow copy with `attributes` set, so that the user's model is unchanged."""
        if any(isinstance(module, Ensemble) for module in model.modules()):
            raise FeintError(
                f"An Ensemble averages class scores, so it does not support {cls.__name__} "
                f"(problem_type={model.find_problem_type()!r}). Pass a module that combines the "
                "outputs of its members."
            )
        copied = copy(model)
        vars(copied).update(attributes, origin=model.origin)
        return copied
