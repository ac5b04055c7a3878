"""The decisions and prediction intervals that a model provides are the ones audited."""

import json
import math
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

import evenhand as eh

GOLDEN = Path(__file__).parents[1] / "golden/0.3"
DECIDED = {"scores": "p", "decisions": "decision", "label": "y", "groups": "sex"}
VALUES = {"scores": "pred", "scale": "value", "label": "y", "groups": "sex"}
BOUNDS = VALUES | {"bounds": ("q05", "q95")}


def make_decision_table(row_count=2000, min_score=0.0, thresholds=(0.3, 0.3), seed=0):
    rng = np.random.default_rng(seed)
    sex, p = rng.choice(["F", "M"], row_count), rng.uniform(min_score, 0.99, row_count)
    decision = 1 * (p > np.where(sex == "F", *thresholds))
    return pl.DataFrame({"sex": sex, "y": 1 * (rng.random(row_count) < p), "p": p, "decision": decision})


def make_bounds_table(row_count=2000, width_factors=(1, 1), seed=0):
    """The bounds are `width_factors` times as wide as they should be, for F and for M."""
    rng = np.random.default_rng(seed)
    sex, mean = rng.choice(["F", "M"], row_count), rng.normal(50, 10, row_count)
    sd = np.where(sex == "F", 6.0, 4.0) * rng.uniform(0.8, 1.2, row_count)
    half = 1.645 * sd * np.where(sex == "F", *width_factors)
    columns = {"y": rng.normal(mean, sd), "pred": mean, "sd": sd, "q05": mean - half, "q95": mean + half}
    return pl.DataFrame({"sex": sex} | columns)


def average_by_sex(table, value):
    return table.group_by("sex").agg(value.mean().alias("value")).sort("sex")["value"].to_list()


def get_estimates(result, measure, model="ensemble"):
    row_count = result.groups.filter(measure=measure, model=model).to_dicts()
    estimates = {"".join(row["group"]): row["estimate"] for row in row_count}
    return [estimates["F"], estimates["M"]]


def list_codes(result):
    return [finding.code for finding in result.findings]


