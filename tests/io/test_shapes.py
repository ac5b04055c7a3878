"""The same predictions, in every shape and format, give the same audit."""

import gzip
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import logit

import evenhand as eh
from tests.helpers import assert_audits_equal, generate_arrays

SCORES, LABELS, GROUP = generate_arrays(120, members=12)
IDS = np.arange(120) * 3
PEOPLE = pl.DataFrame({"id": IDS, "y": LABELS, "g": GROUP})
WIDE = PEOPLE.with_columns(pl.Series(f"s_{member + 1}", SCORES[member]) for member in reversed(range(12)))
COMMON_OPTIONS = {"label": "y", "groups": "g", "id": "id"}


@pytest.fixture(autouse=True)
def _write_side_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PEOPLE.write_csv("people.csv")


def assert_same_audit(predictions, scores=SCORES, **options):
    expected = eh.Predictions(scores, **{"labels": LABELS, "groups": {"g": GROUP}, "ids": IDS} | options)
    assert_audits_equal(eh.audit(predictions), eh.audit(expected))


def shuffle_rows(frame, seed=0):
    return frame.sample(fraction=1, shuffle=True, seed=seed)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.csv", WIDE.write_csv),
        ("t.tsv", lambda path: WIDE.write_csv(path, separator="\t")),
        ("t.csv.gz", lambda path: Path(path).write_bytes(gzip.compress(WIDE.write_csv().encode()))),
        ("t[1].parquet", WIDE.write_parquet),
        ("t.jsonl", WIDE.write_ndjson),
        ("t.xlsx", WIDE.write_excel),
        ("directory", lambda path: WIDE.write_parquet(path, partition_by="g")),
    ],
)
def test_wide_table_in_each_format(name, write):
    write(name)
    assert_same_audit(eh.read_predictions(name, scores="s_*", **COMMON_OPTIONS))


