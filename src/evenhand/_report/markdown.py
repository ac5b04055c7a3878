"""A `Report` as Markdown, for a pull request or a model card."""

import re
from collections.abc import Iterable, Iterator

from evenhand._report.blocks import Report, Table
from evenhand._report.formatting import VERDICT_LABELS
from evenhand._utils.text import escape_unprintable

_SPECIAL_CHARACTERS = re.compile(r"[\\`*_\[\]<>|&~$@#!]|:(?=\S)|(?<=www)\.")


def _escape(text: str) -> str:
    """Escape `text` so that it cannot become markup, a link or a mention."""
    escaped = _SPECIAL_CHARACTERS.sub(lambda match: f"&#{ord(match.group())};", escape_unprintable(text))
    # Addresses and mentions are detected after entities are decoded, so a word joiner has to break them.
    return escaped.replace("&#64;", "&#64;&#8288;")


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _format_table(table: Table) -> Iterator[str]:
    if table.caption:
        yield f"**{_escape(table.caption)}**"
    alignments = ("---" if index < table.text_columns else "---:" for index in range(len(table.header)))
    lines = [_format_row(map(_escape, table.header)), _format_row(alignments)]
    for index, row in enumerate(table.rows):
        if index in table.headings:
            lines.append(_format_row(["", f"**{_escape(table.headings[index])}**", *[""] * (len(row) - 2)]))
        lines.append(_format_row(_escape(str(cell)) for cell in row))
    yield "\n".join(lines)
    yield from map(_escape, table.notes)


def render_markdown(report: Report) -> str:
    paragraphs = [f"## {_escape(report.headline)}", _escape(report.scope)]
    paragraphs += [f"**Warning.** {_escape(text)}" for text in report.warnings]
    paragraphs += [f"{VERDICT_LABELS[summary.verdict][0]} {_escape(summary.text)}" for summary in report.summaries]
    paragraphs += [text for table in (*report.test_tables, *report.value_tables) for text in _format_table(table)]
    paragraphs += [f"Note: {_escape(text)}" for text in report.notes]
    if step := report.next_step:
        paragraphs += [f"**Next step.** {_escape(step.text)}", *([f"    {step.command}"] if step.command else [])]
    return "\n\n".join([*paragraphs, _escape(report.footer)]) + "\n"
