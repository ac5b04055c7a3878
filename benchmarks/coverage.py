"""Simulate the coverage of the 95% confidence intervals, and the error rates of verdicts.

python -m benchmarks.coverage [REPLICATES] [REGEX OF SCENARIO NAMES, or verdicts]

A scenario's name seeds its random generator, so renaming a scenario changes its result.
"""

import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
from numpy.random import Generator
from scipy.special import expit, ndtr, ndtri
lazy from sklearn.metrics import roc_auc_score

import evenhand as eh
from benchmarks import (
    coverage_changes,
    coverage_classification,
    coverage_pairs,
    coverage_pooled,
    coverage_regression,
    coverage_uncertainty,
)
from benchmarks.coverage_helpers import (
    DEFAULT_OPTIONS,
    CoverageSample,
    Scenario,
    check_group_coverage,
    check_pair_coverage,
    check_row_coverage,
    compute_true_gap,
    estimate_groups,
    estimate_resampled_groups,
    load_populations,
)
from evenhand._analysis.benefits import build_benefit_rows
from evenhand._analysis.contrasts import estimate_model_change
from evenhand._analysis.descriptive_tables import build_gap_rows
from evenhand._measures.tasks import MEASURES

GROUP_SIZES = (30, 100, 1_000, 10_000)


def simulate_rate(rng: Generator, group_size: int, group_count: int, *, design: str, form: str = "") -> CoverageSample:
    """Simulate a selection rate, or with `form` its gap between identical groups.

    `design` is "iid", "rare" (five expected events), "clusters" (of three rows) or "weights" (lognormal).
    """
    rate = 5 / group_size if design == "rare" else 0.3
    true_rate, options = rate, {}
    row_count = group_size * group_count
    latent = rng.normal(size=row_count)
    if design == "clusters":
        groups, indices_in_group = np.divmod(np.arange(row_count), group_size)
        options["clusters"] = groups * group_size + indices_in_group // 3
        latent = (latent + rng.normal(size=row_count)[options["clusters"]]) / np.sqrt(2)
    if design == "weights":
        weight_z_scores = rng.normal(size=row_count)
        options["weights"] = np.exp(0.7 * weight_z_scores)
        latent = np.sqrt(1 - 0.3**2) * latent - 0.3 * weight_z_scores
        # Selection is correlated with the weight, which shifts the weighted latent distribution by 0.7 * 0.3.
        true_rate = float(ndtr(ndtri(rate) + 0.21))
    estimates = estimate_groups((latent < ndtri(rate)) * 1.0, group_size, scale="score", threshold=0.5, **options)
    result = estimates.estimate(MEASURES["selection_rate"], target=1)
    if form:
        return check_pair_coverage(result, form, compute_true_gap(true_rate, true_rate, form))
    return check_group_coverage(result, true_rate)


@cache
def compute_population_gap(dataset: str, measure: str, form: str) -> float:
    """Compute the true gap. For "accuracy" and "true_positive_rate", it is in the ensemble's gain over its members."""

    def compute_value(scores: np.ndarray, labels: np.ndarray) -> float:
        if measure == "epistemic":
            return 2 * scores.var(axis=0).mean()
        if measure == "aleatoric":
            return 2 * (scores * (1 - scores)).mean()
        if measure == "calibration_gap":
            return scores.mean() - labels.mean()
        if measure == "auroc":
            return roc_auc_score(labels, scores.mean(axis=0))
        ensemble_decisions, member_decisions = scores.mean(axis=0) > 0.5, scores > 0.5
        if measure == "accuracy":
            return (ensemble_decisions == labels).mean() - (member_decisions == labels).mean()
        return ensemble_decisions[labels == 1].mean() - member_decisions[:, labels == 1].mean()

    first, second = (compute_value(scores, labels) for scores, labels in load_populations(dataset))
    return compute_true_gap(first, second, form)


def simulate_gap(
    rng: Generator, group_size: int, group_count: int, *, dataset: str, measure: str, form: str
) -> CoverageSample:
    estimates = estimate_resampled_groups(rng, dataset, group_size, group_count)
    result = estimates.estimate(MEASURES[measure], target=1 if measure == "auroc" else None)
    return check_pair_coverage(result, form, compute_population_gap(dataset, measure, form))


def simulate_benefit(
    rng: Generator, group_size: int, group_count: int, *, dataset: str, measure: str
) -> CoverageSample:
    """Simulate the difference between two groups in the ensemble's gain over its members."""
    estimates = estimate_resampled_groups(rng, dataset, group_size, group_count)
    result = estimate_model_change(estimates, MEASURES[measure], None if measure == "accuracy" else 1)
    return check_pair_coverage(result, "difference", compute_population_gap(dataset, measure, "difference"))


def simulate_benefit_over_runs(rng: Generator, group_size: int, group_count: int) -> CoverageSample:
    """Simulate five runs with a random offset per run and group. The groups are exchangeable, so the true gap is 0."""
    logits = rng.normal(-0.5, 1.5, group_size * group_count)
    offsets = np.repeat(rng.normal(0, 0.3, (5, 1, group_count)), group_size, axis=2)
    scores = expit(logits + offsets + rng.normal(0, 1, (5, 3, len(logits))))
    result = estimate_model_change(estimate_groups(scores, group_size), MEASURES["selection_rate"], 1)
    return check_pair_coverage(result, "difference", 0)


