"""Conversion of fitted scikit-learn models to `Predictions` whose decisions are those of `predict`."""

from collections.abc import Sequence
from dataclasses import replace
from inspect import signature
from typing import Any

import numpy as np
import polars as pl

from evenhand._data.classes import normalize_class_key
from evenhand._data.columns import as_frame, check_indexes, extract_columns
from evenhand._data.predictions import Predictions, unwrap_predictions, wrap_predictions
from evenhand._data.scored_rows import ScoredRows
from evenhand._data.scores import get_tie_margin
from evenhand._measures.per_row import compute_ensemble_decisions
from evenhand._measures.tasks import get_classification_outputs
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.dependencies import require_extra
from evenhand._utils.exceptions import InputError, format_list
from evenhand.adapters._sklearn_regressors import is_regressor, score_regressors
from evenhand.adapters._sklearn_scores import get_shared_classes, name_members, score_members
from evenhand.adapters._sklearn_wrappers import (
    call_predict,
    convert_scoring_errors,
    find_threshold_wrapper,
    get_innermost_model,
    unwrap_model,
)

# In these packages, `predict` is the argmax of `predict_proba`.
_ARGMAX_PACKAGES = ("sklearn.ensemble", "sklearn.linear_model", "sklearn.tree", "lightgbm", "xgboost", "evenhand")
# A tie is broken by moving its probabilities by this many rounding errors: 1e-12 in float64.
_TIE_BREAK_SIZE = 100


def from_sklearn(
    model: Any, features: Any, *, labels: Any = None, groups: Any = None, sensitive_features: Any = None, **options: Any
) -> Predictions:
    """Score `features` with each member of a fitted model.

    Unless `threshold` is passed, one classifier's audited decisions are those of its `predict`. Its scores are its
    probabilities or, failing those, its binary decision function. A randomized `predict` is seeded with 0.

    Args:
        model: A fitted classifier or regressor, optionally inside a pipeline, search, frozen estimator or threshold
            classifier. Forests, bagging, bootstrap ensembles and equal-weight soft voting are split into their
            members. In a list, each model is one member, and the ensemble decides by their mean score; or by
            majority vote, if a model's `predict` does not follow its scores. Regressors give variances if all of
            them accept `return_std`.
        features: The input of the model's `predict`. A table's columns must be in the order of `fit`.
        labels: The true label of each row.
        groups: The group columns of the rows.
        sensitive_features: For a `predict` that requires them, such as that of fairlearn's `ThresholdOptimizer`.
            Default: `groups`, if its values are strings.
        **options: Any other option of `Predictions`, such as `positive` or `ids`.

    Returns:
        `Predictions` with one member for each of the model's.

    Raises:
        InputError: The model is not fitted, or was fitted on other columns; it is a boosted classifier, which has no
            members, and is not in a list; or the thresholds in a list differ.

    Example:
        >>> from evenhand.adapters import from_sklearn
        >>> from sklearn.ensemble import RandomForestClassifier
        >>> features, labels, sex = [[0], [1], [2], [3]] * 25, [0, 0, 1, 1] * 25, {"sex": ["F"] * 48 + ["M"] * 52}
        >>> forest = RandomForestClassifier(10, random_state=0).fit(features, labels)
        >>> from_sklearn(forest, features, labels=labels, groups=sex).members
        10
    """
    require_extra("sklearn", "from_sklearn")
    options |= {"labels": labels, "groups": groups}
    return _score_model(model, features, options, sensitive_features, calls_predict=True)


def predict_members(model: Any, features: Any, **options: Any) -> Predictions:
    """Score as `from_sklearn` does, but skip `predict` where it can differ from the scores only at a tie."""
    methods = [getattr(get_innermost_model(member), "predict", None) for member in _as_list(model)]
    is_argmax = all(getattr(method, "__module__", "").startswith(_ARGMAX_PACKAGES) for method in methods)
    return _score_model(model, features, options, None, calls_predict=not is_argmax)


def is_boosted(model: Any) -> bool:
    """Return whether `model` is a boosting model of scikit-learn, XGBoost, LightGBM or CatBoost."""
    class_name = type(model).__name__
    return "Boost" in class_name or class_name.startswith(("XGB", "LGBM"))


def _as_list(model: Any) -> Sequence[Any]:
    return model if isinstance(model, list | tuple) else [model]


