"""The search for subgroups."""

import numpy as np
import pytest

import evenhand as eh
from tests.helpers import generate_arrays, generate_predictions

SCORES, LABELS, GROUP = generate_arrays(8000)


def make_planted_subgroup():
    """Older people in the north get members that disagree, around a mean that is too low."""
    rng = np.random.default_rng(0)
    scores, labels, group = generate_arrays(20_000, 6)
    columns = {
        "g": group,
        "age": rng.integers(20, 60, 20_000),
        "region": rng.choice(["north", "south", "west"], 20_000),
    }
    in_subgroup = (columns["age"] >= 50) & (columns["region"] == "north")
    scores = np.where(in_subgroup, scores * rng.random(scores.shape), scores)
    return eh.Predictions(scores, labels=labels, groups=columns)


@pytest.mark.parametrize("measure", ["false_negative_rate", "epistemic", "benefit:true_positive_rate", "f1", "brier"])
def test_planted_subgroup_is_found_once(measure):
    result = eh.search(
        make_planted_subgroup(), among=["g", "age", "region"], measure=measure, bins={"age": [30, 40, 50]}
    )
    exceeding = result.table("subgroups").filter(verdict="exceeds")["conditions"].to_list()
    assert [conditions for conditions in exceeding if "age" in conditions or "north" in conditions] == [
        "age = 50 and over, region = north"
    ]


def test_numeric_columns_are_binned_at_quartiles_and_invalid_searches_are_rejected():
    result = eh.search(make_planted_subgroup(), among=["age", "region"], measure="false_negative_rate")
    assert result.findings[0].evidence["conditions"][0]["value"] in ("49 and over", "50 and over")
    wide = eh.Predictions(SCORES, groups={f"c{k}": GROUP for k in range(40)})
    with pytest.raises(eh.InputError, match="Lower --depth"):
        eh.search(wide, among=wide.groups.columns, measure="selection_rate", depth=3)
    with pytest.raises(eh.InputError, match="needs members"):
        eh.search(generate_predictions(members=1), among="g", measure="epistemic")
