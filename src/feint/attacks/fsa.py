"""The feature space attack, which optimizes the channel statistics of an encoder's features."""

from dataclasses import dataclass
from typing import Annotated, Any, cast

import torch
from torch import Tensor

from feint.attacks.transfer.fgsm_variants import BudgetLevelResult, InputDiversity
from feint.core import rules
from feint.core.attack import UnrestrictedAttack
from feint.core.auxiliary import OptimizedNetwork, get_weight_dtype
from feint.core.batch import Batch, select_rows
from feint.core.criteria import Criterion, split_logits
from feint.core.descent import ProjectedGradient
from feint.core.driver import SearchDriver
from feint.core.fields import EarlyStop, FromFile, Range, Steps, describe_value
from feint.core.task import Task
from feint.errors import FeintError
from feint.nets.registry import shipped
from feint.nets.trainers.decoder import Decoder, compute_content_loss, rescale_features

RECONSTRUCTION_MISCLASSIFIED = "the decoder's reconstruction alone changes the class"

_UNTARGETED_MAX_RATIO, _TARGETED_MAX_RATIO = 2.0, 3.0
_HINGE_CLASS_COUNT = 5
_MAX_CLASSES_FOR_SINGLE_HINGE = 50
_HINGE_MARGIN = 1.0  # in logits
_ADAM_STEP_FRACTION = 0.2  # of log(max_ratio)
_SIGN_STEP_TOTAL = 1.25  # the sum of all step sizes, as a multiple of max_ratio
_CPU_MICROBATCH_PIXELS = 2**17  # keeps the feature maps close to the cache size
_ACCELERATOR_MICROBATCH_PIXELS = 2**22


