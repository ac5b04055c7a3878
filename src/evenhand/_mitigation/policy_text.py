"""The text that describes a policy: its goal, rules, warnings and cautions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evenhand._mitigation.side_effects import (
    FPR_INDEX,
    NEGLIGIBLE_CHANGE,
    SELECTION_INDEX,
    TPR_INDEX,
    describe_error_increases,
    describe_group_losses,
    is_large_change,
)
from evenhand._schema.policy import GroupOutcome, Outcome, PolicyRecord, Rule, SetsRecord, Step
from evenhand._utils.text import escape_unprintable, format_group_name, format_grouping_name, join_words, pluralize

LEGAL_CAUTION = (
    "This policy uses each person's group when it decides. US law bars that for employment tests (Title VII §703(l)) "
    "and for most credit decisions (Regulation B). Take legal advice before using it."
)
EDITED = "this policy was edited after it was fitted, so its figures and any guarantee no longer hold."
# Accuracies within this difference count as equal.
_ACCURACY_TOLERANCE = 0.002


@dataclass(frozen=True)
class PolicyText:
    """The parts of a policy's description. `str` joins them."""

    goal: str
    # The score that the rules apply to.
    score_name: str
    # Each group and its rule. A group-unaware policy has one rule, with an empty group.
    rules: list[tuple[list[str], str]]
    # Problems with the policy, which are printed first.
    warnings: list[str]
    # The scope of its guarantee.
    cautions: list[str]
    # The measurements on the fitting rows.
    fit: Sequence[str] = ()

    def __str__(self) -> str:
        lines = [f"Warning: {warning}\n" for warning in self.warnings]
        lines.append(f"Policy for {self.goal}. By the members' {self.score_name}:")
        lines += [f"  {format_group_name(group)}: {text}" for group, text in self.rules]
        return "\n".join([*lines, *self.fit, *self.cautions])


def describe_decision_policy(record: PolicyRecord) -> PolicyText:
    fit = record.fit
    lines = [f"\nOn the {fit.rows:,} fitting rows:", f"  before: {_format_outcome(record, fit.before)}"]
    lines += [f"  with the policy: {_format_outcome(record, fit.after)}", f"  {_format_single_threshold(record)}"]
    if fit.after.accuracy is None:
        lines.append("  The fit used scores and no labels, so accuracy and error rates are unknown.")
    return PolicyText(
        _format_goal(record),
        f"weighted {_get_score_name(record)}" if record.blind else _get_score_name(record),
        _format_rules(record),
        _list_warnings(record),
        _list_guarantee_cautions(record),
        [*lines, *(_format_group_outcome(record, outcome) for outcome in fit.groups)],
    )


def describe_set_policy(record: SetsRecord) -> PolicyText:
    scope, limitation = f"in every group by {format_grouping_name(record.by)}", ""
    if record.cover == "label":
        scope, limitation = "for every label, over all groups together", " A single group may be covered less often."
    elif record.scale != "value" and record.cover == "group":
        limitation = " A single label may be covered less often."
    elif record.scale != "value":
        scope = f"for every label, {scope}"
    return PolicyText(
        f"a coverage of {100 * record.coverage:g}% {scope}",
        _get_score_name(record),
        [(rule.group, _format_set_rule(record, rule.cuts)) for rule in record.rules],
        ([EDITED.capitalize()] if record.is_edited else []) + _list_small_cell_warnings(record),
        [f"That holds on average, for the population that the fitting rows were sampled from.{limitation}"],
    )


def _get_score_name(record: PolicyRecord | SetsRecord) -> str:
    return "mean probability" if record.scale in ("probability", "logit") else "mean score"


def _get_decision_name(record: PolicyRecord, class_index: int) -> str:
    """Return the class's entry in `decision_names`, or ""."""
    return escape_unprintable((record.decision_names or {}).get(str(record.classes[class_index]), ""))


def _format_decision(record: PolicyRecord, class_index: int) -> str:
    value, name = f"“{format_group_name([str(record.classes[class_index])])}”", _get_decision_name(record, class_index)
    return f"{value} ({name})" if name else value


def _format_decision_plural(record: PolicyRecord, class_index: int) -> str:
    """Name the decisions of a class, which must be the positive or the favourable one."""
    return (
        _get_decision_name(record, class_index)
        or f"{'favourable' if class_index == record.favourable_class else 'positive'} decisions"
    )


def _format_rule(record: PolicyRecord, rule: Rule) -> str:
    def format_probability(probability: float) -> str:
        if probability in (0, 1):
            return _format_decision(record, int(probability))
        return f"{_format_decision(record, 1)} with probability {100 * probability:.4g}%"

    if not rule.steps:
        return f"{format_probability(rule.chance)} at any score"
    steps = [f"above {step.above:.15g}, {format_probability(step.chance)}" for step in reversed(rule.steps)]
    return "; else ".join([*steps, format_probability(rule.chance)])


