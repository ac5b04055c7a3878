"""A covering sample of the randomized trials. `python -m benchmarks.trials` runs thousands, on other seeds."""

from dataclasses import replace

import pytest

import evenhand as eh
from benchmarks.trial_data import (
    ANALYSES,
    DIFFERENTIAL_COMPLICATIONS,
    SEVERE_STRENGTH,
    Complication,
    Harm,
    ModelKind,
    TrialConfig,
    TrialData,
)
from benchmarks.trials import TrialOutcome, compute_outcome, count_events, run_analysis, run_paired_trial, run_trial

pytestmark = pytest.mark.slow


def select_covering_seeds(candidate_count):
    """Return the first seed of each analysis with each complication, and with each kind of model, fair or not."""
    first_seeds = {}
    for seed in range(candidate_count):
        config = TrialConfig.from_seed(seed)
        for feature in (*config.complications, (config.model_kind, config.strength > 0)):
            first_seeds.setdefault((config.analysis, feature), seed)
    return sorted(set(first_seeds.values()))


SEEDS = select_covering_seeds(448)


def make_config(seed, *complications, **overrides):
    """Build a trial with specific complications, for behaviour that too few of the random trials exercise."""
    defaults = {
        "model_kind": ModelKind.SINGLE,
        "harm": Harm.LOWER_SELECTION,
        "strength": SEVERE_STRENGTH,
        "small_group": False,
        "streamed": False,
        "explicit_check": True,
        "against": "any",
    }
    return replace(TrialConfig.from_seed(seed), complications=complications, **defaults | overrides)


def list_failures(outcomes):
    return [(outcome.failures, outcome.config) for outcome in outcomes if outcome.failures]


def test_seeds_cover_every_complication_in_every_analysis():
    configs = map(TrialConfig.from_seed, SEEDS)
    combinations = {(config.analysis, complication) for config in configs for complication in config.complications}
    assert len(combinations) == len(ANALYSES) * len(Complication) - 2 * len(DIFFERENTIAL_COMPLICATIONS)


@pytest.mark.parametrize("jitter", [0, 0.1])
def test_unsampled_rows_with_large_weights_rarely_cause_false_positives(jitter, tmp_path):
    """The weights depend on the decisions of the audited model or, with jitter, of a similar model."""
    false_positive_count = 0
    for seed in range(12):
        config = make_config(
            seed, Complication.DECISION_DEPENDENT_WEIGHTS, analysis="audit", strength=0, small_group=True
        )
        predictions = TrialData(config).build_predictions(0, tmp_path, jitter=jitter)
        false_positive_count += eh.audit(predictions, by="g", checks=config.check).findings[0].verdict == "exceeds"
    assert false_positive_count <= 1


@pytest.mark.parametrize("complication", [Complication.GROUP_APPEARS, Complication.GROUPS_RENAMED])
def test_severe_harm_to_a_group_that_appears_late_raises_an_alarm(complication, tmp_path):
    """The window already fails the strict gate, so only the alarm shows that the group is monitored."""
    assert compute_outcome(make_config(0, complication, analysis="monitor"), tmp_path).has_alarm


@pytest.mark.parametrize("complication", [Complication.LABELS_MISSING_BY_DECISION, Complication.UNMATCHED_STRATA])
def test_strict_gate_fails_when_a_complication_masks_harm_in_the_latest_period(complication, tmp_path):
    for seed in range(4):
        config = make_config(seed, complication, analysis="monitor", harm=Harm.LOWER_RECALL, latest_period_only=True)
        assert not compute_outcome(config, tmp_path).passes


def test_strict_gate_fails_when_blank_group_names_mask_harm(tmp_path):
    for seed in range(2):
        config = make_config(
            seed, Complication.GROUPS_RENAMED, analysis="monitor", blank_group_names=True, partial_next_period=True
        )
        assert not compute_outcome(config, tmp_path).passes


@pytest.mark.parametrize("analysis", ["audit", "compare", "monitor"])
def test_severe_harm_to_a_rare_outcome_is_reported(analysis, tmp_path):
    config = make_config(0, analysis=analysis, explicit_check=False, rare_outcome=True, with_policy=analysis == "audit")
    result = run_analysis(config, tmp_path)
    assert TrialOutcome.from_result(config, result).harm_reported
    assert not result.passes(fail_on="worse" if analysis == "compare" else "exceeds")


@pytest.mark.parametrize("analysis", ANALYSES)
def test_random_trials_pass_all_checks(analysis):
    outcomes = [run_trial(seed) for seed in SEEDS if TrialConfig.from_seed(seed).analysis == analysis]
    assert list_failures(outcomes) == []
    for title, (event_count, trial_count) in count_events(outcomes).items():
        if title.startswith("False positive"):
            assert event_count <= 0.05 * trial_count + 1, title
        if title.startswith("A fair model without complications passes") and trial_count >= 5:
            assert event_count >= 0.7 * trial_count, title


def test_random_paired_trials_pass_all_checks():
    outcomes = [run_paired_trial(seed) for seed in range(40)]
    assert list_failures(outcomes) == []
    assert not any(outcome.harm_reported for outcome in outcomes if outcome.config.strength == 0)


@pytest.mark.parametrize("seed", [10911, 11172, 11893, 12510, 12824, 13851, 14502, 20851])
def test_regression_seeds_pass_all_checks(seed):
    """These cover multiclass models, an unlabelled group, and large weights in unmatched strata."""
    outcome = run_trial(seed)
    assert outcome.failures == []
    assert outcome.config.strength or not outcome.harm_reported
