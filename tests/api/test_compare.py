"""`compare`: the growth of gaps between models, its verdicts and its gates."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import evenhand as eh
from tests.helpers import generate_arrays, get_finding, make_decisions_from_rates

SCORES, LABELS, GROUP = generate_arrays(8000)
SHARED = {"labels": LABELS, "groups": {"g": GROUP}, "ids": np.arange(8000)}
OLD, WIDER = eh.Predictions(SCORES, **SHARED), eh.Predictions(SCORES ** np.where(GROUP == "A", 1.4, 1), **SHARED)


def get_decisions(predictions):
    return 1.0 * (predictions.scores[0].mean(axis=0) > 0.5)


def compute_tpr_gap(predictions):
    rates = [get_decisions(predictions)[(LABELS == 1) & (name == GROUP)].mean() for name in "AB"]
    return rates[0] - rates[1]


def get_gates(result):
    return result.passes(fail_on="worse"), result.passes(fail_on="inconclusive")


def test_wider_gap_is_worse_and_the_reverse_is_better():
    result = eh.compare({"old": OLD, "new": WIDER}, reference={"g": "B"})
    (row,) = result.differences.filter(measure="true_positive_rate").to_dicts()
    before, after = compute_tpr_gap(OLD), compute_tpr_gap(WIDER)
    assert [row[name] for name in ("before", "after", "estimate")] == pytest.approx([before, after, after - before])
    (test,) = result.tests.filter(kind="growth", measure="true_positive_rate").to_dicts()
    assert (test["group"], test["estimate"]) == (["A"], pytest.approx(abs(after) - abs(before)))
    assert (row["verdict"], test["verdict"], get_gates(result)) == ("worse", "exceeds", (False, False))
    with pytest.raises(AssertionError):
        result.assert_passes(fail_on="worse")

    swapped = eh.compare({"new": WIDER, "old": OLD})
    assert swapped.differences.filter(measure="true_positive_rate")["verdict"].to_list() == ["better"]
    assert get_finding(swapped, "less_discriminatory_alternative").evidence["models"] == ["old"]


def test_interval_is_that_of_the_paired_differences():
    changes = get_decisions(WIDER) - get_decisions(OLD)
    variance = sum(changes[name == GROUP].var() / (name == GROUP).sum() for name in "AB")
    (row,) = eh.compare({"old": OLD, "new": WIDER}).differences.filter(measure="selection_rate").to_dicts()
    assert row["high"] - row["estimate"] == pytest.approx(1.96 * variance**0.5, rel=0.12)


def test_gap_that_only_changes_sign_is_not_better():
    scores = np.where(np.arange(8000) % 10 < np.where(np.arange(8000) < 4000, 3, 6), 0.9, 0.1)
    old, new = (eh.Predictions(values, groups={"g": np.arange(8000) // 4000}) for values in (scores, scores[::-1]))
    assert get_finding(eh.compare({"old": old, "new": new}, margin=0.06), "gap_change").verdict == "no_worse"


def test_rows_are_matched_by_id_and_other_rows_raise():
    order = np.random.default_rng(0).permutation(8000)
    shuffled = eh.Predictions(WIDER.scores[0][:, order], ids=order)
    expected = eh.compare({"old": OLD, "new": WIDER}, checks="four-fifths").differences
    assert eh.compare({"old": OLD, "new": shuffled}, checks="four-fifths").differences.equals(expected)
    with pytest.raises(eh.InputError, match="7,990"):
        eh.compare({"old": OLD, "new": eh.Predictions(SCORES, ids=np.arange(8000) + 10)})
    with pytest.raises(eh.InputError, match=r"\bids?\b"):
        eh.compare({"old": OLD, "new": eh.Predictions(SCORES[:, order], labels=LABELS[order])})


def test_least_disparate_alternative_is_listed_first():
    truth = make_decisions_from_rates(0.5, 0.5)
    rates = {"old": (0.7, 0.3), "narrower": (0.6, 0.4), "narrowest": (0.52, 0.48)}
    models = {
        name: eh.Predictions(make_decisions_from_rates(*pair).scores[0], labels=truth.scores[0, 0], groups=truth.groups)
        for name, pair in rates.items()
    }
    alternatives = get_finding(eh.compare(models), "less_discriminatory_alternative")
    assert alternatives.evidence["models"] == ["narrowest", "narrower"]


def test_gaps_within_strata_equal_those_of_an_audit():
    """The new model selects more in one branch, where most of A are, and treats the groups alike in each."""
    rng = np.random.default_rng(0)
    branch, draws = rng.random(8000) < np.where(GROUP == "A", 0.8, 0.2), rng.random(8000)
    old, new = (
        eh.Predictions(1.0 * (draws < 0.3 + rise * branch), groups={"g": GROUP, "b": branch}) for rise in (0, 0.4)
    )
    assert get_finding(eh.compare({"old": old, "new": new}, by="g"), "gap_change").verdict == "worse"
    result = eh.compare({"old": old, "new": new}, within="b", margin=0.06)
    assert get_finding(result, "gap_change").verdict == "no_worse"
    adjusted = eh.audit(new, within="b").adjusted.filter(pl.col("stratum").is_null(), measure="selection_rate")
    after = result.differences.filter(measure="selection_rate")["after"].item()
    assert after == pytest.approx(adjusted.filter(form="difference")["estimate"].item())


def test_baseline_is_the_first_matching_column(run):
    scores = {"score_old": SCORES[0], "score_new": SCORES[0] ** np.where(GROUP == "A", 3, 1)}
    pl.DataFrame({"g": GROUP, "y": LABELS} | scores).write_csv("rows.csv")
    assert run("compare rows.csv --model score_* --label y --by g --json out.json --fail-on worse").code == 1
    result = eh.read_audit("out.json")
    assert result.meta["models"] == ["score_old", "score_new"]
    assert get_finding(result, "gap_change").verdict == "worse"


def test_challenger_with_no_positive_decisions_in_a_group_is_inconclusive():
    group = np.resize(["A", "B", "C"], 8000)
    scores = {"old": SCORES[0], "new": SCORES[0] * (group != "C")}
    models = {name: eh.Predictions(values, labels=LABELS, groups={"g": group}) for name, values in scores.items()}
    result = eh.compare(models, by="g", checks="precision:difference=0.05", margin=0.2)
    change = get_finding(result, "gap_change")
    assert (change.verdict, change.evidence["left_out"]) == ("inconclusive", [["C"]])
    assert result.unassessed.select("group", "measure", "model").rows() == [(["C"], "precision", "new")]
    assert get_gates(result) == (True, False)


def test_unlabelled_challenger_with_another_positive_class_raises():
    groups = {"g": GROUP}
    old = eh.Predictions(SCORES[0], labels=np.array(["no", "yes"])[LABELS], positive="yes", groups=groups)
    same, other = (eh.Predictions(SCORES[0], positive=name, groups=groups) for name in ("yes", "no"))
    assert get_finding(eh.compare({"old": old, "new": same}), "gap_change").verdict == "no_worse"
    with pytest.raises(eh.InputError, match="positive"):
        eh.compare({"old": old, "new": other})


def test_unlabelled_challenger_with_another_class_order_raises():
    (scores,), labels, group = generate_arrays(members=1, classes=3)
    shared = {"dims": ("row", "class"), "groups": {"g": group}}
    old = eh.Predictions(scores, labels=np.array(list("xyz"))[labels], classes=list("xyz"), **shared)
    new = eh.Predictions(scores[:, ::-1], classes=list("zyx"), **shared)
    with pytest.raises(eh.InputError, match="classes"):
        eh.compare({"old": old, "new": new}, by="g")


def test_change_from_a_ratio_of_zero_has_no_interval():
    models = {"old": make_decisions_from_rates(0.4, 0), "new": make_decisions_from_rates(0.4, 0.3)}
    result = eh.compare(models, by="g", checks="four-fifths", reference={"g": "A"})
    assert result.differences.select("before", "after", "low", "high").rows() == [(0, pytest.approx(0.75), None, None)]
    assert result.tests.filter(kind="growth")["verdict"].to_list() == ["within"]


def test_performance_is_not_assessable_when_every_label_is_missing():
    groups = {"g": list("AABB") * 5_000}
    predictions = eh.Predictions(decisions=[0, 1, 1, 0] * 5_000, labels=[None] * 20_000, groups=groups)
    result = eh.compare({"old": predictions, "new": predictions}, checks="four-fifths", margin=0.05)
    assert result.tests.filter(kind="loss").select("measure", "reason_code").rows() == [("accuracy", "no_labels")]
    assert get_gates(result) == (True, False)


def test_doubled_gap_is_worse_although_the_scores_spread_more():
    is_b, noise = np.arange(3_000) >= 1_500, np.random.default_rng(0).normal(size=(2, 1_500))
    noise = (noise - noise.mean(axis=1, keepdims=True)) / noise.std(axis=1, keepdims=True)
    # Each model's noise is the same in both groups.
    scores = {"tight": 0.05 * is_b + 0.08 * np.tile(noise[0], 2), "loose": 0.1 * is_b + 0.4 * np.tile(noise[1], 2)}
    models = {name: eh.Predictions(0.2 + values, scale="value", groups={"g": is_b}) for name, values in scores.items()}
    change = get_finding(eh.compare(models), "gap_change")
    assert (change.verdict, change.evidence["after"]) == ("worse", pytest.approx(2 * change.evidence["before"]))


def test_ratio_that_falls_below_four_fifths_is_worse():
    sex, rank = np.repeat(["M", "F"], 10_000), np.tile(np.arange(10_000), 2)
    models = {
        name: eh.Predictions(decisions=rank < np.where(sex == "M", 1_000, count), groups={"sex": sex})
        for name, count in (("champion", 830), ("challenger", 760))
    }
    result = eh.compare(models, favourable=1)
    change = get_finding(result, "gap_change")
    assert (change.verdict, change.evidence["worse_off"], get_gates(result)) == ("worse", ["F"], (False, False))
    assert [change.evidence["before"], change.evidence["after"]] == pytest.approx([0.83, 0.76])


def test_challenger_that_exceeds_a_limit_is_worse_within_the_margin():
    models = {"old": make_decisions_from_rates(0.5, 0.5), "new": make_decisions_from_rates(0.5, 0.35)}
    result = eh.compare(models, checks="selection_rate:difference=0.05", margin=0.3)
    assert result.tests.select("kind", "verdict", "required").rows() == [
        ("growth", "within", True),
        ("gap", "exceeds", False),
    ]
    assert (get_finding(result, "gap_change").verdict, get_gates(result)) == ("worse", (False, False))


def test_random_score_loses_auroc_on_the_labelled_rows():
    """Only the loans that the baseline approves have an outcome."""
    rng = np.random.default_rng(0)
    log_odds = rng.normal(-2.3 + 0.7 * (GROUP == "A"), 1.3)
    risk, is_bad = expit(log_odds), rng.random(8000) < expit(log_odds)
    scores, is_labelled = {"risk": risk, "coin": rng.permutation(risk)}, risk <= 0.2
    shared = {"labels": np.where(is_labelled, is_bad, np.nan), "groups": {"g": GROUP}}
    models = {name: eh.Predictions(values, **shared) for name, values in scores.items()}
    result = eh.compare(models, threshold=0.2, favourable=0, checks="four-fifths")
    codes, evidence = [finding.code for finding in result.findings], get_finding(result, "lost_skill").evidence
    assert codes.index("lost_skill") < codes.index("gap_change")
    expected = [roc_auc_score(is_bad[is_labelled], values[is_labelled]) for values in scores.values()]
    assert (evidence["measure"], [evidence["before"], evidence["after"]]) == ("auroc", pytest.approx(expected))
    assert not result.passes(fail_on="inconclusive")
