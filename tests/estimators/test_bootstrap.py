"""`BootstrapClassifier` and `BootstrapRegressor`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import BayesianRidge, LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import evenhand as eh
from evenhand._data.predictions import unwrap_predictions
from evenhand.adapters import from_sklearn
from evenhand.estimators import BootstrapClassifier, BootstrapRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 2))
Y = np.where(X[:, 0] + RNG.normal(size=200) / 2 > 0, "yes", "no")


class UnweightedMean(DummyRegressor):
    def fit(self, features, labels):
        return super().fit(features, labels)


@pytest.mark.parametrize(
    # One check corrupts a single row, which at least one member must draw.
    "model",
    [
        BootstrapClassifier(LogisticRegression(), members=6, random_state=0),
        BootstrapRegressor(LinearRegression(), members=6, random_state=0),
    ],
)
def test_scikit_learn_estimator_checks_pass(model):
    # scikit-learn's bagging is also expected to fail these checks.
    reason = "a repeated row changes the draws, so it equals a weight only on average"
    expected_failures = {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}
    check_estimator(model, expected_failed_checks=expected_failures, on_skip=None)


@pytest.mark.parametrize("size", [1, 10])
def test_member_standard_deviation_equals_the_clustered_standard_error(size):
    values = np.random.default_rng(1).normal(size=40)
    labels, clusters = np.repeat(values, size), np.repeat([f"c{i}" for i in range(40)], size)
    model = BootstrapRegressor(DummyRegressor(), members=400, random_state=0)
    model.fit(labels[:, None], labels, clusters=clusters if size > 1 else None)
    assert from_sklearn(model, [[0]]).scores.std() == pytest.approx(values.std() / np.sqrt(40), rel=0.12)


@pytest.mark.parametrize("estimator", [DummyRegressor(), make_pipeline(DummyRegressor()), UnweightedMean()])
def test_sample_weight_applies_with_or_without_estimator_support(estimator):
    labels, weights = np.tile([0.0, 1, 1000], 200), np.tile([1, 3, 0], 200)
    model = BootstrapRegressor(estimator, members=20, random_state=0).fit(labels[:, None], labels, weights)
    assert model.predict([[0]]) == pytest.approx(0.75, abs=0.02)


def test_singleton_class_is_in_every_member():
    labels = np.array(["rare", *Y[1:]])
    model = BootstrapClassifier(LogisticRegression(), random_state=0).fit(X, labels)
    assert {tuple(member.classes_) for member in model.estimators_} == {("no", "rare", "yes")}
    assert from_sklearn(model, X).scores.shape == (1, 10, 200, 3)


def test_seeds_differ_between_members_and_repeat_between_fits():
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(random_state=7))
    serial, parallel = (
        BootstrapClassifier(pipeline, members=4, random_state=0, n_jobs=jobs).fit(X, Y) for jobs in (1, 2)
    )
    assert len({member[-1].random_state for member in serial.estimators_}) == 4
    assert pipeline[-1].random_state == 7
    np.testing.assert_array_equal(serial.predict_proba(X), parallel.predict_proba(X))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_keep_their_categories_in_a_search_and_cross_validation(library):
    columns = {"noise": X[:, 1], "answer": Y}
    frame = pl.DataFrame(columns).cast({"answer": pl.Categorical})
    if library == "pandas":
        frame = pd.DataFrame(columns, index=np.arange(200)[::-1]).astype({"answer": "category"})
    model = BootstrapClassifier(HistGradientBoostingClassifier(max_iter=3), members=2, random_state=0)
    search = GridSearchCV(model, {"estimator__max_depth": [1, 2]}, cv=2).fit(frame, Y)
    assert search.best_estimator_.estimators_[0].is_categorical_.tolist() == [False, True]
    assert search.feature_names_in_.tolist() == ["noise", "answer"]
    assert from_sklearn(search, frame, labels=Y, positive="yes").members == 2
    encoded = make_pipeline(make_column_transformer((OneHotEncoder(), ["answer"])), LogisticRegression())
    assert cross_val_score(BootstrapClassifier(encoded, members=2), frame, Y, cv=2).tolist() == [1, 1]


@pytest.mark.parametrize("estimator", [LogisticRegression(), RidgeClassifier()])
def test_the_audited_members_are_bagged_and_average_to_the_model(estimator):
    model = make_pipeline(StandardScaler(), BootstrapClassifier(estimator, members=5, random_state=0)).fit(X * 9, Y)
    predictions = from_sklearn(model, X * 9, labels=Y, positive="yes")
    assert (predictions.members, unwrap_predictions(predictions).ensemble.member_kind) == (5, "bagged")
    np.testing.assert_allclose(predictions.scores[0].mean(axis=0), model.predict_proba(X * 9)[:, 1], atol=1e-6)


def test_regressor_members_keep_their_predictive_variances():
    model = BootstrapRegressor(BayesianRidge(), members=3, random_state=0).fit(X[:, :1], X[:, 1])
    ensemble = unwrap_predictions(from_sklearn(model, X[:, :1])).ensemble
    standard_deviations = [member.predict(X[:, :1], return_std=True)[1] for member in model.estimators_]
    assert ensemble.member_kind == "bagged"
    np.testing.assert_allclose(ensemble.variances[0], np.square(standard_deviations), rtol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (LinearRegression(), {}, "Use BootstrapRegressor"),
        (FrozenEstimator(LogisticRegression().fit(X, Y)), {}, "FrozenEstimator"),
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.2), {}, "around the BootstrapClassifier"),
        (LogisticRegression(), {"clusters": [1] * 200}, "one value"),
        (LogisticRegression(), {"sample_weight": X[:, 0]}, "negative"),
    ],
)
def test_invalid_input_raises(estimator, options, message):
    with pytest.raises(eh.InputError, match=message):
        BootstrapClassifier(estimator).fit(X, Y, **options)


def test_unknown_category_error_names_handle_unknown():
    features = np.array(["rare", *Y[1:]])[:, None]
    model = BootstrapClassifier(make_pipeline(OneHotEncoder(), LogisticRegression()), members=20, random_state=0)
    with pytest.raises(eh.InputError, match="handle_unknown"):
        model.fit(features, Y).predict(features)
