"""The metrics of a run, with their confidence intervals."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from feint.core.config import RunConfig
from feint.core.criteria import Goal
from feint.core.progress import Outcome, Stage, merge_diagnostics
from feint.core.result import Result, Status, join_results
from feint.core.vector_goal import VectorGoal
from feint.errors import FeintError
from feint.ops.quantization import LEVELS, LEVELS_16_BIT

if TYPE_CHECKING:
    from pandas import DataFrame

TITLES = {
    "clean_accuracy": "Clean accuracy",
    "robust_accuracy": "Robust accuracy",
    "accuracy_under_attack": "Accuracy under attack",
    "prediction_stability": "Prediction stability",
    "success_rate": "Attack success",
    "eight_bit_rate": "Still adversarial as an 8-bit PNG",
}
LOWER_END_TITLE = "Robust accuracy, lower endpoint"
UPPER_END_TITLE = "Robust accuracy, upper endpoint (an upper bound)"

_NORM_NAMES = {"linf": "Linf", "l2": "L2", "l1": "L1", "l0": "L0", "l0_values": "L0 (values)"}
_TAIL_PROBABILITY = 0.025
_QUERY_THRESHOLDS = [digit * 10**exponent for exponent in range(1, 9) for digit in (1, 3)]


@dataclass(frozen=True)
class Rate:
    """A count out of a total, with its confidence interval.

    Attributes:
        count: The number of images that meet a condition.
        total: The number of images considered.

    Example:
        >>> print(Rate(0, 10))
        0 of 10, 0.0% (0.0% to 30.8%)
    """

    count: int
    total: int

    @property
    def fraction(self) -> float:
        """`count / total`, or NaN if `total` is 0."""
        return self.count / self.total if self.total else float("nan")

    @property
    def interval(self) -> tuple[float, float]:
        """The exact (Clopper-Pearson) 95% confidence interval."""
        from scipy.special import betaincinv  # slow to import, and only reports need it

        successes, failures = self.count, self.total - self.count
        return (
            float(betaincinv(successes, failures + 1, _TAIL_PROBABILITY)) if successes else 0.0,
            float(betaincinv(successes + 1, failures, 1 - _TAIL_PROBABILITY)) if failures else 1.0,
        )

    def __str__(self) -> str:
        if not self.total:
            return "0 of 0"
        low, high = self.interval
        return f"{self.count} of {self.total}, {self.fraction:.1%} ({low:.1%} to {high:.1%})"


@dataclass(frozen=True, repr=False)
class Report:
    """The metrics of a `Result`. Undecided images and errors never count as robust.

    Attributes:
        result: The outcome for each image.
        stages: The outcome and the cost of each stage of the search.
        findings: What the diagnostics found, and how the search was adapted.
        warnings: The warnings of the run, and of loading its model and its images.
        stored_count: The number of images whose results were read from the run directory.
        backends: Each distinct backend that ran the model, with the reason for any fallback.
        diagnostics: The outcome of each diagnostic, by name: `"failed"` if it failed in any shard,
            `"skipped"` if it ran in none, and otherwise `"passed"`.

    Example:
        >>> report = feint.Report(attacks.PGD(eps=8 / 255)(model, images, labels))
        >>> report.rates["accuracy_under_attack"].total
        8
    """

    result: Result
    stages: tuple[Stage, ...] = ()
    findings: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    stored_count: int = 0
    backends: tuple[str, ...] = ()
    diagnostics: Mapping[str, Outcome] = field(default_factory=dict)

    @property
    def stored_notice(self) -> str | None:
        """A sentence that says which results are stored ones. None if all were computed."""
        if not self.stored_count:
            return None
        if self.stored_count == len(self.result):
            return "This is a stored result, read from the run directory: no attack ran again."
        return (
            f"Resumed: {self.stored_count:,} of {len(self.result):,} images have a stored result, "
            "read from the run directory."
        )

    @property
    def rates(self) -> dict[str, Rate]:
        """Each metric that applies to this run, by its key in `summary.json`."""
        result, config = self.result, self.result.config
        correct_count, broken_count = int(result.correct.sum()), result.count(Status.BROKEN)
        rates = {"clean_accuracy": Rate(correct_count, len(result))} if config.is_labeled else {}
        if not config.is_labeled:
            robust_name = "prediction_stability"
        elif config.run_kind == "evaluation" and not (config.is_targeted or config.goal.margin):
            robust_name = "robust_accuracy"
        else:
            robust_name = "accuracy_under_attack"
        if not self.is_minimal:  # without a bound, no image is robust
            rates[robust_name] = Rate(int(result.robust.sum()), len(result))
        rates["success_rate"] = Rate(broken_count, correct_count)
        if config.threat_model.quantization_levels != LEVELS_16_BIT:
            is_8_bit_example = result.on_grid & result.success & result.correct
            rates["eight_bit_rate"] = Rate(int(is_8_bit_example.sum()), broken_count)
        return rates

    @property
    def clean_accuracy(self) -> float | None:
        """The accuracy on the clean images. None without labels."""
        return self._get_fraction("clean_accuracy")

    @property
    def robust_accuracy(self) -> float | None:
        """The lower end of `robust_accuracy_range`.

        None unless the run is an untargeted evaluation with labels and a budget, and no margin.
        """
        return self._get_fraction("robust_accuracy")

    @property
    def robust_accuracy_range(self) -> tuple[float, float] | None:
        """`robust_accuracy`, and the same with undecided images and errors counted as robust.

        Only the upper end is an upper bound. The two are equal in a conclusive run.
        """
        lower = self.rates.get("robust_accuracy")
        return None if lower is None else (lower.fraction, self.add_unresolved(lower).fraction)

    @property
    def accuracy_under_attack(self) -> float | None:
        """The counterpart of `robust_accuracy` for a single attack, a target or a margin."""
        return self._get_fraction("accuracy_under_attack")

    @property
    def prediction_stability(self) -> float | None:
        """The counterpart of `robust_accuracy` for a run without labels."""
        return self._get_fraction("prediction_stability")

    @property
    def unresolved_count(self) -> int:
        """The number of undecided images and errors."""
        return self.result.count(Status.UNDECIDED) + self.result.count(Status.ERROR)

    @property
    def conclusive(self) -> bool:
        """Whether the run has images, and none is undecided or an error."""
        return len(self.result) > 0 and not self.unresolved_count

    def add_unresolved(self, rate: Rate) -> Rate:
        """Return `rate` with the undecided images and errors added to its count."""
        return Rate(rate.count + self.unresolved_count, rate.total)

    def list_titled_rates(self) -> list[tuple[str, str, Rate]]:
        """Return each rate's key, title and value, with both ends of a robust accuracy range."""
        rows = []
        for name, rate in self.rates.items():
            if name != "robust_accuracy":
                rows.append((name, TITLES[name], rate))
            elif self.unresolved_count:
                rows.append((name, LOWER_END_TITLE, rate))
                rows.append((name, UPPER_END_TITLE, self.add_unresolved(rate)))
            else:
                rows.append((name, f"{TITLES[name]} (an upper bound)", rate))
        return rows

    @property
    def is_minimal(self) -> bool:
        """Whether the run searched for each image's minimum perturbation."""
        return self.result.config.threat_model.minimize

    @property
    def median_distance(self) -> float | None:
        """The median over the initially correct images, where a failure is infinite.

        None unless `is_minimal`.
        """
        distances = self.result.distance[self.result.correct]
        return float(distances.median()) if self.is_minimal and len(distances) else None

    @property
    def median_distance_title(self) -> str:
        """The title of `median_distance`, which is no upper bound if it omits an error."""
        return "Median distance" + " (an upper bound)" * (not self.result.count(Status.ERROR))

    def accuracy_at(self, eps: float) -> Rate:
        """Return the rate of images that are correct, decided, and have no example within `eps`.

        Raises:
            FeintError: The run had a budget.

        Example:
            >>> report = feint.Report(attacks.DDN(steps=10)(model, images, labels))
            >>> report.accuracy_at(0.5).count <= report.accuracy_at(0.1).count
            True
        """
        return Rate(int((self._get_decided_distances() > eps).sum()), len(self.result))

    @property
    def curve(self) -> tuple[Tensor, Tensor]:
        """The budgets at which accuracy decreases, starting at 0, and the accuracy at each."""
        distances = self._get_decided_distances().sort().values
        budgets = torch.cat([distances.new_zeros(1), distances[distances.isfinite()]]).unique()
        robust_counts = len(distances) - torch.searchsorted(distances, budgets, right=True)
        return budgets, robust_counts / len(self.result)

    def success_within(self, queries: int) -> Rate:
        """Return the rate of initially correct images broken with at most `queries` each."""
        result = self.result
        is_broken = result.correct & result.success & (result.queries <= queries)
        return Rate(int(is_broken.sum()), int(result.correct.sum()))

    @property
    def success_by_queries(self) -> dict[int, Rate]:
        """`success_within` at 10, 30, 100 and so on, for a black-box model. Otherwise empty."""
        if self.result.config.model.access == "gradients" or self.is_minimal or not self.result:
            return {}
        max_queries = int(self.result.queries.max())
        thresholds = [count for count in _QUERY_THRESHOLDS if count < max_queries]
        return {count: self.success_within(count) for count in [*thresholds, max_queries]}

    @property
    def threat(self) -> str:
        """The threat model as a sentence. Stored runs are verified against its exact text."""
        config = self.result.config
        return format_threat(describe_goal(config), describe_budget(config), [config])

    def doubts(self) -> dict[str, int]:
        """Return the number of undecided images and errors, by status and reason."""
        outcomes = zip(self.result.status, self.result.reason, strict=True)
        keys = [f"{status}: {reason.partition(':')[0]}" for status, reason in outcomes if reason]
        return dict(Counter(keys))

    def to_dataframe(self) -> "DataFrame":
        """Return `result.to_dataframe()`, which has a row per image."""
        return self.result.to_dataframe()

    def __repr__(self) -> str:
        lines = [f"{title}: {rate}" for _, title, rate in self.list_titled_rates()]
        if self.median_distance is not None:
            lines.append(f"{self.median_distance_title}: {self.median_distance:.4g}")
        lines += [f"{count} {reason}" for reason, count in self.doubts().items()]
        lines += [*self.findings, *(f"Warning: {message}" for message in self.warnings)]
        return "\n".join(filter(None, [self.threat, *lines, self.stored_notice]))

    def _repr_html_(self) -> str:
        from feint.report.pages import render_notebook_html  # that module imports this one

        return render_notebook_html(self)

    def _get_fraction(self, name: str) -> float | None:
        rate = self.rates.get(name)
        return None if rate is None else rate.fraction

    def _get_decided_distances(self) -> Tensor:
        if not self.is_minimal:
            raise FeintError("Accuracy against eps needs an evaluation without an eps.")
        result = self.result
        is_decided = torch.from_numpy(result.reason == "").to(result.correct.device)
        return result.distance[result.correct & is_decided].cpu()


