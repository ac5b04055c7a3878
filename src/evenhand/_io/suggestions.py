"""Suggests read options from column names and values, when no prediction columns are specified."""

import re
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import polars as pl

from evenhand._data.validation import are_class_scores, format_classes_option, infer_class_names
from evenhand._data.values import MISSING_MARKERS, as_text, mask_missing
from evenhand._io.nested_cells import has_list_cells, parse_list_cells
from evenhand._io.read_options import ReadOptions
from evenhand._io.table import INDEX, InputTable
from evenhand._utils.exceptions import InputError, MissingOptionsError
from evenhand._utils.text import count_common_prefix, escape_unprintable, join_words

_SCORE_PATTERN = "score|prob|pred|logit|conf|member|model|^p(_|[0-9]|$)"
_DECISION_PATTERN = "pred|decision|hat$"
_GROUND_TRUTH_PATTERN = "truth|gold|actual|observed|(^|_)true(_|$)"
_LABEL_PATTERN = "label|target|outcome|^class$|^y(_|$)"
_ACTION_PATTERN = "^(is_)?(approved|accepted|admitted|hired|selected|granted|declined|denied|rejected|flagged)$"
_PRIORITY_GROUP_PATTERN = "sex|gender|race|ethnic"
_GROUP_PATTERN = f"{_PRIORITY_GROUP_PATTERN}|(^|[^a-z])age|group|religio|disab"
_GROUP_VALUE_PATTERN = "(^|[^a-z])(white|black|asian|hispanic|latino|api|aian|(fe)?male|(wo)?m[ae]n)([^a-z]|$)"
_MEMBER_PATTERN = "(model|member|seed)(_id)?$"
_ID_PATTERN = "(^|[_ .])(uu)?id$|(?-i:[a-z]I[dD])$|^index$"
_MAX_LISTED_COLUMNS = 30
_MAX_GROUPS = 3
_MAX_CATEGORIES = 12


def raise_with_suggestions(table: InputTable, side_tables: Sequence[InputTable], options: ReadOptions) -> NoReturn:
    """Raise an error with the columns of `table` and `side_tables`, and suggested flags if they can be joined."""
    suggester = _OptionSuggester(table, side_tables, options)
    lines = [
        f"  {escape_unprintable(name)}: "
        f"{escape_unprintable(', '.join(values.drop_nulls().unique(maintain_order=True).head(3)))[:60]}"
        for name, values in list(suggester.sample.items())[:_MAX_LISTED_COLUMNS]
    ]
    if len(suggester.sample) > _MAX_LISTED_COLUMNS:
        lines.append(f"  and {len(suggester.sample) - _MAX_LISTED_COLUMNS:,} more")
    message = f"specify which columns of {table.path} hold the scores (--scores; in Python, scores=) or the decisions"
    columns = "\n".join([f"{message} (--decisions). The columns:", *lines])
    is_positional = (
        suggester.member_names or options.member or all(len(side_table) == len(table) for side_table in side_tables)
    )
    if not (suggester.join_keys or options.id or options.on or options.stack or is_positional):
        raise InputError(
            f"{columns}\nNo shared column matches each scored row to one row of the side table. Specify the join key "
            "with --on COLUMN=SIDE_COLUMN; --unmatched drop removes the rows that have no match."
        )
    raise MissingOptionsError(columns, suggester.suggest_flags(), suggester.candidates)


def _filter_names(pattern: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if re.search(pattern, name, re.IGNORECASE)]


def _is_join_key(name: str, table: InputTable, side_table: InputTable) -> bool:
    """Return whether `name` joins each row of `table` to one row of `side_table`. Only long tables repeat ids."""
    scored_values, side_values = as_text(table.get_column(name)), as_text(side_table.get_column(name))
    if scored_values.has_nulls() or not scored_values.is_in(side_values.implode()).all():
        return False
    other_names = [other for other in table.names if other and other != name]
    may_repeat = bool(_filter_names(_ID_PATTERN, [name]) and _filter_names(_MEMBER_PATTERN, other_names))
    matched_values = side_values.filter(side_values.is_in(scored_values.implode()))
    return matched_values.is_unique().all() and (may_repeat or scored_values.is_unique().all())


