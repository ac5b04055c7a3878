"""Bootstrap ensembles: clones of any estimator, each fitted on resampled rows."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, RegressorMixin, is_classifier
from sklearn.utils import check_consistent_length, check_random_state, get_tags
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted

from evenhand._data.columns import as_series, check_indexes
from evenhand._data.values import as_ids
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import InputError, check_count
from evenhand._utils.progress import track_progress
from evenhand.adapters._sklearn_regressors import is_regressor
from evenhand.adapters._sklearn_wrappers import find_threshold_wrapper
from evenhand.estimators._refitting import (
    clone_with_seed,
    has_validation_split,
    resolve_early_stopping,
    sample_missing_class_rows,
    take_rows,
    translate_unknown_category_error,
    validate_refittable,
    validate_training_data,
)
from evenhand.estimators._sample_weights import fit_with_weights, get_weight_parameter, validate_sample_weight


class _Bootstrap(MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    # `from_sklearn` detects a bootstrap ensemble by this attribute.
    _refits_on_resamples = True

    def __init__(
        self, estimator: Any, *, members: int = 10, random_state: Any = None, n_jobs: int | None = None
    ) -> None:
        self.estimator = estimator
        self.members = members
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, clusters: Any = None) -> Self:
        """Fit each member on a bootstrap resample of the rows or clusters.

        Args:
            X: The features, which are passed to the estimator with their columns and dtypes.
            y: The labels.
            sample_weight: Row weights. If the estimator takes none, each member's rows are repeated in proportion to
                them. Rows of weight 0 are excluded.
            clusters: Each row's cluster id, such as a patient id. A cluster's rows are drawn together.

        Returns:
            The fitted ensemble.
        """
        member_count, is_regression = check_count("members", self.members), not is_classifier(self)
        self._validate_estimator(is_regression)
        check_indexes({"X": X, "y": y, "sample_weight": sample_weight, "clusters": clusters})
        features, labels = validate_training_data(X, y, is_regression=is_regression)
        row_count = len(labels)
        weights = np.ones(row_count) if sample_weight is None else validate_sample_weight(sample_weight, row_count)
        eligible_rows = np.flatnonzero(weights)
        cluster_codes = np.arange(row_count) if clusters is None else _encode_clusters(clusters, labels, eligible_rows)
        estimator = resolve_early_stopping(self.estimator, len(eligible_rows))
        accepts_weights = get_weight_parameter(estimator) is not None
        # Duplicated rows would leak into the estimator's validation split, and counts cannot be passed as weights.
        use_half_sample = not accepts_weights and has_validation_split(estimator)
        has_unequal_weights = np.ptp(weights[eligible_rows]) > 0
        if use_half_sample and has_unequal_weights:
            raise InputError(
                f"{type(estimator).__name__} does not accept sample_weight, and repeated rows would leak into its "
                "validation split. Omit sample_weight, or use an estimator that accepts it."
            )

        def fit_member(seed: int) -> Any:
            rng = np.random.default_rng(seed)
            rows = _resample_clusters(eligible_rows, cluster_codes, rng, use_half_sample=use_half_sample)
            if has_unequal_weights and not accepts_weights:
                rows = _resample_by_weight(rows, weights[rows], rng)
            if not is_regression:
                added_clusters = cluster_codes[sample_missing_class_rows(rows, eligible_rows, labels, rng)]
                rows = np.append(rows, eligible_rows[np.isin(cluster_codes[eligible_rows], added_clusters)])
            member = clone_with_seed(estimator, int(rng.integers(2**31)))
            if accepts_weights:
                rows, counts = np.unique(rows, return_counts=True)
                return fit_with_weights(member, take_rows(features, rows), labels[rows], counts * weights[rows])
            member.fit(take_rows(features, rows), labels[rows])
            return member

        seeds = check_random_state(self.random_state).randint(2**31 - 1, size=member_count)
        members = Parallel(self.n_jobs, prefer="threads", return_as="generator")(map(delayed(fit_member), seeds))
        self.estimators_ = list(track_progress(members, "Fitting members", member_count))
        if not is_regression:
            self.classes_ = np.unique(labels[eligible_rows])
        return self

    def _validate_estimator(self, is_regression: bool) -> None:
        validate_refittable(self.estimator)
        name = type(self.estimator).__name__
        if is_regression and is_classifier(self.estimator):
            raise InputError(f"estimator is a classifier ({name}). Use BootstrapClassifier.")
        if not is_regression and is_regressor(self.estimator):
            raise InputError(f"estimator is a regressor ({name}). Use BootstrapRegressor.")
        if (wrapper := find_threshold_wrapper(self.estimator)) is not None:
            raise InputError(
                "the ensemble thresholds its mean probability, and would ignore each member's threshold. "
                f"Put the {type(wrapper).__name__} around the BootstrapClassifier."
            )

    @property
    def n_features_in_(self) -> int:
        """The number of features that the members were fitted on."""
        return int(self.estimators_[0].n_features_in_)

    @property
    def feature_names_in_(self) -> Any:
        """The feature names, if `X` had any."""
        return self.estimators_[0].feature_names_in_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        with suppress(AttributeError):
            tags.input_tags = replace(get_tags(self.estimator).input_tags)
        return tags


class BootstrapClassifier(ClassifierMixin, _Bootstrap):  # type: ignore[misc]
    """An ensemble of clones of any classifier, each fitted on resampled rows, for `from_sklearn` to audit.

    A resample that lacks a class is given one row, or cluster, that has it.

    Args:
        estimator: A classifier or a pipeline. If it has no `predict_proba`, the members vote.
        members: The number of clones.
        random_state: Seeds the resamples, and gives each clone distinct seeds.
        n_jobs: The number of threads that fit members in parallel.

    Attributes:
        estimators_: The fitted members.
        classes_: The labels, in the order of `predict_proba`.

    Example:
        >>> from evenhand.estimators import BootstrapClassifier
        >>> from sklearn.linear_model import LogisticRegression
        >>> ensemble = BootstrapClassifier(LogisticRegression(), members=5, random_state=0)
        >>> ensemble.fit([[0], [1], [2], [3]] * 25, [0, 0, 1, 1] * 25).predict([[0], [3]]).tolist()
        [0, 1]
    """

    def predict_proba(self, X: Any) -> FloatArray:
        """Return the members' mean class probabilities for the features `X`, of shape (n_rows, n_classes)."""
        return np.asarray(np.mean(self._predict_member_probabilities(X), axis=0))

    def predict(self, X: Any) -> Any:
        """Return the class with the highest mean probability for each row of `X`."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _predict_member_probabilities(self, features: Any) -> list[FloatArray]:
        """Return each member's class probabilities. `from_sklearn` calls this too."""
        check_is_fitted(self)
        with translate_unknown_category_error():
            return [self._predict_member(member, features) for member in self.estimators_]

    def _predict_member(self, member: Any, features: Any) -> FloatArray:
        """Return a member's class probabilities, or its one-hot votes if it has no `predict_proba`."""
        if hasattr(member, "predict_proba"):
            return np.asarray(member.predict_proba(features))
        return np.asarray(np.reshape(member.predict(features), (-1, 1)) == self.classes_, dtype=np.float64)


