"""Per-group rates from the measures' own definitions, and the conditions under which a gap is undefined."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from evenhand._measures.base import MeasureSpec
from evenhand._measures.rates import Confusion
from evenhand._utils.arrays import BoolArray, FloatArray, divide
from evenhand._utils.exceptions import EvenhandWarning, InputError, format_list
from evenhand._utils.text import format_group_name
from evenhand.metrics._inputs import Inputs


def warn_undefined(reason: str) -> float:
    """Warn, at the caller's line, that a metric is undefined, and return NaN."""
    warnings.warn(f"{reason}; the result is nan.", EvenhandWarning, skip_file_prefixes=(str(Path(__file__).parent),))
    return np.nan


def count_outcomes(inputs: Inputs, labels: BoolArray | None, decisions: BoolArray) -> FloatArray:
    """Return the total weight of each (group, label, decision). Without `labels`, every row counts as negative."""
    cells = inputs.group_codes * 4
    cells += decisions if labels is None else labels * np.uint8(2) + decisions
    return np.bincount(cells, inputs.weights, minlength=4 * len(inputs.group_names)).reshape(-1, 2, 2)


def compute_rates(measures: Sequence[MeasureSpec], counts: FloatArray) -> FloatArray:
    """Return the rates, of shape (measure, ...), from `counts` of shape (..., label, decision)."""
    tn, fp, fn, tp = counts[..., 0, 0], counts[..., 0, 1], counts[..., 1, 0], counts[..., 1, 1]
    total = tn + fp + fn + tp
    confusion = Confusion(tp=tp, fp=fp, fn=fn, tn=tn, selected=tp + fp, correct=tp + tn, labelled=total, total=total)
    return np.array([divide(*measure.rate_terms(confusion)) for measure in measures if measure.rate_terms])


def validate_labels_present(measures: Sequence[MeasureSpec], inputs: Inputs) -> None:
    """Raise `InputError` if a measure requires labels and `y_true` is None."""
    for measure in measures:
        if "labels" in measure.requirements and "y_true" not in inputs.classes:
            raise InputError(f"{measure.name} requires y_true; got None.")


def find_undefined_reason(inputs: Inputs, measures: Sequence[MeasureSpec], values: FloatArray) -> str | None:
    """Return why the groups cannot be compared on `values`, of shape (measure, ..., group), or None if they can."""
    if len(inputs.group_names) < 2:
        return f"sensitive_features has only one group, {format_list(map(format_group_name, inputs.group_names))}"
    for measure, measure_values in zip(measures, values, strict=True):
        is_undefined = np.isnan(measure_values).reshape(-1, len(inputs.group_names)).any(axis=0)
        if is_undefined.any():
            names = format_list(format_group_name(inputs.group_names[index]) for index in np.flatnonzero(is_undefined))
            suffix = "" if inputs.weights is None else " and a positive weight"
            return f"{measure.name} is undefined for {names}: there are no {measure.denominator_name}{suffix}"
    return None


def compute_mean_absolute_gaps(rates: FloatArray) -> FloatArray:
    """Return the (group, group) absolute differences in `rates`, averaged over their leading measure axis."""
    return np.abs(rates[:, :, None] - rates[:, None, :]).mean(axis=0)
