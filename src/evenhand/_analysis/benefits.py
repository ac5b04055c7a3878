"""Build the `benefits` table (each group's gain from ensembling) and the `changes` table (its gain from a policy)."""

from collections.abc import Iterator

import numpy as np

from evenhand._analysis.contrasts import estimate_mean_gap_change
from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.verdicts import build_verdict_cells, get_check_direction, get_pair_reasons
from evenhand._measures.base import MeasureSpec
from evenhand._measures.curve_statistics import RANDOMIZED_WEIGHT
from evenhand._measures.models import ENSEMBLE, MEMBERS, Model
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._schema.options import AuditOptions
from evenhand._schema.tables import BenefitRow, StoredChangeRow, SubjectCells, VerdictCells
from evenhand._stats.t_intervals import compute_run_statistics
from evenhand._utils.arrays import FloatArray, divide, to_json_number


def build_benefit_rows(estimates: GroupEstimates, options: AuditOptions) -> Iterator[BenefitRow]:
    """Yield each group's gain from ensembling, and its difference from the reference group's gain."""
    if estimates.layout.member_count == 1:
        return
    for measure, target in estimates.iter_measures():
        if measure.reports_benefit:
            yield from _build_gain_rows(estimates, options, measure, target)
        for combined in estimates.plan.measures:
            if combined.reports_benefit and combined.base_measures[-1:] == (measure,) and len(estimates.compared) > 1:
                yield from _build_mean_gap_rows(estimates, options, combined, target)


def _build_benefit_row(
    subject: SubjectCells, class_name: str | None, cells: VerdictCells, values: FloatArray, run_changes: FloatArray
) -> BenefitRow:
    """Build one row. `values` holds the members' mean and the ensemble's value; `run_changes` has one entry per run."""
    members, ensemble = map(to_json_number, values)
    row: BenefitRow = {
        **subject,
        "reference": None,
        "class": class_name,
        **cells,
        "members": members,
        "ensemble": ensemble,
    }
    if len(run_changes) > 1:
        row["run_sd"], row["p_value"], row["normality_p_value"] = map(
            to_json_number, compute_run_statistics(run_changes)
        )
    return row


def _add_gap_cells(row: BenefitRow, estimates: GroupEstimates, gaps: FloatArray) -> BenefitRow:
    """Add the reference group, and whether the gap widened from the members (`gaps[0]`) to the ensemble (`gaps[1]`)."""
    before, after = np.abs(gaps)
    return {
        **row,
        "reference": estimates.names[estimates.reference],
        "widened": None if np.isnan(after - before) else bool(after - before > 1e-12),
        "widened_by_share": to_json_number(divide(after - before, before)),
    }


def _build_gain_rows(
    estimates: GroupEstimates, options: AuditOptions, measure: MeasureSpec, target: int | None
) -> Iterator[BenefitRow]:
    gain, class_name = estimates.estimate_gain(measure, target), estimates.get_class_name(target)
    values = np.column_stack(
        [estimates.estimate(measure, model, target).estimate.value for model in (MEMBERS, ENSEMBLE)]
    )
    run_changes = gain.member_values[:, :, 0]
    for group, cells in enumerate(
        build_verdict_cells(gain.estimate.compute_interval(options.alpha), gain.reasons, None)
    ):
        yield _build_benefit_row(
            estimates.build_subject_cells(measure.name, group), class_name, cells, values[group], run_changes[group]
        )
    i, j = estimates.list_reference_pairs()
    pair_reasons = get_pair_reasons(estimates.names, gain.reasons, i, j)
    differences = build_verdict_cells(
        gain.estimate.compute_difference(i, j, options.alpha),
        pair_reasons,
        check := estimates.build_benefit_check(measure, options),
        get_check_direction(check, measure, target, estimates.layout),
    )
    for group, cells, gaps, changes in zip(
        i, differences, values[i] - values[j], run_changes[i] - run_changes[j], strict=True
    ):
        yield _add_gap_cells(
            _build_benefit_row(estimates.build_subject_cells(measure.name, group), class_name, cells, gaps, changes),
            estimates,
            gaps,
        )


def _build_mean_gap_rows(
    estimates: GroupEstimates, options: AuditOptions, measure: MeasureSpec, target: int | None
) -> Iterator[BenefitRow]:
    """Yield the change, from the members to the ensemble, in the mean absolute gap of a measure's base measures."""
    i, j = estimates.list_reference_pairs()
    gains = [estimates.estimate_gain(part, target) for part in measure.base_measures]
    change, absolute_gaps = estimate_mean_gap_change(estimates, measure.base_measures, target or 0, i, j)
    interval, run_changes = change.compute_interval(options.alpha), absolute_gaps[1] - absolute_gaps[0]
    group_reasons = [
        next(filter(None, part_reasons), None) for part_reasons in zip(*(gain.reasons for gain in gains), strict=True)
    ]
    cells_by_pair = build_verdict_cells(
        interval,
        get_pair_reasons(estimates.names, group_reasons, i, j),
        estimates.build_benefit_check(measure, options),
    )
    for group, cells, gaps, changes in zip(i, cells_by_pair, absolute_gaps.mean(axis=2).T, run_changes, strict=True):
        row = _build_benefit_row(
            estimates.build_subject_cells(measure.name, group), estimates.get_class_name(target), cells, gaps, changes
        )
        yield _add_gap_cells(row, estimates, gaps)


def build_change_rows(estimates: GroupEstimates, policy: Model, alpha: float) -> Iterator[StoredChangeRow]:
    """Yield each group's change in each measure under `policy`, and its fraction of randomized decisions."""
    for measure, target in estimates.iter_measures():
        if measure.applies_to(policy):
            change = estimates.estimate_gain(measure, target, after=policy, before=ENSEMBLE)
            for group, cells in enumerate(
                build_verdict_cells(change.estimate.compute_interval(alpha), change.reasons, None)
            ):
                yield {**estimates.build_subject_cells(measure.name, group), **cells}
    randomized_fractions = divide(
        estimates.get_sums(RANDOMIZED_WEIGHT, policy)[:, 0], estimates.weight.sum(axis=(1, 2))
    )
    for group, fraction in enumerate(randomized_fractions):
        cells = {
            "estimate": to_json_number(fraction),
            "low": None,
            "high": None,
            "reason": str(Reason(ReasonCode.EXACT_COUNT)),
            "verdict": None,
        }
        yield {**estimates.build_subject_cells(RANDOMIZED_WEIGHT.name, group), **cells}
