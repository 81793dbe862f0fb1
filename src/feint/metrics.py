"""Distances and perceptual metrics between original and perturbed images.

Every metric takes two batches of the same shape (batch, channels, height, width), as floats in
[0, 1] or uint8, and returns one value per image.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from feint.core import validation
from feint.errors import FeintError
from feint.nets.trainers.nima import Nima
from feint.ops.color import rgb_to_lab
from feint.ops.norms import Norm, compute_norm, parse_norm

__all__ = ["colour_difference", "distance", "measure", "nima_change", "psnr", "ssim"]

_CPU_MICROBATCH_VALUES = 2**20  # fits the cache
_ACCELERATOR_MICROBATCH_VALUES = 2**24
_NIMA_MICROBATCH_SIZE = 32
_SSIM_WINDOW = 7
_SSIM_C1, _SSIM_C2 = 0.01**2, 0.03**2
_DEGREE = math.pi / 180


def measure(originals: Any, images: Any) -> dict[str, Tensor]:
    """Compute every metric that needs no network.

    Args:
        originals: Clean images, shape (batch, channels, height, width).
        images: Perturbed images of the same shape.

    Returns:
        Tensors of shape (batch,) by metric name. "SSIM" is omitted for images smaller than 7x7,
        and "CIEDE2000" unless there are 1 or 3 channels.

    Example:
        >>> list(feint.metrics.measure(images, images.flip(3)))
        ['L0', 'L1', 'L2', 'Linf', 'PSNR', 'SSIM', 'CIEDE2000']
    """
    norms: tuple[Norm, ...] = ("l0", "l1", "l2", "linf")
    values = {norm.capitalize(): distance(originals, images, norm) for norm in norms}
    values["PSNR"] = psnr(originals, images)
    if min(images.shape[2:]) >= _SSIM_WINDOW:
        values["SSIM"] = ssim(originals, images)
    if images.shape[1] in (1, 3):
        values["CIEDE2000"] = colour_difference(originals, images)
    return values


def distance(originals: Any, images: Any, norm: Norm = "l2") -> Tensor:
    """Compute the Lp distance in [0, 1] pixel units.

    Args:
        originals: Clean images, shape (batch, channels, height, width).
        images: Perturbed images of the same shape.
        norm: "l0", "l1", "l2" or "linf". "l0" counts pixels that differ in any channel.

    Returns:
        Distances, shape (batch,).

    Example:
        >>> feint.metrics.distance(torch.zeros(1, 1, 2, 2), torch.ones(1, 1, 2, 2), "l2")
        tensor([2.])
    """
    norm = parse_norm(norm)
    return _map_microbatches(lambda x, y: compute_norm(y - x, norm), originals, images)


def psnr(originals: Any, images: Any) -> Tensor:
    """Compute the peak signal-to-noise ratio, with a peak value of 1.

    Args:
        originals: Clean images, shape (batch, channels, height, width).
        images: Perturbed images of the same shape.

    Returns:
        Decibels, shape (batch,). The value is infinite for an unchanged image.

    Example:
        >>> feint.metrics.psnr(torch.zeros(1, 1, 2, 2), torch.full((1, 1, 2, 2), 0.1)).round()
        tensor([20.])
    """
    mse = _map_microbatches(lambda x, y: (y - x).square_().mean((1, 2, 3)), originals, images)
    return -10 * mse.log10()


def ssim(originals: Any, images: Any) -> Tensor:
    """Compute the structural similarity index.

    It uses scikit-image's defaults: uniform 7x7 windows, the sample covariance, and the mean over
    channels. See [Wang et al., 2004](https://doi.org/10.1109/TIP.2003.819861).

    Args:
        originals: Clean images, shape (batch, channels, height, width), at least 7x7.
        images: Perturbed images of the same shape.

    Returns:
        Similarities of at most 1, shape (batch,).

    Example:
        >>> feint.metrics.ssim(images[:1], images[:1]).round(decimals=3)
        tensor([1.])
    """
    return _map_microbatches(_compute_ssim, originals, images)


def colour_difference(originals: Any, images: Any) -> Tensor:
    """Compute the mean CIEDE2000 color difference over the pixels, for sRGB under D65.

    See [Sharma et al., 2005](https://doi.org/10.1002/col.20070).

    Args:
        originals: Clean images, shape (batch, 1 or 3, height, width).
        images: Perturbed images of the same shape.

    Returns:
        Differences, shape (batch,). A value of about 1 is just noticeable.

    Example:
        >>> feint.metrics.colour_difference(images[:1], images[:1])
        tensor([0.])
    """

    def compute_mean_difference(x: Tensor, y: Tensor) -> Tensor:
        if x.shape[1] not in (1, 3):
            raise FeintError(f"colour_difference needs 1 or 3 channels, not {x.shape[1]}.")
        labs = (rgb_to_lab(batch.expand(-1, 3, -1, -1)) for batch in (x, y))
        return compute_ciede2000(*labs).mean((1, 2))

    return _map_microbatches(compute_mean_difference, originals, images)


def nima_change(originals: Any, images: Any, network: Nima) -> Tensor:
    """Compute the change in the aesthetic rating that NIMA predicts, on its scale of 1 to 10.

    Values are comparable only under the same weights.
    See [Talebi and Milanfar, 2018](https://arxiv.org/abs/1709.05424).

    Args:
        originals: Clean images, shape (batch, channels, height, width).
        images: Perturbed images of the same shape.
        network: A trained network from `feint.load_nima` or `feint train nima`.

    Returns:
        The mean rating of each image minus that of its original, shape (batch,).

    Raises:
        FeintError: If `network` is not a trained NIMA network.

    Example:
        >>> feint.metrics.nima_change(images, images.flip(3), feint.load_nima())  # doctest: +SKIP
    """
    validation.check_kind("network", network, Nima)
    if not network.origin:
        raise FeintError("network is untrained. Use feint.load_nima or `feint train nima`.")

    @torch.no_grad()
    def compute_change(x: Tensor, y: Tensor) -> Tensor:
        before, after = (
            network.predict_mean_rating(batch.to(network.mean.device, torch.float32))
            for batch in (x, y)
        )
        return (after - before).to(x.device)

    return _map_microbatches(compute_change, originals, images, _NIMA_MICROBATCH_SIZE)


def _map_microbatches(
    metric: Callable[[Tensor, Tensor], Tensor],
    originals: Any,
    images: Any,
    microbatch_size: int | None = None,
) -> Tensor:
    """Validate both batches and apply `metric`, which gets views that it must not modify."""
    originals, images = validation.check_images(originals), validation.check_images(images)
    if originals.shape != images.shape:
        raise FeintError(
            f"originals has shape {tuple(originals.shape)}, but images has shape "
            f"{tuple(images.shape)}."
        )
    if not len(images):
        return torch.zeros(0, device=images.device)
    max_values = _CPU_MICROBATCH_VALUES if images.is_cpu else _ACCELERATOR_MICROBATCH_VALUES
    size = microbatch_size or max(1, max_values // images[0].numel())
    pairs = zip(originals.split(size), images.split(size), strict=True)
    return torch.cat([metric(*map(validation.convert_to_float, pair)) for pair in pairs])


def _compute_ssim(x: Tensor, y: Tensor) -> Tensor:
    if min(x.shape[2:]) < _SSIM_WINDOW:
        raise FeintError(f"SSIM needs a height and width of at least {_SSIM_WINDOW} pixels.")
    mean_x, mean_y = _apply_box_filter(x), _apply_box_filter(y)
    product, squares = mean_x * mean_y, mean_x.square_().add_(mean_y.square_())
    correction = _SSIM_WINDOW**2 / (_SSIM_WINDOW**2 - 1)  # Bessel's
    covariance = _apply_box_filter(x * y).sub_(product).mul_(correction)
    variances = _apply_box_filter(torch.addcmul(x * x, y, y)).sub_(squares).mul_(correction)
    numerator = (2 * product + _SSIM_C1) * (2 * covariance + _SSIM_C2)
    return (numerator / ((squares + _SSIM_C1) * (variances + _SSIM_C2))).mean((1, 2, 3))


def _apply_box_filter(images: Tensor) -> Tensor:
    for dim in (2, 3):
        length = images.shape[dim] - _SSIM_WINDOW + 1
        first, second, *others = (images.narrow(dim, i, length) for i in range(_SSIM_WINDOW))
        images = first + second
        for shifted in others:
            images += shifted
    return images.div_(_SSIM_WINDOW**2)


def compute_ciede2000(first_lab: Tensor, second_lab: Tensor) -> Tensor:
    """Compute CIEDE2000 between CIELAB colors, whose components lie along dimension 1."""
    lightness, a, b = torch.stack([first_lab, second_lab]).unbind(2)
    a = a * (1.5 - _compute_chroma_weight(torch.hypot(a, b).mean(0)) / 2)
    chroma, hue = torch.hypot(a, b), torch.atan2(b, a) % math.tau
    hue_angle = hue[1] - hue[0]
    hue_angle -= math.tau * (hue_angle / math.tau).round()  # wrap to [-pi, pi]
    mean_hue, mean_chroma = (hue[0] + hue_angle / 2) % math.tau, chroma.mean(0)
    hue_weight = (
        1
        - 0.17 * torch.cos(mean_hue - 30 * _DEGREE)
        + 0.24 * torch.cos(2 * mean_hue)
        + 0.32 * torch.cos(3 * mean_hue + 6 * _DEGREE)
        - 0.20 * torch.cos(4 * mean_hue - 63 * _DEGREE)
    )
    offset = (lightness.mean(0) - 50).square()
    delta_l = (lightness[1] - lightness[0]) / (1 + 0.015 * offset / (20 + offset).sqrt())
    delta_c = (chroma[1] - chroma[0]) / (1 + 0.045 * mean_chroma)
    hue_scale = 1 + 0.015 * mean_chroma * hue_weight
    delta_h = 2 * chroma.prod(0).sqrt() * torch.sin(hue_angle / 2) / hue_scale
    # The clamp avoids slow subnormal results of exp, and does not affect the output.
    blue_weight = torch.exp(-((mean_hue / _DEGREE - 275) / 25).square().clamp_max(30))
    rotation = -2 * _compute_chroma_weight(mean_chroma) * torch.sin(60 * _DEGREE * blue_weight)
    squares = delta_l.square() + delta_c.square() + delta_h.square()
    return (squares + rotation * delta_c * delta_h).clamp_min(0).sqrt()


def _compute_chroma_weight(chroma: Tensor) -> Tensor:
    """Compute sqrt(C^7 / (C^7 + 25^7))."""
    ratio = (chroma / 25).clamp_min(1e-3)
    seventh_power = ratio * ratio.square() ** 3
    return (seventh_power / (seventh_power + 1)).sqrt()
