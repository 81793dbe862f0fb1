"""CFM: targeted transfer by mixing the features of clean images into each pass."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

from torch import Tensor, nn

from feint.attacks.transfer.fgsm_variants import DiversityProbability, KernelSize, MinScale
from feint.attacks.transfer.parts import (
    GradientFunction,
    Part,
    PartChain,
    Position,
    compute_logit_loss,
    remove_constraints,
)
from feint.attacks.transfer.recipe import Recipe
from feint.core import validation
from feint.core.batch import Batch
from feint.core.criteria import Loss
from feint.core.fields import FromFile, LossChoice, Range, Steps
from feint.core.layer_access import get_current_rows, hook_outputs, list_networks, run_forward_pass
from feint.core.search import Observation
from feint.core.task import ImageSource, Task
from feint.errors import FeintError, add_error_context
from feint.ops.transforms import resize_bilinear

Pool = Annotated[
    ImageSource | Tensor | None,
    "The images whose features are mixed in. By default, the attacked images.",
    FromFile.POOL,
]
MixProbability = Annotated[
    float, "The probability of mixing, for each image, layer and pass.", Range(0, 1)
]
MaxMixWeight = Annotated[float, "The maximum weight of the clean features.", Range(0, 1)]
RefreshInterval = Annotated[int, "The number of steps between draws from the pool.", Range(1)]

_MAX_POOL_SIZE = 64
_MIN_REDUCTION = 4  # of the image's side, for a convolution to be mixed


@dataclass(frozen=True, kw_only=True)
class FeatureMixup(Part):
    """The part `"cfm"`: layers mix in the features of clean images. See `CFM` for the fields."""

    name: ClassVar[str] = "cfm"
    position: ClassVar[Position] = Position.FEATURES

    pool: Pool = None
    mix_probability: MixProbability = 0.1
    max_mix_weight: MaxMixWeight = 0.75
    refresh_interval: RefreshInterval = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "pool", _read_pool(self.pool))

    def count_passes(self, inner_passes: int) -> int:
        return inner_passes + 1

    def bind_task(self, task: Task) -> Part:
        if not task.shape[0]:
            return self
        if not isinstance(pool := self.pool, Tensor):
            return replace(self, pool=task.source)
        if not len(pool):
            raise FeintError("pool has no readable image.")
        if pool.shape[1] != task.shape[1]:
            pool = pool.mean(1, keepdim=True).repeat(1, task.shape[1], 1, 1)
        if pool.shape[2:] != task.shape[2:]:
            pool = resize_bilinear(pool, task.shape[2:], antialias=True).clamp(0, 1)
        return replace(self, pool=pool)

    def wrap(self, chain: PartChain, batch: Batch, inner: GradientFunction) -> GradientFunction:
        driver, pool = chain.driver, self.pool
        layers = [layer for network in list_networks(driver) for layer in network.layers.values()]
        if not (layers and isinstance(pool, Tensor) and len(pool)):
            driver.add_finding("CFM found no layer or no pool image, and mixed no features.")
            return inner
        pool, layers = pool.to(driver.clean_images), list(dict.fromkeys(layers))
        max_side = pool.shape[3] / _MIN_REDUCTION
        clean_features: dict[nn.Module, Tensor] = {}  # indexed by `batch.index`

        def refresh_features(batch: Batch, step: int) -> None:
            def store(layer: nn.Module, output: Tensor) -> None:
                index = batch.index[get_current_rows(driver)]
                is_large = isinstance(layer, nn.Conv2d) and output.shape[-1] > max_side
                if is_large or len(output) != len(index):
                    return
                if layer not in clean_features:
                    shape = len(driver.clean_images), *output.shape[1:]
                    clean_features[layer] = output.new_zeros(shape)
                if clean_features[layer].shape[1:] == output.shape[1:]:  # a shared layer's may vary
                    clean_features[layer][index] = output.detach().nan_to_num(0, 0, 0)

            if step % self.refresh_interval == 0:
                choices = batch.random_keys.fork("pool").uniform() * len(pool)
                with hook_outputs(layers, store):
                    run_forward_pass(driver, remove_constraints(batch), pool[choices.long()])

        def compute_gradient(batch: Batch, images: Tensor, loss: Loss) -> Observation:
            keys = batch.random_keys.fork("feature mixup")

            def mix(layer: nn.Module, output: Tensor) -> Tensor:
                rows, shape = get_current_rows(driver), [1] * output.ndim
                clean = clean_features[layer][batch.index[rows]]
                if clean.shape != output.shape:
                    return output
                axis = 1 if isinstance(layer, nn.Conv2d) else -1
                shape[0], shape[axis] = len(output), output.shape[axis]
                draws = keys.fork(layers.index(layer)).uniform([shape[axis] + 1])[rows]
                weights = draws[:, 1:] * self.max_mix_weight * (draws[:, :1] < self.mix_probability)
                return output.lerp(clean, weights.view(shape).to(output))

            with hook_outputs(clean_features, mix):
                return inner(batch, images, loss)

        chain.step_hooks.append(refresh_features)
        return compute_gradient


def _read_pool(pool: Any) -> Tensor | None:
    """Return at most `_MAX_POOL_SIZE` evenly spaced images, without the unreadable ones."""
    if pool is None:
        return None
    with add_error_context("The pool cannot be used:"):
        source = pool if hasattr(pool, "read") else validation.check_images(pool)
        count = min(len(source), _MAX_POOL_SIZE)
        indices = [index * len(source) // count for index in range(count)]
        images, errors = validation.read_images(source, indices)
    return images[[index for index in range(count) if index not in errors]].detach()


@dataclass(frozen=True, kw_only=True)
class CFM(Recipe):
    """Maximizes the target's logit while layers mix in clean features, for targeted transfer.

    Byun, Kwon, Cho, Kim and Kim, 2023 (<https://arxiv.org/abs/2305.14846>). In each pass, each
    linear layer and each convolution whose output is at most a quarter as wide as the image is
    mixed with `mix_probability`: its output moves toward that for a clean image, by a random weight
    per channel. It also has the resizing, smoothing and momentum of `DTMIFGSM`. The default
    `step_size` is `eps * max(2 / steps, 1 / 8)`. Without targets it minimizes the label's logit.

    Departures from the paper:

    - The clean images come from `pool`, of which at most 64 are used, and not from the batch. Pass
      a `pool` to make each result independent of the other images of the call. It is resized to
      the attacked images, and converted to gray if its channel count differs.
    - Each image draws one pool image for all layers every `refresh_interval` steps, for one query,
      and draws its own layers to mix.
    - The logit is measured from the mean logit, and resizing is that of `DTMIFGSM`.

    Example:
        >>> attack = attacks.CFM(eps=16 / 255, steps=20, pool=images)
        >>> attack(model, images, labels, targets=(labels + 1) % 4, seed=0).images.shape
        torch.Size([8, 3, 8, 8])
    """

    steps: Steps = 300
    loss: LossChoice = field(default_factory=lambda: compute_logit_loss, init=False)
    diversity: DiversityProbability = 1.0
    min_scale: MinScale = 0.88
    kernel_size: KernelSize = None
    pool: Pool = None
    mix_probability: MixProbability = FeatureMixup.mix_probability
    max_mix_weight: MaxMixWeight = FeatureMixup.max_mix_weight
    refresh_interval: RefreshInterval = FeatureMixup.refresh_interval

    def __post_init__(self) -> None:
        object.__setattr__(self, "pool", _read_pool(self.pool))  # a worker cannot read its files
        super().__post_init__()

    def default_step(self) -> float:
        return max(2 / self.steps, 1 / 8)

    def build_parts(self) -> list[Part]:
        weights = {"mix_probability": self.mix_probability, "max_mix_weight": self.max_mix_weight}
        return [FeatureMixup(pool=self.pool, refresh_interval=self.refresh_interval, **weights)]
