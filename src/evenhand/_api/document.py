"""Assemble an analysis's estimates, tests and findings into its stored document."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import starmap
from typing import Any

from evenhand._analysis.benefits import build_benefit_rows
from evenhand._analysis.curves import build_curve_rows
from evenhand._analysis.cutoffs import build_cutoff_rows
from evenhand._analysis.descriptive_tables import (
    build_gap_rows,
    build_group_rows,
    build_impact_rows,
    build_referral_rows,
)
from evenhand._analysis.diagnostics import diagnose_input, diagnose_threshold_ties
from evenhand._analysis.disparity import DisparityTest, list_unassessed_rows
from evenhand._analysis.estimates import Estimates, build_population_rows
from evenhand._analysis.evaluation import Evaluation
from evenhand._analysis.gate import evaluate_gates
from evenhand._analysis.group_comparisons import get_deciding_model
from evenhand._analysis.request import Request
from evenhand._analysis.strata import StandardisedEstimates, build_adjusted_rows
from evenhand._data.classes import ClassValue, find_class_index
from evenhand._measures.base import MeasureSpec
from evenhand._measures.classification import FAVOURABLE_RATE
from evenhand._measures.layout import FAVOURABLE_DIRECTIONS
from evenhand._measures.models import MEMBERS
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._report.messages import format_finding
from evenhand._schema.findings import Diagnostic, Finding
from evenhand._schema.lazy_table import LazyTable
from evenhand._schema.options import AuditOptions
from evenhand._schema.results import create_document
from evenhand._schema.tables import DiagnosticRow
from evenhand._utils.exceptions import InputError
from evenhand._utils.version import VERSION


def build_document(
    kind: str,
    meta: dict[str, Any],
    measures: Iterable[MeasureSpec],
    tests: Sequence[DisparityTest],
    findings: Iterable[Finding],
    diagnostics: Sequence[Diagnostic],
    **tables: Any,
) -> dict[str, Any]:
    """Return a stored result, with its gates evaluated and its findings' messages formatted.

    Args:
        kind: The kind of result, which names its format.
        meta: The description of the input and the options.
        measures: The measures that the tables name.
        tests: The table of tests.
        findings: The findings that summarize the tests, without messages.
        diagnostics: The diagnostics, each of which also becomes a finding.
        tables: The other tables. They may replace `unassessed`, and the gates read any `alarms`.
    """
    alarms = tables.get("alarms")
    test_rows = [test.to_row() for test in tests]
    diagnostic_rows = [
        DiagnosticRow(code=diagnostic.code, blocks_gate=diagnostic.blocks_gate) for diagnostic in diagnostics
    ]
    findings = [
        *(Finding(diagnostic.code, diagnostic.verdict, "", diagnostic.evidence) for diagnostic in diagnostics),
        *findings,
    ]
    if kind != "explanation":
        tables = {
            "tests": test_rows,
            "diagnostics": diagnostic_rows,
            "unassessed": list_unassessed_rows(tests),
        } | tables
        tables["gates"] = evaluate_gates(test_rows, diagnostic_rows, alarms)
    document = create_document(kind, meta, measures, findings, **tables)
    for finding in document["findings"]:
        finding["evidence"]["headline"], finding["message"] = format_finding(finding, document)
    return document


def list_measures(evaluations: Sequence[Evaluation]) -> list[MeasureSpec]:
    return [measure for evaluation in evaluations for measure in evaluation.estimates.overall.plan.measures]


def diagnose_evaluation(evaluation: Evaluation) -> list[Diagnostic]:
    """Return the diagnostics of one evaluation."""
    estimates = evaluation.estimates
    input_diagnostics = diagnose_input(evaluation.sums.summary, estimates.overall, estimates.by_grouping)
    return [*input_diagnostics, *diagnose_threshold_ties(evaluation.head.ensemble.fitted_threshold)]


def collect_diagnostics(
    evaluations: Sequence[Evaluation], diagnose: Callable[[Evaluation], Iterable[Diagnostic]] = diagnose_evaluation
) -> list[Diagnostic]:
    """Deduplicate the diagnostics. If one differs between labels, its `outputs` names the labels that have it."""
    evaluations = [evaluation for evaluation in evaluations if not evaluation.head.pooled_outputs]
    by_subject: dict[tuple[str, str], dict[str | None, Diagnostic]] = defaultdict(dict)
    for evaluation in evaluations:
        for diagnostic in [*starmap(Diagnostic, evaluation.head.read_diagnostics.items()), *diagnose(evaluation)]:
            subject = [diagnostic.evidence.get(name) for name in ("by", "column", "model", "latest")]
            by_subject[diagnostic.code, str(subject)][evaluation.key.output] = diagnostic
    collected = []
    for by_output in by_subject.values():
        outputs, first = [name for name in by_output if name], next(iter(by_output.values()))
        is_common = len(outputs) == len(evaluations) and all(diagnostic == first for diagnostic in by_output.values())
        collected.append(
            first if is_common or not outputs else replace(first, evidence={**first.evidence, "outputs": outputs})
        )
    return collected


def build_audit_tables(evaluations: Sequence[Evaluation], options: AuditOptions) -> dict[str, LazyTable]:
    """Return an audit's descriptive tables, over all labels. No verdict depends on them, so they are built lazily."""
    labels = [
        (evaluation.estimates.overall, _define_label_tables(evaluation.estimates, evaluation.request, options))
        for evaluation in evaluations
    ]

    def build_rows(name: str) -> Iterator[Any]:
        for overall, builders in labels:
            yield from map(overall.add_output_name, builders[name]())

    return {name: LazyTable(partial(build_rows, name)) for name in labels[0][1]}


