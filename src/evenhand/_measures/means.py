"""The estimator of measures that are the weighted mean of a per-row value, with Student's t intervals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from evenhand._data.classes import UNLABELLED
from evenhand._data.hashing import BUCKET_COUNT
from evenhand._measures.base import (
    MIN_CLUSTERS,
    Direction,
    GroupSums,
    MeasureEstimate,
    MeasureSpec,
    Requirement,
    Statistic,
)
from evenhand._measures.chunks import Chunk
from evenhand._measures.layout import Layout
from evenhand._measures.models import Model, ModelOutput
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._stats import jackknife
from evenhand._stats.t_intervals import (
    MAX_SKEWNESS,
    MeanEstimate,
    VarianceComponent,
    compute_between_run_component,
    estimate_skewness,
)
from evenhand._utils.arrays import FloatArray, divide

# Returns one value per row.
RowFunction = Callable[[ModelOutput], FloatArray]
# Given the sums and each group's estimate, returns the variance due to the sampling of members, if there is any.
MemberVariance = Callable[[GroupSums, FloatArray], VarianceComponent | None]

# Below this effective sample size, intervals of skewed values undercover in benchmarks/coverage.py.
MIN_EFFECTIVE_N = 25
# Below this sample size, the sample skewness is too noisy to rely on.
_MIN_N_FOR_SKEWNESS = 20


def define_sum_statistic(
    name: str, get_values: RowFunction, *, labelled_only: bool, per_label: bool = False
) -> Statistic:
    """Define the weighted sum of a per-row value in each jackknife bucket, with a label axis if `per_label`."""

    def get_shape(layout: Layout, _: Model) -> tuple[int, ...]:
        return (layout.label_axis_size, BUCKET_COUNT) if per_label else (BUCKET_COUNT,)

    def add_values(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
        values = get_values(output)
        if labelled_only and chunk.has_unlabelled_rows:
            values = np.where(chunk.is_unlabelled, 0.0, values)
        chunk.add_totals(sums, values, by_label=per_label, by_bucket=True)

    return Statistic(name, get_shape, add_values)


def compute_mean_row_terms(
    get_values: RowFunction, output: ModelOutput, *, labelled_only: bool
) -> tuple[FloatArray, FloatArray]:
    """Return each row's contribution to the numerator and to the denominator of a mean."""
    is_included = (output.rows.label_codes != UNLABELLED) | (not labelled_only)
    return np.where(is_included, get_values(output), 0.0), 1.0 * is_included


def _select_labels(measure: MeasureSpec, label: int | None = None) -> slice:
    """Return the slice of a label axis that `measure` averages over: one `label`, the labelled rows or all rows."""
    if label is not None:
        return slice(label, label + 1)
    return slice(-1) if "labels" in measure.requirements else slice(None)


@dataclass(frozen=True)
class MeanEstimator:
    """The estimator of the weighted mean of a per-row value."""

    get_values: RowFunction
    sum_statistic: Statistic
    # Whether the values can be negative.
    signed: bool
    member_variance: MemberVariance | None

    def __call__(self, measure: MeasureSpec, sums: GroupSums, model: Model, label: int | None) -> MeasureEstimate:
        labels = _select_labels(measure, label)
        totals = sums.get_sums(self.sum_statistic, model)
        if measure.per_label:
            totals = totals[:, :, labels].sum(axis=2)
        weights = sums.weight[:, labels].sum(axis=1)
        row_counts = sums.row_counts[:, labels].sum(axis=1)
        result = estimate_mean(measure, sums, totals, weights[:, None], row_counts, signed=self.signed)
        estimate = result.estimate
        assert isinstance(estimate, MeanEstimate)
        components = [self.member_variance(sums, estimate.value) if self.member_variance else None]
        if measure.category == "uncertainty" and sums.layout.run_count > 1:
            components.append(replace(compute_between_run_component(result.member_values[..., 0]), gaps_only=True))
        if measure.category == "uncertainty" and "members" in measure.requirements and components[0] is None:
            # The variance between two members is unknown, so their gaps have no interval.
            unknown = np.full((len(sums), 1), np.nan)
            components.append(VarianceComponent(unknown, result.df, is_shared=False, gaps_only=True))
            result = result.with_reasons([Reason(ReasonCode.TOO_FEW_MEMBERS)] * len(sums))
        estimate.components = [*estimate.components, *filter(None, components)]
        return result


def _average_runs(values: FloatArray) -> FloatArray:
    """Average an array of shape (group, run, ...) over runs. With one run, return a view."""
    return values[:, 0] if values.shape[1] == 1 else values.mean(axis=1)


