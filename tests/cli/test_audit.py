"""The audit command: its gate, errors, config files and escaping."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import evenhand as eh

FLAGS = "t.csv --scores p --by g"


def write_table(first_rate, second_rate, group_size=2000, names=("A", "B")):
    decisions = np.concatenate([np.arange(group_size) < rate * group_size for rate in (first_rate, second_rate)]) * 1
    pl.DataFrame({"p": decisions, "g": np.repeat(names, group_size), "age": np.arange(2 * group_size) % 80}).write_csv(
        "t.csv"
    )


@pytest.mark.parametrize(
    ("rates", "group_size", "codes"),
    [((0.5, 0.5), 2000, (0, 0)), ((0.5, 0.55), 2000, (0, 1)), ((0.5, 0.7), 2000, (1, 1)), ((0.5, 0.5), 4, (1, 1))],
    ids=["within", "inconclusive", "exceeds", "nothing assessable"],
)
def test_exit_code_follows_gate_level(run, rates, group_size, codes):
    write_table(*rates, group_size)
    assert (
        tuple(run("audit", FLAGS, "--json a.json --fail-on", level).code for level in ("exceeds", "inconclusive"))
        == codes
    )
    assert run("audit", FLAGS).code == 0
    assert Path("a.json").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("missing.csv --scores p", "missing.csv"),
        ("t.csv --scores p", "--by"),
        (f"{FLAGS} --json t.csv", "is an input"),
        (f"{FLAGS} --json a --html a", "same name"),
        (f"{FLAGS} --json a.json --html nowhere/a.html", "does not exist"),
        (f"{FLAGS} --bins age", "age=40,65"),
        (f"{FLAGS} --bins age=x", "number"),
        (f"{FLAGS} --scale score", "--threshold"),
        (f"{FLAGS} --fail-on never", "exceeds"),
        (f"{FLAGS} --nonsense", "nonsense"),
    ],
)
def test_invalid_input_prints_one_error_and_changes_no_file(run, flags, message):
    write_table(0.5, 0.5, 20)
    content = Path("t.csv").read_bytes()
    outcome = run("audit", flags)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert "Traceback" not in outcome.err
    assert [path.name for path in Path().iterdir()] == ["t.csv"]
    assert Path("t.csv").read_bytes() == content


def test_write_json_does_not_overwrite_input(run):
    write_table(0.5, 0.5, 20)
    Path("link.csv").symlink_to("t.csv")
    with pytest.raises(eh.InputError, match="is an input"):
        eh.audit(eh.read_predictions("t.csv", scores="p", groups="g")).write_json("link.csv")


def test_internal_error_exits_with_3(run, monkeypatch):
    write_table(0.5, 0.5, 20)
    monkeypatch.setattr("evenhand._analysis.accumulation.summarize_rows", None)
    assert run("audit", FLAGS).code == 3


def test_file_without_flags_suggests_command(run):
    Path("t.csv").write_text("prob_a,prob_b,outcome,sex\n0.1,0.2,no,F\n0.9,0.7,yes,M\n0.5,0.4,no,M\n")
    outcome = run("audit t.csv")
    assert (outcome.code, outcome.out) == (2, "")
    assert "evenhand audit t.csv --scores 'prob_*' --label outcome --positive yes --by sex" in outcome.err


def test_flags_override_config_file(run):
    write_table(0.5, 0.7)
    Path("checks").mkdir()
    Path("checks/audit.toml").write_text(
        'files = "../t*.csv"\nscores = "p"\nby = ["g", ["g", "age"]]\nbins = {age = [40]}\nreference = {g = "B"}\n'
        'fail-on = "exceeds"\njson = "a.json"\n'
    )
    assert run("audit --config checks/audit.toml").code == 1
    run("audit", FLAGS, "--by g,age --bins age=40 --reference g=B --json b.json")
    assert json.loads(Path("checks/a.json").read_bytes())["gaps"] == json.loads(Path("b.json").read_bytes())["gaps"]
    assert run("audit --config checks/audit.toml --tolerance 0.5 --ratio-tolerance 0.1").code == 0
    Path("bad.toml").write_text("tolerence = 0.1")
    assert 'Did you mean "tolerance"' in run("audit --config bad.toml").err


def test_group_names_are_escaped_in_terminal_and_markdown(run):
    write_table(0.2, 0.7, names=("[red]x[/b]\x1b[2J", "<b>|@you"))
    outcome = run("audit", FLAGS, "--markdown a.md")
    assert r"[red]x[/b]\x1b[2J" in outcome.out
    assert outcome.err == ""
    assert not set("\x1b<[@") & set(Path("a.md").read_text(encoding="utf-8"))


@pytest.mark.slow
def test_demo_needs_no_optional_dependency(tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'sklearn', 'distributed', 'pandas', 'pyarrow']))\n"
        "from evenhand._cli.main import main; main(['demo'])"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr) == (0, "")
    assert str(tmp_path / "evenhand-demo.html") in process.stdout
    assert ("chosen to illustrate" in process.stdout, "cannot say" in process.stdout) == (True, False)
    assert (tmp_path / "evenhand-demo.html").stat().st_size < 1_500_000
