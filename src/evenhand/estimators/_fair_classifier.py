"""`FairClassifier`: in-processing that refits any classifier to meet a fairness constraint."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, is_regressor
from sklearn.utils import check_random_state, get_tags
from sklearn.utils.validation import check_is_fitted

from evenhand._data.columns import as_frame, as_series, check_indexes
from evenhand._data.groups import factorise, get_display_names, intersect_factors
from evenhand._mitigation.constraints import CONSTRAINTS
from evenhand._mitigation.requirements import Requirements, build_requirements
from evenhand._mitigation.side_effects import describe_error_increases, describe_group_losses, is_large_change
from evenhand._schema.policy import ConstraintName, GroupOutcome
from evenhand._utils.arrays import FloatArray, IntArray, to_json_numbers
from evenhand._utils.exceptions import EvenhandWarning, InputError, check_choice, check_number, format_list, quote_value
from evenhand._utils.text import format_group_name, pluralize
from evenhand.adapters._sklearn_wrappers import find_threshold_wrapper
from evenhand.estimators._constrained_search import Candidate, ConstrainedSearch, predict_scores
from evenhand.estimators._multipliers import Cells
from evenhand.estimators._refitting import find_parameters, resolve_early_stopping, take_rows, validate_training_data
from evenhand.estimators._sample_weights import validate_sample_weight

_MAX_GROUPS = 50


class FairClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """Refit a classifier with sample weights, so that its decisions meet a fairness constraint.

    The result is one clone and a threshold: prediction is deterministic, and does not use the group. The constraint is
    evaluated on the training rows, out-of-fold if the estimator overfits, and `fit` warns if it is not met. There is
    no guarantee for new rows; test those with `audit` and `compare`.

    Args:
        estimator: A binary classifier, pipeline or search. Its `class_weight` or `scale_pos_weight` sets the costs of
            the two errors. If it takes no sample weights, rows are resampled.
        constraint: demographic_parity, equal_opportunity, predictive_equality, equalized_odds or average_odds.
        tolerance: The largest difference allowed between groups. Default 0.02, unless `ratio` is given.
        ratio: The smallest ratio allowed between groups, instead of `tolerance`.
        favourable: The class that benefits the person. `ratio` then applies to the rates of that decision.
        threshold: The probability above which the unconstrained model selects a row, which also sets the costs of the
            two errors. Default 0.5.
        select: The proportion of all rows to give the positive decision (the second of `classes_`), instead of
            `threshold`.
        random_state: Seeds the search, and each `random_state` that the estimator leaves unset.

    Attributes:
        estimator_: The fitted clone. Its scores rank the rows, and are not calibrated probabilities.
        threshold_: `predict` is positive where the clone's score is above this. The score is the second column of
            its `predict_proba`, or else its `decision_function`.
        reached_: The `gap`, `ratio` (None for average odds), `selection_rate` and `accuracy` on the training rows;
            whether the constraint and `select` are `met`; and whether these figures are `out_of_fold`.

    Example:
        >>> import numpy as np
        >>> from sklearn.linear_model import LogisticRegression
        >>> from evenhand.estimators import FairClassifier
        >>> rng = np.random.default_rng(0)
        >>> sex = rng.integers(2, size=2000)
        >>> X = rng.normal(size=(2000, 2)) + np.outer(sex, [1, 0])
        >>> y = X.sum(axis=1) + rng.normal(size=2000) > 0.5
        >>> fairer = FairClassifier(LogisticRegression(), tolerance=0.05, random_state=0)
        >>> fairer.fit(X, y, sensitive_features=sex).reached_["gap"] <= 0.05
        True
    """

    # Under metadata routing, this requests the groups without a call to `set_fit_request`.
    __metadata_request__fit: ClassVar = {"sensitive_features": True}

    def __init__(
        self,
        estimator: Any,
        *,
        constraint: ConstraintName = "demographic_parity",
        tolerance: float | None = None,
        ratio: float | None = None,
        favourable: Any = None,
        threshold: float | None = None,
        select: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.constraint = constraint
        self.tolerance = tolerance
        self.ratio = ratio
        self.favourable = favourable
        self.threshold = threshold
        self.select = select
        self.random_state = random_state

    def fit(self, X: Any, y: Any, *, sensitive_features: Any = None, sample_weight: Any = None) -> Self:
        """Fit a clone of the estimator under the constraint.

        Args:
            X: The features, which are passed to the estimator with their columns and dtypes.
            y: The labels, of two classes.
            sensitive_features: Required. Each row's group: a column, or a table whose columns are intersected.
            sample_weight: Row weights, which apply to the loss, the constraint, `select` and `reached_`.

        Returns:
            The fitted classifier.

        Raises:
            InputError: A parameter is invalid, there are fewer than two groups, or a group lacks a label that the
                constraint needs.
        """
        self._validate_estimator()
        check_indexes({"X": X, "y": y, "sensitive_features": sensitive_features, "sample_weight": sample_weight})
        features, y = validate_training_data(X, y, is_regression=False)
        weights = np.ones(len(y)) if sample_weight is None else validate_sample_weight(sample_weight, len(y))
        rows = np.flatnonzero(weights)
        classes, labels = _encode_labels(y[rows])
        requirements, threshold = self._build_requirements(classes), self._resolve_threshold()
        groups, group_names = _encode_groups(_build_group_frame(sensitive_features, len(y))[rows])
        cells = Cells(groups, labels, weights[rows], len(group_names))
        self._validate_cells(cells, group_names, classes)
        if len(rows) < len(y):
            features = take_rows(features, rows)

        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        estimator = self._prepare_estimator(len(rows), rng)
        search = ConstrainedSearch(estimator, features, classes, cells, requirements, threshold, rng)
        if self.threshold is not None and not hasattr(search.baseline.model, "predict_proba"):
            raise InputError("threshold is a probability, and the estimator has no predict_proba. Use select instead.")
        best = search.find_best_candidate()
        self.classes_, self.estimator_, self.threshold_ = classes, best.model, best.threshold
        self.reached_ = self._summarize_candidate(best, cells, requirements)
        messages = list(self._describe_unmet_requirements(best, len(rows), requirements))
        self.reached_ |= {"met": not messages, "out_of_fold": search.is_out_of_fold}
        messages += self._describe_side_effects(search, best, cells, group_names, requirements)
        for message in messages:
            warnings.warn(message, EvenhandWarning, stacklevel=2)
        return self

    def decision_function(self, X: Any) -> FloatArray:
        """Return the clone's score minus `threshold_` for each row of `X`. A value above 0 is a positive decision."""
        check_is_fitted(self)
        return predict_scores(self.estimator_, X) - self.threshold_

    def predict(self, X: Any) -> Any:
        """Return the decision for each row of `X`, as one of `classes_`."""
        is_positive = self.decision_function(X) > 0
        return self.classes_[is_positive.astype(int)]

    @property
    def n_features_in_(self) -> int:
        """The number of features that the clone was fitted on."""
        return int(self.estimator_.n_features_in_)

    @property
    def feature_names_in_(self) -> Any:
        """The feature names, if `X` had any."""
        return self.estimator_.feature_names_in_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    def _validate_estimator(self) -> None:
        if is_regressor(self.estimator):
            raise InputError(f"estimator must be a classifier; got the regressor {type(self.estimator).__name__}.")
        if (wrapper := find_threshold_wrapper(self.estimator)) is not None:
            raise InputError(
                f"the threshold of a {type(wrapper).__name__} would be ignored. Pass the classifier that it wraps as "
                "estimator, and set threshold or select."
            )

    def _build_requirements(self, classes: Any) -> Requirements:
        check_choice("constraint", self.constraint, CONSTRAINTS)
        if self.tolerance is not None and self.ratio is not None:
            raise InputError(
                f"tolerance and ratio are mutually exclusive; got tolerance={self.tolerance}, ratio={self.ratio}."
            )
        tolerance = 0.02 if self.tolerance is None and self.ratio is None else self.tolerance
        if tolerance is not None:
            check_number("tolerance", tolerance, 0, 1, closed=True)
        if self.favourable is not None and self.favourable not in classes.tolist():
            raise InputError(f"favourable must be one of the classes {classes.tolist()}; got {self.favourable!r}.")
        favourable = None if self.favourable is None else classes.tolist().index(self.favourable)
        return build_requirements(self.constraint, tolerance, self.ratio, None, self.select, favourable)

    def _resolve_threshold(self) -> float:
        if self.threshold is None:
            return 0.5
        if self.select is not None:
            raise InputError(
                f"threshold and select are mutually exclusive; got threshold={self.threshold}, select={self.select}."
            )
        return check_number("threshold", self.threshold, 0, 1)

    def _validate_cells(self, cells: Cells, group_names: list[str], classes: Any) -> None:
        is_label_required = CONSTRAINTS[self.constraint].quantities[:, :2].any(axis=0)
        for group, label in np.argwhere((cells.proportions == 0) & is_label_required):
            raise InputError(
                f"the group {quote_value(group_names[group])} has no rows labelled {quote_value(classes[label])}, "
                f"which {self.constraint} needs. Merge it with another group, or use another constraint."
            )
        for label in np.flatnonzero(np.bincount(cells.labels) < 2):
            raise InputError(f"y has only one row of the class {quote_value(classes[label])}; at least 2 are required.")

    def _prepare_estimator(self, row_count: int, rng: np.random.Generator) -> Any:
        """Return a clone with fixed seeds and early stopping, so that its refits differ only in their weights."""
        estimator = resolve_early_stopping(self.estimator, row_count)
        unset_seeds = [key for key, seed in find_parameters(estimator, "random_state").items() if seed is None]
        return estimator.set_params(**{key: int(rng.integers(2**31)) for key in unset_seeds})

    def _summarize_candidate(self, candidate: Candidate, cells: Cells, requirements: Requirements) -> dict[str, Any]:
        rates = cells.compute_rates(candidate.selected)
        ratio = float(requirements.constraint.compute_ratio(rates))
        false_positives, true_positives = candidate.selected.sum(axis=0)
        return {
            "gap": float(requirements.constraint.compute_gap(rates)),
            "ratio": None if self.constraint == "average_odds" or np.isnan(ratio) else ratio,
            "selection_rate": float(candidate.selected.sum()),
            "accuracy": float(true_positives + cells.proportions[:, 0].sum() - false_positives),
        }

    def _describe_unmet_requirements(
        self, candidate: Candidate, row_count: int, requirements: Requirements
    ) -> Iterator[str]:
        if candidate.violation > 0:
            shortfall = f"a gap of {self.reached_['gap']:.4f}, above tolerance={requirements.tolerance:g}"
            if requirements.ratio < 1:
                shortfall = f"a ratio of {self.reached_['ratio']:.4f}, below ratio={requirements.ratio:g}"
            yield (
                f"{self.constraint} is not met: the best refit has {shortfall}. "
                "Relax the limit, merge small groups, or use another estimator."
            )
        rate = self.reached_["selection_rate"]
        if requirements.select is not None and abs(rate - requirements.select) > max(0.01, 1 / row_count):
            yield f"select={requirements.select:g} is not met: the selection rate is {rate:.3f}, as scores are tied."

    def _describe_side_effects(
        self,
        search: ConstrainedSearch,
        candidate: Candidate,
        cells: Cells,
        group_names: list[str],
        requirements: Requirements,
    ) -> Iterator[str]:
        """Compare the decisions with the unconstrained model's, by the checks that `mitigate` applies to a policy."""
        before, after = search.unconstrained_selected, candidate.selected
        if round(after.sum(), 12) in (0, 1):
            yield "the fitted classifier is constant: it gives every training row the same decision."
        if is_large_change(before.sum(), after.sum()):
            yield (
                f"the selection rate (of the class {quote_value(self.classes_[1])}) changes from {before.sum():.1%} to "
                f"{after.sum():.1%}. To keep it, pass select={before.sum():.4f}."
            )
        rates_before, rates_after = (cells.compute_rates(selected).clip(0, 1) for selected in (before, after))
        outcomes = [
            GroupOutcome(group=[name], before=to_json_numbers(old_rates), after=to_json_numbers(new_rates))
            for name, old_rates, new_rates in zip(group_names, rates_before, rates_after, strict=True)
        ]
        if losses := describe_group_losses(self.constraint, outcomes, requirements.favourable):
            yield f"the gap is closed at a group's expense: {losses}."
        if errors := describe_error_increases(self.constraint, outcomes, requirements.favourable):
            yield f"some errors become more common: {errors}."
        if search.is_gap_reversed(candidate):
            yield "the gap is reversed: the group that had the lowest rate is now above the one that had the highest."


