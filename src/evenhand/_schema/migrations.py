"""Migrations of stored results and policies from earlier format versions, run once on load."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from evenhand._schema.policy import FORMAT_VERSION as POLICY_FORMAT_VERSION
from evenhand._schema.policy import PolicyRecord, SetsRecord
from evenhand._schema.tables import GateFailure, Gates, MeasureRow

Stored = Mapping[str, Any]

_ADDED_TABLES = {
    "audit": ("adjusted", "impact", "cutoffs", "referral"),
    "comparison": ("levels", "audits"),
    "monitoring": ("cumulative", "alarms"),
    "search": (),
}
# These values are part of the formats before version 3, and never change.
_DEFAULT_BENEFIT_TOLERANCE = 0.005
_PENDING_REASONS = ("its rows are still being gathered", "its rows wait for their labels")
_ONLY_DECISIONS_REASON = "the scores are 0/1 decisions, not probabilities"


def migrate_policy(record: PolicyRecord | SetsRecord) -> PolicyRecord | SetsRecord:
    """Return a policy in the current format version. Added fields have defaults, and an edit stays detectable."""
    migrated = record.model_copy(update={"format_version": POLICY_FORMAT_VERSION})
    return migrated if record.is_edited else migrated.with_checksum()


def migrate_document(document: dict[str, Any], kind: str, default_measures: Sequence[MeasureRow]) -> dict[str, Any]:
    """Return a result of format version 1 or 2 in version 3.

    It gets no table of tests. Its gates are evaluated once by the rules that it was stored under, and kept.

    Args:
        document: The parsed JSON.
        kind: "audit", "comparison", "monitoring" or "search".
        default_measures: The `measures` table for an audit that was stored without one.
    """
    meta = document["meta"]
    checks = [_migrate_check(text, meta.get("against")) for text in meta.get("checks", [])]
    only_decisions = meta["not_applicable"].get("probabilities") == _ONLY_DECISIONS_REASON
    added: dict[str, Any] = {name: [] for name in ("tests", "diagnostics", "unassessed", *_ADDED_TABLES[kind])}
    if kind == "audit":
        added |= {"measures": list(default_measures), "sets": None}
    migrated = added | document | {"format_version": 3, "gates": _evaluate_stored_gates(document, kind)}
    migrated["meta"] = meta | {"checks": checks, "only_decisions": only_decisions}
    if document.get("repair"):
        migrated["repair"] = {"tests_before": []} | document["repair"]
    return migrated


def _migrate_check(text: str, against: str | None) -> dict[str, Any]:
    """Parse MEASURE:FORM=LIMIT, where a ratio may have two limits."""
    subject, _, limit_text = text.rpartition("=")
    measure, _, form = subject.rpartition(":")
    limits = list(map(float, limit_text.split(",")))
    if len(limits) == 1:
        limits = [limits[0], 1 / limits[0]] if form == "ratio" else [-limits[0], limits[0]]
    fields = {"name": None, "measure": measure, "form": form, "against": against}
    return fields | {"limit_low": limits[0], "limit_high": limits[1]}


def _evaluate_stored_gates(document: Stored, kind: str) -> Gates:
    # Releases 0.1 and 0.2 stored no `unassessed` table, and had fewer rules.
    has_unassessed = "unassessed" in document
    is_benefit_advisory = has_unassessed and document["meta"]["benefit_tolerance"] == _DEFAULT_BENEFIT_TOLERANCE
    findings = [
        finding
        for finding in document["findings"]
        if not (document.get("repair") and finding["code"] == "decision_gap")
        and not (is_benefit_advisory and finding["code"] == "benefit_gap" and finding["verdict"] != "exceeds")
    ]
    verdict_counts = Counter(finding["verdict"] for finding in findings)
    lenient = {
        "alarm" if kind == "monitoring" else "exceeds": verdict_counts["worse" if kind == "comparison" else "exceeds"],
        "past_horizon": sum(finding["code"] == "past_horizon" for finding in findings),
        **dict.fromkeys(_find_blocking_codes(document, findings, kind, is_strict=False), 1),
        "nothing_assessed": int(not _has_assessed_rows(document, findings, kind)),
    }
    undecided_count = verdict_counts["inconclusive"]
    if kind == "monitoring":
        undecided_count += _count_strict_monitoring_failures(document) if has_unassessed else 1
    else:
        undecided_count += sum(
            finding["verdict"] == "not_assessable"
            and "question" in finding["evidence"]
            and (has_unassessed or finding["code"] in ("check", "gap_change"))
            for finding in findings
        )
    strict = lenient | dict.fromkeys(_find_blocking_codes(document, findings, kind, is_strict=True), 1)
    strict["not_within"] = undecided_count
    lenient_failure, strict_failure = (
        next((GateFailure(code=code, count=count) for code, count in counts.items() if count), None)
        for counts in (lenient, strict)
    )
    return {"lenient": lenient_failure, "strict": strict_failure}


def _find_blocking_codes(document: Stored, findings: Sequence[Stored], kind: str, *, is_strict: bool) -> list[str]:
    has_unassessed, codes = "unassessed" in document, []
    deciding_model = "policy" if document.get("repair") else "ensemble"
    baseline = document["meta"].get("models", [None])[0]
    for finding in findings if has_unassessed or kind == "audit" else ():
        code, evidence = finding["code"], finding["evidence"]
        if code in ("one_decision_for_all", "no_true_positives"):
            is_blocking = evidence["model"] == deciding_model
        elif code == "inverted_member" and has_unassessed:
            is_challenger = evidence.get("candidate", baseline) != baseline
            is_blocking = kind == "monitoring" or is_challenger or (is_strict and baseline is None)
        else:
            continue
        if is_blocking and evidence.get("latest", True):
            codes.append(code)
    return codes


def _has_assessed_rows(document: Stored, findings: Sequence[Stored], kind: str) -> bool:
    if kind == "comparison":
        gap_findings = [finding for finding in findings if finding["code"] == "gap_change"]
        models = {finding["evidence"]["model"] for finding in gap_findings if finding["verdict"] != "not_assessable"}
        return len(models) >= len(document["meta"]["models"]) - 1
    if kind == "monitoring":
        return any(finding["code"] == "no_alarm" and finding["verdict"] is None for finding in findings)
    rows = document.get("subgroups", findings if document.get("repair") else document["findings"])
    return any(row["verdict"] in ("within", "inconclusive") for row in rows)


def _count_strict_monitoring_failures(document: Stored) -> int:
    """Count the cumulative gaps not within their limits, the skipped periods and the recent gaps that exceed."""
    count = sum(row["verdict"] != "within" for row in document["cumulative"])
    count += sum(row["reason"] not in _PENDING_REASONS for row in document["unassessed"])
    count += sum(bool(finding["evidence"].get("beyond_since")) for finding in document["findings"])
    by_series: dict[tuple[str, str | None], list[Stored]] = {}
    for row in document["periods"]:
        if row["verdict"] not in (None, "not_assessable"):
            by_series.setdefault((row["measure"], row.get("output")), []).append(row)
    for rows in by_series.values():
        sizes = dict.fromkeys(document["meta"]["periods"], 0)
        for row in rows:
            sizes[row["period"]] += row.get("n", 1)
        # A period with under a quarter of the median row count counted together with the one before it.
        median_size = median([size for size in sizes.values() if size] or [0])
        latest = max(
            (index for index, size in enumerate(sizes.values()) if size and size >= median_size / 4), default=0
        )
        count += any(row["verdict"] == "exceeds" and row["period"] in list(sizes)[latest:] for row in rows)
    return count
