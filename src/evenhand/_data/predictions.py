"""`Predictions`: the public container of scores, labels and groups, which every analysis takes as input."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, get_args

import narwhals as nw
import numpy as np
import polars as pl

from evenhand._data.classes import UNLABELLED, ClassColumn, ClassValue, resolve_classes
from evenhand._data.columns import as_series, check_indexes, extract_columns, get_declared_categories
from evenhand._data.decisions import SCORE_OF_USAGE_MESSAGE, ScoreOf, convert_decisions, split_by_member
from evenhand._data.groups import Bins, validate_bins
from evenhand._data.named_axes import convert_xarray_arguments, has_named_axes
from evenhand._data.native_format import write_native
from evenhand._data.rows import Rows
from evenhand._data.scored_rows import (
    ByLabel,
    Ensemble,
    MemberKind,
    ScoredRows,
    combine_outputs,
    get_label_threshold,
    split_label_columns,
)
from evenhand._data.scores import (
    AXES,
    EXTRA_AXES,
    Scale,
    arrange_scores,
    as_array,
    compute_large_log_odds,
    convert_draws_to_members,
    normalize_scores,
    parse_dims,
)
from evenhand._data.validation import (
    check_logits_are_not_probabilities,
    check_members_are_not_classes,
    validate_uncertainty,
)
from evenhand._data.values import as_ids, as_numbers, check_distinct, mask_missing, normalize_key
from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import InputError, check_choice, format_list, format_option, quote_value
from evenhand._utils.filesystem import PathLike
from evenhand._utils.text import pluralize


class StoredScores(NamedTuple):
    """Scores from a native file. They skip the check for class probabilities, so that a saved file always opens."""

    array: FloatArray


class Predictions:
    """An immutable set of model predictions, with the labels, groups and identifiers of their rows.

    Args:
        scores: The probability of the positive class. By default of shape (member, row), or (row,) for one model.
        variances: For regression, each member's predicted variance, in the shape of `scores`.
        sds: Each member's predicted standard deviation, instead of `variances`.
        bounds: For regression, the (low, high) bounds of the model's prediction interval for each row.
        bounds_level: The nominal coverage of `bounds`. Default 0.9.
        decisions: Predicted classes, encoded like the labels, of shape (row,) or (member, row). If passed, they are
            audited instead of thresholded scores.
        score_of: For two classes with both `scores` and `decisions`: "positive" if a score is the probability of the
            positive class, or "decision" if it is the confidence in the decision. By default, "positive" if any score
            is below 0.5.
        labels: The true labels. Unlabelled rows still count in the measures that need no label. With an `output` axis,
            a table with one column per output.
        groups: The sensitive attributes, as a pandas, polars or Arrow table, or a dict of columns.
        dims: The axes of `scores`, from run, member, row and class; `output`, for several binary labels; and `chain`
            and `draw`, for posterior samples.
        scale: "probability"; "logit", which is converted to probabilities; "score", for any ranking score; or "value",
            for regression.
        positive: The label that the scores predict. Not needed for 0/1, -1/1 and true/false.
        classes: The labels in the order of the class axis.
        ids: A distinct identifier for each row.
        clusters: An identifier that dependent rows share, such as the rows of one patient.
        pairs: An identifier that counterfactual rows share: one case with only the group changed. Pairs are clustered.
        weights: Sampling weights.
        member_kind: How the members were produced: "independent", "bagged" or "posterior_draw".
        member_names: One name per member, ordered by run, for messages.
        threshold: A decision is positive where the mean score is greater than this. Default 0.5. It can also be a rule
            that is fitted to the rows: "median", "top=10%", "top=500", "sensitivity=0.9" or "specificity=0.95". With
            several labels, a dict sets one threshold per label.
        bins: Bin edges for numeric group columns, such as {"age": [40, 65]}. Each bin includes its lower edge.
        missing: A value, or a list of values, that marks missing data in labels and groups.

    Raises:
        InputError: The shapes do not match, or the scores are invalid for `scale`.

    Example:
        >>> import evenhand as eh
        >>> scores = [[0.9, 0.2, 0.6], [0.7, 0.4, 0.8]]
        >>> eh.Predictions(scores, labels=[1, 0, 0], groups={"sex": ["F", "M", "M"]}).members
        2
    """

    _contents: ByLabel

    def __init__(
        self,
        scores: Any = None,
        *,
        variances: Any = None,
        sds: Any = None,
        bounds: Sequence[Any] | None = None,
        bounds_level: float | None = None,
        decisions: Any = None,
        score_of: ScoreOf | None = None,
        labels: Any = None,
        groups: Any = None,
        dims: Sequence[str] | None = None,
        scale: Scale = "probability",
        positive: Any = None,
        classes: Sequence[Any] | None = None,
        ids: Any = None,
        clusters: Any = None,
        pairs: Any = None,
        weights: Any = None,
        member_kind: MemberKind = "independent",
        member_names: Sequence[str] | None = None,
        threshold: float | str | Mapping[str, float | str] | None = None,
        bins: Bins | None = None,
        missing: Any = None,
    ) -> None:
        arguments: dict[str, Any] = {
            "scores": scores,
            "variances": variances,
            "sds": sds,
            "bounds": bounds,
            "bounds_level": bounds_level,
            "decisions": decisions,
            "score_of": score_of,
            "labels": labels,
            "groups": groups,
            "dims": dims,
            "scale": scale,
            "positive": positive,
            "classes": classes,
            "ids": ids,
            "clusters": clusters,
            "pairs": pairs,
            "weights": weights,
            "member_kind": member_kind,
            "member_names": member_names,
            "threshold": threshold,
            "bins": bins,
            "missing": missing,
        }
        if has_named_axes(arguments):
            self.__dict__["_contents"] = Predictions(**convert_xarray_arguments(arguments))._contents
            return
        if dims is not None and set(parse_dims(dims, AXES + EXTRA_AXES)) & set(EXTRA_AXES):
            self.__dict__["_contents"] = _expand_extra_axes(**arguments)
            return
        _check_options(arguments)
        if isinstance(threshold, Mapping):
            raise InputError("a threshold for each label needs an axis named output in dims. Pass one number.")

        # Convert the columns.
        is_stored = isinstance(scores, StoredScores)
        scores = scores.array if is_stored else scores
        markers = [] if missing is None else np.ravel(np.array(missing, dtype=object)).tolist()
        raw_groups = {} if groups is None else extract_columns("groups", groups)
        member_decisions = [] if decisions is None else split_by_member(decisions)
        raw_decisions = {f"decisions[{member}]": values for member, values in enumerate(member_decisions)}
        raw_columns = {"labels": labels, "ids": ids, "clusters": clusters, "pairs": pairs, "weights": weights}
        raw_columns |= raw_decisions
        check_indexes(
            _get_indexed_scores(scores, dims)
            | _get_indexed_uncertainty(bounds, sds)
            | raw_columns
            | {f"groups[{name!r}]": values for name, values in raw_groups.items()}
        )
        columns = {name: _convert_column(name, values) for name, values in raw_columns.items() if values is not None}
        group_columns = [mask_missing(as_series(name, values), markers) for name, values in raw_groups.items()]
        lengths = {name: len(column) for name, column in columns.items()}
        lengths |= {column.name: len(column) for column in group_columns}

        # Validate the scores, and convert logits to probabilities.
        if scores is None:
            scores, dims = np.ones((len(raw_decisions), lengths["decisions[0]"])), ("member", "row")
        raw_scores = arrange_scores(scores, dims, next(iter(lengths.values()), None))
        _check_lengths(lengths, raw_scores, dims)
        names = _resolve_member_names(member_names, *raw_scores.shape[:2])
        if not (raw_decisions or is_stored or scale == "value"):
            check_members_are_not_classes(raw_scores, scale, member_names)
        if scale == "logit":
            check_logits_are_not_probabilities(raw_scores)
        score_array = normalize_scores(raw_scores, scale, names)
        log_odds = compute_large_log_odds(raw_scores) if scale == "logit" and not raw_decisions else None

        # Resolve the classes, and encode the labels.
        declared = [*(() if classes is None else classes), positive]
        label_column = None if labels is None else mask_missing(columns["labels"], markers)
        class_labels = None if label_column is None or scale == "value" else ClassColumn(label_column, declared)
        decision_columns = [ClassColumn(mask_missing(columns[name], markers), declared) for name in raw_decisions]
        class_axis_length = score_array.shape[3] if score_array.ndim == 4 else None
        resolved = resolve_classes(
            class_labels, decision_columns, class_axis_length=class_axis_length, declared=classes, positive=positive
        )
        label_codes = class_labels.encode(resolved) if class_labels and class_labels.spellings_by_key else None
        targets = None
        if label_column is not None and scale == "value":
            targets = _validate_targets(label_column)
            label_codes = np.where(np.isnan(targets), UNLABELLED, 0).astype(np.int16)

        # Build the ensemble. A binary classifier keeps only the scores of the positive class.
        fields = validate_uncertainty(arguments, score_array, dims, names)
        if decision_columns:
            score_array, fields["decisions"], fields["assumed_confidence"] = convert_decisions(
                decision_columns, resolved, score_array, names, score_of
            )
            log_odds = (
                compute_large_log_odds(raw_scores) if scale == "logit" and fields["decisions"] is not None else None
            )
        elif class_axis_length == 2:
            score_array = np.ascontiguousarray(score_array[..., resolved.positive_index])
            log_odds = None if log_odds is None else log_odds[..., resolved.positive_index]
        fields = {
            name: _make_read_only(value) if isinstance(value, np.ndarray) else value for name, value in fields.items()
        }
        ensemble = Ensemble(
            _make_read_only(score_array), scale, member_kind, names, _make_read_only(log_odds), **fields
        )

        # Build the rows.
        group_frame = pl.DataFrame(group_columns)
        row_ids = as_ids(columns["ids"], "the id column") if ids is not None else None
        if row_ids is not None:
            hint = "Rows of one person go in --cluster (in Python, clusters=); a long table needs --member."
            check_distinct(row_ids, "the id column", hint)
        pair_ids = as_ids(columns["pairs"], "the pair column") if pairs is not None else None
        rows = Rows(
            size=score_array.shape[2],
            classes=("value",) if scale == "value" else resolved.values,
            targets=_make_read_only(targets),
            label_name=None if label_column is None or label_column.name in ("label", "labels") else label_column.name,
            labels=_make_read_only(label_codes),
            labels_given=labels is not None,
            weights=_make_read_only(_validate_weights(columns["weights"])) if weights is not None else None,
            ids=row_ids,
            clusters=as_ids(columns["clusters"], "the cluster column") if clusters is not None else pair_ids,
            pairs=pair_ids,
            groups=group_frame,
            bins=validate_bins(bins, group_frame.columns),
            categories={
                name: [
                    value
                    for value in get_declared_categories(values)
                    if normalize_key(value) not in map(normalize_key, markers)
                ]
                for name, values in raw_groups.items()
            },
        )
        self.__dict__["_contents"] = {None: ScoredRows(rows, ensemble).with_options(threshold)}

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("Predictions is immutable. Create a new instance.")

    @property
    def _first(self) -> ScoredRows:
        """The first label's data. All labels have the same rows and number of members."""
        return next(iter(self._contents.values()))

    def __len__(self) -> int:
        return len(self._first)

    def __repr__(self) -> str:
        sizes = [pluralize(len(self), "row"), pluralize(self.members, "member"), pluralize(self.runs, "run")]
        return f"<Predictions: {', '.join(sizes)}; classes {list(self.classes)}; groups {self.groups.columns}>"

    @property
    def scores(self) -> FloatArray:
        """A read-only array with the axes (run, member, row), then class if there are more than two, or output."""
        if len(self._contents) > 1:
            return _make_read_only(np.stack([output.ensemble.scores for output in self._contents.values()], axis=-1))
        return self._first.ensemble.scores

    @property
    def members(self) -> int:
        """The number of members in each run."""
        return self._first.ensemble.member_count

    @property
    def runs(self) -> int:
        """The number of independent ensembles."""
        return self._first.ensemble.run_count

    @property
    def classes(self) -> tuple[ClassValue, ...]:
        """The class values: (negative, positive) for two classes, and empty for regression."""
        return () if self._first.ensemble.scale == "value" else self._first.rows.classes

    @property
    def labels(self) -> Any:
        """Each row's true label, null if missing: a polars Series or, with several labels, a DataFrame."""
        if len(self._contents) > 1:
            return pl.DataFrame({str(name): output.rows.decode_labels() for name, output in self._contents.items()})
        return self._first.rows.decode_labels()

    @property
    def groups(self) -> pl.DataFrame:
        """The group columns, before binning."""
        return self._first.rows.groups.clone()

    @property
    def ids(self) -> pl.Series | None:
        """Each row's identifier."""
        ids = self._first.rows.ids
        return None if ids is None else ids.alias("id")

    def write_parquet(self, path: PathLike) -> None:
        """Save in the native format, which `read_predictions` opens with no options.

        Args:
            path: The output file.
        """
        write_native(self._contents, path)


