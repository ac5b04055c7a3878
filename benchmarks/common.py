"""Data generators and runners for the benchmarks. They depend only on NumPy, so peers' environments can import them."""

import re
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

RACES = np.array(["White", "Black", "Asian", "Other"])
SEXES = np.array(["Female", "Male"])


def generate_scores(
    row_count: int, member_count: int = 10, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Generate scores of shape (n_members, n_rows), labels, and two string columns with eight intersectional groups."""
    rng = np.random.default_rng(seed)
    race = rng.choice(4, row_count, p=[0.6, 0.2, 0.15, 0.05])
    sex = rng.integers(2, size=row_count)
    logits = rng.normal(0.5 * sex - 0.2 * race - 0.5, 1.5)
    labels = (rng.random(row_count) < 1 / (1 + np.exp(-logits))).astype(np.int64)
    scores = 1 / (1 + np.exp(-logits - rng.normal(0, 0.7, (member_count, row_count))))
    return scores, labels, {"race": RACES[race], "sex": SEXES[sex]}


def generate_subgroup_errors(row_count: int) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Generate twelve columns, labels, and decisions whose error rate doubles where c0 is 1 and c1 is 2."""
    rng = np.random.default_rng(0)
    columns = {f"c{index}": rng.integers(3 + index % 5, size=row_count) for index in range(12)}
    labels = rng.integers(2, size=row_count)
    in_subgroup = (columns["c0"] == 1) & (columns["c1"] == 2)
    is_error = rng.random(row_count) < 0.15 * (1 + in_subgroup)
    return columns, labels, labels ^ is_error


def time_function(function: Callable[[], Any], repeat_count: int = 3) -> tuple[float, Any]:
    """Call `function` repeatedly, and return the median duration in seconds and the last result."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return float(np.median(durations)), result


def run_event_scenarios(header: str, scenarios: dict[str, Callable[[np.random.Generator], bool]]) -> None:
    """Print a Markdown table of how often each scenario returns True. Each scenario's name seeds its generator.

    The optional command-line arguments are the number of runs, and a regular expression that selects scenarios by name.
    """
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    pattern = sys.argv[2] if len(sys.argv) > 2 else ""
    print(f"{header}\n|---|---|---|")
    for name, simulate in scenarios.items():
        if re.search(pattern, name):
            rng = np.random.default_rng(list(name.encode()))
            event_count = sum(simulate(rng) for _ in range(run_count))
            print(f"| {name} | {event_count} of {run_count} | {event_count / run_count:.1%} |", flush=True)
