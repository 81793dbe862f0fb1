"""cAdv's hint-guided colorization network (after Zhang et al., 2017).

https://arxiv.org/abs/1705.02999
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.fields import Range
from feint.engine.model import Preprocessing
from feint.nets.context import TrainingContext, TrainingStep, take_optimizer_step
from feint.nets.network import Network
from feint.nets.training import BatchSize, LearningRate, Steps, Trainer
from feint.ops.color import lab_to_rgb, rgb_to_lab
from feint.ops.transforms import build_gaussian_matrix, resize_bilinear

_CHROMA_SCALE = 110.0  # in Lab

_TARGET_GRID_SIDE = 56  # approximate number of cells per side of a square image
_BIN_COUNT, _BIN_WIDTH = 23, 10 / _CHROMA_SCALE  # per chroma axis
_HINT_SIGMAS = (0.6, 2.0, 5.0, 15.0)  # in cells
_HINT_EPSILON = 0.02  # in units of one hint's weight
_MIN_BFLOAT16_SIDE = 16  # on smaller maps, oneDNN's strided convolutions give NaN gradients

_TRAINING_GRID_SIDE = 48
_HINT_DENSITY_RANGE = 1e-3, 0.5
_NO_HINT_FRACTION, _SOFT_HINT_FRACTION = 0.2, 0.2  # of each batch
_DISTRIBUTION_WEIGHT = 0.01
_MAX_GRADIENT_NORM = 0.1
_SAMPLE_COUNT, _SAMPLE_HINT_COUNTS = 6, (0, 50)


class Colouriser(Network):
    """A U-Net that blends its own chroma prediction with hints blurred at several scales.

    Chroma varies slowly, so it is predicted on a coarse grid of cells. `hints` holds a color per
    cell, and `mask` holds each hint's weight in [0, 1].
    """

    kind = "colouriser"
    stored_as = torch.float16

    def __init__(self, *, width: int = 32) -> None:
        super().__init__(width=width)
        widths = [width, width * 3 // 2, width * 2, width * 3]
        self.first = _build_layer(4 + 4 * len(_HINT_SIGMAS), width)
        self.downs = nn.ModuleList(
            nn.Sequential(_build_layer(fine, coarse, stride=2), _build_layer(coarse, coarse))
            for fine, coarse in pairwise(widths)
        )
        self.context = _build_layer(widths[-1], widths[-1], dilation=2)
        self.narrows = nn.ModuleList(
            nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(widths)
        )
        self.ups = nn.ModuleList(_build_layer(channels, channels) for channels in widths[:-1])
        self.paint = nn.Conv2d(width, 2 + 1 + len(_HINT_SIGMAS), 1)
        self.bins = nn.Linear(width, _BIN_COUNT**2)

    def forward(self, gray: Tensor, hints: Tensor, mask: Tensor) -> Tensor:
        """Return the chroma, shape (batch, 2, rows, columns)."""
        return self.predict_chroma(gray, hints, mask)[0]

    def compute_entropy(self, gray: Tensor) -> Tensor:
        """Return the color entropy without hints, shape (batch, 1, rows, columns)."""
        mask = torch.zeros_like(gray[:, :1, ::2, ::2])
        features = self.predict_chroma(gray, mask.expand(-1, 2, -1, -1), mask)[1]
        log_probs = self.bins(features[:, ::2, ::2]).to(gray.dtype).log_softmax(3)
        return F.interpolate(-(log_probs.exp() * log_probs).sum(3)[:, None], mask.shape[2:])

    def predict_chroma(self, gray: Tensor, hints: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chroma, and the channels-last features that are the input of `bins`."""
        no_autocast = torch.autocast(gray.device.type, enabled=False)
        with no_autocast:
            hint_colors, hint_statistics = _propagate_hints(F.avg_pool2d(gray, 2), hints, mask)
        with no_autocast if min(mask.shape[2:]) < _MIN_BFLOAT16_SIDE else nullcontext():
            features = self._run_unet(gray, hint_colors, hint_statistics)
        outputs = self.paint(features).to(gray.dtype).contiguous()
        candidates = torch.cat([outputs[:, None, :2].tanh(), hint_colors], 1)
        chroma = (outputs[:, 2:, None].softmax(1) * candidates).sum(1)
        return chroma, features.permute(0, 2, 3, 1)

    def _run_unet(self, gray: Tensor, hint_colors: Tensor, hint_statistics: Tensor) -> Tensor:
        hint_inputs = 4 * hint_colors.flatten(1, 2), hint_statistics.flatten(1, 2)
        inputs = [2 * F.pixel_unshuffle(gray, 2), *hint_inputs]
        maps = [self.first(torch.cat(inputs, 1).contiguous(memory_format=torch.channels_last))]
        for down in self.downs:
            maps.append(down(maps[-1]))
        features: Tensor = maps[-1] + self.context(maps[-1])
        for level in reversed(range(len(self.ups))):
            coarse = F.interpolate(self.narrows[level](features), maps[level].shape[2:])
            features = self.ups[level](maps[level] + coarse)
        return features


def _build_layer(
    in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding=dilation, dilation=dilation)
    nn.init.kaiming_normal_(conv.weight, a=0.5)
    return nn.Sequential(conv, nn.ReLU(inplace=True))


