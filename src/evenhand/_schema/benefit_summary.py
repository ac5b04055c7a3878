"""The rows of a summary of disparate benefits. They are computed from stored audits, and are not stored themselves."""

from dataclasses import dataclass, field
from typing import TypedDict

from evenhand._schema.tables import GroupNames, Number

# The abbreviation of each gap in Schweighofer et al. (2025), by measure.
GAP_NAMES = {"selection_rate": "SPD", "true_positive_rate": "EOD", "average_odds": "AOD"}
SIGNIFICANCE_LEVEL = 0.05


class DeltaRow(TypedDict):
    """The ensemble's value minus the mean of its members' values, averaged over runs."""

    task: str
    by: list[str]
    measure: str
    # A gap is `group` minus `reference`. Both are null for the performance measure, which is over all rows.
    group: GroupNames | None
    reference: GroupNames | None
    members: Number
    ensemble: Number
    delta: Number
    run_sd: Number
    p_value: Number
    normality_p_value: Number
    # Null if either p-value is undefined.
    significant: bool | None
    runs: int
    # The audit's confidence interval, which also covers the sampling of rows, and why it is unreliable, if it is.
    low: Number
    high: Number
    reason: str | None


@dataclass
class SizeCurve:
    """The mean and the standard deviation over runs of one measure's delta, at each ensemble size."""

    sizes: list[Number]
    deltas: list[Number]
    # Empty with one run, and for an audit that was stored before format version 3.
    run_sds: list[Number]


@dataclass
class PairSummary:
    """The results for one pair of groups. `deltas` and `size_curves` are keyed by measure, with performance first."""

    group: GroupNames
    reference: GroupNames
    deltas: dict[str, DeltaRow]
    size_curves: dict[str, SizeCurve]
    diversity_score: Number


class DiversityRow(TypedDict):
    label: str
    group: GroupNames
    estimate: Number
    low: Number
    high: Number
    # The proportion of the group's labelled rows that have this label, and the cell's proportion of all of them.
    base_rate: Number
    joint_frequency: Number


class ThresholdRow(TypedDict):
    """The distribution of the most accurate threshold, over the members of all runs or over the runs' ensembles."""

    group: GroupNames
    model: str
    count: int
    mean: Number
    sd: Number
    # At 5%, 25%, 50%, 75% and 95%.
    quantiles: list[float]


class CalibrationRow(TypedDict):
    model: str
    calibration_error: Number
    # The points of the reliability curve.
    predicted: list[Number]
    observed: list[Number]


class MethodRow(TypedDict):
    """One mitigation method's accuracy and largest gap on the audited rows, as mean and sd over audits."""

    method: str
    accuracy: Number
    accuracy_sd: Number
    gap: Number
    gap_sd: Number
    accuracy_by_run: list[Number]
    gap_by_run: list[Number]


@dataclass
class MitigationSummary:
    """The mitigation methods for one task, grouping and constraint. `measure` is the constrained one."""

    task: str
    by: list[str]
    measure: str
    methods: list[MethodRow]
    # The (gap, accuracy) of random member weights, in the first audit.
    random_weights: list[tuple[Number, Number]]


@dataclass
class GroupingSummary:
    task: str
    by: list[str]
    pairs: list[PairSummary]
    diversity: list[DiversityRow]
    thresholds: list[ThresholdRow]


@dataclass
class TaskSummaries:
    """The results of all tasks. `calibration` is keyed by task."""

    groupings: list[GroupingSummary] = field(default_factory=list)
    calibration: dict[str, list[CalibrationRow]] = field(default_factory=dict)
    mitigations: list[MitigationSummary] = field(default_factory=list)

    def list_delta_rows(self) -> list[DeltaRow]:
        """Return each grouping's performance row, followed by the gap rows of each of its pairs."""
        return [
            row
            for grouping in self.groupings
            for index, pair in enumerate(grouping.pairs)
            for row in pair.deltas.values()
            if index == 0 or row["group"] is not None
        ]
