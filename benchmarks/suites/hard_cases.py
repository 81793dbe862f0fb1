"""Images whose budget is just above the smallest perturbation that a long search has found.

Each has an adversarial example, so every robust image is a miss. To search for the radii again:

    python -m benchmarks.suites.hard_cases
"""

import json
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import torch

import feint
from benchmarks import cases
from benchmarks.harness import RESULTS_DIRECTORY, scale_count, write_json
from benchmarks.suites.evaluation import run_evaluate

RADII_PATH = RESULTS_DIRECTORY / "hard_cases/radii.json"
MODELS = ["mnist_tiny_adv", "mnist_cnn_a_adv", "mnist_wong_linf03", "cifar10_cnn_a_adv"]
START, IMAGE_COUNT = 5000, 40
MAX_FAILURES, MAX_QUERIES = 3, 2000  # of the searches for an image, and in each of them
THOROUGH_EXCESS, STANDARD_EXCESS = 1e-4, 3e-3  # of the budget over the radius


def search_radii(case):
    """Shrink each radius from a minimum-norm search until several searches with new seeds fail."""
    radii = feint.evaluate(*case.arguments, effort="thorough", seed=100).result.distance
    fractions, failures, seed = torch.full_like(radii, 0.004), torch.zeros_like(radii), 100
    while len(rows := (failures < MAX_FAILURES).nonzero().flatten()):
        eps, seed = radii[rows] * (1 - fractions[rows]), seed + 1
        attack = feint.attacks.MultiTargetPGD(eps, schedule="thorough")
        result = attack(*case.select_rows(rows).arguments, seed=seed, max_queries=MAX_QUERIES)
        radii[rows] = eps.where(result.success, radii[rows])
        fractions[rows] *= torch.where(result.success, 1.3, 0.25)
        failures[rows] += ~result.success
    return radii


def load_hard_cases(excess):
    """Yield each model's images and their budgets."""
    for name, radii in json.loads(RADII_PATH.read_text()).items():
        indices = list(radii)[: scale_count(len(radii))]
        eps = torch.tensor([radii[index] for index in indices]) * (1 + excess)
        yield cases.load_indices(name, list(map(int, indices))), eps


def benchmark_hard_cases():
    """`thorough` at 0.01% above the smallest known Linf perturbation of each image."""
    for case, eps in load_hard_cases(THOROUGH_EXCESS):
        result = run_evaluate(case, "linf", eps, effort="thorough")
        counts = {"missed": int((~result.success).sum()), "passes": int(result.queries.sum())}
        yield case.describe() | counts


def list_ablations():
    """Return, by name, the attributes that each ablation replaces."""
    from feint.attacks.gradient import schedules

    package, standard = "feint.attacks.gradient", schedules.SCHEDULES["standard"]

    def replace_schedule(**changes):
        variants = {"standard": replace(standard, **changes)}
        return {f"{package}.multi_target_pgd.SCHEDULES": variants}

    return {
        "None": {},
        "Surrogate gradients": {"feint.core.driver.SearchDriver.has_nonsmooth_ops": False},
        "Stopping rule": replace_schedule(tolerance=1e6),
        "Restart agreement": replace_schedule(
            linf_stages=tuple(replace(stage, min_restart_ratio=0) for stage in standard.linf_stages)
        ),
        "Rprop": {f"{package}.annealed_pgd.update_rprop": lambda _, gradient: gradient.sign()},
        "Patch starts": {f"{package}.restarts._PATCH_PROBABILITY": 0},
        "Offsets": {f"{package}.restarts._OFFSET_FRACTION": 0},
        "Float32 refinement": replace_schedule(linf_stages=standard.linf_stages[:-1]),
        "All stages after target screening": replace_schedule(linf_stages=standard.linf_stages[:1]),
    }


def benchmark_ablation():
    """`MultiTargetPGD` without each part, on four models: 300 images each, and their hard cases."""

    def run_attack(case, eps):
        return feint.attacks.MultiTargetPGD(eps)(*case.arguments, seed=0)

    for name, attributes in list_ablations().items():
        with ExitStack() as stack:
            for target, value in attributes.items():
                stack.enter_context(mock.patch(target, value))
            hard = [run_attack(*arguments) for arguments in load_hard_cases(STANDARD_EXCESS)]
            usual = [
                run_attack(cases.load_case(model, 300), cases.BUDGETS[model][1]) for model in MODELS
            ]
        yield {
            "removed": name,
            "robust": sum(int(result.robust.sum()) for result in usual),
            "passes": sum(int(result.queries.sum()) for result in usual),
            "hard_cases_missed": sum(int((~result.success).sum()) for result in hard),
        }


def main():
    radii = {}
    for name in MODELS:
        case = cases.load_case(name, 2 * IMAGE_COUNT, START)
        rows = case.compute_correct_mask(case.images).nonzero().flatten()[:IMAGE_COUNT]
        values = search_radii(case.select_rows(rows)).tolist()
        radii[name] = dict(zip((START + rows).tolist(), values, strict=True))
        write_json(RADII_PATH, radii)


if __name__ == "__main__":
    main()
