"""Damaged files give a result or an InputError, and nothing else. EVENHAND_FUZZ sets the number of trials."""

import gzip
import json
import os
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.helpers import generate_predictions, passes_lenient_gate

pytestmark = pytest.mark.slow
GOLDEN, TRIAL_COUNT = Path(__file__).parents[1] / "golden", int(os.environ.get("EVENHAND_FUZZ", 40))
TABLE = pl.DataFrame({"s": np.linspace(0, 1, 30).round(2), "y": np.arange(30) % 2, "g": ["A", 'B "b"', "é,x"] * 10})
BYTE_FRAGMENTS = [
    b'"',
    b",",
    b";",
    b"\n",
    b"\r",
    b"\0",
    b"\xff",
    b"[",
    b"{",
    b"-",
    b"1e999",
    b"nan",
    b" ",
    b"\xef\xbb\xbf",
]
JSON_VALUES = [None, -1, 0, 2, 1e300, "", "x", [], [[]], [None], {}, True, "0.5", 10**30]


def corrupt_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(data) + 1)
        data[start : start + rng.choice([0, 1, 1, 8, 200])] = BYTE_FRAGMENTS[rng.integers(len(BYTE_FRAGMENTS))] * int(
            rng.choice([0, 1, 1, 3])
        )
    return bytes(data)


def corrupt_json(rng, text):
    """Replace or remove one value at a random depth."""
    node = document = json.loads(text)
    while True:
        key = list(node)[rng.integers(len(node))] if isinstance(node, dict) else int(rng.integers(len(node)))
        if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.2:
            break
        node = node[key]
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = JSON_VALUES[rng.integers(len(JSON_VALUES))]
    return json.dumps(document)


def run_trials(name, run_trial):
    for trial in range(TRIAL_COUNT):
        with suppress(eh.InputError), warnings.catch_warnings(action="ignore"):
            run_trial(np.random.default_rng([trial, *name.encode()]))


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.jsonl", "t.json", "t.xlsx", "t.npz"])
def test_damaged_table(name, tmp_path):
    path = tmp_path / name
    {
        "t.csv": TABLE.write_csv,
        "t.csv.gz": lambda path: path.write_bytes(gzip.compress(TABLE.write_csv().encode(), mtime=0)),
        "t.jsonl": TABLE.write_ndjson,
        "t.json": TABLE.write_json,
        "t.xlsx": TABLE.write_excel,
        "t.npz": lambda path: np.savez(path, **{column.name: np.array(column.to_list()) for column in TABLE}),
    }[name](path)
    original = path.read_bytes()

    def run_trial(rng):
        path.write_bytes(corrupt_bytes(rng, original))
        reader = eh.scan_predictions if rng.random() < 0.3 else eh.read_predictions
        assert eh.audit(reader(path, scores="s", label="y", groups="g")).meta["rows"] > 0

    run_trials(name, run_trial)


@pytest.mark.parametrize("name", ["v1/policy.json", "0.2/policy-blind.json", "0.2/policy-sets.json"])
def test_damaged_policy(name, tmp_path):
    rows = (
        eh.read_predictions(GOLDEN / "v1/predictions.parquet") if name.startswith("v1") else generate_predictions(100)
    )

    def run_trial(rng):
        (tmp_path / "p.json").write_text(corrupt_json(rng, (GOLDEN / name).read_bytes()))
        policy = eh.read_policy(tmp_path / "p.json")
        assert str(policy)
        assert len(policy.sets(rows) if "sets" in name else policy.decide(rows)) == len(rows)

    run_trials(name, run_trial)


@pytest.mark.parametrize(
    "name", ["audits/policy", "0.2/audit-labels", "0.2/comparison", "0.2/monitoring", "0.2/search"]
)
def test_damaged_result(name, tmp_path):
    original = gzip.decompress((GOLDEN / f"{name}.json.gz").read_bytes())

    def run_trial(rng):
        (tmp_path / "a.json").write_text(corrupt_json(rng, original))
        result = eh.read_audit(tmp_path / "a.json")
        result.write_html(tmp_path / "a.html")
        assert passes_lenient_gate(result) in (True, False)
        assert repr(result)

    run_trials(name, run_trial)


@pytest.mark.parametrize("name", ["v1/predictions.parquet", "0.2/labels.parquet", "0.2/regression.parquet"])
def test_damaged_native_metadata(name, tmp_path):
    frame, description = pl.read_parquet(GOLDEN / name), pl.read_parquet_metadata(GOLDEN / name)["evenhand"]

    def run_trial(rng):
        frame.write_parquet(tmp_path / "p.parquet", metadata={"evenhand": corrupt_json(rng, description)})
        assert len(eh.read_predictions(tmp_path / "p.parquet")) == len(frame)

    run_trials(name, run_trial)


def test_damaged_config(run):
    TABLE.write_csv("t.csv")
    original = (
        b'files = ["t.csv"]\nscores = "s"\nlabel = "y"\nby = ["g"]\ntolerance = 0.1\nthreshold = '
        b'0.4\n[reference]\ng = "A"\n'
    )

    def run_trial(rng):
        Path("a.toml").write_bytes(corrupt_bytes(rng, original))
        assert run("audit --config a.toml").code in (0, 2)

    run_trials("config", run_trial)
