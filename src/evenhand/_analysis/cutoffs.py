"""Build the `cutoffs` table: the gaps from the reference group at each of several thresholds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.verdicts import build_verdict_cells, get_check_direction, get_pair_reasons
from evenhand._measures.base import ROW_STATISTICS, GroupSums, MeasureEstimate, MeasureSpec
from evenhand._measures.classification import FAVOURABLE_RATE, SELECTION_RATE
from evenhand._measures.curve_statistics import define_decile_statistics
from evenhand._measures.models import ENSEMBLE
from evenhand._measures.rates import DECISION_ROW_COUNTS, DECISION_WEIGHTS
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._measures.tasks import DEFAULT_RATES
from evenhand._schema.options import AuditOptions
from evenhand._schema.tables import CutoffRow
from evenhand._stats.intervals import SampleThresholdEstimate, compute_moving_threshold_replicates
from evenhand._utils.arrays import FloatArray, IntArray, to_json_numbers

_MEASURES = (*DEFAULT_RATES, FAVOURABLE_RATE)
# Thresholds are estimated together while their groups number at most this, so that the arrays fit the CPU cache.
_MAX_GROUPS_PER_BATCH = 200


def _convert_bins_to_decisions(by_bin: FloatArray, cuts: IntArray) -> FloatArray:
    """Threshold (group, run, label, bin, ...) sums. Each of `cuts` is the number of bins that a threshold rejects.

    Returns:
        The sums by decision, with axes (cut and group, run, 1, class, outcome, ...).
    """
    is_selected = np.arange(by_bin.shape[3]) >= cuts[:, None]
    selectors = np.stack([~is_selected, is_selected], axis=1).astype(np.float64)
    sums = selectors[:, None, None, None] @ by_bin.reshape(
        *by_bin.shape[:4], -1
    )  # (cut, group, run, label, class, ...)
    # The outcome axis is (incorrect, correct, unlabelled), and the label axis is (negative, positive, unlabelled).
    by_outcome = sums[:, :, :, [[1, 0, 2], [0, 1, 2]], [[0], [1]]]
    return by_outcome.reshape(-1, by_bin.shape[1], 1, 2, 3, *by_bin.shape[4:])


def _compute_sums_at_cuts(estimates: GroupEstimates, thresholds: Sequence[float], cuts: IntArray) -> GroupSums:
    """Return sums that repeat the groups of `estimates` for each of `cuts`."""
    weights, row_counts = define_decile_statistics(thresholds)
    arrays = {
        statistic.name: np.concatenate([estimates.get_sums(statistic)] * len(cuts))
        for statistic in filter(estimates.has_statistic, ROW_STATISTICS)
    }
    for source, target in ((weights, DECISION_WEIGHTS), (row_counts, DECISION_ROW_COUNTS)):
        if estimates.has_statistic(source):
            arrays[target.get_key(ENSEMBLE)] = _convert_bins_to_decisions(estimates.get_sums(source), cuts)
    sums = GroupSums(estimates.layout, arrays, {})
    sums.repeat_count = len(cuts)
    return sums


def _compute_neighbour_changes(values: FloatArray) -> FloatArray:
    """Return the value at the previous cut minus that at the next, for (cut, group) values. It is 0 at both ends."""
    changes = np.zeros_like(values)
    changes[1:-1] = values[:-2] - values[2:]
    return changes


def build_cutoff_rows(
    overall: GroupEstimates, by_grouping: Sequence[GroupEstimates], thresholds: Sequence[float], options: AuditOptions
) -> Iterator[CutoffRow]:
    """Yield the gaps at each of the ascending `thresholds`, from the highest to the lowest.

    The intervals include the sampling error of the threshold, through slopes from its two neighbours.
    """
    # The first of these selects all rows, and the last none.
    cuts = np.arange(len(thresholds) + 2)
    selection = _compute_sums_at_cuts(overall, thresholds, cuts).estimate(SELECTION_RATE, ENSEMBLE, 1)
    for estimates in by_grouping:
        batches = np.array_split(cuts, min(math.ceil(len(cuts) * len(estimates) / _MAX_GROUPS_PER_BATCH), len(cuts)))
        by_measure: dict[MeasureSpec, list[MeasureEstimate]] = defaultdict(list)
        for batch in batches:
            sums = _compute_sums_at_cuts(estimates, thresholds, batch)
            for measure in filter(estimates.is_applicable, _MEASURES):
                by_measure[measure].append(sums.estimate(measure, ENSEMBLE, 1))
        rows: list[list[CutoffRow]] = [[] for _ in cuts]
        for measure, parts in by_measure.items():
            values = np.concatenate([part.estimate.value for part in parts]).reshape(len(cuts), -1)
            changes = _compute_neighbour_changes(values)
            for batch, part in zip(batches, parts, strict=True):
                for cut, cut_rows in _build_rows(
                    estimates, measure, part, batch, changes, selection, thresholds, options
                ):
                    rows[cut] += cut_rows
        for cut_rows in reversed(rows):
            yield from cut_rows


def _build_rows(
    estimates: GroupEstimates,
    measure: MeasureSpec,
    estimate: MeasureEstimate,
    cuts: IntArray,
    changes: FloatArray,
    selection: MeasureEstimate,
    thresholds: Sequence[float],
    options: AuditOptions,
) -> Iterator[tuple[int, list[CutoffRow]]]:
    """Yield each of `cuts` that has a threshold with its rows, once for each form of `measure`.

    Args:
        estimates: The grouping's estimates at the model's own threshold.
        measure: The rate.
        estimate: Its estimate for each of `cuts` and each group.
        cuts: Some of the cuts.
        changes: The rate's change between each cut's neighbours, of shape (cut, group).
        selection: The overall selection rate at every cut.
        thresholds: The threshold of every cut but the first and the last.
        options: The tolerances and the confidence level.
    """
    cut_by_group, selected = cuts.repeat(len(estimates)), to_json_numbers(selection.estimate.value)
    selection_changes = _compute_neighbour_changes(selection.estimate.value)[cut_by_group]
    threshold_replicates = compute_moving_threshold_replicates(
        estimate.replicates, changes[cuts].ravel(), selection_changes, selection.replicates[cut_by_group]
    )
    widened = SampleThresholdEstimate(estimate.estimate, estimate.replicates, threshold_replicates)
    if "labels" in measure.requirements and estimates.lacks_labels_by_decision.any():
        # The missing-label bounds hold only at the model's threshold, so these estimates get no verdict.
        reason, lacks_labels = Reason(ReasonCode.LABELS_MISSING_BY_DECISION), estimates.lacks_labels_by_decision
        estimate = estimate.with_reasons(reason if lacks else None for lacks in np.tile(lacks_labels, len(cuts)))
    (repeats,) = np.nonzero((cuts > 0) & (cuts <= len(thresholds)))
    pairs, by = estimates.list_reference_pairs(), list(estimates.by)
    i, j = ((len(estimates) * repeats[:, None] + groups).ravel() for groups in pairs)
    pair_reasons = get_pair_reasons(estimates.names * len(cuts), estimate.reasons, i, j)
    names = [estimates.names[group] for group in pairs[0]]
    for form in measure.forms:
        check = options.find_table_check(measure.name, form, has_default=True)
        better = get_check_direction(check, measure, 1, estimates.layout)
        cells = iter(build_verdict_cells(widened.compute_gap(form, i, j, options.alpha), pair_reasons, check, better))
        for cut in cuts[repeats].tolist():
            rows: list[CutoffRow] = [
                {
                    "measure": measure.name,
                    "by": by,
                    "group": name,
                    "reference": estimates.names[estimates.reference],
                    "form": form,
                    **next(cells),
                    "share": (len(thresholds) + 1 - cut) / (len(thresholds) + 1),
                    "threshold": thresholds[cut - 1],
                    "selected": selected[cut],
                }
                for name in names
            ]
            yield cut, rows
