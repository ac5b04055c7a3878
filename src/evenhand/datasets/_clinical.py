"""Loaders for the clinical data sets CheXpert and D-Vlog."""

import warnings
from pathlib import Path

import numpy as np
import polars as pl

from evenhand._data.values import as_numbers, check_distinct
from evenhand._utils.exceptions import EvenhandWarning, InputError, format_list
from evenhand._utils.filesystem import PathLike
from evenhand._utils.text import pluralize
from evenhand.datasets._common import (
    BinaryColumns,
    binarize_columns,
    find_path,
    map_condition,
    read_text_columns,
    validate_values,
)

_CHEXPERT_SOURCE = "https://aimi.stanford.edu/datasets/chexpert-chest-x-rays"
_DVLOG_SOURCE = "its authors, on request: https://sites.google.com/view/jeewoo-yoon/dataset"
# Group 1 is the path below the patient's parent directory, and group 2 is the patient.
_IMAGE_PATH_PATTERN = r"train/((patient[0-9]+)/study[0-9]+/[^/]+)$"
_BATCH_PREFIX = "CheXpert-v1.0 batch"
_DEMOGRAPHICS_FILE_NAME = "CHEXPERT DEMO.xlsx"
# The demographics file has two names for each of these races.
_RACE_SYNONYMS = {"American Indian": "Native American", "Native Hawaiian": "Pacific Islander"}


def load_chexpert(folder: PathLike, *, binary: BinaryColumns = False) -> pl.DataFrame:
    """Load the CheXpert chest X-rays, joined with the patients' demographics.

    One eighth of the patients are for validation and one eighth for testing. Rows of unknown race are excluded, and
    counted in a warning.

    Args:
        folder: The directory with the label file, the images and "CHEXPERT DEMO.xlsx".
        binary: The columns to binarize, or True for all: `age` (up to 40 or not) and `race` (White or not).

    Returns:
        A polars table with one row per image, and the columns `image`, `patient`, `no_finding` (the label), `age`,
        `sex`, `race` and `split`.

    Raises:
        InputError: The data set's files are missing from `folder`, or are not in their published layout.

    Example:
        >>> from evenhand.datasets import load_chexpert
        >>> load_chexpert("chexpert", binary="race")["race"].unique().sort().to_list()
        ['White', 'not White']
    """
    label_file_names = ["train_visualCheXbert.csv", "train.csv", f"{_BATCH_PREFIX} 1 (validate & csv)/train.csv"]
    labels_path = find_path(folder, label_file_names, _CHEXPERT_SOURCE)
    races = _read_patient_races(find_path(folder, [_DEMOGRAPHICS_FILE_NAME], _CHEXPERT_SOURCE))
    scans = _read_scans(Path(folder).absolute(), labels_path)
    frame = scans.join(races, on="patient", how="left", maintain_order="left")
    frame = frame.filter(~pl.col("race").str.contains("(?i)unknown|refused"))
    if len(frame) < len(scans):
        message = f"excluded {pluralize(len(scans) - len(frame), 'row')} whose race is unknown."
        warnings.warn(message, EvenhandWarning, stacklevel=2)

    patient_codes = frame["patient"].rank("dense").to_numpy() - 1
    folds = np.random.default_rng(0).permutation(frame["patient"].n_unique())[patient_codes] % 8
    split = pl.Series("split", ["validation", "test", *["train"] * 6]).gather(folds)
    binarizers = {
        "age": map_condition(pl.col("age") <= 40, "up to 40", "over 40"),
        "sex": pl.col("sex"),
        "race": map_condition(pl.col("race") == "White", "White", "not White"),
    }
    return binarize_columns(frame.with_columns(split), binary, binarizers)


def _read_patient_races(path: Path) -> pl.DataFrame:
    patients = read_text_columns(path, ["PATIENT", "PRIMARY_RACE"]).unique()
    check_distinct(patients["PATIENT"], _DEMOGRAPHICS_FILE_NAME, "Give each patient one race.")
    race = pl.col("PRIMARY_RACE").str.replace(r"(,| - | or ).*", "").replace(_RACE_SYNONYMS)
    return patients.select(patient="PATIENT", race=race)


def _read_scans(directory: Path, labels_path: Path) -> pl.DataFrame:
    scans = read_text_columns(labels_path, ["Path", "Sex", "Age", "No Finding"])
    invalid_paths = scans["Path"].filter(~scans["Path"].str.contains(_IMAGE_PATH_PATTERN).fill_null(False))
    if len(invalid_paths):
        raise InputError(
            f"{labels_path} has {pluralize(len(invalid_paths), 'path')} not of the form "
            f"train/patient00001/study1/view1.jpg: {format_list(invalid_paths)}."
        )
    validate_values(scans["No Finding"].drop_nulls(), ["1", "0", "-1"], labels_path)
    patient = pl.col("Path").str.extract(_IMAGE_PATH_PATTERN, 2)
    parent_directory = patient.replace_strict(
        _find_patient_directories(directory), default=f"{directory}/train", return_dtype=pl.String
    )
    return scans.select(
        image=parent_directory + "/" + pl.col("Path").str.extract(_IMAGE_PATH_PATTERN, 1),
        patient=patient,
        no_finding=pl.col("No Finding").eq_missing("1").cast(pl.Int64),
        age=pl.Series(as_numbers(scans["Age"], f'column "Age" of {labels_path}')).fill_nan(None),
        sex=pl.col("Sex").replace("Unknown", None),
    )


def _find_patient_directories(directory: Path) -> dict[str, str]:
    """Map each patient to a parent directory in Stanford AIMI's three batches. Other copies have only `train`."""
    batch_pattern = f"{_BATCH_PREFIX} * (train *)"
    patient_paths = [*directory.glob(f"{batch_pattern}/patient*"), *directory.glob(f"{batch_pattern}/*/patient*")]
    if not patient_paths:
        find_path(directory, ["train", f"{_BATCH_PREFIX} 2 (train 1)"], _CHEXPERT_SOURCE)  # Raises if both are missing.
    return {path.name: str(path.parent) for path in patient_paths}


def load_dvlog(folder: PathLike) -> pl.DataFrame:
    """Load the D-Vlog depression data set.

    Args:
        folder: The directory with labels.csv and one subdirectory per video.

    Returns:
        A polars table with one row per video, and the columns `id`, `label` (depression or normal), `gender`, `split`,
        and the sequence paths `acoustic` and `visual`.

    Raises:
        InputError: The data set's files are missing from `folder`, or are not in their published layout.

    Example:
        >>> from evenhand.datasets import load_dvlog
        >>> load_dvlog("dvlog")["label"].unique().sort().to_list()
        ['depression', 'normal']
    """
    path = find_path(folder, ["labels.csv"], _DVLOG_SOURCE)
    frame = read_text_columns(path, ["index", "label", "gender", "fold"])
    validate_values(frame["label"], ["depression", "normal"], path)
    validate_values(frame["gender"], ["f", "m"], path)
    validate_values(frame["fold"], ["train", "valid", "test"], path)
    path_prefix = f"{path.parent}/" + pl.col("id") + "/" + pl.col("id")
    return frame.rename({"index": "id", "fold": "split"}).with_columns(
        acoustic=path_prefix + "_acoustic.npy", visual=path_prefix + "_visual.npy"
    )
