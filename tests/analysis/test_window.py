"""The audit of a monitoring's latest periods, when some periods have missing rows, labels or group values."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.helpers import get_finding

MONTH, IS_B, IS_DECLINED, DRAW = pl.col("month"), pl.col("g") == "B", pl.col("risk") > 0.5, pl.col("draw")
FPR_CHECK = "false_positive_rate:difference=0.05"
WINDOW = ["10", "11", "12"]


def make_year(b_row_counts=(2_000,) * 12):
    """Return 12 months of a fair risk model's scores, for two groups and two products."""
    rng = np.random.default_rng(0)
    row_counts = np.column_stack([np.full(12, 3_000), b_row_counts]).ravel()
    month, group = np.arange(1, 13).repeat(2).repeat(row_counts), np.tile(["A", "B"], 12).repeat(row_counts)
    y = 1 * (rng.random(len(month)) < 0.3)
    risk = 1 / (1 + np.exp(1.8 - 3 * y - rng.normal(size=len(y))))
    draw, product = rng.random(len(y)), rng.choice(["card", "car"], len(y))
    return pl.DataFrame({"month": month, "g": group, "y": y, "risk": risk, "draw": draw, "product": product})


YEAR = make_year()


def set_values(rows, mask, **values):
    return rows.with_columns(pl.when(mask).then(value).otherwise(name).alias(name) for name, value in values.items())


def run_monitor(rows, checks, **options):
    predictions = eh.read_predictions(rows, scores="risk", label="y", groups=["g", "month", "product"])
    return eh.monitor(predictions, over="month", by="g", checks=checks, favourable=0, **options)


def get_gates(result):
    return result.passes(fail_on="exceeds"), result.passes(fail_on="inconclusive")


def get_failures(result):
    """Return the verdicts and reason codes of the required rows that are not within."""
    return set(result.tests.filter("required", pl.col("verdict") != "within").select("verdict", "reason_code").rows())


@pytest.mark.parametrize(
    ("window", "expected_periods", "expected_verdict"),
    [(None, WINDOW, "within"), (1, ["12"], "within"), (99, list(map(str, range(1, 13))), "exceeds")],
)
def test_window_selects_the_audited_periods(window, expected_periods, expected_verdict):
    rows = set_values(YEAR, IS_B & (MONTH <= 9) & (DRAW < 0.5), risk=0.9)
    result = run_monitor(rows, "four-fifths", window=window)
    (test,) = result.tests.filter("required").to_dicts()
    assert (test["periods"], test["verdict"]) == (expected_periods, expected_verdict)
    assert test["n"] + test["reference_n"] == 5_000 * len(expected_periods)
    assert result.meta["window"] == len(expected_periods)


def test_each_period_in_the_window_has_an_optional_row():
    result = run_monitor(YEAR, "four-fifths")
    assert result.tests.filter(~pl.col("required"))["periods"].to_list() == [["10"], ["11"], ["12"]]


@pytest.mark.parametrize(
    ("last_labelled", "label_delay", "expected_periods"),
    [(10, None, ["8", "9", "10"]), (9, None, ["7", "8", "9"]), (8, None, None), (8, 4, ["6", "7", "8"]), (11, 0, None)],
)
def test_window_ends_at_the_latest_labels_unless_they_are_overdue(last_labelled, label_delay, expected_periods):
    rows = set_values(YEAR, last_labelled < MONTH, y=None)
    result = run_monitor(rows, ["four-fifths", FPR_CHECK], label_delay=label_delay)
    ratio, error_rate = (
        result.tests.filter("required", form=form).row(0, named=True) for form in ("ratio", "difference")
    )
    assert (ratio["periods"], ratio["verdict"]) == (WINDOW, "within")
    if expected_periods:
        assert (error_rate["periods"], get_gates(result)) == (expected_periods, (True, True))
    else:
        assert (get_failures(result), get_gates(result)) == ({("not_assessable", "labels_overdue")}, (True, False))


