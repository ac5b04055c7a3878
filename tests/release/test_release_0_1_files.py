"""Files that release 0.1 stored give the same results. The files in tests/golden are never rewritten."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

import evenhand as eh
from evenhand.train import predict
from tests.release.pinned_audits import is_corrected_interval

GOLDEN = Path(__file__).parents[1] / "golden"


def test_version_1_predictions_and_config_reproduce_the_stored_audit(run):
    shutil.copytree(GOLDEN / "v1", "v1")
    assert run("audit --config v1/audit.toml --json current.json").code == 0
    stored, current = eh.read_audit("v1/audit.json"), eh.read_audit("current.json")
    key_columns = {"groups": ["model", "label"], "gaps": ["model", "form", "reference"], "benefits": ["reference"]}
    for table, columns in key_columns.items():
        expected_rows, actual_rows = (
            {str([row[name] for name in ["measure", "by", "group", *columns]]): row for row in frame.to_dicts()}
            for frame in (getattr(stored, table), getattr(current, table))
        )
        for key, expected in expected_rows.items():
            has_member_variance = expected["measure"].startswith(("aleatoric", "epistemic", "predictive", "diversity"))
            is_changed = (table == "gaps" and has_member_variance) or is_corrected_interval(
                table, expected, stored.meta
            )
            for name in ["estimate"] if is_changed else ["estimate", "low", "high"]:
                assert actual_rows[key][name] == pytest.approx(expected[name], abs=1e-7), key
    assert {finding.code for finding in stored.findings} == {finding.code for finding in current.findings}
    assert stored.meta["input_hash"] == current.meta["input_hash"]


def test_version_1_policy_gives_the_same_decisions():
    policy, rows = eh.read_policy(GOLDEN / "v1/policy.json"), eh.read_predictions(GOLDEN / "v1/predictions.parquet")
    stored = pl.read_csv(GOLDEN / "v1/decisions.csv")
    assert policy.randomises
    assert policy.chances(rows) == pytest.approx(stored["chance"].to_numpy())
    assert policy.decide(rows).tolist() == stored["decision"].to_list()


@pytest.mark.parametrize("method", ["ensemble", "bayes-by-backprop", "dropout"])
def test_version_1_model_gives_the_same_scores(method):
    stored = eh.read_predictions(GOLDEN / f"v1/{method}/test.parquet")
    table = pl.read_csv(GOLDEN / "v1/table.csv")[stored.ids]
    assert predict(GOLDEN / f"v1/{method}", table).scores == pytest.approx(stored.scores, abs=1e-5)


@pytest.mark.parametrize("network", ["cnn", "transformer"])
def test_version_1_model_of_images_or_sequences_gives_the_same_scores(network):
    stored = eh.read_predictions(GOLDEN / f"v1/{network}/test.parquet")
    scores = predict(GOLDEN / f"v1/{network}", GOLDEN / "v1/media.csv").scores
    assert scores[..., stored.ids.to_numpy()] == pytest.approx(stored.scores, abs=1e-4)


def test_version_2_model_reads_12_bit_images_on_its_own_scale(tmp_path):
    shutil.copytree(GOLDEN / "v1/cnn", tmp_path / "model")
    shutil.copy(GOLDEN / "v2/model.json", tmp_path / "model")
    fifths = np.arange(64).reshape(8, 8) % 4
    Image.fromarray((51 * fifths).astype(np.uint8)).save(tmp_path / "8.png")
    Image.fromarray((819 * fifths).astype(np.uint16)).save(tmp_path / "12.png")
    scores = predict(tmp_path / "model", {"image": [str(tmp_path / name) for name in ("8.png", "12.png")]}).scores
    assert scores[0, 0, 0] == pytest.approx(scores[0, 0, 1], abs=1e-7)
