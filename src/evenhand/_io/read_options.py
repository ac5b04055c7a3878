"""`ReadOptions`: the validated and normalized values of `ReadArguments`."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat

from evenhand._data.scored_rows import MemberKind, get_label_threshold
from evenhand._data.scores import Scale
from evenhand._data.values import normalize_key
from evenhand._utils.serialization import validate_document
from evenhand._utils.text import enumerate_splits


def _to_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _split_commas(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{name}={column}" for name, column in value.items()]
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


ToList = BeforeValidator(_to_list)
Names = Annotated[list[str], ToList]
Threshold = Annotated[FiniteFloat | str, Field(union_mode="left_to_right")]


class ReadOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    scores: Names = []
    decisions: Names = []
    classes: Annotated[list[bool | int | str] | None, BeforeValidator(_split_commas)] = None
    variances: Names = []
    sds: Names = []
    bounds: Annotated[tuple[str, str] | None, BeforeValidator(_split_commas)] = None
    bounds_level: float | None = Field(None, gt=0, lt=1)
    score_of: Literal["positive", "decision"] | None = None
    label: str | None = None
    # Instead of `label`, for a model with several binary outputs.
    labels: list[str] = []
    label_list: str | None = None
    positive: bool | int | float | str | None = None
    groups: Names = []
    bins: dict[str, Annotated[list[float], ToList]] = {}
    missing: Annotated[list[bool | int | float | str], ToList] = []
    on: Names = []
    unmatched: Literal["refuse", "drop"] | None = None
    stack: str | None = Field(None, pattern=r"\S")
    sheet: str | None = None
    id: str | None = None
    cluster: str | None = None
    pair: str | None = None
    weight: str | None = None
    member: str | None = None
    run: str | None = None
    runs: int | None = Field(None, ge=1)
    dims: Annotated[list[str] | None, BeforeValidator(_split_commas)] = None
    output: int | None = Field(None, ge=0)
    scale: Scale | None = None
    threshold: Threshold | dict[str, Threshold] | None = None
    member_kind: MemberKind | None = None
    # Set by `for_label`. All labels must have the same group columns, so if True, a label column in `bins` becomes a
    # group column only if it is also in `groups`.
    _is_multilabel: bool = False

    @property
    def row_columns(self) -> list[str]:
        """The names of the columns that describe a row: labels, identifiers, groups and join keys."""
        labels = [self.label, *self.labels] if self.label_list is None else [self.label_list]
        roles = [*labels, self.id, self.cluster, self.pair, self.weight, self.member, self.run]
        keys = [name for text in self.on for name in dict.fromkeys([text, *chain(*enumerate_splits(text, "="))])]
        return [name for name in (*roles, *self.groups, *self.bins, *keys) if name is not None]

    @property
    def uncertainty_columns(self) -> list[str]:
        return [*self.variances, *self.sds, *(self.bounds or ())]

    @property
    def has_prediction_columns(self) -> bool:
        return bool(self.scores or self.classes or self.decisions)

    @property
    def output_columns(self) -> list[str]:
        """The names and globs of the model's outputs."""
        prediction_columns = [*self.scores, *self.decisions] or map(str, self.classes or [])
        return [*(name.replace("{label}", "*") for name in prediction_columns), *self.uncertainty_columns]

    @property
    def requested_columns(self) -> list[str]:
        return [*self.output_columns, *self.row_columns]

    def for_label(self, name: str, names: Collection[str], stem: str | None = None) -> ReadOptions:
        """Return the options that read one of several labels. `stem`, or else `name`, replaces `{label}`."""
        other_labels = set(map(normalize_key, names)) - set(map(normalize_key, [name, *self.groups]))
        update: dict[str, Any] = {
            "label": name,
            "labels": [],
            "threshold": get_label_threshold(self.threshold, name, names),
            "bins": {column: edges for column, edges in self.bins.items() if normalize_key(column) not in other_labels},
        }
        for role, patterns in (("scores", self.scores), ("decisions", self.decisions)):
            if patterns:
                update[role] = [pattern.replace("{label}", stem or name) for pattern in patterns]
        options = self.model_copy(update=update)
        options._is_multilabel = len(names) > 1
        return options


def parse_read_options(arguments: Mapping[str, Any]) -> ReadOptions:
    """Validate keyword arguments. None selects an option's default."""
    values = {
        name: np.asarray(value).tolist() if isinstance(value, np.ndarray | np.generic) else value
        for name, value in arguments.items()
        if value is not None
    }
    if isinstance(values.get("label"), list | tuple):
        labels = list(values.pop("label"))
        values |= {"labels": labels} if len(labels) > 1 else {"label": next(iter(labels), None)}
    return validate_document("The options", ReadOptions.model_validate, values)
