"""Per-row results: the `row_uncertainty` table, and `consistency` with nearest neighbours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from evenhand._data.classes import UNLABELLED
from evenhand._data.columns import as_frame
from evenhand._data.groups import factorise, resolve_groupings
from evenhand._data.predictions import Predictions, unwrap_predictions
from evenhand._data.rows import Rows
from evenhand._data.scored_rows import ScoredRows, compute_majority_vote
from evenhand._measures.layout import Layout
from evenhand._measures.means import MeanEstimator
from evenhand._measures.models import ENSEMBLE, ModelOutput
from evenhand._measures.neighbours import build_neighbour_query
from evenhand._measures.outputs import make_outputs
from evenhand._measures.tasks import MEASURES, get_classification_outputs, get_regression_outputs
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide, to_json_number
from evenhand._utils.exceptions import InputError, check_count, quote_value
from evenhand._utils.parallel import map_in_threads

_ROWS_PER_BATCH = 20_000


def compute_ensemble_decisions(data: ScoredRows) -> IntArray:
    """Return the index of the class that the ensemble predicts, of shape (run, row)."""
    return np.stack(
        [get_classification_outputs(data, run).ensemble.decisions[0] for run in range(data.ensemble.run_count)]
    )


def compute_row_values(data: ScoredRows, measure_names: list[str]) -> dict[str, FloatArray]:
    """Return, for each named measure, the values of shape (run, row) whose mean is that measure."""
    layout = Layout.from_data(data)
    values: dict[str, FloatArray] = {name: np.empty((layout.run_count, len(data))) for name in measure_names}
    for run in range(layout.run_count):
        for start in range(0, len(data), _ROWS_PER_BATCH):
            batch = slice(start, start + _ROWS_PER_BATCH)
            output = ModelOutput(ENSEMBLE, get_classification_outputs(data, run, batch), data.rows.take(batch), layout)
            for name in measure_names:
                estimator = MEASURES[name].estimator
                assert isinstance(estimator, MeanEstimator)
                values[name][run, batch] = estimator.get_values(output)
    return values


def build_identifier_table(rows: Rows, reserved_names: list[str]) -> pl.DataFrame:
    """Build a table of each row's position, id, label and groups.

    A group column whose name is already in use, or is in `reserved_names`, is prefixed with "group_".
    """
    columns = [pl.Series("row", np.arange(len(rows)))]
    if rows.ids is not None:
        columns.append(rows.ids.alias("id"))
    labels = rows.decode_labels()
    if labels is not None:
        columns.append(labels)
    used_names = {*reserved_names, "row", "id", "label"}
    for column in rows.groups.get_columns():
        name = column.name
        while name in used_names or (name != column.name and name in rows.groups.columns):
            name = f"group_{name}"
        used_names.add(name)
        columns.append(column.alias(name))
    return pl.DataFrame(columns)


def _build_regression_table(data: ScoredRows) -> pl.DataFrame:
    runs = [get_regression_outputs(data, run) for run in range(data.ensemble.run_count)]
    run_values = {"score": [outputs.mean for outputs in runs]}
    if data.ensemble.member_count > 1:
        run_values["epistemic"] = [outputs.epistemic for outputs in runs]
    if data.ensemble.variances is not None:
        run_values["aleatoric"] = [outputs.aleatoric for outputs in runs]
        run_values["predictive"] = [outputs.predictive for outputs in runs]
    columns = [pl.Series(name, np.mean(values, axis=0)) for name, values in run_values.items()]
    return build_identifier_table(data.rows, list(run_values)).with_columns(columns)


def _compute_row_uncertainties(data: ScoredRows) -> dict[str, FloatArray]:
    """Return each row's uncertainty and ensembling measures, averaged over runs. Undefined values are NaN."""
    names = [
        name
        for name, measure in MEASURES.items()
        if measure.category != "decisions" and isinstance(measure.estimator, MeanEstimator)
    ]
    uncertainties = {}
    for name, run_values in compute_row_values(data, names).items():
        values = run_values.mean(axis=0)
        if "members" in MEASURES[name].requirements and data.ensemble.member_count == 1:
            values[:] = np.nan
        if "labels" in MEASURES[name].requirements:
            values[data.rows.label_codes == UNLABELLED] = np.nan
        uncertainties[name] = values
    return uncertainties


