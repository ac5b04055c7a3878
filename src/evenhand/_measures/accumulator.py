"""`Accumulator`: per-group sufficient statistics, which are accumulated over chunks of rows and merged by addition."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from evenhand._data.classes import UNLABELLED
from evenhand._data.groups import Group, Grouping, check_group_count, get_group_sort_key
from evenhand._data.hashing import BUCKET_COUNT
from evenhand._data.rows import Rows
from evenhand._data.scored_rows import ScoredRows
from evenhand._measures.base import MAX_WEIGHT, ROW_STATISTICS, MeasureSpec, Statistic
from evenhand._measures.chunks import MIN_SEGMENT_LENGTH, Chunk
from evenhand._measures.layout import Layout
from evenhand._measures.models import DEFERRAL_MODEL_NAME, ENSEMBLE, Model, ModelOutput
from evenhand._measures.tasks import TASKS, Task, get_run_outputs
from evenhand._utils import limits
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import InputError
from evenhand._utils.progress import track_progress


@dataclass(frozen=True)
class Accumulator:
    """Per-group sums for one grouping.

    Attributes:
        columns: The group columns.
        groups: Each group's values in those columns.
        sums: Arrays by statistic key. The first axis of each corresponds to `groups`.
    """

    columns: Grouping
    groups: list[Group]
    sums: dict[str, FloatArray]

    def __getitem__(self, key: str) -> FloatArray:
        return self.sums[key]

    def merge(self, other: Accumulator) -> Accumulator:
        """Return the sum of two accumulators. This one is updated in place if `other` has no new groups."""
        if not set(other.groups) <= set(self.groups):
            return _sum_by_group(self.columns, [(self, self.groups), (other, other.groups)])
        index_by_group = {group: index for index, group in enumerate(self.groups)}
        group_indices = [index_by_group[group] for group in other.groups]
        for key, array in other.sums.items():
            # Arrays that were received from a worker may be read-only.
            self.sums[key] = np.require(self.sums[key], requirements="W")
            _merge_values(key, self.sums[key], group_indices, array)
        return self

    def aggregate(self, columns: Grouping) -> Accumulator:
        """Return the sums grouped by a subset of this accumulator's columns, with groups in display order."""
        if columns == self.columns and self.groups == sorted(self.groups, key=get_group_sort_key):
            return self
        column_indices = [self.columns.index(column) for column in columns]
        output_groups = [tuple(group[index] for index in column_indices) for group in self.groups]
        return _sum_by_group(columns, [(self, output_groups)])


def _merge_values(key: str, sums: FloatArray, group_indices: list[int], values: FloatArray) -> None:
    """Add `values[i]` to `sums[group_indices[i]]` in place. The maximum row weight is merged with `max` instead."""
    if key == MAX_WEIGHT.name:
        np.maximum.at(sums, group_indices, values)
    elif group_indices == list(range(len(sums))):
        sums += values
    else:
        for index, group_values in zip(group_indices, values, strict=True):
            sums[index] += group_values


def _sum_by_group(columns: Grouping, inputs: Sequence[tuple[Accumulator, list[Group]]]) -> Accumulator:
    """Sum accumulators into a new one. Each input is paired with the output group of each of its own groups."""
    groups = sorted({group for _, output_groups in inputs for group in output_groups}, key=get_group_sort_key)
    check_group_count(columns, len(groups))
    index_by_group = {group: index for index, group in enumerate(groups)}
    first_accumulator, _ = inputs[0]
    sums = {key: np.zeros((len(groups), *array.shape[1:])) for key, array in first_accumulator.sums.items()}
    for accumulator, output_groups in inputs:
        group_indices = [index_by_group[group] for group in output_groups]
        for key, array in accumulator.sums.items():
            _merge_values(key, sums[key], group_indices, array)
    return Accumulator(columns, groups, sums)


_BYTES_PER_FLOAT = 8
# Peak process memory as a multiple of the accumulators' size. Measured by benchmarks/scale.py.
_PEAK_MEMORY_FACTOR = 2.7
# The same multiple with several models, labels or periods, each of which also adds rows to the result tables.
_COMBINED_PEAK_MEMORY_FACTOR = 3.5
# The memory needed to write one row of the gaps table as JSON.
_BYTES_PER_GAP_ROW = 2_400


