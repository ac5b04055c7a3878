"""Validation of sample weights, and passing them to pipelines, searches and other meta-estimators."""

from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import StackingClassifier, StackingRegressor, VotingClassifier, VotingRegressor
from sklearn.model_selection._search import BaseSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array
from sklearn.utils.validation import has_fit_parameter

from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import InputError


def validate_sample_weight(sample_weight: Any, row_count: int) -> FloatArray:
    """Return `sample_weight` as finite, non-negative floats of shape (row_count,)."""
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise InputError(f"sample_weight has shape {weights.shape}; expected ({row_count},).")
    if weights.min() < 0 or not weights.any():
        raise InputError("sample_weight must have no negative weight, and must not be all zero.")
    return np.asarray(weights)


def get_weight_parameter(estimator: Any) -> str | None:
    """Return the keyword by which `estimator.fit` takes sample weights without metadata routing, or None.

    A pipeline passes the weights to its last step.
    """
    if isinstance(estimator, Pipeline):
        if any(hasattr(step, "fit_resample") for _, step in estimator.steps):
            # A resampling step changes the rows, so the weights would no longer align with them.
            return None
        step_name, last_step = estimator.steps[-1]
        step_parameter = get_weight_parameter(last_step)
        return step_parameter and f"{step_name}__{step_parameter}"
    if isinstance(estimator, BaseSearchCV):
        return None if _has_estimator_candidates(estimator) else get_weight_parameter(estimator.estimator)
    if isinstance(estimator, TransformedTargetRegressor):
        return "sample_weight" if estimator.regressor is None else get_weight_parameter(estimator.regressor)
    if isinstance(estimator, StackingClassifier | StackingRegressor | VotingClassifier | VotingRegressor):
        components = [component for _, component in estimator.estimators if component != "drop"]
        components.append(getattr(estimator, "final_estimator", None))
    elif isinstance(estimator, CalibratedClassifierCV):
        components = [estimator.estimator]
    else:
        return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None
    # These meta-estimators forward only the plain keyword. None stands for a default component, which takes it.
    parameters = {get_weight_parameter(component) for component in components if component is not None}
    return "sample_weight" if parameters <= {"sample_weight"} else None


def fit_with_weights(estimator: Any, features: Any, labels: Any, weights: FloatArray) -> Any:
    """Fit and return `estimator`, for which `get_weight_parameter` must not be None."""
    # The weights are computed here and no step has requested them, so metadata routing would reject them.
    with config_context(enable_metadata_routing=False):
        estimator.fit(features, labels, **{str(get_weight_parameter(estimator)): weights})
    return estimator


def _has_estimator_candidates(search: Any) -> bool:
    """Return whether a search substitutes whole estimators, which may differ in their support for weights."""
    grids = getattr(search, "param_grid", None) or getattr(search, "param_distributions", {})
    for grid in [grids] if isinstance(grids, dict) else grids:
        for values in grid.values():
            if isinstance(values, list | tuple) and any(hasattr(value, "predict") for value in values):
                return True
    return False
