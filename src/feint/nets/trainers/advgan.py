"""AdvGAN's networks and trainer, with optional black-box distillation (Xiao et al., 2018).

The generator and the discriminator first rearrange each 4x4 tile of pixels into channels. That is
lossless, and wide convolutions at low resolution are much faster than narrow ones at full size.

https://arxiv.org/abs/1801.02610
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.batch import select_rows
from feint.core.criteria import Criterion, Goal
from feint.core.fields import Range
from feint.engine.prepared_model import Objective
from feint.errors import FeintError
from feint.nets.context import LogitCache, TrainingContext, TrainingStep, take_optimizer_step
from feint.nets.network import Network
from feint.nets.training import LearningRate, Steps, Trainer, check_training_eps
from feint.ops.transforms import augment_images

Distillation = Literal["none", "static", "dynamic"]

_TILE = 4
_INITIAL_GAIN = 2.0
_TEMPERATURE = 4.0  # emphasizes the ranking of the unlikely classes, which attacks move toward
_MAX_COARSE_SIDE = 8
_PRETRAINING_FRACTION = 0.25  # of the steps, in which only the substitute is trained
_SAMPLE_COUNT = 16


class Perturber(Network):
    """AdvGAN's generator: maps images to adversarial examples in one forward pass.

    It is conditioned on one class per image: the target if `targeted`, otherwise the label. If
    `target` is set, it was trained for that class only. If `blind`, it ignores the class.
    """

    kind = "advgan"

    def __init__(
        self,
        *,
        shape: Sequence[int],
        classes: int,
        targeted: bool,
        target: int | None,
        blind: bool,
        width: int,
        blocks: int,
    ) -> None:
        super().__init__(
            shape=list(shape),
            classes=classes,
            targeted=targeted,
            target=target,
            blind=blind,
            width=width,
            blocks=blocks,
        )
        self.shape, self.classes, self.blind = tuple(shape), classes, blind
        self.targeted, self.target = targeted, target
        tile_channels, tiles = shape[0] * _TILE**2, [math.ceil(side / _TILE) for side in shape[1:]]
        self.encoder = nn.Conv2d(tile_channels, width, 3, padding=1)
        # A position embedding: convolutions are translation equivariant, and classifiers are not.
        self.places = nn.Parameter(torch.randn(1, width, *tiles) / 4)
        self.styles = nn.Embedding(1 if blind else classes, 2 * width)
        self.blocks = nn.Sequential(*(_ResidualBlock(width) for _ in range(blocks)))
        self.decoder = nn.Sequential(
            *_build_activation(width),
            nn.Conv2d(width, tile_channels, 3, padding=1),
            nn.PixelShuffle(_TILE),
        )
        self.log_gain = nn.Parameter(torch.tensor(math.log(_INITIAL_GAIN)))

    def forward(self, images: Tensor, classes: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Return images in [low, high]. A sigmoid enforces it, because a clamp zeroes gradients."""
        features = self.encoder(_space_to_depth(images))
        styles = self.styles(torch.zeros_like(classes) if self.blind else classes)
        scale, shift = styles[..., None, None].to(features.dtype).chunk(2, 1)
        features = features + self.places.to(features.dtype) * scale + shift / 4
        pattern = self.decoder(self.blocks(features))[..., : images.shape[2], : images.shape[3]]
        # A single gain sets the magnitude, which delays the saturation of the sigmoid.
        pattern = F.rms_norm(pattern.to(images.dtype), self.shape, eps=1e-8) * self.log_gain.exp()
        return low.lerp(high, pattern.sigmoid())


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.activation = _build_activation(width)
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = _build_activation(width).append(nn.Conv2d(width, width, 3, padding=1))
        self.overview = nn.Linear(width, width)  # global context

    def forward(self, features: Tensor) -> Tensor:
        activated = self.activation(features)
        hidden = self.first(activated) + self.overview(activated.mean((2, 3)))[..., None, None]
        residual: Tensor = self.second(hidden)
        return features + residual


