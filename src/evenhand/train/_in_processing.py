"""The in-processing fairness methods of the `remedy` option: sample reweighting, group DRO and a gap penalty."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from evenhand._utils.arrays import FloatArray, IntArray


def compute_sample_weights(method: str | None, groups: IntArray, labels: IntArray, weights: FloatArray) -> FloatArray:
    """Reweight the training rows, and keep the mean weight.

    "reweigh" makes group and label independent (Kamiran and Calders 2012). "balance" gives each (group, label) cell the
    same total weight. Other methods return `weights` unchanged.
    """
    if method not in ("reweigh", "balance"):
        return weights
    observed = np.zeros((groups.max() + 1, labels.max() + 1))
    np.add.at(observed, (groups, labels), weights)
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) if method == "reweigh" else np.ones_like(observed)
    cell_factors = np.divide(expected, observed, out=np.zeros_like(observed), where=observed > 0)
    new_weights = weights * cell_factors[groups, labels]
    return (new_weights * weights.sum() / new_weights.sum()).astype(weights.dtype)


@dataclass
class BatchResult:
    """A forward pass. `logits` has shape (network, class, row), and the rest (network, row). `losses` are weighted."""

    losses: Tensor
    logits: Tensor
    labels: Tensor
    groups: Tensor
    weights: Tensor


class BatchLoss:
    """Reduces a batch to one loss per network. Groups and labels that are absent from the batch are skipped."""

    def __init__(self, method: str | None, strength: float | None, group_count: int) -> None:
        self.method = method
        self.strength = strength or 0.0
        self.group_count = group_count
        # Group DRO's state, which persists across batches. It is updated in place, as a CUDA graph requires.
        self._log_group_weights: Tensor | float = 0.0

    def __call__(self, batch: BatchResult) -> Tensor:
        if self.method == "group-dro":
            return self._compute_group_dro_loss(batch)
        loss = batch.losses.mean(dim=1)
        return loss + self.strength * self._compute_max_gap(batch) if self.method == "penalty" else loss

    def _compute_group_dro_loss(self, batch: BatchResult) -> Tensor:
        """Average the groups' mean losses with weights that grow with those losses (Sagawa et al. 2020)."""
        membership = functional.one_hot(batch.groups, self.group_count).float()
        loss_sums = torch.einsum("nr,nrg->ng", batch.losses, membership)
        weight_sums = torch.einsum("nr,nrg->ng", batch.weights, membership)
        group_losses, is_present = loss_sums / weight_sums.clamp_min(1e-12), weight_sums > 0
        # The update is centered, so that an absent group's weight neither rises nor falls relative to the others.
        mean_loss = group_losses.sum(dim=1, keepdim=True) / is_present.sum(dim=1, keepdim=True).clamp_min(1)
        excess_losses = (group_losses - mean_loss) * is_present
        self._log_group_weights += self.strength * excess_losses.detach()
        group_weights = self._log_group_weights.masked_fill(~is_present, -1e30).softmax(dim=1)
        return (group_weights * group_losses).sum(dim=1)

    def _compute_max_gap(self, batch: BatchResult) -> Tensor:
        """Compute the largest gap between groups in a class's mean probability, conditional on any one label."""
        network_count, class_count, _ = batch.logits.shape
        cell_indices = (batch.labels * self.group_count + batch.groups)[:, None]
        zeros = batch.logits.new_zeros(network_count, class_count, class_count * self.group_count)
        probabilities = batch.logits.softmax(dim=1) * batch.weights[:, None]
        # The sums have shape (network, class, label, group).
        probability_sums = zeros.scatter_add(2, cell_indices.expand_as(probabilities), probabilities)
        probability_sums = probability_sums.view(network_count, class_count, class_count, -1)
        weight_sums = zeros[:, :1].scatter_add(2, cell_indices, batch.weights[:, None])
        weight_sums = weight_sums.view(network_count, 1, class_count, -1)
        means, is_absent = probability_sums / weight_sums.clamp_min(1e-12), weight_sums == 0
        gaps = means.masked_fill(is_absent, 0).amax(dim=3) - means.masked_fill(is_absent, 1).amin(dim=3)
        return gaps.clamp_min(0).amax(dim=(1, 2))