def row_uncertainty(predictions: Predictions) -> pl.DataFrame:
    """Compute the ensemble's score, decision, uncertainties and diversity for each row.

    With several runs, each value is the mean over runs, and the decision is made from the mean score.
    With more than two classes, `score` is the probability of the predicted class. Undefined values are null.

    Args:
        predictions: The predictions of a classifier with one label, or of a regression model.

    Returns:
        A polars table in the order of the input rows, which starts with each row's position, id, label and groups.

    Raises:
        InputError: `predictions` is not a `Predictions` with one label, or its scores are only ranking scores.

    Example:
        >>> import evenhand as eh
        >>> eh.row_uncertainty(eh.Predictions([[1.0, 0.5], [0.0, 0.5]]))["epistemic"].to_list()
        [0.5, 0.0]
    """
    data = unwrap_predictions(predictions)
    ensemble = data.ensemble
    if ensemble.scale == "value":
        return _build_regression_table(data)
    if not ensemble.has_probabilities:
        raise InputError("row_uncertainty requires probabilities or logits; predictions has ranking scores.")
    uncertainties = _compute_row_uncertainties(data)
    majority_decisions = None
    if ensemble.decisions is not None:
        majority_decisions = compute_majority_vote(np.concatenate(ensemble.decisions))[None].view(np.uint8)
    mean_scores = ensemble.scores.mean(axis=(0, 1), dtype=np.float64)[None]
    outputs = make_outputs(mean_scores, data.rows.label_codes, ensemble.effective_threshold, majority_decisions)
    probabilities, _ = outputs.forecast
    return build_identifier_table(data.rows, ["score", "decision", *uncertainties]).with_columns(
        pl.Series("score", probabilities[0]),
        pl.Series("decision", data.rows.classes).gather(outputs.decisions[0]),
        *(pl.Series(name, values).fill_nan(None) for name, values in uncertainties.items()),
    )


_SWEEP_K_VALUES = range(3, 21)
_MAX_CATEGORIES = 500
# Distances that differ by at most this fraction are tied.
_TIE_TOLERANCE = 1e-9
_NEIGHBOUR_VALUES_PER_BATCH = 250_000


@dataclass(frozen=True)
class Consistency:
    """The result of `consistency`. A score of 1 means that a row's value equals its neighbours' mean.

    Attributes:
        rows: Each row's consistency scores for `decision`, `aleatoric` and `epistemic`.
        groups: Each group's mean scores, overall (where `label` is null) and for each true label.
        sweep: The same means for every k from 3 to 20.
    """

    rows: pl.DataFrame
    groups: pl.DataFrame
    sweep: pl.DataFrame


