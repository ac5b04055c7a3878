"""The tables and charts of a summary of disparate benefits."""

from collections.abc import Callable, Iterator, Sequence

from evenhand._report.audit_sections import RELIABILITY_SCALES
from evenhand._report.blocks import Block, Cell, Chart, Charts, Collapsible, Paragraph, Section, Table
from evenhand._report.ensemble_sections import METHOD_STYLES, MODEL_STYLES
from evenhand._report.formatting import MISSING, Row, capitalize
from evenhand._report.plots import Curve, CurvePlot, Dot, DotPlot, Scale, Style, get_style
from evenhand._schema.benefit_summary import (
    GAP_NAMES,
    SIGNIFICANCE_LEVEL,
    CalibrationRow,
    DeltaRow,
    GroupingSummary,
    MitigationSummary,
    PairSummary,
    TaskSummaries,
)
from evenhand._schema.tables import Number
from evenhand._utils.text import escape_unprintable, format_group_name, format_grouping_name

DELTA_CAPTION = "Ensemble minus average member: mean ± sd over runs"
DELTA_NOTE = (
    f"★: the t-test over runs is significant at {SIGNIFICANCE_LEVEL} and the Shapiro-Wilk test is not, which needs at "
    "least 3 runs that differ. SPD and EOD are the group with the higher base rate minus the other."
)
METHOD_LABELS = {
    "member": "Average member",
    "ensemble": "Ensemble",
    "best_weights": "Best weights",
    "fairness_weights": "Fairness weights",
    "at_members_gap": "Post-processed to members' gap",
    "at_fixed_tolerance": "Post-processed to 0.05",
    "policy": "Audited policy",
    "post_processed_member": "Post-processed members",
}
MITIGATION_NOTE = (
    "Each method is fitted on the validation rows and evaluated on the audited rows. The ensemble is post-processed "
    "without a guarantee. The weights and the post-processed members use the audited policy's requirements."
)
_PLOTTED_METHODS = {
    **{name: METHOD_STYLES[name] for name in ("member", "ensemble", "best_weights", "fairness_weights")},
    "at_members_gap": get_style(0),
    "at_fixed_tolerance": get_style(2),
}
_MEASURE_NAMES = GAP_NAMES | {"auroc": "AUROC", "false_positive_rate": "FPR gap"}
_MAX_CLOUD_POINTS = 500

type _Columns = dict[str, Callable[[Row], str | Cell]]


def format_measure_name(measure: str) -> str:
    return _MEASURE_NAMES.get(measure, measure.replace("_", " "))


def format_delta_name(measure: str) -> str:
    return f"Δ{'' if measure in GAP_NAMES else ' '}{format_measure_name(measure)}"


def format_pair_name(pair: PairSummary) -> str:
    return f"{format_group_name(pair.group)} − {format_group_name(pair.reference)}"


def _format_value(value: Number, format_spec: str = "z.3f") -> str:
    return MISSING if value is None else format(value, format_spec).replace("-", "−")


def _format_mean(mean: Number, sd: Number, format_spec: str = "z.3f") -> str:
    return _format_value(mean, format_spec) + ("" if sd is None else f" ± {_format_value(sd)}")


def _format_delta(row: DeltaRow) -> str:
    return ("★ " if row["significant"] else "") + _format_mean(row["delta"], row["run_sd"], "+z.3f")


def _format_interval(row: Row) -> str:
    return MISSING if row["low"] is None else f"{_format_value(row['low'])} to {_format_value(row['high'])}"


def _format_subject(summary: GroupingSummary | MitigationSummary) -> str:
    return f"{escape_unprintable(summary.task)}, by {format_grouping_name(summary.by)}"


def _format_chart_name(kind: str, summary: GroupingSummary | MitigationSummary) -> str:
    return f"{kind}/{summary.task}/{format_grouping_name(summary.by)}"


def _build_table(caption: str, records: Sequence[Row], columns: _Columns, text_columns: int) -> Table:
    """Return a table of all `records`, whose first two columns are the task and the grouping."""
    columns = {"Task": lambda row: row["task"], "Attribute": lambda row: format_grouping_name(row["by"]), **columns}
    rows = [[format_cell(record) for format_cell in columns.values()] for record in records]
    return Table(caption, list(columns), rows, records, 2 + text_columns)


def build_delta_table(summaries: TaskSummaries) -> Table:
    """Return the paper's table, with a row for each task, grouping and pair of groups."""
    pairs = [(grouping, pair) for grouping in summaries.groupings for pair in grouping.pairs]
    header = ["Task", "Attribute", "Groups", *map(format_delta_name, pairs[0][1].deltas)]
    rows = [
        [grouping.task, format_grouping_name(grouping.by), format_pair_name(pair)]
        + [_format_delta(row) for row in pair.deltas.values()]
        for grouping, pair in pairs
    ]
    return Table(DELTA_CAPTION, header, rows, summaries.list_delta_rows(), 3, notes=[DELTA_NOTE])