def _check_options(arguments: Mapping[str, Any]) -> None:
    """Raise InputError if the `arguments` of `Predictions` have an invalid choice or an invalid combination."""
    scale, classes = arguments["scale"], arguments["classes"]
    provided = {name for name, value in arguments.items() if value is not None}
    check_choice("scale", scale, get_args(Scale))
    check_choice("member_kind", arguments["member_kind"], get_args(MemberKind))
    if classes is not None and (isinstance(classes, str) or not isinstance(classes, Collection)):
        raise InputError(f"classes is {classes!r}. Expected a list of class names.")
    if not provided & {"scores", "decisions"}:
        raise InputError("there is nothing to audit. Pass scores, or decisions= encoded like the labels.")
    if "decisions" in provided and (scale == "score" or ("scores" not in provided and scale == "logit")):
        raise InputError(f"scale is {scale}, but with decisions, a score is a probability. Omit scale.")
    if scale == "value" and provided & {"decisions", "classes", "positive"}:
        raise InputError("decisions, classes and positive are for classification. Omit them, or omit scale.")
    if scale == "value" and "pairs" in provided:
        raise InputError("pairs are compared by their decisions, and this model predicts values. Use --cluster.")
    if "score_of" in provided:
        check_choice("score_of", arguments["score_of"], get_args(ScoreOf))
        if not provided >= {"scores", "decisions"}:
            raise InputError(SCORE_OF_USAGE_MESSAGE)


