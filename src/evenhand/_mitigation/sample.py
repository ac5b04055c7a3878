"""`Sample`: the labelled rows that a policy is fitted or evaluated on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from evenhand._data.groups import Group, Grouping
from evenhand._data.scored_rows import ScoredRows
from evenhand._data.scores import average_members
from evenhand._utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    apply_weights,
    divide,
    group_indices_by_code,
    sum_values_by_index,
)
from evenhand._utils.exceptions import InputError
from evenhand._utils.parallel import map_in_threads
from evenhand._utils.text import format_grouping_name


@dataclass(frozen=True)
class Sample:
    """Mean scores, binary labels and groups. An entry is one row or, for streamed input, a pool of similar rows."""

    scores: FloatArray
    labels: IntArray
    weights: FloatArray | None
    # Jackknife buckets. None unless rows are weighted or clustered, when row counts overstate the precision.
    buckets: IntArray | None
    is_clustered: bool
    group_codes: IntArray
    groups: list[Group]
    # For pooled entries: the number of rows in each.
    pool_sizes: FloatArray | None = None
    # For pooled entries: the minimum score of each. `scores` holds the maximum.
    min_scores: FloatArray | None = None
    # For pooled entries: the maximum row weight of each.
    max_weights: FloatArray | None = None
    # The model's decisions with no policy.
    decisions: BoolArray | None = None
    # In a fit without labels, the objective uses these values in [0, 1] as labels, and `labels` is all 0.
    soft_labels: FloatArray | None = None

    @classmethod
    def from_scored_rows(cls, data: ScoredRows, by: Grouping) -> tuple[Sample, FloatArray]:
        """Return the sample of the usable rows, and their member scores, of shape (n_members, n_rows)."""
        check_has_labels(data)
        ensemble, weights, is_clustered = data.ensemble, data.rows.weights, data.rows.clusters is not None
        indices = slice(None) if data.rows.is_usable.all() else np.flatnonzero(data.rows.is_usable)
        group_codes, groups = data.rows.get_named_groups(by)
        member_scores = ensemble.scores[0][:, indices]
        scores = average_members(member_scores)
        sample = cls(
            scores=scores,
            labels=data.rows.label_codes[indices],
            weights=None if weights is None else weights[indices],
            buckets=data.rows.buckets[indices] if is_clustered or weights is not None else None,
            is_clustered=is_clustered,
            group_codes=group_codes[indices].astype(np.uint16),
            groups=groups,
            decisions=scores > ensemble.effective_threshold
            if ensemble.decisions is None
            else ensemble.compute_decisions(0)[indices],
        )
        return sample, member_scores

    def take(self, indices: IntArray) -> Sample:
        names = ("scores", "labels", "weights", "buckets", "group_codes", "decisions", "soft_labels")
        arrays = {name: getattr(self, name) for name in names}
        return replace(self, **{name: array[indices] for name, array in arrays.items() if array is not None})

    def with_scores(self, scores: FloatArray) -> Sample:
        return replace(self, scores=scores.astype(np.float64))

    def with_soft_labels(self) -> Sample:
        """Use min-max scaled scores as labels. At a fixed selection rate, that maximises the mean selected score."""
        return replace(self, soft_labels=(self.scores - self.scores.min()) / (np.ptp(self.scores) or 1))

    @property
    def targets(self) -> FloatArray | IntArray:
        """The labels that the objective is computed from."""
        return self.labels if self.soft_labels is None else self.soft_labels

    @cached_property
    def cell_codes(self) -> IntArray:
        """Each entry's flat index in an (n_groups, 2) table of group by label."""
        return self.group_codes.astype(np.intp) * 2 + self.labels

    @cached_property
    def ranked_indices(self) -> list[IntArray]:
        """Each group's entry indices, by descending score."""

        def sort_by_score(indices: IntArray) -> IntArray:
            order = np.argsort(self.scores[indices])
            return indices[order[::-1]]

        return map_in_threads(sort_by_score, group_indices_by_code(self.group_codes, len(self.groups)))

    def sum_weights(self, values: FloatArray | None = None) -> FloatArray:
        """Sum the weights, multiplied by `values` if given, into a table of shape (n_groups, 2 labels)."""
        weights, group_count = apply_weights(values, self.weights), len(self.groups)
        if self.soft_labels is None:
            return sum_values_by_index(self.cell_codes, weights, 2 * group_count).reshape(-1, 2)
        label_weights = (apply_weights(fraction, weights) for fraction in (1 - self.soft_labels, self.soft_labels))
        return np.column_stack([sum_values_by_index(self.group_codes, column, group_count) for column in label_weights])

    def sum_model_selections(self, data: ScoredRows, *, include_members: bool) -> FloatArray:
        """Sum the weight that the unmitigated ensemble selects and then, with `include_members`, each member.

        The result has shape (n_models, n_groups, 2 labels).
        """
        ensemble, usable = data.ensemble, data.rows.is_usable
        decisions: list[Any] = [self.decisions]
        if include_members and ensemble.decisions is None:
            decisions += [(scores > np.float64(ensemble.effective_threshold))[usable] for scores in ensemble.scores[0]]
        elif include_members and ensemble.decisions is not None:
            decisions += [member[usable] == 1 for member in ensemble.decisions[0]]
        return np.array([self.sum_weights(model_decisions) for model_decisions in decisions])

    @cached_property
    def totals(self) -> FloatArray:
        """The total weight of each (group, label) cell."""
        return self.sum_weights()

    @cached_property
    def row_counts(self) -> IntArray:
        """The number of rows in each (group, label) cell."""
        return np.bincount(self.cell_codes, self.pool_sizes, 2 * len(self.groups)).reshape(-1, 2).astype(np.int64)


def check_has_labels(data: ScoredRows) -> None:
    if data.rows.labels is None:
        raise InputError(
            "a policy is fitted and evaluated on labelled rows. Give --label COLUMN (in Python, labels=). Only "
            "--constraint demographic_parity with --select can be fitted without labels."
        )


def check_no_unknown_group(by: Grouping, row_count: int) -> None:
    if row_count:
        raise InputError(
            f"{format_grouping_name(by)} is empty in some rows ({row_count:,} labelled). A policy needs "
            "each person's group: remove those rows, or give them a value of their own."
        )


def compute_rates(selected: FloatArray, totals: FloatArray) -> FloatArray:
    """Compute the false positive, true positive and selection rates, as (..., 3), from (..., 2 labels) weights."""
    overall = divide(selected.sum(axis=-1), totals.sum(axis=-1))
    return np.concatenate([divide(selected, totals), overall[..., None]], axis=-1)


def compute_accuracy(selected: FloatArray, totals: FloatArray) -> FloatArray:
    """Compute the weighted accuracy from `selected` weights of shape (..., n_groups, 2 labels)."""
    return (selected[..., 1] + totals[..., 0] - selected[..., 0]).sum(axis=-1) / totals.sum()
