"""Fairness metrics as plain functions, for notebooks, model selection and training loops."""

from evenhand.metrics._decisions import (
    average_odds_difference,
    demographic_parity_difference,
    demographic_parity_ratio,
    equal_opportunity_difference,
    equal_opportunity_ratio,
    equalized_odds_difference,
    equalized_odds_ratio,
)
from evenhand.metrics._ensembles import (
    aleatoric_uncertainty_ratio,
    disparate_benefit,
    epistemic_uncertainty_ratio,
    predictive_uncertainty_ratio,
)
from evenhand.metrics._scoring import make_fairness_scorer
lazy from evenhand.metrics._group_table import compute_group_metrics

__all__ = [
    "aleatoric_uncertainty_ratio",
    "average_odds_difference",
    "compute_group_metrics",
    "demographic_parity_difference",
    "demographic_parity_ratio",
    "disparate_benefit",
    "epistemic_uncertainty_ratio",
    "equal_opportunity_difference",
    "equal_opportunity_ratio",
    "equalized_odds_difference",
    "equalized_odds_ratio",
    "make_fairness_scorer",
    "predictive_uncertainty_ratio",
]
