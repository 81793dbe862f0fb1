"""`FunctionAttack`, against direct calls of the function and independent query counts."""

from functools import partial

import pytest
import torch
from contract import tiny
from torch.nn import functional as F

import feint
from feint import FeintError, Status
from feint.attacks import FunctionAttack

IMAGES, LABELS = tiny.make_samples(8)
EPS = 0.028


def run_bim(model, images, labels, eps, steps=5):
    low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    for _ in range(steps):
        images = images.detach().requires_grad_()
        F.cross_entropy(model(images), labels, reduction="sum").backward()
        images = (images + eps / 3 * images.grad.sign()).clamp(low, high)
    return images


def return_other_class(model, images, labels):
    """Return clean images of the next class, which are misclassified and far from `images`."""
    return IMAGES.to(images)[tiny.shift_labels(labels)]


@pytest.mark.parametrize("batch_size", [3, 64])
def test_result_equals_a_direct_call(batch_size):
    net = tiny.build_cnn()
    result = FunctionAttack(run_bim, EPS, batch_size=batch_size)(net, IMAGES, LABELS)
    expected = run_bim(lambda images: net(images).cpu(), IMAGES, LABELS, EPS).detach()
    torch.testing.assert_close(result.images, expected)
    assert torch.equal(result.success, tiny.predict(net, expected) != LABELS)
    assert 0 < result.success.sum() < len(IMAGES)
    assert torch.equal(result.robust, ~result.success)


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.5), ("l1", 3), ("l0", 5)])
@pytest.mark.parametrize("eight_bit", [False, True])
def test_image_outside_the_budget_is_undecided(norm, eps, eight_bit):
    attack = FunctionAttack(return_other_class, eps, norm=norm)
    with pytest.warns(UserWarning, match="return_other_class returned an image outside the budget"):
        result = attack(tiny.build_cnn(), IMAGES, LABELS, eight_bit=eight_bit)
    assert not (result.success | result.robust).any()
    assert result.count(Status.UNDECIDED) == len(IMAGES)
    assert torch.equal(result.images, IMAGES)


def test_budget_is_checked_for_each_image():
    net, returned = tiny.build_cnn(), return_other_class(None, IMAGES, LABELS)
    is_feasible = torch.arange(8) % 2 == 0
    eps = tiny.compute_norm(returned - IMAGES, "l2") * torch.where(is_feasible, 1, 0.999)
    with pytest.warns(UserWarning, match="outside the budget"):
        result = FunctionAttack(return_other_class, eps, norm="l2")(net, IMAGES, LABELS)
    assert torch.equal(result.success, is_feasible)
    assert not result.robust.any()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda model, images, labels, mask: images * torch.nan, "NaN or infinite"),
        (lambda model, images, labels, mask: images + mask, "outside [0, 1]"),
        (lambda model, images, labels, mask: images / 2, "outside the mask"),
    ],
)
def test_other_violations_are_named(function, reason):
    with pytest.warns(UserWarning, match="discarded"):
        result = FunctionAttack(function, 1)(tiny.build_cnn(), IMAGES, LABELS, mask=torch.eye(8))
    assert all(reason in text for text in result.reason)
    assert not (result.success | result.robust).any()


def test_without_eps_the_distances_are_reported():
    result = FunctionAttack(return_other_class, norm="l2")(tiny.build_cnn(), IMAGES, LABELS)
    expected = tiny.compute_norm(return_other_class(None, IMAGES, LABELS) - IMAGES, "l2")
    torch.testing.assert_close(result.distance.double(), expected)


def test_queries_are_charged_to_their_images():
    def query_subsets(model, images, labels, count):
        for start in range(count):
            model(images[start:] + 0.01)
        return images

    def count_queries(count):
        counter = tiny.QueryCounter(tiny.build_cnn())
        result = FunctionAttack(partial(query_subsets, count=count), EPS)(counter, IMAGES, LABELS)
        assert result.queries.sum() == counter.query_count
        return result.queries

    assert (count_queries(9) - count_queries(0)).tolist() == list(range(1, 9))


