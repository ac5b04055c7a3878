"""Training on images and sequences."""

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image

import evenhand as eh
from evenhand import datasets
from evenhand.adapters import from_dropout
from evenhand.train import predict, train
from evenhand.train._networks import Transformer
from evenhand.train._timm import insert_dropout_before_head
from tests import dataset_files
from tests.helpers import compute_accuracy

pytestmark = pytest.mark.slow

IMAGE_OPTIONS = {
    "label": "age",
    "positive": "30 and over",
    "images": "image",
    "split": "split",
    "image_size": 8,
    "members": 2,
    "epochs": 4,
    "batch_size": 16,
}
SEQUENCE_OPTIONS = {
    "label": "label",
    "positive": "depression",
    "split": "split",
    "sequences": ["acoustic", "visual"],
    "members": 2,
    "epochs": 10,
    "batch_size": 16,
    "sequence_length": 24,
}
METHODS = ["ensemble", "bayes-by-backprop", "dropout"]


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    return datasets.load_fairface(dataset_files.write_fairface(tmp_path_factory.mktemp("faces")), binary=True)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return datasets.load_dvlog(dataset_files.write_dvlog(tmp_path_factory.mktemp("videos")))


@pytest.mark.parametrize("method", METHODS)
def test_image_model_learns_and_predicts_without_augmentation(tmp_path, faces, method):
    test = train(faces, out=tmp_path, method=method, augment=["flip", "rotate", "crop"], **IMAGE_OPTIONS).test
    assert compute_accuracy(test) > 0.9
    assert predict(tmp_path, faces[test.ids[:3]]).scores == pytest.approx(test.scores[..., :3], abs=1e-5)


@pytest.mark.parametrize("remedy", ["balance", "group-dro", "penalty"])
def test_in_processing_changes_image_and_sequence_models(tmp_path, faces, videos, remedy):
    for name, table, options in (("images", faces, IMAGE_OPTIONS), ("sequences", videos, SEQUENCE_OPTIONS)):
        imbalanced = table.filter((pl.int_range(len(table)) % 8 != 1) | (pl.col("split") != "train"))
        options = options | {"by": "gender", "members": 1, "epochs": 1}
        baseline = train(imbalanced, out=tmp_path / f"{name}-baseline", **options).test
        mitigated = train(imbalanced, out=tmp_path / f"{name}-mitigated", remedy=remedy, **options).test
        assert np.isfinite(mitigated.scores).all()
        assert not np.allclose(baseline.scores, mitigated.scores, atol=1e-6)


def test_scores_do_not_depend_on_image_mode_or_size(tmp_path, faces):
    train(faces, out=tmp_path / "model", **IMAGE_OPTIONS)
    grey = Image.new("L", (31, 7), 100)
    images = [
        grey,
        grey.convert("RGB").resize((5, 90)),
        grey.convert("RGBA"),
        grey.convert("P"),
        Image.new("I;16", (9, 9), 25700),
    ]
    for i, image in enumerate(images):
        image.save(tmp_path / f"{i}.png")
    pl.DataFrame({"image": [f"{i}.png" for i in range(len(images))]}).write_csv(tmp_path / "t.csv")
    assert np.ptp(predict(tmp_path / "model", tmp_path / "t.csv").scores, axis=-1).max() < 1e-6


def test_error_lists_every_unreadable_image(tmp_path, faces):
    (tmp_path / "text.jpg").write_text("not an image")
    table = faces.drop_nulls("split")
    table = table.with_columns(table["image"].scatter([0, 5, 9], [str(tmp_path / "text.jpg"), "missing.jpg", None]))
    with pytest.raises(eh.InputError, match=r"(?s)3 files.*row 1: .*text.jpg.*row 6: missing.jpg.*row 10"):
        train(table, out=tmp_path / "model", **IMAGE_OPTIONS)


@pytest.mark.parametrize("method", METHODS)
def test_sequence_model_learns_and_scores_do_not_depend_on_batch(tmp_path, videos, method):
    test = train(videos, out=tmp_path, method=method, **SEQUENCE_OPTIONS).test
    assert compute_accuracy(test) > 0.85
    for index in range(3):
        assert predict(tmp_path, videos[test.ids[index]]).scores[..., 0] == pytest.approx(
            test.scores[..., index], abs=1e-4
        )


def test_dropout_is_inserted_before_head():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
    passes = from_dropout(
        insert_dropout_before_head(model, model[1], 0.5), [torch.ones(1, 4)], scale="logit", passes=10
    )
    assert passes.scores.std() > 0


def test_dropout_is_inserted_before_each_branch_head():
    class BranchedNetwork(torch.nn.Module):
        """A network with one head per branch, like timm's CrossViT."""

        def __init__(self):
            super().__init__()
            self.head = torch.nn.ModuleList([torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)])

        def forward(self, values):
            return sum(head(values) for head in self.head)

    model, values = BranchedNetwork().eval(), torch.ones(1, 4)
    expected = model(values)
    model = insert_dropout_before_head(model, model.head, 0.5).eval()
    assert torch.equal(model(values), expected)
    assert from_dropout(model, [values], scale="logit", passes=10).scores.std() > 0


def test_padding_is_masked():
    network, values, length = Transformer([3], 2, 0.1).eval(), torch.randn(1, 40, 3), torch.tensor([8])
    assert torch.allclose(network(values, length), network(values[:, :8], length), atol=1e-5)
    assert not torch.allclose(network(values, length), network(values, length + 8), atol=1e-5)


def test_error_lists_every_invalid_sequence(tmp_path, videos):
    for name, array in {
        "narrow": np.zeros((5, 3)),
        "nan": np.full((5, 136), np.nan),
        "empty": np.zeros((0, 136)),
    }.items():
        np.save(tmp_path / f"{name}.npy", array)
    table = videos.with_columns(
        videos["visual"].clone().scatter([1, 2, 3], [str(tmp_path / f"{n}.npy") for n in ("narrow", "nan", "empty")])
    )
    with pytest.raises(eh.InputError, match=r"(?s)3 features per step.*NaN.*at least one step"):
        train(table, out=tmp_path / "model", **SEQUENCE_OPTIONS)
