"""The trainer base class and its loop: seeding, checkpointing, resuming and divergence checks."""

import math
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, NoReturn

import torch
from torch import Tensor, nn

from feint.core import validation
from feint.core.fields import Range, check_fields, describe_value
from feint.core.random_keys import RandomKeys
from feint.core.rules import anneal_cosine
from feint.core.task import Classifier
from feint.engine.device import retain_freed_memory, select_device
from feint.engine.model import Model, Preprocessing, check_single_label
from feint.engine.model_state import isolate_model, seed_global_rngs
from feint.engine.prepared_model import Precision
from feint.errors import FeintError, add_error_context, check_choice
from feint.nets import checkpoint
from feint.nets.context import (
    ImageFiles,
    NetworkT,
    TrainingContext,
    TrainingData,
    TrainingStep,
    open_victim,
)
from feint.nets.network import Network

# The string in each annotation is the help text of the field's command-line flag.
Steps = Annotated[int, "Training steps."]
BatchSize = Annotated[int, "Images per step."]
LearningRate = Annotated[float, "Peak learning rate."]

_WARMUP_FRACTION = 0.03
_DIVERGENCE_FACTOR = 1e6  # relative to max(1, a loss's initial magnitude)


class DivergenceError(FeintError):
    """A loss exploded, or a loss or weight is not finite."""


@dataclass(frozen=True, kw_only=True)
class Trainer(ABC, Generic[NetworkT]):
    """Base class of trainers: frozen dataclasses of hyperparameters that implement `begin`.

    Attributes:
        network: The class of the trained network.
        needs_model: Whether training needs a classifier.
        needs_labels: Whether training needs labels.
        needs_colour: Whether the images must have 3 channels.
        preprocessing: How `feint train` prepares image files if there is no classifier.
        steps: Number of training steps.
        batch_size: Images per step.
        learning_rate: Peak learning rate.

    Example:
        >>> from feint.extension import Network, Trainer, TrainingStep, take_optimizer_step
        >>> class MeanImage(Network):
        ...     kind = "mean_image"
        ...
        ...     def __init__(self, *, shape):
        ...         super().__init__(shape=shape)
        ...         self.mean = torch.nn.Parameter(torch.zeros(shape))
        >>> class MeanImageTrainer(Trainer):
        ...     network = MeanImage
        ...
        ...     def begin(self, context):
        ...         data = context.data
        ...         network = MeanImage(shape=data.shape).to(context.device)
        ...         optimizer = torch.optim.SGD(network.parameters())
        ...
        ...         def step(index):
        ...             batch = data.get_images(data.sample_indices(self.batch_size))
        ...             loss = (network.mean - batch).square().mean()
        ...             take_optimizer_step(optimizer, loss, self.rate(index))
        ...             return {"mse": loss}
        ...
        ...         return TrainingStep(network, step, {"optimizer": optimizer})
        >>> MeanImageTrainer(steps=5)(images).mean.shape
        torch.Size([3, 8, 8])
    """

    network: ClassVar[type[Network]]
    needs_model: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = False
    needs_colour: ClassVar[bool] = False
    preprocessing: ClassVar[Preprocessing] = Preprocessing()

    steps: Steps = 1000
    batch_size: BatchSize = 32
    learning_rate: LearningRate = 1e-3

    def __post_init__(self) -> None:
        validation.check_count("steps", self.steps)
        validation.check_count("batch_size", self.batch_size)
        Range(above=0).check_value("learning_rate", self.learning_rate)
        check_fields(self, default_range=Range(0))

    @abstractmethod
    def begin(self, context: TrainingContext) -> TrainingStep[NetworkT]:
        """Build the network and its optimizers. It runs seeded, with gradients disabled.

        Args:
            context: The data, the classifier and the device.

        Returns:
            The network on `context.device`, with its update function and training state.
        """

    def annotate(self, images: ImageFiles) -> tuple[ImageFiles, Tensor | None]:
        """Select the training files and their labels. Override it to read masks or ratings.

        Args:
            images: The result of `load_images`.

        Returns:
            The files to train on, and a tensor with one entry per file, or None.
        """
        return images, images.labels

    def rate(self, step: int) -> float:
        """Return the learning rate at `step`: a linear warmup, times a cosine decay to zero."""
        warmup = min(1, (step + 1) / (_WARMUP_FRACTION * self.steps))
        return warmup * anneal_cosine(self.learning_rate, 0, step, self.steps)

    def __call__(
        self,
        images: Any,
        labels: Any = None,
        *,
        model: Classifier | None = None,
        out: str | PathLike[str] | None = None,
        seed: int | None = 0,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
        save_every: float = 30.0,
        progress: bool = False,
    ) -> NetworkT:
        """Train a network.

        Args:
            images: Floats in [0, 1] or uint8 of shape (count, channels, height, width), or the
                result of `load_images`.
            labels: One entry per image, if the trainer uses labels.
            model: The classifier, if the trainer sets `needs_model`.
            out: The checkpoint path. A checkpoint of the same configuration is resumed.
            seed: Seeds every random draw.
            device: Defaults to the model's device, or else the fastest available one.
            precision: "full" disables bfloat16.
            save_every: Seconds between checkpoints.
            progress: Whether to show a progress bar with the losses.

        Returns:
            The trained network in eval mode, with frozen parameters.

        Raises:
            FeintError: If an input is invalid, `out` holds any other file, or training diverges.
        """
        check_choice("precision", precision, Precision)
        kind, seed = self.network.kind, validation.check_seed(seed)
        if self.needs_model != (model is not None):
            raise FeintError(f"Training {kind} {'needs a' if model is None else 'takes no'} model.")
        wrapped = model if isinstance(model, Model | None) else Model(model)
        if wrapped is not None:
            check_single_label(wrapped, f"training {kind}")
        if device is None and wrapped is not None:
            device = next((weight.device for weight in wrapped.parameters()), None)
        path = None if out is None else Path(out).expanduser()
        data = self._load_data(images, labels, select_device(device))
        with (
            isolate_model(Model(nn.Identity()), data.device, seed),  # restores the random state
            retain_freed_memory(),
            open_victim(wrapped, data, seed, precision)
            if wrapped is not None
            else nullcontext() as victim,
        ):
            context = TrainingContext(data, victim, precision)
            origin = {
                **{item.name: describe_value(getattr(self, item.name)) for item in fields(self)},
                "seed": seed,
                "precision": precision,
                "data": f"{len(data)} images, sha256 {data.fingerprint}",
                "model": victim and victim.description,
            }
            origin = checkpoint.normalize_json(origin)
            previous = _find_resumable_checkpoint(path, kind, origin) if path else None
            _seed_stage(seed, "begin", data.device)
            training = self.begin(context)
            training.network.origin = origin
            loop = _TrainingLoop(training, context, self.steps, seed, path)
            if previous:
                loop.resume(previous)
            loop.run(save_every, progress)
        training.network.zero_grad()
        return training.network.requires_grad_(False).eval()

    def _load_data(self, images: Any, labels: Any, device: torch.device) -> TrainingData:
        if labels is None and hasattr(images, "read"):
            images, labels = self.annotate(images)
        if self.needs_labels and labels is None:
            raise FeintError(f"Training {self.network.kind} needs labels, and none were given.")
        data = TrainingData(images, labels, device)
        if self.needs_colour and data.shape[0] != 3:
            raise FeintError(
                f"Training {self.network.kind} needs RGB images, not {data.shape[0]} channel(s)."
            )
        return data