@dataclass(frozen=True, kw_only=True)
class FSA(UnrestrictedAttack):
    """Changes an image's style through the means and standard deviations of its feature channels.

    Xu et al., 2020 (<https://arxiv.org/abs/2004.12385>). An encoder maps a grayscale or RGB image
    of any size to features. Each channel's statistics are scaled within a factor of `max_ratio`,
    and a decoder renders the result. The objective is a hinge loss on the logit margins of the
    top five other classes (the top one, with at most 50 classes), minus the squared error between
    the scaled features and those of the rendered image. With `diversity=0.7, early_stop=False` it
    is the DI-FSA (`decay=0`) or DMI-FSA (`decay=1`) of Liu, Zhang and Zhang, 2023.

    An image that the model misclassifies after reconstruction alone is returned unchanged and
    undecided. That check costs one query. For the same baseline on another model, classify
    `attack.decoder(images)`.

    The bundled decoder was trained on 700 CC BY 2.0 images, credited in
    `feint/nets/weights/decoder-credits.csv`. Its encoder, the stem and first stage of
    `timm/resnet18.a1_in1k`, is downloaded on first use, and may favor the attack on that model.
    Colors can shift far enough to change the true class, and smooth areas can show a faint
    checkerboard, so inspect the examples. Lower `content_weight` if the logits are very small.

    Departures from the paper:

    - Two early layers of ResNet-18 replace one layer of VGG-19, and the decoder is smaller. Half of
      its training images are partly restyled, and half reconstructed under a pixel loss.
    - `max_ratio` is 2, or 3 with targets, since the paper's 1.5 and 2 are too weak with this
      encoder. Ratios are not comparable across encoders.
    - Steps have a constant size in log-ratios, so that small and large channels move equally.
    - It returns the first success or, without `early_stop`, the last iterate. The paper keeps the
      success with the minimum content loss in 500 steps.
    - The loss does not depend on the batch size.
    - Success is top-1 unless you pass `goal=feint.Goal(top_k=5)`.

    Example:
        >>> attack = attacks.FSA(steps=10, decay=1, diversity=0.7, early_stop=False)
        >>> result = attack(model, images, labels)  # doctest: +SKIP
    """

    max_ratio: Annotated[
        float | None,
        "The maximum factor by which a statistic may change. By default 2, or 3 with targets.",
        Range(1),
    ] = None
    steps: Steps = 100
    step_size: Annotated[
        float | None,
        "The step size in log-ratios. By default 0.2 * log(max_ratio) for Adam, and "
        "1.25 * max_ratio / steps for sign steps.",
    ] = None
    content_weight: Annotated[float, "The weight of the content loss, in logits."] = 1 / 128
    decay: Annotated[
        float | None, "Use sign steps with this momentum decay instead of Adam. DMI-FSA uses 1."
    ] = None
    diversity: Annotated[
        float, "The probability of a random resize and pad. DI-FSA uses 0.7.", Range(0, 1)
    ] = 0.0
    early_stop: EarlyStop = True
    weights: Annotated[
        Decoder | None,
        "A decoder from `feint train decoder`. By default, the bundled one.",
        FromFile.NETWORK,
    ] = None

    @property
    def decoder(self) -> Decoder:
        """The network in use. Calling it on images returns their reconstructions."""
        return cast(Decoder, shipped("decoder")) if self.weights is None else self.weights

    @property
    def perturbs_every_image(self) -> bool:
        return not self.early_stop

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | {"weights": describe_value(self.decoder)}

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        if task.shape[1] not in (1, 3):
            raise FeintError(f"FSA needs grayscale or RGB images, not {task.shape[1]} channels.")

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        driver.run(*self._build_search(driver, batch, 1, None), early_stop=self.early_stop)

    def run_level(
        self, driver: SearchDriver, batch: Batch, fraction: float, warm_start: Tensor | None
    ) -> BudgetLevelResult:
        result = driver.run(*self._build_search(driver, batch, fraction, warm_start), submit=False)
        log_ratios = result.state.parameters
        max_ratios = log_ratios.abs().amax((1, 2)).exp()
        return BudgetLevelResult(result.batch.index, log_ratios, result.state.images, max_ratios)

    def _build_search(
        self, driver: SearchDriver, batch: Batch, fraction: float, start: Tensor | None
    ) -> tuple[ProjectedGradient, Batch]:
        """Return the search under `max_ratio ** fraction`, and the rows to run it on."""
        default = _UNTARGETED_MAX_RATIO if batch.criterion.targets is None else _TARGETED_MAX_RATIO
        max_ratio = batch.feasible_set.center.new_tensor((self.max_ratio or default) ** fraction)
        space = _StyleSpace(self.decoder, driver, batch, max_ratio.log(), self.content_weight)
        if start is None:
            start = space.init_parameters(batch)
            is_valid = _check_reconstructions(driver, batch, space.render(batch, start))
            if not is_valid.all():
                batch, start = select_rows((batch, start), is_valid)
        if self.decay is None:
            rule, step_size = rules.adam(decay=0.5), _ADAM_STEP_FRACTION * max_ratio.log()
        else:
            momentum = rules.momentum(self.decay)
            rule = rules.chain(_normalize_per_statistic, momentum, rules.steepest("linf"))
            step_size = _SIGN_STEP_TOTAL * max_ratio / self.steps
        if self.step_size is not None:
            step_size = max_ratio.new_tensor(self.step_size)
        search = ProjectedGradient(
            rule=rule,
            loss=top_classes_hinge_loss,
            steps=self.steps,
            step_size=step_size.expand(len(batch)),
            parameterization=space,
            start=start,
            estimator=InputDiversity(self.diversity),
        )
        return search, batch


def top_classes_hinge_loss(logits: Tensor, criterion: Criterion) -> Tensor:
    """Minus the summed hinges on the margins between the label or target and the top others."""
    own, others = split_logits(logits, criterion.classes)
    class_count = _HINGE_CLASS_COUNT if logits.shape[1] > _MAX_CLASSES_FOR_SINGLE_HINGE else 1
    differences = own[:, None] - others.topk(max(criterion.top_k, class_count)).values
    differences = differences if criterion.targets is None else -differences
    return -(differences + criterion.margin + _HINGE_MARGIN).relu().sum(1)


def _normalize_per_statistic(direction: Tensor, _: None) -> tuple[Tensor, None]:
    """An update rule that normalizes the gradients of means and standard deviations separately."""
    scale = direction.abs().mean(2, keepdim=True)
    return direction / scale.clamp_min(torch.finfo(scale.dtype).tiny), None


