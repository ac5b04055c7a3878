"""Validation and conversion of score arrays: axis order, scale, and tie handling at a threshold."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from scipy.special import expit, logsumexp, softmax

from evenhand._data.columns import convert_tensors
from evenhand._utils import limits
from evenhand._utils.arrays import BoolArray, FloatArray
from evenhand._utils.exceptions import EvenhandWarning, InputError, format_list, format_option, quote_value

Scale = Literal["probability", "logit", "score", "value"]
AXES = ("run", "member", "row", "class")
# These axes are converted to members, or to separate labels, before `arrange_scores`.
EXTRA_AXES = ("output", "chain", "draw")

# Accepts probabilities rounded to two decimals, but not independent binary outputs, whose sums deviate much more.
_ROUNDING_TOLERANCE_PER_CLASS = 0.005
_MAX_ROUNDING_TOLERANCE = 0.05
_RANGE_TOLERANCE = 1e-6
# Above this magnitude, probabilities are too close to 0 or 1 to preserve the order of their logits.
LARGE_LOGIT = 16.0


def parse_dims(dims: Sequence[str] | str, allowed: Sequence[str]) -> list[str]:
    """Parse `dims`, a sequence or a comma-separated string, into distinct `allowed` names that include row."""
    names = [str(name).strip() for name in (dims if isinstance(dims, list | tuple) else str(dims).split(","))]
    if not set(names) <= set(allowed) or len(set(names)) < len(names) or "row" not in names:
        raise InputError(
            f"dims is {format_list(names)}. Name each axis once from {', '.join(allowed)}; row is required."
        )
    return names


def convert_draws_to_members(scores: Any, axes: Sequence[str]) -> tuple[FloatArray, list[str]]:
    """Flatten the chain and draw axes into a member axis, thinned evenly to the member limit."""
    if "member" in axes:
        raise InputError("chains and draws are the members, so dims cannot name a member axis too.")
    array = as_array(scores)
    if array.ndim != len(axes):
        raise InputError(f"dims names {len(axes)} axes ({', '.join(axes)}), but scores has shape {array.shape}.")
    sample_axes = [axes.index(axis) for axis in ("chain", "draw") if axis in axes]
    array = np.moveaxis(array, sample_axes, range(len(sample_axes)))
    array = array.reshape(-1, *array.shape[len(sample_axes) :])
    other_axes = [axis for axis in axes if axis not in ("chain", "draw")]
    max_draws = limits.MAX_MEMBERS // (array.shape[1 + other_axes.index("run")] if "run" in other_axes else 1)
    if len(array) > max_draws > 0:
        message = f"of {len(array):,} posterior draws, {max_draws:,} evenly spaced ones are used, which is the limit."
        warnings.warn(message, EvenhandWarning, stacklevel=3)
        array = array[np.arange(max_draws) * len(array) // max_draws]
    return array, ["member", *other_axes]


def as_array(scores: Any) -> FloatArray:
    """Convert `scores` to a numeric NumPy array. Masked values become NaN."""
    try:
        scores = convert_tensors(scores)
        array = np.asarray(np.ma.filled(scores.astype(float), np.nan) if np.ma.isMaskedArray(scores) else scores)
        if array.dtype.kind not in "fiub":
            array = array.astype(np.float64, casting="unsafe" if array.dtype.kind in "OUS" else "safe")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"scores must be a rectangular array of numbers: {error}. Predicted classes go in decisions=."
        ) from error
    return array


def validate_variances(variances: FloatArray, scores: FloatArray, member_names: Sequence[str]) -> FloatArray:
    """Return `variances`, after checking that they are finite, non-negative and shaped like `scores`."""
    if variances.shape != scores.shape:
        sizes = [
            f"{array.shape[0] * array.shape[1]:,} members and {array.shape[2]:,} rows" for array in (variances, scores)
        ]
        raise InputError(f"the variances are for {sizes[0]}, but the predictions for {sizes[1]}. Pass one for each.")
    if (invalid := ~((variances >= 0) & (variances < np.float64(1e140)))).any():
        raise InputError(
            f"among the variances, {describe_first_invalid(variances, invalid, member_names)}. "
            "Expected values that are finite and not negative; if these are log-variances, take their exponential."
        )
    return variances


def arrange_scores(scores: Any, dims: Sequence[str] | str | None, row_count: int | None = None) -> FloatArray:
    """Return a copy of `scores` with the axes (run, member, row), followed by class if there is one.

    `row_count` is the length of the other columns. It distinguishes a column vector from many members' scores for one
    row.
    """
    array = as_array(scores)
    if array.shape[-1:] == (1,) and array.ndim > 1:
        has_extra_axis = array.ndim > (2 if dims is None else len(parse_dims(dims, AXES)))
        array = array[..., 0] if has_extra_axis or (dims is None and len(array) == row_count) else array
    if dims is None and array.ndim not in (1, 2):
        raise InputError(f'scores has shape {array.shape}. Name its axes, such as dims=("member", "row", "class").')
    names = ["member", "row"][-array.ndim :] if dims is None else parse_dims(dims, AXES)
    if len(names) != array.ndim:
        raise InputError(f"dims names {len(names)} axes ({', '.join(names)}), but scores has shape {array.shape}.")
    if not array.size:
        raise InputError(f"scores is empty: its shape is {array.shape}.")
    array = array.transpose([names.index(axis) for axis in AXES if axis in names])
    array = np.expand_dims(array, [i for i, axis in enumerate(AXES[:2]) if axis not in names])
    if array.shape[0] * array.shape[1] > limits.MAX_MEMBERS:
        raise InputError(
            f"there are {array.shape[0] * array.shape[1]:,} members over all runs; the limit is "
            f"{limits.MAX_MEMBERS:,}. "
            'If the first axis holds the rows, pass dims=("row", "class") for one model, or dims=("row", "member").'
        )
    if array.ndim == 4 and not 2 <= array.shape[3] <= limits.MAX_CLASSES:
        raise InputError(f"the class axis has length {array.shape[3]:,}. It must be 2 to {limits.MAX_CLASSES}.")
    is_single_precision = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    return np.array(array, dtype=np.float32 if is_single_precision else np.float64, order="C")


def normalize_scores(scores: FloatArray, scale: str, member_names: Sequence[str]) -> FloatArray:
    """Validate `scores` against `scale`, and convert logits to probabilities. `scores` may be modified in place."""
    low, high = scores.min(), scores.max()
    if np.isnan(low) or (scale != "logit" and not (np.isfinite(low) and np.isfinite(high))):
        invalid = np.isnan(scores) if scale == "logit" else ~np.isfinite(scores)
        raise InputError(
            f"{describe_first_invalid(scores, invalid, member_names)}: the score is missing or infinite "
            f"({int(invalid.sum()):,} in all). Score that row or remove it; "
            "a missing score is never treated as negative."
        )
    if scale in ("score", "value"):
        if scores.ndim == 4:
            raise InputError(f"scale {scale} takes one number per member, not one per class. Pass probabilities.")
        if float(max(-low, high)) > 1e70 and scale == "value":
            raise InputError(
                f"{describe_first_invalid(scores, np.abs(scores) > 1e70, member_names)}; the limit is 1e70."
            )
        return scores
    if scale == "logit":
        logits = _clip_infinities(scores)
        return np.asarray(softmax(logits, axis=-1) if scores.ndim == 4 else expit(logits))
    if low < -_RANGE_TOLERANCE or high > 1 + _RANGE_TOLERANCE:
        percentage_hint = "If these are percentages, divide by 100. " if low >= 0 and high <= 100 else ""
        out_of_range = (scores < -_RANGE_TOLERANCE) | (scores > 1 + _RANGE_TOLERANCE)
        raise InputError(
            f"{describe_first_invalid(scores, out_of_range, member_names)}, which is not a probability. "
            f"{percentage_hint}For logits pass {format_option('scale', 'logit')}; for any other ranking score, "
            "--scale score with a --threshold; for regression, --scale value; for predicted classes, "
            "--decisions instead of --scores."
        )
    if low < 0 or high > 1:
        np.clip(scores, 0, 1, out=scores)
    return _normalize_probabilities(scores, member_names) if scores.ndim == 4 else scores


def _clip_infinities(logits: FloatArray) -> FloatArray:
    return np.nan_to_num(logits.astype(np.float64), posinf=1e300, neginf=-1e300)


def compute_large_log_odds(logits: FloatArray) -> FloatArray | None:
    """Return the one-vs-rest log-odds of each class if any logit exceeds `LARGE_LOGIT`, and otherwise None."""
    magnitudes = np.ptp(_clip_infinities(logits), axis=-1) if logits.ndim == 4 else np.abs(logits)
    if magnitudes.max() <= LARGE_LOGIT:
        return None
    logits = _clip_infinities(logits)
    if logits.ndim == 3:
        return logits
    rest_logits = [logsumexp(np.delete(logits, index, axis=-1), axis=-1) for index in range(logits.shape[-1])]
    return logits - np.stack(rest_logits, axis=-1)


def compute_mean_log_odds(log_odds: FloatArray) -> FloatArray:
    """Compute the log-odds of the members' mean probability, from (member, row) log-odds."""
    if len(log_odds) == 1:
        return log_odds[0]
    return logsumexp(-np.logaddexp(0, -log_odds), axis=0) - logsumexp(-np.logaddexp(0, log_odds), axis=0)


