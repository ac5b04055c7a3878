"""A generated table for the tests that read a file."""

import numpy as np
import polars as pl

# Reads the result of `build_table` from t.csv.
INPUT_ARGUMENTS = "t.csv --scores p --label y --by g"


def build_table(rows=600, groups=3, seed=0):
    rng = np.random.default_rng(seed)
    p, indices = rng.random(rows), np.arange(rows)
    columns = {
        "id": indices,
        "p": p,
        "q": rng.random(rows),
        "y": 1 * (rng.random(rows) < p),
        "week": indices * 6 // rows,
    }
    return pl.DataFrame(columns | {"g": [f"g{item % groups}" for item in indices]})
