"""Closed pipes, full disks, file permissions and signals."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import evenhand as eh
from tests.helpers import generate_predictions, make_feature_table

COMMAND = [sys.executable, "-m", "evenhand"]


@pytest.fixture(autouse=True)
def _write_inputs(run):
    generate_predictions(3000, ids=np.arange(3000)).write_parquet("p.parquet")
    eh.mitigate(generate_predictions(), by="g", constraint="demographic_parity", tolerance=0.3).write_json(
        "policy.json"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("check", "code"), [("accuracy:difference=0.5", 0), ("selection_rate:difference=0", 1)])
def test_closed_stdout_keeps_the_output_file_and_exit_code(check, code):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = f"audit p.parquet --json a.json --check {check} --fail-on exceeds".split()
    process = subprocess.run([*COMMAND, *arguments], stdout=writer, stderr=subprocess.PIPE, check=False)
    assert (process.returncode, process.stderr, eh.read_audit("a.json").meta["rows"]) == (code, b"", 3000)


def test_unwritable_output_fails_before_the_input_is_read(run):
    outcome = run("audit missing.csv --json /proc/a.json")
    assert (outcome.code, "cannot write /proc/a.json" in outcome.err) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "audit p.parquet --excel out",
        "apply p.parquet --policy policy.json --out out.csv",
        "train t.csv --label y --positive yes --epochs 1 --members 1 --out model",
    ],
)
def test_full_disk_is_an_error_and_leaves_no_temporary_file(arguments):
    make_feature_table().write_csv("t.csv")
    original_files = set(filter(Path.is_file, Path().rglob("*")))

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    process = subprocess.run(
        [*COMMAND, *arguments.split()],
        preexec_fn=limit_file_size,
        capture_output=True,
        text=True,
        env=environment,
        check=False,
    )
    assert (process.returncode, "cannot write" in process.stderr) == (2, True), process.stderr
    # The lock file of a model's directory is permanent.
    assert set(filter(Path.is_file, Path().rglob("*"))) - {Path("model/.lock")} == original_files


def test_replaced_output_keeps_its_permissions(run):
    for arguments in ("audit p.parquet --json", "apply p.parquet --policy policy.json --out"):
        Path("out.csv").write_bytes(b"")
        Path("out.csv").chmod(0o600)
        assert (run(arguments, "out.csv").code, Path("out.csv").stat().st_mode & 0o777) == (0, 0o600)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_during_worker_startup_leaves_no_process(signal_number):
    process = psutil.Popen(
        [*COMMAND, "audit", "p.parquet", "--jobs", "2"], stderr=subprocess.PIPE, start_new_session=True
    )
    while len(children := process.children()) < 3:
        assert process.poll() is None
    # Ctrl-C goes to the whole group, and SIGTERM to the command alone.
    (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal_number
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=2)[1])
