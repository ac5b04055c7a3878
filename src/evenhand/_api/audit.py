"""`audit`: test one model's predictions for disparities between groups."""

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from evenhand._analysis.counterfactual_pairs import build_pair_rows, match_pairs
from evenhand._analysis.diagnostics import diagnose_pooled_gaps, diagnose_prediction_sets
from evenhand._analysis.disparity import DisparityTest, run_tests
from evenhand._analysis.evaluation import (
    Evaluation,
    build_requests,
    evaluate_requests,
    prepare_source,
    resolve_label_thresholds,
)
from evenhand._analysis.findings import summarize_tests
from evenhand._analysis.group_comparisons import (
    GroupComparison,
    count_family,
    list_audit_comparisons,
    list_constraint_comparisons,
    list_decision_comparisons,
)
from evenhand._analysis.groupings import Groupings
from evenhand._analysis.request import Request
from evenhand._analysis.validation import (
    check_deferral_applies,
    collect_custom_measures,
    resolve_check_aliases,
    validate_checks,
)
from evenhand._api.document import build_audit_tables, build_document, build_meta, collect_diagnostics, list_measures
from evenhand._api.policy_effects import describe_policy, find_policy_grouping
from evenhand._api.result_types import Audit
from evenhand._data.groups import Bins
from evenhand._data.predictions import Predictions, unwrap_predictions
from evenhand._data.scored_rows import ScoredRows
from evenhand._io.scan import Scan
from evenhand._measures.counterfactual import PAIR_MEASURES
from evenhand._measures.custom import Measure
from evenhand._measures.models import ENSEMBLE
from evenhand._measures.per_row import Consistency
from evenhand._measures.regression import INTERVAL_COVERAGE
from evenhand._mitigation.policy import DecisionPolicy, Policy, SetPolicy
from evenhand._schema.check import Check, get_measure_name
from evenhand._schema.findings import Diagnostic, Finding
from evenhand._schema.options import AuditOptions
from evenhand._sources.quantiles import compute_deferral_rule
from evenhand._sources.source import Source, create_source
from evenhand._utils.exceptions import EvenhandWarning, InputError


