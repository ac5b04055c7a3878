"""An analysis that would exceed the memory limit fails before it starts."""

import pytest

import evenhand as eh
from evenhand._analysis import accumulation
from evenhand._utils import limits
from tests.io.tables import INPUT_ARGUMENTS, build_table


@pytest.fixture(autouse=True)
def _write_input(run):
    build_table().write_csv("t.csv")


def test_memory_limit_is_checked_before_accumulation(monkeypatch):
    monkeypatch.delattr(accumulation, "summarize_rows")
    rows, labels = build_table(200, 50), [f"y{index}" for index in range(300)]
    rows = rows.with_columns(**dict.fromkeys(labels, "y"), **{f"p_{name}": "p" for name in labels})
    with pytest.raises(eh.InputError, match=r"300 labels and 50 groups would take .* the limit is 6 GB"):
        eh.audit(eh.read_predictions(rows, scores="p_{label}", label=labels, groups="g"))


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (f"monitor {INPUT_ARGUMENTS} --over week", "6 periods"),
        ("compare t.csv --model p --model q --label y --by g", "2 models"),
    ],
)
def test_memory_limit_covers_all_periods_and_models(arguments, expected_message, stream, run, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROCESS_BYTES", 300_000)
    outcome = run(arguments, stream)
    assert (outcome.code, f"{expected_message} and 3 groups would take" in outcome.err) == (2, True), outcome.err


def test_memory_limit_counts_the_group_pairs_of_a_monitor(run, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROCESS_BYTES", 60e6)
    build_table(1200, 50).write_csv("t.csv")
    # Five measures, 50 * 49 / 2 pairs, and six periods and their total.
    assert f"{5 * 1225 * 7:,} gaps" in run(f"monitor {INPUT_ARGUMENTS} --over week").err
    assert run(f"monitor {INPUT_ARGUMENTS} --over week --against reference --reference g=g0").code == 0
