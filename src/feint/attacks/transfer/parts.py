"""The interface of the parts that transfer attacks are composed of, and their shared helpers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum, auto
from typing import Any, ClassVar

import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.criteria import Loss
from feint.core.driver import SearchDriver
from feint.core.fields import Range, check_fields, describe_value
from feint.core.search import Observation
from feint.core.task import Task

GradientFunction = Callable[[Batch, Tensor, Loss], Observation]
"""As `SearchDriver.compute_gradient`. Several rows may share an image."""


class Position(IntEnum):
    """Where a part acts, in the order from the iterate to the model."""

    NEIGHBORHOOD = auto()
    TRANSFORM = auto()
    LOGITS = auto()
    FEATURES = auto()
    BACKWARD = auto()


@dataclass(frozen=True, kw_only=True)
class Part(ABC):
    """One technique for transfer, as a wrapper around a `GradientFunction`.

    Attributes:
        name: Selects the part with its defaults in an attack's `parts`.
        position: Orders the parts of an attack.
    """

    name: ClassVar[str] = ""
    position: ClassVar[Position]

    def __post_init__(self) -> None:
        check_fields(self, default_range=Range(0))

    @property
    def setup_passes(self) -> int:
        """The model passes per image that `wrap` makes."""
        return 0

    def count_passes(self, inner_passes: int) -> int:
        """Return the maximum passes for one gradient, if the wrapped one takes `inner_passes`."""
        return inner_passes

    def bind_task(self, task: Task) -> "Part":
        """Return the part to use for `task`, or raise `FeintError` if it does not apply."""
        return self

    def get_settings(self) -> dict[str, Any]:
        values = {item.name: describe_value(getattr(self, item.name)) for item in fields(self)}
        return {"part": type(self).__name__, **values}

    @abstractmethod
    def wrap(self, chain: "PartChain", batch: Batch, inner: GradientFunction) -> GradientFunction:
        """Return the gradient function for the rows of `batch`, or for any subset of them."""


class PartChain:
    """A `GradientEstimator` that applies `parts` to the gradients of one shard.

    Attributes:
        loss: The attack's loss.
        step_hooks: Functions of the active rows and the step index, which run before each step.
    """

    def __init__(
        self, driver: SearchDriver, batch: Batch, parts: Sequence[Part], loss: Loss
    ) -> None:
        self.driver, self.loss, self._step = driver, loss, 0
        self.step_hooks: list[Callable[[Batch, int], None]] = []
        self._function: GradientFunction = driver.compute_gradient
        for part in reversed(parts if batch else []):
            self._function = part.wrap(self, batch, self._function)

    def compute_gradient(
        self, driver: SearchDriver, batch: Batch, images: Tensor, loss: Loss
    ) -> Observation:
        for hook in self.step_hooks:
            hook(batch, self._step)
        self._step += 1
        return self._function(batch, images, loss)


def remove_constraints(batch: Batch) -> Batch:
    """Return the same rows, for passes over images that are neither quantized nor masked."""
    return replace(batch, feasible_set=replace(batch.feasible_set, mask=None, is_quantized=False))


def differentiate_transform(
    transform: Callable[[Tensor], Tensor],
    inner: GradientFunction,
    batch: Batch,
    images: Tensor,
    loss: Loss,
) -> Observation:
    """Return the logits of `transform(images)`, and the gradient with respect to `images`."""
    mask = batch.feasible_set.mask
    with torch.enable_grad():
        images = batch.feasible_set.quantize(images).detach().requires_grad_()
        transformed = transform(images)
    # Quantization and the mask apply before the transformation, not after it.
    observation = inner(remove_constraints(batch), transformed.detach(), loss)
    (gradient,) = torch.autograd.grad(transformed, images, observation.gradient)
    return replace(observation, gradient=gradient if mask is None else gradient * mask)


class ObservationMean:
    """The running mean of observations of copies of `images`."""

    def __init__(self, images: Tensor) -> None:
        self._images, self._count = images, 0
        self._totals: list[Any] = [0, 0, 0]

    def add(self, observation: Observation) -> None:
        """Add one copy of the batch, or several that are concatenated."""
        values = observation.logits, observation.loss, observation.gradient
        for index, value in enumerate(values):
            self._totals[index] += value.view(-1, len(self._images), *value.shape[1:]).sum(0)
        self._count += len(observation.loss) // len(self._images)

    def compute_mean(self) -> Observation:
        logits, loss, gradient = (total / self._count for total in self._totals)
        return Observation(self._images, logits, loss, gradient)


def compute_logit_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """Return minus the logit of `classes`, centered so that it also suits a single binary logit."""
    return logits.mean(1) - logits.gather(1, classes[:, None])[:, 0]