class BootstrapRegressor(RegressorMixin, _Bootstrap):  # type: ignore[misc]
    """An ensemble of clones of any regressor, each fitted on resampled rows, for `from_sklearn` to audit.

    Args:
        estimator: A regressor or a pipeline.
        members: The number of clones.
        random_state: Seeds the resamples, and gives each clone distinct seeds.
        n_jobs: The number of threads that fit members in parallel.

    Attributes:
        estimators_: The fitted members.

    Example:
        >>> from evenhand.estimators import BootstrapRegressor
        >>> from sklearn.linear_model import LinearRegression
        >>> ensemble = BootstrapRegressor(LinearRegression(), members=5, random_state=0)
        >>> ensemble.fit([[0], [1], [2], [3]] * 25, [0, 2, 4, 6] * 25).predict([[5]]).round(6).tolist()
        [10.0]
    """

    def predict(self, X: Any) -> FloatArray:
        """Return the members' mean prediction for each row of `X`."""
        check_is_fitted(self)
        with translate_unknown_category_error():
            return np.asarray(np.mean([member.predict(X) for member in self.estimators_], axis=0))


def _encode_clusters(clusters: Any, labels: Any, eligible_rows: IntArray) -> IntArray:
    codes = as_ids(as_series("clusters", clusters), "clusters").rank("dense").to_numpy()
    check_consistent_length(labels, codes)
    if len(np.unique(codes[eligible_rows])) < 2:
        raise InputError("clusters has one value, so every member would get the same rows. Omit clusters.")
    return codes


def _resample_clusters(
    eligible_rows: IntArray, cluster_codes: IntArray, rng: np.random.Generator, *, use_half_sample: bool
) -> IntArray:
    """Return the row indices in `eligible_rows`, each repeated as often as its cluster is drawn.

    The bootstrap draws n of n clusters with replacement. A half-sample draws n / 2 without replacement, which gives a
    mean the same variance and repeats no row.
    """
    distinct_clusters, codes = np.unique(cluster_codes[eligible_rows], return_inverse=True)
    cluster_count = len(distinct_clusters)
    if use_half_sample:
        draws = rng.choice(cluster_count, (cluster_count + 1) // 2, replace=False)
    else:
        draws = rng.integers(cluster_count, size=cluster_count)
    return np.repeat(eligible_rows, np.bincount(draws, minlength=cluster_count)[codes])


def _resample_by_weight(rows: IntArray, weights: FloatArray, rng: np.random.Generator) -> IntArray:
    """Repeat `rows` in proportion to `weights`, by systematic resampling, which adds little variance."""
    cumulative_weights = np.cumsum(weights)
    points = (np.arange(len(rows)) + rng.random()) / len(rows) * cumulative_weights[-1]
    return rows[np.searchsorted(cumulative_weights, points)]
