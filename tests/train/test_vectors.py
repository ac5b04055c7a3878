"""Feature columns whose cells are vectors."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import evenhand as eh
from evenhand.train import predict, train
from evenhand.train._features import encode_features, fit_features
from evenhand.train._settings import Settings
from evenhand.train._source import TrainingSource

# Multiples of 1/16 are exact in every float type and in print.
VECTORS = np.random.default_rng(0).integers(-64, 64, (60, 5)) / 16
LABELS = VECTORS[:, 0] > 0
FRAME = pl.DataFrame({"embedding": VECTORS, "y": LABELS})
TRAINING_INDICES = np.arange(40)


def encode_table(data, **options):
    settings = Settings(label="y", **options)
    table = TrainingSource.from_data(data, settings).table
    return encode_features(table, fit_features(table, TRAINING_INDICES, settings), np.arange(len(table)))


def assert_is_standardized(encoded):
    expected = (VECTORS - VECTORS[:40].mean(axis=0)) / VECTORS[:40].std(axis=0)
    np.testing.assert_allclose(encoded, expected, atol=1e-6)


@pytest.mark.parametrize(
    "data",
    [
        FRAME,
        FRAME.cast({"embedding": pl.List(pl.Float32)}),
        FRAME.to_arrow(),
        FRAME.to_pandas(),
        FRAME.to_pandas(use_pyarrow_extension_array=True),
        pl.DataFrame({"embedding": VECTORS[:, None], "y": LABELS}),
        pd.DataFrame({7: list(torch.tensor(VECTORS)[:, None]), "y": LABELS}, index=range(60, 0, -1)),
        {"embedding": VECTORS.astype(np.float16), "y": LABELS},
        {"embedding": VECTORS.tolist(), "y": LABELS},
        {"embedding": torch.tensor(VECTORS, dtype=torch.bfloat16, requires_grad=True), "y": LABELS},
        {"left": VECTORS[:, :2], "middle": VECTORS[:, 2], "right": list(VECTORS[:, 3:]), "y": LABELS},
    ],
)
def test_in_memory_vectors_are_standardized_on_training_rows(data):
    assert_is_standardized(encode_table(data))


@pytest.mark.parametrize("convert_cell", [np.array, np.ndarray.tolist, list, torch.tensor, np.atleast_2d])
def test_printed_vectors_are_read_from_csv(tmp_path, convert_cell):
    pd.DataFrame({"embedding": [str(convert_cell(cell)) for cell in VECTORS], "y": LABELS}).to_csv(tmp_path / "t.csv")
    assert_is_standardized(encode_table(tmp_path / "t.csv"))


def test_vectors_are_read_from_json_lines(tmp_path):
    FRAME.write_ndjson(tmp_path / "t.jsonl")
    assert_is_standardized(encode_table(tmp_path / "t.jsonl"))


def test_vectors_are_unchanged_without_standardization():
    np.testing.assert_array_equal(encode_table(FRAME, standardise=False), VECTORS)


def test_rounding_error_in_unused_dimension_is_not_amplified():
    encoded = encode_table({"embedding": VECTORS * [1, 1, 1, 1e-30, 0], "y": LABELS})
    np.testing.assert_allclose(encoded[:, 3:], 0, atol=1e-20)


def test_printed_intervals_are_categories():
    encoded = encode_table({"age": ["[18, 25]", "[26, 40]"] * 30, "y": LABELS})
    np.testing.assert_array_equal(encoded, [[1, 0], [0, 1]] * 30)


@pytest.mark.parametrize("make_table", [dict, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("row_index", [0, 50])
@pytest.mark.parametrize("cell", [None, [], [1.0] * 4, [1.0] * 6, [np.nan] * 5, [np.inf] * 5, [1.0] * 4 + [None]])
def test_invalid_vector_raises_with_its_row(make_table, row_index, cell):
    cells = VECTORS.tolist()
    cells[row_index] = cell
    with pytest.raises(eh.InputError, match=rf"embedding.* row {row_index + 1}\."):
        encode_table(make_table({"embedding": cells, "y": LABELS}))


def test_truncated_printed_vector_raises():
    with pytest.raises(eh.InputError, match="truncated"):
        encode_table({"embedding": [str(np.arange(2048.0))] * 60, "y": LABELS})


def test_matrix_cells_raise():
    with pytest.raises(eh.InputError, match="pool"):
        encode_table(pl.DataFrame({"embedding": np.ones((60, 3, 5)), "y": LABELS}))


def test_stored_model_equals_model_of_scalar_columns(tmp_path):
    FRAME.write_parquet(tmp_path / "t.parquet")
    scalars = pl.DataFrame(VECTORS).with_columns(y=LABELS)
    options = {"label": "y", "members": 1, "epochs": 2}
    train(tmp_path / "t.parquet", features="embedding", out=tmp_path / "vectors", **options)
    train(scalars, out=tmp_path / "scalars", **options)
    expected = predict(tmp_path / "scalars", scalars).scores
    np.testing.assert_allclose(predict(tmp_path / "vectors", {"embedding": VECTORS}).scores, expected, atol=1e-6)
    for data, message in [({"embedding": VECTORS[:, :4]}, "Expected length 5"), ({"embedding": LABELS}, "list of")]:
        with pytest.raises(eh.InputError, match=message):
            predict(tmp_path / "vectors", data)
