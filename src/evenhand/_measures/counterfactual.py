"""Counterfactual pairs: matching each row with the reference group's row, and the measures of their difference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Any

import numpy as np
from scipy.special import entr

from evenhand._data.classes import UNLABELLED
from evenhand._data.groups import Group, Grouping
from evenhand._data.hashing import BUCKET_COUNT, hash_ids
from evenhand._data.rows import Rows
from evenhand._data.scored_rows import ScoredRows
from evenhand._measures.base import MAX_WEIGHT, GroupSums, MeasureEstimate, MeasureSpec, Statistic
from evenhand._measures.chunks import Chunk
from evenhand._measures.models import Model, ModelOutput
from evenhand._measures.rates import estimate_proportion
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._measures.tasks import get_classification_outputs
from evenhand._stats import jackknife
from evenhand._stats.intervals import Estimate, Interval, compute_critical_value
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide

NO_COUNTERFACTUAL = -1


class PairTerm(IntEnum):
    """The per-row values that compare a row with its counterfactual. For an unmatched row, all but the first are 0."""

    UNMATCHED = 0
    MATCHED = auto()
    # The row is in the reference group, so it is its own counterfactual.
    REFERENCE = auto()
    # The number of pairs in the row's cluster.
    CLUSTER_SIZE = auto()
    # The two decisions differ.
    FLIPPED = auto()
    # Only the row (GAINED) or only its counterfactual (LOST) receives the favourable decision.
    GAINED = auto()
    LOST = auto()
    # Only the row's decision is correct, or only the row's decision is incorrect.
    ONLY_CORRECT = auto()
    ONLY_INCORRECT = auto()
    # Both rows have a label.
    LABELLED = auto()
    # One minus the pair's UCerF (uncertainty-aware fairness) score.
    DESIRABILITY_GAP = auto()
    # The probability that two different members disagree on the same row.
    SAMPLING_FLIPS = auto()
    # The probability that they disagree across the two rows, minus SAMPLING_FLIPS.
    EXCESS_FLIPS = auto()


def encode_pairs(rows: Rows) -> IntArray:
    """Return each row's pair id as an integer code."""
    assert rows.pairs is not None
    return np.unique(hash_ids(rows.pairs), return_inverse=True)[1]


def match_counterfactuals(rows: Rows, by: Grouping, reference: Group) -> IntArray:
    """Return the index of each row's counterfactual.

    The index is `NO_COUNTERFACTUAL` unless the row's pair has exactly one row of the `reference` group and exactly one
    of the row's group.
    """
    pair_codes = encode_pairs(rows)
    group_codes, groups = rows.get_group_codes(by)
    _, cell_codes, cell_sizes = np.unique(
        pair_codes * len(groups) + group_codes, return_inverse=True, return_counts=True
    )
    is_unique = cell_sizes[cell_codes] == 1
    reference_row_by_pair = np.full(len(rows), NO_COUNTERFACTUAL)
    if reference in groups:
        reference_rows = np.flatnonzero(is_unique & (group_codes == groups.index(reference)))
        reference_row_by_pair[pair_codes[reference_rows]] = reference_rows
    return np.where(is_unique, reference_row_by_pair[pair_codes], NO_COUNTERFACTUAL)


def compute_class_probabilities(data: ScoredRows, run: int) -> FloatArray:
    """Return the ensemble's probabilities, of shape (row, class)."""
    mean = data.ensemble.scores[run].mean(axis=0, dtype=np.float64)
    return np.column_stack([1 - mean, mean]) if mean.ndim == 1 else mean


def compute_pair_terms(data: ScoredRows, counterfactuals: IntArray, favourable: int | None) -> FloatArray:
    """Compute every `PairTerm` of every row, averaged over runs, as an array of shape (row, term).

    Args:
        data: The rows and their scores.
        counterfactuals: The index of each row's counterfactual, from `match_counterfactuals`.
        favourable: The index of the favourable class, if it is known.
    """
    run_terms = [_compute_run_terms(data, run, counterfactuals, favourable) for run in range(data.ensemble.run_count)]
    terms = np.mean(run_terms, axis=0)
    _, cluster_codes = np.unique(data.rows.compute_hashes(), return_inverse=True)
    _, first_row_by_pair = np.unique(encode_pairs(data.rows), return_index=True)
    pairs_per_cluster = np.bincount(cluster_codes[first_row_by_pair], minlength=len(data))
    terms[:, PairTerm.CLUSTER_SIZE] = pairs_per_cluster[cluster_codes]
    terms[counterfactuals == NO_COUNTERFACTUAL] = np.eye(len(PairTerm))[PairTerm.UNMATCHED]
    return np.asarray(terms)


