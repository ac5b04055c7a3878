"""The registry of built-in measures, and the prediction tasks that they apply to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from evenhand._data.scored_rows import ScoredRows
from evenhand._measures import (
    calibration,
    classification,
    multilabel,
    prediction_sets,
    ranking,
    regression,
    uncertainty,
)
from evenhand._measures.base import GapForm, MeasureSpec
from evenhand._measures.layout import TaskName, infer_task_name
from evenhand._measures.outputs import Outputs, RegressionOutputs, make_outputs


def _collect_measures(*modules: ModuleType) -> dict[str, MeasureSpec]:
    """Return the public `MeasureSpec` constants of `modules` by name, in order of definition."""
    measures = {}
    for module in modules:
        for attribute, value in vars(module).items():
            if isinstance(value, MeasureSpec) and not attribute.startswith("_"):
                measures[value.name] = value
    return measures


MEASURES = _collect_measures(classification, ranking, calibration, uncertainty, prediction_sets)
REGRESSION_MEASURES = _collect_measures(regression, prediction_sets)
# Measures over all the labels of a multi-label model.
POOLED_MEASURES = _collect_measures(multilabel)
MEASURE_NAMES = [*MEASURES | REGRESSION_MEASURES | POOLED_MEASURES]


_ALL_ROWS = slice(None)


def get_classification_outputs(data: ScoredRows, run: int, rows: slice = _ALL_ROWS) -> Outputs:
    """Return a classifier's outputs for one run and a slice of rows."""
    ensemble = data.ensemble
    model_decisions = None if ensemble.decisions is None else ensemble.decisions[run][:, rows]
    return make_outputs(
        ensemble.scores[run][:, rows], data.rows.label_codes[rows], ensemble.effective_threshold, model_decisions
    )


def _get_pooled_outputs(data: ScoredRows, run: int, rows: slice = _ALL_ROWS) -> Outputs:
    """Return a multi-label classifier's outputs for one run and a slice of rows."""
    any_label = get_classification_outputs(data, run, rows)
    label_outputs = [get_classification_outputs(label_data, run, rows) for label_data in data.pooled_outputs]
    return multilabel.PooledOutputs(any_label.scores, any_label.labels, any_label.threshold, label_outputs)


def get_regression_outputs(data: ScoredRows, run: int, rows: slice = _ALL_ROWS) -> RegressionOutputs:
    """Return a regression model's outputs for one run and a slice of rows."""
    ensemble = data.ensemble
    means = ensemble.scores[run][:, rows].astype(np.float64)
    variances = None if ensemble.variances is None else ensemble.variances[run][:, rows].astype(np.float64)
    targets = np.full(means.shape[1], np.nan) if data.rows.targets is None else data.rows.targets[rows]
    bounds = None
    if ensemble.low is not None and ensemble.high is not None:
        bounds = (ensemble.low[run, 0, rows], ensemble.high[run, 0, rows])
    return RegressionOutputs(means, variances, targets, bounds)


@dataclass(frozen=True)
class Task:
    """A kind of prediction problem, and the measures that apply to it."""

    # Returns the members' outputs for one run and a slice of rows.
    get_outputs: Callable[[ScoredRows, int, slice], Outputs | RegressionOutputs]
    measures: Mapping[str, MeasureSpec]
    # The measures that an audit tests by default, for decisions and for uncertainty.
    default_decision_measures: tuple[MeasureSpec, ...]
    default_uncertainty_measures: tuple[MeasureSpec, ...] = ()
    # The measure of overall performance in a model comparison, and the form to which the margin applies.
    performance: tuple[MeasureSpec, GapForm] | None = None
    has_curves: bool = False


DEFAULT_RATES = (
    classification.SELECTION_RATE,
    classification.TRUE_POSITIVE_RATE,
    classification.FALSE_POSITIVE_RATE,
    classification.ACCURACY,
)
TASKS: dict[TaskName, Task] = {
    "classification": Task(
        get_classification_outputs,
        MEASURES,
        DEFAULT_RATES,
        (uncertainty.ALEATORIC, uncertainty.EPISTEMIC),
        (classification.ACCURACY, "difference"),
        has_curves=True,
    ),
    "regression": Task(
        get_regression_outputs,
        REGRESSION_MEASURES,
        (
            regression.MEAN_PREDICTION,
            regression.MEAN_RESIDUAL,
            regression.MEAN_ABSOLUTE_ERROR,
            regression.INTERVAL_COVERAGE,
        ),
        (regression.ALEATORIC, regression.EPISTEMIC),
        (regression.MEAN_ABSOLUTE_ERROR, "ratio"),
    ),
    "pooled_labels": Task(_get_pooled_outputs, POOLED_MEASURES, (multilabel.UNDERDIAGNOSIS,)),
}


def get_run_outputs(data: ScoredRows, run: int, rows: slice = _ALL_ROWS) -> Outputs | RegressionOutputs:
    """Return the members' outputs for one run and a slice of rows, whatever the task."""
    return TASKS[infer_task_name(data)].get_outputs(data, run, rows)
