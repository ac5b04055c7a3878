"""Builds the `Report` of any stored document."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from evenhand._report import analysis_sections, audit_sections, ensemble_sections
from evenhand._report.blocks import Block, Charts, Collapsible, NextStep, Paragraph, Report, Section, Summary, Table
from evenhand._report.formatting import Row, format_number, format_periods
from evenhand._report.groups import Grouping
from evenhand._report.messages import format_gate_reason, get_overall_status, get_test_status
from evenhand._report.next_steps import suggest_next_step
from evenhand._report.verdict_tables import (
    build_mitigation_table,
    build_summary_tables,
    build_test_table,
    format_confidence_note,
    split_summary_tests,
)
from evenhand._report.view import View
from evenhand._schema.findings import INVALID_INPUT_CODES, OVERALL_CHANGE_CODES
from evenhand._schema.results import get_document_kind
from evenhand._utils.text import escape_unprintable, format_grouping_name, join_words, pluralize

_WARNING_CODES = (
    *INVALID_INPUT_CODES,
    *OVERALL_CHANGE_CODES,
    "past_horizon",
    "low_coverage",
    "chance_level_scores",
    "labels_missing_by_decision",
    "intervals_off_level",
    "unmatched_rows",
)
# These have no row in the table of tests, so they are always summarized.
_SUMMARY_CODES = ("pooled_gap", "less_discriminatory_alternative", "no_subgroup", "gap_by_feature")
_MAX_SUMMARIES, _MAX_PAGE_TESTS, _MAX_VALUE_TABLES = 2, 200, 3
_VERDICT_DEFINITIONS = (
    "A test exceeds if its confidence interval is wholly outside its limits, and is within if it is wholly inside. "
    "Otherwise it is inconclusive, which is not a pass; without an interval it is not assessable. The intervals "
    "beside each group's values are not adjusted for multiple comparisons, and curves are descriptive."
)
_LIMITATIONS = (
    "An audit cannot show that a model is fair or lawful. It measures chosen gaps against chosen limits on these "
    "rows. It cannot see bias in the labels, people or groups missing from the data, or why a gap exists."
)
_SECTION_NOTES = {
    "uncertainty": "Aleatoric uncertainty is the members' mean predictive variance, and epistemic uncertainty is the "
    "variance between members. A gap in either does not identify its cause.",
    "pairs": "The rows of a pair are one case with only the group changed.",
}
_CONTRIBUTION_NOTE = (
    "Contributions are Shapley values, and sum to the gap. They describe the model and are not causes: "
    "if a feature is dropped, others may act as proxies."
)
_DEMO_NEXT_STEP = NextStep(
    "Audit your own predictions. Given only a file, the command suggests its flags.", "evenhand audit FILE"
)
_AUDIT_SECTIONS: dict[str, tuple[str, Callable[[Grouping], Iterable[Block]]]] = {
    "pairs": ("Counterfactual pairs", audit_sections.build_pair_blocks),
    "mitigation": ("Mitigation", ensemble_sections.build_mitigation_blocks),
    "coverage": ("Prediction sets", audit_sections.build_coverage_blocks),
    "groups": ("Values by group", audit_sections.build_group_blocks),
    "strata": ("Gaps within strata", audit_sections.build_strata_blocks),
    "uncertainty": ("Uncertainty", ensemble_sections.build_uncertainty_blocks),
    "ensembling": ("Gain from ensembling", ensemble_sections.build_ensembling_blocks),
    "deferral": ("Deferral to a human", audit_sections.build_deferral_blocks),
}


def list_warnings(document: Row) -> list[str]:
    """Return the messages of the findings that put the input in doubt."""
    return [finding["message"] for finding in document["findings"] if finding["code"] in _WARNING_CODES]


def _format_scope(view: View) -> str:
    meta = view.meta
    design = ", ".join(word for word in ("weighted", "clustered") if meta[word])
    size = pluralize(meta["rows"], "row") + (f" ({design})" if design else "")
    parts = [join_words(list(map(escape_unprintable, meta["files"])), 2), size]
    if "models" in meta:
        parts.append(f"baseline: {escape_unprintable(meta['models'][0])}")
    else:
        parts.append("1 model" if meta["members"] == 1 else f"ensemble of {meta['members']:,}")
    parts += [pluralize(meta["runs"], "run")] if meta["runs"] > 1 else []
    parts += [pluralize(len(meta["periods"]), "period")] if "periods" in meta else []
    parts += [pluralize(len(view.outputs), "label")] if view.outputs else []
    if view.outputs and not (meta.get("only_decisions") or meta.get("own_decisions") or "models" in meta):
        thresholds = [f"{name} {value:g}" for name, value in meta["outputs"].items() if value is not None]
        parts += [escape_unprintable(f"thresholds: {join_words(thresholds, 8)}")] if thresholds else []
    parts += [f"label: {escape_unprintable(meta['label'])}"] if meta.get("label") else []
    if view.is_binary and not view.outputs:
        has_threshold = meta["threshold"] is not None and not (meta.get("only_decisions") or "models" in meta)
        threshold = f" (score > {meta['threshold']:g})" if has_threshold else ""
        parts.append(f"positive: {view.format_decision(meta['classes'][1])}{threshold}")
    if meta.get("favourable_given"):
        parts.append(f"favourable: {view.format_decision(meta['favourable'])}")
    elif view.is_binary and "favourable_given" in meta:
        parts.append("favourable: not given")
    parts += [f"standardised by {format_grouping_name(meta['within'])}"] if meta.get("within") else []
    return " · ".join(filter(None, parts))


def _format_option(value: Any) -> str:
    if isinstance(value, Mapping):
        return "; ".join(f"{name}: {_format_option(item)}" for name, item in value.items() if item is not None)
    return ", ".join(map(_format_option, value)) if isinstance(value, list | tuple) else escape_unprintable(str(value))


def _is_empty(block: Block) -> bool:
    return (isinstance(block, Table) and not block.rows) or (isinstance(block, Charts) and not block.charts)


def _build_section(name: str, title: str, blocks: Iterable[Block]) -> list[Section]:
    """Return the section as a list, which is empty if it has no content."""
    content = [block for block in blocks if not _is_empty(block)]
    introduction = [Paragraph(_SECTION_NOTES[name], "aside")] if name in _SECTION_NOTES else []
    return [Section(name, title, [*introduction, *content])] if content else []


def _build_method_section(view: View) -> Section:
    names = (
        "files",
        "input_options",
        "tolerance",
        "ratio_tolerance",
        "checks",
        "against",
        "margin",
        "window",
        "input_hash",
    )
    rows = [[name, _format_option(view.meta[name])] for name in names if view.meta.get(name)]
    findings = [Summary(finding["verdict"], finding["message"]) for finding in view.findings]
    blocks: list[Block] = [Paragraph(_VERDICT_DEFINITIONS, "aside")] if view.tests else []
    blocks += [
        Paragraph(_LIMITATIONS, "aside"),
        Collapsible("All findings", findings),
        Collapsible("Input and options", [Table("", ["Option", "Value"], rows, text_columns=2)]),
    ]
    return Section("method", "Method and limitations", blocks)


def _is_note(finding: Row) -> bool:
    return "measure" not in finding["evidence"] and finding["code"] not in (*_WARNING_CODES, *_SUMMARY_CODES)


def _list_summaries(view: View) -> list[Summary]:
    """Return the headlines of the most severe findings. Without a table of tests, return every stored message."""
    findings = [finding for finding in view.findings if finding["code"] not in _WARNING_CODES]
    if not view.tests:
        return [Summary(finding["verdict"], finding["message"]) for finding in findings]
    if highlights := view.meta.get("highlights"):
        return [
            Summary(finding["verdict"], f"{escape_unprintable(source)}. {finding['evidence']['headline']}")
            for code, source in highlights.items()
            for finding in findings
            if finding["code"] == code
        ]
    failing = [
        finding
        for finding in findings
        if finding["verdict"] in ("exceeds", "worse") and not (view.mitigation and finding["code"] == "decision_gap")
    ]
    summaries = [Summary(finding["verdict"], finding["evidence"]["headline"]) for finding in failing[:_MAX_SUMMARIES]]
    return summaries + [Summary(None, finding["message"]) for finding in findings if finding["code"] in _SUMMARY_CODES]


def _build_base_report(view: View, title: str, build_sections: Callable[[], Iterable[Section]]) -> Report:
    meta = view.meta

    def build_all_sections() -> list[Section]:
        sections = list(build_sections())
        if view.tests and (view.mitigation or split_summary_tests(view.tests)[1]):
            table = build_test_table(view, "Tests, most severe first", view.tests, _MAX_PAGE_TESTS)
            sections.append(Section("tests", "All tests", [Collapsible(pluralize(len(view.tests), "test"), [table])]))
        return [*sections, _build_method_section(view)]

    report = Report(
        title=escape_unprintable(meta.get("title") or title),
        scope=_format_scope(view),
        build_sections=build_all_sections,
        warnings=list_warnings(view.document),
        summaries=_list_summaries(view),
        test_tables=build_summary_tables(view, view.tests),
        notes=[finding["message"] for finding in view.findings if view.tests and _is_note(finding)],
        footer=escape_unprintable(
            f"evenhand {meta['version']} · {meta['date'][:10]} · input {meta['input_hash'][:12]}"
        ),
    )
    if "gates" in view.document:
        report.status = get_overall_status(view.document)
        report.status_reason = format_gate_reason(view.document, "strict")
        report.next_step = suggest_next_step(view, report.status)
    return report


def _summarize_mitigation(view: View, tests_before: Sequence[Row]) -> Summary:
    tests = [row for row in view.tests if row["model"] == "policy"]
    verdict, outcome = {
        "PASS": ("within", "The mitigation worked"),
        "FAIL": ("exceeds", "The mitigation is not enough"),
        "INCONCLUSIVE": ("inconclusive", "The mitigation is not shown to be enough"),
    }[get_test_status(tests)]
    before, after = (sum(row["verdict"] == "exceeds" for row in rows) for rows in (tests_before, tests))
    undecided_count = sum(row["required"] and row["verdict"] not in ("within", "exceeds") for row in tests)
    undecided = f", with {undecided_count:,} undecided" if undecided_count else ""
    text = f"{outcome}: {pluralize(before, 'test')} exceeded before it and {after:,} after{undecided}."
    accuracies = [view.find("groups", [], "accuracy", model=model) for model in ("ensemble", "policy")]
    if all(row and row["estimate"] is not None for row in accuracies):
        text += f" Accuracy: {' → '.join(format_number(row['estimate'], 'proportion') for row in accuracies if row)}."
    if verdict == "within" and get_test_status(view.tests) == "FAIL":
        text += " The FAIL is from other tests."
    return Summary(verdict, text)


def _add_mitigation(report: Report, view: View, mitigation: Row) -> None:
    """Add the outcome and the before-and-after table, which replaces the rows that it shows to be within."""
    table = build_mitigation_table(view, mitigation["tests_before"], mitigation["aim"])
    report.summaries = [*report.summaries, _summarize_mitigation(view, mitigation["tests_before"])]
    if highlights := view.meta.get("highlights"):
        tests = [row for row in view.tests if row["finding"] in highlights]
        report.test_tables = [*build_summary_tables(view, tests), table]
        return
    tests = [row for row in view.tests if row["verdict"] != "within" or row not in table.records]
    table.notes = [] if tests else [format_confidence_note(view)]
    report.test_tables = [table, *build_summary_tables(view, tests)]


def _build_audit_report(view: View) -> Report:
    groupings = [Grouping(view, by) for by in view.meta["by"]]
    policy = view.mitigation or view.document["sets"]
    is_demo = "highlights" in view.meta

    def build_sections() -> Iterator[Section]:
        for name, (title, build_blocks) in _AUDIT_SECTIONS.items():
            blocks = [block for grouping in groupings for block in build_blocks(grouping)]
            if policy and name == ("mitigation" if view.mitigation else "coverage"):
                details: list[Block] = [
                    audit_sections.build_rule_table(policy["rules"]),
                    *(
                        ensemble_sections.build_trade_off_blocks(policy["trade_off"], policy["policy"]["tolerance"])
                        if policy.get("trade_off")
                        else ()
                    ),
                ]
                if is_demo:
                    details += [Paragraph(escape_unprintable(text), "aside") for text in policy["cautions"]]
                blocks.append(Collapsible("Rules and alternatives", details))
            yield from _build_section(name, title, blocks)

    report = _build_base_report(view, "Fairness audit", build_sections)
    report.value_tables = list(map(audit_sections.build_value_table, groupings[:_MAX_VALUE_TABLES]))
    if view.mitigation and view.mitigation["tests_before"]:
        _add_mitigation(report, view, view.mitigation)
    elif policy:
        report.notes = [escape_unprintable(f"The policy aims at {policy['aim']}."), *report.notes]
    if policy:
        warnings = list(map(escape_unprintable, policy.get("warnings", [])))
        if is_demo:
            report.notes, report.next_step = [*warnings, *report.notes], _DEMO_NEXT_STEP
        else:
            report.warnings = [*report.warnings, *warnings]
            report.notes = [*report.notes, *map(escape_unprintable, policy["cautions"])]
    if description := view.meta.get("description"):
        report.notes = [escape_unprintable(description), *report.notes]
    return report


def _build_comparison_report(view: View) -> Report:
    def build_sections() -> list[Section]:
        return _build_section("models", "Models", analysis_sections.build_comparison_blocks(view))

    report = _build_base_report(view, "Model comparison", build_sections)
    baseline, *challengers = view.meta["models"]
    # Without a test of performance, a pass shows only that no gap has grown.
    has_loss_test = any(row["kind"] == "loss" for row in view.tests)
    passed = "may replace" if has_loss_test or not view.tests else "widened no gap of"
    phrases = {"PASS": passed, "INCONCLUSIVE": "is not shown fit to replace", "FAIL": "may not replace"}
    statuses = {model: analysis_sections.get_challenger_status(view, model) for model in challengers}
    if len(challengers) == 1:
        subject, phrase = escape_unprintable(challengers[0]), phrases[report.status]
    else:
        passing = join_words([escape_unprintable(model) for model, status in statuses.items() if status == "PASS"], 3)
        subject, phrase = (passing, passed) if passing else ("no challenger", "is shown fit to replace")
    decision = f"{subject} {phrase} {escape_unprintable(baseline)}"
    if view.tests and not has_loss_test:
        decision += "; performance was not tested"
    if view.tests or len(challengers) == 1:
        report.status_reason = f"{decision}; {report.status_reason}"
    if view.document["audits"]:
        report.test_tables = [*report.test_tables, analysis_sections.build_model_table(view)]
    return report


def _build_monitoring_report(view: View) -> Report:
    def build_sections() -> list[Section]:
        return _build_section("periods", "Gaps over time", analysis_sections.build_period_blocks(view))

    report = _build_base_report(view, "Monitoring", build_sections)
    periods, alarms = view.meta["periods"], view.document["alarms"]
    if not alarms:
        has_no_alarm = view.tests and report.status_reason != "no alarm"
        return replace(report, status_reason=f"no alarm; {report.status_reason}") if has_no_alarm else report
    first = min((row["period"] for row in alarms), key=periods.index)
    report.status_reason = f"alarm since period {escape_unprintable(first)}"
    report.test_tables = [
        analysis_sections.build_alarm_table(view),
        *(replace(table, caption="Latest window") for table in report.test_tables),
    ]
    status, window = get_test_status(view.tests), format_periods(periods[-view.meta["window"] :])
    if status == "PASS":
        text = f"Recovered: in {window}, every required test is within its limit."
        report.summaries = [*report.summaries, Summary("within", text)]
    elif status == "INCONCLUSIVE":
        text = f"Recovery is not yet shown, but in {window} no test exceeds its limit."
        report.summaries = [*report.summaries, Summary("inconclusive", text)]
    return report


def _build_search_report(view: View) -> Report:
    def build_sections() -> list[Section]:
        return _build_section("subgroups", "Subgroups", analysis_sections.build_subgroup_blocks(view))

    report = _build_base_report(view, "Subgroup search", build_sections)
    # A search has only the lenient gate.
    failure = view.document["gates"]["lenient"]
    report.status = "FAIL" if failure else "PASS"
    count = sum(finding["code"] == "subgroup" for finding in view.findings)
    if count or not failure:
        report.status_reason = (
            f"{pluralize(view.meta['candidates'], 'subgroup')} screened, {count:,} confirmed on held-out rows"
        )
    return report


def _build_explanation_report(view: View) -> Report:
    contributions = list(analysis_sections.iterate_contributions(view))

    def build_sections() -> list[Section]:
        return _build_section("features", "Feature contributions", [Charts([chart for _, chart in contributions])])

    report = _build_base_report(view, "Gap explanation", build_sections)
    return replace(report, value_tables=[table for table, _ in contributions], notes=[_CONTRIBUTION_NOTE])


_BUILDERS = {
    "audit": _build_audit_report,
    "comparison": _build_comparison_report,
    "monitoring": _build_monitoring_report,
    "search": _build_search_report,
    "explanation": _build_explanation_report,
}


def build_report(document: dict[str, Any], *, all_charts: bool = False, input_arguments: Sequence[str] = ()) -> Report:
    """Return the report of a document that has passed the disclosure filter. For the options, see `View`."""
    return _BUILDERS[get_document_kind(document)](
        View(document, all_charts=all_charts, input_arguments=input_arguments)
    )
