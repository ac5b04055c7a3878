"""Tables whose score columns are not the members of one ensemble."""

import numpy as np
import polars as pl
from scipy.special import expit

SEX = np.resize(["F", "M"], 600)


def make_quantile_table():
    rng = np.random.default_rng(0)
    mean, sd = rng.normal(60, 8, 600), rng.uniform(3, 6, 600)
    quantiles = {"q05": mean - 1.645 * sd, "q50": mean, "q95": mean + 1.645 * sd}
    return pl.DataFrame({"sex": SEX, "y": rng.normal(mean, sd), "pred": mean, "sd": sd, **quantiles})


def make_two_label_table(row_count=600):
    rng = np.random.default_rng(0)
    fluid, mass = rng.integers(2, size=(2, row_count))
    scores = {"prob_fluid": expit(rng.normal(3 * fluid - 1.5)), "prob_mass": expit(rng.normal(3 * mass - 1.5))}
    return pl.DataFrame({"sex": SEX[:row_count], "y": fluid, **scores})
