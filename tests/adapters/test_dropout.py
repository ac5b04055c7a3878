"""`from_dropout` has the distribution of torch's dropout, with one mask for all rows."""

import copy

import numpy as np
import pytest
import torch
from scipy.special import logit
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

import evenhand as eh
from evenhand.adapters import from_dropout

INPUTS = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))


def make_network(p=0.5):
    torch.manual_seed(0)
    return nn.Sequential(nn.ELU(inplace=True), nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(p), nn.Linear(16, 1))


def test_scores_are_independent_of_batch_size_and_state_is_restored():
    model = make_network()
    model[1].eval()
    state, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    batched, unbatched = (from_dropout(model, INPUTS.split(size), scale="logit", passes=5).scores for size in (30, 1))
    assert batched[0].std(axis=0).min() > 1e-3
    assert unbatched == pytest.approx(batched, abs=1e-6)
    assert [layer.training for layer in model] == [True, False, True, True, True]
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.equal(rng_state, torch.get_rng_state())
    assert not model[3]._forward_pre_hooks


def test_rate_and_scale_are_preserved():
    scores = from_dropout(nn.Dropout(0.2), [torch.full((1, 1), 0.4)], scale="probability", passes=1000).scores
    assert np.unique(scores) == pytest.approx([0, 0.5])
    assert (scores == 0).mean() == pytest.approx(0.2, abs=0.04)


def test_feature_map_is_masked_elementwise():
    """Each of 8 x 5 values is kept with probability 0.5 and doubled, so their mean has variance 0.25^2 / 40."""
    model = nn.Sequential(nn.Dropout(0.5), nn.Flatten(), nn.AdaptiveAvgPool1d(1))
    scores = from_dropout(model, [torch.full((2, 8, 5), 0.25)], scale="probability", passes=500).scores
    assert scores.var() == pytest.approx(0.25**2 / 40, rel=0.2)


def test_network_without_dropout_raises():
    with pytest.raises(eh.InputError, match="no dropout"):
        from_dropout(make_network(p=0), [INPUTS], scale="logit")


class TrainingOnlyDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.network = nn.Dropout(), make_network()

    def forward(self, values):
        return self.network(self.dropout(values) if self.training else values)


def test_dropout_skipped_in_evaluation_mode_raises():
    with pytest.raises(eh.InputError, match=r"dropout.*self\.training"):
        from_dropout(TrainingOnlyDropout(), [INPUTS], scale="logit", passes=2)


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.time_axis = int(batch_first)
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=batch_first)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1, enable_nested_tensor=batch_first), nn.Linear(4, 1)

    def forward(self, values, padding):
        return self.head(self.encoder(values, src_key_padding_mask=padding).select(self.time_axis, 0))


@pytest.mark.parametrize("row_count", [3, 5])
@pytest.mark.parametrize("batch_first", [True, False])
def test_transformer_gives_identical_rows_identical_scores(batch_first, row_count):
    values, padding = INPUTS[:5].expand(row_count, 5, 4), (torch.arange(5) > 3).expand(row_count, 5)
    batch = {"inputs": (values if batch_first else values.transpose(0, 1), padding)}
    scores = from_dropout(Encoder(batch_first), [batch], scale="logit", passes=4).scores[0]
    assert np.ptp(scores, axis=1).max() < 1e-6 < np.ptp(scores, axis=0).min()


class MultiheadModel(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.attention, self.need_weights = nn.MultiheadAttention(4, 2, 0.4, batch_first=True), need_weights

    def forward(self, values):
        return self.attention(values, values, values, need_weights=self.need_weights)[0][:, 0, 0]


class FusedAttention(nn.Module):
    """As in timm and transformers, the dropout module only stores the rate."""

    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.4)

    def forward(self, values):
        heads, p = values.unflatten(-1, (2, 2)).transpose(1, 2), self.dropout.p if self.training else 0.0
        return functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=p, is_causal=True)[:, 0, -1, 0]


class FunctionalModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.01)

    def forward(self, values):
        return self.dropout(functional.dropout(values, 0.4, self.training)).mean((1, 2))


class RecurrentModel(nn.Module):
    def __init__(self, layer_class, *, is_packed=False, **parameters):
        super().__init__()
        self.layers, self.is_packed = layer_class(4, 6, 3, dropout=0.4, **parameters), is_packed

    def forward(self, values):
        if self.is_packed:
            values = pack_padded_sequence(values, [4] * len(values), batch_first=True)
        elif not self.layers.batch_first:
            values = values.transpose(0, 1)
        hidden = self.layers(values)[1]
        return (hidden[0] if isinstance(hidden, tuple) else hidden)[-1, :, 0]


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: MultiheadModel(need_weights=True),
        lambda: MultiheadModel(need_weights=False),
        FusedAttention,
        FunctionalModel,
        lambda: RecurrentModel(nn.LSTM, bidirectional=True),
        lambda: RecurrentModel(nn.GRU, is_packed=True),
        lambda: RecurrentModel(nn.RNN, batch_first=True),
    ],
)
def test_distribution_matches_training_mode(make_model):
    torch.manual_seed(0)
    model, sequence = make_model(), INPUTS[:5]
    with torch.no_grad():
        expected = model.train()(sequence.expand(5000, 5, 4)).numpy()
    logits = logit(from_dropout(model, [sequence.expand(3, 5, 4)], scale="logit", passes=300).scores[0])
    assert np.ptp(logits, axis=1).max() < 1e-5
    assert logits.mean() == pytest.approx(expected.mean(), abs=4 * expected.std() / np.sqrt(300))
    assert logits.std() == pytest.approx(expected.std(), rel=0.2)


def test_member_axis_must_follow_the_row_axis():
    loader = torch.utils.data.DataLoader(torch.ones(6, 5), batch_size=3)
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(5, 3))
    scores = from_dropout(model, loader, scale="logit", dims="row,member", passes=4).scores
    assert scores.shape == (1, 12, 6)
    assert np.ptp(scores, axis=-1).max() < 1e-6
    with pytest.raises(eh.InputError, match="first axis"):
        from_dropout(model, loader, scale="logit", dims="member,row")