def _check_reconstructions(driver: SearchDriver, batch: Batch, reconstructions: Tensor) -> Tensor:
    """Return a mask of the rows to attack, and mark those that reconstruction misclassifies.

    A success on such a row would measure the decoder's error and not the model's robustness.
    """
    is_valid = driver.enforce_query_budget(batch, batch.feasible_set.center)
    is_valid = torch.ones_like(batch.index, dtype=torch.bool) if is_valid is None else is_valid
    is_queried = is_valid & driver.is_correct[batch.index]
    if is_queried.any():
        rows, images = select_rows((batch, reconstructions), is_queried)
        logits = driver.query_logits(rows.index, rows.feasible_set.quantize(images), is_exact=True)
        has_changed = (rows.criterion.compute_margin(logits) > 0) | ~rows.criterion.is_correct(
            logits
        )
        driver.mark_undecided(RECONSTRUCTION_MISCLASSIFIED, rows.index[has_changed])
        is_valid[is_queried] = ~has_changed
    if batch.feasible_set.is_quantized:  # an image that is not attacked must be quantized too
        driver.submit(batch, batch.feasible_set.center, is_queried & ~is_valid)
    return is_valid


class _StyleSpace:
    """A `Parameterization` by the log-ratios of each channel's mean and standard deviation.

    The parameters have shape (batch, 2, feature channels). It serves any subset of the rows of
    the batch that it was built from.
    """

    def __init__(
        self,
        decoder: Decoder,
        driver: SearchDriver,
        batch: Batch,
        max_log_ratio: Tensor,
        content_weight: float,
    ) -> None:
        images = batch.feasible_set.center
        self._decoder = OptimizedNetwork(decoder, images, get_weight_dtype(driver))
        self._max_log_ratio, self._content_weight = max_log_ratio, content_weight
        pixel_count = _CPU_MICROBATCH_PIXELS if images.is_cpu else _ACCELERATOR_MICROBATCH_PIXELS
        self._microbatch_size = max(1, pixel_count // images.shape[2:].numel())
        with self._decoder.use_optimized_weights() as network:
            outputs = [network.encode(part) for part in images.split(self._microbatch_size)]
        self._features = [torch.cat(layer) for layer in zip(*outputs, strict=True)]
        self._means = torch.cat([layer.mean((2, 3)) for layer in self._features], 1).to(
            images.dtype
        )
        self._feature_rows = batch.index.new_zeros(len(driver.clean_images))  # by `batch.index`
        self._feature_rows[batch.index] = torch.arange(len(batch), device=images.device)
        self._cache: tuple[Tensor, Tensor] | None = None

    def init_parameters(self, batch: Batch) -> Tensor:
        return self._means.new_zeros(len(batch), 2, self._means.shape[1])

    def render(self, batch: Batch, parameters: Tensor) -> Tensor:
        if not batch:
            return batch.feasible_set.center
        # The reconstruction check and the first step render the same parameters.
        if self._cache is None or self._cache[0] is not parameters:
            images = [self._decode(batch, rows, parameters[rows])[0] for rows in self._split(batch)]
            self._cache = parameters, torch.cat(images)
        return self._cache[1]

    def pull_back(self, batch: Batch, parameters: Tensor, image_gradient: Tensor) -> Tensor:
        """Return the gradient of the model's loss minus the weighted content loss."""
        gradients: list[Tensor] = []
        for rows in self._split(batch):
            with torch.enable_grad():
                log_ratios = parameters[rows].detach().requires_grad_()
                images, features = self._decode(batch, rows, log_ratios)
                objective = (images * image_gradient[rows]).sum()
                if self._content_weight:
                    with self._decoder.use_optimized_weights() as network:
                        encoded = network.encode(images)
                    content_loss = compute_content_loss(encoded, features).sum()
                    objective = objective - self._content_weight * content_loss
            gradients += torch.autograd.grad(objective, log_ratios)
        return torch.cat(gradients).nan_to_num_(0, 0, 0)

    def project(self, batch: Batch, parameters: Tensor) -> Tensor:
        return parameters.clamp(-self._max_log_ratio, self._max_log_ratio)

    def _decode(self, batch: Batch, rows: slice, log_ratios: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the feasible images, and the scaled features that they were decoded from."""
        index = self._feature_rows[batch.index[rows]]
        # Indexing in NHWC order preserves the channels-last memory format.
        features = [
            select_rows(layer.movedim(1, 3), index).movedim(3, 1) for layer in self._features
        ]
        features = rescale_features(features, self._means[index], log_ratios)
        low, high = batch.feasible_set.low[rows], batch.feasible_set.high[rows]
        with self._decoder.use_optimized_weights() as network:
            images = network.decode(features, low.shape[1:])
        return images.contiguous().clamp(low, high), features

    def _split(self, batch: Batch) -> list[slice]:
        size = self._microbatch_size
        return [slice(start, start + size) for start in range(0, len(batch), size)]
