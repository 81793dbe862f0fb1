"""Input-transformation defenses that can wrap any model, and the feature squeezing detector."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from numbers import Real
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.core import validation
from feint.core.auxiliary import compute_logits
from feint.core.config import DefenseConfig
from feint.core.fields import Range, check_fields
from feint.core.task import Classifier
from feint.engine.model import Model
from feint.engine.model_state import isolate_rng
from feint.errors import FeintError
from feint.ops.median import median_filter
from feint.ops.quantization import LEVELS, make_divisor, quantize

__all__ = [
    "JPEG",
    "REGISTRY",
    "Defence",
    "Defended",
    "FeatureSqueezing",
    "FunctionDefence",
    "Median",
    "Requantise",
]

_MIN_PIXELS_FOR_THREADS = 2**14  # per image
_DETECTOR_BATCH_SIZE = 64
_MAX_OVERSHOOT = 0.5  # beyond [0, 1], as from added noise or a sharpening filter


@dataclass(frozen=True)
class Defence(ABC):
    """Base class of the input filters. A subclass is a frozen dataclass that defines `filter`.

    Attributes:
        is_differentiable: Whether autograd differentiates `filter`. If False, the backward pass
            treats it as the identity (BPDA, [Athalye et al., 2018](https://arxiv.org/abs/1802.00420)).
    """

    is_differentiable: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_fields(self)

    def __call__(self, images: Any) -> Tensor:
        """Validate and filter a batch.

        Args:
            images: Floats in [0, 1] or uint8, shape (batch, channels, height, width).

        Returns:
            Filtered float images of the same shape.
        """
        return self.filter(validation.copy_as_float(validation.check_images(images)))

    def wrap(self, model: Classifier) -> "Defended":
        """Prepend this filter to a model, so that an attack on the result is adaptive.

        Args:
            model: The classifier to defend.

        Returns:
            A model that filters its input and then calls `model`.

        Example:
            >>> defended = feint.defences.JPEG(quality=75).wrap(model)
            >>> result = attacks.PGD(eps=8 / 255, steps=3)(defended, images, labels)
        """
        return Defended(model if isinstance(model, Model) else Model(model), self)

    @abstractmethod
    def filter(self, images: Tensor) -> Tensor:
        """Filter validated float images of shape (batch, channels, height, width)."""


class Defended(Model):
    """A model preceded by an input filter, as returned by `Defence.wrap`.

    The forward pass always applies the real filter. If its gradient is approximated by the
    identity, `evaluate` uses the next higher effort preset.

    Args:
        model: The undefended model.
        defence: The filter to apply to its input.
    """

    def __init__(self, model: Model, defence: Defence) -> None:
        super().__init__(
            model,
            outputs=model.outputs,
            black_box=model.access != "gradients",
            max_batch=model.max_batch,
            class_names=model.class_names,
            wordnet_ids=model.wordnet_ids,
            preprocessing=model.preprocessing,
            name=f"{model.name} behind {defence!r}",
        )
        self.defence, self.origin = defence, model.origin
        self.has_approximate_gradients = (
            model.has_approximate_gradients or not defence.is_differentiable
        )
        self._inner_settings = model.get_settings()

    def get_settings(self) -> dict[str, Any]:
        """Return the inner model's settings and its defenses, innermost first.

        Filters have no weights, so the weight hash alone does not identify them.
        """
        inner, defence = self._inner_settings, self.defence
        scalars = {key: value for key, value in vars(defence).items() if isinstance(value, Real)}
        config = DefenseConfig(repr(defence), type(defence).__name__, scalars)
        return inner | {"defenses": (*inner.get("defenses", ()), config)}

    def forward(self, images: Tensor) -> Tensor:
        if self.defence.is_differentiable:
            filtered = self.defence.filter(images)
        else:  # straight-through estimator: the second term is 0 and carries the gradient
            filtered = self.defence.filter(images.detach()) + (images - images.detach())
        outputs: Tensor = self.net(filtered)
        return outputs


@dataclass(frozen=True)
class JPEG(Defence):
    """JPEG compression: encodes and decodes each image with Pillow's default settings.

    Images must have 1 or 3 channels. The backward pass is the identity.
    See [Dziugaite et al., 2016](https://arxiv.org/abs/1608.00853).

    Attributes:
        quality: JPEG quality, from 1 to 100.

    Example:
        >>> feint.defences.JPEG(quality=50)(images).shape
        torch.Size([8, 3, 8, 8])
    """

    quality: Annotated[int, Range(1, 100)] = 75

    def filter(self, images: Tensor) -> Tensor:
        if images.shape[1] not in (1, 3):
            raise FeintError(f"JPEG needs 1 or 3 channels, not {images.shape[1]}.")
        pixels = np.rint(images.detach().float().cpu().numpy() * LEVELS).astype(np.uint8)
        if images.shape[2:].numel() < _MIN_PIXELS_FOR_THREADS:
            list(map(self._compress_in_place, pixels))
        else:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(self._compress_in_place, pixels))
        decoded = torch.from_numpy(pixels).to(images.device).to(images.dtype)
        return decoded / make_divisor(LEVELS, decoded)

    def _compress_in_place(self, chw_pixels: Any) -> None:
        bands = [Image.fromarray(band) for band in chw_pixels]
        image = Image.merge("RGB" if len(bands) == 3 else "L", bands)
        image.save(file := BytesIO(), "JPEG", quality=int(self.quality))
        with Image.open(file, formats=["JPEG"]) as decoded:
            chw_pixels[:] = np.atleast_3d(np.asarray(decoded)).transpose(2, 0, 1)


@dataclass(frozen=True)
class Requantise(Defence):
    """Bit-depth reduction: rounds each value to the nearest of `2 ** bits` levels.

    The backward pass is the identity. See [Xu et al., 2018](https://arxiv.org/abs/1704.01155).

    Attributes:
        bits: Bits per channel, from 1 to 8.

    Example:
        >>> feint.defences.Requantise(bits=1)(images).unique()
        tensor([0., 1.])
    """

    bits: Annotated[int, Range(1, 8)] = 5

    def filter(self, images: Tensor) -> Tensor:
        return quantize(images, int(2**self.bits - 1))


@dataclass(frozen=True)
class Median(Defence):
    """Median smoothing over a square window in each channel, with an exact gradient.

    It matches `scipy.ndimage.median_filter`: borders are reflected, and an even window takes the
    upper median. See [Xu et al., 2018](https://arxiv.org/abs/1704.01155).

    Attributes:
        size: Side of the window in pixels, from 2 to 15.

    Example:
        >>> feint.defences.Median(size=3)(images).shape
        torch.Size([8, 3, 8, 8])
    """

    is_differentiable = True

    size: Annotated[int, Range(2, 15)] = 3

    def filter(self, images: Tensor) -> Tensor:
        return median_filter(images, int(self.size))


@dataclass(frozen=True, repr=False)
class FunctionDefence(Defence):
    """Any function from a batch of images to filtered images, as a defence.

    Attributes:
        function: Maps floats in [0, 1] of shape (batch, channels, height, width) to a tensor or an
            array of the same shape. Its name is the defence's name.
        has_gradient: Whether autograd differentiates it. Otherwise the backward pass is the
            identity.

    Example:
        >>> feint.defences.FunctionDefence.from_function(torch.round, images).has_gradient
        False
    """

    function: Callable[[Tensor], Any]
    has_gradient: bool = False

    @classmethod
    def from_function(cls, function: Callable[[Tensor], Any], images: Tensor) -> "FunctionDefence":
        """Test `function` on a few `images`, and use its gradient if that is finite and nonzero.

        Raises:
            FeintError: It raises an exception, or returns images of another shape or scale.
        """
        with isolate_rng(images.device, 0), torch.inference_mode(False), torch.enable_grad():
            defense, inputs = cls(function), validation.copy_as_float(images.detach())
            try:
                outputs = defense.filter(inputs)
            except FeintError:
                raise
            except Exception as error:
                raise FeintError(f"The defence {defense!r} failed with {error!r}.") from error
            if not ((outputs - 0.5).abs() <= 0.5 + _MAX_OVERSHOOT).all():
                raise FeintError(
                    f"The defence {defense!r} must return values in [0, 1], and returned "
                    f"{outputs.min():g} to {outputs.max():g}."
                )
            with suppress(RuntimeError):  # it leaves autograd, or has no derivative
                outputs = defense.filter(inputs.requires_grad_())
                (gradient,) = torch.autograd.grad(outputs, inputs, torch.rand_like(outputs))
                return cls(function, bool(gradient.any() and gradient.isfinite().all()))
        return defense

    @property
    def is_differentiable(self) -> bool:  # type: ignore[override]
        return self.has_gradient

    def filter(self, images: Tensor) -> Tensor:
        outputs = self.function(images.clone())  # it may work in place
        filtered = torch.as_tensor(outputs.copy()) if isinstance(outputs, np.ndarray) else outputs
        is_float = isinstance(filtered, Tensor) and filtered.is_floating_point()
        if not (is_float and filtered.shape == images.shape):
            found = type(filtered).__name__
            if isinstance(filtered, Tensor):
                found = f"{filtered.dtype} of shape {tuple(filtered.shape)}"
            raise FeintError(
                f"The defence {self!r} must return floats of shape {tuple(images.shape)}, like "
                f"its input, not {found}."
            )
        result: Tensor = filtered.to(images)
        return result

    def __repr__(self) -> str:
        return format_function_name(self.function)


def format_function_name(function: Any) -> str:
    """Return a name with any bound arguments, which is the same in every process."""
    if isinstance(function, partial):
        keywords = (f"{key}={value!r}" for key, value in function.keywords.items())
        arguments = ", ".join([*map(repr, function.args), *keywords])
        name = f"{format_function_name(function.func)}({arguments})"
    else:
        name = getattr(function, "__name__", None) or repr(function)
    return " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", name).split())


REGISTRY: dict[str, type[Defence]] = {
    filter_class.__name__.lower(): filter_class for filter_class in (JPEG, Median, Requantise)
}
"""The filter classes, keyed by their names in a study file."""


@dataclass(frozen=True)
class FeatureSqueezing:
    """Detects adversarial examples by how much input filters change the model's probabilities.

    Create one with `fit`. See [Xu et al., 2018](https://arxiv.org/abs/1704.01155).

    Attributes:
        model: The classifier.
        filters: The filters whose effect is measured.
        threshold: Images with a higher score are flagged.

    Example:
        >>> detector = feint.defences.FeatureSqueezing.fit(model, images, false_alarms=0.25)
        >>> detector.undetectability(images)
        0.75
    """

    model: Classifier
    filters: Sequence[Defence]
    threshold: float

    @classmethod
    def fit(
        cls,
        model: Classifier,
        clean_images: Any,
        filters: Sequence[Defence] = (Requantise(5), Median(2), JPEG(75)),
        false_alarms: float = 0.05,
    ) -> "FeatureSqueezing":
        """Calibrate the threshold on clean images.

        Args:
            model: The classifier.
            clean_images: At least `1 / false_alarms` images, disjoint from the attacked ones:
                a tensor of shape (batch, channels, height, width) or an `ImageSet`.
            filters: The filters whose effect is measured.
            false_alarms: Maximum false positive rate on `clean_images`.

        Returns:
            The calibrated detector.

        Raises:
            FeintError: If an argument is out of range, or there are too few images.
        """
        if not filters or not 0 < false_alarms < 1:
            raise FeintError("filters must not be empty, and false_alarms must lie in (0, 1).")
        if len(clean_images) < (min_count := math.ceil(1 / false_alarms)):
            raise FeintError(
                f"A threshold for {false_alarms:.0%} false alarms needs at least {min_count} clean "
                f"images, not {len(clean_images)}."
            )
        detector = cls(model, tuple(filters), math.inf)
        scores = detector.scores(clean_images).sort().values
        rank = math.ceil(round((1 - false_alarms) * len(scores), 6))
        return replace(detector, threshold=float(scores[rank - 1]))

    def scores(self, images: Any) -> Tensor:
        """Compute the largest L1 change that any filter causes in the class probabilities.

        Args:
            images: A tensor of shape (batch, channels, height, width) or an `ImageSet`.

        Returns:
            Scores in [0, 2] on the CPU, shape (batch,).
        """
        scores = [torch.zeros(0)]
        for batch in _iterate_batches(images):
            unfiltered, *filtered = (
                compute_logits(self.model, inputs).softmax(1)
                for inputs in (batch, *(squeeze(batch) for squeeze in self.filters))
            )
            scores.append((torch.stack(filtered) - unfiltered).abs().sum(2).amax(0).float().cpu())
        return torch.cat(scores)

    def flags(self, images: Any) -> Tensor:
        """Return a boolean mask of shape (batch,), True where the score exceeds `threshold`."""
        return self.scores(images) > self.threshold

    def undetectability(self, images: Any) -> float:
        """Return the fraction of `images` not flagged: about `1 - false_alarms` if clean."""
        return float((~self.flags(images)).float().mean())


def _iterate_batches(images: Any) -> Iterator[Tensor]:
    for start in range(0, len(images), _DETECTOR_BATCH_SIZE):
        stop = min(start + _DETECTOR_BATCH_SIZE, len(images))
        if hasattr(images, "read"):
            yield images.select(range(start, stop)).images
        else:
            yield validation.check_images(images[start:stop])
