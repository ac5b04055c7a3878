"""The counting loop's shortcuts agree with the textbook formulas, on extreme scores too."""

import numpy as np
import pytest
from scipy.special import entr, expit
from sklearn.metrics import roc_auc_score

import evenhand as eh
from evenhand._measures import ranking_statistics
from evenhand._measures.outputs import make_outputs
from tests.helpers import get_row

RNG = np.random.default_rng(0)
SCORES = {
    "extreme": RNG.choice([0, 1, 1e-8, 1 - 1e-8, 0.5, 0.3], (5, 200)),
    "nearly identical": expit(RNG.normal(size=200) + RNG.normal(0, 1e-3, (5, 200))).astype(np.float32),
    "more members than one product holds": RNG.uniform(0.49, 0.51, (1500, 20)),
}


@pytest.mark.parametrize("name", SCORES)
def test_entropy_and_log_loss_match_their_definitions(name):
    scores = SCORES[name].astype(np.float64)
    labels, mean = np.arange(scores.shape[1]) % 2, scores.mean(axis=0)
    outputs = make_outputs(SCORES[name], labels, 0.5)
    entropy = (entr(scores) + entr(1 - scores)).mean(axis=0)
    likelihoods = np.where(labels, scores, 1 - scores).clip(1e-12)
    assert outputs.entropy == pytest.approx(entropy, rel=1e-9, abs=1e-15)
    assert outputs.log_loss == pytest.approx(-np.log(likelihoods).mean(axis=0), rel=1e-9, abs=1e-15)
    assert outputs.epistemic_entropy == pytest.approx(entr(mean) + entr(1 - mean) - entropy, rel=1e-6, abs=1e-15)


def test_votes_have_no_entropy_and_identical_members_no_disagreement():
    votes = make_outputs(np.array([[0.0, 1, 1], [1, 1, 0], [1, 1, 0]]), np.array([0, 1, 0]), 0.5)
    assert not votes.entropy.any()
    assert votes.log_loss[1] == 0
    identical = make_outputs(np.tile(np.linspace(0.001, 0.999, 100), (7, 1)), np.arange(100) % 2, 0.5)
    assert not np.any([identical.epistemic, identical.epistemic_entropy, identical.diversity])


def test_binned_member_auroc_of_small_groups_is_within_its_error_bound(monkeypatch):
    monkeypatch.setattr(ranking_statistics, "_MAX_SCORES_FOR_EXACT_AUROC", 0)
    monkeypatch.setattr(ranking_statistics, "_MAX_SCORES_PER_SORT", 1200)
    rng = np.random.default_rng(1)
    labels, group = rng.integers(2, size=600), rng.choice(["A", "B"], 600)
    scores = expit((labels + rng.normal(size=(3, 600))) / 10)
    result = eh.audit(eh.Predictions(scores, labels=labels, groups={"g": group}))
    expected = np.mean([roc_auc_score(labels[group == "A"], member[group == "A"]) for member in scores])
    row = get_row(result.groups, "auroc", "A", model="members")
    assert 0 < abs(row["estimate"] - expected) <= row["error_bound"] < 0.02
