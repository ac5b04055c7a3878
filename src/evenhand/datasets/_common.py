"""File lookup, validation and binarization for the data set loaders."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from evenhand._data.values import as_text
from evenhand._io.formats import read_table
from evenhand._io.joins import gather_column
from evenhand._utils.exceptions import InputError, format_list, quote_value
from evenhand._utils.filesystem import PathLike
from evenhand._utils.text import pluralize

# The columns to binarize. True selects all that have a binary form.
BinaryColumns = bool | Sequence[str]


def find_path(directory: PathLike, candidates: Sequence[str], download_source: str) -> Path:
    """Return the first of `candidates` that exists in `directory`, or raise an error that names `download_source`."""
    for name in candidates:
        path = Path(directory).absolute() / name
        if path.exists():
            return path
    message = f"{directory} has no {' or '.join(candidates)}. Get it from {download_source}."
    archives = [*Path(directory).glob("*.tar.gz"), *Path(directory).glob("*.zip")]
    if archives:
        message += f" If it is in {archives[0].name}, extract that and give the extracted directory."
    raise InputError(message)


def read_text_columns(path: Path, names: Sequence[str]) -> pl.DataFrame:
    """Read the named columns of a file as normalized text."""
    table = read_table(path, names)
    return pl.DataFrame([as_text(gather_column([table], name)).alias(name) for name in names])


def validate_values(column: pl.Series, allowed_values: Sequence[str], path: Path) -> None:
    """Raise InputError if `column`, which was read from `path`, has a missing or unexpected value."""
    invalid_values = column.filter(~column.is_in(list(allowed_values)).fill_null(False)).fill_null("")
    if len(invalid_values):
        raise InputError(
            f"column {quote_value(column.name)} of {path} has "
            f"{format_list(invalid_values.unique(maintain_order=True), 4)} in "
            f"{pluralize(len(invalid_values), 'row')}. The expected values are {format_list(allowed_values, 10)}."
        )


def map_condition(condition: pl.Expr, true_label: str, false_label: str) -> pl.Expr:
    """Map a boolean expression to two labels. Null stays null."""
    return pl.when(condition).then(pl.lit(true_label)).when(~condition).then(pl.lit(false_label))


def binarize_columns(frame: pl.DataFrame, binary: BinaryColumns, binarizers: Mapping[str, pl.Expr]) -> pl.DataFrame:
    """Replace each column that `binary` selects with its expression in `binarizers`."""
    if isinstance(binary, str):
        binary = [binary]
    names = list(binarizers) if binary is True else list(binary or [])
    unknown_names = [name for name in names if name not in binarizers]
    if unknown_names:
        raise InputError(
            f"binary includes {format_list(unknown_names)}. The allowed columns are {format_list(binarizers)}."
        )
    return frame.with_columns(binarizers[name].alias(name) for name in dict.fromkeys(names))
