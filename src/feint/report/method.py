"""The tables of a page's method section, from the stages and diagnostics that a run recorded."""

from dataclasses import replace

from feint.attacks import REGISTRY
from feint.core.progress import AttackRecord, Stage
from feint.core.result import Status
from feint.evaluation.nested_budgets import list_model_findings
from feint.evaluation.report import Report
from feint.report.tables import Cell, Table

DIAGNOSTICS = {
    "determinism": ("Determinism", "the same image gives the same scores in every pass."),
    "saturation": ("Softmax saturation", "the model returns no probability of exactly 0."),
    "score_postprocessing": (
        "Score post-processing",
        "no nonlinear, order-preserving function distorts the logits of the classifier head.",
    ),
    "gradient_masking": (
        "Gradient masking",
        "bypassing rounding, detached branches or preprocessing gives no better gradient.",
    ),
    "gradient_progress": ("Gradient progress", "the gradient search progresses on every image."),
    "gradient_check": (
        "Finite differences",
        "the gradient predicts finite differences, and resembles the gradient at a nearby point.",
    ),
    "black_box_comparison": (
        "Black-box comparison",
        "Square does not compete with the gradient search on a sample of the remaining images.",
    ),
    "convergence": (
        "Convergence",
        "at the black-box search's final rate of progress, more queries would break no image.",
    ),
    "score_monotonicity": (
        "Score monotonicity",
        "scaling up the best perturbation does not move the scores away from the boundary.",
    ),
}
"""The title of each diagnostic and the condition under which it passes, by its stored name."""

DIAGNOSTIC_STAGES = ("Diagnostics", "Gradient check")
"""The stages that run no attack."""

_ATTACK_TITLES = {
    **{name: attack.__name__ for name, attack in REGISTRY.items()},
    "quantized_pgd": "PGD on 8-bit values",
    "multiplier_search": "PGD with the method of multipliers",
    "radius_search": "PGD with an adaptive radius",
}
_LOSS_TITLES = {"ce": "cross-entropy", "dlr": "DLR", "kl": "KL divergence"}
_NO_VALUE = "\N{EN DASH}"


def get_attack_title(attack: AttackRecord) -> str:
    return _ATTACK_TITLES.get(attack.attack, attack.attack)


def get_loss_title(attack: AttackRecord) -> str | None:
    return attack.loss and _LOSS_TITLES.get(attack.loss, attack.loss)


def list_stages(report: Report) -> list[Stage]:
    """Return the stages that ran. A single attack that recorded none is one, with its settings."""
    result, stages = report.result, report.stages
    if result.config.attack_name and len(stages) <= 1 and not any(s.attacks for s in stages):
        attack = AttackRecord.from_settings(result.config.attack_settings)
        counts = int(result.correct.sum()), result.count(Status.BROKEN), int(result.queries.sum())
        stage = stages[0] if stages else Stage(get_attack_title(attack), *counts)
        return [replace(stage, attacks=(attack,))]
    return [stage for stage in stages if stage.attacked or stage.queries]


def build_attack_table(report: Report) -> Table:
    """Tabulate each stage, with a row for each of its attacks. Unrecorded columns are omitted."""
    rows: list[list[Cell]] = []
    for stage in list_stages(report):
        is_diagnostic = stage.name in DIAGNOSTIC_STAGES and not stage.attacked
        seconds = f"{stage.seconds:,.1f}" if report.stages else None
        totals: list[Cell] = [None if is_diagnostic else stage.attacked, stage.broken]
        totals += [stage.queries, seconds]
        settings: list[list[Cell]] = [
            [get_attack_title(item), get_loss_title(item), item.steps, item.restarts, item.targets]
            for item in stage.attacks
        ] or [[None] * 5]
        rows.append([stage.name, *settings[0], *totals])
        rows += [["", *cells, *[""] * len(totals)] for cells in settings[1:]]
    columns = ["Stage", "Attack", "Loss", "Steps", "Restarts", "Targets"]
    columns += ["Images", "Successful", "Passes", "Seconds"]
    indices = [i for i in range(len(columns)) if any(row[i] not in (None, "") for row in rows)]
    note = "Passes are summed over the images."
    if any(columns[index] == "Steps" for index in indices):
        note = (
            "Steps, restarts and targets are limits for one image, which may stop earlier. A "
            f"black-box attack's steps are queries. {note}"
        )
    if len(rows) > 1:
        note += " Each stage continues from the earlier ones, so the rows are not a ranking."
    if rows and not any(stage.attacks for stage in list_stages(report)):
        note += " This run did not record the settings of its stages."
    cells = [[_NO_VALUE if row[i] is None else row[i] for i in indices] for row in rows]
    return Table("Attacks", note if rows else "", [columns[i] for i in indices], cells)


def list_search_notes(report: Report) -> list[str]:
    """Return the findings that describe the search, and not the model."""
    model_findings = list_model_findings(report)
    return [finding for finding in report.findings if finding not in model_findings]


def list_diagnostics(report: Report) -> list[tuple[str, str, str]]:
    """Return the title, the outcome and the pass condition of each recorded diagnostic."""
    return [
        (title, report.diagnostics[name], condition)
        for name, (title, condition) in DIAGNOSTICS.items()
        if name in report.diagnostics
    ]
