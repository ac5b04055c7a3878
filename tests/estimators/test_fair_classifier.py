"""`FairClassifier` against fairlearn's metrics and scikit-learn's estimator interface."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from fairlearn import metrics
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

from evenhand import EvenhandWarning, InputError, audit
from evenhand.adapters import from_sklearn
from evenhand.estimators import FairClassifier
from tests.estimators.synthetic_data import SIDE_EFFECT_WARNINGS, compute_parity_gap, make_dataset, make_fair_classifier

pytestmark = pytest.mark.filterwarnings("error::evenhand.EvenhandWarning", f"ignore:{SIDE_EFFECT_WARNINGS}")


class FairClassifierWithDefaultGroups(FairClassifier):
    """scikit-learn's checks call `fit(X, y)`, so this supplies two alternating groups."""

    def fit(self, X, y):
        groups = None if y is None else np.arange(len(np.asarray(y))) % 2
        return super().fit(X, y, sensitive_features=groups)


GAP_METRICS = {
    "demographic_parity": metrics.demographic_parity_difference,
    "equal_opportunity": metrics.true_positive_rate_difference,
    "predictive_equality": metrics.false_positive_rate_difference,
    "equalized_odds": metrics.equalized_odds_difference,
    "average_odds": lambda *args, **kwargs: metrics.equalized_odds_difference(*args, **kwargs, agg="mean"),
}


@pytest.mark.parametrize("constraint", GAP_METRICS)
def test_constraint_is_met_and_matches_fairlearn_metric(constraint):
    X, y, groups = make_dataset()
    model = make_fair_classifier(constraint=constraint, tolerance=0.03).fit(X, y, sensitive_features=groups)
    before, after = (
        GAP_METRICS[constraint](y, fitted.predict(X), sensitive_features=groups)
        for fitted in (LogisticRegression().fit(X, y), model)
    )
    assert after <= 0.03 < 0.08 < before
    assert model.reached_["gap"] == pytest.approx(after)
    assert model.reached_["met"]
    assert model.reached_["accuracy"] == pytest.approx(model.score(X, y))
    # These two features have the same distribution in both groups, so any model of them has parity.
    neutral = np.column_stack([X[:, 0] - X[:, 1], X[:, 2]])
    assert model.score(X, y) > LogisticRegression().fit(neutral, y).score(neutral, y) - 0.005
    assert np.array_equal(model.predict(X), model.estimator_.predict_proba(X)[:, 1] > model.threshold_)


@pytest.mark.parametrize("estimator", [LogisticRegression(), HistGradientBoostingClassifier(max_iter=30, max_depth=3)])
def test_ratio_and_selection_rate_hold_on_test_rows(estimator):
    X, y, groups = make_dataset(8000)
    model = make_fair_classifier(estimator, ratio=0.8, favourable=0, select=0.4).fit(X, y, sensitive_features=groups)
    assert 0.8 <= model.reached_["ratio"] < 0.83
    test_features, _, groups = make_dataset(40_000, seed=1)
    approved = model.predict(test_features) == 0
    # Three standard errors, of the training rows and the test rows combined.
    assert approved.mean() == pytest.approx(0.6, abs=0.018)
    assert approved[groups == 1].mean() / approved[groups == 0].mean() == pytest.approx(0.81, abs=0.05)


def test_model_that_meets_the_constraint_is_unchanged():
    X, y, groups = make_dataset()
    model = make_fair_classifier(tolerance=0.9, threshold=0.3).fit(X, y, sensitive_features=groups)
    assert np.array_equal(model.predict(X), LogisticRegression().fit(X, y).predict_proba(X)[:, 1] > 0.3)


def test_threshold_sets_the_error_costs():
    X, y, groups = make_dataset()
    low, high = (make_fair_classifier(threshold=t).fit(X, y, sensitive_features=groups).predict(X) for t in (0.2, 0.7))
    assert max(compute_parity_gap(low, groups), compute_parity_gap(high, groups)) <= 0.02
    assert np.mean(low * (y - 0.2)) > np.mean(high * (y - 0.2))
    assert np.mean(low * (y - 0.7)) < np.mean(high * (y - 0.7))