def _format_rules(record: PolicyRecord) -> list[tuple[list[str], str]]:
    if record.keeps_model:
        threshold_rule = Rule(group=[], chance=0, steps=[Step(above=record.threshold, chance=1)])
        return [([], "the model's own decision" if record.own_decisions else _format_rule(record, threshold_rule))]
    if record.blind is None:
        return [(rule.group, _format_rule(record, rule)) for rule in record.rules]
    names = record.blind.members or [f"member {index + 1}" for index in range(record.members)]
    weighted_names = sorted(zip(record.blind.weights, names, strict=True), key=lambda pair: -pair[0])
    weights = ", ".join(f"{escape_unprintable(name)} {weight:g}" for weight, name in weighted_names if weight)
    return [([], f"{_format_decision(record, 1)} above {record.blind.threshold:.15g}, with the weights: {weights}")]


def _format_set_rule(record: SetsRecord, thresholds: Sequence[float | None]) -> str:
    if record.bounds_level and thresholds[0] is not None:
        return f"the model's own bounds, each moved {'out' if thresholds[0] >= 0 else 'in'} by {abs(thresholds[0]):.4g}"
    if record.scale == "value":
        unit = " predictive standard deviations" if record.variances else ""
        return "any value" if thresholds[0] is None else f"the prediction ± {thresholds[0]:.4g}{unit}"
    if record.cover == "group":
        return (
            "every class, always"
            if thresholds[0] is None
            else f"each class from a probability of {1 - thresholds[0]:.4g}"
        )
    return "; ".join(
        f"“{format_group_name([str(name)])}” "
        + ("always" if threshold is None else f"from a probability of {1 - threshold:.4g}")
        for name, threshold in zip(record.classes, thresholds, strict=True)
    )


def _format_goal(record: PolicyRecord) -> str:
    parts = [f"{record.constraint.replace('_', ' ')} by {format_grouping_name(record.by)}"]
    if record.ratio:
        parts.append(f"to a ratio of {record.ratio:g}{'' if record.favourable is None else ' in favourable decisions'}")
    else:
        parts.append(f"within {100 * (record.tolerance or 0):.3g} points")
    parts += [f"a {name.replace('_', ' ')} of at least {100 * bound:g}%" for name, bound in record.at_least.items()]
    if record.select is not None:
        parts.append(f"{100 * record.select:g}% {_format_decision_plural(record, 1)}")
    if record.confidence is not None:
        parts.append(f"with {100 * record.confidence:g}% confidence")
    return ", ".join(parts)


def _format_selection_change(record: PolicyRecord, before: float, after: float) -> str:
    """Describe the change in the selection rate, and in the favourable rate if the negative class is favourable."""

    def format_rate_name(class_index: int) -> str:
        preposition = "" if _get_decision_name(record, class_index) else "of "
        return f"the proportion {preposition}{_format_decision_plural(record, class_index)}"

    text = f"{format_rate_name(1)} goes from {before:.1%} to {after:.1%}"
    if record.favourable_class == 0:
        text += f", and so {format_rate_name(0)} from {1 - before:.1%} to {1 - after:.1%}"
    return text


def _list_warnings(record: PolicyRecord) -> list[str]:
    fit, warnings = record.fit, []
    before, after = fit.before.selected, fit.after.selected
    if before is not None and after is not None and is_large_change(before, after):
        can_select = record.select is None and 0 < round(before, 4) < 1
        advice = f" To keep it, use --select {before:.4f}." if can_select else ""
        warnings.append(f"On the fitting rows, {_format_selection_change(record, before, after)}.{advice}")

    losses = describe_group_losses(record.constraint, fit.groups, record.favourable_class)
    errors = describe_error_increases(record.constraint, fit.groups, record.favourable_class)
    advice = "" if record.at_least else " To set a lower bound, use --at-least."
    harm_warnings = []
    if record.confidence is not None and not fit.promise_is_useful:
        if harm := "; ".join(filter(None, [losses, errors])):
            warnings.append(_format_too_few_rows(record, f"to meet it, {harm}") + advice)
        else:
            warnings.append(_format_too_few_rows(record))
    else:
        if losses:
            harm_warnings.append(f"The gap is closed at a group's expense: on the fitting rows, {losses}.{advice}")
        if errors:
            advice = "" if losses else advice
            harm_warnings.append(f"Some errors become more common: on the fitting rows, {errors}.{advice}")
    if record.is_edited:
        warnings.append(EDITED.capitalize())
    return [*warnings, *_list_redundancy_warnings(record), *harm_warnings]


def _list_redundancy_warnings(record: PolicyRecord) -> list[str]:
    """Warn if the policy changes a model that already meets the constraint, with no benefit."""
    before, after = record.fit.before, record.fit.after
    if record.keeps_model or not _is_constraint_met(record, before):
        return []
    if not (record.at_least or record.select) and _is_as_accurate(before, after):
        return ["Doing nothing is as good: on these rows the model already meets the constraint, and is as accurate."]
    if after.gap > before.gap + NEGLIGIBLE_CHANGE:
        change = f"from {100 * before.gap:.1f} to {100 * after.gap:.1f} points"
        return [f"The model already meets the constraint on these rows, and the policy widens its gap {change}."]
    return []


