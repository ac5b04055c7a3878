"""Fisher's exact test, implemented here because importing scipy.stats would slow every command."""

import numpy as np
from scipy.special import gammaln


def compute_fisher_p_value(selected: int, row_count: int, other_selected: int, other_row_count: int) -> float:
    """Compute the two-sided p-value of Fisher's exact test that two groups have the same selection rate.

    The p-value is the total probability of the 2 × 2 tables that have the observed margins and are no more probable
    than the observed table.
    """
    total_selected = selected + other_selected
    expected = total_selected * row_count / (row_count + other_row_count)
    # Counts further than this from the expected count have negligible probability.
    radius = 40 * np.sqrt(min(row_count, other_row_count, total_selected)) + 40
    min_count = max(0, total_selected - other_row_count, int(expected - radius))
    max_count = min(row_count, total_selected, int(expected + radius))
    if not min_count <= selected <= max_count:
        return 0.0

    # Unnormalized hypergeometric probabilities of the first group's count.
    counts = np.arange(min_count, max_count + 1)
    log_probabilities = -(
        gammaln(counts + 1)
        + gammaln(row_count - counts + 1)
        + gammaln(total_selected - counts + 1)
        + gammaln(other_row_count - total_selected + counts + 1)
    )
    probabilities = np.exp(log_probabilities - log_probabilities.max())
    is_as_extreme = probabilities <= probabilities[selected - min_count] * (1 + 1e-7)
    return float(min(probabilities[is_as_extreme].sum() / probabilities.sum(), 1))
