"""Resampling must not put copies of a row on both sides of an estimator's validation split."""

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold, PredefinedSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from evenhand import InputError
from evenhand.adapters import from_sklearn
from evenhand.estimators import BootstrapClassifier, BootstrapRegressor, learning_curve

RNG = np.random.default_rng(0)
X = RNG.normal(size=(12_000, 3))
NOISE = RNG.normal(size=12_000)
SHUFFLED_FOLDS = KFold(3, shuffle=True, random_state=0)


class UnweightedMeanWithCV(RegressorMixin, BaseEstimator):
    def __init__(self, cv=3):
        self.cv = cv

    def fit(self, features, labels):
        self.mean_ = np.mean(labels)
        return self

    def predict(self, features):
        return np.full(len(features), self.mean_)


class EarlyStoppingProbe(RegressorMixin, BaseEstimator):
    """Predicts 1 if it would stop early, by the rule of histogram boosting, and otherwise 0."""

    def __init__(self, early_stopping="auto"):
        self.early_stopping = early_stopping

    def fit(self, features, labels):
        self.stops_early_ = len(labels) > 10_000 if self.early_stopping == "auto" else self.early_stopping
        return self

    def predict(self, features):
        return np.full(len(features), float(self.stops_early_))


@pytest.mark.parametrize(
    ("bootstrap", "boosting", "labels"),
    [
        (BootstrapClassifier, HistGradientBoostingClassifier(), NOISE > 0),
        (BootstrapRegressor, HistGradientBoostingRegressor(), NOISE),
    ],
)
def test_default_boosting_stops_early_on_noise(bootstrap, boosting, labels):
    model = bootstrap(make_pipeline(StandardScaler(), boosting), members=2, random_state=0).fit(X, labels)
    # No iteration can lower the true loss, so only leaked rows could keep boosting going towards max_iter=100.
    assert max(member[-1].n_iter_ for member in model.estimators_) < 50


@pytest.mark.parametrize(
    ("step", "parameter", "overfitting_value", "expected"),
    [
        (DecisionTreeRegressor(), "model__max_depth", None, 1),
        (KNeighborsRegressor(5), "model__weights", "distance", "uniform"),
        (DecisionTreeRegressor(), "model", KNeighborsRegressor(5, weights="distance"), KNeighborsRegressor(5)),
    ],
)
def test_search_does_not_choose_the_model_that_memorises_noise(step, parameter, overfitting_value, expected):
    search = GridSearchCV(Pipeline([("model", step)]), {parameter: [overfitting_value, expected]}, cv=SHUFFLED_FOLDS)
    model = BootstrapRegressor(search, members=3, random_state=0).fit(X[:1000], NOISE[:1000])
    assert [member.best_index_ for member in model.estimators_] == [1, 1, 1]


def test_half_samples_give_the_standard_error_of_a_mean():
    model = BootstrapRegressor(UnweightedMeanWithCV(), members=400, random_state=0).fit(X[:40], NOISE[:40])
    means = [member.mean_ for member in model.estimators_]
    assert np.std(means) == pytest.approx(NOISE[:40].std() / np.sqrt(40), rel=0.12)


def test_weights_that_need_repeated_rows_raise_with_a_validation_split():
    with pytest.raises(InputError, match="sample_weight"):
        BootstrapRegressor(UnweightedMeanWithCV()).fit(X[:40], NOISE[:40], np.arange(40))


def test_fixed_split_indices_raise():
    with pytest.raises(InputError, match="cv"):
        BootstrapRegressor(UnweightedMeanWithCV(PredefinedSplit([0, 1] * 20))).fit(X[:40], NOISE[:40])


def test_learning_curve_resolves_early_stopping_from_all_rows():
    table = learning_curve(EarlyStoppingProbe(), X, np.ones(12_000), groups={"g": NOISE > 0}, by="g")
    assert table["losses"].to_list() == [[0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_pipeline_gets_weights_under_metadata_routing(n_jobs):
    labels, weights = np.tile([0.0, 1], 500), np.tile([1, 3], 500)
    model = BootstrapRegressor(make_pipeline(StandardScaler(), LinearRegression()), random_state=0, n_jobs=n_jobs)
    with config_context(enable_metadata_routing=True):
        assert model.fit(np.zeros((1000, 1)), labels, weights).predict([[0]]) == pytest.approx(0.75, abs=0.02)


def test_forest_with_categorical_features_is_bootstrapped():
    frame = pd.DataFrame({"job": pd.Categorical(np.tile(list("abc"), 50)), "noise": NOISE[:150]})
    labels = frame["job"] == "b"
    forest = RandomForestClassifier(3, max_features=None, categorical_features=["job"])
    model = BootstrapClassifier(forest, members=2, random_state=0).fit(frame, labels)
    np.testing.assert_array_equal(from_sklearn(model, frame).scores[0].mean(axis=0), labels)
