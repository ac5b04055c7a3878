"""A comparison reads values gap beside the build_models' overall performance and selection rates."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import balanced_accuracy_score, log_loss, roc_auc_score

import evenhand as eh
from tests.helpers import get_finding

ROWS = 20_000
LOANS = {"threshold": 0.15, "favourable": 0, "against": "reference", "reference": {"race": "White"}}


def build_models(labels, groups, **scores):
    return {name: eh.Predictions(values, labels=labels, groups=groups) for name, values in scores.items()}


@pytest.fixture(scope="module")
def loans():
    """A positive decision is a decline. The weak model knows little, and so declines few."""
    rng, race = np.random.default_rng(0), np.repeat(["White", "Black"], [15_000, 5_000])
    z = rng.normal(-2.8, 1.3, ROWS) + (race == "Black")
    weak = expit(-2.6 + 0.25 * (z - z.mean()) + rng.normal(0, 0.5, ROWS))
    return pl.DataFrame({"race": race, "bad": 1 * (rng.random(ROWS) < expit(z)), "risk": expit(z), "weak": weak})


def build_credit_models(loans):
    return build_models(loans["bad"], loans[["race"]], champion=loans["risk"], weak=loans["weak"])


def test_a_near_useless_model_is_no_alternative(loans):
    result = eh.compare(
        build_credit_models(loans), checks="four-fifths", decision_names={0: "approved", 1: "declined"}, **LOANS
    )
    selection, skill = result.findings[:2]
    assert (selection.code, skill.code) == ("selection_change", "lost_skill")
    scores = loans["risk"], loans["weak"]
    assert [selection.evidence["before"], selection.evidence["after"]] == pytest.approx(
        [(s <= 0.15).mean() for s in scores]
    )
    areas = [roc_auc_score(loans["bad"], values) for values in scores]
    assert [skill.evidence["before"], skill.evidence["after"]] == pytest.approx(areas)
    assert get_finding(result, "less_discriminatory_alternative").evidence["models"] == []


def test_plain_decisions_must_hold_their_balanced_accuracy(loans):
    decisions = [1 * (loans[name].to_numpy() > 0.15) for name in ("risk", "weak")]
    old, new = (eh.Predictions(decisions=values, labels=loans["bad"], groups=loans[["race"]]) for values in decisions)
    result = eh.compare({"old": old, "new": new}, checks="four-fifths", favourable=0)
    lost = get_finding(result, "lost_skill").evidence
    assert lost["measure"] == "balanced_accuracy"
    assert lost["after"] == pytest.approx(balanced_accuracy_score(loans["bad"], decisions[1]))
    assert get_finding(result, "less_discriminatory_alternative").evidence["models"] == []


def test_a_threshold_without_positives_is_no_alternative_though_it_ranks_as_well(loans):
    same = build_models(loans["bad"], loans[["race"]], old=loans["risk"], new=loans["risk"])
    result = eh.compare(same, checks="four-fifths", **LOANS | {"threshold": {"old": 0.15, "new": 0.6}})
    assert get_finding(result, "lost_skill").evidence["measure"] == "balanced_accuracy"
    assert get_finding(result, "less_discriminatory_alternative").evidence["models"] == []


def test_the_chosen_measures_of_performance_are_gated(loans, run, tmp_path):
    result = eh.compare(build_credit_models(loans), checks="four-fifths", performance=["auroc", "log_loss"], **LOANS)
    overall = result.differences.filter(pl.col("by").list.len() == 0)
    assert overall.select("measure", "verdict").rows() == [("auroc", "worse"), ("log_loss", "worse")]
    assert overall["after"][1] == pytest.approx(log_loss(loans["bad"], loans["weak"]))
    loans.write_csv("loans.csv")
    command = "compare loans.csv --model a=risk --model b=weak --label bad --by race --threshold 0.15 --favourable 0"
    command += " --check four-fifths --fail-on worse"
    assert [run(command + flags).code for flags in ("", " --performance accuracy", " --performance auroc")] == [1, 0, 1]


@pytest.mark.parametrize("name", ["aurok", "selection_rate", "equalized_odds", 3])
def test_invalid_performance_measure_is_rejected(loans, name):
    with pytest.raises(eh.InputError):
        eh.compare(build_credit_models(loans), performance=[name])


def test_when_both_groups_gain_the_baseline_is_not_advised():
    rng = np.random.default_rng(0)
    sex, z = rng.choice(["F", "M"], ROWS), rng.normal(0, 1.5, ROWS)
    old, new = (expit(z + rng.normal(size=ROWS) * np.where(sex == "F", f, m)) for f, m in ((1.5, 1.5), (0, 1.2)))
    candidates = build_models(rng.random(ROWS) < expit(z), {"sex": sex}, old=old, new=new)
    result = eh.compare(candidates, checks="log_loss:ratio=0.8")
    gap = get_finding(result, "gap_change")
    assert (gap.verdict, gap.evidence["lost"]) == ("worse", [])
    assert "Keep the baseline" not in repr(result)


@pytest.mark.parametrize(("favourable", "lost"), [(None, None), (1, [["B"]]), (0, [])])
def test_who_lost_by_selection_follows_the_direction(favourable, lost):
    group, index = np.repeat(["A", "B"], 2_000), np.arange(4_000) % 10
    fewer = build_models(None, {"g": group}, old=1.0 * (index < 5), new=1.0 * (index < np.where(group == "B", 2, 5)))
    result = eh.compare(fewer, favourable=favourable)
    assert get_finding(result, "gap_change").evidence["lost"] == lost


@pytest.mark.parametrize("within", [None, "branch"])
def test_runs_allow_for_retraining(within):
    """The new method's gap is 6 points on average, but from −10 to 22 by run."""
    groups, index = {"g": np.repeat(["A", "B"], ROWS // 2), "branch": np.arange(ROWS) // 100 % 2}, np.arange(ROWS) % 100

    def get_verdict(gaps):
        runs = [[[1.0 * (index < 50 + gap * (groups["g"] == "A"))] for gap in run_gaps] for run_gaps in ([0] * 3, gaps)]
        old, new = (eh.Predictions(np.array(values), dims=("run", "member", "row"), groups=groups) for values in runs)
        return get_finding(eh.compare({"old": old, "new": new}, by="g", within=within), "gap_change").verdict

    assert [get_verdict([6, 6, 6]), get_verdict([-10, 6, 22])] == ["worse", "inconclusive"]


def test_loss_of_most_positive_cases_fails_although_accuracy_rises():
    index = np.tile(np.arange(10_000), 2)
    rows = {"labels": 1 * (index < 1000), "groups": {"sex": np.repeat(["F", "M"], 10_000)}}
    # The sensitivity falls from 0.9 to 0.2, and the specificity rises from 0.8 to 1.
    decisions = {"old": (index >= 100) & (index < 2800), "new": index < 200}
    models = {name: eh.Predictions(decisions=1 * values, **rows) for name, values in decisions.items()}
    result = eh.compare(models)
    losses = result.tests.filter(kind="loss")
    assert losses.select("measure", "verdict").rows() == [("accuracy", "within"), ("balanced_accuracy", "exceeds")]
    assert losses["estimate"].to_list() == pytest.approx([0.81 - 0.92, 0.85 - 0.6])
    assert not result.passes(fail_on="worse")
    assert eh.compare(models, performance="accuracy").passes(fail_on="worse")
