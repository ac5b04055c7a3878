"""Data-dependent thresholds: the median, a top proportion or count, or a target sensitivity or specificity."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from evenhand._data.rows import Rows
from evenhand._data.scores import average_members, get_effective_threshold
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import InputError, quote_value

_RULE_PATTERN = re.compile(r"(top|sensitivity|specificity) *= *([0-9_,]*\.?[0-9]+) *(%?)")


def is_threshold_rule(text: str) -> bool:
    """Return whether `text` has the form of a parameterized threshold rule, such as top=10%."""
    return text.partition("=")[0].strip().lower() in ("top", "sensitivity", "specificity")


@dataclass(frozen=True)
class ThresholdRule:
    """A rule that selects a threshold from the data.

    Attributes:
        text: The rule's input text, in lower case.
        kind: The quantity that the rule targets.
        target: A row count if `kind` is "count", and otherwise a proportion.
    """

    text: str
    kind: Literal["median", "top", "count", "sensitivity", "specificity"]
    target: float

    @classmethod
    def parse(cls, text: str) -> ThresholdRule:
        """Parse a rule such as "median", "top=10%", "top=500" or "sensitivity=0.9"."""
        normalized = text.strip().lower()
        if normalized == "median":
            return cls(normalized, "median", 0.5)
        if match := _RULE_PATTERN.fullmatch(re.sub(r"(?<=[0-9])[_,](?=[0-9]{3}\b)", "", normalized)):
            name, digits, percent_sign = match.groups()
            divisor = 100 if percent_sign else 1
            target = 0 if "," in digits or "_" in digits else float(digits) / divisor
            if name == "top" and not percent_sign and target >= 1 and target % 1 == 0:
                return cls(normalized, "count", target)
            if 0 < target < 1 or (target == 1 and name != "top"):
                return cls(normalized, name, target)  # type: ignore[arg-type]
        raise InputError(
            f"threshold is {quote_value(text)}. Expected a number, median, top=10%, top=500, sensitivity=0.9 or "
            "specificity=0.95."
        )

    @property
    def label(self) -> int | None:
        """The label of the rows whose scores determine the threshold, or None for all rows."""
        return {"sensitivity": 1, "specificity": 0}.get(self.kind)

    def get_row_weights(self, rows: Rows) -> FloatArray | None:
        """Return each row's weight in the score distribution, or None if all weights are 1."""
        if self.kind == "count":
            return None if rows.weights is None else (rows.weights > 0) * 1.0
        if self.label is None:
            return rows.weights
        return (rows.label_codes == self.label) * (1.0 if rows.weights is None else rows.weights)

    def get_proportion_below(self, total_weight: float) -> float:
        """Return the proportion of the weight that must be at or below the threshold. `total_weight` is per run."""
        if not total_weight:
            class_name = "positive" if self.label else "negative"
            raise InputError(
                f"the threshold {self.text} needs rows with a {class_name} label. Pass --label, or a numeric threshold."
            )
        if self.kind == "count" and self.target >= total_weight:
            raise InputError(
                f"the threshold {self.text} would select all {total_weight:,.0f} rows. Use a smaller count."
            )
        if self.kind == "specificity":
            return self.target
        return 1 - self.target / (total_weight if self.kind == "count" else 1)


@dataclass(frozen=True)
class FittedThreshold:
    """A threshold that a rule selected from the data."""

    rule: ThresholdRule
    threshold: float
    # The number of rows whose score equals the threshold, which are not selected. 0 if the rule's target is still met.
    tie_count: int
    # A lower and a higher threshold, for finite-difference estimates of the rates' slopes.
    neighbour_thresholds: tuple[float, float]


