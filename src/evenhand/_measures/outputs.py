"""Per-row outputs of classification and regression ensembles: decisions, losses and uncertainties."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from evenhand._data.scored_rows import compute_majority_vote
from evenhand._data.scores import average_members
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide

MIN_PROBABILITY = 1e-12
# A variance up to this size is the rounding error of identical members' mean, not disagreement.
_VARIANCE_TOLERANCE = 1e-30
# A product of this many factors of at least 0.5 does not underflow.
_MAX_FACTOR_COUNT = 1000


def _clip_probabilities(probabilities: FloatArray) -> FloatArray:
    return probabilities.clip(MIN_PROBABILITY, np.inf)


def _compute_log_odds(probabilities: FloatArray) -> FloatArray:
    """Compute log(p / (1 - p)), where both terms are at least `MIN_PROBABILITY`."""
    return np.log(_clip_probabilities(probabilities) / _clip_probabilities(1 - probabilities))


def _average_over_members(values: FloatArray) -> FloatArray:
    """Average over the first axis. The result is a view if there is one member."""
    return values[0] if len(values) == 1 else values.sum(axis=0) / len(values)


@dataclass
class Outputs(ABC):
    """The members' scores for some rows, and the per-row values derived from them.

    Derived values have shape (row,) unless stated otherwise. Those that depend on the label are arbitrary for
    unlabelled rows, which the caller must exclude.

    Attributes:
        raw_scores: Of shape (member, row), or (member, row, class) with more than two classes.
        labels: Each row's class index, or `UNLABELLED`.
        threshold: The score above which a binary decision is positive.
        model_decisions: Decisions of shape (member, row), if the model provides them. They override `threshold`.
    """

    raw_scores: FloatArray
    labels: IntArray
    threshold: float
    model_decisions: IntArray | None = field(default=None, kw_only=True)

    @cached_property
    def scores(self) -> FloatArray:
        """The scores as contiguous float64. The conversion is lazy, as the ensemble mean does not require it."""
        return np.ascontiguousarray(self.raw_scores, dtype=np.float64)

    @property
    @abstractmethod
    def decisions(self) -> IntArray:
        """The predicted class indices, of shape (member, row)."""

    @property
    @abstractmethod
    def impurities(self) -> FloatArray:
        """Each member's Gini impurity, 1 - ||p_m||^2, of shape (member, row)."""

    @property
    @abstractmethod
    def entropy(self) -> FloatArray:
        """The members' mean entropy, in nats."""

    @property
    @abstractmethod
    def squared_distances(self) -> FloatArray:
        """Each member's squared distance from the ensemble mean, ||p_m - mean(p)||^2, of shape (member, row)."""

    @property
    @abstractmethod
    def likelihoods(self) -> FloatArray:
        """The probability that each member assigns to the true label, of shape (member, row)."""

    @property
    @abstractmethod
    def log_loss(self) -> FloatArray:
        """The members' mean log loss."""

    @property
    @abstractmethod
    def brier(self) -> FloatArray:
        """The members' mean Brier score."""

    @property
    @abstractmethod
    def forecast(self) -> tuple[FloatArray, IntArray]:
        """The (member, row) probabilities that calibration evaluates, and whether each predicted event occurred.

        The event is a positive label or, with more than two classes, a correct decision.
        """

    @abstractmethod
    def get_one_vs_rest(self, target: int) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the class `target`'s mean probability, its log-odds, and its one-vs-rest epistemic uncertainty."""

    @property
    @abstractmethod
    def margin(self) -> FloatArray:
        """The ensemble's distance from the decision boundary, in log-odds."""

    @property
    def nonconformity(self) -> FloatArray:
        """The conformal nonconformity score: 1 minus the ensemble's probability of the true label."""
        return self._class_nonconformities[np.arange(len(self.labels)), self.labels]

    @cached_property
    def _class_nonconformities(self) -> FloatArray:
        """The nonconformity score that each row would have under each label, of shape (row, class)."""
        scores = self.ensemble.scores[0]
        return np.column_stack([scores, 1 - scores]) if scores.ndim == 1 else 1 - scores

    def build_sets(self, thresholds: FloatArray) -> FloatArray:
        """Return the (row, class) membership mask of the prediction sets, given nonconformity `thresholds`."""
        return self._class_nonconformities <= thresholds

    def compute_coverage_and_size(self, thresholds: FloatArray) -> tuple[BoolArray, FloatArray]:
        """Return whether each row's prediction set contains its label, and the size of the set."""
        is_in_set = self.build_sets(thresholds)
        return is_in_set[np.arange(len(is_in_set)), self.labels], is_in_set.sum(axis=1)

    @property
    def self_consistency(self) -> FloatArray:
        """The probability that two different members make the same decision (Cooper et al. 2024)."""
        member_count, decisions = len(self.scores), self.decisions
        vote_counts = [
            (decisions == class_index).sum(axis=0, dtype=np.min_scalar_type(member_count)).astype(np.float64)
            for class_index in range(1, int(decisions.max()) + 1)
        ]
        # Class 0 has the remaining votes.
        vote_counts.append(member_count - sum(vote_counts, np.zeros(len(self.labels))))
        agreements = sum(count * (count - 1) for count in vote_counts)
        return divide(agreements, member_count * (member_count - 1))

    @cached_property
    def needs_clipping(self) -> bool:
        """Whether any probability is within `MIN_PROBABILITY` of 0 or 1."""
        return min(float(self.raw_scores.min()), 1 - float(self.raw_scores.max())) < MIN_PROBABILITY

    @cached_property
    def ensemble(self) -> Self:
        """The mean of the members, as an ensemble with one member."""
        decisions = self._get_majority_votes([len(self.raw_scores)])
        return type(self)(
            average_members(self.raw_scores)[None], self.labels, self.threshold, model_decisions=decisions
        )

    def build_prefix_ensembles(self, sizes: Sequence[int]) -> Self:
        """Return outputs whose members are the ensembles of the first `size` members, for the increasing `sizes`."""
        means = np.empty((len(sizes), *self.scores.shape[1:]))
        total = np.zeros(self.scores.shape[1:])
        for index, (start, size) in enumerate(pairwise([0, *sizes])):
            for member_scores in self.scores[start:size]:
                total += member_scores
            np.divide(total, size, out=means[index])
        return type(self)(means, self.labels, self.threshold, model_decisions=self._get_majority_votes(sizes))

    def _get_majority_votes(self, sizes: Sequence[int]) -> IntArray | None:
        """Return the majority of the first `size` members' model-provided decisions for each size, if there are any."""
        if self.model_decisions is None:
            return None
        return np.array([compute_majority_vote(self.model_decisions[:size]) for size in sizes]).view(np.uint8)

    @cached_property
    def aleatoric(self) -> FloatArray:
        """Aleatoric uncertainty: the members' mean Gini impurity."""
        return _average_over_members(self.impurities)

    @cached_property
    def epistemic(self) -> FloatArray:
        """Epistemic uncertainty: the trace of the members' covariance matrix (Kwon et al. 2020)."""
        variance = _average_over_members(self.squared_distances)
        return variance * (variance > _VARIANCE_TOLERANCE)

    @property
    def predictive(self) -> FloatArray:
        """Predictive uncertainty: the Gini impurity of the mean, which equals aleatoric plus epistemic uncertainty."""
        return self.ensemble.aleatoric

    @cached_property
    def epistemic_entropy(self) -> FloatArray:
        """The mutual information between the label and the choice of member."""
        return (self.ensemble.entropy - self.entropy).clip(0, np.inf) * (self.epistemic > 0)

    @cached_property
    def diversity(self) -> FloatArray:
        """The reduction in log loss from averaging the members: ln(mean likelihood) - mean(ln likelihood)."""
        if self.needs_clipping:
            ensemble_loss = -np.log(_average_over_members(_clip_probabilities(self.likelihoods)))
        else:
            ensemble_loss = self.ensemble.log_loss
        return np.asarray((self.log_loss - ensemble_loss).clip(0, np.inf) * (self.epistemic > 0))


