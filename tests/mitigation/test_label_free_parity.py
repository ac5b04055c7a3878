"""Demographic parity at a fixed volume is fitted on all rows, whether or not they have labels."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh

pytestmark = pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
PARITY = {"by": "g", "constraint": "demographic_parity", "tolerance": 0.1, "select": 0.3}
# At one threshold of 0.7, A has a selection rate of 50% and B of 10%.
RANKS = (np.arange(2000) + 0.5) / 2000
TABLE = pl.DataFrame({"p": np.r_[0.5 + 0.4 * RANKS, 0.34 + 0.4 * RANKS], "g": np.repeat(["A", "B"], 2000)})
TABLE = TABLE.with_columns(
    y=1 * (np.random.default_rng(0).random(4000) < TABLE["p"].to_numpy()), w=2.0, home=np.arange(4000)
)
LABEL_MASKS = {"by decision": pl.col("p") <= 0.7, "by group": pl.col("g") == "A", "none": pl.lit(False)}


def mask_labels(name):
    return TABLE.with_columns(y=pl.when(LABEL_MASKS[name]).then("y"))


def compute_probabilities(policy):
    return policy.chances(eh.read_predictions(TABLE, scores="p", groups="g")).reshape(2, -1)


@pytest.mark.parametrize("mask", LABEL_MASKS)
@pytest.mark.parametrize("reader", [eh.read_predictions, eh.scan_predictions])
def test_highest_scores_are_selected_whichever_labels_are_missing(mask, reader, tmp_path):
    mask_labels(mask).write_parquet(path := tmp_path / "t.parquet")
    rows = reader(path, scores="p", label=None if mask == "none" else "y", groups="g", threshold=0.7)
    policy = eh.mitigate(rows, **PARITY, confidence=None)
    probabilities = compute_probabilities(policy)
    # The rates average 0.3 and differ by 0.1.
    assert probabilities.mean(axis=1) == pytest.approx([0.35, 0.25])
    assert np.abs(probabilities - [RANKS > 0.65, RANKS > 0.75]).mean() < 0.005
    assert (policy._record.fit.rows, policy._record.fit.after.accuracy) == (4000, None)


@pytest.mark.parametrize(
    ("read_options", "options"),
    [({}, {}), ({"weight": "w"}, {}), ({"cluster": "home"}, {}), ({}, {"randomise": False}), ({"scale": "score"}, {})],
    ids=str,
)
def test_guarantee_leaves_a_margin(read_options, options):
    rows = eh.read_predictions(
        mask_labels("by decision"), scores="p", label="y", groups="g", threshold=0.7, **read_options
    )
    rates = eh.mitigate(rows, **PARITY, **options).chances(rows).reshape(2, -1).mean(axis=1)
    assert rates.mean() == pytest.approx(0.3, abs=0.0051)
    assert 0.03 < rates[0] - rates[1] < 0.085


def test_group_unaware_policy_needs_no_labels():
    rows = eh.Predictions([TABLE["p"], np.tile(RANKS, 2)], groups=TABLE.select("g"))
    rates = eh.mitigate(rows, **PARITY, blind=True).chances(rows).reshape(2, -1).mean(axis=1)
    assert rates.mean() == pytest.approx(0.3, abs=0.005)
    assert np.ptp(rates) <= 0.1


@pytest.mark.parametrize(
    "options", [{"select": None}, {"constraint": "equal_opportunity"}, {"at_least": {"specificity": 0.1}}], ids=str
)
def test_other_requirements_need_labels(options):
    rows = eh.read_predictions(mask_labels("by decision"), scores="p", label="y", groups="g", threshold=0.7)
    with pytest.raises(eh.InputError, match="depends on its decision"):
        eh.mitigate(rows, **PARITY | options)


@pytest.mark.parametrize("label_flag", ["", "--label y"])
def test_command_reports_on_held_out_rows(run, label_flag):
    mask_labels("by decision").write_csv("t.csv")
    flags = "--by g --threshold 0.7 --constraint demographic_parity --tolerance 0.1 --select 0.3"
    assert run("mitigate t.csv --scores p", label_flag, flags, "--out p.json --test t.csv --html r.html").code == 0
    assert compute_probabilities(eh.read_policy("p.json")).mean() == pytest.approx(0.3)
