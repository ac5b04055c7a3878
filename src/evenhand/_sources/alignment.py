"""Combines several models' predictions into one source, aligned on the baseline model's rows."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import polars as pl

from evenhand._data.classes import normalize_class_key
from evenhand._data.scored_rows import ScoredRows
from evenhand._io.table import find_first_difference
from evenhand._measures.per_row import compute_ensemble_decisions
from evenhand._sources.source import InMemoryRequiredError, PartitionData, Source, StoredPartition
from evenhand._utils.exceptions import InputError, format_list, quote_value


def combine_sources(models: Mapping[str, Source]) -> Source:
    """Combine the models' sources. The result is streamed only if all are streams with equal row counts."""
    (baseline_name, baseline), *_ = models.items()
    for name, source in models.items():
        if set(source.labels) != set(baseline.labels):
            labels = [format_list(model.labels) or "one label" for model in (baseline, source)]
            raise InputError(
                f"{quote_value(baseline_name)} and {quote_value(name)} predict different things: {labels[0]}, and "
                f"{labels[1]}."
            )
    if not all(source.is_streamed and source.row_count == baseline.row_count for source in models.values()):
        return Source(
            _key_by_model({name: source.to_memory().head for name, source in models.items()}), baseline.row_count
        )

    starts = {name: [partition.first_row for partition in source.stored_partitions] for name, source in models.items()}
    boundaries = sorted({baseline.row_count}.union(*starts.values()))
    stored = [
        _SharedRowRange(
            {
                name: models[name].stored_partitions[bisect_right(model_starts, start) - 1]
                for name, model_starts in starts.items()
            },
            start,
            end,
        )
        for start, end in pairwise(boundaries)
    ]
    return Source(
        stored[0].slice_rows({name: source.head for name, source in models.items()}),
        baseline.row_count,
        stored,
        executor=baseline.executor,
        threshold_rules={
            replace(key, model=name): rule for name in models for key, rule in models[name].threshold_rules.items()
        },
        read_into_memory=lambda: combine_sources({name: source.to_memory() for name, source in models.items()}),
    )


def _key_by_model(partitions: Mapping[str, PartitionData]) -> PartitionData:
    """Merge the models' partitions, adding the model to each key. Labels follow the baseline's order."""
    keys = next(iter(partitions.values()))
    return {replace(key, model=name): partition[key] for name, partition in partitions.items() for key in keys}


@dataclass(frozen=True)
class _SharedRowRange:
    """A range of rows that lies within one partition of each model, whose partition boundaries may differ."""

    partitions: Mapping[str, StoredPartition]
    first_row: int
    end: int

    @property
    def location(self) -> str:
        return f"rows {self.first_row + 1:,} to {self.end:,}"

    def load(self) -> PartitionData:
        return self.slice_rows({name: partition.load() for name, partition in self.partitions.items()})

    def slice_rows(self, loaded: Mapping[str, PartitionData]) -> PartitionData:
        rows = np.arange(self.first_row, self.end)
        return {
            key: data if len(data) == len(rows) else data.take(rows - data.rows.first_row, self.first_row)
            for key, data in _key_by_model(loaded).items()
        }


def align_models(source: Source) -> Source:
    """Align every model with the baseline's rows, by id if both have ids and otherwise by position."""
    return source.add_step(partial(_align_partition, streamed=source.is_streamed))


def _align_partition(partition: PartitionData, *, streamed: bool) -> PartitionData:
    baseline_name, aligned = next(iter(partition)).model, {}
    for key, data in partition.items():
        baseline, model_names = (
            partition[replace(key, model=baseline_name)],
            f"{quote_value(baseline_name)} and {quote_value(key.model)}",
        )
        if data is not baseline:
            data = _reorder_rows(baseline, data, model_names, streamed=streamed)
            _check_same_classes(baseline, data, model_names)
            _check_same_labels_and_groups(baseline, data, model_names)
        aligned[key] = replace(data, rows=baseline.rows)
    return aligned


def _reorder_rows(baseline: ScoredRows, data: ScoredRows, model_names: str, *, streamed: bool) -> ScoredRows:
    if baseline.rows.ids is None or data.rows.ids is None or baseline.rows.ids.equals(data.rows.ids):
        if len(data) != len(baseline):
            raise InputError(
                f"{model_names} scored different rows: {len(baseline):,} and {len(data):,}. Use the same rows."
            )
        return data
    baseline_ids, model_ids = (pl.DataFrame({"id": model.rows.ids}).cast(pl.String) for model in (baseline, data))
    indices = baseline_ids.join(model_ids.with_row_index(), on="id", how="left", maintain_order="left")["index"]
    if (shared_count := indices.count()) == max(len(baseline_ids), len(model_ids)):
        return data.take(indices.to_numpy())
    if streamed:
        raise InMemoryRequiredError(f"{model_names} have different row orders, so all rows are loaded into memory.")
    raise InputError(
        f"{model_names} scored different rows: {shared_count:,} ids are in both, "
        f"{len(baseline_ids) - shared_count:,} only in the first and {len(model_ids) - shared_count:,} only in the "
        "second. Use the same rows."
    )


def _check_same_classes(baseline: ScoredRows, other: ScoredRows, model_names: str) -> None:
    left, right = (list(map(normalize_class_key, model.rows.classes)) for model in (baseline, other))
    unlabelled_classes = [keys for keys, model in ((left, baseline), (right, other)) if model.rows.labels is None]
    # Without labels, default class names are matched by position, and binary models need only share the positive class.
    has_default_names = [str(index) for index in range(len(left))] in unlabelled_classes
    matches_by_position = has_default_names and sorted(map(str, left)) != sorted(map(str, right))
    shares_positive_class = bool(unlabelled_classes) and len(left) == 2 and left[1:] == right[1:]
    if len(left) != len(right) or not (left == right or matches_by_position or shares_positive_class):
        raise InputError(
            f"{model_names} predict different things: {format_list(baseline.rows.classes)}, and "
            f"{format_list(other.rows.classes)}. Use the same --positive, or the same order of --classes."
        )


def _check_same_labels_and_groups(baseline: ScoredRows, other: ScoredRows, model_names: str) -> None:
    column_pairs = {"label": (baseline.rows.decode_labels(), other.rows.decode_labels())}
    for column in baseline.rows.groups.get_columns():
        column_pairs[column.name] = column, other.rows.groups.get_column(column.name, default=None)
    for name, (baseline_column, other_column) in column_pairs.items():
        if (
            baseline_column is not None
            and other_column is not None
            and (row := find_first_difference(baseline_column, other_column)) is not None
        ):
            raise InputError(
                f"{model_names} differ in the {quote_value(name)} of row {row + 1:,}. If their orders differ, match "
                "the rows by --id."
            )


def attach_baseline_decisions(partition: PartitionData) -> PartitionData:
    """Attach the decisions of the baseline's first run to every other model's rows."""
    baseline_name, updated = next(iter(partition)).model, dict(partition)
    for key, baseline in partition.items():
        if key.model == baseline_name and baseline.ensemble.scale != "value":
            rows = replace(baseline.rows, baseline_decisions=compute_ensemble_decisions(baseline.select_run(0))[0])
            others = [other for other in partition if other != key and other.output == key.output]
            updated |= {other: replace(partition[other], rows=rows) for other in others}
    return updated
