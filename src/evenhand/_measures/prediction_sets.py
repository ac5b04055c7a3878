"""Measures of prediction sets and prediction intervals: coverage and size."""

from dataclasses import replace
from functools import partial
from typing import Any

from evenhand._measures.base import GroupSums, MeasureEstimate, MeasureSpec
from evenhand._measures.means import RowFunction, compute_mean_row_terms, define_mean, define_sum_statistic
from evenhand._measures.models import Model
from evenhand._measures.rates import estimate_proportion


def define_coverage(name: str, description: str, is_covered: RowFunction, **overrides: Any) -> MeasureSpec:
    """Define the proportion of labelled rows for which `is_covered` is true. `overrides` are `MeasureSpec` fields."""
    covered_weight = define_sum_statistic(name, is_covered, labelled_only=True, per_label=True)

    def estimate_coverage(measure: MeasureSpec, sums: GroupSums, model: Model, label: int | None) -> MeasureEstimate:
        labels = slice(-1) if label is None else slice(label, label + 1)
        numerator = sums.get_sums(covered_weight, model)[:, :, None, labels].sum(axis=3)
        denominator = sums.weight[:, None, None, labels].sum(axis=3)
        return estimate_proportion(measure, sums, numerator, denominator, sums.row_counts[:, labels].sum(axis=1))

    spec = MeasureSpec(
        name=name,
        label=name.replace("_", " "),
        description=description,
        unit="share",
        better="higher",
        statistics=(covered_weight,),
        estimator=estimate_coverage,
        row_terms=partial(compute_mean_row_terms, is_covered, labelled_only=True),
    )
    return replace(spec, **overrides)


SET_COVERAGE = define_coverage(
    "set_coverage",
    "With an equal-coverage policy: the proportion of prediction sets that contain the true label",
    lambda output: output.coverage_and_size[0],
    requires_sets=True,
    per_label=True,
)
SET_SIZE = define_mean(
    "set_size",
    "With an equal-coverage policy: the mean number of classes in a set, or the mean width of an interval",
    lambda output: output.coverage_and_size[1],
    better="lower",
    requires_sets=True,
    requirements=(),
    denominator_name="rows",
)
