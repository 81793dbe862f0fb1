"""`feint attack NAME` and `feint train KIND`, built on demand from the fields of a dataclass."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import MISSING, Field, fields, replace
from pathlib import Path
from statistics import median
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

import rich_click as click
from click import get_current_context

import feint
from feint.cli.goals import EMBEDDING_OPTIONS, MULTI_LABEL_OPTIONS
from feint.cli.options import (
    COMMON_PARAMETERS,
    VERBOSE_OPTION,
    CommonOptions,
    create_option,
    create_out_option,
    load_class_names,
    parse_number,
)
from feint.cli.terminal import print_control_comparison, print_line, print_report
from feint.errors import FeintError

if TYPE_CHECKING:
    from feint.attacks import Attack

# Trainers take a subset of the common options.
_ATTACK_ONLY_OPTIONS = (
    *("targeted", "target", "top_k", "margin", "mask", "threat_space"),
    *MULTI_LABEL_OPTIONS,
    *EMBEDDING_OPTIONS,
    *("max_queries", "workers", "scheduler", "unit_size"),
)
_MODEL_FREE_OPTIONS = (
    *("data", "limit", "first", "ids", "labels", "label_column", "one_based"),
    *("class_names", "size", "device", "precision", "seed"),
)


class LazyGroup(click.RichGroup):
    """A group that builds only the subcommand that is invoked, since that imports torch."""

    def __init__(
        self, name: str, build_command: Callable[[str], click.Command], noun: str, **attributes: Any
    ) -> None:
        super().__init__(
            name=name,
            callback=self._print_help_if_bare,
            invoke_without_command=True,
            context_settings={"ignore_unknown_options": True},  # they reach `get_command`
            options_metavar="",
            **attributes,
        )
        self._build_command, self._noun = build_command, noun

    def get_command(self, ctx: Any, cmd_name: str) -> click.Command:
        if cmd_name.startswith("-"):
            usage = f"{ctx.command_path} {self.subcommand_metavar}"
            raise FeintError(f"Name the {self._noun} first: {usage}.")
        return self._build_command(cmd_name)

    def _print_help_if_bare(self) -> None:
        if (context := get_current_context()).invoked_subcommand is None:
            click.echo(context.get_help())


def build_attack_command(name: str) -> click.Command:
    """Build the command of a registered attack, or of one in a file, as in `my_attack.py:Name`."""
    from feint.attacks.universal import PatternAttack
    from feint.io.field_files import build_from_flags, validate_settings

    definition = _find_attack_definition(name)
    is_instance = isinstance(definition, feint.attacks.Attack)  # its settings are fixed
    is_function = not (is_instance or isinstance(definition, type))
    attack_class: Any = feint.attacks.FunctionAttack if is_function else definition

    def run_attack(out: Path, quantize: bool, **values: Any) -> None:
        common = CommonOptions(**{key: values.pop(key) for key in COMMON_PARAMETERS})
        if common.threat_space == "source" and not quantize:
            raise FeintError("--threat-space source writes 8-bit files, so omit --no-eight-bit.")
        if is_function:
            values |= {"function": definition, "name": values["name"] or name.rpartition(":")[2]}
        if not is_instance:
            validate_settings(attack_class, values)
        model, images, keywords = common.load_inputs()
        attack = (
            definition if is_instance else build_from_flags(attack_class, values, common, model)
        )
        if quantize:
            is_16_bit = common.threat_space == "input" and images.bit_depth == 16
            keywords["sixteen_bit" if is_16_bit else "eight_bit"] = True
        report = feint.run_attack(attack, model, images, out=out, **keywords)
        print_report(report, images.names, out, list(_format_extra_metrics(attack, out)))
        if isinstance(attack, PatternAttack) and not attack.control:
            control_attack, directory = attack.create_control(), out / "control"
            control = feint.run_attack(control_attack, model, images, out=directory, **keywords)
            print_control_comparison(report, control, directory)

    help = "Do not quantize to 8 or 16 bits, and write .npy files."
    parameters = [
        create_out_option(required=True),
        create_option("--no-eight-bit quantize", None, help, default=True),
        *COMMON_PARAMETERS.values(),
    ]
    settings = [] if is_instance else fields(attack_class)
    settings = [field for field in settings if not (is_function and field.name == "function")]
    options = _create_field_options(attack_class, settings)
    return _build_command(name, definition.__doc__, run_attack, options, parameters)


def _find_attack_definition(name: str) -> Any:
    """Return an attack class or, from a Python file, also an attack or a function."""
    from feint.io.attack_files import load_attack_definition
    from feint.io.python_files import PYTHON_SOURCE

    if match := PYTHON_SOURCE.fullmatch(name):
        return load_attack_definition(Path(match["file"]).expanduser(), match["name"])
    if (name := name.lower()) not in feint.attacks.REGISTRY:
        matches = difflib.get_close_matches(name, feint.attacks.REGISTRY, n=1)
        suggestion = f" Did you mean {matches[0]}?" if matches else ""
        raise FeintError(f"There is no attack {name!r}.{suggestion} `feint list` shows them all.")
    return feint.attacks.REGISTRY[name]


def _format_extra_metrics(attack: "Attack", run_directory: Path) -> Iterator[str]:
    for title, metric in attack.get_extra_metrics().items():
        run = feint.load_run(run_directory)
        pairs = (
            run.read_image_pair(row) for row in run.samples if row["status"] == feint.Status.BROKEN
        )
        if values := [float(metric(original[None], image[None])) for original, image in pairs]:
            yield f"{title}: {median(values):.1%} (median over the successful examples)"


def build_train_command(kind: str) -> click.Command:
    from feint.io.field_files import build_from_flags, load_data, validate_settings
    from feint.nets import registry
    from feint.nets.checkpoint import get_sample_grid_path

    trainer_class = registry.trainer(kind.lower())
    needs_model = trainer_class.needs_model
    common_names = [
        name
        for name in COMMON_PARAMETERS
        if (name not in _ATTACK_ONLY_OPTIONS if needs_model else name in _MODEL_FREE_OPTIONS)
        and name not in (field.name for field in fields(trainer_class) if field.init)
    ]

    def run_trainer(out: Path, save_every: float, **values: Any) -> None:
        common_values: dict[str, Any] = {name: values.pop(name) for name in common_names}
        common = CommonOptions(common_values.pop("model", ""), **common_values)
        validate_settings(trainer_class, values)
        if needs_model:
            model, images, _ = common.load_inputs()
        else:
            model = _create_placeholder_model(common, trainer_class.preprocessing)
            images = load_data(common, model, common.limit)
        network = build_from_flags(trainer_class, values, common, model)(
            images,
            model=model if needs_model else None,
            out=out,
            seed=common.seed,
            device=common.device,
            precision=common.precision,
            save_every=save_every,
            progress=True,
        )
        if "queries" in network.origin:
            print_line(f"Queries of the model: {network.origin['queries']:,}")
        samples = get_sample_grid_path(out.expanduser())
        print_line(f"Saved to {out}" + (f", with samples in {samples}" if samples.exists() else ""))

    help = "Checkpoint to write. The same command resumes it."
    seconds = click.FloatRange(min=0)
    parameters = [
        create_option("--out", "FILE", help, type=Path, required=True),
        create_option("--save-every", "SECONDS", "Checkpoint interval.", 30, type=seconds),
        *(COMMON_PARAMETERS[name] for name in common_names),
    ]
    options = _create_field_options(trainer_class, fields(trainer_class))
    return _build_command(kind, trainer_class.__doc__, run_trainer, options, parameters)


def _create_placeholder_model(
    common: CommonOptions, preprocessing: "feint.Preprocessing"
) -> "feint.Model":
    """Give `load_images` an input size and a class count, for a trainer without a classifier."""
    from feint.io.images.layout import list_subdirectories

    if common.size:
        preprocessing = replace(preprocessing, size=common.size, resize=None)
    class_names, data = load_class_names(common.class_names), Path(common.data).expanduser()
    class_count = len(class_names or (list_subdirectories(data) if data.is_dir() else []))
    return feint.Model(
        lambda images: images.new_zeros(len(images), max(class_count, 2)),
        class_names=class_names,
        preprocessing=preprocessing,
    )


def _build_command(
    name: str,
    docstring: str | None,
    callback: Callable[..., None],
    field_options: Sequence[click.Parameter],
    parameters: Sequence[click.Parameter],
) -> click.Command:
    """Build a command with the options of a dataclass's fields, and its docstring as help."""
    parameters = [*parameters, VERBOSE_OPTION]
    reserved = {"--help", *(key for item in parameters for key in (item.name, *item.opts))}
    for option in field_options:
        if reserved & {option.name, *option.opts}:
            raise FeintError(
                f"The field {option.name} of {name} has the name of one of the command's own "
                "options. Rename the field."
            )
    help = re.split(r"(?m)^(?:Args|Attributes|Example):", inspect.cleandoc(docstring or ""))
    help_text = re.sub(r"\[([^]]+)\]\((http[^)]+)\)", r"\1 (\2)", help[0])  # Markdown links
    params = [*field_options, *parameters]
    return click.RichCommand(name=name, callback=callback, params=params, help=help_text)


