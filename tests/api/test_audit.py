"""Small inputs on which fairness tools go wrong, with values calculated by hand."""

import numpy as np
import pytest

import evenhand as eh
from tests.analysis.lookups import get_test
from tests.helpers import (
    TWO_GROUPS,
    find_rows,
    generate_arrays,
    generate_predictions,
    get_estimate,
    get_finding,
    get_row,
)


def audit_scores(scores, groups=TWO_GROUPS, **options):
    return eh.audit(eh.Predictions(scores, groups=groups, **options))


def test_group_without_positives_has_undefined_error_rates():
    result = audit_scores([1, 0, 0, 0], labels=[1, 0, 0, 0])
    assert get_test(result, measure="true_positive_rate", group="B")["reason_code"] == "no_rows"
    assert get_estimate(result, "true_positive_rate", "B") is get_estimate(result, "auroc", "B") is None
    for gap in find_rows(result.gaps, "equalized_odds"):
        assert (gap["estimate"], gap["verdict"]) == (None, "not_assessable")


def test_group_of_one_row_is_listed_and_fails_the_gate():
    result = audit_scores([1, 0] * 20 + [1], {"g": ["A"] * 40 + ["B"]})
    gap = get_row(result.gaps, "selection_rate", "B", form="difference")
    assert (gap["estimate"], gap["verdict"]) == (0.5, "not_assessable")
    assert get_finding(result, "small_groups").evidence["groups"] == [["B"]]
    assert not result.passes(fail_on="exceeds")


@pytest.mark.parametrize("empty", [None, "", "  ", np.nan])
def test_empty_value_is_the_unknown_group(empty):
    result = audit_scores([1, 0, 1, 1, 0], {"g": ["A", "A", "B", "B", empty]})
    actual = [(r["group"], r["estimate"], r["n"]) for r in find_rows(result.groups, "selection_rate", by=["g"])]
    assert actual == [(["A"], 0.5, 2), (["B"], 1.0, 2), ([None], 0.0, 1)]
    assert get_finding(result, "unknown_group").evidence["rows"] == 1


def test_other_text_is_a_group_and_intersections_are_tuples():
    inputs = eh.Predictions([1, 0, 1, 1], groups={"a": ["NA", "x,y", "x", "None"], "b": ["01", "z", "y,z", "1"]})
    actual = [r["group"] for r in find_rows(eh.audit(inputs, by=[("a", "b")]).groups, "selection_rate", by=["a", "b"])]
    assert sorted(actual) == [["NA", "01"], ["None", "1"], ["x", "y,z"], ["x,y", "z"]]


@pytest.mark.parametrize(
    ("column", "name"),
    [(["male", "Male ", "Male", "F"], "Male"), (["1", "1.0", " 1", "01"], "1"), (["b", "B", "B ", "F"], "B")],
)
def test_spellings_of_one_value_merge_with_a_diagnostic(column, name):
    result = audit_scores([1, 0, 1, 1], {"g": column})
    assert get_row(result.groups, "selection_rate", name)["n"] == 3
    assert list(get_finding(result, "merged_values").evidence["merged"]) == [name]


def test_ratio_is_undefined_if_nobody_is_selected():
    result = audit_scores([0, 0, 0, 0])
    assert get_row(result.gaps, "selection_rate", "B", form="difference")["estimate"] == 0
    ratio = get_row(result.gaps, "selection_rate", "B", form="ratio")
    assert ratio["estimate"] is None
    assert ratio["reason"]


def test_rates_are_weighted():
    result = audit_scores([1, 0, 1, 0], weights=[3, 1, 1, 3])
    assert [get_estimate(result, "selection_rate", g) for g in "AB"] == [0.75, 0.25]


@pytest.mark.parametrize("labels", [[1, 1, 0, 0], [0, 1, 0, 1]])
def test_tied_scores_are_one_roc_point(labels):
    result = audit_scores([0.5] * 4, labels=labels)
    assert get_estimate(result, "auroc", []) == 0.5
    assert get_row(result.curves, "true_positive_rate", [], curve="roc")["x"] == [0, 1]


def test_score_equal_to_the_threshold_is_negative():
    assert [get_estimate(audit_scores([0.5, 0.5, 0.6, 0.4]), "selection_rate", g) for g in "AB"] == [0, 0.5]
    assert get_estimate(audit_scores(np.full(4, 0.6, np.float32), threshold=0.6), "selection_rate", []) == 0
    assert get_estimate(audit_scores([[0.1] * 4, [0.2] * 4, [0.3] * 4], threshold=0.2), "selection_rate", []) == 0


def test_equal_groups_have_no_significant_extreme_gap():
    result = audit_scores([1, 0] * 200, {"g": np.repeat(list("ABCD"), 100)})
    assert find_rows(result.gaps, "selection_rate", form="largest_difference")[0]["low"] == 0
    assert find_rows(result.gaps, "selection_rate", form="smallest_ratio")[0]["high"] == 1