def _expand_extra_axes(scores: Any, dims: Sequence[str], **options: Any) -> ByLabel:
    """Build the `ScoredRows` of each label from scores that have a chain, draw or output axis."""
    axes = parse_dims(dims, AXES + EXTRA_AXES)
    if {"chain", "draw"} & set(axes):
        for name in ("variances", "sds"):
            if options[name] is not None:
                options[name] = convert_draws_to_members(options[name], axes)[0]
        scores, axes = convert_draws_to_members(scores, axes)
        options["member_kind"] = "posterior_draw"
        return Predictions(scores, dims=axes, **options)._contents
    if (array := as_array(scores)).ndim != len(axes):
        raise InputError(f"dims names {len(axes)} axes ({', '.join(axes)}), but scores has shape {array.shape}.")
    if options["scale"] == "value" or options["decisions"] is not None:
        raise InputError("an output axis is for the scores of several binary labels. Audit one output at a time.")
    output_axis, threshold = axes.index("output"), options.pop("threshold")
    other_axes = [axis for axis in axes if axis != "output"]
    is_frame = nw.dependencies.is_into_dataframe(scores) and output_axis == 1
    score_names = list(extract_columns("scores", scores)) if is_frame else []
    threshold = _order_like_scores(threshold, score_names) if isinstance(threshold, Mapping) else threshold
    label_columns = split_label_columns(options.pop("labels"), threshold, array.shape[output_axis])
    columns = _order_like_scores(label_columns, score_names)
    outputs = {}
    for index, (name, labels) in enumerate(columns.items()):
        label_threshold = get_label_threshold(threshold, name, columns)
        output_scores = array.take(index, output_axis)
        output = Predictions(output_scores, dims=other_axes, labels=labels, threshold=label_threshold, **options)
        outputs[name] = unwrap_predictions(output)
    return combine_outputs(outputs)


