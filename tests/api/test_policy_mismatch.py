"""A policy raises on predictions of another label or other members than those it was fitted on."""

import warnings

import polars as pl
import pytest

import evenhand as eh
from tests.helpers import generate_arrays, generate_predictions

pytestmark = pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
PARITY = {"by": "g", "constraint": "demographic_parity", "tolerance": 0.3, "confidence": None}


def assert_decides_without_warning(policy, rows):
    with warnings.catch_warnings(action="error", category=eh.EvenhandWarning):
        policy.decide(rows)


def test_policy_rejects_another_label(tmp_path):
    repaid, defaulted = (
        generate_predictions(labels=pl.Series(name, generate_arrays()[1])) for name in ("repaid", "defaulted")
    )
    eh.mitigate(repaid, **PARITY).write_json(tmp_path / "policy.json")
    policy = eh.read_policy(tmp_path / "policy.json")
    assert_decides_without_warning(policy, repaid)
    with pytest.raises(eh.InputError, match=r"repaid.*defaulted"):
        policy.decide(defaulted)


def test_group_unaware_policy_rejects_other_members():
    fitted, renamed = (
        generate_predictions(members=2, member_names=names) for names in (["tree", "net"], ["left", "right"])
    )
    policy = eh.mitigate(fitted, blind=True, **PARITY)
    assert_decides_without_warning(policy, fitted)
    with pytest.raises(eh.InputError, match=r"tree.*left"):
        policy.decide(renamed)
