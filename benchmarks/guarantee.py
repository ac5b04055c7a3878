"""How often `mitigate` with default settings exceeds its tolerance, in a population whose rates are known exactly.

python -m benchmarks.guarantee [FITS]
"""

import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logit, ndtr

import evenhand as eh

TOLERANCE = 0.05
_SEGMENT_EDGES = np.array([-np.inf, -1, 1, np.inf])
GROUP_PROPORTIONS = {
    "2, equal": [0.5, 0.5],
    "2, 90/10": [0.9, 0.1],
    "6, equal": [1 / 6] * 6,
    "6, 90/10": [0.9] + [0.02] * 5,
}


@dataclass
class Population:
    """Groups that differ in base rate and in how well the score separates the labels.

    Within a group and label, the logit of the score is normal. With `piecewise_linear`, the score only identifies one
    of three ranges of the logit. The ROC curve then has three linear segments, and any vertex inside one is noise.
    """

    proportions: list[float]
    piecewise_linear: bool = False

    def __post_init__(self) -> None:
        self.base_rates = np.linspace(0.5, 0.3, len(self.proportions))
        self.separations = np.linspace(1.3, 1.0, len(self.proportions))
        self.means = logit(self.base_rates)[:, None] + self.separations[:, None] ** 2 * [-0.5, 0.5]

    def draw_sample(
        self,
        rng: np.random.Generator,
        row_count: int,
        cluster_size: int = 1,
        weighted: bool = False,
        subsampling_factor: int = 1,
        labelled: bool = True,
    ) -> eh.Predictions:
        """Draw rows. Those with a score up to 0.5 are subsampled by `subsampling_factor`, and weighted by it."""
        cluster_count = row_count // cluster_size
        group = rng.choice(len(self.proportions), cluster_count, p=self.proportions).repeat(cluster_size)
        label = (rng.random(cluster_count).repeat(cluster_size) < self.base_rates[group]) * 1
        noise = np.sqrt(0.8) * rng.normal(size=cluster_count).repeat(cluster_size) + np.sqrt(0.2) * rng.normal(
            size=len(label)
        )
        logits = self.means[group, label] + self.separations[group] * noise
        scores = (
            (np.digitize(logits, _SEGMENT_EDGES[1:-1]) + rng.random(len(label))) / 3
            if self.piecewise_linear
            else expit(logits)
        )
        clusters = np.arange(len(label)) // cluster_size if cluster_size > 1 else None
        weights = rng.lognormal(size=len(label)) if weighted else None
        if subsampling_factor > 1:
            weights = np.where(scores > 0.5, 1.0, subsampling_factor)
            is_sampled = rng.random(len(label)) < 1 / weights
            scores, label, group, weights = (
                scores[is_sampled],
                label[is_sampled],
                group[is_sampled],
                weights[is_sampled],
            )
        return eh.Predictions(
            scores, labels=label if labelled else None, groups={"g": group}, clusters=clusters, weights=weights
        )

    def compute_rates_above(self, group: int, threshold: float) -> np.ndarray:
        """Compute the fraction of each label in `group` that scores above `threshold`."""
        edges = _SEGMENT_EDGES if self.piecewise_linear else logit([threshold])
        proportions = ndtr((self.means[group, :, None] - edges) / self.separations[group])
        return (
            np.array([np.interp(3 * threshold, range(4), label_rates) for label_rates in proportions])
            if self.piecewise_linear
            else proportions[:, 0]
        )

    def compute_model_rates(self) -> np.ndarray:
        """Return the unmodified model's (group, label) selection rates."""
        return np.array([self.compute_rates_above(group, 0.5) for group in range(len(self.proportions))])

    def compute_gap(self, selected: np.ndarray, constraint: str, ratio: float = 1) -> float:
        fpr, tpr = selected.T
        quantities = {
            "demographic_parity": [self.base_rates * tpr + (1 - self.base_rates) * fpr],
            "equal_opportunity": [tpr],
            "predictive_equality": [fpr],
            "equalized_odds": [tpr, fpr],
            "average_odds": [(tpr + fpr) / 2, (tpr - fpr) / 2],
        }[constraint]
        return max(ratio * rates.max() - rates.min() for rates in quantities)

    def evaluate_policy(self, policy: eh.Policy) -> tuple[bool, float, bool]:
        """Return whether the policy violates a requirement, its accuracy, and whether it leaves the model unchanged."""
        record, selected = policy._record, self.compute_model_rates()
        for rule in record.rules:
            group, probability = int(rule.group[0]), rule.chance
            selected[group] = probability
            for step in rule.steps:
                selected[group] += (step.chance - probability) * self.compute_rates_above(group, step.above)
                probability = step.chance
        fpr, tpr = selected.T
        gap = self.compute_gap(selected, record.constraint, record.ratio or 1)
        violated = gap > (record.tolerance or 0) + 1e-9 or tpr.min() < record.at_least.get("true_positive_rate", 0)
        accuracy = self.proportions @ (self.base_rates * tpr + (1 - self.base_rates) * (1 - fpr))
        return violated, accuracy, record.keeps_model


