"""Helpers for the coverage simulations: test populations, their estimates, and checks of interval coverage.

The groups of one audit serve as independent samples. The simulations therefore read the internal estimates rather than
the result tables, which compare every group with a single reference group.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import expit

import evenhand as eh
from evenhand._analysis.estimates import Estimates, GroupEstimates
from evenhand._analysis.groupings import Groupings
from evenhand._analysis.request import Request
from evenhand._data.predictions import unwrap_predictions
from evenhand._measures.base import MeasureEstimate
from evenhand._measures.summary import summarize_rows
from evenhand._schema.options import AuditOptions
from evenhand._stats.intervals import Interval

DATA_DIRECTORY = Path(os.environ.get("EVENHAND_DATA", Path(__file__).parents[2] / "shared/data"))
DEFAULT_OPTIONS = AuditOptions()


class CoverageSample(NamedTuple):
    """Whether each assessable interval covers the true value, and the number of intervals, assessable or not."""

    is_covered: list[bool]
    attempt_count: int


# The arguments are a generator, the rows per group and the number of groups. A fixed design ignores the last.
Scenario = Callable[[Generator, int, int], CoverageSample]


def compute_estimates(predictions: eh.Predictions, request: Request, measures: Sequence[str] = ()) -> Estimates:
    """Estimate `measures` (by default all) grouped by the column "g", and stratified by "s" if that column exists."""
    data = unwrap_predictions(predictions)
    columns = data.rows.groups.columns
    plan = request.build_plan(data)
    if measures:
        plan = replace(plan, measures=[measure for measure in plan.measures if measure.name in measures])
    options = AuditOptions(within=("s",) if "s" in columns else ())
    groupings = Groupings.from_options(columns, "g", {"g": 0}, options)
    return groupings.build_estimates(
        summarize_rows(data, groupings.accumulated_groupings, plan), plan, data.ensemble.fitted_threshold
    )


def estimate_groups(
    scores: np.ndarray, group_size: int, custom_measures: Sequence[eh.Measure] = (), **options: object
) -> GroupEstimates:
    """Estimate all measures, with each block of `group_size` rows as a group. `options` are passed to `Predictions`."""
    groups = {"g": np.arange(scores.shape[-1]) // group_size}
    predictions = eh.Predictions(scores, groups=groups, dims=("run", "member", "row")[-scores.ndim :], **options)
    return compute_estimates(predictions, Request(custom_measures=tuple(custom_measures))).by_grouping[0]


def compute_true_gap(first: float, second: float, form: str) -> float:
    return first / second if form == "ratio" else first - second


def contains_value(interval: Interval, value: float) -> np.ndarray:
    return (interval.low <= value + 1e-12) & (value - 1e-12 <= interval.high)


def check_group_coverage(result: MeasureEstimate, true_value: float) -> CoverageSample:
    """Check each group's 95% interval."""
    is_covered = contains_value(result.estimate.compute_interval(0.05), true_value)
    return CoverageSample(list(is_covered[result.assessable_groups.astype(int)]), len(result.reasons))


def check_pair_coverage(result: MeasureEstimate, form: str, true_gap: float) -> CoverageSample:
    """Check the 95% interval of the gap between each even-indexed group and the next group."""
    i = np.arange(0, len(result.reasons), 2)
    interval = result.estimate.compute_gap(form, i, i + 1, 0.05)
    is_assessable = (
        np.isin(i, result.assessable_groups) & np.isin(i + 1, result.assessable_groups) & ~np.isnan(interval.low)
    )
    return CoverageSample(list(contains_value(interval, true_gap)[is_assessable]), len(i))


def check_row_coverage(row: dict, true_value: float) -> CoverageSample:
    """Check the interval in one row of a result table."""
    if row["verdict"] == "not_assessable":
        return CoverageSample([], 1)
    return CoverageSample([row["low"] - 1e-12 <= true_value <= row["high"] + 1e-12], 1)


@cache
def load_populations(dataset: str) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """Load the two finite populations of "generated", "Adult" or "ECG".

    Each is a pair of scores, of shape (n_members, n_rows), and labels. In the real data they are women and men.
    """
    if dataset == "generated":
        rng = np.random.default_rng(0)
        population_logits = [rng.normal(-0.5, 1.5, 200_000) for _ in range(2)]
        populations = []
        for logits, noise_scale in zip(population_logits, (1.2, 0.6), strict=True):
            scores = expit(logits + rng.normal(0, noise_scale, (5, len(logits))))
            populations.append((scores, rng.random(len(logits)) < expit(logits)))
        return tuple(populations)

    if dataset == "Adult":
        predictions = eh.read_predictions(
            DATA_DIRECTORY / "wide/adult_sex_scores.csv", groups="sex", scores="score_*", label="income-per-year"
        )
    else:
        predictions = eh.read_predictions(
            list(DATA_DIRECTORY.glob("ecg/model_*.npy")),
            dims=["row", "output"],
            output=1,
            groups="sex",
            with_=[DATA_DIRECTORY / "ecg/gold_standard.csv", DATA_DIRECTORY / "ecg/attributes.csv"],
            label="RBBB",
        )
    is_female = predictions.groups["sex"].str.starts_with("F").to_numpy()
    scores, labels = predictions.scores[0], predictions.labels.to_numpy()
    return tuple((scores[:, mask].astype(float), labels[mask]) for mask in (is_female, ~is_female))


def resample_populations(
    rng: Generator, dataset: str, group_size: int, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw scores and labels with replacement, for consecutive groups that alternate between the two populations."""
    sampled_scores, sampled_labels = [], []
    for group in range(group_count):
        scores, labels = load_populations(dataset)[group % 2]
        indices = rng.integers(len(labels), size=group_size)
        sampled_scores.append(scores[:, indices])
        sampled_labels.append(labels[indices])
    return np.hstack(sampled_scores), np.concatenate(sampled_labels)


def estimate_resampled_groups(
    rng: Generator, dataset: str, group_size: int, group_count: int, custom_measures: Sequence[eh.Measure] = ()
) -> GroupEstimates:
    scores, labels = resample_populations(rng, dataset, group_size, group_count)
    return estimate_groups(scores, group_size, custom_measures, labels=labels)
