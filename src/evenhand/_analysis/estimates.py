"""`GroupEstimates`: the groups of one grouping, and each measure's estimates for them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from evenhand._analysis import missing_data
from evenhand._analysis.contrasts import estimate_model_change
from evenhand._analysis.missing_data import Shift, WorstCase
from evenhand._data.groups import Grouping, find_matching_groups, get_display_names
from evenhand._data.thresholds import FittedThreshold
from evenhand._measures.accumulator import Plan
from evenhand._measures.base import MIN_CLUSTERS, ZERO_WEIGHT_ROWS, GroupSums, MeasureEstimate, MeasureSpec
from evenhand._measures.classification import (
    FALSE_POSITIVE_RATE,
    SELECTION_RATE,
    TRUE_POSITIVE_RATE,
)
from evenhand._measures.deferral import REFERRED
from evenhand._measures.models import ENSEMBLE, MEMBERS, Model, get_neighbour_model_names
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._measures.response import sum_response_cells
from evenhand._measures.summary import Summary
from evenhand._schema.check import Check
from evenhand._schema.options import AuditOptions
from evenhand._schema.tables import PopulationRow, SubjectCells
from evenhand._stats.intervals import SampleThresholdEstimate, compute_moving_threshold_replicates
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide, to_json_number, to_json_numbers

# With fewer rows of its label beyond it, the sampling error of a fitted threshold is unknown.
_MIN_ROWS_BEYOND_THRESHOLD = 5


class ThresholdUncertainty(NamedTuple):
    """The inputs for propagating the sampling error of a threshold that was fitted to fix some overall rate.

    Attributes:
        models: The auxiliary models with a threshold just below and just above the fitted one.
        rate_change: The difference in the fixed rate between those two models.
        replicates: The jackknife replicates of the fixed rate.
        too_extreme: Whether the threshold is too far in the tail of one label's scores to estimate its error.
    """

    models: Sequence[Model]
    rate_change: FloatArray
    replicates: FloatArray
    too_extreme: bool = False


@dataclass(frozen=True)
class ComparisonRule:
    """The rule for choosing the reference group, and for excluding groups from comparisons."""

    # The reference value of some columns. The largest group with these values is the reference group.
    reference: Mapping[str, Any] = field(default_factory=dict)
    exclude_unknown: bool = False
    exclude_under: float = 0.0


class GroupEstimates(GroupSums):
    """The estimates of every measure for the groups of one grouping, computed on demand and cached.

    Args:
        summary: The accumulated sums.
        plan: The models and measures that were accumulated.
        by: The grouping. An empty one gives the overall estimates.
        comparison_rule: The rule for the reference group and for exclusions.
        threshold_errors: For each model whose threshold was fitted on these rows, by name, that threshold's error.
        output: The name of the label, for a multi-label model.
    """

    def __init__(
        self,
        summary: Summary,
        plan: Plan,
        by: Grouping,
        comparison_rule: ComparisonRule | None = None,
        threshold_errors: Mapping[str, ThresholdUncertainty] | None = None,
        output: str | None = None,
    ) -> None:
        self.output, self.streamed, self.has_only_votes = output, summary.streamed, summary.scores.has_only_votes
        self.summary, self.has_distinct_members = summary, summary.scores.has_distinct_members
        accumulator, comparison_rule = summary.get_accumulator(by), comparison_rule or ComparisonRule()
        super().__init__(summary.layout, accumulator.sums, summary.ranks.get(by, {}))
        self.by, self.plan, self.classes, self.threshold_errors = by, plan, summary.classes, threshold_errors or {}
        names = get_display_names(accumulator.groups, (summary.spellings[column] for column in by))
        self.accumulator = accumulator
        self.keys, self.names = accumulator.groups, [list(name) for name in names]
        self.group_sizes, self.weight_fractions = (
            self.row_counts.sum(axis=1),
            self.weight.sum(axis=(1, 2)) / self.weight.sum(),
        )
        self.unknown = np.array([None in name for name in names])
        self.excluded = (self.unknown & comparison_rule.exclude_unknown) | (
            self.weight_fractions < comparison_rule.exclude_under - 1e-12
        )
        self.is_reference_specified = not comparison_rule.reference.keys().isdisjoint(by)
        self.reference_candidates = find_matching_groups(by, names, comparison_rule.reference)
        self.reference = self.find_largest_candidate(self.group_sizes)

    @property
    def unstratified(self) -> GroupEstimates:
        """The unstratified estimates, which are these unless a subclass standardises them."""
        return self

    def add_output_name[Row: Mapping[str, Any]](self, row: Row) -> Row:
        """Add the label's name as `output` to a multi-label model's row. It is None for the pooled labels."""
        if self.output is None and self.layout.task != "pooled_labels":
            return row
        return cast(Row, {**row, "output": self.output})

    def replace_reference(self, reference: int, excluded: BoolArray) -> GroupEstimates:
        """Return a shallow copy with another reference group and another mask of excluded groups."""
        other = copy.copy(self)
        other.reference, other.excluded = reference, excluded
        return other

    def find_largest_candidate(self, sizes: FloatArray) -> int:
        """Return the index of the reference candidate with the largest size, preferring included and known groups."""
        return max(self.reference_candidates, key=lambda i: (not self.excluded[i], not self.unknown[i], sizes[i]))

    def estimate(self, measure: MeasureSpec, model: Model = ENSEMBLE, target: int | None = None) -> MeasureEstimate:
        """Estimate `measure` for each group, including the sampling error of any fitted threshold."""
        estimate = self._withhold_unidentified(measure, model, target, super().estimate(measure, model, target))
        threshold_error = self.threshold_errors.get(model.name)
        if threshold_error is None or not measure.uses_decisions_only or measure.gap_form:
            return estimate
        lower, higher = (
            GroupSums.estimate(self, measure, neighbour, target).estimate.value for neighbour in threshold_error.models
        )
        threshold_replicates = compute_moving_threshold_replicates(
            estimate.replicates, lower - higher, threshold_error.rate_change, threshold_error.replicates
        )
        if threshold_error.too_extreme:
            reason = Reason(ReasonCode.EXTREME_THRESHOLD, {"minimum": _MIN_ROWS_BEYOND_THRESHOLD})
            estimate = estimate.with_reasons([reason] * len(self))
        return replace(
            estimate, estimate=SampleThresholdEstimate(estimate.estimate, estimate.replicates, threshold_replicates)
        )

    @cached_property
    def labelled_fractions(self) -> FloatArray:
        """The fraction of rows that have a label, as (group, decision)."""
        rows = sum_response_cells(self, ENSEMBLE)[..., 0].sum(axis=1)
        return divide(rows[..., 0], rows.sum(axis=-1))

    @cached_property
    def lacks_labels_by_decision(self) -> BoolArray:
        """A mask of the groups in which a substantial fraction of the rows lacks labels because of their decision."""
        groups = np.arange(len(self))
        missing = missing_data.compute_unlabelled_weight(self, ENSEMBLE, np.array([groups, groups]))
        if missing is None:
            return np.zeros(len(self), dtype=bool)
        return np.asarray(missing[0].sum(axis=-1) > missing_data.MAX_MISSING_FRACTION * self.weight.sum(axis=(1, 2)))

    @property
    def positives_unlabelled(self) -> bool:
        """Whether no row with a positive decision has a label although others do, so no true positive can be seen."""
        return bool(self.lacks_labels_by_decision.any() and not (self.labelled_fractions[:, 1] > 0).any())

    def _withhold_unidentified(
        self, measure: MeasureSpec, model: Model, target: int | None, estimate: MeasureEstimate
    ) -> MeasureEstimate:
        """Give a reason to each rate whose worst-case bounds span most of its range."""
        if not missing_data.has_unlabelled_rows(self):
            return estimate
        is_unidentified = missing_data.find_unidentified_rates(self, measure, model, target, estimate)
        if not is_unidentified.any():
            return estimate
        reason = Reason(ReasonCode.LABELS_MISSING_BY_DECISION)
        reasons = [
            reason if withheld else other for withheld, other in zip(is_unidentified, estimate.reasons, strict=True)
        ]
        return replace(estimate, reasons=reasons)

    @property
    def can_have_missing_rows(self) -> bool:
        """Whether some rows may lack a label, a group, a counterfactual or a stratum in common with another group."""
        return (
            missing_data.has_unlabelled_rows(self)
            or bool(self.layout.paired_by)
            or self.unstratified is not self
            or bool(np.count_nonzero(self.unknown & self.excluded))
        )

    def compute_worst_case(
        self,
        measure: MeasureSpec,
        model: Model,
        target: int | None,
        i: IntArray,
        j: IntArray,
        baseline: Model | None = None,
    ) -> WorstCase:
        """Return how far differentially missing rows could move the values of the pairs (i, j).

        With a `baseline`, the values are the gains of `model` over it.
        """
        if not self.can_have_missing_rows:
            return WorstCase({}, np.zeros((2, len(i))))
        if measure.gap_form:
            parts = [self.compute_worst_case(part, model, target, i, j) for part in measure.base_measures]
            shifts: dict[ReasonCode, Shift] = {}
            for code in {code for part in parts for code in part.shifts}:
                spans = [
                    np.maximum(*(down + up[::-1])) for down, up in (p.shifts[code] for p in parts if code in p.shifts)
                ]
                largest = np.array([np.max(spans, axis=0), np.zeros(len(i))])
                shifts[code] = Shift(largest, largest)
            return WorstCase(shifts, parts[0].values)

        def get_estimate(estimates: GroupEstimates) -> MeasureEstimate:
            if baseline is None:
                return estimates.estimate(measure, model, target)
            return replace(estimates.estimate_gain(measure, target, model, baseline), weight=None)

        pairs, estimate, raw = np.array([i, j]), get_estimate(self), get_estimate(self.unstratified)
        shifts = missing_data.bound_unmatched_rows(measure, estimate, pairs)
        if shift := missing_data.bound_missing_labels(self, measure, model, target, raw, pairs):
            shifts[ReasonCode.MISSING_LABELS] = shift
        is_missing_group = self.unknown & self.excluded
        if shift := missing_data.bound_missing_groups(self, measure, model, target, raw, pairs, is_missing_group):
            shifts[ReasonCode.MISSING_GROUPS] = shift
        return WorstCase(shifts, np.array(estimate.estimate.get_pair_values(i, j)))

    def estimate_gain(
        self, measure: MeasureSpec, target: int | None, after: Model = ENSEMBLE, before: Model = MEMBERS
    ) -> MeasureEstimate:
        """Estimate each group's change in `measure` from the model `before` to the model `after`."""
        key = ("gain", measure.name, target, after.name, before.name)
        return self.memoize(key, lambda: estimate_model_change(self, measure, target, after, before))

    @cached_property
    def not_applicable(self) -> dict[str, Reason]:
        """The requirements of measures that these predictions do not meet, each with its reason."""
        unmet = {}
        if not self.row_counts[:, :-1].any():
            unmet["labels"] = ReasonCode.NO_LABELS
        if self.layout.member_count == 1:
            unmet["members"] = ReasonCode.ONE_MEMBER
        if not self.layout.has_probabilities:
            unmet["probabilities"] = ReasonCode.RANKING_SCORES
        elif self.layout.member_count == 1 and self.has_only_votes:
            unmet["probabilities"] = ReasonCode.DECISIONS_ONLY
        class_requirements = {"two_classes": ReasonCode.MULTICLASS, "favourable": ReasonCode.NO_FAVOURABLE_CLASS}
        unmet |= {
            requirement: reason
            for requirement, reason in class_requirements.items()
            if requirement in self.layout.unmet_requirements
        }
        if self.layout.is_regression:
            unmet |= dict.fromkeys(("probabilities", *class_requirements), ReasonCode.REGRESSION)
            if not self.layout.has_variances:
                unmet["variances"] = ReasonCode.NO_VARIANCES
            if "intervals" in self.layout.unmet_requirements:
                unmet["intervals"] = ReasonCode.NO_PREDICTION_INTERVALS
        return {requirement: Reason(code) for requirement, code in unmet.items()}

    @cached_property
    def is_undersized(self) -> BoolArray:
        """A mask of the groups with too few independent clusters for a verdict."""
        return self.count_clusters(self.weight.sum(axis=1), self.group_sizes) < MIN_CLUSTERS

    @property
    def zero_weight_row_count(self) -> int:
        return round(self.get_sums(ZERO_WEIGHT_ROWS).sum()) if self.layout.weighted else 0

    @property
    def labelled_row_count(self) -> int:
        return round(self.row_counts[:, :-1].sum())

    @property
    def input_row_count(self) -> int:
        """The number of input rows over all groups, including those with zero weight."""
        return round(self.group_sizes.sum()) + self.zero_weight_row_count

    @cached_property
    def _planned_names(self) -> set[str]:
        return {measure.name for measure in self.plan.measures}

    def _is_planned(self, measure: MeasureSpec) -> bool:
        """Match by name, since each plan builds its own specification of a custom measure."""
        return measure.name in self._planned_names

    def is_applicable(self, measure: MeasureSpec) -> bool:
        """Return whether `measure` is in the plan and the predictions meet its requirements."""
        return self._is_planned(measure) and self.not_applicable.keys().isdisjoint(measure.requirements)

    def is_requested(self, measure: MeasureSpec) -> bool:
        """Return whether `measure` applies, or would apply if the provided labels were not all missing."""
        unmet = self.not_applicable.keys() - ({"labels"} if self.layout.has_labels else set())
        return self._is_planned(measure) and not unmet & set(measure.requirements)

    def build_benefit_check(self, measure: MeasureSpec, options: AuditOptions) -> Check:
        """Return the default check on gains from ensembling. For regression it is scaled by the target's SD."""
        scale = 1
        if self.layout.is_regression and self.is_applicable(measure):
            scale = getattr(self.estimate(measure).estimate.base, "deviation", [1])[0]
        return Check(
            measure.name,
            difference=float(f"{np.nan_to_num(options.benefit_tolerance * scale):.3g}"),
            against=options.against,
        )

    def list_target_classes(self, measure: MeasureSpec) -> list[int | None]:
        """Return the class indices for which `measure` is computed, or [None] if it is not per class."""
        return [*self.layout.target_classes] if measure.per_class else [None]

    def iter_measures(self) -> Iterator[tuple[MeasureSpec, int | None]]:
        """Yield each applicable per-group measure, once with each of its target classes."""
        for measure in self.plan.measures:
            if self.is_applicable(measure) and not measure.gap_form:
                yield from ((measure, target) for target in self.list_target_classes(measure))

    def list_models(self, measure: MeasureSpec) -> list[Model]:
        return list(filter(measure.applies_to, self.plan.models))

    def get_class_name(self, target: int | None) -> str | None:
        return None if target is None or len(self.classes) == 2 else str(self.classes[target])

    def build_subject_cells(self, measure: str, group: int) -> SubjectCells:
        """Return the cells that identify a table row: its measure, grouping and group."""
        return {"measure": measure, "by": list(self.by), "group": self.names[group]}

    @property
    def compared(self) -> IntArray:
        """The indices of the groups that are not excluded from comparisons."""
        return (~self.excluded).nonzero()[0]

    def list_reference_pairs(self) -> tuple[IntArray, IntArray]:
        """Return the group indices (i, j) that pair each other compared group with the reference group."""
        compared = self.compared
        others = compared[compared != self.reference]
        return others, np.full(len(others), self.reference)


