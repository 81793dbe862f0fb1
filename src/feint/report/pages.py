"""Renders the `report.html` of a run or a study, and the notebook view of a result."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import islice
from numbers import Integral
from os import PathLike, fsencode
from os.path import relpath
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from feint.core.files import write_atomically
from feint.core.result import Result, Status
from feint.evaluation.nested_budgets import list_model_findings
from feint.evaluation.report import TITLES, Rate, Report
from feint.io.formatting import escape_unprintable
from feint.io.run_reader import StoredRun
from feint.report import layout, method
from feint.report import tables as run_tables
from feint.report.charts import build_accuracy_curve, lay_out_boxes
from feint.report.gallery import GalleryLimits, build_gallery
from feint.report.paragraph import Paragraph, build_paragraph
from feint.report.references import format_bibtex
from feint.report.tables import Table

PAGE_FILE_NAME = "report.html"

_MAX_PAGE_BYTES = 4_900_000
_MAX_IMAGE_BYTES = 3_600_000
_MAX_ROWS = 1000
_MAX_GALLERIES = 100
_MAX_TEXT_LENGTH = 2000
_MAX_LISTED_VALUES = 8
_MAX_TITLE_LENGTH = 60
_NOTEBOOK_LIMITS = GalleryLimits(3, 1, byte_count=500_000)  # a notebook file stores every output
_NORMALIZATION_KEYS = ("mean", "std", "input_range", "layout", "channel_order")
_KEYS_WITH_OWN_ROW = ("model", "data", "preprocessing", "seed", *_NORMALIZATION_KEYS)


def write_page(run: StoredRun) -> Path:
    """Write `report.html` into a run's directory, replacing any existing one.

    The page is a single file of under 5 MB, with no script and no network request.

    Args:
        run: A finished run, from `load_run`.

    Returns:
        The path of the page.

    Example:
        >>> attacks.FGSM(eps=0.1)(model, images, labels).save("run")
        >>> feint.report.write_page(feint.load_run("run")).name
        'report.html'
    """
    report, curve = run.report, build_accuracy_curve(run.report)
    budgets, (paragraphs, bibtex) = curve.axis.ticks if curve else (), _describe_runs([run])
    context = {
        "title": _format_title(run),
        "paragraph": paragraphs[0],
        "bibtex": bibtex,
        "report": report,
        "curve": curve,
        "budget_table": run_tables.build_budget_table(report, budgets),
        "unresolved_table": run_tables.build_unresolved_table(run),
        "class_table": run_tables.build_class_table(run),
        "query_table": run_tables.build_query_table(report),
        "provenance": _format_provenance(run.summary),
    }

    def render_page(scale: float) -> str:
        gallery = build_gallery(run, GalleryLimits(6, 2, int(_MAX_IMAGE_BYTES * scale)))
        return render_template("run", gallery=gallery, max_rows=int(_MAX_ROWS * scale), **context)

    return _write_within_size_limit(run.path / PAGE_FILE_NAME, render_page)


def write_study_page(
    folder: str | PathLike[str], title: str, runs: Mapping[str, StoredRun], tables: Sequence[Table]
) -> Path:
    """Write a `report.html` that compares several runs and links to their pages.

    Args:
        folder: The output directory.
        title: The page's heading.
        runs: Finished runs, by the name that the page gives each.
        tables: Additional tables, shown after the comparison. One titled "Robust accuracy"
            precedes it.

    Returns:
        The path of the page.

    Example:
        >>> attacks.FGSM(eps=0.1)(model, images, labels).save("study/fgsm")
        >>> runs = {"FGSM": feint.load_run("study/fgsm")}
        >>> feint.report.write_study_page("study", "One attack", runs, []).name
        'report.html'
    """
    directory = Path(folder).expanduser()
    reports = {name: run.report for name, run in runs.items()}
    comparison = run_tables.build_comparison_table(reports)
    main_tables = [table for table in tables if table.title == TITLES["robust_accuracy"]]
    context = {
        "title": title,
        "reports": reports,
        "result_tables": [*main_tables, comparison],
        "tables": [table for table in tables if table.title != TITLES["robust_accuracy"]],
    }
    threat = run_tables.describe_common_threat(reports) if reports else ""

    def render_page(scale: float) -> str:
        max_rows, sections = int(_MAX_ROWS * scale), []
        shown_runs = list(islice(runs.items(), int(_MAX_GALLERIES * scale)))
        paragraphs, bibtex = _describe_runs([run for _, run in shown_runs])
        for (name, run), paragraph in zip(shown_runs, paragraphs, strict=True):
            limits = GalleryLimits(3, 1, int(_MAX_IMAGE_BYTES * scale / len(shown_runs)))
            gallery, provenance = build_gallery(run, limits), _format_provenance(run.summary)
            link = quote(fsencode(Path(relpath(run.path / PAGE_FILE_NAME, directory)).as_posix()))
            sections.append((name, link, gallery, provenance, paragraph))
        return render_template(
            "study", threat=threat, bibtex=bibtex, sections=sections, max_rows=max_rows, **context
        )

    return _write_within_size_limit(directory / PAGE_FILE_NAME, render_page)


def render_notebook_html(source: Report | Result) -> str:
    report = source if isinstance(source, Report) else Report(source)
    curve, gallery = build_accuracy_curve(report), build_gallery(report.result, _NOTEBOOK_LIMITS)
    return render_template("notebook", report=report, curve=curve, gallery=gallery)


def _write_within_size_limit(path: Path, render_page: Callable[[float], str]) -> Path:
    """Halve the scale that `render_page` applies to its row and image limits until it fits."""
    scale = 1.0
    while len(content := render_page(scale).encode()) > _MAX_PAGE_BYTES and scale * _MAX_ROWS >= 1:
        scale /= 2
    write_atomically(path, content)
    return path


def _format_title(run: StoredRun) -> str:
    """Return the model's name. For a loaded one, that is the file name of its weights or source."""
    model, origin = run.config.model, run.summary.get("model")
    title = model.name
    if origin and title.startswith(origin["source"]):
        paths = [origin["weights"]] if origin["weights"] else origin["source"].split("+")
        names = "+".join(PureWindowsPath(path).name for path in paths)  # accepts both separators
        title = " behind ".join([names, *(defense.description for defense in model.defenses)])
    return run_tables.truncate_text(title, _MAX_TITLE_LENGTH)


