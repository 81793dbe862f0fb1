"""The base of the evaluations: attacks that run several stages and report robust accuracy."""

from dataclasses import dataclass
from typing import Any, ClassVar

from feint.core.attack import Attack
from feint.core.batch import Batch
from feint.core.config import ThreatModel
from feint.core.driver import OUT_OF_QUERIES, SearchDriver
from feint.core.fields import Eps
from feint.core.progress import AttackRecord
from feint.core.source_space import SOURCE_OPTION
from feint.core.task import Task
from feint.errors import FeintError, check_choice
from feint.evaluation.diagnostics import is_approximate
from feint.evaluation.extra_attacks import list_stage_names, run_extra_attack
from feint.evaluation.presets import NEXT_EFFORT, PRESETS, Effort, Preset
from feint.evaluation.quantization import quantize_examples
from feint.ops.norms import Norm

_MIN_QUERIES = 50  # with fewer, a failed search says nothing
_SETUP_QUERIES = 8  # the clean pass, the consistency check, Square's start and the score check


@dataclass(frozen=True)
class Evaluation(Attack):
    """Runs the attacks of a preset, each on the images that the earlier ones left.

    Attributes:
        extra_attacks: They run last. `build_extra_attacks` validates them.
    """

    run_kind = "evaluation"
    accepts_vector_goals = True
    requires_gradients = requires_scores = False
    supports_source_space = True

    eps: Eps | None
    norm: Norm
    effort: Effort
    extra_attacks: tuple[Attack, ...] = ()

    def __post_init__(self) -> None:
        check_choice("effort", self.effort, Effort)

    @property
    def preset(self) -> Preset:
        return PRESETS[self.effort]

    @property
    def max_passes(self) -> int:
        return self.preset.multi_target_pgd.pass_estimate

    def get_threat_model(self) -> ThreatModel:
        return ThreatModel(self.eps, self.norm, minimize=self.eps is None)

    def get_settings(self) -> dict[str, Any]:
        extra_settings = [attack.get_settings() for attack in self.extra_attacks]
        return {"effort": self.effort} | (
            {"extra_attacks": extra_settings} if extra_settings else {}
        )

    def check_task(self, task: Task) -> None:
        for attack in self.extra_attacks:
            if task.source_files and not attack.supports_source_space:
                name = type(attack).__name__
                raise FeintError(f"{name} in extra_attacks does not support {SOURCE_OPTION}.")
            attack.check_goal(task.config.goal)
            attack.check_task(task)

    def search_shard(self, driver: SearchDriver, batch: Batch) -> None:
        if batch := driver.select_perturbable(batch, driver.is_correct):
            self.search(driver, batch)
            self._run_extra_attacks(driver, batch)

    def _run_extra_attacks(self, driver: SearchDriver, batch: Batch) -> None:
        """With a budget, attack the images without an example. Without one, attack them all."""
        names, has_budget = list_stage_names(self.extra_attacks), self.eps is not None
        for name, attack in zip(names, self.extra_attacks, strict=True):
            batch = driver.select_active(batch) if has_budget else batch
            record = AttackRecord.from_settings(attack.get_settings())
            with driver.record_stage(name, len(batch), attack.max_passes, 0.02, record):
                if batch:
                    run_extra_attack(attack, driver, batch)
                    if has_budget and self.norm != "l0":
                        quantize_examples(driver, batch, self.preset.quantization_steps)

    def select_gradient_preset(self, driver: SearchDriver) -> Preset:
        """Return the preset for the gradient search: the next one if it is approximate."""
        return PRESETS[NEXT_EFFORT[self.effort] if is_approximate(driver) else self.effort]


@dataclass(frozen=True)
class QueryBasedEvaluation(Evaluation):
    """The base of the evaluations of a model that returns only scores or labels."""

    verification_count: ClassVar[int] = 2
    """The candidates per image that are verified outside the search's own queries."""

    @property
    def max_passes(self) -> int:
        return self.preset.black_box_queries

    def check_task(self, task: Task) -> None:
        access, has_eps = task.model.access, self.eps is not None
        norms = ("linf", "l2", "l1") if access == "scores" and has_eps else ("linf", "l2")
        if self.norm not in norms:
            raise FeintError(
                f"This model gives only {access}, so evaluating it "
                f"{'with' if has_eps else 'without'} an eps needs one of the norms "
                f"{', '.join(norms)}, not {self.norm!r}."
            )
        super().check_task(task)

    def plan_queries(self, driver: SearchDriver, batch: Batch) -> int:
        """Return the queries that the search may spend on each image, and report that limit."""
        queries = self.preset.black_box_queries
        if driver.max_queries is not None:
            reserved = _SETUP_QUERIES + self.verification_count * driver.verification_cost
            available = driver.max_queries - reserved
            queries = max(available // (1 + len(self.extra_attacks)), 1)  # an equal part for each
        if queries < _MIN_QUERIES:
            driver.mark_undecided(OUT_OF_QUERIES, batch.index)
        driver.add_finding(
            f"The model gives only {driver.model.access}, so this is what a search of up to "
            f"{queries:,} queries an image finds. A white-box attack may find many more."
        )
        return queries
