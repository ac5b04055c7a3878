"""The next step: a suggested command runs as printed, and advice that would hide a harm is not given."""

import json
import math
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import evenhand as eh
from tests.helpers import get_finding
from tests.report.results import GROUP, IS_B, LABELS, LOGITS, NOISE, build_predictions, get_report


@pytest.fixture(scope="module")
def loans():
    rng = np.random.default_rng(5)
    race = rng.choice(["Black", "White"], 9000, p=[0.3, 0.7])
    risk = expit(rng.normal(-2.4 + 1.1 * (race == "Black"), 1.2))
    return pl.DataFrame({"risk": risk.round(4), "bad": 1 * (rng.random(9000) < risk), "race": race, "id": range(9000)})


def run_suggested_command(run, *arguments):
    (command,) = [line for line in run("audit", *arguments).out.splitlines() if line.startswith("  evenhand ")]
    result = run(shlex.split(command)[1:])
    assert result.code == 0, result.err


def test_suggested_mitigation_meets_the_ratio_at_the_same_selection_rate(run, loans):
    column = "applicant\xa0race"
    loans.rename({"race": column}).write_csv("my loans.csv")
    flags = "--scores risk --label bad --threshold 0.15 --favourable 0 --check four-fifths"
    run_suggested_command(run, ["my loans.csv", "--by", column], flags)
    predictions = eh.Predictions(loans["risk"], groups={column: loans["race"]})
    approved, is_black = (
        1 - eh.read_policy("trial-policy.json").chances(predictions),
        loans["race"].to_numpy() == "Black",
    )
    # The guarantee leaves a margin above the ratio.
    assert 0.8 < approved[is_black].mean() / approved[~is_black].mean() < 0.86
    assert approved.mean() == pytest.approx((loans["risk"] <= 0.15).mean(), abs=0.002)


@pytest.mark.parametrize(
    ("flags", "constraint"),
    [
        (
            "all.csv --check true_positive_rate:difference=0.05 --decision-names 0=approved,1=declined",
            "equal_opportunity",
        ),
        ("all.csv --check equalized_odds:difference=0.1", "equalized_odds"),
        ("all.csv --check four-fifths --threshold top=30% --positive 1", "demographic_parity"),
        ("all.csv --check four-fifths --by id --bins id=4000 --missing n/a", "demographic_parity"),
        ("scores.csv --with people.csv --id id --check selection_rate:difference=0.05", "demographic_parity"),
    ],
)
def test_suggested_command_keeps_the_input_options(run, loans, flags, constraint):
    loans.write_csv("all.csv")
    loans.drop("race").write_csv("scores.csv")
    loans.select("id", "race").write_csv("people.csv")
    threshold = "" if "--threshold" in flags else "--threshold 0.15"
    run_suggested_command(run, flags, "--scores risk --label bad --by race", threshold)
    assert json.loads(Path("trial-policy.json").read_bytes())["constraint"] == constraint


def test_no_mitigation_is_suggested_for_rows_that_mitigate_rejects():
    logits = LOGITS - IS_B
    selective = build_predictions(logits, labels=np.where((logits < 0) | (NOISE[0] > 1.3), LABELS, np.nan))
    with pytest.raises(eh.InputError):
        eh.mitigate(selective, by="g", constraint="equal_opportunity", tolerance=0.05)
    opportunity = eh.audit(selective, by="g", checks="true_positive_rate:difference=0.05")
    assert get_report(opportunity).next_step.command == "--weight COL"
    # Demographic parity at a fixed selection rate needs no labels.
    for options in ({}, {"checks_only": True}, {"checks_only": True, "favourable": 0}):
        parity = eh.audit(selective, by="g", checks="four-fifths", **options)
        assert "--select 0.35" in get_report(parity).next_step.command
    assert eh.mitigate(selective, by="g", constraint="demographic_parity", ratio=0.8, select=0.35).by
    unknown = build_predictions(logits, np.where(GROUP == "C", "", GROUP))
    assert not get_report(eh.audit(unknown, by="g", checks="four-fifths", unknown="exclude")).next_step.command


def test_excluding_a_failing_group_is_never_suggested():
    groups = np.repeat(["A", "B", "N"], [2500, 1485, 15])
    scores = LOGITS + NOISE[0] / 5 + 2 * (groups == "N")
    result = eh.audit(
        eh.Predictions(scores, sds=np.full(4000, 0.2), labels=LOGITS, groups={"g": groups}, scale="value")
    )
    assert not result.passes(fail_on="exceeds")
    assert "--exclude-under" not in repr(result)


def test_inconclusive_monitoring_names_a_longer_window():
    index = np.arange(3200)
    groups = {"g": np.where(index % 400 < 200, "A", "B"), "period": index // 400}
    result = eh.monitor(eh.Predictions(decisions=index % 2, groups=groups), by="g", over="period")
    multiple = get_finding(result, "decision_gap").evidence["sample_multiple"]
    assert get_report(result).next_step.command == f"--window {math.ceil(2 * multiple)}"


def test_member_variance_calls_for_more_members():
    logits = LOGITS + NOISE[:3] * np.where(IS_B, [[0.1], [0.3], [0.9]], 0.5)
    result = eh.audit(build_predictions(logits, np.where(IS_B, "B", "A")), by="g", checks="epistemic:ratio=0.8")
    assert result.tests.filter(measure="epistemic", required=True)["reason_code"].to_list() == ["member_variance"]
    assert get_report(result).next_step.text.startswith("Add ensemble members")
