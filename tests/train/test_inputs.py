"""Index columns, pixel scaling and the optimizer."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from PIL import Image
from torch import nn

import evenhand as eh
from evenhand.train import train
from evenhand.train._batches import IMAGENET_NORMALIZATION
from evenhand.train._media import InputScaling, decode_images
from evenhand.train._model_directory import read_model
from evenhand.train._timm import add_normalization_hook


def test_saved_pandas_index_is_not_a_feature(tmp_path):
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=200), "y": np.arange(200) >= 100})
    frame.sample(frac=1, random_state=0).to_parquet(tmp_path / "t.parquet")
    train(tmp_path / "t.parquet", label="y", out=tmp_path / "m", members=1, epochs=1)
    assert [feature.name for feature in read_model(tmp_path / "m").features] == ["x"]


def decode_pixel_values(directory, suffix, pixel_values, scaling=None):
    """Save one uniform image per value, and return the 8-bit value that each is decoded to."""
    names = [f"{index}.{suffix}" for index in range(len(pixel_values))]
    for name, value in zip(names, pixel_values, strict=True):
        Image.fromarray(np.full((8, 8), value)).save(directory / name)
    decode_images(pl.Series(names), np.arange(len(names)), directory, 8, directory / "out.npy", scaling)
    return np.load(directory / "out.npy")[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        ("tiff", np.float32, 1),
        ("tiff", np.float32, 255),
        ("tiff", np.int32, 255),
        ("png", np.uint16, 4095),
        ("png", np.uint16, 65535),
    ],
)
def test_high_bit_depth_images_use_one_inferred_range(tmp_path, suffix, dtype, white):
    assert decode_pixel_values(tmp_path, suffix, [dtype(white * fraction) for fraction in (0, 0.2, 0.8)]) == [
        0,
        51,
        204,
    ]


def test_images_are_scaled_by_model_pixel_range(tmp_path):
    assert decode_pixel_values(tmp_path, "png", [np.uint16(1638)], InputScaling([], (0, 4095))) == [102]
    assert decode_pixel_values(tmp_path, "png", [np.uint16(819)], InputScaling([], (0, 4095))) == [51]
    assert decode_pixel_values(tmp_path, "png", [np.uint16(257 * 200)], InputScaling([], None)) == [200]


@pytest.mark.parametrize(
    ("pixel_values", "pixel_range"),
    [
        ([np.uint16(100), np.uint16(50_000)], (0, 4095)),
        ([np.uint16(5000)], (0, 4095)),
        ([np.uint16(4000)], (0, 65535)),
        ([np.uint16(4000)], None),
        ([np.uint16(1000)] * 20, (0, 4095)),
        ([np.int32(-1000), np.int32(3000)], (0, 4095)),
        ([np.float32(200)], (0, 1)),
        ([np.float32(0.8)], None),
    ],
)
def test_images_outside_model_pixel_range_are_rejected(tmp_path, pixel_values, pixel_range):
    with pytest.raises(eh.InputError, match="pixel range"):
        decode_pixel_values(tmp_path, "tiff", pixel_values, InputScaling([], pixel_range))


def test_normalization_hook_converts_from_imagenet_normalization():
    network, (mean, sd) = nn.Identity(), torch.tensor(IMAGENET_NORMALIZATION).view(2, 3, 1, 1)
    add_normalization_hook(network, ((0.5,) * 3, (0.5,) * 3))
    assert network((torch.full((1, 3, 1, 1), 0.75) - mean) / sd).ravel().tolist() == pytest.approx([0.5] * 3)
