"""The text of every number, measure name and test row. `Kind` decides how a value is written."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from evenhand._utils.text import escape_unprintable, format_group_name, format_grouping_name

type Row = Mapping[str, Any]
# "points" is a difference of proportions, and "factor" a ratio that is written as a change in per cent.
# "number" and "difference" are in the measure's own unit.
type Kind = Literal["proportion", "points", "ratio", "factor", "number", "difference", "standardised"]

MISSING = "–"
BENEFIT_PREFIX = "benefit:"
VERDICT_LABELS: dict[str | None, tuple[str, str]] = {
    "exceeds": ("▲", "exceeds"),
    "worse": ("▲", "worse"),
    "inconclusive": ("?", "inconclusive"),
    "not_assessable": ("○", "not assessable"),
    "within": ("✓", "within"),
    "no_worse": ("✓", "no worse"),
    "better": ("✓", "better"),
    None: ("·", "note"),
}
_UNIT_SUFFIXES = {"proportion": "%", "factor": "%", "points": " pp", "standardised": " SD"}
_CRITERIA = {"selection_rate": "SPD", "true_positive_rate": "EOD", "average_odds": "AOD"}
_TERMS = {
    "calibration_error": "calibration error (ECE)",
    "epistemic_entropy": "epistemic entropy (mutual information)",
    "left_to_chance": "randomized decisions",
    "suppressed": "all measures",
    "referred": "deferral rate",
    "share": "proportion of rows",
}
# Smaller magnitudes are floating-point error.
_EPSILON = 1e-12
_MAX_EXTRA_DIGITS = 3


def capitalize(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_number(value: float | None, kind: Kind, *, extra_digits: int = 0, with_unit: bool = True) -> str:
    """Return `value` as text. Differences and changes have a sign."""
    if value is None:
        return MISSING
    value = value - 1 if kind == "factor" else value
    value = 0.0 if abs(value) < _EPSILON else value
    if kind in ("proportion", "points", "factor"):
        value, digits = 100 * value, 1
    elif kind in ("ratio", "standardised"):
        digits = 2
    else:
        digits = max(2 - math.floor(math.log10(abs(value))), 0) if value else 0
    sign = "+" if round(value, digits + extra_digits) and kind not in ("proportion", "ratio", "number") else ""
    text = f"{value:{sign}z,.{digits + extra_digits}f}".replace("-", "−")
    return text + (_UNIT_SUFFIXES.get(kind, "") if with_unit else "")


def format_interval(row: Row, kind: Kind, separator: str = " to ") -> str:
    """Return the row's confidence limits, with enough digits to distinguish each from a tolerance limit."""
    low, high = row.get("low"), row.get("high")
    if low is None and high is None:
        return ""
    limits = [row[name] for name in ("limit_low", "limit_high") if row.get(name) is not None]

    def format_bound(bound: float) -> str:
        for extra_digits in range(_MAX_EXTRA_DIGITS):
            text, *limit_texts = (
                format_number(value, kind, extra_digits=extra_digits, with_unit=False) for value in (bound, *limits)
            )
            if bound in limits or text.lstrip("+") not in (limit.lstrip("+") for limit in limit_texts):
                break
        return text.lstrip("+")

    if low is None or high is None:
        return f"≥ {format_bound(low)}" if low is not None else f"≤ {format_bound(row['high'])}"
    return f"{format_bound(low)}{separator}{format_bound(high)}"


def format_limits(row: Row, kind: Kind) -> str:
    """Return the row's tolerance limits."""

    def format_limit(value: float) -> str:
        if kind == "points":
            return f"{100 * value:z.3g} pp".replace("-", "−")
        return format_number(value, kind) if kind in ("ratio", "factor") else f"{value:z.4g}".replace("-", "−") + unit

    unit, low, high = _UNIT_SUFFIXES.get(kind, ""), row["limit_low"], row["limit_high"]
    low = None if kind == "ratio" and not low else low
    if low is None:
        return MISSING if high is None else f"≤ {format_limit(high)}"
    if high is None:
        return f"≥ {format_limit(low)}"
    if low == -high:
        return f"{'±' if high else ''}{format_limit(high)}"
    return f"{format_limit(low)} to {format_limit(high)}"


def format_periods(periods: Sequence[str]) -> str:
    first, last = escape_unprintable(periods[0]), escape_unprintable(periods[-1])
    return f"period {first}" if first == last else f"periods {first} to {last}"


def format_pair(row: Row, separator: str = " vs ") -> str:
    """Return the row's group and reference, or a subgroup's conditions."""
    if row.get("finding") == "subgroup" or "conditions" in row:
        conditions = (
            f"{escape_unprintable(by)} = {format_group_name([value])}"
            for by, value in zip(row["by"], row["group"], strict=False)
        )
        return ", ".join(conditions)
    return separator.join(format_group_name(row[role]) for role in ("group", "reference") if row.get(role) is not None)


