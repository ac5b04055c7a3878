"""The data configuration of timm networks. timm itself is replaced by a stub."""

import json
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from PIL import Image
from torch import nn

from evenhand.train import _api, _networks, _timm, predict, train
from evenhand.train._media import ImageTransform

PIXELS = np.random.default_rng(0).integers(256, size=(40, 10, 20, 3), dtype=np.uint8)
TABLE = pl.DataFrame({"image": PIXELS, "y": [0, 1] * 20})
OPTIONS = {"label": "y", "images": "image", "network": "timm/stub", "members": 1, "epochs": 1}


def test_center_mode_preserves_aspect_ratio_and_crops():
    transform = ImageTransform(crop_fraction=0.8, crop_mode="center")
    np.testing.assert_array_equal(transform.resize_image(Image.fromarray(PIXELS[0]), 8), PIXELS[0, 1:9, 6:14])


def test_border_mode_pads_shorter_side():
    expected = np.pad(PIXELS[0], [(5, 5), (0, 0), (0, 0)], constant_values=7)
    transform = ImageTransform(crop_mode="border", fill=(7, 7, 7))
    np.testing.assert_array_equal(transform.resize_image(Image.fromarray(PIXELS[0]), 20), expected)


def test_squash_mode_resizes_both_sides():
    transform = ImageTransform(crop_fraction=0.8, crop_mode="squash", interpolation="nearest")
    np.testing.assert_array_equal(transform.resize_image(Image.fromarray(PIXELS[0]), 8), PIXELS[0, 1:9, 3:19:2])


@pytest.fixture
def network_inputs(monkeypatch):
    """Install a stub of timm, and return the list of batches that its networks receive."""
    batches = []
    config = {"input_size": (3, 8, 8), "crop_pct": 0.8, "crop_mode": "center", "interpolation": "bicubic"}
    config |= {"mean": (0.5,) * 3, "std": (0.25,) * 3}

    def create_model(name, pretrained, num_classes):
        network = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, num_classes))
        network[0].register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
        network.pretrained_cfg = config
        return network

    stub = SimpleNamespace(
        create_model=create_model, is_model=bool, get_pretrained_cfg=lambda _: SimpleNamespace(**config)
    )
    for module in (_timm, _networks):
        monkeypatch.setitem(vars(module), "timm", stub)
    monkeypatch.setattr(_networks, "require_extra", lambda *_: None)
    return batches


def test_network_gets_its_size_crop_and_normalization(tmp_path, network_inputs):
    train(TABLE, out=tmp_path, **OPTIONS)
    expected = (PIXELS[:, 1:9, 6:14].transpose(0, 3, 1, 2) / 255 - 0.5) / 0.25
    assert np.abs(expected - network_inputs[0][0].cpu().numpy()).max(axis=(1, 2, 3)).min() < 1e-5
    predict(tmp_path, TABLE)
    np.testing.assert_allclose(network_inputs[-1].cpu(), expected, atol=1e-5)


def test_stored_model_without_transform_resumes_and_predicts_on_whole_images(tmp_path, network_inputs, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_api, "resolve_image_transform", lambda settings: (settings, None))
        patch.setattr(_api, "get_normalizations", lambda settings: {})
        expected = train(TABLE, out=tmp_path, **OPTIONS).test.scores
    record = json.loads((tmp_path / "model.json").read_text())
    del record["image_transform"]
    (tmp_path / "model.json").write_text(json.dumps(record))
    (tmp_path / "test.parquet").unlink()
    test = train(TABLE, out=tmp_path, **OPTIONS).test
    np.testing.assert_array_equal(test.scores, expected)
    np.testing.assert_allclose(predict(tmp_path, TABLE[test.ids]).scores, expected, atol=1e-6)
    assert network_inputs[-1].shape[-1] == 224