def simulate_average_odds_benefit(rng: Generator, group_size: int, _group_count: int) -> CoverageSample:
    def compute_average_odds(decide: Callable[[np.ndarray], np.ndarray]) -> float:
        rates = []
        for scores, labels in load_populations("Adult"):
            rates.append([decide(scores)[:, labels == label].mean(axis=1) for label in (0, 1)])
        return np.abs(np.subtract(*rates)).mean()

    ensemble_gap = compute_average_odds(lambda scores: scores.mean(axis=0, keepdims=True) > 0.5)
    member_gap = compute_average_odds(lambda scores: scores > 0.5)
    rows = build_benefit_rows(estimate_resampled_groups(rng, "Adult", group_size, 2), DEFAULT_OPTIONS)
    row = next(row for row in rows if row["measure"] == "average_odds")
    return check_row_coverage(row, ensemble_gap - member_gap)


def simulate_largest_gap(
    rng: Generator, group_size: int, _group_count: int, *, rates: tuple[float, ...]
) -> CoverageSample:
    decisions = rng.random(group_size * len(rates)) < np.repeat(rates, group_size)
    estimates = estimate_groups(decisions * 1.0, group_size, scale="score", threshold=0.5)
    row = next(row for row in build_gap_rows(estimates, DEFAULT_OPTIONS) if row["form"] == "largest_difference")
    return check_row_coverage(row, max(rates) - min(rates))


_simulate_ratio = partial(simulate_gap, form="ratio")
_simulate_difference = partial(simulate_gap, form="difference")
SCENARIOS: dict[str, Scenario] = {
    "Rate of 0.3": partial(simulate_rate, design="iid"),
    "Rate, five events expected": partial(simulate_rate, design="rare"),
    "Rate, clusters": partial(simulate_rate, design="clusters"),
    "Rate, weights": partial(simulate_rate, design="weights"),
    "Difference of rates, clusters": partial(simulate_rate, design="clusters", form="difference"),
    "Ratio of rates, weights": partial(simulate_rate, design="weights", form="ratio"),
    "Largest gap, four equal groups": partial(simulate_largest_gap, rates=(0.3, 0.3, 0.3, 0.3)),
    "Largest gap, four unequal groups": partial(simulate_largest_gap, rates=(0.2, 0.3, 0.3, 0.45)),
    "Epistemic ratio, generated": partial(_simulate_ratio, dataset="generated", measure="epistemic"),
    "Epistemic ratio, Adult": partial(_simulate_ratio, dataset="Adult", measure="epistemic"),
    "Epistemic ratio, ECG": partial(_simulate_ratio, dataset="ECG", measure="epistemic"),
    "Aleatoric ratio, Adult": partial(_simulate_ratio, dataset="Adult", measure="aleatoric"),
    "Aleatoric ratio, ECG": partial(_simulate_ratio, dataset="ECG", measure="aleatoric"),
    "Difference in calibration gap, Adult": partial(_simulate_difference, dataset="Adult", measure="calibration_gap"),
    "Difference in calibration gap, ECG": partial(_simulate_difference, dataset="ECG", measure="calibration_gap"),
    "Difference in AUROC, Adult": partial(_simulate_difference, dataset="Adult", measure="auroc"),
    "Benefit in accuracy, generated": partial(simulate_benefit, dataset="generated", measure="accuracy"),
    "Benefit in accuracy, Adult": partial(simulate_benefit, dataset="Adult", measure="accuracy"),
    "Benefit in TPR, Adult": partial(simulate_benefit, dataset="Adult", measure="true_positive_rate"),
    "Benefit in selection rate, five runs": simulate_benefit_over_runs,
    "Benefit in average odds, Adult": simulate_average_odds_benefit,
    **coverage_classification.SCENARIOS,
    **coverage_uncertainty.SCENARIOS,
    **coverage_regression.SCENARIOS,
    **coverage_changes.SCENARIOS,
    **coverage_pooled.SCENARIOS,
    **coverage_pairs.SCENARIOS,
}


