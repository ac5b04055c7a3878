"""Constant labels, missing labels and zero weights."""

import warnings

import polars as pl
import pytest

import evenhand as eh
from tests.io.tables import build_table


@pytest.fixture(autouse=True)
def _write_input(run):
    build_table().write_csv("t.csv")


def null_in_first_group(value):
    return pl.when(pl.col("g") != "g0").then(value)


@pytest.mark.parametrize("scale", ["probability", "value"])
@pytest.mark.parametrize(
    "change",
    [
        {"y": 1},
        {"y": 0, "p": 0.5, "q": 0.5},
        {"y": null_in_first_group("y")},
        {"w": null_in_first_group(1).otherwise(0)},
    ],
    ids=["constant label", "all constant", "no labels", "no weight"],
)
def test_degenerate_input_emits_no_runtime_warning(change, scale):
    rows = build_table().with_columns(**change)
    options = {"label": "y", "groups": ["g", "week"], "scale": scale, "weight": "w" if "w" in change else None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ensemble, single_model = (eh.read_predictions(rows, scores=scores, **options) for scores in (["p", "q"], "p"))
        results = [
            eh.audit(ensemble, by="g"),
            eh.audit(single_model, by="g", within="week"),
            eh.compare({"old": single_model, "new": ensemble}, by="g"),
            eh.monitor(ensemble, by="g", over="week"),
            eh.search(ensemble, among=["g", "week"], measure="mean_residual" if scale == "value" else "accuracy"),
        ]
        for result in results:
            result.write_html("a.html")
    assert [
        f"{warning.filename}:{warning.lineno} {warning.message}"
        for warning in caught
        if warning.category is RuntimeWarning
    ] == []
