"""`monitor`: test a model's predictions for disparities over time."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from evenhand._analysis.alarms import MonitoredCheck, allocate_error_rates
from evenhand._analysis.counterfactual_pairs import match_pairs
from evenhand._analysis.diagnostics import diagnose_input
from evenhand._analysis.disparity import run_tests
from evenhand._analysis.evaluation import (
    Evaluation,
    build_requests,
    evaluate_requests,
    prepare_source,
    resolve_label_thresholds,
)
from evenhand._analysis.findings import summarize_tests
from evenhand._analysis.group_comparisons import (
    count_family,
    has_sampled_decisions,
    list_decision_comparisons,
    split_combined_measures,
)
from evenhand._analysis.groupings import Groupings
from evenhand._analysis.period_diagnostics import build_period_group_rows, diagnose_new_groups, diagnose_periods
from evenhand._analysis.request import Request
from evenhand._analysis.series import Series
from evenhand._analysis.validation import (
    collect_custom_measures,
    resolve_check_aliases,
    select_measure_names,
    validate_checks,
)
from evenhand._analysis.verdicts import select_worst_verdict
from evenhand._analysis.window import MIN_LABEL_DELAY, Window, plan_window_tests
from evenhand._api.document import build_document, build_meta, collect_diagnostics, compute_input_hash, list_measures
from evenhand._api.result_types import Monitoring
from evenhand._data.groups import Bins, find_column
from evenhand._data.periods import PERIOD_UNITS, fill_missing_periods
from evenhand._data.predictions import Predictions
from evenhand._io.scan import Scan
from evenhand._measures.accumulator import check_total_memory
from evenhand._measures.counterfactual import ANSWER_SHIFT
from evenhand._measures.custom import Measure
from evenhand._schema.check import Check, get_measure_name
from evenhand._schema.findings import Diagnostic, Finding
from evenhand._schema.options import AuditOptions
from evenhand._sources.periods import Periods
from evenhand._sources.source import Source, create_source
from evenhand._utils.exceptions import InputError, check_choice, check_count


def monitor(
    predictions: Predictions | Scan,
    *,
    over: str,
    by: str | Sequence[str | Sequence[str]] | None = None,
    checks: Sequence[Check | str] = (),
    checks_only: bool = False,
    every: Literal["day", "week", "month", "quarter"] | None = None,
    horizon: int = 52,
    window: int | None = None,
    label_delay: int | None = None,
    tolerance: float | None = None,
    ratio_tolerance: float | Sequence[float] | None = None,
    threshold: float | Mapping[str, float] | None = None,
    against: Literal["any", "reference"] = "any",
    reference: Mapping[str, Any] | None = None,
    favourable: Any = None,
    decision_names: Mapping[Any, str] | None = None,
    measures: Sequence[Measure] = (),
    within: str | Sequence[str] | None = None,
    unknown: Literal["keep", "exclude"] = "keep",
    exclude_under: float = 0.0,
    bins: Bins | None = None,
    confidence: float = 0.95,
    title: str | None = None,
    executor: Executor | None = None,
) -> Monitoring:
    """Raise an alarm when a gap is significantly outside its limit, and audit the latest periods.

    It is stateless: pass all periods on each call. Adding a period does not change the earlier alarms.

    Args:
        predictions: The rows of every period. The latest may have no labels yet.
        over: The group column that holds each row's period: a number or a date.
        by: The groupings, as in `audit`. A group is monitored from the first period that has it.
        checks: What to monitor. Default: the tests of `audit`, except the gain from ensembling.
        checks_only: Skip the groups' uncertainty, which no check needs.
        every: Pool dates by "day", "week", "month" or "quarter". Default: each distinct value is a period.
        horizon: The number of periods over which the probability of any false alarm is at most 1 − confidence.
        window: The number of latest periods that are audited. Default: a quarter of the periods, rounded up.
        label_delay: The maximum lag of the latest labels, in periods. Default: `window`, and at least 3.
        tolerance: The largest acceptable difference between rates, as in `audit`.
        ratio_tolerance: The acceptable ratios, as in `audit`.
        threshold: A number that overrides the threshold of `predictions`; or, with several labels, a dict by label.
        against: Which pairs of groups to test, as in `audit`.
        reference: The reference group, as in `audit`.
        favourable: The favourable decision, as in `audit`.
        measures: Custom measures, as in `audit`.
        within: Group columns to stratify by, as in `audit`.
        unknown: Whether to compare the group with a missing value, as in `audit`.
        decision_names: Display names for the decisions, as in `audit`.
        exclude_under: The minimum fraction of rows in a compared group, as in `audit`.
        bins: Bin edges for numeric group columns, as in `audit`.
        confidence: The confidence level, as in `audit`.
        title: The title of the report, as in `audit`.
        executor: Processes the partitions of a scan, as in `audit`.

    Returns:
        A `Monitoring`, with each period's gaps and any alarm.

    Raises:
        InputError: A date is ambiguous, a row has no period, or the threshold is a rule fitted on the rows.

    Example:
        >>> import evenhand as eh
        >>> groups = {"sex": list("MMMMFFFF") * 50, "week": [1] * 200 + [2] * 200}
        >>> hired = eh.Predictions(decisions=[1, 1, 1, 0, 1, 0, 0, 0] * 50, groups=groups)
        >>> eh.monitor(hired, over="week", by="sex").findings[0].code
        'alarm'
    """
    options = AuditOptions.from_arguments(
        checks=checks,
        checks_only=checks_only,
        against=against,
        favourable=favourable,
        decision_names=decision_names,
        within=within,
        unknown=unknown,
        exclude_under=exclude_under,
        confidence=confidence,
        title=title,
        tolerance=tolerance,
        ratio_tolerance=ratio_tolerance,
    )
    horizon = check_count("horizon", horizon)
    window = None if window is None else check_count("window", window)
    label_delay = None if label_delay is None else check_count("label_delay", label_delay, 0)
    if every is not None:
        check_choice("every", every, PERIOD_UNITS)
    options = resolve_check_aliases(options, measures)
    measure_names = select_measure_names(
        options.checks, lambda task: () if options.checks_only else task.default_uncertainty_measures
    )
    request = Request(custom_measures=collect_custom_measures(measures, options.checks), measure_names=measure_names)
    source = create_source(predictions, executor)
    over = find_column(over, source.first_rows.rows.groups.columns)

    def evaluate_source(source: Source) -> tuple[Periods, list[Evaluation]]:
        source = prepare_source(source, resolve_label_thresholds(source, threshold), bins)
        if any(data.ensemble.fitted_threshold for data in source.head.values()):
            raise InputError(
                "a threshold fitted on the rows would move as periods are added. Set threshold to the number that the "
                "model uses."
            )
        groupings = Groupings.from_options(source.first_rows.rows.groups.columns, by, reference, options, over=over)
        # `Series` applies `exclude_under` to each period separately.
        groupings = replace(groupings, comparison_rule=replace(groupings.comparison_rule, exclude_under=0))
        source, groupings, _ = match_pairs(source, groupings, options.favourable)
        periods = Periods.from_source(source, over, every)
        return periods, evaluate_requests(
            source, build_requests(source, request, options.favourable), groupings, periods.split
        )

    periods, evaluations = source.run_analysis(evaluate_source)
    cumulative = [evaluation for evaluation in evaluations if evaluation.key.period is None]
    validate_checks([evaluation.estimates.overall for evaluation in cumulative], options.checks)
    is_sampled = not options.checks and any(
        has_sampled_decisions(evaluation.estimates.overall) for evaluation in cumulative
    )
    if is_sampled or ANSWER_SHIFT.name in map(get_measure_name, options.checks):
        raise InputError(
            "monitor cannot separate the random flips of sampled answers from those that the group causes. Audit "
            "each period, or monitor all flips with --check flip_rate:difference=D."
        )
    calendar = fill_missing_periods(periods.names)
    length = min(window or math.ceil(len(calendar) / 4), len(calendar))
    audit_window = Window(calendar, length, max(length, MIN_LABEL_DELAY) if label_delay is None else label_delay)
    by_key = {evaluation.key: evaluation.drop_reference() for evaluation in evaluations}
    by_label = {
        evaluation.key: {name: by_key[replace(evaluation.key, period=name)] for name in periods.names}
        for evaluation in cumulative
    }
    # For each grouping, the series of each label.
    groupings = [
        [_build_series(label, by_label[label.key], index, options) for label in cumulative]
        for index in range(len(cumulative[0].groupings.by))
    ]
    monitored = [
        [check for series in labels for check in _list_monitored_checks(series, options)] for labels in groupings
    ]
    _check_memory(monitored, evaluations, len(periods.names))
    findings, tables = _run_alarms(monitored, horizon, periods.independent_count, options.alpha)

    plans = [[plan_window_tests(series, audit_window, options) for series in labels] for labels in groupings]
    family_size = sum(count_family(comparisons) for labels in plans for comparisons, _ in labels)
    tests = []
    for labels in plans:
        grouping_tests = [
            test
            for comparisons, _ in labels
            for comparison in comparisons
            for test in run_tests(comparison, options.alpha, family_size)
        ]
        grouping_tests += [test for _, unassessable in labels for test in unassessable]
        findings += summarize_tests(grouping_tests, options.alpha)
        tests += grouping_tests

    all_diagnostics = collect_diagnostics(
        cumulative, lambda label: _diagnose_label(label, by_label[label.key], groupings, audit_window)
    )
    all_diagnostics += [diagnostic for labels in groupings for diagnostic in diagnose_new_groups(labels[0])]
    if len(periods.names) > horizon:
        evidence = {"period": periods.names[horizon], "horizon": horizon}
        all_diagnostics.append(Diagnostic("past_horizon", evidence, "not_assessable", blocks_gate=True))
    if periods.independent_count is not None:
        all_diagnostics.append(Diagnostic("returning_clusters", {"period": periods.names[periods.independent_count]}))
    tables["groups"] = [
        row
        for name in periods.names
        for by_period in by_label.values()
        for estimates in by_period[name].estimates.by_grouping
        for row in build_period_group_rows(name, estimates, options.alpha)
    ]
    meta = build_meta(cumulative, options) | {"over": over, "every": every, "horizon": horizon, "periods": calendar}
    meta |= {"window": audit_window.length, "label_delay": audit_window.label_delay, "family_size": family_size}
    meta["input_hash"] = compute_input_hash(
        by_period[name] for name in periods.names for by_period in by_label.values()
    )
    document = build_document("monitoring", meta, list_measures(cumulative), tests, findings, all_diagnostics, **tables)
    return Monitoring(document, source.first_rows.sources)


def _build_series(
    cumulative: Evaluation, periods: Mapping[str, Evaluation], index: int, options: AuditOptions
) -> Series:
    """Return one label's series in the grouping at `index`."""
    groupings, plan = next(iter(periods.values())).groupings, cumulative.estimates.overall.plan
    return Series(
        cumulative.estimates.tested[index],
        {name: evaluation.estimates.tested[index] for name, evaluation in periods.items()},
        partial(groupings.build_tested_estimates, index, plan, cumulative.key.output),
        options.exclude_under,
    )


