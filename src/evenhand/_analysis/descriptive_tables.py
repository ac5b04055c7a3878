"""Build the audit's descriptive tables: `groups`, `gaps`, `impact` and `referral`.

`impact` is the table of New York City's Local Law 144: each group's favourable rate divided by the highest.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.verdicts import build_estimate_cells, build_verdict_cells, get_check_direction, get_pair_reasons
from evenhand._measures.base import GapForm, MeasureEstimate, MeasureSpec
from evenhand._measures.classification import FAVOURABLE_RATE
from evenhand._measures.deferral import REFERRED
from evenhand._measures.models import ENSEMBLE, Model
from evenhand._measures.rates import RateEstimator, get_decision_row_counts
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._schema.check import Check
from evenhand._schema.options import AuditOptions
from evenhand._schema.tables import GapRow, GroupRow, ImpactRow, ReferralRow
from evenhand._stats.fisher import compute_fisher_p_value
from evenhand._stats.intervals import (
    Interval,
)
from evenhand._stats.pairs import compute_extreme_gap, compute_ratio_to_highest
from evenhand._utils.arrays import FloatArray, IntArray, divide, to_json_number, to_json_numbers


def build_group_rows(estimates: GroupEstimates, alpha: float) -> Iterator[GroupRow]:
    """Yield each group's estimate and confidence interval, for every measure, class and model."""
    for measure, target in estimates.iter_measures():
        cases: list[tuple[Model, int | None, str | None]] = [
            (model, target, None) for model in estimates.list_models(measure)
        ]
        if measure.per_label:
            cases += [(cases[0][0], label, str(value)) for label, value in enumerate(estimates.classes)]
        for model, class_index, label in cases:
            estimate = estimates.estimate(measure, model, class_index)
            by, class_name = list(estimates.by), estimates.get_class_name(target)
            cells_by_group = build_estimate_cells(estimate.estimate.get_interval(alpha), estimate.reasons)
            rows: list[GroupRow] = [
                {
                    "measure": measure.name,
                    "by": by,
                    "group": name,
                    "class": class_name,
                    "label": label,
                    "model": model.name,
                    **cells,
                    "n": round(row_count),
                }
                for name, cells, row_count in zip(estimates.names, cells_by_group, estimate.n.tolist(), strict=True)
            ]
            if estimate.error_bound is not None:
                for row, error_bound in zip(rows, to_json_numbers(estimate.error_bound), strict=True):
                    row["error_bound"] = error_bound
            yield from rows
    yield from _build_single_member_rows(estimates)


def _build_single_member_rows(estimates: GroupEstimates) -> Iterator[GroupRow]:
    """Yield a null row, with its reason, for each measure that needs several members when the model has one."""
    unmet = estimates.not_applicable
    if "members" not in unmet or ("probabilities" in unmet and not estimates.layout.is_regression):
        return
    undefined = Interval(*np.full((3, 1), np.nan))
    for measure in estimates.plan.measures:
        if "members" in measure.requirements and not measure.gap_form:
            for group, row_count in enumerate(estimates.group_sizes):
                yield {
                    **estimates.build_subject_cells(measure.name, group),
                    "class": None,
                    "label": None,
                    "model": ENSEMBLE.name,
                    **build_estimate_cells(undefined, [unmet["members"]])[0],
                    "n": round(row_count),
                }


@dataclass
class GapRowBuilder:
    """Builds the rows of the `gaps` table for one measure, model and class."""

    estimates: GroupEstimates
    measure: MeasureSpec
    model: Model
    target: int | None

    @cached_property
    def estimate(self) -> MeasureEstimate:
        return self.estimates.estimate(self.measure, self.model, self.target)

    def _build_rows(self, form: Any, i: IntArray, j: IntArray, interval: Interval, check: Check | None) -> list[GapRow]:
        estimates = self.estimates
        pair_reasons = get_pair_reasons(estimates.names, self.estimate.reasons, i, j)
        better = get_check_direction(check, self.measure, self.target, estimates.layout)
        worst_case_interval = None
        if check is not None and estimates.can_have_missing_rows:
            worst_case = estimates.compute_worst_case(self.measure, self.model, self.target, i, j)
            worst_case_interval = worst_case.widen(interval, "ratio" if form.endswith("ratio") else "difference")
        cells_by_pair = build_verdict_cells(interval, pair_reasons, check, better, worst_case_interval)
        by, names, class_name = list(estimates.by), estimates.names, estimates.get_class_name(self.target)
        return [
            {
                "measure": self.measure.name,
                "by": by,
                "group": names[group],
                "reference": names[reference],
                "form": form,
                "class": class_name,
                "model": self.model.name,
                **cells,
            }
            for group, reference, cells in zip(i.tolist(), j.tolist(), cells_by_pair, strict=True)
        ]

    def build_reference_rows(self, form: GapForm, alpha: float, check: Check | None) -> list[GapRow]:
        """Return the gap between each compared group and the reference group, with pointwise intervals."""
        i, j = self.estimates.list_reference_pairs()
        return self._build_rows(form, i, j, self.estimate.estimate.compute_gap(form, i, j, alpha), check)

    def build_extreme_row(self, form: GapForm, alpha: float, check: Check | None) -> GapRow:
        """Return the largest difference or the smallest ratio between any two groups.

        Only assessable groups count, if there are at least two. The interval is Bonferroni-adjusted over pairs.
        """
        compared, reasons = self.estimates.compared.tolist(), self.estimate.reasons
        groups = [group for group in compared if not reasons[group]]
        left_out = [group for group in compared if reasons[group]]
        if len(groups) < 2:
            groups, left_out = compared, []
        interval, (i, j) = compute_extreme_gap(self.estimate.estimate, form, np.array(groups), alpha)
        name = "largest_difference" if form == "difference" else "smallest_ratio"
        # This gap is between any two groups, so a check against the reference does not apply to it.
        (row,) = self._build_rows(name, i, j, interval, check if check and check.against == "any" else None)
        row["left_out"] = [self.estimates.names[group] for group in left_out]
        return row

    def build_rows(self, options: AuditOptions) -> Iterator[GapRow]:
        """Yield all gap rows of the measure, in each of its forms."""
        measure = self.measure
        forms = [measure.gap_form] if measure.gap_form else self.estimates.get_forms(measure)
        for form in forms:
            check = options.find_table_check(measure.name, form, has_default=form in measure.tested_forms)
            yield from self.build_reference_rows(form, options.alpha, check)
            if self.estimate.estimate.is_absolute or not (measure.gap_form or form == "standardised_difference"):
                yield self.build_extreme_row(form, options.alpha, check)


