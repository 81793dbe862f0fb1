"""The LaTeX paragraph that describes a run in a paper."""

from dataclasses import dataclass, field

from feint.attacks import REGISTRY
from feint.core.progress import AttackRecord, Stage
from feint.evaluation.report import TITLES, Rate, Report, describe_budget, describe_goal
from feint.report import method
from feint.report.export import escape_latex
from feint.report.references import FEINT_KEY, list_citation_keys
from feint.report.tables import ROBUSTNESS_METRICS, format_distance

_NORM_SYMBOLS = {"Linf": r"$\ell_\infty$", "L2": r"$\ell_2$", "L1": r"$\ell_1$", "L0": r"$\ell_0$"}
_QUERY_ATTACKS = ("hopskipjump", "rays", "square")  # whose steps are queries
_PLURALS = {"query": "queries"}
_REMEDIES = {
    "determinism": ("eot", "Gradients were averaged over the model's randomness"),
    "gradient_masking": ("bpda", "The backward pass bypassed the operations that mask gradients"),
}


@dataclass
class Paragraph:
    """The description of a run.

    Attributes:
        sentences: LaTeX source, in which all text from the run is escaped.
        citation_keys: The papers that `sentences` cite, apart from Feint.
    """

    sentences: list[str] = field(default_factory=list)
    citation_keys: list[str] = field(default_factory=list)

    def cite_method(self, name: str, norm: str) -> str:
        """Return a citation of the papers behind `name`, which is empty if there are none."""
        keys = list_citation_keys(name, norm)
        self.citation_keys += keys
        return rf"~\cite{{{','.join(keys)}}}" if keys else ""


def build_paragraph(report: Report, version: str) -> Paragraph:
    """Describe the threat model, attacks, diagnostics and results of a run by Feint `version`."""
    paragraph = Paragraph(_describe_setting(report, version))
    _add_attacks(paragraph, report)
    paragraph.sentences += map(escape_latex, method.list_search_notes(report))
    _add_diagnostics(paragraph, report)
    paragraph.sentences += _describe_results(report)
    return paragraph


def _describe_setting(report: Report, version: str) -> list[str]:
    config = report.result.config
    software = rf"Feint {escape_latex(version)}~\cite{{{FEINT_KEY}}}"
    if effort := config.attack_settings.get("effort"):
        software += f" at {escape_latex(str(effort))} effort"
    threat = escape_latex(f"{describe_goal(config).lower()}, {describe_budget(config)}")
    for name, symbol in _NORM_SYMBOLS.items():
        threat = threat.replace(name, symbol)
    shape = r" \times ".join(escape_latex(str(size)) for size in config.image_shape)
    space = f"the ${shape}$ input"
    if config.threat_model.space == "source":
        space = "each 8-bit source file before resizing and cropping, with values"
    access = f"access to the model's {escape_latex(config.model.access)}"
    if config.max_queries is not None:
        access += f" and at most {config.max_queries:,} queries per image"
    return [
        f"We {'attacked' if config.attack_name else 'evaluated'} the model on "
        f"{_format_count(len(report.result), 'image')} with {software}.",
        f"The threat model was: {threat}, on {space} in $[0, 1]$, with {access}.",
    ]


def _add_attacks(paragraph: Paragraph, report: Report) -> None:
    config = report.result.config
    norm = config.threat_model.norm
    stages = [s for s in method.list_stages(report) if s.name not in method.DIAGNOSTIC_STAGES]
    if len(stages) > 1 and config.attack_name:
        ensemble = AttackRecord(config.attack_name)
        citation = paragraph.cite_method(ensemble.attack, norm)
        title = escape_latex(method.get_attack_title(ensemble))
        paragraph.sentences.append(f"The attack was {title}{citation}.")
    descriptions = []
    for stage in stages:
        # A stage that ran repeatedly has counted an image each time.
        image_count = min(stage.attacked, len(report.result)) if len(stages) > 1 else None
        descriptions.append(_describe_stage(paragraph, stage, norm, image_count))
    if len(stages) > 1:
        introduction = "We took the per-image worst case over these stages:"
        paragraph.sentences += [introduction, *(f"{text};" for text in descriptions[:-1])]
        paragraph.sentences.append(f"and {descriptions[-1]}.")
    elif stages:
        paragraph.sentences.append(f"The attack was {descriptions[0]}.")
    attacks = {attack.attack for stage in stages for attack in stage.attacks}
    if attacks & {"multitargetpgd", "radius_search"}:
        paragraph.sentences.append(
            "Feint's own PGD stages extend the MultiTargeted attack"
            f"{paragraph.cite_method('multitargetpgd', norm)} with annealed surrogate gradients, "
            "and stop a run that is not projected to reach the decision boundary."
        )


