"""Each study runs end to end, at a minimal size."""

import json
from pathlib import Path

import pytest

import evenhand as eh
from tests import dataset_files

pytestmark = pytest.mark.slow

MINIMAL_OPTIONS = "--runs 1 --members 2 --epochs 1 --out out"


def run_study(run, *arguments):
    """Run `evenhand reproduce`, and return the stored figures by (table, case, measure)."""
    outcome = run("reproduce", *arguments)
    assert outcome.code == 0, outcome.err
    assert "<svg" in Path("out/report.html").read_text(encoding="utf-8")
    results = json.loads(Path("out/results.json").read_bytes())
    assert (results["format"], results["format_version"]) == ("evenhand.study", 1)
    assert all(figure.keys() >= {"estimate", "sd", "published"} for figure in results["figures"])
    return {(figure["table"], figure["case"], figure["measure"]): figure for figure in results["figures"]}


def test_studies_are_listed_without_argument(run):
    assert all(name in run("reproduce").out for name in ("diversity-dial", "faces", "dvlog", "minutes"))


def test_diversity_increases_with_alpha_and_rerun_reuses_models(run):
    figures = run_study(run, "diversity-dial --runs 1 --members 4 --out out")
    scores = [figures["dial", f"α = {alpha}", "Diversity score"]["estimate"] for alpha in (0, 0.5, 1)]
    assert scores == sorted(scores)
    assert scores[0] < 0.01 < scores[1]
    modification_times = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*.safetensors")}
    assert run_study(run, "diversity-dial --runs 1 --members 4 --out out") == figures
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}


def test_synthetic_stores_published_ratio(run):
    assert run_study(run, "synthetic", MINIMAL_OPTIONS)["raw", "SD1 as drawn", "F_Alea"]["published"] == 4.68


def test_compas_stores_all_tables(run, data):
    figures = run_study(run, "compas --data", data / "compas", MINIMAL_OPTIONS)
    ratio_tables = {"ratios", "methods", "widths", "planted"}
    assert {key[0] for key in figures} == {*ratio_tables, *(f"{name}: groups" for name in ratio_tables), "consistency"}
    test = eh.read_predictions("out/width-100-0/test.parquet")
    scores, labels = test.scores[0].astype(float), test.labels.to_numpy()
    is_female = (test.groups["sex"] == "Female").to_numpy()
    expected = {
        "FPR": (scores.mean(axis=0) > 0.5)[is_female & (labels == 0)].mean(),
        "U_Alea": (2 * scores * (1 - scores))[:, is_female].mean(),
        "U_Epis": 2 * scores.var(axis=0)[is_female].mean(),
    }
    actual = {name: figures["ratios: groups", "COMPAS sex: Female", name]["estimate"] for name in expected}
    assert actual == pytest.approx(expected, rel=1e-4)


def test_fashion_protocols_differ(run, tmp_path):
    figures = run_study(run, "fashion --data", dataset_files.write_fashion_mnist(tmp_path), MINIMAL_OPTIONS)
    protocols = ("Identical test inputs", "Inputs redrawn for each member")
    identical, redrawn = (figures["pairs", protocol, "Diversity score"]["estimate"] for protocol in protocols)
    assert identical != redrawn


def test_faces_accuracy_delta_matches_predictions(run, tmp_path):
    data_options = [
        "--data",
        dataset_files.write_fairface(tmp_path / "f"),
        "--utkface",
        dataset_files.write_utkface(tmp_path / "u"),
    ]
    figures = run_study(run, "faces --task age/gender", data_options, MINIMAL_OPTIONS)
    test = eh.read_predictions("out/age-cnn/test.parquet")
    scores, labels = test.scores[0], (test.labels == "30 and over").to_numpy()
    gain = ((scores.mean(axis=0) > 0.5) == labels).mean() - ((scores > 0.5) == labels).mean()
    assert figures["deltas", "FairFace age / gender", "Δ accuracy"]["estimate"] == pytest.approx(gain)
    assert figures["UTKFace age / gender: remedies", "Ensemble, post-processed to 0.05", "SPD"]["estimate"] is not None


@pytest.mark.parametrize(("ablation", "case_count"), [("size", 3), ("architecture", 3), ("mixed", 4)])
def test_ablation_has_one_case_per_network(run, tmp_path, ablation, case_count):
    figures = run_study(
        run,
        "faces --task age/race --ablation",
        ablation,
        "--data",
        dataset_files.write_fairface(tmp_path / "f"),
        MINIMAL_OPTIONS,
    )
    assert len({case for _, case, measure in figures if measure == "Diversity score"}) == case_count


def test_chexpert_reports_auroc(run, tmp_path):
    figures = run_study(
        run, "chexpert --task no_finding/age --data", dataset_files.write_chexpert(tmp_path / "c"), MINIMAL_OPTIONS
    )
    assert figures["deltas", "CheXpert no_finding / age", "Δ auroc"]["estimate"] is not None


def test_dvlog_reports_each_modality(run, tmp_path):
    figures = run_study(run, "dvlog --data", dataset_files.write_dvlog(tmp_path / "d", 40), MINIMAL_OPTIONS)
    assert all(figures["ratios", f"D-Vlog {name}", "F_Epis"]["estimate"] > 0 for name in ("audio", "visual", "both"))
