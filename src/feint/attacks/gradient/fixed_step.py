"""FGSM and its iterated forms: projected gradient steps of one size."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from feint.core import rules
from feint.core.attack import GradientAttack
from feint.core.batch import Batch
from feint.core.criteria import cross_entropy_loss, resolve_loss
from feint.core.descent import Pixels, ProjectedGradient
from feint.core.driver import SearchDriver
from feint.core.fields import Steps, StepSize
from feint.core.task import Task
from feint.errors import FeintError


@dataclass(frozen=True, kw_only=True)
class FixedStep(GradientAttack):
    """The base of attacks that take `steps` projected steps along `rule()`, and return the last.

    A subclass overrides `rule` to change the direction, and `default_step` to change its length.
    Restarts after the first begin at a random point. The `"ce"` loss is computed as log-odds,
    which has the same gradient direction and does not saturate.

    Example:
        >>> from dataclasses import dataclass
        >>> from feint.extension import FixedStep, rules
        >>> @dataclass(frozen=True, kw_only=True)
        ... class AdamFGSM(FixedStep):
        ...     def rule(self):
        ...         return rules.chain(rules.adam(), rules.steepest(self.norm))
        >>> AdamFGSM(eps=0.1)(model, images, labels).success_rate
        1.0
    """

    accepts_start: ClassVar[bool] = True

    step_size: StepSize = None

    def default_step(self) -> float:
        """Return the step size for `step_size=None`, as a fraction of `eps`."""
        return max(2.5 / self.steps, 0.25)

    def rule(self) -> rules.Rule:
        """Return the update rule, which maps the gradient to the direction of a step."""
        return rules.steepest(self.norm)

    def get_step_size(self, eps: Tensor) -> Tensor:
        """Return the step size for each budget in `eps`."""
        if self.step_size is None:
            return eps * self.default_step()
        return torch.full_like(eps, self.step_size)

    def run(self, driver: SearchDriver, batch: Batch, restart: int) -> None:
        # At full precision, the iterates equal those of other libraries bit for bit.
        is_reference = self.loss == "ce" and driver.precision == "full"
        search = ProjectedGradient(
            rule=self.rule(),
            loss=cross_entropy_loss if is_reference else resolve_loss(self.loss),
            steps=self.steps,
            step_size=self.get_step_size(batch.feasible_set.eps),
            parameterization=Pixels(random_start=self.starts_at_random or restart > 0),
        )
        driver.run(search, batch, early_stop=self.early_stop)


@dataclass(frozen=True, kw_only=True)
class FGSM(FixedStep):
    """One step of the whole budget along the gradient.

    Goodfellow, Shlens and Szegedy, 2014 (<https://arxiv.org/abs/1412.6572>). It is optimal for a
    linear loss, and weak for any other.

    With `random_start` it is the attack of fast adversarial training: Wong, Rice and Kolter, 2020
    (<https://arxiv.org/abs/2001.03994>). The default step size is then `1.25 * eps`.

    Example:
        >>> attacks.FGSM(eps=8 / 255)(model, images, labels).images.shape
        torch.Size([8, 3, 8, 8])
    """

    steps: Steps = field(default=1, init=False)
    random_start: Annotated[bool, "Start at a uniformly random point within the budget."] = False

    @property
    def starts_at_random(self) -> bool:
        return self.random_start

    def default_step(self) -> float:
        return 1.25 if self.random_start else 1.0

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        if self.random_start and task.start is not None:
            raise FeintError("Give either start or random_start=True, not both.")

    def get_settings(self) -> dict[str, Any]:
        settings = super().get_settings()
        if not self.random_start:  # so that stored runs without this key are still resumed
            del settings["random_start"]
        return settings


@dataclass(frozen=True, kw_only=True)
class BIM(FixedStep):
    """FGSM repeated in small steps from the clean image.

    Kurakin, Goodfellow and Bengio, 2016 (<https://arxiv.org/abs/1607.02533>).

    Departures from the paper:

    - The default step size is `eps * max(2.5 / steps, 0.25)`, and `steps` does not depend on
      `eps`, so that one default serves every budget.

    Example:
        >>> attacks.BIM(eps=0.1)(model, images, labels).success_rate
        1.0
    """

    steps: Steps = 20


@dataclass(frozen=True, kw_only=True)
class PGD(FixedStep):
    """Projected gradient steps from a random start.

    Madry, Makelov, Schmidt, Tsipras and Vladu, 2017 (<https://arxiv.org/abs/1706.06083>).

    Departures from the paper:

    - The default step size is `eps * max(2.5 / steps, 0.25)` instead of a value for each data set,
      so that one default serves every budget.

    Example:
        >>> attacks.PGD(eps=0.1, steps=10)(model, images, labels).success_rate
        1.0
    """

    steps: Steps = 20

    @property
    def starts_at_random(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class MIFGSM(FixedStep):
    """Iterated FGSM with momentum, whose examples transfer better.

    Dong, Liao, Pang, Su, Zhu, Hu and Li, 2018 (<https://arxiv.org/abs/1710.06081>). It starts at
    the clean image, and the default step size is `eps / steps`.

    Example:
        >>> attacks.MIFGSM(eps=0.1)(model, images, labels).success_rate
        1.0
    """

    decay: Annotated[float, "The decay factor of the momentum."] = 1.0

    def default_step(self) -> float:
        return 1 / self.steps

    def rule(self) -> rules.Rule:
        return rules.chain(
            rules.normalise("l1"), rules.momentum(self.decay), rules.steepest(self.norm)
        )
