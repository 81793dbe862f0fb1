"""ColorFool's semantic regions, and a segmenter for them: a small head on DINOv2 features."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.fields import Range
from feint.engine.model import Preprocessing
from feint.errors import FeintError
from feint.nets.context import (
    ImageFiles,
    TrainingContext,
    TrainingData,
    TrainingStep,
    take_optimizer_step,
)
from feint.nets.network import Frozen, Network, load_pretrained
from feint.nets.training import BatchSize, LearningRate, Steps, Trainer

REGIONS = ("other", "person", "sky", "vegetation", "water")
OTHER, PERSON, SKY, VEGETATION, WATER = range(len(REGIONS))
UNLABELED = 255

REGION_SOURCES_HELP = (
    "ColorFool's regions can come from a Hugging Face semantic segmenter (--regions NAME, or "
    "regions=load_segmenter(NAME)), from your own masks (--regions DIRECTORY, or "
    "regions=RegionMasks(images, masks)), or from a checkpoint of `feint train segmenter` "
    "(--regions FILE, or regions=load_segmenter(FILE)). To disable them, use --regions none, or "
    "regions='none'."
)


_DEFAULT_ENCODER = "facebook/dinov2-small"
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MAX_CACHED_VALUES = 2**28  # features beyond this are recomputed when sampled
_SAMPLE_COUNT = 6
_REGION_COLORS = ((0.5, 0.5, 0.5), (0.9, 0.2, 0.2), (0.6, 0.8, 1), (0.2, 0.7, 0.2), (0.1, 0.2, 0.8))


def check_masks(masks: Tensor) -> Tensor:
    """Validate that `masks` holds region indices or `UNLABELED`, and return it as uint8."""
    values = masks.float()
    is_valid = (values == UNLABELED) | (values == values.round().clamp(0, len(REGIONS) - 1))
    if masks.dtype == torch.bool or not is_valid.all():
        legend = ", ".join(f"{index} {name}" for index, name in enumerate(REGIONS))
        invalid = "False and True" if is_valid.all() else f"{values[~is_valid][0]:g}"
        raise FeintError(
            f"A mask holds {invalid}. Valid values are {legend} and {UNLABELED} unlabeled."
        )
    return masks.to(torch.uint8)


class Segmenter(Network):
    """Maps RGB images of any size to region probabilities (batch, regions, height, width)."""

    kind = "segmenter"

    def __init__(
        self, *, encoder: str = _DEFAULT_ENCODER, patches: int = 16, width: int = 64
    ) -> None:
        super().__init__(encoder=encoder, patches=patches, width=width)
        net = load_pretrained("AutoModel", encoder, "encoder")
        if not net.config.model_type.startswith("dinov2"):
            raise FeintError(f"encoder must be a DINOv2 model, and {encoder} is not.")
        self.encoder = Frozen(net)
        self.patches, self._side = patches, patches * net.config.patch_size
        self.hidden_size: int = net.config.hidden_size
        self.head = nn.Sequential(
            nn.Linear(self.hidden_size, width), nn.GELU(), nn.Linear(width, len(REGIONS))
        )

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the patch tokens, shape (batch, patches, patches, hidden_size)."""
        mean, std = (images.new_tensor(values).view(3, 1, 1) for values in (_MEAN, _STD))
        resized = F.interpolate(images, self._side, mode="bilinear", antialias=True)
        tokens: Tensor = self.encoder((resized - mean) / std).last_hidden_state
        return tokens[:, -(self.patches**2) :].reshape(
            -1, self.patches, self.patches, self.hidden_size
        )

    def forward(self, images: Tensor) -> Tensor:
        logits = self.head(self.extract_features(images)).movedim(3, 1)
        probabilities: Tensor = F.interpolate(logits, images.shape[2:], mode="bilinear").softmax(1)
        return probabilities


