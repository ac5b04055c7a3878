"""Member scores of scikit-learn classifiers: probabilities, or else the decision function."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
lazy from sklearn.ensemble import BaggingClassifier, ExtraTreesClassifier, RandomForestClassifier, VotingClassifier

from evenhand._data.classes import normalize_class_key
from evenhand._data.predictions import Predictions, unwrap_predictions, wrap_predictions
from evenhand._data.scores import get_tie_margin
from evenhand._data.values import normalize_key
from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import InputError, format_list
from evenhand.adapters._sklearn_wrappers import (
    find_shared_threshold_wrapper,
    get_classes,
    get_innermost_model,
    get_threshold,
    is_bootstrap,
    iter_bagged_members,
    unwrap_model,
    uses_decision_function,
)


def get_shared_classes(models: Sequence[Any]) -> list[Any]:
    """Return the models' class labels, after checking that they agree and that each model has one output."""
    for model in map(get_innermost_model, models):
        # MLPClassifier counts its output units, of which a softmax has one for each class.
        if getattr(model, "n_outputs_", 1) > 1 and getattr(model, "out_activation_", None) != "softmax":
            raise InputError(f"{type(model).__name__} has several outputs. Audit one output at a time.")
    classes = get_classes(models[0])
    for name, model in zip(name_members(models), models, strict=True):
        model_classes = get_classes(model)
        if list(map(normalize_key, model_classes)) != list(map(normalize_key, classes)):
            raise InputError(
                f"{name} was fitted on the classes {format_list(model_classes)}, but the first model on "
                f"{format_list(classes)}."
            )
    return classes


def name_members(models: Sequence[Any]) -> list[str]:
    """Name each model of a list by its class and its one-based position."""
    return [f"{type(model).__name__} {number}" for number, model in enumerate(models, 1)]


def score_members(model: Any, features: Any, classes: list[Any], options: dict[str, Any]) -> Predictions | None:
    """Score `features` with each member, at the model's threshold unless `options` has one.

    Returns:
        None unless every model has probabilities, or every model has only a binary decision function.
    """
    models = model if isinstance(model, list | tuple) else [model]
    has_explicit_threshold = options.get("threshold") is not None
    wrapper = None if has_explicit_threshold and len(models) > 1 else find_shared_threshold_wrapper(models)
    if wrapper is not None and uses_decision_function(wrapper):
        return _score_decision_function(models, features, classes, *get_threshold(wrapper), options)
    if all(map(_has_probabilities, models)):
        predictions = _score_probabilities(model, features, classes, options)
        if wrapper is None or has_explicit_threshold:
            return predictions
        return _apply_probability_threshold(predictions, *get_threshold(wrapper))
    has_only_margins = all(hasattr(member, "decision_function") and not _has_probabilities(member) for member in models)
    if has_only_margins and len(classes) == 2:
        # `predict` gives the first class at a margin of exactly 0.
        return _score_decision_function(models, features, classes, 0.0, classes[0], options)
    return None


def _get_scoring_model(model: Any) -> Any:
    """Return the base estimator of fairlearn's ThresholdOptimizer, and any other model itself."""
    return model.estimator_ if hasattr(model, "interpolated_thresholder_") else model


def _has_probabilities(model: Any) -> bool:
    # Both must have the method: FairClassifier hides its estimator's, and fairlearn's GridSearch always declares it.
    inner_model = get_innermost_model(model)
    scoring_model = _get_scoring_model(inner_model)
    is_exposed = hasattr(model, "predict_proba") or scoring_model is not inner_model
    return is_exposed and hasattr(scoring_model, "predict_proba")


def _predict_probabilities(model: Any, features: Any) -> FloatArray:
    inner_model, inputs = unwrap_model(model, features)
    if (scoring_model := _get_scoring_model(inner_model)) is not inner_model:
        return _predict_probabilities(scoring_model, inputs)
    return inner_model.predict_proba(inputs)


