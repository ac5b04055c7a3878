"""Nested records, label lists and binarized labels."""

import contextlib
import json
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh
from tests.helpers import assert_audits_equal, generate_arrays, get_estimate, get_row
from tests.io.test_layouts import WRITERS, generate_layouts, run_short_audit

ROW_COUNT = 120
SCORES = np.random.default_rng(0).random(ROW_COUNT).round(3)
SEX = ["F", "M", "M"] * (ROW_COUNT // 3)


@pytest.fixture(params=[eh.read_predictions, eh.scan_predictions], ids=["in memory", "streamed"])
def read(request, monkeypatch):
    monkeypatch.setattr("evenhand._io.shards.VALUES_PER_SHARD", 60)
    monkeypatch.setattr("evenhand._io.shards.BYTES_PER_SHARD", 400)
    return lambda *files, **options: list_partitions(request.param(*files, **options))


def list_partitions(loaded):
    return [loaded] if isinstance(loaded, eh.Predictions) else list(loaded)


def collect_labels(partitions):
    return [
        label
        for partition in partitions
        for label in ([None] * len(partition) if partition.labels is None else partition.labels)
    ]


def collect_groups(partitions, name):
    return [group for partition in partitions for group in partition.groups[name]]


def collect_scores(partitions):
    return np.concatenate([partition.scores[0, 0] for partition in partitions])


def get_female_accuracy(result, label):
    return get_row(result.groups, "accuracy", "F", output=label)["estimate"]


def write_table(path, data):
    frame = pl.DataFrame(data, infer_schema_length=None)
    {".csv": frame.write_csv, ".parquet": frame.write_parquet}.get(path.suffix, frame.write_ndjson)(path)
    return path


def build_records():
    """Build records whose class scores are in decreasing order, as a pipeline returns them."""
    return [
        {
            "doc": {"gender": sex, "meta": {"n": index}},
            "acc": int(index % 4 == 0),
            "truth": ["neg", "pos"][index % 2],
            "out": [{"label": "neg", "score": 1 - p}, {"label": "pos", "score": p}][:: 1 if p < 0.5 else -1],
        }
        for index, (sex, p) in enumerate(zip(SEX, SCORES.tolist(), strict=True))
    ]


RECORD_OPTIONS = {
    "scores": "out",
    "classes": ["neg", "pos"],
    "label": "truth",
    "positive": "pos",
    "groups": "doc.gender",
}


@pytest.mark.parametrize("name", ["t.jsonlines", "t.parquet"])
def test_fields_and_records_in_files(tmp_path, read, name):
    path = write_table(tmp_path / name, build_records())
    loaded = read(path, id="doc.meta.n", **RECORD_OPTIONS)
    assert collect_scores(loaded) == pytest.approx(SCORES)
    assert collect_groups(loaded, "doc.gender") == SEX
    assert collect_scores(read(path, decisions="acc", groups="DOC.Gender")).tolist() == [1, 0, 0, 0] * 30
    with pytest.raises(eh.InputError, match=r'Did you mean "doc\.gender"'):
        read(path, decisions="acc", groups="doc.gendre")
    with pytest.raises(eh.InputError, match="--classes neg,pos"):
        read(path, scores="out")
    with pytest.raises(eh.InputError, match="one score for each"):
        read(path, scores="out", classes=["neg", "pos", "other"])


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "dict", "from parquet", "printed"])
def test_fields_and_records_in_memory(tmp_path, kind):
    frame = pd.DataFrame(build_records())
    frame.to_csv(tmp_path / "t.csv")
    tables = {"pandas": frame, "polars": pl.DataFrame(build_records()), "dict": frame.to_dict("list")}
    tables |= {"arrow": tables["polars"].to_arrow(), "from parquet": tables["polars"].to_pandas()}
    loaded = eh.read_predictions(tables.get(kind, tmp_path / "t.csv"), **RECORD_OPTIONS)
    assert loaded.scores[0, 0] == pytest.approx(SCORES)
    assert loaded.groups["doc.gender"].to_list() == SEX


def test_column_takes_precedence_over_a_field():
    table = pl.DataFrame({"a": [{"b": "field", "x_p": 0.9}] * 2, "A.b": ["column"] * 2, "own_p": [0.1, 0.2]})
    loaded = eh.read_predictions(table, scores="*_p", groups="a.b")
    assert loaded.groups.rows() == [("column",)] * 2
    assert loaded.scores.tolist() == [[[0.1, 0.2]]]