def _define_label_tables(
    label: Estimates, request: Request, options: AuditOptions
) -> dict[str, Callable[[], Iterable[Any]]]:
    overall, by_grouping, alpha, deciles = label.overall, label.by_grouping, options.alpha, request.deciles
    standardised = [estimates for estimates in label.tested if isinstance(estimates, StandardisedEstimates)]
    has_cutoffs = deciles and overall.not_applicable.get("probabilities") != Reason(ReasonCode.DECISIONS_ONLY)
    has_members, has_curves = MEMBERS in overall.plan.models, request.has_curves(overall.layout)
    deciding_model = get_deciding_model(overall, FAVOURABLE_RATE)
    return {
        "population": lambda: [*build_population_rows(estimates) for estimates in label.all],
        "groups": lambda: [*build_group_rows(estimates, alpha) for estimates in label.all],
        "gaps": lambda: [*build_gap_rows(estimates, options) for estimates in by_grouping],
        "benefits": lambda: [*build_benefit_rows(estimates, options) for estimates in label.all if has_members],
        "curves": lambda: [*build_curve_rows(estimates) for estimates in label.all if has_curves],
        "adjusted": lambda: [*build_adjusted_rows(estimates, options) for estimates in standardised],
        "impact": lambda: [*build_impact_rows(estimates, deciding_model, alpha) for estimates in by_grouping],
        "cutoffs": lambda: build_cutoff_rows(overall, by_grouping, deciles, options) if has_cutoffs else [],
        "referral": lambda: [*build_referral_rows(estimates, alpha) for estimates in label.all],
    }


def _resolve_decision_names(options: AuditOptions, classes: Sequence[ClassValue]) -> dict[str, str]:
    if options.decision_names and not classes:
        raise InputError("decision_names applies to decisions, and this model predicts values. Remove it.")
    return {
        str(classes[find_class_index("a key of decision_names", decision, classes)]): name
        for decision, name in (options.decision_names or {}).items()
    }


def compute_input_hash(evaluations: Iterable[Evaluation]) -> str:
    """Return the digest of the input rows: the only evaluation's, or the SHA-256 of several in order."""
    digests = [evaluation.sums.summary.digest for evaluation in evaluations]
    return hashlib.sha256("".join(digests).encode()).hexdigest() if len(digests) > 1 else digests[0]


def build_meta(evaluations: Sequence[Evaluation], options: AuditOptions) -> dict[str, Any]:
    """Build a result's `meta`. Apart from the per-label values and the hash, it describes the first evaluation."""
    first = evaluations[0]
    head, summary, overall = first.head, first.sums.summary, first.estimates.overall
    layout, ensemble = summary.layout, head.ensemble
    outputs = {
        evaluation.key.output: evaluation
        for evaluation in evaluations
        if evaluation.key.output and evaluation.key.model == first.key.model
    }
    outcomes = FAVOURABLE_DIRECTIONS if layout.is_regression else summary.classes
    # These keys are stored only if they are set.
    optional = {
        "own_decisions": any(
            evaluation.head.ensemble.decisions is not None for evaluation in outputs.values() or [first]
        ),
        "paired": bool(layout.paired_by),
        "bounds_level": layout.bounds_level,
    }
    return options.to_dict() | {
        **{name: value for name, value in optional.items() if value},
        "rows": overall.input_row_count,
        "labelled_rows": overall.labelled_row_count,
        "members": layout.member_count,
        "runs": layout.run_count,
        "label": None if outputs else head.rows.label_name,
        "classes": [] if layout.is_regression else [str(value) for value in summary.classes],
        # With several labels, each one's threshold.
        "outputs": {name: evaluation.head.ensemble.decision_threshold for name, evaluation in outputs.items()},
        "weighted": layout.weighted,
        "clustered": layout.clustered,
        "by": [list(estimates.by) for estimates in first.estimates.by_grouping],
        "reference": dict(first.groupings.comparison_rule.reference),
        "within": list(first.groupings.strata),
        "not_applicable": {requirement: str(reason) for requirement, reason in overall.not_applicable.items()},
        "only_decisions": overall.not_applicable.get("probabilities") == Reason(ReasonCode.DECISIONS_ONLY),
        "scale": ensemble.scale,
        "member_kind": ensemble.member_kind,
        "threshold": ensemble.decision_threshold
        if ensemble.is_binary and not (outputs or layout.has_model_decisions)
        else None,
        "threshold_rule": ensemble.fitted_threshold.rule.text if ensemble.fitted_threshold else None,
        "favourable": None if layout.favourable is None else str(outcomes[layout.favourable]),
        "favourable_given": layout.is_favourable_specified,
        "decision_names": _resolve_decision_names(options, [] if layout.is_regression else summary.classes),
        "bins": {column: list(edges) for column, edges in head.rows.bins.items() if column in summary.spellings},
        "files": [path.name for path in head.sources],
        "input_options": head.read_options,
        "input_hash": compute_input_hash(evaluations),
        "streamed": summary.streamed,
        "version": VERSION,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }
