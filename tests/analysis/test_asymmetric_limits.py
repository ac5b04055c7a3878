"""With asymmetric ratio limits, two non-reference groups must be within the limits in both orders."""

import numpy as np
import pytest

import evenhand as eh

CHECKS = [eh.Check("selection_rate", ratio=(0.8, 2))]


def make_predictions(rates):
    """The reference group R is the largest, and has a rate of 0.3."""
    counts = {"R": (12_000, 40_000)} | {name: (round(rate * 20_000), 20_000) for name, rate in rates.items()}
    decisions = np.concatenate([np.arange(row_count) < selected for selected, row_count in counts.values()])
    groups = np.repeat(list(counts), [row_count for _, row_count in counts.values()])
    return eh.Predictions(decisions=decisions * 1, groups={"group": groups, "week": np.arange(len(groups)) % 2})


@pytest.mark.parametrize("names", ["AB", "BA"])
@pytest.mark.parametrize(("lower_rate", "passes"), [(0.3, False), (0.42, True)])
def test_verdict_does_not_depend_on_the_order_of_the_names(names, lower_rate, passes):
    """Both ratios to R are within 0.8 to 2. Between the other two groups, 0.3 / 0.45 is not, and 0.42 / 0.45 is."""
    predictions = make_predictions(dict(zip(names, (lower_rate, 0.45), strict=True)))
    result = eh.audit(predictions, by="group", checks=CHECKS, favourable=1)
    assert (result.passes(), result.passes(fail_on="exceeds")) == (passes, passes)
    monitoring = eh.monitor(predictions, over="week", by="group", checks=CHECKS, favourable=1)
    assert monitoring.table("alarms").is_empty() == passes
    assert ("exceeds" not in monitoring.table("cumulative")["verdict"]) == passes
    if not passes:
        row = result.tests.filter(verdict="exceeds").row(0, named=True)
        assert (row["group"], row["reference"]) == ([names[0]], [names[1]])
        assert (row["limit_low"], row["limit_high"]) == pytest.approx((0.8, 1.25))
