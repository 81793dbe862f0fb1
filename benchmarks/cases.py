"""The reference models and images, and the metrics that are applied to every library's output."""

import json
import math
import os
import runpy
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import feint
from benchmarks import train_models
from benchmarks.harness import DEVICE, scale_count

DATA_DIRECTORY = Path(os.environ.get("FEINT_DATA", "../shared/data"))
HELD_OUT_START = 2000
"""Index of the first MNIST or CIFAR-10 test image outside the tuning set."""

NORM_ORDERS = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}
VALUES_PER_BATCH = 2**20
HUB_MODELS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "deit_tiny": "timm/deit_tiny_patch16_224.fb_in1k",
    "mobilenetv3": "timm/mobilenetv3_small_100.lamb_in1k",
    "convnext_tiny": "timm/convnext_tiny.fb_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
    "vit_base": "google/vit-base-patch16-224",
}
ROBUST_MODELS = {  # (norm, eps)
    "mnist_wong_linf01": ("linf", 0.1),
    "mnist_cnn_a_adv": ("linf", 0.3),
    "mnist_tiny_adv": ("linf", 0.3),
    "mnist_wong_linf03": ("linf", 0.3),
    "cifar10_resnet2b_adv": ("linf", 2 / 255),
    "cifar10_resnet4b_adv": ("linf", 2 / 255),
    "cifar10_cnn_a_adv": ("linf", 2 / 255),
    "cifar10_wong_l2": ("l2", 36 / 255),
    "mnist_trades": ("linf", 0.3),
}
TRAINED_MODELS = dict.fromkeys(train_models.RECIPES, ("linf", 8 / 255))
ROBUST_MODELS |= {
    name: budget for name, budget in TRAINED_MODELS.items() if name != train_models.GPU_MODEL
}
PHOTO_MODELS = {  # Budgets at which some of the images are robust
    "resnet18": ("linf", 0.21 / 255),
    "deit_tiny": ("linf", 0.25 / 255),
}
BUDGETS = ROBUST_MODELS | TRAINED_MODELS | PHOTO_MODELS
LARGE_MODELS = {"mnist_trades", *TRAINED_MODELS}

if not DATA_DIRECTORY.is_dir():
    sys.exit(f"FEINT_DATA={DATA_DIRECTORY} is not a directory. See docs/benchmarks.md.")


@dataclass(frozen=True)
class Case:
    """A model with a batch of clean images and their labels."""

    name: str
    model: nn.Module
    images: Tensor
    labels: Tensor

    @property
    def arguments(self):
        return self.model, self.images, self.labels

    def describe(self):
        return {"model": self.name, "images": len(self.labels)}

    @torch.no_grad()
    def predict_classes(self, images):
        batches = images.to(DEVICE).split(VALUES_PER_BATCH // images[0].numel())
        return torch.cat([self.model(batch).argmax(1) for batch in batches])

    def compute_correct_mask(self, images):
        return self.predict_classes(images) == self.labels

    def compute_distances(self, images, norm):
        """Return each perturbation's norm. L0 counts channel values, as the peers do."""
        perturbations = (images.to(DEVICE) - self.images).flatten(1).double()
        return perturbations.norm(NORM_ORDERS[norm], dim=1)

    def compute_robust_mask(self, images, eps, norm="linf"):
        """Mark the correctly classified samples for which `images` has no example within `eps`."""
        exceeds_budget = self.compute_distances(images, norm) > eps * 1.001 + 1e-6
        attack_failed = self.compute_correct_mask(images) | exceeds_budget
        return self.compute_correct_mask(self.images) & attack_failed

    def count_robust(self, images, eps, norm="linf"):
        return int(self.compute_robust_mask(images, eps, norm).sum())

    def compute_median_distance(self, images, norm):
        """Return the median perturbation norm, counting a failed attack as infinite."""
        distances = self.compute_distances(images, norm)
        return float(distances.masked_fill(self.compute_correct_mask(images), math.inf).median())

    def select_rows(self, rows):
        return replace(self, images=self.images[rows], labels=self.labels[rows])

    def select_correct(self):
        return self.select_rows(self.compute_correct_mask(self.images))


def format_budget(norm, eps):
    """Return, for example, "Linf 8/255" or "L2 0.5"."""
    is_decimal = eps >= 0.1 and eps == round(eps, 2)
    return f"{norm.capitalize()} {f'{eps:g}' if is_decimal else f'{eps * 255:g}/255'}"


@cache
def load_model(name):
    if name in HUB_MODELS:
        return feint.load_model(HUB_MODELS[name], device=DEVICE).eval()
    if name in TRAINED_MODELS:
        return train_models.load_model(name).to(DEVICE)
    return runpy.run_path(str(DATA_DIRECTORY / "models/load.py"))["load"](name).to(DEVICE)


def load_case(name, image_count, start=None):
    """Load consecutive held-out images for the model `name`. `image_count` is scaled."""
    if start is None:
        start = 0 if name in HUB_MODELS else HELD_OUT_START
    return load_indices(name, list(range(start, start + scale_count(image_count))))


def get_held_out_start(name):
    return 100 if name in HUB_MODELS else HELD_OUT_START


def load_indices(name, indices):
    model = load_model(name)
    if name in HUB_MODELS:
        image_set = feint.load_images(DATA_DIRECTORY / "photos/eval", model).select(indices)
        images, labels = image_set.images, image_set.labels
    else:
        pixels, labels = (tensor[indices] for tensor in _load_test_set(name.partition("_")[0]))
        images = (pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)) / 255
    return Case(name, model, images.contiguous().to(DEVICE), labels.to(DEVICE))


def load_listed_images(name, key):
    """Load the images under `key` ("sdp_200" or "mip_unsafe") in test_indices.json."""
    indices = json.loads((DATA_DIRECTORY / "models/test_indices.json").read_text())[name][key]
    return load_indices(name, indices[: scale_count(len(indices))])


@cache
def _load_test_set(dataset):
    with np.load(DATA_DIRECTORY / f"{dataset}_test.npz") as archive:
        return torch.tensor(archive["images"]), torch.tensor(archive["labels"])
