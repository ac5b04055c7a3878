"""The simulations of benchmarks/error_rates.py, with few trials."""

import pytest

from benchmarks.error_rates import estimate_alarm_rate, estimate_discovery_rate, estimate_worse_rate

pytestmark = pytest.mark.slow


def test_compare_has_a_low_false_positive_rate_and_high_power():
    assert estimate_worse_rate(trial_count=40, row_count=3000, tpr_gap=0, gap_increase=0) <= 0.05
    assert estimate_worse_rate(trial_count=10, row_count=20_000, tpr_gap=0.1, gap_increase=0.04) >= 0.6


def test_monitor_has_a_low_false_positive_rate_and_high_power():
    assert estimate_alarm_rate(trial_count=6, effect_size=0) == 0
    assert estimate_alarm_rate(trial_count=4, effect_size=1.5) == 1


def test_search_has_a_low_false_positive_rate_and_high_power():
    assert estimate_discovery_rate(trial_count=20, effect_size=0) <= 0.15
    assert estimate_discovery_rate(trial_count=8, effect_size=0.15) >= 0.6
