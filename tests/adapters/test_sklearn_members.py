"""How `from_sklearn` splits a model into members."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import ensemble
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import evenhand as eh
from evenhand.adapters import from_sklearn

X, Y = make_classification(120, 6, n_informative=4, n_classes=3, random_state=0)
FEATURES, LABELS = pd.DataFrame(X, columns=list("abcdef")), np.array(["x", "y", "z"])[Y]
VOTERS = [("linear", LogisticRegression()), ("dropped", "drop"), ("bayes", GaussianNB())]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "member_count"),
    [
        (ensemble.RandomForestClassifier(5, min_samples_leaf=3, random_state=0), 5),
        (ensemble.BaggingClassifier(LogisticRegression(), 4, max_features=3, random_state=0), 4),
        (ensemble.BaggingClassifier(LinearSVC(), 4, random_state=0), 4),
        (ensemble.VotingClassifier(VOTERS, voting="soft"), 2),
        (ensemble.VotingClassifier(VOTERS, voting="soft", weights=[1, 1, 3]), 1),
        (make_pipeline(StandardScaler(), ensemble.ExtraTreesClassifier(3, random_state=0)), 3),
    ],
)
def test_mean_member_probability_equals_predict_proba(model, member_count):
    predictions = from_sklearn(model.fit(FEATURES, LABELS), FEATURES, labels=LABELS)
    assert (predictions.members, predictions.classes) == (member_count, ("x", "y", "z"))
    assert predictions.scores[0].mean(axis=0) == pytest.approx(model.predict_proba(FEATURES), abs=1e-10)


# scikit-learn 1.10 emits this warning from the forest's own `predict`.
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize(
    "forest_class",
    [
        ensemble.RandomForestClassifier,
        ensemble.ExtraTreesClassifier,
        ensemble.RandomForestRegressor,
        ensemble.ExtraTreesRegressor,
    ],
)
def test_forest_with_categorical_features(forest_class, dtype):
    features = FEATURES.assign(city=pd.Series(np.array(["Oslo", "Lima", "Pune"])[Y], dtype=dtype))
    forest = forest_class(5, categorical_features=["city"], min_samples_leaf=3, random_state=0).fit(features, Y == 1)
    # These rows lack a category, so they must be encoded as in `fit`.
    subset = features[Y > 0]
    expected = forest.predict_proba(subset)[:, 1] if hasattr(forest, "classes_") else forest.predict(subset)
    assert from_sklearn(forest, subset).scores[0].mean(axis=0) == pytest.approx(expected, abs=1e-10)


def test_weighted_pipeline_under_metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        forest = ensemble.RandomForestClassifier(5, random_state=0).set_fit_request(sample_weight=True)
        model = make_pipeline(scaler, forest).fit(X, Y, sample_weight=1.0 + Y)
        assert from_sklearn(model, X).scores[0].mean(axis=0) == pytest.approx(model.predict_proba(X), abs=1e-10)


def test_list_with_first_class_as_positive():
    labels = np.where(Y == 0, "default", "repaid")
    models = [LogisticRegression().fit(X, labels), ensemble.AdaBoostClassifier(n_estimators=3).fit(X, labels)]
    predictions = from_sklearn(models, X, labels=labels, positive="default")
    assert predictions.scores[0] == pytest.approx(np.array([model.predict_proba(X)[:, 0] for model in models]))


@pytest.mark.parametrize("model_class", [ensemble.GradientBoostingClassifier, ensemble.AdaBoostClassifier])
def test_boosted_classifier_outside_list_raises(model_class):
    with pytest.raises(eh.InputError, match=r"\[model\]"):
        from_sklearn(model_class(n_estimators=2).fit(X, Y), X)


@pytest.mark.parametrize(
    "model",
    [
        ensemble.AdaBoostClassifier(),
        ensemble.RandomForestRegressor(),
        ensemble.VotingClassifier(VOTERS),
        make_pipeline(StandardScaler(), LinearSVC()),
        [LogisticRegression()],
        LogisticRegression,
        "model.pkl",
    ],
)
def test_unfitted_model_raises(model):
    with pytest.raises(eh.InputError, match="Call fit first"):
        from_sklearn(model, X)


def test_misaligned_pandas_indexes_raise():
    with pytest.raises(eh.InputError, match="indexes"):
        from_sklearn([GaussianNB().fit(FEATURES, Y)], FEATURES[::-1], labels=pd.Series(Y))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_mlp_accepts_multiclass_and_rejects_multilabel():
    template = MLPClassifier(4, max_iter=5, random_state=0)
    multiclass = clone(template).fit(X, Y)
    assert from_sklearn(multiclass, X).scores[0, 0] == pytest.approx(multiclass.predict_proba(X))
    multilabel = clone(template).fit(X, np.c_[Y == 0, Y == 1])
    for model in (multilabel, [multilabel]):
        with pytest.raises(eh.InputError, match="several outputs"):
            from_sklearn(model, X)


def test_regressor_variances_come_from_return_std():
    process = make_pipeline(StandardScaler(), GaussianProcessRegressor(RBF(5) + WhiteKernel(0.1), optimizer=None))
    models = [model.fit(X[::2], X[::2, 0] + Y[::2]) for model in (process, BayesianRidge())]
    means, sds = np.array([model.predict(X, return_std=True) for model in models]).transpose(1, 0, 2)
    for model, member_count in ((process, 1), (models, 2)):
        predictions = from_sklearn(model, X)
        assert predictions.scores[0] == pytest.approx(means[:member_count])
        assert predictions._first.ensemble.variances[0] == pytest.approx(sds[:member_count] ** 2)
    assert (from_sklearn(process, X, variances=np.ones((1, len(X))))._first.ensemble.variances == 1).all()
