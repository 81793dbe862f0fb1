"""Start points, soft labels and loss data reach the search, or are refused by name."""

from functools import partial

import pytest
import torch
from contract import tiny
from torch.nn import functional as F

import feint
from feint import FeintError, attacks
from feint.core import task

EPS, STEP_SIZE = 0.05, 0.02
PGD = partial(attacks.PGD, EPS, steps=3, step_size=STEP_SIZE)


@pytest.fixture
def problem():
    images, labels = tiny.make_samples(12)
    return tiny.build_cnn().double(), images.double(), labels


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=tiny.make_generator(seed), dtype=torch.float64)


def run_reference_pgd(net, images, start, compute_loss, steps=3, step_size=STEP_SIZE):
    low, high = (images - EPS).clamp(0, 1), (images + EPS).clamp(0, 1)
    examples = start.clamp(low, high)
    for _ in range(steps):
        loss = compute_loss(net(examples.requires_grad_()).cpu()).sum()
        gradient = torch.autograd.grad(loss, examples)[0]
        examples = (examples.detach() + step_size * gradient.sign()).clamp(low, high)
    return examples


def compute_weighted_loss(logits, labels, weights):
    return (logits * weights).sum(1)


@pytest.mark.parametrize("precision", ["auto", "full"])
@pytest.mark.parametrize("loss", ["ce", partial(F.cross_entropy, reduction="none")])
def test_soft_labels_give_the_iterates_of_soft_cross_entropy(problem, loss, precision):
    net, images, _ = problem
    soft_labels = sample_normal(12, 4).softmax(1)
    model = feint.Model(net, max_batch=5)
    result = PGD(loss=loss)(model, images, soft_labels, start=images, precision=precision)
    expected = run_reference_pgd(
        net, images, images, lambda logits: -soft_labels * logits.log_softmax(1)
    )
    assert torch.allclose(result.images, expected)
    assert torch.equal(result.labels, soft_labels.argmax(1))
    assert torch.equal(result.success, tiny.predict(net, expected) != soft_labels.argmax(1))


def test_kl_from_a_gaussian_start_equals_the_trades_loop(problem):
    net, images, labels = problem
    start = images + 0.001 * sample_normal(*images.shape)
    clean = tiny.compute_logits(net, images).softmax(1)
    result = PGD(loss="kl")(feint.Model(net, max_batch=5), images, labels, start=start)
    expected = run_reference_pgd(
        net, images, start, lambda logits: clean * (clean.log() - logits.log_softmax(1))
    )
    assert torch.allclose(result.images, expected)


def test_loss_data_and_start_follow_their_rows_through_shards_and_microbatches(problem):
    net, images, labels = problem
    weights, start = sample_normal(12, 4), images + 0.1 * sample_normal(*images.shape)
    options = {"start": start, "loss_data": {"weights": weights}, "unit_size": 5}
    attack, model = PGD(loss=compute_weighted_loss), feint.Model(net, max_batch=2)
    report = feint.run_attack(attack, model, images, labels, **options)
    expected = run_reference_pgd(net, images, start, lambda logits: logits * weights)
    assert torch.allclose(report.result.images, expected)


@pytest.mark.parametrize("early_stop", [False, True])
@pytest.mark.parametrize(
    "build_attack",
    [attacks.PGD, attacks.APGD, attacks.DIFGSM, attacks.BSR, attacks.DEM, attacks.MEF],
)
def test_loss_data_follows_its_rows_through_restarts(build_attack, early_stop, monkeypatch):
    monkeypatch.setattr(task.Task, "get_max_shard_size", lambda *_: 7)
    images, labels = tiny.make_samples(12)
    visit_counts = torch.zeros(12, dtype=torch.long)

    def compute_loss(logits, classes, rows):
        assert torch.equal(classes.cpu(), labels[rows.cpu()])
        visit_counts.add_(rows.cpu().bincount(minlength=12))
        return F.cross_entropy(logits, classes, reduction="none")

    eps = torch.tensor([0.3, 0.001, 0.001] * 4)
    attack = build_attack(eps, steps=2, restarts=3, early_stop=early_stop, loss=compute_loss)
    model = feint.Model(tiny.build_cnn(), max_batch=3)
    result = attack(model, images, labels, loss_data={"rows": torch.arange(12)}, seed=0)
    assert result.success.any()
    assert visit_counts[result.success].min() < visit_counts[~result.success].min()


@pytest.mark.parametrize(
    ("attack_class", "norm"),
    [
        *((attacks.APGD, norm) for norm in ("linf", "l2", "l1")),
        *((cls, "l2") for cls in (attacks.FGSM, attacks.PGD, attacks.TIFGSM, attacks.Biggio)),
    ],
)
def test_only_the_first_run_begins_at_start(problem, attack_class, norm):
    net, images, labels = problem
    start, inputs = (images + 1e-5 * sample_normal(*images.shape)).clamp(0, 1), []
    original_start = start.clone()

    def predict(pixels):
        if pixels.requires_grad:
            inputs.append(pixels.detach().clone().cpu())
        return net(pixels)

    settings = {} if attack_class is attacks.FGSM else {"steps": 2}
    attack = attack_class(0.01, norm=norm, restarts=2, **settings)
    attack(predict, images, labels, start=start, precision="full")
    is_start = [torch.allclose(pixels, start, rtol=0, atol=1e-12) for pixels in inputs]
    assert is_start == [True] + [False] * (len(inputs) - 1)
    assert torch.equal(start, original_start)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 4 / 255), ("l2", 0.2)])
