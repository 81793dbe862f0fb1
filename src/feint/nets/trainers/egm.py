"""EGM's networks: a pretrained conditional GAN, and one perturbation network for all targets."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.fields import FromFile, Range
from feint.errors import FeintError
from feint.nets.context import TrainingContext, TrainingStep, take_optimizer_step
from feint.nets.network import Network
from feint.nets.trainers.acgan import ConditionalGAN
from feint.nets.training import BatchSize, LearningRate, Steps, Trainer

_MAX_SIDE = 32  # larger images are perturbed at this resolution, then upsampled
_MAX_SAMPLE_CLASSES = 10


class PerturbationNetwork(nn.Module):
    """Adds a target-conditioned perturbation. Dense layers make it position-dependent."""

    def __init__(self, shape: Sequence[int], targets: int, width: int, max_change: float) -> None:
        super().__init__()
        self.max_change = max_change
        self._size = min(shape[1], _MAX_SIDE), min(shape[2], _MAX_SIDE)
        input_size = shape[0] * math.prod(self._size)
        self.read, self.mix = nn.Linear(input_size, width), nn.Linear(width, width)
        self.write = nn.Linear(width, input_size, bias=False)
        self.aims = nn.ModuleList(
            nn.Embedding(targets, size) for size in (width, width, input_size)
        )
        for weight in (self.write.weight, *self.aims[-1].parameters()):
            nn.init.zeros_(weight)

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        is_large = images.shape[2:] != self._size
        downsampled = F.adaptive_avg_pool2d(images, self._size) if is_large else images
        first, second, last = (embedding(targets) for embedding in self.aims)
        hidden = F.silu(self.read(downsampled.flatten(1)) + first)
        hidden = hidden + F.silu(self.mix(hidden) + second)
        perturbation = (self.write(hidden) + last).view(downsampled.shape)
        if is_large:
            perturbation = F.interpolate(perturbation, images.shape[2:], mode="bilinear")
        perturbed: Tensor = images + self.max_change * perturbation.tanh()
        return perturbed.clamp(0, 1)


class EGMNetwork(Network):
    """The perturbation network together with its GAN, so that one checkpoint suffices."""

    kind = "egm"

    def __init__(
        self, *, gan: Mapping[str, Any], targets: int, width: int, max_change: float
    ) -> None:
        super().__init__(gan=gan, targets=targets, width=width, max_change=max_change)
        self.targets = targets
        self.gan = ConditionalGAN(**gan)
        self.transformer = PerturbationNetwork(gan["shape"], targets, width, max_change)


def sample_augmented_labels(sources: Tensor, targets: Tensor, classes: int, lead: float) -> Tensor:
    """Sample soft labels that are largest at `targets` and second largest at `sources`."""
    scores = torch.rand(len(sources), classes, device=sources.device)
    for rank, column in enumerate((targets[:, None], sources[:, None])):
        value, index = (top[:, rank:] for top in scores.topk(rank + 1))
        scores = scores.scatter(1, index, scores.gather(1, column)).scatter(1, column, value)
    return (scores / scores.sum(1, keepdim=True)).lerp(F.one_hot(targets, classes).to(scores), lead)


@dataclass(frozen=True, kw_only=True)
class EGMTrainer(Trainer[EGMNetwork]):
    """Trains a network that perturbs a GAN's samples toward any class, for `feint attack egm`.

    The loss is the squared perturbation plus the squared error between MODEL's probabilities and a
    random soft label, which is largest at the target and second largest at the source class.

    The GAN is frozen and copied into the checkpoint, and DATA determines only the image size. The
    defaults are tuned for MNIST.
    """

    network = EGMNetwork
    needs_model = True

    generator: Annotated[ConditionalGAN, "From `feint train acgan`.", FromFile.NETWORK]
    steps: Steps = 4000
    batch_size: BatchSize = 64
    learning_rate: LearningRate = 2e-3
    width: Annotated[int, "Hidden units per layer of the perturbation network.", Range(1)] = 384
    max_change: Annotated[float, "The perturbation's Linf bound.", Range(above=0, max=1)] = 0.35
    attack_weight: Annotated[float, "Weight of the label error, relative to the L2 loss."] = 100.0
    class_weight: Annotated[float, "Weight of the auxiliary classifier's loss."] = 40.0
    lead: Annotated[float, "Weight of the one-hot target in each soft label.", Range(0, 1)] = 0.8
    temperature: Annotated[
        float, "Softmax temperature, to avoid vanishing gradients.", Range(above=0)
    ] = 4.0

    def begin(self, context: TrainingContext) -> TrainingStep[EGMNetwork]:
        victim, device, settings = context.victim, context.device, self.generator.settings
        assert victim is not None
        classes, target_count = settings["classes"], victim.class_count
        if tuple(settings["shape"]) != context.data.shape or classes > target_count:
            raise FeintError(
                f"generator has {classes} classes and the image shape {tuple(settings['shape'])}, "
                f"but the model has {target_count} classes and the shape {context.data.shape}."
            )
        net = EGMNetwork(
            gan=settings, targets=target_count, width=self.width, max_change=self.max_change
        )
        net.gan.load_state_dict(self.generator.state_dict())
        net.to(device).gan.requires_grad_(False).eval()
        gan = copy.deepcopy(net.gan).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(net.transformer.parameters(), fused=True)

        def generate_images(sources: Tensor) -> Tensor:
            images: Tensor = gan(torch.randn(len(sources), gan.latent_size, device=device), sources)
            return images

        def step(step_index: int) -> dict[str, Tensor]:
            sources = torch.randint(classes, (self.batch_size,), device=device)
            targets = (sources + torch.randint_like(sources, 1, target_count)) % target_count
            labels = sample_augmented_labels(sources, targets, target_count, self.lead)

            def compute_label_error(logits: Tensor, microbatch: slice) -> Tensor:
                probabilities = (logits / self.temperature).softmax(1)
                return (probabilities - labels[microbatch].to(logits)).square().sum(1)

            with context.autocast():
                generated = generate_images(sources)
                images = net.transformer(generated, targets)
                class_loss = F.cross_entropy(gan.classify(images), sources)
            error, logits = victim.compute_loss(images, compute_label_error)
            l2_loss = (images - generated).square().flatten(1).sum(1).mean()
            loss = l2_loss + self.attack_weight * error.mean() + self.class_weight * class_loss
            take_optimizer_step(optimizer, loss, self.rate(step_index))
            failure_rate = (logits.argmax(1) != targets).float().mean()
            return {"change": l2_loss, "head": class_loss, "missed": failure_rate}

        def generate_samples() -> list[Tensor]:
            sources = torch.arange(min(classes, _MAX_SAMPLE_CLASSES), device=device)
            generated = generate_images(sources)
            targets = torch.arange(min(target_count, _MAX_SAMPLE_CLASSES), device=device)
            rows = [net.transformer(generated, target.expand(len(sources))) for target in targets]
            return [generated, *rows]

        return TrainingStep(net, step, {"optimiser": optimizer}, generate_samples)
