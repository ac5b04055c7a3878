"""Accumulate the sums of a source in one pass, with one result for each key (model, label and period)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from evenhand._analysis.request import Request
from evenhand._data.groups import Grouping
from evenhand._measures.accumulator import check_total_memory, choose_covering_groupings
from evenhand._measures.base import WEIGHT
from evenhand._measures.ranking_statistics import SCORE_BIN_COUNT, ScoreBins
from evenhand._measures.summary import (
    Summary,
    count_groups,
    finalize_stream_summary,
    summarize_partition,
    summarize_rows,
)
from evenhand._mitigation.fingerprint import Fingerprint
from evenhand._sources.source import EvaluationKey, InMemoryRequiredError, PartitionData, Source, Step
from evenhand._utils.exceptions import InputError, quote_value
from evenhand._utils.progress import track_progress
from evenhand._utils.text import join_words

# Peak memory per score when all rows are loaded, and per histogram of one group and member, including its copies.
_BYTES_PER_LOADED_SCORE = 32
_BYTES_PER_HISTOGRAM = 8 * 2 * SCORE_BIN_COUNT * 8
# Histograms smaller than this never cause a fallback from streaming to loading all rows.
_MIN_HISTOGRAM_BUDGET_BYTES = 200e6


@dataclass
class KeySums:
    """The accumulated sums of one key, and the fingerprint that detects the rows that a policy was fitted on."""

    summary: Summary
    fingerprint: Fingerprint

    def __add__(self, other: KeySums) -> KeySums:
        return KeySums(self.summary + other.summary, self.fingerprint + other.fingerprint)


def drop_period(key: EvaluationKey) -> EvaluationKey:
    """Return `key` without its period. Requests and the source's first partition are indexed by such keys."""
    return replace(key, period=None)


def accumulate_source(
    source: Source, requests: Mapping[EvaluationKey, Request], groupings: Sequence[Grouping], split: Step = dict
) -> dict[EvaluationKey, KeySums]:
    """Accumulate the sums of each key that has a request.

    Args:
        source: The rows, in memory or streamed.
        requests: What to accumulate, for each key without a period.
        groupings: The groupings to accumulate by.
        split: Splits a partition's rows by period. The default leaves them as they are.

    Raises:
        InputError: All weights of some key are 0, or the sums would exceed the memory limit.
    """
    if source.is_streamed:
        sums_by_key = _accumulate_stream(source, requests, groupings, split)
    else:
        sums_by_key, rows_by_key = {}, split({key: source.head[key] for key in requests})
        if len(rows_by_key) > 1:
            covering_groupings = choose_covering_groupings(source.first_rows.rows, groupings)
            group_counts = {key: count_groups(data, covering_groupings) for key, data in rows_by_key.items()}
            _check_combined_memory(group_counts, _compute_sum_bytes_per_group(source, requests))
        for key, data in track_progress(rows_by_key.items(), "Counting", len(rows_by_key)):
            request = requests[drop_period(key)]
            sums_by_key[key] = KeySums(
                summarize_rows(data, groupings, request.build_plan(data)), request.compute_fingerprint(data)
            )
    for key, key_sums in sums_by_key.items():
        if not key_sums.summary.accumulators[0][WEIGHT.name].any():
            if key.period is None:
                raise InputError("every weight is 0. Give some row a positive weight.")
            raise InputError(f"every weight is 0 in the period {quote_value(key.period)}. Remove its rows.")
    return sums_by_key


def _compute_sum_bytes_per_group(source: Source, requests: Mapping[EvaluationKey, Request]) -> dict[EvaluationKey, int]:
    return {key: request.build_plan(source.head[key]).compute_byte_count(1) for key, request in requests.items()}


def _check_combined_memory(
    group_counts: Mapping[EvaluationKey, int],
    sum_bytes_per_group: Mapping[EvaluationKey, int],
    histogram_bytes: float = 0,
) -> None:
    """Check the memory of all keys' accumulators together, as each one checks only its own."""
    key_fields = {"models": "model", "labels": "output", "periods": "period"}
    dimensions = {}
    for dimension, field in key_fields.items():
        size = len({getattr(key, field) for key in group_counts} - {None})
        if size > 1:
            dimensions[dimension] = size
    if not dimensions:
        return
    sizes = [f"{size:,} {name}" for name, size in (dimensions | {"groups": max(group_counts.values())}).items()]
    advice = f"Use fewer {', '.join(dimensions)} or groupings in one run"
    advice += ", or pool the periods with --every." if "periods" in dimensions else "."
    sum_bytes = sum(sum_bytes_per_group[drop_period(key)] * size for key, size in group_counts.items())
    check_total_memory(join_words(sizes), advice, sum_bytes, extra_bytes=histogram_bytes)


