"""Patches and universal perturbations, fitted on some images and scored on others."""

from functools import cache

import pytest
import torch
from contract import tiny

import feint
from feint import FeintError, nets
from feint.attacks import AdversarialPatch, UniversalPerturbation
from feint.nets.pattern import PatternTrainer

TRAINING_IMAGES, TRAINING_LABELS = tiny.make_samples(128, seed=7)
IMAGES, LABELS = tiny.make_samples(64)
EPS, TARGET = 0.08, 2
SETTINGS = {"patch": {"area": 0.4, "max_angle": 10}, "universal": {"eps": EPS}}


@cache
def fit_pattern(kind, target=TARGET):
    train = nets.trainer(kind)(target=target, steps=80, **SETTINGS[kind])
    return train(TRAINING_IMAGES, TRAINING_LABELS, model=tiny.build_cnn())


def build_attack(kind, weights=None, **settings):
    weights = weights or fit_pattern(kind)
    if kind == "patch":
        return AdversarialPatch(weights=weights, **settings)
    return UniversalPerturbation(EPS, weights=weights, **settings)


@pytest.mark.parametrize("kind", SETTINGS)
def test_saved_pattern_reaches_its_target_on_other_images_and_the_control_does_not(kind, tmp_path):
    nets.save(fit_pattern(kind), tmp_path / "pattern")
    model, attack = tiny.build_cnn(), build_attack(kind, nets.load(tmp_path / "pattern"))
    fitted_rate, control_rate = (
        (tiny.predict(model, result.images) == TARGET).float().mean()
        for variant in (attack, attack.create_control())
        for result in [variant(model, IMAGES[LABELS != TARGET], targets=TARGET, seed=0)]
    )
    assert fitted_rate >= 0.9
    assert control_rate <= 0.3


def test_untargeted_fit_progresses_where_the_cross_entropy_underflows():
    net, images = tiny.build_linear(), tiny.make_gray_images(64)
    logits = tiny.compute_logits(net, images)
    images = images[logits[:, 0] - logits[:, 1] > 0.5]
    train = nets.trainer("universal")(eps=EPS, steps=20)
    weights = train(images[:8], model=lambda batch: 1000 * net(batch))
    assert build_attack("universal", weights)(net, images[8:], seed=0).success.all()


@pytest.mark.parametrize("kind", SETTINGS)
def test_untargeted_pattern_changes_most_predictions(kind):
    model, attack = tiny.build_cnn(), build_attack(kind, fit_pattern(kind, None))
    changed_count = (tiny.predict(model, attack(model, IMAGES, seed=0).images) != LABELS).sum()
    assert changed_count >= 38  # 48 images are outside the class toward which they move
    report = feint.run_attack(attack, model, IMAGES, targets=tiny.shift_labels(LABELS))
    assert "fitted without a target" in report.findings[0]


def test_perturbation_fitted_to_a_function_is_the_linear_optimum():
    weight = torch.randn(tiny.SHAPE, generator=tiny.make_generator(0))

    def compute_logits(images):
        return (images * weight).sum((1, 2, 3))[:, None] * torch.tensor([0, 0.01])

    train = nets.trainer("universal")(eps=EPS, target=1, steps=20)
    images = tiny.make_gray_images(8)
    attack = build_attack("universal", train(images[:4], model=compute_logits))
    result = attack(compute_logits, images[4:], seed=0)
    assert torch.allclose(result.images - images[4:], EPS * weight.sign(), atol=1e-6)


def test_tile_repeats_across_images_of_another_size():
    train = nets.trainer("universal")(eps=EPS, tile=3, steps=3)
    attack = build_attack("universal", train(TRAINING_IMAGES, model=tiny.build_cnn()))
    model, images = tiny.build_linear(2, (3, 10, 7)), tiny.make_gray_images(2, (3, 10, 7))
    delta, noise = (
        variant(model, images, seed=0).images - images
        for variant in (attack, attack.create_control())
    )
    assert delta.abs().max() > EPS / 10
    assert torch.allclose(delta[0], delta[1], atol=1e-6)
    assert torch.allclose(delta[..., 3:, 3:], delta[..., :-3, :-3], atol=1e-6)
    assert torch.allclose(noise.abs(), torch.tensor(EPS))


