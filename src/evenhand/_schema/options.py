"""The options of an audit, declared once. They define its flags and config keys, and are stored in its `meta`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

from evenhand._schema.check import (
    Against,
    Check,
    StandardisedCheck,
    ToleranceBounds,
    get_gap_form,
    get_measure_name,
    parse_check,
    parse_ratio_bounds,
    serialize_check,
)
from evenhand._utils.exceptions import InputError, check_choice, check_number, format_option, quote_value
from evenhand._utils.options import declare_option


def _convert_to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _parse_checks(_: str, value: Any) -> tuple[Check, ...]:
    """Parse one check or several, and drop duplicates."""
    unique = {(str(check), check.against): check for check in map(parse_check, _convert_to_list(value))}
    return tuple(unique.values())


def _parse_decision_names(name: str, value: Any) -> dict[Any, str] | None:
    """Parse a mapping from decision to name, or text such as "0=approved,1=declined"."""
    if value is None or value == {}:
        return None
    pairs: list[tuple[Any, Any]] = []
    if isinstance(value, str):
        pairs = [part.rpartition("=")[::2] for part in value.split(",")]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    if not pairs or not all(str(decision).strip() and str(label).strip() for decision, label in pairs):
        raise InputError(
            f"{name} is {quote_value(value)}. Expected a name for each decision, as in 0=approved,1=declined."
        )
    return {
        decision.strip() if isinstance(decision, str) else decision: str(label).strip() for decision, label in pairs
    }


def _make_choice_parser(*choices: str) -> Callable[[str, Any], str]:
    def parse(name: str, value: Any) -> str:
        check_choice(name, value, choices)
        return value

    return parse


# Cohen's "small" effect.
_STANDARDISED_TOLERANCE = 0.2
BENEFIT_TOLERANCE = 0.005
_parse_fraction = partial(check_number, low=0, high=1, closed=True)


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """The validated options that the analyses share.

    Each field's `parse` takes the option's name and the user's value, and returns the value or raises InputError.
    """

    confidence: float = declare_option(
        0.95, "C", "The confidence level. Default 0.95.", parse=partial(check_number, low=0.5, high=1)
    )
    tolerance: float = declare_option(0.05, "T", "The limit on rate differences. Default 0.05.", parse=_parse_fraction)
    ratio_tolerance: ToleranceBounds = declare_option(
        (0.8, 1.25), "R", "Ratios may lie from R to 1/R. Default 0.8.", parse=parse_ratio_bounds, kind=float
    )
    benefit_tolerance: float = declare_option(
        BENEFIT_TOLERANCE,
        "T",
        "The limit on differences in the gain from ensembling. Default 0.005.",
        parse=_parse_fraction,
    )
    checks: tuple[Check, ...] = declare_option(
        (),
        "MEASURE:ratio=R",
        "Or MEASURE:difference=D, or four-fifths. Checks replace the default tests. Repeatable.",
        parse=_parse_checks,
        flag="check",
    )
    checks_only: bool = declare_option(
        False, None, "Compute and store only what the checks need, which is faster.", parse=lambda _, value: bool(value)
    )
    against: Against = declare_option(
        "any",
        "MODE",
        "any (default): test every pair; reference: only each group's disadvantage to it.",
        parse=_make_choice_parser("any", "reference"),
    )
    favourable: Any = declare_option(
        None,
        "VALUE",
        "The decision that is good for the person; for regression, low or high.",
        parse=lambda _, value: value,
    )
    decision_names: Mapping[Any, str] | None = declare_option(
        None, "0=approved,1=declined", "Display names for the decisions.", parse=_parse_decision_names, kind=str
    )
    within: tuple[str, ...] = declare_option(
        (),
        "COL",
        "Compare groups within this column's strata. Repeatable.",
        parse=lambda _, value: tuple(_convert_to_list(value)),
    )
    unknown: str = declare_option(
        "keep",
        "MODE",
        "keep (default) the unknown group, or exclude it from comparisons.",
        parse=_make_choice_parser("keep", "exclude"),
    )
    exclude_under: float = declare_option(
        0.0, "FRACTION", "Exclude groups under this fraction of the rows, such as 0.02.", parse=_parse_fraction
    )
    refer: float | None = declare_option(
        None,
        "FRACTION",
        "Defer this fraction of least certain rows to a human.",
        parse=lambda name, value: None if value is None else check_number(name, value, 0, 1),
    )
    refer_by: str = declare_option(
        "margin",
        "NAME",
        "margin (default): distance to the threshold; or epistemic, or predictive.",
        parse=_make_choice_parser("margin", "epistemic", "predictive"),
    )
    title: str | None = declare_option(
        None, "TEXT", "The title of the report.", parse=lambda _, value: None if value is None else str(value)
    )

    @classmethod
    def from_arguments(cls, **arguments: Any) -> Self:
        """Parse and validate options, by field name. None selects the default.

        Raises:
            InputError: A value is invalid, or an option would have no effect.
        """
        parsers = {field.name: field.metadata["parse"] for field in fields(cls)}
        provided = {name: parsers[name](name, value) for name, value in arguments.items() if value is not None}
        parsed = cls(**provided)
        if parsed.refer is None and parsed.refer_by != cls.refer_by:
            raise InputError(f"{format_option('refer_by', parsed.refer_by)} has no effect without --refer. Add that.")
        replaced_by_checks = ["ratio_tolerance", "benefit_tolerance"] + (["tolerance"] if parsed.refer is None else [])
        for name in replaced_by_checks:
            if parsed.checks and name in provided:
                raise InputError(
                    f"{format_option(name, arguments[name])} has no effect with --check, as checks replace the default "
                    "tests. Remove it, or state that limit as another check."
                )
        if parsed.checks_only and not parsed.checks:
            raise InputError("--checks-only requires at least one --check.")
        return parsed

    def to_dict(self) -> dict[str, Any]:
        """Return the options as JSON values, for a result's `meta`."""
        values = {option.name: getattr(self, option.name) for option in fields(self)}
        values["checks"] = tuple(map(serialize_check, self.resolve_checks()))
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    @property
    def alpha(self) -> float:
        return 1 - self.confidence

    def build_default_check(self, measure: str, form: str) -> Check:
        """Return the default check on `measure` in this `form`, with the tolerance of these options."""
        if form == "ratio":
            return Check(measure, ratio=self.ratio_tolerance, against=self.against)
        if form == "standardised_difference":
            return StandardisedCheck(measure, difference=_STANDARDISED_TOLERANCE, against=self.against)
        return Check(measure, difference=self.tolerance, against=self.against)

    def resolve_checks(self) -> list[Check]:
        """Return the user's checks, with `against` filled in from these options where it is unset."""
        return [replace(check, against=check.against or self.against) for check in self.checks]

    def find_table_check(self, measure: str, form: str, *, has_default: bool) -> Check | None:
        """Return the check for a gap in the descriptive tables: the user's, or else the default if there is one."""
        for check in self.resolve_checks():
            if (get_measure_name(check), get_gap_form(check)) == (measure, form):
                return check
        return self.build_default_check(measure, form) if has_default else None
