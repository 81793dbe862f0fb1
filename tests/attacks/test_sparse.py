"""Compares SigmaZero and JSMA with a linear model's optimum and an exhaustive pair search."""

import pytest
import torch
from contract import tiny

from feint import FeintError
from feint.attacks.minimal.jsma import JSMA, find_best_pair
from feint.attacks.minimal.sigma_zero import SigmaZero


def compute_min_changes(model, images, count):
    """Return the minimum L0 distance for a linear model with two classes."""
    logits = tiny.compute_logits(model, images)
    weight, labels = model[1].weight.detach(), logits.argmax(1)
    slope = (weight[1 - labels] - weight[labels]).view_as(images)
    gains = slope * ((slope > 0).float() - images)
    gains = (gains.sum(1) if count == "pixels" else gains).flatten(1)
    totals = gains.sort(descending=True).values.cumsum(1)
    return (totals <= logits.diff().abs()).sum(1) + 1


@pytest.mark.parametrize("count", ["pixels", "values"])
@pytest.mark.parametrize("attack_class", [SigmaZero, JSMA])
def test_l0_is_near_optimal_on_linear_model(attack_class, count):
    model, images = (
        tiny.build_linear(shape=(3, 16, 16)),
        torch.rand(16, 3, 16, 16, generator=tiny.make_generator(0)),
    )
    min_count, result = (
        compute_min_changes(model, images, count),
        attack_class(count=count)(model, images, seed=0),
    )
    changed = result.images != images
    changed = changed.any(1) if count == "pixels" else changed
    assert min_count.max() > 2
    assert torch.equal(result.distance.long(), changed.flatten(1).sum(1))
    assert (result.distance >= min_count).all()
    assert result.distance.sum() <= 1.1 * min_count.sum()


@pytest.mark.parametrize("attack_class", [SigmaZero, JSMA])
def test_eight_bit_queries_are_quantized(attack_class):
    net, (images, labels), is_quantized = tiny.build_cnn(), tiny.make_samples(4), []

    def model(batch):
        is_quantized.append(tiny.is_quantized(batch.detach()))
        return net(batch)

    attack = SigmaZero(steps=30) if attack_class is SigmaZero else JSMA(theta=0.123)
    assert attack(model, images, labels, eight_bit=True, seed=0).success.all()
    assert all(is_quantized)


@pytest.mark.parametrize("attack_class", [SigmaZero, JSMA])
def test_distance_is_invariant_to_logit_scale(attack_class):
    net, images = tiny.build_linear(), tiny.make_gray_images(8)
    reference, scaled = (
        attack_class()(lambda x, s=s: net(x) * s, images, seed=0) for s in (1, 2**-20)
    )
    assert torch.equal(reference.distance, scaled.distance)


@pytest.mark.parametrize("correlation", [0.9, 0, -0.99])
def test_pruned_pair_search_equals_exhaustive_search(correlation):
    own, noise = torch.randn(2, 40, 300, generator=tiny.make_generator(0), dtype=torch.float64)
    others = 7 * (correlation * own + (1 - correlation**2) ** 0.5 * noise)
    own[:, ::3] = others[:, ::3] = -torch.inf
    first, second = ((gains[:, None] + gains[..., None]).relu() for gains in (own, others))
    pairs, is_salient = find_best_pair(own, others)
    saliency = own.gather(1, pairs).sum(1) * others.gather(1, pairs).sum(1)
    assert is_salient.all()
    assert torch.allclose(saliency, (first * second).triu(1).amax((1, 2)))


@pytest.mark.parametrize(("direction", "sign"), [("increase", 1), ("decrease", -1)])
def test_unweighted_saliency_matches_paper(direction, sign):
    model, image = tiny.build_linear(3), tiny.make_gray_images(1)
    weight = sign * model[1].weight.detach()
    target = (int(tiny.predict(model, image)) + 1) % 3
    saliency = weight[target].relu() * (weight[target] - weight.sum(0)).relu()
    attack = JSMA(direction=direction, pairs=False, weighted=False, count="values", growth=0)
    delta = (attack(model, image, targets=target).images - image).flatten()
    selected = delta.nonzero().flatten().tolist()
    assert selected
    assert set(selected) == set(saliency.topk(len(selected)).indices.tolist())
    assert (sign * delta >= 0).all()


def test_gamma_limits_changed_fraction():
    model, (images, labels) = tiny.build_cnn(), tiny.make_samples(16)
    unlimited = JSMA(growth=0)(model, images, labels).distance
    limit = int(unlimited.median())
    limited = JSMA(gamma=limit / 64, growth=0)(model, images, labels)
    assert torch.equal(limited.success, unlimited <= limit)
    assert not limited.success.all()


def test_default_pair_matches_exhaustive_search_on_probabilities():
    model, image = tiny.build_linear(3), tiny.make_gray_images(1)
    target = (int(tiny.predict(model, image)) + 1) % 3
    jacobian = torch.func.jacrev(lambda x: model(x)[0].softmax(0))(image).flatten(1).detach()
    gains = jacobian * (1 - image.flatten())
    own, others = gains[target], gains[target] - gains.sum(0)
    table = ((own[:, None] + own).relu() * (others[:, None] + others).relu()).triu(1)
    queries = []

    def record_query(batch):
        queries.extend(batch.detach().clone())
        return model(batch)

    JSMA(direction="increase", count="values", steps=1)(record_query, image, targets=target)
    changed_indices = (queries[-1] != image).flatten().nonzero().flatten().tolist()
    assert changed_indices == list(divmod(int(table.argmax()), len(table)))


def test_refinement_corrects_a_move_that_overshoots():
    def model(images):  # class 1 needs the first value near 0.75, which a move to 1 overshoots
        values = images.flatten(1)
        score = 0.02 - (values[:, 0] - 0.75).square() + 1e-4 * values[:, 1:].sum(1)
        return torch.stack([torch.zeros_like(score), score], 1)

    image, settings = torch.full((1, 1, 2, 2), 0.6), {"theta": 0.4, "pairs": False}
    assert JSMA(**settings)(model, image).distance <= 2
    assert not JSMA(direction="increase", **settings)(model, image).success


def test_jsma_succeeds_on_single_logit_model():
    net, images = tiny.build_linear(1), tiny.make_gray_images(4)
    assert JSMA()(net, images).success.all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"theta": -1}, "decrease"), ({"gamma": 0}, "above 0"), ({"direction": "up"}, "increase")],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(FeintError, match=message):
        JSMA(**settings)
