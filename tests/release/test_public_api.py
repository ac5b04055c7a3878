"""The public API that the manual shows is pinned in tests/golden/surface.txt."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import evenhand as eh
from evenhand._schema.findings import FINDING_CODES
from evenhand._studies.studies import STUDIES
from evenhand.estimators import explain
from scripts.surface import get_commands, get_parameters, iter_public_members, iter_public_objects
from tests.helpers import generate_arrays, generate_predictions
from tests.release.format_examples import make_results_by_format
from tests.release.pinned_audits import CASES

ROOT = Path(__file__).parents[2]
# The keys of these mappings are the user's own names.
USER_MAPPINGS = ("reference", "bins", "input_options", "merged", "outputs", "thresholds", "at_least")
# The values of these keys are part of the API too.
ENUMERATED_KEYS = ("measure", "form", "model", "curve", "method", "kind")
MANUAL = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
DOCUMENTED_EVIDENCE = {"headline", *re.findall(r'evidence\["(\w+)"\]', MANUAL)}


def list_json_keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from list_json_keys(item, path)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield f"{path}.{name}"
            if name in ENUMERATED_KEYS:
                yield f"{path}.{name} = {item}"
            if name == "evidence":
                yield from (f"{path}.evidence.{key}" for key in item.keys() & DOCUMENTED_EVIDENCE)
            elif name not in USER_MAPPINGS:
                yield from list_json_keys(item, f"{path}.{name}")


def list_parameters(name, function):
    for index, parameter in enumerate(get_parameters(function)):
        yield f"{name}({index if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else '*'}: {parameter})"


def list_python_names():
    for name, item in iter_public_objects():
        yield from [name, *list_parameters(name, item)]
        if not inspect.isclass(item):
            continue
        is_dataclass = dataclasses.is_dataclass(item)
        fields = [field.name for field in dataclasses.fields(item)] if is_dataclass else getattr(item, "_fields", [])
        yield from (f"{name}.{field}" for field in fields)
        for member_name, member in iter_public_members(item):
            yield f"{name}.{member_name}"
            if not isinstance(member, property):
                yield from list_parameters(f"{name}.{member_name}", member)


def list_flags():
    for name, command in get_commands().items():
        for option in command.params:
            suffix = " ..." if option.multiple else ""
            yield from (f"evenhand {name} {flag}{suffix}" for flag in option.opts + option.secondary_opts)


def make_results():
    """Return results that between them fill every table. The first two have every figure."""
    ensemble = generate_predictions(3000, groups=["A", "B", "a", ""])
    runs = eh.Predictions(
        ensemble.scores.reshape(2, 2, -1), dims="run,member,row", labels=ensemble.labels, groups=ensemble.groups
    )
    policy = eh.mitigate(generate_predictions(), by="g", constraint="equalized_odds", tolerance=0.05, confidence=None)
    scores, labels, group = generate_arrays(2000)
    stratified = eh.Predictions(scores, labels=labels, groups={"g": group, "s": np.arange(2000) % 2})
    paired = eh.Predictions(scores[0], groups={"g": np.arange(2000) % 2}, pairs=np.arange(2000) // 2)
    return [
        eh.audit(runs, ratio_tolerance=0.999, consistency=eh.consistency(ensemble, np.arange(3000))),
        eh.audit(generate_predictions(seed=1), policy=policy, validation=generate_predictions()),
        eh.audit(stratified, within="s", checks=["four-fifths"], threshold="median"),
        eh.audit(paired),
        explain(LogisticRegression().fit(scores.T, labels), scores.T, groups={"g": group}, random_state=0),
        *make_results_by_format().values(),
        *(make_audit() for make_audit in CASES.values()),
    ]


def list_public_api(directory):
    yield from [*list_python_names(), *list_flags()]
    yield from (f"finding {code}" for code in FINDING_CODES)
    yield from (f"study {name}" for name in STUDIES)
    yield from (f"column row_uncertainty.{column}" for column in eh.row_uncertainty(generate_predictions()).columns)
    results = make_results()
    yield from (f"figure {name}" for result in results[:2] for name in result.figures())
    for result in results:
        result.write_json(directory / "result.json", show_ids=True)
        document = json.loads((directory / "result.json").read_bytes())
        yield from list_json_keys(document, f"json {document['format'].removeprefix('evenhand.')}")
        yield from (f"column {table}.{column}" for table in result._TABLES for column in result.table(table).columns)


def remove_optionality(line):
    """Return the line as it would be if its argument were required, or its flag not repeatable."""
    return re.sub(r"=.*\)$", ")", line.removesuffix(" ..."))


@pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
def test_public_api_is_pinned(tmp_path):
    pinned = set((ROOT / "tests/golden/surface.txt").read_text().splitlines())
    current = set(list_public_api(tmp_path))
    assert sorted(pinned - current - set(map(remove_optionality, current))) == [], "these were released, and must stay"
    added = "\n".join(sorted(current - pinned))
    assert not added, f"add these to tests/golden/surface.txt if they are meant to be public:\n{added}"
