"""The public `train` and `predict` functions."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from evenhand._data.classes import UNLABELLED, ClassColumn
from evenhand._data.predictions import Predictions, unwrap_predictions
from evenhand._data.rows import Rows
from evenhand._data.scored_rows import ScoredRows
from evenhand._data.values import normalize_key
from evenhand._io.joins import gather_column
from evenhand._io.readers import read_predictions
from evenhand._report.learning_curve import render_learning_curve
from evenhand._utils import limits
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.dependencies import require_extra
from evenhand._utils.exceptions import EvenhandWarning, InputError, format_list
from evenhand._utils.filesystem import PathLike, translate_write_errors, write_text
from evenhand._utils.parallel import map_ordered
from evenhand._utils.text import pluralize
from evenhand.train._settings import CUSTOM_NETWORK, Settings
from evenhand.train._splitting import SPLIT_NAMES, TEST, TRAINING, UNUSED, VALIDATION, split_rows
lazy from evenhand.train._batches import Inputs
lazy from evenhand.train._features import Feature, fit_features, select_feature_names
lazy from evenhand.train._jobs import TARGETS_FILE_NAME, create_pending_jobs, run_job
lazy from evenhand.train._learning_curve import compute_learning_curve, validate_curve_groups
lazy from evenhand.train._model_directory import (
    LEARNING_CURVE_FILE_NAME,
    MODEL_FILE_NAME,
    initialize_directory,
    open_workspace,
    read_model,
)
lazy from evenhand.train._model_record import ModelRecord
lazy from evenhand.train._networks import NetworkFactory, validate_networks
lazy from evenhand.train._scoring import score_rows
lazy from evenhand.train._source import TrainingSource
lazy from evenhand.train._timm import get_normalizations, resolve_image_transform


class _HeldOutPredictions(NamedTuple):
    validation: Predictions
    test: Predictions


class Trained(_HeldOutPredictions):
    """The predictions that `train` saved. It unpacks as `(validation, test)`.

    Attributes:
        validation: Predictions for the validation rows.
        test: Predictions for the test rows.
        learning_curve: With `learning_curve=True`, a table with one row per group: its loss with fewer training rows
            and, in `estimate`, the extrapolated reduction in loss from doubling them. `gain_per_row` and `conclusion`
            rank the groups by the benefit of one more row.
    """

    learning_curve: pl.DataFrame | None = None


def train(
    table: Any,
    *,
    label: str,
    out: PathLike,
    network: str | Sequence[str] | NetworkFactory | None = None,
    executor: Executor | None = None,
    learning_curve: bool = False,
    **options: Any,
) -> Trained:
    """Train a model, and save it in `out` with its predictions, validation.parquet and test.parquet.

    A second call with the same arguments resumes training, and skips the finished members.

    Args:
        table: A file path, a pandas, polars or Arrow table, or a dict of columns. A feature's cells may be vectors.
        label: The column to predict.
        out: The model directory.
        network: The name of a built-in network, several names to mix in an ensemble, or a function of
            (shape, classes) that returns a new torch module with one logit per class.
        executor: Runs the training jobs. Its workers must reach `out` under the same path.
        learning_curve: Also retrain on subsamples of each group of the first `by` column, and write
            learning-curve.html.
        **options: The flags of `evenhand train`, with underscores: by, method, members, runs, seed and so on.

    Returns:
        A `Trained` pair: the predictions for the validation rows, and for the test rows.

    Raises:
        InputError: An option or the data is invalid, `out` holds a different model, or another run has locked `out`.

    Example:
        >>> from evenhand.train import train
        >>> from evenhand.datasets import make_synthetic
        >>> table = make_synthetic("sd3")
        >>> validation, test = train(table, label="label", by="group", members=3, epochs=2, out="model")
        >>> test.members
        3
    """
    require_extra("train", "train")
    factory = network if callable(network) else None
    settings = Settings.from_options(options | {"label": label, "network": CUSTOM_NETWORK if factory else network})
    validate_networks(settings)
    provided_names = [name for name, value in options.items() if value is not None]
    settings.validate_applicable(provided_names)

    source = TrainingSource.from_data(table, settings)
    dataset = unwrap_predictions(_make_placeholder_predictions(source))
    if learning_curve:
        validate_curve_groups(dataset.rows, settings.by)
    splits = _assign_splits(source, dataset.rows, has_validation_share="validation_share" in provided_names)
    # The prepared arrays hold only these rows of the table.
    used_indices = np.flatnonzero(splits != UNUSED)
    used_splits = splits[used_indices]

    directory = Path(out).absolute()
    prediction_paths = {split: directory / f"{SPLIT_NAMES[split]}.parquet" for split in (VALIDATION, TEST)}
    with open_workspace(directory, prediction_paths.values(), source.files) as workspace:
        model, inputs = _prepare_training(directory, workspace, source, dataset, splits)
        model = initialize_directory(directory, model, factory)
        jobs = create_pending_jobs(directory, workspace, model, factory, executor)
        if jobs:
            for path in prediction_paths.values():
                path.unlink(missing_ok=True)
        list(map_ordered(run_job, jobs, executor, "Training"))

        for split, path in prediction_paths.items():
            if not path.exists():
                scores = score_rows(directory, model, factory, inputs, np.flatnonzero(used_splits == split))
                row_indices = np.flatnonzero(splits == split)
                _build_predictions(source, model, scores, row_indices, strict=True).write_parquet(path)
        trained = Trained(*map(read_predictions, prediction_paths.values()))

        if learning_curve:
            used_rows = dataset.rows.take(used_indices)
            curve = compute_learning_curve(
                directory, workspace, model, factory, executor, inputs, used_rows, used_splits
            )
            write_text(directory / LEARNING_CURVE_FILE_NAME, render_learning_curve(curve.to_dicts()), source.files)
            trained.learning_curve = curve
    return trained


def predict(
    folder: PathLike, data: Any, *, id: str | None = None, network: NetworkFactory | None = None
) -> Predictions:
    """Score new rows with a trained model. Labels, groups and ids are included if `data` has their columns.

    Args:
        folder: The model directory: the `out` argument of `train`.
        data: A file path or a table, as for `train`.
        id: The column that identifies a row, if it differs from the `id` of `train`. A randomized policy needs one.
        network: The function that was passed to `train` as `network`, if any.

    Returns:
        `Predictions` for the new rows.

    Raises:
        InputError: The model is unfinished or damaged, `network` does not match it, or `data` lacks one of its inputs
            or encodes it differently.

    Example:
        >>> from evenhand.train import predict, train
        >>> from evenhand.datasets import make_synthetic
        >>> table = make_synthetic("sd3")
        >>> _ = train(table, label="label", by="group", members=3, epochs=2, out="model")
        >>> len(predict("model", table.head(5)))
        5
    """
    require_extra("train", "predict")
    directory = Path(folder)
    model = read_model(directory)
    validate_networks(model.settings)
    if network is not None and model.settings.network != (CUSTOM_NETWORK,):
        raise InputError(
            f"network= would have no effect: {folder} uses {format_list(model.settings.network)}. Remove it."
        )
    settings = replace(model.settings, id=id or model.settings.id)
    source = TrainingSource.from_data(data, settings, [feature.name for feature in model.features])
    if id is not None:
        gather_column([source.table], id)  # Raises if the column is missing.
    if model.classes and source.table.find_name(settings.label):
        _validate_labels(source, model.classes)
    source.files += tuple(path.absolute() for path in directory.iterdir() if path.suffix in (".json", ".safetensors"))

    row_indices = np.arange(len(source.table))
    with TemporaryDirectory() as workspace, translate_write_errors(workspace):
        source.write_inputs(Path(workspace), row_indices, model.features, model.scaling, model.image_transform)
        scores = score_rows(directory, model, network, Inputs(Path(workspace), settings.input_kind), row_indices)
    return _build_predictions(source, model, scores, row_indices, strict=False)


def _prepare_training(
    directory: Path, workspace: Path, source: TrainingSource, dataset: ScoredRows, splits: IntArray
) -> tuple[ModelRecord, Inputs]:
    """Resolve `source.settings`, write the input and target arrays to `workspace`, and describe their model."""
    stored_model = read_model(directory) if (directory / MODEL_FILE_NAME).exists() else None
    settings, image_transform = resolve_image_transform(source.settings)
    if stored_model:
        # A resumed model keeps its preprocessing. Without a transform, that includes the default image size.
        image_transform = stored_model.image_transform
        settings = settings if image_transform else source.settings
    source.settings = settings = settings.resolve_defaults(int((splits == TRAINING).sum()))
    features = _resolve_features(source, splits, stored_model)
    used_indices = np.flatnonzero(splits != UNUSED)
    if stored_model and settings.images:
        scaling = source.write_inputs(workspace, used_indices, features, stored_model.scaling, image_transform)
    else:
        training_indices = np.flatnonzero(splits[used_indices] == TRAINING)
        scaling = source.write_inputs(workspace, used_indices, features, training_indices, image_transform)
    target_scaling = _write_targets(workspace / TARGETS_FILE_NAME, dataset.rows, splits, settings)

    inputs = Inputs(workspace, settings.input_kind)
    data_hash = hashlib.sha256(json.dumps(dataset.compute_digest(dataset.rows.groups.columns)).encode())
    for array in (splits.astype(np.uint8), *inputs.arrays):
        data_hash.update(array.data)
    model = ModelRecord(
        settings=settings,
        classes=[] if target_scaling else list(dataset.rows.classes),
        target=target_scaling,
        shape=inputs.shape,
        features=features,
        streams=scaling.sequence_scalings,
        pixel_range=scaling.pixel_range,
        normalisation=get_normalizations(settings),
        image_transform=image_transform,
        data_hash=data_hash.hexdigest(),
    )
    return model, inputs


def _resolve_features(source: TrainingSource, splits: IntArray, stored_model: ModelRecord | None) -> list[Feature]:
    """Fit the feature encoding. A resumed model keeps its own, which an earlier release may have fitted differently."""
    if source.settings.input_kind != "table":
        return []
    if stored_model and stored_model.settings == source.settings:
        stored_names = [feature.name for feature in stored_model.features]
        if stored_names == select_feature_names(source.table, source.settings):
            return stored_model.features
    return fit_features(source.table, np.flatnonzero(splits == TRAINING), source.settings)


def _write_targets(path: Path, rows: Rows, splits: IntArray, settings: Settings) -> tuple[float, float] | None:
    """Write the labels, sample weights, group codes and split codes of the used rows.

    Returns:
        For regression, the mean and standard deviation of the training labels; otherwise None.
    """
    is_training = splits == TRAINING
    labels, target_scaling = rows.label_codes.astype(np.int64), None
    if rows.targets is not None:
        mean, sd = float(rows.targets[is_training].mean()), float(rows.targets[is_training].std())
        if not sd:
            raise InputError(f"the label is {mean:g} in every training row. Regression needs labels that vary.")
        labels, target_scaling = np.nan_to_num((rows.targets - mean) / sd).astype(np.float32), (mean, sd)
    weights = np.ones(len(splits)) if rows.weights is None else rows.weights
    arrays: dict[str, Any] = {
        "labels": labels,
        "weights": (weights / weights[is_training].mean()).astype(np.float32),
        "groups": rows.get_group_codes(settings.by if settings.remedy else ())[0],
        "curve_groups": rows.get_group_codes(settings.by[:1])[0],
        "splits": splits,
    }
    np.savez(path, **{name: array[splits != UNUSED] for name, array in arrays.items()})
    return target_scaling


def _build_predictions(
    source: TrainingSource, model: ModelRecord, scores: FloatArray, row_indices: IntArray, *, strict: bool
) -> Predictions:
    if model.settings.is_regression:
        means, variances = scores[..., 0], scores[..., 1]
        return source.build_predictions(means, row_indices, strict=strict, scale="value", variances=variances)
    positive = model.classes[1] if len(model.classes) == 2 else None
    return source.build_predictions(scores, row_indices, strict=strict, classes=model.classes, positive=positive)


def _read_classes(source: TrainingSource, declared_classes: Sequence[Any]) -> list[str]:
    column = gather_column([source.table], source.settings.label)
    return list(ClassColumn(column, declared_classes).spellings_by_key.values())


def _validate_labels(source: TrainingSource, model_classes: Sequence[Any]) -> None:
    known_keys = [normalize_key(value) for value in model_classes]
    unknown_labels = [value for value in _read_classes(source, model_classes) if normalize_key(value) not in known_keys]
    if unknown_labels:
        raise InputError(
            f"the labels include {format_list(unknown_labels)}, but the model's classes are "
            f"{format_list(model_classes)}. Correct them, or remove the label column."
        )


def _make_placeholder_predictions(source: TrainingSource) -> Predictions:
    """Give every row a constant score, so that labels, groups and ids are validated before training starts."""
    row_count = len(source.table)
    row_indices = np.arange(row_count)
    if source.settings.is_regression:
        return source.build_predictions(np.zeros((1, 1, row_count)), row_indices, strict=True, scale="value")
    positive = source.settings.positive
    classes = _read_classes(source, [positive])
    if len(classes) < 2:
        raise InputError(
            f"the label has {format_list(classes) or 'no value'} only. Training needs at least two classes."
        )
    scores = np.full((1, 1, row_count, len(classes)), 1 / len(classes))
    return source.build_predictions(scores, row_indices, strict=True, classes=classes, positive=positive)


def _assign_splits(source: TrainingSource, rows: Rows, *, has_validation_share: bool) -> IntArray:
    """Return each row's split code, stratified by label and group. Only test rows may lack a label."""
    labels, settings = rows.labels, source.settings
    assert labels is not None
    strata = labels.astype(np.int64)
    for column in rows.groups.columns:
        combined_codes = strata * (limits.MAX_GROUPS_PER_COLUMN + 1) + rows.get_factor(column).codes
        strata = np.unique(combined_codes, return_inverse=True)[1]
    clusters = None if rows.clusters is None else rows.clusters.alias(settings.cluster or "")
    split_column = gather_column([source.table], settings.split) if settings.split else None
    splits = split_rows(strata, clusters, split_column, settings, has_validation_share=has_validation_share)

    lacks_label = (labels == UNLABELLED) & np.isin(splits, (TRAINING, VALIDATION))
    if lacks_label.any():
        message = f"training and validation exclude {pluralize(int(lacks_label.sum()), 'row')} with no label."
        warnings.warn(message, EvenhandWarning, stacklevel=3)
        splits[lacks_label] = UNUSED
    for split, name in enumerate(SPLIT_NAMES):
        if split not in splits:
            raise InputError(f"the split has no {name} rows. Provide more rows or clusters, or another split.")
    training_labels = labels[splits == TRAINING]
    missing_classes = [value for code, value in enumerate(rows.classes) if code not in training_labels]
    if missing_classes:
        raise InputError(
            f"no training row has the label {format_list(missing_classes)}. Provide such rows or, if the label is "
            "continuous, use --task regression."
        )
    return splits
