"""Findings, each of which summarizes some rows of the table of tests. Their messages are added by `_report`."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from evenhand._analysis.disparity import DisparityTest
from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.verdicts import compute_excess, select_worst_verdict, to_additive_scale
from evenhand._measures.counterfactual import PairTerm, get_pair_term_sums
from evenhand._schema.check import Verdict
from evenhand._schema.findings import Finding
from evenhand._schema.tables import GroupNames
from evenhand._stats.intervals import compute_critical_value
from evenhand._utils.arrays import divide

# The normal quantile for a power of 80%.
_POWER_Z = 0.84
# A required sample size is given only between these multiples of the present one.
_MIN_SAMPLE_MULTIPLE, _MAX_SAMPLE_MULTIPLE = 1.2, 100
_ROUND_PROPORTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05)
# Excluding a larger group is never suggested.
_MAX_EXCLUDED_PROPORTION = 0.1
_FLIP_TERMS = {
    "pairs": PairTerm.MATCHED,
    "flipped": PairTerm.FLIPPED,
    "gained": PairTerm.GAINED,
    "lost": PairTerm.LOST,
    "only_right": PairTerm.ONLY_CORRECT,
    "only_wrong": PairTerm.ONLY_INCORRECT,
}


def select_counted_tests(tests: Sequence[DisparityTest]) -> list[DisparityTest]:
    """Return the rows that determine a finding: the required ones and any that exceed, or all if none is required.

    If those are all within, an optional row on the same data counts too if it has no interval but shows a large gap.
    """
    if not any(test.comparison.required for test in tests):
        return list(tests)
    counted = [test for test in tests if test.comparison.required or test.verdict == "exceeds"]
    if any(test.verdict != "within" for test in counted):
        return counted
    subsets = [(test.comparison.stratum, test.comparison.periods) for test in counted]
    return counted + [
        test
        for test in tests
        if (test.kind, test.verdict) == ("gap", "not_assessable")
        and (test.comparison.stratum, test.comparison.periods) in subsets
        and _has_gap_beyond_limits(test)
    ]


def _has_gap_beyond_limits(test: DisparityTest) -> bool:
    """Return whether the point estimate of any gap of the row's group is outside the tolerance limits."""
    comparison, estimates = test.comparison, test.comparison.estimates
    if test.group not in estimates.names:
        return False
    group, compared = estimates.names.index(test.group), estimates.compared
    i, j = comparison.put_reference_second(compared[compared != group], np.full((compared != group).sum(), group))
    if comparison.check.against == "reference":
        i, j = i[j == estimates.reference], j[j == estimates.reference]
    values = comparison.estimate.estimate.get_pair_values(i, j)
    gaps = divide(*values) if comparison.form == "ratio" else np.subtract(*values)
    return bool((compute_excess(comparison.form, gaps, comparison.get_pair_limits(j)) > 0).any())


def select_primary_test(tests: Sequence[DisparityTest]) -> tuple[Verdict, DisparityTest]:
    """Return the worst verdict of `tests`, and the first row that gives it."""
    verdict = select_worst_verdict(test.verdict for test in tests)
    candidates = [test for test in tests if test.verdict == verdict] or [test for test in tests if test.is_unassessed]
    return verdict, min(candidates, key=lambda test: (test.is_unassessed, test.comparison.is_favourable_error))


def estimate_sample_multiple(test: DisparityTest, alpha: float) -> float | None:
    """Return the multiple of the sample size that would decide an inconclusive gap with 80% power, if more rows can."""
    if test.verdict != "inconclusive" or test.reason is not None or test.kind != "gap":
        return None
    bounds = np.array([test.estimate, test.low, test.high, *test.limits])
    is_ratio = test.comparison.form == "ratio"
    estimate, low, high, limit_low, limit_high = to_additive_scale(
        test.comparison.form, bounds.clip(min=0) if is_ratio else bounds
    )
    if not np.isfinite([estimate, low, high]).all():
        return None
    excess, adjusted_z = max(estimate - limit_high, limit_low - estimate), compute_critical_value(1 - test.confidence)
    standard_error = (high - low) / (2 * adjusted_z)
    multiple = (
        divide(((adjusted_z if excess > 0 else compute_critical_value(alpha)) + _POWER_Z) * standard_error, excess) ** 2
    )
    return max(float(multiple), _MIN_SAMPLE_MULTIPLE) if multiple < _MAX_SAMPLE_MULTIPLE else None


def _estimate_required_sample(tests: Sequence[DisparityTest], alpha: float) -> tuple[float | None, int | None]:
    """Return the multiple of the sample that would decide `tests` together, and the limiting group's rows in it.

    One row that exceeds decides them, but they are within only if every row is.
    """
    undecided = [(estimate_sample_multiple(test, alpha), test) for test in tests if test.verdict == "inconclusive"]
    finite = [(multiple, test) for multiple, test in undecided if multiple is not None]
    beyond_limits = [
        (multiple, test) for multiple, test in finite if not test.limits[0] <= test.estimate <= test.limits[1]
    ]
    if beyond_limits:
        multiple, test = min(beyond_limits, key=itemgetter(0))
    elif finite and len(finite) == len(undecided):
        multiple, test = max(finite, key=itemgetter(0))
    else:
        return None, None
    estimates = test.comparison.estimates
    group = estimates.names.index(test.reference if test.reference and test.reference_n < test.n else test.group)
    return multiple, int(float(f"{multiple * estimates.group_sizes[group]:.2g}"))


