"""Compare the in-processing methods on Adult, grouped by sex, without sex as a feature.

python -m benchmarks.in_processing [tuning]

"tuning" evaluates a range of strengths on the validation rows. Otherwise the default strengths are evaluated on the
test rows, and compared with fairlearn's ExponentiatedGradient on the same split.
"""

import sys
import time
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
lazy from fairlearn.reductions import EqualizedOdds, ExponentiatedGradient
lazy from sklearn.ensemble import HistGradientBoostingClassifier
lazy from sklearn.linear_model import LogisticRegression

from benchmarks.coverage_helpers import DATA_DIRECTORY
from evenhand import datasets
from evenhand.train import train

COLUMN_OPTIONS = {"label": "income", "positive": ">50K", "by": "sex", "drop": "fnlwgt", "split": "split"}
TUNING_STRENGTHS = {"penalty": (0.1, 0.25, 0.5, 1, 2), "group-dro": (0.001, 0.01, 0.1)}


def print_result_row(name: str, decisions: np.ndarray, table: pl.DataFrame, seconds: float) -> None:
    """Print the FPR gap, TPR gap and accuracy. For a randomized classifier, `decisions` are probabilities."""
    labels = (table["income"] == ">50K").to_numpy()
    is_female = (table["sex"] == "Female").to_numpy()

    def compute_gap(in_denominator: np.ndarray) -> float:
        return abs(decisions[in_denominator & is_female].mean() - decisions[in_denominator & ~is_female].mean())

    fpr_gap, tpr_gap = compute_gap(~labels), compute_gap(labels)
    accuracy = 1 - np.abs(decisions - labels).mean()
    print(f"| {name} | {100 * fpr_gap:.1f} | {100 * tpr_gap:.1f} | {accuracy:.1%} | {seconds:.0f} s |", flush=True)


def evaluate_evenhand(table: pl.DataFrame, split: str, **options: Any) -> np.ndarray:
    """Train with `options`, print the results on `split`, and return the indices of the validation rows."""
    with TemporaryDirectory() as output_directory:
        start = time.process_time()
        trained = train(table, out=output_directory, **COLUMN_OPTIONS, **options)
    predictions = getattr(trained, split)
    decisions = 1.0 * (predictions.scores[0].mean(axis=0) > 0.5)
    name = " ".join(map(str, options.values())) or "no remedy"
    print_result_row(name, decisions, table[predictions.ids], time.process_time() - start)
    return trained.validation.ids.to_numpy()


def evaluate_fairlearn(table: pl.DataFrame, validation_indices: np.ndarray) -> None:
    numeric = pl.selectors.numeric()
    features = table.drop("income", "sex", "fnlwgt", "split").with_columns((numeric - numeric.mean()) / numeric.std())
    X = features.to_dummies(pl.selectors.string()).to_numpy()
    y = (table["income"] == ">50K").to_numpy() * 1
    is_test = (table["split"] == "test").to_numpy()
    is_train = ~is_test & ~np.isin(np.arange(len(table)), validation_indices)
    for model in (LogisticRegression(max_iter=300), HistGradientBoostingClassifier(random_state=0)):
        reduction = ExponentiatedGradient(model, EqualizedOdds())
        start = time.process_time()
        reduction.fit(X[is_train], y[is_train], sensitive_features=table["sex"].to_numpy()[is_train])
        probabilities = reduction._pmf_predict(X[is_test])[:, 1]
        name = f"ExponentiatedGradient, {type(model).__name__}"
        print_result_row(name, probabilities, table.filter(is_test), time.process_time() - start)


def main(is_tuning: bool) -> None:
    table = datasets.load_adult(DATA_DIRECTORY / "adult")
    print("| Method | FPR gap, points | TPR gap | Accuracy | CPU time |\n|---|---|---|---|---|")
    validation_indices = evaluate_evenhand(table, "validation" if is_tuning else "test")
    if is_tuning:
        for method, strengths in TUNING_STRENGTHS.items():
            for strength in strengths:
                evaluate_evenhand(table, "validation", remedy=method, strength=strength)
        return
    for method in ("reweigh", "balance", "group-dro", "penalty"):
        evaluate_evenhand(table, "test", remedy=method)
    evaluate_fairlearn(table, validation_indices)


if __name__ == "__main__":
    main(sys.argv[1:] == ["tuning"])
