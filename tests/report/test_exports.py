"""Results in other tools, and as text."""

import re
import sqlite3

import openpyxl
import pandas as pd
import pytest

import evenhand as eh
from tests.helpers import generate_predictions, get_row

RESULT = eh.audit(
    generate_predictions(3000, groups=["=1+1", "a/b", "a b", "http://x.y", ""]), refer=0.1, title="Q3 *review*"
)


@pytest.mark.parametrize("name", ["findings", *eh.Audit._TABLES])
def test_every_table_is_flat(name, tmp_path):
    RESULT.table(name).write_csv(tmp_path / "t.csv")
    assert len(pd.read_csv(tmp_path / "t.csv")) == len(RESULT.table(name))


def test_a_table_goes_to_sql():
    database = sqlite3.connect(":memory:")
    RESULT.table("groups").to_pandas().to_sql("groups", database)
    cursor = database.execute(
        "select estimate from groups where measure = 'auroc' and model = 'ensemble' and [group] = '(unknown)'"
    )
    assert cursor.fetchall() == [(get_row(RESULT.groups, "auroc", [None])["estimate"],)]


def test_the_workbook_has_numbers_as_numbers_and_text_as_text(tmp_path):
    RESULT.write_excel(tmp_path / "a.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "a.xlsx")["groups"].iter_rows()
    column = dict(zip((cell.value for cell in header), zip(*rows, strict=True), strict=True))
    assert [cell.value for cell in column["estimate"]] == pytest.approx(RESULT.groups["estimate"].to_list())
    assert {(cell.data_type, cell.hyperlink) for cell in column["group"] if cell.value} == {("s", None)}
    assert "=1+1" in [cell.value for cell in column["group"]]


def test_metrics_keep_every_estimate_apart_under_plain_keys():
    metrics = RESULT.metrics()
    estimates = sum(table["estimate"].count() for table in (RESULT.groups, RESULT.gaps, RESULT.benefits))
    assert sum(not key.startswith("findings/") for key in metrics) == estimates
    assert all(re.fullmatch(r"[\w.-]+(/[\w.-]+)+", key) and len(key) <= 250 for key in metrics)
    assert metrics["groups/ensemble/accuracy"] == get_row(RESULT.groups, "accuracy", [])["estimate"]


def test_the_assertion_gives_the_failing_findings():
    eh.audit(generate_predictions(3000), checks="accuracy:difference=0.2").assert_passes(fail_on="inconclusive")
    with pytest.raises(AssertionError, match=r"(?s)The gate failed.*By g, .*selection rate"):
        eh.audit(generate_predictions(3000), checks="selection_rate:difference=0").assert_passes(fail_on="exceeds")
