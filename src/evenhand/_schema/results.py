"""The JSON schemas of the results of `audit`, `compare`, `monitor`, `search` and `explain`. Rows may add keys."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field, GetPydanticSchema, TypeAdapter

from evenhand._measures.base import MeasureSpec
from evenhand._measures.tasks import MEASURES
from evenhand._schema.check import ChangeVerdict, Verdict
from evenhand._schema.findings import Finding, get_finding_sort_key
from evenhand._schema.migrations import migrate_document
from evenhand._schema.policy import PolicyRecord, SetsRecord
from evenhand._schema.tables import (
    AdjustedRow,
    AlarmRow,
    BenefitRow,
    CumulativeRow,
    CurveRow,
    CutoffRow,
    DiagnosticRow,
    DifferenceRow,
    FeatureRow,
    GapRow,
    Gates,
    GroupRow,
    ImpactRow,
    MeasureRow,
    ModelChangeRow,
    PairRow,
    PeriodGroupRow,
    PeriodRow,
    PopulationRow,
    ReferralRow,
    StoredChangeRow,
    SubgroupRow,
    TestRow,
    TradeOffRow,
    UnassessedRow,
)
from evenhand._utils.exceptions import InputError
from evenhand._utils.serialization import parse_versioned_json, validate_document

FORMAT_VERSION = 3


class StoredCheck(TypedDict):
    name: str | None
    measure: str
    form: str
    limit_low: float
    limit_high: float
    against: str | None


def _use_schema_of(record: type[PolicyRecord | SetsRecord]) -> GetPydanticSchema:
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(record))


class _CommonMeta(TypedDict):
    rows: int
    labelled_rows: int
    members: int
    runs: int
    classes: list[str]
    weighted: bool
    clustered: bool
    by: list[list[str]]
    confidence: float
    tolerance: float
    ratio_tolerance: tuple[float, float]
    benefit_tolerance: float
    family_size: int
    not_applicable: dict[str, str]
    scale: str
    member_kind: str
    threshold: float | None
    reference: NotRequired[dict[str, Any]]
    bins: NotRequired[dict[str, list[float]]]
    files: list[str]
    input_options: NotRequired[dict[str, Any] | None]
    input_hash: str
    version: str
    date: str
    # Files from the first release lack these.
    title: NotRequired[str | None]
    label: NotRequired[str | None]
    outputs: NotRequired[dict[str, float]]
    checks: list[StoredCheck]
    against: NotRequired[str]
    favourable: NotRequired[str | None]
    within: NotRequired[list[str]]
    unknown: NotRequired[str]
    exclude_under: NotRequired[float]
    refer: NotRequired[float | None]
    refer_by: NotRequired[str]
    threshold_rule: NotRequired[str | None]
    streamed: NotRequired[bool]
    # Files from the second release lack these too.
    checks_only: NotRequired[bool]
    # Whether the user specified the favourable outcome.
    favourable_given: NotRequired[bool]
    decision_names: NotRequired[dict[str, str]]
    only_decisions: NotRequired[bool]
    # A description of the model, set by studies.
    description: NotRequired[str]
    # Present only if the input has decisions, or prediction intervals, respectively.
    own_decisions: NotRequired[bool]
    bounds_level: NotRequired[float]


class Meta(_CommonMeta, total=False):
    """The description of a result's input and options. The keys declared here belong to one kind of result each."""

    # A comparison has these.
    models: list[str]
    margin: float
    thresholds: dict[str, float | dict[str, float]]
    # Only a result of `monitor` has these.
    over: str
    every: str | None
    periods: list[str]
    horizon: int
    window: int
    label_delay: int
    # A search has these.
    among: list[str]
    measure: str
    benefit: bool
    depth: int
    min_rows: int
    candidates: int
    held_out_rows: int


class StoredFinding(TypedDict):
    code: str
    verdict: Verdict | ChangeVerdict | None
    message: str
    evidence: Mapping[str, Any]


class StoredRule(TypedDict):
    group: list[str]
    rule: str


class StoredPolicy(TypedDict):
    by: list[str]
    aim: str
    rules: list[StoredRule]
    cautions: list[str]
    warnings: NotRequired[list[str]]


class StoredMitigation(StoredPolicy):
    policy: Annotated[Mapping[str, Any], _use_schema_of(PolicyRecord)]
    gaps: list[GapRow]
    # The tests of the unmitigated model. The top-level `tests` table holds those of the policy.
    tests_before: list[TestRow]
    changes: list[StoredChangeRow]
    trade_off: list[TradeOffRow]


class StoredSets(StoredPolicy):
    policy: Annotated[Mapping[str, Any], _use_schema_of(SetsRecord)]


class _CommonTables(TypedDict):
    measures: list[MeasureRow]
    findings: list[StoredFinding]


