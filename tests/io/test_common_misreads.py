"""Files that are easily misread. The expected rates were computed independently of evenhand."""

import shutil
from pathlib import Path

import pytest

import evenhand as eh
from tests.helpers import get_estimate, get_finding

FILES = Path(__file__).parents[1] / "io/files"


@pytest.fixture
def audit(run):
    shutil.copytree(FILES, ".", dirs_exist_ok=True)

    def run_audit(*parts):
        outcome = run("audit", *parts, "--json out.json")
        assert outcome.code == 0, outcome.err
        return eh.read_audit("out.json")

    return run_audit


def get_rates(result, measure, groups="FM"):
    return [round(get_estimate(result, measure, [group]), 4) for group in groups]


@pytest.mark.parametrize("stream", ["--no-stream", "--stream"])
@pytest.mark.parametrize(
    "arguments",
    [
        "class-columns.csv --classes 0=prob_0,1=prob_1",
        "class-columns-labelled.csv --classes 1=P_BAD1,0=P_BAD0 --label BAD",
        "logits.csv --scores logit --scale logit --threshold 0.5",
        "top-label.jsonl --decisions label --scores score --label gold",
        "text-decisions.csv --decisions pred --label truth --positive approve",
        "prefixed-two.csv --classes No=.pred_No,Yes=.pred_Yes --label default",
        "lists.jsonl --scores probs --classes 0,1 --label y",
        "lists.csv --scores probs --classes 0,1 --label y",
        "row-names.tsv --scores score --label y",
        "bare-decimal-comma.csv --scores PRE_1 --label y",
        "with-groups.npz --scores scores --label labels",
        "roles-a.csv --with roles-a-people.csv --id id --scores probability --label groundtruth",
    ],
)
def test_binary_layouts_give_the_expected_rates(audit, arguments, stream):
    can_stream = arguments.split()[0].endswith("sv")
    result = audit(arguments, "--by sex", [stream] if can_stream else [])
    assert get_rates(result, "selection_rate") == [0.22, 0.71]
    assert "--label" not in arguments or get_rates(result, "accuracy") == [0.81, 0.81]


@pytest.mark.parametrize("stream", ["--no-stream", "--stream"])
@pytest.mark.parametrize(
    "arguments", ["class-decisions.csv --decisions pred", "prefixed-three.csv --classes 0=prob_0,1=prob_1,2=prob_2"]
)
def test_multiclass_layouts_give_the_expected_accuracy(audit, arguments, stream):
    assert get_rates(audit(arguments, "--label y --by sex", stream), "accuracy") == [0.87, 0.89]


def test_file_prefix_selects_among_columns_with_the_same_name(audit, run):
    join_arguments = "same-names.csv --with same-names-truth.csv --id id --scores smiling"
    assert "same-names-truth.csv:smiling" in run("audit", join_arguments, "--label smiling --by sex").err
    assert "same-names-truth.csv:sex" in run("audit", join_arguments, "--by sex").err
    result = audit(
        join_arguments, "--label same-names-truth.csv:smiling --by same-names-truth.csv:sex --reference sex=M"
    )
    assert (get_rates(result, "selection_rate"), get_rates(result, "accuracy")) == ([0.22, 0.71], [0.81, 0.81])
    assert result.meta["by"] == [["sex"]]
    crossed = audit(join_arguments, "--by same-names.csv:sex --by same-names-truth.csv:sex")
    assert crossed.meta["by"] == [["same-names.csv:sex"], ["same-names-truth.csv:sex"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("class-columns.csv --scores prob_* --by sex", "--classes 0=prob_0,1=prob_1"),
        ("class-columns.csv --scores prob_* --by sex --stream", "--classes 0=prob_0,1=prob_1"),
        ("class-columns-labelled.csv --scores P_* --label BAD --by sex", "--classes 0=P_BAD0,1=P_BAD1"),
        ("prefixed-two.csv --scores .pred_* --by sex", "--classes No=.pred_No,Yes=.pred_Yes"),
        ("prefixed-three.csv --scores prob_* --by sex", "--classes 0=prob_0,1=prob_1,2=prob_2"),
        ("logits.csv --scores logit --scale logit --threshold 0 --by sex", "is a probability"),
        ("lists.csv --scores probs --label y --by sex --stream", "--classes 0,1"),
        ("text-decisions.csv --scores pred --by sex", "--decisions"),
        ("class-decisions.csv --scores pred --label y --by sex", "--decisions"),
        ("minus-one-label.csv --scores score --label y --by sex", "--missing"),
        ("export.dta --scores score --by sex", "Stata file"),
        ("separate-models.csv --scores score --member model_id --by sex", "These models scored different rows"),
        ("separate-models.csv --scores score --member model_id --by sex", "--by model_id,sex"),
        ("roles-a.csv --decisions label --scores probability --score-of decision --by groundtruth", "at least 0.5"),
    ],
)
def test_error_names_the_cause(audit, run, arguments, message):
    outcome = run("audit", arguments)
    assert outcome.code == 2
    assert message in outcome.err


