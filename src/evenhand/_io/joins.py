"""Align the rows of several tables by id or by position, and check that a positional join has one row order."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from evenhand._data.columns import as_series
from evenhand._data.values import MISSING_MARKERS, as_ids, as_keys, as_text, check_distinct, mask_missing, normalize_key
from evenhand._io.read_options import ReadOptions
from evenhand._io.table import INDEX, InputTable, find_first_difference, may_reference, normalize_values
from evenhand._utils.exceptions import InputError, format_list, quote_value, suggest_names
from evenhand._utils.text import escape_unprintable, pluralize

STACK_HINT = "If the files hold different rows, use --stack COL."
ON_HINT = "To join on a key that many rows share, use --on COL or --on COL=SIDE_COL."


def read_ids(table: InputTable, name: str) -> pl.Series:
    return as_ids(gather_column([table], name), table.format_location(name))


def find_id_rows(ids: pl.Series, table: InputTable, name: str, location: str, *, allow_extra_rows: bool) -> pl.Series:
    """Return the row index in `table` of each of `ids`, or null if its column `name` lacks that id."""
    if allow_extra_rows and table.find_name(name) is None:
        raise InputError(
            f"there is no column {quote_value(name)} in {location}. {suggest_names(name, table.names)} To join on "
            "other columns, use --on COL=SIDE_COL."
        )
    scored_ids, table_ids = ids.alias("id"), gather_column([table], name).alias("id")
    if scored_ids.dtype == pl.Int64 and table_ids.dtype in (pl.Int32, pl.UInt32, pl.Int64):
        table_ids = table_ids.cast(pl.Int64)
    else:
        scored_ids, table_ids = scored_ids.cast(pl.String), as_text(table_ids)
    is_scored = table_ids.is_in(scored_ids.implode()).fill_null(False)
    check_distinct(table_ids.filter(is_scored), location, "Each scored row must match one row.")
    if not allow_extra_rows and not is_scored.all():
        extra_ids = table_ids.filter(~is_scored)
        raise InputError(
            f"{location} has {pluralize(len(extra_ids), 'row')} that the first member lacks "
            f"({format_list(extra_ids.head(3))}). Members must cover the same rows. {STACK_HINT}"
        )
    indexed_ids = table_ids.to_frame().with_row_index("row")
    return scored_ids.to_frame().join(indexed_ids, on="id", how="left", maintain_order="left")["row"]


def align_by_id(ids: pl.Series, table: InputTable, name: str, location: str) -> InputTable:
    """Reorder a member's `table` so that its column `name` equals `ids`, which are distinct."""
    if gather_column([table], name).cast(pl.String).equals(ids.cast(pl.String)):
        return table
    rows = find_id_rows(ids, table, name, location, allow_extra_rows=False)
    if rows.null_count():
        missing_ids = ids.cast(pl.String).filter(rows.is_null())
        raise InputError(
            f"{location} has no row for {len(missing_ids):,} of the {len(ids):,} scored ids "
            f"({format_list(missing_ids.head(3))}). Members must cover the same rows. {STACK_HINT}"
        )
    return table.take(rows)


def align_by_position(table: InputTable, row_count: int, location: str, hint: str = STACK_HINT) -> InputTable:
    """Return `table` unchanged, after checking that it has `row_count` rows."""
    if len(table) != row_count:
        raise InputError(
            f"{location} has {pluralize(len(table), 'row')}, but {row_count:,} are scored. Without --id, rows "
            f"are matched by position, so the row counts must be equal. {hint}"
        )
    return table


def combine_keys(columns: Sequence[pl.Series]) -> pl.Series:
    """Return one identifier for each combination of the key columns' values."""
    if len(columns) == 1:
        return columns[0]
    return pl.select(pl.concat_str([pl.lit(as_text(column)) for column in columns], separator="\x1f")).to_series()


def format_prefix_hint(table: InputTable, name: str) -> str:
    return f"prefix the column with its file, as in {escape_unprintable(f'{table.path.name}:{name}')}"


