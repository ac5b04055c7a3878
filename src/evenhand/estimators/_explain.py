"""`explain`: the Shapley decomposition of a fitted model's group gaps by feature."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from evenhand._analysis.descriptive_tables import GapRowBuilder
from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.evaluation import (
    Evaluation,
    build_requests,
    evaluate_requests,
    prepare_source,
    resolve_label_thresholds,
)
from evenhand._analysis.groupings import Groupings
from evenhand._analysis.request import Request
from evenhand._analysis.search import compute_row_terms
from evenhand._api.document import build_document, build_meta, collect_diagnostics
from evenhand._api.result_types import Explanation
from evenhand._data.groups import Bins, normalize_group
from evenhand._data.predictions import Predictions, unwrap_predictions
from evenhand._data.scored_rows import ScoredRows
from evenhand._measures.aliases import add_aliases, resolve_alias
from evenhand._measures.base import MeasureSpec
from evenhand._measures.custom import Measure
from evenhand._measures.layout import Layout
from evenhand._measures.models import ENSEMBLE
from evenhand._measures.tasks import TASKS
from evenhand._schema.findings import Finding
from evenhand._schema.options import AuditOptions
from evenhand._schema.tables import LABEL_FEATURE, FeatureRow, GapRow
from evenhand._sources.source import create_source
from evenhand._stats.shapley import GroupSample, ShapleyEstimate, estimate_shapley_values
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray
from evenhand._utils.exceptions import EvenhandWarning, InputError, quote_value, suggest_names
from evenhand.adapters._sklearn import from_sklearn, is_boosted, predict_members
from evenhand.adapters._sklearn_regressors import is_regressor
from evenhand.adapters._sklearn_wrappers import get_innermost_model
from evenhand.estimators._feature_mixing import get_feature_names, mix_rows

# These measures have row terms, but are not themselves a mean over rows.
_NON_MEAN_MEASURES = ("f1", "balanced_accuracy", "root_mean_squared_error")


def explain(
    model: Any,
    X: Any,
    *,
    groups: Any,
    by: str | Sequence[str | Sequence[str]] | None = None,
    measure: str | Measure | None = None,
    labels: Any = None,
    reference: Mapping[str, Any] | None = None,
    threshold: float | str | None = None,
    favourable: Any = None,
    decision_names: Mapping[Any, str] | None = None,
    positive: Any = None,
    weights: Any = None,
    clusters: Any = None,
    bins: Bins | None = None,
    confidence: float = 0.95,
    title: str | None = None,
    random_state: int | None = 0,
) -> Explanation:
    """Decompose each group's gap from the reference group into the features' Shapley values.

    The result describes the model, and is not a causal explanation.

    Args:
        model: A fitted classifier or regressor, or a list of them, each of which is one member.
        X: The rows to explain. The model is called on mixtures of them, with the same columns and dtypes.
        groups: The rows' group columns.
        by: As in `audit`; and so are `reference`, `threshold`, `favourable`, `decision_names`, `bins`, `confidence`
            and `title`.
        measure: The name of a measure that is a mean over rows, or a custom `Measure`. Default: "selection_rate" or,
            for a regressor, "mean_prediction".
        labels: The true labels, if the measure needs them. If it depends on them, they get a contribution too, as the
            feature "(label)".
        positive: As in `Predictions`; and so are `weights` and `clusters`.
        random_state: Seeds the pairing of rows and the order of the features.

    Returns:
        An `Explanation`. For each group, the estimates in `features` sum to the audit's difference.

    Raises:
        InputError: The measure is not a mean over rows or needs a missing input, or the model cannot score the rows.

    Example:
        >>> from evenhand.estimators import explain
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> X, sex = [[0, 5], [1, 5], [1, 6], [1, 6]] * 50, {"sex": list("FFMM") * 50}
        >>> tree = DecisionTreeClassifier().fit(X, [0, 1, 1, 1] * 50)
        >>> explain(tree, X, groups=sex, reference={"sex": "M"}).table("features")["estimate"].round(2).to_list()
        [-0.5, 0.0]
    """
    options = AuditOptions.from_arguments(
        favourable=favourable, decision_names=decision_names, confidence=confidence, title=title
    )
    feature_names, rng = get_feature_names(X), _create_rng(random_state)
    predict: Callable[..., Predictions] = partial(_predict_rows, model, positive=positive)
    if _has_only_decisions(model) and (threshold is not None or measure == "mean_score"):
        raise InputError(
            'threshold and measure="mean_score" need probabilities, but the model has no predict_proba. '
            "Wrap it in CalibratedClassifierCV."
        )
    source = create_source(predict(X, labels=labels, groups=groups, weights=weights, clusters=clusters), None)
    source = prepare_source(source, resolve_label_thresholds(source, threshold), bins)
    if measure is None:
        measure = "mean_prediction" if Layout.from_data(source.first_rows).is_regression else "selection_rate"
    if isinstance(measure, Measure):
        measure_name, request = measure.name, Request(custom_measures=(measure,), measure_names=())
    else:
        measure_name = resolve_alias(str(measure))
        request = Request(custom_measures=(), measure_names=(measure_name,))
    requests = build_requests(source, request, favourable)
    groupings = Groupings.from_options(source.first_rows.rows.groups.columns, by, reference, options)
    (evaluation,) = evaluate_requests(source, requests, groupings)
    spec = _get_explainable_measure(measure_name, evaluation)
    game = _ShapleyGame(predict, X, feature_names, evaluation.head, evaluation.estimates.overall.layout, spec)

    gaps: list[tuple[GroupEstimates, GapRow]] = []
    for estimates in evaluation.estimates.by_grouping:
        comparisons = GapRowBuilder(estimates, spec, ENSEMBLE, estimates.list_target_classes(spec)[0])
        gaps += [(estimates, gap) for gap in comparisons.build_reference_rows("difference", options.alpha, None)]
    if not gaps:
        raise InputError("all rows are in one group, so there is no gap to explain. Check groups and by.")

    test_count = len(gaps) * len(game.players)
    meta: dict[str, Any] = build_meta([evaluation], options)
    meta |= {"measure": measure_name, "family_size": test_count, "draws": 0}
    meta["random_state"] = None if random_state is None else int(random_state)
    feature_rows: list[FeatureRow] = []
    findings = []
    for estimates, gap in gaps:
        contributions = None if gap["estimate"] is None else game.estimate_contributions(estimates, gap, rng)
        rows = _build_feature_rows(gap, game.players, contributions, options.alpha, test_count)
        meta["draws"] += contributions.draw_count if contributions else 0
        feature_rows += rows
        features = [row["feature"] for row in rows if row["sure"]]
        findings.append(Finding("gap_by_feature", None, "", {**gap, "features": features}))
    tables = {"features": feature_rows, "gaps": [gap for _, gap in gaps]}
    return Explanation(
        build_document("explanation", meta, [spec], [], findings, collect_diagnostics([evaluation]), **tables)
    )


def _create_rng(random_state: int | None) -> np.random.Generator:
    if random_state is not None and not (isinstance(random_state, int | np.integer) and random_state >= 0):
        raise InputError(f"random_state must be a non-negative integer or None; got {random_state!r}.")
    return np.random.default_rng(random_state)


def _has_only_decisions(model: Any) -> bool:
    return hasattr(model, "classes_") and not hasattr(model, "predict_proba")


def _predict_rows(model: Any, features: Any, **options: Any) -> Predictions:
    """Score `features`. A boosted classifier is one member, and one without `predict_proba` gives only decisions."""
    if _has_only_decisions(model):
        try:
            decisions = model.predict(features)
        except (ValueError, KeyError) as error:
            raise InputError(f"the model cannot score these features: {error}") from error
        return Predictions(decisions=decisions, classes=list(model.classes_), **options)
    models = model if isinstance(model, list | tuple) else [model]
    if all(map(is_regressor, models)):
        return from_sklearn(model, features, **options)
    # The original rows have groups. For mixed rows, `predict_members` saves a redundant call to `predict`.
    adapter = from_sklearn if "groups" in options else predict_members
    return adapter(models if is_boosted(get_innermost_model(models[0])) else model, features, **options)


def _get_explainable_measure(name: str, evaluation: Evaluation) -> MeasureSpec:
    """Return the measure called `name`, or raise an InputError if it has no Shapley decomposition."""
    overall = evaluation.estimates.overall
    spec = next((measure for measure in overall.plan.measures if measure.name == name), None)
    if spec is None:
        suggestion = suggest_names(name, add_aliases(TASKS[overall.layout.task].measures))
        raise InputError(f"measure={quote_value(name)} is not available for this model. {suggestion}")
    missing_inputs = overall.not_applicable.keys() & set(spec.requirements)
    if spec.row_terms is None or spec.requires_ranks or name in _NON_MEAN_MEASURES:
        reason = "it is not a mean over rows. Choose a rate, a mean error or an uncertainty"
    elif spec.conditions_on_decision:
        reason = "its denominator depends on the decisions. Choose a rate over all rows, or over those of one label"
    elif spec.per_class and overall.layout.class_count > 2:
        reason = "it has a value for each class. Use accuracy, or favourable_rate with favourable="
    elif "members" in missing_inputs:
        reason = "it needs several members. Pass a list of models, or a BootstrapClassifier or BootstrapRegressor"
    elif missing_inputs:
        missing = min(missing_inputs)
        reason = f"it needs {missing}=" if missing in ("labels", "favourable") else str(overall.not_applicable[missing])
    else:
        return spec
    raise InputError(f"{name} cannot be explained: {reason}.")


@dataclass
class _ShapleyGame:
    """The cooperative game whose players are the features, and whose value is the measure on mixed rows."""

    predict: Callable[[Any], Predictions]
    features: Any
    feature_names: list[str]
    data: ScoredRows
    layout: Layout
    measure: MeasureSpec

    @cached_property
    def original_terms(self) -> tuple[FloatArray, FloatArray]:
        """Each original row's terms in the measure's numerator and denominator."""
        return compute_row_terms(self.data, self.layout, self.measure, is_gain=False)

    @cached_property
    def players(self) -> list[str]:
        """The feature names, and the label if the measure may use it and it varies among the included rows."""
        rows = self.data.rows
        _, denominators = self.original_terms
        is_custom = self.measure.name not in TASKS[self.layout.task].measures
        labels = rows.label_codes if rows.targets is None else rows.targets
        if ("labels" in self.measure.requirements or is_custom) and len(np.unique(labels[denominators > 0])) > 1:
            return [*self.feature_names, LABEL_FEATURE]
        return self.feature_names

    def estimate_contributions(
        self, estimates: GroupEstimates, gap: GapRow, rng: np.random.Generator
    ) -> ShapleyEstimate:
        """Estimate each player's Shapley value in `gap`, and verify that they sum to it."""
        group, reference = self._select_group(estimates, gap["group"]), self._select_group(estimates, gap["reference"])
        contributions = estimate_shapley_values(self._evaluate_mixed_rows, group, reference, len(self.players), rng)
        numerators, denominators = self.original_terms
        scale = np.abs(numerators).sum() / denominators.sum()
        if not np.isclose(contributions.estimate.sum(), gap["estimate"] or 0, rtol=1e-6, atol=1e-6 * scale):
            raise InputError(
                f"{self.measure.name} cannot be explained: a row's value changed when it was scored again. The model "
                "must be deterministic, and independent of the row's index and of the other rows in the batch."
            )
        return contributions

    def _evaluate_mixed_rows(self, group_rows: IntArray, reference_rows: IntArray, from_group: BoolArray) -> FloatArray:
        """Compute the measure's value on each mixed row. `from_group` has the shape (n_pairs, n_players)."""
        feature_mask = from_group[:, : len(self.feature_names)]
        with warnings.catch_warnings():
            # These warnings were already emitted for the original rows.
            warnings.simplefilter("ignore", EvenhandWarning)
            scored = unwrap_predictions(self.predict(mix_rows(self.features, group_rows, reference_rows, feature_mask)))
        # If the label is a player, it is the last. Otherwise either row's label gives the same value.
        label_rows = np.where(from_group[:, -1], group_rows, reference_rows)
        rows = replace(self.data.rows.take(label_rows), weights=None)
        mixed = ScoredRows(rows, replace(scored.ensemble, threshold=self.data.ensemble.threshold))
        numerators, denominators = compute_row_terms(mixed, self.layout, self.measure, is_gain=False)
        if not denominators.all():
            raise InputError(f"{self.measure.name} cannot be explained: its denominator depends on the predictions.")
        return numerators

    def _select_group(self, estimates: GroupEstimates, group: Sequence[str | None]) -> GroupSample:
        """Return the rows of `group` that the measure includes, with their normalized weights and clusters."""
        codes, keys = self.data.rows.get_group_codes(estimates.by)
        _, weights = self.original_terms
        rows = np.flatnonzero((codes == keys.index(normalize_group(group))) & (weights > 0))
        clusters = self.data.rows.compute_hashes()[rows].astype(np.int64) if self.layout.clustered else rows
        return GroupSample(rows, weights[rows] / weights[rows].sum(), clusters)


def _build_feature_rows(
    gap: GapRow, names: list[str], contributions: ShapleyEstimate | None, alpha: float, test_count: int
) -> list[FeatureRow]:
    """Build a table row for each feature, in descending order of absolute contribution.

    If the gap has no valid confidence interval, neither do its contributions. Significance is Bonferroni-adjusted for
    `test_count` tests.
    """
    rows: list[FeatureRow] = []
    for index, name in enumerate(names):
        row: FeatureRow = {
            "measure": gap["measure"],
            "by": gap["by"],
            "group": gap["group"],
            "reference": gap["reference"],
            "feature": name,
            "estimate": None if contributions is None else float(contributions.estimate[index]),
            "low": None,
            "high": None,
            "reason": gap["reason"],
            "sure": False,
        }
        if contributions is not None and not gap["reason"]:
            estimate, margin = float(contributions.estimate[index]), float(contributions.compute_margin(alpha)[index])
            row["low"], row["high"] = estimate - margin, estimate + margin
            row["sure"] = bool(abs(estimate) > contributions.compute_margin(alpha / test_count)[index])
        rows.append(row)
    return sorted(rows, key=lambda row: -abs(row["estimate"] or 0))
