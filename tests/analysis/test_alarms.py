"""A monitoring's alarms and blocking diagnostics, as groups, labels and scores change between periods."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import evenhand as eh
from tests.helpers import get_finding

WEEK, GROUP = np.repeat([1, 2, 3, 4], 1500), np.resize(["A", "B"], 6000)
LOG_ODDS = np.random.default_rng(5).normal(0, 2, 6000)
LABELS = 1 * (np.random.default_rng(6).random(6000) < expit(LOG_ODDS))
FAIR = {"A": (400, 1000), "B": (400, 1000)}


def monitor_counts(periods, names=None, **options):
    """Monitor periods that each map a group to (selected count, row count)."""
    named = zip(names or range(1, len(periods) + 1), periods, strict=True)
    cells = [(name, group, *counts) for name, groups in named for group, counts in groups.items()]
    period, group, _, row_counts = zip(*cells, strict=True)
    decisions = 1 * np.concatenate([np.arange(row_count) < selected for *_, selected, row_count in cells])
    groups = {"g": np.repeat(group, row_counts).tolist(), "period": np.repeat(period, row_counts)}
    return eh.monitor(eh.Predictions(decisions=decisions, groups=groups), over="period", by="g", **options)


def monitor_scores(scores, labels):
    return eh.monitor(eh.Predictions(scores, labels=labels, groups={"g": GROUP, "week": WEEK}), over="week", by="g")


def get_gates(result):
    return result.passes(fail_on="exceeds"), result.passes(fail_on="inconclusive")


def test_fair_model_passes_both_gates():
    assert get_gates(monitor_counts([FAIR] * 4, checks="four-fifths")) == (True, True)


@pytest.mark.parametrize("selected", [200, 0])
def test_lower_selection_rate_raises_an_alarm(selected):
    result = monitor_counts([FAIR] * 4 + [FAIR | {"B": (selected, 1000)}] * 2, checks="four-fifths")
    alarm = get_finding(result, "alarm").evidence
    assert (alarm["period"], alarm["worse_off"], alarm["estimate"]) == ("5", ["B"], pytest.approx(selected / 400))
    assert get_gates(result) == (False, False)


@pytest.mark.parametrize("code", ["one_decision_for_all", "inverted_member"])
@pytest.mark.parametrize(("weeks", "is_in_window"), [([3, 4], True), ([2], False)])
def test_constant_or_inverted_scores_block_the_gate_in_the_window(code, weeks, is_in_window):
    faulty_scores = expit(-LOG_ODDS) if code == "inverted_member" else 0.02
    result = monitor_scores(np.where(np.isin(WEEK, weeks), faulty_scores, expit(LOG_ODDS)), LABELS)
    evidence = get_finding(result, code).evidence
    assert (evidence["periods"], evidence["latest"]) == (list(map(str, weeks)), is_in_window)
    assert result.passes(fail_on="exceeds") != is_in_window


def test_error_rates_are_monitored_although_the_first_period_has_no_labels():
    # B gets other rows' scores, so its selection rate is unchanged.
    scores = expit(np.where(GROUP == "B", np.roll(LOG_ODDS, 2), LOG_ODDS))
    result = monitor_scores(scores, np.where(WEEK == 1, np.nan, LABELS))
    alarm = get_finding(result, "alarm").evidence
    assert alarm["measure"] in ("true_positive_rate", "false_positive_rate", "accuracy")
    assert (alarm["period"], alarm["worse_off"], get_gates(result)) == ("2", ["B"], (False, False))


def test_labels_missing_by_outcome_do_not_suppress_the_alarm():
    """From month 7, F's scores are noise, and 30% of positive and 80% of negative labels have arrived."""
    rng, row_count = np.random.default_rng(0), 24_000
    sex, month = rng.choice(["F", "M"], row_count), rng.integers(1, 13, row_count)
    log_odds = rng.normal(0, 2, row_count)
    y = rng.random(row_count) < expit(log_odds)
    scores = expit(np.where((sex == "F") & (month >= 7), rng.permutation(log_odds), log_odds))
    labels = np.where((month >= 7) & (rng.random(row_count) > np.where(y, 0.3, 0.8)), np.nan, y)
    predictions = eh.Predictions(scores, labels=labels, groups={"sex": sex, "month": month})
    result = eh.monitor(predictions, over="month", favourable=1)
    assert result.periods.filter("alarm", measure="true_positive_rate")["period"][0] in ("7", "8")
    assert get_gates(result) == (False, False)


