"""Benchmarks of the transfer attacks against torchattack, which is not torchattacks."""

import random
import time
from dataclasses import replace

import numpy as np
import torch
import torchattack
import torchvision
from torchvision.transforms import Normalize

from benchmarks import cases
from benchmarks.harness import DEVICE, measure_seconds, scale_count
from benchmarks.peers import bind_feint
from feint import attacks

EPS = 8 / 255
IMAGE_COUNT = 24
STEPS = scale_count(10, minimum=1)
MODELS = ("resnet18", "resnet50", "deit_tiny", "convnext_tiny", "efficientnet_b0", "mobilenetv3")
PEER_SETTINGS = {  # (batch size, settings). BSR shares each transform within a batch.
    "BSR": (1, {}),
    "BPA": (4, {}),
    "BFA": (4, {"feature_layer_cfg": "layer2.1"}),
}


def bind_torchattack(case, name, *, pools_in_float64=False):
    """torchattack edits its model by torchvision's attribute names, so it gets such a copy."""
    network = torchvision.models.resnet18().to(DEVICE).eval().requires_grad_(False)
    network.load_state_dict(case.model.net.state_dict())
    network.bn1.bias.requires_grad_(name == "BFA")  # It differentiates features of detached images.
    batch_size, settings = PEER_SETTINGS[name]
    normalize = Normalize(case.model.mean, case.model.std)
    attack = getattr(torchattack, name)(
        network, normalize, DEVICE, eps=EPS, steps=STEPS, **settings
    )
    if pools_in_float64:
        network.maxpool.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        network.maxpool.register_forward_hook(lambda *arguments: arguments[-1].float())

    def run_peer():
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        batches = zip(case.images.split(batch_size), case.labels.split(batch_size), strict=True)
        return torch.cat([attack(*batch).detach() for batch in batches])

    return run_peer


def measure_attack(run_attack):
    """Return the seconds and the images. On a CPU, process time excludes other jobs' load."""
    start = time.process_time()
    seconds, images = measure_seconds(run_attack)
    return time.process_time() - start if DEVICE.type == "cpu" else seconds, images


def score_victims(case, images):
    """Count, on each model but the surrogate, the correct predictions that `images` change."""
    correct_count, fooled = 0, {}
    for name in MODELS:
        if name != case.name:
            victim = replace(case, model=cases.load_model(name))
            correct = int(victim.compute_correct_mask(case.images).sum())
            correct_count += correct
            fooled[name] = correct - victim.count_robust(images, EPS)
    return {"correct": correct_count, "fooled": sum(fooled.values()), **fooled}


def measure_row(case, library, name, run_attack):
    seconds, images = measure_attack(run_attack)
    row = {**case.describe(), "library": library, "attack": name, "seconds": seconds}
    return row | score_victims(case, images)


def measure_feint(case, attack):
    return measure_row(case, "Feint", type(attack).__name__, bind_feint(case, attack))


def benchmark_transfer_recipes():
    """Correct predictions of five victims that fail at Linf 8/255, beside torchattack."""
    case = cases.load_case("resnet18", IMAGE_COUNT)
    for name in PEER_SETTINGS:
        yield measure_row(case, "torchattack", name, bind_torchattack(case, name))
        yield measure_feint(case, getattr(attacks, name)(EPS, steps=STEPS))
    # Its exponential overflows in float32 on these weights, so that it returns the clean images.
    run_peer = bind_torchattack(case, "BPA", pools_in_float64=True)
    yield measure_row(case, "torchattack", "BPA, float64 pooling", run_peer)
    for surrogate in ("resnet18", "deit_tiny"):
        case = cases.load_case(surrogate, IMAGE_COUNT)
        yield measure_feint(case, attacks.DTMIFGSM(EPS, steps=5 * STEPS))
        yield measure_feint(case, attacks.AutoTransfer(EPS, passes=5 * STEPS))
