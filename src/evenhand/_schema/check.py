"""`Check`: a limit on the gaps between groups in one measure."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal

from evenhand._utils.exceptions import InputError, check_choice, check_number, quote_value

Verdict = Literal["exceeds", "within", "inconclusive", "not_assessable"]
# The verdict of one model against a baseline model.
ChangeVerdict = Literal["worse", "better", "no_worse", "inconclusive", "not_assessable"]
Against = Literal["any", "reference"]
ToleranceBounds = tuple[float, float]
# The most severe first.
VERDICT_ORDER = ("exceeds", "worse", "inconclusive", "not_assessable", "better", "no_worse", "within", None)


@dataclass(frozen=True)
class Check:
    """A limit on one measure's gap between groups. Exactly one of `difference` and `ratio` is required.

    Args:
        measure: The name of a measure that has an interval, or a custom `Measure`.
        difference: The largest difference allowed, in the measure's units: 0.03 is three points of a rate.
        ratio: r for the bounds r and 1/r, such as 0.8 for the four-fifths rule; or the pair (lower, upper), which
            bounds a group's ratio to the reference group. Two other groups must be within it in both orders.
        against: "any" tests every pair of groups. "reference" tests only each group's disadvantage relative to the
            reference group. Default: the audit's `against`.
        name: The name of this check in reports. Default: the measure's name.

    Raises:
        InputError: Both or neither of `difference` and `ratio` are set, or the limit is out of range.

    Example:
        >>> import evenhand as eh
        >>> hired = eh.Predictions(decisions=[1, 1, 1, 0, 1, 0, 0, 0] * 50, groups={"sex": list("MMMMFFFF") * 50})
        >>> eh.audit(hired, checks=[eh.Check("favourable_rate", ratio=0.8)]).passes()
        False
    """

    measure: Any
    _: KW_ONLY
    difference: float | None = None
    ratio: float | Sequence[float] | None = None
    against: Against | None = None
    name: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(get_measure_name(self), str):
            raise InputError(f"measure is {self.measure!r}. Expected a measure's name or a Measure.")
        if (self.difference is None) == (self.ratio is None):
            raise InputError(f"the check on {quote_value(get_measure_name(self))} needs one of difference= and ratio=.")
        if self.against is not None:
            check_choice("against", self.against, ("any", "reference"))
        get_tolerance_bounds(self)

    @cached_property
    def _bounds(self) -> ToleranceBounds:
        if self.ratio is not None:
            return parse_ratio_bounds("ratio", self.ratio)
        limit = check_number("difference", self.difference, 0, closed=True)
        return -limit, limit

    def __str__(self) -> str:
        limits = self.ratio if isinstance(self.ratio, list | tuple) else [self.ratio or self.difference]
        return f"{get_measure_name(self)}:{get_gap_form(self)}={','.join(f'{limit:.15g}' for limit in limits)}"


class StandardisedCheck(Check):
    """A check whose `difference` is in standard deviations over all rows."""


def get_measure_name(check: Check) -> str:
    return getattr(check.measure, "name", check.measure)


def get_gap_form(check: Check) -> Literal["difference", "ratio", "standardised_difference"]:
    if isinstance(check, StandardisedCheck):
        return "standardised_difference"
    return "difference" if check.ratio is None else "ratio"


def get_tolerance_bounds(check: Check) -> ToleranceBounds:
    """Return the lower and upper tolerance bounds of a check's gap, and validate its limit."""
    return check._bounds


def parse_ratio_bounds(name: str, value: Any) -> ToleranceBounds:
    """Parse the parameter `name`, a ratio r or a pair (lower, upper), into tolerance bounds."""
    if not isinstance(value, list | tuple):
        low = check_number(name, value, 0, 1)
        return low, 1 / low
    if len(value) != 2:
        raise InputError(f"{name} is {value!r}. Expected one number, or a pair (lower, upper).")
    low = check_number(f"the lower bound of {name}", value[0], 0, 1)
    high = check_number(f"the upper bound of {name}", value[1], 1)
    return low, high


def serialize_check(check: Check) -> dict[str, Any]:
    """Return the fields under which a check is stored in a result's `meta`."""
    limit_low, limit_high = get_tolerance_bounds(check)
    fields = {"name": check.name, "measure": get_measure_name(check), "form": get_gap_form(check)}
    return fields | {"limit_low": limit_low, "limit_high": limit_high, "against": check.against}


def parse_check(value: object) -> Check:
    """Parse the text of `--check`. A `Check` is returned unchanged."""
    if isinstance(value, Check):
        return value
    text = str(value).strip()
    if text.lower().replace("_", "-") == "four-fifths":
        return Check("favourable_rate", ratio=0.8, name="four-fifths")
    match = re.fullmatch(
        r"(.+?) *: *(ratio|difference|standardised_difference) *= *([0-9]*\.?[0-9]+(?:e-?[0-9]+)?)", text
    )
    if match is None:
        raise InputError(
            f"the check is {quote_value(value)}. Write MEASURE:ratio=0.8, MEASURE:difference=0.05 or four-fifths."
        )
    measure, form, limit = match[1], match[2], float(match[3])
    if form == "ratio":
        return Check(measure, ratio=limit)
    check_type = Check if form == "difference" else StandardisedCheck
    return check_type(measure, difference=limit)