@dataclass(frozen=True)
class Plan:
    """The models and measures of an audit, which determine the arrays that an accumulator allocates.

    Attributes:
        layout: The dimensions and properties of the predictions.
        models: The models that have rows in the result tables.
        measures: The measures to estimate.
        extra_statistics: Statistics that no measure requires, each with the model to accumulate it for.
        auxiliary_models: Models whose decisions are accumulated, but which have no rows in the result tables.
        checks_ranking: Whether to compute the overall AUROC even if no measure needs it, to detect inverted scores.
    """

    layout: Layout
    models: Sequence[Model]
    measures: Sequence[MeasureSpec]
    extra_statistics: Sequence[tuple[Statistic, Model]] = ()
    auxiliary_models: Sequence[Model] = ()
    checks_ranking: bool = False

    @property
    def task(self) -> Task:
        return TASKS[self.layout.task]

    @property
    def referral_model(self) -> Model | None:
        """The auxiliary model that defers rows to a human, if there is one."""
        return next(iter(self.get_auxiliary_models(DEFERRAL_MODEL_NAME)), None)

    @property
    def has_ranking_measures(self) -> bool:
        """Whether any measure is a ranking metric, such as AUROC."""
        return any(measure.requires_ranks for measure in self.measures)

    @cached_property
    def statistics(self) -> dict[str, tuple[Statistic, Model]]:
        """Each required statistic and its model, by the key of its array in an accumulator."""
        required = [(statistic, ENSEMBLE) for statistic in ROW_STATISTICS]
        for measure in filter(self._is_applicable, self.measures):
            for model in filter(measure.applies_to, [*self.models, *self.auxiliary_models]):
                required += [(statistic, model) for statistic in measure.statistics]
        return {
            statistic.get_key(model): (statistic, model)
            for statistic, model in [*required, *self.extra_statistics]
            if statistic.get_shape(self.layout, model) is not None
        }

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each accumulator array, without the leading group axis."""
        shapes = {}
        for key, (statistic, model) in self.statistics.items():
            shape = statistic.get_shape(self.layout, model) or ()
            shapes[key] = (self.layout.run_count, *shape) if statistic.per_model else shape
        return shapes

    def get_auxiliary_models(self, *names: str) -> list[Model]:
        """Return the auxiliary models whose name is in `names`."""
        return [model for model in self.auxiliary_models if model.name in names]

    def compute_byte_count(self, group_count: int) -> int:
        """Compute the size in bytes of an accumulator with `group_count` groups."""
        return _compute_byte_count(self.shapes.values(), group_count)

    def select_ranked_groupings(self, groupings: Sequence[Grouping]) -> list[Grouping]:
        """Select the groupings that need ranking metrics. The empty grouping is all rows together."""
        if self.has_ranking_measures:
            return [(), *groupings]
        return [()] if self.checks_ranking else []

    def _is_applicable(self, measure: MeasureSpec) -> bool:
        """Check the measure's requirements, except for labels, which may first appear in a later partition."""
        return not self.layout.unmet_requirements & set(measure.requirements)


def check_accumulator_memory(layout: Layout, shapes: Iterable[tuple[int, ...]], group_count: int) -> None:
    """Raise InputError if arrays of `shapes` for each of `group_count` groups would exceed the memory limit."""
    member_count = layout.run_count * layout.member_count
    _check_memory_limit(
        _PEAK_MEMORY_FACTOR * _compute_byte_count(shapes, group_count),
        f"an audit of {group_count:,} groups, {member_count:,} members and {layout.class_count} classes",
        "Audit fewer groupings, runs or members at a time.",
    )


def check_total_memory(
    description: str, advice: str, accumulator_bytes: float, *, gap_row_count: int = 0, extra_bytes: float = 0
) -> None:
    """Raise InputError if all models, labels and periods together would exceed the memory limit.

    Args:
        description: The subject of the error message.
        advice: The error message's last sentence, on how to use less memory.
        accumulator_bytes: The total size of the accumulators.
        gap_row_count: The number of rows in the gaps table.
        extra_bytes: Any other memory that is needed, in bytes.
    """
    peak_bytes = _COMBINED_PEAK_MEMORY_FACTOR * accumulator_bytes + _BYTES_PER_GAP_ROW * gap_row_count + extra_bytes
    _check_memory_limit(peak_bytes, description, advice)


