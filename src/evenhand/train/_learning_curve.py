"""Per-group learning curves: retraining on subsamples of each group, to extrapolate the benefit of more rows."""

from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from evenhand._analysis.learning_curves import (
    MAX_GROUPS,
    TRAINING_FRACTIONS,
    mark_highest_gain,
    summarize_learning_curve,
)
from evenhand._data.rows import Rows
from evenhand._measures.outputs import MIN_PROBABILITY
from evenhand._report.learning_curve import learning_curve_table
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import InputError
from evenhand._utils.parallel import map_ordered
from evenhand._utils.text import format_grouping_name
from evenhand.train._batches import Inputs
from evenhand.train._jobs import Subsample, create_pending_jobs, run_job
from evenhand.train._model_directory import initialize_directory
from evenhand.train._model_record import ModelRecord
from evenhand.train._networks import NetworkFactory
from evenhand.train._scoring import score_rows
from evenhand.train._splitting import TEST, TRAINING

# Retraining uses more runs and fewer members than the main model.
_MIN_RUNS = 5
_MAX_NETWORKS = 3
_MAX_DRAWS = 10


def validate_curve_groups(rows: Rows, by: tuple[str, ...]) -> None:
    """Raise InputError unless the first column of `by` exists and has few enough groups for a learning curve."""
    if not by:
        raise InputError("a learning curve subsamples each group in turn. Give --by COLUMN.")
    group_count = len(rows.get_group_codes(by[:1])[1])
    if group_count > MAX_GROUPS:
        raise InputError(
            f"a learning curve retrains for each group, and {format_grouping_name(by[:1])} has {group_count}; the "
            f"limit is {MAX_GROUPS}. Put a column with fewer groups first in --by."
        )


def _get_subsample_directory(directory: Path, group: int, fraction: float) -> Path:
    """Return the model directory of one subsample. All groups share the model that is trained on every row."""
    return directory / "learning-curve" / ("all" if fraction == 1 else f"group-{group}-share-{fraction}")


def _compute_losses(scores: FloatArray, rows: Rows) -> FloatArray:
    """Compute the ensemble's squared error or log loss, of shape (run, row)."""
    ensemble_scores = scores.mean(axis=1, dtype=np.float64)
    if rows.targets is not None:
        return (ensemble_scores[..., 0] - rows.targets) ** 2
    label_probabilities = ensemble_scores[:, np.arange(len(rows)), rows.label_codes]
    return -np.log(np.maximum(label_probabilities, MIN_PROBABILITY))


def compute_learning_curve(
    directory: Path,
    workspace: Path,
    model: ModelRecord,
    factory: NetworkFactory | None,
    executor: Executor | None,
    inputs: Inputs,
    rows: Rows,
    splits: IntArray,
) -> pl.DataFrame:
    """Retrain on fractions of each group's rows, and extrapolate that group's test loss.

    `rows` and `splits` are aligned with `inputs`. The result has one row per group of the first `by` column.
    """
    settings, by = model.settings, model.settings.by[:1]
    max_members = _MAX_NETWORKS if settings.method == "ensemble" else _MAX_DRAWS
    curve_settings = replace(
        settings, runs=max(settings.runs, _MIN_RUNS), members=min(settings.members or 1, max_members)
    )
    curve_model = model.model_copy(update={"settings": curve_settings})
    group_codes, group_names = rows.get_named_groups(by)
    subsamples = {
        _get_subsample_directory(directory, group, fraction): Subsample(group, fraction)
        for group in range(len(group_names))
        for fraction in TRAINING_FRACTIONS
    }
    jobs = []
    for path, subsample in subsamples.items():
        path.mkdir(parents=True, exist_ok=True)
        initialize_directory(path, curve_model, factory)
        jobs += create_pending_jobs(path, workspace, curve_model, factory, executor, subsample)
    list(map_ordered(run_job, jobs, executor, "Retraining"))

    test_indices = np.flatnonzero((splits == TEST) & rows.is_usable)
    test_rows = rows.take(test_indices)
    losses = {
        path: _compute_losses(score_rows(path, curve_model, factory, inputs, test_indices), test_rows)
        for path in subsamples
    }
    weights = np.ones(len(test_indices)) if rows.weights is None else rows.weights[test_indices]
    measure = "squared_error" if settings.is_regression else "log_loss"
    curves: list[Any] = []
    for group, name in enumerate(group_names):
        is_in_group = group_codes[test_indices] == group
        training_count = int(((group_codes == group) & (splits == TRAINING)).sum())
        paths = [_get_subsample_directory(directory, group, fraction) for fraction in TRAINING_FRACTIONS]
        group_losses = np.array([losses[path][:, is_in_group] for path in paths])
        curve = summarize_learning_curve(group_losses, weights[is_in_group], training_count)
        curves.append(curve | {"measure": measure, "by": list(by), "group": list(name)})
    return learning_curve_table(mark_highest_gain(curves))
