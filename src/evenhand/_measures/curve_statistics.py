"""Statistics that no measure requires, but that the curves and the diagnostics are computed from."""

import math
from collections.abc import Sequence

import numpy as np

from evenhand._data.hashing import BUCKET_COUNT
from evenhand._measures.base import OUTCOME_COUNT, Statistic, encode_outcomes
from evenhand._measures.chunks import Chunk
from evenhand._measures.layout import Layout
from evenhand._measures.means import RowFunction
from evenhand._measures.models import Model, ModelOutput
from evenhand._measures.outputs import MIN_PROBABILITY, Outputs
from evenhand._measures.rates import count_decisions
from evenhand._measures.uncertainty import define_member_statistic
from evenhand._utils.arrays import FloatArray, IntArray

_CERTAINTY_BIN_COUNT = 1024
_MAX_CERTAINTY = 8.0
_LOG_BIN_COUNT = 1000
_DECADE_COUNT = 10


def _compute_certainty_bins(outputs: Outputs, class_count: int) -> IntArray:
    """Bin the rows by certainty.

    Bin 0 is the least certain: nearest to the threshold or, with more than two classes, highest in predictive
    uncertainty.
    """
    if class_count == 2:
        certainty = outputs.margin / 2
    else:
        relative_impurity = outputs.predictive / (1 - 1 / class_count)
        certainty = np.arctanh(np.sqrt(np.clip(1 - relative_impurity, 0, 1 - 1e-12)))
    bins = (certainty * (_CERTAINTY_BIN_COUNT / _MAX_CERTAINTY)).astype(np.int32)
    return np.minimum(bins, _CERTAINTY_BIN_COUNT - 1)


def _add_certainty_histogram(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    outcomes = encode_outcomes(chunk, output.outputs.decisions[0] == chunk.labels)
    bins = _compute_certainty_bins(output.members, chunk.layout.class_count)
    chunk.add_at(sums, (outcomes, bins))


CERTAINTY_HISTOGRAM = Statistic(
    "uncertainty_histogram",
    lambda layout, _: (OUTCOME_COUNT, _CERTAINTY_BIN_COUNT) if layout.has_probabilities else None,
    _add_certainty_histogram,
)


def _define_log_histogram(name: str, get_values: RowFunction) -> Statistic:
    """Define a histogram of values in [0, 1], with 100 logarithmic bins per decade."""

    def add_values(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
        # The natural logarithm is twice as fast as log10.
        decades = np.log(get_values(output).clip(10.0**-_DECADE_COUNT, 1)) * math.log10(math.e) + _DECADE_COUNT
        bins = (decades * (_LOG_BIN_COUNT / _DECADE_COUNT)).astype(np.int32)
        chunk.add_at(sums, [np.minimum(bins, _LOG_BIN_COUNT - 1)])

    return Statistic(name, lambda layout, _: (_LOG_BIN_COUNT,) if layout.has_probabilities else None, add_values)


def compute_log_bin_centres(bins: IntArray) -> FloatArray:
    """Return the geometric midpoint of each logarithmic bin, or 0 for the lowest bin."""
    return np.where(bins == 0, 0.0, 10.0 ** ((bins + 0.5) * _DECADE_COUNT / _LOG_BIN_COUNT - _DECADE_COUNT))


ALEATORIC_HISTOGRAM = _define_log_histogram("aleatoric_histogram", lambda output: output.members.aleatoric)
EPISTEMIC_HISTOGRAM = _define_log_histogram("epistemic_histogram", lambda output: output.members.epistemic)


def _count_ensemble_sizes(layout: Layout) -> int:
    return len(layout.ensemble_sizes) if layout.member_count > 1 else 0


def _get_decisions_by_size_shape(layout: Layout, _: Model) -> tuple[int, ...] | None:
    size_count = _count_ensemble_sizes(layout)
    return (size_count, layout.class_count, OUTCOME_COUNT) if size_count else None


def _add_decisions_by_size(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    count_decisions(sums, chunk, output.prefix_ensembles.decisions)


# Decision weights and Gini impurity of the ensemble of the first k members, for each plotted size k.
DECISIONS_BY_SIZE = Statistic("decisions_by_size", _get_decisions_by_size_shape, _add_decisions_by_size)
IMPURITY_BY_SIZE = define_member_statistic(
    "impurity_by_size", lambda output: output.prefix_ensembles.impurities, _count_ensemble_sizes
)


def _add_clipped_scores(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    if output.members.needs_clipping:
        is_clipped = output.members.likelihoods < MIN_PROBABILITY
        chunk.with_weights(None).add_totals(sums, is_clipped.sum(axis=0) * ~chunk.is_unlabelled)


# The number of (member, row) probabilities of the true label that the log loss clips.
CLIPPED_SCORES = Statistic(
    "clipped_scores", lambda layout, _: () if layout.has_probabilities else None, _add_clipped_scores
)


def _add_randomized_weight(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    probability = output.decisions[-1].probability
    if probability is not None:
        is_randomized = (probability > 0) & (probability < 1)
        chunk.add_totals(sums, is_randomized)


# The weight of the rows whose decision a policy randomizes.
RANDOMIZED_WEIGHT = Statistic("left_to_chance", lambda *_: (), _add_randomized_weight)


def define_decile_statistics(edges: Sequence[float]) -> tuple[Statistic, Statistic]:
    """Define the weight and the row count of each label in bins of the ensemble's score.

    `edges` are the inner bin edges, in increasing order. Row counts are accumulated only for weighted rows.
    """
    bin_count = len(edges) + 1

    def compute_bins(output: ModelOutput) -> IntArray:
        return np.asarray((output.outputs.scores > np.array(edges)[:, None]).sum(axis=0, dtype=np.uint8))

    weights = Statistic(
        "decile_weight",
        lambda layout, _: (layout.label_axis_size, bin_count, BUCKET_COUNT),
        lambda sums, chunk, output: chunk.add_at(sums, (chunk.label_indices, compute_bins(output), chunk.buckets)),
    )
    row_counts = Statistic(
        "decile_rows",
        lambda layout, _: (layout.label_axis_size, bin_count) if layout.weighted else None,
        lambda sums, chunk, output: chunk.unweighted.add_at(sums, (chunk.label_indices, compute_bins(output))),
    )
    return weights, row_counts
