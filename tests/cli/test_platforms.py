"""Signals, Windows consoles and pipes, and output that other tools consume."""

import errno
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from markdown_it import MarkdownIt

import evenhand as eh
from evenhand._cli import main as command_line
from evenhand._cli.streams import PipeTolerantStream
from tests.helpers import generate_predictions, make_decisions_from_counts
from tests.io.tables import INPUT_ARGUMENTS, build_table


@pytest.fixture(autouse=True)
def _write_input(run):
    build_table().write_csv("t.csv")


def run_and_signal(setup, arguments, signal_number):
    """Run the command after `setup`, signal it once it prints a line, and return its exit code and stderr."""
    script = f"{setup}\nfrom evenhand._cli.main import main\nmain({arguments.split()})"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    signal_setup = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with subprocess.Popen([sys.executable, "-c", signal_setup + script], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "busy\n"
            process.send_signal(signal_number)
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    return process.returncode, errors


# A market split problem, which keeps the real solver busy for hours.
SLOW_SOLVER_SETUP = """
import threading, numpy as np, scipy.optimize
rows, linprog = np.random.default_rng(0).integers(100, size=(8, 70)), scipy.optimize.linprog
def endless(**_):
    threading.Timer(0.5, print, ["busy"]).start()
    return linprog(np.zeros(70), A_eq=rows, b_eq=rows.sum(1) // 2, bounds=(0, 1), integrality=1)
scipy.optimize.linprog = endless
"""
PAUSED_WRITE_SETUP = """
import pathlib, sys, time
replace = pathlib.Path.replace
def paused(*paths):
    print("busy")
    {wait}
    return replace(*paths)
pathlib.Path.replace = paused
signal.signal(signal.SIGHUP, signal.{hangup})
"""


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_interrupts_the_solver(signal_number):
    arguments = f"mitigate {INPUT_ARGUMENTS} --constraint demographic_parity --tolerance 0.05 --out p.json"
    code, errors = run_and_signal(SLOW_SOLVER_SETUP, arguments, signal_number)
    assert (code, errors.strip(), os.listdir()) == (128 + signal_number, "", ["t.csv"])  # noqa: PTH208


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hangup", "wait", "code", "remaining_files"),
    [("SIG_DFL", "time.sleep(100)", 129, ["t.csv"]), ("SIG_IGN", "sys.stdin.read()", 0, ["a.json", "t.csv"])],
)
def test_sighup_removes_the_temporary_file_unless_it_is_ignored(hangup, wait, code, remaining_files):
    exit_code, _ = run_and_signal(
        PAUSED_WRITE_SETUP.format(hangup=hangup, wait=wait), f"audit {INPUT_ARGUMENTS} --json a.json", signal.SIGHUP
    )
    assert (exit_code, sorted(path.name for path in Path().iterdir())) == (code, remaining_files)


def test_symbols_have_ascii_fallbacks_in_windows_1252(monkeypatch):
    rows = build_table(3000).with_columns(g=pl.col("g").replace({"g0": "男", "g1": "女"}))
    rows.with_columns(p=pl.col("q") - 1.3 - (pl.col("g") == "男"), y="q").write_csv("t.csv")
    checks = "--check mean_residual:difference=0.5 --check mean_prediction:difference=5"
    outputs = {}
    for encoding in ("utf-8", "cp1252"):
        monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
        with pytest.raises(SystemExit):
            command_line.main(f"audit {INPUT_ARGUMENTS} --scale value {checks}".split())
        outputs[encoding] = stream.buffer.getvalue().decode(encoding)
    for unicode_text, ascii_text in [
        ("−1.3", "-1.3"),
        ("▲ exceeds", "! exceeds"),
        ("✓ within", "+ within"),
        ("男", r"\u7537"),
    ]:
        assert outputs["cp1252"].count(ascii_text) == outputs["utf-8"].count(unicode_text) > 0, unicode_text
    assert outputs["cp1252"].count("?") == outputs["utf-8"].count("?")


def test_only_file_arguments_are_expanded_as_globs(run, monkeypatch):
    recorded_options, app = {}, command_line.build_application()

    def record_options(*arguments, **options):
        recorded_options.update(options)
        app(*arguments, **options)

    monkeypatch.setattr(command_line, "build_application", lambda _: record_options)
    for name in ("part-1.csv", "part-2.csv"):
        build_table().write_csv(name)
    assert run("audit part-*.csv --id id --scores p* --by g --json a.json").code == 0
    assert (eh.read_audit("a.json").meta["members"], recorded_options["windows_expand_args"]) == (2, False)


@pytest.mark.parametrize("error_number", [errno.EINVAL, errno.ENOSPC])
def test_windows_closed_pipe_is_ignored_but_a_full_disk_raises(error_number):
    class FailingFile(io.FileIO):
        def write(self, _):
            raise OSError(error_number, os.strerror(error_number))

    with FailingFile("out", "w") as stream:
        if error_number == errno.EINVAL:
            assert PipeTolerantStream(stream).write("text") == 4
        else:
            with pytest.raises(OSError, match="No space"):
                PipeTolerantStream(stream).write("text")


@pytest.mark.filterwarnings("ignore:codecs.open:DeprecationWarning:mlflow")
def test_metrics_round_trip_through_the_mlflow_file_store(monkeypatch):
    from mlflow.entities import Metric
    from mlflow.store.tracking.file_store import FileStore

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    metrics = eh.audit(generate_predictions()).metrics()
    assert {"groups/ensemble/g/A/diversity", "groups/ensemble/g/A/diversity/0"} <= metrics.keys()
    store = FileStore(str(Path("mlruns").absolute()))
    run_id = store.create_run("0", "", 0, [], "audit").info.run_id
    store.log_batch(run_id, [Metric(key.replace("/", " "), value, 0, 0) for key, value in metrics.items()], [], [])
    assert {key.replace(" ", "/"): value for key, value in store.get_run(run_id).data.metrics.items()} == metrics


def test_email_address_is_not_linked_in_markdown():
    eh.audit(make_decisions_from_counts(**{"hr@example.com": (10, 100), "B": (90, 100)})).write_markdown("a.md")
    rendered = MarkdownIt().render(Path("a.md").read_text(encoding="utf-8"))
    assert ("hr@example.com" in rendered, "hr@example.com" in rendered.replace("\u2060", "")) == (False, True)
