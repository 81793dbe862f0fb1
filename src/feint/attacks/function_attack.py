"""The adapter for an attack that is a plain function, or that comes from another library."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from feint.core import validation
from feint.core.attack import Attack
from feint.core.batch import Batch, select_rows
from feint.core.config import ThreatModel
from feint.core.constraints import FeasibleSet
from feint.core.driver import OUT_OF_QUERIES, SearchDriver
from feint.core.fields import BudgetNorm, Range, check_fields
from feint.core.model_proxy import ModelProxy, QueryLimitReached, protect_model
from feint.core.task import Task
from feint.errors import FeintError
from feint.ops.norms import compute_norm

AttackFunction = Callable[..., Any]

_MAX_ROUND_OFF = 1e-5  # the largest change of a value by which an image is made feasible
_LIBRARY_EXAMPLES = {
    "torchattacks": "torchattacks.PGD(model, eps)(images, labels)",
    "foolbox": "LinfPGD()(PyTorchModel(model, (0, 1)), images, labels, epsilons=eps)[1]",
}


@dataclass(frozen=True)
class FunctionAttack(Attack):
    """Runs a function from (model, images, labels) to images, and verifies what it returns.

    The function gets a module from images in [0, 1] to logits, and the correctly classified images
    with their labels. If it has a parameter `eps`, `targets` or `mask`, it gets that by keyword. A
    call with targets or a mask is refused if it has not. The global random generators are seeded
    for each batch, so its draws depend on the batch.

    A returned image that is outside the budget, the mask or [0, 1] by more than round-off, or is
    not finite, is discarded with a warning, and the image is undecided. Any other is verified,
    after rounding in an 8-bit or 16-bit search.

    Every row that the module receives is one query. If the function passes another number of rows
    than it was given, each is charged to the nearest clean image, so only the total is exact. Under
    `max_queries` it gets one image at a time, and is interrupted at the limit.

    Attributes:
        function: Returns a tensor or an array with the shape of `images`.
        eps: The budget in [0, 1] pixel units, as a number or with shape (images,). Without it, the
            function is a minimum-norm attack, and the result has the distance of each example.
        norm: The norm of the budget or of the distances.
        batch_size: The maximum number of images per call of the function.
        name: The name in reports. By default, that of the function.

    Example:
        >>> def run_fgsm(model, images, labels, eps):
        ...     images.requires_grad_()
        ...     torch.nn.functional.cross_entropy(model(images), labels).backward()
        ...     return (images + eps * images.grad.sign()).clamp(0, 1)
        >>> attacks.FunctionAttack(run_fgsm, eps=0.1)(model, images, labels).success_rate
        1.0
    """

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1", "l0")
    requires_gradients: ClassVar[bool] = False
    requires_scores: ClassVar[bool] = False

    function: Annotated[AttackFunction, "Maps (model, images, labels) to images."]
    eps: Annotated[
        float | Sequence[float] | Tensor | None,
        "The budget, in [0, 1] pixel units. Without it, distances are reported.",
    ] = None
    norm: BudgetNorm = field(default="linf", kw_only=True)
    batch_size: Annotated[int, "The maximum number of images per call.", Range(1)] = field(
        default=64, kw_only=True
    )
    name: Annotated[str | None, "The name in reports."] = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.eps is not None:
            validation.check_eps(self.eps, self.norm)
        if not callable(self.function) or isinstance(self.function, Attack | type):
            raise FeintError(
                "function must be a function from (model, images, labels) to images, not "
                f"{self.function!r}."
            )
        library = str(getattr(self.function, "__module__", "")).partition(".")[0]
        if library in _LIBRARY_EXAMPLES:
            raise FeintError(
                f"An attack of {library} must be called inside a function, such as `lambda model, "
                f"images, labels, eps: {_LIBRARY_EXAMPLES[library]}`."
            )
        if self.name is None:
            function = self.function.func if isinstance(self.function, partial) else self.function
            object.__setattr__(self, "name", getattr(function, "__name__", type(function).__name__))

    def get_threat_model(self) -> ThreatModel:
        return ThreatModel(self.eps, self.norm, minimize=self.eps is None)

    def get_settings(self) -> dict[str, Any]:
        # The prefix keeps a function that is named like one of Feint's attacks apart from it.
        return super().get_settings() | {"attack": f"function {self.name}", "function": self.name}

    @property
    def max_passes(self) -> int:
        return 100  # unknown; it only sizes the shards and advances the progress bar

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        keywords = self._select_keywords(self.eps, task.targets, task.mask)
        for name, value in {"targets": task.targets, "mask": task.mask}.items():
            if value is not None and name not in keywords:
                raise FeintError(
                    f"The call has {name}=, and {self.name} has no parameter named {name}."
                )
        try:
            inspect.signature(self.function).bind(None, None, None, **keywords)
        except TypeError as error:
            arguments = ", ".join(["model", "images", "labels", *keywords])
            raise FeintError(
                f"{self.name} cannot be called with ({arguments}): {error}."
            ) from error

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        batch_size = self.batch_size if driver.max_queries is None else 1
        starts, query_count = range(0, len(batch), batch_size), 0
        with driver.record_stage(str(self.name), len(batch), self.max_passes * len(starts), 1):
            for start in starts:
                rows = select_rows(batch, slice(start, start + batch_size))
                query_count += self._attack_rows(driver, rows)
            driver.quantize_failures(batch)
        if not query_count:
            driver.add_finding(
                f"{self.name} made no pass through the model that it was given. Passes through "
                "any other reference to the model are neither counted nor limited."
            )

    def _attack_rows(self, driver: SearchDriver, batch: Batch) -> int:
        """Call the function once, submit its feasible images, and return its query count."""
        clean, feasible_set = driver.clean_images[batch.index], batch.feasible_set
        eps = feasible_set.eps
        if feasible_set.is_quantized and self.norm != "linf":  # rounding has used part of it
            eps = eps + compute_norm(feasible_set.center - clean, self.norm)
        model = ModelProxy(driver, batch)
        try:
            images = self._call_function(driver, batch, model, eps)
        except QueryLimitReached:
            driver.mark_undecided(OUT_OF_QUERIES, batch.index)
            return model.requested_queries
        model.report_zero_gradients()
        is_feasible = torch.ones_like(batch.index, dtype=torch.bool)
        for violation, mask in _find_violations(images, clean, eps, feasible_set):
            if (mask := mask & is_feasible).any():
                reason = f"{self.name} returned an image {violation}"
                driver.mark_undecided(reason, batch.index[mask])
                warnings.warn(f"{reason}. Such images are discarded, and undecided.", stacklevel=2)
                is_feasible &= ~mask
        batch, images = select_rows((batch, images), is_feasible)
        if batch:
            driver.submit(batch, batch.feasible_set.project(images))
        return model.requested_queries

    def _call_function(
        self, driver: SearchDriver, batch: Batch, model: ModelProxy, eps: Tensor
    ) -> Tensor:
        clean, criterion = driver.clean_images[batch.index], batch.criterion
        # Copies, since the function may overwrite its arguments.
        targets, mask = (
            None if tensor is None else tensor.clone()
            for tensor in (criterion.targets, batch.feasible_set.mask)
        )
        budget: Tensor | float | None = None
        if self.eps is not None:
            declared = validation.check_eps(self.eps, self.norm)
            budget = eps.clone() if declared.ndim else float(declared)
        keywords = self._select_keywords(budget, targets, mask)
        with protect_model(driver, batch):
            output = self.function(model, clean.clone(), criterion.labels.clone(), **keywords)
        if not isinstance(output, Tensor | np.ndarray):
            raise FeintError(f"{self.name} must return images, not a {type(output).__name__}.")
        images = validation.convert_to_tensor("images", output)
        if images.shape != clean.shape or not images.is_floating_point():
            raise FeintError(
                f"{self.name} must return floating-point images of shape {tuple(clean.shape)}, not "
                f"{images.dtype} of shape {tuple(images.shape)}."
            )
        return images.to(clean)

    def _select_keywords(self, eps: Any, targets: Any, mask: Any) -> dict[str, Any]:
        """Return the given values for which the function has a parameter that is still unbound."""
        bound_names = self.function.keywords if isinstance(self.function, partial) else {}
        names = list(inspect.signature(self.function).parameters)[3:]
        return {
            name: value
            for name, value in {"eps": eps, "targets": targets, "mask": mask}.items()
            if value is not None and name in names and name not in bound_names
        }


def _find_violations(
    images: Tensor, clean: Tensor, eps: Tensor, feasible_set: FeasibleSet
) -> Iterator[tuple[str, Tensor]]:
    """Yield each kind of constraint violation, and a mask of the rows that have it."""

    def exceeds_round_off(projected: Tensor) -> Tensor:
        return compute_norm(projected - images, "linf") > _MAX_ROUND_OFF

    yield "with NaN or infinite values", ~images.isfinite().flatten(1).all(1)
    images, norm = images.nan_to_num(0, 0, 0), feasible_set.norm
    yield "outside [0, 1]", exceeds_round_off(images.clamp(0, 1))
    if feasible_set.mask is not None:
        yield (
            "that differs outside the mask",
            exceeds_round_off(images.where(feasible_set.mask, clean)),
        )
    if norm == "l0":
        yield "outside the budget", compute_norm(images - clean, norm) > eps
    else:
        ball = FeasibleSet.from_images(clean, eps, norm)
        yield "outside the budget", exceeds_round_off(ball.project(images.clone()))
