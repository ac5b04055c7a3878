"""The passes that determine what no single partition of a stream can: classes, matched rows and repeated ids."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import polars as pl

from evenhand._data.classes import ClassColumn, ClassValue, resolve_classes
from evenhand._data.hashing import Hashes, hash_ids
from evenhand._data.thresholds import ThresholdRule
from evenhand._data.values import as_ids, mask_missing
from evenhand._io.assembly import check_label_is_listed, read_labels, should_binarize
from evenhand._io.joins import gather_column
from evenhand._io.partitions import Partition, build_unsorted_error, number_rows
from evenhand._io.read_options import ReadOptions
from evenhand._io.read_plan import LabelPlan, ReadPlan, locate_errors
from evenhand._io.side_tables import NoRowMatchesError
from evenhand._io.table import ColumnSelection, InputTable
from evenhand._utils.exceptions import InputError, format_list
from evenhand._utils.filesystem import translate_write_errors
from evenhand._utils.parallel import map_ordered

# The number of 8-byte id hashes that are sorted in memory at once.
HASHES_PER_BUCKET = 4_000_000


def resolve_stream(
    plan: ReadPlan, partitions: list[Partition], temporary_directory: Path
) -> tuple[ReadPlan, list[Partition]]:
    """Complete `plan` so that loading the partitions one at a time gives the same rows as loading them together."""
    plan = replace(plan, row_count=sum(partition.row_count for partition in partitions))
    if plan.options.unmatched == "drop":
        matched_counts = [_count_matched_rows(plan, partition) for partition in partitions]
        if not (partitions := number_rows(partitions, matched_counts)):
            raise InputError(
                "the side tables match no scored row. Check that the files spell their keys alike, and that --on or "
                "--id names the right column."
            )
        if dropped_count := plan.row_count - sum(matched_counts):
            plan = replace(plan, diagnostics={"unmatched_rows": {"rows": dropped_count, "of": plan.row_count}})
    labels, threshold_rules = dict(plan.labels), {}
    for name, label in labels.items():
        options = label.options
        if isinstance(options.threshold, str):
            threshold_rules[name] = ThresholdRule.parse(options.threshold).text
            options = options.model_copy(update={"threshold": None})
        check_label_is_listed(_read_label_tables(plan, partitions, options), options)
        labels[name] = replace(
            label, options=options, binarize=should_binarize(_read_label_tables(plan, partitions, options), options)
        )
    for name, classes in _find_classes(plan, partitions, labels).items():
        labels[name] = replace(labels[name], classes=classes)
    for name, label in labels.items():
        if _are_scores_of_positive_class(plan, partitions, label):
            labels[name] = replace(label, options=label.options.model_copy(update={"score_of": "positive"}))
    plan = replace(plan, labels=labels, threshold_rules=threshold_rules)
    if plan.options.id is not None and len(partitions) > 1:
        _check_distinct_ids(plan, partitions, temporary_directory)
    return plan, partitions


def _count_matched_rows(plan: ReadPlan, partition: Partition) -> int:
    try:
        return len(plan.join(partition))
    except NoRowMatchesError:
        return 0


def _read_label_tables(
    plan: ReadPlan, partitions: Sequence[Partition], options: ReadOptions
) -> Iterator[list[InputTable]]:
    """Yield each partition's first table, with the side table that has the labels if it has none itself."""
    for partition in partitions:
        table = partition.shards[0].read(plan.selection)
        label_table = _get_label_table(plan, table, options)
        yield [table] if label_table is table else [table, label_table]


def _get_label_table(plan: ReadPlan, table: InputTable, options: ReadOptions) -> InputTable:
    if (name := options.label_list or options.label) is None or table.find_name(name):
        return table
    return next((side_table for side_table in plan.read_side_tables() if side_table.find_name(name)), table)


def _find_classes(
    plan: ReadPlan, partitions: Sequence[Partition], labels: Mapping[str, LabelPlan]
) -> dict[str, tuple[ClassValue, ...]]:
    """Find the classes of each label whose options name none.

    One score per row implies two classes, so the search can stop at two; decisions may have any number.
    """
    labels = {name: label for name, label in labels.items() if _needs_classes(label.options)}
    # By label: the distinct values of each column of decisions, and of the labels under the empty name.
    distinct_values: dict[str, dict[str, pl.Series]] = {name: {} for name in labels}
    class_columns: dict[str, dict[str, ClassColumn]] = {}
    for partition in partitions if labels else ():
        table = partition.shards[0].read(plan.selection)
        for name, label in labels.items():
            options, values_by_role = label.options, distinct_values[name]
            columns = {role: table.get_column(role) for role in table.resolve_patterns(options.decisions)}
            if (
                true_labels := read_labels([_get_label_table(plan, table, options)], options, label.binarize)
            ) is not None:
                columns[""] = true_labels
            for role, column in columns.items():
                values = mask_missing(column.unique().cast(pl.String), options.missing)
                values_by_role[role] = pl.concat([values_by_role.get(role, values[:0]), values]).unique()
            class_columns[name] = {
                role: ClassColumn(values, [options.positive]) for role, values in values_by_role.items()
            }
        if all(
            not label.options.decisions and len(class_columns[name][""].spellings_by_key) > 1
            for name, label in labels.items()
        ):
            break
    return {
        name: resolve_classes(columns.pop("", None), [*columns.values()], positive=labels[name].options.positive).values
        for name, columns in class_columns.items()
    }


