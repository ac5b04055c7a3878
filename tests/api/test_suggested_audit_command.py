"""The command that `audit` suggests for a table without column flags is right, and runs."""

import shlex

import numpy as np
import polars as pl
import pytest

from tests.tables import SEX, make_quantile_table, make_two_label_table


def run_suggestion(run, *arguments):
    """Run the suggested command, and return the flags that it adds."""
    command = shlex.split(run("audit", *arguments).err.splitlines()[-1])
    outcome = run(command[1:])
    assert outcome.code == 0, outcome.err
    return " ".join(command[2 + len(arguments) :])


def test_suggestion_for_regression_has_no_threshold(run):
    make_quantile_table().write_csv("a.csv")
    assert run_suggestion(run, "a.csv") == "--scores pred --scale value --label y --by sex"
    assert run_suggestion(run, "a.csv", "--label", "y") == "--scores pred --scale value --by sex"


def test_probabilities_of_race_are_classes_only_beside_the_true_race(run):
    probabilities = np.random.default_rng(0).dirichlet([3, 1, 1], 600)
    table = pl.DataFrame(probabilities, ["pr_white", "pr_black", "pr_asian"]).with_columns(sex=SEX)
    table.with_columns(approved=np.arange(600) % 3 // 2).write_csv("a.csv")
    assert run_suggestion(run, "a.csv") == "--decisions approved --by sex"
    table.with_columns(label=np.resize(["white", "black", "asian"], 600)).write_csv("a.csv")
    assert (
        run_suggestion(run, "a.csv") == "--classes white=pr_white,black=pr_black,asian=pr_asian --label label --by sex"
    )


def test_suggestion_for_compas_has_race(run, data):
    flags = run_suggestion(run, data / "compas/compas-scores-two-years.csv")
    assert flags == "--scores decile_score --scale score --threshold median --by sex --by age_cat --by race"


@pytest.mark.parametrize("key", ["id", "patient_id", "PatientID", "file"])
def test_side_table_is_joined_on_the_shared_key(run, key):
    table = make_two_label_table().with_row_index(key)
    table.select(key, p="prob_fluid").write_csv("a.csv")
    table.select(key, "y", "sex").reverse().write_csv("b.csv")
    assert run_suggestion(run, "a.csv", "--with", "b.csv") == f"--scores p --label y --id {key} --by sex"


def test_repeated_key_is_not_suggested_as_the_id(run):
    make_two_label_table().select(p="prob_fluid", speaker_id=np.arange(600) % 20).write_csv("a.csv")
    pl.DataFrame({"speaker_id": range(20), "sex": SEX[:20]}).write_csv("b.csv")
    error = run("audit a.csv --with b.csv").err
    assert "--on " in error
    assert "--id" not in error
    assert "evenhand audit" not in error
