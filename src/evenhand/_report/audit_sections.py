"""The sections of an audit's page on decisions, strata, counterfactual pairs, deferral and prediction sets."""

from collections.abc import Iterator, Sequence

from evenhand._measures.counterfactual import PAIR_MEASURES
from evenhand._report.blocks import (
    Block,
    Cell,
    Chart,
    Charts,
    Collapsible,
    Columns,
    Paragraph,
    Table,
    build_table,
    format_estimate,
)
from evenhand._report.formatting import MISSING, Row, capitalize, format_number, format_pair
from evenhand._report.groups import Grouping
from evenhand._report.plots import Scale
from evenhand._report.view import View
from evenhand._utils.text import escape_unprintable, format_group_name, format_grouping_name

RATES = ("selection_rate", "true_positive_rate", "false_positive_rate", "accuracy")
REGRESSION_MEASURES = ("mean_prediction", "mean_residual", "mean_absolute_error", "interval_coverage")
POOLED_MEASURES = ("pooled_true_positive_rate", "pooled_false_positive_rate", "underdiagnosis")
UNIT_LIMITS = (-0.02, 1.02)
RELIABILITY_SCALES = (
    Scale("Predicted probability", "percent", limits=UNIT_LIMITS),
    Scale("Observed frequency", "percent", limits=UNIT_LIMITS),
)
_PLOTTED_MEASURES = ("selection_rate", "false_positive_rate", "false_negative_rate", *REGRESSION_MEASURES)
_OTHER_MEASURES = ("base_rate", "precision", "auroc", "calibration_error", "root_mean_squared_error", "interval_width")
_ALL_LABELS = ({"output": None, "class": None},)
_MAX_SUMMARY_ROWS, _MAX_SUMMARY_MEASURES = 8, 5


def list_main_measures(view: View) -> list[str]:
    """Return the measures of the user's checks, and then the default ones."""
    checked = [check["measure"] for check in view.meta["checks"]]
    if view.is_binary and view.meta.get("favourable") in (None, view.meta["classes"][1]):
        checked = ["selection_rate" if measure == "favourable_rate" else measure for measure in checked]
    return view.filter_estimated([*checked, *RATES, *REGRESSION_MEASURES])[:_MAX_SUMMARY_MEASURES]


def build_value_table(grouping: Grouping) -> Table:
    view = grouping.view
    caption, model = ("Values after mitigation", "policy") if view.mitigation else ("Values", "ensemble")
    measures = view.filter_estimated(list_main_measures(view), model=model, output=grouping.target["output"])
    return grouping.build_table(caption, measures, max_rows=_MAX_SUMMARY_ROWS, model=model)


def _build_impact_table(grouping: Grouping) -> Table:
    view = grouping.view
    rows = grouping.select("impact", "favourable_rate", model=...)

    def format_ratio(row: Row) -> Cell:
        return format_estimate({**row, "estimate": row["impact_ratio"]}, "ratio")

    def format_p_value(row: Row) -> str:
        return "" if row["p_value"] is None else "< 0.001" if row["p_value"] < 0.001 else f"{row['p_value']:.3f}"

    def format_reason(row: Row) -> str:
        if not row["excluded"]:
            return escape_unprintable(row["reason"] or "")
        return "excluded: unknown group" if None in row["group"] else "excluded: under the minimum proportion of rows"

    # Local Law 144 calls the proportion that scores above the median the scoring rate.
    rate_name = (
        "Scoring rate" if view.meta.get("threshold_rule") == "median" else capitalize(view.get_label("favourable_rate"))
    )
    columns: Columns = {
        grouping.name: lambda row: format_group_name(row["group"]),
        "Rows": lambda row: f"{row['rows']:,}",
        "Count": lambda row: MISSING if row["selected"] is None else f"{row['selected']:,}",
        rate_name: lambda row: format_number(row["rate"], "proportion"),
        "Impact ratio (CI)": format_ratio,
        "Shortfall": lambda row: "" if row["shortfall"] is None else f"{row['shortfall']:,}",
        "p (Fisher)": format_p_value,
    }
    reasons = set(map(format_reason, rows))
    if len(reasons) > 1:
        columns["Note"] = format_reason
    table = build_table(f"Impact ratios by {grouping.name}", rows, columns)
    if len(reasons) == 1:
        table.notes += [f"{capitalize(reason)}." for reason in reasons if reason]
    if rows and rows[0]["reference"] and not rows[0].get("suppressed"):
        table.notes.append(
            f"Each raw rate is divided by the highest, that of {format_group_name(rows[0]['reference'])}. A test "
            "may use another pair of groups, so its ratio can differ."
        )
    return table


