"""Measures of uncertainty (Kuzucu et al. 2024) and of ensemble diversity (Schweighofer et al. 2025).

Some are ratios between two groups that are adjusted for a difference in base rates. Classes are one-vs-rest.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from evenhand._measures.base import OUTCOME_COUNT, GroupSums, MeasureEstimate, MeasureSpec, Statistic, encode_outcomes
from evenhand._measures.chunks import Chunk
from evenhand._measures.layout import Layout
from evenhand._measures.means import RowFunction, define_mean
from evenhand._measures.models import Model, ModelOutput
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._stats import jackknife
from evenhand._stats.intervals import Interval, PairEstimate, PointEstimate
from evenhand._stats.t_intervals import MeanEstimate, VarianceComponent
from evenhand._utils.arrays import FloatArray, IntArray, divide


def define_member_statistic(
    name: str, get_values: Callable[[ModelOutput], FloatArray], get_length: Callable[[Layout], int]
) -> Statistic:
    """Define the weighted sums, for each member, of the (member, row) values that `get_values` returns.

    `get_length` returns the length of the member axis, or 0 if the statistic is not needed.
    """

    def get_shape(layout: Layout, _: Model) -> tuple[int, ...] | None:
        has_uncertainty = layout.has_probabilities or layout.is_regression
        length = get_length(layout)
        return (length,) if has_uncertainty and length else None

    def add_values(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
        chunk.add_totals(sums, get_values(output))

    return Statistic(name, get_shape, add_values)


IMPURITY = define_member_statistic(
    "impurity", lambda output: output.members.impurities, lambda layout: layout.member_count
)
SQUARED_DISTANCE = define_member_statistic(
    "distance",
    lambda output: output.members.squared_distances,
    lambda layout: layout.member_count if layout.member_count > 2 else 0,
)


def jackknife_members(statistic: Statistic, sums: GroupSums) -> VarianceComponent | None:
    """Estimate the variance of the log mean of `statistic` by leaving out one member at a time.

    The result is None for one member, and for the distances of two, which are equal.
    """
    member_count, run_count = sums.layout.member_count, sums.layout.run_count
    if member_count < (3 if statistic is SQUARED_DISTANCE else 2):
        return None
    totals = sums.get_sums(statistic)  # (group, run, member)
    # Leaving out a member also moves the mean from which the distances are measured.
    leverage = member_count / (member_count - 1) if statistic is SQUARED_DISTANCE else 1
    leave_one_out_means = (totals.sum(axis=2, keepdims=True) - leverage * totals) / (member_count - 1)
    replicates = jackknife.compute_replicates(leave_one_out_means) / run_count
    relative_replicates = np.nan_to_num(divide(replicates, totals.mean(axis=(1, 2), keepdims=True)))
    df = np.full(len(sums), run_count * (member_count - 1.0))
    return VarianceComponent(relative_replicates.reshape(len(sums), -1), df, is_shared=True)


def estimate_member_variance(proxy: Statistic, sums: GroupSums, value: FloatArray) -> VarianceComponent | None:
    """Estimate the variance of `value` that comes from which members were drawn, from the relative error of `proxy`.

    It enters every gap's interval. Posterior draws approximate one distribution, so for them it also enters each
    group's own interval. The result is None if there are too few members.
    """
    relative_variance = jackknife_members(proxy, sums)
    if relative_variance is None:
        return None
    replicates = relative_variance.replicates * value[:, None]
    return replace(relative_variance, replicates=replicates, gaps_only=not sums.layout.has_posterior_draws)


def _define_uncertainty(
    name: str, description: str, get_values: RowFunction, proxy: Statistic | None = None, **overrides: Any
) -> MeasureSpec:
    """Define a mean uncertainty. Its relative variance between members is taken to be that of `proxy`."""
    define_with_defaults = partial(
        define_mean,
        better="lower",
        requirements=("probabilities", "members") if proxy is SQUARED_DISTANCE else ("probabilities",),
        extra_statistics=() if proxy is None else (proxy,),
        member_variance=None if proxy is None else partial(estimate_member_variance, proxy),
        category="uncertainty",
        denominator_name="rows",
    )
    return define_with_defaults(name, description, get_values, **overrides)


ALEATORIC = _define_uncertainty(
    "aleatoric",
    "The mean Gini impurity of the members, which reflects noise: 1 − mean ‖p_m‖²",
    lambda output: output.members.aleatoric,
    IMPURITY,
    label="aleatoric uncertainty",
)
EPISTEMIC = _define_uncertainty(
    "epistemic",
    "The variance between the members, which reflects a lack of data: mean ‖p_m − p̄‖²",
    lambda output: output.members.epistemic,
    SQUARED_DISTANCE,
    label="epistemic uncertainty",
)
PREDICTIVE = _define_uncertainty(
    "predictive",
    "Aleatoric plus epistemic uncertainty: 1 − ‖p̄‖²",
    lambda output: output.members.predictive,
    IMPURITY,
    label="predictive uncertainty",
)
ALEATORIC_ENTROPY = _define_uncertainty(
    "aleatoric_entropy", "The members' mean entropy, in nats", lambda output: output.members.entropy, IMPURITY
)
EPISTEMIC_ENTROPY = _define_uncertainty(
    "epistemic_entropy",
    "Mutual information: predictive minus aleatoric entropy",
    lambda output: output.members.epistemic_entropy,
    SQUARED_DISTANCE,
)
PREDICTIVE_ENTROPY = _define_uncertainty(
    "predictive_entropy",
    "The entropy of the mean probability",
    lambda output: output.members.ensemble.entropy,
    IMPURITY,
)
DIVERSITY = _define_uncertainty(
    "diversity",
    "The reduction in log loss from averaging the members",
    lambda output: output.members.diversity,
    SQUARED_DISTANCE,
    better=None,
    category="ensembling",
    requirements=("labels", "probabilities", "members"),
    denominator_name="labelled rows",
    per_label=True,
    tested_forms=(),
)
SELF_CONSISTENCY = define_mean(
    "self_consistency",
    "The probability that two randomly chosen members make the same decision for a row",
    lambda output: output.members.self_consistency,
    better="higher",
    # Most values are near 1 and the few low ones dominate the variance, so the estimator for signed values fits.
    signed=True,
    label="self-consistency",
    unit="share",
    category="ensembling",
    requirements=("members",),
    denominator_name="rows",
    forms=("difference", "ratio"),
    tested_forms=("difference",),
)


def _estimate_label_impurity(measure: MeasureSpec, sums: GroupSums, model: Model, _: int | None) -> MeasureEstimate:
    """Estimate the Gini impurity of each group's label distribution, without an interval."""
    label_weights = sums.weight[:, :-1].sum(axis=-1)
    base_rates = divide(label_weights, label_weights.sum(axis=1, keepdims=True))
    value = (base_rates * (1 - base_rates)).sum(axis=1)
    row_counts = sums.row_counts[:, :-1].sum(axis=1)
    return MeasureEstimate(PointEstimate(value), value[:, None, None], row_counts, [None] * len(sums))


