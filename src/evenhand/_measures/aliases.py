"""The names that scikit-learn, fairlearn and torchmetrics use for built-in measures."""

from collections.abc import Collection

ALIASES = {
    "accuracy_score": "accuracy",
    "average_precision_score": "average_precision",
    "balanced_accuracy_score": "balanced_accuracy",
    "brier_score": "brier",
    "brier_score_loss": "brier",
    "demographic_parity": "selection_rate",
    "equal_opportunity": "true_positive_rate",
    "f1_score": "f1",
    "fnr": "false_negative_rate",
    "fpr": "false_positive_rate",
    "mae": "mean_absolute_error",
    "precision_score": "precision",
    "predictive_equality": "false_positive_rate",
    "recall": "true_positive_rate",
    "recall_score": "true_positive_rate",
    "rmse": "root_mean_squared_error",
    "roc_auc": "auroc",
    "roc_auc_score": "auroc",
    "sensitivity": "true_positive_rate",
    "statistical_parity": "selection_rate",
    "tpr": "true_positive_rate",
    "true_negative_rate": "specificity",
}


def resolve_alias(name: str, custom_names: Collection[str] = ()) -> str:
    """Return the built-in name for an alias, and any other name unchanged. `custom_names` shadow the aliases."""
    return name if name in custom_names else ALIASES.get(name, name)


def add_aliases(names: Collection[str]) -> list[str]:
    """Return `names` followed by their aliases, as the candidates to suggest for an unknown name."""
    return [*names, *(alias for alias, name in ALIASES.items() if name in names)]