def test_rate_of_zero_has_an_exact_upper_limit():
    actual = get_row(audit_scores([0] * 5, {"g": ["A"] * 5}).groups, "selection_rate", "A")
    # Clopper and Pearson's limit is the rate at which five rows show no event 2.5% of the time.
    assert (actual["low"], actual["high"]) == pytest.approx((0, 1 - 0.025 ** (1 / 5)))


def test_difference_interval_matches_newcombe():
    """Newcombe (1998), example (a), method 10: 56/70 against 48/80."""
    result = audit_scores([1] * 56 + [0] * 14 + [1] * 48 + [0] * 32, {"g": ["A"] * 70 + ["B"] * 80})
    gap = get_row(result.gaps, "selection_rate", "A", form="difference")
    assert (gap["low"], gap["high"]) == pytest.approx((0.0524, 0.3339), abs=1e-4)


@pytest.mark.parametrize(
    ("scores", "labels", "expected"),
    [
        ([0.91, 0.97, 1.0], [1, 1, 0], 0.2933),
        ([0.3, 0.7], [1, 1], 0.5),
        ([0.0, 0.1], [1, 0], 0.45),
        ([0.3, 0.21], [1, 0], 0.245),
    ],
)
def test_calibration_error_matches_hand_calculation(scores, labels, expected):
    assert get_estimate(
        audit_scores(scores, {"g": ["A"] * len(scores)}, labels=labels), "calibration_error", "A"
    ) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("members", "expected"), [([0, 1], [0.6931, 0, 0.6931]), ([0.2, 0.8], [0.6931, 0.5004, 0.1927])]
)
def test_entropies_match_hand_calculation(members, expected):
    result = audit_scores(np.array(members)[:, None], {"g": ["A"]})
    actual = [get_estimate(result, f"{kind}_entropy", "A") for kind in ("predictive", "aleatoric", "epistemic")]
    assert actual == pytest.approx(expected, abs=1e-4)


def test_one_member_has_no_epistemic_uncertainty_and_no_benefit():
    result = eh.audit(generate_predictions(members=1))
    assert get_estimate(result, "epistemic", "A") is None
    assert result.benefits.is_empty()


def test_identical_and_inverted_members_are_diagnosed():
    scores, labels, group = generate_arrays(members=5)
    scores[2], scores[4] = scores[0], 1 - scores[4]
    result = audit_scores(scores, {"g": group}, labels=labels, member_names=list("abcde"))
    assert [(f.code, f.evidence["members"]) for f in result.findings[:2]] == [
        ("inverted_member", ["e"]),
        ("identical_members", [["a", "c"]]),
    ]
    assert not {"inverted_member", "identical_members"} & {f.code for f in eh.audit(generate_predictions()).findings}


def test_members_that_only_vote_are_diagnosed():
    scores, labels, group = generate_arrays()
    result = audit_scores(scores > 0.5, {"g": group}, labels=labels)
    assert get_estimate(result, "aleatoric", "A") == 0
    assert get_finding(result, "zero_aleatoric")
    assert get_finding(result, "clipped_probabilities").evidence["scores"] == ((scores > 0.5) != labels).sum()


def test_unlabelled_rows_count_only_where_no_label_is_needed():
    result = audit_scores([1, 0, 1, 1], labels=[1, None, 0, np.nan])
    assert [
        (r["estimate"], r["n"]) for r in (get_row(result.groups, m, "A") for m in ("selection_rate", "accuracy"))
    ] == [
        (0.5, 2),
        (1, 1),
    ]
    assert get_finding(result, "unlabelled_rows").evidence["rows"] == 2


def test_id_column_is_rejected_as_a_group():
    with pytest.raises(eh.InputError, match="--bins"):
        audit_scores(np.zeros(300), {"age": np.arange(300)})


def test_bin_includes_its_lower_edge():
    result = audit_scores([1, 0, 1, 1], {"age": [39.9, 40, 65, None]}, bins={"age": [40, 65]})
    actual = [r["group"] for r in find_rows(result.groups, "selection_rate", by=["age"])]
    assert actual == [["under 40"], ["40 to under 65"], ["65 and over"], [None]]


@pytest.mark.parametrize(
    "names", [[f"Under {word}" for word in "abcdef"], ["ßß", "ssß", "ßss", "ssss", "01", "1"], list("AbCdEf")]
)
def test_auroc_does_not_depend_on_group_names(names):
    # In group k, five negatives score 0.1 to 0.5, and the one positive beats k of them.
    scores = np.concatenate([[0.1, 0.2, 0.3, 0.4, 0.5, 0.05 + k / 10] for k in range(6)])
    result = eh.audit(eh.Predictions(scores, labels=[0, 0, 0, 0, 0, 1] * 6, groups={"g": np.repeat(names, 6)}))
    assert [get_estimate(result, "auroc", name) for name in names] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])


@pytest.mark.parametrize("name", ["policy", "consistency"])
def test_option_of_the_wrong_type_is_rejected(name):
    with pytest.raises(eh.InputError, match=f"{name} is a str"):
        eh.audit(generate_predictions(), **{name: "saved.json"})
