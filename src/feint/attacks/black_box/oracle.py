"""The decision oracle of the attacks that need only the predicted label."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.batch import Batch, BestIterate, select_rows
from feint.core.constraints import FeasibleSet
from feint.core.driver import OUT_OF_QUERIES, SearchDriver
from feint.ops.norms import compute_norm

NO_START = "no starting point"

# Relative extensions of the nearest perturbation, verified in turn until one is accepted. The first
# exceeds round-off, which labels do not reveal. The last ones are for a stochastic model.
_OVERSHOOTS = (2e-4, 0.0, 0.01, 0.1, 0.3, 1.0)
_MIN_BUDGET_FOR_RETRY = 20  # in verifications; a larger budget reserves a second one


@dataclass(frozen=True)
class Oracle:
    """Answers whether images are adversarial, within each row's query limit.

    Attributes:
        box: The feasible set without `eps`. Queries may exceed `eps`, but candidates may not.
        dither: Noise that is added before quantization, or None.
        query_limit: The query count at which each row stops.
        nearest: The nearest adversarial query, with minus its distance as the score.
    """

    driver: SearchDriver
    batch: Batch
    box: FeasibleSet
    dither: Tensor | None
    query_limit: Tensor
    nearest: BestIterate

    @staticmethod
    def create(driver: SearchDriver, batch: Batch, queries: int) -> "Oracle":
        box, cost = batch.feasible_set.with_eps(), driver.verification_cost
        remaining = driver.get_remaining_queries(batch)
        driver.mark_undecided(OUT_OF_QUERIES, batch.index[remaining < queries])
        remaining = remaining - cost * (remaining > _MIN_BUDGET_FOR_RETRY * cost)
        query_limit = driver.get_query_counts(batch) + remaining.clamp_max(queries)
        dither = None
        if box.is_quantized and box.norm == "linf":
            # Otherwise all values would round down at the same radius, and bisection would stall.
            noise = batch.random_keys.fork("dither").uniform(box.center.shape[1:])
            dither = (noise - 0.5) * (0.99 / box.levels)
        return Oracle(driver, batch, box, dither, query_limit, BestIterate.from_images(box.center))

    @property
    def distance(self) -> Tensor:
        return -self.nearest.score

    @property
    def is_within_eps(self) -> Tensor:
        eps = self.batch.feasible_set.eps
        return (self.distance <= eps * (1 + 1e-5)) & eps.isfinite()

    @property
    def remaining_queries(self) -> Tensor:
        """Zero for a row that has an example within `eps`."""
        remaining = self.query_limit - self.driver.get_query_counts(self.batch)
        return remaining.masked_fill_(self.is_within_eps, 0)

    def render_images(self, points: Tensor) -> Tensor:
        points = points.clone() if self.dither is None else points + self.dither
        return self.box.quantize(self.box.clip(points))

    def classify_images(self, images: Tensor, rows: Tensor) -> Tensor:
        """Return whether each image is adversarial for its row, ignoring the query limit."""
        index, criterion = select_rows((self.batch.index, self.batch.criterion), rows)
        logits = self.driver.query_logits(index, images)
        # Twice the verifier's round-off, since these logits are not the verifier's.
        return criterion.compute_margin(logits) > 2 * self.driver.compute_round_off(index, logits)

    def query_points(self, points: Tensor, mask: Tensor | bool = True) -> Tensor:
        """Return whether each masked point is adversarial. Rows without queries get False."""
        rows = ((self.remaining_queries > 0) & mask).nonzero().flatten()
        is_adversarial = torch.zeros_like(self.query_limit, dtype=torch.bool)
        if len(rows):
            images = self.render_images(points)
            queried = images[rows] if len(rows) < len(images) else images
            is_adversarial[rows] = self.classify_images(queried, rows)
            distance = compute_norm(images - self.box.center, self.box.norm)
            self.nearest.update(images, -distance.where(is_adversarial, math.inf))
        return is_adversarial

    def submit_nearest(self, mask: Tensor) -> None:
        """Verify the nearest examples of the masked rows, and discard those that are rejected."""
        feasible_set = self.batch.feasible_set
        is_pending = mask & self.distance.isfinite()
        is_pending &= self.is_within_eps | feasible_set.eps.isinf()
        for overshoot in _OVERSHOOTS:
            if not is_pending.any():
                break
            images = feasible_set.project(self.nearest.images.lerp(feasible_set.center, -overshoot))
            self.driver.submit(self.batch, images, is_pending)
            is_pending &= self.driver.get_active_mask(self.batch)
        self.nearest.score.masked_fill_(is_pending, -math.inf)