def test_start_is_projected_onto_the_budget_and_the_mask(norm, eps):
    images, labels = tiny.make_samples()
    net, mask = tiny.build_cnn(), torch.arange(8) < 4
    with torch.inference_mode():
        result = attacks.PGD(eps, norm=norm, steps=1, step_size=1e-9)(
            net, images, labels, start=torch.ones_like(images), mask=mask
        )
    direction = (1 - images) * mask
    expected = direction.clamp_max(eps)
    if norm == "l2":
        expected = eps * F.normalize(expected.flatten(1)).view_as(images)
    assert torch.allclose(result.images - images, expected, atol=1e-6)


@pytest.mark.parametrize("loss", ["ce", "kl"])
def test_fgsm_with_a_random_start_takes_the_step_of_wong_et_al(problem, loss):
    net, images, labels = problem
    attack_class = partial(attacks.FGSM, EPS, random_start=True, loss=loss)
    start = attack_class(step_size=1e-12)(net, images, labels, seed=0).images
    assert (start - images).std() == pytest.approx(EPS / 3**0.5, rel=0.05)  # uniform
    classes = labels if loss == "ce" else tiny.compute_logits(net, images).softmax(1)
    expected = run_reference_pgd(
        net, images, start, partial(F.cross_entropy, target=classes), 1, 1.25 * EPS
    )
    assert torch.allclose(attack_class()(net, images, labels, seed=0).images, expected)


IMAGES, LABELS = tiny.make_samples(4)
SOFT_LABELS = 0.1 + 0.6 * torch.eye(4)
WEIGHTS = {"weights": torch.eye(4)}
CUSTOM_PGD = PGD(loss=compute_weighted_loss)


@pytest.mark.parametrize(
    ("attack", "options", "message"),
    [
        (attacks.Square(EPS), {"start": IMAGES}, "Square does not accept start"),
        (attacks.ATA(4), {"start": IMAGES}, "ATA does not accept start"),
        (attacks.FGSM(EPS, random_start=True), {"start": IMAGES}, "either start or random_start"),
        (PGD(), {"start": IMAGES[:2]}, "start must have the images' shape"),
        (PGD(), {"start": IMAGES * torch.nan}, "start contains NaN"),
        (PGD(), {"start": IMAGES.long()}, "start must be floats"),
        (PGD(), {"start": IMAGES * 255}, r"start must be in \[0, 1\]"),
        (PGD(), {"start": IMAGES * EPS}, "looks like a perturbation"),
        (PGD(), {"loss_data": WEIGHTS}, "PGD with loss='ce' does not accept loss_data"),
        (attacks.DDN(), {"loss_data": WEIGHTS}, "DDN does not accept loss_data"),
        (attacks.CFM(EPS), {"loss_data": WEIGHTS}, "CFM does not accept loss_data"),
        (CUSTOM_PGD, {}, "missing a required argument: 'weights'"),
        (CUSTOM_PGD, {"loss_data": WEIGHTS | {"other": LABELS}}, "keyword argument 'other'"),
        (CUSTOM_PGD, {"loss_data": torch.eye(4)}, "loss_data must map"),
        (CUSTOM_PGD, {"loss_data": {"weights": torch.eye(3)}}, "each of the 4 images"),
        (attacks.FMN(), {"labels": SOFT_LABELS}, "FMN does not accept soft labels"),
        (attacks.BFA(EPS), {"labels": SOFT_LABELS}, "BFA does not accept soft labels"),
        (PGD(loss="dlr"), {"labels": SOFT_LABELS}, "loss='dlr' does not accept soft labels"),
        (PGD(), {"labels": SOFT_LABELS, "targets": 1}, "soft labels with targets"),
        (PGD(), {"labels": SOFT_LABELS.log()}, "nonnegative and sum to 1"),
        (PGD(), {"labels": SOFT_LABELS[:3]}, "each of the 4 images"),
        (PGD(), {"labels": torch.full((4, 2), 0.5)}, "2 columns, and the model has 4 classes"),
        (partial(feint.evaluate, eps=EPS), {"labels": SOFT_LABELS}, "evaluate does not accept"),
    ],
)
def test_unusable_input_is_refused_by_name(attack, options, message):
    with pytest.raises(FeintError, match=message):
        attack(tiny.build_cnn(), IMAGES, **{"labels": LABELS} | options)


def test_loss_that_closes_over_the_whole_batch_gets_advice():
    attack = PGD(loss=lambda logits, labels: (logits * SOFT_LABELS).sum(1))
    with pytest.raises(RuntimeError, match="loss_data="):
        attack(feint.Model(tiny.build_cnn(), max_batch=2), IMAGES, LABELS)


@pytest.mark.parametrize(
    "change",
    [
        {"start": IMAGES.flip(3)},
        {"start": None},
        {"labels": 0.05 + 0.8 * torch.eye(4)},
        {"labels": LABELS},
        {"loss_data": {"weights": -torch.eye(4)}},
    ],
)
def test_stored_run_is_returned_only_for_the_same_inputs(tmp_path, change):
    run = partial(feint.run_attack, CUSTOM_PGD, tiny.build_cnn(), IMAGES, out=tmp_path)
    options = {"labels": SOFT_LABELS, "start": IMAGES, "loss_data": WEIGHTS}
    assert [run(**options).stored_count for _ in range(2)] == [0, 4]
    with pytest.raises(FeintError, match="holds a different run"):
        run(**options | change)


def test_stored_fgsm_run_records_its_random_start(tmp_path):
    run = partial(feint.run_attack, model=tiny.build_cnn(), images=IMAGES, out=tmp_path)
    run(attacks.FGSM(EPS))
    with pytest.raises(FeintError, match="random_start was None and is now True"):
        run(attacks.FGSM(EPS, random_start=True))
