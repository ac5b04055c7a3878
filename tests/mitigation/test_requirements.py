"""Lower bounds, ratios, selection rates, group-unaware policies, and warnings of harm."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import evenhand as eh
from evenhand._mitigation.side_effects import describe_error_increases, describe_group_losses, is_large_change
from evenhand._schema.policy import GroupOutcome
from tests.helpers import generate_arrays, generate_predictions

pytestmark = pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
_, LABELS, GROUP = generate_arrays(1500, groups="ABC")
PREDICTIONS = generate_predictions(1500, groups="ABC")


def compute_group_rates(policy, mask=LABELS >= 0):
    return np.array([policy.chances(PREDICTIONS)[mask & (name == GROUP)].mean() for name in "ABC"])


@pytest.mark.parametrize("randomise", [True, False])
def test_ratio_and_lower_bound_are_binding(randomise):
    options = {"ratio": 0.95, "at_least": {"true_positive_rate": 0.9}, "randomise": randomise, "confidence": None}
    policy = eh.mitigate(PREDICTIONS, by="g", constraint="demographic_parity", **options)
    assert 0.95 - 1e-9 <= compute_group_rates(policy).min() / compute_group_rates(policy).max() < 0.97
    assert 0.9 - 1e-9 <= compute_group_rates(policy, LABELS == 1).min() < 0.92
    (_, after) = eh.audit(PREDICTIONS, policy=policy)._document["repair"]["gaps"]
    assert after["estimate"] == pytest.approx(compute_group_rates(policy).min() / compute_group_rates(policy).max())


def test_select_fixes_selection_rate():
    policy = eh.mitigate(
        PREDICTIONS, by="g", constraint="equal_opportunity", tolerance=0.02, select=0.2, confidence=None
    )
    assert policy.chances(PREDICTIONS).mean() == pytest.approx(0.2)
    assert np.ptp(compute_group_rates(policy, LABELS == 1)) <= 0.02 + 1e-9


def test_infeasible_request_reports_nearest_feasible_bound():
    options = {"by": "g", "constraint": "demographic_parity", "tolerance": 0.05, "select": 0.2, "confidence": None}
    with pytest.raises(eh.InputError, match="infeasible") as error:
        eh.mitigate(PREDICTIONS, at_least={"true_positive_rate": 0.9}, **options)
    bound = float(str(error.value).partition("true_positive_rate=")[2].partition(";")[0])
    assert (
        compute_group_rates(
            eh.mitigate(PREDICTIONS, at_least={"true_positive_rate": bound}, **options), LABELS == 1
        ).min()
        >= bound - 1e-9
    )
    with pytest.raises(eh.InputError):
        eh.mitigate(PREDICTIONS, at_least={"true_positive_rate": bound + 0.001}, **options)


def make_diverse_members(seed, row_count=8000):
    rng = np.random.default_rng(seed)
    group, signal = rng.integers(2, size=row_count), rng.normal(size=row_count)
    scores = expit([2 * signal - 2 * group, signal + rng.normal(size=row_count)])
    return scores, {"labels": rng.random(row_count) < expit(2 * signal - 2 * group), "groups": {"g": group}}


@pytest.mark.parametrize("confidence", [None, 0.95])
def test_group_unaware_policy_decides_without_groups(confidence, tmp_path):
    scores, columns = make_diverse_members(0)
    options = {"by": "g", "constraint": "demographic_parity", "tolerance": 0.1, "blind": True, "confidence": confidence}
    eh.mitigate(eh.Predictions(scores, **columns), **options).write_json(tmp_path / "p.json")
    policy, (new_scores, new_columns) = eh.read_policy(tmp_path / "p.json"), make_diverse_members(1, 200_000)
    assert policy.by == ()
    assert policy.decide(eh.Predictions(scores)).mean() == pytest.approx((scores.mean(axis=0) > 0.5).mean(), abs=1e-3)
    decisions, group = policy.decide(eh.Predictions(new_scores)), new_columns["groups"]["g"]
    assert 0.04 < decisions[group == 0].mean() - decisions[group == 1].mean() < (0.1 if confidence else 0.125)


def test_infeasible_group_unaware_policy_is_not_written(run, tmp_path):
    PREDICTIONS.write_parquet("p.parquet")
    outcome = run("mitigate p.parquet --by g --constraint demographic_parity --tolerance 0.01 --blind --out p.json")
    assert (outcome.code, "no policy was made" in outcome.err, (tmp_path / "p.json").exists()) == (2, True, False)


def test_unseen_group_defaults_to_model_decision(run):
    eh.mitigate(
        generate_predictions(), by="g", constraint="demographic_parity", tolerance=0, randomise=False, confidence=None
    ).write_json("p.json")
    PREDICTIONS.write_parquet("new.parquet")
    assert "--unseen default" in run("apply new.parquet --policy p.json --out d.csv").err
    assert (
        f"{(GROUP == 'C').sum()} rows of groups"
        in run("apply new.parquet --policy p.json --out d.csv --unseen default").out
    )
    assert (pl.read_csv("d.csv")["decision"].to_numpy() == (PREDICTIONS.scores[0].mean(axis=0) > 0.5))[
        GROUP == "C"
    ].all()


def test_redundant_policy_warns_first():
    dataset = eh.Predictions(0.1 + 0.8 * LABELS, labels=LABELS, groups={"g": GROUP})
    assert str(eh.mitigate(dataset, by="g", constraint="equalized_odds", tolerance=0.05, confidence=None)).startswith(
        "Warning: Doing nothing"
    )


def test_ecg_model_is_not_degraded_by_default_and_meets_lower_bound(data):
    side_tables = [data / "ecg/gold_standard.csv", data / "ecg/attributes.csv"]
    files = sorted(data.glob("ecg/model_*.npy"))
    dataset = eh.read_predictions(
        files, dims="row,output", output=0, with_=side_tables, label="1dAVb", groups="sex", threshold=0.124
    )
    options = {"by": "sex", "constraint": "equal_opportunity", "tolerance": 0.05, "confidence": 0.95}
    with pytest.raises(eh.InputError, match="already meets"):
        eh.mitigate(dataset, **options)
    options["confidence"] = None
    probabilities = eh.mitigate(dataset, at_least={"true_positive_rate": 0.8}, **options).chances(dataset)
    assert all(
        probabilities[((dataset.labels == 1) & (dataset.groups["sex"] == sex)).to_numpy()].mean() > 0.799
        for sex in "FM"
    )


def test_edited_policy_warns_and_invalid_policy_raises(tmp_path):
    eh.mitigate(PREDICTIONS, by="g", constraint="demographic_parity", tolerance=0.05).write_json(
        path := tmp_path / "p.json"
    )
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"classes": [1, 0]}))
    with pytest.warns(eh.EvenhandWarning, match="was edited"):
        eh.read_policy(path)
    content["rules"][0]["steps"][-1]["above"] = 50
    for edit, reason in (({}, "from 0 to 1"), ({"classes": [1, 1]}, "must differ")):
        path.write_text(json.dumps(content | edit))
        with pytest.raises(eh.InputError, match=reason):
            eh.read_policy(path)


def test_harm_description_names_every_affected_group():
    groups = [
        GroupOutcome(group=["F"], before=[0.02, 0.5, 0.08], after=[0.14, 0.8, 0.22]),
        GroupOutcome(group=["M"], before=[0.09, 0.62, 0.26], after=[0.07, 0.54, 0.22]),
    ]
    tpr_clause = "the true positive rate (sensitivity) falls from 62% to 54% for M"
    fpr_clause = "the false positive rate rises from 2% to 14% for F"
    assert describe_error_increases("demographic_parity", groups, None).split("; ") == [tpr_clause, fpr_clause]
    assert describe_group_losses("demographic_parity", groups, None) == ""
    assert describe_group_losses("demographic_parity", groups, 0).split("; ") == [
        fpr_clause,
        "the favourable rate falls from 92% to 78% for F",
    ]
    assert describe_error_increases("demographic_parity", groups, 1) == fpr_clause


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (0.5, 0.56, True),
        (0.5, 0.54, False),
        (0.1, 0.07, True),
        (0.1, 0.09, False),
        (0.9, 0.93, True),
        (0.002, 0.001, False),
    ],
)
def test_large_change_is_by_difference_or_ratio_in_either_direction(before, after, expected):
    assert is_large_change(before, after) == is_large_change(after, before) == expected
