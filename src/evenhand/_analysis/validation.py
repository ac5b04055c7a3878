"""Resolve the measures of an analysis, and validate that its checks and options apply to the predictions."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from pickle import PicklingError
from typing import Any

from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.request import Request
from evenhand._analysis.search import count_candidates
from evenhand._data.classes import find_class_index
from evenhand._data.scored_rows import ScoredRows
from evenhand._measures import custom
from evenhand._measures.aliases import add_aliases, resolve_alias
from evenhand._measures.base import MeasureSpec
from evenhand._measures.classification import FAVOURABLE_RATE
from evenhand._measures.counterfactual import ANSWER_SHIFT, FLIP_RATE, PAIR_MEASURES
from evenhand._measures.layout import FAVOURABLE_DIRECTIONS, Layout
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._measures.tasks import MEASURE_NAMES, MEASURES, REGRESSION_MEASURES, TASKS, Task
from evenhand._schema.check import Check, get_gap_form, get_measure_name
from evenhand._schema.options import AuditOptions
from evenhand._sources.source import EvaluationKey, PartitionData
from evenhand._utils.exceptions import InputError, quote_value, suggest_names
from evenhand._utils.text import pluralize

_MAX_CANDIDATES, _MAX_COMBINATIONS = 2_000_000, 2_000

_PAIR_MEASURE_NAMES = [measure.name for measure in PAIR_MEASURES]


def resolve_check_aliases(options: AuditOptions, measures: Any) -> AuditOptions:
    """Replace each alias in the checks with the built-in name, unless a custom measure has that name."""
    custom_names = [measure.name for measure in collect_custom_measures(measures, options.checks)]
    checks = (
        replace(check, measure=resolve_alias(check.measure, custom_names)) if isinstance(check.measure, str) else check
        for check in options.checks
    )
    return replace(options, checks=tuple({(str(check), check.against): check for check in checks}.values()))


def collect_custom_measures(provided: Any, checks: Sequence[Check]) -> tuple[custom.Measure, ...]:
    """Collect the custom measures in `provided` and in `checks`, and validate the measure name of each check."""
    if provided is None:
        provided = []
    measures = provided if isinstance(provided, list | tuple) else [provided]
    by_name: dict[str, custom.Measure] = {}
    for measure in [*measures, *(check.measure for check in checks if not isinstance(check.measure, str))]:
        if not isinstance(measure, custom.Measure):
            raise InputError(
                f"measures holds {measure!r}. Expected Measure(name, function); built-in measures need not be listed."
            )
        if by_name.setdefault(measure.name, measure) != measure:
            raise InputError(f"two different measures are named {quote_value(measure.name)}. Names must be unique.")
    known_names = [*add_aliases(MEASURE_NAMES), *_PAIR_MEASURE_NAMES, *by_name]
    for check in checks:
        if get_measure_name(check) not in known_names:
            raise InputError(
                f"there is no measure {quote_value(get_measure_name(check))}. "
                f"{suggest_names(get_measure_name(check), known_names)}"
            )
    return tuple(by_name.values())


def resolve_favourable_class(value: Any, data: ScoredRows) -> int | None:
    """Return the class index of the favourable outcome, or None. For regression, "low" is 0 and "high" is 1."""
    if value is None:
        return None
    if data.ensemble.scale != "value":
        return find_class_index("favourable", value, data.rows.classes)
    if value not in FAVOURABLE_DIRECTIONS:
        raise InputError(f"favourable is {quote_value(value)}, but this model predicts values. Use low or high.")
    return FAVOURABLE_DIRECTIONS.index(value)


def check_picklable(measures: Sequence[custom.Measure], executor: Executor | None) -> None:
    """Raise `InputError` if `executor` uses processes and a custom measure cannot be pickled."""
    if not isinstance(executor, ProcessPoolExecutor):
        return
    try:
        ForkingPickler.dumps(measures)
    except (PicklingError, AttributeError) as error:
        raise InputError(
            f"a measure's function cannot be sent to another process ({error}). Define it with def at module level."
        ) from error


def check_deferral_applies(data: ScoredRows, by: str, policy: object) -> None:
    """Raise `InputError` unless rows of `data` can be deferred to a human by the criterion `by`."""
    if policy is not None:
        raise InputError("refer applies to the model's own decisions. Audit the policy and the referral separately.")
    if data.ensemble.scale == "value":
        raise InputError("refer applies to decisions, and this model predicts values. Remove it.")
    if by == "margin" and data.ensemble.decisions is not None:
        raise InputError("--refer-by margin needs a threshold, but decisions were provided. Use --refer-by predictive.")
    if by != "margin" and not data.ensemble.has_probabilities:
        raise InputError(f"referring by {by} uncertainty needs probabilities. Use --refer-by margin.")
    if by == "epistemic" and data.ensemble.member_count == 1:
        raise InputError("referring by epistemic uncertainty needs more than one member. Use --refer-by margin.")


def find_untestable_reason(estimates: GroupEstimates, measure: MeasureSpec, form: str) -> str | None:
    """Return the reason that gaps in `measure` cannot be tested in this `form`, or None if they can."""
    if unmet := [
        estimates.not_applicable[requirement]
        for requirement in measure.requirements
        if requirement in estimates.not_applicable
    ]:
        return str(unmet[0])
    if measure.descriptive:
        return "it is descriptive, and has no valid confidence interval"
    forms = [measure.gap_form] if measure.gap_form else estimates.get_forms(measure)
    if form not in forms:
        prefix = "some values are negative, so " if measure.negative_weight_statistic and form == "ratio" else ""
        return f"{prefix}it is compared only by its {' or '.join(forms)}"
    if measure.requires_ranks and estimates.streamed and (estimates.layout.weighted or estimates.layout.clustered):
        return "it has no interval when weighted or clustered rows are streamed (load all rows with --no-stream)"
    return None


def _explain_absent_measure(name: str, regression: bool) -> str:
    if name in _PAIR_MEASURE_NAMES:
        return "it needs rows that differ only in their group, named with --pair"
    if name in (REGRESSION_MEASURES if regression else MEASURES):
        return "it needs a policy of equal coverage, in --policy"
    if name in REGRESSION_MEASURES:
        return "it is for regression, with --scale value"
    return str(Reason(ReasonCode.REGRESSION)) if regression else "it needs several labels"


def validate_checks(overall_by_label: Sequence[GroupEstimates], checks: Sequence[Check]) -> None:
    """Raise `InputError` for a check that applies to no label, or that cannot fail.

    Args:
        overall_by_label: The overall estimates of each label.
        checks: The checks to validate.
    """
    for check in checks:
        name, form = get_measure_name(check), get_gap_form(check)
        with_measure = [
            estimates
            for estimates in overall_by_label
            if any(measure.name == name for measure in estimates.plan.measures)
        ]
        # Prefer a label with labelled rows, so that an empty one does not prevent checking the others.
        overall = max(with_measure, key=lambda estimates: estimates.labelled_row_count > 0, default=None)
        if overall is None:
            cause = _explain_absent_measure(name, overall_by_label[0].layout.is_regression)
            raise InputError(f"the check {check} cannot apply: {cause}.")
        measures = {spec.name: spec for spec in overall.plan.task.measures.values() if not spec.requires_sets}
        measures |= {spec.name: spec for spec in overall.plan.measures}
        measure = measures[name]
        if reason := find_untestable_reason(overall, measure, form):
            testable_names = [
                name for name, other in measures.items() if not find_untestable_reason(overall, other, form)
            ]
            raise InputError(
                f"the check {check} cannot apply: {reason}. "
                f"These measures can be checked by their {form}: {', '.join(testable_names) or 'none'}."
            )
        if measure.unit == "share" and (check.difference or 0) > 1:
            raise InputError(f"the check {check} could never fail: a rate is from 0 to 1. For 5 points, use 0.05.")


def select_measure_names(
    checks: Sequence[Check], get_extra_measures: Callable[[Task], Iterable[MeasureSpec]]
) -> tuple[str, ...]:
    """Return the names of the measures that `compare` or `monitor` accumulates.

    They are the measures of `checks`, or the default ones without checks, and those of `get_extra_measures`.
    """
    for check in checks:
        measure = MEASURES.get(get_measure_name(check))
        if measure is not None and measure.gap_form and measure.name != "equalized_odds":
            raise InputError(
                f"{measure.name} exists only between two groups, and only audit can check it. Check its base measures."
            )
    defaults = [FLIP_RATE, ANSWER_SHIFT, FAVOURABLE_RATE]
    defaults += [measure for task in TASKS.values() for measure in task.default_decision_measures]
    requested = list(map(get_measure_name, checks)) or [measure.name for measure in defaults]
    return (*requested, *(measure.name for task in TASKS.values() for measure in get_extra_measures(task)))


def resolve_search_measures(
    name: str, head: PartitionData, requests: Mapping[EvaluationKey, Request]
) -> dict[EvaluationKey, MeasureSpec]:
    """Return the measure called `name` for each key that has it, and validate that it can be searched."""
    measure_by_key = {}
    for key, request in requests.items():
        plan = request.build_plan(head[key])
        if measure := next((spec for spec in plan.measures if spec.name == name), None):
            if reason := _find_unsearchable_reason(measure, plan.layout, is_benefit=request.include_members):
                raise InputError(f"{name} cannot be searched: {reason}.")
            measure_by_key[key] = measure
    if not measure_by_key:
        hint = (
            "It is for another kind of model."
            if name in MEASURE_NAMES
            else suggest_names(name, [*add_aliases(MEASURE_NAMES), "benefit"])
        )
        raise InputError(f"there is no measure {quote_value(name)} to search. {hint}")
    return measure_by_key


def _find_unsearchable_reason(measure: MeasureSpec, layout: Layout, *, is_benefit: bool) -> str | None:
    if measure.row_terms is None:
        return "it is descriptive, or exists only between two groups"
    if measure.per_class and layout.class_count > 2:
        return "with more than two classes it has a value per class; use accuracy, or favourable_rate with --favourable"
    if unmet := sorted(layout.unmet_requirements & set(measure.requirements)):
        return f"it needs {' and '.join(unmet)}".replace("_", " ")
    if is_benefit and not (layout.member_count > 1 and measure.reports_benefit):
        return "a gain from ensembling needs several members, and a measure for which it is defined"
    return None


def check_search_size(level_counts: list[int], depth: int) -> int:
    """Return the number of candidate subgroups, given each column's number of values, and enforce its limit."""
    candidates, combinations = (
        count_candidates(level_counts, depth),
        math.comb(len(level_counts), min(depth, len(level_counts))),
    )
    if candidates > _MAX_CANDIDATES or combinations > _MAX_COMBINATIONS:
        raise InputError(
            f"{pluralize(len(level_counts), 'column')} at depth {depth} make {candidates:,} subgroups or more, in "
            f"{combinations:,} combinations; the limits are {_MAX_CANDIDATES:,} and {_MAX_COMBINATIONS:,}. "
            "Lower --depth, or leave out columns, first those with many values."
        )
    return candidates
