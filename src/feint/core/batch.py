"""The rows of a search, and row indexing over nested tensors whose first axis is the row."""

import math
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from feint.core.constraints import FeasibleSet
from feint.core.criteria import Criterion
from feint.core.random_keys import RandomKeys
from feint.ops.norms import broadcast_per_sample
from feint.ops.tensors import is_async_device

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Batch:
    """The optimization problems of a search, one per row.

    Several rows may share an image, for example one for each target class or restart.

    Attributes:
        index: The position of each row's image in its shard, shape (batch,).
        criterion: What counts as success.
        feasible_set: The images that each row may return.
        random_keys: The source of all random numbers.
        start: The caller's start points, projected onto the feasible set, or None.
    """

    index: Tensor
    criterion: Criterion
    feasible_set: FeasibleSet
    random_keys: RandomKeys
    start: Tensor | None = None

    def __len__(self) -> int:
        return self.index.shape[0]

    def fork(self, branch: str | int | Tensor) -> "Batch":
        """Return the same rows with independent random keys."""
        return replace(self, random_keys=self.random_keys.fork(branch))

    def with_targets(self, target_classes: Tensor) -> "Batch":
        """Return the same rows, each pursuing its target class with its own random keys."""
        criterion = replace(self.criterion, target_classes=target_classes)
        return replace(self.fork(target_classes), criterion=criterion)


@dataclass(frozen=True)
class BestIterate:
    """The image with the highest score so far, for each row. It is updated in place.

    Attributes:
        images: Shape (batch, channels, height, width).
        score: Shape (batch,), and minus infinity before the first update.
        is_adversarial: Shape (batch,). An adversarial image outranks any other.
    """

    images: Tensor
    score: Tensor
    is_adversarial: Tensor

    @staticmethod
    def from_images(images: Tensor) -> "BestIterate":
        """Start from a copy of `images`, which any scored image replaces."""
        score = images.new_full((len(images),), -math.inf)
        return BestIterate(images.clone(), score, torch.zeros_like(score, dtype=torch.bool))

    def update(self, images: Tensor, score: Tensor, is_adversarial: Tensor | None = None) -> Tensor:
        """Keep the rows of `images` that improve on the best, and return their mask."""
        is_better = score > self.score
        if is_adversarial is not None:
            is_better = is_better.where(is_adversarial == self.is_adversarial, is_adversarial)
            self.is_adversarial.logical_or_(is_adversarial)
        self.score.copy_(torch.where(is_better, score, self.score))
        copy_rows((self.images,), (images,), is_better)
        return is_better

    def update_at(self, index: Tensor, images: Tensor, score: Tensor, mask: Tensor) -> Tensor:
        """As `update` for the masked rows of `images`, which compete for the entries `index`."""
        is_better = mask & (score > self.score[index])
        if is_async_device(index.device) or not (index.diff() > 0).all():
            is_better &= select_best_rows(index, torch.where(is_better, score, -math.inf))
        scatter_rows((self.images, self.score), index, (images, score), is_better)
        return is_better


def select_rows(tree: Tree, rows: Tensor | slice) -> Tree:
    """Index the first axis of every tensor in nested tuples, dictionaries and dataclasses.

    Args:
        tree: The structure to index. Values that are not tensors are shared with the result.
        rows: Indices, a boolean mask or a slice.
    """
    if isinstance(rows, Tensor) and not rows.dtype.is_signed:
        rows = rows.nonzero().flatten()
    selected: Tree = _index_tree(tree, rows)
    return selected


def _index_tree(tree: Any, rows: Tensor | slice) -> Any:
    # PyTorch's pytree module is private, and would need each user's dataclass to be registered.
    if isinstance(tree, Tensor):
        return tree[rows] if isinstance(rows, slice) else tree.index_select(0, rows)
    if isinstance(tree, FeasibleSet) and _selects_only_row(tree, rows):
        return tree  # it is never modified, and a copy of a large image is expensive
    if isinstance(tree, tuple):
        return tuple(_index_tree(child, rows) for child in tree)
    if isinstance(tree, dict):
        return {key: _index_tree(child, rows) for key, child in tree.items()}
    if is_dataclass(tree) and not isinstance(tree, type):
        return replace(tree, **{key: _index_tree(child, rows) for key, child in vars(tree).items()})
    return tree


def _selects_only_row(feasible_set: FeasibleSet, rows: Tensor | slice) -> bool:
    return isinstance(rows, Tensor) and len(rows) == len(feasible_set.center) == 1


def copy_rows(destinations: tuple[Tensor, ...], sources: tuple[Tensor, ...], mask: Tensor) -> None:
    """Overwrite the masked rows of each destination with those of its source."""
    if is_async_device(mask.device) or torch.compiler.is_compiling():
        for destination, source in zip(destinations, sources, strict=True):
            destination.copy_(torch.where(broadcast_per_sample(mask, source), source, destination))
        return
    rows = mask.nonzero().flatten()
    for destination, source in zip(destinations, sources, strict=True):
        if len(rows) == len(mask):
            destination.copy_(source)
        elif len(rows):
            destination.index_copy_(0, rows, source.index_select(0, rows))


def scatter_rows(
    destinations: tuple[Tensor, ...], index: Tensor, sources: tuple[Tensor, ...], mask: Tensor
) -> None:
    """Write each source's masked rows to the entries `index`, which must be distinct for them."""
    if is_async_device(mask.device):
        # Without synchronization: all rows that share an entry write the same value to it.
        numbers = torch.arange(1, len(index) + 1, device=index.device) * mask
        rows = index.new_zeros(len(destinations[0])).index_add_(0, index, numbers)[index] - 1
        for destination, source in zip(destinations, sources, strict=True):
            is_written = broadcast_per_sample(rows >= 0, source)
            destination[index] = source[rows].where(is_written, destination[index])
    elif len(rows := mask.nonzero().flatten()):
        for destination, source in zip(destinations, select_rows(sources, rows), strict=True):
            destination[index[rows]] = source


def select_best_rows(index: Tensor, scores: Tensor) -> Tensor:
    """Return a mask with one row for each image in `index`: the first with its highest score."""
    order = scores.nan_to_num(-torch.inf).argsort(descending=True, stable=True)
    order = order[index[order].argsort(stable=True)]
    is_first = index[order].diff(prepend=index.new_full((1,), -1)) != 0
    return torch.zeros_like(is_first).scatter_(0, order, is_first)
