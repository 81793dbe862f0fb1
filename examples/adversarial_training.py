"""Train a classifier against an attack in an ordinary loop, then measure its robust accuracy.

    python examples/adversarial_training.py mnist_train.npz mnist_test.npz
    torchrun --nproc-per-node 2 examples/adversarial_training.py mnist_train.npz mnist_test.npz

The defaults suit MNIST. For other data that `feint.load_images` reads, set `--model` and `--eps`.
"""

import argparse
import os
import time
from fractions import Fraction

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torchvision.transforms import v2

import feint
from feint import attacks

WARMUP_FRACTION = 0.3  # without a warm-up of eps, a small network learns a constant prediction
TRADES_BETA = 6
WEIGHT_DECAY = 0.05
AUGMENTATION_GROUPS = 8  # the images of a group share their random shift and flip
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def build() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )


def augment_images(images: Tensor) -> Tensor:
    transform = v2.Compose([v2.RandomCrop(images.shape[2:], 2), v2.RandomHorizontalFlip()])
    return torch.cat([transform(group) for group in images.chunk(AUGMENTATION_GROUPS)])


def build_attack(eps: float, settings: argparse.Namespace) -> attacks.Attack:
    """Return the attack of Madry et al. (2017), Zhang et al. (2019) or Wong et al. (2020)."""
    if settings.method == "fast":
        return attacks.FGSM(eps=eps, random_start=True)
    loss = "kl" if settings.method == "trades" else "ce"
    return attacks.PGD(eps=eps, steps=settings.attack_steps or 10, loss=loss)


def compute_loss(
    model: nn.Module, images: Tensor, labels: Tensor, eps: float, settings: argparse.Namespace
) -> Tensor:
    """Return the loss of TRADES, or else the cross-entropy on the adversarial examples."""
    is_trades, attack = settings.method == "trades", build_attack(eps, settings)
    examples = attack(model, images, labels).images  # it preserves the model's mode and gradients
    inputs = torch.cat([images, examples]) if is_trades else examples
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
        if not is_trades:
            return F.cross_entropy(model(inputs), labels)
        clean, perturbed = model(inputs).log_softmax(1).chunk(2)
        divergence = F.kl_div(perturbed, clean, reduction="batchmean", log_target=True)
        return F.nll_loss(clean, labels) + TRADES_BETA * divergence


