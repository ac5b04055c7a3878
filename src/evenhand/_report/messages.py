"""The message of each finding, from a template for its code, and the lines that state the gates' outcomes."""

from collections.abc import Callable, Iterable, Sequence

from evenhand._measures.classification import ERROR_DIRECTION_BY_RATE
from evenhand._report.formatting import (
    BENEFIT_PREFIX,
    Formatter,
    Row,
    capitalize,
    format_interval,
    format_limits,
    format_number,
    format_pair,
    format_periods,
)
from evenhand._utils.exceptions import format_list, quote_value
from evenhand._utils.text import escape_unprintable, format_group_name, format_grouping_name, join_words, pluralize

_GATE_REASONS = {
    "nothing_assessed": "no test could be assessed",
    "one_decision_for_all": "every row gets the same decision",
    "no_true_positives": "there are no true positives",
    "inverted_member": "the scores are inverted",
    "past_horizon": "the monitoring horizon has expired",
    "low_coverage": "the policy misses its coverage target",
}
_VERDICT_PHRASES = {
    "exceeds": "exceeds the limit",
    "within": "is within the limit",
    "inconclusive": "is inconclusive against the limit",
}
# Whether a higher or a lower value of these is worse depends on which decision is favourable.
_DIRECTIONAL_MEASURES = ("selection_rate", "favourable_rate", *ERROR_DIRECTION_BY_RATE)


def get_test_status(tests: Iterable[Row]) -> str:
    """Return FAIL, INCONCLUSIVE or PASS for some rows of a table of tests."""
    verdicts = {row["verdict"] for row in tests if row["required"] or row["verdict"] == "exceeds"}
    return "FAIL" if "exceeds" in verdicts else "PASS" if verdicts == {"within"} else "INCONCLUSIVE"


def get_overall_status(document: Row) -> str:
    lenient, strict = document["gates"]["lenient"], document["gates"]["strict"]
    if lenient or (strict and strict["code"] == "exceeds"):
        return "FAIL"
    return "INCONCLUSIVE" if strict else "PASS"


def format_gate_reason(document: Row, gate: str) -> str:
    """Return why the "lenient" or the "strict" gate fails or passes."""
    tests, failure = document["tests"], document["gates"][gate]
    required_count = sum(row["required"] for row in tests)
    if failure is None:
        if "alarms" in document and gate == "lenient":
            return "no alarm"
        if gate == "lenient" or not required_count:
            return "no test exceeds its limit"
        return f"{required_count:,} of {pluralize(required_count, 'required test')} within the limit"
    code, count = failure["code"], failure["count"]
    if code == "exceeds":
        total = f"{count:,} of {pluralize(len(tests), 'test')}" if tests else pluralize(count, "finding")
        return f"{total} {'exceeds its' if count == 1 else 'exceed their'} limit"
    if code == "not_within":
        total = f"{count:,} of {pluralize(required_count, 'required test')}" if tests else pluralize(count, "finding")
        return f"{total} not shown to be within the limit"
    return (
        pluralize(count, "alarm")
        if code == "alarm"
        else _GATE_REASONS.get(code, escape_unprintable(code).replace("_", " "))
    )


def format_gate_line(document: Row, gate: str) -> str:
    """Return the outcome of the "lenient" or the "strict" gate."""
    return f"The gate {'failed' if document['gates'][gate] else 'passed'}: {format_gate_reason(document, gate)}."


def _format_groups(groups: Sequence[Sequence[str | None]]) -> str:
    return join_words(list(map(format_group_name, groups)))


def _format_sizes(evidence: Row) -> str:
    sizes = zip(evidence["groups"], evidence["group_rows"], strict=True)
    return join_words([f"{format_group_name(group)} (n = {row_count:,})" for group, row_count in sizes])


def _format_value_sets(value_sets: Sequence[Sequence[str]]) -> str:
    return "; ".join(format_list(values, 4) for values in value_sets[:3])


def _format_result(row: Row, formatter: Formatter, subject: str) -> str:
    """Return the sentence with the row's estimate, confidence interval, verdict and limits."""
    if row["verdict"] == "not_assessable":
        return f"Reason: {row['reason']}."
    kind = formatter.get_gap_kind(row)
    estimate = format_number(row["estimate"], kind)
    interval = f"{100 * formatter.meta['confidence']:g}% CI {format_interval(row, kind)}"
    adjustment = "" if row["verdict"] == "within" else "adjusted "
    verdict = f"{_VERDICT_PHRASES[row['verdict']]} ({format_limits(row, kind)})"
    reason = f"; {row['reason']}" if row["reason"] else ""
    return f"The {subject}, {estimate} ({adjustment}{interval}), {verdict}{reason}."


