"""Diagnostics about the input rows, group columns, scores, prediction sets and pooled measures.

`Predictions` itself rejects scores that are certainly invalid.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from evenhand._analysis.estimates import Estimates, GroupEstimates
from evenhand._analysis.group_comparisons import GroupComparison, count_family
from evenhand._analysis.verdicts import compute_excess, to_additive_scale
from evenhand._data.groups import get_most_common_spellings
from evenhand._data.scores import get_effective_threshold
from evenhand._data.thresholds import FittedThreshold
from evenhand._data.validation import DEFAULT_BOUNDS_LEVEL
from evenhand._data.values import MISSING_MARKERS, normalize_key
from evenhand._measures import multilabel
from evenhand._measures.curve_statistics import CLIPPED_SCORES
from evenhand._measures.models import ENSEMBLE, Model
from evenhand._measures.prediction_sets import SET_COVERAGE, SET_SIZE
from evenhand._measures.rates import DECISION_WEIGHTS, get_constant_decision, has_no_true_positives
from evenhand._measures.regression import INTERVAL_COVERAGE
from evenhand._measures.summary import MIN_DISTINCT_PREDICTIONS, Summary
from evenhand._schema.check import get_gap_form, get_measure_name
from evenhand._schema.findings import Diagnostic
from evenhand._schema.options import AuditOptions
from evenhand._schema.policy import SetsRecord
from evenhand._stats.intervals import Interval
from evenhand._utils.arrays import FloatArray, divide, to_json_number, to_json_numbers

_MAX_NUMERIC_GROUPS = 20
_SET_SIZE_RATIO_LIMIT = 1.5
# Signs, and marks between digits, carry meaning: A+ is not A-, and 1.5 is not 15.
_PUNCTUATION = re.compile(r"(?<![0-9])[.,]|[.,](?![0-9])|(?<=[^\W\d])[-–](?=[^\W\d])|[\s_'’\"!?;:/()\u200b]")


def diagnose_input(
    summary: Summary, overall: GroupEstimates, by_grouping: Sequence[GroupEstimates]
) -> Iterator[Diagnostic]:
    """Yield the diagnostics about one label's scores, rows, group columns and groupings."""
    yield from diagnose_scores(summary, overall)
    if variants := _find_punctuation_variants(map(str, summary.classes)):
        yield Diagnostic("similar_classes", {"values": variants})
    yield from _diagnose_rows(overall)
    yield from _diagnose_columns(summary, overall.input_row_count)
    for estimates in by_grouping:
        yield from _diagnose_selective_labels(estimates)
        yield from _diagnose_reference(estimates)
        if excluded := np.flatnonzero(estimates.excluded).tolist():
            groups, rows = (
                [estimates.names[group] for group in excluded],
                [round(estimates.group_sizes[group]) for group in excluded],
            )
            yield Diagnostic(
                "excluded_groups", {"by": list(estimates.by), "groups": groups, "rows": sum(rows), "group_rows": rows}
            )
        if undersized_groups := np.flatnonzero(estimates.is_undersized & ~estimates.excluded).tolist():
            evidence = {"by": list(estimates.by), "groups": [estimates.names[group] for group in undersized_groups]}
            yield Diagnostic(
                "small_groups",
                evidence | {"group_rows": [round(estimates.group_sizes[group]) for group in undersized_groups]},
                "not_assessable",
            )


def diagnose_threshold_ties(fitted_threshold: FittedThreshold | None) -> Iterator[Diagnostic]:
    """Yield a diagnostic if rows are tied at a threshold that was fitted on the data."""
    if fitted_threshold is not None and fitted_threshold.tie_count:
        yield Diagnostic(
            "ties_at_the_cut",
            {
                "rows": fitted_threshold.tie_count,
                "threshold": fitted_threshold.threshold,
                "rule": fitted_threshold.rule.text,
            },
        )


def diagnose_prediction_sets(estimates: Estimates, record: SetsRecord, options: AuditOptions) -> Iterator[Diagnostic]:
    """Yield the diagnostics about the coverage and sizes of a policy's prediction sets."""
    for group_estimates in [estimates.overall] if record.cover == "label" else estimates.by_grouping:
        yield from _diagnose_low_coverage(group_estimates, record, options)
    for group_estimates in estimates.by_grouping:
        yield from _diagnose_set_sizes(group_estimates, record, options.alpha)


def _diagnose_low_coverage(
    estimates: GroupEstimates, record: SetsRecord, options: AuditOptions
) -> Iterator[Diagnostic]:
    """Report the lowest coverage that is significantly below the target minus the tolerance.

    Coverage can be equal between groups and still too low. The tests of the calibrated cells are Bonferroni-adjusted.
    """
    if not estimates.is_applicable(SET_COVERAGE):
        return
    labels: Sequence[int | None] = [None] if record.cover == "group" else range(estimates.layout.class_count)
    (policy,), undercovered = estimates.list_models(SET_COVERAGE), []
    for label in labels:
        estimate = estimates.estimate(SET_COVERAGE, policy, label)
        value, _, high = estimate.estimate.compute_interval(options.alpha / (len(labels) * len(estimates)))
        undercovered += [
            (value[group], group, label or 0)
            for group in estimate.assessable_groups
            if high[group] < record.coverage - options.tolerance
        ]
    if undercovered:
        coverage, group, label = min(undercovered)
        name = str(estimates.classes[label]) if len(labels) > 1 else None
        evidence = {
            "by": list(estimates.by),
            "group": estimates.names[group],
            "label": name,
            "estimate": float(coverage),
        }
        yield Diagnostic("low_coverage", evidence | {"target": record.coverage}, "exceeds", blocks_gate=True)


def _diagnose_set_sizes(estimates: GroupEstimates, record: SetsRecord, alpha: float) -> Iterator[Diagnostic]:
    """Report the pair of groups whose mean set sizes differ most, given a large ratio and disjoint intervals."""
    (policy,) = estimates.list_models(SET_SIZE)
    estimate = estimates.estimate(SET_SIZE, policy, None)
    size, low, high = estimate.estimate.compute_interval(alpha / len(estimates))
    groups = [group for group in estimate.assessable_groups if np.isfinite(size[group])]
    separated_pairs = [
        (group, other)
        for group in groups
        for other in groups
        if size[group] > _SET_SIZE_RATIO_LIMIT * size[other] and low[group] > high[other]
    ]
    if separated_pairs:
        pair = max(separated_pairs, key=lambda pair: size[pair[0]] - size[pair[1]])
        evidence = {"by": list(estimates.by), "groups": [estimates.names[group] for group in pair]}
        yield Diagnostic(
            "uneven_set_sizes", evidence | {"sizes": [float(size[group]) for group in pair], "cover": record.cover}
        )


def _diagnose_selective_labels(estimates: GroupEstimates) -> Iterator[Diagnostic]:
    affected = np.intersect1d(np.flatnonzero(estimates.lacks_labels_by_decision), estimates.compared)
    if len(affected):
        fractions = list(map(to_json_numbers, estimates.labelled_fractions[affected]))
        evidence = {
            "by": list(estimates.by),
            "groups": [estimates.names[group] for group in affected],
            "labelled_shares": fractions,
        }
        yield Diagnostic("labels_missing_by_decision", evidence)


def _diagnose_reference(estimates: GroupEstimates) -> Iterator[Diagnostic]:
    """Report if another candidate for the reference group has more total weight than the chosen one."""
    names, reference, weight_fractions = estimates.names, estimates.reference, estimates.weight_fractions
    largest_by_weight = estimates.find_largest_candidate(weight_fractions)
    if weight_fractions[largest_by_weight] > weight_fractions[reference] * (1 + 1e-9):
        evidence = {"reference": names[reference], "shares": weight_fractions[[reference, largest_by_weight]].tolist()}
        yield Diagnostic(
            "reference_not_heaviest", {"by": list(estimates.by), "group": names[largest_by_weight], **evidence}
        )


def _diagnose_rows(overall: GroupEstimates) -> Iterator[Diagnostic]:
    unmet = overall.not_applicable
    if overall.layout.has_labels and (unlabelled_count := round(overall.row_counts[0, -1])):
        yield Diagnostic("unlabelled_rows", {"rows": unlabelled_count, "of": round(overall.group_sizes[0])})
    if overall.zero_weight_row_count:
        yield Diagnostic("weightless_rows", {"rows": overall.zero_weight_row_count})
    if "probabilities" in unmet:
        return
    if overall.has_only_votes:
        yield Diagnostic("zero_aleatoric")
    if overall.has_statistic(CLIPPED_SCORES) and (clipped_count := round(overall.get_sums(CLIPPED_SCORES).sum())):
        yield Diagnostic("clipped_probabilities", {"scores": clipped_count})