def _list_monitored_checks(series: Series, options: AuditOptions) -> list[MonitoredCheck]:
    """List the checks that can raise an alarm. They may not depend on the data, which later periods change."""
    comparisons = split_combined_measures(list_decision_comparisons(series.cumulative, options, rare_classes=set()))
    return [
        MonitoredCheck(comparison, series)
        for comparison in comparisons
        if options.checks or comparison.form in comparison.measure.forms
    ]


def _run_alarms(
    monitored: Sequence[Sequence[MonitoredCheck]], horizon: int, independent_periods: int | None, alpha: float
) -> tuple[list[Finding], dict[str, list[Any]]]:
    """Return each grouping's finding on its alarms, and the tables `alarms`, `periods` and `cumulative`."""
    error_rates = iter(allocate_error_rates([check for checks in monitored for check in checks], alpha))
    findings, tables = [], {name: list[Any]() for name in ("alarms", "periods", "cumulative")}
    for checks in monitored:
        rows, verdicts = {name: list[Any]() for name in tables}, list[Any]()
        for check in checks:
            is_raised = check.detect_alarms(horizon, next(error_rates), independent_periods)
            cumulative = list(check.list_cumulative_rows(alpha))
            rows["alarms"] += check.list_alarm_rows(is_raised)
            rows["periods"] += check.list_period_rows(is_raised, alpha)
            rows["cumulative"] += cumulative
            verdicts += [
                row["verdict"] for row in cumulative if check.cumulative.required or row["verdict"] == "exceeds"
            ]
        series = checks[0].series
        rows["alarms"].sort(key=lambda row: (series.names.index(row["period"]), row["worse_off"] is None))
        exceeding_periods = {row["period"] for row in rows["periods"] if row["verdict"] == "exceeds"}
        evidence = {
            "by": list(series.cumulative.by),
            "beyond": [name for name in series.names if name in exceeding_periods],
            "cumulative": select_worst_verdict(list(filter(None, verdicts)) or ["not_assessable"]),
        }
        if rows["alarms"]:
            findings.append(Finding("alarm", "exceeds", "", evidence | rows["alarms"][0]))
        else:
            has_evidence = any(check.evidence.any() for check in checks)
            findings.append(Finding("no_alarm", None if has_evidence else "not_assessable", "", evidence))
        for name, table in tables.items():
            table += rows[name]
    return findings, tables


