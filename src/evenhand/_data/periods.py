"""Parsing of a period column into the full sequence of ordered periods, including those that have no rows."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import pairwise
from statistics import median_low
from typing import Any

import numpy as np
import polars as pl

from evenhand._data.values import MISSING_MARKERS, as_text, mask_missing
from evenhand._utils.arrays import IntArray
from evenhand._utils.exceptions import InputError, format_list, quote_value
from evenhand._utils.text import count_common_prefix

PERIOD_UNITS = ("day", "week", "month", "quarter")
_TIME_OF_DAY = r"(?i)[T, ]+[0-9]{1,2}:[0-9]{2}.*$"
_SAS_TIME_OF_DAY = r"(?i)^([0-9]{1,2}[a-z]{3}[0-9]{2,4}):[0-9].*$"
# From 1990 to 2033. A larger ten-digit number could also be a year, month, day and hour.
_UNIX_SECONDS_RANGE = (631_152_000, 2_000_000_000)
# From 1990 to 2064, which excludes the day numbers of SAS, Stata and R.
_SERIAL_DAY_RANGE, _SERIAL_EPOCH = (32_874, 60_000), date(1899, 12, 30)
_THURSDAY = 4
# Two-digit suffixes that differ by more than this are not parsed as years.
_MAX_YEAR_SPAN = 10
_MAX_YEARS_BETWEEN_PERIODS = 20
# strptime formats by unit, for text whose separators have been replaced with spaces.
_DATE_FORMATS = {
    "day": ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"),
    "month": ("%Y %m", "%m %Y", "%b %Y", "%B %Y", "%Y %b", "%Y %B", "%Y m %m"),
}
# The day-first and month-first interpretations of 03/04/2025.
_NUMERIC_DATE_FORMATS = ("%d %m %Y", "%m %d %Y")
# A day within a period, and that period's unit.
ParsedDate = tuple[date, str]


def _parse_date(text: str, numeric_format: str) -> ParsedDate | None:
    """Parse `text` as a day and a unit, or return None. A week is represented by its Thursday, as in ISO 8601."""
    normalized = re.sub(r"(?<=[0-9])(st|nd|rd|th)\b", "", text.lower())
    normalized = re.sub(r"[\s,./-]+", " ", normalized).strip()
    normalized = re.sub(r"\bsept\b", "sep", normalized)
    normalized = re.sub(r"^([0-9]{4})([0-9]{2})([0-9]{2})?$", r"\1 \2 \3", normalized).strip()
    with suppress(ValueError):
        if re.fullmatch(r"[0-9-]{10}/[0-9-]{10}", text):
            first, last = map(date.fromisoformat, text.split("/"))
            thursday = first + timedelta((_THURSDAY - first.isoweekday()) % 7)
            return (thursday, "week") if (last - first).days == 6 else None
        year_first = re.sub(r"^(q[1-4]) ?(.*)", r"\2\1", normalized)
        if match := re.fullmatch(r"([0-9]{4}) ?q([1-4])", year_first):
            return date(int(match[1]), 3 * int(match[2]) - 2, 1), "quarter"
        if match := re.fullmatch(r"([0-9]{4}) ?w([0-9]{1,2})", normalized):
            return date.fromisocalendar(int(match[1]), int(match[2]), _THURSDAY), "week"
    normalized = re.sub(r"(?<=[0-9])(?=[a-z])|(?<=[a-z])(?=[0-9])", " ", normalized)
    for unit, date_formats in [*_DATE_FORMATS.items(), ("day", (numeric_format,))]:
        for date_format in date_formats:
            with suppress(ValueError):
                return datetime.strptime(normalized, date_format).date(), unit
    return None


def _parse_dates(column_name: str, texts: list[str]) -> list[ParsedDate]:
    """Parse all `texts` as day-first or all as month-first. Raise InputError if neither works, or if they disagree."""
    attempts: list[list[Any]] = [
        [_parse_date(text, numeric_format) for text in texts] for numeric_format in _NUMERIC_DATE_FORMATS
    ]
    complete = [dates for dates in attempts if None not in dates]
    if not complete:
        best_attempt = min(attempts, key=lambda dates: dates.count(None))
        raise InputError(
            f"column {quote_value(column_name)} has {quote_value(texts[best_attempt.index(None)])}, which is not a "
            "date with a four-digit year, or has its fields in another order than the other values. Write dates as "
            "2025-03-31, or number the periods."
        )
    if complete[0] != complete[-1]:
        ambiguous = next(
            text for text, day_first, month_first in zip(texts, *complete, strict=True) if day_first != month_first
        )
        raise InputError(
            f"in column {quote_value(column_name)}, {quote_value(ambiguous)} could have the day or the month first. "
            "Write dates as 2025-03-31."
        )
    return complete[0]


def _truncate_to_period(parsed: ParsedDate, every: str | None) -> tuple[date, str]:
    """Return the first day and the name of the period that contains `parsed`. `every` overrides its unit."""
    day, unit = parsed[0], every or parsed[1]
    if unit == "week":
        year, week, _ = day.isocalendar()
        return date.fromisocalendar(year, week, 1), f"{year}-W{week:02}"
    if unit == "quarter":
        return day.replace(month=day.month - (day.month - 1) % 3, day=1), f"{day.year}-Q{(day.month + 2) // 3}"
    if unit == "month":
        return day.replace(day=1), day.isoformat()[:7]
    return day, day.isoformat()


def _parse_unix_seconds(text: pl.Series) -> pl.Series:
    """Convert Unix timestamps in seconds, ms, µs or ns to seconds. Other values become null."""
    candidates = [pl.lit(text).cast(pl.Float64, strict=False) / 1000**power for power in range(4)]
    in_range = [pl.when(seconds.is_between(*_UNIX_SECONDS_RANGE)).then(seconds) for seconds in candidates]
    return pl.select(pl.coalesce(in_range)).to_series()


def _convert_timestamps(text: pl.Series) -> pl.Series:
    """Replace Unix timestamps (UTC) and spreadsheet serial days with ISO dates."""
    serial = pl.lit(text).cast(pl.Float64, strict=False).floor()
    serial = pl.when(serial.is_between(*_SERIAL_DAY_RANGE)).then(serial + (_SERIAL_EPOCH - date(1970, 1, 1)).days)
    days = pl.coalesce(pl.lit(_parse_unix_seconds(text) // 86_400), serial).cast(pl.Int32).cast(pl.Date)
    return pl.select(pl.coalesce(days.cast(pl.String), pl.lit(text))).to_series()


def _has_event_timestamps(text: pl.Series) -> bool:
    """Return whether `text` holds Unix event timestamps over several days. Whole minutes may instead be period ids."""
    seconds = _parse_unix_seconds(text)
    return not seconds.has_nulls() and (seconds % 60 != 0).any() and (seconds // 86_400).n_unique() > 1


def _parse_dotted(column_name: str, texts: list[str]) -> list[str] | None:
    """Return `texts` if they have two fields, as in 10.2024 or 2025.10, or None if they are not or are decimals.

    A year's trailing zero is restored if numeric storage dropped it.
    """
    if all(re.fullmatch(r"(0?[1-9]|1[0-2])\.(19|20)[0-9]{1,2}", text) for text in texts):
        padded = [re.sub(r"(\.[0-9]{3})$", r"\g<1>0", text) for text in texts]
        return padded if set(padded) & set(texts) else None
    if not all(re.fullmatch(r"[0-9]+\.[0-9]{1,2}", text) for text in texts):
        return None
    suffixes = {text.partition(".")[2] for text in texts}
    one_digit_suffixes = {suffix for suffix in suffixes if len(suffix) == 1}
    if one_digit_suffixes and any(suffix.endswith("0") for suffix in suffixes):
        return texts
    if any(suffix.startswith("0") for suffix in suffixes) or suffixes <= {"25", "5", "75"}:
        return None
    year_first = [text for text in texts if re.match(r"(19|20)[0-9]{2}\.", text) and max(map(int, suffixes)) <= 53]
    # Stored as a number, October is 2025.1, which is recognisable as September is present and February is not.
    truncated = [
        text for text in year_first if text.endswith(".1") and f"{text[:4]}.9" in texts and f"{text[:4]}.2" not in texts
    ]
    numeric_order, calendar_order = sorted(year_first, key=float), sorted(year_first, key=_split_dotted)
    reordered = [text for text, other in zip(numeric_order, calendar_order, strict=True) if text != other]
    if ambiguous := truncated or reordered:
        raise InputError(
            f"in column {quote_value(column_name)}, {quote_value(ambiguous[0])} could be a decimal, or a year and its "
            "month or week, which puts the periods in another order. Write them as 2025-09 or 2025-W09."
        )
    return None


def _parse_trailing_years(column_name: str, texts: list[str]) -> list[str] | None:
    """Return numbers such as 092024 or 31012025 with separators, or None if their numeric order is the calendar's.

    A leading zero may have been lost by storing them as integers.
    """
    if all(re.fullmatch(r"[0-9]{3,4}(19|20)[0-9]{2}", text) for text in texts):
        return [f"{text[:-6]} {text[-6:-4]} {text[-4:]}" for text in texts]
    if all(re.fullmatch(r"[0-9]{1,2}(19|20)[0-9]{2}", text) for text in texts):
        years = [text[-4:] for text in sorted(texts, key=int)]
        # 202012 is December 2020, and 201912 is not week 20 of 1912.
        is_year_first = all(re.fullmatch(r"(19|20)[0-9]{4}", text) for text in texts)
        return None if is_year_first or years == sorted(years) else [f"{text[:-4]} {text[-4:]}" for text in texts]
    if all(re.fullmatch(r"(0?[1-9]|1[0-2])[0-9]{2}", text) for text in texts):
        years = [text[-2:] for text in sorted(texts, key=int)]
        if years != sorted(years) and int(max(years)) - int(min(years)) <= _MAX_YEAR_SPAN:
            raise InputError(
                f"in column {quote_value(column_name)}, {quote_value(texts[0])} could be a sequence number, or a "
                "month and a two-digit year, which orders the periods differently. Write months as 2025-03, or count "
                "from 1."
            )
    return None


def order_file_names(names: list[str]) -> tuple[IntArray, list[str]]:
    """Order the names of stacked files by the date or number in which they differ, as in loans_Q4_2024.

    Returns:
        Each name's period index, and the names in period order.
    """
    tokens = [re.findall(r"[0-9]+|[^\W0-9_]+|.", name.lower()) for name in names]
    prefix_length = count_common_prefix(tokens)
    suffix_length = count_common_prefix([name_tokens[prefix_length:][::-1] for name_tokens in tokens])
    # A shared year belongs to the date, so the span that differs is tried with the adjacent tokens first.
    for before, after in ((2, 2), (2, 0), (0, 2), (0, 0)):
        start, end_offset = max(prefix_length - before, 0), max(suffix_length - after, 0)
        spans = ["".join(name_tokens[start : len(name_tokens) - end_offset]) for name_tokens in tokens]
        with suppress(InputError):
            indices, periods = encode_periods(pl.Series(spans).str.replace_all("_", "-"), None)
            if len(periods) == len(names):
                return indices, [names[index] for index in np.argsort(indices)]
    raise InputError(
        f"the file names {format_list(names, 4)} do not differ by one date or number, so the order of the periods is "
        "unknown. Put a date in each name, as in loans_2025-03."
    )


def _split_dotted(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


def normalize_period_text(column: pl.Series, every: str | None) -> pl.Series:
    """Return each row's period as normalized text without the time of day. With `every`, timestamps become dates."""
    distinct = column.unique()
    normalized = as_text(distinct).str.replace(_SAS_TIME_OF_DAY, "${1}").str.replace(_TIME_OF_DAY, "")
    normalized = mask_missing(_convert_timestamps(normalized) if every else normalized, MISSING_MARKERS)
    text = column.cast(pl.String).replace_strict(distinct.cast(pl.String), normalized, return_dtype=pl.String)
    if text.null_count():
        raise InputError(
            f"column {quote_value(column.name)} is empty in row {text.is_null().arg_true()[0] + 1:,}. Every row "
            "needs a period."
        )
    return text