def _build_statistics_table(rows: Sequence[DeltaRow]) -> Table:
    columns: _Columns = {
        "Groups": lambda row: " − ".join(map(format_group_name, filter(None, [row["group"], row["reference"]]))),
        "Measure": lambda row: capitalize(format_measure_name(row["measure"])),
        "Members": lambda row: _format_value(row["members"]),
        "Ensemble": lambda row: _format_value(row["ensemble"]),
        "Runs": lambda row: str(row["runs"]),
        "t-test p": lambda row: _format_value(row["p_value"], ".2g"),
        "Shapiro-Wilk p": lambda row: _format_value(row["normality_p_value"], ".2g"),
        "CI of Δ": lambda row: Cell(_format_interval(row), row["reason"] or ""),
    }
    table = _build_table("Tests over runs", rows, columns, 2)
    table.notes.append(
        "The t-test treats the audited rows as fixed; the confidence interval (CI) also covers their sampling. "
        "Neither is adjusted for multiple comparisons."
    )
    return table


def _offset_values(values: Sequence[Number], sds: Sequence[Number], sign: int) -> list[Number]:
    return [None if value is None or sd is None else value + sign * sd for value, sd in zip(values, sds, strict=False)]


def _plot_sizes(grouping: GroupingSummary) -> Iterator[Chart]:
    for pair in grouping.pairs:
        curves = []
        for index, measure in enumerate(pair.deltas):
            if curve := pair.size_curves.get(measure):
                lows, highs = (_offset_values(curve.deltas, curve.run_sds, sign) for sign in (-1, 1))
                label = format_delta_name(measure)
                curves.append(Curve(label, curve.sizes, curve.deltas, get_style(index), lows=lows, highs=highs))
        name, title = _format_chart_name("size", grouping), f"Δ against ensemble size: {_format_subject(grouping)}"
        if len(grouping.pairs) > 1:
            name, title = f"{name}/{format_pair_name(pair)}", f"{title} ({format_pair_name(pair)})"
        plot = CurvePlot(curves, Scale("Ensemble size", "integer"), Scale("Δ (pp)", "points"))
        yield Chart(name, title, plot, "Bands: ± 1 sd over runs." if any(curve.lows for curve in curves) else "")


def _plot_diversity(grouping: GroupingSummary) -> Chart:
    dots, styles = [], dict[str, Style]()
    for label in dict.fromkeys(row["label"] for row in grouping.diversity):
        dots.append(Dot(f"Label {format_group_name([label])}", heading=True))
        for row in (row for row in grouping.diversity if row["label"] == label):
            name, text = format_group_name(row["group"]), _format_value(row["estimate"], ".3g")
            style, base_rate = styles.setdefault(name, get_style(len(styles))), _format_value(row["base_rate"], ".0%")
            dots.append(Dot(f"{name} ({base_rate})", style, row["estimate"], row["low"], row["high"], text=text))
    plot = DotPlot(dots, Scale("Diversity"), 0, category_label="Group (base rate)")
    note = "In parentheses: the label's base rate in the group. Lines: confidence intervals."
    return Chart(_format_chart_name("diversity", grouping), f"Diversity: {_format_subject(grouping)}", plot, note)


def _plot_delta_against_diversity(groupings: Sequence[GroupingSummary]) -> Chart:
    pairs = [pair for grouping in groupings for pair in grouping.pairs if pair.diversity_score is not None]
    scores, curves = [pair.diversity_score for pair in pairs], []
    for index, measure in enumerate(GAP_NAMES, 1):
        deltas = [pair.deltas[measure]["delta"] for pair in pairs]
        magnitudes = [None if delta is None else abs(delta) for delta in deltas]
        curves.append(Curve(format_delta_name(measure), scores, magnitudes, get_style(index), "points"))
    max_score = max(filter(None, scores), default=1)
    plot = CurvePlot(
        curves, Scale("Diversity score", limits=(-0.05 * max_score, 1.05 * max_score)), Scale("|Δ| (pp)", "points")
    )
    note = "One point for each task, pair of groups and gap."
    return Chart("delta_against_diversity", "Δ against the diversity score", plot, note)


def _build_diversity_blocks(groupings: Sequence[GroupingSummary]) -> list[Block]:
    records = [{"task": item.task, "by": item.by, **row} for item in groupings for row in item.diversity]
    if not records:
        return []
    columns: _Columns = {
        "Label": lambda row: row["label"],
        "Group": lambda row: format_group_name(row["group"]),
        "Diversity": lambda row: _format_value(row["estimate"], ".3g"),
        "Base rate": lambda row: _format_value(row["base_rate"], ".1%"),
        "Joint frequency": lambda row: _format_value(row["joint_frequency"], ".1%"),
    }
    score_records = [
        {"task": item.task, "by": item.by, "groups": format_pair_name(pair), "diversity_score": pair.diversity_score}
        for item in groupings
        for pair in item.pairs
    ]
    score_columns: _Columns = {
        "Groups": lambda row: row["groups"],
        "Diversity score": lambda row: _format_value(row["diversity_score"], ".3g"),
    }
    tables = [
        _build_table("Diversity by label and group", records, columns, 2),
        _build_table("Diversity scores", score_records, score_columns, 1),
    ]
    charts = [*map(_plot_diversity, groupings), _plot_delta_against_diversity(groupings)]
    return [Charts(charts), Collapsible("Diversity and base rates", tables)]


