"""`monitor`: its tables and options, on each kind of input."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import evenhand as eh
from tests.helpers import generate_arrays, get_finding, make_decisions_from_rates

SCORES, LABELS, GROUP = generate_arrays(8000)
WEEK = np.arange(8000) // 800 + 1


def make_weeks(week_count, first_unlabelled=99):
    """Return predictions whose scores for A fall after week 5."""
    scores = SCORES ** np.where((WEEK > 5) & (GROUP == "A"), 3, 1)
    rows = pl.DataFrame({"s": scores.mean(axis=0), "y": LABELS, "g": GROUP, "week": WEEK}).filter(week_count >= WEEK)
    rows = rows.with_columns(y=pl.when(pl.col("week") < first_unlabelled).then("y"))
    return eh.read_predictions(rows, scores="s", label="y", groups=["g", "week"])


def make_selection_rates(*b_rates):
    parts = [make_decisions_from_rates(0.5, rate) for rate in b_rates]
    groups = pl.concat(part.groups.with_columns(week=index + 1) for index, part in enumerate(parts))
    return eh.Predictions(np.concatenate([part.scores[0, 0] for part in parts]), groups=groups)


def make_rows(is_harmed):
    """Return 8 months of 3,000 rows. If `is_harmed`, B's scores are lower and uninformative in months 7 and 8."""
    rng, index = np.random.default_rng(1), np.arange(24_000)
    group, month, log_odds = np.resize(["A", "B"], len(index)), index // 3_000 + 1, rng.normal(0, 2, len(index))
    labels = 1 * (rng.random((2, len(index))) < expit(log_odds))
    scores = expit(np.where(is_harmed & (group == "B") & (month >= 7), rng.normal(-1.5, 2, len(index)), log_odds))
    columns = {"g": group, "month": month, "branch": index // 2 % 3, "person": index % 3_000}
    columns |= {"p_u": expit(log_odds), "u": labels[1], "p_v": scores, "v": labels[0]}
    return pl.DataFrame(columns | {"weight": rng.uniform(0.5, 2, len(index))})


def read_rows(source, read=eh.read_predictions, **options):
    return read(source, **{"scores": "p_v", "label": "v", "groups": ["g", "month", "branch"]} | options)


def test_new_period_without_labels_leaves_earlier_periods_unchanged():
    earlier, later = (eh.monitor(make_weeks(count, 10), over="week", tolerance=0.2) for count in (9, 10))
    assert later.periods.filter(pl.col("period") != "10").equals(earlier.periods)
    assert get_finding(later, "alarm").evidence["period"] in ("6", "7")
    latest = later.periods.filter(period="10")
    assert latest.filter(measure="true_positive_rate").select("verdict", "alarm").row(0) == ("not_assessable", True)
    assert latest.filter(measure="selection_rate")["verdict"].item() == "exceeds"
    assert later.table("groups").filter(period="10", measure="share")["estimate"].sum() == pytest.approx(1)


def test_gate_fails_past_the_horizon():
    assert eh.monitor(make_weeks(5), over="week", tolerance=0.2, ratio_tolerance=0.5).passes(fail_on="exceeds")
    result = eh.monitor(make_weeks(5), over="week", tolerance=0.2, ratio_tolerance=0.5, horizon=4)
    assert (get_finding(result, "past_horizon").evidence["period"], result.passes(fail_on="exceeds")) == ("5", False)


def test_fitted_threshold_raises():
    with pytest.raises(eh.InputError, match="threshold"):
        eh.monitor(make_weeks(5), over="week", threshold="median")


def test_exceeding_period_fails_only_the_strict_gate_before_an_alarm():
    result = eh.monitor(make_selection_rates(0.5, 0.5, 0.41), over="week")
    assert get_finding(result, "no_alarm").evidence["beyond"] == ["3"]
    assert (result.passes(fail_on="exceeds"), result.passes(fail_on="inconclusive")) == (True, False)


def test_alarm_gives_the_group_and_its_gap_since_the_change():
    result = eh.monitor(make_selection_rates(0.5, 0.5, 0.375, 0.3), over="week", checks="four-fifths")
    alarm = get_finding(result, "alarm").evidence
    assert (alarm["since"], alarm["period"], alarm["worse_off"]) == ("3", "4", ["B"])
    assert alarm["estimate"] == pytest.approx((0.375 + 0.3) / 2 / 0.5)


@pytest.mark.parametrize("is_harmed", [False, True])
@pytest.mark.parametrize(
    ("read_options", "options"),
    [
        ({}, {"checks": "auroc:difference=0.05"}),
        ({}, {"checks": "auroc:difference=0.05", "within": "branch"}),
        ({}, {"checks": "equalized_odds:difference=0.08"}),
        ({}, {"within": "branch", "tolerance": 0.08}),
        ({"scores": "p_{label}", "label": ["u", "v"]}, {"tolerance": 0.08}),
        ({"weight": "weight"}, {"tolerance": 0.08}),
        ({"cluster": "person"}, {"tolerance": 0.08}),
    ],
    ids=["auroc", "auroc-strata", "equalized-odds", "strata", "labels", "weights", "clusters"],
)
def test_gates_follow_the_harm_for_each_kind_of_input(read_options, options, is_harmed):
    predictions = read_rows(make_rows(is_harmed), **read_options)
    result = eh.monitor(predictions, over="month", by="g", favourable=1, **options)
    assert (result.passes(fail_on="exceeds"), result.passes(fail_on="inconclusive")) == (not is_harmed,) * 2
    exceeding = result.tests.filter("required", verdict="exceeds")
    assert exceeding.is_empty() != is_harmed
    assert "u" not in exceeding["output"]
    if is_harmed:
        assert get_finding(result, "alarm").evidence["period"] == "7"
        assert exceeding.select("group", "periods").row(0) == (["B"], ["7", "8"])


def test_window_auroc_is_the_mean_of_its_periods():
    rows = make_rows(is_harmed=True)
    result = eh.monitor(read_rows(rows), over="month", by="g", checks="auroc:difference=0.05")
    expected = np.mean([roc_auc_score(*rows.filter(g="B", month=month)["v", "p_v"]) for month in (7, 8)])
    assert result.tests.filter("required").select("value", "n").row(0) == (pytest.approx(expected, abs=1e-3), 3_000)


def test_window_rate_is_weighted():
    rows = make_rows(is_harmed=True)
    result = eh.monitor(read_rows(rows, weight="weight"), over="month", by="g", checks="four-fifths", window=1)
    latest = rows.filter(g="B", month=8)
    expected = np.average(latest["p_v"] > 0.5, weights=latest["weight"])
    assert result.tests["value"].item() == pytest.approx(expected)


def test_clusters_that_repeat_each_period_do_not_narrow_the_window_interval():
    rows = pl.concat(make_rows(is_harmed=False).filter(month=1).with_columns(month=month) for month in range(1, 5))
    predictions = read_rows(rows, cluster="person")
    results = [eh.monitor(predictions, over="month", by="g", checks="four-fifths", window=size) for size in (1, 4)]
    widths = [result.tests.filter("required").select(pl.col("high") - pl.col("low")).item() for result in results]
    assert widths[1] == pytest.approx(widths[0], rel=0.15)
    assert get_finding(results[1], "returning_clusters").evidence["period"] == "2"


@pytest.mark.parametrize("checks", [(), "auroc:difference=0.05"])
def test_stream_gives_the_same_tests_as_memory(tmp_path, checks):
    rows = make_rows(is_harmed=True)
    for index, partition in enumerate(rows.iter_slices(7_000)):
        partition.write_parquet(tmp_path / f"part-{index}.parquet")
    sources = read_rows(rows), read_rows(tmp_path, eh.scan_predictions)
    in_memory, streamed = (eh.monitor(source, over="month", by="g", checks=checks) for source in sources)
    assert_frame_equal(streamed.tests, in_memory.tests, abs_tol=0.01 if checks else 1e-9)
    assert streamed.periods["alarm"].equals(in_memory.periods["alarm"])


@pytest.mark.parametrize(("first_flipped", "expected_verdict"), [(4_000, "within"), (3_000, "exceeds")])
def test_flips_are_tested_in_the_window(first_flipped, expected_verdict):
    pair = np.arange(4_000)
    decisions = np.append(pair % 2, (pair % 2) ^ ((pair >= first_flipped) & (pair % 10 < 2)))
    groups = {"g": np.repeat(["he", "she"], 4_000), "month": np.tile(pair // 500, 2)}
    result = eh.monitor(eh.Predictions(decisions=decisions, groups=groups, pairs=np.tile(pair, 2)), over="month")
    (test,) = result.tests.filter("required", measure="flip_rate").to_dicts()
    assert (test["verdict"], test["estimate"]) == (expected_verdict, pytest.approx(0.2 * (first_flipped < 4_000)))
    assert result.passes(fail_on="exceeds") == (expected_verdict == "within")
