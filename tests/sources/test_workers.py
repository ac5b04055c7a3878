"""A real Dask scheduler and two worker processes, on loopback."""

import socket
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster

import evenhand as eh
from evenhand._io import shards
from evenhand.train import train
from tests.helpers import RANKING_MEASURES, assert_audits_equal, generate_predictions, make_feature_table

pytestmark = pytest.mark.slow


class WorkerKillingExecutor(Executor):
    """Kills the first worker that runs the third job."""

    def __init__(self, client, marker_path):
        self.inner, self.marker_path, self.submitted_count = client.get_executor(pure=False), str(marker_path), 0

    def submit(self, function, job):
        def kill_worker_once(function, job, marker_path):
            import os

            if not os.path.exists(marker_path):  # noqa: PTH110
                os.mkdir(marker_path)  # noqa: PTH102
                os.kill(os.getpid(), 9)
            return function(job)

        self.submitted_count += 1
        return (
            self.inner.submit(kill_worker_once, function, job, self.marker_path)
            if self.submitted_count == 3
            else self.inner.submit(function, job)
        )


def test_audit_survives_a_killed_worker(client, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "VALUES_PER_SHARD", 2000)
    model_output = generate_predictions(2000, clusters=np.arange(2000) % 300)
    model_output.write_parquet(tmp_path / "p.parquet")
    result = eh.audit(
        eh.scan_predictions(tmp_path / "p.parquet"), executor=WorkerKillingExecutor(client, tmp_path / "died")
    )
    assert (tmp_path / "died").exists()
    assert_audits_equal(result, eh.audit(model_output), skipped_measures=RANKING_MEASURES)


def test_training_survives_a_killed_worker(client, tmp_path):
    options = {"label": "y", "positive": "yes", "members": 5, "epochs": 3, "dropout": 0.1}
    result = train(
        make_feature_table(), out=tmp_path / "a", executor=WorkerKillingExecutor(client, tmp_path / "died"), **options
    )
    assert (tmp_path / "died").exists()
    assert result.test.scores == pytest.approx(
        train(make_feature_table(), out=tmp_path / "b", **options).test.scores, abs=1e-6
    )


def test_jobs_and_scheduler_give_the_local_result(client, run):
    generate_predictions().write_parquet("p.parquet")
    for name, flags in {
        "local": "--stream",
        "jobs": "--jobs 2",
        "dask": f"--scheduler {client.scheduler.address}",
    }.items():
        assert run("audit p.parquet --json", name, flags).code == 0
        assert_audits_equal(eh.read_audit(Path(name)), eh.read_audit("local"), tolerance=0)


def test_unreachable_scheduler_is_an_error(run, monkeypatch):
    monkeypatch.setattr("evenhand._cli.workers._CONNECT_TIMEOUT_SECONDS", 0.5)
    generate_predictions().write_parquet("p.parquet")
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        outcome = run(f"audit p.parquet --scheduler tcp://127.0.0.1:{reserved_socket.getsockname()[1]}")
    assert (outcome.code, "no Dask scheduler responds" in outcome.err) == (2, True)


def test_worker_version_mismatch_is_an_error(client, run, monkeypatch):
    monkeypatch.setattr("evenhand._utils.parallel.VERSION", "9.9")
    generate_predictions().write_parquet("p.parquet")
    outcome = run(f"audit p.parquet --scheduler {client.scheduler.address}")
    assert (outcome.code, f"has evenhand {eh.__version__}, and this is 9.9" in outcome.err) == (2, True)


def test_scheduler_without_workers_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr("evenhand._utils.parallel._NO_WORKERS_TIMEOUT_SECONDS", 2)
    generate_predictions().write_parquet(tmp_path / "p.parquet")
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster, set_as_default=False) as client,
        pytest.raises(eh.InputError, match="has had no workers"),
    ):
        eh.audit(eh.scan_predictions(tmp_path / "p.parquet"), executor=client.get_executor(pure=False))
