"""The search over cost-sensitive refits by which `FairClassifier` meets a fairness constraint.

`_multipliers` defines the terms cell, `selected` and `utilities`. The baseline is the unconstrained fit.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from evenhand._mitigation.requirements import Requirements
from evenhand._utils.arrays import FloatArray, IntArray, group_indices_by_code
from evenhand._utils.progress import track_progress
from evenhand.estimators._class_costs import clone_without_class_costs, compute_class_costs
from evenhand.estimators._multipliers import Cells, MultiplierSolver
from evenhand.estimators._refitting import (
    assign_folds,
    find_parameters,
    has_validation_split,
    take_rows,
    translate_unknown_category_error,
    validate_refittable,
)
from evenhand.estimators._sample_weights import fit_with_weights, get_weight_parameter

_MAX_REFITS = 12
# The minimum weight of a row in a refit, relative to its weight in the baseline.
_MIN_ROW_WEIGHT = 0.5
# The auxiliary models are fitted on at most this many rows, and evaluated on as many others.
_MAX_AUXILIARY_ROWS = 8_000
# With fewer rows of a class, an auxiliary model learns little, and its validation split may fail.
_MIN_AUXILIARY_CLASS_ROWS = 10
# An estimator overfits if its held-out loss exceeds its training loss by this factor.
_OVERFITTING_LOSS_RATIO = 4 / 3
_FOLD_COUNT = 3


def predict_scores(model: Any, features: Any) -> FloatArray:
    """Return the second class's probability, or else the decision function, or else the decision as 0 or 1."""
    if hasattr(model, "predict_proba"):
        return np.asarray(model.predict_proba(features), dtype=float)[:, 1]
    if hasattr(model, "decision_function"):
        return np.asarray(model.decision_function(features), dtype=float).ravel()
    return np.asarray(np.asarray(model.predict(features)) == model.classes_[1], dtype=float)


@dataclass(frozen=True)
class Candidate:
    """One fit, and the evaluation of its decisions on the training rows (in-sample or out-of-fold)."""

    # None for the baseline.
    utilities: FloatArray | None
    # None for a refit that is evaluated out-of-fold, until it is chosen.
    model: Any
    threshold: float
    selected: FloatArray
    # At most 0 if the constraint is met.
    violation: float


