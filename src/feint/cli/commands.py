"""The command group, and the commands whose options are fixed."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich_click as click
from click.exceptions import Exit

import feint
from feint.cli import terminal
from feint.cli.dataclass_commands import LazyGroup, build_attack_command, build_train_command
from feint.cli.options import (
    COMMON_PARAMETERS,
    FORMAT_OPTION,
    NONNEGATIVE_INTEGER,
    POSITIVE_INTEGER,
    VERBOSE_OPTION,
    CommonOptions,
    create_argument,
    create_option,
    create_out_option,
    get_command_line,
    load_class_names,
    parse_budgets,
    parse_number,
)
from feint.cli.terminal import print_diagnostic, print_line
from feint.errors import FeintError
from feint.io.formatting import ExportFormat
from feint.nets import trainers

if TYPE_CHECKING:
    from feint.io.run_reader import StoredRun

DEMO_MODEL = "timm/resnet18.a1_in1k"

_EXIT_CHECK_FAILED = 3
_EXIT_INTERRUPTED = 130
_RUN_ARGUMENT = create_argument("directory", "DIR", "Directory of a finished run.", type=Path)


class _RootGroup(click.RichGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(self.commands)  # in order of definition; Click's default is alphabetical

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except click.BadParameter as error:  # one line, like every other invalid input
            raise FeintError(error.format_message()) from None
        except KeyboardInterrupt:  # Click would exit with 1
            raise Exit(_EXIT_INTERRUPTED) from None


app = _RootGroup(
    name="feint",
    help="Find out how robust an image classifier really is.",
    context_settings={
        "help_option_names": ["-h", "--help"],
        "rich_help_config": {
            # Declared panels come first, before those of the common options.
            "option_groups": {"*": [{"name": "Arguments"}, {"name": "Options"}]},
            "text_paragraph_linebreaks": "\n\n",
        },
    },
)


@app.command("demo", params=[create_out_option(), VERBOSE_OPTION])
def run_demo(out: Path | None) -> None:
    """Evaluate a pretrained ResNet-18 on a few bundled images."""
    model = feint.load_model(DEMO_MODEL)
    images = feint.load_images(str(files("feint") / "demo_photos"), model)
    report = feint.evaluate(
        model, images, eps=2 / 255, progress=True, out=out, command=get_command_line()
    )
    terminal.print_predictions(report, images.names, model.class_names or ())
    terminal.print_report(report, images.names, out)
    print_line("To evaluate your own model: feint evaluate MODEL DATA --eps 4/255 --out DIR")


@app.command(
    "evaluate",
    params=[
        create_option(
            "--eps",
            "NUMBER",
            "Perturbation budget, e.g. 4/255, or several for a sweep: 1/255,2/255,4/255. "
            "Without it, find minimum-norm perturbations.",
            type=parse_budgets,
        ),
        create_option(
            "--norm",
            "NORM",
            "linf, l2, l1, or l0, which counts pixels.",
            default="linf",
            type=click.Choice(["linf", "l2", "l1", "l0"], case_sensitive=False),
        ),
        create_option("--eight-bit", None, "Without --eps, quantize examples to 8 bits.", False),
        create_option(
            "--effort",
            "LEVEL",
            "Attack preset: quick, standard or thorough.",
            default="standard",
            type=click.Choice(["quick", "standard", "thorough"]),
        ),
        create_option(
            "--surrogate", "MODEL", "For a black box, a similar model to transfer examples from."
        ),
        create_option(
            "--no-check-accuracy check_accuracy",
            None,
            "Continue if clean accuracy is near chance.",
            default=True,
        ),
        create_option(
            "--fail-under",
            "FRACTION",
            "Exit with 3 if robust accuracy is under this, e.g. 0.4, or is not conclusive.",
            type=parse_number,
        ),
        create_out_option(),
        FORMAT_OPTION,
        VERBOSE_OPTION,
        *COMMON_PARAMETERS.values(),
    ],
)
def evaluate_model(
    eps: tuple[float, ...] | None,
    fail_under: float | None,
    export_format: ExportFormat | None,
    **values: Any,
) -> None:
    """Measure a model's robust accuracy."""
    common = CommonOptions(**{name: values.pop(name) for name in COMMON_PARAMETERS})
    if fail_under is not None:
        _validate_threshold(fail_under, eps, common)
    if export_format and eps is None:
        raise FeintError("--format prints a row for each budget, so it needs --eps.")
    from feint.studies.sweep_report import SweepReport

    with terminal.reserve_stdout(export_format):
        if eps is not None:
            feint.Sweep(eps=eps, norm=values["norm"])  # validates them before any download
        model, images, keywords = common.load_inputs()
        if values["surrogate"] is not None:
            values["surrogate"] = feint.load_model(values["surrogate"], device=common.device)
        if fail_under is not None and images.labels is None:
            raise FeintError(f"--fail-under needs labels, and {common.data} has none.")
        if eps is not None and len(eps) > 1:
            sweep = feint.evaluate_sweep(model, images, eps=eps, **values, **keywords)
            terminal.print_sweep(sweep, values["out"])
        else:
            report = feint.evaluate(
                model, images, eps=eps[0] if eps else None, **values, **keywords
            )
            terminal.print_report(report, images.names, values["out"])
            sweep = SweepReport(dict.fromkeys(eps or (), report))
    if export_format:
        terminal.print_export([sweep.table], export_format)
    if fail_under is not None:
        with terminal.reserve_stdout(export_format):
            _enforce_threshold(fail_under, report)