def check_training_eps(eps: float) -> None:
    """Raise `FeintError` unless `eps` is a single positive Linf budget."""
    if validation.check_eps(eps, "linf").ndim or not eps:
        raise FeintError(f"Training needs one eps above 0, not {eps}.")


def _seed_stage(seed: int, stage: str | int, device: torch.device) -> None:
    """Seed the global generators from `seed` and `stage`, so checkpoints need no random state."""
    key = int(RandomKeys(torch.tensor([seed])).fork("training").fork(stage).keys) % 2**63
    seed_global_rngs(key, device)


def _find_resumable_checkpoint(
    path: Path, kind: str, origin: Mapping[str, Any]
) -> checkpoint.Checkpoint | None:
    """Return the checkpoint at `path`, if any. Raise unless its `kind` and `origin` match."""
    if path.is_dir():
        raise FeintError(f"{path} is a directory. Name a file, such as {path / kind}.safetensors.")
    checkpoint.check_sample_grid_path(checkpoint.get_sample_grid_path(path))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()  # fail early if it is not writable
        return None
    advice = "The file was not modified. Remove it, or choose another path for out."
    with add_error_context(advice=advice):
        previous = checkpoint.read_checkpoint(path)
    stored = {key: previous.header.origin.get(key) for key in origin}
    changes = checkpoint.list_differences({"kind": previous.header.kind}, {"kind": kind})
    if changes := changes or checkpoint.list_differences(stored, origin):
        raise FeintError(f"{path} is from another training run: {'; '.join(changes)}. {advice}")
    return previous


