"""A generator is specific to one model, so each of the suite's models gets its own."""

from functools import cache

from contract import tiny
from contract.fitted_weights import patch_weights_per_model

from feint import nets
from feint.attacks.generative.advgan import AdvGAN

_build_cnn, _build_linear = tiny.build_cnn, tiny.build_linear


def _train_generator(model, images, targeted, **settings):
    train = nets.trainer("advgan")(
        targeted=targeted, width=16, blocks=1, learning_rate=0.02, confidence=20, **settings
    )
    return train(images, model=model, precision="full")


@cache
def get_cnn_generator(targeted, width=8):
    return _train_generator(
        _build_cnn(width), tiny.make_samples(256, seed=7)[0], targeted, eps=0.06, steps=40
    )


@cache
def get_linear_generator(targeted, classes=2, shape=tiny.SHAPE):
    model, images = _build_linear(classes, shape), tiny.make_gray_images(264, shape)[8:]
    images[::2, :, :4] = images[::2, :, :4].round()  # some tests have pixels at 0 and 1
    return _train_generator(
        model, images, targeted, eps=0.02, steps=150, hinge_weight=0, gan_weight=0
    )


def patch_generator_per_model(monkeypatch):
    patch_weights_per_model(monkeypatch, AdvGAN, get_cnn_generator, get_linear_generator)


CHEAP_SETTINGS = {"advgan": {}}
AUXILIARIES = {"advgan": lambda: {"weights": get_cnn_generator(False)}}
SETUP_HOOKS = {"advgan": patch_generator_per_model}

_STALE_GENERATOR = "uses a generator that was trained against the earlier weights"
EXEMPTIONS = {
    ("advgan", "egm"): {
        "test_attack_uses_the_current_weights": _STALE_GENERATOR,
        "test_optimized_weights_follow_changed_weights": _STALE_GENERATOR,
        "test_a_model_needs_no_parameters": (
            "has no generator for this test's own model (test_advgan.py trains against a function)"
        ),
        "test_search_truncated_by_max_queries_is_undecided": (
            "searches during training, so a complete run takes two queries"
        ),
    }
}
