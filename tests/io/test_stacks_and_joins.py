"""Files that hold different rows, and side tables that many rows share."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import evenhand as eh
from evenhand._io import shards
from tests.helpers import assert_audits_equal, get_estimate, get_finding

MONTHS = ["m-2", "m-9", "m-10"]
READERS = [eh.read_predictions, eh.scan_predictions]
OPTIONS = {"scores": "p", "label": "y", "groups": "sex"}


def generate_people(rows, seed=0):
    rng = np.random.default_rng(seed)
    p = rng.random(rows).round(4)
    columns = {"sex": rng.choice(["F", "M"], rows), "y": (rng.random(rows) < p) * 1, "p": p, "new": p**2}
    return pl.DataFrame({"id": 1000 * seed + np.arange(rows), **columns})


@pytest.fixture
def months(tmp_path):
    """Write one file per month, in three formats and two column orders, and return their concatenation."""
    frames, directory = [generate_people(300 + 7 * index, index) for index in range(3)], tmp_path / "months"
    directory.mkdir()
    frames[0].with_columns(remark=1).write_csv(directory / "m-2.csv")
    frames[1][:, ::-1].write_parquet(directory / "m-9.parquet")
    frames[2].rename({"sex": "Sex"}).write_ndjson(directory / "m-10.jsonl")
    return pl.concat(frame.with_columns(month=pl.lit(name)) for frame, name in zip(frames, MONTHS, strict=True))


@pytest.fixture
def clips(tmp_path, monkeypatch):
    """Write clips and a side table that lacks two speakers, one of whom fills partitions. Return pandas' inner join."""
    monkeypatch.setattr(shards, "BYTES_PER_SHARD", 2000)
    speaker = np.append(np.full(150, 100), np.random.default_rng(1).integers(0, 102, 850))
    table = generate_people(1000).drop("sex").with_columns(speaker=speaker)
    speakers = pl.DataFrame({"speaker_id": np.arange(100.0), "sex": ["F", "M"] * 50})
    table.write_csv(tmp_path / "clips.csv")
    speakers.write_parquet(tmp_path / "speakers.parquet")
    return pd.merge(table.to_pandas(), speakers.to_pandas(), left_on="speaker", right_on="speaker_id").sort_values("id")


@pytest.mark.parametrize("reader", READERS)
def test_stack_equals_the_concatenated_files(tmp_path, months, reader):
    options = OPTIONS | {"groups": ["sex", "month"]}
    result = eh.audit(reader(tmp_path / "months", stack="month", **options), by=["sex", "month"])
    assert get_estimate(result, "selection_rate", "m-9") == pytest.approx(
        (months.filter(month="m-9")["p"] > 0.5).mean()
    )
    expected = eh.audit(eh.read_predictions(months, **options), by=["sex", "month"])
    for measure in ("accuracy", "log_loss"):
        actual_table, expected_table = (
            audit.groups.filter(measure=measure)["estimate", "low", "high"] for audit in (result, expected)
        )
        assert actual_table.to_numpy() == pytest.approx(expected_table.to_numpy())


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_every_command_reads_a_stack(run, tmp_path, months, stream):
    stack = f"months --stack month --label y {stream}"
    assert run(f"monitor {stack} --scores p --by sex --over month --json m.json").code == 0
    assert json.loads((tmp_path / "m.json").read_text())["meta"]["periods"] == MONTHS
    assert run(f"search {stack} --scores p --among sex,month --measure accuracy").code == 0
    assert run(f"compare {stack} --model [pn]* --by sex --json c.json").code == 0
    assert json.loads((tmp_path / "c.json").read_text())["meta"]["models"] == ["p", "new"]
    assert (
        run(f"mitigate {stack} --scores p --by sex --constraint demographic_parity --ratio 0.8 --out p.json").code == 0
    )
    assert run(f"apply {stack} --scores p --id id --policy p.json --out d.csv").code == 0
    assert pl.read_csv(tmp_path / "d.csv")["id"].to_list() == months["id"].to_list()
    assert run(f"apply {stack} --scores p --policy p.json --out months/m-2.csv").code == 2
    (tmp_path / "a.toml").write_text('files = ["months/m-*"]\nstack = "month"\nscores = "p"\nby = "month"')
    assert "m-10" in run(f"audit --config a.toml {stream}").out


