"""The attacks that each effort runs, and their settings."""

from dataclasses import dataclass
from typing import Literal

from feint.attacks.gradient.schedules import SCHEDULES, Schedule

Effort = Literal["quick", "standard", "thorough"]


@dataclass(frozen=True)
class RadiusStageConfig:
    """One stage of the search for the smallest perturbation.

    Attributes:
        name: Its name in the report.
        steps: Gradient steps for each target.
        target_count: The most targets that enter for one image.
        max_ratio: A target enters if its radius is at most this multiple of the image's smallest.
        temperature: The factor on the surrogate gradient's temperatures.
        step_size: The first step, where 1 is the ball's diameter. Below 1, the run starts from the
            nearest example so far.
        is_screening: Whether the stage only estimates each target's radius, and may drop targets.
    """

    name: str
    steps: int
    target_count: int
    max_ratio: float = 1.0
    temperature: float = 1.0
    step_size: float = 1.0
    is_screening: bool = False


@dataclass(frozen=True)
class Preset:
    """The attacks of one effort.

    Attributes:
        multi_target_pgd: The schedule of `MultiTargetPGD`, for a budget in Linf, L2 or L1.
        black_box_queries: For Square or HopSkipJump, on each image without a reliable gradient.
        radius_stages: After FMN, without a budget.
        sparse_steps: For sigma-zero in L0. FMN follows with a third of them.
        fmn_steps: For the FMN run that finds a first example in Linf, L2 and L1.
        probe_queries: For the Square run that is compared with an exact gradient.
        quantization_steps: To recover an example that rounding to 8 bits has destroyed.
        multiplier_steps: For the last gradient stage of chosen label flips and of embeddings.
        surrogate_passes: For each attack on the surrogate of a black box.
    """

    multi_target_pgd: Schedule
    black_box_queries: int
    radius_stages: tuple[RadiusStageConfig, ...]
    sparse_steps: int
    fmn_steps: int = 15
    probe_queries: int = 28
    quantization_steps: int = 10
    multiplier_steps: int = 150
    surrogate_passes: int = 50


PRESETS: dict[Effort, Preset] = {
    "quick": Preset(
        SCHEDULES["quick"],
        black_box_queries=500,
        radius_stages=(
            RadiusStageConfig("Target screening", steps=4, target_count=3, is_screening=True),
            RadiusStageConfig("Radius refinement", 30, 1, temperature=0.3, step_size=0.4),
        ),
        sparse_steps=100,
        multiplier_steps=60,
        surrogate_passes=20,
    ),
    "standard": Preset(
        SCHEDULES["standard"],
        black_box_queries=5000,
        radius_stages=(
            RadiusStageConfig("Target screening", steps=4, target_count=9, is_screening=True),
            RadiusStageConfig("Radius search", steps=20, target_count=3, max_ratio=1.3),
            RadiusStageConfig("Radius refinement", 90, 1, temperature=0.3, step_size=0.25),
        ),
        sparse_steps=400,
    ),
    "thorough": Preset(
        SCHEDULES["thorough"],
        black_box_queries=10_000,
        radius_stages=(
            RadiusStageConfig("Target screening", steps=8, target_count=29, is_screening=True),
            RadiusStageConfig("Radius search", steps=30, target_count=6, max_ratio=1.6),
            RadiusStageConfig("Radius search", 150, 3, max_ratio=1.1, temperature=2),
            RadiusStageConfig("Radius search", 150, 3, max_ratio=1.1, temperature=0.5),
            RadiusStageConfig("Radius refinement", 150, 1, temperature=0.3, step_size=0.3),
            RadiusStageConfig("Radius refinement", 150, 1, temperature=0.1, step_size=0.1),
        ),
        sparse_steps=2000,
        multiplier_steps=600,
        surrogate_passes=100,
    ),
}

NEXT_EFFORT: dict[Effort, Effort] = {
    "quick": "standard",
    "standard": "thorough",
    "thorough": "thorough",
}
"""Maps each effort to the one that replaces it when the gradient is only approximate."""
