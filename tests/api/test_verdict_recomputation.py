"""Every verdict and both gates follow from the stored JSON, by rules that are restated here."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from scipy.special import expit, softmax

import evenhand as eh

CASE_COUNT = 16
CHECKS = [
    "four-fifths",
    "selection_rate:difference=0.1",
    "false_negative_rate:ratio=0.8",
    "equalized_odds:difference=0.2",
]


def recompute_verdict(row):
    if row["low"] is None and row["high"] is None:
        return "not_assessable"
    low, limit_low = (-math.inf if row[name] is None else row[name] for name in ("low", "limit_low"))
    high, limit_high = (math.inf if row[name] is None else row[name] for name in ("high", "limit_high"))
    assert low <= high
    if limit_low <= low and high <= limit_high:
        return "within"
    return "exceeds" if high < limit_low or low > limit_high else "inconclusive"


def recompute_gates(document):
    """Return whether the lenient and the strict gate pass."""
    rows = [row | {"verdict": recompute_verdict(row)} for row in document["tests"]]
    exceeds = any(row["verdict"] == "exceeds" for row in rows)
    is_assessed = any(
        row["verdict"] in ("within", "exceeds") or None not in (row["low"], row["high"])
        for row in rows
        if row["kind"] != "loss"
    )
    is_blocked = any(diagnostic["blocks_gate"] for diagnostic in document["diagnostics"])
    lenient = is_assessed and not is_blocked and not document.get("alarms", exceeds)
    return lenient, lenient and not exceeds and all(row["verdict"] == "within" for row in rows if row["required"])


def make_models(seed):
    """Return two models' predictions on the same rows, and options that suit them."""
    rng = np.random.default_rng(seed)
    task = ["binary", "binary", "multiclass", "regression"][seed % 4]
    row_count, member_count = rng.choice([60, 1500, 12_000], p=[0.15, 0.35, 0.5]), rng.choice([1, 1, 3])
    groups = rng.choice(list("ABC"), row_count, p=[0.55, 0.448, 0.002] if rng.random() < 0.3 else [0.55, 0.45, 0])
    signal = rng.normal(0, 1.5, (row_count, 3))
    labels = {
        "binary": rng.random(row_count) < expit(signal[:, 0]),
        "multiclass": (signal + rng.gumbel(size=signal.shape)).argmax(axis=1),
        "regression": rng.normal(10 + signal[:, 0]),
    }[task]
    is_missing = (groups == "B") & (signal[:, 0] < 0) & (rng.random(row_count) < rng.choice([0, 0, 0, 0.3, 1]))
    is_unknown = (signal[:, 0] > 0) & (rng.random(row_count) < rng.choice([0, 0, 0, 0.1]))
    columns = {"g": np.where(is_unknown, "", groups), "s": rng.integers(2, size=row_count)}
    shared = {
        "labels": np.where(is_missing, np.nan, labels),
        "groups": columns | {"month": np.arange(row_count) % 4},
        "weights": rng.uniform(1, 2, row_count) if rng.random() < 0.2 else None,
    }
    logits = signal + rng.normal(0, 0.3, (member_count, row_count, 3))
    models = {}
    for name, shift in (("old", 0), ("new", rng.choice([0, 0, 0.3, 2]))):
        shifted = logits - shift * (groups == "B")[:, None] * np.array([1, 0, 0])
        if task == "multiclass":
            models[name] = eh.Predictions(softmax(shifted, axis=-1), dims=("member", "row", "class"), **shared)
        elif task == "regression":
            models[name] = eh.Predictions(10 + shifted[..., 0], scale="value", **shared)
        else:
            models[name] = eh.Predictions(expit(shifted[..., 0]), **shared)
    options = {"by": "g", "unknown": "exclude", "within": "s" if rng.random() < 0.3 else None}
    if rng.random() < 0.5:
        options["favourable"] = "high" if task == "regression" else int(rng.integers(2))
    if rng.random() < 0.3:
        options |= {"against": "reference", "reference": {"g": "A"}}
    if task == "binary" and rng.random() < 0.5:
        options["checks"] = rng.choice(CHECKS, 2, replace=False).tolist()
    return models, options, "mean_absolute_error" if task == "regression" else "accuracy"


def run_analysis(analysis, seed):
    models, options, measure = make_models(seed)
    if analysis == "compare":
        return eh.compare(models, **options)
    if analysis == "monitor":
        return eh.monitor(models["new"], over="month", **options)
    if analysis == "search":
        return eh.search(models["new"], among=["g", "s"], measure=measure)
    return eh.audit(models["new"], **options)


@pytest.mark.parametrize("analysis", ["audit", "compare", "monitor", "search"])
def test_verdicts_and_gates_follow_from_the_stored_rows(analysis, tmp_path):
    verdict_counts, outcomes = Counter(), set()
    for seed in range(CASE_COUNT):
        run_analysis(analysis, seed).write_json(tmp_path / f"{seed}.json")
        document = json.loads((tmp_path / f"{seed}.json").read_text(encoding="utf-8"))
        for row in document["tests"]:
            assert row["verdict"] == recompute_verdict(row), (seed, row)
            assert row["reason_code"] or row["verdict"] != "not_assessable", (seed, row)
        verdict_counts.update(row["verdict"] for row in document["tests"])
        lenient, strict = recompute_gates(document)
        result = eh.read_audit(tmp_path / f"{seed}.json")
        assert result.passes(fail_on="worse" if analysis == "compare" else "exceeds") == lenient, seed
        assert result.passes() == (lenient if analysis == "search" else strict), seed
        outcomes.add((lenient, strict))
    # The cases must exercise every branch of the rules.
    assert verdict_counts.keys() >= {"exceeds", "inconclusive"}
    assert analysis == "search" or len(verdict_counts) == 4
    assert {lenient for lenient, _ in outcomes} == {False, True}
    assert analysis == "search" or len(outcomes) == 3
