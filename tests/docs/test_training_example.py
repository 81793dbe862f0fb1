"""The training example learns robustness, in one process and under DistributedDataParallel."""

import os
import re
import runpy
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from contract import tiny
from torch import distributed, nn
from torch.nn import functional as F

import feint

EXAMPLE = Path(__file__).parents[2] / "examples/adversarial_training.py"
METHODS = ("pgd", "trades", "fast")
EPS, EPOCHS, VALIDATION_COUNT = 0.1, 5, 41


def build_network():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.BatchNorm1d(16), nn.Linear(16, 2))


def make_samples(count, seed):
    """The top row is a robust feature. The other pixels are predictive, but within EPS of 0.5."""
    labels = torch.arange(count) % 2
    amplitudes = torch.tensor([0.25] + [0.04] * 7).view(8, 1)
    noise = 0.02 * torch.randn(count, *tiny.SHAPE, generator=tiny.make_generator(seed))
    return (0.5 + amplitudes * (2 * labels - 1).view(-1, 1, 1, 1) + noise).clamp(0, 1), labels


def compute_exact_robust_accuracy(state):
    """In eval mode the network is linear, so one signed gradient step is the worst case."""
    net, (images, labels) = build_network().eval(), make_samples(100, seed=2)
    net.load_state_dict(state)
    margins = net(images.requires_grad_()).diff()[:, 0] * (2 * labels - 1)
    gradient_norms = torch.autograd.grad(margins.sum(), images)[0].flatten(1).abs().sum(1)
    return float((margins > EPS * gradient_norms).float().mean())


def write_data(directory):
    for name, count in {"train": 200, "test": 20}.items():
        images, labels = make_samples(count, seed=count)
        np.savez(directory / f"{name}.npz", images=images.numpy(), labels=labels.numpy())


def run_example(directory, method, batch_size=10):
    arguments = [EXAMPLE, directory / "train.npz", directory / "test.npz", "--method", method]
    arguments += ["--model", f"{__file__}:build_network", "--save", directory / f"{method}.pt"]
    arguments += ["--eps", EPS, "--epochs", EPOCHS, "--batch-size", batch_size]
    arguments += ["--learning-rate", 0.01]
    arguments += ["--validation-images", VALIDATION_COUNT]
    arguments += ["--rendezvous", f"file://{directory}/{method}.store"]
    arguments += [] if method == "fast" else ["--attack-steps", 4]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", list(map(str, arguments)))
        runpy.run_path(str(EXAMPLE))["main"]()


def assert_learned_robustness(directory, method, output):
    counts = [int(count) for count in re.findall(r"(\d+) robust\n", output)]
    assert len(counts) == EPOCHS + 1
    assert counts[0] < VALIDATION_COUNT * 0.7
    assert counts[-1] == VALIDATION_COUNT, output
    state = torch.load(directory / f"{method}.pt", map_location="cpu", weights_only=True)
    assert compute_exact_robust_accuracy(state) == 1


def test_standard_training_is_not_robust_on_this_data():
    torch.manual_seed(0)
    net, (images, labels) = build_network(), make_samples(160, seed=200)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    for indices in torch.arange(160).repeat(EPOCHS).split(10):
        optimizer.zero_grad()
        F.cross_entropy(net(images[indices]), labels[indices]).backward()
        optimizer.step()
    assert compute_exact_robust_accuracy(net.state_dict()) < 0.5


@pytest.mark.parametrize("method", METHODS)
def test_training_in_one_process(tmp_path, capsys, method):
    write_data(tmp_path)
    run_example(tmp_path, method)
    assert_learned_robustness(tmp_path, method, capsys.readouterr().out)


def test_validation_does_not_change_the_training_run():
    example, states = runpy.run_path(str(EXAMPLE)), []
    settings = Namespace(method="trades", attack_steps=2)
    images, labels = make_samples(40, seed=0)
    for validates in (False, True):
        torch.manual_seed(0)
        model = feint.Model(build_network()).train()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            if validates:
                example["validate_model"](model, images, labels, EPS)
            optimizer.zero_grad()
            example["compute_loss"](model, images, labels, EPS, settings).backward()
            optimizer.step()
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_muon_updates_a_convolution_filter_along_the_orthogonalized_gradient():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2))
    initial_weights = [weight.detach().clone() for weight in net.parameters()]
    optimizers = runpy.run_path(str(EXAMPLE))["build_optimizers"](net, "muon")
    net(torch.randn(16, *tiny.SHAPE)).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    assert not any(map(torch.equal, initial_weights, net.parameters()))
    left, _, right = torch.linalg.svd(net[0].weight.grad.flatten(1), full_matrices=False)
    descent = initial_weights[0] - net[0].weight
    assert F.cosine_similarity(descent.flatten(), (left @ right).flatten(), dim=0) > 0.95


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_training_under_distributed_data_parallel(tmp_path):
    write_data(tmp_path)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "",  # NCCL needs one device per rank
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": "2",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, tmp_path],
            env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert outputs[1] == ""
    for method, output in zip(METHODS, outputs[0].split("epoch 0:")[1:], strict=True):
        assert_learned_robustness(tmp_path, method, output)


if __name__ == "__main__":
    for method_name in METHODS:
        run_example(Path(sys.argv[1]), method_name, batch_size=5)  # on each of two ranks
        assert not distributed.is_initialized()
