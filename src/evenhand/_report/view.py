"""`View`: a filtered document, with its rows indexed for the tables and charts."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from evenhand._report.formatting import Formatter, Row
from evenhand._schema.findings import FINDING_CODES

_DEFAULT_CONDITIONS = {"model": "ensemble", "class": None, "label": None, "output": None}
_VERDICT_ORDER = ("exceeds", "inconclusive", "not_assessable", "within")


def _excludes_parity(row: Row) -> bool:
    parity = int(row["form"] == "ratio")
    return (row["low"] is not None and row["low"] > parity) or (row["high"] is not None and row["high"] < parity)


def sort_tests(tests: Sequence[Row]) -> list[Row]:
    """Return the most severe rows first: by verdict, finding and measure, and then by the size of the gap.

    Among undecided rows, those whose interval excludes parity come first.
    """
    measure_ranks = {measure: index for index, measure in enumerate(dict.fromkeys(row["measure"] for row in tests))}

    def get_rank(row: Row) -> tuple[float, ...]:
        estimate = row["estimate"]
        if estimate is None:
            size = 0.0
        elif row["kind"] != "gap":
            size = estimate
        else:
            size = max(estimate, 1 / max(estimate, 1e-300)) if row["form"] == "ratio" else abs(estimate)
        is_advisory = not row["required"] and row["verdict"] != "exceeds"
        is_partial = row["stratum"] is not None or (len(row["periods"] or ()) == 1 and not row["required"])
        subject_rank = FINDING_CODES.index(row["finding"]), measure_ranks[row["measure"]]
        verdict_rank = _VERDICT_ORDER.index(row["verdict"])
        is_significant = row["verdict"] == "inconclusive" and _excludes_parity(row)
        return is_advisory, verdict_rank, is_partial, not is_significant, *subject_rank, -size

    return sorted(tests, key=get_rank)


class View(Formatter):
    """A document that is being reported.

    Attributes:
        all_charts: Whether to include the charts that only `figures()` returns.
        input_arguments: The arguments that named the input on the command line. A stored result keeps no paths.
    """

    def __init__(self, document: Row, *, all_charts: bool = False, input_arguments: Sequence[str] = ()) -> None:
        super().__init__(document)
        self.document = document
        self.all_charts = all_charts
        self.input_arguments = input_arguments
        self.findings: Sequence[Row] = document["findings"]
        self.tests = sort_tests(document.get("tests", []))
        self.mitigation: Row | None = document.get("repair")
        self.outputs: list[str] = list(self.meta.get("outputs", {}))
        self.is_binary = len(self.meta["classes"]) == 2
        self.is_regression = not self.meta["classes"]
        self._indices: dict[str, dict[tuple[Any, ...], list[Row]]] = {}

    @cached_property
    def group_sizes(self) -> dict[tuple[Any, ...], int]:
        return {(*row["by"], *row["group"]): row["rows"] for row in self.document.get("population", [])}

    def select(self, table: str, by: Sequence[str], measure: str, **conditions: Any) -> list[Row]:
        """Return matching rows: by default the ensemble's, for no single class or label. `...` matches any value."""
        if table not in self._indices:
            self._indices[table] = defaultdict(list)
            for row in self.document.get(table, (self.mitigation or {}).get(table, [])):
                self._indices[table][*row["by"], row["measure"]].append(row)
        merged = _DEFAULT_CONDITIONS | {name.rstrip("_"): value for name, value in conditions.items()}
        expected = [(name, value) for name, value in merged.items() if value is not ...]
        return [
            row
            for row in self._indices[table].get((*by, measure), [])
            if all(row.get(name, value) == value for name, value in expected)
        ]

    def find(self, table: str, by: Sequence[str], measure: str, **conditions: Any) -> Row | None:
        return next(iter(self.select(table, by, measure, **conditions)), None)

    def filter_estimated(self, measures: Sequence[str], table: str = "groups", **conditions: Any) -> list[str]:
        """Return those of `measures` that have an overall estimate, for any class or label."""
        conditions = {"class_": ..., "output": ...} | conditions
        return [
            measure
            for measure in dict.fromkeys(measures)
            if any(row["estimate"] is not None for row in self.select(table, [], measure, **conditions))
        ]

    def list_groups(self, by: Sequence[str], max_count: int) -> list[Row]:
        """Return `population` rows in their stored order: those in the most severe tests, and then the largest."""
        groups = [row for row in self.document["population"] if row["by"] == list(by) and row.get("output") is None]
        failing = (row for row in self.tests if row["verdict"] == "exceeds" and row["by"] == list(by))
        names = dict.fromkeys(tuple(row[role] or ()) for row in failing for role in ("group", "reference"))
        ranks = {name: index for index, name in enumerate(names)}
        ranked = sorted(groups, key=lambda row: (ranks.get(tuple(row["group"]), len(ranks)), -row["rows"]))
        kept = {tuple(row["group"]) for row in ranked[:max_count]}
        return [row for row in groups if tuple(row["group"]) in kept]
