"""Small synthetic directories in the official layouts of the datasets that cannot be redistributed."""

import gzip

import numpy as np
import polars as pl
from PIL import Image


def write_image(path, rng, brightness):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((rng.random((12, 10, 3)) * 120 + 120 * brightness).astype(np.uint8)).save(path, "JPEG")


def write_fairface(directory, rows=(160, 64)):
    rng = np.random.default_rng(0)
    for split, count in zip(("train", "val"), rows, strict=True):
        lines = ["file,age,gender,race,service_test"]
        for i in range(count):
            write_image(directory / split / f"{i}.jpg", rng, i % 2)
            age, race = ("3-9", "more than 70", "20-29", "30-39")[i % 4], ("White", "Black", "Indian")[i % 3]
            lines.append(f"{split}/{i}.jpg,{age},{('Male', 'Female')[i // 4 % 2]},{race},True")
        (directory / f"fairface_label_{split}.csv").write_text("\n".join(lines))
    return directory


def write_utkface(directory):
    rng = np.random.default_rng(0)
    names = [f"{29 + i % 2}_{i // 2 % 2}_{i % 5}_2017{i}.jpg.chip.jpg" for i in range(48)]
    for name in [*names, "61_1_20170109142408075.jpg.chip.jpg", "24_0_1_2017 .jpg.chip.jpg", "55_1_4_2017jpg.chip.jpg"]:
        write_image(directory / name, rng, name > "30")
    return directory


def write_chexpert(directory, patients=160):
    rng, lines = np.random.default_rng(0), ["Path,Sex,Age,No Finding"]
    for i in range(patients):
        for study, finding in enumerate(("1.0", ("", "0.0", "-1.0")[i % 3]), 1):
            path = f"train/patient{i:05}/study{study}/view1_frontal.jpg"
            write_image(directory / path, rng, finding == "1.0")
            lines.append(f"CheXpert-v1.0-small/{path},{('Male', 'Female')[i % 2]},{40 + i // 2 % 2},{finding}")
    (directory / "train.csv").write_text("\n".join(lines))
    races = [
        "White, non-Hispanic",
        "Black or African American",
        "White or Caucasian",
        "Asian - Historical Conv",
        "White",
    ]
    races = ["Unknown", "Race and Ethnicity Unknown", None, *(races[i % 5] for i in range(patients - 3))]
    pl.DataFrame({"PATIENT": [f"patient{i:05}" for i in range(patients)], "PRIMARY_RACE": races}).write_excel(
        directory / "CHEXPERT DEMO.xlsx"
    )
    return directory


def write_dvlog(directory, videos=120):
    """Write a D-Vlog directory in which only eight visual features predict the label."""
    rng, lines = np.random.default_rng(0), ["index,label,duration,gender,fold"]
    for i in range(videos):
        (directory / str(i)).mkdir(parents=True)
        visual = rng.normal(size=(rng.integers(9, 30), 136))
        visual[:, :8] += 1.5 * (i % 2)
        np.save(directory / f"{i}/{i}_visual.npy", visual)
        np.save(directory / f"{i}/{i}_acoustic.npy", rng.normal(size=(rng.integers(9, 30), 25)))
        fold = ("train", "train", "train", "valid", "test")[i % 5]
        lines.append(f"{i},{('normal', 'depression')[i % 2]},1.5,{'fm'[i // 2 % 2]},{fold}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory


def write_fashion_mnist(directory, rows=150):
    rng = np.random.default_rng(0)
    for prefix in ("train", "t10k"):
        arrays = {"images-idx3": rng.integers(256, size=(rows, 28, 28)), "labels-idx1": np.arange(rows) % 3 * 3}
        for name, array in arrays.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (directory / f"{prefix}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.astype(np.uint8).tobytes())
            )
    return directory
