"""Every analysis gives the same result for every kind of model, in memory, streamed and on Dask."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._io import shards
from evenhand._schema.lazy_table import build_lazy_tables
from tests.helpers import RANKING_MEASURES, TASK_TYPES, generate_arrays, make_task_predictions

ANALYSES = {
    "audit": lambda old, new, **options: eh.audit(new, by="g", **options),
    "compare": lambda old, new, **options: eh.compare({"old": old, "new": new}, by="g", within="h", **options),
    "monitor": lambda old, new, **options: eh.monitor(new, over="week", by="g", within="h", **options),
    "search": lambda old, new, **options: eh.search(new, among=["g", "h"], measure="epistemic", **options),
}


@pytest.fixture(autouse=True)
def _use_small_partitions(monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "VALUES_PER_SHARD", 5000)
    monkeypatch.chdir(tmp_path)


def write_models(kind):
    """The two models have different numbers of members, so their files are partitioned at different rows."""
    for seed in (0, 1):
        make_task_predictions(kind, 2000, 2 + seed, seed).write_parquet(f"{seed}.parquet")
    return ["0.parquet", "1.parquet"]


def assert_documents_equal(left, right, location=""):
    if isinstance(left, dict):
        if not {left.get("measure"), left.get("curve")} & set(RANKING_MEASURES):
            assert left.keys() == right.keys(), location
            for name in left.keys() - {"date", "input_hash", "streamed", "input_options"}:
                assert_documents_equal(left[name], right[name], f"{location}.{name}")
    elif isinstance(left, list):
        for left_item, right_item in zip(left, right, strict=True):
            assert_documents_equal(left_item, right_item, location)
    else:
        assert left == (pytest.approx(right, rel=1e-7, abs=1e-9) if isinstance(left, float) else right), location


def run_in_memory_and_streamed(analysis, kind, **options):
    paths = write_models(kind)
    in_memory = ANALYSES[analysis](*map(eh.read_predictions, paths))
    streamed = ANALYSES[analysis](*map(eh.scan_predictions, paths), **options)
    assert (in_memory.meta["streamed"], streamed.meta["streamed"]) == (False, True)
    return build_lazy_tables(in_memory._document), build_lazy_tables(streamed._document)


@pytest.mark.parametrize("kind", TASK_TYPES)
@pytest.mark.parametrize("analysis", ANALYSES)
def test_streamed_result_equals_in_memory(analysis, kind):
    assert_documents_equal(*run_in_memory_and_streamed(analysis, kind))


@pytest.mark.slow
@pytest.mark.parametrize("kind", TASK_TYPES)
@pytest.mark.parametrize("analysis", ANALYSES)
def test_dask_result_equals_in_memory(analysis, kind, client):
    assert_documents_equal(*run_in_memory_and_streamed(analysis, kind, executor=client.get_executor(pure=False)))


def write_multilabel_table(count):
    columns = {"g": generate_arrays(3000)[2], "week": np.arange(3000) % 3}
    for label in range(count):
        scores, truth, _ = generate_arrays(3000, 2, seed=label)
        columns |= {f"L{label}": truth, f"old_L{label}": scores[0], f"new_L{label}": scores[1] ** 2}
    pl.DataFrame(columns).write_csv("t.csv")
    return [f"L{label}" for label in range(count)]


def test_read_count_is_independent_of_label_count(monkeypatch):
    monkeypatch.setattr(shards, "BYTES_PER_SHARD", 100_000)
    labels, original_read, reads = write_multilabel_table(6), shards.Shard.read, []
    monkeypatch.setattr(
        shards.Shard, "read", lambda shard, selection: reads.append(shard) or original_read(shard, selection)
    )
    counts = []
    for selected_labels in (labels[:1], labels):
        eh.audit(
            eh.scan_predictions("t.csv", scores="*_{label}", label=selected_labels, groups="g"), threshold="median"
        )
        counts.append(len(reads) - sum(counts))
    assert counts[1] <= counts[0] < 50


@pytest.mark.parametrize("models", ["--model old=old_{label} --model new=new_{label}", "--model *_{label}"])
def test_multilabel_comparison_equals_single_label_comparison(models, run):
    write_multilabel_table(2)
    thresholds = "--threshold L0=0.4 --threshold new:L1=0.3"
    outcome = run("compare t.csv --label L0 --label L1 --by g --stream --json both.json", models, thresholds)
    assert outcome.code == 0, outcome.err
    comparison = eh.read_audit("both.json")
    assert comparison.meta["thresholds"] == {"old": {"L0": 0.4, "L1": 0.5}, "new": {"L0": 0.4, "L1": 0.3}}
    names = comparison.meta["models"]
    single_label_models = {
        name: eh.read_predictions("t.csv", scores=f"{name}_L1", label="L1", groups="g") for name in names
    }
    expected = eh.compare(single_label_models, threshold={"new": 0.3}).differences
    assert comparison.differences.filter(output="L1").drop("output").equals(expected)
    assert comparison.differences.filter(pl.col("output").is_null())["measure"].to_list() == ["underdiagnosis"]


def test_files_in_different_row_orders_are_read_into_memory():
    scores, labels, group = generate_arrays(3000)
    for name, order in {"a": np.arange(3000), "b": np.arange(3000)[::-1]}.items():
        model_output = eh.Predictions(scores[:, order], labels=labels[order], groups={"g": group[order]}, ids=order)
        model_output.write_parquet(f"{name}.parquet")
    with pytest.warns(eh.EvenhandWarning, match="loaded into memory"):
        result = eh.compare({name: eh.scan_predictions(f"{name}.parquet") for name in "ab"})
    assert result.differences["estimate"].abs().max() == 0
