import math
from itertools import combinations
from statistics import mean

import pytest
import torch
from contract import tiny
from tiny_decoder import TileDecoder

from feint import FeintError
from feint.attacks import PGD
from feint.attacks.geometry_aware import GeometryAware
from feint.attacks.transfer.fgsm_variants import DTMIFGSM
from feint.attacks.transfer.partition import compute_partition_loss, split_pool
from feint.attacks.transfer.victims import Transfer

EPS, LEVELS = 0.03, 6
INNER_ATTACK = DTMIFGSM(EPS, diversity=0, steps=2)
"""On a linear model of two classes, each level ends at the optimal corner of the Linf ball."""


def create_linear_case():
    net, images = tiny.build_linear(), tiny.make_gray_images(24)
    labels = tiny.predict(net, images)
    direction = (net[1].weight[1] - net[1].weight[0]).detach().view(tiny.SHAPE).sign()
    return net, images, labels, direction * (1 - 2 * labels).view(-1, 1, 1, 1)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("threshold", [0, 0.2, 1])
def test_each_image_stops_at_the_first_budget_that_fools_both_groups(threshold, targeted):
    net, images, labels, corner = create_linear_case()
    validation_models = [net, lambda batch: net(batch) * 0.2]
    expected = torch.full((24,), EPS)
    for level in range(LEVELS - 1, 0, -1):
        logits = tiny.compute_logits(net, images + corner * EPS * level / LEVELS)
        own = (logits * 0.6).softmax(1)[range(24), labels]
        expected[(own < threshold) & (logits.argmax(1) != labels)] = EPS * level / LEVELS
    assert len(expected.unique()) >= (3 if threshold else 1)

    attack = GeometryAware(
        inner=INNER_ATTACK, validation=validation_models, levels=LEVELS, threshold=threshold
    )
    ascent = attack.ascend(net, images, labels, targets=1 - labels if targeted else None)
    assert torch.allclose(ascent.result.images, images + corner * expected.view(-1, 1, 1, 1))
    assert torch.allclose(ascent.distance, expected * 255, atol=1e-3)
    fooled = tiny.predict(net, ascent.result.images) != labels
    assert ascent.score(net) == pytest.approx(float((fooled / expected / 255).mean()), rel=1e-4)


def test_default_levels_are_tenths_of_eps():
    net, images, labels, corner = create_linear_case()
    eps, expected = 0.05, torch.full((24,), 10)
    for level in range(9, 0, -1):
        expected[tiny.predict(net, images + corner * eps * level / 10) != labels] = level
    assert (expected % 2).any()

    ascent = GeometryAware(eps=eps, validation=[]).ascend(net, images, labels, seed=0)

    levels = ascent.distance / 255 / eps * 10
    assert torch.allclose(levels, levels.round(), atol=1e-3)
    assert (levels.round() >= expected).all()  # The corner is optimal.
    assert levels.min().round() == expected.min() == 1


def test_default_schedule_costs_as_many_queries_as_that_of_the_paper():
    net, (images, labels) = tiny.build_cnn(), tiny.make_samples(2)
    settings = {"eps": 0.1, "validation": [tiny.build_cnn(4)], "threshold": 0}
    default = GeometryAware(**settings)(net, images, labels, seed=0)
    paper = GeometryAware(levels=5, steps=10, **settings)(net, images, labels, seed=0)
    assert default.queries.tolist() == paper.queries.tolist()


def test_score_averages_reciprocal_distances_over_correct_images():
    outcome = Transfer(
        correct=torch.tensor([True, True, True, True, True, False]),
        success=torch.tensor([True, True, True, True, False, False]),
    )
    distance = torch.tensor([2, 4, 0, math.nan, 1, 1])
    assert outcome.compute_score(distance) == pytest.approx((1 / 2 + 1 / 4) / 5)
    with pytest.raises(FeintError, match=r"distance .* shape \(6,\), not \(6, 1\)"):
        outcome.compute_score(distance[:, None])


def test_each_level_starts_from_the_previous_iterate():
    net, images, labels, corner = create_linear_case()
    inner = DTMIFGSM(EPS, diversity=0, steps=1, step_size=0.001)
    result = GeometryAware(inner=inner, validation=[net], threshold=0)(net, images, labels)
    assert torch.allclose(result.images, images + corner * 0.005)


def test_threshold_selects_a_level_without_changing_the_iterates():
    net, validation_model, (images, labels), iterates = (
        tiny.build_cnn(),
        tiny.build_cnn(4),
        tiny.make_samples(16),
        [],
    )

    def record_input(batch):
        iterates.append(batch.clone())
        return validation_model(batch)

    settings = {"eps": 0.15, "levels": 5, "steps": 3}
    last_level = GeometryAware(validation=[record_input], threshold=0, **settings)(
        net, images, labels, seed=0
    )
    stopped = GeometryAware(validation=[validation_model], **settings)(net, images, labels, seed=0)
    is_match = (
        (torch.stack([*iterates[-4:], last_level.images]) == stopped.images).flatten(2).all(2)
    )
    assert is_match.any(0).all()
    assert stopped.distance.mean() < last_level.distance.mean()


