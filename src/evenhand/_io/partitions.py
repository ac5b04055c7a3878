"""Divides the input into partitions: ranges of rows that have every member's scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import polars as pl

from evenhand._io.joins import STACK_HINT, gather_column
from evenhand._io.read_options import ReadOptions
from evenhand._io.shards import Shard, compute_rows_per_shard, decompress, is_splittable, split_table
from evenhand._io.stacking import find_shared_columns, name_stacked_files
from evenhand._io.table import ColumnSelection, InputTable
from evenhand._io.table_cache import TableCache
from evenhand._utils.exceptions import InputError, quote_value

# In a long table: each member's name, with its run's.
type MemberKeys = frozenset[tuple[Any, ...]]


@dataclass(frozen=True)
class Partition:
    """A range of the scored rows. Input that is read into memory is one partition."""

    # One for each member file: tables in memory, or else shards, so that a worker is sent paths and no rows.
    tables: Sequence[InputTable] = ()
    shards: Sequence[Shard] = ()
    # The index of the first scored row, not counting rows that `unmatched="drop"` removes.
    first_row: int = 0
    member_keys: MemberKeys = frozenset()

    @property
    def row_count(self) -> int:
        """The number of scored rows in the shards, before any are dropped."""
        return self.shards[0].row_count // max(len(self.member_keys), 1)

    @property
    def location(self) -> str:
        return self.shards[0].location

    def read(self, selection: ColumnSelection) -> Sequence[InputTable]:
        return self.tables or [shard.read(selection) for shard in self.shards]


def read_adjacent_partitions(partitions: Sequence[Partition], selection: ColumnSelection) -> Iterator[Partition]:
    """Yield the partitions, with the tables of those that are adjacent in one Parquet file already read.

    A row group that several partitions share is then decompressed once, instead of once for each.
    """
    for _, same_files in groupby(partitions, lambda partition: [shard.path for shard in partition.shards]):
        group = list(same_files)
        first, *other_files = group[0].shards
        last = group[-1].shards[0]
        row_count = sum(partition.shards[0].row_count for partition in group)
        are_adjacent = first.first_row + row_count == last.first_row + last.row_count
        if first.layout is not None or other_files or not are_adjacent:
            yield from group
            continue
        table = replace(first, row_count=row_count).read(selection)
        for partition in group:
            (shard,) = partition.shards
            frame = table.frame.slice(shard.first_row - first.first_row, shard.row_count)
            yield replace(partition, tables=[replace(table, frame=frame)])


def explain_not_streamable(paths: Sequence[Path], options: ReadOptions) -> str | None:
    """Return the reason why these files cannot be streamed, if there is one."""
    if options.stack and (options.member or options.run):
        return "a stack of long tables cannot be streamed"
    if options.dims or options.output is not None or not paths or not all(map(is_splittable, paths)):
        return "only Parquet, and CSV, TSV or JSON Lines that is not UTF-16, can be streamed"
    if (options.member or options.run) and (options.id is None or len(paths) > 1):
        return "a long table can be streamed only if it is one table, sorted by its --id"
    return None


def split_partitions(
    paths: Sequence[Path], options: ReadOptions, selection: ColumnSelection, temporary_directory: Path
) -> list[Partition]:
    """Split the files into partitions that have one shard from each member file."""
    data_paths = {path: decompress(path, temporary_directory) for path in paths}
    member_keys: MemberKeys = frozenset()
    if options.stack:
        shards_by_file = [_stack_shards([split_table(*pair, selection) for pair in data_paths.items()], options)]
    else:
        shards_by_file = [split_table(paths[0], data_paths[paths[0]], selection)]
        if options.member or options.run:
            member_keys = _find_sorted_members(shards_by_file[0], options, selection)
        if member_keys or len(paths) > 1:
            rows_per_id = max(len(member_keys), 1)
            values_per_id = shards_by_file[0][0].width * len(paths) * rows_per_id
            rows_per_shard = compute_rows_per_shard(values_per_id) * rows_per_id
            shards_by_file = [split_table(*pair, selection, rows_per_shard) for pair in data_paths.items()]
            _check_aligned(paths, shards_by_file, rows_per_id)
    cache = TableCache()
    shards_by_file = [[replace(shard, cache=cache) for shard in shards] for shards in shards_by_file]
    partitions = [Partition(shards=shards, member_keys=member_keys) for shards in zip(*shards_by_file, strict=True)]
    return number_rows(partitions, [partition.row_count for partition in partitions])


def number_rows(partitions: Sequence[Partition], row_counts: Sequence[int]) -> list[Partition]:
    """Set each partition's `first_row` from the row counts, and omit the empty partitions."""
    starts = accumulate(row_counts, initial=0)
    return [
        replace(partition, first_row=start)
        for partition, row_count, start in zip(partitions, row_counts, starts, strict=False)
        if row_count
    ]


def get_member_keys(table: InputTable, options: ReadOptions) -> MemberKeys:
    columns = [gather_column([table], name).cast(pl.String) for name in (options.member, options.run) if name]
    return frozenset(pl.DataFrame({str(index): column for index, column in enumerate(columns)}).unique().iter_rows())


def build_unsorted_error(path: Path, options: ReadOptions) -> InputError:
    return InputError(
        f"{path} is not sorted by {quote_value(options.id)}, with the same members for each, so it cannot be "
        "streamed. Sort it, or use --no-stream."
    )


def _stack_shards(shards_by_file: Sequence[Sequence[Shard]], options: ReadOptions) -> list[Shard]:
    first_shards = [shards[0] for shards in shards_by_file]
    find_shared_columns(
        [(shard.path, [name.strip() for name in shard.names if name]) for shard in first_shards], options
    )
    names = name_stacked_files([shard.path for shard in first_shards])
    return [
        replace(shard, stacked_as=(options.stack or "", name))
        for name, shards in zip(names, shards_by_file, strict=True)
        for shard in shards
    ]


def _find_sorted_members(shards: Sequence[Shard], options: ReadOptions, selection: ColumnSelection) -> MemberKeys:
    """A table that is sorted by member looks sorted by id in its first shard, so the last is checked too."""
    table = shards[0].read(selection)
    ids, member_keys = gather_column([table], options.id or ""), get_member_keys(table, options)
    run_lengths = ids.rle().struct.field("len")
    is_sorted = len(run_lengths) == ids.n_unique() and run_lengths[0] == len(member_keys)
    if not is_sorted or get_member_keys(shards[-1].read(selection), options) - member_keys:
        raise build_unsorted_error(shards[0].path, options)
    return member_keys


def _check_aligned(paths: Sequence[Path], shards_by_file: Sequence[Sequence[Shard]], rows_per_id: int) -> None:
    expected_counts = [shard.row_count for shard in shards_by_file[0]]
    for path, shards in zip(paths, shards_by_file, strict=True):
        row_counts = [shard.row_count for shard in shards]
        if row_counts != expected_counts or any(row_count % rows_per_id for row_count in row_counts):
            raise InputError(
                f"{path} cannot be split into partitions that hold every member's scores: it has {sum(row_counts):,} "
                f"rows, and the first file {sum(expected_counts):,}. Members must cover the same rows. {STACK_HINT}"
            )