def _create_field_options(dataclass: Any, settings: Iterable[Field[Any]]) -> list[click.Parameter]:
    options = (_create_field_option(dataclass, field) for field in settings if field.init)
    return [option for option in options if option is not None]


def _create_field_option(dataclass: Any, field: Field[Any]) -> click.Parameter | None:
    """Return None if the field has a default, and a type that no flag can express."""
    from feint.io.field_files import get_file_fields

    is_annotated = get_origin(field.type) is Annotated
    value_type, *metadata = get_args(field.type) if is_annotated else [field.type]
    help = next((item for item in metadata if isinstance(item, str)), "")
    file_source = get_file_fields(dataclass).get(field.name)
    if get_origin(value_type) in (Union, UnionType):
        value_type = get_args(value_type)[0]  # the number, not a tensor or a function
    if field.name == "norm" and hasattr(dataclass, "norms"):
        value_type = Literal[dataclass.norms]
    default = field.default if field.default_factory is MISSING else field.default_factory()
    flag, required = field.name.replace("_", "-"), default is MISSING
    default = None if required or file_source else default
    metavar = None
    is_choice = get_origin(value_type) is Literal
    if file_source:
        value_type, metavar = str, file_source.metavar
    elif callable(default) or not (is_choice or value_type in (bool, int, float, str, Path)):
        if not required:
            return None
        raise FeintError(
            f"The field {field.name} of {dataclass.__name__} has the type {value_type}, which no "
            "flag can express. Give it a default."
        )
    elif is_choice:  # as the metavar, the choices would crowd the help
        help = f"{help} One of {', '.join(map(str, get_args(value_type)))}."
        value_type, metavar = click.Choice(get_args(value_type), case_sensitive=False), "NAME"
    elif value_type is float:
        value_type, metavar = parse_number, "NUMBER"
    elif default is True:
        flag, help = f"no-{flag}", f"Disable this: {help}"
    declarations = f"--{flag} {field.name}"
    return create_option(declarations, metavar, help, default, type=value_type, required=required)
