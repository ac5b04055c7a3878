"""Threshold rules, strata and the impact table."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from fairlearn.metrics import MetricFrame, selection_rate, true_positive_rate
from scipy.stats import fisher_exact

import evenhand as eh
from evenhand._stats.fisher import compute_fisher_p_value
from tests.helpers import (
    find_rows,
    generate_arrays,
    generate_predictions,
    get_estimate,
    get_finding,
    get_row,
    make_decisions_from_counts,
)

FILES = Path(__file__).parents[1] / "io/files"


def test_impact_table_matches_hand_calculation():
    table = eh.audit(make_decisions_from_counts(A=(300, 600), B=(152, 380), C=(12, 20)), exclude_under=0.02).impact
    assert table["impact_ratio"].to_list() == pytest.approx([0.8333, 0.6667, 1], abs=1e-4)
    assert table["shortfall"].to_list() == [60, 76, 0]
    assert table["p_value"][1] == pytest.approx(fisher_exact([[152, 228], [12, 8]]).pvalue)
    result = eh.audit(make_decisions_from_counts(A=(300, 600), B=(152, 380), C=(12, 19)), exclude_under=0.02)
    assert result.impact["impact_ratio"].to_list() == [1, 0.8, None]
    assert result.impact.select("rows", "selected", "rate", "excluded").row(2) == (19, 12, 12 / 19, True)
    assert ["C"] not in result.gaps["group"].to_list() + result.gaps["reference"].to_list()


@pytest.mark.parametrize("table", [(0, 5, 5, 5), (3, 10, 3, 10), (1, 900, 40, 1000), (50_100, 10**5, 500_000, 10**6)])
def test_fisher_p_value_matches_scipy(table):
    a, n, b, m = table
    assert compute_fisher_p_value(*table) == pytest.approx(fisher_exact([[a, n - a], [b, m - b]]).pvalue, rel=1e-6)


def test_weighted_rows_have_no_p_value():
    actual = eh.audit(generate_predictions(weights=np.arange(400.0))).impact
    assert actual["p_value"].is_null().all()
    assert actual["reason"].is_not_null().all()


def test_excluded_unknown_rows_are_counted_but_not_compared(run):
    run("audit", FILES / "unknown-group.csv", "--scores hired --by g --unknown exclude --json a.json")
    result = eh.read_audit("a.json")
    assert result.impact.select("rate", "excluded").rows()[:2] == [(0.5, False)] * 2
    assert result.impact.select("rows", "excluded").row(2) == (200, True)
    assert get_finding(result, "decision_gap").verdict != "exceeds"
    assert get_finding(result, "excluded_groups").evidence["rows"] == 200


@pytest.mark.parametrize(
    ("rule", "threshold", "ties"),
    [
        ("median", 5, 3),
        ("top=20%", 8, 0),
        ("top=4", 5, 0),
        ("top=5", 5, 3),
        ("sensitivity=0.75", 3, 0),
        ("specificity=0.8", 5, 0),
    ],
)
def test_threshold_rules_match_hand_calculation(rule, threshold, ties):
    scores, labels = [1, 2, 3, 5, 5, 5, 7, 8, 9, 10], [0, 1, 0, 0, 1, 0, 0, 1, 1, None]
    result = eh.audit(eh.Predictions(scores, scale="score", labels=labels, groups={"g": [0, 1] * 5}), threshold=rule)
    assert result.meta["threshold"] == threshold
    assert [f.evidence["rows"] for f in result.findings if f.code == "ties_at_the_cut"] == [ties][: ties > 0]


@pytest.mark.parametrize("rule", ["middle", "top=0", "top=100%", "top=400", "sensitivity=90", "top=1,5%"])
def test_invalid_threshold_rule_is_rejected(rule):
    with pytest.raises(eh.InputError, match="threshold"):
        eh.audit(generate_predictions(), threshold=rule)


def test_cutoff_row_equals_the_audit_at_its_threshold():
    inputs = generate_predictions(2000, weights=np.random.default_rng(0).random(2000))
    actual = get_row(
        eh.audit(inputs, reference={"g": "B"}).cutoffs, "false_positive_rate", "A", share=0.3, form="difference"
    )
    at_threshold = eh.audit(inputs, threshold="top=30%", reference={"g": "B"})
    assert actual["threshold"] == at_threshold.meta["threshold"]
    assert actual["estimate"] == pytest.approx(
        get_row(at_threshold.gaps, "false_positive_rate", "A", form="difference")["estimate"]
    )
    assert get_estimate(at_threshold, "selection_rate", []) == pytest.approx(0.3, abs=1e-3)


def test_strata_match_fairlearn_control_features():
    scores, labels, group = generate_arrays(3000)
    stratum = np.random.default_rng(1).choice(["x", "y", "z"], 3000, p=[0.6, 0.3, 0.1])
    result = eh.audit(
        eh.Predictions(scores, labels=labels, groups={"g": group, "s": stratum}), within="s", reference={"g": "B"}
    )
    metrics = {"selection_rate": selection_rate, "true_positive_rate": true_positive_rate}
    expected = MetricFrame(
        metrics=metrics,
        y_true=labels,
        y_pred=scores.mean(axis=0) > 0.5,
        sensitive_features=group,
        control_features=stratum,
    ).by_group
    for measure, in_denominator in (("selection_rate", labels >= 0), ("true_positive_rate", labels == 1)):
        standardised, *parts = find_rows(result.adjusted, measure, form="difference")
        parts.sort(key=lambda part: part["stratum"])
        rates = expected[measure].unstack().to_numpy()
        assert np.array([[part["value"], part["reference_value"]] for part in parts]) == pytest.approx(rates)
        proportions = [(stratum[in_denominator] == name).mean() for name in "xyz"]
        assert standardised["estimate"] == pytest.approx(proportions @ (rates[:, 0] - rates[:, 1]))
        assert standardised["explained_share"] == pytest.approx(1 - standardised["estimate"] / standardised["raw"])


def test_simpsons_paradox_fails_raw_and_passes_within_strata():
    rng = np.random.default_rng(0)
    group = rng.choice(["F", "M"], 30_000)
    easy = rng.random(30_000) < np.where(group == "M", 0.8, 0.2)
    inputs = eh.Predictions((rng.random(30_000) < np.where(easy, 0.7, 0.2)) * 1, groups={"g": group, "job": easy})
    for checks in ([], ["four-fifths"]):
        assert not eh.audit(inputs, by="g", checks=checks).passes(fail_on="exceeds")
        assert eh.audit(inputs, by="g", within="job", checks=checks).passes(fail_on="inconclusive")


def test_strata_that_lack_a_group_are_dropped_and_counted():
    stratum = np.repeat(["both", "only A", "both"], [100, 50, 100])
    groups = {"g": np.repeat(["A", "B"], [150, 100]), "s": stratum}
    actual = get_row(
        eh.audit(eh.Predictions(np.arange(250) % 2, groups=groups), within="s").adjusted,
        "selection_rate",
        "B",
        stratum=None,
        form="ratio",
    )
    assert (actual["estimate"], actual["dropped_share"]) == (1, pytest.approx(0.2))
    disjoint = eh.audit(eh.Predictions(np.arange(250) % 2, groups=groups | {"s": groups["g"]}), within="s")
    assert set(disjoint.tests.select("verdict", "reason_code").rows()) == {("not_assessable", "no_common_stratum")}
    assert not disjoint.passes(fail_on="exceeds")


@pytest.mark.parametrize("rule", ["median", "top=77", "sensitivity=0.9"])
@pytest.mark.parametrize("extra", ["", 'weight = "w"\ncluster = "home"'])
@pytest.mark.slow
def test_streamed_audit_from_a_config_file_equals_that_in_memory(run, monkeypatch, rule, extra):
    scores, labels, group = generate_arrays(1500, members=2)
    columns = {"s1": scores[0], "s2": scores[1], "y": labels, "g": group, "w": 1 + np.arange(1500) % 3}
    pl.DataFrame(columns | {"home": np.arange(1500) // 2, "band": np.arange(1500) % 4}).write_parquet("t.parquet")
    Path("review.toml").write_text(
        f'files = ["t.parquet"]\nscores = "s?"\nlabel = "y"\nby = "g"\nwithin = "band"\nthreshold = "{rule}"\n'
        f'check = ["four-fifths", "equalized_odds:difference=0.1"]\nfavourable = 0\nexclude-under = 0.02\n{extra}'
    )
    monkeypatch.setattr("evenhand._io.shards.VALUES_PER_SHARD", 2000)
    for name in ("stream", "no-stream"):
        assert run(f"audit --config review.toml --{name} --json {name}.json").code == 0
    streamed, in_memory = eh.read_audit("stream.json"), eh.read_audit("no-stream.json")
    assert streamed.meta["threshold"] == in_memory.meta["threshold"]
    assert [(f.code, f.verdict) for f in streamed.findings] == [(f.code, f.verdict) for f in in_memory.findings]
    for table in ("adjusted", "impact", "cutoffs"):
        actual, expected = (
            getattr(a, table).filter(~pl.col("measure").is_in(["auroc", "average_precision"]))
            for a in (streamed, in_memory)
        )
        assert actual["low"].to_numpy() == pytest.approx(expected["low"].to_numpy(), nan_ok=True, abs=0.02)
        assert actual["reason"].equals(expected["reason"])


@pytest.mark.parametrize(("sensitivity", "verdict"), [(0.96, "not_assessable"), (0.95, "exceeds")])
def test_threshold_fitted_on_too_few_positives_is_not_assessable(sensitivity, verdict):
    """Of 100 positives, 4 or 5 are missed. Only the first group has negatives above the threshold."""
    scores = np.concatenate([np.linspace(0.5, 1, 100), np.full(200, 0.9), np.full(200, 0.1)])
    inputs = eh.Predictions(scores, labels=np.arange(500) < 100, groups={"g": np.arange(500) < 300})
    result = eh.audit(inputs, threshold=f"sensitivity={sensitivity}", checks="false_positive_rate:difference=0.05")
    assert [check.verdict for check in result.findings if check.code == "check"] == [verdict]
