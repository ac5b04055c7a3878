"""The metrics of decisions, against fairlearn, the audit and hand calculations."""

import subprocess
import sys
import warnings

import fairlearn.metrics
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenhand import EvenhandWarning, InputError, metrics

CRITERIA = ("demographic_parity", "equal_opportunity", "equalized_odds")
# The selection rates are 3/4 and 1/2, the true positive rates 1 and 1/2, and the false positive rates both 1/2.
Y_TRUE, Y_PRED, SEX = [1, 1, 0, 0, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0, 1, 0], list("MMMMFFFF")
ARGUMENTS = {"y_true": Y_TRUE, "y_pred": Y_PRED, "sensitive_features": SEX}

# Each group has both labels, so that its rates are defined.
ROW = st.tuples(st.integers(0, 1), st.floats(0.01, 100))
GROUP = st.tuples(st.lists(ROW, min_size=1, max_size=5), st.lists(ROW, min_size=1, max_size=5))
GROUPS = st.dictionaries(st.tuples(st.sampled_from("abc"), st.integers(0, 1)), GROUP, min_size=3)


@pytest.mark.parametrize("name", [f"{criterion}_{form}" for criterion in CRITERIA for form in ("difference", "ratio")])
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(GROUPS, st.booleans(), st.booleans(), st.sampled_from(["between_groups", "to_overall"]), st.booleans())
def test_value_matches_fairlearn(name, groups, is_weighted, is_intersection, method, is_mean):
    rows = [(*group, label, *row) for group, by_label in groups.items() for label in (0, 1) for row in by_label[label]]
    frame = pd.DataFrame(rows, columns=["race", "sex", "label", "decision", "weight"])
    # Without any true positive, fairlearn's equalized odds ratio is nan whatever the false positive rates are.
    frame.loc[frame["label"].idxmax(), "decision"] = 1
    options = {"sensitive_features": frame[["race", "sex"]] if is_intersection else frame["race"], "method": method}
    options |= {"sample_weight": frame["weight"]} if is_weighted else {}
    options |= {"agg": "mean"} if is_mean and "odds" in name else {}
    with warnings.catch_warnings(action="ignore"):
        expected = getattr(fairlearn.metrics, name)(frame["label"], frame["decision"], **options)
    assert getattr(metrics, name)(frame["label"], frame["decision"], **options) == pytest.approx(expected)


def test_average_odds_uses_one_pair_for_both_rates():
    # (TPR, FPR) is (1, 1/2), (0, 1/2), (1/2, 0) and (1/2, 1). Each rate has a range of 1, in a different pair.
    y_pred = [1, 1, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 1]
    assert metrics.average_odds_difference([1, 1, 0, 0] * 4, y_pred, sensitive_features=np.repeat(range(4), 4)) == 0.5


@pytest.mark.parametrize("convert", [list, tuple, np.array, pd.Series, pl.Series, pd.Categorical, pd.DataFrame])
@pytest.mark.parametrize("classes", [(0, 1), (-1, 1), (False, True), (0.0, 1.0), ("no", "yes")])
def test_containers_and_class_encodings_give_the_same_value(convert, classes):
    y_true, y_pred = (convert([classes[value] for value in values]) for values in (Y_TRUE, Y_PRED))
    assert metrics.equal_opportunity_ratio(y_true, y_pred, sensitive_features=convert(SEX)) == 0.5


@pytest.mark.parametrize("repeat_count", [1, 1_000])
def test_group_values_match_regardless_of_case_and_padding(repeat_count):
    groups = np.tile(["M", "m", " M", "M", "F", "f ", "F", "F"], repeat_count)
    assert metrics.demographic_parity_difference(None, Y_PRED * repeat_count, sensitive_features=groups) == 0.25


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("y_pred", Y_PRED[:-1]),
        ("y_pred", [0.9, *Y_PRED[1:]]),
        ("y_pred", [None, *Y_PRED[1:]]),
        ("y_pred", [-1, *Y_PRED[1:]]),
        ("y_pred", None),
        ("y_true", [np.nan, *Y_TRUE[1:]]),
        ("y_true", [1, 2] * 4),
        ("y_true", ["cat", "dog"] * 4),
        ("y_true", None),
        ("y_true", []),
        ("sensitive_features", SEX[:-1]),
        ("sensitive_features", [None, *SEX[1:]]),
        ("sensitive_features", ["", *SEX[1:]]),
        ("sensitive_features", pd.Series([np.nan, *SEX[1:]])),
        ("sensitive_features", {"sex": SEX, "age": [1, 2]}),
        ("sensitive_features", [SEX, SEX]),
        ("sensitive_features", None),
        ("sample_weight", [-1] + [1] * 7),
        ("sample_weight", [0] * 8),
        ("method", "overall"),
        ("agg", "max"),
    ],
)
def test_invalid_argument_raises_an_error_that_names_it(parameter, value):
    with pytest.raises(InputError, match=parameter):
        metrics.equalized_odds_difference(**ARGUMENTS | {parameter: value})


def test_mismatched_pandas_indexes_raise():
    with pytest.raises(InputError, match=r"y_true.*sensitive_features"):
        metrics.equalized_odds_difference(pd.Series(Y_TRUE), Y_PRED, sensitive_features=pd.Series(SEX)[::-1])


@pytest.mark.parametrize(
    "overrides",
    [
        {"y_true": [1, 1, 0, 0, 0, 0, 0, 0]},
        {"sample_weight": [1, 1, 1, 1, 0, 0, 1, 1]},
        {"sensitive_features": ["M"] * 8},
        {"y_pred": [0] * 8},
    ],
)
def test_undefined_value_is_nan_with_a_warning_at_the_caller(overrides):
    with pytest.warns(EvenhandWarning) as records:
        assert np.isnan(metrics.equalized_odds_ratio(**ARGUMENTS | overrides))
    assert [record.filename for record in records] == [__file__]


def test_import_loads_no_optional_or_plotting_library():
    code = "import sys; from evenhand.metrics import *; compute_group_metrics; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "evenhand.metrics" in modules
    assert {"torch", "sklearn", "matplotlib", "pandas"}.isdisjoint(modules)
