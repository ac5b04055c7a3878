"""The findings that summarize an audit's table of tests, and the stored result."""

import json

import numpy as np
import pytest

import evenhand as eh
from tests.analysis.lookups import get_test, select_tests
from tests.helpers import assert_audits_equal, generate_arrays, generate_predictions, get_finding, get_row

GROUP_SIZE = 8000
GROUPS = {"g": ["G0"] * GROUP_SIZE + ["G1"] * GROUP_SIZE}
DECISIONS = np.tile([0, 0, 0, 0, 1, 1, 1, 1], GROUP_SIZE // 8)
LABELS = np.tile([0, 0, 0, 1, 0, 1, 1, 1], GROUP_SIZE // 8)
OFFSETS = np.array([[-1], [1]])


def audit_two_groups(first, second, labels=(LABELS, LABELS)):
    inputs = eh.Predictions(np.hstack([first, second]), labels=np.concatenate(labels), groups=GROUPS)
    return eh.audit(inputs, reference={"g": "G1"})


def get_ratio(result, measure):
    return get_row(result.gaps, measure, "G0", form="ratio")["estimate"]


def test_equal_decisions_with_unequal_uncertainty_get_their_own_finding():
    result = audit_two_groups(
        np.where(DECISIONS, 0.6, 0.4) + 0.02 * OFFSETS, np.where(DECISIONS, 0.9, 0.1) + 0.01 * OFFSETS
    )
    for measure in ("selection_rate", "true_positive_rate", "false_positive_rate", "accuracy"):
        assert get_ratio(result, measure) == 1
    assert (get_ratio(result, "epistemic"), get_ratio(result, "aleatoric")) == pytest.approx((4, 2.665), abs=1e-3)
    first = result.findings[0]
    assert (first.code, first.evidence["worse_off"]) == ("even_decisions_uneven_uncertainty", ["G0"])
    assert get_finding(result, "decision_gap").verdict == "within"


def test_unequal_decisions_with_equal_uncertainty():
    scores = np.where(DECISIONS, 0.8, 0.3) + 0.05 * OFFSETS
    result = audit_two_groups(scores, scores, (1 - LABELS, LABELS))
    assert [get_ratio(result, m) for m in ("aleatoric", "epistemic", "predictive", "accuracy")] == pytest.approx(
        [1, 1, 1, 1 / 3]
    )
    assert (get_finding(result, "decision_gap").verdict, get_finding(result, "uncertainty_gap").verdict) == (
        "exceeds",
        "within",
    )


def test_benefit_gap_names_the_group_that_gained_less():
    """Each member errs on a tenth of the rows: in G0 on different rows, which averaging corrects; in G1 on the same."""
    deciles = np.arange(GROUP_SIZE) % 10
    scores = [
        [np.where((deciles == error_decile) ^ LABELS, 0.9, 0.1) for error_decile in error_deciles]
        for error_deciles in ((0, 1, 2), (0, 0, 0))
    ]
    result = audit_two_groups(*scores)
    test = get_test(result, measure="benefit:accuracy")
    assert (test["verdict"], test["group"], test["reference"]) == ("exceeds", ["G1"], ["G0"])
    assert [test[name] for name in ("value", "reference_value", "before", "after")] == pytest.approx([0, 0.1, 0, -0.1])
    assert get_finding(result, "benefit_gap").evidence["widened"]


def test_findings_do_not_multiply_with_the_groups():
    result = eh.audit(generate_predictions(3000, groups=[f"group {i}" for i in range(30)]))
    assert len(result.findings) == 3


def test_undersized_group_prevents_within_until_it_is_excluded():
    inputs = eh.Predictions([0, 1] * 5001, groups={"g": ["A"] * 5000 + ["B"] * 5000 + ["C"] * 2})
    result = eh.audit(inputs)
    gap_finding = get_finding(result, "decision_gap")
    assert (gap_finding.verdict, gap_finding.evidence["left_out"]) == ("inconclusive", [["C"]])
    assert result.unassessed["group"].to_list() == [["C"]]
    assert (result.passes(fail_on="exceeds"), result.passes(fail_on="inconclusive")) == (True, False)
    assert eh.audit(inputs, exclude_under=0.001).passes(fail_on="inconclusive")


def test_measure_with_too_few_rows_in_every_group_fails_the_strict_gate():
    inputs = eh.Predictions(np.arange(2 * GROUP_SIZE) % 2, labels=np.arange(2 * GROUP_SIZE) % 4000 == 0, groups=GROUPS)
    result = eh.audit(inputs)
    assert get_finding(result, "decision_gap").verdict == "inconclusive"
    assert {test["reason_code"] for test in select_tests(result, measure="true_positive_rate")} == {"too_few_rows"}
    assert not result.passes()


def test_inconclusive_finding_gives_the_required_sample_size():
    def get_decision_finding(group_size):
        return get_finding(
            eh.audit(
                eh.Predictions(np.arange(2 * group_size) % 2, groups={"g": np.arange(2 * group_size) // group_size})
            ),
            "decision_gap",
        )

    # 1.96 * sqrt(2 * 0.25 / n) = 0.05 at n = 768, and with 0.84 more for a power of 80%, at n = 1,568.
    assert get_decision_finding(100).evidence["rows_needed"] == pytest.approx(1568, rel=0.06)
    assert (get_decision_finding(700).verdict, get_decision_finding(800).verdict) == ("inconclusive", "within")


@pytest.mark.parametrize("options", [{}, {"classes": 3}, {"labels": None}, {"members": 1}, {"rows": 3}])
def test_saved_audit_is_strict_json_and_round_trips(tmp_path, options):
    result = eh.audit(generate_predictions(**options))
    result.write_json(tmp_path / "a.json")
    saved = json.loads((tmp_path / "a.json").read_text(encoding="utf-8"), parse_constant=pytest.fail)
    for stored_row in saved["groups"] + saved["gaps"] + saved["benefits"]:
        assert stored_row["reason"] or None not in (stored_row["estimate"], stored_row["low"], stored_row["high"])
    loaded = eh.read_audit(tmp_path / "a.json")
    assert_audits_equal(loaded, result, tolerance=0)
    assert (loaded.findings, loaded.meta) == (result.findings, result.meta)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "damaged"),
        ("[]", "not an evenhand audit"),
        ('{"format": "evenhand.audit", "format_version": 9}', "Upgrade"),
        ('{"format": "evenhand.audit", "format_version": 1}', "meta"),
    ],
)
def test_damaged_or_newer_audit_is_rejected(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(eh.InputError, match=message):
        eh.read_audit(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "gg"}, 'Did you mean "g"'),
        ({"reference": {"g": "Z"}}, "not a group"),
        ({"confidence": 95}, "confidence"),
        ({"tolerance": np.nan}, "tolerance"),
        ({"threshold": 4}, "probability"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(eh.InputError, match=message):
        eh.audit(generate_predictions(), **options)


@pytest.mark.parametrize(("favourable", "exceeding"), [(1, ["favourable_rate"]), (0, [])])
def test_perfect_model_exceeds_only_by_its_selection_rates(favourable, exceeding):
    labels = np.concatenate([np.arange(5000) < 50, np.arange(5000) < 200])
    result = eh.audit(
        eh.Predictions(1.0 * labels, labels=labels, groups={"g": np.repeat(["A", "B"], 5000)}), favourable=favourable
    )
    assert get_finding(result, "decision_gap").evidence["exceeding"] == exceeding
    assert "evenhand mitigate" not in repr(result)


@pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
def test_passing_policy_does_not_hide_a_benefit_gap():
    scores, labels, group = generate_arrays(20_000)
    scores = np.where(group == "A", scores, scores.mean(axis=0))
    inputs = eh.Predictions(scores, labels=labels, groups={"g": group})
    policy = eh.mitigate(generate_predictions(20_000, seed=1), by="g", constraint="equalized_odds", tolerance=0.08)
    result = eh.audit(inputs, policy=policy, tolerance=0.3)
    assert (get_finding(result, "policy_gap").verdict, result.passes(fail_on="exceeds")) == ("within", False)
    assert get_finding(result, "benefit_gap").verdict == "exceeds"


def test_required_sample_size_is_that_of_the_limiting_test():
    index = np.arange(800)
    # In both groups of 400, a fifth of the labels and half of the decisions of each label are positive.
    predictions = eh.Predictions(decisions=index % 2, labels=1 * (index % 10 < 2), groups={"g": index // 400})
    # The true positive rates need 1,568 positives a group, as above.
    evidence = get_finding(eh.audit(predictions), "decision_gap").evidence
    assert evidence["rows_needed"] == pytest.approx(5 * 1568, rel=0.1)
