"""The core types: additive statistics, measure specifications, and per-group estimates."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from evenhand._data.hashing import BUCKET_COUNT
from evenhand._measures.chunks import Chunk
from evenhand._measures.layout import Layout
from evenhand._measures.models import ENSEMBLE, Model, ModelOutput
from evenhand._measures.reasons import Reason, ReasonCode, select_most_restrictive
from evenhand._stats.intervals import Estimate
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray

# The indices of an outcome axis: the prediction is incorrect, it is correct, or the row is unlabelled.
INCORRECT, CORRECT, NO_LABEL = range(3)
OUTCOME_COUNT = 3

_HASH_COUNT = 3
_SLOT_COUNT = 512


def encode_outcomes(chunk: Chunk, is_correct: IntArray | BoolArray) -> IntArray:
    """Return each row's index on an outcome axis."""
    outcomes = is_correct.view(np.uint8)
    return np.where(chunk.is_unlabelled, np.uint8(NO_LABEL), outcomes) if chunk.has_unlabelled_rows else outcomes


@dataclass(frozen=True, eq=False)
class Statistic:
    """An array of sums over rows, so that the arrays of two partitions merge by addition.

    Attributes:
        name: A unique name, from which the array's key is built.
        get_shape: Returns the trailing axes of the array, or None if the statistic does not apply to the predictions.
        add: Adds a chunk, in place, to one run's slice of the array, of shape (group, *shape).
        per_model: If true, each model has an array of shape (group, run, *shape). Otherwise there is a single array
            of shape (group, *shape).
    """

    name: str
    get_shape: Callable[[Layout, Model], tuple[int, ...] | None]
    add: Callable[[FloatArray, Chunk, ModelOutput], None]
    per_model: bool = True

    def get_key(self, model: Model) -> str:
        """Return the key under which the array for `model` is stored."""
        return f"{self.name} of {model.name}" if self.per_model else self.name


WEIGHT = Statistic(
    "weight",
    lambda layout, _: (layout.label_axis_size, BUCKET_COUNT),
    lambda sums, chunk, _: chunk.add_totals(sums, by_label=True, by_bucket=True),
    per_model=False,
)
ROW_COUNTS = Statistic(
    "rows",
    lambda layout, _: (layout.label_axis_size,),
    lambda sums, chunk, _: chunk.unweighted.add_totals(sums, by_label=True),
    per_model=False,
)
ZERO_WEIGHT_ROWS = Statistic(
    "zero_weight_rows",
    lambda layout, _: () if layout.weighted else None,
    lambda sums, chunk, _: chunk.with_weights(None).add_totals(sums, np.asarray(chunk.weights == 0)),
    per_model=False,
)
# Each group's largest row weight. This is the only statistic that merges by maximum rather than by addition.
MAX_WEIGHT = Statistic(
    "max_weight",
    lambda layout, _: () if layout.weighted else None,
    lambda sums, chunk, _: np.maximum.at(sums, chunk.groups, chunk.weights),  # type: ignore[arg-type]
    per_model=False,
)


