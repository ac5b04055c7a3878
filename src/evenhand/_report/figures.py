"""A report's charts as matplotlib figures."""

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from evenhand._report.blocks import Chart, Report, iterate_charts
from evenhand._report.plots import BOUNDS_FILL, GREY, TEXT_COLOUR, CurvePlot, Dot, DotPlot, Scale, Style

_DEFAULT_WIDTH = 4.6
_STYLE = {
    "font.size": 9,
    "text.color": TEXT_COLOUR,
    "axes.labelcolor": TEXT_COLOUR,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ec",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": TEXT_COLOUR,
    "ytick.labelcolor": TEXT_COLOUR,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "svg.fonttype": "none",
}


@contextmanager
def _apply_style() -> Iterator[None]:
    defaults = {name: value for name, value in mpl.rcParamsDefault.items() if not name.startswith("backend")}
    with mpl.rc_context(defaults | _STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _wrap_label(text: str, width: int, lines: int = 3) -> str:
    """Wrap text and escape mathtext. A name that is too long keeps both ends, where names differ."""
    wrapped = textwrap.wrap(text, width) or [""]
    if len(wrapped) > lines:
        wrapped = [*wrapped[: lines - 1], "…" + text[-(width - 1) :]]
    return "\n".join(wrapped).replace("$", r"\$")


def _apply_scale(axes: Axes, axis: Axis, scale: Scale) -> None:
    name = "x" if axis is axes.xaxis else "y"
    if scale.log:
        axes.set(**{f"{name}scale": "log"})
    if scale.limits:
        axes.set(**{f"{name}lim": scale.limits})
    low, high = axis.get_view_interval()
    if scale.log and high / low > 4:
        is_wide = high / low > 30
        axis.set_major_locator(LogLocator(numticks=5) if is_wide else LogLocator(subs=(1, 2, 5)))
    else:
        axis.set_major_locator(
            MaxNLocator(5 if name == "x" else 7, steps=[1, 2, 5, 10], integer=scale.unit == "integer")
        )
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: _wrap_label(scale.format_tick(value), 20)))
    axis.set_label_text(_wrap_label(scale.label, 40))


def _get_marker_options(style: Style) -> dict[str, Any]:
    return {"color": style.colour, "marker": style.marker, "markerfacecolor": "white" if style.hollow else style.colour}


def _draw_dot_plot(plot: DotPlot, width: float) -> Figure:
    dots = plot.dots
    labels = [_wrap_label(dot.label, round(5.5 * width), 3 if len(dots) < 16 else 2) for dot in dots]
    heights = np.array([(0.125 if len(dots) < 16 else 0.05) + 0.135 * (label.count("\n") + 1) for label in labels])
    positions = np.cumsum(heights) - heights / 2
    with _apply_style():
        figure = Figure((width, max(heights.sum(), 0.75) + 0.7), layout="constrained")
        axes = figure.add_subplot()
        if plot.bounds:
            axes.axvspan(plot.bounds[0], plot.bounds[1], color=BOUNDS_FILL, linewidth=0, zorder=0)
        if plot.centre is not None:
            axes.axvline(plot.centre, color=GREY, linewidth=0.8)
        for dot, position in zip(dots, positions, strict=True):
            _draw_dot(axes, dot, position)
        axes.use_sticky_edges = False
        axes.margins(x=0.06)
        _apply_scale(axes, axes.xaxis, plot.scale)
        axes.set_yticks(positions, labels)
        for dot, tick in zip(dots, axes.get_yticklabels(), strict=True):
            tick.set_fontweight("bold" if dot.heading else "normal")
        axes.set(ylim=(heights.sum() + 0.04, -0.04), ylabel=plot.category_label)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        axes.grid(axis="x")
    return figure