def _compute_byte_count(shapes: Iterable[tuple[int, ...]], group_count: int) -> int:
    return _BYTES_PER_FLOAT * group_count * sum(map(math.prod, shapes))


def _check_memory_limit(peak_bytes: float, description: str, advice: str) -> None:
    if peak_bytes > limits.MAX_PROCESS_BYTES:
        peak_gb, limit_gb = peak_bytes / 1e9, limits.MAX_PROCESS_BYTES / 1e9
        raise InputError(f"{description} would take up to {peak_gb:.1f} GB; the limit is {limit_gb:g} GB. {advice}")


# Smaller chunks fit the CPU cache better, but increase contention for the GIL.
_MAX_ROWS_PER_CHUNK = 64_000
_MIN_ROWS_PER_CHUNK = 500
_MAX_SCORES_PER_CHUNK = 500_000
# Rows are sorted in batches of this many chunks.
_CHUNKS_PER_BATCH = 5
# With fewer statistics than this, sorting costs more time than it saves.
_MIN_STATISTICS_TO_SORT = 12
# All group columns are crossed into one grouping if that gives at most this many groups.
_MAX_CROSSED_GROUPS = 64
# A second thread needs its own accumulators, so it is used only if they are smaller than this.
_MAX_BYTES_FOR_SECOND_THREAD = 50 * 10**6


def choose_covering_groupings(rows: Rows, groupings: Sequence[Grouping]) -> list[Grouping]:
    """Choose the groupings to accumulate, such that each of `groupings` is an aggregation of one of them."""
    columns = tuple(dict.fromkeys(column for grouping in groupings for column in grouping))
    if math.prod(len(rows.get_factor(column).keys) for column in columns) <= _MAX_CROSSED_GROUPS:
        return [columns]
    return [grouping for grouping in groupings if not any(set(grouping) < set(other) for other in groupings)]


def accumulate_rows(
    data: ScoredRows, groupings: Sequence[Grouping], plan: Plan, *, is_partition: bool
) -> list[Accumulator]:
    """Accumulate the statistics of `plan` over all rows of `data`, and return one accumulator for each grouping.

    With `is_partition`, `data` is one partition of a stream, so no second thread or progress bar is used.
    """
    codes_and_groups = [data.rows.get_group_codes(grouping) for grouping in groupings]
    group_codes = [codes for codes, _ in codes_and_groups]
    batches = _split_evenly(len(data), _choose_chunk_size(data, plan) * _CHUNKS_PER_BATCH)
    _raise_malloc_thresholds()

    def accumulate_batches(row_slices: Iterable[slice]) -> list[Accumulator]:
        accumulators = []
        for grouping, (_, groups) in zip(groupings, codes_and_groups, strict=True):
            sums = {key: np.zeros((len(groups), *shape)) for key, shape in plan.shapes.items()}
            accumulators.append(Accumulator(grouping, groups, sums))
        for row_slice in row_slices:
            _add_batch(accumulators, data, group_codes, row_slice, plan)
        return accumulators

    if is_partition or len(batches) == 1:
        return accumulate_batches(batches)
    byte_count = plan.compute_byte_count(sum(len(groups) for _, groups in codes_and_groups))
    if byte_count >= _MAX_BYTES_FOR_SECOND_THREAD:
        return accumulate_batches(track_progress(batches, "Counting", len(batches)))

    # There are always two threads, so that floating-point results do not depend on the number of cores.
    with ThreadPoolExecutor(1) as executor:
        second_half = executor.submit(accumulate_batches, batches[1::2])
        first_half = accumulate_batches(track_progress(batches[::2], "Counting", len(batches[::2])))
        return [left.merge(right) for left, right in zip(first_half, second_half.result(), strict=True)]


