"""An audit recognises a policy's fitting rows, and no others."""

import numpy as np
import pytest
from scipy.special import expit

import evenhand as eh
from evenhand._data.predictions import unwrap_predictions
from evenhand._mitigation.fingerprint import Fingerprint
from evenhand._mitigation.fingerprint import _hash_rows as hash_rows
from evenhand._schema.policy import FittingRows

pytestmark = pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
QUANTISERS = {
    "float64": lambda logits: logits,
    "float16": lambda logits: logits.astype(np.float16),
    "two decimals": lambda logits: logits.round(2),
    "integers": lambda logits: logits.round(),
}


def make_rows(seed, precision, row_count=20_000, *, labelled=True, indices=slice(None)):
    rng = np.random.default_rng(seed)
    logits, groups = rng.normal(0, 2, row_count), rng.integers(2, size=row_count)
    labels = (rng.random(row_count) < expit(logits))[indices] if labelled else None
    scores = QUANTISERS[precision](logits)[indices]
    return eh.Predictions(scores, scale="logit", labels=labels, groups={"g": groups[indices]})


def fit_policy(rows):
    return eh.mitigate(rows, by="g", constraint="demographic_parity", tolerance=0.2)


def is_match(fit, rows):
    return Fingerprint(fit.sketch).add(unwrap_predictions(rows)).contains_fitting_rows(fit)


@pytest.mark.parametrize("precision", QUANTISERS)
@pytest.mark.parametrize("fitting_row_count", [1000, 20_000])
def test_new_rows_do_not_match(precision, fitting_row_count):
    fit = fit_policy(make_rows(0, precision, fitting_row_count))._record.fit
    assert not any(is_match(fit, make_rows(seed, precision, labelled=seed % 2)) for seed in range(1, 11))


@pytest.mark.parametrize("precision", QUANTISERS)
def test_fitting_rows_match_without_labels_in_any_order(precision):
    policy = fit_policy(make_rows(0, precision, 3000))
    rows = make_rows(0, precision, 3000, labelled=False, indices=slice(None, None, -1))
    assert "policy_fitted_on_these_rows" in [finding.code for finding in eh.audit(rows, by="g", policy=policy).findings]


def test_superset_matches_and_small_overlap_does_not():
    fit = fit_policy(make_rows(0, "float64", indices=slice(5000)))._record.fit
    assert is_match(fit, make_rows(0, "float64", labelled=False))
    assert not is_match(fit, make_rows(0, "float64", indices=slice(4000, None)))


def test_sum_of_partitions_equals_unpartitioned_fingerprint():
    first, second, combined = (
        Fingerprint().add(unwrap_predictions(make_rows(0, "float16", indices=indices)))
        for indices in (slice(7000), slice(7000, None), slice(None))
    )
    assert (first + second).to_record(20_000) == combined.to_record(20_000)


@pytest.mark.parametrize(("precision", "seed", "expected"), [("float64", 0, True), ("float16", 1, False)])
def test_sketch_of_format_version_3_is_still_used(precision, seed, expected):
    fitting = unwrap_predictions(make_rows(0, precision, indices=slice(2000)))
    hashes = np.unique(hash_rows(fitting.ensemble.scores[0, 0].astype(float), fitting.rows.labels))[:32]
    fit = FittingRows(rows=2000, digest="", sketch=hashes.astype(">u8").tobytes().hex())
    assert is_match(fit, make_rows(seed, precision)) == expected
