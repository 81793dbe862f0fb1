"""Checks the scores and the gradient of a converted ONNX graph against onnxruntime."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from feint.engine.device import disable_tf32
from feint.io.models.onnx_conversion import ConversionError, OnnxModule

Predict = Callable[[Any], Any]

_IMAGE_COUNT = 3
_SCORE_TOLERANCE, _FLOAT16_SCORE_TOLERANCE = 1e-3, 2e-2  # relative to the largest score
_GRADIENT_TOLERANCE = 0.1
_PERTURBED_COUNTS = (8, 128, 2048)  # input values in each finite difference
_STEP_SIZE = 1 / 255
_MIN_CHANGE_OVER_NOISE = 20
# Candidates for the axes that the graph leaves open.
_CHANNEL_COUNTS, _SIDE_LENGTHS = (3, 1), (64, 224, 32, 28)


def list_probe_shapes(sides: Sequence[int | None], channel_axis: int) -> list[list[int]]:
    """Return the input shapes to try, given the graph's, in which None is a dynamic axis."""
    shapes = [
        [side or (channels if axis == channel_axis else length) for axis, side in enumerate(sides)]
        for channels in _CHANNEL_COUNTS
        for length in _SIDE_LENGTHS
    ]
    return [shape for index, shape in enumerate(shapes) if shape not in shapes[:index]]


def check_conversion(
    module: OnnxModule,
    predict: Predict,
    shapes: list[list[int]],
    batch_size: int | None,
    like: Tensor,
) -> None:
    """Compare `module` with `predict` on seeded noise, and set `module.batch_size` if it needs one.

    Args:
        shapes: The input shapes to try, without the batch axis.
        batch_size: The graph's fixed batch size, if it declares one.
        like: A tensor with the device and the dtype of the module's input.

    Raises:
        ConversionError: The scores or the gradient differ.
    """
    images, expected = _create_probe(predict, shapes, 255 if module.is_uint8 else 1)
    images = images.to(like)
    with disable_tf32():
        try:
            _check_scores(module, images, expected)
        except Exception:
            if batch_size is None:
                raise
            module.batch_size = batch_size  # the graph's nodes depend on it
            _check_scores(module, images, expected)
        _check_gradient(module, predict, images, expected)


def _compute_reference_scores(predict: Predict, images: Tensor) -> Tensor:
    return torch.as_tensor(predict(images.cpu().numpy())).double().reshape(len(images), -1)


def _create_probe(predict: Predict, shapes: list[list[int]], white: int) -> tuple[Tensor, Tensor]:
    """Return 8-bit noise of the first shape that `predict` accepts, and its scores."""
    generator = torch.Generator().manual_seed(0)
    for shape in shapes:
        levels = torch.randint(1, 255, (_IMAGE_COUNT, *shape), generator=generator, device="cpu")
        images = levels * (white / 255)
        with suppress(Exception):  # onnxruntime's exception classes have no common base
            return images, _compute_reference_scores(predict, images)
    raise ConversionError(
        "its input size is unknown, so the conversion cannot be checked (give size=, or --size)"
    )


@torch.no_grad()
def _check_scores(module: OnnxModule, images: Tensor, expected: Tensor) -> None:
    tolerance = _FLOAT16_SCORE_TOLERANCE if module.has_float16 else _SCORE_TOLERANCE
    for count in (len(images), 1):
        scores = module(images[:count]).cpu().double()
        if scores.shape != expected[:count].shape:
            raise ConversionError("the converted scores have another shape than onnxruntime's")
        error = float((scores - expected[:count]).abs().max())
        if not error <= tolerance * expected.abs().max():
            raise ConversionError(f"the converted scores differ from onnxruntime's by {error:.2g}")


def _check_gradient(module: OnnxModule, predict: Predict, images: Tensor, expected: Tensor) -> None:
    """The gradient must predict a central difference of onnxruntime, for most of the images.

    A step changes the values with the largest derivatives. Small steps are lost in round-off and
    large ones are not linear, so one match among `_PERTURBED_COUNTS` suffices.
    """
    classes = expected.argmax(1, keepdim=True)
    with torch.enable_grad():
        inputs = images.clone().requires_grad_()
        scores = module(inputs).gather(1, classes.to(images.device))
        if not scores.requires_grad:
            raise ConversionError("the graph is not differentiable, as after quantization")
        gradient = torch.autograd.grad(scores.sum(), inputs)[0].flatten(1)
    if not gradient.isfinite().all():
        raise ConversionError("the converted gradient is not finite")
    order, is_match = gradient.abs().argsort(1, descending=True), torch.tensor(False)
    for count in _PERTURBED_COUNTS:
        step = gradient.sign() * (1 if module.is_uint8 else _STEP_SIZE)
        step.scatter_(1, order[:, count:], 0)
        predicted = 2 * (step * gradient).sum(1).cpu()
        upper, lower = (
            _compute_reference_scores(predict, images + sign * step.view_as(images))
            for sign in (1, -1)
        )
        measured = (upper - lower).gather(1, classes)[:, 0]
        is_match = is_match | ((measured - predicted).abs() <= _GRADIENT_TOLERANCE * predicted)
    # Saturated scores do not change measurably, even in the largest step.
    epsilon = torch.finfo(torch.float16 if module.has_float16 else torch.float32).eps
    min_change = _MIN_CHANGE_OVER_NOISE * epsilon * expected.abs().amax(1)
    is_match |= measured.abs().maximum(predicted) < min_change
    if is_match.float().mean() < 0.5:
        raise ConversionError(
            "the converted gradient differs from onnxruntime's finite differences"
        )
