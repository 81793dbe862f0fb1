"""The validated inputs of a call, and their division into shards."""

import math
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypedDict

import torch
from torch import Tensor

from feint.core import validation
from feint.core.config import ModelConfig, RunConfig, RunKind, ThreatModel, ThreatSpace
from feint.core.criteria import Goal
from feint.core.goal_selection import resolve_goal
from feint.core.multi_label import MultiLabelGoal
from feint.core.source_space import SOURCE_OPTION, open_source_files, split_by_shape
from feint.core.vector_goal import VectorGoal
from feint.engine.device import trim_heap
from feint.engine.model import Model
from feint.engine.prepared_model import Precision, prepare_model
from feint.engine.preprocessor import Preprocessor
from feint.errors import FeintError, check_choice
from feint.ops.quantization import LEVELS, LEVELS_16_BIT

Classifier = Callable[[Tensor], Any]

MAX_SHARD_VALUES = 2**21
"""Pixel values per shard on a CPU, which bounds the memory of the search."""
_MAX_SOURCE_SHARD_VALUES = 2**24  # less than one 12-megapixel file
_ACCELERATOR_MEMORY_FACTOR = 32
_MIN_IMAGES_PER_SHARD = 40  # images, unless each has more than _LARGE_IMAGE_PIXELS
_LARGE_IMAGE_PIXELS = 2**18

# A shard's duration is estimated from nominal throughputs, in multiply-accumulate operations (MACs)
# per second. A timing would make the shards, and so the results, differ between identical calls.
_CPU_MAC_RATE = 5e10
_ACCELERATOR_MAC_RATE = 5e12
_MAX_SHARD_SECONDS = 60
_MIN_PASS_SECONDS = 0.02  # below this, the overhead of each step dominates
_OPAQUE_MACS_PER_VALUE = 30_000  # as for ResNet-50
_MIN_OPAQUE_SHARD_VALUES = 2**18  # an opaque model may be much cheaper than that
_TARGET_SHARD_COUNT = 16
_MAX_UNSPLIT_IMAGES = 1000
# An evaluation's last stages get few of a shard's images, and its accuracy check needs 20.
_MIN_SHARD_SIZE = {"attack": 8, "evaluation": 40}
_MEMORY_FACTOR = {"attack": 1, "evaluation": 4}


class ImageSource(Protocol):
    """A lazily decoded set of images, as `load_images` returns it."""

    @property
    def labels(self) -> Tensor | None: ...
    @property
    def ids(self) -> Tensor: ...
    def __len__(self) -> int: ...
    def read(self, positions: Sequence[int]) -> tuple[Tensor, dict[int, str]]: ...


class Options(TypedDict, total=False):
    """The keywords that every attack accepts. See `Attack.__call__`."""

    targets: Any
    goal: Goal | None
    mask: Any
    start: Any
    loss_data: Mapping[str, Any] | None
    seed: int | None
    ids: Any
    eight_bit: bool
    sixteen_bit: bool
    threat_space: ThreatSpace
    max_queries: int | None
    precision: Precision
    progress: bool


@dataclass(frozen=True)
class Shard:
    """A subset of a task's images with their per-image data. Shards are independent.

    Attributes:
        index: Its index among the shards of the task.
        read_errors: For each row that could not be decoded, the reason.
        preprocessor: Maps `images` to the model's input, if the budget is on the source files.
    """

    index: int
    images: Tensor
    read_errors: Mapping[int, str]
    ids: Tensor
    labels: Tensor | None
    targets: Tensor | None
    eps: Tensor
    mask: Tensor | None
    start: Tensor | None = None
    soft_labels: Tensor | None = None
    loss_data: Mapping[str, Tensor] = field(default_factory=dict)
    preprocessor: Preprocessor | None = None


