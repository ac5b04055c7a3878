"""`compute_group_metrics`: a wide table of the audit's per-group estimates."""

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.request import Request
from evenhand._data.columns import as_series
from evenhand._data.predictions import Predictions, unwrap_predictions
from evenhand._measures.aliases import add_aliases, resolve_alias
from evenhand._measures.base import MeasureSpec
from evenhand._measures.summary import summarize_rows
from evenhand._measures.tasks import DEFAULT_RATES, MEASURES
from evenhand._utils.arrays import BoolArray, FloatArray
from evenhand._utils.exceptions import InputError, check_number, format_list
from evenhand._utils.text import format_group_name
from evenhand.metrics._gaps import warn_undefined
from evenhand.metrics._inputs import (
    Inputs,
    binarize_classes,
    read_inputs,
    read_scores,
    validate_discrete,
    validate_name,
)

_GROUP_MEASURES = [
    name
    for name, spec in MEASURES.items()
    if not (spec.gap_form or spec.requires_sets or "favourable" in spec.requirements)
]
_DEFAULT_SCORE_MEASURES = ("auroc", "aleatoric", "epistemic")


def compute_group_metrics(
    y_true: Any,
    y_pred: Any = None,
    *,
    y_score: Any = None,
    sensitive_features: Any,
    measures: str | Sequence[str] | None = None,
    sample_weight: Any = None,
    confidence: float | None = None,
) -> Any:
    """Compute a table with one row for each group and one column for each measure.

    Args:
        y_true: The labels, or None if no measure requires them.
        y_pred: The decisions. By default they are derived from the mean of `y_score`, with a threshold of 0.5.
        y_score: Probabilities of shape (row,), (member, row) or (member, row, class).
        sensitive_features: Each row's group. Several columns define their intersection.
        measures: The names of the measures, which become the column names. By default, those that the arguments allow
            of selection_rate, true_positive_rate, false_positive_rate, accuracy, auroc, aleatoric and epistemic.
        sample_weight: Non-negative row weights.
        confidence: A confidence level, such as 0.95, which adds the columns `MEASURE_low` and `MEASURE_high`.

    Returns:
        A pandas frame indexed by group if any argument is a pandas object, and otherwise a polars frame. `n` is the
        row count. With more than two classes, a one-vs-rest measure has a column `MEASURE_CLASS` for each class. An
        undefined value, or an interval that the audit would not rely on, is nan, with a warning.

    Raises:
        InputError: The arguments are misaligned or have missing values, or a measure is unknown or lacks its input.

    Example:
        >>> from evenhand import metrics
        >>> y_true, y_pred, groups = [1, 1, 1, 1], [1, 1, 1, 0], {"sex": ["M", "M", "F", "F"]}
        >>> metrics.compute_group_metrics(y_true, y_pred, sensitive_features=groups, measures=["recall"]).to_dicts()
        [{'sex': 'F', 'n': 2, 'recall': 0.5}, {'sex': 'M', 'n': 2, 'recall': 1.0}]
    """
    if y_pred is None and y_score is None:
        raise InputError("y_pred or y_score is required; got None for both.")
    alpha = None if confidence is None else 1 - check_number("confidence", confidence, 0, 1)
    inputs = read_inputs(sensitive_features, sample_weight, y_score, y_true=y_true, y_pred=y_pred)
    from_decisions, from_scores = _build_predictions(inputs, y_score)
    specs = _select_measures(measures, inputs, from_scores)

    # Each measure of decisions is computed from `y_pred`, if it was passed, and every other measure from `y_score`.
    by_name: dict[str, dict[str, FloatArray]] = {}
    for predictions in (from_decisions, from_scores):
        if predictions is not None:
            pending = {
                name: spec
                for name, spec in specs.items()
                if name not in by_name and (predictions is from_scores or not _requires_scores(spec))
            }
            by_name |= _estimate_measures(predictions, pending, alpha) if pending else {}
    columns: dict[str, FloatArray] = {"n": np.bincount(inputs.group_codes)}
    for name in specs:
        columns |= by_name[name]
    if duplicates := columns.keys() & inputs.features.keys():
        raise InputError(f"sensitive_features has a column {format_list(duplicates)}, as does the result. Rename it.")
    return _build_frame(inputs, columns, [*inputs.features.values(), y_true, y_pred, y_score, sample_weight])


def _requires_scores(measure: MeasureSpec) -> bool:
    return not (measure.uses_decisions_only or measure.rate_terms)


