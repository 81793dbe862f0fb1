"""The evaluation of a black box that starts with examples transferred from a surrogate model."""

from dataclasses import dataclass, fields
from typing import Any, Self

from torch import Tensor

from feint.attacks import APGD, AutoTransfer
from feint.core.attack import Attack
from feint.core.batch import Batch
from feint.core.criteria import Goal
from feint.core.driver import SearchDriver
from feint.core.fields import Eps, describe_value
from feint.core.progress import AttackRecord
from feint.core.source_space import SOURCE_OPTION
from feint.core.task import Classifier, Task
from feint.core.vector_goal import VectorGoal
from feint.engine.ensemble import Ensemble, check_same_classes
from feint.engine.model import Model
from feint.engine.prepared_model import prepare_model
from feint.errors import FeintError
from feint.evaluation.base import Evaluation
from feint.evaluation.fixed_budget import BlackBoxEvaluation
from feint.evaluation.quantization import quantize_examples


@dataclass(frozen=True, kw_only=True)
class SurrogateEvaluation(BlackBoxEvaluation):
    """Attacks `surrogate`, verifies its examples on the black box, and queries for the rest.

    `AutoTransfer` suits a surrogate with other weights. APGD follows, for one that is close to the
    black box. Each costs one verification per image, and passes of the surrogate are not queries.
    """

    verification_count = BlackBoxEvaluation.verification_count + 2

    surrogate: Model
    goal: Goal | None

    @classmethod
    def from_evaluation(cls, base: Evaluation, surrogate: Classifier, goal: Goal | None) -> Self:
        """Return an evaluation with the settings of `base`."""
        if base.eps is None:
            raise FeintError("surrogate needs an eps, the budget of the transferred examples.")
        if not callable(surrogate):
            raise FeintError(
                f"surrogate must be a module or a function, not a {type(surrogate).__name__}. "
                "To load one by name or path, use feint.load_model."
            )
        settings = {field.name: getattr(base, field.name) for field in fields(base)}
        surrogate = surrogate if isinstance(surrogate, Model) else Model(surrogate)
        return cls(**settings, surrogate=surrogate, goal=goal)

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | {"surrogate": describe_value(self.surrogate)}

    def check_task(self, task: Task) -> None:
        if task.model.access == "gradients":
            raise FeintError(
                f"surrogate is for a black box, and {task.model.name} gives gradients. Omit "
                "surrogate, or declare the model with black_box=True (--black-box)."
            )
        if self.surrogate.access != "gradients":
            raise FeintError(
                f"surrogate must give gradients, and {self.surrogate.name} gives only "
                f"{self.surrogate.access}."
            )
        if isinstance(goal := task.config.goal, VectorGoal):
            raise FeintError(f"surrogate does not support {type(goal).__name__}.")
        if task.source_files:
            raise FeintError(f"surrogate does not support {SOURCE_OPTION}.")
        check_same_classes(task.model, self.surrogate)
        super().check_task(task)

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        surrogate = self._adapt_surrogate(driver, batch.feasible_set.center[:1])
        driver.add_finding(
            f"Examples were transferred from the surrogate {self.surrogate.name}. Only the images "
            "that they did not break got a query-based search."
        )
        for attack_class in (AutoTransfer, APGD):
            if batch and self.norm in attack_class.norms:
                self._run_transfer(driver, batch, surrogate, attack_class)
                batch = driver.select_active(batch)
        if batch:
            super().search(driver, batch)

    def _adapt_surrogate(self, driver: SearchDriver, images: Tensor) -> Model:
        """Return the surrogate for inputs like `images`, after checking its number of classes."""
        surrogate, expected = self.surrogate, self.surrogate.preprocessing
        channel_count, *size = images.shape[1:]
        has_same_size = expected.size is None or list(expected.size) == size
        if not (has_same_size and expected.channels in (None, channel_count)):
            surrogate = Ensemble([surrogate])  # which resizes its input
        with prepare_model(surrogate, images.device, 0, "full", allows_validation=False) as engine:
            try:
                actual_count = engine.start_shard(images.to(engine.device)).shape[1]
            except FeintError as error:
                raise FeintError(f"surrogate {self.surrogate.name}: {error}") from error
        # A label does not reveal the number of classes.
        is_count_known = driver.model.access == "scores" or driver.model.class_names
        if is_count_known and actual_count != driver.clean_logits.shape[1]:
            raise FeintError(
                f"surrogate has {actual_count} classes, and the model has "
                f"{driver.clean_logits.shape[1]}. They must be the same, in the same order."
            )
        return surrogate

    def _run_transfer(
        self, driver: SearchDriver, batch: Batch, surrogate: Model, attack_class: type[Attack]
    ) -> None:
        feasible_set, pass_count = batch.feasible_set, self.preset.surrogate_passes
        attack = self._build_attack(attack_class, feasible_set.eps)
        name, settings = f"Transfer with {attack_class.__name__}", attack.get_settings()
        record = AttackRecord.from_settings(settings | {"steps": pass_count})
        with driver.record_stage(name, len(batch), 1, 0.05, record):
            result = attack(
                surrogate,
                feasible_set.center,
                batch.criterion.labels,
                targets=batch.criterion.targets,
                goal=self.goal,
                mask=feasible_set.mask,
                seed=0,  # the keys already depend on the run's seed and on the image ids
                ids=batch.random_keys.fork("surrogate").keys,
                precision=driver.precision,
            )
            # A failed candidate would distort the convergence test of the query-based search.
            with driver.use_separate_candidates() as transfer_driver:
                transfer_driver.submit(batch, feasible_set.project(result.images))
            quantize_examples(driver, batch, self.preset.quantization_steps)

    def _build_attack(self, attack_class: type[Attack], eps: Eps) -> Attack:
        if attack_class is AutoTransfer:
            return AutoTransfer(eps, norm=self.norm, passes=self.preset.surrogate_passes)
        return APGD(
            eps, norm=self.norm, steps=self.preset.surrogate_passes, loss="margin", early_stop=False
        )