@dataclass(frozen=True)
class Estimates:
    """The overall and per-grouping estimates of one key of a source."""

    overall: GroupEstimates
    by_grouping: list[GroupEstimates]
    # The estimates that are tested: those of each grouping, standardised if there are strata.
    tested: list[GroupEstimates]

    @property
    def all(self) -> list[GroupEstimates]:
        return [self.overall, *self.by_grouping]


def estimate_threshold_errors(
    overall: GroupEstimates, threshold: FittedThreshold | None
) -> dict[str, ThresholdUncertainty]:
    """Return the sampling error of each threshold that was fitted on these rows, by model name.

    A decision threshold fixes the selection rate, among all rows or those of one label. A deferral threshold fixes the
    deferred fraction.
    """

    def estimate_error(fixed_rate: MeasureSpec, model: Model) -> ThresholdUncertainty:
        neighbours = overall.plan.get_auxiliary_models(*get_neighbour_model_names(model.name))
        lower, higher = (overall.estimate(fixed_rate, neighbour, 1).estimate.value for neighbour in neighbours)
        estimate = overall.estimate(fixed_rate, model, 1)
        rows_beyond = round(
            np.nan_to_num(estimate.n[0] * min(estimate.estimate.value[0], 1 - estimate.estimate.value[0]))
        )
        is_extreme = "labels" in fixed_rate.requirements and rows_beyond < _MIN_ROWS_BEYOND_THRESHOLD
        return ThresholdUncertainty(neighbours, lower - higher, estimate.replicates, is_extreme)

    errors = {}
    if threshold is not None:
        fixed_rate = {None: SELECTION_RATE, 0: FALSE_POSITIVE_RATE, 1: TRUE_POSITIVE_RATE}[threshold.rule.label]
        errors = dict.fromkeys((ENSEMBLE.name, MEMBERS.name), estimate_error(fixed_rate, ENSEMBLE))
    if referral := overall.plan.referral_model:
        errors[referral.name] = estimate_error(REFERRED, referral)
    return errors


def build_population_rows(estimates: GroupEstimates) -> Iterator[PopulationRow]:
    """Yield each group's row of the `population` table."""
    weight = estimates.weight.sum(axis=-1)
    labelled = weight[:, :-1]
    fractions, label_fractions = weight.sum(axis=1) / weight.sum(), divide(labelled, labelled.sum())
    has_labels = labelled.any()
    for group, name in enumerate(estimates.names):
        yield {
            "by": list(estimates.by),
            "group": name,
            "rows": round(estimates.group_sizes[group]),
            "labelled_rows": round(estimates.row_counts[group, :-1].sum()),
            "share": to_json_number(fractions[group]),
            "label_shares": to_json_numbers(label_fractions[group]) if has_labels else [],
            "is_reference": group == estimates.reference,
            "too_small": bool(estimates.is_undersized[group]),
            "excluded": bool(estimates.excluded[group]),
        }
