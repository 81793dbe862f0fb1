"""The per-image outcome of an attack or an evaluation."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from feint.core.config import RunConfig
from feint.core.dataframes import create_dataframe

if TYPE_CHECKING:
    from pandas import DataFrame

_COLUMN_NAMES = {"ids": "id", "labels": "label", "targets": "target"}  # as in samples.csv


class Status(StrEnum):
    """The outcome for an image.

    Attributes:
        ALREADY_WRONG: The model misclassifies the clean image.
        BROKEN: The attack found a verified adversarial example.
        NOT_BROKEN: The search ended normally without one.
        UNDECIDED: It found none, but its failure is no evidence of robustness.
        ERROR: The image was unreadable, or the model failed on it.

    Example:
        >>> attacks.FGSM(eps=0)(model, images, labels).count(feint.Status.BROKEN)
        0
    """

    ALREADY_WRONG = "already wrong"
    BROKEN = "broken"
    NOT_BROKEN = "not broken"
    UNDECIDED = "undecided"
    ERROR = "error"


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The outcome for each image, in input order, verified by a pass of the unmodified model.

    Unless stated otherwise, each tensor and array has the shape (images,). `MultiLabelGoal` and
    `EmbeddingGoal` define their own labels, predictions and confidences.

    Attributes:
        images: The returned images, shape (images, channels, height, width), in [0, 1].
        originals: The clean images, with the same shape.
        ids: The identifier of each image.
        labels: The given labels, or without any the clean predictions.
        targets: The target classes. None for an untargeted run.
        clean_prediction: The predicted class of the clean image.
        prediction: The predicted class of the returned image.
        clean_confidence: The probability of `clean_prediction`.
        confidence: The probability of `prediction`.
        correct: Whether the model classifies the clean image correctly.
        success: Whether the returned image meets the goal.
        robust: Whether the search was conclusive and both images are classified correctly.
        status: The `Status` of each image.
        reason: Why an image is undecided or an error. Otherwise empty.
        on_grid: Whether an 8-bit file represents the returned image exactly.
        distance: The norm of the perturbation.
        queries: The number of model passes, including the clean and the verifying one.
        config: The configuration of the run.

    Example:
        >>> result = attacks.PGD(eps=8 / 255)(model, images, labels)
        >>> result.images.shape
        torch.Size([8, 3, 8, 8])
        >>> adversarial_examples = result.images[result.success]
    """

    images: Tensor
    originals: Tensor
    ids: Tensor
    labels: Tensor
    targets: Tensor | None
    clean_prediction: Tensor
    prediction: Tensor
    clean_confidence: Tensor
    confidence: Tensor
    correct: Tensor
    success: Tensor
    robust: Tensor
    status: NDArray[np.str_]
    reason: NDArray[np.str_]
    on_grid: Tensor
    distance: Tensor
    queries: Tensor
    config: RunConfig

    @classmethod
    def create_empty(cls, config: RunConfig, device: torch.device) -> Self:
        """Return the result of a run without images."""
        floats = torch.zeros(0, device=device)
        images = floats.view(0, *config.image_shape)
        groups = {
            ("images", "originals"): images,
            ("ids", "labels", "clean_prediction", "prediction", "queries"): floats.long(),
            ("clean_confidence", "confidence", "distance"): floats,
            ("correct", "success", "robust", "on_grid"): floats.bool(),
            ("status", "reason"): np.array([], dtype=str),
        }
        values: dict[str, Any] = {name: value for names, value in groups.items() for name in names}
        return cls(**values, targets=None, config=config)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        counts = [f"{count} {status}" for status in Status if (count := self.count(status))]
        return f"Result({len(self)} images: {', '.join(counts) or 'empty'})"

    def _repr_html_(self) -> str:
        from feint.report.pages import render_notebook_html  # that module imports this one

        return render_notebook_html(self)

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of `config` in the form of `settings` in `summary.json`."""
        return deepcopy(self.config.to_json())

    @property
    def seed(self) -> int:
        """The seed that reproduces this result."""
        return self.config.seed

    @property
    def success_rate(self) -> float:
        """The fraction of the initially correct images that were broken. NaN if there are none."""
        correct_count = int(self.correct.sum())
        return self.count(Status.BROKEN) / correct_count if correct_count else float("nan")

    def count(self, status: Status | str) -> int:
        """Return the number of images that have `status`."""
        return int((self.status == Status(status)).sum())

    def to(self, device: torch.device | str) -> Self:
        """Return a result whose tensors are on `device`."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
        return replace(self, **moved)

    def to_dataframe(self) -> "DataFrame":
        """Return a pandas data frame with a row per image, and a column per field except pixels.

        The columns for `ids`, `labels` and `targets` are `id`, `label` and `target`.

        Raises:
            FeintError: pandas is not installed.

        Example:
            >>> frame = attacks.FGSM(eps=8 / 255)(model, images, labels).to_dataframe()
            >>> success_per_class = frame.groupby("label")["success"].mean()
        """
        columns = {
            _COLUMN_NAMES.get(name, name): values.tolist()
            for name, values in vars(self).items()
            if isinstance(values, Tensor | np.ndarray) and values.ndim in (1, 2)
        }
        return create_dataframe(columns)

    def save(self, folder: str | Path) -> None:
        """Write a run directory with `summary.json`, `samples.csv`, `report.html` and the images.

        Args:
            folder: A new or empty directory.

        Raises:
            FeintError: The directory contains other files, or the result has no pixel data.

        Example:
            >>> attacks.FGSM(eps=8 / 255)(model, images, labels).save("run")
        """
        from feint.runs.runner import save_result  # that module imports this one

        save_result(self, Path(folder))


def join_results(results: Sequence[Result], shards: Sequence[Tensor]) -> Result:
    """Merge the results of several shards into input order, given the image indices of each."""
    if len(results) == 1:
        return results[0]
    all_indices = torch.cat(list(shards))
    joined: dict[str, Any] = {}
    for name, first in vars(results[0]).items():
        values = [getattr(result, name) for result in results]
        if isinstance(first, Tensor):
            joined[name] = first.new_empty(len(all_indices), *first.shape[1:])
            for value, indices in zip(values, shards, strict=True):
                joined[name][indices] = value.to(first.dtype)
        elif isinstance(first, np.ndarray):
            joined[name] = np.concatenate(values)[all_indices.argsort().numpy()]
    return replace(results[0], **joined)
