"""Checks that reject scores, variances or intervals which contradict their declared scale or axes.

`Predictions` runs them on every input. Evidence that is inconclusive, or that needs all partitions of a stream, is
reported as an audit diagnostic instead.
"""

import re
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from evenhand._data.scores import (
    arrange_scores,
    as_array,
    describe_first_invalid,
    get_rounding_tolerance,
    validate_variances,
)
from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import InputError, check_number, format_list, format_option
from evenhand._utils.text import count_common_prefix, escape_unprintable

_MIN_ROWS = 10
_SAMPLE_ROWS = 1_000


def check_threshold_scale(threshold: float, scale: str) -> None:
    """Raise InputError if a threshold for logits is not a probability."""
    if scale == "logit" and not 0 < threshold < 1:
        raise InputError(
            f"the threshold is {threshold:g}, but it is a probability, even for logits: members are averaged as "
            f"probabilities. For a threshold at logit {threshold:g}, pass "
            f"{format_option('threshold', round(0.5 + float(np.tanh(threshold / 2)) / 2, 6))}."
        )


def check_logits_are_not_probabilities(scores: FloatArray) -> None:
    """Reject (run, member, row, class) logits if some member's lie in [0, 1] and sum to 1 in every row."""
    if scores.ndim != 4 or scores.shape[2] < _MIN_ROWS:
        return
    sample = scores[:, :, :_SAMPLE_ROWS]
    in_unit_interval = ((sample >= 0) & (sample <= 1)).all(axis=(2, 3))
    row_sums = sample.clip(0, 1).sum(axis=3)
    sums_to_one = (np.abs(row_sums - 1) <= get_rounding_tolerance(scores.shape[3])).all(axis=2)
    if (in_unit_interval & sums_to_one).any():
        raise InputError(
            "scale is logit, but the scores lie between 0 and 1 and sum to 1 in each row, so they are already "
            f"probabilities, and a second softmax would flatten them. Use {format_option('scale', 'probability')}."
        )


def check_members_are_not_classes(scores: FloatArray, scale: str, names: Sequence[str] | None) -> None:
    """Reject (run, member, row) scores whose member axis holds classes. `names` are the column or file names."""
    if scores.ndim != 3 or not any(are_class_scores(run, scale) for run in scores):
        return
    # Members from several files are named "file: column".
    columns = list(dict.fromkeys(name.rpartition(": ")[2] for name in names or []))
    if len(columns) > 1:
        flag = escape_unprintable(shlex.join(["--classes", format_classes_option(columns)]))
        hint = f"Pass {flag} instead of --scores, with each class named as in the labels."
    else:
        hint = 'Name their axis class, not member, as in dims=("row", "class") or --dims row,class.'
    raise InputError(
        f"the scores of {format_list(columns, 4) if len(columns) > 1 else 'the members'} add up to the same total in "
        f"every row, so they are the probabilities of classes, and not members of an ensemble. {hint}"
    )


def are_class_scores(columns: FloatArray, scale: str) -> bool:
    """Return whether (column, row) scores are the class probabilities of one or more models, on any scale."""
    if len(columns) < 2 or columns.shape[1] < _MIN_ROWS:
        return False
    if columns.shape[1] > _SAMPLE_ROWS and not _has_integer_row_sums(
        columns[:, :_SAMPLE_ROWS], scale, min_range_ratio=0
    ):
        return False
    return _has_integer_row_sums(columns, scale, min_range_ratio=10)


def _has_integer_row_sums(columns: FloatArray, scale: str, min_range_ratio: float) -> bool:
    """Return whether the probabilities in every row sum to the same integer, which is the number of models.

    Nearly constant scores also have a constant sum, so their range must exceed `min_range_ratio` times the sums' error.
    """
    columns = columns.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        # Logits may be a pair of opposite sign, or a log-softmax; otherwise probabilities or percentages.
        candidates = [1 / (1 + np.exp(-columns)), np.exp(columns)] if scale == "logit" else [columns, columns / 100]
        for probabilities in candidates:
            sums = probabilities.sum(axis=0)
            model_count = np.round(sums[0])
            error = np.abs(sums - model_count).max()
            is_integer = error <= get_rounding_tolerance(len(columns)) and 1 <= model_count <= len(columns) / 2
            if not is_integer:
                continue
            if not min_range_ratio or np.ptp(probabilities, axis=1).max() > min_range_ratio * error + 1e-9:
                return True
    return False


