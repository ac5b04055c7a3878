"""`ReadPlan`: how any partition of the input becomes validated rows, in memory or in a stream."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import polars as pl

from evenhand._data.classes import ClassValue
from evenhand._data.native_format import NativeMetadata
from evenhand._data.scored_rows import ByLabel, ScoredRows, combine_outputs
from evenhand._io.assembly import assemble_rows
from evenhand._io.joins import ON_HINT, align_by_position
from evenhand._io.native import read_scores
from evenhand._io.numpy import read_array_scores
from evenhand._io.partitions import Partition, build_unsorted_error, get_member_keys
from evenhand._io.read_options import ReadOptions
from evenhand._io.scores import RawScores
from evenhand._io.side_tables import join_side_tables
from evenhand._io.table import ColumnSelection, InputTable
from evenhand._io.table_sources import TableSource
from evenhand._utils.exceptions import InputError


@dataclass(frozen=True)
class LabelPlan:
    """How one label's scores are read."""

    options: ReadOptions
    native: NativeMetadata | None
    # For a stream whose options name no classes: those of all the rows, since a partition may have only some.
    classes: tuple[ClassValue, ...] | None = None
    # For a stream: whether a bin edge binarizes the label.
    binarize: bool = False


@dataclass(frozen=True)
class ReadPlan:
    """Everything about the input except its rows. It is sent to a worker with each partition."""

    labels: Mapping[str, LabelPlan]
    selection: ColumnSelection
    # Tables in memory; or, for a stream, sources that each process reads once.
    side_tables: Sequence[InputTable | TableSource]
    # Files of scores that are arrays, instead of tables.
    array_paths: Sequence[Path]
    # The files that are read, which no output may replace, and the options to record in a result.
    source_files: tuple[Path, ...]
    recorded_options: dict[str, Any]
    # The columns that the files represent in different ways, such as 0/1 and false/true.
    mixed_columns: frozenset[str] = frozenset()
    # The join keys that identify a cluster, if the options name none.
    cluster_keys: tuple[str, ...] = ()
    # For a stream: the number of scored rows before any are dropped, and the diagnostics of all the rows.
    row_count: int = 0
    diagnostics: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    # For a stream, by label: a threshold rule, such as "median", that must be evaluated on all the rows.
    threshold_rules: Mapping[str, str] = field(default_factory=dict)

    @property
    def options(self) -> ReadOptions:
        """The first label's options. All labels share those that describe the rows."""
        return next(iter(self.labels.values())).options

    def load(self, partition: Partition) -> ByLabel:
        """Read, join and validate one partition."""
        tables, side_tables = self._read_tables(partition)
        with locate_errors(partition):
            return combine_outputs(
                {name: self._load_label(name, partition, tables, side_tables) for name in self.labels}
            )

    def join(self, partition: Partition) -> RawScores:
        """Read the first label's scores and join the side tables, without validating the values."""
        tables, side_tables = self._read_tables(partition)
        with locate_errors(partition):
            return join_side_tables(
                self._read_scores(next(iter(self.labels)), tables, side_tables), side_tables, self.options
            )

    def read_side_tables(self) -> list[InputTable]:
        return [
            side_table if isinstance(side_table, InputTable) else _read_cached(side_table, side_table.modified_time)
            for side_table in self.side_tables
        ]

    def _read_tables(self, partition: Partition) -> tuple[Sequence[InputTable], Sequence[InputTable]]:
        tables, side_tables = partition.read(self.selection), self.read_side_tables()
        if partition.member_keys and get_member_keys(tables[0], self.options) != partition.member_keys:
            raise build_unsorted_error(tables[0].path, self.options)
        if side_tables and partition.shards and self.options.id is None and not self.options.on:
            rows = pl.int_range(partition.first_row, partition.first_row + partition.row_count, eager=True)
            side_tables = [
                align_by_position(side_table, self.row_count, str(side_table.path), ON_HINT).take(rows)
                for side_table in side_tables
            ]
        return tables, side_tables

    def _read_scores(self, name: str, tables: Sequence[InputTable], side_tables: Sequence[InputTable]) -> RawScores:
        label = self.labels[name]
        if self.array_paths:
            return read_array_scores(self.array_paths, label.options, name, list(self.labels))
        return read_scores(tables, label.options, label.native, side_tables)

    def _load_label(
        self, name: str, partition: Partition, tables: Sequence[InputTable], side_tables: Sequence[InputTable]
    ) -> ScoredRows:
        label, scored = self.labels[name], self._read_scores(name, tables, side_tables)
        options, joined = label.options, join_side_tables(scored, side_tables, label.options)
        if label.classes is not None:
            joined = replace(joined, classes=list(label.classes))
            options = options.model_copy(update={"positive": label.classes[1] if len(label.classes) == 2 else None})
        dropped_count = len(scored) - len(joined)
        try:
            data = assemble_rows(
                joined,
                options,
                is_partition=bool(partition.shards),
                binarize=label.binarize,
                mixed_columns=self.mixed_columns,
                cluster_keys=self.cluster_keys,
            )
        except InputError as error:
            if not dropped_count:
                raise
            raise InputError(f"counting only the rows that the side tables match: {error}") from error
        if dropped_count:
            data = data.with_diagnostics({"unmatched_rows": {"rows": dropped_count, "of": len(scored)}})
        return replace(
            data.with_diagnostics(self.diagnostics),
            rows=replace(data.rows, first_row=partition.first_row),
            sources=self.source_files,
            read_options=self.recorded_options,
        )


@contextmanager
def locate_errors(partition: Partition) -> Iterator[None]:
    """Add a streamed partition's location to an `InputError`, whose row numbers count from its start."""
    try:
        yield
    except InputError as error:
        if not partition.shards:
            raise
        has_members = len(partition.shards) > 1 or len(partition.member_keys) > 1
        advice = " To be streamed, they must also have the same row order; otherwise use --no-stream."
        error.args = (
            f"in {partition.location}, counting from the first of them: {error}"
            f"{advice if has_members and 'the same rows' in str(error) else ''}",
        )
        raise


@lru_cache(maxsize=4)
def _read_cached(source: TableSource, _modified_time: int) -> InputTable:
    """Read a side table once in each process, instead of once for each partition."""
    return source.read()