def get_rounding_tolerance(class_count: int) -> float:
    """Return the maximum deviation from 1 that rounding explains in a sum of `class_count` probabilities."""
    return min(_ROUNDING_TOLERANCE_PER_CLASS * class_count, _MAX_ROUNDING_TOLERANCE) + 1e-9


def _normalize_probabilities(scores: FloatArray, member_names: Sequence[str]) -> FloatArray:
    """Rescale rounded class probabilities in place to sum to 1. A larger deviation raises InputError."""
    sums = scores.sum(axis=-1, dtype=np.float64)
    error = np.abs(sums - 1)
    invalid = error > get_rounding_tolerance(scores.shape[-1])
    if invalid.any():
        raise InputError(
            f"{describe_first_invalid(sums, invalid, member_names)} as the sum of its classes' probabilities, not 1. "
            "If these are separate yes/no outputs, audit one at a time "
            "(--scores COLUMN, or --dims row,output with --output K)."
        )
    # Rows that already sum to 1 are left alone, so that saving and loading changes no digit.
    needs_rescaling = error > 8 * np.finfo(scores.dtype).eps
    scores[needs_rescaling] /= sums[needs_rescaling, None]
    return scores


def describe_first_invalid(values: FloatArray, invalid: BoolArray, member_names: Sequence[str]) -> str:
    """Describe the member, value and row of the first `invalid` element, for an error message."""
    index = np.unravel_index(np.argmax(invalid), invalid.shape)
    member = member_names[int(index[0]) * values.shape[1] + int(index[1])]
    return f"{quote_value(member)} has {values[index]:g} in row {int(index[2]) + 1:,} (counting from 1)"


def get_tie_margin(scores: FloatArray) -> float:
    """Return the relative rounding error within which a score counts as equal to a threshold.

    The mean of 0.3, 0.5 and 0.7 must tie with 0.5, and a float32 0.6 with 0.6, regardless of the last bit.
    """
    return 6e-8 if scores.dtype == np.float32 else 1e-14


def get_effective_threshold(threshold: float, margin: float) -> float:
    """Return the value that a score must exceed for a positive decision: `threshold` plus its relative `margin`."""
    return threshold + abs(threshold) * margin


def average_members(members: FloatArray) -> FloatArray:
    """Average over members sequentially, because the last bit of `np.mean` depends on the batch size."""
    total = np.zeros(members.shape[1:])
    for scores in members:
        total += scores
    return np.divide(total, len(members), out=total)
