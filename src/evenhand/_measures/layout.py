"""The properties of a set of predictions that determine the shapes of its statistics."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from evenhand._data.groups import Grouping
from evenhand._data.scored_rows import ScoredRows
from evenhand._data.scores import get_tie_margin

_MAX_ENSEMBLE_SIZES = 20
# The favourable outcomes that a regression model can have.
FAVOURABLE_DIRECTIONS = ("low", "high")

TaskName = Literal["classification", "regression", "pooled_labels"]


def infer_task_name(data: ScoredRows) -> TaskName:
    if data.pooled_outputs:
        return "pooled_labels"
    return "regression" if data.ensemble.scale == "value" else "classification"


@dataclass(frozen=True)
class Layout:
    """The dimensions of a set of predictions, and which optional inputs it has."""

    task: TaskName
    run_count: int
    member_count: int
    class_count: int
    has_probabilities: bool
    weighted: bool
    clustered: bool
    # Whether the members are posterior draws, and there are enough of them for a leave-one-out jackknife.
    has_posterior_draws: bool
    # The relative rounding error of a score.
    tie_margin: float
    # The index of the favourable class (for regression, an index into `FAVOURABLE_DIRECTIONS`), if it is known.
    favourable: int | None
    # For regression: whether each member predicts a variance.
    has_variances: bool = False
    has_labels: bool = False
    # Whether the user specified the favourable outcome, rather than leaving the default.
    is_favourable_specified: bool = False
    # The groupings in which each row has been matched with its counterfactual.
    paired_by: tuple[Grouping, ...] = ()
    # The number of labels that are pooled. If positive, the member count and score scale describe those labels' scores.
    pooled_label_count: int = 0
    # For regression: the nominal coverage of the model's prediction intervals, if it provides them.
    bounds_level: float | None = None
    # Whether the model provides its decisions, so that no threshold is applied.
    has_model_decisions: bool = False

    @classmethod
    def from_data(cls, data: ScoredRows, favourable: int | None = None) -> Layout:
        """Describe `data`. For a binary classifier, `favourable` defaults to the positive class."""
        label_ensembles = [label_data.ensemble for label_data in data.pooled_outputs or [data]]
        rows, ensemble = data.rows, label_ensembles[0]
        return cls(
            task=infer_task_name(data),
            has_labels=rows.labels_given,
            run_count=ensemble.run_count,
            member_count=ensemble.member_count,
            class_count=len(rows.classes),
            has_probabilities=all(label_ensemble.has_probabilities for label_ensemble in label_ensembles),
            pooled_label_count=len(data.pooled_outputs),
            weighted=rows.weights is not None,
            clustered=rows.clusters is not None,
            has_posterior_draws=ensemble.member_kind == "posterior_draw" and ensemble.member_count > 2,
            tie_margin=get_tie_margin(ensemble.scores),
            has_variances=ensemble.variances is not None,
            bounds_level=ensemble.bounds_level,
            has_model_decisions=ensemble.decisions is not None,
            favourable=1 if favourable is None and ensemble.is_binary else favourable,
            paired_by=rows.paired_by,
            is_favourable_specified=favourable is not None,
        )

    @property
    def unmet_requirements(self) -> set[str]:
        """The requirements of a measure that these predictions do not satisfy."""
        satisfied = {
            "probabilities": self.has_probabilities,
            "members": self.member_count > 1,
            "variances": self.has_variances,
            "two_classes": self.class_count == 2,
            "favourable": self.favourable is not None and not self.is_regression,
            "intervals": self.has_variances or self.bounds_level is not None,
        }
        return {requirement for requirement, is_satisfied in satisfied.items() if not is_satisfied}

    @property
    def is_regression(self) -> bool:
        return self.task == "regression"

    @property
    def label_axis_size(self) -> int:
        """The length of a label axis: one entry for each class, and a last entry for unlabelled rows."""
        return self.class_count + 1

    @property
    def target_classes(self) -> list[int]:
        """The classes that are evaluated one-vs-rest."""
        return [1] if self.class_count == 2 else list(range(self.class_count))

    @cached_property
    def ensemble_sizes(self) -> list[int]:
        """The ensemble sizes that the curves plot: every size, or a geometric subset for a large ensemble."""
        if self.member_count <= _MAX_ENSEMBLE_SIZES:
            return list(range(1, self.member_count + 1))
        return sorted({round(size) for size in np.geomspace(1, self.member_count, _MAX_ENSEMBLE_SIZES)})