def join_reports(reports: Sequence[Report], shards: Sequence[Tensor]) -> Report:
    """Merge the reports of several shards, given the image indices of each."""
    stages: dict[str, Stage] = {}
    for stage in (stage for report in reports for stage in report.stages):
        stages[stage.name] = stages.get(stage.name, Stage(stage.name)) + stage
    distinct_texts: dict[str, Any] = {
        name: tuple(dict.fromkeys(text for report in reports for text in getattr(report, name)))
        for name in ("findings", "warnings", "backends")
    }
    return Report(
        join_results([report.result for report in reports], shards),
        tuple(stages.values()),
        stored_count=sum(report.stored_count for report in reports),
        diagnostics=merge_diagnostics(report.diagnostics for report in reports),
        **distinct_texts,
    )


def describe_goal(config: RunConfig) -> str:
    goal = "Targeted" if config.is_targeted else "Untargeted"
    if config.goal.top_k > 1:
        goal += f", top-{config.goal.top_k}"
    if isinstance(config.goal, VectorGoal):
        goal = config.goal.describe(config.is_targeted)
    elif type(config.goal) is not Goal:
        goal += f", by the criterion of {type(config.goal).__name__}"
    if config.goal.margin:
        goal += f", by a margin of {config.goal.margin:g}"
    return goal


