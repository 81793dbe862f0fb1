"""The metrics of one run as a single table, for export."""

from feint.core.result import Status
from feint.evaluation.report import TITLES, Report
from feint.report.export import Cell
from feint.report.tables import Table

_BUDGET_DECILES = (1, 3, 5, 7, 9)


def build_metric_table(report: Report) -> Table:
    """Tabulate a run's metrics, as `feint report --format` prints them.

    Args:
        report: The return value of `evaluate` or `run_attack`, or the `report` of a stored run.

    Returns:
        A row for each rate, and for the numbers of undecided images and of errors. The note states
        the threat model, and the findings and warnings of the run.

    Example:
        >>> report = feint.run_attack(attacks.FGSM(eps=0), model, images, labels)
        >>> feint.report.build_metric_table(report).rows[-1]
        ('Errors', 0)
    """
    rows: list[tuple[str, Cell]] = [(title, rate) for _, title, rate in report.list_titled_rates()]
    if report.median_distance is not None:
        rows.append((report.median_distance_title, report.median_distance))
        rows += [(f"Robust at {eps:g}", report.accuracy_at(eps)) for eps in select_budgets(report)]
    for queries, rate in report.success_by_queries.items():
        rows.append((f"{TITLES['success_rate']} within {queries:,} queries", rate))
    rows.append(("Undecided images", report.result.count(Status.UNDECIDED)))
    rows.append(("Errors", report.result.count(Status.ERROR)))

    config = report.result.config
    notes = [report.threat, *report.findings, *(f"Warning: {text}" for text in report.warnings)]
    if report.unresolved_count:
        notes.append("Not conclusive: undecided images and errors are not counted as robust.")
    title = f"{config.attack_name or 'Evaluation'} on {config.model.name}"
    return Table(title, " ".join(notes), ("Metric", "Value"), rows)


def select_budgets(report: Report) -> list[float]:
    """Return a few rounded budgets that span the distances of a minimum-norm run."""
    distances = report.curve[0][1:].tolist() or [1.0]
    return sorted({float(f"{distances[len(distances) * n // 10]:.2g}") for n in _BUDGET_DECILES})