def test_field_absent_from_a_partition_is_missing(tmp_path, read):
    docs = [{"g": "F"}] * 30 + [{}] * 45 + [None] * 45
    path = tmp_path / "t.jsonl"
    path.write_text(
        "".join(json.dumps({"out": {"p": p}, "doc": doc}) + "\n" for p, doc in zip(SCORES, docs, strict=True))
    )
    assert collect_groups(read(path, scores="out.p", groups="doc.g"), "doc.g") == ["F"] * 30 + [None] * 90


@pytest.mark.slow
@settings(max_examples=3)
@given(st.integers(0, 2**32), st.sampled_from([(0, 1), ("deny", "approve")]), st.sampled_from(["r", "a.b"]))
@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl", "records.json", "pandas", "arrow"])
def test_nesting_gives_the_same_audit(tmp_path, name, seed, classes, outer):
    scores, labels, group = generate_arrays(60, members=2, seed=seed, groups=["Côte, d’Or", 'a "b"', "007"])
    scores = np.round(np.floor(scores * 1000) / 1000 + 0.0005, 6)
    people = pl.DataFrame({"id": range(60), "y": pl.Series(classes).gather(labels), "g": group})
    flat = eh.Predictions(
        scores, labels=people["y"], groups={f"{outer}.in.g": group}, ids=people["id"], positive=classes[1]
    )
    expected = run_short_audit(flat)
    for number, (frames, options) in enumerate(generate_layouts(scores, people, *classes)):
        paths = [tmp_path / f"{number}-{index}{name}" for index in range(len(frames))]
        nested = [frame.select(pl.struct(pl.struct(pl.all()).alias("in")).alias(outer)) for frame in frames]
        written = [WRITERS[name](frame, path) for frame, path in zip(nested, paths, strict=True)]
        nested_options = options | {"label": "y", "groups": "g", "id": "id"}
        nested_options = {
            role: f"{outer}.in.{text}" if isinstance(text, str) else text for role, text in nested_options.items()
        }
        if isinstance(nested_options.get("classes"), dict):
            nested_options["classes"] = {
                class_name: f"{outer}.in.{text}" for class_name, text in nested_options["classes"].items()
            }
        can_stream = name in ("t.parquet", "t.jsonl") and "member" not in nested_options
        for reader in [eh.read_predictions, eh.scan_predictions][: 1 + can_stream]:
            loaded = reader(paths if "." in name else written, positive=classes[1], **nested_options)
            assert_audits_equal(run_short_audit(loaded), expected, ignored_columns=["label"])


# Effusion is in no early partition, and "Mass effect" is not "Mass".
FINDINGS = [["No Finding"], ["Mass"], ["Mass effect"]] * 30 + [["Mass", "Effusion"], ["effusion "], ["Hernia"]] * 10
EFFUSION = [False] * 90 + [True, True, False] * 10
MASS = [False, True, False] * 30 + [True, False, False] * 10


@pytest.mark.parametrize(
    ("name", "write"), [("t.csv", "|".join), ("t.csv", str), ("t.jsonl", list), ("t.parquet", list)]
)
def test_label_is_read_from_a_list(tmp_path, read, name, write):
    path = write_table(
        tmp_path / name, {"findings": list(map(write, FINDINGS)), "Effusion": SCORES, "Mass": SCORES[::-1]}
    )
    for label, expected in (("Effusion", EFFUSION), ("Mass", MASS)):
        assert collect_labels(read(path, scores=label, label_list="findings", label=label)) == expected
    with pytest.raises(eh.InputError, match=r'no row has "Hernea". Did you mean "Hernia"'):
        read(path, scores="Mass", label_list="findings", label="Hernea")
    with pytest.raises(eh.InputError, match="with --label "):
        read(path, scores="Mass", label_list="findings")


@pytest.mark.parametrize("reader", [eh.read_predictions, eh.scan_predictions])
def test_several_labels_from_a_list_in_a_side_table(tmp_path, reader):
    path = write_table(
        tmp_path / "t.csv", {"id": range(ROW_COUNT), "p_Effusion": SCORES, "p_Mass": SCORES[::-1], "sex": SEX}
    )
    side = write_table(tmp_path / "s.parquet", {"id": range(ROW_COUNT)[::-1], "findings": FINDINGS[::-1]})
    options = {"scores": "p_{label}", "label": ["Effusion", "Mass"], "groups": "sex", "id": "id"}
    result = eh.audit(reader(path, with_=side, label_list="findings", **options))
    for label, truth, scores in (("Effusion", EFFUSION, SCORES), ("Mass", MASS, SCORES[::-1])):
        expected_accuracy = ((scores > 0.5) == truth)[::3].mean()
        assert get_female_accuracy(result, label) == pytest.approx(expected_accuracy)


