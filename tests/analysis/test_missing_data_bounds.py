"""The worst-case bounds against hand calculation.

Each audit has one check and two groups, so its row has the pointwise interval of `gaps`, moved by the bounds.
"""

import numpy as np
import pytest
from scipy.stats import binomtest, norm

import evenhand as eh
from tests.analysis.lookups import get_test
from tests.helpers import get_row


def compute_wilson_limits(successes, trials):
    return binomtest(successes, trials).proportion_ci(1 - 2 * norm.sf(2.5), method="wilson")


def make_predictions(cells, weights=None):
    """Expand each group's (true positives, false positives, unlabelled selected, and the same three of the rejected).

    The rejected are in the order (false negatives, true negatives, unlabelled). `weights` has the layout of `cells`.
    """
    counts = np.ravel(list(cells.values()))
    decisions, labels = (np.tile(values, len(cells)) for values in ([1, 1, 1, 0, 0, 0], [1, 0, np.nan] * 2))
    return eh.Predictions(
        decisions=np.repeat(decisions, counts),
        labels=np.repeat(labels, counts),
        groups={"g": np.repeat(np.repeat(list(cells), 6), counts)},
        weights=None if weights is None else np.repeat(np.ravel(list(weights.values())), counts),
    )


def audit_pair(inputs, measure, form="difference", limit=0.05):
    """Return the test of B against A, and the same gap on the observed rows."""
    options = {"against": "reference", "reference": {"g": "A"}, "favourable": 1, "unknown": "exclude"}
    result = eh.audit(inputs, by="g", checks=f"{measure}:{form}={limit}", **options)
    return get_test(result), get_row(result.gaps, measure, "B", form=form)


def compute_shifts(test, observed):
    return observed["low"] - test["low"], test["high"] - observed["high"]


COMPLETE = (800, 200, 0, 200, 800, 0)
# The response rate of B's rejected rows is 0.9, and that of the other cells is 1.
MISSING_REJECTED = {"A": COMPLETE, "B": (800, 200, 0, 200, 700, 100)}
LACKING = 1000 * (1 - compute_wilson_limits(900, 1000).high)


@pytest.mark.parametrize(
    ("measure", "expected_shifts"),
    [
        ("true_positive_rate", (0.8 - 800 / (1000 + LACKING), 0)),
        ("false_positive_rate", (200 / 900 - 200 / (900 + LACKING), 0)),
        ("accuracy", (15 / 19 - 1500 / (1900 + LACKING), (1500 + LACKING) / (1900 + LACKING) - 15 / 19)),
        ("precision", (0, 0)),
        ("selection_rate", (0, 0)),
    ],
)
def test_lacking_labels_take_the_worst_value_each_way(measure, expected_shifts):
    test, observed = audit_pair(make_predictions(MISSING_REJECTED), measure)
    assert compute_shifts(test, observed) == pytest.approx(expected_shifts, abs=1e-9)
    assert test["reason_code"] == ("missing_labels" if any(expected_shifts) else None)


def test_ratio_is_scaled_by_the_worst_value_of_its_reference():
    cells = dict(zip("BA", MISSING_REJECTED.values(), strict=True))
    test, observed = audit_pair(make_predictions(cells), "true_positive_rate", "ratio", 0.8)
    assert (test["low"], test["high"]) == pytest.approx((observed["low"], observed["high"] * (1000 + LACKING) / 1000))


def test_target_response_rate_is_the_best_rate_plus_the_spread():
    """Response is 0.6 in three cells and 0.5 in B's rejected rows, so every cell lacks some rows."""
    cells = {"A": (2400, 600, 2000, 600, 2400, 2000), "B": (2400, 600, 2000, 500, 2000, 2500)}
    (best_low, best_high), worst_high = compute_wilson_limits(3000, 5000), compute_wilson_limits(2500, 5000).high
    target = best_low + (best_low - worst_high)
    lacking, worst_lacking = 5000 * (target - best_high), 5000 * (target - worst_high)
    a_down, a_up = 0.8 - 2400 / (3000 + lacking), (2400 + lacking) / (3000 + lacking) - 0.8
    b_down, b_up = 24 / 29 - 2400 / (2900 + worst_lacking), (2400 + lacking) / (2900 + lacking) - 24 / 29
    test, observed = audit_pair(make_predictions(cells), "true_positive_rate")
    assert compute_shifts(test, observed) == pytest.approx((b_down + a_up, b_up + a_down))


def test_uniform_missingness_changes_nothing():
    test, observed = audit_pair(make_predictions(dict.fromkeys("AB", (800, 200, 1000, 200, 800, 1000))), "accuracy")
    assert (test["verdict"], test["reason_code"], compute_shifts(test, observed)) == ("within", None, (0, 0))


def test_exceeds_is_decided_on_the_observed_rows():
    test, observed = audit_pair(
        make_predictions({"A": COMPLETE, "B": (400, 100, 500, 400, 600, 0)}), "true_positive_rate"
    )
    assert (test["verdict"], test["reason_code"], compute_shifts(test, observed)) == (
        "exceeds",
        "observed_rows",
        (0, 0),
    )


