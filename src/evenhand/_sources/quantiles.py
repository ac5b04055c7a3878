"""Computes thresholds and quantiles of the scores, for every `EvaluationKey` of a source in the same passes."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from evenhand._data.scored_rows import ScoredRows
from evenhand._data.scores import average_members, get_tie_margin
from evenhand._data.thresholds import ScoreDistribution, ThresholdRule
from evenhand._measures.deferral import DeferralRule, compute_certainty
from evenhand._measures.tasks import get_classification_outputs
from evenhand._sources.source import EvaluationKey, PartitionData, Source
from evenhand._utils.arrays import FloatArray, split_into_chunks

# Deciles of a longer stream are estimated from evenly spaced partitions with about this many rows in total.
_MAX_SAMPLED_ROWS = 2_000_000

DistributionFunction = Callable[[ScoredRows], ScoreDistribution]
ExactRanges = Mapping[EvaluationKey, Sequence[tuple[float, float]]]


def resolve_thresholds(source: Source, thresholds: Mapping[EvaluationKey, Any]) -> Source:
    """Set each key's threshold. A rule such as "median" is evaluated exactly, in two extra passes over a stream."""
    resolved = {**source.threshold_rules, **{key: value for key, value in thresholds.items() if value is not None}}
    rules = {key: ThresholdRule.parse(value) for key, value in resolved.items() if isinstance(value, str)}
    if rules:
        for key in rules:
            source.head[key].ensemble.check_has_threshold()
        distribution_functions = {
            key: partial(ScoredRows.compute_distribution, rule=rule) for key, rule in rules.items()
        }
        distributions = _compute_exact_distributions(
            source, distribution_functions, lambda key, total: rules[key].get_proportion_below(total)
        )
        resolved |= {
            key: distributions[key].fit_threshold(rules[key], get_tie_margin(source.head[key].ensemble.scores))
            for key in rules
        }
    return source.add_step(partial(_set_thresholds, resolved))


def _set_thresholds(thresholds: Mapping[EvaluationKey, Any], partition: PartitionData) -> PartitionData:
    return {key: data.with_options(thresholds.get(key)) for key, data in partition.items()}


def _compute_exact_distributions(
    source: Source,
    distribution_functions: Mapping[EvaluationKey, DistributionFunction],
    get_quantile_level: Callable[[EvaluationKey, float], float],
) -> dict[EvaluationKey, ScoreDistribution]:
    """Compute each key's distribution, exact around the quantile `get_quantile_level(key, total_weight)`.

    For a stream, the first pass builds a histogram, and the second keeps the exact values in the bins near it.
    """
    if not source.is_streamed:
        return {
            key: compute_distribution(source.head[key]) for key, compute_distribution in distribution_functions.items()
        }

    def pool_partitions(exact_ranges: ExactRanges) -> dict[EvaluationKey, ScoreDistribution]:
        partitions = source.map(partial(_pool_partition, distribution_functions, exact_ranges), "Finding the threshold")
        merged = next(partitions)
        for partition in partitions:
            merged = {
                key: ScoreDistribution.from_partitions([merged[key], partition[key]]).compress(exact_ranges[key])
                for key in distribution_functions
            }
        return merged

    approximate = pool_partitions(dict.fromkeys(distribution_functions, ()))
    return pool_partitions(
        {
            key: distribution.get_exact_ranges(get_quantile_level(key, distribution.total_weight))
            for key, distribution in approximate.items()
        }
    )


def _pool_partition(
    distribution_functions: Mapping[EvaluationKey, DistributionFunction],
    exact_ranges: ExactRanges,
    partition: PartitionData,
) -> dict[EvaluationKey, ScoreDistribution]:
    return {
        key: compute_distribution(partition[key]).compress(exact_ranges[key])
        for key, compute_distribution in distribution_functions.items()
    }


def compute_deferral_rule(source: Source, fraction: float, by: str) -> DeferralRule:
    """Compute the certainty threshold, common to all groups, that defers exactly the requested weight fraction."""
    (distribution,) = _compute_exact_distributions(
        source, {EvaluationKey(): partial(_compute_certainty_distribution, by)}, lambda *_: fraction
    ).values()
    threshold = float(distribution.compute_quantiles(np.array(fraction)))
    weight_below, tied_weight = (
        distribution.weights[distribution.highs < threshold].sum(),
        distribution.weights[distribution.highs == threshold].sum(),
    )
    tie_fraction = np.clip(round((fraction * distribution.total_weight - weight_below) / tied_weight, 6), 0, 1)
    return DeferralRule(by, threshold, float(tie_fraction), distribution.get_neighbour_thresholds(fraction))


def _compute_certainty_distribution(by: str, data: ScoredRows) -> ScoreDistribution:
    values = np.empty((data.ensemble.run_count, len(data)))
    for run, rows in product(range(len(values)), split_into_chunks(len(data))):
        outputs = get_classification_outputs(data, run, rows)
        values[run, rows] = compute_certainty(outputs, by, probabilities=data.ensemble.has_probabilities)
    return ScoreDistribution.from_scores(values[:, None], data.rows.weights)


def compute_score_deciles(source: Source, keys: Collection[EvaluationKey]) -> dict[EvaluationKey, tuple[float, ...]]:
    """Compute the nine deciles of each key's ensemble scores, in increasing order."""
    if not keys:
        return {}
    stride = math.ceil(source.row_count / _MAX_SAMPLED_ROWS)
    partitions = list(source.map(partial(_compute_mean_scores, keys), "Sampling", every=stride))
    deciles = {}
    for key in keys:
        means, weights = zip(*(partition[key] for partition in partitions), strict=True)
        distribution = ScoreDistribution.from_scores(
            np.concatenate(means, axis=1)[:, None], None if weights[0] is None else np.concatenate(weights)
        )
        deciles[key] = tuple(distribution.compute_quantiles(np.arange(1, 10) / 10).tolist())
    return deciles


def _compute_mean_scores(
    keys: Collection[EvaluationKey], partition: PartitionData
) -> dict[EvaluationKey, tuple[FloatArray, FloatArray | None]]:
    """Return each key's ensemble scores, of shape (run, row), and its weights."""
    return {
        key: (np.array([average_members(run) for run in partition[key].ensemble.scores]), partition[key].rows.weights)
        for key in keys
    }
