"""BSR: gradients through random shuffles and rotations of the image's blocks."""

from dataclasses import dataclass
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
)
from feint.attacks.transfer.recipe import Recipe
from feint.core.auxiliary import get_microbatch_size
from feint.core.batch import Batch, select_rows
from feint.core.criteria import Loss
from feint.core.fields import Range
from feint.core.random_keys import RandomKeys
from feint.core.search import Observation
from feint.ops.sampling import sample_bilinear

Copies = Annotated[int, "The number of transformed copies per step.", Range(1)]
Blocks = Annotated[int, "The number of blocks along each axis.", Range(1)]
MaxAngle = Annotated[float, "The maximum rotation of a strip, in degrees.", Range(0, 180)]


@dataclass(frozen=True, kw_only=True)
class BlockShuffle(Part):
    """The part `"bsr"`: the mean gradient of shuffled copies. `BSR` describes the fields."""

    name: ClassVar[str] = "bsr"
    position: ClassVar[Position] = Position.TRANSFORM

    copies: Copies = 20
    blocks: Blocks = 3
    max_angle: MaxAngle = 24.0

    def count_passes(self, inner_passes: int) -> int:
        return self.copies * inner_passes

    def wrap(self, chain: PartChain, batch: Batch, inner: GradientFunction) -> GradientFunction:
        def compute_gradient(batch: Batch, images: Tensor, loss: Loss) -> Observation:
            mean, row_count = ObservationMean(images), len(batch)
            group_size = max(1, get_microbatch_size(images) // row_count) * row_count
            for numbers in torch.arange(self.copies * row_count, device=images.device).split(
                group_size
            ):
                copies, inputs = select_rows((batch, images), numbers % row_count)
                copies = copies.fork("block shuffle").fork(numbers // row_count)
                transform = partial(self.transform, copies.random_keys)
                mean.add(differentiate_transform(transform, inner, copies, inputs, loss))
            return mean.compute_mean()

        return compute_gradient

    def transform(self, random_keys: RandomKeys, images: Tensor) -> Tensor:
        """Shuffle and rotate each image with its own random parameters, in one resampling."""
        count, _, height, width = images.shape
        dtype, blocks = torch.promote_types(images.dtype, torch.float32), self.blocks
        draws = random_keys.uniform([2 * blocks + 4, blocks]).to(dtype)
        is_vertical = draws[:, :1, :1] < 0.5
        angles = ((2 * draws[:, 1] - 1) * self.max_angle).deg2rad()
        y = torch.arange(height, device=images.device, dtype=dtype)[:, None] + 0.5
        x = torch.arange(width, device=images.device, dtype=dtype) + 0.5
        # `across` runs from strip to strip, and `along` within a strip.
        across, along = x.where(is_vertical, y), y.where(is_vertical, x)
        breadth, length = across[:, -1:, -1:] + 0.5, along[:, -1:, -1:] + 0.5
        sizes, starts, sources = _permute_intervals(draws[:, 2:3], draws[:, 3:4], breadth)
        size_draws, order_draws = draws[:, 4:].chunk(2, 1)
        _, piece_starts, piece_sources = _permute_intervals(size_draws, order_draws, length)

        def look_up(table: Tensor, index: Tensor) -> Tensor:
            return table.flatten(1).gather(1, index.flatten(1)).view(count, height, width)

        strip = torch.zeros_like(across, dtype=torch.long)
        for index in range(1, blocks):
            strip += across > starts[..., index, None]
        piece = strip * blocks
        for index in range(1, blocks):
            piece += along > look_up(piece_starts[..., index], strip)
        # Offsets from the center of the strip, before and then after undoing its rotation
        across = across - look_up(starts + sizes / 2, strip)
        along = along + look_up(piece_sources - piece_starts - length / 2, piece)
        cos, sin = look_up(angles.cos(), strip), look_up(angles.sin(), strip)
        across, along = cos * across - sin * along, sin * across + cos * along + length / 2
        # Beyond its outermost pixel centers a strip fades to zero, not to its neighbor.
        limit = look_up((sizes - 1) / 2, strip)
        coverage = (limit + 1 - across.abs()).clamp_(0, 1).to(images.dtype)
        across = across.clamp(-limit, limit) + look_up(sources + sizes / 2, strip)
        positions = across.where(is_vertical, along), along.where(is_vertical, across)
        return sample_bilinear(images, *positions) * coverage[:, None]


def _permute_intervals(
    size_draws: Tensor, order_draws: Tensor, length: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Cut `length` along the last axis: the sizes, and the starts after and before a shuffle."""
    indices = torch.arange(size_draws.shape[-1], device=size_draws.device)

    def sum_preceding(values: Tensor, ranks: Tensor) -> Tensor:
        return (values[..., None, :] * (ranks[..., None, :] < ranks[..., None])).sum(-1)

    weights = (1 + size_draws) / (1 + size_draws).sum(-1, keepdim=True)
    starts = (sum_preceding(weights, indices) * length).round()
    sizes = starts.diff(append=length.expand(*starts.shape[:-1], 1))
    return sizes, starts, sum_preceding(sizes, order_draws.argsort(stable=True))


@dataclass(frozen=True, kw_only=True)
class BSR(Recipe):
    """MI-FGSM on the mean gradient of copies with shuffled and rotated blocks, for transfer.

    Wang, He, Wang and Wang, 2024 (<https://arxiv.org/abs/2308.10299>). A copy is cut into strips of
    random widths along a random axis. The strips are permuted and rotated, and each is cut along
    the other axis into pieces that are permuted too. It applies to any architecture, and takes
    `steps * copies` passes. The default `step_size` is `eps / steps`.

    Departures from the paper:

    - Each image draws its own transformations, so that no result depends on the rest of the batch.
    - The loss is the log-odds, so copies that are already misclassified keep their weight.

    Example:
        >>> attacks.BSR(eps=16 / 255, copies=2)(model, images, labels, seed=0).images.shape
        torch.Size([8, 3, 8, 8])
    """

    copies: Copies = BlockShuffle.copies
    blocks: Blocks = BlockShuffle.blocks
    max_angle: MaxAngle = BlockShuffle.max_angle

    def build_parts(self) -> list[Part]:
        return [BlockShuffle(copies=self.copies, blocks=self.blocks, max_angle=self.max_angle)]
