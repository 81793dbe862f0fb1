"""Each `benchmark_NAME` function yields the rows of one table, and its docstring describes it."""

import inspect
from importlib import import_module

from benchmarks.harness import record_rows

HEADLINE_SUITES = ["evaluate", "strength", "short_apgd", "pgd", "minimum_norm"]
SUITE_MODULES = {
    "evaluate": "evaluation",
    "strength": "evaluation",
    "short_apgd": "evaluation",
    "pgd": "gradient",
    "minimum_norm": "minimum_norm",
    "evaluate_extended": "evaluation",
    "known_answers": "evaluation",
    "imagenet": "evaluation",
    "sweep": "sweep",
    "leaderboard": "evaluation",
    "hard_cases": "hard_cases",
    "ablation": "hard_cases",
    "masking": "evaluation",
    "pgd_extended": "gradient",
    "trades": "training",
    "transfer": "gradient",
    "geometry_partition": "geometry_aware",
    "geometry_aware": "geometry_aware",
    "transfer_recipes": "transfer",
    "minimum_norm_extended": "minimum_norm",
    "carlini_wagner": "minimum_norm",
    "jsma": "minimum_norm",
    "black_box": "black_box",
    "onnx": "onnx_exports",
    "unrestricted": "unrestricted",
    "ata": "unrestricted",
    "generative": "unrestricted",
    "patch": "threat_models",
    "universal": "threat_models",
    "label_only": "threat_models",
    "source_space": "source_space",
    "metrics": "metrics",
}


def run_suite(name, output_directory):
    module = import_module(f"benchmarks.suites.{SUITE_MODULES[name]}")
    benchmark = getattr(module, f"benchmark_{name}")
    record_rows(output_directory / f"{name}.json", inspect.getdoc(benchmark), benchmark())