def _validate_threshold(
    threshold: float, eps: tuple[float, ...] | None, common: CommonOptions
) -> None:
    """Reject `--fail-under` up front if the run will not measure robust accuracy."""
    if not 0 <= threshold <= 1:
        raise FeintError(f"--fail-under must be in [0, 1], such as 0.4, got {threshold:g}.")
    if eps is None:
        raise FeintError("--fail-under needs --eps, the budget at which accuracy is measured.")
    if len(eps) > 1:
        raise FeintError(f"--fail-under tests one budget, and --eps lists {len(eps)}.")
    has_target = (common.target, common.flip, common.impersonate) != (None, None, None)
    if common.targeted or has_target or common.margin:
        raise FeintError(
            "--fail-under tests robust accuracy, and a run with a target or a margin has none."
        )


def _enforce_threshold(threshold: float, report: "feint.Report") -> None:
    rate = report.rates["robust_accuracy"]
    accuracy = f"Robust accuracy is {rate.count} of {rate.total} ({rate.fraction:.2%})"
    notice = f" {report.stored_notice}" if report.stored_notice else ""
    if not report.conclusive:
        failure = "The run is not conclusive, so it cannot pass --fail-under."
    elif rate.fraction < threshold:
        failure = f"{accuracy}, under {threshold * 100:g}%."
    else:
        print_line(f"Passed: {accuracy}, at least {threshold * 100:g}%.{notice}")
        return
    print_diagnostic("Failed", failure + notice)
    raise Exit(_EXIT_CHECK_FAILED)


app.add_command(
    LazyGroup(
        "attack",
        build_attack_command,
        noun="attack",
        subcommand_metavar="NAME MODEL DATA [OPTIONS] --out DIR",
        help="Run one attack and save its adversarial examples.\n\n"
        "`feint list` shows the names, and `feint attack NAME --help` an attack's options. "
        "NAME may also be a class or a function of your own, as in my_attack.py:Name.",
    )
)
app.add_command(
    LazyGroup(
        "train",
        build_train_command,
        noun="kind",
        subcommand_metavar="KIND [MODEL] DATA [OPTIONS] --out FILE",
        help="Train a network that an attack or a metric needs.\n\n"
        f"KIND is one of {', '.join(trainers.list_kinds())}. "
        "`feint train KIND --help` shows its options.",
    )
)


@app.command(
    "study",
    params=[
        create_argument("file", "STUDY.toml", "The models, attacks and defences.", type=Path),
        create_out_option(required=True),
        FORMAT_OPTION,
        create_option("--table", "TITLE", 'With --format, only this table: "Robust accuracy".'),
        *(COMMON_PARAMETERS[name] for name in ("device", "workers", "scheduler")),
        VERBOSE_OPTION,
    ],
)
def run_study(
    file: Path,
    out: Path,
    export_format: ExportFormat | None,
    table: str | None,
    device: str | None,
    **cluster: Any,
) -> None:
    """Compare attacks across models and defences."""
    from feint.studies.config import read_study

    if table is not None and not export_format:
        raise FeintError("--table selects what --format prints, so it needs --format.")
    with terminal.reserve_stdout(export_format):
        plan = read_study(file.expanduser(), device)
        report = feint.study(plan, out, progress=True, command=get_command_line(), **cluster)
        terminal.print_study(report, out)
    if export_format:
        titles = [name for name in report.tables if table is None or name.lower() == table.lower()]
        if not titles:
            raise FeintError(
                f"The study has no table {table!r}. Repeat the command, which reuses its runs, "
                f"with one of: {', '.join(report.tables)}."
            )
        terminal.print_export([report.tables[title] for title in titles], export_format)


