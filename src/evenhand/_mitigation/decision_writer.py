"""Writing a policy's decisions or prediction sets to a file."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import polars as pl

from evenhand._data.predictions import Predictions, unwrap_predictions
from evenhand._io.formats import PARQUET_SUFFIXES, TEXT_SUFFIXES, get_suffix
from evenhand._mitigation.policy import Policy, Unseen
from evenhand._utils.exceptions import InputError, quote_value
from evenhand._utils.filesystem import replace_atomically

# A spreadsheet evaluates a cell that starts with one of these characters, or with its full-width form.
_FORMULA_PREFIX = r"^\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]"
# Signed numbers and telephone numbers contain no name, so they can neither call a function nor reference a cell.
_SIGNED_DIGITS = r"^\s*[+\-][0-9 +\-./()]*([0-9.][eE][+\-]?[0-9]+)?$"


class WriteCounts(NamedTuple):
    """The numbers of rows that were written: in total, with a randomized decision, and in a group with no rule."""

    total: int
    randomized: int
    unseen: int


def _check_no_formulas(table: pl.DataFrame, path: Path) -> None:
    """Raise rather than escape, as an escaped id would no longer join."""
    text_columns = [column for column in table if column.dtype in (pl.String, pl.Categorical, pl.Enum)]
    for column in [pl.Series(table.columns), *text_columns]:
        text = column.cast(pl.String)
        formulas = text.filter(text.str.contains(_FORMULA_PREFIX) & ~text.str.contains(_SIGNED_DIGITS))
        if len(formulas):
            location = f"the column {quote_value(column.name)}" if column.name else "the header"
            raise InputError(
                f"{location} contains {quote_value(formulas[0])}, which a spreadsheet would run as a formula, so "
                f"{path} was not written. Give --out a .parquet file, which keeps it unchanged."
            )


def write_decisions(
    policy: Policy, partitions: Iterable[Predictions], path: Path, id_name: str | None, unseen: Unseen
) -> WriteCounts:
    """Apply `policy` to each partition, and write the results to `path` atomically, as CSV, TSV or Parquet."""
    if path.suffix.lower() not in (*PARQUET_SUFFIXES, *TEXT_SUFFIXES, ""):
        raise InputError(f"--out must be a .csv, .tsv or .parquet file; got {path}.")
    row_count = randomized_count = unseen_count = 0
    with (
        replace_atomically(path) as temporary_path,
        TemporaryDirectory(prefix=".", dir=temporary_path.parent) as directory,
    ):
        frames: list[pl.LazyFrame] = []
        for partition in partitions:
            data, columns = (
                policy._align(unwrap_predictions(partition)),
                policy._compute_output_columns(partition, unseen),
            )
            if data.rows.ids is None:
                ids = pl.Series("row", row_count + np.arange(len(partition)))
            else:
                ids = data.rows.ids.alias(id_name if id_name and id_name.strip() not in columns else "id")
            frame = pl.DataFrame([ids, *(pl.Series(name, values) for name, values in columns.items())])
            if get_suffix(path) not in PARQUET_SUFFIXES:
                _check_no_formulas(frame, path)
            partition_path = Path(directory, f"{len(frames)}.parquet")
            frame.write_parquet(partition_path)
            frames.append(pl.scan_parquet(partition_path, glob=False))
            row_count += len(partition)
            randomized_count += int((columns.get("chance", np.zeros(1)) % 1 > 0).sum())
            unseen_count += policy._build_rule(data, unseen).count_unseen_rows(data.rows)
        table = pl.concat(frames, how="vertical_relaxed")
        if get_suffix(path) in PARQUET_SUFFIXES:
            table.sink_parquet(temporary_path)
        else:
            table.sink_csv(temporary_path, separator="\t" if get_suffix(path) == ".tsv" else ",")
    return WriteCounts(row_count, randomized_count, unseen_count)
