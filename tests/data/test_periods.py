"""Parsing of period columns."""

import polars as pl
import pytest

import evenhand as eh
from evenhand._data.periods import encode_periods


@pytest.mark.parametrize(
    ("values", "every", "expected"),
    [
        (["10", "9", "9.0"], None, ["10", "9", "9"]),
        (["31/01/2025", "1/2/2025 14:30", "2025-02-03T01:00:00Z"], "month", ["2025-01", "2025-02", "2025-02"]),
        (
            ["01/31/2025", "Feb 1st, 2025", "3 February 2025", "20250204"],
            "week",
            ["2025-W05", "2025-W05", "2025-W06", "2025-W06"],
        ),
        (["Jan 2025", "December 2024", "2025-02"], None, ["2025-01", "2024-12", "2025-02"]),
        (["Q1 2025", "2024-Q4"], None, ["2025-Q1", "2024-Q4"]),
        (["2025.1", "2025.10"], None, ["2025-01", "2025-10"]),
    ],
)
def test_common_date_formats_are_parsed(values, every, expected):
    codes, names = encode_periods(pl.Series("when", values), every)
    assert ([names[code] for code in codes], names) == (
        expected,
        sorted(set(expected), key=lambda name: (len(name), name)),
    )


@pytest.mark.parametrize(
    ("values", "message"), [(["03/04/2025", "05/04/2025"], "day or the month first"), (["soon"], "soon")]
)
def test_ambiguous_or_invalid_dates_are_rejected(values, message):
    with pytest.raises(eh.InputError, match=message):
        encode_periods(pl.Series("when", values), None)
