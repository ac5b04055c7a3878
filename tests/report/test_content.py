"""What each kind of report says, on inputs with a known truth."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest

import evenhand as eh
from evenhand._report import messages
from evenhand._report.blocks import iterate_charts
from evenhand._report.formatting import format_interval, format_number
from evenhand._schema.findings import FINDING_CODES
from tests.helpers import get_finding
from tests.report import results
from tests.report.results import BUILDERS, build_decisions, get_report, get_result, read_table

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden"
# The files named repair hold policies.
STORED_RESULTS = [path for path in sorted(GOLDEN_DIRECTORY.glob("*/*.json.gz")) if not path.name.startswith("repair")]


def list_charts(result):
    return list(iterate_charts(block for section in get_report(result).build_sections() for block in section.blocks))


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (0.767, "proportion", "76.7%"),
        (0.034, "points", "+3.4 pp"),
        (-0.0004, "points", "0.0 pp"),
        (0.1, "factor", "−90.0%"),
        (3.59e-17, "number", "0"),
        (-1234.6, "difference", "−1,235"),
        (None, "ratio", "–"),
    ],
)
def test_number_format_follows_the_kind(value, kind, expected):
    assert format_number(value, kind) == expected


def test_confidence_limit_is_not_rounded_onto_the_tolerance_limit():
    row = {"low": 0.7, "high": 0.7996, "limit_low": 0.8, "limit_high": 1.25}
    assert format_interval(row, "ratio") == "0.70 to 0.7996"


def test_every_finding_code_has_a_template():
    gap_codes = {code for code in FINDING_CODES if code.endswith("_gap")} | {
        "check",
        "even_decisions_uneven_uncertainty",
    }
    templates = {*messages._DIAGNOSTIC_TEMPLATES, *messages._TEST_TEMPLATES, "less_discriminatory_alternative"}
    assert set(FINDING_CODES) == templates | gap_codes


@pytest.mark.parametrize(
    ("selected", "row_count", "status"), [(600, 2000, "FAIL"), (48, 100, "INCONCLUSIVE"), (1000, 2000, "PASS")]
)
def test_every_output_starts_with_the_overall_result(tmp_path, selected, row_count, status):
    result = eh.audit(build_decisions(A=(1000, 2000), B=(selected, row_count)), favourable=1)
    result.write_markdown(tmp_path / "a.md")
    markdown = (tmp_path / "a.md").read_text(encoding="utf-8")
    assert repr(result).startswith(f"Fairness audit: {status} (")
    assert markdown.startswith(f"## Fairness audit: {status} (")
    assert f">{status}</span>" in result._repr_html_()
    for text in (repr(result), markdown, result._repr_html_()):
        assert f"{selected / row_count:.1%} vs 50.0%" in text or status == "PASS"
    assert not re.search("ensembl|uncertainty", repr(result) + markdown)


@pytest.mark.parametrize("name", BUILDERS)
def test_terminal_output_and_messages_are_short(name):
    result = get_result(name)
    assert len(repr(result).splitlines()) <= (70 if name in ("mitigation", "unsafe names") else 50)
    assert max(len(item.message.split()) for item in result.findings) <= 70
    assert not re.search("[\x00-\x09]|surely|log scale", repr(result))


def test_summary_names_the_group_with_the_most_extreme_rate():
    result = eh.audit(build_decisions(A=(1800, 3000), B=(700, 2000), C=(180, 200)), favourable=0, checks="four-fifths")
    assert "C is worse off than B in favourable rate (10.0% vs 65.0%)" in get_report(result).summaries[0].text
    assert "four-fifths: adverse impact ratio" in repr(result)


def test_nobody_is_worse_off_without_a_favourable_decision():
    assert "worse off" not in repr(eh.audit(build_decisions(A=(1200, 2000), B=(600, 2000))))


def test_impact_table_has_every_ratio_and_each_reason_for_exclusion():
    result = eh.audit(build_decisions(A=(1000, 2000), B=(680, 2000), C=(5, 20)), favourable=1, exclude_under=0.02)
    _, failing, excluded = read_table(result, "Impact ratios")
    assert failing["Impact ratio (CI)"].startswith("0.68 ")
    assert "ratio, 0.68 " in get_finding(result, "decision_gap").message
    assert excluded["Note"] == "excluded: under the minimum proportion of rows"


def test_impact_table_of_scores_uses_the_term_scoring_rate():
    result = eh.audit(results.build_predictions(results.LOGITS), by="g", threshold="median")
    assert "Scoring rate" in read_table(result, "Impact ratios")[0]


def test_uncertainty_chart_keeps_the_orientation_of_its_test():
    logits = np.where(results.GROUP == "A", 0.2, 3) * results.LOGITS
    result = eh.audit(
        results.build_predictions(logits, np.where(results.GROUP == "A", "Male", "Female")),
        by="g",
        reference={"g": "Male"},
    )
    (test,) = result.tests.filter(measure="aleatoric").to_dicts()
    (dot,) = next(chart for chart in list_charts(result) if chart.name == "ratio/aleatoric/g").plot.dots
    assert (dot.label, dot.value) == ("Male / Female", pytest.approx(test["estimate"]))
    assert dot.value > 1


def test_gain_within_strata_is_not_shown_as_the_rate():
    result = get_result("ensemble")
    decisions = results.expit(results.LOGITS - results.IS_B + results.NOISE / 3).mean(axis=0) > 0.5
    expected = decisions[(results.GROUP == "A") & (results.LABELS == 1)].mean()
    assert read_table(result, "Values by g")[0]["True positive rate"].startswith(f"{expected:.1%}")
    gains = [row for row in read_table(result, "Tests, most") if row["Measure"].startswith("Ensembling gain")]
    assert gains
    assert not any("%" in row["Values"] for row in gains)
    assert "ensembling gain in" in get_finding(result, "benefit_gap").message


def test_demo_leads_with_both_papers_and_has_one_mitigation_result():
    result = get_result("mitigation")
    benefit, uncertainty, mitigation = get_report(result).summaries
    assert ("Schweighofer" in benefit.text, "Kuzucu" in uncertainty.text) == (True, True)
    assert mitigation.verdict == get_finding(result, "policy_gap").verdict == "within"
    rows = {row["Measure"]: row for row in read_table(result, "Before and after")}
    assert [rows["Equalized odds gap"][stage].split()[1] for stage in ("Before", "After")] == ["exceeds", "within"]
    assert rows["Overall accuracy"]["Before"] > rows["Overall accuracy"]["After"]


def test_mitigation_table_names_the_groups():
    table = get_report(get_result("mitigation")).test_tables[-1]
    assert table.headings[0] == "By gender: Female vs Male"


def test_rare_decision_ratio_does_not_repeat_a_failing_adverse_impact_ratio():
    result = eh.audit(build_decisions(A=(540, 2000), B=(160, 2000)))
    assert len(result.tests.filter(form="ratio")) == 2
    (table,) = get_report(result).test_tables
    assert [row["measure"] for row in table.records if row["form"] == "ratio"] == ["favourable_rate"]
    assert len(read_table(result, "Tests, most")) == len(result.tests)


def test_comparison_shows_changes_and_gaps_in_separate_tables():
    models = {
        "old": results.build_predictions(results.LOGITS),
        "new": results.build_predictions(results.LOGITS - 1.5 * results.IS_B),
    }
    changes, gaps, _ = get_report(eh.compare(models, by="g")).test_tables
    assert "gap" not in {row["kind"] for row in changes.records}
    assert {row["kind"] for row in gaps.records} == {"gap"}


def test_pair_finding_gives_the_direction_of_the_flips():
    assert "goes to F in 0 and to M in 4" in get_finding(get_result("pairs"), "pair_gap").message


def test_comparison_gives_each_models_own_result():
    result = get_result("comparison")
    assert [row["Standalone audit"] for row in read_table(result, "Each model")] == ["FAIL", "FAIL"]
    (alternative,) = [summary for summary in get_report(result).summaries if "alternative" in summary.text]
    assert (alternative.verdict, alternative.text.endswith("FAIL.")) == (None, True)
    assert "replace old" in repr(result).splitlines()[0]


def test_comparison_of_errors_is_in_per_cent_without_rounding_noise():
    groups, errors = {"g": np.tile(["A", "B"], 2000)}, np.repeat(results.NOISE[0, :2000], 2)
    labels = np.repeat(results.LOGITS[:2000], 2)
    models = {
        name: eh.Predictions(labels + scale * errors, labels=labels, groups=groups, scale="value")
        for name, scale in (("old", 1), ("new", 0.1))
    }
    result = eh.compare(models)
    assert "−90.0%" in get_finding(result, "performance_change").message
    assert "0.00 → 0.00 SD" in repr(result)
    assert not re.search(r"\de[-−]\d|0\.00000", repr(result))


def test_monitoring_shows_the_alarm_and_the_recovery():
    result = get_result("monitoring")
    assert repr(result).startswith("Monitoring: FAIL (alarm since period 3)")
    assert get_report(result).summaries[-1].text.startswith("Recovered: in periods 7 to 8")
    statuses = [row["Status"] for row in reversed(read_table(result, "Selection rate (SPD) by g"))]
    assert statuses == ["✓ within"] * 2 + ["▲ exceeds"] * 2 + ["recovered"] * 4


def test_pairs_lead_with_the_flips_and_warn_of_chance_level_scores():
    result = get_result("pairs")
    assert list_charts(result)[0].name == "value/flip_rate/sex"
    assert [row["Decision"] for row in read_table(result, "Flipped pairs")] == ["1 → 0"] * 4
    assert get_finding(result, "chance_level_scores").message in get_report(result).warnings


def test_pooled_uncertainty_of_several_labels_is_in_the_summary():
    assert any("pooled epistemic" in summary.text for summary in get_report(get_result("labels")).summaries)


@pytest.mark.parametrize("path", STORED_RESULTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_stored_results_render_with_their_messages(tmp_path, path):
    (tmp_path / "a.json").write_bytes(content := gzip.decompress(path.read_bytes()))
    result = eh.read_audit(tmp_path / "a.json")
    result.write_html(tmp_path / "a.html")
    result.write_excel(tmp_path / "a.xlsx")
    report = result._render(lambda report: report, min_group_size=1)
    messages = {*report.warnings, *(summary.text for summary in report.summaries)}
    stored = json.loads(content)
    assert "tests" in stored or messages == {row["message"] for row in stored["findings"]}


def test_saved_result_renders_the_same_page(tmp_path):
    result = get_result("ensemble")
    result.write_json(tmp_path / "a.json")
    result.write_html(tmp_path / "a.html")
    eh.read_audit(tmp_path / "a.json").write_html(tmp_path / "b.html")
    assert (tmp_path / "a.html").read_bytes() == (tmp_path / "b.html").read_bytes()


def test_figures_draw_the_stored_intervals():
    result = eh.audit(build_decisions(A=(1000, 2000), B=(600, 1500)))
    gap = result.gaps.filter(measure="selection_rate", form="difference").row(0, named=True)
    lines = result.figures()["gap/selection_rate/g"].axes[0].lines
    assert [gap["low"], gap["high"]] in [list(line.get_xdata()) for line in lines]