def estimate_mean(
    measure: MeasureSpec,
    sums: GroupSums,
    totals: FloatArray,
    weights: FloatArray,
    row_counts: FloatArray,
    *,
    signed: bool,
) -> MeasureEstimate:
    """Estimate a weighted mean for each group.

    A group is not assessable if a few jackknife buckets dominate its mean or, for signed values, its variance.

    Args:
        measure: The measure being estimated.
        sums: The statistics of the grouping.
        totals: Weighted sums of the values, of shape (group, run, bucket).
        weights: Sums of the weights, which broadcast to the same shape.
        row_counts: The number of rows, of shape (group,).
        signed: Whether the values can be negative. If not, the interval is computed on the log scale.
    """
    run_values, shifts = jackknife.compute_ratio_and_shifts(totals, weights)
    value = _average_runs(run_values)
    replicates = jackknife.compute_replicates(_average_runs(shifts))
    bucket_weights = _average_runs(weights)

    contributions = np.abs(replicates) if signed else _average_runs(totals)
    effective_n = jackknife.compute_kish_size(contributions)
    occupied_buckets = (bucket_weights > 0).sum(axis=-1)
    df = np.minimum(occupied_buckets, np.where(effective_n > 0, effective_n, np.inf)) - 1.0
    components = [VarianceComponent(inflate_replicates(replicates, effective_n), df, sums.layout.clustered)]

    reasons = sums.get_sample_size_reasons(measure, value, sums.count_clusters(bucket_weights, row_counts))
    for group in np.flatnonzero(effective_n < MIN_EFFECTIVE_N):
        code = ReasonCode.LOW_EFFECTIVE_SIZE if effective_n[group] else ReasonCode.CONSTANT_VALUES
        reason = Reason(code, {"size": int(effective_n[group])})
        reasons[group] = reasons[group] or reason
    estimate = MeanEstimate(value, components, positive=not signed)
    return MeasureEstimate(
        estimate, run_values[..., None], row_counts, reasons, replicates, df, weight=bucket_weights.sum(axis=-1)
    )


def inflate_replicates(replicates: FloatArray, effective_n: FloatArray) -> FloatArray:
    """Scale up the replicates, by at most 60%, of groups whose effective sample size is near `MIN_EFFECTIVE_N`.

    This corrects a selection bias: a sample that barely reaches the minimum has often missed its largest values.
    """
    factor = 1 + 0.6 * (MIN_EFFECTIVE_N / np.maximum(effective_n, MIN_EFFECTIVE_N)) ** 4
    return replicates * factor[:, None]


def with_small_sample_correction(base_measure: MeasureSpec) -> MeasureSpec:
    """Return a copy of a mean measure that gives undersized groups a skewness-corrected interval and a verdict.

    Its verdict can be "exceeds", but not "within" if it is highly skewed or has very few rows. If it has too few rows
    to estimate its variance, the pooled variance of all the groups is used as a lower bound, provided that this has
    `MIN_CLUSTERS` degrees of freedom. With too few clusters it has no verdict, as the within-cluster variance does not
    determine the between-cluster variance.
    """

    def estimate_corrected(measure: MeasureSpec, sums: GroupSums, model: Model, label: int | None) -> MeasureEstimate:
        result = base_measure.estimator(measure, sums, model, label)
        estimate = result.estimate
        assert isinstance(estimate, MeanEstimate)
        is_undersized = np.array([reason is not None for reason in result.reasons]) & (result.n > 0)
        if not is_undersized.any():
            return result

        skewness = estimate_skewness(result.replicates)
        variance = (result.replicates**2).sum(axis=1)
        cluster_counts = sums.count_clusters(sums.weight[:, _select_labels(measure)].sum(axis=1), result.n)
        is_constant = variance <= (1e-12 * estimate.value) ** 2
        reasons = sums.get_sample_size_reasons(measure, estimate.value, cluster_counts, exact=not sums.layout.clustered)
        for group in np.flatnonzero(is_undersized):
            if reasons[group]:
                continue
            if is_constant[group]:
                reasons[group] = Reason(ReasonCode.CONSTANT_VALUES, can_exceed=True)
            elif cluster_counts[group] < _MIN_N_FOR_SKEWNESS:
                reasons[group] = Reason(
                    ReasonCode.TOO_FEW_ROWS,
                    {"minimum": _MIN_N_FOR_SKEWNESS, "rows": f"{measure.denominator_name} or clusters"},
                    can_exceed=True,
                )
            elif abs(skewness[group]) > MAX_SKEWNESS and (reason := result.reasons[group]):
                reasons[group] = replace(reason, can_exceed=True)

        # A group with one cluster has no variance to contribute.
        pooled_counts = cluster_counts[cluster_counts > 1]
        pooled_unit_variance = np.nansum(variance * cluster_counts**2) / max(pooled_counts.sum(), 1)
        min_variance = divide(pooled_unit_variance, cluster_counts)
        needs_pooling = is_undersized & (is_constant | (cluster_counts < MIN_CLUSTERS))
        # One cluster's value is a single draw from a distribution of unknown shape, which no variance bounds.
        has_too_few_df = (cluster_counts < 2) | ((pooled_counts - 1).sum() < MIN_CLUSTERS)
        for group in np.flatnonzero(needs_pooling & has_too_few_df):
            reasons[group] = (reason := reasons[group]) and replace(reason, can_exceed=False)
        extra_variance = np.where(needs_pooling, np.maximum(min_variance - variance, 0), 0)
        sampling, *other_components = estimate.components
        components = [
            # Undersized groups use their uninflated replicates.
            replace(sampling, replicates=np.where(is_undersized[:, None], result.replicates, sampling.replicates)),
            VarianceComponent(np.sqrt(extra_variance)[:, None], np.maximum(sampling.df, MIN_CLUSTERS), is_shared=False),
            *other_components,
        ]
        estimate = replace(estimate, components=components, skewness=np.where(is_undersized, skewness, np.nan))
        return replace(result, estimate=estimate, reasons=reasons)

    return replace(base_measure, estimator=estimate_corrected)