def _diagnose_columns(summary: Summary, row_count: int) -> Iterator[Diagnostic]:
    for column, spelling_counts in summary.spellings.items():
        if missing_count := row_count - spelling_counts.total():
            yield Diagnostic("unknown_group", {"column": column, "rows": missing_count})
        spellings_by_key = defaultdict(list)
        for spelling in sorted(spelling_counts):
            spellings_by_key[normalize_key(spelling)].append(spelling)
        display_names = get_most_common_spellings(spelling_counts)
        if merged := {
            display_names[value_key]: spellings
            for value_key, spellings in spellings_by_key.items()
            if len(spellings) > 1
        }:
            yield Diagnostic("merged_values", {"column": column, "merged": merged})
        yield from _diagnose_group_values(column, [name for name in display_names.values() if name is not None])
        if empty := [
            name for name in summary.categories.get(column, []) if normalize_key(name) not in spellings_by_key
        ]:
            yield Diagnostic("empty_categories", {"column": column, "values": empty})
        if len(spellings_by_key) > _MAX_NUMERIC_GROUPS and all(
            re.fullmatch(r"-?[0-9.]+", value_key or "") for value_key in spellings_by_key
        ):
            yield Diagnostic("numeric_groups", {"column": column, "count": len(spellings_by_key)})


def _find_punctuation_variants(values: Iterable[str]) -> list[list[str]]:
    """Return the sets of values that differ only in punctuation."""
    by_normalized = defaultdict(list)
    for value in sorted(values):
        by_normalized[_PUNCTUATION.sub("", normalize_key(value) or "")].append(value)
    return [variants for normalized, variants in by_normalized.items() if normalized and len(variants) > 1]


def _diagnose_group_values(column: str, values: Sequence[str]) -> Iterator[Diagnostic]:
    if variants := _find_punctuation_variants(values):
        yield Diagnostic("similar_values", {"column": column, "values": variants})
    if markers := [value for value in values if normalize_key(value) in MISSING_MARKERS | {"?"}]:
        yield Diagnostic("missing_value_as_group", {"column": column, "values": markers})


_INVERTED_AUROC = 0.4
_MODERATE_AUROC, _HIGH_AUROC = 0.65, 0.75
_MIN_ROWS = 20
# Below this variance, scores are treated as constant and are not tested for negative correlation.
_MIN_VARIANCE = 0.005**2


def diagnose_scores(
    summary: Summary, overall: GroupEstimates, *, include_decisions: bool = True
) -> Iterator[Diagnostic]:
    """Yield the diagnostics about the scores and, if `include_decisions` is true, about the decisions."""
    if "labels" not in overall.not_applicable and overall.ranks:
        yield from _diagnose_ranking(summary, overall)
    yield from _diagnose_identical_members(summary)
    if summary.confidences and summary.confidences.is_separable:
        yield Diagnostic("decisions_cut_the_scores", {"cut": round(float(summary.confidences.maxima[0]), 6)})
    yield from _diagnose_prediction_intervals(overall)
    yield from _diagnose_ordered_members(summary)
    if "probabilities" not in overall.not_applicable and len(summary.classes) == 2 and overall.plan.checks_ranking:
        yield from _diagnose_score_distribution(summary, overall)
    if not include_decisions:
        return
    deciding_models = [
        model for model in overall.plan.models if model.averaged and overall.has_statistic(DECISION_WEIGHTS, model)
    ]
    for model in deciding_models:
        # A policy comes last, and its decisions replace the ensemble's.
        yield from (
            replace(diagnostic, blocks_gate=model is deciding_models[-1])
            for diagnostic in _diagnose_decisions(overall, model)
        )


