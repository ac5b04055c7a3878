"""The stratified split of rows into training, validation and test sets."""

import numpy as np
import polars as pl

from evenhand._data.groups import factorise
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import InputError, format_list, quote_value
from evenhand.train._settings import Settings

TRAINING, VALIDATION, TEST, UNUSED = range(4)
SPLIT_NAMES = ("training", "validation", "test")
_SPLIT_CODES = {
    "train": TRAINING,
    "training": TRAINING,
    "validation": VALIDATION,
    "valid": VALIDATION,
    "val": VALIDATION,
    "test": TEST,
}


def split_rows(
    strata: IntArray,
    clusters: pl.Series | None,
    split_column: pl.Series | None,
    settings: Settings,
    *,
    has_validation_share: bool,
) -> IntArray:
    """Assign each row the code TRAINING, VALIDATION, TEST or UNUSED.

    Args:
        strata: Each row's stratum code.
        clusters: Each row's cluster. All rows of a cluster get the same code.
        split_column: A user-defined split. If it has no validation rows, they are sampled from its training rows.
        settings: Provides the seed and the split fractions.
        has_validation_share: Whether the user set `validation_share`, which `split_column` must not override.
    """
    cluster_codes = np.arange(len(strata))
    if clusters is not None:
        cluster_codes = clusters.rank("dense").to_numpy().astype(np.intp) - 1
    quantiles = _draw_quantiles(strata, cluster_codes, np.random.default_rng([settings.seed, 0]))
    if split_column is None:
        is_test, is_validation = quantiles < settings.test_share, quantiles >= 1 - settings.validation_share
        return np.select([is_test, is_validation], [TEST, VALIDATION], TRAINING)

    splits = _parse_split_column(split_column)
    if clusters is not None and _has_divided_cluster(cluster_codes, splits):
        raise InputError(
            f"column {quote_value(split_column.name)} puts rows of one {quote_value(clusters.name)} in different "
            "splits, which would leak training data into the test set. Correct it, or remove --split."
        )
    if VALIDATION not in splits:
        splits[(splits == TRAINING) & (quantiles < settings.validation_share)] = VALIDATION
    elif has_validation_share:
        raise InputError(
            f"validation_share={settings.validation_share} would have no effect: column "
            f"{quote_value(split_column.name)} already assigns the validation rows. Remove it."
        )
    return splits


def _parse_split_column(column: pl.Series) -> IntArray:
    factor = factorise(column, 50, "The values of a split column are train, validation and test.")
    unknown_names = [name for name in factor.keys if name is not None and name not in _SPLIT_CODES]
    if unknown_names:
        raise InputError(
            f"column {quote_value(column.name)} has {format_list(unknown_names)}. "
            "Use train, validation or test, or leave it empty."
        )
    return np.array([_SPLIT_CODES.get(name or "", UNUSED) for name in factor.keys])[factor.codes]


def _has_divided_cluster(cluster_codes: IntArray, splits: IntArray) -> bool:
    is_used = splits != UNUSED
    pair_codes = cluster_codes[is_used] * len(SPLIT_NAMES) + splits[is_used]
    return len(np.unique(pair_codes)) > len(np.unique(cluster_codes[is_used]))


def _draw_quantiles(strata: IntArray, cluster_codes: IntArray, rng: np.random.Generator) -> FloatArray:
    """Draw a value in [0, 1) for each row: constant within a cluster, and evenly spaced within a stratum.

    A cluster belongs to the stratum of its first row.
    """
    _, first_rows = np.unique(cluster_codes, return_index=True)
    _, cluster_strata, stratum_sizes = np.unique(strata[first_rows], return_inverse=True, return_counts=True)
    order = np.lexsort((rng.random(len(first_rows)), cluster_strata))
    stratum_starts = np.cumsum(stratum_sizes) - stratum_sizes
    ranks = np.argsort(order) - stratum_starts[cluster_strata]
    offsets = rng.random(len(stratum_sizes))
    return ((ranks + offsets[cluster_strata]) / stratum_sizes[cluster_strata])[cluster_codes]
