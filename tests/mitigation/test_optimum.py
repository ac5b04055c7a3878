"""Fitted policies equal the optimum of independent solvers, and meet their guarantee."""

import itertools

import fairlearn.metrics as fair
import numpy as np
import pytest
from fairlearn.postprocessing import ThresholdOptimizer
from scipy.optimize import linprog
from sklearn.base import BaseEstimator

import evenhand as eh
from benchmarks.guarantee import simulate
from tests.helpers import generate_arrays, generate_predictions

SIGNS = {
    "demographic_parity": [(0, 0, 1)],
    "equal_opportunity": [(0, 1, 0)],
    "predictive_equality": [(1, 0, 0)],
    "equalized_odds": [(1, 0, 0), (0, 1, 0)],
    "average_odds": [(0.5, 0.5, 0), (0.5, -0.5, 0)],
}


def compute_rates(probabilities, labels, weights):
    return np.array(
        [np.average(probabilities[rows], weights=weights[rows]) for rows in (labels == 0, labels == 1, labels >= 0)]
    )


def compute_gap(probabilities, labels, group, weights, constraint):
    group_rates = [
        compute_rates(probabilities[group == g], labels[group == g], weights[group == g]) for g in np.unique(group)
    ]
    return max(np.dot(signs, a - b) for a, b in itertools.permutations(group_rates, 2) for signs in SIGNS[constraint])


def enumerate_roc_points(scores, labels, group, weights, costs):
    """Yield the (group, rates, cost) of every ROC point."""
    for g in np.unique(group):
        rows = group == g
        for threshold in [-1, *np.unique(scores[rows])]:
            decisions = scores[rows] > threshold
            yield (
                g,
                compute_rates(decisions, labels[rows], weights[rows]),
                (weights * costs[labels])[rows] @ (decisions != labels[rows]),
            )


@pytest.mark.parametrize("constraint", SIGNS)
@pytest.mark.parametrize(
    ("seed", "tolerance", "objective"),
    [(0, 0, "error"), (1, 0.03, "balanced_error"), (2, 0.1, (1, 4)), (3, 0.05, "error")],
)
def test_cost_equals_linear_program_over_all_roc_points_and_pairs(constraint, seed, tolerance, objective):
    scores, labels, group = generate_arrays(300, 1, seed, "ABC")
    scores, weights = scores[0].round(1 + seed % 2), np.random.default_rng(seed).lognormal(size=300)
    if seed == 3:
        scores[group == "C"] = 1 - scores[group == "C"]
    costs = np.array({"error": (1, 1), "balanced_error": 1 / np.bincount(labels, weights)}.get(objective, objective))
    point_groups, points, cost = map(
        np.array, zip(*enumerate_roc_points(scores, labels, group, weights, costs), strict=True)
    )
    pairs = [
        points @ signs * ((point_groups == a) * 1 - (point_groups == b))
        for a, b in itertools.permutations("ABC", 2)
        for signs in SIGNS[constraint]
    ]
    min_cost = linprog(cost, pairs, [tolerance] * len(pairs), [point_groups == g for g in "ABC"], [1, 1, 1]).fun
    rows = eh.Predictions(scores, labels=labels, groups={"g": group}, weights=weights)
    objective_options = {"objective": objective} if isinstance(objective, str) else {"costs": objective}
    probabilities = eh.mitigate(
        rows, by="g", constraint=constraint, tolerance=tolerance, confidence=None, **objective_options
    ).chances(rows)
    assert compute_gap(probabilities, labels, group, weights, constraint) <= tolerance + 1e-8
    assert (weights * costs[labels]) @ abs(probabilities - labels) == pytest.approx(min_cost, rel=1e-7)


class ScoreEstimator(BaseEstimator):
    def fit(self, *_):
        self.fitted_ = True
        return self

    def predict(self, features):
        return features[:, 0]


@pytest.mark.parametrize(
    ("constraint", "fairlearn_constraint"),
    [
        ("demographic_parity",) * 2,
        ("equalized_odds",) * 2,
        ("equal_opportunity", "true_positive_rate_parity"),
        ("predictive_equality", "false_positive_rate_parity"),
    ],
)
def test_error_rate_equals_fairlearn_within_its_grid_resolution(constraint, fairlearn_constraint):
    scores, labels, group = generate_arrays(1000, 1, groups="ABC")
    peer = ThresholdOptimizer(
        estimator=ScoreEstimator(), constraints=fairlearn_constraint, predict_method="predict"
    ).fit(scores.T, labels, sensitive_features=group)
    rows = generate_predictions(1000, 1, groups="ABC")
    error_rate = abs(
        eh.mitigate(rows, by="g", constraint=constraint, tolerance=0, confidence=None).chances(rows) - labels
    ).mean()
    assert -1e-9 <= abs(peer._pmf_predict(scores.T, sensitive_features=group)[:, 1] - labels).mean() - error_rate < 1e-3


@pytest.mark.parametrize("constraint", SIGNS)
def test_deterministic_thresholds_match_exhaustive_search(constraint):
    scores, labels, group = generate_arrays(200, 1)
    scores, ones = scores[0].round(2), np.ones(200)
    points = list(enumerate_roc_points(scores, labels, group, ones, np.ones(2)))
    pairs = [
        (abs(np.dot(SIGNS[constraint], a - b)).max(), x + y)
        for (g, a, x), (h, b, y) in itertools.product(points, points)
        if g < h
    ]
    rows = eh.Predictions(scores, labels=labels, groups={"g": group})
    decisions = eh.mitigate(
        rows, by="g", constraint=constraint, tolerance=0.05, confidence=None, randomise=False
    ).decide(rows)
    assert compute_gap(decisions, labels, group, ones, constraint) <= 0.05 + 1e-9
    assert (decisions != labels).sum() <= min(cost for gap, cost in pairs if gap <= 0.049)


def test_members_tolerance_is_mean_member_gap():
    scores, labels, group = generate_arrays()
    expected = np.mean([fair.demographic_parity_difference(labels, s > 0.5, sensitive_features=group) for s in scores])
    assert eh.mitigate(
        generate_predictions(), by="g", constraint="demographic_parity", tolerance="members"
    ).tolerance == pytest.approx(expected)


@pytest.mark.parametrize(
    ("groups", "rows", "cluster_size"), [("2, 90/10", 1500, 1), ("6, equal", 6000, 1), ("2, equal", 10_000, 10)]
)
@pytest.mark.slow
def test_guarantee_holds_where_in_sample_optimum_violates(groups, rows, cluster_size):
    assert simulate(groups, rows, 10, cluster_size=cluster_size, confidence=None)[:, 0].mean() > 0.5
    assert simulate(groups, rows, 10, cluster_size=cluster_size)[:, 0].mean() <= 0.1


def test_guarantee_costs_little_accuracy_on_large_samples():
    in_sample, default = simulate("2, equal", 20_000, 5, confidence=None), simulate("2, equal", 20_000, 5)
    assert in_sample[:, 1].mean() - default[:, 1].mean() <= 0.02
