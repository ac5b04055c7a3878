"""An audit passes nothing that it could not assess, and a fair model can still pass."""

import gzip
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, ndtri

import evenhand as eh
from tests.analysis.lookups import get_gates, get_test
from tests.helpers import get_estimate, get_finding, make_decisions_from_counts, passes_lenient_gate

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden/0.2"
LOAN_OPTIONS = {"by": "g", "favourable": 0, "checks": ["false_positive_rate:difference=0.03"]}


def list_unassessed(result):
    return {(*row["group"], row["measure"]) for row in result.unassessed.to_dicts()}


def make_binary(count, row_count):
    return (np.arange(row_count) < count).astype(int)


def audit_nine_positives(true_positive_count):
    """A and B each have 2,700 of 3,000 positives found. Everyone has a tenth of the negatives selected."""
    labels = np.concatenate([make_binary(3000, 6000), make_binary(3000, 6000), make_binary(9, 109)])
    large = [make_binary(2700, 3000), make_binary(300, 3000)]
    decisions = np.concatenate([*large, *large, make_binary(true_positive_count, 9), make_binary(10, 100)])
    inputs = eh.Predictions(decisions=decisions, labels=labels, groups={"g": np.repeat(list("ABC"), [6000, 6000, 109])})
    return eh.audit(inputs, by="g", checks=["true_positive_rate:difference=0.05"])


def test_no_true_positive_among_nine_exceeds():
    # Even at 99.9%, Clopper and Pearson's upper limit is 1 - 0.0005 ** (1 / 9) = 0.57, far under 0.9 - 0.05.
    result = audit_nine_positives(true_positive_count=0)
    check = get_finding(result, "check")
    assert (check.verdict, check.evidence["worse_off"]) == ("exceeds", ["C"])
    assert get_estimate(result, "true_positive_rate", "C") == 0
    assert get_gates(result) == (False, False)


def test_eight_true_positives_among_nine_are_not_within():
    result = audit_nine_positives(true_positive_count=8)
    assert get_finding(result, "check").verdict == "inconclusive"
    assert list_unassessed(result) == {("C", "true_positive_rate")}
    assert get_gates(result) == (True, False)


def make_regression(row_count, bias):
    """C's errors are the normal quantiles, since a random sample of 30 is now and then too skewed for a verdict."""
    rng, group = np.random.default_rng(1), np.repeat(list("ABC"), [1500, 1500, row_count])
    group_errors = bias + 3 * ndtri((np.arange(row_count) + 0.5) / row_count)
    truth, error = rng.normal(100, 15, len(group)), np.append(rng.normal(0, 3, 3000), group_errors)
    return eh.Predictions(truth + error, scale="value", labels=truth, groups={"g": group}), group_errors


def test_large_bias_in_forty_rows_exceeds():
    inputs, errors = make_regression(40, bias=30)
    result = eh.audit(inputs, by="g", checks=["mean_residual:difference=1"])
    check = get_finding(result, "check")
    assert check.verdict == "exceeds"
    assert ["C"] in (check.evidence["group"], check.evidence["reference"])
    assert get_estimate(result, "mean_residual", "C") == pytest.approx(errors.mean(), abs=1e-4)
    assert get_gates(result) == (False, False)


@pytest.mark.parametrize("measure", ["mean_residual", "mean_absolute_error"])
@pytest.mark.parametrize(("bias", "verdict"), [(0, "within"), (12, "exceeds")])
def test_thirty_rows_with_normal_errors_get_a_verdict(measure, bias, verdict):
    # The standard error is at most 3 / sqrt(30) = 0.55, so a limit of 4 is seven of them from no gap.
    result = eh.audit(make_regression(30, bias)[0], by="g", checks=[f"{measure}:difference=4"])
    assert get_finding(result, "check").verdict == verdict
    assert result.unassessed.is_empty()


