"""Biggio's gradient-descent evasion attack, with its kernel density term for mimicry."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from feint.core import validation
from feint.core.attack import GradientAttack
from feint.core.batch import Batch, BestIterate
from feint.core.criteria import resolve_loss
from feint.core.descent import Pixels
from feint.core.driver import SearchDriver
from feint.core.fields import BudgetNorm, FromFile, Range, Steps
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.core.task import ImageSource, Task
from feint.errors import FeintError, add_error_context
from feint.ops.norms import broadcast_per_sample, normalize_direction

_DEFAULT_MIMICRY = 10.0
_CONVERGENCE_INTERVAL = 10  # steps
_MIN_KERNEL_WIDTH = 1e-6


@dataclass(frozen=True, kw_only=True)
class Biggio(GradientAttack):
    """Maximizes the loss within an L2 or L1 budget, optionally mimicking reference images.

    Biggio, Corona, Maiorca, Nelson, Šrndić, Laskov, Giacinto and Roli, 2013
    (<https://arxiv.org/abs/1708.06131>). The objective is `loss + mimicry * density`, where the
    density is a kernel estimate in [0, 1] over the references nearest to the clean image. The
    kernel is Gaussian for L2 and Laplacian for L1. It returns the iterate with the highest
    objective, among the adversarial ones if there are any. A high `mimicry` trades evasion for
    resemblance, so leave it off to measure robustness.

    Of labeled references, it uses those of the target class or, without targets, those of any class
    but the label. It uses all unlabeled ones. The attacked images are never references, so no
    result depends on the rest of the batch. The settings record a SHA-256 of the references. It
    works on any differentiable model, including scikit-learn estimators in a `feint.Model`.

    Departures from the paper:

    - It supports any number of classes.
    - The step size is halved whenever an iterate does not improve on the best.
    - The kernel width adapts to each image, since a fixed width underflows on large images.

    Example:
        >>> attack = attacks.Biggio(eps=15, norm="l1", steps=20, references=(images, labels))
        >>> bool(attack(model, images, labels).success.any())
        True
    """

    accepts_vector_goals = False

    norms: ClassVar[tuple[str, ...]] = ("l2", "l1")
    accepts_start: ClassVar[bool] = True

    norm: BudgetNorm = "l2"
    steps: Steps = 100
    step_size: Annotated[float | None, "The L2 norm of the first step. By default, eps."] = None
    tolerance: Annotated[
        float, "Stop once 10 steps add at most this fraction of the total improvement."
    ] = 1e-4
    references: Annotated[
        ImageSource | Tensor | tuple[Tensor, Tensor] | None,
        "The images to mimic, with or without labels.",
        FromFile.IMAGE_SET,
    ] = field(default=None, repr=False)
    mimicry: Annotated[
        float | None, "The weight of the density, in logits. By default 10 with references, else 0."
    ] = None
    neighbours: Annotated[
        int, "The number of nearest references in the density estimate.", Range(1)
    ] = 10
    bandwidth: Annotated[
        float,
        "The kernel width, as a multiple of the mean (for L2, squared) distance to them.",
        Range(above=0),
    ] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._references is None and self.mimicry:
            raise FeintError(
                "mimicry needs references: images of the class to mimic, such as a sample of the "
                "training set."
            )

    @cached_property
    def _references(self) -> tuple[Tensor, Tensor | None] | None:
        return None if self.references is None else _load_references(self.references)

    @property
    def _mimicry(self) -> float:
        default = 0.0 if self.references is None else _DEFAULT_MIMICRY
        return default if self.mimicry is None else self.mimicry

    def get_settings(self) -> dict[str, Any]:
        return {**super().get_settings(), "mimicry": self._mimicry}

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        if self._references and (shape := tuple(self._references[0].shape[1:])) != task.shape[1:]:
            raise FeintError(
                f"The references have shape {shape} (channels, height, width), but the images have "
                f"{task.shape[1:]}."
            )

    def run(self, driver: SearchDriver, batch: Batch, restart: int) -> None:
        search = _EvasionSearch(self, self.steps, random_start=restart > 0)
        if self._references and self._mimicry:
            images, labels = self._references
            search.density = _KernelDensity(images, labels, batch, self.neighbours, self.bandwidth)
        driver.run(search, batch, early_stop=self.early_stop)


@dataclass(frozen=True)
class _EvasionState(SearchState):
    """`checkpoint_score` is the best objective at the last convergence check."""

    best: BestIterate = field(kw_only=True)
    is_done: Tensor = field(kw_only=True)
    step_size: Tensor
    initial_score: Tensor
    checkpoint_score: Tensor


@dataclass
class _EvasionSearch(IterativeSearch[_EvasionState]):
    """Normalized gradient ascent on the objective, until its improvement stalls."""

    attack: Biggio
    steps: int
    random_start: bool
    density: "_KernelDensity | None" = None

    def init_state(self, batch: Batch) -> _EvasionState:
        images, eps = Pixels(self.random_start).init_parameters(batch), batch.feasible_set.eps
        step_size = self.attack.step_size
        return _EvasionState(
            images,
            step_size=eps if step_size is None else torch.full_like(eps, step_size),
            initial_score=torch.zeros_like(eps),
            checkpoint_score=torch.zeros_like(eps),
            best=BestIterate.from_images(images),
            is_done=torch.zeros_like(eps, dtype=torch.bool),
        )

    def observe(
        self, driver: SearchDriver, batch: Batch, state: _EvasionState, step: int
    ) -> Observation:
        observation = driver.compute_gradient(batch, state.images, resolve_loss(self.attack.loss))
        observation.loss = observation.loss.to(state.images)
        observation.is_adversarial = batch.criterion.compute_margin(observation.logits) > 0
        if self.density:
            density, gradient = self.density.evaluate(batch, state.images)
            observation.loss = observation.loss + self.attack._mimicry * density
            observation.gradient += self.attack._mimicry * gradient
        return observation

    def step(self, batch: Batch, state: _EvasionState, observation: Observation) -> _EvasionState:
        if observation.step == 0:
            state.initial_score.copy_(observation.loss)
            state.checkpoint_score.copy_(observation.loss)
        elif observation.step % _CONVERGENCE_INTERVAL == 0:
            # The test is relative, so that it holds at any scale of the logits.
            recent = (state.best.score - state.checkpoint_score).abs()
            total = (state.best.score - state.initial_score).abs()
            state.is_done.logical_or_(~(recent > self.attack.tolerance * total))
            state.checkpoint_score.copy_(state.best.score)
        step_size = state.step_size.where(observation.is_best, state.step_size / 2)
        direction = normalize_direction(observation.gradient, "l2")
        images = state.images.addcmul(direction, broadcast_per_sample(step_size, direction))
        return replace(state, images=batch.feasible_set.project(images), step_size=step_size)


class _KernelDensity:
    """For each row of a batch, the mean kernel over the references nearest to its clean image."""

    def __init__(
        self,
        images: Tensor,
        labels: Tensor | None,
        batch: Batch,
        neighbor_count: int,
        bandwidth: float,
    ) -> None:
        center, criterion = batch.feasible_set.center, batch.criterion
        self._images = images.to(center)
        self._power = 2 if batch.feasible_set.norm == "l2" else 1
        distances = torch.cdist(center.flatten(1), self._images.flatten(1), self._power)
        if labels is not None:
            is_same_class = labels.to(center.device) == criterion.classes[:, None]
            is_excluded = is_same_class if criterion.targets is None else ~is_same_class
            if missing := criterion.classes[is_excluded.all(1)].tolist():
                required = "any class but" if criterion.targets is None else "the target class"
                raise FeintError(f"The references hold no image of {required} {missing[0]}.")
            distances.masked_fill_(is_excluded, math.inf)
        distances, self._neighbors = distances.topk(min(neighbor_count, len(images)), largest=False)
        self._weights = distances.isfinite().to(center)
        self._weights /= self._weights.sum(1, keepdim=True)
        mean_distances = (distances.nan_to_num(posinf=0) ** self._power * self._weights).sum(1)
        self._widths = (mean_distances * bandwidth).clamp_min(_MIN_KERNEL_WIDTH)
        self._rows = batch.index.new_zeros(int(batch.index.max()) + 1)  # by `batch.index`
        self._rows[batch.index] = torch.arange(len(batch), device=center.device)

    def evaluate(self, batch: Batch, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the density at `images`, and its gradient, which is zero outside the mask."""
        rows, mask = self._rows[batch.index], batch.feasible_set.mask
        widths = self._widths[rows]
        density, gradient = torch.zeros_like(widths), torch.zeros_like(images)
        # One neighbor at a time, so that memory does not grow with their number.
        for index, weights in zip(self._neighbors[rows].T, self._weights[rows].T, strict=True):
            difference = self._images[index].sub_(images)
            direction = difference if self._power == 2 else difference.sign()
            kernel = weights * (-(difference * direction).flatten(1).sum(1) / widths).exp()
            density += kernel
            gradient.addcmul_(
                direction, broadcast_per_sample(self._power * kernel / widths, images)
            )
        return density, gradient if mask is None else gradient * mask


def _load_references(source: Any) -> tuple[Tensor, Tensor | None]:
    """Return validated images and labels, from images, a pair of both, or an `ImageSource`."""
    images, labels = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
    with add_error_context("The references cannot be used:"):
        if hasattr(images, "read"):
            labels = images.labels if labels is None else labels
            images, read_errors = images.read(range(len(images)))
            if read_errors:
                raise FeintError(f"an image is unreadable: {next(iter(read_errors.values()))}")
        images = validation.copy_as_float(validation.check_images(images))
        if not len(images):
            raise FeintError("there are none.")
        if labels is not None:
            labels = validation.check_integers("labels", labels, len(images))
    return images, labels