def _is_as_accurate(outcome: Outcome, baseline: Outcome) -> bool:
    if outcome.accuracy is None or baseline.accuracy is None:
        return False
    return outcome.accuracy > baseline.accuracy - _ACCURACY_TOLERANCE


def _is_constraint_met(record: PolicyRecord, outcome: Outcome) -> bool:
    return (outcome.ratio or 0) >= record.ratio if record.ratio else outcome.gap <= (record.tolerance or 0)


def _list_small_cell_warnings(record: SetsRecord) -> list[str]:
    by_label = record.scale != "value" and record.cover != "group"
    labels = [f" with “{format_group_name([str(name)])}”" for name in record.classes] if by_label else [""]
    cells = [
        f"{format_group_name(rule.group)}{label} ({pluralize(row_count, 'row')})"
        for rule in record.rules
        for label, row_count, threshold in zip(labels, rule.rows, rule.cuts, strict=False)
        if threshold is None
    ]
    min_row_count = math.ceil(record.coverage / (1 - record.coverage) - 1e-9)
    consequences = {
        None: "That class is in every set of that group. With --cover group, a group's labels are calibrated together",
        "group": "Their sets hold every class",
        "label": "That class is in every set",
    }
    consequence = "Their intervals have no limits" if record.scale == "value" else consequences[record.cover]
    return (
        [f"Too few rows to calibrate, which takes {min_row_count}: {join_words(cells)}. {consequence}."]
        if cells
        else []
    )


def _format_too_few_rows(record: PolicyRecord, harm: str | None = None) -> str:
    row_count = record.fit.rows_for_a_useful_promise
    advice = f"About {row_count:,} in the same proportions are required." if row_count else "Relax the requirements."
    harm = harm or "it loses over a quarter of the model's advantage over a constant classifier"
    return f"{record.fit.rows:,} rows are too few for a useful guarantee: {harm}. {advice}"


def _list_guarantee_cautions(record: PolicyRecord) -> list[str]:
    fit, cost = record.fit, None
    if record.keeps_model:
        scope = "on the fitting rows" if record.confidence is None else "in the population of the fitting rows"
        return [f"The model already meets the requirements {scope}, so the policy changes no decision."]
    if fit.promised_accuracy is not None and fit.plain_accuracy is not None:
        cost = f"{100 * (fit.plain_accuracy - fit.promised_accuracy):.1f} points of accuracy"
    if record.confidence is not None:
        line = "The guarantee holds for the population that the fitting rows were sampled from"
        if record.blind:
            return [f"{line}, and was tested on rows that were held out of the search."]
        return [f"{line}, and costs {cost} relative to the in-sample optimum." if cost else f"{line}."]
    line = "This policy meets the requirements on the fitting rows only: on new rows it will likely violate them."
    if cost:
        line += f" A guarantee at 95% (--confidence 0.95) would cost {cost}."
    return [line] if fit.promise_is_useful else [line, _format_too_few_rows(record)]


def _format_outcome(record: PolicyRecord, outcome: Outcome) -> str:
    parts = [] if outcome.accuracy is None else [f"accuracy {outcome.accuracy:.1%}"]
    parts.append(f"gap {100 * outcome.gap:.1f} points")
    if outcome.ratio is not None:
        parts.append(f"ratio {outcome.ratio:.2f}")
    if outcome.selected is not None:
        parts.append(f"{_format_decision_plural(record, 1)} {outcome.selected:.1%}")
        if record.favourable_class == 0:
            parts.append(f"{_format_decision_plural(record, 0)} {1 - outcome.selected:.1%}")
    return ", ".join(parts)


def _format_single_threshold(record: PolicyRecord) -> str:
    """Describe the best common threshold that meets the constraint, as a group-unaware baseline."""
    fit = record.fit
    rule = "one decision for all" if fit.single_threshold is None else f"above {fit.single_threshold:.15g}"
    outcome = _format_outcome(record, fit.single)
    line = f"best single threshold that meets the constraint ({rule}; group-unaware): {outcome}"
    is_comparable = abs((fit.single.selected or 0) - (fit.after.selected or 0)) < 0.02 and not record.at_least
    if is_comparable and _is_as_accurate(fit.single, fit.after):
        line += ", which is as good as the policy"
    return line


def _format_group_outcome(record: PolicyRecord, outcome: GroupOutcome) -> str:
    def format_change(rate_index: int, *, complement: bool = False) -> str:
        rates = outcome.before[rate_index], outcome.after[rate_index]
        return " → ".join("–" if rate is None else f"{1 - rate if complement else rate:.1%}" for rate in rates)

    class_index = 0 if record.favourable_class == 0 else 1
    change = format_change(SELECTION_INDEX, complement=class_index == 0)
    line = f"  {format_group_name(outcome.group)}: {_format_decision_plural(record, class_index)} {change}"
    if record.fit.after.accuracy is not None:
        line += f", TPR {format_change(TPR_INDEX)}, FPR {format_change(FPR_INDEX)}"
    return line