def _draw_dot(axes: Axes, dot: Dot, y: float) -> None:
    colour = dot.style.colour
    if dot.placeholder:
        transform = axes.get_yaxis_transform()
        box = {"facecolor": "white", "linewidth": 0, "pad": 1}
        axes.text(
            0.5, y, dot.placeholder, transform=transform, ha="center", va="center", color="#5c6670", size=8, bbox=box
        )
    if dot.quantiles:
        axes.plot(dot.quantiles[::4], [y, y], color=colour, linewidth=0.8)
        low, high = dot.quantiles[1:4:2]
        axes.barh(y, high - low, 0.13, low, facecolor="white", edgecolor=colour, linewidth=0.8, zorder=2)
    if dot.value is None:
        return
    if dot.low is not None and dot.high is not None:
        axes.plot([dot.low, dot.high], [y, y], color=colour, linewidth=1.8, solid_capstyle="butt")
    if dot.start is not None:
        axes.plot([dot.start, dot.value], [y, y], color=colour, linewidth=1, linestyle=":")
        axes.plot(dot.start, y, color=colour, marker=dot.style.marker, markerfacecolor="white", markersize=6.5)
    axes.plot(dot.value, y, markersize=5.5, **_get_marker_options(dot.style))


def _draw_curve_plot(plot: CurvePlot, width: float) -> Figure:
    labelled_curves = [curve for curve in plot.curves if curve.label]
    columns = 2 if all(len(curve.label) <= 50 for curve in labelled_curves) else 1
    labels = [_wrap_label(curve.label, round(11.4 * width) // columns, 2) for curve in labelled_curves]
    legend_height = sum(0.06 + 0.14 * (label.count("\n") + 1) for label in labels) / columns + 0.15
    with _apply_style():
        figure = Figure((width, 1.45 + width / 4 + legend_height), layout="constrained")
        axes = figure.add_subplot()
        if plot.x_bounds:
            axes.axvspan(plot.x_bounds[0], plot.x_bounds[1], color=BOUNDS_FILL, linewidth=0, zorder=0)
            axes.use_sticky_edges = False
        if plot.y_bounds:
            axes.axhspan(plot.y_bounds[0], plot.y_bounds[1], color=BOUNDS_FILL, linewidth=0, zorder=0)
        if plot.diagonal:
            axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle=":")
        if plot.y.unit == "points":
            axes.axhline(0, color=GREY, linewidth=0.8)
        handles: list[Line2D] = []
        for curve in plot.curves:
            options_by_kind: dict[str, dict[str, Any]] = {
                "line": {"linestyle": curve.style.dashes, "markersize": 4, "markevery": max(1, len(curve.x) // 11)},
                "points": {"linestyle": "", "markersize": 7, "zorder": 3},
                "cloud": {"linestyle": "", "markersize": 2, "markeredgewidth": 0, "alpha": 0.5},
            }
            line_options = options_by_kind[curve.kind]
            artists = axes.plot(
                np.array(curve.x, float), np.array(curve.y, float), **_get_marker_options(curve.style), **line_options
            )
            handles += artists if curve.label else []
            if curve.lows:
                limits = (np.array(values, float) for values in (curve.x, curve.lows, curve.highs))
                axes.fill_between(*limits, color=curve.style.colour, alpha=0.15, linewidth=0)  # type: ignore[arg-type]
        _apply_scale(axes, axes.xaxis, plot.x)
        _apply_scale(axes, axes.yaxis, plot.y)
        axes.grid()
        if handles:
            figure.legend(handles, labels, loc="outside lower center", ncols=columns, columnspacing=1.2)
    return figure


def _draw_chart(chart: Chart, width: float) -> Figure:
    plot = chart.plot
    figure = _draw_dot_plot(plot, width) if isinstance(plot, DotPlot) else _draw_curve_plot(plot, width)
    with _apply_style():
        figure.suptitle(_wrap_label(chart.title, round(12 * width)), fontsize=10)
    figure.set_figheight(figure.get_figheight() + 0.3)
    return figure


def draw_figures(report: Report, width: float = _DEFAULT_WIDTH) -> dict[str, Figure]:
    """Draw the report's charts by name, each `width` inches wide."""
    blocks = [block for section in report.build_sections() for block in section.blocks]
    charts = {chart.name: chart for chart in iterate_charts(blocks)}
    return {name: _draw_chart(chart, width) for name, chart in charts.items()}
