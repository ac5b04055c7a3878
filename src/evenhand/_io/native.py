"""Reads the native Parquet format, whose metadata supplies the default read options."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from evenhand._data.native_format import METADATA_KEY, NativeMetadata, parse_native_metadata
from evenhand._data.values import normalize_key
from evenhand._io.formats import list_source_files, translate_read_errors
from evenhand._io.joins import gather_column
from evenhand._io.parquet import is_parquet_file, read_metadata
from evenhand._io.read_options import ReadOptions
from evenhand._io.scores import RawScores, read_numbers, read_table_scores
from evenhand._io.table import InputTable
from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import InputError, quote_value, suggest_names

type LabelOptions = tuple[ReadOptions, NativeMetadata | None]

# The fields of `NativeMetadata` that are also read options.
_NATIVE_OPTIONS = {
    *("label", "id", "cluster", "pair", "weight"),
    *("scale", "threshold", "member_kind", "classes", "bounds_level"),
}


def read_native_metadata(path: Path) -> NativeMetadata | None:
    """Read the metadata of a native file or directory. Return None for any other table."""
    if path.is_dir():
        first_path, *other_paths = list_source_files(path)
        metadata = read_native_metadata(first_path)
        if mismatched_path := next((other for other in other_paths if read_native_metadata(other) != metadata), None):
            raise InputError(
                f"{mismatched_path} and {first_path} were saved with different settings, so they are not one table."
            )
        return metadata
    if not is_parquet_file(path):
        return None
    with translate_read_errors(path):
        text = read_metadata(path).get(METADATA_KEY)
    return None if text is None else parse_native_metadata(path, text)


def read_shared_metadata(paths: Sequence[Path], options: ReadOptions) -> NativeMetadata | None:
    """Read the first file's metadata, which every other file must share if they are stacked."""
    metadata = read_native_metadata(paths[0]) if paths else None
    if options.stack and (
        mismatched_path := next((path for path in paths[1:] if read_native_metadata(path) != metadata), None)
    ):
        raise InputError(f"{mismatched_path} and {paths[0]} were saved with different settings, so they do not stack.")
    return metadata


def resolve_label_options(
    options: ReadOptions, native: NativeMetadata | None, table: InputTable | None
) -> dict[str, LabelOptions]:
    """Return the options and native metadata of each requested label. Without a label, the only key is empty."""
    names = options.labels or ([options.label] if options.label else [])
    if native is not None and native.outputs:
        return _resolve_native_outputs(options, native.outputs, names or list(native.outputs))
    has_outputs = "output" in (options.dims or ()) or "{label}" in "".join(options.scores + options.decisions)
    if options.labels and (options.output is not None or not has_outputs):
        raise InputError(
            f"--label takes one value, and was given {len(options.labels)} times. To audit several labels, give arrays "
            "an output axis and no --output, or name a table's columns as in --scores '{label}_*'."
        )
    stems = _find_label_stems(names, options, table)
    options_by_label = {name: options.for_label(name, names, stem) for name, stem in zip(names, stems, strict=True)}
    return {
        name: (label_options if native is None else _apply_native_defaults(label_options, native), native)
        for name, label_options in (options_by_label or {"": options}).items()
    }


def _resolve_native_outputs(
    options: ReadOptions, outputs: Mapping[str, NativeMetadata], requested_names: Sequence[str]
) -> dict[str, LabelOptions]:
    stored_names = {normalize_key(name): name for name in outputs}
    resolved: dict[str, LabelOptions] = {}
    for requested_name in requested_names:
        if normalize_key(requested_name) not in stored_names:
            raise InputError(
                f"no output was saved for {quote_value(requested_name)}. {suggest_names(requested_name, outputs)}"
            )
        name = stored_names[normalize_key(requested_name)]
        label_options = options.for_label(name, outputs).model_copy(update={"label": None})
        resolved[name] = _apply_native_defaults(label_options, outputs[name]), outputs[name]
    return resolved


