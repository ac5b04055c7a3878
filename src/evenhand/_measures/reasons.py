"""Reason codes: why an estimate is undefined, has no verdict, or has a widened interval."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto


class ReasonCode(StrEnum):
    """Machine-readable reasons. Compare these, and not the text of `Reason`, which is only for display."""

    # The predictions lack something that a measure needs.
    NO_LABELS = auto()
    ONE_MEMBER = auto()
    RANKING_SCORES = auto()
    DECISIONS_ONLY = auto()
    MULTICLASS = auto()
    NO_FAVOURABLE_CLASS = auto()
    REGRESSION = auto()
    NO_VARIANCES = auto()
    NO_PREDICTION_INTERVALS = auto()
    NOT_PAIRED = auto()
    # The sample is too small or degenerate.
    NO_ROWS = auto()
    TOO_FEW_ROWS = auto()
    TOO_FEW_CLUSTERS = auto()
    TOO_FEW_MEMBERS = auto()
    LOW_EFFECTIVE_SIZE = auto()
    CONSTANT_VALUES = auto()
    CONSTANT_DECISIONS = auto()
    NO_TRUE_POSITIVES = auto()
    EXTREME_THRESHOLD = auto()
    NO_COUNTERFACTUALS = auto()
    NO_OTHER_GROUP = auto()
    NO_COMMON_STRATUM = auto()
    TOO_FEW_TO_SEARCH = auto()
    EMPTY_PERIOD = auto()
    LABELS_OVERDUE = auto()
    LABELS_MISSING_BY_DECISION = auto()
    # The interval is widened.
    MISSING_LABELS = auto()
    MISSING_GROUPS = auto()
    UNMATCHED_STRATA = auto()
    INCOMPLETE_PAIRS = auto()
    MEMBER_VARIANCE = auto()
    OBSERVED_ROWS = auto()
    # The statistic has no interval, or only part of one.
    DESCRIPTIVE = auto()
    EXACT_COUNT = auto()
    NEGATIVE_MEAN = auto()
    DIVISION_BY_ZERO = auto()
    NO_UPPER_LIMIT = auto()
    NO_INTERVAL = auto()
    EXCLUDED = auto()
    NOT_SIMPLE_COUNTS = auto()


_TEMPLATES = {
    ReasonCode.NO_LABELS: "there are no labels",
    ReasonCode.ONE_MEMBER: "there is only one member",
    ReasonCode.RANKING_SCORES: "the scores are ranking scores, not probabilities",
    ReasonCode.DECISIONS_ONLY: "the scores are 0/1 decisions, not probabilities",
    ReasonCode.MULTICLASS: "there are more than two classes",
    ReasonCode.NO_FAVOURABLE_CLASS: "there are more than two classes, and no favourable class was given",
    ReasonCode.REGRESSION: "the model predicts values, not classes",
    ReasonCode.NO_VARIANCES: "no variances were given",
    ReasonCode.NO_PREDICTION_INTERVALS: "no variances or bounds were given",
    ReasonCode.NOT_PAIRED: "the rows of a pair do not differ in this grouping",
    ReasonCode.NO_ROWS: "no {rows}",
    ReasonCode.TOO_FEW_ROWS: "fewer than {minimum} {rows}",
    ReasonCode.TOO_FEW_CLUSTERS: "fewer than {minimum} clusters among the {rows}",
    ReasonCode.TOO_FEW_MEMBERS: "the variance between members needs at least 3 members",
    ReasonCode.LOW_EFFECTIVE_SIZE: "the effective sample size is {size}",
    ReasonCode.CONSTANT_VALUES: "every value is the same",
    ReasonCode.CONSTANT_DECISIONS: "every row gets the same decision",
    ReasonCode.NO_TRUE_POSITIVES: "no group has a true positive",
    ReasonCode.EXTREME_THRESHOLD: "fewer than {minimum} rows of the label that sets the threshold lie beyond it",
    ReasonCode.NO_COUNTERFACTUALS: "no row has exactly one counterfactual in the reference group",
    ReasonCode.NO_OTHER_GROUP: "there is no other group to compare it with",
    ReasonCode.NO_COMMON_STRATUM: "no stratum has both groups",
    ReasonCode.TOO_FEW_TO_SEARCH: "too few rows to search",
    ReasonCode.EMPTY_PERIOD: "these periods have no {rows}",
    ReasonCode.LABELS_OVERDUE: "the latest labels are {age} periods old, and the label delay is {delay}",
    ReasonCode.LABELS_MISSING_BY_DECISION: "whether a row has a label depends on its decision",
    ReasonCode.MISSING_LABELS: "widened to worst-case bounds, as labels are missing differentially",
    ReasonCode.MISSING_GROUPS: "widened to worst-case bounds, as group values are missing differentially",
    ReasonCode.UNMATCHED_STRATA: "widened to worst-case bounds, as some strata or periods lack one of the groups",
    ReasonCode.INCOMPLETE_PAIRS: "widened to worst-case bounds, as some pairs are incomplete",
    ReasonCode.MEMBER_VARIANCE: "the variance between members dominates the interval",
    ReasonCode.OBSERVED_ROWS: "on the observed rows; others are missing differentially",
    ReasonCode.DESCRIPTIVE: "descriptive: it has no confidence interval",
    ReasonCode.EXACT_COUNT: "an exact count of these rows",
    ReasonCode.NEGATIVE_MEAN: "a ratio needs a mean above 0",
    ReasonCode.DIVISION_BY_ZERO: "the ratio would divide by 0",
    ReasonCode.NO_UPPER_LIMIT: "the ratio has no upper limit",
    ReasonCode.NO_INTERVAL: "the gap has no confidence interval",
    ReasonCode.EXCLUDED: "excluded from comparisons",
    ReasonCode.NOT_SIMPLE_COUNTS: "Fisher's test needs counts without weights, clusters, runs or randomized decisions",
}


@dataclass(frozen=True)
class Reason:
    """A reason code with the parameters of its text.

    Attributes:
        code: The kind of reason, which selects the message template.
        parameters: The values that the code's template names.
        can_exceed: Whether the interval is valid enough to show `exceeds`, although never `within`.
        subject: The group that the reason concerns, formatted, if that is not evident from the row.
    """

    code: ReasonCode
    parameters: Mapping[str, object] = field(default_factory=dict)
    can_exceed: bool = False
    subject: str = ""

    def __str__(self) -> str:
        text = _TEMPLATES[self.code].format_map(self.parameters)
        return f"{self.subject}: {text}" if self.subject else text


def select_most_restrictive(*reasons: Reason | None) -> Reason | None:
    """Return the first reason that rules out every verdict, or else the first that rules out `within`."""
    return min(filter(None, reasons), key=lambda reason: reason.can_exceed, default=None)
