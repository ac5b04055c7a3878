"""Selection and numeric encoding of tabular features. The encoding is fitted on the training rows only."""

import re
import warnings
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import polars as pl
from pydantic import BaseModel, Field, FiniteFloat

from evenhand._data.values import as_numbers, as_text, is_numeric_text
from evenhand._io.joins import gather_column
from evenhand._io.table import InputTable
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import EvenhandWarning, InputError, format_list, quote_value
from evenhand._utils.text import join_words, pluralize
from evenhand.train._settings import Settings
from evenhand.train._vectors import has_vector_cells, parse_vectors

_MISSING_VALUE_MARKERS = ["?", "na", "n/a", "#n/a", "nan", "null", "none", "."]
# Row indices saved by pandas or Dask. They can leak the label if the table was sorted by it before a shuffle.
_INDEX_COLUMN_PATTERN = re.compile(
    r"index|level_[0-9]+|__index_level_[0-9]+__|__null_dask_index__|Unnamed: [0-9.]+", re.IGNORECASE
)
_ID_COLUMN_PATTERN = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z]I[Dd]")
_EMAIL_PATTERN = r"[^@\s]+@[^@\s]+\.[a-z]{2,}"
_MAX_CATEGORIES = 200
# A value with fewer occurrences can identify a person, so it is not stored in the model.
_MIN_CATEGORY_COUNT = 5
# A column with more distinct values than this has high cardinality.
_MAX_LOW_CARDINALITY = 20
# A feature that is unknown in this fraction of at least this many rows is encoded differently from the training data.
_RECODED_FRACTION = 0.9
_RECODED_MIN_ROWS = 20
# A vector's dimension with a smaller fraction of the median standard deviation is not scaled. Encoders have unused
# dimensions that hold only rounding error, which differs between devices.
_MIN_RELATIVE_SD = 1e-6


class Feature(BaseModel):
    """The encoding of one input column, as stored in model.json.

    Attributes:
        name: Column name.
        categories: The one-hot encoded values, or None for a numeric column.
        has_rare: Whether some training values were too infrequent for `categories`. They are encoded as all zeros.
        fill: The value imputed for a missing number: the training median.
        mean: Subtracted from a number.
        scale: Divides a centered number.
        has_gaps: Whether a numeric column had missing training values, and so gets a missing-value indicator.
        dimensions: For a column of vectors, the (mean, scale) of each dimension.
    """

    name: str
    categories: list[str] | None = None
    has_rare: bool = False
    fill: FiniteFloat = 0
    mean: FiniteFloat = 0
    scale: FiniteFloat = Field(default=1, gt=0)
    has_gaps: bool = False
    dimensions: list[tuple[FiniteFloat, Annotated[FiniteFloat, Field(gt=0)]]] | None = None

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        if self.dimensions is not None:
            return len(self.dimensions)
        return 1 + self.has_gaps if self.categories is None else len(self.categories)


def select_feature_names(table: InputTable, settings: Settings) -> list[str]:
    """Return the names of the input columns: those in `settings.features`, or else all that have no other role."""
    role_columns = [settings.label, settings.id, settings.cluster, settings.weight, settings.split]
    group_columns = [table.find_name(name) for name in settings.by]
    excluded = {table.find_name(name) for name in role_columns if name} | set(table.resolve_patterns(settings.drop))
    if conflicts := [name for name in settings.features if name in excluded]:
        raise InputError(
            f"--features includes {format_list(conflicts)}, which --label, --id, --cluster, --weight, --split or "
            "--drop excludes from the inputs. Remove it from one of the options."
        )
    candidates: list[str | None]
    if settings.features:
        candidates = [*table.resolve_patterns(settings.features)]
        if settings.group_features:
            candidates += group_columns
    else:
        candidates = [name for name in table.names if not _INDEX_COLUMN_PATTERN.fullmatch(name)]
        if not settings.group_features:
            excluded.update(group_columns)
    names = [name for name in dict.fromkeys(candidates) if name and name not in excluded]
    if not names:
        raise InputError(f"no column of {table.path} is left as a feature. Check --features and --drop.")
    return names


def get_nested_column(table: InputTable, name: str) -> pl.Series:
    """Return a column whose cells may be lists or arrays. Raise InputError if it is missing."""
    actual_name = table.find_name(name)
    return table.get_raw_column(actual_name) if actual_name else gather_column([table], name)


