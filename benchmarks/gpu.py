"""The contract suite and the accelerator benchmarks, in one command that needs no network.

    python -m benchmarks.gpu results.json [--cifar10 cifar10_train.parquet] [PART ...]

Each part runs in its own process with a timeout, so the whole takes under nine minutes, and the
JSON file is rewritten after every row. Timings at equal steps use random weights. Of the
reference data, only `cifar10_test.npz` is needed, and CIFAR-10's training set for the `training`
and `evaluate` parts.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import timm
import torch
import torchattacks
from adv_lib.attacks import pgd_linf
from torch import nn
from torch.nn import functional as F

import feint
from benchmarks import autoattack, cases, train_models
from benchmarks.architectures import build_cifar_resnet18, build_wide_resnet
from benchmarks.harness import (
    DEVICE,
    SCALE,
    describe_environment,
    measure_seconds,
    run_in_process,
    scale_count,
    write_json,
)
from feint import attacks
from feint.extension import BoundedAttack
from feint.ops.transforms import augment_images

EPS, STEP_SIZE, STEPS = 8 / 255, 2 / 255, scale_count(20, minimum=1)
TRAINING_STEPS = scale_count(10, minimum=1)
EVALUATED_MODEL, EVALUATED_COUNT = train_models.GPU_MODEL, 1000
CONTRACT_TESTS = "tests/contract", "tests/engine/test_cuda_graphs.py"
PGD_MODELS = {  # (constructor, image size, image count)
    "WRN-28-10, SiLU": (partial(build_wide_resnet, 28, 10, nn.SiLU), 32, 512),
    "ResNet-50": (partial(timm.create_model, "resnet50"), 224, 256),
    "ConvNeXt-tiny": (partial(timm.create_model, "convnext_tiny"), 224, 256),
    "ViT-B/16": (partial(timm.create_model, "vit_base_patch16_224"), 224, 128),
}


def run_torchattacks(model, images, labels, steps=STEPS):
    return torchattacks.PGD(model, EPS, STEP_SIZE, steps)(images, labels)


def run_adv_lib(model, images, labels, steps=STEPS):
    settings = {"steps": steps, "absolute_step_size": STEP_SIZE, "loss_function": "ce"}
    return pgd_linf(model, images, labels, EPS, **settings)


def run_feint(model, images, labels, steps=STEPS):
    return attacks.PGD(EPS, steps=steps, step_size=STEP_SIZE)(model, images, labels).images


PEERS = {"torchattacks": run_torchattacks, "adv-lib": run_adv_lib}


def run_in_batches(attack, model, images, labels, batch_size, steps=STEPS):
    batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    return torch.cat([attack(model, *batch, steps) for batch in batches])


def benchmark_contract(_):
    """The contract suite, with its models on the device."""
    workers = str(max((os.cpu_count() or 2) - 2, 2))
    command = [sys.executable, "-m", "pytest", *CONTRACT_TESTS, "-q", "--tb=short", "-n", workers]
    environment = os.environ | {"FEINT_DEVICE": str(DEVICE), "OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    lines = process.stdout.splitlines()
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    yield {"exit_code": process.returncode, "summary": lines[-1], "failures": failures}
    print(process.stdout, file=sys.stderr)


def compare_pgd(model, images):
    """Time Feint against the peer and batch size that take the fastest two steps."""
    arguments = model, images, torch.zeros_like(images[:, 0, 0, 0], dtype=torch.long)
    peers = {
        f"{name}, batch size {size}": partial(run_in_batches, peer, *arguments, size)
        for name, peer in PEERS.items()
        for size in {len(images), max(len(images) // 2, 1)}
    }
    first_seconds, _ = measure_seconds(partial(run_feint, *arguments))
    for run_peer in peers.values():
        run_peer(steps=1)
    name = min(peers, key=lambda name: measure_seconds(partial(peers[name], steps=2))[0])
    runs = [peers[name], partial(run_feint, *arguments)] * (1 if len(images) > 1 else 3)
    seconds = [measure_seconds(run)[0] for run in runs]
    peer_seconds, feint_seconds = min(seconds[::2]), min(seconds[1::2])
    return {
        "peer": name,
        "peer_seconds": peer_seconds,
        "feint_seconds": feint_seconds,
        "feint_first_call_seconds": first_seconds,
        "feint_one_step_seconds": measure_seconds(partial(run_feint, *arguments, steps=1))[0],
        "speedup": peer_seconds / feint_seconds,
    }


def benchmark_pgd(_):
    """PGD with 20 steps, against the fastest combination of peer and batch size."""
    for name, (build_model, image_size, count) in PGD_MODELS.items():
        with DEVICE:
            model = build_model().eval()
        for image_count in (scale_count(count), 1):
            images = torch.rand(image_count, 3, image_size, image_size, device=DEVICE)
            yield {"model": name, "images": image_count, **compare_pgd(model, images)}


def train_one_epoch(model, attack, images, labels):
    batches = torch.randperm(len(images), device=DEVICE).split(128)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=len(batches))
    for rows in batches:
        batch = augment_images(images[rows], 4, True)
        examples = attack(model.eval(), batch, labels[rows], steps=TRAINING_STEPS)
        optimizer.zero_grad()
        F.cross_entropy(model.train()(examples), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    model.eval()


def benchmark_training(training_path):
    """One epoch of adversarial training of a ResNet-18, with 10 steps and batches of 128."""
    image_set = feint.load_images(training_path, limit=None if SCALE == 1 else scale_count(50_000))
    training_set = image_set.images.to(DEVICE), image_set.labels.to(DEVICE)
    case = cases.load_case("cifar10_vit_pgd", EVALUATED_COUNT)  # only for its test images
    for library, attack in {"Feint": run_feint, "torchattacks": run_torchattacks}.items():
        torch.manual_seed(0)
        case = replace(case, model=build_cifar_resnet18().to(DEVICE))
        attack(
            case.model.eval(), case.images[:128], case.labels[:128], steps=1
        )  # initializes cuDNN
        seconds, _ = measure_seconds(partial(train_one_epoch, case.model, attack, *training_set))
        robust_count = case.count_robust(run_torchattacks(*case.arguments), EPS)
        yield {
            "library": library,
            "images": len(image_set),
            "seconds": seconds,
            "robust": robust_count,
        }


def benchmark_evaluate(training_path):
    """PGD and `evaluate` against their peers, on 1,000 images of a robust WRN-16-4."""
    if not train_models.get_path(EVALUATED_MODEL).exists():
        test_path = cases.DATA_DIRECTORY / "cifar10_test.npz"
        train_models.train_model(EVALUATED_MODEL, training_path, test_path)
    case = cases.load_case(EVALUATED_MODEL, EVALUATED_COUNT)
    for library, attack in {"Feint": run_feint, **PEERS}.items():
        seconds, images = measure_seconds(partial(attack, *case.arguments))
        robust_count = case.count_robust(images, EPS)
        yield {"attack": f"PGD, {library}", "seconds": seconds, "robust": robust_count}
    for call in ("first", "second"):
        seconds, report = measure_seconds(partial(feint.evaluate, *case.arguments, eps=EPS, seed=0))
        robust_count = int((report.result.correct & ~report.result.success).sum())
        yield {"attack": f"evaluate, {call} call", "seconds": seconds, "robust": robust_count}
    seconds, output = measure_seconds(partial(autoattack.run_autoattack, case, "linf", EPS))
    if SCALE == 1 and not autoattack.read_batches(case.name):
        autoattack.append_batch(case, *output)
    yield {"attack": "AutoAttack", "seconds": seconds, "robust": case.count_robust(output[0], EPS)}


def benchmark_devices(_):
    """Each attack that needs no other network, limited to 20 queries, on the device and the CPU."""
    torch.manual_seed(0)
    model, images = build_wide_resnet(16, 1).eval(), torch.rand(scale_count(256), 3, 32, 32)
    for name, attack_class in attacks.REGISTRY.items():
        settings = {"eps": 1 / 255} if issubclass(attack_class, BoundedAttack) else {}
        seconds = {}
        with suppress(TypeError, feint.FeintError):  # it needs a network, targets or a ViT
            run_attack = partial(attack_class(**settings), max_queries=20, seed=0)
            for device in (DEVICE, DEVICE, torch.device("cpu")):  # the first call initializes
                call = partial(run_attack, model.to(device), images.to(device))
                seconds[f"{device.type}_seconds"] = measure_seconds(call)[0]
            yield {"attack": name, **seconds}


PARTS = {  # (benchmark, timeout in seconds on an accelerator)
    "contract": (benchmark_contract, 135),
    "pgd": (benchmark_pgd, 80),
    "training": (benchmark_training, 85),
    "evaluate": (benchmark_evaluate, 195),
    "devices": (benchmark_devices, 40),
}


def append_row(path, part, row):
    results = json.loads(path.read_text())
    results["parts"].setdefault(part, {"description": PARTS[part][0].__doc__, "rows": []})
    results["parts"][part]["rows"].append(row)
    write_json(path, results)
    print(part, row, flush=True)


def run_part(part, path, cifar10):
    for row in PARTS[part][0](cifar10):
        append_row(path, part, row)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--cifar10", help="CIFAR-10's training set, as Parquet or npz")
    arguments = parser.parse_intermixed_args()
    if unknown_parts := set(arguments.parts) - PARTS.keys():
        parser.error(f"unknown parts: {', '.join(sorted(unknown_parts))}")
    write_json(arguments.output, {"environment": describe_environment(), "parts": {}})
    for part in arguments.parts or PARTS:
        if part in ("training", "evaluate") and not arguments.cifar10:
            append_row(arguments.output, part, {"skipped": "no --cifar10"})
            continue
        timeout = None if DEVICE.type == "cpu" else PARTS[part][1]
        error = run_in_process(run_part, part, arguments.output, arguments.cifar10, timeout=timeout)
        if error:
            append_row(arguments.output, part, {"error": error})
    parts = json.loads(arguments.output.read_text())["parts"]
    failed_parts = [
        name
        for name, part in parts.items()
        if any(row.get("error") or row.get("exit_code") for row in part["rows"])
    ]
    if failed_parts:
        sys.exit(f"Failed parts: {', '.join(failed_parts)}.")


if __name__ == "__main__":
    main()