class ConstrainedSearch:
    """Fits the baseline on construction, and searches for a refit that meets the requirements.

    Args:
        estimator: The unfitted classifier.
        features: The training features.
        classes: The two labels that the estimator is fitted on.
        cells: The training rows' groups, labels and weights.
        requirements: The constraint, its limit, and the selection rate if one is fixed.
        threshold: The probability above which a row is selected, unless the selection rate is fixed.
        rng: Draws the auxiliary sample and the folds.

    Attributes:
        baseline: The unconstrained fit, at the requested selection rate if one is fixed.
        unconstrained_selected: `selected` for the baseline's scores at the estimator's threshold, ignoring `select`.
        is_out_of_fold: Whether candidates are evaluated on out-of-fold predictions, because the estimator overfits.
    """

    def __init__(
        self,
        estimator: Any,
        features: Any,
        classes: Any,
        cells: Cells,
        requirements: Requirements,
        threshold: float,
        rng: np.random.Generator,
    ) -> None:
        self._features, self._classes, self._cells, self._requirements = features, classes, cells, requirements
        self._threshold = threshold
        self._all_rows = np.arange(len(cells.labels))
        self._auxiliary_train_rows, self._auxiliary_test_rows = _split_auxiliary_rows(cells, rng)
        self._folds = assign_folds(cells.groups, cells.labels, _FOLD_COUNT, rng)
        # All refits share these draws, so that a small change in the utilities changes few rows.
        self._label_draws, self._rejection_draws = rng.random((2, len(cells.labels)))

        model = self._fit_unconstrained(estimator, self._all_rows)
        # Checked on the fitted model: an unfitted meta-estimator may lack a predict_proba that it gains in fit.
        self._has_probabilities = hasattr(model, "predict_proba")
        self._score_threshold = threshold if self._has_probabilities else 0.0
        self._estimator = _clone_tuned_estimator(model)
        validate_refittable(self._estimator)
        self._cost_free_estimator = clone_without_class_costs(self._estimator)
        self._class_costs = compute_class_costs(model, cells.proportions.sum(axis=0))

        scores = predict_scores(model, features)
        self.baseline = self._evaluate_scores(scores, None, model)
        with translate_unknown_category_error():
            self._held_out_scores = self._predict_held_out_scores()
            self.is_out_of_fold = self._is_overfitted(scores)
            if self.is_out_of_fold:
                scores = self._predict_out_of_fold(None)
                self.baseline = self._evaluate_scores(scores, None, model)
        self.unconstrained_selected = cells.compute_selected(scores > self._score_threshold)

    def find_best_candidate(self) -> Candidate:
        """Return the lowest-cost candidate that meets the constraint or, if none does, the smallest violation."""
        if self.baseline.violation <= 0:
            return self.baseline
        with translate_unknown_category_error():
            candidates = [self.baseline, *self._fit_candidates()]
        label_utilities = np.arange(2) - self._cost_threshold
        best = min(candidates, key=lambda fit: (max(fit.violation, 0), -(fit.selected @ label_utilities).sum()))
        if best.model is None:
            return replace(best, model=self._fit_clone(best.utilities, self._all_rows))
        return best

    def is_gap_reversed(self, candidate: Candidate) -> bool:
        """Return whether `candidate` reverses the sign of the baseline's largest gap, by over 0.01."""
        quantities = self._requirements.constraint.quantities
        before = np.nan_to_num(self._cells.compute_rates(self.baseline.selected)) @ quantities.T
        after = np.nan_to_num(self._cells.compute_rates(candidate.selected)) @ quantities.T
        quantity = np.ptp(before, axis=0).argmax()
        highest_group, lowest_group = before[:, quantity].argmax(), before[:, quantity].argmin()
        return bool(after[lowest_group, quantity] - after[highest_group, quantity] > 0.01)

    @property
    def _cost_threshold(self) -> float:
        """The true P(y = 1 | features) at the baseline's decision boundary, given its threshold and class costs."""
        threshold = self._threshold
        if self._requirements.select is not None and self._has_probabilities:
            threshold = float(np.clip(self.baseline.threshold, 0.02, 0.98))
        false_positive_cost, false_negative_cost = self._class_costs * [threshold, 1 - threshold]
        return float(false_positive_cost / (false_positive_cost + false_negative_cost))

    def _fit_candidates(self) -> list[Candidate]:
        """Refit until a candidate is just inside the constraint's limit, at most `_MAX_REFITS` times."""
        cells, requirements = self._cells, self._requirements
        row_weights = cells.weights[self._auxiliary_test_rows]
        probabilities = self._estimate_cell_probabilities()
        solver = MultiplierSolver(cells, requirements, probabilities, row_weights, self._cost_threshold)
        mean_rate = requirements.constraint.compute_values(cells.compute_rates(self.baseline.selected)).mean()
        allowed_gap = requirements.tolerance + (1 - requirements.ratio) * mean_rate
        max_slack = float(np.clip(allowed_gap / 3, 0.001, 0.01))
        candidates = []
        correction, step_size, previous_gap_error = np.zeros(cells.proportions.shape), 1.0, np.zeros(())
        for _ in track_progress(range(_MAX_REFITS), "Refitting"):
            utilities = solver.solve_utilities(correction, margin=min(max_slack, allowed_gap) / 2)
            candidate = self._evaluate_utilities(utilities)
            candidates.append(candidate)
            if -max_slack <= candidate.violation <= 0 and not self.is_gap_reversed(candidate):
                break
            # Correct for the difference between the real fit and the Bayes classifier. Halve the step on oscillation.
            residual = candidate.selected - solver.predict_selected(utilities) - correction
            gap_error = solver.compute_gap_changes(residual)
            step_size = step_size / 2 if np.sum(gap_error * previous_gap_error) < 0 else min(step_size * 1.2, 1)
            correction, previous_gap_error = correction + step_size * residual, gap_error
        return candidates

    def _evaluate_utilities(self, utilities: FloatArray) -> Candidate:
        if self.is_out_of_fold:
            return self._evaluate_scores(self._predict_out_of_fold(utilities), utilities, None)
        model = self._fit_clone(utilities, self._all_rows)
        return self._evaluate_scores(predict_scores(model, self._features), utilities, model)

    def _evaluate_scores(self, scores: FloatArray, utilities: FloatArray | None, model: Any) -> Candidate:
        threshold = self._choose_threshold(scores, self._all_rows)
        selected = self._cells.compute_selected(scores > threshold)
        # Rounded, so that a gap equal to the limit does not fail through floating-point error.
        violation = round(float(self._requirements.compute_violation(self._cells.compute_rates(selected))), 12)
        return Candidate(utilities, model, threshold, selected, violation)

    def _choose_threshold(self, scores: FloatArray, rows: IntArray) -> float:
        if self._requirements.select is not None:
            return _find_selection_threshold(scores, self._cells.weights[rows], self._requirements.select)
        return self._score_threshold

    def _predict_out_of_fold(self, utilities: FloatArray | None) -> FloatArray:
        scores = np.empty(len(self._folds))
        for fold, test_rows in enumerate(group_indices_by_code(self._folds, _FOLD_COUNT)):
            model = self._fit_clone(utilities, np.flatnonzero(self._folds != fold))
            scores[test_rows] = predict_scores(model, take_rows(self._features, test_rows))
        return scores

    def _predict_held_out_scores(self) -> FloatArray | None:
        """Score the auxiliary test rows with an unconstrained clone. Return None if a class has too few rows."""
        if not _has_enough_rows(self._cells.labels[self._auxiliary_train_rows]):
            return None
        model = self._fit_clone(None, self._auxiliary_train_rows)
        return predict_scores(model, take_rows(self._features, self._auxiliary_test_rows))

    def _is_overfitted(self, training_scores: FloatArray) -> bool:
        """Return whether the baseline's in-sample decisions are too optimistic to evaluate a constraint on."""
        # Forests, bagging and nearest neighbours average nearby labels, so a row's own label biases its score.
        if self._held_out_scores is None or find_parameters(self._estimator, "bootstrap", "n_neighbors"):
            return True
        rows = self._auxiliary_test_rows
        labels = self._cells.labels[rows]
        error_costs = np.where(labels, 1 - self._cost_threshold, self._cost_threshold) * self._cells.weights[rows]

        def compute_loss(scores: FloatArray) -> float:
            return float(error_costs @ ((scores > self._choose_threshold(scores, rows)) != labels))

        return compute_loss(self._held_out_scores) > _OVERFITTING_LOSS_RATIO * compute_loss(training_scores[rows])

    def _estimate_cell_probabilities(self) -> FloatArray:
        """Estimate P(cell | features) on the auxiliary test rows, of shape (n_rows, n_cells).

        The auxiliary models are binary, which every classifier supports: one predicts the label, and one predicts
        each group given each label. A multinomial logistic regression calibrates their scores, whatever their scale.
        """
        cells, train_rows, test_rows = self._cells, self._auxiliary_train_rows, self._auxiliary_test_rows
        # With two groups, the model of the second group also describes the first.
        groups = [1] if cells.group_count == 2 else range(cells.group_count)
        tasks = [(label, group) for label in (0, 1) for group in groups]
        test_features = take_rows(self._features, test_rows)
        score_columns = [] if self._held_out_scores is None else [self._held_out_scores]
        for label, group in track_progress(tasks, "Predicting groups from the features", len(tasks)):
            rows = train_rows[cells.labels[train_rows] == label]
            targets = (cells.groups[rows] == group).astype(int)
            if _has_enough_rows(targets):
                model = clone(self._cost_free_estimator).fit(take_rows(self._features, rows), self._classes[targets])
                score_columns.append(predict_scores(model, test_features))
        if self._has_probabilities:
            score_columns = [logit(scores.clip(1e-3, 1 - 1e-3)) for scores in score_columns]
        # The constant column keeps the matrix non-empty when no auxiliary model could be fitted.
        inputs = StandardScaler().fit_transform(np.column_stack([np.zeros(len(test_rows)), *score_columns]))
        weights = cells.weights[test_rows] / cells.weights[test_rows].mean()
        calibrator = LogisticRegression(alpha=0.1, max_iter=1000).fit(inputs, cells.codes[test_rows], weights)
        probabilities = np.zeros((len(test_rows), 2 * cells.group_count))
        probabilities[:, calibrator.classes_] = calibrator.predict_proba(inputs)
        return probabilities

    def _fit_clone(self, utilities: FloatArray | None, rows: IntArray) -> Any:
        """Fit a clone on `rows` to select where the expected utility is positive; if None, to predict the labels."""
        if utilities is None:
            return self._fit_unconstrained(self._estimator, rows)
        label_weights = _compute_label_weights(utilities.ravel()[self._cells.codes], self._cost_threshold)
        # The class costs are applied as weights, because "balanced" would be recomputed from the changed labels.
        label_weights *= self._class_costs * self._cells.weights[:, None]
        return self._fit_weighted(self._cost_free_estimator, rows, label_weights[rows])

    def _fit_unconstrained(self, estimator: Any, rows: IntArray) -> Any:
        labels, weights = self._cells.labels[rows], self._cells.weights[rows]
        if (weights == 1).all():
            return clone(estimator).fit(take_rows(self._features, rows), self._classes[labels])
        return self._fit_weighted(estimator, rows, np.eye(2)[labels] * weights[:, None])

    def _fit_weighted(self, estimator: Any, rows: IntArray, label_weights: FloatArray) -> Any:
        """Fit a clone in which each of `rows` has each label with its weight in `label_weights`, of shape (n, 2)."""
        model, row_count = clone(estimator), len(rows)
        # A duplicated row would leak into the estimator's validation split.
        needs_distinct_rows = has_validation_split(model)
        if needs_distinct_rows:
            weights = label_weights.sum(axis=1)
            labels = (self._label_draws[rows] * weights < label_weights[:, 1]).astype(int)
        else:
            indices, labels = np.nonzero(label_weights)
            rows, weights = rows[indices], label_weights[indices, labels]
        if get_weight_parameter(model) is not None:
            return fit_with_weights(model, take_rows(self._features, rows), self._classes[labels], weights)
        if needs_distinct_rows:
            # Rejection sampling (Zadrozny et al. 2003).
            counts = (self._rejection_draws[rows] * weights.max() < weights).astype(int)
        else:
            counts = _round_systematically(weights * row_count / weights.sum(), labels)
        return model.fit(take_rows(self._features, rows.repeat(counts)), self._classes[labels.repeat(counts)])


