"""Multi-label and embedding goals, against the exact optima of linear models."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize
from torch import nn
from torch.nn import functional as F

import feint
from feint import EmbeddingGoal, FeintError, MultiLabelGoal, attacks

IMAGE_COUNT, VALUE_COUNT = 12, 192
THRESHOLDS = (0.5, 0.3, 0.6, 0.8, 0.45, 0.5)
LOGIT_THRESHOLDS = torch.tensor(THRESHOLDS).logit()
IMAGES = 0.4 + 0.2 * torch.rand(IMAGE_COUNT, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def build_linear_model(output_count, is_orthonormal=False):
    weight = torch.randn(output_count, VALUE_COUNT, generator=torch.Generator().manual_seed(1))
    if is_orthonormal:
        weight = torch.linalg.qr(weight.T).Q.T
    else:
        weight = (weight + 0.5 * weight[0]) * torch.linspace(0.6, 1.6, output_count)[:, None]
    layer = nn.Linear(VALUE_COUNT, output_count).requires_grad_(False)
    layer.load_state_dict({"weight": weight, "bias": -0.5 * weight.sum(1)})
    return nn.Sequential(nn.Flatten(), layer)


def solve_minimum_norm(constraint, jacobian, norm):
    """Minimize the norm of d subject to the concave `constraint(d) >= 0`, with SciPy."""
    start = np.zeros(VALUE_COUNT)
    if norm == "linf":  # the constraint must be linear; the last variable is the radius
        identity, ones = np.eye(VALUE_COUNT), np.ones((VALUE_COUNT, 1))
        rows = np.pad(-jacobian(start), ((0, 0), (0, 1)))
        matrix = np.block([[rows], [identity, -ones], [-identity, -ones]])
        bounds = np.r_[constraint(start), start, start]
        solution = optimize.linprog(np.r_[start, 1], matrix, bounds, bounds=(None, None))
        assert solution.success
        return solution.fun
    constraints = {"type": "ineq", "fun": constraint, "jac": jacobian}
    solution = optimize.minimize(
        lambda d: (d @ d, 2 * d), start, jac=True, constraints=constraints, tol=1e-10
    )
    assert solution.success
    return math.sqrt(solution.fun)


def assert_near_optimum(result, expected):
    ratios = result.distance / torch.as_tensor(expected)
    assert result.success.all()
    assert ratios.min() > 0.999
    assert ratios.max() < 1.02


@pytest.mark.parametrize("has_sigmoid", [False, True])
@pytest.mark.parametrize(("norm", "dual"), [("l2", 2), ("linf", 1)])
def test_any_flip_reaches_the_nearest_hyperplane(norm, dual, has_sigmoid):
    model = build_linear_model(6)
    distances = (model(IMAGES) - LOGIT_THRESHOLDS).abs() / model[1].weight.norm(dual, dim=1)
    model = nn.Sequential(model, nn.Sigmoid()) if has_sigmoid else model
    report = feint.evaluate(model, IMAGES, norm=norm, goal=MultiLabelGoal(THRESHOLDS))
    assert_near_optimum(report.result, distances.amin(1))


def solve_chosen_flips(model, flip, norm):
    """Return the exact distances, and the required side of each threshold."""
    weight, offsets = model[1].weight.double().numpy(), model(IMAGES) - LOGIT_THRESHOLDS
    signs = offsets.sign()
    signs[:, flip] *= -1

    def solve(offset, sign):
        return solve_minimum_norm(
            lambda d: sign * (offset + weight @ d), lambda d: sign[:, None] * weight, norm
        )

    return list(map(solve, offsets.numpy(), signs.numpy())), signs


@pytest.mark.parametrize("flip", [[2], [0, 3, 4]])
@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_chosen_flips_reach_the_optimum_of_the_convex_program(norm, flip):
    model, goal = build_linear_model(6), MultiLabelGoal(THRESHOLDS, flip)
    distances, signs = solve_chosen_flips(model, flip, norm)
    result = feint.evaluate(model, IMAGES, norm=norm, goal=goal).result
    assert_near_optimum(result, distances)
    assert torch.equal((model(result.images) - LOGIT_THRESHOLDS).sign(), signs)
    assert torch.equal(result.prediction, (signs > 0).long())


def test_chosen_flips_are_found_just_above_the_optimal_budget():
    model, goal = build_linear_model(6), MultiLabelGoal(THRESHOLDS, [0, 3, 4])
    eps = 1.02 * torch.tensor(solve_chosen_flips(model, goal.flip, "linf")[0])
    assert feint.evaluate(model, IMAGES, eps=eps, goal=goal).result.success.all()


@pytest.mark.parametrize("scale", [1e-6, 1e3])
def test_dodging_reaches_the_surface_of_the_cone(scale):
    model = build_linear_model(16, is_orthonormal=True)
    embeddings = model(IMAGES)
    references = embeddings + 0.3 * embeddings.roll(1, 0)
    angles = math.acos(0.6) - F.cosine_similarity(embeddings, references).acos()
    goal, labels = EmbeddingGoal(references, 0.6), range(IMAGE_COUNT)
    report = feint.evaluate(lambda x: scale * model(x), IMAGES, labels, norm="l2", goal=goal)
    assert_near_optimum(report.result, embeddings.norm(dim=1) * angles.sin())


def test_impersonation_reaches_the_optimum_of_the_cone_program():
    model = build_linear_model(16)
    embeddings = model(IMAGES)
    references = F.normalize(F.normalize(embeddings) + F.normalize(embeddings.roll(1, 0)))
    weight = model[1].weight.double().numpy()

    def solve(embedding, reference):
        def compute_slack(d):
            return reference @ (embedding + weight @ d) - 0.97 * np.linalg.norm(
                embedding + weight @ d
            )

        def compute_jacobian(d):
            moved = embedding + weight @ d
            return (reference - 0.97 * moved / np.linalg.norm(moved)) @ weight

        return solve_minimum_norm(compute_slack, compute_jacobian, "l2")

    goal = EmbeddingGoal(references, 0.97)
    report = feint.evaluate(model, IMAGES, norm="l2", targets=range(IMAGE_COUNT), goal=goal)
    assert_near_optimum(report.result, list(map(solve, embeddings.numpy(), references.numpy())))
    assert (F.cosine_similarity(model(report.result.images), references) > 0.97).all()


@pytest.mark.parametrize("black_box", [False, True])
def test_robust_accuracy_is_exact(black_box):
    model = build_linear_model(6)
    labels = model(IMAGES) > 0
    distances = (model(IMAGES).abs() / model[1].weight.norm(1, dim=1)).amin(1)
    labels[0, 0] = ~labels[0, 0]
    ordered = distances.sort().values
    gap = int((ordered[4:-2] / ordered[3:-3]).argmax()) + 3
    eps = float(0.05 * ordered[gap] + 0.95 * ordered[gap + 1])
    wrapped = feint.Model(model, black_box=black_box)
    report = feint.evaluate(wrapped, IMAGES, labels, eps=eps, effort="quick", goal=MultiLabelGoal())
    assert report.result.status[0] == feint.Status.ALREADY_WRONG
    assert torch.equal(report.result.success[1:], distances[1:] < eps)
    assert wrapped.problem_type is None


ATTACKS = [
    *(attack(eps=0.1) for attack in (attacks.BIM, attacks.PGD, attacks.MIFGSM, attacks.APGD)),
    *(attack(eps=0.1) for attack in (attacks.AutoAttack, attacks.MultiTargetPGD, attacks.Square)),
    *(attack() for attack in (attacks.FMN, attacks.DDN, attacks.FAB, attacks.LBFGS)),
    attacks.DTMIFGSM(eps=0.1),
    attacks.SPSA(eps=0.1),
    attacks.SigmaZero(steps=50),
    attacks.CarliniWagner(steps=50),
    attacks.ZOO(steps=30),
    attacks.HopSkipJump(),
    attacks.RayS(),
]


@pytest.mark.parametrize("attack", ATTACKS, ids=lambda attack: type(attack).__name__)
@pytest.mark.parametrize("kind", ["any", "chosen", "dodge", "impersonate"])
def test_attack_meets_the_goal(attack, kind):
    model, images = build_linear_model(4), IMAGES[:3]
    clean = model(images)
    options = {
        "any": {"goal": MultiLabelGoal()},
        "chosen": {"goal": MultiLabelGoal(flip=[1])},
        "dodge": {"goal": EmbeddingGoal(clean + 0.2, 0.7)},
        "impersonate": {"goal": EmbeddingGoal(-clean.sum(0, True), 0.7), "targets": 0},
    }[kind]
    result = attack(model, images, seed=0, max_queries=600, **options)
    outputs = model(result.images)
    flips = (outputs > 0) != (clean > 0)
    expected = {
        "any": flips.any(1),
        "chosen": (flips == torch.tensor([False, True, False, False])).all(1),
        "dodge": F.cosine_similarity(outputs, clean + 0.2) < 0.7,
        "impersonate": F.cosine_similarity(outputs, -clean.sum(0, True)) > 0.7,
    }[kind]
    assert (result.success & result.correct).any()
    assert torch.equal(result.success, expected)


@pytest.mark.parametrize(
    ("attack", "options", "message"),
    [
        (attacks.JSMA(), {}, "JSMA needs one class per image"),
        (attacks.Spatial(), {}, "Spatial needs one class per image"),
        (attacks.PGD(0.1, loss="kl"), {}, "loss='kl' needs one class"),
        (attacks.PGD(0.1), {"labels": [0] * IMAGE_COUNT}, r"shape \(12, labels\)"),
        (attacks.PGD(0.1), {"labels": torch.ones(IMAGE_COUNT, 5)}, "for 5 labels"),
        (attacks.PGD(0.1), {"labels": torch.full((IMAGE_COUNT, 4), 0.5)}, "only 0 and 1"),
        (attacks.PGD(0.1), {"goal": MultiLabelGoal([0.5, 0.5])}, "thresholds is for 2 labels"),
        (attacks.PGD(0.1), {"goal": MultiLabelGoal(flip=[4])}, "out of range"),
        (attacks.PGD(0.1), {"goal": MultiLabelGoal(flip=["cat"])}, "'cat'"),
        (attacks.PGD(0.1), {"goal": MultiLabelGoal(flip=[1]), "targets": 1}, "not both"),
        (attacks.PGD(0.1), {"goal": EmbeddingGoal(torch.eye(3), 0.5)}, "3 dimensions"),
        (attacks.PGD(0.1), {"goal": EmbeddingGoal(torch.eye(4), 0.5), "targets": 4}, "0 to 3"),
    ],
)
def test_invalid_call_is_refused(attack, options, message):
    with pytest.raises(FeintError, match=message):
        attack(build_linear_model(4), IMAGES, **{"goal": MultiLabelGoal(), **options})


def test_outputs_of_another_kind_are_refused():
    attack, model = attacks.FGSM(0.1), build_linear_model(4)
    with pytest.raises(FeintError, match="needs class scores"):
        attack(feint.Model(model, outputs="embeddings"), IMAGES)
    with pytest.raises(FeintError, match="ends in a softmax"):
        attack(nn.Sequential(model, nn.Softmax(1)), IMAGES, goal=MultiLabelGoal())
    with pytest.raises(FeintError, match="logits or probabilities"):
        attack(lambda x: model(x).sigmoid() * 0.99, IMAGES, goal=MultiLabelGoal())
