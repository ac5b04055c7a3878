"""Fitting, storing, applying and auditing decision policies."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline

import evenhand as eh
from evenhand.adapters import PolicyClassifier, from_sklearn
from tests.helpers import TWO_GROUPS, generate_arrays, generate_predictions, get_estimate, get_finding, get_row

pytestmark = pytest.mark.filterwarnings("ignore:the rules for groups of under")
ODDS = {"by": "g", "constraint": "equalized_odds", "tolerance": 0.02, "confidence": None}


def write_random_policy(directory):
    """Write and read a hand-edited policy that selects every row with probability 0.5."""
    eh.mitigate(generate_predictions(members=1), **ODDS).write_json(directory / "p.json")
    stored = json.loads((directory / "p.json").read_bytes(), parse_constant=pytest.fail)
    stored["rules"] = [{"group": [g], "chance": 0.5, "steps": []} for g in "AB"]
    (directory / "p.json").write_text(json.dumps(stored))
    return eh.read_policy(directory / "p.json")


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (eh.Predictions([1, 0, 0, 0], labels=[1, 0, 0, 0], groups=TWO_GROUPS), {}, 'positive label in "B"'),
        (eh.Predictions([1, 0, 0, 0], labels=[1, 0, 1, 0], groups={"g": ["A", "B", "B", None]}), {}, "empty"),
        (generate_predictions(classes=3), {}, "two classes"),
        (generate_predictions(labels=None), {}, "--label"),
        (generate_predictions(groups="A"), {}, "only the group"),
        (generate_predictions(), {"constraint": "parity"}, "demographic_parity"),
        (generate_predictions(), {"tolerance": 5}, "from 0 to 1"),
        (generate_predictions(), {"costs": (1, 0)}, "a cost"),
    ],
)
def test_mitigate_rejects_invalid_input(dataset, options, message):
    with pytest.raises(eh.InputError, match=message):
        eh.mitigate(dataset, **ODDS | options)


@pytest.mark.parametrize(
    ("new_rows", "message"),
    [
        (generate_predictions(groups="ABC", ids=range(400)), 'group "C"'),
        (generate_predictions(groups={"g": ["A", None] * 200}), "empty in 200 rows"),
        (generate_predictions(members=3), "4 members"),
        (generate_predictions(scale="score"), "scale"),
        (generate_predictions(scale="logit"), "scale"),
        (generate_predictions(positive=0), "--positive"),
        (generate_predictions(classes=3), "two classes"),
        (generate_predictions(), "needs ids"),
    ],
)
def test_decide_rejects_incompatible_predictions(new_rows, message):
    with pytest.raises(eh.InputError, match=message):
        eh.mitigate(generate_predictions(), **ODDS).decide(new_rows)


def test_zero_selection_rate_has_zero_difference_and_undefined_ratio():
    dataset = eh.Predictions([0.5] * 8, labels=[1, 0, 0, 0] * 2, groups={"g": list("AAAABBBB")})
    policy = eh.mitigate(dataset, **ODDS)
    assert policy.chances(dataset).tolist() == [0] * 8
    with pytest.warns(UserWarning, match="fitted on these rows"):
        gaps = eh.audit(dataset, policy=policy).gaps
    assert [
        get_row(gaps, "selection_rate", "B", model="policy", form=form)["estimate"] for form in ("difference", "ratio")
    ] == [0, None]


def test_weights_equal_repeated_rows_in_any_order():
    scores, labels, group = generate_arrays(members=1)
    scores, repeat_counts = scores[0].round(1), np.arange(400) % 3 + 1
    repeated = np.random.default_rng(0).permutation(np.repeat(np.arange(400), repeat_counts))
    weighted = eh.Predictions(scores, labels=labels, groups={"g": group}, weights=repeat_counts)
    expanded = eh.Predictions(scores[repeated], labels=labels[repeated], groups={"g": group[repeated]})
    assert eh.mitigate(weighted, **ODDS).chances(weighted) == pytest.approx(
        eh.mitigate(expanded, **ODDS).chances(weighted)
    )


def test_threshold_is_exclusive_and_groups_match_by_value():
    policy = eh.mitigate(
        eh.Predictions([0.4, 0.6] * 2, labels=["no", "yes"] * 2, positive="yes", groups={"g": [0, 0, 1, 1]}), **ODDS
    )
    assert policy.decide(eh.Predictions([0.5, 0.51], groups={"g": ["0", "1.0"]})).tolist() == ["no", "yes"]
    assert "0: above 0.5, “yes”; else “no”" in str(policy)


def test_decision_is_independent_of_batch(tmp_path):
    policy = write_random_policy(tmp_path)

    def decide(ids):
        return policy.decide(eh.Predictions([0.3] * len(ids), groups={"g": ["A"] * len(ids)}, ids=ids)).tolist()

    batch_decisions = decide(list(range(200)))
    assert 80 < sum(batch_decisions) < 120
    assert [decide([str(i)])[0] for i in range(200)] == batch_decisions == decide(["x", *range(199, -1, -1)])[:0:-1]


def test_json_round_trip_preserves_bins_and_probabilities(tmp_path):
    dataset = generate_predictions(groups={"age": np.arange(400) % 80, "g": ["A", "B"] * 200})
    policy = eh.mitigate(dataset, **ODDS | {"by": ("age", "g")}, bins={"age": [40]})
    policy.write_json(tmp_path / "p.json")
    assert np.array_equal(eh.read_policy(tmp_path / "p.json").chances(dataset), policy.chances(dataset))
    with pytest.raises(eh.InputError, match="bins differ"):
        eh.audit(dataset, bins={"age": [30]}, policy=policy)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 4', '"format_version": 5', "Upgrade"),
        ('"chance": 0.5', '"chance": 5', "chance"),
        ('"chance": 0.5', '"chance": NaN', "damaged"),
        ('["B"]', '["a"]', "one rule"),
        ('"rules"', '"ruls"', "rules"),
    ],
)
def test_read_policy_rejects_invalid_or_newer_file(tmp_path, old, new, message):
    write_random_policy(tmp_path)
    (tmp_path / "p.json").write_text((tmp_path / "p.json").read_text().replace(old, new))
    with pytest.raises(eh.InputError, match=message):
        eh.read_policy(tmp_path / "p.json")


def test_multiple_runs_require_for_run():
    scores, labels, group = generate_arrays(members=4)
    runs = eh.Predictions(scores.reshape(2, 2, -1), dims=("run", "member", "row"), labels=labels, groups={"g": group})
    with pytest.raises(eh.InputError, match="--for-run"):
        eh.mitigate(runs, **ODDS)
    second_run = eh.Predictions(scores[2:], labels=labels, groups={"g": group})
    assert np.array_equal(
        eh.mitigate(runs, **ODDS, for_run=1).chances(runs), eh.mitigate(second_run, **ODDS).chances(second_run)
    )


def test_costly_guarantee_warns_with_required_sample_size():
    with pytest.warns(UserWarning, match=r"400 rows are too few .* About [0-9,]+ in the same"):
        eh.mitigate(generate_predictions(), **ODDS | {"tolerance": 0.1, "confidence": 0.95})
    assert "on the fitting rows only" in str(eh.mitigate(generate_predictions(), **ODDS))


def test_audit_uses_expected_decisions_and_detects_fitting_rows():
    scores, labels, group = generate_arrays(seed=1)
    policy, test = eh.mitigate(generate_predictions(), **ODDS), generate_predictions(seed=1)
    result, probabilities = eh.audit(test, policy=policy, validation=generate_predictions()), policy.chances(test)
    is_correct, rows = 1 - abs(probabilities - labels), group == "A"
    assert get_estimate(result, "accuracy", "A", model="policy") == pytest.approx(is_correct[rows].mean())
    assert get_row(result.changes, "accuracy", "A")["estimate"] == pytest.approx(
        (is_correct - ((scores.mean(axis=0) > 0.5) == labels))[rows].mean()
    )
    assert get_row(result.changes, "left_to_chance", [])["estimate"] == pytest.approx((probabilities % 1 > 0).mean())
    points = {point["method"]: point for point in result.trade_off.to_dicts()}
    assert points["policy"]["accuracy"] == pytest.approx(is_correct.mean())
    for method in ("best_weights", "fairness_weights"):
        assert points[method]["accuracy"] == pytest.approx(
            ((points[method]["weights"] @ scores > 0.5) == labels).mean()
        )
    assert "policy_fitted_on_these_rows" not in [f.code for f in result.findings]
    combined = [
        np.concatenate(pair, axis=-1)[..., ::-1]
        for pair in zip(generate_arrays(), generate_arrays(seed=1), strict=True)
    ]
    with pytest.warns(UserWarning, match="fitted on these rows"):
        assert get_finding(
            eh.audit(eh.Predictions(combined[0], labels=combined[1], groups={"g": combined[2]}), policy=policy),
            "policy_fitted_on_these_rows",
        )


def test_policy_audit_of_single_group_fails_gate_and_renders(tmp_path):
    fitted, test = generate_predictions(members=1), generate_predictions(members=1, groups="A", seed=1)
    result = eh.audit(test, policy=eh.mitigate(fitted, **ODDS), validation=fitted)
    assert not result.passes(fail_on="exceeds")
    result.write_html(tmp_path / "a.html")
    assert "equalized odds by g" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_undersized_group_warns():
    with pytest.warns(UserWarning, match='under 10 rows .*"C"'):
        eh.mitigate(
            generate_predictions(groups={"g": ["A", "B"] * 199 + ["C"] * 2}),
            **ODDS | {"constraint": "demographic_parity"},
        )


def test_gate_evaluates_policy_instead_of_ensemble(tmp_path):
    dataset = eh.Predictions([0.1, 0.9] * 5000, groups={"g": ["A", "B"] * 5000})
    assert not eh.audit(dataset).passes(fail_on="exceeds")
    assert eh.audit(dataset, policy=write_random_policy(tmp_path)).passes(fail_on="exceeds")


def test_policy_classifier_supports_clone_and_pickle():
    scores, labels, group = generate_arrays()
    table, labels = pd.DataFrame({"x": scores[0], "g": group}), np.where(labels, " accept", " reject")
    model = make_pipeline(
        make_column_transformer(("passthrough", ["x"])), RandomForestClassifier(5, max_depth=3, random_state=0)
    )
    dataset = from_sklearn(
        model.fit(table, labels), table, labels=labels, positive="accept", groups=table[["g"]], ids=table.index
    )
    policy = eh.mitigate(dataset, **ODDS)
    wrapped = pickle.loads(pickle.dumps(clone(PolicyClassifier(model, policy))))  # noqa: S301
    assert wrapped.predict(table, ids=table.index).tolist() == [f" {label}" for label in policy.decide(dataset)]
    assert wrapped.classes_.tolist() == [" accept", " reject"]
    assert np.array_equal(wrapped.predict_proba(table)[:, 0], policy.chances(dataset))


def test_mitigate_apply_and_audit_from_the_command_line(run):
    for name, seed in (("fit", 0), ("new", 1)):
        scores, labels, group = generate_arrays(members=2, seed=seed)
        ids = ["+1-1", "-1", "x", *map(str, range(500, 103, -1))]
        pl.DataFrame({"who": ids, "a": scores[0], "b": scores[1], "y": 2 * labels - 1, "g": group}).write_csv(
            f"{name}.csv"
        )
    flags = "--scores a --scores b --id who"
    fitted = run(
        "mitigate fit.csv",
        flags,
        "--label y --by g --constraint equalized_odds --tolerance 0.02 --confidence none",
        "--test new.csv --out p.json --json a.json",
    )
    assert (fitted.code, fitted.out.count("Regulation B")) == (0, 1)
    assert len(eh.read_audit("a.json").trade_off) > 2000
    assert run("apply new.csv", flags, "--policy p.json --out d.csv").code == 0
    written = pl.read_csv("d.csv")
    assert written.columns == ["who", "chance", "decision"]
    assert written["who"].to_list() == ids
    new_rows = eh.read_predictions("new.csv", scores=["a", "b"], groups="g", id="who")
    assert written["decision"].to_list() == eh.read_policy("p.json").decide(new_rows).tolist()
    assert set(written["decision"]) == {-1, 1}
    assert "fitted on these rows" in run("audit fit.csv", flags, "--label y --policy p.json").err
    before = sorted(Path().iterdir())
    for last_field, message in (("C\n", '"C"'), ("\n", "empty")):
        Path("new.csv").write_text(f"who,a,b,g\n1,0.5,0.5,A\n2,0.5,0.5,{last_field}")
        failed = run("apply new.csv", flags, "--policy p.json --out e.csv")
        assert (failed.code, message in failed.err, sorted(Path().iterdir())) == (2, True, before)


def test_by_accepts_one_grouping_in_audit_syntax():
    scores, labels, group = generate_arrays()
    rows = eh.Predictions(scores, labels=labels, groups={"g": group, "h": np.arange(len(labels)) % 2})
    for by in (("g", "h"), ["g", "h"], [("g", "h")], "g,h"):
        assert eh.mitigate(rows, **ODDS | {"by": by}).by == ("g", "h")
    with pytest.raises(eh.InputError, match="by must be one grouping"):
        eh.mitigate(rows, **ODDS | {"by": ["g", ("g", "h")]})


def test_audit_tests_policy_constraint_at_its_tolerance():
    policy = eh.mitigate(generate_predictions(), **ODDS)
    tests = eh.audit(generate_predictions(seed=1), policy=policy).tests.filter(measure="equalized_odds")
    assert tests["limit_high"].to_list() == [ODDS["tolerance"]]
