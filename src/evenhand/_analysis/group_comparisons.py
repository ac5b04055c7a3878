"""Selects the checks that an analysis tests, with their estimates and pairs of groups."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.missing_data import WorstCase
from evenhand._analysis.strata import StandardisedEstimates
from evenhand._analysis.verdicts import get_check_direction, get_pair_limits
from evenhand._measures.base import MIN_CLUSTERS, Direction, GapForm, MeasureEstimate, MeasureSpec
from evenhand._measures.classification import ERROR_DIRECTION_BY_RATE, FAVOURABLE_RATE, SELECTION_RATE
from evenhand._measures.counterfactual import ANSWER_SHIFT, FLIP_RATE
from evenhand._measures.deferral import REFERRED
from evenhand._measures.models import ENSEMBLE, MEMBERS, Model
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._measures.tasks import MEASURES
from evenhand._measures.uncertainty import EPISTEMIC
from evenhand._mitigation.constraints import CONSTRAINTS
from evenhand._schema.check import Check, get_gap_form, get_measure_name
from evenhand._schema.options import BENEFIT_TOLERANCE, AuditOptions
from evenhand._schema.policy import PolicyRecord
from evenhand._schema.tables import GroupNames
from evenhand._stats.intervals import PointEstimate
from evenhand._stats.pairs import enumerate_pairs
from evenhand._utils.arrays import FloatArray, IntArray

# A decision whose rate in some group is below `_RARE_RATE` is also tested by ratio, as its differences are all small.
_RARE_RATE, _RARE_RATIO_LIMIT = 0.1, 0.5
# Each rate's complement, 1 - rate, if the favourable class is the negative one.
_COMPLEMENTS = {
    "selection_rate": "favourable_rate",
    "true_positive_rate": "false_negative_rate",
    "false_positive_rate": "specificity",
}


@dataclass
class GroupComparison:
    """One check on the groups of one grouping. It gives a row of the table of tests for each group.

    Attributes:
        finding: The code of the finding that summarizes its rows.
        check: The measure's name and the tolerance.
        estimates: The grouping's estimates.
        measure: The measure that is tested.
        target: The class index of a per-class measure.
        model: The model whose values are compared.
        baseline: If set, the gains of `model` over this model are compared.
        required: Whether its verdicts must be "within" for the result to pass with `fail_on="inconclusive"`.
        is_rare_decision: Whether it is the ratio of a rare decision, which has no better direction.
        direction: If set, overrides the measure's better direction.
        stratum: The stratum that it is restricted to.
        periods: The periods that it is restricted to.
    """

    finding: str
    check: Check
    estimates: GroupEstimates
    measure: MeasureSpec
    target: int | None = None
    model: Model = ENSEMBLE
    baseline: Model | None = None
    required: bool = True
    is_rare_decision: bool = False
    direction: Direction | None = None
    stratum: GroupNames | None = None
    periods: list[str] | None = None

    @property
    def form(self) -> GapForm:
        return get_gap_form(self.check)

    @property
    def name(self) -> str:
        """The measure's name in tables."""
        return self.measure.name if self.baseline is None else f"benefit:{self.measure.name}"

    @property
    def class_name(self) -> str | None:
        if self.is_rare_decision and self.target is not None:
            return str(self.estimates.classes[self.target])
        return self.estimates.get_class_name(self.target)

    @property
    def better_direction(self) -> Direction | None:
        if self.is_rare_decision:
            return None
        return self.direction or get_check_direction(self.check, self.measure, self.target, self.estimates.layout)

    @property
    def is_favourable_error(self) -> bool:
        """Whether it is a test of an error that gives a person the favourable decision."""
        layout, incorrect_decision = self.estimates.layout, ERROR_DIRECTION_BY_RATE.get(self.measure.name)
        if self.finding == "subgroup" or self.baseline is not None or incorrect_decision is None:
            return False
        return layout.is_favourable_specified and (incorrect_decision == 1) == (self.target == layout.favourable)

    def without_strata(self) -> GroupComparison:
        return (
            self
            if self.estimates.unstratified is self.estimates
            else replace(self, estimates=self.estimates.unstratified)
        )

    @cached_property
    def estimate(self) -> MeasureEstimate:
        """Each group's estimate, with any reason that restricts its verdict."""
        estimates, group_count = self.estimates, len(self.estimates)
        # The deferral rate is accumulated separately from the plan's measures, and needs no labels.
        if self.measure is not REFERRED and not estimates.is_applicable(self.measure):
            undefined = PointEstimate(np.full(group_count, np.nan))
            reason = Reason(ReasonCode.NO_LABELS)
            return MeasureEstimate(undefined, np.empty(0), np.zeros(group_count), [reason] * group_count)
        if self.baseline is not None:
            return estimates.estimate_gain(self.measure, self.target, self.model, self.baseline)
        estimate = estimates.estimate(self.measure, self.model, self.target)
        if self.form != "ratio" or not estimate.member_values.size:
            return estimate
        means = estimate.member_values.mean(axis=(1, 2))
        if not (means < 0).any():
            return estimate
        return estimate.with_reasons(Reason(ReasonCode.NEGATIVE_MEAN) if mean < 0 else None for mean in means)

    def compute_worst_case(self, i: IntArray, j: IntArray) -> WorstCase:
        """Return how far differentially missing rows could move the values of the pairs (i, j)."""
        return self.estimates.compute_worst_case(self.measure, self.model, self.target, i, j, self.baseline)

    def list_pairs(self, groups: IntArray) -> tuple[IntArray, IntArray]:
        """Return the pairs among `groups` that the check covers. The reference is second, as limits are directed."""
        reference, groups = self.estimates.reference, groups.astype(np.intp)
        if self.check.against == "reference":
            others = groups[(groups != reference) & (reference in groups)]
            return others, np.full(len(others), reference)
        return self.put_reference_second(*enumerate_pairs(groups))

    def get_pair_limits(self, j: IntArray) -> FloatArray:
        """Return the tolerance limits of the pairs whose second groups are `j`, of shape (2, pair)."""
        return get_pair_limits(self.check, self.better_direction, j == self.estimates.reference)

    def put_reference_second(self, i: IntArray, j: IntArray) -> tuple[IntArray, IntArray]:
        reference = self.estimates.reference
        return np.where(i == reference, j, i), np.where(i == reference, i, j)

    @cached_property
    def groups(self) -> IntArray:
        """The compared groups whose intervals can show `exceeds`."""
        groups = self.estimate.exceedable_groups
        return groups[~self.estimates.excluded[groups]]

    @property
    def pairs(self) -> tuple[IntArray, IntArray]:
        """The pairs of `groups` that the check covers."""
        return self.list_pairs(self.groups)

    @property
    def pair_count(self) -> int:
        return len(self.pairs[0]) if self.check.against == "reference" else math.comb(len(self.groups), 2)


