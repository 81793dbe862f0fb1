"""EGM: generated adversarial examples in one forward pass."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from torch import nn

from feint.attacks.generative.base import SOURCE_CLASS_LOST, SampleAttack, Sampler, predicts_classes
from feint.core.auxiliary import freeze_like
from feint.core.batch import Batch
from feint.core.criteria import split_logits
from feint.core.driver import SearchDriver
from feint.core.fields import FromFile
from feint.core.task import Task
from feint.errors import FeintError
from feint.nets.trainers.egm import EGMNetwork


@dataclass(frozen=True, kw_only=True)
class EGM(SampleAttack):
    """Generates an image of a class, and moves it toward a target with one trained network.

    It follows the equations of [DOI 10.1145/3511893](https://doi.org/10.1145/3511893) (2022).
    `feint train egm` freezes a conditional GAN and trains one transformer network for all targets,
    with the model's gradients. The attack itself needs only labels, and has no Lp budget. Without
    targets, it uses the model's second most probable class. Like `AdvGAN`, it is specific to the
    model that it was trained against.

    There is no input image: DATA gives only the source classes, and `generate` takes them directly.
    A sample is a success only if the auxiliary head still predicts its source class. One that fools
    the model and loses its class is undecided. The head is only a model, so inspect the examples.

    Departures from the paper:

    - The authors' code is not public, so the architecture and all constants are Feint's own, and
      the results do not reproduce the paper's.
    - Training adds a bound on each pixel's change, and the auxiliary head's loss on the result.
    - Above 32 pixels a side, the perturbation is computed at that size and upsampled.

    Example:
        >>> network = feint.nets.load("egm.safetensors")  # doctest: +SKIP
        >>> attack = attacks.EGM(weights=network)  # doctest: +SKIP
        >>> result = attack.generate(model, [0, 0, 1], targets=2, seed=0)  # doctest: +SKIP
    """

    requires_gradients: ClassVar[bool] = False
    requires_scores: ClassVar[bool] = False

    weights: Annotated[EGMNetwork, "A network from `feint train egm`.", FromFile.NETWORK]

    @property
    def generator(self) -> nn.Module:
        return self.weights.gan

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        _, max_target = task.class_ranges.get("targets", (0, 0))
        if max_target >= self.weights.targets:
            raise FeintError(
                f"The target {max_target} is out of range for a transformer that was trained on "
                f"the classes 0 to {self.weights.targets - 1}."
            )

    def _search_microbatch(self, driver: SearchDriver, batch: Batch, sampler: Sampler) -> None:
        feasible_set, sources = batch.feasible_set, batch.criterion.labels
        if (targets := batch.criterion.targets) is None:
            _, other_logits = split_logits(driver.clean_logits[batch.index], sources)
            targets = other_logits[:, : self.weights.targets].argmax(1)
        transformer = freeze_like(self.weights.transformer, feasible_set.center)
        images = feasible_set.quantize(feasible_set.clip(transformer(feasible_set.center, targets)))
        is_valid = predicts_classes(sampler.classify_images(images), sources, self.min_confidence)
        driver.mark_undecided(SOURCE_CLASS_LOST, batch.index[~is_valid])
        driver.submit(batch, images, is_valid)
