"""Invalid input raises an error that names its cause, and unusual input works."""

import pytest
import torch
from contract import tiny
from contract.subjects import build_attack, has_field, parametrize_attacks

import feint
from feint import FeintError, Goal, Status

IMAGES, LABELS = tiny.make_samples(4)

INVALID_ARGUMENTS = {
    "normalised": ({"images": (IMAGES - 0.5) / 0.2}, "normalised.*mean"),
    "0_to_255": ({"images": IMAGES * 255}, "divide them by 255"),
    "nan": ({"images": IMAGES.index_fill(3, torch.tensor(0), torch.nan)}, "NaN"),
    "nhwc": ({"images": IMAGES.permute(0, 2, 3, 1)}, "NHWC.*permute"),
    "one_image": ({"images": IMAGES[0]}, r"image\[None\]"),
    "short_labels": ({"labels": LABELS[:3]}, "each of the 4 images"),
    "targeted_one_hot": ({"labels": torch.eye(4), "targets": 1}, "soft labels.*argmax"),
    "logits_as_labels": ({"labels": -torch.eye(4)}, "soft labels"),
    "named_target": ({"targets": "cat"}, "targets must be"),
    "mask_shape": ({"mask": torch.ones(5, 5)}, "does not fit"),
    "goal": ({"goal": "top5"}, "feint.Goal"),
    "precision": ({"precision": "half"}, "'auto', 'full'"),
    "max_queries": ({"max_queries": 0}, "positive integer"),
}


@parametrize_attacks()
def test_mistakes_are_refused_before_the_model_runs(attack_class):
    model = tiny.QueryCounter(tiny.build_cnn())
    for change, message in INVALID_ARGUMENTS.values():
        call = {"images": IMAGES, "labels": LABELS} | change
        with pytest.raises(FeintError, match=message):
            build_attack(attack_class)(model, call.pop("images"), call.pop("labels"), **call)
    assert model.query_count == 0


@parametrize_attacks()
def test_classes_that_the_model_lacks_are_refused_after_one_pass(attack_class):
    for labels, options, message in [
        (LABELS + 1, {}, "out of range.*subtract 1"),
        (LABELS - 1, {}, "out of range"),
        (LABELS, {"targets": 7}, "out of range"),
        (LABELS, {"targets": LABELS}, "own class"),
        (LABELS, {"goal": Goal(top_k=4)}, "top_k"),
    ]:
        model = tiny.QueryCounter(tiny.build_cnn())
        with pytest.raises(FeintError, match=message):
            build_attack(attack_class)(model, IMAGES, labels, **options)
        assert model.query_count <= len(IMAGES) + 1  # one repeated pass detects randomness


@parametrize_attacks("norm")
def test_an_unsupported_norm_is_refused_with_the_supported_ones(attack_class):
    budget = {"eps": 0.1} if hasattr(build_attack(attack_class), "eps") else {}
    for norm in sorted({"linf", "l2", "l1", "l0", "l3"} - set(attack_class.norms)):
        if norm == "l0" and has_field(attack_class, "effort"):
            continue
        with pytest.raises(FeintError, match=attack_class.norms[0]):
            build_attack(attack_class, norm=norm, **budget)(pytest.fail, IMAGES, LABELS)


@parametrize_attacks("eps", norms=True)
def test_an_impossible_budget_is_refused(attack_class, norm):
    invalid_budgets = [
        (-0.1, "nonnegative"),
        (float("nan"), "nonnegative"),
        ([0.1, 0.1], "2 values"),
    ]
    for eps, message in invalid_budgets + [(8, "8/255")] * (norm == "linf"):
        with pytest.raises(FeintError, match=message):
            build_attack(attack_class, norm=norm, eps=eps)(pytest.fail, IMAGES, LABELS)


@parametrize_attacks()
def test_uint8_and_arrays_are_read_as_the_same_images(attack_class):
    model, attack = tiny.build_cnn(), build_attack(attack_class)
    pixels = (IMAGES * 255).round().to(torch.uint8).numpy()
    expected = attack(model, IMAGES, LABELS, seed=0)
    assert torch.equal(attack(model, pixels, LABELS.tolist(), seed=0).images, expected.images)


@parametrize_attacks()
def test_pixels_at_the_edge_of_the_range_or_a_rounding_past_it_work(attack_class):
    model, images = tiny.build_linear(), tiny.make_gray_images(4)
    images[:, :, :4] = images[:, :, :4].round()
    images[:, 0, 0, :2] = torch.tensor([-3e-8, 1 + 1e-7])
    result = build_attack(attack_class, eps_scale=8)(model, images, seed=0)
    assert ((result.images >= 0) & (result.images <= 1)).all()
    assert result.success.all()


@parametrize_attacks()
def test_labels_that_count_from_one_get_a_message(attack_class):
    images, labels = tiny.make_samples()
    with pytest.warns(UserWarning, match="1-based"):
        build_attack(attack_class)(
            tiny.build_cnn(), images[labels < 3], labels[labels < 3] + 1, seed=0
        )


@parametrize_attacks()
@pytest.mark.parametrize("shape", [(2, 1, 17, 64), (2, 3, 9, 5), (1, 3, 8, 8)], ids=str)
def test_unusual_shapes_work(attack_class, shape):
    model, images = tiny.build_linear(3, shape[1:]), tiny.make_gray_images(shape[0], shape[1:])
    if shape[1] == 1 and getattr(attack_class, "requires_rgb", False):
        with pytest.raises(FeintError, match="colour"):
            build_attack(attack_class)(pytest.fail, images)
        return
    result = build_attack(attack_class)(model, images, seed=0)
    assert result.images.shape == shape
    assert (tiny.predict(model, result.images) != tiny.predict(model, images)).all()


@parametrize_attacks(norms=True)
def test_an_empty_batch_works(attack_class, norm):
    result = build_attack(attack_class, norm=norm)(tiny.build_cnn(), IMAGES[:0], LABELS[:0], seed=0)
    assert result.images.shape == (0, *tiny.SHAPE)
    assert not feint.Report(result).conclusive
    assert "0 of 0" in repr(feint.Report(result))


@parametrize_attacks(norms=True)
def test_an_all_wrong_batch_works(attack_class, norm):
    result = build_attack(attack_class, norm=norm)(
        tiny.build_cnn(), IMAGES, tiny.shift_labels(LABELS), seed=0
    )
    assert set(result.status) == {Status.ALREADY_WRONG}
    assert not result.robust.any()


@parametrize_attacks()
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("start", {"start": IMAGES.flip(2)}),
        ("soft labels", {"labels": 0.51 * torch.eye(4) + 0.49 * torch.eye(4).roll(2, 0)}),
        ("loss_data", {"loss_data": {"weights": LABELS}}),
    ],
)
def test_a_training_input_changes_the_search_or_is_refused_by_name(attack_class, name, change):
    def record_inputs(**options):
        inputs = []
        net = tiny.build_cnn()
        net.register_forward_pre_hook(lambda _, pixels: inputs.append(pixels[0].detach().clone()))
        build_attack(attack_class)(net, IMAGES, options.pop("labels", LABELS), seed=0, **options)
        return torch.cat(inputs)

    try:
        inputs = record_inputs(**change)
    except (FeintError, TypeError) as error:  # `evaluate` has no such keywords
        refusal = str(error)
    else:
        assert not torch.equal(inputs, record_inputs())
        return
    assert name in refusal
