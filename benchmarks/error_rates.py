"""Simulate the false positive rates and power of `compare`, `monitor` and `search`.

python -m benchmarks.error_rates [TRIALS]
"""

import sys
from functools import partial

import numpy as np
from scipy.special import expit, ndtr, ndtri

import evenhand as eh


def estimate_worse_rate(
    trial_count: int, row_count: int, tpr_gap: float, gap_increase: float, margin: float = 0
) -> float:
    """Estimate how often `compare` finds the new model `worse`.

    Both models have a TPR of 0.7 in the first group. In the second group, the old model's TPR is `tpr_gap` lower, and
    the new model's is `gap_increase` lower still. The models share 81% of their noise variance.
    """
    rng = np.random.default_rng([row_count, round(1000 * tpr_gap), round(1000 * gap_increase)])
    group = np.arange(row_count) % 2
    worse_count = 0
    for _ in range(trial_count):
        labels = rng.random(row_count) < 0.4
        shared_noise = rng.normal(size=row_count)
        models = {}
        for name, gap in (("old", tpr_gap), ("new", tpr_gap + gap_increase)):
            means = ndtri(np.where(labels, 0.7 - gap * group, 0.2))
            scores = ndtr(means + 0.9 * shared_noise + 0.19**0.5 * rng.normal(size=row_count))
            models[name] = eh.Predictions(scores, labels=labels, groups={"g": group})
        worse_count += not eh.compare(models, margin=margin).passes(fail_on="worse")
    return worse_count / trial_count


def estimate_alternative_rate(trial_count: int, candidate: str, row_count: int = 20_000) -> float:
    """Estimate how often `compare` reports `candidate` as a less discriminatory alternative.

    The base rate is 2%. The baseline has a TPR of 52%, and adds an offset to one group's scores. The candidate "good"
    removes the offset. The other two have a TPR of 0.4%: "weak" is nearly uninformative, and "strict" is "good" with a
    much higher threshold.
    """
    rng = np.random.default_rng([row_count, 2])
    group = np.arange(row_count) % 2
    threshold = 2 - ndtri(0.52)
    reported_count = 0
    for _ in range(trial_count):
        labels = rng.random(row_count) < 0.02
        signal = 2 * labels + rng.normal(size=row_count)
        candidates = {
            "good": signal - threshold,
            "weak": 0.5 * (labels - 1) + rng.normal(size=row_count) + ndtri(0.004),
            "strict": signal - 2 + ndtri(0.004),
        }
        z_scores = {"old": signal - threshold + 0.8 * (group - 0.5), "new": candidates[candidate]}
        models = {name: eh.Predictions(ndtr(z), labels=labels, groups={"g": group}) for name, z in z_scores.items()}
        result = eh.compare(models, checks="selection_rate:difference=0.05")
        reported_count += any(finding.evidence.get("models") for finding in result.findings)
    return reported_count / trial_count


def estimate_alarm_rate(trial_count: int, effect_size: float, rows_per_period: int = 1_000) -> float:
    """Estimate how often `monitor` fails its gate in 52 periods.

    The gap equals the tolerance, and from period 27 on it is `effect_size` standard errors larger.
    """
    rng = np.random.default_rng(round(10 * effect_size))
    period = np.arange(52).repeat(rows_per_period) + 1
    group = np.arange(len(period)) % 2
    standard_error = np.sqrt((0.3 * 0.7 + 0.35 * 0.65) / (rows_per_period / 2))
    rates = 0.3 + group * (0.05 + effect_size * standard_error * (period >= 27))
    alarm_count = 0
    for _ in range(trial_count):
        predictions = eh.Predictions(1.0 * (rng.random(len(group)) < rates), groups={"g": group, "week": period})
        alarm_count += not eh.monitor(predictions, over="week").passes(fail_on="exceeds")
    return alarm_count / trial_count


def estimate_discovery_rate(trial_count: int, effect_size: float, row_count: int = 20_000) -> float:
    """Estimate how often `search` confirms a subgroup of 1 in 12 rows, whose FNR is about `effect_size` higher.

    If `effect_size` is 0, estimate how often it confirms any subgroup.
    """
    rng = np.random.default_rng(round(100 * effect_size))
    discovery_count = 0
    for _ in range(trial_count):
        columns = {f"c{index}": rng.integers(levels, size=row_count) for index, levels in enumerate([3, 4, 2, 5, 3, 6])}
        columns |= {"x": rng.normal(size=row_count), "y": rng.lognormal(size=row_count)}
        labels = rng.random(row_count) < 0.4
        in_subgroup = (columns["c0"] == 1) & (columns["c1"] == 2)
        scores = expit(ndtri(np.where(labels, 0.75 - effect_size * in_subgroup, 0.2)) + rng.normal(size=row_count))
        predictions = eh.Predictions(scores, labels=labels, groups=columns)
        result = eh.search(predictions, among=list(columns), measure="false_negative_rate")
        confirmed = result.table("subgroups").filter(verdict="exceeds")["conditions"].to_list()
        discovery_count += "c0 = 1, c1 = 2" in confirmed if effect_size else bool(confirmed)
    return discovery_count / trial_count


def main(trial_count: int) -> None:
    worse_rate = partial(estimate_worse_rate, trial_count)
    alternative_rate = partial(estimate_alternative_rate, trial_count)
    alarm_rate = partial(estimate_alarm_rate, trial_count)
    simulations = {
        "compare: an equal model is worse, at a margin of 0 and a gap of 10 points": partial(worse_rate, 5_000, 0.1, 0),
        "The same with no gap": partial(worse_rate, 5_000, 0, 0),
        "compare: a gap 4 points wider is worse, at 20,000 rows": partial(worse_rate, 20_000, 0.1, 0.04),
        "The same at the default margin of 1 point": partial(worse_rate, 20_000, 0.1, 0.04, 0.01),
        "compare: a weak candidate, with a TPR of 0.4% instead of 52%, is reported": partial(alternative_rate, "weak"),
        "The same TPR from a higher threshold": partial(alternative_rate, "strict"),
        "compare: a valid alternative is reported, at 20,000 rows with 2% positive": partial(alternative_rate, "good"),
        "monitor: an alarm in 52 periods at the tolerance": partial(alarm_rate, 0),
        "monitor: an alarm after an increase of 1.5 standard errors": partial(alarm_rate, 1.5),
        "search: a finding with no true effect": partial(estimate_discovery_rate, 2 * trial_count, 0),
        "search: the subgroup with 15 points more false negatives": partial(estimate_discovery_rate, trial_count, 0.15),
    }
    print("| Event | Rate |\n|---|---|")
    for title, estimate_rate in simulations.items():
        print(f"| {title} | {estimate_rate():.1%} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
