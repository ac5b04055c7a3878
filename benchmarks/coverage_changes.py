"""Coverage scenarios for the change in a gap between two models."""

from functools import partial

import numpy as np
from numpy.random import Generator

import evenhand as eh
from benchmarks.coverage_helpers import CoverageSample, Scenario, check_row_coverage


def simulate_stratified_change(
    rng: Generator, group_size: int, _group_count: int, *, stratum_count: int
) -> CoverageSample:
    """Simulate two groups with mirrored stratum distributions.

    The new model raises the second group's selection rate by 0 in the first stratum, up to 0.3 in the last, so the true
    standardized change is 0.15.
    """
    row_count = 2 * group_size
    group = np.arange(row_count) // group_size
    stratum_levels = np.linspace(0, 1, stratum_count)
    stratum_probabilities = (0.5 + stratum_levels) / (0.5 + stratum_levels).sum()
    second_group_strata = rng.choice(stratum_count, row_count, p=stratum_probabilities)
    first_group_strata = rng.choice(stratum_count, row_count, p=stratum_probabilities[::-1])
    stratum = np.where(group, second_group_strata, first_group_strata)

    # The models share the random number of 70% of the rows, so their decisions are correlated.
    old_uniforms = rng.random(row_count)
    new_uniforms = np.where(rng.random(row_count) < 0.3, rng.random(row_count), old_uniforms)
    decisions_by_model = {
        "old": old_uniforms < 0.2 + 0.3 * stratum_levels[stratum],
        "new": new_uniforms < 0.2 + (0.3 + 0.3 * group) * stratum_levels[stratum],
    }
    models = {
        name: eh.Predictions(1.0 * decisions, groups={"g": group, "s": stratum})
        for name, decisions in decisions_by_model.items()
    }
    differences = eh.compare(models, within="s", reference={"g": 0}).differences
    (row,) = differences.filter(measure="selection_rate", form="difference").to_dicts()
    return check_row_coverage(row, 0.15)


SCENARIOS: dict[str, Scenario] = {
    f"Change in a difference of rates within {count} strata": partial(simulate_stratified_change, stratum_count=count)
    for count in (4, 30)
}
