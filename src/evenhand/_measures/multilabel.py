"""Measures pooled over all the labels of a multi-label model. A row's labels are not assumed to be independent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from evenhand._data.classes import UNLABELLED
from evenhand._data.hashing import BUCKET_COUNT
from evenhand._measures import rates, uncertainty
from evenhand._measures.base import MAX_WEIGHT, GroupSums, MeasureEstimate, MeasureSpec, Statistic
from evenhand._measures.chunks import Chunk, get_member_indices
from evenhand._measures.models import Model, ModelOutput
from evenhand._measures.outputs import BinaryOutputs, Outputs
from evenhand._stats import jackknife
from evenhand._stats.intervals import ProportionEstimate
from evenhand._utils.arrays import BoolArray, FloatArray, divide


@dataclass
class PooledOutputs(BinaryOutputs):
    """Multi-label outputs. The decision is whether any label is predicted, and uncertainty is the mean over labels."""

    label_outputs: Sequence[Outputs] = ()

    @cached_property
    def impurities(self) -> FloatArray:
        return np.asarray(sum(outputs.impurities for outputs in self.label_outputs)) / len(self.label_outputs)

    @cached_property
    def squared_distances(self) -> FloatArray:
        return np.asarray(sum(outputs.squared_distances for outputs in self.label_outputs)) / len(self.label_outputs)

    @cached_property
    def label_decisions(self) -> BoolArray:
        """Whether the ensemble predicts each label as positive, of shape (label, row)."""
        return np.array([outputs.ensemble.decisions[0] == 1 for outputs in self.label_outputs])


def _count_row_labels(true_value: int, output: ModelOutput[Any]) -> tuple[FloatArray, FloatArray]:
    """Count each row's labels that equal `true_value`: those predicted as positive, and all of them."""
    has_value = np.array([outputs.labels == true_value for outputs in output.members.label_outputs])
    return 1.0 * (has_value & output.members.label_decisions).sum(axis=0), 1.0 * has_value.sum(axis=0)


def _add_label_decisions(sums: FloatArray, chunk: Chunk, output: ModelOutput[Any]) -> None:
    decisions = output.members.label_decisions
    is_missing = np.array([outputs.labels == UNLABELLED for outputs in output.members.label_outputs])
    for index, rows in enumerate((chunk.unweighted, chunk)):
        rows.add_at(sums[..., index], (get_member_indices(decisions), decisions, is_missing))


# The axes are (label, decision, whether the label is missing, row count or weight).
LABEL_DECISION_COUNTS = Statistic(
    "label_decision_counts", lambda layout, _: (layout.pooled_label_count, 2, 2, 2), _add_label_decisions
)


def _define_pooled_rate(name: str, description: str, true_value: int, **spec_fields: Any) -> MeasureSpec:
    """Define a micro-averaged rate: the proportion predicted as positive, of all the labels equal to `true_value`."""
    compute_row_terms = partial(_count_row_labels, true_value)

    def add_weights(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
        for index, values in enumerate(compute_row_terms(output)):
            chunk.add_totals(sums[..., index], values, by_bucket=True)

    def add_counts(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
        _, label_counts = compute_row_terms(output)
        chunk.unweighted.add_totals(sums, np.array([label_counts > 0, label_counts, label_counts**2]))

    weight_statistic = Statistic(f"{name}_weights", lambda *_: (BUCKET_COUNT, 2), add_weights)
    count_statistic = Statistic(f"{name}_counts", lambda *_: (3,), add_counts)

    def estimate_rate(measure: MeasureSpec, sums: GroupSums, model: Model, _: int | None) -> MeasureEstimate:
        layout = sums.layout
        numerator, denominator = np.moveaxis(sums.get_sums(weight_statistic, model)[:, :, None], -1, 0)
        row_counts, label_counts, squared_label_counts = sums.get_sums(count_statistic, model)[:, 0].T
        result = rates.estimate_proportion(measure, sums, numerator, denominator, row_counts)
        value, bucket_weights = result.estimate.value, denominator[:, 0, 0]

        sample_size, df = jackknife.compute_effective_sample_size(value, result.replicates, bucket_weights)
        if not (layout.weighted or layout.clustered):
            # At a rate of 0 or 1, the correlation of a row's labels cannot be estimated, so it is assumed to be 1.
            sample_size = np.where(value % 1 == 0, divide(label_counts**2, squared_label_counts), sample_size)
            df = jackknife.compute_kish_size(bucket_weights)
        sample_size = np.minimum(sample_size, label_counts)
        estimate = ProportionEstimate(value, sample_size, df, result.replicates if layout.clustered else None)

        # An additional row would contribute several labels.
        labels_per_row = divide(squared_label_counts, label_counts)
        max_row_weight = labels_per_row * (sums.get_sums(MAX_WEIGHT) if layout.weighted else 1)
        estimate.max_weight_fraction = divide(max_row_weight, bucket_weights.sum(axis=-1))
        return replace(result, estimate=estimate, effective_n=rates.get_effective_n(estimate))

    return MeasureSpec(
        name=name,
        label=name.replace("_", " "),
        description=description,
        unit="share",
        statistics=(weight_statistic, count_statistic, LABEL_DECISION_COUNTS),
        estimator=estimate_rate,
        row_terms=compute_row_terms,
        uses_decisions_only=True,
        **spec_fields,
    )


UNDERDIAGNOSIS = rates.define_rate(
    "underdiagnosis",
    "With several labels: of the rows with any positive label, the proportion with no positive decision",
    lambda counts: (counts.fn, counts.tp + counts.fn),
    better="lower",
    label="underdiagnosis rate",
    denominator_name="rows with a positive label",
    per_member=False,
    reports_benefit=False,
    statistics=(rates.DECISION_WEIGHTS, rates.DECISION_ROW_COUNTS, LABEL_DECISION_COUNTS),
)
TRUE_POSITIVE_RATE = _define_pooled_rate(
    "pooled_true_positive_rate",
    "With several labels: the micro-averaged true positive rate",
    true_value=1,
    better="higher",
    denominator_name="rows with a positive label",
)
FALSE_POSITIVE_RATE = _define_pooled_rate(
    "pooled_false_positive_rate",
    "With several labels: the micro-averaged false positive rate",
    true_value=0,
    better="lower",
    denominator_name="rows with a negative label",
)
ALEATORIC = replace(
    uncertainty.ALEATORIC,
    name="pooled_aleatoric",
    label="pooled aleatoric uncertainty",
    description="With several labels: each row's aleatoric uncertainty, averaged over the labels",
)
EPISTEMIC = replace(
    uncertainty.EPISTEMIC,
    name="pooled_epistemic",
    label="pooled epistemic uncertainty",
    description="With several labels: each row's epistemic uncertainty, averaged over the labels",
)
