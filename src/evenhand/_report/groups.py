"""`Grouping`: the tables and charts of per-group values, for one grouping of an audit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from evenhand._report.blocks import MAX_TABLE_ROWS, Cell, Chart, Table, format_estimate
from evenhand._report.formatting import Kind, Row, capitalize, format_number, format_pair
from evenhand._report.plots import COLOURS, GREY, Curve, CurvePlot, Dot, DotPlot, Scale, Style, get_style
from evenhand._report.view import View
from evenhand._utils.text import format_group_name, format_grouping_name, pluralize

_MAX_DOTS = 12
# A curve has no confidence interval, so the page draws it only for a group of this size, and a point of this many rows.
_MIN_CURVE_ROWS, _MIN_POINT_ROWS = 100, 10
_AXIS_UNITS = {"proportion": "percent", "points": "points"}


def build_scale(label: str, kind: Kind) -> Scale:
    return Scale(capitalize(label) + (" (pp)" if kind == "points" else ""), _AXIS_UNITS.get(kind, ""))


def build_dot(label: str, row: Row, kind: Kind, style: Style, start: float | None = None) -> Dot:
    """Return a row's estimate and interval as a dot. `start` is an earlier value, which is drawn hollow."""
    text = format_estimate(row, kind).text
    if row["estimate"] is None:
        return Dot(label, style, placeholder=text)
    text = text if start is None else f"{format_number(start, kind)} → {text}"
    return Dot(label, style, row["estimate"], row.get("low"), row.get("high"), start, text=text)


