"""A checksum and a MinHash sketch of the fitting rows, by which an audit recognises them in any order."""

import copy
from functools import reduce

import numpy as np
from scipy.special import gammaln

from evenhand._data.hashing import Hashes, apply_splitmix64
from evenhand._data.scored_rows import ScoredRows
from evenhand._data.scores import average_members
from evenhand._schema.policy import FittingRows
from evenhand._utils.arrays import FloatArray, IntArray

_SKETCH_SIZE = 64
_MAX_FALSE_MATCH_RATE = 1e-5


def _hash_rows(mean_scores: FloatArray, labels: IntArray | None = None) -> Hashes:
    """Hash each (score, label) pair. Without `labels`, every row hashes as label 0."""
    hashes = apply_splitmix64((mean_scores + 0.0).view(np.uint64))
    return apply_splitmix64(hashes if labels is None else hashes + labels.astype(np.uint64))


class Fingerprint:
    """An order-independent summary of rows. The sum of two summarizes both sets of rows.

    A fit builds a sketch. An audit passes that as `query_sketch`, and counts the occurrences of its hashes.
    """

    def __init__(self, query_sketch: str = "") -> None:
        self._checksum = 0
        self._hashes: Hashes = np.frombuffer(bytes.fromhex(query_sketch), dtype=">u8").astype(np.uint64)
        self._counts: IntArray = np.zeros(len(self._hashes), dtype=np.int64)
        self._is_query = bool(query_sketch)

    def add(self, data: ScoredRows) -> Fingerprint:
        """Add the rows that have a label and a weight. A query also searches the other rows."""
        scores, usable = average_members(data.ensemble.scores[0]).reshape(len(data), -1)[:, 0], data.rows.is_usable
        if self._is_query:
            self._count_occurrences(_hash_rows(scores[~usable]))
        return self.add_rows(scores[usable], data.rows.label_codes[usable])

    def add_rows(self, mean_scores: FloatArray, labels: IntArray) -> Fingerprint:
        score_hashes, labelled_hashes = _hash_rows(mean_scores), _hash_rows(mean_scores, labels)
        self._checksum = (self._checksum + int(labelled_hashes.sum())) % 2**64
        if self._is_query:
            self._count_occurrences(score_hashes)
            # Sketches from format versions 1 to 3 hash the label too.
            self._count_occurrences(labelled_hashes[labels > 0])
        else:
            hashes, counts = np.unique(score_hashes, return_counts=True)
            self._merge_sketch(hashes[:_SKETCH_SIZE], counts[:_SKETCH_SIZE])
        return self

    def _count_occurrences(self, hashes: Hashes) -> None:
        candidates = np.sort(hashes[hashes <= self._hashes.max()])
        self._counts += candidates.searchsorted(self._hashes, "right") - candidates.searchsorted(self._hashes)

    def _merge_sketch(self, hashes: Hashes, counts: IntArray) -> None:
        """Keep the smallest distinct hashes, each with its row count."""
        distinct, indices = np.unique(np.concatenate([self._hashes, hashes]), return_inverse=True)
        totals = np.bincount(indices, np.concatenate([self._counts, counts])).astype(np.int64)
        self._hashes, self._counts = distinct[:_SKETCH_SIZE], totals[:_SKETCH_SIZE]

    def __add__(self, other: Fingerprint) -> Fingerprint:
        merged = copy.copy(self)
        merged._checksum = (self._checksum + other._checksum) % 2**64
        if self._is_query:
            merged._counts = self._counts + other._counts
        else:
            merged._merge_sketch(other._hashes, other._counts)
        return merged

    def to_record(self, row_count: int) -> FittingRows:
        return FittingRows(
            rows=row_count,
            digest=f"{self._checksum:016x}",
            sketch=self._hashes.astype(">u8").tobytes().hex(),
            sketch_counts=self._counts.tolist(),
        )

    def contains_fitting_rows(self, fit: FittingRows) -> bool:
        """Return whether the rows are the fitting rows, or contain most of them.

        Low-precision scores recur in any large sample, so a hash matches only if its row count does too. In an
        independent sample, that has probability at most the Poisson mass at its mean: 1/e for a count of 1.
        """
        if f"{self._checksum:016x}" == fit.digest:
            return True
        if not self._is_query:
            return False
        expected = np.array(fit.sketch_counts or [1] * len(self._counts))
        match_count = int((self._counts == expected).sum())
        probabilities = np.exp(expected * (np.log(expected) - 1) - gammaln(expected + 1))
        # Two samples of equal size have one degree of freedom fewer.
        probabilities[expected.argmax()] = 1
        null_distribution = reduce(np.convolve, np.column_stack([1 - probabilities, probabilities]))
        return bool(match_count > len(expected) / 2 and null_distribution[match_count:].sum() < _MAX_FALSE_MATCH_RATE)
