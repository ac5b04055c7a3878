"""Checks, the favourable class and custom measures."""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score

import evenhand as eh
from tests.analysis.lookups import get_test
from tests.helpers import (
    generate_arrays,
    generate_predictions,
    get_estimate,
    get_finding,
    get_row,
    make_decisions_from_counts,
)

FILES = Path(__file__).parents[1] / "io/files"


def test_rates_of_one_and_four_percent_exceed_by_their_ratio(run):
    outcome = run("audit", FILES / "one-against-four.csv", "--scores hired --by g --fail-on exceeds --json a.json")
    gap_finding = get_finding(eh.read_audit("a.json"), "decision_gap")
    assert (outcome.code, gap_finding.verdict) == (1, "exceeds")
    assert (gap_finding.evidence["form"], gap_finding.evidence["estimate"]) == ("ratio", pytest.approx(0.25))
    assert [gap_finding.evidence[name] for name in ("value", "reference_value")] == pytest.approx([0.01, 0.04])
    difference_check = "--check selection_rate:difference=0.05"
    assert (
        run(
            "audit", FILES / "one-against-four.csv", "--scores hired --by g --fail-on inconclusive", difference_check
        ).code
        == 0
    )


def test_inconclusive_optional_ratio_does_not_affect_the_finding():
    result = eh.audit(make_decisions_from_counts(A=(400, 1000), B=(400, 1000)), ratio_tolerance=0.99)
    ratio = get_test(result, measure="favourable_rate")
    assert (ratio["verdict"], ratio["required"]) == ("inconclusive", False)
    assert get_finding(result, "decision_gap").verdict == "within"
    assert result.passes()


def test_ratio_of_a_rare_decision_is_required_to_be_between_half_and_double():
    result = eh.audit(make_decisions_from_counts(A=(40, 1000), B=(35, 1000)))
    ratio = get_test(result, measure="selection_rate", form="ratio")
    assert (ratio["group"], ratio["estimate"], ratio["verdict"]) == (["B"], pytest.approx(0.875), "within")
    assert (ratio["class"], ratio["limit_low"], ratio["limit_high"], ratio["required"]) == ("1", 0.5, 2, True)


def test_ratio_of_exactly_four_fifths_is_not_rounded_down():
    result = eh.audit(make_decisions_from_counts(A=(5, 25), B=(4, 25)), reference={"g": "A"})
    assert result.impact["impact_ratio"].to_list() == [1, 0.8]
    assert get_row(result.gaps, "favourable_rate", "B", form="ratio")["estimate"] == 0.8


def test_checks_replace_the_default_tests_and_name_the_worse_off_group():
    inputs = make_decisions_from_counts(A=(600, 1000), B=(900, 1000))
    (gap_finding,) = eh.audit(inputs, checks=[eh.Check("favourable_rate", ratio=0.8)]).findings
    assert (gap_finding.code, gap_finding.verdict, gap_finding.evidence["worse_off"]) == ("check", "exceeds", ["A"])
    (gap_finding,) = eh.audit(inputs, checks="four-fifths", favourable=0).findings
    assert (gap_finding.evidence["worse_off"], gap_finding.evidence["estimate"]) == (["B"], pytest.approx(0.25))


@pytest.mark.parametrize(
    ("reference", "favourable", "verdict"),
    [("A", 1, "within"), ("B", 1, "exceeds"), ("A", 0, "exceeds"), ("B", 0, "within")],
)
@pytest.mark.parametrize("check", ["selection_rate:difference=0.1", "four-fifths"])
def test_against_reference_limits_only_the_worse_side(check, reference, favourable, verdict):
    inputs = make_decisions_from_counts(A=(300, 1000), B=(700, 1000))
    result = eh.audit(inputs, checks=[check], against="reference", reference={"g": reference}, favourable=favourable)
    assert get_finding(result, "check").verdict == verdict


def test_higher_group_is_worse_off_if_lower_is_better():
    inputs = make_decisions_from_counts(A=(600, 1000), B=(900, 1000), labels=np.ones(2000))
    gap_finding = get_finding(eh.audit(inputs, checks=[eh.Check("false_negative_rate", difference=0.03)]), "check")
    assert gap_finding.evidence["worse_off"] == ["A"]
    assert [gap_finding.evidence[name] for name in ("value", "reference_value")] == pytest.approx([0.4, 0.1])


def test_checks_test_the_decisions_of_a_policy():
    policy = eh.mitigate(
        generate_predictions(20_000), by="g", constraint="demographic_parity", tolerance=0, confidence=None
    )
    check, new = ["selection_rate:difference=0.04"], generate_predictions(20_000, seed=1)
    assert [
        eh.audit(new, checks=check, policy=applied_policy).passes(fail_on="exceeds")
        for applied_policy in (None, policy)
    ] == [
        False,
        True,
    ]


