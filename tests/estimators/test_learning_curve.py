"""`learning_curve`, against estimators whose losses are known exactly."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import evenhand as eh
from evenhand._analysis.learning_curves import mark_highest_gain, summarize_learning_curve
from evenhand._report.learning_curve import learning_curve_table
from evenhand.estimators import learning_curve


def make_group_specific_features(sizes, width=20):
    """Each group has separate features, so other groups' rows do not affect its loss."""
    rng = np.random.default_rng(0)
    group = np.repeat(list(sizes), list(sizes.values()))
    features = np.hstack([rng.normal(size=(len(group), width)) * (group == name)[:, None] for name in sizes])
    return features, features.sum(axis=1) + rng.normal(size=len(group)), {"g": group}


class InverseRowCountRegressor(DummyRegressor):
    """Against labels of 0, its squared error for a group is one over that group's training rows."""

    def fit(self, features, labels):
        self.counts_ = np.bincount(features[:, 0])
        return self

    def predict(self, features):
        return self.counts_[features[:, 0]] ** -0.5


def test_gain_is_the_loss_increase_per_removed_row(tmp_path):
    group = np.repeat([0, 1], [50, 500])
    groups, page = {"g": np.array(["<b>few", "many"])[group]}, tmp_path / "curve.html"
    table = learning_curve(InverseRowCountRegressor(), group[:, None], np.zeros(550), groups=groups, by="g", html=page)
    assert table["rows"].to_list() == [40, 400]
    assert table["losses"][0].to_list() == pytest.approx([1 / 10, 1 / 20, 1 / 40])
    assert table["gain_per_row"].to_list() == pytest.approx([(1 / 20 - 1 / 40) / 20, (1 / 200 - 1 / 400) / 200])
    assert table["worth_most"].to_list() == [True, False]
    assert "&lt;b&gt;few has the highest gain" in page.read_text(encoding="utf-8")


def test_fold_interval_matches_students_t_interval():
    loss_decreases = np.array([0.1, 0.3, 0.2, 0.5, 0.4])
    held_out = np.repeat(np.eye(5), 10, axis=1)
    curve = summarize_learning_curve(
        np.array([2, 1, 0])[:, None, None] * loss_decreases[:, None] * held_out, held_out, 40
    )
    expected = stats.ttest_1samp(loss_decreases / 20, 0).confidence_interval()
    assert (curve["gain_per_row_low"], curve["gain_per_row_high"]) == pytest.approx(tuple(expected))


def test_underrepresented_group_ranks_first_and_undersized_group_is_not_ranked():
    features, labels, groups = make_group_specific_features({"a": 3, "few": 60, "many": 1500})
    table = learning_curve(Ridge(), features, labels, groups=groups, by="g")
    assert table["worth_most"].to_list() == [None, True, False]
    assert table["conclusion"][0].startswith("few has the highest gain")
    assert table["conclusion"][0].endswith("Too few rows to rank: a.")


def test_identically_distributed_groups_are_not_marked():
    features, labels, groups = make_group_specific_features({"a": 300, "b": 300})
    table = learning_curve(LinearRegression(), features, labels, groups=groups, by="g")
    assert table["worth_most"].to_list() == [False, False]
    assert "not statistically significant" in table["conclusion"][0]


def test_relative_loss_decrease_is_at_most_one():
    curve = summarize_learning_curve(np.array([100, 10, 1])[:, None, None] * np.ones((3, 5, 30)), np.ones(30), 100)
    assert (curve["estimate"], curve["high"]) == pytest.approx((1, 1))


def test_negative_gain_is_not_marked_worth_most():
    increasing_losses = [np.array([0, 0, rise])[:, None, None] * np.ones((3, 5, 30)) for rise in (0.1, 0.5)]
    curves = [
        summarize_learning_curve(x, np.ones(30), 100) | {"group": ["g"], "measure": "log_loss"}
        for x in increasing_losses
    ]
    assert learning_curve_table(mark_highest_gain(curves))["worth_most"].to_list() == [False, False]


def test_frames_with_text_and_a_rare_class_give_the_same_table():
    rng = np.random.default_rng(0)
    columns = {"job": rng.choice(list("abc"), 150), "sex": rng.choice(["F", "M"], 150)}
    labels = ["rare", "rare", *rng.choice(["no", "yes"], 148)]
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["job"]))
    model, frames = make_pipeline(encoder, LogisticRegression()), (pl.DataFrame(columns), pd.DataFrame(columns))
    polars_table, pandas_table = (learning_curve(model, frame, labels, groups=frame, by="sex") for frame in frames)
    assert polars_table.equals(pandas_table)
    # The log loss of a uniform prediction over two classes is log 2.
    assert [losses[-1] for losses in polars_table["losses"]] == pytest.approx([np.log(2)] * 2, abs=0.15)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": RidgeClassifier()}, "no predict_proba"),
        ({"by": "sx"}, 'Did you mean "sex"'),
        ({"groups": {"sex": ["F"] * 3}}, "3 rows"),
        ({"groups": {"sex": [f"g{i}" for i in range(40)]}}, "the limit is 12"),
        ({"y": [0] * 39 + [1]}, "only one row"),
    ],
)
def test_invalid_input_raises(overrides, message):
    arguments = {
        "model": LogisticRegression(),
        "X": np.eye(40),
        "y": [0, 1] * 20,
        "groups": {"sex": ["F"] * 40},
        "by": "sex",
    }
    with pytest.raises(eh.InputError, match=message):
        learning_curve(**arguments | overrides)
