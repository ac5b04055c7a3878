"""Selective prediction: the rule that defers the least certain rows to a human, and the deferral rate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evenhand._measures.base import GroupSums, MeasureEstimate, MeasureSpec
from evenhand._measures.models import DEFERRAL_MODEL_NAME, Decisions, Model, ModelOutput, get_neighbour_model_names
from evenhand._measures.outputs import Outputs
from evenhand._measures.rates import RETAINED_ROW_COUNTS, RETAINED_WEIGHT, estimate_proportion
from evenhand._utils.arrays import FloatArray


def compute_certainty(outputs: Outputs, criterion: str, *, probabilities: bool) -> FloatArray:
    """Compute each row's certainty. The rows with the lowest values are deferred first.

    The values are rounded to float32, so that rows which differ only by rounding error are tied.

    Args:
        outputs: The members' outputs.
        criterion: "margin", "epistemic" or "predictive".
        probabilities: Whether the scores are probabilities. If not, the margin is measured on the scores' scale.
    """
    if criterion == "margin":
        values = outputs.margin if probabilities else np.abs(outputs.ensemble.scores[0] - outputs.threshold)
    elif criterion == "epistemic":
        values = -outputs.epistemic
    else:
        values = -outputs.predictive
    return values.astype(np.float32).astype(np.float64)


@dataclass(frozen=True)
class DeferralRule:
    """A rule that keeps the model's decision where certainty exceeds a threshold, and defers the other rows."""

    # The criterion of `compute_certainty`.
    criterion: str
    threshold: float
    # The probability of deferring a row that is exactly at the threshold, so that ties favour no group.
    tie_probability: float = 1.0
    # A lower and a higher threshold, between which the rates' slopes are estimated by finite differences.
    neighbour_thresholds: tuple[float, ...] = ()

    def build_models(self) -> list[Model]:
        """Return the model that applies this rule, followed by its variants at the two neighbouring thresholds."""
        neighbours = [
            Model(name, DeferralRule(self.criterion, threshold))
            for name, threshold in zip(
                get_neighbour_model_names(DEFERRAL_MODEL_NAME), self.neighbour_thresholds, strict=True
            )
        ]
        return [Model(DEFERRAL_MODEL_NAME, self), *neighbours]

    def apply(self, output: ModelOutput) -> Sequence[Decisions]:
        certainties = compute_certainty(output.members, self.criterion, probabilities=output.layout.has_probabilities)
        retention_probability = np.where(
            certainties == self.threshold, 1 - self.tie_probability, certainties > self.threshold
        )
        return [Decisions(output.outputs.decisions, retention_probability)]


def _estimate_deferral_rate(measure: MeasureSpec, sums: GroupSums, model: Model, _: int | None) -> MeasureEstimate:
    total_weight = sums.weight.sum(axis=1)[:, None, None]
    retained_weight = sums.get_sums(RETAINED_WEIGHT, model).sum(axis=2)[:, :, None]
    deferred_weight = np.maximum(total_weight - retained_weight, 0)
    return estimate_proportion(measure, sums, deferred_weight, total_weight, sums.row_counts.sum(axis=1))


REFERRED = MeasureSpec(
    name="referred",
    label="deferral rate",
    description="The proportion of rows deferred to a human",
    unit="share",
    better=None,
    statistics=(RETAINED_WEIGHT, RETAINED_ROW_COUNTS),
    estimator=_estimate_deferral_rate,
    requirements=(),
    denominator_name="rows",
    uses_decisions_only=True,
)
