"""`mitigate`: validates its options, and fits a `Policy` to predictions."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from evenhand._data.classes import find_class_index
from evenhand._data.groups import Bins, Grouping, resolve_groupings
from evenhand._data.predictions import Predictions
from evenhand._data.scored_rows import ScoredRows
from evenhand._io.scan import Scan
from evenhand._mitigation.conformal import fit_conformal_thresholds
from evenhand._mitigation.constraints import CONSTRAINTS
from evenhand._mitigation.fitting import FitSettings, FittingSample
from evenhand._mitigation.missing_labels import check_labels_independent_of_decision
from evenhand._mitigation.policy import Policy, build_policy, check_two_classes
from evenhand._mitigation.requirements import Requirements, build_requirements
from evenhand._mitigation.threshold_optimizer import DEFAULT_CONFIDENCE
from evenhand._schema.options import AuditOptions
from evenhand._schema.policy import (
    FORMAT_VERSION,
    ConstraintName,
    Cover,
    PolicyRecord,
    SetsRecord,
)
from evenhand._sources.quantiles import resolve_thresholds
from evenhand._sources.source import EvaluationKey, Source, create_source
from evenhand._utils.exceptions import (
    EvenhandWarning,
    InputError,
    check_choice,
    check_count,
    check_number,
    format_option,
)
from evenhand._utils.text import pluralize
from evenhand._utils.version import VERSION


def mitigate(
    predictions: Predictions | Scan,
    *,
    by: str | Sequence[str],
    constraint: ConstraintName | Literal["equal_coverage"],
    tolerance: float | Literal["members"] | None = None,
    ratio: float | None = None,
    at_least: Mapping[str, float] | None = None,
    select: float | None = None,
    favourable: Any = None,
    decision_names: Mapping[Any, str] | None = None,
    blind: bool = False,
    coverage: float | None = None,
    cover: Cover = "both",
    confidence: float | Literal["auto"] | None = "auto",
    objective: Literal["error", "balanced_error"] = "error",
    costs: Sequence[float] | None = None,
    randomise: bool = True,
    for_run: int | None = None,
    threshold: float | str | None = None,
    bins: Bins | None = None,
    seed: int = 0,
) -> Policy:
    """Fit the most accurate decision rules that meet a fairness constraint, or prediction sets with equal coverage.

    A model that already meets the requirements is left unchanged, unless `confidence` is None or another `objective`
    or `costs` is given.

    Args:
        predictions: Labelled rows that the members were not trained on. Demographic parity with `select` needs no
            labels.
        by: A column, or several to cross.
        constraint: demographic_parity, equal_opportunity, predictive_equality, equalized_odds or average_odds; or
            equal_coverage, for prediction sets.
        tolerance: The maximum difference between groups; or "members", for the members' mean gap.
        ratio: Instead of `tolerance`: the minimum ratio between groups.
        at_least: Each group's minimum true_positive_rate, specificity, selection_rate or favourable_rate.
        select: The overall selection rate: the fraction of all rows that get the positive decision.
        favourable: The decision that benefits the person. `ratio` then applies to its rate, and audits of
            the policy default to it.
        decision_names: As in `audit`, which defaults to these too.
        blind: Fit a group-unaware policy, which weights the members and uses one threshold. It keeps the ensemble's
            selection rate, unless `select` is given.
        coverage: For equal_coverage: the probability that a set contains the label. Default 0.9.
        cover: For equal_coverage: calibrate in each group and label, or in each "group" or each "label" alone.
        confidence: The probability that the population's gap and rates meet the requirements. "auto" is 0.95 for a
            numeric `tolerance` or a `ratio`, and no guarantee for "members". None is the in-sample optimum, which
            usually exceeds the tolerance on new rows.
        objective: The quantity to minimize: "error" or "balanced_error".
        costs: Instead of `objective`: the cost of a false positive and of a false negative.
        randomise: Whether decisions may be randomized. False gives one threshold per group.
        for_run: With several runs, the one that the policy is for, from 0.
        threshold: As in `audit`. It defines the unmitigated model that the policy is compared with.
        bins: As in `audit`.
        seed: The seed of the random draws in `Policy.decide`, and of a group-unaware policy's search.

    Returns:
        A `Policy`. It warns of a large change in the selection rate, of harm to a group, and if the unmitigated model
        is as good.

    Raises:
        InputError: The requirements are infeasible (the message gives the nearest feasible values); only a constant
            classifier meets them at `confidence` (the message gives the required sample size); a group has no rows
            in the constrained rate's denominator; or whether a label is missing depends on the decision.

    Example:
        >>> import evenhand as eh
        >>> scores, labels = [0.9, 0.7, 0.4, 0.2, 0.45, 0.35, 0.2, 0.1] * 500, [1, 1, 0, 0] * 1000
        >>> validation = eh.Predictions(scores, labels=labels, groups={"sex": list("MMMMFFFF") * 500})
        >>> policy = eh.mitigate(validation, by="sex", constraint="equal_opportunity", tolerance=0.05)
        >>> policy.decide(validation)[:8].tolist()
        [1, 1, 0, 0, 1, 1, 0, 0]
    """
    check_choice("constraint", constraint, [*CONSTRAINTS, "equal_coverage"])
    is_auto = isinstance(confidence, str) and confidence == "auto"
    source = create_source(predictions)
    source.get_single_label_rows().warn_if_rows_dropped()
    source = source.transform_rows(partial(_select_run, for_run)).transform_rows(
        partial(ScoredRows.with_options, bins=bins)
    )
    source = resolve_thresholds(source, {EvaluationKey(): threshold})
    data = source.first_rows
    grouping = _resolve_single_grouping(by, data)
    common_fields: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "by": grouping,
        "bins": {column: edges for column, edges in data.rows.bins.items() if column in grouping},
        "classes": data.rows.classes,
        "scale": data.ensemble.scale,
        "members": data.ensemble.member_count,
        "for_run": for_run,
        "constraint": constraint,
        "version": VERSION,
        "label": data.rows.label_name,
    }
    record: PolicyRecord | SetsRecord
    if constraint == "equal_coverage":
        decision_options: dict[str, Any] = {
            "tolerance": tolerance,
            "ratio": ratio,
            "at-least": at_least,
            "select": select,
        }
        decision_options |= {"costs": costs, "favourable": favourable, "decision-names": decision_names}
        decision_options |= {
            "blind": blind or None,
            "confidence": None if is_auto else confidence,
            "seed": seed or None,
        }
        decision_options |= {
            "objective": None if objective == "error" else objective,
            "no-randomise": not randomise or None,
        }
        _check_coverage_options(data, decision_options, cover)
        level = check_number("coverage", 0.9 if coverage is None else coverage, 0, 1)
        rules, fitting_rows = fit_conformal_thresholds(source, grouping, level, cover)
        has_variances = data.ensemble.variances is not None and data.ensemble.bounds_level is None
        record = SetsRecord(
            coverage=level,
            cover=None if cover == "both" else cover,
            rules=rules,
            fit=fitting_rows,
            threshold=data.ensemble.threshold,
            variances=has_variances,
            bounds_level=data.ensemble.bounds_level,
            **common_fields,
        )
    else:
        if coverage is not None or cover != "both":
            raise InputError(f"{'cover' if coverage is None else 'coverage'} requires constraint equal_coverage.")
        check_choice("objective", objective, ("error", "balanced_error"))
        check_two_classes(data)
        if seed and not (randomise or blind):
            raise InputError("--seed has no effect with --no-randomise. Remove one.")
        default_confidence = None if isinstance(tolerance, str) else DEFAULT_CONFIDENCE
        confidence_level = default_confidence if is_auto else confidence
        settings = FitSettings(
            confidence=None if confidence_level is None else check_number("confidence", confidence_level, 0.5, 1),
            objective=objective if costs is None else "costs",
            costs=_validate_costs(costs, objective),
            randomise=bool(randomise) and not blind,
            seed=check_count("seed", seed, 0) % 2**64,
            blind=bool(blind),
            may_keep_model=confidence is not None and objective == "error" and costs is None,
        )
        classes = data.rows.classes
        favourable_index = None if favourable is None else find_class_index("favourable", favourable, classes)
        requested_names = AuditOptions.from_arguments(decision_names=decision_names).decision_names or {}
        names = {
            str(classes[find_class_index("a key of decision_names", value, classes)]): name
            for value, name in requested_names.items()
        }
        common_fields |= {
            "favourable": None if favourable_index is None else classes[favourable_index],
            "decision_names": names or None,
        }
        requirements = build_requirements(constraint, tolerance, ratio, at_least, select, favourable_index)
        record = _fit_decision_record(
            source, requirements, settings, common_fields, use_member_gap=isinstance(tolerance, str)
        )
    record = record.with_checksum()
    if excluded_count := len(predictions) - record.fit.rows:
        if isinstance(record, SetsRecord) or record.fit.after.accuracy is not None:
            check_labels_independent_of_decision(source, grouping)
        message = f"the fit leaves out {pluralize(excluded_count, 'row')} with no label or no weight."
        warnings.warn(message, EvenhandWarning, stacklevel=2)
    policy = build_policy(record, data.sources)
    for message in policy._text.warnings:
        warnings.warn(message, PolicyCaution, stacklevel=2)
    return policy


class PolicyCaution(EvenhandWarning):
    """A warning about a fitted policy. The printed policy repeats it."""


def _fit_decision_record(
    source: Source,
    requirements: Requirements,
    settings: FitSettings,
    common_fields: dict[str, Any],
    *,
    use_member_gap: bool,
) -> PolicyRecord:
    """Fit a decision policy. With `use_member_gap`, the tolerance is the members' mean gap."""
    threshold = source.first_rows.ensemble.decision_threshold
    if settings.blind and source.is_streamed:
        raise InputError("a group-unaware policy (--blind) requires the rows in memory. Use --no-stream.")
    sample = FittingSample.from_source(source, common_fields["by"], requirements, include_members=use_member_gap)
    if use_member_gap:
        requirements = replace(requirements, tolerance=sample.compute_mean_member_gap(requirements.constraint))
    rules, unaware_rule, fit = sample.fit(requirements, settings)
    return PolicyRecord(
        rules=rules,
        blind=unaware_rule,
        keeps_model=not rules and unaware_rule is None,
        fit=fit,
        threshold=threshold,
        own_decisions=source.first_rows.ensemble.decisions is not None or None,
        tolerance=requirements.tolerance if requirements.ratio == 1 else None,
        ratio=None if requirements.ratio == 1 else requirements.ratio,
        at_least=dict(requirements.lower_bounds),
        select=requirements.select,
        confidence=settings.confidence,
        objective=settings.objective,
        costs=settings.costs,
        randomise=settings.randomise,
        seed=settings.seed,
        **common_fields,
    )


