"""A fixed hash of row identifiers. Stored policies depend on it, so it must never change."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from evenhand._utils.arrays import group_indices_by_code

Hashes = NDArray[np.uint64]

# Rows are hashed into this many buckets, which the jackknife leaves out one at a time.
BUCKET_COUNT = 256
_HASH_CHUNK_ROWS = 20_000


def apply_splitmix64(values: Hashes) -> Hashes:
    """Apply the output function of SplitMix64 (Steele, Lea and Flood 2014)."""
    mixed = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_ids(ids: pl.Series) -> Hashes:
    """Hash each identifier. 7 and "7" get the same hash, regardless of the column's other values."""
    numbers = ids.cast(pl.Int64, strict=False)
    hashes = apply_splitmix64(numbers.fill_null(0).to_numpy().view(np.uint64))
    if ids.dtype == pl.String:
        text_indices = (numbers.cast(pl.String).ne_missing(ids)).arg_true().to_numpy()
        lengths, length_codes = np.unique(ids.str.len_bytes().to_numpy()[text_indices], return_inverse=True)
        for indices in group_indices_by_code(length_codes.astype(np.min_scalar_type(len(lengths))), len(lengths)):
            for start in range(0, len(indices), _HASH_CHUNK_ROWS):
                chunk = text_indices[indices[start : start + _HASH_CHUNK_ROWS]]
                hashes[chunk] = _hash_text(ids.gather(chunk))
    return hashes


def _hash_text(strings: pl.Series) -> Hashes:
    """Compute splitmix64(sum of splitmix64(256 * position + byte)) over the UTF-8 bytes of strings of equal length."""
    data = np.frombuffer(strings.str.join("").item().encode(), dtype=np.uint8).reshape(len(strings), -1)
    key_count = 256 * data.shape[1]
    keys = data + np.arange(0, key_count, 256)
    terms: Hashes
    if key_count < keys.size:
        terms = apply_splitmix64(np.arange(key_count, dtype=np.uint64)).take(keys)
    else:
        terms = apply_splitmix64(keys.view(np.uint64))
    sums: Hashes = terms.sum(axis=1, dtype=np.uint64)
    return apply_splitmix64(sums)