def _validate_date_range(column_name: str, names: Sequence[str]) -> None:
    """Raise InputError if consecutive dated periods are decades apart, as with a placeholder such as 1900-01-01."""
    if not all(re.fullmatch(r"[0-9]{4}(-.+|(0[1-9]|1[0-2])([0-3][0-9])?)", name) for name in names):
        return
    for earlier, later in pairwise(names):
        if int(later[:4]) - int(earlier[:4]) > _MAX_YEARS_BETWEEN_PERIODS:
            raise InputError(
                f"in column {quote_value(column_name)}, the consecutive periods {earlier} and {later} are over "
                f"{_MAX_YEARS_BETWEEN_PERIODS} years apart, so one is probably a placeholder. Correct those dates."
            )


def encode_periods(column: pl.Series, every: str | None) -> tuple[IntArray, list[str]]:
    """Return each row's period index, and the period names in chronological order.

    Args:
        column: Dates or sequence numbers.
        every: The unit to aggregate dates to, from `PERIOD_UNITS`. None keeps the column's resolution.
    """
    text = normalize_period_text(column, every)
    text = _convert_timestamps(text) if _has_event_timestamps(text) else text
    distinct = text.unique().sort()
    dotted = _parse_dotted(column.name, distinct.to_list())
    separated = _parse_trailing_years(column.name, distinct.to_list())
    numbers = distinct.cast(pl.Float64, strict=False)
    are_distinct_numbers = not numbers.has_nulls() and numbers.is_finite().all() and numbers.is_unique().all()
    # A (sort key, name) pair for each distinct value.
    periods: list[tuple[Any, str]]
    if every is None and dotted and not all(_parse_date(value, _NUMERIC_DATE_FORMATS[0]) for value in dotted):
        periods = [(_split_dotted(value), value) for value in dotted]
    elif not (every or dotted or separated) and are_distinct_numbers:
        periods = list(zip(numbers, distinct, strict=True))
    else:
        # In a column that also has 2025.09, the number 2025.1 is October.
        padded = distinct.str.replace(r"^([0-9]{4}\.1)$", "${1}0") if distinct.str.contains(r"\.0").any() else distinct
        dates = _parse_dates(column.name, dotted or separated or padded.to_list())
        for _, unit in dates:
            if every and unit != "day" and PERIOD_UNITS.index(unit) > PERIOD_UNITS.index(every):
                raise InputError(
                    f"column {quote_value(column.name)} gives only the {unit}, so it cannot be grouped by {every}."
                )
        periods = [_truncate_to_period(parsed, every) for parsed in dates]
    index_by_period = {period: index for index, period in enumerate(sorted(set(periods)))}
    _validate_date_range(column.name, [name for _, name in index_by_period])
    codes = text.replace_strict(distinct, [index_by_period[period] for period in periods], return_dtype=pl.Int64)
    return codes.to_numpy().astype(np.intp), [name for _, name in index_by_period]


