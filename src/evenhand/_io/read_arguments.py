"""Declares the read options for `read_predictions`, `scan_predictions`, the command line and config files.

The command line imports this module at startup, so it must not import NumPy, polars or pydantic.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

lazy from evenhand._data.groups import Bins
lazy from evenhand._data.scored_rows import MemberKind
lazy from evenhand._data.scores import Scale

type Names = str | Sequence[str] | None
# A type alias is evaluated on demand, which defers the imports above.
type OptionalBins = Bins | None
type OptionalScale = Scale | None
type OptionalMemberKind = MemberKind | None


@dataclass(frozen=True)
class Flag:
    """The command-line form of an option. `name` is set only if it differs from the keyword's."""

    metavar: str
    help: str
    value_type: Any = str
    name: str | None = None


class ReadArguments(TypedDict, total=False):
    """The keyword arguments of the readers, each with its flag. `ReadOptions` holds their validated values."""

    scores: Annotated[Names, Flag("PATTERN", "Column or glob; each match is one member. Repeatable.", list[str])]
    decisions: Annotated[Names, Flag("COL", "Predicted classes. With --scores too, see --score-of.", list[str])]
    classes: Annotated[
        Sequence[Any] | Mapping[Any, str] | None,
        Flag("A=COL,B=COL", "Instead of --scores: each class's column. With it: the classes in its lists."),
    ]
    variances: Annotated[Names, Flag("PATTERN", "For regression: each member's predictive variance.", list[str])]
    sds: Annotated[Names, Flag("PATTERN", "Instead of --variances: predictive standard deviations.", list[str])]
    bounds: Annotated[
        Sequence[str] | None, Flag("LOW,HIGH", "For regression: the columns of the model's prediction interval.")
    ]
    bounds_level: Annotated[float | None, Flag("P", "The nominal coverage of --bounds. Default 0.9.", float)]
    score_of: Annotated[
        Literal["positive", "decision"] | None,
        Flag("MODE", "With --scores and --decisions: the score is of the positive class, or the decision."),
    ]
    label: Annotated[
        Names, Flag("COL", "The ground-truth label. Repeat it for a model with several outputs.", list[str])
    ]
    label_list: Annotated[str | None, Flag("COL", "Lists each row's true labels. Each --label names one.")]
    positive: Annotated[Any, Flag("VALUE", "The positive class, which the scores predict.")]
    groups: Annotated[
        Names, Flag("COL[,COL]", "A grouping; a comma crosses columns. Repeatable.", list[str], name="by")
    ]
    bins: Annotated[OptionalBins, Flag("COL=40,65", "Bin a numeric column at these edges. Repeatable.", list[str])]
    missing: Annotated[Any, Flag("VALUE", "A value that marks a missing label or group. Repeatable.", list[str])]
    with_: Annotated[Any, Flag("FILE", "A side table of labels or groups. Repeatable.", list[Path])]
    on: Annotated[
        Names, Flag("COL[=SIDE_COL]", "Join side tables on this column, in place of the id. Repeatable.", list[str])
    ]
    unmatched: Annotated[
        Literal["refuse", "drop"] | None, Flag("MODE", "refuse (default) or drop the rows that a side table lacks.")
    ]
    stack: Annotated[str | None, Flag("COL", "The files hold different rows. COL gets each file's name.")]
    sheet: Annotated[str | None, Flag("NAME", "The sheet of a workbook. Default: the one with the named columns.")]
    id: Annotated[str | None, Flag("COL", "Identifies a row, and joins files.")]
    cluster: Annotated[str | None, Flag("COL", "The cluster id of correlated rows, such as a patient id.")]
    pair: Annotated[str | None, Flag("COL", "The id of counterfactual rows, which differ only in their group.")]
    weight: Annotated[str | None, Flag("COL", "Sampling weights.")]
    member: Annotated[str | None, Flag("COL", "In a long table, names the member.")]
    run: Annotated[str | None, Flag("COL", "In a long table, names the run.")]
    runs: Annotated[int | None, Flag("N", "Split the members into N independent ensembles.", int)]
    dims: Annotated[
        Sequence[str] | None, Flag("AXES", "Axes of arrays, from run, member, row, class, output, chain, draw.")
    ]
    output: Annotated[int | None, Flag("K", "The index of an array's binary output, from 0.", int)]
    scale: Annotated[OptionalScale, Flag("NAME", "probability (default), logit, score, or value for regression.")]
    threshold: Annotated[
        float | str | Mapping[str, float | str] | None,
        Flag(
            "T",
            "Positive above this (default 0.5); or median, top=10%, top=500, sensitivity=S, specificity=S. "
            "With several labels, LABEL=T for each.",
            list[str],
        ),
    ]
    member_kind: Annotated[OptionalMemberKind, Flag("NAME", "independent (default), bagged or posterior_draw.")]


def expand_signature[Function: Callable[..., Any]](function: Function) -> Function:
    """Show `**options: Unpack[ReadArguments]` as keyword-only parameters to `help` and `inspect.signature`."""
    signature = inspect.signature(function)
    *positional, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation.__origin__)
        for name, annotation in ReadArguments.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=[*positional, *keywords])  # type: ignore[attr-defined]
    return function
