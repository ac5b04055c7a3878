"""Several labels, regression and posterior samples."""

from unittest import mock

import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from sklearn.ensemble import BaggingRegressor, RandomForestRegressor

import evenhand as eh
from evenhand.adapters import from_sklearn
from tests.helpers import assert_audits_equal, generate_arrays, get_estimate, get_finding, get_row

THRESHOLDS = {"1dAVb": 0.124, "RBBB": 0.07, "LBBB": 0.05, "SB": 0.278, "AF": 0.390, "ST": 0.174}


def audit_ecg(run, data, files):
    flags = [word for name, t in THRESHOLDS.items() for word in ("--label", name, "--threshold", f"{name}={t}")]
    side_tables = ["--with", data / "ecg/gold_standard.csv", "--with", data / "ecg/attributes.csv"]
    outcome = run(
        "audit", files, side_tables, flags, "--dims row,output --by sex --by age --bins age=40,65 --json a.json"
    )
    assert outcome.code == 0, outcome.err
    return eh.read_audit("a.json")


@pytest.mark.slow
def test_ecg_f1_scores_match_the_published_ones(run, data):
    groups = audit_ecg(run, data, [data / "ecg/model_1.npy"]).groups
    actual = [get_row(groups, "f1", [], output=name)["estimate"] for name in THRESHOLDS]
    assert actual == pytest.approx([0.897, 0.944, 1.000, 0.882, 0.870, 0.960], abs=5e-4)


@pytest.mark.slow
def test_ecg_underdiagnosis_counts(run, data):
    result = audit_ecg(run, data, sorted(data.glob("ecg/model_*.npy")))
    actual = [get_row(result.groups, "underdiagnosis", sex, output=None) for sex in "FM"]
    assert [(round(item["estimate"] * item["n"]), item["n"]) for item in actual] == [(4, 66), (3, 80)]
    assert sum("judged" in f.evidence for f in result.findings) == 6


def make_three_labels():
    scores, labels, group = zip(*(generate_arrays(2000, seed=seed) for seed in range(3)), strict=True)
    scores = np.stack(scores, axis=-1)
    scores[:, group[0] == "B", 1] **= 3
    frame = pl.DataFrame(dict(zip("xyz", labels, strict=True))).with_columns(
        z=pl.when(pl.int_range(2000) > 99).then("z")
    )
    return scores, frame, {"g": group[0]}


def test_each_label_equals_its_own_audit():
    scores, frame, groups = make_three_labels()
    inputs = eh.Predictions(scores, dims=("member", "row", "output"), labels=frame, groups=groups, threshold={"y": 0.3})
    result = eh.audit(inputs)
    for index, name in enumerate("xyz"):
        single_label = eh.audit(
            eh.Predictions(scores[..., index], labels=frame[name], groups=groups, threshold=0.3 if index == 1 else None)
        )
        for table in ("groups", "gaps", "benefits"):
            assert getattr(result, table).filter(output=name).drop("output").equals(getattr(single_label, table))
    assert get_finding(result, "decision_gap").evidence["outputs"] == ["y"]
    assert get_finding(result, "unlabelled_rows").evidence["outputs"] == ["z"]
    with pytest.raises(eh.InputError, match=r"one label at a time.*--label x"):
        eh.mitigate(inputs, by="g", constraint="equal_opportunity", tolerance=0.1)
    with pytest.raises(eh.InputError, match="3 outputs, but there are 2 labels"):
        eh.Predictions(scores, dims=("member", "row", "output"), labels=frame.drop("z"))


@pytest.mark.slow
def test_multilabel_table_saved_file_and_stream_agree(tmp_path):
    scores, frame, groups = make_three_labels()
    table = frame.with_columns(
        pl.Series("g", groups["g"]),
        *(pl.Series(f"{n}_{m}", scores[m, :, k]) for k, n in enumerate("xyz") for m in range(4)),
    )
    table.write_csv(tmp_path / "t.csv")
    options = {"scores": "{label}_*", "label": list("xyz"), "groups": "g", "threshold": {"x": "top=30%", "y": 0.3}}
    inputs = eh.read_predictions(tmp_path / "t.csv", **options)
    inputs.write_parquet(tmp_path / "p.parquet")
    assert np.allclose(inputs.scores[0], scores)
    assert (
        eh.audit(eh.read_predictions(tmp_path / "p.parquet"))
        .groups["estimate"]
        .equals(eh.audit(inputs).groups["estimate"])
    )
    with mock.patch("evenhand._io.shards.BYTES_PER_SHARD", 100_000):
        streamed = eh.audit(eh.scan_predictions(tmp_path / "t.csv", **options))
    assert get_estimate(streamed, "underdiagnosis", "B") == pytest.approx(
        get_estimate(eh.audit(inputs), "underdiagnosis", "B")
    )
    assert eh.read_predictions(tmp_path / "p.parquet", label="y").labels.to_list() == frame["y"].to_list()


def make_regression(row_count=4000, seed=0):
    """Group B's errors are twice as large, which its predicted variances ignore."""
    rng = np.random.default_rng(seed)
    group, signal = rng.choice(["A", "B"], row_count), rng.normal(40, 10, row_count)
    truth = signal + rng.normal(0, np.where(group == "B", 6, 3))
    return signal + rng.normal(0, 2, (5, row_count)), {
        "variances": rng.uniform(5, 9, (5, row_count)),
        "labels": truth,
        "groups": {"g": group},
        "scale": "value",
    }