def _encode_labels(y: Any) -> tuple[Any, IntArray]:
    """Return the two classes, and each row's index into them."""
    classes, labels = np.unique(y, return_inverse=True)
    if len(classes) != 2:
        raise InputError(
            f"Only binary classification is supported. y has {pluralize(len(classes), 'class')} "
            f"({format_list(classes)})."
        )
    return classes, labels


def _build_group_frame(sensitive_features: Any, row_count: int) -> pl.DataFrame:
    name = "sensitive_features"
    if sensitive_features is None:
        raise InputError(f"{name} is required. Pass each row's group, as in fit(X, y, {name}=groups).")
    if isinstance(sensitive_features, Mapping) or hasattr(sensitive_features, "columns"):
        frame = as_frame(name, sensitive_features)
    elif np.ndim(sensitive_features) == 2:
        columns = np.asarray(sensitive_features).T
        frame = as_frame(name, {f"{name}[{index}]": column for index, column in enumerate(columns)})
    elif np.ndim(sensitive_features) == 1:
        frame = pl.DataFrame(as_series(name, sensitive_features))
    else:
        raise InputError(
            f"{name} must be a column or a table, with one group per row; got {quote_value(sensitive_features)}."
        )
    if frame.height != row_count:
        raise InputError(f"{name} has {pluralize(frame.height, 'row')}, but y has {row_count:,}.")
    return frame


def _encode_groups(frame: pl.DataFrame) -> tuple[IntArray, list[str]]:
    """Return each row's group code in the intersection of the columns of `frame`, and the group names."""
    advice = "Merge small groups, bin numeric columns, or pass fewer columns."
    factors = {column.name: factorise(column, _MAX_GROUPS, advice) for column in frame}
    codes, groups = intersect_factors(factors, frame.height)
    if len(groups) > _MAX_GROUPS:
        raise InputError(f"sensitive_features has {len(groups):,} groups; the limit is {_MAX_GROUPS}. {advice}")
    is_group_missing = np.array([None in group for group in groups])
    if missing_count := int(is_group_missing[codes].sum()):
        raise InputError(f"sensitive_features is missing in {pluralize(missing_count, 'row')}. Drop or fill them.")
    if len(groups) < 2:
        raise InputError("sensitive_features has one group; a fairness constraint needs at least 2.")
    names = get_display_names(groups, [factor.spelling_counts for factor in factors.values()])
    return codes, [format_group_name(name) for name in names]
