"""Conclusions must not rest on an assumed favourable decision, a placeholder date or the order of columns."""

import numpy as np
import pandas as pd
import pytest

import evenhand as eh

AGAINST_WHITE = {"by": "race", "reference": {"race": "White"}, "against": "reference", "checks": "four-fifths"}


def build_declines(black_rate, dates=("2025-01-15",)):
    """Return 2,000 applicants of each race, of whom 25% of White and `black_rate` of Black are declined (1)."""
    declined = np.concatenate([np.arange(2000) < 2000 * rate for rate in (0.25, black_rate)])
    groups = {"race": np.repeat(["White", "Black"], 2000), "date": np.resize(dates, 4000)}
    return eh.Predictions(decisions=declined.astype(int), groups=groups)


@pytest.mark.parametrize(
    ("favourable", "estimate", "limits", "verdict"),
    [(None, 2, (0.8, 1.25), "exceeds"), (0, 0.5 / 0.75, (0.8, None), "exceeds"), (1, 2, (0.8, None), "within")],
)
def test_limit_against_reference_is_one_sided_only_with_favourable(favourable, estimate, limits, verdict):
    result = eh.audit(build_declines(0.5), favourable=favourable, **AGAINST_WHITE)
    (test,) = result.tests.to_dicts()
    assert (test["estimate"], (test["limit_low"], test["limit_high"])) == (pytest.approx(estimate), limits)
    assert test["verdict"] == result.gaps.filter(measure="favourable_rate", form="ratio")["verdict"].item() == verdict


def test_compare_and_monitor_fail_without_favourable():
    assert not eh.monitor(build_declines(0.5), over="date", **AGAINST_WHITE).passes(fail_on="exceeds")
    models = {"old": build_declines(0.3), "new": build_declines(0.5)}
    assert not eh.compare(models, **AGAINST_WHITE).passes(fail_on="worse")


@pytest.mark.parametrize(
    "dates",
    [("1900-01-01", "2025-01-15"), ("2025-01-15", "9999-12-31"), (19700101, 20250115), ("01/01/1970", "15/01/2025")],
)
def test_placeholder_date_is_an_error(dates):
    with pytest.raises(eh.InputError, match="placeholder"):
        eh.monitor(build_declines(0.25, dates), over="date", by="race")


def test_score_columns_are_matched_to_labels_by_name():
    labels = pd.DataFrame({"mass": [1, 1, 0, 0] * 25, "fluid": [0, 1, 1, 0] * 25})
    scores, threshold = labels * [0.2, 0.5] + 0.1, {"fluid": 0.5, "mass": 0.2}
    for provided in (labels, labels[["fluid", "mass"]], labels.to_numpy()):
        predictions = eh.Predictions(
            scores, dims="row,output", labels=provided, groups={"g": ["A"] * 100}, threshold=threshold
        )
        accuracy = eh.audit(predictions).table("groups").filter(measure="accuracy", by="g")
        assert dict(accuracy.select("output", "estimate").rows()) == {"mass": 1, "fluid": 1}
