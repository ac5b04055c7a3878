"""`PolicyClassifier` reproduces its policy's decisions, and cannot be refitted."""

import pytest
import sklearn
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import evenhand as eh
from evenhand.adapters import PolicyClassifier, from_sklearn

pytestmark = pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")

X, Y = make_classification(300, flip_y=0.3, random_state=0)
GROUPS = {"g": X[:, 0] > 0}


class CostSensitiveLogisticRegression(LogisticRegression):
    def predict(self, X):
        return (self.predict_proba(X)[:, 1] > 0.25).astype(int)


def fit_model(model):
    return model.fit(X[::2], Y[::2] == 1)


def fit_policy_classifier(model, **options):
    """Return a PolicyClassifier for a fitted model, and its policy's decisions on `X`."""
    predictions = from_sklearn(model, X, labels=Y, groups=GROUPS, **options)
    policy = eh.mitigate(
        predictions, by="g", constraint="demographic_parity", tolerance=0.02, randomise=False, confidence=None
    )
    return PolicyClassifier(model, policy), policy.decide(predictions).tolist()


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(10, random_state=0),
        FixedThresholdClassifier(RandomForestClassifier(10, random_state=0), threshold=0.3),
        LinearSVC(),
        CostSensitiveLogisticRegression(),
    ],
)
def test_predict_equals_policy_decisions(model, positive):
    classifier, expected = fit_policy_classifier(fit_model(model), positive=positive)
    assert classifier.predict(X, groups=GROUPS).tolist() == expected


def test_models_with_differing_thresholds():
    models = [fit_model(FixedThresholdClassifier(LogisticRegression(), threshold=value)) for value in (0.2, 0.3)]
    classifier, expected = fit_policy_classifier(models, threshold=0.5)
    assert classifier.predict(X, groups=GROUPS).tolist() == expected


def test_clone_keeps_metadata_requests():
    classifier, expected = fit_policy_classifier(fit_model(LogisticRegression()))
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = clone(make_pipeline(classifier.set_predict_request(groups=True)))
        assert pipeline.predict(X, groups=GROUPS).tolist() == expected


def test_fit_raises_unless_frozen():
    classifier, expected = fit_policy_classifier(fit_model(LogisticRegression()))
    with pytest.raises(eh.InputError, match="FrozenEstimator"):
        cross_val_score(classifier, X, Y, cv=2, error_score="raise")
    assert make_pipeline(FrozenEstimator(classifier)).fit(X, Y).predict(X, groups=GROUPS).tolist() == expected