def _plot_calibration(task: str, rows: Sequence[CalibrationRow]) -> Chart:
    curves = [
        Curve(
            f"{capitalize(row['model'])} ({_format_value(row['calibration_error'])})",
            row["predicted"],
            row["observed"],
            MODEL_STYLES[row["model"]],
        )
        for row in rows
    ]
    plot = CurvePlot(curves, *RELIABILITY_SCALES, diagonal=True)
    note = "The curves pool all runs and members. Each expected calibration error (ECE) is a mean over models."
    return Chart(f"calibration/{task}", f"Calibration (ECE): {escape_unprintable(task)}", plot, note)


def _plot_thresholds(grouping: GroupingSummary) -> Chart:
    dots = []
    for row in grouping.thresholds:
        if row["model"] == "members":
            dots.append(Dot(format_group_name(row["group"]), heading=True))
        style, text = MODEL_STYLES[row["model"]], _format_mean(row["mean"], row["sd"])
        dots.append(Dot(capitalize(row["model"]), style, row["mean"], quantiles=row["quantiles"], text=text))
    plot = DotPlot(dots, Scale("Most accurate threshold"), category_label="")
    note = "On the audited rows. Point: mean. Box: quartiles. Line: 5th to 95th percentile."
    return Chart(_format_chart_name("threshold", grouping), f"Best threshold: {_format_subject(grouping)}", plot, note)


def _build_calibration_blocks(summaries: TaskSummaries) -> list[Block]:
    charts = [_plot_calibration(task, rows) for task, rows in summaries.calibration.items() if rows]
    records = [{"task": item.task, "by": item.by, **row} for item in summaries.groupings for row in item.thresholds]
    columns: _Columns = {
        "Group": lambda row: format_group_name(row["group"]),
        "Model": lambda row: capitalize(row["model"]),
        "Count": lambda row: str(row["count"]),
        "Mean ± sd": lambda row: _format_mean(row["mean"], row["sd"]),
    }
    tables = Collapsible("Best thresholds", [_build_table("Best thresholds", records, columns, 2)])
    return [Charts([*charts, *map(_plot_thresholds, summaries.groupings)]), tables] if charts else []


def _plot_mitigation(mitigation: MitigationSummary) -> Chart:
    curves = []
    if cloud := mitigation.random_weights[:_MAX_CLOUD_POINTS]:
        gaps, accuracies = zip(*cloud, strict=True)
        curves.append(Curve("Random weights", gaps, accuracies, METHOD_STYLES["random_weights"], "cloud"))
    for row in mitigation.methods:
        if style := _PLOTTED_METHODS.get(row["method"]):
            curves.append(Curve(METHOD_LABELS[row["method"]], [row["gap"]], [row["accuracy"]], style, "points"))
    gap_name = capitalize(format_measure_name(mitigation.measure))
    return Chart(
        f"{_format_chart_name('mitigation', mitigation)}/{mitigation.measure}",
        f"Mitigation: {_format_subject(mitigation)}",
        CurvePlot(curves, Scale(f"{gap_name} (pp)", "points"), Scale("Accuracy", "percent")),
        "Means over the audits. The random weights are those of the first audit.",
    )


def _build_mitigation_blocks(mitigations: Sequence[MitigationSummary]) -> list[Block]:
    records = [
        {"task": item.task, "by": item.by, "measure": item.measure, **row}
        for item in mitigations
        for row in item.methods
    ]
    columns: _Columns = {
        "Constraint": lambda row: capitalize(format_measure_name(row["measure"])),
        "Method": lambda row: METHOD_LABELS[row["method"]],
        "Accuracy": lambda row: _format_mean(row["accuracy"], row["accuracy_sd"]),
        "Largest gap": lambda row: _format_mean(row["gap"], row["gap_sd"]),
    }
    table = _build_table("Mitigation methods: mean ± sd over audits", records, columns, 2)
    return [Paragraph(MITIGATION_NOTE), Charts(list(map(_plot_mitigation, mitigations))), table] if records else []


def build_benefit_sections(summaries: TaskSummaries) -> list[Section]:
    """Return the sections that follow the paper's table. A section that no audit has data for is omitted."""
    size_charts = [chart for grouping in summaries.groupings for chart in _plot_sizes(grouping)]
    sections = [
        Section("tests", "Significance tests", [_build_statistics_table(summaries.list_delta_rows())]),
        Section("size", "Ensemble size", [Charts(size_charts)]),
        Section("diversity", "Predictive diversity", _build_diversity_blocks(summaries.groupings)),
        Section("calibration", "Calibration and thresholds", _build_calibration_blocks(summaries)),
        Section("mitigation", "Mitigation", _build_mitigation_blocks(summaries.mitigations)),
    ]
    return [section for section in sections if section.blocks]
