"""Validates the caller's arguments before any work. Each error names the cause and the fix."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.constraints import FeasibleSet
from feint.errors import FeintError
from feint.ops.norms import compute_norm
from feint.ops.quantization import LEVELS, LEVELS_16_BIT, make_divisor

_ROUND_OFF = 1e-5
_CHANNEL_COUNTS = (1, 3)
_PROBABILITY_TOLERANCE = 0.01  # the round-off of a sum of bfloat16 probabilities

ONE_BASED = (
    "The labels look 1-based: almost none matches the model's prediction, but most would after "
    "subtracting 1. Classes count from 0: pass one_based=True (--one-based) when loading them."
)


def convert_to_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise FeintError(
            f"{name} must be a tensor or an array of numbers, not this {type(value).__name__}."
        ) from error


def check_images(value: Any) -> Tensor:
    """Return NCHW images as uint8 or as floats in [0, 1]. Round-off beyond the range is clamped."""
    images = convert_to_tensor("images", value)
    shape = tuple(images.shape)
    if images.ndim != 4 or 0 in shape[1:]:
        raise FeintError(
            f"images must have shape (images, channels, height, width), not {shape}. "
            "For one image pass image[None], and for grey images, images[:, None]."
        )
    if shape[1] > 4 and shape[3] in _CHANNEL_COUNTS:
        raise FeintError(
            f"images of shape {shape} look channels-last (NHWC), and Feint takes NCHW. Pass "
            "images.permute(0, 3, 1, 2). If the model needs NHWC, wrap it with layout='nhwc'."
        )
    if images.dtype == torch.uint16:  # few operators support it
        return images.float().div_(make_divisor(LEVELS_16_BIT, images))
    if images.dtype == torch.uint8 or not len(images):
        return images
    if not images.is_floating_point():
        raise FeintError(f"images must be floats in [0, 1], uint8 or uint16, not {images.dtype}.")
    # aminmax reads the images once, but copies any that are not contiguous.
    extrema = images.aminmax() if images.is_contiguous() else (images.amin(), images.amax())
    min_value, max_value = map(float, extrema)
    if not (math.isfinite(min_value) and math.isfinite(max_value)):
        raise FeintError("The images contain NaN or infinite pixels. Repair or drop those images.")
    if min_value < -_ROUND_OFF or max_value > 1 + _ROUND_OFF:
        advice = (
            "They look normalised: pass them as they were before, and give the mean and std to "
            "feint.Model(net, mean=..., std=...)."
            if min_value < -_ROUND_OFF
            else "If they run from 0 to 255, divide them by 255 or pass them as uint8."
        )
        raise FeintError(
            f"Images must lie in [0, 1], not [{min_value:.3g}, {max_value:.3g}]. {advice}"
        )
    return images.clamp(0, 1) if min_value < 0 or max_value > 1 else images


def convert_to_float(images: Tensor) -> Tensor:
    """Convert validated images to at least float32, without a copy if they already are."""
    if images.dtype == torch.uint8:
        return images.contiguous() / make_divisor(LEVELS, images)
    return images.to(torch.promote_types(images.dtype, torch.float32))


def copy_as_float(images: Tensor) -> Tensor:
    """Return a contiguous copy of `images` as floats in [0, 1]."""
    floats = convert_to_float(images)
    return floats.clamp(0, 1).contiguous() if images.is_floating_point() else floats


def read_images(source: Any, indices: Sequence[int]) -> tuple[Tensor, dict[int, str]]:
    """As `ImageSource.read`, for such a source or for a validated tensor."""
    if isinstance(source, Tensor):
        return copy_as_float(source[list(indices)]), {}
    images, errors = source.read(indices)
    return images, errors


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise FeintError(f"{name} must be a positive integer, not {value!r}.")


def check_kind(field: str, network: object, expected: Any) -> None:
    """Validate an argument that must be a network of one kind.

    Args:
        field: The argument's name, for the error message.
        network: The argument's value.
        expected: The required class.

    Raises:
        FeintError: If `network` is not an instance of `expected`.
    """
    if not isinstance(network, expected):
        actual = getattr(network, "kind", type(network).__name__)
        raise FeintError(
            f"{field} must be a network of kind {expected.kind}, not {actual}. Create one with "
            f"`feint train {expected.kind}`, and load it with feint.nets.load."
        )


def check_seed(seed: Any) -> int:
    """Return the seed, or for None a draw from torch's global generator."""
    if seed is None:
        return int(torch.randint(2**53, ()))  # JSON preserves 53 bits
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise FeintError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}.")
    return int(seed)


