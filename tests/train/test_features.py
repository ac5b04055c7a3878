"""Identifier-like features, rare categories, and options that would have no effect."""

import json

import numpy as np
import polars as pl
import pytest
from torch import nn

import evenhand as eh
from evenhand.train import predict, train
from tests.helpers import make_feature_table

TABLE = make_feature_table()
OPTIONS = {"label": "y", "positive": "yes", "members": 1, "epochs": 1}


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("email", [f"secret{i}@example.org" for i in range(400)], {}),
        ("email", [f"secret{i % 10}@example.org" for i in range(400)], {}),
        ("notes", [f"secret remark number {i}" for i in range(400)], {}),
        ("notes", [f"secret remark {i}" if i % 5 == 0 else None for i in range(400)], {}),
        ("name", [f"secret {i // 10}" for i in range(400)], {"cluster": "person"}),
        ("customer_id", list(range(1000, 1400)), {}),
    ],
)
def test_identifier_feature_is_rejected_without_showing_values(tmp_path, name, values, options):
    table = TABLE.with_columns(pl.Series(name, values), person=np.arange(400) // 10)
    with pytest.raises(eh.InputError, match=f'"{name}".*--drop') as error:
        train(table, out=tmp_path, **OPTIONS, **options)
    assert "secret" not in str(error.value)
    assert not (tmp_path / "model.json").exists()
    assert len(train(table, out=tmp_path, drop=name, **OPTIONS, **options).test) > 0


@pytest.mark.filterwarnings("error")
def test_rare_categories_are_not_stored(tmp_path):
    table = TABLE.with_columns(
        job=pl.Series(["bishop"] * 4 + ["pilot"] * 5 + ["nurse"] * 391),
        flag=pl.Series(["flagged"] * 3 + [None] * 397),
        split=pl.Series(["train"] * 300 + ["validation", "test"] * 50),
    )
    train(table, out=tmp_path, split="split", features=["job", "flag"], **OPTIONS)
    features = json.loads((tmp_path / "model.json").read_bytes())["features"]
    assert [feature["categories"] for feature in features] == [["nurse", "pilot"], [""]]


def test_predict_rejects_recoded_or_empty_feature(tmp_path):
    train(TABLE, out=tmp_path, **OPTIONS)
    with pytest.raises(eh.InputError, match='"sex" in 400 rows'):
        predict(tmp_path, TABLE.with_columns(pl.col("sex").replace({"F": "female", "M": "male"})))
    with pytest.raises(eh.InputError, match='"x" in 400 rows'):
        predict(tmp_path, TABLE.with_columns(x=pl.lit(None, pl.Float64)))


def build_linear_network(shape, classes):
    return nn.Linear(shape[0], classes)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("prior", {"prior": "gaussian"}),
        ("training_draws", {"training_draws": 3, "method": "dropout"}),
        ("hidden", {"hidden": 8, "network": build_linear_network}),
        ("dropout", {"dropout": 0.3, "network": build_linear_network}),
        ("image_size", {"image_size": 64}),
        ("sequence_length", {"sequence_length": 10}),
        ("standardise", {"standardise": False, "images": "x"}),
        ("drop", {"drop": "pay", "sequences": "x"}),
        ("group_features", {"group_features": True}),
        ("test_share", {"test_share": 0.2, "split": "split"}),
        ("validation_share", {"validation_share": 0.3, "split": "split"}),
        ("members", {"network": ["mlp", "mlp"]}),
        ("features", {"features": ["x", "pay"], "drop": "pay"}),
    ],
)
def test_option_without_effect_is_rejected(tmp_path, name, options):
    table = TABLE.with_columns(split=pl.Series(["train", "train", "validation", "test"] * 100))
    with pytest.raises(eh.InputError, match=name):
        train(table, out=tmp_path, **OPTIONS, **options)


def test_predict_rejects_network_for_built_in_model(tmp_path):
    train(TABLE, out=tmp_path, **OPTIONS)
    with pytest.raises(eh.InputError, match="network="):
        predict(tmp_path, TABLE, network=build_linear_network)