@dataclass
class _TrainingLoop:
    training: TrainingStep[Any]
    context: TrainingContext
    total_steps: int
    seed: int
    path: Path | None
    completed_steps: int = 0
    saved_steps: int = 0
    initial_magnitudes: dict[str, float] = field(default_factory=dict)

    def resume(self, previous: checkpoint.Checkpoint) -> None:
        previous.load_weights(self.training.network)
        if self.context.victim:
            self.context.victim.resumed_query_count = previous.header.origin["queries"]
        if not (unfinished := previous.header.unfinished):
            self.completed_steps = self.saved_steps = self.total_steps
            return
        self.completed_steps = self.saved_steps = unfinished["step"]
        self.initial_magnitudes = unfinished["first_sizes"]
        states = checkpoint.deserialize_state(unfinished["state"], previous.tensors)
        for name, state in states.items():
            item = self.training.state[name]
            item.detach().copy_(state) if isinstance(item, Tensor) else item.load_state_dict(state)

    def run(self, save_every: float, progress: bool) -> None:
        last_save_time, total = time.monotonic(), self.total_steps
        with (
            # Autocast caches cast weights until its outermost context exits, and `isolate_model`
            # has entered one. With the cache enabled, each step would use stale weights.
            torch.autocast(self.context.device.type, enabled=False, cache_enabled=False),
            _show_progress(self.completed_steps, total) if progress else nullcontext() as report,
        ):
            while self.completed_steps < total:
                _seed_stage(self.seed, self.completed_steps, self.context.device)
                with torch.enable_grad():
                    outputs = self.training.step(self.completed_steps)
                losses = {name: float(torch.as_tensor(x).detach()) for name, x in outputs.items()}
                self.completed_steps += 1
                self._check_losses(losses)
                if report:
                    report(self.completed_steps, losses)
                if self.completed_steps == total or time.monotonic() - last_save_time >= save_every:
                    self._save_checkpoint()
                    last_save_time = time.monotonic()

    def _check_losses(self, losses: Mapping[str, float]) -> None:
        for name, value in losses.items():
            initial = self.initial_magnitudes.setdefault(name, max(abs(value), 1))
            if not math.isfinite(value) or abs(value) > _DIVERGENCE_FACTOR * initial:
                self._raise_divergence(f"the loss {name!r} is {value:.3g}")

    def _raise_divergence(self, cause: str) -> NoReturn:
        advice = f" {self.path} still holds step {self.saved_steps:,}: remove it to restart."
        raise DivergenceError(
            f"Training diverged at step {self.completed_steps:,} of {self.total_steps:,}: {cause}. "
            f"Try a lower learning_rate.{advice if self.saved_steps else ''}"
        )

    def _save_checkpoint(self) -> None:
        network, is_finished = self.training.network, self.completed_steps == self.total_steps
        if not all(tensor.isfinite().all() for tensor in network.get_stored_state().values()):
            self._raise_divergence("some weights are NaN or infinite")
        if is_finished:  # round to the stored dtype, so that the returned network equals the file
            for weight in network.parameters():
                if weight.requires_grad:
                    weight.copy_(weight.to(network.stored_as))
        if self.path:  # first, because generating samples may query the model
            self._write_samples(checkpoint.get_sample_grid_path(self.path))
        if self.context.victim:
            network.origin["queries"] = self.context.victim.query_count
        if self.path:
            tensors: dict[str, Tensor] = {}
            unfinished = None if is_finished else self._serialize_progress(tensors)
            checkpoint.write_checkpoint(self.path, network, unfinished, tensors)
            self.saved_steps = self.completed_steps

    def _serialize_progress(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        state = {
            name: item if isinstance(item, Tensor) else item.state_dict()
            for name, item in self.training.state.items()
        }
        layout = checkpoint.serialize_state(state, tensors)
        return {
            "step": self.completed_steps,
            "first_sizes": self.initial_magnitudes,
            "state": layout,
        }

    def _write_samples(self, path: Path) -> None:
        if self.training.samples is None:
            return
        items = [self.training.network, *self.training.state.values()]
        roots = nn.ModuleList(item for item in items if isinstance(item, nn.Module))
        modes = {module: module.training for module in roots.modules()}
        for module in modes:
            module.training = False
        _seed_stage(self.seed, "samples", self.context.device)
        checkpoint.write_sample_grid(path, self.training.samples())
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _show_progress(start: int, total: int) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    console, averages = Console(stderr=True), dict[str, float]()
    if start:
        console.print(f"Resuming after step {start:,} of {total:,}.")
    losses_column = TextColumn("{task.fields[losses]}")
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), losses_column
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("Training", total=total, completed=start, losses="")

        def report_step(completed: int, losses: Mapping[str, float]) -> None:
            for name, value in losses.items():
                averages[name] = 0.9 * averages.get(name, value) + 0.1 * value
            text = ", ".join(f"{name} {value:.3g}" for name, value in averages.items())
            bar.update(task, completed=completed, losses=text)
            if completed % max(total // 10, 1) == 0 or completed == total:  # for log files
                console.print(f"Step {completed:,} of {total:,}: {text}", soft_wrap=True)

        yield report_step
