"""AutoTransfer: a combination of parts for the surrogate, sized by a budget of passes."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from torch import Tensor

from feint.attacks.transfer.bfa import FeatureObjective
from feint.attacks.transfer.fgsm_variants import BudgetLevelResult
from feint.attacks.transfer.parts import GradientFunction, Part, PartChain, Position
from feint.attacks.transfer.pna import ConstantAttention, has_attention
from feint.attacks.transfer.recipe import Recipe
from feint.core.attack import BoundedAttack
from feint.core.batch import Batch
from feint.core.criteria import Loss
from feint.core.driver import SearchDriver
from feint.core.fields import Range
from feint.core.search import Observation
from feint.ops.norms import broadcast_per_sample, get_steepest_direction


@dataclass(frozen=True, kw_only=True)
class AdaptiveSmoothing(Part):
    """Surrogate gradients whose temperatures follow the effect of one step of `eps` on each layer.

    Attributes:
        scale: The temperature, over the RMS change of the operation's input.
    """

    position: ClassVar[Position] = Position.BACKWARD

    scale: float = 0.5

    @property
    def setup_passes(self) -> int:
        return 3

    def wrap(self, chain: PartChain, batch: Batch, inner: GradientFunction) -> GradientFunction:
        driver, feasible_set = chain.driver, batch.feasible_set
        gradient = driver.compute_gradient(batch, feasible_set.center, chain.loss).gradient
        step = get_steepest_direction(gradient, feasible_set.norm)
        step *= broadcast_per_sample(feasible_set.eps, step)
        _, changes = driver.measure_preactivations(
            batch, feasible_set.project(feasible_set.center + step)
        )
        temperatures = changes.new_zeros(len(driver.clean_images), changes.shape[1])
        temperatures[batch.index] = self.scale * changes

        def compute_gradient(batch: Batch, images: Tensor, loss: Loss) -> Observation:
            return driver.compute_gradient(batch, images, loss, temperatures[batch.index])

        return compute_gradient


@dataclass(frozen=True, kw_only=True)
class _Combination(Recipe):
    """Only `parts`, with steps that reach the boundary of the budget early."""

    def build_parts(self) -> list[Part]:
        return []

    def default_step(self) -> float:
        return max(1.25 / self.steps, 0.25)


@dataclass(frozen=True, kw_only=True)
class AutoTransfer(BoundedAttack):
    """Combines techniques for transfer to suit the surrogate, within `passes` model passes.

    It takes steps of `eps / 4` with momentum, through a random resize and pad. ReLUs and max
    pooling get smooth derivatives, with temperatures that are measured for each image and layer.

    - On a CNN it attacks the weighted features of a middle block, as `BFA` does. A sixth of the
      passes estimate the weights.
    - On a model or an ensemble with attention it attacks the logits, resizes more strongly, and
      treats the attention maps as constants.

    A twelfth of the passes is reserved for plain gradient steps on the images that do not fool the
    surrogate. Below 12 passes, all are steps on the logits. The clean pass and verification are
    additional queries. The combinations were selected for untargeted Linf attacks from ResNet-18
    and DeiT-tiny. For targets, use `CFM`.

    Example:
        >>> attacks.AutoTransfer(eps=16 / 255)(model, images, labels, seed=0).images.shape
        torch.Size([8, 3, 8, 8])
    """

    supports_source_space = False  # its transforms assume the model's resolution
    accepts_vector_goals = False

    min_passes_for_setup: ClassVar[int] = 12
    passes_per_fallback_step: ClassVar[int] = 12
    passes_per_probe: ClassVar[int] = 6
    feature_depth: ClassVar[float] = 0.55
    feature_resizing: ClassVar[dict[str, Any]] = {"diversity": 0.7, "min_scale": 0.9}
    logit_resizing: ClassVar[dict[str, Any]] = {"diversity": 1.0, "min_scale": 0.7}

    passes: Annotated[int, "The maximum number of model passes per image.", Range(1)] = 50

    @property
    def perturbs_every_image(self) -> bool:
        return True  # the victim may be correct where the surrogate is not

    @property
    def max_passes(self) -> int:
        return self.passes

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        self._select_recipe(driver).search(driver, batch)

    def run_level(
        self, driver: SearchDriver, batch: Batch, fraction: float, warm_start: Any
    ) -> BudgetLevelResult:
        return self._select_recipe(driver).run_level(driver, batch, fraction, warm_start)

    def _select_recipe(self, driver: SearchDriver) -> Recipe:
        parts: list[Part] = []
        resizing, allows_setup = self.logit_resizing, self.passes >= self.min_passes_for_setup
        if has_attention(driver):
            parts.append(ConstantAttention())
        elif allows_setup:
            probes = min(self.passes // self.passes_per_probe, FeatureObjective.probes)
            parts.append(FeatureObjective(probes=probes, depth=self.feature_depth))
            resizing = self.feature_resizing
        if allows_setup and driver.has_nonsmooth_ops:
            parts.append(AdaptiveSmoothing())
        fallback_steps = self.passes // self.passes_per_fallback_step
        steps = self.passes - fallback_steps - sum(part.setup_passes for part in parts)
        return _Combination(
            self.eps,
            norm=self.norm,
            steps=steps,
            parts=parts,
            fallback_steps=fallback_steps,
            **resizing,
        )
