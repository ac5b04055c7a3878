"""`FairClassifier` with class costs, sample weights, meta-estimators and estimators that overfit."""

import numpy as np
import pytest
from fairlearn import metrics
from lightgbm import LGBMClassifier
from scipy.special import expit
from sklearn import config_context
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from evenhand import EvenhandWarning
from tests.estimators.synthetic_data import SIDE_EFFECT_WARNINGS, compute_parity_gap, make_dataset, make_fair_classifier

pytestmark = pytest.mark.filterwarnings("error::evenhand.EvenhandWarning", f"ignore:{SIDE_EFFECT_WARNINGS}")

BALANCED = LogisticRegression(class_weight="balanced")
SMALL_TREES = {"max_depth": 2, "n_estimators": 20, "learning_rate": 0.3, "n_jobs": 1}


@pytest.mark.parametrize(
    "estimator",
    [
        BALANCED,
        make_pipeline(StandardScaler(), LogisticRegression(class_weight={0: 1, 1: 28})),
        LinearSVC(class_weight="balanced"),
        GaussianNB(priors=[0.5, 0.5]),
        GridSearchCV(LogisticRegression(), {"class_weight": [None, "balanced"]}, scoring="recall", cv=2),
        VotingClassifier([("a", BALANCED), ("b", BALANCED)], voting="soft"),
        LGBMClassifier(is_unbalance=True, verbose=-1, **SMALL_TREES),
        XGBClassifier(scale_pos_weight=28, **SMALL_TREES),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_class_costs_are_preserved_on_a_rare_outcome(estimator):
    X, y, groups = make_dataset(8000, coefficients=(1, 0, 3), intercept=-7)
    assert compute_parity_gap(clone(estimator).fit(X, y).predict(X), groups) > 0.02
    model = make_fair_classifier(estimator).fit(X, y, sensitive_features=groups)
    decisions = model.predict(X)
    assert model.reached_["met"]
    assert decisions[y == 1].mean() > 0.9
    assert decisions.mean() < 0.25


def test_class_weight_is_keyed_by_the_labels():
    X, y, groups = make_dataset(8000, coefficients=(1, 0, 3), intercept=-7)
    model = make_fair_classifier(LogisticRegression(class_weight={1: 28}))
    # The rare outcome is the first class, 1, and not the class at index 1.
    decisions = model.fit(X, 2 - y, sensitive_features=groups).predict(X) == 1
    assert decisions[y == 1].mean() > 0.9
    assert decisions.mean() < 0.25


@pytest.mark.parametrize("linear", [LogisticRegression(), make_pipeline(StandardScaler(), LogisticRegression())])
def test_stacking_is_about_as_accurate_as_its_best_component(linear):
    X, y, groups = make_dataset()
    stack = StackingClassifier([("linear", linear), ("tree", DecisionTreeClassifier(max_depth=4))], cv=3)
    model = make_fair_classifier(stack, threshold=0.5).fit(X, y, sensitive_features=groups)
    component = make_fair_classifier(linear).fit(X, y, sensitive_features=groups)
    assert compute_parity_gap(model.predict(X), groups) <= 0.02
    assert model.score(X, y) == pytest.approx(component.score(X, y), abs=0.02)


@pytest.mark.parametrize(
    "estimator", [RandomForestClassifier(15), HistGradientBoostingClassifier(max_iter=12, learning_rate=0.9)]
)
def test_overfitting_estimator_reports_its_held_out_performance(estimator):
    X, y, groups = make_dataset(3000)
    model = make_fair_classifier(estimator, tolerance=0.05).fit(X, y, sensitive_features=groups)
    test_features, test_labels, test_groups = make_dataset(20_000, seed=1)
    assert model.reached_["out_of_fold"]
    # About 2.5 standard errors of the estimates from 3,000 rows.
    test_gap = compute_parity_gap(model.predict(test_features), test_groups)
    assert model.reached_["gap"] == pytest.approx(test_gap, abs=0.045)
    assert model.reached_["accuracy"] == pytest.approx(model.score(test_features, test_labels), abs=0.025)


def test_perfect_training_accuracy_does_not_meet_equalized_odds():
    X, y, groups = make_dataset()
    model = make_fair_classifier(DecisionTreeClassifier(), constraint="equalized_odds", tolerance=1)
    # In-sample, both figures would be perfect.
    assert model.fit(X, y, sensitive_features=groups).reached_["gap"] > 0.05
    assert model.reached_["accuracy"] < 0.8


def test_lower_selection_for_every_group_warns():
    rng = np.random.default_rng(0)
    groups = rng.integers(2, size=6000)
    X = rng.normal(size=(6000, 2)) + np.outer(groups, [0, 1])
    y = (rng.random(6000) < expit(X @ [2, 1] - 4.5)).astype(int)
    with pytest.warns(EvenhandWarning) as caught:
        model = make_fair_classifier(ratio=0.8).fit(X, y, sensitive_features=groups)
    before = LogisticRegression().fit(X, y).predict(X).mean()
    assert model.predict(X).mean() < before / 2
    messages = " ".join(str(warning.message) for warning in caught)
    assert f"select={before:.4f}" in messages
    assert "true positive rate" in messages


@pytest.mark.parametrize("estimator", [make_pipeline(LogisticRegression()), LinearDiscriminantAnalysis()])
@pytest.mark.parametrize("select", [None, 0.3])
def test_sample_weight_applies_to_the_constraint_and_the_reported_figures(estimator, select):
    X, y, groups = make_dataset()
    weights = np.where((X[:, 2] > 0) == groups, 3.0, 1.0) * (np.arange(len(y)) % 10 > 0)
    with config_context(enable_metadata_routing=True):
        model = make_fair_classifier(estimator, tolerance=0.05, select=select)
        decisions = model.fit(X, y, sensitive_features=groups, sample_weight=weights).predict(X)
    gap = metrics.demographic_parity_difference(y, decisions, sensitive_features=groups, sample_weight=weights)
    assert gap <= 0.05
    assert model.reached_["gap"] == pytest.approx(gap)
    assert model.reached_["accuracy"] == pytest.approx(accuracy_score(y, decisions, sample_weight=weights))
    assert model.reached_["selection_rate"] == pytest.approx(np.average(decisions, weights=weights))
    assert select is None or model.reached_["selection_rate"] == pytest.approx(select, abs=0.001)


def test_inactive_constraint_gives_the_weighted_fit():
    X, y, groups = make_dataset()
    weights = 1 + 4.0 * y
    model = make_fair_classifier(tolerance=1).fit(X, y, sensitive_features=groups, sample_weight=weights)
    np.testing.assert_allclose(model.estimator_.coef_, LogisticRegression().fit(X, y, weights).coef_)
