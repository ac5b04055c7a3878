"""Fitting a decision policy, and measuring its effect on the fitting rows."""

import math
import operator
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, NoReturn

import numpy as np

from evenhand._data.groups import Grouping
from evenhand._data.scored_rows import ScoredRows
from evenhand._measures.ranking_statistics import ScoreBins
from evenhand._mitigation.constraints import Constraint
from evenhand._mitigation.fingerprint import Fingerprint
from evenhand._mitigation.group_unaware import MemberWeightOptimizer
from evenhand._mitigation.guarantee import is_guaranteed
from evenhand._mitigation.missing_labels import erase_labels, is_label_free
from evenhand._mitigation.pooling import PooledRows
from evenhand._mitigation.requirements import Requirements
from evenhand._mitigation.sample import Sample, check_no_unknown_group, compute_accuracy, compute_rates
from evenhand._mitigation.threshold_optimizer import GuaranteeCost, ThresholdOptimizer
from evenhand._schema.policy import Fit, GroupOutcome, GroupUnawareRule, Outcome, Rule
from evenhand._sources.source import EvaluationKey, Source
from evenhand._utils.arrays import FloatArray, to_json_number, to_json_numbers
from evenhand._utils.exceptions import EvenhandWarning, InputError, format_list
from evenhand._utils.text import format_group_name, format_grouping_name

_MIN_GROUP_ROWS = 10
# The test of the unmodified model precedes the fit and adds to its error rate, so it gets this fraction of alpha.
_MODEL_TEST_ALPHA_FRACTION = 0.2
# The relative difference up to which the model's selection rate equals `select`.
_SELECT_RELATIVE_TOLERANCE = 0.002


@dataclass(frozen=True)
class FitSettings:
    confidence: float | None
    objective: Literal["error", "balanced_error", "costs"]
    costs: list[float] | None
    randomise: bool
    seed: int
    blind: bool
    # Whether a model that already meets the requirements is left unchanged.
    may_keep_model: bool


@dataclass(frozen=True)
class FittingSample:
    """The rows that a policy is fitted on, and the unmitigated model's selections among them."""

    # The source's first partition. For a group-unaware policy it must hold all the rows.
    data: ScoredRows
    sample: Sample
    # Of shape (n_models, n_groups, 2 labels): the weight that the ensemble selects and then, optionally, each member.
    selected: FloatArray
    compute_fingerprint: Callable[[], Fingerprint]

    @classmethod
    def from_source(
        cls, source: Source, by: Grouping, requirements: Requirements, *, include_members: bool
    ) -> FittingSample:
        if label_free := is_label_free(source, by, requirements):
            source = source.transform_rows(erase_labels)
        data = source.get_single_label_rows()
        if source.is_streamed:
            bins = ScoreBins.from_ensemble(data.ensemble)
            pools = source.map(lambda partition: PooledRows.from_scored_rows(partition[EvaluationKey()], by, bins))
            pool = reduce(operator.add, pools)
            result = cls(data, *pool.to_sample(), lambda: pool.fingerprint)
        else:
            sample, _ = Sample.from_scored_rows(data, by)
            selected = sample.sum_model_selections(data, include_members=include_members)
            result = cls(data, sample, selected, lambda: Fingerprint().add_rows(sample.scores, sample.labels))
        if label_free:
            result = replace(result, sample=result.sample.with_soft_labels())
        _check_groups(result.sample, by, requirements.constraint)
        return result

    def compute_mean_member_gap(self, constraint: Constraint) -> float:
        if self.data.ensemble.member_count == 1:
            raise InputError('the tolerance "members" needs more than one member. Give a number.')
        return float(constraint.compute_gap(compute_rates(self.selected[1:], self.sample.totals)).mean())

    def is_met_by_model(self, requirements: Requirements, confidence: float | None) -> bool:
        """Return whether the unmodified model is not constant, and meets `requirements` at `confidence`."""
        sample, selected = self.sample, self.selected[0]
        assert sample.decisions is not None
        selection_rate = selected.sum() / sample.totals.sum()
        is_constant = sample.decisions.all() or not sample.decisions.any()
        expected_rate = requirements.select or selection_rate
        if is_constant or not math.isclose(selection_rate, expected_rate, rel_tol=_SELECT_RELATIVE_TOLERANCE):
            return False
        if requirements.compute_violation(compute_rates(selected, sample.totals)) > 1e-12:
            return False
        if confidence is None:
            return True
        alpha = (1 - confidence) * _MODEL_TEST_ALPHA_FRACTION
        return is_guaranteed(sample.with_scores(1.0 * sample.decisions), 0.5, requirements, alpha)

    def fit(self, requirements: Requirements, settings: FitSettings) -> tuple[list[Rule], GroupUnawareRule | None, Fit]:
        """Fit a policy.

        Returns:
            The groups' rules, the group-unaware rule, and the measurements on the fitting rows. There is one kind of
            rule or, if the model is left unchanged, neither.
        """
        sample, before = self.sample, self.selected[0]
        optimizer = ThresholdOptimizer(sample, settings.objective, settings.costs, settings.randomise or settings.blind)
        # The solver uses one core, so work that is independent of it runs in another thread.
        executor = ThreadPoolExecutor(1)
        future = executor.submit(
            lambda: (self.compute_fingerprint(), optimizer.find_best_single_threshold(requirements))
        )
        executor.shutdown(wait=False)

        rules, unaware_rule = list[Rule](), None
        if settings.may_keep_model and self.is_met_by_model(requirements, settings.confidence):
            after = before
            guarantee = GuaranteeCost(float(compute_accuracy(after, sample.totals)))
        elif settings.blind:
            unaware_rule, after = self._fit_member_weights(requirements, settings, optimizer.in_sample_program.costs)
            guarantee = GuaranteeCost(float(compute_accuracy(after, sample.totals)))
        else:
            rules, after, guarantee = optimizer.fit(requirements, settings.confidence)
            if settings.confidence is None:
                _warn_about_small_groups(sample)
            elif not guarantee.is_useful and settings.may_keep_model and self.is_met_by_model(requirements, None):
                _raise_insufficient_sample(sample, guarantee.required_row_count)

        fingerprint, (single_threshold, single_selected) = future.result()
        has_labels = sample.soft_labels is None
        fit = Fit(
            **dict(fingerprint.to_record(int(sample.row_counts.sum()))),
            before=_measure_outcome(before, sample, requirements),
            after=_measure_outcome(after, sample, requirements),
            groups=_measure_group_outcomes(before, after, sample),
            single_threshold=single_threshold if math.isfinite(single_threshold) else None,
            single=_measure_outcome(single_selected, sample, requirements),
            plain_accuracy=guarantee.in_sample_accuracy if has_labels else None,
            promised_accuracy=guarantee.guaranteed_accuracy if has_labels else None,
            promise_is_useful=guarantee.is_useful,
            rows_for_a_useful_promise=guarantee.required_row_count,
        )
        return rules, unaware_rule, fit

    def _fit_member_weights(
        self, requirements: Requirements, settings: FitSettings, error_costs: FloatArray
    ) -> tuple[GroupUnawareRule, FloatArray]:
        rows, ensemble = self.data.rows, self.data.ensemble
        selection_rate = requirements.select or self.selected[0].sum() / self.sample.totals.sum()
        member_scores = ensemble.scores[0].compress(rows.is_usable, axis=1)
        optimizer = MemberWeightOptimizer(self.sample, member_scores, requirements, selection_rate, error_costs)
        rule, selected = optimizer.fit(settings.confidence, rows.buckets[rows.is_usable] % 2 == 1, settings.seed)
        return rule.model_copy(update={"members": list(ensemble.member_names)}), selected


