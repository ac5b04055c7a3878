"""Train the demo's ensemble, which is the first run of the faces study, and save its predictions inside the package.

python scripts/make_demo_sample.py FAIRFACE_DIRECTORY MODEL_DIRECTORY
"""

import sys
from pathlib import Path

from evenhand.datasets import load_fairface
from evenhand.train import train

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "src/evenhand/_studies/sample"
COLUMN_OPTIONS = {
    "label": "age",
    "positive": "30 and over",
    "by": ["gender", "race"],
    "images": "image",
    "split": "split",
}

if __name__ == "__main__":
    faces = load_fairface(sys.argv[1], binary=True)
    validation, test = train(
        faces, out=sys.argv[2], network="cnn", augment="flip", keep="best-accuracy", **COLUMN_OPTIONS
    )
    validation.write_parquet(SAMPLE_DIRECTORY / "validation.parquet")
    test.write_parquet(SAMPLE_DIRECTORY / "test.parquet")
