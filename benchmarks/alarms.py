"""Simulate the alarm rate of `monitor` with rare events, small periods and repeated measurements.

python -m benchmarks.alarms [RUNS] [REGEX OF SCENARIO NAMES]
"""

from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

import evenhand as eh
from benchmarks.common import run_event_scenarios


def _build_group_columns(group_sizes: tuple[int, int], period_count: int) -> dict[str, np.ndarray]:
    """Build the columns "g" and "week", with `group_sizes` rows of the two groups in each period."""
    return {
        "g": np.tile(np.repeat([0, 1], group_sizes), period_count),
        "week": np.arange(period_count).repeat(sum(group_sizes)) + 1,
    }


def _has_alarm(predictions: eh.Predictions, check: str) -> bool:
    return bool(eh.monitor(predictions, over="week", by="g", checks=[check]).periods["alarm"].any())


def simulate_four_fifths_rule(
    rng: Generator,
    rates: tuple[float, float],
    group_sizes: tuple[int, int] = (15, 300),
    period_count: int = 52,
    weighted: bool = False,
    cluster_size: int = 1,
) -> bool:
    """Monitor two selection `rates`. Weights are lognormal, and a cluster's rows share 80% of their noise variance."""
    groups = _build_group_columns(group_sizes, period_count)
    row_count = len(groups["g"])
    clusters = np.arange(row_count) // cluster_size
    noise = np.sqrt(0.8) * rng.normal(size=row_count)[clusters] + np.sqrt(0.2) * rng.normal(size=row_count)
    predictions = eh.Predictions(
        decisions=1 * (noise < ndtri(rates)[groups["g"]]),
        groups=groups,
        weights=rng.lognormal(size=row_count) if weighted else None,
        clusters=clusters if cluster_size > 1 else None,
    )
    return _has_alarm(predictions, "four-fifths")


def simulate_small_periods(rng: Generator, tpr_gap: float) -> bool:
    """Monitor a group with 6 positives in 20 rows per period, against one with 90 in 300 and a TPR of 0.8."""
    groups = _build_group_columns((20, 300), 52)
    labels = np.arange(len(groups["g"])) % 10 < 3
    probabilities = np.where(labels, 0.8 - tpr_gap * (groups["g"] == 0), 0.2)
    predictions = eh.Predictions(decisions=1 * (rng.random(len(labels)) < probabilities), labels=labels, groups=groups)
    return _has_alarm(predictions, "true_positive_rate:difference=0.05")


def simulate_repeated_measurements(rng: Generator, selection_gap: float) -> bool:
    """Monitor the same 200 people per group in all 52 periods, with 80% of each one's noise variance constant."""
    groups = _build_group_columns((200, 200), 52)
    person_ids = np.arange(len(groups["g"])) % 400
    noise = np.sqrt(0.8) * rng.normal(size=400)[person_ids] + np.sqrt(0.2) * rng.normal(size=len(person_ids))
    decisions = 1 * (noise < ndtri(0.3 + selection_gap * groups["g"]))
    predictions = eh.Predictions(decisions=decisions, groups=groups, clusters=person_ids)
    return _has_alarm(predictions, "selection_rate:difference=0.05")


_simulate_at_limit = partial(simulate_four_fifths_rule, rates=(0.0625, 0.05))
SCENARIOS = {
    "Four-fifths, 15 against 300 rows: both selected at 5%": partial(simulate_four_fifths_rule, rates=(0.05, 0.05)),
    "Four-fifths, 15 against 300 rows: at the limit, 6.25% against 5%": _simulate_at_limit,
    "Four-fifths, 15 against 300 rows: at the limit, with weights": partial(_simulate_at_limit, weighted=True),
    "Four-fifths, 15 against 300 rows: at the limit, in clusters of 3": partial(_simulate_at_limit, cluster_size=3),
    "Four-fifths, 15 against 300 rows: the small group never selected": partial(
        simulate_four_fifths_rule, rates=(0, 0.05)
    ),
    "Four-fifths, 1,000 rows a group: 65% against 85%, in 12 periods": partial(
        simulate_four_fifths_rule, rates=(0.65, 0.85), group_sizes=(1_000, 1_000), period_count=12
    ),
    "6 positives a week, and a TPR 20 points lower": partial(simulate_small_periods, tpr_gap=0.2),
    "The same people in every period, at the tolerance": partial(simulate_repeated_measurements, selection_gap=0.05),
}

if __name__ == "__main__":
    run_event_scenarios("| Population | Runs with an alarm | Rate |", SCENARIOS)
