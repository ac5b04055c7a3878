"""`checks_only` accumulates fewer statistics and gives the same verdicts."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._measures.tasks import MEASURES, REGRESSION_MEASURES
from tests.helpers import TASK_TYPES, make_task_predictions


def list_verdicts(result):
    return result.tests.select("measure", "group", "verdict", pl.col("low", "high").round(10)).rows()


def list_checks(measures):
    testable = (item for item in measures.values() if not (item.descriptive or item.requires_sets))
    forms = {item.name: item.gap_form or item.forms[0] for item in testable}
    return [f"{name}:{form}={0.8 if form == 'ratio' else 0.05}" for name, form in forms.items()]


@pytest.mark.parametrize(("kind", "measures"), [(TASK_TYPES[0], MEASURES), ("regression", REGRESSION_MEASURES)])
def test_each_check_has_the_same_verdict_and_interval(kind, measures):
    inputs = make_task_predictions(kind)
    for check in list_checks(measures):
        full, reduced = (
            eh.audit(inputs, by="g", checks=check, checks_only=checks_only) for checks_only in (False, True)
        )
        assert list_verdicts(reduced) == list_verdicts(full), check
        assert reduced.groups.height < full.groups.height


@pytest.mark.parametrize("options", [{}, {"refer": 0.1}, {"threshold": "top=30%"}])
def test_result_is_saved_and_drawn(options, tmp_path):
    result = eh.audit(make_task_predictions(TASK_TYPES[0]), by="g", checks="four-fifths", checks_only=True, **options)
    assert set(result.groups["measure"]) == {"favourable_rate"}
    result.write_json(tmp_path / "audit.json")
    eh.read_audit(tmp_path / "audit.json").write_html(tmp_path / "audit.html")
    assert "</html>" in (tmp_path / "audit.html").read_text(encoding="utf-8")


def test_input_diagnostics_remain():
    labels = np.arange(400) % 2
    inputs = eh.Predictions(0.8 - 0.6 * labels, labels=labels, groups={"g": np.arange(400) // 200})
    assert eh.audit(inputs, checks="four-fifths", checks_only=True).findings[0].code == "inverted_member"


def make_members(fault, row_count=60_000):
    """Labels alternate, so that evenly spaced rows would all have the same one."""
    rng, labels = np.random.default_rng(0), np.arange(row_count) % 2
    scores = 0.2 + 0.2 * labels + 0.4 * rng.random((3, row_count))
    if fault == "inverted_member":
        scores[2] = 1 - scores[2]
    elif fault == "chance_level_scores":
        scores = rng.random((3, row_count))
    elif fault == "opposed_members":
        scores = 0.5 + np.array([[1], [-1]]) * (rng.random(row_count) - 0.5) + 0.01 * rng.random((2, row_count))
    elif fault == "zero_aleatoric":
        scores = np.round(scores)
    elif fault != "none":
        scores[1] = scores[0]
        scores[1, 1] += 0.01 * (fault == "one row differs")
    return eh.Predictions(scores.clip(0, 1), labels=labels, groups={"g": np.arange(row_count) % 3})


DIAGNOSTIC_CODES = {"inverted_member", "chance_level_scores", "opposed_members", "zero_aleatoric", "identical_members"}


@pytest.mark.parametrize("fault", [*sorted(DIAGNOSTIC_CODES), "none", "one row differs"])
def test_sample_of_a_long_stream_gives_the_right_diagnostics(fault, tmp_path):
    make_members(fault).write_parquet(tmp_path / "rows.parquet")
    result = eh.audit(eh.scan_predictions(tmp_path / "rows.parquet"), checks="four-fifths", checks_only=True)
    raised = {item.code for item in result.findings} & DIAGNOSTIC_CODES
    assert raised - ({"chance_level_scores"} if fault == "opposed_members" else set()) == {fault} & DIAGNOSTIC_CODES


def test_checks_only_needs_a_check():
    with pytest.raises(eh.InputError, match="--check"):
        eh.audit(make_task_predictions(TASK_TYPES[0]), checks_only=True)


@pytest.mark.parametrize("kind", TASK_TYPES)
def test_every_analysis_and_task_keeps_its_gate(kind):
    old, new = make_task_predictions(kind), make_task_predictions(kind, seed=1)
    check = "mean_absolute_error:ratio=0.8" if kind == "regression" else "accuracy:difference=0.05"
    analyses = {
        "check": lambda **options: eh.audit(new, **options),
        "gap_change": lambda **options: eh.compare({"old": old, "new": new}, **options),
        "alarm": lambda **options: eh.monitor(new, over="week", **options),
    }
    for code, run_analysis in analyses.items():
        full, reduced = (run_analysis(by="g", checks=check, checks_only=checks_only) for checks_only in (False, True))
        verdicts = [[item.verdict for item in result.findings if item.code == code] for result in (full, reduced)]
        assert verdicts[0] == verdicts[1]
        assert full.passes(fail_on="inconclusive") == reduced.passes(fail_on="inconclusive")
        assert reduced._repr_html_()