def _sample_columns(table: InputTable) -> dict[str, pl.Series]:
    """Return up to 5,000 evenly spaced values of each readable column, as strings."""
    sampled_table = table.take(pl.int_range(0, len(table), 1 + len(table) // 5000, eager=True))
    sample = {}
    for name in filter(None, table.names):
        try:
            if has_list_cells(sampled_table.get_raw_column(name)):
                sample[name] = pl.Series(map(str, parse_list_cells(sampled_table.get_raw_column(name), name).tolist()))
            else:
                sample[name] = as_text(sampled_table.get_column(name))
        except InputError:
            continue
    return sample


class _OptionSuggester:
    """Infers the roles of columns. `candidates` collects a message for each choice that is left to the user."""

    def __init__(self, table: InputTable, side_tables: Sequence[InputTable], options: ReadOptions) -> None:
        main_sample, side_samples = _sample_columns(table), [_sample_columns(side_table) for side_table in side_tables]
        side_columns = {name: values for sample in side_samples for name, values in sample.items()}
        self.sample = main_sample | {name: values for name, values in side_columns.items() if name not in main_sample}
        self.main_names = main_names = list(main_sample)
        self.options, self.candidates = options, list[str]()
        shared_names = [name for name in main_names if all(name in sample for sample in side_samples)]
        self.join_keys = self._find_join_keys(table, side_tables, shared_names)
        unassigned = {name: values for name, values in self.sample.items() if name not in (INDEX, *options.row_columns)}
        non_missing = {name: mask_missing(values, MISSING_MARKERS).drop_nulls() for name, values in unassigned.items()}
        self.distinct_counts = {name: values.n_unique() for name, values in non_missing.items()}
        member_names = [
            name
            for name in _filter_names(_MEMBER_PATTERN, list(unassigned))
            if name in main_names and 1 < self.distinct_counts[name] <= 100
        ]
        self.member_names = member_names[:1]
        self.categorical_names = [
            name
            for name, count in self.distinct_counts.items()
            if 1 < count <= _MAX_CATEGORIES and name not in self.member_names
        ]
        numbers = {
            name: values.cast(pl.Float64, strict=False) for name, values in unassigned.items() if name in main_names
        }
        self.numbers = {
            name: values.to_numpy()
            for name, values in numbers.items()
            if not values.has_nulls() and name not in self.member_names
        }
        self.list_names = [name for name in main_names if name in unassigned and has_list_cells(main_sample[name])]
        self._exclude_group_proxies()

    def _find_join_keys(self, table: InputTable, side_tables: Sequence[InputTable], shared: Sequence[str]) -> list[str]:
        """List the `shared` columns that are a join key for every side table, with id-like names first."""
        if not side_tables or self.options.id or self.options.on:
            return []
        return [
            name
            for name in dict.fromkeys([*_filter_names(_ID_PATTERN, shared), *shared])
            if not has_list_cells(table.get_raw_column(name))
            and all(_is_join_key(name, table, side_table) for side_table in side_tables)
        ]

    def _exclude_group_proxies(self) -> None:
        """Exclude probabilities of a race or sex from the scores, unless a label column has those classes."""
        names = [
            name for name in _filter_names(_GROUP_VALUE_PATTERN, list(self.numbers)) if self.distinct_counts[name] > 2
        ]
        classes = {name.lower() for name in infer_class_names(names)} if len(names) > 1 else set()
        label_names = [
            *_filter_names(f"{_GROUND_TRUTH_PATTERN}|{_LABEL_PATTERN}", self.categorical_names),
            *filter(None, [self.options.label]),
        ]
        label_values = {
            value for name in label_names if name in self.sample for value in self.sample[name].str.to_lowercase()
        }
        if classes and self._are_probabilities(names) and not classes <= label_values:
            self.numbers = {name: values for name, values in self.numbers.items() if name not in names}
            self.candidates.append(
                f"Excluded, as they may estimate a person's group: {escape_unprintable(join_words(names, 12))}. If "
                "they are the model's outputs, name them with --classes."
            )

    def _is_continuous(self, name: str | None) -> bool:
        if name not in self.sample:
            return False
        values = mask_missing(self.sample[name], MISSING_MARKERS).drop_nulls().cast(pl.Float64, strict=False)
        return not values.has_nulls() and values.n_unique() > _MAX_CATEGORIES

    def _find_regression_targets(self, used_names: Sequence[str]) -> list[str]:
        """List the label-like columns if all of them are continuous."""
        if self.options.label:
            return [self.options.label] if self._is_continuous(self.options.label) else []
        unassigned = [
            name
            for name in self.distinct_counts
            if name not in used_names and not _filter_names(f"{_DECISION_PATTERN}|{_ID_PATTERN}", [name])
        ]
        matching_names = _filter_names(_GROUND_TRUTH_PATTERN, unassigned) or _filter_names(_LABEL_PATTERN, unassigned)
        return matching_names if all(map(self._is_continuous, matching_names)) else []

    def suggest_flags(self) -> list[str]:
        flags, used_names = self._suggest_predictions()
        if self.options.label is None and not self.options.labels and "--label" not in flags:
            flags += (
                self._suggest_regression_label(used_names)
                if "value" in (self.options.scale, flags[-1])
                else self._suggest_label(used_names)
            )
        for name in self.member_names if self.options.member is None else []:
            flags += self._suggest_member(name)
        if self.join_keys and self.options.id is None and "--id" not in flags:
            flags += ["--id", self.join_keys[0]]
        if not (self.options.groups or self.options.bins):
            categorical_names = [
                name for name in self.categorical_names if name not in used_names and name not in flags
            ]
            matching_names = _filter_names(_GROUP_PATTERN, categorical_names)
            top_names = list(dict.fromkeys([*_filter_names(_PRIORITY_GROUP_PATTERN, matching_names), *matching_names]))[
                :_MAX_GROUPS
            ]
            group_names = [name for name in matching_names if name in top_names] or [
                self._add_placeholder("GROUP_COLUMN", categorical_names)
            ]
            flags += [part for name in group_names for part in ("--by", name)]
        return flags

    def _add_placeholder(self, placeholder: str, names: Sequence[str]) -> str:
        if names:
            self.candidates.append(f"{placeholder} could be: {escape_unprintable(join_words(names, 12))}.")
        return placeholder

    def _are_probabilities(self, names: Sequence[str]) -> bool:
        return all(self.numbers[name].min() >= 0 and self.numbers[name].max() <= 1 for name in names)

    def _suggest_predictions(self) -> tuple[list[str], list[str]]:
        """Return the flags that select the predictions, and the columns that those flags use."""
        if len(self.list_names) == 1:
            return ["--scores", self.list_names[0], "--classes", "CLASSES_IN_ORDER"], self.list_names
        continuous_names = [
            name for name in self.numbers if self.distinct_counts[name] > 2 and not _filter_names(_ID_PATTERN, [name])
        ]
        scores = _filter_names(_SCORE_PATTERN, continuous_names) or [
            name for name in continuous_names if self._are_probabilities([name])
        ]
        if not scores:
            categorical_names = [name for name in self.categorical_names if name in self.main_names]
            decisions = _filter_names(_DECISION_PATTERN, categorical_names) or _filter_names(
                _ACTION_PATTERN, categorical_names
            )
            if len({re.sub("[0-9]+", "", name) for name in decisions}) == 1:
                return self._format_column_flags("--decisions", decisions), decisions
            return ["--scores", self._add_placeholder("SCORE_COLUMN", [*self.numbers])], []
        if are_class_scores(np.array([self.numbers[name] for name in scores]), "probability"):
            return ["--classes", format_classes_option(scores)], scores
        if labels := self._find_label_columns(scores):
            return self._suggest_labelled_scores(labels), [*scores, *labels.values()]
        # Members' column names differ by a number or a letter. Other names may be the scores of different outputs.
        if len(scores) > 1 and not all(re.fullmatch(r"[0-9_]+|\w", name) for name in infer_class_names(scores)):
            flags = ["--scores", self._add_placeholder("SCORE_COLUMN", scores)]
        else:
            flags = self._format_column_flags("--scores", scores)
        if not self._are_probabilities(scores):
            flags += self._suggest_scale(scores)
        elif len(scores) == 1 and self.numbers[scores[0]].min() >= 0.5:
            decisions = _filter_names(
                f"label|{_DECISION_PATTERN}",
                [name for name in self.categorical_names if name in self.main_names and name not in scores],
            )
            if len(decisions) == 1:
                return ["--decisions", decisions[0], *flags], [*scores, *decisions]
        return flags, scores

    def _find_label_columns(self, scores: Sequence[str]) -> dict[str, str]:
        """Map each score column to its label, as `prob_u` to `true_u`. The result is empty unless all have one."""
        if len(scores) < 2 or not self._are_probabilities(scores):
            return {}
        labels = {}
        for score, stem in zip(scores, infer_class_names(scores), strict=True):
            affix = "(true|truth|gold|actual|observed|label|target|outcome|y|has|is)"
            pattern = rf"^({affix}[\W_]+)?{re.escape(stem)}$|^{re.escape(stem)}[\W_]+{affix}$"
            if len(matches := _filter_names(pattern, [name for name in self.sample if name not in scores])) == 1:
                labels[score] = matches[0]
        return labels if len(labels) == len(scores) else {}

    def _suggest_labelled_scores(self, labels: dict[str, str]) -> list[str]:
        first_score, first_stem = next(iter(labels)), infer_class_names(list(labels))[0]
        start = first_score.index(first_stem, min(count_common_prefix(list(labels)), first_score.rindex(first_stem)))
        flags = ["--scores", f"{first_score[:start]}{{label}}{first_score[start + len(first_stem) :]}"]
        if self.options.label or self.options.labels:
            return flags
        return [*flags, *(part for label in labels.values() for part in ("--label", label))]

    def _suggest_scale(self, scores: list[str]) -> list[str]:
        """Suggest how to read scores that are not probabilities."""
        scale, flags = self.options.scale, []
        if scale is None:
            if _filter_names("logit", scores) == scores:
                scale = "logit"
            elif self.options.threshold is None and self._find_regression_targets(scores):
                scale = "value"
            else:
                scale = "score"
            flags = ["--scale", scale]
        if scale != "score" or self.options.threshold is not None:
            return flags
        self.candidates.append(
            "Instead of median, give the score above which a decision is positive. If the model predicts a "
            "quantity, use --scale value, with no threshold."
        )
        return [*flags, "--threshold", "median"]

    def _suggest_regression_label(self, used_names: Sequence[str]) -> list[str]:
        if len(matching_names := self._find_regression_targets(used_names)) > 1:
            self.candidates.append(
                f"For errors add --label, which could be: {escape_unprintable(join_words(matching_names))}."
            )
        return ["--label", matching_names[0]] if len(matching_names) == 1 else []

    def _format_column_flags(self, flag: str, names: list[str]) -> list[str]:
        prefix = "".join(names[:1])[: count_common_prefix(names)]
        if len(names) > 1 and prefix and [name for name in self.main_names if name.startswith(prefix)] == names:
            return [flag, f"{prefix}*"]
        return [part for name in names for part in (flag, name)]

    def _is_thresholded_score(self, name: str, scores: Sequence[str]) -> bool:
        """Return whether a threshold on the score reproduces column `name`, which is then a decision, not a label."""
        if len(scores) != 1 or scores[0] not in self.numbers or name not in self.main_names:
            return False
        ordered = self.sample[name].gather(np.argsort(self.numbers[scores[0]]))
        return len(ordered) >= 20 and ordered.rle_id().n_unique() == 2

    def _suggest_label(self, used_names: Sequence[str]) -> list[str]:
        categorical_names = [
            name
            for name in self.categorical_names
            if name not in used_names and not self._is_thresholded_score(name, used_names)
        ]
        candidate_names = [
            name for name in categorical_names if not _filter_names(f"{_GROUP_PATTERN}|{_DECISION_PATTERN}", [name])
        ]
        matching_names = _filter_names(_GROUND_TRUTH_PATTERN, candidate_names) or _filter_names(
            _LABEL_PATTERN, candidate_names
        )
        if len(matching_names) != 1:
            if candidate_names:
                self.candidates.append(
                    f"For error rates add --label, which could be: {escape_unprintable(join_words(candidate_names))}."
                )
            return []
        values = set(self.sample[matching_names[0]].drop_nulls().str.to_lowercase()) - MISSING_MARKERS
        if self.options.positive is not None or len(values) != 2 or values <= {"0", "1", "-1", "true", "false"}:
            return ["--label", matching_names[0]]
        display_names = self.sample[matching_names[0]].drop_nulls().unique().sort().to_list()
        positive = _filter_names("^(yes|positive)$", display_names) or [
            self._add_placeholder("POSITIVE_LABEL", display_names)
        ]
        return ["--label", matching_names[0], "--positive", positive[0]]

    def _suggest_member(self, name: str) -> list[str]:
        """Suggest --member for a column, if ids repeat or its values are equally common: each member has every row."""
        ids = [
            column
            for column in _filter_names(_ID_PATTERN, self.main_names)
            if column != name and not self.sample[column].is_unique().all()
        ]
        # Each member must have an id at most once.
        ids = [column for column in ids if pl.DataFrame([self.sample[name], self.sample[column]]).is_unique().all()]
        sizes = self.sample[name].unique_counts()
        if not ids and sizes.n_unique() > 1:
            return []
        return ["--member", name, *(["--id", ids[0]] if ids and self.options.id is None else [])]
