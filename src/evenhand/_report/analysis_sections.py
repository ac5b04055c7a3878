"""The tables and sections for the results of `compare`, `monitor`, `search` and `explain`."""

from collections.abc import Iterator, Sequence

from evenhand._report.blocks import (
    Block,
    Cell,
    Chart,
    Charts,
    Collapsible,
    Columns,
    Table,
    build_table,
    format_estimate,
)
from evenhand._report.formatting import Row, capitalize, format_limits, format_number, format_pair, format_periods
from evenhand._report.groups import build_dot, build_scale
from evenhand._report.messages import get_overall_status, get_test_status
from evenhand._report.plots import COLOURS, Curve, CurvePlot, DotPlot, Scale, Style, get_style
from evenhand._report.verdict_tables import build_forest, build_test_table
from evenhand._report.view import View, sort_tests
from evenhand._utils.text import escape_unprintable, format_group_name, format_grouping_name, pluralize

_MAX_DOTS, _MAX_SERIES, _MAX_ALARMS, _MAX_AUDIT_TESTS = 12, 12, 4, 30


def _partition_rows(rows: Sequence[Row], *fields: str) -> list[list[Row]]:
    partitions: dict[str, list[Row]] = {}
    for row in rows:
        partitions.setdefault(str([row.get(name) for name in fields]), []).append(row)
    return list(partitions.values())


def get_challenger_status(view: View, model: str) -> str:
    """Return the status (FAIL, INCONCLUSIVE or PASS) that `model` would have as the only challenger."""
    if len(view.meta["models"]) == 2:
        return get_overall_status(view.document)
    blocking = {row["code"] for row in view.document["diagnostics"] if row["blocks_gate"]}
    if any(row["code"] in blocking and row["evidence"].get("candidate") == model for row in view.findings):
        return "FAIL"
    return get_test_status(row for row in view.tests if row["model"] == model)


def build_model_table(view: View) -> Table:
    """Return each model's standalone audit result, with its most severe test."""
    baseline, *challengers = view.meta["models"]
    audits, records = sort_tests(view.document["audits"]), []
    for model in (baseline, *challengers):
        if tests := [row for row in audits if row["model"] == model]:
            status = "baseline" if model == baseline else get_challenger_status(view, model)
            records.append({**tests[0], "comparison": status, "audit": get_test_status(tests)})
    columns: Columns = {
        "Model": lambda row: escape_unprintable(row["model"]),
        "Comparison": lambda row: row["comparison"],
        "Standalone audit": lambda row: row["audit"],
        "Most severe test": lambda row: f"{capitalize(view.format_test_name(row))}, {format_pair(row)}",
        "Gap (CI)": lambda row: format_estimate(row, view.get_gap_kind(row)),
        "Limit": lambda row: format_limits(row, view.get_gap_kind(row)),
    }
    return build_table("Each model against the audit's limits", records, columns, text_columns=4)


def _plot_candidates(view: View) -> Chart:
    """Plot each model's performance against its gap in the check that is most severe for the baseline."""
    audits, losses = (
        sort_tests(view.document["audits"]),
        [row for row in view.document["tests"] if row["kind"] == "loss"],
    )
    curves, x, y = [], Scale(""), Scale("")
    if audits and losses:
        baseline = view.meta["models"][0]
        check = next((row for row in audits if row["model"] == baseline), audits[0])
        x = build_scale(view.format_test_name(check), view.get_gap_kind(check))
        y = build_scale(view.format_subject(losses[0]), view.get_value_kind(losses[0]["measure"]))
        performance = {row["model"]: row["after"] for row in reversed(losses)} | {baseline: losses[0]["before"]}
        fields = ("measure", "form", "by", "class", "output", "stratum")
        gaps = {
            row["model"]: row["estimate"]
            for row in reversed(audits)
            if all(row[name] == check[name] for name in fields)
        }
        curves = [
            Curve(escape_unprintable(model), [gaps.get(model)], [performance.get(model)], get_style(index), "points")
            for index, model in enumerate(view.meta["models"])
        ]
    return Chart("candidates", "Performance against the most severe gap", CurvePlot(curves, x, y))


