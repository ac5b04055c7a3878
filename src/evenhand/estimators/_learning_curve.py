"""Per-group learning curves of any estimator, by cross-validation with each group's rows subsampled."""

from itertools import product
from typing import Any

import numpy as np
import polars as pl
from sklearn.utils import check_random_state

from evenhand._analysis.learning_curves import (
    MAX_GROUPS,
    TRAINING_FRACTIONS,
    mark_highest_gain,
    summarize_learning_curve,
)
from evenhand._data.columns import check_indexes, extract_columns
from evenhand._data.groups import Group
from evenhand._data.predictions import Predictions, unwrap_predictions
from evenhand._measures.outputs import MIN_PROBABILITY
from evenhand._report.learning_curve import learning_curve_table, render_learning_curve
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import InputError, format_list, quote_value, suggest_names
from evenhand._utils.filesystem import PathLike, check_writable, write_text
from evenhand._utils.progress import track_progress
from evenhand.adapters._sklearn_regressors import is_regressor
from evenhand.estimators._refitting import (
    assign_folds,
    clone_with_seed,
    resolve_early_stopping,
    sample_missing_class_rows,
    take_rows,
    translate_unknown_category_error,
    validate_refittable,
    validate_training_data,
)

_FOLD_COUNT = 5
# A single repetition of the cross-validation is too noisy for a group of a few hundred rows.
_REPEAT_COUNT = 3


def learning_curve(
    model: Any, X: Any, y: Any, *, groups: Any, by: str, html: PathLike | None = None, random_state: Any = 0
) -> pl.DataFrame:
    """Estimate each group's learning curve, to rank the groups by the value of one more training row.

    This runs 5-fold cross-validation three times. Clones are fitted on each training set, and again with each group
    subsampled to a half and a quarter: 75 fits for two groups, and 30 more for each further group.

    Args:
        model: A classifier with `predict_proba`, or a regressor, fitted or not. It is not modified.
        X: The features, as the model takes them.
        y: The labels.
        groups: The group columns: a pandas, polars or Arrow table, or a dict of columns.
        by: The column whose groups are subsampled. It may have up to 12 groups.
        html: The path of an HTML report to write, with the charts.
        random_state: Seeds the folds, the subsampling and the clones.

    Returns:
        The table of `Trained.learning_curve`, with one row for each group. `gain_per_row` is the increase in the
        group's held-out loss when half of its training rows are removed, divided by the number removed. `worth_most`
        marks a group whose confidence interval is above 0 and above all the others. `conclusion` is a summary sentence.

    Raises:
        InputError: The model has no `predict_proba` or cannot be refitted, or `groups` does not match the rows.

    Example:
        >>> from evenhand.estimators import learning_curve
        >>> from sklearn.linear_model import LogisticRegression
        >>> features, labels, sex = [[0], [1], [2], [3]] * 50, [0, 0, 1, 1] * 50, {"sex": ["F"] * 40 + ["M"] * 160}
        >>> learning_curve(LogisticRegression(), features, labels, groups=sex, by="sex")["rows"].to_list()
        [32, 128]
    """
    validate_refittable(model)
    is_regression = is_regressor(model)
    if html is not None:
        check_writable(html)
    columns = extract_columns("groups", groups)
    check_indexes({"X": X, "y": y} | {f"groups[{name!r}]": column for name, column in columns.items()})
    features, labels = validate_training_data(X, y, is_regression=is_regression)
    group_codes, group_names = _encode_groups(columns, by, len(labels))
    class_codes = np.zeros_like(group_codes) if is_regression else _encode_classes(labels)
    estimator = resolve_early_stopping(model, len(labels))

    rng = np.random.default_rng(check_random_state(random_state).randint(2**31 - 1))
    repeats = [assign_folds(group_codes, class_codes, _FOLD_COUNT, rng) for _ in range(_REPEAT_COUNT)]
    test_masks = np.array([folds == fold for folds in repeats for fold in range(_FOLD_COUNT)])
    # To reduce variance, the fits of one split share a seed and a row order, so their subsamples are nested.
    shuffled_train_rows = [rng.permutation(np.flatnonzero(~test_mask)) for test_mask in test_masks]
    seeds = rng.integers(2**31, size=len(test_masks))
    # Each is a group to subsample and an index into TRAINING_FRACTIONS. All groups share the full fit.
    subsamples = [
        (None, len(TRAINING_FRACTIONS) - 1),
        *product(range(len(group_names)), range(len(TRAINING_FRACTIONS) - 1)),
    ]
    jobs = list(product(range(len(test_masks)), subsamples))
    losses = np.zeros((len(TRAINING_FRACTIONS), *test_masks.shape))
    for split, (group, fraction_index) in track_progress(jobs, "Refitting", len(jobs)):
        pool = shuffled_train_rows[split]
        group_rows = pool[group_codes[pool] == group]
        train_rows = np.setdiff1d(pool, group_rows[round(len(group_rows) * TRAINING_FRACTIONS[fraction_index]) :])
        if not is_regression:
            train_rows = np.union1d(train_rows, sample_missing_class_rows(train_rows, pool, labels, rng))
        test_rows = np.flatnonzero(test_masks[split] & (group is None or group_codes == group))
        if len(test_rows) == 0:
            continue
        refitted = clone_with_seed(estimator, int(seeds[split]))
        with translate_unknown_category_error():
            refitted.fit(take_rows(features, train_rows), labels[train_rows])
            losses[fraction_index, split, test_rows] = _compute_losses(
                refitted, take_rows(features, test_rows), labels[test_rows], is_regression
            )

    measure = "squared_error" if is_regression else "log_loss"
    curves = []
    for group, name in enumerate(group_names):
        in_group = group_codes == group
        train_row_count = round(int(in_group.sum()) * (1 - 1 / _FOLD_COUNT))
        curve = summarize_learning_curve(losses[..., in_group], 1.0 * test_masks[:, in_group], train_row_count)
        curves.append(curve | {"measure": measure, "by": [by], "group": [*name]})
    table = learning_curve_table(mark_highest_gain(curves))
    if html is not None:
        write_text(
            html, render_learning_curve(table.to_dicts(), "In three repeats of 5-fold cross-validation, the model was")
        )
    return table