def test_check_with_too_few_rows_fails_the_strict_gate():
    inputs = make_decisions_from_counts(A=(3000, 6000), B=(3000, 6000), labels=np.arange(12_000) % 3000 == 0)
    result = eh.audit(inputs, checks=["four-fifths", "true_positive_rate:difference=0.1"])
    assert [f.verdict for f in result.findings if f.code == "check"] == ["inconclusive", "within"]
    assert get_test(result, measure="true_positive_rate")["reason_code"] == "too_few_rows"
    assert not result.passes(fail_on="inconclusive")


@pytest.mark.parametrize(
    ("options", "check", "message"),
    [
        ({"labels": None}, "accuracy:ratio=0.8", "no labels.*selection_rate, favourable_rate"),
        ({"members": 1}, "epistemic:ratio=0.8", "only one member"),
        ({"classes": 3}, "four-fifths", "favourable class"),
        ({}, "calibration_error:ratio=0.8", "descriptive"),
        ({}, "calibration_gap:ratio=0.8", "only by its difference"),
        ({}, "acuracy:ratio=0.8", 'Did you mean "accuracy"'),
        ({}, "accuracy:ratio=80", "below 1"),
        ({}, "accuracy:difference=5", "never fail"),
        ({}, "accuracy", "MEASURE:ratio"),
    ],
)
def test_inapplicable_check_is_rejected(options, check, message):
    with pytest.raises(eh.InputError, match=message):
        eh.audit(generate_predictions(**options), checks=[check])


@pytest.mark.parametrize("weighted", [False, True])
def test_measures_match_scikit_learn(weighted):
    scores, labels, group = generate_arrays(1500)
    scores, weights = scores.round(1), np.random.default_rng(0).lognormal(size=1500) if weighted else np.ones(1500)
    inputs = eh.Predictions(scores[:1], labels=labels, groups={"g": group}, weights=weights if weighted else None)
    result, means = eh.audit(inputs, favourable=0, reference={"g": "B"}), []
    for name in "AB":
        y, score, w = labels[group == name], scores[0, group == name], weights[group == name]
        means.append(np.average(score, weights=w))
        assert [
            get_estimate(result, m, name) for m in ("f1", "average_precision", "mean_score", "favourable_rate")
        ] == pytest.approx(
            [
                f1_score(y, score > 0.5, sample_weight=w),
                average_precision_score(y, score, sample_weight=w),
                means[-1],
                np.average(score <= 0.5, weights=w),
            ]
        )
    standardised = get_row(result.gaps, "mean_score", "A", form="standardised_difference")["estimate"]
    assert standardised == pytest.approx((means[0] - means[1]) / np.sqrt(np.cov(scores[0], aweights=weights, ddof=0)))


@pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
def test_custom_conditional_rate_equals_the_built_in_one():
    missed = eh.Measure(
        "missed", lambda score, decision, label: np.where(label == 1, 5 * ~decision, np.nan), better="lower"
    )
    policy = eh.mitigate(
        generate_predictions(seed=1), by="g", constraint="equalized_odds", tolerance=0, confidence=None
    )
    result = eh.audit(generate_predictions(2000), policy=policy, checks=[eh.Check(missed, ratio=0.8)])
    for model in ("ensemble", "policy"):
        custom, built_in = (
            get_row(result.groups, name, "A", model=model) for name in ("missed", "false_negative_rate")
        )
        assert [custom[n] for n in ("estimate", "low", "high")] == pytest.approx(
            [5 * built_in[n] for n in ("estimate", "low", "high")]
        )
    assert get_finding(result, "check").evidence["measure"] == "missed"


def test_custom_measure_counts_unlabelled_rows_only_if_it_ignores_the_label():
    inputs = eh.Predictions([0.2, 0.4, 0.9], labels=[1, 0, None], groups={"g": ["A"] * 3})
    custom_measures = [
        eh.Measure("margin", lambda score, *_: score - 0.6),
        eh.Measure("error", lambda score, _, label: score - label),
    ]
    result = eh.audit(inputs, measures=custom_measures)
    assert [get_estimate(result, name, "A") for name in ("margin", "error")] == pytest.approx([-0.1, -0.2])


def test_invalid_custom_measures_are_rejected(tmp_path):
    with pytest.raises(eh.InputError, match="one finite number"):
        eh.audit(generate_predictions(), measures=[eh.Measure("whole", lambda score, *_: score.mean())])
    with pytest.raises(eh.InputError, match="no built-in"):
        eh.Measure("accuracy", max)
    generate_predictions().write_parquet(tmp_path / "p.parquet")
    with ProcessPoolExecutor(1) as pool, pytest.raises(eh.InputError, match="with def"):
        eh.audit(
            eh.scan_predictions(tmp_path / "p.parquet"), measures=[eh.Measure("s", lambda s, *_: s)], executor=pool
        )


def test_ten_clusters_are_enough_for_a_verdict():
    groups = np.arange(4000) // 40
    inputs = eh.Predictions(
        np.arange(4000) % 2, labels=np.arange(4000) % 4 < 2, groups={"g": groups}, clusters=np.arange(4000) // 4
    )
    rates = eh.audit(inputs).groups.filter(measure="true_positive_rate")
    assert rates["reason"].is_null().all()