@dataclass(frozen=True)
class _PartitionAccumulator:
    """Accumulates one partition. The first partition fixes the settings, so that all partitions' sums can be added."""

    requests: Mapping[EvaluationKey, Request]
    covering_groupings: Sequence[Grouping]
    split: Step
    score_bins: Mapping[EvaluationKey, ScoreBins]
    # Histogram memory grows with groups and members but not with rows, so it can exceed that of loading all rows.
    histogram_bytes_per_group: Mapping[EvaluationKey, float]
    max_histogram_bytes: float
    sum_bytes_per_group: Mapping[EvaluationKey, int]

    @classmethod
    def from_source(
        cls, source: Source, requests: Mapping[EvaluationKey, Request], groupings: Sequence[Grouping], split: Step
    ) -> _PartitionAccumulator:
        heads = {key: source.head[key] for key in requests}
        scores_per_row = {key: head.ensemble.scores_per_row for key, head in heads.items()}
        return cls(
            requests,
            choose_covering_groupings(source.first_rows.rows, groupings),
            split,
            {
                key: ScoreBins.from_ensemble(head.ensemble, log_odds=head.ensemble.log_odds is not None)
                for key, head in heads.items()
            },
            {
                key: _BYTES_PER_HISTOGRAM
                * (scores_per_row[key] + 1)
                * requests[key].build_plan(heads[key]).has_ranking_measures
                for key in heads
            },
            max(_BYTES_PER_LOADED_SCORE * source.row_count * sum(scores_per_row.values()), _MIN_HISTOGRAM_BUDGET_BYTES),
            _compute_sum_bytes_per_group(source, requests),
        )

    def check_memory(self, group_counts: Mapping[EvaluationKey, int]) -> None:
        """Check the memory limit. Raise `InMemoryRequiredError` if streaming needs more than loading all rows."""
        histogram_bytes = sum(
            self.histogram_bytes_per_group[drop_period(key)] * count for key, count in group_counts.items()
        )
        if histogram_bytes > self.max_histogram_bytes:
            raise InMemoryRequiredError
        _check_combined_memory(group_counts, self.sum_bytes_per_group, histogram_bytes)

    def split_partition(self, partition: PartitionData) -> PartitionData:
        rows_by_key = self.split({key: partition[key] for key in self.requests if len(partition[key])})
        self.check_memory({key: count_groups(data, self.covering_groupings) for key, data in rows_by_key.items()})
        return rows_by_key

    def __call__(self, partition: PartitionData) -> dict[EvaluationKey, KeySums]:
        sums_by_key = {}
        for key, data in self.split_partition(partition).items():
            request, score_bins = self.requests[drop_period(key)], self.score_bins[drop_period(key)]
            summary = summarize_partition(data, self.covering_groupings, request.build_plan(data), score_bins)
            sums_by_key[key] = KeySums(summary, request.compute_fingerprint(data))
        return sums_by_key

    def merge_sums(
        self, totals: dict[EvaluationKey, KeySums], other: dict[EvaluationKey, KeySums]
    ) -> dict[EvaluationKey, KeySums]:
        """Add `other` to `totals` in place, check their memory, and return them."""
        for key, sums in other.items():
            totals[key] = totals[key] + sums if key in totals else sums
        self.check_memory(
            {key: sum(len(part.groups) for part in total.summary.accumulators) for key, total in totals.items()}
        )
        return totals


def _accumulate_stream(
    source: Source, requests: Mapping[EvaluationKey, Request], groupings: Sequence[Grouping], split: Step
) -> dict[EvaluationKey, KeySums]:
    accumulator = _PartitionAccumulator.from_source(source, requests, groupings, split)
    # Fail on the first partition's memory check before any worker starts.
    accumulator.split_partition(source.head)
    totals: dict[EvaluationKey, KeySums] = {}
    for batch_sums in source.map_batches(accumulator, accumulator.merge_sums, "Counting"):
        totals = accumulator.merge_sums(totals, batch_sums)
    return {
        key: replace(total, summary=finalize_stream_summary(total.summary, groupings)) for key, total in totals.items()
    }
