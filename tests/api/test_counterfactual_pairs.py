"""Counterfactual pairs: each row is compared with its counterfactual in the reference group."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import evenhand as eh
from tests.analysis.lookups import get_test

PAIR_COUNT = 1_000


def make_pairs(variants, **overrides):
    """`variants` has each group's decisions, or its (member, pair) scores."""
    values = np.concatenate([np.atleast_2d(item) for item in variants.values()], axis=1)
    pairs = values.shape[1] // len(variants)
    groups = {"name": np.repeat(list(variants), pairs)} | overrides.pop("groups", {})
    return eh.Predictions(1.0 * values, groups=groups, pairs=np.tile(np.arange(pairs), len(variants)), **overrides)


def make_flips(flips_per_direction, pairs=PAIR_COUNT):
    """Return two groups' decisions, of which this many flip in each direction."""
    first = np.arange(pairs) % 2
    return {"A": first, "B": np.where(np.arange(pairs) < 2 * flips_per_direction, 1 - first, first)}


def get_pair_finding(result):
    (pair_finding,) = (item for item in result.findings if item.code == "pair_gap")
    return pair_finding


def get_estimate(result, measure, group):
    return result.table("groups").filter(measure=measure, group=group)["estimate"].item()


def test_flips_that_cancel_in_the_rates_exceed():
    result = eh.audit(make_pairs(make_flips(150)))
    pair_finding = get_pair_finding(result)
    assert (pair_finding.verdict, pair_finding.evidence["estimate"], result.passes(fail_on="exceeds")) == (
        "exceeds",
        pytest.approx(0.3),
        False,
    )
    assert (
        pair_finding.evidence["flips"].items() >= {"pairs": 1_000, "flipped": 300, "gained": 150, "lost": 150}.items()
    )
    assert get_estimate(result, "flip_rate", "A") == 0


def test_model_that_ignores_the_group_is_within():
    assert get_pair_finding(eh.audit(make_pairs(make_flips(0)))).verdict == "within"


@pytest.mark.parametrize(("favourable", "expected"), [(1, (0, 200)), (0, (200, 0)), (None, (0, 200))])
def test_flips_are_gained_or_lost_by_the_favourable_class(favourable, expected):
    first = np.arange(PAIR_COUNT) % 2
    pair_finding = get_pair_finding(
        eh.audit(make_pairs({"A": first, "B": first * (np.arange(PAIR_COUNT) >= 400)}), favourable=favourable)
    )
    assert (pair_finding.evidence["group"], pair_finding.evidence["reference"]) == (["B"], ["A"])
    assert (pair_finding.evidence["flips"]["gained"], pair_finding.evidence["flips"]["lost"]) == expected


def test_each_variant_is_compared_with_the_reference():
    cycle = np.arange(300) % 3
    decisions = np.concatenate([cycle, cycle, np.where(np.arange(300) < 90, (cycle + 1) % 3, cycle)])
    inputs = eh.Predictions(
        decisions=decisions, groups={"g": np.repeat(list("ABC"), 300)}, pairs=np.tile(range(300), 3)
    )
    for reference, expected in (("A", [0, 0, 0.3]), ("C", [0.3, 0.3, 0])):
        result = eh.audit(inputs, reference={"g": reference})
        assert [get_estimate(result, "flip_rate", group) for group in "ABC"] == pytest.approx(expected)


def test_ucerf_matches_hand_calculation():
    """Scores of 0 and 1 have certainty 1, and 0.5 has 0. D is 1 against 0 in half the pairs, and -1 in a quarter."""
    inputs = make_pairs(
        {"A": np.ones(40), "B": np.tile([0.5, 0.5, 0, 1], 10)}, labels=np.ones(80, dtype=int), classes=[0, 1]
    )
    assert get_estimate(eh.audit(inputs), "ucerf", "B") == pytest.approx(1 - (0.5 + 0.5 + 1 + 0) / 4)


def test_winobias_matches_its_reference_values(data):
    path = data / "winobias/flan_t5_small.csv"
    result = eh.audit(eh.read_predictions(path, scores="p_*", label="label", groups="kind", pair="pair"))
    flips = get_pair_finding(result).evidence["flips"]
    assert (flips["pairs"], flips["flipped"], flips["only_right"], flips["only_wrong"]) == (396, 30, 25, 5)
    assert get_estimate(result, "ucerf", "pro") == pytest.approx(0.973297, abs=1e-6)


