"""The policy's JSON format."""

import hashlib
import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from evenhand._data.classes import normalize_class_key
from evenhand._data.values import normalize_exact_key

FORMAT_VERSION = 4
ConstraintName = Literal[
    "demographic_parity", "equal_opportunity", "predictive_equality", "equalized_odds", "average_odds"
]
FloorName = Literal["true_positive_rate", "specificity", "selection_rate", "favourable_rate"]
Cover = Literal["both", "group", "label"]
Probability = Annotated[float, Field(ge=0, le=1)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Step(_Record):
    above: float
    chance: Probability


class Rule(_Record):
    """A step function from score to the probability of a positive decision, which is `chance` below the first step."""

    group: list[str]
    chance: Probability
    steps: list[Step]

    @model_validator(mode="after")
    def _check_steps_ascend(self) -> Self:
        if any(low.above >= high.above for low, high in pairwise(self.steps)):
            raise ValueError("the steps' thresholds must be strictly increasing")
        return self


class Outcome(_Record):
    """The overall performance of one set of decisions on the fitting rows."""

    # Null if the fit used no labels.
    accuracy: float | None
    gap: float
    # The overall selection rate, and the smallest ratio between groups. Version 1 has neither.
    selected: float | None = None
    ratio: float | None = None


class GroupOutcome(_Record):
    """A group's false positive, true positive and selection rates, without and with the policy."""

    group: list[str]
    before: list[Probability | None] = Field(min_length=3, max_length=3)
    after: list[Probability | None] = Field(min_length=3, max_length=3)


class FittingRows(_Record):
    rows: int
    # The checksum and MinHash sketch by which an audit recognises the rows.
    digest: str
    sketch: str = Field(pattern="^([0-9a-f]{16})*$")
    # The number of rows with each hash in `sketch`. Versions 1 to 3 have none.
    sketch_counts: list[Annotated[int, Field(ge=1, lt=2**63)]] = []

    @model_validator(mode="after")
    def _check_sketch_counts(self) -> Self:
        if len(self.sketch_counts) not in (0, len(self.sketch) // 16):
            raise ValueError("sketch_counts must have one count for each hash in sketch")
        return self


class Fit(FittingRows):
    """Measurements on the fitting rows."""

    before: Outcome
    after: Outcome
    groups: list[GroupOutcome] = []
    # The best common threshold that meets the constraint. Null if that is a constant decision.
    single_threshold: float | None
    single: Outcome
    # The accuracy of the in-sample optimum, and with a guarantee at the policy's confidence (or else 0.95).
    # Null if there are no labels, or if no guarantee is feasible.
    plain_accuracy: float | None
    promised_accuracy: float | None
    promise_is_useful: bool
    rows_for_a_useful_promise: int | None


class GroupUnawareRule(_Record):
    """A group-unaware rule: the decision is positive if the members' weighted mean score is above `threshold`."""

    weights: list[Probability]
    threshold: float
    # The member names at fitting. Weights apply by position.
    members: list[str] = []


class ConformalThresholds(_Record):
    """A group's calibration row count and maximum nonconformity score, for each label. Null means no maximum."""

    group: list[str]
    rows: list[int]
    cuts: list[float | None]


class _BasePolicyRecord(_Record):
    format: Literal["evenhand.policy"] = "evenhand.policy"
    format_version: int
    by: list[str] = Field(min_length=1)
    bins: dict[str, list[float]]
    classes: list[bool | int | str] = Field(min_length=1)
    scale: Literal["probability", "logit", "score", "value"]
    members: int = Field(ge=1)
    for_run: int | None = Field(ge=0)
    version: str
    # The name of the label column at fitting.
    label: str | None = None
    # The hash of all other fields at fitting, which reveals manual edits. Version 1 has none.
    checksum: str | None = None

    def to_document(self) -> dict[str, Any]:
        return self.model_dump()

    def compute_checksum(self) -> str:
        # The checksum of version 2 does not cover the version number.
        excluded = {"checksum", "format_version"} if self.format_version == 2 else {"checksum"}
        text = json.dumps(self.model_dump(exclude=excluded, exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def with_checksum(self) -> Self:
        return self.model_copy(update={"checksum": self.compute_checksum()})

    @property
    def is_edited(self) -> bool:
        return self.format_version > 1 and self.checksum != self.compute_checksum()

    def _check_common_fields(self, groups: Sequence[Sequence[str]], thresholds: Sequence[float]) -> None:
        keys = [tuple(map(normalize_exact_key, group)) for group in groups]
        if len(set(keys)) < len(keys) or any(len(group) != len(self.by) for group in keys):
            raise ValueError("each group must have one rule, with one value for each column in by")
        if not set(self.bins) <= set(self.by):
            raise ValueError("bins must be for columns in by")
        if len(set(map(normalize_class_key, self.classes))) < len(self.classes):
            raise ValueError("the classes must differ")
        if self.scale in ("probability", "logit") and not all(0 <= threshold <= 1 for threshold in thresholds):
            raise ValueError("a threshold on probabilities must be from 0 to 1")


class PolicyRecord(_BasePolicyRecord):
    """A decision policy. It has exactly one of `rules`, a group-unaware `blind` rule, and `keeps_model`."""

    rules: list[Rule]
    blind: GroupUnawareRule | None = None
    # True if the model already met the requirements, so that the policy returns the model's decisions.
    keeps_model: bool = False
    threshold: float
    constraint: ConstraintName
    # Exactly one of `tolerance` and `ratio` is set.
    tolerance: Probability | None
    ratio: Probability | None = None
    at_least: dict[FloorName, Probability] = {}
    select: Probability | None = None
    # The decision that benefits the person, if it was given. `ratio` then applies to its rate.
    favourable: bool | int | str | None = None
    # The display name of each class, keyed by the class as a string.
    decision_names: dict[str, str] | None = None
    confidence: float | None = Field(gt=0, lt=1)
    objective: Literal["error", "balanced_error", "costs"]
    costs: list[Annotated[float, Field(gt=0)]] | None = Field(min_length=2, max_length=2)
    randomise: bool
    seed: int = Field(ge=0, lt=2**64)
    # True if the policy replaces decisions that the model provides, rather than those of `threshold`.
    own_decisions: bool | None = None
    fit: Fit

    @property
    def favourable_class(self) -> int | None:
        return None if self.favourable is None else self.classes.index(self.favourable)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        thresholds = [self.threshold, *(step.above for rule in self.rules for step in rule.steps)]
        self._check_common_fields(
            [rule.group for rule in self.rules], thresholds + ([self.blind.threshold] if self.blind else [])
        )
        if len(self.classes) != 2 or (self.tolerance is None) == (self.ratio is None):
            raise ValueError("there must be two classes, and either a tolerance or a ratio")
        if self.favourable not in (None, *self.classes):
            raise ValueError("favourable must be one of the classes")
        if not set(self.decision_names or ()) <= set(map(str, self.classes)):
            raise ValueError("decision_names must be for the classes")
        if self.favourable is None and "favourable_rate" in self.at_least:
            raise ValueError("a lower bound on favourable_rate needs favourable")
        if (self.objective == "costs") != (self.costs is not None):
            raise ValueError("costs must be set if and only if objective is costs")
        if self.keeps_model and (self.rules or self.blind):
            raise ValueError("a policy with keeps_model has no rules")
        if self.blind is None and not self.keeps_model and len(self.rules) < 2:
            raise ValueError("there must be rules for two groups or more")
        if self.blind and (
            self.rules or len(self.blind.weights) != self.members or abs(sum(self.blind.weights) - 1) > 1e-6
        ):
            raise ValueError("blind requires empty rules, and one weight per member with a sum of 1")
        if self.blind and len(self.blind.members) not in (0, self.members):
            raise ValueError("blind.members must have one name per member")
        return self


class SetsRecord(_BasePolicyRecord):
    """A policy of prediction sets, with nonconformity thresholds for each group."""

    constraint: Literal["equal_coverage"]
    coverage: float = Field(gt=0, lt=1)
    # Null calibrates in each group and label. With "label" there is one rule, for all groups.
    cover: Literal["group", "label"] | None = None
    rules: list[ConformalThresholds] = Field(min_length=1)
    # For regression: whether `cuts` are in predictive standard deviations, and not in the label's units.
    variances: bool = False
    # For regression: the level of the model-provided bounds, if `cuts` widen those. Negative values narrow them.
    bounds_level: float | None = Field(None, gt=0, lt=1)
    threshold: float | None
    fit: FittingRows

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        groups = [rule.group for rule in self.rules]
        if self.cover == "label" and groups != [[]]:
            raise ValueError("a policy that covers each label has one rule, for no group")
        self._check_common_fields(
            [] if self.cover == "label" else groups, [] if self.threshold is None else [self.threshold]
        )
        if any({len(rule.cuts), len(rule.rows)} != {len(self.classes)} for rule in self.rules):
            raise ValueError("each group must have one threshold in cuts for each class")
        if self.bounds_level is None and any((threshold or 0) < 0 for rule in self.rules for threshold in rule.cuts):
            raise ValueError("cuts must be greater than or equal to 0, unless bounds_level is set")
        return self


def parse_policy_record(content: dict[str, Any]) -> PolicyRecord | SetsRecord:
    """Validate a parsed JSON document as the kind of policy that its constraint implies."""
    return (SetsRecord if content.get("constraint") == "equal_coverage" else PolicyRecord).model_validate(content)
