"""The base class of ACGAN and EGM, which attack a conditional generator's samples."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Unpack, cast

import torch
from torch import Tensor, nn

from feint.core import validation
from feint.core.attack import UnrestrictedAttack
from feint.core.auxiliary import freeze_like, get_microbatch_size, isolate_network
from feint.core.batch import Batch, select_rows
from feint.core.driver import SearchDriver
from feint.core.fields import Range
from feint.core.random_keys import RandomKeys
from feint.core.result import Result
from feint.core.task import Classifier, Options, Task
from feint.errors import FeintError
from feint.ops.quantization import quantize

SOURCE_CLASS_LOST = "the auxiliary head no longer sees the source class"

MinConfidence = Annotated[
    float,
    "The minimum probability that the auxiliary head must give to the source class.",
    Range(0, below=1),
]

_MAX_ATTEMPTS = 32  # of rejection sampling, for each sample
_PIXEL_TOLERANCE = 0.01  # exceeds round-off plus 8-bit quantization


@dataclass(frozen=True, kw_only=True)
class SampleAttack(UnrestrictedAttack):
    """An attack without input images: a generator's unperturbed samples replace them."""

    has_no_input_image: ClassVar[bool] = True

    min_confidence: MinConfidence = 0.0

    @property
    @abstractmethod
    def generator(self) -> nn.Module:
        """A module with `latent_size`, `forward(latents, classes)` and `classify(images)`."""

    @abstractmethod
    def _search_microbatch(self, driver: SearchDriver, batch: Batch, sampler: "Sampler") -> None:
        """Submit only candidates for which the auxiliary head predicts the source class."""

    def generate(self, model: Classifier, classes: Any, **options: Unpack[Options]) -> Result:
        """Generate an adversarial example for each of `classes`.

        Args:
            model: A `feint.Model`, or a module or function on images in [0, 1].
            classes: The source classes: an integer, or integers of shape (samples,).
            **options: The options of any attack's call, such as `targets` and `seed`.

        Returns:
            A result whose `originals` are the generator's unperturbed samples.
        """
        classes = torch.atleast_1d(validation.convert_to_tensor("classes", classes))
        classes = validation.check_integers("classes", classes, len(classes))
        parameter = next(self.generator.parameters(), torch.zeros(1))
        zero = validation.copy_as_float(parameter.new_zeros(1))
        with isolate_network(nn.Identity(), zero.device):
            shape = Sampler(self.generator, zero).shape
        return self(model, zero.to(classes.device).expand(len(classes), *shape), classes, **options)

    def create_task(
        self, model: Classifier, images: Any, labels: Any, **options: Unpack[Options]
    ) -> Task:
        """Return a task on generated samples. `images` gives only their count, shape and dtype."""
        task = super().create_task(model, images, labels, **options)
        if task.labels is None:
            raise FeintError(
                f"{type(self).__name__} has no input image, and needs the classes to generate. "
                "Pass labeled data, or call generate(model, classes)."
            )
        source = task.source[:0] if isinstance(task.source, Tensor) else torch.zeros(0)
        like = validation.copy_as_float(source).to(task.model.get_device(task.device))
        # As in the search, the caller's autocast and random state must not affect the generator.
        with isolate_network(nn.Identity(), like.device, task.config.seed):
            sampler = Sampler(self.generator, like)
            sampler.check_task(task)
            levels = task.config.threat_model.quantization_levels
            samples = like.new_empty(task.shape, device=task.device)
            for start in range(0, len(samples), sampler.microbatch_size):
                rows = slice(start, start + sampler.microbatch_size)
                random_keys = RandomKeys.from_ids(task.config.seed, task.ids[rows].to(like.device))
                generated = sampler.sample_images(random_keys, task.labels[rows].to(like.device))
                samples[rows] = quantize(generated, levels) if levels else generated
        task.source = samples
        return task

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        sampler = Sampler(self.generator, batch.feasible_set.center)
        for start in range(0, len(batch), sampler.microbatch_size):
            microbatch = select_rows(batch, slice(start, start + sampler.microbatch_size))
            self._search_microbatch(driver, microbatch, sampler)


