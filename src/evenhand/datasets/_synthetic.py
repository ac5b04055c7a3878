"""Generators for synthetic data sets, after Kuzucu et al. (2024) and Schweighofer et al. (2025)."""

from typing import Literal

import numpy as np
import polars as pl

from evenhand._utils.exceptions import check_choice, check_count, check_number

# For groups G0 and G1: the (mean, variance, covariance) of the positive class, or None for a Beta(0.5, 0.5)
# distribution. The negative class is the mirror image of the positive one.
_GROUP_DISTRIBUTIONS = {
    "sd1": (None, (7, 15, 10)),
    "sd1-printed": (None, (7, 15, 10)),
    "sd2": ((10, 100, 30), (7, 5, 1)),
    "sd3": ((2, 7, 3), (3, 5, 3)),
}


def make_synthetic(
    name: Literal["sd1", "sd1-printed", "sd2", "sd3"], *, rows_a_cell: int = 100, seed: int = 0
) -> pl.DataFrame:
    """Generate one of the synthetic data sets of Kuzucu et al.

    Args:
        name: "sd1", "sd2" or "sd3". The paper's text and figure disagree on SD1: "sd1" follows the figure, and
            "sd1-printed" the text.
        rows_a_cell: The number of rows for each combination of group and label.
        seed: The random seed.

    Returns:
        A polars table with the columns `x1`, `x2`, `group` and `label`.

    Raises:
        InputError: `name` is unknown, or `rows_a_cell` is not a positive integer.

    Example:
        >>> from evenhand.datasets import make_synthetic
        >>> make_synthetic("sd2", rows_a_cell=50).shape
        (200, 4)
    """
    check_choice("name", name, _GROUP_DISTRIBUTIONS)
    row_count = check_count("rows_a_cell", rows_a_cell)
    rng = np.random.default_rng(seed)
    cells = []
    for group, distribution in zip(("G0", "G1"), _GROUP_DISTRIBUTIONS[name], strict=True):
        for label, sign in enumerate((-1, 1)):
            if distribution is None:
                axis_signs = [sign, 1] if name == "sd1" else [-sign, -sign]
                points = rng.beta(0.5, 0.5, (row_count, 2)) * axis_signs
            else:
                mean, variance, covariance = distribution
                covariance_matrix = [[variance, covariance], [covariance, variance]]
                points = rng.multivariate_normal([sign * mean] * 2, covariance_matrix, row_count, method="cholesky")
            cells.append(pl.DataFrame({"x1": points[:, 0], "x2": points[:, 1], "group": group, "label": label}))
    return pl.concat(cells)


def make_diversity_dial(alpha: float, *, rows: int = 1000, seed: int = 0) -> pl.DataFrame:
    """Generate data with 4 weak features for both groups, and 64 more that are nonzero only in group G1.

    Args:
        alpha: The scale of G1's extra features, from 0 to 1.
        rows: The number of rows, at least 4.
        seed: The random seed. One seed gives the same draws at every `alpha`.

    Returns:
        A polars table with the columns `x1` to `x68`, `group` and `label`.

    Raises:
        InputError: `alpha` or `rows` is out of range.

    Example:
        >>> from evenhand.datasets import make_diversity_dial
        >>> make_diversity_dial(0.5).width
        70
    """
    alpha, rows = check_number("alpha", alpha, 0, 1, closed=True), check_count("rows", rows, 4)
    rng = np.random.default_rng(seed)
    group, label = np.divmod(np.arange(rows) % 4, 2)
    sign = 2 * label[:, None] - 1
    shared_features = 0.35 * sign + rng.normal(size=(rows, 4))
    extra_features = alpha * group[:, None] * (1.5 * sign / 8 + rng.normal(size=(rows, 64)))
    features = pl.DataFrame(
        np.hstack([shared_features, extra_features]), [f"x{i + 1}" for i in range(68)], orient="row"
    )
    return features.with_columns(group=pl.Series(["G0", "G1"]).gather(group), label=pl.Series(label))
