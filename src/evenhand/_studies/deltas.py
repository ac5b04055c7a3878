"""Record a summary of disparate benefits in a study's results, beside the published values."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import evenhand as eh
from evenhand._report.benefit_sections import DELTA_CAPTION, DELTA_NOTE
from evenhand._report.blocks import Chart, Table
from evenhand._report.plots import Curve, CurvePlot, Scale, get_style
from evenhand._schema.benefit_summary import GAP_NAMES, TaskSummaries
from evenhand._studies.published import PUBLISHED_DELTAS
from evenhand._studies.study import Study


def record_deltas(
    study: Study,
    table: str,
    audits_by_case: Mapping[str, eh.Audit | Sequence[eh.Audit]],
    performance: Literal["accuracy", "auroc"] = "accuracy",
) -> TaskSummaries:
    """Summarize audits of two groups, record one row of `table` for each case, and return the summary."""
    summaries = eh.summarize_benefits(audits_by_case, performance=performance)._summarize()
    for grouping in summaries.groupings:
        case, pair = grouping.task, grouping.pairs[0]
        published_deltas = PUBLISHED_DELTAS.get(case, [None] * len(pair.deltas))
        for (measure, row), published in zip(pair.deltas.items(), published_deltas, strict=True):
            name = f"Δ{GAP_NAMES[measure]}" if measure in GAP_NAMES else f"Δ {measure}"
            fields: dict[str, Any] = {key: row.get(key) for key in ("p_value", "normality_p_value", "low", "high")}
            note = "★ " if row["significant"] else ""
            if row["low"] is not None and row["high"] is not None:
                note += f"({row['low']:.3f} to {row['high']:.3f})"
            fields |= {"sd": row["run_sd"], "published": published, "note": note}
            study.record_result(table, case, name, row["delta"], **fields)
        study.record_result(table, case, "Diversity score", pair.diversity_score)
        study.record_result(table, case, f"Members' {performance}", pair.deltas[performance]["members"])
    return summaries


def build_delta_table(study: Study, table: str) -> Table:
    """Build the report table of what `record_deltas` recorded in `table`."""
    result = study.build_table(table, f"{DELTA_CAPTION}, and the 95% confidence interval over runs and test rows")
    result.notes.append(DELTA_NOTE)
    return result


def plot_against_alpha(study: Study, alphas: list[float], measure: str, table_labels: dict[str, str]) -> Chart:
    """Plot `measure` against α, with one curve for each table named in `table_labels`."""
    curves = [
        Curve(label, alphas, study.get_estimates(table, measure), get_style(index))
        for index, (table, label) in enumerate(table_labels.items())
    ]
    title = f"{measure} against α"
    return Chart(f"alpha/{measure}", title, CurvePlot(curves, Scale("Diversity parameter, α"), Scale(measure)))
