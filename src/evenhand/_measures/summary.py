"""`Summary`, which holds every mergeable statistic that an audit needs, and the functions that compute it from rows."""

import copy
import hashlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np

from evenhand._data.classes import ClassValue
from evenhand._data.decisions import ConfidenceRanges
from evenhand._data.groups import Grouping
from evenhand._data.hashing import apply_splitmix64
from evenhand._data.scored_rows import MemberKind, ScoredRows
from evenhand._measures.accumulator import (
    Accumulator,
    Plan,
    accumulate_rows,
    check_accumulator_memory,
    choose_covering_groupings,
    drop_unused_columns,
)
from evenhand._measures.layout import Layout
from evenhand._measures.ranking import RankStatistics
from evenhand._measures.ranking_statistics import (
    ScoreBins,
    compute_ranks,
    compute_ranks_from_histograms,
    compute_score_histograms,
    get_histogram_shape,
)
from evenhand._utils.arrays import BoolArray, FloatArray, divide

# Statistics that need only a sample use about this many evenly spaced rows.
_SCORE_SAMPLE_SIZE = 10_000


@dataclass(frozen=True)
class ScoreSummary:
    """Summary statistics of an ensemble's scores. Summaries of partitions are merged with `+`.

    Attributes:
        projections: A random projection of each member's scores, which is equal only for identical members.
        min_score: The minimum probability in the first run, or -inf if the scores are not probabilities.
        has_only_votes: Whether every probability is 0 or 1, so aleatoric and epistemic uncertainty are inseparable.
        moments: With two classes, the weighted sums of 1, the score and its square, of shape (3, 1 + n_members): for
            the first run's ensemble mean, followed by its members. Otherwise of shape (3, 0).
    """

    projections: FloatArray
    min_score: float
    has_only_votes: bool
    moments: FloatArray

    @classmethod
    def from_rows(cls, data: ScoredRows) -> ScoreSummary:
        """Summarize the scores of one partition."""
        scores, weights = data.ensemble.scores, data.rows.weights
        stride = max(len(data) // _SCORE_SAMPLE_SIZE, 1)
        sample = np.ascontiguousarray(scores[:, :, ::stride], dtype=np.float64)
        projections = _project_members(sample, data)
        if stride > 1 and len(np.unique(projections)) < len(projections):
            # Members that are identical in the sample may differ in other rows.
            projections = _project_members(scores, data)
        moments = np.zeros((3, 0))
        if not data.ensemble.has_probabilities:
            return cls(projections, -np.inf, False, moments)

        if weights is not None and not weights.all():
            scores = scores[:, :, weights > 0]
        # The first 100 rows usually avoid a pass over all rows.
        is_binary = not (_has_fractional_values(scores[:, :, :100]) or _has_fractional_values(scores))
        if data.ensemble.is_binary:
            model_scores = np.vstack([sample[0].mean(axis=0), sample[0]])
            sample_weights = stride * (np.ones(model_scores.shape[1]) if weights is None else weights[::stride])
            moments = np.array([np.einsum("mr,r->m", model_scores**power, sample_weights) for power in range(3)])
        return cls(projections, float(scores[0].min(initial=np.inf)), is_binary, moments)

    def __add__(self, other: ScoreSummary) -> ScoreSummary:
        return ScoreSummary(
            self.projections + other.projections,
            min(self.min_score, other.min_score),
            self.has_only_votes and other.has_only_votes,
            self.moments + other.moments,
        )

    @property
    def has_distinct_members(self) -> bool:
        """Whether at least two members have different scores."""
        return not np.allclose(self.projections, self.projections[0], rtol=1e-13, atol=0)

    @property
    def variances(self) -> FloatArray:
        """The variance over rows of the ensemble mean, followed by that of each member."""
        mean, mean_square = divide(self.moments[1:], self.moments[0])
        return np.asarray(mean_square - mean**2)


def _has_fractional_values(probabilities: FloatArray) -> bool:
    return bool(((probabilities > 0) & (probabilities < 1)).any())


def _project_members(scores: FloatArray, data: ScoredRows) -> FloatArray:
    """Project each member's `scores` onto a pseudorandom vector that depends on the partition's row offset."""
    member_scores = scores.reshape(len(data.ensemble.member_names), -1)
    member_count, score_count = member_scores.shape
    offset = data.rows.first_row * data.ensemble.scores_per_row // member_count
    direction = apply_splitmix64(np.arange(offset, offset + score_count, dtype=np.uint64)).view(np.int64) / 2.0**63
    return np.asarray(np.einsum("mr,r->m", member_scores, direction))


# With fewer distinct predictions than this, members can be consistently ordered by coincidence.
MIN_DISTINCT_PREDICTIONS = 30
# Members that cross usually do so within this many rows, which avoids a pass over all rows.
_EARLY_EXIT_ROW_COUNT = 100


@dataclass(frozen=True)
class MemberOrder:
    """The order of the first run's members, if their predictions have the same order in every row.

    A row's range extends from its lowest member's prediction to its highest member's.

    Attributes:
        is_above: A mask of shape (n_members, n_members): whether member i exceeds member j in any row.
        midpoints: The smallest distinct midpoints of the non-empty ranges, up to `MIN_DISTINCT_PREDICTIONS` of them.
        sums: Six sums over the rows: of 1, the range's midpoint, its square, the range's width, whether the row has a
            label, and whether the range contains that label.
    """

    is_above: BoolArray
    midpoints: FloatArray
    sums: FloatArray

    @classmethod
    def from_rows(cls, data: ScoredRows) -> MemberOrder | None:
        """Compute the order, or return None if `data` is not a regression ensemble or if two members cross."""
        if data.ensemble.scale != "value" or data.ensemble.member_count < 2:
            return None
        scores = data.ensemble.scores[0]
        order = np.argsort(scores.sum(axis=1, dtype=np.float64))
        for stop in (_EARLY_EXIT_ROW_COUNT, None):
            if (np.diff(scores[order, :stop], axis=0) < 0).any():
                return None

        # Identical members have the same rank.
        exceeds_previous = np.diff(scores[order], axis=0).any(axis=1)
        ranks = np.append(0, exceeds_previous.cumsum())[np.argsort(order)]
        low, high = scores[order[[0, -1]]].astype(np.float64)
        labels = np.full(len(low), np.nan) if data.rows.targets is None else data.rows.targets
        midpoints = (low + high) / 2
        is_covered = (low <= labels) & (labels <= high)
        sums = np.sum([np.ones(len(low)), midpoints, midpoints**2, high - low, ~np.isnan(labels), is_covered], axis=1)
        distinct_midpoints = np.unique(midpoints[low < high])[:MIN_DISTINCT_PREDICTIONS].copy()
        return cls(ranks[:, None] > ranks, distinct_midpoints, sums)

    def merge(self, other: MemberOrder | None) -> MemberOrder | None:
        """Combine the orders of two partitions, or return None if `other` is None or contradicts this order."""
        if other is None or (self.is_above & other.is_above.T).any():
            return None
        midpoints = np.union1d(self.midpoints, other.midpoints)[:MIN_DISTINCT_PREDICTIONS]
        return MemberOrder(self.is_above | other.is_above, midpoints, self.sums + other.sums)


_HISTOGRAM_KEY = "score_histograms"
# This many rows per label and partition are enough to detect inverted or uninformative scores.
_SUBSAMPLE_ROWS_PER_LABEL = 1_000
# With fewer rows, two threads would mostly wait for the GIL.
_MIN_ROWS_FOR_RANKING_THREAD = 20_000


@dataclass
class Summary:
    """The sufficient statistics of a set of rows. Summaries of partitions are merged with `+`.

    Attributes:
        layout: The dimensions and properties of the predictions.
        classes: The class values.
        member_names: The names of the ensemble's members.
        member_kind: How the members were produced.
        accumulators: One accumulator for each accumulated grouping.
        ranks: Ranking metrics, by grouping and class index. They are not additive, so they are set after merging.
        spellings: For each group column, the count of each raw value before normalization.
        categories: For each categorical group column, its declared values, including those that no row has.
        scores: Summary statistics of the scores.
        partition_digests: A hash of the rows of each partition.
        streamed: Whether `ranks` was computed from `histograms`.
        histograms: A stream's score histograms, until `ranks` is computed from them.
        subsampling_factor: The histograms contain one row in this many. It exceeds 1 if only diagnostics use them.
        confidences: Set only if the scores were assumed, by default, to be the confidence in each decision.
        member_order: Set only for a regression ensemble whose members never cross.
    """

    layout: Layout
    classes: tuple[ClassValue, ...]
    member_names: tuple[str, ...]
    member_kind: MemberKind
    accumulators: list[Accumulator]
    ranks: dict[Grouping, dict[int, RankStatistics]]
    spellings: dict[str, Counter[str]]
    categories: dict[str, list[str]]
    scores: ScoreSummary
    partition_digests: tuple[str, ...]
    streamed: bool = False
    histograms: list[Accumulator] = field(default_factory=list)
    subsampling_factor: int = 1
    confidences: ConfidenceRanges | None = None
    member_order: MemberOrder | None = None

    @property
    def digest(self) -> str:
        """A hash of all the rows."""
        return reduce(lambda left, right: hashlib.sha256((left + right).encode()).hexdigest(), self.partition_digests)

    def get_accumulator(self, grouping: Grouping) -> Accumulator:
        """Return the sums for `grouping`, aggregated from the first accumulator that has all its columns."""
        accumulator = _find_covering_accumulator(self.accumulators, grouping)
        assert accumulator is not None, f"No accumulator has the columns {grouping}."
        return accumulator.aggregate(grouping)

    def copy(self) -> Summary:
        """Return a copy with its own accumulators, so that `+` on the copy leaves this summary's unchanged."""
        return replace(self, accumulators=copy.deepcopy(self.accumulators))

    def __add__(self, other: Summary) -> Summary:
        """Merge two summaries. This may modify the left operand's arrays in place, so do not use it afterwards."""
        accumulator_pairs = list(zip(self.accumulators, other.accumulators, strict=True))
        histogram_pairs = list(zip(self.histograms, other.histograms, strict=True))

        shapes = [array.shape[1:] for array in self.accumulators[0].sums.values()]
        if self.histograms and self.histograms[0].columns:
            shapes.append(self.histograms[0][_HISTOGRAM_KEY].shape[1:])
        merged_group_count = sum(len({*left.groups, *right.groups}) for left, right in accumulator_pairs)
        check_accumulator_memory(self.layout, shapes, merged_group_count)

        if self.confidences and other.confidences:
            confidences: ConfidenceRanges | None = self.confidences.merge(other.confidences)
        else:
            confidences = self.confidences or other.confidences
        return replace(
            self,
            confidences=confidences,
            accumulators=[left.merge(right) for left, right in accumulator_pairs],
            histograms=[left.merge(right) for left, right in histogram_pairs],
            spellings={column: counts + other.spellings[column] for column, counts in self.spellings.items()},
            scores=self.scores + other.scores,
            subsampling_factor=max(self.subsampling_factor, other.subsampling_factor),
            member_order=self.member_order and self.member_order.merge(other.member_order),
            partition_digests=self.partition_digests + other.partition_digests,
        )


def summarize_rows(data: ScoredRows, groupings: Sequence[Grouping], plan: Plan) -> Summary:
    """Compute the summary, including the ranking metrics, of rows that are all in memory."""
    covering_groupings = choose_covering_groupings(data.rows, groupings)
    check_accumulator_memory(plan.layout, plan.shapes.values(), count_groups(data, covering_groupings))
    ranked_groupings = plan.select_ranked_groupings(groupings)
    targets = plan.layout.target_classes if ranked_groupings and data.rows.labels is not None else []

    # Ranking takes about as long as accumulating, and NumPy releases the GIL, so the two run concurrently.
    with ThreadPoolExecutor(1) as executor:
        map_targets = executor.map if len(data) >= _MIN_ROWS_FOR_RANKING_THREAD else map
        pending_ranks = map_targets(partial(compute_ranks, data, ranked_groupings), targets)
        summary = _build_summary(data, covering_groupings, plan, is_partition=False)
        ranks_by_target = dict(zip(targets, pending_ranks, strict=True))
    for index, grouping in enumerate(ranked_groupings):
        summary.ranks[grouping] = {target: ranks[index] for target, ranks in ranks_by_target.items()}
    return summary


def summarize_partition(
    data: ScoredRows, covering_groupings: Sequence[Grouping], plan: Plan, score_bins: ScoreBins
) -> Summary:
    """Compute the summary of one partition of a stream, with score histograms instead of ranking metrics."""
    targets = plan.layout.target_classes
    shapes = list(plan.shapes.values())
    if plan.has_ranking_measures:
        shapes.append(get_histogram_shape(data, targets))
    check_accumulator_memory(plan.layout, shapes, count_groups(data, covering_groupings))
    summary = _build_summary(data, covering_groupings, plan, is_partition=True)

    histogram_groupings: Sequence[Grouping] = []
    if plan.has_ranking_measures:
        histogram_groupings = covering_groupings
    elif plan.checks_ranking:
        histogram_groupings = [()]
        data, summary.subsampling_factor = _subsample_rows(data)
    for grouping in histogram_groupings:
        _, groups = data.rows.get_group_codes(grouping)
        histograms = compute_score_histograms(data, grouping, targets, score_bins)
        summary.histograms.append(Accumulator(grouping, groups, {_HISTOGRAM_KEY: histograms}))
    return summary


def finalize_stream_summary(summary: Summary, groupings: Sequence[Grouping]) -> Summary:
    """Return a stream's merged summary, with its score histograms converted to ranking metrics."""
    layout = summary.layout
    iid = not (layout.weighted or layout.clustered)
    ranks = {}
    for grouping in [(), *groupings]:
        accumulator = _find_covering_accumulator(summary.histograms, grouping)
        if accumulator is None:
            continue
        histograms_by_target = accumulator.aggregate(grouping)[_HISTOGRAM_KEY].swapaxes(0, 1)
        ranks[grouping] = {
            target: compute_ranks_from_histograms(histograms, iid=iid)
            for target, histograms in zip(layout.target_classes, histograms_by_target, strict=True)
        }
    return replace(summary, ranks=ranks, histograms=[], streamed=True)


def count_groups(data: ScoredRows, groupings: Sequence[Grouping]) -> int:
    """Count the groups that occur in `data`, summed over `groupings`."""
    return sum(len(data.rows.get_group_codes(grouping)[1]) for grouping in groupings)


def _find_covering_accumulator(accumulators: Sequence[Accumulator], grouping: Grouping) -> Accumulator | None:
    return next((accumulator for accumulator in accumulators if set(grouping) <= set(accumulator.columns)), None)


def _subsample_rows(data: ScoredRows) -> tuple[ScoredRows, int]:
    """Draw one random row from each block of consecutive rows, and return the sample and the block size.

    Evenly spaced rows are not used, because in periodic data they could all have the same label.
    """
    label_counts = [np.count_nonzero(data.rows.label_codes == label) for label in range(len(data.rows.classes))]
    block_size = int(min(label_counts) // _SUBSAMPLE_ROWS_PER_LABEL)
    if block_size < 2:
        return data, 1
    block_starts = np.arange(len(data) // block_size) * block_size
    offsets = np.random.default_rng(data.rows.first_row).integers(block_size, size=len(block_starts))
    return drop_unused_columns(data).take(block_starts + offsets), block_size


def _build_summary(data: ScoredRows, groupings: Sequence[Grouping], plan: Plan, *, is_partition: bool) -> Summary:
    """Compute every field of a summary except its ranking metrics and histograms."""
    rows = data.rows
    columns = sorted({column for grouping in groupings for column in grouping})
    return Summary(
        layout=plan.layout,
        classes=rows.classes,
        member_names=data.ensemble.member_names,
        member_kind=data.ensemble.member_kind,
        spellings={column: rows.get_factor(column).spelling_counts for column in columns},
        categories={column: rows.categories.get(column, []) for column in columns if column not in rows.bins},
        # These three are single-threaded, so they come first, to overlap with the ranking thread.
        scores=ScoreSummary.from_rows(data),
        member_order=MemberOrder.from_rows(data),
        partition_digests=(data.compute_digest(columns),),
        accumulators=accumulate_rows(data, groupings, plan, is_partition=is_partition),
        ranks={},
        confidences=ConfidenceRanges.from_scores(data.ensemble.scores) if data.ensemble.assumed_confidence else None,
    )
