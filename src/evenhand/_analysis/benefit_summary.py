"""Compute the results of Schweighofer et al. (2025) from the tables of stored audits."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from evenhand._mitigation.constraints import CONSTRAINTS
from evenhand._schema.benefit_summary import (
    GAP_NAMES,
    SIGNIFICANCE_LEVEL,
    CalibrationRow,
    DeltaRow,
    DiversityRow,
    GroupingSummary,
    MethodRow,
    MitigationSummary,
    PairSummary,
    SizeCurve,
    TaskSummaries,
    ThresholdRow,
)
from evenhand._schema.tables import GroupNames, Number
from evenhand._utils.arrays import to_json_number, to_json_numbers

type Row = Mapping[str, Any]

_MODELS = ("members", "ensemble")
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_MITIGATION_METHODS = (
    "member",
    "ensemble",
    "best_weights",
    "fairness_weights",
    "at_members_gap",
    "at_fixed_tolerance",
    "policy",
    "post_processed_member",
)
_BASE_RATE_TIE_TOLERANCE = 1e-12


def summarize_tasks(documents_by_task: Mapping[str, Sequence[Row]], performance: str) -> TaskSummaries:
    """Summarize each task's first audit, and the trade-off of each of its audits that has one."""
    summaries = TaskSummaries()
    for task, documents in documents_by_task.items():
        audit = _TaskAudit(task, documents[0], performance)
        summaries.groupings += map(audit.summarize_grouping, documents[0]["meta"]["by"])
        summaries.calibration[task] = audit.list_calibration_rows()
        summaries.mitigations += _summarize_mitigations(task, documents)
    return summaries


def _scale(value: Number, sign: int) -> Number:
    # Adding 0.0 turns -0.0 into 0.0.
    return None if value is None else sign * value + 0.0


def _compute_mean_and_sd(values: Sequence[Number]) -> tuple[Number, Number]:
    """Return the mean and the sample standard deviation. Both are undefined if any value is."""
    array = np.array(values, dtype=float)
    return to_json_number(array.mean()), to_json_number(array.std(ddof=1)) if len(array) > 1 else None


