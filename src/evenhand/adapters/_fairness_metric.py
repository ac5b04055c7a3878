"""`FairnessMetric`: the functions of `evenhand.metrics` as a torchmetrics metric."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from evenhand._utils.exceptions import InputError
from evenhand.metrics import _ensembles
from evenhand.metrics._inputs import validate_name
from evenhand.metrics._scoring import DECISION_METRICS

_UNCERTAINTY_METRICS: dict[str, Callable[..., float]] = {
    "epistemic_uncertainty_ratio": _ensembles.epistemic_uncertainty_ratio,
    "aleatoric_uncertainty_ratio": _ensembles.aleatoric_uncertainty_ratio,
    "predictive_uncertainty_ratio": _ensembles.predictive_uncertainty_ratio,
}
_NAMES = [*DECISION_METRICS, *_UNCERTAINTY_METRICS, "disparate_benefit"]
# The largest integer up to which float32 is exact.
_MAX_GROUP_CODE = 2**24


class FairnessMetric(Metric):
    """Fairness metrics of a binary classifier, accumulated over batches and processes.

    Args:
        metrics: The names of functions in `evenhand.metrics` that return a number.
        kwargs: Options of `torchmetrics.Metric`.

    Raises:
        InputError: A name in `metrics` is unknown.

    Example:
        >>> import torch
        >>> from evenhand.adapters import FairnessMetric
        >>> metric = FairnessMetric(metrics=["demographic_parity_difference"])
        >>> metric.update(torch.tensor([0.9, 0.8, 0.7, 0.1]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]))
        >>> metric.compute()
        {'demographic_parity_difference': tensor(0.5000)}
    """

    is_differentiable = False
    full_state_update = False

    preds: list[Tensor]
    target: list[Tensor]
    groups: list[Tensor]

    def __init__(
        self,
        metrics: str | Sequence[str] = ("demographic_parity_difference", "equalized_odds_difference"),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.metrics = [metrics] if isinstance(metrics, str) else list(metrics)
        for name in self.metrics:
            validate_name("metrics", name, _NAMES)
        # The states are flat and of the metric's dtype, as is the placeholder of a process that had no batch.
        for state in ("preds", "target", "groups"):
            self.add_state(state, default=[], dist_reduce_fx="cat")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the states. It ignores casts of the module, as half precision would merge group codes."""
        return torch.float32

    def update(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        """Add one batch.

        Args:
            preds: Decisions, or probabilities of the positive class, of shape (row,) or (member, row). A decision is
                positive where the members' mean is above 0.5.
            target: The binary labels, of shape (row,).
            groups: Integer group codes of shape (row,), or (row, column) for an intersection.
        """
        for name, value in {"preds": preds, "target": target, "groups": groups}.items():
            if not isinstance(value, Tensor):
                raise InputError(f"{name} must be a numeric tensor; got {type(value).__name__}.")
        row_count = target.numel()
        target, groups = torch.atleast_1d(target, groups)
        if preds.shape in ((row_count,), (row_count, 1), ()):
            preds = preds.reshape(1, -1)
        if preds.shape[1:] != (row_count,) or len(target) != row_count or len(groups) != row_count:
            raise InputError(
                "expected preds of shape (row,) or (member, row), target (row,), and groups (row,) or (row, column); "
                f"got {tuple(preds.shape)}, {tuple(target.shape)} and {tuple(groups.shape)}."
            )
        if not ((preds >= 0) & (preds <= 1)).all():
            raise InputError("preds must be from 0 to 1, with no nan. Apply a sigmoid to logits.")
        if (groups.float().abs() >= _MAX_GROUP_CODE).any():
            raise InputError(f"groups must contain codes below {_MAX_GROUP_CODE:,}.")
        self.preds.append(preds.detach().T.flatten().to(self.dtype, copy=True))
        self.target.append(target.detach().flatten().to(self.dtype, copy=True))
        self.groups.append(groups.detach().flatten().to(self.dtype, copy=True))

    def compute(self) -> dict[str, Tensor]:
        """Return each metric's value, by name, over all the rows since the last reset."""
        if not len(self.target):
            return {name: torch.tensor(torch.nan, device=self.device) for name in self.metrics}
        labels = dim_zero_cat(self.target)
        member_scores = dim_zero_cat(self.preds).reshape(len(labels), -1).T
        groups = dim_zero_cat(self.groups).reshape(len(labels), -1)
        features = {f"groups[:, {index}]": column for index, column in enumerate(groups.T)}
        decisions = _ensembles.compute_outputs(member_scores, len(labels)).ensemble.decisions[0]

        def compute_metric(name: str) -> float:
            if name in DECISION_METRICS:
                return DECISION_METRICS[name](labels, decisions, sensitive_features=features)
            if name in _UNCERTAINTY_METRICS:
                return _UNCERTAINTY_METRICS[name](member_scores, sensitive_features=features)
            return _ensembles.disparate_benefit(labels, member_scores, sensitive_features=features)

        return {name: torch.tensor(compute_metric(name), device=self.device) for name in self.metrics}
