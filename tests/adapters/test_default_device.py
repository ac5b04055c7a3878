"""Dropout masks come from the seeded CPU generator, whatever torch's default device is."""

import numpy as np
import torch
from torch import nn

from evenhand.adapters import from_dropout


def test_dropout_masks_do_not_depend_on_default_device():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 1))
    batches = torch.randn(12, 8).split(4)
    expected = from_dropout(model, batches, scale="logit", passes=3)
    # The meta device is the only one besides the CPU that every machine has.
    with torch.device("meta"):
        actual = from_dropout(model, batches, scale="logit", passes=3)
    np.testing.assert_array_equal(actual.scores, expected.scores)
