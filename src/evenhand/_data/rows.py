"""`Rows`: the labels, groups, weights and identifiers of the rows, independent of any model's scores."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from evenhand._data.classes import UNLABELLED, ClassValue
from evenhand._data.groups import (
    Bins,
    Factor,
    Group,
    Grouping,
    factorise_groups,
    get_display_names,
    intersect_factors,
    validate_bins,
)
from evenhand._data.hashing import BUCKET_COUNT, Hashes, apply_splitmix64, hash_ids
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class Rows:
    """Per-row data other than scores.

    Attributes:
        size: The number of rows.
        classes: The class values, which `labels` indexes.
        labels: Class indices, or UNLABELLED. None if no row has a label.
        weights: Sampling weights.
        ids: Distinct row identifiers.
        clusters: Cluster identifiers.
        groups: The group columns, before binning.
        bins: The bin edges of numeric group columns.
        categories: The values that each categorical column declares, including those with no rows.
        targets: For regression, the true values, NaN where missing. Every labelled row then has class index 0.
        labels_given: Whether a label column was passed, even if all its values are missing.
        baseline_decisions: In a comparison, the class that the baseline predicts for each row.
        label_name: The label column's original name, if it has one.
        pairs: Identifiers of counterfactual pairs: rows that differ only in their group. A pair is in one cluster.
        counterfactual_terms: Terms that compare each row with its counterfactual, of shape (row, grouping, term).
            Set once the reference groups are known.
        paired_by: The groupings along the second axis of `counterfactual_terms`.
        first_row: The offset of these rows, if they are a partition of a stream.
    """

    size: int
    classes: tuple[ClassValue, ...]
    labels: IntArray | None
    weights: FloatArray | None
    ids: pl.Series | None
    clusters: pl.Series | None
    groups: pl.DataFrame
    bins: dict[str, tuple[float, ...]]
    categories: dict[str, list[str]]
    targets: FloatArray | None = None
    labels_given: bool = False
    baseline_decisions: IntArray | None = None
    label_name: str | None = None
    pairs: pl.Series | None = None
    counterfactual_terms: FloatArray | None = None
    paired_by: tuple[Grouping, ...] = ()
    first_row: int = 0
    _factors: dict[str, Factor] = field(default_factory=dict, init=False, repr=False)
    _intersections: dict[Grouping, tuple[IntArray, list[Group]]] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return self.size

    @cached_property
    def label_codes(self) -> IntArray:
        """`labels`, or UNLABELLED for every row if there are none."""
        return np.full(self.size, UNLABELLED, dtype=np.int16) if self.labels is None else self.labels

    @property
    def is_usable(self) -> BoolArray:
        """A mask of the rows that have a label and a positive weight."""
        return (self.label_codes != UNLABELLED) & (True if self.weights is None else self.weights > 0)

    @cached_property
    def id_hashes(self) -> Hashes | None:
        return None if self.ids is None else hash_ids(self.ids)

    @cached_property
    def cluster_hashes(self) -> Hashes | None:
        return None if self.clusters is None else hash_ids(self.clusters)

    def compute_hashes(self) -> Hashes:
        """Hash each row's cluster if there are clusters, else its id, else its position."""
        hashes = self.id_hashes if self.clusters is None else self.cluster_hashes
        if hashes is not None:
            return hashes
        return apply_splitmix64(np.arange(self.first_row, self.first_row + self.size, dtype=np.uint64))

    @cached_property
    def buckets(self) -> IntArray:
        """Each row's jackknife bucket, taken from the low bits of its hash."""
        return (self.compute_hashes() & np.uint64(BUCKET_COUNT - 1)).astype(np.uint8)

    def decode_labels(self) -> pl.Series | None:
        """Return the labels as class values or regression targets, null where missing."""
        if self.targets is not None:
            return pl.Series("label", self.targets).fill_nan(None)
        return None if self.labels is None else pl.Series("label", [*self.classes, None]).gather(self.labels)

    def get_factor(self, column: str) -> Factor:
        """Return the cached dictionary encoding of a group column, after binning."""
        if column not in self._factors:
            self._factors[column] = factorise_groups(self.groups[column], self.bins.get(column))
        return self._factors[column]

    def get_group_codes(self, grouping: Grouping) -> tuple[IntArray, list[Group]]:
        """Return each row's group index, and each group's normalized keys."""
        if (grouping := tuple(grouping)) not in self._intersections:
            self._intersections[grouping] = intersect_factors(
                {column: self.get_factor(column) for column in grouping}, self.size
            )
        return self._intersections[grouping]

    def get_spelling_counts(self, grouping: Grouping) -> list[Counter[str]]:
        """Return the row count of each original spelling, for each column of `grouping`."""
        return [self.get_factor(column).spelling_counts for column in grouping]

    def get_named_groups(self, grouping: Grouping) -> tuple[IntArray, list[Group]]:
        """Return each row's group index, and each group's display values."""
        codes, groups = self.get_group_codes(grouping)
        return codes, get_display_names(groups, self.get_spelling_counts(grouping))

    def take(self, indices: slice | IntArray) -> Rows:
        """Select the rows at `indices`."""

        def select_rows(column: Any) -> Any:
            return column if column is None or not len(column) else column[indices]

        return replace(
            self,
            size=len(range(self.size)[indices]) if isinstance(indices, slice) else len(indices),
            labels=select_rows(self.labels),
            targets=select_rows(self.targets),
            weights=select_rows(self.weights),
            ids=select_rows(self.ids),
            clusters=select_rows(self.clusters),
            groups=select_rows(self.groups),
            baseline_decisions=select_rows(self.baseline_decisions),
            pairs=select_rows(self.pairs),
            counterfactual_terms=select_rows(self.counterfactual_terms),
        )

    def with_bins(self, bins: Bins | None) -> Rows:
        """Return a copy with `bins` validated and added to the existing bins."""
        return replace(self, bins=self.bins | validate_bins(bins, self.groups.columns)) if bins else self