def list_distinct_groups(tests: Sequence[DisparityTest]) -> list[GroupNames]:
    """Return the distinct groups of `tests`, in order of first occurrence."""
    return [list(names) for names in dict.fromkeys(tuple(test.group) for test in tests) if names]


def suggest_exclusion(estimates: GroupEstimates, groups: Sequence[GroupNames]) -> str | None:
    """Return the one flag that excludes exactly these groups, if there is one and it leaves two groups to compare."""
    is_listed = np.array([names in groups for names in estimates.names])
    is_kept = ~is_listed & ~estimates.excluded
    if (
        not is_listed.any()
        or is_kept.sum() < 2
        or (is_listed[estimates.reference] and estimates.is_reference_specified)
    ):
        return None
    if np.array_equal(is_listed, estimates.unknown):
        return "--unknown exclude"
    largest = estimates.weight_fractions[is_listed].max()
    rounded_up = [float(f"{largest * factor:.{digits}g}") for digits, factor in ((1, 1.5), (2, 1.06), (4, 1.001))]
    upper_bound = min(estimates.weight_fractions[is_kept].min(), _MAX_EXCLUDED_PROPORTION)
    candidates = (value for value in (*_ROUND_PROPORTIONS, *rounded_up) if largest + 1e-9 < value <= upper_bound)
    return next((f"--exclude-under {value:g}" for value in candidates), None)


def build_evidence(
    tests: Sequence[DisparityTest], primary: DisparityTest, failing: Sequence[GroupNames]
) -> dict[str, Any]:
    """Return a finding's evidence: the `primary` row, plus the measures and groups that fail in `tests`.

    Args:
        tests: The rows that determine the finding.
        primary: The row that the message is about.
        failing: The groups that exceed in any row of this grouping. Excluding one of them is never suggested.
    """
    comparison, exceeding = primary.comparison, [test for test in tests if test.verdict == "exceeds"]
    has_worse_off_group = comparison.better_direction is not None and not comparison.is_favourable_error
    unassessed_groups = list_distinct_groups([test for test in tests if test.is_unassessed])
    evidence: dict[str, Any] = {
        **primary.to_row(),
        "worse_off": primary.group if primary.verdict == "exceeds" and has_worse_off_group else None,
        "exceeding": list(dict.fromkeys(test.comparison.measure.name for test in exceeding)),
        "failing": list_distinct_groups(exceeding),
        "left_out": unassessed_groups,
    }
    would_exclude_failing_group = any(group in failing for group in unassessed_groups)
    if not would_exclude_failing_group and (flag := suggest_exclusion(comparison.estimates, unassessed_groups)):
        evidence["set_aside_with"] = flag
    if primary.comparison.estimates.output is not None:
        outputs = (test.comparison.estimates.output for test in tests if test.verdict == primary.verdict)
        evidence["outputs"] = list(filter(None, dict.fromkeys(outputs)))
    return evidence


def _count_flips(test: DisparityTest) -> dict[str, int]:
    estimates = test.comparison.estimates
    counts = get_pair_term_sums(estimates)[1][:, estimates.names.index(test.group)]
    return {name: round(counts[term]) for name, term in _FLIP_TERMS.items()}


def _summarize(code: str, tests: Sequence[DisparityTest], failing: Sequence[GroupNames], alpha: float) -> Finding:
    counted = select_counted_tests(tests)
    verdict, primary = select_primary_test(counted)
    multiple, rows_needed = _estimate_required_sample(counted, alpha) if verdict == "inconclusive" else (None, None)
    first_rows = {id(test.comparison): test for test in reversed(counted) if test.verdict != "not_assessable"}
    tested_rows = [test.to_row() for test in reversed(first_rows.values()) if test.comparison.stratum is None]
    evidence = build_evidence(counted, primary, failing) | {
        "differs": any(test.excludes_parity for test in counted),
        "sample_multiple": multiple,
        "rows_needed": rows_needed,
        "judged": [{**row, "band": [row["limit_low"], row["limit_high"]]} for row in tested_rows],
    }
    if code == "check":
        evidence |= {"check": str(primary.comparison.check), "against": primary.comparison.check.against}
    if primary.comparison.baseline is not None and primary.reference is not None:
        evidence["widened"] = bool(abs(primary.after) > abs(primary.before))
    if primary.comparison.measure.requires_pairs and primary.reference is not None:
        evidence["flips"] = _count_flips(primary)
    return Finding(code, verdict, "", evidence)


def summarize_tests(tests: Sequence[DisparityTest], alpha: float) -> Iterator[Finding]:
    """Yield a finding for each user's check and each default topic, from the rows of one grouping."""
    by_finding: dict[tuple[str, ...], list[DisparityTest]] = {}
    for test in tests:
        code, check = test.comparison.finding, test.comparison.check
        by_finding.setdefault((code, str(check), str(check.against)) if code == "check" else (code,), []).append(test)
    failing = list_distinct_groups([test for test in tests if test.verdict == "exceeds"])
    are_decisions_within = False
    for (code, *_), rows in by_finding.items():
        finding = _summarize(code, rows, failing, alpha)
        are_decisions_within |= (code, finding.verdict) == ("decision_gap", "within")
        if are_decisions_within and (code, finding.verdict) == ("uncertainty_gap", "exceeds"):
            finding = Finding("even_decisions_uneven_uncertainty", finding.verdict, "", finding.evidence)
        yield finding
