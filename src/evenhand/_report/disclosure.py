"""The disclosure filter, which every report applies to its document. It is not formal disclosure control."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from evenhand._report.formatting import Row
from evenhand._schema.lazy_table import LazyTable
from evenhand._utils.exceptions import check_count
from evenhand._utils.text import format_group_name, format_grouping_name

DEFAULT_MIN_GROUP_SIZE = 5
_UNFILTERED_TABLES = ("measures", "findings", "diagnostics")
_TEST_TABLES = ("tests", "audits", "tests_before", "unassessed")
# These numbers reveal no decision, score or label.
_PUBLIC_NUMBERS = {"rows", "limit_low", "limit_high", "confidence", "k", "threshold"}
# These are retained if only the row's reference is suppressed.
_GROUP_NUMBERS = {"value", "n", "rate", "selected"}

type GroupKey = tuple[tuple[str, ...], tuple[str | None, ...]]


def remove_ids(document: dict[str, Any]) -> dict[str, Any]:
    """Return `document` without the ids of its counterfactual pairs."""
    pairs = document.get("pairs")
    return document | {"pairs": [row | {"pair": None} for row in pairs]} if pairs else document


def _get_key(row: Row, role: str) -> GroupKey:
    return tuple(row["by"]), tuple(row[role])


def _is_numeric(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_is_numeric, value))
    return isinstance(value, int | float) and not isinstance(value, bool)


def _map_rows(function: Callable[[Row], Row], rows: Sequence[Row]) -> Sequence[Row]:
    return LazyTable(partial(map, function, rows)) if isinstance(rows, LazyTable) else list(map(function, rows))


class _Filter:
    def __init__(self, document: Row, min_group_size: int) -> None:
        self.min_group_size = min_group_size
        self.has_tests = bool(document.get("tests"))
        self.reason = f"suppressed: fewer than {min_group_size} rows"
        self.sizes: dict[GroupKey, int] = {}
        # Without a `population` table, a group has at least as many rows as its largest denominator.
        for row in (*document.get("tests", []), *document.get("audits", [])):
            for role, count in (("group", row["n"]), ("reference", row["reference_n"])):
                if row[role]:
                    key = _get_key(row, role)
                    self.sizes[key] = max(self.sizes.get(key, 0), count or 0)
        self.sizes = {key: size for key, size in self.sizes.items() if size}
        self.period_sizes = {
            (_get_key(row, "group"), row["period"]): row["n"] for row in document.get("groups", []) if "period" in row
        }
        totals = Counter[GroupKey]()
        for (key, _), size in self.period_sizes.items():
            totals[key] += size
        self.sizes |= totals
        for evidence in (finding["evidence"] for finding in document["findings"]):
            for group, size in zip(evidence.get("groups", []), evidence.get("group_rows", []), strict=False):
                self.sizes[tuple(evidence["by"]), tuple(group)] = size
        self.sizes |= {_get_key(row, "group"): row["rows"] for row in document.get("population", [])}

    def is_small(self, row: Row, role: str) -> bool:
        """Return whether the row's "group" or "reference" has too few rows, within any periods or stratum."""
        if not isinstance(row.get(role), list) or "by" not in row:
            return False
        key = _get_key(row, role)
        size = self.sizes.get(key, self.min_group_size)
        if self.period_sizes and (periods := row.get("periods") or ([row["period"]] if "period" in row else [])):
            size = sum(self.period_sizes.get((key, period), 0) for period in periods)
        elif row.get("stratum") is not None:
            # Rows of descriptive tables lack these counts. Such a row is treated as size 1 if it has a `reason`.
            size = min(size, row.get("n" if role == "group" else "reference_n", int(bool(row["reason"]))) or size)
        return 0 < size < self.min_group_size

    def filter_row(self, row: Row) -> Row:
        is_group_small = self.is_small(row, "group")
        if not (is_group_small or self.is_small(row, "reference")):
            return row
        kept = _PUBLIC_NUMBERS if is_group_small else _PUBLIC_NUMBERS | _GROUP_NUMBERS
        filtered = {name: None if name not in kept and _is_numeric(value) else value for name, value in row.items()}
        # A reason such as "no rows with a positive label" would reveal a label, and so would the verdict that it gives.
        replacements = {"reason": self.reason, "reason_code": None, "confidence": None, "widened": None}
        replacements |= {"decision": None, "twin_decision": None}
        if row.get("verdict") not in (None, "exceeds", "worse"):
            replacements["verdict"] = "not_assessable"
        return filtered | {name: value for name, value in replacements.items() if name in row} | {"suppressed": True}

    def filter_test(self, row: Row) -> Row:
        """Also hide what was tested, since which tests apply to a small group depends on its decisions and labels."""
        if not self.is_small(row, "group"):
            return self.filter_row(row)
        cleared = ("class", "reference", "limit_low", "limit_high", "check")
        anonymous = dict.fromkeys(cleared) | {"measure": "suppressed", "form": "difference"}
        return {**self.filter_row(row), **{name: value for name, value in anonymous.items() if name in row}}

    def filter_finding(self, finding: Row) -> Row:
        evidence = finding["evidence"]
        pooled_gaps = evidence.get("gaps", []) if finding["code"] == "pooled_gap" else []
        subjects = [evidence, *({"by": evidence.get("by", []), **gap} for gap in pooled_gaps)]
        small_groups = [row[role] for row in subjects for role in ("group", "reference") if self.is_small(row, role)]
        if not self.has_tests and "measure" in evidence:
            # In older documents, which have no `tests`, a message can quote any group's values, so search its text.
            candidates: list[Row] = [
                {"by": by, "group": list(group)} for by, group in self.sizes if list(by) == evidence.get("by")
            ]
            small_groups += [
                row["group"]
                for row in candidates
                if self.is_small(row, "group")
                and re.search(rf"(?<!\w){re.escape(format_group_name(row['group']))}(?!\w)", finding["message"])
            ]
        if not small_groups:
            return finding
        grouping, group = format_grouping_name(evidence["by"]), format_group_name(small_groups[0])
        message = f"By {grouping}, the values for {group} are {self.reason}."
        return {**finding, "message": message, "evidence": {**self.filter_row(evidence), "headline": message}}

    def filter_tables(self, tables: Row, names: Sequence[str]) -> dict[str, Any]:
        filters = {name: self.filter_test if name in _TEST_TABLES else self.filter_row for name in names}
        return {**tables, **{name: _map_rows(filter_row, tables[name]) for name, filter_row in filters.items()}}


def apply_disclosure_filter(
    document: dict[str, Any], min_group_size: int = DEFAULT_MIN_GROUP_SIZE, *, show_ids: bool = False
) -> dict[str, Any]:
    """Return `document` without the values of groups that have fewer than `min_group_size` rows, and without ids."""
    row_filter = _Filter(document, check_count("min_group_size", min_group_size))
    names = [
        name for name, rows in document.items() if isinstance(rows, list | LazyTable) and name not in _UNFILTERED_TABLES
    ]
    filtered = row_filter.filter_tables(document, names)
    filtered["findings"] = list(map(row_filter.filter_finding, document["findings"]))
    if document.get("repair"):
        filtered["repair"] = row_filter.filter_tables(document["repair"], ("gaps", "tests_before", "changes"))
    return filtered if show_ids else remove_ids(filtered)
