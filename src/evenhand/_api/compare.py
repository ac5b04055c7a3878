"""`compare`: test several models against a baseline on the same rows."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Literal

from evenhand._analysis.comparison import LEVELS, Challenger, find_alternatives, get_performance_form
from evenhand._analysis.counterfactual_pairs import match_pairs
from evenhand._analysis.disparity import run_tests
from evenhand._analysis.evaluation import (
    Evaluation,
    build_requests,
    evaluate_requests,
    group_evaluations,
    prepare_source,
)
from evenhand._analysis.group_comparisons import count_family, has_sampled_decisions, list_decision_comparisons
from evenhand._analysis.groupings import Groupings
from evenhand._analysis.request import Request
from evenhand._analysis.validation import (
    collect_custom_measures,
    find_untestable_reason,
    resolve_check_aliases,
    select_measure_names,
    validate_checks,
)
from evenhand._api.document import build_document, build_meta, collect_diagnostics, list_measures
from evenhand._api.result_types import Comparison
from evenhand._data.groups import Bins
from evenhand._data.predictions import Predictions
from evenhand._data.scored_rows import get_label_threshold
from evenhand._io.scan import Scan
from evenhand._measures.aliases import add_aliases, resolve_alias
from evenhand._measures.custom import Measure
from evenhand._schema.check import Check
from evenhand._schema.findings import INVALID_INPUT_CODES, Diagnostic
from evenhand._schema.options import AuditOptions
from evenhand._schema.tables import TestRow
from evenhand._sources.alignment import align_models, attach_baseline_decisions, combine_sources
from evenhand._sources.source import EvaluationKey, Source, create_source
from evenhand._utils.exceptions import InputError, check_number, quote_value, suggest_names


def compare(
    models: Mapping[str, Predictions | Scan],
    *,
    by: str | Sequence[str | Sequence[str]] | None = None,
    checks: Sequence[Check | str] = (),
    checks_only: bool = False,
    margin: float = 0.01,
    performance: Sequence[str] = (),
    threshold: float | str | Mapping[str, float | str | Mapping[str, float | str]] | None = None,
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
) -> Comparison:
    """Test whether each model's gaps are wider than the baseline's, on the same rows.

    Args:
        models: The predictions of two or more models, by name. The first is the baseline, and provides the labels and
            groups. Rows are matched by id, or else by position.
        by: The groupings, as in `audit`.
        checks: Which measures to compare, and in which form. Default: the tests of decisions in `audit`. A model is
            also worse if it exceeds a limit that the baseline is within.
        checks_only: Skip the ranking measures, and so the search for a less discriminatory alternative.
        margin: The non-inferiority margin for changes in gaps and in performance. It is relative for a ratio, and for
            a loss such as the error of a regression.
        performance: The overall measures that are compared and gated, by name. Default: accuracy, with an advisory
            test of balanced accuracy, or for regression the mean absolute error. An alternative must always maintain
            its AUROC too, or its balanced accuracy where there are only decisions.
        threshold: Overrides the models' thresholds: one value, or a dict by model. With several labels, a key may
            also be a label, for every model, and a model may have a dict by label.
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
        A `Comparison`, with a finding for each model and grouping.

    Raises:
        InputError: There are fewer than two models, they scored different rows, or a measure cannot apply.

    Example:
        >>> import evenhand as eh
        >>> sex = {"sex": list("MMMMFFFF") * 50}
        >>> old = eh.Predictions(decisions=[1, 1, 0, 0, 1, 1, 0, 0] * 50, groups=sex)
        >>> new = eh.Predictions(decisions=[1, 1, 1, 0, 1, 0, 0, 0] * 50, groups=sex)
        >>> eh.compare({"old": old, "new": new}).findings[0].verdict
        'worse'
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
    )
    margin = check_number("margin", margin, 0, 1, closed=True)
    if not isinstance(models, Mapping) or len(models) < 2:
        raise InputError(
            "models must map two or more names to predictions, the baseline first: "
            ' {"champion": old, "challenger": new}.'
        )
    options = resolve_check_aliases(options, measures)
    custom_measures = collect_custom_measures(measures, options.checks)
    performance_names = _parse_performance_names(performance, [measure.name for measure in custom_measures])
    measure_names = select_measure_names(options.checks, lambda task: task.performance[:1] if task.performance else ())
    measure_names += (
        *performance_names,
        *(measure.name for measure in LEVELS if not (options.checks_only and measure.requires_ranks)),
    )
    request = Request(custom_measures=custom_measures, measure_names=measure_names)

    def evaluate_source(source: Source) -> list[Evaluation]:
        source = prepare_source(align_models(source), _resolve_thresholds(source, threshold), bins).add_step(
            attach_baseline_decisions
        )
        groupings = Groupings.from_options(source.first_rows.rows.groups.columns, by, reference, options)
        source, groupings, _ = match_pairs(source, groupings, options.favourable)
        return evaluate_requests(source, build_requests(source, request, options.favourable), groupings)

    sources = {
        str(name): create_source(predictions, executor, f"the model {quote_value(name)}")
        for name, predictions in models.items()
    }
    evaluations = combine_sources(sources).run_analysis(evaluate_source)
    by_model = group_evaluations(evaluations, lambda key: key.model)
    sampling_modes = {has_sampled_decisions(labels[0].estimates.overall) for labels in by_model.values()}
    if len(sampling_modes) > 1 and not options.checks:
        raise InputError(
            "only some of these models have sampled answers, which also flip at random, so their flips cannot be "
            "compared. Give every model sampled answers, or none."
        )
    for labels in by_model.values():
        validate_checks([evaluation.estimates.overall for evaluation in labels], options.checks)
        for name in performance_names:
            _check_performance(name, labels)

    (baseline_name, baseline), *others = by_model.items()
    challengers = [Challenger((baseline_name, name), options, margin) for name, _ in others]
    for challenger, (_, labels) in zip(challengers, others, strict=True):
        for old, new in zip(baseline, labels, strict=True):
            challenger.add_label(old.estimates, new.estimates, performance_names)
    family_size = sum(challenger.family_size for challenger in challengers)
    results = [(challenger, challenger.run_tests(family_size)) for challenger in challengers]
    findings = [finding for challenger, tests in results for finding in challenger.summarize_tests(tests)]
    if not options.checks_only:
        findings += find_alternatives(results, family_size)
    diagnostics = _collect_model_diagnostics(by_model)
    diagnostics += [diagnostic for challenger in challengers for diagnostic in challenger.diagnose_levels(family_size)]

    files = list(dict.fromkeys(path for evaluation in evaluations for path in evaluation.head.sources))
    meta = build_meta(evaluations, options) | {"models": list(by_model), "margin": margin, "family_size": family_size}
    meta |= {"thresholds": _collect_applied_thresholds(by_model), "files": [path.name for path in files]}
    document = build_document(
        "comparison",
        meta,
        list_measures(baseline),
        [test for _, tests in results for test in tests],
        findings,
        diagnostics,
        differences=[row for challenger in challengers for row in challenger.list_difference_rows()],
        changes=[row for challenger in challengers for row in challenger.list_change_rows()],
        levels=[row for challenger in challengers for row in challenger.list_level_rows()],
        audits=[row for name, labels in by_model.items() for row in _audit_model(name, labels, options)],
    )
    return Comparison(document, files)