def count_family(comparisons: Sequence[GroupComparison]) -> int:
    """Return the size of the Bonferroni family: every candidate pair, not only those that become rows."""
    return sum(comparison.pair_count for comparison in comparisons)


def get_deciding_model(estimates: GroupEstimates, measure: MeasureSpec) -> Model:
    """Return the model to test: the policy if it has a value of `measure`, or else the ensemble."""
    return [model for model in estimates.list_models(measure) if model.averaged][-1]


def has_sampled_decisions(estimates: GroupEstimates) -> bool:
    """Return whether rows are paired and members are 0/1 samples, so that a pair can differ by sampling noise."""
    return bool(estimates.layout.paired_by) and estimates.layout.member_count > 1 and estimates.has_only_votes


def find_rare_decisions(estimates: GroupEstimates, model: Model) -> set[int]:
    """Without a favourable class, return the classes whose selection rate is below `_RARE_RATE` in some group.

    Groups of under `MIN_CLUSTERS` rows are ignored, as the presence of the test would reveal their decisions.
    """
    estimates = estimates.unstratified
    if estimates.layout.is_favourable_specified or not estimates.is_applicable(SELECTION_RATE):
        return set()
    rare_classes, is_counted = set(), ~estimates.excluded & (estimates.group_sizes >= MIN_CLUSTERS)
    for class_index in range(estimates.layout.class_count):
        rates = estimates.estimate(SELECTION_RATE, model, class_index).estimate.value[is_counted]
        if (rates < _RARE_RATE).any() and (rates > 0).any():
            rare_classes.add(class_index)
    return rare_classes


