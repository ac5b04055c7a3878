"""Invariance of the estimates. Every measure in the catalogue is covered automatically."""

from functools import cache
from unittest import mock

import numpy as np
import pytest

import evenhand as eh
from evenhand._measures import accumulator
from evenhand._measures.tasks import MEASURES, POOLED_MEASURES, REGRESSION_MEASURES
from tests.helpers import generate_arrays

ROW_COUNT = 900
SHUFFLED_ORDER = np.random.default_rng(1).permutation(ROW_COUNT)
# These names sort in a different order from the originals.
NEW_NAMES = {"A": "zebra", "B": "moth", "C": "ant"}


MEASURES_BY_KIND = {
    "two classes": MEASURES,
    "three classes": {
        name: measure
        for name, measure in MEASURES.items()
        if not {"two_classes", "favourable"} & {*measure.requirements}
    },
    "regression": REGRESSION_MEASURES,
    "several labels": POOLED_MEASURES,
}


def make_inputs(kind, order):
    """Return the scores, and the keyword arguments of `Predictions` that depend on the kind of model."""
    scores, labels, _ = generate_arrays(ROW_COUNT, groups="ABC", classes=3 if kind == "three classes" else 2)
    options = {"dims": ("member", "row", "class")[: scores.ndim], "labels": labels[order]}
    if kind == "regression":
        targets = scores.mean(axis=0) + np.random.default_rng(3).normal(0, 0.3, ROW_COUNT)
        options |= {"scale": "value", "labels": targets[order], "variances": scores[:, order] / 5}
    if kind == "several labels":
        scores = np.stack([scores, scores[:, ::-1]], axis=-1)
        options = {"dims": ("member", "row", "output"), "labels": {"x": labels[order], "y": labels[::-1][order]}}
    return scores[:, order], options


def run_audit(kind, order=slice(None), weight_factor=1, names=None):
    """Return each measure's (estimate, low, high), keyed by table row under the original group names."""
    scores, options = make_inputs(kind, order)
    _, _, group = generate_arrays(ROW_COUNT, groups="ABC")
    names = names or dict(zip("ABC", "ABC", strict=True))
    data = eh.Predictions(
        scores,
        **options,
        groups={"g": [names[name] for name in group[order]]},
        ids=np.arange(ROW_COUNT)[order],
        weights=weight_factor * np.random.default_rng(2).lognormal(0, 0.5, ROW_COUNT)[order],
    )
    result = eh.audit(data, reference={"g": names["A"]})
    old_names = {new: old for old, new in names.items()}
    estimates = {}
    for table in ("groups", "gaps", "benefits"):
        for row in result._document[table]:
            original_groups = {old_names[name] for name in [*row["group"], *(row.get("reference") or [])]}
            key = (
                table,
                *sorted(original_groups),
                *(row.get(name) for name in ("class", "label", "model", "form", "output")),
            )
            estimates.setdefault(row["measure"], {})[key] = np.array([row["estimate"], row["low"], row["high"]], float)
    return estimates


def run_audit_in_small_chunks(kind):
    with mock.patch.multiple(accumulator, _MAX_SCORES_PER_CHUNK=1, _MIN_ROWS_PER_CHUNK=70):
        return run_audit(kind)


AUDIT_VARIANTS = {
    "row order": lambda kind: run_audit(kind, order=SHUFFLED_ORDER),
    "doubled weights": lambda kind: run_audit(kind, weight_factor=2),
    "chunking": run_audit_in_small_chunks,
    "renamed groups": lambda kind: run_audit(kind, names=NEW_NAMES),
}


@cache
def get_cached_audit(change, kind):
    return AUDIT_VARIANTS.get(change, run_audit)(kind)


@pytest.mark.parametrize("kind", MEASURES_BY_KIND)
@pytest.mark.parametrize("change", AUDIT_VARIANTS)
def test_estimates_are_invariant(change, kind):
    before, after = get_cached_audit(None, kind), get_cached_audit(change, kind)
    assert before.keys() == after.keys()
    assert before.keys() >= {name for name, measure in MEASURES_BY_KIND[kind].items() if not measure.requires_sets}
    for measure, rows in before.items():
        for key, expected in rows.items():
            assert after[measure][key] == pytest.approx(expected, rel=1e-8, abs=1e-10, nan_ok=True), (measure, key)