def with_standardised_difference(base_measure: MeasureSpec, get_outcome: RowFunction | None = None) -> MeasureSpec:
    """Return a copy of a mean measure whose difference can be divided by a standard deviation over all groups.

    That is the standard deviation of `get_outcome` if it is given, and of the measure's per-row values otherwise.
    """
    base_estimator = base_measure.estimator
    assert isinstance(base_estimator, MeanEstimator)
    get_values = get_outcome or base_estimator.get_values
    labelled_only = "labels" in base_measure.requirements
    value_sum = base_estimator.sum_statistic
    if get_outcome is not None:
        value_sum = define_sum_statistic(f"{base_measure.name}_outcome", get_values, labelled_only=labelled_only)
    square_sum = define_sum_statistic(
        f"{base_measure.name}_squares", lambda output: get_values(output) ** 2, labelled_only=labelled_only
    )

    def estimate_with_std(measure: MeasureSpec, sums: GroupSums, model: Model, label: int | None) -> MeasureEstimate:
        weights = sums.weight[:, _select_labels(base_measure)].sum(axis=(0, 1))
        mean, mean_shifts = jackknife.compute_ratio_and_shifts(
            sums.get_sums(value_sum, model).sum(axis=0).mean(axis=0), weights
        )
        mean_square, square_shifts = jackknife.compute_ratio_and_shifts(
            sums.get_sums(square_sum, model).sum(axis=0).mean(axis=0), weights
        )
        variance = np.maximum(mean_square - mean**2, 0)
        # Delta method: the relative error of the standard deviation is half that of the variance.
        variance_replicates = jackknife.compute_replicates(square_shifts - 2 * mean * mean_shifts)
        relative_errors = np.nan_to_num(divide(variance_replicates, 2 * variance), posinf=0, neginf=0)
        result = base_estimator(measure, sums, model, label)
        assert isinstance(result.estimate, MeanEstimate)
        result.estimate.deviation = float(np.sqrt(variance)), float((relative_errors**2).sum())
        return result

    return replace(
        base_measure,
        estimator=estimate_with_std,
        statistics=(*base_measure.statistics, value_sum, square_sum),
        forms=(*base_measure.forms, "standardised_difference"),
    )


def define_mean(
    name: str,
    description: str,
    get_values: RowFunction,
    *,
    better: Direction | None,
    requirements: tuple[Requirement, ...] = ("labels",),
    signed: bool = False,
    per_label: bool = False,
    extra_statistics: tuple[Statistic, ...] = (),
    member_variance: MemberVariance | None = None,
    **overrides: Any,
) -> MeasureSpec:
    """Define a measure that is the weighted mean of a per-row value.

    Args:
        name: The measure's name in tables and checks.
        description: Its one-line definition.
        get_values: Returns each row's value.
        better: The direction in which a group is better off, if any.
        requirements: What the predictions must provide. Without "labels", unlabelled rows are included.
        signed: Whether the values can be negative. By default, a signed mean has no ratio form and no tolerance.
        per_label: Whether the mean is also reported within each true label.
        extra_statistics: Statistics to accumulate in addition to the sum of the values.
        member_variance: Returns the variance due to the sampling of members.
        **overrides: Other fields of `MeasureSpec`.
    """
    labelled_only = "labels" in requirements
    sum_statistic = define_sum_statistic(name, get_values, labelled_only=labelled_only, per_label=per_label)
    spec = MeasureSpec(
        name=name,
        label=name.replace("_", " "),
        description=description,
        unit="number",
        better=better,
        statistics=(sum_statistic, *extra_statistics),
        estimator=MeanEstimator(get_values, sum_statistic, signed, member_variance),
        row_terms=partial(compute_mean_row_terms, get_values, labelled_only=labelled_only),
        requirements=requirements,
        forms=("difference",) if signed else ("difference", "ratio"),
        tested_forms=() if signed else ("ratio",),
        per_label=per_label,
    )
    return replace(spec, **overrides)
