"""Fitting a group-unaware policy: one weight per member, and one threshold for all rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import numpy as np

from evenhand._mitigation.guarantee import is_guaranteed
from evenhand._mitigation.operating_points import round_threshold
from evenhand._mitigation.requirements import Requirements
from evenhand._mitigation.rules import compute_weighted_score
from evenhand._mitigation.sample import Sample, compute_rates
from evenhand._schema.policy import GroupUnawareRule
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray
from evenhand._utils.exceptions import InputError
from evenhand._utils.progress import track_progress
from evenhand._utils.text import format_group_name, pluralize

_GENERATION_COUNT = 8
_POPULATION_SIZE = 300
_PARENT_COUNT = 12
_MAX_SEARCH_ROWS = 40_000
_MAX_TESTED_CANDIDATES = 25
# An error message names a group with less than this fraction of the rows.
_SMALL_GROUP_FRACTION = 0.02


class _Candidates(NamedTuple):
    """Weight vectors, of shape (n_candidates, n_members), with each one's violation of the requirements and cost."""

    weights: FloatArray
    violations: FloatArray
    costs: FloatArray


@dataclass(frozen=True)
class MemberWeightOptimizer:
    """Searches for member weights that meet `requirements` at the overall `selection_rate`."""

    sample: Sample
    # Of shape (n_members, n_rows).
    member_scores: FloatArray
    requirements: Requirements
    selection_rate: float
    # The costs of one false positive and of one false negative.
    error_costs: FloatArray

    def fit(self, confidence: float | None, is_held_out: BoolArray, seed: int) -> tuple[GroupUnawareRule, FloatArray]:
        """Return the minimum-cost feasible rule, and the weight that it selects.

        With a `confidence`, the rows in `is_held_out` are excluded from the search, and test its guarantee.
        """
        if confidence is None:
            pareto_front = _find_pareto_front(self._search(seed, explore_front=False))
            feasible_weights = pareto_front.weights[pareto_front.violations <= 1e-12]
        else:
            pareto_front, feasible_weights = self._search_and_test(confidence, is_held_out, seed)
        if not len(feasible_weights):
            self._raise_infeasible(pareto_front.weights[0], confidence)
        return self._build_rule(feasible_weights[-1])

    def _take_rows(self, indices: IntArray) -> MemberWeightOptimizer:
        return replace(self, sample=self.sample.take(indices), member_scores=self.member_scores.take(indices, axis=1))

    def _find_max_rejected_score(self, scores: FloatArray) -> float:
        level = 1 - self.selection_rate
        if self.sample.weights is not None:
            return float(np.quantile(scores, level, weights=self.sample.weights, method="inverted_cdf"))
        index = max(round(len(scores) * level) - 1, 0)
        return float(np.partition(scores, index)[index])

    def _sum_selected(self, scores: FloatArray) -> FloatArray:
        return self.sample.sum_weights(scores > self._find_max_rejected_score(scores))

    def _build_rule(self, weights: FloatArray) -> tuple[GroupUnawareRule, FloatArray]:
        """Return the rule with rounded `weights` at `selection_rate`, and the (group, label) weight that it selects."""
        weights = np.round(weights, 4)
        weights[weights.argmax()] = round(1 - (weights.sum() - weights.max()), 4)
        scores = compute_weighted_score(weights.tolist(), self.member_scores)
        threshold = self._find_max_rejected_score(scores)
        if scores.max() > threshold:
            threshold = round_threshold(threshold, float(scores[scores > threshold].min()))
        return GroupUnawareRule(weights=weights.tolist(), threshold=threshold), self.sample.sum_weights(
            scores > threshold
        )

    def _evaluate_weights(self, weights: FloatArray) -> _Candidates:
        totals = self.sample.totals
        selected = np.array([self._sum_selected(vector @ self.member_scores) for vector in weights])
        costs = self.error_costs[0] * selected[..., 0] + self.error_costs[1] * (totals[:, 1] - selected[..., 1])
        # Tied scores can make the selection rate unreachable. Penalize that, or selecting fewer would close the gap.
        rate_errors = np.abs(selected.sum(axis=(1, 2)) / totals.sum() - self.selection_rate)
        penalties = rate_errors > 0.005 + 1 / len(self.sample.scores)
        return _Candidates(
            weights, self.requirements.compute_violation(compute_rates(selected, totals)) + penalties, costs.sum(axis=1)
        )

    def _search(self, seed: int, *, explore_front: bool) -> _Candidates:
        """Run an evolutionary search, and return every candidate that it evaluates.

        The parents are the Pareto front if `explore_front`, and otherwise the best by violation and then by cost.
        """
        rng, member_count, row_count = np.random.default_rng(seed), len(self.member_scores), len(self.sample.scores)
        if row_count > _MAX_SEARCH_ROWS:
            subsample = self._take_rows(np.sort(rng.choice(row_count, _MAX_SEARCH_ROWS, replace=False)))
            return self._evaluate_weights(_find_pareto_front(subsample._search(seed, explore_front=True)).weights)
        initial_weights = [
            np.full((1, member_count), 1 / member_count),
            np.eye(member_count)[:_POPULATION_SIZE],
            rng.dirichlet(np.full(member_count, 0.4), _POPULATION_SIZE),
        ]
        candidates = self._evaluate_weights(np.vstack(initial_weights))
        for step_size in track_progress(
            np.geomspace(0.3, 0.04, _GENERATION_COUNT), "Weighting the members", _GENERATION_COUNT
        ):
            if explore_front:
                parents = _find_pareto_front(candidates).weights
            else:
                order = np.lexsort((candidates.costs, np.maximum(candidates.violations, 0)))
                parents = candidates.weights[order[:_PARENT_COUNT]]
            noise = rng.dirichlet(np.full(member_count, 0.3), (2, _POPULATION_SIZE))
            selected: FloatArray = rng.choice(parents, _POPULATION_SIZE)
            mutation: FloatArray = noise[0] - noise[1]
            mutated: FloatArray = selected + float(step_size) * mutation
            children = np.maximum(mutated, 0)
            generation = self._evaluate_weights(children / children.sum(axis=1, keepdims=True))
            candidates = _Candidates(*map(np.concatenate, zip(candidates, generation, strict=True)))
        return candidates

    def _search_and_test(self, confidence: float, is_held_out: BoolArray, seed: int) -> tuple[_Candidates, FloatArray]:
        """Return the Pareto front on the search rows, and those of its weights that pass on the held-out rows.

        Testing in a fixed sequence, from the smallest gap until one fails, needs no correction (Learn then Test).
        """
        search_split, test_split = (self._take_rows(np.flatnonzero(mask)) for mask in (~is_held_out, is_held_out))
        is_populated = self.sample.row_counts > 0
        if not all(split.sample.row_counts[is_populated].all() for split in (search_split, test_split)):
            raise InputError(
                "a group-unaware policy's guarantee is tested on half of the rows, and some group has too few. "
                "Add rows, or use --confidence none."
            )
        pareto_front = _find_pareto_front(search_split._search(seed, explore_front=True))
        sequence = pareto_front.weights[
            np.unique(np.linspace(0, len(pareto_front.weights) - 1, _MAX_TESTED_CANDIDATES).astype(int))
        ]
        for index, weights in enumerate(sequence):
            rule, _ = self._build_rule(weights)
            if not test_split._is_rule_guaranteed(rule, 1 - confidence):
                return pareto_front, sequence[:index]
        return pareto_front, sequence

    def _is_rule_guaranteed(self, rule: GroupUnawareRule, alpha: float) -> bool:
        sample = self.sample.with_scores(compute_weighted_score(rule.weights, self.member_scores))
        selection_rate = sample.sum_weights(sample.scores > rule.threshold).sum() / sample.totals.sum()
        is_rate_close = bool(abs(selection_rate - self.selection_rate) < 0.05)
        return is_rate_close and is_guaranteed(sample, rule.threshold, self.requirements, alpha)

    def _raise_infeasible(self, best_weights: FloatArray, confidence: float | None) -> NoReturn:
        constraint, member_count = self.requirements.constraint, len(best_weights)
        baseline, best = (
            compute_rates(self._build_rule(weights)[1], self.sample.totals)
            for weights in (np.full(member_count, 1 / member_count), best_weights)
        )
        if self.requirements.ratio < 1:
            achieved = (
                f"a ratio of {constraint.compute_ratio(best):.3f}, against {constraint.compute_ratio(baseline):.3f}"
            )
        else:
            best_gap, baseline_gap = constraint.compute_gap(best), constraint.compute_gap(baseline)
            achieved = f"a gap of {100 * best_gap:.1f} points, against {100 * baseline_gap:.1f}"
        advice, group_sizes = "Relax the limit, or add more diverse members.", self.sample.row_counts.sum(axis=1)
        if member_count == 1:
            advice = "One member leaves nothing to weight: add members, or remove --blind."
        elif group_sizes.min() < _SMALL_GROUP_FRACTION * group_sizes.sum():
            name, size = (
                format_group_name(self.sample.groups[group_sizes.argmin()]),
                pluralize(int(group_sizes.min()), "row"),
            )
            advice += f" Every group constrains the search, even {name} ({size}): consider fitting without its rows."
        level = ""
        if confidence is not None:
            level = f" with {100 * confidence:g}% confidence"
            advice += " --confidence none requires the tolerance on the fitting rows only."
        raise InputError(
            f"no weighting of the members was found that selects {self.selection_rate:.1%} of the rows and meets the "
            f"requirements{level}, so no policy was made. The nearest has {achieved} with equal weights. {advice}"
        )


def _find_pareto_front(candidates: _Candidates) -> _Candidates:
    """Return the candidates that none dominates in both violation and cost, by ascending violation."""
    order = np.lexsort((candidates.costs, candidates.violations))
    costs = candidates.costs[order]
    indices = order[costs < np.minimum.accumulate(np.append(np.inf, costs))[:-1]]
    return _Candidates(*(array[indices] for array in candidates))