def _format_prefix(row: Row, formatter: Formatter) -> str:
    scope = formatter.format_scope(row)
    if not scope and formatter.meta.get("within"):
        scope = f"standardised by {format_grouping_name(formatter.meta['within'])}"
    return f"By {format_grouping_name(row['by'])}{f' ({scope})' if scope else ''}"


def _is_worse_off(row: Row, formatter: Formatter) -> bool:
    """A check on the favourable rate assumes a favourable decision. Otherwise the user must have given one."""
    has_direction = formatter.meta.get("favourable_given") or (row.get("finding"), row["measure"]) == (
        "check",
        "favourable_rate",
    )
    return bool(
        row.get("worse_off")
        and (has_direction or row["measure"].removeprefix(BENEFIT_PREFIX) not in _DIRECTIONAL_MEASURES)
    )


def _format_direction(row: Row, verb: str, subject: str) -> str:
    """Return the predicate that compares the row's `value` with its `reference_value`."""
    if row["value"] is None or row["reference_value"] is None:
        return f" {verb} a different {subject} from "
    return f" {verb} a {'lower' if row['value'] < row['reference_value'] else 'higher'} {subject} than "


def _format_gap(row: Row, formatter: Formatter) -> tuple[str, str]:
    prefix, subject, name = (
        _format_prefix(row, formatter),
        formatter.format_subject(row),
        formatter.format_test_name(row),
    )
    if row["verdict"] == "not_assessable":
        return f"{prefix}, {name} is not assessable for {format_pair(row)}.", _format_result(row, formatter, "")
    values = "" if row["value"] is None else f" ({formatter.format_values(row)})"
    if _is_worse_off(row, formatter):
        headline = f"{format_pair(row, ' is worse off than ')} in {subject}{values}"
    elif row["verdict"] == "exceeds" and row["value"] is not None and row["reference_value"] is not None:
        headline = format_pair(row, _format_direction(row, "has", subject)) + values
    elif row["verdict"] == "exceeds":
        headline = f"{subject} exceeds its limit for {format_pair(row)}"
    elif row["verdict"] == "within":
        headline = f"{subject} is within its limit for {format_pair(row)}{values}"
    else:
        headline = f"{subject} is inconclusive for {format_pair(row)}{values}"
    gap_name = "adverse impact ratio" if "adverse impact" in name else row["form"].replace("_", " ")
    check = f" for {escape_unprintable(row['check'])}" if row["check"] else ""
    return f"{prefix}, {headline}.", _format_result(row, formatter, gap_name + check)


def _format_gap_change(row: Row, formatter: Formatter) -> tuple[str, str]:
    if row["kind"] == "gap":
        headline, result = _format_gap(row, formatter)
        return f"With {escape_unprintable(row['model'])}: {headline[0].lower()}{headline[1:]}", result
    name = formatter.format_test_name(row) if row["form"] == "ratio" else f"gap in {formatter.format_subject(row)}"
    subject = f"{name} for {format_pair(row)}"
    models = f"from {escape_unprintable(row['baseline'])} to {escape_unprintable(row['model'])}"
    change = "is not assessable" if row["before"] is None else f"goes {formatter.format_values(row)}"
    headline = f"{_format_prefix(row, formatter)}, {models}, the {subject} {change}."
    return headline, _format_result(row, formatter, "growth of the gap")


def _format_level_change(row: Row, formatter: Formatter) -> str:
    before, after = (format_number(row[name], formatter.get_value_kind(row["measure"])) for name in ("before", "after"))
    return (
        f"Overall {formatter.format_subject(row)} is {before} with {escape_unprintable(row['baseline'])} and {after} "
        f"with {escape_unprintable(row['model'])}"
    )


def _format_performance_change(row: Row, formatter: Formatter) -> tuple[str, str]:
    subject = "change" if row["form"] == "ratio" else "loss"
    return f"{_format_level_change(row, formatter)}.", _format_result(row, formatter, subject)