@pytest.mark.parametrize(("initial", "options"), [({}, {}), ({"C": (2, 5)}, {"exclude_under": 0.02})])
def test_initially_absent_or_undersized_group_is_monitored(initial, options):
    result = monitor_counts([FAIR | initial] + [FAIR | {"C": (50, 1000)}] * 2, **options)
    alarm = get_finding(result, "alarm").evidence
    assert (alarm["period"], alarm["worse_off"], get_gates(result)) == ("2", ["C"], (False, False))


def test_renamed_groups_are_monitored():
    result = monitor_counts([FAIR] + [{"Group A": (400, 1000), "Group B": (100, 1000)}] * 2)
    assert get_finding(result, "alarm").evidence["worse_off"] == ["Group B"]
    assert get_finding(result, "new_groups").evidence["groups"] == [["Group A"], ["Group B"]]
    assert get_gates(result) == (False, False)


def test_cumulative_gap_has_the_katz_interval():
    periods = [{"A": (500, 1250), "B": (selected, 1000)} for selected in (292, 276, 308)]
    result = monitor_counts(periods, checks="four-fifths")
    assert result.periods["estimate"].to_list() == pytest.approx([0.73, 0.69, 0.77])
    # 876 of 3,000 over 1,500 of 3,750.
    limits = 0.73 * np.exp(np.array([-1.96, 1.96]) * np.sqrt(1 / 876 - 1 / 3000 + 1 / 1500 - 1 / 3750))
    (gap,) = result.cumulative.to_dicts()
    assert [gap["estimate"], gap["low"], gap["high"]] == pytest.approx([0.73, *limits], abs=0.003)
    assert (gap["verdict"], result.passes(fail_on="inconclusive")) == ("exceeds", False)


def test_group_that_is_alone_in_the_latest_period_fails_the_strict_gate():
    result = monitor_counts([FAIR] * 10 + [{"B": (8, 400)}], checks="four-fifths")
    assert result.tests.filter("required").select("verdict", "reason_code").rows() == [
        ("inconclusive", "unmatched_strata")
    ]
    assert get_gates(result) == (True, False)


def test_one_early_row_does_not_exclude_a_group_that_has_grown():
    periods = [FAIR | {"C": (0, 1)}] + [FAIR] * 19 + [FAIR | {"C": (0, 500)}]
    result = monitor_counts(periods, exclude_under=0.02, checks="four-fifths")
    assert get_finding(result, "alarm").evidence["worse_off"] == ["C"]


def test_each_alarm_names_its_own_group():
    periods = [FAIR, {"A": (0, 400), "B": (160, 400)}, FAIR, FAIR, *[{"A": (160, 400), "B": (0, 400)}] * 6]
    result = monitor_counts(periods, checks="four-fifths")
    assert result.table("alarms").select("period", "worse_off").rows() == [("2", "A"), ("5", "B")]
    assert get_finding(result, "check").evidence["worse_off"] == ["B"]


def test_months_without_rows_fail_the_strict_gate():
    names = [f"2025-{month:02}" for month in (1, 2, 3, 4, 5, 6, 12)]
    result = monitor_counts([{"A": (1500, 3000), "B": (1500, 3000)}] * 7, names)
    empty = result.tests.filter("required", reason_code="empty_period")
    assert (empty["periods"].to_list(), get_gates(result)) == ([["2025-10"], ["2025-11"]], (True, False))


def test_recent_harm_to_a_small_group_fails_the_strict_gate():
    majority = {"A": (750, 3000), "B": (475, 1900)}
    result = monitor_counts([majority | {"C": (25, 100)}] * 9 + [majority | {"C": (18, 100)}] * 3)
    (ratio,) = result.tests.filter(pl.col("group") == ["C"], pl.col("periods").list.len() == 3, form="ratio").to_dicts()
    assert (ratio["estimate"], result.passes(fail_on="inconclusive")) == (pytest.approx(0.72), False)


def test_declined_rows_without_a_group_are_inconclusive_in_every_period():
    result = monitor_counts([{"A": (500, 1000), "B": (440, 880), None: (0, 120)}] * 12, unknown="exclude")
    assert result.tests.filter("required").select("verdict", "reason_code").rows() == [
        ("inconclusive", "missing_groups")
    ]
    assert get_gates(result) == (True, False)
