"""Dict batches, and loaders that drop, repeat or reorder rows."""

from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import evenhand as eh
from evenhand.adapters import from_dropout, from_torch

INPUTS = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
DATASET = data.TensorDataset(INPUTS, torch.arange(30) % 2, torch.arange(30))


class KeywordClassifier(nn.Module):
    """Has the calling convention of a Hugging Face classifier."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, 2))

    def forward(self, input_ids, attention_mask=1):
        return SimpleNamespace(logits=self.head(input_ids * attention_mask))


class Stream(data.IterableDataset):
    def __init__(self, make_rows=lambda: INPUTS):
        self.make_rows = make_rows

    def __iter__(self):
        return iter(self.make_rows())


@pytest.mark.parametrize("label_key", ["labels", "label"])
@pytest.mark.parametrize("adapter", [from_torch, from_dropout])
def test_dict_batch_is_split_into_keyword_arguments_and_fields(adapter, label_key):
    mask, labels, groups = INPUTS > 0, [0, 1] * 15, {"sex": ["F", "M", "M"] * 10}
    batch = UserDict({"input_ids": INPUTS, "attention_mask": mask, label_key: torch.tensor(labels), "groups": groups})
    model = KeywordClassifier()
    predictions = adapter(model, [batch], scale="logit")
    np.testing.assert_array_equal(predictions.scores, adapter(model.head, [INPUTS * mask], scale="logit").scores)
    assert predictions.labels.to_list() == labels
    assert predictions.groups.to_dict(as_series=False) == groups


def test_unknown_batch_key_raises():
    with pytest.raises(eh.InputError, match=r"sex.*unpack="):
        from_torch(KeywordClassifier(), [{"input_ids": INPUTS, "sex": ["F"] * 30}], scale="logit")


@pytest.mark.parametrize("adapter", [from_torch, from_dropout])
@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(DATASET, 8, drop_last=True),
        DataLoader(Stream(), 8, drop_last=True),
        DataLoader(DATASET, batch_sampler=data.BatchSampler(range(30), 8, drop_last=True)),
        DataLoader(DATASET, 8, sampler=data.WeightedRandomSampler([1.0] * 30, 30)),
        DataLoader(DATASET, 8, sampler=data.RandomSampler(DATASET, num_samples=60)),
        DataLoader(DATASET, 8, sampler=data.DistributedSampler(DATASET, num_replicas=2, rank=0)),
        DataLoader(DATASET, 8, sampler=[0, 1, 1, 2]),
        DataLoader(DATASET, 8, collate_fn=lambda rows: data.default_collate(rows[1:])),
    ],
)
def test_loader_that_drops_or_repeats_rows_raises(adapter, loader):
    with pytest.raises(eh.InputError, match="drop"):
        adapter(KeywordClassifier(), loader, scale="logit")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_unsharded_iterable_dataset_with_workers_raises():
    loader = DataLoader(Stream(), 8, num_workers=2, multiprocessing_context="fork")
    with pytest.raises(eh.InputError, match="repeats rows"):
        from_torch(KeywordClassifier(), loader, scale="logit")


@pytest.mark.parametrize(
    ("loader", "expected_rows"),
    [
        (DataLoader(DATASET, 10, drop_last=True), range(30)),
        (DataLoader(DATASET, 8, sampler=data.SubsetRandomSampler(np.arange(5, 20))), range(5, 20)),
        (DataLoader(DATASET, batch_sampler=[[7, 3], [4, 5, 6]]), range(3, 8)),
        (DataLoader(DATASET, None, sampler=data.BatchSampler(data.SequentialSampler(DATASET), 8, False)), range(30)),
    ],
)
def test_loader_that_yields_each_selected_row_once_is_accepted(loader, expected_rows):
    predictions = from_torch(KeywordClassifier(), loader, scale="logit")
    assert sorted(predictions.groups["group"].cast(int)) == list(expected_rows)


def make_shrinking_stream():
    lengths = iter([24, 16])
    return Stream(lambda: INPUTS[: next(lengths)])


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader(DATASET, 8, shuffle=True), "shuffle=False"),
        (DataLoader(Stream(lambda: INPUTS[torch.randperm(30)]), 8), "batch 1 .* differs"),
        (DataLoader(make_shrinking_stream(), 8), "3 batches"),
        (iter([INPUTS]), "iterator"),
    ],
)
def test_loader_that_differs_between_members_raises(loader, message):
    with pytest.raises(eh.InputError, match=message):
        from_torch(iter([KeywordClassifier(), KeywordClassifier()]), loader, scale="logit")


def test_groups_option_with_reordering_sampler_raises():
    loader = DataLoader(INPUTS, 8, sampler=range(29, -1, -1))
    with pytest.raises(eh.InputError, match="wrong rows"):
        from_torch(KeywordClassifier(), loader, scale="logit", groups={"sex": ["F", "M"] * 15})