def _format_alarm(row: Row, formatter: Formatter) -> tuple[str, str]:
    kind, subject = formatter.get_gap_kind(row), formatter.format_subject(row)
    if _is_worse_off(row, formatter):
        comparison = f"{format_pair(row, ' was worse off than ')} in {subject}"
    else:
        comparison = format_pair(row, _format_direction(row, "had", subject))
    values = "" if row["value"] is None else f" ({formatter.format_values(row)})"
    return (
        f"By {format_grouping_name(row['by'])}, the alarm was raised in period {escape_unprintable(row['period'])}: "
        f"{comparison}{values}.",
        f"In {format_periods([row['since'], row['period']])} the {row['form'].replace('_', ' ')} was "
        f"{format_number(row['estimate'], kind)}, against the limit ({format_limits(row, kind)}).",
    )


def _format_subgroup(row: Row, formatter: Formatter) -> tuple[str, str]:
    direction = _format_direction(row, "has", formatter.format_subject(row))
    return (
        f"The subgroup {format_pair(row)}{direction}all other rows ({formatter.format_values(row)}).",
        _format_result(row, formatter, "difference on held-out rows"),
    )


def _format_pair_gap(row: Row, formatter: Formatter) -> tuple[str, str]:
    headline, result = _format_gap(row, formatter)
    if flips := row.get("flips"):
        direction = ""
        has_direction = formatter.meta.get("favourable_given") or len(formatter.meta["classes"]) == 2
        if has_direction and (flips["gained"] or flips["lost"]):
            group, reference = (format_group_name(row[role]) for role in ("group", "reference"))
            decision = "favourable" if formatter.meta.get("favourable_given") else "positive"
            direction = (
                f": the {decision} decision goes to {group} in {flips['gained']:,} and to {reference} in "
                f"{flips['lost']:,}"
            )
        headline = (
            f"By {format_grouping_name(row['by'])}, the decision flips in {flips['flipped']:,} of "
            f"{pluralize(flips['pairs'], 'counterfactual pair')} for {format_pair(row)}{direction}."
        )
        result = _format_result(row, formatter, formatter.format_subject(row))
    return headline, result


def _format_pooled_gap(evidence: Row, formatter: Formatter) -> str:
    def format_gap(gap: Row) -> str:
        kind = formatter.get_gap_kind(gap)
        estimate = f"{format_number(gap['estimate'], kind)} (adjusted CI {format_interval(gap, kind)})"
        return f"{formatter.get_label(gap['measure'])} {gap['form']} {estimate} for {format_pair(gap)}"

    return (
        f"By {format_grouping_name(evidence['by'])}, over all labels: {'; '.join(map(format_gap, evidence['gaps']))}."
    )


def _format_feature_gap(evidence: Row, formatter: Formatter) -> tuple[str, str]:
    kind, features = formatter.get_gap_kind(evidence), join_words(list(map(escape_unprintable, evidence["features"])))
    detail = evidence["reason"] or f"CI {format_interval(evidence, kind)}"
    return (
        f"By {format_grouping_name(evidence['by'])}, the gap in {formatter.get_label(evidence['measure'])} for "
        f"{format_pair(evidence)} is {format_number(evidence['estimate'], kind)} ({detail}).",
        f"Statistically significant contributions: {features or 'none'}.",
    )


def _format_alternatives(evidence: Row, document: Row) -> tuple[str, str]:
    if not evidence["models"]:
        ruled_out = join_words(list(map(escape_unprintable, evidence["ruled_out"])))
        reason = f"{ruled_out} narrowed the widest gap, but is not shown to keep performance and every other gap."
        return "No model is shown to be a less discriminatory alternative.", reason if ruled_out else ""
    statuses = (
        get_test_status(row for row in document["audits"] if row["model"] == model) for model in evidence["models"]
    )
    names = join_words(list(map(escape_unprintable, evidence["models"])))
    return (
        f"Less discriminatory alternative: {names}.",
        f"Standalone audit result, against the limits: {join_words(list(statuses))}.",
    )


