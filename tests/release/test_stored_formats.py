"""Files that earlier releases stored open with all their content. The files in tests/golden are never rewritten."""

import gzip
import html
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.train import predict
from tests.helpers import generate_predictions
from tests.release.format_examples import make_named_label, make_predictions_by_format

GOLDEN = Path(__file__).parents[1] / "golden/0.2"
LATER = GOLDEN.parent / "0.3"


RESULT_PATHS = sorted(path for path in GOLDEN.parent.rglob("*.json.gz") if not path.name.startswith("repair"))


@pytest.mark.parametrize("path", RESULT_PATHS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_stored_result_opens_with_its_tables_and_messages(path, tmp_path):
    content = gzip.decompress(path.read_bytes())
    (tmp_path / "result.json").write_bytes(content)
    result, stored = eh.read_audit(tmp_path / "result.json"), json.loads(content)
    for name in stored.keys() & {"findings", *result._TABLES}:
        assert len(result.table(name)) == len(stored[name])
    assert [finding.message for finding in result.findings] == [finding["message"] for finding in stored["findings"]]
    assert f"{stored['meta']['rows']:,} rows" in repr(result)
    result.write_html(tmp_path / "result.html", min_group_size=1)
    page = html.unescape((tmp_path / "result.html").read_text(encoding="utf-8"))
    if "tests" not in stored:
        assert [finding.message for finding in result.findings if finding.message not in page] == []


@pytest.mark.parametrize("name", ["regression", "labels"])
def test_predictions_open_as_they_were_made(name):
    stored, made = eh.read_predictions(GOLDEN / f"{name}.parquet"), make_predictions_by_format()[name]
    assert eh.audit(stored).groups["estimate"].to_list() == pytest.approx(eh.audit(made).groups["estimate"].to_list())


@pytest.mark.filterwarnings("error")
def test_policies_decide_the_same():
    rows, stored = generate_predictions(100, seed=5), pl.read_csv(GOLDEN / "decisions.csv")
    for name in ("thresholds", "blind"):
        assert eh.read_policy(GOLDEN / f"policy-{name}.json").chances(rows) == pytest.approx(stored[name].to_numpy())
    assert np.array_equal(
        eh.read_policy(GOLDEN / "policy-sets.json").sets(rows), stored.select("has_0", "has_1").to_numpy()
    )


def test_a_regression_model_predicts_the_same():
    stored = eh.read_predictions(GOLDEN / "regression/test.parquet")
    table = pl.read_csv(GOLDEN.parent / "v1/table.csv")[stored.ids]
    assert predict(GOLDEN / "regression", table).scores == pytest.approx(stored.scores, abs=1e-5)


@pytest.mark.parametrize(("name", "expected"), json.loads((LATER / "gates.json").read_bytes()).items())
def test_stored_result_keeps_the_gate_outcomes_of_release_0_3(name, expected, tmp_path):
    content = (GOLDEN.parent / name).read_bytes()
    (tmp_path / "stored.json").write_bytes(gzip.decompress(content) if name.endswith(".gz") else content)
    result = eh.read_audit(tmp_path / "stored.json")
    result.write_json(tmp_path / "migrated.json")
    for opened in (result, eh.read_audit(tmp_path / "migrated.json")):
        assert {fail_on: opened.passes(fail_on=fail_on) for fail_on in expected} == expected


@pytest.mark.filterwarnings("error")
def test_a_policy_of_version_3_decides_the_same_and_knows_its_label(tmp_path):
    policy, stored = eh.read_policy(LATER / "policy-label.json"), json.loads((LATER / "policy-label.json").read_bytes())
    assert (stored["format_version"], stored["label"]) == (3, "repaid")
    assert policy.chances(make_named_label()) == pytest.approx(pl.read_csv(LATER / "decisions.csv")["label"].to_numpy())
    policy.write_json(tmp_path / "again.json")
    assert eh.read_policy(tmp_path / "again.json") == policy
    with pytest.raises(eh.InputError, match="repaid"):
        policy.chances(make_named_label("defaulted"))


def test_a_model_with_a_vector_feature_predicts_the_same():
    directory = GOLDEN.parent / "0.4/embedding"
    stored = eh.read_predictions(directory / "test.parquet")
    table = pl.read_parquet(directory / "table.parquet")[stored.ids]
    assert predict(directory, table).scores == pytest.approx(stored.scores, abs=1e-5)
