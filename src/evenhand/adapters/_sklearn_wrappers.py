"""Unwrapping of scikit-learn meta-estimators: pipelines, searches, frozen models and threshold classifiers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any

lazy from sklearn.base import BaseEstimator
lazy from sklearn.ensemble import BaggingClassifier, BaggingRegressor
lazy from sklearn.exceptions import NotFittedError
lazy from sklearn.frozen import FrozenEstimator
lazy from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
lazy from sklearn.pipeline import Pipeline
lazy from sklearn.utils.validation import check_is_fitted, validate_data

from evenhand._data.classes import normalize_class_key
from evenhand._utils.exceptions import InputError, format_list


def get_wrapped_model(model: Any) -> Any:
    """Return the model that a meta-estimator delegates to, or None if `model` is not a wrapper."""
    if isinstance(model, FrozenEstimator):
        return model.estimator
    if isinstance(model, Pipeline):
        return model[-1]
    if _has_threshold(model):
        return getattr(model, "estimator_", model.estimator)
    if is_fairlearn_model(model) and hasattr(model, "best_idx_"):
        return model.predictors_[model.best_idx_]
    return getattr(model, "best_estimator_", None)


def get_innermost_model(model: Any) -> Any:
    """Return the model inside all wrappers."""
    inner_model = get_wrapped_model(model)
    return model if inner_model is None else get_innermost_model(inner_model)


def unwrap_model(model: Any, features: Any) -> tuple[Any, Any]:
    """Return the innermost model and its input, which is `features` after every pipeline's transformers.

    Raises:
        InputError: The model is not fitted, or was fitted on other column names.
    """
    inner_model = get_wrapped_model(model)
    if inner_model is None:
        check_fitted(model)
        _check_feature_names(model, features)
        return model, features
    if isinstance(model, Pipeline):
        check_fitted(model)
        # `model[:-1].transform` would raise NotFittedError if the last transformer were stateless.
        for _, step in model.steps[:-1]:
            if hasattr(step, "transform"):
                features = step.transform(features)
    return unwrap_model(inner_model, features)


def check_fitted(model: Any) -> None:
    """Raise InputError if `model` is not a fitted estimator. Other libraries' models raise their own errors."""
    message = f"model is a {type(model).__name__}, which is not a fitted estimator. Call fit first."
    if isinstance(model, type) or not (hasattr(model, "predict") or hasattr(model, "predict_proba")):
        raise InputError(message)
    if isinstance(model, BaseEstimator):
        try:
            check_is_fitted(model)
        except NotFittedError as error:
            raise InputError(message) from error


def _check_feature_names(model: Any, features: Any) -> None:
    """Compare column names with those seen in `fit`, because some libraries (LightGBM) read columns by position."""
    fitted_names = getattr(model, "feature_names_in_", None)
    names = getattr(features, "column_names", getattr(features, "columns", None))
    # Every library checks the column count itself, and a nested ColumnTransformer accepts extra columns.
    if fitted_names is None or names is None or len(names) != len(fitted_names):
        return
    for index, (name, fitted_name) in enumerate(zip(names, fitted_names, strict=True)):
        # LightGBM stores names with underscores in place of spaces.
        if str(name).replace(" ", "_") != str(fitted_name).replace(" ", "_"):
            raise InputError(
                f"column {index} of features is {str(name)!r}, but {type(model).__name__} was fitted with "
                f"{str(fitted_name)!r} there. Pass the columns in the order of fit: {format_list(list(fitted_names))}."
            )


@contextmanager
def convert_scoring_errors() -> Iterator[None]:
    """Re-raise a model's ValueError or KeyError as an InputError."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError) as error:
        raise InputError(f"the model cannot score these features: {error}") from error


def iter_bagged_members(model: Any, features: Any) -> Iterator[tuple[Any, Any, dict[str, bool]]]:
    """Yield each member of a forest or bagging model, its input, and the keyword arguments of its predict methods."""
    if isinstance(model, BaggingClassifier | BaggingRegressor):
        matrix = validate_data(model, features, accept_sparse="csr", dtype=None, ensure_all_finite=False, reset=False)
        for member, column_indices in zip(model.estimators_, model.estimators_features_, strict=True):
            yield member, matrix[:, column_indices], {}
    else:
        # The forest holds the encoder of categorical features, and has no public method that applies it.
        matrix = model._validate_X_predict(features)
        for tree in model.estimators_:
            yield tree, matrix, {"check_input": False}


def call_predict(model: Any, features: Any, sensitive_features: Any = None) -> Any:
    """Call `model.predict`, with a fixed seed and the sensitive features if it takes them, as fairlearn's do."""
    parameters = signature(get_innermost_model(model).predict).parameters
    arguments = {"random_state": 0, "sensitive_features": sensitive_features}
    arguments = {name: value for name, value in arguments.items() if name in parameters}
    if arguments:
        model, features = unwrap_model(model, features)
    return model.predict(features, **arguments)


