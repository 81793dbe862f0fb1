import math

import pytest
import torch
from contract import tiny

from feint import FeintError, Goal
from feint.attacks.minimal.carlini_wagner import CarliniWagner
from feint.attacks.minimal.penalty import ConstantSearch
from feint.core import rules


def compute_normal_and_margin(model, images):
    """Return the boundary normal and the logit margin of each image, for two linear classes."""
    weight, logits = model[1].weight.detach(), tiny.compute_logits(model, images)
    margin = logits[:, 0] - logits[:, 1]
    return margin.sign()[:, None] * (weight[1] - weight[0]), margin.abs()


@pytest.mark.parametrize(("norm", "max_ratio"), [("l2", 1.01), ("linf", 1.02)])
@pytest.mark.parametrize("scale", [1e-4, 1, 1000])
def test_distance_is_optimal_on_linear_model_at_any_logit_scale(norm, max_ratio, scale):
    net, images = tiny.build_linear(), tiny.make_gray_images(8)
    result = CarliniWagner(norm=norm)(lambda batch: net(batch) * scale, images, seed=0)
    ratio = result.distance / tiny.compute_linear_distance(net, images, norm)
    assert 0.999 <= ratio.min() <= ratio.max() <= max_ratio


@pytest.mark.parametrize("first_constant", [1e-4, 10.0])
def test_constant_search_recovers_from_poor_first_constant(first_constant):
    model, images = tiny.build_linear(), tiny.make_gray_images(8)
    result = CarliniWagner(first_constant=first_constant, rounds=9)(model, images, seed=0)
    assert (result.distance <= 1.01 * tiny.compute_linear_distance(model, images, "l2")).all()


def test_goal_margin_acts_as_confidence():
    model, images = tiny.build_linear(), tiny.make_gray_images(8)
    normal, margin = compute_normal_and_margin(model, images)
    result = CarliniWagner()(model, images, goal=Goal(margin=5), seed=0)
    assert torch.allclose(result.distance, (margin + 5) / normal.norm(dim=1), rtol=0.01)


@pytest.mark.parametrize("count", ["pixels", "values"])
def test_l0_is_near_optimal_on_linear_model(count):
    model, images = tiny.build_linear(), tiny.make_gray_images(16)
    normal, margin = compute_normal_and_margin(model, images)
    gains = normal * ((normal > 0).float() - images.flatten(1))
    gains = gains.view(16, 3, -1).sum(1) if count == "pixels" else gains
    min_count = (gains.sort(descending=True).values.cumsum(1) <= margin[:, None]).sum(1) + 1
    excess = CarliniWagner(norm="l0", count=count)(model, images, seed=0).distance - min_count
    assert 0 <= excess.min() <= excess.max() <= 1
    assert excess.mean() <= 0.25


def test_values_at_box_bounds_move():
    model, images = tiny.build_linear(), (tiny.make_gray_images(8) > 0.5).float()
    normal, margin = compute_normal_and_margin(model, images)
    feasible_normal = normal * ((normal > 0) == (images.flatten(1) == 0))
    result = CarliniWagner()(model, images, seed=0)
    assert torch.allclose(result.distance, margin / feasible_normal.norm(dim=1), rtol=0.01)


def test_early_abort_saves_passes_per_image():
    model, (images, labels) = tiny.build_cnn(), tiny.make_samples()
    aborted, full = (
        CarliniWagner(rounds=3, early_abort=early_abort)(model, images, labels, seed=0)
        for early_abort in (True, False)
    )
    assert aborted.queries.max() < 300 <= full.queries.min()
    assert aborted.queries.max() - aborted.queries.min() >= 10
    assert aborted.distance.mean() <= 1.02 * full.distance.mean()


def test_l2_stops_after_one_round_on_linear_model():
    model, images = tiny.build_linear(), tiny.make_gray_images(8)
    default, single_round = (
        CarliniWagner(rounds=rounds)(model, images, seed=0) for rounds in (5, 1)
    )
    assert torch.equal(default.queries, single_round.queries)
    assert default.success.all()


def build_curved_model(images, depth):
    """Return a random GELU network with two classes, which assigns class 0 to all `images`."""
    generator, width = tiny.make_generator(0), images[0].numel()
    weights = [torch.randn(width, width, generator=generator) for _ in range(depth)]
    output_weight = torch.randn(width, generator=generator) / width**0.5

    def compute_score(batch):
        features = (batch - 0.5).flatten(1)
        for weight in weights:
            features = torch.nn.functional.gelu(features @ weight * 2 / width**0.5)
        return features @ output_weight

    threshold = compute_score(images).max() + compute_score(images).std()
    return lambda batch: torch.nn.functional.pad(
        (compute_score(batch) - threshold)[:, None], (1, 0)
    )


def test_l2_early_abort_keeps_distance_on_curved_boundary():
    images = 0.25 + 0.5 * torch.rand(128, 3, 4, 4, generator=tiny.make_generator(2))
    model = build_curved_model(images, depth=8)
    aborted, full = (
        CarliniWagner(early_abort=early_abort)(model, images, seed=0)
        for early_abort in (True, False)
    )
    assert (aborted.distance / full.distance).log().mean().exp() <= 1.02
    assert aborted.queries.sum() < full.queries.sum() / 2


@pytest.mark.parametrize("norm", CarliniWagner.norms)
def test_eight_bit_queries_are_quantized(norm):
    net, (images, labels), queries = tiny.build_cnn(), tiny.make_samples(4), []

    def model(batch):
        queries.append(batch.detach())
        return net(batch)

    result = CarliniWagner(norm=norm, steps=20)(model, images, labels, eight_bit=True, seed=0)
    assert tiny.is_quantized(torch.cat(queries))
    assert (tiny.predict(net, result.images) != labels).all()


def test_constant_grows_tenfold_then_converges_per_row():
    threshold = torch.tensor([3e-3, 0.7, 450.0])
    constant = ConstantSearch.from_value(torch.ones(3))
    partial_update = constant.update(constant.value > threshold, torch.tensor([False, False, True]))
    assert partial_update.value.tolist() == [1, 1, 10]
    for _ in range(16):
        constant = constant.update(constant.value > threshold)
    assert torch.allclose(constant.high, threshold, rtol=0.01)


def test_adam_matches_pytorch_after_row_reset():
    gradients = torch.randn(9, 2, 5, generator=tiny.make_generator(0), dtype=torch.float64)

    def run_pytorch_adam(sequence):
        point = torch.zeros_like(sequence[0])
        optimizer = torch.optim.Adam([point], lr=1, maximize=True)
        for point.grad in sequence:
            optimizer.step()
        return point

    rule, moments, points = rules.adam(), None, torch.zeros_like(gradients[0])
    for step, gradient in enumerate(gradients):
        if step == 4:
            moments.forget(torch.tensor([False, True]))
            points[1] = 0
        direction, moments = rule(gradient, moments)
        points += direction
    assert torch.allclose(points[0], run_pytorch_adam(gradients[:, 0]))
    assert torch.allclose(points[1], run_pytorch_adam(gradients[4:, 1]))


@pytest.mark.parametrize(
    "setting",
    [{"rounds": 0}, {"first_constant": 0}, {"first_constant": math.nan}, {"step_size": 0}],
)
def test_invalid_settings_raise(setting):
    with pytest.raises(FeintError, match=next(iter(setting))):
        CarliniWagner(**setting)
