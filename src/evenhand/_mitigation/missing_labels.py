"""Selecting the rows that a policy is fitted on when some labels are missing."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from evenhand._data.classes import UNLABELLED
from evenhand._data.groups import Group, Grouping
from evenhand._data.scored_rows import ScoredRows
from evenhand._mitigation.requirements import Requirements
from evenhand._sources.source import PartitionData, Source
from evenhand._stats.missing_data import detect_selective_labels
from evenhand._utils.arrays import FloatArray, apply_weights, sum_values_by_index
from evenhand._utils.exceptions import InputError


def check_labels_independent_of_decision(source: Source, by: Grouping) -> None:
    """Raise if the label rate differs by decision (selective labels), which would bias the fit."""
    if source.first_rows.ensemble.is_binary and detect_selective_labels(*_count_labels(source, by)).any():
        raise InputError(
            "whether a row has a label depends on its decision, so a policy fitted on the labelled rows would not hold "
            "on the rest. Label a random sample of each decision, and weight it with --weight. Only "
            "--constraint demographic_parity with --select needs no labels."
        )


def is_label_free(source: Source, by: Grouping, requirements: Requirements) -> bool:
    """Return whether to fit on all rows by score alone, because labels are missing and `requirements` need none."""
    if requirements.needs_labels:
        return False
    rows, weights = _count_labels(source, by)
    labelled_count, row_count = rows.sum(axis=(0, 1))
    if labelled_count == row_count:
        return False
    # With sampling weights, the labelled rows may already represent the unlabelled ones.
    return (
        source.first_rows.rows.weights is None
        or not labelled_count
        or bool(detect_selective_labels(rows, weights).any())
    )


def erase_labels(data: ScoredRows) -> ScoredRows:
    """Give every row label 0, so that none is excluded as unlabelled."""
    return replace(data, rows=replace(data.rows, labels=np.zeros(len(data), dtype=np.int16)))


def _count_labels(source: Source, by: Grouping) -> FloatArray:
    """Return row counts and weight sums, each as (group, decision, labelled or all)."""
    sums: dict[Group, FloatArray] = defaultdict(lambda: np.zeros((2, 2, 2)))
    for partition_sums in source.map(partial(_count_partition_labels, by)):
        for group, group_sums in partition_sums.items():
            sums[group] += group_sums
    return np.stack(list(sums.values()), axis=1)


def _count_partition_labels(by: Grouping, partition: PartitionData) -> dict[Group, FloatArray]:
    """Return, for each group, an array indexed by (row count or weight sum, decision, labelled or all rows)."""
    (data,) = partition.values()
    group_codes, groups = data.rows.get_group_codes(by)
    cell_codes = group_codes * 2 + data.ensemble.compute_decisions(0)
    is_labelled = data.rows.label_codes != UNLABELLED

    def sum_by_cell(values: FloatArray | None) -> list[FloatArray]:
        masks = (is_labelled, None)
        return [
            sum_values_by_index(cell_codes, apply_weights(mask, values), 2 * len(groups)).reshape(-1, 2)
            for mask in masks
        ]

    weights = data.rows.weights
    sums = [sum_by_cell(None if weights is None else weights > 0), sum_by_cell(weights)]
    return dict(zip(groups, np.transpose(sums, (2, 0, 3, 1)), strict=True))
