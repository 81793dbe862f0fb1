"""The inputs of a trainer (data and victim model), and the training step that it returns."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from feint.core import validation
from feint.core.fields import describe_value, hash_tensors
from feint.core.task import ImageSource
from feint.engine.device import has_bfloat16
from feint.engine.model import Model
from feint.engine.prepared_model import Objective, Precision, PreparedModel, prepare_model
from feint.errors import FeintError
from feint.nets.network import Network
from feint.ops.quantization import LEVELS, are_quantized

NetworkT = TypeVar("NetworkT", bound=Network)

_SCAN_BATCH_VALUES = 2**22
_MAX_CACHED_VALUES = 2**28  # a larger dataset is read from its files at each step
_MAX_CLASS_COUNT = 100_000
_CALIBRATION_IMAGE_COUNT = 32  # passed to the engine when it inspects the model
_GRADIENT_CHECK_IMAGE_COUNT = 16


class ImageFiles(ImageSource, Protocol):
    """The members of `ImageSet` that trainers use."""

    @property
    def source(self) -> str: ...
    @property
    def names(self) -> list[str]: ...
    def select(self, indices: Sequence[int] | Tensor, /) -> Self: ...
    def read_region_masks(self, directory: Path) -> Iterator[Tensor]: ...
    def read_ratings(self, path: Path, max_rating: int) -> tuple[Self, Tensor]: ...


class TrainingData:
    """The training set. Unreadable images are skipped with a warning.

    Attributes:
        shape: (channels, height, width) of the images.
        labels: Classes, masks or ratings on the CPU, one entry per image, or None.
        device: The device of the returned batches.
        fingerprint: A SHA-256 hash of the images and labels.
    """

    def __init__(self, images: Any, labels: Any, device: torch.device) -> None:
        self.device = device
        self._source: ImageFiles | Tensor
        self._source = images if hasattr(images, "read") else validation.check_images(images)
        count = len(self._source)
        if labels is not None:
            labels = validation.convert_to_tensor("labels", labels).cpu()
            if labels.shape[:1] != (count,):
                raise FeintError(f"labels has shape {tuple(labels.shape)}, for {count} images.")
            if labels.shape == (count, 1):
                labels = labels[:, 0]
        if not count:
            raise FeintError("There are no images to train on.")
        self.shape = tuple(self._read_source(torch.arange(1))[0].shape[1:])
        digest, self._readable_indices = self._scan_source()
        self.labels: Tensor | None = None if labels is None else labels[self._readable_indices]
        self.fingerprint = sha256((digest + hash_tensors([self.labels])).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self._readable_indices)

    def count_classes(self) -> int:
        """Return the largest label plus 1, after validating that the labels are class indices."""
        assert self.labels is not None
        if self.labels.is_floating_point() or self.labels.min() < 0:
            raise FeintError("labels must be non-negative integers.")
        max_label = int(validation.check_integers("labels", self.labels, len(self)).max())
        if max_label >= _MAX_CLASS_COUNT:
            raise FeintError(
                f"The largest label is {max_label:,}, and a network supports at most "
                f"{_MAX_CLASS_COUNT:,} classes. Number them from 0."
            )
        return max_label + 1

    def sample_indices(self, count: int) -> Tensor:
        """Sample `count` indices with replacement, from the global random generator."""
        return torch.randint(len(self), (count,))

    def get_spaced_indices(self, count: int) -> Tensor:
        """Return at most `count` evenly spaced indices, deterministically."""
        return torch.linspace(0, len(self) - 1, min(count, len(self))).long()

    def get_images(self, indices: Tensor) -> Tensor:
        """Return float32 images on `device`, shape (len(indices), channels, height, width)."""
        images, errors = self._read_source(self._readable_indices[indices.cpu()])
        if errors:
            raise FeintError(f"An image can no longer be read: {next(iter(errors.values()))}.")
        return validation.copy_as_float(images.to(self.device)).float()

    def get_labels(self, indices: Tensor) -> Tensor:
        """Return the labels at `indices`, on `device`."""
        assert self.labels is not None
        return self.labels[indices.cpu()].to(self.device)

    def _read_source(self, indices: Tensor) -> tuple[Tensor, dict[int, str]]:
        """Return the images, and an error message for each unreadable source index."""
        if isinstance(self._source, Tensor):
            return self._source[indices], {}
        index_list, names = indices.tolist(), self._source.names
        images, reasons = self._source.read(index_list)
        errors = {index_list[row]: reason for row, reason in reasons.items()}
        return images, {index: f"{names[index]} ({reason})" for index, reason in errors.items()}

    def _scan_source(self) -> tuple[str, Tensor]:
        """Return the images' hash and the readable indices. Cache the images if they fit."""
        count, image_size = len(self._source), torch.Size(self.shape).numel()
        use_cache = count * image_size <= _MAX_CACHED_VALUES and hasattr(self._source, "read")
        digest, batches, errors = sha256(repr(self.shape).encode()), [], dict[int, str]()
        for indices in torch.arange(count).split(max(1, _SCAN_BATCH_VALUES // image_size)):
            batch, batch_errors = self._read_source(indices)
            errors |= batch_errors
            if batch.is_floating_point() and are_quantized(batch).all():
                batch = (batch * LEVELS).round().to(torch.uint8)
            digest.update(hash_tensors([batch]).encode())
            if use_cache:
                batches.append(batch)
        if len(errors) == count:
            raise FeintError(f"None of the images can be read, such as {errors[0]}.")
        if errors:
            examples = ", ".join(list(errors.values())[:3])
            warnings.warn(f"Skipped {len(errors)} unreadable image(s): {examples}.", stacklevel=4)
        if len({batch.dtype for batch in batches}) > 1:
            batches = [validation.copy_as_float(batch) for batch in batches]
        if batches:
            self._source = torch.cat(batches)
        return digest.hexdigest(), torch.tensor([i for i in range(count) if i not in errors])


class Victim:
    """The classifier that a network trains against. It is not modified, and queries are counted.

    Attributes:
        access: "gradients", "scores" or "labels".
        class_count: The number of logits.
        description: The model's name and weight hash.
        resumed_query_count: Queries made before the checkpoint that training resumed from.
    """

    def __init__(self, model: Model, engine: PreparedModel) -> None:
        self.access, self.class_count = model.access, engine.class_count
        self.description: str = describe_value(model)
        self.resumed_query_count = 0
        self._engine = engine

    @property
    def query_count(self) -> int:
        """The total number of images passed to the model."""
        return self.resumed_query_count + int(self._engine.queries.sum())

    @torch.no_grad()
    def compute_logits(self, images: Tensor) -> Tensor:
        """Return detached logits of shape (batch, classes), one-hot for a label-only model."""
        with torch.autocast(self._engine.device.type, enabled=False):
            logits = self._engine.compute_reference_logits(*self._prepare_inputs(images))
        return logits.to(images.device)

    def compute_loss(self, images: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """Compute a per-sample loss that is differentiable with respect to `images`.

        Args:
            images: Shape (batch, channels, height, width).
            objective: Maps a microbatch's logits and its slice of the batch to per-sample losses.

        Returns:
            The losses, shape (batch,), and detached approximate logits, shape (batch, classes).

        Raises:
            FeintError: If the model provides no gradients.
        """
        if self.access != "gradients":
            raise FeintError(
                f"This trainer needs gradients, and the model provides only {self.access}."
            )
        with torch.no_grad(), torch.autocast(self._engine.device.type, enabled=False):
            outputs = self._engine.compute_gradient(*self._prepare_inputs(images), objective)
        logits, losses, gradient = (output.to(images.device) for output in outputs)
        return losses + ((images - images.detach()) * gradient).flatten(1).sum(1), logits

    @torch.enable_grad()
    def has_gradients(self, data: TrainingData) -> bool:
        """Return whether the model has a nonzero gradient on a sample of `data`."""
        if self.access != "gradients":
            return False
        images = data.get_images(data.get_spaced_indices(_GRADIENT_CHECK_IMAGE_COUNT)).clone()
        losses, _ = self.compute_loss(
            images.requires_grad_(), lambda logits, _: logits.amax(1) - logits.mean(1)
        )
        return bool(torch.autograd.grad(losses.sum(), images)[0].any())

    def check_classes(self, data: TrainingData, target: int | None) -> None:
        """Raise `FeintError` unless the model has the class `target` and the labels of `data`."""
        classes = self.class_count
        if target is not None and target >= classes:
            raise FeintError(f"target is {target}, and the model's classes are 0 to {classes - 1}.")
        if data.labels is not None:
            labels = validation.check_integers("labels", data.labels, len(data))
            validation.check_classes("labels", int(labels.min()), int(labels.max()), classes)

    def _prepare_inputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images and their sample indices. All queries are charged to sample 0."""
        images = images.detach().to(self._engine.device, torch.float32)
        return images, images.new_zeros(len(images), dtype=torch.long)


@contextmanager
def open_victim(
    model: Model, data: TrainingData, seed: int, precision: Precision
) -> Iterator[Victim]:
    # For a function model, the engine switches every module that runs to eval mode, including the
    # network being trained. Wrapping the model in a module limits that to the function's modules.
    wrapper = Model(
        model,
        outputs="logits" if model.outputs == "labels" else model.outputs,
        black_box=model.access != "gradients",
        max_batch=model.max_batch,
    )
    with prepare_model(wrapper, data.device, seed, precision) as engine:
        images = data.get_images(data.get_spaced_indices(_CALIBRATION_IMAGE_COUNT))
        engine.start_shard(images.to(engine.device))
        yield Victim(model, engine)


@dataclass(frozen=True)
class TrainingContext:
    """The argument of `Trainer.begin`.

    Attributes:
        data: The training set.
        victim: The classifier if the trainer sets `needs_model`, otherwise None.
        precision: "auto" allows bfloat16, and "full" does not.
    """

    data: TrainingData
    victim: Victim | None
    precision: Precision

    @property
    def device(self) -> torch.device:
        """The training device."""
        return self.data.device

    def autocast(self) -> torch.autocast:
        """Return a bfloat16 autocast context, enabled if `precision` and the hardware allow it."""
        enabled = self.precision == "auto" and has_bfloat16(self.device)
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)


class LogitCache:
    """The model's logits for the training images. Each image is queried at most once."""

    def __init__(self, context: TrainingContext) -> None:
        assert context.victim is not None
        self._data, self._victim = context.data, context.victim
        self._logits = torch.zeros(len(context.data), context.victim.class_count)
        self._is_cached = torch.zeros(len(context.data), dtype=torch.bool)
        self._max_label = torch.tensor(1)
        self.state = {"answers": self._logits, "asked": self._is_cached, "highest": self._max_label}

    @property
    def class_count(self) -> int:
        """For a label-only model, this is inferred from the largest label returned so far."""
        is_label_only = self._victim.access == "labels"
        return int(self._max_label) + 1 if is_label_only else self._victim.class_count

    def get_logits(self, indices: Tensor) -> Tensor:
        if len(uncached := indices[~self._is_cached[indices]].unique()):
            logits = self._victim.compute_logits(self._data.get_images(uncached))
            self._logits[uncached] = logits.to(self._logits)
            self._is_cached[uncached] = True
            self._max_label.clamp_min_(self._logits[uncached].argmax(1).max())
        return self._logits[indices].to(self._data.device)


@dataclass(frozen=True)
class TrainingStep(Generic[NetworkT]):
    """A network with its update function, as returned by `Trainer.begin`.

    Before each step, the loop seeds the global random generators from the seed and the step index.
    A run resumes exactly if `step` draws from them and derives its schedules from the index.

    Attributes:
        network: The network to save.
        step: Takes the 0-based step index, updates the network, and returns losses by name.
        state: Everything else that `step` modifies: tensors, or objects with a `state_dict`, such
            as optimizers and discriminators. The keys are stored in unfinished checkpoints.
        samples: Returns one batch of images per row of the sample grid. It runs in eval mode.
    """

    network: NetworkT
    step: Callable[[int], Mapping[str, Tensor | float]]
    state: Mapping[str, Any] = field(default_factory=dict)
    samples: Callable[[], Sequence[Tensor]] | None = None


def take_optimizer_step(
    optimizer: torch.optim.Optimizer,
    loss: Tensor,
    learning_rate: float | None = None,
    max_norm: float | None = None,
) -> None:
    """Backpropagate `loss` to the parameters of `optimizer` only, and update them.

    Args:
        optimizer: The optimizer to step. In a GAN, call this once for each optimizer.
        loss: A scalar.
        learning_rate: If given, the new learning rate of every parameter group.
        max_norm: If given, the gradient is clipped to this L2 norm.

    Example:
        >>> from feint.extension import take_optimizer_step
        >>> weight = torch.ones(1, requires_grad=True)
        >>> take_optimizer_step(torch.optim.SGD([weight]), weight.sum(), learning_rate=0.25)
        >>> weight.item()
        0.75
    """
    groups = optimizer.param_groups
    parameters = [weight for group in groups for weight in group["params"] if weight.requires_grad]
    if learning_rate is not None:
        for group in groups:
            group["lr"] = learning_rate
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    if max_norm is not None:
        nn.utils.clip_grad_norm_(parameters, max_norm)
    optimizer.step()
