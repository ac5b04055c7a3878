"""Tools for scikit-learn estimators: bootstrap ensembles, gap explanations, learning curves and fair refitting."""

from evenhand._utils.dependencies import require_extra as _require
lazy from evenhand.estimators._bootstrap import BootstrapClassifier, BootstrapRegressor
lazy from evenhand.estimators._explain import explain
lazy from evenhand.estimators._fair_classifier import FairClassifier
lazy from evenhand.estimators._learning_curve import learning_curve

__all__ = ["BootstrapClassifier", "BootstrapRegressor", "FairClassifier", "explain", "learning_curve"]

_require("sklearn", "evenhand.estimators")
