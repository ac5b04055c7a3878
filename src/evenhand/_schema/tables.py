"""The row schemas of the stored tables. A data frame's columns are its row's keys, in order of declaration."""

from typing import Literal, NotRequired, TypedDict

from evenhand._schema.check import ChangeVerdict, Verdict

# A group's value in each column of its grouping; None is the unknown group.
GroupNames = list[str | None]
Number = float | None


class MeasureRow(TypedDict):
    name: str
    label: str
    meaning: str
    unit: Literal["share", "number"]
    better: Literal["lower", "higher"] | None
    per_class: bool


class PopulationRow(TypedDict):
    by: list[str]
    group: GroupNames
    rows: int
    labelled_rows: int
    share: Number
    label_shares: list[Number]
    is_reference: bool
    too_small: bool
    excluded: NotRequired[bool]


class SubjectCells(TypedDict):
    measure: str
    by: list[str]
    group: GroupNames


class IntervalCells(TypedDict):
    estimate: Number
    low: Number
    high: Number


class ReasonCell(TypedDict):
    # Why a number is undefined, or why there is no verdict.
    reason: str | None


class _VerdictCell(TypedDict):
    verdict: Verdict | None


class EstimateCells(IntervalCells, ReasonCell):
    pass


class VerdictCells(IntervalCells, _VerdictCell, ReasonCell):
    pass


_ClassCell = TypedDict("_ClassCell", {"class": str | None})


class _LabelCell(TypedDict):
    label: str | None


class _ModelCell(TypedDict):
    model: str


class _CountCells(TypedDict):
    n: int
    error_bound: NotRequired[Number]


class GroupRow(SubjectCells, _ClassCell, _LabelCell, _ModelCell, IntervalCells, _CountCells, ReasonCell):
    pass


class _PairCells(TypedDict):
    reference: GroupNames
    form: Literal["difference", "ratio", "standardised_difference", "largest_difference", "smallest_ratio"]


class GapRow(SubjectCells, _PairCells, _ClassCell, _ModelCell, VerdictCells):
    left_out: NotRequired[list[GroupNames]]


class AdjustedRow(SubjectCells, _PairCells, _ClassCell, _ModelCell, VerdictCells):
    # None for the standardised gap, the only row with the last three keys.
    stratum: GroupNames | None
    value: Number
    reference_value: Number
    raw: NotRequired[Number]
    explained_share: NotRequired[Number]
    dropped_share: NotRequired[Number]


class CutoffRow(SubjectCells, _PairCells, VerdictCells):
    share: float
    threshold: float
    # The fraction of all rows that is actually selected. Ties can make it smaller than `share`.
    selected: Number


class PairRow(TypedDict):
    """A row and its counterfactual. With over two classes, scores are the probability of `twin_decision`."""

    by: list[str]
    group: GroupNames
    reference: GroupNames
    # None in a file that was written without `show_ids`.
    pair: str | None
    score: float
    twin_score: float
    decision: str
    twin_decision: str
    output: NotRequired[str | None]


class ImpactRow(SubjectCells):
    # The group with the highest rate.
    reference: GroupNames | None
    model: str
    rows: int
    selected: int
    rate: Number
    impact_ratio: Number
    low: Number
    high: Number
    shortfall: int | None
    p_value: Number
    excluded: bool
    reason: str | None


class _ReferenceCell(TypedDict):
    reference: GroupNames | None


class ReferralRow(SubjectCells, _ReferenceCell, _ClassCell, EstimateCells):
    # The same rate among all of the group's rows.
    before: Number
    n: int


class BenefitRow(SubjectCells, _ReferenceCell, _ClassCell, VerdictCells):
    members: Number
    ensemble: Number
    # Whether the absolute gap grew from the members to the ensemble, and its relative change.
    widened: NotRequired[bool | None]
    widened_by_share: NotRequired[Number]
    run_sd: NotRequired[Number]
    p_value: NotRequired[Number]
    normality_p_value: NotRequired[Number]


class _CurveCell(TypedDict):
    curve: str


class CurveRow(_CurveCell, SubjectCells, _ReferenceCell, _ClassCell, _ModelCell):
    x: list[Number]
    y: list[Number]
    share: NotRequired[list[Number]]
    best: NotRequired[list[Number]]
    # At each ensemble size: the standard deviation over runs of the value minus the mean of all the run's members.
    delta_sd: NotRequired[list[Number]]


class ChangeRow(SubjectCells, EstimateCells):
    pass


class StoredChangeRow(ChangeRow, _VerdictCell):
    pass


class TradeOffRow(TypedDict):
    method: str
    tolerance: Number
    gap: Number
    accuracy: Number
    weights: NotRequired[list[Number]]
    # The selection rate over all rows.
    selected: NotRequired[Number]