def list_decision_comparisons(
    estimates: GroupEstimates,
    options: AuditOptions,
    *,
    model: Model | None = None,
    rare_classes: set[int] | None = None,
    is_audit: bool = False,
) -> list[GroupComparison]:
    """List the user's checks or, without any, the default tests of decisions, in the order of the table.

    Args:
        estimates: One grouping's estimates.
        options: The checks and default tolerances.
        model: The model to test. Default: the policy, or else the ensemble.
        rare_classes: The decisions whose ratio is tested. Default: those of `find_rare_decisions`.
        is_audit: Whether the tests may depend on whether the members differ. They may not in other analyses, where
            every model or period must get the same tests.
    """
    if options.checks:
        return list(_list_user_checks(estimates, options, model))
    return [
        *_list_default_checks(estimates, options, model, rare_classes),
        *_list_pair_checks(estimates, options, is_audit),
    ]


def _list_user_checks(
    estimates: GroupEstimates, options: AuditOptions, model: Model | None
) -> Iterator[GroupComparison]:
    measures = {measure.name: measure for measure in estimates.plan.measures}
    for check in options.resolve_checks():
        measure = measures.get(get_measure_name(check))
        if measure is None or not estimates.is_requested(measure):
            continue
        if measure.requires_pairs:
            yield GroupComparison("check", replace(check, against="reference"), estimates.unstratified, measure)
        elif model is None or measure.applies_to(model):
            tested_model = model or get_deciding_model(estimates, measure)
            for target in estimates.list_target_classes(measure):
                yield GroupComparison("check", check, estimates, measure, target, tested_model)


def _list_default_checks(
    estimates: GroupEstimates, options: AuditOptions, model: Model | None, rare_classes: set[int] | None
) -> Iterator[GroupComparison]:
    def compare(measure: MeasureSpec, check: Check, target: int | None = None) -> GroupComparison:
        tested_model = model or get_deciding_model(estimates, measure)
        finding = "decision_gap" if tested_model is ENSEMBLE else "policy_gap"
        return GroupComparison(finding, check, estimates, measure, target, tested_model)

    if estimates.is_applicable(FAVOURABLE_RATE):
        ratio = compare(FAVOURABLE_RATE, options.build_default_check(FAVOURABLE_RATE.name, "ratio"))
        yield replace(ratio, required=estimates.layout.is_favourable_specified)
    if estimates.is_applicable(SELECTION_RATE):
        rare = compare(SELECTION_RATE, Check(SELECTION_RATE.name, ratio=_RARE_RATIO_LIMIT, against=options.against))
        rare_classes = find_rare_decisions(estimates, rare.model) if rare_classes is None else rare_classes
        yield from (replace(rare, target=target, is_rare_decision=True) for target in sorted(rare_classes))
    for measure in filter(estimates.is_requested, estimates.plan.task.default_decision_measures):
        check = options.build_default_check(measure.name, measure.tested_forms[0])
        yield from (compare(measure, check, target) for target in estimates.list_target_classes(measure))
        if measure.negative_weight_statistic is not None and "ratio" in estimates.get_forms(measure):
            yield compare(measure, options.build_default_check(measure.name, "ratio"))
    for measure in estimates.plan.measures:
        if (
            model is None
            and measure.requires_sets
            and "difference" in measure.tested_forms
            and estimates.is_requested(measure)
        ):
            yield compare(measure, options.build_default_check(measure.name, "difference"))


def _list_pair_checks(estimates: GroupEstimates, options: AuditOptions, is_audit: bool) -> Iterator[GroupComparison]:
    if estimates.by in estimates.layout.paired_by:
        is_deterministic = is_audit and not estimates.has_distinct_members
        is_sampled = has_sampled_decisions(estimates) and estimates.is_applicable(ANSWER_SHIFT) and not is_deterministic
        measure = ANSWER_SHIFT if is_sampled else FLIP_RATE
        check = replace(options.build_default_check(measure.name, "difference"), against="reference")
        yield GroupComparison("pair_gap", check, estimates.unstratified, measure)


