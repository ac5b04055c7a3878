"""Adapters that convert fitted models to `Predictions`. scikit-learn and torch are imported on first use."""

lazy from evenhand.adapters._fairness_metric import FairnessMetric
lazy from evenhand.adapters._policy_classifier import PolicyClassifier
lazy from evenhand.adapters._sklearn import from_sklearn
lazy from evenhand.adapters._torch import from_dropout, from_torch

__all__ = ["FairnessMetric", "PolicyClassifier", "from_dropout", "from_sklearn", "from_torch"]