@pytest.mark.parametrize("scale", [1, 0.001, 700])
@pytest.mark.parametrize("labelled_weight", [2, 1.8, 1])
def test_inverse_probability_weights_restore_the_response_rate(labelled_weight, scale):
    """Half of B's 4,000 rejected rows have labels, so a weight of 2 is correct, and 1.8 gives a response of 0.9."""
    cells = {"A": (3200, 800, 0, 800, 3200, 0), "B": (3200, 800, 0, 400, 1600, 2000)}
    weights = {"A": np.full(6, scale), "B": scale * np.array([1, 1, 1, labelled_weight, labelled_weight, 1])}
    test, observed = audit_pair(make_predictions(cells, weights), "true_positive_rate")
    lacking = 4000 * (1 - compute_wilson_limits(round(2000 * labelled_weight), 4000).high)
    positives = 3200 + 400 * labelled_weight
    assert compute_shifts(test, observed) == pytest.approx(
        (3200 / positives - 3200 / (positives + lacking), 0), abs=1e-7
    )
    assert test["verdict"] == ("within" if labelled_weight == 2 else "inconclusive")


def test_rows_without_a_group_may_belong_to_either_group():
    """Of the 500 false negatives, 100 have no group. Every other (decision, label) cell is complete."""
    inputs = make_predictions({"A": COMPLETE, "B": COMPLETE, "": (0, 0, 0, 100, 0, 0)})
    shift = 0.8 - 800 / (1000 + 500 * (1 - compute_wilson_limits(400, 500).high))
    test, observed = audit_pair(inputs, "true_positive_rate")
    assert (test["reason_code"], compute_shifts(test, observed)) == ("missing_groups", pytest.approx((shift, shift)))


@pytest.mark.parametrize("missing_count", [0, 200, 270, 300, 600])
def test_regression_error_is_not_within_if_over_five_percent_of_a_group_lacks_labels(missing_count):
    """Labels are missing in the top quintile of B's 5,000 predictions."""
    values, errors = np.tile(np.linspace(0, 10, 5000), 2), np.tile(np.random.default_rng(0).normal(size=5000), 2)
    labels = np.where(np.arange(10_000) < 10_000 - missing_count, values + errors, np.nan)
    inputs = eh.Predictions(values, scale="value", labels=labels, groups={"g": np.repeat(["A", "B"], 5000)})
    test = get_test(eh.audit(inputs, checks="mean_absolute_error:ratio=0.8"))
    lacking_fraction = 1000 * (1 - compute_wilson_limits(1000 - missing_count, 1000).high) / 5000
    assert (lacking_fraction > 0.05) == (missing_count >= 300)
    assert (test["verdict"] == "within", test["reason_code"]) == (
        (False, "missing_labels") if missing_count >= 300 else (True, None)
    )


def test_regression_ignores_labels_that_are_missing_uniformly():
    rng = np.random.default_rng(0)
    values = rng.normal(10, 2, 10_000)
    labels = np.where(rng.random(10_000) < 0.4, np.nan, rng.normal(values))
    inputs = eh.Predictions(values, scale="value", labels=labels, groups={"g": np.arange(10_000) % 2})
    assert eh.audit(inputs).passes()


@pytest.mark.parametrize("unlabelled_weight", [0.5, 3])
def test_other_weights_give_the_labelled_fraction_of_the_weight(unlabelled_weight):
    """Inverse-probability weights would make the unlabelled rows 0.9 times as heavy as the others."""
    weights = {"A": np.ones(6), "B": [1, 1, 1, 1, 1, unlabelled_weight]}
    test, observed = audit_pair(make_predictions(MISSING_REJECTED, weights), "true_positive_rate")
    total = 900 + 100 * unlabelled_weight
    effective_count = round(total**2 / (900 + 100 * unlabelled_weight**2))
    lacking = total * (1 - compute_wilson_limits(round(effective_count * 900 / total), effective_count).high)
    assert compute_shifts(test, observed) == pytest.approx((0.8 - 800 / (1000 + lacking), 0), rel=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_dispersed_weights_do_not_hide_missing_labels(seed):
    """B's TPR is 0.8 among the labelled rows, and as low as 0.7 with the others."""
    counts = {"A": (4000, 1000, 0, 1000, 14_000, 0), "B": (4000, 1000, 0, 1000, 14_000, 700)}
    unweighted = make_predictions(counts)
    inputs = eh.Predictions(
        decisions=unweighted.scores[0, 0].astype(int),
        labels=unweighted.labels,
        groups=unweighted.groups,
        weights=np.random.default_rng(seed).lognormal(0, 0.7, 40_700),
    )
    test, _ = audit_pair(inputs, "true_positive_rate")
    assert (test["verdict"], test["reason_code"]) == ("inconclusive", "missing_labels")
