"""tAdv: adversarial texture transfer with cross-layer Gram matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.attacks.minimal.lbfgs import InverseHessian
from feint.attacks.tadv_pool import TexturePool
from feint.core.attack import UnrestrictedAttack
from feint.core.auxiliary import OptimizedNetwork, get_microbatch_size, select_fastest_dtype
from feint.core.batch import Batch, select_rows
from feint.core.criteria import Criterion, log_odds_loss
from feint.core.descent import Pixels, ProjectedGradient
from feint.core.driver import SearchDriver
from feint.core.fields import FromFile, Range, Steps, describe_value
from feint.core.task import ImageSource, Task
from feint.errors import FeintError, add_error_context
from feint.nets.network import TimmEncoder
from feint.ops.norms import broadcast_per_sample, compute_norm
from feint.ops.transforms import build_upsampling_matrix, resize_bilinear

_WEIGHT_DIVISOR = 4  # of the texture weight, after each unsuccessful round
_SATURATION_MARGIN = 1.0  # in logits


@dataclass(frozen=True, kw_only=True)
class TAdv(UnrestrictedAttack):
    """Transfers some of the texture of a similar image from another class.

    [Bhattad et al., 2020](https://arxiv.org/abs/1904.06347). L-BFGS optimizes the pixels for the
    model's loss and a texture loss. The latter compares the image with a source image, through the
    Gram matrices between consecutive feature maps of `extractor`. The attack needs gradients and
    gray or RGB images, and has no Lp budget. A person may no longer see the original class.

    `pool` is what `load_images` returns, or a pair (images, labels). By default it is all images of
    the call or, on the command line, all of DATA regardless of `--limit`. The source is the pool's
    nearest readable image in the first of these groups that is not empty:

    1. Images of the target class.
    2. Images of any class other than the label.
    3. Any other image. A pool without labels has only this group.
    4. The image itself.

    A warning says if the pool lacks the preferred group for some image. The distance is the cosine
    between the spatial means of the deepest feature map, on copies of at most 112 pixels a side,
    and costs no queries. The whole pool passes through the extractor once and is sent to every
    worker, so give a smaller one for a large dataset. Its hash is part of a run's settings.

    In Python, `extractor` may also be a module that maps images in [0, 1] to a list of NCHW feature
    maps. The default is a public ResNet-18, which may favor tAdv against that same model.

    Departures from the paper:

    - Four layers of ResNet-18 replace five of VGG-19, down to the same 1/16 of the image size.
    - Each squared error is divided by the standard deviations of both Gram matrices, not by the
      image's and the squared width, so that one weight suits extractors of any scale. The paper's
      alpha and beta do not carry over.
    - L-BFGS takes steps of bounded length inside [0, 1], and each unsuccessful round reduces the
      texture weight.
    - The model's loss saturates at a margin of one logit, with or without targets. The paper uses
      targeted cross-entropy until the label leaves the top three.

    Example:
        >>> class Pyramid(torch.nn.Module):  # the default extractor needs a download
        ...     def forward(self, images):
        ...         return [images, torch.nn.functional.avg_pool2d(images, 2)]
        >>> attack = attacks.TAdv(extractor=Pyramid(), pool=(images, labels), steps=3)
        >>> attack(model, images, labels).images.shape
        torch.Size([8, 3, 8, 8])
    """

    pool: Annotated[
        ImageSource | tuple[Any, Any] | Tensor | TexturePool | None,
        "Labeled images to take textures from. By default, all of the data.",
        FromFile.POOL,
    ] = None
    extractor: Annotated[
        str | nn.Module, "The timm model that extracts the features, from the hub or a directory."
    ] = "timm/resnet18.a1_in1k"
    layers: Annotated[
        int,
        "The number of a timm extractor's feature maps to use. The paper's VGG-19 needs 5.",
        Range(2, advice="Each Gram matrix joins two layers."),
    ] = 4
    texture_weight: Annotated[float, "Weight of the texture loss, in logits."] = 100.0
    steps: Steps = 14
    rounds: Annotated[
        int, "Maximum L-BFGS runs. Each continues the last, with a quarter of its texture weight."
    ] = 3
    step_size: Annotated[
        float, "The maximum root mean square of a step. Raise it for a stronger texture."
    ] = 0.004
    early_stop: Annotated[
        bool, "Stop on each image after its first successful round, and skip misclassified images."
    ] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.extractor, str | nn.Module):
            raise FeintError(
                "extractor must be a timm model's name or directory, or a module that returns a "
                f"list of feature maps, not {self.extractor!r}."
            )
        if isinstance(self.pool, tuple) and len(self.pool) != 2:
            raise FeintError("pool must be what load_images returns, or a pair (images, labels).")

    @property
    def perturbs_every_image(self) -> bool:
        return not self.early_stop

    @cached_property
    def _network(self) -> nn.Module:
        if not isinstance(self.extractor, str):
            return self.extractor
        # The weights in a directory may change between calls, so only hub models are cached.
        load = FeatureExtractor if Path(self.extractor).is_dir() else _load_hub_extractor
        return load(self.extractor, self.layers)

    @cached_property
    def _pool(self) -> TexturePool:
        """`pool` as a `TexturePool`. If that is None, `check_task` sets this for each call."""
        if isinstance(self.pool, TexturePool):  # after unpickling
            return self.pool
        if isinstance(self.pool, tuple):
            return TexturePool(*self.pool, self._network)
        return TexturePool(self.pool, getattr(self.pool, "labels", None), self._network)

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        if self.pool is None:  # a shard has only its own images, so the attack holds all of them
            vars(self)["_pool"] = TexturePool(task.source, task.labels, self._network)
        if unsupported := {task.shape[1], self._pool.channel_count} - {1, 3}:
            raise FeintError(f"TAdv needs gray or RGB images, not {unsupported.pop()} channels.")
        if task.shape[0]:
            if not self._pool:
                raise FeintError("TAdv's pool is empty.")
            self._pool.warn_about_missing_classes(task.labels, task.targets)

    def get_settings(self) -> dict[str, Any]:
        settings = UnrestrictedAttack.get_settings(
            replace(self, pool=None, extractor=self._network)
        )
        has_pool = self.pool is not None or "_pool" in vars(self)
        return settings | {"pool": describe_value(self._pool) if has_pool else None}

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the pool once, as pixels, because a worker cannot read its files."""
        return vars(self) if self.pool is None else vars(self) | {"pool": self._pool}

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        clean, images = driver.clean_images[batch.index], batch.feasible_set.center
        dtype = select_fastest_dtype(driver, clean)
        extractor = OptimizedNetwork(self._network, clean, dtype)
        sources = self._pool.select_sources(clean, batch.criterion)
        microbatch_grams = [
            compute_gram_matrices(extractor(self._pool.read_images(indices).to(clean)))
            for indices in sources.split(get_microbatch_size(clean))
        ]
        grams = tuple(map(torch.cat, zip(*microbatch_grams, strict=True)))
        pixels = _TexturedPixels(
            extractor=extractor,
            index=batch.index,
            source_grams=grams,
            source_stds=tuple(map(compute_std, grams)),
            weight=self.texture_weight,
        )
        for round_index in range(self.rounds):
            search = ProjectedGradient(
                rule=update_lbfgs,
                loss=_saturating_loss,
                steps=self.steps,
                step_size=images.new_full([len(batch)], self.step_size),
                parameterization=pixels,
                start=images,
            )
            is_verified = self.early_stop or round_index == self.rounds - 1
            result = driver.run(search, batch, submit=is_verified)
            is_active = driver.get_active_mask(result.batch) if is_verified else slice(None)
            batch, images = select_rows((result.batch, result.state.images), is_active)
            if not batch:
                break
            pixels = replace(pixels, weight=pixels.weight / _WEIGHT_DIVISOR)


def _saturating_loss(logits: Tensor, criterion: Criterion) -> Tensor:
    """Like cross-entropy, it vanishes at a large margin, where the texture loss dominates."""
    if criterion.targets is None:
        margin = criterion.compute_margin(logits)
    else:
        margin = log_odds_loss(logits, criterion) - criterion.margin
    return -F.softplus(_SATURATION_MARGIN - margin)


@dataclass(frozen=True, kw_only=True)
class _TexturedPixels(Pixels):
    """Pixels whose gradient includes that of the texture loss, averaged over the layer pairs."""

    extractor: OptimizedNetwork[nn.Module]
    index: Tensor  # the initial `batch.index`, in ascending order
    source_grams: tuple[Tensor, ...]
    source_stds: tuple[Tensor, ...]
    weight: float

    def pull_back(self, batch: Batch, parameters: Tensor, image_gradient: Tensor) -> Tensor:
        parts, size = [], get_microbatch_size(parameters)
        positions = torch.searchsorted(self.index, batch.index)
        for rows, images in zip(positions.split(size), parameters.split(size), strict=True):
            with torch.enable_grad():
                images = images.detach().requires_grad_()
                grams = compute_gram_matrices(self.extractor(images))
            sources = select_rows((self.source_grams, self.source_stds), rows)
            gram_gradients = list(map(compute_texture_gradient, grams, *sources))
            parts += torch.autograd.grad(grams, images, gram_gradients)
        texture_gradient = torch.cat(parts).nan_to_num_(0, 0, 0)
        if batch.feasible_set.mask is not None:
            texture_gradient *= batch.feasible_set.mask
        return image_gradient.sub(texture_gradient, alpha=self.weight / len(self.source_grams))


def update_lbfgs(gradient: Tensor, state: Any) -> tuple[Tensor, Any]:
    """A `Rule` for L-BFGS ascent without a line search. A step's root mean square is at most 1."""
    if state is None:
        inverse_hessian = InverseHessian(1 / _compute_step_rms(gradient))
    else:
        inverse_hessian, output_op, last_gradient = state
        inverse_hessian = inverse_hessian.add_pair(output_op, last_gradient - gradient)
    step = inverse_hessian.solve(gradient)
    step /= broadcast_per_sample(_compute_step_rms(step).clamp_min(1), step)
    return step, (inverse_hessian, step, gradient)


def _compute_step_rms(step: Tensor) -> Tensor:
    return (compute_norm(step, "l2") / math.sqrt(step[0].numel())).clamp_min(1e-20)


class FeatureExtractor(TimmEncoder):
    """Returns the first `layers` feature maps of any timm model, in NCHW layout."""

    def __init__(self, name: str, layers: int) -> None:
        error_context = add_error_context(advice=f"It also needs at least {layers} feature maps.")
        with error_context, torch.inference_mode(False), torch.random.fork_rng([]):
            super().__init__(name, features_only=True, out_indices=tuple(range(layers)))
        net: Any = self.net
        self.name = name
        self._size = net.pretrained_cfg.get("fixed_input_size") and net.pretrained_cfg["input_size"]
        self._is_nhwc = getattr(net, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        if self._size and images.shape[2:] != tuple(self._size[1:]):
            images = resize_bilinear(images, self._size[1:], antialias=True)
        maps: list[Tensor] = super().forward(images)
        return [features.permute(0, 3, 1, 2) for features in maps] if self._is_nhwc else maps


_load_hub_extractor = cache(FeatureExtractor)


def compute_gram_matrices(maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return the mean channel products of each feature map and the next, upsampled to its size."""
    return tuple(_compute_cross_gram(*pair) for pair in pairwise(maps))


def _compute_cross_gram(shallow: Tensor, deep: Tensor) -> Tensor:
    # Applying the transpose of the upsampling to `shallow` gives the same sums at a lower cost.
    (count, channels, height, width), (rows, columns) = shallow.shape, deep.shape[2:]
    pooled = shallow.permute(0, 2, 3, 1).reshape(count, height, width * channels)
    pooled = build_upsampling_matrix(rows, height, pooled).expand(count, -1, -1).bmm(pooled)
    horizontal = build_upsampling_matrix(columns, width, pooled).expand(count * rows, -1, -1)
    pooled = horizontal.bmm(pooled.view(count * rows, width, channels)).view(count, -1, channels)
    deep = deep.permute(0, 2, 3, 1).flatten(1, 2).to(pooled.dtype)
    gram = (pooled / (height * width)).mT @ deep
    return gram.to(torch.promote_types(gram.dtype, torch.float32))


def compute_texture_gradient(gram: Tensor, source_gram: Tensor, source_std: Tensor) -> Tensor:
    """Return the gradient of `mean((gram - source_gram) ** 2) / (std(gram) * source_std)`.

    On small images the Gram matrices are larger than the feature maps, and this closed form takes
    fewer passes over them than autograd.
    """
    centered, difference = gram - gram.mean((1, 2), keepdim=True), gram - source_gram
    std = _compute_matrix_rms(centered)
    scale = 1 / (std * source_std * gram[0].numel())
    std_coefficient = scale * (_compute_matrix_rms(difference) / std).square()
    return difference.mul_(2 * scale).addcmul_(centered, std_coefficient, value=-1)


def compute_std(gram: Tensor) -> Tensor:
    return _compute_matrix_rms(gram - gram.mean((1, 2), keepdim=True))


def _compute_matrix_rms(matrices: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.matrix_norm(matrices, keepdim=True)
    return (norm.square() / matrices[0].numel() + 1e-16).sqrt()