def _plot_score_curves(grouping: Grouping) -> Iterator[Chart]:
    x, y = (Scale(f"{side} positive rate", "percent", limits=UNIT_LIMITS) for side in ("False", "True"))
    yield grouping.plot_curves("roc", "ROC curve", "true_positive_rate", x, y)
    yield grouping.plot_curves("reliability", "calibration curve", "observed_rate", *RELIABILITY_SCALES)
    rows = grouping.select("cutoffs", "favourable_rate", form="ratio")
    x, y = Scale("Overall selection rate", "percent"), Scale("Adverse impact ratio")
    yield grouping.plot_series("cutoffs", "adverse impact ratio at other thresholds", rows, "selected", x, y)
    if grouping.view.all_charts:
        tolerance = grouping.view.meta["tolerance"]
        for measure in RATES:
            rows = grouping.select("gaps", measure, form="difference")
            title = f"difference in {grouping.view.get_label(measure)}"
            yield grouping.plot_gaps(f"gap/{measure}", title, rows, (-tolerance, tolerance))


def build_group_blocks(grouping: Grouping) -> Iterator[Block]:
    view = grouping.view
    measures = list_main_measures(view)
    pair_measures = view.filter_estimated(["flip_rate"])
    plotted = view.filter_estimated(
        [*pair_measures, *(check["measure"] for check in view.meta["checks"]), *_PLOTTED_MEASURES]
    )
    if view.mitigation:
        yield Paragraph("The charts and values are before mitigation, and the impact ratios after it.", "aside")
    yield Charts([grouping.plot_values(measure) for measure in (plotted if view.all_charts else plotted[:3])])
    table = grouping.build_table("Values before mitigation" if view.mitigation else "All values", measures)
    if view.mitigation or len(table.rows) > _MAX_SUMMARY_ROWS:
        yield table
    if pooled := view.filter_estimated(POOLED_MEASURES, output=None):
        yield grouping.build_table("Values over all labels", pooled, targets=_ALL_LABELS)
    yield _build_impact_table(grouping)
    details: list[Block] = [Charts(list(_plot_score_curves(grouping)))]
    if other_measures := view.filter_estimated(_OTHER_MEASURES):
        details.insert(0, grouping.build_table("Other measures", other_measures))
        yield Collapsible(f"Other measures and curves by {grouping.name}", details)
    else:
        yield from details


def build_strata_blocks(grouping: Grouping) -> Iterator[Block]:
    view = grouping.view
    tested = {(row["measure"], row["form"], row["model"]) for row in grouping.tests}
    rows = [
        row
        for row in view.document["adjusted"]
        if row["by"] == grouping.by and row["stratum"] is None
        if not tested or (row["measure"], row["form"], row["model"]) in tested
    ]
    columns: Columns = {
        "Groups": format_pair,
        "Measure": lambda row: capitalize(view.format_test_name(row)),
        "Raw gap": lambda row: format_number(row.get("raw"), view.get_gap_kind(row)),
        "Standardised gap (CI)": lambda row: format_estimate(row, view.get_gap_kind(row)),
        "Excluded rows": lambda row: format_number(row.get("dropped_share"), "proportion"),
    }
    strata = format_grouping_name(view.meta.get("within", []))
    yield build_table(f"Gaps by {grouping.name}, standardised by {strata}", rows, columns, text_columns=2)


def build_pair_blocks(grouping: Grouping) -> Iterator[Block]:
    view = grouping.view
    names = (measure.name for measure in PAIR_MEASURES)
    if not (
        measures := [
            name for name in names if any(row["estimate"] is not None for row in grouping.select("groups", name))
        ]
    ):
        return
    yield Charts([grouping.plot_values(measure) for measure in measures[:2]])
    yield grouping.build_table("Counterfactual measures", measures)
    flipped = [
        row
        for row in view.document.get("pairs", [])
        if row["by"] == grouping.by and row["decision"] != row["twin_decision"]
    ]
    columns: Columns = {
        "Pair": lambda row: escape_unprintable(row["pair"] or ""),
        "Label": lambda row: escape_unprintable(row.get("output") or ""),
        "Group": lambda row: f"{format_group_name(row['reference'])} → {format_group_name(row['group'])}",
        "Decision": lambda row: " → ".join(view.format_decision(row[name]) for name in ("twin_decision", "decision")),
        "Score": lambda row: " → ".join(format_number(row[name], "number") for name in ("twin_score", "score")),
    }
    yield build_table(f"Flipped pairs with the largest change in score, by {grouping.name}", flipped, columns, 4)


def build_deferral_blocks(grouping: Grouping) -> Iterator[Block]:
    if grouping.select("referral", "referred"):
        measures = [measure for measure in (*RATES, *REGRESSION_MEASURES) if grouping.select("referral", measure)]
        yield Charts([grouping.plot_values("referred", "referral")])
        yield grouping.build_table(
            "Deferral rate, and values on the remaining rows,", ["referred", *measures], "referral"
        )


def build_coverage_blocks(grouping: Grouping) -> Iterator[Block]:
    if grouping.view.document["sets"]:
        measures = ("set_coverage", "set_size")
        yield Charts([grouping.plot_values(measure, model="policy") for measure in measures])
        yield grouping.build_table("Prediction sets", measures, model="policy")


def build_rule_table(rules: Sequence[Row]) -> Table:
    columns: Columns = {
        "Group": lambda row: format_group_name(row["group"]),
        "Rule": lambda row: escape_unprintable(row["rule"]),
    }
    return build_table("Rules of the policy", rules, columns, text_columns=2)