# Each takes the finding's evidence. The suggested action for each warning is in `next_steps`.
_DIAGNOSTIC_TEMPLATES: dict[str, Callable[[Row], str]] = {
    "files_disagree": lambda row: (
        f"{format_list(row['files'])} are averaged as members, but disagree on the column {quote_value(row['column'])}."
    ),
    "inverted_member": lambda row: (
        f"The scores of {format_list(row['members'], 5)} rank worse than chance (AUROC {row['auroc']:.2f}), so they "
        "may be for another class."
    ),
    "identical_members": lambda row: f"Some members have identical scores: {_format_value_sets(row['members'])}.",
    "opposed_members": lambda _: "The members are negatively correlated, as the outputs for different classes are.",
    "uninformed_member": lambda row: (
        f"The scores of {format_list(row['members'], 5)} rank no better than chance (AUROC {row['auroc']:.2f}), while "
        f"{quote_value(row['best'])} reaches {row['best_auroc']:.2f}."
    ),
    "ordered_members": lambda row: (
        f"The members keep one order in every row, from {quote_value(row['members'][0])} to "
        f"{quote_value(row['members'][-1])}, as quantiles do."
    ),
    "no_score_under_half": lambda _: "No score is under 0.5, so the scores may be confidences in a predicted class.",
    "decisions_cut_the_scores": lambda row: (
        f"The scores were read as confidences, but the decisions are a threshold on them at about {row['cut']:.2g}."
    ),
    "similar_classes": lambda row: (
        f"These decisions differ only in punctuation, and are counted separately: {_format_value_sets(row['values'])}."
    ),
    "one_decision_for_all": lambda row: (
        f"The {'policy' if row['model'] == 'policy' else 'model'} gives every row the decision "
        f"{quote_value(row['decision'])}, so no gap can be measured."
    ),
    "no_true_positives": lambda row: (
        f"The {'policy' if row['model'] == 'policy' else 'model'} finds none of the {row['positives']:,} rows with a "
        "positive label, so equal error rates mean nothing."
    ),
    "policy_fitted_on_these_rows": lambda _: "The policy was fitted on these rows, so its results are optimistic.",
    "low_coverage": lambda row: (
        f"The policy's coverage is {row['estimate']:.1%} for {format_group_name(row['group'])}"
        f"{'' if row['label'] is None else f' with the label {quote_value(row["label"])}'}, against a target of "
        f"{row['target']:.0%}."
    ),
    "uneven_set_sizes": lambda row: (
        f"By {format_grouping_name(row['by'])}, the mean size of the prediction sets is {row['sizes'][0]:.3g} for "
        f"{format_group_name(row['groups'][0])} and {row['sizes'][1]:.3g} for {format_group_name(row['groups'][1])}."
    ),
    "past_horizon": lambda row: (
        f"From {escape_unprintable(row['period'])}, periods are past the horizon of {row['horizon']} and can raise no "
        "alarm."
    ),
    "no_alarm": lambda row: f"By {format_grouping_name(row['by'])}, there is no alarm.",
    "new_groups": lambda row: (
        f"By {format_grouping_name(row['by'])}, the first period lacks {_format_groups(row['groups'])}. Each is "
        "monitored from its first period."
    ),
    "returning_clusters": lambda row: (
        f"From {escape_unprintable(row['period'])}, clusters recur, so each period is tested separately at a stricter "
        "level."
    ),
    "no_subgroup": lambda row: (
        f"Of {pluralize(row['candidates'], 'subgroup')}, none is confirmed on held-out rows. A small subgroup or a "
        "small gap may have been missed."
    ),
    "labels_missing_by_decision": lambda row: (
        f"By {format_grouping_name(row['by'])}, the labelled rows of {_format_groups(row['groups'])} are not a "
        "random sample, so their error rates may be biased."
    ),
    "small_groups": lambda row: (
        f"By {format_grouping_name(row['by'])}, too small to be shown within a limit: {_format_sizes(row)}."
    ),
    "chance_level_scores": lambda row: (
        f"The scores rank the labels no better than chance (AUROC {row['auroc']:.2f}). Check that they are for this "
        "label, in the same row order."
    ),
    "intervals_off_level": lambda row: (
        f"The model's {100 * row['level']:g}% prediction intervals cover {row['estimate']:.1%} of the labels. Check "
        "their level, and that variances were not given as standard deviations or the reverse."
    ),
    "zero_aleatoric": lambda _: (
        "Every member's scores are 0 or 1, so aleatoric uncertainty is 0 and label noise is counted as epistemic."
    ),
    "ties_at_the_cut": lambda row: (
        f"The threshold {escape_unprintable(row['rule'])} is {row['threshold']:g}, with "
        f"{pluralize(row['rows'], 'row')} tied at it. Tied rows get the negative decision."
    ),
    "unmatched_rows": lambda row: f"A side table lacks {row['rows']:,} of the {row['of']:,} rows, which are excluded.",
    "excluded_groups": lambda row: (
        f"By {format_grouping_name(row['by'])}, excluded from comparisons: {_format_sizes(row)}."
    ),
    "unknown_group": lambda row: (
        f"Column {quote_value(row['column'])} is empty in {pluralize(row['rows'], 'row')}, shown as the group "
        "(unknown)."
    ),
    "unlabelled_rows": lambda row: (
        f"{row['rows']:,} of {row['of']:,} rows have no label, and count only in measures that need none."
    ),
    "weightless_rows": lambda row: f"The weight is 0 in {pluralize(row['rows'], 'row')}, which no measure counts.",
    "merged_values": lambda row: (
        f"In column {quote_value(row['column'])}, these spellings count as one group: "
        f"{_format_value_sets(list(row['merged'].values()))}."
    ),
    "similar_values": lambda row: (
        f"In column {quote_value(row['column'])}, these differ only in punctuation, and are separate groups: "
        f"{_format_value_sets(row['values'])}."
    ),
    "missing_value_as_group": lambda row: (
        f"In column {quote_value(row['column'])}, {format_list(row['values'])} is audited as a group. If it means "
        "unknown, use --missing."
    ),
    "empty_categories": lambda row: f"Column {quote_value(row['column'])} has no rows of {format_list(row['values'])}.",
    "reference_not_heaviest": lambda row: (
        f"By {format_grouping_name(row['by'])}, the reference {format_group_name(row['reference'])} has the most rows "
        f"but {row['shares'][0]:.0%} of the weight; {format_group_name(row['group'])} has {row['shares'][1]:.0%}."
    ),
    "numeric_groups": lambda row: (
        f"Column {quote_value(row['column'])} has {row['count']} distinct numbers, each a group. For ranges, use "
        "--bins."
    ),
    "clipped_probabilities": lambda row: (
        f"In {pluralize(row['scores'], 'score')}, the true label's probability was clipped, which affects diversity "
        "and log loss."
    ),
}
_TEST_TEMPLATES: dict[str, Callable[[Row, Formatter], tuple[str, str]]] = {
    "alarm": _format_alarm,
    "gap_change": _format_gap_change,
    "performance_change": _format_performance_change,
    "subgroup": _format_subgroup,
    "gap_by_feature": _format_feature_gap,
    "pooled_gap": lambda row, formatter: (_format_pooled_gap(row, formatter), ""),
    "selection_change": lambda row, formatter: (f"{_format_level_change(row, formatter)}, a large change.", ""),
    "lost_skill": lambda row, formatter: (f"{_format_level_change(row, formatter)}, a significant loss.", ""),
}


