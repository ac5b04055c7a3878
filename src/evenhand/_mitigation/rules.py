"""The rules that stored policies apply to rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NoReturn

import numpy as np

from evenhand._data.groups import Grouping, factorise_groups, intersect_factors, normalize_group
from evenhand._data.rows import Rows
from evenhand._data.scored_rows import compute_majority_vote
from evenhand._data.scores import average_members
from evenhand._data.values import normalize_exact_key
from evenhand._measures.models import Decisions, ModelOutput, SetRule
from evenhand._schema.policy import GroupUnawareRule, Rule, Step
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray
from evenhand._utils.exceptions import InputError, format_list, quote_value
from evenhand._utils.text import format_group_name, format_grouping_name, pluralize


@dataclass(frozen=True)
class _GroupRules:
    """One rule per group, and the lookup of each row's rule."""

    # The policy's group columns, under the names that they have in the rows.
    by: Grouping
    rules: Sequence[Any]
    # Whether a group with no rule gets the default rule, instead of raising an error.
    allow_unseen: bool

    def find_rule_indices(self, rows: Rows) -> IntArray:
        """Return each row's index in `rules`, or len(rules) if its group has no rule."""
        codes, groups = rows.get_group_codes(self.by)
        known_groups = [rule.group for rule in self.rules]
        index_by_group = {normalize_group(group): index for index, group in enumerate(known_groups)}
        if len(index_by_group) < len(known_groups):
            # A stored policy may distinguish spellings that `normalize_group` merges.
            index_by_group = {tuple(map(normalize_exact_key, group)): index for index, group in enumerate(known_groups)}
            factors = {
                name: factorise_groups(rows.groups[name], rows.bins.get(name), normalize_exact_key) for name in self.by
            }
            codes, groups = intersect_factors(factors, len(rows))
        for code, group in enumerate(groups):
            if group not in index_by_group and not self.allow_unseen:
                _raise_unseen_group(
                    rows, self.by, known_groups, np.flatnonzero(codes == code), is_missing=None in group
                )
        return np.array([index_by_group.get(group, len(known_groups)) for group in groups])[codes]

    def count_unseen_rows(self, rows: Rows) -> int:
        return int((self.find_rule_indices(rows) == len(self.rules)).sum())


class DecisionRule(ABC):
    """A binary decision rule, which may be randomized."""

    @abstractmethod
    def compute_probabilities(
        self, member_scores: FloatArray, rows: Rows, model_decisions: IntArray | None
    ) -> FloatArray:
        """Compute each row's probability of a positive decision. The arrays have shape (n_members, n_rows)."""

    def count_unseen_rows(self, rows: Rows) -> int:
        """Count the rows whose group has no rule."""
        return 0

    def apply(self, output: ModelOutput) -> Sequence[Decisions]:
        """Return both decisions for every row, each weighted by its probability."""
        probabilities = self.compute_probabilities(output.members.scores, output.rows, output.members.model_decisions)
        negative = np.zeros((1, len(probabilities)), dtype=np.uint8)
        return [Decisions(negative, 1 - probabilities), Decisions(negative + 1, probabilities)]


@dataclass(frozen=True)
class GroupThresholds(_GroupRules, DecisionRule):
    """Group-specific thresholds. A group with no rule gets the unmitigated model's decisions."""

    default_threshold: float

    def compute_probabilities(
        self, member_scores: FloatArray, rows: Rows, model_decisions: IntArray | None
    ) -> FloatArray:
        default_rule = Rule(group=[], chance=0, steps=[Step(above=self.default_threshold, chance=1)])
        rule_indices = self.find_rule_indices(rows)
        probabilities = apply_step_rules([*self.rules, default_rule], rule_indices, average_members(member_scores))
        if model_decisions is None:
            return probabilities
        return np.where(rule_indices == len(self.rules), compute_majority_vote(model_decisions), probabilities)


@dataclass(frozen=True)
class WeightedMembers(DecisionRule):
    """The group-unaware rule: one threshold on a weighted mean of the members' scores."""

    rule: GroupUnawareRule

    def compute_probabilities(
        self, member_scores: FloatArray, rows: Rows, model_decisions: IntArray | None
    ) -> FloatArray:
        return 1.0 * (compute_weighted_score(self.rule.weights, member_scores) > self.rule.threshold)


@dataclass(frozen=True)
class ModelDecisions(DecisionRule):
    """The decisions of the unmodified model: by `threshold` or, if that is None, those that the model provides."""

    threshold: float | None

    def compute_probabilities(
        self, member_scores: FloatArray, rows: Rows, model_decisions: IntArray | None
    ) -> FloatArray:
        if self.threshold is not None:
            return 1.0 * (average_members(member_scores) > self.threshold)
        if model_decisions is None:
            raise InputError("this policy returns the model's own decisions. Give them with --decisions.")
        return 1.0 * compute_majority_vote(model_decisions)


class GroupSets(_GroupRules, SetRule):
    """Group-specific nonconformity thresholds for prediction sets. A group with no rule gets every class."""

    def get_thresholds(self, rows: Rows) -> FloatArray:
        """Return the thresholds of each row's group, as (n_rows, n_labels). A missing threshold is infinite."""
        table = np.array([*(rule.cuts for rule in self.rules), [None] * len(self.rules[0].cuts)], dtype=float)
        return np.where(np.isnan(table), np.inf, table)[self.find_rule_indices(rows)]

    def compute_coverage_and_size(self, output: ModelOutput) -> tuple[BoolArray, FloatArray]:
        return output.members.compute_coverage_and_size(self.get_thresholds(output.rows))


def compute_weighted_score(weights: Sequence[float], member_scores: FloatArray) -> FloatArray:
    """Sum the weighted scores member by member, so that a row's rounding does not depend on its batch."""
    total = np.zeros(member_scores.shape[1])
    for weight, scores in zip(weights, member_scores, strict=True):
        if weight:
            total += np.float64(weight) * scores
    return total


def _raise_unseen_group(
    rows: Rows, by: Grouping, known_groups: Sequence[Sequence[str]], indices: IntArray, *, is_missing: bool
) -> NoReturn:
    location = f"{pluralize(len(indices), 'row')}, first in row {indices[0] + 1:,}"
    if is_missing:
        raise InputError(f"{format_grouping_name(by)} is empty in {location}. A policy needs each person's group.")
    name = format_group_name([str(rows.groups[column][int(indices[0])]) for column in by])
    raise InputError(
        f"the policy has no rule for the group {quote_value(name)} ({location}). It was fitted on "
        f"{format_list(map(format_group_name, known_groups))}. Fit on coarser groups, or give those rows the model's "
        "own decision with apply --unseen default."
    )


def apply_step_rules(rules: Sequence[Rule], rule_indices: IntArray, scores: FloatArray) -> FloatArray:
    """Compute each row's probability of a positive decision, under its entry of `rules`."""
    probabilities = np.array([rule.chance for rule in rules])[rule_indices]
    for steps in zip_longest(*(rule.steps for rule in rules)):
        table = np.array([(step.above, step.chance) if step else (np.inf, 0) for step in steps])
        probabilities = np.where(scores > table[rule_indices, 0], table[rule_indices, 1], probabilities)
    return probabilities
