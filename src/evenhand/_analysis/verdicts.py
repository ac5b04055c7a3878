"""The rule that turns an interval and tolerance limits into a verdict, and the table cells that hold them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import isclose, isfinite
from typing import cast

import numpy as np

from evenhand._measures.base import Direction, MeasureSpec
from evenhand._measures.layout import Layout
from evenhand._measures.reasons import Reason, ReasonCode, select_most_restrictive
from evenhand._schema.check import (
    VERDICT_ORDER,
    ChangeVerdict,
    Check,
    ToleranceBounds,
    Verdict,
    get_tolerance_bounds,
)
from evenhand._schema.tables import EstimateCells, GroupNames, VerdictCells
from evenhand._stats.intervals import Interval
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray
from evenhand._utils.text import format_group_name

# `classify_intervals` returns indices into this, so a lower index is more severe.
VERDICTS: tuple[Verdict, ...] = ("exceeds", "inconclusive", "not_assessable", "within")
EXCEEDS, INCONCLUSIVE, NOT_ASSESSABLE, WITHIN = range(len(VERDICTS))
AS_CHANGE: dict[Verdict, ChangeVerdict] = {
    "exceeds": "worse",
    "within": "no_worse",
    "inconclusive": "inconclusive",
    "not_assessable": "not_assessable",
}
# The lower and upper tolerance limits: two numbers, or an array of shape (2, pair).
type Limits = ToleranceBounds | FloatArray
_ROUNDING_ERROR = 1e-12


def get_check_direction(
    check: Check | None, measure: MeasureSpec, target: int | None, layout: Layout
) -> Direction | None:
    """Return the direction in which a group is better off under `check`, or None if there is none.

    A limit against the reference is one-sided, so its direction must not rest on an assumed favourable decision.
    """
    is_assumed = measure.has_favourable_direction and not layout.is_favourable_specified
    return None if is_assumed and check and check.against == "reference" else measure.get_direction(target, layout)


def get_limits(check: Check, better: Direction | None) -> ToleranceBounds:
    """Return the tolerance limits of a gap, as group against reference. An infinite limit is unbounded.

    Against the reference, only the side on which the group is worse off has a limit.
    """
    low, high = get_tolerance_bounds(check)
    if check.against == "reference" and better is not None:
        return (low, np.inf) if better == "higher" else (-np.inf, high)
    return low, high


def get_pair_limits(check: Check, better: Direction | None, has_reference: BoolArray) -> FloatArray:
    """Return the tolerance limits of some pairs' gaps, of shape (2, pair).

    `has_reference` marks the pairs whose second group is the reference. Other pairs have no natural order, so their
    ratio must be within the limits in both orders.
    """
    low, high = get_limits(check, better)
    is_symmetric = check.ratio is None or check.against == "reference" or isclose(low * high, 1)
    unordered = (low, high) if is_symmetric else (max(low, 1 / high), min(high, 1 / low))
    return np.where(has_reference, [[low], [high]], np.array(unordered)[:, None])


def to_additive_scale(form: str, gaps: FloatArray) -> FloatArray:
    """Return the logarithm of ratios, and other gaps unchanged, so that 0 is parity."""
    if form != "ratio":
        return gaps
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.log(gaps))


@np.errstate(invalid="ignore")
def snap_to_limits(interval: Interval, limits: Limits) -> Interval:
    """Set confidence limits that differ from a tolerance limit only by rounding error to that limit."""
    bounds = np.array([interval.low, interval.high])
    for limit in limits:
        np.copyto(bounds, limit, where=np.abs(bounds - limit) <= _ROUNDING_ERROR)
    return Interval(interval.estimate, *bounds)


@np.errstate(invalid="ignore", over="ignore")
def classify_intervals(low: FloatArray | float, high: FloatArray | float, limits: Limits) -> IntArray:
    """Return each interval's index in `VERDICTS`. An interval with a NaN, or with no finite end, is not assessable."""
    is_above_lower = low >= limits[0]
    is_below_upper = high <= limits[1]
    verdicts = np.where(is_above_lower & is_below_upper, WITHIN, INCONCLUSIVE)
    verdicts[(low > limits[1]) | (high < limits[0])] = EXCEEDS
    verdicts[np.isnan(low + high)] = NOT_ASSESSABLE
    return verdicts


def select_worst_verdict[V: (Verdict, ChangeVerdict)](verdicts: Iterable[V]) -> V:
    """Return the most severe verdict. Passing verdicts plus `not_assessable` give `inconclusive`."""
    distinct = sorted(set(verdicts), key=VERDICT_ORDER.index)
    return "inconclusive" if distinct[0] == "not_assessable" and len(distinct) > 1 else distinct[0]


