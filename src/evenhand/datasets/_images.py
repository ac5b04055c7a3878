"""Loaders for the image data sets FairFace, UTKFace and Fashion-MNIST."""

import gzip
import re
import warnings
from pathlib import Path

import numpy as np
import polars as pl

from evenhand._io.formats import translate_read_errors
from evenhand._utils.exceptions import EvenhandWarning, InputError, format_list
from evenhand._utils.filesystem import PathLike
from evenhand._utils.serialization import read_bytes
from evenhand._utils.text import pluralize
from evenhand.datasets._common import (
    BinaryColumns,
    binarize_columns,
    find_path,
    map_condition,
    read_text_columns,
    validate_values,
)

_FAIRFACE_SOURCE = "https://github.com/joojs/fairface"
_FAIRFACE_AGES = ("0-2", "3-9", "10-19", "20-29", "30-39", "40-49", "50-59", "60-69", "more than 70")
# What a spreadsheet makes of an age range such as 3-9: a month name, a full date or a serial number.
_DATE_PATTERN = r"(?i)jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|^[0-9]+[-/.][0-9]+[-/.][0-9]+|^[0-9]{5}$"
_UTKFACE_NAME_PATTERN = re.compile(
    r"(?P<age>[0-9]{1,3})_(?P<gender>[01])_(?P<race>[0-4])_[0-9]+ ?(\.?jpg\.chip)?\.jpg", re.IGNORECASE
)
_UTKFACE_GENDERS = ("Male", "Female")
_UTKFACE_RACES = ("White", "Black", "Asian", "Indian", "Other")
_FASHION_SOURCE = "https://github.com/zalandoresearch/fashion-mnist, or Debian's package dataset-fashion-mnist"
_FASHION_CLASSES = (
    "T-shirt",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def _build_face_binarizers(is_30_or_over: pl.Expr) -> dict[str, pl.Expr]:
    return {
        "age": map_condition(is_30_or_over, "30 and over", "under 30"),
        "gender": pl.col("gender"),
        "race": map_condition(pl.col("race") == "White", "White", "not White"),
    }


def _read_fairface_labels(directory: PathLike, split: str) -> pl.DataFrame:
    path = find_path(directory, [f"fairface_label_{split}.csv"], _FAIRFACE_SOURCE)
    frame = read_text_columns(path, ["file", "age", "gender", "race"])
    dates = frame["age"].filter(frame["age"].str.contains(_DATE_PATTERN))
    if len(dates):
        raise InputError(
            f"a spreadsheet has converted {pluralize(len(dates), 'age')} in {path} to dates "
            f"({format_list(dates.unique(maintain_order=True), 3)}). Get the original file from {_FAIRFACE_SOURCE}."
        )
    validate_values(frame["age"], _FAIRFACE_AGES, path)
    validate_values(frame["gender"], ["Female", "Male"], path)
    return frame


def load_fairface(folder: PathLike, *, binary: BinaryColumns = False) -> pl.DataFrame:
    """Load the FairFace data set.

    The official validation set is the test set. As in the paper, one eighth of the official training set is for
    validation and one eighth is unused.

    Args:
        folder: The directory with the two label files and the image directories `train` and `val`.
        binary: The columns to binarize, or True for all: `age` (30 and over or not) and `race` (White or not).

    Returns:
        A polars table with one row per image, and the columns `image`, `age`, `gender`, `race` and `split`.

    Raises:
        InputError: The data set's files are missing from `folder`, or are not in their published layout.

    Example:
        >>> from evenhand.datasets import load_fairface
        >>> load_fairface("fairface", binary="age")["age"].unique().sort().to_list()
        ['30 and over', 'under 30']
    """
    train, test = _read_fairface_labels(folder, "train"), _read_fairface_labels(folder, "val")
    for image_directory in ("train", "val"):
        find_path(folder, [image_directory], _FAIRFACE_SOURCE)  # Raises if it is missing.
    folds = np.random.default_rng(0).permutation(len(train)) % 8
    split = pl.Series("split", ["validation", None, *["train"] * 6]).gather(folds)
    frame = pl.concat([train.with_columns(split), test.with_columns(split=pl.lit("test"))])
    image_path = f"{Path(folder).absolute()}/" + pl.col("file")
    frame = frame.select(image_path.alias("image"), pl.exclude("file"))
    return binarize_columns(frame, binary, _build_face_binarizers(pl.col("age").is_in(_FAIRFACE_AGES[4:])))


def load_utkface(folder: PathLike, *, binary: BinaryColumns = False) -> pl.DataFrame:
    """Load the UTKFace data set, whose labels are in its file names.

    A few official file names lack a field. Those files are excluded, and listed in a warning.

    Args:
        folder: The directory with the .jpg files.
        binary: The columns to binarize, or True for all: `age` (30 and over or not) and `race` (White or not).

    Returns:
        A polars table with one row per image, and the columns `image`, `age`, `gender` and `race`.

    Raises:
        InputError: The data set's files are missing from `folder`, or are not in their published layout.

    Example:
        >>> from evenhand.datasets import load_utkface
        >>> load_utkface("utkface", binary="age")["age"].unique().sort().to_list()
        ['30 and over', 'under 30']
    """
    rows, malformed_names = [], []
    for path in sorted(Path(folder).absolute().glob("*")):
        if path.suffix.lower() != ".jpg" or path.name.startswith("."):
            continue
        if match := _UTKFACE_NAME_PATTERN.fullmatch(path.name):
            gender, race = _UTKFACE_GENDERS[int(match["gender"])], _UTKFACE_RACES[int(match["race"])]
            rows.append((str(path), int(match["age"]), gender, race))
        else:
            malformed_names.append(path.name)
    if not rows:
        raise InputError(
            f"{folder} has no files named like 25_0_1_2017.jpg.chip.jpg. "
            "Get them from https://susanqq.github.io/UTKFace."
        )
    if malformed_names:
        message = f"excluded {pluralize(len(malformed_names), 'file')} with a malformed name"
        warnings.warn(f"{message}: {format_list(malformed_names, 20)}.", EvenhandWarning, stacklevel=2)
    frame = pl.DataFrame(rows, ["image", "age", "gender", "race"], orient="row")
    return binarize_columns(frame, binary, _build_face_binarizers(pl.col("age") >= 30))


def _read_idx(directory: PathLike, name: str) -> np.ndarray:
    """Read an IDX file of unsigned bytes, which may be gzipped."""
    path = find_path(directory, [f"{name}.gz", name], _FASHION_SOURCE)
    with translate_read_errors(path):
        data = gzip.decompress(read_bytes(path)) if path.suffix == ".gz" else read_bytes(path)
        if len(data) < 4 or data[:3] != b"\0\0\x08":
            raise ValueError("it is not an IDX file of bytes")
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape.tolist())