def _add_cluster_slots(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    hashes = output.rows.compute_hashes()
    for hash_index in range(_HASH_COUNT):
        shifted = hashes >> np.uint64(16 * (hash_index + 1))
        slots = (shifted % np.uint64(_SLOT_COUNT)).astype(np.intp)
        chunk.unweighted.add_at(sums[:, :, hash_index], (chunk.label_indices, slots))


# Row counts in three hash tables keyed by cluster id. With few clusters, at least one table is almost certainly free
# of collisions, so its number of occupied slots is the exact cluster count.
CLUSTER_SLOTS = Statistic(
    "cluster_slots",
    lambda layout, _: (layout.label_axis_size, _HASH_COUNT, _SLOT_COUNT) if layout.clustered else None,
    _add_cluster_slots,
    per_model=False,
)


def _add_changed_decisions(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    chunk.add_totals(sums, output.outputs.decisions[0] != output.rows.baseline_decisions)


# The weight of the rows whose decision differs from the baseline model's.
DECISION_CHANGED = Statistic("decision_changed", lambda *_: (), _add_changed_decisions, per_model=False)
ROW_STATISTICS = (WEIGHT, ROW_COUNTS, ZERO_WEIGHT_ROWS, MAX_WEIGHT, CLUSTER_SLOTS)


Category = Literal["decisions", "uncertainty", "ensembling"]
Requirement = Literal["labels", "probabilities", "members", "two_classes", "favourable", "variances", "intervals"]
GapForm = Literal["difference", "ratio", "standardised_difference"]
# The unit "share" denotes a proportion. It is formatted as a percentage, and its differences as percentage points.
Unit = Literal["share", "number"]
Direction = Literal["lower", "higher"]

MIN_CLUSTERS = 10
# A linear model of a positive amount predicts a few negative values, and the ratio of its means is still meaningful.
_MAX_NEGATIVE_FRACTION = 0.05


@dataclass
class MeasureEstimate:
    """The estimate of one measure for every group. Arrays have shape (group,) unless stated otherwise."""

    estimate: Estimate
    # Values of shape (group, run, member), whose mean is the point estimate.
    member_values: FloatArray
    # The number of rows in the denominator.
    n: FloatArray
    # For each group, the reason why it is not assessable, or None.
    reasons: list[Reason | None]
    # Jackknife replicates of shape (group, bucket), for paired comparisons with estimates on the same rows.
    replicates: FloatArray = field(default_factory=lambda: np.empty(0))
    # Degrees of freedom.
    df: FloatArray = field(default_factory=lambda: np.empty(0))
    # For a measure of decisions: changing one decision moves the estimate by about 1 / effective_n.
    effective_n: FloatArray | None = None
    # An upper bound on the error that binning the scores introduced.
    error_bound: FloatArray | None = None
    # The total weight of the denominator, if it differs from `n`.
    weight: FloatArray | None = None
    # For a custom measure: whether the value of some unlabelled row depends on its label.
    depends_on_missing_labels: bool = False
    # For a measure of counterfactual pairs: the fraction of each group's pairs that are incomplete.
    incomplete_fraction: FloatArray | None = None

    @property
    def assessable_groups(self) -> IntArray:
        """The indices of the groups that can receive any verdict."""
        return np.flatnonzero([reason is None for reason in self.reasons])

    @property
    def exceedable_groups(self) -> IntArray:
        """The indices of the groups that can receive the verdict "exceeds"."""
        return np.flatnonzero([reason is None or reason.can_exceed for reason in self.reasons])

    def with_reasons(self, extra_reasons: Iterable[Reason | None]) -> MeasureEstimate:
        """Return a copy in which each group has the more severe of its current reason and its extra reason."""
        return replace(self, reasons=list(map(select_most_restrictive, self.reasons, extra_reasons, strict=True)))


@dataclass(frozen=True, kw_only=True, eq=False)
class MeasureSpec:
    """The specification of a measure: its metadata, the statistics that it requires, and its estimator."""

    name: str
    # The display name.
    label: str
    # A one-line definition, for the reference page.
    description: str
    unit: Unit
    # The direction in which a group is better off, if any.
    better: Direction | None
    statistics: tuple[Statistic, ...]
    # The last argument is the target class of a `per_class` measure, or the true label of a `per_label` one.
    estimator: Callable[[MeasureSpec, GroupSums, Model, int | None], MeasureEstimate]
    # Returns each row's numerator and denominator. The ratio of their sums is the measure, or an increasing function
    # of it. Subgroup search ranks candidates by that ratio.
    row_terms: Callable[[ModelOutput], tuple[FloatArray, FloatArray]] | None = None
    # The analysis that reports the measure.
    category: Category = "decisions"
    # What the predictions must provide. Without "labels", unlabelled rows are included.
    requirements: tuple[Requirement, ...] = ("labels",)
    # A description of the rows in the denominator, for messages.
    denominator_name: str = "labelled rows"
    # The forms in which two groups can be compared.
    forms: tuple[GapForm, ...] = ("difference", "ratio")
    # For signed values: the total weight of the negative ones. If it is small, the ratio form is available too.
    negative_weight_statistic: Statistic | None = None
    # The forms that have a default tolerance, and therefore a verdict in the tables.
    tested_forms: tuple[GapForm, ...] = ("difference", "ratio")
    # Whether the measure has no valid confidence interval, so that no check can test it.
    descriptive: bool = False
    # Whether it is computed one-vs-rest for each class.
    per_class: bool = False
    # Whether higher is better only if the target class (for regression, a high value) is the favourable outcome.
    follows_favourable: bool = False
    # Whether it is also reported within each true label.
    per_label: bool = False
    # Whether it requires the rows ranked by score, which additive statistics cannot provide.
    requires_ranks: bool = False
    # Whether it depends on the decisions alone, so that it can be computed for a policy.
    uses_decisions_only: bool = False
    # Whether it measures prediction sets, which only an equal-coverage policy produces.
    requires_sets: bool = False
    # Whether it compares each row with its counterfactual, so that it can be tested only against the reference group.
    requires_pairs: bool = False
    # Whether it conditions on the decision, so that labels whose missingness depends on the decision cannot bias it.
    conditions_on_decision: bool = False
    # For a rate: its numerator and denominator from a `Confusion`, which give its bounds under missing data.
    rate_terms: Callable[[Any], tuple[FloatArray, FloatArray]] | None = None
    # Whether it is also computed for the individual members.
    per_member: bool = False
    # Whether the benefit of ensembling (the ensemble's value minus the members' mean) is reported.
    reports_benefit: bool = False
    # A measure whose values are as skewed as that benefit's. Where it is not assessable, neither is the benefit.
    benefit_skew_proxy: MeasureSpec | None = None
    # If set, the measure exists only as a gap between two groups, in this form.
    gap_form: GapForm | None = None
    # The measures from which such a gap is derived. It is listed after the first of them.
    base_measures: tuple[MeasureSpec, ...] = ()

    @property
    def has_favourable_direction(self) -> bool:
        """Whether the direction in which a group is better off is set by the favourable decision."""
        return self.follows_favourable or "favourable" in self.requirements

    def get_direction(self, target: int | None, layout: Layout) -> Direction | None:
        """Return the direction in which a group is better off for the class `target`, or None if there is none."""
        if not self.follows_favourable:
            return self.better
        if layout.is_regression:
            if layout.favourable is None:
                return None
            return "higher" if layout.favourable else "lower"
        if target == layout.favourable:
            return "higher"
        return "lower" if layout.class_count == 2 else None

    def applies_to(self, model: Model) -> bool:
        """Return whether this measure is computed for `model`."""
        if self.requires_sets or model.has_set_rule:
            return self.requires_sets and model.has_set_rule
        if not model.has_default_rule:
            return self.uses_decisions_only
        return model.averaged or self.per_member


class GroupSums:
    """The accumulated statistics of one grouping, and a cache of the estimates computed from them."""

    # The columns of the grouping.
    by: tuple[str, ...] = ()
    # For each group, whether its value is missing in any of those columns.
    unknown: BoolArray
    # The group axis repeats the grouping this many times, such as once for each of several thresholds.
    repeat_count = 1

    def __init__(self, layout: Layout, arrays: Mapping[str, FloatArray], ranks: Mapping[int, Any]) -> None:
        self.layout = layout
        self.ranks = ranks
        self._arrays = arrays
        self.weight = self.get_sums(WEIGHT)  # (group, label, bucket)
        self.row_counts = self.get_sums(ROW_COUNTS)  # (group, label)
        self._memo: dict[object, Any] = {}

    def __len__(self) -> int:
        return len(self.weight)

    def get_sums(self, statistic: Statistic, model: Model = ENSEMBLE) -> FloatArray:
        """Return the accumulated array of `statistic` for `model`."""
        return self._arrays[statistic.get_key(model)]

    def has_statistic(self, statistic: Statistic, model: Model = ENSEMBLE) -> bool:
        """Return whether `statistic` was accumulated for `model`."""
        return statistic.get_key(model) in self._arrays

    def split_repeats(self, values: FloatArray) -> FloatArray:
        """Reshape an array of shape (group, ...) to (repeat, group, ...), for a reduction over each repeat's groups."""
        return values.reshape(self.repeat_count, -1, *values.shape[1:])

    def get_forms(self, measure: MeasureSpec) -> tuple[GapForm, ...]:
        """Return the forms in which these groups can be compared on `measure`."""
        negative_weight = measure.negative_weight_statistic
        if negative_weight is None or not self.has_statistic(negative_weight):
            return measure.forms
        negative_fraction = self.get_sums(negative_weight).mean(axis=1).sum() / self.weight.sum()
        return (*measure.forms, "ratio") if negative_fraction < _MAX_NEGATIVE_FRACTION else measure.forms

    def memoize[T](self, key: object, compute: Callable[[], T]) -> T:
        """Return the value cached under `key`, calling `compute` on first use."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def estimate(self, measure: MeasureSpec, model: Model = ENSEMBLE, target: int | None = None) -> MeasureEstimate:
        """Estimate `measure` for every group. The result is cached."""
        key = (measure.name, model.name, target)
        return self.memoize(key, lambda: measure.estimator(measure, self, model, target))

    def count_clusters(self, weight: FloatArray, row_counts: FloatArray) -> FloatArray:
        """Count the independent sampling units: clusters if the data has them, and rows otherwise.

        Clusters are counted as non-empty buckets, which is a lower bound. A count just below `MIN_CLUSTERS` is refined.

        Args:
            weight: The weight of the rows to count, of shape (group, ..., bucket).
            row_counts: The number of those rows, of shape (group, ...).
        """
        if not self.layout.clustered:
            return row_counts
        counts = (weight > 0).sum(axis=-1).astype(np.float64)
        is_borderline = (counts > MIN_CLUSTERS / 2) & (counts < MIN_CLUSTERS)
        single_labels = [slice(label, label + 1) for label in range(self.layout.label_axis_size)]
        for index in zip(*np.nonzero(is_borderline), strict=True):
            group = index[0]
            # Two clusters can hash to one bucket. If `weight` is that of one label, of the labelled rows or of all
            # rows, then CLUSTER_SLOTS separates them.
            for labels in [*single_labels, slice(-1), slice(None)]:
                if np.allclose(self.weight[group, labels].sum(axis=0), weight[index], atol=0):
                    occupied_slots = self.get_sums(CLUSTER_SLOTS)[group, labels].any(axis=0)
                    counts[index] = max(counts[index], occupied_slots.sum(axis=-1).max())
        return counts

    def get_sample_size_reasons(
        self, measure: MeasureSpec, value: FloatArray, cluster_counts: FloatArray, *, exact: bool = False
    ) -> list[Reason | None]:
        """Return a reason for each group whose `value` is NaN or that has under `MIN_CLUSTERS` sampling units.

        Args:
            measure: The measure, whose denominator the reasons name.
            value: Each group's point estimate.
            cluster_counts: Each group's number of sampling units, from `count_clusters`.
            exact: Whether the interval is valid at any sample size, so that an undersized group can be "exceeds".
        """
        code = ReasonCode.TOO_FEW_CLUSTERS if self.layout.clustered else ReasonCode.TOO_FEW_ROWS
        undersized_reason = Reason(code, {"minimum": MIN_CLUSTERS, "rows": measure.denominator_name}, can_exceed=exact)
        empty_reason = Reason(ReasonCode.NO_ROWS, {"rows": measure.denominator_name})
        return [
            empty_reason if math.isnan(estimate) else undersized_reason if count < MIN_CLUSTERS else None
            for estimate, count in zip(value.tolist(), cluster_counts.tolist(), strict=True)
        ]
