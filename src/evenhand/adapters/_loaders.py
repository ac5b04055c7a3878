"""Iteration over a torch loader: unpacking of its batches, and checks that every pass yields each row once."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
lazy import torch
lazy from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

from evenhand._data.columns import convert_tensors
from evenhand._utils.exceptions import InputError
from evenhand._utils.progress import track_progress

Unpack = Callable[[Any], Mapping[str, Any]]
_PER_ROW_OPTIONS = ("labels", "groups", "ids", "clusters", "weights")


class Batch(NamedTuple):
    """A module's inputs, and the number of values in each per-row field of the same batch."""

    inputs: Any
    column_lengths: set[int]


class _Sampling(NamedTuple):
    """How a loader selects rows, as far as it is known before iteration."""

    is_sequential: bool = True
    is_repeatable: bool = True
    min_row_count: int = 0
    # The number of worker processes that each iterate a copy of an IterableDataset.
    stream_count: int = 1


class BatchReader:
    """Iterates a loader one or more times, and collects the per-row fields of its batches.

    Args:
        loader: The user's loader.
        unpack: The user's conversion of a batch, if any.
        options: The options of `Predictions`. Those that are per row must be in the loader's order.
        is_multi_pass: Whether the loader may be iterated again, and must then yield identical batches.

    Raises:
        InputError: The loader drops or repeats rows, or reorders them where the order matters.
    """

    def __init__(
        self, loader: Iterable[Any], unpack: Unpack | None, options: Mapping[str, Any], *, is_multi_pass: bool
    ) -> None:
        self._loader = loader
        self._unpack = unpack or _unpack_batch
        self._sampling = _inspect_sampling(loader)
        self._needs_checksums = is_multi_pass or self._sampling.stream_count > 1
        self._checksums: list[int] = []
        self._columns: dict[str, list[Any]] = defaultdict(list)
        self._groups: dict[str, list[Any]] = defaultdict(list)
        names = [name for name in _PER_ROW_OPTIONS if options.get(name) is not None]
        if names and not self._sampling.is_sequential:
            raise InputError(
                f"the loader reorders rows, or its workers interleave their batches, so {names[0]}= would be paired "
                f"with the wrong rows. Include the {names[0]} in its batches, or use shuffle=False, no sampler and, "
                "for an IterableDataset, num_workers=0."
            )
        if is_multi_pass and isinstance(loader, Iterator):
            raise InputError("loader is an iterator, but it is iterated once per module. Pass list(loader).")
        if is_multi_pass and not self._sampling.is_repeatable:
            raise InputError(
                "the loader reorders rows in every pass, and it is iterated once per module, so the members' scores "
                "would be for different rows. Use shuffle=False, no random sampler and in_order=True."
            )

    @property
    def fields(self) -> dict[str, Any]:
        """The per-row fields of the first pass, as arguments of `Predictions`."""
        return {**self._columns, "groups": self._groups}

    def iter_batches(self) -> Iterator[Batch]:
        """Make one pass over the loader."""
        is_first_pass = not self._checksums
        batch_count = 0
        for batch_count, batch in enumerate(track_progress(self._loader, "Scoring"), 1):
            fields = self._unpack(batch)
            if not isinstance(fields, Mapping) or "inputs" not in fields:
                raise InputError("unpack must return a dict with the key 'inputs'.")
            columns = {name: fields[name] for name in _PER_ROW_OPTIONS if name in fields}
            groups = columns.pop("groups", {})
            groups = _convert_columns(groups if isinstance(groups, Mapping) else {"group": groups})
            columns = _convert_columns(columns)
            checksum = _compute_checksum([fields["inputs"], repr((columns, groups))]) if self._needs_checksums else 0
            if is_first_pass:
                self._checksums.append(checksum)
                for collected, batch_columns in ((self._columns, columns), (self._groups, groups)):
                    for name, values in batch_columns.items():
                        collected[name] += values
            elif self._checksums[batch_count - 1 : batch_count] != [checksum]:
                raise InputError(
                    f"batch {batch_count:,} of the loader differs between members, so their scores are not comparable. "
                    "Disable shuffling and random augmentation, or pass list(loader)."
                )
            yield Batch(fields["inputs"], set(map(len, (*columns.values(), *groups.values()))))
        if not self._checksums:
            raise InputError("loader yielded no batches.")
        if batch_count != len(self._checksums):
            raise InputError(
                f"the loader yielded {len(self._checksums):,} batches for the first member and {batch_count:,} for "
                "another. Pass list(loader)."
            )

    def validate_coverage(self, row_count: int) -> None:
        """Raise InputError if a completed pass, for which a module scored `row_count` rows, lost or repeated rows."""
        if row_count < self._sampling.min_row_count:
            raise InputError(
                f"the loader samples {self._sampling.min_row_count:,} rows, but the outputs have {row_count:,}. Check "
                "that collate_fn drops no row, and that dims names the axes of the module's output in order."
            )
        stream_count = self._sampling.stream_count
        if stream_count > 1 and self._checksums[::stream_count] == self._checksums[1::stream_count]:
            raise InputError(
                f"the loader repeats rows: each of its {stream_count} workers yields the whole IterableDataset. "
                "Shard the dataset by worker, or use num_workers=0."
            )


