"""`summarize_benefits` against NumPy and SciPy on the raw scores."""

import re

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import evenhand as eh
from tests.helpers import generate_predictions

pytestmark = pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")

MEASURES = ["accuracy", "selection_rate", "true_positive_rate", "average_odds"]


def generate_runs(seed=0, runs=5, groups="AB", rows=900):
    """Generate (scores, labels, groups). Later groups have a higher base rate and more diverse members."""
    rng = np.random.default_rng(seed)
    codes = np.arange(rows) % len(groups)
    signal = rng.normal(codes - 0.8, 1.5)
    scores = expit(signal + rng.normal(0, 0.3 + 2 * codes, (runs, 4, rows)))
    return scores, (rng.random(rows) < expit(signal)).astype(int), np.array(list(groups))[codes]


def build_predictions(scores, labels, groups):
    return eh.Predictions(scores, dims="run,member,row", labels=labels, groups={"g": groups})


def compute_measures(scores, labels, groups, first="B", second="A"):
    """Return accuracy, SPD, EOD and AOD on a new first axis, over the last axis of `scores`."""
    decisions = scores > 0.5
    spd, eod, fpr_gap = (
        decisions[..., mask & (groups == first)].mean(axis=-1) - decisions[..., mask & (groups == second)].mean(axis=-1)
        for mask in (labels >= 0, labels == 1, labels == 0)
    )
    return np.array([(decisions == labels).mean(axis=-1), spd, eod, (abs(eod) + abs(fpr_gap)) / 2])


def compute_deltas(scores, labels, groups, size=None, **pair):
    """Return the deltas of the ensemble of the first `size` members, of shape (measure, run)."""
    ensemble = compute_measures(scores[:, :size].mean(axis=1), labels, groups, **pair)
    return ensemble - compute_measures(scores, labels, groups, **pair).mean(axis=-1)


def get_curves(summary, chart_name):
    """Return the plotted curves of a chart, by label."""
    sections = summary._build_report().build_sections()
    charts = [chart for section in sections for block in section.blocks for chart in getattr(block, "charts", [])]
    return {curve.label: curve for curve in next(chart for chart in charts if chart.name == chart_name).plot.curves}


@pytest.fixture(scope="module")
def arrays():
    return generate_runs()


@pytest.fixture(scope="module")
def audit(arrays):
    return eh.audit(build_predictions(*arrays))


@pytest.mark.parametrize("reference", ["A", "B"])
def test_table_equals_scipy_for_either_reference(arrays, reference):
    result = eh.audit(build_predictions(*arrays), reference={"g": reference})
    table, deltas = eh.summarize_benefits({"task": result}).table, compute_deltas(*arrays)
    p_values, normality_p_values = stats.ttest_1samp(deltas, 0, axis=1).pvalue, stats.shapiro(deltas, axis=1).pvalue
    assert table["measure"].to_list() == MEASURES
    assert table.select("group", "reference").rows() == [(None, None), *[(["B"], ["A"])] * 3]
    assert table["delta"].to_list() == pytest.approx(deltas.mean(axis=1))
    assert table["run_sd"].to_list() == pytest.approx(deltas.std(axis=1, ddof=1))
    assert table["p_value"].to_list() == pytest.approx(p_values)
    assert table["normality_p_value"].to_list() == pytest.approx(normality_p_values)
    assert table["significant"].to_list() == ((p_values < 0.05) & (normality_p_values >= 0.05)).tolist()
    assert table["members"].to_list() == pytest.approx(compute_measures(*arrays).mean(axis=(1, 2)))
    assert ((table["low"] < table["delta"]) & (table["delta"] < table["high"])).all()
    spd = get_curves(eh.summarize_benefits({"task": result}), "size/task/g")["ΔSPD"]
    by_size = np.array([compute_deltas(*arrays, size)[1] for size in (1, 2, 3, 4)])
    assert spd.y == pytest.approx(by_size.mean(axis=1))
    assert spd.highs == pytest.approx(by_size.mean(axis=1) + by_size.std(axis=1, ddof=1))


def test_non_normal_deltas_are_not_significant(arrays):
    scores, labels, groups = arrays
    repeated = scores[[0, 0, 0, 0, 1]]
    summary = eh.summarize_benefits({"task": eh.audit(build_predictions(repeated, labels, groups))})
    row = summary.table.row(0, named=True)
    assert (row["p_value"] < 0.05, row["normality_p_value"] < 0.05, row["significant"]) == (True, True, False)
    assert r"\mathbf" not in summary.to_latex()
    assert r"^{\dagger}" in summary.to_latex()


@pytest.mark.parametrize(("run_indices", "has_p_value"), [([0], False), ([0, 0, 0], False), ([0, 1], True)])
def test_significance_is_null_without_three_distinct_runs(arrays, run_indices, has_p_value):
    scores, labels, groups = arrays
    summary = eh.summarize_benefits({"task": eh.audit(build_predictions(scores[run_indices], labels, groups))})
    table = summary.table
    assert table["delta"].to_list() == pytest.approx(compute_deltas(scores[run_indices], labels, groups).mean(axis=1))
    assert table["p_value"].is_not_null().to_list() == [has_p_value] * 4
    assert table["significant"].to_list() == [None] * 4
    assert "Bold" not in summary.to_latex()


def test_each_of_three_groups_is_paired_with_the_reference():
    arrays = generate_runs(groups="ABC", runs=3)
    table = eh.summarize_benefits({"task": eh.audit(build_predictions(*arrays), reference={"g": "B"})}).table
    assert table.select("group", "reference").rows()[1:] == [(["B"], ["A"])] * 3 + [(["C"], ["B"])] * 3
    expected = [*compute_deltas(*arrays), *compute_deltas(*arrays, first="C", second="B")[1:]]
    assert table["delta"].to_list() == pytest.approx(np.mean(expected, axis=1))