def _propagate_hints(gray: Tensor, hints: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Per blur scale, return the hints' mean color, and their density and lightness offset."""
    blur_y, blur_x = (
        torch.stack([build_gaussian_matrix(side, sigma, gray) for sigma in _HINT_SIGMAS])[:, None]
        for side in gray.shape[2:]
    )
    sums = blur_y @ torch.cat([hints * mask, gray * mask, mask], 1)[:, None] @ blur_x
    color, lightness, density = (sums / (sums[:, :, 3:] + _HINT_EPSILON)).split([2, 1, 1], 2)
    return color, torch.cat([density, 4 * (lightness - density * gray[:, None])], 2)


def split_lab(lab: Tensor) -> tuple[Tensor, Tensor]:
    """Return the network's inputs: lightness at 2x2 points per cell, and chroma per cell."""
    height, width = lab.shape[2:]
    cell_size = max(1, round(math.sqrt(height * width) / _TARGET_GRID_SIDE))
    return _downsample_lab(lab, math.ceil(height / cell_size), math.ceil(width / cell_size))


def _downsample_lab(lab: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    fine = F.interpolate(lab, (2 * height, 2 * width), mode="bilinear", antialias=True)
    return fine[:, :1] / 100 - 0.5, F.avg_pool2d(fine[:, 1:], 2) / _CHROMA_SCALE


def recolor_images(lightness: Tensor, chroma: Tensor) -> Tensor:
    """Combine full-resolution CIELAB lightness with per-cell chroma into RGB in [0, 1]."""
    upsampled = resize_bilinear(chroma * _CHROMA_SCALE, lightness.shape[2:])
    return lab_to_rgb(torch.cat([lightness, upsampled], 1))


@dataclass(frozen=True, kw_only=True)
class ColouriserTrainer(Trainer[Colouriser]):
    """Trains cAdv's colorization network on unlabeled RGB images.

    It predicts chroma from lightness and from random hints, which cover up to half of the cells.
    """

    network = Colouriser
    needs_colour = True
    preprocessing = Preprocessing(size=(224, 224))

    steps: Steps = 5000
    batch_size: BatchSize = 12
    learning_rate: LearningRate = 2e-3
    width: Annotated[int, "Channels of the U-Net's finest level.", Range(1)] = 32

    def begin(self, context: TrainingContext) -> TrainingStep[Colouriser]:
        data, network = context.data, Colouriser(width=self.width).to(context.device)
        network.to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)

        def step(step_index: int) -> dict[str, Tensor]:
            gray, chroma = _sample_crops(data.get_images(data.sample_indices(self.batch_size)))
            with context.autocast():
                outputs, features = network.predict_chroma(gray, chroma, _sample_hint_mask(chroma))
                logits = network.bins(features[:, 2::5, 2::5]).flatten(0, 2)
            a, b = (chroma[..., 2::5, 2::5] / _BIN_WIDTH + _BIN_COUNT / 2).long().unbind(1)
            bins = a.clamp(0, _BIN_COUNT - 1) * _BIN_COUNT + b.clamp(0, _BIN_COUNT - 1)
            chroma_loss = F.smooth_l1_loss(outputs, chroma, beta=_BIN_WIDTH)
            distribution_loss = F.cross_entropy(logits.float(), bins.flatten())
            loss = chroma_loss + _DISTRIBUTION_WEIGHT * distribution_loss
            take_optimizer_step(optimizer, loss, self.rate(step_index), _MAX_GRADIENT_NORM)
            return {"chroma": chroma_loss, "distribution": distribution_loss}

        def generate_samples() -> list[Tensor]:
            """Return the images, and their colorizations with no hints and with about 50."""
            images = data.get_images(data.get_spaced_indices(_SAMPLE_COUNT))
            lab = rgb_to_lab(images)
            gray, chroma = split_lab(lab)
            noise = torch.rand_like(chroma[:, :1]) * chroma[0, 0].numel()
            masks = [(noise < count).float() for count in _SAMPLE_HINT_COUNTS]
            outputs = [network(gray, chroma, mask) for mask in masks]
            return [images, *(recolor_images(lab[:, :1], output) for output in outputs)]

        return TrainingStep(network, step, {"optimiser": optimizer}, generate_samples)


def _sample_crops(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lightness and chroma of a random crop, with a random horizontal flip."""
    for dim in (2, 3):
        side = images.shape[dim]
        length = int(torch.randint(-(-2 * side // 3), side + 1, ()))
        images = images.narrow(dim, int(torch.randint(side - length + 1, ())), length)
    grid = min(_TRAINING_GRID_SIDE, max(4, *images.shape[2:]))
    images = F.interpolate(images, 2 * grid, mode="bilinear", antialias=True)
    lab = rgb_to_lab(images.flip(3) if torch.rand(()) < 0.5 else images)
    return _downsample_lab(lab, grid, grid)


def _sample_hint_mask(chroma: Tensor) -> Tensor:
    mode, exponent = torch.rand(2, len(chroma), 1, 1, 1, device=chroma.device)
    min_density, max_density = _HINT_DENSITY_RANGE
    is_hint = torch.rand_like(chroma[:, :1]) < min_density * (max_density / min_density) ** exponent
    strength = torch.where(mode > 1 - _SOFT_HINT_FRACTION, torch.rand_like(chroma[:, :1]), 1)
    return strength.where(is_hint & (mode > _NO_HINT_FRACTION), 0)
