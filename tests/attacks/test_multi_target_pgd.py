"""MultiTargetPGD finds known adversarial examples, and allocates queries by per-image progress."""

import json
import runpy

import numpy as np
import pytest
import torch
from contract import tiny
from torch import nn

import feint
from feint import attacks
from feint.attacks.gradient import annealed_pgd, multi_target_pgd, restarts
from feint.attacks.gradient.schedules import StageConfig
from feint.core.constraints import FeasibleSet
from feint.core.search import Observation


class InactiveReLUModel(nn.Module):
    """Predicts class 1 above a mean pixel of 0.58, but its gradient is negative below 0.56."""

    def forward(self, images):
        mean = images.mean((1, 2, 3))
        other_logit = 100 * torch.relu(mean - 0.56) - mean - 1.42
        return torch.stack([torch.zeros_like(other_logit), other_logit], 1)


def test_surrogate_gradients_activate_an_inactive_relu():
    images = torch.full((3, 1, 8, 8), 0.5)
    assert attacks.APGD(0.1, restarts=3)(InactiveReLUModel(), images, seed=0).robust.all()
    assert not feint.evaluate(InactiveReLUModel(), images, eps=0.1).result.robust.any()
    assert feint.evaluate(InactiveReLUModel(), images, eps=0.07).result.robust.all()


def test_images_near_the_boundary_get_more_queries():
    model, images = tiny.build_linear(3), tiny.make_gray_images(40)
    eps_fractions = torch.tensor([0.2, 0.99]).repeat(20)
    eps = tiny.compute_linear_distance(model, images, "linf") * eps_fractions
    report = feint.evaluate(model, images, eps=eps)
    far_queries, near_queries = report.result.queries.view(20, 2).median(0).values
    assert report.result.robust.all()
    assert near_queries > 10 * far_queries
    assert sum(stage.queries for stage in report.stages) == report.result.queries.sum() - 41


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_reachable_class_is_found_among_near_duplicate_classes(norm):
    """Each of 6 classes has 20 copies with lower logits, and only some are reachable within eps."""
    net, images = tiny.build_linear(6), tiny.make_gray_images(24)
    net[1].weight.data *= torch.tensor([0.1, 0.1, 0.1, 0.1, 1, 1])[:, None]
    net[1].bias.data = torch.tensor([0, 0, 0, 0, -8, -8]) - 0.5 * net[1].weight.data.sum(1)
    jitter = 1e-4 * torch.randn(192, 120, generator=tiny.make_generator(4))

    def predict(batch):
        copies = net(batch)[:, None] - 0.01 * torch.arange(20.0)[:, None]
        return copies.flatten(1) + batch.flatten(1) @ jitter

    eps = 1.05 * tiny.compute_linear_distance(net, images, norm)
    reachable = feint.evaluate(net, images, eps=eps, norm=norm).result.success
    assert reachable.sum() >= 8
    assert feint.evaluate(predict, images, eps=eps, norm=norm).result.success[reachable].all()


def test_bfloat16_model_gives_each_image_exactly_one_status():
    net, images = tiny.build_linear(3), tiny.make_gray_images(64)
    eps = tiny.compute_linear_distance(net, images, "linf") * torch.linspace(0.98, 1.06, 64)
    result = feint.evaluate(net.bfloat16(), images, eps=eps, effort="quick").result
    is_undecided = torch.from_numpy(result.status == "undecided")
    assert is_undecided.any()
    assert (result.robust.int() + result.success + is_undecided == 1).all()


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "lower_bound", "upper_bound"),
    [("mnist_cnn_a_adv", 152, 153), ("cifar10_cnn_a_adv", 97, 100)],
)
def test_robust_count_is_within_the_published_bounds(
    reference_data, name, lower_bound, upper_bound
):
    metadata = json.loads((reference_data / "models/test_indices.json").read_text())[name]
    model = runpy.run_path(str(reference_data / "models/load.py"))["load"](name)
    with np.load(reference_data / f"{name.partition('_')[0]}_test.npz") as archive:
        pixels, labels = (archive[key][metadata["sdp_200"]] for key in ("images", "labels"))
    images = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
    report = feint.evaluate(model, images, labels, eps=metadata["eps"])
    assert lower_bound <= report.result.robust.sum() <= upper_bound
    assert report.conclusive


