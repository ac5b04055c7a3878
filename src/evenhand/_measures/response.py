"""Sums of labelled and unlabelled rows in each (group, decision) cell, from which response rates are estimated."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evenhand._measures.base import NO_LABEL, GroupSums, Statistic
from evenhand._measures.chunks import Chunk
from evenhand._measures.models import ENSEMBLE, Model, ModelOutput
from evenhand._measures.multilabel import LABEL_DECISION_COUNTS
from evenhand._measures.rates import DECISION_ROW_COUNTS, DECISION_WEIGHTS, count_decisions, get_decision_row_counts
from evenhand._utils.arrays import FloatArray, apply_weights, divide


def _add_squared_weights(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    for classes, probability in output.decisions:
        count_decisions(sums, chunk, classes, apply_weights(probability, chunk.weights))


# As DECISION_ROW_COUNTS, but the sum of squared weights.
SQUARED_WEIGHTS = Statistic("squared_weights", DECISION_ROW_COUNTS.get_shape, _add_squared_weights)


def define_prediction_bins(edges: Sequence[float]) -> Statistic:
    """Define a regression's sums on the axes (bin of the prediction, label is missing, power of the weight).

    A prediction's bin substitutes for a classifier's decision.
    """

    def add(sums: FloatArray, chunk: Chunk, output: ModelOutput[Any]) -> None:
        bins = np.searchsorted(edges, output.outputs.mean)
        for power, (rows, values) in enumerate([(chunk.unweighted, None), (chunk, None), (chunk, chunk.weights)]):
            rows.add_at(sums[..., power], (bins, chunk.is_unlabelled), values)

    return Statistic("prediction_bins", lambda *_: (len(edges) + 1, 2, 3), add)


def sum_response_cells(sums: GroupSums, model: Model) -> FloatArray:
    """Return sums on the axes (group, output, decision, label is missing, power of the weight from 0 to 2)."""
    if sums.layout.is_regression:
        return sums.get_sums(define_prediction_bins(())).mean(axis=1, keepdims=True)
    if sums.layout.pooled_label_count:
        rows, weights = np.moveaxis(sums.get_sums(LABEL_DECISION_COUNTS).mean(axis=1), -1, 0)
        return np.stack([rows, weights, np.nan_to_num(divide(weights**2, rows))], axis=-1)
    model = model if model.averaged and sums.has_statistic(DECISION_WEIGHTS, model) else ENSEMBLE
    rows, weights = get_decision_row_counts(sums, model), sums.get_sums(DECISION_WEIGHTS, model).sum(axis=-1)
    has_squares = sums.has_statistic(SQUARED_WEIGHTS, model)
    squares = sums.get_sums(SQUARED_WEIGHTS, model) if has_squares else np.nan_to_num(divide(weights**2, rows))
    # (group, 1, decision, outcome, power).
    by_outcome = np.stack([rows, weights, squares], axis=-1).mean(axis=1)
    return np.stack([by_outcome[..., :NO_LABEL, :].sum(axis=-2), by_outcome[..., NO_LABEL, :]], axis=-2)
