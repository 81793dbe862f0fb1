"""The base classes of input-agnostic patterns (patches and perturbations) and of their trainers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.batch import select_rows
from feint.core.criteria import Goal, log_odds_loss
from feint.core.fields import Range
from feint.errors import FeintError
from feint.nets.context import LogitCache, TrainingContext, TrainingStep, take_optimizer_step
from feint.nets.network import Network
from feint.nets.training import BatchSize, Trainer

_SAMPLE_COUNT = 8
_MIN_SLOPE = 1e-6  # in the log-odds, where a confident model's cross-entropy has no gradient


class Pattern(Network):
    """One tensor that is applied to every image.

    Attributes:
        values: Shape (1, channels, height, width), in [0, 1].
        target: The class that it was fitted to reach, or None if it is untargeted.
    """

    def __init__(self, *, shape: Sequence[int], target: int | None, **settings: Any) -> None:
        super().__init__(shape=list(shape), target=target, **settings)
        self.target = target
        self.values = nn.Parameter(torch.full((1, *shape), 0.5))


PatternT = TypeVar("PatternT", bound=Pattern)


@dataclass(frozen=True, kw_only=True)
class PatternTrainer(Trainer[PatternT]):
    """Fits a `Pattern` by projected Adam, on the cross-entropy of minibatches."""

    needs_model = True

    target: Annotated[int | None, "The class to reach. By default, any error.", Range(0)] = None
    batch_size: BatchSize = 4
    loss_cap: Annotated[
        float, "Without a target, the most cross-entropy that one image counts.", Range(above=0)
    ] = 12.0

    @abstractmethod
    def build_pattern(self, image_shape: Sequence[int]) -> PatternT:
        """Return the initial pattern for images of shape (channels, height, width)."""

    @abstractmethod
    def apply_pattern(self, pattern: PatternT, images: Tensor) -> Tensor:
        """Return the attacked images. It may draw from the global random generator."""

    def begin(self, context: TrainingContext) -> TrainingStep[PatternT]:
        data, victim = context.data, context.victim
        assert victim is not None
        victim.check_classes(data, self.target)
        pattern = self.build_pattern(data.shape).to(context.device)
        if not victim.has_gradients(data):
            raise FeintError(
                f"Training {pattern.kind} needs gradients, and the model provides none, or they "
                "are all zero. Fit it on a surrogate model, and score it on this one."
            )
        # The tiny eps keeps the step size independent of the gradient's magnitude.
        optimizer = torch.optim.Adam(pattern.parameters(), betas=(0.9, 0.99), eps=1e-20)
        cache = LogitCache(context) if self.target is None and data.labels is None else None

        def get_classes(indices: Tensor) -> Tensor:
            if self.target is not None:
                return torch.full_like(indices, self.target, device=context.device)
            return cache.get_logits(indices).argmax(1) if cache else data.get_labels(indices).long()

        def run_step(step_index: int) -> dict[str, Tensor]:
            indices = data.sample_indices(self.batch_size)
            classes = get_classes(indices)
            criterion = Goal().build_criterion(classes, None if self.target is None else classes)

            def compute_losses(logits: Tensor, rows: slice) -> Tensor:
                log_odds = log_odds_loss(logits, select_rows(criterion, rows))
                if self.target is not None:
                    return F.softplus(-log_odds)
                return -(F.softplus(log_odds) + _MIN_SLOPE * log_odds).clamp_max(self.loss_cap)

            images = self.apply_pattern(pattern, data.get_images(indices))
            losses, logits = victim.compute_loss(images, compute_losses)
            take_optimizer_step(optimizer, losses.mean(), self.rate(step_index))
            pattern.values.detach().clamp_(0, 1)
            success_rate = (criterion.compute_margin(logits) > 0).float().mean()
            return {"loss": losses.mean(), "success": success_rate}

        def get_samples() -> list[Tensor]:
            images = data.get_images(data.get_spaced_indices(_SAMPLE_COUNT))
            return [images, self.apply_pattern(pattern, images), pattern.values]

        state = {"optimizer": optimizer, **(cache.state if cache else {})}
        return TrainingStep(pattern, run_step, state, get_samples)
