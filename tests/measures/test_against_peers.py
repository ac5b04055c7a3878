"""Estimates agree with fairlearn, scikit-learn, SciPy and direct calculation."""

from functools import partial

import fairlearn.metrics as fairlearn_metrics
import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import evenhand as eh
from evenhand._measures import ranking_statistics
from tests.helpers import find_rows, generate_arrays, generate_predictions, get_estimate, get_row

DECISION_METRICS = {
    "selection_rate": fairlearn_metrics.selection_rate,
    "true_positive_rate": fairlearn_metrics.true_positive_rate,
    "false_positive_rate": fairlearn_metrics.false_positive_rate,
    "false_negative_rate": fairlearn_metrics.false_negative_rate,
    "accuracy": metrics.accuracy_score,
    "balanced_accuracy": metrics.balanced_accuracy_score,
    "precision": metrics.precision_score,
    "negative_predictive_value": partial(metrics.precision_score, pos_label=0),
}
SCORE_METRICS = {"auroc": metrics.roc_auc_score, "brier": metrics.brier_score_loss, "log_loss": metrics.log_loss}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("seed", [0, 1])
def test_binary_measures_match_fairlearn_and_sklearn(seed, weighted):
    scores, labels, group = generate_arrays(600, seed=seed, groups="ABC")
    scores = np.clip(np.round(scores * 16), 1, 15) / 16
    weights = np.random.default_rng(seed).uniform(0.2, 3, 600) if weighted else np.ones(600)
    result = eh.audit(eh.Predictions(scores, labels=labels, groups={"g": group}, weights=weights if weighted else None))
    groups, gaps, benefits = result.groups.to_dicts(), result.gaps.to_dicts(), result.benefits.to_dicts()
    for name, metric in (DECISION_METRICS | SCORE_METRICS).items():
        for group_name in "ABC":
            rows = group == group_name
            ensemble, *members = (
                metric(
                    labels[rows],
                    (model_scores[rows] > 0.5) * 1 if name in DECISION_METRICS else model_scores[rows],
                    sample_weight=weights[rows],
                )
                for model_scores in (scores.mean(axis=0), *scores)
            )
            assert get_row(groups, name, group_name)["estimate"] == pytest.approx(ensemble)
            assert get_row(groups, name, group_name, model="members")["estimate"] == pytest.approx(np.mean(members))
            if name != "log_loss":
                assert get_row(benefits, name, group_name, reference=None)["estimate"] == pytest.approx(
                    ensemble - np.mean(members)
                )
    arguments = {
        "y_true": labels,
        "y_pred": scores.mean(axis=0) > 0.5,
        "sensitive_features": group,
        "sample_weight": weights,
    }
    for measure, form, expected in [
        ("selection_rate", "largest_difference", fairlearn_metrics.demographic_parity_difference(**arguments)),
        ("selection_rate", "smallest_ratio", fairlearn_metrics.demographic_parity_ratio(**arguments)),
        ("equalized_odds", "largest_difference", fairlearn_metrics.equalized_odds_difference(**arguments)),
    ]:
        assert find_rows(gaps, measure, form=form)[0]["estimate"] == pytest.approx(expected)


def test_average_odds_benefit_matches_fairlearn():
    scores, labels, group = generate_arrays(600)
    ensemble, *members = (
        fairlearn_metrics.equalized_odds_difference(labels, model_scores > 0.5, sensitive_features=group, agg="mean")
        for model_scores in (scores.mean(axis=0), *scores)
    )
    (actual,) = find_rows(eh.audit(generate_predictions(600)).benefits, "average_odds")
    assert actual["estimate"] == pytest.approx(ensemble - np.mean(members))
    assert actual["widened"] == (ensemble > np.mean(members))
    assert actual["widened_by_share"] == pytest.approx(ensemble / np.mean(members) - 1)


def test_multiclass_measures_match_sklearn_one_vs_rest():
    scores, labels, group = generate_arrays(600, classes=3)
    result = eh.audit(generate_predictions(600, classes=3))
    members, group_labels = scores[:, group == "A"], labels[group == "A"]
    mean = members.mean(axis=0)
    decisions = mean.argmax(axis=1)
    for name, expected in {
        "accuracy": metrics.accuracy_score(group_labels, decisions),
        "balanced_accuracy": metrics.balanced_accuracy_score(group_labels, decisions),
        "log_loss": metrics.log_loss(group_labels, mean),
        "brier": sum(metrics.brier_score_loss(group_labels == k, mean[:, k]) for k in range(3)),
        "epistemic": members.var(axis=0).sum(axis=1).mean(),
        "aleatoric": 1 - (members**2).sum(axis=2).mean(),
        "predictive_entropy": stats.entropy(mean, axis=1).mean(),
    }.items():
        assert get_estimate(result, name, "A", class_=None) == pytest.approx(expected)
    for k in range(3):
        assert get_estimate(result, "auroc", "A", class_=str(k)) == pytest.approx(
            metrics.roc_auc_score(group_labels == k, mean[:, k])
        )
        assert get_estimate(result, "precision", "A", class_=str(k)) == pytest.approx(
            metrics.precision_score(group_labels == k, decisions == k)
        )
    assert {gap["class"] for gap in find_rows(result.gaps, "equalized_odds")} == {"0", "1", "2"}


def test_binned_member_auroc_is_within_error_bound(monkeypatch):
    monkeypatch.setattr(ranking_statistics, "_MAX_SCORES_FOR_EXACT_AUROC", 0)
    scores, labels, _ = generate_arrays(3000)
    actual = get_row(eh.audit(generate_predictions(3000)).groups, "auroc", [], model="members")
    exact = np.mean([metrics.roc_auc_score(labels, member) for member in scores])
    assert 0 < abs(actual["estimate"] - exact) <= actual["error_bound"] < 1e-3


