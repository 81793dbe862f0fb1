"""The stages and the diagnostics of a run: their record for the report, and the progress bar."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

if TYPE_CHECKING:
    import rich.progress


Outcome = Literal["skipped", "passed", "failed"]
"""The outcome of a diagnostic, in increasing order of precedence."""


@dataclass(frozen=True)
class AttackRecord:
    """An attack that ran in a stage, with its limits for one image. None means not applicable.

    Attributes:
        attack: Its name on the command line.
        loss: The name of the loss that it maximized.
        steps: Iterations in each run, or queries for a black-box search.
        restarts: Runs for each target class, or for each image without one.
        targets: The number of target classes.
    """

    attack: str
    loss: str | None = None
    steps: int | None = None
    restarts: int | None = 1
    targets: int | None = None

    @staticmethod
    def from_settings(settings: Mapping[str, Any]) -> "AttackRecord":
        """Return the record of an attack from its `get_settings`, as a run stores them."""
        # A custom attack may have fields of these names with other types.
        counts = {name: value for name, value in settings.items() if isinstance(value, int)}
        loss = settings["loss"] if isinstance(settings.get("loss"), str) else None
        steps = counts.get("steps", counts.get("queries"))
        return AttackRecord(settings["attack"], loss, steps, counts.get("restarts"))


@dataclass
class Stage:
    """The outcome and the cost of one stage of a run.

    Attributes:
        name: The attack or the step of the evaluation.
        attacked: The number of images that entered the stage.
        broken: The number for which it found a verified adversarial example.
        queries: Model passes, summed over the images.
        seconds: Wall-clock time.
        attacks: Each distinct attack that ran in the stage. Empty if none was recorded.
    """

    name: str
    attacked: int = 0
    broken: int = 0
    queries: int = 0
    seconds: float = 0.0
    attacks: tuple[AttackRecord, ...] = ()

    def __add__(self, other: "Stage") -> "Stage":
        return Stage(
            self.name,
            self.attacked + other.attacked,
            self.broken + other.broken,
            self.queries + other.queries,
            self.seconds + other.seconds,
            tuple(dict.fromkeys(self.attacks + other.attacks)),
        )


def merge_diagnostics(records: Iterable[Mapping[str, Outcome]]) -> dict[str, Outcome]:
    """Return each diagnostic's outcome of the highest precedence, so that no failure is lost."""
    merged: dict[str, Outcome] = {}
    for name, outcome in (item for record in records for item in record.items()):
        merged[name] = max(merged.get(name, outcome), outcome, key=get_args(Outcome).index)
    return merged


class Progress:
    """Collects the stages of the current shard, and advances `bar`, if any, with every pass.

    Attributes:
        stages: The stages of the current shard, by name.
        findings: What the diagnostics found in the current shard, as an ordered set.
        diagnostics: The outcome of each diagnostic in the current shard, by name.
        open_stage: The stage that is being recorded, if any.
    """

    def __init__(self, bar: "rich.progress.Progress | None" = None) -> None:
        self.stages: dict[str, Stage] = {}
        self.findings: dict[str, None] = {}
        self.diagnostics: dict[str, Outcome] = {}
        self.open_stage: Stage | None = None
        self._bar, self._shard_size = bar, 0
        # Positions on the bar, in images.
        self._completed = self._stage_end = self._shard_end = self._images_per_pass = 0.0

    def begin_shard(self, size: int) -> None:
        """Start a shard of `size` images."""
        self.stages, self.findings, self.diagnostics = {}, {}, {}
        self._completed = self._stage_end = self._shard_end
        self._shard_size = size
        self._shard_end += size

    def skip(self, image_count: int) -> None:
        """Count images whose results are stored, or come from a worker."""
        self._shard_end += image_count
        self._update_bar(self._shard_end, "images")

    def begin_stage(self, name: str, pass_count: int, fraction: float = 1.0) -> None:
        """Start a stage of up to about `pass_count` passes, which is `fraction` of the shard."""
        self._stage_end = min(self._completed + fraction * self._shard_size, self._shard_end)
        self._images_per_pass = (self._stage_end - self._completed) / max(pass_count, 1)
        self._update_bar(self._completed, name)

    def end_stage(self) -> None:
        """Advance the bar to the end of the current stage."""
        self._completed, self.open_stage = self._stage_end, None

    def record_diagnostic(self, name: str, has_passed: bool | None) -> None:
        """Record one run of a diagnostic. `has_passed` is None if it was skipped."""
        outcome: Outcome = "skipped" if has_passed is None else "passed" if has_passed else "failed"
        self.diagnostics = merge_diagnostics([self.diagnostics, {name: outcome}])

    def count_pass(self) -> None:
        """Advance the bar by one pass of the current stage."""
        self._completed = min(self._completed + self._images_per_pass, self._stage_end)
        self._update_bar(self._completed)

    def _update_bar(self, completed: float, description: str | None = None) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=description, completed=completed)


@contextmanager
def open_progress(shows_bar: bool, image_count: int) -> Iterator[Progress]:
    """Yield a `Progress`, with a transient bar on standard error if `shows_bar`."""
    if not shows_bar:
        yield Progress()
        return
    import rich.console
    import rich.progress

    columns = *rich.progress.Progress.get_default_columns(), rich.progress.TimeElapsedColumn()
    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(*columns, console=console, transient=True) as bar:
        bar.add_task("clean images", total=image_count)
        yield Progress(bar)