def run_scenario(name: str, group_size: int, replicate_count: int) -> CoverageSample:
    """Repeat a scenario until it has produced at least `replicate_count` intervals, assessable or not."""
    rng = np.random.default_rng([1, group_size, *name.encode()])
    group_count = min(100, 400_000 // group_size, replicate_count)
    is_covered, attempt_count = [], 0
    while attempt_count < replicate_count:
        sample = SCENARIOS[name](rng, group_size, group_count)
        is_covered += sample.is_covered
        attempt_count += sample.attempt_count
    return CoverageSample(is_covered, attempt_count)


def iter_eight_group_audits(group_size: int, replicate_count: int, selection_gap: float = 0) -> Iterator[eh.Audit]:
    """Audit eight groups that are identical, except that the first one's selection rate is `selection_gap` higher."""
    rng = np.random.default_rng([group_size, 8])
    row_count = 8 * group_size
    for _ in range(replicate_count):
        logits = rng.normal(0, 1.5, row_count)
        labels = rng.random(row_count) < expit(logits)
        scores = expit(logits + rng.normal(0, 0.8, (5, row_count)))
        # The selection rate is 0.5 by symmetry, so forcing the selection of a fraction f raises it by f / 2.
        scores[:, :group_size][:, rng.random(group_size) < 2 * selection_gap] = 0.9
        yield eh.audit(eh.Predictions(scores, labels=labels, groups={"g": np.arange(row_count) // group_size}))


def estimate_false_positive_rates(group_size: int, replicate_count: int) -> tuple[float, float]:
    """Estimate how often an audit of identical groups has an `exceeds` verdict, and how often it has `differs`."""
    has_exceeds, has_differs = [], []
    for audit in iter_eight_group_audits(group_size, replicate_count):
        has_exceeds.append(any(finding.verdict == "exceeds" for finding in audit.findings))
        has_differs.append(any(finding.evidence.get("differs") for finding in audit.findings))
    return np.mean(has_exceeds), np.mean(has_differs)


def estimate_power(replicate_count: int) -> float:
    """Estimate how often a selection rate gap of 0.15 is detected, with 1,500 rows in each of eight groups."""

    def is_selection_gap(finding: eh.Finding) -> bool:
        return finding.code == "decision_gap" and "selection_rate" in finding.evidence.get("exceeding", [])

    audits = iter_eight_group_audits(1_500, replicate_count, selection_gap=0.15)
    return np.mean([any(map(is_selection_gap, audit.findings)) for audit in audits])


def estimate_within_rate(replicate_count: int, tpr_gap: float = 0) -> float:
    """Estimate how often four groups of 7,000 rows are `within`, if the first one's TPR is `tpr_gap` higher."""
    rng = np.random.default_rng(4)
    group = np.arange(28_000) // 7_000
    is_within = []
    for _ in range(replicate_count):
        labels = rng.random(len(group)) < 0.4
        decisions = rng.random(len(group)) < np.where(labels, 0.7 + tpr_gap * (group == 0), 0.2)
        result = eh.audit(eh.Predictions(decisions * 1.0, labels=labels, groups={"g": group}))
        is_within.append(result.findings[0].verdict == "within")
    return np.mean(is_within)


def estimate_conclusive_rate(replicate_count: int) -> float:
    """Estimate how often an inconclusive audit becomes conclusive on a new sample of size `rows_needed`."""
    rng = np.random.default_rng(5)

    def audit_sample(group_size: int, tpr_gap: float) -> eh.Finding:
        group = np.arange(2 * group_size) // group_size
        labels = rng.random(len(group)) < 0.4
        decisions = rng.random(len(group)) < np.where(labels, 0.7 + tpr_gap * group, 0.2)
        return eh.audit(eh.Predictions(decisions * 1.0, labels=labels, groups={"g": group})).findings[0]

    is_conclusive = []
    while len(is_conclusive) < replicate_count:
        tpr_gap = rng.choice([0, 0.02, 0.1, 0.15])
        if required_size := audit_sample(800, tpr_gap).evidence["rows_needed"]:
            is_conclusive.append(audit_sample(required_size, tpr_gap).verdict != "inconclusive")
    return np.mean(is_conclusive)


def format_coverage(sample: CoverageSample) -> str:
    if not sample.is_covered:
        return "no verdict"
    coverage = f"{np.mean(sample.is_covered):.3f}"
    if len(sample.is_covered) < sample.attempt_count:
        return f"{coverage} ({len(sample.is_covered)} assessable)"
    return coverage


def print_verdict_rates(audit_count: int) -> None:
    false_positive_rates = np.transpose([estimate_false_positive_rates(size, audit_count) for size in GROUP_SIZES])
    for name, rates in zip(("False alarms", "False `differs`"), false_positive_rates, strict=True):
        print(f"| {name}, eight groups |", " | ".join(f"{rate:.3f}" for rate in rates), "|")
    print(f"\nPower for a gap of 0.15, with 1,500 rows in each of eight groups: {estimate_power(audit_count):.1%}.")
    rate_without_gap = estimate_within_rate(2 * audit_count)
    rate_with_gap = estimate_within_rate(2 * audit_count, 0.051)
    print(f"Rate of `within` for four groups: {rate_without_gap:.1%} with no gap, {rate_with_gap:.1%} with 0.051.")
    print(f"Repeated audits that are conclusive at `rows_needed`: {estimate_conclusive_rate(audit_count):.1%}.")


def main(replicate_count: int, pattern: str) -> None:
    print("| Interval |", " | ".join(f"{size:,} rows" for size in GROUP_SIZES), "|")
    print("|---|" + "---|" * len(GROUP_SIZES))
    for name in SCENARIOS:
        if re.search(pattern, name):
            cells = [format_coverage(run_scenario(name, size, replicate_count)) for size in GROUP_SIZES]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if re.search(pattern, "verdicts"):
        print_verdict_rates(replicate_count // 5)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000, sys.argv[2] if len(sys.argv) > 2 else "")