class BinaryOutputs(Outputs):
    """The outputs of a binary classifier, whose scores are those of the positive class."""

    @cached_property
    def decisions(self) -> IntArray:
        return (self.scores > self.threshold).view(np.uint8) if self.model_decisions is None else self.model_decisions

    @cached_property
    def _complements(self) -> FloatArray:
        return 1 - self.scores

    @cached_property
    def impurities(self) -> FloatArray:
        products = self.scores * self._complements
        return np.add(products, products, out=products)

    @cached_property
    def log_odds(self) -> FloatArray:
        """Each member's log-odds, of shape (member, row)."""
        if self.needs_clipping:
            return _compute_log_odds(self.scores)
        odds = self.scores / self._complements
        return np.log(odds, out=odds)

    @cached_property
    def _entropy_and_log_loss(self) -> tuple[FloatArray, FloatArray]:
        """Compute both with one logarithm for each score.

        With c = round(p) the more probable class, and l the log-odds, the cross-entropy of a probability t against p
        is (c - t) l - log(max(p, 1 - p)). Neither term is negative, so nothing cancels. It is the entropy for t = p,
        and the log loss if t is the label. The members' second terms sum to the logarithm of one product.
        """
        scores = self.scores
        buffer = np.maximum(scores, self._complements)
        log_maxima = sum(
            np.log(buffer[start : start + _MAX_FACTOR_COUNT].prod(axis=0))
            for start in range(0, len(scores), _MAX_FACTOR_COUNT)
        )
        classes = np.rint(scores)
        entropy, log_loss = (
            (np.einsum("mr,mr->r", np.subtract(classes, target, out=buffer), self.log_odds) - log_maxima) / len(scores)
            for target in (scores, 1.0 * (self.labels == 1))
        )
        return entropy, log_loss

    @property
    def entropy(self) -> FloatArray:
        return self._entropy_and_log_loss[0]

    @property
    def log_loss(self) -> FloatArray:
        return self._entropy_and_log_loss[1]

    @cached_property
    def squared_distances(self) -> FloatArray:
        deviations = self.scores - self.ensemble.scores
        deviations *= deviations
        # Both classes' probabilities deviate by the same amount.
        return np.add(deviations, deviations, out=deviations)

    @cached_property
    def likelihoods(self) -> FloatArray:
        differences = self.scores - 1.0 * (self.labels != 1)
        return np.abs(differences, out=differences)

    @cached_property
    def brier(self) -> FloatArray:
        return np.asarray((self.ensemble.scores[0] - (self.labels == 1)) ** 2 + self.epistemic / 2)

    @property
    def forecast(self) -> tuple[FloatArray, IntArray]:
        return self.scores, (self.labels == 1).view(np.uint8)[None]

    def get_one_vs_rest(self, target: int) -> tuple[FloatArray, FloatArray, FloatArray]:
        return self.ensemble.scores[0], self.ensemble.log_odds[0], self.epistemic

    @property
    def margin(self) -> FloatArray:
        return np.abs(self.ensemble.log_odds[0] - _compute_log_odds(np.array([self.threshold])))


