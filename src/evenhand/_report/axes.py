"""The positions of a plot's values on the page, in per cent of an axis."""

import math
from collections.abc import Iterable, Sequence

from evenhand._report.plots import CurvePlot, DotPlot, Scale

_TICK_COUNT = 4


class Axis:
    def __init__(self, scale: Scale, values: Iterable[float | None]) -> None:
        self.scale = scale
        finite = [value for value in scale.limits or values if value is not None and math.isfinite(value)]
        transformed = [self._transform(value) for value in finite if value > 0 or not scale.log]
        low, high = min(transformed, default=0), max(transformed, default=1)
        margin = 0 if scale.limits else 0.05 * (high - low) or 0.05 * abs(high) or 0.05
        self.low, self.high = low - margin, high + margin

    def _transform(self, value: float) -> float:
        return math.log10(max(value, 1e-300)) if self.scale.log else value

    def __call__(self, value: float) -> float:
        return round(min(max(100 * (self._transform(value) - self.low) / (self.high - self.low), 0), 100), 2)

    def list_ticks(self) -> list[tuple[float, str]]:
        if self.scale.log and self.high - self.low > 0.5:
            powers = range(math.floor(self.low), math.ceil(self.high) + 1, 1 + int((self.high - self.low) // 5))
            mantissas = (1, 2, 5) if self.high - self.low < 1.7 else (1,)
            values = [mantissa * 10.0**power for power in powers for mantissa in mantissas]
        else:
            low, high = (10**self.low, 10**self.high) if self.scale.log else (self.low, self.high)
            min_step = (high - low) / (_TICK_COUNT + 1)
            magnitude = 10.0 ** math.floor(math.log10(min_step))
            step = min(mantissa * magnitude for mantissa in (1, 2, 5, 10) if mantissa * magnitude >= min_step)
            step = max(step, 1) if self.scale.unit == "integer" else step
            values = [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
        ticks = [
            (value, self.scale.format_tick(value))
            for value in values
            if self.low <= self._transform(value) <= self.high
        ]
        return [(self(value), text) for value, text in ticks if text]


def build_dot_axis(plot: DotPlot) -> Axis:
    values = [value for dot in plot.dots for value in (dot.value, dot.low, dot.high, dot.start, *dot.quantiles)]
    return Axis(plot.scale, [*values, plot.centre, *plot.bounds])


def build_curve_axes(plot: CurvePlot) -> tuple[Axis, Axis]:
    x_values = [value for curve in plot.curves for value in curve.x]
    y_values = [value for curve in plot.curves for value in (*curve.y, *curve.lows, *curve.highs)]
    zero = [0] if plot.y.unit == "points" else []
    return Axis(plot.x, [*x_values, *plot.x_bounds]), Axis(plot.y, [*y_values, *plot.y_bounds, *zero])


def project_points(
    x: Axis, y: Axis, x_values: Sequence[float | None], y_values: Sequence[float | None]
) -> list[tuple[float, float]]:
    """Positions are measured from the top left corner. Undefined points are omitted."""
    return [
        (x(a), round(100 - y(b), 2))
        for a, b in zip(x_values, y_values, strict=False)
        if a is not None and b is not None
    ]
