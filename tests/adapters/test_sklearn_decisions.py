"""The decisions that `from_sklearn` passes to an audit equal those of the model's `predict`."""

import numpy as np
import pytest
from fairlearn.postprocessing import ThresholdOptimizer
from fairlearn.reductions import BoundedGroupLoss, DemographicParity, ExponentiatedGradient, GridSearch, SquareLoss
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

import evenhand as eh
from evenhand.adapters import from_sklearn

X, Y = make_classification(300, weights=[0.8], flip_y=0.2, random_state=0)
THREE_CLASS_LABELS = np.digitize(X[:, 0] + X[:, 1], [-0.5, 0.5])
SEX = np.where(X[:, 0] > 0, "F", "M")
GROUPS = {"sex": SEX}


def assert_audited_decisions(expected, model, **options):
    """With `expected` as the labels, accuracy is 1 only if every audited decision equals it."""
    predictions = from_sklearn(model, X, labels=np.asarray(expected, dtype=int), groups=GROUPS, **options)
    assert eh.audit(predictions).groups.filter(measure="accuracy", model="ensemble")["estimate"].min() == 1
    return predictions


def make_forest(**parameters):
    return RandomForestClassifier(10, random_state=0, **parameters)


def fit_fixed_thresholds(*thresholds, model_class=LogisticRegression, **parameters):
    """Fit one FixedThresholdClassifier for each threshold, on alternating halves of the rows."""
    return [
        FixedThresholdClassifier(model_class(), threshold=threshold, **parameters).fit(X[start::2], Y[start::2])
        for start, threshold in enumerate(thresholds)
    ]


def compute_mean_probability(models):
    return np.mean([model.predict_proba(X)[:, 1] for model in models], axis=0)


