"""A `Report` as text for a terminal."""

import textwrap
from collections.abc import Sequence
from itertools import zip_longest

import typer
from rich.cells import cell_len

from evenhand._report.blocks import Cell, Report, Table
from evenhand._report.formatting import VERDICT_LABELS
from evenhand._utils.text import escape_unprintable

_COLOURS = {"FAIL": "red", "▲": "red", "INCONCLUSIVE": "yellow", "?": "yellow", "PASS": "green", "✓": "green"}
_MIN_COLUMN_WIDTH, _COLUMN_GAP = 16, 2


def _wrap_text(text: str, width: int, indent: str = "") -> list[str]:
    return textwrap.wrap(escape_unprintable(text), max(width, 1), subsequent_indent=indent, break_on_hyphens=False)


def _measure_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def format_table(table: Table, width: int, *, colour: bool = False, keep_details: bool = True) -> str:
    """Return `table` as text. To fit `width`, omit cell details unless `keep_details`, and then wrap columns."""
    rows = [list(table.header), *([str(cell) for cell in row] for row in table.rows)]
    widths = _measure_columns(rows)
    available = width - _COLUMN_GAP * (len(widths) - 1)
    if sum(widths) > available and not keep_details:
        rows[1:] = [[cell.text if isinstance(cell, Cell) else cell for cell in row] for row in table.rows]
        widths = _measure_columns(rows)
    while sum(widths) > available and max(widths) > _MIN_COLUMN_WIDTH:
        text_widths = widths[: table.text_columns]
        widest = max(text_widths) if max(text_widths) > 1.5 * _MIN_COLUMN_WIDTH else max(widths)
        widths[widths.index(widest)] -= 1
    lines = _wrap_text(table.caption, width)
    for index, row in enumerate(rows, -1):
        lines += _wrap_text(table.headings.get(index, ""), width)
        wrapped = (_wrap_text(text, size) for text, size in zip(row, widths, strict=True))
        for texts in zip_longest(*wrapped, fillvalue=""):
            cells = []
            for column, (text, size) in enumerate(zip(texts, widths, strict=True)):
                padding = " " * (size - cell_len(text))
                if colour and index >= 0 and isinstance(cell := table.rows[index][column], Cell) and cell.verdict:
                    text = typer.style(text, fg=_COLOURS.get(VERDICT_LABELS[cell.verdict][0]))
                cells.append(text + padding if column < table.text_columns else padding + text)
            lines.append((" " * _COLUMN_GAP).join(cells).rstrip())
        if index < 0:
            lines.append("─" * (sum(widths) + _COLUMN_GAP * (len(widths) - 1)))
    return "\n".join([*lines, *(line for note in table.notes for line in _wrap_text(note, width))])


def render_text(report: Report, *, width: int, colour: bool = False) -> str:
    headline = escape_unprintable(report.headline)
    header = [typer.style(headline, fg=_COLOURS.get(report.status), bold=True) if colour else headline]
    header += _wrap_text(report.scope, width)
    summaries = [f"Warning: {text}" for text in report.warnings]
    summaries += [f"{VERDICT_LABELS[summary.verdict][0]} {summary.text}" for summary in report.summaries]
    paragraphs = [header, [line for text in summaries for line in _wrap_text(text, width, "  ")]]
    paragraphs += [[format_table(table, width, colour=colour)] for table in report.test_tables]
    paragraphs += [[format_table(table, width, keep_details=False)] for table in report.value_tables]
    paragraphs.append([line for text in report.notes for line in _wrap_text(f"Note: {text}", width, "  ")])
    if step := report.next_step:
        # A wrapped command would not run when it is copied.
        paragraphs.append(
            [*_wrap_text(f"Next: {step.text}", width, "  "), *([f"  {step.command}"] if step.command else [])]
        )
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
