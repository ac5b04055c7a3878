"""Randomized end-to-end trials, which check every analysis's conclusions on data with a known, injected harm.

python -m benchmarks.trials [TRIALS] [FIRST SEED]
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import evenhand as eh
from benchmarks.report_checks import (
    HARMED_GROUP_NAMES,
    check_result_text,
    check_suggested_commands,
    check_worse_off_groups,
)
from benchmarks.trial_data import (
    BINARY_KINDS,
    MAX_STRENGTH,
    PAIR_COMPLICATIONS,
    PERIOD_COUNT,
    SEVERE_STRENGTH,
    Complication,
    Harm,
    ModelKind,
    TrialConfig,
    TrialData,
    generate_counterfactual_pairs,
)

# The two compared models have independent noise, for which the default margin is too small at this sample size.
_COMPARISON_MARGIN = 0.04
_MITIGATION_TOLERANCE = 0.05


@dataclass
class TrialOutcome:
    """The outcome of one trial.

    Attributes:
        config: The trial's settings.
        harm_reported: Whether the result has an `exceeds` or `worse` verdict, which includes a monitor's alarm.
        has_alarm: Whether a monitor raised an alarm.
        passes_with_full_window: A fair monitor's strict gate if its window has as many rows as an audit.
        passes: The result of the strict gate, or None if the analysis has none.
        failures: A message for each check that failed.
    """

    config: TrialConfig
    harm_reported: bool = False
    passes: bool | None = None
    failures: list[str] = field(default_factory=list)
    has_alarm: bool = False
    passes_with_full_window: bool | None = None

    @classmethod
    def from_result(cls, config: TrialConfig, result: Any) -> TrialOutcome:
        harm_reported = any(finding.verdict in ("exceeds", "worse") for finding in result.findings)
        passes = None if config.analysis == "search" else result.passes(fail_on="inconclusive")
        return cls(config, harm_reported, passes, has_alarm=any(finding.code == "alarm" for finding in result.findings))


def run_analysis(config: TrialConfig, directory: Path, window: int | None = None) -> Any:
    """Generate a trial's data and run its analysis."""
    data = TrialData(config)
    predictions = data.build_predictions(config.strength, directory, jitter=0.1)
    options = {"favourable": config.favourable, "decision_names": config.decision_names}
    if config.analysis == "search":
        return eh.search(predictions, among=["g", "other"], measure=config.measure, **options)

    options |= {
        "by": "g",
        "against": config.against,
        "checks": [config.check] if config.explicit_check else [],
        "checks_only": config.explicit_check and config.seed % 5 == 1,
        "within": "s" if config.has(Complication.UNMATCHED_STRATA) else None,
    }
    if (config.blank_group_names and config.seed % 2) or config.has(Complication.GROUPS_MISSING_BY_HARM):
        options["unknown"] = "exclude"
    if config.against == "reference":
        options["reference"] = {"g": "A"}
    if config.with_policy:
        options |= {"policy": _fit_policy_before_harm(data, directory), "checks_only": False}

    if config.analysis == "compare":
        if config.seed % 4 == 0 and config.model_kind in BINARY_KINDS:
            options["performance"] = ["balanced_accuracy"]
        models = {"old": data.build_predictions(0, directory, "old"), "new": predictions}
        return eh.compare(models, margin=_COMPARISON_MARGIN, **options)
    if config.analysis == "monitor":
        return eh.monitor(predictions, over="week", window=window, **options)
    return eh.audit(predictions, **options)


def _fit_policy_before_harm(data: TrialData, directory: Path) -> Any:
    """Fit demographic parity to the fair model, at that model's own selection rate."""
    favourable_rate = (data.compute_scores(0).mean(axis=0) > 0.5).mean()
    return eh.mitigate(
        data.build_predictions(0, directory, "old"),
        by="g",
        constraint="demographic_parity",
        tolerance=0.002,
        select=favourable_rate if data.config.positive_is_favourable else 1 - favourable_rate,
        confidence=None,
    )


