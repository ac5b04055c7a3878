"""Lagrange multipliers that reduce fairness-constrained classification to cost-sensitive classification.

This is the reduction of Agarwal et al. (2018). A cell is a (group, label) pair, coded as 2 × group + label. Every
constraint is linear in the cells' selection rates, and has a multiplier for each quantity and ordered pair of groups.

Two kinds of array have the shape (n_groups, 2): `selected` is the weighted proportion of all rows that are in each
cell and selected, and `utilities` is the gain in the Lagrangian from selecting a row of each cell.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from evenhand._mitigation.requirements import Requirements
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide

# A proximal penalty on each update, which keeps the multipliers finite when the target is infeasible.
_PROXIMAL_PENALTY = 0.003
# The relative temperature of the sigmoid that makes the Bayes classifier's decisions differentiable.
_TEMPERATURE = 0.1


@dataclass(frozen=True)
class Cells:
    """The training rows' group codes, 0/1 labels and positive sample weights, each of shape (n_rows,)."""

    groups: IntArray
    labels: IntArray
    weights: FloatArray
    group_count: int

    @cached_property
    def codes(self) -> IntArray:
        """Each row's cell code."""
        return 2 * self.groups + self.labels

    @cached_property
    def proportions(self) -> FloatArray:
        """The weighted proportion of all rows in each cell, of shape (n_groups, 2)."""
        return self.compute_selected(np.ones(len(self.labels), dtype=bool))

    def compute_selected(self, decisions: BoolArray) -> FloatArray:
        """Compute the weighted proportion of all rows that are in each cell and have a positive decision."""
        totals = np.bincount(self.codes, decisions * self.weights, 2 * self.group_count)
        return np.asarray(totals.reshape(-1, 2) / self.weights.sum())

    def compute_rates(self, selected: FloatArray) -> FloatArray:
        """Compute each group's false positive, true positive and selection rates. An empty cell gives NaN."""
        selection_rates = selected.sum(axis=1) / self.proportions.sum(axis=1)
        return np.column_stack([divide(selected, self.proportions), selection_rates])


class MultiplierSolver:
    """Solves for the multipliers at which the smoothed Bayes classifier meets the requirements.

    Args:
        cells: The training rows.
        requirements: The constraint, its limit, and the selection rate if one is fixed.
        cell_probabilities: Estimates of P(cell | features) on a sample of rows, of shape (n_sample_rows, n_cells).
        row_weights: The sample weights of those rows.
        cost_threshold: The P(y = 1 | features) above which the unconstrained Bayes classifier selects a row.
    """

    def __init__(
        self,
        cells: Cells,
        requirements: Requirements,
        cell_probabilities: FloatArray,
        row_weights: FloatArray,
        cost_threshold: float,
    ) -> None:
        self._requirements = requirements
        self._cell_probabilities = cell_probabilities
        self._row_weights = row_weights / row_weights.sum()
        self._cost_threshold = cost_threshold
        self._temperature = _TEMPERATURE * cost_threshold * (1 - cost_threshold)
        quantities, proportions = requirements.constraint.quantities, cells.proportions
        error_rate_slopes = np.nan_to_num(divide(1, proportions), posinf=0)[:, :, None] * quantities[:, :2].T
        # The derivative of each group's constrained quantities in `selected`, of shape (group, label, quantity).
        self._slopes = error_rate_slopes + quantities[:, 2] / proportions.sum(axis=1)[:, None, None]
        self._pair_shape = (cells.group_count, cells.group_count, len(quantities))
        # The last multiplier is that of the selection rate. It is an equality constraint, so has either sign.
        self._multipliers = np.zeros(np.prod(self._pair_shape) + 1)

    def solve_utilities(self, correction: FloatArray, margin: float) -> FloatArray:
        """Update the multipliers by minimising the dual, and return the cells' utilities.

        Args:
            correction: The expected `selected` of a real fit, minus that of the Bayes classifier.
            margin: How far inside the constraint's limit the target is.
        """
        initial = self._multipliers

        def evaluate_dual(multipliers: FloatArray) -> tuple[float, FloatArray]:
            utilities, step = self._compute_utilities(multipliers), multipliers - initial
            gain = self._temperature * np.logaddexp(0, self._compute_logits(utilities)) @ self._row_weights
            penalty = _PROXIMAL_PENALTY / 2 * step @ step
            value = gain - multipliers @ self._compute_violations(correction, margin) + penalty
            violations = self._compute_violations(self.predict_selected(utilities) + correction, margin)
            return value, _PROXIMAL_PENALTY * step - violations

        bounds = [(0, None)] * (len(initial) - 1) + [(None, None)]
        result = minimize(evaluate_dual, initial, jac=True, method="L-BFGS-B", bounds=bounds, options={"gtol": 1e-4})
        self._multipliers = result.x
        return self._compute_utilities(self._multipliers)

    def predict_selected(self, utilities: FloatArray) -> FloatArray:
        """Return `selected` for the smoothed Bayes classifier under `utilities`."""
        decisions = expit(self._compute_logits(utilities))
        return np.asarray((decisions * self._row_weights) @ self._cell_probabilities).reshape(-1, 2)

    def compute_gap_changes(self, selected_change: FloatArray) -> FloatArray:
        """Compute how a change in `selected` moves each group's quantities, relative to the mean over groups."""
        changes = np.einsum("glq,gl->gq", self._slopes, selected_change)
        return np.asarray(changes - changes.mean(axis=0))

    def _compute_logits(self, utilities: FloatArray) -> FloatArray:
        return self._cell_probabilities @ utilities.ravel() / self._temperature

    def _compute_utilities(self, multipliers: FloatArray) -> FloatArray:
        pair_multipliers = multipliers[:-1].reshape(self._pair_shape)
        group_multipliers = self._requirements.ratio * pair_multipliers.sum(axis=1) - pair_multipliers.sum(axis=0)
        penalties = np.einsum("glq,gq->gl", self._slopes, group_multipliers)
        return np.asarray(np.arange(2) - self._cost_threshold - penalties - multipliers[-1])

    def _compute_violations(self, selected: FloatArray, margin: float) -> FloatArray:
        """Compute each constraint's violation, in the order of the multipliers. A positive value is a violation."""
        requirements = self._requirements
        values = requirements.constraint.constant + np.einsum("glq,gl->gq", self._slopes, selected)
        pair_violations = requirements.ratio * values[:, None] - values - requirements.tolerance + margin
        pair_violations[np.diag_indices(len(pair_violations))] = 0
        return np.append(pair_violations, 0 if requirements.select is None else selected.sum() - requirements.select)