def test_fsa_ratio_increases_geometrically():
    net, (images, labels) = tiny.build_cnn(), tiny.make_samples()
    settings = {"inner": "fsa", "max_ratio": 1.3, "steps": 4, "weights": TileDecoder()}
    ascent = GeometryAware(validation=[net], **settings).ascend(net, images, labels, seed=0)
    assert ascent.result.success.all()
    levels = 5 * ascent.distance.log() / math.log(1.3)
    assert torch.allclose(levels, levels.round(), atol=1e-3)
    assert 1 <= levels.min().round() < levels.max().round() <= 5


def test_distances_keep_their_order_across_shards(monkeypatch):
    monkeypatch.setattr("feint.core.task.Task.get_max_shard_size", lambda *_: 7)
    net, images, labels, _ = create_linear_case()
    ascent = GeometryAware(inner=INNER_ATTACK, validation=[net]).ascend(net, images, labels)
    assert torch.allclose(ascent.distance, ascent.result.distance * 255)


def test_validation_models_cost_no_queries_and_are_restored():
    counter, validation_model = tiny.QueryCounter(tiny.build_cnn()), tiny.build_cnn(4).train()
    result = GeometryAware(eps=0.1, validation=[validation_model], steps=2)(
        counter, *tiny.make_samples(), seed=0
    )
    assert result.queries.sum() == counter.query_count
    assert all(module.training for module in validation_model.modules())
    assert all(
        map(
            torch.equal,
            validation_model.state_dict().values(),
            tiny.build_cnn(4).state_dict().values(),
        )
    )


@pytest.mark.parametrize("limit", [3, 5, 8])
def test_query_limit_holds_across_levels(limit):
    attack = GeometryAware(eps=0.01, validation=[tiny.build_cnn(4)], steps=2)
    ascent = attack.ascend(tiny.build_cnn(), *tiny.make_samples(), max_queries=limit, seed=0)
    assert ascent.result.queries.max() <= limit
    assert not ascent.result.robust.any()
    assert ascent.distance.isnan().all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs a budget"),
        ({"eps": 0.1, "max_ratio": 2}, "no max_ratio"),
        ({"inner": "fsa", "eps": 0.1}, "no eps"),
        ({"inner": "pgd"}, "must be one of"),
        ({"inner": PGD(0.1)}, "increasing budgets"),
        ({"inner": INNER_ATTACK, "steps": 3}, "inner attack itself"),
        ({"eps": 0.1, "levels": 0}, "levels"),
        ({"eps": 0.1, "threshold": 2}, "threshold must be .* at most 1"),
        ({"eps": 0.1, "validation": tiny.build_linear()}, "list of models"),
        ({"eps": 0.1, "validation": [tiny.build_linear()]}, "2 classes.* 4"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(FeintError, match=message):
        GeometryAware(**{"validation": []} | settings)(tiny.build_cnn(), *tiny.make_samples(2))


def compute_reference_loss(rates, training):
    validation = [index for index in range(len(rates)) if index not in training]
    return mean(
        mean(rates[i][j] for j in training if j != i) + mean(rates[i][j] for j in validation)
        for i in training
    ) + mean(
        mean(rates[j][t] for t in validation if t != j) + mean(rates[i][j] for i in training)
        for j in validation
    )


def test_partition_loss_matches_the_paper():
    rates = torch.rand(5, 5, generator=tiny.make_generator(0))
    for training in [*combinations(range(5), 2), *combinations(range(5), 3)]:
        loss = compute_partition_loss(
            rates, torch.tensor([index in training for index in range(5)])
        )
        assert float(loss) == pytest.approx(compute_reference_loss(rates.tolist(), training))


def build_column_model(*columns):
    """Return a model that predicts whether the mean of `columns` exceeds 0.5."""
    return lambda images: (
        (images[..., columns].mean((1, 2, 3)) - 0.5)[:, None] * torch.tensor([-9, 9])
    )


def test_split_minimizes_transfer_from_training_to_validation():
    # Examples transfer to a model that reads a subset of the columns, but not conversely.
    pool = [
        build_column_model(0, 1, 2, 3),
        build_column_model(0),
        build_column_model(4, 5, 6, 7),
        build_column_model(4),
    ]
    images = torch.full((2, *tiny.SHAPE), 0.55)
    split = split_pool(pool, images, [1, 1], attack=DTMIFGSM(0.1, diversity=0))
    assert split.rates.tolist() == [[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 1]]
    assert (split.training, split.validation) == ((pool[1], pool[3]), (pool[0], pool[2]))
    assert split.loss == 0
    with pytest.raises(FeintError, match="at least 2"):
        split_pool(pool, images, training=3)
    with pytest.raises(FeintError, match="no image correctly"):
        split_pool(pool, images, [0, 0], attack=INNER_ATTACK)


def test_non_finite_validation_scores_raise():
    net, images, labels, _ = create_linear_case()
    attack = GeometryAware(
        inner=INNER_ATTACK, validation=[net, lambda batch: net(batch) * math.nan]
    )
    with pytest.raises(FeintError, match="validation models give NaN"):
        attack(net, images, labels)
