"""The rules of docs/architecture.md that import-linter cannot check."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest

import evenhand as eh
from evenhand._analysis.estimates import GroupEstimates
from evenhand._data.predictions import unwrap_predictions
from evenhand._measures.accumulator import Plan
from evenhand._measures.classification import SELECTION_RATE
from evenhand._measures.layout import Layout
from evenhand._measures.models import ENSEMBLE
from evenhand._measures.summary import summarize_rows
from evenhand._schema.options import AuditOptions
from tests.helpers import generate_arrays, generate_predictions

SOURCE = Path(eh.__file__).parent


def test_accumulator_for_one_rate_has_only_its_statistics():
    data = unwrap_predictions(generate_predictions(members=10))
    plan = Plan(Layout.from_data(data), [ENSEMBLE], [SELECTION_RATE])
    summary = summarize_rows(data, [("g",)], plan)
    assert set(summary.accumulators[0].sums) == {"weight", "rows", "decision_counts of ensemble"}
    assert not any(summary.ranks.values())
    scores, _, group = generate_arrays(members=10)
    expected = [(scores.mean(axis=0) > 0.5)[group == name].mean() for name in "AB"]
    selection_rate = GroupEstimates(summary, plan, ("g",), {}).estimate(SELECTION_RATE, target=1)
    assert selection_rate.estimate.value == pytest.approx(expected)


def test_audit_takes_every_declared_option_with_its_default():
    parameters = inspect.signature(eh.audit).parameters
    assert (
        AuditOptions.from_arguments(**{f.name: parameters[f.name].default for f in fields(AuditOptions)})
        == AuditOptions()
    )


def test_analysis_formats_no_messages_and_reports_compute_no_statistics():
    for package, forbidden in (("_analysis", "evenhand._report"), ("_report", "evenhand._stats")):
        paths = list((SOURCE / package).rglob("*.py"))
        assert paths
        assert [path.name for path in paths if forbidden in path.read_text(encoding="utf-8")] == []


def test_only_the_predictions_module_reads_its_contents():
    readers = [path.name for path in SOURCE.rglob("*.py") if "._contents" in path.read_text(encoding="utf-8")]
    assert readers == ["predictions.py"]


def test_architecture_page_names_only_files_and_identifiers_that_exist():
    root = SOURCE.parents[1]
    page = re.sub(r"(?s)```.*?```", "", (root / "docs/architecture.md").read_text(encoding="utf-8"))
    paths = [*SOURCE.rglob("*.py"), *(root / "tests").rglob("*.py"), *(root / "tests/golden").glob("*.txt")]
    code = " ".join(f"{path.as_posix()} {path.read_text(encoding='utf-8')}" for path in paths)
    words, names = set(re.findall(r"\w+", code)), re.findall(r"`([\w./]+)`", page)
    assert len(names) > 100
    assert [name for name in names if not (name in code if "/" in name else set(name.split(".")) <= words)] == []
    for name, path in re.findall(r"(?m)^\| `(\w+)`[^|]*\| `([\w/]+\.py)`", page):
        assert f"class {name}" in (SOURCE / path).read_text(encoding="utf-8"), name
