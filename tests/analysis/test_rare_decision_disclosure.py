"""Which tests an audit has does not depend on the decisions of a very small group."""

import pytest

import evenhand as eh
from tests.helpers import make_decisions_from_counts


def list_rare_decisions(**groups):
    tests = eh.audit(make_decisions_from_counts(**groups)).tests
    return set(tests.filter(measure="selection_rate", form="ratio")["class"])


@pytest.mark.parametrize("selected_count", [0, 1])
@pytest.mark.parametrize(("large_selected_count", "expected"), [(500, set()), (50, {"1"}), (0, set())])
def test_one_person_adds_no_rare_decision_test(selected_count, large_selected_count, expected):
    large = (large_selected_count, 1_000)
    assert list_rare_decisions(A=large, B=large, C=(selected_count, 1)) == expected


def test_group_of_ten_rows_adds_a_rare_decision_test():
    assert list_rare_decisions(A=(500, 1_000), B=(0, 10)) == {"1"}