@pytest.mark.parametrize("extra_flags", ["", "--id id", "--stream", "--member sex"])
@pytest.mark.parametrize("step", [0, 7])
def test_monthly_files_without_stack_suggest_it(run, tmp_path, extra_flags, step):
    for index in range(2):
        generate_people(300 + step * index, index).write_csv(tmp_path / f"{index}.csv")
    outcome = run(f"audit 0.csv 1.csv --scores p --label y --by sex {extra_flags}")
    assert outcome.code == 2
    assert "--stack" in outcome.err


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize(("column", "is_flagged"), [("month", True), ("seed", False)])
def test_members_that_disagree_on_a_column_are_flagged(tmp_path, reader, kind, column, is_flagged):
    paths = [tmp_path / f"{index}.{kind}" for index in range(3)]
    for index, path in enumerate(paths):
        frame = generate_people(300, index).select(
            "p", "new", pl.lit(index).alias(column), id=np.arange(300), sex=np.repeat(["F", "M"], 150)
        )
        getattr(frame, f"write_{kind}")(path)
    if is_flagged:
        with pytest.raises(eh.InputError, match="--stack"):
            eh.audit(reader(paths, scores="p", groups="sex"))
    first = eh.audit(reader(paths, scores="p", groups="sex", id="id")).findings[0]
    assert (first.code == "files_disagree") == is_flagged


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop("y"), "lacks the column .y."),
        (lambda frame: frame.with_columns(p2=0.5), "lacks the column .p2."),
        (lambda frame: frame.with_columns(month=1), "already has"),
        (lambda frame: frame.with_columns(pl.col("id") - 1000), "repeats"),
    ],
)
def test_incompatible_files_raise(tmp_path, reader, change, message):
    generate_people(50).write_csv(tmp_path / "a.csv")
    change(generate_people(50, 1)).write_csv(tmp_path / "b.csv")
    with pytest.raises(eh.InputError, match=message):
        reader(tmp_path, stack="month", id="id", **OPTIONS | {"scores": "p*"})


def test_files_with_the_same_name_are_distinguished_by_directory(tmp_path):
    for index, site in enumerate(["east", "west"]):
        (tmp_path / site).mkdir()
        eh.read_predictions(generate_people(50 + index, index), **OPTIONS).write_parquet(
            tmp_path / site / "test.parquet"
        )
    result = eh.read_predictions(tmp_path, stack="site", groups="site")
    assert result.groups["site"].to_list() == ["east/test"] * 50 + ["west/test"] * 51


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
@pytest.mark.parametrize(
    "names",
    [
        ["loans_Q3_2024", "loans_Q4_2024", "loans_Q1_2025", "loans_Q2_2025"],
        ["scores_nov_2024", "scores_dec_2024", "scores_jan_2025"],
    ],
)
def test_stacked_periods_are_in_calendar_order(run, names, stream):
    for index, name in enumerate(names):
        generate_people(100, index).write_csv(f"{name}.csv")
    outcome = run("monitor *.csv --stack period --over period --scores p --by sex --json m.json", stream)
    assert outcome.code == 0, outcome.err
    assert eh.read_audit("m.json").meta["periods"] == names


def test_stacked_periods_of_unknown_order_raise(tmp_path):
    for index, name in enumerate(["spring", "autumn"]):
        generate_people(50, index).write_csv(tmp_path / f"scores_{name}.csv")
    with pytest.raises(eh.InputError, match="scores_autumn"):
        eh.monitor(eh.read_predictions(tmp_path, stack="m", scores="p", groups=["sex", "m"]), over="m", by="sex")


@pytest.mark.parametrize("reader", READERS)
def test_join_counts_dropped_rows(tmp_path, clips, reader):
    join = {"with_": tmp_path / "speakers.parquet", "on": "speaker=speaker_id", "unmatched": "drop"}
    predictions = reader(tmp_path / "clips.csv", **OPTIONS, **join)
    result, expected = eh.audit(predictions), eh.audit(eh.read_predictions(clips, cluster="speaker", **OPTIONS))
    assert len(predictions) == len(clips)
    evidence = get_finding(result, "unmatched_rows").evidence
    assert (evidence["rows"], evidence["of"]) == (1000 - len(clips), 1000)
    assert get_estimate(result, "selection_rate", "F") == pytest.approx((clips[clips.sex == "F"].p > 0.5).mean())
    actual_table, expected_table = (
        audit.groups.filter(measure="log_loss")["estimate", "low", "high"] for audit in (result, expected)
    )
    assert actual_table.to_numpy() == pytest.approx(expected_table.to_numpy())


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_every_command_reports_dropped_rows(run, tmp_path, clips, stream):
    files = f"clips.csv --with speakers.parquet --label y {stream}"
    assert "--on" in run(f"audit {files} --scores p --by sex").err
    assert "--on" in run(f"audit {files} --scores p --by sex --id id").err
    assert "--on COL=SIDE_COL" in run(f"audit {files} --scores p --by sex --on speaker").err
    assert "--unmatched drop" in run(f"audit {files} --scores p --by sex --on speaker=speaker_id").err
    for command in (
        "audit --scores p --by sex",
        "monitor --scores p --by sex --over y",
        "search --scores p --among sex --measure accuracy",
        "compare --model old=p --model new=new --by sex",
        "mitigate --scores p --by sex --constraint demographic_parity --ratio 0.8 --out p.json",
        "apply --scores p --policy p.json --out d.csv --id id",
    ):
        outcome = run(f"{command} {files} --on speaker=speaker_id --unmatched drop")
        assert f"{1000 - len(clips)} of the 1,000" in " ".join((outcome.out + outcome.err).split()), command
    assert pl.read_csv(tmp_path / "d.csv")["id"].to_list() == clips["id"].to_list()
    command_without_id = (
        f"apply --scores p --policy p.json --out e.csv {files} --on speaker=speaker_id --unmatched drop"
    )
    assert "--id" in run(command_without_id).err