@pytest.mark.parametrize("by", [["g", "h"], ["g", "h", ("g", "h")]])
def test_binned_auroc_intervals_match_exact_intervals(monkeypatch, by):
    data = generate_predictions(3000, groups={"g": np.arange(3000) % 3, "h": np.arange(3000) % 2})
    exact = eh.audit(data, by=by).groups.filter(measure="auroc").select("estimate", "low", "high").to_numpy()
    monkeypatch.setattr(ranking_statistics, "_MAX_SCORES_FOR_EXACT_AUROC", 0)
    monkeypatch.setattr("evenhand._utils.arrays._CHUNK_ROWS", 700)
    binned = eh.audit(data, by=by).groups.filter(measure="auroc").select("estimate", "low", "high").to_numpy()
    assert binned == pytest.approx(exact, abs=2e-4)


def test_benefit_over_runs_matches_one_sample_t_test():
    scores, labels, group = generate_arrays(500, members=15)
    runs = scores.reshape(5, 3, -1)
    result = eh.audit(
        eh.Predictions(runs, dims=("run", "member", "row"), labels=labels, groups={"g": group}), reference={"g": "B"}
    )
    benefits = (runs.mean(axis=1) > 0.5) - (runs > 0.5).mean(axis=1)
    deltas = benefits[:, group == "A"].mean(axis=1) - benefits[:, group == "B"].mean(axis=1)
    actual = get_row(result.benefits, "selection_rate", "A", reference=["B"])
    assert actual["estimate"] == pytest.approx(deltas.mean())
    assert actual["p_value"] == pytest.approx(stats.ttest_1samp(deltas, 0).pvalue)
    assert actual["normality_p_value"] == pytest.approx(stats.shapiro(deltas).pvalue)
    assert actual["high"] - actual["estimate"] > 1.96 * stats.sem(deltas)


def test_curves_match_direct_calculation():
    scores, labels, group = generate_arrays(4000)
    curves, rows = eh.audit(generate_predictions(4000)).curves.to_dicts(), group == "A"
    mean = scores.mean(axis=0)

    def get_curve(kind, measure):
        return get_row(curves, measure, "A", curve=kind, reference=None)["y"]

    assert get_curve("size", "accuracy") == pytest.approx(
        [((scores[:j].mean(axis=0) > 0.5) == labels)[rows].mean() for j in (1, 2, 3, 4)]
    )
    assert get_curve("size", "epistemic") == pytest.approx(
        [None, *(2 * scores[:j, rows].var(axis=0, ddof=1).mean() for j in (2, 3, 4))]
    )
    assert get_curve("threshold", "accuracy") == pytest.approx(
        [((mean > t / 100) == labels)[rows].mean() for t in range(101)]
    )
    is_deferred = np.abs(mean - 0.5) <= np.quantile(np.abs(mean - 0.5), 0.2)
    assert get_curve("referral", "share_referred")[4] == pytest.approx(is_deferred[rows].mean(), abs=0.002)
    assert get_curve("referral", "error_on_rest")[4] == pytest.approx(
        ((mean > 0.5) != labels)[rows & ~is_deferred].mean(), abs=0.002
    )
    assert get_curve("quantiles", "epistemic")[2] == pytest.approx(np.median(2 * scores.var(axis=0)[rows]), rel=0.02)


@pytest.mark.parametrize("member_kind", ["independent", "posterior_draw"])
def test_uncertainty_ratio_adds_member_jackknife_variance(member_kind):
    scores, _, group = generate_arrays(20_000, members=5)
    # One member is an outlier in group A only, so it dominates the ratio.
    scores[0, group == "A"] **= 3
    result = eh.audit(eh.Predictions(scores, groups={"g": group}, member_kind=member_kind), reference={"g": "B"})
    gap = get_row(result.gaps, "epistemic", "A", form="ratio")
    leave_one_out_variances = [np.delete(scores, member, axis=0).var(axis=0) for member in range(5)]
    log_ratios = np.log(
        [variance[group == "A"].mean() / variance[group == "B"].mean() for variance in leave_one_out_variances]
    )
    expected_half_width = stats.t.ppf(0.975, 4) * np.sqrt(4 * log_ratios.var())
    assert np.log(gap["high"] / gap["estimate"]) == pytest.approx(expected_half_width, rel=0.35)


def test_specificity_and_calibration_gap_match_direct_calculation():
    scores, labels, group = generate_arrays(2000)
    result, mean = eh.audit(eh.Predictions(scores, labels=labels, groups={"g": group})), scores.mean(axis=0)
    gaps = [(mean - labels)[group == name].mean() for name in "AB"]
    for name, gap in zip("AB", gaps, strict=True):
        in_group = group == name
        assert get_estimate(result, "specificity", name) == pytest.approx(
            metrics.recall_score(labels[in_group], mean[in_group] > 0.5, pos_label=0)
        )
        actual = get_row(result.groups, "calibration_gap", name)
        assert actual["estimate"] == pytest.approx(gap)
        assert actual["high"] - gap == pytest.approx(1.96 * stats.sem((mean - labels)[in_group]), rel=0.15)
    differences = result.gaps.filter(measure="calibration_gap")
    assert differences["form"].to_list() == ["difference", "largest_difference"]
    assert differences["estimate"][1] == pytest.approx(abs(gaps[0] - gaps[1]))
