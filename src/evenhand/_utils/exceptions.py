"""Exception types, validators for scalar parameters, and formatters for error messages."""

import difflib
import json
import math
import shlex
from collections.abc import Collection, Iterable, Sequence
from numbers import Real

from evenhand._utils.text import escape_unprintable, join_words


class InputError(ValueError):
    """The data or the options are invalid. The message names the location, the value and how to fix it."""


class EvenhandWarning(UserWarning):
    """The operation succeeded, but the data or the result has a problem that should be reviewed."""


class MissingOptionsError(InputError):
    """Required read options are missing.

    The message is stored in parts, so that the CLI can append the suggested flags to the user's command.
    `columns` is the text that lists the table's columns, and `candidates` has further lines of the message.
    """

    def __init__(self, columns: str, flags: Sequence[str], candidates: Sequence[str]) -> None:
        self.columns, self.flags, self.candidates = columns, flags, candidates
        super().__init__(columns, flags, candidates)

    def __str__(self) -> str:
        return self.format_message([])

    def format_message(self, command: Sequence[str]) -> str:
        """Format the message, with the suggested flags appended to `command` (empty when called from Python)."""
        heading = "A likely command, to check before you run it:" if command else "Likely options, to check:"
        suggestion = escape_unprintable(shlex.join([*command, *self.flags]))
        return "\n".join([self.columns, *self.candidates, heading, f"  {suggestion}"])


def quote_value(value: object) -> str:
    """Return `value` in double quotes, with control characters escaped, truncated to 60 characters."""
    text = escape_unprintable(str(value))
    return f'"{text}"' if len(text) <= 60 else f'"{text[:57]}..."'


def format_list(values: Iterable[object], max_items: int = 8) -> str:
    """Quote `values` and join the first `max_items` of them as an English list."""
    return join_words([quote_value(value) for value in values], max_items)


def format_option(name: str, value: object) -> str:
    """Format an option both as a CLI flag and as a Python keyword argument."""
    flag_value = quote_value(value) if isinstance(value, str) and not value.isalnum() else value
    return f"--{name.replace('_', '-')} {flag_value} (in Python, {name}={json.dumps(value, ensure_ascii=False)})"


def suggest_names(name: str, names: Collection[str]) -> str:
    """Return a sentence that suggests the closest matches to `name` in `names`, or else lists `names`."""
    by_casefold = {candidate.casefold(): candidate for candidate in names}
    matches = [by_casefold[match] for match in difflib.get_close_matches(name.casefold(), by_casefold, n=3)]
    if matches:
        return f"Did you mean {' or '.join(quote_value(match) for match in matches)}?"
    return f"Available: {format_list(names, 20)}." if names else "None are available."


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise InputError unless the parameter `name` has a value in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} is {quote_value(value)}. Use one of {', '.join(choices)}.")


def check_number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, *, closed: bool = False
) -> float:
    """Return `value` as a float, or raise InputError unless it is finite and between `low` and `high`.

    The bounds are exclusive, unless `closed` is true.
    """
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and (low <= number <= high if closed else low < number < high):
            return number
    low_phrase, high_phrase = ("from", "to") if closed else ("above", "and below")
    range_text = "" if math.isinf(low) else f" {low_phrase} {low:g}"
    range_text += "" if math.isinf(high) else f" {high_phrase} {high:g}"
    raise InputError(f"{name} is {value!r}. Expected a finite number{range_text}.")


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int, or raise InputError unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Real) or value % 1 or value < minimum:
        raise InputError(f"{name} is {value!r}. Expected an integer, {minimum} or more.")
    return int(float(value))
