"""`ScoredRows`: the validated contents of a `Predictions`, which is the input of every analysis.

A multi-label classifier is represented as one `ScoredRows` per binary label.
"""

import hashlib
import json
import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from scipy.special import logit

from evenhand._data.classes import UNLABELLED
from evenhand._data.columns import extract_columns
from evenhand._data.groups import Bins
from evenhand._data.hashing import hash_ids
from evenhand._data.rows import Rows
from evenhand._data.scores import Scale, average_members, compute_mean_log_odds, get_effective_threshold, get_tie_margin
from evenhand._data.thresholds import FittedThreshold, ScoreDistribution, ThresholdRule
from evenhand._data.validation import check_threshold_scale
from evenhand._data.values import normalize_key
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray
from evenhand._utils.exceptions import (
    EvenhandWarning,
    InputError,
    check_number,
    format_list,
    format_option,
    quote_value,
    suggest_names,
)

MemberKind = Literal["independent", "bagged", "posterior_draw"]


def compute_majority_vote(decisions: IntArray) -> BoolArray:
    """Return the majority vote of (member, row) binary decisions. A tie is negative."""
    return np.asarray(decisions.mean(axis=0) > 0.5)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The outputs of every member of every run.

    Attributes:
        scores: Of shape (run, member, row), with a class axis if there are more than two classes. Logits have been
            converted to probabilities.
        scale: The scale of the input scores.
        member_kind: How the members were produced.
        member_names: One name per member, ordered by run.
        log_odds: Set only if the logits were so large that their probabilities lose their order.
        threshold: Set only if the user passed one.
        fitted_threshold: Set if a rule selected the threshold from the data.
        variances: For regression, each member's predicted variance, if provided.
        low: For regression, the lower bounds of the model's prediction interval, of shape (run, 1, row).
        high: The corresponding upper bounds.
        bounds_level: The nominal coverage of that interval.
        decisions: Model-provided decisions of shape (run, member, row), which replace the threshold.
        assumed_confidence: Whether the input scores were interpreted as confidences in the decisions by default,
            without `score_of`.
    """

    scores: FloatArray
    scale: Scale
    member_kind: MemberKind
    member_names: tuple[str, ...]
    log_odds: FloatArray | None = None
    threshold: float | None = None
    fitted_threshold: FittedThreshold | None = None
    variances: FloatArray | None = None
    low: FloatArray | None = None
    high: FloatArray | None = None
    bounds_level: float | None = None
    decisions: IntArray | None = None
    assumed_confidence: bool = False

    @property
    def auxiliary_arrays(self) -> dict[str, Any]:
        """The arrays other than `scores` that have a row axis and are set, by field name."""
        names = ("log_odds", "variances", "low", "high", "decisions")
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def compute_decisions(self, run: int) -> BoolArray:
        """Return a mask of the rows that get the positive decision in `run`. For binary classifiers only."""
        return (
            average_members(self.scores[run]) > self.effective_threshold
            if self.decisions is None
            else compute_majority_vote(self.decisions[run])
        )

    @property
    def run_count(self) -> int:
        return int(self.scores.shape[0])

    @property
    def member_count(self) -> int:
        return int(self.scores.shape[1])

    @property
    def scores_per_row(self) -> int:
        """The number of scores per row, over all runs, members and classes."""
        return math.prod(np.delete(self.scores.shape, 2).tolist())

    @property
    def is_binary(self) -> bool:
        return self.scores.ndim == 3 and self.scale != "value"

    @property
    def has_probabilities(self) -> bool:
        return self.scale in ("probability", "logit")

    @property
    def decision_threshold(self) -> float:
        """The user's threshold, or 0.5 for probabilities."""
        if self.threshold is None and self.scale == "score":
            raise InputError(
                "a ranking score has no default threshold. Set the score above which a decision is positive, such as "
                f"{format_option('threshold', 4)}"
            )
        return 0.5 if self.threshold is None else self.threshold

    @property
    def effective_threshold(self) -> float:
        """The threshold plus the scores' rounding error, so that a tied score is never above it."""
        return get_effective_threshold(self.decision_threshold, get_tie_margin(self.scores))

    def check_has_threshold(self) -> None:
        """Raise InputError unless the model is a binary classifier."""
        if self.scale == "value":
            raise InputError("a threshold applies to two classes, and this model predicts values. Omit threshold.")
        if not self.is_binary:
            raise InputError("a threshold applies to two classes; with more, the most probable is chosen. Omit it.")

    def with_threshold(self, threshold: float | FittedThreshold) -> Ensemble:
        """Return a copy with a validated threshold."""
        self.check_has_threshold()
        if self.decisions is not None:
            raise InputError(
                "the model provides its decisions, so no threshold applies. Omit --threshold or --decisions."
            )
        if isinstance(threshold, FittedThreshold):
            if self.has_probabilities and threshold.threshold < 0:
                raise InputError(f"no threshold gives {threshold.rule.text}, as too many positive rows score 0.")
            return replace(self, threshold=threshold.threshold, fitted_threshold=threshold)
        check_threshold_scale(check_number("threshold", threshold), self.scale)
        if self.has_probabilities:
            check_number("threshold, which applies to the probability,", threshold, 0, 1, closed=True)
        return replace(self, threshold=float(threshold), fitted_threshold=None)

    def _map_arrays(self, transform: Callable[[FloatArray], FloatArray], **changes: Any) -> Ensemble:
        arrays = {"scores": self.scores} | self.auxiliary_arrays
        changes |= {name: transform(array) for name, array in arrays.items()}
        return replace(self, **changes)

    def take(self, indices: IntArray) -> Ensemble:
        """Select the rows at `indices`."""
        # Wrapping is a third faster than checking the bounds.
        return self._map_arrays(lambda array: array.take(indices, axis=2, mode="wrap"))

    def select_run(self, run: int) -> Ensemble:
        """Select one run, keeping the run axis."""
        names = self.member_names[run * self.member_count : (run + 1) * self.member_count]
        return self._map_arrays(lambda array: array[run : run + 1], member_names=names)

    def get_ranking_scores(self, run: int, class_index: int, *, log_odds: bool) -> tuple[FloatArray, FloatArray]:
        """Return the scores that rank the rows for one class, as log-odds if `log_odds` is true.

        Returns:
            The ensemble's scores, of shape (row,), and the members' scores, of shape (member, row).
        """
        array = self.log_odds if log_odds and self.log_odds is not None else self.scores
        member_scores = array[run] if self.is_binary else array[run, ..., class_index]
        if not log_odds:
            return member_scores.mean(axis=0, dtype=np.float64), member_scores
        member_scores = member_scores if self.log_odds is not None else logit(member_scores)
        return compute_mean_log_odds(member_scores), member_scores


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """The rows and one ensemble's scores for them, for one label."""

    rows: Rows
    ensemble: Ensemble
    # The input files, which no output may overwrite, and the options that they were read with.
    sources: tuple[Path, ...] = ()
    read_options: dict[str, Any] = field(default_factory=dict)
    # If these rows pool several labels, the data of each label.
    pooled_outputs: tuple[ScoredRows, ...] = ()
    # Diagnostics that were collected while reading the files: the evidence of each, by its code.
    read_diagnostics: Mapping[str, dict[str, Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def with_diagnostics(self, diagnostics: Mapping[str, dict[str, Any]]) -> ScoredRows:
        """Return a copy with additional read diagnostics."""
        return replace(self, read_diagnostics={**self.read_diagnostics, **diagnostics})

    def warn_if_rows_dropped(self) -> None:
        """Warn if a join dropped rows. This is for results that have no diagnostics to report it in."""
        if evidence := self.read_diagnostics.get("unmatched_rows"):
            dropped_count, row_count = evidence["rows"], evidence["of"]
            message = f"a side table lacks {dropped_count:,} of the {row_count:,} scored rows, which are excluded."
            warnings.warn(message, EvenhandWarning, stacklevel=3)

    def with_options(
        self, threshold: float | str | FittedThreshold | None = None, bins: Bins | None = None
    ) -> ScoredRows:
        """Apply `threshold` and `bins`. A string threshold is a rule, which is fitted to these rows."""
        if isinstance(threshold, str):
            rule = ThresholdRule.parse(threshold)
            threshold = self.compute_distribution(rule).fit_threshold(rule, get_tie_margin(self.ensemble.scores))
        ensemble = self.ensemble if threshold is None else self.ensemble.with_threshold(threshold)
        return replace(self, ensemble=ensemble, rows=self.rows.with_bins(bins))

    def compute_distribution(self, rule: ThresholdRule | None = None) -> ScoreDistribution:
        """Return the distribution of the mean scores, weighted as `rule` requires."""
        self.ensemble.check_has_threshold()
        return ScoreDistribution.from_scores(
            self.ensemble.scores, rule.get_row_weights(self.rows) if rule else self.rows.weights
        )

    def take(self, indices: IntArray, first_row: int = 0) -> ScoredRows:
        """Select the rows at `indices`. Rows without ids are hashed by their new positions, offset by `first_row`."""
        rows = replace(self.rows.take(indices), first_row=first_row)
        pooled = tuple(output.take(indices, first_row) for output in self.pooled_outputs)
        return replace(self, rows=rows, ensemble=self.ensemble.take(indices), pooled_outputs=pooled)

    def with_groups(self, groups: pl.DataFrame) -> ScoredRows:
        """Return a copy whose group columns are `groups`, with no bins."""
        return replace(self, rows=replace(self.rows, groups=groups, bins={}))

    def select_run(self, run: int) -> ScoredRows:
        return replace(self, ensemble=self.ensemble.select_run(run))

    def compute_digest(self, columns: Sequence[str]) -> str:
        """Return a SHA-256 digest of the data and the group `columns`, independent of the input's file layout."""
        rows, scores = self.rows, self.ensemble.scores
        digest = hashlib.sha256(json.dumps([scores.shape, rows.classes]).encode())
        arrays: list[Any] = [scores, rows.labels, rows.weights, rows.id_hashes, rows.cluster_hashes]
        if rows.targets is not None:
            arrays += [rows.targets, self.ensemble.variances]
        optional_arrays = (self.ensemble.low, self.ensemble.high, self.ensemble.decisions)
        arrays += [array for array in optional_arrays if array is not None]
        if rows.pairs is not None:
            arrays.append(hash_ids(rows.pairs))
        for column in columns:
            digest.update(json.dumps(rows.get_factor(column).keys).encode())
            arrays.append(rows.get_factor(column).codes.astype(np.uint8))
        for array in arrays:
            digest.update(b"-" if array is None else np.ascontiguousarray(array).data)
        return digest.hexdigest()


def concatenate_partitions(partitions: Sequence[ScoredRows]) -> ScoredRows:
    """Concatenate partitions of a stream, dropping their ids, clusters, pairs and log-odds."""

    def concatenate_optional(arrays: list[Any], axis: int = 0) -> Any:
        return None if arrays[0] is None else np.concatenate(arrays, axis)

    rows = replace(
        partitions[0].rows,
        size=sum(map(len, partitions)),
        labels=concatenate_optional([partition.rows.label_codes for partition in partitions]),
        targets=concatenate_optional([partition.rows.targets for partition in partitions]),
        weights=concatenate_optional([partition.rows.weights for partition in partitions]),
        groups=pl.concat([partition.rows.groups for partition in partitions], how="vertical_relaxed"),
        ids=None,
        clusters=None,
        pairs=None,
    )
    names = {"scores", *partitions[0].ensemble.auxiliary_arrays} - {"log_odds"}
    arrays = {
        name: concatenate_optional([getattr(partition.ensemble, name) for partition in partitions], axis=2)
        for name in names
    }
    ensemble = replace(partitions[0].ensemble, log_odds=None, **arrays)
    pooled = tuple(
        map(concatenate_partitions, zip(*(partition.pooled_outputs for partition in partitions), strict=True))
    )
    return replace(partitions[0], rows=rows, ensemble=ensemble, pooled_outputs=pooled)


# One model's data for each of its labels, by name. The key of a single label is None.
ByLabel = Mapping[str | None, ScoredRows]


def combine_outputs(outputs: Mapping[str, ScoredRows]) -> ByLabel:
    """Check that all labels are binary and have the same score shape. A single label gets the key None."""
    first = next(iter(outputs.values()))
    if len(outputs) == 1:
        return {None: first}
    for name, output in outputs.items():
        if not output.ensemble.is_binary:
            raise InputError(f"several labels must all be binary, and {quote_value(name)} is not. Audit it separately.")
        if output.ensemble.scores.shape != first.ensemble.scores.shape:
            raise InputError(
                f"{quote_value(name)} has {output.ensemble.member_count} members, "
                f"but the first label has {first.ensemble.member_count}."
            )
    return dict(outputs.items())


def split_label_columns(labels: Any, threshold: Any, output_count: int) -> dict[str, Any]:
    """Return the label column of each output, by name.

    The columns of an array are named after the keys of `threshold` if it has one per column, and otherwise by index.
    """
    if labels is None or isinstance(labels, np.ndarray | list):
        array = np.full((1, output_count), None) if labels is None else np.asarray(labels).reshape(len(labels), -1)
        has_named_thresholds = isinstance(threshold, Mapping) and len(threshold) == array.shape[1]
        names = map(str, threshold if has_named_thresholds else range(array.shape[1]))
        columns = {name: None if labels is None else column for name, column in zip(names, array.T, strict=True)}
    else:
        columns = extract_columns("labels", labels)
    check_label_count(columns, output_count)
    return columns


def check_label_count(names: Collection[str], output_count: int) -> None:
    """Raise InputError unless there is exactly one label per output."""
    if len(names) != output_count:
        raise InputError(
            f"the scores have {output_count} outputs, but there are {len(names)} labels ({format_list(names)}). "
            "Pass one label for each output, in the same order."
        )


def get_label_threshold(threshold: Any, name: str, names: Collection[str]) -> Any:
    """Return the threshold of the label `name`. `threshold` is one value for all labels, or a mapping by label."""
    if not isinstance(threshold, Mapping):
        return threshold
    thresholds_by_key = {normalize_key(label): value for label, value in threshold.items()}
    if unknown_labels := [label for label in threshold if normalize_key(label) not in map(normalize_key, names)]:
        raise InputError(
            f"there is a threshold for {quote_value(unknown_labels[0])}, which is not a label. "
            f"{suggest_names(str(unknown_labels[0]), names)}"
        )
    return thresholds_by_key.get(normalize_key(name))


def pool_labels(outputs: Sequence[ScoredRows]) -> ScoredRows:
    """Pool several labels into one binary task: the logical OR of their decisions, and of their labels.

    A row with no positive label and at least one missing label is unlabelled.
    """
    decisions = [
        [output.ensemble.compute_decisions(run) for run in range(output.ensemble.run_count)] for output in outputs
    ]
    any_positive = np.any(decisions, axis=0)
    codes = np.array([output.rows.label_codes for output in outputs])
    labels = np.select([(codes == 1).any(axis=0), (codes == 0).all(axis=0)], [1, 0], UNLABELLED).astype(np.int16)
    rows = replace(
        outputs[0].rows,
        classes=(0, 1),
        labels=None if (codes == UNLABELLED).all() else labels,
        labels_given=any(output.rows.labels_given for output in outputs),
    )
    names = tuple(f"run {run + 1}" for run in range(len(any_positive)))
    ensemble = Ensemble(1.0 * any_positive[:, None], "score", "independent", names, threshold=0.5)
    return replace(outputs[0], rows=rows, ensemble=ensemble, pooled_outputs=tuple(outputs))
