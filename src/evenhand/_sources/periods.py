"""Splits each partition's rows by period. Finding the periods takes one extra pass over a stream."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from evenhand._data import values
from evenhand._data.periods import encode_periods, normalize_period_text, order_file_names
from evenhand._sources.source import PartitionData, Source
from evenhand._utils.arrays import IntArray, group_indices_by_code
from evenhand._utils.exceptions import InputError

_MAX_PERIODS = 5_000
# The clusters with the smallest hashes are sampled. Periods count as independent while at most this fraction of the
# (cluster, period) pairs repeat a cluster from an earlier period.
_MAX_SAMPLED_CLUSTERS, _MAX_REPEAT_FRACTION = 20_000, 0.05


@dataclass(frozen=True)
class Periods:
    """The ordered periods of a source's time column."""

    column: str
    every: str | None
    names: list[str]
    # The period index of each distinct string in the column.
    period_indices: Mapping[str, int]
    # By a partition's first row index: the number of rows of each period in earlier partitions.
    row_offsets: Mapping[int, IntArray]
    # The number of periods before clusters start to repeat, or None if they never do.
    independent_count: int | None

    @classmethod
    def from_source(cls, source: Source, column: str, every: str | None) -> Periods:
        """Find the periods. All dates are parsed together, since one partition may not show if the day is first."""
        counts_by_partition, cluster_periods = {}, pl.DataFrame(schema={"cluster": pl.UInt64, "period": pl.String})
        for first_row, row_counts, new_cluster_periods in source.map(
            partial(_summarize_partition, column, every), "Finding the periods"
        ):
            counts_by_partition[first_row], cluster_periods = (
                row_counts,
                _sample_clusters(pl.concat([cluster_periods, new_cluster_periods])),
            )
        texts = sorted(set().union(*counts_by_partition.values()))
        try:
            codes, names = encode_periods(pl.Series(column, texts), every)
        except InputError:
            if every is not None or values.normalize_key(column) != values.normalize_key(
                source.first_rows.read_options.get("stack")
            ):
                raise
            codes, names = order_file_names(texts)
        if len(names) > _MAX_PERIODS:
            raise InputError(
                f"there are {len(names):,} periods; the limit is {_MAX_PERIODS:,}. Aggregate them with --every."
            )
        period_indices = dict(zip(texts, codes.tolist(), strict=True))
        earlier_rows, cumulative_counts = {}, np.zeros(len(names), dtype=np.intp)
        for first_row, row_counts in counts_by_partition.items():
            earlier_rows[first_row] = cumulative_counts.copy()
            np.add.at(cumulative_counts, [period_indices[text] for text in row_counts], list(row_counts.values()))
        return cls(
            column,
            every,
            names,
            period_indices,
            earlier_rows,
            _count_independent_periods(cluster_periods, period_indices),
        )

    def split(self, partition: PartitionData) -> PartitionData:
        """Add a key for each period. Rows are numbered within their period, so later periods change no row's hash."""
        rows = next(iter(partition.values())).rows
        texts = normalize_period_text(rows.groups[self.column], self.every)
        codes = texts.replace_strict(self.period_indices, return_dtype=pl.Int32).to_numpy()
        periods = zip(
            self.names, group_indices_by_code(codes, len(self.names)), self.row_offsets[rows.first_row], strict=True
        )
        return {**partition} | {
            replace(key, period=name): data.take(indices, int(row_offset))
            for name, indices, row_offset in periods
            if len(indices)
            for key, data in partition.items()
        }


def _summarize_partition(
    column: str, every: str | None, partition: PartitionData
) -> tuple[int, dict[str, int], pl.DataFrame]:
    """Return a partition's first row index, its row count per period string, and sampled (cluster, period) pairs."""
    rows = next(iter(partition.values())).rows
    texts = normalize_period_text(rows.groups[column], every).alias("period")
    cluster_periods = pl.DataFrame({"cluster": rows.compute_hashes(), "period": texts}).head(
        0 if rows.clusters is None else len(rows)
    )
    return rows.first_row, dict(texts.value_counts().iter_rows()), _sample_clusters(cluster_periods)


def _sample_clusters(cluster_periods: pl.DataFrame) -> pl.DataFrame:
    return cluster_periods.filter(pl.col("cluster").rank("dense") <= _MAX_SAMPLED_CLUSTERS).unique()


def _count_independent_periods(cluster_periods: pl.DataFrame, period_indices: Mapping[str, int]) -> int | None:
    period = pl.col("period")
    cluster_periods = cluster_periods.with_columns(
        period.replace_strict(period_indices, return_dtype=pl.Int64)
    ).unique()
    counts = (
        cluster_periods.with_columns(repeats=period > period.min().over("cluster"))
        .group_by(period)
        .agg(pl.sum("repeats"), pl.len())
    )
    dependent_periods = counts.sort(period).filter(
        pl.col("repeats").cum_sum() > _MAX_REPEAT_FRACTION * pl.col("len").cum_sum()
    )
    return dependent_periods["period"][0] if len(dependent_periods) else None