@pytest.mark.parametrize("estimator", [LinearDiscriminantAnalysis(), LinearSVC()])
def test_estimators_without_weights_or_probabilities(estimator):
    X, y, groups = make_dataset()
    model = make_fair_classifier(estimator).fit(X, y, sensitive_features=groups)
    assert compute_parity_gap(model.predict(X), groups) <= 0.02
    assert model.score(X, y) > LogisticRegression().fit(X[:, 2:], y).score(X[:, 2:], y)


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_with_categories_string_labels_and_intersected_groups(library):
    X, y, groups = make_dataset()
    region = np.random.default_rng(1).choice(["north", "south"], len(y))
    frame = library.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "region": region})
    frame = frame.astype({"region": "category"}) if library is pd else frame.cast({"region": pl.Categorical})
    encoder = make_column_transformer((OneHotEncoder(), ["region"]), remainder="passthrough")
    model = make_fair_classifier(make_pipeline(encoder, LogisticRegression()), ratio=0.85, favourable="no")
    sensitive_features = library.DataFrame({"sex": groups, "region": region})
    model.fit(frame, library.Series(np.array(["no", "yes"])[y]), sensitive_features=sensitive_features)
    rates = pd.Series(model.predict(frame) == "no").groupby([groups, region]).mean()
    assert 0.85 <= rates.min() / rates.max() == pytest.approx(model.reached_["ratio"])
    assert list(model.feature_names_in_) == ["a", "b", "c", "region"]
    assert list(model.estimator_.classes_) == ["no", "yes"]


@pytest.mark.parametrize("routing", [False, True])
def test_pipelines_searches_and_cross_validation_pass_the_groups(routing):
    X, y, groups = make_dataset(2000)
    model = make_fair_classifier(make_pipeline(StandardScaler(), LogisticRegression()), tolerance=0.04)
    fit_params = {"sensitive_features" if routing else "fairclassifier__sensitive_features": groups}
    with config_context(enable_metadata_routing=routing):
        pipeline = make_pipeline(StandardScaler(), model)
        search = GridSearchCV(pipeline, {"fairclassifier__tolerance": [0.03, 0.05]}, cv=2, error_score="raise")
        assert compute_parity_gap(search.fit(X, y, **fit_params).predict(X), groups) <= 0.05
        folds = cross_validate(
            model, X, y, cv=2, params={"sensitive_features": groups}, return_estimator=True, return_indices=True
        )
    for fitted, rows in zip(folds["estimator"], folds["indices"]["train"], strict=True):
        assert compute_parity_gap(fitted.predict(X[rows]), groups[rows]) <= 0.04


@pytest.mark.parametrize("positive", [0, 1])
def test_audit_uses_the_decisions_of_predict(positive):
    X, y, groups = make_dataset(2000)
    model = make_pipeline(StandardScaler(), make_fair_classifier(select=0.2)).fit(
        X, y, fairclassifier__sensitive_features=groups
    )
    result = audit(from_sklearn(model, X, labels=y, groups={"g": groups}, positive=positive), by="g")
    rates = result.table("groups").filter(measure="selection_rate")["estimate"]
    for value in (0, 1):
        assert np.isclose(rates, np.mean(model.predict(X)[groups == value] == positive)).any()


def test_scikit_learn_estimator_checks_pass():
    # Some checks have random labels, on which the classifier is constant.
    with pytest.warns(EvenhandWarning):
        check_estimator(FairClassifierWithDefaultGroups(LogisticRegression(), tolerance=0.5), on_skip=None)