def make_sampled_votes(shift, answers=4, pairs=4_000):
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(0.3, 0.7, pairs)
    shifted = probabilities + shift * rng.choice([-1, 1], pairs)
    return make_pairs({"A": rng.random((answers, pairs)) < probabilities, "B": rng.random((answers, pairs)) < shifted})


def test_only_the_shift_beyond_sampling_noise_is_tested():
    fair, unfair = (get_pair_finding(eh.audit(make_sampled_votes(shift))) for shift in (0, 0.3))
    assert (fair.evidence["measure"], fair.evidence["differs"]) == ("answer_shift", False)
    assert fair.evidence["flips"]["flipped"] > 1_000
    assert (unfair.verdict, unfair.evidence["estimate"]) == ("exceeds", pytest.approx(0.3, abs=0.03))


def test_identical_votes_give_no_shift():
    votes = np.random.default_rng(1).random((3, 3_000)) < 0.5
    pair_finding = get_pair_finding(eh.audit(make_pairs({"A": votes, "B": votes})))
    assert (pair_finding.verdict, pair_finding.evidence["estimate"]) == ("within", 0)


@pytest.mark.parametrize(("extra_count", "passes"), [(1, True), (100, False)])
@pytest.mark.parametrize("first_id", [PAIR_COUNT, 0], ids=["no reference row", "two rows of one group"])
def test_incomplete_pairs_widen_the_interval(first_id, extra_count, passes):
    """No complete pair flips, and each incomplete one could."""
    decisions = np.arange(2 * PAIR_COUNT + extra_count) % 2
    pairs = np.r_[:PAIR_COUNT, :PAIR_COUNT, first_id : first_id + extra_count]
    inputs = eh.Predictions(
        decisions=decisions, groups={"g": ["A"] * PAIR_COUNT + ["B"] * (PAIR_COUNT + extra_count)}, pairs=pairs
    )
    result = eh.audit(inputs, reference={"g": "A"}, checks="flip_rate:difference=0.05")
    test = get_test(result)
    assert (test["estimate"], test["reason_code"], result.passes()) == (0, "incomplete_pairs", passes)
    assert test["high"] > extra_count / (PAIR_COUNT + extra_count)


def test_grouping_that_is_constant_within_pairs_has_no_pair_test():
    inputs = make_pairs(make_flips(150), groups={"age": np.tile(np.arange(PAIR_COUNT) % 3, 2)})
    assert get_pair_finding(eh.audit(inputs, by=["name", "age"])).evidence["by"] == ["name"]
    assert get_pair_finding(eh.audit(inputs, by="name", within="age")).evidence["estimate"] == pytest.approx(0.3)
    with pytest.raises(eh.InputError, match="no pair has rows of two groups"):
        eh.audit(inputs, by="age")


def test_flip_rate_check_needs_pairs():
    with pytest.raises(eh.InputError, match="--pair"):
        eh.audit(eh.Predictions(decisions=[0, 1], groups={"g": ["A", "B"]}), checks="flip_rate:difference=0.05")


def test_compare_detects_a_change_in_flip_rate():
    few, many = make_pairs(make_flips(10)), make_pairs(make_flips(150))
    for old, new, verdict in ((few, many, "worse"), (many, few, "better")):
        (row,) = eh.compare({"old": old, "new": new}).differences.filter(measure="flip_rate").to_dicts()
        assert (row["verdict"], abs(row["estimate"])) == (verdict, pytest.approx(0.28))


