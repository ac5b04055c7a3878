"""Compare FairClassifier with the held-out accuracy-gap curve of fairlearn's ExponentiatedGradient.

    python -m benchmarks.fair_classifier DATA_DIRECTORY --data compas adult --models boosting lightgbm logistic

Each figure is a mean over the splits, which hold out 40% of the rows. ExponentiatedGradient is a randomized classifier,
so its expected accuracy and gap are used. Its curve interpolates its results at each bound and the unconstrained model.
A star marks a gap below every point of the curve, where the nearest point is used.
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from fairlearn import reductions
from lightgbm import LGBMClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from evenhand.datasets import load_adult
from evenhand.estimators import FairClassifier

MOMENTS = {"demographic_parity": reductions.DemographicParity, "equalized_odds": reductions.EqualizedOdds}


class Dataset(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    groups: np.ndarray


class Result(NamedTuple):
    accuracy: float
    gap: float
    seconds: float


def load_dataset(dataset_name: str, directory: Path, model_name: str) -> Dataset:
    """Load Adult, grouped by sex, or COMPAS, restricted to its two largest racial groups."""
    if dataset_name == "adult":
        frame = load_adult(directory / "adult")
        labels, groups = frame["income"] == ">50K", frame["sex"] == "Male"
        frame = frame.drop("income", "sex", "race", "fnlwgt", "split")
    else:
        frame = pl.read_csv(directory / "compas" / "compas-scores-two-years.csv")
        frame = frame.filter(pl.col("race").is_in(["African-American", "Caucasian"]))
        labels, groups = frame["two_year_recid"], frame["race"] == "Caucasian"
        frame = frame.select("age", "sex", "priors_count", "c_charge_degree", "^juv_.*$")
    if model_name == "logistic":
        features = scale(frame.to_dummies(pl.selectors.string(), drop_first=True).to_numpy().astype(float))
    else:
        features = frame.with_columns(pl.col(pl.String).rank("dense")).to_numpy().astype(float)
    return Dataset(features, labels.to_numpy().astype(int), groups.to_numpy().astype(int))


def build_estimator(model_name: str, dataset_name: str) -> Any:
    """Use default hyperparameters, except for fewer and shallower trees on COMPAS, which has few rows."""
    tree_count, depth = (40, 3) if dataset_name == "compas" else (100, None)
    return {
        "boosting": HistGradientBoostingClassifier(max_iter=tree_count, max_depth=depth, early_stopping=False),
        "lightgbm": LGBMClassifier(n_estimators=tree_count, max_depth=depth or -1, n_jobs=1, verbose=-1),
        "logistic": LogisticRegression(max_iter=1000),
    }[model_name]


def predict_unconstrained(model: Any, train: Dataset, test_features: np.ndarray) -> np.ndarray:
    return model.fit(train.features, train.labels).predict(test_features)


def predict_fair_classifier(model: Any, constraint: str, train: Dataset, test_features: np.ndarray) -> np.ndarray:
    classifier = FairClassifier(model, constraint=constraint, tolerance=0.02, random_state=0)
    return classifier.fit(train.features, train.labels, sensitive_features=train.groups).predict(test_features)


def predict_exponentiated_gradient(
    model: Any, constraint: str, bound: float, train: Dataset, test_features: np.ndarray
) -> np.ndarray:
    """Return each test row's probability of a positive decision."""
    mixture = reductions.ExponentiatedGradient(model, MOMENTS[constraint](difference_bound=bound))
    mixture.fit(train.features, train.labels, sensitive_features=train.groups)
    return mixture._pmf_predict(test_features)[:, 1]


def evaluate_method(
    method: Callable[[Dataset, np.ndarray], np.ndarray], dataset: Dataset, constraint: str, split_count: int
) -> Result:
    """Return the mean held-out accuracy, gap and CPU seconds over the splits."""
    results = []
    for seed in range(split_count):
        arrays = train_test_split(*dataset, test_size=0.4, random_state=seed)
        train, test = Dataset(*arrays[::2]), Dataset(*arrays[1::2])
        start = time.process_time()
        decisions = method(train, test.features)
        seconds = time.process_time() - start
        strata = [test.labels == 0, test.labels == 1] if constraint == "equalized_odds" else [test.labels >= 0]
        rates = [[decisions[stratum & (test.groups == group)].mean() for group in (0, 1)] for stratum in strata]
        results.append((1 - abs(decisions - test.labels).mean(), np.ptp(rates, axis=1).max(), seconds))
    return Result(*np.mean(results, axis=0))


def format_result(name: str, result: Result) -> str:
    return f"{name} {result.accuracy:.4f}, {result.gap:.3f}, {result.seconds:.2f}s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--data", nargs="+", default=["compas", "adult"])
    parser.add_argument("--models", nargs="+", default=["boosting", "lightgbm", "logistic"])
    parser.add_argument("--constraints", nargs="+", default=list(MOMENTS))
    parser.add_argument("--bounds", nargs="+", type=float, default=[0.002, 0.01, 0.03])
    parser.add_argument("--splits", type=int, default=5)
    options = parser.parse_args()
    for dataset_name, model_name, constraint in itertools.product(options.data, options.models, options.constraints):
        model = build_estimator(model_name, dataset_name)
        dataset = load_dataset(dataset_name, options.data_directory, model_name)
        evaluate = partial(evaluate_method, dataset=dataset, constraint=constraint, split_count=options.splits)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            baseline = evaluate(partial(predict_unconstrained, model))
            result = evaluate(partial(predict_fair_classifier, model, constraint))
        unmet_count = sum("is not met" in str(warning.message) for warning in caught)
        print(f"{dataset_name}, {model_name}, {constraint}: {format_result('unconstrained', baseline)}")
        print(f"    {format_result('FairClassifier', result)}; {unmet_count} unmet")
        peer_results = []
        for bound in options.bounds:
            peer_results.append(evaluate(partial(predict_exponentiated_gradient, model, constraint, bound)))
            print("   ", format_result(f"ExponentiatedGradient at {bound}", peer_results[-1]), flush=True)
        accuracies, gaps, _ = np.transpose(sorted([baseline, *peer_results], key=lambda point: point.gap))
        accuracy_difference = result.accuracy - np.interp(result.gap, gaps, accuracies)
        speedup = np.mean([peer_result.seconds for peer_result in peer_results]) / result.seconds
        star = "*" if result.gap < gaps[0] else ""
        print(f"    {100 * accuracy_difference:+.2f}{star} points against the curve, {speedup:.1f} times as fast")


if __name__ == "__main__":
    main()