def _clone_tuned_estimator(model: Any) -> Any:
    """Return an unfitted clone of `model` in which a hyperparameter search is replaced by its best estimator."""
    if hasattr(model, "best_estimator_"):
        return _clone_tuned_estimator(model.best_estimator_)
    if isinstance(model, Pipeline):
        step_name, last_step = model.steps[-1]
        return clone(model).set_params(**{step_name: _clone_tuned_estimator(last_step)})
    return clone(model)


def _split_auxiliary_rows(cells: Cells, rng: np.random.Generator) -> tuple[IntArray, IntArray]:
    """Draw disjoint training and test rows for the auxiliary models, stratified by cell."""
    train_rows, test_rows = [], []
    for cell_rows in group_indices_by_code(cells.codes, 2 * cells.group_count):
        sample_size = math.ceil(len(cell_rows) * 2 * _MAX_AUXILIARY_ROWS / len(cells.codes))
        sample = rng.permutation(cell_rows)[:sample_size]
        train_rows.append(sample[1::2])
        test_rows.append(sample[::2])
    return rng.permutation(np.concatenate(train_rows)), rng.permutation(np.concatenate(test_rows))


def _has_enough_rows(targets: IntArray) -> bool:
    return bool(np.bincount(targets, minlength=2).min() >= _MIN_AUXILIARY_CLASS_ROWS)


