"""Scores, decisions and groups in the types and encodings that other libraries produce."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import expit, log_softmax

import evenhand as eh
from tests.helpers import assert_audits_equal, generate_arrays, generate_predictions, get_estimate, get_finding

(SCORES,), LABELS, GROUP = generate_arrays(200, members=1)
DECISIONS = (SCORES > 0.5).astype(int)
LABELS_AND_GROUPS = {"labels": LABELS, "groups": {"g": GROUP}}


def list_groups(result):
    return [row["group"][0] for row in result._document["population"] if row["group"]]


def list_codes(result):
    return [finding.code for finding in result.findings]


def audit_groups(values, **options):
    return eh.audit(eh.Predictions(np.linspace(0.1, 0.9, len(values)), groups={"g": values}, **options))


def test_error_for_two_columns_suggests_their_axis():
    with pytest.raises(eh.InputError, match=r'dims=\("row", "class"\)\.'):
        eh.Predictions(np.column_stack([1 - SCORES, SCORES]), **LABELS_AND_GROUPS)
    with pytest.raises(eh.InputError, match=r'dims=\("row", "member"\)\.'):
        eh.Predictions(np.column_stack([SCORES**2, SCORES]), **LABELS_AND_GROUPS)


@pytest.mark.parametrize(
    ("scores", "options"),
    [
        ([1 - SCORES, SCORES], {}),
        (np.round([1 - SCORES, SCORES, 1 - SCORES**2, SCORES**2], 3), {}),
        ([100 - 100 * SCORES, 100 * SCORES], {"scale": "score"}),
        ([SCORES, -SCORES], {"scale": "logit"}),
        (log_softmax([SCORES, SCORES**2, -SCORES], axis=0), {"scale": "logit"}),
    ],
)
def test_class_scores_passed_as_members_raise(scores, options):
    with pytest.raises(eh.InputError, match="probabilities of classes"):
        eh.Predictions(scores, **options)


def test_nearly_constant_members_are_not_mistaken_for_classes():
    assert eh.Predictions(0.5 + 0.001 * generate_arrays(200, members=2)[0]).members == 2


def test_opposed_logits_are_the_first_diagnostic():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 200) * [[1], [-1]] + rng.normal(0, 0.3, (2, 200))
    assert list_codes(eh.audit(eh.Predictions(logits, scale="logit", groups={"g": GROUP})))[0] == "opposed_members"
    assert "opposed_members" not in list_codes(eh.audit(generate_predictions(members=30)))


def test_scores_of_the_wrong_output_fail_the_gate():
    rng = np.random.default_rng(0)
    labels, other = np.arange(20_000) % 50 == 0, np.arange(20_000) % 50 == 1
    result = eh.audit(eh.Predictions(0.05 + 0.9 * other, labels=labels, groups={"g": rng.choice(["A", "B"], 20_000)}))
    assert list_codes(result)[0] == "no_true_positives"
    assert get_finding(result, "decision_gap").verdict != "within"
    assert not result.passes(fail_on="exceeds")


def test_chance_level_scores_are_diagnosed():
    assert "chance_level_scores" in list_codes(
        eh.audit(generate_predictions(2000, labels=generate_arrays(2000, seed=1)[1]))
    )
    assert "chance_level_scores" not in list_codes(eh.audit(generate_predictions(2000)))


def test_large_logits_keep_their_ranking():
    labels, rank = np.arange(40) >= 20, np.arange(40.0)
    for logits, dims in [
        (np.stack([40 + rank, 45 + rank]), None),
        (np.stack([-900 + rank, -800 + rank]), None),
        (np.column_stack([0 * rank, 50 + rank]), ("row", "class")),
    ]:
        result = eh.audit(eh.Predictions(logits, dims=dims, scale="logit", labels=labels, groups={"g": rank % 2}))
        assert get_estimate(result, "auroc", []) == 1


def test_one_large_logit_leaves_the_others_ranked_by_their_mean_probability():
    logits = np.random.default_rng(0).normal(0, 3, (3, 200))
    logits[0, 0] = 20
    assert_audits_equal(
        eh.audit(eh.Predictions(logits, scale="logit", **LABELS_AND_GROUPS)),
        eh.audit(eh.Predictions(expit(logits), **LABELS_AND_GROUPS)),
    )


@pytest.mark.parametrize(
    ("decision_values", "label_values", "positive"),
    [
        ([1, 2], [1, 2], 2),
        ([-1, 1], [-1, 1], None),
        ([False, True], [0, 1], None),
        (["LABEL_0", "LABEL_1"], [0, 1], None),
    ],
)
def test_decisions_in_any_coding(decision_values, label_values, positive):
    model_output = eh.Predictions(
        decisions=np.array(decision_values)[DECISIONS],
        labels=np.array(label_values)[LABELS],
        groups={"g": GROUP},
        positive=positive,
    )
    assert_audits_equal(eh.audit(model_output), eh.audit(eh.Predictions(DECISIONS, **LABELS_AND_GROUPS)))


def test_confidence_of_one_half_keeps_its_decision():
    model_output = eh.Predictions([0.5, 0.5, 0.75], decisions=["yes", "no", "no"])
    assert eh.row_uncertainty(model_output)["decision"].to_list() == ["yes", "no", "no"]
    assert model_output.scores[0, 0, 2] == 0.25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decisions": [0, 1], "labels": [1, 2], "positive": 2}, "same values"),
        ({"decisions": ["a", None], "labels": ["a", "b"], "positive": "a"}, "no decision in row 2"),
        ({"decisions": ["deny", "approve"]}, "--positive"),
        ({}, "nothing to audit"),
    ],
)
def test_ambiguous_decisions_raise(options, message):
    with pytest.raises(eh.InputError, match=message):
        eh.Predictions(**options)


def import_torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x[:, None],
        lambda x: x[:, None].tolist(),
        lambda x: pd.DataFrame({"x": x}),
        lambda x: pl.DataFrame({"x": x}),
        lambda x: import_torch().tensor(x)[:, None],
        lambda x: list(import_torch().tensor(x)),
        lambda x: import_torch().tensor(x, dtype=import_torch().float64, requires_grad=True),
    ],
)
def test_column_vectors_and_tensors(convert):
    group = (GROUP == "A").astype(int)
    model_output = eh.Predictions(convert(SCORES), labels=convert(LABELS), groups={"g": convert(group)})
    assert_audits_equal(eh.audit(model_output), eh.audit(eh.Predictions(SCORES, labels=LABELS, groups={"g": group})))


def test_bfloat16_and_keras_members():
    assert eh.Predictions(
        import_torch().tensor([0.25, 0.75], dtype=import_torch().bfloat16)
    ).scores.ravel().tolist() == [0.25, 0.75]
    assert eh.Predictions([SCORES[:, None]] * 3).scores.shape == (1, 3, 200)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["a", pd.NA, "a", pd.NaT, np.nan], {}, ["a", None]),
        ([0.0, -0.0, 1.0], {}, ["0", "1"]),
        (["0", "-0.0", "1"], {}, ["0", "1"]),
        (["West", "Ｗest", "New\u00a0York", "New York", "New York"], {}, ["New York", "West"]),
        ([1, 9, 2, -1], {"missing": [9, "-1"]}, ["1", "2", None]),
        (["a", "Not stated"], {"missing": "not stated"}, ["a", None]),
        ([30, -999, 50], {"missing": -999, "bins": {"g": [40]}}, ["under 40", "40 and over", None]),
    ],
)
def test_equivalent_values_form_one_group(values, options, expected):
    assert list_groups(audit_groups(values, **options)) == expected


def test_similar_and_missing_like_groups_are_diagnosed():
    result = audit_groups(["West", "West.", "A+", "A-", "1.5", "15", "NA"])
    assert get_finding(result, "similar_values").evidence["values"] == [["West", "West."]]
    assert get_finding(result, "missing_value_as_group").evidence["values"] == ["NA"]


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(pd.Categorical(["a", "b"], ["a", "b", "c"])),
        pd.Categorical(["a", "b"], ["a", "b", "c"]),
        pl.Series(["a", "b"], dtype=pl.Enum(["a", "b", "c"])),
        pa.DictionaryArray.from_arrays([0, 1], ["a", "b", "c"]),
    ],
)
def test_empty_category_is_diagnosed(values):
    loaded = eh.read_predictions({"p": [0.2, 0.7], "g": values}, scores="p", groups="g")
    for result in (audit_groups(values), eh.audit(loaded)):
        assert get_finding(result, "empty_categories").evidence["values"] == ["c"]


def test_default_reference_with_little_weight_is_diagnosed():
    model_output = eh.Predictions(SCORES[:100], groups={"g": ["A"] * 60 + ["B"] * 40}, weights=[1] * 60 + [15] * 40)
    result = eh.audit(model_output)
    evidence = next(finding.evidence for finding in result.findings if finding.code == "reference_not_heaviest")
    assert (evidence["reference"], evidence["group"]) == (["A"], ["B"])
    assert evidence["shares"] == pytest.approx([60 / 660, 600 / 660])
    assert "reference_not_heaviest" not in list_codes(eh.audit(model_output, reference={"g": "A"}))


def test_stored_policy_keeps_separate_rules_for_equivalent_spellings(tmp_path):
    path = tmp_path / "p.json"
    eh.mitigate(generate_predictions(), by="g", constraint="demographic_parity", tolerance=0.1).write_json(path)
    rules = [{"group": [name], "chance": probability, "steps": []} for name, probability in (("West", 0), ("Ｗest", 1))]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rules": rules}))
    rows = eh.Predictions(np.full((4, 2), 0.5), groups={"g": ["Ｗest", "west"]})
    assert eh.read_policy(path).decide(rows).tolist() == [1, 0]
