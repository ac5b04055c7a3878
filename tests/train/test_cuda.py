"""Training, prediction and the adapters on a CUDA device. These tests are skipped without one."""

from unittest import mock

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

from evenhand import datasets
from evenhand.adapters import from_dropout, from_torch
from evenhand.train import _cuda, _jobs, _model_record, predict, train
from evenhand.train._batches import Inputs
from tests import dataset_files
from tests.helpers import compute_accuracy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


class SynchronizingNetwork(nn.Sequential):
    """A network whose forward pass reads a value on the host, so that it cannot be captured."""

    def __init__(self, shape, output_count):
        super().__init__(nn.Linear(shape[0], 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, output_count))

    def forward(self, values):
        outputs = super().forward(values)
        assert outputs.isfinite().all()
        return outputs


TABLE = {"label": "label", "by": "group", "features": "x*", "epochs": 5, "members": 3}
IMAGES = {
    "label": "age",
    "positive": "30 and over",
    "images": "image",
    "split": "split",
    "image_size": 40,
    "augment": "flip,rotate,crop",
    "members": 3,
    "epochs": 6,
    "batch_size": 16,
}
SEQUENCES = {
    "label": "label",
    "positive": "depression",
    "sequences": "acoustic,visual",
    "split": "split",
    "members": 2,
    "epochs": 10,
    "batch_size": 16,
}
CASES = {
    **{
        f"{kind}-{method}": options | {"method": method}
        for kind, options in {"table": TABLE, "images": IMAGES, "sequences": SEQUENCES}.items()
        for method in ("ensemble", "dropout", "bayes-by-backprop")
    },
    **{remedy: TABLE | {"remedy": remedy} for remedy in ("reweigh", "group-dro", "penalty")},
    "unstacked": TABLE | {"dropout": 0.2},
    "mixture-prior": TABLE | {"method": "bayes-by-backprop", "prior": "mixture", "runs": 2},
    "regression": TABLE | {"label": "value", "task": "regression"},
    "custom": TABLE | {"network": SynchronizingNetwork},
    "sgd": IMAGES | {"optimiser": "sgd", "image_size": 32},
    "resnet": IMAGES | {"network": ["timm/resnet18", "cnn"]},
    "vision-transformer": IMAGES | {"network": "timm/test_vit", "image_size": 160},
}


def make_table(options, directory):
    if "timm" in str(options.get("network")):
        pytest.importorskip("timm")
    if "images" in options:
        return datasets.load_fairface(dataset_files.write_fairface(directory), binary=True)
    if "sequences" in options:
        return datasets.load_dvlog(dataset_files.write_dvlog(directory))
    rng = np.random.default_rng(0)
    x0, x1, noise = rng.normal(size=(3, 3000))
    groups = rng.integers(2, size=3000)
    return pl.DataFrame({"x0": x0, "x1": x1, "group": groups, "label": x0 + x1 > 0, "value": 2 * x0 + 0.3 * noise})


def hide_cuda():
    return mock.patch("torch.cuda.is_available", return_value=False)


def spy_on_replay():
    return mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay)


@pytest.mark.parametrize("case", CASES)
def test_model_learns_resumes_exactly_and_matches_cpu_scores(case, tmp_path):
    options, directory = CASES[case], tmp_path / "model"
    table = make_table(options, tmp_path)
    with spy_on_replay() as replay:
        test = train(table, out=directory, **options).test
    assert replay.called == (case != "custom")
    if case == "regression":
        assert np.std(test.scores.mean(axis=(0, 1)) - np.asarray(test.labels)) < 0.4
    else:
        assert compute_accuracy(test) > 0.85
    assert not np.array_equal(test.scores[:, 0], test.scores[:, 1])

    factory = SynchronizingNetwork if case == "custom" else None
    np.testing.assert_array_equal(predict(directory, table[test.ids], network=factory).scores, test.scores)
    with hide_cuda():
        np.testing.assert_allclose(predict(directory, table[test.ids], network=factory).scores, test.scores, atol=2e-5)

    max(directory.glob("*.safetensors")).unlink()
    np.testing.assert_array_equal(train(table, out=directory, **options).test.scores, test.scores)


