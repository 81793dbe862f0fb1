"""Gradient masking and stochastic outputs do not inflate robust accuracy."""

import runpy
from io import BytesIO
from itertools import combinations

import numpy as np
import pytest
import torch
from contract import tiny
from evaluation.masking_wrappers import WRAPPERS, ReverseGradient
from PIL import Image

import feint
from feint import Status, attacks

EPS = 0.09


def round_trip_png(images):
    """Quantize `images` outside PyTorch, by encoding and decoding them as PNG."""
    decoded = []
    for pixels in (images * 255).round().byte().permute(0, 2, 3, 1).numpy():
        Image.fromarray(pixels).save(file := BytesIO(), "PNG")
        decoded.append(np.array(Image.open(file)))
    return torch.tensor(np.stack(decoded)).permute(0, 3, 1, 2) / 255


def predict_with_rounded_activations(net, images):
    return net[3:]((net[:3](images) * 50).round() / 50)


MASKED_FORWARDS = {
    "rounded input": (lambda net, x: net((x * 63).round() / 63), "rounds values"),
    "rounded activations": (predict_with_rounded_activations, "rounds values"),
    "cast to bytes": (lambda net, x: net((x * 255).byte() / 255), "rounds values"),
    "rounding in place": (lambda net, x: net[3:]((net[:3](x) * 50).round_() / 50), "rounds values"),
    "floor division": (lambda net, x: net[3:](net[:3](x) // 0.02 * 0.02), "rounds values"),
    "no_grad": (lambda net, x: torch.no_grad()(net.forward)(x), "first layer"),
    "numpy head": (lambda net, x: net[-1](torch.tensor(net[:-1](x).numpy())), "no usable"),
    "softmax and cast": (lambda net, x: (net(x) * 1000).softmax(1).double(), "saturate"),
    "png round trip": (lambda net, x: net(round_trip_png(x)), "first layer"),
    "numpy": (lambda net, x: net(torch.tensor(x.numpy())), "first layer"),
    "detached scores": (lambda net, x: net(x).detach().numpy(), "classifier head"),
    "detached branch": (lambda net, x: net(x).data + 1e-3 * net(1 - x), "detaches"),
    "sawtooth": (lambda net, x: net(x - (x * 255).frac() / 255), "periodic"),
    "rounded probabilities": (lambda net, x: net(x).softmax(1).round(decimals=2), "post-process"),
    "saturated softmax": (lambda net, x: (net(x) * 1000).softmax(1), "saturate"),
    "misleading gradient": (lambda net, x: ReverseGradient.apply(net(x)), "classifier head"),
}


@pytest.mark.parametrize("name", MASKED_FORWARDS)
def test_gradient_masking_is_detected_and_circumvented(name):
    (forward, finding), net, (images, labels) = (
        MASKED_FORWARDS[name],
        tiny.build_cnn(),
        tiny.make_samples(12),
    )
    assert attacks.PGD(EPS)(net, images, labels, seed=0).success.all()
    report = feint.evaluate(lambda batch: forward(net, batch), images, labels, eps=EPS)
    assert report.clean_accuracy == 1
    assert report.robust_accuracy == 0
    assert report.conclusive
    assert any(finding in message for message in report.findings)
    assert (
        tiny.compute_logits(
            lambda x: torch.as_tensor(forward(net, x)), report.result.images
        ).argmax(1)
        != labels
    ).all()


def test_pairs_of_wrappers_leave_robust_accuracy_unchanged():
    net, (images, labels) = tiny.build_cnn(), tiny.make_samples(32)
    expected = int(feint.evaluate(net, images, labels, eps=0.027).result.robust.sum())
    assert 8 <= expected <= 24
    reports = [
        feint.evaluate(outer(inner(net)), images, labels, eps=0.027, effort="quick")
        for inner, outer in combinations(WRAPPERS, 2)
    ]
    counts = [int(report.result.robust.sum()) for report in reports if report.conclusive]
    assert len(counts) >= 0.9 * len(reports)
    assert max(abs(count - expected) for count in counts) <= 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: (
            net(x).detach() + 0.5 * (net(x) + net(1 - x) - (net(x) + net(1 - x)).detach())
        ),
        lambda net, x: net(x + 3e-4 * torch.sin(2e4 * x)),
    ],
    ids=["biased", "shattered"],
)
def test_masking_in_a_traced_model_fails_the_gradient_check(forward):
    net, (images, labels) = tiny.build_cnn().requires_grad_(False), tiny.make_samples(16)
    traced_model = torch.jit.trace(lambda batch: forward(net, batch), images, check_trace=False)
    reference_robust = feint.evaluate(net, images, labels, eps=0.027).result.robust
    report = feint.evaluate(traced_model, images, labels, eps=0.027, effort="quick")
    assert "finite-difference" in " ".join(report.findings)
    assert "Black-box probe" not in [stage.name for stage in report.stages]
    assert not (report.result.robust & ~reference_robust).any()


def test_diagnostics_use_a_fixed_query_count_on_an_unmasked_model():
    report = feint.evaluate(tiny.build_cnn(), *tiny.make_samples(64), eps=0.02)
    queries = {stage.name: stage.queries for stage in report.stages}
    assert queries["Diagnostics"] + queries["Gradient check"] == 4 * 2 + 6 * 8


def test_unmasked_model_has_no_findings():
    report = feint.evaluate(tiny.build_cnn(), *tiny.make_samples(12), eps=0.02)
    assert report.robust_accuracy > 0
    assert report.findings == ()


