"""Tables that are joined by position must agree on their shared columns."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._io import shards
from tests.helpers import get_estimate

ROW_COUNT = 400
READERS = [eh.read_predictions, eh.scan_predictions]
IDS = np.arange(ROW_COUNT)
# Even ids are F, of whom 10% are selected. Odd ids are M, of whom 50% are.
PEOPLE = pl.DataFrame({"id": IDS, "sex": np.where(IDS % 2, "M", "F")})
SCORED = pl.DataFrame({"id": IDS, "d": (np.where(IDS % 2, 5, 1) > IDS // 2 % 10).astype(int)})
SCORES = np.random.default_rng(0).random((3, ROW_COUNT))
LAST_ROWS_SWAPPED = [*range(ROW_COUNT - 2), ROW_COUNT - 1, ROW_COUNT - 2]


@pytest.fixture(autouse=True)
def _use_small_partitions(monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "VALUES_PER_SHARD", 600)
    monkeypatch.setattr(shards, "BYTES_PER_SHARD", 900)
    monkeypatch.chdir(tmp_path)


def count_rows(reader, *arguments, **options):
    result = reader(*arguments, **options)
    return sum(map(len, result)) if isinstance(result, eh.Scan) else len(result)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", ["id", "member_id", "Unnamed: 0"])
@pytest.mark.parametrize("side", [PEOPLE.sort("sex"), PEOPLE[LAST_ROWS_SWAPPED]], ids=["sorted", "swapped"])
def test_reordered_side_table_requires_id(reader, name, side):
    SCORED.rename({"id": name}).write_csv("scored.csv")
    side.rename({"id": name}).write_parquet("people.parquet")
    options = {"with_": "people.parquet", "decisions": "d", "groups": "sex"}
    with pytest.raises(eh.InputError, match="--id"):
        count_rows(reader, "scored.csv", **options)
    result = eh.audit(reader("scored.csv", id=name, **options))
    assert [get_estimate(result, "selection_rate", group) for group in "FM"] == pytest.approx([0.1, 0.5])


@pytest.mark.parametrize("reader", READERS)
def test_shared_columns_may_differ_in_spelling_rounding_and_missing_values(reader):
    dates = pl.Series(np.datetime64("2024-01-01") + IDS.astype("timedelta64[D]"))
    SCORED.with_columns(flag=IDS % 3 == 0, income=SCORES[0], day=dates.cast(pl.Datetime), zip=IDS).write_parquet(
        "scored.parquet"
    )
    zips = pl.Series([f"{index:05}" if index % 7 else "NA" for index in IDS])
    PEOPLE.with_columns(flag=(IDS % 3 == 0) * 1, income=SCORES[0].round(2), day=dates, zip=zips).write_csv("people.csv")
    assert count_rows(reader, "scored.parquet", with_="people.csv", decisions="d", groups="sex") == ROW_COUNT


@pytest.mark.parametrize("reader", READERS)
def test_predictions_and_a_sampled_index_may_differ(reader):
    SCORED.rename({"id": "Unnamed: 0"}).write_csv("scored.csv")
    original_index = np.random.default_rng(0).permutation(5 * ROW_COUNT)[:ROW_COUNT]
    PEOPLE.select(pl.Series("Unnamed: 0", original_index), "sex", d=IDS % 2).write_csv("people.csv")
    options = {"with_": "people.csv", "decisions": "d", "label": "people.csv:d", "groups": "sex"}
    assert count_rows(reader, "scored.csv", **options) == ROW_COUNT


def test_npz_ids_are_compared_with_the_side_table():
    np.savez("scores.npz", p=SCORES[0], id=IDS)
    PEOPLE.sort("sex").write_csv("people.csv")
    with pytest.raises(eh.InputError, match="--id"):
        eh.read_predictions("scores.npz", scores="p", with_="people.csv", groups="sex")


def build_members(order):
    """Build three members with outputs of their own, the last with its rows in `order`."""
    frames = [
        pl.DataFrame({"id": IDS, "p": scores, "entropy": scores**2, "pred": scores > 0.5, "seed": seed})
        for seed, scores in enumerate(SCORES)
    ]
    return [*frames[:2], frames[2][order]]


@pytest.mark.parametrize("reader", READERS)
def test_reordered_member_file_is_rejected(reader):
    paths = [Path(f"member-{index}.parquet") for index in range(3)]
    for frame, path in zip(build_members(IDS), paths, strict=True):
        frame.write_parquet(path)
    assert count_rows(reader, paths, scores="p") == ROW_COUNT
    build_members(LAST_ROWS_SWAPPED)[2].write_parquet(paths[2])
    with pytest.raises(eh.InputError, match="--id"):
        count_rows(reader, paths, scores="p")


def test_reordered_member_of_a_long_table_is_rejected():
    def read_long_table(order, **options):
        frame = pl.concat(build_members(order)).with_columns(depth=pl.col("seed") * 2).with_row_index("Unnamed: 0")
        return eh.read_predictions(frame, scores="p", member="seed", **options)

    assert read_long_table(IDS).scores[0] == pytest.approx(SCORES)
    assert read_long_table(IDS[::-1], id="id").scores[0] == pytest.approx(SCORES)
    with pytest.raises(eh.InputError, match="--id"):
        read_long_table(IDS[::-1])


def test_permuted_fractional_column_is_evidence_of_reordering():
    members = [pl.DataFrame({"p": scores, "income": SCORES[2]}) for scores in SCORES[:2]]
    with pytest.raises(eh.InputError, match="income"):
        eh.read_predictions([members[0], members[1].sort("p")], scores="p")
