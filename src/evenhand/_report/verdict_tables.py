"""The table of tests with its forest plot, and the before-and-after table of a mitigation."""

import math
from collections import Counter
from collections.abc import Sequence

from evenhand._report.blocks import Cell, Table, format_estimate
from evenhand._report.formatting import (
    MISSING,
    VERDICT_LABELS,
    Row,
    capitalize,
    format_limits,
    format_number,
    format_pair,
)
from evenhand._report.plots import ForestRow
from evenhand._report.view import View, sort_tests
from evenhand._utils.text import escape_unprintable, format_group_name, format_grouping_name, pluralize

MAX_SUMMARY_TESTS = 8
# The forest plot's half-width, in multiples of the tolerance. A row that is further out has its own scale.
_MIN_EXTENT, _MAX_EXTENT = 2, 8
# A ratio of 0 has no logarithm, so smaller ratios are drawn at this one.
_MIN_RATIO = 0.01
_VALUE_FIELDS = {"group": "value", "reference": "reference_value"}
_FOREST_FIELDS = ("estimate", "low", "high", "limit_low", "limit_high")


def build_forest(tests: Sequence[Row]) -> list[ForestRow]:
    """Position each row in multiples of its own tolerance, so that parity and the limits align between rows."""
    scaled_rows = []
    for row in tests:
        values = [row.get(name) for name in _FOREST_FIELDS]
        if row["form"] == "ratio":
            values = [None if value is None else math.log(max(value, _MIN_RATIO)) for value in values]
        tolerance = min((abs(value) for value in values[3:] if value), default=0)
        unit = tolerance or max(abs(value or 0) for value in values) / _MIN_EXTENT or 1
        scaled_rows.append([None if value is None else value / unit for value in values])
    largest = max((abs(value or 0) for values in scaled_rows for value in values[:3]), default=0)
    extent = min(max(largest, _MIN_EXTENT), _MAX_EXTENT)

    forest = []
    for row, values in zip(tests, scaled_rows, strict=True):
        row_extent = max(extent, *(abs(value or 0) for value in values))
        estimate, low, high, limit_low, limit_high = (
            default if value is None else round(50 + 47 * value / row_extent, 2)
            for value, default in zip(values, (50, 0, 100, 0, 100), strict=True)
        )
        interval = None if values[1] is None and values[2] is None else (low, high)
        verdict = row.get("verdict", "exceeds")
        forest.append(ForestRow(verdict, None if values[0] is None else estimate, interval, (limit_low, limit_high)))
    return forest


def _format_heading(view: View, row: Row) -> str:
    model = f"{escape_unprintable(row['model'])}, " if "models" in view.meta else ""
    if row["kind"] == "loss":
        return f"{model}overall performance"
    model += "standalone audit, " if model and row["kind"] == "gap" else ""
    if row["finding"] == "subgroup":
        return f"{format_pair(row)} vs all other rows"
    scope = view.format_scope(row)

    def format_group(group: Sequence[str | None]) -> str:
        size = None if scope else view.group_sizes.get((*row["by"], *group))
        return format_group_name(group) + ("" if size is None else f" (n = {size:,})")

    groups = " vs ".join(format_group(row[role]) for role in ("group", "reference") if row[role] is not None)
    return (
        f"{model}{'by' if model else 'By'} {format_grouping_name(row['by'])}: {groups}{f', {scope}' if scope else ''}"
    )


def _format_hidden_count(tests: Sequence[Row]) -> str:
    counts = Counter(row["verdict"] for row in tests)
    verdicts = ", ".join(f"{count:,} {VERDICT_LABELS[verdict][1]}" for verdict, count in counts.items())
    return f"{pluralize(len(tests), 'more test')}: {verdicts}."


def format_confidence_note(view: View) -> str:
    return (
        f"CI: {100 * view.meta['confidence']:g}% confidence interval, Bonferroni-adjusted for "
        f"{pluralize(view.meta['family_size'], 'comparison')} unless the verdict is within."
    )


def _is_rare_decision_test(row: Row) -> bool:
    is_default_check = row["finding"] in ("decision_gap", "policy_gap")
    return is_default_check and (row["measure"], row["form"]) == ("selection_rate", "ratio")


