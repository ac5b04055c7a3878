"""xarray inputs are interpreted by dimension name, even if their shape is ambiguous."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import evenhand as eh

SCORES = np.random.default_rng(0).uniform(size=(4, 4))  # (member, row)
LABELS, SEX = [0, 1, 1, 0], ["F", "F", "M", "M"]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dims", [("member", "row"), ("members", "person"), ("seed", "row"), ("draw", "person")])
def test_square_array_is_read_by_dimension_name(dims, transposed):
    scores = xr.DataArray(SCORES, dims=dims)
    assert np.array_equal(eh.Predictions(scores.T if transposed else scores, labels=LABELS).scores[0], SCORES)


def test_row_axis_is_inferred_from_group_dataset():
    scores = xr.DataArray(SCORES.T, dims=("person", "seed"))
    group_dataset = xr.Dataset({"sex": ("person", SEX)}, coords={"site": ("person", [1, 2, 1, 2]), "year": 2024})
    for score_input in (scores, SCORES):
        result = eh.Predictions(score_input, labels=xr.DataArray(LABELS, dims="person"), groups=group_dataset)
        assert np.array_equal(result.scores[0], SCORES)
        assert result.groups.to_dict(as_series=False) == {"sex": SEX, "site": [1, 2, 1, 2]}
        assert result.labels.to_list() == LABELS
    for groups in (group_dataset["sex"], {"sex": group_dataset["sex"]}):
        assert eh.Predictions(SCORES, groups=groups).groups.to_dict(as_series=False) == {"sex": SEX}


def test_read_predictions_accepts_dataset():
    table = xr.Dataset({"p": ("row", SCORES[0]), "sex": ("row", SEX)})
    assert np.array_equal(eh.read_predictions(table, scores="p", groups="sex").scores[0, 0], SCORES[0])


def test_variances_and_decisions_are_transposed_by_dimension_name():
    means = xr.DataArray(SCORES, dims=("member", "row"))
    for scores in (means, SCORES):
        result = eh.Predictions(scores, variances=(means**2).T, scale="value")
        assert np.array_equal(result._first.ensemble.variances[0], SCORES**2)
    assert np.array_equal(eh.Predictions(decisions=(means > 0.5).T.astype(int)).scores[0], SCORES > 0.5)


def test_class_coordinate_sets_class_order():
    scores = xr.DataArray([[0.9, 0.2], [0.1, 0.8]], dims=("class", "row"), coords={"class": [1, 0]})
    assert eh.Predictions(scores, labels=[1, 0]).scores.ravel().tolist() == [0.9, 0.2]


def test_labels_are_matched_to_outputs_by_name():
    scores = xr.DataArray([[0.9, 0.2], [0.3, 0.6]], dims=("row", "output"), coords={"output": ["b", "a"]})
    expected_labels = {"a": [0, 0], "b": [1, 0]}
    dataset = xr.Dataset({name: ("row", values) for name, values in expected_labels.items()})
    for labels in (dataset, pd.DataFrame(expected_labels), dataset[["b", "a"]].to_dataarray("output")):
        result = eh.Predictions(scores, labels=labels)
        assert result.labels.columns == ["b", "a"]
        assert result.labels.to_dict(as_series=False) == expected_labels
        assert result.scores[0, 0, :, 0].tolist() == [0.9, 0.3]


def test_unknown_dimension_names_require_dims_only_for_square_array():
    scores = xr.DataArray(SCORES, dims=("a", "b"))
    with pytest.raises(eh.InputError, match="dims="):
        eh.Predictions(scores, labels=LABELS)
    assert np.array_equal(eh.Predictions(scores, dims=("row", "member")).scores[0], SCORES.T)
    assert np.array_equal(eh.Predictions(scores[:3]).scores[0], SCORES[:3])


def test_default_dimension_names_are_positional():
    result = eh.Predictions(xr.DataArray(SCORES), labels=xr.DataArray(LABELS), groups={"sex": xr.DataArray(SEX)})
    assert np.array_equal(result.scores[0], SCORES)


def test_dims_that_contradict_dimension_names_are_rejected():
    with pytest.raises(eh.InputError, match="it is the row axis"):
        eh.Predictions(xr.DataArray(SCORES, dims=("row", "member")), dims=("member", "row"))


def test_misaligned_row_coordinates_are_rejected():
    scores = xr.DataArray(SCORES, dims=("member", "row"), coords={"row": list("abcd")})
    group_dataset = xr.Dataset({"sex": ("row", SEX)}, coords={"row": list("dcba")})
    for groups in (group_dataset, group_dataset.to_dataframe()):
        with pytest.raises(eh.InputError, match="differ from position 0"):
            eh.Predictions(scores, groups=groups)