def _raise_insufficient_sample(sample: Sample, row_count: int | None) -> NoReturn:
    required_size = f"About {row_count:,} rows in the same proportions are" if row_count else "Many more rows are"
    raise InputError(
        f"the model already meets the requirements on these {sample.row_counts.sum():,} rows, but they are too few to "
        f"guarantee that, and a policy with a guarantee would be much less accurate, so none was made. {required_size} "
        "needed. Keep the model, relax the limit, or use --confidence none (in Python, confidence=None)."
    )


def _measure_outcome(selected: FloatArray, sample: Sample, requirements: Requirements) -> Outcome:
    totals = sample.totals
    return Outcome(
        accuracy=float(compute_accuracy(selected, totals)) if sample.soft_labels is None else None,
        gap=float(requirements.constraint.compute_gap(compute_rates(selected, totals))),
        selected=float(selected.sum() / totals.sum()),
        ratio=None
        if requirements.ratio == 1
        else to_json_number(requirements.constraint.compute_ratio(compute_rates(selected, totals))),
    )


def _measure_group_outcomes(before: FloatArray, after: FloatArray, sample: Sample) -> list[GroupOutcome]:
    rates = np.clip(compute_rates(np.array([before, after]), sample.totals), 0, 1)
    if sample.soft_labels is not None:
        rates[..., :2] = np.nan
    return [
        GroupOutcome(group=[value or "" for value in group], before=to_json_numbers(old), after=to_json_numbers(new))
        for group, old, new in zip(sample.groups, *rates, strict=True)
    ]


def _check_groups(sample: Sample, by: Grouping, constraint: Constraint) -> None:
    """Raise unless there are two or more groups, all known, and `constraint` is defined in each."""
    group_sizes = sample.row_counts.sum(axis=1)
    check_no_unknown_group(by, sum(group_sizes[i] or 1 for i, group in enumerate(sample.groups) if None in group))
    if len(sample.groups) < 2:
        raise InputError(
            f"{format_grouping_name(by)} has only the group {format_list(map(format_group_name, sample.groups))}, so "
            "there is no gap."
        )
    denominators = {"labelled rows": group_sizes}
    for label, description in ((1, "rows with a positive label"), (0, "rows with a negative label")):
        if constraint.quantities[:, label].any():
            denominators[description] = sample.row_counts[:, label]
    for description, counts in denominators.items():
        if not counts.all():
            names = format_list(format_group_name(sample.groups[i]) for i in np.flatnonzero(counts == 0))
            raise InputError(
                f"there are no {description} in {names}, so the gap is undefined. Add rows, or use coarser groups."
            )
    if sample.soft_labels is None and not sample.row_counts.sum(axis=0).all():
        raise InputError("every row has the same label, so no threshold is better than another. Fit on rows of both.")


def _warn_about_small_groups(sample: Sample) -> None:
    """Warn for an in-sample fit. A guarantee's margins already account for each group's size."""
    indices = np.flatnonzero(sample.row_counts.sum(axis=1) < _MIN_GROUP_ROWS)
    if names := [format_group_name(sample.groups[i]) for i in indices]:
        message = (
            f"the rules for groups of under {_MIN_GROUP_ROWS} rows are unreliable, "
            f"and constrain the other groups: {format_list(names)}. Consider coarser groups."
        )
        warnings.warn(message, EvenhandWarning, stacklevel=5)
