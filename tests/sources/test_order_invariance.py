"""Thresholds and subgroups do not depend on pooling or on the order of the rows."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._data.thresholds import ScoreDistribution, ThresholdRule
from tests.io.tables import build_table


@pytest.fixture(autouse=True)
def _use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("rule", ["sensitivity=0.9", "specificity=0.8", "top=10%"])
def test_threshold_rule_gives_the_same_intervals_when_streamed(rule):
    rows = build_table(20_000)
    rows.write_parquet("t.parquet")
    options = {"scores": "p", "label": "y", "groups": "g", "threshold": rule}
    in_memory, streamed = (
        eh.audit(read("t.parquet", **options)).groups.filter(pl.col("measure").str.ends_with("_rate"))
        for read in (eh.read_predictions, eh.scan_predictions)
    )
    columns = ["estimate", "low", "high"]
    np.testing.assert_allclose(streamed[columns].to_numpy(), in_memory[columns].to_numpy(), atol=1e-12, rtol=0)


def test_pooling_preserves_the_effective_sample_size_of_a_threshold():
    scores, weights = np.linspace(0.5, 0.5001, 1000), 1.0 * (np.arange(1000) % 8 == 0)
    in_memory = ScoreDistribution.from_scores(scores[None, None], weights)
    pooled = in_memory.compress(in_memory.compress().get_exact_ranges(0.5))
    # With 125 rows, the cuts lie 2 * 0.5 / 5 on either side of the median.
    expected = np.quantile(scores[::8], [0.3, 0.7], method="inverted_cdf")
    assert pooled.fit_threshold(ThresholdRule.parse("specificity=0.5"), 0).neighbour_thresholds == tuple(expected)


@pytest.mark.parametrize("measure", ["accuracy", "selection_rate", "log_loss"])
def test_search_with_ids_is_independent_of_row_order(measure):
    rng = np.random.default_rng(0)
    rows = build_table(3000).with_columns(**{name: rng.choice(["u", "v"], 3000) for name in "abc"})
    # One column repeats another, so subgroups tie.
    rows = rows.with_columns(d=pl.col("a") + "2", p=pl.when(a="u", b="v").then("q").otherwise("p"))
    among = ["g", "q", *"abcd"]
    first, *others = (
        eh.search(
            eh.read_predictions(item, scores="p", label="y", groups=among, id="id"), among=among, measure=measure
        ).table("subgroups")
        for item in (rows, *(rows.sample(fraction=1, shuffle=True, seed=seed) for seed in range(3)))
    )
    for other in others:
        assert other["conditions", "verdict"].equals(first["conditions", "verdict"])
        assert other["low"].to_list() == pytest.approx(first["low"].to_list())