def gather_column(tables: Sequence[InputTable], name: str) -> pl.Series:
    """Return the column `name` from the first table that has it, after checking that every other copy is equal."""
    if not tables:
        raise InputError(f"arrays have no column {quote_value(name)}. Pass a table that has it with --with FILE.")
    copies = [
        (table, table.get_column(actual_name)) for table in tables if (actual_name := table.find_name(name)) is not None
    ]
    if not copies:
        all_names = dict.fromkeys(column for table in tables for column in (*table.names, *table.fields) if column)
        location = " or ".join(dict.fromkeys(str(table.path) for table in (tables[0], tables[-1])))
        raise InputError(
            f"there is no column {quote_value(name)} in {location}. {suggest_names(name, list(all_names))}"
        )
    first_table, first_column = copies[0]
    for table, column in copies[1:]:
        row = find_first_difference(first_column, column)
        if row is None:
            continue
        if table.path == first_table.path:
            location, hint = f"members in {table.path}", "If they scored different rows, --by compares them as groups."
        else:
            location, hint = f"{first_table.path} and {table.path}", f"Otherwise {format_prefix_hint(table, name)}."
            if set(table.names) == set(first_table.names):
                hint = f"{STACK_HINT} {hint}"
        raise InputError(
            f"column {quote_value(name)} differs between {location}: {quote_value(first_column[row])} and "
            f"{quote_value(column[row])} in row {row + 1:,}. If the rows are in different orders, match them with "
            f"--id COLUMN. {hint}"
        )
    return first_column


# The names of columns that identify a model or hold its other outputs, and so may differ for the same row.
_MODEL_COLUMN = re.compile(
    r"seed|model|member|fold|epoch|checkpoint|ckpt|pred|prob|score|logit|output|decision|correct|conf|loss|latency"
    r"|(?<![a-z])(run|rank|draw|chain|step|lr|y?hat|variant|version|elapsed)(?![a-z])"
)
_ID_COLUMN = re.compile(r"(^|[\W_])id$")
_SAMPLE_ROWS = 1_000
# With fewer distinct values, two models' outputs can be a permutation of each other by chance.
_MIN_PERMUTED_VALUES = 10
# Copies of a fractional number may be rounded to two decimals, or to 32 bits.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 0.005, 1e-6


@dataclass(frozen=True)
class _Mismatch:
    """The first row in which two copies of a column disagree."""

    left: pl.Series
    right: pl.Series
    row: int

    def describe(self, left_name: object, right_name: object) -> str:
        return (
            f"column {quote_value(self.left.name)} differs between {left_name} and {right_name}: "
            f"{quote_value(self.left[self.row])} and {quote_value(self.right[self.row])} in row {self.row + 1:,}, so "
            "their rows cannot be matched by position. Match them with --id COLUMN (in Python, id=)."
        )


def check_side_order(tables: Sequence[InputTable], side_table: InputTable, options: ReadOptions) -> None:
    """Raise if `side_table` disagrees with one of `tables` on a shared column."""
    for table in tables:
        for mismatch in _find_mismatches(table, side_table, options, are_members=False):
            if not _is_reset_index(mismatch, len(side_table.origin or side_table)):
                raise InputError(
                    f"{mismatch.describe(table.path, side_table.path)} If the two columns mean different things, "
                    f"rename one, or {format_prefix_hint(side_table, mismatch.left.name)}."
                )


def check_member_order(members: Mapping[str, InputTable], options: ReadOptions) -> None:
    """Raise if the members' files, or their parts of a long table, disagree on a column that describes the rows."""
    (first_name, first), *others = members.items()
    is_long = bool(options.member or options.run)
    for name, table in others:
        for mismatch in _find_mismatches(first, table, options, are_members=True):
            # A long table numbers its rows across members, and may record each member's hyperparameters.
            is_constant = mismatch.left.n_unique() == mismatch.right.n_unique() == 1
            is_row_number = mismatch.left.name == INDEX and not mismatch.left.is_in(mismatch.right.implode()).any()
            if not is_long:
                raise InputError(
                    f"{mismatch.describe(first_name, name)} {STACK_HINT} If the column describes the model, remove it."
                )
            if not (is_constant or is_row_number):
                raise InputError(
                    f"{mismatch.describe(first_name, name)} If the models scored different rows, --by compares them "
                    "as groups."
                )