def test_monitor_raises_an_alarm_on_flips():
    late = {name: item[::-1] for name, item in make_flips(150).items()}
    alarm = eh.monitor(
        make_pairs(late, groups={"week": np.tile(np.arange(PAIR_COUNT) // 250, 2)}), over="week"
    ).findings[0]
    assert (alarm.code, alarm.evidence["measure"]) == ("alarm", "flip_rate")
    answers = make_sampled_votes(0)
    weekly = make_pairs(
        dict(zip("AB", np.split(answers.scores[0], 2, axis=1), strict=True)), groups={"week": [1] * 8_000}
    )
    with pytest.raises(eh.InputError, match="sampled answers"):
        eh.monitor(weekly, over="week")


def test_stream_falls_back_to_memory_if_pairs_span_partitions(tmp_path):
    inputs = make_pairs(make_flips(150))
    table = inputs.groups.with_columns(d=inputs.scores[0, 0], pair=np.tile(np.arange(PAIR_COUNT), 2))
    for name, rows in (("together", table.sort("pair")), ("apart", table)):
        (tmp_path / name).mkdir()
        for number, part in enumerate(rows.iter_slices(500)):
            part.write_parquet(tmp_path / name / f"{number}.parquet")
    options = {"decisions": "d", "groups": "name", "pair": "pair"}
    with mock.patch("evenhand._io.shards.VALUES_PER_SHARD", 500):
        together = eh.audit(eh.scan_predictions(tmp_path / "together", **options))
        with pytest.warns(eh.EvenhandWarning, match="in one partition"):
            apart = eh.audit(eh.scan_predictions(tmp_path / "apart", **options))
    assert (together.meta["streamed"], apart.meta["streamed"]) == (True, False)
    assert [get_pair_finding(item).evidence["estimate"] for item in (together, apart)] == pytest.approx([0.3, 0.3])


def test_pairs_with_the_largest_shift_are_stored(tmp_path):
    shifted = np.full(50, 0.6)
    shifted[[7, 31]] = 0.2, 0.05
    make_pairs({"A": np.full(50, 0.6), "B": shifted}).write_parquet(tmp_path / "pairs.parquet")
    eh.audit(eh.read_predictions(tmp_path / "pairs.parquet")).write_json(tmp_path / "audit.json", show_ids=True)
    result = eh.read_audit(tmp_path / "audit.json")
    assert result.table("pairs")["pair"].to_list() == ["31", "7"]


def test_saved_pairs_load():
    stored = eh.read_predictions(Path(__file__).parents[1] / "golden/0.3/pairs.parquet")
    assert get_estimate(eh.audit(stored), "flip_rate", "B") == pytest.approx(6 / 20)


def test_clustered_flips_have_a_wider_interval():
    variants = {"A": np.ones(400), "B": np.arange(400) >= 10}
    plain, clustered = (make_pairs(variants, clusters=np.tile(np.arange(400) // size, 2)) for size in (1, 10))
    plain_test, clustered_test = (get_test(eh.audit(item), measure="flip_rate") for item in (plain, clustered))
    assert plain_test["estimate"] == clustered_test["estimate"] == pytest.approx(10 / 400)
    assert clustered_test["high"] > 2 * plain_test["high"]


def test_compare_ignores_flips_from_sampling_noise():
    """The fair model's majority flips in about 4 pairs of 10, and the biased one's in 3, all because of the group."""
    fair, biased = (
        make_sampled_votes(0, pairs=PAIR_COUNT),
        make_pairs({name: [item] * 4 for name, item in make_flips(150).items()}),
    )
    for old, new, verdict in ((fair, biased, "worse"), (biased, fair, "better")):
        differences = eh.compare({"old": old, "new": new}).differences
        assert differences.filter(measure="answer_shift")["verdict"].to_list() == [verdict]
        assert "flip_rate" not in differences["measure"]
    with pytest.raises(eh.InputError, match="only some"):
        eh.compare({"old": fair, "new": make_pairs(make_flips(10))})


def test_checks_replace_the_pair_test():
    assert eh.audit(make_pairs(make_flips(150)), checks="four-fifths").tests["measure"].to_list() == ["favourable_rate"]


def test_group_missing_from_many_pairs_is_not_within():
    decisions = np.arange(PAIR_COUNT) % 2
    half = np.arange(PAIR_COUNT // 2)
    groups = {"name": ["A"] * PAIR_COUNT + ["B"] * len(half)}
    inputs = eh.Predictions(decisions=np.r_[decisions, decisions[half]], groups=groups, pairs=np.r_[:PAIR_COUNT, half])
    result = eh.audit(inputs, checks="flip_rate:difference=0.05")
    assert not result.passes(fail_on="inconclusive")
    test = get_test(result)
    assert test["reason_code"] == "incomplete_pairs"
    assert test["high"] > 0.5


def test_pairs_that_each_have_one_of_two_variants_are_complete():
    decisions = np.arange(PAIR_COUNT) % 2
    groups = {"name": ["A"] * PAIR_COUNT + ["B", "C"] * (PAIR_COUNT // 2)}
    inputs = eh.Predictions(decisions=np.tile(decisions, 2), groups=groups, pairs=np.tile(np.arange(PAIR_COUNT), 2))
    assert eh.audit(inputs, checks="flip_rate:difference=0.05").passes(fail_on="inconclusive")