def build_optimizers(model: nn.Module, name: str) -> list[torch.optim.Optimizer]:
    """Return AdamW, and for "muon" also Muon (Jordan et al., 2024) for the convolution filters."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    filters = [weight for weight in weights if name == "muon" and weight.ndim == 4]
    others = [weight for weight in weights if name != "muon" or weight.ndim != 4]
    adamw = torch.optim.AdamW(others, weight_decay=WEIGHT_DECAY, fused=True)
    if not filters:
        return [adamw]
    matrices = [weight.detach().view(len(weight), -1) for weight in filters]  # Muon needs 2-D
    muon = torch.optim.Muon(matrices, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")

    def share_gradients(*_: object) -> None:
        for matrix, weight in zip(matrices, filters, strict=True):
            matrix.grad = weight.grad.flatten(1)

    muon.register_step_pre_hook(share_gradients)
    return [adamw, muon]


def validate_model(model: feint.Model, images: Tensor, labels: Tensor, eps: float) -> str:
    """Describe the clean and the robust accuracy. Each rank evaluates a slice of the images."""
    if WORLD_SIZE > 1:
        for buffer in model.buffers():  # each rank has updated its own batch norm statistics
            distributed.broadcast(buffer, 0)
    ids = torch.arange(len(images))[RANK::WORLD_SIZE]
    result = feint.evaluate(
        model, images[ids], labels[ids], ids=ids, eps=eps, effort="quick", check_accuracy=False
    ).result
    counts = torch.stack([result.correct.sum(), result.robust.sum()])
    if WORLD_SIZE > 1:
        distributed.all_reduce(counts)
    return f"of {len(images)} validation images, {counts[0]} correct and {counts[1]} robust"


def train_model(
    model: feint.Model, images: Tensor, labels: Tensor, settings: argparse.Namespace
) -> None:
    generator = torch.Generator().manual_seed(0)  # all ranks draw the same permutations
    order = torch.randperm(len(images), generator=generator)
    held_out, training = order[: settings.validation_images], order[settings.validation_images :]
    images_per_rank = len(training) // WORLD_SIZE  # so that all ranks take equally many steps
    total_steps = settings.epochs * -(-images_per_rank // settings.batch_size)
    network = DistributedDataParallel(model) if WORLD_SIZE > 1 else model
    schedules = [
        torch.optim.lr_scheduler.OneCycleLR(optimizer, settings.learning_rate, total_steps)
        for optimizer in build_optimizers(model, settings.optimizer)
    ]
    step, start = 0, time.perf_counter()

    def report_epoch(summary: str) -> None:
        if len(held_out):
            arguments = images[held_out], labels[held_out], float(settings.eps)
            summary += f"; {validate_model(model, *arguments)}"
        if RANK == 0:
            print(summary, flush=True)

    report_epoch("epoch 0: initial weights")
    for epoch in range(1, settings.epochs + 1):
        losses = []
        order = training[torch.randperm(len(training), generator=generator)].to(images.device)
        for indices in order[RANK::WORLD_SIZE][:images_per_rank].split(settings.batch_size):
            step += 1
            eps = float(settings.eps) * min(step / (WARMUP_FRACTION * total_steps), 1)
            batch = augment_images(images[indices]) if settings.augment else images[indices]
            loss = compute_loss(network, batch, labels[indices], eps, settings)
            model.zero_grad()
            loss.backward()
            for schedule in schedules:
                schedule.optimizer.step()
                schedule.step()
            losses.append(loss.detach())
        mean_loss, seconds = torch.stack(losses).mean(), time.perf_counter() - start
        report_epoch(f"epoch {epoch}: eps {eps:.3f}, loss {mean_loss:.3f}, {seconds:.0f} s")
        if settings.save and RANK == 0:
            torch.save(model.net.state_dict(), settings.save)


def join_process_group(rendezvous: str) -> torch.device:
    """Return this rank's device."""
    device = torch.device("cpu")
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        device = torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    backend = distributed.get_default_backend_for_device(device)
    distributed.init_process_group(backend, rendezvous, world_size=WORLD_SIZE, rank=RANK)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description="Adversarial training.")
    parser.add_argument("train", help="the training images")
    parser.add_argument("test", help="the test images")
    parser.add_argument("--model", default=f"{__file__}:build", help="as FILE.py:FUNCTION")
    parser.add_argument("--weights", help="a checkpoint to continue from")
    parser.add_argument("--method", choices=["pgd", "trades", "fast"], default="pgd")
    parser.add_argument("--eps", type=Fraction, default=0.3, help="in Linf, such as 8/255")
    parser.add_argument("--attack-steps", type=int, help="for pgd and trades (default: 10)")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=100, help="on each rank")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    parser.add_argument("--learning-rate", type=float, default=4e-3)
    parser.add_argument("--augment", action="store_true", help="shift and flip the images")
    parser.add_argument("--validation-images", type=int, default=200, help="held out from train")
    parser.add_argument("--test-images", type=int, default=1000)
    parser.add_argument("--save", help="a file for the trained weights")
    parser.add_argument("--rendezvous", default="env://", help="the init_method of the ranks")
    settings = parser.parse_args()
    if settings.method == "fast" and settings.attack_steps is not None:
        parser.error("--method fast takes one step, and no --attack-steps")
    if settings.attack_steps is not None and settings.attack_steps < 1:
        parser.error(f"--attack-steps must be positive, not {settings.attack_steps}")

    training_set = feint.load_images(settings.train)
    test_set = feint.load_images(settings.test, limit=settings.test_images)
    if training_set.labels is None:
        parser.error(f"{settings.train} has no labels")
    if not 0 <= settings.validation_images <= len(training_set) - WORLD_SIZE:
        parser.error(f"--validation-images must leave some of the {len(training_set)} images")

    device = join_process_group(settings.rendezvous) if WORLD_SIZE > 1 else None
    torch.manual_seed(RANK)  # this also fixes the attack's random starts
    model = feint.load_model(settings.model, weights=settings.weights, device=device).train()
    device = next(model.parameters()).device
    train_model(model, training_set.images.to(device), training_set.labels.to(device), settings)
    if WORLD_SIZE > 1:
        distributed.destroy_process_group()
    if RANK == 0:
        print(feint.evaluate(model, test_set, eps=float(settings.eps), progress=True))


if __name__ == "__main__":
    main()