def test_random_state_is_reproducible_and_does_not_mutate_the_estimator():
    X, y, groups = make_dataset()
    model = make_fair_classifier(DecisionTreeClassifier(max_depth=6, splitter="random"), tolerance=0.1)
    first, second = (clone(model).fit(X, y, sensitive_features=groups) for _ in range(2))
    assert np.array_equal(first.decision_function(X), second.decision_function(X))
    assert first.estimator.random_state is None


def test_unmet_constraint_warns():
    X, y, groups = make_dataset(1001)
    with pytest.warns(EvenhandWarning, match="is not met") as caught:
        model = make_fair_classifier(tolerance=0, select=0.3).fit(X, y, sensitive_features=groups)
    assert f"a gap of {compute_parity_gap(model.predict(X), groups):.4f}" in str(caught[0].message)
    assert not model.reached_["met"]


def test_unmet_selection_rate_warns_when_scores_are_tied():
    X, y, groups = make_dataset()
    with pytest.warns(EvenhandWarning, match="select=0.1 is not met"):
        model = make_fair_classifier(tolerance=1, select=0.1).fit(X[:, 2:] > 0, y, sensitive_features=groups)
    assert not model.reached_["met"]


@pytest.mark.parametrize(
    ("options", "groups", "message"),
    [
        ({"constraint": "equal_coverage"}, None, "Use one of"),
        ({"tolerance": 0.1, "ratio": 0.8}, None, "tolerance=0.1, ratio=0.8"),
        ({"tolerance": "members"}, None, "finite number"),
        ({"threshold": 0.3, "select": 0.2}, None, "threshold=0.3, select=0.2"),
        ({"constraint": "average_odds", "ratio": 0.8}, None, "has no ratio"),
        ({"favourable": "yes"}, None, "one of the classes"),
        ({"estimator": LinearSVC(), "threshold": 0.3}, list("aabb"), "no predict_proba"),
        ({"estimator": LinearRegression()}, None, "regressor"),
        ({"estimator": FixedThresholdClassifier(LogisticRegression(), threshold=0.2)}, None, "FixedThreshold"),
        ({}, None, "sensitive_features is required"),
        ({}, ["a"] * 4, "one group"),
        ({}, "sex", 'got "sex"'),
        ({}, ["a", "b"], "has 2 rows"),
        ({}, ["a", "b", None, "a"], "missing in 1 row"),
        ({"constraint": "equal_opportunity"}, ["a", "b", "a", "b"], '"a" has no rows labelled "1"'),
    ],
)
def test_invalid_input_raises(options, groups, message):
    with pytest.raises(InputError, match=message):
        make_fair_classifier(**options).fit(np.eye(4), [0, 1, 0, 1], sensitive_features=groups)


def test_select_set_to_the_approval_rate_warns():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2_000, 1))
    defaulted = 1 * (features[:, 0] + rng.normal(0, 0.5, 2_000) > 0.6)
    model = FairClassifier(LogisticRegression(), ratio=0.8, favourable=0, select=0.72, random_state=0)
    with pytest.warns(EvenhandWarning, match="to 72.0%"):
        model.fit(features, defaulted, sensitive_features=rng.integers(2, size=2_000))


def test_gap_is_not_reversed():
    """A reversed gap would also meet the ratio, but would disadvantage the other group."""
    rng = np.random.default_rng(0)
    is_disadvantaged = rng.random(7_000) < 0.4
    features = rng.normal(size=(7_000, 3)) + np.outer(is_disadvantaged, [0, 1.5, 0.4])
    defaulted = 1 * (rng.logistic(size=7_000) < features @ [-1.5, 0.7, -0.6] - 1)
    boosting = HistGradientBoostingClassifier(max_iter=25, max_depth=3, random_state=0)
    model = FairClassifier(boosting, ratio=0.95, favourable=0, select=0.33, random_state=0)
    approved = 1 - model.fit(features, defaulted, sensitive_features=is_disadvantaged).predict(features)
    assert 0.95 <= approved[is_disadvantaged].mean() / approved[~is_disadvantaged].mean() <= 1
