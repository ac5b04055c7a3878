"""Input validation and cloning for refitting a user's estimator on subsets of its training rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from evenhand._utils.arrays import IntArray
from evenhand._utils.exceptions import InputError

# Above this row count, scikit-learn's histogram boosting treats early_stopping="auto" as True.
_AUTO_EARLY_STOPPING_ROW_COUNT = 10_000


def take_rows(features: Any, rows: IntArray) -> Any:
    """Index an array, sparse matrix, list, or pandas or polars frame by row. Indices may repeat."""
    return _safe_indexing(features, np.asarray(rows))


def find_parameters(estimator: Any, *names: str) -> dict[str, Any]:
    """Return the parameters with one of `names`, at any nesting depth, keyed as `set_params` expects."""
    return {key: value for key, value in estimator.get_params().items() if key.rpartition("__")[2] in names}


def validate_refittable(estimator: Any) -> None:
    """Raise an InputError if `estimator` cannot be refitted on a subset of its training rows."""
    if any(isinstance(cv, list | tuple | PredefinedSplit) for cv in find_parameters(estimator, "cv").values()):
        raise InputError("cv holds fixed row indices, which do not apply to a subset. Pass a fold count or a splitter.")
    if isinstance(estimator, Pipeline):
        validate_refittable(estimator[-1])
    elif isinstance(estimator, FrozenEstimator):
        raise InputError("a FrozenEstimator cannot be refitted. Pass the estimator that it wraps.")
    elif any(getattr(estimator, name, None) == "precomputed" for name in ("kernel", "metric")):
        raise InputError('an estimator with kernel or metric "precomputed" cannot be refitted. Pass the raw features.')


def validate_training_data(features: Any, labels: Any, *, is_regression: bool) -> tuple[Any, Any]:
    """Return the features, made indexable but otherwise unchanged, and one finite label for each row."""
    if labels is None:
        raise InputError("fitting requires y to be passed, but the target y is None.")
    labels = column_or_1d(labels, warn=True)
    labels = check_array(labels, ensure_2d=False, dtype="numeric" if is_regression else None, input_name="y")
    if not is_regression:
        check_classification_targets(labels)
    features, labels = indexable(features, labels)
    return features, labels


def clone_with_seed(estimator: Any, seed: int) -> Any:
    """Return an unfitted clone in which every nested random seed is redrawn from `seed`."""
    rng = np.random.default_rng(seed)
    keys = sorted(find_parameters(estimator, "random_state", "random_seed"))
    return clone(estimator).set_params(**{key: int(rng.integers(2**31 - 1)) for key in keys})


def resolve_early_stopping(estimator: Any, row_count: int) -> Any:
    """Return a clone with each `early_stopping="auto"` replaced by its value for `row_count` training rows.

    Otherwise a refit on a subset would switch early stopping off, and be a different algorithm.
    """
    keys = [key for key, value in find_parameters(estimator, "early_stopping").items() if value == "auto"]
    return clone(estimator).set_params(**dict.fromkeys(keys, row_count > _AUTO_EARLY_STOPPING_ROW_COUNT))


def has_validation_split(estimator: Any) -> bool:
    """Return whether `fit` holds out rows, for cross-validation or early stopping, at any nesting depth.

    A duplicated row would leak between the two sides of such a split.
    """
    parameters = estimator.get_params()
    for key, value in find_parameters(estimator, "n_iter_no_change").items():
        # GradientBoostingClassifier and GradientBoostingRegressor have no early_stopping switch.
        if parameters.get(key.replace("n_iter_no_change", "early_stopping"), value):
            return True
    return bool(find_parameters(estimator, "cv"))


def assign_folds(group_codes: IntArray, class_codes: IntArray, fold_count: int, rng: np.random.Generator) -> IntArray:
    """Return each row's fold, stratified by class and group. A class with two rows is in every training set."""
    order = np.lexsort((rng.random(len(group_codes)), group_codes, class_codes))
    return np.argsort(order) % fold_count


def sample_missing_class_rows(rows: IntArray, pool: IntArray, labels: Any, rng: np.random.Generator) -> IntArray:
    """Draw one row index from `pool` for each of its classes that is absent from `rows`."""
    missing_classes = np.setdiff1d(labels[pool], labels[rows])
    return np.array([rng.choice(pool[labels[pool] == label]) for label in missing_classes], dtype=np.intp)


@contextmanager
def translate_unknown_category_error() -> Iterator[None]:
    """Re-raise an encoder's "unknown categories" error as an InputError that names subsampling as the cause."""
    try:
        yield
    except ValueError as error:
        if "unknown categories" not in str(error):
            raise
        raise InputError(
            f"{error}. Each clone is fitted on a subset of the rows, which may lack a rare category. "
            "Set the encoder's categories or handle_unknown parameter."
        ) from error