def test_auroc_replaces_accuracy(arrays, audit):
    scores, labels, _ = arrays
    gains = [
        roc_auc_score(labels, run.mean(axis=0)) - roc_auc_score(labels, member) for run in scores for member in run
    ]
    row = eh.summarize_benefits({"task": audit}, performance="auroc").table.row(0, named=True)
    assert (row["measure"], row["delta"]) == ("auroc", pytest.approx(np.mean(gains)))


def test_diversity_calibration_and_thresholds_match_numpy(arrays, audit):
    scores, labels, groups = arrays
    summaries = eh.summarize_benefits({"task": audit})._summarize()
    (grouping,) = summaries.groupings
    likelihoods = np.where(labels, scores, 1 - scores)
    diversity = np.log(likelihoods.mean(axis=1)) - np.log(likelihoods).mean(axis=1)
    assert len(grouping.diversity) == 4
    for row in grouping.diversity:
        in_group, has_label = groups == row["group"][0], labels == int(row["label"])
        expected = diversity[:, in_group & has_label].mean(), has_label[in_group].mean(), (in_group & has_label).mean()
        assert (row["estimate"], row["base_rate"], row["joint_frequency"]) == pytest.approx(expected, rel=1e-4)
    errors = [abs(np.bincount((run * 10).astype(int), run - labels)).sum() / len(labels) for run in scores.mean(axis=1)]
    assert summaries.calibration["task"][1]["calibration_error"] == pytest.approx(np.mean(errors))
    assert [(row["model"], row["count"]) for row in grouping.thresholds] == [("members", 20), ("ensemble", 5)] * 2


def test_stored_audit_gives_the_same_summary(audit, tmp_path):
    audit.write_json(tmp_path / "audit.json")
    original, stored = (
        eh.summarize_benefits({"task": item}) for item in (audit, eh.read_audit(tmp_path / "audit.json"))
    )
    assert stored._summarize() == original._summarize()
    with pytest.raises(eh.InputError):
        stored.write_html(tmp_path / "audit.json")


def test_mitigation_matches_separately_fitted_policies(arrays, audit):
    test, validation = build_predictions(*arrays), build_predictions(*generate_runs(seed=1))
    _, labels, groups = arrays

    def fit_policy(run, tolerance, **options):
        return eh.mitigate(
            validation, by="g", constraint="demographic_parity", tolerance=tolerance, for_run=run, **options
        )

    policy_audits = [eh.audit(test, policy=fit_policy(run, 0.15), validation=validation) for run in (0, 1)]
    summary = eh.summarize_benefits({"task": [audit, *policy_audits]})
    curves = get_curves(summary, "mitigation/task/g/selection_rate")
    for label, tolerance in {"Post-processed to members' gap": "members", "Post-processed to 0.05": 0.05}.items():
        selected = np.array([fit_policy(run, tolerance, confidence=None).chances(test) for run in (0, 1)])
        gaps = abs(selected[:, groups == "A"].mean(axis=1) - selected[:, groups == "B"].mean(axis=1))
        assert (*curves[label].x, *curves[label].y) == pytest.approx((gaps.mean(), 1 - abs(selected - labels).mean()))
    assert {"Random weights", "Best weights", "Fairness weights"} < curves.keys()
    figures = summary.figures()
    kinds = ["size", "diversity", "delta_against_diversity", "calibration", "threshold", "mitigation"]
    assert [name.partition("/")[0] for name in figures] == kinds
    assert {figure.get_figwidth() for figure in figures.values()} == {3.25}
    other_tolerance = eh.audit(test, policy=fit_policy(1, 0.2), validation=validation)
    with pytest.raises(eh.InputError, match="tolerance"):
        eh.summarize_benefits({"task": [policy_audits[0], other_tolerance]})


def test_names_stay_text_and_small_groups_are_suppressed(arrays, tmp_path):
    scores, labels, groups = arrays
    groups = np.where(groups == "A", "<b>50%_&", "$x^2$").astype(object)
    groups[:4] = "tiny"
    summary = eh.summarize_benefits({r"[\input{a}] --": eh.audit(build_predictions(scores[:3], labels, groups))})
    latex = summary.to_latex()
    assert r"{[}\textbackslash{}input\{a\}{]} -{}- & g & \$x\textasciicircum{}2\$ $-$ \textless{}b" in latex
    rows = [re.split(r"(?<!\\)&", line) for line in latex.splitlines() if line.endswith(r"\\")]
    assert [len(row) for row in rows] == [7] * 3
    assert [cell.strip(" \\") for cell in next(row for row in rows if "tiny" in row[2])[4:]] == ["--"] * 3
    assert summary.table["delta"].tail(3).is_not_null().any()
    summary.write_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert ("<b>50%" in page, "&lt;b&gt;50%_&amp;" in page) == (False, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": 3}, "3 classes"),
        ({"labels": None}, "no labels"),
        ({"members": 1}, "one member"),
        ({"groups": "A"}, "two groups"),
    ],
)
def test_unsuitable_audit_raises(options, message):
    with pytest.raises(eh.InputError, match=message):
        eh.summarize_benefits({"task": eh.audit(generate_predictions(100, **options))})


def test_malformed_argument_raises(audit):
    for audits in (audit, {}, {"task": "audit.json"}, {"task": []}, {"task": [audit, audit]}):
        with pytest.raises(eh.InputError, match="audits"):
            eh.summarize_benefits(audits)
