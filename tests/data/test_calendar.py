import pytest

from evenhand._data.periods import fill_missing_periods


@pytest.mark.parametrize(
    ("names", "expected_missing"),
    [
        ("7", ""),
        ("1 2 5", "3 4"),
        ("-2 -1 1", "0"),
        ("10 20 40", "30"),
        ("2022 2023 2025", "2024"),
        ("202411 202412 202502", "202501"),
        ("2024-11 2024-12 2025-02", "2025-01"),
        ("2024-03 2024-06 2024-12", "2024-09"),
        ("2024-Q3 2024-Q4 2025-Q2", "2025-Q1"),
        ("2020-W51 2020-W52 2021-W01", "2020-W53"),
        ("2024-W51 2024-W52 2025-W01", ""),
        ("2025-01-31 2025-02-28 2025-04-30", "2025-03-30"),
        # Mondays.
        ("2025-03-03 2025-03-10 2025-03-24", "2025-03-17"),
        ("20250303 20250310 20250324", "20250317"),
        # Thursday and Friday, then Monday and Friday: no other weekday occurs.
        ("2025-03-06 2025-03-07 2025-03-10 2025-03-14", "2025-03-13"),
        ("2025-03-03", ""),
        # Every 30 days, which skips February.
        ("2025-01-31 2025-03-02 2025-04-01", ""),
        # Mondays, with one moved to Tuesday.
        ("2025-05-12 2025-05-19 2025-05-27 2025-06-02 2025-06-09", ""),
        # Twice a month.
        ("2025-01-01 2025-01-15 2025-02-01 2025-02-15 2025-03-01 2025-03-15", ""),
        ("2025-01-01 2025-01-15 2025-02-01 2025-03-01 2025-03-15", "2025-02-15"),
        ("0.15 0.2 0.5", ""),
        ("1 2 1000000000", ""),
        # A year and its week, quarter or day.
        ("202450 202452 202501 202503", "202451 202502"),
        ("202052 202053 202101", ""),
        ("20243 20244 20252 20253", "20251"),
        ("202497 202498 202501", "202499 202500"),
    ],
)
def test_missing_periods_are_inserted(names, expected_missing):
    calendar = fill_missing_periods(names.split())
    assert [name for name in calendar if name in names.split()] == names.split()
    assert [name for name in calendar if name not in names.split()] == expected_missing.split()


def test_inserted_periods_are_in_order():
    assert fill_missing_periods(["2024-11", "2024-12", "2025-03"])[2:] == ["2025-01", "2025-02", "2025-03"]