def test_patch_is_rescaled_to_area_and_placed_anew_in_each_image():
    model, images = tiny.build_linear(2, (3, 40, 60)), torch.zeros(16, 3, 40, 60)
    weights = nets.trainer("patch")(area=0.2, steps=1)(images, model=model)
    weights.values.fill_(1)
    result = AdversarialPatch(weights=weights, area=0.1, min_scale=1)(model, images, seed=0)
    assert result.images.mean((1, 2, 3)).tolist() == pytest.approx([0.1] * 16, rel=0.02)
    assert len(result.images.unique(dim=0)) == 16


def test_further_trials_keep_successes_and_add_others():
    one_trial, ten_trials = (
        build_attack("patch", area=0.2, trials=trials)(tiny.build_cnn(), IMAGES, LABELS, seed=0)
        for trials in (1, 10)
    )
    assert torch.equal(one_trial.images[one_trial.success], ten_trials.images[one_trial.success])
    assert ten_trials.success.sum() > one_trial.success.sum()


@pytest.mark.parametrize("kind", SETTINGS)
def test_interrupted_fit_resumes_exactly(kind, tmp_path, monkeypatch):
    train, model = nets.trainer(kind)(steps=6, **SETTINGS[kind]), tiny.build_cnn()
    expected, get_rate = train(TRAINING_IMAGES, model=model), PatternTrainer.rate

    def get_rate_or_interrupt(trainer, step):
        if step == 3:
            raise KeyboardInterrupt
        return get_rate(trainer, step)

    with monkeypatch.context() as context, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        context.setattr(PatternTrainer, "rate", get_rate_or_interrupt)
        train(TRAINING_IMAGES, model=model, out=tmp_path / "pattern", save_every=0)
    resumed = train(TRAINING_IMAGES, model=model, out=tmp_path / "pattern")
    assert torch.equal(resumed.values, expected.values)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("patch", {"area": 10}, "area must be.*fraction"),
        ("patch", {"area": 0.9}, "area is 0.9.*8x8.*between 0.0156 and 0.609"),
        ("patch", {"area": 0.001}, "area is 0.001"),
        ("patch", {"target": 4}, "target is 4.*0 to 3"),
        ("universal", {"eps": 10}, "/255"),
        ("universal", {"eps": 0}, "eps above 0"),
        ("universal", {"eps": EPS, "tile": 0}, "tile must be"),
    ],
)
def test_invalid_training_settings_raise(kind, settings, message):
    with pytest.raises(FeintError, match=message):
        nets.trainer(kind)(**settings)(TRAINING_IMAGES, model=tiny.build_cnn())


def test_black_box_can_be_scored_but_not_fitted_against():
    net = tiny.build_cnn()
    model = feint.Model(lambda images: tiny.predict(net, images), outputs="labels")
    with pytest.raises(FeintError, match=r"needs gradients.*surrogate"):
        nets.trainer("patch")()(TRAINING_IMAGES, model=model)
    assert build_attack("patch")(model, IMAGES, LABELS, seed=0).success_rate > 0.6


def test_mismatched_weights_raise_before_any_query():
    with pytest.raises(FeintError, match="reach class 2"):
        build_attack("patch")(pytest.fail, IMAGES, targets=1)
    with pytest.raises(FeintError, match=r"3 channel.*have 1"):
        build_attack("universal")(pytest.fail, IMAGES[:, :1])
    with pytest.raises(FeintError, match=r"area is 0\.9"):
        build_attack("patch", area=0.9)(pytest.fail, IMAGES)
    with pytest.raises(FeintError, match="patch"):
        AdversarialPatch(weights=fit_pattern("universal"))
