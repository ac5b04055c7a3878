"""Options that would have no effect are errors."""

import pytest

from tests.io.tables import INPUT_ARGUMENTS, build_table


@pytest.fixture(autouse=True)
def _write_input(run):
    build_table().write_csv("t.csv")


@pytest.mark.parametrize(
    ("command", "inapplicable_flags"),
    [
        ("apply --policy p.json --out d.csv", "--threshold 0.9"),
        ("audit", "--refer-by predictive"),
        ("audit", "--unmatched drop"),
        ("audit --scale value", "--bounds-level 0.8"),
        ("audit --stream", "--bounds-level 0.8"),
        ("mitigate --constraint equal_opportunity --tolerance 0.1 --confidence none --out q.json", "--title T"),
    ],
)
def test_inapplicable_flag_is_an_error(command, inapplicable_flags, run):
    policy_flags = "--constraint demographic_parity --tolerance 0.1 --confidence none --out p.json"
    assert run("mitigate", INPUT_ARGUMENTS, policy_flags).code == 0
    outcome = run(command, INPUT_ARGUMENTS, inapplicable_flags)
    assert outcome.code == 2
    assert inapplicable_flags.split()[0] in outcome.err


@pytest.mark.parametrize("arguments", ["monitor t.csv --scores p --over week", "compare t.csv --model p --model q"])
def test_unsupported_check_error_lists_the_supported_measures(arguments, run):
    error_suffix = run(arguments, "--by g --check accuracy:difference=0.1").err.partition("by their difference: ")[2]
    names = error_suffix.strip(".\n").split(", ")
    assert ("selection_rate" in names, "accuracy" in names) == (True, False)
    assert [name for name in names if run(arguments, f"--by g --check {name}:difference=0.1").code] == []
