"""Coverage scenarios for the regression measures."""

from functools import cache, partial

import numpy as np
import polars as pl
from numpy.random import Generator

from benchmarks.coverage_helpers import (
    DATA_DIRECTORY,
    CoverageSample,
    Scenario,
    check_group_coverage,
    check_pair_coverage,
    compute_true_gap,
    estimate_groups,
)
from evenhand._analysis.contrasts import estimate_model_change
from evenhand._measures.tasks import REGRESSION_MEASURES

_NOISE_SAMPLERS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(size=size) - 1,
    "heavy-tailed": lambda rng, size: rng.standard_t(3, size),
}
_RATIO_MEASURES = ("mean_absolute_error", "root_mean_squared_error")


def _generate_predictions(rng: Generator, in_second_group: np.ndarray, noise: str) -> tuple[np.ndarray, np.ndarray]:
    """Generate predictions of shape (n_members, n_rows), and labels.

    The first group's label noise has the distribution `noise`. The second group's is normal, with σ = 1.5.
    """
    row_count = len(in_second_group)
    signal = rng.normal(size=row_count)
    label_noise = np.where(in_second_group, 1.5 * rng.normal(size=row_count), _NOISE_SAMPLERS[noise](rng, row_count))
    return signal + rng.normal(0, 0.7, (3, row_count)), signal + label_noise


@cache
def _compute_population_gap(noise: str, measure: str) -> float:
    """Compute the true gap on eight million rows. "gain" is the ensemble's MAE minus its members' mean MAE."""
    in_second_group = np.arange(8_000_000) % 2 == 1
    predictions, labels = _generate_predictions(np.random.default_rng(0), in_second_group, noise)
    residuals = predictions.mean(axis=0) - labels
    row_values = {
        "mean_residual": lambda: residuals,
        "mean_absolute_error": lambda: np.abs(residuals),
        "root_mean_squared_error": lambda: residuals**2,
        "interval_coverage": lambda: np.abs(residuals) <= 1.645 * np.sqrt(1 + predictions.var(axis=0)),
        "gain": lambda: np.abs(residuals) - np.abs(predictions - labels).mean(axis=0),
    }[measure]()
    first, second = row_values[~in_second_group].mean(), row_values[in_second_group].mean()
    if measure == "root_mean_squared_error":
        return (first / second) ** 0.5
    return compute_true_gap(first, second, _get_form(measure))


def _get_form(measure: str) -> str:
    return "ratio" if measure in _RATIO_MEASURES else "difference"


def simulate_gap(rng: Generator, group_size: int, group_count: int, *, noise: str, measure: str) -> CoverageSample:
    in_second_group = np.arange(group_size * group_count) // group_size % 2 == 1
    predictions, labels = _generate_predictions(rng, in_second_group, noise)
    variances = np.ones_like(predictions)
    estimates = estimate_groups(predictions, group_size, labels=labels, scale="value", variances=variances)
    if measure == "gain":
        result = estimate_model_change(estimates, REGRESSION_MEASURES["mean_absolute_error"], None)
    else:
        result = estimates.estimate(REGRESSION_MEASURES[measure])
    return check_pair_coverage(result, _get_form(measure), _compute_population_gap(noise, measure))


@cache
def _load_adult_residuals() -> tuple[np.ndarray, np.ndarray]:
    """Regress the hours worked in Adult on age and education, and return the residuals of women and of men."""
    table = pl.read_csv(DATA_DIRECTORY / "adult/adult.data", has_header=False, infer_schema=False).drop_nulls()
    age, education, hours = (table[:, index].str.strip_chars().cast(float).to_numpy() for index in (0, 4, 12))
    features = np.column_stack([np.ones(len(age)), age, age**2, education])
    residuals = features @ np.linalg.lstsq(features, hours)[0] - hours
    is_female = (table[:, 9].str.strip_chars() == "Female").to_numpy()
    return residuals[is_female], residuals[~is_female]


def simulate_adult_hours(
    rng: Generator, group_size: int, group_count: int, *, measure: str, form: str = ""
) -> CoverageSample:
    """Simulate the gap between women and men or, without `form`, the women's value."""
    populations = _load_adult_residuals()
    samples = [rng.choice(populations[group % 2 if form else 0], group_size) for group in range(group_count)]
    residuals = np.concatenate(samples)
    estimates = estimate_groups(residuals, group_size, labels=np.zeros(len(residuals)), scale="value")
    result = estimates.estimate(REGRESSION_MEASURES[measure])

    transform = np.abs if measure == "mean_absolute_error" else np.asarray
    female_value, male_value = (transform(population).mean() for population in populations)
    if form:
        return check_pair_coverage(result, form, compute_true_gap(female_value, male_value, form))
    return check_group_coverage(result, female_value)


_GAP_TITLES = {
    "mean_residual": "Difference in mean residual",
    "mean_absolute_error": "Ratio of mean absolute errors",
    "root_mean_squared_error": "Ratio of root mean squared errors",
}
SCENARIOS: dict[str, Scenario] = {
    **{
        f"{title}, {noise} errors": partial(simulate_gap, noise=noise, measure=measure)
        for measure, title in _GAP_TITLES.items()
        for noise in _NOISE_SAMPLERS
    },
    "Mean residual, hours in Adult": partial(simulate_adult_hours, measure="mean_residual"),
    "Mean absolute error, hours in Adult": partial(simulate_adult_hours, measure="mean_absolute_error"),
    "Difference in mean residual, hours in Adult": partial(
        simulate_adult_hours, measure="mean_residual", form="difference"
    ),
    "Ratio of mean absolute errors, hours in Adult": partial(
        simulate_adult_hours, measure="mean_absolute_error", form="ratio"
    ),
    "Difference in interval coverage, skewed errors": partial(
        simulate_gap, noise="skewed", measure="interval_coverage"
    ),
    "Benefit in mean absolute error, skewed errors": partial(simulate_gap, noise="skewed", measure="gain"),
}