def check_integers(name: str, value: Any, count: int) -> Tensor:
    """Return an int64 tensor of shape (count,)."""
    numbers = convert_to_tensor(name, value)
    if numbers.shape == (count, 1):
        numbers = numbers[:, 0]
    if numbers.shape != (count,):
        advice = " For one-hot rows, pass their argmax." if numbers.ndim == 2 else ""
        raise FeintError(
            f"{name} must contain one number for each of the {count} images, but its shape is "
            f"{tuple(numbers.shape)}.{advice}"
        )
    if numbers.is_floating_point() and (numbers != numbers.round()).any():
        raise FeintError(f"{name} must be integers.")
    return numbers.long()


def are_soft_labels(labels: Any) -> bool:
    """Whether `labels` has a row of several values for each image."""
    shape = () if labels is None else convert_to_tensor("labels", labels).shape
    return len(shape) == 2 and shape[1] > 1


def check_soft_labels(value: Any, count: int) -> Tensor:
    """Return class probabilities of shape (count, classes), in at least float32."""
    labels = convert_to_tensor("labels", value)
    labels = labels.to(torch.promote_types(labels.dtype, torch.float32))
    if len(labels) != count:
        raise FeintError(
            f"Soft labels must have one row for each of the {count} images, but the shape of "
            f"labels is {tuple(labels.shape)}."
        )
    if not ((labels >= 0).all() & ((labels.sum(1) - 1).abs() <= _PROBABILITY_TOLERANCE).all()):
        raise FeintError(
            f"labels of shape {tuple(labels.shape)} are soft labels, so each row must be "
            "nonnegative and sum to 1. For logits, pass their softmax."
        )
    return labels


