"""Member axes, runs, generators and checkpoints in `from_torch`."""

import argparse
import copy
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import evenhand as eh
from evenhand.adapters import from_torch

INPUTS = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(30) % 2
LOADER = DataLoader(TensorDataset(INPUTS, LABELS), 8)


def make_network(seed, width=1):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, width))
    network[1].running_mean.normal_()
    return network


def compute_expected(seeds):
    return np.array([make_network(seed).eval()(INPUTS).sigmoid().detach().numpy().ravel() for seed in seeds])


class Transpose(nn.Module):
    def forward(self, values):
        return values.transpose(0, 1)


@pytest.mark.parametrize(
    ("dims", "layer"),
    [
        ("row,member", nn.Identity()),
        ("row,member", nn.Unflatten(1, (8, 1))),
        ("row,member,class", nn.Unflatten(1, (8, 1))),
        (("member", "row"), Transpose()),
    ],
)
def test_member_axis_gives_one_member_per_index(dims, layer):
    network = make_network(0, 8).eval()
    predictions = from_torch(nn.Sequential(network, layer), LOADER, scale="logit", dims=dims)
    np.testing.assert_allclose(predictions.scores[0], network(INPUTS).sigmoid().detach().T, atol=1e-6)


def test_member_axes_are_concatenated_within_each_run():
    runs = [[make_network(2 * run + seed, 12).append(nn.Unflatten(1, (4, 3))) for seed in (0, 1)] for run in (0, 1, 2)]
    predictions = from_torch(runs, DataLoader(INPUTS, 8), scale="logit", dims="row,member,class")
    assert predictions.scores.shape == (3, 8, 30, 3)
    expected = runs[2][1].eval()(INPUTS).softmax(-1).detach().transpose(0, 1)
    np.testing.assert_allclose(predictions.scores[2, 4:], expected, atol=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"labels": ["no", "yes"] * 15}, {"labels": [-1.0, 1.0] * 15}, {"scale": "value"}]
)
def test_width_that_contradicts_labels_raises(options):
    with pytest.raises(eh.InputError, match='dims="row,member"'):
        from_torch(make_network(0, 8), LOADER, **{"scale": "logit"} | options)


@pytest.mark.parametrize("options", [{"classes": range(8)}, {"labels": [0, 7] * 15}])
def test_width_is_confirmed_by_classes_or_highest_label(options):
    assert from_torch(make_network(0, 8), LOADER, scale="logit", **options).classes == tuple(range(8))


@pytest.mark.parametrize("dims", ["member,row", "row", "row,member,class", "row,run"])
def test_dims_that_contradict_output_raise(dims):
    with pytest.raises(eh.InputError, match="dims"):
        from_torch(make_network(0, 8), LOADER, scale="logit", dims=dims)


@pytest.mark.parametrize("has_cycle", [False, True])
def test_generators_hold_one_member_at_a_time(has_cycle):
    references = []

    def load_member(seed):
        assert not any(reference() is not None for reference in references)
        network = make_network(seed)
        if has_cycle:
            network.cycle = [network]
        references.extend([weakref.ref(network), weakref.ref(network[0].weight)])
        return network

    runs = [map(load_member, seeds) for seeds in ((0, 1), (2, 3))]
    predictions = from_torch(runs, LOADER, scale="logit")
    np.testing.assert_allclose(predictions.scores, compute_expected(range(4)).reshape(2, 2, 30), atol=1e-6)


@pytest.mark.parametrize("container", [list, iter, nn.ModuleList])
def test_device_option_gives_same_scores(container):
    predictions = from_torch(container([make_network(0), make_network(1)]), LOADER, scale="logit", device="cpu")
    np.testing.assert_allclose(predictions.scores[0], compute_expected([0, 1]), atol=1e-6)


def test_unknown_device_raises():
    with pytest.raises(eh.InputError, match="device"):
        from_torch(make_network(0), LOADER, scale="logit", device="gpu")


NETWORK = make_network(0)


@pytest.mark.parametrize(
    "models",
    [[], [[], [NETWORK]], [[NETWORK], [NETWORK] * 2], [NETWORK, [NETWORK]], [[[NETWORK]]], "a.pt", {"a": NETWORK}, len],
)
def test_malformed_models_raise(models):
    with pytest.raises(eh.InputError, match="run"):
        from_torch(models, LOADER, scale="logit")


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize("wrap", [lambda network: network, lambda network: nn.Sequential(network)])
def test_checkpoints_in_common_layouts_load_and_module_is_restored(tmp_path, wrap):
    states = [make_network(seed).state_dict() for seed in range(6)]
    paths = [tmp_path / "0.safetensors", *(tmp_path / f"{seed}.pt" for seed in range(1, 6))]
    save_file(states[0], paths[0])
    torch.save(states[1], paths[1])
    torch.save({"epoch": 3, "state_dict": add_prefix("model.", states[2])}, paths[2])
    torch.save(add_prefix("module.", states[3]), paths[3])
    torch.save({"model_state_dict": states[4], "optimizer": {}}, paths[4])
    torch.save({"model": add_prefix("_orig_mod.module.", states[5])}, paths[5])
    module = wrap(make_network(9))
    original = copy.deepcopy(module.state_dict())
    predictions = from_torch(module, LOADER, scale="logit", checkpoints=[paths[:3], map(str, paths[3:])])
    np.testing.assert_allclose(predictions.scores, compute_expected(range(6)).reshape(2, 3, 30), atol=1e-6)
    torch.testing.assert_close(module.state_dict(), original, rtol=0, atol=0)
    assert module.training


def test_tied_weights_load_from_safetensors(tmp_path):
    def make_tied_network(seed):
        network = make_network(seed).insert(0, nn.Linear(4, 4))
        network[0].weight = network[1].weight
        return network

    save_model(make_tied_network(0), tmp_path / "tied.safetensors")
    predictions = from_torch(make_tied_network(1), LOADER, scale="logit", checkpoints=tmp_path / "tied.safetensors")
    expected = make_tied_network(0).eval()(INPUTS).sigmoid().detach().ravel()
    np.testing.assert_allclose(predictions.scores.ravel(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (make_network(1), "weights_only"),
        ({"state_dict": NETWORK.state_dict(), "args": argparse.Namespace()}, "weights_only"),
        (make_network(1, 3).state_dict(), "size mismatch"),
        (make_network(1)[:2].state_dict(), "Missing keys: .2.weight"),
        (add_prefix("backbone.", NETWORK.state_dict()) | {"head.weight": torch.ones(1)}, "Unexpected keys"),
        (torch.ones(3), "no state dict"),
        (None, "not a file"),
    ],
)
def test_invalid_checkpoint_raises_and_module_is_restored(tmp_path, contents, message):
    torch.save(make_network(2).state_dict(), tmp_path / "valid.pt")
    if contents is not None:
        torch.save(contents, tmp_path / "invalid.pt")
    module = make_network(9)
    with pytest.raises(eh.InputError, match=message):
        from_torch(module, LOADER, scale="logit", checkpoints=[tmp_path / "valid.pt", tmp_path / "invalid.pt"])
    torch.testing.assert_close(module.state_dict(), make_network(9).state_dict(), rtol=0, atol=0)