def _compute_run_terms(data: ScoredRows, run: int, counterfactuals: IntArray, favourable: int | None) -> FloatArray:
    outputs, labels = get_classification_outputs(data, run), data.rows.label_codes
    decisions = outputs.ensemble.decisions[0]
    is_favourable = decisions == favourable
    is_correct = decisions == labels
    both_labelled = (labels != UNLABELLED) & (labels[counterfactuals] != UNLABELLED)

    terms = np.zeros((len(data), len(PairTerm)))
    terms[:, PairTerm.MATCHED] = 1
    terms[:, PairTerm.REFERENCE] = counterfactuals == np.arange(len(data))
    terms[:, PairTerm.FLIPPED] = decisions != decisions[counterfactuals]
    terms[:, PairTerm.GAINED] = is_favourable & ~is_favourable[counterfactuals]
    terms[:, PairTerm.LOST] = ~is_favourable & is_favourable[counterfactuals]
    terms[:, PairTerm.LABELLED] = both_labelled
    terms[:, PairTerm.ONLY_CORRECT] = both_labelled & is_correct & ~is_correct[counterfactuals]
    terms[:, PairTerm.ONLY_INCORRECT] = both_labelled & ~is_correct & is_correct[counterfactuals]
    if data.ensemble.has_probabilities:
        probabilities = compute_class_probabilities(data, run)
        class_count = probabilities.shape[1]
        perplexity = np.exp(entr(probabilities).sum(axis=1))
        # Desirability runs from -1 (certain and incorrect) through 0 (uniform) to 1 (certain and correct).
        desirability = np.where(is_correct, 1, -1) * (class_count - perplexity) / (class_count - 1)
        terms[:, PairTerm.DESIRABILITY_GAP] = both_labelled * np.abs(desirability - desirability[counterfactuals]) / 2
    if data.ensemble.member_count > 1:
        sampling_flips, excess_flips = _compute_member_disagreement(outputs.decisions, counterfactuals)
        terms[:, PairTerm.SAMPLING_FLIPS] = sampling_flips
        terms[:, PairTerm.EXCESS_FLIPS] = excess_flips
    return terms