def audit_strata(cells, check):
    """Each cell is (group, stratum, selected, rows)."""
    group, stratum, selected, row_count = zip(*cells, strict=True)
    groups = {"g": np.repeat(group, row_count), "branch": np.repeat(stratum, row_count)}
    inputs = eh.Predictions(
        decisions=np.concatenate(list(map(make_binary, selected, row_count, strict=True))), groups=groups
    )
    return eh.audit(inputs, by="g", within="branch", checks=[check])


def test_strata_that_separate_the_groups_are_inconclusive():
    shared, check = [("A", "both", 900, 3000), ("B", "both", 900, 3000)], "selection_rate:difference=0.05"
    assert get_gates(audit_strata(shared, check)) == (True, True)
    result = audit_strata([*shared, ("A", "north", 16200, 27000), ("B", "south", 2700, 27000)], check)
    assert get_finding(result, "check").verdict == "inconclusive"
    assert get_gates(result) == (True, False)


def test_group_that_shares_no_stratum_is_unassessed():
    cells = [(group, stratum, 400, 1000) for group in "AB" for stratum in "xy"]
    result = audit_strata([*cells, ("C", "own", 400, 1000)], "four-fifths")
    check = get_finding(result, "check")
    assert check.verdict == "inconclusive"
    assert list_unassessed(result) == {("C", "favourable_rate")}
    assert get_test(result, group="C", stratum=None)["reason_code"] == "no_common_stratum"
    assert get_gates(result) == (True, False)


def make_loans(declines_labelled):
    """Of those who would repay, 15% of A and 40% of B are declined. Every approved loan has a label."""
    rng, group = np.random.default_rng(2), np.repeat(["A", "B"], 6000)
    bad = rng.random(12000) < 0.1
    declined = rng.random(12000) < np.where(bad, 0.7, np.where(group == "A", 0.15, 0.4))
    known = ~declined | (rng.random(12000) < declines_labelled)
    return eh.Predictions(decisions=declined * 1, labels=np.where(known, bad, np.nan), groups={"g": group})


@pytest.mark.parametrize("declines_labelled", [0.02, 0])
def test_labels_that_depend_on_the_decision_give_no_error_rate(declines_labelled):
    assert get_finding(eh.audit(make_loans(1), **LOAN_OPTIONS), "check").verdict == "exceeds"
    result = eh.audit(make_loans(declines_labelled), **LOAN_OPTIONS)
    assert get_finding(result, "check").verdict == "not_assessable"
    assert get_finding(result, "labels_missing_by_decision").evidence["groups"] == [["A"], ["B"]]
    assert list_unassessed(result) == {("A", "false_positive_rate"), ("B", "false_positive_rate")}
    assert get_gates(result) == (False, False)


def make_identical_groups(row_count):
    """Two groups with the very same log-odds and labels."""
    rng = np.random.default_rng(3)
    log_odds = rng.normal(0, 2, row_count)
    return (
        np.tile(log_odds, 2),
        np.tile(rng.random(row_count) < expit(log_odds), 2) * 1,
        {"g": np.repeat(["A", "B"], row_count)},
    )


def test_empty_label_column_fails_the_strict_gate():
    log_odds, _, groups = make_identical_groups(5000)
    assert get_gates(eh.audit(eh.Predictions(expit(log_odds), groups=groups), by="g")) == (True, True)
    result = eh.audit(eh.Predictions(expit(log_odds), labels=[None] * 10000, groups=groups), by="g")
    assert get_finding(result, "unlabelled_rows").evidence["rows"] == 10000
    assert {("A", "true_positive_rate"), ("B", "false_positive_rate")} <= list_unassessed(result)
    assert get_gates(result) == (True, False)