def _diagnose_prediction_intervals(overall: GroupEstimates) -> Iterator[Diagnostic]:
    """Report coverage that misses the nominal level significantly by over min(0.1, (1 - level) / 2)."""
    if not (INTERVAL_COVERAGE in overall.plan.measures and overall.is_applicable(INTERVAL_COVERAGE)):
        return
    level = overall.layout.bounds_level or DEFAULT_BOUNDS_LEVEL
    (value,), (low,), (high,) = overall.estimate(INTERVAL_COVERAGE, ENSEMBLE, None).estimate.compute_interval(0.01)
    if max(low - level, level - high) > min(0.1, (1 - level) / 2):
        yield Diagnostic("intervals_off_level", {"estimate": float(value), "level": level})


def _diagnose_ranking(summary: Summary, overall: GroupEstimates) -> Iterator[Diagnostic]:
    """Report members whose AUROC is significantly below 0.5, or at chance level."""
    aurocs = np.array([ranks.aurocs[0, :, 1:].ravel() for ranks in overall.ranks.values()])
    class_counts = overall.row_counts[0, :-1] / summary.subsampling_factor
    sizes = np.array([[class_counts[target], class_counts.sum() - class_counts[target]] for target in overall.ranks])
    # Three standard errors of the AUROC of random scores.
    margin = 3 * np.sqrt(divide(class_counts.sum() + 1, 12 * sizes.prod(axis=1)))[:, None]
    if (inverted := (aurocs < np.minimum(0.5 - margin, _INVERTED_AUROC)).any(axis=0)).any():
        names = [summary.member_names[member] for member in np.flatnonzero(inverted)]
        yield Diagnostic("inverted_member", {"members": names, "auroc": float(np.nanmin(aurocs))}, blocks_gate=True)
    elif (margin < 0.1).all() and (aurocs < 0.5 + margin).all():
        yield Diagnostic("chance_level_scores", {"auroc": float(aurocs.mean())})
    elif summary.member_kind == "independent" and (is_defined := np.isfinite(aurocs + margin).all(axis=1)).any():
        # Weights and clusters reduce the effective sample size, so use the jackknife error where it is larger.
        standard_errors = np.array([np.linalg.norm(ranks.auroc_shifts[0, 1]) for ranks in overall.ranks.values()])
        margins = np.fmax(margin[:, 0], 3 * standard_errors)
        yield from _diagnose_uninformed_members(summary, aurocs[is_defined].mean(axis=0), margins[is_defined].mean())


def _diagnose_uninformed_members(summary: Summary, aurocs: FloatArray, margin: float) -> Iterator[Diagnostic]:
    """Report members at chance level whose AUROC - 0.5 is significantly below half that of the best member."""
    best_lower_bound = aurocs.max() - margin
    uninformed = (aurocs < 0.5 + min(margin, 0.1)) & (aurocs + margin - 0.5 < (best_lower_bound - 0.5) / 2)
    # At a low AUROC, a few chance-level members are expected.
    if uninformed.any() and best_lower_bound > (_MODERATE_AUROC if uninformed.mean() >= 0.5 else _HIGH_AUROC):
        names = [summary.member_names[member] for member in np.flatnonzero(uninformed)]
        evidence = {
            "auroc": float(aurocs[uninformed].max()),
            "best": summary.member_names[aurocs.argmax()],
            "best_auroc": float(aurocs.max()),
        }
        yield Diagnostic("uninformed_member", {"members": names, **evidence})


def _diagnose_ordered_members(summary: Summary) -> Iterator[Diagnostic]:
    """Report members whose predictions never cross, and so are probably quantiles rather than an ensemble."""
    if (order := summary.member_order) is None or len(order.midpoints) < MIN_DISTINCT_PREDICTIONS:
        return
    _, mean, mean_square, width, labelled, covered = order.sums / order.sums[0]
    # Smooth fits to one input may never cross either, but they lie much closer together than quantiles do.
    is_widely_spread = covered > labelled / 3 if labelled else width**2 > (mean_square - mean**2) / 4
    if is_widely_spread:
        ascending = np.argsort(order.is_above.sum(axis=1), kind="stable")
        yield Diagnostic("ordered_members", {"members": [summary.member_names[member] for member in ascending]})


