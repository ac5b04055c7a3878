"""Values computed independently with plain NumPy, or published by ProPublica and by the ECG model's authors."""

import json
from pathlib import Path

import pytest

from tests.helpers import get_row

ADULT = {
    ("selection_rate", "ensemble"): (0.078996, 0.267653),
    ("true_positive_rate", "ensemble"): (0.509434, 0.641597),
    ("false_positive_rate", "ensemble"): (0.023101, 0.095248),
    ("accuracy", "ensemble"): (0.923172, 0.821711),
    ("accuracy", "members"): (0.902076, 0.773030),
    ("auroc", "ensemble"): (0.909954, 0.879386),
    ("aleatoric", "ensemble"): (0.094123, 0.175063),
    ("epistemic", "ensemble"): (0.043171, 0.089907),
    ("diversity", "ensemble"): (0.657702, 1.290821),
}


def run_audit(run, *arguments):
    outcome = run("audit", *arguments, "--json out.json")
    assert outcome.code == 0, outcome.err
    return json.loads(Path("out.json").read_text(encoding="utf-8")), outcome.out


def test_adult_matches_numpy(run, data):
    result, printed = run_audit(
        run, data / "wide/adult_sex_scores.csv", "--scores score_* --label income-per-year --by sex"
    )
    for (measure, model), values in ADULT.items():
        for group, expected in zip(("Female", "Male"), values, strict=True):
            assert get_row(result["groups"], measure, group, model=model)["estimate"] == pytest.approx(
                expected, abs=6e-7
            )
    assert all(figure in printed for figure in ("7.9%", "26.8%", "50.9%", "64.2%", "0.0432", "0.0899"))
    for group, expected in (("Female", 0.021097), ("Male", 0.048682)):
        assert get_row(result["benefits"], "accuracy", group, reference=None)["estimate"] == pytest.approx(
            expected, abs=6e-7
        )
    assert get_row(result["groups"], "accuracy", "Female")["n"] == 3228


def test_compas_matches_propublica(run, data):
    flags = "--scores decile_score --scale score --threshold 4 --label two_year_recid --by race"
    result, printed = run_audit(run, data / "compas/compas-scores-two-years.csv", flags)
    for group, (tn, fp, fn, tp) in {
        "African-American": (990, 805, 532, 1369),
        "Caucasian": (1139, 349, 461, 505),
    }.items():
        assert get_row(result["groups"], "false_positive_rate", group)["estimate"] == pytest.approx(fp / (fp + tn))
        assert get_row(result["groups"], "false_negative_rate", group)["estimate"] == pytest.approx(fn / (fn + tp))
    assert all(figure in printed for figure in ("44.8%", "72.0%", "23.5%", "52.3%"))


def list_ecg_flags(data):
    side_tables = ["--with", data / "ecg/gold_standard.csv", "--with", data / "ecg/attributes.csv"]
    return side_tables, "--dims row,output --output 1 --label RBBB --by sex --threshold 0.07"


def test_ecg_ensemble_matches_numpy(run, data):
    result, _ = run_audit(run, list(data.glob("ecg/model_*.npy")), *list_ecg_flags(data))
    expected = {"accuracy": (0.996047, 0.993769), "aleatoric": (0.013019, 0.025408), "epistemic": (0.000318, 0.000706)}
    for measure, values in expected.items():
        assert [get_row(result["groups"], measure, g)["estimate"] for g in "FM"] == pytest.approx(values, abs=6e-7)
    assert get_row(result["gaps"], "epistemic", "M", form="ratio")["verdict"] == "not_assessable"


def test_one_ecg_model_matches_its_published_counts(run, data):
    result, _ = run_audit(run, data / "ecg/model_1.npy", *list_ecg_flags(data))
    assert get_row(result["groups"], "false_positive_rate", [])["estimate"] == pytest.approx(4 / 793)
    assert get_row(result["groups"], "precision", [])["estimate"] == pytest.approx(34 / 38)


@pytest.mark.parametrize(
    ("file", "flags", "rows", "members"),
    [
        (
            "wide/propublica-recidivism_race_scores.csv",
            "--scores score_* --label two_year_recid --by race,sex",
            2056,
            10,
        ),
        ("wide/ricci_Race_scores.csv", "--scores score_* --label Class --by Race", 40, 10),
        ("aequitas/compas_for_aequitas.csv", "--scores score --label label_value --by race --id entity_id", 7214, 1),
        (
            "aequitas/nyc_sqf_for_aequitas_4models.csv",
            "--scores score --label label_value --by race --member model_id --id index",
            45184 // 4,
            4,
        ),
    ],
)
def test_other_files_need_no_preparation(run, data, file, flags, rows, members):
    meta = run_audit(run, data / file, flags)[0]["meta"]
    assert (meta["rows"], meta["members"]) == (rows, members)
