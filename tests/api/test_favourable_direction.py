"""Which group is worse off, for decisions and for predicted values."""

import numpy as np
import pytest

import evenhand as eh


def build_decisions(rates, rows=4_000, **options):
    """Each group has exactly its rate of positive decisions."""
    sizes = rows if isinstance(rows, dict) else dict.fromkeys(rates, rows)
    decisions = np.concatenate([np.arange(sizes[name]) < round(rate * sizes[name]) for name, rate in rates.items()])
    groups = {"g": np.repeat(list(rates), list(sizes.values()))}
    return eh.Predictions(decisions=decisions.astype(int), groups=groups, **options)


@pytest.mark.parametrize(("favourable", "worse_off"), [(1, "B"), (0, "A")])
def test_the_direction_says_who_is_worse_off(favourable, worse_off):
    finding = eh.audit(build_decisions({"A": 0.6, "B": 0.3}), favourable=favourable).findings[0]
    assert finding.evidence["worse_off"] == [worse_off]
    assert f"{worse_off} is worse off" in finding.evidence["headline"]


def test_a_check_names_every_group_that_fails_it_the_worst_first():
    rates = {"Asian": 0.5, "Black": 0.24, "Hispanic": 0.3, "White": 0.34}
    finding = eh.audit(
        build_decisions(rates, dict.fromkeys(rates, 2_000) | {"White": 9_000}), checks="four-fifths"
    ).findings[0]
    assert finding.evidence["failing"] == [["Black"], ["Hispanic"], ["White"]]
    assert (finding.evidence["worse_off"], finding.evidence["estimate"]) == (["Black"], pytest.approx(0.24 / 0.5))


def test_decision_names_change_no_stored_value():
    predictions, names = build_decisions({"A": 0.6, "B": 0.3}), {0: "approved", 1: "declined"}
    plain, named = (
        eh.audit(predictions, favourable=0, checks="four-fifths", decision_names=option) for option in (None, names)
    )
    assert "Proportion declined" in repr(named)
    assert plain.gaps.equals(named.gaps)
    with pytest.raises(eh.InputError, match="decision_names"):
        eh.audit(predictions, decision_names={2: "deferred"})


def build_prices(offsets, **options):
    noise = np.tile([-0.3, -0.1, 0.1, 0.3], 500 * len(offsets))
    values = np.repeat(list(offsets.values()), 2_000) + noise
    return eh.Predictions(values[None], scale="value", groups={"g": np.repeat(list(offsets), 2_000)}, **options), values


def test_with_a_good_side_only_those_who_pay_more_fail():
    predictions = build_prices({"A": 4.7, "B": 5.2, "W": 5})[0]
    options = {"reference": {"g": "W"}, "against": "reference", "checks": "mean_prediction:difference=0.05"}
    failing = [
        eh.audit(predictions, favourable=option, **options).findings[0].evidence["failing"]
        for option in (None, "low", "high")
    ]
    assert failing == [[["A"], ["B"]], [["B"]], [["A"]]]
    with pytest.raises(eh.InputError, match="low or high"):
        eh.audit(predictions, favourable=1)


def test_a_ratio_of_predictions_needs_values_that_are_not_negative():
    finding = eh.audit(build_prices({"A": 4, "B": 6})[0], checks="mean_prediction:ratio=0.8").findings[0]
    assert (finding.verdict, finding.evidence["estimate"]) == ("exceeds", pytest.approx(4 / 6))
    with pytest.raises(eh.InputError, match="negative"):
        eh.audit(build_prices({"A": 0.2, "B": 6})[0], checks="mean_prediction:ratio=0.8")


@pytest.mark.parametrize("true_positives", [0, 1, 2, 3])
def test_few_true_positives_exceed_with_clusters(true_positives):
    decisions = np.r_[np.arange(20) < true_positives, np.arange(40) < 38, np.arange(700) < 20]
    groups = {"sex": ["F"] * 20 + ["M"] * 40 + ["F", "M"] * 350}
    predictions = eh.Predictions(
        decisions=decisions, labels=np.arange(760) < 60, groups=groups, clusters=np.r_[:759, 758]
    )
    assert eh.audit(predictions, checks="true_positive_rate:difference=0.1").findings[0].verdict == "exceeds"