def test_top_label_confidence_is_the_first_diagnostic(audit):
    result = audit("top-label.jsonl --scores score --label gold --positive POSITIVE --by sex")
    assert result.findings[0].code == "no_score_under_half"
    assert not result.passes(fail_on="exceeds")


def test_constant_decision_is_not_assessable(audit):
    result = audit("nobody-selected.csv --scores pred --by sex")
    assert result.findings[0].code == "one_decision_for_all"
    assert get_finding(result, "decision_gap").verdict == "not_assessable"
    assert not result.passes(fail_on="inconclusive")


@pytest.mark.parametrize("stream", ["--no-stream", "--stream"])
def test_large_logits_keep_their_order(audit, stream):
    assert (
        get_estimate(audit("large-logits.csv --scores logit --scale logit --label y --by g", stream), "auroc", []) == 1
    )


def test_large_logits_keep_their_order_when_saved(tmp_path):
    predictions = eh.read_predictions(FILES / "large-logits.csv", scores="logit", scale="logit", label="y", groups="g")
    predictions.write_parquet(tmp_path / "p.parquet")
    assert get_estimate(eh.audit(eh.read_predictions(tmp_path / "p.parquet")), "auroc", []) == 1


@pytest.mark.parametrize("stream", ["--no-stream", "--stream"])
def test_missing_values_in_bins_and_labels(audit, stream):
    binned = audit("na-in-bins.csv --scores score --bins age=40", stream)
    assert get_rates(binned, "selection_rate", ["under 40", "40 and over", None]) == [0.4853, 0.4836, 0.1]
    Path("stata.csv").write_text(Path("minus-one-label.csv").read_text().replace(",-1,", ",.,"))
    for arguments in ("minus-one-label.csv --missing -1", "stata.csv"):
        result = audit(arguments, "--scores score --label y --by sex", stream)
        assert get_finding(result, "unlabelled_rows").evidence["rows"] == 10
        assert get_rates(result, "accuracy") == [0.8222, 0.81]


@pytest.mark.parametrize("stream", ["--no-stream", "--stream"])
def test_pandas_period_column_is_read(audit, stream):
    assert get_rates(audit("period.parquet --scores score --by sex", stream), "selection_rate") == [0.22, 0.71]
    result = audit("period.parquet --scores score --by month", stream)
    assert get_rates(result, "selection_rate", ["2024-01", "2024-02"]) == [0.4787, 0.4528]


def test_column_name_may_contain_an_equals_sign(audit):
    result = audit("equals-in-name.csv --scores score", ["--by", "Age >= 62", "--reference", "Age >= 62=1"])
    assert (get_rates(result, "selection_rate", "01"), result.meta["reference"]) == ([0.4598, 0.5], {"Age >= 62": "1"})


def test_votes_have_no_aleatoric_uncertainty_and_no_cause(audit):
    result = audit("votes.csv --scores m* --label y --by sex --html page.html --ratio-tolerance 0.99")
    assert get_rates(result, "aleatoric") == [0, 0]
    assert {finding.evidence.get("points_to") for finding in result.findings} <= {None, "undetermined"}


@pytest.mark.parametrize(
    ("arguments", "flags", "candidates"),
    [
        ("class-columns.csv", "--classes 0=prob_0,1=prob_1 --by sex", []),
        ("top-label.jsonl", "--decisions label --scores score --label gold --positive POSITIVE --by sex", []),
        ("roles-a.csv --with roles-a-people.csv", "--scores probability --label groundtruth --id id --by sex", []),
        ("roles-b.csv --by race", "--scores SCORE_COLUMN --scale score --threshold median", ["v_decile_score."]),
        ("roles-c.csv --html a.html", "--scores Prediction --by 'Age < 62' --by Race", ["could be: repaid."]),
        ("separate-models.csv", "--scores score --label y --by sex", []),
        ("votes.csv --label y", "--scores SCORE_COLUMN --by sex", ["m0, m1 and m2."]),
    ],
)
def test_only_unambiguous_options_are_suggested(audit, run, arguments, flags, candidates):
    error = run("audit", arguments).err
    assert error.splitlines()[-1] == f"  evenhand audit {arguments} {flags}"
    assert all(text in error for text in candidates)


@pytest.mark.parametrize("flag", ["--label y --label y", "--id a --id b", "--threshold 0.3 --threshold=0.5"])
def test_repeated_single_value_flag_is_an_error(audit, run, flag):
    outcome = run("audit votes.csv --scores m0 --scores m1 --by sex --json a.json", flag)
    assert (outcome.code, flag.split()[0] in outcome.err, Path("a.json").exists()) == (2, True, False)
