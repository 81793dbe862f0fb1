"""Value parsers, and the options that several commands have in common."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import rich_click as click
from click import get_current_context

from feint.cli import goals
from feint.cli.terminal import show_log_records
from feint.errors import FeintError
from feint.io.formatting import ExportFormat, split_budgets

if TYPE_CHECKING:
    from feint import Goal, ImageSet, Model

POSITIVE_INTEGER = click.IntRange(min=1)
NONNEGATIVE_INTEGER = click.IntRange(min=0)


def parse_number(text: str | float) -> float:
    """Parse a decimal, or a fraction such as 4/255."""
    try:
        numerator, slash, denominator = str(text).partition("/")
        return float(Fraction(numerator) / Fraction(denominator if slash else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise click.BadParameter(f"{text!r} is not a number such as 0.03 or 8/255.") from None


def parse_budgets(text: str) -> tuple[float, ...]:
    """Parse one budget, or a comma-separated list of them."""
    return tuple(map(parse_number, split_budgets(text)))


def _parse_numbers(text: str) -> tuple[float, ...]:
    return tuple(map(parse_number, text.strip("[]()").split(",")))


def _create_list_parser(*lengths: int) -> Callable[[str], tuple[float, ...]]:
    def parse_list(text: str) -> tuple[float, ...]:
        with suppress(click.BadParameter):
            values = tuple(map(parse_number, text.strip("[]()").replace(",", " ").split()))
            if len(values) in lengths:
                return values
        expected = " or ".join(map(str, lengths))
        raise click.BadParameter(f"expected {expected} comma-separated numbers, got {text!r}.")

    return parse_list


def _parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,3})(?:[xX,]([1-9]\d{0,3}))?", text)
    if match is None:
        raise click.BadParameter(f"expected a size such as 224 or 32x64, below 10,000: {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def _parse_ids(text: str) -> list[int] | Path:
    """Parse comma-separated integers, or else a path."""
    if not text.strip():
        raise click.BadParameter("expected ids such as 3,5,8, or a path, got an empty value.")
    if re.fullmatch(r"\s*-?[0-9]+\s*(,\s*-?[0-9]+\s*)*", text):
        return list(map(int, text.split(",")))
    return Path(text)


def create_argument(name: str, metavar: str, help: str, **attributes: Any) -> click.Parameter:
    return click.RichArgument([name], metavar=metavar, help=help, required=True, **attributes)


def get_command_line() -> str | None:
    """Return the command line that `main` passed to Click, for a run's summary."""
    return get_current_context().find_object(str)


def create_option(
    declarations: str, metavar: str | None, help: str, default: Any = None, **attributes: Any
) -> click.Parameter:
    """Create an option that may occur at most once.

    Click keeps only the last value of a repeated option. This one collects every occurrence, so
    that its callback can reject the repetition.

    Args:
        declarations: Click's declarations, separated by spaces, such as "-v --verbose".
        metavar: The placeholder for the value in `--help`.
        help: The description in `--help`.
        default: The value if the option is absent. A bool makes it a flag that negates `default`.
        **attributes: Passed to `click.Option`.
    """
    is_flag = isinstance(default, bool)
    on_value = attributes.pop("callback", lambda value: value)

    def get_single_value(_: click.Context, option: click.Parameter, values: Sequence[Any]) -> Any:
        if len(values) > 1:
            raise FeintError(
                f"{option.opts[-1]} is given {len(values)} times. Give it once, and run the "
                "command again for each other value."
            )
        return on_value(default != bool(values) if is_flag else next(iter(values), None))

    if is_flag:
        attributes |= {"is_flag": True, "default": ()}
    elif default is not None:
        attributes |= {"default": (default,), "show_default": True}
    attributes |= {"metavar": metavar, "help": help, "callback": get_single_value}
    return click.RichOption(declarations.split(), multiple=True, **attributes)


def _set_verbosity(is_verbose: bool) -> None:
    if is_verbose:
        get_current_context().find_root().with_resource(show_log_records())


VERBOSE_OPTION = create_option(
    "-v --verbose",
    None,
    "Log to stderr which backend runs the model, and why.",
    default=False,
    callback=_set_verbosity,
    expose_value=False,
)
FORMAT_OPTION = create_option(
    "--format export_format",
    "FORMAT",
    "Print only the tables to stdout, as csv, markdown, latex or json.",
    type=click.Choice(get_args(ExportFormat), case_sensitive=False),
)
create_out_option = partial(
    create_option, "--out", "DIR", "Output directory. The same command resumes there.", type=Path
)


def _describe_option(panel: str, metavar: str | None, help: str, type: Any = None) -> Any:
    """Return the `Annotated` metadata of a `CommonOptions` field: keywords of `create_option`."""
    return {"panel": panel, "metavar": metavar, "help": help, "type": type}


