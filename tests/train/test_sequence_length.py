"""Sequences that are longer than those in the training rows."""

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

from evenhand.train import predict, train


class LengthNetwork(nn.Module):
    """Predict the fraction of 1,000 steps that are inside the given length and are not padding."""

    def __init__(self, shape, classes):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, values, lengths):
        probability = torch.minimum((values[..., 0] != 0).sum(dim=1), lengths) / 1000
        return torch.stack([1 - probability, probability], dim=1).log() + 0 * self.unused


@pytest.mark.parametrize(("sequence_length", "expected_lengths"), [(None, [10, 100, 700]), (50, [10, 50, 50])])
def test_only_sequence_length_truncates(tmp_path, sequence_length, expected_lengths):
    rng = np.random.default_rng(0)
    paths = [str(tmp_path / f"{i}.npy") for i in range(9)]
    for path, length in zip(paths, [10] * 7 + [100, 700], strict=True):
        np.save(path, rng.normal(size=(length, 2)))
    table = pl.DataFrame({"steps": paths, "y": np.arange(9) % 2, "split": ["train"] * 4 + ["valid"] * 2 + ["test"] * 3})
    options = {"label": "y", "sequences": "steps", "split": "split", "members": 1, "epochs": 1}
    test = train(table, out=tmp_path / "model", network=LengthNetwork, sequence_length=sequence_length, **options).test
    for predictions in (test, predict(tmp_path / "model", table[-3:], network=LengthNetwork)):
        assert 1000 * predictions.scores.ravel() == pytest.approx(expected_lengths, abs=0.01)