def build_estimate_cells(interval: Interval, reasons: Sequence[Reason | None]) -> list[EstimateCells]:
    """Return the table cells of each estimate and its confidence limits, with a reason if any is undefined."""
    return [
        {"estimate": estimate, "low": low, "high": high, "reason": None}
        if reason is None and isfinite(estimate + low + high)
        else _build_cells_with_reason(estimate, low, high, reason)
        # Adding 0.0 converts -0.0 to 0.0.
        for estimate, low, high, reason in zip(*(np.array(interval) + 0.0).tolist(), reasons, strict=True)
    ]


def _build_cells_with_reason(estimate: float, low: float, high: float, reason: Reason | None) -> EstimateCells:
    if not isfinite(estimate) or (reason is not None and reason.code is ReasonCode.LABELS_MISSING_BY_DECISION):
        reason = reason or Reason(ReasonCode.DIVISION_BY_ZERO)
        return {"estimate": None, "low": None, "high": None, "reason": str(reason)}
    if reason is None and not (isfinite(low) and isfinite(high)):
        reason = Reason(ReasonCode.NO_UPPER_LIMIT if isfinite(low) else ReasonCode.DESCRIPTIVE)
    return {
        "estimate": estimate,
        "low": low if isfinite(low) else None,
        "high": high if isfinite(high) else None,
        "reason": str(reason) if reason else None,
    }


def build_verdict_cells(
    interval: Interval,
    reasons: Sequence[Reason | None],
    check: Check | None,
    better: Direction | None = None,
    worst_case: Interval | None = None,
    limits: Limits | None = None,
) -> list[VerdictCells]:
    """Return the cells of a descriptive table: each estimate with its pointwise verdict.

    Args:
        interval: The gaps on the observed rows.
        reasons: For each gap, why it is not assessable, or None. A reason with `can_exceed` still allows `exceeds`.
        check: The tolerance. Without one, the verdict is None unless the gap is not assessable.
        better: The direction in which a group is better off.
        worst_case: `interval` widened for missing data, which must also be inside the limits for `within`.
        limits: The tolerance limits. Default: those of `check`, for gaps from the reference.
    """
    verdicts: list[Verdict | None] = [None] * len(reasons)
    if check is not None:
        low, high = get_limits(check, better) if limits is None else limits
        limits = low - _ROUNDING_ERROR, high + _ROUNDING_ERROR
        observed = classify_intervals(interval.low, interval.high, limits)
        if worst_case is not None and worst_case is not interval:
            widened = classify_intervals(worst_case.low, worst_case.high, limits)
            observed[(observed == WITHIN) & (widened != WITHIN)] = INCONCLUSIVE
        verdicts = [VERDICTS[index] for index in observed.tolist()]
    rows = cast(list[VerdictCells], build_estimate_cells(interval, reasons))
    for cells, reason, verdict in zip(rows, reasons, verdicts, strict=True):
        cells["verdict"] = verdict
        if cells["reason"] is None:
            continue
        # A ratio that divides by 0 has no estimate, but its interval can still be outside the limits.
        is_valid_exceeds = verdict == "exceeds" and (reason is None or reason.can_exceed)
        if (reason or cells["estimate"] is None) and not is_valid_exceeds:
            cells["verdict"] = "not_assessable"
        elif cells["estimate"] is not None and cells["low"] is None:
            cells["verdict"] = None
    return rows


def get_pair_reasons(
    names: Sequence[GroupNames], reasons: Sequence[Reason | None], i: IntArray, j: IntArray
) -> list[Reason | None]:
    """Return the most restrictive reason of each pair's two groups, with that group as its subject."""
    pair_reasons: list[Reason | None] = []
    for first, second in zip(i.tolist(), j.tolist(), strict=True):
        if reason := reasons[first] or reasons[second]:
            reason = select_most_restrictive(reason, reasons[second]) if reason.can_exceed else reason
            assert reason is not None
            subject = format_group_name(names[first if reason is reasons[first] else second])
            reason = Reason(reason.code, reason.parameters, reason.can_exceed, subject)
        pair_reasons.append(reason)
    return pair_reasons


def disallow_exceeds_verdict(reason: Reason | None) -> Reason | None:
    """Return a copy of `reason` with `can_exceed=False`, so that the verdict is always `not_assessable`."""
    return reason and replace(reason, can_exceed=False)


def compute_excess(form: str, gaps: FloatArray, limits: FloatArray) -> FloatArray:
    """Return how far each gap is outside its limits, on the additive scale. It is negative inside them."""
    low, high = to_additive_scale(form, np.maximum(limits, 0) if form == "ratio" else limits)
    values = to_additive_scale(form, gaps)
    with np.errstate(invalid="ignore"):
        return np.fmax(values - high, low - values)
