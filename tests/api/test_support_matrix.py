"""docs/support.md is true: what it marks "no" raises an InputError with the reason, and nothing else is."""

import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import evenhand as eh
from evenhand._io import shards
from tests.helpers import TASK_TYPES, make_task_predictions

TRIAL_COUNT = int(os.environ.get("EVENHAND_FUZZ", 40))
ANALYSES = ("audit", "compare", "monitor", "search", "mitigate")
CUSTOM_MEASURE = eh.Measure("own", lambda score, decision, label: 1.0 * (decision > label))


@dataclass(frozen=True)
class Case:
    analysis: str
    kind: str = "two classes"
    streamed: bool = False
    workers: bool = False
    within: bool = False
    measure: object = None
    threshold: object = None
    weighted: bool = False
    clustered: bool = False
    policy: bool = False
    refer: bool = False
    constraint: str = "equal_coverage"
    blind: bool = False

    @property
    def binary(self):
        return self.kind in ("two classes", "several labels")

    @property
    def lacks_measure(self):
        is_regression_measure = self.measure in ("mean_residual", "mean_absolute_error")
        return isinstance(self.measure, str) and is_regression_measure != (self.kind == "regression")


# For each row of the table: an example, which cases it is about, and a pattern for its error.
ROWS = {
    "Two classes": ({}, None, None),
    "More classes": ({"kind": "more classes"}, None, None),
    "Regression": ({"kind": "regression"}, None, None),
    "Several labels": ({"kind": "several labels"}, lambda c: c.kind == "several labels", "one label at a time"),
    "`--stream`": ({"streamed": True}, None, None),
    "`--jobs`, `--scheduler`": ({"streamed": True, "workers": True}, None, None),
    "`--within`": ({"within": True}, None, None),
    "An `eh.Measure`": ({"measure": CUSTOM_MEASURE}, None, None),
    "A threshold, without yes/no decisions": (
        {"kind": "regression", "threshold": 0.4},
        lambda c: c.threshold and not c.binary,
        "a threshold applies to two classes",
    ),
    "A threshold found on the rows": ({"threshold": "median"}, lambda c: c.threshold == "median", "threshold fitted"),
    "A measure that these predictions lack": (
        {"measure": "mean_residual"},
        lambda c: c.lacks_measure,
        "for regression|predicts values|another kind of model",
    ),
    "A measure that exists only between groups, such as `average_odds`": (
        {"measure": "average_odds"},
        lambda c: c.measure == "average_odds",
        "only between two groups",
    ),
    "A measure of one class, with more classes": (
        {"kind": "more classes", "measure": "precision"},
        lambda c: c.kind == "more classes" and c.measure in ("precision", "auroc"),
        "per class",
    ),
    "AUROC of weighted or clustered rows, streamed": (
        {"measure": "auroc", "streamed": True, "weighted": True},
        lambda c: c.measure == "auroc" and c.streamed and (c.weighted or c.clustered),
        "--no-stream",
    ),
    "`--policy` or `--refer`, with several labels": (
        {"kind": "several labels", "refer": True},
        lambda c: c.kind == "several labels" and (c.policy or c.refer),
        "one label at a time",
    ),
    "`--refer`, with regression or a policy": (
        {"kind": "regression", "refer": True},
        lambda c: c.refer and (c.policy or c.kind == "regression"),
        "refer (is about|applies to)",
    ),
    "A constraint on decisions, without two classes": (
        {"kind": "more classes", "constraint": "demographic_parity"},
        lambda c: c.constraint != "equal_coverage" and not c.binary,
        "between two classes|equal_coverage",
    ),
    "`--blind`, streamed": (
        {"constraint": "demographic_parity", "blind": True, "streamed": True},
        lambda c: c.blind and c.streamed,
        "rows in memory",
    ),
}
_LINES = (Path(__file__).parents[2] / "docs/support.md").read_text(encoding="utf-8").splitlines()
_CELLS = [[cell.strip() for cell in line.split("|")[1:-1]] for line in _LINES if line.startswith("| ")][1:]
TABLE = {name: dict(zip(ANALYSES, marks, strict=False)) for name, *marks in _CELLS}


@pytest.fixture(autouse=True)
def _use_small_partitions(monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "VALUES_PER_SHARD", 6000)
    monkeypatch.chdir(tmp_path)


