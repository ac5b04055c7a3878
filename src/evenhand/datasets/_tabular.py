"""Loaders for the tabular data sets COMPAS and Adult."""

from pathlib import Path

import polars as pl

from evenhand._data.values import as_numbers, as_text
from evenhand._io.csv import parse_data_rows
from evenhand._io.formats import translate_read_errors
from evenhand._io.text import read_utf8
from evenhand._utils.filesystem import PathLike
from evenhand.datasets._common import find_path, read_text_columns, validate_values

_ADULT_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation", "relationship"),
    *("race", "sex", "capital_gain", "capital_loss", "hours_per_week", "native_country", "income"),
)
_ADULT_INTEGER_COLUMNS = ("age", "fnlwgt", "education_num", "capital_gain", "capital_loss", "hours_per_week")
_COMPAS_COLUMNS = ("id", "age_cat", "race", "sex", "priors_count", "c_charge_degree", "two_year_recid")


def _parse_integer_columns(frame: pl.DataFrame, names: tuple[str, ...], path: Path) -> pl.DataFrame:
    columns = (pl.Series(name, as_numbers(frame[name], f'column "{name}" of {path}')) for name in names)
    return frame.with_columns(column.fill_nan(None).cast(pl.Int64) for column in columns)


def load_compas(folder: PathLike) -> pl.DataFrame:
    """Load ProPublica's two-year COMPAS data set, with ProPublica's row filter.

    Args:
        folder: The directory with compas-scores-two-years.csv.

    Returns:
        A polars table with one row for each of 6,172 defendants. The label is `two_year_recid`.

    Raises:
        InputError: The data set's files are missing from `folder`, or are not in their published layout.

    Example:
        >>> from evenhand.datasets import load_compas
        >>> load_compas("compas").height
        6172
    """
    path = find_path(folder, ["compas-scores-two-years.csv"], "https://github.com/propublica/compas-analysis")
    frame = read_text_columns(path, [*_COMPAS_COLUMNS, "days_b_screening_arrest", "is_recid", "score_text"])
    frame = _parse_integer_columns(
        frame, ("id", "priors_count", "two_year_recid", "days_b_screening_arrest", "is_recid"), path
    )
    return frame.filter(
        pl.col("days_b_screening_arrest").abs() <= 30,
        pl.col("is_recid") != -1,
        pl.col("c_charge_degree") != "O",
        pl.col("score_text") != "N/A",
    ).select(_COMPAS_COLUMNS)


def load_adult(folder: PathLike) -> pl.DataFrame:
    """Load the UCI Adult data set, without the rows that have missing values.

    Args:
        folder: The directory with adult.data and adult.test.

    Returns:
        A polars table with one row per person. `split` is train for 30,162, and test for 15,060.
        The label is `income`.

    Raises:
        InputError: The data set's files are missing from `folder`, or are not in their published layout.

    Example:
        >>> from evenhand.datasets import load_adult
        >>> load_adult("adult").height
        45222
    """
    frames = []
    for name, split in (("adult.data", "train"), ("adult.test", "test")):
        path = find_path(folder, [name], "https://archive.ics.uci.edu/dataset/2/adult")
        with translate_read_errors(path):
            body = b"\n".join(line for line in read_utf8(path).split(b"\n") if not line.startswith(b"|"))
            table = parse_data_rows(path, _ADULT_COLUMNS, body, ",")
        frame = pl.DataFrame([as_text(table.get_column(column)).replace("?", None) for column in _ADULT_COLUMNS])
        frame = frame.with_columns(pl.col("income").str.strip_suffix("."), split=pl.lit(split))
        validate_values(frame["income"], ["<=50K", ">50K"], path)
        frames.append(_parse_integer_columns(frame, _ADULT_INTEGER_COLUMNS, path).drop_nulls())
    return pl.concat(frames)
