"""The table, the page and the messages of a learning curve."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from evenhand._report.blocks import Block, Cell, Chart, Charts, Paragraph, Section, Table
from evenhand._report.page import render_sections
from evenhand._report.plots import Curve, CurvePlot, Dot, DotPlot, Scale, get_style
from evenhand._schema.frames import build_frame
from evenhand._schema.tables import LearningCurveRow
from evenhand._utils.text import format_group_name, format_grouping_name, join_words

_VERDICTS = {
    "would_help": "more rows would help",
    "would_help_little": "more rows would help little",
    "cannot_tell": "the effect of more rows is inconclusive",
}
_METHOD = (
    "{} refitted with a quarter and a half of each group's training rows, and scored on held-out rows. The effect of "
    "doubling is a power-law extrapolation, so it is approximate. The gain per row is the increase in a group's mean "
    "loss when half of its rows are removed, divided by their number. It ranks the groups, and overstates the effect "
    "of many more rows. Intervals are 95% confidence intervals."
)


def learning_curve_table(rows: Sequence[dict[str, Any]]) -> pl.DataFrame:
    """Return the ranked curves as a data frame, with their conclusion."""
    return build_frame([row | {"conclusion": _format_conclusion(rows)} for row in rows], LearningCurveRow)


def _format_gain(value: float) -> str:
    return np.format_float_positional(value + 0.0, 2, fractional=False, trim="-").replace("-", "−")


def _format_gain_interval(row: Mapping[str, Any]) -> str:
    gain, low, high = (_format_gain(row[f"gain_per_row{end}"]) for end in ("", "_low", "_high"))
    return f"{gain} (95% CI {low} to {high})"


def _format_conclusion(rows: Sequence[Mapping[str, Any]]) -> str:
    """State which group has the highest gain per row, and which groups were not ranked."""
    ranked_rows = sorted((row for row in rows if row["worth_most"] is not None), key=lambda row: -row["gain_per_row"])
    unranked = join_words([format_group_name(row["group"]) for row in rows if row["worth_most"] is None], len(rows))
    note = f" Too few rows to rank: {unranked}." if unranked else ""
    if len(ranked_rows) < 2:
        return f"No ranking: it needs two groups with enough rows.{note}"
    first, second = ranked_rows[:2]
    name, loss = format_group_name(first["group"]), first["measure"].replace("_", " ")
    if first["worth_most"]:
        headline = f"{name} has the highest gain per training row"
    elif first["gain_per_row"] > max(second["gain_per_row"], 0):
        headline = f"{name} ranks first in gain per training row, but the difference is not statistically significant"
    else:
        headline = "No group has the highest gain per training row"
    return (
        f"{headline}. Reduction in {loss} per row: {_format_gain_interval(first)} for {name}, and "
        f"{_format_gain_interval(second)} for {format_group_name(second['group'])}.{note}"
    )


def format_learning_curve_row(row: Mapping[str, Any]) -> str:
    text = f"For {format_group_name(row['group'])}, {_VERDICTS[row['verdict']]}"
    if row["estimate"] is None or not row["losses"][-1]:
        return f"{text}."
    reduction, low, high = (f"{row[name] / row['losses'][-1]:.1%}" for name in ("estimate", "low", "high"))
    loss = row["measure"].replace("_", " ")
    return f"{text}: doubling its {row['rows']:,} rows reduces {loss} by about {reduction} (95% CI {low} to {high})."


def _plot_gains(plotted_rows: Sequence[Mapping[str, Any]], loss: str) -> Chart:
    dots = [
        Dot(format_group_name(row["group"]), get_style(index), placeholder="too few rows")
        if row["worth_most"] is None
        else Dot(
            format_group_name(row["group"]),
            get_style(index),
            row["gain_per_row"],
            row["gain_per_row_low"],
            row["gain_per_row_high"],
            text=_format_gain(row["gain_per_row"]),
        )
        for index, row in enumerate(plotted_rows)
    ]
    plot = DotPlot(dots, Scale(f"Reduction in {loss} per row"), centre=0)
    return Chart("gain_per_row", "Gain per training row by group", plot)


def render_learning_curve(rows: Sequence[Mapping[str, Any]], method_subject: str = "Small ensembles were") -> str:
    plotted_rows = [row for row in rows if row["losses"]]
    loss = rows[0]["measure"].replace("_", " ").capitalize()
    curves = []
    table_rows: list[list[str | Cell]] = []
    records: list[Mapping[str, Any]] = []
    for index, row in enumerate(plotted_rows):
        name = format_group_name(row["group"])
        sizes = [fraction * row["rows"] or None for fraction in row["shares"]]
        curves.append(Curve(name, sizes, row["losses"], get_style(index)))
        losses = list(zip(row["losses"], row["loss_sds"], strict=True))
        records += [
            {"group": row["group"], "share": proportion, "loss": mean, "loss_sd": sd}
            for proportion, (mean, sd) in zip(row["shares"], losses, strict=True)
        ]
        table_rows.append([name, *(Cell(f"{mean:.4g}", f"± {sd:.2g}") for mean, sd in losses)])
    scales = Scale("Training rows of the group", log=True), Scale(f"{loss} on held-out rows")
    table = Table(
        f"{loss} by training rows (mean ± SD over runs)",
        ["Group", "A quarter", "Half", "All rows"],
        table_rows,
        records,
    )
    chart = Chart("learning_curve", "Learning curve by group", CurvePlot(curves, *scales))
    blocks: list[Block] = [
        Paragraph(rows[0]["conclusion"]),
        *(Paragraph(format_learning_curve_row(row)) for row in rows),
        Charts([_plot_gains(plotted_rows, loss.lower()), chart]),
        table,
        Paragraph(_METHOD.format(method_subject), "aside"),
    ]
    section = Section("curve", "Value of more training rows", blocks)
    return render_sections(f"Learning curves by {format_grouping_name(rows[0]['by'])}", "", [section])