@pytest.mark.parametrize("options", [{"window": 0}, {"window": 1.5}, {"label_delay": -1}])
def test_invalid_window_options_raise(options):
    with pytest.raises(eh.InputError, match=next(iter(options))):
        run_monitor(YEAR.head(10), "four-fifths", **options)


def test_command_passes_window_and_label_delay(run):
    set_values(YEAR, MONTH > 8, y=None).write_parquet("rows.parquet")
    command = f"monitor rows.parquet --scores risk --label y --by g --over month --check {FPR_CHECK}"
    assert run(command, "--fail-on inconclusive").code == 1
    assert run(command, "--window 2 --label-delay 4 --fail-on inconclusive --json result.json").code == 0
    assert eh.read_audit("result.json").tests.filter("required")["periods"].to_list() == [["7", "8"]]


@pytest.mark.parametrize(("months", "expected_failures"), [([11], {("not_assessable", "empty_period")}), ([5], set())])
@pytest.mark.parametrize("missing", ["rows", "labels"])
def test_empty_period_fails_only_in_the_window(months, expected_failures, missing):
    is_missing = MONTH.is_in(months)
    rows = YEAR.filter(~is_missing) if missing == "rows" else set_values(YEAR, is_missing, y=None)
    result = run_monitor(rows, FPR_CHECK)
    assert (get_failures(result), get_gates(result)) == (expected_failures, (True, not expected_failures))
    assert result.meta["periods"] == list(map(str, range(1, 13)))


@pytest.mark.parametrize("moved_fraction", [0.5, 1])
def test_rows_moved_to_an_unmatched_stratum_fail_the_strict_gate(moved_fraction):
    rows = set_values(YEAR, IS_B & (MONTH == 12) & (moved_fraction > DRAW), product=pl.lit("new"), risk=0.9)
    result = run_monitor(rows, "four-fifths", within="product")
    assert (get_failures(result), get_gates(result)) == ({("inconclusive", "unmatched_strata")}, (True, False))


def test_fair_model_passes_within_strata():
    assert get_gates(run_monitor(YEAR, "four-fifths", within="product")) == (True, True)


def test_labels_missing_by_decision_in_one_period_fail_the_strict_gate():
    result = run_monitor(set_values(YEAR, (MONTH == 12) & IS_DECLINED & (DRAW > 0.1), y=None), FPR_CHECK)
    assert (get_failures(result), get_gates(result)) == ({("inconclusive", "missing_labels")}, (True, False))


def test_undersized_periods_cannot_show_auroc_within():
    result = run_monitor(make_year([2_000] * 9 + [15] * 3), "auroc:difference=0.05")
    assert result.tests.filter("required")["verdict"].item() in ("inconclusive", "not_assessable")
    assert not result.passes(fail_on="inconclusive")


def test_harm_in_undersized_periods_fails_the_strict_gate():
    rows, check = make_year([2_000] * 10 + [12] * 2), "mean_score:difference=0.05"
    harmed = set_values(rows, IS_B & (MONTH > 10), risk=0.7 + 0.3 * pl.col("risk"))
    assert not run_monitor(harmed, check).passes(fail_on="inconclusive")
    assert run_monitor(rows, check).passes(fail_on="exceeds")


def test_late_labels_under_drift_are_not_differentially_missing():
    rows = set_values(YEAR, (MONTH > 9) & (DRAW < 0.5), risk=0.9)
    assert get_gates(run_monitor(set_values(rows, MONTH > 9, y=None), FPR_CHECK)) == (True, True)


def test_selection_ratio_passes_although_no_declined_row_has_a_label():
    rows = set_values(YEAR, IS_DECLINED, y=None)
    assert get_gates(run_monitor(rows, "four-fifths")) == (True, True)
    predictions = eh.read_predictions(rows, scores="risk", label="y", groups=["g"])
    assert eh.audit(predictions, checks="four-fifths", favourable=0).passes(fail_on="inconclusive")