def _find_selection_threshold(scores: FloatArray, weights: FloatArray, selection_rate: float) -> float:
    """Return the midpoint of two adjacent scores that gives the weighted selection rate nearest `selection_rate`."""
    values, value_indices = np.unique(scores, return_inverse=True)
    if len(values) == 1:
        return float(values[0])
    achievable_rates = 1 - np.cumsum(np.bincount(value_indices, weights)[:-1]) / weights.sum()
    index = np.argmin(abs(achievable_rates - selection_rate))
    return float(values[index : index + 2].mean())


def _compute_label_weights(row_utilities: FloatArray, threshold: float) -> FloatArray:
    """Compute weights under which P(y = 1) exceeds `threshold` where the expected utility is positive.

    A row whose utility is near 0 gets both labels. With no weight, the decisions in its cell would be arbitrary, and a
    small change in the utilities would change the fit greatly.

    Returns:
        Each row's weight under each label, of shape (n_rows, 2), scaled to sum to n_rows.
    """
    positive_weights = row_utilities.clip(min=0) / (1 - threshold)
    negative_weights = -row_utilities.clip(max=0) / threshold
    padding = (_MIN_ROW_WEIGHT - positive_weights - negative_weights).clip(min=0)
    if not (positive_weights.any() and negative_weights.any()):
        padding += _MIN_ROW_WEIGHT
    weights = np.column_stack([negative_weights + padding * (1 - threshold), positive_weights + padding * threshold])
    return np.asarray(weights * len(weights) / weights.sum())


def _round_systematically(weights: FloatArray, labels: IntArray) -> IntArray:
    """Round weights to repeat counts. Each count is within 1 of its weight, and each class appears at least once."""
    counts = np.zeros(len(weights), dtype=int)
    for class_rows in group_indices_by_code(labels, 2):
        counts[class_rows] = np.diff(np.ceil(np.cumsum(weights[class_rows])), prepend=0)
    return counts
