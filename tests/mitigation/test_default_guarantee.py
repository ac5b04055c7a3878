"""The default confidence, the refusal of constant classifiers, and models that need no mitigation."""

import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.helpers import generate_predictions

pytestmark = pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
ODDS = {"by": "g", "constraint": "equalized_odds"}
FOUR_FIFTHS = {"by": "g", "constraint": "demographic_parity", "ratio": 0.8, "favourable": 1}


def make_equal_rates(group_size=5000):
    """Both groups have a selection rate of 50% at threshold 0.5, with base rates of 60% and 40%."""
    scores = (np.arange(group_size) + 0.5) / group_size
    labels = np.random.default_rng(0).random(2 * group_size) < np.r_[scores ** (2 / 3), scores**1.5]
    return pl.DataFrame({"p": np.tile(scores, 2), "y": 1 * labels, "g": np.repeat(["A", "B"], group_size)})


def read_table(table, **options):
    return eh.read_predictions(table, scores="p", label="y", groups="g", **options)


def compute_ratio(probabilities):
    rates = probabilities.reshape(2, -1).mean(axis=1)
    return rates.min() / rates.max()


@pytest.mark.parametrize(
    ("limit", "expected"), [({"tolerance": 0.1}, 0.95), ({"ratio": 0.6}, 0.95), ({"tolerance": "members"}, None)]
)
def test_default_confidence_depends_on_the_limit(limit, expected):
    assert eh.mitigate(generate_predictions(3000), **ODDS, **limit)._record.confidence == expected


@pytest.mark.parametrize(
    ("flags", "config", "expected"),
    [("", "", 0.95), ("--confidence none", "", None), ("", 'confidence = "none"', None), ("", "confidence = 0.9", 0.9)],
)
def test_confidence_is_read_from_flags_and_config(run, flags, config, expected):
    generate_predictions(3000).write_parquet("p.parquet")
    Path("c.toml").write_text(config)
    run("mitigate p.parquet --by g --constraint equalized_odds --tolerance 0.1 --out p.json --config c.toml", flags)
    assert json.loads(Path("p.json").read_bytes())["confidence"] == expected


@pytest.mark.parametrize("randomise", [True, False])
def test_constant_classifier_is_refused_with_a_row_count_that_suffices(randomise):
    options = ODDS | {"tolerance": 0.04, "randomise": randomise}
    with pytest.raises(eh.InputError, match="constant") as error:
        eh.mitigate(generate_predictions(40), **options)
    row_count = int(re.search(r"About ([\d,]+) rows", str(error.value))[1].replace(",", ""))
    larger = generate_predictions(row_count)
    # A constant classifier has an accuracy of about 0.5.
    assert 1 - np.abs(eh.mitigate(larger, **options).chances(larger) - larger.labels.to_numpy()).mean() > 0.65


def test_zero_tolerance_is_possible_only_in_sample():
    with pytest.raises(eh.InputError, match="No row count"):
        eh.mitigate(generate_predictions(), **ODDS, tolerance=0)
    assert eh.mitigate(generate_predictions(), **ODDS, tolerance=0, confidence=None)._record.fit.after.gap < 1e-9


@pytest.mark.parametrize("options", [{}, {"select": 0.5}, {"randomise": False}, {"blind": True}], ids=str)
def test_compliant_model_is_unchanged(options, tmp_path):
    table = make_equal_rates()
    eh.mitigate(read_table(table), **FOUR_FIFTHS, **options).write_json(tmp_path / "p.json")
    policy = eh.read_policy(tmp_path / "p.json")
    assert policy.by == ()
    assert policy.decide(eh.Predictions(table["p"])).tolist() == (table["p"] > 0.5).to_list()


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_compliant_model_keeps_its_own_decisions(run, stream):
    table = make_equal_rates().with_columns(d=1 * ((pl.col("p") > 0.3) ^ (pl.int_range(pl.len()) % 10 == 0)))
    table.write_csv("t.csv")
    flags = "t.csv --scores p --decisions d --score-of positive --label y"
    limits = "--by g --constraint demographic_parity --ratio 0.8"
    assert run("mitigate", flags, limits, stream, "--out p.json --test t.csv --html r.html").code == 0
    assert run("apply", flags, "--policy p.json --out d.csv").code == 0
    assert pl.read_csv("d.csv")["decision"].to_list() == table["d"].to_list()
    assert run("apply t.csv --scores p --policy p.json --out e.csv").code == 2


def test_compliant_model_is_not_degraded_for_lack_of_rows():
    rows = eh.Predictions([0.1, 0.9] * 50, labels=[0, 1] * 50, groups={"g": ["A"] * 50 + ["B"] * 50})
    with pytest.raises(eh.InputError, match=r"already meets .* About [\d,]+ rows"):
        eh.mitigate(rows, by="g", constraint="equal_opportunity", tolerance=0.05)


def test_in_sample_method_still_returns_the_optimum():
    rows = read_table(make_equal_rates())
    assert compute_ratio(eh.mitigate(rows, **FOUR_FIFTHS, confidence=None).chances(rows)) == pytest.approx(0.8)


@pytest.mark.parametrize("options", [{"select": 0.3}, {"at_least": {"true_positive_rate": 0.9}}, {"costs": (1, 5)}])
def test_model_is_changed_unless_it_meets_every_requirement(options):
    table = make_equal_rates()
    policy = eh.mitigate(rows := read_table(table), **FOUR_FIFTHS, **options)
    assert np.abs(policy.chances(rows) - (table["p"] > 0.5).to_numpy()).mean() > 0.02


@pytest.mark.parametrize(
    "flags",
    [
        "--constraint equalized_odds --tolerance 0.2 --title T",
        "--constraint equalized_odds --tolerance 0.2 --no-randomise --seed 3",
        "--constraint equal_coverage --objective balanced_error",
        "--constraint equal_coverage --no-randomise",
        "--constraint equal_coverage --seed 3",
    ],
)
def test_ignored_option_is_an_error(run, flags):
    generate_predictions(3000).write_parquet("p.parquet")
    assert (run("mitigate p.parquet --by g --out p.json", flags).code, Path("p.json").exists()) == (2, False)