def build_gap_rows(estimates: GroupEstimates, options: AuditOptions) -> Iterator[GapRow]:
    """Yield one grouping's rows of the `gaps` table. A combined measure follows the first of its base measures."""
    if len(estimates.compared) < 2:
        return
    for measure, target in estimates.iter_measures():
        combined_measures = [
            combined
            for combined in estimates.plan.measures
            if combined.base_measures[:1] == (measure,) and estimates.is_applicable(combined)
        ]
        for model in estimates.list_models(measure):
            for spec in [measure, *combined_measures]:
                yield from GapRowBuilder(estimates, spec, model, target).build_rows(options)


def build_impact_rows(estimates: GroupEstimates, model: Model, alpha: float) -> Iterator[ImpactRow]:
    """Yield each group's adverse impact ratio, its shortfall in rows and, for iid counts, Fisher's p-value."""
    if not estimates.is_applicable(FAVOURABLE_RATE):
        return
    estimate, layout = estimates.estimate(FAVOURABLE_RATE, model), estimates.layout
    rates, row_counts, selected = (
        estimate.estimate.value,
        estimates.group_sizes,
        count_favourable_rows(estimates, model),
    )
    excluded = estimates.excluded | estimates.unknown
    compared = np.flatnonzero(~excluded & (row_counts > 0))
    highest_group = max(
        compared, key=lambda group: (round(rates.item(group), 14), row_counts.item(group)), default=None
    )
    has_independent_rows = not (layout.weighted or layout.clustered) and layout.run_count == 1
    has_integer_counts = has_independent_rows and np.allclose(selected, np.round(selected), rtol=0)
    limits = map(to_json_numbers, compute_ratio_to_highest(estimate.estimate, compared, alpha))
    ratio_limits = dict(zip(compared.tolist(), zip(*limits, strict=True), strict=True))
    for group in range(len(estimates)):
        reason = Reason(ReasonCode.EXCLUDED) if excluded[group] else estimate.reasons[group]
        row: ImpactRow = {
            **estimates.build_subject_cells(FAVOURABLE_RATE.name, group),
            "reference": None if highest_group is None else estimates.names[highest_group],
            "model": model.name,
            "rows": round(row_counts[group]),
            "selected": round(selected[group]),
            "rate": to_json_number(rates[group]),
            "impact_ratio": None,
            "low": None,
            "high": None,
            "shortfall": None,
            "p_value": None,
            "excluded": bool(excluded[group]),
            "reason": str(reason) if reason else None,
        }
        if highest_group is not None and group in ratio_limits and rates[highest_group] > 0:
            row["impact_ratio"] = to_json_number(round(divide(rates[group], rates[highest_group]).item(), 14))
            row["low"], row["high"] = ratio_limits[group]
            row["shortfall"] = max(
                math.ceil((rates[highest_group] - rates[group]) * row_counts[group] * (1 - 1e-12) - 1e-9), 0
            )
            if not has_integer_counts:
                row["reason"] = row["reason"] or str(Reason(ReasonCode.NOT_SIMPLE_COUNTS))
            elif group != highest_group:
                row["p_value"] = compute_fisher_p_value(
                    row["selected"], row["rows"], round(selected[highest_group]), round(row_counts[highest_group])
                )
        yield row


def count_favourable_rows(estimates: GroupEstimates, model: Model) -> FloatArray:
    """Return each group's number of rows with the favourable decision, averaged over runs."""
    return get_decision_row_counts(estimates, model)[:, :, 0, estimates.layout.favourable].sum(axis=-1).mean(axis=1)


def build_referral_rows(estimates: GroupEstimates, alpha: float) -> Iterator[ReferralRow]:
    """Yield each group's deferred fraction, and each rate among its retained rows, with the rate before deferral."""
    if (model := estimates.plan.referral_model) is None:
        return
    rates = [
        (measure, target)
        for measure, target in estimates.iter_measures()
        if isinstance(measure.estimator, RateEstimator)
    ]
    for measure, target in [(REFERRED, None), *rates]:
        estimate = estimates.estimate(measure, model, target)
        interval = estimate.estimate.compute_interval(alpha)
        before = (
            np.zeros(len(estimates))
            if measure is REFERRED
            else estimates.estimate(measure, ENSEMBLE, target).member_values
        )
        for group, cells in enumerate(build_estimate_cells(interval, estimate.reasons)):
            yield {
                **estimates.build_subject_cells(measure.name, group),
                "reference": None,
                "class": estimates.get_class_name(target),
                **cells,
                "before": to_json_number(before[group].mean()),
                "n": round(estimate.n[group]),
            }
