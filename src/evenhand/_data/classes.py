"""Encoding of labels and decisions as class indices, and inference of the positive class."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from evenhand._data.groups import factorise, get_most_common_spellings
from evenhand._data.values import MISSING_MARKERS, normalize_key, normalize_spelling
from evenhand._utils import limits
from evenhand._utils.arrays import IntArray
from evenhand._utils.exceptions import InputError, format_list, format_option, quote_value
from evenhand._utils.text import get_natural_sort_key, pluralize

ClassValue = bool | int | str
UNLABELLED = -1

_UNAMBIGUOUS_PAIRS = (("0", "1"), ("-1", "1"), ("false", "true"))
# A single score could refer to either value, so these imply the positive class only with per-class scores or decisions.
_WORD_PAIRS = (("no", "yes"), ("n", "y"), ("negative", "positive"), ("neg", "pos"), ("label_0", "label_1"))
_BINARIZE_HINT = "To binarize a numeric label, set a bin edge, as in --bins LABEL=0.5 (in Python, bins=)."
_LABEL_LIST_HINT = (
    "If a cell lists several labels, pass --label-list COLUMN --label ONE_OF_THEM (in Python, label_list=)."
)


@dataclass(frozen=True)
class Classes:
    """The class names, ordered (negative, positive) if there are two.

    Attributes:
        names: The name of each class.
        positive_index: The index of the positive class in the input's original class order.
    """

    names: list[str]
    positive_index: int = 0

    @property
    def values(self) -> tuple[ClassValue, ...]:
        """The classes as integers, booleans or strings, independent of the input's file format."""
        if all(re.fullmatch("0|-?[1-9][0-9]{0,17}", name) for name in self.names):
            return tuple(int(name) for name in self.names)
        if {name.lower() for name in self.names} == {"false", "true"}:
            return tuple(name.lower() == "true" for name in self.names)
        return tuple(self.names)


class ClassColumn:
    """A column of labels or decisions. A missing-value marker such as NA is a class only if it is in `declared`.

    Attributes:
        location: The column's description, for error messages.
        spellings_by_key: The most common spelling of each class that occurs, by its normalized key.
    """

    def __init__(self, column: pl.Series, declared: Iterable[Any] = ()) -> None:
        self.location = f"column {quote_value(column.name)}"
        hint = f"It must hold classes, not measurements or ids. {_BINARIZE_HINT} {_LABEL_LIST_HINT}"
        self._factor = factorise(column, limits.MAX_CLASSES + 1, hint)
        missing_keys = MISSING_MARKERS - set(map(normalize_key, declared))
        spellings = get_most_common_spellings(self._factor.spelling_counts)
        self.spellings_by_key = {
            value_key: spellings[value_key] or value_key
            for value_key in self._factor.keys
            if value_key is not None and value_key not in missing_keys
        }

    def encode(self, classes: Classes) -> IntArray:
        """Return each row's class index, or UNLABELLED where the value is missing."""
        by_class_key = {normalize_class_key(name): index for index, name in enumerate(classes.names)}
        indices = {
            value: by_class_key[normalize_class_key(value)]
            for value in self.spellings_by_key
            if normalize_class_key(value) in by_class_key
        }
        # A match on the value's own key takes precedence over an alias such as true for 1.
        indices |= {normalize_key(name) or "": index for index, name in enumerate(classes.names)}
        if unknown_values := [text for value_key, text in self.spellings_by_key.items() if value_key not in indices]:
            raise InputError(
                f"{self.location} has {format_list(unknown_values)}, but the classes are {format_list(classes.names)}. "
                "Name each class as in the labels, in the order of the scores: --classes A,B, or "
                "--classes A=COLUMN,B=COLUMN (in Python, classes=). If a value marks missing data, "
                f"pass {format_option('missing', unknown_values[0])}." + _get_binarization_hint(unknown_values)
            )
        lookup = np.array([indices.get(value_key or "", UNLABELLED) for value_key in self._factor.keys], dtype=np.int16)
        return lookup[self._factor.codes]


def _get_binarization_hint(values: Collection[str]) -> str:
    """Return a hint about the flag that binarizes `values` if they look like lists or decimals, or else ""."""
    if any("|" in value or value.startswith("[") for value in values):
        return f" {_LABEL_LIST_HINT}"
    return f" {_BINARIZE_HINT}" if any(re.fullmatch(r"-?[0-9]*\.[0-9]+", value) for value in values) else ""


def normalize_class_key(value: object) -> str | None:
    """Return a class's matching key: `normalize_key`, with false/true as 0/1 and Hugging Face's LABEL_k as k."""
    text = normalize_key(value)
    return text and {"false": "0", "true": "1"}.get(text, re.sub("^label_(?=[0-9]+$)", "", text))


def resolve_classes(
    labels: ClassColumn | None,
    decisions: Sequence[ClassColumn] = (),
    *,
    class_axis_length: int | None = None,
    declared: Sequence[Any] | None = None,
    positive: Any = None,
) -> Classes:
    """Determine the classes and, if there are two, the positive class.

    Args:
        labels: The label column, if any.
        decisions: The decision columns, if any.
        class_axis_length: The length of the scores' class axis, if they have one.
        declared: The `classes` argument of `Predictions`.
        positive: The `positive` argument of `Predictions`.
    """
    observed = {} if labels is None else labels.spellings_by_key
    location = next((column.location for column in (labels, *decisions) if column is not None), "classes")
    if declared is not None:
        expected_count = max(len(declared), 2) if decisions else class_axis_length or 2
        names = _validate_class_names(declared, expected_count)
    else:
        if decisions:
            observed = _merge_class_values(labels, decisions)
        if decisions and len(observed) > 2:
            names = list(observed.values())
        else:
            names = _infer_class_names(observed, class_axis_length, positive, location)
    if len(names) != 2:
        if positive is not None:
            raise InputError(f"positive applies to two classes, and there are {len(names)}. Omit it.")
        return Classes(names)
    known_pairs = _UNAMBIGUOUS_PAIRS + (_WORD_PAIRS if class_axis_length or decisions else ())
    positive_index = _find_positive_index(names, positive, location, known_pairs)
    return Classes([names[1 - positive_index], names[positive_index]], positive_index)