class Task:
    """The validated model, images and options of a call. See `Attack.__call__` for the arguments.

    Attributes:
        source: The images, as a tensor or as an `ImageSource`.
        source_files: The images before preprocessing, if the budget is on them. Otherwise None.
        shape: (images, channels, height, width) of the model's input.
        device: The device of the images, and of the result.
        soft_labels: The class probabilities, if `labels` gave them and `accepts_soft_labels`.
        class_ranges: The minimum and maximum of the `"labels"` and `"targets"` that were given.
        config: The run's configuration, before the attack adds its settings.
    """

    def __init__(
        self,
        model: Classifier,
        images: Any,
        labels: Any,
        threat_model: ThreatModel,
        *,
        accepts_soft_labels: bool = False,
        targets: Any = None,
        goal: Goal | None = None,
        mask: Any = None,
        start: Any = None,
        loss_data: Mapping[str, Any] | None = None,
        seed: int | None = None,
        ids: Any = None,
        eight_bit: bool = False,
        sixteen_bit: bool = False,
        threat_space: ThreatSpace = "input",
        max_queries: int | None = None,
        precision: Precision = "auto",
        progress: bool = False,
    ) -> None:
        check_choice("precision", precision, Precision)
        check_choice("threat_space", threat_space, ThreatSpace)
        if eight_bit and sixteen_bit:
            raise FeintError("Give either eight_bit or sixteen_bit, not both.")
        if max_queries is not None:
            validation.check_count("max_queries", max_queries)
        self.model, goal = resolve_goal(model if isinstance(model, Model) else Model(model), goal)
        is_vector_goal = isinstance(goal, VectorGoal)
        if is_vector_goal and threat_space == "source":
            raise FeintError(f"{type(goal).__name__} does not support {SOURCE_OPTION}.")
        if self.model.access == "labels" and goal != Goal():
            raise FeintError(
                "A top-k or margin goal needs scores, and this model gives only labels."
            )
        self.source_files = None
        if threat_space == "source":
            unsupported = {"mask": mask is not None, "start": start is not None}
            self.source_files = open_source_files(
                images, self.model, sixteen_bit=sixteen_bit, **unsupported
            )
            eight_bit = True
        self.source: ImageSource | Tensor
        if hasattr(images, "read") and hasattr(images, "ids"):
            self.source = images
            labels = images.labels if labels is None else labels
            ids = images.ids if ids is None else ids
            if self.source_files:
                sample = torch.empty(0, *self.source_files.input_shape, device="cpu")
            else:
                sample = images.read([0] if len(images) else [])[0]
        else:
            self.source = sample = validation.check_images(images)
        image_count = len(self.source)
        self.shape, self.device = (image_count, *sample.shape[1:]), sample.device
        self.soft_labels = None
        if accepts_soft_labels and not is_vector_goal and validation.are_soft_labels(labels):
            self.soft_labels = validation.check_soft_labels(labels, image_count)
            labels = self.soft_labels.argmax(1)
        self.start = None if start is None else validation.check_start(start, self.shape)
        self.loss_data = (
            {} if loss_data is None else validation.check_loss_data(loss_data, image_count)
        )
        if targets is not None:
            targets = validation.convert_to_tensor("targets", targets)
            targets = targets if targets.ndim else targets.expand(image_count)
        check = goal.check_labels if isinstance(goal, VectorGoal) else validation.check_integers
        self.labels, self.targets = (
            None if value is None else check(name, value, image_count)
            for name, value in {"labels": labels, "targets": targets}.items()
        )
        given_ids = None if ids is None else validation.check_integers("ids", ids, image_count)
        self.ids = torch.arange(image_count) if given_ids is None else given_ids
        eps, norm = threat_model.eps, threat_model.norm
        self.eps = torch.tensor(math.inf) if eps is None else validation.check_eps(eps, norm)
        if self.eps.ndim and len(self.eps) != image_count:
            raise FeintError(
                f"eps has {len(self.eps)} values, for {image_count} images. Give one number, or "
                "one per image. A budget per channel is not supported."
            )
        self.mask = None if mask is None else validation.check_mask(mask, self.shape)
        self.class_ranges = {
            name: (int(classes.min()), int(classes.max()))
            for name, classes in {"labels": self.labels, "targets": self.targets}.items()
            if classes is not None and image_count and not is_vector_goal
        }
        self.shows_progress = progress
        self.config = RunConfig(
            model=ModelConfig(self.model.name, self.model.access, **self.model.get_settings()),
            threat_model=replace(
                threat_model,
                eps=None if eps is None else self.eps.tolist(),
                quantization_levels=LEVELS_16_BIT if sixteen_bit else LEVELS if eight_bit else None,
                space=threat_space,
            ),
            goal=goal,
            is_labeled=labels is not None,
            is_targeted=targets is not None
            or (isinstance(goal, MultiLabelGoal) and bool(goal.flip)),
            is_masked=mask is not None,
            max_queries=max_queries,
            precision=precision,
            seed=validation.check_seed(seed),
            image_shape=self.shape[1:],
        )

    @property
    def is_on_cpu(self) -> bool:
        """Whether the model runs on the CPU."""
        return self.model.get_device(self.device).type == "cpu"

    @property
    def has_mixed_shapes(self) -> bool:
        """Whether the perturbed images differ in shape, so that no tensor can hold them all."""
        return self.source_files is not None and len(set(self.source_files.shapes)) > 1

    def list_shape_variants(self) -> list["Task"]:
        """Return a copy for each shape of the perturbed images, with that `shape`, to validate."""
        if not (self.source_files and self.shape[0]):
            return [self]
        variants = []
        for shape in dict.fromkeys(self.source_files.shapes):
            variants.append(variant := copy(self))
            variant.shape = self.shape[0], *shape
        return variants

    def compute_model_inputs(self, images: Tensor) -> Tensor:
        """Return what the model receives for a batch of clean or perturbed `images`."""
        if self.source_files is None:
            return images
        return self.source_files.build_preprocessor(images.shape[1:]).compute_exact_inputs(images)

    def describe_search_inputs(self) -> dict[str, Any]:
        """Return the settings that record which of start, soft labels and loss data were given."""
        settings = {
            "has_start": self.start is not None,
            "has_soft_labels": self.soft_labels is not None,
            "loss_data": {name: list(data.shape) for name, data in self.loss_data.items()},
        }
        return {name: value for name, value in settings.items() if value}

    def get_max_shard_size(self, run_kind: RunKind = "attack") -> int:
        """Return the number of images whose search fits in memory."""
        _, channels, height, width = self.shape
        max_values = MAX_SHARD_VALUES * _MEMORY_FACTOR[run_kind]
        max_values *= 1 if self.is_on_cpu else _ACCELERATOR_MEMORY_FACTOR
        min_size = _MIN_IMAGES_PER_SHARD if height * width <= _LARGE_IMAGE_PIXELS else 2
        return max(max_values // (channels * height * width), min_size)

    def estimate_shard_size(self, run_kind: RunKind, max_passes: int) -> tuple[int, int]:
        """Choose a shard size that limits the work lost in a kill and keeps several workers busy.

        A shard takes about a minute at most, unless its batches would be inefficiently small.
        Each shard repeats the setup and the last stages, so up to 1,000 images are split only for
        time or memory. The minimum shard count then rises to 16 at 2,000 images.

        Args:
            run_kind: An evaluation needs larger shards than an attack.
            max_passes: The maximum number of model passes per image.

        Returns:
            The shard size, and the number of passes over the first image that measured the model.
        """
        image_count, channels, height, width = self.shape
        shard_count = min(math.ceil((image_count / _MAX_UNSPLIT_IMAGES) ** 4), _TARGET_SHARD_COUNT)
        max_size = self.get_max_shard_size(run_kind)
        max_size = min(max_size, math.ceil(image_count / shard_count)) if image_count else 1
        min_size, max_queries = _MIN_SHARD_SIZE[run_kind], self.config.max_queries
        if max_size <= min_size:
            return max_size, 0
        has_gradients = self.model.access == "gradients"
        pass_count = min(max_passes, max_queries or max_passes) * (2 if has_gradients else 1)
        seconds = max(_MAX_SHARD_SECONDS / max(pass_count, 1), _MIN_PASS_SECONDS)
        max_macs = seconds * (_CPU_MAC_RATE if self.is_on_cpu else _ACCELERATOR_MAC_RATE)

        weight_count = sum(parameter.numel() for parameter in self.model.parameters())
        mac_count = query_count = 0
        if weight_count and has_gradients and max_queries is None:  # queries are not metered
            if weight_count * height * width * max_size <= max_macs:  # an upper bound suffices
                return max_size, 0
            mac_count, query_count = self._trace_model()
        if not mac_count:
            value_count = channels * height * width
            mac_count = _OPAQUE_MACS_PER_VALUE * value_count
            min_size = max(min_size, _MIN_OPAQUE_SHARD_VALUES // value_count)
        return min(max(int(max_macs / mac_count), min_size), max_size), query_count

    def _trace_model(self) -> tuple[int, int]:
        """Return the MACs of a forward pass over the first image, and the queries that it took."""
        (shard,) = self.prefetch_shards({0: torch.tensor([0])})
        seed = self.config.seed
        with prepare_model(
            self.model, self.device, seed, "full", allows_validation=False
        ) as engine:
            images = self.compute_model_inputs(shard.images)
            engine.start_shard(validation.copy_as_float(images.to(engine.device)))
            return engine.properties.trace.mac_count, int(engine.queries[0])

    def split_indices(self, shard_size: int | None = None) -> list[Tensor]:
        """Return the image indices of each shard, at most `shard_size` of them.

        The first shard is strided over all images, so that it is a representative sample even if
        the classes are sorted. The others follow the order of the source, which reads fastest.

        Args:
            shard_size: By default, the largest size that fits in memory.
        """
        if self.source_files:
            max_values = _MAX_SOURCE_SHARD_VALUES * (1 if self.is_on_cpu else 4)
            shard_size = shard_size or self.get_max_shard_size()
            return split_by_shape(self.source_files.shapes, shard_size, max_values)
        indices = torch.arange(self.shape[0])
        shard_count = math.ceil(len(indices) / (shard_size or self.get_max_shard_size()))
        if shard_count <= 1:
            return [indices] * shard_count
        remaining = indices[indices % shard_count > 0]
        return [indices[::shard_count], *remaining.tensor_split(shard_count - 1)]

    def prefetch_shards(self, shards: Mapping[int, Tensor]) -> Generator[Shard, None, None]:
        """Yield each shard, given its index and image indices, while a thread decodes the next."""
        if isinstance(self.source, Tensor):
            yield from (self._read_shard(*shard) for shard in shards.items())
            return
        with ThreadPoolExecutor(1) as reader, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # the decoder has its own checks
            pending = None
            for shard in shards.items():
                decoded = pending and pending.result()
                pending = reader.submit(self._read_shard, *shard)
                if decoded:
                    yield decoded
                    trim_heap()
            if pending:
                yield pending.result()

    def _read_shard(self, shard_index: int, indices: Tensor) -> Shard:
        def select(values: Tensor | None) -> Any:
            return values if values is None or len(values) == len(indices) else values[indices]

        files = self.source_files
        if isinstance(self.source, Tensor):
            images, read_errors = select(self.source), dict[int, str]()
        else:
            images, read_errors = (files or self.source).read(indices.tolist())
        per_image = self.ids, self.labels, self.targets, self.eps.expand(self.shape[0]), self.mask
        return replace(
            Shard(shard_index, images, read_errors, *map(select, per_image)),
            start=select(self.start),
            soft_labels=select(self.soft_labels),
            loss_data={name: select(data) for name, data in self.loss_data.items()},
            preprocessor=files.build_preprocessor(images.shape[1:]) if files else None,
        )