def test_max_queries_interrupts_the_function():
    counter = tiny.QueryCounter(tiny.build_cnn())
    attack = FunctionAttack(partial(run_bim, steps=10**6), EPS)
    result = attack(counter, IMAGES, LABELS, max_queries=12)
    assert result.queries.sum() == counter.query_count
    assert result.queries.max() <= 12
    assert set(result.reason) == {"out of queries"}


@pytest.mark.parametrize("is_function", [False, True])
@pytest.mark.parametrize("raises", [False, True])
def test_model_and_inputs_are_left_as_they_were(is_function, raises):
    net, images, labels = tiny.build_cnn().train(), IMAGES.clone(), LABELS.clone()
    net[0].weight.grad, net[0].bias.requires_grad = torch.ones_like(net[0].weight), False
    state = {name: value.clone() for name, value in net.state_dict().items()}
    rng_state = torch.get_rng_state()

    def modify_everything(model, images, labels, eps):
        examples = run_bim(model.train(), images, labels, eps)
        net.zero_grad()
        net.train().requires_grad_()(torch.rand_like(images)).sum().backward()
        images.zero_(), labels.zero_()
        if raises:
            raise KeyError
        return examples

    model = (lambda batch: net(batch)) if is_function else net
    call = partial(FunctionAttack(modify_everything, EPS), model, images, labels, seed=0)
    if raises:
        with pytest.raises(KeyError):
            call()
    else:
        result = call()
        assert torch.equal(result.prediction, tiny.predict(tiny.build_cnn(), result.images))
    torch.testing.assert_close(dict(net.state_dict()), state, rtol=0, atol=0)
    first, second, *others = net.parameters()
    assert (first.grad == 1).all()
    assert not second.requires_grad
    assert all(parameter.grad is None and parameter.requires_grad for parameter in others)
    assert all(module.training for module in net.modules())
    torch.testing.assert_close((images, labels, torch.get_rng_state()), (IMAGES, LABELS, rng_state))


def test_seed_determines_the_draws_also_in_inference_mode():
    def run_from_noise(model, images, labels, eps):
        start = (images + eps / 2 * torch.rand_like(images)).clamp(0, 1)
        return run_bim(model, start, labels, eps / 2)

    net, attack = tiny.build_cnn(), FunctionAttack(run_from_noise, EPS)
    with torch.inference_mode():
        first, repeated, other = (attack(net, IMAGES, LABELS, seed=s).images for s in (0, 0, 1))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


def test_targets_are_passed_by_keyword():
    def return_target_class(model, images, labels, targets):
        return IMAGES.to(images)[targets]

    attack, targets = FunctionAttack(return_target_class, 1), (LABELS + 2) % 4
    assert torch.equal(
        attack(tiny.build_cnn(), IMAGES, LABELS, targets=targets).prediction, targets
    )


def test_zero_gradients_are_undecided():
    net = tiny.build_cnn()
    result = FunctionAttack(run_bim, EPS)(lambda x: net((x * 255).round() / 255), IMAGES, LABELS)
    assert set(result.reason) == {"every gradient was zero"}


def test_black_box_gives_no_gradients():
    with pytest.raises(FeintError, match="needs gradients, and this model gives only scores"):
        FunctionAttack(run_bim, EPS)(feint.Model(tiny.build_cnn(), black_box=True), IMAGES, LABELS)


def test_function_that_bypasses_the_count_is_reported():
    net = tiny.build_cnn()
    attack = FunctionAttack(lambda _, images, labels: run_bim(net, images, labels, EPS), EPS)
    assert "neither counted nor limited" in feint.run_attack(attack, net, IMAGES).findings[0]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("pgd", {}, "function must be a function"),
        (lambda images, labels: images, {}, r"cannot be called with \(model, images, labels\)"),
        (lambda model, images, labels: (images, labels), {}, "must return images, not a tuple"),
        (lambda model, images, labels: images[0], {}, r"of shape \(8, 3, 8, 8\), not"),
        (run_bim, {"targets": tiny.shift_labels(LABELS)}, "no parameter named targets"),
        (run_bim, {"mask": torch.eye(8)}, "no parameter named mask"),
    ],
)
def test_invalid_function_is_refused(function, options, message):
    with pytest.raises(FeintError, match=message):
        FunctionAttack(function, EPS)(tiny.build_cnn(), IMAGES, LABELS, **options)