def _order_like_scores(by_label: Mapping[str, Any], score_names: Sequence[str]) -> Mapping[str, Any]:
    """Order one value per label like the score columns of the same names. Other labels keep their relative order."""
    if len(by_label) != len(score_names):
        return by_label
    unmatched = iter([name for name in by_label if name not in score_names])
    names = [name if name in by_label else next(unmatched) for name in score_names]
    return {name: by_label[name] for name in names}


def _validate_targets(column: pl.Series) -> FloatArray:
    numbers = as_numbers(column, f"column {quote_value(column.name)}", "Regression labels must be numbers.")
    targets = numbers.astype(np.float64)
    if (too_large := np.abs(targets) > 1e70).any():
        raise InputError(
            f"the label in row {too_large.argmax() + 1:,} is {targets[too_large][0]:g}. "
            "Expected a finite number, or a missing value."
        )
    return targets


def unwrap_predictions(predictions: object, name: str = "predictions") -> ScoredRows:
    """Return the `ScoredRows` of single-label `predictions`. `name` is the parameter that errors refer to."""
    contents = unwrap_labels(predictions, name)
    check_one_label(list(contents))
    return contents[None]


def check_one_label(labels: Sequence[str | None]) -> None:
    """Raise InputError if there is more than one label."""
    if len(labels) > 1:
        raise InputError(
            f"this takes one label at a time, and there are {format_list(labels)}. Choose one with "
            f"{format_option('label', labels[0])}; for arrays add its number, as in --output 0, or take its slice of "
            "the scores."
        )


