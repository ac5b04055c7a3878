"""The uncertainty ratios and the disparate benefit, against hand calculations."""

import numpy as np
import pandas as pd
import pytest

from evenhand import EvenhandWarning, InputError, metrics

# The epistemic uncertainty is 2 * 0.1² for M and 2 * 0.2² for F.
SCORES, SEX = np.array([[0.4, 0.3], [0.6, 0.7]]), ["M", "F"]


@pytest.mark.parametrize("scores", [SCORES, SCORES[..., None], np.stack([1 - SCORES, SCORES], axis=-1)])
@pytest.mark.parametrize(("reference", "expected"), [(None, 0.25), ("F", 0.25), ("M", 4)])
def test_reference_is_the_denominator(scores, reference, expected):
    actual = metrics.epistemic_uncertainty_ratio(scores, sensitive_features=SEX, reference=reference)
    assert actual == pytest.approx(expected)


def test_multiclass_uncertainty_is_the_gini_impurity():
    scores = [[[0.5, 0.25, 0.25], [0.5, 0.5, 0]]]
    assert metrics.aleatoric_uncertainty_ratio(scores, sensitive_features=SEX) == pytest.approx(0.5 / 0.625)


def test_identical_members_give_nan():
    with pytest.warns(EvenhandWarning):
        assert np.isnan(metrics.epistemic_uncertainty_ratio([[0.1, 0.7]] * 3, sensitive_features=SEX))


@pytest.mark.parametrize("scores", [SCORES[0], SCORES * 9, SCORES * np.nan, np.ones((2, 3)), [[0.1], [0.1, 0.2]]])
def test_invalid_scores_raise(scores):
    with pytest.raises(InputError, match="member_scores"):
        metrics.epistemic_uncertainty_ratio(scores, sensitive_features=SEX)


def test_unknown_reference_and_mismatched_index_raise():
    with pytest.raises(InputError, match="reference"):
        metrics.epistemic_uncertainty_ratio(SCORES, sensitive_features=SEX, reference="X")
    with pytest.raises(InputError, match="indexes"):
        metrics.epistemic_uncertainty_ratio(list(map(pd.Series, SCORES)), sensitive_features=pd.Series(SEX)[::-1])


@pytest.mark.parametrize("groups", [["M", "F"], ["F", "M"]])
def test_benefit_is_negative_if_the_ensemble_closes_the_gap(groups):
    # The ensemble selects both rows. The members' gaps are 1 and 0.
    scores = [[0.9, 0.4], [0.9, 0.9]]
    assert metrics.disparate_benefit([1, 1], scores, sensitive_features=groups, measure="equal_opportunity") == -0.5


def test_benefit_uses_the_pair_with_the_largest_ensemble_gap():
    # The ensemble's rates are 1, 1/2 and 0. The members' mean rates are 1/2, 3/4 and 0.
    scores = [[0.9, 0.9, 0.9, 0.6, 0.1, 0.1], [0.4, 0.4, 0.9, 0.1, 0.1, 0.1]]
    assert metrics.disparate_benefit(None, scores, sensitive_features=list("aabbcc")) == 0.5
