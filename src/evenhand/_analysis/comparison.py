"""`Challenger`: one model against the baseline, over every label and grouping."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from evenhand._analysis.disparity import DisparityTest, run_tests
from evenhand._analysis.estimates import Estimates, GroupEstimates
from evenhand._analysis.findings import (
    build_evidence,
    list_distinct_groups,
    select_counted_tests,
    select_primary_test,
)
from evenhand._analysis.group_comparisons import (
    GroupComparison,
    count_family,
    find_rare_decisions,
    list_decision_comparisons,
    split_by_stratum,
    split_combined_measures,
)
from evenhand._analysis.paired_models import PairedComparison, classify_change, get_one_sided_alpha
from evenhand._analysis.verdicts import AS_CHANGE, to_additive_scale
from evenhand._measures.base import DECISION_CHANGED, GapForm, MeasureSpec
from evenhand._measures.classification import BALANCED_ACCURACY, FAVOURABLE_RATE, SELECTION_RATE
from evenhand._measures.models import ENSEMBLE
from evenhand._measures.ranking import AUROC
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._mitigation.side_effects import is_large_change
from evenhand._schema.findings import Diagnostic, Finding
from evenhand._schema.options import AuditOptions
from evenhand._schema.tables import DifferenceRow, GroupNames, ModelChangeRow
from evenhand._utils.arrays import divide, to_json_number

# The measures that every comparison of classifiers accumulates, regardless of its checks.
LEVELS = (SELECTION_RATE, FAVOURABLE_RATE, AUROC, BALANCED_ACCURACY)
_MAX_GAPS_IN_EVIDENCE = 100


def get_performance_form(measure: MeasureSpec) -> GapForm:
    """Return "ratio" for a loss, which has no natural scale, and "difference" otherwise."""
    is_loss = (measure.unit, measure.better) == ("number", "lower")
    return "ratio" if is_loss and "ratio" in measure.forms else "difference"


def _get_significant_sign(change: ModelChangeRow) -> int:
    return int((change["low"] or 0) > 0) - int((change["high"] or 0) < 0)


def _is_large_significant_change(rate: ModelChangeRow) -> bool:
    """Return whether the selection rate changes significantly, and by enough to alter what the model is used for."""
    is_large = is_large_change(rate["before"] or 0, rate["after"] or 0, min_difference=0)
    return is_large and _get_significant_sign(rate) != 0


def _has_auroc(overall: GroupEstimates) -> bool:
    """Hard decisions have no ranking, and streamed ranks have no interval under weights or clusters."""
    layout = overall.layout
    has_only_decisions = layout.has_probabilities and overall.has_only_votes
    return not (has_only_decisions or (overall.streamed and (layout.weighted or layout.clustered)))


@dataclass
class Challenger:
    """The comparisons of one model with the baseline. `add_label` fills the lists.

    Attributes:
        names: The baseline's name and the challenger's.
        options: The checks, and the confidence level.
        margin: The largest growth or loss that is tolerated.
        gaps: The checks whose growth is tested, in all groupings and strata.
        audits: The checks that are also tested against their own limits, if the baseline is within them.
        performance: The overall measures that are gated.
        advisory_performance: The overall measures that fail a gate only if their loss exceeds the margin.
        guardrails: The overall measures on which a less discriminatory alternative must also be non-inferior.
        selection_rates: The selection rate, overall and in each grouping.
        groupings: The challenger's estimates for each label and grouping.
    """

    names: tuple[str, str]
    options: AuditOptions
    margin: float
    gaps: list[PairedComparison] = field(default_factory=list)
    audits: list[GroupComparison] = field(default_factory=list)
    performance: list[PairedComparison] = field(default_factory=list)
    advisory_performance: list[PairedComparison] = field(default_factory=list)
    guardrails: list[PairedComparison] = field(default_factory=list)
    selection_rates: list[PairedComparison] = field(default_factory=list)
    groupings: list[GroupEstimates] = field(default_factory=list)

    def _pair_measure(self, measure: MeasureSpec, old: GroupEstimates, new: GroupEstimates) -> list[PairedComparison]:
        check = self.options.build_default_check(measure.name, get_performance_form(measure))
        baselines = (
            GroupComparison("performance_change", check, old, measure, target)
            for target in old.list_target_classes(measure)
        )
        return [PairedComparison(baseline, replace(baseline, estimates=new), self.names) for baseline in baselines]

    def _add_grouping(self, old: GroupEstimates, new: GroupEstimates) -> None:
        rare_classes = find_rare_decisions(old, ENSEMBLE) | find_rare_decisions(new, ENSEMBLE)
        baselines = [
            comparison
            for comparison in list_decision_comparisons(old, self.options, rare_classes=rare_classes)
            if comparison.measure.gap_form or comparison.form in new.get_forms(comparison.measure)
        ]
        challengers = [
            replace(baseline, estimates=new.unstratified if baseline.measure.requires_pairs else new)
            for baseline in baselines
        ]
        for baseline, challenger in zip(baselines, challengers, strict=True):
            if all(test.verdict == "within" for test in run_tests(baseline, self.options.alpha, 1)):
                self.audits.append(replace(challenger, required=False))
        by_model = [split_combined_measures(comparisons) for comparisons in (baselines, challengers)]
        pairs = zip(*([*comparisons, *split_by_stratum(comparisons)] for comparisons in by_model), strict=True)
        self.gaps += [PairedComparison(baseline, challenger, self.names) for baseline, challenger in pairs]

    def add_label(self, old: Estimates, new: Estimates, performance_names: Sequence[str]) -> None:
        """Add the comparisons of one label, given the two models' estimates and the names of the gated measures."""
        for both in zip(old.tested, new.tested, strict=True):
            self._add_grouping(*both)
        self.groupings += new.by_grouping
        plan, overall = old.overall.plan, (old.overall, new.overall)
        gated = [measure for name in performance_names for measure in plan.measures if measure.name == name]
        if not performance_names and plan.task.performance:
            gated = [plan.task.performance[0]]
        for measure in filter(old.overall.is_requested, gated):
            self.performance += self._pair_measure(measure, *overall)
        if plan.layout.task != "classification":
            return

        def pair_if_applicable(measure: MeasureSpec, *both: GroupEstimates) -> list[PairedComparison]:
            return self._pair_measure(measure, *both) if both[0].is_applicable(measure) else []

        rate = SELECTION_RATE if self.options.favourable is None else FAVOURABLE_RATE
        for both in zip(old.all, new.all, strict=True):
            self.selection_rates += pair_if_applicable(rate, *both)
        balanced_accuracy = pair_if_applicable(BALANCED_ACCURACY, *overall)
        if not performance_names:
            # With a rare label, accuracy can rise while most positive cases are lost.
            self.advisory_performance += [
                PairedComparison(replace(paired.old, required=False), replace(paired.new, required=False), self.names)
                for paired in balanced_accuracy
            ]
        if not all(map(_has_auroc, overall)):
            self.guardrails += balanced_accuracy
            return
        self.guardrails += pair_if_applicable(AUROC, *overall)
        # A model can keep its ranking, and have a threshold that makes its decisions useless.
        if any(map(_is_large_significant_change, map(self._get_overall_change, pair_if_applicable(rate, *overall)))):
            self.guardrails += [
                comparison
                for comparison in balanced_accuracy
                if _get_significant_sign(self._get_overall_change(comparison)) < 0
            ]

    def _get_overall_change(self, comparison: PairedComparison) -> ModelChangeRow:
        return next(comparison.list_change_rows(self.options.alpha))

    @property
    def family_size(self) -> int:
        growth_count = sum(len(comparison.pairs[0]) for comparison in self.gaps)
        return max(len(self.performance), 1) + len(self.advisory_performance) + growth_count + count_family(self.audits)

    def run_tests(self, family_size: int) -> list[DisparityTest]:
        """Return this model's rows in the table of tests."""
        alpha = self.options.alpha
        tests = [
            test for comparison in self.gaps for test in comparison.run_growth_tests(self.margin, alpha, family_size)
        ]
        tests += [
            test for comparison in self.audits for test in run_tests(comparison, alpha, family_size, self.names[1])
        ]
        tests = [replace(test, finding="gap_change") for test in tests]
        losses = (*self.performance, *self.advisory_performance)
        return tests + [comparison.run_loss_test(self.margin, alpha, family_size) for comparison in losses]

    def _list_worse_off_groups(self, by: tuple[str, ...]) -> list[GroupNames] | None:
        """Return the groups whose value is significantly worse in some compared measure with a `better_direction`.

        None means that this is unknown, as no group was found and some measure depends on the favourable decision.
        """
        gaps = [gap for gap in self.gaps if gap.estimates.by == by and gap.old.stratum is None]
        directed = [
            gap for gap in gaps if self.options.favourable is not None or not _depends_on_favourable(gap.old.measure)
        ]
        is_complete = len(directed) == len(gaps)
        comparisons = [gap for gap in directed if gap.old.better_direction and not gap.old.is_favourable_error]
        alpha = self.options.alpha / max(sum(len(comparison.estimates.compared) for comparison in comparisons), 1)
        worse_off_groups = {
            tuple(row["group"]): None
            for comparison in comparisons
            for row, is_excluded in zip(comparison.list_change_rows(alpha), comparison.estimates.excluded, strict=False)
            if not (is_excluded or row["reason"])
            and _get_significant_sign(row) == (-1 if comparison.old.better_direction == "higher" else 1)
        }
        return list(map(list, worse_off_groups)) if worse_off_groups or (comparisons and is_complete) else None

    def summarize_tests(self, tests: Sequence[DisparityTest]) -> Iterator[Finding]:
        """Yield a finding for each grouping and each measure of performance, from this model's rows."""
        gap_tests = [test for test in tests if test.kind != "loss"]
        for by in dict.fromkeys(test.comparison.estimates.by for test in gap_tests):
            counted = select_counted_tests([test for test in gap_tests if test.comparison.estimates.by == by])
            verdict, primary = select_primary_test(counted)
            improvements = [test for test in counted if classify_change(test) == "better"]
            is_better = verdict == "within" and bool(improvements)
            failing = list_distinct_groups([test for test in counted if test.verdict == "exceeds"])
            evidence = build_evidence(counted, improvements[0] if is_better else primary, failing) | {
                "baseline": self.names[0],
                "lost": self._list_worse_off_groups(by),
                "gaps": [test.to_row() for test in counted[:_MAX_GAPS_IN_EVIDENCE]],
            }
            yield Finding("gap_change", "better" if is_better else AS_CHANGE[verdict], "", evidence)
        for test in (test for test in tests if test.kind == "loss"):
            if not test.comparison.required and test.verdict != "exceeds":
                continue
            sign = 1 if test.comparison.measure.better == "lower" else -1
            limits = sign * to_additive_scale(test.comparison.form, np.array([test.low, test.high]))
            evidence = {
                **test.to_row(),
                "baseline": self.names[0],
                "judged": list(map(to_json_number, np.sort(limits))),
            }
            yield Finding("performance_change", classify_change(test), "", evidence)

    def diagnose_levels(self, family_size: int) -> Iterator[Diagnostic]:
        """Yield diagnostics for a large change in the selection rate, and a significant loss in `guardrails`."""
        overall_rates = [
            self._get_overall_change(comparison) for comparison in self.selection_rates if not comparison.estimates.by
        ]
        if large_changes := list(filter(_is_large_significant_change, overall_rates)):
            yield Diagnostic("selection_change", dict(large_changes[0]))
        for comparison in self.guardrails:
            if comparison.run_loss_test(self.margin, self.options.alpha, family_size).verdict == "exceeds":
                yield Diagnostic("lost_skill", dict(self._get_overall_change(comparison)))
                break

    def compute_widest_gap(self, tests: Sequence[DisparityTest], family_size: int) -> float | None:
        """Return the size of this model's widest gap if it is less disparate than the baseline, or else None.

        For that, the baseline's widest gap must shrink significantly, no gap may be as wide, and none may be worse.
        """
        comparisons = [comparison for comparison in self.gaps if comparison.old.required and len(comparison.pairs[0])]
        if not comparisons or any(test.verdict == "exceeds" for test in tests if test.kind != "loss"):
            return None
        sizes = [
            np.abs(to_additive_scale(comparison.old.form, np.array(comparison.compute_gaps(*comparison.pairs))))
            for comparison in comparisons
        ]
        sizes = [np.nan_to_num(size, nan=0) for size in sizes]
        widest, widest_sizes = max(zip(comparisons, sizes, strict=True), key=lambda both: both[1][0].max())
        pair = np.array(widest.pairs)[:, [widest_sizes[0].argmax()]]
        growth = widest.compute_growth(pair[0], pair[1], get_one_sided_alpha(self.options.alpha, family_size))
        widest_after = max(float(size[1].max()) for size in sizes)
        return widest_after if growth.high[0] < -self.margin and widest_after < widest_sizes[0].max() else None

    def is_non_inferior(self, candidate_count: int) -> bool:
        """Return whether every overall measure is within the margin, adjusted for the number of candidates."""
        alpha = get_one_sided_alpha(self.options.alpha, candidate_count)
        comparisons = (*self.performance, *self.guardrails)
        return all(comparison.run_loss_test(self.margin, alpha, 1).verdict == "within" for comparison in comparisons)

    def list_level_rows(self) -> Iterator[ModelChangeRow]:
        for comparison in (*self.selection_rates, *self.guardrails):
            yield from comparison.list_change_rows(self.options.alpha)

    def list_difference_rows(self) -> Iterator[DifferenceRow]:
        for comparison in (comparison for comparison in self.gaps if comparison.old.stratum is None):
            yield from comparison.list_difference_rows(self.margin, self.options.alpha)
        for comparison in self.performance:
            verdict = classify_change(comparison.run_loss_test(self.margin, self.options.alpha, 1))
            yield {**self._get_overall_change(comparison), "reference": None, "form": "difference", "verdict": verdict}

    def list_change_rows(self) -> Iterator[ModelChangeRow]:
        """Yield each group's own change in each compared measure, and its proportion of changed decisions."""
        distinct = {
            (
                comparison.estimates.by,
                comparison.estimates.output,
                comparison.old.measure.name,
                comparison.old.target,
            ): comparison
            for comparison in self.gaps
            if comparison.old.stratum is None and not comparison.old.is_rare_decision
        }
        for comparison in distinct.values():
            yield from comparison.list_change_rows(self.options.alpha)
        for estimates in self.groupings:
            if estimates.has_statistic(DECISION_CHANGED):
                yield from map(estimates.add_output_name, self._list_changed_decisions(estimates))

    def _list_changed_decisions(self, estimates: GroupEstimates) -> Iterator[ModelChangeRow]:
        """Yield each group's proportion of rows whose decision changes in the first run, which rates can hide."""
        for group, proportion in enumerate(
            divide(estimates.get_sums(DECISION_CHANGED), estimates.weight.sum(axis=(1, 2)))
        ):
            yield {
                **estimates.build_subject_cells(DECISION_CHANGED.name, group),
                "class": None,
                "baseline": self.names[0],
                "model": self.names[1],
                "before": None,
                "after": None,
                "estimate": to_json_number(proportion),
                "low": None,
                "high": None,
                "reason": str(Reason(ReasonCode.EXACT_COUNT)),
            }


def _depends_on_favourable(measure: MeasureSpec) -> bool:
    """Return whether a change in `measure` harms a group only once it is known which decision is favourable."""
    return measure.has_favourable_direction or (measure.uses_decisions_only and measure.per_class)


def find_alternatives(
    results: Sequence[tuple[Challenger, Sequence[DisparityTest]]], family_size: int
) -> Iterator[Finding]:
    """Yield the finding that names the less discriminatory alternatives, the least disparate first, if it applies."""
    widest_gaps, ruled_out = dict[str, float](), list[str]()
    for challenger, tests in results:
        widest_gap = challenger.compute_widest_gap(tests, family_size) if challenger.performance else None
        if widest_gap is None:
            continue
        is_complete = not any(test.is_unassessed and test.comparison.required for test in tests)
        if is_complete and challenger.is_non_inferior(len(results)):
            widest_gaps[challenger.names[1]] = widest_gap
        else:
            ruled_out.append(challenger.names[1])
    if len(results) > 1 or widest_gaps or ruled_out:
        evidence: dict[str, Any] = {"models": sorted(widest_gaps, key=widest_gaps.__getitem__), "ruled_out": ruled_out}
        yield Finding("less_discriminatory_alternative", "better" if widest_gaps else None, "", evidence)