def join_groups(table, sides, **options):
    table = {"p": [0.2, 0.6, 0.9], **table}
    return eh.read_predictions(table, with_=sides, scores="p", groups="g", **options).groups["g"].to_list()


def test_join_keys_are_normalized_combined_and_chained():
    assert join_groups({"k": [7, 1, 7]}, {"k": ["1", "07", " 7.0"], "g": list("abc")}, on="k") == list("cac")
    assert join_groups(
        {"a=b": [1, 2, 1], "a": [2, 2, 2]}, {"a=b": [1, 2], "b": [1, 2], "g": ["x", "y"]}, on="a=b"
    ) == list("xyx")
    composite_keys = {"k": [1, 1, 2], "t": [1, 2, 1]}
    assert join_groups(composite_keys, {"k": [2, 1, 1], "t": [1, 2, 1], "g": list("abc")}, on=["k", "t"]) == list("cba")
    assert join_groups({"id": [1, 2, 3], "k": [2, 2, 1]}, {"id": [1, 2], "g": ["a", "b"]}, on="k=id", id="id") == list(
        "bba"
    )
    chain = [{"k": [1, 2], "site": ["n", "s"]}, {"site": ["s", "n"], "g": ["a", "b"]}]
    assert join_groups({"k": [1, 2, 1]}, chain, on=["k", "site"]) == list("bab")
    assert join_groups({"k": [1, None, 1]}, {"k": [None, 1], "g": ["a", "b"]}, on="k", unmatched="drop") == list("bb")
    assert join_groups({"id": [1, 2, 3]}, {"id": [3, 1], "g": ["a", "b"]}, id="id", unmatched="drop") == list("ba")


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ({"k": ["1", "1.0"], "g": ["a", "b"]}, "repeats 1 of its keys"),
        ({"k": [8], "g": ["a"]}, "no row for 3 of the 3"),
    ],
)
def test_duplicate_or_disjoint_keys_raise_despite_unmatched_drop(side, message):
    with pytest.raises(eh.InputError, match=message):
        join_groups({"k": [1, 1, 2]}, side, on="k", unmatched="drop")


def test_threshold_rule_uses_only_the_matched_rows(tmp_path, clips):
    options = OPTIONS | {"threshold": "top=0.2"}
    join = {"with_": tmp_path / "speakers.parquet", "on": "speaker=speaker_id", "unmatched": "drop"}
    result = eh.read_predictions(tmp_path / "clips.csv", **options, **join)
    assert_audits_equal(eh.audit(result), eh.audit(eh.read_predictions(clips, cluster="speaker", **options)))


@pytest.mark.parametrize("reader", [eh.read_predictions, eh.scan_predictions])
def test_nested_bounds_are_stacked_joined_and_dropped_together(reader, tmp_path):
    """The truth is inside the bounds in every other row, and the side table lacks a third of the keys."""
    index = pl.int_range(120, eager=True)
    rows = pl.DataFrame({"y": 1.0 * index, "key": index % 3, "inside": index % 2})
    out = pl.struct(mid="y", low=pl.col("y") + 1 - 2 * pl.col("inside"), high=pl.col("y") + 2)
    for number, part in enumerate(rows.select("y", "key", out=out).iter_slices(60)):
        part.write_ndjson(tmp_path / f"part-{number}.jsonl")
    pl.DataFrame({"key": [0, 1], "g": ["A", "B"]}).write_csv(tmp_path / "side.csv")
    join_options = {"with_": tmp_path / "side.csv", "on": "key", "unmatched": "drop", "stack": "part", "groups": "g"}
    files, columns = sorted(tmp_path.glob("*.jsonl")), {"scores": "out.mid", "bounds": ("out.low", "out.high")}
    result = eh.audit(reader(files, scale="value", label="y", **columns, **join_options), by="g")
    assert result.meta["rows"] == 80
    assert result.groups.filter(measure="interval_coverage")["estimate"].to_list() == [0.5] * 3
