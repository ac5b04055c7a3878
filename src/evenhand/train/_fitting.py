"""The training loop, for one network or a stack of small MLPs."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from evenhand._utils.arrays import IntArray
from evenhand._utils.exceptions import InputError
from evenhand.train._batches import DeviceBatch, Inputs, copy_to_device, sample_augmentations
from evenhand.train._bayesian import BayesianNetwork
from evenhand.train._cuda import GraphedStep
from evenhand.train._in_processing import BatchLoss, BatchResult
from evenhand.train._networks import StackedMLP, validate_outputs
from evenhand.train._settings import CUSTOM_NETWORK, Settings

StateDict = dict[str, Tensor]
_VALIDATION_DRAWS = 4
_WARMUP_FRACTION = 0.3


@dataclass
class TrainingData:
    """The arrays that one job trains on. `labels`, `groups` and `weights` have one entry per row of `inputs`.

    Attributes:
        labels: Class indices or, for regression, standardized values.
        output_count: The network's outputs per row: one logit per class, or a mean and a variance.
    """

    inputs: Inputs
    labels: Tensor
    groups: Tensor
    weights: Tensor
    training_indices: IntArray
    validation_indices: IntArray
    output_count: int


def compute_learning_rate_factor(schedule: str, epoch: int, epoch_count: int, progress: float) -> float:
    """Compute the multiplier of the learning rate. `progress` is the fraction of all steps that are done."""
    if schedule == "linear-cosine":
        return (1 - 0.9 * epoch / epoch_count) * (1 + math.cos(math.pi * epoch / epoch_count)) / 2
    if schedule == "constant":
        return 1.0
    if progress < _WARMUP_FRACTION:
        return 0.04 + 0.96 * (1 - math.cos(math.pi * progress / _WARMUP_FRACTION)) / 2
    return (1 + math.cos(math.pi * (progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION))) / 2


def _build_optimizer(network: nn.Module, settings: Settings, device: torch.device) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    is_cuda = device.type == "cuda"
    # A CUDA graph would keep a float constant, so the learning rate is a tensor there.
    learning_rate = torch.zeros((), device=device) if is_cuda else 0.0
    weight_decay = settings.weight_decay or 0.0
    if settings.optimiser == "sgd":
        return torch.optim.SGD(parameters, learning_rate, momentum=0.9, weight_decay=weight_decay, fused=is_cuda)
    optimizer_class = torch.optim.AdamW if settings.optimiser == "adamw" else torch.optim.Adam
    return optimizer_class(parameters, learning_rate, weight_decay=weight_decay, fused=True)


def _set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    (options,) = optimizer.param_groups
    if isinstance(options["lr"], Tensor):
        options["lr"].fill_(learning_rate)
    else:
        options["lr"] = learning_rate


def split_mean_and_variance(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Convert a regression network's two outputs, on axis 1, to a mean and a positive variance."""
    return outputs[:, 0], functional.softplus(outputs[:, 1]) + 1e-6


def _run_batch(network: nn.Module, arguments: Sequence[Tensor], data: TrainingData, row_indices: Tensor) -> BatchResult:
    """Run the forward pass, and compute each row's cross-entropy or Gaussian negative log-likelihood."""
    with torch.autocast(data.inputs.device.type, torch.bfloat16, data.inputs.uses_mixed_precision, cache_enabled=False):
        logits = network(*arguments)
    if not isinstance(network, StackedMLP):
        validate_outputs(logits, len(row_indices), data.output_count)
        logits = logits[None]
    logits = logits.float().transpose(1, 2)
    labels, groups, weights = (
        values.take(row_indices).expand(len(logits), -1) for values in (data.labels, data.groups, data.weights)
    )
    if labels.is_floating_point():
        mean, variance = split_mean_and_variance(logits)
        losses = (variance.log() + (labels - mean) ** 2 / variance) / 2
    else:
        losses = functional.cross_entropy(logits, labels, reduction="none")
    return BatchResult(losses * weights, logits, labels, groups, weights)


@torch.no_grad()
def _compute_validation_scores(network: nn.Module, data: TrainingData, settings: Settings) -> Tensor:
    """Compute each network's weighted validation loss or, for keep="best-accuracy", its error rate.

    A Bayesian network's loss includes its KL penalty, so that the selected epoch has a converged posterior variance.
    """
    network.eval()
    draw_count = _VALIDATION_DRAWS if isinstance(network, BayesianNetwork) else 1
    row_scores = []
    for batch in data.inputs.iterate_batches(data.validation_indices):
        arguments = data.inputs.build_arguments(batch)
        for _ in range(draw_count):
            result = _run_batch(network, arguments, data, batch["row_indices"])
            if settings.keep == "best-accuracy":
                row_scores.append((result.logits.argmax(dim=1) != result.labels) * result.weights)
            else:
                row_scores.append(result.losses)
    scores = torch.cat(row_scores, dim=1).mean(dim=1)
    if isinstance(network, BayesianNetwork) and settings.keep == "best-loss":
        return scores + network.compute_kl_penalty()
    return scores


