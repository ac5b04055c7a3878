"""`Series`: one label's estimates in one grouping, for each period and for any set of periods together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.strata import StandardisedEstimates
from evenhand._measures.base import MIN_CLUSTERS
from evenhand._measures.summary import Summary
from evenhand._utils.arrays import FloatArray, IntArray, divide


def _select_grouping_sums(estimates: GroupEstimates) -> Summary:
    """Return the summary of `estimates` with only the accumulator that their grouping and strata need."""
    cells = estimates.cells[0] if isinstance(estimates, StandardisedEstimates) else estimates
    return replace(estimates.summary, accumulators=[cells.accumulator])


class Series:
    """A time series of group estimates. Arrays cover the groups of all periods, and the periods that have rows.

    Args:
        pooled_estimates: The estimates of all periods together.
        periods: Each period's estimates, by name.
        build_estimates: Returns this grouping's estimates from the sums of any periods.
        exclude_under: A group is compared from the period in which its proportion of the rows reaches this value.
    """

    def __init__(
        self,
        pooled_estimates: GroupEstimates,
        periods: Mapping[str, GroupEstimates],
        build_estimates: Callable[[Summary], GroupEstimates],
        exclude_under: float,
    ) -> None:
        self.names, self.periods, self._build_estimates = list(periods), list(periods.values()), build_estimates
        self._summaries = list(map(_select_grouping_sums, self.periods))
        self._running_sums: dict[int, tuple[int, Summary]] = {}
        self._keys = pooled_estimates.keys
        self._pools: dict[tuple[int, ...], GroupEstimates] = {}
        self.group_sizes = self.align_groups([estimates.group_sizes for estimates in self.periods])

        weights = self.align_groups([estimates.weight.sum(axis=(1, 2)) for estimates in self.periods])
        period_weights = weights.sum(axis=1, keepdims=True)
        has_appeared = np.cumsum(weights, axis=0) > 0
        # A group's proportion is taken over the periods since it first appeared.
        proportions = divide(np.cumsum(weights, axis=0), np.cumsum(has_appeared * period_weights, axis=0))
        # A group that starts small and then grows must not be excluded, so one large period suffices too.
        period_proportions = divide(weights, period_weights) * (self.group_sizes >= MIN_CLUSTERS)
        proportions = np.fmax(proportions, np.maximum.accumulate(period_proportions) / 2)
        is_compared = has_appeared & (proportions >= exclude_under - 1e-12) & ~pooled_estimates.excluded
        # The first period that has a candidate fixes the reference.
        first = int(has_appeared[:, pooled_estimates.reference_candidates].any(axis=1).argmax())
        reference = pooled_estimates.find_largest_candidate(
            self.group_sizes[first] * has_appeared[first] - ~has_appeared[first]
        )
        is_compared[:, reference] = has_appeared[:, reference] & ~pooled_estimates.excluded[reference]
        # The period from which each group is compared, or the number of periods if it never is.
        self.first_periods: IntArray = np.where(is_compared.any(axis=0), is_compared.argmax(axis=0), len(periods))
        self.cumulative = pooled_estimates.replace_reference(reference, ~is_compared[-1])
        self._proportions = self.cumulative.weight_fractions = proportions[-1]

    def find_indices(self, estimates: GroupEstimates) -> IntArray:
        """Return each group's index in the estimates of some periods, or -1 if it has no rows in them."""
        indices = {key: index for index, key in enumerate(estimates.keys)}
        return np.array([indices.get(key, -1) for key in self._keys])

    def align_groups(self, values: Sequence[FloatArray]) -> FloatArray:
        """Arrange each period's values as (period, group), with 0 where a group has no rows."""
        by_period = zip(values, self.periods, strict=True)
        return np.array([np.append(array, 0)[self.find_indices(estimates)] for array, estimates in by_period])

    @cached_property
    def labelled_rows(self) -> FloatArray:
        """The number of labelled rows, as (period, group)."""
        return self.align_groups([estimates.row_counts[:, :-1].sum(axis=1) for estimates in self.periods])

    def find_observed_periods(self, *, labelled: bool) -> list[str]:
        """Return the names of the periods in which some compared group has rows, or labelled rows."""
        row_counts = (self.labelled_rows if labelled else self.group_sizes)[:, self.cumulative.compared]
        return [name for name, counts in zip(self.names, row_counts, strict=True) if counts.any()]

    def get_comparable_period(self, period: int) -> GroupEstimates:
        """Return one period's estimates, with the exclusions and the reference (-1 if absent) of all periods."""
        estimates = self.periods[period]
        indices = self.find_indices(estimates)
        excluded = np.ones(len(estimates), dtype=bool)
        excluded[indices[indices >= 0]] = self.cumulative.excluded[indices >= 0]
        reference = int(indices[self.cumulative.reference])
        return estimates.replace_reference(reference, excluded)

    def pool_range(self, first: int, last: int) -> GroupEstimates:
        """Return the estimates of the groups that have rows in these periods. Ranking metrics are not pooled."""
        if first == last:
            return self.periods[first]
        last_summed, summary = self._running_sums.get(first, (last + 1, self._summaries[first]))
        if last_summed > last:
            last_summed, summary = first, self._summaries[first]
        summary = sum(self._summaries[last_summed + 1 : last + 1], summary.copy())
        self._running_sums[first] = last, summary
        return self._build_estimates(summary)

    def pool(self, periods: Sequence[int]) -> GroupEstimates:
        """Return estimates from these periods for every group. Ranking metrics are those of all periods."""
        key = tuple(periods)
        if key not in self._pools:
            zeros = _select_grouping_sums(self.cumulative).copy()
            for array in zeros.accumulators[0].sums.values():
                array.fill(0)
            estimates = self._build_estimates(sum((self._summaries[period] for period in periods), zeros))
            self._pools[key] = estimates.replace_reference(self.cumulative.reference, self.cumulative.excluded)
            self._pools[key].weight_fractions = self._proportions
        return self._pools[key]

    def standardise(self, periods: Sequence[int]) -> StandardisedEstimates:
        """Return estimates whose gaps are standardised over these periods, crossed with any strata."""
        selected = [self.periods[period] for period in periods]
        cells = [
            estimates.cells[0] if isinstance(estimates, StandardisedEstimates) else estimates for estimates in selected
        ]
        return StandardisedEstimates(self.pool(periods).unstratified, cells)

    @cached_property
    def standardised(self) -> StandardisedEstimates:
        """The estimates of all periods, standardised by period."""
        return self.standardise(range(len(self.periods)))

    def standardise_each_stratum(self, periods: Sequence[int]) -> GroupEstimates:
        """Return the pooled estimates, in which each stratum's own gaps are standardised over these periods."""
        pooled = self.pool(periods)
        if not isinstance(pooled, StandardisedEstimates):
            return pooled
        cells = StandardisedEstimates(pooled.cells[0], self.standardise(periods).cells)
        return StandardisedEstimates(pooled.unstratified, [cells])
