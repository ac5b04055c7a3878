"""Conversion of model-provided decisions to scores.

Decisions can come alone, with the confidence in each decision, or with the probability of the positive class.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl
from scipy.special import binom

from evenhand._data.classes import UNLABELLED, ClassColumn, Classes
from evenhand._data.columns import convert_tensors
from evenhand._data.scores import describe_first_invalid
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import InputError

# A decision is positive above 0.5, so a positive one with a confidence of exactly 0.5 gets this score.
_MIN_POSITIVE_SCORE = 0.5 + 2**-20
# Perfect separation by the scores is significant if its probability under independence is below 1 in this many.
_MIN_PERMUTATION_COUNT = 100

SCORE_OF_USAGE_MESSAGE = "--score-of describes how --scores relate to --decisions. Give both, or omit --score-of."
ScoreOf = Literal["positive", "decision"]


class DecisionScores(NamedTuple):
    """The scores and decisions that `convert_decisions` derives, as fields of an `Ensemble`."""

    scores: FloatArray
    # None if thresholding the scores reproduces the decisions.
    decisions: IntArray | None = None
    assumed_confidence: bool = False


def split_by_member(decisions: Any) -> list[Any]:
    """Split `decisions`, of shape (row,) or (member, row), into one column per member."""
    decisions = convert_tensors(decisions)
    if isinstance(decisions, list | tuple | np.ndarray) and len(decisions) and len(np.shape(decisions[0])) == 1:
        # An input of shape (row, 1) is a single column.
        return list(decisions) if len(decisions[0]) > 1 or isinstance(decisions[0], pl.Series) else [decisions]
    return [decisions]


def convert_decisions(
    columns: Sequence[ClassColumn],
    classes: Classes,
    confidence: FloatArray,
    member_names: Sequence[str],
    score_of: ScoreOf | None,
) -> DecisionScores:
    """Combine decision columns with the scores that accompany them.

    Args:
        columns: One decision column per member, or one for all members.
        classes: The resolved classes. With more than two, the result's scores are one-hot along a class axis.
        confidence: The accompanying scores, of shape (run, member, row); all ones if there are none.
        member_names: The members' names, for error messages.
        score_of: Whether `confidence` is the probability of the positive class or of the decision. If None, any
            value below 0.5 implies the positive class.
    """
    if confidence.ndim != 3 or len(columns) not in (1, len(member_names)):
        raise InputError("with decisions, scores must have one number per row for each decision column.")
    codes = np.stack([column.encode(classes) for column in columns])
    if (codes == UNLABELLED).any():
        member, row = np.argwhere(codes == UNLABELLED)[0].tolist()
        raise InputError(
            f"{columns[member].location} has no decision in row {row + 1:,}. "
            "Fill in or remove that row; a missing decision is never treated as negative."
        )
    codes = np.broadcast_to(codes, (len(member_names), codes.shape[1])).reshape(confidence.shape)
    if len(classes.names) > 2:
        if score_of == "positive":
            raise InputError(f"--score-of positive is for two classes, and there are {len(classes.names)}.")
        if (confidence < 1).any():
            raise InputError(
                f"scores would be ignored: with {len(classes.names)} classes, the confidence in a "
                "decision gives no probabilities for the others. Omit scores, or pass one per class with --classes."
            )
        return DecisionScores(np.eye(len(classes.names), dtype=np.float32)[codes])
    if score_of == "positive" or (score_of is None and (confidence < 0.5).any()):
        if len(columns) < len(member_names):
            raise InputError(
                f"there is one column of decisions for {len(member_names)} members, so each member's decision is "
                "unknown. Pass a single probability with --scores, or omit --decisions and set --threshold."
            )
        return DecisionScores(confidence, codes.astype(np.uint8))
    if (confidence < 0.5).any():
        raise InputError(
            f"{describe_first_invalid(confidence, confidence < 0.5, member_names)}, but the confidence in a decision "
            "between two classes is at least 0.5. If these scores are the probability of the positive class, pass "
            "--score-of positive; to audit only the decisions, omit the scores."
        )
    scores = np.where(codes == 1, np.maximum(confidence, _MIN_POSITIVE_SCORE), 1 - confidence)
    return DecisionScores(scores, assumed_confidence=score_of is None and bool((confidence < 1).any()))


class ConfidenceRanges(NamedTuple):
    """The count and the confidence range of the decisions. Each array is (negative decisions, positive decisions)."""

    counts: FloatArray
    minima: FloatArray
    maxima: FloatArray

    @classmethod
    def from_scores(cls, scores: FloatArray) -> ConfidenceRanges:
        """Summarise positive-class probabilities that were derived from decisions and their confidences."""
        by_decision = 1 - scores[scores <= 0.5], scores[scores > 0.5]
        statistics = [(len(values), values.min(initial=1), values.max(initial=0)) for values in by_decision]
        return cls(*np.array(statistics).T)

    def merge(self, other: ConfidenceRanges) -> ConfidenceRanges:
        """Combine the summaries of two partitions."""
        return ConfidenceRanges(
            self.counts + other.counts, np.minimum(self.minima, other.minima), np.maximum(self.maxima, other.maxima)
        )

    @property
    def is_separable(self) -> bool:
        """Whether one threshold on the confidences separates the decisions, and that is statistically significant.

        Rounded scores may tie at the threshold.
        """
        margin = self.minima[1] - self.maxima[0]
        is_separated = margin > 1e-6 or (margin > -1e-6 and (self.maxima > self.minima).all())
        return bool(is_separated and binom(self.counts.sum(), self.counts.min()) > _MIN_PERMUTATION_COUNT)