class Sampler:
    """A frozen conditional generator with its auxiliary head, on the device and dtype of `like`."""

    def __init__(self, generator: nn.Module, like: Tensor) -> None:
        self.network = cast(Any, freeze_like(generator, like))
        self._zero_latent = like.new_zeros(1, self.network.latent_size)
        image = self.network(self._zero_latent, like.new_zeros(1, dtype=torch.long))
        if not isinstance(image, Tensor) or image.ndim != 4:
            raise FeintError("The generator must return images as a tensor of shape NCHW.")
        self.shape, self.microbatch_size = tuple(image.shape[1:]), get_microbatch_size(image)
        logits = self.network.classify(image)
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
            raise FeintError("The generator's classify must return a logit for each class.")
        self.class_count: int = logits.shape[1]

    def check_task(self, task: Task) -> None:
        """Raise `FeintError` unless the generator has the task's image shape and classes."""
        if self.shape != task.shape[1:]:
            raise FeintError(
                f"The generator returns images of shape {self.shape}, and the data has shape "
                f"{task.shape[1:]}. Train it on images of the model's input shape."
            )
        min_label, max_label = task.class_ranges.get("labels", (0, 0))
        if min_label < 0 or max_label >= self.class_count:
            raise FeintError(
                f"The classes run from {min_label} to {max_label}, out of range for a generator "
                f"with the classes 0 to {self.class_count - 1}."
            )

    def classify_images(self, images: Tensor) -> Tensor:
        """Return the auxiliary head's log-probabilities, shape (batch, classes)."""
        logits: Tensor = self.network.classify(images)
        return logits.log_softmax(1)

    def sample_images(self, random_keys: RandomKeys, classes: Tensor) -> Tensor:
        """Return each row's first sample that the auxiliary head assigns to its class."""

        def is_accepted(images: Tensor, rows: Tensor) -> Tensor:
            low, high = map(float, images.aminmax())
            if not 0 <= low <= high <= 1:
                raise FeintError(
                    f"The generator must return images in [0, 1], not [{low:.3g}, {high:.3g}]. "
                    "After a tanh, return (images + 1) / 2."
                )
            return predicts_classes(self.classify_images(images), classes[rows])

        _, images, rejected_rows = self._sample_with_rejection(random_keys, classes, is_accepted)
        if len(rejected_rows):
            raise FeintError(
                f"The generator cannot generate class {int(classes[rejected_rows[0]])}: its "
                f"auxiliary head rejected {_MAX_ATTEMPTS} consecutive samples. Train it for more "
                "steps, or omit that class."
            )
        return images

    def recover_latents(self, samples: Tensor, random_keys: RandomKeys, classes: Tensor) -> Tensor:
        """Return the latents from which `sample_images` generated `samples`."""

        def is_match(images: Tensor, rows: Tensor) -> Tensor:
            return (images - samples[rows]).flatten(1).abs().amax(1) < _PIXEL_TOLERANCE

        latents, _, rejected_rows = self._sample_with_rejection(random_keys, classes, is_match)
        if len(rejected_rows):
            raise FeintError(
                "The generator returned two different images from one latent. In eval mode it must "
                "be deterministic, and must not use batch statistics."
            )
        return latents

    def _sample_with_rejection(
        self, random_keys: RandomKeys, classes: Tensor, accepts: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's first accepted latent and image, and the rows that have none."""
        latents = self._zero_latent.repeat(len(classes), 1)
        images = latents.new_empty(len(classes), *self.shape)
        rows = torch.arange(len(classes), device=classes.device)
        for attempt in range(_MAX_ATTEMPTS):
            attempt_keys = select_rows(random_keys, rows).fork("latent").fork(attempt)
            latents[rows] = attempt_keys.normal(latents.shape[1:]).to(latents)
            images[rows] = generated = self.network(latents[rows], classes[rows])
            if not len(rows := rows[~accepts(generated, rows)]):
                break
        return latents, images, rows


def predicts_classes(log_probabilities: Tensor, classes: Tensor, confidence: float = 0.0) -> Tensor:
    """Return a mask of the rows that predict their class with at least probability `confidence`."""
    maxima, predictions = log_probabilities.max(1)
    return (predictions == classes) & (
        maxima >= (math.log(confidence) if confidence else -math.inf)
    )
