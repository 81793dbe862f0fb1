"""AdvGAN: one forward pass of a generator that was trained against the model."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch

from feint.core.attack import BoundedAttack
from feint.core.auxiliary import allows_bfloat16, freeze_like, get_microbatch_size
from feint.core.batch import Batch
from feint.core.driver import SearchDriver
from feint.core.fields import FromFile
from feint.core.task import Task
from feint.errors import FeintError
from feint.nets.trainers.advgan import Perturber


@dataclass(frozen=True, kw_only=True)
class AdvGAN(BoundedAttack):
    """Perturbs each image within an Linf budget, in one pass of a trained generator.

    [Xiao, Li, Zhu, He, Liu and Song, 2018](https://arxiv.org/abs/1801.02610). `feint train advgan`
    trains the generator with the model's gradients or, by distillation, with its scores or labels
    alone. The attack itself queries the model only to verify the results.

    A generator is specific to the model that it was trained against. A failure says little about
    another model, or about the same model after further training.

    Departures from the paper:

    - One generator is conditioned on the class to reach or to leave. The paper trains one for each
      target, which sees only the image. The trainer's `target` and `blind` restore that.
    - The generator and the discriminator fold 4 x 4 patches into channels, which is far faster than
      full resolution and can leave a faint grid. The generator also has a position embedding.
    - A sigmoid scales the perturbation to the budget, since clipping would zero the gradient.

    Example:
        >>> train = feint.nets.trainer("advgan")(eps=0.1, steps=2, width=8, blocks=1)
        >>> generator = train(images, labels, model=model)
        >>> result = attacks.AdvGAN(eps=0.1, weights=generator)(model, images, labels)
        >>> bool((result.images - images).abs().max() < 0.101)
        True
    """

    supports_source_space = False  # the generator has one input size
    accepts_vector_goals = False

    norms: ClassVar[tuple[str, ...]] = ("linf",)
    requires_gradients: ClassVar[bool] = False
    requires_scores: ClassVar[bool] = False

    weights: Annotated[Perturber, "A generator from `feint train advgan`.", FromFile.NETWORK]

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        generator, target = self.weights, self.weights.target
        if task.shape[0] and task.shape[1:] != generator.shape:
            raise FeintError(
                f"The generator was trained on images of shape {generator.shape} (channels, "
                f"height, width), and these have {task.shape[1:]}. Train one for this shape."
            )
        if task.targets is None and generator.targeted:
            expected = "targets" if target is None else f"the target {target}"
            raise FeintError(
                f"The generator is targeted. Pass {expected}, or train an untargeted one."
            )
        if task.targets is not None and not generator.targeted:
            raise FeintError(
                "The generator is untargeted. Omit targets, or train one with --target or "
                "--targeted."
            )
        if task.targets is not None and target is not None and (task.targets != target).any():
            raise FeintError(
                f"The generator reaches only class {target}, and targets has other classes. "
                "Train one with --targeted, which reaches any class."
            )

    def search_shard(self, driver: SearchDriver, batch: Batch) -> None:
        expected, actual = self.weights.classes, driver.clean_logits.shape[1]
        if driver.model.access == "labels" and not driver.model.class_names:
            # The model does not declare its class count, so only a lower bound is known.
            actual = max(expected, int(batch.criterion.classes.max()) + 1)
        if actual != expected:
            raise FeintError(
                f"The generator was trained against a model of {expected} classes, and this one "
                f"has {actual}. Train one against this model."
            )
        super().search_shard(driver, batch)

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        feasible_set, clean = batch.feasible_set, batch.feasible_set.center
        generator, size = freeze_like(self.weights, clean), get_microbatch_size(clean)
        inputs = clean, batch.criterion.classes, feasible_set.low, feasible_set.high
        use_bfloat16 = allows_bfloat16(driver, clean)
        with torch.autocast(clean.device.type, torch.bfloat16, use_bfloat16):
            images = torch.cat([*map(generator, *(tensor.split(size) for tensor in inputs))])
        driver.progress.count_pass()
        driver.submit(batch, feasible_set.clip(images))
