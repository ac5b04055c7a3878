"""The schema of model.json, and the seeded construction of the networks that it describes."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from threading import RLock
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel, Field, FiniteFloat, model_validator
from torch import nn

from evenhand._utils.exceptions import InputError
from evenhand.train._bayesian import BayesianNetwork
from evenhand.train._features import Feature
from evenhand.train._fingerprint import Fingerprint, compute_fingerprint, make_probe_inputs
from evenhand.train._media import ImageTransform, InputScaling, PixelRange, SequenceScaling
from evenhand.train._networks import NetworkFactory, build_network
from evenhand.train._settings import CUSTOM_NETWORK, Settings
from evenhand.train._timm import Normalization, add_normalization_hook

FORMAT_VERSION = 4
# Indices of a network's independent random streams. Stored models depend on these values. After training, draw number
# `i` of a Bayesian network uses SAMPLING_STREAM + i.
INITIALIZATION_STREAM, TRAINING_STREAM, SHUFFLE_STREAM, SAMPLING_STREAM = range(4)
_SINGLE_THREAD_MAX_WEIGHTS = 300_000
# torch's initialization and dropout use one random state per process, so access from threads is serialized.
_RANDOM_STATE_LOCK = RLock()


class NetworkKey(NamedTuple):
    """The identity of one trained network."""

    run: int
    member: int


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch's global random state within the block, and restore it afterwards."""
    with _RANDOM_STATE_LOCK, torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


class ModelRecord(BaseModel):
    """The contents of model.json.

    Attributes:
        settings: The training options, with resolved defaults.
        classes: The class labels in output order; empty for regression.
        shape: The networks' input shape.
        features: The encoding of each tabular column.
        streams: The scaling of each sequence column; unrelated to the random streams of `derive_seed`.
        data_hash: SHA-256 of the labels, groups, splits and inputs, which a resumed run must match.
        pixel_range: The scale of images with more than 8 bits.
        normalisation: The pixel normalization of each timm network that does not use ImageNet's, by name.
        image_transform: For timm networks, how images are resized and cropped. If None, the whole image is resized.
        target: For regression, the mean and standard deviation of the training labels.
        initial_fingerprint: For a custom network, its fingerprint in training mode with its initial weights.
    """

    format: Literal["evenhand.model"] = "evenhand.model"
    format_version: int = FORMAT_VERSION
    settings: Settings
    classes: list[bool | int | str]
    shape: list[int] = Field(min_length=1)
    features: list[Feature]
    streams: list[SequenceScaling]
    data_hash: str
    pixel_range: PixelRange | None = None
    normalisation: dict[str, Normalization] = {}
    image_transform: ImageTransform | None = None
    target: tuple[FiniteFloat, Annotated[FiniteFloat, Field(gt=0)]] | None = None
    initial_fingerprint: Fingerprint | None = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.settings.is_regression != (self.target is not None):
            raise ValueError("target must be set for regression, and only then")
        if not self.settings.is_regression and len(set(self.classes)) < 2:
            raise ValueError("classes must have at least two values")
        if self.settings.input_kind == "table" and [sum(feature.width for feature in self.features)] != self.shape:
            raise ValueError("the total width of the features does not match shape")
        return self

    @property
    def output_count(self) -> int:
        """A network's outputs per row: one logit per class, or a mean and a variance."""
        return len(self.classes) or 2

    @property
    def scaling(self) -> InputScaling:
        """The fitted scaling of images or sequences."""
        return InputScaling(self.streams, self.pixel_range)

    @property
    def network_keys(self) -> list[NetworkKey]:
        """The keys of all networks, ordered by run."""
        runs, members = range(self.settings.runs), range(self.settings.networks_per_run)
        return [NetworkKey(run, member) for run in runs for member in members]

    def derive_seed(self, key: NetworkKey, stream: int) -> int:
        """Derive the seed of one of a network's random streams from `settings.seed`."""
        return int(np.random.SeedSequence([self.settings.seed, 1, *key, stream]).generate_state(1)[0])

    def create_network(self, key: NetworkKey, factory: NetworkFactory | None, *, for_training: bool) -> nn.Module:
        """Create a network with its seeded initial weights. Pretrained weights are loaded only `for_training`."""
        name = self.settings.network[key.member % len(self.settings.network)]
        with use_seed(self.derive_seed(key, INITIALIZATION_STREAM)):
            if name == CUSTOM_NETWORK:
                network = self._call_factory(factory)
            else:
                pretrained = for_training and self.settings.pretrained
                network = build_network(name, self.shape, self.output_count, self.settings, pretrained=pretrained)
                if name in self.normalisation:
                    add_normalization_hook(network, self.normalisation[name])
            return BayesianNetwork(network, self.settings) if self.settings.method == "bayes-by-backprop" else network

    def _call_factory(self, factory: NetworkFactory | None) -> nn.Module:
        if factory is None:
            raise InputError("this model has a custom network. In Python, pass its factory function as network=.")
        network = factory(tuple(self.shape), self.output_count)
        if not isinstance(network, nn.Module):
            raise InputError("network must be a function of (shape, classes) that returns a new torch module.")
        return network

    def compute_fingerprint(self, network: nn.Module) -> Fingerprint:
        """Compute the fingerprint of a custom network. A Bayesian network is evaluated at its posterior mean."""
        lengths = [stream.steps for stream in self.streams]
        inputs = make_probe_inputs(self.shape, lengths, signed=self.settings.standardise)
        base_network = network.network if isinstance(network, BayesianNetwork) else network
        with use_seed(0):
            return compute_fingerprint(base_network, inputs, self.output_count)


@contextmanager
def limit_threads(model: ModelRecord) -> Iterator[None]:
    """Use one thread for a small MLP. More give no speedup, and under CPU contention they stall at every step."""
    thread_count = torch.get_num_threads()
    weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise([model.shape[0], *model.settings.hidden]))
    if model.settings.network == ("mlp",) and weight_count < _SINGLE_THREAD_MAX_WEIGHTS:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