def consistency(
    predictions: Predictions, features: Any, *, k: int = 10, by: str | Sequence[str | Sequence[str]] | None = None
) -> Consistency:
    """Compute each row's consistency with its k nearest neighbours: 1 - abs(its value - their mean).

    Distance is Euclidean on standardised features. Every row that is tied with the k-th nearest is a neighbour.

    Args:
        predictions: A classifier's predictions.
        features: A table or an array of shape (row, feature), in the same row order. Text columns are one-hot encoded.
        k: The number of neighbours.
        by: The groupings to average over, as in `audit`.

    Returns:
        A `Consistency`, which can be passed to `audit` to include it in the result and the report.

    Raises:
        InputError: `features` has missing values or the wrong number of rows, `k` is out of range, or the model is a
            regression.

    Example:
        >>> import evenhand as eh
        >>> hired = eh.Predictions(decisions=[1, 1, 1, 0, 1, 0, 0, 0] * 50, groups={"sex": list("MMMMFFFF") * 50})
        >>> eh.consistency(hired, {"grade": [3, 3, 3, 1, 3, 1, 1, 1] * 50}).rows["decision"].min()
        1.0
    """
    k = check_count("k", k)
    data = unwrap_predictions(predictions)
    row_count = len(data)
    if data.ensemble.scale == "value":
        raise InputError('consistency requires a classifier; predictions has scale="value".')
    if k >= row_count:
        raise InputError(f"k must be less than the number of rows ({row_count:,}); got k={k}.")
    points = _standardise_features(features, data)
    k_values = sorted({k, *(sweep_k for sweep_k in _SWEEP_K_VALUES if sweep_k < row_count)})
    weights = np.ones(row_count) if data.rows.weights is None else data.rows.weights

    # Every measure, run and component becomes a column of one matrix, so that neighbours are searched for once.
    values_by_measure = _compute_compared_values(data)
    measure_names = list(values_by_measure)
    blocks = [values.transpose(1, 0, 2).reshape(row_count, -1) for values in values_by_measure.values()]
    block_starts = np.cumsum([0, *(block.shape[1] for block in blocks[:-1])])
    matrix = np.concatenate(blocks, axis=1)
    scores_by_k = {}
    for neighbour_count, means in zip(k_values, _iter_neighbour_means(points, matrix, weights, k_values), strict=True):
        distances = np.add.reduceat(np.abs(matrix - means), block_starts, axis=1)
        scores_by_k[neighbour_count] = 1 - distances / data.ensemble.run_count

    schema: dict[str, Any] = {
        "measure": pl.String,
        "by": pl.List(pl.String),
        "group": pl.List(pl.String),
        "label": pl.String,
        "k": pl.Int64,
        "estimate": pl.Float64,
        "n": pl.Int64,
    }
    sweep = pl.DataFrame(list(_iter_group_means(data, by, measure_names, scores_by_k, weights)), schema=schema)
    rows = build_identifier_table(data.rows, measure_names).with_columns(
        pl.Series(name, scores.copy()).fill_nan(None)
        for name, scores in zip(measure_names, scores_by_k[k].T, strict=True)
    )
    return Consistency(rows, sweep.filter(pl.col("k") == k), sweep)


def _compute_compared_values(data: ScoredRows) -> dict[str, FloatArray]:
    """Return, for each measure, the values of shape (run, row, component) that are compared with the neighbours'."""
    one_hot_decisions = compute_ensemble_decisions(data)[..., None] == np.arange(len(data.rows.classes))
    # Half the L1 distance from the neighbours' mean one-hot vector is the proportion that have another decision.
    values = {"decision": one_hot_decisions / 2}
    if data.ensemble.has_probabilities:
        names = ["aleatoric", "epistemic"] if data.ensemble.member_count > 1 else ["aleatoric"]
        for name, uncertainties in compute_row_values(data, names).items():
            values[name] = uncertainties[..., None]
    return values


def _standardise_features(features: Any, data: ScoredRows) -> FloatArray:
    """Convert `features` to a numeric matrix whose columns have mean 0 and, unless constant, variance 1."""
    if isinstance(features, np.ndarray | list):
        array = np.asarray(features)
        features = {f"feature {i + 1}": column for i, column in enumerate(array.reshape(len(array), -1).T)}
    frame = as_frame("features", features)
    if len(frame) != len(data):
        raise InputError(
            f"features must have the same number of rows as predictions ({len(data):,}); got {len(frame):,}."
        )
    points = np.hstack([_encode_feature(column) for column in frame.get_columns()]).astype(np.float64)
    std = points.std(axis=0)
    return np.asarray((points - points.mean(axis=0)) / np.where(std > 0, std, 1))


def _encode_feature(column: pl.Series) -> FloatArray:
    """Return a numeric feature as one column, and any other feature as one-hot columns."""
    if column.dtype.is_numeric():
        values = column.cast(pl.Float64).to_numpy()
        if not np.isfinite(values).all():
            row_number = int(np.argmin(np.isfinite(values))) + 1
            raise InputError(
                f"feature {quote_value(column.name)} is missing or infinite in row {row_number:,}. "
                "Impute the value, or remove the column from features."
            )
        return values[:, None]
    factor = factorise(column, _MAX_CATEGORIES, "Remove the column from features.")
    category_count = len(factor.keys)
    # A binary feature needs one column. A second would count it twice in the distance.
    first_category = 1 if category_count == 2 else 0
    return factor.codes[:, None] == np.arange(first_category, category_count)


