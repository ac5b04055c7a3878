"""Read the members' scores from a wide table, a long table, or one table for each member."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from evenhand._data.classes import ClassValue
from evenhand._data.groups import factorise, get_most_common_spellings
from evenhand._data.values import as_numbers, check_distinct
from evenhand._io.joins import (
    align_by_id,
    align_by_position,
    check_member_order,
    diagnose_member_files,
    format_prefix_hint,
    gather_column,
    read_ids,
)
from evenhand._io.nested_cells import has_list_cells, has_record_lists, parse_class_scores, parse_list_cells
from evenhand._io.read_options import ReadOptions
from evenhand._io.table import InputTable, matches_pattern
from evenhand._utils import limits
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import InputError, format_list, quote_value
from evenhand._utils.text import enumerate_splits, escape_unprintable, join_words, pluralize


@dataclass
class MemberScores:
    """The predictions in one table.

    `scores` has shape (n_members, n_rows[, n_classes]). If `decisions` has a column for each member, the scores are the
    confidence in those decisions.
    """

    scores: FloatArray
    names: list[str]
    classes: list[ClassValue] | None
    decisions: list[pl.Series]


def read_member_scores(table: InputTable, options: ReadOptions, side_tables: Sequence[InputTable] = ()) -> MemberScores:
    if not (options.scores or options.decisions):
        return _read_class_columns(table, options, side_tables)
    names, decision_names = table.resolve_patterns(options.scores), table.resolve_patterns(options.decisions)
    _check_distinct_roles(table, [*names, *decision_names], options, side_tables)
    decisions = [table.get_column(name) for name in decision_names]
    if not names:
        return MemberScores(np.ones((len(decision_names), len(table))), decision_names, options.classes, decisions)
    if len(decision_names) not in (0, 1, len(names)):
        raise InputError(
            f"there are {len(decision_names)} columns of decisions and {len(names)} of scores. Pass equal numbers."
        )
    scores = read_numbers(table, names, options.classes)
    if scores.ndim == 3 and options.classes is None:
        raise InputError(
            f"{table.format_location(names[0])} holds a list of {scores.shape[2]} in each cell. Name their classes, "
            f"in order, as in --classes {','.join(map(str, range(min(scores.shape[2], 10))))} "
            "(in Python, classes=). If they are members' scores, give each a column."
        )
    return MemberScores(scores, names, options.classes, decisions * (len(names) // max(len(decision_names), 1)))


def read_numbers(table: InputTable, names: Sequence[str], classes: Sequence[ClassValue] | None = None) -> FloatArray:
    """Read columns as an array of shape (n_columns, n_rows), with a last axis if their cells hold lists."""
    raw_columns = [table.get_raw_column(name) for name in names]
    if any(all(column.dtype == dtype for column in raw_columns) for dtype in (pl.Float32, pl.Float64)):
        # NumPy's allocator reuses the memory of earlier partitions, whereas that of polars requests new pages.
        chunks = [chunk.to_numpy() for column in raw_columns for chunk in column.get_chunks()]
        return np.concatenate(chunks).reshape(len(names), -1)
    columns = []
    for name, raw_column in zip(names, raw_columns, strict=True):
        if has_record_lists(raw_column):
            columns.append(parse_class_scores(raw_column, classes, table.format_location(name)))
        elif has_list_cells(raw_column):
            cells = parse_list_cells(raw_column, table.format_location(name))
            columns.append(cells[:, 0] if cells.shape[1] == 1 else cells)
        else:
            hint = "Correct it or, if the column holds predicted classes, name it with --decisions, not --scores."
            columns.append(as_numbers(table.get_column(name), table.format_location(name), hint))
        if columns[-1].shape != columns[0].shape:
            raise InputError(
                f"{table.format_location(name)} and {quote_value(names[0])} hold different numbers of scores per cell."
            )
    return np.stack(columns)


def parse_class_column(text: str, columns: Sequence[str]) -> tuple[str, str]:
    """Split COLUMN or CLASS=COLUMN into a class and its column. Either may hold an equals sign."""
    candidates = [(text, text), *enumerate_splits(text, "=")]
    existing = [
        (name, column)
        for name, column in candidates
        if any(matches_pattern(actual_name, column) for actual_name in columns)
    ]
    return existing[0] if existing else candidates[-1]


def _read_class_columns(table: InputTable, options: ReadOptions, side_tables: Sequence[InputTable]) -> MemberScores:
    """Read one column for each class in `options.classes`, or one for each member if the class has a glob."""
    available_names = [*table.names, *table.fields]
    pairs = [parse_class_column(table.strip_file_prefix(str(text)), available_names) for text in options.classes or []]
    classes, patterns = zip(*pairs, strict=True)
    names_by_class = [table.resolve_patterns([pattern]) for pattern in patterns]
    all_names = [name for names in names_by_class for name in names]
    if len(set(map(len, names_by_class))) > 1 or len(set(all_names)) < len(all_names):
        raise InputError(f"{format_list(patterns)} must each match distinct columns, one for each member.")
    _check_distinct_roles(table, all_names, options, side_tables)
    scores = np.stack([read_numbers(table, names) for names in names_by_class], axis=-1)
    if scores.ndim > 3:
        raise InputError(
            f"{table.format_location(all_names[0])} holds lists. Name it with --scores, and its classes with --classes."
        )
    return MemberScores(scores, names_by_class[0] if len(scores) > 1 else [table.path.name], list(classes), [])


def _check_distinct_roles(
    table: InputTable, prediction_names: Sequence[str], options: ReadOptions, side_tables: Sequence[InputTable]
) -> None:
    """Raise if a prediction column has another role, as when a glob matches the label.

    A column that is named exactly may also be a group, so that an audit can compare ranges of the score.
    """
    patterns = {*options.scores, *options.decisions}
    for name in options.row_columns:
        is_score_group = name in patterns and name in (*options.groups, *options.bins) and name != options.label
        if table.find_name(name) in prediction_names and not is_score_group:
            side_table = next(
                (side_table for side_table in side_tables if side_table.find_name(name) and name in patterns), None
            )
            hint = "Narrow --scores" if side_table is None else f"For the other, {format_prefix_hint(side_table, name)}"
            raise InputError(f"column {quote_value(name)} is taken as a prediction and in another role. {hint}.")


@dataclass
class RawScores:
    """Scores that are not yet validated, with the tables that describe the same rows in the same order.

    `scores` has shape (n_runs, n_members, n_rows[, n_classes]).
    """

    scores: FloatArray
    member_names: list[str] | None
    tables: list[InputTable]
    classes: list[ClassValue] | None = None
    # One column for each member, if the predictions are decisions.
    decisions: list[pl.Series] = field(default_factory=list)
    variances: FloatArray | None = None
    # The next six fields come from a native file.
    log_odds: FloatArray | None = None
    from_logits: bool = False
    is_native: bool = False
    stored_decisions: IntArray | None = None
    assumed_confidence: bool = False
    label_name: str | None = None
    sds: FloatArray | None = None
    # The lower and upper bounds, each of shape (n_runs, n_tables, n_rows).
    bounds: list[FloatArray] | None = None
    # For each side table that was joined with `on`, the key columns of the scored rows.
    join_keys: tuple[tuple[str, ...], ...] = ()
    # The evidence of each diagnostic, by its code.
    diagnostics: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.scores.shape[2]

    def take(self, rows: pl.Series) -> RawScores:
        """Select rows by index. They are the third axis of every array."""
        indices = rows.to_numpy()
        arrays = {name: value[:, :, indices] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        tables = [table.take(rows) for table in self.tables]
        decisions = [column.gather(rows) for column in self.decisions]
        bounds = self.bounds and [bound[:, :, indices] for bound in self.bounds]
        return replace(self, tables=tables, decisions=decisions, bounds=bounds, **arrays)  # type: ignore[arg-type]


def read_table_scores(
    tables: Sequence[InputTable], options: ReadOptions, side_tables: Sequence[InputTable] = ()
) -> RawScores:
    """Align the members' rows and stack their scores. `side_tables` are used only in error messages."""
    if options.member is None and options.run is None:
        has_distinct_names = len({table.path.name for table in tables}) == len(tables)
        member_tables = {table.path.name if has_distinct_names else str(table.path): table for table in tables}
        run_count = 1
    elif len(tables) > 1:
        raise InputError(
            "--member and --run read one long table, and there are several files. Omit them, or use "
            "--stack COL if the files hold different rows."
        )
    else:
        member_tables, run_count = _split_long_table(tables[0], options)
        _check_same_rows(list(member_tables.values()), options)
    aligned = _align_members(member_tables, options)
    table_scores, names = [read_member_scores(table, options, side_tables) for table in aligned], []
    for location, member_scores in zip(member_tables, table_scores, strict=True):
        if member_scores.scores.shape != table_scores[0].scores.shape:
            column_counts = [members.scores[:, 0].size for members in (member_scores, table_scores[0])]
            raise InputError(
                f"{location} has {pluralize(column_counts[0], 'score column')}, but the first has {column_counts[1]}."
            )
        if len(member_tables) == 1:
            names += member_scores.names
        else:
            names += (
                [location]
                if len(member_scores.names) == 1
                else [f"{location}: {column}" for column in member_scores.names]
            )
    scores = (
        np.concatenate([member_scores.scores for member_scores in table_scores])
        if len(table_scores) > 1
        else table_scores[0].scores
    )
    decisions = [column for member_scores in table_scores for column in member_scores.decisions]
    scored = RawScores(
        scores.reshape(run_count, -1, *scores.shape[1:]), names, aligned, table_scores[0].classes, decisions
    )
    if options.id is None:
        check_member_order(dict(zip(member_tables, aligned, strict=True)), options)
    elif len(tables) > 1:
        scored.diagnostics = diagnose_member_files(aligned, options)

    def read_uncertainty_columns(patterns: Sequence[str], role: str) -> FloatArray:
        if shared_names := set(aligned[0].resolve_patterns(patterns)) & set(table_scores[0].names):
            raise InputError(
                f"column {quote_value(min(shared_names))} is taken as a prediction and as a {role}. Narrow --scores."
            )
        values = np.concatenate([read_numbers(table, table.resolve_patterns(patterns)) for table in aligned])
        return values.reshape(run_count, -1, *values.shape[1:])

    scored.variances = read_uncertainty_columns(options.variances, "variance") if options.variances else None
    scored.sds = read_uncertainty_columns(options.sds, "standard deviation") if options.sds else None
    scored.bounds = (
        [read_uncertainty_columns([bound_name], "bound") for bound_name in options.bounds] if options.bounds else None
    )
    return scored


