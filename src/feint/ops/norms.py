"""Per-sample norms, steepest ascent directions and the L2 projection."""

from typing import Any, Literal

import torch
from torch import Tensor

from feint.errors import check_choice

Norm = Literal["linf", "l2", "l1", "l0"]

DUAL_NORMS = {"linf": "l1", "l2": "l2", "l1": "linf"}


def parse_norm(name: Any) -> Norm:
    """Return the lower-case name of a norm that is given in any case, such as "Linf"."""
    norm: Any = name.lower() if isinstance(name, str) else name
    check_choice("norm", norm, Norm)
    parsed: Norm = norm
    return parsed


def broadcast_per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values` of shape (batch,) so that it broadcasts against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def compute_norm(vectors: Tensor, norm: str) -> Tensor:
    """Return each sample's norm. "l0" counts pixels, and "l0_values" counts channel values."""
    if norm in ("l0", "l0_values"):
        changed = (vectors != 0).any(1) if norm == "l0" else vectors != 0
        return changed.flatten(1).sum(1).to(vectors.dtype)
    dims = tuple(range(1, vectors.ndim))
    if norm == "l2":
        # `sum` uses pairwise summation. `vector_norm` has errors of 1e-5 on a large image.
        return vectors.square().sum(dims).sqrt()
    return vectors.abs().amax(dims) if norm == "linf" else vectors.abs().sum(dims)


def normalize_direction(vectors: Tensor, norm: str) -> Tensor:
    """Scale each sample to unit norm without underflow or overflow. Zero vectors stay zero."""
    if norm == "l2":  # squares of a tiny gradient would underflow
        vectors = normalize_direction(vectors, "linf")
    norms = compute_norm(vectors, norm)
    return vectors / broadcast_per_sample(torch.where(norms > 0, norms, 1), vectors)


def get_steepest_direction(gradient: Tensor, norm: str) -> Tensor:
    """Return the steepest ascent direction of unit Linf or L2 norm."""
    return gradient.sign() if norm == "linf" else normalize_direction(gradient, norm)


def project_l2_ball(vectors: Tensor, radius: Tensor) -> Tensor:
    """Project each sample onto the L2 ball of its `radius`."""
    norms = compute_norm(vectors, "l2")
    return vectors * broadcast_per_sample(torch.where(norms > radius, radius / norms, 1), vectors)
