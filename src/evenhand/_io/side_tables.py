"""Joins side tables to the scored rows: on keys, on the id, or by position."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from evenhand._data.values import as_ids, as_text
from evenhand._io.joins import ON_HINT, align_by_position, check_side_order, find_id_rows, gather_column, read_ids
from evenhand._io.read_options import ReadOptions
from evenhand._io.scores import RawScores
from evenhand._io.table import InputTable
from evenhand._utils.exceptions import InputError, format_list, quote_value, suggest_names
from evenhand._utils.text import enumerate_splits


class NoRowMatchesError(InputError):
    """No scored row has a match in a side table. A stream allows this for some of its partitions."""


def join_side_tables(scored: RawScores, side_tables: Sequence[InputTable], options: ReadOptions) -> RawScores:
    """Append each aligned side table to `scored.tables`. Rows are removed only with `unmatched="drop"`."""
    if not side_tables and (options.on or options.unmatched):
        raise InputError(f"{'--on' if options.on else '--unmatched'} requires a side table. Name one with --with FILE.")
    keys = [_parse_join_key(text, scored.tables, side_tables) for text in options.on]
    has_score_tables, unused_keys = bool(scored.tables), set(keys)
    for side_table in side_tables:
        tables = scored.tables
        side_key_pairs = [
            pair for pair in keys if side_table.find_name(pair[1]) and any(table.find_name(pair[0]) for table in tables)
        ]
        unused_keys -= set(side_key_pairs)
        # Arrays have no ids, so side tables are joined by position until one of them supplies the ids.
        id_tables = (
            tables[:1]
            if has_score_tables
            else [table for table in tables if options.id and table.find_name(options.id)]
        )
        if side_key_pairs:
            scored_keys = [gather_column(tables, name) for name, _ in side_key_pairs]
            rows = _find_key_rows(scored_keys, side_table, [name for _, name in side_key_pairs])
            side_table = _hide_key_columns(side_table, [name for _, name in side_key_pairs], tables)
            scored = replace(scored, join_keys=(*scored.join_keys, tuple(name for name, _ in side_key_pairs)))
        elif options.id is not None and id_tables:
            scored_keys = [read_ids(id_tables[0], options.id)]
            rows = find_id_rows(
                scored_keys[0],
                side_table,
                id_tables[0].strip_file_prefix(options.id),
                str(side_table.path),
                allow_extra_rows=True,
            )
        elif keys and has_score_tables:
            raise InputError(
                f"{side_table.path} has no column to join on. Name its key with another --on COL=SIDE_COL."
            )
        else:
            check_side_order(tables, align_by_position(side_table, len(scored), str(side_table.path), ON_HINT), options)
            scored = replace(scored, tables=[*tables, side_table])
            continue
        if rows.null_count():
            _check_unmatched_rows(rows, scored_keys, side_table, options, "rows" if side_key_pairs else "ids")
            scored = scored.take(rows.is_not_null().arg_true())
        scored = replace(scored, tables=[*scored.tables, side_table.take(rows.drop_nulls())])
    if unused_keys:
        raise InputError(
            f"--on {quote_value(min(unused_keys)[0])} joins no table. The scored rows must have that column, or a side "
            "table that comes before the one to be joined."
        )
    return scored


def _parse_join_key(text: str, tables: Sequence[InputTable], side_tables: Sequence[InputTable]) -> tuple[str, str]:
    """Parse COL or COL=SIDE_COL into the two column names. A column whose name is all of `text` takes precedence."""
    candidates = [(text, text), *enumerate_splits(text, "=")]
    left_matches = [pair for pair in candidates if any(table.find_name(pair[0]) for table in (*tables, *side_tables))]
    if full_matches := [
        pair for pair in left_matches if any(side_table.find_name(pair[1]) for side_table in side_tables)
    ]:
        return full_matches[0]
    if left_matches:
        name, searched_tables = left_matches[0][1], side_tables
    else:
        name, searched_tables = candidates[1][0] if len(candidates) > 1 else text, tables or side_tables
    location = " or ".join(dict.fromkeys(str(table.path) for table in searched_tables))
    available_names = [column for table in searched_tables for column in table.names if column]
    raise InputError(
        f"there is no column {quote_value(name)} in {location}. {suggest_names(name, available_names)} "
        "Put the scored rows' column first, as in --on COL=SIDE_COL."
    )


def _normalize_keys(columns: Sequence[pl.Series]) -> pl.DataFrame:
    """Convert key columns to strings, as ids are, so that 7, 7.0 and "7" are equal and "07" differs."""
    for column in columns:
        if column.dtype.is_float():
            as_ids(column.drop_nulls(), f"column {quote_value(column.name)}")
    return pl.DataFrame({str(index): as_text(column) for index, column in enumerate(columns)})


def _format_keys(keys: pl.DataFrame) -> str:
    examples = keys.unique(maintain_order=True).head(3).fill_null("")
    return format_list([", ".join(row) for row in examples.iter_rows()])


def _find_key_rows(scored_keys: Sequence[pl.Series], side_table: InputTable, names: Sequence[str]) -> pl.Series:
    """Return each scored row's index in `side_table`, or null if it has no match. A missing key matches nothing."""
    side_keys = (
        _normalize_keys([gather_column([side_table], name) for name in names]).with_row_index("row").drop_nulls()
    )
    keys = side_keys.drop("row")
    if len(repeated := keys.filter(keys.is_duplicated())):
        raise InputError(
            f"{side_table.path} repeats {repeated.n_unique():,} of its keys in {format_list(names)} "
            f"({_format_keys(repeated)}), and each scored row must match one row. Remove the duplicates, or add "
            "another --on COL."
        )
    return _normalize_keys(scored_keys).join(side_keys, on=keys.columns, how="left", maintain_order="left")["row"]


def _hide_key_columns(side_table: InputTable, names: Sequence[str], tables: Sequence[InputTable]) -> InputTable:
    """Blank the names of `side_table`'s keys that also name a column of `tables`, such as the scored rows' id."""
    hidden = {side_table.find_name(name) for name in names if any(table.find_name(name) for table in tables)}
    return replace(side_table, names=["" if name in hidden else name for name in side_table.names])


def _check_unmatched_rows(
    rows: pl.Series, scored_keys: Sequence[pl.Series], side_table: InputTable, options: ReadOptions, noun: str
) -> None:
    message = (
        f"{side_table.path} has no row for {rows.null_count():,} of the {len(rows):,} scored {noun} "
        f"({_format_keys(_normalize_keys(scored_keys).filter(rows.is_null()))})."
    )
    if not rows.count():
        message += " Check that both files spell them identically, and that --on or --id names the right column."
    if options.unmatched != "drop":
        raise InputError(f"{message} Add them, or drop those rows with --unmatched drop.")
    if not rows.count():
        raise NoRowMatchesError(message)