class _TaskAudit:
    """One task's stored audit, with its rows indexed by table, grouping and measure."""

    def __init__(self, task: str, document: Row, performance: str) -> None:
        self.task, self.document, self.performance = task, document, performance
        self._index: dict[tuple[str, ...], list[Row]] = defaultdict(list)
        for table in ("benefits", "curves", "groups", "gaps"):
            for row in document[table]:
                self._index[table, row["measure"], *row["by"]].append(row)

    def _find_row(self, table: str, measure: str, by: Sequence[str], **conditions: Any) -> Row:
        """Return the first row that has these values, or an empty one."""
        rows = self._index[table, measure, *by]
        return next((row for row in rows if all(row.get(name) == value for name, value in conditions.items())), {})

    def summarize_grouping(self, by: list[str]) -> GroupingSummary:
        groups = [row for row in self.document["population"] if row["by"] == by and not row.get("excluded")]
        pairs = [
            self._summarize_pair(by, group, reference)
            for reference in groups
            if reference["is_reference"]
            for group in groups
            if group is not reference
        ]
        diversity, thresholds = self._iter_diversity_rows(by, groups), self._iter_threshold_rows(by, groups)
        return GroupingSummary(self.task, by, pairs, list(diversity), list(thresholds))

    def _summarize_pair(self, by: list[str], group: Row, reference: Row) -> PairSummary:
        """Summarize two `population` rows, with the group that has the higher base rate first."""
        stored_pair = {"group": group["group"], "reference": reference["group"]}
        group_rate, reference_rate = _compute_base_rate(group, 1), _compute_base_rate(reference, 1)
        is_reversed = (
            group_rate is not None
            and reference_rate is not None
            and reference_rate - group_rate > _BASE_RATE_TIE_TOLERANCE
        )
        first, second = (reference["group"], group["group"]) if is_reversed else (group["group"], reference["group"])

        performance_row = self._find_row("benefits", self.performance, [])
        deltas = {self.performance: self._build_delta_row(by, self.performance, None, None, performance_row, 1)}
        curves = {self.performance: self._build_size_curve([], self.performance, {}, performance_row, 1)}
        for measure in GAP_NAMES:
            # The average odds difference is a mean of absolute values, so it has no orientation.
            sign = -1 if is_reversed and measure != "average_odds" else 1
            row = self._find_row("benefits", measure, by, **stored_pair)
            deltas[measure] = self._build_delta_row(by, measure, first, second, row, sign)
            curves[measure] = self._build_size_curve(by, measure, stored_pair, row, sign)
        score = self._find_row("gaps", "diversity_score", by, form="difference", **stored_pair).get("estimate")
        return PairSummary(first, second, deltas, {name: curve for name, curve in curves.items() if curve}, score)

    def _build_delta_row(
        self, by: list[str], measure: str, group: GroupNames | None, reference: GroupNames | None, row: Row, sign: int
    ) -> DeltaRow:
        p_value, normality_p_value = row.get("p_value"), row.get("normality_p_value")
        low, high = [_scale(row.get(name), sign) for name in ("low", "high")][::sign]
        return {
            "task": self.task,
            "by": by,
            "measure": measure,
            "group": group,
            "reference": reference,
            "members": _scale(row.get("members"), sign),
            "ensemble": _scale(row.get("ensemble"), sign),
            "delta": _scale(row.get("estimate"), sign),
            "run_sd": row.get("run_sd"),
            "p_value": p_value,
            "normality_p_value": normality_p_value,
            "significant": None
            if p_value is None or normality_p_value is None
            else p_value < SIGNIFICANCE_LEVEL <= normality_p_value,
            "runs": self.document["meta"]["runs"],
            "low": low,
            "high": high,
            "reason": row.get("reason"),
        }

    def _build_size_curve(self, by: list[str], measure: str, pair: Row, benefit: Row, sign: int) -> SizeCurve | None:
        """Subtract the mean of all members from the value of the first k, so that the curve ends at `delta`."""
        curve = self._find_row("curves", measure, by, curve="size", **pair)
        if not curve.get("y") or benefit.get("members") is None:
            return None
        deltas = sign * (np.array(curve["y"], dtype=float) - benefit["members"])
        return SizeCurve(curve["x"], to_json_numbers(deltas), curve.get("delta_sd") or [])

    def _iter_diversity_rows(self, by: list[str], groups: Sequence[Row]) -> Iterator[DiversityRow]:
        for index, label in enumerate(self.document["meta"]["classes"]):
            for group in groups:
                row = self._find_row("groups", "diversity", by, group=group["group"], label=label)
                if row.get("estimate") is not None:
                    yield {
                        "label": label,
                        "group": group["group"],
                        "estimate": row["estimate"],
                        "low": row["low"],
                        "high": row["high"],
                        "base_rate": _compute_base_rate(group, index),
                        "joint_frequency": group["label_shares"][index],
                    }

    def _iter_threshold_rows(self, by: list[str], groups: Sequence[Row]) -> Iterator[ThresholdRow]:
        for group in groups:
            for model in _MODELS:
                curve = self._find_row("curves", "accuracy", by, curve="threshold", group=group["group"], model=model)
                if thresholds := curve.get("best"):
                    mean, sd = _compute_mean_and_sd(thresholds)
                    yield {
                        "group": group["group"],
                        "model": model,
                        "count": len(thresholds),
                        "mean": mean,
                        "sd": sd,
                        "quantiles": np.quantile(thresholds, _QUANTILES).tolist(),
                    }

    def list_calibration_rows(self) -> list[CalibrationRow]:
        """Return the overall calibration of the members and of the ensemble, if the scores are probabilities."""
        rows: list[CalibrationRow] = []
        for model in _MODELS:
            if curve := self._find_row("curves", "observed_rate", [], curve="reliability", model=model):
                error = self._find_row("groups", "calibration_error", [], model=model).get("estimate")
                rows.append(
                    {"model": model, "calibration_error": error, "predicted": curve["x"], "observed": curve["y"]}
                )
        return rows


def _compute_base_rate(group: Row, class_index: int) -> Number:
    """Return the proportion of a class among the labelled rows of a `population` row."""
    proportions = group["label_shares"]
    return proportions[class_index] / sum(proportions) if proportions and any(proportions) else None


def _summarize_mitigations(task: str, documents: Sequence[Row]) -> Iterator[MitigationSummary]:
    """Yield a summary for each grouping and constraint, averaged over the audits that share them."""
    trade_offs: dict[tuple[str, ...], list[Sequence[Row]]] = defaultdict(list)
    for document in documents:
        if (mitigation := document["repair"]) and mitigation["trade_off"]:
            trade_offs[mitigation["policy"]["constraint"], *mitigation["by"]].append(mitigation["trade_off"])
    for (constraint, *by), runs in trade_offs.items():
        methods = [row for method in _MITIGATION_METHODS if (row := _summarize_method(method, runs))]
        cloud = [(row["gap"], row["accuracy"]) for row in runs[0] if row["method"] == "random_weights"]
        yield MitigationSummary(task, by, CONSTRAINTS[constraint].measure, methods, cloud)


def _summarize_method(method: str, runs: Sequence[Sequence[Row]]) -> MethodRow | None:
    """Average a method's rows within each run, and then over runs. Return None unless every run has the method."""
    rows_by_run = [[row for row in rows if row["method"] == method] for rows in runs]
    if not all(rows_by_run):
        return None
    accuracies, gaps = (
        [_compute_mean_and_sd([row[name] for row in rows])[0] for rows in rows_by_run] for name in ("accuracy", "gap")
    )
    (accuracy, accuracy_sd), (gap, gap_sd) = _compute_mean_and_sd(accuracies), _compute_mean_and_sd(gaps)
    return {
        "method": method,
        "accuracy": accuracy,
        "accuracy_sd": accuracy_sd,
        "gap": gap,
        "gap_sd": gap_sd,
        "accuracy_by_run": accuracies,
        "gap_by_run": gaps,
    }
