"""`from_sklearn` with LightGBM, XGBoost, and models that do not inherit from scikit-learn's classes."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import BaggingClassifier, VotingClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

import evenhand as eh
from evenhand.adapters import PolicyClassifier, from_sklearn

pytestmark = pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")

X, Y = make_classification(200, 4, flip_y=0.3, random_state=0)
THREE_CLASS_LABELS = np.digitize(X[:, 0], [-0.5, 0.5])
GROUPS = {"g": X[:, 1] > 0}
FRAME = pd.DataFrame(X, columns=["annual income", "age", "debt", "savings"])
PARITY = {"by": "g", "constraint": "demographic_parity", "tolerance": 0.1, "randomise": False, "confidence": None}
SMALL_MODEL = {"n_estimators": 5, "n_jobs": 1}
LIGHTGBM = LGBMClassifier(verbose=-1, **SMALL_MODEL)
CLASSIFIERS = [LIGHTGBM, XGBClassifier(**SMALL_MODEL)]
REGRESSORS = [LGBMRegressor(verbose=-1, **SMALL_MODEL), XGBRegressor(**SMALL_MODEL)]


@pytest.mark.parametrize("template", CLASSIFIERS)
@pytest.mark.parametrize("labels", [Y, THREE_CLASS_LABELS])
def test_boosted_classifier_is_one_member(template, labels):
    model = clone(template).fit(X, labels)
    for unlisted_model in (model, make_pipeline(model)):
        with pytest.raises(eh.InputError, match=r"\[model\].*evenhand\.estimators\.BootstrapClassifier"):
            from_sklearn(unlisted_model, X)
    probabilities = model.predict_proba(X)
    expected = probabilities if labels is THREE_CLASS_LABELS else probabilities[:, 1]
    assert from_sklearn([model], X).scores[0, 0] == pytest.approx(expected)


@pytest.mark.parametrize("template", CLASSIFIERS)
def test_policy_classifier_accepts_boosted_model_outside_list(template):
    model = clone(template).fit(X, Y)
    predictions = from_sklearn([model], X, labels=Y, groups=GROUPS)
    policy = eh.mitigate(predictions, **PARITY)
    assert PolicyClassifier(model, policy).predict(X, groups=GROUPS).tolist() == policy.decide(predictions).tolist()


class DuckTypedRegressor:
    """Like CatBoost's regressor, it does not inherit from BaseEstimator."""

    _estimator_type = "regressor"

    def predict(self, X):
        return X[:, 0]


def test_regressors_of_other_libraries():
    models = [*(clone(template).fit(X, X[:, 0]) for template in REGRESSORS), DuckTypedRegressor()]
    assert from_sklearn(models, X).scores[0] == pytest.approx(np.array([model.predict(X) for model in models]))
    for model in models:
        assert from_sklearn(model, X).scores[0, 0] == pytest.approx(model.predict(X))


@pytest.mark.parametrize(
    "template",
    [
        *CLASSIFIERS,
        *REGRESSORS,
        make_pipeline("passthrough", LIGHTGBM),
        FixedThresholdClassifier(LIGHTGBM, threshold=0.3),
        VotingClassifier([("first", LIGHTGBM), ("second", LIGHTGBM)]),
        BaggingClassifier(LIGHTGBM, 2),
    ],
)
def test_reordered_or_renamed_columns_raise(template):
    model = clone(template).fit(FRAME, Y)
    assert len(from_sklearn([model], FRAME)) == len(FRAME)
    reordered = FRAME.iloc[:, ::-1]
    for features in (reordered, pl.from_pandas(reordered), pl.from_pandas(reordered).to_arrow()):
        with pytest.raises(eh.InputError, match="column 0 of features is 'savings'"):
            from_sklearn([model], features)
    with pytest.raises(eh.InputError, match="column 1 of features is 'tenure'"):
        from_sklearn([model], FRAME.rename(columns={"age": "tenure"}))


def test_reordered_columns_raise_for_regressor_and_policy_classifier():
    reordered = FRAME.iloc[:, ::-1]
    with pytest.raises(eh.InputError, match="column 0"):
        from_sklearn(clone(REGRESSORS[0]).fit(FRAME, Y), reordered)
    model = clone(LIGHTGBM).fit(FRAME, Y)
    policy = eh.mitigate(from_sklearn([model], FRAME, labels=Y, groups=GROUPS), **PARITY)
    with pytest.raises(eh.InputError, match="column 0"):
        PolicyClassifier(model, policy).predict(reordered, groups=GROUPS)


def test_pipeline_that_selects_columns_by_name_accepts_any_order():
    selector = make_column_transformer(("passthrough", ["age", "debt"])).set_output(transform="pandas")
    model = make_pipeline(selector, clone(LIGHTGBM)).fit(FRAME, Y)
    assert from_sklearn([model], FRAME.iloc[:, ::-1]).scores[0, 0] == pytest.approx(model.predict_proba(FRAME)[:, 1])