def test_suggested_exclusion_removes_a_late_undersized_group():
    rows = pl.concat([YEAR, YEAR.tail(9).with_columns(g=pl.lit("C"))])
    result = run_monitor(rows, FPR_CHECK, exclude_under=0.001)
    assert not result.passes(fail_on="inconclusive")
    assert get_finding(result, "check").evidence["set_aside_with"] == "--exclude-under 0.002"
    assert get_gates(run_monitor(rows, FPR_CHECK, exclude_under=0.002)) == (True, True)


@pytest.mark.parametrize(
    ("is_blank", "expected_pass"),
    [
        (MONTH >= 4, False),
        (MONTH == 12, False),
        (MONTH <= 9, True),
        # Uniform missingness is ignored.
        ((MONTH >= 4) & (DRAW < 0.9), True),
        (DRAW < 0.7, True),
    ],
)
def test_strict_gate_fails_when_a_period_in_the_window_has_no_group_values(is_blank, expected_pass):
    result = run_monitor(set_values(YEAR, is_blank, g=None), "four-fifths", unknown="exclude")
    assert result.passes(fail_on="inconclusive") == expected_pass


@pytest.mark.parametrize("first_month", [10, 12])
def test_labelled_rows_without_group_values_do_not_count_as_late_labels(first_month):
    result = run_monitor(set_values(YEAR, first_month <= MONTH, g=None), FPR_CHECK, unknown="exclude")
    assert ("not_assessable", "empty_period") in get_failures(result)


def test_lenient_gate_passes_a_fair_model_whose_group_values_are_missing_in_one_period():
    assert run_monitor(set_values(YEAR, MONTH == 12, g=None), "four-fifths", unknown="exclude").passes(
        fail_on="exceeds"
    )


@pytest.mark.parametrize("row_count", [3, 200])
@pytest.mark.parametrize(("is_harmed", "gate"), [(pl.lit(True), "exceeds"), (IS_B & (DRAW < 0.3), "inconclusive")])
def test_partial_latest_period_does_not_hide_the_previous_one(row_count, is_harmed, gate):
    rows = set_values(YEAR, (MONTH == 12) & is_harmed, risk=0.9)
    january = YEAR.sample(row_count, seed=0).with_columns(month=pl.lit(13, pl.Int64))
    assert not run_monitor(pl.concat([rows, january]), "four-fifths").passes(fail_on=gate)
    assert run_monitor(pl.concat([YEAR, january]), "four-fifths").passes(fail_on=gate)


@pytest.mark.parametrize("first_month", [9, 12])
@pytest.mark.parametrize("is_blanked", [True, False])
def test_group_that_goes_blank_or_leaves_fails_the_strict_gate(first_month, is_blanked):
    rows, is_lost = set_values(YEAR, DRAW < 0.1, g=pl.lit("C")), (pl.col("g") == "C") & (first_month <= MONTH)
    rows = set_values(rows, is_lost, g=None) if is_blanked else set_values(rows.filter(~is_lost), DRAW > 0.9, g=None)
    result = run_monitor(rows, "four-fifths", unknown="exclude")
    assert get_gates(result) == (True, False)
    failures = result.tests.filter("required", pl.col("verdict") != "within")
    assert all(["C"] in pair for pair in failures.select("group", "reference").rows())


def test_early_missing_labels_do_not_suppress_a_later_alarm():
    rows = set_values(YEAR, IS_B & (MONTH <= 6) & IS_DECLINED, y=None)
    result = run_monitor(set_values(rows, IS_B & (MONTH >= 9) & (DRAW < 0.2), risk=0.9), FPR_CHECK)
    alarm = get_finding(result, "alarm").evidence
    assert (alarm["period"], alarm["worse_off"]) == ("9", ["B"])


def test_constant_decisions_in_the_latest_labelled_period_block_the_gate():
    rows = set_values(set_values(YEAR, MONTH == 11, risk=0.1), MONTH == 12, y=None)
    assert get_gates(run_monitor(rows, "true_positive_rate:difference=0.05")) == (False, False)