def test_long_table_with_runs():
    parts = [
        PEOPLE.with_columns(p=SCORES[member], model=pl.lit(f"m{member + 1}"), seed=member // 4) for member in range(12)
    ]
    shuffle_rows(pl.concat(parts)).write_csv("long.csv")
    assert_same_audit(eh.read_predictions("long.csv", scores="p", member="model", **COMMON_OPTIONS))
    for runs in ({"run": "seed"}, {"runs": 3}):
        predictions = eh.read_predictions("long.csv", scores="p", member="model", **runs, **COMMON_OPTIONS)
        assert_same_audit(predictions, SCORES.reshape(3, 4, -1), dims=("run", "member", "row"))


def test_member_files_with_a_larger_side_table():
    for member in range(12):
        shuffle_rows(pl.DataFrame({"id": IDS, "p": logit(SCORES[member])}), member).write_csv(f"m{member + 1}.csv")
    shuffle_rows(pl.concat([PEOPLE, PEOPLE.with_columns(pl.col("id") + 1)])).cast({"id": pl.Float64}).write_parquet(
        "side.parquet"
    )
    assert_same_audit(
        eh.read_predictions(
            list(Path().glob("m*.csv")), scores="p", scale="logit", with_="side.parquet", **COMMON_OPTIONS
        )
    )


def test_npy_and_npz_layouts():
    for member in range(12):
        np.save(f"m{member + 1}.npy", np.column_stack([1 - SCORES[member], SCORES[member]]))
    np.savez("all.npz", scores=SCORES.T, other=LABELS)
    np.savez("each.npz", **{f"m{member + 1}": SCORES[member] for member in range(12)})
    files = list(Path().glob("m*.npy"))
    for source, options in [
        (files, {"dims": ["row", "output"], "output": 1}),
        (files, {"dims": ["row", "class"]}),
        ("all.npz", {"dims": ["row", "member"], "scores": "scores"}),
        ("each.npz", {"scores": "m*"}),
    ]:
        assert_same_audit(eh.read_predictions(source, with_="people.csv", **options, **COMMON_OPTIONS))


def test_class_columns():
    scores, labels, _ = generate_arrays(120, members=2, classes=3)
    names = np.array(["cat", "dog", "bird"])
    for member in range(2):
        columns = dict(zip(names.tolist(), np.log(scores[member].T) + 5, strict=True))
        PEOPLE.with_columns(y=pl.Series(names[labels]), **columns).write_csv(f"m{member}.csv")
    predictions = eh.read_predictions(["m0.csv", "m1.csv"], classes=list(names), scale="logit", **COMMON_OPTIONS)
    assert_same_audit(predictions, scores, dims=("member", "row", "class"), labels=names[labels], classes=names)


@pytest.mark.parametrize(
    ("side", "options", "message"),
    [
        (PEOPLE[3:], {}, "no row for 3 of the 120"),
        (pl.concat([PEOPLE, PEOPLE[:2]]), {}, "repeats 2"),
        (PEOPLE[3:], {"id": None}, "117 rows, but 120"),
        (shuffle_rows(PEOPLE), {"id": None}, "differs between"),
        (PEOPLE.drop("id"), {}, 'no column "id"'),
        (PEOPLE, {"label": "yy"}, 'Did you mean "y"'),
        (PEOPLE, {"scores": "*"}, "Narrow --scores"),
        (PEOPLE, {"runs": 5}, "5 equal runs"),
    ],
)
def test_invalid_join_raises(side, options, message):
    WIDE.write_csv("t.csv")
    side.write_csv("side.csv")
    with pytest.raises(eh.InputError, match=message):
        eh.read_predictions("t.csv", with_="side.csv", **{"scores": "s_*"} | COMMON_OPTIONS | options)


@pytest.mark.parametrize("rows", [(120, 119), (119, 120)])
def test_members_must_cover_the_same_rows(rows):
    pl.concat(
        [PEOPLE.with_columns(p=SCORES[member], model=member)[:row_count] for member, row_count in enumerate(rows)]
    ).write_csv("long.csv")
    with pytest.raises(eh.InputError, match="must cover the same rows"):
        eh.read_predictions("long.csv", scores="p", member="model", **COMMON_OPTIONS)


def test_missing_id_column_does_not_fall_back_to_position():
    WIDE.select("^s_.*$").write_csv("t.csv")
    with pytest.raises(eh.InputError, match=r'no column "id" in t\.csv'):
        eh.read_predictions("t.csv", scores="s_*", with_="people.csv", **COMMON_OPTIONS)


@pytest.mark.parametrize("reader", [eh.read_predictions, eh.scan_predictions])
def test_partition_values_stay_text_and_native_settings_must_match(reader):
    for site, positive in (("01", 1), ("1", 0)):
        Path(f"all/site={site}").mkdir(parents=True)
        WIDE.drop("id").write_parquet(f"all/site={site}/a.parquet")
        Path("saved").mkdir(exist_ok=True)
        eh.Predictions(SCORES, labels=LABELS, positive=positive).write_parquet(f"saved/{site}.parquet")
    groups = eh.audit(reader("all", scores="s_*", groups="site", bins={"y": [1]})).groups["group"].to_list()
    assert all(group in groups for group in (["01"], ["1"], ["1 and over"]))
    with pytest.raises(eh.InputError, match="different settings"):
        reader("saved")


def test_selecting_members_of_a_native_file_keeps_its_settings():
    options = {"weights": IDS + 1, "threshold": 0.3}
    eh.Predictions(SCORES, labels=LABELS, groups={"g": GROUP}, ids=IDS, **options).write_parquet("p.parquet")
    assert_same_audit(eh.read_predictions("p.parquet", scores="score_[1-3]"), SCORES[:3], **options)


def test_object_arrays_are_not_unpickled():
    np.save("objects.npy", np.array([{"a": 1}], dtype=object))
    with pytest.raises(eh.InputError, match="never unpickled"):
        eh.read_predictions("objects.npy")
