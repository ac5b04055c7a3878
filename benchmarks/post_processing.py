"""Post-processing of ten different models' scores, fitted on half of the rows and evaluated on the other half.

python -m benchmarks.post_processing
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import polars as pl
from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.base import BaseEstimator

import evenhand as eh
from benchmarks.coverage_helpers import DATA_DIRECTORY

SPLIT_COUNT, TOLERANCE = 10, 0.02
# Each file's label, its group, and the groups that are kept.
FILES = {
    "Adult by sex": ("adult_sex_scores.csv", "income-per-year", "sex", ["Female", "Male"]),
    "COMPAS by race": (
        "propublica-recidivism_race_scores.csv",
        "two_year_recid",
        "race",
        ["African-American", "Caucasian"],
    ),
}


class MeanScore(BaseEstimator):
    """The ensemble's mean score, as an estimator for fairlearn."""

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def fit(self, *_: object) -> MeanScore:
        return self

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return scores.mean(axis=1)


def evaluate_methods(validation: eh.Predictions, test: eh.Predictions, by: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each method's name, and its probability of a positive decision for each test row."""
    options = {"by": by, "constraint": "demographic_parity", "confidence": None}
    yield "No mitigation", 1.0 * (test.scores[0].mean(axis=0) > 0.5)
    for tolerance in np.arange(TOLERANCE, 1, 0.01):
        with suppress(eh.InputError):
            unaware_policy = eh.mitigate(validation, **options, tolerance=float(tolerance), blind=True)
            break
    yield "Group-unaware policy, at its smallest feasible tolerance", unaware_policy.chances(test)
    yield f"Group thresholds, within {TOLERANCE}", eh.mitigate(validation, **options, tolerance=TOLERANCE).chances(test)
    yield "Group thresholds, within 0", eh.mitigate(validation, **options, tolerance=0).chances(test)
    peer = ThresholdOptimizer(estimator=MeanScore(), prefit=True, predict_method="predict")
    peer.fit(validation.scores[0].T, validation.labels.to_numpy(), sensitive_features=validation.groups[by].to_numpy())
    probabilities = peer._pmf_predict(test.scores[0].T, sensitive_features=test.groups[by].to_numpy())[:, 1]
    yield "fairlearn's `ThresholdOptimizer`", probabilities


def main() -> None:
    print("| Data | Method | Accuracy | Gap in selection rate, points | Selected |\n|---|---|---|---|---|")
    for name, (file, label, by, included_groups) in FILES.items():
        table, results = (
            pl.read_csv(DATA_DIRECTORY / "wide" / file).filter(pl.col(by).is_in(included_groups)),
            defaultdict(list),
        )
        for seed in range(SPLIT_COUNT):
            rows, half = table.sample(fraction=1, shuffle=True, seed=seed), len(table) // 2
            validation, test = (
                eh.read_predictions(split, scores="score_*", label=label, groups=by)
                for split in (rows[:half], rows[half:])
            )
            labels, is_first_group = rows[label][half:].to_numpy(), (rows[by][half:] == included_groups[0]).to_numpy()
            for method, probabilities in evaluate_methods(validation, test, by):
                gap = abs(probabilities[is_first_group].mean() - probabilities[~is_first_group].mean())
                results[method].append((1 - np.abs(probabilities - labels).mean(), gap, probabilities.mean()))
        for method, metrics in results.items():
            accuracy, gap, selected = np.mean(metrics, axis=0)
            print(f"| {name} | {method} | {accuracy:.1%} | {100 * gap:.1f} | {selected:.1%} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", eh.EvenhandWarning)
    main()