def _check_coverage_options(data: ScoredRows, decision_options: dict[str, Any], cover: str) -> None:
    check_choice("cover", cover, ("both", "group", "label"))
    if provided := [name for name, value in decision_options.items() if value is not None]:
        raise InputError(
            f"--{provided[0]} applies only to a decision policy. Equal coverage takes only --coverage and --cover."
        )
    if cover == "label" and data.ensemble.scale == "value":
        raise InputError("--cover label requires a classifier, but this is a regression model. Omit --cover.")
    if data.ensemble.scale == "score":
        raise InputError("prediction sets need probabilities or logits, but the scale is score.")


def _validate_costs(costs: Sequence[float] | None, objective: str) -> list[float] | None:
    if costs is None:
        return None
    if objective != "error" or np.shape(costs) != (2,):
        raise InputError(
            "costs must be two numbers (false positive, false negative), and cannot be combined with objective."
        )
    return [check_number("a cost", cost, 1e-12, 1e12) for cost in costs]


def _resolve_single_grouping(by: Any, data: ScoredRows) -> Grouping:
    """Resolve `by`. A list of columns is crossed. A list of groupings, as in `audit`, must have one element."""
    is_nested = isinstance(by, list) and any(isinstance(item, list | tuple) for item in by)
    grouping, *extra_groupings = resolve_groupings(by if is_nested else [by], data.rows.groups.columns)
    if extra_groupings:
        raise InputError(f"by must be one grouping: a column, or a tuple of columns to cross; got {by!r}.")
    return grouping


def _select_run(for_run: int | None, data: ScoredRows) -> ScoredRows:
    if (for_run is None and data.ensemble.run_count > 1) or check_count(
        "for_run", for_run or 0, 0
    ) >= data.ensemble.run_count:
        raise InputError(
            f"a policy belongs to one run. Pick one from 0 to {data.ensemble.run_count - 1}: "
            f"{format_option('for_run', 0)}"
        )
    return data.select_run(int(for_run or 0))
