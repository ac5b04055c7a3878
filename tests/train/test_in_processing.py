"""In-processing methods, learning curves and regression."""

import json
import math

import numpy as np
import polars as pl
import pytest
import torch

import evenhand as eh
from evenhand.train import predict, train
from evenhand.train._in_processing import BatchLoss, BatchResult, compute_sample_weights
from tests.helpers import get_row, make_feature_table

GROUPS, LABELS = np.array([0, 0, 0, 0, 1, 1]), np.array([1, 1, 1, 0, 0, 0])


def test_sample_weights_match_hand_calculation():
    """P(g)P(y) / P(g, y) is 2/3, 2 and 1/2. The second group has no positive, so the three cells share all weight."""
    weights = np.array([2 / 3] * 3 + [2, 1 / 2, 1 / 2])
    assert compute_sample_weights("reweigh", GROUPS, LABELS, np.ones(6)) == pytest.approx(weights * 6 / 5)
    assert compute_sample_weights("balance", GROUPS, LABELS, np.ones(6)) == pytest.approx([2 / 3] * 3 + [2, 1, 1])


def make_batch(probabilities, groups=GROUPS):
    probabilities = torch.as_tensor(probabilities)[None]
    logits = torch.stack([(1 - probabilities).log(), probabilities.log()], dim=1)
    losses = torch.tensor([[1.0, 1, 1, 1, 3, 5]])
    return BatchResult(losses, logits, torch.tensor(LABELS[None]), torch.tensor(groups[None]), torch.ones(1, 6))


def test_penalty_matches_hand_calculation():
    """Among negatives the group means are 0.5 and 0.2. Only one group has positives, and a third has no rows."""
    probabilities = torch.tensor([0.9, 0.9, 0.9, 0.5, 0.1, 0.3], requires_grad=True)
    batch_loss = BatchLoss("penalty", strength=2, group_count=3)
    loss = batch_loss(make_batch(probabilities))
    loss.backward()
    assert loss.item() == pytest.approx(2 + 2 * 0.3)
    assert probabilities.grad.tolist() == pytest.approx([0, 0, 0, 2, -1, -1], abs=1e-5)
    assert batch_loss(make_batch(probabilities, 0 * GROUPS)).item() == pytest.approx(2)


def test_group_dro_matches_hand_calculation():
    """The groups' losses are 1 and 4, so each step multiplies the second group's odds by exp(0.1 × 3)."""
    batch_loss = BatchLoss("group-dro", strength=0.1, group_count=3)
    for step in (1, 2):
        assert batch_loss(make_batch([0.5] * 6)).item() == pytest.approx(1 + 3 / (1 + math.exp(-0.3 * step)))
        assert batch_loss(make_batch([0.5] * 6, 0 * GROUPS)).item() == pytest.approx(2)


@pytest.mark.parametrize(
    ("remedy", "method"),
    [("reweigh", "ensemble"), ("balance", "dropout"), ("group-dro", "ensemble"), ("penalty", "bayes-by-backprop")],
)
def test_in_processing_changes_model_and_leaves_audit_unweighted(remedy, method, tmp_path):
    options = {
        "label": "y",
        "positive": "yes",
        "by": "colour",
        "members": 2,
        "epochs": 3,
        "hidden": 8,
        "method": method,
    }
    baseline = train(make_feature_table(), out=tmp_path / "baseline", **options).test
    mitigated = train(make_feature_table(), out=tmp_path / remedy, remedy=remedy, **options).test
    assert not np.allclose(baseline.scores, mitigated.scores, atol=1e-6)
    assert not eh.audit(mitigated).meta["weighted"]
    assert len(predict(tmp_path / remedy, make_feature_table().drop("colour", "y"))) == 400
    stored = json.loads((tmp_path / remedy / "model.json").read_text())["settings"]
    assert (stored["remedy"], stored["strength"] is None) == (remedy, remedy in ("reweigh", "balance"))