def _normalize_text(column: pl.Series) -> pl.Series:
    return as_text(column).str.to_lowercase()


def _replace_missing_markers(column: pl.Series) -> pl.Series:
    if column.dtype.is_numeric():
        return column
    return _normalize_text(column).replace(_MISSING_VALUE_MARKERS, [None] * len(_MISSING_VALUE_MARKERS))


def _parse_numbers(column: pl.Series) -> FloatArray:
    numbers = as_numbers(_replace_missing_markers(column), f"feature {quote_value(column.name)}").astype(np.float64)
    if np.isinf(numbers).any():
        raise InputError(
            f"feature {quote_value(column.name)} is infinite in row {np.isinf(numbers).argmax() + 1:,}. Correct it."
        )
    return numbers


def _is_numeric(column: pl.Series) -> bool:
    """Count a mostly numeric column as numeric, so that its invalid values raise and do not make it categorical."""
    values = _replace_missing_markers(column).drop_nulls()
    if column.dtype.is_numeric() or not values.cast(pl.Float64, strict=False).has_nulls():
        return True
    return values.n_unique() > _MAX_LOW_CARDINALITY and is_numeric_text(values).sum() >= 0.95 * len(values)


def _build_identifier_error(name: str, reason: str) -> InputError:
    return InputError(
        f"feature {quote_value(name)} looks like an identifier or free text: {reason}. "
        "Exclude it with --drop, or give it as --id or --cluster."
    )


def _fit_numeric_feature(name: str, numbers: FloatArray, standardise: bool) -> Feature:
    is_missing = np.isnan(numbers)
    present = numbers[~is_missing]
    if _ID_COLUMN_PATTERN.fullmatch(name) and len(np.unique(present)) == len(present) > _MAX_LOW_CARDINALITY:
        raise _build_identifier_error(name, "it is named like an id, and no value repeats")
    median = float(np.median(present)) if len(present) else 0.0
    imputed = np.where(is_missing, median, numbers)
    scale = imputed.std() if standardise and np.ptp(imputed) else 1
    mean = imputed.mean() if standardise else 0
    return Feature(name=name, fill=median, mean=mean, scale=scale, has_gaps=bool(is_missing.any()))


def _fit_vector_feature(name: str, vectors: FloatArray, standardise: bool) -> Feature:
    if not standardise:
        return Feature(name=name, dimensions=[(0, 1)] * vectors.shape[1])
    means = vectors.mean(axis=0, dtype=np.float64)
    sds = np.where(np.ptp(vectors, axis=0), vectors.std(axis=0, dtype=np.float64), 0)
    scales = np.where(sds > _MIN_RELATIVE_SD * np.median(sds), sds, 1)
    return Feature(name=name, dimensions=list(zip(means.tolist(), scales.tolist(), strict=True)))


def _fit_categorical_feature(name: str, column: pl.Series, clusters: pl.Series | None) -> Feature:
    """Select the frequent values as categories. Error messages never show a value, which may be personal data."""
    values = _normalize_text(column).fill_null("").alias("value")
    distinct_values = values.unique()
    # A person's identifier repeats within that person's cluster, so those repeats are one occurrence.
    by_cluster = clusters is not None and len(distinct_values) > _MAX_LOW_CARDINALITY
    occurrence_count = pl.col("cluster").n_unique() if by_cluster else pl.len()
    counts = (
        pl.DataFrame({"value": values, "cluster": clusters})
        .group_by("value")
        .agg(row_count=pl.len(), occurrence_count=occurrence_count)
        .sort("row_count", "value", descending=[True, False])
    )
    is_frequent = (pl.col("occurrence_count") >= _MIN_CATEGORY_COUNT) | (pl.col("value") == "")
    categories = counts.filter(is_frequent)["value"].head(_MAX_CATEGORIES)
    if categories.str.contains(_EMAIL_PATTERN).any():
        raise _build_identifier_error(name, "it contains email addresses")
    rare_value_count = len(distinct_values) - len(categories)
    rare_row_count = len(values) - values.is_in(categories.to_list()).sum()
    # A mostly empty column of free text is rejected, but a mostly empty flag is not.
    compared_row_count = (values != "").sum() if rare_value_count > _MAX_LOW_CARDINALITY else len(values)
    if rare_row_count > compared_row_count / 2:
        raise _build_identifier_error(
            name,
            f"{rare_row_count:,} of {compared_row_count:,} training values occur in fewer than {_MIN_CATEGORY_COUNT} "
            f"{'clusters' if by_cluster else 'rows'}, or are not among the {_MAX_CATEGORIES} most frequent",
        )
    return Feature(name=name, categories=categories.to_list(), has_rare=rare_value_count > 0)