def audit(
    predictions: Predictions | Scan,
    *,
    by: str | Sequence[str | Sequence[str]] | None = None,
    reference: Mapping[str, Any] | None = None,
    threshold: float | str | Mapping[str, float | str] | None = None,
    bins: Bins | None = None,
    confidence: float = 0.95,
    tolerance: float | None = None,
    ratio_tolerance: float | Sequence[float] | None = None,
    benefit_tolerance: float | None = None,
    checks: Sequence[Check | str] = (),
    checks_only: bool = False,
    against: Literal["any", "reference"] = "any",
    favourable: Any = None,
    decision_names: Mapping[Any, str] | None = None,
    measures: Sequence[Measure] = (),
    within: str | Sequence[str] | None = None,
    unknown: Literal["keep", "exclude"] = "keep",
    exclude_under: float = 0.0,
    refer: float | None = None,
    refer_by: Literal["margin", "epistemic", "predictive"] = "margin",
    title: str | None = None,
    policy: Policy | None = None,
    validation: Predictions | None = None,
    consistency: Consistency | None = None,
    executor: Executor | None = None,
) -> Audit:
    """Test for disparities between groups in decisions, uncertainty and the gain from ensembling.

    Args:
        predictions: The model's predictions, in memory or as a scan of files.
        by: A list of groupings, each a column or a tuple of columns to cross. Default: each group column alone.
        reference: The group to compare with, such as {"sex": "Male"}. Default: the largest. `against` needs it.
        threshold: The decision threshold, which overrides that of `predictions`.
        bins: Bin edges for numeric group columns, in addition to those of `predictions`.
        confidence: The confidence level: pointwise in the descriptive tables, and family-wise for the findings.
        tolerance: The largest acceptable difference between rates. Default 0.05.
        ratio_tolerance: The acceptable ratios: r for the bounds r and 1/r, or the pair (lower, upper). Default 0.8.
        benefit_tolerance: The largest acceptable difference between groups in the gain from ensembling. Default 0.005.
        checks: What to test, in place of the default tests and their tolerances: each a `Check` or `--check` text.
        checks_only: Compute and store only what the checks and the input diagnostics need.
        against: "any" tests every pair of groups; "reference" tests only each group's disadvantage to the reference.
        favourable: The decision that is good for the person or, for regression, "low" or "high". Without it, verdicts
            treat the positive decision as favourable, and findings call no group worse off for its selection rate.
        decision_names: Display names for the decisions, such as {0: "approved", 1: "declined"}.
        measures: Custom measures, in addition to the built-in ones.
        within: Group columns to stratify by. The tests then use gaps that are standardised over the strata.
        unknown: "exclude" reports the group whose value is missing, but excludes it from comparisons.
        exclude_under: Exclude from comparisons each group with less than this fraction of the rows.
        refer: The fraction of least certain rows to defer to a human. Adds the `referral` table and its finding.
        refer_by: The deferral criterion: "margin" (distance to the threshold), "epistemic" or "predictive".
        title: The title of the report.
        policy: A policy whose expected decisions are added as the model "policy", and gated instead of the ensemble's.
        validation: The rows that the policy was fitted on. Adds the trade-off curve and the member weights.
        consistency: A result of `consistency`, to store and report with the audit.
        executor: Processes the partitions of a scan in parallel. Its workers must see the files under the same paths.

    Returns:
        An `Audit` with the findings, the tables and the gates.

    Raises:
        InputError: An option is out of range, a group column is unknown, or a check cannot apply.

    Example:
        >>> import evenhand as eh
        >>> hired = eh.Predictions(decisions=[1, 1, 1, 0, 1, 0, 0, 0] * 50, groups={"sex": list("MMMMFFFF") * 50})
        >>> eh.audit(hired, by="sex").findings[0].verdict
        'exceeds'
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
        benefit_tolerance=benefit_tolerance,
        refer=refer,
        refer_by=refer_by,
    )
    if not isinstance(policy, Policy | None):
        raise InputError(
            f"policy is a {type(policy).__name__}. Expected the result of mitigate(...) or read_policy(...)."
        )
    if validation is not None and (not isinstance(policy, DecisionPolicy) or isinstance(predictions, Scan)):
        raise InputError("validation needs a policy that makes decisions, and predictions that are in memory.")
    if not isinstance(consistency, Consistency | None):
        raise InputError(f"consistency is a {type(consistency).__name__}. Expected the result of consistency(...).")
    validation_rows = None if validation is None else unwrap_predictions(validation, "validation")
    options = resolve_check_aliases(options, measures)
    request = Request(policy, custom_measures=collect_custom_measures(measures, options.checks))
    if policy is not None and {measure.name for measure in PAIR_MEASURES} & set(map(get_measure_name, options.checks)):
        raise InputError(
            "pairs are compared by the model's own decisions, so that check cannot test a policy. Audit the "
            "decisions that evenhand apply gives, with --decisions."
        )
    if options.checks_only:
        if policy is not None:
            raise InputError(
                "policy and --checks-only are mutually exclusive: a policy's cost needs the other measures."
            )
        request = replace(request, measure_names=(*map(get_measure_name, options.checks), INTERVAL_COVERAGE.name))

    def evaluate_source(source: Source) -> tuple[list[Evaluation], AuditOptions, dict[str, Any]]:
        source_options, source_request, policy_groupings = options, request, []
        if policy is not None or options.refer is not None:
            source.get_single_label_rows()
        if policy is not None:
            source = source.transform_rows(partial(ScoredRows.with_options, bins=bins)).transform_rows(
                policy._prepare_audit_rows
            )
            source_options = policy._merge_audit_options(source.first_rows, options)
            policy_groupings = list(filter(None, [policy._find_group_columns(source.first_rows)]))
        source = prepare_source(source, resolve_label_thresholds(source, threshold), bins)
        groupings = Groupings.from_options(
            source.first_rows.rows.groups.columns, by, reference, source_options, policy_groupings
        )
        if options.refer is not None:
            check_deferral_applies(source.first_rows, options.refer_by, policy)
            source_request = replace(request, referral=compute_deferral_rule(source, options.refer, options.refer_by))
        source, groupings, pairing = match_pairs(source, groupings, source_options.favourable)
        evaluations = evaluate_requests(
            source, build_requests(source, source_request, source_options.favourable), groupings
        )
        return evaluations, source_options, {"pairs": build_pair_rows(source, pairing)} if pairing else {}

    evaluations, resolved_options, tables = create_source(predictions, executor).run_analysis(evaluate_source)
    validate_checks([evaluation.estimates.overall for evaluation in evaluations], options.checks)
    tables["consistency"] = [] if consistency is None else consistency.sweep.to_dicts()
    document = _build_audit(evaluations, resolved_options, policy, validation_rows, tables)
    for finding in document["findings"]:
        if finding["code"] == "policy_fitted_on_these_rows":
            warnings.warn(finding["message"], EvenhandWarning, stacklevel=2)
    sources = [
        *evaluations[0].head.sources,
        *(policy._sources if policy else ()),
        *(validation_rows.sources if validation_rows else ()),
    ]
    return Audit(document, sources)


def _plan_grouping(
    evaluations: Sequence[Evaluation], index: int, options: AuditOptions, policy: Policy | None
) -> tuple[list[GroupComparison], list[GroupComparison]]:
    """Return the comparisons of the grouping at `index`, and those of the decisions that a policy replaces."""
    by_label = [evaluation.estimates.tested[index] for evaluation in evaluations]
    comparisons = [comparison for estimates in by_label for comparison in list_audit_comparisons(estimates, options)]
    if not isinstance(policy, DecisionPolicy):
        return comparisons, []
    (estimates,) = by_label
    replaced = list_decision_comparisons(estimates, options, model=ENSEMBLE, is_audit=True)
    replaced = [comparison for comparison in replaced if comparison.measure.uses_decisions_only]
    if estimates.unstratified is find_policy_grouping(policy, evaluations[0]):
        constraints = list_constraint_comparisons(estimates.unstratified, policy._record)
        comparisons = [*constraints, *comparisons]
        replaced = [*(replace(comparison, model=ENSEMBLE) for comparison in constraints), *replaced]
    return comparisons, replaced


def _build_audit(
    evaluations: Sequence[Evaluation],
    options: AuditOptions,
    policy: Policy | None,
    validation_rows: ScoredRows | None,
    tables: Mapping[str, Any],
) -> dict[str, Any]:
    first = evaluations[0]
    plans = [_plan_grouping(evaluations, index, options, policy) for index in range(len(first.groupings.by))]
    family_size = sum(count_family(comparisons) for comparisons, _ in plans)
    tests, tests_before, findings = list[DisparityTest](), list[DisparityTest](), list[Finding]()
    for plan in plans:
        after, before = (
            [test for comparison in comparisons for test in run_tests(comparison, options.alpha, family_size)]
            for comparisons in plan
        )
        default_before = [test for test in before if test.comparison.finding == "decision_gap"]
        findings += summarize_tests([*default_before, *after], options.alpha)
        tests += after
        tests_before += before

    diagnostics = collect_diagnostics(evaluations)
    diagnostics += [
        diagnostic
        for evaluation in evaluations
        for diagnostic in diagnose_pooled_gaps(evaluation.estimates.tested, options)
    ]
    policy_tables: dict[str, Any] = {"repair": None, "sets": None}
    if policy is not None:
        policy_tables |= describe_policy(policy, first, validation_rows, options, tests_before)
        if first.sums.fingerprint.contains_fitting_rows(policy._record.fit):
            diagnostics.append(Diagnostic("policy_fitted_on_these_rows"))
    if isinstance(policy, SetPolicy):
        diagnostics += diagnose_prediction_sets(first.estimates, policy._record, options)
    meta = build_meta(evaluations, options) | {"family_size": family_size}
    tables = {**build_audit_tables(evaluations, options), **policy_tables, **tables}
    return build_document("audit", meta, list_measures(evaluations), tests, findings, diagnostics, **tables)
