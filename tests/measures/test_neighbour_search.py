"""Nearest-neighbour search and `consistency`, against all pairwise distances from SciPy."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import evenhand as eh
from evenhand._measures import neighbours

POINT_COUNT = 403
POINT_GENERATORS = {
    "normal": lambda rng: rng.normal(size=(POINT_COUNT, 10)),
    "wide": lambda rng: rng.normal(size=(POINT_COUNT, 150)),
    "ties": lambda rng: rng.integers(3, size=(POINT_COUNT, 6)) * 0.1,
    "duplicates": lambda rng: rng.integers(3, size=(POINT_COUNT, 2)) * 1.0,
    "outliers": lambda rng: rng.standard_cauchy(size=(POINT_COUNT, 3)) ** 3,
    "clusters below float32 resolution": lambda rng: (
        rng.integers(2, size=(POINT_COUNT, 2)) + rng.normal(0, 1e-5, (POINT_COUNT, 2))
    ),
}


@pytest.mark.parametrize("count", [1, 22, POINT_COUNT])
@pytest.mark.parametrize("name", POINT_GENERATORS)
def test_brute_force_finds_the_nearest_points(monkeypatch, name, count):
    monkeypatch.setattr(neighbours, "_MULTIPLICATIONS_PER_TILE", 1)
    points = POINT_GENERATORS[name](np.random.default_rng(0))
    indices = np.arange(1, POINT_COUNT, 3)
    distances, nearest = neighbours.BruteForceSearch(points).query(indices, count)
    all_distances = cdist(points[indices], points)
    np.testing.assert_allclose(distances, np.sort(all_distances)[:, :count], rtol=1e-12)
    np.testing.assert_allclose(distances, np.take_along_axis(all_distances, nearest, axis=1), rtol=1e-12)


@pytest.mark.parametrize("tree_cost_ratio", [0, np.inf], ids=["tree", "brute force"])
@pytest.mark.parametrize("name", ["normal", "ties", "duplicates"])
def test_consistency_includes_every_tied_neighbour(monkeypatch, name, tree_cost_ratio):
    monkeypatch.setattr(neighbours, "_MAX_POINTS_WITHOUT_TREE", 0)
    monkeypatch.setattr(neighbours, "_TREE_COST_RATIO", tree_cost_ratio)
    rng = np.random.default_rng(0)
    points, decisions = POINT_GENERATORS[name](rng), rng.integers(2, size=POINT_COUNT)
    distances = cdist(points, points, "seuclidean")
    np.fill_diagonal(distances, np.inf)
    is_neighbour = distances <= np.sort(distances)[:, [19]] * (1 + 1e-9)
    expected = 1 - np.abs(decisions - is_neighbour @ decisions / is_neighbour.sum(axis=1))
    result = eh.consistency(eh.Predictions(decisions=decisions), points, k=20)
    np.testing.assert_allclose(result.rows["decision"], expected, atol=1e-12)
