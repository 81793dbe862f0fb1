"""The stages of `MultiTargetPGD`, and the thresholds at which an image-target pair enters them.

Thresholds are multiples of two quantities that are measured for each image, so no scale of the
logits matters. A pair's *gain* is the largest increase of a margin that its image has seen. Its
*linear gain* is the further increase that the gradient predicted in its latest run.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

ScheduleName = Literal["quick", "standard", "thorough"]


@dataclass(frozen=True)
class StageConfig:
    """One stage of targeted runs.

    A pair enters if its margin + `gain_factor` * gain + `linear_factor` * linear gain is positive.

    Attributes:
        name: Its name in the report.
        steps: Gradient steps in each run.
        target_count: The most targets that enter for one image.
        restarts: Parallel runs for each target, from random starts. 1 starts at the clean image.
        generations: Rounds of restarts. Each after the first mutates the best iterate so far.
        uses_float32: Whether the passes must have float32 accuracy.
        slack_factor: The initial slack of the stopping rule, over the gain plus the linear gain.
        min_restart_ratio: A pair enters the stage, and each later generation, only if its worst
            restart so far ended this many times as far from the boundary as its best run. Restarts
            that agree more closely have found the maximum.
    """

    name: str
    steps: int
    target_count: int
    gain_factor: float
    linear_factor: float = 0
    restarts: int = 1
    generations: int = 1
    uses_float32: bool = False
    slack_factor: float = 2
    min_restart_ratio: float = 0


@dataclass(frozen=True)
class Schedule:
    """The stages of the attack.

    Attributes:
        linf_stages: The targeted stages. The best target of each image always enters the first.
        l2_stages: The same in L2 and L1. Runs converge more slowly there, and the linear gain is
            only an estimate, so the later stages do not use it.
        l1_stage: In L1, a last stage of APGD from three times the budget.
        untargeted_steps: Gradient steps in the untargeted run, after one full step.
        tolerance: Multiplies the projected gains in the rule that ends a run early.
        low_temperature: In L2 and L1, the factor on the temperatures in a second untargeted run.
        min_l2_gain: In L2, the factor by which that run must do better to set the temperatures.
        l1_factor: Multiplies every threshold in L1, where a new support can bring a large gain.
        l1_temperature: The factor on the temperatures in L1.
    """

    linf_stages: tuple[StageConfig, ...]
    l2_stages: tuple[StageConfig, ...]
    l1_stage: StageConfig | None = None
    untargeted_steps: int = 3
    tolerance: float = 1
    low_temperature: float = 0.1
    min_l2_gain: float = 1.2
    l1_factor: float = 2
    l1_temperature: float = 2.5

    def get_stages(self, norm: str) -> tuple[StageConfig, ...]:
        return self.linf_stages if norm == "linf" else self.l2_stages

    @property
    def pass_estimate(self) -> int:
        """The passes for one target in each stage. Few images reach a later generation."""
        return sum(stage.steps * stage.restarts for stage in self.linf_stages)


_screening = partial(StageConfig, "Target screening", slack_factor=0.5)
_random_screening = partial(StageConfig, "Random-start screening", slack_factor=0.5)
_targeted = partial(StageConfig, "Targeted PGD")
_restarted = partial(StageConfig, "Targeted PGD with restarts")
_refined = partial(StageConfig, "Float32 refinement", uses_float32=True)
_extended = partial(StageConfig, "Extended refinement", 30, restarts=16, uses_float32=True)

# The positional arguments are steps, target_count, gain_factor and linear_factor.
SCHEDULES: dict[ScheduleName, Schedule] = {
    "quick": Schedule(
        linf_stages=(
            _screening(3, 3, 1.5, 0.5),
            _targeted(12, 1, 0.03, 1),
            _refined(20, 1, 0.005, 0.2),
        ),
        l2_stages=(_screening(4, 3, 2, 0.5), _targeted(16, 1, 0.4), _refined(20, 1, 0.03)),
        tolerance=0.7,
    ),
    "standard": Schedule(
        linf_stages=(
            _screening(3, 9, 2.5, 1),
            _random_screening(4, 1, 0.4, restarts=2),
            _targeted(12, 4, 0.05, 2),
            _restarted(20, 2, 0.015, 0.8, restarts=4),
            _refined(25, 1, 0.012, 0.4, restarts=6, generations=3, min_restart_ratio=3),
        ),
        l2_stages=(
            _screening(4, 9, 3, 1),
            _targeted(16, 6, 0.8),
            _restarted(40, 3, 0.2, restarts=3),
            _refined(25, 2, 0.08, restarts=4, generations=4),
        ),
        l1_stage=StageConfig("L1-APGD", 80, 1, 0.1, restarts=6),
    ),
    "thorough": Schedule(
        linf_stages=(
            _screening(6, 29, 6, 2),
            _random_screening(6, 9, 1.5, 1, restarts=2),
            _targeted(24, 9, 0.3, 3),
            _restarted(50, 4, 0.1, 2, restarts=4),
            _refined(25, 3, 0.05, 1, restarts=6, generations=4),
            _extended(2, 0.03, 0.6, generations=8),
            _extended(2, 0.015, 0.3, generations=8),
            _extended(1, 0.01, 0.2, generations=16),
        ),
        l2_stages=(
            _screening(8, 29, 6, 2),
            _targeted(24, 9, 2),
            _restarted(50, 4, 0.5, restarts=4),
            _refined(25, 3, 0.2, restarts=6, generations=4),
            _extended(2, 0.08, generations=8),
            _extended(2, 0.03, generations=8),
            _extended(1, 0.015, generations=16),
        ),
        l1_stage=StageConfig("L1-APGD", 150, 3, 0.4, restarts=12),
        tolerance=2,
    ),
}
