"""`compute_group_metrics`, against fairlearn and scikit-learn."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from fairlearn.metrics import MetricFrame
from sklearn.metrics import f1_score, recall_score, roc_auc_score

from evenhand import EvenhandWarning, InputError
from evenhand.metrics import compute_group_metrics

RNG = np.random.default_rng(0)
PEOPLE = pd.DataFrame({"race": RNG.choice(["c", "a", "b"], 300), "age": RNG.choice([-5, 9, 10], 300)})
Y_TRUE, Y_PRED, Y_SCORE = RNG.integers(2, size=300), RNG.integers(2, size=300), RNG.random(300)


def test_pandas_table_matches_metric_frame():
    measures = ["roc_auc", "recall", "f1_score"]
    table = compute_group_metrics(Y_TRUE, Y_PRED, y_score=Y_SCORE, sensitive_features=PEOPLE, measures=measures)
    assert list(table) == ["n", *measures]
    assert table["n"].to_dict() == PEOPLE.value_counts().to_dict()
    cases = {"roc_auc": (roc_auc_score, Y_SCORE), "recall": (recall_score, Y_PRED), "f1_score": (f1_score, Y_PRED)}
    for name, (function, values) in cases.items():
        expected = MetricFrame(metrics=function, y_true=Y_TRUE, y_pred=values, sensitive_features=PEOPLE).by_group
        assert table[name].to_dict() == pytest.approx(expected.to_dict())


def test_multiclass_table_has_a_column_for_each_class():
    y_true, y_pred = ["x", "y", "z", "x", "y", "z"], ["x", "y", "y", "x", "x", "z"]
    table = compute_group_metrics(y_true, y_pred, sensitive_features={"g": list("aaabbb")}, measures="recall")
    assert table.to_dict(as_series=False) == {
        "g": ["a", "b"],
        "n": [3, 3],
        "recall_x": [1, 1],
        "recall_y": [1, 0],
        "recall_z": [0, 1],
    }


def test_undefined_rate_is_nan_with_a_warning():
    with pytest.warns(EvenhandWarning, match="true_positive_rate"):
        table = compute_group_metrics([1, 0, 0, 0], [1, 0, 1, 0], sensitive_features=pl.Series("g", list("aabb")))
    np.testing.assert_array_equal(table["true_positive_rate"], [1, np.nan])


def test_undersized_group_gets_only_exact_intervals():
    options = {"sensitive_features": list("aabb"), "measures": ["brier", "accuracy"], "confidence": 0.95}
    with pytest.warns(EvenhandWarning, match="brier"):
        table = compute_group_metrics([1, 0, 1, 0], y_score=[0.9, 0.1, 0.2, 0.7], **options)
    assert table["brier"].to_list() == pytest.approx([0.01, 0.565])
    assert table["brier_low"].is_nan().all()
    assert 0 < table["accuracy_low"][0] < 0.5


def test_default_measures_without_labels():
    table = compute_group_metrics(None, [1, 0, 1, 1], sensitive_features={"g": [1, 1, 2, 2]})
    assert table.to_dict(as_series=False) == {"g": [1, 2], "n": [2, 2], "selection_rate": [0.5, 1]}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"measures": ["recal"]}, '"recall"'),
        ({"measures": ["roc_auc"]}, "y_score"),
        ({"measures": ["epistemic"], "y_score": Y_SCORE}, "members"),
        ({"y_pred": Y_SCORE}, "y_pred"),
        ({"y_true": Y_TRUE + 1}, "y_true"),
        ({"y_score": np.column_stack([1 - Y_SCORE, Y_SCORE])}, "y_score"),
        ({"confidence": 95}, "confidence"),
    ],
)
def test_invalid_argument_raises(overrides, expected):
    with pytest.raises(InputError, match=expected):
        compute_group_metrics(**{"y_true": Y_TRUE, "y_pred": Y_PRED, "sensitive_features": PEOPLE} | overrides)