class StatelessTransformer(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return 2 * X


class CostSensitiveForest(RandomForestClassifier):
    def predict(self, X):
        return (self.predict_proba(X)[:, 1] > 0.25).astype(int)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize(
    ("model", "member_count"),
    [
        (make_forest(), 10),
        (TunedThresholdClassifierCV(make_forest(), cv=2), 10),
        (FixedThresholdClassifier(make_forest(), threshold=0.3), 10),
        (FixedThresholdClassifier(make_forest(), threshold=0.8, pos_label=0), 10),
        (FixedThresholdClassifier(FrozenEstimator(make_forest().fit(X[::2], Y[::2]))), 10),
        (FixedThresholdClassifier(HistGradientBoostingClassifier(max_iter=5), threshold=0.3), 1),
        (FixedThresholdClassifier(LinearSVC(), threshold=-0.3), 1),
        (TunedThresholdClassifierCV(LogisticRegression(), response_method="decision_function", cv=2), 1),
        (make_pipeline(StatelessTransformer(), FixedThresholdClassifier(make_forest(), threshold=0.2)), 10),
        (make_pipeline(StatelessTransformer(), "passthrough", LogisticRegression()), 1),
        (FrozenEstimator(RandomForestClassifier(11, random_state=0).fit(X[::2], Y[::2])), 11),
        (VotingClassifier([("linear", LogisticRegression()), ("bayes", GaussianNB())]), 1),
        (CostSensitiveForest(10, random_state=0), 1),
    ],
)
def test_audited_decisions_equal_predict(model, member_count, positive):
    model.fit(X[::2], Y[::2])
    assert assert_audited_decisions(model.predict(X), model, positive=positive).members == member_count


@pytest.mark.parametrize("model", [make_forest(), LinearSVC(), SVC(class_weight="balanced")])
def test_multiclass_decisions_equal_predict(model):
    model.fit(X[::2], THREE_CLASS_LABELS[::2])
    assert_audited_decisions(model.predict(X), model)


@pytest.mark.parametrize(("positive", "sign"), [(1, 1), (0, -1)])
@pytest.mark.parametrize(
    "model", [LinearSVC(), RidgeClassifier(), make_pipeline(StandardScaler(), SVC(class_weight="balanced"))]
)
def test_decision_function_is_used_as_ranking_score(model, positive, sign):
    model.fit(X[::2], Y[::2])
    predictions = assert_audited_decisions(model.predict(X), model, positive=positive)
    assert predictions.scores[0, 0] == pytest.approx(sign * model.decision_function(X))


@pytest.mark.filterwarnings("ignore:The `probability` parameter:FutureWarning")
def test_balanced_svc_keeps_probabilities_and_decisions(tmp_path):
    models = [SVC(class_weight="balanced", probability=True, random_state=0).fit(X[i::3], Y[i::3]) for i in range(3)]
    model = models[0]
    probabilities = model.predict_proba(X)[:, 1]
    assert ((probabilities > 0.5) != model.predict(X)).sum() > 10
    predictions = assert_audited_decisions(model.predict(X), model)
    assert predictions.scores[0, 0] == pytest.approx(probabilities)
    predictions.write_parquet(tmp_path / "svc.parquet")
    assert eh.audit(eh.read_predictions(tmp_path / "svc.parquet")).groups.equals(eh.audit(predictions).groups)
    assert_audited_decisions(probabilities > 0.3, model, threshold=0.3)
    assert_audited_decisions(sum(member.predict(X) for member in models) >= 2, models)


def test_list_without_common_score_decides_by_majority():
    models = [model.fit(X[::2], Y[::2]) for model in (LinearSVC(), GaussianNB(), make_forest())]
    assert assert_audited_decisions(sum(model.predict(X) for model in models) >= 2, models).members == 3
    with pytest.raises(eh.InputError, match=r"threshold=0\.3"):
        from_sklearn(models, X, threshold=0.3)


@pytest.mark.parametrize("estimator", [LogisticRegression(), LinearSVC()])
def test_fairlearn_reductions(estimator):
    search = GridSearch(estimator, DemographicParity(), grid_size=3)
    search.fit(X, Y, sensitive_features=SEX)
    predictions = assert_audited_decisions(search.predict(X), search)
    if hasattr(estimator, "predict_proba"):
        assert predictions.scores[0, 0] == pytest.approx(search.predict_proba(X)[:, 1])
    randomized = ExponentiatedGradient(estimator, DemographicParity(), max_iter=5)
    randomized.fit(X, Y, sensitive_features=SEX)
    assert_audited_decisions(randomized.predict(X, random_state=0), randomized)


def test_fairlearn_regressor():
    search = GridSearch(LinearRegression(), BoundedGroupLoss(SquareLoss(0, 1), upper_bound=0.1), grid_size=3)
    search.fit(X, Y / 2, sensitive_features=SEX)
    assert from_sklearn(search, X).scores[0, 0] == pytest.approx(search.predict(X))


def test_threshold_optimizer_takes_string_groups_as_sensitive_features():
    model = ThresholdOptimizer(estimator=make_forest(min_samples_leaf=9)).fit(X, Y, sensitive_features=SEX)
    predictions = assert_audited_decisions(model.predict(X, sensitive_features=SEX, random_state=0), model)
    assert predictions.scores[0, 0] == pytest.approx(model.estimator_.predict_proba(X)[:, 1])
    for groups in (None, {"region": np.where(X[:, 1] > 0, "north", "south")}):
        with pytest.raises(eh.InputError, match="sensitive_features"):
            from_sklearn(model, X, groups=groups)


def test_threshold_optimizer_with_numeric_groups_requires_sensitive_features():
    codes = (X[:, 1] > 0).astype(int)
    model = ThresholdOptimizer(estimator=LogisticRegression()).fit(X, Y, sensitive_features=codes)
    with pytest.raises(eh.InputError, match="sensitive_features"):
        from_sklearn(model, X, groups={"female": (SEX == "F").astype(int)})
    expected = model.predict(X, sensitive_features=codes, random_state=0)
    assert_audited_decisions(expected, model, sensitive_features=codes)


@pytest.mark.parametrize("positive", [0, 1])
def test_list_keeps_shared_threshold(positive):
    for models in (
        fit_fixed_thresholds(0.2, 0.2),
        fit_fixed_thresholds(0.8, 0.8, pos_label=0),
        fit_fixed_thresholds(0.2) + fit_fixed_thresholds(0.8, pos_label=0),
    ):
        assert_audited_decisions(compute_mean_probability(models) >= 0.2, models, positive=positive)
    models = fit_fixed_thresholds(-0.3, -0.3, model_class=LinearSVC)
    mean_margin = np.mean([model.decision_function(X) for model in models], axis=0)
    assert_audited_decisions(mean_margin >= -0.3, models, positive=positive)


def test_differing_thresholds_require_explicit_threshold():
    for models in (
        fit_fixed_thresholds(0.2, 0.3),
        [LogisticRegression().fit(X, Y), *fit_fixed_thresholds(0.2)],
        fit_fixed_thresholds(0.2) + fit_fixed_thresholds(0.2, pos_label=0),
        fit_fixed_thresholds(0.2) + fit_fixed_thresholds(0.2, response_method="decision_function"),
    ):
        with pytest.raises(eh.InputError, match=r"thresholds differ.*threshold="):
            from_sklearn(models, X)
        assert_audited_decisions(compute_mean_probability(models) > 0.7, models, threshold=0.7)


@pytest.mark.parametrize("estimator", [LogisticRegression(), RandomForestClassifier(7, random_state=0)])
def test_fixed_threshold_on_frozen_model_needs_no_fit(estimator):
    wrapper = FixedThresholdClassifier(FrozenEstimator(estimator.fit(X[::2], Y[::2])), threshold=0.3)
    for model in (wrapper, [wrapper], [wrapper, wrapper]):
        assert_audited_decisions(estimator.predict_proba(X)[:, 1] >= 0.3, model)
    with pytest.raises(eh.InputError, match="Call fit first"):
        from_sklearn([FixedThresholdClassifier(LogisticRegression())], X)