class Grouping:
    """Charts show one label and class: those of the grouping's most severe test."""

    def __init__(self, view: View, by: Sequence[str]) -> None:
        self.view, self.by, self.name = view, list(by), format_grouping_name(by)
        self.groups = view.list_groups(by, _MAX_DOTS)
        self._styles = {tuple(row["group"]): get_style(index) for index, row in enumerate(self.groups)}
        self.tests = [row for row in view.tests if row["by"] == self.by]
        classes = [] if view.is_binary else view.meta["classes"]
        outputs: list[str | None] = [*view.outputs] or [None]
        targets = [{"output": output, "class": name} for output in outputs for name in classes or [None]]
        tested = ({"output": row["output"], "class": row["class"] if classes else None} for row in self.tests)
        self.target = next((target for target in tested if target in targets), targets[0])
        self.targets = [self.target, *(target for target in targets if target != self.target)]

    def get_style(self, row: Row) -> Style:
        return self._styles.get(tuple(row["group"]), Style(GREY))

    def select(self, table: str, measure: str, target: Row | None = None, **conditions: Any) -> list[Row]:
        """Return the rows for `target`. A measure that is not by class or by label has one set of rows."""
        target = target or self.target
        for output, name in dict.fromkeys([(target["output"], target["class"]), (target["output"], None)]):
            if rows := self.view.select(table, self.by, measure, output=output, class_=name, **conditions):
                return rows
        return []

    def select_plotted(self, table: str, measure: str, **conditions: Any) -> list[Row]:
        return [row for row in self.select(table, measure, **conditions) if tuple(row["group"]) in self._styles]

    def build_table(
        self,
        caption: str,
        measures: Sequence[str],
        table: str = "groups",
        *,
        is_change: bool = False,
        max_rows: int = MAX_TABLE_ROWS,
        targets: Sequence[Row] = (),
        **conditions: Any,
    ) -> Table:
        """Return a row for each group and a column for each measure, under a heading for each label and class."""
        view, targets = self.view, targets or self.targets
        groups = view.list_groups(self.by, max_rows)
        visible_targets = targets[: max(max_rows // max(len(groups), 1), 1)]
        rows: list[list[str | Cell]] = []
        records: list[Row] = []
        headings = {}
        for target in visible_targets:
            if heading := view.format_target(target):
                headings[len(rows)] = heading
            columns = {
                measure: {tuple(row["group"]): row for row in self.select(table, measure, target, **conditions)}
                for measure in measures
            }
            for group in groups:
                cells: list[str | Cell] = [format_group_name(group["group"]), f"{group['rows']:,}"]
                for measure, column in columns.items():
                    row = column.get(tuple(group["group"]))
                    kind = view.get_gap_kind({"measure": measure}) if is_change else view.get_value_kind(measure)
                    cells.append(format_estimate(row, kind))
                    records.append({"measure": measure, "group": group["group"], "rows": group["rows"], **(row or {})})
                rows.append(cells)
        hidden_group_count = len(view.list_groups(self.by, len(view.document["population"]))) - len(groups)
        hidden = {
            "more group": hidden_group_count,
            "more label" if view.outputs else "more class": len(targets) - len(visible_targets),
        }
        notes = [f"{pluralize(count, noun)} not shown." for noun, count in hidden.items() if count]
        header = [self.name, "Rows", *(capitalize(view.get_label(measure)) for measure in measures)]
        return Table(f"{caption} by {self.name}", header, rows, records, headings=headings, notes=notes)

    def build_chart(self, name: str, title: str, plot: DotPlot | CurvePlot, note: str = "") -> Chart:
        target = self.view.format_target(self.target)
        return Chart(
            f"{name}/{self.name}", f"{capitalize(title)} by {self.name}{f' [{target}]' if target else ''}", plot, note
        )

    def plot_values(self, measure: str, table: str = "groups", **conditions: Any) -> Chart:
        kind, label = self.view.get_value_kind(measure), self.view.get_label(measure)
        rows = self.select_plotted(table, measure, **conditions)
        dots = [build_dot(format_group_name(row["group"]), row, kind, self.get_style(row)) for row in rows]
        # An axis that excludes 0 exaggerates a gap.
        return self.build_chart(f"value/{measure}", label, DotPlot(dots, build_scale(label, kind), 0))

    def plot_change(self, measure: str, models: Mapping[str, str]) -> Chart:
        """Plot each group's value under two models. `models` maps their names to their descriptions."""
        (first, before), (second, after) = models.items()
        kind, label = self.view.get_value_kind(measure), self.view.get_label(measure)
        starts = {tuple(row["group"]): row["estimate"] for row in self.select("groups", measure, model=first)}
        dots = [
            build_dot(format_group_name(row["group"]), row, kind, self.get_style(row), starts.get(tuple(row["group"])))
            for row in self.select_plotted("groups", measure, model=second)
        ]
        note = f"Hollow: {before}. Filled: {after}."
        return self.build_chart(f"{first}_to_{second}/{measure}", label, DotPlot(dots, build_scale(label, kind)), note)

    def plot_gaps(self, name: str, title: str, rows: Sequence[Row], bounds: Sequence[float]) -> Chart:
        """Plot rows that compare two groups, each labelled in its own orientation."""
        kind = self.view.get_gap_kind(rows[0]) if rows else "ratio"
        separator = " / " if kind == "ratio" else " − "
        dots = [build_dot(format_pair(row, separator), row, kind, self.get_style(row)) for row in rows[:_MAX_DOTS]]
        plot = DotPlot(dots, build_scale(title, kind), int(kind == "ratio"), bounds)
        return self.build_chart(name, title, plot, "Shaded: the limits.")

    def _iterate_curve_groups(self) -> Iterator[Row]:
        for group in self.groups[: len(COLOURS)]:
            if not group["too_small"] and (self.view.all_charts or group["rows"] >= _MIN_CURVE_ROWS):
                yield group

    def plot_curves(self, name: str, title: str, measure: str, x: Scale, y: Scale, **conditions: Any) -> Chart:
        """Plot one stored curve for each group. `name` starts with the curve's name."""
        curve_name, curves = name.partition("/")[0], []
        for group in self._iterate_curve_groups():
            for row in self.select("curves", measure, curve=curve_name, group=group["group"], **conditions)[:1]:
                proportions = row.get("share") or [1] * len(row["x"] or ())
                min_proportion = (_MIN_POINT_ROWS - 0.5) / max(group["labelled_rows"], _MIN_POINT_ROWS)
                indices = [index for index, value in enumerate(proportions) if value > min_proportion]
                points = ([row[axis][index] for index in indices] for axis in "xy")
                curves.append(Curve(format_group_name(group["group"]), next(points), next(points), self.get_style(row)))
        return self.build_chart(name, title, CurvePlot(curves, x, y, diagonal=curve_name in ("roc", "reliability")))

    def plot_series(self, name: str, title: str, rows: Sequence[Row], x_field: str, x: Scale, y: Scale) -> Chart:
        """Plot a curve for each group, with one point for each of its `rows`."""
        curves = []
        for group in self._iterate_curve_groups():
            if points := [
                row for row in rows if row["group"] == group["group"] and row.get("verdict") != "not_assessable"
            ]:
                x_values, y_values = [row[x_field] for row in points], [row["estimate"] for row in points]
                curves.append(Curve(format_pair(points[0], " / "), x_values, y_values, self.get_style(group)))
        return self.build_chart(name, title, CurvePlot(curves, x, y))
