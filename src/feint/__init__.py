"""Adversarial robustness evaluation for image classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feint import attacks, defences, metrics, nets
    from feint.core.criteria import Goal
    from feint.core.embedding import EmbeddingGoal
    from feint.core.multi_label import MultiLabelGoal
    from feint.core.result import Result, Status
    from feint.engine.ensemble import Ensemble
    from feint.engine.model import Model, Preprocessing
    from feint.errors import FeintError
    from feint.evaluation.abstention import evaluate_abstention
    from feint.evaluation.report import Report
    from feint.io.images import ImageSet, load_images
    from feint.io.models import load_model
    from feint.io.models.nima import load_nima
    from feint.io.references import load_embedding_goal
    from feint.io.run_reader import load_run
    from feint.runs.comparison import compare
    from feint.runs.runner import evaluate, run_attack
    from feint.runs.verifying import verify_run
    from feint.studies.config import Study
    from feint.studies.randomness import randomness_study
    from feint.studies.runner import study
    from feint.studies.sweep import Sweep, evaluate_sweep

__all__ = [
    "EmbeddingGoal",
    "Ensemble",
    "FeintError",
    "Goal",
    "ImageSet",
    "Model",
    "MultiLabelGoal",
    "Preprocessing",
    "Report",
    "Result",
    "Status",
    "Study",
    "Sweep",
    "attacks",
    "compare",
    "defences",
    "evaluate",
    "evaluate_abstention",
    "evaluate_sweep",
    "load_embedding_goal",
    "load_images",
    "load_model",
    "load_nima",
    "load_run",
    "metrics",
    "nets",
    "randomness_study",
    "run_attack",
    "study",
    "verify_run",
]

# Imported on first use, so that `feint --help` does not wait for torch.
_MODULE_BY_NAME = {
    "EmbeddingGoal": "core.embedding",
    "Ensemble": "engine.ensemble",
    "FeintError": "errors",
    "Goal": "core.criteria",
    "ImageSet": "io.images",
    "Model": "engine.model",
    "MultiLabelGoal": "core.multi_label",
    "Preprocessing": "engine.model",
    "Report": "evaluation.report",
    "Result": "core.result",
    "Status": "core.result",
    "Study": "studies.config",
    "Sweep": "studies.sweep",
    "compare": "runs.comparison",
    "evaluate": "runs.runner",
    "evaluate_abstention": "evaluation.abstention",
    "evaluate_sweep": "studies.sweep",
    "load_embedding_goal": "io.references",
    "load_images": "io.images",
    "load_model": "io.models",
    "load_nima": "io.models.nima",
    "load_run": "io.run_reader",
    "randomness_study": "studies.randomness",
    "run_attack": "runs.runner",
    "study": "studies.runner",
    "verify_run": "runs.verifying",
}


def __getattr__(name: str) -> Any:
    if name in ("attacks", "defences", "metrics", "nets"):
        return import_module(f"feint.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("feint")
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"feint.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module 'feint' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
