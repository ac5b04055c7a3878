"""The steps that every analysis shares, from a source to the estimates of each of its keys."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from evenhand._analysis.accumulation import KeySums, accumulate_source, drop_period
from evenhand._analysis.estimates import Estimates
from evenhand._analysis.groupings import Groupings
from evenhand._analysis.identifiers import reject_identifier
from evenhand._analysis.request import Request
from evenhand._analysis.validation import check_picklable, resolve_favourable_class
from evenhand._data.groups import Bins
from evenhand._data.scored_rows import ScoredRows, get_label_threshold, pool_labels
from evenhand._measures.layout import Layout
from evenhand._sources.quantiles import compute_score_deciles, resolve_thresholds
from evenhand._sources.source import EvaluationKey, PartitionData, Source, Step

_QUINTILE_SAMPLE_SIZE = 100_000


@dataclass(frozen=True)
class Evaluation:
    """The accumulated sums of one key (model, label and period), and the estimates that follow from them."""

    key: EvaluationKey
    # The key's rows in the source's first partition, over all periods.
    head: ScoredRows
    request: Request
    groupings: Groupings
    sums: KeySums

    @cached_property
    def estimates(self) -> Estimates:
        plan, threshold = self.request.build_plan(self.head), self.head.ensemble.fitted_threshold
        return self.groupings.build_estimates(self.sums.summary, plan, threshold, self.key.output)

    def drop_reference(self) -> Evaluation:
        """Return a copy that ignores `reference`, because a single period may have no rows of that group."""
        comparison_rule = replace(self.groupings.comparison_rule, reference={})
        return replace(self, groupings=replace(self.groupings, comparison_rule=comparison_rule))


def prepare_source(source: Source, thresholds: Mapping[EvaluationKey, Any], bins: Bins | None) -> Source:
    """Apply `bins` and `thresholds` to a source. A multi-label model gets an extra key that pools its labels."""
    source = resolve_thresholds(source.transform_rows(partial(ScoredRows.with_options, bins=bins)), thresholds)
    return source.add_step(_add_pooled_labels) if source.labels else source


def resolve_label_thresholds(source: Source, threshold: Any) -> dict[EvaluationKey, Any]:
    """Return each key's threshold. `threshold` is one value for all labels, or a mapping by label."""
    labels = source.labels
    return {
        key: threshold if key.output is None else get_label_threshold(threshold, key.output, labels)
        for key in source.head
    }


def _add_pooled_labels(partition: PartitionData) -> PartitionData:
    rows_by_key: dict[EvaluationKey, ScoredRows] = {}
    for model in dict.fromkeys(key.model for key in partition):
        labels = {key: data for key, data in partition.items() if key.model == model}
        rows_by_key |= labels | {EvaluationKey(model): pool_labels(list(labels.values()))}
    return rows_by_key


def build_requests(source: Source, request: Request, favourable: Any) -> dict[EvaluationKey, Request]:
    """Specialise `request` for each key. Custom measures and `favourable` do not apply to pooled labels."""
    check_picklable(request.custom_measures, source.executor)
    requests = {
        key: Request(measure_names=request.measure_names)
        if data.pooled_outputs
        else replace(request, favourable=resolve_favourable_class(favourable, data))
        for key, data in source.head.items()
    }
    for key, data in source.head.items():
        if data.ensemble.scale == "value":
            # Any fixed edges are valid, so a sample of the first partition suffices.
            predictions = data.ensemble.scores[0, :, :: len(data) // _QUINTILE_SAMPLE_SIZE + 1].mean(axis=0)
            requests[key] = replace(requests[key], quintiles=tuple(np.quantile(predictions, [0.2, 0.4, 0.6, 0.8])))
    keys_with_cutoffs = [
        key
        for key, data in source.head.items()
        if data.ensemble.is_binary and request.has_curves(Layout.from_data(data))
    ]
    return requests | {
        key: replace(requests[key], deciles=deciles)
        for key, deciles in compute_score_deciles(source, keys_with_cutoffs).items()
    }


def evaluate_requests(
    source: Source, requests: Mapping[EvaluationKey, Request], groupings: Groupings, split: Step = dict
) -> list[Evaluation]:
    """Accumulate every key in one pass. Within each period, the evaluations are in the order of `requests`."""
    sums_by_key = accumulate_source(source, requests, groupings.accumulated_groupings, split)
    first_key = next(map(drop_period, sums_by_key), None)
    value_counts: dict[str, Counter[str]] = {}
    for summary in (sums.summary for key, sums in sums_by_key.items() if drop_period(key) == first_key):
        for column, counts in summary.spellings.items():
            value_counts.setdefault(column, Counter()).update(counts)
    for column, counts in value_counts.items():
        reject_identifier(column, counts.values())
    return [
        Evaluation(key, source.head[drop_period(key)], requests[drop_period(key)], groupings, sums)
        for key, sums in sums_by_key.items()
    ]


def group_evaluations(
    evaluations: Sequence[Evaluation], get_name: Callable[[EvaluationKey], str | None]
) -> dict[str, list[Evaluation]]:
    """Group evaluations by the model or period that `get_name` returns for their keys."""
    by_name: dict[str, list[Evaluation]] = {}
    for evaluation in evaluations:
        by_name.setdefault(get_name(evaluation.key) or "", []).append(evaluation)
    return by_name
