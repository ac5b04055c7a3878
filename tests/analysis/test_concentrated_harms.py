"""A harm may lie in one stratum, in unlabelled rows or in a few heavy pairs, and the conclusion must allow for it."""

import numpy as np
import pytest

import evenhand as eh
from tests.analysis.lookups import get_test
from tests.helpers import get_finding

INDICES = np.arange(20_000)
IS_WOMAN, UNIFORMS = INDICES % 2 == 0, np.random.default_rng(0).random((3, len(INDICES)))
SEX = np.where(IS_WOMAN, "F", "M")


def make_predictions(approved, product=None, labels=None):
    groups = {"sex": SEX} if product is None else {"sex": SEX, "product": product}
    return eh.Predictions(0.1 + 0.8 * approved, labels=labels, groups=groups)


@pytest.mark.parametrize("check", ["four-fifths", "selection_rate:difference=0.05"])
@pytest.mark.parametrize("added_rate", [0, 0.025])
def test_compare_is_inconclusive_if_a_stratum_of_one_group_is_declined(check, added_rate):
    """Women lose 4 points in their own product, and gain at most 2.5 in the one that they share."""
    is_exclusive = IS_WOMAN & (UNIFORMS[0] < 0.04)
    product, limit = np.where(is_exclusive, "own", "shared"), np.where(IS_WOMAN, 0.72, 0.78)
    old, new = is_exclusive | (UNIFORMS[1] < limit), ~is_exclusive & (UNIFORMS[1] < limit + added_rate * IS_WOMAN)
    models = {"old": make_predictions(old, product), "new": make_predictions(new, product)}
    result = eh.compare(models, by="sex", within="product", checks=check, favourable=1)
    assert get_finding(result, "gap_change").verdict == "inconclusive"
    assert get_test(result, kind="growth", stratum=None)["reason_code"] == "unmatched_strata"


def test_stratum_that_the_standardised_gap_hides_exceeds():
    small = UNIFORMS[0] < 0.05
    product, options = np.where(small, "small", "large"), {"by": "sex", "within": "product", "checks": "four-fifths"}
    fair = UNIFORMS[1] < 0.7
    check = get_finding(eh.audit(make_predictions(fair & ~(small & IS_WOMAN), product), **options), "check")
    assert (check.verdict, check.evidence["stratum"], check.evidence["worse_off"]) == ("exceeds", ["small"], ["F"])
    assert eh.audit(make_predictions(fair, product), **options).passes()


@pytest.mark.parametrize("adds_positives", [True, False])
def test_compare_bounds_precision_if_the_baseline_selected_the_labelled_rows(adds_positives):
    sick = UNIFORMS[0] < 0.3
    old = sick ^ (UNIFORMS[1] < 0.02)
    new = old | (IS_WOMAN & ~sick & (UNIFORMS[2] < 0.3)) if adds_positives else old & (UNIFORMS[2] < 0.9)
    labels = np.where(old, sick, np.nan)
    models = {"old": make_predictions(old, labels=labels), "new": make_predictions(new, labels=labels)}
    result = eh.compare(models, by="sex", checks="precision:difference=0.05", performance=["precision"], margin=0.05)
    assert result.passes(fail_on="inconclusive") != adds_positives
    assert (get_test(result, kind="growth")["reason_code"] == "missing_labels") == adds_positives


def test_weighted_flips_harm_the_group_that_loses_by_weight():
    """He alone is approved in 40 pairs of weight 15, and she alone in 150 of weight 1, of a weight of 1,560."""
    pair = np.arange(1_000)
    he, she, weights = pair < 40, pair >= 850, np.where(pair < 40, 15, 1)
    inputs = eh.Predictions(
        decisions=1 * np.append(he, she),
        groups={"g": np.repeat(["he", "she"], 1_000)},
        pairs=np.tile(pair, 2),
        weights=np.tile(weights, 2),
    )
    result = eh.audit(inputs, reference={"g": "he"}, favourable=1)
    assert get_finding(result, "decision_gap").evidence["worse_off"] == ["she"]
    assert get_test(result, measure="flip_rate")["estimate"] == pytest.approx(750 / 1560)


def test_incomplete_pair_does_not_hide_a_growth_in_flips():
    pair = np.arange(1_000)
    he = pair % 2

    def make_pairs(she):
        columns = np.append(he, she), np.repeat(["he", "she"], 1_000), np.tile(pair, 2)
        decisions, groups, pairs = (column[1:] for column in columns)
        return eh.Predictions(decisions=decisions, groups={"g": groups}, pairs=pairs)

    for she, verdict in ((np.where(pair < 400, 1 - he, he), "worse"), (he, "inconclusive")):
        result = eh.compare({"old": make_pairs(he), "new": make_pairs(she)}, reference={"g": "he"})
        assert get_finding(result, "gap_change").verdict == verdict


def test_compare_against_reference_ignores_harm_to_the_reference():
    models = {
        name: make_predictions(UNIFORMS[0] < np.where(IS_WOMAN, rate, 0.7))
        for name, rate in (("old", 0.9), ("new", 0.2))
    }
    options = {"checks": "favourable_rate:difference=0.05", "against": "reference", "reference": {"sex": "F"}}
    change = get_finding(eh.compare(models, favourable=1, **options), "gap_change")
    assert change.verdict == "no_worse"
    assert (change.evidence["group"], change.evidence["reference"]) == (["M"], ["F"])
    assert [change.evidence[name] for name in ("before", "after")] == pytest.approx([-0.2, 0.5], abs=0.02)


@pytest.mark.parametrize(("favourable", "harmed"), [(1, False), (0, True)])
def test_lower_precision_harms_only_if_the_positive_decision_is_unfavourable(favourable, harmed):
    inputs = make_predictions(UNIFORMS[0] < np.where(IS_WOMAN, 0.8, 0.5), labels=UNIFORMS[0] < 0.45)
    check = get_finding(eh.audit(inputs, checks="precision:difference=0.05", favourable=favourable), "check")
    assert (check.verdict, check.evidence["worse_off"] == ["F"]) == ("exceeds", harmed)


@pytest.mark.parametrize(
    ("unlabelled_positives", "in_both_groups", "passes"),
    [(0, False, False), (6, False, False), (6, True, True)],
    ids=["by decision and group", "by group", "uniform"],
)
def test_differentially_missing_labels_prevent_within_in_a_small_sample(unlabelled_positives, in_both_groups, passes):
    """Each group has 237 rows and 36 positive decisions, and lacks 42 labels if it lacks any."""
    indices = np.tile(np.arange(237), 2)
    is_woman, decisions = np.arange(474) < 237, indices < 36
    is_missing = (indices >= 195 + unlabelled_positives) | (indices < unlabelled_positives)
    labels = np.where(is_missing & (is_woman | in_both_groups), np.nan, decisions)
    inputs = eh.Predictions(0.1 + 0.8 * decisions, labels=labels, groups={"woman": is_woman})
    assert eh.audit(inputs, checks="true_positive_rate:difference=0.2").passes() == passes