def unwrap_labels(predictions: object, name: str = "predictions") -> ByLabel:
    """Return the `ScoredRows` of each label of `predictions`. `name` is the parameter that errors refer to."""
    if not isinstance(predictions, Predictions):
        type_name = type(predictions).__name__
        raise InputError(f"{name} is a {type_name}. Create it with Predictions(...) or read_predictions(...).")
    return predictions._contents


def wrap_predictions(contents: ScoredRows | ByLabel) -> Predictions:
    """Create a `Predictions` from `ScoredRows` that are already validated."""
    predictions = object.__new__(Predictions)
    predictions.__dict__["_contents"] = {None: contents} if isinstance(contents, ScoredRows) else contents
    return predictions


def _get_indexed_scores(scores: Any, dims: Sequence[str] | None) -> dict[str, Any]:
    """Return the parts of `scores` that may have a pandas index along the rows, by their names in error messages."""
    rows_first = getattr(scores, "ndim", 0) == 1 or (dims is not None and parse_dims(dims, AXES)[0] == "row")
    if isinstance(scores, list | tuple):
        if rows_first or not scores or np.isscalar(scores[0]):
            return {}
        return {f"scores[{member}]": values for member, values in enumerate(scores)}
    if rows_first:
        return {"scores": scores}
    return {"scores": scores.T} if nw.dependencies.is_pandas_like_dataframe(scores) else {}


def _get_indexed_uncertainty(bounds: Any, sds: Any) -> dict[str, Any]:
    """Return the one-dimensional `bounds` and `sds`, which may have a pandas index along the rows."""
    bound_arrays = bounds if isinstance(bounds, list | tuple) else ()
    arrays = {f"bounds[{index}]": values for index, values in enumerate(bound_arrays)} | {"sds": sds}
    return {name: values for name, values in arrays.items() if getattr(values, "ndim", 0) == 1}


def _make_read_only(array: Any) -> Any:
    if array is not None:
        array.flags.writeable = False
    return array


def _resolve_member_names(names: Sequence[str] | None, run_count: int, member_count: int) -> tuple[str, ...]:
    if names is None:
        suffixes = [f" of run {run + 1}" for run in range(run_count)] if run_count > 1 else [""]
        return tuple(f"member {member + 1}{suffix}" for suffix in suffixes for member in range(member_count))
    if len(names) != run_count * member_count:
        raise InputError(f"member_names has {len(names)} names for {run_count * member_count} members.")
    return tuple(map(str, names))


def _convert_column(name: str, values: Any) -> pl.Series:
    """Convert the argument `name` to a Series, which keeps the column's name if it has one."""
    column_name = getattr(values, "name", None)
    return as_series(column_name if column_name and isinstance(column_name, str) else name.partition("[")[0], values)


def _check_lengths(lengths: dict[str, int], scores: FloatArray, dims: object) -> None:
    for name, length in lengths.items():
        if length != scores.shape[2]:
            hint = ""
            if dims is None and length == scores.shape[1]:
                axis = "class" if np.allclose(scores.sum(axis=2), 1, atol=0.01) else "member"
                hint = f' Rows seem to be the first axis: pass dims=("row", "{axis}").'
            raise InputError(f"{name} has {pluralize(length, 'row')}, but the scores have {scores.shape[2]:,}.{hint}")


def _validate_weights(column: pl.Series) -> FloatArray:
    weights = as_numbers(column, "the weight column").astype(np.float64)
    invalid = ~((weights >= 0) & (weights < 1e100)) | ((weights > 0) & (weights < 1e-100))
    if invalid.any():
        row = int(np.argmax(invalid))
        raise InputError(f"the weight in row {row + 1:,} is {weights[row]:g}. Expected 0 or a positive finite number.")
    if not weights.any():
        raise InputError("every weight is 0. At least one must be positive.")
    return weights
