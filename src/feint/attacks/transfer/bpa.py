"""BPA: smooth derivatives for ReLU and max pooling, from the engine's surrogate gradients."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from torch import Tensor

from feint.attacks.transfer.parts import GradientFunction, Part, PartChain, Position
from feint.attacks.transfer.recipe import Recipe
from feint.core.batch import Batch
from feint.core.criteria import Loss
from feint.core.fields import Range
from feint.core.layer_access import build_silu_temperatures
from feint.core.search import Observation

MinDepth = Annotated[
    float, "The fraction of a network's layers after which its ReLUs are smoothed.", Range(0, 1)
]
Temperature = Annotated[float, "The input scale of the SiLU whose derivative replaces ReLU's."]
PoolTemperature = Annotated[float, "The temperature of the softmax over a pooling window."]


@dataclass(frozen=True, kw_only=True)
class SmoothBackward(Part):
    """The part `"bpa"`: a smoothed backward pass. `BPA` describes the fields."""

    name: ClassVar[str] = "bpa"
    position: ClassVar[Position] = Position.BACKWARD

    min_depth: MinDepth = 0.53
    temperature: Temperature = 1.0
    pool_temperature: PoolTemperature = 0.1

    def wrap(self, chain: PartChain, batch: Batch, inner: GradientFunction) -> GradientFunction:
        driver = chain.driver
        if not driver.has_nonsmooth_ops:
            return inner
        row = build_silu_temperatures(
            driver, self.min_depth, self.temperature, self.pool_temperature
        )

        def compute_gradient(batch: Batch, images: Tensor, loss: Loss) -> Observation:
            return driver.compute_gradient(batch, images, loss, row.repeat(len(batch), 1, 1))

        return compute_gradient


@dataclass(frozen=True, kw_only=True)
class BPA(Recipe):
    """MI-FGSM with smooth derivatives for ReLU and max pooling, for transfer from a CNN.

    Wang, Tong and He, 2023 (<https://arxiv.org/abs/2306.12685>). The forward pass is unchanged. In
    the backward pass, the deeper ReLUs have the derivative of SiLU, and max pooling distributes its
    gradient by a softmax over the window. It takes `steps` passes, and the default `step_size` is
    `eps / steps`. On a model without these operations, such as a ViT, it equals `MIFGSM`.

    Departures from the paper:

    - `min_depth` selects the ReLUs in any architecture, and in each member of an ensemble. In
      ResNet-50 the default selects the paper's, from the second block of stage 3.
    - Leaky ReLU, ReLU6 and hardtanh are smoothed too.

    Example:
        >>> attacks.BPA(eps=16 / 255)(model, images, labels).images.shape
        torch.Size([8, 3, 8, 8])
    """

    min_depth: MinDepth = SmoothBackward.min_depth
    temperature: Temperature = SmoothBackward.temperature
    pool_temperature: PoolTemperature = SmoothBackward.pool_temperature

    def build_parts(self) -> list[Part]:
        temperatures = {"temperature": self.temperature, "pool_temperature": self.pool_temperature}
        return [SmoothBackward(min_depth=self.min_depth, **temperatures)]
