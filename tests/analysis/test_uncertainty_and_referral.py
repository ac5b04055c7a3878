"""Uncertainty gaps, their adjusted ratios, referral and self-consistency."""

from unittest import mock

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import evenhand as eh
from tests.analysis.lookups import select_tests
from tests.helpers import generate_arrays, generate_predictions, get_estimate, get_finding, get_row

GROUP_SIZE = 8000
IS_GROUP_B = np.arange(2 * GROUP_SIZE) >= GROUP_SIZE


def make_predictions(*, base_rate=0.4, separation=2.0, shrinkage=1.0, disagreement=0.3):
    """The arguments are group B's. Scores are the true probabilities, unless shrunk."""
    rng = np.random.default_rng(0)
    rate, distance = np.where(IS_GROUP_B, base_rate, 0.4), np.where(IS_GROUP_B, separation, 2.0)
    labels = rng.random(len(IS_GROUP_B)) < rate
    logits = np.log(rate / (1 - rate)) + distance * rng.normal(distance * (labels - 0.5))
    noise = np.where(IS_GROUP_B, disagreement, 0.3) * rng.normal(size=(8, len(IS_GROUP_B)))
    scores = expit(logits * np.where(IS_GROUP_B, shrinkage, 1) + noise)
    return eh.Predictions(scores, labels=labels, groups={"g": np.where(IS_GROUP_B, "B", "A")})


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, set()),
        ({"base_rate": 0.1}, {("aleatoric", "A"), ("epistemic", "A")}),
        ({"disagreement": 0.6}, {("epistemic", "B")}),
        ({"separation": 0.9}, {("aleatoric", "B"), ("epistemic", "B")}),
        ({"shrinkage": 0.3}, {("aleatoric", "B"), ("epistemic", "B")}),
    ],
)
def test_planted_uncertainty_gap_names_its_group(change, expected):
    tests = select_tests(eh.audit(make_predictions(**change)), finding="uncertainty_gap", verdict="exceeds")
    assert {(test["measure"], *test["group"]) for test in tests} == expected


def test_adjusted_ratios_match_hand_calculation():
    """Both groups score 0.2 or 0.8, in other proportions; B's members are twice as far apart."""
    is_high = np.append(np.arange(GROUP_SIZE) % 10 < 5, np.arange(GROUP_SIZE) % 10 < 1)
    scores = np.where(is_high, 0.8, 0.2) + np.where(IS_GROUP_B, 0.02, 0.01) * np.array([[-1], [0], [1]])
    gaps = eh.audit(eh.Predictions(scores, labels=is_high, groups={"g": IS_GROUP_B * 1}), reference={"g": 0}).gaps
    assert get_row(gaps, "epistemic_at_equal_score", "1")["estimate"] == pytest.approx(4)
    assert get_row(gaps, "aleatoric_at_common_base_rate", "1")["estimate"] == pytest.approx(1)


def test_self_consistency_matches_hand_calculation():
    """Of four members' six pairs, votes of 4-0, 3-1 and 2-2 leave six, three and two alike."""
    scores = np.array([[0.9, 0.9, 0.9], [0.9, 0.9, 0.9], [0.9, 0.9, 0.1], [0.9, 0.1, 0.2]])
    result = eh.audit(eh.Predictions(scores, groups={"g": list("ABC")}))
    assert [get_estimate(result, "self_consistency", g) for g in "ABC"] == pytest.approx([1, 1 / 2, 1 / 3])


@pytest.mark.parametrize("by", ["margin", "epistemic"])
def test_referral_equals_sorting_the_rows(by):
    scores, labels, group = generate_arrays(1000)
    mean = scores.mean(axis=0)
    certainty = np.abs(np.log(mean / (1 - mean) * 0.8 / 0.2)) if by == "margin" else -scores.var(axis=0)
    is_referred = certainty.argsort().argsort() < 300
    table = eh.audit(generate_predictions(1000), threshold=0.2, refer=0.3, refer_by=by).referral
    assert get_row(table, "referred", "A")["estimate"] == pytest.approx(is_referred[group == "A"].mean())
    referral_row, positives = get_row(table, "true_positive_rate", "B"), (group == "B") & (labels == 1)
    assert referral_row["estimate"] == pytest.approx((mean > 0.2)[positives & ~is_referred].mean())
    assert referral_row["before"] == pytest.approx((mean > 0.2)[positives].mean())


def test_streamed_referral_equals_that_in_memory(tmp_path):
    (inputs := make_predictions(disagreement=0.6)).write_parquet(tmp_path / "p.parquet")
    with mock.patch("evenhand._io.shards.VALUES_PER_SHARD", 40_000):
        streamed = eh.audit(eh.scan_predictions(tmp_path / "p.parquet"), refer=0.2)
    in_memory = eh.audit(inputs, refer=0.2)
    assert streamed.referral["estimate"].to_list() == pytest.approx(in_memory.referral["estimate"].to_list())
    assert streamed.tests["verdict"].equals(in_memory.tests["verdict"])


def test_referring_every_positive_of_a_group_fails_the_gate():
    labels = np.arange(400) % 4 == 0
    scores = np.where(labels, np.where(np.arange(400) < 200, 0.55, 0.99), 0.01)
    result = eh.audit(
        eh.Predictions(scores, labels=labels, groups={"g": np.arange(400) // 200}),
        refer=0.125,
        checks="accuracy:difference=0.1",
    )
    assert get_finding(result, "referral_gap").verdict == "exceeds"
    assert get_row(result.referral, "true_positive_rate", "0")["estimate"] is None
    assert (get_finding(result, "check").verdict, result.passes(fail_on="exceeds")) == ("within", False)


def test_referral_widens_the_tpr_gap_on_adult(data):
    inputs = eh.read_predictions(
        data / "wide/adult_sex_scores.csv", scores="score_*", label="income-per-year", groups="sex"
    )
    result = eh.audit(inputs, refer=0.2)
    tpr = result.referral.filter(pl.col("by").list.len() == 1, measure="true_positive_rate")
    assert (np.ptp(tpr["before"].to_numpy()), np.ptp(tpr["estimate"].to_numpy())) == pytest.approx(
        (0.13, 0.18), abs=0.006
    )
