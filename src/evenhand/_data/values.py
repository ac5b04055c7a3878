"""Normalization of cell values: matching keys, missing-value markers, numbers and identifiers."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import polars as pl

from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import InputError, format_list, quote_value

# What R, pandas, Stata, SAS, spreadsheets and databases write for a missing value.
MISSING_MARKERS = frozenset({"na", "n/a", "#n/a", "nan", "null", "<na>", "."})

# An integer with a trailing .0, or negative zero.
_INTEGER_PATTERN = r"^(?:-(0)(?:\.0+)?|(-?[0-9]+)\.0+)$"
# Maps a number pattern to its (thousands separator, decimal separator).
_SEPARATORS_BY_PATTERN = {
    rf"^[-+−]?(([0-9]+|[1-9][0-9]{{0,2}}({thousands}[0-9]{{3}})+)({decimal}[0-9]+)?|{decimal}[0-9]+)(e[-+]?[0-9]+)?$": (
        thousands,
        decimal,
    )
    for thousands, decimal in ((r"[,\s]", r"\."), (r"[.\s]", ","))
}


def normalize_spelling(value: object) -> str | None:
    """Return the display form of `value`, without surrounding whitespace or a trailing .0. None if it is empty."""
    if value is None:
        return None
    text = str(value).lower() if isinstance(value, bool | np.bool_) else str(value)
    return re.sub(_INTEGER_PATTERN, r"\1\2", unicodedata.normalize("NFC", text).strip()) or None


def normalize_key(value: object) -> str | None:
    """Return the key by which values match, which ignores case, surrounding whitespace and Unicode form (NFKC)."""
    return _compute_key(value if isinstance(value, str) else normalize_spelling(value) or "")


@lru_cache(maxsize=20_000)
def _compute_key(text: str) -> str | None:
    normalized = normalize_spelling(unicodedata.normalize("NFKC", normalize_spelling(text) or ""))
    return None if normalized is None else normalized.lower()


def normalize_exact_key(value: object) -> str | None:
    """Return a key like `normalize_key`, but without NFKC folding: a stored policy may have both West and Ｗest."""
    text = str(value).lower() if isinstance(value, bool | np.bool_) else str("" if value is None else value)
    return re.sub(r"^(-?[0-9]+)\.0+$", r"\1", unicodedata.normalize("NFC", text).strip()).lower() or None


def as_text(column: pl.Series) -> pl.Series:
    """Apply the whitespace and trailing .0 rules of `normalize_spelling` to a column."""
    if column.dtype.is_integer():
        return column.cast(pl.String)
    text = column.cast(pl.String).str.strip_chars()
    # These two searches are several times faster than the replacement, which most columns do not need.
    if text.str.contains(".0", literal=True).any() or text.str.starts_with("-0").any():
        text = text.str.replace(_INTEGER_PATTERN, "${1}${2}")
    return text.replace("", None)


def as_keys(column: pl.Series) -> pl.Series:
    """Apply `normalize_key` to a column."""
    return as_text(column.cast(pl.String).str.normalize("NFKC")).str.to_lowercase()


def mask_missing(column: pl.Series, markers: Iterable[object]) -> pl.Series:
    """Replace the values that match any of `markers` with null."""
    marker_keys = [marker_key for marker_key in map(normalize_key, markers) if marker_key is not None]
    if not marker_keys:
        return column
    return pl.select(pl.when(~as_keys(column).is_in(marker_keys)).then(column)).to_series().alias(column.name)


def is_numeric_text(text: pl.Series) -> pl.Series:
    """Return a mask of the values that are numbers, with any supported decimal and thousands separators."""
    return text.cast(pl.Float64, strict=False).is_not_null() | text.str.contains("|".join(_SEPARATORS_BY_PATTERN))


def _normalize_separators(text: pl.Series) -> pl.Series:
    """Convert to plain decimal notation, if the separators have one interpretation for the whole column."""
    candidates = [
        text.str.replace_all(thousands, "").str.replace(decimal, ".")
        for pattern, (thousands, decimal) in _SEPARATORS_BY_PATTERN.items()
        if text.str.contains(pattern).all()
    ]
    return candidates[0] if candidates and candidates[0].equals(candidates[-1]) else text


def as_numbers(column: pl.Series, location: str, hint: str = "Correct it.") -> FloatArray:
    """Parse a column as floats, with NaN for missing values. True and false are 1 and 0.

    A value that is not a number raises an InputError that names `location` and ends with `hint`.
    """
    if column.dtype == pl.Float32:
        return column.to_numpy()
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        return column.cast(pl.Float64).to_numpy()
    text = column.cast(pl.String)
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count():
        text = mask_missing(as_text(text), MISSING_MARKERS)
        normalized = text.str.to_lowercase().str.replace("−", "-").replace({"true": "1", "false": "0"})
        numbers = _normalize_separators(normalized).cast(pl.Float64, strict=False)
        unparsed = numbers.is_null() & text.is_not_null()
        # One non-numeric value prevents all decimal commas from being parsed, so the error must name that value.
        non_numeric = unparsed & ~is_numeric_text(normalized)
        invalid_rows = (non_numeric if non_numeric.any() else unparsed).arg_true()
        if len(invalid_rows):
            value = text[invalid_rows[0]]
            if value.endswith("%"):
                hint = "Write percentages as fractions: 0.85 for 85%."
            elif re.fullmatch(r"-?[0-9][0-9., ]+", value):
                hint = "Its commas or points could mark decimals or thousands: save it with no thousands separator."
            raise InputError(
                f"{location} has {quote_value(value)} in row {invalid_rows[0] + 1:,}, which is not a number. {hint}"
            )
    return numbers.to_numpy()


def as_ids(column: pl.Series, location: str) -> pl.Series:
    """Convert identifiers to integers if all are, and otherwise to strings, independent of the file format."""
    if column.dtype.is_float() and (column.abs() > 2 ** (24 if column.dtype == pl.Float32 else 53)).any():
        raise InputError(f"{location} holds floating-point numbers too large to be exact. Save it as text or integers.")
    if not column.dtype.is_signed_integer():
        column = as_text(column)
    if column.null_count():
        raise InputError(f"{location} is empty in row {column.is_null().arg_true()[0] + 1:,}. Every row needs a value.")
    numbers = column.cast(pl.Int64, strict=False)
    if not numbers.null_count() and (column.dtype != pl.String or (numbers.cast(pl.String) == column).all()):
        return numbers
    return column.cast(pl.String)


def check_distinct(ids: pl.Series, location: str, hint: str) -> None:
    """Raise an InputError that names `location` and ends with `hint` if `ids` has duplicates."""
    if ids.n_unique() < len(ids):
        repeated = ids.filter(ids.is_duplicated()).unique(maintain_order=True)
        raise InputError(f"{location} repeats {len(repeated):,} of its ids ({format_list(repeated.head(3))}). {hint}")
