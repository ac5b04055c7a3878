"""The models that are evaluated: the ensemble or its individual members, combined with a decision rule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from evenhand._data.rows import Rows
from evenhand._measures.layout import Layout
from evenhand._measures.outputs import Outputs, RegressionOutputs
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray


class Decisions(NamedTuple):
    """One possible decision for each row, and its probability."""

    # Class indices, of shape (member, row).
    classes: IntArray
    # Of shape (row,). None means 1 for every row.
    probability: FloatArray | None = None


class DecisionRule(Protocol):
    """A mapping from scores to decisions."""

    def apply(self, output: ModelOutput[Any]) -> Sequence[Decisions]:
        """Return the possible decisions. A randomized rule returns several, and a deferred row has probability 0."""


class SetRule(ABC):
    """A rule that gives each row a prediction set or interval, and makes no decisions."""

    def apply(self, output: ModelOutput[Any]) -> Sequence[Decisions]:
        return []

    @abstractmethod
    def compute_coverage_and_size(self, output: ModelOutput[Any]) -> tuple[BoolArray, FloatArray]:
        """Return whether each row's prediction set contains its label, and the size of the set."""


@dataclass(frozen=True)
class DefaultRule:
    """The unmodified decision: model-provided, a score above the threshold, or the most probable of several classes."""

    def apply(self, output: ModelOutput[Any]) -> Sequence[Decisions]:
        return [Decisions(output.outputs.decisions)]


@dataclass(frozen=True)
class FixedThresholdRule:
    """A binary decision at an alternative threshold."""

    threshold: float

    def apply(self, output: ModelOutput[Any]) -> Sequence[Decisions]:
        return [Decisions((output.outputs.scores > self.threshold).view(np.uint8))]


@dataclass(frozen=True)
class Model:
    """A decision rule applied to the ensemble's mean score, or to each member's score."""

    name: str
    rule: DecisionRule
    # If false, each member decides separately, and an estimate is the mean over members.
    averaged: bool = True

    @property
    def has_default_rule(self) -> bool:
        """Whether the decisions are unmodified. Other rules reuse the ensemble's scores, so only decisions differ."""
        return isinstance(self.rule, DefaultRule)

    @property
    def has_set_rule(self) -> bool:
        return isinstance(self.rule, SetRule)

    def count_members(self, layout: Layout) -> int:
        """Return the length of this model's member axis."""
        return 1 if self.averaged else layout.member_count


ENSEMBLE = Model("ensemble", DefaultRule())
MEMBERS = Model("members", DefaultRule(), averaged=False)
DEFERRAL_MODEL_NAME = "referral"


def get_neighbour_model_names(name: str) -> tuple[str, str]:
    """Return the names of the variants of the model `name` that have a slightly lower and higher threshold."""
    return f"{name} under", f"{name} over"


def get_default_models(layout: Layout) -> list[Model]:
    """Return the models that use the default rule: the ensemble, and its members if there are several."""
    return [ENSEMBLE, MEMBERS] if layout.member_count > 1 else [ENSEMBLE]


@dataclass
class ModelOutput[TaskOutputs: (Outputs, RegressionOutputs) = Outputs]:
    """The output of one model, in one run, for a chunk of rows."""

    model: Model
    # The outputs of all the run's members, regardless of `model`.
    members: TaskOutputs
    rows: Rows
    layout: Layout

    @property
    def outputs(self) -> TaskOutputs:
        """The outputs that `model` uses: the ensemble mean or the individual members."""
        return self.members.ensemble if self.model.averaged else self.members

    @cached_property
    def prefix_ensembles(self: ModelOutput[Outputs]) -> Outputs:
        """The ensembles of the first k members for each plotted size k, along the member axis."""
        return self.members.build_prefix_ensembles(self.layout.ensemble_sizes)

    @cached_property
    def decisions(self) -> Sequence[Decisions]:
        return self.model.rule.apply(self)

    @cached_property
    def coverage_and_size(self) -> tuple[BoolArray, FloatArray]:
        """Whether each row's prediction set contains its label, and the size of the set."""
        assert isinstance(self.model.rule, SetRule)
        return self.model.rule.compute_coverage_and_size(self)