def _needs_classes(options: ReadOptions) -> bool:
    return options.classes is None and options.scale != "value" and bool(options.label or options.decisions)


def _are_scores_of_positive_class(plan: ReadPlan, partitions: Sequence[Partition], label: LabelPlan) -> bool:
    """A score below 0.5 in any partition shows that the scores are not the confidence in the decisions."""
    options = label.options
    is_binary = len(label.classes or options.classes or ()) <= 2
    if options.score_of or not (options.scores and options.decisions and is_binary):
        return False
    loaded = map(replace(plan, labels={"": label}).load, partitions)
    return any(data.ensemble.decisions is not None for by_label in loaded for data in by_label.values())


def _check_distinct_ids(plan: ReadPlan, partitions: Sequence[Partition], temporary_directory: Path) -> None:
    """Raise if an id occurs in more than one partition. Equal hashes are confirmed on the ids themselves."""
    if _have_increasing_ids(plan, partitions):
        return
    for hashes in _find_repeated_hashes(plan, partitions, temporary_directory):
        all_ids = (_read_ids(plan, partition) for partition in partitions)
        ids = pl.concat(ids.filter(np.isin(hash_ids(ids), hashes)).cast(pl.String) for ids in all_ids)
        if partitions[0].member_keys and ids.is_duplicated().any():
            raise build_unsorted_error(partitions[0].shards[0].path, plan.options)
        if len(repeated := ids.filter(ids.is_duplicated()).unique(maintain_order=True)):
            raise InputError(
                f"the id column repeats at least {len(repeated):,} of its ids ({format_list(repeated.head(3))}). "
                "Remove duplicated rows or files. Rows of one person go in --cluster (in Python, cluster=)."
            )


def _have_increasing_ids(plan: ReadPlan, partitions: Sequence[Partition]) -> bool:
    """Return whether each partition's ids exceed those of the previous one. It stops at the first that do not."""
    ranges = map_ordered(partial(_find_id_range, plan), partitions, None, "Checking ids", use_threads=True)
    return all(type(high) is type(low) and high < low for (_, high), (low, _) in pairwise(ranges))


def _find_id_range(plan: ReadPlan, partition: Partition) -> tuple[Any, Any]:
    ids = _read_ids(plan, partition)
    return ids.min(), ids.max()


def _find_repeated_hashes(
    plan: ReadPlan, partitions: Sequence[Partition], temporary_directory: Path
) -> Iterator[Hashes]:
    """Sort the id hashes externally, and yield those that repeat in each bucket of the hash range."""
    bucket_count = math.ceil(plan.row_count / HASHES_PER_BUCKET)
    bucket_starts = np.array([2**64 * index // bucket_count for index in range(bucket_count)], np.uint64)
    sorted_hashes = map_ordered(partial(_sort_id_hashes, plan), partitions, None, "Checking ids", use_threads=True)
    with translate_write_errors(temporary_directory), TemporaryFile(dir=temporary_directory) as file:
        # For each partition, the byte offsets between which each bucket lies.
        offsets = []
        for hashes in sorted_hashes:
            offsets.append(file.tell() + hashes.itemsize * np.append(hashes.searchsorted(bucket_starts), len(hashes)))
            file.write(hashes.data)
        for index in range(bucket_count):
            data = bytearray()
            for start, end in (partition_offsets[index : index + 2] for partition_offsets in offsets):
                file.seek(start)
                data += file.read(end - start)
            bucket = np.frombuffer(data, np.uint64)
            bucket.sort()
            if len(repeated := bucket[1:][bucket[1:] == bucket[:-1]]):
                yield repeated


def _sort_id_hashes(plan: ReadPlan, partition: Partition) -> Hashes:
    return np.sort(hash_ids(_read_ids(plan, partition)))


def _read_ids(plan: ReadPlan, partition: Partition) -> pl.Series:
    name = plan.options.id or ""
    # A join may drop rows, or supply the ids.
    if plan.options.on or plan.options.unmatched == "drop":
        tables = plan.join(partition).tables
    else:
        tables = [partition.shards[0].read(ColumnSelection((name,), frozenset()))]
    with locate_errors(partition):
        ids = as_ids(gather_column(tables, name), "the id column")
    return ids.unique() if partition.member_keys else ids
