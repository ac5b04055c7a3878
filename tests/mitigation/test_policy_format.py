"""Policies of every release open, and are written in the current format version."""

import json
from pathlib import Path

import pytest

import evenhand as eh
from tests.helpers import generate_predictions
from tests.release.pinned_audits import assert_contains

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "path", sorted(GOLDEN.glob("*/policy*.json")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_migration_keeps_every_stored_field(path, tmp_path):
    policy = eh.read_policy(path)
    policy.write_json(tmp_path / "p.json")
    stored, migrated = (json.loads(file.read_bytes()) for file in (path, tmp_path / "p.json"))
    assert migrated["format_version"] == 4
    del stored["format_version"]
    stored.pop("checksum", None)
    assert_contains(stored, migrated)
    assert eh.read_policy(tmp_path / "p.json") == policy


def test_migration_keeps_an_edit_detectable(tmp_path):
    stored = json.loads((GOLDEN / "0.3/policy-label.json").read_bytes())
    (path := tmp_path / "p.json").write_text(json.dumps(stored | {"tolerance": 0.001}))
    for name in ("second.json", "third.json"):
        with pytest.warns(eh.EvenhandWarning, match="edited"):
            policy = eh.read_policy(path)
        policy.write_json(path := tmp_path / name)


def test_version_4_policy_that_keeps_the_model_decides_by_its_threshold():
    policy = eh.read_policy(GOLDEN / "0.4/policy-keeps-model.json")
    assert policy.decide(eh.Predictions([0.2, 0.5, 0.51])).tolist() == [0, 0, 1]


@pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
@pytest.mark.parametrize(
    ("fitted_names", "names", "is_accepted"),
    [
        (["val_net", "val_tree"], ["test_net", "test_tree"], True),
        (["net", "tree"], None, True),
        (None, ["net", "tree"], True),
        (["val_net", "val_tree"], ["test_tree", "test_net"], False),
        (["net", "tree"], ["net", "linear"], False),
    ],
)
def test_group_unaware_policy_checks_member_names(fitted_names, names, is_accepted):
    options = {"by": "g", "constraint": "demographic_parity", "tolerance": 0.5, "blind": True, "confidence": None}
    policy = eh.mitigate(fitted := generate_predictions(members=2, member_names=fitted_names), **options)
    if is_accepted:
        assert (
            policy.decide(generate_predictions(members=2, member_names=names)).tolist()
            == policy.decide(fitted).tolist()
        )
    else:
        with pytest.raises(eh.InputError, match="by position"):
            policy.decide(generate_predictions(members=2, member_names=names))