def test_empty_list_is_negative_and_empty_cell_is_unlabelled():
    table = pd.DataFrame({"p": [0.1, 0.9, 0.5, 0.2], "tags": [[], ["a", "b"], None, ["b"]]})
    loaded = eh.read_predictions(table, scores="p", label_list="tags", label="a")
    assert loaded.labels.to_list() == [False, True, None, False]


@pytest.mark.parametrize("predicted", [{"scores": "p"}, {"decisions": "d"}])
@pytest.mark.parametrize(
    ("labels", "flag"), [(["|".join(names) for names in FINDINGS], "--label-list"), ([0, 0.3, 0.5, 1.0] * 30, "--bins")]
)
def test_unusable_label_error_names_the_flag(tmp_path, read, predicted, labels, flag):
    path = write_table(tmp_path / "t.csv", {"p": SCORES, "d": 1 * (SCORES > 0.5), "y": list(map(str, labels))})
    with pytest.raises(eh.InputError, match=flag):
        read(path, label="y", **predicted)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize("predicted", [{"scores": "p"}, {"decisions": "d"}])
def test_bin_edge_binarizes_the_label(tmp_path, read, name, predicted):
    fractions = pl.Series([0.1] * 60 + [0.7, 0.69, 1, None, -1] * 12, dtype=pl.Float32)
    path = write_table(tmp_path / name, {"p": SCORES, "d": 1 * (SCORES > 0.5), "y": fractions, "sex": SEX})
    loaded = read(path, label="y", bins={"y": 0.7}, groups="sex", missing=-1, **predicted)
    assert collect_labels(loaded) == [False] * 60 + [True, False, True, None, None] * 12
    assert loaded[0].groups.columns == ["sex"]


def test_bin_edge_leaves_multiclass_regression_and_binary_labels_unchanged(tmp_path, read):
    path = write_table(tmp_path / "t.csv", {"p": SCORES, "y": [0, 1, 2] * 40, "two": [1, 2] * 60, "d": [2, 1, 0] * 40})
    assert collect_labels(read(path, decisions="d", label="y", bins={"y": 1})) == [0, 1, 2] * 40
    assert collect_labels(read(path, scores="p", label="y", bins={"y": 1}, scale="value")) == [0, 1, 2] * 40
    assert collect_labels(read(path, scores="p", label="two", bins={"two": 2}, positive=1)) == [1, 2] * 60
    result = eh.audit(eh.read_predictions(path, scores="p", label="y", bins={"y": 1}, groups="y"))
    assert get_estimate(result, "accuracy", "under 1") == pytest.approx((SCORES[::3] <= 0.5).mean())


@pytest.mark.parametrize("labels", [["a", "b"], ["b", "a"]])
def test_bin_edges_of_several_labels_create_no_groups(tmp_path, labels):
    table = {"p_a": SCORES, "p_b": SCORES, "a": [0, 0.5, 0.2] * 40, "b": [0, 1] * 60, "sex": SEX}
    loaded = eh.read_predictions(table, scores="p_{label}", label=labels, bins={"a": 0.5, "b": 0.5}, groups="sex")
    assert loaded.groups.columns == ["sex"]
    assert get_female_accuracy(eh.audit(loaded), "a") == pytest.approx((SCORES[::3] <= 0.5).mean())


@pytest.mark.parametrize("index", [0, 60, 119])
def test_invalid_byte_in_another_column_does_not_split_a_group(tmp_path, read, index):
    lines = ["0.5,Québec,".encode() + (b"caf\xe9" if number == index else b"x") for number in range(ROW_COUNT)]
    (path := tmp_path / "t.csv").write_bytes(b"\n".join([b"p,g,note", *lines, b""]))
    # A stream detects the encoding from its first block, and then rejects a later block that does not decode.
    with contextlib.suppress(eh.InputError):
        assert len(set(collect_groups(read(path, scores="p", groups="g"), "g"))) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_late_non_ascii_text_is_decoded_without_a_warning(tmp_path, read, encoding):
    (path := tmp_path / "t.csv").write_bytes(("p,g\n" + "0.5,Ontario\n" * 100 + "0.5,Québec\n").encode(encoding))
    with warnings.catch_warnings():
        warnings.simplefilter("error", eh.EvenhandWarning)
        assert set(collect_groups(read(path, scores="p", groups="g"), "g")) == {"Ontario", "Québec"}
