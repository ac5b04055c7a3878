"""Data and helpers that the tests of `FairClassifier` share."""

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from evenhand.estimators import FairClassifier

# Matches the warnings of the comparison with the unconstrained model, which most constrained fits emit.
SIDE_EFFECT_WARNINGS = "(the selection rate|some errors|the gap is closed)"


def make_dataset(row_count=4000, seed=0, coefficients=(1.5, 0, 1.5), intercept=-1.5):
    """Return X, y and groups. Features 0 and 1 are higher in group 1, and feature 1 does not affect the label."""
    rng = np.random.default_rng(seed)
    groups = rng.integers(2, size=row_count)
    X = rng.normal(size=(row_count, 3)) + np.outer(groups, [1, 1, 0])
    return X, (rng.random(row_count) < expit(X @ coefficients + intercept)).astype(int), groups


def make_fair_classifier(estimator=None, **options):
    return FairClassifier(LogisticRegression() if estimator is None else estimator, random_state=0, **options)


def compute_parity_gap(decisions, groups):
    return np.ptp([np.mean(decisions[groups == group]) for group in np.unique(groups)])