def _compute_member_disagreement(votes: IntArray, counterfactuals: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return the probability that two members disagree on one row of a pair, and the excess across its two rows.

    `votes` has shape (member, row). No member is compared with itself, so the excess is unbiased whether the members
    are independent samples or prompts that both rows share.
    """
    member_count = len(votes)
    vote_counts = np.array([(votes == class_index).sum(axis=0) for class_index in np.unique(votes)])
    row_agreements = (vote_counts * (vote_counts - 1)).sum(axis=0)
    within_row_agreements = (row_agreements + row_agreements[counterfactuals]) / 2
    self_agreements = (votes == votes[:, counterfactuals]).sum(axis=0)
    cross_row_agreements = (vote_counts * vote_counts[:, counterfactuals]).sum(axis=0) - self_agreements
    comparison_count = member_count * (member_count - 1)
    sampling_flips = 1 - within_row_agreements / comparison_count
    excess_flips = (within_row_agreements - cross_row_agreements) / comparison_count
    return sampling_flips, excess_flips


def _add_pair_terms(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    terms = output.rows.counterfactual_terms  # (row, grouping, term)
    assert terms is not None
    for grouping, grouping_terms in enumerate(terms.transpose(1, 2, 0)):
        for index, rows in enumerate((chunk, chunk.unweighted)):
            rows.add_totals(sums[:, grouping, :, index], grouping_terms, by_bucket=True)


# The axis of length 2 holds the weighted sums, and then the unweighted sums.
_PAIR_TERM_SUMS = Statistic(
    "twin_sums",
    lambda layout, _: (len(layout.paired_by), len(PairTerm), 2, BUCKET_COUNT),
    _add_pair_terms,
    per_model=False,
)


def get_pair_term_sums(sums: GroupSums) -> tuple[FloatArray, FloatArray]:
    """Return the weighted (term, group, bucket) sums and the unweighted (term, group) sums of every `PairTerm`.

    Both are 0 if the rows are not paired in this grouping.
    """
    all_groupings = sums.get_sums(_PAIR_TERM_SUMS)
    if sums.by in sums.layout.paired_by:
        term_sums = all_groupings[:, sums.layout.paired_by.index(sums.by)]
    else:
        term_sums = 0 * all_groupings[:, 0]
    return term_sums[:, :, 0].swapaxes(0, 1), term_sums[:, :, 1].sum(axis=-1).T


@dataclass
class _BoundedMean(Estimate):
    """The mean of values in [-1, 1]. Like Wilson's, its interval has a positive width even if the variance is 0."""

    value: FloatArray
    variance: FloatArray
    effective_n: FloatArray
    df: FloatArray

    def compute_interval(self, alpha: float) -> Interval:
        critical_value = compute_critical_value(alpha, np.maximum(self.df, 1))
        # This allows for extreme values that the sample may have missed.
        correction = divide(critical_value**2, 2 * self.effective_n)
        half_width = np.sqrt(critical_value**2 * self.variance + correction**2)
        return Interval(self.value, self.value - half_width, self.value + half_width + correction)


class _CounterfactualEstimate(Estimate):
    """A monotonic transform of a mean in [0, 1]. For the reference group, that mean is exactly 0."""

    def __init__(self, mean: Estimate, is_reference: BoolArray, transform: Callable[[FloatArray], FloatArray]) -> None:
        self._mean = mean
        self._is_reference = is_reference
        self._transform = transform
        self.value = transform(np.where(is_reference, 0, mean.value))

    def compute_interval(self, alpha: float) -> Interval:
        mean_limits = np.clip(self._mean.compute_interval(alpha)[1:], 0, 1)
        limits = self._transform(np.where(self._is_reference, 0, mean_limits))
        return Interval(self.value, limits.min(axis=0), limits.max(axis=0))


def _estimate_bounded_mean(
    measure: MeasureSpec, sums: GroupSums, numerator: FloatArray, denominator: FloatArray, row_counts: FloatArray
) -> MeasureEstimate:
    """Estimate the mean of a term in [-1, 1] from sums of shape (group, bucket)."""
    value, shifts = jackknife.compute_ratio_and_shifts(numerator, denominator)
    replicates = jackknife.compute_replicates(shifts)
    df = (denominator > 0).sum(axis=1) - 1.0
    # Unequal weights, and pairs that share a cluster, reduce the effective sample size.
    _, counts = get_pair_term_sums(sums)
    effective_n = row_counts * divide(
        counts[PairTerm.MATCHED], np.maximum(counts[PairTerm.CLUSTER_SIZE], counts[PairTerm.MATCHED])
    )
    if sums.layout.weighted:
        effective_n = np.minimum(effective_n, divide(denominator.sum(axis=1), sums.get_sums(MAX_WEIGHT)))
    estimate = _BoundedMean(value, (replicates**2).sum(axis=1), effective_n, df)
    reasons = sums.get_sample_size_reasons(measure, value, sums.count_clusters(denominator, row_counts))
    return MeasureEstimate(estimate, value[:, None, None], row_counts, reasons, replicates, df, effective_n)


def _estimate_pair_proportion(
    measure: MeasureSpec, sums: GroupSums, numerator: FloatArray, denominator: FloatArray, row_counts: FloatArray
) -> MeasureEstimate:
    """Estimate the mean of an indicator term from sums of shape (group, bucket)."""
    return estimate_proportion(measure, sums, numerator[:, None, None], denominator[:, None, None], row_counts)


def _get_pair_reasons(sums: GroupSums, counts: FloatArray, reasons: list[Reason | None]) -> list[Reason | None]:
    """Return why each group has no verdict, from its (term, group) counts. The reference's own value is exact."""
    if sums.by not in sums.layout.paired_by:
        return [Reason(ReasonCode.NOT_PAIRED)] * len(sums)
    reasons = list(reasons)
    for group in np.flatnonzero((counts[PairTerm.UNMATCHED] > 0) & (counts[PairTerm.MATCHED] == 0)):
        reasons[group] = Reason(ReasonCode.NO_COUNTERFACTUALS)
    return [
        None if is_reference else reason
        for is_reference, reason in zip(counts[PairTerm.REFERENCE] > 0, reasons, strict=True)
    ]


def _compute_incomplete_fractions(counts: FloatArray, is_unknown: BoolArray) -> FloatArray:
    """Return the fraction of each group's pairs that lack its row or the reference's, from (term, group) counts.

    If every pair has the same number of variants, a group that only some pairs have is absent by design. A row whose
    group is unknown is no variant.
    """
    pair_count = counts[PairTerm.REFERENCE].sum()
    unfilled_count = -counts[PairTerm.MATCHED, ~is_unknown].sum() % max(pair_count, 1)
    absent: FloatArray = np.maximum(pair_count - counts[PairTerm.MATCHED], 0)
    absent = np.minimum(absent, unfilled_count)
    incomplete = counts[PairTerm.UNMATCHED] + absent
    fractions = np.nan_to_num(divide(incomplete, incomplete + counts[PairTerm.MATCHED]))
    return np.where(counts[PairTerm.REFERENCE] > 0, 0, fractions)


def _define_pair_measure(
    name: str,
    description: str,
    *,
    numerator: PairTerm,
    denominator: PairTerm,
    estimate_ratio: Callable[..., MeasureEstimate],
    transform: Callable[[FloatArray], FloatArray],
    **overrides: Any,
) -> MeasureSpec:
    """Define a monotonic `transform` of the mean of the `numerator` term, over the rows where `denominator` is 1."""

    def estimate_measure(measure: MeasureSpec, sums: GroupSums, *_: Model | int | None) -> MeasureEstimate:
        totals, counts = get_pair_term_sums(sums)
        result = estimate_ratio(measure, sums, totals[numerator], totals[denominator], counts[denominator])
        assert result.effective_n is not None
        is_reference = counts[PairTerm.REFERENCE] > 0
        estimate = _CounterfactualEstimate(result.estimate, is_reference, transform)
        slope_sign = np.sign(transform(np.array(1.0)) - transform(np.array(0.0)))
        return replace(
            result,
            estimate=estimate,
            member_values=estimate.value[:, None, None],
            reasons=_get_pair_reasons(sums, counts, result.reasons),
            incomplete_fraction=_compute_incomplete_fractions(counts, sums.unknown),
            replicates=slope_sign * result.replicates,
            effective_n=np.where(is_reference, np.inf, result.effective_n),
        )

    spec = MeasureSpec(
        name=name,
        label=name.replace("_", " "),
        description=description,
        unit="share",
        better=None,
        statistics=(_PAIR_TERM_SUMS,),
        estimator=estimate_measure,
        requirements=(),
        denominator_name="rows with a counterfactual",
        forms=("difference",),
        tested_forms=("difference",),
        requires_pairs=True,
    )
    return replace(spec, **overrides)


FLIP_RATE = _define_pair_measure(
    "flip_rate",
    "With pairs: the proportion of rows whose decision differs from their counterfactual's in the reference group",
    numerator=PairTerm.FLIPPED,
    denominator=PairTerm.MATCHED,
    estimate_ratio=_estimate_pair_proportion,
    transform=lambda mean: mean,
)
UCERF = _define_pair_measure(
    "ucerf",
    "With pairs: 1 minus half a pair's absolute difference in certainty, which is negated for an incorrect decision",
    numerator=PairTerm.DESIRABILITY_GAP,
    denominator=PairTerm.LABELLED,
    estimate_ratio=_estimate_bounded_mean,
    transform=lambda mean: 1 - mean,
    label="UCerF",
    unit="number",
    requirements=("labels", "probabilities"),
    denominator_name="labelled rows with a counterfactual",
    tested_forms=(),
)
ANSWER_SHIFT = _define_pair_measure(
    "answer_shift",
    "With pairs and several samples per row: the root mean square within-pair difference in decision probability",
    numerator=PairTerm.EXCESS_FLIPS,
    denominator=PairTerm.MATCHED,
    estimate_ratio=_estimate_bounded_mean,
    transform=lambda mean: np.sqrt(np.maximum(mean, 0)),
    requirements=("members",),
)
PAIR_MEASURES = (FLIP_RATE, UCERF, ANSWER_SHIFT)
