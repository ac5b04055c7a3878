"""Group fairness metrics of binary decisions, with fairlearn's signatures."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from evenhand._measures.base import MeasureSpec
from evenhand._measures.classification import AVERAGE_ODDS, EQUALIZED_ODDS, SELECTION_RATE, TRUE_POSITIVE_RATE
from evenhand._utils.arrays import FloatArray, divide
from evenhand._utils.exceptions import InputError, check_choice
from evenhand.metrics._gaps import (
    compute_mean_absolute_gaps,
    compute_rates,
    count_outcomes,
    find_undefined_reason,
    validate_labels_present,
    warn_undefined,
)
from evenhand.metrics._inputs import binarize_classes, read_inputs

Method = Literal["between_groups", "to_overall"]
Aggregation = Literal["worst_case", "mean"]


def _compute_group_rates(
    measures: Sequence[MeasureSpec], y_true: Any, y_pred: Any, sensitive_features: Any, sample_weight: Any
) -> tuple[FloatArray, FloatArray] | None:
    """Return the (measure, group) rates and the (measure, 1) overall rates, or warn and return None if undefined."""
    if y_pred is None:
        raise InputError("y_pred is required; got None.")
    inputs = read_inputs(sensitive_features, sample_weight, y_true=y_true, y_pred=y_pred)
    validate_labels_present(measures, inputs)
    is_positive = binarize_classes(inputs.classes)
    counts = count_outcomes(inputs, is_positive.get("y_true"), is_positive["y_pred"])
    rates = compute_rates(measures, counts)
    if reason := find_undefined_reason(inputs, measures, rates):
        warn_undefined(reason)
        return None
    return rates, compute_rates(measures, counts.sum(axis=0, keepdims=True))


def _compute_disparity(
    measures: Sequence[MeasureSpec],
    form: Literal["difference", "ratio"],
    y_true: Any,
    y_pred: Any,
    sensitive_features: Any,
    sample_weight: Any,
    method: Method,
    agg: Aggregation = "worst_case",
) -> float:
    """Find the largest disparity in each of `measures`, and aggregate them."""
    check_choice("method", method, get_args(Method))
    check_choice("agg", agg, get_args(Aggregation))
    result = _compute_group_rates(measures, y_true, y_pred, sensitive_features, sample_weight)
    if result is None:
        return np.nan
    rates, overall = result
    baseline = overall if method == "to_overall" else rates.max(axis=1, keepdims=True)
    if form == "difference":
        differences = np.abs(rates - baseline).max(axis=1)
        return float(differences.mean() if agg == "mean" else differences.max())
    ratios = divide(np.minimum(rates, baseline), np.maximum(rates, baseline)).min(axis=1)
    # A rate that is 0 in every group has no ratio, and no disparity.
    ratios = ratios[~np.isnan(ratios)]
    if not len(ratios):
        return warn_undefined(f"every group has 0 for {' and '.join(measure.name for measure in measures)}")
    return float(ratios.mean() if agg == "mean" else ratios.min())


def demographic_parity_difference(
    y_true: Any, y_pred: Any, *, sensitive_features: Any, method: Method = "between_groups", sample_weight: Any = None
) -> float:
    """Compute the largest difference in selection rate between groups.

    Args:
        y_true: The binary labels. They do not affect the result, and may be None.
        y_pred: The binary decisions.
        sensitive_features: Each row's group. Several columns define their intersection.
        method: "between_groups" compares every pair of groups; "to_overall" compares each group with all rows.
        sample_weight: Non-negative row weights.

    Returns:
        A number from 0 to 1, where 0 is parity. It is nan, with a warning, if a group's rate is undefined.

    Raises:
        InputError: The arguments are misaligned, have missing values, or are not binary.

    Example:
        >>> from evenhand import metrics
        >>> y_true, y_pred = [1, 1, 0, 0, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0, 1, 0]
        >>> round(metrics.demographic_parity_difference(y_true, y_pred, sensitive_features=list("MMMMFFFF")), 3)
        0.25
    """
    return _compute_disparity([SELECTION_RATE], "difference", y_true, y_pred, sensitive_features, sample_weight, method)


def demographic_parity_ratio(
    y_true: Any, y_pred: Any, *, sensitive_features: Any, method: Method = "between_groups", sample_weight: Any = None
) -> float:
    """Compute the smallest ratio of selection rate between groups.

    Args:
        y_true: The binary labels. They do not affect the result, and may be None.
        y_pred: The binary decisions.
        sensitive_features: Each row's group. Several columns define their intersection.
        method: "between_groups" compares every pair of groups; "to_overall" compares each group with all rows.
        sample_weight: Non-negative row weights.

    Returns:
        A number from 0 to 1, where 1 is parity. It is nan, with a warning, if a rate or the ratio is undefined.

    Raises:
        InputError: The arguments are misaligned, have missing values, or are not binary.

    Example:
        >>> from evenhand import metrics
        >>> y_true, y_pred = [1, 1, 0, 0, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0, 1, 0]
        >>> round(metrics.demographic_parity_ratio(y_true, y_pred, sensitive_features=list("MMMMFFFF")), 3)
        0.667
    """
    return _compute_disparity([SELECTION_RATE], "ratio", y_true, y_pred, sensitive_features, sample_weight, method)


def equal_opportunity_difference(
    y_true: Any, y_pred: Any, *, sensitive_features: Any, method: Method = "between_groups", sample_weight: Any = None
) -> float:
    """Compute the largest difference in true positive rate between groups.

    Args:
        y_true: The binary labels.
        y_pred: The binary decisions.
        sensitive_features: Each row's group. Several columns define their intersection.
        method: "between_groups" compares every pair of groups; "to_overall" compares each group with all rows.
        sample_weight: Non-negative row weights.

    Returns:
        A number from 0 to 1, where 0 is parity. It is nan, with a warning, if a group's rate is undefined.

    Raises:
        InputError: The arguments are misaligned, have missing values, or are not binary.

    Example:
        >>> from evenhand import metrics
        >>> y_true, y_pred = [1, 1, 0, 0, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0, 1, 0]
        >>> round(metrics.equal_opportunity_difference(y_true, y_pred, sensitive_features=list("MMMMFFFF")), 3)
        0.5
    """
    return _compute_disparity(
        [TRUE_POSITIVE_RATE], "difference", y_true, y_pred, sensitive_features, sample_weight, method
    )


def equal_opportunity_ratio(
    y_true: Any, y_pred: Any, *, sensitive_features: Any, method: Method = "between_groups", sample_weight: Any = None
) -> float:
    """Compute the smallest ratio of true positive rate between groups.

    Args:
        y_true: The binary labels.
        y_pred: The binary decisions.
        sensitive_features: Each row's group. Several columns define their intersection.
        method: "between_groups" compares every pair of groups; "to_overall" compares each group with all rows.
        sample_weight: Non-negative row weights.

    Returns:
        A number from 0 to 1, where 1 is parity. It is nan, with a warning, if a rate or the ratio is undefined.

    Raises:
        InputError: The arguments are misaligned, have missing values, or are not binary.

    Example:
        >>> from evenhand import metrics
        >>> y_true, y_pred = [1, 1, 0, 0, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0, 1, 0]
        >>> round(metrics.equal_opportunity_ratio(y_true, y_pred, sensitive_features=list("MMMMFFFF")), 3)
        0.5
    """
    return _compute_disparity([TRUE_POSITIVE_RATE], "ratio", y_true, y_pred, sensitive_features, sample_weight, method)


def equalized_odds_difference(
    y_true: Any,
    y_pred: Any,
    *,
    sensitive_features: Any,
    method: Method = "between_groups",
    sample_weight: Any = None,
    agg: Aggregation = "worst_case",
) -> float:
    """Compute the largest difference in true or false positive rate between groups.

    Args:
        y_true: The binary labels.
        y_pred: The binary decisions.
        sensitive_features: Each row's group. Several columns define their intersection.
        method: "between_groups" compares every pair of groups; "to_overall" compares each group with all rows.
        sample_weight: Non-negative row weights.
        agg: "worst_case" takes the larger of the two rates' differences; "mean" takes their mean.

    Returns:
        A number from 0 to 1, where 0 is parity. It is nan, with a warning, if a group's rate is undefined.

    Raises:
        InputError: The arguments are misaligned, have missing values, or are not binary.

    Example:
        >>> from evenhand import metrics
        >>> y_true, y_pred = [1, 1, 0, 0, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0, 1, 0]
        >>> round(metrics.equalized_odds_difference(y_true, y_pred, sensitive_features=list("MMMMFFFF")), 3)
        0.5
    """
    return _compute_disparity(
        EQUALIZED_ODDS.base_measures, "difference", y_true, y_pred, sensitive_features, sample_weight, method, agg
    )


def equalized_odds_ratio(
    y_true: Any,
    y_pred: Any,
    *,
    sensitive_features: Any,
    method: Method = "between_groups",
    sample_weight: Any = None,
    agg: Aggregation = "worst_case",
) -> float:
    """Compute the smallest ratio of true or false positive rate between groups.

    Args:
        y_true: The binary labels.
        y_pred: The binary decisions.
        sensitive_features: Each row's group. Several columns define their intersection.
        method: "between_groups" compares every pair of groups; "to_overall" compares each group with all rows.
        sample_weight: Non-negative row weights.
        agg: "worst_case" takes the smaller of the two rates' ratios; "mean" takes their mean.

    Returns:
        A number from 0 to 1, where 1 is parity. It is nan, with a warning, if a rate or the ratio is undefined.

    Raises:
        InputError: The arguments are misaligned, have missing values, or are not binary.

    Example:
        >>> from evenhand import metrics
        >>> y_true, y_pred = [1, 1, 0, 0, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0, 1, 0]
        >>> round(metrics.equalized_odds_ratio(y_true, y_pred, sensitive_features=list("MMMMFFFF")), 3)
        0.5
    """
    return _compute_disparity(
        EQUALIZED_ODDS.base_measures, "ratio", y_true, y_pred, sensitive_features, sample_weight, method, agg
    )


def average_odds_difference(y_true: Any, y_pred: Any, *, sensitive_features: Any, sample_weight: Any = None) -> float:
    """Compute the mean of the absolute differences in true and false positive rate (AOD), for the worst pair.

    Args:
        y_true: The binary labels.
        y_pred: The binary decisions.
        sensitive_features: Each row's group. Several columns define their intersection.
        sample_weight: Non-negative row weights.

    Returns:
        A number from 0 to 1, where 0 is parity. It is nan, with a warning, if a group's rate is undefined.

    Raises:
        InputError: The arguments are misaligned, have missing values, or are not binary.

    Example:
        >>> from evenhand import metrics
        >>> y_true, y_pred = [1, 1, 0, 0, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0, 1, 0]
        >>> round(metrics.average_odds_difference(y_true, y_pred, sensitive_features=list("MMMMFFFF")), 3)
        0.25
    """
    result = _compute_group_rates(AVERAGE_ODDS.base_measures, y_true, y_pred, sensitive_features, sample_weight)
    return np.nan if result is None else float(compute_mean_absolute_gaps(result[0]).max())
