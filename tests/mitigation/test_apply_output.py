"""`apply` writes ids unchanged, or writes nothing."""

from pathlib import Path

import polars as pl
import pytest

import evenhand as eh
from tests.helpers import generate_predictions

pytestmark = pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")


@pytest.fixture(autouse=True)
def _write_policy(run):
    eh.mitigate(generate_predictions(members=1), by="g", constraint="demographic_parity", tolerance=0.2).write_json(
        "p.json"
    )


def apply_policy(run, ids, output, *flags, id_name="id"):
    pl.DataFrame({id_name: ids, "p": 0.7, "g": "A"}).write_parquet("new.parquet")
    return run("apply new.parquet --scores p --policy p.json --id", id_name, "--out", output, *flags)


@pytest.mark.parametrize(("output", "separator"), [("d.csv", ","), ("d.tsv", "\t")])
def test_inert_ids_are_exact(run, output, separator):
    ids = ["+44-20000", "+1 (555) 010-9999", "-7", "-1.5e-3", "007", "a=b", "'x", "x@example.com"]
    assert apply_policy(run, ids, output).code == 0
    assert pl.read_csv(output, separator=separator, infer_schema=False)["id"].to_list() == ids


@pytest.mark.parametrize("formula", ["=1+1", "@SUM(A1)", "+A1", "-2+3+f(1)", "\N{FULLWIDTH EQUALS SIGN}1"])
def test_formula_id_requires_parquet(run, formula):
    Path("d.csv").write_text(previous := "id,chance,decision\n1,1.0,1\n")
    result = apply_policy(run, ["a", formula], "d.csv")
    assert (result.code, ".parquet" in result.err, Path("d.csv").read_text()) == (2, True, previous)
    assert apply_policy(run, ["a", formula], "d.parquet").code == 0
    assert pl.read_parquet("d.parquet")["id"].to_list() == ["a", formula]


def test_formula_header_requires_parquet(run):
    assert (apply_policy(run, ["a", "b"], "d.csv", id_name="=A1").code, Path("d.csv").exists()) == (2, False)


def test_threshold_is_an_error(run):
    assert (apply_policy(run, ["a", "b"], "d.csv", "--threshold 0.9").code, Path("d.csv").exists()) == (2, False)
