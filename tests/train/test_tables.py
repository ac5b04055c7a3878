"""Training on tables, in Python and on the command line."""

import json
import math
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import evenhand as eh
from evenhand.train import _jobs, predict, train
from evenhand.train._bayesian import BayesianNetwork
from evenhand.train._fitting import compute_learning_rate_factor
from evenhand.train._settings import Settings
from tests.helpers import compute_accuracy, make_feature_table

pytestmark = pytest.mark.slow

TABLE = make_feature_table()
OPTIONS = {
    "label": "y",
    "positive": "yes",
    "by": "sex",
    "members": 3,
    "epochs": 8,
    "hidden": 16,
    "batch_size": 32,
    "learning_rate": 0.02,
}
METHODS = ["ensemble", "bayes-by-backprop", "dropout"]


@pytest.mark.parametrize("method", METHODS)
def test_method_learns_is_reproducible_and_predicts_same_after_loading(tmp_path, method):
    state = torch.get_rng_state()
    test, repeated = (train(TABLE, out=tmp_path / name, method=method, runs=2, **OPTIONS).test for name in "ab")
    assert torch.equal(state, torch.get_rng_state())
    assert compute_accuracy(test) > 0.8
    assert np.array_equal(test.scores, repeated.scores)
    assert len(np.unique(test.scores.reshape(6, -1), axis=0)) == 6
    assert eh.audit(test).meta["member_kind"] == ("independent" if method == "ensemble" else "posterior_draw")
    assert predict(tmp_path / "a", TABLE.drop("y", "sex")).scores[..., test.ids] == pytest.approx(test.scores, abs=1e-6)


def test_stacked_and_separate_training_agree(tmp_path, monkeypatch):
    stacked = train(TABLE, out=tmp_path / "a", **OPTIONS).test
    monkeypatch.setattr(_jobs, "MAX_STACKED_WEIGHTS", 0)
    assert train(TABLE, out=tmp_path / "b", **OPTIONS).test.scores == pytest.approx(stacked.scores, abs=1e-4)


def test_kl_divergence_matches_hand_calculation():
    """Four weights with posterior N(1, 1) and prior N(0, 1), on 1,000 rows."""
    layer = nn.Linear(2, 2, bias=False)
    nn.init.ones_(layer.weight)
    for batch_size in (10, 500):
        settings = Settings(initial_rho=math.log(math.e - 1), batch_size=batch_size).resolve_defaults(1000)
        network = BayesianNetwork(layer, settings)
        assert network.compute_kl_divergence().item() == pytest.approx(2)
        assert network.compute_kl_penalty().item() == pytest.approx(0.002)
    # Far from 0, only the mixture's wide component contributes, which adds ln 2 per weight.
    nn.init.constant_(layer.weight, 10)
    mixture = BayesianNetwork(layer, replace(settings, prior="mixture"))
    torch.manual_seed(0)
    assert np.mean([mixture.compute_kl_divergence().item() for _ in range(2000)]) == pytest.approx(
        4 * (50 + math.log(2)), abs=1.5
    )


def test_linear_cosine_schedule_matches_hand_calculation():
    assert [compute_learning_rate_factor("linear-cosine", epoch, 100, 0) for epoch in (0, 50)] == pytest.approx(
        [1, 0.275]
    )


def test_killed_run_releases_lock_and_resumes_to_same_result(tmp_path):
    TABLE.write_csv(tmp_path / "t.csv")
    options = OPTIONS | {"members": 8, "dropout": 0.1}
    flags = [str(part) for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    process = subprocess.Popen([sys.executable, "-m", "evenhand", "train", "t.csv", "--out", "a", *flags], cwd=tmp_path)
    while not (tmp_path / "a/run-0-member-1.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    process.wait()
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("a/*.safetensors")}
    assert len(modification_times) < 8
    with pytest.raises(eh.InputError, match="not finished"):
        predict(tmp_path / "a", TABLE)
    resumed, uninterrupted = (train(tmp_path / "t.csv", out=tmp_path / name, **options).test for name in "ab")
    assert np.array_equal(resumed.scores, uninterrupted.scores)
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}


def test_directory_with_other_settings_or_data_is_rejected_and_unchanged(tmp_path):
    train(TABLE, out=tmp_path, **OPTIONS)
    original_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(eh.InputError, match="epochs was 8, not 9"):
        train(TABLE, out=tmp_path, **OPTIONS | {"epochs": 9})
    with pytest.raises(eh.InputError, match="other data"):
        train(TABLE.with_columns(pl.col("x").reverse()), out=tmp_path, **OPTIONS)
    assert original_files == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_encoding_is_fitted_on_training_rows_and_excludes_groups(tmp_path):
    table = TABLE.with_columns(split=pl.Series(["train"] * 200 + ["valid"] * 100 + ["Test"] * 100))
    for name, options, names in (
        ("a", {}, ["x", "colour", "pay"]),
        ("b", {"group_features": True, "drop": "p*"}, ["x", "colour", "sex"]),
    ):
        assert train(table, out=tmp_path / name, split="split", **OPTIONS, **options).test.ids.to_list() == list(
            range(300, 400)
        )
        features = json.loads((tmp_path / name / "model.json").read_bytes())["features"]
        assert [feature["name"] for feature in features] == names
        assert features[0]["mean"] == pytest.approx(TABLE["x"][:200].mean())


