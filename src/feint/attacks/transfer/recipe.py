"""The base class of the transfer attacks that are composed of parts."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar

from torch import Tensor

from feint.attacks.gradient.fixed_step import BIM
from feint.attacks.transfer.fgsm_variants import (
    DTMIFGSM,
    BudgetLevelResult,
    DiversityProbability,
    InputDiversity,
    KernelSize,
    MinScale,
)
from feint.attacks.transfer.parts import (
    GradientFunction,
    Part,
    PartChain,
    Position,
    differentiate_transform,
)
from feint.core.batch import Batch, select_rows
from feint.core.criteria import Loss, resolve_loss
from feint.core.descent import Pixels, ProjectedGradient
from feint.core.driver import SearchDriver
from feint.core.fields import Range
from feint.core.search import Observation
from feint.core.task import Task
from feint.errors import FeintError

Decay = Annotated[float, "The decay factor of the momentum."]
Parts = Annotated[
    str | Sequence[str | Part],
    "Other techniques to add, separated by commas: bfa, bpa, bsr, cfm, dem, mef or pna. In Python, "
    "also a list of names and parts.",
]
FallbackSteps = Annotated[
    int,
    "The maximum number of plain gradient steps for an image that does not fool the surrogate.",
    Range(0),
]


@dataclass(frozen=True, kw_only=True)
class ResizeAndPad(Part):
    """`InputDiversity` as a part. An attack's `diversity` adds it."""

    position: ClassVar[Position] = Position.TRANSFORM

    diversity: DiversityProbability
    min_scale: MinScale

    def wrap(self, chain: PartChain, batch: Batch, inner: GradientFunction) -> GradientFunction:
        resize = InputDiversity(self.diversity, self.min_scale).transform

        def compute_gradient(batch: Batch, images: Tensor, loss: Loss) -> Observation:
            transform = partial(resize, batch.random_keys.fork("diversity"))
            return differentiate_transform(transform, inner, batch, images, loss)

        return compute_gradient


@dataclass(frozen=True, kw_only=True)
class Recipe(DTMIFGSM):
    """MI-FGSM on the gradient of `build_parts()`, and of the user's additional `parts`."""

    accepts_vector_goals = False

    diversity: DiversityProbability = 0.0
    kernel_size: KernelSize = 1
    parts: Parts = ""
    fallback_steps: FallbackSteps = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self._parts  # noqa: B018 (validates them)

    @abstractmethod
    def build_parts(self) -> list[Part]:
        """Return the parts that define the attack."""

    def default_step(self) -> float:
        return 1 / self.steps

    @cached_property
    def _parts(self) -> list[Part]:
        """All parts, from the iterate to the model. `check_task` binds them to each call."""
        return self._collect_parts()

    def _collect_parts(self) -> list[Part]:
        parts = [*self.build_parts(), *_parse_parts(self.parts)]
        if self.diversity:
            parts.append(ResizeAndPad(diversity=self.diversity, min_scale=self.min_scale))
        names = [part.name or type(part).__name__ for part in parts]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise FeintError(f"parts adds {repeated[0]}, which {type(self).__name__} already has.")
        return sorted(parts, key=lambda part: part.position)

    @property
    def _setup_passes(self) -> int:
        return sum(part.setup_passes for part in self._parts)

    @property
    def _passes_per_step(self) -> int:
        pass_count = 1
        for part in reversed(self._parts):
            pass_count = part.count_passes(pass_count)
        return pass_count

    @property
    def max_passes(self) -> int:
        search_passes = self.steps * self._passes_per_step
        return self.restarts * (self._setup_passes + search_passes + self.fallback_steps)

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        vars(self)["_parts"] = [part.bind_task(task) for part in self._collect_parts()]

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | {"parts": [part.get_settings() for part in self._parts]}

    def run(self, driver: SearchDriver, batch: Batch, restart: int) -> None:
        batch, chain = self._build_chain(driver, batch)
        search = self._build_search(batch, chain=chain, parameterization=Pixels(restart > 0))
        result = driver.run(search, batch, early_stop=self.early_stop)
        if self.fallback_steps and result.batch:
            is_active = driver.get_active_mask(result.batch)
            self._run_fallback(driver, *select_rows((result.batch, result.state.images), is_active))

    def run_level(
        self, driver: SearchDriver, batch: Batch, fraction: float, warm_start: Any, **options: Any
    ) -> BudgetLevelResult:
        iterates, chain = warm_start or (None, None)
        if chain is None:
            batch, chain = self._build_chain(driver, batch)
        result = super().run_level(driver, batch, fraction, iterates, chain=chain, **options)
        return replace(result, warm_start=(result.warm_start, chain))

    def _build_chain(self, driver: SearchDriver, batch: Batch) -> tuple[Batch, PartChain]:
        """Return the rows that have enough queries for the setup and one step, and their chain."""
        pass_count = self._setup_passes + self._passes_per_step
        is_active = driver.enforce_query_budget(batch, batch.feasible_set.center, pass_count)
        batch = batch if is_active is None else select_rows(batch, is_active)
        return batch, PartChain(driver, batch, self._parts, resolve_loss(self.loss))

    def _build_search(self, batch: Batch, **initialization: Any) -> ProjectedGradient:
        chain = initialization.pop("chain")
        search = super()._build_search(batch, **initialization)
        search.estimator, search.passes_per_step = chain, self._passes_per_step
        search.is_locally_linear = False  # the observed loss is not that of the iterate
        return search

    def _run_fallback(self, driver: SearchDriver, batch: Batch, images: Tensor) -> None:
        """The parts assume invariances, for example to shifts, that a small model may lack."""
        plain = BIM(self.eps, norm=self.norm, steps=self.fallback_steps)
        search = ProjectedGradient(
            rule=plain.rule(),
            loss=resolve_loss(self.loss if isinstance(self.loss, str) else "ce"),
            steps=plain.steps,
            step_size=plain.get_step_size(batch.feasible_set.eps),
            start=images,
        )
        driver.run(search, batch, early_stop=True)


def _parse_parts(parts: Any) -> list[Part]:
    classes: dict[str, Any] = {cls.name: cls for cls in Part.__subclasses__() if cls.name}
    if isinstance(parts, str):
        parts = [name.strip().lower() for name in parts.split(",") if name.strip()]
    if not isinstance(parts, list | tuple):
        raise FeintError(f"parts must be a string or a list, not {parts!r}.")
    for part in parts:
        if not (isinstance(part, Part) or (isinstance(part, str) and part in classes)):
            names = ", ".join(sorted(classes))
            raise FeintError(f"parts takes parts and the names {names}, not {part!r}.")
    return [part if isinstance(part, Part) else classes[part]() for part in parts]
