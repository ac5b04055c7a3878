"""Compare `explain` with shap's interventional values, and measure the coverage of its confidence intervals.

python -m benchmarks.explanations shap        (needs shap)
python -m benchmarks.explanations coverage [TRIALS]
"""

import itertools
import math
import sys
from collections.abc import Callable

import numpy as np
from scipy.special import expit
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from evenhand.estimators import explain


def sample_features(rng: np.random.Generator, row_count: int, *, in_group: bool) -> np.ndarray:
    """Sample a proxy for the group, a feature independent of it, a skewed feature and a rare binary one."""
    proxy, independent = rng.normal(-1.0 * in_group, 1, row_count), rng.normal(size=row_count)
    skewed, rare = rng.lognormal(-0.3 * in_group, 1, row_count), rng.random(row_count) < 0.05
    return np.column_stack([proxy, independent, skewed, rare])


def add_interaction(rows: np.ndarray) -> np.ndarray:
    return np.column_stack([rows, rows[:, 0] * rows[:, 1]])


def sample_labels(rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
    return rng.random(len(rows)) < expit(add_interaction(rows) @ [1, 1, 0.4, 3, 0.7] - 1)


def estimate_contributions(
    model: object, group: np.ndarray, reference: np.ndarray, measure: str, seed: int
) -> np.ndarray:
    """Return each feature's estimate and confidence limits, of shape (n_features, 3)."""
    groups = {"g": np.repeat(["group", "reference"], [len(group), len(reference)])}
    options = {"groups": groups, "reference": {"g": "reference"}, "measure": measure, "random_state": seed}
    explanation = explain(model, np.vstack([group, reference]), **options)
    return explanation.features.sort("feature").select("estimate", "low", "high").to_numpy()


def compare_with_shap() -> None:
    import shap

    rng = np.random.default_rng(1)
    rows = np.vstack([sample_features(rng, 1500, in_group=in_group) for in_group in (True, False)])
    labels = sample_labels(rng, rows)
    group, reference = sample_features(rng, 150, in_group=True), sample_features(rng, 250, in_group=False)
    boosted = GradientBoostingClassifier(n_estimators=40, random_state=0).fit(rows, labels)
    forest = RandomForestRegressor(20, max_depth=6, random_state=0).fit(rows, labels)
    background = shap.maskers.Independent(reference, max_samples=len(reference))
    cases = [
        (boosted, "selection_rate", shap.ExactExplainer(lambda batch: 1.0 * boosted.predict(batch), background)),
        (boosted, "mean_score", shap.ExactExplainer(lambda batch: boosted.predict_proba(batch)[:, 1], background)),
        (forest, "mean_prediction", shap.TreeExplainer(forest, background, feature_perturbation="interventional")),
    ]
    print("| Model | Measure | Gap | Largest difference from shap | Inside the interval |\n|---|---|---|---|---|")
    for model, measure, explainer in cases:
        expected = explainer(group).values.mean(axis=0)
        estimates, low, high = estimate_contributions(model, group, reference, measure, 0).T
        max_difference = abs(estimates - expected).max()
        covered = f"{((low <= expected) & (expected <= high)).sum()} of {len(estimates)}"
        print(f"| {type(model).__name__} | {measure} | {estimates.sum():.4f} | {max_difference:.4f} | {covered} |")


def compute_true_contributions(predict: Callable[[np.ndarray], np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Evaluate Shapley's formula over every subset of the features, on a million new pairs of rows."""
    group, reference = (sample_features(rng, 1_000_000, in_group=in_group) for in_group in (True, False))
    feature_count = group.shape[1]
    contributions = np.zeros(feature_count)
    for subset in itertools.product([False, True], repeat=feature_count):
        mean = predict(np.where(subset, group, reference)).mean()
        for index, is_included in enumerate(subset):
            divisor = feature_count * math.comb(feature_count - 1, sum(subset) - is_included)
            contributions[index] += (mean if is_included else -mean) / divisor
    return contributions


def measure_coverage(trial_count: int) -> None:
    rng = np.random.default_rng(2)
    rows = sample_features(rng, 5000, in_group=False)
    model = make_pipeline(FunctionTransformer(add_interaction), LogisticRegression())
    model.fit(rows, sample_labels(rng, rows))
    print("| Measure | Rows | With intervals | Proxy | Independent | Skewed | Rare | All | Half-width / 1.96 sd |")
    print("|---" * 9 + "|")
    predictors = {"selection_rate": model.predict, "mean_score": lambda batch: model.predict_proba(batch)[:, 1]}
    for measure, predict in predictors.items():
        expected = compute_true_contributions(predict, rng)
        sizes = [(30, 1000), (200, 200), (3000, 5000)]
        if measure == "mean_score":
            # A mean score needs more rows than a rate does to get a confidence interval.
            sizes.append((60, 1000))
        for group_size, reference_size in sizes:
            trials = []
            for seed in range(trial_count):
                group = sample_features(rng, group_size, in_group=True)
                reference = sample_features(rng, reference_size, in_group=False)
                trials.append(estimate_contributions(model, group, reference, measure, seed))
            estimates, low, high = np.transpose(trials, (2, 0, 1))
            has_interval = ~np.isnan(low[:, 0])
            prefix = f"| {measure} | {group_size} and {reference_size} | {has_interval.sum()} of {trial_count}"
            if not has_interval.any():
                print(prefix + " | –" * 6 + " |", flush=True)
                continue
            covered = ((low <= expected) & (expected <= high))[has_interval]
            coverages = " | ".join(f"{coverage:.3f}" for coverage in (*covered.mean(axis=0), covered.mean()))
            relative_width = np.mean((high - low)[has_interval].mean(axis=0) / (3.92 * estimates.std(axis=0)))
            print(f"{prefix} | {coverages} | {relative_width:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["shap"]:
        compare_with_shap()
    else:
        measure_coverage(int(sys.argv[2]) if sys.argv[2:] else 300)
