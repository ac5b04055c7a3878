"""Exact Euclidean nearest-neighbour search: a k-d tree where it prunes well, and otherwise blocked brute force."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
lazy from scipy.spatial import KDTree

from evenhand._utils.arrays import FloatArray, IntArray

# Takes point indices and a count. Returns the distances and indices of that many nearest points for each,
# in increasing order of distance. They include the point itself.
type NeighbourQuery = Callable[[IntArray, int], tuple[FloatArray, IntArray]]

# Brute force takes less time for this many points than importing SciPy does.
_MAX_POINTS_WITHOUT_TREE = 5_000
_PROBE_POINTS = 32
# The measured cost of each point in a query's bounding cube to the tree, relative to one distance by brute force.
_TREE_COST_RATIO = 150
_QUERIES_PER_BLOCK = 16
_CANDIDATE_VALUES_PER_BATCH = 100_000
# OpenBLAS computes a matrix product of up to this many multiplications in the calling thread.
_MULTIPLICATIONS_PER_TILE = 2**18


def build_neighbour_query(points: FloatArray, neighbour_count: int) -> NeighbourQuery:
    """Choose the faster method to find about `neighbour_count` neighbours of `points`, of shape (point, feature)."""
    if len(points) > _MAX_POINTS_WITHOUT_TREE:
        tree = KDTree(points, balanced_tree=False)
        probes = np.linspace(0, len(points) - 1, _PROBE_POINTS, dtype=np.intp)
        radii = _query_tree(tree, probes, min(neighbour_count, len(points)))[0][:, -1]
        cube_counts = tree.query_ball_point(points[probes], radii, p=np.inf, return_length=True)
        if np.mean(cube_counts) * _TREE_COST_RATIO < len(points):
            return partial(_query_tree, tree)
    return BruteForceSearch(points).query


def _query_tree(tree: KDTree, indices: IntArray, count: int) -> tuple[FloatArray, IntArray]:
    distances, neighbours = tree.query(tree.data[indices], k=range(1, count + 1))
    return np.asarray(distances), np.asarray(neighbours)


class BruteForceSearch:
    """Selects candidates by a float32 matrix product with bounded error, and ranks them by float64 distances."""

    def __init__(self, points: FloatArray) -> None:
        point_count, feature_count = points.shape
        self._points = points
        # Rounding errors are proportional to the squared norms, and outliers do not move the median.
        stride: int = 1 + point_count // 1_000
        sample = points[::stride]
        centre: FloatArray = np.median(sample, axis=0)
        centred = points - centre
        self._squared_norms = np.einsum("ij,ij->i", centred, centred)
        # The error of a squared distance is at most this fraction of the sum of the two squared norms.
        self._relative_error = (feature_count + 6) * float(np.finfo(np.float32).eps)
        # With the error subtracted, |q|² + |r|² - 2 q·r is a lower bound on the squared distance from q to r.
        reduced_norms, ones = self._squared_norms * (1 - self._relative_error), np.ones(point_count)
        self._queries = np.column_stack([-2 * centred, reduced_norms, ones]).astype(np.float32)

        width = feature_count + 2
        tile_size = max(_MULTIPLICATIONS_PER_TILE // (_QUERIES_PER_BLOCK * width) // 32 * 32, 128)
        tile_size = min(tile_size, point_count)
        references = np.zeros((-(-point_count // tile_size) * tile_size, width), np.float32)
        references[:point_count] = np.column_stack([centred, ones, reduced_norms])
        references[point_count:, -1] = np.finfo(np.float32).max
        # Of shape (tile, width, point in tile).
        self._tiles = np.ascontiguousarray(references.reshape(-1, tile_size, width).transpose(0, 2, 1))

    def query(self, indices: IntArray, count: int) -> tuple[FloatArray, IntArray]:
        """See `NeighbourQuery`."""
        distances, neighbours = np.empty((len(indices), count)), np.empty((len(indices), count), np.intp)
        for rows, candidates in self._iter_candidates(indices, count):
            differences = self._points.take(candidates, axis=0) - self._points.take(indices[rows], axis=0)
            squared_distances = np.einsum("ij,ij->i", differences, differences)
            order = np.lexsort([squared_distances, rows])
            unique_rows, starts = np.unique(rows[order], return_index=True)
            nearest = order[starts[:, None] + np.arange(count)]
            distances[unique_rows], neighbours[unique_rows] = np.sqrt(squared_distances[nearest]), candidates[nearest]
        return distances, neighbours

    def _iter_candidates(self, indices: IntArray, count: int) -> Iterator[tuple[IntArray, IntArray]]:
        """Yield batches of (position in `indices`, point) pairs. One batch has all of a query's candidates."""
        tile_count, width, tile_size = self._tiles.shape
        buffer = np.empty((tile_count, _QUERIES_PER_BLOCK, tile_size), np.float32)
        rows, candidates, candidate_count = [], [], 0
        for start in range(0, len(indices), _QUERIES_PER_BLOCK):
            queries = indices[start : start + _QUERIES_PER_BLOCK]
            lower_bounds = np.matmul(self._queries[queries], self._tiles, out=buffer[:, : len(queries)])
            minima = lower_bounds.min(axis=0)
            # The minima over the tiles belong to distinct points, and are fewer to partition.
            limits = self._compute_limits(
                queries, minima if 4 * count <= tile_size else np.hstack(list(lower_bounds)), count
            )
            # Only the few columns whose minimum is within the limit are searched in every tile.
            block_rows, columns = np.divmod(np.flatnonzero(minima <= limits[:, None]), tile_size)
            tiles, matches = np.nonzero(lower_bounds[:, block_rows, columns] <= limits[block_rows])
            rows.append(start + block_rows[matches])
            candidates.append(tiles * tile_size + columns[matches])
            candidate_count += len(tiles)
            if candidate_count * width > _CANDIDATE_VALUES_PER_BATCH or start + len(queries) == len(indices):
                yield np.concatenate(rows), np.concatenate(candidates)
                rows, candidates, candidate_count = [], [], 0

    def _compute_limits(self, queries: IntArray, lower_bounds: FloatArray, count: int) -> FloatArray:
        """Return an upper bound on each query's squared distance to its `count`-th nearest point.

        `lower_bounds`, of shape (query, point), are those of any `count` or more distinct points.
        """
        limits = np.partition(lower_bounds, count - 1, axis=1)[:, count - 1].clip(min=0)
        # A point r at distance d from q has |r|² <= 2 |q|² + 2 d². The last term covers underflow.
        errors = 8 * self._relative_error * (self._squared_norms[queries] + limits) + 1e-30
        return np.asarray(limits + errors, np.float32)