def _iter_neighbour_means(
    points: FloatArray, values: FloatArray, weights: FloatArray, k_values: list[int]
) -> Iterator[FloatArray]:
    """Yield, for each k, the weighted mean of `values` over each row's neighbours, excluding the row itself.

    Args:
        points: The standardised features, of shape (row, feature). Duplicate points are queried once.
        values: Of shape (row, column), as is each result.
        weights: Of shape (row,).
        k_values: The numbers of neighbours, in increasing order.
    """
    unique_points, point_codes, point_counts = _find_unique_points(points)
    # The weighted values, with the weight itself as a last column.
    row_terms = np.column_stack([values * weights[:, None], weights])
    point_sums = np.column_stack([np.bincount(point_codes, column) for column in row_terms.T])
    neighbourhood_sums = np.empty((len(k_values), *point_sums.shape))
    query_size = k_values[-1] + 2
    find_neighbours = build_neighbour_query(unique_points, query_size)

    def sum_neighbourhoods(batch: IntArray) -> IntArray:
        """Fill `neighbourhood_sums` for the points in `batch`, and return those whose ties may exceed the query."""
        distances, neighbours = find_neighbours(batch, query_size)
        # These arrays have shape (rank, point), and the ranks below have shape (k, point).
        distances, neighbours = np.ascontiguousarray(distances.T), np.ascontiguousarray(neighbours.T)
        other_row_counts = np.cumsum(point_counts[neighbours], axis=0) - 1
        cumulative_sums = np.cumsum(point_sums.take(neighbours, axis=0), axis=0)
        columns = np.arange(len(batch))
        kth_ranks = np.stack([(other_row_counts[:k] < k).sum(axis=0) for k in k_values])
        radii = distances[kth_ranks, columns] * (1 + _TIE_TOLERANCE)
        last_ranks = np.stack([(distances <= radius).sum(axis=0) - 1 for radius in radii])
        neighbourhood_sums[:, batch] = cumulative_sums[last_ranks, columns]
        return batch[(last_ranks[-1] == query_size - 1) & (query_size < len(unique_points))]

    pending: IntArray = np.arange(len(unique_points))
    while len(pending):
        query_size = min(query_size, len(unique_points))
        batch_count = min(
            1 + len(pending) * query_size * row_terms.shape[1] // _NEIGHBOUR_VALUES_PER_BATCH, len(pending)
        )
        pending = np.concatenate(map_in_threads(sum_neighbourhoods, np.array_split(pending, batch_count)))
        query_size *= 4

    for sums in neighbourhood_sums:
        neighbour_sums = sums.take(point_codes, axis=0) - row_terms
        yield divide(neighbour_sums[:, :-1], neighbour_sums[:, -1:])


def _find_unique_points(points: FloatArray) -> tuple[FloatArray, IntArray, IntArray]:
    """Return the distinct rows of `points`, each row's index among them, and their counts."""
    # Rows sort faster as byte strings than field by field. Adding 0.0 converts -0.0 to 0.0.
    keys = np.ascontiguousarray(points + 0.0, ">f8").view(f"V{8 * points.shape[1]}").ravel()
    _, first_rows, codes, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    return points[first_rows], codes, counts


def _iter_group_means(
    data: ScoredRows, by: Any, measure_names: list[str], scores_by_k: dict[int, FloatArray], weights: FloatArray
) -> Iterator[dict[str, Any]]:
    """Yield the rows of `Consistency.sweep`: one for each group, label, k and measure."""
    labels = data.rows.label_codes
    label_masks: list[tuple[str | None, BoolArray]] = [(None, np.ones(len(labels), dtype=bool))]
    for class_index, class_value in enumerate(data.rows.classes):
        if (labels == class_index).any():
            label_masks.append((str(class_value), labels == class_index))
    group_columns = data.rows.groups.columns
    groupings = resolve_groupings(by, group_columns) if by or group_columns else []
    for grouping in [(), *groupings]:
        group_codes, groups = data.rows.get_named_groups(grouping)
        for group_code, group in enumerate(groups):
            for label, has_label in label_masks:
                rows = np.flatnonzero(has_label & (group_codes == group_code) & (weights > 0))
                row_weights = weights[rows]
                for k, scores in scores_by_k.items():
                    means = divide(row_weights @ scores.take(rows, axis=0), row_weights.sum())
                    for name, mean in zip(measure_names, means, strict=True):
                        yield {
                            "measure": name,
                            "by": list(grouping),
                            "group": list(group),
                            "label": label,
                            "k": k,
                            "estimate": to_json_number(mean),
                            "n": len(rows),
                        }
