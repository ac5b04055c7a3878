"""Build the `ReadPlan` and the partitions for the given sources and options."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from evenhand._data.native_format import NativeMetadata
from evenhand._data.values import as_keys, as_text, mask_missing, normalize_key
from evenhand._io.directories import check_not_table_format
from evenhand._io.formats import ARRAY_SUFFIXES, get_suffix, is_parquet_source, list_source_files
from evenhand._io.joins import combine_keys, gather_column
from evenhand._io.native import read_shared_metadata, resolve_label_options
from evenhand._io.numpy import read_array_table
from evenhand._io.partitions import Partition, explain_not_streamable, split_partitions
from evenhand._io.read_options import ReadOptions
from evenhand._io.read_plan import LabelPlan, ReadPlan
from evenhand._io.shards import read_header
from evenhand._io.stacking import list_stacked_files, stack_tables
from evenhand._io.stream_passes import resolve_stream
from evenhand._io.suggestions import raise_with_suggestions
from evenhand._io.table import ColumnSelection, InputTable, classify_values, may_reference
from evenhand._io.table_sources import TableSource
from evenhand._utils.exceptions import InputError, quote_value
from evenhand._utils.parallel import map_in_threads
from evenhand._utils.text import get_natural_sort_key

# A join key with this many values per group identifies sampling units, such as patients, and not category codes.
_MIN_KEYS_PER_GROUP = 10
# Groups with fewer keys may hold this fraction of the rows, so that one rare group does not disable clustering.
_MAX_RARE_FRACTION = 0.1


def find_cluster_keys(plan: ReadPlan, partitions: Sequence[Partition]) -> tuple[str, ...]:
    """Return the coarsest join key that repeats and has many values in each group of a side table's column."""
    options = plan.options
    if not options.on or options.cluster or options.pair:
        return ()
    side_tables = plan.read_side_tables()
    group_names = [
        name
        for name in {*options.groups, *options.bins}
        if any(side_table.find_name(name) for side_table in side_tables)
    ]
    row_counts: dict[tuple[tuple[str, ...], str], pl.DataFrame] = {}
    for partition in partitions if group_names else ():
        scored = plan.join(partition)
        for keys in scored.join_keys:
            key_values = combine_keys([gather_column(scored.tables, name) for name in keys])
            for name in group_names:
                counts = _count_rows(key_values, gather_column(scored.tables, name), name, options)
                counts = pl.concat([row_counts.get((keys, name), counts.clear()), counts])
                row_counts[keys, name] = counts.group_by("key", "group").sum()
    candidates = [(len(counts), keys) for (keys, _), counts in row_counts.items() if _is_sampling_unit(counts)]
    return min(candidates)[1] if candidates else ()


def _count_rows(keys: pl.Series, groups: pl.Series, name: str, options: ReadOptions) -> pl.DataFrame:
    counts = pl.DataFrame({"key": keys, "group": groups}).group_by("key", "group").len()
    groups = as_keys(mask_missing(counts["group"], options.missing))
    if edges := options.bins.get(name):
        numbers = groups.cast(pl.Float64, strict=False)
        bin_indices = pl.Series("group", np.digitize(numbers.to_numpy(), sorted(edges))).cast(pl.String)
        groups = bin_indices.scatter(numbers.is_null().arg_true(), None)
    return counts.with_columns(as_text(counts["key"]), groups)


def _is_sampling_unit(row_counts: pl.DataFrame) -> bool:
    """`row_counts` has one row for each key and group."""
    if row_counts["key"].is_duplicated().any() or (row_counts["len"] == 1).all():
        return False
    groups = row_counts.drop_nulls("group").group_by("group").agg(key_count=pl.len(), row_count=pl.sum("len"))
    is_rare = groups["key_count"] < _MIN_KEYS_PER_GROUP
    rare_row_count = groups["row_count"].filter(is_rare).sum()
    has_comparison = (~is_rare).sum() >= min(max(len(groups), 1), 2)
    return has_comparison and rare_row_count <= _MAX_RARE_FRACTION * int(groups["row_count"].sum())


_SAMPLE_ROWS = 10_000


