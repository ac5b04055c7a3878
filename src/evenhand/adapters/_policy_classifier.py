"""A scikit-learn classifier that applies a fitted policy to the scores of a fitted model."""

from typing import Any, NoReturn, Self

import numpy as np
lazy from sklearn.base import BaseEstimator, ClassifierMixin, clone

from evenhand._data.classes import normalize_class_key
from evenhand._data.columns import extract_columns
from evenhand._data.predictions import Predictions
from evenhand._data.values import normalize_key
from evenhand._utils.dependencies import require_extra
from evenhand._utils.exceptions import InputError, format_list
from evenhand.adapters._sklearn import from_sklearn
from evenhand.adapters._sklearn_wrappers import find_threshold_wrapper, get_classes
lazy from evenhand._mitigation.policy import Policy

require_extra("sklearn", "PolicyClassifier")


class PolicyClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier that applies `policy` to the scores of `estimator`. Both stay fitted through `clone`.

    Args:
        estimator: A fitted classifier, or a list of them, as `from_sklearn` accepts.
        policy: The result of `mitigate` on the predictions of `estimator`.

    Example:
        >>> import evenhand as eh
        >>> from evenhand.adapters import PolicyClassifier, from_sklearn
        >>> from sklearn.ensemble import RandomForestClassifier
        >>> features, labels, sex = [[0], [1], [2], [3]] * 25, [0, 0, 1, 1] * 25, {"sex": ["F"] * 48 + ["M"] * 52}
        >>> forest = RandomForestClassifier(10, random_state=0).fit(features, labels)
        >>> validation = from_sklearn(forest, features, labels=labels, groups=sex)
        >>> policy = eh.mitigate(validation, by="sex", constraint="equal_opportunity", tolerance=0.05, confidence=None)
        >>> PolicyClassifier(forest, policy).predict([[0], [3]], groups={"sex": ["F", "M"]}).tolist()
        [0, 1]
    """

    def __init__(self, estimator: Any, policy: Policy) -> None:
        self.estimator = estimator
        self.policy = policy

    def __sklearn_clone__(self) -> Self:
        copy = type(self)(self.estimator, self.policy)
        if hasattr(self, "_metadata_request"):
            copy._metadata_request = clone(self._metadata_request, safe=False)
        return copy

    def __sklearn_is_fitted__(self) -> bool:
        return True

    @property
    def classes_(self) -> np.ndarray:
        """The estimator's class labels, in the order of the columns of `predict_proba`."""
        model = self.estimator[0] if isinstance(self.estimator, list | tuple) else self.estimator
        return np.asarray(getattr(model, "classes_", get_classes(model)))

    @property
    def _positive_index(self) -> int:
        """The index in `classes_` of the policy's positive class."""
        return int(normalize_class_key(self.classes_[1]) == normalize_class_key(self.policy._record.classes[1]))

    def fit(self, X: Any, y: Any = None) -> NoReturn:
        """Raise InputError for any `X` and `y`: the policy is already fitted, so cross-validation would leak."""
        raise InputError(
            "PolicyClassifier cannot be refitted: its estimator and policy are already fitted, so cross-validation "
            "would score them on their training rows. Call predict or score on new rows, without fit. To end a "
            "pipeline that is fitted, wrap it in sklearn.frozen.FrozenEstimator."
        )

    def predict_proba(self, X: Any, *, groups: Any = None) -> np.ndarray:
        """Compute the probability of each decision under the policy, which is not the probability of the label.

        Args:
            X: The estimator's features.
            groups: The policy's group columns. Default: the columns of `X` with those names.

        Returns:
            Probabilities of shape (row, 2), in the order of `classes_`.
        """
        positive_probabilities = self.policy.chances(self._score_rows(X, groups, ids=None))
        probabilities = np.column_stack([1 - positive_probabilities, positive_probabilities])
        return probabilities[:, [1 - self._positive_index, self._positive_index]]

    def predict(self, X: Any, *, groups: Any = None, ids: Any = None) -> np.ndarray:
        """Apply the policy to each row.

        Args:
            X: The estimator's features.
            groups: The policy's group columns. Default: the columns of `X` with those names.
            ids: One distinct value for each row. Required if the policy is randomized.

        Returns:
            One of `classes_` for each row.
        """
        is_positive = self.policy.decide(self._score_rows(X, groups, ids)) == self.policy._record.classes[1]
        return self.classes_[np.where(is_positive, self._positive_index, 1 - self._positive_index)]

    def _select_group_columns(self, X: Any) -> dict[str, Any]:
        columns = extract_columns("X", X) if hasattr(X, "columns") else {}
        required_keys = set(map(normalize_key, self.policy.by))
        groups = {name: column for name, column in columns.items() if normalize_key(name) in required_keys}
        if len(groups) < len(self.policy.by):
            raise InputError(
                f"the policy needs {format_list(self.policy.by)}. Pass them as groups=, or as columns of X."
            )
        return groups

    def _score_rows(self, X: Any, groups: Any, ids: Any) -> Predictions:
        """Score `X` with the members that the policy was fitted on."""
        if groups is None:
            groups = self._select_group_columns(X)
        record, model = self.policy._record, self.estimator
        if record.members == 1 and not isinstance(model, list | tuple):
            model = [model]
        models = model if isinstance(model, list | tuple) else [model]
        # The policy decides, so the models' thresholds may differ. Without `threshold`, ties follow `predict`.
        uses_threshold = record.threshold not in (None, 0.5) or any(
            find_threshold_wrapper(member) is not None for member in models
        )
        threshold = None
        if uses_threshold and record.scale != "score" and not getattr(record, "own_decisions", False):
            threshold = 0.5 if record.threshold is None else record.threshold
        return from_sklearn(model, X, groups=groups, ids=ids, positive=record.classes[1], threshold=threshold)
