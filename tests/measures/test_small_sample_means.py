"""Verdicts on the means of groups that have too few rows to estimate their own variance."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh


def audit_means(values, groups):
    predictions = eh.Predictions(np.asarray(values, float), scale="value", groups={"g": groups})
    return eh.audit(predictions, checks=["mean_prediction:difference=0.25"], checks_only=True)


@pytest.mark.parametrize("group_sizes", [(1, 1), (1, 2), (2, 2), (1, 1, 1, 3), (3, 4)])
def test_gap_cannot_exceed_without_a_variance_estimate(group_sizes):
    codes = np.repeat(np.arange(len(group_sizes)), group_sizes)
    values = 3 * codes + np.random.default_rng(0).normal(scale=0.01, size=len(codes))
    assert "exceeds" not in audit_means(values, [f"g{code}" for code in codes]).tests["verdict"]


def test_small_group_can_exceed_with_the_variance_of_a_large_group():
    values = np.random.default_rng(0).normal(size=203) + np.repeat([0, 10], [200, 3])
    assert "exceeds" in audit_means(values, ["large"] * 200 + ["small"] * 3).tests["verdict"]


def test_single_row_of_a_skewed_distribution_cannot_exceed():
    values = np.append(np.random.default_rng(0).lognormal(0, 1, 600), 40)
    groups = {"g": ["A", "B"] * 300 + ["C"]}
    result = eh.audit(eh.Predictions(values, scale="value", groups=groups))
    assert set(result.tests.filter(pl.col("group").list.first() == "C")["verdict"]) == {"not_assessable"}
    assert result.passes(fail_on="exceeds")
