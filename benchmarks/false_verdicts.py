"""Simulate the rate of false verdicts from `audit` and `search` with rare events, unsampled rows and missing labels.

python -m benchmarks.false_verdicts [RUNS] [REGEX OF SCENARIO NAMES]

Each simulation returns whether the result has a false verdict.
"""

import numpy as np
from numpy.random import Generator

import evenhand as eh
from benchmarks.common import run_event_scenarios

# Approximately the proportions in Adult.
_RACE_PROPORTIONS = [0.855, 0.095, 0.03, 0.01, 0.01]
_SEX_PROPORTIONS = [0.67, 0.33]


def _draw_groups(rng: Generator, row_count: int) -> dict[str, np.ndarray]:
    return {
        "race": rng.choice(len(_RACE_PROPORTIONS), row_count, p=_RACE_PROPORTIONS),
        "sex": rng.choice(len(_SEX_PROPORTIONS), row_count, p=_SEX_PROPORTIONS),
    }


def _has_within_verdict(predictions: eh.Predictions, measure: str, stratum_column: str | None = None) -> bool:
    result = eh.audit(predictions, by="g", checks=[f"{measure}:difference=0.05"], within=stratum_column)
    return any(finding.verdict == "within" for finding in result.findings)


def simulate_rare_selection(rng: Generator, row_count: int = 3_000) -> bool:
    """Audit random intersectional groups that all have a selection rate of 0.5%."""
    predictions = eh.Predictions(decisions=1 * (rng.random(row_count) < 0.005), groups=_draw_groups(rng, row_count))
    result = eh.audit(predictions, by=[["race", "sex"]])
    return any(finding.verdict == "exceeds" for finding in result.findings)


def simulate_rare_errors(rng: Generator, row_count: int = 3_000) -> bool:
    """Search random groups that all have an FPR of 0.3%."""
    labels = rng.random(row_count) < 0.25
    groups = _draw_groups(rng, row_count) | {"age": rng.normal(size=row_count)}
    decisions = 1 * (rng.random(row_count) < np.where(labels, 0.6, 0.003))
    predictions = eh.Predictions(decisions=decisions, labels=labels, groups=groups)
    result = eh.search(predictions, among=list(groups), measure="false_positive_rate")
    return any(finding.verdict == "exceeds" for finding in result.findings)


def simulate_large_weights(rng: Generator, population_size: int = 80_000) -> bool:
    """Audit TPRs of 0.99 and 0.93 at a base rate of 10%, sampling all selected rows and 1 in 250 of the others."""
    group = np.arange(population_size) % 2
    labels = rng.random(population_size) < 0.1
    is_selected = rng.random(population_size) < np.where(labels, 0.99 - 0.06 * group, 0.05)
    is_sampled = is_selected | (rng.random(population_size) < 1 / 250)
    predictions = eh.Predictions(
        decisions=1 * is_selected[is_sampled],
        labels=labels[is_sampled],
        groups={"g": group[is_sampled]},
        weights=np.where(is_selected, 1.0, 250.0)[is_sampled],
    )
    return _has_within_verdict(predictions, "true_positive_rate")


def simulate_unmatched_stratum(rng: Generator, row_count: int = 20_000) -> bool:
    """Audit a gap of 0.06: the selection rate is 0.5, but 0 in a stratum that has only 12% of one group's rows."""
    group = np.arange(row_count) % 2
    is_unmatched = (group == 1) & (rng.random(row_count) < 0.12)
    groups = {"g": group, "stratum": np.where(is_unmatched, 2, rng.integers(2, size=row_count))}
    predictions = eh.Predictions(decisions=1 * (~is_unmatched & (rng.random(row_count) < 0.5)), groups=groups)
    return _has_within_verdict(predictions, "selection_rate", "stratum")


def simulate_selective_labels(rng: Generator, row_count: int = 20_000) -> bool:
    """Audit FPRs of 0.17 and 0.39, where only the selected rows have a label."""
    group = np.arange(row_count) % 2
    labels = rng.random(row_count) < 0.5
    is_selected = rng.random(row_count) < np.where(labels, 0.8, 0.17 + 0.22 * group)
    observed_labels = np.where(is_selected, labels, np.nan)
    predictions = eh.Predictions(decisions=1 * is_selected, labels=observed_labels, groups={"g": group})
    return _has_within_verdict(predictions, "false_positive_rate")


SCENARIOS = {
    "`exceeds`: race by sex drawn by lot, 3,000 rows, 0.5% selected": simulate_rare_selection,
    "`exceeds`: a search of such groups and age, at an FPR of 0.3%": simulate_rare_errors,
    "`within`: a TPR gap of 6 points, with 1 in 250 of the unflagged kept, at weight 250": simulate_large_weights,
    "`within`: a gap of 6 points, all from a stratum that has only one group": simulate_unmatched_stratum,
    "`within`: FPRs of 17% and 39%, with labels only for the selected": simulate_selective_labels,
}

if __name__ == "__main__":
    run_event_scenarios("| False verdict | Runs | Rate |", SCENARIOS)
