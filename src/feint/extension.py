"""Building blocks for custom attacks, criteria and trainers.

| To write | Subclass | And implement |
|---|---|---|
| An attack with a new update rule | `FixedStep` | `rule` |
| Any other attack | `BoundedAttack`, `MinimalAttack`, `UnrestrictedAttack` | `search` |
| Its iteration | `IterativeSearch` | `init_state`, `step` |
| A success criterion | `Criterion`, and `feint.Goal` | `compute_margin`, `build_criterion` |
| A trainer | `Trainer` | its training step |
"""

from feint.attacks.gradient.fixed_step import FixedStep
from feint.core import rules
from feint.core.attack import BoundedAttack, GradientAttack, MinimalAttack, UnrestrictedAttack
from feint.core.batch import Batch, BestIterate, select_rows
from feint.core.config import RunConfig, ThreatModel
from feint.core.constraints import FeasibleSet
from feint.core.criteria import (
    Criterion,
    Misclassification,
    TargetedMisclassification,
    dlr_loss,
    log_odds_loss,
    margin_loss,
)
from feint.core.descent import GradientEstimator, Parameterization, ProjectedGradient
from feint.core.driver import SearchDriver
from feint.core.fields import FromFile, Range
from feint.core.minimum_norm import run_minimum_norm
from feint.core.random_keys import RandomKeys
from feint.core.random_search import RandomSearch
from feint.core.search import IterativeSearch, Observation, SearchResult, SearchState
from feint.core.validation import check_kind
from feint.nets.context import (
    ImageFiles,
    TrainingContext,
    TrainingData,
    TrainingStep,
    Victim,
    take_optimizer_step,
)
from feint.nets.network import Frozen, Network, TimmEncoder
from feint.nets.training import BatchSize, LearningRate, Steps, Trainer

__all__ = [
    "Batch",
    "BatchSize",
    "BestIterate",
    "BoundedAttack",
    "Criterion",
    "FeasibleSet",
    "FixedStep",
    "FromFile",
    "Frozen",
    "GradientAttack",
    "GradientEstimator",
    "ImageFiles",
    "IterativeSearch",
    "LearningRate",
    "MinimalAttack",
    "Misclassification",
    "Network",
    "Observation",
    "Parameterization",
    "ProjectedGradient",
    "RandomKeys",
    "RandomSearch",
    "Range",
    "RunConfig",
    "SearchDriver",
    "SearchResult",
    "SearchState",
    "Steps",
    "TargetedMisclassification",
    "ThreatModel",
    "TimmEncoder",
    "Trainer",
    "TrainingContext",
    "TrainingData",
    "TrainingStep",
    "UnrestrictedAttack",
    "Victim",
    "check_kind",
    "dlr_loss",
    "log_odds_loss",
    "margin_loss",
    "rules",
    "run_minimum_norm",
    "select_rows",
    "take_optimizer_step",
]
