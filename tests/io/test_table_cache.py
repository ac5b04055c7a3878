"""A stream parses each shard of a text file once, within a memory limit."""

import pickle
from unittest import mock

import pytest

import evenhand as eh
from evenhand._io import shards, table_cache


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BYTES_PER_SHARD", 4_000)
    (path := tmp_path / "t.csv").write_text("p\n" + "0.25\n" * 2_000)
    return path


@pytest.mark.parametrize(("max_bytes", "expected_parse_count"), [(10**6, 0), (7_000, 2), (0, 3)])
def test_second_pass_parses_only_the_shards_that_did_not_fit(path, monkeypatch, max_bytes, expected_parse_count):
    monkeypatch.setattr(table_cache, "_MAX_BYTES", max_bytes)
    scan = eh.scan_predictions(path, scores="p")
    assert [len(partition) for partition in scan] == [801, 801, 398]
    with mock.patch.object(shards, "parse_data_rows", wraps=shards.parse_data_rows) as parse_data_rows:
        assert sum(partition.scores.sum() for partition in scan) == 500
    assert parse_data_rows.call_count == expected_parse_count


def test_workers_are_sent_no_cached_rows(path):
    scan = eh.scan_predictions(path, scores="p")
    size_before = len(pickle.dumps(scan._partitions))
    assert len(list(scan)) == 3
    assert len(pickle.dumps(scan._partitions)) == size_before


def test_changed_file_is_parsed_again(path):
    scan = eh.scan_predictions(path, scores="p")
    assert len(list(scan)) == 3
    path.write_text("p\n0.5\n")
    with pytest.raises(eh.InputError, match="changed"):
        list(scan)
