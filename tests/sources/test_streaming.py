"""Streamed input gives the same results as input in memory."""

import gzip
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._io import shards
from tests.helpers import RANKING_MEASURES, assert_audits_equal, generate_arrays, generate_predictions, get_row

SCORES, LABELS, GROUP = generate_arrays(1500, groups="ABC")
# Sorted, so that partitions lack groups and labels. Clusters span partitions.
TABLE = pl.DataFrame(
    {
        "y": np.where(LABELS, "yes", "no"),
        "g": GROUP,
        "household": np.arange(1500) % 400,
        "w": np.arange(1500) % 5 + 0.5,
        "h": np.arange(1500) % 2,
    }
)
TABLE = (
    TABLE.hstack(pl.DataFrame(SCORES, [f"s{member}" for member in range(4)], orient="col"))
    .sort("y", "g")
    .with_row_index("id")
)
OPTIONS = {"scores": "s*", "label": "y", "positive": "yes", "groups": ["g", "h"]}


@pytest.fixture(autouse=True)
def _use_small_partitions(monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "VALUES_PER_SHARD", 2000)
    monkeypatch.setattr(shards, "BYTES_PER_SHARD", 30_000)
    monkeypatch.chdir(tmp_path)
    TABLE.write_parquet("t.parquet")


def summarize_findings(result):
    return [(finding.code, finding.verdict) for finding in result.findings]


def read_and_scan(path, **options):
    scan = eh.scan_predictions(path, **options)
    assert len(list(scan)) >= 3
    return eh.read_predictions(path, **options), scan


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("t.parquet", {}),
        ("t.csv", {}),
        ("directory", {"cluster": "household", "weight": "w"}),
        ("t.parquet", {"id": "id", "runs": 2, "scale": "score", "threshold": 0.4}),
        ("bare.parquet", {"with_": "t.csv"}),
    ],
)
def test_streamed_equals_in_memory(path, options):
    Path("t.csv").write_text(
        "Title\n\n" + TABLE.write_csv(separator=";", decimal_comma=True).replace("\n7", "\n;;\n7"), newline="\r\n"
    )
    TABLE.write_parquet("directory", partition_by="g")
    TABLE.select("^s.$").write_parquet("bare.parquet")
    exact, streamed = (eh.audit(source, by=["g", ("g", "h")]) for source in read_and_scan(path, **OPTIONS | options))
    assert_audits_equal(exact, streamed, skipped_measures=RANKING_MEASURES)
    assert summarize_findings(exact) == summarize_findings(streamed)
    for model in ("members", "ensemble"):
        approximate, expected = (get_row(result.groups, "auroc", "A", model=model) for result in (streamed, exact))
        assert abs(approximate["estimate"] - expected["estimate"]) - 1e-12 <= approximate["error_bound"] < 2e-3
    assert (
        approximate["low"] is None
        if "cluster" in options
        else approximate["low"] == pytest.approx(expected["low"], abs=0.01)
    )


def test_multiclass_native_file_streams():
    generate_predictions(1000, classes=3).write_parquet("p.parquet")
    assert_audits_equal(*map(eh.audit, read_and_scan("p.parquet")), skipped_measures=RANKING_MEASURES)


@pytest.mark.filterwarnings("ignore:The policy was fitted")
@pytest.mark.parametrize("options", [{}, {"cluster": "household", "weight": "w"}])
def test_mitigate_and_its_audit_stream(options):
    in_memory, scan = read_and_scan("t.parquet", **OPTIONS, **options)
    exact, pooled = (
        eh.mitigate(source, by="g", constraint="equalized_odds", tolerance="members", confidence=None)
        for source in (in_memory, scan)
    )
    assert pooled.tolerance == pytest.approx(exact.tolerance)
    result = eh.audit(scan, policy=pooled)
    assert_audits_equal(result, eh.audit(in_memory, policy=pooled), skipped_measures=RANKING_MEASURES)
    assert result.findings[0].code == "policy_fitted_on_these_rows"
    gap = result.gaps.filter(
        pl.col("by").list.first() == "g", measure="equalized_odds", model="policy", form="largest_difference"
    )
    assert gap["estimate"].item() <= exact.tolerance + 1e-9
    assert get_row(result.groups, "accuracy", [], model="policy")["estimate"] == pytest.approx(
        exact._record.fit.after.accuracy, abs=5e-3
    )