@app.command(
    "report",
    params=[
        _RUN_ARGUMENT,
        create_option("--verify", None, "Check the saved images against the model instead.", False),
        create_option("--model", "MODEL", "Model to verify with. Required for a Python file."),
        create_option("--model-weights", "FILE", "Its weights, if they have moved.", type=Path),
        COMMON_PARAMETERS["device"],
        FORMAT_OPTION,
        VERBOSE_OPTION,
    ],
)
def report_run(
    directory: Path,
    verify: bool,
    model: str | None,
    model_weights: Path | None,
    device: str | None,
    export_format: ExportFormat | None,
) -> None:
    """Print a run's metrics, and regenerate its report.html."""
    if not verify and (model or model_weights or device):
        raise FeintError("--model, --model-weights and --device apply only with --verify.")
    from feint.report import build_metric_table, write_page

    with terminal.reserve_stdout(export_format), _open_run(directory) as run:
        terminal.print_report(run.report, [sample["name"] for sample in run.samples], None)
        if verify:
            verification = feint.verify_run(run, model, weights=model_weights, device=device)
            terminal.print_verification(verification)
            if not verification.passed:
                raise Exit(_EXIT_CHECK_FAILED)
        else:
            print_line(f"Wrote {write_page(run)}")
    if export_format:
        terminal.print_export([build_metric_table(run.report)], export_format)


@app.command(
    "compare",
    params=[
        create_argument(
            "directories",
            "RUN...",
            "Run directories. The first is the baseline.",
            type=Path,
            nargs=-1,
        ),
        create_option("--names", "A,B", "A name for each run. Default: that of its directory."),
        create_option(
            "--eps", "NUMBER", "Budget at which to compare minimum-norm runs.", type=parse_number
        ),
        create_option(
            "--differences",
            None,
            "List all images on which the runs differ. With --format, export that list instead.",
            False,
        ),
        FORMAT_OPTION,
    ],
)
def compare_runs(
    directories: tuple[Path, ...],
    names: str | None,
    eps: float | None,
    differences: bool,
    export_format: ExportFormat | None,
) -> None:
    """Compare runs on the same images, with an exact McNemar test."""
    runs: Any = directories
    if names is not None:
        name_list = [name.strip() for name in names.split(",")]
        if not (all(name_list) and len(set(name_list)) == len(name_list) == len(directories)):
            raise FeintError(
                f"--names needs {len(directories)} distinct, comma-separated names, got {names!r}."
            )
        runs = dict(zip(name_list, directories, strict=True))
    comparison = feint.compare(runs, eps=eps)
    with terminal.reserve_stdout(export_format):
        terminal.print_comparison(comparison, lists_all_images=differences and not export_format)
    if export_format:
        table = comparison.differences if differences else comparison.table
        terminal.print_export([table], export_format)


@contextmanager
def _open_run(directory: Path) -> Iterator["StoredRun"]:
    """Load a run, and report a missing or mistyped key, which shows only on use, as damage."""
    try:
        yield feint.load_run(directory)
    except FeintError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FeintError(f"The run in {directory} is damaged or edited: {error!r}.") from error


judges = click.RichGroup(name="judges", help="Ask annotators if examples keep their true class.")
app.add_command(judges)


@judges.command(
    "export",
    params=[
        _RUN_ARGUMENT,
        create_option("--out", "SHEET", "New directory for the sheet.", type=Path, required=True),
        create_option("--key", "FILE", "Answer key to write. Default: SHEET.key.json.", type=Path),
        create_option("--pictures", "N", "Maximum number of images.", 100, type=POSITIVE_INTEGER),
        create_option(
            "--originals", "FRACTION", "Fraction of clean control images.", 0.25, type=parse_number
        ),
        COMMON_PARAMETERS["class_names"],
        create_option("--seed", "N", "Seed of the sample and its order.", type=NONNEGATIVE_INTEGER),
    ],
)
def export_annotation_sheet(
    directory: Path, out: Path, class_names: Path | None, **keywords: Any
) -> None:
    """Write a blind, shuffled annotation sheet of a run's examples and clean controls."""
    from feint.report import export_sheet

    names = load_class_names(class_names)
    with _open_run(directory) as run:
        key = export_sheet(run, out, class_names=names, **keywords)
    print_line(f"Give each annotator a copy of {out}, to open sheet.html and fill in answers.csv.")
    print_line(f"Do not give them {key}. Then run: feint judges score KEY ANSWERS...")


@judges.command(
    "score",
    params=[
        create_argument("key", "KEY", "The sheet's answer key.", type=Path),
        create_argument("answers", "ANSWERS...", "Each annotator's table.", type=Path, nargs=-1),
    ],
)
def score_annotations(key: Path, answers: tuple[Path, ...]) -> None:
    """Print the fraction of images for which all annotators chose the true class."""
    from feint.report import read_judgement

    terminal.print_judgement(read_judgement(key, *answers))


@app.command("list")
def list_attacks() -> None:
    """List the attacks."""
    terminal.print_attacks(feint.attacks.REGISTRY)