def _describe_runs(runs: Sequence[StoredRun]) -> tuple[list[Paragraph], list[str]]:
    """Return each run's paragraph for a paper, and the lines of their common BibTeX file."""
    versions = [str(run.summary["versions"]["feint"]) for run in runs]
    paragraphs = list(map(build_paragraph, (run.report for run in runs), versions))
    keys = (key for paragraph in paragraphs for key in paragraph.citation_keys)
    return paragraphs, format_bibtex(keys, versions)


def _format_provenance(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return what is needed to reproduce a run, by heading, as `summary.json` records it."""
    settings = summary["settings"]

    def format_settings(keys: Sequence[str]) -> str:
        recorded_keys = (key for key in keys if settings.get(key) is not None)
        return ", ".join(f"{key}={_format_setting(settings[key])}" for key in recorded_keys)

    return {
        "Model": settings["model"],
        "Data": settings.get("data", "tensors, from Python"),
        **{
            f"SHA-256 of the {name}": digest or "not recorded: Feint had no access to them"
            for name, digest in summary["hashes"].items()
        },
        "Preprocessing": settings.get("preprocessing", "none by Feint"),
        "Normalization": format_settings(_NORMALIZATION_KEYS),
        "Settings": format_settings([key for key in settings if key not in _KEYS_WITH_OWN_ROW]),
        "Versions": ", ".join(f"{name} {version}" for name, version in summary["versions"].items()),
        "Seed": str(settings["seed"]),
        "Command": summary["command"] or "none: called from Python",
    }


def _format_setting(value: Any) -> str:
    if isinstance(value, dict) and "kind" in value:  # a goal, which may hold whole embeddings
        return f"({', '.join(f'{key}={_format_setting(item)}' for key, item in value.items())})"
    if not isinstance(value, list):
        return f"{value:.6g}" if isinstance(value, float) else str(value)
    if len(value) > _MAX_LISTED_VALUES:
        return f"({len(value):,} values)"
    return f"[{', '.join(map(_format_setting, value))}]"


def render_template(template_name: str, **context: Any) -> str:
    """Render a template. Every value except `Markup` is truncated and escaped."""
    return _get_environment().get_template(f"{template_name}.html").render(context)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("feint.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_sanitize_value,
        optimized=False,  # most processes render one page, so compilation dominates
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _format_number,
        "percent": "{:.1%}".format,
        "coordinate": "{:.2%}".format,
        "distance": run_tables.format_distance,
        "norm": run_tables.format_norm,
        "boxes": lay_out_boxes,
        "column_groups": layout.group_page_columns,
        "attack_table": method.build_attack_table,
        "search_notes": method.list_search_notes,
        "model_findings": list_model_findings,
        "diagnostics": method.list_diagnostics,
    }
    environment.tests["rate"] = lambda cell: isinstance(cell, Rate)
    environment.tests["breakable"] = lambda cell: (
        isinstance(cell, str) and layout.get_max_word_length(cell) > layout.MAX_UNBROKEN_LENGTH
    )
    environment.tests["unmeasured"] = lambda cell: cell is None or cell != cell
    environment.tests["unrestricted"] = lambda threat: threat.eps is None and not threat.minimize
    environment.globals |= {
        "Status": Status,
        "ROBUSTNESS_METRICS": run_tables.ROBUSTNESS_METRICS,
        "WHITE_BOX_LEGEND": run_tables.WHITE_BOX_LEGEND,
    }
    return environment


def _sanitize_value(value: Any) -> str:
    if isinstance(value, Markup):
        return value
    return escape_unprintable(run_tables.truncate_text(str(value), _MAX_TEXT_LENGTH))


def _format_number(value: float) -> str:
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    return f"{value:,.0f}" if isinstance(value, Integral) or abs(value) >= 1000 else f"{value:.4g}"
