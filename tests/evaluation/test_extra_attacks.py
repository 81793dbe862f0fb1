"""`extra_attacks`, on a model with a trigger that only an adaptive attack finds."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from contract import tiny

import feint
from feint import FeintError, Status, attacks
from feint.extension import BoundedAttack

IMAGES, LABELS = tiny.make_samples(8)
EPS = 6 / 255
NET = tiny.build_cnn()
TRIGGER = torch.randint(-1, 2, tiny.SHAPE, generator=tiny.make_generator(5)) / 255
TRIGGERED_IMAGES = (IMAGES + TRIGGER).clamp(0, 1)
HAS_TRIGGER = torch.arange(8) % 2 == 0


def classify_images(images):
    """Rotate the classes of an image that is one of the even rows of `TRIGGERED_IMAGES`."""
    differences = images[:, None] - TRIGGERED_IMAGES[HAS_TRIGGER].to(images)
    is_triggered = (differences.flatten(2).abs().amax(2) < 1e-3).any(1, keepdim=True)
    logits = NET(images)
    return logits.roll(1, 1).where(is_triggered.to(logits.device), logits)


def add_trigger(model, images, labels):
    return (images + TRIGGER.to(images)).clamp(0, 1)


@dataclass(frozen=True)
class TriggerAttack(BoundedAttack):
    def search(self, driver, batch):
        driver.submit(batch, add_trigger(None, batch.feasible_set.center, None))


evaluate = partial(feint.evaluate, images=IMAGES, labels=LABELS, effort="quick")


@pytest.mark.parametrize(
    ("attack", "name"),
    [
        (add_trigger, "add_trigger"),
        (TriggerAttack(EPS), "TriggerAttack"),
        (attacks.FunctionAttack(add_trigger, name="Minimal"), "Minimal"),
    ],
)
def test_each_image_gets_its_worst_case(attack, name):
    alone, counter = evaluate(classify_images, eps=EPS), tiny.QueryCounter(classify_images)
    report = evaluate(counter, eps=EPS, extra_attacks=[attack])
    assert torch.equal(report.result.robust, alone.result.robust & ~HAS_TRIGGER)
    stage = report.stages[-1]
    assert (stage.name, stage.attacked) == (name, alone.result.robust.sum())
    assert stage.broken == (alone.result.robust & HAS_TRIGGER).sum() > 0
    assert report.conclusive
    assert report.rates["eight_bit_rate"].fraction == 1
    assert report.result.queries.sum() == counter.query_count


def test_image_outside_the_budget_makes_the_run_inconclusive():
    with pytest.warns(UserWarning, match="add_trigger returned an image outside the budget"):
        report = evaluate(classify_images, eps=0.9 / 255, extra_attacks=[add_trigger])
    assert report.result.count(Status.UNDECIDED) == len(IMAGES)
    assert report.robust_accuracy_range == (0, 1)


def test_minimum_norm_example_counts_only_within_eps():
    net, images = tiny.build_linear(3), tiny.make_gray_images(8)
    distances = tiny.compute_linear_distance(net, images, "l2")
    eps, extra_attacks = float(distances.quantile(0.5)), [attacks.DDN(steps=20)]
    report = evaluate(
        net, images=images, labels=None, eps=eps, norm="l2", extra_attacks=extra_attacks
    )
    assert torch.equal(report.result.robust, distances > eps)
    assert tiny.is_within_budget(report.result, images, eps, "l2")


def test_without_eps_the_nearer_example_counts():
    def return_other_class(model, images, labels):
        return IMAGES.to(images)[tiny.shift_labels(labels)]

    alone = evaluate(classify_images).result.distance
    report = evaluate(classify_images, extra_attacks=[add_trigger, return_other_class])
    assert (alone > 2 / 255).all()
    torch.testing.assert_close(report.result.distance, alone.masked_fill(HAS_TRIGGER, 1 / 255))


def test_stages_are_counted_once_under_distinct_names():
    extra_attacks = [attacks.PGD(EPS), attacks.PGD(EPS), attacks.MultiTargetPGD(EPS)]
    alone, report = evaluate(NET, eps=EPS), evaluate(NET, eps=EPS, extra_attacks=extra_attacks)
    *own, first, second, third = report.stages
    assert [(stage.name, stage.queries) for stage in own] == [
        (stage.name, stage.queries) for stage in alone.stages
    ]
    names = [stage.name for stage in (first, second, third)]
    assert names == ["PGD (extra 1)", "PGD (extra 2)", "MultiTargetPGD"]
    added_queries = report.result.queries.sum() - alone.result.queries.sum()
    assert first.queries + second.queries + third.queries == added_queries


def test_black_box_search_leaves_queries_for_the_extra_attack():
    model = feint.Model(classify_images, black_box=True)
    report = evaluate(model, eps=EPS, max_queries=150, extra_attacks=[add_trigger])
    assert report.result.success[HAS_TRIGGER].all()
    assert report.result.queries.max() <= 150


def test_extra_attacks_are_part_of_the_run_key(tmp_path):
    run = partial(evaluate, NET, eps=EPS, out=tmp_path)

    def build_attack(scale):
        return lambda model, images, labels: images * scale

    run(extra_attacks=[build_attack(0.999)])
    assert run(extra_attacks=[build_attack(0.999)]).stored_count == len(IMAGES)
    for extra_attacks in ([], [build_attack(0.998)], [attacks.PGD(EPS)]):
        with pytest.raises(FeintError, match="holds a different run"):
            run(extra_attacks=extra_attacks)


@pytest.mark.parametrize(
    ("extra_attacks", "eps", "message"),
    [
        ([attacks.HSVShift()], EPS, "HSVShift, which is unrestricted"),
        ([attacks.PGD(EPS, norm="l2")], EPS, "PGD with norm='l2'"),
        ([attacks.DDN()], None, "DDN with norm='l2'"),
        ([attacks.PGD(0.5)], EPS, "PGD with eps=0.5"),
        ([attacks.PGD(EPS)], None, "PGD with a budget"),
        ([attacks.PGD(EPS)], EPS, "PGD needs gradients"),
        ([attacks.PGD], EPS, "must hold attack instances"),
        (attacks.PGD(EPS), EPS, "must be a list"),
    ],
)
def test_invalid_entry_is_refused_before_any_query(extra_attacks, eps, message):
    with pytest.raises(FeintError, match=message):
        evaluate(feint.Model(pytest.fail, black_box=True), eps=eps, extra_attacks=extra_attacks)