def build_read_plan(
    sources: Sequence[TableSource],
    side_sources: Sequence[TableSource],
    options: ReadOptions,
    stream_directory: Path | None = None,
) -> tuple[ReadPlan, list[Partition]]:
    """Plan a read.

    Args:
        sources: The files or tables with the predictions.
        side_sources: The side tables.
        options: The read options.
        stream_directory: To stream, a directory for temporary files that outlives the plan. With None, the input is
            read into memory as one partition.
    """
    sources = _order_sources(sources, side_sources, options)
    paths = [source.path for source in sources if source.is_file]
    sources, side_sources = _assign_sheet(sources, side_sources, options.sheet)
    if stream_directory is not None and (reason := explain_not_streamable(paths, options)):
        raise InputError(f"{reason}. Read it into memory, and save it with Predictions.write_parquet.")
    array_paths = _get_array_paths(sources, options)
    native = read_shared_metadata(paths, options)
    _check_members(sources, native, options)
    needs_suggestion = not (array_paths or native or options.has_prediction_columns)

    # A positional join is checked against every shared column, so it reads them even if they are unused.
    is_positional = options.id is None and not options.on
    side_keys = None if is_positional or native or needs_suggestion else frozenset[str | None]()
    side_sources = [
        replace(side_source, selection=ColumnSelection((*options.row_columns,), side_keys))
        for side_source in side_sources
    ]
    side_tables = [side_source.read() for side_source in side_sources]
    shared_names = [name for side_table in side_tables for name in side_table.names if name and is_positional]
    has_member_files = len(sources) > 1 and not options.stack
    reads_all = native or needs_suggestion or has_member_files or (not options.id and (options.member or options.run))
    selection = ColumnSelection(
        (*options.requested_columns,),
        None if reads_all else frozenset(map(normalize_key, shared_names)),
        numeric_patterns=(*options.output_columns,),
        text_patterns=(*options.row_columns, *(name.replace("{label}", "*") for name in options.decisions)),
    )

    file_tables = []
    if array_paths:
        partitions = [Partition()]
        side_tables = [*_read_array_columns(array_paths, options, shared_names), *side_tables]
    elif stream_directory is None:
        file_tables = [replace(source, selection=selection).read() for source in sources]
        partitions = [Partition([stack_tables(file_tables, options)] if options.stack else file_tables)]
    else:
        partitions = split_partitions(paths, options, selection, stream_directory)

    # These steps need the columns, for which a stream's first shard is read only if necessary.
    needs_columns = needs_suggestion or any(
        character in text for text in options.groups + options.scores + options.decisions for character in ",{"
    )
    tables = partitions[0].tables or [shard.read(selection) for shard in partitions[0].shards[:1] if needs_columns]
    options = _split_crossed_columns(options, [*tables, *side_tables])
    if needs_suggestion:
        raise_with_suggestions(tables[0], side_tables, options)
    label_options = resolve_label_options(options, native, next(iter(tables), None))
    side_paths = [side_source.path for side_source in side_sources if side_source.is_file]
    plan = ReadPlan(
        labels={name: LabelPlan(*resolved) for name, resolved in label_options.items()},
        selection=selection,
        side_tables=side_tables if stream_directory is None else side_sources,
        array_paths=array_paths,
        source_files=tuple(file.absolute() for path in [*paths, *side_paths] for file in list_source_files(path)),
        recorded_options=options.model_dump(mode="json", exclude_defaults=True),
    )
    plan = replace(plan, mixed_columns=_find_mixed_columns(plan.options, file_tables, partitions))
    if stream_directory is not None:
        plan, partitions = resolve_stream(plan, partitions, stream_directory)
    if cluster_keys := find_cluster_keys(plan, partitions):
        recorded_options = plan.recorded_options | {"cluster": ",".join(cluster_keys)}
        plan = replace(plan, cluster_keys=cluster_keys, recorded_options=recorded_options)
    return plan, partitions


def read_column_names(path: Path, patterns: Sequence[str], sheet: str | None = None) -> Sequence[str]:
    """List a table's columns in the file's order."""
    if get_suffix(path) in ARRAY_SUFFIXES:
        return []
    selection = ColumnSelection(tuple(patterns), frozenset())
    return read_header(path, selection) or TableSource(path, None, selection, sheet).read().names


def _order_sources(
    sources: Sequence[TableSource], side_sources: Sequence[TableSource], options: ReadOptions
) -> list[TableSource]:
    """Put the files in natural order, before the tables in memory. With `stack`, directories are expanded."""
    if not sources:
        raise InputError("files is empty. Pass the file with the predictions.")
    paths = sorted(
        (source.path for source in sources if source.is_file), key=lambda path: get_natural_sort_key(str(path))
    )
    if options.stack:
        paths = list_stacked_files(paths, [side_source.path for side_source in side_sources if side_source.is_file])
    if len(paths) > 1:
        check_not_table_format(dict.fromkeys(path.parent for path in paths if is_parquet_source(path)))
    return [*map(TableSource, paths), *(source for source in sources if not source.is_file)]