def fit_features(table: InputTable, training_indices: IntArray, settings: Settings) -> list[Feature]:
    """Fit the encoding of each input column on the training rows.

    Raises:
        InputError: A column looks like an identifier or free text, or has an invalid number or vector.
    """
    clusters = gather_column([table], settings.cluster).gather(training_indices) if settings.cluster else None
    features = []
    for name in select_feature_names(table, settings):
        if has_vector_cells(raw_column := table.get_raw_column(name)):
            vectors = parse_vectors(raw_column, training_indices)
            features.append(_fit_vector_feature(name, vectors, settings.standardise))
            continue
        column = gather_column([table], name)
        training_values = column.gather(training_indices)
        if _is_numeric(training_values):
            features.append(_fit_numeric_feature(name, _parse_numbers(column)[training_indices], settings.standardise))
        else:
            features.append(_fit_categorical_feature(name, training_values, clusters))
    return features


def _encode_numbers(numbers: FloatArray, feature: Feature) -> FloatArray:
    is_missing = np.isnan(numbers)
    scaled = (np.where(is_missing, feature.fill, numbers) - feature.mean) / feature.scale
    columns = [scaled.clip(-1e30, 1e30)]
    if feature.has_gaps:
        columns.append(is_missing)
    return np.column_stack(columns).astype(np.float32)


def _encode_vectors(table: InputTable, feature: Feature, row_indices: IntArray) -> FloatArray:
    vectors = parse_vectors(get_nested_column(table, feature.name), row_indices, feature.width)
    means, scales = np.array(feature.dimensions).T
    scaled = vectors - means
    scaled /= scales
    return scaled.clip(-1e30, 1e30, out=scaled).astype(np.float32)


def encode_features(table: InputTable, features: Sequence[Feature], row_indices: IntArray) -> FloatArray:
    """Encode the rows as an array of shape (row, encoded column).

    An unknown category is encoded as all zeros, and a missing number as the training median. Values of a kind that the
    training rows did not have are counted in a warning.

    Raises:
        InputError: Nearly all values of a feature are unknown, so the column is encoded differently than in training.
    """
    blocks, warning_details = [], []
    for feature in features:
        if feature.dimensions is not None:
            blocks.append(_encode_vectors(table, feature, row_indices))
            continue
        column = gather_column([table], feature.name)
        if feature.categories is None:
            numbers = _parse_numbers(column)[row_indices]
            blocks.append(_encode_numbers(numbers, feature))
            unknown_count = 0 if feature.has_gaps else int(np.isnan(numbers).sum())
            examples = "empty"
        else:
            values = _normalize_text(column).fill_null("").gather(row_indices)
            codes = values.replace_strict(feature.categories, range(feature.width), default=-1).to_numpy()
            blocks.append((codes[:, None] == np.arange(feature.width)).astype(np.float32))
            unknown_count = int((codes < 0).sum())
            examples = format_list(values.filter(codes < 0).unique(maintain_order=True), 3)
        detail = f"{quote_value(feature.name)} in {pluralize(unknown_count, 'row')} ({examples})"
        if len(row_indices) >= _RECODED_MIN_ROWS and unknown_count >= _RECODED_FRACTION * len(row_indices):
            raise InputError(
                f"nearly all of the {len(row_indices):,} rows have a value that is unknown to the model: {detail}. "
                "Encode the column as in the training data, or train again with --drop for it."
            )
        # With has_rare, the network was trained on the all-zero encoding, for up to half of the rows.
        expected_unknown_count = len(row_indices) / 2 if feature.has_rare else 0
        if unknown_count > expected_unknown_count:
            warning_details.append(detail)
    if warning_details:
        message = f"values that are not in the training data are encoded as unknown: {join_words(warning_details)}."
        warnings.warn(message, EvenhandWarning, stacklevel=2)
    return np.hstack(blocks)