def infer_class_names(columns: Sequence[str]) -> list[str]:
    """Strip the common prefix and suffix from column names: prob_0 and prob_1 give 0 and 1."""
    tokens = [re.findall(r"[^\W\d_]+|-?\d+|[\W_]", column) for column in columns]
    prefix_length = count_common_prefix(tokens)
    suffix_length = count_common_prefix([column_tokens[prefix_length:][::-1] for column_tokens in tokens])
    names = ["".join(column_tokens[prefix_length : len(column_tokens) - suffix_length]) for column_tokens in tokens]
    return names if all(names) else list(columns)


def format_classes_option(columns: Sequence[str]) -> str:
    """Format the value of --classes for `columns`."""
    pairs = zip(infer_class_names(columns), columns, strict=True)
    return ",".join(name if name == column else f"{name}={column}" for name, column in pairs)


DEFAULT_BOUNDS_LEVEL = 0.9


def validate_uncertainty(
    arguments: dict[str, Any], scores: FloatArray, dims: Sequence[str] | None, member_names: Sequence[str]
) -> dict[str, Any]:
    """Validate the uncertainty `arguments` of `Predictions`, and return them as `Ensemble` fields."""
    variances, sds, bounds, level = (arguments[name] for name in ("variances", "sds", "bounds", "bounds_level"))
    for name in ("variances", "sds", "bounds"):
        if arguments[name] is not None and arguments["scale"] != "value":
            raise InputError(f"{name} are for regression. Pass {format_option('scale', 'value')}")
    if variances is not None and sds is not None:
        raise InputError("--sds and --variances are mutually exclusive. Pass one, not both.")
    if level is not None and bounds is None:
        raise InputError(
            "--bounds-level is the coverage of the model's interval. Name its bound columns with --bounds."
        )
    fields: dict[str, Any] = {}
    if sds is not None:
        sds = arrange_scores(sds, dims, scores.shape[2]).astype(np.float64)
        if sds.shape == scores.shape and (invalid := ~((sds >= 0) & (sds < 1e70))).any():
            raise InputError(
                f"among the standard deviations, {describe_first_invalid(sds, invalid, member_names)}. "
                "Expected values that are finite and not negative."
            )
        fields["variances"] = validate_variances(sds**2, scores, member_names)
    if variances is not None:
        fields["variances"] = validate_variances(arrange_scores(variances, dims, scores.shape[2]), scores, member_names)
    if bounds is not None:
        fields |= _validate_bounds(bounds, scores, dims)
        fields["bounds_level"] = check_number("bounds_level", DEFAULT_BOUNDS_LEVEL if level is None else level, 0, 1)
    return fields


def _validate_bounds(bounds: Any, scores: FloatArray, dims: Sequence[str] | None) -> dict[str, FloatArray]:
    """Return the `low` and `high` bounds, of shape (run, 1, row). Per-member bounds are averaged."""
    if not isinstance(bounds, list | tuple) or len(bounds) != 2:
        raise InputError("bounds must be a pair, (low, high), each with one number per row.")
    run_count, member_count, row_count = scores.shape
    bounds_by_name = {}
    for name, values in zip(("low", "high"), bounds, strict=True):
        bound = as_array(values)
        bound = bound[None, None] if bound.ndim == 1 else arrange_scores(bound, dims, row_count)
        if bound.shape[2:] != (row_count,) or bound.shape[0] not in (1, run_count) or bound.shape[1] > member_count:
            raise InputError(
                f"the {name} bounds do not match the predictions. Pass one for each of the {row_count:,} rows."
            )
        if (invalid := ~(np.abs(bound) < np.float64(1e70))).any():
            row = np.argwhere(invalid)[0, 2]
            raise InputError(f"the {name} bound in row {row + 1:,} is {bound[invalid][0]:g}. Expected a finite number.")
        bounds_by_name[name] = np.broadcast_to(
            bound.mean(axis=1, keepdims=True, dtype=np.float64), (run_count, 1, row_count)
        ).copy()
    low, high = bounds_by_name["low"], bounds_by_name["high"]
    if (crossed := low > high).any():
        raise InputError(
            f"in row {np.argwhere(crossed)[0, 2] + 1:,} the low bound, {low[crossed][0]:g}, is above the high bound, "
            f"{high[crossed][0]:g}. Pass --bounds LOW,HIGH in that order; if quantiles cross, sort them."
        )
    return bounds_by_name
