"""Custom measures: the public `Measure` class, and its conversion to a `MeasureSpec`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np

from evenhand._data.classes import UNLABELLED
from evenhand._data.hashing import BUCKET_COUNT
from evenhand._measures.base import GroupSums, MeasureEstimate, MeasureSpec, Statistic
from evenhand._measures.chunks import Chunk
from evenhand._measures.means import estimate_mean
from evenhand._measures.models import Model, ModelOutput
from evenhand._measures.rates import estimate_proportion, transform_proportion
from evenhand._measures.tasks import MEASURE_NAMES
from evenhand._utils.arrays import BoolArray, FloatArray
from evenhand._utils.exceptions import InputError, check_choice, quote_value

# The sums that a custom measure accumulates in each bucket. The first and the last are unweighted row counts.
_SUM_COUNT = 7
_ROW_COUNT, _WEIGHT, _VALUES, _SQUARES, _NONZERO, _NEGATIVE, _LABEL_DEPENDENT = range(_SUM_COUNT)


@dataclass(frozen=True)
class Measure:
    """A custom measure: the mean of a per-row value. Pass it to `audit`, in `measures` or in a `Check`.

    Args:
        name: The measure's name in tables and checks.
        function: Maps arrays of float `score`, boolean `decision` and 0/1 `label` to one value per row. NaN excludes
            a row, which allows any conditional rate. It is called on batches of rows, so a row's value must not
            depend on other rows. An unlabelled row is included only if its value is the same under every label. With
            more than two classes, it receives (row, class) probabilities and class indices. For regression, `score`
            and `decision` are the prediction, and `label` is the true value.
        better: The direction in which a group is better off: "lower" or "higher".

    Raises:
        InputError: `name` is empty or names a built-in measure, `function` is not callable, or `better` is invalid.

    Example:
        >>> import evenhand as eh
        >>> scores, labels = [0.9, 0.7, 0.4, 0.2, 0.45, 0.35, 0.2, 0.1] * 50, [1, 1, 0, 0] * 100
        >>> validation = eh.Predictions(scores, labels=labels, groups={"sex": list("MMMMFFFF") * 50})
        >>> cost = eh.Measure("cost", lambda score, decision, label: 5 * label * ~decision, better="lower")
        >>> eh.audit(validation, measures=[cost]).table("groups").filter(measure="cost", group="F")["estimate"].item()
        2.5
    """

    name: str
    function: Callable[[Any, Any, Any], Any]
    _: KW_ONLY
    better: Literal["lower", "higher"] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or self.name in MEASURE_NAMES:
            raise InputError(
                f"name must be a non-empty string that no built-in measure uses; got {quote_value(self.name)}."
            )
        if not callable(self.function):
            raise InputError(
                f"function of measure {quote_value(self.name)} must be a callable that takes (score, decision, label); "
                f"got {type(self.function).__name__}."
            )
        if self.better is not None:
            check_choice("better", self.better, ("lower", "higher"))


def _make_return_value_error(custom: Measure, problem: str) -> InputError:
    return InputError(
        f"function of measure {quote_value(custom.name)} must return one finite number or NaN per row; got {problem}."
    )


def _call_function(custom: Measure, scores: FloatArray, decisions: FloatArray, labels: FloatArray) -> FloatArray:
    """Call the user's function on copies of the arrays, and validate the type and shape of its result."""
    returned = custom.function(scores.copy(), decisions.copy(), labels.copy())
    try:
        values = np.asarray(returned, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise _make_return_value_error(custom, f"non-numeric values ({error})") from error
    if values.shape != labels.shape:
        raise _make_return_value_error(custom, f"shape {values.shape} for {len(labels):,} rows")
    return values


def _compute_values(custom: Measure, output: ModelOutput[Any], decisions: FloatArray) -> tuple[FloatArray, BoolArray]:
    """Return each row's value, and a mask of the rows that are NaN because their value depends on a missing label.

    The dependence is detected by substituting several candidate labels for the missing ones.
    """
    scores, labels = output.outputs.scores[0], output.rows.label_codes.astype(np.int64)
    is_unlabelled = labels == UNLABELLED
    if output.layout.is_regression:
        labels = output.outputs.targets
        candidate_labels = [scores + shift * (np.abs(scores) + 1) for shift in (0, -1e3, 1e3)]
    else:
        decisions = decisions.astype(bool if output.layout.class_count == 2 else np.int64)
        candidate_labels = list(np.arange(output.layout.class_count))
    values = _call_function(custom, scores, decisions, np.where(is_unlabelled, candidate_labels[0], labels))
    depends_on_label = np.zeros(len(values), dtype=bool)
    if is_unlabelled.any():
        for candidate in candidate_labels[1:]:
            with np.errstate(all="ignore"):
                other_values = _call_function(custom, scores, decisions, np.where(is_unlabelled, candidate, labels))
            depends_on_label |= (values != other_values) & ~(np.isnan(values) & np.isnan(other_values))
    values = np.where(depends_on_label, np.nan, values)
    if np.isinf(values).any():
        raise _make_return_value_error(custom, "an infinite value")
    return values, depends_on_label


def build_measure_spec(custom: Measure) -> MeasureSpec:
    """Build the `MeasureSpec` of a custom measure."""

    def add_values(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
        for member_decisions, probability in output.decisions:
            values, depends_on_label = _compute_values(custom, output, member_decisions[0])
            inclusion = ~np.isnan(values) * (1.0 if probability is None else probability)
            values = np.nan_to_num(values)
            chunk.unweighted.add_totals(sums[:, _ROW_COUNT], inclusion, by_bucket=True)
            chunk.with_weights(None).add_totals(sums[:, _LABEL_DEPENDENT], depends_on_label, by_bucket=True)
            terms = {
                _WEIGHT: np.ones_like(values),
                _VALUES: values,
                _SQUARES: values**2,
                _NONZERO: values != 0,
                _NEGATIVE: values < 0,
            }
            for index, term in terms.items():
                chunk.add_totals(sums[:, index], inclusion * term, by_bucket=True)

    statistic = Statistic(f"custom {custom.name}", lambda *_: (_SUM_COUNT, BUCKET_COUNT), add_values)

    def estimate_custom(measure: MeasureSpec, sums: GroupSums, model: Model, _: int | None) -> MeasureEstimate:
        terms = np.moveaxis(sums.get_sums(statistic, model), 2, 0)  # (term, group, run, bucket)
        weights, totals, nonzero_weights = terms[_WEIGHT], terms[_VALUES], terms[_NONZERO]
        row_counts = terms[_ROW_COUNT].sum(axis=-1).mean(axis=1)
        # The Cauchy-Schwarz inequality is an equality only if every non-zero value is the same constant. The mean is
        # then a multiple of a proportion.
        is_scaled_indicator = totals.sum() > 0 and np.isclose(
            terms[_SQUARES].sum() * nonzero_weights.sum(), totals.sum() ** 2, rtol=1e-10, atol=0
        )
        if is_scaled_indicator:
            scale = float(f"{totals.sum() / nonzero_weights.sum():.13g}")
            result = estimate_proportion(measure, sums, nonzero_weights[:, :, None], weights[:, :, None], row_counts)
            result = transform_proportion(result, lambda proportion: proportion * scale, lambda mean: mean / scale)
        else:
            result = estimate_mean(measure, sums, totals, weights, row_counts, signed=bool(terms[_NEGATIVE].any()))
        return replace(result, depends_on_missing_labels=bool(terms[_LABEL_DEPENDENT].any()))

    def compute_row_terms(output: ModelOutput) -> tuple[FloatArray, FloatArray]:
        values, _ = _compute_values(custom, output, output.outputs.decisions[0])
        return np.nan_to_num(values), 1.0 * ~np.isnan(values)

    return MeasureSpec(
        name=custom.name,
        label=custom.name.replace("_", " "),
        description="A custom measure",
        unit="number",
        better=custom.better,
        statistics=(statistic,),
        estimator=estimate_custom,
        row_terms=compute_row_terms,
        requirements=(),
        denominator_name="rows with a value",
        tested_forms=(),
        uses_decisions_only=True,
    )
