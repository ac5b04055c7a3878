"""Dot plots, curve plots and forest plots, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

TEXT_COLOUR, GREY, BOUNDS_FILL = "#1f2933", "#77818c", "#e4edf3"
# After Okabe and Ito, darkened to a contrast of 3:1 with BOUNDS_FILL. Markers encode the same groups.
COLOURS = ("#0072b2", "#d55e00", "#008a63", "#b9578f", "#a87400", "#7a6fdc", "#000000")
MARKERS = "osD^vPX"


@dataclass(frozen=True)
class Style:
    colour: str = TEXT_COLOUR
    marker: str = "o"
    dashes: str = "-"
    hollow: bool = False


@dataclass
class Scale:
    """`unit` is "percent", "points" (percentage points), "integer" or ""."""

    label: str
    unit: str = ""
    log: bool = False
    limits: tuple[float, float] | None = None
    # If given, the values are indices into this list.
    names: Sequence[str] = ()

    def format_tick(self, value: float) -> str:
        if self.names:
            return self.names[round(value)] if 0 <= round(value) < len(self.names) else ""
        factor = 100 if self.unit in ("percent", "points") else 1
        return f"{float(f'{value * factor:.10g}') + 0:,g}{'%' if self.unit == 'percent' else ''}".replace("-", "−")


@dataclass
class Dot:
    """One category: a point with its interval, and optionally an earlier value or quantiles."""

    label: str
    style: Style = field(default_factory=Style)
    value: float | None = None
    low: float | None = None
    high: float | None = None
    start: float | None = None
    quantiles: Sequence[float] = ()
    # The formatted value, and the text that replaces a missing one.
    text: str = ""
    placeholder: str = ""
    heading: bool = False


@dataclass
class Curve:
    label: str
    x: Sequence[float | None]
    y: Sequence[float | None]
    style: Style = field(default_factory=Style)
    # "line", "points", or "cloud" for many faint points.
    kind: str = "line"
    # The limits of an interval at each point.
    lows: Sequence[float | None] = ()
    highs: Sequence[float | None] = ()


@dataclass
class DotPlot:
    dots: Sequence[Dot]
    scale: Scale
    centre: float | None = None
    bounds: Sequence[float] = ()
    category_label: str = "Group"

    @property
    def is_empty(self) -> bool:
        return all(dot.value is None for dot in self.dots)

    @property
    def description(self) -> str:
        """The text alternative."""
        return f"{self.scale.label}: " + "; ".join(f"{dot.label} {dot.text or dot.placeholder}" for dot in self.dots)


@dataclass
class CurvePlot:
    curves: Sequence[Curve]
    x: Scale
    y: Scale
    diagonal: bool = False
    # Shaded ranges on each axis.
    x_bounds: Sequence[float] = ()
    y_bounds: Sequence[float] = ()

    @property
    def is_empty(self) -> bool:
        return all(value is None for curve in self.curves for value in curve.y)

    @property
    def description(self) -> str:
        """The text alternative."""
        return f"{self.y.label} against {self.x.label}: " + "; ".join(curve.label for curve in self.curves)


@dataclass
class ForestRow:
    """One test in a forest plot. Positions are in per cent of the plot's width, with parity at 50."""

    verdict: str
    estimate: float | None
    interval: tuple[float, float] | None
    limits: tuple[float, float]


def get_style(index: int) -> Style:
    """No two of the first 49 indices share both colour and marker."""
    cycle, colour = divmod(index, len(COLOURS))
    return Style(COLOURS[colour], MARKERS[(colour + 3 * cycle) % len(MARKERS)])
