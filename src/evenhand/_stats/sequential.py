"""Sequential change detection with a Shiryaev-Roberts e-process.

Ville's inequality bounds the false-alarm probability over the entire horizon. Each period contributes a log e-value,
which is a log-likelihood ratio, for each of several effect sizes. Under the null hypothesis an e-value has a mean of at
most 1. A log e-value of 0 leaves the process unchanged.
"""

import numpy as np

from evenhand._utils.arrays import BoolArray, FloatArray, divide

# The alternative hypotheses, as increases in standard errors.
EFFECT_SIZES = np.array([0.5, 1, 2, 3, 4.5])
# The e-process uses this many of the smallest effect sizes. The rest are for periods that are tested individually.
_CUMULATIVE_EFFECT_COUNT = 3


def compute_normal_log_e_values(z: FloatArray) -> FloatArray:
    """Compute log e-values, of shape (..., n_effect_sizes), from z-scores whose null mean is at most 0."""
    return np.nan_to_num(EFFECT_SIZES * np.clip(z, -30, 30)[..., None] - EFFECT_SIZES**2 / 2)


def compute_binomial_log_e_values(
    events: FloatArray, other_events: FloatArray, null_fraction: FloatArray
) -> FloatArray:
    """Compute log e-values, of shape (..., n_effect_sizes), that a group has more than `null_fraction` of all events.

    Conditional on the total, the group's event count is binomial, so this is valid for arbitrarily small counts.
    """
    total = (events + other_events)[..., None]
    fraction = null_fraction[..., None]
    tilt = np.nan_to_num(divide(EFFECT_SIZES, np.sqrt(total * fraction * (1 - fraction))), posinf=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        log_normalizer = total * np.logaddexp(np.log1p(-fraction), np.log(fraction) + tilt)
        return np.nan_to_num(tilt * events[..., None] - log_normalizer)


def detect_alarms(
    log_e_values: FloatArray, horizon: int, alpha: FloatArray | float, independent_period_count: int | None = None
) -> BoolArray:
    """Compute whether an alarm has been raised in or before each period.

    Args:
        log_e_values: An array of shape (n_periods, ..., n_effect_sizes).
        horizon: The number of periods that are tested. No new alarm is raised after them.
        alpha: The maximum false-alarm probability over the horizon.
        independent_period_count: The number of leading periods whose e-values are multiplied; None means all. Each
            later period is tested individually at `alpha / horizon`, which is valid under any dependence.

    Returns:
        A mask of shape (n_periods, ...).
    """
    e_process = np.zeros((*log_e_values.shape[1:-1], _CUMULATIVE_EFFECT_COUNT))
    is_raised = np.zeros(log_e_values.shape[:-1], dtype=bool)
    capped: FloatArray = np.minimum(log_e_values[:horizon], 200)
    for period, e_values in enumerate(np.exp(capped)):
        if independent_period_count is None or period < independent_period_count:
            e_process = np.minimum((e_process + 1 / horizon) * e_values[..., :_CUMULATIVE_EFFECT_COUNT], 1e100)
            # Each possible change point has a prior weight of 1 / horizon.
            future_weight = (horizon - period - 1) / horizon
            is_raised[period] = e_process.mean(axis=-1) + future_weight >= 1 / alpha
        else:
            is_raised[period] = e_values[..., _CUMULATIVE_EFFECT_COUNT:].mean(axis=-1) >= horizon / alpha
    return np.logical_or.accumulate(is_raised, axis=0)
