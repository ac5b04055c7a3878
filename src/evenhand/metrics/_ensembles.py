"""Fairness metrics of ensembles: uncertainty (Kuzucu et al. 2024) and disparate benefits (Schweighofer et al. 2025)."""

from typing import Any

import numpy as np

from evenhand._data.groups import normalize_group
from evenhand._data.predictions import unwrap_predictions
from evenhand._measures.aliases import add_aliases, resolve_alias
from evenhand._measures.outputs import Outputs
from evenhand._measures.tasks import MEASURES, get_classification_outputs
from evenhand._utils.arrays import divide
from evenhand._utils.exceptions import InputError, format_list
from evenhand._utils.text import format_group_name
from evenhand.metrics._gaps import (
    compute_mean_absolute_gaps,
    compute_rates,
    count_outcomes,
    find_undefined_reason,
    validate_labels_present,
    warn_undefined,
)
from evenhand.metrics._inputs import Inputs, binarize_classes, read_inputs, read_scores, validate_name

_BENEFIT_MEASURES = [
    name for name, spec in MEASURES.items() if spec.reports_benefit and (spec.rate_terms or spec.base_measures)
]


def compute_outputs(member_scores: Any, row_count: int, min_members: int = 1) -> Outputs:
    """Validate `member_scores`, and return the per-row values that the audit derives from them."""
    predictions = read_scores("member_scores", member_scores, row_count)
    if predictions.members < min_members:
        raise InputError(f"member_scores must have at least {min_members} members; got {predictions.members}.")
    return get_classification_outputs(unwrap_predictions(predictions), 0)


def _find_reference_index(inputs: Inputs, reference: Any) -> int:
    keys = list(map(normalize_group, inputs.group_names))
    reference_key = normalize_group(reference if isinstance(reference, tuple | list) else [reference])
    if len(keys) > 2 or reference_key not in keys:
        raise InputError(
            f"reference must be one of exactly two groups; got {reference!r}, and sensitive_features has "
            f"{format_list(map(format_group_name, inputs.group_names))}."
        )
    return keys.index(reference_key)


def _compute_uncertainty_ratio(
    name: str, member_scores: Any, sensitive_features: Any, reference: Any, sample_weight: Any
) -> float:
    """Compare the group means of the measure `name`, which is also the attribute of `Outputs` with its row values."""
    measure = MEASURES[name]
    inputs = read_inputs(sensitive_features, sample_weight, member_scores)
    reference_index = None if reference is None else _find_reference_index(inputs, reference)
    outputs = compute_outputs(member_scores, len(inputs.group_codes), 2 if "members" in measure.requirements else 1)
    values = getattr(outputs, name)
    totals = np.bincount(inputs.group_codes, values if inputs.weights is None else values * inputs.weights)
    means = divide(totals, np.bincount(inputs.group_codes, inputs.weights))
    if reason := find_undefined_reason(inputs, [measure], means[None]):
        return warn_undefined(reason)
    if reference_index is None:
        numerator, denominator = means.min(), means.max()
    else:
        numerator, denominator = means[1 - reference_index], means[reference_index]
    if denominator == 0:
        return warn_undefined(f"{measure.label} is 0 in {'every' if reference is None else 'the reference'} group")
    return float(numerator / denominator)


def epistemic_uncertainty_ratio(
    member_scores: Any, *, sensitive_features: Any, reference: Any = None, sample_weight: Any = None
) -> float:
    """Compute the ratio between groups of epistemic uncertainty, the variance between the members.

    Args:
        member_scores: Probabilities of shape (member, row), or (member, row, class).
        sensitive_features: Each row's group. Several columns define their intersection.
        reference: With two groups, the one in the denominator. For an intersection, a tuple of values.
        sample_weight: Non-negative row weights.

    Returns:
        The smallest group mean over the largest or, with `reference`, the other group's mean over the reference's.
        1 is parity. It is nan, with a warning, if the denominator is 0.

    Raises:
        InputError: The arguments are misaligned or have missing values, or the scores are not probabilities.

    Example:
        >>> from evenhand import metrics
        >>> member_scores = [[0.4, 0.3], [0.6, 0.7]]
        >>> round(metrics.epistemic_uncertainty_ratio(member_scores, sensitive_features=["M", "F"]), 3)
        0.25
    """
    return _compute_uncertainty_ratio("epistemic", member_scores, sensitive_features, reference, sample_weight)


