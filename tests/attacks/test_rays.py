import pytest
import torch
from contract import tiny

import feint
from feint import Status
from feint.attacks import HopSkipJump, RayS

IMAGES, LABELS = tiny.make_samples(4)


def build_label_model(net):
    return feint.Model(lambda images: tiny.predict(net, images), outputs="labels")


@pytest.mark.parametrize("shape", [(3, 3, 5), (1, 7, 2), (2, 1, 6)], ids=str)
def test_search_converges_to_the_linear_optimum(shape):
    net, images = tiny.build_linear(2, shape), tiny.make_gray_images(4, shape)
    result = RayS()(build_label_model(net), images, seed=0)
    ratio = result.distance / tiny.compute_linear_distance(net, images, "linf")
    assert ((ratio >= 1) & (ratio < 1.08)).all()
    assert result.queries.max() < 1000


def test_distance_is_smaller_than_hop_skip_jumps_on_a_spatially_smooth_model():
    def predict_brighter_half(images):
        return (images[..., :8].mean((1, 2, 3)) > images[..., 8:].mean((1, 2, 3))).long()

    model = feint.Model(predict_brighter_half, outputs="labels")
    images = torch.full((2, 3, 16, 16), 0.4)
    images[..., :8] = 0.6
    rays, hop_skip_jump = (
        attack(norm="linf", queries=150)(model, images, seed=0) for attack in (RayS, HopSkipJump)
    )
    assert rays.distance.tolist() == pytest.approx([0.1, 0.1], rel=0.05)
    assert (rays.distance < hop_skip_jump.distance).all()


def test_result_does_not_depend_on_scores():
    net = tiny.build_cnn().double()
    with_scores, with_labels = (
        RayS(queries=80)(model, IMAGES.double(), LABELS, seed=0)
        for model in (net, build_label_model(net))
    )
    assert torch.equal(with_scores.images, with_labels.images)


def test_every_pass_has_all_images_quantized_and_inside_the_mask():
    net, batches, mask = tiny.build_cnn(), [], torch.ones(8, 8, dtype=torch.bool)
    mask[:2] = False
    model = build_label_model(lambda images: batches.append(images) or net(images))
    result = RayS(queries=80)(model, IMAGES, mask=mask, eight_bit=True, seed=0)
    assert result.success.all()
    assert len(batches) < 90
    full_batches = torch.stack([batch for batch in batches if len(batch) == len(IMAGES)])
    assert len(full_batches) >= 80
    assert tiny.is_quantized(full_batches)
    protected_rows = full_batches.flatten(0, 1)[:, :, :2].unique(dim=0)
    assert torch.equal(protected_rows, IMAGES[:, :, :2].unique(dim=0))


def predict_contrast(images):
    """Return class 1 if the even values exceed the odd ones, which no large block can cause."""
    values = images.flatten(1)
    return (values[:, ::2].mean(1) - values[:, 1::2].mean(1) > 0.02).long()


def test_image_without_starting_point_is_undecided_and_evaluate_falls_back():
    model = feint.Model(predict_contrast, outputs="labels")
    images = torch.full((2, 3, 16, 16), 0.5)
    result = RayS()(model, images, seed=0)
    assert list(result.status) == [Status.UNDECIDED] * 2
    assert set(result.reason) == {"no starting point"}

    report = feint.evaluate(model, images, eps=torch.tensor([0.2, 0.001]), max_queries=800)
    assert [stage.name for stage in report.stages] == ["RayS", "HopSkipJump"]
    assert list(report.result.status) == [Status.BROKEN, Status.NOT_BROKEN]
    assert report.result.queries.max() <= 800


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "RayS"),
        ({"norm": "l2"}, "HopSkipJump"),
        ({"targets": tiny.shift_labels(LABELS)}, "HopSkipJump"),
        ({"mask": torch.eye(8)}, "HopSkipJump"),
    ],
    ids=["linf", "l2", "targets", "mask"],
)
def test_evaluate_selects_rays_for_the_untargeted_linf_ball(options, expected):
    model = build_label_model(tiny.build_cnn())
    report = feint.evaluate(model, IMAGES, LABELS, eps=0.1, max_queries=60, **options)
    assert [stage.name for stage in report.stages] == [expected]
