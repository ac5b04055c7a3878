"""Escaping, sorting and formatting of text for messages and reports."""

import re
from collections.abc import Sequence
from itertools import takewhile

# Control characters can inject terminal commands and are invalid in XML; bidirectional overrides reorder nearby text.
# Invisible spaces are escaped too, as they would make two different groups look identical.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\xa0\u200b\ufeff\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_unprintable(text: str) -> str:
    """Replace control and invisible characters with backslash escapes."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def join_words(items: Sequence[str], max_items: int = 5) -> str:
    """Join `items` as in "a, b and c". Items beyond `max_items` are summarized as a count."""
    if len(items) > max_items:
        return f"{', '.join(items[:max_items])} and {len(items) - max_items:,} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def pluralize(count: int, noun: str) -> str:
    """Format a count with its singular or plural noun, as in "1 row" or "3 classes"."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def get_natural_sort_key(text: str) -> tuple[list[tuple[int, float, str]], str]:
    """Return a case-insensitive sort key that puts model_9 before model_10. Distinct strings never tie."""
    parts = re.split("([0-9]+)", text.casefold())
    return [(0, float(part), part) if i % 2 else (1, 0, part) for i, part in enumerate(parts)], text


def enumerate_splits(text: str, separator: str) -> list[tuple[str, str]]:
    """Return the (before, after) pair for every occurrence of `separator`, which either part may also contain."""
    return [(text[: match.start()], text[match.end() :]) for match in re.finditer(re.escape(separator), text)]


def format_group_name(group: Sequence[str | None]) -> str:
    """Format a group's values for display. The empty group is the overall population."""
    return " × ".join("(unknown)" if value is None else escape_unprintable(value) for value in group) or "Everyone"


def format_grouping_name(by: Sequence[str]) -> str:
    """Format a grouping's column names for display."""
    return " × ".join(map(escape_unprintable, by))


def count_common_prefix(sequences: Sequence[Sequence[object]]) -> int:
    """Return the length of the longest prefix that all `sequences` share."""
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))))
