"""Evaluates a model at several budgets of one norm."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

from feint.core import validation
from feint.core.task import Classifier
from feint.engine.model import Model
from feint.errors import FeintError, check_choice
from feint.evaluation.presets import Effort
from feint.evaluation.report import Report
from feint.ops.norms import Norm, parse_norm
from feint.runs.runner import ExecutionOptions, evaluate, open_images
from feint.studies import directory
from feint.studies.sweep_report import SweepReport, format_budget_heading


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """`evaluate` at several budgets, as one of the `attacks` of a `Study`.

    Attributes:
        eps: The budgets, or a single one. They are stored as a sorted tuple.
        norm: Their norm, in any case.
        effort: Passed to `evaluate`.
        max_queries: Passed to `evaluate`. It applies to each budget.
        check_accuracy: Passed to `evaluate`.

    Example:
        >>> feint.Sweep(eps=[1.0, 0.5], norm="L2").eps
        (0.5, 1.0)
    """

    eps: Sequence[float]
    norm: Norm = "linf"
    effort: Effort = "standard"
    max_queries: int | None = None
    check_accuracy: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "norm", parse_norm(self.norm))
        object.__setattr__(self, "eps", _sort_budgets(self.eps, self.norm))
        check_choice("effort", self.effort, Effort)
        if self.max_queries is not None:
            validation.check_count("max_queries", self.max_queries)


def evaluate_sweep(
    model: Classifier,
    images: Any,
    labels: Any = None,
    *,
    eps: Sequence[float],
    norm: Norm = "linf",
    out: str | PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    **options: Any,
) -> SweepReport:
    """Measure the model's robust accuracy at each of several budgets.

    Each budget is a run of `evaluate`, from the largest to the smallest. An example within a small
    budget is also within a larger one, so a run skips the images that are robust at the previous
    budget. It skips none after a run with findings, such as gradient masking or a black-box model.

    Args:
        model: As for `evaluate`.
        images: As for `evaluate`.
        labels: As for `evaluate`.
        eps: The budgets, in any order. Each applies to all the images.
        norm: Their norm, in any case.
        out: A directory for `report.html`, `study.json` and a run directory per budget, such as
            `runs/Linf-4_255`. Repeating the call resumes it, also with more budgets.
        workers: As for `evaluate`.
        scheduler: As for `evaluate`.
        **options: The other keywords of `evaluate`.

    Returns:
        The report of each budget, and a table of them.

    Raises:
        FeintError: An argument is invalid, or `out` holds different runs.

    Example:
        >>> sweep = feint.evaluate_sweep(model, images, labels, eps=[0.01, 0.1], effort="quick")
        >>> sweep.reports[0.1].robust_accuracy <= sweep.reports[0.01].robust_accuracy
        True
    """
    names = [name for name in ("effort", "max_queries", "check_accuracy") if name in options]
    sweep = Sweep(eps=eps, norm=norm, **{name: options.pop(name) for name in names})
    execution = ExecutionOptions(workers=workers, scheduler=scheduler)
    images = open_images(images, model, options.get("goal"))  # once, since a DataLoader may shuffle
    model = model if isinstance(model, Model) else Model(model)
    if options.get("seed", 0) is None:
        options["seed"] = validation.check_seed(None)
    root, title = None if out is None else Path(out).expanduser(), "Budget sweep"
    paths = {
        budget: root / directory.RUNS_DIRECTORY_NAME / _format_directory_name(sweep, budget)
        for budget in sweep.eps
        if root is not None
    }
    lock = nullcontext() if root is None else directory.lock_study_directory(root, title)
    with lock, execution.connect() as client:
        report = run_sweep(sweep, model, images, labels, paths.get, scheduler=client, **options)
        if root is not None:
            headings = (format_budget_heading(budget, sweep.norm) for budget in paths)
            stored_runs = map(directory.load_finished_run, paths.values(), report.reports.values())
            runs = dict(zip(headings, stored_runs, strict=True))
            directory.write_results(root, title, runs, [report.table])
    return report


def run_sweep(
    sweep: Sweep,
    model: Model,
    images: Any,
    labels: Any,
    get_run_directory: Callable[[float], Path | None],
    **options: Any,
) -> SweepReport:
    """Evaluate the budgets in descending order. `options` go to `evaluate`."""
    reports: dict[float, Report] = {}
    larger_run = None
    for eps in reversed(sweep.eps):
        keywords: Mapping[str, Any] = vars(sweep) | {"eps": eps, "out": get_run_directory(eps)}
        larger_run = evaluate(model, images, labels, **keywords, **options, _larger_run=larger_run)
        reports[eps] = larger_run
    return SweepReport({eps: reports[eps] for eps in sweep.eps})


def _sort_budgets(eps: Any, norm: Norm) -> tuple[float, ...]:
    values = None if eps is None else validation.convert_to_tensor("eps", eps)
    if values is None or values.ndim > 1 or not values.numel():
        raise FeintError(f"A sweep needs a list of budgets, such as eps=[0.5, 1.0], not {eps!r}.")
    budgets = sorted(validation.check_eps(eps, norm).flatten().tolist())
    for first, second in pairwise(format_budget_heading(budget, norm) for budget in budgets):
        if first == second:
            raise FeintError(f"eps lists the budget {first} twice.")
    return tuple(budgets)


def _format_directory_name(sweep: Sweep, eps: float) -> str:
    return format_budget_heading(eps, sweep.norm).replace(" ", "-").replace("/", "_")
