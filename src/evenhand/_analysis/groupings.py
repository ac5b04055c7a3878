"""Resolve the groupings, strata and reference groups of an analysis, and build each grouping's estimates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evenhand._analysis.estimates import ComparisonRule, Estimates, GroupEstimates, estimate_threshold_errors
from evenhand._analysis.strata import StandardisedEstimates
from evenhand._data.groups import Grouping, find_column, resolve_groupings
from evenhand._data.thresholds import FittedThreshold
from evenhand._data.values import normalize_spelling
from evenhand._measures.accumulator import Plan
from evenhand._measures.summary import Summary
from evenhand._schema.options import AuditOptions
from evenhand._utils.exceptions import InputError, quote_value
from evenhand._utils.text import format_group_name, format_grouping_name


@dataclass(frozen=True)
class Groupings:
    """The groupings of an analysis, the columns of its strata, and the rule for which groups are compared."""

    by: list[Grouping]
    strata: Grouping
    comparison_rule: ComparisonRule

    @classmethod
    def from_options(
        cls,
        columns: Sequence[str],
        by: Any,
        reference: Any,
        options: AuditOptions,
        extra_groupings: Sequence[Grouping] = (),
        over: str | None = None,
    ) -> Groupings:
        """Resolve and validate the user's `by`, `reference` and `within`.

        Args:
            columns: The available group columns.
            by: The requested groupings. None means each of `columns`, except the strata and `over`.
            reference: The reference value of some columns, or None.
            options: The analysis's options.
            extra_groupings: Groupings to add to `by`, such as a policy's.
            over: The period column of `monitor`.
        """
        strata = resolve_groupings([options.within], columns)[0] if options.within else ()
        by = [column for column in columns if column not in (*strata, over)] if by is None else by
        groupings = resolve_groupings([*resolve_groupings(by, columns), *extra_groupings], columns)
        if overlap := [column for grouping in groupings for column in grouping if column in strata]:
            raise InputError(
                f"{quote_value(overlap[0])} is in both by and within. A column cannot define both groups and strata."
            )
        if not isinstance(reference, Mapping | None):
            raise InputError(
                f'reference is {reference!r}. Expected a mapping from column to value, such as {{"sex": "Male"}}.'
            )
        grouping_columns = {column for grouping in groupings for column in grouping}
        reference_values = {
            find_column(column, grouping_columns): normalize_spelling(value)
            for column, value in (reference or {}).items()
        }
        # Defaulting to the largest group is unsafe here: a disadvantage to the reference is never tested.
        without_reference = sorted(grouping_columns - reference_values.keys())
        if without_reference and "reference" in (options.against, *(check.against for check in options.checks)):
            raise InputError(
                f"against is reference, but no reference group is named for {quote_value(without_reference[0])}. Add "
                f"--reference {without_reference[0]}=VALUE (in Python, reference=)."
            )
        return cls(
            groupings, strata, ComparisonRule(reference_values, options.unknown == "exclude", options.exclude_under)
        )

    @property
    def accumulated_groupings(self) -> list[Grouping]:
        """The groupings to accumulate: each of `by`, and each crossed with the strata."""
        return [*self.by, *(grouping + self.strata for grouping in self.by if self.strata)]

    def build_tested_estimates(self, index: int, plan: Plan, output: str | None, summary: Summary) -> GroupEstimates:
        """Build only the tested estimates of the grouping at `index`, for a model with no fitted threshold."""
        raw = GroupEstimates(summary, plan, self.by[index], self.comparison_rule, output=output)
        return StandardisedEstimates(raw, [GroupEstimates(summary, plan, raw.by + self.strata)]) if self.strata else raw

    def build_estimates(
        self, summary: Summary, plan: Plan, fitted_threshold: FittedThreshold | None, output: str | None = None
    ) -> Estimates:
        """Build the overall and per-grouping estimates of one key, standardised over the strata if there are any."""
        overall = GroupEstimates(summary, plan, (), output=output)
        threshold_errors = estimate_threshold_errors(overall, fitted_threshold)
        if threshold_errors:
            overall = GroupEstimates(summary, plan, (), None, threshold_errors, output)
        by_grouping = [
            GroupEstimates(summary, plan, by, self.comparison_rule, threshold_errors, output) for by in self.by
        ]
        for estimates in by_grouping:
            if estimates.excluded[estimates.reference] and len(estimates.compared):
                reference_name = format_group_name(estimates.names[estimates.reference])
                raise InputError(
                    f"by {format_grouping_name(estimates.by)}, the reference {reference_name} is excluded "
                    "from comparisons. Choose another, or lower --exclude-under."
                )
        if not self.strata:
            return Estimates(overall, by_grouping, by_grouping)
        crossed = [GroupEstimates(summary, plan, by + self.strata, None, threshold_errors) for by in self.by]
        return Estimates(
            overall,
            by_grouping,
            [StandardisedEstimates(raw, [cells]) for raw, cells in zip(by_grouping, crossed, strict=True)],
        )
