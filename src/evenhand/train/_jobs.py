"""Independent training jobs, each of which reads the prepared arrays and writes checkpoints."""

from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import batched, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from evenhand.adapters._dropout import FixedDropout
from evenhand.train._batches import Inputs, select_device
from evenhand.train._cuda import Task, run_tasks, use_reproducible_kernels
from evenhand.train._fitting import TrainingData, fit_networks
from evenhand.train._in_processing import compute_sample_weights
from evenhand.train._model_directory import get_checkpoint_path, read_model, save_network
from evenhand.train._model_record import (
    SAMPLING_STREAM,
    SHUFFLE_STREAM,
    TRAINING_STREAM,
    ModelRecord,
    NetworkKey,
    limit_threads,
    use_seed,
)
from evenhand.train._networks import NetworkFactory, StackedMLP
from evenhand.train._settings import CUSTOM_NETWORK
from evenhand.train._splitting import TRAINING, VALIDATION

# A network with more weights saturates a core by itself, so stacking gives no speedup.
MAX_STACKED_WEIGHTS = 40_000
_NETWORKS_PER_JOB = 10
TARGETS_FILE_NAME = "targets.npz"


class Subsample(NamedTuple):
    """A point on a learning curve: a group's code, and the fraction of its training rows to keep."""

    group: int
    fraction: float


@dataclass(frozen=True)
class Job:
    """The training of one network, of a `StackedMLP`, or of networks that share a GPU. It is pickled for workers."""

    directory: Path
    workspace: Path
    keys: list[NetworkKey]
    factory: NetworkFactory | None
    subsample: Subsample | None = None


def _is_stackable(model: ModelRecord) -> bool:
    settings = model.settings
    widths = [model.shape[0], *filter(None, settings.hidden), model.output_count]
    weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))
    is_plain_mlp = settings.method == "ensemble" and settings.network == ("mlp",) and not settings.dropout
    return is_plain_mlp and weight_count <= MAX_STACKED_WEIGHTS


def create_pending_jobs(
    directory: Path,
    workspace: Path,
    model: ModelRecord,
    factory: NetworkFactory | None,
    executor: Executor | None,
    subsample: Subsample | None = None,
) -> list[Job]:
    """Create the jobs that have a network without a checkpoint."""
    shares_gpu = executor is None and select_device().type == "cuda" and model.settings.network != (CUSTOM_NETWORK,)
    if not (_is_stackable(model) or shares_gpu):
        networks_per_job = 1
    elif subsample is None:
        networks_per_job = _NETWORKS_PER_JOB
    else:
        # Each run draws its own subsample, so a job must not span runs.
        networks_per_job = model.settings.networks_per_run
    batches = batched(model.network_keys, networks_per_job, strict=False)
    jobs = [Job(directory, workspace, list(keys), factory, subsample) for keys in batches]
    return [job for job in jobs if _find_pending_keys(job)]


def _find_pending_keys(job: Job) -> list[NetworkKey]:
    return [key for key in job.keys if not get_checkpoint_path(job.directory, key).exists()]


def _load_training_data(job: Job, model: ModelRecord) -> TrainingData:
    """Load the prepared arrays, and apply the job's subsample and the in-processing method's sample weights."""
    with np.load(job.workspace / TARGETS_FILE_NAME) as targets:
        training_indices = np.flatnonzero(targets["splits"] == TRAINING)
        validation_indices = np.flatnonzero(targets["splits"] == VALIDATION)
        labels, groups, weights = targets["labels"], targets["groups"], targets["weights"]
        if job.subsample is not None:
            rng = np.random.default_rng(model.derive_seed(NetworkKey(job.keys[0].run, 0), SAMPLING_STREAM))
            shuffled_indices = rng.permutation(training_indices)
            group_indices = shuffled_indices[targets["curve_groups"][shuffled_indices] == job.subsample.group]
            kept_count = round(len(group_indices) * job.subsample.fraction)
            training_indices = np.setdiff1d(training_indices, group_indices[kept_count:])
    classes = np.zeros_like(training_indices) if model.settings.is_regression else labels[training_indices]
    weights[training_indices] = compute_sample_weights(
        model.settings.remedy, groups[training_indices], classes, weights[training_indices]
    )
    inputs = Inputs(job.workspace, model.settings.input_kind)
    inputs.cache_on_device()
    labels, groups, weights = (torch.from_numpy(array).to(inputs.device) for array in (labels, groups, weights))
    return TrainingData(inputs, labels, groups, weights, training_indices, validation_indices, model.output_count)


def _train_networks(job: Job, model: ModelRecord, data: TrainingData, keys: list[NetworkKey]) -> Task:
    """Train one network or one stack, and write the checkpoints that do not exist."""
    networks = [model.create_network(key, job.factory, for_training=True) for key in keys]
    if model.settings.method == "dropout":
        FixedDropout(networks[0], 0)  # Raises before training if the network has no dropout layer.
    shuffle_seeds = [model.derive_seed(key, SHUFFLE_STREAM) for key in keys]
    torch.manual_seed(model.derive_seed(keys[0], TRAINING_STREAM))
    network = StackedMLP(networks) if _is_stackable(model) else networks[0]
    states = yield from fit_networks(network, shuffle_seeds, data, model.settings)
    pending_keys = _find_pending_keys(job)
    for key, state in zip(keys, states, strict=True):
        if key in pending_keys:
            save_network(job.directory, model, key, state, job.factory)


def run_job(job: Job) -> None:
    """Train the job's networks, and write their checkpoints."""
    model = read_model(job.directory)

    def train_pending_networks(*, strict: bool) -> None:
        # A stack is always trained whole, because rounding errors can depend on its size.
        stacks = [job.keys] if _is_stackable(model) else [[key] for key in _find_pending_keys(job)]
        with use_reproducible_kernels(data.inputs.device, strict=strict):
            run_tasks([_train_networks(job, model, data, keys) for keys in stacks], data.inputs.device)

    # Each task seeds torch itself; `use_seed` holds the lock on the random state, and restores that state.
    with use_seed(0), limit_threads(model):
        data = _load_training_data(job, model)
        try:
            return train_pending_networks(strict=True)
        except RuntimeError as error:
            if "use_deterministic_algorithms" not in str(error):
                raise
        # Not the first choice, because torch then also selects nondeterministic attention kernels.
        return train_pending_networks(strict=False)
