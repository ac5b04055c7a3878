"""Fairness constraints, as linear functions of a group's rates that must be similar in all groups.

An array of rates has a last axis of length 3: the false positive, true positive and selection rates.
"""

from typing import NamedTuple

import numpy as np

from evenhand._utils.arrays import FloatArray, divide

# The rates that `at_least` can bound, each as (constant, coefficients on the three rates).
BOUNDABLE_RATES = {
    "true_positive_rate": (0, (0, 1, 0)),
    "specificity": (1, (-1, 0, 0)),
    "selection_rate": (0, (0, 0, 1)),
}
# The favourable rate in the same form, indexed by the favourable class.
FAVOURABLE_RATES = ((1, (0, 0, -1)), (0, (0, 0, 1)))


class Constraint(NamedTuple):
    # The name of the audit measure whose gap is constrained.
    measure: str
    # Of shape (n_quantities, 3): each constrained quantity's coefficients on the rates.
    quantities: FloatArray
    constant: float = 0

    def complement(self) -> Constraint:
        """Return the constraint on 1 - rate, which has the same differences but other ratios."""
        return Constraint(self.measure, -self.quantities, 1)

    def compute_values(self, rates: FloatArray) -> FloatArray:
        """Compute the quantities, of shape (..., n_quantities), from `rates` of shape (..., 3)."""
        is_used = self.quantities.any(axis=0)
        return self.constant + rates[..., is_used] @ self.quantities[:, is_used].T

    def compute_extremes(self, rates: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Compute each quantity's minimum and maximum over the groups of (..., n_groups, 3) `rates`, ignoring NaN."""
        values = self.compute_values(rates)
        return np.fmin.reduce(values, axis=-2), np.fmax.reduce(values, axis=-2)

    def compute_gap(self, rates: FloatArray) -> FloatArray:
        """Compute the largest difference between two groups in any quantity."""
        minimum, maximum = self.compute_extremes(rates)
        return np.fmax.reduce(maximum - minimum, axis=-1)

    def compute_ratio(self, rates: FloatArray) -> FloatArray:
        """Compute the smallest ratio between two groups in any quantity."""
        return np.fmin.reduce(divide(*self.compute_extremes(rates)), axis=-1)


CONSTRAINTS = {
    "demographic_parity": Constraint("selection_rate", np.array([[0.0, 0, 1]])),
    "equal_opportunity": Constraint("true_positive_rate", np.array([[0.0, 1, 0]])),
    "predictive_equality": Constraint("false_positive_rate", np.array([[1.0, 0, 0]])),
    "equalized_odds": Constraint("equalized_odds", np.array([[1.0, 0, 0], [0, 1, 0]])),
    # |a| + |b| is the larger of |a + b| and |a - b|.
    "average_odds": Constraint("average_odds", np.array([[0.5, 0.5, 0], [-0.5, 0.5, 0]])),
}