class LearningCurveRow(SubjectCells):
    # The group's training rows, the fractions of them that were kept, and the held-out loss at each, over runs.
    rows: int
    shares: list[float]
    losses: list[Number]
    loss_sds: list[Number]
    # The extrapolated reduction in loss from doubling the rows.
    estimate: Number
    low: Number
    high: Number
    run_sd: Number
    verdict: Literal["would_help", "would_help_little", "cannot_tell"]
    # The increase in the group's loss when half of its rows are removed, per removed row.
    gain_per_row: Number
    gain_per_row_low: Number
    gain_per_row_high: Number
    # Whether that gain is significantly the highest; null for an undersized group. All rows have the same conclusion.
    worth_most: bool | None
    conclusion: str


class _FormCell(TypedDict):
    form: Literal["difference", "ratio", "standardised_difference"]


class _ModelPairCells(TypedDict):
    model: str
    baseline: str
    before: Number
    after: Number


class DifferenceRow(SubjectCells, _ReferenceCell, _FormCell, _ClassCell, _ModelPairCells, EstimateCells):
    verdict: ChangeVerdict | None


class ModelChangeRow(SubjectCells, _ClassCell, _ModelPairCells, EstimateCells):
    pass


class _PeriodCell(TypedDict):
    period: str


class PeriodRow(_PeriodCell, SubjectCells, _ReferenceCell, _FormCell, _ClassCell, VerdictCells):
    alarm: bool
    # The rows of both groups in the measure's denominator.
    n: NotRequired[int]


class PeriodGroupRow(_PeriodCell, SubjectCells, EstimateCells):
    n: int


class Condition(TypedDict):
    column: str
    value: str | None


class SubgroupRow(SubjectCells, _ReferenceCell, VerdictCells):
    conditions: list[Condition]
    # On the held-out rows: the subgroup's value, the value of the other rows, and the subgroup's sample size.
    value: Number
    rest: Number
    n: int


# The name under which an explanation lists the true label among the features.
LABEL_FEATURE = "(label)"


class _FeatureCells(TypedDict):
    reference: GroupNames
    feature: str


class FeatureRow(SubjectCells, _FeatureCells, EstimateCells):
    # Whether the contribution is significantly different from 0, adjusted for all features and groups.
    sure: bool


class UnassessedRow(SubjectCells, _ClassCell, _ModelCell):
    # In a result of `monitor`: the periods that the row applies to. None means all periods pooled.
    periods: list[str] | None
    reason: str


class _OutputCell(TypedDict):
    output: str | None


class _TestSubjectCells(TypedDict):
    measure: str
    form: Literal["difference", "ratio", "standardised_difference"]
    by: list[str]


class TestRow(_TestSubjectCells, _ClassCell, _OutputCell, _ModelCell):
    """A row of the table of tests. A null confidence limit or tolerance limit is unbounded."""

    stratum: GroupNames | None
    periods: list[str] | None
    # Empty in a row about all groups.
    group: GroupNames
    reference: GroupNames | None
    value: Number
    reference_value: Number
    n: int
    reference_n: int | None
    estimate: Number
    low: Number
    high: Number
    confidence: Number
    limit_low: Number
    limit_high: Number
    verdict: Verdict
    reason_code: str | None
    required: bool
    reason: str | None
    # Relative to a baseline model, "growth" is the increase in a gap and "loss" is the decrease in performance.
    # Both are multiplicative if `form` is "ratio".
    kind: Literal["gap", "growth", "loss"]
    # The code of the finding that summarizes this test, and the name of its check.
    finding: str
    check: str | None
    # In a test of two models, such as members and ensemble: the gap or the performance of each.
    before: Number
    after: Number


class AlarmRow(SubjectCells, _ReferenceCell, _FormCell, _ClassCell, _OutputCell):
    """An alarm that was raised in `period`. The values are over the periods from `since`, standardised by period."""

    period: str
    since: str
    value: Number
    reference_value: Number
    estimate: Number
    limit_low: Number
    limit_high: Number
    worse_off: GroupNames | None


class DiagnosticRow(TypedDict):
    code: str
    blocks_gate: bool


class GateFailure(TypedDict):
    """Why a gate fails: "exceeds", "alarm", "not_within", "nothing_assessed" or a diagnostic's code, with a count."""

    code: str
    count: int


class Gates(TypedDict):
    """Each gate's failure, or None if it passes."""

    lenient: GateFailure | None
    strict: GateFailure | None


class CumulativeRow(SubjectCells, _ReferenceCell, _FormCell, _ClassCell, VerdictCells):
    pass


class FindingRow(TypedDict):
    code: str
    verdict: str | None
    message: str
