"""The geometry-aware attack: for each image, the smallest budget that is likely to transfer."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Unpack, cast

import torch
from torch import Tensor

from feint.attacks.fsa import FSA
from feint.attacks.transfer.fgsm_variants import DTMIFGSM, WarmStartAttack
from feint.attacks.transfer.victims import transfer
from feint.core.attack import Attack
from feint.core.auxiliary import prepare_second_model
from feint.core.batch import Batch, select_rows
from feint.core.config import ThreatModel
from feint.core.criteria import Criterion
from feint.core.driver import SearchDriver
from feint.core.executor import execute_job
from feint.core.fields import FromFile, Range, check_fields, describe_value
from feint.core.result import Result
from feint.core.task import Classifier, Options, Task
from feint.engine.ensemble import Ensemble
from feint.errors import FeintError, check_choice
from feint.nets.trainers.decoder import Decoder

InnerName = Literal["dtmifgsm", "fsa"]

_FORWARDED_FIELDS = ("eps", "max_ratio", "steps", "weights")
_INNER_DEFAULTS: dict[str, tuple[type[Attack], dict[str, Any]]] = {
    "dtmifgsm": (DTMIFGSM, {"eps": None, "steps": 5}),
    "fsa": (FSA, {"max_ratio": 3.5, "steps": 50, "decay": 1.0, "diversity": 0.7}),
}
_DTMIFGSM_LEVELS, _PAPER_LEVELS = 10, 5
_BOUNDED_THRESHOLD, _UNRESTRICTED_THRESHOLD = 0.2, 0.3
_SAMPLE_SIZE = 4  # clean images on which the validation models are prepared and checked


@dataclass(frozen=True)
class Ascent:
    """The return value of `GeometryAware.ascend`.

    Attributes:
        result: The attack's result.
        distance: Shape (batch,). The Linf distance in 8-bit levels or, for FSA, the maximum ratio
            of a channel statistic. It is NaN where no level was completed.
    """

    result: Result
    distance: Tensor

    def score(self, victim: Classifier) -> float:
        """Return the paper's score: the mean of 1 / `distance`, where a failure counts as 0.

        The mean is over the clean images that `victim` classifies correctly.
        """
        return transfer(self.result, victim).compute_score(self.distance)


@dataclass(frozen=True, kw_only=True)
class GeometryAware(Attack):
    """Increases each image's budget until a transfer attack fools held-out validation models.

    Liu, Zhang and Zhang, 2023 (<https://arxiv.org/abs/2201.01102>). The inner attack runs once for
    each level k, under `eps * k / levels` or `max_ratio ** (k / levels)`, and starts from the
    previous level's iterate. Gradients come from the attacked model, usually a `feint.Ensemble`.
    The mean logits of the validation models decide when an image stops, and the victim is never
    queried. It helps only if the validation models predict the victim's behavior;
    `feint.attacks.transfer.partition.split_pool` chooses both groups from a pool.

    It raises the paper's score, which rewards small perturbations that transfer. It need not lower
    the mean perturbation at a low transfer rate, since the images that never pass validation take
    the whole budget. The `geometry_aware` benchmark measures both.

    An image that never stops returns the last level, unless an earlier level that passed
    validation had a larger margin. `queries` and `max_queries` count only the attacked model.
    Model flags such as `--mean` and `--size` also apply only to it, so a validation model from
    `file.py:function` must normalize its own input or be a `feint.Model`.

    Departures from the paper:

    - DTMI-FGSM takes 5 steps at each of 10 levels, not 10 steps at each of 5, for the same number
      of gradients. Its steps are then twice as large, which transfers better from a warm start,
      and an image can stop at a tenth of `eps`. `levels=5, steps=10` gives the paper's schedule.
    - DTMI-FGSM keeps its momentum between levels. With a reset, each level transfers less than a
      fixed budget of the same size.
    - An image stops only if it is also adversarial on the attacked model. Otherwise it would be
      reported as a failure with most of its budget unused.

    Example:
        >>> attack = attacks.GeometryAware(eps=0.2, validation=[model], levels=3, steps=3)
        >>> ascent = attack.ascend(model, images, labels, seed=0)
        >>> ascent.distance.shape, ascent.score(model) > 0
        (torch.Size([8]), True)
    """

    norms: ClassVar[tuple[str, ...]] = ("linf",)

    validation: Annotated[
        Sequence[Classifier],
        "Held-out models that decide when an image stops. With none, it stops once it is "
        "adversarial on the attacked model.",
        FromFile.MODELS,
    ]
    inner: Annotated[
        InnerName | Attack,
        "The attack to run at each level. In Python, also an instance of FSA or of a transfer "
        "attack such as BSR, whose early_stop and restarts are ignored.",
    ] = "dtmifgsm"
    eps: Annotated[
        float | Sequence[float] | Tensor | None, "Required for dtmifgsm: the maximum Linf budget."
    ] = None
    max_ratio: Annotated[float | None, "For fsa: the maximum ratio. By default 3.5."] = None
    levels: Annotated[
        int | None,
        "The number of budget levels. By default 10, or 5 for fsa and for an attack instance.",
        Range(1),
    ] = None
    steps: Annotated[int | None, "Steps at each level. By default 5, or 50 for fsa."] = None
    threshold: Annotated[
        float | None,
        "Stop once the validation probability of the label, or of all classes but the target, is "
        "below this. Lower values transfer better and perturb more. By default 0.2 (fsa: 0.3).",
        Range(0, 1),
    ] = None
    weights: Annotated[
        Decoder | None, "For fsa: a decoder from `feint train decoder`.", FromFile.NETWORK
    ] = None

    def __post_init__(self) -> None:  # the inner attack validates the forwarded fields
        check_fields(self)
        if not isinstance(self.validation, list | tuple):
            raise FeintError("validation takes a list of models, such as [model].")
        if not (isinstance(self._attack, Attack) and isinstance(self._attack, WarmStartAttack)):
            raise FeintError(
                f"inner={type(self.inner).__name__} cannot run under increasing budgets. "
                "Use FSA, or a transfer attack such as DTMIFGSM or BSR."
            )

    @cached_property
    def _attack(self) -> Attack:
        settings = {
            name: value for name in _FORWARDED_FIELDS if (value := getattr(self, name)) is not None
        }
        if not isinstance(self.inner, str):
            if settings:
                raise FeintError(f"Pass {', '.join(settings)} to the inner attack itself.")
            return self.inner
        check_choice("inner", self.inner, InnerName)
        attack_class, defaults = _INNER_DEFAULTS[self.inner]
        if unknown := sorted(settings.keys() - {field.name for field in fields(attack_class)}):
            raise FeintError(f"The inner attack {self.inner} has no {' or '.join(unknown)}.")
        return attack_class(**defaults | settings)

    @property
    def _level_count(self) -> int:
        return self.levels or (_DTMIFGSM_LEVELS if self.inner == "dtmifgsm" else _PAPER_LEVELS)

    @property
    def _threshold(self) -> float:
        if self.threshold is not None:
            return self.threshold
        return (
            _UNRESTRICTED_THRESHOLD if self.get_threat_model().eps is None else _BOUNDED_THRESHOLD
        )

    @property
    def norm(self) -> str:
        return self.get_threat_model().norm

    @property
    def perturbs_every_image(self) -> bool:
        return True  # the victim may be correct where the attacked model is not

    @property
    def max_passes(self) -> int:
        return self._level_count * self._attack.max_passes

    def get_threat_model(self) -> ThreatModel:
        return self._attack.get_threat_model()

    def check_task(self, task: Task) -> None:
        self._attack.check_task(task)

    def get_settings(self) -> dict[str, Any]:
        return {
            "attack": "geometryaware",
            "inner": self._attack.get_settings(),
            "validation": describe_value(self.validation),
            "levels": self._level_count,
            "threshold": self._threshold,
        }

    def ascend(
        self, model: Classifier, images: Any, labels: Any = None, **options: Unpack[Options]
    ) -> Ascent:
        """Run the attack with the arguments of a call, and also return each image's distance."""
        task = self.create_task(model, images, labels, **options)
        distance = torch.full(task.shape[:1], math.nan, device=task.device)
        shard_indices = iter(task.split_indices())  # in the order of execution

        def search_shard(driver: SearchDriver, batch: Batch) -> None:
            indices, batch = (
                next(shard_indices),
                driver.select_perturbable(batch, ~driver.has_error),
            )
            driver.progress.begin_stage(type(self).__name__, self.max_passes)
            distance[indices] = self._run_levels(driver, batch).to(distance)

        job = replace(self.create_job(task), search=search_shard)
        return Ascent(execute_job(task, job), distance)

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        self._run_levels(driver, batch)

    def _run_levels(self, driver: SearchDriver, batch: Batch) -> Tensor:
        """Return the distance of the verified candidate of each image in the shard."""
        attack, warm_start = cast(WarmStartAttack, self._attack), None
        distance = driver.clean_images.new_full([len(driver.clean_images)], math.nan)
        with self._prepare_validation(driver, batch) as passes_validation:
            for level in range(1, self._level_count + 1):
                if not batch:
                    break
                result = attack.run_level(
                    driver, batch.fork(level), level / self._level_count, warm_start
                )
                batch = select_rows(batch, torch.isin(batch.index, result.index))
                mask = None
                if passes_validation and batch and level < self._level_count:
                    mask = passes_validation(result.images, batch.criterion)
                previous_scores = driver.get_verified_scores(batch)
                driver.submit(batch, result.images, mask)
                is_best = driver.get_verified_scores(batch) > previous_scores
                distance[batch.index[is_best]] = result.distance[is_best].to(distance)
                is_active = driver.get_active_mask(batch)
                batch, warm_start = select_rows((batch, result.warm_start), is_active)
        return distance

    @contextmanager
    def _prepare_validation(
        self, driver: SearchDriver, batch: Batch
    ) -> Iterator[Callable[[Tensor, Criterion], Tensor] | None]:
        """Yield a function that masks the images that fool the validation models, or None."""
        if not (self.validation and batch):
            yield None
            return
        models, sample = Ensemble(self.validation), batch.feasible_set.center[:_SAMPLE_SIZE]
        with prepare_second_model(driver, models, sample) as (sample_logits, compute_logits):
            if not sample_logits.isfinite().all(1).any():
                raise FeintError(
                    "The validation models give NaN or infinite scores on clean images, so they "
                    "cannot decide when to stop."
                )
            if sample_logits.shape[1] != driver.clean_logits.shape[1]:
                raise FeintError(
                    f"The validation models have {sample_logits.shape[1]} classes, and the "
                    f"attacked model has {driver.clean_logits.shape[1]}."
                )

            def passes_validation(images: Tensor, criterion: Criterion) -> Tensor:
                probabilities = compute_logits(images).softmax(1)
                own = probabilities.gather(1, criterion.classes[:, None])[:, 0]
                return (own if criterion.targets is None else 1 - own) < self._threshold

            yield passes_validation