def build_comparison_blocks(view: View) -> Iterator[Block]:
    charts = []
    for rows in _partition_rows([row for row in view.document["differences"] if row["by"]], "model"):
        rows = [row for row in rows if view.get_gap_kind(row) == view.get_gap_kind(rows[-1])][:_MAX_DOTS]
        kind, model = view.get_gap_kind(rows[0]), escape_unprintable(rows[0]["model"])
        dots = [
            build_dot(
                f"{capitalize(view.format_subject(row))}, {format_pair(row)}",
                {"estimate": row["after"]},
                kind,
                Style(),
                row["before"],
            )
            for row in rows
        ]
        plot = DotPlot(dots, build_scale("gap", kind), int(kind == "ratio"), category_label="Measure")
        charts.append(
            Chart(f"changes/{rows[0]['model']}", f"Gaps with {model}", plot, f"Hollow: baseline. Filled: {model}.")
        )
    yield Charts([*charts, _plot_candidates(view)])
    changes = [*view.document["levels"], *view.document["changes"]]
    columns: Columns = {
        "Group": lambda row: format_group_name(row["group"]),
        "Measure": lambda row: capitalize(view.format_subject(row)),
        "Baseline": lambda row: format_number(row["before"], view.get_value_kind(row["measure"])),
        "Challenger": lambda row: format_number(row["after"], view.get_value_kind(row["measure"])),
        "Change (CI)": lambda row: format_estimate(row, view.get_gap_kind(row)),
    }
    for rows in _partition_rows(changes, "model"):
        distinct = [duplicates[0] for duplicates in _partition_rows(rows, "by", "group", "measure", "class", "output")]
        yield build_table(
            f"Each group's values with {escape_unprintable(rows[0]['model'])}", distinct, columns, text_columns=2
        )
    for rows in _partition_rows(view.document["audits"], "model"):
        caption = f"Standalone audit of {escape_unprintable(rows[0]['model'])}: {get_test_status(rows)}"
        yield Collapsible(caption, [build_test_table(view, caption, sort_tests(rows), _MAX_AUDIT_TESTS)])


def build_alarm_table(view: View, max_rows: int = _MAX_ALARMS) -> Table:
    alarms = sorted(view.document["alarms"], key=lambda row: view.meta["periods"].index(row["period"]))
    columns: Columns = {
        "Raised in": lambda row: escape_unprintable(row["period"]),
        "Measure": lambda row: capitalize(view.format_test_name(row)),
        "Groups": format_pair,
        "Evidence from": lambda row: format_periods([row["since"], row["period"]]),
        "Values": view.format_values,
        "Gap": lambda row: format_estimate(row, view.get_gap_kind(row)),
        "Limit": lambda row: format_limits(row, view.get_gap_kind(row)),
    }
    table = build_table("Alarms", alarms, columns, text_columns=4, max_rows=max_rows)
    table.forest = build_forest(alarms[:max_rows])
    false_alarm_rate = f"{100 * (1 - view.meta['confidence']):g}%"
    horizon = pluralize(view.meta["horizon"], "period")
    table.notes = [*table.notes, f"The probability of any false alarm in {horizon} is at most {false_alarm_rate}."]
    return table


def _format_period_status(row: Row) -> Cell:
    """An alarm stays raised, so a later period that is within the limits is shown as a recovery."""
    if row["alarm"] and row["verdict"] == "within":
        return Cell("recovered")
    return Cell("", verdict=row["verdict"])


