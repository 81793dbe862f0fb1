"""Benchmarks of adversarial training."""

import copy
import time
from functools import partial

import torch
from torch.nn import functional as F

from benchmarks import cases
from benchmarks.harness import DEVICE, compare_speed, scale_count
from feint import attacks

STEPS = scale_count(10, minimum=1)
EPS, STEP_SIZE, BETA = 8 / 255, 2 / 255, 6
START_DEVIATION = 0.001  # of the Gaussian start of Zhang et al.
TRADES_CASES = [  # (model, batch size, Feint's start)
    ("cifar10_resnet20_std", 128, "same"),
    ("cifar10_resnet20_std", 128, "default"),
    ("cifar10_resnet4b_adv", 128, "same"),
    ("cifar10_resnet4b_adv", 128, "default"),
]


def compute_divergence(logits, clean_logits):
    log_probabilities = logits.log_softmax(1), clean_logits.log_softmax(1)
    return F.kl_div(*log_probabilities, reduction="batchmean", log_target=True)


def sample_start(images):
    return images + START_DEVIATION * torch.randn_like(images)


def run_reference_attack(model, images, labels):
    """The inner maximization of TRADES, with the clean pass and the bounds outside the loop."""
    model.eval()
    with torch.no_grad():
        clean_logits = model(images)
    low, high = (images - EPS).clamp(0, 1), (images + EPS).clamp(0, 1)
    examples = sample_start(images).clamp(low, high)
    for _ in range(STEPS):
        divergence = compute_divergence(model(examples.requires_grad_()), clean_logits)
        (gradient,) = torch.autograd.grad(divergence, examples)
        examples = examples.detach().add(gradient.sign(), alpha=STEP_SIZE).clamp(low, high)
    model.train()
    return examples


def run_feint_attack(start, model, images, labels):
    attack = attacks.PGD(EPS, steps=STEPS, step_size=STEP_SIZE, loss="kl")
    start_points = sample_start(images) if start == "same" else None
    return attack(model, images, labels, start=start_points).images


def bind_training_step(case, run_attack):
    """Return a function that takes one TRADES step from the case's weights, on its own copy."""
    model = copy.deepcopy(case.model).train().requires_grad_()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def run_training_step():
        torch.manual_seed(0)
        model.load_state_dict(case.model.state_dict())
        examples = run_attack(model, case.images, case.labels)
        clean_logits, logits = model(torch.cat([case.images, examples])).chunk(2)
        loss = F.cross_entropy(clean_logits, case.labels)
        optimizer.zero_grad()
        (loss + BETA * compute_divergence(logits, clean_logits)).backward()
        optimizer.step()
        return examples

    return run_training_step


@torch.no_grad()
def measure_divergence(case, examples):
    assert case.compute_distances(examples, "linf").max() <= EPS + 1e-6
    return float(compute_divergence(case.model(examples), case.model(case.images)))


def compare_trades(name, image_count, start):
    case = cases.load_case(name, image_count)
    comparison = compare_speed(
        bind_training_step(case, partial(run_feint_attack, start)),
        {"hand-written": bind_training_step(case, run_reference_attack)},
        min_repeats=3,
        min_seconds=10,
        clock=time.process_time if DEVICE.type == "cpu" else time.perf_counter,
    )
    return {
        **case.describe(),
        "start": start,
        "peer_divergence": measure_divergence(case, comparison.peer_outputs["hand-written"]),
        "feint_divergence": measure_divergence(case, comparison.feint_output),
        **comparison.get_timing_columns(),
    }


def benchmark_trades():
    """A TRADES training step with 10 attack steps at Linf 8/255, against a hand-written loop.

    Feint starts at the loop's Gaussian points (same), or uniformly in the budget (default). A
    higher mean KL divergence is stronger. On a CPU the seconds are process time.
    """
    return (compare_trades(*settings) for settings in TRADES_CASES)