def _choose_chunk_size(data: ScoredRows, plan: Plan) -> int:
    """Choose the maximum number of rows in a chunk, which holds one run's scores at a time."""
    scores_per_row = sum(output.ensemble.scores_per_row for output in data.pooled_outputs or [data])
    row_count = _MAX_SCORES_PER_CHUNK * plan.layout.run_count // scores_per_row
    return max(min(row_count, _MAX_ROWS_PER_CHUNK), _MIN_ROWS_PER_CHUNK)


def _split_evenly(row_count: int, max_size: int) -> list[slice]:
    """Split the rows into the fewest slices of nearly equal size that have at most `max_size` rows."""
    slice_count = math.ceil(row_count / max_size)
    return [
        slice(row_count * index // slice_count, row_count * (index + 1) // slice_count) for index in range(slice_count)
    ]


def _raise_malloc_thresholds() -> None:
    """Allocate and free a large block, so that chunks reuse memory instead of requesting new pages.

    After it frees such a block, glibc retains up to twice its size for reuse.
    """
    np.empty(30 * 2**20, np.uint8)


def _sort_rows(group_codes: IntArray, labels: IntArray, buckets: IntArray, layout: Layout) -> IntArray | None:
    """Return the order by group, label and bucket, leaving out the keys that would make the segments too short."""
    max_key_count = min(len(labels) // MIN_SEGMENT_LENGTH, 2**16)
    key_count = (int(group_codes.max()) + 1) * layout.label_axis_size
    if key_count > max_key_count:
        return None
    # NumPy uses a radix sort for integers of up to 16 bits.
    keys = group_codes.astype(np.uint16) * np.uint16(layout.label_axis_size) + (labels - UNLABELLED).astype(np.uint16)
    if key_count * BUCKET_COUNT <= max_key_count:
        keys = keys * np.uint16(BUCKET_COUNT) + buckets
    return np.argsort(keys, kind="stable")


def _add_batch(
    accumulators: Sequence[Accumulator], data: ScoredRows, group_codes: Sequence[IntArray], batch: slice, plan: Plan
) -> None:
    """Add the rows in `batch` to `accumulators`, in place. `group_codes` has one array for each accumulator."""
    layout, buckets = plan.layout, data.rows.buckets
    order = None
    if len(group_codes) == 1 and len(plan.statistics) >= _MIN_STATISTICS_TO_SORT:
        order = _sort_rows(group_codes[0][batch], data.rows.label_codes[batch], buckets[batch], layout)
    has_policy = not all(model.has_default_rule for model in plan.models)
    data = drop_unused_columns(data, keep_groups=has_policy)
    models = {model.name: model for _, model in plan.statistics.values()}
    first_row, row_count = batch.start, batch.stop - batch.start
    if order is not None:
        order += first_row
        data, buckets, group_codes, first_row = data.take(order), buckets.take(order), [group_codes[0].take(order)], 0

    for offsets in _split_evenly(row_count, _choose_chunk_size(data, plan)):
        row_slice = slice(first_row + offsets.start, first_row + offsets.stop)
        rows = data.rows.take(row_slice)
        chunks = [
            Chunk(layout, codes[row_slice].astype(np.int32), rows.label_codes, buckets[row_slice], rows.weights)
            for codes in group_codes
        ]
        for run in range(layout.run_count):
            members = get_run_outputs(data, run, row_slice)
            outputs = {name: ModelOutput[Any](model, members, rows, layout) for name, model in models.items()}
            for key, (statistic, model) in plan.statistics.items():
                for accumulator, chunk in zip(accumulators, chunks, strict=True):
                    if statistic.per_model:
                        statistic.add(accumulator[key][:, run], chunk, outputs[model.name])
                    elif run == 0:
                        statistic.add(accumulator[key], chunk, outputs[model.name])


def drop_unused_columns(data: ScoredRows, *, keep_groups: bool = False) -> ScoredRows:
    """Drop columns that are slow to reorder. No statistic reads the ids, and only a policy reads the groups."""
    rows = replace(data.rows, ids=None, pairs=None, groups=data.rows.groups if keep_groups else pl.DataFrame())
    pooled_outputs = tuple(drop_unused_columns(output) for output in data.pooled_outputs)
    return replace(data, rows=rows, pooled_outputs=pooled_outputs)
