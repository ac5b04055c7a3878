"""Coverage of the uncertainty ratios' intervals over retrained deep ensembles, on COMPAS and Adult.

A pool of networks is trained on one split, each from its own seed. A sample is an ensemble drawn from the pool,
on a bootstrap sample of the test rows. The target is the ratio of the whole pool on all the test rows.

python -m benchmarks.coverage_members [POOL SIZE] [SAMPLES]
"""

import sys
import warnings

import numpy as np
import polars as pl
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale

import evenhand as eh
from benchmarks.coverage_helpers import DATA_DIRECTORY
from evenhand import datasets

_TRAINING_ROWS, _TEST_ROWS = 4_000, 2_000
_MEASURES = ("epistemic", "aleatoric")


def train_pool(table: pl.DataFrame, label: str, pool_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (member, test row) scores of independently seeded networks, and the test rows' sex."""
    table = table.sample(_TRAINING_ROWS + _TEST_ROWS, seed=0, shuffle=True)
    features = table.drop(label, "id", "split", "native_country", strict=False)
    X = scale(features.to_dummies(pl.selectors.string()).to_numpy().astype(float))
    y = table[label].to_numpy()
    scores = []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for seed in range(pool_size):
            network = MLPClassifier((32,), max_iter=20, learning_rate_init=0.003, random_state=seed)
            scores.append(network.fit(X[:_TRAINING_ROWS], y[:_TRAINING_ROWS]).predict_proba(X[_TRAINING_ROWS:])[:, 1])
    return np.array(scores), table["sex"].to_numpy()[_TRAINING_ROWS:]


def measure_coverage(scores: np.ndarray, sex: np.ndarray, member_count: int, sample_count: int) -> list[float]:
    """Return the coverage of each measure's 95% interval for the ratio of women to men."""
    rng, is_female = np.random.default_rng(0), sex == "Female"
    row_values = {"epistemic": scores.var(axis=0), "aleatoric": (scores * (1 - scores)).mean(axis=0)}
    targets = {name: values[is_female].mean() / values[~is_female].mean() for name, values in row_values.items()}
    checks, covered = [f"{name}:ratio=0.8" for name in _MEASURES], []
    for _ in range(sample_count):
        members, rows = rng.choice(len(scores), member_count, replace=False), rng.integers(len(sex), size=len(sex))
        predictions = eh.Predictions(scores[members][:, rows], groups={"sex": sex[rows]})
        gaps = eh.audit(predictions, reference={"sex": "Male"}, checks=checks, checks_only=True).gaps
        intervals = [gaps.filter(measure=name, form="ratio").row(0, named=True) for name in _MEASURES]
        covered.append([row["low"] <= targets[row["measure"]] <= row["high"] for row in intervals])
    return np.mean(covered, axis=0).tolist()


def main(pool_size: int, sample_count: int) -> None:
    print("| Data | Members | Epistemic ratio | Aleatoric ratio |\n|---|---|---|---|")
    tables = {
        "COMPAS": (datasets.load_compas(DATA_DIRECTORY / "compas"), "two_year_recid"),
        "Adult": (datasets.load_adult(DATA_DIRECTORY / "adult"), "income"),
    }
    for name, (table, label) in tables.items():
        scores, sex = train_pool(table, label, pool_size)
        for member_count in (5, 10):
            epistemic, aleatoric = measure_coverage(scores, sex, member_count, sample_count)
            print(f"| {name} | {member_count} | {epistemic:.3f} | {aleatoric:.3f} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200, int(sys.argv[2]) if len(sys.argv) > 2 else 1_000)
