"""Streamed rows, pooled by group, label and score bin into a `Sample` that fits in memory."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from evenhand._data.groups import (
    Group,
    Grouping,
    check_group_count,
    get_display_names,
    get_group_sort_key,
    normalize_group,
)
from evenhand._data.scored_rows import ScoredRows
from evenhand._measures.ranking_statistics import ScoreBins
from evenhand._mitigation.fingerprint import Fingerprint
from evenhand._mitigation.sample import Sample
from evenhand._utils.arrays import FloatArray

_KEY_COLUMNS = ("group", "label", "bin", "bucket", "decision")
# If entries are also split by jackknife bucket, score bins are this many times wider.
_BUCKETED_BIN_FACTOR = 8


@dataclass
class PooledRows:
    """Row counts and weight sums, with one entry for each value of `_KEY_COLUMNS`. Partitions merge by addition."""

    by: Grouping
    entries: pl.DataFrame
    # For each group, the weight of the rows predicted positive, as (model, label). The ensemble precedes the members.
    selected: dict[Group, FloatArray]
    # For each group column, the row count of each raw spelling of its values, such as "F" and "f".
    spellings: list[Counter[str]]
    fingerprint: Fingerprint
    is_clustered: bool
    has_buckets: bool

    @classmethod
    def from_scored_rows(cls, data: ScoredRows, by: Grouping, score_bins: ScoreBins) -> PooledRows:
        if data.rows.labels is None:
            data = replace(data, rows=replace(data.rows, labels=data.rows.label_codes))
        sample, _ = Sample.from_scored_rows(data, by)
        groups = [normalize_group(group) for group in sample.groups]
        bin_indices = score_bins(sample.scores) // (1 if sample.buckets is None else _BUCKETED_BIN_FACTOR)
        entries = pl.DataFrame(
            {
                "group": pl.Series(map(repr, groups)).gather(sample.group_codes),
                "label": sample.labels,
                # The model's threshold is a bin edge too, so that a policy can reproduce it.
                "bin": 2 * bin_indices + (sample.scores > data.ensemble.effective_threshold),
                "bucket": np.zeros(len(bin_indices), dtype=np.intp) if sample.buckets is None else sample.buckets,
                "decision": sample.decisions,
                "weight": np.ones(len(bin_indices)) if sample.weights is None else sample.weights,
                "max_weight": np.zeros(len(bin_indices)) if sample.weights is None else sample.weights,
                "row_count": np.ones(len(bin_indices)),
                "min_score": sample.scores,
                "max_score": sample.scores,
            }
        )
        selected = dict(
            zip(groups, sample.sum_model_selections(data, include_members=True).transpose(1, 0, 2), strict=True)
        )
        spellings = data.rows.get_spelling_counts(by)
        return cls(
            by,
            _aggregate_entries(entries),
            selected,
            spellings,
            Fingerprint().add_rows(sample.scores, sample.labels),
            sample.is_clustered,
            sample.buckets is not None,
        )

    def __add__(self, other: PooledRows) -> PooledRows:
        selected = self.selected | {group: sums + self.selected.get(group, 0) for group, sums in other.selected.items()}
        check_group_count(self.by, len(selected))
        spellings = [left + right for left, right in zip(self.spellings, other.spellings, strict=True)]
        entries = _aggregate_entries(pl.concat([self.entries, other.entries]))
        return PooledRows(
            self.by,
            entries,
            selected,
            spellings,
            self.fingerprint + other.fingerprint,
            self.is_clustered,
            self.has_buckets,
        )

    def to_sample(self) -> tuple[Sample, FloatArray]:
        """Return the sample, and the selected weights in the form of `Sample.sum_model_selections`."""
        groups = sorted(self.selected, key=get_group_sort_key)
        # All entries of a bin take the bin's minimum and maximum score, so a threshold between bins splits no entry.
        entries = self.entries.sort(_KEY_COLUMNS).with_columns(
            pl.col("min_score").min().over("bin"), pl.col("max_score").max().over("bin")
        )
        sample = Sample(
            scores=entries["max_score"].to_numpy(),
            labels=entries["label"].to_numpy(),
            weights=entries["weight"].to_numpy(),
            buckets=entries["bucket"].to_numpy() if self.has_buckets else None,
            is_clustered=self.is_clustered,
            group_codes=entries["group"]
            .replace_strict(list(map(repr, groups)), range(len(groups)), return_dtype=pl.UInt16)
            .to_numpy(),
            groups=get_display_names(groups, self.spellings),
            pool_sizes=entries["row_count"].to_numpy(),
            max_weights=entries["max_weight"].to_numpy(),
            min_scores=entries["min_score"].to_numpy(),
            decisions=entries["decision"].to_numpy(),
        )
        return sample, np.stack([self.selected[group] for group in groups], axis=1)


def _aggregate_entries(entries: pl.DataFrame) -> pl.DataFrame:
    return entries.group_by(_KEY_COLUMNS).agg(
        pl.col("weight", "row_count").sum(), pl.col("min_score").min(), pl.col("max_score", "max_weight").max()
    )
