"""The default gate is strict, and an option that would be ignored is an error."""

import pytest

import evenhand as eh
from tests.helpers import generate_predictions


def make_decisions(selected_a, selected_b, group_size):
    decisions = [index < selected for selected in (selected_a, selected_b) for index in range(group_size)]
    groups = {"g": ["A"] * group_size + ["B"] * group_size, "month": [1] * 2 * group_size}
    return eh.Predictions(decisions=decisions, groups=groups)


def test_default_gate_fails_an_inconclusive_result():
    small = make_decisions(8, 4, group_size=12)
    other = make_decisions(9, 3, group_size=12)
    for result in (eh.audit(small, by="g"), eh.monitor(small, over="month", by="g")):
        assert (result.passes(), result.passes(fail_on="exceeds")) == (False, True)
        with pytest.raises(AssertionError):
            result.assert_passes()
    comparison = eh.compare({"old": small, "new": other}, by="g")
    assert (comparison.passes(), comparison.passes(fail_on="worse")) == (False, True)


def test_default_gate_passes_equal_rates_on_enough_rows():
    result = eh.audit(make_decisions(2500, 2500, group_size=5000), by="g")
    assert result.passes()
    result.assert_passes()


@pytest.mark.parametrize(
    ("name", "value"), [("tolerance", 0.02), ("tolerance", 0.05), ("ratio_tolerance", 0.8), ("benefit_tolerance", 0.1)]
)
def test_tolerance_beside_checks_is_an_error(name, value):
    with pytest.raises(eh.InputError, match=f"{name}={value}"):
        eh.audit(generate_predictions(), checks="four-fifths", **{name: value})