def _encode_groups(columns: dict[str, Any], by: str, row_count: int) -> tuple[IntArray, list[Group]]:
    """Return each row's group code in the column `by`, and the group names."""
    if not isinstance(by, str):
        raise InputError(f"by must be the name of one column of groups; got {by!r}.")
    if by not in columns:
        raise InputError(f"groups has no column {quote_value(by)}. {suggest_names(by, columns)}")
    if len(columns[by]) != row_count:
        raise InputError(f"groups has {len(columns[by]):,} rows, but y has {row_count:,}.")
    rows = unwrap_predictions(Predictions(np.zeros(row_count), scale="value", groups={by: columns[by]})).rows
    codes, names = rows.get_named_groups((by,))
    if len(names) > MAX_GROUPS:
        raise InputError(
            f"by={quote_value(by)} has {len(names):,} groups; the limit is {MAX_GROUPS}, as the model is refitted for "
            "each group. Pass a coarser column."
        )
    return codes, names


def _encode_classes(labels: Any) -> IntArray:
    classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if counts.min() < 2:
        raise InputError(
            f"y has only one row of {format_list(classes[counts < 2])}, which cannot be held out. Drop it."
        )
    return codes


def _compute_losses(model: Any, features: Any, labels: Any, is_regression: bool) -> FloatArray:
    """Compute each row's squared error for a regressor, or log loss for a classifier."""
    if is_regression:
        losses = (np.ravel(model.predict(features)).astype(np.float64) - labels) ** 2
        # Without this, the groups of an exact fit would be ranked by rounding error.
        losses[losses < (1e-12 * np.abs(labels).max()) ** 2] = 0
    elif not hasattr(model, "predict_proba"):
        raise InputError(f"{type(model).__name__} has no predict_proba. Wrap a classifier in CalibratedClassifierCV.")
    else:
        is_true_class = labels[:, None] == np.asarray(model.classes_)
        true_class_probabilities = (model.predict_proba(features) * is_true_class).sum(axis=1)
        losses = -np.log(np.maximum(true_class_probabilities, MIN_PROBABILITY))
    if not np.isfinite(losses).all():
        raise InputError(f"{type(model).__name__} returned non-finite predictions when fitted on a subset of the rows.")
    return np.asarray(losses)
