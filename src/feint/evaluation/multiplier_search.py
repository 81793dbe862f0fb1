"""A search for a goal that needs several margins above zero at once, as chosen label flips do.

Gradient steps on the smallest margin alternate between the constraints and stall. The exponential
method of multipliers instead follows a weighted sum, and raises the weights of the unmet ones.
A cosine similarity is a single margin, but its curvature needs the same short steps.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.attacks.gradient.annealed_pgd import take_projected_step
from feint.core.batch import Batch
from feint.core.constraints import FeasibleSet
from feint.core.criteria import Criterion
from feint.core.driver import SearchDriver
from feint.core.embedding import CosineThreshold
from feint.core.minimum_norm import run_minimum_norm
from feint.core.multi_label import TargetedLabelFlip
from feint.core.progress import AttackRecord
from feint.core.search import IterativeSearch, Observation, SearchState
from feint.ops.norms import DUAL_NORMS, compute_norm

_MIN_SCALE = 1e-30


def run_multiplier_search(driver: SearchDriver, batch: Batch, steps: int) -> None:
    """Search within `eps`, or without one for the nearest example. Other goals are skipped."""
    if not (batch and isinstance(batch.criterion, TargetedLabelFlip | CosineThreshold)):
        return
    is_minimal = driver.verifier.minimized_norm is not None
    search = _MultiplierSearch(steps, driver.clean_logits, is_minimal)
    record = AttackRecord("multiplier_search", "margin", steps)
    with driver.record_stage("Multiplier search", len(batch), steps, 0.1, record):
        if is_minimal:
            run_minimum_norm(driver, search, batch)
        else:
            driver.run(search, batch, early_stop=True)


def build_ball(box: FeasibleSet, radius: Tensor) -> FeasibleSet:
    """Return the part of the unbounded set `box` that is within `radius` of its center."""
    radius = radius.clamp_min(1 / box.levels) if box.is_quantized else radius
    return box.with_eps(radius) if box.norm == "linf" else replace(box, eps=radius)


@dataclass(frozen=True)
class _MultiplierState(SearchState):
    radius: Tensor
    log_multipliers: Tensor
    temperature: Tensor


@dataclass
class _MultiplierSearch(IterativeSearch[_MultiplierState]):
    """Annealed PGD on the margins, weighted by `softmax(log_multipliers - margins / temperature)`.

    Attributes:
        is_minimal: Whether the radius follows the weighted margin, instead of staying at `eps`.
        step_size: The first step, where 1 is the ball's diameter.
        rate: The step size of the multipliers and of the radius.
        temperature: The first temperature, over the first-order gain of the whole radius.
        final_annealing: The fraction of that temperature that remains in the last step.
        overshoot: The weighted margin that the radius aims at, over the same gain.
        min_log_multiplier: It lets a constraint that was slack regain weight quickly.
    """

    steps: int
    clean_logits: Tensor
    is_minimal: bool
    step_size: float = 0.1
    rate: float = 0.3
    temperature: float = 0.3
    final_annealing: float = 0.02
    overshoot: float = 0.005
    min_log_multiplier: float = -5.0

    def init_state(self, batch: Batch) -> _MultiplierState:
        margins = _compute_margins(self.clean_logits[batch.index], batch.criterion)
        temperature = (-self.temperature * margins.amin(1, True)).clamp_min(_MIN_SCALE)
        box = batch.feasible_set
        return _MultiplierState(box.center, box.eps, torch.zeros_like(margins), temperature)

    def observe(
        self, driver: SearchDriver, batch: Batch, state: _MultiplierState, step: int
    ) -> Observation:
        data = {"log_multipliers": state.log_multipliers, "temperature": state.temperature}
        batch = replace(batch, criterion=replace(batch.criterion, loss_data=data))
        ball = self._build_ball(batch, state.radius) if step else batch.feasible_set
        return driver.compute_gradient(batch, ball.quantize(state.images), _compute_weighted_margin)

    def step(
        self, batch: Batch, state: _MultiplierState, observation: Observation
    ) -> _MultiplierState:
        annealing, radius = 1 - observation.step / self.steps, state.radius
        margins = _compute_margins(observation.logits, batch.criterion)
        dual_norm = DUAL_NORMS[batch.feasible_set.norm]
        slope = compute_norm(observation.gradient, dual_norm).clamp_min(_MIN_SCALE)
        if self.is_minimal and not observation.step:  # at most the distance from black to white
            max_radius = compute_norm(torch.ones_like(state.images), batch.feasible_set.norm)
            radius = (margins.amin(1).abs() / slope).to(radius).minimum(max_radius)
        gain = (radius * slope).clamp_min(_MIN_SCALE)
        if self.is_minimal:
            excess = (observation.loss / gain - self.overshoot).clamp(-1, 1)
            radius = radius * (1 - self.rate * excess).to(radius)
        log_multipliers = state.log_multipliers - self.rate * margins / state.temperature
        ball, step_size = self._build_ball(batch, radius), self.step_size * annealing**2
        return _MultiplierState(
            take_projected_step(ball, state.images, observation.gradient, step_size),
            radius,
            log_multipliers.log_softmax(1).clamp_min(self.min_log_multiplier),
            self.temperature * (annealing + self.final_annealing) * gain[:, None].to(margins),
        )

    def _build_ball(self, batch: Batch, radius: Tensor) -> FeasibleSet:
        return build_ball(batch.feasible_set, radius) if self.is_minimal else batch.feasible_set


def _compute_margins(logits: Tensor, criterion: Criterion) -> Tensor:
    if isinstance(criterion, TargetedLabelFlip):
        return criterion.compute_label_margins(logits, criterion.classes)
    return criterion.compute_margin(logits)[:, None]


def _compute_weighted_margin(logits: Tensor, criterion: Criterion) -> Tensor:
    margins, data = _compute_margins(logits, criterion), criterion.loss_data
    weights = (data["log_multipliers"] - margins.detach() / data["temperature"]).softmax(1)
    return (weights * margins).sum(1)
