"""Small groups, pair ids and identifier columns."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest

import evenhand as eh
from tests.report.results import build_decisions, get_result

OUTPUT_FLAGS = "--html r.html --markdown r.md --excel r.xlsx --json r.json"


def read_reports():
    sheets = [list(sheet.values) for sheet in openpyxl.load_workbook("r.xlsx")]
    return Path("r.html").read_text(encoding="utf-8") + Path("r.md").read_text(encoding="utf-8") + str(sheets)


def list_group_rows(sheet_name, group):
    header, *rows = openpyxl.load_workbook("r.xlsx")[sheet_name].values
    return [record for row in rows if (record := dict(zip(header, row, strict=True)))["group"] == group]


@pytest.mark.parametrize(("decision", "label"), [(1, 0), (0, 1)])
def test_group_of_one_shows_only_its_row_count(run, decision, label):
    index = np.arange(2000)
    columns = {"sex": [*np.where(index % 2, "F", "M"), "X"], "hired": [*(index % 5 < 2) * 1, decision]}
    pl.DataFrame(columns | {"y": [*(index % 7 < 3) * 1, label]}, strict=False).write_csv("a.csv")
    output = run("audit a.csv --decisions hired --label y --by sex", OUTPUT_FLAGS).out
    assert ["X", "1", *["suppressed"] * 4] in [line.split() for line in output.splitlines()]
    assert "100.0%" not in output + read_reports()
    for sheet_name in ("groups", "gaps", "tests", "impact", "population"):
        for row in list_group_rows(sheet_name, "X"):
            assert {name for name, value in row.items() if type(value) in (int, float)} <= {"rows"}
    assert {(row["measure"], row["reference"]) for row in list_group_rows("tests", "X")} == {("suppressed", None)}
    stored = eh.read_audit("r.json").table("groups").filter(group="X", measure="selection_rate")
    assert stored["estimate"].to_list() == [decision]


@pytest.mark.parametrize("analysis", ["audit", "compare", "monitor"])
def test_min_group_size_suppresses_values_and_messages(tmp_path, analysis):
    source = build_decisions(A=(1000, 2000), B=(1000, 2000), C=(3, 40))
    groups = source.groups.with_columns(period=np.arange(4040) % 2)
    predictions = eh.Predictions(decisions=np.r_[np.arange(4000) % 4 < 2, np.arange(40) < 3], groups=groups)
    baseline = eh.Predictions(decisions=np.arange(4040) % 4 < 2, groups=groups)
    result = {
        "audit": lambda: eh.audit(predictions, by="g", favourable=1),
        "compare": lambda: eh.compare({"old": baseline, "new": predictions}, by="g"),
        "monitor": lambda: eh.monitor(predictions, by="g", over="period", window=2),
    }[analysis]()
    result.write_html(tmp_path / "visible.html")
    result.write_html(tmp_path / "suppressed.html", min_group_size=50)
    visible, suppressed = (
        (tmp_path / f"{name}.html").read_text(encoding="utf-8") for name in ("visible", "suppressed")
    )
    assert (">7.5%" in visible, ">7.5%" in suppressed, "(7.5%" in suppressed) == (True, False, False)


def test_earlier_release_message_about_a_small_group_is_suppressed():
    document = eh.audit(build_decisions(A=(1000, 2000), B=(500, 2000), C=(2, 3)))._document
    document["tests"], document["findings"][0]["message"] = [], "B is below A. C has 2 of 3."
    assert "2 of 3" not in repr(eh.Audit(document))


def test_pair_ids_are_written_only_on_request(run):
    scores = np.r_[np.full(100, 0.7), np.linspace(0.1, 0.9, 100)]
    ids = [f"CASE{index}" for index in range(100)] * 2
    pl.DataFrame({"case": ids, "sex": np.repeat(["M", "F"], 100), "score": scores}).write_csv("a.csv")
    command = f"audit a.csv --scores score --by sex --pair case {OUTPUT_FLAGS}"
    assert "CASE" not in run(command).out + read_reports() + Path("r.json").read_text(encoding="utf-8")
    assert eh.read_audit("r.json").table("pairs")["score"].count() > 0
    Path("c.toml").write_text("show-ids = true\nmin-group-size = 2\n", encoding="utf-8")
    assert run(command, "--config c.toml").code == 0
    assert "CASE0" in Path("r.html").read_text(encoding="utf-8")
    assert "CASE0" in [row["pair"] for row in json.loads(Path("r.json").read_bytes())["pairs"]]


def test_tables_in_python_keep_pair_ids():
    assert get_result("pairs").table("pairs")["pair"].str.starts_with("CASE").all()


@pytest.mark.parametrize("command", ["audit a.csv --by email", "search a.csv --among email --measure selection_rate"])
def test_identifier_column_is_rejected_without_its_values(run, command):
    pl.DataFrame({"email": [f"user{index}@example.com" for index in range(200)], "d": [0, 1] * 100}).write_csv("a.csv")
    result = run(command, "--decisions d")
    assert (result.code, "identifier" in result.err, "@" in result.out + result.err) == (2, True, False)


def test_tiny_tables_and_long_tails_are_not_identifiers():
    rare_groups = {f"rare{index}": (1, 1) for index in range(30)}
    assert eh.audit(build_decisions(A=(1, 1), B=(0, 1), C=(1, 2))).meta["rows"] == 4
    assert eh.audit(build_decisions(A=(500, 1000), B=(500, 1000), **rare_groups)).meta["rows"] == 2030