def split_summary_tests(tests: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Split the sorted `tests` into the rows that the summary shows and the rows that it only counts.

    A rare decision's ratio can equal the adverse impact ratio. It is then shown only if it may decide the result.
    """

    def get_key(row: Row) -> str:
        values = sorted(str((row[role], row[name])) for role, name in _VALUE_FIELDS.items())
        return str([values, *(row[name] for name in ("by", "model", "output", "stratum", "periods"))])

    impact_verdicts = {
        get_key(row): row["verdict"] for row in tests if (row["measure"], row["form"]) == ("favourable_rate", "ratio")
    }
    visible_rows: list[Row] = []
    hidden_rows: list[Row] = []
    for row in tests:
        impact_verdict = impact_verdicts.get(get_key(row)) if _is_rare_decision_test(row) else None
        is_duplicate = impact_verdict == "exceeds" or (impact_verdict is not None and row["verdict"] == "within")
        (hidden_rows if is_duplicate or len(visible_rows) == MAX_SUMMARY_TESTS else visible_rows).append(row)
    return visible_rows, hidden_rows


def build_summary_tables(view: View, tests: Sequence[Row]) -> list[Table]:
    """Return the most severe of the sorted `tests`. Changes between models and gaps have separate columns."""
    visible_rows, hidden_rows = split_summary_tests(tests)
    changes, gaps = ([row for row in visible_rows if (row["kind"] == "gap") == is_gap] for is_gap in (False, True))
    tables = [build_test_table(view, "", rows, len(rows)) for rows in (changes, gaps) if rows]
    for table in tables[:-1]:
        table.notes = table.notes[:-1]
    if hidden_rows:
        tables[-1].notes = [_format_hidden_count(hidden_rows), *tables[-1].notes]
    return tables


def build_test_table(view: View, caption: str, tests: Sequence[Row], max_rows: int) -> Table:
    """Return the first `max_rows` of the sorted `tests`, under a heading for each pair, and count the rest."""
    by_heading: dict[str, list[Row]] = {}
    for row in tests[:max_rows]:
        rows = by_heading.setdefault(_format_heading(view, row), [])
        if row["measure"] != "suppressed" or not rows:
            rows.append(row)
    visible_rows: list[Row] = []
    headings = {}
    for heading, rows in by_heading.items():
        headings[len(visible_rows)] = heading
        visible_rows += rows
    footnotes: dict[str, str] = {}

    def format_row(row: Row) -> list[str | Cell]:
        texts = [] if row["required"] or row["verdict"] == "exceeds" else ["Advisory: fails only if it exceeds"]
        texts += ["Tested because this decision is rare in some group"] if _is_rare_decision_test(row) else []
        texts += [row["reason"]] if row["reason"] else []
        marks = "".join(f" {footnotes.setdefault(text, f'[{len(footnotes) + 1}]')}" for text in texts)
        kind = view.get_gap_kind(row)
        name = view.format_test_name(row)
        return [
            Cell("", verdict=row["verdict"]),
            (name if row["check"] and name.startswith(f"{row['check']}:") else capitalize(name)) + marks,
            view.format_values(row),
            format_estimate(row, kind),
            format_limits(row, kind),
        ]

    cells = list(map(format_row, visible_rows))
    notes = [f"{mark} {capitalize(escape_unprintable(text))}." for text, mark in footnotes.items()]
    if hidden_rows := tests[max_rows:]:
        notes.insert(0, _format_hidden_count(hidden_rows))
    gap_count = sum(row["kind"] == "gap" for row in visible_rows)
    if gap_count == len(visible_rows):
        value_names = "Values", "Gap (CI)"
    else:
        value_names = ("Values", "Gap or worsening (CI)") if gap_count else ("Baseline → challenger", "Worse by (CI)")
    return Table(
        caption,
        ["Verdict", "Measure", *value_names, "Limit"],
        cells,
        tests if hidden_rows else visible_rows,
        text_columns=2,
        headings=headings,
        forest=build_forest(visible_rows),
        notes=[*notes, format_confidence_note(view)],
    )


def build_mitigation_table(view: View, tests_before: Sequence[Row], aim: str) -> Table:
    """Return each check's most severe row before and after the policy, and the overall cost."""

    def index_most_severe(tests: Sequence[Row]) -> dict[tuple[str, ...], Row]:
        rows: dict[tuple[str, ...], Row] = {}
        for row in tests:
            key = (
                format_grouping_name(row["by"]),
                view.format_test_name(row),
                format_limits(row, view.get_gap_kind(row)),
            )
            rows.setdefault(key, row)
        return rows

    def format_test(row: Row | None) -> Cell:
        if row is None:
            return Cell(MISSING)
        cell = format_estimate(row, view.get_gap_kind(row))
        return Cell(cell.text, cell.detail, row["verdict"])

    before = index_most_severe(sort_tests(tests_before))
    after = index_most_severe([row for row in view.tests if row["model"] == "policy"])
    keys_by_heading: dict[str, list[tuple[str, ...]]] = {}
    for key in before | after:
        first, last = format_pair(before.get(key) or after[key]), format_pair(after.get(key) or before[key])
        heading = f"By {key[0]}: {first}" if first == last else f"By {key[0]}: {first} before, {last} after"
        keys_by_heading.setdefault(heading, []).append(key)
    rows: list[list[str | Cell]] = []
    records: list[Row] = []
    headings = {}
    for heading, keys in keys_by_heading.items():
        headings[len(rows)] = heading
        for key in keys:
            _, name, limits = key
            rows.append([capitalize(name), format_test(before.get(key)), format_test(after.get(key)), limits])
            records += filter(None, [before.get(key), after.get(key)])
    headings[len(rows)] = "All rows"
    for measure in view.filter_estimated(("accuracy", "selection_rate"), model="policy"):
        overall = [view.select("groups", [], measure, model=model)[0] for model in ("ensemble", "policy")]
        values = (format_number(row["estimate"], "proportion") for row in overall)
        rows.append([f"Overall {view.get_label(measure)}", *values, ""])
        records += overall
    caption = f"Before and after mitigation for {escape_unprintable(aim)}"
    header = ["Measure", "Before", "After", "Limit"]
    return Table(caption, header, rows, records, text_columns=3, headings=headings)
