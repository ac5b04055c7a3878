"""High-probability guarantees: confidence margins with which the requirements hold in the population.

benchmarks/guarantee.py measures the violation rate.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from evenhand._mitigation.linear_program import LinearProgram, Margins, Mixtures, average_over_mixtures
from evenhand._mitigation.operating_points import compute_points_at_threshold
from evenhand._mitigation.requirements import Requirements
from evenhand._mitigation.sample import Sample
from evenhand._utils.arrays import FloatArray, divide

_MAX_ITERATIONS = 6
# With more groups, all are constrained to one range instead of pair by pair.
_MAX_PAIRWISE_GROUPS = 40
# With fewer groups, part of alpha is reserved for the bias of selecting among the thresholds.
_MIN_GROUPS_FOR_FULL_ALPHA = 6


def is_guaranteed(sample: Sample, threshold: float, requirements: Requirements, alpha: float) -> bool:
    """Test at level `alpha` that a `threshold` chosen independently of `sample` meets the gap and the lower bounds.

    Every pair of groups and every bound must pass: an intersection-union test, which needs no multiplicity correction.
    """
    groups, quantities = compute_points_at_threshold(sample, threshold), requirements.constraint.quantities
    group_rates = np.array([group.rates[1] for group in groups])
    group_margins = [group.compute_margins(quantities, alpha, is_additive=sample.is_clustered) for group in groups]
    upper, lower = np.stack(group_margins, axis=1)[:, :, 1]
    margins = (np.add if sample.is_clustered else np.hypot)(requirements.ratio * upper[:, None], lower)
    values = requirements.constraint.compute_values(group_rates)
    gaps = (requirements.ratio * values[:, None] - values + margins)[~np.eye(len(groups), dtype=bool)]
    bounded = requirements.bound_quantities
    lower_limits = group_rates @ bounded.T - [group.compute_margins(bounded, alpha)[1][1] for group in groups]
    return bool((gaps <= requirements.tolerance).all() and (lower_limits >= requirements.bound_values).all())


@dataclass(frozen=True)
class GuaranteeSolver:
    """Solves `program` with margins, so that `requirements` hold in the population with probability `confidence`."""

    program: LinearProgram
    requirements: Requirements
    confidence: float
    # Whether rows are weighted or clustered.
    has_design_effect: bool
    is_clustered: bool
    # Solve as if the sample were this many times larger.
    size_factor: float = 1

    @property
    def _alpha(self) -> float:
        """The error rate for the gap. Lower bounds, if there are any, take half of the total."""
        return (1 - self.confidence) / (2 if self.requirements.lower_bounds else 1)

    def _compute_margins(self, alpha: float, pair_multipliers: tuple[FloatArray, FloatArray] | None) -> Margins:
        groups, requirements = self.program.groups, self.requirements
        bound_alpha = self._alpha / (len(groups) * max(len(requirements.lower_bounds), 1))
        margins = Margins([], [], [], pair_multipliers)
        quantities, bounded = requirements.constraint.quantities, requirements.bound_quantities
        for group in groups:
            upper, lower = group.compute_margins(quantities, alpha, self.size_factor, is_additive=self.is_clustered)
            margins.upper.append(upper)
            margins.lower.append(lower)
            margins.bounded_lower.append(group.compute_margins(bounded, bound_alpha, self.size_factor)[1])
        return margins

    def solve(self) -> Mixtures | None:
        """Return the minimum-cost mixtures that have the guarantee, or None if there are none."""
        group_count, quantity_count = len(self.program.groups), len(self.requirements.constraint.quantities)
        shape = (group_count, group_count, quantity_count)
        test_count = group_count * (group_count - 1) * quantity_count
        is_pairwise = group_count <= _MAX_PAIRWISE_GROUPS
        can_use_quadrature = is_pairwise and self.program.randomise and not self.has_design_effect
        if can_use_quadrature and (mixtures := self._solve_in_quadrature(shape, test_count)):
            return mixtures
        # Bonferroni correction, with the full margin of both groups in each pair.
        multipliers = (np.ones(shape), np.ones(shape)) if is_pairwise else None
        return self.program.solve(self.requirements, self._compute_margins(self._alpha / test_count, multipliers))

    def _solve_in_quadrature(self, shape: tuple[int, ...], test_count: int) -> Mixtures | None:
        """Solve with each pair's margin, √(upper² + lower²), linearized by a tangent.

        The tangents and the critical value z are iterated until the pairs' violation probabilities, most of which are
        negligible, sum to just under alpha.
        """
        alpha = self._alpha * min(1, shape[0] / _MIN_GROUPS_FOR_FULL_ALPHA)
        z, group_sizes = -ndtri(alpha / test_count), self.program.totals.sum(axis=1)
        # The first group's fraction of each pair's variance, which determines the tangent.
        fractions = np.broadcast_to((group_sizes / (group_sizes[:, None] + group_sizes))[..., None], shape)
        valid_solutions = []
        for _ in range(_MAX_ITERATIONS):
            margins = self._compute_margins(ndtr(-z), (np.sqrt(fractions), np.sqrt(1 - fractions)))
            mixtures = self.program.solve(self.requirements, margins)
            if mixtures is None:
                break
            violation_probability, solution_fractions = self._estimate_violation_probability(mixtures, margins, z)
            if violation_probability <= alpha:
                valid_solutions.append(mixtures)
                if violation_probability > 0.9 * alpha or violation_probability < 1e-9:
                    break
            fractions = (fractions + np.where(np.isnan(solution_fractions), fractions, solution_fractions)) / 2
            z = max(z + np.clip(ndtri(min(violation_probability, 0.5)) - ndtri(0.96 * alpha), -0.5, 0.5), -ndtri(alpha))
        return min(valid_solutions, key=self.program.compute_mixture_cost, default=None)

    def _estimate_violation_probability(
        self, mixtures: Mixtures, margins: Margins, z: float
    ) -> tuple[float, FloatArray]:
        """Return the sum of the pairs' violation probabilities, and the first group's fraction of each variance."""
        ratio, tolerance = self.requirements.ratio, self.requirements.tolerance
        rates = average_over_mixtures(mixtures, [group.rates for group in self.program.groups])
        values = self.requirements.constraint.compute_values(rates)
        upper_squared = (ratio * average_over_mixtures(mixtures, margins.upper)[:, None]) ** 2
        total_squared = upper_squared + average_over_mixtures(mixtures, margins.lower) ** 2
        violations = ratio * values[:, None] - values - tolerance - 1e-9
        probabilities = ndtr(divide(z * violations, np.sqrt(total_squared)))
        return float(np.nansum(probabilities[~np.eye(len(values), dtype=bool)])), divide(upper_squared, total_squared)