def simulate(
    groups: str,
    row_count: int,
    fit_count: int,
    cluster_size: int = 1,
    weighted: bool = False,
    piecewise_linear: bool = False,
    subsampling_factor: int = 1,
    labelled: bool = True,
    model_excess: float | None = None,
    **requested: Any,
) -> np.ndarray:
    """Return `evaluate_policy` for each of `fit_count` samples that is not refused.

    With `model_excess`, the tolerance is that far below the unmodified model's true gap.
    """
    population, rng = (
        Population(GROUP_PROPORTIONS[groups], piecewise_linear),
        np.random.default_rng([row_count, *groups.encode()]),
    )
    options = {"constraint": "equalized_odds", "tolerance": None if "ratio" in requested else TOLERANCE} | requested
    if model_excess is not None:
        model_gap = population.compute_gap(population.compute_model_rates(), options["constraint"])
        options["tolerance"] = model_gap - model_excess
    results = []
    for _ in range(fit_count):
        sample = population.draw_sample(rng, row_count, cluster_size, weighted, subsampling_factor, labelled)
        with suppress(eh.InputError), warnings.catch_warnings(action="ignore", category=UserWarning):
            results.append(population.evaluate_policy(eh.mitigate(sample, by="g", **options)))
    return np.reshape(results, (-1, 3))


def simulate_group_unaware(fit_count: int) -> tuple[float, float]:
    """Return the fractions of samples that get a group-unaware policy, and whose policy violates its guarantee.

    One member scores the second group lower, and the other is noisy. The tolerance lies between their gaps.
    """
    rng = np.random.default_rng(0)

    def draw_sample(row_count: int) -> eh.Predictions:
        group, signal = rng.integers(2, size=row_count), rng.normal(size=row_count)
        scores = expit([2 * signal - group, signal + rng.normal(size=row_count)])
        return eh.Predictions(scores, labels=rng.random(row_count) < expit(2 * signal - group), groups={"g": group})

    population, violations = draw_sample(1_000_000), []
    for _ in range(fit_count):
        with suppress(eh.InputError), warnings.catch_warnings(action="ignore", category=UserWarning):
            options = {"constraint": "demographic_parity", "tolerance": 0.1}
            probabilities = eh.mitigate(draw_sample(20_000), by="g", blind=True, **options).chances(population)
            violations.append(np.ptp([probabilities[population.groups["g"] == g].mean() for g in (0, 1)]) > 0.1)
    return len(violations) / fit_count, sum(violations) / fit_count


_LOWER_BOUND = {"at_least": {"true_positive_rate": 0.8}}
# The tolerance is so wide that the lower bound alone binds.
_SUBSAMPLED = {
    "subsampling_factor": 50,
    "at_least": {"true_positive_rate": 0.9},
    "constraint": "equal_opportunity",
    "tolerance": 0.5,
}
_PARITY = {"constraint": "demographic_parity"}
CASES: list[tuple[str, int, str, dict[str, Any]]] = [
    *((groups, row_count, "", {}) for groups in GROUP_PROPORTIONS for row_count in (1_500, 20_000)),
    *((groups, 20_000, "piecewise linear ROC", {"piecewise_linear": True}) for groups in list(GROUP_PROPORTIONS)[:3]),
    ("2, equal", 1_500, "piecewise linear ROC", {"piecewise_linear": True}),
    *(
        ("2, 90/10", 20_000, name.replace("_", " "), {"constraint": name})
        for name in ("demographic_parity", "equal_opportunity", "predictive_equality", "average_odds")
    ),
    ("2, equal", 20_000, "clusters of 5", {"cluster_size": 5}),
    ("2, 90/10", 20_000, "lognormal weights", {"weighted": True}),
    ("2, 90/10", 20_000, "no randomising", {"randomise": False}),
    ("2, 90/10", 20_000, "TPR at least 0.8", _LOWER_BOUND),
    ("6, equal", 20_000, "TPR at least 0.8, piecewise linear", _LOWER_BOUND | {"piecewise_linear": True}),
    ("2, 90/10", 20_000, "ratio of 0.8", {"ratio": 0.8}),
    ("6, equal", 20_000, "demographic parity, ratio of 0.8", {"ratio": 0.8, "constraint": "demographic_parity"}),
    ("2, equal", 20_000, "selecting 20%", {"select": 0.2}),
    *(("2, equal", row_count, "TPR at least 0.9, weights of 50", _SUBSAMPLED) for row_count in (1_500, 20_000)),
    ("2, equal", 300, "", {}),
    *(
        (groups, 5_000, "no labels, selecting 30%", _PARITY | {"labelled": False, "select": 0.3})
        for groups in ("2, equal", "6, equal")
    ),
    *(
        ("2, equal", 5_000, f"{name.replace('_', ' ')}, model just over", {"constraint": name, "model_excess": 1e-4})
        for name in ("demographic_parity", "equalized_odds", "average_odds")
    ),
]


def main(fit_count: int) -> None:
    """The in-sample method, whose violation rate needs less precision, gets a fifth of `fit_count`."""
    print("| Groups | Rows | Variation | Refused | Unchanged | Exceeds | In-sample exceeds | Accuracy |")
    print("|---" * 8 + "|")
    violation_count = policy_count = 0
    for groups, row_count, name, options in CASES:
        default = simulate(groups, row_count, fit_count, **options)
        in_sample = simulate(groups, row_count, fit_count // 5, confidence=None, **options).mean(axis=0)
        violations, accuracy_sum, unchanged = default.sum(axis=0)
        violation_count, policy_count = violation_count + violations, policy_count + len(default)
        accuracy = f"{accuracy_sum / len(default):.3f}" if len(default) else "–"
        print(
            f"| {groups} | {row_count:,} | {name} | {fit_count - len(default)} | {unchanged:.0f} | {violations:.0f} | "
            f"{in_sample[0]:.0%} | {in_sample[1]:.3f} → {accuracy} |",
            flush=True,
        )
    total_fit_count = fit_count * len(CASES)
    print(f"\nOf {total_fit_count:,} fits, {policy_count:,} gave a policy, and {violation_count:.0f} of those exceed.")
    policy_rate, violation_rate = simulate_group_unaware(fit_count // 2)
    print(f"A group-unaware policy is made in {policy_rate:.0%} of fits, and exceeds in {violation_rate:.1%}.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
