"""Searches for one threshold per group, for policies that do not randomize.

Each function takes one array per group. `costs` has shape (n_thresholds,), and `lows` and `highs` have shape
(n_thresholds, n_quantities). A choice is feasible if, in every quantity, some boundary value is at least every group's
`highs` and at most every group's `lows`. The result is each group's threshold index, or None if no choice is feasible.
"""

import heapq
from collections.abc import Sequence
from itertools import count

import numpy as np

from evenhand._utils.arrays import BoolArray, FloatArray, IntArray

# Deterministic thresholds can only approximate a required selection rate.
SELECTION_RATE_TOLERANCE = 0.005 + 1e-12
_GRID_INTERVAL_COUNT = 1_000
# The knapsack keeps only the cheapest state in each of this many bins of the selection rate.
_KNAPSACK_BIN_COUNT = 4096


def search_pairs(
    costs: Sequence[FloatArray], lows: Sequence[FloatArray], highs: Sequence[FloatArray], is_allowed: BoolArray | bool
) -> list[int] | None:
    """Search exhaustively over the threshold pairs of two groups for which `is_allowed` is true."""
    first_high, first_low, second_low = highs[0][:, None], lows[0][:, None] + 1e-12, lows[1] + 1e-12
    is_below, is_above = first_high <= second_low, highs[1] <= first_low
    is_feasible = (is_below & is_above).all(axis=-1)
    total_cost = np.where(is_feasible & is_allowed, costs[0][:, None] + costs[1], np.inf)
    if not np.isfinite(total_cost.min()):
        return None
    return list(map(int, np.unravel_index(total_cost.argmin(), total_cost.shape)))


def search_grid(
    costs: Sequence[FloatArray], lows: Sequence[FloatArray], highs: Sequence[FloatArray]
) -> list[int] | None:
    """Search a grid of boundary values. Given the boundary, the groups' choices are independent."""
    minima = np.min([low.min(axis=0) for low in lows], axis=0)
    maxima = np.max([low.max(axis=0) for low in lows], axis=0)
    grids = [
        np.union1d(np.linspace(minimum, maximum, _GRID_INTERVAL_COUNT + 1), [0, 1])
        for minimum, maximum in zip(minima, maxima, strict=True)
    ]
    total_cost = np.zeros([len(grid) for grid in grids])
    feasible_ranges = []
    for cost, low, high in zip(costs, lows, highs, strict=True):
        starts = np.column_stack([np.searchsorted(grid, high[:, i] - 1e-12) for i, grid in enumerate(grids)])
        stops = np.column_stack([np.searchsorted(grid, low[:, i] + 1e-12, "right") for i, grid in enumerate(grids)])
        min_cost = np.full(total_cost.shape, np.inf)
        for index in np.argsort(-cost):
            min_cost[tuple(map(slice, starts[index], stops[index], strict=True))] = cost[index]
        total_cost += min_cost
        feasible_ranges.append((starts, stops))
    if not np.isfinite(total_cost.min()):
        return None
    boundary = np.array(np.unravel_index(total_cost.argmin(), total_cost.shape))
    masks = [((starts <= boundary) & (boundary < stops)).all(axis=1) for starts, stops in feasible_ranges]
    return [int(np.where(mask, cost, np.inf).argmin()) for cost, mask in zip(costs, masks, strict=True)]


def search_at_selection_rate(
    selection_rate: float,
    fractions: Sequence[FloatArray],
    costs: Sequence[FloatArray],
    lows: Sequence[FloatArray],
    highs: Sequence[FloatArray],
) -> list[int] | None:
    """Search by branch and bound on the boundary, for thresholds whose `fractions` of all rows sum to `selection_rate`.

    Within a range of boundaries only the selection rate couples the groups, so the relaxation is a knapsack problem.
    """
    queue: list[tuple[float, int, list[int], list[IntArray]]] = []
    tie_breaker = count()

    def push_node(candidates: list[IntArray]) -> None:
        if not all(map(len, candidates)):
            return
        items = [(fraction[i], cost[i]) for fraction, cost, i in zip(fractions, costs, candidates, strict=True)]
        if solution := _solve_knapsack(selection_rate, items):
            total_cost, choices = solution
            chosen = [int(indices[choice]) for indices, choice in zip(candidates, choices, strict=True)]
            heapq.heappush(queue, (total_cost, -next(tie_breaker), chosen, candidates))

    groups = zip(costs, lows, highs, strict=True)
    push_node([np.flatnonzero(np.isfinite(cost) & (high <= low + 1e-12).all(axis=1)) for cost, low, high in groups])
    while queue:
        *_, chosen, candidates = heapq.heappop(queue)
        min_low = np.min([low[index] for low, index in zip(lows, chosen, strict=True)], axis=0)
        max_high = np.max([high[index] for high, index in zip(highs, chosen, strict=True)], axis=0)
        worst = int((max_high - min_low).argmax())
        if max_high[worst] <= min_low[worst] + 1e-12:
            return chosen
        boundary = float(min_low[worst] + max_high[worst]) / 2
        push_node([i[high[i, worst] <= boundary + 4e-13] for high, i in zip(highs, candidates, strict=True)])
        push_node([i[low[i, worst] >= boundary - 4e-13] for low, i in zip(lows, candidates, strict=True)])
    return None


def _solve_knapsack(target: float, groups: Sequence[tuple[FloatArray, FloatArray]]) -> tuple[float, list[int]] | None:
    """Choose one (fraction, cost) item per group so that the fractions sum to `target`, by dynamic programming.

    Returns:
        The minimum total cost and each group's item index, or None if `target` is unreachable.
    """
    min_remaining = sum(fractions.min() for fractions, _ in groups)
    max_remaining = sum(fractions.max() for fractions, _ in groups)
    state_fractions, state_costs, backpointers = np.zeros(1), np.zeros(1), []
    for fractions, costs in groups:
        min_remaining, max_remaining = min_remaining - fractions.min(), max_remaining - fractions.max()
        state_fractions = (state_fractions[:, None] + fractions).ravel()
        state_costs = (state_costs[:, None] + costs).ravel()
        viable = np.flatnonzero(
            (state_fractions + min_remaining <= target + SELECTION_RATE_TOLERANCE)
            & (state_fractions + max_remaining >= target - SELECTION_RATE_TOLERANCE)
        )
        if not len(viable):
            return None
        bins = (state_fractions[viable] * _KNAPSACK_BIN_COUNT).astype(np.intp)
        bin_costs, bin_states = np.full(_KNAPSACK_BIN_COUNT + 1, np.inf), np.full(_KNAPSACK_BIN_COUNT + 1, -1)
        np.minimum.at(bin_costs, bins, state_costs[viable])
        is_cheapest = state_costs[viable] == bin_costs[bins]
        np.maximum.at(bin_states, bins[is_cheapest], viable[is_cheapest])
        # Keep the two extreme states at any cost, as they may be the only ones that can reach the target.
        extreme_states = viable[[state_fractions[viable].argmin(), state_fractions[viable].argmax()]]
        kept = np.append(bin_states[bin_states >= 0], extreme_states)
        state_fractions, state_costs = state_fractions[kept], state_costs[kept]
        backpointers.append((kept, len(fractions)))
    state, choices = int(state_costs.argmin()), []
    for kept, item_count in reversed(backpointers):
        state, choice = divmod(int(kept[state]), item_count)
        choices.append(choice)
    return float(state_costs.min()), choices[::-1]
