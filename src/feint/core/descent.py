"""Projected gradient ascent on the loss, over pixels or over the parameters of an image."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.criteria import Loss
from feint.core.driver import SearchDriver
from feint.core.rules import Rule
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.ops.norms import broadcast_per_sample


class Parameterization(Protocol):
    """The variables that an attack optimizes, and their map to images."""

    def init_parameters(self, batch: Batch) -> Tensor:
        """Return the initial parameters, with the row on the first axis."""

    def render(self, batch: Batch, parameters: Tensor) -> Tensor:
        """Return the images for `parameters`, inside the feasible set."""

    def pull_back(self, batch: Batch, parameters: Tensor, image_gradient: Tensor) -> Tensor:
        """Return the gradient with respect to `parameters`."""

    def project(self, batch: Batch, parameters: Tensor) -> Tensor:
        """Return the nearest valid parameters. It may overwrite its argument."""


@dataclass(frozen=True)
class Pixels:
    """The identity parameterization, from `batch.start`, a random point or the clean image."""

    random_start: bool = False

    def init_parameters(self, batch: Batch) -> Tensor:
        if batch.start is not None:
            return batch.start
        if self.random_start:
            return batch.feasible_set.sample_point(batch.random_keys)
        return batch.feasible_set.center

    def render(self, batch: Batch, parameters: Tensor) -> Tensor:
        return parameters

    def pull_back(self, batch: Batch, parameters: Tensor, image_gradient: Tensor) -> Tensor:
        return image_gradient

    def project(self, batch: Batch, parameters: Tensor) -> Tensor:
        return batch.feasible_set.project(parameters)


class GradientEstimator(Protocol):
    """Replaces the model's gradient, for example by that of a random input transformation."""

    def compute_gradient(
        self, driver: SearchDriver, batch: Batch, images: Tensor, loss: Loss
    ) -> Observation:
        """As `SearchDriver.compute_gradient`. `batch` has new random keys in each step."""


@dataclass(frozen=True)
class DescentState(SearchState):
    """The state of `ProjectedGradient`."""

    parameters: Tensor
    optimizer_state: Any
    step_size: Tensor


@dataclass(kw_only=True)
class ProjectedGradient(IterativeSearch[DescentState]):
    """Takes `steps` steps along `rule(gradient)`, each followed by a projection.

    Attributes:
        rule: Maps the gradient to the direction of the step.
        loss: The loss to maximize.
        steps: The number of steps.
        step_size: Shape (batch,).
        parameterization: The variables to optimize.
        start: Initial parameters, in place of the parameterization's own.
        optimizer_state: The rule's initial state, to continue an earlier search.
        estimator: Replaces the model's gradient.
    """

    rule: Rule
    loss: Loss
    steps: int
    step_size: Tensor
    parameterization: Parameterization = Pixels()
    start: Tensor | None = None
    optimizer_state: Any = None
    estimator: GradientEstimator | None = None

    is_locally_linear = True

    def init_state(self, batch: Batch) -> DescentState:
        start = self.parameterization.init_parameters(batch) if self.start is None else self.start
        images = self.parameterization.render(batch, start)
        return DescentState(images, start, self.optimizer_state, self.step_size)

    def observe(
        self, driver: SearchDriver, batch: Batch, state: DescentState, step: int
    ) -> Observation:
        if self.estimator is None:
            return driver.compute_gradient(batch, state.images, self.loss)
        observation = self.estimator.compute_gradient(
            driver, batch.fork(step), state.images, self.loss
        )
        return replace(observation, images=state.images)

    def step(self, batch: Batch, state: DescentState, observation: Observation) -> DescentState:
        gradient = self.parameterization.pull_back(batch, state.parameters, observation.gradient)
        direction, optimizer_state = self.rule(gradient, state.optimizer_state)
        step_size = broadcast_per_sample(state.step_size, direction)
        moved = torch.addcmul(state.parameters, step_size, direction)
        parameters = self.parameterization.project(batch, moved)
        images = self.parameterization.render(batch, parameters)
        return DescentState(images, parameters, optimizer_state, state.step_size)