def load_fashion_mnist(folder: PathLike, *, binary: bool = False) -> pl.DataFrame:
    """Load the Fashion-MNIST data set.

    Args:
        folder: The directory with the four IDX files, which may be gzipped.
        binary: Whether to keep only the classes T-shirt and Shirt.

    Returns:
        A polars table with one row per image, and the columns `image` (28 × 28 pixels), `label` and `split`.

    Raises:
        InputError: The data set's files are missing from `folder`, or are not in their published layout.

    Example:
        >>> from evenhand.datasets import load_fashion_mnist
        >>> load_fashion_mnist("fashion", binary=True)["label"].n_unique()
        2
    """
    frames = []
    for prefix, split in (("train", "train"), ("t10k", "test")):
        images = _read_idx(folder, f"{prefix}-images-idx3-ubyte")
        labels = _read_idx(folder, f"{prefix}-labels-idx1-ubyte")
        if len(images) != len(labels) or labels.max(initial=0) >= len(_FASHION_CLASSES):
            raise InputError(f"the {prefix} images and labels in {folder} do not match. Download both again.")
        class_names = pl.Series(_FASHION_CLASSES).gather(labels)
        frames.append(pl.DataFrame({"image": images, "label": class_names, "split": split}))
    frame = pl.concat(frames)
    return frame.filter(pl.col("label").is_in(["T-shirt", "Shirt"])) if binary else frame
