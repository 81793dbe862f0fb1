"""The base classes of all attacks.

An attack is a frozen dataclass with a `search` method.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Unpack

from torch import Tensor

from feint.core import validation
from feint.core.batch import Batch
from feint.core.config import RunKind, ThreatModel
from feint.core.criteria import Goal, LossName, UserLoss
from feint.core.driver import SearchDriver
from feint.core.executor import Job, execute_job
from feint.core.fields import (
    BudgetNorm,
    DistanceNorm,
    EarlyStop,
    Eps,
    LossChoice,
    Range,
    Restarts,
    Steps,
    check_fields,
    describe_value,
)
from feint.core.goal_selection import resolve_goal
from feint.core.result import Result
from feint.core.source_space import SOURCE_OPTION
from feint.core.task import Classifier, Options, Task
from feint.core.vector_goal import VectorGoal
from feint.engine.model import Model
from feint.errors import FeintError, check_choice

_COUNT_FIELDS = ("steps", "restarts", "rounds")


@dataclass(frozen=True)
class Attack(ABC):
    """Searches for an adversarial example for each clean image.

    A subclass declares its hyperparameters as dataclass fields, and implements `search` and
    `get_threat_model`. Construction validates each field against its `Range`, its `Literal` type or
    its kind of network. Any other number must be finite and nonnegative.

    Attributes:
        norms: The supported norms. Empty for an unrestricted attack.
        requires_gradients: Whether the model must be differentiable.
        requires_scores: Whether the model must return scores, and not only labels.
        requires_rgb: Whether the images must have three channels.
        accepts_start: Whether the search begins at `batch.start`. Otherwise `start` is refused.
        supports_source_space: Whether the search works on source files of any size.
        accepts_vector_goals: Whether the search reads the outputs only through the criterion, and
            so supports multi-label and embedding models.
        run_kind: `"evaluation"` if the outcome may be reported as robust accuracy.
    """

    norms: ClassVar[tuple[str, ...]] = ()
    requires_gradients: ClassVar[bool] = True
    requires_scores: ClassVar[bool] = True
    requires_rgb: ClassVar[bool] = False
    accepts_start: ClassVar[bool] = False
    supports_source_space: ClassVar[bool] = False
    accepts_vector_goals: ClassVar[bool] = False
    run_kind: ClassVar[RunKind] = "attack"

    def __post_init__(self) -> None:
        norm = getattr(self, "norm", "")
        if isinstance(norm, str) and norm not in self.norms and norm.lower() in self.norms:
            object.__setattr__(self, "norm", norm := norm.lower())
        if norm and norm not in self.norms:
            raise FeintError(
                f"{type(self).__name__} supports the norms {', '.join(self.norms)}, not {norm!r}."
            )
        for name, value in vars(self).items():
            if name == "eps":
                validation.check_eps(value, norm)
            elif name in _COUNT_FIELDS:
                validation.check_count(name, value)
            elif name == "loss" and not callable(value):
                check_choice(name, value, LossName)
                if value == "kl" and not self.starts_at_random:
                    raise FeintError(
                        "loss='kl' has a zero gradient at the clean image, where "
                        f"{type(self).__name__} starts. Use PGD, APGD or FGSM(random_start=True)."
                    )
            elif name == "step_size" and value is not None:
                validation.check_step_size(value, norm)
        check_fields(self, default_range=Range(0))

    def __call__(
        self, model: Classifier, images: Any, labels: Any = None, **options: Unpack[Options]
    ) -> Result:
        """Attack `images`, and verify the outcome with a pass of the unmodified model.

        Args:
            model: A `feint.Model`, or a module or function that takes images in [0, 1].
            images: Shape (images, channels, height, width), as floats in [0, 1], uint8 or uint16.
                The return value of `load_images` is accepted too.
            labels: The true classes, shape (images,). By default, the clean predictions. With
                `loss="ce"` or a function, also soft labels of shape (images, classes). The loss
                then uses these probabilities, and success refers to their argmax.
            **options: The keywords below.

        Keyword Args:
            targets (int | Tensor): The target class, for all images or per image.
            goal (Goal): A top-k or margin condition for success, a `MultiLabelGoal` or an
                `EmbeddingGoal`.
            mask (Tensor): True where pixels may change. It is broadcast to the shape of `images`.
            start (Tensor): The first iterates of the first run, in the shape of `images`. They are
                projected onto the budget, the mask and [0, 1]. FGSM, PGD, their variants, APGD and
                Biggio accept it.
            loss_data (dict[str, Tensor]): Tensors with one row per image, for a custom loss. It is
                called as `loss(logits, labels, **loss_data)`, with the rows that match `logits`.
            seed (int): By default it is drawn from torch's generator. The result records it.
            ids (Tensor): An identifier per image that keys its random draws. By default, its index.
            eight_bit (bool): Search among 8-bit images, so that a PNG preserves the result.
            sixteen_bit (bool): Search among 16-bit images.
            threat_space (str): `"source"` perturbs the files of `load_images` at their own size,
                before the model's preprocessing, and implies `eight_bit`. It excludes `mask` and
                `start`. The default, `"input"`, perturbs the resized and cropped image.
            max_queries (int): The maximum number of model passes per image, verification included.
            precision (str): `"full"` searches on the unmodified model, without optimized weights.
            progress (bool): Show a progress bar.

        Returns:
            The returned images, and the outcome for each.

        Raises:
            FeintError: An argument is invalid, or the attack does not support the model.

        Example:
            >>> attack = attacks.PGD(eps=8 / 255)
            >>> result = attack(model, images, labels, targets=(labels + 1) % 4, seed=0)
            >>> result.success.shape
            torch.Size([8])
        """
        task = self.create_task(model, images, labels, **options)
        return execute_job(task, self.create_job(task))

    def create_task(
        self, model: Classifier, images: Any, labels: Any, **options: Unpack[Options]
    ) -> Task:
        """Validate the arguments of a call, without running the model."""
        wrapped = model if isinstance(model, Model) else Model(model)
        goal = resolve_goal(wrapped, options.get("goal"))[1]
        self.check_goal(goal)
        self._check_search_inputs(None if isinstance(goal, VectorGoal) else labels, options)
        threat_model = self.get_threat_model()
        task = Task(wrapped, images, labels, threat_model, accepts_soft_labels=True, **options)
        if callable(loss := self._get_selected_loss()):
            validation.check_loss_signature(loss, task.loss_data)
        for variant in task.list_shape_variants():
            self.check_task(variant)
        return task

    def check_goal(self, goal: Goal) -> None:
        """Raise `FeintError` if the attack or its loss needs class scores, and `goal` has none."""
        loss = self._get_selected_loss()
        has_class_loss = loss in ("dlr", "kl")
        if isinstance(goal, VectorGoal) and (has_class_loss or not self.accepts_vector_goals):
            raise FeintError(
                f"{type(self).__name__}{f' with loss={loss!r}' * has_class_loss} needs one class "
                f"per image, so it does not support {type(goal).__name__}. Use evaluate, or an "
                "attack such as PGD, FMN or Square with its default loss."
            )

    def _get_selected_loss(self) -> LossName | UserLoss | None:
        """Return the `loss` field, or None if the user cannot select the attack's loss."""
        is_selectable = any(item.name == "loss" and item.init for item in fields(self))
        return vars(self)["loss"] if is_selectable else None

    def _check_search_inputs(self, labels: Any, options: Options) -> None:
        """Refuse the start points, loss data and soft labels that the search would ignore."""
        name, loss = type(self).__name__, self._get_selected_loss()
        name = "evaluate" if self.run_kind == "evaluation" else name
        if options.get("threat_space") == "source" and not self.supports_source_space:
            raise FeintError(
                f"{name} does not support {SOURCE_OPTION}. Use evaluate, an Lp attack such as PGD, "
                "or AdversarialPatch."
            )
        if options.get("start") is not None and not self.accepts_start:
            raise FeintError(f"{name} does not accept start. Use FGSM, BIM, PGD or APGD.")
        name += f" with loss={loss!r}" if isinstance(loss, str) else ""
        if options.get("loss_data") is not None and not callable(loss):
            raise FeintError(
                f"{name} does not accept loss_data, which is for a custom loss: PGD(loss=function)."
            )
        if validation.are_soft_labels(labels):
            is_targeted = options.get("targets") is not None
            if is_targeted or not (loss == "ce" or callable(loss)):
                raise FeintError(
                    f"{name} does not accept soft labels{' with targets' * is_targeted}. They need "
                    "an untargeted attack with loss='ce' or a custom loss. For one-hot rows or "
                    "probabilities, pass their argmax as labels."
                )

    def check_task(self, task: Task) -> None:
        """Raise `FeintError` if the attack does not support the task's model or images."""
        name, access = type(self).__name__, task.model.access
        if self.requires_rgb and task.shape[1] != 3:
            raise FeintError(
                f"{name} needs colour images, and these have {task.shape[1]} channel(s)."
            )
        if access != "gradients" and (
            self.requires_gradients or (self.requires_scores and access == "labels")
        ):
            required = "gradients" if self.requires_gradients else "scores"
            others = "HopSkipJump" if access == "labels" else "Square, SPSA, ZOO or HopSkipJump"
            raise FeintError(
                f"{name} needs {required}, and this model gives only {access}. Use {others}, or "
                "evaluate."
            )

    def create_job(self, task: Task) -> Job:
        """Return the job that applies this attack to each shard of `task`."""
        settings = self.get_settings() | task.describe_search_inputs()
        config = replace(task.config, run_kind=self.run_kind, attack_settings=settings)
        return Job(task.model, config, self.search_shard, task.class_ranges)

    @abstractmethod
    def get_threat_model(self) -> ThreatModel:
        """Return the budget and the norm. The options of a call add the quantization."""

    def get_settings(self) -> dict[str, Any]:
        """Return the attack's name and hyperparameters as JSON values, which identify a run."""
        values = {item.name: describe_value(getattr(self, item.name)) for item in fields(self)}
        return {"attack": type(self).__name__.lower(), **values}

    def get_extra_metrics(self) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
        """Return, by title, functions of (clean, returned) images that the command prints.

        Each function returns one fraction per image.
        """
        return {}

    def search_shard(self, driver: SearchDriver, batch: Batch) -> None:
        """Call `search` on the rows of a whole shard that need to be attacked."""
        selected_mask = ~driver.has_error if self.perturbs_every_image else driver.is_correct
        driver.progress.begin_stage(type(self).__name__, self.max_passes)
        if batch := driver.select_perturbable(batch, selected_mask):
            self.search(driver, batch)

    @property
    def perturbs_every_image(self) -> bool:
        """Whether misclassified images are attacked too, as adversarial training requires."""
        return False

    @property
    def starts_at_random(self) -> bool:
        """Whether the first iterate is a random point instead of the clean image."""
        return False

    @property
    def max_passes(self) -> int:
        """The approximate maximum number of model passes per image.

        By default, the product of those of `steps`, `restarts` and `rounds` that the attack has.
        """
        return math.prod(getattr(self, name, None) or 1 for name in _COUNT_FIELDS)

    @abstractmethod
    def search(self, driver: SearchDriver, batch: Batch) -> None:
        """Submit candidates for the rows of `batch` to `driver`."""


