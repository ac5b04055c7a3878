"""Measures pooled over the labels of a multi-label model."""

from unittest import mock

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import evenhand as eh
from tests.helpers import get_finding, get_row

POOLED_MEASURE_NAMES = [
    "pooled_true_positive_rate",
    "pooled_false_positive_rate",
    "pooled_aleatoric",
    "pooled_epistemic",
]
DIMS = ("member", "row", "output")


def generate_multilabel_data(row_count=3000, separation_loss=1.5):
    """Return (scores, labels, group) for three labels. Group B's class separation is lower by `separation_loss`."""
    rng = np.random.default_rng(0)
    group, labels = rng.choice(["A", "B"], row_count), rng.random((row_count, 3)) < 0.3
    signal = np.where(labels, 1, -1) * (3 - separation_loss * (group == "B"))[:, None] + rng.normal(
        0, 1.5, (row_count, 3)
    )
    return expit(signal + rng.normal(0, 0.5, (4, row_count, 3))), labels * 1.0, group


def make_predictions(scores, labels, group, **options):
    return eh.Predictions(scores, dims=DIMS, labels=labels, groups={"g": group}, **options)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("design", ["plain", "weights", "clusters"])
def test_pooled_estimates_match_numpy(design, streamed, tmp_path):
    (scores, labels, group), rng = generate_multilabel_data(), np.random.default_rng(1)
    labels[rng.random(labels.shape) < 0.2] = np.nan
    weights = rng.integers(0, 4, len(group)) if design == "weights" else np.ones(len(group))
    options = {"weights": {"weights": weights}, "clusters": {"clusters": np.arange(len(group)) // 3}}.get(design, {})
    predictions = make_predictions(scores, labels, group, threshold={"x": 0.3, "y": 0.5, "z": 0.6}, **options)
    predictions.write_parquet(tmp_path / "p.parquet")
    with mock.patch("evenhand._io.shards.BYTES_PER_SHARD", 100_000):
        result = eh.audit(eh.scan_predictions(tmp_path / "p.parquet") if streamed else predictions)
    decisions, all_labels = scores.mean(axis=0) > [0.3, 0.5, 0.6], np.ones(labels.shape)
    values = [decisions, decisions, (2 * scores * (1 - scores)).mean(axis=0), 2 * scores.var(axis=0)]
    for measure, label_values, is_included in zip(
        POOLED_MEASURE_NAMES, values, [labels == 1, labels == 0, all_labels, all_labels], strict=True
    ):
        label_weights = is_included * (weights * (group == "B"))[:, None]
        actual = get_row(result.groups, measure, "B", output=None)
        assert actual["estimate"] == pytest.approx(np.average(label_values, weights=label_weights))
        assert actual["n"] == label_weights.any(axis=1).sum()
        assert actual["low"] < actual["estimate"] < actual["high"]


def test_duplicated_labels_do_not_narrow_intervals():
    scores, labels, group = generate_multilabel_data()
    single_label = eh.audit(eh.Predictions(scores[..., 0], labels=labels[:, 0], groups={"g": group})).groups
    copies = eh.audit(make_predictions(scores[..., [0] * 6], labels[:, [0] * 6], group)).groups
    for measure in POOLED_MEASURE_NAMES:
        expected, actual = (
            get_row(single_label, measure.removeprefix("pooled_"), "B", model="ensemble"),
            get_row(copies, measure, "B"),
        )
        assert actual["high"] - actual["low"] == pytest.approx(expected["high"] - expected["low"], rel=0.2)


def test_pooled_gap_has_verdict_only_when_checked():
    predictions = make_predictions(*generate_multilabel_data())
    diagnostic = get_finding(eh.audit(predictions), "pooled_gap")
    assert diagnostic.verdict is None
    assert [gap["measure"] for gap in diagnostic.evidence["gaps"]] == POOLED_MEASURE_NAMES
    assert [gap["group"] for gap in diagnostic.evidence["gaps"]] == [["A"], ["B"], ["B"], ["B"]]
    checked = eh.audit(predictions, checks=[eh.Check("pooled_aleatoric", ratio=0.8)])
    assert get_finding(checked, "check").verdict == "exceeds"
    assert "aleatoric" not in get_finding(checked, "pooled_gap").message


def test_no_pooled_gap_finding_without_disparity():
    assert "pooled_gap" not in [
        entry.code for entry in eh.audit(make_predictions(*generate_multilabel_data(separation_loss=0))).findings
    ]


def test_check_is_not_assessable_when_label_missingness_depends_on_decision():
    scores, labels, group = generate_multilabel_data(separation_loss=0)
    labels[(scores.mean(axis=0) < 0.5) & (np.arange(len(group)) % 3 > 0)[:, None]] = np.nan
    result = eh.audit(
        make_predictions(scores, labels, group), checks=[eh.Check(POOLED_MEASURE_NAMES[0], difference=0.2)]
    )
    assert get_finding(result, "check").verdict == "not_assessable"


def test_pooled_epistemic_is_undefined_for_single_member():
    scores, labels, group = generate_multilabel_data()
    predictions = make_predictions(scores[:1], labels, group)
    assert get_row(eh.audit(predictions).groups, "pooled_epistemic", "A")["estimate"] is None
    with pytest.raises(eh.InputError, match="cannot apply"):
        eh.audit(predictions, checks=[eh.Check("pooled_epistemic", ratio=0.8)])


@pytest.mark.parametrize("measure", POOLED_MEASURE_NAMES)
def test_compare_monitor_and_search_detect_pooled_gap(measure, tmp_path):
    (scores, labels, group), without_gap = (
        generate_multilabel_data(6000),
        make_predictions(*generate_multilabel_data(6000, separation_loss=0)),
    )
    predictions = eh.Predictions(scores, dims=DIMS, labels=labels, groups={"g": group, "week": np.arange(6000) // 2000})
    checks = [eh.Check(measure, **({"difference": 0.03} if measure.endswith("rate") else {"ratio": 0.8}))]
    compared = eh.compare({"old": without_gap, "new": predictions}, by="g", checks=checks)
    monitored = eh.monitor(predictions, by="g", over="week", checks=checks)
    searched = eh.search(predictions, among=["g", "week"], measure=measure, depth=1)
    assert get_finding(compared, "gap_change").verdict == "worse"
    assert get_finding(monitored, "alarm").evidence["measure"] == measure
    assert searched.table("subgroups").filter(pl.col("verdict") == "exceeds")["conditions"].to_list() == ["g = B"]
    for result in (compared, monitored, searched):
        result.write_html(tmp_path / "page.html")


@pytest.mark.slow
def test_report_gives_pooled_aleatoric_ratio_by_sex_for_ecg_data(run, data, tmp_path):
    files, report_path = sorted(data.glob("ecg/model_*.npy")), tmp_path / "page.html"
    options = ["--with", data / "ecg/gold_standard.csv", "--with", data / "ecg/attributes.csv", "--html", report_path]
    labels = " ".join(f"--label {name}" for name in ("1dAVb", "RBBB", "LBBB", "SB", "AF", "ST"))
    outcome = run("audit", files, options, labels, "--dims row,output --by sex --json audit.json")
    scores = np.array([np.load(file) for file in files], dtype=float)
    is_male = (pl.read_csv(data / "ecg/attributes.csv")["sex"] == "M").to_numpy()
    ratio = (scores * (1 - scores))[:, is_male].mean() / (scores * (1 - scores))[:, ~is_male].mean()
    assert outcome.code == 0
    (gap,) = (
        gap
        for gap in get_finding(eh.read_audit("audit.json"), "pooled_gap").evidence["gaps"]
        if gap["measure"] == "pooled_aleatoric"
    )
    assert (gap["group"], gap["estimate"]) == (["M"], pytest.approx(ratio, rel=1e-5))
    assert f"{ratio:.2f}" in report_path.read_text(encoding="utf-8")
