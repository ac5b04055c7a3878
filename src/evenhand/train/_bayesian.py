"""Bayes by Backprop (Blundell et al. 2015), as a wrapper for any network."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from evenhand.train._settings import Settings

# The standard deviation of the narrow component of the mixture prior.
_NARROW_SD = math.exp(-6)


class BayesianNetwork(nn.Module):
    """A network with an independent Gaussian posterior on each weight. Normalization layers stay deterministic.

    Attributes:
        network: The wrapped network, whose parameters are the posterior means.
        rho: One value per weight; the posterior standard deviation is softplus(rho).
    """

    def __init__(self, network: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.network, self.settings = network, settings
        module_types = {name: type(module).__name__ for name, module in network.named_modules()}
        self._means = {
            name: parameter
            for name, parameter in network.named_parameters()
            if parameter.requires_grad and "Norm" not in module_types[name.rpartition(".")[0]]
        }
        if settings.initial_means == "normal":
            for mean in self._means.values():
                nn.init.normal_(mean)
        self._sizes = [mean.numel() for mean in self._means.values()]
        self.rho = nn.Parameter(torch.full((sum(self._sizes),), settings.initial_rho))

    def _compute_posterior(self) -> tuple[Tensor, Tensor]:
        """Return the flattened means and standard deviations."""
        return torch.cat([mean.reshape(-1) for mean in self._means.values()]), functional.softplus(self.rho)

    def sample_noise(self, seed: int) -> Tensor:
        """Sample a standard normal value for each weight. A seed gives the same values on any device."""
        return torch.randn(len(self.rho), generator=torch.Generator().manual_seed(seed)).to(self.rho.device)

    def forward(self, *inputs: Tensor, noise: Tensor | None = None) -> Tensor:
        """Run the network with the weights `mean + sd * noise`. The noise is sampled anew by default."""
        mean, sd = self._compute_posterior()
        sample = mean + sd * (torch.randn_like(sd) if noise is None else noise)
        weights = {
            name: values.view(parameter.shape)
            for (name, parameter), values in zip(self._means.items(), sample.split(self._sizes), strict=True)
        }
        return torch.func.functional_call(self.network, weights, inputs)

    def compute_kl_divergence(self) -> Tensor:
        """Compute KL(posterior || prior): exactly for the Gaussian prior, and from one sample for the mixture."""
        mean, sd = self._compute_posterior()
        prior_sd = self.settings.prior_scale
        if self.settings.prior == "gaussian":
            return (torch.log(prior_sd / sd) + (sd**2 + mean**2) / (2 * prior_sd**2) - 0.5).sum()
        sample = mean + sd * torch.randn_like(sd)
        wide_log_density, narrow_log_density = (
            -0.5 * (sample / component_sd) ** 2 - math.log(2 * component_sd) for component_sd in (prior_sd, _NARROW_SD)
        )
        return (-torch.log(sd) - 0.5 - torch.logaddexp(wide_log_density, narrow_log_density)).sum()

    def compute_kl_penalty(self) -> Tensor:
        """Compute the term that is added to a batch's mean loss. It does not depend on the batch size."""
        return self.compute_kl_divergence() / (self.settings.likelihood_weight or 1)
