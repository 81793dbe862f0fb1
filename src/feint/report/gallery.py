"""Selects the examples that a page shows, and encodes them as embedded images."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO

import torch
from markupsafe import Markup
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from feint.core.config import RunConfig
from feint.core.result import Result, Status
from feint.errors import FeintError
from feint.io.run_format import Sample, format_samples
from feint.io.run_reader import StoredRun
from feint.ops.quantization import LEVELS, LEVELS_16_BIT, are_quantized
from feint.report.tables import format_class, format_distance, format_norm, truncate_text

_MAX_PREVIEW_SIDE = 320
_MIN_PREVIEW_SIDE = 16
_MAX_PIXELATED_SIDE = 96  # the browser upscales such images without interpolation
_PANELS_PER_CARD = 3


@dataclass(frozen=True)
class GalleryLimits:
    """The maximum number of successful and of failed attacks, and of bytes for their images."""

    successful_count: int
    failed_count: int
    byte_count: int


@dataclass(frozen=True)
class Panel:
    title: str
    data_uri: Markup
    caption: str
    detail: str


@dataclass(frozen=True)
class Card:
    """The original image, the attack's output and their difference."""

    name: str
    label: str
    is_successful: bool
    is_pixelated: bool
    panels: Sequence[Panel]


@dataclass(frozen=True)
class Gallery:
    cards: Sequence[Card]
    unreadable_count: int


def build_gallery(source: StoredRun | Result, limits: GalleryLimits) -> Gallery:
    """Select examples at even intervals. A `Result` whose images are on disk yields none."""
    if isinstance(source, StoredRun):
        saved = [sample for sample in source.samples if sample["file"]]
        return _build_cards(
            source.report.result, saved, lambda index: source.read_image_pair(saved[index]), limits
        )
    names = [f"image {image_id}" for image_id in source.ids.tolist()]
    samples = format_samples(source, names, ()) if source.images.numel() else []
    return _build_cards(
        source, samples, lambda index: (source.originals[index], source.images[index]), limits
    )


def _build_cards(
    result: Result,
    samples: Sequence[Sample],
    read_pair: Callable[[int], tuple[Tensor, Tensor]],
    limits: GalleryLimits,
) -> Gallery:
    max_counts = {Status.BROKEN: limits.successful_count, Status.NOT_BROKEN: limits.failed_count}
    selected, cards = [], []
    for status, max_count in max_counts.items():
        indices = [index for index, sample in enumerate(samples) if sample["status"] == status]
        count = min(max_count, len(indices))
        selected += [indices[n * len(indices) // count] for n in range(count)]
    for index in selected:
        with suppress(FeintError):
            original, image = (pixels.detach().cpu().float() for pixels in read_pair(index))
            max_bytes = limits.byte_count // (_PANELS_PER_CARD * len(selected))
            cards.append(_build_card(samples[index], original, image, result.config, max_bytes))
    return Gallery(cards, len(selected) - len(cards))


def _build_card(
    sample: Sample, original: Tensor, image: Tensor, config: RunConfig, max_bytes: int
) -> Card:
    brightness, norm = _compute_display_gain(original), config.threat_model.norm

    def build_panel(title: str, pixels: Tensor, prefix: str) -> Panel:
        detail = config.goal.format_confidence(float(sample[f"{prefix}confidence"]))
        detail += f", brightened {brightness}x" if brightness > 1 else ""
        data_uri = _encode_data_uri(pixels * brightness, max_bytes)
        return Panel(title, data_uri, format_class(sample, f"{prefix}prediction"), detail)

    is_successful = sample["status"] == Status.BROKEN
    perturbation, gain = amplify_perturbation(image - original)
    caption, detail = "zero", "no iterate was saved"
    if gain:
        caption = f"{format_norm(norm)} {format_distance(float(sample['distance']), norm)}"
        detail = f"amplified {gain:,.{1 if gain < 10 else 0}f}x"
    title = "Adversarial" if is_successful else "Best iterate" if gain else "Unchanged"
    panels = (
        build_panel("Original", original, "clean_"),
        build_panel(title, image, ""),
        Panel("Perturbation", _encode_data_uri(perturbation, max_bytes), caption, detail),
    )
    name, label = truncate_text(sample["name"]), format_class(sample, "label")
    return Card(name, label, is_successful, max(image.shape[1:]) <= _MAX_PIXELATED_SIDE, panels)


def _compute_display_gain(original: Tensor) -> int:
    """Return the power of two that scales a 16-bit image to full range, and 1 for other images.

    A 12-bit scan, for example, is nearly black on an 8-bit display without its gain of 16.
    """
    if are_quantized(original[None]) or not are_quantized(original[None], LEVELS_16_BIT):
        return 1
    return 1 << (16 - round(float(original.max()) * LEVELS_16_BIT).bit_length())


def amplify_perturbation(delta: Tensor) -> tuple[Tensor, float]:
    """Scale `delta` to full contrast around 0.5. Return it and the gain, which is 0 for zeros."""
    max_magnitude = float(delta.abs().max())
    gain = 0.5 / max_magnitude if max_magnitude > 0 else 0.0
    if (window := -(-max(delta.shape[1:]) // _MAX_PREVIEW_SIDE)) > 1:
        # Average pooling would cancel noise and erase single pixels, so keep the extreme values.
        positive, negative = (F.max_pool2d(x, window, ceil_mode=True) for x in (delta, -delta))
        delta = torch.where(positive >= negative, positive, -negative)
    return 0.5 + delta * gain, gain


def convert_to_pil(image: Tensor) -> Image.Image:
    """Convert a CHW float image. Unless it has 3 channels, they are averaged to grayscale."""
    image = image if len(image) == 3 else image.mean(0, keepdim=True)
    pixels = (image.nan_to_num().clamp(0, 1) * LEVELS).round().to(torch.uint8)
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())


def encode_image(image: Image.Image, file_format: str, **options: int) -> bytes:
    buffer = BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def _encode_data_uri(image: Tensor, max_bytes: int) -> Markup:
    """Encode a preview as PNG if that fits in `max_bytes`, or as the largest JPEG that does."""
    preview = convert_to_pil(image)
    preview.thumbnail((_MAX_PREVIEW_SIDE, _MAX_PREVIEW_SIDE))
    file_format, content = "png", encode_image(preview, "png", compress_level=1)
    while len(content) * 4 / 3 > max_bytes and max(preview.size) > _MIN_PREVIEW_SIDE:
        if file_format == "jpeg":
            preview.thumbnail((max(preview.size) * 3 // 4,) * 2)
        file_format, content = "jpeg", encode_image(preview, "jpeg", quality=90, subsampling=0)
    return Markup(f"data:image/{file_format};base64,{b64encode(content).decode()}")
