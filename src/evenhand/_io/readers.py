"""`read_predictions` and `scan_predictions`: the entry points that read files of any shape."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

from evenhand._data.columns import check_indexes
from evenhand._data.predictions import Predictions, wrap_predictions
from evenhand._io.planning import build_read_plan
from evenhand._io.read_arguments import ReadArguments, expand_signature
from evenhand._io.read_options import ReadOptions, parse_read_options
from evenhand._io.scan import Scan
from evenhand._io.table_sources import TableSource, parse_sources
from evenhand._utils.exceptions import InputError


@expand_signature
def read_predictions(files: Any, **options: Unpack[ReadArguments]) -> Predictions:
    """Read one table, several files of one member each, or a directory of Parquet files that split the rows.

    A file that `Predictions.write_parquet` saved needs no options.

    Args:
        files: CSV, TSV, Parquet, Feather, JSON, a workbook, .npy or .npz; text may be gzipped. Or a pandas, polars or
            Arrow table.
        scores: Column names or globs. Each match is one member's score for the positive class.
        decisions: Columns of predictions encoded like the labels. With `scores`, see `score_of`.
        classes: Instead of `scores`: the columns with each class's score, named as the label's values, or a dict from
            each class to its column. With `scores` that hold a list in each cell: the lists' classes, in order.
        variances: For regression: columns, globs or .npz arrays with each member's predictive variance.
        sds: Instead of `variances`: each member's predictive standard deviation.
        bounds: For regression: the columns with the lower and upper bounds of the model's prediction interval.
        bounds_level: The nominal coverage of that interval. Default 0.9.
        score_of: With `scores`, `decisions` and two classes: "positive" if a score is the positive class's probability,
            and "decision" if it is the confidence in the decision.
        label: The column of true labels. Or several, in the order of an `output` axis, or with `scores` such as
            "{label}_*".
        label_list: A column that lists each row's true labels, as a list or joined by "|". Each `label` names one.
        positive: The label that the scores predict.
        groups: The columns that an audit may group by.
        bins: Bin edges for numeric group columns.
        missing: A value, or a list of them, that marks missing data in labels and groups.
        with_: Side tables with labels or groups, joined on `id` or else by position. Where two files share a column's
            name, qualify it as "truth.csv:smiling".
        on: Columns to join side tables on instead of `id`, each as "COL" or "COL=SIDE_COL".
        unmatched: "refuse" (the default) or "drop" the scored rows that a side table lacks.
        stack: The files hold different rows, and this new column has each file's name without its suffix.
        sheet: The sheet of a workbook. By default, the one that has the named columns.
        id: The column that identifies a row.
        cluster: The column that identifies clusters of dependent rows, such as one patient's.
        pair: The column that identifies counterfactual pairs: rows that differ only in the group.
        weight: The column of sampling weights.
        member: In a long table, the column that names the member.
        run: In a long table, the column that names the run.
        runs: Split the members, in natural order, into this many independent ensembles.
        dims: The axes of arrays, from run, member, row, class, output, chain and draw.
        output: The zero-based index of one of several binary outputs.
        scale: probability (the default), logit, score, or value for regression.
        threshold: As in `Predictions`.
        member_kind: independent (the default), bagged or posterior_draw.

    Returns:
        The `Predictions`.

    Raises:
        InputError: A file cannot be read, a column is missing, or a value is invalid for its role.

    Example:
        >>> import evenhand as eh
        >>> import polars as pl
        >>> pl.DataFrame({"s1": [0.9, 0.2], "s2": [0.7, 0.4], "sex": ["F", "M"]}).write_csv("scores.csv")
        >>> eh.read_predictions("scores.csv", scores=["s1", "s2"], groups="sex").members
        2
    """
    side_tables = options.pop("with_", None)
    read_options = parse_read_options(options)
    if read_options.id is None and not read_options.on:
        check_indexes({"the table": files, "with_": side_tables})
    return _read_into_memory(
        parse_sources(files, "the table"), parse_sources(side_tables, "the side table"), read_options
    )


@expand_signature
def scan_predictions(files: Any, **options: Unpack[ReadArguments]) -> Scan:
    """Like `read_predictions`, with the same options, but for predictions that are larger than memory.

    It takes Parquet, a directory of it, CSV, TSV and JSON Lines; text may be gzipped, and is then decompressed to a
    temporary directory. A long table must be sorted by id, and several files must have their rows in one order. Side
    tables must fit in memory.

    Returns:
        A `Scan`, for any analysis and for `mitigate`. Iterating over it gives `Predictions`, one partition at a time.

    Raises:
        InputError: The files cannot be streamed, or for any of the reasons of `read_predictions`.

    Example:
        >>> import evenhand as eh
        >>> hired = eh.Predictions(decisions=[1, 1, 1, 0, 1, 0, 0, 0] * 50, groups={"sex": list("MMMMFFFF") * 50})
        >>> hired.write_parquet("hired.parquet")
        >>> len(eh.scan_predictions("hired.parquet"))
        400
    """
    arguments = _parse_paths(files), _parse_paths(options.pop("with_", None)), parse_read_options(options)
    temporary_directory = TemporaryDirectory(prefix="evenhand-")
    try:
        plan, partitions = build_read_plan(*arguments, Path(temporary_directory.name))
    except BaseException:
        temporary_directory.cleanup()
        raise
    return Scan(plan, partitions, partial(_read_into_memory, *arguments), temporary_directory)


def _read_into_memory(
    sources: Sequence[TableSource], side_tables: Sequence[TableSource], options: ReadOptions
) -> Predictions:
    plan, (partition,) = build_read_plan(sources, side_tables, options)
    return wrap_predictions(plan.load(partition))


def _parse_paths(value: Any) -> list[TableSource]:
    """Make the paths absolute, as a worker may have another working directory."""
    sources = parse_sources(value, "the table")
    if not all(source.is_file for source in sources):
        raise InputError("scan_predictions takes paths. For a table in memory, use read_predictions.")
    return [replace(source, path=source.path.absolute()) for source in sources]
