"""How `from_torch` reads a loader."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import evenhand as eh
from evenhand.adapters import from_torch

INPUTS = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))


class AugmentedDataset(Dataset):
    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        return INPUTS[index] + torch.randn(4), index % 2, {"parity": ["even", "odd"][index % 2]}


class StreamedDataset(IterableDataset):
    def __iter__(self):
        return iter(INPUTS)


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.ELU(inplace=True), nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 1))


def test_members_get_identical_inputs_under_shuffling_and_augmentation():
    loader = DataLoader(AugmentedDataset(), 7, shuffle=True)
    predictions = from_torch([make_network(), make_network()], loader, scale="logit")
    assert np.array_equal(*predictions.scores[0])
    assert (predictions.groups["parity"] == "odd").to_list() == predictions.labels.to_list()


def test_scores_are_computed_in_evaluation_mode():
    expected = make_network().eval()(INPUTS.clone()).sigmoid().detach().numpy().ravel()
    predictions = from_torch([make_network()], DataLoader(INPUTS, 29), scale="logit")
    assert predictions.scores.ravel() == pytest.approx(expected, abs=1e-6)


def test_groups_option_with_shuffled_loader_raises():
    with pytest.raises(eh.InputError, match="shuffle=False"):
        from_torch([make_network()], DataLoader(INPUTS, 7, shuffle=True), scale="logit", groups={"g": [0] * 30})


def test_labels_option_with_interleaving_workers_raises():
    loader = DataLoader(StreamedDataset(), 5, num_workers=2)
    with pytest.raises(eh.InputError, match="num_workers=0"):
        from_torch([make_network()], loader, scale="logit", labels=[0, 1] * 15)


@pytest.mark.parametrize(("classes", "expected"), [([1, 0], [1, 1, 0]), (["cat", "dog"], ["dog", "dog", "cat"])])
def test_labels_are_indices_only_if_they_are_not_classes(classes, expected):
    batch = (INPUTS[:3], torch.tensor([1, 1, 0]))
    predictions = from_torch([nn.Linear(4, 2)], [batch], scale="logit", classes=classes, positive=classes[0])
    assert predictions.labels.to_list() == expected
