"""Results keep the estimates and intervals that releases 0.1 and 0.2 gave, apart from the corrections listed here."""

import json

import pytest

from tests.release import pinned_analyses, pinned_audits
from tests.release.pinned_audits import assert_contains

KEY_COLUMNS = ("period", "curve", "measure", "by", "group", "reference", "form", "class", "label", "model")
TABLES = ("population", "groups", "gaps", "benefits", "curves", "differences", "changes", "periods", "subgroups")
UNCERTAINTY_PREFIXES = ("aleatoric", "epistemic", "predictive", "diversity")

pytestmark = pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")


def compute_document(make_result, directory):
    make_result().write_json(directory / "result.json")
    return json.loads((directory / "result.json").read_bytes())


def has_unknown_group(row):
    """Only a few of the pinned rows have no group, so their rates have exact limits."""
    return None in [*(row["group"] or ()), *(row.get("reference") or ())]


def allows_wider_interval(case, table, row):
    """Return whether the interval now includes the variance between members, or has exact small-sample limits."""
    measure = row.get("measure", "")
    if measure.startswith(UNCERTAINTY_PREFIXES):
        return True
    return {
        "unlabelled": measure == "selection_rate" and has_unknown_group(row),
        "compare-checks": (measure, row["group"]) == ("false_positive_rate", ["v"]),
        "monitor": measure == "false_positive_rate" or has_unknown_group(row),
        "monitor-dates": (measure, row["group"]) == ("favourable_rate", ["v"]),
    }.get(case, False)


def assert_tables_match(case, golden, document, is_corrected):
    for table in golden.keys() & set(TABLES):
        rows = {str([row.get(column) for column in KEY_COLUMNS]): row for row in document[table]}
        for golden_row in golden[table]:
            key = str([golden_row.get(column) for column in KEY_COLUMNS])
            actual, expected = rows[key], dict(golden_row)
            is_assessable = expected.pop("reason", None) is None
            if (table, expected.get("form")) == ("differences", "standardised_difference"):
                # The challenger's gap is now in the baseline's standard deviations.
                assert actual["before"] == pytest.approx(expected["before"])
                continue
            if is_corrected(table, expected) or allows_wider_interval(case, table, expected):
                low, high, _ = (expected.pop(column, None) for column in ("low", "high", "verdict"))
                if (
                    is_assessable
                    and not is_corrected(table, expected)
                    and None not in (low, high, actual.get("low"), actual.get("high"))
                ):
                    assert (actual["low"] <= low + 1e-9, actual["high"] >= high - 1e-9) == (True, True), key
            assert_contains(expected, actual, f"{table} {key}")


@pytest.mark.parametrize("case", pinned_audits.CASES)
def test_audit_matches_release_0_1(case, tmp_path):
    golden, document = pinned_audits.read_golden(case), compute_document(pinned_audits.CASES[case], tmp_path)
    assert_tables_match(
        case, golden, document, lambda table, row: pinned_audits.is_corrected_interval(table, row, golden["meta"])
    )
    assert document["meta"]["input_hash"] == golden["meta"]["input_hash"]
    assert {finding["code"] for finding in golden["findings"]} <= {finding["code"] for finding in document["findings"]}


@pytest.mark.parametrize("case", pinned_analyses.CASES)
def test_analysis_or_policy_matches_release_0_2(case, tmp_path):
    golden, document = pinned_analyses.read_golden(case), compute_document(pinned_analyses.CASES[case], tmp_path)
    if golden["format"] == "evenhand.policy":
        # The sketch of the fitting rows no longer hashes their labels.
        del golden["format_version"], golden["fit"]["sketch"]
        assert_contains({name: golden[name] for name in golden.keys() - {"date", "version", "checksum"}}, document)
    else:
        assert_tables_match(case, golden, document, lambda *_: False)
        assert document["meta"]["input_hash"] == golden["meta"]["input_hash"]