def _diagnose_identical_members(summary: Summary) -> Iterator[Diagnostic]:
    """Report sets of members with equal scores, detected through equal projections of the scores."""
    order = np.argsort(summary.scores.projections, kind="stable")
    ordered = summary.scores.projections[order]
    breaks = np.flatnonzero(~np.isclose(ordered[1:], ordered[:-1], rtol=1e-13, atol=0)) + 1
    if identical_sets := [
        [summary.member_names[member] for member in sorted(part)] for part in np.split(order, breaks) if len(part) > 1
    ]:
        yield Diagnostic("identical_members", {"members": identical_sets})


def _diagnose_score_distribution(summary: Summary, overall: GroupEstimates) -> Iterator[Diagnostic]:
    if overall.group_sizes[0] < _MIN_ROWS:
        return
    if (
        summary.scores.min_score > get_effective_threshold(0.49, overall.layout.tie_margin)
        and not overall.layout.has_model_decisions
    ):
        yield Diagnostic("no_score_under_half")
    ensemble_variance, *member_variances = summary.scores.variances
    # The mean of independent members has 1/M of their variance. Much less implies a negative correlation.
    if len(member_variances) * (ensemble_variance + _MIN_VARIANCE) < np.mean(member_variances) / 4:
        yield Diagnostic("opposed_members")


def _diagnose_decisions(overall: GroupEstimates, model: Model) -> Iterator[Diagnostic]:
    if (decision := get_constant_decision(overall, model)) is not None:
        yield Diagnostic("one_decision_for_all", {"model": model.name, "decision": str(overall.classes[decision])})
    elif has_no_true_positives(overall, model) and not overall.positives_unlabelled:
        yield Diagnostic("no_true_positives", {"model": model.name, "positives": round(overall.row_counts[0, 1])})


_POOLED_MEASURES = (
    multilabel.TRUE_POSITIVE_RATE,
    multilabel.FALSE_POSITIVE_RATE,
    multilabel.ALEATORIC,
    multilabel.EPISTEMIC,
)


def diagnose_pooled_gaps(groupings: Sequence[GroupEstimates], options: AuditOptions) -> Iterator[Diagnostic]:
    """Yield one diagnostic for each grouping that has a gap. Measures with a check are skipped: they have findings."""
    checked_names = set(map(get_measure_name, options.resolve_checks()))
    comparisons = [
        GroupComparison(
            "pooled_gap", options.build_default_check(measure.name, measure.tested_forms[0]), estimates, measure
        )
        for estimates in groupings
        for measure in _POOLED_MEASURES
        if estimates.is_applicable(measure) and measure.name not in checked_names
    ]
    alpha = options.alpha / max(count_family(comparisons), 1)
    for estimates in groupings:
        candidates = [
            _select_most_significant_gap(comparison, alpha)
            for comparison in comparisons
            if comparison.estimates is estimates
        ]
        if gaps := list(filter(None, candidates)):
            yield Diagnostic(
                "pooled_gap",
                {"by": list(estimates.by), "gaps": gaps, "strata": estimates.unstratified is not estimates},
            )


def _select_most_significant_gap(comparison: GroupComparison, alpha: float) -> dict[str, Any] | None:
    """Return the most significant gap whose point estimate is beyond the tolerance, with the higher group first."""
    check, estimate, (i, j) = comparison.check, comparison.estimate.estimate, comparison.pairs
    if not len(i):
        return None
    form = get_gap_form(check)
    interval = estimate.compute_gap(form, i, j, alpha)
    significance = np.maximum(to_additive_scale(form, interval.low), -to_additive_scale(form, interval.high))
    is_beyond_tolerance = compute_excess(form, interval.estimate, comparison.get_pair_limits(j)) > 0
    is_reportable = is_beyond_tolerance & (significance > 0)
    if not is_reportable.any():
        return None
    index = [int(np.where(is_reportable, significance, 0).argmax())]
    i, j = i[index], j[index]
    if not np.greater(*estimate.get_pair_values(i, j))[0]:
        i, j = j, i
    interval_cells = zip(Interval._fields, estimate.compute_gap(form, i, j, alpha), strict=True)
    return {
        "measure": comparison.measure.name,
        "form": form,
        "group": comparison.estimates.names[i[0]],
        "reference": comparison.estimates.names[j[0]],
        "values": [to_json_number(value[0]) for value in estimate.get_pair_values(i, j)],
        **{name: to_json_number(value[0]) for name, value in interval_cells},
    }
