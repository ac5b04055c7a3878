"""Screening the pairs of many groups gives the same tables as computing every pair's interval."""

import numpy as np
import pytest
from polars.testing import assert_frame_equal
from scipy.special import expit

import evenhand as eh
from evenhand._analysis import disparity
from evenhand._stats import pairs
from evenhand._stats.intervals import ProportionEstimate, SampleThresholdEstimate
from evenhand._stats.t_intervals import MeanEstimate, VarianceComponent

GROUP_COUNT = 30


def make_estimate(kind, rng):
    value, df = rng.uniform(0.05, 0.95, GROUP_COUNT), rng.uniform(2, 80, GROUP_COUNT)
    replicates = rng.normal(size=(GROUP_COUNT, 8)) * rng.lognormal(-5, 1, (GROUP_COUNT, 1))
    proportion = ProportionEstimate(value, rng.uniform(3, 500, GROUP_COUNT))
    independent = VarianceComponent(replicates, df, is_shared=False)
    shared = VarianceComponent(
        0.01 + replicates[::-1] * rng.choice([-1, 1], (GROUP_COUNT, 1)), df[::-1], is_shared=True
    )
    return {
        "proportion": proportion,
        "clustered": ProportionEstimate(value, proportion.effective_n, df, replicates),
        "threshold": SampleThresholdEstimate(proportion, replicates, replicates + shared.replicates),
        "mean": MeanEstimate(value, [independent]),
        "shared": MeanEstimate(value, [independent, shared], skewness=rng.normal(0, 0.3, GROUP_COUNT)),
    }[kind]


@pytest.mark.parametrize("alpha", [0.05, 1e-7])
@pytest.mark.parametrize("form", ["difference", "ratio"])
@pytest.mark.parametrize("kind", ["proportion", "clustered", "threshold", "mean", "shared"])
def test_brackets_contain_the_limits_of_every_pair(kind, form, alpha):
    estimate = make_estimate(kind, np.random.default_rng(0))
    inner, outer = brackets = estimate.compute_brackets(form, alpha)
    i, j = pairs.enumerate_pairs(np.flatnonzero(~brackets.is_unbounded))
    gaps = estimate.compute_gap(form, i, j, alpha)
    _, low, high = np.log(gaps) if form == "ratio" else gaps
    ascending = [
        outer.low[i] - outer.high[j],
        low,
        inner.low[i] - inner.high[j],
        inner.high[i] - inner.low[j],
        high,
        outer.high[i] - outer.low[j],
    ]
    assert len(i) > 100
    assert np.diff(ascending, axis=0).min() > -1e-9


@pytest.mark.parametrize(
    ("spread", "options"),
    [(0.05, {"tolerance": 0.2}), (1.5, {"favourable": 0}), (0.5, {"ratio_tolerance": (0.4, 1.3)})],
)
def test_screening_changes_no_table(spread, options, monkeypatch):
    rng = np.random.default_rng(1)
    groups = np.repeat(np.arange(18), [3, 5, 6, 8, 9, 9, *rng.integers(20, 600, 12)])
    logits = rng.normal(rng.normal(0, spread, 18)[groups], 2)
    scores, labels = expit(logits + rng.normal(0, 0.5, (3, len(groups)))), rng.random(len(groups)) < expit(logits)
    predictions = eh.Predictions(scores, labels=labels, groups={"group": groups.astype(str)})
    expected = eh.audit(predictions, **options)
    for module in (pairs, disparity):
        monkeypatch.setattr(module, "MIN_GROUPS_TO_SCREEN", 3)
    screened = eh.audit(predictions, **options)
    for table in ("tests", "gaps", "impact"):
        assert_frame_equal(screened.table(table), expected.table(table), rel_tol=1e-9)
