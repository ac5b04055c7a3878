"""`make_fairness_scorer` in scikit-learn's model selection, against fairlearn on the same folds."""

import fairlearn.metrics
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.tree import DecisionTreeClassifier

from evenhand import InputError
from evenhand.metrics import make_fairness_scorer

RNG = np.random.default_rng(0)
X = pd.DataFrame({"income": RNG.normal(size=200), "sex": RNG.integers(2, size=200)})
Y = (X["income"] + X["sex"] + RNG.normal(size=200) > 0.5).astype(int)
MODEL, FOLDS = DecisionTreeClassifier(max_depth=3, random_state=0), KFold(2)


def compute_fold_values(name, weights=None):
    values = []
    for train, test in FOLDS.split(X):
        train_weights, test_weights = (None, None) if weights is None else (weights[train], weights[test])
        y_pred = sklearn.clone(MODEL).fit(X.iloc[train], Y[train], train_weights).predict(X.iloc[test])
        function = getattr(fairlearn.metrics, name)
        values.append(function(Y[test], y_pred, sensitive_features=X["sex"][test], sample_weight=test_weights))
    return np.array(values)


@pytest.mark.slow
@pytest.mark.parametrize("column", [None, "sex"])
def test_scorer_works_in_parallel_model_selection(column):
    scoring = {
        "gap": make_fairness_scorer("equalized_odds_difference", column=column),
        "ratio": make_fairness_scorer("demographic_parity_ratio", column=column),
    }
    params = {} if column else {"sensitive_features": X["sex"]}
    options = {"cv": FOLDS, "n_jobs": 2, "error_score": "raise"}
    with sklearn.config_context(enable_metadata_routing=column is None):
        results = cross_validate(MODEL, X, Y, scoring=scoring, params=params, **options)
        search = GridSearchCV(MODEL, {"max_depth": [3, 1]}, scoring=scoring["gap"], **options).fit(X, Y, **params)
    expected_gaps = compute_fold_values("equalized_odds_difference")
    assert results["test_gap"] == pytest.approx(-expected_gaps)
    assert results["test_ratio"] == pytest.approx(compute_fold_values("demographic_parity_ratio"))
    assert search.cv_results_["mean_test_score"][0] == pytest.approx(-expected_gaps.mean())


def test_scorer_receives_routed_weights():
    weights = np.linspace(0.5, 2, len(X))
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_fairness_scorer("equal_opportunity_difference", column=1).set_score_request(sample_weight=True)
        model = sklearn.clone(MODEL).set_fit_request(sample_weight=True)
        results = cross_validate(model, X.to_numpy(), Y, scoring=scorer, params={"sample_weight": weights}, cv=FOLDS)
    assert results["test_score"] == pytest.approx(-compute_fold_values("equal_opportunity_difference", weights))


def test_invalid_name_or_groups_raise():
    with pytest.raises(InputError, match='"equalized_odds_difference"'):
        make_fairness_scorer("equalised_odds_difference")
    for column, parameter in [(None, "sensitive_features"), ("race", "column")]:
        with pytest.raises(InputError, match=parameter):
            make_fairness_scorer("demographic_parity_ratio", column=column)(MODEL, X, Y)