def build_period_blocks(view: View) -> Iterator[Block]:
    periods = view.meta["periods"]
    indices = {period: index for index, period in enumerate(periods)}
    x = Scale("Period", "integer", names=list(map(escape_unprintable, periods)))
    all_series = _partition_rows(view.document["periods"], "by", "measure", "form", "class", "output")
    all_series.sort(key=lambda rows: not any(row["alarm"] for row in rows))
    charts, tables = [], []
    for rows in all_series if view.all_charts else all_series[:_MAX_SERIES]:
        first, kind = rows[0], view.get_gap_kind(rows[0])
        pairs = sorted(
            _partition_rows(rows, "group", "reference"), key=lambda pair: not any(row["alarm"] for row in pair)
        )
        curves = []
        for index, pair in enumerate(pairs[: len(COLOURS)]):
            points = [row for row in pair if row["verdict"] != "not_assessable"]
            estimates, lows, highs = ([row[name] for row in points] for name in ("estimate", "low", "high"))
            label = format_pair(pair[0], " / " if kind == "ratio" else " − ")
            curves.append(
                Curve(
                    label, [indices[row["period"]] for row in points], estimates, get_style(index), "line", lows, highs
                )
            )
        fields = ("measure", "form", "by", "class")
        test = next((row for row in view.tests if all(row[name] == first[name] for name in fields)), {})
        bounds = [test[name] for name in ("limit_low", "limit_high") if test.get(name) is not None]
        if len(bounds) == 1:
            # A one-sided limit is shaded as far as the curves extend.
            values = [value for curve in curves for value in (*curve.y, *curve.lows, *curve.highs) if value is not None]
            bounds = sorted([*bounds, (min if test["limit_low"] is None else max)([*values, *bounds])])
        name = "/".join(
            filter(
                None,
                ["periods", first["measure"], first["class"], first.get("output"), format_grouping_name(first["by"])],
            )
        )
        title = f"{capitalize(view.format_test_name(first))} by {format_grouping_name(first['by'])}"
        plot = CurvePlot(curves, x, build_scale("gap", kind), y_bounds=bounds)
        charts.append(Chart(name, title, plot, "Shaded: the limits, and each period's CI."))
        columns: Columns = {
            "Period": lambda row: escape_unprintable(row["period"]),
            "Groups": format_pair,
            "Status": _format_period_status,
            "Gap (unadjusted CI)": lambda row: format_estimate(row, view.get_gap_kind(row)),
        }
        tables.append(
            build_table(title, sorted(rows, key=lambda row: -indices[row["period"]]), columns, text_columns=3)
        )
    yield Charts(charts)
    if len(view.document["alarms"]) > _MAX_ALARMS:
        yield build_alarm_table(view, max_rows=60)
    yield Collapsible("Gaps in each period, latest first", tables)


def build_subgroup_blocks(view: View) -> Iterator[Block]:
    if rows := view.document["subgroups"]:
        kind = view.get_gap_kind(rows[0])
        labels = (
            ", ".join(
                f"{escape_unprintable(term['column'])} = {format_group_name([term['value']])}"
                for term in row["conditions"]
            )
            for row in rows
        )
        dots = [build_dot(label, row, kind, Style()) for label, row in zip(labels, rows, strict=True)]
        title = f"Difference in {view.get_label(view.meta['measure'])} from all other rows"
        yield Charts(
            [
                Chart(
                    "subgroups",
                    title,
                    DotPlot(dots[:_MAX_DOTS], build_scale("difference", kind), 0, category_label="Subgroup"),
                )
            ]
        )


def iterate_contributions(view: View) -> Iterator[tuple[Table, Chart]]:
    """Yield the table and the chart of the features' contributions to each gap."""
    for gap in view.document["gaps"]:
        kind, by = view.get_gap_kind(gap), format_grouping_name(gap["by"])
        rows = view.select("features", gap["by"], gap["measure"], group=gap["group"])
        total = {**gap, "feature": "Total gap"}
        title = f"Contributions to the gap in {view.get_label(gap['measure'])}, {format_pair(gap)}"
        columns: Columns = {
            "Feature": lambda row: escape_unprintable(row["feature"]),
            "Contribution (CI)": lambda row: format_estimate(row, view.get_gap_kind(row)),
        }
        dots = [build_dot(escape_unprintable(row["feature"]), row, kind, get_style(0)) for row in rows[:_MAX_DOTS]]
        dots.append(build_dot(total["feature"], total, kind, Style(marker="D")))
        plot = DotPlot(dots, build_scale("contribution", kind), 0, category_label="Feature")
        yield (
            build_table(title, [total, *rows], columns),
            Chart(f"features/{by}/{format_group_name(gap['group'])}", title, plot),
        )
