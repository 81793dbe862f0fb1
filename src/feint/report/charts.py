"""Chart geometry, in fractions of a chart's width and height. The templates draw it as SVG."""

# No plotting library is used, because every run writes a page. In CPU time, import included, the
# accuracy curve takes 3 ms here, 385 ms with Matplotlib 3.11 and 63 ms with pygal 3.1, and the
# whole page takes 97 ms. leather 0.4 takes 28 ms, and has no log axis or box plot.

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feint.evaluation.report import Rate, Report
from feint.ops.quantization import LEVELS
from feint.report.tables import BoxPlot

_MAX_CURVE_STEPS = 200
_MAX_TICKS = 7  # more labels overlap on a phone
_MAX_AXIS_RATIO = 1e6


@dataclass(frozen=True)
class LogAxis:
    """A logarithmic axis of perturbation budgets in `norm`, from `low` to `high`."""

    low: float
    high: float
    norm: str

    @staticmethod
    def from_range(min_eps: float, max_eps: float, norm: str) -> "LogAxis":
        low, high = max(min_eps / 2, max_eps / _MAX_AXIS_RATIO), max_eps * 2
        if norm == "linf":  # undefended models are often fooled below 1/255
            low, high = min(low, 0.25 / LEVELS), max(high, 2 / LEVELS)
        return LogAxis(max(low, 0.5) if norm.startswith("l0") else low, max(high, low * 8), norm)

    def get_position(self, eps: float) -> float:
        return math.log(max(eps, self.low) / self.low) / math.log(self.high / self.low)

    @property
    def ticks(self) -> dict[float, str]:
        """Labels by budget: powers of two times 1/255 for Linf, round numbers otherwise."""
        if self.norm == "linf":
            grids = [[2.0**n / LEVELS for n in range(-24, 9, stride)] for stride in (1, 2, 4, 8)]
        else:
            grids = [
                [mantissa * 10.0**n for n in range(-12, 12) for mantissa in mantissas]
                for mantissas in ((1, 2, 5), (1, 3), (1,))
            ]
        min_tick = 1 if self.norm.startswith("l0") else self.low
        grids = [[eps for eps in grid if min_tick <= eps <= self.high] for grid in grids]
        ticks = next((grid for grid in grids if len(grid) <= _MAX_TICKS), grids[-1])
        scale = LEVELS if self.norm == "linf" else 1
        return {eps: f"{eps * scale:.{5 if eps * scale >= 0.1 else 2}g}" for eps in ticks}


@dataclass(frozen=True)
class Curve:
    """Accuracy against the perturbation budget.

    Attributes:
        line: SVG points in the unit square.
        band: SVG points of the 95% confidence band.
    """

    axis: LogAxis
    line: str
    band: str


def build_accuracy_curve(report: Report) -> Curve | None:
    """Return None unless the run is a minimum-norm search that found a positive distance."""
    if not (report.is_minimal and len(report.result)):
        return None
    budgets, accuracies = (values.tolist() for values in report.curve)
    if len(budgets) < 2:
        return None
    axis = LogAxis.from_range(budgets[1], budgets[-1], report.result.config.threat_model.norm)
    # Skipping a step only delays a drop in accuracy, so the line remains an upper bound.
    indices = np.unique(np.linspace(0, len(budgets) - 1, _MAX_CURVE_STEPS).round().astype(int))
    total = len(report.result)
    positions = [axis.get_position(budgets[index]) for index in indices]
    rates = [Rate(round(accuracies[index] * total), total) for index in indices]
    lows, highs = zip(*(rate.interval for rate in rates), strict=True)
    line = _format_step_points(positions, [rate.fraction for rate in rates])
    band = _format_step_points(positions, highs) + _format_step_points(positions, lows)[::-1]
    return Curve(axis, " ".join(line), " ".join(band))


def _format_step_points(positions: Sequence[float], heights: Sequence[float]) -> list[str]:
    steps = zip(positions, [*positions[1:], 1], heights, strict=True)
    return [f"{x:.4f},{1 - height:.4f}" for start, end, height in steps for x in (start, end)]


@dataclass(frozen=True)
class Box:
    """A series of a box plot.

    Attributes:
        count: The number of finite values.
        values: Their minimum, quartiles and maximum. Empty if `count` is 0.
        positions: The positions of `values` on the axis.
    """

    name: str
    count: int
    values: Sequence[float]
    positions: Sequence[float]


def lay_out_boxes(plot: BoxPlot) -> list[Box]:
    """Position every series on one linear axis that includes 0."""
    series = {
        name: [float(value) for value in values if math.isfinite(value)]
        for name, values in plot.series.items()
    }
    all_values = [0.0, *(value for values in series.values() for value in values)]
    low, span = min(all_values), max(all_values) - min(all_values) or 1
    boxes = []
    for name, values in series.items():
        quantiles = np.percentile(values, (0, 25, 50, 75, 100)).tolist() if values else []
        boxes.append(Box(name, len(values), quantiles, [(x - low) / span for x in quantiles]))
    return boxes
