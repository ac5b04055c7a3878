"""Construction, validation and storage of `Predictions`."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import evenhand as eh
from evenhand._data.hashing import hash_ids
from evenhand._data.native_format import FORMAT_VERSION
from tests.helpers import TWO_GROUPS, assert_audits_equal, find_rows, generate_predictions


def compute_splitmix(value):
    """Apply SplitMix64's output function with Python integers."""
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = (value ^ value >> shift) * factor % 2**64
    return value ^ value >> 31


def test_id_hash_matches_splitmix64_reference():
    # The first output of SplitMix64 from the seeds 0 and 1234567, from its reference implementation.
    assert hash_ids(pl.Series([0, 1234567])).tolist() == [0xE220A8397B1DCDAF, 6457827717110365317]
    texts = ["07", "Zoë", "a" * 300]
    expected = [
        compute_splitmix(sum(compute_splitmix(256 * i + byte) for i, byte in enumerate(text.encode())) % 2**64)
        for text in texts
    ]
    assert hash_ids(pl.Series(["7", *texts])).tolist() == [compute_splitmix(7), *expected]


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ([0.5, np.nan], {}, "row 2"),
        ([0.5, None], {}, "row 2"),
        (np.ma.array([0.5, 0.1], mask=[0, 1]), {}, "row 2"),
        ([0.5, 1.7], {}, "logit"),
        ([0.5, 85], {}, "percentages"),
        ([], {}, "empty"),
        ([[0.1], [0.1, 0.2]], {}, "rectangular"),
        (np.zeros((2, 2, 2)), {}, "Name its axes"),
        (np.zeros((6000, 2)), {}, "limit is 5,000"),
        (np.zeros((2, 300)), {"dims": ("row", "class")}, "2 to 200"),
        (np.zeros((3, 2)), {"labels": [0, 1, 0]}, "dims="),
        ([[0.9, 0.8, 0.1]], {"dims": ("row", "class")}, "separate yes/no outputs"),
        ([0.1, 0.9], {"labels": ["yes", "no"]}, '"no" and "yes".*--positive'),
        ([0.1, 0.9], {"labels": [1, 2]}, '"1" and "2".*--positive'),
        ([0.1, 0.9], {"labels": ["yes", "no"], "positive": "y"}, "Use one of them"),
        ([0.1, 0.9, 0.5], {"labels": [0, 1, 2]}, "3 classes"),
        ([[0.2, 0.3, 0.5]], {"dims": ("row", "class"), "labels": ["cat"]}, "Name each class"),
        ([0.1, 0.9], {"ids": [1, "1.0"]}, "repeats 1"),
        ([0.1, 0.9], {"clusters": [1, None]}, "row 2"),
        ([0.1, 0.9], {"weights": [1, -1]}, "row 2"),
        ([0.1, 0.9], {"groups": ["A", "B"]}, "dict of columns"),
        ([0.1, 0.9], {"scale": "odds"}, "logit"),
        ([0.1, 0.9], {"groups": {"age": [1, 2]}, "bins": {"age": [5, 3]}}, "increasing"),
    ],
)
def test_invalid_input_error_names_cause(scores, options, message):
    with pytest.raises(eh.InputError, match=message):
        eh.Predictions(scores, **options)


def test_misaligned_pandas_indexes_are_rejected():
    labels, groups = pd.Series([1, 0, 1, 0], index=[10, 11, 12, 13]), pd.DataFrame(TWO_GROUPS, index=[10, 12, 11, 13])
    with pytest.raises(eh.InputError, match=r'"10", "11", "12".*"10", "12", "11"'):
        eh.Predictions([1, 0, 1, 0], labels=labels, groups=groups)


def test_scores_misaligned_with_labels_are_rejected():
    table = pd.DataFrame({"a": [0.1, 0.2, 0.3], "b": [0.4, 0.5, 0.6], "y": [0, 1, 1]})
    reversed_rows = table[["a", "b"]][::-1]
    for scores, dims in (
        ([reversed_rows["a"], reversed_rows["b"]], None),
        (reversed_rows.T, None),
        (reversed_rows, "row,member"),
        (reversed_rows["a"], None),
    ):
        with pytest.raises(eh.InputError, match="indexes"):
            eh.Predictions(scores, dims=dims, labels=table["y"])


