"""The pass/fail gates that set the exit code, as functions of the tests, the diagnostics and any alarms.

The lenient gate fails on a verdict of "exceeds". The strict gate also fails unless each required test is "within".
"""

from collections.abc import Sequence

from evenhand._schema.tables import AlarmRow, DiagnosticRow, GateFailure, Gates, TestRow


def _is_assessed(row: TestRow) -> bool:
    """Return whether the row is a gap between groups that has a decided verdict or a bounded interval."""
    is_bounded = row["low"] is not None and row["high"] is not None
    return row["kind"] != "loss" and (is_bounded or row["verdict"] in ("exceeds", "within"))


def evaluate_gates(
    tests: Sequence[TestRow], diagnostics: Sequence[DiagnosticRow], alarms: Sequence[AlarmRow] | None = None
) -> Gates:
    """Return the failure of each gate, or None where it passes.

    Args:
        tests: The table of tests.
        diagnostics: The diagnostics, some of which block both gates.
        alarms: The alarms of `monitor`. Its lenient gate uses them instead of the "exceeds" verdicts, because it is
            rerun every period and must control its false-alarm rate.
    """
    exceeding = [row for row in tests if row["verdict"] == "exceeds"]
    blocking = [row["code"] for row in diagnostics if row["blocks_gate"]]
    lenient_failures = [
        GateFailure(code="exceeds", count=len(exceeding))
        if alarms is None
        else GateFailure(code="alarm", count=len(alarms)),
        *(GateFailure(code=code, count=1) for code in blocking),
        GateFailure(code="nothing_assessed", count=int(not any(map(_is_assessed, tests)))),
    ]
    strict_failures = [
        *lenient_failures,
        GateFailure(code="exceeds", count=len(exceeding)),
        GateFailure(code="not_within", count=sum(row["required"] and row["verdict"] != "within" for row in tests)),
    ]
    return {
        "lenient": next((failure for failure in lenient_failures if failure["count"]), None),
        "strict": next((failure for failure in strict_failures if failure["count"]), None),
    }