def compute_outcome(config: TrialConfig, directory: Path) -> TrialOutcome:
    """Run a trial's analysis and return its conclusions, without checking them."""
    return TrialOutcome.from_result(config, run_analysis(config, directory))


def run_trial(seed: int) -> TrialOutcome:
    """Run the trial of `seed`, with every check that applies to it."""
    config = TrialConfig.from_seed(seed)
    with TemporaryDirectory() as directory_name, warnings.catch_warnings(action="ignore", category=eh.EvenhandWarning):
        directory = Path(directory_name)
        if config.analysis == "mitigate":
            return TrialOutcome(config, failures=check_mitigation(config, directory))

        result = run_analysis(config, directory)
        outcome = TrialOutcome.from_result(config, result)
        is_severe = config.strength >= SEVERE_STRENGTH
        if is_severe:
            outcome.failures += check_severe_harm_detected(outcome, result)
            outcome.failures += check_worse_off_groups(result)
        outcome.failures += check_result_text(result, decisions_only=config.model_kind is ModelKind.DECISIONS)
        if config.streamed:
            outcome.failures += check_suggested_commands(result, directory)
        if config.analysis == "monitor" and not (config.strength or config.complications):
            outcome.passes_with_full_window = run_analysis(config, directory, window=PERIOD_COUNT + 1).passes()
        if seed % 3 == 0:
            outcome.failures += check_invariants(outcome, directory)
    return outcome