class PatchDiscriminator(nn.Module):
    """Scores overlapping patches of 20x20 pixels: near 1 if clean, and near 0 if perturbed."""

    def __init__(self, channels: int, width: int = 16) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels * _TILE**2, width, 3, padding=1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(width, 2 * width, 3, stride=2, padding=1), nn.LeakyReLU(0.2)),
            nn.Conv2d(2 * width, 1, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.layers(_space_to_depth(images))
        return scores.to(images.dtype)


def _build_activation(width: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True))


def _space_to_depth(images: Tensor) -> Tensor:
    pad_bottom, pad_right = (-side % _TILE for side in images.shape[2:])
    padded = F.pad(2 * images - 1, (0, pad_right, 0, pad_bottom))
    return F.pixel_unshuffle(padded, _TILE).contiguous(memory_format=torch.channels_last)


class _Substitute:
    """A small CNN distilled from the model, to provide gradients for a black box."""

    def __init__(self, context: TrainingContext) -> None:
        assert context.victim is not None
        self._context, self._has_scores = context, context.victim.access != "labels"
        self._net = _build_small_cnn(context.data.shape, context.victim.class_count)
        self._net.to(context.device)
        self._optimizer = torch.optim.Adam(self._net.parameters(), fused=True)
        self.state = {"substitute": self._net, "distilling": self._optimizer}

    def fit_batch(self, images: Tensor, victim_logits: Tensor, learning_rate: float) -> Tensor:
        """Take one optimizer step on the distillation loss, and return that loss."""
        logits = self._compute_logits(images.detach())
        if self._has_scores:
            loss = F.cross_entropy(logits / _TEMPERATURE, (victim_logits / _TEMPERATURE).softmax(1))
        else:
            loss = F.cross_entropy(logits, victim_logits.argmax(1))
        take_optimizer_step(self._optimizer, loss, learning_rate)
        return loss

    def compute_loss(self, images: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """Like `Victim.compute_loss`, without querying the model."""
        logits = self._compute_logits(images)
        return objective(logits, slice(None)), logits.detach()

    def _compute_logits(self, images: Tensor) -> Tensor:
        with self._context.autocast():
            logits: Tensor = self._net((2 * images - 1).to(memory_format=torch.channels_last))
        return logits.float()


def _build_small_cnn(shape: Sequence[int], classes: int) -> nn.Sequential:
    net, (channels, height, width), out_channels = nn.Sequential(), shape, 32
    while not net or max(height, width) > _MAX_COARSE_SIDE:
        net.extend([nn.Conv2d(channels, out_channels, 5, stride=2, padding=2), nn.ReLU()])
        channels, out_channels = out_channels, min(out_channels + 16, 96)
        height, width = math.ceil(height / 2), math.ceil(width / 2)
    head = [nn.Linear(channels * height * width, 128), nn.ReLU(), nn.Linear(128, classes)]
    return net.extend([nn.Flatten(), *head])


@dataclass(frozen=True, kw_only=True)
class AdvGANTrainer(Trainer[Perturber]):
    """Trains a generator that attacks MODEL in one forward pass, for `feint attack advgan`.

    The loss is a hinge on the model's logit margin, plus a patch discriminator's least-squares loss
    and a hinge on the perturbation's L2 norm. With --distillation, MODEL needs no gradients.

    Static distillation fits a substitute to MODEL's scores or labels for the training images, in
    the first quarter of the steps. Dynamic distillation also queries each batch of examples, and
    keeps fitting. The network's `origin["queries"]` counts the queries.
    """

    network = Perturber
    needs_model = True

    eps: Annotated[float, "The Linf budget, in [0, 1] pixel units."]
    target: Annotated[int | None, "Train for this single target class.", Range(0)] = None
    targeted: Annotated[bool, "Train for all target classes, given as an input."] = False
    blind: Annotated[bool, "Do not condition on the label, as in the paper."] = False
    distillation: Annotated[Distillation, "Train against a substitute of the model."] = "none"
    steps: Steps = 3000
    learning_rate: LearningRate = 2e-3
    confidence: Annotated[float, "The logit margin at which the attack loss is 0."] = 5.0
    gan_weight: Annotated[float, "Weight of the discriminator loss."] = 0.5
    hinge_weight: Annotated[float, "Weight of the hinge loss on the L2 norm."] = 1.0
    soft_bound: Annotated[float, "Unpenalized L2 norm, as a fraction of the maximum."] = 0.5
    width: Annotated[int, "Channels of the generator.", Range(1)] = 48
    blocks: Annotated[int, "Residual blocks of the generator.", Range(1)] = 2
    shift: Annotated[int, "Maximum random translation of training images, in pixels.", Range(0)] = 0
    mirror: Annotated[bool, "Randomly flip training images horizontally."] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_training_eps(self.eps)
        if self.targeted and self.target is not None:
            raise FeintError("Set either targeted (all classes) or target (one class), not both.")
        if self.targeted and self.blind:
            raise FeintError("blind cannot be combined with targeted. Set a single target instead.")
        if self.distillation != "none" and self.steps < 2:
            raise FeintError("distillation needs steps of at least 2, to pretrain the substitute.")

    def begin(self, context: TrainingContext) -> TrainingStep[Perturber]:
        update = _AdvGANUpdate(self, context)
        return TrainingStep(update.generator, update.run_step, update.state, update.get_samples)


class _AdvGANUpdate:
    """Holds the generator, discriminator and substitute, and updates them in each step."""

    def __init__(self, trainer: AdvGANTrainer, context: TrainingContext) -> None:
        assert context.victim is not None
        self.trainer, self.context = trainer, context
        self.data, self.victim = context.data, context.victim
        self._check_model()
        self.generator = Perturber(
            shape=self.data.shape,
            classes=self.victim.class_count,
            targeted=trainer.targeted or trainer.target is not None,
            target=trainer.target,
            blind=trainer.blind or trainer.target is not None,
            width=trainer.width,
            blocks=trainer.blocks,
        ).to(context.device)
        self.critic = PatchDiscriminator(self.data.shape[0]).to(context.device)
        self.generator_optimizer, self.critic_optimizer = (
            torch.optim.Adam(net.parameters(), betas=(0.9, 0.99), fused=True)
            for net in (self.generator, self.critic)
        )
        self.substitute = None if trainer.distillation == "none" else _Substitute(context)
        needs_logits = self.substitute is not None or self.data.labels is None
        self.logit_cache = LogitCache(context) if needs_logits else None
        self.state: dict[str, Any] = {  # the keys are stored in unfinished checkpoints
            "critic": self.critic,
            "perturbing": self.generator_optimizer,
            "judging": self.critic_optimizer,
        }
        for component in (self.substitute, self.logit_cache):
            self.state |= component.state if component else {}
        # Fixed in advance, so that the query count does not depend on the checkpoint interval.
        self.sample_batch = self._get_batch(self.data.get_spaced_indices(_SAMPLE_COUNT))

    def _check_model(self) -> None:
        if self.trainer.distillation == "none" and not self.victim.has_gradients(self.data):
            raise FeintError(
                "The model provides no gradients, or they are all zero. Set distillation to "
                "dynamic, or to static for fewer queries."
            )
        self.victim.check_classes(self.data, self.trainer.target)

    def run_step(self, step_index: int) -> dict[str, Tensor]:
        trainer, substitute, logit_cache = self.trainer, self.substitute, self.logit_cache
        pretraining_steps = math.ceil(_PRETRAINING_FRACTION * trainer.steps) if substitute else 0
        if substitute and logit_cache and step_index < pretraining_steps:
            indices = self.data.sample_indices(2 * trainer.batch_size)
            images = augment_images(self.data.get_images(indices), trainer.shift, trainer.mirror)
            learning_rate = trainer.rate(step_index * trainer.steps // pretraining_steps)
            cached_logits = logit_cache.get_logits(indices)
            return {"substitute": substitute.fit_batch(images, cached_logits, learning_rate)}
        # Each phase runs the full learning rate schedule.
        phase_index, phase_steps = step_index - pretraining_steps, trainer.steps - pretraining_steps
        learning_rate = trainer.rate(phase_index * trainer.steps // phase_steps)
        indices = self.data.sample_indices(trainer.batch_size)
        images, criterion = self._get_batch(indices)
        images = augment_images(images, trainer.shift, trainer.mirror)
        fakes = self._perturb(images, criterion)
        losses = self._update_generator(images, fakes, criterion, learning_rate)
        losses["critic"] = self._update_critic(images, fakes.detach(), learning_rate)
        if substitute and logit_cache and trainer.distillation == "dynamic":
            logits = [logit_cache.get_logits(indices), self.victim.compute_logits(fakes).float()]
            inputs = torch.cat([images, fakes])
            losses["substitute"] = substitute.fit_batch(inputs, torch.cat(logits), learning_rate)
        return losses

    def get_samples(self) -> list[Tensor]:
        """Return clean images, adversarial examples, and perturbations rescaled to [0, 1]."""
        images, fakes = self.sample_batch[0], self._perturb(*self.sample_batch)
        return [images, fakes, 0.5 + (fakes - images) / (2 * self.trainer.eps)]

    def _get_batch(self, indices: Tensor) -> tuple[Tensor, Criterion]:
        if self.logit_cache and self.data.labels is None:
            labels = self.logit_cache.get_logits(indices).argmax(1)
        else:
            labels = self.data.get_labels(indices).long().flatten()
        targets, classes = None, (self.logit_cache or self.victim).class_count
        if self.trainer.targeted:
            targets = (labels + torch.randint_like(labels, 1, classes)) % classes
        elif self.trainer.target is not None:
            targets = torch.full_like(labels, self.trainer.target)
        criterion = Goal(margin=self.trainer.confidence).build_criterion(labels, targets)
        return self.data.get_images(indices), criterion

    def _perturb(self, images: Tensor, criterion: Criterion) -> Tensor:
        low, high = ((images + side * self.trainer.eps).clamp(0, 1) for side in (-1, 1))
        with self.context.autocast():
            fakes: Tensor = self.generator(images, criterion.classes, low, high)
        return fakes

    def _update_generator(
        self, images: Tensor, fakes: Tensor, criterion: Criterion, learning_rate: float
    ) -> dict[str, Tensor]:
        def compute_hinge_loss(logits: Tensor, microbatch: slice) -> Tensor:
            return F.relu(-select_rows(criterion, microbatch).compute_margin(logits))

        trainer = self.trainer
        attack = (self.substitute or self.victim).compute_loss(fakes, compute_hinge_loss)[0].mean()
        with self.context.autocast():
            gan = (self.critic(fakes) - 1).square().mean()
        max_norm = trainer.eps * images[0].numel() ** 0.5
        relative_norms = (fakes - images).flatten(1).norm(dim=1) / max_norm
        hinge = F.relu(relative_norms - trainer.soft_bound).mean()
        loss = attack + trainer.gan_weight * gan + trainer.hinge_weight * hinge
        take_optimizer_step(self.generator_optimizer, loss, learning_rate)
        return {"attack": attack, "gan": gan, "hinge": hinge}

    def _update_critic(self, images: Tensor, fakes: Tensor, learning_rate: float) -> Tensor:
        with self.context.autocast():
            real, fake = self.critic(torch.cat([images, fakes])).chunk(2)
        loss: Tensor = (real - 1).square().mean() + fake.square().mean()
        take_optimizer_step(self.critic_optimizer, loss, learning_rate)
        return loss
