"""FSA's decoder, which reconstructs an image from the early features of a pretrained encoder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core import validation
from feint.core.fields import Range
from feint.engine.model import Preprocessing
from feint.errors import FeintError
from feint.nets.context import TrainingContext, TrainingData, TrainingStep, take_optimizer_step
from feint.nets.network import Network, TimmEncoder
from feint.nets.training import BatchSize, LearningRate, Steps, Trainer

_DEFAULT_ENCODER = "timm/resnet18.a1_in1k"
_PIXEL_WEIGHT = 2.0
_MAX_STYLE_RATIO = 3.5  # the largest ratio in the geometry-aware attack's budget schedule
_RATIO_EPSILON = 1e-3
_VARIANCE_EPSILON = 1e-5
_CALIBRATION_IMAGE_COUNT, _SAMPLE_COUNT = 32, 6


class Decoder(Network):
    """Inverts the first two stages of a timm model. FSA uses only `encode` and `decode`."""

    kind = "decoder"

    def __init__(self, *, encoder: str = _DEFAULT_ENCODER, width: int = 32) -> None:
        super().__init__(encoder=encoder, width=width)
        self.encoder = TimmEncoder(encoder, features_only=True, out_indices=(0, 1))
        stages: Any = self.encoder.net.feature_info
        self._widths, stride = stages.channels(), stages.reduction()[0]
        # Normalizes each channel, so that all contribute equally to the content loss.
        self.scales = nn.Buffer(torch.ones(sum(self._widths), 1, 1))
        self.shallow = _build_conv(self._widths[0], width)
        self.deep = nn.Sequential(
            _build_conv(self._widths[1], 2 * width),
            nn.ReLU(inplace=True),
            _build_conv(2 * width, width),
        )
        self.paint = nn.Sequential(
            *(nn.ReLU(inplace=True), _build_conv(width, width), nn.ReLU(inplace=True)),
            *(_build_conv(width, 3 * stride**2), nn.PixelShuffle(stride)),
        )

    def encode(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps of grayscale or RGB images in [0, 1]."""
        pairs = zip(self.encoder(images), self.scales.split(self._widths), strict=True)
        return [features * scale.to(features.dtype) for features, scale in pairs]

    def decode(self, maps: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """Return unclipped images with the given `shape` (channels, height, width)."""
        shallow, deep = maps
        merged = self.shallow(shallow) + F.interpolate(self.deep(deep), shallow.shape[2:])
        images: Tensor = self.paint(merged).to(self.scales.dtype) + 0.5
        channels, height, width = shape
        if images.shape[2:] != (height, width):  # the stride does not divide a side
            # The backward pass of `F.pad(mode="replicate")` is nondeterministic on CUDA.
            for dim, side in ((2, height), (3, width)):
                edges = [images.narrow(dim, -1, 1)] * (side - images.shape[dim])
                images = torch.cat([images, *edges], dim).narrow(dim, 0, side)
        return images if channels == 3 else images.mean(1, keepdim=True)

    def forward(self, images: Tensor) -> Tensor:
        """Return the reconstruction of `images`."""
        return self.decode(self.encode(images), images.shape[1:]).clamp(0, 1)


def _build_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


@dataclass(frozen=True, kw_only=True)
class DecoderTrainer(Trainer[Decoder]):
    """Trains FSA's decoder on natural images, with or without labels.

    Half of each batch is reconstructed. In the other half, the channel statistics are first moved
    toward those of another image, which is of the same class if there are labels.
    """

    network = Decoder
    preprocessing = Preprocessing(size=(224, 224))

    steps: Steps = 6000
    batch_size: Annotated[BatchSize, Range(2, advice="Half of a batch is restyled.")] = 8
    learning_rate: LearningRate = 3e-3
    encoder: Annotated[str, "A timm model: a Hub id or a directory."] = _DEFAULT_ENCODER
    width: Annotated[int, "Channels of the decoder.", Range(1)] = 32
    crop: Annotated[int, "Side of the random training crops, in pixels.", Range(1)] = 64

    def begin(self, context: TrainingContext) -> TrainingStep[Decoder]:
        data, half = context.data, self.batch_size // 2  # the first half is only reconstructed
        if data.shape[0] not in (1, 3):
            raise FeintError(
                f"Training decoder needs grayscale or RGB images, not {data.shape[0]} channels."
            )
        if data.labels is not None:
            validation.check_integers("labels", data.labels, len(data))
        decoder = Decoder(encoder=self.encoder, width=self.width).to(context.device)
        decoder.to(memory_format=torch.channels_last)
        images = data.get_images(data.get_spaced_indices(_CALIBRATION_IMAGE_COUNT))
        mean_squares = compute_statistics(decoder.encode(images)).square().sum(1).mean(0)
        decoder.scales[:, 0, 0] = mean_squares.clamp_min(mean_squares.mean() / 100).rsqrt()
        optimizer = torch.optim.Adam(decoder.parameters(), betas=(0.9, 0.99), fused=True)

        def step(step_index: int) -> dict[str, Tensor]:
            indices = data.sample_indices(self.batch_size)
            patches = self._sample_patches(data, indices)
            with context.autocast():
                maps = decoder.encode(patches)
                statistics = compute_statistics(maps)
                style_indices = _sample_style_indices(data, indices[half:])
                style_patches = self._sample_patches(data, style_indices)
                style_statistics = compute_statistics(decoder.encode(style_patches))
                log_ratios = torch.zeros_like(statistics)
                log_ratios[half:] = _sample_log_ratios(statistics[half:], style_statistics)
                target_maps = rescale_features(maps, statistics[:, 0], log_ratios)
                images = decoder.decode(target_maps, patches.shape[1:])
                output_maps = decoder.encode(images)
            content_loss = compute_content_loss(output_maps, target_maps).mean() / len(mean_squares)
            style_loss = F.mse_loss(compute_statistics(output_maps), statistics * log_ratios.exp())
            pixel_loss = F.l1_loss(images[:half], patches[:half])
            loss = content_loss + style_loss + _PIXEL_WEIGHT * pixel_loss
            take_optimizer_step(optimizer, loss, self.rate(step_index), max_norm=1)
            return {"content": content_loss, "style": style_loss, "pixels": pixel_loss}

        def generate_samples() -> list[Tensor]:
            images = data.get_images(data.get_spaced_indices(_SAMPLE_COUNT))
            maps = decoder.encode(images)
            statistics = compute_statistics(maps)
            log_ratios = _sample_log_ratios(statistics, statistics.roll(1, 0))
            restyled = rescale_features(maps, statistics[:, 0], log_ratios)
            return [images, decoder(images), decoder.decode(restyled, images.shape[1:])]

        return TrainingStep(decoder, step, {"optimiser": optimizer}, generate_samples)

    def _sample_patches(self, data: TrainingData, indices: Tensor) -> Tensor:
        height, width = (min(self.crop, side) for side in data.shape[1:])
        tops = torch.randint(data.shape[1] - height + 1, indices.shape).tolist()
        lefts = torch.randint(data.shape[2] - width + 1, indices.shape).tolist()
        patches = [
            image[:, top : top + height, left : left + width]
            for image, top, left in zip(data.get_images(indices), tops, lefts, strict=True)
        ]
        return torch.stack(patches).contiguous(memory_format=torch.channels_last)


def _sample_style_indices(data: TrainingData, indices: Tensor) -> Tensor:
    """Sample an image of the same class per index. Another crop of the same image is valid."""
    if data.labels is None:
        return data.sample_indices(len(indices))
    return torch.multinomial((data.labels[indices, None] == data.labels).float(), 1)[:, 0]


def _sample_log_ratios(statistics: Tensor, style_statistics: Tensor) -> Tensor:
    """Return log-ratios that move `statistics` a random fraction toward `style_statistics`."""
    ratios = (style_statistics.abs() + _RATIO_EPSILON) / (statistics.abs() + _RATIO_EPSILON)
    limit = math.log(_MAX_STYLE_RATIO)
    return ratios.log().clamp(-limit, limit) * torch.rand_like(statistics[:, :1, :1])


def compute_statistics(maps: Sequence[Tensor]) -> Tensor:
    """Return the means and standard deviations, shape (batch, 2, channels of all maps)."""
    moments = [torch.var_mean(_upcast(features), (2, 3), correction=0) for features in maps]
    variances, means = (torch.cat(column, 1) for column in zip(*moments, strict=True))
    return torch.stack([means, (variances + _VARIANCE_EPSILON).sqrt()], 1)


def rescale_features(maps: Sequence[Tensor], means: Tensor, log_ratios: Tensor) -> list[Tensor]:
    """Multiply each channel's mean and standard deviation by `exp(log_ratios)`.

    `log_ratios` has the shape that `compute_statistics` returns.
    """
    mean_ratios, std_ratios = log_ratios.exp().unbind(1)
    channel_counts = [features.shape[1] for features in maps]
    gains = std_ratios[..., None, None].split(channel_counts, 1)
    shifts = (means * (mean_ratios - std_ratios))[..., None, None].split(channel_counts, 1)
    return [
        torch.addcmul(shift.to(features.dtype), features, gain.to(features.dtype))
        for features, gain, shift in zip(maps, gains, shifts, strict=True)
    ]


def compute_content_loss(maps: Sequence[Tensor], target_maps: Sequence[Tensor]) -> Tensor:
    """Return the mean squared error summed over channels, shape (batch,)."""
    errors = [
        _upcast((features - target).square().sum((1, 2, 3))) / features.shape[2:].numel()
        for features, target in zip(maps, target_maps, strict=True)
    ]
    return torch.stack(errors).sum(0)


def _upcast(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
