"""A stream gives the same result whether its partitions are merged one at a time or in batches."""

import numpy as np
import polars as pl

import evenhand as eh
from evenhand._io import shards
from evenhand._sources import source
from tests.helpers import assert_audits_equal, generate_arrays


def test_batched_partitions_give_the_same_audit_and_input_hash(tmp_path, monkeypatch):
    scores, labels, group = generate_arrays(700, members=2, groups="ABC")
    path = tmp_path / "rows.parquet"
    # The rows are sorted by group, so that the batches have different groups.
    pl.DataFrame({"a": scores[0], "b": scores[1], "y": labels, "g": np.sort(group)}).write_parquet(path)
    monkeypatch.setattr(shards, "VALUES_PER_SHARD", 400)
    scan = eh.scan_predictions(path, scores=["a", "b"], label="y", groups="g")
    expected = eh.audit(scan)
    monkeypatch.setattr(source, "_MIN_BATCH_COUNT", 2)
    actual = eh.audit(scan)
    assert_audits_equal(actual, expected)
    assert actual.meta["input_hash"] == expected.meta["input_hash"]
