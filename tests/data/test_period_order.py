"""A monitoring's periods are in calendar order, and an ambiguous period column raises."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

import evenhand as eh
from evenhand._data.periods import encode_periods

NEW_YEAR = int(datetime(2025, 1, 1, tzinfo=UTC).timestamp())
YEAR_BOUNDARY = ["2024-12", "2025-01"]


def run_monitor(periods, **options):
    """Each period has 40 rows."""
    rows = np.arange(40 * len(periods))
    periods = periods.repeat(40) if hasattr(periods, "repeat") else [period for period in periods for _ in range(40)]
    predictions = eh.Predictions(decisions=rows // 2 % 2, groups={"g": rows % 2, "periods": periods})
    return predictions, eh.monitor(predictions, over="periods", by="g", **options)


def list_periods(monitoring):
    return monitoring.periods["period"].unique(maintain_order=True).to_list()


@pytest.mark.parametrize(
    ("periods", "every", "expected"),
    [
        (["12.2024", "01.2025"], None, YEAR_BOUNDARY),
        ([12.2020, 1.2021], None, ["2020-12", "2021-01"]),
        (["2025.9", "2025.10", "2025.11"], None, ["2025-09", "2025-10", "2025-11"]),
        (["2025.9", "2025.10", "2025.13"], None, ["2025.9", "2025.10", "2025.13"]),
        ([2025.09, 2025.10], "quarter", ["2025-Q3", "2025-Q4"]),
        (["1.9", "1.10"], None, ["1.9", "1.10"]),
        ([2024.25, 2024.5, 2024.75], None, ["2024.25", "2024.5", "2024.75"]),
        ([0.15, 0.2], None, ["0.15", "0.2"]),
        *(([(NEW_YEAR - 1) * 1000**power, NEW_YEAR * 1000**power], "month", YEAR_BOUNDARY) for power in range(4)),
        ([NEW_YEAR - 0.5, NEW_YEAR + 7.5], None, ["2024-12-31", "2025-01-01"]),
        ([NEW_YEAR, NEW_YEAR + 3600], None, [str(NEW_YEAR), str(NEW_YEAR + 3600)]),
        ([45657.9, 45658], "day", ["2024-12-31", "2025-01-01"]),
        (["01DEC2024", "01JAN25"], "month", YEAR_BOUNDARY),
        (["31OCT24:23:59:59", "01NOV2024:00:00:00"], "month", ["2024-10", "2024-11"]),
        (["DEC2024", "2025M01"], None, YEAR_BOUNDARY),
        (np.array(YEAR_BOUNDARY, dtype="datetime64[M]"), None, YEAR_BOUNDARY),
        (list(np.array(YEAR_BOUNDARY, dtype="datetime64[M]")), None, YEAR_BOUNDARY),
        (np.array([NEW_YEAR - 1, NEW_YEAR], dtype="datetime64[s]"), "month", YEAR_BOUNDARY),
        (pd.Series(pd.period_range("2024-12-25", periods=2, freq="W")), None, ["2024-W52", "2025-W01"]),
        (pd.Series(pd.period_range("2024-12-25", periods=2, freq="W-SAT")), "month", YEAR_BOUNDARY),
        (["2024-W52", "2025-W01"], "quarter", ["2024-Q4", "2025-Q1"]),
        (["2020-W53", "2021-W01"], "month", ["2020-12", "2021-01"]),
    ],
)
def test_periods_are_in_calendar_order_in_memory_and_streamed(tmp_path, periods, every, expected):
    predictions, in_memory = run_monitor(periods, every=every)
    predictions.write_parquet(tmp_path / "a.parquet")
    streamed = eh.monitor(eh.scan_predictions(tmp_path / "a.parquet"), over="periods", by="g", every=every)
    assert list_periods(in_memory) == list_periods(streamed) == expected
    assert encode_periods(predictions.groups["periods"], every)[0][::40].tolist() == list(range(len(periods)))


@pytest.mark.parametrize(
    ("periods", "every"),
    [
        (["2025.9", "2025.11"], None),
        ([2025.8, 2025.9, 2025.10], None),
        ([23741, 23742], "month"),
        ([2025010112, 2025020112], "month"),
        (["2025-01-01/2025-01-14"], None),
        (np.array(YEAR_BOUNDARY, dtype="datetime64[M]"), "week"),
    ],
)
def test_ambiguous_periods_raise(periods, every):
    with pytest.raises(eh.InputError, match=r"order|date|month"):
        run_monitor(periods, every=every)
