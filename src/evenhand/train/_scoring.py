"""Inference with every member of a trained model, on identical inputs."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.progress import track_progress
from evenhand.adapters._dropout import FixedDropout
from evenhand.train._batches import Inputs
from evenhand.train._bayesian import BayesianNetwork
from evenhand.train._cuda import use_reproducible_kernels
from evenhand.train._fitting import split_mean_and_variance
from evenhand.train._model_directory import load_network
from evenhand.train._model_record import SAMPLING_STREAM, ModelRecord, limit_threads, use_seed
from evenhand.train._networks import NetworkFactory


def _iterate_members(
    directory: Path, model: ModelRecord, factory: NetworkFactory | None, device: torch.device
) -> Iterator[Callable[..., torch.Tensor]]:
    """Yield the members run by run: each network of an ensemble, or each draw from a run's single network."""
    draws = range(model.settings.members or 1)
    for key in model.network_keys:
        network = load_network(directory, model, key, factory).to(device)
        if isinstance(network, BayesianNetwork):
            for draw in draws:
                yield partial(network, noise=network.sample_noise(model.derive_seed(key, SAMPLING_STREAM + draw)))
        elif model.settings.method == "dropout":
            dropout = FixedDropout(network, model.derive_seed(key, SAMPLING_STREAM))
            with dropout.attach():
                yield from map(dropout.make_member, draws)
        else:
            yield network


def score_rows(
    directory: Path, model: ModelRecord, factory: NetworkFactory | None, inputs: Inputs, row_indices: IntArray
) -> FloatArray:
    """Score rows with every member.

    Returns:
        An array of shape (run, member, row, output). The outputs are class probabilities or, for regression, a mean and
        a variance in the label's units.
    """
    member_count = model.settings.runs * (model.settings.members or 1)
    dtype = np.float64 if model.target else np.float32
    scores = np.empty((member_count, len(row_indices), model.output_count), dtype=dtype)
    with (
        torch.no_grad(),
        use_seed(0),
        limit_threads(model),
        use_reproducible_kernels(inputs.device, strict=False),
    ):
        members = _iterate_members(directory, model, factory, inputs.device)
        for index, member in enumerate(track_progress(members, "Scoring", member_count)):
            batches = map(inputs.build_arguments, inputs.iterate_batches(row_indices))
            outputs = torch.cat([member(*batch) for batch in batches]).cpu().double()
            if model.target is None:
                scores[index] = outputs.softmax(dim=1).numpy()
            else:
                label_mean, label_sd = model.target
                mean, variance = split_mean_and_variance(outputs)
                scores[index] = torch.column_stack([label_mean + label_sd * mean, label_sd**2 * variance]).numpy()
    return scores.reshape(model.settings.runs, -1, *scores.shape[1:])
