"""Trains the benchmarks' own CIFAR-10 models with the training example, and stores them in float16.

    python -m benchmarks.train_models TRAINING_SET TEST_SET [MODEL ...]

benchmarks/models/README.md describes the stored weights.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks import architectures
from benchmarks.harness import REPOSITORY

COMMON_OPTIONS = "--eps 8/255 --validation-images 0"
CPU_OPTIONS = "--batch-size 128 --attack-steps 2 --optimizer muon --learning-rate 6e-3"
GPU_OPTIONS = "--batch-size 512 --augment"
GPU_MODEL = "cifar10_wrn_16_4_pgd"  # it is not stored, and only `benchmarks.gpu` uses it
RECIPES = {  # (function in architectures.py, options of the example)
    "cifar10_wrn_pgd": ("build_wrn_16_1", f"{CPU_OPTIONS} --epochs 7"),
    "cifar10_wrn_silu_trades": ("build_wrn_16_1_silu", f"{CPU_OPTIONS} --epochs 9 --method trades"),
    "cifar10_vit_pgd": (
        "build_small_vit",
        f"{GPU_OPTIONS} --attack-steps 2 --epochs 12 --learning-rate 2e-3",
    ),
    GPU_MODEL: (
        "build_wrn_16_4",
        f"{GPU_OPTIONS} --attack-steps 3 --epochs 8 --optimizer muon",
    ),
}


def get_path(name):
    return REPOSITORY / f"benchmarks/models/{name}.safetensors"


def load_model(name):
    model = getattr(architectures, RECIPES[name][0])().eval()
    model.load_state_dict(load_file(get_path(name)))
    return model


def train_model(name, training_path, test_path):
    function, options = RECIPES[name]
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = Path(directory) / "weights.pt"
        command = [sys.executable, REPOSITORY / "examples/adversarial_training.py"]
        command += [training_path, test_path, "--model", f"{architectures.__file__}:{function}"]
        command += ["--save", checkpoint, *f"{COMMON_OPTIONS} {options}".split()]
        subprocess.run(command, check=True)
        store_weights(name, torch.load(checkpoint, map_location="cpu", weights_only=True))


def store_weights(name, state):
    halves = {key: value.half() for key, value in state.items() if value.is_floating_point()}
    save_file(state | halves, get_path(name))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("training_set")
    parser.add_argument("test_set")
    parser.add_argument("models", nargs="*", default=RECIPES)
    arguments = parser.parse_args()
    for name in arguments.models:
        train_model(name, arguments.training_set, arguments.test_set)


if __name__ == "__main__":
    main()
