"""A policy follows the favourable decision, and prediction sets reach their coverage target."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, softmax

import evenhand as eh
from evenhand._cli.main import build_application
from tests.helpers import generate_arrays, get_finding

pytestmark = pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
PARITY = {"by": "race", "constraint": "demographic_parity", "ratio": 0.8, "confidence": None}


def generate_loans():
    """A positive decision is a decline, at a risk above 0.15."""
    rng, race = np.random.default_rng(0), np.repeat(["White", "Black", "Asian"], [7000, 2000, 1000])
    risk = expit(rng.normal(-2.8, 1.3, len(race)) + np.select([race == "Black", race == "Asian"], [1.0, -0.6], 0))
    return risk, 1 * (rng.random(len(race)) < risk), race


RISK, BAD, RACE = generate_loans()
LOANS = eh.Predictions(RISK, labels=BAD, groups={"race": RACE}, threshold=0.15)
DECLINED = float((RISK > 0.15).mean())


def compute_approval_rates(policy):
    return np.array([1 - policy.chances(LOANS)[name == RACE].mean() for name in np.unique(RACE)])


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_approvals_reach_the_ratio_at_the_same_volume(tmp_path, stream):
    pl.DataFrame({"risk": RISK, "bad": BAD, "race": RACE}).write_csv(rows := tmp_path / "loans.csv")
    flags = "--scores risk --label bad --threshold 0.15 --favourable 0 --by race --constraint demographic_parity"
    flags += f" --ratio 0.8 --confidence none --select {DECLINED} --decision-names 0=approved,1=declined {stream}"
    build_application()(
        ["mitigate", str(rows), *flags.split(), "--out", str(tmp_path / "p.json")], standalone_mode=False
    )
    policy = eh.read_policy(tmp_path / "p.json")
    rates = compute_approval_rates(policy)
    assert rates.min() / rates.max() == pytest.approx(0.8)
    assert policy.chances(LOANS).mean() == pytest.approx(DECLINED)
    document = eh.audit(LOANS, policy=policy)._document
    assert (document["meta"]["favourable"], document["meta"]["decision_names"]["0"]) == ("0", "approved")
    after = document["repair"]["gaps"][1]
    assert (after["measure"], after["estimate"]) == ("favourable_rate", pytest.approx(0.8))


def test_a_floor_on_the_favourable_rate_needs_the_direction():
    options = PARITY | {"costs": [1, 20], "at_least": {"favourable_rate": 0.7}}
    assert compute_approval_rates(eh.mitigate(LOANS, **options, favourable=0)).min() == pytest.approx(0.7)
    with pytest.raises(eh.InputError, match="favourable"):
        eh.mitigate(LOANS, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"randomise": False},
        {"confidence": 0.9},
        {"constraint": "equalized_odds"},
        {"at_least": {"favourable_rate": 0.6}},
        {"blind": True, "ratio": 0.5},
    ],
    ids=str,
)
def test_recoding_the_outcome_and_the_direction_changes_no_decision(options):
    scores, labels, group = generate_arrays(3000)
    options = {"by": "g", "constraint": "demographic_parity", "ratio": 0.9, "confidence": None} | options
    good = eh.Predictions(scores, labels=labels, groups={"g": group}, dims=("member", "row"))
    bad = eh.Predictions(1 - scores, labels=1 - labels, groups={"g": group}, dims=("member", "row"))
    first, second = eh.mitigate(good, favourable=1, **options), eh.mitigate(bad, favourable=0, **options)
    # The guarantee chooses among evenly spaced thresholds, which are counted from the highest score.
    assert np.abs(first.chances(good) + second.chances(bad) - 1).mean() < (0.02 if options["confidence"] else 1e-6)
    audits = eh.audit(good, policy=first), eh.audit(bad, policy=second)
    ratios = [result._document["repair"]["gaps"][1]["estimate"] for result in audits]
    assert ratios[0] == pytest.approx(ratios[1], abs=0.01)


def test_an_audit_takes_the_policys_direction_even_without_labels():
    named = eh.Predictions(RISK, labels=np.where(BAD, "bad", "good"), positive="bad", groups={"race": RACE})
    policy = eh.mitigate(named, **PARITY, favourable="good")
    assert eh.audit(eh.Predictions(RISK, groups={"race": RACE}), policy=policy)._document["meta"]["favourable"] == "0"
    with pytest.raises(eh.InputError, match="fitted with"):
        eh.audit(named, policy=policy, favourable="bad")


def generate_seven_classes(seed, blurred=1.0):
    """The model is as good for both groups, but the small one has few rows of the rarer labels."""
    rng, group = np.random.default_rng(seed), np.repeat(["large", "small"], [6000, 100])
    proportions = [0.55, 0.25, 0.04, 0.04, 0.04, 0.04, 0.04]
    labels = rng.choice(7, len(group), p=proportions)
    logits = 2 * (rng.normal(size=(len(group), 7)) + 2 * np.eye(7)[labels])
    scores = softmax(logits * np.where(group == "small", blurred, 1)[:, None], axis=1)
    return eh.Predictions(scores, labels=labels, groups={"g": group}, dims=("row", "class")), scores, labels, group


def test_much_larger_sets_are_a_finding_that_covering_by_group_removes():
    fitting, new = generate_seven_classes(0)[0], generate_seven_classes(1)[0]
    both, by_group = (eh.mitigate(fitting, by="g", constraint="equal_coverage", cover=c) for c in ("both", "group"))
    result, sizes = get_finding(eh.audit(new, policy=both), "uneven_set_sizes"), both.sets(new).sum(axis=1)
    assert result.evidence["sizes"] == pytest.approx([sizes[6000:].mean(), sizes[:6000].mean()])
    assert not {"uneven_set_sizes", "low_coverage"} & {f.code for f in eh.audit(new, policy=by_group).findings}


@pytest.mark.parametrize("cover", ["group", "label"])
def test_each_cell_that_is_covered_takes_its_conformal_quantile(tmp_path, cover):
    predictions, scores, labels, group = generate_seven_classes(0)
    eh.mitigate(predictions, by="g", constraint="equal_coverage", cover=cover).write_json(path := tmp_path / "p.json")
    covered = eh.read_policy(path).sets(predictions)[np.arange(len(scores)), labels]
    cells = group if cover == "group" else labels
    for rows in (cells == cell for cell in np.unique(cells)):
        assert covered[rows].sum() == -(-9 * (rows.sum() + 1) // 10)


def test_only_the_coverage_that_was_targeted_is_checked():
    predictions, scores, _, _ = generate_seven_classes(0, blurred=0.01)
    policy = eh.mitigate(predictions, by="g", constraint="equal_coverage", cover="label")
    assert "low_coverage" not in {f.code for f in eh.audit(predictions, policy=policy).findings}
    assert policy.sets(eh.Predictions(scores, dims=("row", "class"))).tolist() == policy.sets(predictions).tolist()
    shuffled = eh.Predictions(scores[::-1], labels=predictions.labels, groups=predictions.groups, dims=("row", "class"))
    assert get_finding(eh.audit(shuffled, policy=policy), "low_coverage").evidence["label"] is not None
