"""The data set loaders and generators."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand import datasets
from tests import dataset_files


def count_values(table, column):
    return dict(table[column].value_counts().rows())


def test_compas_group_sizes_match_paper(data):
    table = datasets.load_compas(data / "compas")
    assert count_values(table, "sex") == {"Female": 1175, "Male": 4997}
    assert [count_values(table, "race")[group] for group in ("African-American", "Caucasian")] == [3175, 2103]
    assert [count_values(table, "age_cat")[group] for group in ("Less than 25", "Greater than 45")] == [1347, 1293]


def test_adult_split_sizes_match_paper(data):
    assert count_values(datasets.load_adult(data / "adult"), "split") == {"train": 30162, "test": 15060}


@pytest.mark.parametrize("name", [name for name in datasets.__all__ if name.startswith("load")])
def test_missing_file_error_gives_download_source(tmp_path, name):
    with pytest.raises(eh.InputError, match="https://"):
        getattr(datasets, name)(tmp_path)


def test_fairface_is_split_and_binarized(tmp_path):
    table = datasets.load_fairface(dataset_files.write_fairface(tmp_path), binary=["age"])
    assert count_values(table, "split") == {"train": 120, "validation": 20, None: 20, "test": 64}
    assert table["age"][:4].to_list() == ["under 30", "30 and over"] * 2
    assert set(table["race"]) == {"White", "Black", "Indian"}


def test_fairface_rejects_ages_converted_to_dates(tmp_path, data):
    shutil.copy(data / "fairface/labels_saved_by_a_spreadsheet.csv", tmp_path / "fairface_label_train.csv")
    with pytest.raises(eh.InputError, match=r"spreadsheet.*dates.*03-Sep"):
        datasets.load_fairface(tmp_path)


def test_utkface_parses_file_names_and_warns_of_malformed_ones(tmp_path):
    with pytest.warns(UserWarning, match="1 file .*61_1_2017"):
        table = datasets.load_utkface(dataset_files.write_utkface(tmp_path), binary=True)
    assert len(table) == 50
    assert table.drop("image").row(0) == ("under 30", "Male", "not White")
    assert table.drop("image").row(-1) == ("30 and over", "Female", "not White")


def test_chexpert_excludes_unknown_race_and_splits_by_patient(tmp_path):
    with pytest.warns(UserWarning, match="6 rows"):
        table = datasets.load_chexpert(dataset_files.write_chexpert(tmp_path, 19), binary=["age"])
    assert set(table["race"]) == {"White", "Black", "Asian"}
    assert count_values(table, "no_finding") == {0: 16, 1: 16}
    assert count_values(table, "age") == {"up to 40": 16, "over 40": 16}
    assert count_values(table.unique(["patient", "split"]), "split") == {"train": 12, "validation": 2, "test": 2}


def test_dvlog_rejects_unknown_label(tmp_path):
    assert count_values(datasets.load_dvlog(dataset_files.write_dvlog(tmp_path, 5)), "split") == {
        "train": 3,
        "valid": 1,
        "test": 1,
    }
    (tmp_path / "labels.csv").write_text("index,label,gender,fold\n0,sad,f,train")
    with pytest.raises(eh.InputError, match='"sad"'):
        datasets.load_dvlog(tmp_path)


def test_fashion_mnist_filters_classes_and_rejects_truncated_file(tmp_path):
    table = datasets.load_fashion_mnist(dataset_files.write_fashion_mnist(tmp_path, 6), binary=True)
    assert (count_values(table, "label"), table["image"].to_numpy().shape) == ({"T-shirt": 4, "Shirt": 4}, (8, 28, 28))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(b"\x1f\x8b")
    with pytest.raises(eh.InputError, match="t10k-images"):
        datasets.load_fashion_mnist(tmp_path)


def test_generators_have_documented_moments():
    cell = datasets.make_synthetic("sd2", rows_a_cell=20_000).filter(group="G0", label=0).select("x1", "x2").to_numpy()
    assert cell.mean(axis=0) == pytest.approx([-10, -10], abs=0.25)
    assert np.cov(cell.T) == pytest.approx(np.array([[100, 30], [30, 100]]), abs=3)
    means = (
        datasets.make_diversity_dial(0.5, rows=40_000)
        .filter(label=1)
        .group_by("group")
        .agg(pl.col("x1", "x68").mean())
        .sort("group")
    )
    assert means.drop("group").to_numpy() == pytest.approx(np.array([[0.35, 0], [0.35, 0.5 * 1.5 / 8]]), abs=0.03)


def test_chexpert_reads_aimi_batch_layout(tmp_path):
    dataset_files.write_chexpert(tmp_path, 4)
    (tmp_path / "train").rename(tmp_path / "CheXpert-v1.0 batch 2 (train 1)")
    for name, source in (
        ("1 (validate & csv)", "train.csv"),
        ("3 (train 2)", "CheXpert-v1.0 batch 2 (train 1)/patient00003"),
    ):
        batch = tmp_path / f"CheXpert-v1.0 batch {name}"
        batch.mkdir()
        (tmp_path / source).rename(batch / Path(source).name)
    races = ["American Indian or Alaska Native", "Native American, Hispanic", "Pacific Islander, non-Hispanic"]
    races.append("Native Hawaiian or Other Pacific Islander")
    patients = pl.DataFrame({"PATIENT": [f"patient{i:05}" for i in range(4)], "PRIMARY_RACE": races})
    patients.write_excel(tmp_path / "CHEXPERT DEMO.xlsx")
    table = datasets.load_chexpert(tmp_path)
    assert count_values(table, "race") == {"Native American": 4, "Pacific Islander": 4}
    assert all(Path(image).is_file() for image in table["image"])
