"""Combine raw scores, true labels and the tables that describe their rows into validated `ScoredRows`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import polars as pl

from evenhand._data.decisions import SCORE_OF_USAGE_MESSAGE
from evenhand._data.predictions import Predictions, StoredScores, unwrap_predictions
from evenhand._data.scored_rows import ScoredRows
from evenhand._data.scores import AXES
from evenhand._data.values import MISSING_MARKERS, as_keys, as_numbers, as_text, mask_missing, normalize_key
from evenhand._io.joins import combine_keys, gather_column
from evenhand._io.nested_cells import parse_cell, serialize_cell
from evenhand._io.read_options import ReadOptions
from evenhand._io.scores import RawScores
from evenhand._io.table import InputTable, normalize_values
from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import InputError, check_number, quote_value, suggest_names


def read_labels(tables: Sequence[InputTable], options: ReadOptions, binarize: bool = False) -> pl.Series | None:
    """Read the true labels. With `binarize`, a label is true if it is at least its bin edge."""
    if options.label is None:
        return None
    if options.label_list is not None:
        lists = _read_label_lists(tables, options)
        names = lists.explode().drop_nulls().unique()
        spellings = names.filter(as_keys(names) == normalize_key(options.label))
        return lists.list.eval(pl.element().is_in(spellings.implode())).list.any().alias(options.label)
    labels = gather_column(tables, options.label)
    if not binarize:
        return labels
    location = f"column {quote_value(labels.name)}, which is to be binarized,"
    hint = "If it marks a missing label, pass it as --missing VALUE (in Python, missing=)."
    numbers = as_numbers(mask_missing(labels, options.missing), location, hint)
    edge = check_number(f"the edge of {quote_value(labels.name)}", options.bins[find_label_bins(options)[0]][0])
    is_positive = pl.Series(labels.name, numbers >= np.array(edge, dtype=numbers.dtype))
    return is_positive.scatter(np.flatnonzero(np.isnan(numbers)), None)


def find_label_bins(options: ReadOptions) -> list[str]:
    """Return the keys of `options.bins` that name the label and have exactly one edge, which may binarize it."""
    if options.scale == "value" or options.label_list is not None or len(options.classes or ()) > 2:
        return []
    return [
        name
        for name, edges in options.bins.items()
        if normalize_key(name) == normalize_key(options.label) and len(edges) == 1
    ]


def should_binarize(partitions: Iterable[Sequence[InputTable]], options: ReadOptions) -> bool:
    """Return whether the label has one bin edge and over two values, while the decisions have at most two."""
    if not find_label_bins(options):
        return False
    labels, decisions = set[str](), set[str]()

    def sample_values(column: pl.Series) -> list[str]:
        keys = as_keys(mask_missing(column.unique(), [*options.missing, *MISSING_MARKERS]))
        return keys.drop_nulls().unique().head(3).to_list()

    for tables in partitions:
        labels.update(sample_values(gather_column(tables, options.label or "")))
        for name in tables[0].resolve_patterns(options.decisions):
            decisions.update(sample_values(tables[0].get_column(name)))
        if len(decisions) > 2 or (len(labels) > 2 and not options.decisions):
            break
    return len(labels) > 2 >= len(decisions)


def check_label_is_listed(partitions: Iterable[Sequence[InputTable]], options: ReadOptions) -> None:
    """Raise if no row lists `options.label`, since a misspelled label would be false for every row."""
    if options.label_list is None:
        return
    if options.scale == "value":
        raise InputError("--label-list requires classification; got --scale value.")
    listed_labels: set[str] = set()
    for tables in partitions:
        listed_labels.update(as_text(_read_label_lists(tables, options).explode().unique()).drop_nulls())
        if normalize_key(options.label) in map(normalize_key, listed_labels):
            return
    problem = "the scores' label is not specified. Set it with --label (in Python, label=)"
    if options.label is not None:
        problem = f"no row has {quote_value(options.label)}"
    hint = suggest_names(options.label or "", sorted(listed_labels))
    raise InputError(f"column {quote_value(options.label_list)} lists the true labels, but {problem}. {hint}")


def _read_label_lists(tables: Sequence[InputTable], options: ReadOptions) -> pl.Series:
    """Read the column `options.label_list` as a list of strings for each row."""
    name = options.label_list or ""
    copies = [
        table.get_raw_column(actual_name) for table in tables if (actual_name := table.find_name(name)) is not None
    ]
    if copies and isinstance(copies[0].dtype, pl.List | pl.Array):
        if any(not copies[0].equals(other) for other in copies[1:]):
            raise InputError(
                f"column {quote_value(name)} differs between the files. Match their rows with --id COLUMN."
            )
        if not copies[0].dtype.inner.is_nested():
            return copies[0].cast(pl.List(pl.String))
    text_cells = as_text(gather_column(tables, name))
    cells = mask_missing(text_cells, [*options.missing, *MISSING_MARKERS])
    distinct = cells.drop_nulls().unique(maintain_order=True)
    # Joining an empty list with "|" gives an empty cell, and so does a missing value.
    is_joined = len(distinct) and not distinct.str.starts_with("[").any()
    if is_joined and text_cells.has_nulls() and "" not in options.missing:
        raise InputError(
            f"column {quote_value(name)} is empty in row {text_cells.is_null().arg_true()[0] + 1:,}, which could mean "
            "none of the labels, or unlabelled. For the first, write [] or a word such as none; for the second, add "
            """--missing '' (in Python, missing="")."""
        )
    lists = pl.Series([_parse_label_list(text, name) for text in distinct], dtype=pl.List(pl.String))
    lookup = pl.DataFrame({"cell": distinct, "list": lists})
    return cells.to_frame("cell").join(lookup, on="cell", how="left", maintain_order="left")["list"]


def _parse_label_list(text: str, column: str) -> list[str | None]:
    if not text.startswith(("[", "{")):
        return [*text.split("|")]
    names = parse_cell(text)
    # Python reads NumPy's ['a' 'b'] as the one name "ab".
    lacks_commas = "' '" in " ".join(text.split())
    if lacks_commas or not isinstance(names, list) or any(isinstance(name, list | dict) for name in names):
        raise InputError(
            f'column {quote_value(column)} has {quote_value(text)}. List the labels as a|b, or as ["a", "b"].'
        )
    return [serialize_cell(name) for name in names]


def assemble_rows(
    scored: RawScores,
    options: ReadOptions,
    *,
    is_partition: bool,
    binarize: bool,
    mixed_columns: Collection[str],
    cluster_keys: Sequence[str],
) -> ScoredRows:
    """Validate scores, whose side tables are already joined, as `Predictions` does.

    Args:
        scored: The scores and the tables that describe their rows.
        options: The options of one label.
        is_partition: Whether these are only some of the rows.
        binarize: For a partition, whether a bin edge binarizes the label, which depends on all of its values.
        mixed_columns: The columns that the files represent in different ways, such as 0/1 and false/true.
        cluster_keys: The join keys that identify a cluster, if `options.cluster` is not set.
    """
    scores, tables = scored.scores, scored.tables
    if options.runs is not None and options.runs != scores.shape[0]:
        if scores.shape[0] > 1 or scores.shape[1] % options.runs:
            raise InputError(
                f"{scores.shape[0]} run(s) of {scores.shape[1]} members cannot be split into {options.runs} equal runs."
            )
        scores = scores.reshape(options.runs, -1, *scores.shape[2:])
    if options.score_of and not (options.scores and options.decisions):
        raise InputError(SCORE_OF_USAGE_MESSAGE)
    if scored.decisions and not options.scores and options.scale not in (None, "probability"):
        raise InputError("scale does not apply to decisions. Omit scale.")

    def reshape_uncertainty(uncertainty: FloatArray | None) -> FloatArray | None:
        return (
            uncertainty.reshape(scores.shape)
            if uncertainty is not None and uncertainty.size == scores.size
            else uncertainty
        )

    def get_column(name: str) -> pl.Series:
        return normalize_values(gather_column(tables, name)) if name in mixed_columns else gather_column(tables, name)

    def get_optional_column(name: str | None) -> pl.Series | None:
        return None if name is None else get_column(name)

    clusters = (
        combine_keys([gather_column(tables, name) for name in cluster_keys])
        if cluster_keys
        else get_optional_column(options.cluster)
    )

    if not is_partition:
        check_label_is_listed([tables], options)
        binarize = (scores.ndim < 4 or scores.shape[3] == 2) and should_binarize([tables], options)
    labels, weights = read_labels(tables, options, binarize), get_optional_column(options.weight)
    if (binarize or options._is_multilabel) and normalize_key(options.label) not in map(normalize_key, options.groups):
        bins = {name: edges for name, edges in options.bins.items() if name not in find_label_bins(options)}
        options = options.model_copy(update={"bins": bins})
    # A partition's weights may all be zero, which `Predictions` rejects, so they are set after validation.
    has_zero_weight = is_partition and weights is not None and not as_numbers(weights, "the weight column").any()
    has_posterior_axes = bool({"chain", "draw"} & set(options.dims or ()))
    has_shared_decisions = len(set(map(id, scored.decisions))) == 1
    predictions = Predictions(
        StoredScores(scores) if scored.is_native else scores,
        variances=reshape_uncertainty(scored.variances),
        sds=reshape_uncertainty(scored.sds),
        bounds=scored.bounds and list(map(reshape_uncertainty, scored.bounds)),
        bounds_level=options.bounds_level,
        decisions=scored.decisions[:1] if has_shared_decisions else scored.decisions or None,
        score_of=options.score_of,
        dims=AXES[: scores.ndim],
        labels=labels.alias(scored.label_name) if labels is not None and scored.label_name else labels,
        groups=_gather_group_columns(tables, [*options.groups, *options.bins], get_column),
        ids=get_optional_column(options.id),
        clusters=clusters,
        pairs=get_optional_column(options.pair),
        weights=None if has_zero_weight else weights,
        scale=options.scale or "probability",
        positive=options.positive,
        classes=scored.classes,
        member_kind=options.member_kind or ("posterior_draw" if has_posterior_axes else "independent"),
        member_names=scored.member_names,
        threshold=options.threshold if scored.stored_decisions is None else None,
        bins=options.bins,
        missing=options.missing,
    )
    data = unwrap_predictions(predictions).with_diagnostics(scored.diagnostics)
    if has_zero_weight:
        data = replace(data, rows=replace(data.rows, weights=np.zeros(len(data))))
    if scored.stored_decisions is not None:
        ensemble = replace(data.ensemble, decisions=scored.stored_decisions.reshape(scores.shape))
        data = replace(data, ensemble=ensemble).with_options(cast("float | str | None", options.threshold))
    if scored.assumed_confidence:
        data = replace(data, ensemble=replace(data.ensemble, assumed_confidence=True))
    if not scored.from_logits:
        return data
    log_odds = None if scored.log_odds is None else scored.log_odds.reshape(scores.shape)
    return replace(data, ensemble=replace(data.ensemble, scale="logit", log_odds=log_odds))


def _gather_group_columns(
    tables: Sequence[InputTable], names: Sequence[str], get_column: Callable[[str], pl.Series]
) -> dict[str, pl.Series]:
    """Gather the group columns under the requested `names`. A `file:` prefix is kept only to distinguish two."""

    def strip_prefix(name: str) -> str:
        if any(name in table.names for table in tables):
            return name
        return min([name, *(table.strip_file_prefix(name) for table in tables)], key=len)

    short_names = {name: strip_prefix(name) for name in names}
    prefixed_keys = [normalize_key(short_name) for name, short_name in short_names.items() if short_name != name]
    groups: dict[str | None, tuple[str, pl.Series]] = {}
    for name, short_name in short_names.items():
        has_prefix = short_name != name
        if has_prefix or normalize_key(name) not in prefixed_keys:
            values = get_column(name)
            display_name = name if prefixed_keys.count(normalize_key(short_name)) > 1 else short_name
            groups.setdefault(name if has_prefix else values.name, (display_name.strip(), values))
    return dict(groups.values())