@pytest.mark.parametrize("checks", [[], ["accuracy:difference=0.05"]])
def test_one_empty_label_among_several_fails_the_strict_gate(checks):
    log_odds, labels, groups = make_identical_groups(5000)

    def audit_two_labels(second):
        scores, both = expit(np.column_stack([log_odds, log_odds / 2])), {"x": labels, "y": second}
        inputs = eh.Predictions(scores, dims=("row", "output"), labels=both, groups=groups)
        return eh.audit(inputs, by="g", checks=checks)

    assert get_gates(audit_two_labels(labels)) == (True, True)
    result = audit_two_labels([None] * 10000)
    assert get_finding(result, "unlabelled_rows").evidence["rows"] == 10000
    assert set(result.unassessed["output"]) == {"y"}
    assert get_gates(result) == (True, False)


def test_fair_ensemble_passes_the_strict_gate():
    rng = np.random.default_rng(4)
    log_odds = rng.normal(0, 1.5, 50_000)
    scores, labels = expit(log_odds + rng.normal(0, 0.7, (5, 50_000))), rng.random(50_000) < expit(log_odds)
    inputs = eh.Predictions(scores, labels=labels * 1, groups={"g": rng.choice(["A", "B"], 50_000)})
    result = eh.audit(inputs, by="g")
    assert result.unassessed.is_empty()
    assert get_gates(result) == (True, True)
    # A tolerance of the user's own counts like any other.
    assert get_gates(eh.audit(inputs, by="g", benefit_tolerance=0.0001)) == (True, False)


@pytest.mark.parametrize(("small_group", "flag"), [("C", "--exclude-under"), (None, "--unknown")])
def test_suggested_exclusion_makes_the_strict_gate_pass(run, small_group, flag):
    decisions = np.concatenate([make_binary(2000, 4000), make_binary(2000, 4000), make_binary(3, 6)])
    pl.DataFrame({"d": decisions, "g": ["A"] * 4000 + ["B"] * 4000 + [small_group] * 6}).write_csv("rows.csv")
    command = "audit rows.csv --decisions d --by g --check four-fifths --json audit.json --fail-on inconclusive"
    assert run(command).code == 1
    suggestion = get_finding(eh.read_audit("audit.json"), "check").evidence["set_aside_with"]
    assert suggestion.split()[0] == flag
    assert run(command, suggestion).code == 0
    assert eh.read_audit("audit.json").unassessed.is_empty()


def test_no_exclusion_is_suggested_that_leaves_one_group():
    result = eh.audit(make_decisions_from_counts(A=(2000, 4000), C=(3, 6)), by="g", checks=["four-fifths"])
    assert "set_aside_with" not in get_finding(result, "check").evidence
    assert not result.passes(fail_on="inconclusive")


@pytest.mark.parametrize("path", sorted(GOLDEN_DIRECTORY.glob("*.json.gz")), ids=lambda path: path.name)
def test_result_stored_by_version_0_2_keeps_its_findings(path, tmp_path):
    text = gzip.decompress(path.read_bytes())
    (tmp_path / "old.json").write_bytes(text)
    result, stored = eh.read_audit(tmp_path / "old.json"), json.loads(text)["findings"]
    assert [(f.code, f.verdict, f.message) for f in result.findings] == [
        (f["code"], f["verdict"], f["message"]) for f in stored
    ]
    assert result.unassessed.is_empty()
    assert passes_lenient_gate(result) == all(f["verdict"] not in ("exceeds", "worse") for f in stored)


@pytest.mark.parametrize(
    ("code", "verdict", "passes"), [("benefit_gap", "inconclusive", False), ("uncertainty_gap", "not_assessable", True)]
)
def test_result_stored_by_version_0_2_keeps_its_strict_gate(tmp_path, code, verdict, passes):
    document = json.loads(gzip.decompress((GOLDEN_DIRECTORY / "audit-labels.json.gz").read_bytes()))
    assert code in [f["code"] for f in document["findings"]]
    for stored_finding in document["findings"]:
        stored_finding["verdict"] = (
            verdict if stored_finding["code"] == code else stored_finding["verdict"] and "within"
        )
    (tmp_path / "old.json").write_text(json.dumps(document), encoding="utf-8")
    assert eh.read_audit(tmp_path / "old.json").passes(fail_on="inconclusive") == passes
