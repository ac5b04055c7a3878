"""Estimate the value of more training rows for each group, from held-out losses on subsamples of its rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evenhand._stats.intervals import compute_critical_value
from evenhand._utils.arrays import FloatArray, to_json_number, to_json_numbers

TRAINING_FRACTIONS = (0.25, 0.5, 1.0)
MAX_GROUPS = 12
_MIN_ROWS = 20
# A smaller relative reduction in the loss gets the verdict "would_help_little".
_MIN_RELATIVE_REDUCTION = 0.02
# The range of the ratio of successive doublings' gains: 2^(−c), for exponents c from 1 down to 0.15.
_DECAY_RANGE = (0.5, 0.9)


def summarize_learning_curve(losses: FloatArray, weights: FloatArray, row_count: int) -> dict[str, Any]:
    """Summarise one group's learning curve.

    Args:
        losses: Held-out losses, of shape (n_fractions, n_runs, n_test_rows).
        weights: Row weights, of shape (n_test_rows,) if every run was scored on the same rows. If the runs are folds,
            the shape is (n_runs, n_test_rows), with 0 for the rows that a run did not hold out.
        row_count: The group's number of training rows.
    """
    if not weights.sum(axis=-1).all():
        return {"rows": row_count, "shares": list(TRAINING_FRACTIONS), "verdict": "cannot_tell"}
    curve = {"rows": row_count} | _extrapolate_loss(losses, weights)
    gain, margin, _ = _estimate_mean_reduction(losses[1] - losses[2], weights)
    if removed_count := row_count - round(row_count * TRAINING_FRACTIONS[1]):
        curve["gain_per_row"] = to_json_number(gain / removed_count)
    if min(losses.shape[2], row_count) < _MIN_ROWS:
        return curve | {"verdict": "cannot_tell"}
    low, high = to_json_numbers([(gain - margin) / removed_count, (gain + margin) / removed_count])
    return curve | {"gain_per_row_low": low, "gain_per_row_high": high}


def mark_highest_gain(curves: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Set `worth_most` on the curve, if any, whose interval of `gain_per_row` is above 0 and above all the others."""
    with_intervals = [curve for curve in curves if curve.get("gain_per_row_low") is not None]

    def has_highest_gain(curve: dict[str, Any]) -> bool | None:
        if curve.get("gain_per_row_low") is None:
            return None
        upper_limits = [other["gain_per_row_high"] for other in with_intervals if other is not curve]
        return bool(upper_limits) and curve["gain_per_row_low"] > max(0, *upper_limits)

    return [curve | {"worth_most": has_highest_gain(curve)} for curve in curves]


def _average_by_run(values: FloatArray, weights: FloatArray) -> FloatArray:
    return np.asarray((values * weights).sum(axis=-1) / weights.sum(axis=-1))


def _estimate_mean_reduction(reductions: FloatArray, weights: FloatArray) -> tuple[float, float, float]:
    """Return the mean of (run, row) loss reductions, its 95% margin over runs and rows, and its SD over runs."""
    by_run = _average_by_run(reductions, weights)
    reduction, normalized_weights = float(by_run.mean()), weights / weights.sum(axis=-1, keepdims=True)
    run_variance, row_variance = (
        by_run.var(ddof=1) / len(by_run),
        ((normalized_weights * (reductions - reduction)).mean(axis=0) ** 2).sum(),
    )
    # Folds hold out different rows, so the variance between them includes that of the rows, with fewer df.
    variance = run_variance + row_variance if weights.ndim == 1 else max(run_variance, row_variance)
    return (
        reduction,
        float(compute_critical_value(0.05, np.array(len(by_run) - 1.0)) * np.sqrt(variance)),
        float(by_run.std(ddof=1)),
    )


def _extrapolate_loss(losses: FloatArray, weights: FloatArray) -> dict[str, Any]:
    """Estimate the reduction in loss from one more doubling of the rows, under the power law a + b·n^(−c).

    The interval comes from the reduction between a quarter and all of the rows, over runs and test rows. Three points
    barely identify the exponent, so the limits use both ends of its plausible range.
    """
    by_run = _average_by_run(losses, weights)
    curve = by_run.mean(axis=1)
    reduction, margin, run_sd = _estimate_mean_reduction(losses[0] - losses[-1], weights)
    first_reduction, second_reduction = -np.diff(curve)
    decays = np.array(
        [np.clip(second_reduction / first_reduction if first_reduction > 0 else 0, *_DECAY_RANGE), *_DECAY_RANGE]
    )
    factor, *extremes = decays**2 / (1 + decays)
    limits = np.outer([reduction - margin, reduction + margin], extremes)
    # The reduction cannot exceed the current loss.
    estimate, low, high = np.minimum([factor * reduction, limits.min(), limits.max()], curve[-1])
    min_reduction = _MIN_RELATIVE_REDUCTION * curve[-1]
    verdict = "cannot_tell"
    if low > 0 and estimate > min_reduction:
        verdict = "would_help"
    elif high < min_reduction:
        verdict = "would_help_little"
    return {
        "shares": list(TRAINING_FRACTIONS),
        "losses": to_json_numbers(curve),
        "loss_sds": to_json_numbers(by_run.std(axis=1, ddof=1)),
        **{name: to_json_number(value) for name, value in (("estimate", estimate), ("low", low), ("high", high))},
        "run_sd": to_json_number(factor * run_sd),
        "verdict": verdict,
    }