def _audit_model(name: str, labels: Sequence[Evaluation], options: AuditOptions) -> list[TestRow]:
    """Return one model's tests of decisions against the audit's limits, as an audit of that model would give them."""
    groupings = [estimates for evaluation in labels for estimates in evaluation.estimates.tested]
    comparisons = [
        comparison for estimates in groupings for comparison in list_decision_comparisons(estimates, options)
    ]
    family_size = count_family(comparisons)
    return [
        test.to_row() for comparison in comparisons for test in run_tests(comparison, options.alpha, family_size, name)
    ]


def _collect_model_diagnostics(by_model: Mapping[str, Sequence[Evaluation]]) -> list[Diagnostic]:
    """Return the baseline's diagnostics about the rows, and each model's about its scores, which name it."""
    collected: list[Diagnostic] = []
    for index, (name, labels) in enumerate(by_model.items()):
        for diagnostic in collect_diagnostics(labels):
            if diagnostic.code in INVALID_INPUT_CODES:
                # Replacing an inverted baseline is no reason to fail.
                blocks_gate = diagnostic.blocks_gate and (index > 0 or diagnostic.code != "inverted_member")
                collected.append(
                    replace(diagnostic, evidence={**diagnostic.evidence, "candidate": name}, blocks_gate=blocks_gate)
                )
            elif index == 0 or (diagnostic.code == "unmatched_rows" and diagnostic not in collected):
                collected.append(diagnostic)
    return collected