class MulticlassOutputs(Outputs):
    """The outputs of a classifier with more than two classes."""

    @cached_property
    def decisions(self) -> IntArray:
        # Ties within rounding error go to the first class, so that the order in which members are summed is irrelevant.
        is_maximum = self.scores >= self.scores.max(axis=-1, keepdims=True) - 1e-14
        return np.asarray(is_maximum.argmax(axis=-1))

    @cached_property
    def impurities(self) -> FloatArray:
        return np.asarray(np.einsum("mrk,mrk->mr", self.scores, 1 - self.scores))

    @cached_property
    def entropy(self) -> FloatArray:
        logs = _clip_probabilities(self.scores)
        return np.asarray(0.0 - np.einsum("mrk,mrk->r", self.scores, np.log(logs, out=logs)) / len(self.scores))

    @cached_property
    def log_loss(self) -> FloatArray:
        return 0.0 - _average_over_members(np.log(_clip_probabilities(self.likelihoods)))

    @cached_property
    def squared_distances(self) -> FloatArray:
        deviations = self.scores - self.ensemble.scores
        return np.asarray(np.einsum("mrk,mrk->mr", deviations, deviations))

    @cached_property
    def likelihoods(self) -> FloatArray:
        return self.scores[:, np.arange(len(self.labels)), self.labels]

    @cached_property
    def brier(self) -> FloatArray:
        mean_likelihood = _average_over_members(self.likelihoods)
        scores: FloatArray = 2 - self.aleatoric - 2 * mean_likelihood
        return np.maximum(scores, 0)

    @property
    def forecast(self) -> tuple[FloatArray, IntArray]:
        return self.scores.max(axis=-1), (self.decisions == self.labels).view(np.uint8)

    def get_one_vs_rest(self, target: int) -> tuple[FloatArray, FloatArray, FloatArray]:
        scores = self.ensemble.scores[0, :, target]
        return scores, _compute_log_odds(scores), 2 * self.scores[..., target].var(axis=0)

    @property
    def margin(self) -> FloatArray:
        top_two = np.partition(self.ensemble.scores[0], -2, axis=-1)[:, -2:]
        log_second, log_first = np.log(_clip_probabilities(top_two)).T
        return log_first - log_second


def make_outputs(
    scores: FloatArray, labels: IntArray, threshold: float, model_decisions: IntArray | None = None
) -> Outputs:
    """Create binary or multiclass outputs, according to whether `scores` has a class axis."""
    if scores.ndim == 2:
        return BinaryOutputs(scores, labels, threshold, model_decisions=model_decisions)
    return MulticlassOutputs(scores, labels, threshold, model_decisions=model_decisions)


