"""Adapters that turn a peer's attack into a function without arguments that returns images."""

import foolbox
import torch
from art.estimators.classification import PyTorchClassifier
from torch.nn import functional as F

from benchmarks.harness import DEVICE


def bind_foolbox(case, attack, eps=None):
    model = foolbox.PyTorchModel(case.model, bounds=(0, 1), device=DEVICE)
    return lambda: attack(model, case.images, case.labels, epsilons=eps)[1]


def bind_art(case, attack_class, targets=None, use_labels=True, **settings):
    """Without `targets`, the attack gets the labels if `use_labels`, and otherwise nothing."""
    with torch.no_grad():
        class_count = case.model(case.images[:1]).shape[1]
    classifier = PyTorchClassifier(
        case.model,
        torch.nn.CrossEntropyLoss(),
        case.images.shape[1:],
        class_count,
        clip_values=(0, 1),
        device_type="gpu" if DEVICE.type == "cuda" else "cpu",
    )
    attack = attack_class(classifier, verbose=False, **settings)
    classes = case.labels if targets is None and use_labels else targets
    one_hot = None if classes is None else F.one_hot(classes, class_count).cpu().numpy()
    images = case.images.cpu().numpy()
    return lambda: torch.tensor(attack.generate(images, one_hot), device=DEVICE).float()


def bind_feint(case, attack, **options):
    return lambda: attack(*case.arguments, seed=0, **options).images