def test_first_labels_of_a_period_do_not_hide_the_previous_one():
    rows = set_values(YEAR, IS_B & (MONTH >= 11) & (DRAW < 0.12), risk=0.9)
    result = run_monitor(set_values(rows, (MONTH == 12) & (DRAW < 0.98), y=None), FPR_CHECK, horizon=10_000)
    assert result.periods.filter(period="11")["verdict"].to_list() == ["exceeds"]
    assert not result.passes(fail_on="inconclusive")


def test_precision_of_a_group_with_no_positive_decisions_is_not_assessable():
    result = run_monitor(set_values(YEAR, IS_B & (MONTH >= 9), risk=0.1), "precision:difference=0.05")
    assert result.tests.filter("required").select("group", "verdict", "reason_code").rows() == [
        (["B"], "not_assessable", "no_rows")
    ]
    assert not result.passes(fail_on="inconclusive")


@pytest.mark.parametrize(
    ("flip_rate", "missing_count", "expected_gates"),
    [(0.3, 1, (False, False)), (0, 100, (True, False)), (0, 0, (True, True))],
)
def test_incomplete_pairs_can_raise_an_alarm_and_cannot_pass(flip_rate, missing_count, expected_gates):
    pair = np.arange(6_000)
    decisions, is_flipped = pair % 2, np.random.default_rng(0).random(6_000) < flip_rate * (pair >= 5_500)
    columns = {"d": np.append(decisions, decisions ^ is_flipped), "g": np.repeat(["he", "she"], 6_000)}
    rows = pl.DataFrame(columns | {"pair": np.tile(pair, 2)}).with_columns(month=pl.col("pair") // 500)
    rows = rows.head(12_000 - missing_count)
    rows = rows.filter((pl.col("g") != "he") | (pl.col("pair") != 5_500)) if flip_rate else rows
    predictions = eh.read_predictions(rows, decisions="d", pair="pair", groups=["g", "month"])
    assert get_gates(eh.monitor(predictions, over="month", by="g", reference={"g": "he"})) == expected_gates


def test_declined_rows_that_lose_their_group_fail_the_strict_gate():
    rows = set_values(YEAR, IS_B & (MONTH >= 9) & (DRAW < 0.3), g=None, risk=0.9)
    result = run_monitor(rows, "four-fifths", unknown="exclude")
    assert (get_failures(result), get_gates(result)) == ({("inconclusive", "missing_groups")}, (True, False))


def test_group_whose_scores_fall_to_zero_fails_the_strict_gate():
    rows = set_values(YEAR, IS_B & (MONTH == 12), risk=0.0)
    assert not run_monitor(rows, "mean_score:ratio=0.8").passes(fail_on="inconclusive")


def test_group_whose_labels_stop_is_not_assessable():
    result = run_monitor(set_values(YEAR, IS_B & (MONTH >= 7), y=None), "accuracy:difference=0.05")
    assert ["B"] in result.tests.filter("required", verdict="not_assessable")["group"].to_list()
    assert not result.passes(fail_on="inconclusive")


def test_labels_that_stop_for_eight_months_fail_the_default_tests():
    result = run_monitor(set_values(YEAR, MONTH >= 5, y=None), ())
    overdue = result.tests.filter("required", reason_code="labels_overdue")
    assert set(overdue["measure"]) == {"true_positive_rate", "false_positive_rate", "accuracy"}
    assert overdue["periods"][0].to_list() == list(map(str, range(5, 13)))
    assert get_gates(result) == (True, False)


def test_labels_that_are_two_months_late_pass_the_default_tests():
    assert get_gates(run_monitor(set_values(YEAR, MONTH >= 11, y=None), ())) == (True, True)


def test_group_with_one_row_in_the_window_is_not_assessable():
    rows = pl.concat([YEAR.filter(~IS_B | (MONTH < 10)), YEAR.tail(1)])
    result = run_monitor(rows, ())
    assert result.tests.filter("required", verdict="within").is_empty()
    assert ["B"] in result.unassessed["group"].to_list()
    assert not result.passes(fail_on="inconclusive")
