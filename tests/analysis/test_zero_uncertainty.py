"""A group whose members never disagree has no interval for its ratio, which must not make the finding "within"."""

import numpy as np
import pytest
from scipy.special import expit

import evenhand as eh
from tests.helpers import get_finding


@pytest.mark.parametrize(
    ("agreeing_row_count", "expected_verdict"), [(0, "within"), (1_997, "inconclusive"), (2_000, "inconclusive")]
)
def test_group_without_epistemic_uncertainty_prevents_within(agreeing_row_count, expected_verdict):
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 0.3, (5, 6_000)) * (np.arange(6_000) >= agreeing_row_count)
    scores, groups = expit(rng.normal(size=6_000) + noise), np.repeat(["A", "B", "C"], 2_000)
    finding = get_finding(eh.audit(eh.Predictions(scores, groups={"group": groups})), "uncertainty_gap")
    assert finding.verdict == expected_verdict
    assert finding.evidence["left_out"] == ([["A"]] if agreeing_row_count else [])
