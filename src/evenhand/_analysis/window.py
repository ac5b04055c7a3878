"""The tests of `monitor`: an audit of the latest periods, standardised by period."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from evenhand._analysis.disparity import DisparityTest
from evenhand._analysis.group_comparisons import (
    GroupComparison,
    list_decision_comparisons,
    list_uncertainty_comparisons,
    split_by_stratum,
)
from evenhand._analysis.series import Series
from evenhand._analysis.verdicts import get_limits
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._schema.options import AuditOptions

MIN_LABEL_DELAY = 3


@dataclass(frozen=True)
class Window:
    """The periods that are audited.

    Attributes:
        calendar: The names of all periods in order, including those without rows.
        length: The number of periods in the window.
        label_delay: The most periods by which the latest labels may precede the latest period.
    """

    calendar: Sequence[str]
    length: int
    label_delay: int

    def get_periods(self, last_period: str | None = None) -> list[str]:
        """Return the names of the window that ends at `last_period`, or at the latest period."""
        end = len(self.calendar) if last_period is None else self.calendar.index(last_period) + 1
        return list(self.calendar[max(end - self.length, 0) : end])

    def get_age(self, period: str) -> int:
        return len(self.calendar) - 1 - self.calendar.index(period)


def _build_unassessable_test(comparison: GroupComparison, periods: list[str], reason: Reason) -> DisparityTest:
    """Return a row about all groups in some periods."""
    limits = get_limits(comparison.check, comparison.better_direction)
    comparison = replace(comparison, periods=periods)
    return DisparityTest(comparison=comparison, model=comparison.model.name, group=[], limits=limits, reason=reason)


def _restrict_to_periods(
    comparisons: Sequence[GroupComparison], series: Series, periods: list[str]
) -> Iterator[GroupComparison]:
    """Yield the comparisons over `periods` together, and those that are not required.

    The latter are within each stratum, each period, and each stratum of the latest period.
    """
    indices = [index for index, name in enumerate(series.names) if name in periods]
    standardised, by_stratum = series.standardise(indices), series.standardise_each_stratum(indices)
    comparisons = [replace(comparison, periods=periods) for comparison in comparisons]
    for comparison in comparisons:
        yield replace(
            comparison, estimates=standardised.unstratified if comparison.measure.requires_pairs else standardised
        )
    unpaired = [comparison for comparison in comparisons if not comparison.measure.requires_pairs]
    yield from split_by_stratum([replace(comparison, estimates=by_stratum) for comparison in unpaired])
    for index in indices if len(indices) > 1 else ():
        estimates = series.get_comparable_period(index)
        in_period = [
            replace(comparison, estimates=estimates, periods=[series.names[index]], required=False)
            for comparison in comparisons
            if estimates.reference >= 0 or comparison.check.against != "reference"
        ]
        yield from in_period
        if index == indices[-1]:
            yield from split_by_stratum(
                [comparison for comparison in in_period if not comparison.measure.requires_pairs]
            )


def plan_window_tests(
    series: Series, window: Window, options: AuditOptions
) -> tuple[list[GroupComparison], list[DisparityTest]]:
    """Return the comparisons of one label and grouping, and the rows of the periods that cannot be assessed.

    For measures that need labels, the window ends at the latest labelled period.
    """
    latest_periods = window.get_periods()
    latest = series.pool([index for index, name in enumerate(series.names) if name in latest_periods])
    planned = [*list_decision_comparisons(latest, options), *list_uncertainty_comparisons(latest, options)]
    needs_labels = [
        "labels" in comparison.measure.requirements
        or replace(comparison, estimates=series.cumulative).estimate.depends_on_missing_labels
        for comparison in planned
    ]
    with_labels = [comparison for comparison, needs in zip(planned, needs_labels, strict=True) if needs]
    without_labels = [comparison for comparison, needs in zip(planned, needs_labels, strict=True) if not needs]
    labelled_periods = [name for name, rows in zip(series.names, series.labelled_rows, strict=True) if rows.any()]

    comparisons, unassessable = list[GroupComparison](), list[DisparityTest]()
    parts = [(without_labels, latest_periods, series.find_observed_periods(labelled=False), "rows")]
    if not labelled_periods:
        unassessable += [
            _build_unassessable_test(comparison, latest_periods, Reason(ReasonCode.NO_LABELS))
            for comparison in with_labels
        ]
    elif (age := window.get_age(labelled_periods[-1])) > window.label_delay:
        overdue = Reason(ReasonCode.LABELS_OVERDUE, {"age": age, "delay": window.label_delay})
        unassessable += [
            _build_unassessable_test(comparison, list(window.calendar[-age:]), overdue) for comparison in with_labels
        ]
    else:
        observed_periods = series.find_observed_periods(labelled=True)
        parts.append((with_labels, window.get_periods(labelled_periods[-1]), observed_periods, "labelled rows"))
    for part, periods, observed_periods, counted_rows in parts:
        comparisons += _restrict_to_periods(part, series, periods) if part else []
        first_required = next((comparison for comparison in part if comparison.required), None)
        if first_required is not None:
            empty = Reason(ReasonCode.EMPTY_PERIOD, {"rows": f"{counted_rows} in a compared group"})
            empty_periods = [name for name in periods if name not in observed_periods]
            unassessable += [_build_unassessable_test(first_required, [name], empty) for name in empty_periods]
    comparisons.sort(key=lambda comparison: comparison.stratum is not None or len(comparison.periods or ()) == 1)
    return comparisons, unassessable
