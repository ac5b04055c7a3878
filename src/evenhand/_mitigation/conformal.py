"""Prediction sets with equal coverage in every group and label, by Mondrian conformal prediction (Vovk 2012)."""

import operator
from collections import Counter
from dataclasses import dataclass
from functools import reduce

import numpy as np

from evenhand._data.groups import Group, Grouping, check_group_count, get_display_names, get_group_sort_key
from evenhand._data.scored_rows import ScoredRows
from evenhand._data.thresholds import ScoreDistribution
from evenhand._measures.tasks import get_run_outputs
from evenhand._mitigation.fingerprint import Fingerprint
from evenhand._mitigation.sample import check_has_labels, check_no_unknown_group
from evenhand._schema.policy import ConformalThresholds, Cover, FittingRows
from evenhand._sources.source import EvaluationKey, Source
from evenhand._utils.arrays import group_indices_by_code
from evenhand._utils.exceptions import InputError


@dataclass
class _CalibrationScores:
    """The nonconformity scores of each (group, label) cell. Partitions merge by addition."""

    distributions: dict[tuple[Group, int], ScoreDistribution]
    squared_weight_sums: dict[tuple[Group, int], float]
    spellings: list[Counter[str]]
    fingerprint: Fingerprint

    @classmethod
    def from_scored_rows(cls, data: ScoredRows, by: Grouping, *, by_label: bool) -> _CalibrationScores:
        """Collect the scores. Unless `by_label`, all of a group's rows go in the cell of label 0."""
        group_codes, groups = data.rows.get_group_codes(by)
        usable, class_count = data.rows.is_usable, len(data.rows.classes)
        scores = get_run_outputs(data, 0).nonconformity[usable]
        weights = np.ones(len(scores)) if data.rows.weights is None else data.rows.weights[usable]
        cell_codes = (group_codes * class_count + data.rows.label_codes * by_label)[usable]
        result = cls({}, {}, data.rows.get_spelling_counts(by), Fingerprint().add(data))
        for code, indices in enumerate(group_indices_by_code(cell_codes, len(groups) * class_count)):
            if len(indices):
                cell = groups[code // class_count], code % class_count
                result.distributions[cell] = ScoreDistribution.from_scores(
                    scores[None, None, indices], weights[indices]
                )
                result.squared_weight_sums[cell] = (weights[indices] ** 2).sum().item()
        return result

    def __add__(self, other: _CalibrationScores) -> _CalibrationScores:
        """Pool scores that agree to four significant figures at their maximum, which can only raise coverage."""
        distributions = self.distributions | other.distributions
        squared_weight_sums = self.squared_weight_sums | other.squared_weight_sums
        for cell in self.distributions.keys() & other.distributions.keys():
            merged = ScoreDistribution.from_partitions([self.distributions[cell], other.distributions[cell]])
            distributions[cell] = merged.compress()
            squared_weight_sums[cell] += self.squared_weight_sums[cell]
        return _CalibrationScores(
            distributions,
            squared_weight_sums,
            [left + right for left, right in zip(self.spellings, other.spellings, strict=True)],
            self.fingerprint + other.fingerprint,
        )

    def count_rows(self, cell: tuple[Group, int]) -> int:
        return round(self.distributions[cell].row_counts.sum()) if cell in self.distributions else 0

    def compute_threshold(self, cell: tuple[Group, int], coverage: float) -> float | None:
        """Return the ⌈(n + 1)·coverage⌉-th smallest of the cell's n scores, or None if n is too small.

        With weights, n is the Kish effective sample size.
        """
        if cell not in self.distributions:
            return None
        distribution = self.distributions[cell]
        level = coverage * (1 + self.squared_weight_sums[cell] / distribution.total_weight**2)
        return float(distribution.compute_quantiles(np.array(level))) if level <= 1 + 1e-12 else None


def fit_conformal_thresholds(
    source: Source, by: Grouping, coverage: float, cover: Cover
) -> tuple[list[ConformalThresholds], FittingRows]:
    """Return each group's nonconformity thresholds, and the fingerprint of the calibration rows."""
    first_partition, by_label = source.get_single_label_rows(), cover != "group"
    if cover == "label":
        by = ()
    if not source.is_streamed:
        check_has_labels(first_partition)
    partition_scores = source.map(
        lambda partition: _CalibrationScores.from_scored_rows(partition[EvaluationKey()], by, by_label=by_label)
    )
    scores = reduce(operator.add, partition_scores)
    cells = list(scores.distributions)
    if not cells:
        raise InputError("no row has a label and a positive weight, so there is nothing to fit a policy on.")
    check_no_unknown_group(by, sum(scores.count_rows(cell) for cell in cells if None in cell[0]))
    groups = sorted({group for group, _ in cells}, key=get_group_sort_key)
    labels = [label * by_label for label in range(len(first_partition.rows.classes))]
    check_group_count(by, len(groups))
    rules = [
        ConformalThresholds(
            group=[value or "" for value in name],
            rows=[scores.count_rows((group, label)) for label in labels],
            cuts=[scores.compute_threshold((group, label), coverage) for label in labels],
        )
        for group, name in zip(groups, get_display_names(groups, scores.spellings), strict=True)
    ]
    return rules, scores.fingerprint.to_record(sum(map(scores.count_rows, cells)))
