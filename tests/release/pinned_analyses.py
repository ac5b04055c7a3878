"""The results in tests/golden/questions, which version 0.2 made from the rows of the pinned audits."""

import gzip
import json
from unittest import mock

import polars as pl

import evenhand as eh
from tests.release.pinned_audits import DIRECTORY, ROWS

GOLDEN = DIRECTORY.parent / "questions"
TABLE = pl.read_parquet(ROWS).with_columns(
    week=pl.col("id") % 4 + 1,
    day=pl.date(2025, 1, 1) + pl.duration(days=pl.col("id") % 100),
    age=20 + pl.col("id") * 7 % 50,
    value=10 * pl.col("score_1") + pl.col("w"),
)
# These scores are lower for one group.
TABLE = TABLE.with_columns(
    pl.when(h="v").then(pl.col(f"score_{m}") ** 3).otherwise(f"score_{m}").alias(f"lower_{m}") for m in (1, 2, 3)
)
OPTIONS = {"label": "y", "groups": ["g", "h", "week", "day", "age"]}
MISSED = eh.Measure("missed", lambda score, decision, label: 5.0 * label * ~decision, better="lower")


def read_scores(scores, **options):
    return eh.read_predictions(TABLE, scores=scores, **OPTIONS | options)


def make_multiclass(member):
    scores = TABLE.select("^class_.*$").to_numpy().reshape(-1, 2, 3)[:, member]
    return eh.Predictions(scores, dims=("row", "class"), labels=TABLE["kind"], groups=TABLE.select(OPTIONS["groups"]))


def read_regression(scores):
    return read_scores(scores, scale="value", label="value")


def read_both_models(**options):
    return {"old": read_scores("score_*", **options), "new": read_scores("lower_*", **options)}


def fit_policy_on_stream(**options):
    with mock.patch("evenhand._io.shards.VALUES_PER_SHARD", 6_000):
        return eh.mitigate(eh.scan_predictions(ROWS, scores="score_*", label="y", groups="h"), by="h", **options)


def fit_policy(scores="lower_*", by="h", read_with=None, confidence=None, **options):
    return eh.mitigate(read_scores(scores, **read_with or {}), by=by, confidence=confidence, **options)


PARITY = {"constraint": "demographic_parity"}
CASES = {
    "compare": lambda: eh.compare(read_both_models(), by=["h", "g"]),
    "compare-candidates": lambda: eh.compare(
        {"lower": read_scores("lower_*"), "all": read_scores("score_*"), "one": read_scores("score_2")},
        by="h",
        margin=0.03,
        threshold={"one": 0.4},
    ),
    "compare-checks": lambda: eh.compare(
        read_both_models(cluster="home", weight="w"),
        by="h",
        checks=["four-fifths", "auroc:difference=0.02", "equalized_odds:difference=0.1", eh.Check(MISSED, ratio=0.8)],
        against="reference",
        reference={"h": "u"},
    ),
    "compare-median": lambda: eh.compare(read_both_models(id="id"), by="h", threshold="median"),
    "compare-classes": lambda: eh.compare({"a": make_multiclass(0), "b": make_multiclass(1)}, by="h"),
    "compare-regression": lambda: eh.compare(
        {"old": read_regression("score_*"), "new": read_regression("lower_*")}, by="h"
    ),
    "monitor": lambda: eh.monitor(read_scores("lower_*"), over="week", by=["h", "g"], horizon=6),
    "monitor-dates": lambda: eh.monitor(
        read_scores("lower_*", id="id", weight="w"),
        over="day",
        every="month",
        by="h",
        checks=["four-fifths"],
        horizon=3,
    ),
    "monitor-classes": lambda: eh.monitor(make_multiclass(0), over="week", by="h", tolerance=0.2),
    "monitor-regression": lambda: eh.monitor(read_regression("lower_*"), over="week", by="h"),
    "search": lambda: eh.search(read_scores("lower_*"), among=["g", "h", "age"], measure="false_negative_rate"),
    "search-benefit": lambda: eh.search(read_scores("score_*", id="id"), among=["g", "h"], measure="benefit"),
    "search-own": lambda: eh.search(
        read_scores("lower_*", cluster="home"), among=["h", "week"], measure=MISSED, depth=1
    ),
    "search-regression": lambda: eh.search(read_regression("lower_*"), among=["h", "age"], measure="mean_prediction"),
    "repair": lambda: fit_policy(constraint="equalized_odds", tolerance=0.05),
    "repair-promise": lambda: fit_policy(ratio=0.8, confidence=0.9, **PARITY),
    "repair-floor": lambda: fit_policy(tolerance="members", at_least={"true_positive_rate": 0.6}, select=0.5, **PARITY),
    "repair-clusters": lambda: fit_policy(read_with={"cluster": "home"}, tolerance=0.2, confidence=0.9, **PARITY),
    "repair-blind": lambda: fit_policy("score_*", tolerance=0.3, blind=True, **PARITY),
    "repair-streamed": lambda: fit_policy_on_stream(constraint="equal_opportunity", tolerance=0.02, confidence=None),
    "repair-sets": lambda: fit_policy(constraint="equal_coverage"),
    "repair-intervals": lambda: eh.mitigate(
        read_regression("lower_*"), by="h", constraint="equal_coverage", coverage=0.8
    ),
}


def read_golden(name):
    return json.loads(gzip.decompress((GOLDEN / f"{name}.json.gz").read_bytes()))
