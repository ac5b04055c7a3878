"""Policies of prediction sets with equal coverage."""

from unittest import mock

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.helpers import generate_arrays, generate_predictions, get_finding, get_row

EQUAL_COVERAGE = {"by": "g", "constraint": "equal_coverage"}


def test_pooled_sets_equal_crepes():
    from crepes import ConformalClassifier

    (scores, labels, _), new_rows = (
        generate_arrays(500, groups="A", classes=3),
        generate_predictions(seed=1, groups="A", classes=3),
    )
    peer = ConformalClassifier().fit(1 - scores.mean(axis=0)[np.arange(500), labels], bins=labels)
    hinge = 1 - new_rows.scores[0].mean(axis=0)
    expected = [peer.predict_set(hinge, bins=np.full(400, k), confidence=0.9, smoothing=False)[:, k] for k in range(3)]
    assert (
        eh.mitigate(generate_predictions(500, groups="A", classes=3), **EQUAL_COVERAGE).sets(new_rows)
        == np.array(expected).T
    ).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_sets_cover_at_their_level_in_each_group_and_label(classes):
    new_rows, (_, labels, group) = (
        generate_predictions(6000, seed=999, classes=classes),
        generate_arrays(6000, seed=999, classes=classes),
    )
    policies = [
        eh.mitigate(generate_predictions(600, seed=seed, classes=classes), coverage=0.8, **EQUAL_COVERAGE)
        for seed in range(60)
    ]
    covered = np.mean([policy.sets(new_rows)[np.arange(6000), labels] for policy in policies], axis=0)
    for cell in ((group == g) & (labels == y) for g in "AB" for y in range(classes)):
        assert covered[cell].mean() == pytest.approx(0.805, abs=0.03)


def test_undersized_cell_always_includes_its_class_and_warns():
    labels = np.array([1] * 8 + [0] * 30 + [1] * 9 + [0] * 30)
    dataset = eh.Predictions(np.linspace(0.1, 0.9, 77), labels=labels, groups={"g": ["A"] * 38 + ["B"] * 39})
    with pytest.warns(eh.EvenhandWarning, match=r"takes 9: A with “1” \(8 rows\)"):
        policy = eh.mitigate(dataset, **EQUAL_COVERAGE)
    assert policy.sets(eh.Predictions([0.01, 0.01], groups={"g": ["A", "B"]}))[:, 1].tolist() == [True, False]


def test_audit_measures_sets_and_detects_low_coverage_after_shift():
    policy, (scores, labels, group) = (
        eh.mitigate(generate_predictions(4000), **EQUAL_COVERAGE),
        generate_arrays(4000, seed=1),
    )
    new_rows = generate_predictions(4000, seed=1)
    sets, groups = policy.sets(new_rows), eh.audit(new_rows, policy=policy).groups
    cell = (group == "A") & (labels == 1)
    assert get_row(groups, "set_coverage", "A", model="policy", label="1")["estimate"] == pytest.approx(
        sets[cell, 1].mean()
    )
    assert get_row(groups, "set_size", "B", model="policy")["estimate"] == pytest.approx(
        sets[group == "B"].sum(1).mean()
    )
    shifted = eh.audit(eh.Predictions(scores**3, labels=labels, groups={"g": group}), policy=policy)
    assert get_finding(shifted, "low_coverage").evidence["label"] == "1"


def test_streamed_sets_are_slightly_conservative(tmp_path):
    (dataset := generate_predictions(5000)).write_parquet(tmp_path / "p.parquet")
    with mock.patch("evenhand._io.shards.VALUES_PER_SHARD", 6_000):
        streamed = eh.mitigate(eh.scan_predictions(tmp_path / "p.parquet"), **EQUAL_COVERAGE)
    extra_classes = streamed.sets(dataset).astype(int) - eh.mitigate(dataset, **EQUAL_COVERAGE).sets(dataset)
    assert (extra_classes.min(), extra_classes.mean() < 0.002) == (0, True)


def test_mitigate_and_apply_commands_support_sets(run):
    generate_predictions(900, classes=3).write_parquet("fit.parquet")
    (new_rows := generate_predictions(300, seed=1, classes=3)).write_parquet("new.parquet")
    fitted = run(
        "mitigate fit.parquet --by g --constraint equal_coverage --coverage 0.8 --out p.json --test "
        "new.parquet --html r.html"
    )
    assert (fitted.code, "coverage" in fitted.out) == (0, True), fitted.err
    assert run("apply new.parquet --policy p.json --out sets.csv").code == 0
    assert (pl.read_csv("sets.csv").drop("row").to_numpy() == eh.read_policy("p.json").sets(new_rows)).all()
    assert (
        "takes only --coverage"
        in run("mitigate fit.parquet --by g --constraint equal_coverage --tolerance 0.1 --out q.json").err
    )
