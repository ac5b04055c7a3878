"""The accuracy and gap of a policy and its alternatives, each fitted on validation rows and evaluated on test rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from evenhand._data.groups import normalize_group
from evenhand._data.scored_rows import ScoredRows
from evenhand._mitigation.member_weights import (
    compute_fairness_weights,
    sample_dirichlet_weights,
    sum_weighted_selections,
)
from evenhand._mitigation.policy import DecisionPolicy
from evenhand._mitigation.requirements import Requirements
from evenhand._mitigation.rules import apply_step_rules, compute_weighted_score
from evenhand._mitigation.sample import Sample, compute_accuracy, compute_rates
from evenhand._mitigation.threshold_optimizer import ThresholdOptimizer
from evenhand._schema.policy import Rule
from evenhand._schema.tables import TradeOffRow
from evenhand._utils.arrays import FloatArray, to_json_number, to_json_numbers
from evenhand._utils.exceptions import InputError
from evenhand._utils.progress import track_progress

_CURVE_POINT_COUNT = 9
_MAX_POST_PROCESSED_MEMBERS = 30
# The fixed tolerance of Schweighofer et al. (2025).
_FIXED_TOLERANCE = 0.05


def compute_trade_off(policy: DecisionPolicy, validation: ScoredRows, test: ScoredRows) -> Iterator[TradeOffRow]:
    """Yield one row for the ensemble, for `policy`, and for each alternative mitigation."""
    comparison = _MethodComparison(policy, validation, test)
    yield from comparison.evaluate_ensemble_methods()
    if policy._record.members > 1:
        yield from comparison.evaluate_in_sample_policies()
        yield from comparison.evaluate_members()
        # Weighted members use the model's threshold, and a model that provides decisions has none.
        if test.ensemble.decisions is None:
            yield from comparison.evaluate_weightings(test.ensemble.effective_threshold)


class _MethodComparison:
    """Fits methods on the validation rows, under a policy's requirements, and evaluates them on the test rows."""

    def __init__(self, policy: DecisionPolicy, validation: ScoredRows, test: ScoredRows) -> None:
        self.record = policy._record
        self.requirements = Requirements.from_record(self.record)
        aligned_validation, aligned_test = policy._align(validation), policy._align(test)
        self.validation, self.validation_scores = Sample.from_scored_rows(
            aligned_validation, policy._find_group_columns(validation)
        )
        self.test, self.test_scores = Sample.from_scored_rows(aligned_test, policy._find_group_columns(test))
        known_groups = {normalize_group(entry.group) for entry in self.record.rules or self.record.fit.groups}
        validation_groups, test_groups = (
            set(map(normalize_group, sample.groups)) for sample in (self.validation, self.test)
        )
        if validation_groups != known_groups or not test_groups <= known_groups:
            raise InputError(
                "validation does not have the policy's groups. Give the rows that the policy was fitted on."
            )
        self.validation_selected = self.validation.sum_model_selections(aligned_validation, include_members=True)
        self.test_selected = self.test.sum_model_selections(aligned_test, include_members=True)
        self.optimizer = self._build_optimizer(self.validation)

    def evaluate_ensemble_methods(self) -> Iterator[TradeOffRow]:
        """Evaluate the ensemble, the policy, post-processing at a range of tolerances, and one common threshold."""
        record, requirements, test = self.record, self.requirements, self.test
        yield self._build_row("ensemble", self.test_selected[0])
        if record.keeps_model:
            selected = self.test_selected[0]
        elif record.blind is None:
            selected = self._apply_rules(record.rules, test.scores)
        else:
            scores = compute_weighted_score(record.blind.weights, self.test_scores)
            selected = test.sum_weights(scores > record.blind.threshold)
        yield self._build_row("policy", selected, record.tolerance)

        optimizer = self.optimizer
        program = optimizer.in_sample_program
        unconstrained = program.solve(Requirements(requirements.constraint, 1))
        selected = self.validation_selected[0] if unconstrained is None else program.sum_selected(unconstrained)
        max_tolerance = max(float(self._compute_gaps(selected, self.validation)), requirements.tolerance)
        for tolerance in np.union1d(np.linspace(0, max_tolerance, _CURVE_POINT_COUNT), [requirements.tolerance]):
            point_requirements = replace(requirements, tolerance=float(tolerance), ratio=1)
            yield from self._post_process("post_processed_ensemble", optimizer, point_requirements, test.scores)
        threshold, _ = optimizer.find_best_single_threshold(requirements)
        yield self._build_row("single_threshold", test.sum_weights(test.scores > threshold), record.tolerance)

    def evaluate_in_sample_policies(self) -> Iterator[TradeOffRow]:
        """Evaluate post-processing at the members' mean gap and at 0.05, with no other requirement and no guarantee."""
        members_gap = float(self._compute_gaps(self.validation_selected[1:], self.validation).mean())
        for method, tolerance in {"at_members_gap": members_gap, "at_fixed_tolerance": _FIXED_TOLERANCE}.items():
            mixtures = self.optimizer.solve(Requirements(self.requirements.constraint, tolerance), None)
            if mixtures is not None:
                rules = self.optimizer.build_rules(mixtures, None)
                yield self._build_row(method, self._apply_rules(rules, self.test.scores), tolerance)

    def evaluate_members(self) -> Iterator[TradeOffRow]:
        """Evaluate each member alone, without and with post-processing."""
        for selected in self.test_selected[1:]:
            yield self._build_row("member", selected)
        member_count = min(self.record.members, _MAX_POST_PROCESSED_MEMBERS)
        for index in track_progress(range(member_count), "Post-processing the members", member_count):
            optimizer = self._build_optimizer(self.validation.with_scores(self.validation_scores[index]))
            scores = self.test_scores[index].astype(np.float64)
            yield from self._post_process("post_processed_member", optimizer, self.requirements, scores)

    def evaluate_weightings(self, threshold: float) -> Iterator[TradeOffRow]:
        """Evaluate random weightings of the members, the best of those, and the best weighting by member gaps."""
        member_count = self.record.members
        select_validation = partial(
            sum_weighted_selections, member_scores=self.validation_scores, sample=self.validation, threshold=threshold
        )
        select_test = partial(
            sum_weighted_selections, member_scores=self.test_scores, sample=self.test, threshold=threshold
        )
        weightings = sample_dirichlet_weights(member_count, self.record.seed)
        validation_selected, test_selected = select_validation(weightings), select_test(weightings)
        index = self._find_best_index(validation_selected)
        yield {**self._build_row("best_weights", test_selected[index]), "weights": to_json_numbers(weightings[index])}

        weightings = compute_fairness_weights(self._compute_gaps(validation_selected[:member_count], self.validation))
        index = self._find_best_index(select_validation(weightings))
        row = self._build_row("fairness_weights", select_test(weightings[[index]]))
        yield {**row, "weights": to_json_numbers(weightings[index])}

        gaps = to_json_numbers(self._compute_gaps(test_selected[member_count:], self.test))
        accuracies = to_json_numbers(compute_accuracy(test_selected[member_count:], self.test.totals))
        for gap, accuracy in zip(gaps, accuracies, strict=True):
            yield {"method": "random_weights", "tolerance": None, "gap": gap, "accuracy": accuracy}

    def _compute_gaps(self, selected: FloatArray, sample: Sample) -> FloatArray:
        return self.requirements.constraint.compute_gap(compute_rates(selected, sample.totals))

    def _build_row(self, method: str, selected: FloatArray, tolerance: float | None = None) -> TradeOffRow:
        return {
            "method": method,
            "tolerance": tolerance,
            "gap": to_json_number(self._compute_gaps(selected, self.test).mean()),
            "accuracy": to_json_number(compute_accuracy(selected, self.test.totals).mean()),
            "selected": to_json_number(selected.sum(axis=(-2, -1)).mean() / self.test.totals.sum()),
        }

    def _find_best_index(self, selected: FloatArray) -> int:
        """Return the most accurate feasible candidate on the validation rows or, if there is none, the nearest."""
        totals = self.validation.totals
        violations = np.maximum(self.requirements.compute_violation(compute_rates(selected, totals)), 0)
        return int(np.lexsort((-compute_accuracy(selected, totals), violations))[0])

    def _apply_rules(self, rules: list[Rule], test_scores: FloatArray) -> FloatArray:
        """Return the expected (group, label) weight of the test rows that `rules` select."""
        rule_by_group = {normalize_group(rule.group): rule for rule in rules}
        ordered_rules = [rule_by_group[normalize_group(group)] for group in self.test.groups]
        return self.test.sum_weights(apply_step_rules(ordered_rules, self.test.group_codes, test_scores))

    def _build_optimizer(self, sample: Sample) -> ThresholdOptimizer:
        record = self.record
        return ThresholdOptimizer(sample, record.objective, record.costs, record.randomise or record.blind is not None)

    def _post_process(
        self, method: str, optimizer: ThresholdOptimizer, requirements: Requirements, test_scores: FloatArray
    ) -> Iterator[TradeOffRow]:
        """Yield the row of the optimal group thresholds, unless `requirements` are infeasible."""
        mixtures = optimizer.solve(requirements, self.record.confidence)
        if mixtures is not None:
            selected = self._apply_rules(optimizer.build_rules(mixtures, self.record.confidence), test_scores)
            yield self._build_row(method, selected, requirements.tolerance if requirements.ratio == 1 else None)