def test_command_streams_a_large_file_automatically(run, monkeypatch):
    flags = "t.parquet --scores s* --id id"
    run(
        "mitigate",
        flags,
        "--label y --positive yes --by g --constraint equalized_odds --tolerance 0 --confidence none --out p.json",
    )
    run("apply", flags, "--policy p.json --out whole.csv")
    monkeypatch.setattr("evenhand._cli.inputs._STREAMING_THRESHOLD_BYTES", 1000)
    run("apply", flags, "--policy p.json --out streamed.csv")
    assert Path("whole.csv").read_bytes() == Path("streamed.csv").read_bytes()
    run("audit", flags, "--by g --json a.json")
    assert eh.read_audit("a.json").meta["streamed"]


def test_errors_name_the_damaged_file_and_the_invalid_row():
    Path("directory").mkdir()
    TABLE.write_parquet("directory/a.parquet")
    TABLE.with_columns(TABLE["s2"].clone().scatter(1400, None)).write_parquet("directory/b.parquet")
    with pytest.raises(eh.InputError, match=r"rows 1,141 to 1,425 of .*b\.parquet.*row 261"):
        eh.audit(eh.scan_predictions("directory", **OPTIONS))
    Path("directory/b.parquet").write_bytes(Path("t.parquet").read_bytes()[:500])
    with pytest.raises(eh.InputError, match=r"b\.parquet"):
        eh.scan_predictions("directory", **OPTIONS)


@pytest.mark.parametrize("shape", ["gzip", "json lines", "member files", "long", "zero-weight partition"])
@pytest.mark.slow
def test_other_shapes_stream(shape):
    files, options, scores = ["t.csv"], OPTIONS | {"id": "id"}, [f"s{member}" for member in range(4)]
    if shape == "gzip":
        Path((files := ["t.csv.gz"])[0]).write_bytes(gzip.compress(TABLE.write_csv().encode()))
    elif shape == "json lines":
        TABLE.write_ndjson((files := ["t.jsonl"])[0])
    elif shape == "member files":
        files = [f"{name}.csv" for name in scores]
        for digits, name in enumerate(scores, 8):
            TABLE.select("id", "y", "g", "h", name).write_csv(f"{name}.csv", float_precision=digits)
    elif shape == "long":
        TABLE.unpivot(scores, index=["id", "y", "g", "h"], value_name="s").sort("id", "variable").write_csv("t.csv")
        options |= {"member": "variable"}
    else:
        TABLE.with_columns(w=pl.col("w") * (pl.col("id") > 600)).write_csv("t.csv")
        options |= {"weight": "w"}
    in_memory, scan = read_and_scan(files, **options)
    assert len(scan) == len(in_memory)
    assert_audits_equal(eh.audit(in_memory, refer=0.1), eh.audit(scan, refer=0.1), skipped_measures=RANKING_MEASURES)
    assert eh.mitigate(scan, by="h", constraint="demographic_parity", tolerance=0.1, confidence=None).by == ("h",)


def test_unstreamable_input_warns_and_is_read_into_memory(run, monkeypatch):
    TABLE.unpivot(["s0", "s1"], index=["id", "g"], value_name="s").write_csv("long.csv")
    monkeypatch.setattr("evenhand._cli.inputs._STREAMING_THRESHOLD_BYTES", 1000)
    outcome = run("audit long.csv --scores s --member variable --id id --by g")
    assert (outcome.code, "cannot be streamed" in outcome.err, "GB of memory" in outcome.err) == (0, True, True)
    assert run("audit long.csv --scores s --member variable --id id --by g --stream").code == 2


def test_many_groups_and_members_on_few_rows_are_read_into_memory():
    generate_predictions(600, members=60, groups=[f"g{k}" for k in range(30)]).write_parquet("wide.parquet")
    assert not eh.audit(eh.scan_predictions("wide.parquet")).meta["streamed"]


@pytest.mark.parametrize("parts", [["s0", "s1"], ["s0", "s1", "s0"]])
def test_long_table_sorted_by_member_is_rejected(parts):
    long = [
        TABLE.select(pl.col("id") + 5000 * (index // 2), "g", s=name, m=pl.lit(name))
        for index, name in enumerate(parts)
    ]
    pl.concat(long).write_parquet("long.parquet")
    with pytest.raises(eh.InputError, match='not sorted by "id"'):
        eh.audit(eh.scan_predictions("long.parquet", scores="s", member="m", id="id", groups="g"))