def run_paired_trial(seed: int) -> TrialOutcome:
    """Run a trial on counterfactual pairs. The harm flips C's decisions symmetrically, so no rate changes."""
    config = TrialConfig.from_seed(seed)
    complications = tuple(complication for complication in config.complications if complication in PAIR_COMPLICATIONS)
    config = replace(config, analysis="pairs", complications=complications)
    analysis = ("audit", "compare", "monitor")[seed // 10 % 3]
    # `monitor` rejects sampled decisions.
    samples_per_row = 4 if seed // 10 % 2 and analysis == "audit" else 1
    predictions = generate_counterfactual_pairs(config, config.strength, samples_per_row)

    options = {"by": "g", "reference": {"g": "A"}}
    if analysis == "compare":
        models = {"old": generate_counterfactual_pairs(config, 0, samples_per_row), "new": predictions}
        result: Any = eh.compare(models, margin=_COMPARISON_MARGIN, **options)
    elif analysis == "monitor":
        result = eh.monitor(predictions, over="week", **options)
    else:
        result = eh.audit(predictions, **options)

    outcome = TrialOutcome.from_result(config, result)
    outcome.failures += check_result_text(result, decisions_only=False)
    if config.strength >= SEVERE_STRENGTH:
        outcome.failures += check_severe_harm_detected(outcome, result)
    return outcome


def check_mitigation(config: TrialConfig, directory: Path) -> list[str]:
    """Check that a policy meets its tolerance on the training rows. Only a complication may prevent the fit."""
    data = TrialData(config)
    predictions = data.build_predictions(config.strength, directory)
    if config.harm is Harm.LOWER_SELECTION:
        constraint, in_denominator = "demographic_parity", data.is_labelled
    else:
        constraint = "equal_opportunity" if config.positive_is_favourable else "predictive_equality"
        in_denominator = data.is_labelled & data.is_favourable
    try:
        policy = eh.mitigate(
            predictions,
            by="g",
            constraint=constraint,
            tolerance=_MITIGATION_TOLERANCE,
            favourable=config.favourable,
            confidence=None,
        )
    except eh.InputError as error:
        return [] if config.complications else [f"mitigate raised InputError: {error}"]

    partitions = predictions if config.streamed else [predictions]
    probabilities = np.concatenate([policy.chances(partition) for partition in partitions])
    weights = (in_denominator * (1 if data.weights is None else data.weights))[data.is_included]
    group = data.group[data.is_included]
    rates = [np.average(probabilities[group == name], weights=weights[group == name]) for name in np.unique(group)]
    if np.ptp(rates) > _MITIGATION_TOLERANCE + 1e-6:
        return [f"the policy has a gap of {np.ptp(rates):.3f}, with tolerance={_MITIGATION_TOLERANCE}"]
    return []


def check_severe_harm_detected(outcome: TrialOutcome, result: Any) -> list[str]:
    failures = []
    if outcome.passes:
        failures.append("a severe harm passed the strict gate")
    if not (outcome.harm_reported or outcome.config.complications):
        failures.append("a severe harm without complications was not reported")
    if outcome.config.analysis == "search":
        is_blocked_by_diagnostic = not result.passes(fail_on="exceeds") and not outcome.harm_reported
        groups = [*result.subgroups["group"].to_list(), *result.unassessed["group"].to_list()]
        lists_harmed_group = any(value in HARMED_GROUP_NAMES for group in groups for value in group)
        if not (is_blocked_by_diagnostic or lists_harmed_group):
            failures.append("search neither reported a severe harm nor listed its group as unassessed")
    return failures


def check_invariants(outcome: TrialOutcome, directory: Path) -> list[str]:
    """Check that swapping the class encoding changes no conclusion, and that a stronger harm still fails the gate."""
    config, failures = outcome.config, []
    swapped = compute_outcome(replace(config, positive_is_favourable=not config.positive_is_favourable), directory)
    if (swapped.harm_reported, swapped.passes) != (outcome.harm_reported, outcome.passes):
        failures.append("swapping the class encoding changed the conclusion")
    has_failed_below_max = 0 < config.strength < MAX_STRENGTH and outcome.passes is False
    if has_failed_below_max and compute_outcome(replace(config, strength=MAX_STRENGTH), directory).passes:
        failures.append("a stronger harm passed the strict gate")
    return failures


def count_events(outcomes: Iterable[TrialOutcome]) -> dict[str, tuple[int, int]]:
    """Count, for each row of the results table, the trials in which its event occurred and those in which it could."""
    events: dict[str, list[bool]] = defaultdict(list)
    for outcome in outcomes:
        config, has_gate = outcome.config, outcome.passes is not None
        events["Any check fails"].append(bool(outcome.failures))
        if config.strength >= SEVERE_STRENGTH and has_gate:
            events["A severe harm passes the strict gate"].append(bool(outcome.passes))
        if config.strength == 0 and config.analysis != "mitigate":
            events[f"False positive: {config.analysis}"].append(outcome.harm_reported)
        if config.strength == 0 and config.analysis == "monitor":
            events["False positive: alarm"].append(outcome.has_alarm)
        if config.strength == 0 and not (config.complications or config.rare_outcome) and has_gate:
            title = "A fair model without complications passes the strict gate"
            passes = outcome.passes
            if outcome.passes_with_full_window is not None:
                events["The same with the default window, which has a third of the rows or fewer"].append(bool(passes))
                passes = outcome.passes_with_full_window
            events[f"{title}: {config.analysis}"].append(bool(passes))
            if config.model_kind is ModelKind.ENSEMBLE:
                events[f"{title}: ensembles"].append(bool(passes))
    return {title: (sum(events[title]), len(events[title])) for title in sorted(events)}


def main(trial_count: int, first_seed: int) -> None:
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as executor:
        outcomes = list(executor.map(run_trial, range(first_seed, first_seed + trial_count), chunksize=20))
        outcomes += executor.map(run_paired_trial, range(first_seed, first_seed + trial_count // 10), chunksize=20)
    for outcome in outcomes:
        for failure in outcome.failures:
            print(f"{failure}: {outcome.config}", file=sys.stderr)
    print("| Event | Trials | Rate |\n|---|---|---|")
    for title, (event_count, total) in count_events(outcomes).items():
        print(f"| {title} | {event_count:,} of {total:,} | {event_count / total:.1%} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5_040, int(sys.argv[2]) if len(sys.argv) > 2 else 20_000)
