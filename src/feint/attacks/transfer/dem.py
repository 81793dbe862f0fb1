"""DEM: one loss on the mean logits of views at several scales."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from feint.attacks.transfer.parts import (
    GradientFunction,
    ObservationMean,
    Part,
    PartChain,
    Position,
    differentiate_transform,
    remove_constraints,
)
from feint.attacks.transfer.recipe import Recipe
from feint.core.batch import Batch
from feint.core.criteria import Criterion, Loss
from feint.core.fields import Range
from feint.core.layer_access import get_current_rows
from feint.core.random_keys import RandomKeys
from feint.core.search import Observation
from feint.ops.transforms import build_resize_matrix

Views = Annotated[int, "The number of views per step, with evenly spaced ratios.", Range(1)]
Ratio = Annotated[float, "The ratio of a view's padded side to the image's side.", Range(1, 8)]


@dataclass(frozen=True, kw_only=True)
class ScaleEnsemble(Part):
    """The part `"dem"`: the loss of the mean logits of resized views. See `DEM` for the fields."""

    name: ClassVar[str] = "dem"
    position: ClassVar[Position] = Position.LOGITS

    views: Views = 5
    first_ratio: Ratio = 1.14
    last_ratio: Ratio = 1.66

    def count_passes(self, inner_passes: int) -> int:
        return self.views * inner_passes + self.views - 1

    def wrap(self, chain: PartChain, batch: Batch, inner: GradientFunction) -> GradientFunction:
        driver = chain.driver
        spacing = (self.last_ratio - self.first_ratio) / max(self.views - 1, 1)

        def compute_gradient(batch: Batch, images: Tensor, loss: Loss) -> Observation:
            keys, mean = batch.random_keys.fork("scale ensemble"), ObservationMean(images)
            transforms = [
                partial(
                    resize_through_padding, keys.fork(index), self.first_ratio + index * spacing
                )
                for index in range(self.views)
            ]
            # The first view's logits come from its gradient pass, before the others need them.
            inputs, unconstrained = batch.feasible_set.quantize(images), remove_constraints(batch)
            logits = [driver.compute_logits(unconstrained, view(inputs)) for view in transforms[1:]]
            logits.insert(0, torch.zeros_like(driver.clean_logits[batch.index]))

            def compute_loss(others: Tensor, own: Tensor, criterion: Criterion) -> Tensor:
                return loss((own + others[get_current_rows(driver)]) / self.views, criterion)

            for index, transform in enumerate(transforms):
                view_loss = partial(compute_loss, torch.stack(logits).sum(0) - logits[index])
                view = differentiate_transform(
                    transform, inner, batch.fork(index), images, view_loss
                )
                mean.add(replace(view, gradient=view.gradient * self.views))
                logits[index] = view.logits
            return mean.compute_mean()

        return compute_gradient


def resize_through_padding(random_keys: RandomKeys, ratio: float, images: Tensor) -> Tensor:
    """Enlarge each image at random, pad it at a random offset to `ratio` times, and shrink it."""
    dtype = torch.promote_types(images.dtype, torch.float32)
    growth, top, left = random_keys.uniform([3, 1]).to(dtype).unbind(1)

    def build_matrix(side: int, offset: Tensor) -> Tensor:
        padded_side = int(side * ratio)
        size = side + (growth * (padded_side - side)).floor()
        rows = torch.arange(padded_side, dtype=dtype, device=images.device)
        enlarge = build_resize_matrix(
            side, rows - (offset * (padded_side - size + 1)).floor(), size
        )
        shrink = build_resize_matrix(padded_side, rows[:side], side)
        return (shrink @ enlarge)[:, None].to(images.dtype)

    return build_matrix(images.shape[2], top) @ images @ build_matrix(images.shape[3], left).mT


@dataclass(frozen=True, kw_only=True)
class DEM(Recipe):
    """MI-FGSM on the mean logits of randomly resized views at several scales, for transfer.

    Zou, Pan, Qiu, Liu, Rui and Li, 2020 (<https://arxiv.org/abs/2112.06011>). Each view is enlarged
    at random, padded to its ratio and resized back. The default `step_size` is the whole of `eps`.
    A step takes `views` gradient passes and `views - 1` forward passes, which supply the mean
    logits without keeping the activations of all views in memory.

    Departures from the paper:

    - Each image draws its own transformations, so that no result depends on the rest of the batch.
    - The gradient is not smoothed unless `kernel_size` is set.

    Example:
        >>> attacks.DEM(eps=16 / 255, steps=3)(model, images, labels, seed=0).images.shape
        torch.Size([8, 3, 8, 8])
    """

    views: Views = ScaleEnsemble.views
    first_ratio: Ratio = ScaleEnsemble.first_ratio
    last_ratio: Ratio = ScaleEnsemble.last_ratio

    def default_step(self) -> float:
        return 1.0

    def build_parts(self) -> list[Part]:
        ratios = {"first_ratio": self.first_ratio, "last_ratio": self.last_ratio}
        return [ScaleEnsemble(views=self.views, **ratios)]
