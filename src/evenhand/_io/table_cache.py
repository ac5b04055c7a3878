"""`TableCache`: the parsed shards of a stream's text files, kept for its later passes."""

from collections.abc import Callable, Hashable
from typing import Any

import polars as pl

from evenhand._io.table import InputTable

_MAX_BYTES = 150 * 10**6
# `estimated_size` omits the 16-byte view that polars stores for each string.
_STRING_VIEW_BYTES = 16


class TableCache:
    """Keeps the first tables that fit. Every pass reads in the same order, so an LRU cache would never hit."""

    def __init__(self) -> None:
        self._tables: dict[Hashable, InputTable] = {}
        self._free_bytes = _MAX_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty cache, so that a worker is sent no rows."""
        return TableCache, ()

    def get_or_read(self, key: Hashable, read_table: Callable[[], InputTable]) -> InputTable:
        if (table := self._tables.get(key)) is None:
            table = read_table()
            string_count = len(table) * table.frame.dtypes.count(pl.String())
            size = int(table.frame.estimated_size()) + _STRING_VIEW_BYTES * string_count
            if size <= self._free_bytes:
                self._free_bytes -= size
                self._tables[key] = table
        return table
