"""Directories, binary formats, stacks and streams give the same rows in memory and in partitions."""

import csv
import inspect
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import evenhand as eh
from evenhand._io import shards, stream_passes
from evenhand._io.formats import read_table
from evenhand._io.read_options import ReadOptions
from tests.helpers import get_estimate

READERS = [eh.read_predictions, eh.scan_predictions]
OPTIONS = {"decisions": "hired", "groups": "sex"}
IDS = np.arange(200)
# 30% of F and 50% of M are hired.
HIRES = pl.DataFrame(
    {"sex": np.where(IDS < 100, "F", "M"), "id": IDS, "hired": (np.where(IDS < 100, 3, 5) > IDS % 10).astype(int)}
)


@pytest.fixture(autouse=True)
def _use_small_partitions(monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "VALUES_PER_SHARD", 150)
    monkeypatch.setattr(shards, "BYTES_PER_SHARD", 500)
    monkeypatch.setattr(stream_passes, "HASHES_PER_BUCKET", 70)
    monkeypatch.chdir(tmp_path)


def collect(predictions, attribute="groups"):
    parts = predictions if isinstance(predictions, eh.Scan) else [predictions]
    return pl.concat(getattr(part, attribute) for part in parts)


def assert_hire_rates(predictions, row_count=200):
    result = eh.audit(predictions)
    assert len(predictions) == row_count
    assert [get_estimate(result, "selection_rate", group) for group in "FM"] == pytest.approx([0.3, 0.5])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("marker", "expected"),
    [
        ("_delta_log/00000000000000000000.json", "read_delta"),
        ("metadata/00002-a.metadata.json", "scan_iceberg"),
        (".hoodie/hoodie.properties", "hudi"),
    ],
)
def test_table_format_is_rejected(reader, marker, expected):
    parts = [Path(f"lake/table/data/{name}.parquet") for name in ("live", "overwritten")]
    for path in parts:
        HIRES.write_parquet(path, mkdir=True)
    Path("lake/table", marker).parent.mkdir()
    Path("lake/table", marker).write_text("{}")
    for source, stack in [("lake", None), ("lake/table", None), ("lake/table/data", None), (parts, "part")]:
        with pytest.raises(eh.InputError, match=expected):
            reader(source, stack=stack, **OPTIONS)


@pytest.mark.parametrize("reader", READERS)
def test_hive_directory_includes_every_part(reader):
    HIRES[:50].write_parquet("hive/_m=1/part-0.parquet", mkdir=True)
    HIRES[50:120].write_parquet("hive/_m=2/000000_0", mkdir=True)
    HIRES[120:].write_parquet("elsewhere/part-0.c000", mkdir=True)
    Path("hive/_m=3").symlink_to(Path("elsewhere").absolute())
    for name in ("_SUCCESS", "README.md", "_m=1/.part-0.parquet.crc"):
        Path("hive", name).write_text("text")
    assert_hire_rates(reader("hive", **OPTIONS))
    assert collect(reader("hive", decisions="hired", groups="_m"))["_m"].to_list() == list(
        "1" * 50 + "2" * 70 + "3" * 80
    )


@pytest.mark.parametrize(
    ("name", "create"),
    [
        ("m=1/more.csv", HIRES.write_csv),
        ("m=1/part-0.parquet.bak", HIRES.write_parquet),
        ("m=2", lambda path: path.symlink_to("missing")),
        ("m=2", lambda path: path.symlink_to("m=1")),
        ("m=1/loop", lambda path: path.symlink_to("..")),
    ],
)
def test_directory_entry_that_would_drop_or_repeat_rows_is_rejected(name, create):
    HIRES.write_parquet("hive/m=1/part-0.parquet", mkdir=True)
    create(Path("hive", name))
    with pytest.raises(eh.InputError, match=Path(name).name):
        eh.read_predictions("hive", **OPTIONS)


def test_stacked_directory_rejects_a_file_of_unknown_format():
    HIRES.write_parquet("months/1.parquet", mkdir=True)
    Path("months/README.txt").write_text("Monthly files.")
    assert_hire_rates(eh.read_predictions("months", stack="month", **OPTIONS))
    HIRES.write_csv("months/2.dat")
    with pytest.raises(eh.InputError, match=r"2\.dat"):
        eh.read_predictions("months", stack="month", **OPTIONS)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("stored", "written"),
    [
        ([False, True], ["0", "1"]),
        ([0, 1], ["FALSE", "TRUE"]),
        ([1, 2], ["01", "02"]),
        (np.array(["2024-01-01", "2024-02-01"], "datetime64[us]"), ["2024-01-01", "2024-02-01"]),
    ],
)
def test_files_of_mixed_formats_share_their_groups(reader, stored, written):
    is_male = (IDS >= 100).astype(int)
    first, second = (HIRES.with_columns(g=pl.Series(values).gather(is_male)) for values in (stored, written))
    first.write_parquet("parts/a.parquet", mkdir=True)
    second.write_parquet("parts/b.parquet")
    second.write_csv("b.csv")
    for source, stack in [(["parts/a.parquet", "b.csv"], "part"), ("parts", None)]:
        groups = collect(reader(source, stack=stack, decisions="hired", groups="g"))["g"]
        assert groups.unique_counts().to_list() == [200, 200]


