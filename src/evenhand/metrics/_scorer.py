"""The scikit-learn scorer that `make_fairness_scorer` returns."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import UNUSED

from evenhand._utils.exceptions import InputError


class FairnessScorer(BaseEstimator):  # type: ignore[misc]
    """A scorer that can read its groups from `X`. The base class provides metadata routing and `set_score_request`."""

    __metadata_request__score: ClassVar[dict[str, Any]] = {"sensitive_features": True, "estimator": UNUSED}

    def __init__(self, metric: Callable[..., float], column: Any) -> None:
        self.metric = metric
        self.column = column

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"make_fairness_scorer({self.metric.__name__!r}, column={self.column!r})"

    def score(
        self, estimator: Any, X: Any, y: Any = None, *, sensitive_features: Any = None, sample_weight: Any = None
    ) -> float:
        """Return the metric of the predictions of `estimator` on `X`, negated if it is a difference."""
        if self.column is not None:
            sensitive_features = self._select_column(X)
        elif sensitive_features is None:
            raise InputError(
                "the scorer received no sensitive_features. Pass them with "
                "sklearn.set_config(enable_metadata_routing=True), or use make_fairness_scorer(name, column=...)."
            )
        value = self.metric(y, estimator.predict(X), sensitive_features=sensitive_features, sample_weight=sample_weight)
        return 0.0 - value if self.metric.__name__.endswith("_difference") else value

    __call__ = score

    def _select_column(self, X: Any) -> Any:
        table = np.array(X, dtype=object) if isinstance(X, list) else X
        try:
            values = _safe_indexing(table, self.column, axis=1)
        except (ValueError, IndexError, KeyError) as error:
            raise InputError(f"column={self.column!r} is not a column of X: {error}") from error
        return values.toarray() if hasattr(values, "toarray") else values

    def _accept_sample_weight(self) -> bool:
        """scikit-learn calls this on each scorer of a multi-metric search that has weights and no metadata routing."""
        return True