def is_bootstrap(model: Any) -> bool:
    """Return whether `model` is a bootstrap ensemble of `evenhand.estimators`, whose members take raw features."""
    return getattr(model, "_refits_on_resamples", False) is True


def is_fairlearn_model(model: Any) -> bool:
    """Return whether the class of `model` is, or inherits from, one of fairlearn's."""
    return any(base.__module__.startswith("fairlearn.") for base in type(model).__mro__)


def get_classes(model: Any) -> list[Any]:
    """Return a fitted classifier's class labels, in the order of the columns of `predict_proba`."""
    if hasattr(model, "classes_"):
        return list(model.classes_)
    if (inner_model := get_wrapped_model(model)) is not None:
        return get_classes(inner_model)
    check_fitted(model)
    if is_fairlearn_model(model):
        # Its reductions and ThresholdOptimizer accept only these labels, and do not store them.
        return [0, 1]
    raise InputError(f"model is a {type(model).__name__}, which has no classes_ and is not a regressor.")


def _has_threshold(model: Any) -> bool:
    return isinstance(model, FixedThresholdClassifier | TunedThresholdClassifierCV) or _is_fair_classifier(model)


def _is_fair_classifier(model: Any) -> bool:
    return hasattr(model, "reached_") and hasattr(model, "threshold_")


def find_threshold_wrapper(model: Any) -> Any:
    """Return the outermost wrapper that has a decision threshold, or None."""
    if model is None or _has_threshold(model):
        return model
    return find_threshold_wrapper(get_wrapped_model(model))


def uses_decision_function(wrapper: Any) -> bool:
    """Return whether a wrapper's threshold applies to `decision_function` rather than to `predict_proba`."""
    if _is_fair_classifier(wrapper) or wrapper.response_method == "decision_function":
        return True
    return not hasattr(get_wrapped_model(wrapper), "predict_proba")


def get_threshold(wrapper: Any) -> tuple[float, Any]:
    """Return a wrapper's threshold, and the class that is predicted when its score is at or above the threshold."""
    # FixedThresholdClassifier learns nothing, so only the model inside it has to be fitted.
    check_fitted(get_innermost_model(wrapper) if hasattr(wrapper, "threshold") else wrapper)
    if _is_fair_classifier(wrapper):
        # Its decision function already subtracts the threshold, and a tie goes to the first class.
        return 0.0, wrapper.classes_[0]
    if hasattr(wrapper, "best_threshold_"):
        threshold, pos_label = wrapper.best_threshold_, wrapper._curve_scorer._get_pos_label()
    else:
        threshold, pos_label = wrapper.threshold, wrapper.pos_label
    if threshold == "auto":
        threshold = 0 if uses_decision_function(wrapper) else 0.5
    if pos_label is None:
        pos_label = get_classes(wrapper)[1]
    return float(threshold), pos_label


def find_shared_threshold_wrapper(models: Sequence[Any]) -> Any:
    """Return the first threshold wrapper among `models`, or None if there is none.

    Raises:
        InputError: The models' thresholds differ.
    """
    wrappers = [find_threshold_wrapper(model) for model in models]
    thresholds = list(dict.fromkeys(map(_format_threshold, wrappers)))
    if len(thresholds) > 1:
        raise InputError(
            f"the models' thresholds differ ({format_list(thresholds)}), but an ensemble has one. "
            "Pass threshold=, or audit their votes with "
            "Predictions(decisions=[model.predict(features) for model in models])."
        )
    return next((wrapper for wrapper in wrappers if wrapper is not None), None)


def _format_threshold(wrapper: Any) -> str:
    """Format the threshold on the score of the second class, so that equivalent thresholds compare equal."""
    if wrapper is None:
        return "0.5"
    threshold, pos_label = get_threshold(wrapper)
    is_second_class = normalize_class_key(pos_label) == normalize_class_key(get_classes(wrapper)[1])
    if uses_decision_function(wrapper):
        return f"{threshold if is_second_class else 0 - threshold:.12g} on the decision function"
    return f"{threshold if is_second_class else 1 - threshold:.12g}"