def _assign_sheet(
    sources: Sequence[TableSource], side_sources: Sequence[TableSource], sheet: str | None
) -> tuple[Sequence[TableSource], Sequence[TableSource]]:
    """Apply `sheet` to the workbooks with the predictions or, if there are none, to the side tables."""
    if sheet is None:
        return sources, side_sources
    if any(source.is_workbook for source in sources):
        return [replace(source, sheet=sheet) for source in sources], side_sources
    if any(side_source.is_workbook for side_source in side_sources):
        return sources, [replace(side_source, sheet=sheet) for side_source in side_sources]
    raise InputError(f"--sheet (in Python, sheet=) applies to workbooks, and no file is one; got {quote_value(sheet)}.")


def _get_array_paths(sources: Sequence[TableSource], options: ReadOptions) -> list[Path]:
    """Return the files whose scores are read as arrays, by their axes."""
    paths = [source.path for source in sources if source.is_file and get_suffix(source.path) in ARRAY_SUFFIXES]
    if paths and len(paths) < len(sources):
        raise InputError("arrays and tables cannot both hold scores. Pass tables of labels or groups with --with FILE.")
    # An .npz file's decisions, or its arrays of one class each, are read as a table's columns are.
    if paths and not (options.decisions or any("=" in str(name) for name in options.classes or [])):
        return paths
    if options.dims or options.output is not None:
        raise InputError("--dims and --output apply to .npy and .npz files. In a table, pick columns with --scores.")
    return []


def _check_members(sources: Sequence[TableSource], native: NativeMetadata | None, options: ReadOptions) -> None:
    paths = [source.path.resolve() for source in sources if source.is_file]
    if len(set(paths)) < len(paths):
        raise InputError("a file is named twice, which would count its rows or its member twice. Name each once.")
    if native is not None and len(sources) > 1 and not (options.scores or options.stack):
        raise InputError(
            "each native predictions file is a complete ensemble. Pass one file or a directory of its parts, or use "
            "--stack COL."
        )


def _read_array_columns(paths: Sequence[Path], options: ReadOptions, shared_names: Sequence[str]) -> list[InputTable]:
    """Read the labels and groups that .npz files store beside their scores, and the arrays that side tables share."""
    unused_names = [
        name for name in shared_names if not any(may_reference(pattern, name) for pattern in options.requested_columns)
    ]
    tables = []
    for path in (path for path in paths if get_suffix(path) == ".npz"):
        table = read_array_table(path, options.row_columns)
        # An unused array may hold pickled objects, or have another shape than the rows.
        with suppress(InputError):
            table = read_array_table(path, [*options.row_columns, *unused_names]) if unused_names else table
        tables.append(table)
    return [table for table in tables if table is not None]


def _split_crossed_columns(options: ReadOptions, tables: Sequence[InputTable]) -> ReadOptions:
    """Split each group name at its commas, unless a column has that exact name."""
    groups = [
        part.strip()
        for name in options.groups
        for part in ([name] if any(table.find_name(name) for table in tables) else name.split(","))
    ]
    return options.model_copy(update={"groups": groups})


def _find_mixed_columns(
    options: ReadOptions, file_tables: Sequence[InputTable], partitions: Sequence[Partition]
) -> frozenset[str]:
    """Find the group and cluster columns that the concatenated files represent in different ways."""
    names = tuple(filter(None, [*options.groups, *options.bins, options.cluster, options.pair]))
    first_shards = [partition.shards[0] for partition in partitions if partition.shards]
    first_shards = [shard for shard in first_shards if shard.first_row == 0]

    def classify_columns(table: InputTable) -> list[str | None]:
        return [classify_values(table.get_column(name)) if name else None for name in map(table.find_name, names)]

    if len(first_shards) > 1:
        selection = ColumnSelection(names, frozenset())
        by_file = map_in_threads(
            lambda shard: classify_columns(shard.read_sample(selection, _SAMPLE_ROWS)), first_shards
        )
    else:
        by_file = list(map(classify_columns, file_tables if options.stack else []))
    return frozenset(name for name, *kinds in zip(names, *by_file, strict=True) if len(set(kinds) - {None}) > 1)