_data = partial(_describe_option, "Data")
_goal = partial(_describe_option, "Goal")
_model = partial(_describe_option, "Model")
_run = partial(_describe_option, "Run")
_Numbers = tuple[float, ...] | None
_OUTPUT_KINDS = click.Choice(
    ["logits", "probabilities", "log_probabilities", "labels", "embeddings"]
)


@dataclass(frozen=True)
class CommonOptions:
    """The arguments and options of `evaluate`, `attack` and `train`, one field for each."""

    model: Annotated[str, "Hub id, local directory, torchvision name, model file or file.py:func."]
    data: Annotated[str, "Image directory (with class directories or a label table), npz, Parquet."]
    limit: Annotated[
        int | None, _data("N", "Use a seeded sample of N images.", POSITIVE_INTEGER)
    ] = None
    first: Annotated[int | None, _data("N", "Use the first N images.", POSITIVE_INTEGER)] = None
    ids: Annotated[
        list[int] | Path | None,
        _data("LIST", "Use these images: 3,5,8, a file of ids or names, or a run.", _parse_ids),
    ] = None
    labels: Annotated[Path | None, _data("FILE", "Table with columns file and label.", Path)] = None
    label_column: Annotated[str | None, _data("NAME", "Column that holds the labels.")] = None
    one_based: Annotated[bool, _data(None, "Class indices in the labels start at 1.")] = False
    targeted: Annotated[bool, _goal(None, "Take target classes from the label table.")] = False
    target: Annotated[
        int | None,
        _goal("INDEX", "Target class. Images of this class are skipped.", NONNEGATIVE_INTEGER),
    ] = None
    top_k: Annotated[
        int, _goal("K", "The label must leave, or the target enter, the top K.", POSITIVE_INTEGER)
    ] = 1
    margin: Annotated[
        float, _goal("NUMBER", "Logit margin that a success requires.", click.FloatRange(min=0))
    ] = 0.0
    mask: Annotated[
        Path | None, _goal("FILE", "Perturb only where this image is white, or .npy is 1.", Path)
    ] = None
    threat_space: Annotated[
        Any,
        _goal(
            "SPACE",
            "Perturb the model's input, or each source file at its own size: input or source.",
            click.Choice(["input", "source"]),
        ),
    ] = "input"
    multi_label: Annotated[
        bool, _goal(None, "The model has one score per label. Flip any label.")
    ] = False
    label_thresholds: Annotated[
        _Numbers,
        _goal(
            "LIST", "Multi-label: one probability, or one per label. Default: 0.5.", _parse_numbers
        ),
    ] = None
    flip: Annotated[
        str | None, _goal("A,B", "Multi-label: flip these labels, and keep the others.")
    ] = None
    reference_images: Annotated[
        Path | None, _goal("DATA", "Embedding model: the image or directory to match with.", Path)
    ] = None
    cosine_threshold: Annotated[
        float | None, _goal("NUMBER", "Embedding model: the similarity of a match.", parse_number)
    ] = None
    impersonate: Annotated[
        str | None, _goal("NAME", "Match this reference, instead of dodging the image's own.")
    ] = None
    model_weights: Annotated[Path | None, _model("FILE", "State dict to load.", Path)] = None
    weights_key: Annotated[
        str | None, _model("KEY", "Checkpoint entry to load. Default: the EMA weights, if any.")
    ] = None
    class_names: Annotated[
        Path | None, _model("FILE", "Class names in index order, one per line. Or: cat,dog.", Path)
    ] = None
    prompt_template: Annotated[
        str | None, _model("TEXT", "Prompt for CLIP and SigLIP, with {} for the class name.")
    ] = None
    mean: Annotated[
        _Numbers, _model("R,G,B", "Input mean, e.g. 0.485,0.456,0.406.", _create_list_parser(1, 3))
    ] = None
    std: Annotated[
        _Numbers, _model("R,G,B", "Input std, e.g. 0.229,0.224,0.225.", _create_list_parser(1, 3))
    ] = None
    size: Annotated[
        tuple[int, int] | None, _model("HxW", "Input size, e.g. 224 or 32x64.", _parse_size)
    ] = None
    outputs: Annotated[
        Any,
        _model(
            "KIND", "logits, probabilities, log_probabilities, labels or embeddings.", _OUTPUT_KINDS
        ),
    ] = None
    input_range: Annotated[
        tuple[float, float] | None,
        _model("LOW,HIGH", "Pixel range that the model takes, e.g. 0,255.", _create_list_parser(2)),
    ] = None
    layout: Annotated[Any, _model(None, "Input axis order.", click.Choice(["nchw", "nhwc"]))] = None
    channel_order: Annotated[
        Any,
        _model(
            None, "Input channel order, also of --mean and --std.", click.Choice(["rgb", "bgr"])
        ),
    ] = None
    arrays: Annotated[Any, _model(None, "Input type.", click.Choice(["torch", "numpy"]))] = None
    max_batch: Annotated[int | None, _model("N", "Maximum batch size.", POSITIVE_INTEGER)] = None
    black_box: Annotated[bool, _model(None, "Only query the model, without gradients.")] = False
    device: Annotated[str | None, _run("NAME", "cpu, cuda or mps. Default: the fastest.")] = None
    precision: Annotated[
        Any,
        _run(
            None, "full disables optimized, low-precision weights.", click.Choice(["auto", "full"])
        ),
    ] = "auto"
    max_queries: Annotated[int | None, _run("N", "Query budget per image.", POSITIVE_INTEGER)] = (
        None
    )
    seed: Annotated[int, _run("N", "Random seed.", NONNEGATIVE_INTEGER)] = 0
    workers: Annotated[
        int | None, _run("N", "Start N local worker processes, one per GPU.", POSITIVE_INTEGER)
    ] = None
    scheduler: Annotated[str | None, _run("ADDRESS", "Run on this Dask cluster.")] = None
    unit_size: Annotated[
        int | None, _run("N", "Images per shard. Each shard is saved on its own.", POSITIVE_INTEGER)
    ] = None

    def load_inputs(self) -> tuple["Model", "ImageSet", dict[str, Any]]:
        """Return the model, the images and the keywords for `run_attack` or `evaluate`."""
        from feint import Goal, load_model
        from feint.core.goal_selection import resolve_goal

        goals.check_goal_options(vars(self))
        # Checked here, so that a typo is reported before the model is downloaded.
        if not Path(self.data).expanduser().exists() and "*" not in self.data:
            raise FeintError(f"There is no file or directory {self.data}.")
        Goal(self.top_k, self.margin)  # validates them
        model = load_model(
            self.model,
            weights=self.model_weights,
            weights_key=self.weights_key,
            device=self.device,
            mean=self.mean,
            std=self.std,
            outputs=self.outputs or ("embeddings" if self.reference_images else None),
            input_range=self.input_range,
            layout=self.layout,
            channel_order=self.channel_order,
            prompt_template=self.prompt_template,
            arrays=self.arrays,
            max_batch=self.max_batch,
            size=self.size,
            black_box=self.black_box,
            class_names=load_class_names(self.class_names),
        )
        goal = resolve_goal(model, goals.build_goal(vars(self), model))[1]
        target = goals.find_target(vars(self), goal)
        images = self._load_images(model, goal, target)
        keywords = {
            "targets": images.targets if self.targeted else target,
            "goal": goal,
            "command": get_command_line(),
            "mask": images.read_mask(self.mask) if self.mask else None,
            "threat_space": self.threat_space,
            "seed": self.seed,
            "max_queries": self.max_queries,
            "precision": self.precision,
            "progress": True,
            "workers": self.workers,
            "scheduler": self.scheduler,
            "unit_size": self.unit_size,
        }
        return model, images, keywords

    def _load_images(self, model: "Model", goal: "Goal", target: int | None) -> "ImageSet":
        from feint.io.field_files import load_data
        from feint.io.images.preprocessing import check_class_names

        images = load_data(self, model, self.limit, goal)
        # A pass over a blank image reports a shape mismatch as a FeintError, not a traceback.
        if model.access == "gradients":  # a black-box model may charge for that query
            check_class_names(model, images.shape[1], images.shape[2:])
        if self.targeted and images.targets is None:
            raise FeintError(
                "--targeted needs a label table with a target column. Or use --target."
            )
        if target is not None and images.labels is not None:
            images = images.select((images.labels != target).nonzero().flatten())
            if not len(images):
                raise FeintError(f"Every image is of class {target}. Choose another --target.")
        return images


def _create_common_parameter(name: str, metadata: Any, default: Any) -> click.Parameter:
    if isinstance(metadata, str):
        return create_argument(name, name.upper(), metadata)
    return create_option(f"--{name.replace('_', '-')}", default=default, **metadata)


COMMON_PARAMETERS = {
    field.name: _create_common_parameter(field.name, get_args(field.type)[1], field.default)
    for field in fields(CommonOptions)
}


def load_class_names(path: Path | None) -> Sequence[str] | None:
    """Read a file of class names, or split a comma-separated list that is not a file name."""
    from feint.io.spreadsheet import read_class_names

    if path is None:
        return None
    is_list = "," in str(path) and not re.fullmatch(r"\.\w+", path.suffix)
    with suppress(OSError):  # a list may be too long for a file name
        is_list = is_list and not path.expanduser().exists()
    if not is_list:
        return read_class_names(path.expanduser())
    if not all(names := [name.strip() for name in str(path).split(",")]):
        raise FeintError(f"--class-names has an empty name: {path}")
    return names
