"""Familiar names select the same measure as the built-in names, wherever a measure is named."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import evenhand as eh
from evenhand._measures.aliases import ALIASES
from evenhand._measures.tasks import MEASURE_NAMES
from evenhand.estimators import explain

RNG = np.random.default_rng(0)
GROUPS = {"sex": RNG.choice(["F", "M"], 400), "week": np.repeat([1, 2], 200)}
LABELS, SCORES = RNG.integers(2, size=400), RNG.random(400) * np.where(GROUPS["sex"] == "F", 0.6, 1)
OLD, NEW = (eh.Predictions(scores, labels=LABELS, groups=GROUPS) for scores in (SCORES, SCORES[::-1]))
X = pd.DataFrame({"score": SCORES, "label_proxy": LABELS + RNG.normal(size=400)})
MODELS = {"old": OLD, "new": NEW}

ANALYSES = {
    "audit": lambda name: eh.audit(OLD, by="sex", checks=f"{name}:ratio=0.8", checks_only=True).tests,
    "monitor": lambda name: eh.monitor(OLD, over="week", by="sex", checks=[eh.Check(name, difference=0.1)]).tests,
    "compare": lambda name: eh.compare(MODELS, by="sex", checks=[f"{name}:difference=0.1"]).differences,
    "performance": lambda name: eh.compare(MODELS, by="sex", performance=[name]).differences,
    "search": lambda name: eh.search(OLD, among=["sex", "week"], measure=name).subgroups,
    "explain": lambda name: (
        explain(LogisticRegression().fit(X, LABELS), X, groups=GROUPS, by="sex", labels=LABELS, measure=name).features
    ),
}


def test_aliases_map_to_built_in_names_and_shadow_none():
    assert set(ALIASES.values()) <= set(MEASURE_NAMES)
    assert ALIASES.keys().isdisjoint(MEASURE_NAMES)


@pytest.mark.parametrize("analysis", ANALYSES)
def test_alias_gives_the_same_table_and_a_typo_suggests_it(analysis):
    run_analysis = ANALYSES[analysis]
    expected = run_analysis("true_positive_rate")
    assert len(expected)
    assert run_analysis("recall").equals(expected)
    with pytest.raises(eh.InputError, match='"recall"'):
        run_analysis("recal")


def test_custom_measure_shadows_an_alias():
    measure = eh.Measure("recall", lambda score, decision, label: score)
    result = eh.audit(OLD, by="sex", measures=[measure], checks=["recall:difference=0.1"], checks_only=True)
    assert set(result.tests["measure"]) == {"recall"}