class Formatter:
    """Names and value kinds that depend on a document's `measures` and `meta`."""

    def __init__(self, document: Row) -> None:
        self.meta: Row = document["meta"]
        self.measures: dict[str, Row] = {row["name"]: row for row in document["measures"]}

    def get_label(self, measure: str) -> str:
        if measure.startswith(BENEFIT_PREFIX):
            return f"ensembling gain in {self.get_label(measure.removeprefix(BENEFIT_PREFIX))}"
        classes = self.meta["classes"]
        decisions = (
            {"selection_rate": classes[1], "favourable_rate": self.meta.get("favourable")} if len(classes) == 2 else {}
        )
        if name := (self.meta.get("decision_names") or {}).get(decisions.get(measure)):
            return f"proportion {escape_unprintable(name)}"
        if measure == "favourable_rate" and len(classes) == 2 and not self.meta.get("favourable_given", True):
            return "positive decision rate"
        label = self.measures[measure]["label"] if measure in self.measures else measure.replace("_", " ")
        return _TERMS.get(measure) or escape_unprintable(label)

    def get_value_kind(self, measure: str) -> Kind:
        """A quantity that is not in `measures`, such as `left_to_chance`, is a proportion."""
        name = measure.removeprefix(BENEFIT_PREFIX)
        is_proportion = name not in self.measures or self.measures[name]["unit"] == "share"
        if name != measure:
            return "points" if is_proportion else "difference"
        return "proportion" if is_proportion else "number"

    def get_gap_kind(self, row: Row) -> Kind:
        form = row.get("form", "difference")
        if form.endswith("ratio"):
            return "ratio" if row.get("kind", "gap") == "gap" else "factor"
        if form == "standardised_difference":
            return "standardised"
        return "points" if self.get_value_kind(row["measure"]) in ("proportion", "points") else "difference"

    def format_decision(self, class_name: str) -> str:
        return escape_unprintable((self.meta.get("decision_names") or {}).get(class_name, class_name))

    def format_target(self, row: Row) -> str:
        """Return the label and the class that the row is about, if any."""
        parts = [f"label {escape_unprintable(row['output'])}"] if row.get("output") is not None else []
        parts += [f"class {self.format_decision(row['class'])}"] if row.get("class") is not None else []
        return ", ".join(parts)

    def format_subject(self, row: Row) -> str:
        target, is_deferral = self.format_target(row), row.get("finding") == "referral_gap"
        suffix = " after deferral" if is_deferral and row["measure"] != "referred" else ""
        return self.get_label(row["measure"]) + suffix + (f" [{target}]" if target else "")

    def format_test_name(self, row: Row) -> str:
        """Return what the row tests, with the user's name for its check."""
        measure, form, kind = row["measure"], row["form"], row.get("kind", "gap")
        name = self.get_label(measure)
        if kind != "loss" and (measure, form) == ("favourable_rate", "ratio") and row.get("class") is None:
            name = "adverse impact ratio"
        elif kind != "loss" and form == "ratio":
            name += " ratio"
        elif kind != "loss" and measure in _CRITERIA and row.get("finding") != "subgroup":
            name += f" ({_CRITERIA[measure]})"
        elif kind == "growth" and not name.endswith(" gap"):
            name += " gap"
        if row.get("finding") == "referral_gap" and measure != "referred":
            name += " after deferral"
        if row.get("check") and row["check"] != measure:
            name = f"{escape_unprintable(row['check'])}: {name}"
        target = self.format_target(row)
        return name + (f" [{target}]" if target else "")

    def format_values(self, row: Row) -> str:
        """Return the two groups' values, or the two models' values if the row's `kind` is growth or loss."""
        if row.get("kind", "gap") == "gap":
            names, separator, kind = ("value", "reference_value"), " vs ", self.get_value_kind(row["measure"])
        elif row["kind"] == "growth":
            names, separator, kind = ("before", "after"), " → ", self.get_gap_kind({**row, "kind": "gap"})
        else:
            names, separator, kind = ("before", "after"), " → ", self.get_value_kind(row["measure"])
        first, second = (row.get(name) for name in names)
        # The reference group's rows are their own counterfactuals, so its flip rate is 0 by definition.
        if first is None or second is None or (row["measure"], names[1], second) == ("flip_rate", "reference_value", 0):
            return format_number(first, kind)
        return format_number(first, kind, with_unit=kind == "proportion") + separator + format_number(second, kind)

    def format_scope(self, row: Row) -> str:
        """Return the stratum and the periods that the row is limited to, if any."""
        parts = [format_periods(row["periods"])] if row.get("periods") else []
        if row.get("stratum") is not None:
            parts.append(f"{format_grouping_name(self.meta.get('within', []))} = {format_group_name(row['stratum'])}")
        return ", ".join(parts)
