"""Checks of a result's text for the end-to-end trials. Each `check_*` function returns a list of failure messages."""

import contextlib
import io
import re
import shlex
from pathlib import Path
from typing import Any

from evenhand._cli.main import main as run_cli

# The harmed group's name, before and after renaming.
HARMED_GROUP_NAMES = ("C", "C2")

_DECISION_CODES = ("check", "decision_gap", "policy_gap", "alarm", "gap_change")
_NON_FINITE_PATTERN = re.compile(r"\b(nan|inf|None)\b")


def format_result_text(result: Any) -> str:
    """Join the result's repr and all its findings' messages into one line."""
    return " ".join([*repr(result).split(), *(finding.message for finding in result.findings)])


def check_worse_off_groups(result: Any) -> list[str]:
    """Check that only the harmed group is reported as worse off, in a result on data with a severe harm."""
    groups = [finding.evidence.get("worse_off") for finding in result.findings if finding.code in _DECISION_CODES]
    return [
        f"unharmed group {group[0]} is reported as worse off"
        for group in groups
        if group and group[0] not in HARMED_GROUP_NAMES
    ]


def check_result_text(result: Any, *, decisions_only: bool) -> list[str]:
    """Check that the text has no nan, inf or None and, with `decisions_only`, mentions no score threshold."""
    text = format_result_text(result)
    failures = [f"the text contains {value}" for value in set(_NON_FINITE_PATTERN.findall(text))]
    if decisions_only and "score is above" in text:
        failures.append("the text mentions a score threshold, but the input has only decisions")
    return failures


def parse_suggested_commands(text: str) -> list[list[str]]:
    """Return the arguments of each evenhand command that `text` suggests."""
    return [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  evenhand ")]


def check_suggested_commands(result: Any, directory: Path) -> list[str]:
    """Check that every suggested command exits with status 0 when it is run in `directory`."""
    failures = []
    for arguments in parse_suggested_commands(repr(result)):
        output = io.StringIO()
        with contextlib.chdir(directory), contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            try:
                run_cli(arguments)
            except SystemExit as system_exit:
                if system_exit.code:
                    failures.append(f"a suggested command failed: {shlex.join(arguments)}: {output.getvalue()[-300:]}")
    return failures
