"""Compare the CPU time of `evenhand.metrics` with fairlearn's, on string groups.

Usage: python -m benchmarks.metrics [ROW_COUNT ...]
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import fairlearn.metrics
import numpy as np
import pandas as pd

from benchmarks.common import generate_scores
from evenhand import metrics

NAMES = ("demographic_parity_difference", "equalized_odds_difference")
MIN_CPU_SECONDS = 0.3


def measure_cpu_time(function: Callable[[], float]) -> tuple[float, float]:
    """Return the mean CPU seconds per call, over all threads, and the result."""
    start, call_count = time.process_time(), 0
    while True:
        result = function()
        call_count += 1
        if (elapsed := time.process_time() - start) >= MIN_CPU_SECONDS:
            return elapsed / call_count, result


def main() -> None:
    print("| Rows | Groups | Metric | fairlearn, ms | evenhand, ms | Speedup |\n|---|---|---|---|---|---|")
    for row_count in list(map(int, sys.argv[1:])) or [1_000, 1_000_000]:
        scores, labels, groups = generate_scores(row_count, member_count=1)
        decisions = (scores[0] > 0.5).astype(np.int64)
        race = groups["race"]
        containers = {"NumPy": race, "pandas": pd.Series(race), "list": race.tolist()}
        for container, features in containers.items():
            for name in NAMES:
                durations, values = [], []
                for library in (fairlearn.metrics, metrics):
                    function = getattr(library, name)
                    # A small call first, so that imports and caches are not timed.
                    function(labels[:500], decisions[:500], sensitive_features=features[:500])
                    seconds, value = measure_cpu_time(partial(function, labels, decisions, sensitive_features=features))
                    durations.append(seconds * 1000)
                    values.append(value)
                np.testing.assert_allclose(*values)
                peer, ours = durations
                print(
                    f"| {row_count:,} | {container} | {name} | {peer:.1f} | {ours:.2f} | {peer / ours:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