@pytest.mark.parametrize("case", ["group-dro", "unstacked", "mixture-prior", "sgd", "resnet", "sequences-ensemble"])
def test_scores_do_not_depend_on_graphs_concurrency_or_caching(case, tmp_path, monkeypatch):
    table = make_table(CASES[case], tmp_path)
    expected = train(table, out=tmp_path / "default", **CASES[case]).test.scores
    monkeypatch.setattr(Inputs, "cache_on_device", lambda _: None)
    monkeypatch.setattr(_cuda, "_GROUP_MEMORY_FRACTION", 0)
    np.testing.assert_array_equal(train(table, out=tmp_path / "sequential", **CASES[case]).test.scores, expected)
    monkeypatch.setattr(_cuda.GraphedStep, "_capture_graph", lambda *_: None)
    np.testing.assert_array_equal(train(table, out=tmp_path / "eager", **CASES[case]).test.scores, expected)


def test_builtin_network_that_cannot_be_captured_trains_eagerly(tmp_path, monkeypatch):
    table = make_table(TABLE, tmp_path)
    expected = train(table, out=tmp_path / "custom", **CASES["custom"]).test.scores
    monkeypatch.setattr(_jobs, "MAX_STACKED_WEIGHTS", 0)
    monkeypatch.setattr(
        _model_record, "build_network", lambda _, shape, count, *args, **kwargs: SynchronizingNetwork(shape, count)
    )
    np.testing.assert_array_equal(train(table, out=tmp_path / "builtin", **TABLE).test.scores, expected)


def test_nondeterministic_operation_trains_with_a_warning(tmp_path):
    def build_network(shape, output_count):
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(36, output_count))

    with pytest.warns(UserWarning, match="adaptive_avg_pool2d"):
        trained = train(make_table(IMAGES, tmp_path), out=tmp_path / "model", network=build_network, **IMAGES)
    assert compute_accuracy(trained.test) > 0.85


def test_global_settings_are_ignored_and_restored(tmp_path, monkeypatch):
    def get_global_state():
        return (
            torch.get_deterministic_debug_mode(),
            torch.cuda.get_sync_debug_mode(),
            torch.utils.deterministic.fill_uninitialized_memory,
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.allow_tf32,
            torch.backends.cuda.matmul.allow_tf32,
            torch.cuda.current_stream(),
            torch.cuda.get_rng_state().tolist(),
            torch.get_rng_state().tolist(),
        )

    table = make_table(IMAGES, tmp_path)
    expected_scores = train(table, out=tmp_path / "default", **IMAGES).test.scores
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    expected_state = get_global_state()
    with torch.autocast("cuda"):
        np.testing.assert_array_equal(train(table, out=tmp_path / "changed", **IMAGES).test.scores, expected_scores)
    assert get_global_state() == expected_state


def test_training_on_cpu_resumes_on_cuda(tmp_path):
    table = make_table(TABLE, tmp_path)
    with hide_cuda():
        expected = train(table, out=tmp_path, **TABLE).test.scores
    max(tmp_path.glob("*.safetensors")).unlink()
    scores = train(table, out=tmp_path, **TABLE).test.scores
    np.testing.assert_allclose(scores[:, :2], expected[:, :2], atol=1e-5)
    np.testing.assert_allclose(scores[:, 2], expected[:, 2], atol=0.01)


def test_adapter_scores_match_cpu():
    torch.manual_seed(0)
    attention = nn.TransformerEncoderLayer(16, 2, 32, 0.2, batch_first=True)
    network = nn.Sequential(attention, nn.Flatten(), nn.Linear(7 * 16, 1))
    batches = [(values, torch.arange(8) % 2) for values in torch.randn(5, 8, 7, 16)]
    expected = from_torch(network, batches, scale="logit").scores
    np.testing.assert_allclose(from_torch(network, batches, scale="logit", device="cuda").scores, expected, atol=1e-5)
    assert not next(network.parameters()).is_cuda
    expected = from_dropout(network, batches, scale="logit", passes=5).scores
    scores = from_dropout(network.cuda(), batches, scale="logit", passes=5).scores
    np.testing.assert_allclose(scores, expected, atol=1e-5)
