"""`Chunk`: a batch of rows, and the two ways in which a statistic adds per-row values to its sums."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import as_strided

from evenhand._data.classes import UNLABELLED
from evenhand._measures.layout import Layout
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, apply_weights

# Below this mean length, reducing the segments is slower than scattering their rows.
MIN_SEGMENT_LENGTH = 12

# One index for each axis. Together they broadcast to the shape (row,) or (member, row).
type Indices = Sequence[IntArray | BoolArray]


def get_member_indices(values: FloatArray) -> IntArray:
    """Return the indices of the first axis of `values`, of shape (member, 1)."""
    return np.arange(len(values))[:, None]


def _compute_offsets(sums: FloatArray, indices: Indices) -> IntArray:
    """Compute the offset from the first element of `sums` of each cell that `indices` selects."""
    terms = sorted(
        zip(indices, sums.strides, strict=True), key=lambda term: (term[0].size > term[0].shape[-1], term[0].size)
    )
    # The memory limit keeps offsets within int32, whose arithmetic is twice as fast. Per-member terms are added last.
    first, *others = (
        index.astype(np.int32, copy=False)
        if stride == sums.itemsize
        else np.multiply(index, stride // sums.itemsize, dtype=np.int32)
        for index, stride in terms
    )
    return sum(others, first).astype(np.intp)


def _add_at_offsets(sums: FloatArray, offsets: IntArray, values: FloatArray | None) -> None:
    # `np.add.at` is fast only on one-dimensional arrays of the same dtype, so it is given the memory that `sums` spans.
    if sums.flags.c_contiguous:
        memory = sums.ravel()
    else:
        last_byte = sum((length - 1) * stride for length, stride in zip(sums.shape, sums.strides, strict=True))
        memory = as_strided(sums, (last_byte // sums.itemsize + 1,), (sums.itemsize,))
    if values is None:
        np.add.at(memory, offsets.ravel(), 1.0)
    else:
        terms = values if values.size == offsets.size else np.broadcast_to(values, offsets.shape)
        np.add.at(memory, offsets.ravel(), terms.astype(np.float64, copy=False).ravel())


@dataclass
class Chunk:
    """A batch of rows with their group codes under one grouping. Each array has one value per row.

    The first axis of any `sums` is the group. A value of None is 1 for every row, and every value is multiplied by its
    row's weight. The sums do not depend on the order of the rows, but sorted rows form segments, which are faster.
    """

    layout: Layout
    groups: IntArray
    labels: IntArray
    # Each row's jackknife bucket.
    buckets: IntArray
    weights: FloatArray | None
    # The offsets that `add_totals` has computed, which most statistics share.
    _offsets: dict[Hashable, IntArray] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def is_unlabelled(self) -> BoolArray:
        return self.labels == UNLABELLED

    @cached_property
    def has_unlabelled_rows(self) -> bool:
        return bool(self.is_unlabelled.any())

    @cached_property
    def label_indices(self) -> IntArray:
        """Each row's index on a label axis, whose last entry is for unlabelled rows."""
        if self.has_unlabelled_rows:
            return np.where(self.is_unlabelled, self.layout.class_count, self.labels)
        return self.labels

    @property
    def unweighted(self) -> Chunk:
        """The chunk that counts rows: its weight is 1 where this one's is positive, and 0 elsewhere."""
        return self if self.weights is None else self._indicator_weighted

    @cached_property
    def _indicator_weighted(self) -> Chunk:
        assert self.weights is not None
        return self.with_weights((self.weights > 0).astype(np.float64))

    def with_weights(self, weights: FloatArray | None) -> Chunk:
        return Chunk(self.layout, self.groups, self.labels, self.buckets, weights)

    def add_at(self, sums: FloatArray, indices: Indices, values: FloatArray | None = None) -> None:
        """Add each row's value to the cell `sums[group, *indices]`."""
        _add_at_offsets(sums, _compute_offsets(sums, (self.groups, *indices)), apply_weights(values, self.weights))

    def add_fields_at(self, sums: FloatArray, indices: Indices, fields: Sequence[FloatArray | None]) -> None:
        """Add each row's value in `fields[i]` to the cell `sums[group, i, *indices]`."""
        offsets = _compute_offsets(sums[:, 0], (self.groups, *indices))
        for field_index, values in enumerate(fields):
            _add_at_offsets(sums[:, field_index], offsets, apply_weights(values, self.weights))

    def add_totals(
        self, sums: FloatArray, values: FloatArray | None = None, *, by_label: bool = False, by_bucket: bool = False
    ) -> None:
        """Add `values` of shape ([member,] row) to `sums` of shape (group, [member,] [label,] [bucket])."""
        segments = self.get_segments(by_bucket=by_bucket)
        rows = self if segments is None else segments.first_rows
        key = (sums.strides, sums.shape, by_label, by_bucket)
        if key not in rows._offsets:
            indices = [get_member_indices(values)] if values is not None and values.ndim == 2 else []
            indices += [rows.label_indices] * by_label + [rows.buckets] * by_bucket
            rows._offsets[key] = _compute_offsets(sums, (rows.groups, *indices))
        totals = apply_weights(values, self.weights) if segments is None else segments.sum_values(values, self.weights)
        _add_at_offsets(sums, rows._offsets[key], totals)

    def get_segments(self, *, by_bucket: bool) -> Segments | None:
        """Return the runs of rows with equal group and label, and bucket if `by_bucket`, or None if they are short."""
        return self._bucket_segments if by_bucket else self._label_segments

    @cached_property
    def _label_segments(self) -> Segments | None:
        return Segments.find(self, [self.groups, self.labels])

    @cached_property
    def _bucket_segments(self) -> Segments | None:
        return self._label_segments and Segments.find(self, [self.groups, self.labels, self.buckets])


@dataclass
class Segments:
    """The runs of consecutive rows of a chunk that have equal keys."""

    starts: IntArray
    lengths: IntArray
    # An unweighted chunk of the first row of each segment.
    first_rows: Chunk

    @classmethod
    def find(cls, chunk: Chunk, keys: Sequence[IntArray]) -> Segments | None:
        """Find the segments, or return None if their mean length is below `MIN_SEGMENT_LENGTH`."""
        row_count = len(chunk.groups)
        is_start = np.zeros(row_count, dtype=bool)
        is_start[0] = True
        for key in keys:
            is_start[1:] |= key[1:] != key[:-1]
        if np.count_nonzero(is_start) * MIN_SEGMENT_LENGTH > row_count:
            return None
        starts = np.flatnonzero(is_start)
        first_rows = Chunk(chunk.layout, chunk.groups[starts], chunk.labels[starts], chunk.buckets[starts], None)
        return cls(starts, np.append(starts[1:], row_count) - starts, first_rows)

    def sum_values(self, values: FloatArray | None, weights: FloatArray | None) -> FloatArray:
        """Return the weighted sum of `values` in each segment, along the last axis."""
        terms = apply_weights(values, weights)
        if terms is None:
            return self.lengths
        # NumPy holds the GIL while it reduces a two-dimensional array, so the members' rows are concatenated.
        starts = self.starts if terms.ndim == 1 else self.starts + get_member_indices(terms) * terms.shape[1]
        totals = np.add.reduceat(terms.ravel(), starts.ravel(), dtype=np.int32 if terms.dtype == bool else np.float64)
        return totals.reshape(*terms.shape[:-1], -1)
