"""Choose the reference groups of counterfactual pairs, and match each row of a source with its counterfactual."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evenhand._analysis.groupings import Groupings
from evenhand._analysis.validation import resolve_favourable_class
from evenhand._data.groups import Group, Grouping, find_matching_groups
from evenhand._data.rows import Rows
from evenhand._data.scored_rows import ScoredRows
from evenhand._measures.counterfactual import (
    NO_COUNTERFACTUAL,
    compute_class_probabilities,
    compute_pair_terms,
    encode_pairs,
    match_counterfactuals,
)
from evenhand._measures.layout import Layout
from evenhand._measures.tasks import get_classification_outputs
from evenhand._schema.tables import PairRow
from evenhand._sources.source import InMemoryRequiredError, PartitionData, Source
from evenhand._utils.exceptions import InputError
from evenhand._utils.text import format_grouping_name, join_words

_SPLIT_PAIRS_MESSAGE = (
    "streaming needs the rows of each pair in one partition, and some pairs are split. All rows are loaded instead."
)
_MAX_LISTED_PAIRS = 10


@dataclass(frozen=True)
class CounterfactualMatcher:
    """A step that adds to each row the terms that compare it with its counterfactual in the reference group."""

    # The reference group of each grouping that varies within pairs.
    references: Mapping[Grouping, Group]
    favourable: Any
    streamed: bool

    def __call__(self, data: ScoredRows) -> ScoredRows:
        if data.pooled_outputs:
            return data
        matches_by_grouping = [
            match_counterfactuals(data.rows, by, reference) for by, reference in self.references.items()
        ]
        if self.streamed and any((matches == NO_COUNTERFACTUAL).any() for matches in matches_by_grouping):
            raise InMemoryRequiredError(_SPLIT_PAIRS_MESSAGE)
        favourable = Layout.from_data(data, resolve_favourable_class(self.favourable, data)).favourable
        terms = np.stack([compute_pair_terms(data, matches, favourable) for matches in matches_by_grouping], axis=1)
        return replace(data, rows=replace(data.rows, counterfactual_terms=terms, paired_by=tuple(self.references)))

    def list_largest_changes(self, partition: PartitionData) -> list[PairRow]:
        """List the rows whose probability of the counterfactual's decision differs most from the counterfactual's."""
        rows: list[PairRow] = []
        for key, data in partition.items():
            if not data.rows.paired_by:
                continue
            probabilities, decisions = (
                compute_class_probabilities(data, 0),
                get_classification_outputs(data, 0).ensemble.decisions[0],
            )
            assert data.rows.pairs is not None
            for by, reference in self.references.items():
                matches = match_counterfactuals(data.rows, by, reference)
                codes, names = data.rows.get_named_groups(by)
                class_indices = np.ones(len(data), dtype=int) if data.ensemble.is_binary else decisions[matches]
                scores, matched_scores = (
                    probabilities[np.arange(len(data)), class_indices],
                    probabilities[matches, class_indices],
                )
                changes = np.where(matches == NO_COUNTERFACTUAL, 0, np.abs(scores - matched_scores))
                largest = np.argsort(-changes, kind="stable")[:_MAX_LISTED_PAIRS]
                for index in largest[changes[largest] > 0].tolist():
                    row: PairRow = {
                        "by": list(by),
                        "group": list(names[codes[index]]),
                        "reference": list(names[codes[matches[index]]]),
                        "pair": str(data.rows.pairs[index]),
                        "score": float(scores[index]),
                        "twin_score": float(matched_scores[index]),
                        "decision": str(data.rows.classes[decisions[index]]),
                        "twin_decision": str(data.rows.classes[decisions[matches[index]]]),
                    }
                    rows.append(row if key.output is None else {**row, "output": key.output})
        return rows


def match_pairs(
    source: Source, groupings: Groupings, favourable: Any
) -> tuple[Source, Groupings, CounterfactualMatcher | None]:
    """Match rows with their counterfactuals, if the source has pairs.

    Counterfactuals come from the reference group, so it is chosen here, before anything is accumulated.

    Returns:
        The source with the pair terms, the groupings with their references fixed, and the matcher or None.
    """
    rows = source.first_rows.rows
    if rows.pairs is None:
        return source, groupings, None
    varying_groupings = [by for by in groupings.by if _has_mixed_pairs(rows, by)]
    if source.is_streamed and not varying_groupings:
        raise InMemoryRequiredError(_SPLIT_PAIRS_MESSAGE)
    if not varying_groupings:
        raise InputError(
            f"no pair has rows of two groups by {join_words(list(map(format_grouping_name, groupings.by)))}. Name the "
            "column that was changed with --by; or, if the rows are only correlated, use --cluster in place of "
            "--pair."
        )
    reference_values, references = dict(groupings.comparison_rule.reference), {}
    for by in varying_groupings:
        (codes, names), keys = rows.get_named_groups(by), rows.get_group_codes(by)[1]
        sizes = np.bincount(codes, minlength=len(names))
        try:
            candidates = find_matching_groups(by, names, reference_values)
        except InputError:
            if source.is_streamed:
                raise InMemoryRequiredError(_SPLIT_PAIRS_MESSAGE) from None
            raise
        largest = max(candidates, key=lambda group: (None not in names[group], sizes[group]))
        reference_values, references[by] = dict(zip(by, names[largest], strict=True)) | reference_values, keys[largest]
    matcher = CounterfactualMatcher(references, favourable, source.is_streamed)
    return (
        source.transform_rows(matcher),
        replace(groupings, comparison_rule=replace(groupings.comparison_rule, reference=reference_values)),
        matcher,
    )


def build_pair_rows(source: Source, matcher: CounterfactualMatcher) -> list[PairRow]:
    """Build the `pairs` table: each grouping's pairs with the largest change in score, over all partitions."""
    candidates = [row for rows in source.map(matcher.list_largest_changes, "Listing pairs") for row in rows]
    candidates.sort(key=lambda row: -abs(row["score"] - row["twin_score"]))
    table: list[PairRow] = []
    for by in matcher.references:
        table += [row for row in candidates if row["by"] == list(by)][:_MAX_LISTED_PAIRS]
    return table


def _has_mixed_pairs(rows: Rows, by: Grouping) -> bool:
    """Return whether some pair has rows of more than one group of `by`."""
    pairs, (codes, groups) = encode_pairs(rows), rows.get_group_codes(by)
    return len(np.unique(pairs * len(groups) + codes)) > pairs.max() + 1
