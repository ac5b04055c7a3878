"""Fitting group-specific thresholds, and the baselines that they are compared with."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from evenhand._mitigation.guarantee import GuaranteeSolver
from evenhand._mitigation.linear_program import LinearProgram, Mixtures
from evenhand._mitigation.operating_points import (
    compute_operating_points,
    convert_mixture_to_steps,
    round_threshold,
    sum_weights_above,
)
from evenhand._mitigation.requirements import Requirements
from evenhand._mitigation.sample import Sample, compute_accuracy, compute_rates
from evenhand._schema.policy import Rule, Step
from evenhand._utils.arrays import FloatArray, divide
from evenhand._utils.exceptions import InputError

DEFAULT_CONFIDENCE = 0.95
_SINGLE_THRESHOLD_COUNT = 512
# Multiples of the row count to try for the required sample size. An error message searches further than a warning.
_WARNING_SIZE_FACTORS = 2 ** np.arange(0.5, 10.5, 0.5)
_ERROR_SIZE_FACTORS = 2 ** np.arange(0.5, 20.5, 0.5)
# A policy counts as constant if it has at most this fraction of the in-sample optimum's covariance with the label.
_MIN_COVARIANCE_FRACTION = 0.1


class GuaranteeCost(NamedTuple):
    """The accuracy lost by a guarantee: that the requirements hold in the population, at a confidence level.

    If the guaranteed policy loses too much, `is_useful` is False and `required_row_count` estimates the sample size
    at which it would be True.
    """

    in_sample_accuracy: float | None
    guaranteed_accuracy: float | None = None
    is_useful: bool = True
    required_row_count: int | None = None


class ThresholdOptimizer:
    """Fits one rule per group on `sample`. A `confidence` of None means the in-sample optimum, with no guarantee."""

    def __init__(self, sample: Sample, objective: str, costs: Sequence[float] | None, randomise: bool) -> None:
        self.sample = sample
        error_costs = 1 / sample.totals.sum(axis=0) if objective == "balanced_error" else np.array(costs or [1.0, 1.0])
        points = compute_operating_points(sample, ["hull", "spaced"] if randomise else ["dense"])
        self.in_sample_program = LinearProgram(points[0], error_costs, randomise)
        self._guarantee_program = LinearProgram(points[-1], error_costs, randomise)

    def _get_program(self, confidence: float | None) -> LinearProgram:
        return self.in_sample_program if confidence is None else self._guarantee_program

    def solve(self, requirements: Requirements, confidence: float | None, size_factor: float = 1) -> Mixtures | None:
        """Return the optimal mixtures as if the sample were `size_factor` times larger, or None if infeasible."""
        if confidence is None:
            return self.in_sample_program.solve(requirements)
        has_design_effect, is_clustered = self.sample.buckets is not None, self.sample.is_clustered
        program = self._guarantee_program
        return GuaranteeSolver(program, requirements, confidence, has_design_effect, is_clustered, size_factor).solve()

    def build_rules(self, mixtures: Mixtures, confidence: float | None) -> list[Rule]:
        """Convert the `mixtures` that `solve` returned for `confidence` to stored rules."""
        rules, program = [], self._get_program(confidence)
        for group, points, mixture in zip(self.sample.groups, program.groups, mixtures, strict=True):
            base_probability, pairs = convert_mixture_to_steps(points, mixture)
            steps = [Step(above=threshold, chance=probability) for threshold, probability in pairs]
            rules.append(Rule(group=[value or "" for value in group], chance=base_probability, steps=steps))
        return rules

    def fit(self, requirements: Requirements, confidence: float | None) -> tuple[list[Rule], FloatArray, GuaranteeCost]:
        """Return the rules, the (n_groups, 2 labels) weight that they select, and the cost of a guarantee.

        Raises:
            InputError: `requirements` are infeasible, or only a constant classifier can guarantee them.
        """
        level, totals, program = confidence or DEFAULT_CONFIDENCE, self.sample.totals, self._guarantee_program
        in_sample, guaranteed = self.solve(requirements, None), self.solve(requirements, level)
        solution = in_sample if confidence is None else guaranteed
        if in_sample is None or solution is None:
            self._raise_infeasible(requirements, confidence)
        in_sample_selected = self.in_sample_program.sum_selected(in_sample)
        if confidence is not None:
            self._check_not_constant(solution, in_sample_selected, requirements, confidence)
        is_useful = partial(self._is_useful, requirements, self.in_sample_program.compute_mixture_cost(in_sample))
        required_row_count = None
        if not is_useful(guaranteed):
            required_row_count = self._find_required_row_count(requirements, level, _WARNING_SIZE_FACTORS, is_useful)
        cost = GuaranteeCost(
            float(compute_accuracy(in_sample_selected, totals)),
            None if guaranteed is None else float(compute_accuracy(program.sum_selected(guaranteed), totals)),
            is_useful(guaranteed),
            required_row_count,
        )
        return self.build_rules(solution, confidence), self._get_program(confidence).sum_selected(solution), cost

    def _is_useful(self, requirements: Requirements, optimal_cost: float, mixtures: Mixtures | None) -> bool:
        """Return whether `mixtures` lose at most a quarter of the optimum's advantage over ignoring the scores."""
        if mixtures is None:
            return False
        compute_cost = self.in_sample_program.compute_cost
        constant_rates = [requirements.select] if requirements.select else [0, 1]
        constant_cost = min(float(compute_cost(self.sample.totals * rate)) for rate in constant_rates)
        cost = compute_cost(self._guarantee_program.sum_selected(mixtures))
        return bool(cost <= optimal_cost + abs(constant_cost - optimal_cost) / 4 + 1e-12)

    def _find_required_row_count(
        self,
        requirements: Requirements,
        confidence: float,
        size_factors: FloatArray,
        is_acceptable: Callable[[Mixtures | None], bool],
    ) -> int | None:
        """Bisect for the smallest sample size with an acceptable solution, to two significant figures."""
        index = bisect_left(
            size_factors.tolist(), True, key=lambda factor: is_acceptable(self.solve(requirements, confidence, factor))
        )
        if index == len(size_factors):
            return None
        return int(float(f"{size_factors[index] * self.sample.row_counts.sum():.2g}"))

    def _check_not_constant(
        self, solution: Mixtures, in_sample_selected: FloatArray, requirements: Requirements, confidence: float
    ) -> None:
        program, totals = self._guarantee_program, self.sample.totals
        in_sample_covariance = _compute_covariance(in_sample_selected, totals)

        def is_constant(mixtures: Mixtures) -> bool:
            covariance = _compute_covariance(program.sum_selected(mixtures), totals)
            return covariance <= _MIN_COVARIANCE_FRACTION * in_sample_covariance + 1e-9

        if not is_constant(solution):
            return
        if in_sample_covariance <= 1e-9:
            raise InputError(
                "the most accurate policy that meets the requirements is a constant classifier, which ignores the "
                "scores, so none was made. Set --select, --costs or --objective balanced_error, or relax the "
                "requirements."
            )
        # On few rows the in-sample optimum overfits, so use the guarantee's candidate thresholds, solved with no
        # allowance for sampling error, as the baseline.
        limit_cost = float(
            self.in_sample_program.compute_cost(program.sum_selected(program.solve(requirements) or solution))
        )

        def is_acceptable(mixtures: Mixtures | None) -> bool:
            is_useful = self._is_useful(requirements, limit_cost, mixtures)
            return mixtures is not None and is_useful and not is_constant(mixtures)

        if row_count := self._find_required_row_count(requirements, confidence, _ERROR_SIZE_FACTORS, is_acceptable):
            required_size = f"About {row_count:,} rows in the same proportions are needed"
        elif requirements.ratio - requirements.tolerance == 1:
            required_size = "No row count suffices"
        else:
            required_size = "Many more rows are needed"
        limit = f"tolerance {requirements.tolerance:g}" if requirements.ratio == 1 else f"ratio {requirements.ratio:g}"
        raise InputError(
            f"with {self.sample.row_counts.sum():,} rows, only a constant or nearly constant classifier can guarantee "
            f"{limit} at {100 * confidence:g}% confidence, so no policy was made. {required_size}. Relax the limit, or "
            "require it on the fitting rows only with --confidence none (in Python, confidence=None)."
        )

    def _raise_infeasible(self, requirements: Requirements, confidence: float | None) -> NoReturn:
        relaxations = list(_find_relaxations(requirements, lambda relaxed: self.solve(relaxed, confidence) is not None))
        if confidence is not None and self.solve(requirements, None) is not None:
            relaxations.append("--confidence none")
        advice = "Lower the bounds in --at-least."
        if relaxations:
            advice = f"The nearest feasible request has {'; or '.join(relaxations)}."
        raise InputError(f"infeasible constraints: no policy can meet all the requirements. {advice}")

    def find_best_single_threshold(self, requirements: Requirements) -> tuple[float, FloatArray]:
        """Return the minimum-cost common threshold that meets the constraint, and the weight that it selects."""
        sample = self.sample
        scores = np.unique(sample.scores[:: 1 + len(sample.scores) // 20_000])
        indices = np.unique(np.linspace(0, len(scores) - 2, _SINGLE_THRESHOLD_COUNT * (len(scores) > 1)).astype(int))
        if sample.min_scores is None:
            candidates = [round_threshold(*scores[i : i + 2].tolist()) for i in indices]
        else:
            # Pooled scores are bin maxima, and rows may lie anywhere between two of them.
            candidates = scores[indices].tolist()
        thresholds = np.array([-np.inf, *candidates, np.inf])
        selected = np.stack([sum_weights_above(sample, group, thresholds) for group in sample.ranked_indices], axis=1)
        is_feasible = (
            replace(requirements, lower_bounds={}).compute_violation(compute_rates(selected, sample.totals)) <= 1e-12
        )
        costs = self.in_sample_program.compute_cost(selected)
        if sample.soft_labels is not None:
            costs = np.abs(selected.sum(axis=(1, 2)) / sample.totals.sum() - requirements.select)
        best_index = np.where(is_feasible, costs, np.inf).argmin()
        return float(thresholds[best_index]), selected[best_index]


def _compute_covariance(selected: FloatArray, totals: FloatArray) -> float:
    """Return the within-group covariance of decision and label, which is 0 for any rule that ignores the score."""
    base_rates = divide(totals[:, 1], totals.sum(axis=1))
    return float((selected[:, 1] - base_rates * selected.sum(axis=1)).sum() / totals.sum())


def _find_relaxations(requirements: Requirements, is_feasible: Callable[[Requirements], bool]) -> Iterator[str]:
    """Yield, as a flag, the smallest change to each single option that is feasible, in steps of 0.001."""

    def find_nearest(start: float, end: float, relax: Callable[[float], Requirements]) -> float | None:
        step = 1 if end > start else -1
        values = [i / 1000 for i in range(math.floor(1000 * start), round(1000 * end) + step, step)]
        index = bisect_left(values, True, key=lambda value: is_feasible(relax(value)))
        return values[index] if index < len(values) else None

    def replace_bound(name: str, bound: float) -> Requirements:
        return replace(requirements, lower_bounds={**requirements.lower_bounds, name: bound})

    for name, bound in requirements.lower_bounds.items():
        if nearest := find_nearest(bound, 0, partial(replace_bound, name)):
            yield f"--at-least {name}={nearest:g}"
    if requirements.select is not None:
        for end in (0.999, 0.001):
            if nearest := find_nearest(requirements.select, end, lambda value: replace(requirements, select=value)):
                yield f"--select {nearest:g}"
    if requirements.ratio < 1:
        if nearest := find_nearest(requirements.ratio, 0.001, lambda value: replace(requirements, ratio=value)):
            yield f"--ratio {nearest:g}"
    elif nearest := find_nearest(requirements.tolerance, 1, lambda value: replace(requirements, tolerance=value)):
        yield f"--tolerance {nearest:g}"
