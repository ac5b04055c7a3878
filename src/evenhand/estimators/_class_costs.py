"""Misclassification costs that a binary classifier declares through parameters such as `class_weight`."""

from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.pipeline import Pipeline

from evenhand._utils.arrays import FloatArray
from evenhand.estimators._refitting import find_parameters

# Each cost parameter of scikit-learn, LightGBM and XGBoost, and the value that disables it.
_NEUTRAL_VALUES = {
    "class_weight": None,
    "scale_pos_weight": 1.0,
    "is_unbalance": False,
    "priors": None,
    "class_prior": None,
    "fit_prior": True,
}


def compute_class_costs(model: Any, class_proportions: FloatArray) -> FloatArray:
    """Compute the weight that a fitted classifier gives to a row of each class.

    Args:
        model: A fitted binary classifier, pipeline or meta-estimator.
        class_proportions: The proportion of the training rows in each class, of shape (2,).

    Returns:
        The costs, of shape (2,). They are 1 if no cost parameter is set.
    """
    if isinstance(model, CalibratedClassifierCV):
        # Calibration cancels the costs of the wrapped classifier.
        return np.ones(2)
    if components := _get_deciding_components(model):
        log_costs = [np.log(compute_class_costs(component, class_proportions)) for component in components]
        return np.asarray(np.exp(np.mean(log_costs, axis=0)))

    parameters = model.get_params(deep=False)
    balanced_costs = 0.5 / class_proportions
    costs = np.array([1, parameters.get("scale_pos_weight") or 1], dtype=float)
    class_weight = parameters.get("class_weight")
    if isinstance(class_weight, dict):
        # Some estimators key class_weight by the encoded labels.
        keys = model.classes_ if set(class_weight) <= set(model.classes_) else (0, 1)
        costs *= [class_weight.get(key, 1) for key in keys]
    elif class_weight is not None:
        costs *= balanced_costs
    if parameters.get("is_unbalance"):
        costs *= class_proportions.max() / class_proportions
    priors = parameters.get("priors", parameters.get("class_prior"))
    if np.ndim(priors) == 1:
        costs *= np.asarray(priors) / class_proportions
    elif parameters.get("fit_prior") is False:
        costs *= balanced_costs
    return costs


def clone_without_class_costs(estimator: Any) -> Any:
    """Return an unfitted clone with every nested cost parameter disabled."""
    overrides = {}
    for key, value in find_parameters(estimator, *_NEUTRAL_VALUES).items():
        name = key.rpartition("__")[2]
        # NearestCentroid names its priors with a string, and does not accept None.
        if value is not None and not (name == "priors" and isinstance(value, str)):
            overrides[key] = _NEUTRAL_VALUES[name]
    return clone(estimator).set_params(**overrides)


def _get_deciding_components(model: Any) -> list[Any]:
    """Return the fitted components whose costs determine a meta-estimator's decisions; none for other estimators."""
    if isinstance(model, Pipeline):
        return [model[-1]]
    if isinstance(model, StackingClassifier):
        return [model.final_estimator_]
    if isinstance(model, VotingClassifier):
        return list(model.estimators_)
    if hasattr(model, "best_estimator_"):
        return [model.best_estimator_]
    if model.get_params(deep=False).get("estimator") is None:
        return []
    return list(getattr(model, "estimators_", [])[:1]) or [model.estimator_]