def _compute_training_loss(network: nn.Module, batch: DeviceBatch, data: TrainingData, batch_loss: BatchLoss) -> Tensor:
    """Compute one step's loss: the sum over stacked networks, or a Bayesian network's mean over weight draws."""
    draw_count = network.settings.training_draws if isinstance(network, BayesianNetwork) else 1
    arguments = data.inputs.build_arguments(batch)
    loss = torch.zeros((), device=data.inputs.device)
    for _ in range(draw_count):
        loss = loss + batch_loss(_run_batch(network, arguments, data, batch["row_indices"])).sum() / draw_count
        if isinstance(network, BayesianNetwork):
            loss = loss + network.compute_kl_penalty() / draw_count
    return loss


def _copy_state(network: nn.Module, index: int) -> StateDict:
    state = network.extract_state(index) if isinstance(network, StackedMLP) else network.state_dict()
    return {name: value.detach().clone(memory_format=torch.contiguous_format) for name, value in state.items()}


def fit_networks(
    network: nn.Module, shuffle_seeds: Sequence[int], data: TrainingData, settings: Settings
) -> Generator[None, None, list[StateDict]]:
    """Train one network, or all networks of a `StackedMLP`. It yields after each step, so that others can interleave.

    Args:
        network: The module to train in place.
        shuffle_seeds: One seed per network, for the order of its rows and its augmentation.
        data: The training and validation rows.
        settings: Settings with resolved defaults.

    Returns:
        Each network's weights from the epoch that `settings.keep` selects.
    """
    assert settings.epochs and settings.batch_size and settings.learning_rate is not None  # noqa: PT018
    device = data.inputs.device
    is_cuda = device.type == "cuda"
    # A custom network may depend on Python state, which a CUDA graph would freeze, or on the strides of its weights.
    uses_graph = is_cuda and settings.network != (CUSTOM_NETWORK,)
    network.to(device)
    for module in network.modules():
        if uses_graph and isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
    optimizer = _build_optimizer(network, settings, device)
    batch_loss = BatchLoss(settings.remedy, settings.strength, int(data.groups.max()) + 1)
    # Accumulated on the device, so that the check for divergence synchronizes only once per epoch.
    total_loss = torch.zeros((), device=device)

    def run_step(batch: DeviceBatch) -> None:
        optimizer.zero_grad()
        loss = _compute_training_loss(network, batch, data, batch_loss)
        loss.backward()
        # torch requires this flag during a capture, and warns if it is set outside one.
        optimizer.param_groups[0]["capturable"] = is_cuda and torch.cuda.is_current_stream_capturing()
        optimizer.step()
        total_loss.add_(loss.detach())

    train_on_batch = (
        GraphedStep(run_step, device) if uses_graph else lambda batch: run_step(copy_to_device(batch, device))
    )
    rngs = [np.random.default_rng(seed) for seed in shuffle_seeds]
    steps_per_epoch = math.ceil(len(data.training_indices) / settings.batch_size)
    best_scores = [math.inf] * len(shuffle_seeds)
    best_states = [StateDict() for _ in shuffle_seeds]
    for epoch in range(settings.epochs):
        network.train()
        total_loss.zero_()
        permutations = np.stack([rng.permutation(data.training_indices) for rng in rngs])
        row_order = permutations if isinstance(network, StackedMLP) else permutations[0]
        # The batches have nearly equal sizes, because batch normalization fails on a last batch of one row.
        for step, row_indices in enumerate(np.array_split(row_order, steps_per_epoch, axis=-1)):
            progress = (epoch * steps_per_epoch + step) / (settings.epochs * steps_per_epoch)
            factor = compute_learning_rate_factor(settings.schedule, epoch, settings.epochs, progress)
            _set_learning_rate(optimizer, settings.learning_rate * factor)
            augmentations = sample_augmentations(settings.augment, len(row_indices), rngs[0])
            train_on_batch(data.inputs.prepare_batch(row_indices) | augmentations)
            yield

        is_candidate = settings.keep != "last" or epoch == settings.epochs - 1
        scores = _compute_validation_scores(network, data, settings) if is_candidate else torch.empty(0, device=device)
        yield  # The check below waits for the device, so the other networks enqueue their validation first.
        if not (total_loss + scores.sum()).isfinite():
            raise InputError(
                f"the loss became NaN or infinite in epoch {epoch + 1}. Lower --learning-rate (now "
                f"{settings.learning_rate:g}) and train into a new directory, or check the features for extreme values."
            )
        for index, score in enumerate(scores.tolist()):
            if score < best_scores[index]:
                best_scores[index], best_states[index] = score, _copy_state(network, index)
    return [{name: value.cpu() for name, value in state.items()} for state in best_states]
