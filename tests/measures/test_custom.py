"""Custom measures of regression and multiclass models."""

import numpy as np
import pytest

import evenhand as eh
from tests.helpers import generate_arrays, get_row


def test_function_receives_regression_prediction_and_target():
    data = eh.Predictions(
        [[1, 2, 3, 4], [3, 4, 5, 6]], scale="value", labels=[5, 1, None, 9], groups={"g": list("AAAB")}
    )
    shortfall = eh.Measure("shortfall", lambda score, decision, label: np.maximum(label - score, 0))
    prediction = eh.Measure("prediction", lambda score, decision, label: decision)
    groups = eh.audit(data, measures=[shortfall, prediction]).groups
    for name, expected in {"shortfall": (1.5, 2), "prediction": (3, 3)}.items():
        actual = get_row(groups, name, "A")
        assert (actual["estimate"], actual["n"]) == expected


def test_function_receives_multiclass_probabilities_and_class_indices():
    scores, labels, group = generate_arrays(classes=3)
    data = eh.Predictions(scores, dims=("member", "row", "class"), labels=labels, groups={"g": group})
    class_distance = eh.Measure(
        "class_distance", lambda score, decision, label: np.abs(decision - label) * score.max(axis=1)
    )
    mean = scores.mean(axis=0)
    expected = (np.abs(mean.argmax(axis=1) - labels) * mean.max(axis=1))[group == "B"].mean()
    assert get_row(eh.audit(data, measures=[class_distance]).groups, "class_distance", "B")[
        "estimate"
    ] == pytest.approx(expected)