def _parse_performance_names(performance: Any, custom_names: Sequence[str]) -> list[str]:
    if performance is None:
        return []
    names = performance if isinstance(performance, list | tuple) else [performance]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f'performance is {performance!r}. Expected names of measures, such as ["auroc"].')
    return list(dict.fromkeys(resolve_alias(name, custom_names) for name in names))


def _check_performance(name: str, labels: Sequence[Evaluation]) -> None:
    """Raise `InputError` unless the performance measure `name` can be tested for some label of a model."""
    overall_by_label = [evaluation.estimates.overall for evaluation in labels]
    matches = [
        (overall, measure) for overall in overall_by_label for measure in overall.plan.measures if measure.name == name
    ]
    if not matches:
        known_names = [
            spec.name
            for overall in overall_by_label
            for spec in (*overall.plan.task.measures.values(), *overall.plan.measures)
            if spec.better and not (spec.requires_sets or spec.gap_form)
        ]
        suggestion = suggest_names(name, add_aliases(dict.fromkeys(known_names)))
        raise InputError(f"these models have no measure of performance {quote_value(name)}. {suggestion}")
    estimates, measure = max(matches, key=lambda match: match[0].labelled_row_count)
    if measure.gap_form:
        reason: str | None = "it exists only between two groups"
    elif measure.better is None:
        reason = "neither a higher nor a lower value of it is better"
    else:
        reason = find_untestable_reason(estimates, measure, get_performance_form(measure))
    if reason:
        raise InputError(f"{name} cannot be a measure of performance: {reason}.")


def _resolve_thresholds(source: Source, threshold: Any) -> dict[EvaluationKey, Any]:
    """Return each key's threshold. The precedence is: by model and label, then by model, then by label."""
    if not isinstance(threshold, Mapping):
        return dict.fromkeys(source.head, threshold)
    models, labels = list(dict.fromkeys(str(key.model) for key in source.head)), source.labels
    threshold = {str(name): value for name, value in threshold.items()}
    by_label = {name: value for name, value in threshold.items() if name not in models}
    if by_label and not labels:
        unknown_key = next(iter(by_label))
        raise InputError(
            f"threshold has the key {quote_value(unknown_key)}, which is not a model. "
            f"{suggest_names(unknown_key, models)}"
        )

    def resolve(key: EvaluationKey) -> Any:
        model_threshold = threshold.get(key.model)
        if key.output is None:
            return model_threshold
        model_threshold, label_threshold = (
            get_label_threshold(value, key.output, labels) for value in (model_threshold, by_label)
        )
        return label_threshold if model_threshold is None else model_threshold

    return {key: resolve(key) for key in source.head}


def _collect_applied_thresholds(by_model: Mapping[str, Sequence[Evaluation]]) -> dict[str, Any]:
    """Return the threshold of each model, or of each of its labels, unless it provides its decisions."""
    thresholds: dict[str, Any] = {}
    for name, (*labels, last) in by_model.items():
        if labels:
            thresholds[name] = {
                evaluation.key.output: evaluation.head.ensemble.decision_threshold
                for evaluation in labels
                if evaluation.head.ensemble.decisions is None
            }
        elif last.head.ensemble.is_binary and last.head.ensemble.decisions is None:
            thresholds[name] = last.head.ensemble.decision_threshold
    return thresholds
