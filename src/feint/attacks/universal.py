"""Input-agnostic attacks, which apply one fitted patch or perturbation to every image."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

from torch import Tensor

from feint.core.attack import Attack, BoundedAttack, UnrestrictedAttack
from feint.core.batch import Batch
from feint.core.driver import SearchDriver
from feint.core.fields import FromFile, Range
from feint.core.task import Task
from feint.errors import FeintError
from feint.nets.pattern import Pattern
from feint.nets.trainers import patch
from feint.nets.trainers.universal import Perturbation, add_tiles
from feint.ops.norms import broadcast_per_sample
from feint.ops.patches import paste_patches, sample_placements

_UNTARGETED_PATTERN = (
    "The weights were fitted without a target, so they reach one only by chance. Train with "
    "--target to measure a targeted attack."
)


@dataclass(frozen=True, kw_only=True)
class PatternAttack(Attack):
    """Applies a fitted `Pattern` to every image, and queries the model only to verify."""

    accepts_vector_goals = False

    requires_gradients: ClassVar[bool] = False
    requires_scores: ClassVar[bool] = False

    weights: Pattern
    control: Annotated[bool, "Replace the fitted values by random ones, for each image."] = False

    @property
    def perturbs_every_image(self) -> bool:
        return True

    def create_control(self) -> Self:
        """Return this attack with random values, which shows how much is due to the fitting."""
        return replace(self, control=True)

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        channels, target = self.weights.values.shape[1], self.weights.target
        if task.shape[0] and task.shape[1] != channels:
            raise FeintError(
                f"weights has {channels} channel(s), and the images have {task.shape[1]}."
            )
        if task.targets is not None and target is not None and (task.targets != target).any():
            raise FeintError(
                f"weights was fitted to reach class {target}, and targets has other classes. Pass "
                f"the target {target}, or none to count any error."
            )

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        if batch.criterion.targets is not None and self.weights.target is None:
            driver.add_finding(_UNTARGETED_PATTERN)
        for trial in range(self.max_passes):
            if trial and not (batch := driver.select_active(batch)):
                break
            images = self._apply_pattern(driver, batch.fork(trial))
            driver.progress.count_pass()
            driver.submit(batch, batch.feasible_set.clip(images))

    def _get_values(self, batch: Batch) -> Tensor:
        """Return the fitted values or, for the control, uniform noise for each row."""
        values = self.weights.values.detach()
        if self.control:
            values = batch.random_keys.fork("control").uniform(values.shape[1:])
        return values.to(batch.feasible_set.center)

    @abstractmethod
    def _apply_pattern(self, driver: SearchDriver, batch: Batch) -> Tensor:
        """Return the attacked images, before they are clipped to the feasible set."""


@dataclass(frozen=True, kw_only=True)
class AdversarialPatch(PatternAttack, UnrestrictedAttack):
    """Pastes one fitted patch into every image, at a random position, scale and rotation.

    [Brown, Mané, Roy, Abadi and Gilmer, 2017](https://arxiv.org/abs/1712.09665).
    `feint train patch` fits it. Score it on other images than those, and pass its target: without
    one, any error counts. The attack queries the model only to verify the results.

    The patch always lies entirely inside the image, and may cover the subject. The control, a patch
    of uniform noise at the same placements, measures the effect of that occlusion. With
    `threat_space="source"`, the placements and `area` refer to the part of the file that the
    model's crop keeps.

    Departures from the paper:

    - The patch is square, and is fitted for a narrow range of scales.

    Example:
        >>> weights = feint.nets.trainer("patch")(area=0.25, steps=2)(images, labels, model=model)
        >>> attack = attacks.AdversarialPatch(weights=weights)
        >>> result = attack(model, images, labels, seed=0)
        >>> control = attack.create_control()(model, images, labels, seed=0)
        >>> torch.equal(result.images == images, control.images == images)
        True
    """

    supports_source_space: ClassVar[bool] = True

    weights: Annotated[patch.Patch, "A patch from `feint train patch`.", FromFile.NETWORK]
    area: Annotated[
        float | None,
        "The fraction of the image that it covers at most. By default, as it was fitted.",
        patch.AREA_RANGE,
    ] = None
    min_scale: Annotated[
        float | None,
        "Its smallest side, over its largest. By default, as it was fitted.",
        patch.SCALE_RANGE,
    ] = None
    max_angle: Annotated[
        float | None,
        "The maximum rotation, in degrees. By default, as it was fitted.",
        patch.ANGLE_RANGE,
    ] = None
    trials: Annotated[int, "Placements to try on each image, until one succeeds.", Range(1)] = 1

    @property
    def max_passes(self) -> int:
        return self.trials

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        area, _, max_angle = self._get_placement_limits()
        if task.shape[0]:
            height, width = task.shape[2:]
            if task.source_files:
                height, width = task.source_files.build_preprocessor(task.shape[1:]).visible_box[2:]
            patch.check_patch_area(height, width, area, max_angle)

    def _get_placement_limits(self) -> tuple[float, ...]:
        limits = {"area": self.area, "min_scale": self.min_scale, "max_angle": self.max_angle}
        fitted = self.weights.settings
        return tuple(fitted[name] if value is None else value for name, value in limits.items())

    def _apply_pattern(self, driver: SearchDriver, batch: Batch) -> Tensor:
        images = batch.feasible_set.center
        uniform = batch.random_keys.fork("placement").uniform((4,)).to(images)
        top, left, height, width = driver.visible_box
        placements = sample_placements(uniform, height, width, *self._get_placement_limits())
        placements[:, 2] += left
        placements[:, 3] += top
        return paste_patches(images, self._get_values(batch), placements)


@dataclass(frozen=True, kw_only=True)
class UniversalPerturbation(PatternAttack, BoundedAttack):
    """Adds one fitted perturbation to every image, scaled to the Linf budget.

    [Moosavi-Dezfooli, Fawzi, Fawzi and Frossard, 2017](https://arxiv.org/abs/1610.08401).
    `feint train universal` fits it on the clipped cross-entropy of minibatches, as
    [Shafahi et al., 2020](https://arxiv.org/abs/1811.11304) do. Score it on other images than
    those. The attack queries the model only to verify the results.

    With labels, a success is an error. The papers' fooling rate counts changed predictions, which
    is the success rate without labels. The control adds random signs with the same period.

    Departures from the papers:

    - The perturbation is a tile that repeats across the image, so each of its values is fitted to
      many positions and needs fewer gradients. A `tile` of the image's size restores the papers'.

    Example:
        >>> train = feint.nets.trainer("universal")(eps=0.1, steps=2)
        >>> attack = attacks.UniversalPerturbation(eps=0.1, weights=train(images, model=model))
        >>> bool((attack(model, images).images - images).abs().max() < 0.101)
        True
    """

    norms: ClassVar[tuple[str, ...]] = ("linf",)
    supports_source_space: ClassVar[bool] = False  # the tile is fitted to the model's resolution

    weights: Annotated[
        Perturbation, "A perturbation from `feint train universal`.", FromFile.NETWORK
    ]

    def _apply_pattern(self, driver: SearchDriver, batch: Batch) -> Tensor:
        images, tiles = batch.feasible_set.center, self._get_values(batch)
        eps = broadcast_per_sample(batch.feasible_set.eps, images)
        return add_tiles(images, tiles.round() if self.control else tiles, eps)
