"""The results of sweeps, and their tables."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from feint.core.result import Status
from feint.evaluation.report import TITLES, Rate, Report, format_budget
from feint.report.tables import Cell, Table, format_norm, get_robustness_metric


@dataclass(frozen=True, repr=False)
class SweepReport:
    """The results of `evaluate_sweep`.

    Attributes:
        reports: The report of each budget, by `eps` in ascending order.

    Example:
        >>> sweep = feint.evaluate_sweep(model, images, labels, eps=[0.01, 0.1], effort="quick")
        >>> sweep.table.columns[:3]
        ['Budget', 'Clean accuracy', 'Robust accuracy']
    """

    reports: Mapping[float, Report]

    def get_robust_range(self, eps: float) -> tuple[Rate, Rate]:
        """Return the rate of robust images at `eps`, without and with the unresolved images.

        An image that is broken at a smaller budget counts as broken, even if the search at `eps`
        failed on it. The two rates are equal if the run is conclusive.
        """
        result = self.reports[eps].result
        statuses = [run.result.status for budget, run in self.reports.items() if budget <= eps]
        is_unbroken = (np.stack(statuses) != Status.BROKEN).all(0)
        robust_count = int((result.robust.cpu().numpy() & is_unbroken).sum())
        unresolved_count = int(((result.reason != "") & is_unbroken).sum())
        return Rate(robust_count, len(result)), Rate(robust_count + unresolved_count, len(result))

    @property
    def table(self) -> Table:
        """A row for each budget, with the rates of `get_robust_range` and the model passes."""
        first = next(iter(self.reports.values()))
        clean_names = [name for name in first.rates if name == "clean_accuracy"]
        norm, rows, notes = first.result.config.threat_model.norm, [], []
        for eps, report in self.reports.items():
            heading = format_budget_heading(eps, norm)
            lower, upper = self.get_robust_range(eps)
            clean_rates = [report.rates[name] for name in clean_names]
            pass_count = int(report.result.queries.sum())
            cells: list[Cell] = [*clean_rates, lower, upper.count - lower.count, pass_count]
            rows.append([heading, *cells])
            notes += _list_caveats(heading, self, eps)
        titles = [TITLES[name] for name in (*clean_names, get_robustness_metric(first))]
        columns = ["Budget", *titles, "Unresolved", "Queries"]
        return Table(f"{titles[-1]} by budget", " ".join(notes), columns, rows)

    def __repr__(self) -> str:
        return self.table.export("markdown")


def format_budget_heading(eps: float, norm: str) -> str:
    """Return a norm and a budget as a paper writes them: "Linf 4/255", but "Linf 0.1"."""
    budget = f"{eps:g}" if round(eps, 3) == eps else format_budget(eps, norm)
    return f"{format_norm(norm)} {budget}"


def build_robustness_table(cells: Mapping[str, Mapping[str, tuple[SweepReport, float]]]) -> Table:
    """Tabulate the robust accuracy of several models.

    Args:
        cells: By model and then by column heading, a sweep and one of its budgets.
    """
    headings = list(dict.fromkeys(heading for row in cells.values() for heading in row))
    rows, notes = [], ["The fraction of images that stay correctly classified under every attack."]
    for model, row in cells.items():
        rates = {heading: sweep.get_robust_range(eps)[0] for heading, (sweep, eps) in row.items()}
        sweep, eps = next(iter(row.values()))
        rows.append([model, sweep.reports[eps].rates["clean_accuracy"], *map(rates.get, headings)])
        for heading, (sweep, eps) in row.items():
            notes += _list_caveats(f"{model} at {heading}", sweep, eps)
    return Table(TITLES["robust_accuracy"], " ".join(notes), ["Model", "Clean", *headings], rows)


def _list_caveats(subject: str, sweep: SweepReport, eps: float) -> list[str]:
    """Return a sentence if the cell is the lower end of a range, and one if its run differs."""
    (lower, upper), sentences = sweep.get_robust_range(eps), []
    if upper != lower:
        sentences.append(
            f"{subject} is not conclusive: with {upper.count - lower.count:,} undecided image(s) "
            f"or error(s) counted as robust, it is {upper.fraction:.1%}."
        )
    if missed_count := int(sweep.reports[eps].result.robust.sum()) - lower.count:
        sentences.append(
            f"{subject} excludes {missed_count:,} image(s) that its own run counts as robust, "
            "because a smaller budget has an example for them."
        )
    return sentences