def _score_probabilities(model: Any, features: Any, classes: list[Any], options: dict[str, Any]) -> Predictions:
    member_kind = "independent"
    if isinstance(model, list | tuple):
        names = name_members(model)
        probabilities = [_predict_probabilities(member, features) for member in model]
    else:
        inner_model, inputs = unwrap_model(model, features)
        names, probabilities = map(list, zip(*_iter_member_probabilities(inner_model, inputs), strict=True))
        if is_bootstrap(inner_model) or _is_bagged(inner_model):
            member_kind = "bagged"
    options = {"member_kind": member_kind, "member_names": names} | options
    return Predictions(np.stack(probabilities), dims=("member", "row", "class"), classes=classes, **options)


def _is_bagged(model: Any) -> bool:
    return isinstance(model, BaggingClassifier | RandomForestClassifier | ExtraTreesClassifier)


def _iter_member_probabilities(model: Any, features: Any) -> Iterator[tuple[str, FloatArray]]:
    """Yield each member's name and (row, class) probabilities. A model that is not a plain average is one member."""
    if is_bootstrap(model):
        for number, probabilities in enumerate(model._predict_member_probabilities(features), 1):
            yield f"estimator {number}", probabilities
    elif _is_bagged(model):
        for number, (member, matrix, arguments) in enumerate(iter_bagged_members(model, features), 1):
            # Members are fitted on class indices, and a bootstrap sample can miss a class.
            row_count = matrix.shape[0]
            probabilities = np.zeros((row_count, len(model.classes_)))
            if hasattr(member, "predict_proba"):
                probabilities[:, member.classes_.astype(int)] = member.predict_proba(matrix, **arguments)
            else:
                probabilities[np.arange(row_count), member.predict(matrix).astype(int)] = 1
            yield f"estimator {number}", probabilities
    elif isinstance(model, VotingClassifier) and (model.weights is None or len(set(model.weights)) == 1):
        for name, member in model.named_estimators_.items():
            if member != "drop":
                yield name, _predict_probabilities(member, features)
    else:
        yield type(model).__name__, _predict_probabilities(model, features)


def _apply_probability_threshold(predictions: Predictions, threshold: float, pos_label: Any) -> Predictions:
    """Convert a threshold on the probability of `pos_label` to one on the positive class, and apply it."""
    if normalize_class_key(pos_label) == normalize_class_key(predictions.classes[1]):
        threshold = _make_threshold_inclusive(threshold, predictions.scores)
    else:
        threshold = 1 - threshold
    return wrap_predictions(unwrap_predictions(predictions).with_options(min(max(threshold, 0), 1)))


def _score_decision_function(
    models: Sequence[Any], features: Any, classes: list[Any], threshold: float, pos_label: Any, options: dict[str, Any]
) -> Predictions:
    """Use the margins as ranking scores. `pos_label` is predicted when its margin is at or above `threshold`."""
    for model in models:
        # This validates the feature names. The outer model must score, as FairClassifier shifts its estimator's margin.
        unwrap_model(model, features)
    margins = np.array([model.decision_function(features) for model in models], dtype=np.float64)
    explicit_options = {name: value for name, value in options.items() if value is not None}
    positive = explicit_options.setdefault("positive", classes[1])
    if normalize_class_key(pos_label) == normalize_class_key(positive):
        threshold = _make_threshold_inclusive(threshold, margins)
    else:
        threshold = 0 - threshold
    if normalize_class_key(positive) != normalize_class_key(classes[1]):
        margins = -margins
    explicit_options.setdefault("threshold", threshold)
    return Predictions(margins, scale="score", classes=classes, **explicit_options)


def _make_threshold_inclusive(threshold: float, scores: FloatArray) -> float:
    """Lower `threshold` by a rounding error: scikit-learn tests `score >= threshold`, and an audit `>`."""
    return threshold - 4 * get_tie_margin(scores) * max(abs(threshold), 1e-3)