def describe_budget(config: RunConfig) -> str:
    norm, eps = _NORM_NAMES[config.threat_model.norm], config.threat_model.eps
    if eps is not None:
        limit = f"{norm} budget {format_budget(eps, config.threat_model.norm)}"
    elif config.threat_model.minimize:
        limit = f"the smallest change in {norm}"
    else:
        limit = "with no Lp budget"
    return limit + " inside a mask" * config.is_masked


def format_threat(goal: str, budget: str, configs: Sequence[RunConfig]) -> str:
    if all(config.threat_model.space == "source" for config in configs):
        return f"{goal}, {budget}, on each 8-bit source file, before any resizing and cropping."
    image_shapes = dict.fromkeys(config.image_shape for config in configs)
    shapes = " or ".join("x".join(map(str, shape)) for shape in image_shapes)
    return (
        f"{goal}, {budget}, on the {shapes} image that the model sees, after any resizing and "
        "cropping."
    )


def format_budget(eps: Any, norm: str) -> str:
    if isinstance(eps, list):
        return "per image"
    levels = eps * LEVELS
    is_quarter_level = 0 < levels < 64 and abs(levels * 4 - round(levels * 4)) < 1e-4
    return f"{levels:.4g}/255" if is_quarter_level and norm == "linf" else f"{eps:g}"
