"""Locates the separators, newlines and quotes of delimited text, as bitmaps with one bit for each byte.

The method is that of simdjson (Langdale and Lemire 2019): each operation on a 64-bit word processes 64 bytes.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evenhand._utils.arrays import IntArray

# Bit i of word w describes byte 64 * w + i.
type Bitmap = NDArray[np.uint64]

# Small enough to stay in the CPU cache, and a multiple of 64.
_CHUNK_BYTES = 2**18


@dataclass(frozen=True)
class Delimiters:
    """The delimiters of some text. Unless `has_standard_quotes`, it is unreliable which of them are quoted."""

    unquoted_separators: Bitmap
    # Byte offsets.
    unquoted_newlines: IntArray
    quoted_newlines: IntArray
    # Whether every quote opens a field, closes one, or is doubled inside one. The last field may be unclosed.
    has_standard_quotes: bool
    has_unclosed_quote: bool


def find_delimiters(data: bytes, separator: str, start: int = 0) -> Delimiters:
    """Find the delimiters in `data[start:]`. Offsets are relative to `start`."""
    characters = [character for character in (separator + '\n"\r').encode() if data.find(character, start) >= 0]
    bitmaps = dict(zip(characters, _build_bitmaps(memoryview(data)[start:], characters), strict=True))
    empty = np.zeros((len(data) - start) // 64 + 1, np.uint64)
    separators, newlines, quotes, returns = (bitmaps.get(code, empty) for code in (separator + '\n"\r').encode())
    if quotes is empty:
        return Delimiters(separators, list_set_bits(newlines), np.empty(0, np.intp), True, False)

    is_quoted = _compute_prefix_xor(quotes)
    is_delimiter = separators | newlines | quotes | returns
    follows_delimiter = is_delimiter << 1 | np.append(np.uint64(1), is_delimiter[:-1] >> 63)
    precedes_delimiter = is_delimiter >> 1 | np.append(is_delimiter[1:] << 63, np.uint64(0))
    misplaced_quotes = quotes & ~(is_quoted & follows_delimiter | ~is_quoted & precedes_delimiter)
    return Delimiters(
        separators & ~is_quoted,
        list_set_bits(newlines & ~is_quoted),
        list_set_bits(newlines & is_quoted),
        has_standard_quotes=not misplaced_quotes.any(),
        has_unclosed_quote=bool(is_quoted[-1] >> 63),
    )


def _build_bitmaps(data: memoryview, characters: list[int]) -> list[Bitmap]:
    """Return one bitmap for each of `characters`, each with at least one bit of padding."""
    codes = np.frombuffer(data, np.uint8)
    bitmaps = np.zeros((len(characters), (len(codes) // 64 + 1) * 8), np.uint8)
    for start in range(0, len(codes), _CHUNK_BYTES):
        for bitmap, character in zip(bitmaps, characters, strict=True):
            bits = np.packbits(codes[start : start + _CHUNK_BYTES] == character, bitorder="little")
            bitmap[start // 8 : start // 8 + len(bits)] = bits
    return [bitmap.view("<u8") for bitmap in bitmaps]


def _compute_prefix_xor(bitmap: Bitmap) -> Bitmap:
    """Return the bitmap in which a bit is set if `bitmap` has an odd number of set bits up to and including it."""
    parity = bitmap.copy()
    for shift in (1, 2, 4, 8, 16, 32):
        parity ^= parity << shift
    # Negating an unsigned 1 sets all 64 bits.
    parity[1:] ^= -np.bitwise_xor.accumulate(parity[:-1] >> 63)
    return parity


def list_set_bits(bitmap: Bitmap) -> IntArray:
    """Return the indices of the set bits, in increasing order."""
    octets = bitmap.view(np.uint8)
    octet_indices = np.flatnonzero(octets != 0)
    bit_indices = np.flatnonzero(np.unpackbits(octets[octet_indices], bitorder="little").view(np.bool_))
    return octet_indices[bit_indices >> 3] * 8 + (bit_indices & 7)


def count_set_bits_before(bitmap: Bitmap, indices: IntArray) -> IntArray:
    """Return the number of set bits below each of the bit `indices`."""
    word_indices = indices >> 6
    counts_through_word = np.cumsum(np.bitwise_count(bitmap), dtype=np.intp)[word_indices]
    return np.asarray(counts_through_word - np.bitwise_count(bitmap[word_indices] >> (indices & 63).astype(np.uint64)))