@pytest.fixture(params=["whole", "streamed", "saved"])
def load(request, tmp_path, monkeypatch):
    monkeypatch.setattr("evenhand._io.shards.BYTES_PER_SHARD", 10_000)

    def open_table(table, **options):
        table.write_csv(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.csv")
        if request.param == "streamed":
            scan = eh.scan_predictions(path, **options)
            assert len(scan._partitions) > 1
            return scan
        predictions = eh.read_predictions(path, **options)
        if request.param == "whole":
            return predictions
        predictions.write_parquet(path.with_suffix(".parquet"))
        return eh.read_predictions(path.with_suffix(".parquet"))

    return open_table


@pytest.mark.parametrize(
    ("table", "score_of"),
    [
        (make_decision_table(min_score=0.52, thresholds=(0.8, 0.8)), "positive"),
        # Sorted, so that the first partitions of a stream have no score under 0.5.
        (make_decision_table(thresholds=(0.8, 0.3)).sort("p", descending=True), None),
    ],
)
def test_provided_decisions_are_audited_with_their_probabilities(load, table, score_of):
    result = eh.audit(load(table, score_of=score_of, **DECIDED))
    groups = [table.filter(sex=sex) for sex in "FM"]
    assert get_estimates(result, "selection_rate") == pytest.approx(average_by_sex(table, pl.col("decision")))
    assert get_estimates(result, "accuracy") == pytest.approx(average_by_sex(table, pl.col("decision") == pl.col("y")))
    assert get_estimates(result, "auroc") == pytest.approx([roc_auc_score(g["y"], g["p"]) for g in groups], abs=2e-3)
    assert get_estimates(result, "brier") == pytest.approx([brier_score_loss(g["y"], g["p"]) for g in groups])
    assert not {"decisions_cut_the_scores", "no_score_under_half"} & set(list_codes(result))
    assert result.meta["threshold"] is None


def test_decisions_that_threshold_a_supposed_confidence_are_diagnosed(load):
    table = make_decision_table(min_score=0.52, thresholds=(0.8, 0.8)).sort("p")
    first = eh.audit(load(table, **DECIDED)).findings[0]
    assert first.code == "decisions_cut_the_scores"
    assert first.evidence["cut"] == pytest.approx(0.8, abs=0.01)
    assert first.code not in list_codes(eh.audit(load(table, score_of="decision", **DECIDED)))
    confident = make_decision_table(thresholds=(0.5, 0.5)).with_columns(p=pl.max_horizontal("p", 1 - pl.col("p")))
    assert first.code not in list_codes(eh.audit(load(confident, **DECIDED)))


def test_every_analysis_uses_the_provided_decisions(load):
    table = make_decision_table(4000, thresholds=(0.8, 0.3)).with_columns(week=pl.int_range(4000) // 1000)
    provided, at_half = load(table, **DECIDED | {"groups": ["sex", "week"]}), DECIDED | {"decisions": None}
    assert "alarm" in list_codes(eh.monitor(provided, by="sex", over="week"))
    assert "subgroup" in list_codes(eh.search(provided, among=["sex", "week"], measure="selection_rate"))
    compared = eh.compare({"old": load(table, **at_half), "new": load(table, **DECIDED)}, by="sex")
    assert {f.verdict for f in compared.findings if f.code == "gap_change"} == {"worse"}
    assert compared.meta["thresholds"] == {"old": 0.5}


@pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
def test_policy_is_compared_with_the_provided_decisions(load, tmp_path):
    table = make_decision_table(thresholds=(0.8, 0.3))
    provided = load(table, **DECIDED)
    policy = eh.mitigate(provided, by="sex", constraint="demographic_parity", tolerance=0.02, randomise=False)
    policy.write_json(tmp_path / "policy.json")
    before = json.loads((tmp_path / "policy.json").read_text())["fit"]["before"]
    women, men = average_by_sex(table, pl.col("decision"))
    assert (before["gap"], before["selected"]) == pytest.approx((men - women, table["decision"].mean()))
    assert get_estimates(eh.audit(provided, policy=policy), "selection_rate") == pytest.approx([women, men])
    new = {"decisions": [1, 0], "groups": {"sex": ["X", "X"]}}
    assert policy.decide(eh.Predictions([0.1, 0.9], **new), unseen="default").tolist() == [1, 0]
    with pytest.raises(eh.InputError, match="--score-of positive"):
        policy.decide(eh.Predictions([0.6, 0.9], **new), unseen="default")


def test_members_with_provided_decisions_vote():
    scores, decisions = [[0.1, 0.9], [0.2, 0.8], [0.3, 0.7]], [[1, 0], [1, 1], [0, 0]]
    assert eh.row_uncertainty(eh.Predictions(scores, decisions=decisions))["decision"].to_list() == [1, 0]


def test_standard_deviations_given_as_variances_are_diagnosed(load):
    table = make_bounds_table()
    (diagnostic,) = (
        f for f in eh.audit(load(table, variances="sd", **VALUES)).findings if f.code == "intervals_off_level"
    )
    inside = (table["y"] - table["pred"]).abs() <= 1.645 * table["sd"].sqrt()
    assert diagnostic.evidence["estimate"] == pytest.approx(inside.mean())


@pytest.mark.parametrize("options", [VALUES | {"sds": "sd"}, BOUNDS])
def test_provided_intervals_have_their_coverage_and_width(load, options):
    result = eh.audit(load(table := make_bounds_table(), **options))
    assert get_estimates(result, "interval_coverage") == pytest.approx(
        average_by_sex(table, pl.col("y").is_between("q05", "q95"))
    )
    assert get_estimates(result, "interval_width") == pytest.approx(
        average_by_sex(table, pl.col("q95") - pl.col("q05"))
    )
    assert "intervals_off_level" not in list_codes(result)


def test_bounds_are_tested_against_their_level(load):
    half = make_bounds_table(width_factors=(0.41, 0.41))
    assert "intervals_off_level" in list_codes(eh.audit(load(half, **BOUNDS)))
    assert "intervals_off_level" not in list_codes(eh.audit(load(half, bounds_level=0.5, **BOUNDS)))
    assert "intervals_off_level" in list_codes(eh.audit(load(make_bounds_table(), bounds_level=0.5, **BOUNDS)))


def test_every_analysis_uses_the_provided_bounds(load):
    table = make_bounds_table(4000, width_factors=(0.5, 1)).with_columns(week=pl.int_range(4000) // 1000)
    provided, checks = (
        load(table, **BOUNDS | {"groups": ["sex", "week"]}),
        [eh.Check("interval_coverage", difference=0.05)],
    )
    assert "alarm" in list_codes(eh.monitor(provided, by="sex", over="week", checks=checks))
    assert "subgroup" in list_codes(eh.search(provided, among=["sex", "week"], measure="interval_coverage"))
    models = {"old": load(make_bounds_table(4000), **BOUNDS), "new": load(table, **BOUNDS)}
    assert "worse" in {f.verdict for f in eh.compare(models, by="sex", checks=checks).findings}


def test_mitigated_bounds_cover_each_group_on_new_rows(load):
    fitting, new = (
        make_bounds_table(6000, width_factors=(0.5, 1.6)),
        make_bounds_table(20_000, width_factors=(0.5, 1.6), seed=1),
    )
    policy = eh.mitigate(load(fitting, **BOUNDS), by="sex", constraint="equal_coverage")
    held_out = eh.read_predictions(new, **BOUNDS)
    low, high = policy.sets(held_out).T
    new = new.with_columns(low=low, high=high)
    covered = average_by_sex(new, pl.col("y").is_between("low", "high"))
    assert covered == pytest.approx([0.9, 0.9], abs=0.02)
    assert get_estimates(eh.audit(held_out, policy=policy), "set_coverage", "policy") == pytest.approx(covered)
    for sex, shift in zip("FM", average_by_sex(new, pl.col("high") - pl.col("q95")), strict=True):
        provided = fitting.filter(sex=sex)
        outside = np.sort(np.maximum(provided["q05"] - provided["y"], provided["y"] - provided["q95"]))
        assert shift == pytest.approx(outside[math.ceil(0.9 * (len(provided) + 1)) - 1], rel=1e-3)
    with pytest.raises(eh.InputError, match="--bounds"):
        policy.sets(eh.read_predictions(new, sds="sd", **VALUES))


def test_commands_mitigate_and_apply_bounds(run):
    for seed, name in enumerate(["fit.csv", "new.csv"]):
        make_bounds_table(6000, width_factors=(0.5, 1.6), seed=seed).write_csv(name)
    flags = "--scores pred --scale value --bounds q05,q95"
    fitted = run(
        "mitigate fit.csv", flags, "--label y --by sex --constraint equal_coverage --out p.json --test new.csv"
    )
    assert fitted.code == 0
    assert run("apply new.csv", flags, "--policy p.json --out out.csv").code == 0
    both = pl.read_csv("new.csv").hstack(pl.read_csv("out.csv"))
    assert average_by_sex(both, pl.col("y").is_between("low", "high")) == pytest.approx([0.9, 0.9], abs=0.025)


def test_suggested_mitigation_of_provided_decisions_runs(run):
    make_decision_table(thresholds=(0.8, 0.3)).write_csv("own.csv")
    make_decision_table(thresholds=(0.8, 0.3), seed=1).write_csv("new.csv")
    out = run("audit own.csv --scores p --decisions decision --label y --by sex --check four-fifths").out
    (line,) = (line for line in out.splitlines() if "evenhand mitigate" in line)
    arguments = shlex.split(line[line.index("evenhand mitigate") :])[1:]
    assert "--threshold" not in arguments
    assert run(arguments, "--test new.csv --html a.html", "" if "--out" in arguments else "--out p.json").code == 0


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (make_decision_table(), DECIDED | {"score_of": "decision"}, "--score-of positive"),
        (make_decision_table(), DECIDED | {"threshold": 0.4}, "no threshold applies"),
        (make_decision_table(), DECIDED | {"scores": None, "score_of": "positive"}, "Give both"),
        (
            make_decision_table().with_columns(q=pl.col("p") ** 2),
            DECIDED | {"scores": ["p", "q"]},
            "one column of decisions",
        ),
        (make_bounds_table(), VALUES | {"bounds": ("q95", "q05")}, "LOW,HIGH"),
        (make_bounds_table().with_columns(q05=float("nan")), BOUNDS, "row 1"),
        (make_bounds_table(), VALUES | {"bounds_level": 0.8}, "--bounds"),
        (make_bounds_table(), VALUES | {"sds": "sd", "variances": "sd"}, "not both"),
        (make_bounds_table().with_columns(sd=-pl.col("sd")), VALUES | {"sds": "sd"}, "not negative"),
    ],
)
def test_invalid_columns_are_rejected(table, options, message):
    with pytest.raises(eh.InputError, match=message):
        eh.read_predictions(table, **options)


def test_saved_files_of_version_3_load():
    provided = eh.read_predictions(GOLDEN / "own-decisions.parquet")
    assert eh.row_uncertainty(provided).select("score", "decision").rows() == [(0.2, 1), (0.4, 0), (0.7, 0), (0.9, 1)]
    result = eh.audit(eh.read_predictions(GOLDEN / "own-bounds.parquet"))
    assert (get_estimates(result, "interval_coverage"), get_estimates(result, "interval_width")) == ([1, 0.5], [2, 4])
    assert result.meta["bounds_level"] == 0.8
