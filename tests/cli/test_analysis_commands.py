"""The compare, monitor and search commands."""

import numpy as np
import polars as pl

import evenhand as eh
from tests.helpers import generate_arrays

SCORES, LABELS, GROUP = generate_arrays(8000)


def test_commands_write_results_and_fail_their_gates(run):
    table = pl.DataFrame({"old": SCORES[0], "new": SCORES[0] ** np.where(GROUP == "A", 2, 1), "y": LABELS, "g": GROUP})
    table.with_columns(day=pl.date(2025, 1, 1) + pl.duration(days=pl.int_range(8000) // 100)).write_csv("t.csv")
    common_flags = "t.csv --label y --json out.json --html out.html --markdown out.md --excel out.xlsx"
    for command, result_type in {
        "compare --model a=old --model b=new --by g --threshold a=0.5 --threshold b=0.45 "
        "--fail-on worse": eh.Comparison,
        "monitor --scores new --by g --over day --every month --fail-on exceeds": eh.Monitoring,
        "search --scores new --among g,old --measure false_negative_rate --fail-on exceeds": eh.Search,
    }.items():
        outcome = run(command, common_flags)
        assert (outcome.code, type(eh.read_audit("out.json"))) == (1, result_type), outcome.err
        assert eh.read_audit("out.json").figures()


def test_single_glob_makes_one_model_per_column(run):
    pl.DataFrame(SCORES.T, ["s1", "s2", "s3", "s4"]).with_columns(g=GROUP).write_csv("t.csv")
    assert run("compare t.csv --model s* --by g --json c.json").code == 0
    assert eh.read_audit("c.json").meta["models"] == ["s1", "s2", "s3", "s4"]