def _check_same_rows(member_tables: Sequence[InputTable], options: ReadOptions) -> None:
    """Raise if a long table's models scored different rows, as they are then not members of an ensemble."""
    row_counts = [len(table) for table in member_tables]
    if len(member_tables) < 2:
        return
    if options.id is None:
        has_different_rows = len(set(row_counts)) > 1
    else:
        first_ids, second_ids = (read_ids(table, options.id).cast(pl.String) for table in member_tables[:2])
        has_different_rows = not first_ids.is_in(second_ids.implode()).any()
    if has_different_rows:
        by = ",".join([options.member or options.run or "", *(options.groups[:1] or ["GROUP_COLUMN"])])
        counts = join_words([f"{row_count:,}" for row_count in row_counts])
        raise InputError(
            f"These models scored different rows ({counts} of them), but the members "
            "of an ensemble must cover the same rows. To compare the models as groups, omit --member and use "
            f"--by {escape_unprintable(by)}."
        )


def _split_long_table(table: InputTable, options: ReadOptions) -> tuple[dict[str, InputTable], int]:
    """Split a long table into one named table for each run and member, and also return the number of runs."""
    codes = np.zeros(len(table), dtype=np.int64)
    axis_labels = []
    for name in (options.run, options.member):
        labels = [""]
        if name is not None:
            factor = factorise(gather_column([table], name), limits.MAX_MEMBERS, "Check that it identifies members.")
            if None in factor.keys:
                raise InputError(f"column {quote_value(name)} is empty in row {int(factor.codes.argmax()) + 1:,}.")
            spellings = get_most_common_spellings(factor.spelling_counts)
            labels = [f"{name} {spellings[value_key]}" for value_key in factor.keys]
            codes = codes * len(labels) + factor.codes
        axis_labels.append(labels)
    order = np.argsort(codes, kind="stable")
    unique_codes, starts = np.unique(codes[order], return_index=True)
    run_indices, member_indices = np.divmod(unique_codes, len(axis_labels[1]))
    if len(set(member_counts := np.bincount(run_indices).tolist())) > 1:
        raise InputError(
            f"the runs have different numbers of members ({format_list(member_counts)}). They must be equal."
        )
    if len(unique_codes) > limits.MAX_MEMBERS:
        raise InputError(f"there are {len(unique_codes):,} members over all runs; the limit is {limits.MAX_MEMBERS:,}.")
    names = [
        ", ".join(filter(None, (axis_labels[0][run], axis_labels[1][member])))
        for run, member in zip(run_indices, member_indices, strict=True)
    ]
    member_tables = [table.take(pl.Series(rows)) for rows in np.split(order, starts[1:])]
    return dict(zip(names, member_tables, strict=True)), len(axis_labels[0])


def _align_members(member_tables: dict[str, InputTable], options: ReadOptions) -> list[InputTable]:
    (first_location, first_table), *other_tables = member_tables.items()
    if options.id is None or not other_tables:
        return [
            first_table,
            *(align_by_position(table, len(first_table), location) for location, table in other_tables),
        ]
    ids = read_ids(first_table, options.id)
    check_distinct(ids, first_location, "A member scores each row once; several runs need --run.")
    return [first_table, *(align_by_id(ids, table, options.id, location) for location, table in other_tables)]