def _describe_stage(paragraph: Paragraph, stage: Stage, norm: str, image_count: int | None) -> str:
    """Return the stage's name, followed by its attacks' settings and any `image_count`."""
    citations, descriptions = {}, []
    for attack in stage.attacks:
        title, loss = method.get_attack_title(attack), method.get_loss_title(attack)
        parts = [f"{loss} loss"] if loss else []
        if attack.attack != "multitargetpgd":  # `_add_attacks` relates that one to its paper
            citations[attack.attack] = paragraph.cite_method(attack.attack, norm)
            if attack.attack in REGISTRY and title.lower() not in stage.name.lower():
                parts.insert(0, title)
        step_noun = "query" if attack.attack in _QUERY_ATTACKS else "step"
        limits = {step_noun: attack.steps, "restart": attack.restarts, "target": attack.targets}
        counts = [
            _format_count(count, noun)
            for noun, count in limits.items()
            if isinstance(count, int) and (noun, count) != ("restart", 1)
        ]
        parts += [f"up to {', '.join(counts)}"] if counts else []
        descriptions.append(escape_latex(", ".join(parts)))
    if image_count is not None:
        descriptions.append(f"at most {_format_count(image_count, 'image')}")
    details = "; ".join(filter(None, descriptions))
    name = escape_latex(stage.name) + "".join(citations.values())
    return name + (f" ({details})" if details else "")


def _add_diagnostics(paragraph: Paragraph, report: Report) -> None:
    config = report.result.config
    for outcome, verb in (("passed", "passed"), ("failed", "failed"), ("skipped", "were skipped")):
        rows = (row for row in method.list_diagnostics(report) if row[1] == outcome)
        if titles := ", ".join(title.lower() for title, *_ in rows):
            paragraph.sentences.append(f"These diagnostics {verb}: {titles}.")
    for name, (remedy, sentence) in _REMEDIES.items():
        if report.diagnostics.get(name) == "failed":
            citation = paragraph.cite_method(remedy, config.threat_model.norm)
            paragraph.sentences.append(f"{sentence}{citation}.")
    if config.vote_draws:
        paragraph.sentences.append(f"Each prediction is a vote over {config.vote_draws:,} draws.")


def _describe_results(report: Report) -> list[str]:
    norm, rates = report.result.config.threat_model.norm, report.rates
    sentences = []
    for name in ("clean_accuracy", *ROBUSTNESS_METRICS):
        if name in rates and rates[name].total:
            sentences.append(f"{TITLES[name]} was {_format_rate(rates[name])}.")
    if (median := report.median_distance) is not None:
        sentences.append(
            "The median distance to the nearest example found, over the correctly classified "
            f"images, was {format_distance(median, norm)}."
        )
    if report.unresolved_count:
        sentences.append(
            "The run was not conclusive: undecided images and errors, which were not counted as "
            f"robust, numbered {report.unresolved_count:,}."
        )
    elif report.robust_accuracy is not None and report.conclusive:
        sentences.append("This is an empirical upper bound, which a stronger attack may lower.")
    return [escape_latex(sentence) for sentence in sentences]


def _format_rate(rate: Rate) -> str:
    low, high = rate.interval
    interval = f"95% Clopper-Pearson interval {low:.1%} to {high:.1%}"
    return f"{rate.fraction:.1%} ({rate.count:,} of {rate.total:,}; {interval})"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else _PLURALS.get(noun, f'{noun}s')}"
