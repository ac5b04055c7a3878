"""Measure how often `learning_curve` ranks the undersampled sex first on Adult, without sex as a feature.

python -m benchmarks.learning_curves [TRIALS] [FIRST_SEED]
"""

import sys

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier

from benchmarks.coverage_helpers import DATA_DIRECTORY
from evenhand.datasets import load_adult
from evenhand.estimators import learning_curve

# Training row counts of women and men. 25% more are samples, because each fold holds out a fifth.
CASES = {"women undersampled": (200, 4000), "men undersampled": (4000, 200), "balanced": (2100, 2100)}
MODEL = HistGradientBoostingClassifier(max_iter=30, max_leaf_nodes=15, learning_rate=0.2)


def main(trial_count: int = 20, first_seed: int = 300) -> None:
    table = load_adult(DATA_DIRECTORY / "adult")
    sex, labels = table["sex"].to_numpy(), table["income"].to_numpy() == ">50K"
    features = table.drop("sex", "income", "split", "fnlwgt").with_columns(pl.col(pl.String).rank("dense")).to_numpy()
    results = []
    for seed in range(first_seed, first_seed + trial_count):
        rng = np.random.default_rng(seed)
        for case, sizes in CASES.items():
            pools = (np.flatnonzero(sex == name) for name in ("Female", "Male"))
            samples = [rng.choice(pool, size * 5 // 4, replace=False) for pool, size in zip(pools, sizes, strict=True)]
            rows = rng.permutation(np.concatenate(samples))
            groups = {"sex": sex[rows]}
            curve = learning_curve(MODEL, features[rows], labels[rows], groups=groups, by="sex", random_state=seed)
            top_group = curve.sort("gain_per_row").row(-1, named=True)
            results.append((case, top_group["group"][0], top_group["worth_most"]))
    print("| Case | Trials | Women first | Men first | Women marked | Men marked |\n|---|---|---|---|---|---|")
    for case in CASES:
        first_counts = [sum(result[:2] == (case, name) for result in results) for name in ("Female", "Male")]
        marked_counts = [results.count((case, name, True)) for name in ("Female", "Male")]
        print("|", " | ".join(map(str, [case, trial_count, *first_counts, *marked_counts])), "|")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
