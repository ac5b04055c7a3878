"""Splits a source into the discovery rows of a subgroup search, and the held-out rows that test its candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from evenhand._data.rows import Rows
from evenhand._data.scored_rows import ScoredRows, concatenate_partitions
from evenhand._sources.source import PartitionData, Source
from evenhand._utils.arrays import BoolArray

# The proportion of rows, in tenths, that are used for discovery.
DISCOVERY_TENTHS = 3
# The discovery rows are held in memory, so they are subsampled to about this many scores and group values.
_MAX_VALUES = 15_000_000
_MAX_DISTINCT_VALUES = 5_000


class _PartitionSummary(NamedTuple):
    first_row: int
    discovery_rows: PartitionData
    distinct: dict[str, pl.Series]
    held_out_rows: int
    labelled_rows: int


@dataclass(frozen=True)
class HeldOutSplit:
    """The discovery rows in memory, and the counts that locate the held-out rows in a stream."""

    discovery_rows: PartitionData
    # The expected proportion of all rows that are discovery rows, after subsampling.
    discovery_fraction: float
    # Each column's distinct values over all rows or, if there are too many, a sample that spans their range.
    distinct_values: Mapping[str, pl.Series]
    # By a partition's first row index: the number of held-out rows in earlier partitions.
    row_offsets: Mapping[int, int]
    held_out_count: int
    labelled_count: int

    @classmethod
    def from_source(cls, source: Source, columns: Sequence[str]) -> HeldOutSplit:
        values_per_row = len(columns) + sum(data.ensemble.scores_per_row for data in source.head.values())
        sample_fraction = min(_MAX_VALUES / (values_per_row * source.row_count * DISCOVERY_TENTHS / 10), 1)
        summaries = list(
            source.map(partial(_summarize_partition, columns, sample_fraction), "Reading the rows to search")
        )
        cumulative_counts = np.cumsum([summary.held_out_rows for summary in summaries]).tolist()
        return cls(
            {
                key: concatenate_partitions([summary.discovery_rows[key] for summary in summaries])
                for key in source.head
            },
            sample_fraction * DISCOVERY_TENTHS / 10,
            {
                name: pl.concat([summary.distinct[name].to_frame() for summary in summaries], how="vertical_relaxed")[
                    name
                ]
                for name in columns
            },
            {
                summary.first_row: cumulative_count - summary.held_out_rows
                for summary, cumulative_count in zip(summaries, cumulative_counts, strict=True)
            },
            cumulative_counts[-1],
            sum(summary.labelled_rows for summary in summaries),
        )


def select_held_out_rows(row_offsets: Mapping[int, int], partition: PartitionData) -> PartitionData:
    """Select a partition's held-out rows, of which there may be none."""
    rows = next(iter(partition.values())).rows
    indices = np.flatnonzero(~_is_discovery_row(rows))
    return {key: data.take(indices, row_offsets[rows.first_row]) for key, data in partition.items()}


def _is_discovery_row(rows: Rows) -> BoolArray:
    return (rows.compute_hashes() >> np.uint64(40)) % np.uint64(10) < DISCOVERY_TENTHS


def _summarize_partition(columns: Sequence[str], sample_fraction: float, partition: PartitionData) -> _PartitionSummary:
    rows = next(iter(partition.values())).rows
    is_discovery_row = _is_discovery_row(rows)
    sampled_indices = np.flatnonzero(
        is_discovery_row & ((rows.compute_hashes() >> np.uint64(16)) % np.uint64(2**20) < sample_fraction * 2**20)
    )

    def sample_rows(data: ScoredRows) -> ScoredRows:
        groups = pl.DataFrame([data.rows.groups[name] for name in columns])
        return replace(data, rows=replace(data.rows, groups=groups)).take(sampled_indices)

    return _PartitionSummary(
        rows.first_row,
        {key: sample_rows(data) for key, data in partition.items()},
        {name: _sample_distinct_values(rows.groups[name]) for name in columns},
        int((~is_discovery_row).sum()),
        int(rows.is_usable.sum()),
    )


def _sample_distinct_values(column: pl.Series) -> pl.Series:
    distinct = column.unique().sort()
    if len(distinct) <= _MAX_DISTINCT_VALUES:
        return distinct
    return distinct.gather(np.append(1, np.linspace(0, len(distinct) - 1, _MAX_DISTINCT_VALUES).astype(np.intp)))
