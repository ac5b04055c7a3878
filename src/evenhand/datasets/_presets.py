"""The presets of `--dataset`: each data set's loader, and the training options that its columns imply."""

from typing import Any

import polars as pl

from evenhand import datasets
from evenhand._utils.exceptions import InputError, check_choice
from evenhand._utils.filesystem import PathLike
from evenhand.datasets._common import BinaryColumns

_IMAGE_OPTIONS = {"images": "image", "split": "split"}
_PRESET_OPTIONS: dict[str, dict[str, Any]] = {
    "adult": {"label": "income", "split": "split", "drop": ["fnlwgt"]},
    "compas": {"label": "two_year_recid", "id": "id"},
    "fairface": _IMAGE_OPTIONS,
    "utkface": {"images": "image"},
    "chexpert": _IMAGE_OPTIONS | {"label": "no_finding", "cluster": "patient"},
    "dvlog": {
        "label": "label",
        "id": "id",
        "split": "split",
        "sequences": ["acoustic", "visual"],
        "sequence_length": 596,
    },
    "fashion-mnist": _IMAGE_OPTIONS | {"label": "label"},
}
_POSITIVE_LABELS = (">50K", "30 and over", "up to 40", "Male", "White", "depression", "Shirt")


def load_preset(
    name: str, directory: PathLike, binary: BinaryColumns, options: dict[str, Any]
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Load a data set by name.

    Returns:
        The table, and `options` with the data set's column roles and positive label as defaults.
    """
    check_choice("dataset", name, _PRESET_OPTIONS)
    if binary and "images" not in _PRESET_OPTIONS[name]:
        raise InputError(f"{name} has no columns to binarize. Remove --binary.")
    if name == "fashion-mnist" and binary not in (True, False, ["label"]):
        raise InputError("only the label of fashion-mnist has a binary form. Use --binary label.")
    load_table = getattr(datasets, f"load_{name.replace('-', '_')}")
    table = load_table(directory, binary=binary) if binary else load_table(directory)
    options = _PRESET_OPTIONS[name] | options
    if options.get("label") in table.columns:
        classes = set(table[options["label"]].drop_nulls())
        if len(classes) == 2:
            options.setdefault("positive", next((label for label in _POSITIVE_LABELS if label in classes), None))
    return table, options
