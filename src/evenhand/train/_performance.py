"""A trained ensemble's overall performance on its test rows."""

from typing import Literal, NamedTuple

from evenhand._data.predictions import Predictions, unwrap_predictions
from evenhand._measures.per_row import compute_ensemble_decisions


class Performance(NamedTuple):
    """A metric on the labelled rows, for the ensemble and for the best constant prediction."""

    metric: Literal["accuracy", "rmse"]
    value: float
    baseline: float
    row_count: int


def compute_performance(predictions: Predictions) -> Performance | None:
    """Compute the accuracy or, for regression, the root mean squared error. Return None if no row has a label."""
    scored_rows = unwrap_predictions(predictions)
    labels, targets = scored_rows.rows.label_codes, scored_rows.rows.targets
    has_label = labels >= 0
    row_count = int(has_label.sum())
    if not row_count:
        return None
    if targets is not None:
        rmse = ((predictions.scores.mean(axis=1) - targets)[:, has_label] ** 2).mean() ** 0.5
        return Performance("rmse", float(rmse), float(targets[has_label].std()), row_count)
    accuracy = (compute_ensemble_decisions(scored_rows) == labels)[:, has_label].mean()
    majority_rate = max((labels[has_label] == code).mean() for code in range(len(predictions.classes)))
    return Performance("accuracy", float(accuracy), float(majority_rate), row_count)