@dataclass(frozen=True, kw_only=True)
class SegmenterTrainer(Trainer[Segmenter]):
    """Trains ColorFool's segmenter on images with masks.

    Each image NAME.jpg has a single-channel mask NAME.png in the same directory: 0 other,
    1 person, 2 sky, 3 vegetation, 4 water, and 255 for unlabeled pixels. In Python, the labels may
    be a tensor of masks. A small head learns from frozen DINOv2 patch features, and rare regions
    have a higher weight in the loss.
    """

    network = Segmenter
    needs_labels = True
    needs_colour = True
    preprocessing = Preprocessing(size=(224, 224), channels=3)

    steps: Steps = 400
    batch_size: BatchSize = 16
    learning_rate: LearningRate = 3e-3
    encoder: Annotated[str, "A DINOv2 model: a Hub id or a directory."] = _DEFAULT_ENCODER
    patches: Annotated[int, "Patches per image side. More give finer boundaries.", Range(1)] = 16
    width: Annotated[int, "Hidden channels of the head.", Range(1)] = 64

    def annotate(self, images: ImageFiles) -> tuple[ImageFiles, Tensor]:
        return split_images_and_masks(images)

    def begin(self, context: TrainingContext) -> TrainingStep[Segmenter]:
        data = context.data
        class_weights = _compute_class_weights(data)
        net = Segmenter(encoder=self.encoder, patches=self.patches, width=self.width)
        net.to(context.device)
        optimizer = torch.optim.AdamW(net.head.parameters(), weight_decay=0.05)

        @lru_cache(_MAX_CACHED_VALUES // (self.patches**2 * net.hidden_size))
        def compute_example(index: int) -> tuple[Tensor, Tensor]:
            """Return an image's features, and the fraction of each region in each patch."""
            indices = torch.tensor([index])
            with torch.no_grad(), context.autocast():
                features = net.extract_features(data.get_images(indices))
            one_hot = _encode_one_hot(data.get_labels(indices))
            return features.half(), F.adaptive_avg_pool2d(one_hot, self.patches).movedim(1, 3)

        def step(step_index: int) -> dict[str, Tensor]:
            examples = map(compute_example, data.sample_indices(self.batch_size).tolist())
            features, region_fractions = map(torch.cat, zip(*examples, strict=True))
            weights = region_fractions * class_weights
            nll = -net.head(features.float()).log_softmax(3)
            loss = (weights * nll).sum() / weights.sum().clamp_min(1e-6)
            take_optimizer_step(optimizer, loss, self.rate(step_index))
            return {"cross-entropy": loss}

        def generate_samples() -> list[Tensor]:
            indices = data.get_spaced_indices(_SAMPLE_COUNT)
            images = data.get_images(indices)
            regions = _encode_one_hot(data.get_labels(indices)), net(images)
            colors = images.new_tensor(_REGION_COLORS)
            return [images, *(torch.einsum("nrhw,rc->nchw", maps, colors) for maps in regions)]

        return TrainingStep(net, step, {"optimiser": optimizer}, generate_samples)


def _encode_one_hot(masks: Tensor) -> Tensor:
    """Return one channel per region. An unlabeled pixel is 0 in all of them."""
    regions = torch.arange(len(REGIONS), device=masks.device).view(-1, 1, 1)
    return (masks[:, None] == regions).float()


def _compute_class_weights(data: TrainingData) -> Tensor:
    """Weight by inverse square root frequency, because the person region is rare but important."""
    assert data.labels is not None
    if data.labels.shape[1:] != data.shape[1:]:
        raise FeintError(
            f"labels must be masks of shape {(len(data), *data.shape[1:])}, not "
            f"{tuple(data.labels.shape)}."
        )
    counts = torch.zeros(UNLABELED + 1, dtype=torch.long)
    for mask in data.labels:
        counts += check_masks(mask).flatten().bincount(minlength=len(counts))
    counts = counts[: len(REGIONS)]
    if counts.count_nonzero() < 2:
        raise FeintError("The masks must contain at least two different regions.")
    return (counts.sum() / counts.clamp_min(1)).sqrt().to(data.device)


def split_images_and_masks(files: ImageFiles) -> tuple[ImageFiles, Tensor]:
    """Split a directory in which `NAME.png` is the mask of `NAME.jpg` into images and masks."""
    indices = [i for i, name in enumerate(files.names) if Path(name).suffix.lower() != ".png"]
    directory = Path(files.source).expanduser()
    if not indices or not directory.is_dir():
        raise FeintError(
            "Training segmenter needs a directory of images NAME.jpg, each with a mask NAME.png, "
            f"and {files.source} has none."
        )
    images = files.select(indices)
    return images, torch.stack(list(images.read_region_masks(directory)))
