"""NIMA, which predicts human aesthetic ratings (Talebi and Milanfar, 2018).

https://arxiv.org/abs/1709.05424
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.engine.model import Preprocessing
from feint.errors import FeintError
from feint.nets.context import ImageFiles, TrainingContext, TrainingStep, take_optimizer_step
from feint.nets.network import Network, TimmEncoder
from feint.nets.training import BatchSize, Steps, Trainer

_MAX_RATING = 10
_DROPOUT = 0.75
_BACKBONE_LR_FACTOR = 0.1  # relative to the head's learning rate, as in the paper


class Nima(Network):
    """A timm backbone with global average pooling and a softmax over the ratings 1 to 10.

    With `is_keras`, the backbone has the padding and the batch norm epsilon of Keras.
    """

    kind = "nima"

    def __init__(
        self,
        *,
        architecture: str,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        is_keras: bool = False,
    ) -> None:
        from timm.models import create_model

        super().__init__(
            architecture=architecture, size=size, mean=list(mean), std=list(std), is_keras=is_keras
        )
        options: dict[str, Any] = {"pad_type": "same", "bn_eps": 1e-3} if is_keras else {}
        body: Any = create_model(architecture, features_only=True, **options)
        self.body = body
        self.head = nn.Linear(body.feature_info.channels()[-1], _MAX_RATING)
        self.mean, self.std = (
            nn.Buffer(torch.tensor(values).view(-1, 1, 1), persistent=False)
            for values in (mean, std)
        )

    def forward(self, images: Tensor) -> Tensor:
        """Resize and center-crop the images, and return probabilities of shape (batch, 10)."""
        size, sides = self.settings["size"], images.shape[2:]
        if sides != (size, size):
            height, width = (size * side // min(sides) for side in sides)
            images = F.interpolate(images, (height, width), mode="bilinear", antialias=True)
            top, left = round((height - size) / 2), round((width - size) / 2)
            images = images[..., top : top + size, left : left + size]
        features = self.body((images - self.mean) / self.std)[-1].mean((2, 3))
        logits: Tensor = self.head(F.dropout(features, _DROPOUT, self.training))
        return logits.float().softmax(1)

    def predict_mean_rating(self, images: Tensor) -> Tensor:
        """Return the expected rating, shape (batch,)."""
        probabilities: Tensor = self(images)
        return probabilities @ torch.arange(1, _MAX_RATING + 1).to(probabilities)


def compute_emd_loss(probabilities: Tensor, target: Tensor) -> Tensor:
    """Return the earth mover's distance with r = 2: the RMS difference of the CDFs."""
    return ((probabilities - target).cumsum(1).square().mean(1) + 1e-12).sqrt()


@dataclass(frozen=True, kw_only=True)
class NimaTrainer(Trainer[Nima]):
    """Trains NIMA on a table of human ratings from 1 to 10.

    The table has a column "file". It also has either the columns 1 to 10, with the vote count of
    each rating, or a column "rating", with one row per vote or per mean rating.
    """

    network = Nima
    needs_labels = True
    preprocessing = Preprocessing(size=(224, 224))

    steps: Steps = 2000
    batch_size: BatchSize = 16
    ratings: Annotated[str | None, "The ratings table. Defaults to DATA/ratings.csv."] = None
    encoder: Annotated[str, "The timm model to fine-tune: a Hub id or a directory."] = (
        "timm/resnet18.a1_in1k"
    )

    def annotate(self, images: ImageFiles) -> tuple[ImageFiles, Tensor]:
        path = Path(self.ratings or f"{images.source}/ratings.csv").expanduser()
        return images.read_ratings(path, _MAX_RATING)

    def begin(self, context: TrainingContext) -> TrainingStep[Nima]:
        data, votes = context.data, context.data.labels
        assert votes is not None
        if votes.shape[1:] != (_MAX_RATING,) or (votes < 0).any() or not votes.sum(1).all():
            raise FeintError(
                f"labels needs {_MAX_RATING} non-negative vote counts per image, not all 0."
            )
        encoder: Any = TimmEncoder(self.encoder, features_only=True).net
        config = encoder.pretrained_cfg
        nima = Nima(
            architecture=config["architecture"],
            size=min(data.shape[1:]),
            mean=config["mean"],
            std=config["std"],
        )
        nima.body.load_state_dict(encoder.state_dict())
        nima.to(context.device)
        optimizer = torch.optim.Adam(
            [{"params": module.parameters()} for module in (nima.body, nima.head)]
        )

        def step(step_index: int) -> dict[str, Tensor]:
            indices = data.sample_indices(self.batch_size)
            images, counts = data.get_images(indices), data.get_labels(indices).float()
            with context.autocast():
                probabilities = nima(images.flip(3) if torch.rand(()) < 0.5 else images)
            loss = compute_emd_loss(probabilities, counts / counts.sum(1, keepdim=True)).mean()
            for group, factor in zip(optimizer.param_groups, (_BACKBONE_LR_FACTOR, 1), strict=True):
                group["lr"] = factor * self.rate(step_index)
            take_optimizer_step(optimizer, loss)
            return {"earth mover's distance": loss}

        return TrainingStep(nima, step, {"optimiser": optimizer})