def _find_label_stems(labels: Sequence[str], options: ReadOptions, table: InputTable | None) -> Sequence[str]:
    """Return the text that replaces `{label}` for each label: its name, or else its name without an affix.

    The labels `true_u` and `true_v` thus select the scores `prob_u` and `prob_v`.
    """
    patterns = [pattern for pattern in (*options.scores, *options.decisions) if "{label}" in pattern]
    if table is None or not patterns:
        return labels
    # Without the first word of each name, and without the last.
    for affix in ("^$", r"^[^\W_]+[\W_]+", r"[\W_]+[^\W_]+$"):
        stems = [re.sub(affix, "", label) for label in labels]
        with suppress(InputError):
            table.resolve_patterns([pattern.replace("{label}", stem) for pattern in patterns for stem in stems])
            if len(set(stems)) == len(set(labels)):
                return stems
    return labels


def _apply_native_defaults(options: ReadOptions, native: NativeMetadata) -> ReadOptions:
    stored = native.model_dump(include=_NATIVE_OPTIONS)
    if native.scale == "value":
        stored["classes"] = None
    elif options.label is not None and normalize_key(options.label) != normalize_key(native.label):
        stored["classes"] = native.classes if len(native.classes) > 2 else None
    elif len(native.classes) == 2:
        if options.positive is not None and normalize_key(options.positive) != normalize_key(native.classes[1]):
            raise InputError(
                f"these scores were saved as the probability of {quote_value(native.classes[1])}. Omit positive."
            )
        stored["positive"] = native.classes[1]
    if options.scale not in (None, native.scale, "score"):
        raise InputError(f"these scores were saved with the scale {native.scale}. Omit scale.")
    stored |= options.model_dump(exclude_defaults=True)
    return ReadOptions.model_validate(
        stored | {"groups": [*native.groups, *options.groups], "bins": native.bins | options.bins}
    )


def read_scores(
    tables: Sequence[InputTable],
    options: ReadOptions,
    native: NativeMetadata | None,
    side_tables: Sequence[InputTable] = (),
) -> RawScores:
    """Read the tables' scores. In a native file, `options.scores` selects members and the metadata still applies."""
    if native is None:
        return read_table_scores(tables, options, side_tables)
    bounds = (
        [read_numbers(tables[0], bound_columns)[:, None] for bound_columns in (native.low, native.high)]
        if native.low
        else None
    )
    if options.scores or options.decisions:
        selected = read_table_scores(tables, options, side_tables)
        if native.decisions and not options.decisions:
            decision_columns = dict(zip(native.scores, native.decisions, strict=False))
            columns = [
                decision_columns[name]
                for name in tables[0].resolve_patterns(options.scores)
                if name in decision_columns
            ]
            selected.stored_decisions = read_numbers(tables[0], columns).astype(np.uint8) if columns else None
        return replace(
            selected, bounds=selected.bounds or bounds, from_logits=native.from_logits and not options.decisions
        )
    if options.sds or options.bounds:
        raise InputError("--sds and --bounds require --scores with a native predictions file, which stores its own.")
    log_odds = _read_native_array(tables[0], native, native.log_odds) if native.log_odds else None
    scores = _read_native_array(tables[0], native, native.scores)
    variances = _read_native_array(tables[0], native, native.variances) if native.variances else None
    scored = RawScores(scores, native.member_names, [tables[0]], options.classes, [], variances, log_odds)
    scored.bounds, scored.assumed_confidence = bounds, native.assumed_confidence
    if native.decisions:
        scored.stored_decisions = (_read_native_array(tables[0], native, native.decisions) == 1).astype(np.uint8)
    name = native.label_name if options.label == native.label else None
    return replace(scored, from_logits=native.from_logits, is_native=True, label_name=name)


def _read_native_array(table: InputTable, native: NativeMetadata, columns: Sequence[str]) -> FloatArray:
    """Read `columns` as an array of shape (n_runs, n_members, n_rows), with a class axis if it is multiclass."""
    columns_per_member = len(native.classes) if len(native.classes) > 2 else 1
    if len(columns) != len(native.member_names) * columns_per_member or len(native.member_names) % native.runs:
        raise InputError(f"{table.path} is damaged: its metadata does not match its score columns.")
    array = read_numbers(table, [gather_column([table], name).name for name in columns])
    array = array.reshape(native.runs, -1, columns_per_member, len(table)).transpose(0, 1, 3, 2)
    return array if columns_per_member > 1 else array[..., 0]