@pytest.mark.slow
def test_learning_curve_distinguishes_small_sample_from_label_noise(tmp_path):
    rng = np.random.default_rng(0)
    group = np.repeat(["few", "noisy", "few", "noisy"], [160, 6000, 3000, 3000])
    features = rng.normal(size=(len(group), 12)) * np.where((group == "few")[:, None] == (np.arange(12) < 10), 1, 0)
    labels = (features.sum(axis=1) > 0) ^ ((group == "noisy") & (rng.random(len(group)) < 0.25))
    table = pl.DataFrame(features).with_columns(g=group, y=labels, split=np.repeat(["train", "test"], [6160, 6000]))
    options = {
        "label": "y",
        "by": "g",
        "split": "split",
        "members": 2,
        "hidden": 16,
        "epochs": 8,
        "learning_rate": 0.02,
    }
    trained = train(table, out=tmp_path, learning_curve=True, **options)
    assert trained.learning_curve["verdict"].to_list() == ["would_help", "would_help_little"]
    assert trained.learning_curve["worth_most"].to_list() == [True, False]
    assert "For few, more rows would help" in (tmp_path / "learning-curve.html").read_text(encoding="utf-8")
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
    assert train(table, out=tmp_path, learning_curve=True, **options).learning_curve.equals(trained.learning_curve)
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}


@pytest.mark.slow
def test_regression_ensemble_separates_aleatoric_and_epistemic_uncertainty(tmp_path):
    rng = np.random.default_rng(0)
    group = np.repeat(["baseline", "noisy", "rare"] * 2, [2000, 2000, 25, 1000, 1000, 1000])
    x = rng.normal(size=(len(group), 3))
    y = (
        50
        + 5 * np.where(group == "rare", np.sin(2 * x[:, 2]) + x[:, 1], x[:, 0])
        + rng.normal(0, np.where(group == "noisy", 4, 1))
    )
    table = pl.DataFrame(x).with_columns(g=group, y=y, split=np.repeat(["train", "test"], [4025, 3000]))
    test = train(
        table, out=tmp_path, label="y", by="g", group_features=True, split="split", task="regression", members=5
    ).test
    result = eh.audit(test, reference={"g": "baseline"})
    assert get_row(result.groups, "aleatoric", "noisy")["estimate"] == pytest.approx(16, rel=0.2)
    measures = ("aleatoric", "epistemic")
    noisy = {measure: get_row(result.gaps, measure, "noisy", form="ratio") for measure in measures}
    rare = {measure: get_row(result.gaps, measure, "rare", form="ratio") for measure in measures}
    assert (noisy["aleatoric"]["verdict"], rare["epistemic"]["verdict"]) == ("exceeds", "exceeds")
    assert rare["epistemic"]["low"] > noisy["epistemic"]["high"] > 0
    assert predict(tmp_path, table[-3000:]).scores == pytest.approx(test.scores, abs=1e-3)


def test_damaged_checkpoint_or_model_json_is_rejected(tmp_path):
    train(make_feature_table(), out=tmp_path, label="y", positive="yes", members=1, epochs=1)
    model_path, checkpoint_path = tmp_path / "model.json", tmp_path / "run-0-member-0.safetensors"
    content = json.loads(model_path.read_text())
    for features in (content["features"][1:], [content["features"][0] | {"scale": 0}, *content["features"][1:]]):
        model_path.write_text(json.dumps(content | {"features": features}))
        with pytest.raises(eh.InputError, match="cannot be used"):
            predict(tmp_path, make_feature_table())
    model_path.write_text(json.dumps(content))
    checkpoint_path.write_bytes(
        checkpoint_path.read_bytes()[:-5000] + bytes(4096) + checkpoint_path.read_bytes()[-904:]
    )
    with pytest.raises(eh.InputError, match="is damaged"):
        predict(tmp_path, make_feature_table())