# The half-width, in standard deviations, of the central 90% of a normal distribution.
_NORMAL_90_HALF_WIDTH = 1.645


@dataclass
class RegressionOutputs:
    """The regression counterpart of `Outputs`. Derived values have shape (row,) unless stated otherwise.

    Attributes:
        scores: The predicted values, of shape (member, row).
        variances: The predicted variances, of the same shape, if the model provides them.
        targets: The true values, which are NaN for unlabelled rows.
        bounds: The lower and upper bounds of the model's prediction intervals, if it provides them.
    """

    scores: FloatArray
    variances: FloatArray | None
    targets: FloatArray
    bounds: tuple[FloatArray, FloatArray] | None = None

    @cached_property
    def ensemble(self) -> RegressionOutputs:
        """The mean of the members, as an ensemble with one member whose variance is the predictive variance."""
        variances = None if self.variances is None else self.predictive[None]
        return RegressionOutputs(self.mean[None], variances, self.targets, self.bounds)

    @cached_property
    def mean(self) -> FloatArray:
        return average_members(self.scores)

    @property
    def decisions(self) -> FloatArray:
        """The predicted values, which serve as a regression model's decisions."""
        return self.scores

    @cached_property
    def residuals(self) -> FloatArray:
        """The predictions minus the targets, of shape (member, row)."""
        return self.scores - self.targets

    @cached_property
    def squared_distances(self) -> FloatArray:
        """Each member's squared distance from the ensemble mean, of shape (member, row)."""
        deviations = self.scores - self.mean
        # Identical members differ from their mean by rounding error, which is not disagreement.
        return np.where(np.abs(deviations) > 1e-14 * np.abs(self.mean), deviations**2, 0.0)

    @property
    def impurities(self) -> FloatArray:
        """Each member's own variance, of shape (member, row)."""
        assert self.variances is not None
        return self.variances

    @cached_property
    def epistemic(self) -> FloatArray:
        """Epistemic uncertainty: the variance of the members' predictions."""
        return self.squared_distances.mean(axis=0)

    @cached_property
    def aleatoric(self) -> FloatArray:
        """Aleatoric uncertainty: the mean of the members' predicted variances."""
        assert self.variances is not None
        return self.variances.mean(axis=0)

    @property
    def predictive(self) -> FloatArray:
        return self.aleatoric + self.epistemic

    @cached_property
    def _error_scale(self) -> FloatArray:
        """The predictive standard deviation, or 1 if the model provides bounds or has no variances."""
        if self.variances is None or self.bounds:
            return np.ones(len(self.mean))
        return np.sqrt(np.maximum(self.predictive, 1e-100))

    @property
    def _base_interval(self) -> tuple[FloatArray, FloatArray]:
        """The interval that a threshold widens: the model's bounds (Romano et al. 2019) or else its prediction."""
        return self.bounds or (self.mean, self.mean)

    @property
    def nonconformity(self) -> FloatArray:
        """The scaled distance of the target outside the base interval, which is negative inside it."""
        low, high = self._base_interval
        return np.maximum(low - self.targets, self.targets - high) / self._error_scale

    @property
    def default_thresholds(self) -> FloatArray:
        """The (row, 1) nonconformity thresholds that give the model's bounds or else a 90% normal interval."""
        return np.full((len(self.mean), 1), 0.0 if self.bounds else _NORMAL_90_HALF_WIDTH)

    def _clip_thresholds(self, thresholds: FloatArray) -> FloatArray:
        """Limit negative thresholds, so that an interval shrinks at most to its midpoint."""
        low, high = self._base_interval
        return np.maximum(thresholds[:, 0], (low - high) / 2)

    def build_sets(self, thresholds: FloatArray) -> FloatArray:
        """Return prediction intervals of shape (row, 2), given nonconformity `thresholds` of shape (row, 1)."""
        low, high = self._base_interval
        padding = self._clip_thresholds(thresholds) * self._error_scale
        return np.sort(np.column_stack([low - padding, high + padding]), axis=1)

    def compute_coverage_and_size(self, thresholds: FloatArray) -> tuple[BoolArray, FloatArray]:
        """Return whether each row's prediction interval contains its target, and its width (NaN if unbounded)."""
        low, high = self._base_interval
        clipped = self._clip_thresholds(thresholds)
        widths = np.where(np.isinf(clipped), np.nan, high - low + 2 * clipped * self._error_scale)
        return self.nonconformity <= clipped, widths
