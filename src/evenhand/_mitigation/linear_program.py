"""The minimum-cost mixture of thresholds that meets the requirements (Hardt, Price and Srebro 2016)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.optimize import linprog

from evenhand._mitigation.deterministic_search import (
    SELECTION_RATE_TOLERANCE,
    search_at_selection_rate,
    search_grid,
    search_pairs,
)
from evenhand._mitigation.operating_points import OperatingPoints
from evenhand._mitigation.requirements import Requirements
from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import InputError
from evenhand._utils.parallel import run_interruptibly

# For each group, a probability distribution over its candidate thresholds.
type Mixtures = list[FloatArray]


class Margins(NamedTuple):
    """Confidence margins: for each group, an array of shape (n_thresholds, n_quantities)."""

    # Of the constraint's quantities.
    upper: list[FloatArray]
    lower: list[FloatArray]
    # The lower margins of the rates that have a lower bound.
    bounded_lower: list[FloatArray]
    # Each of shape (n_groups, n_groups, n_quantities): a pair's multipliers of its first group's `upper` and its second
    # group's `lower`. None constrains all groups to one range instead of constraining each pair.
    pair_multipliers: tuple[FloatArray, FloatArray] | None = None


@dataclass
class LinearProgram:
    """The optimization problem over the groups' candidate thresholds. Without `randomise`, each group gets one."""

    groups: Sequence[OperatingPoints]
    # The costs of one false positive and of one false negative.
    costs: FloatArray
    randomise: bool

    @property
    def totals(self) -> FloatArray:
        return np.array([group.selected[-1] for group in self.groups])

    def compute_cost(self, selected: FloatArray) -> FloatArray:
        """Compute the cost of (..., n_groups, 2) `selected` weights, relative to misclassifying every row."""
        errors = self.costs[0] * selected[..., 0] + self.costs[1] * (self.totals[:, 1] - selected[..., 1])
        return errors.sum(axis=-1) / (self.totals.sum(axis=0) @ self.costs)

    def sum_selected(self, mixtures: Mixtures) -> FloatArray:
        """Sum the expected weight that `mixtures` select, as (n_groups, 2 labels)."""
        return average_over_mixtures(mixtures, [group.selected for group in self.groups])

    def compute_mixture_cost(self, mixtures: Mixtures) -> float:
        return float(self.compute_cost(self.sum_selected(mixtures)))

    def solve(self, requirements: Requirements, margins: Margins | None = None) -> Mixtures | None:
        """Return the minimum-cost mixtures, or None if `requirements` are infeasible."""
        max_cost = self.totals.sum(axis=0) @ self.costs
        costs = [group.selected @ (self.costs * [1, -1]) / max_cost for group in self.groups]
        values = [requirements.constraint.compute_values(group.rates) for group in self.groups]
        slacks = [group.rates @ requirements.bound_quantities.T - requirements.bound_values for group in self.groups]
        if margins is None:
            zeros = [0 * value for value in values]
            margins = Margins(zeros, zeros, [0 * slack for slack in slacks])
        slacks = [slack - margin for slack, margin in zip(slacks, margins.bounded_lower, strict=True)]
        fractions = [group.selected.sum(axis=1) / self.totals.sum() for group in self.groups]
        solver = _solve_randomized if self.randomise else _solve_deterministic
        return solver(costs, values, margins, slacks, fractions, requirements)


def average_over_mixtures(mixtures: Mixtures, values_by_group: Sequence[FloatArray]) -> FloatArray:
    """Compute each group's expected value, from its array of values by threshold."""
    return np.array([mixture @ values for mixture, values in zip(mixtures, values_by_group, strict=True)])