@dataclass(frozen=True)
class BoundedAttack(Attack):
    """Searches for an adversarial example within `eps` of each clean image.

    Attributes:
        eps: The budget in [0, 1] pixel units, as a number or with shape (images,).
        norm: The norm of the budget.
    """

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    supports_source_space: ClassVar[bool] = True
    accepts_vector_goals: ClassVar[bool] = True

    eps: Eps
    norm: BudgetNorm = field(default="linf", kw_only=True)

    def get_threat_model(self) -> ThreatModel:
        return ThreatModel(self.eps, self.norm)


@dataclass(frozen=True, kw_only=True)
class MinimalAttack(Attack):
    """Searches for the nearest adversarial example, and returns the clean image on failure.

    Attributes:
        norm: The norm to minimize.
    """

    norms: ClassVar[tuple[str, ...]] = ("l2",)
    supports_source_space: ClassVar[bool] = True
    accepts_vector_goals: ClassVar[bool] = True

    norm: DistanceNorm = "l2"

    def get_threat_model(self) -> ThreatModel:
        counts_values = self.norm == "l0" and getattr(self, "count", None) == "values"
        return ThreatModel(norm="l0_values" if counts_values else self.norm, minimize=True)


@dataclass(frozen=True, kw_only=True)
class UnrestrictedAttack(Attack):
    """Transforms an image without an Lp budget. `Result.distance` is the L2 norm."""

    def get_threat_model(self) -> ThreatModel:
        return ThreatModel()


@dataclass(frozen=True, kw_only=True)
class GradientAttack(BoundedAttack):
    """Maximizes a loss for a fixed number of steps, in one or more runs.

    Attributes:
        steps: The number of steps per run.
        restarts: The total number of runs. Later runs skip the broken images.
        early_stop: Stop on each image once it is broken, and skip misclassified ones.
        loss: The name of a loss, or a function from (logits, labels) to one loss per image.
            It also gets the call's `loss_data` as keyword arguments.
    """

    steps: Steps = 10
    restarts: Restarts = 1
    early_stop: EarlyStop = False
    loss: LossChoice = "ce"

    @property
    def perturbs_every_image(self) -> bool:
        return not self.early_stop

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        for restart in range(self.restarts):
            if restart:
                batch = driver.select_active(replace(batch, start=None))
            if batch:
                self.run(driver, batch.fork(restart), restart)

    @abstractmethod
    def run(self, driver: SearchDriver, batch: Batch, restart: int) -> None:
        """Execute the run with index `restart`, and submit a candidate for each row."""