def _build_predictions(inputs: Inputs, y_score: Any) -> tuple[Predictions | None, Predictions | None]:
    """Return the predictions that `y_pred` and `y_score` define, each None if that argument is."""
    classes: dict[str, Any] = dict(inputs.classes)
    for column in classes.values():
        validate_discrete(column)
    if all(column.n_unique() <= 2 for column in classes.values()):
        classes = {name: values.view(np.int8) for name, values in binarize_classes(classes).items()}
    shared: dict[str, Any] = {"labels": classes.get("y_true"), "weights": inputs.weights}
    shared["groups"] = dict(inputs.features)
    return (
        Predictions(decisions=classes["y_pred"], **shared) if "y_pred" in classes else None,
        None if y_score is None else read_scores("y_score", y_score, len(inputs.group_codes), **shared),
    )


def _select_measures(
    names: str | Sequence[str] | None, inputs: Inputs, from_scores: Predictions | None
) -> dict[str, MeasureSpec]:
    """Return the measures by column name, and validate that the arguments provide what each requires."""

    def find_missing_input(spec: MeasureSpec) -> str | None:
        if "labels" in spec.requirements and "y_true" not in inputs.classes:
            return "y_true"
        if from_scores is None:
            return "y_score" if _requires_scores(spec) else None
        if "members" in spec.requirements and from_scores.members < 2:
            return "y_score with at least two members"
        return (
            "y_score for two classes" if "two_classes" in spec.requirements and len(from_scores.classes) > 2 else None
        )

    if names is None:
        defaults = [*DEFAULT_RATES, *(MEASURES[name] for name in _DEFAULT_SCORE_MEASURES)]
        return {spec.name: spec for spec in defaults if not find_missing_input(spec)}
    specs = {}
    for name in [names] if isinstance(names, str) else names:
        validate_name("measures", name, add_aliases(_GROUP_MEASURES))
        specs[name] = MEASURES[resolve_alias(name)]
        if missing_input := find_missing_input(specs[name]):
            raise InputError(f"the measure {name} requires {missing_input}.")
    return specs


def _estimate_measures(
    predictions: Predictions, specs: dict[str, MeasureSpec], alpha: float | None
) -> dict[str, dict[str, FloatArray]]:
    """Return the columns of each measure in `specs`, with the groups in sorted order."""
    data, grouping = unwrap_predictions(predictions), tuple(predictions.groups.columns)
    plan = Request(measure_names=tuple(spec.name for spec in specs.values())).build_plan(data)
    estimates = GroupEstimates(summarize_rows(data, [grouping], plan), plan, grouping)
    columns_by_measure: dict[str, dict[str, FloatArray]] = {}
    for name, spec in specs.items():
        targets: dict[str, int | None] = {name: 1 if spec.per_class else None}
        if spec.per_class and len(predictions.classes) > 2:
            targets = {f"{name}_{value}": index for index, value in enumerate(predictions.classes)}
        columns = columns_by_measure[name] = {}
        for column, target in targets.items():
            result = estimates.estimate(spec, target=target)
            columns[column] = result.estimate.value
            is_undefined = np.isnan(columns[column])
            _warn_for_groups(f"{column} is undefined", is_undefined, estimates)
            if alpha is not None:
                _, low, high = result.estimate.compute_interval(alpha)
                is_invalid = np.isnan(low) | [bool(reason and not reason.can_exceed) for reason in result.reasons]
                _warn_for_groups(f"{column} has no valid confidence interval", is_invalid & ~is_undefined, estimates)
                columns[f"{column}_low"], columns[f"{column}_high"] = np.where(is_invalid, np.nan, [low, high])
    return columns_by_measure


def _warn_for_groups(problem: str, is_affected: BoolArray, estimates: GroupEstimates) -> None:
    if is_affected.any():
        warn_undefined(
            f"{problem} for {format_list(format_group_name(estimates.names[i]) for i in np.flatnonzero(is_affected))}"
        )


def _build_frame(inputs: Inputs, columns: dict[str, FloatArray], arguments: Sequence[Any]) -> Any:
    """Prepend the group columns, in their original types, and return a frame of the library of `arguments`."""
    row_indices = np.empty(len(inputs.group_names), dtype=np.intp)
    row_indices[inputs.group_codes] = np.arange(len(inputs.group_codes))
    groups = {}
    for index, (name, values) in enumerate(inputs.features.items()):
        groups[name] = as_series(name, values).gather(row_indices)
        if groups[name].dtype == pl.String:
            groups[name] = pl.Series([group[index] for group in inputs.group_names])
    if any(nw.dependencies.is_pandas_series(x) or nw.dependencies.is_pandas_dataframe(x) for x in arguments):
        frame = nw.dependencies.get_pandas().DataFrame({name: x.to_list() for name, x in groups.items()} | columns)
        return frame.set_index(list(groups))
    return pl.DataFrame({**groups, **columns})
