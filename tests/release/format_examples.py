"""The inputs of the golden files in tests/golden/0.2 and later."""

import numpy as np
import polars as pl

import evenhand as eh
from tests.helpers import generate_arrays


def make_predictions_by_format():
    scores, labels, group = generate_arrays(300, 3)
    common = {"groups": {"g": group}, "ids": np.arange(300)}
    both = np.stack([scores, 1 - scores[::-1] ** 2], axis=-1)
    return {
        "regression": eh.Predictions(10 * scores, scale="value", variances=1 + scores, labels=10.0 * labels, **common),
        "labels": eh.Predictions(
            both,
            dims=("member", "row", "output"),
            labels={"x": labels, "y": 1 - labels},
            threshold={"y": 0.7},
            **common,
        ),
    }


def make_results_by_format():
    scores, labels, group = generate_arrays(3000)
    columns = {"g": group, "week": np.arange(3000) % 3}
    old, new = (
        eh.Predictions(scores ** np.where(group == "A", power, 1), labels=labels, groups=columns) for power in (1, 3)
    )
    return {
        "comparison": eh.compare({"new": new, "old": old}, by="g"),
        "monitoring": eh.monitor(new, over="week"),
        "search": eh.search(new, among=["g", "week"], measure="false_negative_rate"),
        "audit-sets": eh.audit(new, by="g", policy=eh.mitigate(old, by="g", constraint="equal_coverage")),
        "audit-referral": eh.audit(new, by="g", refer=0.2),
        **{f"audit-{name}": eh.audit(made) for name, made in make_predictions_by_format().items()},
    }


def make_named_label(name="repaid"):
    scores, labels, group = generate_arrays(300, 1)
    return eh.Predictions(scores[0], labels=pl.Series(name, labels), groups={"g": group})
