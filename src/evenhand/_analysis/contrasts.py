"""Estimate the paired change between two models on the same rows: the gain from ensembling, or a policy's effect."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from evenhand._analysis.verdicts import disallow_exceeds_verdict
from evenhand._data.hashing import BUCKET_COUNT
from evenhand._measures.base import GroupSums, MeasureEstimate, MeasureSpec
from evenhand._measures.models import ENSEMBLE, MEMBERS, Model
from evenhand._measures.rates import RateEstimator
from evenhand._measures.reasons import ReasonCode, select_most_restrictive
from evenhand._stats import jackknife
from evenhand._stats.t_intervals import (
    MeanEstimate,
    VarianceComponent,
    compute_between_run_component,
    estimate_skewness,
)
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide

# Few decisions differ between models and a sample may have none, so the variance adds one pseudo-flip each way.
PRIOR_FLIPS = 2


def estimate_paired_sum(
    value: FloatArray,
    terms: Sequence[FloatArray],
    df: FloatArray,
    flip_effect: FloatArray | None,
    extra_components: Sequence[VarianceComponent],
    *,
    is_shared: bool,
    skewed_groups: BoolArray | None = None,
) -> MeanEstimate:
    """Estimate a sum of terms on the same rows. The terms share jackknife buckets, so their replicates add.

    Args:
        value: The sum, of shape (n_groups,).
        terms: The replicates of each term, of shape (n_groups, n_buckets).
        df: The degrees of freedom of each group.
        flip_effect: The change in the sum from one changed decision, if it depends on decisions.
        extra_components: Other variance components, such as that between runs.
        is_shared: Whether the errors of two groups can be correlated.
        skewed_groups: A mask of the groups whose intervals are corrected for skewness.
    """
    terms = [np.where(np.isinf(term), np.nan, term) for term in terms]
    if all(term.shape[1] == BUCKET_COUNT for term in terms):
        components = [VarianceComponent(np.sum(terms, axis=0), df, is_shared)]
    else:
        # Streamed ranking measures have no buckets to pair, so their standard errors are added: the worst case.
        error = np.sum([np.linalg.norm(term, axis=1, keepdims=True) for term in terms], axis=0)
        components = [VarianceComponent(error, df, is_shared=False)]
    if flip_effect is not None:
        components.append(
            VarianceComponent(
                np.sqrt(PRIOR_FLIPS) * flip_effect[:, None], np.full(len(flip_effect), np.inf), is_shared=False
            )
        )
    skewness = (
        None if skewed_groups is None else np.where(skewed_groups, estimate_skewness(components[0].replicates), np.nan)
    )
    return MeanEstimate(value, [*components, *extra_components], skewness=skewness)


def find_skewed_groups(*estimates: MeasureEstimate) -> BoolArray | None:
    """Return a mask of the groups that any of `estimates` corrects for skewness, or None if none has a skewness."""
    candidates = [getattr(estimate.estimate.base, "skewness", None) for estimate in estimates]
    skewnesses = [skewness for skewness in candidates if skewness is not None]
    return np.logical_or.reduce(~np.isnan(skewnesses)) if skewnesses else None


def estimate_paired_change(after: MeasureEstimate, before: MeasureEstimate, *, clustered: bool) -> MeasureEstimate:
    """Estimate `after` minus `before`, including the variance between runs if there are several."""
    run_changes = after.member_values.mean(axis=2) - before.member_values.mean(axis=2)
    run_changes = np.where(np.abs(run_changes) < 1e-14, 0.0, run_changes)
    flip_effect = None if after.effective_n is None else divide(1, after.effective_n)
    run_components = [compute_between_run_component(run_changes)] if run_changes.shape[1] > 1 else []
    estimate = estimate_paired_sum(
        run_changes.mean(axis=1),
        [after.replicates, -before.replicates],
        after.df,
        flip_effect,
        run_components,
        is_shared=clustered,
        skewed_groups=find_skewed_groups(after, before),
    )
    # A change has no exact confidence limits, so an undersized group cannot get the verdict "exceeds" either.
    reasons = [
        disallow_exceeds_verdict(reason)
        for reason in map(select_most_restrictive, after.reasons, before.reasons, strict=True)
    ]
    replicates = estimate.components[0].replicates
    return replace(
        after, estimate=estimate, member_values=run_changes[..., None], reasons=reasons, replicates=replicates
    )


def estimate_model_change(
    sums: GroupSums, measure: MeasureSpec, target: int | None, after: Model = ENSEMBLE, before: Model = MEMBERS
) -> MeasureEstimate:
    """Estimate each group's change in `measure` from the model `before` to the model `after`."""
    new, old = sums.estimate(measure, after, target), sums.estimate(measure, before, target)
    change = estimate_paired_change(new, old, clustered=sums.layout.clustered)
    if measure.benefit_skew_proxy is not None:
        skew_reasons = [
            None if reason and reason.code is ReasonCode.TOO_FEW_MEMBERS else reason
            for reason in sums.estimate(measure.benefit_skew_proxy).reasons
        ]
        change.reasons = [
            reason or skew_reason for reason, skew_reason in zip(change.reasons, skew_reasons, strict=True)
        ]
    return change


def estimate_mean_gap_change(
    sums: GroupSums, parts: Sequence[MeasureSpec], target: int, i: IntArray, j: IntArray
) -> tuple[MeanEstimate, FloatArray]:
    """Estimate the change, from the members to the ensemble, in the mean absolute gap of several rates.

    The jackknife is applied to that statistic itself, for the pairs of groups (i, j).

    Returns:
        The change, and the mean absolute gaps, of shape (2, n_pairs, n_runs): the members' and then the ensemble's.
    """
    absolute_gaps, leave_one_out = np.zeros((2, len(i), sums.layout.run_count)), np.zeros((2, len(i), BUCKET_COUNT))
    for part in parts:
        assert isinstance(part.estimator, RateEstimator)
        for model_index, model in enumerate((MEMBERS, ENSEMBLE)):
            values, shifts = (
                sums.estimate(part, model, target).member_values,
                part.estimator.compute_shifts(sums, model, target),
            )
            gaps = values[i] - values[j]
            absolute_gaps[model_index] += np.abs(gaps).mean(axis=2) / len(parts)
            leave_one_out[model_index] += np.abs(gaps[..., None] + shifts[i] - shifts[j]).mean(axis=(1, 2)) / len(parts)
    rates = [sums.estimate(part, ENSEMBLE, target) for part in parts]
    effective_sizes = np.column_stack(
        [rate.effective_n[side] for rate in rates for side in (i, j) if rate.effective_n is not None]
    )
    df = np.min([rate.df[side] for rate in rates for side in (i, j)], axis=0)
    components = [
        VarianceComponent(jackknife.compute_replicates(leave_one_out[1] - leave_one_out[0]), df, is_shared=False),
        VarianceComponent(
            divide(np.sqrt(PRIOR_FLIPS) / len(parts), effective_sizes), np.full(len(i), np.inf), is_shared=False
        ),
    ]
    if sums.layout.run_count > 1:
        components.append(compute_between_run_component(absolute_gaps[1] - absolute_gaps[0]))
    return MeanEstimate((absolute_gaps[1] - absolute_gaps[0]).mean(axis=1), components), absolute_gaps
