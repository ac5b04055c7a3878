"""`explain`, against hand calculations and the audit's gaps."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import evenhand as eh
from evenhand.adapters import from_sklearn
from evenhand.estimators import explain

RNG = np.random.default_rng(0)
SEX = RNG.choice(["F", "M"], 700, p=[0.3, 0.7])
FEMALE, GROUPS = SEX == "F", {"sex": SEX}
# The second feature is a proxy for sex, and the first matters more to the model.
X = RNG.normal(size=(700, 4)) - np.outer(FEMALE, [0, 1.5, -0.3, 0])
Y = (X @ [2, 1, 0.5, 0] + RNG.normal(size=700) > 0).astype(int)
LOGISTIC = LogisticRegression().fit(X, Y)
FOREST = RandomForestClassifier(5, min_samples_leaf=5, random_state=0).fit(X, Y)


def get_contributions(result):
    return dict(result.table("features").select("feature", "estimate").iter_rows())


@pytest.mark.parametrize(
    ("measure", "options"),
    [
        ("selection_rate", {"threshold": 0.3}),
        ("selection_rate", {"threshold": "median"}),
        ("favourable_rate", {"favourable": 0, "reference": {"sex": "F"}}),
        *((name, {}) for name in ("false_positive_rate", "accuracy", "brier", "epistemic", "self_consistency")),
    ],
)
def test_contributions_sum_to_the_audited_gap(measure, options):
    columns = {"labels": [None, *Y[1:]], "groups": GROUPS, "weights": np.arange(700) % 4}
    gaps = eh.audit(from_sklearn(FOREST, X, **columns), **options).gaps
    gap = gaps.filter(measure=measure, form="difference", model="ensemble")["estimate"].item()
    contributions = get_contributions(explain(FOREST, X, measure=measure, **columns, **options))
    assert sum(contributions.values()) == pytest.approx(gap, abs=1e-12)
    assert ("(label)" in contributions) == (measure in ("accuracy", "brier"))


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, sparse.csr_matrix])
def test_a_linear_model_gives_each_slope_times_the_difference_in_means(convert):
    slopes = np.array([2, 1, -3, 0.5])
    contributions = explain(LinearRegression().fit(X, X @ slopes), convert(X), groups=GROUPS).features.sort("feature")
    assert contributions["estimate"].to_numpy() == pytest.approx(slopes * (X[FEMALE].mean(0) - X[~FEMALE].mean(0)))
    standard_errors = np.abs(slopes) * np.sqrt(X[FEMALE].var(0) / FEMALE.sum() + X[~FEMALE].var(0) / (~FEMALE).sum())
    assert (contributions["high"] - contributions["estimate"]).to_numpy() == pytest.approx(
        1.96 * standard_errors, rel=0.15
    )


def test_an_interaction_is_shared_equally():
    corners = [[0, 0], [0, 1], [1, 0], [1, 1]]
    conjunction = DecisionTreeRegressor().fit(corners, [0, 0, 0, 1])
    rows = np.repeat([[1, 1], [0, 0]], [40, 70], axis=0)
    contributions = get_contributions(explain(conjunction, rows, groups={"g": rows[:, 0]}))
    assert contributions == pytest.approx({"x0": 0.5, "x1": 0.5}, abs=0.03)


def test_label_contributes_to_a_residual_gap():
    labels = X[:, 0] + 3 * FEMALE
    contributions = get_contributions(
        explain(LinearRegression().fit(X, labels), X, groups=GROUPS, labels=labels, measure="mean_residual")
    )
    assert contributions["(label)"] == pytest.approx(labels[~FEMALE].mean() - labels[FEMALE].mean())


@pytest.mark.parametrize("model", [HistGradientBoostingClassifier(max_iter=15), LinearSVC()])
def test_proxy_feature_ranks_first(model):
    result = explain(model.fit(X, Y), X, groups=GROUPS)
    decisions = model.predict(X)
    assert sum(get_contributions(result).values()) == pytest.approx(
        decisions[FEMALE].mean() - decisions[~FEMALE].mean()
    )
    assert result.features["feature"][0] == result.findings[0].evidence["features"][0] == "x1"
    assert get_contributions(result)["x1"] < 0


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_dtypes_are_preserved_and_unused_feature_contributes_zero(library):
    columns = {"income": X[:, 0], "job": np.where(X[:, 1] > -0.5, "a", "b"), "unused": 1 * FEMALE}
    if library == "pandas":
        frame = pd.DataFrame(columns, index=np.arange(700) // 2).astype({"job": "category", "unused": "Int8"})
    else:
        frame = pl.DataFrame(columns).cast({"job": pl.Categorical, "unused": pl.Int8})

    def assert_same_schema(batch):
        assert (type(batch), list(batch.columns)) == (type(frame), list(columns))
        assert list(batch.dtypes) == list(frame.dtypes)
        return batch

    encoder = make_column_transformer(("passthrough", ["income"]), (OneHotEncoder(), ["job"]))
    model = make_pipeline(FunctionTransformer(assert_same_schema), encoder, LogisticRegression()).fit(frame, Y)
    contributions = explain(model, frame, groups=GROUPS, measure="mean_score").table("features")
    assert contributions["feature"].to_list() == ["job", "income", "unused"]
    assert contributions.select("estimate", "low", "high").row(2) == (0, 0, 0)


def test_epistemic_gap_is_attributed_to_the_feature_whose_slope_varies():
    members = [LinearRegression().fit(X, X @ [1, slope, 1, 1]) for slope in (0, 2)]
    contributions = get_contributions(explain(members, X, groups=GROUPS, measure="epistemic"))
    assert contributions.pop("x1") > 1
    assert list(contributions.values()) == pytest.approx([0, 0, 0], abs=1e-9)


def test_copies_of_a_row_in_one_cluster_do_not_narrow_the_intervals():
    model, copies = LinearRegression().fit(X, X.sum(axis=1)), np.repeat(np.arange(700), 5)
    original = explain(model, X, groups=GROUPS).features
    duplicated = explain(model, X[copies], groups={"sex": SEX[copies]}, clusters=copies).features
    assert (duplicated["high"] - duplicated["low"]).to_list() == pytest.approx(
        (original["high"] - original["low"]).to_list(), rel=0.1
    )


def test_undersized_group_has_no_intervals_or_significant_features():
    groups, labels = {"sex": ["tiny"] * 3 + ["none"] * 2 + list(SEX[5:])}, [1, 1, 1, 0, 0, *Y[5:]]
    result = explain(LOGISTIC, X, groups=groups, labels=labels, measure="true_positive_rate")
    tiny, none = (result.table("features").filter(group=name) for name in ("tiny", "none"))
    assert (tiny["estimate"].null_count(), tiny["low"].null_count(), none["estimate"].null_count()) == (0, 4, 4)
    assert not tiny["sure"].any()
    assert none["reason"].null_count() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"measure": name, "labels": Y}, "not a mean over rows") for name in ("auroc", "f1", "equalized_odds")),
        ({"measure": "precision", "labels": Y}, "depends on the decisions"),
        ({"measure": "accuracy"}, "labels="),
        ({"measure": "epistemic"}, "BootstrapClassifier"),
        ({"measure": "acuracy"}, "accuracy"),
        ({"groups": {"sex": ["F"] * 700}}, "one group"),
        ({"random_state": "a"}, "random_state"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(eh.InputError, match=message):
        explain(LOGISTIC, X, **{"groups": GROUPS} | options)


@pytest.mark.parametrize("options", [{"threshold": 0.3}, {"measure": "mean_score"}])
def test_a_model_without_probabilities_has_no_threshold_or_score(options):
    with pytest.raises(eh.InputError, match="no predict_proba"):
        explain(LinearSVC().fit(X, Y), X, groups=GROUPS, **options)


def test_custom_measure_contributions_sum_to_the_gap():
    cost = eh.Measure("cost", lambda score, decision, label: 5 * label * ~decision)
    costs = 5 * Y * (1 - LOGISTIC.predict(X))
    contributions = get_contributions(explain(LOGISTIC, X, groups=GROUPS, labels=Y, measure=cost))
    assert sum(contributions.values()) == pytest.approx(costs[FEMALE].mean() - costs[~FEMALE].mean())


def test_batch_dependent_model_raises():
    model = make_pipeline(FunctionTransformer(lambda rows: rows - rows.mean(axis=0)), DecisionTreeClassifier())
    with pytest.raises(eh.InputError, match="deterministic"):
        explain(model.fit(X, Y), X, groups=GROUPS)


def test_json_round_trip_and_html_use_decision_names(tmp_path):
    frame, decision_names = pl.DataFrame(X, ["a", "<b>", "c", "d"]), {0: "approved", 1: "declined"}
    options = {"groups": GROUPS, "measure": "favourable_rate", "favourable": 0, "decision_names": decision_names}
    model = LogisticRegression().fit(frame, Y)
    result = explain(model, frame, **options)
    result.write_json(tmp_path / "a.json")
    loaded = eh.read_audit(tmp_path / "a.json")
    assert loaded.features.equals(explain(model, frame, **options).features)
    assert loaded.findings == result.findings
    loaded.write_html(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("proportion approved", "are not causes", "contributions: &lt;b&gt;"))
    assert sum(name.startswith("features/") for name in loaded.metrics()) == 4
    with pytest.raises(eh.InputError, match="no gate"):
        loaded.assert_passes()


def test_format_version_1_loads_and_a_later_version_raises(tmp_path):
    stored = json.loads(gzip.decompress((Path(__file__).parents[1] / "golden/0.3/explanation.json.gz").read_bytes()))
    (tmp_path / "a.json").write_text(json.dumps(stored))
    assert eh.read_audit(tmp_path / "a.json").features["estimate"].sum() == pytest.approx(stored["gaps"][0]["estimate"])
    (tmp_path / "a.json").write_text(json.dumps(stored | {"format_version": 2}))
    with pytest.raises(eh.InputError, match="newer"):
        eh.read_audit(tmp_path / "a.json")
