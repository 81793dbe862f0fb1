"""Benchmarks of `feint.evaluate_sweep`."""

import feint
from benchmarks import cases

IMAGE_COUNT = 500
SWEEPS = [  # (model, norm, budgets)
    ("mnist_wong_linf01", "linf", [0.05, 0.1, 0.2]),
    ("mnist_cnn_a_adv", "linf", [0.1, 0.2, 0.3]),
    ("mnist_tiny_adv", "linf", [0.1, 0.2, 0.3]),
    ("mnist_wong_linf03", "linf", [0.1, 0.2, 0.3]),
    ("cifar10_resnet2b_adv", "linf", [1 / 255, 2 / 255, 4 / 255]),
    ("cifar10_resnet4b_adv", "linf", [1 / 255, 2 / 255, 4 / 255]),
    ("cifar10_cnn_a_adv", "linf", [1 / 255, 2 / 255, 4 / 255]),
    ("cifar10_wong_l2", "l2", [18 / 255, 36 / 255, 72 / 255]),
]


def benchmark_sweep():
    """`evaluate_sweep` against a separate `evaluate` at each of its three budgets."""
    for name, norm, budgets in SWEEPS:
        case = cases.load_case(name, IMAGE_COUNT)
        sweep = feint.evaluate_sweep(*case.arguments, eps=budgets, norm=norm)
        reports = {
            "separate": [feint.evaluate(*case.arguments, eps=eps, norm=norm) for eps in budgets],
            "sweep": list(sweep.reports.values()),
        }
        row = case.describe()
        row["budgets"] = ", ".join(cases.format_budget(norm, eps) for eps in budgets)
        for method, runs in reports.items():
            pairs = zip(runs, budgets, strict=True)
            counts = [case.count_robust(run.result.images, eps, norm) for run, eps in pairs]
            row[f"{method}_robust"] = ", ".join(map(str, counts))
        for method, runs in reports.items():
            row[f"{method}_passes"] = sum(int(run.result.queries.sum()) for run in runs)
        yield row | {"pass_ratio": row["sweep_passes"] / row["separate_passes"]}