def test_image_is_undecided_if_no_attack_makes_progress():
    net, (images, labels) = tiny.build_cnn(), tiny.make_samples(2)

    def predict_quantized(batch):
        return net((batch * 255).round() / 255)

    report = feint.evaluate(predict_quantized, images, labels, eps=0.3 / 255, effort="quick")
    assert set(report.result.status) == {Status.UNDECIDED}
    assert report.robust_accuracy == 0
    assert not report.conclusive


def add_gaussian_noise(net, source):
    generator = np.random.default_rng(0)

    def predict(images):
        if source == "torch":
            return net(images + 0.1 * torch.randn_like(images))
        return net(images + 0.1 * torch.tensor(generator.normal(size=images.shape)).float())

    return predict


@pytest.mark.parametrize("source", ["torch", "numpy"])
@pytest.mark.parametrize("eps", [0.001, 0.035, EPS])
def test_stochastic_model_is_verified_with_independent_draws(source, eps):
    model, (images, labels) = (
        tiny.QueryCounter(add_gaussian_noise(tiny.build_cnn(), source)),
        tiny.make_samples(8),
    )
    report = feint.evaluate(model, images, labels, eps=eps, effort="quick")
    result = report.result
    assert result.queries.sum() == model.query_count
    assert result.settings["draws"] == 33
    assert "33 fresh draws" in report.findings[0]
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        draws = torch.stack([tiny.predict(model, result.images) == labels for _ in range(200)])
    accuracy = draws.float().mean(0)
    assert (accuracy[result.robust] > 0.25).all()
    assert (accuracy[result.success] < 0.75).all()
    assert report.robust_accuracy == {0.001: 1, EPS: 0}.get(eps, report.robust_accuracy)


def test_label_only_stochasticity_is_detected_at_the_boundary():
    net, (images, labels), generator = (
        tiny.build_cnn(),
        tiny.make_samples(8),
        tiny.make_generator(0),
    )

    def predict(batch):
        return net(batch + 2e-3 * torch.randn(batch.shape, generator=generator)).argmax(1)

    attack = attacks.HopSkipJump(queries=600)
    result = attack(feint.Model(predict, outputs="labels"), images, labels, seed=0)
    assert result.settings["draws"] == 33
    is_misclassified = torch.stack([predict(result.images) != labels for _ in range(100)])
    assert result.success.any()
    assert (is_misclassified.float().mean(0)[result.success] > 0.25).all()


def test_single_misclassified_draw_is_not_a_success():
    model, (images, labels) = add_gaussian_noise(tiny.build_cnn(), "torch"), tiny.make_samples(16)
    attack = attacks.PGD(1e-4, steps=50, early_stop=True)
    assert attack(model, images, labels, seed=0).count(Status.BROKEN) == 0
    assert attack(model, images, labels, seed=0, max_queries=90).queries.max() <= 90
    with pytest.raises(feint.FeintError, match="stochastic"):
        attack(model, images, labels, max_queries=20)


@pytest.mark.reference
def test_one_survivor_of_a_certified_network_passes_the_gradient_check(reference_data):
    model = runpy.run_path(str(reference_data / "models/load.py"))["load"]("mnist_wong_linf03")
    with np.load(reference_data / "mnist_test.npz") as archive:
        images, labels = archive["images"][2000:2024, None], archive["labels"][2000:2024]
    for index in range(24):
        report = feint.evaluate(
            model, images[index, None], labels[index, None], eps=0.3, seed=index
        )
        assert "Black-box search" not in [stage.name for stage in report.stages]


def test_a_budget_without_room_for_the_gradient_check_is_not_conclusive():
    model, (images, labels) = tiny.build_cnn(), tiny.make_samples(4)
    queries = int(attacks.MultiTargetPGD(1e-4)(model, images, labels, seed=0).queries.max())
    report = feint.evaluate(model, images, labels, eps=1e-4, max_queries=queries + 2)
    assert not report.conclusive


@pytest.mark.reference
@pytest.mark.parametrize("eps", [0.05, 0.2])
def test_flat_loss_of_a_certified_network_is_not_reported_as_masking(reference_data, eps):
    model = runpy.run_path(str(reference_data / "models/load.py"))["load"]("mnist_wong_linf03")
    with np.load(reference_data / "mnist_test.npz") as archive:
        images, labels = archive["images"][2000:2500, None], archive["labels"][2000:2500]
    report = feint.evaluate(model, images, labels, eps=eps, seed=0)
    assert report.diagnostics["black_box_comparison"] == "passed"
    assert report.findings == ()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("clean_margin", [3, 100], ids=["clear advantage", "slight advantage"])
def test_locally_exact_but_misleading_gradient_loses_to_square(clean_margin):
    linear = tiny.build_linear(4).double().requires_grad_(False)
    images = torch.full((12, *tiny.SHAPE), 0.5, dtype=torch.float64)
    offsets = torch.tensor([clean_margin, 0.0])

    def predict(batch):
        """A staircase without a gradient, plus a shallow slope in an unrelated direction."""
        staircase = linear((batch * 16).round() / 16)[:, :2]
        return offsets - 0.2 * staircase + 0.005 * linear(batch)[:, 2:]

    traced_model = torch.jit.trace(predict, images)
    report = feint.evaluate(traced_model, images, [0] * 12, eps=0.04, effort="quick", seed=0)
    assert report.diagnostics["gradient_check"] == "passed"
    assert report.diagnostics["black_box_comparison"] == "failed"