def test_linear_gain_is_the_exact_remaining_gain_of_a_linear_loss():
    images, weights = tiny.make_gray_images(5), torch.randn(5, *tiny.SHAPE)
    feasible_set = FeasibleSet.from_images(images, torch.full((5,), 0.1), "linf")
    observation = Observation(images, images[:, 0, 0], images[:, 0, 0, 0], weights)
    gain = annealed_pgd.compute_linear_gain(feasible_set, observation, images, 1)
    assert torch.allclose(gain, 0.1 * weights.abs().sum((1, 2, 3)))


def test_rprop_shrinks_only_the_steps_that_alternate():
    steps = torch.zeros(3)
    for sign in (1, -1, 1):
        steps = annealed_pgd.update_rprop(steps, torch.tensor([sign, -5.0, 0.0]))
    assert steps.tolist() == pytest.approx([0.49, -1, 0])


def test_unreachable_images_take_few_queries_and_reachable_ones_are_broken():
    model, images = tiny.build_linear(10), tiny.make_gray_images(60)
    eps_fractions = torch.tensor([0.1, 1.01]).repeat(30)
    eps = tiny.compute_linear_distance(model, images, "linf") * eps_fractions
    result = attacks.MultiTargetPGD(eps)(model, images, seed=0)
    assert torch.equal(result.success, eps_fractions > 1)
    assert result.queries[::2].median() <= 9


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_sensitive_class_far_behind_is_reached(norm):
    net, images = tiny.build_linear(10), tiny.make_gray_images(24)
    net[1].weight.data *= torch.tensor([0.01] * 9 + [1])[:, None]
    net[1].bias.data = torch.tensor([0.5] + [0] * 8 + [-8]) - 0.5 * net[1].weight.data.sum(1)
    eps = 1.05 * tiny.compute_linear_distance(net, images, norm)
    result = attacks.MultiTargetPGD(eps, norm=norm)(net, images, seed=0)
    assert result.success.all()
    assert (result.prediction == 9).all()


def test_constant_margin_of_the_nearest_class_is_not_taken_for_a_masked_gradient():
    net, images = tiny.build_linear(4), tiny.make_gray_images(8)
    net[1].weight.data *= torch.tensor([0, 0, 0.01, 0.01])[:, None]
    net[1].bias.data = torch.tensor([0, -0.1, -5, -5]) - 0.5 * net[1].weight.data.sum(1)
    report = feint.evaluate(net, images, eps=0.02)
    assert report.result.robust.all()
    assert report.result.queries.max() < 200


def test_nearest_target_is_not_displaced_by_large_linear_gains():
    search = object.__new__(multi_target_pgd.MultiTargetSearch)
    margin, linear_gain = torch.tensor([[-1.6, -0.7, -1.3, -2.0], [3.2, 2.0, 3.8, 5.7]])
    rows = torch.zeros(4, dtype=torch.long)
    margins = margin - 4, margin, linear_gain, margin
    search._pairs = multi_target_pgd._TargetPairs(rows, None, *margins)
    search._find_active_pairs = lambda: torch.arange(4)
    search._find_near_pairs = lambda _: torch.ones(4, dtype=torch.bool)
    assert search._select_pairs(StageConfig("", 20, 2, 0, linear_factor=0.8)).tolist() == [1, 3]


def test_refinement_is_skipped_where_all_restarts_reach_the_same_maximum():
    net, images = tiny.build_linear(), tiny.make_gray_images(4)
    eps = 0.995 * tiny.compute_linear_distance(net, images, "linf")
    report = feint.evaluate(net, images, eps=eps, seed=0, precision="full")
    image_counts = {stage.name: stage.attacked for stage in report.stages}
    assert report.result.robust.all()
    assert image_counts["Targeted PGD with restarts"] == 4
    assert image_counts["Float32 refinement"] == 0


def test_restarts_that_only_look_adversarial_in_low_precision_are_refined():
    stage = StageConfig("", 25, 1, 0.01, min_restart_ratio=3)
    worst_margin, best_margin = torch.tensor([[0.01, -0.2, -0.4], [0.02, -0.1, -0.1]])
    is_refined = restarts.do_restarts_disagree(stage, worst_margin, best_margin)
    assert is_refined.tolist() == [True, False, True]