# If filling would multiply the periods by more than this, they are taken to be irregular and are not filled.
_MAX_FILL_FACTOR = 20
# Dates that are typically this many days apart follow an approximate cadence, as a holiday can move a weekly date.
_MIN_CADENCE_DAYS = 6
# A year followed by its quarter, week or day, and the number of those that every year has.
_YEAR_AND_INDEX_PATTERNS = {
    r"(19|20)[0-9]{2}[1-4]": 4,
    r"(19|20)[0-9]{2}([0-4][0-9]|5[0-3])": 52,
    r"(19|20)[0-9]{2}([0-2][0-9]{2}|3[0-5][0-9]|36[0-6])": 365,
}


def _fill_ordinals(
    names: Sequence[str], ordinals: Sequence[int], format_name: Callable[[int], str | None]
) -> list[str]:
    """Insert a name for each missing ordinal, at the largest step that fits all. None skips an ordinal."""
    step = math.gcd(*(later - earlier for earlier, later in pairwise(ordinals)))
    if not step or (ordinals[-1] - ordinals[0]) // step > _MAX_FILL_FACTOR * len(names):
        return list(names)
    observed = dict(zip(ordinals, names, strict=True))
    filled = (observed.get(ordinal) or format_name(ordinal) for ordinal in range(ordinals[0], ordinals[-1] + 1, step))
    return [name for name in filled if name is not None]


