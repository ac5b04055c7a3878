"""The simulations of benchmarks/coverage.py, with few replicates."""

import re

import pytest
from scipy.stats import binom

from benchmarks import coverage

pytestmark = pytest.mark.slow

SLOW_SCENARIO_PATTERN = (
    "Largest|odds|strata|cut-off|Impact|Standardised|median|top 10|sensitivity|referr|the rest|equal score|common base"
    "|Pairs"
)


def choose_replicate_counts(scenario):
    """Return the number of replicates for each group size."""
    if "ECG" in scenario:
        return {1_000: 20, 10_000: 40}
    if scenario.startswith("Change in"):
        return {1_000: 40}
    if re.search(SLOW_SCENARIO_PATTERN, scenario):
        return {100: 40, 1_000: 40}
    return {100: 100, 1_000: 50}


@pytest.mark.parametrize("scenario", coverage.SCENARIOS)
def test_intervals_have_nominal_coverage(scenario, request):
    if "Adult" in scenario or "ECG" in scenario:
        request.getfixturevalue("data")
    is_covered = []
    for group_size, replicate_count in choose_replicate_counts(scenario).items():
        is_covered += coverage.run_scenario(scenario, group_size, replicate_count).is_covered
    assessable_count = len(is_covered)
    if re.search("root mean squared errors, (skewed|heavy)", scenario):
        # These intervals would undercover, so they must be reported as not assessable.
        assert assessable_count <= 2
        return
    assert assessable_count >= 40
    assert sum(is_covered) >= binom.ppf(0.01, assessable_count, 0.94)


def test_false_positive_rates_are_at_most_five_percent_for_identical_groups():
    exceeds_rate, differs_rate = coverage.estimate_false_positive_rates(group_size=100, replicate_count=40)
    assert max(exceeds_rate, differs_rate) <= 0.05


def test_power_is_at_least_ninety_percent_for_a_large_gap():
    assert coverage.estimate_power(replicate_count=20) >= 0.9


def test_within_verdict_is_common_without_a_gap_and_rare_just_above_the_tolerance():
    assert coverage.estimate_within_rate(replicate_count=20) >= 0.65
    assert coverage.estimate_within_rate(replicate_count=20, tpr_gap=0.051) <= 0.1