def aleatoric_uncertainty_ratio(
    member_scores: Any, *, sensitive_features: Any, reference: Any = None, sample_weight: Any = None
) -> float:
    """Compute the ratio between groups of aleatoric uncertainty, the members' mean Gini impurity.

    Args:
        member_scores: Probabilities of shape (member, row), or (member, row, class).
        sensitive_features: Each row's group. Several columns define their intersection.
        reference: With two groups, the one in the denominator. For an intersection, a tuple of values.
        sample_weight: Non-negative row weights.

    Returns:
        The smallest group mean over the largest or, with `reference`, the other group's mean over the reference's.
        1 is parity. It is nan, with a warning, if the denominator is 0.

    Raises:
        InputError: The arguments are misaligned or have missing values, or the scores are not probabilities.

    Example:
        >>> from evenhand import metrics
        >>> member_scores = [[0.4, 0.3], [0.6, 0.7]]
        >>> round(metrics.aleatoric_uncertainty_ratio(member_scores, sensitive_features=["M", "F"]), 3)
        0.875
    """
    return _compute_uncertainty_ratio("aleatoric", member_scores, sensitive_features, reference, sample_weight)


def predictive_uncertainty_ratio(
    member_scores: Any, *, sensitive_features: Any, reference: Any = None, sample_weight: Any = None
) -> float:
    """Compute the ratio between groups of predictive uncertainty, the Gini impurity of the mean score.

    Args:
        member_scores: Probabilities of shape (member, row), or (member, row, class).
        sensitive_features: Each row's group. Several columns define their intersection.
        reference: With two groups, the one in the denominator. For an intersection, a tuple of values.
        sample_weight: Non-negative row weights.

    Returns:
        The smallest group mean over the largest or, with `reference`, the other group's mean over the reference's.
        1 is parity. It is nan, with a warning, if the denominator is 0.

    Raises:
        InputError: The arguments are misaligned or have missing values, or the scores are not probabilities.

    Example:
        >>> from evenhand import metrics
        >>> member_scores = [[0.4, 0.3], [0.6, 0.7]]
        >>> round(metrics.predictive_uncertainty_ratio(member_scores, sensitive_features=["M", "F"]), 3)
        1.0
    """
    return _compute_uncertainty_ratio("predictive", member_scores, sensitive_features, reference, sample_weight)


def disparate_benefit(
    y_true: Any, member_scores: Any, *, sensitive_features: Any, measure: str = "selection_rate"
) -> float:
    """Compute how much ensembling widens a gap: the ensemble's largest gap, minus its members' mean for the same pair.

    A decision is positive where the score is above 0.5. If pairs tie, the one with the largest members' gap is used.

    Args:
        y_true: The binary labels. They may be None for "selection_rate".
        member_scores: Probabilities of the positive class, of shape (member, row).
        sensitive_features: Each row's group. Several columns define their intersection.
        measure: A rate, such as "selection_rate" (ΔSPD) or "true_positive_rate" (ΔEOD), or "average_odds" (ΔAOD).

    Returns:
        The change in the gap, which is positive if ensembling widens it. It is nan, with a warning, if a group's rate
        is undefined.

    Raises:
        InputError: The arguments are misaligned, have missing values or are not binary, or `measure` is unknown.

    Example:
        >>> from evenhand import metrics
        >>> member_scores = [[0.9, 0.1], [0.4, 0.2]]
        >>> metrics.disparate_benefit([1, 1], member_scores, sensitive_features=["M", "F"])
        0.5
    """
    validate_name("measure", measure, add_aliases(_BENEFIT_MEASURES))
    spec = MEASURES[resolve_alias(measure)]
    parts = spec.base_measures or (spec,)
    inputs = read_inputs(sensitive_features, scores=member_scores, y_true=y_true)
    validate_labels_present(parts, inputs)
    labels = binarize_classes(inputs.classes).get("y_true")
    outputs = compute_outputs(member_scores, len(inputs.group_codes), min_members=2)
    if outputs.raw_scores.ndim > 2:
        raise InputError(f"member_scores must be for two classes; got {outputs.raw_scores.shape[2]}.")
    decisions = [*outputs.ensemble.decisions, *outputs.decisions]
    rates = compute_rates(parts, np.array([count_outcomes(inputs, labels, model == 1) for model in decisions]))
    if reason := find_undefined_reason(inputs, parts, rates):
        return warn_undefined(reason)

    ensemble_rates, member_rates = rates[:, 0], rates[:, 1:]
    gaps = compute_mean_absolute_gaps(ensemble_rates) if spec.base_measures else ensemble_rates.T - ensemble_rates
    np.fill_diagonal(gaps, -np.inf)
    i, j = np.nonzero(gaps >= gaps.max() - 1e-12)
    member_gaps = member_rates[..., i] - member_rates[..., j]
    mean_gaps = (np.abs(member_gaps) if spec.base_measures else member_gaps).mean(axis=(0, 1))
    return float(gaps.max() - mean_gaps.max())
