"""Run one peer library's workload in that library's virtual environment, and print the result as JSON.

python -m benchmarks.peers PEER ROW_COUNT_OR_PATH

Each function imports its library before the timer starts.
"""

import json
import sys

import numpy as np

from benchmarks.common import RACES, generate_scores, time_function


def run_error_parity(row_count: int) -> tuple[float, float]:
    """Fit equalized odds, and return the duration in seconds and the accuracy."""
    from error_parity import RelaxedThresholdOptimizer

    scores, labels, groups = generate_scores(row_count)
    group_codes = np.unique(np.char.add(groups["race"], groups["sex"]), return_inverse=True)[1]
    assert group_codes.max() == 2 * len(RACES) - 1

    def fit_and_score() -> float:
        optimizer = RelaxedThresholdOptimizer(predictor=lambda X: X, constraint="equalized_odds", tolerance=0.05)
        return 1 - optimizer.fit(X=scores.mean(axis=0), y=labels, group=group_codes).cost()

    return time_function(fit_and_score)


def run_virny(row_count: int) -> tuple[float, float]:
    """Compute the ensemble's metrics, and return the duration in seconds and the accuracy."""
    from virny.utils.stability_utils import count_prediction_metrics

    scores, labels, _ = generate_scores(row_count)
    # virny takes each member's probability of class 0.
    seconds, (decisions, _) = time_function(lambda: count_prediction_metrics(labels, dict(enumerate(1 - scores))), 1)
    return seconds, float(np.mean(np.asarray(decisions) == labels))


def run_sliceline(path: str) -> None:
    """Search a CSV file, and assert that the top slice is the subgroup with the injected errors."""
    import pandas as pd
    from sliceline.slicefinder import Slicefinder

    table = pd.read_csv(path)
    errors = (table.pop("y") != table.pop("d")).to_numpy(float)
    top_slice = Slicefinder(alpha=0.95, k=5, max_l=2, min_sup=50, verbose=False).fit(table, errors).top_slices_[0]
    assert list(top_slice[:2]) == [1, 2]


def run_divexplorer(path: str) -> None:
    """Search a CSV file, and assert that the top pattern is the subgroup with the injected errors."""
    import pandas as pd
    from divexplorer import DivergenceExplorer

    table = pd.read_csv(path)
    table["error"] = (table.pop("y") != table.pop("d")).astype(int)
    # DivExplorer has no depth limit. This min_support admits every subgroup of two conditions, and few of three.
    patterns = DivergenceExplorer(table).get_pattern_divergence(min_support=0.02, boolean_outcomes=["error"])
    assert set(patterns.sort_values("error_t").iloc[-1]["itemset"]) == {"c0=1", "c1=2"}


WORKLOADS = {
    "error-parity": run_error_parity,
    "virny": run_virny,
    "sliceline": run_sliceline,
    "divexplorer": run_divexplorer,
}

if __name__ == "__main__":
    peer, argument = sys.argv[1:]
    print(json.dumps(WORKLOADS[peer](int(argument) if argument.isdigit() else argument)))