def test_regression_measures_match_scikit_learn_and_numpy():
    means, arguments = make_regression()
    weights, is_group_b = np.random.default_rng(1).lognormal(0, 0.3, 4000), arguments["groups"]["g"] == "B"
    result = eh.audit(eh.Predictions(means, weights=weights, **arguments))
    mean, truth, total = (
        means.mean(axis=0),
        arguments["labels"],
        arguments["variances"].mean(axis=0) + means.var(axis=0),
    )
    by_row = {
        "mean_prediction": mean,
        "mean_residual": mean - truth,
        "interval_coverage": np.abs(mean - truth) <= 1.645 * np.sqrt(total),
        "aleatoric": arguments["variances"].mean(axis=0),
        "epistemic": means.var(axis=0),
        "predictive": total,
    }
    for name, item in by_row.items():
        assert get_estimate(result, name, "B") == pytest.approx(
            np.average(item[is_group_b], weights=weights[is_group_b])
        )
    for name in ("mean_absolute_error", "root_mean_squared_error"):
        assert get_estimate(result, name, "B") == pytest.approx(
            getattr(metrics, name)(truth[is_group_b], mean[is_group_b], sample_weight=weights[is_group_b])
        )
    members = np.average(np.abs(means - truth).mean(axis=0)[is_group_b], weights=weights[is_group_b])
    assert get_row(result.benefits, "mean_absolute_error", "B", reference=None)["members"] == pytest.approx(members)
    assert get_finding(result, "decision_gap").evidence["worse_off"] == ["B"]


def test_regression_supports_streaming_strata_and_equal_coverage(tmp_path):
    (means, arguments), (new_means, new) = make_regression(), make_regression(20_000, 1)
    (inputs := eh.Predictions(means, **arguments)).write_parquet(tmp_path / "p.parquet")
    with mock.patch("evenhand._io.shards.VALUES_PER_SHARD", 9_000):
        assert_audits_equal(eh.audit(inputs), eh.audit(eh.scan_predictions(tmp_path / "p.parquet")))
    stratified = eh.Predictions(means, **arguments | {"groups": arguments["groups"] | {"s": np.arange(4000) % 3}})
    assert not eh.audit(stratified, within="s", checks="root_mean_squared_error:ratio=0.8").passes(fail_on="exceeds")
    policy = eh.mitigate(inputs, by="g", constraint="equal_coverage", coverage=0.8)
    low, high = policy.sets(held_out := eh.Predictions(new_means, **new)).T
    result = eh.audit(held_out, policy=policy)
    for name in "AB":
        coverage = ((low <= new["labels"]) & (new["labels"] <= high))[new["groups"]["g"] == name].mean()
        assert coverage == pytest.approx(0.8, abs=0.03)
        assert get_estimate(result, "set_coverage", name, model="policy") == pytest.approx(coverage)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"variances": -np.ones((5, 4000))}, {}, "not negative"),
        ({"variances": np.ones((4, 4000))}, {}, "4 members"),
        ({"variances": None}, {"checks": "aleatoric:ratio=0.8"}, "no variances"),
        ({}, {"checks": "accuracy:difference=0.1"}, "predicts values"),
        ({}, {"threshold": 3}, "predicts values"),
    ],
)
def test_invalid_regression_input_is_rejected(change, options, message):
    means, arguments = make_regression()
    with pytest.raises(eh.InputError, match=message):
        eh.audit(eh.Predictions(means, **arguments | change), **options)


@pytest.mark.parametrize("model", [RandomForestRegressor(5), BaggingRegressor(n_estimators=5, max_features=0.6)])
def test_regressor_members_average_to_its_prediction(model):
    means, arguments = make_regression(300)
    inputs = from_sklearn(
        model.fit(means.T, arguments["labels"]), means.T, labels=arguments["labels"], groups=arguments["groups"]
    )
    assert (inputs.members, inputs.scores[0].mean(axis=0)) == (5, pytest.approx(model.predict(means.T)))


def test_posterior_draws_are_members_and_are_thinned_evenly(tmp_path):
    samples = np.random.default_rng(0).random((4, 30, 2500))
    with pytest.warns(eh.EvenhandWarning, match="of 10,000 posterior draws, 5,000"):
        inputs = eh.Predictions(samples, dims=("chain", "row", "draw"))
    assert (inputs.scores[0] == samples.transpose(0, 2, 1).reshape(-1, 30)[::2]).all()
    np.savez(tmp_path / "p.npz", scores=samples[..., :5], g=np.arange(30) % 2)
    meta = eh.audit(eh.read_predictions(tmp_path / "p.npz", scores="scores", dims="chain,row,draw", groups="g")).meta
    assert (meta["members"], meta["member_kind"]) == (20, "posterior_draw")


def test_single_precision_values_give_no_warning():
    assert eh.Predictions(np.arange(5, dtype=np.float32), scale="value").scores.ravel().tolist() == [0, 1, 2, 3, 4]