def _unpack_batch(batch: Any) -> Mapping[str, Any]:
    if isinstance(batch, Mapping):
        if "inputs" in batch:
            return batch
        inputs = dict(batch)
        fields = {"labels": inputs.pop("label")} if "label" in inputs else {}
        fields |= {name: inputs.pop(name) for name in _PER_ROW_OPTIONS if name in inputs}
        return fields | {"inputs": inputs}
    elements = batch if isinstance(batch, list | tuple) else [batch]
    if len(elements) > 3:
        raise InputError(f"a batch has {len(elements)} elements, not (inputs, labels, groups). Pass unpack=.")
    return dict(zip(("inputs", "labels", "groups"), elements, strict=False))


def _convert_columns(columns: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Convert a batch's columns, of shape (row,) or (row, 1), to lists of Python values."""
    arrays = {name: np.atleast_1d(convert_tensors(column)) for name, column in columns.items()}
    return {name: (array[:, 0] if array.shape[1:] == (1,) else array).tolist() for name, array in arrays.items()}


def _compute_checksum(value: Any, checksum: int = 0) -> int:
    """Return the CRC-32 of the dense tensors, arrays, strings and numbers in a nested value."""
    if isinstance(value, Mapping | list | tuple):
        for element in value.values() if isinstance(value, Mapping) else value:
            checksum = _compute_checksum(element, checksum)
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return _compute_checksum(convert_tensors(value), checksum)
    elif isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return _compute_checksum(value.tolist(), checksum)
        return zlib.crc32(np.ascontiguousarray(value).data, checksum)
    elif isinstance(value, str | bytes | int | float):
        return zlib.crc32(repr(value).encode(), checksum)
    return checksum


def _draw_indices(sampler: Iterable[Any]) -> list[Any]:
    """Return the dataset indices of one pass over a sampler or a batch sampler."""
    elements = map(convert_tensors, sampler)
    lists = (element.tolist() if isinstance(element, np.ndarray) else element for element in elements)
    return [index for element in lists for index in (element if isinstance(element, list | range) else [element])]


def _inspect_sampling(loader: Any) -> _Sampling:
    """Describe a DataLoader's sampling, and raise InputError if it drops or repeats rows."""
    if not isinstance(loader, DataLoader):
        return _Sampling()
    is_in_order = loader.in_order or loader.num_workers < 2
    if isinstance(loader.dataset, IterableDataset):
        if loader.drop_last:
            raise InputError("the loader has drop_last=True, so it can drop the last rows. Use drop_last=False.")
        return _Sampling(loader.num_workers < 2, is_in_order, stream_count=max(loader.num_workers, 1))
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    row_sampler = getattr(sampler, "sampler", sampler)
    if isinstance(row_sampler, Iterator):
        raise InputError("the loader's sampler is an iterator, so its indices cannot be checked. Pass a list.")
    with torch.random.fork_rng(devices=[]):
        indices, next_indices = _draw_indices(sampler), _draw_indices(sampler)
    # A collection of indices is an explicit selection of rows, like a Subset.
    selection: Any = loader.dataset
    if isinstance(row_sampler, SubsetRandomSampler | Collection):
        selection = _draw_indices(row_sampler.indices if isinstance(row_sampler, SubsetRandomSampler) else row_sampler)
    distinct_count = len(set(indices))
    expected_count = len(selection) if isinstance(selection, Sized) else distinct_count
    if not len(indices) == distinct_count == expected_count:
        raise InputError(
            f"the loader drops or repeats rows: it samples {len(indices):,} rows, {distinct_count:,} of them distinct, "
            f"from {expected_count:,}. Use drop_last=False and no weighted or distributed sampler; to audit some of "
            "the rows, use torch.utils.data.Subset."
        )
    is_repeatable = is_in_order and indices == next_indices
    return _Sampling(is_repeatable and indices == list(range(len(indices))), is_repeatable, len(indices))
