"""A pattern is fitted for each of the suite's models, on other images than the tests use.

One pattern moves a linear model's logits in one direction. So the tests on linear models, which
require success on every image, get images of a single class.
"""

from functools import cache, partial

import torch
from contract import tiny
from contract.fitted_weights import patch_weights_per_model

from feint import attacks, nets
from feint.ops.patches import compute_max_area

_build_cnn, _build_linear, _make_gray_images = (
    tiny.build_cnn,
    tiny.build_linear,
    tiny.make_gray_images,
)
_CANDIDATE_COUNT, _TRAINING_COUNT = 512, 32


def _fit_pattern(kind, model, images):
    settings = {"eps": 0.06, "tile": 64, "loss_cap": 50}
    if kind == "patch":
        settings = {"area": 0.9 * compute_max_area(*images.shape[2:], 2), "max_angle": 2}
        settings |= {"min_scale": 0.95, "loss_cap": 50}
    train = nets.trainer(kind)(steps=30, learning_rate=0.3, **settings)
    return train(images, model=model, precision="full")


@cache
def _select_first_class(classes=2, shape=tiny.SHAPE):
    """Return gray images of class 0, which keep it if a test rounds their first four rows."""
    model, images = _build_linear(classes, shape), _make_gray_images(_CANDIDATE_COUNT, shape)
    rounded = torch.cat([images[:, :, :4].round(), images[:, :, 4:]], 2)
    return images[(tiny.predict(model, images) == 0) & (tiny.predict(model, rounded) == 0)]


@cache
def get_cnn_pattern(kind, width=8):
    """Without images of class 0, that is the class toward which the others move."""
    images, labels = tiny.make_samples(256, seed=7)
    return _fit_pattern(kind, _build_cnn(width), images[labels > 0])


@cache
def get_linear_pattern(kind, classes=2, shape=tiny.SHAPE):
    images = _select_first_class(classes, shape)[-_TRAINING_COUNT:]
    return _fit_pattern(kind, _build_linear(classes, shape), images)


def patch_pattern_per_model(attack_class, kind, monkeypatch):
    linear_arguments = []

    def build_linear(*arguments):
        linear_arguments[:] = arguments
        return _build_linear(*arguments)

    def make_gray_images(count, shape=tiny.SHAPE):
        return _select_first_class(*linear_arguments)[:count].clone()

    monkeypatch.setattr(tiny, "build_linear", build_linear)
    monkeypatch.setattr(tiny, "make_gray_images", make_gray_images)
    patch_weights_per_model(
        monkeypatch,
        attack_class,
        lambda _, *arguments: get_cnn_pattern(kind, *arguments),
        lambda _, *arguments: get_linear_pattern(kind, *arguments),
    )


CHEAP_SETTINGS = {"adversarialpatch": {"trials": 4}}
AUXILIARIES = {
    "adversarialpatch": lambda: {"weights": get_cnn_pattern("patch")},
    "universalperturbation": lambda: {"weights": get_cnn_pattern("universal")},
}
SETUP_HOOKS = {
    "adversarialpatch": partial(patch_pattern_per_model, attacks.AdversarialPatch, "patch"),
    "universalperturbation": partial(
        patch_pattern_per_model, attacks.UniversalPerturbation, "universal"
    ),
}
EXEMPTIONS = {
    ("adversarialpatch", "universalperturbation"): {
        "test_defaults_succeed_on_an_undefended_model": (
            "sends all images toward one class, and cannot break the images of that class "
            "(test_universal.py requires the others)"
        ),
        "test_a_model_needs_no_parameters": (
            "has no pattern for this test's own model (test_universal.py fits one to a function)"
        ),
    },
    ("universalperturbation",): {
        "test_search_truncated_by_max_queries_is_undecided": (
            "searches during training, so a complete run takes two queries"
        ),
    },
}
