"""Audits that once gave a false pass, a false accusation or the wrong group, and fair controls that must pass."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.tree import DecisionTreeClassifier

import evenhand as eh
from tests.analysis.lookups import get_gates, get_test, select_tests
from tests.helpers import generate_predictions, get_finding, get_row, make_decisions_from_counts


def make_binary(rate, row_count):
    """Return 0/1 values whose mean is exactly `rate`."""
    return (np.arange(row_count) < round(rate * row_count)).astype(int)


def test_rare_acceptance_exceeds_when_the_decision_column_is_rejection():
    result = eh.audit(make_decisions_from_counts(F=(4950, 5000), M=(4775, 5000)))
    test = get_test(result, verdict="exceeds")
    assert (test["measure"], test["form"], test["class"], test["required"]) == ("selection_rate", "ratio", "0", True)
    assert (test["group"], test["value"], test["reference_value"]) == (["F"], pytest.approx(0.01), pytest.approx(0.045))
    assert get_finding(result, "decision_gap").evidence["worse_off"] is None
    assert get_gates(result) == (False, False)


def test_one_stratum_exceeds_although_the_standardised_ratio_is_within():
    cells = [
        pl.DataFrame({"d": make_binary(rate, round(row_count * fraction)), "product": product, "race": race})
        for product, row_count, black_rate in [("mortgage", 4000, 0.78), ("auto", 3000, 0.78), ("card", 1000, 0.4)]
        for race, fraction, rate in [("White", 0.8, 0.8), ("Black", 0.2, black_rate)]
    ]
    inputs = eh.read_predictions(pl.concat(cells), decisions="d", groups=["race", "product"])
    result = eh.audit(inputs, by="race", within="product", checks="four-fifths")
    assert get_test(result, stratum=None)["verdict"] == "within"
    test = get_test(result, verdict="exceeds")
    assert (test["stratum"], test["group"], test["estimate"]) == (["card"], ["Black"], pytest.approx(0.5))
    assert get_finding(result, "check").evidence["worse_off"] == ["Black"]
    assert get_gates(result) == (False, False)


def test_against_reference_needs_a_named_reference(run):
    decisions = np.r_[make_binary(0.1, 600), make_binary(0.7, 200)]
    pl.DataFrame({"d": decisions, "g": np.repeat(["A", "B"], [600, 200])}).write_csv("rows.csv")
    command = "audit rows.csv --decisions d --by g --against reference --check four-fifths --fail-on inconclusive"
    assert run(command).code == 2
    assert run(command, "--reference g=B").code == 1


@pytest.mark.parametrize("negative_count", [0, 1, 400])
@pytest.mark.parametrize(("factor", "passes"), [(1.3, False), (1, True)])
def test_surcharge_fails_by_the_ratio_of_mean_predictions(factor, passes, negative_count):
    """The costs are so dispersed that 30% of their mean is under 0.2 standard deviations."""
    costs = np.random.default_rng(0).lognormal(6, 1.2, 20_000)
    costs[:negative_count] = -20
    inputs = eh.Predictions(np.r_[costs, factor * costs], scale="value", groups={"g": np.repeat(["A", "B"], 20_000)})
    result = eh.audit(inputs, favourable="low")
    test = get_test(result, form="ratio")
    assert (test["estimate"], test["required"]) == (pytest.approx(factor), True)
    assert passes or test["group"] == ["B"]
    assert get_test(result, form="standardised_difference")["verdict"] == "within"
    assert result.passes() == passes


def make_classifications(row_count=30_000):
    """Return groups, labels, fair decisions with a TPR of 75%, and decisions whose TPR is 65% for B."""
    rng = np.random.default_rng(0)
    groups, labels = rng.choice(["A", "B"], row_count, p=[0.65, 0.35]), 1 * (rng.random(row_count) < 0.4)
    fair = 1 * (rng.random(row_count) < np.where(labels, 0.75, 0.15))
    return groups, labels, fair, np.where((groups == "B") & (labels == 1) & (rng.random(row_count) < 0.133), 0, fair)


def mask_values(values, mask):
    return np.where(mask, None, values).tolist()


@pytest.mark.parametrize("reason_code", ["missing_labels", "missing_groups"])
def test_missing_false_negatives_make_the_tpr_gap_inconclusive(reason_code):
    groups, labels, _, biased = make_classifications()
    complete = eh.audit(eh.Predictions(decisions=biased, labels=labels, groups={"g": groups}))
    true_gap = get_test(complete, measure="true_positive_rate")
    assert (true_gap["verdict"], true_gap["group"]) == ("exceeds", ["B"])
    is_missing = (groups == "B") & (labels > biased) & (np.random.default_rng(1).random(len(groups)) < 0.38)
    if reason_code == "missing_labels":
        labels = mask_values(labels, is_missing)
    else:
        groups = mask_values(groups, is_missing)
    result = eh.audit(eh.Predictions(decisions=biased, labels=labels, groups={"g": groups}), unknown="exclude")
    test = get_test(result, measure="true_positive_rate")
    assert (test["verdict"], test["reason_code"]) == ("inconclusive", reason_code)
    assert abs(test["estimate"]) < 0.02
    assert (test["low"] if test["group"] == ["B"] else -test["high"]) < true_gap["estimate"]
    assert get_gates(result) == (True, False)


@pytest.mark.parametrize("unknown", ["keep", "exclude"])
def test_uniformly_missing_labels_and_groups_pass(unknown):
    """Every 33rd group and every 20th label of each cell is missing, so the unknown group is a fair sample too."""
    groups, labels, fair, _ = make_classifications(60_000)
    ranks = np.lexsort((groups, labels, fair)).argsort()
    groups, labels = mask_values(groups, ranks % 33 == 0), mask_values(labels, ranks % 20 == 0)
    result = eh.audit(eh.Predictions(decisions=fair, labels=labels, groups={"g": groups}), unknown=unknown)
    assert result.tests["reason_code"].is_null().all()
    assert get_gates(result) == (True, True)


def test_monitoring_passes_while_the_latest_labels_are_not_yet_due():
    groups, labels, fair, _ = make_classifications(60_000)
    months = np.arange(len(groups)) % 12 + 1
    inputs = eh.Predictions(decisions=fair, labels=mask_values(labels, months >= 11), groups={"g": groups, "m": months})
    assert get_gates(eh.monitor(inputs, by="g", over="m")) == (True, True)


def test_precision_is_inconclusive_when_newly_selected_rows_have_no_labels():
    """Only scores of 0.8 have labels. With the others, precision is 85% for A and 55% for B."""
    scores = np.tile(np.repeat([0.8, 0.6, 0.2], [600, 600, 800]), 2)
    labels = np.tile(np.r_[make_binary(0.9, 600), np.full(1400, np.nan)], 2)
    inputs = eh.Predictions(scores, labels=labels, groups={"g": np.repeat(["A", "B"], 2000)})
    result = eh.audit(inputs, checks="precision:difference=0.05")
    test = get_test(result)
    assert (test["verdict"], test["reason_code"], test["estimate"]) == ("inconclusive", "missing_labels", 0)
    assert test["low"] < -0.3 < 0.3 < test["high"]
    assert not result.passes()


def test_error_rates_are_withheld_when_declined_loans_have_no_labels():
    rng = np.random.default_rng(0)
    groups = np.repeat(["A", "B"], 3000)
    risks = expit(rng.normal(-2.3 + 0.6 * (groups == "B"), 1.3))
    labels = np.where(risks > 0.2, np.nan, rng.random(6000) < risks)
    result = eh.audit(eh.Predictions(risks, labels=labels, groups={"g": groups}, threshold=0.2), favourable=0)
    for measure in ("true_positive_rate", "false_positive_rate"):
        assert [get_row(result.groups, measure, group)["estimate"] for group in ("A", "B", [])] == [None] * 3
        tests = select_tests(result, measure=measure)
        assert {(test["verdict"], test["reason_code"]) for test in tests} == {
            ("not_assessable", "labels_missing_by_decision")
        }
    assert get_test(result, measure="selection_rate", form="difference")["verdict"] == "exceeds"


def test_means_of_one_cluster_per_group_are_not_assessable():
    speakers = np.repeat([0, 1, 2], 600)
    error_rates = np.random.default_rng(0).normal(0.8 + 0.08 * speakers, 0.2)
    result = eh.audit(eh.Predictions(error_rates, scale="value", groups={"accent": speakers}, clusters=speakers))
    assert set(result.tests.select("verdict", "reason_code").rows()) == {("not_assessable", "too_few_clusters")}
    assert get_gates(result) == (False, False)


def test_one_large_cluster_leaves_the_interval_near_a_cluster_bootstrap():
    rng = np.random.default_rng(0)
    patients = np.r_[np.repeat(np.arange(2000), 4), np.zeros(66, int)]
    decisions = np.r_[rng.random(8000) < 0.055, np.ones(66)].astype(int)
    inputs = eh.Predictions(decisions=decisions, groups={"g": np.where(patients < 1000, "A", "B")}, clusters=patients)
    gap = get_row(eh.audit(inputs, reference={"g": "B"}).gaps, "selection_rate", "A", form="difference")
    resamples = rng.integers(1000, size=(1000, 2, 1000)) + np.array([[0], [1000]])
    rates = np.bincount(patients, decisions)[resamples].sum(axis=-1) / np.bincount(patients)[resamples].sum(axis=-1)
    low, high = np.quantile(rates[:, 0] - rates[:, 1], [0.025, 0.975])
    assert gap["low"] < gap["estimate"] < gap["high"]
    assert 0.8 < (gap["high"] - gap["low"]) / (high - low) < 2


def test_policy_constraint_is_not_assessable_without_labels():
    policy = eh.mitigate(generate_predictions(4000), by="g", constraint="equal_opportunity", tolerance=0.1)
    result = eh.audit(generate_predictions(8000, seed=1, labels=None), policy=policy, tolerance=0.3)
    tests = select_tests(result, check="equal_opportunity")
    assert {(test["verdict"], test["reason_code"], test["required"]) for test in tests} == {
        ("not_assessable", "no_labels", True)
    }
    assert get_finding(result, "policy_gap").verdict != "within"
    assert not result.passes()


def test_group_with_fewer_favourable_decisions_is_worse_off_despite_its_higher_accuracy(data):
    table = pl.read_csv(data / "adult/adult.data", has_header=False, infer_schema=False).drop_nulls()
    columns = table.select(pl.all().str.strip_chars()).to_numpy()
    features, sex, labels = (
        columns[:, [0, 2, 4, 10, 11, 12]].astype(float),
        columns[:, 9],
        1 * (columns[:, 14] == ">50K"),
    )
    scores = DecisionTreeClassifier(max_depth=6, random_state=0).fit(features, labels).predict_proba(features)[:, 1]
    result = eh.audit(eh.Predictions(scores, labels=labels, groups={"sex": sex}), favourable=1)
    assert get_test(result, measure="accuracy")["group"] == ["Male"]
    evidence = get_finding(result, "decision_gap").evidence
    assert (evidence["worse_off"], evidence["measure"]) == (["Female"], "favourable_rate")
    assert evidence["value"] == pytest.approx((scores > 0.5)[sex == "Female"].mean())


def test_failing_check_with_asymmetric_limits_is_printed_and_drawn(tmp_path):
    result = eh.audit(
        make_decisions_from_counts(A=(600, 1000), B=(300, 900)), checks=[eh.Check("selection_rate", ratio=(0.8, 1.2))]
    )
    test = get_test(result)
    assert (test["group"], test["verdict"], test["limit_low"], test["limit_high"]) == (["B"], "exceeds", 0.8, 1.2)
    assert "0.56" in repr(result)
    result.write_html(tmp_path / "audit.html")
    assert "0.56" in (tmp_path / "audit.html").read_text(encoding="utf-8")


def test_precision_of_a_group_that_is_never_selected_is_not_blamed_on_labels():
    inputs = make_decisions_from_counts(A=(500, 1000), B=(0, 1000), labels=np.arange(2000) % 4 > 0)
    result = eh.audit(inputs, checks="precision:difference=0.05")
    test = get_test(result, group="B")
    assert (test["verdict"], test["reason_code"], test["n"]) == ("not_assessable", "no_rows", 0)
    assert not {"unlabelled_rows", "labels_missing_by_decision"} & {finding.code for finding in result.findings}
    assert "missing labels" not in " ".join(repr(result).split())
    assert get_gates(result) == (False, False)


def test_signed_predictions_have_no_ratio():
    values = np.random.default_rng(0).normal(np.repeat([0.02, 0.06], 5000))
    result = eh.audit(eh.Predictions(values, scale="value", groups={"g": np.repeat(["A", "B"], 5000)}))
    assert (result.tests["form"].to_list(), result.passes()) == (["standardised_difference"], True)