def test_pandas_intervals_and_masked_labels_are_converted():
    result = eh.Predictions(
        [1, 0], labels=np.ma.array([1, 0], mask=[0, 1]), groups={"age": pd.cut(pd.Series([20, 50]), [0, 40, 99])}
    )
    assert (result.labels.to_list(), result.groups["age"].to_list()) == ([1, None], ["(0, 40]", "(40, 99]"])


def test_logits_become_probabilities_before_they_are_averaged():
    assert eh.Predictions([0.2, 0.4], scale="logit").scores.ravel() == pytest.approx([0.550, 0.599], abs=1e-3)
    assert eh.row_uncertainty(eh.Predictions([[0], [4]], scale="logit"))["score"][0] == pytest.approx(0.741, abs=1e-3)


@pytest.mark.parametrize("scores", [np.array([[0.1, 0.2, 0.7]], np.float16), [[0.33, 0.33, 0.33]]])
def test_rounded_probabilities_are_accepted(scores):
    assert eh.Predictions(scores, dims=("row", "class")).scores.sum() == pytest.approx(1)


def test_two_class_columns_follow_the_positive_label():
    result = eh.Predictions([[0.8, 0.2]], dims=("row", "class"), classes=["bad", "good"], positive="bad")
    assert (result.scores.item(), result.classes) == (0.8, ("good", "bad"))


def test_predictions_are_immutable_and_copy_their_input():
    scores, labels, column = np.array([0.1, 0.9]), np.array([0, 1]), np.array([1, 2])
    result = eh.Predictions(scores, labels=labels, groups={"g": column}, ids=column)
    scores[0], labels[0], column[0] = 1, 1, 9
    assert (result.scores[0, 0, 0], result.labels[0], result.groups["g"][0], result.ids[0]) == (0.1, 0, 1, 1)
    with pytest.raises(ValueError, match="read-only"):
        result.scores[0] = 0
    with pytest.raises(AttributeError):
        result.members = 3


@pytest.mark.parametrize(
    "table",
    [
        {"g": [1, "1.0", 2.0, None]},
        {"g": np.array([1, 1, 2, np.nan])},
        pd.DataFrame({"g": pd.array([1, 1, 2, None], "Int64")}),
        pd.DataFrame({"g": pd.Categorical(["1", "1", "2", None], ["3", "2", "1"])}),
        pd.DataFrame({"g": [1, "1", 2, pd.NA]}),
        pl.DataFrame({"g": ["1", "1", "2", None]}, {"g": pl.Categorical}),
        pa.table({"g": [1.0, 1.0, 2.0, None]}),
    ],
)
def test_all_table_types_give_same_groups(table):
    estimates = find_rows(eh.audit(eh.Predictions([1, 0, 1, 0], groups=table)).groups, "selection_rate", by=["g"])
    assert [(estimate["group"], estimate["n"]) for estimate in estimates] == [(["1"], 2), (["2"], 1), ([None], 1)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"classes": 3},
        {"labels": None, "member_kind": "posterior_draw"},
        {"positive": 0, "scale": "logit", "threshold": 0.6},
        {"labels": ["yes", "no", None, "no"] * 100, "positive": "no", "scale": "score", "threshold": 0.3},
        {
            "ids": np.arange(400),
            "clusters": np.arange(400) // 3,
            "weights": np.arange(400),
            "groups": {"label": np.arange(400), "ID": ["a", "b"] * 200},
            "bins": {"label": [100]},
        },
    ],
)
def test_native_format_round_trips_without_options(tmp_path, options):
    result = generate_predictions(**options)
    result.write_parquet(tmp_path / "p.parquet")
    metadata = json.loads(pl.read_parquet_metadata(tmp_path / "p.parquet")["evenhand"])
    assert metadata["format_version"] == FORMAT_VERSION
    before, after = eh.audit(result), eh.audit(eh.read_predictions(tmp_path / "p.parquet"))
    assert_audits_equal(before, after, tolerance=0)
    assert before.meta["input_hash"] == after.meta["input_hash"]


def test_long_string_array_keeps_rare_values():
    column = np.array(["b", "d"] * 2000 + ["a", "c", "zz", ""])
    assert eh.Predictions(np.zeros(len(column)), groups={"g": column}).groups["g"].to_list() == column.tolist()


def test_oversized_accumulator_is_rejected_before_allocation():
    result = eh.Predictions(np.zeros((2000, 250)), groups={"g": np.arange(250)})
    with pytest.raises(eh.InputError, match="limit is 6 GB"):
        eh.audit(result)
