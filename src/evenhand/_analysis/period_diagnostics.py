"""Diagnostics about the periods of `monitor`, and each period's descriptive rows."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from evenhand._analysis.diagnostics import diagnose_scores
from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.series import Series
from evenhand._analysis.verdicts import build_estimate_cells
from evenhand._analysis.window import Window
from evenhand._measures.base import CORRECT
from evenhand._measures.models import ENSEMBLE
from evenhand._measures.rates import get_decision_row_counts
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._schema.findings import INVALID_INPUT_CODES, Diagnostic
from evenhand._schema.tables import EstimateCells, PeriodGroupRow
from evenhand._utils.arrays import FloatArray, to_json_number

# Smaller periods would raise diagnostics by chance.
_MIN_ROWS = 100
# A run of zero-event periods is significant if this many events were expected.
_MIN_EXPECTED_EVENTS = 10


def diagnose_new_groups(series: Series) -> Iterator[Diagnostic]:
    """Yield a diagnostic that names the groups that the first period lacks, if there are any."""
    cumulative = series.cumulative
    if names := [cumulative.names[group] for group in cumulative.compared if not series.group_sizes[0, group]]:
        yield Diagnostic("new_groups", {"by": list(cumulative.by), "groups": names})


def diagnose_periods(periods: Mapping[str, GroupEstimates], window: Window) -> Iterator[Diagnostic]:
    """Yield each diagnostic once, with its periods. It blocks the gate only if one of them is in the window."""
    names, estimates = list(periods), list(periods.values())
    if estimates[0].layout.task != "classification":
        return
    by_code: dict[str, dict[str, Diagnostic]] = {}
    for name, overall in periods.items():
        for diagnostic in diagnose_scores(overall.summary, overall, include_decisions=False):
            if diagnostic.blocks_gate or (
                diagnostic.code in INVALID_INPUT_CODES and overall.group_sizes[0] >= _MIN_ROWS
            ):
                by_code.setdefault(diagnostic.code, {})[name] = diagnostic
    # Row counts, with axes (period, decision, outcome).
    decision_counts = np.array(
        [get_decision_row_counts(overall, ENSEMBLE)[0].mean(axis=(0, 1)) for overall in estimates]
    )
    row_counts = decision_counts.sum(axis=(1, 2))
    for class_index, decision in enumerate(estimates[0].classes):
        diagnostic = Diagnostic(
            "one_decision_for_all", {"model": ENSEMBLE.name, "decision": str(decision)}, blocks_gate=True
        )
        for period in _find_zero_event_periods(row_counts - decision_counts[:, class_index].sum(axis=1), row_counts):
            by_code.setdefault(diagnostic.code, {})[names[period]] = diagnostic
    if len(estimates[0].classes) == 2:
        positives = np.array([overall.row_counts[0, 1] * (not overall.positives_unlabelled) for overall in estimates])
        missed = _find_zero_event_periods(decision_counts[:, 1, CORRECT], positives)
        evidence = {"model": ENSEMBLE.name, "positives": round(positives[missed].sum())}
        for period in missed:
            by_code.setdefault("no_true_positives", {})[names[period]] = Diagnostic(
                "no_true_positives", evidence, blocks_gate=True
            )

    labelled_periods = [name for name, overall in periods.items() if overall.labelled_row_count]
    for code, by_period in by_code.items():
        affected = [name for name in names if name in by_period]
        needs_labels = code in ("inverted_member", "uninformed_member", "no_true_positives")
        is_recent = affected[-1] in window.get_periods(labelled_periods[-1] if needs_labels else None)
        diagnostic = by_period[affected[-1]]
        evidence = {**diagnostic.evidence, "periods": affected, "latest": is_recent}
        yield replace(diagnostic, evidence=evidence, blocks_gate=diagnostic.blocks_gate and is_recent)


def _find_zero_event_periods(events: FloatArray, trials: FloatArray) -> list[int]:
    """Return the indices of the periods in runs of zero events that are too long to be due to chance."""
    has_no_event = events < 1e-9
    run_ids = np.cumsum(~has_no_event)
    expected = np.bincount(run_ids, trials * has_no_event)[run_ids] * events.sum() / max(trials.sum(), 1)
    return np.flatnonzero(has_no_event & (trials > 0) & (expected >= _MIN_EXPECTED_EVENTS)).tolist()


def build_period_group_rows(period: str, estimates: GroupEstimates, alpha: float) -> Iterator[PeriodGroupRow]:
    """Yield the values that need no labels: each group's fraction of the rows, and its mean uncertainty."""
    uncertainties = {}
    for measure, _ in estimates.iter_measures():
        if measure.category == "uncertainty":
            estimate = estimates.estimate(measure)
            uncertainties[measure.name] = build_estimate_cells(estimate.estimate.get_interval(alpha), estimate.reasons)
    for group, (fraction, row_count) in enumerate(zip(estimates.weight_fractions, estimates.group_sizes, strict=True)):
        cells_by_measure: dict[str, EstimateCells] = {}
        if estimates.output is None:
            cells_by_measure["share"] = {
                "estimate": to_json_number(fraction),
                "low": None,
                "high": None,
                "reason": str(Reason(ReasonCode.EXACT_COUNT)),
            }
        cells_by_measure |= {name: cells[group] for name, cells in uncertainties.items()}
        for name, cells in cells_by_measure.items():
            row: PeriodGroupRow = {
                "period": period,
                **estimates.build_subject_cells(name, group),
                "n": round(row_count),
                **cells,
            }
            yield estimates.add_output_name(row)