@pytest.mark.parametrize("dtype", [pl.Int64, pl.String])
def test_stream_rejects_an_id_that_repeats_across_partitions(dtype):
    for index in range(3):
        HIRES.with_columns((pl.col("id") + 200 * index).cast(dtype)).write_parquet(f"parts/{index}.parquet", mkdir=True)
    assert len(eh.scan_predictions("parts", id="id", **OPTIONS)) == 600
    HIRES[137:138].with_columns(pl.col("id").cast(dtype)).write_parquet("parts/3.parquet")
    with pytest.raises(eh.InputError, match='"137"'):
        eh.scan_predictions("parts", id="id", **OPTIONS)


@pytest.mark.parametrize("delimiter", [",", "\t", "|"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_stream_keeps_quoted_line_breaks(delimiter, newline):
    answers = ["Fine.", 'Yes.\n\n"Short", clear', "long\n" * 150, '"\n"']
    # A literal quote in the first row must not invert the quoting of the rest.
    expected = ["STRAY", *["Fine."] * 60, *(answers[index % 4] for index in range(139))]
    with Path("answers.csv").open("w", newline="") as file:
        rows = [
            (*HIRES.columns, "answer"),
            *((*row, answer) for answer, row in zip(expected, HIRES.rows(), strict=True)),
        ]
        csv.writer(file, delimiter=delimiter, lineterminator=newline).writerows(rows)
    data = Path("answers.csv").read_bytes().replace(b"STRAY", b"5'10\"")
    Path("answers.csv").write_bytes(data.rstrip())
    scan = eh.scan_predictions("answers.csv", id="id", **OPTIONS)
    assert len(list(scan)) > 5
    assert_hire_rates(scan)


def test_stream_rejects_an_unclosed_quote():
    Path("open.csv").write_text(HIRES.write_csv().replace("M,150", '"M,150'))
    with pytest.raises(eh.InputError, match="quote"):
        eh.scan_predictions("open.csv", **OPTIONS)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("offset", ["+05:30", "-03:30"])
def test_utc_offset_is_read_as_local_time(reader, offset):
    HIRES.to_pandas().assign(at=pd.to_datetime(f"2025-03-01T02:00:00{offset}")).to_parquet("offset.parquet")
    assert_hire_rates(reader("offset.parquet", **OPTIONS))
    times = collect(reader("offset.parquet", decisions="hired", groups="at"))["at"]
    assert set(times.dt.to_string("%F %R")) == {"2025-03-01 02:00"}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", ["table.parquet.gzip", "table.parquet.zst", "table.parquet.gz", "000000_0"])
def test_parquet_is_identified_without_its_usual_suffix(reader, name):
    HIRES.write_parquet(name, compression="gzip")
    assert_hire_rates(reader(name, **OPTIONS))


def test_arrow_stream_format():
    table = HIRES.to_arrow()
    with pa.ipc.new_stream("stream.arrow", table.schema) as writer:
        writer.write_table(table)
    assert_hire_rates(eh.read_predictions("stream.arrow", **OPTIONS))


@pytest.mark.parametrize("name", ["person", None])
@pytest.mark.parametrize("index", [pd.RangeIndex(1000, 1400, 2), pd.Index(IDS**2)], ids=["range", "integers"])
def test_pandas_index_is_an_id(name, index):
    frame = HIRES.to_pandas().set_axis(index.rename(name))
    frame[["hired"]].to_parquet("scored.parquet")
    frame[["sex"]].iloc[::-1].to_parquet("people.parquet")
    options = {"id": name or "index", **OPTIONS}
    for reader in READERS:
        assert_hire_rates(reader("scored.parquet", with_="people.parquet", **options))
    assert_hire_rates(eh.read_predictions(frame[["hired"]], with_=frame[["sex"]].iloc[::-1], **options))


@pytest.mark.parametrize("writer", ["parquet", "ipc", "csv", "ndjson"])
def test_unused_columns_are_not_loaded(writer):
    getattr(HIRES, f"write_{writer}")(path := Path(f"hires.{writer}"))
    table = read_table(path, keep_column=lambda name: name == "sex")
    assert (table.names, table.frame.dtypes) == (HIRES.columns, [pl.String, pl.Null, pl.Null])
    with pytest.raises(eh.InputError, match='"hired"'):
        eh.read_predictions(path, decisions="hire", groups="sex")


def test_sheet_selects_among_sheets_with_the_same_columns(run):
    with pd.ExcelWriter("book.xlsx") as workbook:
        HIRES.to_pandas().assign(hired=IDS % 2).to_excel(workbook, sheet_name="first", index=False)
        HIRES.to_pandas().to_excel(workbook, sheet_name="second", index=False)
    assert_hire_rates(eh.read_predictions("book.xlsx", sheet="second", **OPTIONS))
    Path("audit.toml").write_text('sheet = "second"')
    for flags in ("--sheet second", "--config audit.toml"):
        assert run("audit book.xlsx --decisions hired --by sex --json audit.json", flags).code == 0
        assert get_estimate(eh.read_audit("audit.json"), "selection_rate", "F") == pytest.approx(0.3)


@pytest.mark.parametrize(
    "flags",
    [
        "--sheet first",
        "--unmatched refuse",
        "--label sex --label id",
        "--threshold 0.3 --threshold 0.5",
        "--threshold a=0.3 --threshold a=0.5",
    ],
)
def test_option_that_would_be_ignored_is_an_error(run, flags):
    HIRES.write_csv("hires.csv")
    outcome = run("audit hires.csv --scores hired --by sex", flags)
    assert (outcome.code, flags.split()[0] in outcome.err) == (2, True)


def test_empty_cell_among_joined_labels_is_ambiguous():
    table, options = {"p": [0.9, 0.2, 0.4], "findings": ["a|b", None, "b"]}, {"scores": "p", "label": "a"}
    with pytest.raises(eh.InputError, match="--missing"):
        eh.read_predictions(table, label_list="findings", **options)
    labels = eh.read_predictions(table, label_list="findings", missing="", **options).labels
    assert labels.cast(pl.Int8).to_list() == [1, None, 0]


@pytest.mark.parametrize(("label", "score"), [("true_{}", "prob_{}"), ("{}_label", "{}_score"), ("{}", "p_{}")])
def test_suggested_command_keeps_affixed_labels_apart(run, label, score):
    # The scores of u are right in every row, and those of v in 70% of the rows.
    truth = IDS % 2
    scores = {"u": 0.1 + 0.6 * truth + IDS / 1000, "v": 0.1 + 0.6 * (truth ^ (IDS % 10 < 3)) + IDS / 1000}
    columns = {score.format(name): values for name, values in scores.items()}
    HIRES.select("sex", **columns, **{label.format(name): truth for name in "uv"}).write_csv("affixed.csv")
    suggestion = shlex.split(run("audit affixed.csv").err.splitlines()[-1])[1:]
    assert run(suggestion, "--json audit.json").code == 0
    accuracy = eh.read_audit("audit.json").groups.filter(pl.col("group").list.len() == 0, measure="accuracy")
    assert [accuracy.filter(output=label.format(name))["estimate"][0] for name in "uv"] == pytest.approx([1, 0.7])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("keys_per_group", "rows_per_key", "is_clustered"),
    [([10, 10], 3, True), ([20, 20, 1], 3, True), ([30, 9], 3, False), ([1, 1], 30, False), ([20, 20], 1, False)],
)
def test_join_key_is_the_default_cluster(reader, keys_per_group, rows_per_key, is_clustered):
    groups = np.repeat(list("ABC")[: len(keys_per_group)], keys_per_group)
    keys = np.tile(np.arange(len(groups)), rows_per_key)
    pl.DataFrame({"person": keys, "hired": keys % 3 == 0}).write_parquet("rows.parquet")
    # The side table also has people who were not scored.
    pl.DataFrame({"code": range(len(groups) + 40), "g": [*groups, *"AB" * 20]}).write_csv("people.csv")
    options = {"with_": "people.csv", "on": "person=code", "decisions": "hired", "groups": "g"}
    result = eh.audit(reader("rows.parquet", **options))
    assert result.meta["clustered"] == is_clustered
    if is_clustered:
        assert result.gaps.equals(eh.audit(reader("rows.parquet", cluster="person", **options)).gaps)


def test_readers_and_validation_share_one_list_of_options():
    parameters = [list(inspect.signature(reader).parameters) for reader in READERS]
    assert parameters[0] == parameters[1]
    assert set(parameters[0]) - {"files", "with_"} == set(ReadOptions.model_fields) - {"labels"}