def _check_memory(
    monitored: Sequence[Sequence[MonitoredCheck]], evaluations: Sequence[Evaluation], period_count: int
) -> None:
    """Check the memory limit, including the table rows for each pair of groups, measure and period."""
    gap_count = sum(int((period_count + 1 - check.starts).sum()) for checks in monitored for check in checks)
    accumulators = [accumulator for evaluation in evaluations for accumulator in evaluation.sums.summary.accumulators]
    check_total_memory(
        f"monitoring {gap_count:,} gaps between groups, over {period_count:,} periods,",
        "Use --against reference, name fewer measures with --check, or pool the periods with --every.",
        sum(array.nbytes for accumulator in accumulators for array in accumulator.sums.values()),
        gap_row_count=gap_count,
    )


def _diagnose_label(
    cumulative: Evaluation, periods: Mapping[str, Evaluation], groupings: Sequence[Sequence[Series]], window: Window
) -> list[Diagnostic]:
    """Return one label's diagnostics on all rows. One that concerns some periods names them."""
    by_grouping = [
        estimates.replace_reference(labels[0].cumulative.reference, labels[0].cumulative.excluded)
        for estimates, labels in zip(cumulative.estimates.by_grouping, groupings, strict=True)
    ]
    overall = diagnose_input(cumulative.sums.summary, cumulative.estimates.overall, by_grouping)
    by_period = list(
        diagnose_periods({name: evaluation.estimates.overall for name, evaluation in periods.items()}, window)
    )
    replaced_codes = {"reference_not_heaviest", *(diagnostic.code for diagnostic in by_period)}
    return [*by_period, *(diagnostic for diagnostic in overall if diagnostic.code not in replaced_codes)]