def _score_model(
    model: Any, features: Any, options: dict[str, Any], sensitive_features: Any, *, calls_predict: bool
) -> Predictions:
    models = _as_list(model)
    if not models:
        raise InputError("model is an empty list. Pass at least one fitted model.")
    groups = options.get("groups")
    group_columns = {} if groups is None else extract_columns("groups", groups)
    check_indexes({"features": features, "sensitive_features": sensitive_features, **group_columns, **options})
    if all(map(is_regressor, models)):
        return score_regressors(model, features, options)
    if fixed_options := options.keys() & {"classes", "dims", "scale"}:
        raise InputError(f"{min(fixed_options)} is determined by the model and cannot be passed.")

    has_explicit_threshold = options.get("threshold") is not None
    classes = get_shared_classes(models)
    if is_boosted(inner_model := get_innermost_model(model)):
        if find_threshold_wrapper(model) is None:
            raise InputError(
                f"the stages of {type(inner_model).__name__} are not ensemble members: each corrects the previous "
                "ones, so their variance does not measure uncertainty. Pass [model] to audit it as one member. For "
                "members, refit it with evenhand.estimators.BootstrapClassifier; other seeds often give the same model."
            )
        model = models
    with convert_scoring_errors():
        predictions = score_members(model, features, classes, options)
        if predictions is None:
            if has_explicit_threshold:
                raise InputError(f"threshold={options['threshold']!r} needs scores, but the model has only decisions.")
            for member in models:
                unwrap_model(member, features)  # Validates the feature names.
        elif has_explicit_threshold or not calls_predict or not all(hasattr(member, "predict") for member in models):
            return predictions
        decisions = [_predict_decisions(member, features, sensitive_features, groups) for member in models]

    if predictions is not None:
        matched = _match_decisions(unwrap_predictions(predictions), _encode_decisions(decisions, predictions.classes))
        if matched is not None:
            return wrap_predictions(matched)
    if len(options.get("member_names") or ()) != len(models):
        options = options | {"member_names": name_members(models)}
    return Predictions(decisions=decisions if len(models) > 1 else decisions[0], classes=classes, **options)


def _predict_decisions(model: Any, features: Any, sensitive_features: Any, groups: Any) -> np.ndarray:
    if (
        sensitive_features is not None
        or "sensitive_features" not in signature(get_innermost_model(model).predict).parameters
    ):
        return np.ravel(call_predict(model, features, sensitive_features))
    # fairlearn checks the values against those of `fit`, but not the column: one 0/1 column would pass for another.
    model_name = type(get_innermost_model(model)).__name__
    message = f"{model_name}.predict requires sensitive_features. Pass the columns used in fit."
    frame = pl.DataFrame() if groups is None else as_frame("groups", groups)
    if not frame.width or any(dtype.is_numeric() or dtype == pl.Boolean for dtype in frame.dtypes):
        raise InputError(message)
    try:
        return np.ravel(call_predict(model, features, frame.cast(pl.String).to_numpy()))
    except ValueError as error:
        raise InputError(f"{message} Passing groups instead raised: {error}") from error


def _encode_decisions(decisions: Sequence[np.ndarray], classes: Sequence[Any]) -> IntArray:
    """Convert each model's predicted labels to indices into `classes`, of shape (model, row)."""
    class_indices = {normalize_class_key(label): index for index, label in enumerate(classes)}
    labels, inverse = np.unique(np.stack(decisions), return_inverse=True)
    if unknown_labels := [label for label in labels if normalize_class_key(label) not in class_indices]:
        raise InputError(
            f"predict returned {format_list(unknown_labels)}, but the model's classes are {format_list(classes)}."
        )
    return np.array([class_indices[normalize_class_key(label)] for label in labels])[inverse]


def _match_decisions(data: ScoredRows, decisions: IntArray) -> ScoredRows | None:
    """Make the audited decisions equal `decisions`, keeping as much of the scores as possible.

    Args:
        data: One run of scores, whose members are either the models or the members of the only model.
        decisions: The class indices from each model's `predict`, of shape (model, row).

    Returns:
        None if the scores cannot be kept, since only binary probabilities can accompany separate decisions.
    """
    ensemble, is_single_model = data.ensemble, len(decisions) == 1

    def compute_decisions(scores: FloatArray) -> IntArray:
        candidate = replace(data, ensemble=replace(ensemble, scores=scores))
        return (
            compute_ensemble_decisions(candidate)
            if is_single_model
            else get_classification_outputs(candidate, 0).decisions
        )

    is_mismatch = compute_decisions(ensemble.scores) != decisions
    if not is_mismatch.any():
        return data
    if not ensemble.has_probabilities:
        return None

    # At a tie, `predict` follows the class order or a rounding error. A negligible shift of the scores reproduces that.
    targets = decisions if ensemble.is_binary else np.eye(len(data.rows.classes))[decisions]
    step = (
        _TIE_BREAK_SIZE
        * get_tie_margin(ensemble.scores)
        * (is_mismatch if ensemble.is_binary else is_mismatch[..., None])
    )
    shifted_scores = (ensemble.scores + step * (targets - ensemble.scores)).astype(ensemble.scores.dtype)
    shifted_scores.flags.writeable = False
    if (compute_decisions(shifted_scores) == decisions).all():
        return replace(data, ensemble=replace(ensemble, scores=shifted_scores))
    if not ensemble.is_binary:
        return None

    if is_single_model and ensemble.member_count > 1:
        # The members do not determine this model's decisions, so it is one member with their mean probability.
        mean_scores = ensemble.scores.mean(axis=1, keepdims=True)
        mean_scores.flags.writeable = False
        ensemble = replace(ensemble, scores=mean_scores, member_kind="independent", member_names=("model",))
    return replace(data, ensemble=replace(ensemble, threshold=None, decisions=decisions[None].astype(np.uint8)))
