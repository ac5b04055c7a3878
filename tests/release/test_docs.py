"""Every example in the docs runs, unless the line above it says why it cannot.

Each line of a block marked `text output` must be in the output of the example before it, apart from its spacing.
"""

import contextlib
import glob
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from evenhand._schema.findings import FINDING_CODES

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+ -->\n)?```(sh|python|toml|text(?= output)) ?(\S*)\n((?s:.*?))```")


def list_examples(page):
    return [block[1:] for block in BLOCK.findall(page.read_text(encoding="utf-8")) if not block[0]]


@pytest.fixture(scope="session")
def example_files(tmp_path_factory):
    with contextlib.chdir(directory := tmp_path_factory.mktemp("examples")):
        runpy.run_path(str(ROOT / "examples/make_files.py"))
    return directory


def run_commands(script, run):
    """Run each `evenhand` command in `script`, and return their output."""
    output = ""
    for line in script.replace("\\\n", "").splitlines():
        if words := shlex.split(line, comments=True):
            result = run([match for word in words[1:] for match in glob.glob(word) or [word]])  # noqa: PTH207
            assert (words[0], result.code) == ("evenhand", 0), (line, result.err)
            output += result.out
    return output


def list_missing_lines(excerpt, output):
    lines = [" ".join(line.split()) for line in excerpt.splitlines() if line != "..."]
    return [line for line in lines if line not in " ".join(output.split())]


@pytest.mark.parametrize("page", list(filter(list_examples, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, run, example_files, request, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    shutil.copytree(example_files, ".", dirs_exist_ok=True)
    if any("--dataset adult" in text for _, _, text in list_examples(page)):
        Path("adult").symlink_to(request.getfixturevalue("data") / "adult")
    # A page is read from the top, so its later examples may use the names of earlier ones.
    names = {}
    # The README begins with the output of `make demo`.
    output = run("demo").out if page.name == "README.md" else ""
    for language, name, text in list_examples(page):
        if language == "text":
            assert list_missing_lines(text, output) == [], output
        elif name:
            Path(name).write_text(text)
        elif language == "python":
            exec(compile(text, page.name, "exec"), names)
            output = capsys.readouterr().out
        else:
            output = run_commands(text, run)
    for name, function in names.items():
        if name.startswith("test_") and callable(function):
            function()


@pytest.mark.slow
def test_the_notebook_runs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/audit_and_mitigate.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("FAIL" in output.get("text/html", "") for output in outputs)
    assert (tmp_path / "policy.json").exists()


def test_link_targets_exist():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_finding_codes_are_documented():
    text = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    assert [code for code in FINDING_CODES if f"| `{code}` |" not in text] == []