def run_case(case, rows=900, members=3, **overrides):
    def make_predictions(seed):
        index = np.arange(rows)
        extra = {
            "weights": 1 + index % 3 if case.weighted else None,
            "clusters": index // 2 if case.clustered else None,
        }
        inputs = make_task_predictions(case.kind, rows, members, seed, ids=index, **extra)
        inputs.write_parquet(f"{seed}.parquet")
        return eh.scan_predictions(f"{seed}.parquet") if case.streamed else inputs

    options = {"threshold": case.threshold} | ({"executor": ThreadPoolExecutor(2)} if case.workers else {})
    if case.analysis == "mitigate":
        limit = {} if case.constraint == "equal_coverage" else {"tolerance": 0.5, "blind": case.blind}
        return eh.mitigate(make_predictions(0), by="g", constraint=case.constraint, **limit, **options)
    if case.analysis == "search":
        measure = case.measure or ("mean_absolute_error" if case.kind == "regression" else "accuracy")
        return eh.search(make_predictions(0), among=["g", "h"], measure=measure, **options)
    options |= {"by": "g", "within": "h" if case.within else None} | overrides
    options["checks"] = [eh.Check(case.measure, difference=0.1)] if case.measure else []
    if case.analysis == "compare":
        return eh.compare({"old": make_predictions(0), "new": make_predictions(1)}, **options)
    if case.analysis == "monitor":
        return eh.monitor(make_predictions(0), over="week", **options)
    if case.policy:
        fitted_on = make_task_predictions("two classes" if case.binary else case.kind, 900, members, 1)
        limit = (
            {"constraint": "demographic_parity", "tolerance": 0.1} if case.binary else {"constraint": "equal_coverage"}
        )
        options["policy"] = eh.mitigate(fitted_on, by="g", **limit)
    return eh.audit(make_predictions(0), refer=0.2 if case.refer else None, **options)


def verify_case(case, **overrides):
    error_patterns = [
        pattern for name, (_, applies, pattern) in ROWS.items() if TABLE[name][case.analysis] == "no" and applies(case)
    ]
    if error_patterns:
        with pytest.raises(eh.InputError, match="|".join(error_patterns)):
            run_case(case, **overrides)
        return
    result = run_case(case, **overrides)
    result.write_json("result.json")
    if case.analysis != "mitigate":
        result.write_html("page.html")
        assert repr(eh.read_audit("result.json")) == repr(result)
    assert not re.search(r"\b(nan|inf)\b", repr(result))


def test_every_row_of_the_table_is_tested():
    assert list(TABLE) == list(ROWS)


@pytest.mark.parametrize(("name", "analysis"), [(n, q) for n in TABLE for q in ANALYSES if TABLE[n][q] != "–"])
@pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
def test_cell_is_true(name, analysis):
    case = Case(analysis, **ROWS[name][0])
    assert TABLE[name][analysis] == "yes" or ROWS[name][1](case)
    verify_case(case)


def sample_case(rng):
    def sample_options(**choices):
        return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.3}

    case = Case(rng.choice(ANALYSES), rng.choice(["two classes", *TASK_TYPES]), streamed=rng.random() < 0.4)
    case = replace(case, **sample_options(threshold=[0.2, 0.99, "median"], weighted=[True], clustered=[True]))
    if case.analysis == "mitigate":
        return replace(case, **rng.choice([{}, {"constraint": "equalized_odds"} | sample_options(blind=[True])]))
    measures = [CUSTOM_MEASURE, "accuracy", "precision", "auroc", "average_odds", "mean_residual"]
    case = replace(case, workers=case.streamed and rng.random() < 0.3, **sample_options(measure=measures))
    if case.analysis != "search":
        case = replace(case, **sample_options(within=[True]))
    if case.analysis == "audit":
        case = replace(case, **sample_options(policy=[True], refer=[True]))
    return case


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2 * TRIAL_COUNT))
@pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
def test_random_combination_runs_unless_the_table_says_no(seed):
    rng = random.Random(seed)
    case = sample_case(rng)
    overrides = {"members": rng.choice([1, 2, 4])}
    if case.analysis not in ("mitigate", "search"):
        overrides |= {"rows": rng.choice([12, 300, 3000]), "against": rng.choice(["any", "reference"])}
        overrides |= {"by": rng.choice(["g", ["g", ("g", "week")]]), "exclude_under": rng.choice([0, 0, 0.1])}
        if overrides["against"] == "reference":
            overrides["reference"] = {"g": "A"} if overrides["by"] == "g" else {"g": "A", "week": 0}
    verify_case(replace(case, blind=case.blind and case.threshold != 0.99), **overrides)