def _fill_days(names: Sequence[str], days: Sequence[date], day_format: str) -> list[str]:
    """Fill dates at their median interval or, if that is short, by day, skipping weekdays that never occur."""
    intervals = [later - earlier for earlier, later in pairwise(days)]
    if intervals and (cadence := median_low(intervals)).days >= _MIN_CADENCE_DAYS:
        filled = [names[0]]
        for start, interval, name in zip(days[:-1], intervals, names[1:], strict=True):
            count = round(interval / cadence)
            filled += [*((start + interval * index / count).strftime(day_format) for index in range(1, count)), name]
        return filled
    weekdays = {day.weekday() for day in days}

    def format_day(ordinal: int) -> str | None:
        day = date.fromordinal(ordinal)
        return day.strftime(day_format) if day.weekday() in weekdays else None

    return _fill_ordinals(names, [day.toordinal() for day in days], format_day)


def _fill_year_indices(names: Sequence[str], period_count: int) -> list[str]:
    """Fill integers such as 202452 and 202501, whose index restarts each year after `period_count` periods."""
    return _fill_ordinals(
        names, list(map(int, names)), lambda number: str(number) if 1 <= int(str(number)[4:]) <= period_count else None
    )


def fill_missing_periods(names: Sequence[str]) -> list[str]:
    """Return the ordered period `names`, with a name inserted for each period that is missing between them.

    Days, weeks, months, quarters and integers are filled. Other names, such as decimals, are returned as they are.
    """

    def match_all(pattern: str) -> list[re.Match[str]]:
        matches = [match for name in names if (match := re.fullmatch(pattern, name))]
        return matches if len(matches) == len(names) else []

    if matches := match_all(r"((?:19|20)[0-9]{2})(-?)(0[1-9]|1[0-2])"):
        separator, months = matches[0][2], [12 * int(match[1]) + int(match[3]) - 1 for match in matches]
        return _fill_ordinals(names, months, lambda month: f"{month // 12}{separator}{month % 12 + 1:02}")
    if matches := match_all(r"([0-9]{4})-Q([1-4])"):
        quarters = [4 * int(match[1]) + int(match[2]) - 1 for match in matches]
        return _fill_ordinals(names, quarters, lambda quarter: f"{quarter // 4}-Q{quarter % 4 + 1}")
    if matches := match_all(r"([0-9]{4})-W([0-9]{2})"):
        mondays = [date.fromisocalendar(int(match[1]), int(match[2]), 1) for match in matches]
        weeks = [(monday - mondays[0]).days // 7 for monday in mondays]
        return _fill_ordinals(names, weeks, lambda week: (mondays[0] + timedelta(weeks=week)).strftime("%G-W%V"))
    if matches := match_all(r"(?:19|20)[0-9]{2}(-?)[0-9]{2}-?[0-9]{2}"):
        with suppress(ValueError):
            return _fill_days(names, list(map(date.fromisoformat, names)), matches[0][1].join(("%Y", "%m", "%d")))
    for pattern, period_count in _YEAR_AND_INDEX_PATTERNS.items():
        if match_all(pattern):
            return _fill_year_indices(names, period_count)
    if match_all(r"-?[0-9]+"):
        return _fill_ordinals(names, list(map(int, names)), str)
    return list(names)
