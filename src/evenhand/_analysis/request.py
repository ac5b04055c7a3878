"""`Request`: the statistics that an analysis needs, from which an accumulation plan is built."""

from dataclasses import dataclass

from evenhand._analysis.curves import CURVE_STATISTICS
from evenhand._data.scored_rows import ScoredRows
from evenhand._data.scores import get_effective_threshold
from evenhand._measures import custom
from evenhand._measures.accumulator import Plan
from evenhand._measures.base import DECISION_CHANGED, MeasureSpec, Statistic
from evenhand._measures.classification import SELECTION_RATE
from evenhand._measures.counterfactual import PAIR_MEASURES
from evenhand._measures.curve_statistics import CLIPPED_SCORES, RANDOMIZED_WEIGHT, define_decile_statistics
from evenhand._measures.deferral import REFERRED, DeferralRule
from evenhand._measures.layout import Layout
from evenhand._measures.models import ENSEMBLE, FixedThresholdRule, Model, get_default_models, get_neighbour_model_names
from evenhand._measures.response import SQUARED_WEIGHTS, define_prediction_bins
from evenhand._measures.tasks import TASKS
from evenhand._mitigation.fingerprint import Fingerprint
from evenhand._mitigation.policy import Policy


@dataclass(frozen=True)
class Request:
    """What an analysis needs to accumulate. It is sent to workers, so it holds only values and each builds its plan."""

    policy: Policy | None = None
    favourable: int | None = None
    custom_measures: tuple[custom.Measure, ...] = ()
    # The ascending thresholds of the `cutoffs` table.
    deciles: tuple[float, ...] = ()
    # For regression, the edges of the bins of predictions that replace decisions in the missing-data bounds.
    quintiles: tuple[float, ...] = ()
    referral: DeferralRule | None = None
    # The names of the only built-in measures to accumulate. None means all of them, and the curves too.
    measure_names: tuple[str, ...] | None = None
    # Whether individual members are measured although the measures are restricted.
    include_members: bool = False

    def build_policy_model(self, data: ScoredRows) -> Model | None:
        return None if self.policy is None else Model("policy", self.policy._build_rule(data))

    def has_curves(self, layout: Layout) -> bool:
        return TASKS[layout.task].has_curves and self.measure_names is None

    def build_plan(self, data: ScoredRows) -> Plan:
        """Build the plan of the models, measures and statistics to accumulate for rows like `data`."""
        layout = Layout.from_data(data, self.favourable)
        models = get_default_models(layout) if self.measure_names is None or self.include_members else [ENSEMBLE]
        extra_statistics: list[tuple[Statistic, Model]] = []
        auxiliary_models: list[Model] = []
        if self.has_curves(layout):
            extra_statistics += [(statistic, ENSEMBLE) for statistic in (*CURVE_STATISTICS, CLIPPED_SCORES)]
        is_classification = layout.task == "classification"
        if is_classification:
            # Every analysis runs the diagnostics on the decisions, which need these statistics.
            extra_statistics += [(statistic, ENSEMBLE) for statistic in SELECTION_RATE.statistics]
        if policy := self.build_policy_model(data):
            models.append(policy)
            if not policy.has_set_rule:
                extra_statistics.append((RANDOMIZED_WEIGHT, policy))
        if is_classification and layout.has_labels:
            extra_statistics += [
                (SQUARED_WEIGHTS, model) for model in models if model.averaged and not model.has_set_rule
            ]
        if layout.is_regression:
            extra_statistics.append((define_prediction_bins(self.quintiles), ENSEMBLE))
        if self.deciles:
            thresholds = [get_effective_threshold(decile, layout.tie_margin) for decile in self.deciles]
            extra_statistics += [(statistic, ENSEMBLE) for statistic in define_decile_statistics(thresholds)]
        if data.rows.baseline_decisions is not None:
            extra_statistics.append((DECISION_CHANGED, ENSEMBLE))
        if fitted_threshold := data.ensemble.fitted_threshold:
            neighbours = zip(
                get_neighbour_model_names(ENSEMBLE.name), fitted_threshold.neighbour_thresholds, strict=True
            )
            auxiliary_models += [
                Model(name, FixedThresholdRule(get_effective_threshold(threshold, layout.tie_margin)))
                for name, threshold in neighbours
            ]
            # The sampling error of a fitted threshold needs these statistics, whichever measures are requested.
            extra_statistics += [
                (statistic, model) for model in [ENSEMBLE, *auxiliary_models] for statistic in SELECTION_RATE.statistics
            ]
        for model in self.referral.build_models() if self.referral else ():
            auxiliary_models.append(model)
            extra_statistics += [(statistic, model) for statistic in REFERRED.statistics]
        measures = self._select_measures(layout, has_sets=policy is not None and policy.has_set_rule)
        return Plan(layout, models, measures, extra_statistics, auxiliary_models, checks_ranking=is_classification)

    def _select_measures(self, layout: Layout, *, has_sets: bool) -> list[MeasureSpec]:
        measures = [
            measure for measure in TASKS[layout.task].measures.values() if has_sets or not measure.requires_sets
        ]
        if layout.paired_by:
            measures += PAIR_MEASURES
        if self.measure_names is not None:
            with_dependencies: list[MeasureSpec | None] = []
            for measure in measures:
                if measure.name in self.measure_names:
                    with_dependencies += [*measure.base_measures, measure, measure.benefit_skew_proxy]
            measures = list(dict.fromkeys(filter(None, with_dependencies)))
        return [*measures, *map(custom.build_measure_spec, self.custom_measures)]

    def compute_fingerprint(self, data: ScoredRows) -> Fingerprint:
        """Return the fingerprint of `data` for comparison with the policy's fitting rows; empty without a policy."""
        return Fingerprint() if self.policy is None else Fingerprint(self.policy._record.fit.sketch).add(data)