def list_uncertainty_comparisons(estimates: GroupEstimates, options: AuditOptions) -> Iterator[GroupComparison]:
    """List the default tests of uncertainty. With few members, the epistemic ratio is seldom "within"."""
    measures = [EPISTEMIC] if estimates.has_only_votes else estimates.plan.task.default_uncertainty_measures
    for measure in filter(estimates.is_applicable, () if options.checks else measures):
        check = options.build_default_check(measure.name, "ratio")
        yield GroupComparison("uncertainty_gap", check, estimates, measure, required=measure.name != EPISTEMIC.name)


def _list_benefit_comparisons(estimates: GroupEstimates, options: AuditOptions) -> Iterator[GroupComparison]:
    """List the tests of gains from ensembling.

    They are `required` only with a non-default `benefit_tolerance`: the default is too small for a "within" verdict.
    """
    required = options.benefit_tolerance != BENEFIT_TOLERANCE
    for measure in filter(
        estimates.is_requested, () if options.checks else estimates.plan.task.default_decision_measures
    ):
        if measure.reports_benefit and MEMBERS in estimates.list_models(measure):
            check = estimates.build_benefit_check(measure, options)
            for target in estimates.list_target_classes(measure):
                yield GroupComparison("benefit_gap", check, estimates, measure, target, ENSEMBLE, MEMBERS, required)


def _list_referral_comparisons(
    estimates: GroupEstimates, options: AuditOptions, comparisons: Sequence[GroupComparison]
) -> Iterator[GroupComparison]:
    """List the test of the deferral rate, and the required tests of decisions among the rows not deferred."""
    if (model := estimates.plan.referral_model) is None:
        return
    check = options.build_default_check(REFERRED.name, "difference")
    yield GroupComparison("referral_gap", check, estimates, REFERRED, None, model)
    for comparison in comparisons:
        if comparison.measure.uses_decisions_only and comparison.required:
            yield replace(comparison, finding="referral_gap", model=model)


def list_constraint_comparisons(estimates: GroupEstimates, policy: PolicyRecord) -> list[GroupComparison]:
    """List the tests of the constraint that `policy` was fitted for, on estimates of its own grouping."""
    measures = [MEASURES[CONSTRAINTS[policy.constraint].measure]]
    if policy.ratio is not None:
        measures = list(measures[0].base_measures or measures)
        if policy.favourable_class == 0:
            measures = [MEASURES[_COMPLEMENTS[measure.name]] for measure in measures]
    return [
        GroupComparison(
            "policy_gap",
            Check(measure.name, difference=policy.tolerance, ratio=policy.ratio, against="any", name=policy.constraint),
            estimates,
            measure,
            estimates.list_target_classes(measure)[0],
            get_deciding_model(estimates, measure),
        )
        for measure in measures
    ]


def split_combined_measures(comparisons: Sequence[GroupComparison]) -> list[GroupComparison]:
    """Replace a measure that exists only between two groups, such as equalized odds, with its base measures."""
    return [
        replace(comparison, measure=part)
        for comparison in comparisons
        for part in (comparison.measure.base_measures if comparison.measure.gap_form else [comparison.measure])
    ]


def split_by_stratum(comparisons: Sequence[GroupComparison]) -> Iterator[GroupComparison]:
    """Yield each standardised comparison within each of its strata. These rows are not required."""
    for comparison in comparisons:
        if isinstance(comparison.estimates, StandardisedEstimates) and comparison.baseline is None:
            for stratum, estimates in comparison.estimates.by_stratum:
                if estimates.reference >= 0 or comparison.check.against != "reference":
                    yield replace(comparison, estimates=estimates, stratum=stratum, required=False)


def list_audit_comparisons(estimates: GroupEstimates, options: AuditOptions) -> list[GroupComparison]:
    """List every comparison of an audit for one label and grouping, in the order of the table of tests."""
    decisions = list_decision_comparisons(estimates, options, is_audit=True)
    comparisons = [*decisions, *list_uncertainty_comparisons(estimates, options)]
    return [
        *comparisons,
        *split_by_stratum(comparisons),
        *_list_benefit_comparisons(estimates, options),
        *_list_referral_comparisons(estimates, options, decisions),
    ]
