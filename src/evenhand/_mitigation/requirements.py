"""`Requirements`: the constraint, lower bounds and selection rate that a classifier must meet."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evenhand._mitigation.constraints import BOUNDABLE_RATES, CONSTRAINTS, FAVOURABLE_RATES, Constraint
from evenhand._schema.policy import PolicyRecord
from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import InputError, check_choice, check_number


@dataclass(frozen=True)
class Requirements:
    """For each quantity and each ordered pair of groups (a, b), `ratio` * a - b must be at most `tolerance`."""

    constraint: Constraint
    tolerance: float = 0.0
    ratio: float = 1.0
    # The minimum in every group of each named rate.
    lower_bounds: Mapping[Any, float] = field(default_factory=dict)
    # The required overall selection rate.
    select: float | None = None
    # The index of the favourable class, if one was given.
    favourable: int | None = None

    @classmethod
    def from_record(cls, record: PolicyRecord) -> Requirements:
        constraint = _get_constraint(record.constraint, record.ratio, record.favourable_class)
        limits = record.tolerance or 0, record.ratio or 1
        return cls(constraint, *limits, record.at_least, record.select, record.favourable_class)

    def _get_linear_form(self, name: str) -> tuple[int, tuple[int, int, int]]:
        return FAVOURABLE_RATES[self.favourable != 0] if name == "favourable_rate" else BOUNDABLE_RATES[name]

    @property
    def bound_quantities(self) -> FloatArray:
        """The coefficients of each bounded rate, of shape (n_bounds, 3)."""
        return np.array([self._get_linear_form(name)[1] for name in self.lower_bounds], dtype=float).reshape(-1, 3)

    @property
    def bound_values(self) -> FloatArray:
        """The lower bound of each of `bound_quantities`, with the rate's constant term subtracted."""
        return np.array([bound - self._get_linear_form(name)[0] for name, bound in self.lower_bounds.items()])

    @property
    def needs_labels(self) -> bool:
        """False if only selection rates are constrained and `select` is given, so that ranking the rows suffices."""
        quantities = np.vstack([self.constraint.quantities, self.bound_quantities])
        return self.select is None or bool(quantities[:, :2].any())

    def compute_violation(self, rates: FloatArray) -> FloatArray:
        """Compute the largest violation by (..., n_groups, 3) `rates`. It is at most 0 if they meet every limit."""
        minimum, maximum = self.constraint.compute_extremes(rates)
        gap_violation = np.fmax.reduce(self.ratio * maximum - minimum, axis=-1) - self.tolerance
        shortfalls = self.bound_values - np.nan_to_num(rates) @ self.bound_quantities.T
        return np.maximum(gap_violation, shortfalls.max(axis=(-2, -1), initial=-np.inf))


def _get_constraint(name: str, ratio: float | None, favourable: int | None) -> Constraint:
    """Look up a constraint. A ratio applies to the rates of the favourable decision."""
    return CONSTRAINTS[name].complement() if ratio is not None and favourable == 0 else CONSTRAINTS[name]


def build_requirements(
    constraint: str, tolerance: Any, ratio: Any, at_least: Any, select: Any, favourable: int | None = None
) -> Requirements:
    """Validate the options and build `Requirements`. `tolerance="members"` becomes 0, for the caller to replace."""
    if (tolerance is None) == (ratio is None):
        raise InputError("give exactly one of --tolerance (the maximum difference) and --ratio (the minimum ratio).")
    if ratio is not None and constraint == "average_odds":
        raise InputError("average odds is a mean of differences, and has no ratio. Use --tolerance, or equalized_odds.")
    if not isinstance(at_least, Mapping | None):
        raise InputError(f'at_least is {at_least!r}. Map a rate to its minimum, such as {{"true_positive_rate": 0.9}}.')
    for name in at_least or {}:
        check_choice("the rate in at_least", name, [*BOUNDABLE_RATES, "favourable_rate"])
        if name == "favourable_rate" and favourable is None:
            raise InputError("a lower bound on favourable_rate requires the favourable decision. Give --favourable.")
    is_placeholder = tolerance is None or (isinstance(tolerance, str) and tolerance == "members")
    return Requirements(
        _get_constraint(constraint, ratio, favourable),
        0 if is_placeholder else check_number('tolerance, if it is not "members",', tolerance, 0, 1, closed=True),
        1 if ratio is None else check_number("ratio", ratio, 0, 1),
        {name: check_number(f"at_least {name}", bound, 0, 1, closed=True) for name, bound in (at_least or {}).items()},
        None if select is None else check_number("select", select, 0, 1),
        favourable,
    )
