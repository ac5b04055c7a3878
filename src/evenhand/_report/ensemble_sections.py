"""The sections of an audit's page on uncertainty, ensembling and mitigation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from evenhand._report.audit_sections import RATES, REGRESSION_MEASURES, RELIABILITY_SCALES
from evenhand._report.blocks import Block, Chart, Charts, Collapsible, Columns, build_table, format_estimate
from evenhand._report.formatting import Row, capitalize, format_number, format_pair
from evenhand._report.groups import Grouping, build_dot, build_scale
from evenhand._report.plots import GREY, TEXT_COLOUR, Curve, CurvePlot, Dot, DotPlot, Scale, Style
from evenhand._report.view import View
from evenhand._utils.text import format_group_name

_ADJUSTED_MEASURES = {"aleatoric": "aleatoric_at_common_base_rate", "epistemic": "epistemic_at_equal_score"}
_ENSEMBLE_MODELS = {"members": "average member", "ensemble": "ensemble"}
MODEL_STYLES = {"members": Style(GREY, dashes="--", hollow=True), "ensemble": Style()}
# These differ from the colours that identify groups.
_PURPLE, _BROWN = "#5e3c99", "#8c510a"
_METHODS = {
    "random_weights": ("Random member weights", Style(GREY), "cloud"),
    "member": ("Members", Style(GREY, "o", hollow=True), "points"),
    "post_processed_member": ("Members, post-processed", Style(_PURPLE, "o", hollow=True), "points"),
    "post_processed_ensemble": ("Other tolerances", Style(_PURPLE, "."), "line"),
    "ensemble": ("Unmitigated", Style(TEXT_COLOUR, "s"), "points"),
    "policy": ("This policy", Style(_PURPLE, "D"), "points"),
    "single_threshold": ("Best single threshold", Style(_BROWN, "X"), "points"),
    "best_weights": ("Best weights", Style(_BROWN, "^"), "points"),
    "fairness_weights": ("Fairness-based weights", Style(_BROWN, "v", hollow=True), "points"),
}
METHOD_STYLES = {method: style for method, (_, style, _) in _METHODS.items()}
_MAX_POINTS = 200


def _select_ratios(grouping: Grouping, measure: str, tested_measure: str) -> list[Row]:
    """Return the ratios to the reference group, inverting those that `tested_measure` tests as reference / group."""
    tested_pairs = [(row["group"], row["reference"]) for row in grouping.tests if row["measure"] == tested_measure]
    rows = []
    for row in grouping.select("gaps", measure, form="ratio"):
        if (row["reference"], row["group"]) in tested_pairs:
            sources = {"estimate": "estimate", "low": "high", "high": "low"}
            inverses = {name: 1 / row[source] if row[source] else None for name, source in sources.items()}
            row = {**row, **inverses, "group": row["reference"], "reference": row["group"]}
        rows.append(row)
    return rows


def _plot_distribution(grouping: Grouping, measure: str) -> Chart:
    chart = grouping.plot_values(measure)
    assert isinstance(chart.plot, DotPlot)
    quantiles = {
        format_group_name(row["group"]): row["y"] for row in grouping.select("curves", measure, curve="quantiles")
    }
    for dot in chart.plot.dots:
        values = quantiles.get(dot.label) or ()
        dot.quantiles = () if None in values else values
    note = "Point: mean. Box: quartiles. Line: 5th to 95th percentile."
    return replace(chart, name=f"{measure}/{grouping.name}", note=note)


def build_uncertainty_blocks(grouping: Grouping) -> Iterator[Block]:
    view = grouping.view
    measures = [] if view.meta["only_decisions"] else view.filter_estimated(list(_ADJUSTED_MEASURES))
    charts = []
    for measure in ("decision", *_ADJUSTED_MEASURES):
        rows, title = grouping.select("consistency", measure), f"consistency of {view.get_label(measure)}"
        scales = Scale("Nearest neighbours", "integer"), Scale("Consistency")
        charts.append(grouping.plot_series(f"consistency/{measure}", title, rows, "k", *scales))
    if not measures:
        yield Charts(charts)
        return
    ratio_charts, ratio_rows = list[Chart](), list[Row]()
    for measure in measures:
        rows, title = _select_ratios(grouping, measure, measure), f"{view.get_label(measure)} ratio"
        ratio_charts.append(grouping.plot_gaps(f"ratio/{measure}", title, rows, view.meta["ratio_tolerance"]))
        ratio_rows += [*rows, *_select_ratios(grouping, _ADJUSTED_MEASURES[measure], measure)]
        charts.append(_plot_distribution(grouping, measure))
    yield Charts(ratio_charts)
    yield grouping.build_table("Mean uncertainty", measures)
    if pooled := view.filter_estimated(("pooled_aleatoric", "pooled_epistemic")):
        yield grouping.build_table("Uncertainty over all labels", pooled, targets=[{"output": None, "class": None}])
    for measure, label in {"share_referred": "deferral rate", "error_on_rest": "error on the remaining rows"}.items():
        scales = Scale("Overall deferral rate", "percent"), build_scale(label, "proportion")
        charts.append(grouping.plot_curves(f"referral/{measure}", label, measure, *scales))
    columns: Columns = {
        "Measure": lambda row: capitalize(view.format_subject(row)),
        "Groups": lambda row: format_pair(row, " / "),
        "Ratio (unadjusted CI)": lambda row: format_estimate(row, "ratio"),
    }
    table = build_table(f"Uncertainty ratios by {grouping.name}", ratio_rows, columns, text_columns=2)
    yield Collapsible(f"Adjusted ratios and distributions by {grouping.name}", [table, Charts(charts)])


def _plot_gain(grouping: Grouping, measure: str) -> Chart:
    kind, title = grouping.view.get_gap_kind({"measure": measure}), grouping.view.get_label(f"benefit:{measure}")
    rows = grouping.select_plotted("benefits", measure, reference=None)
    dots = [build_dot(format_group_name(row["group"]), row, kind, grouping.get_style(row)) for row in rows]
    return grouping.build_chart(f"gain/{measure}", title, DotPlot(dots, build_scale(title, kind), 0))


def _plot_diversity(grouping: Grouping) -> Chart:
    dots = []
    for label in grouping.view.meta["classes"][:3]:
        rows = grouping.select_plotted("groups", "diversity", label=label)
        dots.append(Dot(f"Label {format_group_name([label])}", heading=True))
        dots += [build_dot(format_group_name(row["group"]), row, "number", grouping.get_style(row)) for row in rows]
    return grouping.build_chart("diversity", "predictive diversity", DotPlot(dots, Scale("Diversity"), 0))


def _plot_members_against_ensemble(view: View) -> Iterator[Chart]:
    scales = {"reliability": RELIABILITY_SCALES, "threshold": (Scale("Threshold"), Scale("Accuracy", "percent"))}
    for name, measure, title in (
        ("reliability", "observed_rate", "Calibration"),
        ("threshold", "accuracy", "Accuracy"),
    ):
        curves = [
            Curve(capitalize(label), row["x"], row["y"], MODEL_STYLES[model])
            for model, label in _ENSEMBLE_MODELS.items()
            if (row := view.find("curves", [], measure, curve=name, model=model)) and row["x"]
        ]
        plot = CurvePlot(curves, *scales[name], diagonal=name == "reliability")
        yield Chart(f"{name}/members", f"{title} of the members and the ensemble", plot)


def build_ensembling_blocks(grouping: Grouping) -> Iterator[Block]:
    view = grouping.view
    if not (measures := view.filter_estimated((*RATES, *REGRESSION_MEASURES), "benefits")):
        return
    tested = [row["measure"].partition(":")[2] for row in grouping.tests if row["finding"] == "benefit_gap"]
    primary, performance = next((name for name in tested if name in measures), measures[0]), measures[-1]
    plotted = measures if view.all_charts else dict.fromkeys([primary, performance])
    yield Charts([_plot_gain(grouping, measure) for measure in plotted])
    caption = "Change from the average member to the ensemble"
    yield grouping.build_table(caption, measures, "benefits", is_change=True, reference=None)
    size, label = Scale("Ensemble size", "integer"), view.get_label(performance)
    y = build_scale(label, view.get_value_kind(performance))
    charts = [
        grouping.plot_curves(
            f"size/{performance}", f"{label} against ensemble size", performance, size, y, reference=None
        ),
        _plot_diversity(grouping),
    ]
    if view.all_charts:
        reference: list[str] = next((row["group"] for row in grouping.groups if row["is_reference"]), [])
        tolerance, gap = view.meta["benefit_tolerance"], build_scale("difference in selection rate", "points")
        rows = grouping.select("benefits", primary, reference=reference)
        charts += [
            grouping.plot_change(performance, _ENSEMBLE_MODELS),
            grouping.plot_curves(
                "size/gap", "SPD against ensemble size", "selection_rate", size, gap, reference=reference
            ),
            grouping.plot_curves("threshold", "accuracy against threshold", "accuracy", Scale("Threshold"), y),
            grouping.plot_gaps(
                "benefit", f"difference in {view.get_label(f'benefit:{primary}')}", rows, (-tolerance, tolerance)
            ),
            *_plot_members_against_ensemble(view),
        ]
    if Charts(charts).charts:
        yield Collapsible(f"Ensemble size and diversity by {grouping.name}", [Charts(charts)])


def build_mitigation_blocks(grouping: Grouping) -> Iterator[Block]:
    if grouping.view.mitigation:
        measures = grouping.view.filter_estimated(RATES, model="policy")
        yield Charts([grouping.plot_change(measure, {"ensemble": "before", "policy": "after"}) for measure in measures])
        yield grouping.build_table("Change with the policy", measures, "changes", is_change=True)
        if any(row["estimate"] for row in grouping.select("changes", "left_to_chance")):
            yield grouping.build_table("Randomization", ["left_to_chance"], "changes")


def build_trade_off_blocks(points: Sequence[Row], tolerance: float | None) -> Iterator[Block]:
    """Yield the charts and the table of accuracy against the gap, for each mitigation method."""
    by_method = {
        method: [row for row in points if row["method"] == method and row["gap"] is not None] for method in _METHODS
    }

    def plot_methods(name: str, title: str, methods: Sequence[str]) -> Chart:
        curves = [
            Curve(label, [row["gap"] for row in rows], [row["accuracy"] for row in rows], style, kind)
            for method, (label, style, kind) in _METHODS.items()
            if method in ("ensemble", "policy", "member", *methods) and (rows := by_method[method][:_MAX_POINTS])
        ]
        bounds = () if tolerance is None else (0, tolerance)
        return Chart(
            name,
            title,
            CurvePlot(curves, Scale("Largest gap (pp)", "points"), Scale("Accuracy", "percent"), x_bounds=bounds),
        )

    methods = ("post_processed_ensemble", "single_threshold", "post_processed_member")
    charts = [plot_methods("trade_off", "Accuracy against the gap, with post-processing", methods)]
    if by_method["member"]:
        methods = ("random_weights", "best_weights", "fairness_weights")
        charts.append(plot_methods("member_weights", "Accuracy against the gap, with member weights", methods))
    yield Charts(charts)
    columns: Columns = {
        "Method": lambda row: _METHODS[row["method"]][0],
        "Accuracy": lambda row: format_number(row["accuracy"], "proportion"),
        "Largest gap": lambda row: format_number(row["gap"], "points"),
    }
    yield build_table("Mitigation methods", [rows[0] for rows in by_method.values() if len(rows) == 1], columns)