class _GatedTables(_CommonTables):
    # These two are empty in a result that was stored before format version 3, which keeps the gates that it had.
    tests: list[TestRow]
    diagnostics: list[DiagnosticRow]
    gates: Gates
    unassessed: list[UnassessedRow]


class Document(_GatedTables):
    """A stored result of any kind. The tables of estimates differ by kind, and are declared below."""

    meta: Meta
    population: NotRequired[list[PopulationRow]]
    pairs: NotRequired[list[PairRow]]
    # The mitigation policy and its effects, if a decision policy was audited.
    repair: NotRequired[StoredMitigation | None]
    sets: NotRequired[StoredSets | None]


class _ComparisonMeta(_CommonMeta):
    models: Annotated[list[str], Field(min_length=2)]
    margin: float


class _Comparison(_GatedTables):
    meta: _ComparisonMeta
    differences: list[DifferenceRow]
    changes: list[ModelChangeRow]
    # The change in the selection rate, and in the overall performance measures that must not get worse.
    levels: list[ModelChangeRow]
    # Each model's standalone tests against the limits of an audit. They are not gated.
    audits: list[TestRow]


class _MonitoringMeta(_CommonMeta):
    over: str
    periods: Annotated[list[str], Field(min_length=1)]
    horizon: int


class _Monitoring(_GatedTables):
    meta: _MonitoringMeta
    periods: list[PeriodRow]
    cumulative: list[CumulativeRow]
    alarms: list[AlarmRow]
    groups: list[PeriodGroupRow]


class _SearchMeta(_CommonMeta):
    among: list[str]
    measure: str
    candidates: int
    held_out_rows: int


class _Search(_GatedTables):
    meta: _SearchMeta
    subgroups: list[SubgroupRow]


class _ExplanationMeta(_CommonMeta):
    measure: str
    draws: int
    random_state: int | None


class _Explanation(_CommonTables):
    meta: _ExplanationMeta
    features: list[FeatureRow]
    gaps: list[GapRow]


class _Audit(_GatedTables):
    meta: _CommonMeta
    population: Annotated[list[PopulationRow], Field(min_length=2)]
    groups: list[GroupRow]
    gaps: list[GapRow]
    benefits: list[BenefitRow]
    curves: list[CurveRow]
    adjusted: list[AdjustedRow]
    impact: list[ImpactRow]
    cutoffs: list[CutoffRow]
    referral: list[ReferralRow]
    pairs: NotRequired[list[PairRow]]
    sets: StoredSets | None
    repair: StoredMitigation | None
    consistency: list[dict[str, Any]]


def build_measure_row(measure: MeasureSpec) -> MeasureRow:
    return {
        "name": measure.name,
        "label": measure.label,
        "meaning": measure.description,
        "unit": measure.unit,
        "better": measure.better,
        "per_class": measure.per_class,
    }


def build_measure_rows(measures: Iterable[MeasureSpec]) -> list[MeasureRow]:
    return list(map(build_measure_row, measures))


_SCHEMAS = {
    "audit": _Audit,
    "comparison": _Comparison,
    "monitoring": _Monitoring,
    "search": _Search,
    "explanation": _Explanation,
}
_CURRENT_VERSIONS = dict.fromkeys(_SCHEMAS, FORMAT_VERSION) | {"explanation": 1}


def get_document_kind(document: dict[str, Any]) -> str:
    return document["format"].removeprefix("evenhand.")


def create_document(
    kind: str, meta: dict[str, Any], measures: Iterable[MeasureSpec], findings: Iterable[Finding], **tables: Any
) -> dict[str, Any]:
    """Return a stored result of this `kind`, in the current format version, with the most important finding first."""
    return {
        "format": f"evenhand.{kind}",
        "format_version": _CURRENT_VERSIONS[kind],
        "meta": meta,
        "measures": build_measure_rows({measure.name: measure for measure in measures}.values()),
        "findings": [asdict(finding) for finding in sorted(findings, key=get_finding_sort_key)],
        **tables,
    }


def read_document(path: object, text: bytes) -> dict[str, Any]:
    """Parse a stored result of any format version, migrate it to the current one, and validate it."""
    document = parse_versioned_json(path, text, "audit", FORMAT_VERSION, other_formats=_CURRENT_VERSIONS)
    kind = get_document_kind(document)
    if document["format_version"] < _CURRENT_VERSIONS[kind]:
        try:
            document = migrate_document(document, kind, build_measure_rows(MEASURES.values()))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{path} is damaged: a table or key of its format is missing or invalid ({error!r})."
            ) from error
    adapter: TypeAdapter[Any] = TypeAdapter(_SCHEMAS[kind])
    validate_document(path, partial(adapter.validate_json, strict=True), json.dumps(document))
    return document