@dataclass(frozen=True)
class ScoreDistribution:
    """The weighted empirical distribution of the ensemble's mean scores, as bins in ascending order.

    Attributes:
        lows: Each bin's minimum score.
        highs: Each bin's maximum score.
        weights: Each bin's total weight, averaged over runs.
        row_counts: Each bin's number of rows, averaged over runs.
        sample_size: The number of rows with a nonzero weight.
    """

    lows: FloatArray
    highs: FloatArray
    weights: FloatArray
    row_counts: FloatArray
    sample_size: float

    @classmethod
    def from_scores(cls, scores: FloatArray, weights: FloatArray | None) -> ScoreDistribution:
        """Create one bin per score from (run, member, row) scores and (row,) weights. Runs are weighted equally."""
        run_count = len(scores)
        means = np.concatenate([average_members(run) for run in scores])
        row_counts = np.full(len(means), 1 / run_count)
        if weights is None:
            means.sort()
            return cls(means, means, row_counts, row_counts, scores.shape[2])
        order = np.argsort(means)
        sorted_weights = np.tile(weights, run_count)[order] / run_count
        return cls(means[order], means[order], sorted_weights, row_counts, int(np.count_nonzero(weights)))

    @classmethod
    def from_partitions(cls, parts: Sequence[ScoreDistribution]) -> ScoreDistribution:
        """Combine the distributions of several partitions."""
        highs = np.concatenate([part.highs for part in parts])
        order = np.argsort(highs, kind="stable")
        return cls(
            np.concatenate([part.lows for part in parts])[order],
            highs[order],
            np.concatenate([part.weights for part in parts])[order],
            np.concatenate([part.row_counts for part in parts])[order],
            sum(part.sample_size for part in parts),
        )

    def compress(self, exact_ranges: Sequence[tuple[float, float]] = ()) -> ScoreDistribution:
        """Merge scores that agree to about four significant digits. In `exact_ranges`, merge only equal scores."""
        keys = self.highs.view(np.int64) >> 40
        for low, high in exact_ranges:
            keys = np.where((low <= self.highs) & (self.highs <= high), self.highs.view(np.int64), keys)
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        lows, highs = np.minimum.reduceat(self.lows, starts), np.maximum.reduceat(self.highs, starts)
        weights, row_counts = np.add.reduceat(self.weights, starts), np.add.reduceat(self.row_counts, starts)
        return ScoreDistribution(lows, highs, weights, row_counts, self.sample_size)

    @cached_property
    def _cumulative_weights(self) -> FloatArray:
        return np.cumsum(self.weights)

    @property
    def total_weight(self) -> float:
        """The total weight, rounded to 12 significant digits to remove summation error."""
        return float(f"{self._cumulative_weights[-1]:.12g}")

    def _find_bins(self, proportions: FloatArray | float, *, strict: bool = False) -> IntArray:
        """Return the first bin whose cumulative weight reaches each proportion, or exceeds it if `strict`."""
        total_weight = self._cumulative_weights[-1]
        tolerance = min(1e-10 * total_weight, 1e-3 * total_weight / self.row_counts.sum())
        targets = np.asarray(proportions) * total_weight + (tolerance if strict else -tolerance)
        return np.minimum(
            np.searchsorted(self._cumulative_weights, np.maximum(targets, tolerance)), len(self.highs) - 1
        )

    def compute_quantiles(self, proportions: FloatArray) -> FloatArray:
        """Return the weighted quantiles of the scores."""
        return self.highs[self._find_bins(proportions)]

    def get_exact_ranges(self, proportion: float) -> list[tuple[float, float]]:
        """Return the score ranges that must stay unmerged for this quantile and its neighbours to be exact."""
        indices = [
            self._find_bins(proportion),
            self._find_bins(proportion, strict=True),
            *self._find_bins(self._get_neighbour_proportions(proportion)),
        ]
        return [(float(self.lows[index]), float(self.highs[index])) for index in indices]

    def fit_threshold(self, rule: ThresholdRule, margin: float) -> FittedThreshold:
        """Find the threshold that satisfies `rule`. `margin` is the scores' relative rounding error."""
        proportion = rule.get_proportion_below(self.total_weight)
        threshold = float(self.highs[self._find_bins(proportion)])
        next_score = float(self.lows[self._find_bins(proportion, strict=True)])
        if rule.kind == "median":
            threshold = threshold / 2 + next_score / 2
        elif rule.kind == "sensitivity":
            # Use the next lower score, so that the last required positive is strictly above the threshold.
            lower_scores = self.highs[self.highs + np.abs(self.highs) * margin < next_score]
            threshold = float(lower_scores[-1]) if len(lower_scores) else next_score - max(abs(next_score) / 2, 1e-6)
        tie_count = self.row_counts[np.abs(self.highs - threshold) <= abs(threshold) * margin].sum()
        weight_below = self.weights[self.highs <= get_effective_threshold(threshold, margin)].sum()
        misses_target = rule.label is None and tie_count > 1 and weight_below / self.total_weight > proportion + 1e-10
        return FittedThreshold(
            rule, threshold, round(tie_count) if misses_target else 0, self.get_neighbour_thresholds(proportion)
        )

    def get_neighbour_thresholds(self, proportion: float) -> tuple[float, float]:
        """Return thresholds below and above a quantile, for estimating slopes at it.

        The bandwidth covers the quantile's sampling error and shrinks as n^(-1/3) (Hall and Sheather 1988).
        """
        low, high = self.compute_quantiles(self._get_neighbour_proportions(proportion)).tolist()
        return low, high

    def _get_neighbour_proportions(self, proportion: float) -> FloatArray:
        sample_size = max(self.sample_size, 1)
        bandwidth = 2 * np.sqrt(max(proportion * (1 - proportion), 1 / sample_size)) / np.cbrt(sample_size)
        return np.clip([proportion - bandwidth, proportion + bandwidth], 0, 1)