def _solve_randomized(
    costs: Sequence[FloatArray],
    values: Sequence[FloatArray],
    margins: Margins,
    slacks: Sequence[FloatArray],
    fractions: Sequence[FloatArray],
    requirements: Requirements,
) -> Mixtures | None:
    """Solve a linear program whose variables are the mixture weights, then each quantity's minimum over the groups.

    Args:
        costs: For each group, each threshold's cost.
        values: For each group, each threshold's constrained quantities.
        margins: The confidence margins of `values`.
        slacks: For each group, the amount by which each threshold exceeds each lower bound.
        fractions: For each group, the fraction of all rows that each threshold selects.
        requirements: The limits.
    """
    group_count, quantity_count, weight_count = len(costs), values[0].shape[1], sum(map(len, costs))
    ratio, tolerance, select = requirements.ratio, requirements.tolerance, requirements.select

    def build_rows(arrays: Sequence[FloatArray]) -> Any:
        """Build one sparse constraint row for each group and each column of its array."""
        blocks = sparse.block_diag([sparse.coo_array(array.T) for array in arrays])
        return sparse.hstack([blocks, sparse.coo_array((blocks.shape[0], quantity_count))], format="csr")

    value, upper, lower = build_rows(values), build_rows(margins.upper), build_rows(margins.lower)
    if margins.pair_multipliers is None:
        identities = sparse.vstack([sparse.eye_array(quantity_count)] * group_count)
        minimum = sparse.hstack([sparse.coo_array((group_count * quantity_count, weight_count)), identities])
        inequalities = [(minimum - value + lower, 0.0), (ratio * (value + upper) - minimum, tolerance)]
    else:
        i, j, quantity = np.nonzero(np.repeat(~np.eye(group_count, dtype=bool)[..., None], quantity_count, axis=2))
        first, second = i * quantity_count + quantity, j * quantity_count + quantity
        upper_scale, lower_scale = (sparse.diags_array(array[i, j, quantity]) for array in margins.pair_multipliers)
        highs, lows = value[first] + upper_scale @ upper[first], value[second] - lower_scale @ lower[second]
        inequalities = [(ratio * highs - lows, tolerance)]
    if requirements.lower_bounds:
        inequalities.append((-build_rows(slacks), 0.0))
    if select is not None:
        selection_rate = sparse.csr_array(np.concatenate([*fractions, np.zeros(quantity_count)])[None])
        inequalities += [(selection_rate, select), (-selection_rate, -select)]
    problem = {
        "c": np.concatenate([*costs, np.zeros(quantity_count)]),
        "A_ub": sparse.vstack([rows for rows, _ in inequalities]),
        "b_ub": np.concatenate([np.full(rows.shape[0], limit) for rows, limit in inequalities]),
        "A_eq": build_rows([np.ones((len(cost), 1)) for cost in costs]),
        "b_eq": np.ones(group_count),
        "bounds": [(0, None)] * weight_count + [(None, None)] * quantity_count,
    }
    solver = partial(linprog, **problem, method="highs-ds")
    tight_tolerances = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    result = run_interruptibly(partial(solver, options=tight_tolerances))
    if not result.success:
        # These can fail on a very narrow feasible region. The defaults are still far below any sampling error.
        result = run_interruptibly(solver)
    if not result.success:
        if "infeasible" in result.message.lower():
            return None
        raise InputError(
            f"the solver stopped without a solution, so a policy may still exist. Its message: {result.message} "
            "Try a slightly different tolerance, or fewer groups."
        )
    return list(np.split(np.maximum(result.x[:weight_count], 0), np.cumsum([len(cost) for cost in costs])[:-1]))


def _solve_deterministic(
    costs: Sequence[FloatArray],
    values: Sequence[FloatArray],
    margins: Margins,
    slacks: Sequence[FloatArray],
    fractions: Sequence[FloatArray],
    requirements: Requirements,
) -> Mixtures | None:
    """Choose one threshold per group, and return one-hot mixtures. The arguments are as in `_solve_randomized`."""
    ratio, tolerance, select = requirements.ratio, requirements.tolerance, requirements.select
    costs = [np.where((slack > -1e-12).all(axis=1), cost, np.inf) for cost, slack in zip(costs, slacks, strict=True)]
    lows = [value - margin for value, margin in zip(values, margins.lower, strict=True)]
    highs = [ratio * (value + margin) - tolerance for value, margin in zip(values, margins.upper, strict=True)]
    if len(costs) == 2:
        is_allowed = select is None or np.abs(fractions[0][:, None] + fractions[1] - select) <= SELECTION_RATE_TOLERANCE
        indices = search_pairs(costs, lows, highs, is_allowed)
    elif select is None:
        indices = search_grid(costs, lows, highs)
    else:
        indices = search_at_selection_rate(select, fractions, costs, lows, highs)
    if indices is None:
        return None
    return [1.0 * (np.arange(len(cost)) == index) for index, cost in zip(indices, costs, strict=True)]
