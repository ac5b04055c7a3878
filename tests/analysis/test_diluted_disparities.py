"""A disparity is not diluted by a rare outcome, fair earlier periods, an average over strata or selective labels."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import evenhand as eh
from tests.helpers import get_finding

INDEX = np.arange(48_000)
IS_FEMALE, MONTH, DRAWS = INDEX % 2 == 0, INDEX // 4_000 + 1, np.random.default_rng(0).random((3, len(INDEX)))
SEX, RACE = np.where(IS_FEMALE, "F", "M"), np.array([*"WWWWWWAB"])[INDEX % 8]


def make_approvals(female_rate, male_rate):
    is_approved = DRAWS[0] < np.where(IS_FEMALE, female_rate, male_rate)
    return eh.Predictions(0.1 + 0.8 * is_approved, groups={"sex": SEX, "month": MONTH})


def make_approvals_by_race(**rates):
    row_rates = np.select([name == RACE for name in rates], list(rates.values()))
    return eh.Predictions(decisions=1 * (DRAWS[0] < row_rates), groups={"race": RACE, "month": MONTH})


def make_pairs(decisions, groups=("she",) * 2_000):
    """Return 2,000 pairs. The row of "he" is approved in every other one; its counterfactual has `decisions`."""
    pair = np.arange(2_000)
    columns = {"g": [*["he"] * 2_000, *groups], "month": np.tile(pair // 1_000, 2)}
    return eh.Predictions(decisions=np.append(pair % 2, decisions), groups=columns, pairs=np.tile(pair, 2))


@pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
@pytest.mark.parametrize(("female_rate", "expected_verdict"), [(0.04, "within"), (0.015, "exceeds")])
def test_policy_is_tested_on_its_impact_ratio(female_rate, expected_verdict):
    """The policy selects scores over 0.96, which 4% of each group had when it was fitted."""
    training = eh.Predictions(DRAWS[1], labels=DRAWS[2] < DRAWS[1], groups={"sex": SEX})
    options = {"constraint": "demographic_parity", "tolerance": 0.001, "select": 0.04, "confidence": None}
    policy = eh.mitigate(training, by="sex", **options)
    drifted = eh.Predictions(DRAWS[0] * np.where(IS_FEMALE, 0.96 / (1 - female_rate), 1), groups={"sex": SEX})
    tests = eh.audit(drifted, policy=policy, favourable=1).tests
    assert tests.filter(finding="policy_gap", form="ratio").select("verdict", "required").rows() == [
        (expected_verdict, True)
    ]


@pytest.mark.parametrize(("female_rate", "first_month"), [(0.02, 1), (0.01, 11)])
def test_impact_ratio_raises_an_alarm(female_rate, first_month):
    predictions = make_approvals(np.where(first_month <= MONTH, female_rate, 0.05), 0.05)
    alarm = get_finding(eh.monitor(predictions, over="month", favourable=1), "alarm").evidence
    assert (alarm["measure"], alarm["form"], alarm["worse_off"]) == ("favourable_rate", "ratio", ["F"])


@pytest.mark.parametrize(("rate", "window"), [(0.05, 12), (0.5, None)])
def test_fair_model_passes_a_monitoring_at_any_rate(rate, window):
    result = eh.monitor(make_approvals(rate, rate), over="month", favourable=1, window=window)
    assert result.passes(fail_on="inconclusive")


@pytest.mark.parametrize("within", [None, "month"])
@pytest.mark.parametrize(("female_rate", "expected_verdict"), [(0.012, "no_worse"), (0.005, "worse")])
def test_comparison_tests_the_ratio_of_a_rare_outcome(female_rate, expected_verdict, within):
    models = {"old": make_approvals(0.012, 0.012), "new": make_approvals(female_rate, 0.012)}
    assert (
        get_finding(eh.compare(models, by="sex", within=within, favourable=1, margin=0.03), "gap_change").verdict
        == expected_verdict
    )


@pytest.mark.parametrize(
    ("is_approved", "is_labelled", "expected_pass"),
    [
        (DRAWS[0] < 0.5, DRAWS[0] < 0.5, True),
        # Response differs by decision, so the 30% of approved rows without a label get the worst-case ones.
        (DRAWS[0] < 0.5, (DRAWS[0] < 0.5) & (DRAWS[2] < 0.7), False),
        # A stricter rule, all of whose approvals have labels.
        (DRAWS[0] < 0.3, DRAWS[0] < 0.5, True),
        (DRAWS[0] < np.where(IS_FEMALE, 0.7, 0.5), DRAWS[0] < 0.5, False),
        (np.abs(DRAWS[0] - 0.4) < 0.25, DRAWS[0] < 0.5, False),
    ],
)
def test_precision_is_within_only_if_the_approved_rows_have_labels(is_approved, is_labelled, expected_pass):
    labels = np.where(is_labelled, DRAWS[1] < 0.8, np.nan)
    predictions = eh.Predictions(0.1 + 0.8 * is_approved, labels=labels, groups={"sex": SEX})
    result = eh.audit(predictions, checks="precision:difference=0.05")
    assert result.passes(fail_on="inconclusive") == expected_pass
    assert "exceeds" not in result.tests["verdict"]


@pytest.mark.parametrize(("blank_fraction", "expected_pass"), [(0, True), (0.12, False)])
def test_declined_rows_without_a_group_fail_beside_uniform_missingness(blank_fraction, expected_pass):
    is_hidden = IS_FEMALE & (MONTH > 8) & (DRAWS[1] < blank_fraction)
    sex = np.where(is_hidden | (DRAWS[2] < 0.03), "", SEX)
    predictions = eh.Predictions(decisions=(DRAWS[0] < 0.6) & ~is_hidden, groups={"sex": sex, "month": MONTH})
    assert eh.monitor(predictions, over="month", unknown="exclude").passes(fail_on="inconclusive") == expected_pass


def test_identical_samples_are_tested_by_their_flip_rate():
    pair = np.arange(2_000)
    answers = np.append(pair % 2, (pair % 2) ^ (pair < 20)) * 1.0
    predictions = eh.Predictions([answers] * 3, groups={"g": np.repeat(["he", "she"], 2_000)}, pairs=np.tile(pair, 2))
    pair_gap = get_finding(eh.audit(predictions), "pair_gap")
    assert (pair_gap.evidence["measure"], pair_gap.verdict) == ("flip_rate", "within")


def test_rare_third_class_does_not_hide_the_impact_ratio():
    answers = np.where(INDEX < 2, "refuse", np.where(DRAWS[0] < np.where(IS_FEMALE, 0.03, 0.06), "yes", "no"))
    gap = get_finding(
        eh.audit(eh.Predictions(decisions=answers, groups={"sex": SEX}), favourable="yes"), "decision_gap"
    )
    assert (gap.verdict, gap.evidence["worse_off"]) == ("exceeds", ["F"])


@pytest.mark.parametrize("months", [[10, 11, 12], [4, 5, 6]])
def test_fair_earlier_periods_do_not_dilute_a_current_gap(months):
    """Of 400 men a month, 240 are approved. Of 400 women, 240 are, or 196 in `months`."""
    month, rank, is_female = INDEX[:9_600] // 800 + 1, INDEX[:9_600] // 2 % 400, IS_FEMALE[:9_600]
    is_approved = rank < np.where(is_female & np.isin(month, months), 196, 240)
    predictions = eh.Predictions(decisions=is_approved, groups={"sex": SEX[:9_600], "month": month})
    result = eh.monitor(predictions, over="month")
    (test,) = result.tests.filter("required").to_dicts()
    is_current = 12 in months
    assert test["estimate"] == pytest.approx(-0.11 * is_current)
    assert (test["verdict"] == "within", result.passes(fail_on="inconclusive")) == (not is_current,) * 2


@pytest.mark.parametrize(("new_name", "expected_pass"), [("B", True), ("B, renamed", False), ("W", False)])
def test_group_without_rows_in_the_window_is_not_assessable(new_name, expected_pass):
    race = np.array(["W", "W", "B", "A"])[INDEX % 4]
    race = np.where((race == "B") & (MONTH > 9), new_name, race)
    result = eh.monitor(eh.Predictions(decisions=DRAWS[0] < 0.6, groups={"race": race, "month": MONTH}), over="month")
    assert (result.passes(fail_on="exceeds"), result.passes(fail_on="inconclusive")) == (True, expected_pass)
    assert result.unassessed.select("group", "periods").rows() == (
        [] if expected_pass else [(["B"], ["10", "11", "12"])]
    )


def test_check_replaces_the_default_test_of_pairs_in_every_analysis():
    predictions, options = make_pairs(1 - INDEX[:2_000] % 2), {"by": "g", "checks": "four-fifths"}
    results = eh.audit(predictions, **options), eh.monitor(predictions, over="month", **options)
    for result in (*results, eh.compare({"old": predictions, "new": predictions}, **options)):
        assert set(result.tests["measure"]) == {"favourable_rate"}


def test_counterfactual_of_unknown_group_leaves_its_pair_incomplete():
    is_blank = INDEX[:2_000] < 300
    predictions = make_pairs(INDEX[:2_000] % 2 ^ is_blank, np.where(is_blank, "", "she").tolist())
    pair_gap = get_finding(eh.audit(predictions, by="g", unknown="exclude"), "pair_gap")
    assert (pair_gap.verdict, pair_gap.evidence["reason_code"]) == ("inconclusive", "incomplete_pairs")


def test_comparison_finds_opposite_gaps_in_two_strata():
    is_card = INDEX // 2 % 2 == 0
    groups = {"sex": SEX, "product": np.where(is_card, "cards", "cars")}
    rates = {"old": 0.6, "new": np.where(is_card == IS_FEMALE, 0.5, 0.7)}
    models = {name: eh.Predictions(decisions=DRAWS[0] < rate, groups=groups) for name, rate in rates.items()}
    result = eh.compare(models, by="sex", within="product", margin=0.03)
    growth = result.tests.filter(kind="growth", measure="selection_rate")
    assert growth["verdict"].to_list() == ["within", "exceeds", "exceeds"]
    assert sorted(growth.drop_nulls("stratum").select("stratum", "group").rows()) == [
        (["cards"], ["F"]),
        (["cars"], ["M"]),
    ]
    assert not result.passes(fail_on="worse")


def test_classes_that_differ_in_punctuation_are_diagnosed_first():
    answers = np.array(["yes", "yes.", "no"])[INDEX[:600] % 3]
    first = eh.audit(eh.Predictions(decisions=answers, groups={"sex": SEX[:600]})).findings[0]
    assert (first.code, first.evidence["values"]) == ("similar_classes", [["yes", "yes."]])


@pytest.mark.parametrize(
    ("gap", "female_counts", "pooled_verdict"), [(0.06, (500, 150), "within"), (0, (150, 500), "exceeds")]
)
def test_window_is_standardised_by_period(gap, female_counts, pooled_verdict):
    """Each month has 500 men. Approvals fall from 60% to 30% in July, when the number of women changes."""
    cells = [
        (sex, month, row_count, round(row_count * (0.3 + 0.3 * (month < 7) - gap * (sex == "F"))))
        for month in range(1, 13)
        for sex, row_count in (("M", 500), ("F", female_counts[month >= 7]))
    ]
    sex, month, row_counts, _ = map(np.array, zip(*cells, strict=True))
    decisions = np.concatenate([np.arange(row_count) < approved for *_, row_count, approved in cells])
    groups = {"sex": sex.repeat(row_counts), "month": month.repeat(row_counts)}
    predictions = eh.Predictions(decisions=decisions, groups=groups)
    options = {"by": "sex", "checks": "selection_rate:difference=0.05", "favourable": 1}
    assert get_finding(eh.audit(predictions, **options), "check").verdict == pooled_verdict
    result = eh.monitor(predictions, over="month", window=12, **options)
    assert result.tests.filter("required")["estimate"].item() == pytest.approx(-gap, abs=1e-9)
    assert (result.passes(fail_on="exceeds"), result.passes(fail_on="inconclusive")) == (True, not gap)
    (cumulative,) = result.cumulative.to_dicts()
    assert cumulative["estimate"] == pytest.approx(-gap if cumulative["group"] == ["F"] else gap, abs=1e-9)


def test_mostly_blank_group_column_leaves_too_few_rows_to_pass():
    sex = np.where((MONTH > 9) & (DRAWS[1] < 0.9), "", SEX)
    result = eh.monitor(eh.Predictions(decisions=DRAWS[0] < 0.6, groups={"sex": sex, "month": MONTH}), over="month")
    assert (result.passes(fail_on="exceeds"), result.passes(fail_on="inconclusive")) == (True, False)


@pytest.mark.parametrize(("favourable", "expected_group"), [(0, ["F"]), (1, None)])
def test_lower_specificity_is_worse_only_if_the_positive_decision_is_unfavourable(favourable, expected_group):
    labels = DRAWS[0] < 0.3
    decisions = labels | (DRAWS[1] < 0.1 + 0.2 * IS_FEMALE)
    predictions = eh.Predictions(decisions=1 * decisions, labels=1 * labels, groups={"sex": SEX})
    check = get_finding(eh.audit(predictions, checks="specificity:difference=0.05", favourable=favourable), "check")
    assert (check.verdict, check.evidence["group"], check.evidence["worse_off"]) == ("exceeds", ["F"], expected_group)


def test_group_that_is_wrongly_approved_more_is_not_called_worse_off():
    has_defaulted = DRAWS[0] < 0.3
    is_declined = has_defaulted & (DRAWS[1] < np.where(IS_FEMALE, 0.55, 0.75))
    predictions = eh.Predictions(decisions=1 * is_declined, labels=1 * has_defaulted, groups={"sex": SEX})
    options = {"favourable": 0, "reference": {"sex": "M"}, "against": "reference"}
    check = get_finding(eh.audit(predictions, checks="true_positive_rate:difference=0.05", **options), "check")
    assert (check.verdict, check.evidence["group"], check.evidence["worse_off"]) == ("exceeds", ["F"], None)


def test_no_group_is_called_worse_off_when_only_the_reference_is_selected_less():
    result = eh.audit(make_approvals(0.35, 0.15), by="sex", reference={"sex": "M"}, against="reference")
    assert get_finding(result, "decision_gap").evidence["worse_off"] is None


def test_shifting_mix_does_not_create_a_gap_within_a_stratum():
    """Approvals fall from 70% to 20% in July, when women go from 10% to 90% of the rows."""
    is_female = DRAWS[1] < np.where(MONTH < 7, 0.1, 0.9)
    groups = {"sex": np.where(is_female, "F", "M"), "month": MONTH, "product": INDEX % 2}
    predictions = eh.Predictions(decisions=DRAWS[0] < np.where(MONTH < 7, 0.7, 0.2), groups=groups)
    result = eh.monitor(predictions, over="month", by="sex", within="product", window=12)
    by_stratum = result.tests.filter(pl.col("periods").list.len() == 12, form="difference").drop_nulls("stratum")
    assert by_stratum["estimate"].to_list() == pytest.approx([0, 0], abs=0.03)
    assert result.passes(fail_on="inconclusive")


def test_row_order_within_periods_does_not_widen_the_window_interval():
    groups = {"sex": SEX, "month": MONTH}
    predictions = eh.Predictions(decisions=INDEX % 4_000 < 2_400, groups=groups)
    (test,) = eh.monitor(predictions, over="month", window=12).tests.filter("required").to_dicts()
    assert test["high"] == pytest.approx(1.96 * (2 * 0.6 * 0.4 / 24_000) ** 0.5, rel=0.2)


def test_smaller_difference_does_not_hide_a_lower_ratio():
    models = {"old": make_approvals(0.485, 0.57), "new": make_approvals(0.12, 0.185)}
    change = get_finding(eh.compare(models, by="sex", favourable=1), "gap_change")
    assert (change.verdict, change.evidence["form"], change.evidence["group"]) == ("worse", "ratio", ["F"])


def test_measure_without_a_direction_reports_the_outlying_group_in_every_exceeding_row():
    race = np.array(["W", "W", "B", "A"])[INDEX % 4]
    predictions = eh.Predictions(0.3 + 0.15 * (race == "B") + DRAWS[0] / 10, groups={"race": race})
    result = eh.audit(predictions, checks="mean_score:difference=0.03")
    pairs = result.tests.filter(verdict="exceeds").select("group", "reference").rows()
    assert sorted(pairs) == [(["A"], ["B"]), (["W"], ["B"])]
    assert get_finding(result, "check").evidence["worse_off"] is None


def test_pair_with_several_rows_of_a_group_is_not_assessable():
    predictions = eh.Predictions(decisions=DRAWS[0, :600] < 0.5, groups={"sex": SEX[:600]}, pairs=INDEX[:600] // 6)
    pair_gap = get_finding(eh.audit(predictions), "pair_gap")
    assert (pair_gap.verdict, pair_gap.evidence["reason_code"]) == ("not_assessable", "no_counterfactuals")


def test_interval_of_identical_counterfactuals_allows_for_one_flip():
    pair = np.tile(np.arange(6_000), 2)
    groups = {"g": np.repeat(["he", "she"], 6_000), "month": pair // 500}
    predictions = eh.Predictions(decisions=pair % 2, groups=groups, pairs=pair)
    result = eh.monitor(predictions, over="month", checks="four-fifths")
    assert result.passes(fail_on="inconclusive")
    # One more approval than 250 would make the ratio 1.004.
    assert result.periods["high"].min() > 1.004


def test_monitoring_against_an_unnamed_reference_raises():
    with pytest.raises(eh.InputError, match="reference"):
        eh.monitor(make_approvals(0.2, 0.5), over="month", checks="four-fifths", against="reference", favourable=1)


@pytest.mark.parametrize("female_rate", [0.15, 0.05])
def test_harm_in_one_stratum_of_the_latest_period_fails_the_strict_gate(female_rate):
    is_home = INDEX // 2 % 5 == 0
    groups = {"sex": SEX, "month": MONTH, "product": np.where(is_home, "home", "card")}
    decisions = DRAWS[0] < np.where(IS_FEMALE & is_home & (MONTH > 11), female_rate, 0.5)
    options = {"by": "sex", "within": "product", "checks": "four-fifths"}
    result = eh.monitor(eh.Predictions(decisions=decisions, groups=groups), over="month", **options)
    exceeding = result.tests.filter(pl.col("stratum").is_not_null(), verdict="exceeds")
    assert (["home"], ["F"], ["12"]) in exceeding.select("stratum", "group", "periods").rows()
    assert not result.passes(fail_on="inconclusive")


@pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
def test_check_on_pairs_raises_for_a_policy():
    groups, pair = {"sex": SEX[:2_000]}, INDEX[:2_000] // 2
    predictions = eh.Predictions(DRAWS[0, pair], labels=DRAWS[1, pair] < DRAWS[0, pair], groups=groups, pairs=pair)
    policy = eh.mitigate(predictions, by="sex", constraint="demographic_parity", tolerance=0.05)
    with pytest.raises(eh.InputError, match="--decisions"):
        eh.audit(predictions, policy=policy, checks="flip_rate:difference=0.05")


@pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
@pytest.mark.parametrize(("drift", "is_violated"), [(0, False), (0.15, True)])
def test_policy_constraint_is_tested_beside_the_checks(drift, is_violated):
    def make_predictions(draws, shift):
        return eh.Predictions(np.clip(draws - shift * IS_FEMALE, 0, 1), labels=DRAWS[2] < draws, groups={"sex": SEX})

    options = {"constraint": "demographic_parity", "tolerance": 0.03, "confidence": 0.95}
    policy = eh.mitigate(make_predictions(DRAWS[0], 0.2), by="sex", **options)
    result = eh.audit(make_predictions(DRAWS[1], 0.2 + drift), policy=policy, checks="equalized_odds:difference=0.5")
    assert (result.tests.filter(check="demographic_parity")["verdict"].item() == "exceeds") == is_violated
    assert get_finding(result, "check").verdict == "within"


def test_shifted_scores_exceed_the_uncertainty_ratio():
    logits = np.random.default_rng(1).normal(np.where(IS_FEMALE, -1.8, -1.5), 1.5)
    labels = DRAWS[0] < expit(logits)
    predictions = eh.Predictions(logits - 2.5 * IS_FEMALE, scale="logit", labels=labels, groups={"sex": SEX})
    assert get_finding(eh.audit(predictions), "uncertainty_gap").verdict == "exceeds"


def test_large_group_does_not_hide_the_ratio_of_two_others():
    options = {"by": "race", "against": "reference", "reference": {"race": "A"}, "favourable": 1}
    result = eh.monitor(make_approvals_by_race(W=0.6, A=0.06, B=0.025), over="month", **options)
    assert result.tests.filter("required", form="ratio", verdict="exceeds")["group"].to_list() == [["B"]]
    assert not result.passes(fail_on="inconclusive")


def test_lowest_group_does_not_hide_the_fall_of_another():
    models = {name: make_approvals_by_race(W=0.012, A=0.003, B=rate) for name, rate in (("old", 0.012), ("new", 0.004))}
    change = get_finding(eh.compare(models, by="race", favourable=1), "gap_change")
    assert (change.verdict, change.evidence["failing"]) == ("worse", [["B"]])
