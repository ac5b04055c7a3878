"""Concurrent runs, and models that are resumed or loaded with a different network."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import evenhand as eh
from evenhand.train import predict, train
from tests.helpers import make_feature_table

GOLDEN = Path(__file__).parents[1] / "golden"
TABLE = make_feature_table()
OPTIONS = {"label": "y", "positive": "yes", "members": 2, "epochs": 1}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def test_concurrent_run_is_rejected_and_first_run_completes(tmp_path):
    started, released = Event(), Event()

    class BlockingExecutor(ThreadPoolExecutor):
        def submit(self, *args, **kwargs):
            started.set()
            assert released.wait(60)
            return super().submit(*args, **kwargs)

    with ThreadPoolExecutor(1) as pool, BlockingExecutor(1) as executor:
        first_run = pool.submit(train, TABLE, out=tmp_path, executor=executor, **OPTIONS)
        try:
            assert started.wait(60)
            files = read_files(tmp_path)
            for seed in (0, 1):
                with pytest.raises(eh.InputError, match="locked"):
                    train(TABLE, out=tmp_path, seed=seed, **OPTIONS)
            assert read_files(tmp_path) == files
        finally:
            released.set()
        test = first_run.result().test
    assert predict(tmp_path, TABLE[test.ids]).scores == pytest.approx(test.scores, abs=1e-6)


def test_rejected_run_keeps_model_json_without_checkpoints(tmp_path):
    train(TABLE, out=tmp_path, **OPTIONS)
    for path in list(tmp_path.glob("*.safetensors")):
        path.unlink()
    files = read_files(tmp_path)
    with pytest.raises(eh.InputError, match="seed"):
        train(TABLE, out=tmp_path, seed=1, **OPTIONS)
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("name", ["test.parquet", "learning-curve.html"])
def test_unrelated_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(eh.InputError, match=name):
        train(TABLE, out=tmp_path, by="sex", learning_curve=True, **OPTIONS)
    assert read_files(tmp_path) == {tmp_path / name: b"user data"}


class Network(nn.Module):
    def __init__(self, shape, classes, activation=torch.relu, dropout=0.2, width=8, zero_head=False, gain=1):
        super().__init__()
        self.hidden, self.dropout, self.head = (
            nn.Linear(shape[0], width),
            nn.Dropout(dropout),
            nn.Linear(width, classes),
        )
        self.activation = activation
        self.hidden.weight.data *= gain
        if zero_head:
            nn.init.zeros_(self.head.weight)

    def forward(self, values):
        return self.head(self.dropout(self.activation(self.hidden(values))))


def make_factory(**options):
    return lambda shape, classes: Network(shape, classes, **options)


@pytest.mark.parametrize(
    ("method", "original", "changed"),
    [
        ("ensemble", {}, {"activation": torch.tanh}),
        ("ensemble", {}, {"width": 9}),
        ("ensemble", {"activation": nn.ReLU()}, {"activation": nn.ReLU6()}),
        ("ensemble", {"zero_head": True}, {"zero_head": True, "activation": torch.tanh}),
        ("bayes-by-backprop", {}, {"activation": torch.tanh}),
        ("dropout", {}, {"dropout": 0.5}),
    ],
)
def test_different_network_is_rejected(tmp_path, method, original, changed):
    options = OPTIONS | {"out": tmp_path, "method": method}
    test = train(TABLE, network=make_factory(**original), **options).test
    files = read_files(tmp_path)
    with pytest.raises(eh.InputError, match="different network"):
        train(TABLE, network=make_factory(**changed), **options)
    with pytest.raises(eh.InputError, match="different network"):
        predict(tmp_path, TABLE, network=make_factory(**changed))
    assert read_files(tmp_path) == files
    assert np.array_equal(train(TABLE, network=make_factory(**original), **options).test.scores, test.scores)


def test_different_initialization_is_rejected_by_train_only(tmp_path):
    test = train(TABLE, out=tmp_path, network=Network, **OPTIONS).test
    with pytest.raises(eh.InputError, match="different network"):
        train(TABLE, out=tmp_path, network=make_factory(gain=4), **OPTIONS)
    scores = predict(tmp_path, TABLE[test.ids], network=make_factory(gain=4)).scores
    assert scores == pytest.approx(test.scores, abs=1e-6)


def build_golden_network(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 4), nn.Tanh(), nn.Linear(4, classes))


@pytest.mark.parametrize("release", ["0.3", "0.4"])
def test_stored_custom_network_predicts_as_before(release):
    directory = GOLDEN / release / "custom-network"
    expected = eh.read_predictions(directory / "test.parquet")
    table = pl.read_csv(GOLDEN / "v1/table.csv")[expected.ids]
    assert predict(directory, table, network=build_golden_network).scores == pytest.approx(expected.scores, abs=1e-5)


def test_version_1_model_resumes(tmp_path):
    directory = shutil.copytree(GOLDEN / "v1/ensemble", tmp_path / "model")
    expected = eh.read_predictions(directory / "test.parquet")
    options = OPTIONS | {"by": "sex", "hidden": 4, "epochs": 5}
    assert np.array_equal(train(GOLDEN / "v1/table.csv", out=directory, **options).test.scores, expected.scores)
