"""Input that holds evidence against the requested reading is read correctly or rejected."""

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax

import evenhand as eh
from evenhand._data.periods import encode_periods, order_file_names


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["112024", "122024", "012025"], ["2024-11", "2024-12", "2025-01"]),
        ([92024, 122024, 12025], ["2024-09", "2024-12", "2025-01"]),
        ([30012025, 1022025, 15032025], ["2025-01-30", "2025-02-01", "2025-03-15"]),
        ([201912, 202001, 202012], ["201912", "202001", "202012"]),
        ([41999, 42000, 42001], ["41999", "42000", "42001"]),
        ([100, 150, 200], ["100", "150", "200"]),
    ],
)
def test_numeric_periods_follow_the_calendar(values, expected):
    indices, names = encode_periods(pl.Series("month", values), None)
    assert (indices.tolist(), names) == ([0, 1, 2], expected)


@pytest.mark.parametrize("values", [["1124", "1224", "0125"], ["522024", "012025"], ["01022025", "02012025"]])
def test_ambiguous_numeric_periods_are_rejected(values):
    with pytest.raises(eh.InputError, match="month"):
        encode_periods(pl.Series("month", values), None)


@pytest.mark.parametrize(
    "expected",
    [
        ["loans_Q3_2024", "loans_Q4_2024", "loans_Q1_2025"],
        ["model7_nov_2024_final", "model7_dec_2024_final", "model7_jan_2025_final"],
        ["loans_feb_2025", "loans_apr_2025", "loans_aug_2025"],
        ["2024_part2", "2024_part9", "2024_part10"],
        ["x_112024", "x_122024", "x_012025"],
    ],
)
def test_stacked_file_names_follow_the_calendar(expected):
    indices, names = order_file_names(sorted(expected))
    assert (names, [names[index] for index in indices]) == (expected, sorted(expected))


@pytest.mark.parametrize("names", [["after", "before"], ["loans_apr", "loans_feb"], ["autumn_2024", "spring_2024"]])
def test_stacked_file_names_without_an_order_are_rejected(names):
    with pytest.raises(eh.InputError, match=names[0]):
        order_file_names(names)


@pytest.mark.parametrize("class_count", [2, 4])
def test_probabilities_passed_as_logits_are_rejected(class_count):
    logits = np.random.default_rng(0).normal(size=(40, class_count))
    options = {"dims": "row,class", "scale": "logit", "groups": {"g": ["A", "B"] * 20}}
    assert len(eh.Predictions(logits, **options)) == 40
    with pytest.raises(eh.InputError, match='scale="probability"'):
        eh.Predictions(softmax(logits, axis=1).round(3), **options)


def test_group_value_over_the_length_limit_is_rejected():
    def audit_with_value(length):
        return eh.audit(eh.Predictions(decisions=[0, 1, 1, 0], groups={"g": ["A", "x" * length] * 2}))

    assert audit_with_value(1_000).meta["rows"] == 4
    with pytest.raises(eh.InputError, match="1,001") as raised:
        audit_with_value(1_001)
    assert len(str(raised.value)) < 300