BASE_RATE_SPREAD = MeasureSpec(
    name="base_rate_spread",
    label="spread of the base rate",
    description="The ratio of b(1 − b), summed over classes: the uncertainty ratio from base rates alone. Descriptive",
    unit="number",
    better=None,
    statistics=(),
    estimator=_estimate_label_impurity,
    category="uncertainty",
    requirements=("labels", "probabilities"),
    tested_forms=(),
    descriptive=True,
    gap_form="ratio",
    base_measures=(ALEATORIC,),
)


@dataclass
class _ManhattanDistance(PairEstimate):
    """The sum over labels of the absolute difference between two groups, without an interval."""

    # Of shape (label, group, run, member).
    values: FloatArray

    def compute_difference(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        distances = np.abs(self.values[:, i] - self.values[:, j]).sum(axis=0)
        return PointEstimate(distances.mean(axis=(1, 2))).compute_interval(alpha)


def _estimate_diversity_score(measure: MeasureSpec, sums: GroupSums, model: Model, _: int | None) -> MeasureEstimate:
    values = np.stack(
        [sums.estimate(DIVERSITY, model, label).member_values for label in range(sums.layout.class_count)]
    )
    has_empty_label = np.isnan(values).any(axis=(0, 2, 3))
    reasons = [
        Reason(ReasonCode.NO_ROWS, {"rows": "rows of some label"}) if is_undefined else None
        for is_undefined in has_empty_label
    ]
    return MeasureEstimate(_ManhattanDistance(values), np.empty(0), sums.row_counts[:, :-1].sum(axis=1), reasons)


DIVERSITY_SCORE = MeasureSpec(
    name="diversity_score",
    label="diversity score",
    description="The sum over labels of the absolute difference in diversity. Descriptive",
    unit="number",
    better=None,
    statistics=DIVERSITY.statistics,
    estimator=_estimate_diversity_score,
    category="ensembling",
    requirements=DIVERSITY.requirements,
    tested_forms=(),
    descriptive=True,
    gap_form="difference",
    base_measures=(DIVERSITY,),
)


# The log-odds of the ensemble's score are binned at -5, -4.5, ..., 5.
_SCORE_BIN_COUNT = 22
# There are many cells, so the jackknife buckets are merged to save memory. This must be a power of two.
_MERGED_BUCKET_COUNT = 32
_MAX_LOG_ODDS = np.log(9999.0)
_PAIRS_PER_BATCH = 50
_MAX_NEWTON_ITERATIONS = 12
# The ratio at equal score is undefined if the two groups' score distributions overlap less than this.
_MIN_OVERLAP = 0.05


class ScoreCells(NamedTuple):
    """Weighted sums of shape (..., class, outcome, bin), binned by the ensemble's one-vs-rest score.

    The outcome axis says whether the row's label is another class (0), is this class (1) or is missing (2).
    """

    weight: FloatArray
    log_odds: FloatArray
    score: FloatArray
    epistemic: FloatArray
    predictive: FloatArray


def _get_score_cell_shape(layout: Layout, _: Model) -> tuple[int, ...] | None:
    if not layout.has_probabilities:
        return None
    return len(ScoreCells._fields), len(layout.target_classes), OUTCOME_COUNT, _SCORE_BIN_COUNT, _MERGED_BUCKET_COUNT


def _add_score_cells(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    buckets = chunk.buckets & (_MERGED_BUCKET_COUNT - 1)
    for target_index, target in enumerate(chunk.layout.target_classes):
        score, log_odds, epistemic = output.members.get_one_vs_rest(target)
        log_odds = log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        bins = (np.ceil(2 * log_odds) + 10).clip(0, _SCORE_BIN_COUNT - 1).astype(np.int32)
        # In the order of the fields of ScoreCells.
        fields = (None, log_odds, score, epistemic, 2 * score * (1 - score))
        indices = (encode_outcomes(chunk, chunk.labels == target), bins, buckets)
        chunk.add_fields_at(sums[:, :, target_index], indices, fields)


_SCORE_CELLS = Statistic("score_cells", _get_score_cell_shape, _add_score_cells)
# Maps the leave-one-out cells of the first and second groups of some pairs to values of shape (pair, 1 + bucket).
PairStatistic = Callable[[ScoreCells, ScoreCells], FloatArray]


def _compute_leave_one_out_cells(sums: GroupSums, groups: IntArray) -> ScoreCells:
    """Return cells of shape (group, 1 + bucket, class, outcome, bin), averaged over runs.

    On the second axis, index 0 holds all the rows, and each later index leaves out one bucket.
    """
    bucket_cells = np.moveaxis(sums.get_sums(_SCORE_CELLS)[groups].mean(axis=1), (1, -1), (0, 2))
    total = bucket_cells.sum(axis=2, keepdims=True)
    return ScoreCells(*np.concatenate([total, total - bucket_cells], axis=2))


def jackknife_pair_statistic(statistic: PairStatistic, sums: GroupSums, i: IntArray, j: IntArray) -> MeanEstimate:
    """Estimate `statistic` and its jackknife variance for each pair of groups (i, j)."""
    batch_size = max(_PAIRS_PER_BATCH // len(sums.layout.target_classes), 1)
    batch_values = []
    with np.errstate(all="ignore"):
        for start in range(0, len(i), batch_size):
            batch = slice(start, start + batch_size)
            first, second = _compute_leave_one_out_cells(sums, i[batch]), _compute_leave_one_out_cells(sums, j[batch])
            batch_values.append(statistic(first, second))
    values = np.concatenate(batch_values)
    values = np.where(np.isfinite(values), values, np.nan)
    # Every run and class has the same weight in a bucket, so the first of each is used.
    bucket_weights = sums.get_sums(_SCORE_CELLS)[:, 0, 0, 0].sum(axis=(1, 2))
    occupied_buckets = (bucket_weights > 0).sum(axis=-1)
    df = np.minimum(occupied_buckets[i], occupied_buckets[j]) - 1.0
    return MeanEstimate(
        values[:, 0], [VarianceComponent(jackknife.compute_replicates(values[:, 1:]), df, is_shared=False)]
    )


def compute_log_ratio_at_equal_score(first: ScoreCells, second: ScoreCells) -> FloatArray:
    """Compute the log Mantel-Haenszel ratio of epistemic per predictive uncertainty, stratified by score bin.

    Rows are pooled over labels. The result is NaN for a pair whose scores overlap too little.
    """
    strata = (-2, -1)
    first_epistemic, second_epistemic = first.epistemic.sum(axis=-2), second.epistemic.sum(axis=-2)
    first_predictive, second_predictive = first.predictive.sum(axis=-2), second.predictive.sum(axis=-2)
    first_fraction = np.nan_to_num(first_predictive / (first_predictive + second_predictive), posinf=0, neginf=0)
    numerator = (first_epistemic * (1 - first_fraction)).sum(axis=strata)
    denominator = (second_epistemic * first_fraction).sum(axis=strata)
    smaller_total = np.minimum(first_predictive.sum(axis=strata), second_predictive.sum(axis=strata))
    overlap = (second_predictive * first_fraction).sum(axis=strata) / smaller_total
    return np.where(overlap[:, :1] > _MIN_OVERLAP, np.log(numerator / denominator), np.nan)


def _reweight_to_common_base_rate(first: ScoreCells, second: ScoreCells) -> tuple[FloatArray, list[FloatArray]]:
    """Return the mean of the two base rates, and each group's labelled cell proportions after reweighting to it."""
    cell_weights = [cells.weight[..., :2, :] for cells in (first, second)]
    label_weights = [weights.sum(axis=-1, keepdims=True) for weights in cell_weights]
    common_label_rates = np.mean([weights / weights.sum(axis=-2, keepdims=True) for weights in label_weights], axis=0)
    proportions = [
        cell_weight / label_weight * common_label_rates
        for cell_weight, label_weight in zip(cell_weights, label_weights, strict=True)
    ]
    return common_label_rates[..., 1:, :], proportions


def _compute_implied_variances(first: ScoreCells, second: ScoreCells) -> tuple[FloatArray, list[FloatArray]]:
    """Return the label's variance b(1 − b) at the common base rate b, and each group's mean q(1 − q).

    The scores q are the group's scores, shifted on the log-odds scale so that their mean is b.
    """
    base_rate, group_proportions = _reweight_to_common_base_rate(first, second)
    variances = []
    for cells, proportions in zip((first, second), group_proportions, strict=True):
        mean_log_odds = divide(cells.log_odds, cells.weight)[..., :2, :]
        log_odds = np.clip(np.nan_to_num(mean_log_odds), -10, 10)
        # Newton's method. The variance is also the derivative of the mean score with respect to the shift.
        for _ in range(_MAX_NEWTON_ITERATIONS):
            score = expit(log_odds)
            mean_score = (proportions * score).sum(axis=(-2, -1), keepdims=True)
            variance = (proportions * score * (1 - score)).sum(axis=(-2, -1), keepdims=True)
            step = np.clip((base_rate - mean_score) / variance, -1, 1)
            if not (np.abs(step) > 1e-7).any():
                break
            log_odds = log_odds + step
        variances.append(variance[..., 0, 0])
    return (base_rate * (1 - base_rate))[..., 0, 0], variances


def compute_log_ratio_at_common_base_rate(first: ScoreCells, second: ScoreCells) -> FloatArray:
    """Compute the log ratio of the groups' mean q(1 − q), with their scores q shifted to a common base rate."""
    _, variances = _compute_implied_variances(first, second)
    return _compute_log_ratio_over_classes(*variances)


def _compute_log_ratio_over_classes(first: FloatArray, second: FloatArray) -> FloatArray:
    """Compute the log ratio of two sums over classes, excluding any class that is absent from either group."""
    is_present = np.isfinite(first + second).all(axis=1, keepdims=True)
    return np.log(np.where(is_present, first, 0).sum(axis=-1) / np.where(is_present, second, 0).sum(axis=-1))


def add_member_variance(
    log_ratio: MeanEstimate, proxy: Statistic, sums: GroupSums, i: IntArray, j: IntArray
) -> MeanEstimate:
    """Add to `log_ratio` the variance due to the sampling of members, estimated from the log ratio of `proxy`."""
    member_variance = jackknife_members(proxy, sums)
    if member_variance is None:
        return log_ratio
    replicates = member_variance.replicates[i] - member_variance.replicates[j]
    component = VarianceComponent(replicates, member_variance.df[i], is_shared=False)
    return MeanEstimate(log_ratio.value, [*log_ratio.components, component])


@dataclass
class _AdjustedRatio(PairEstimate):
    """A ratio between two groups, whose interval is computed on the log scale."""

    compute_log_ratio: PairStatistic
    # The per-member statistic from which the variance between members is estimated.
    proxy: Statistic
    sums: GroupSums

    def compute_ratio(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        log_ratio = jackknife_pair_statistic(self.compute_log_ratio, self.sums, i, j)
        log_ratio = add_member_variance(log_ratio, self.proxy, self.sums, i, j)
        with np.errstate(over="ignore"):
            return Interval(*np.exp(log_ratio.compute_interval(alpha)))


def _estimate_adjusted_ratio(
    compute_log_ratio: PairStatistic,
    proxy: Statistic,
    measure: MeasureSpec,
    sums: GroupSums,
    model: Model,
    _: int | None,
) -> MeasureEstimate:
    unadjusted = sums.estimate(measure.base_measures[0])
    reasons = unadjusted.reasons
    if "labels" in measure.requirements:
        # Absent classes are excluded, so the sample size is that of the second most frequent label.
        counts_by_label = sums.count_clusters(sums.weight[:, :-1], sums.row_counts[:, :-1])
        cluster_counts = np.sort(counts_by_label, axis=1)[:, -2]
        label_reasons = sums.get_sample_size_reasons(measure, np.where(cluster_counts > 0, 0.0, np.nan), cluster_counts)
        reasons = [reason or label_reason for reason, label_reason in zip(reasons, label_reasons, strict=True)]
    return MeasureEstimate(_AdjustedRatio(compute_log_ratio, proxy, sums), np.empty(0), unadjusted.n, reasons)


EPISTEMIC_AT_EQUAL_SCORE = MeasureSpec(
    name="epistemic_at_equal_score",
    label="epistemic uncertainty at equal score",
    description="The ratio of two groups' epistemic uncertainty, stratified by score (Mantel-Haenszel)",
    unit="number",
    better="lower",
    statistics=(_SCORE_CELLS, SQUARED_DISTANCE),
    estimator=partial(_estimate_adjusted_ratio, compute_log_ratio_at_equal_score, SQUARED_DISTANCE),
    category="uncertainty",
    requirements=EPISTEMIC.requirements,
    tested_forms=("ratio",),
    gap_form="ratio",
    base_measures=(EPISTEMIC,),
)
ALEATORIC_AT_COMMON_BASE_RATE = MeasureSpec(
    name="aleatoric_at_common_base_rate",
    label="aleatoric uncertainty at a common base rate",
    description="The ratio of p̄(1 − p̄) if both groups had the mean of their base rates, and their scores were "
    "shifted to it",
    unit="number",
    better="lower",
    statistics=(_SCORE_CELLS, IMPURITY),
    estimator=partial(_estimate_adjusted_ratio, compute_log_ratio_at_common_base_rate, IMPURITY),
    category="uncertainty",
    requirements=("labels", "probabilities"),
    denominator_name="rows of some label",
    tested_forms=("ratio",),
    gap_form="ratio",
    base_measures=(ALEATORIC,),
)