def _validate_class_names(classes: Sequence[Any], expected_count: int) -> list[str]:
    names = [normalize_spelling(value) or "" for value in classes]
    if "" in names or len({normalize_key(name) for name in names}) < len(names):
        raise InputError(f"classes is {classes!r}. Expected a list of distinct names.")
    if len(names) != expected_count:
        raise InputError(f"classes names {pluralize(len(names), 'class')}, but the scores are for {expected_count}.")
    return names


def _merge_class_values(labels: ClassColumn | None, decisions: Sequence[ClassColumn]) -> dict[str, str]:
    """Return the union of the label and decision values, as spellings by key.

    A decision value that is not a label and would make more than two classes raises InputError, because the two
    columns probably use different encodings.
    """
    observed = {} if labels is None else dict(labels.spellings_by_key)
    label_values = list(observed.values())
    decision_keys = {normalize_class_key(value_key) for column in decisions for value_key in column.spellings_by_key}
    hint = _get_binarization_hint(label_values)
    if labels is not None and len(label_values) > 2 and decision_keys <= {"0", "1"} and hint:
        raise InputError(
            f"{labels.location} has the values {format_list(label_values)}, but the decisions are binary.{hint} If "
            "all of these are classes, list them with --classes (in Python, classes=)."
        )
    for column in decisions:
        known_keys = set(map(normalize_class_key, observed))
        added = {
            value_key: text
            for value_key, text in column.spellings_by_key.items()
            if normalize_class_key(value_key) not in known_keys
        }
        if labels is not None and label_values and added and len(observed | added) > 2:
            raise InputError(
                f"{column.location} has the decisions {format_list(added.values())}, but {labels.location} has only "
                f"the labels {format_list(label_values)}. Encode both with the same values or, if all of these are "
                "classes, list them with --classes (in Python, classes=)."
            )
        observed |= added
    return dict(sorted(observed.items(), key=lambda item: get_natural_sort_key(item[0])))


def _infer_class_names(
    observed: dict[str, str], class_axis_length: int | None, positive: Any, location: str
) -> list[str]:
    """Infer the class names from the `observed` spellings by key, when `classes` was not passed."""
    positive_key = normalize_key(positive)
    known_keys = set(observed) | ({positive_key} if positive_key is not None else set())
    if class_axis_length in (None, 2):
        for pair in _UNAMBIGUOUS_PAIRS:
            if known_keys <= set(pair):
                return list(pair)
        if set(map(normalize_class_key, known_keys)) <= {"0", "1"} and len(observed) != 2:
            return ["0", "1"]
    if class_axis_length is not None:
        return [str(index) for index in range(class_axis_length)]
    names = list(observed.values())
    if len(names) > 2:
        hint = _get_binarization_hint(names) or f" {_LABEL_LIST_HINT} {_BINARIZE_HINT}"
        raise InputError(
            f"{location} has {len(names)} classes ({format_list(names)}), but there is one score per member.{hint} "
            "If a value marks a missing label, pass --missing VALUE (in Python, missing=). Otherwise pass each class's "
            "score with --classes (in Python, a class axis in dims), or the predicted class with --decisions."
        )
    if len(names) < 2 and positive_key is not None:
        name = normalize_spelling(positive) or ""
        other_names = [text for value_key, text in observed.items() if value_key != positive_key]
        return [*(other_names or [f"not {name}"]), observed.get(positive_key, name)]
    if len(names) < 2:
        raise InputError(
            f"{location} has only the value {format_list(names)}. "
            f"Specify the positive class, which the scores predict: {format_option('positive', names[0])}"
        )
    return names


def _find_positive_index(names: list[str], positive: Any, location: str, known_pairs: Sequence[tuple[str, str]]) -> int:
    """Return the index of the positive class: `positive`, or else the second value of a matching known pair."""
    keys = [normalize_class_key(name) for name in names]
    if positive is None:
        for pair in known_pairs:
            if set(keys) == set(map(normalize_class_key, pair)):
                return keys.index(normalize_class_key(pair[1]))
        raise InputError(
            f"{location} has the values {format_list(names)}. Specify the positive class, which the scores predict: "
            f"{format_option('positive', names[1])}{_get_binarization_hint(names)}"
        )
    if normalize_class_key(positive) not in keys:
        raise InputError(
            f"positive is {quote_value(positive)}, but {location} has the values {format_list(names)}. Use one of them."
        )
    return keys.index(normalize_class_key(positive))


def find_class_index(option_name: str, value: Any, classes: Sequence[ClassValue]) -> int:
    """Return the index of `value` in `classes`, or raise an InputError that names `option_name`."""
    keys = list(map(normalize_class_key, classes))
    if normalize_class_key(value) not in keys:
        raise InputError(
            f"{option_name} is {quote_value(value)}, but the decisions are {format_list(classes)}. Use one of them."
        )
    return keys.index(normalize_class_key(value))
