"""Describe a policy's effect on the audited rows, for the "repair" (mitigation) or "sets" key of an audit."""

from collections.abc import Sequence
from typing import Any

from evenhand._analysis.benefits import build_change_rows
from evenhand._analysis.descriptive_tables import GapRowBuilder
from evenhand._analysis.disparity import DisparityTest
from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.evaluation import Evaluation
from evenhand._analysis.group_comparisons import list_constraint_comparisons
from evenhand._data.scored_rows import ScoredRows
from evenhand._measures.classification import FALSE_POSITIVE_RATE, SELECTION_RATE, TRUE_POSITIVE_RATE
from evenhand._measures.models import ENSEMBLE, Model
from evenhand._mitigation.policy import DecisionPolicy, Policy
from evenhand._mitigation.policy_text import LEGAL_CAUTION
from evenhand._mitigation.side_effects import describe_new_harm
from evenhand._mitigation.trade_off import compute_trade_off
from evenhand._schema.options import AuditOptions
from evenhand._schema.policy import GroupOutcome, PolicyRecord
from evenhand._schema.tables import GapRow

# A group's rate is excluded from the warnings about harm if it has fewer rows.
_MIN_ROWS = 10


def find_policy_grouping(policy: Policy, evaluation: Evaluation) -> GroupEstimates | None:
    """Return the estimates of the grouping that `policy` was fitted for. A group-unaware policy's rows may lack it."""
    columns = set(policy._find_group_columns(evaluation.head))
    return next((estimates for estimates in evaluation.estimates.by_grouping if set(estimates.by) == columns), None)


def describe_policy(
    policy: Policy,
    evaluation: Evaluation,
    validation_rows: ScoredRows | None,
    options: AuditOptions,
    tests_before: Sequence[DisparityTest],
) -> dict[str, Any]:
    """Return an audit's `sets` or its `repair`: the policy and, if it makes decisions, what it changes."""
    record, text, estimates = policy._record, policy._text, evaluation.estimates
    policy_estimates = find_policy_grouping(policy, evaluation)
    description = {
        "policy": record.to_document(),
        "by": list(record.by if policy_estimates is None else policy_estimates.by),
        "aim": text.goal,
        "rules": [{"group": group, "rule": rule} for group, rule in text.rules],
        "warnings": text.warnings,
        "cautions": text.cautions,
    }
    if not isinstance(policy, DecisionPolicy):
        return {"sets": description}
    record, model = policy._record, estimates.overall.plan.models[-1]
    layout = estimates.overall.layout
    favourable = layout.favourable if layout.is_favourable_specified else None
    outcomes = _build_group_outcomes(policy_estimates, model) if policy_estimates else []
    if harm := describe_new_harm(record, outcomes, favourable):
        description["warnings"] = [*text.warnings, f"On the audited rows, {harm}."]
    effects = description | {
        "tests_before": [test.to_row() for test in tests_before],
        "cautions": [*text.cautions, *([LEGAL_CAUTION] if policy.by else [])],
        "gaps": _build_gap_rows(record, policy_estimates, model, options.alpha) if policy_estimates else [],
        "changes": [
            row for group_estimates in estimates.all for row in build_change_rows(group_estimates, model, options.alpha)
        ],
        "trade_off": []
        if validation_rows is None
        else list(compute_trade_off(policy, validation_rows, evaluation.head)),
    }
    return {"repair": effects}


def _build_group_outcomes(policy_estimates: GroupEstimates, policy: Model) -> list[GroupOutcome]:
    def get_rates(model: Model, group: int) -> list[float | None]:
        measures = (FALSE_POSITIVE_RATE, TRUE_POSITIVE_RATE, SELECTION_RATE)
        estimates = [policy_estimates.estimate(measure, model, 1) for measure in measures]
        return [
            float(estimate.estimate.value[group]) if estimate.n[group] >= _MIN_ROWS else None for estimate in estimates
        ]

    return [
        GroupOutcome(
            group=[value or "" for value in policy_estimates.names[group]],
            before=get_rates(ENSEMBLE, group),
            after=get_rates(policy, group),
        )
        for group in policy_estimates.compared
    ]


def _build_gap_rows(
    record: PolicyRecord, policy_estimates: GroupEstimates, policy: Model, alpha: float
) -> list[GapRow]:
    """Return the constrained gap before and after the policy. If several rates qualify, use the lowest ratio."""
    comparisons = [
        comparison
        for comparison in list_constraint_comparisons(policy_estimates, record)
        if policy_estimates.is_applicable(comparison.measure)
    ]
    if not comparisons or len(policy_estimates.compared) < 2:
        return []
    candidates = [
        [
            GapRowBuilder(policy_estimates, comparison.measure, model, 1).build_extreme_row(
                comparison.form, alpha, comparison.check
            )
            for model in (ENSEMBLE, policy)
        ]
        for comparison in comparisons
    ]
    return min(candidates, key=lambda rows: rows[1]["estimate"] or 0)