def check_loss_data(value: Any, count: int) -> dict[str, Tensor]:
    """Return tensors whose first axis has length `count`, sorted by name."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise FeintError(
            "loss_data must map the names of the loss's keyword arguments to tensors, as in "
            f"loss_data={{'weights': weights}}, but it is this {type(value).__name__}."
        )
    data = {name: convert_to_tensor(f"loss_data[{name!r}]", value[name]) for name in sorted(value)}
    for name, tensor in data.items():
        if tensor.shape[:1] != (count,):
            raise FeintError(
                f"loss_data[{name!r}] must have one row for each of the {count} images, but its "
                f"shape is {tuple(tensor.shape)}. Bind a shared value with functools.partial."
            )
    return data


def check_loss_signature(loss: Callable[..., Tensor], names: Iterable[str]) -> None:
    """Reject a loss that cannot be called with logits, labels and the keywords `names`."""
    try:
        signature = inspect.signature(loss.forward if isinstance(loss, torch.nn.Module) else loss)
    except ValueError:  # a built-in function may have no signature
        return
    keywords = dict.fromkeys(names)
    try:
        signature.bind(None, None, **keywords)
    except TypeError as error:
        raise FeintError(
            f"The loss is called as loss(logits, labels, **loss_data), which fails for loss_data "
            f"with the keys {list(keywords)}: {error}."
        ) from error


def check_start(value: Any, shape: tuple[int, ...]) -> Tensor:
    """Return finite start points of `shape`, as uint8 or floats. They may lie outside [0, 1]."""
    start = convert_to_tensor("start", value)
    if start.shape != shape:
        raise FeintError(f"start must have the images' shape {shape}, not {tuple(start.shape)}.")
    if not start.is_floating_point():
        if start.dtype not in (torch.uint8, torch.uint16):
            raise FeintError(f"start must be floats, uint8 or uint16, not {start.dtype}.")
        return check_images(start)
    if not start.isfinite().all():
        raise FeintError("start contains NaN or infinite values.")
    return start


def check_start_units(start: Tensor, feasible_set: FeasibleSet) -> None:
    """Reject perturbations, normalized images and 0 to 255 floats, which projection would hide."""
    norm, radius = feasible_set.norm, feasible_set.eps * (1 + _ROUND_OFF) + _ROUND_OFF
    is_outside = compute_norm(start - feasible_set.center, norm) > radius
    if is_outside.any() & (compute_norm(start, norm) <= radius).all():
        raise FeintError(
            "start is within eps of zero, but not of the images, so it looks like a perturbation. "
            "Pass start=images + perturbation."
        )
    if (is_outside & ((start < -1) | (start > 2)).flatten(1).any(1)).any():
        raise FeintError(
            f"start must be in [0, 1] pixel units, but it runs from {float(start.min()):.3g} to "
            f"{float(start.max()):.3g}. Do not normalize it or scale it to 255."
        )


def check_classes(name: str, min_value: int, max_value: int, class_count: int) -> None:
    if min_value < 0 or max_value >= class_count:
        advice = " If they count from 1, subtract 1." * (min_value > 0 and max_value == class_count)
        if (min_value, max_value, class_count) == (-1, 1, 2):
            advice = " For -1 and +1, pass 0 and 1."
        raise FeintError(
            f"{name} run from {min_value} to {max_value}, out of range for a model whose classes "
            f"are 0 to {class_count - 1}.{advice}"
        )


def check_eps(value: Any, norm: str) -> Tensor:
    """Return the budget in float64, as a scalar or with shape (images,)."""
    if value is None:
        raise FeintError("This attack needs a budget, such as eps=4 / 255.")
    eps = convert_to_tensor("eps", value).cpu().double()
    # Broadcasting would align the first of three axes with the channels.
    if eps.numel() != 1 and (eps.ndim == 3 or eps.numel() != len(eps)):
        raise FeintError(
            f"An eps of shape {tuple(eps.shape)} would vary per channel or per pixel, which is not "
            "supported. Give one number in [0, 1] pixel units, not divided by std, or one per "
            "image with shape (images,)."
        )
    eps = eps.squeeze()
    if not bool(((eps >= 0) & eps.isfinite()).all()):
        raise FeintError(f"eps must be a nonnegative number, or one per image, not {value}.")
    if norm == "l0" and (eps != eps.round()).any():
        raise FeintError(f"An L0 eps is a count of pixels, so it must be an integer, not {value}.")
    if norm == "linf" and (eps > 1).any():
        max_eps = f"{float(eps.max()):g}"
        raise FeintError(
            f"An Linf eps of {max_eps} is more than the full range of a pixel, which is 1. "
            f"Did you mean {max_eps}/255?"
        )
    return eps


def check_step_size(value: Any, norm: str) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise FeintError(f"step_size must be a positive number, not {value!r}.")
    if norm == "linf" and float(value) > 1:
        raise FeintError(f"A step_size of {value} is more than a pixel's range. Is it {value}/255?")


def check_mask(value: Any, shape: tuple[int, ...]) -> Tensor:
    """Return a Boolean mask expanded to `shape`, True where pixels may change."""
    mask = convert_to_tensor("mask", value)
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise FeintError("mask must contain only 0 and 1, or False and True.")
    if mask.ndim == 3 and len(mask) == shape[0] > 1:
        if shape[0] == shape[1]:
            raise FeintError(
                f"A mask of shape {tuple(mask.shape)} could be one per image or one per channel. "
                "Give it four axes."
            )
        mask = mask[:, None]
    try:
        return mask.bool().expand(shape)
    except RuntimeError as error:
        raise FeintError(
            f"A mask of shape {tuple(mask.shape)} does not fit images of shape {shape}."
        ) from error


def check_quantized_budget(feasible_set: FeasibleSet, clean: Tensor, eps: Tensor) -> None:
    """Reject a budget that contains no quantized image other than the clean one."""
    levels = feasible_set.levels
    option = "eight_bit" if levels == LEVELS else "sixteen_bit"
    is_unquantized = (feasible_set.center - clean).flatten(1).abs().amax(1) > _ROUND_OFF / 100
    is_infeasible = ~feasible_set.has_slack() & is_unquantized
    if (
        feasible_set.mask is not None
        and (feasible_set.high < feasible_set.low)[~feasible_set.mask].any()
    ):
        raise FeintError(
            f"With {option}, the pixels outside the mask must already be multiples of 1/{levels}. "
            "Round the images first."
        )
    is_too_small = is_infeasible | (~is_unquantized & (eps > 0) & (eps * levels < 1 - 1e-4))
    if is_too_small.any():
        raise FeintError(
            f"A budget of {float(eps[is_too_small].min()) * levels:.3g}/{levels} is too small "
            f"for {levels.bit_length()}-bit quantization. Raise eps, or turn {option} off "
            "(--no-eight-bit on the command line)."
        )


def looks_one_based(labels: Tensor, predictions: Tensor) -> bool:
    """Whether accuracy is near zero, and would be high after subtracting 1 from the labels."""
    if len(labels) < 5 or labels.min() < 1:
        return False
    accuracy = (predictions == labels).float().mean()
    return bool(accuracy <= 0.1 and (predictions == labels - 1).float().mean() >= 0.5)
