"""The built-in networks. Each returns one logit per class or, for regression, a mean and a raw variance."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
lazy import timm

from evenhand._utils.dependencies import require_extra
from evenhand._utils.exceptions import InputError, quote_value
from evenhand.train._settings import CUSTOM_NETWORK, Settings
from evenhand.train._timm import build_timm_network

# Builds a custom network from the shape of one row's input and the number of outputs.
NetworkFactory = Callable[[tuple[int, ...], int], nn.Module]
_NETWORKS_BY_INPUT_KIND = {"table": ("mlp",), "images": ("cnn", "timm/MODEL"), "sequences": ("transformer",)}


def validate_networks(settings: Settings) -> None:
    """Raise InputError if a built-in network is unknown, or does not accept this kind of input."""
    supported = _NETWORKS_BY_INPUT_KIND[settings.input_kind]
    for name in set(settings.network) - {CUSTOM_NETWORK}:
        family, _, timm_name = name.partition("/")
        if (f"{family}/MODEL" if timm_name else name) not in supported:
            raise InputError(
                f"network is {quote_value(name)}. For this input ({settings.input_kind}) use {' or '.join(supported)}."
            )
        if timm_name:
            require_extra("timm", f"the network {quote_value(name)}")
            if not timm.is_model(timm_name):
                raise InputError(f"timm has no model {quote_value(timm_name)}. See timm.list_models().")


def validate_outputs(outputs: object, row_count: int, output_count: int) -> None:
    """Raise InputError unless a network returned a tensor of shape (row_count, output_count)."""
    if not isinstance(outputs, Tensor) or outputs.shape != (row_count, output_count):
        raise InputError(
            f"network must return a tensor of shape (row, {output_count}): one logit per class or, for regression, a "
            "mean and a raw variance."
        )


def build_network(
    name: str, shape: Sequence[int], output_count: int, settings: Settings, *, pretrained: bool = False
) -> nn.Module:
    """Build the built-in network `name` for inputs of `shape`."""
    dropout = settings.dropout or 0.0
    if name == "mlp":
        return _build_mlp([shape[0], *filter(None, settings.hidden), output_count], dropout)
    if name == "cnn":
        return _build_cnn(output_count, dropout).to(memory_format=torch.channels_last)
    if name == "transformer":
        return Transformer(shape, output_count, dropout)
    return build_timm_network(name, shape[-1], output_count, dropout, pretrained=pretrained)


def _build_mlp(widths: Sequence[int], dropout: float) -> nn.Sequential:
    """Build an MLP with dropout after each hidden layer or, if there is none, on the inputs."""
    layers: list[nn.Module] = [nn.Dropout(dropout)] if len(widths) == 2 else []
    for fan_in, fan_out in pairwise(widths[:-1]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


class _DeterministicAveragePool(nn.AdaptiveAvgPool2d):
    """Adaptive average pooling that is a matrix product on CUDA, where torch has no deterministic backward kernel."""

    def forward(self, images: Tensor) -> Tensor:
        if not images.is_cuda:
            return super().forward(images)
        height, width = images.shape[2:]
        if height == width == self.output_size:
            return images
        # Pooling is linear, so its matrix is its output for the standard basis.
        basis = torch.eye(height * width, device=images.device).view(-1, height, width)
        return images.flatten(2) @ super().forward(basis).flatten(1)


def _build_cnn(output_count: int, dropout: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise((3, 16, 32, 64)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.MaxPool2d(2), nn.ReLU()]
    head = [
        _DeterministicAveragePool(4),
        nn.Flatten(),
        nn.Dropout(dropout),
        *_build_mlp([1024, 64, output_count], dropout),
    ]
    return nn.Sequential(*layers, *head)


class Transformer(nn.Module):
    """A transformer encoder over one or more streams, which attend to each other. Four steps form one token."""

    WIDTH = 64
    STEPS_PER_TOKEN = 4

    def __init__(self, feature_counts: Sequence[int], output_count: int, dropout: float) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Linear(count * self.STEPS_PER_TOKEN, self.WIDTH) for count in feature_counts)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(self.WIDTH, 4, 2 * self.WIDTH, dropout, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(self.WIDTH), nn.Dropout(dropout), nn.Linear(self.WIDTH, output_count))

    def forward(self, *streams: Tensor) -> Tensor:
        """Compute the outputs from each stream's (row, step, feature) values and (row,) lengths, in alternation."""
        tokens, padding_masks = [], []
        for embedding, values, lengths in zip(self.embeddings, streams[::2], streams[1::2], strict=True):
            padded = functional.pad(values, (0, 0, 0, -values.shape[1] % self.STEPS_PER_TOKEN))
            embedded = embedding(padded.reshape(len(values), -1, values.shape[2] * self.STEPS_PER_TOKEN))
            # Sinusoidal position encodings are defined for any sequence length.
            positions = torch.arange(embedded.shape[1], device=values.device)
            angles = positions[:, None] * 1e-4 ** torch.linspace(0, 1, self.WIDTH // 2, device=values.device)
            tokens.append(embedded + torch.cat([angles.sin(), angles.cos()], dim=1))
            padding_masks.append(positions * self.STEPS_PER_TOKEN >= lengths[:, None])
        hidden, is_padding = torch.cat(tokens, dim=1), torch.cat(padding_masks, dim=1)
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=is_padding)
        token_counts = (~is_padding).sum(dim=1, keepdim=True)
        return self.head(hidden.masked_fill(is_padding[..., None], 0).sum(dim=1) / token_counts)


class StackedMLP(nn.Module):
    """Several MLPs of the same shape, which are trained together by batched matrix multiplication."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layer_names = [name for name, layer in networks[0].named_children() if isinstance(layer, nn.Linear)]
        states = [network.state_dict() for network in networks]
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for name in self.layer_names:
            self.weights.append(torch.stack([state[f"{name}.weight"].T for state in states]))
            self.biases.append(torch.stack([state[f"{name}.bias"][None] for state in states]))

    def forward(self, values: Tensor) -> Tensor:
        """Map (network, row, feature) or shared (row, feature) inputs to (network, row, output)."""
        values = values.expand(len(self.weights[0]), -1, -1)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.baddbmm(bias, values.relu_() if depth else values, weight)
        return values

    def extract_state(self, index: int) -> dict[str, Tensor]:
        """Return the state dict of one MLP."""
        state = {}
        for name, weight, bias in zip(self.layer_names, self.weights, self.biases, strict=True):
            state[f"{name}.weight"], state[f"{name}.bias"] = weight[index].T, bias[index, 0]
        return state
