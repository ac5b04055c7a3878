"""The audits in tests/golden/audits, which version 0.1 produced from the rows and the policy beside them."""

import gzip
import json
from pathlib import Path
from unittest import mock

import polars as pl
import pytest

import evenhand as eh
from evenhand._measures.classification import ACCURACY
from evenhand._measures.tasks import MEASURES

DIRECTORY = Path(__file__).parents[1] / "golden/audits"
ROWS = DIRECTORY / "rows.parquet"
OPTIONS = {"scores": "score_*", "label": "y", "groups": ["g", "h"], "id": "id"}


def read_binary(**options):
    return eh.read_predictions(ROWS, **OPTIONS | options)


def audit_multiclass():
    table = pl.read_parquet(ROWS)
    scores = table.select("^class_.*$").to_numpy().reshape(-1, 2, 3)
    predictions = eh.Predictions(
        scores, dims=("row", "member", "class"), labels=table["kind"], groups=table.select("h")
    )
    return eh.audit(predictions)


def audit_stream():
    with mock.patch("evenhand._io.shards.VALUES_PER_SHARD", 6_000):
        return eh.audit(eh.scan_predictions(ROWS, **OPTIONS), by="h", reference={"h": "v"})


def audit_policy():
    policy = eh.read_policy(DIRECTORY / "policy.json")
    return eh.audit(read_binary(label="y_later"), by="h", policy=policy, validation=read_binary(), tolerance=0.1)


CASES = {
    "multi-class": audit_multiclass,
    "clustered": lambda: eh.audit(read_binary(cluster="home"), by="g", tolerance=0.2),
    "weighted": lambda: eh.audit(read_binary(weight="w"), by="h", ratio_tolerance=(0.9, 1.3)),
    "streamed": audit_stream,
    "runs": lambda: eh.audit(read_binary(runs=2), by="h", benefit_tolerance=0.001),
    "posterior-draws": lambda: eh.audit(read_binary(member_kind="posterior_draw"), by="h", confidence=0.9),
    "policy": audit_policy,
    "unlabelled": lambda: eh.audit(read_binary(label=None, scores="score_1"), by=[("g", "h")]),
}


def read_golden(name):
    return json.loads(gzip.decompress((DIRECTORY / f"{name}.json.gz").read_bytes()))


def is_corrected_interval(table, row, meta):
    """Whether the changelog lists this row's interval as having been wrong in version 0.1."""
    measure = MEASURES.get(row.get("measure"))
    if measure is None:
        return False
    rate_of_dependent_rows = (meta["weighted"] or meta["clustered"]) and measure.statistics == ACCURACY.statistics
    return rate_of_dependent_rows or measure.name == "auroc" or (table, measure.name) == ("benefits", "average_odds")


def assert_contains(expected, actual, path=""):
    """Assert that `actual` has every value of `expected`. It may have more keys."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_contains(value, actual[name], f"{path}.{name}")
    elif isinstance(expected, list):
        assert len(expected) == len(actual), path
        for expected_item, actual_item in zip(expected, actual, strict=True):
            assert_contains(expected_item, actual_item, path)
    else:
        assert actual == (pytest.approx(expected, rel=1e-7, abs=1e-9) if isinstance(expected, float) else expected), (
            path
        )