def diagnose_member_files(tables: Sequence[InputTable], options: ReadOptions) -> dict[str, dict[str, Any]]:
    """Return the `files_disagree` diagnostic if files that were matched by id disagree on an unused column."""
    first, *others = (replace(table, frame=table.frame.head(_SAMPLE_ROWS)) for table in tables)
    for table in others:
        for mismatch in _find_mismatches(first, table, options, are_members=True):
            if mismatch.left.name != INDEX:
                return {"files_disagree": {"column": mismatch.left.name, "files": [first.path.name, table.path.name]}}
    return {}


def _find_mismatches(
    left: InputTable, right: InputTable, options: ReadOptions, *, are_members: bool
) -> Iterator[_Mismatch]:
    right_columns = {normalize_key(name): column for name, column in zip(right.names, right.frame, strict=True)}
    for name, left_column in zip(left.names, left.frame, strict=True):
        right_column = right_columns.get(normalize_key(name)) if name and left.names.count(name) == 1 else None
        if right_column is None or not (_is_comparable(left_column) and _is_comparable(right_column)):
            continue
        if left_column.equals(right_column, check_dtypes=True) or _is_expected_to_differ(name, left, right, options):
            continue
        left_values, right_values = as_series(name, left_column), as_series(name, right_column)
        if _may_be_model_output(left_values, are_members=are_members) and not _is_permutation(
            left_values, right_values
        ):
            continue
        if (row := _find_first_mismatch(left_values, right_values)) is not None:
            yield _Mismatch(left_values, right_values, row)


def _is_comparable(column: pl.Series) -> bool:
    return not column.dtype.is_nested() and column.dtype not in (pl.Null, pl.Binary, pl.Object, pl.BaseExtension)


def _is_expected_to_differ(name: str, left: InputTable, right: InputTable, options: ReadOptions) -> bool:
    """Whether the options name this column as an output, as the member, or with one file's name as its prefix."""
    qualified = [
        part
        for text in options.row_columns
        for part in {text, *text.split(",")}
        if any(table.strip_file_prefix(part) != part for table in (left, right))
    ]
    patterns = [*options.output_columns, *qualified, options.member, options.run]
    return any(may_reference(pattern, name) for pattern in patterns if pattern)


def _may_be_model_output(column: pl.Series, *, are_members: bool) -> bool:
    sample, name = column.head(_SAMPLE_ROWS), column.name.lower()
    is_constant = sample.n_unique() == 1
    if _MODEL_COLUMN.search(name):
        return is_constant or not _ID_COLUMN.search(name)
    has_fractions = (sample.cast(pl.String).cast(pl.Float64, strict=False) % 1 > 0).any()
    return are_members and has_fractions and not is_constant


def _is_permutation(left: pl.Series, right: pl.Series) -> bool:
    """Whether the columns hold the same values in different orders, which two models' outputs do only as ranks."""
    if "rank" in left.name.lower() or left.dtype != right.dtype or left.min() != right.min():
        return False
    return left.n_unique() >= _MIN_PERMUTED_VALUES and left.sort().equals(right.sort())


def _find_first_mismatch(left: pl.Series, right: pl.Series) -> int | None:
    """Compare values regardless of how each file format spells them. A missing value matches any other."""
    rows = (left.cast(pl.String) != right.cast(pl.String)).arg_true()
    left_keys, right_keys = (
        mask_missing(as_keys(normalize_values(column.gather(rows))), MISSING_MARKERS) for column in (left, right)
    )
    left_numbers, right_numbers = (keys.cast(pl.Float64, strict=False) for keys in (left_keys, right_keys))
    has_fraction = (left_numbers % 1 != 0) | (right_numbers % 1 != 0)
    is_close = (left_numbers - right_numbers).abs() <= _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * left_numbers.abs()
    rows = rows.filter((left_keys != right_keys) & ~(has_fraction & is_close).fill_null(False))
    return int(rows[0]) if len(rows) else None


def _is_reset_index(mismatch: _Mismatch, row_count: int) -> bool:
    """Whether one unnamed index is the row number, and the other refers to a larger table that was sampled."""
    if mismatch.left.name != INDEX:
        return False
    left, right = (column.cast(pl.Int64, strict=False) for column in (mismatch.left, mismatch.right))
    return any(
        (numbers.diff() == 1).all() and (numbers <= row_count).all() and (labels > row_count).any()
        for numbers, labels in ((left, right), (right, left))
    )
