"""Conversion of scikit-learn regressors and their ensembles to `Predictions`."""

from collections.abc import Sequence
from contextlib import suppress
from inspect import signature
from typing import Any

import numpy as np
lazy from sklearn.ensemble import BaggingRegressor, ExtraTreesRegressor, RandomForestRegressor

from evenhand._data.predictions import Predictions
from evenhand._utils.exceptions import InputError
from evenhand.adapters._sklearn_wrappers import (
    call_predict,
    convert_scoring_errors,
    get_innermost_model,
    is_bootstrap,
    is_fairlearn_model,
    iter_bagged_members,
    unwrap_model,
)


def is_regressor(model: Any) -> bool:
    """Return whether `model` is a regressor. It need not inherit from scikit-learn's classes: CatBoost's do not."""
    model = get_innermost_model(model)
    if isinstance(model, type):
        return False
    if is_fairlearn_model(model) and hasattr(getattr(model, "constraints", None), "reduction_loss"):
        # fairlearn's reductions have no estimator type, and regress only under a constraint on the loss.
        return is_regressor(model.estimator)
    with suppress(AttributeError):
        return bool(model.__sklearn_tags__().estimator_type == "regressor")
    return getattr(model, "_estimator_type", None) == "regressor"


def score_regressors(model: Any, features: Any, options: dict[str, Any]) -> Predictions:
    """Predict with each member of a bagged ensemble or of a list. Any other regressor is one member."""
    with convert_scoring_errors():
        member_kind = "independent"
        if isinstance(model, list | tuple):
            means, variances = _predict_members(model, features)
        else:
            inner_model, inputs = unwrap_model(model, features)
            if is_bootstrap(inner_model):
                member_kind = "bagged"
                means, variances = _predict_members(inner_model.estimators_, inputs)
            elif isinstance(inner_model, BaggingRegressor | ExtraTreesRegressor | RandomForestRegressor):
                member_kind, variances = "bagged", None
                members = iter_bagged_members(inner_model, inputs)
                means = [member.predict(matrix, **arguments) for member, matrix, arguments in members]
            else:
                means, variances = _predict_members([model], features)
    if np.ndim(means) > 2 and np.shape(means)[2] > 1:
        raise InputError(f"the regressor has several outputs ({np.shape(means)[2]}). Audit one output at a time.")
    options = {"scale": "value", "member_kind": member_kind} | options
    if all(options.get(name) is None for name in ("variances", "sds", "bounds")):
        options["variances"] = variances
    return Predictions(np.reshape(means, (len(means), -1)), dims=("member", "row"), **options)


def _predict_members(models: Sequence[Any], features: Any) -> tuple[list[Any], Any]:
    """Return each model's predictions, and their variances if every model accepts `return_std` (else None)."""
    has_variances = all("return_std" in signature(get_innermost_model(model).predict).parameters for model in models)
    means, variances = [], []
    for model in models:
        inner_model, inputs = unwrap_model(model, features)
        if has_variances:
            mean, sd = inner_model.predict(inputs, return_std=True)
            variances.append(np.square(np.ravel(sd)))
        else:
            mean = call_predict(inner_model, inputs)
        means.append(mean)
    return means, np.array(variances) if has_variances else None
