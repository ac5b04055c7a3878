"""Concatenates files that hold different rows of one table, adding a column with each file's name."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from evenhand._data.values import normalize_key
from evenhand._io.directories import list_files
from evenhand._io.formats import ARRAY_SUFFIXES, TABLE_SUFFIXES, get_suffix, translate_read_errors
from evenhand._io.parquet import check_not_model_directory, is_parquet_file
from evenhand._io.read_options import ReadOptions
from evenhand._io.table import InputTable, may_reference
from evenhand._utils.exceptions import InputError, format_list, quote_value
from evenhand._utils.text import get_natural_sort_key

# Files that are common in data directories and hold no rows.
_DOCUMENT_SUFFIXES = (".md", ".rst", ".html", ".pdf", ".png", ".svg", ".toml", ".yaml", ".yml", ".log", ".py", ".crc")
_DOCUMENT_STEMS = ("readme", "license")


def list_stacked_files(paths: Sequence[Path], side_sources: Sequence[object] = ()) -> list[Path]:
    """List the files to stack in natural order, expanding directories and excluding the `side_sources` in them."""
    side_paths = {side_source.resolve() for side_source in side_sources if isinstance(side_source, Path)}
    files = [file for path in paths for file in (_list_tables(path, side_paths) if path.is_dir() else [path])]
    if array_paths := [file for file in files if get_suffix(file) in ARRAY_SUFFIXES]:
        raise InputError(f"--stack reads tables, and {array_paths[0]} holds arrays. Join them with numpy.concatenate.")
    return sorted(files, key=lambda path: get_natural_sort_key(str(path)))


def _list_tables(directory: Path, side_paths: set[Path]) -> list[Path]:
    check_not_model_directory(directory)
    files = [
        path
        for path in list_files(directory)
        if path.resolve() not in side_paths
        if get_suffix(path) not in _DOCUMENT_SUFFIXES and path.stem.lower() not in _DOCUMENT_STEMS
    ]
    if not files:
        raise InputError(f"the directory {directory} has no tables to stack.")
    if unknown := [path.name for path in files if get_suffix(path) not in TABLE_SUFFIXES and not is_parquet_file(path)]:
        raise InputError(
            f"{directory} has files of unknown format, which may hold rows: {format_list(unknown)}. Move them, or name "
            "the files to stack."
        )
    return files


def name_stacked_files(paths: Sequence[Path]) -> list[str]:
    """Name each file by its stem, or by its relative path without the suffix if two stems are equal."""
    stem_paths = [path.with_suffix("") if path.suffix.lower() == ".gz" else path for path in paths]
    stem_paths = [path.absolute().with_suffix("") for path in stem_paths]
    names = [path.name for path in stem_paths]
    if len(set(map(normalize_key, names))) < len(names):
        common_directory = os.path.commonpath([path.parent for path in stem_paths])
        names = [path.relative_to(common_directory).as_posix() for path in stem_paths]
    if len(set(keys := list(map(normalize_key, names)))) < len(names):
        duplicates = [path.name for path, name_key in zip(paths, keys, strict=True) if keys.count(name_key) > 1]
        raise InputError(
            f"--stack would give {format_list(duplicates)} the same name. Rename one, or omit it if it is a copy."
        )
    return names


def find_shared_columns(columns: Sequence[tuple[Path, Sequence[str]]], options: ReadOptions) -> list[str]:
    """List the columns that every file has, and raise if a file lacks a column that is used."""
    keys_by_file = [(path, set(map(normalize_key, names))) for path, names in columns]
    for path, names in columns:
        for name in filter(None, names):
            if normalize_key(name) == normalize_key(options.stack):
                raise InputError(
                    f"--stack names a new column, and {path} already has {quote_value(name)}. Choose another."
                )
            incomplete_path = next((other for other, keys in keys_by_file if normalize_key(name) not in keys), None)
            if incomplete_path and _is_used(name, options):
                raise InputError(
                    f"{incomplete_path} lacks the column {quote_value(name)}, which {path} has, so they do not stack."
                )
    return [
        name
        for name in dict.fromkeys(columns[0][1])
        if name and all(normalize_key(name) in keys for _, keys in keys_by_file)
    ]


def _is_used(name: str, options: ReadOptions) -> bool:
    return any(may_reference(text, name) for text in options.requested_columns)


def add_file_name_column(table: InputTable, column: str, name: str) -> InputTable:
    frame = table.frame.with_columns(pl.lit(name).alias(str(len(table.names))))
    return replace(table, names=[*table.names, column], frame=frame)


def stack_tables(tables: Sequence[InputTable], options: ReadOptions) -> InputTable:
    """Concatenate `tables`, adding the column `options.stack` with each row's file name."""
    paths = [table.path for table in tables]
    stack_path = Path(f"the stack of {paths[0].name} to {paths[-1].name}") if paths[1:] else paths[0]
    columns = {}
    for name in find_shared_columns([(table.path, table.names) for table in tables], options):
        try:
            parts = [table.get_raw_column(table.find_name(name) or name) for table in tables]
            # Casting to string preserves long ids and 32-bit scores, which a common numeric dtype would change.
            has_mixed_dtypes = len({part.dtype for part in parts}) > 1 and not any(
                part.dtype.is_nested() for part in parts
            )
            with translate_read_errors(Path(f"column {quote_value(name)} of {stack_path}")):
                frames = [(part.cast(pl.String) if has_mixed_dtypes else part).to_frame(name) for part in parts]
                columns[name] = pl.concat(frames, how="vertical_relaxed").to_series()
        except InputError:
            if _is_used(name, options):
                raise
    names = pl.Series(name_stacked_files(paths))
    file_column = pl.concat(names.new_from_index(index, len(table)) for index, table in enumerate(tables))
    frame = pl.DataFrame(columns | {options.stack or "": file_column})
    return InputTable.from_frame(stack_path, frame.columns, frame)