def _qualify_diagnostic(message: str, evidence: Row) -> str:
    """Prefix the model, the labels and the periods that a diagnostic is limited to."""
    names = {"model": [evidence["candidate"]] if "candidate" in evidence else None}
    names |= {"label": evidence.get("outputs"), "period": evidence.get("periods")}
    parts = [
        f"{noun}{'s' * (len(values) > 1)} {join_words(list(map(escape_unprintable, values)))}"
        for noun, values in names.items()
        if values
    ]
    return f"{capitalize(', '.join(parts))}: {message}" if parts else message


def format_finding(finding: Row, document: Row) -> tuple[str, str]:
    """Return a finding's headline and its message, which starts with the headline."""
    code, evidence = finding["code"], finding["evidence"]
    if code in _DIAGNOSTIC_TEMPLATES:
        headline, detail = _qualify_diagnostic(_DIAGNOSTIC_TEMPLATES[code](evidence), evidence), ""
    elif code == "less_discriminatory_alternative":
        headline, detail = _format_alternatives(evidence, document)
    else:
        headline, detail = _TEST_TEMPLATES.get(code, _format_pair_gap)(evidence, Formatter(document))
    if document.get("repair") and code in ("decision_gap", "policy_gap", "check"):
        stage = "After" if evidence["model"] == "policy" else "Before"
        headline = f"{stage} mitigation: {headline[0].lower()}{headline[1:]}"
    return headline, f"{headline} {detail}".strip()
