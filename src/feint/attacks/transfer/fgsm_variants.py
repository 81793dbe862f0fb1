"""Iterated FGSM with input diversity and gradient smoothing, and the parts that FSA shares."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.gradient.fixed_step import MIFGSM
from feint.attacks.transfer.parts import differentiate_transform
from feint.core import rules
from feint.core.batch import Batch
from feint.core.criteria import Loss, resolve_loss
from feint.core.descent import Pixels, ProjectedGradient
from feint.core.driver import SearchDriver
from feint.core.fields import Range, Steps
from feint.core.random_keys import RandomKeys
from feint.core.search import Observation
from feint.errors import FeintError
from feint.ops.norms import compute_norm
from feint.ops.quantization import LEVELS
from feint.ops.tensors import is_async_device
from feint.ops.transforms import build_resize_matrix

DiversityProbability = Annotated[
    float, "The probability of a random resize and pad, for each image and step.", Range(0, 1)
]
MinScale = Annotated[float, "The minimum scale factor of the random resize.", Range(above=0, max=1)]
KernelSize = Annotated[
    int | None,
    "The odd size of the Gaussian kernel that smooths the gradient; 1 disables smoothing. "
    "By default it scales with the image size.",
]

_IMAGENET_SIZE = 224
_DEFAULT_STEP_TOTAL = 1.25  # the sum of all step sizes, as a multiple of eps


@dataclass(frozen=True)
class BudgetLevelResult:
    """The result of a search under one budget level, for the rows that did not run out of queries.

    Attributes:
        index: The `Batch.index` of those rows.
        warm_start: Per-row tensors that initialize the search at the next level.
        images: The final iterates.
        distance: The perturbation size in 8-bit levels or, for FSA, the maximum ratio.
    """

    index: Tensor
    warm_start: Any
    images: Tensor
    distance: Tensor


@runtime_checkable
class WarmStartAttack(Protocol):
    """An attack that `GeometryAware` can run under increasing budgets."""

    def run_level(
        self, driver: SearchDriver, batch: Batch, fraction: float, warm_start: Any
    ) -> BudgetLevelResult:
        """Take every step under the budget `eps * fraction`, or `max_ratio ** fraction`.

        `warm_start` comes from the previous level, and is None at the first. Only the rows that
        run out of queries are submitted for verification.
        """


@dataclass(frozen=True, kw_only=True)
class DTMIFGSM(MIFGSM):
    """Iterated FGSM with input diversity, gradient smoothing and momentum, for transfer.

    Liu, Zhang and Zhang, 2023 (<https://arxiv.org/abs/2201.01102>). Each gradient is taken through
    a random resize and pad (D), smoothed by a Gaussian kernel truncated at three standard
    deviations (T), and accumulated with momentum (M). The returned image is never transformed. The
    default `step_size` is `1.25 * eps / steps`. With `kernel_size=1` it is DMI-FGSM, and with
    `decay=0` DTI-FGSM.

    `result.success` refers to the attacked surrogate, which may be a `feint.Ensemble`. Use
    `feint.attacks.transfer.victims.transfer` to measure success on a victim. Leave `early_stop`
    off, since examples close to the surrogate's decision boundary transfer poorly. The attack is
    weaker than PGD on the surrogate itself, so use `evaluate` to measure robustness.

    Departures from the paper:

    - Each image draws its own transformation, which the members of an ensemble share, so that no
      result depends on the rest of the batch.
    - One bilinear downscaling with zero padding replaces nearest-neighbor upscaling, over the same
      range of scales. The model keeps its input size, and every pixel receives a gradient.
    - The default kernel size is 5 from 224 pixels up, and proportionally smaller below that, where
      a fixed size would erase the gradient's detail.

    Example:
        >>> surrogate = feint.Ensemble([model])
        >>> result = attacks.DTMIFGSM(eps=16 / 255)(surrogate, images, labels, seed=0)
        >>> result.images.shape
        torch.Size([8, 3, 8, 8])
    """

    supports_source_space = False  # its transforms assume the model's resolution

    imagenet_kernel_size: ClassVar[int] = 5

    diversity: DiversityProbability = 0.7
    min_scale: MinScale = 0.82
    kernel_size: KernelSize = None

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self.kernel_size
        if size is not None and not (isinstance(size, int) and size % 2):
            raise FeintError(f"kernel_size must be an odd number of pixels, not {size!r}.")

    def default_step(self) -> float:
        return _DEFAULT_STEP_TOTAL / self.steps

    def run(self, driver: SearchDriver, batch: Batch, restart: int) -> None:
        search = self._build_search(batch, parameterization=Pixels(random_start=restart > 0))
        driver.run(search, batch, early_stop=self.early_stop)

    def run_level(
        self, driver: SearchDriver, batch: Batch, fraction: float, warm_start: Any, **options: Any
    ) -> BudgetLevelResult:
        outer = batch.feasible_set
        inner = outer.with_eps(outer.eps * fraction)
        # Quantization moves the center, so the smaller ball may extend beyond the full one.
        inner = replace(
            inner, low=inner.low.maximum(outer.low), high=inner.high.minimum(outer.high)
        )
        batch = replace(batch, feasible_set=inner)
        start, optimizer_state = warm_start or (None, None)
        search = self._build_search(batch, start=start, optimizer_state=optimizer_state, **options)
        result = driver.run(search, batch, submit=False)
        index, state = result.batch.index, result.state
        images = result.batch.feasible_set.quantize(state.images)
        distance = compute_norm(images - driver.clean_images[index], self.norm) * LEVELS
        return BudgetLevelResult(index, (state.images, state.optimizer_state), images, distance)

    def _build_search(self, batch: Batch, **initialization: Any) -> ProjectedGradient:
        side = min(*batch.feasible_set.center.shape[2:], _IMAGENET_SIZE)
        default_radius = round(self.imagenet_kernel_size // 2 * side / _IMAGENET_SIZE)
        return ProjectedGradient(
            rule=rules.chain(rules.smooth(self.kernel_size or 2 * default_radius + 1), self.rule()),
            loss=resolve_loss(self.loss),
            steps=self.steps,
            step_size=self.get_step_size(batch.feasible_set.eps),
            estimator=InputDiversity(self.diversity, self.min_scale),
            **initialization,
        )


@dataclass(frozen=True, kw_only=True)
class DIFGSM(DTMIFGSM):
    """Iterated FGSM with gradients through a random resize and pad, for transfer.

    Xie, Zhang, Zhou, Bai, Wang, Ren and Yuille, 2019 (<https://arxiv.org/abs/1803.06978>). The
    default `step_size` is `1.25 * eps / steps`. With `decay=1` it is M-DI-FGSM. The usage notes of
    `DTMIFGSM` apply.

    Departures from the paper:

    - Each image draws its own transformation, so that no result depends on the rest of the batch.
    - One bilinear downscaling with black padding replaces nearest-neighbor upscaling with gray
      padding. The model keeps its input size, and every pixel receives a gradient.

    Example:
        >>> result = attacks.DIFGSM(eps=16 / 255, decay=1)(model, images, labels, seed=0)
        >>> result.images.shape
        torch.Size([8, 3, 8, 8])
    """

    steps: Steps = 20
    decay: Annotated[float, "The decay factor of the momentum."] = 0.0
    diversity: DiversityProbability = 0.5
    min_scale: MinScale = 0.9
    kernel_size: KernelSize = field(default=1, init=False)


@dataclass(frozen=True, kw_only=True)
class TIFGSM(DTMIFGSM):
    """Iterated FGSM with momentum on a smoothed gradient, for transfer to defended models.

    Dong, Pang, Su and Zhu, 2019 (<https://arxiv.org/abs/1904.02884>). The defaults give their
    TI-MI-FGSM, `steps=1` gives TI-FGSM, and `diversity=0.7` gives TI-DIM. The default `step_size`
    is `eps / steps`. The usage notes of `DTMIFGSM` apply.

    Departures from the paper:

    - The default kernel size is 15 from 224 pixels up, and proportionally smaller below that,
      where a fixed size would erase the gradient's detail.

    Example:
        >>> result = attacks.TIFGSM(eps=16 / 255, kernel_size=3)(model, images, labels, seed=0)
        >>> result.images.shape
        torch.Size([8, 3, 8, 8])
    """

    imagenet_kernel_size: ClassVar[int] = 15

    diversity: DiversityProbability = 0.0
    min_scale: MinScale = 0.9

    def default_step(self) -> float:
        return 1 / self.steps


@dataclass(frozen=True)
class InputDiversity:
    """A `GradientEstimator` that differentiates through a random resize and zero padding.

    It acts on rendered images, so it combines with any parameterization, update rule and model.

    Attributes:
        probability: The probability of transforming an image.
        min_scale: The minimum scale factor.
    """

    probability: float
    min_scale: float = 0.9 / 1.1

    def compute_gradient(
        self, driver: SearchDriver, batch: Batch, images: Tensor, loss: Loss
    ) -> Observation:
        """Return the transformed images' logits, and the gradient with respect to `images`."""
        if not self.probability:
            return driver.compute_gradient(batch, images, loss)
        transform = partial(self.transform, batch.random_keys.fork("diversity"))
        return differentiate_transform(transform, driver.compute_gradient, batch, images, loss)

    def transform(self, random_keys: RandomKeys, images: Tensor) -> Tensor:
        """Resize and pad each image with its own random parameters."""
        draw, size, top, left = random_keys.uniform([4]).unbind(1)
        reduction = size * (1 - self.min_scale) * (draw < self.probability)
        height, width = images.shape[2:]
        paddings = _split_padding(width, reduction, left), _split_padding(height, reduction, top)
        if is_async_device(images.device):
            # Unlike the loop, this does not synchronize, and its backward pass is deterministic.
            horizontal = _build_padded_resize(width, paddings[0], images.dtype)
            return _build_padded_resize(height, paddings[1], images.dtype) @ images @ horizontal.mT
        # A loop over images is several times faster than one batched `grid_sample`.
        return torch.cat(
            list(map(_resize_and_pad, images.split(1), torch.cat(paddings, 1).tolist()))
        )


def _split_padding(length: int, reduction: Tensor, offset: Tensor) -> Tensor:
    """Return the padding before and after, for an axis reduced by the fraction `reduction`."""
    total = (reduction * length).round().clamp_max(length - 1)
    before = (offset * (total + 1)).floor().minimum(total)
    return torch.stack([before, total - before], 1).long()


def _build_padded_resize(length: int, padding: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the matrices that resize and pad one axis, shape (batch, 1, length, length)."""
    rows = torch.arange(length, device=padding.device) - padding[:, :1]
    sizes = length - padding.sum(1, keepdim=True)
    return build_resize_matrix(length, rows.to(dtype), sizes)[:, None]


def _resize_and_pad(image: Tensor, padding: list[int]) -> Tensor:
    if not any(padding):
        return image
    left, right, top, bottom = padding
    size = image.shape[2] - top - bottom, image.shape[3] - left - right
    return F.pad(F.interpolate(image, size, mode="bilinear"), padding)
