"""The metric functions and the group table return the audit's values."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh
from evenhand import metrics

ROW_COUNT = 400


def get_estimates(table, measure, column="estimate"):
    rows = table.filter(pl.col("measure") == measure, pl.col("by").list.len() > 0, pl.col("model") == "ensemble")
    return rows[column].to_numpy()


@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 1000))
@pytest.mark.parametrize(("columns", "is_weighted"), [(("race",), False), (("race", "sex"), True)])
@pytest.mark.filterwarnings("ignore:.*no valid confidence interval")
def test_values_match_the_audit(columns, is_weighted, seed):
    rng = np.random.default_rng(seed)
    groups = {"race": rng.choice(["b", "a10", "a9"], ROW_COUNT), "sex": rng.integers(2, size=ROW_COUNT)}
    groups = {name: groups[name] for name in columns}
    scores, labels = rng.random((3, ROW_COUNT)), rng.integers(2, size=ROW_COUNT)
    weights = rng.uniform(0.5, 2, ROW_COUNT) if is_weighted else None
    audit = eh.audit(eh.Predictions(scores, labels=labels, groups=groups, weights=weights), by=[columns])
    options = {"sensitive_features": groups, "sample_weight": weights}

    names = ("selection_rate", "true_positive_rate", "false_positive_rate")
    selection, tpr, fpr = (get_estimates(audit.groups, name) for name in names)
    pairs = combinations(range(len(tpr)), 2)
    expected = {
        "demographic_parity_difference": np.ptp(selection),
        "demographic_parity_ratio": selection.min() / selection.max(),
        "equal_opportunity_difference": np.ptp(tpr),
        "equal_opportunity_ratio": tpr.min() / tpr.max(),
        "equalized_odds_difference": max(np.ptp(tpr), np.ptp(fpr)),
        "equalized_odds_ratio": min(tpr.min() / tpr.max(), fpr.min() / fpr.max()),
        "average_odds_difference": max(abs(tpr[i] - tpr[j]) + abs(fpr[i] - fpr[j]) for i, j in pairs) / 2,
    }
    decisions = scores.mean(axis=0) > 0.5
    assert {name: getattr(metrics, name)(labels, decisions, **options) for name in expected} == pytest.approx(expected)

    for name in ("epistemic", "aleatoric", "predictive"):
        means = get_estimates(audit.groups, name)
        ratio = getattr(metrics, f"{name}_uncertainty_ratio")(scores, **options)
        assert ratio == pytest.approx(means.min() / means.max())

    table = metrics.compute_group_metrics(labels, y_score=scores, confidence=0.95, **options)
    for name in (*names, "accuracy", "auroc", "aleatoric", "epistemic"):
        assert table[name].to_numpy() == pytest.approx(get_estimates(audit.groups, name))
        is_flagged = [reason is not None for reason in get_estimates(audit.groups, name, "reason")]
        for limit in ("low", "high"):
            expected_limits = np.where(is_flagged, np.nan, get_estimates(audit.groups, name, limit))
            assert table[f"{name}_{limit}"].to_numpy() == pytest.approx(expected_limits, nan_ok=True)


@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 1000))
def test_disparate_benefit_matches_the_audit(seed):
    rng = np.random.default_rng(seed)
    sex, labels = rng.choice(["F", "M"], ROW_COUNT), rng.integers(2, size=ROW_COUNT)
    scores = rng.random((3, ROW_COUNT)) * np.where(sex == "F", 0.7, 1)
    audit = eh.audit(eh.Predictions(scores, labels=labels, groups={"sex": sex}), reference={"sex": "F"})
    for measure in ("selection_rate", "true_positive_rate", "average_odds"):
        expected = audit.benefits.filter(pl.col("measure") == measure, pl.col("reference").is_not_null())["estimate"]
        actual = metrics.disparate_benefit(labels, scores, sensitive_features=sex, measure=measure)
        assert actual == pytest.approx(expected.item())