def test_splits_are_stratified_and_keep_clusters_together(tmp_path):
    test = train(TABLE, out=tmp_path / "a", **OPTIONS).test
    assert abs((test.labels == "yes").sum() - 0.2 * (TABLE["y"] == "yes").sum()) <= 2
    for predictions in train(
        TABLE.with_columns(household=np.arange(400) // 4), out=tmp_path / "b", cluster="household", **OPTIONS
    ):
        assert set((predictions.ids // 4).value_counts()["count"]) == {4}


def test_predict_warns_of_unseen_categories_and_rejects_missing_column(tmp_path):
    train(TABLE, out=tmp_path, **OPTIONS)
    with pytest.warns(UserWarning, match='"colour" in 3 rows .*blue'):
        assert len(predict(tmp_path, TABLE[:3].with_columns(colour=pl.lit("blue")))) == 3
    with pytest.raises(eh.InputError, match='no column "pay"'):
        predict(tmp_path, TABLE.drop("pay"))


def build_custom_network(shape, classes):
    return nn.Sequential(
        nn.Linear(shape[0], 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, classes)
    )


@pytest.mark.parametrize("method", METHODS)
def test_custom_network_learns_three_classes(tmp_path, method):
    table = TABLE.with_columns(y=pl.Series(np.digitize(TABLE["x"], [-0.5, 0.5])))
    test = train(
        table, out=tmp_path, network=build_custom_network, method=method, **OPTIONS | {"positive": None, "hidden": None}
    ).test
    assert (test.classes, compute_accuracy(test) > 0.75) == ((0, 1, 2), True)
    assert predict(tmp_path, table[test.ids[:1]], network=build_custom_network).scores == pytest.approx(
        test.scores[:, :, :1], abs=1e-5
    )
    with pytest.raises(eh.InputError, match="network="):
        predict(tmp_path, table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 1e30, "optimiser": "sgd"}, "NaN"),
        ({"label": "sex", "by": None, "positive": None}, "--positive"),
        ({"label": "x"}, "not measurements"),
        ({"epoch": 3}, 'Did you mean "epochs"'),
        ({"epochs": 0}, "epochs"),
        ({"network": "cnn"}, "use mlp"),
        ({"split": "colour"}, "Use train, validation or test"),
        (
            {"method": "dropout", "hidden": None, "network": lambda shape, classes: nn.Linear(shape[0], classes)},
            "no dropout",
        ),
    ],
)
def test_invalid_options_raise_and_leave_no_model_files(tmp_path, options, message):
    with pytest.raises(eh.InputError, match=message):
        train(TABLE, out=tmp_path, **OPTIONS | options)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_train_and_predict_commands_write_auditable_predictions(run):
    TABLE.write_csv("t.csv")
    Path("train.toml").write_text(
        'table = "t.csv"\nlabel = "y"\npositive = "yes"\nby = ["sex"]\nhidden = [8, 8]\nepochs = 2\n'
    )
    assert run("train --config train.toml --members 2 --out model").code == 0
    assert run("predict model t.csv --id x --out all.parquet").code == 0
    assert eh.read_predictions("all.parquet").ids.cast(pl.Float64).to_list() == TABLE["x"].to_list()
    assert "test.parquet" in run("audit model").err
    test_row_count = len(eh.read_predictions("model/test.parquet"))
    assert f"test.parquet · {test_row_count} rows" in run("audit model/test.parquet").out
    assert "all.parquet · 400 rows" in run("audit all.parquet").out


def test_successful_train_process_writes_nothing_to_stderr(tmp_path):
    """Native extensions report leaked objects at interpreter exit, which only a subprocess shows."""
    TABLE.write_csv(tmp_path / "t.csv")
    command = [sys.executable, "-W", "error::DeprecationWarning", "-m", "evenhand", "train", "t.csv", "--out", "model"]
    flags = ["--label", "y", "--positive", "yes", "--members", "1", "--epochs", "1"]
    process = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert "leaked" not in process.stdout


def test_missing_extra_error_gives_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    outcome = run("train t.csv --label y --out model")
    assert (outcome.code, 'pip install ".[train]"' in outcome.err) == (2, True)


def test_thousands_separators_do_not_change_numeric_feature(tmp_path):
    pay = np.random.default_rng(0).integers(50_000, 9_000_000, len(TABLE)) / 100
    formats = {"plain": pay, "commas": [f"{amount:,.2f}" for amount in pay]}
    formats["points"] = [text.translate(str.maketrans(",.", ".,")) for text in formats["commas"]]
    plain, *others = (
        train(TABLE.with_columns(pay=pl.Series(values)), out=tmp_path / name, **OPTIONS).test.scores
        for name, values in formats.items()
    )
    assert all(np.array_equal(plain, other) for other in others)
