"""The suggested next step of a report, from lookup tables keyed by finding code and reason code."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from evenhand._report.blocks import NextStep
from evenhand._report.formatting import Row
from evenhand._report.view import View
from evenhand._utils.text import escape_unprintable, format_group_name, join_words

_CHECK_SCORES = NextStep("Check the score column, the positive class and the threshold.", "--positive CLASS")
_STEPS_BY_WARNING = {
    "files_disagree": NextStep("Stack files that hold different rows, or match them by id.", "--stack COL or --id COL"),
    "inverted_member": _CHECK_SCORES,
    "identical_members": NextStep("Check that each member has its own seed and column."),
    "opposed_members": NextStep("If the columns are classes, name them as classes.", "--classes A,B"),
    "uninformed_member": NextStep("Name only this label's score columns.", "--scores COL"),
    "ordered_members": NextStep("If the columns are a prediction interval, name its bounds.", "--bounds LOW,HIGH"),
    "no_score_under_half": NextStep("If the scores are confidences, name the decision column.", "--decisions COL"),
    "decisions_cut_the_scores": NextStep("State what the scores are.", "--score-of positive or --score-of decision"),
    "similar_classes": NextStep("If these decisions are one class, use one spelling."),
    "one_decision_for_all": _CHECK_SCORES,
    "no_true_positives": _CHECK_SCORES,
    "policy_fitted_on_these_rows": NextStep("Audit the policy on rows that it was not fitted on."),
    "past_horizon": NextStep("Restart monitoring from the first period past the horizon."),
}
_LEARNING_CURVE = NextStep("Run a learning curve to test whether more training rows would narrow the gap.")
_STEPS_BY_FAILURE = {
    "benefit_gap": NextStep("Audit and mitigate the ensemble itself, never one member in its place."),
    "pair_gap": NextStep("Review the pairs that flip: the model responds to the group itself."),
    "policy_gap": NextStep(
        "Decide whether the remaining gaps are acceptable, or fit the policy with another constraint."
    ),
    "referral_gap": NextStep("Review the deferred rows, and try another deferral criterion.", "--refer-by CRITERION"),
    "low_coverage": NextStep("Refit the policy on rows like these."),
    "uncertainty_gap": _LEARNING_CURVE,
    "even_decisions_uneven_uncertainty": _LEARNING_CURVE,
    "alarm": NextStep("Find what changed in the data or the model when the alarm began."),
    "subgroup": NextStep("Audit the subgroup's columns together, against your limits."),
    "gap_change": NextStep("Keep the baseline, or mitigate the challenger and compare again."),
    "performance_change": NextStep("Keep the baseline, unless the loss in performance is acceptable."),
}
_LABEL_SAMPLE = NextStep("Label a random sample of each decision, and weight it.", "--weight COL")
_COARSER_STRATA = NextStep("Use coarser strata, so that each has every group.")
_MORE_MEMBERS = NextStep("Add ensemble members: the variance between members dominates the interval.")
_STEPS_BY_REASON = {
    "member_variance": _MORE_MEMBERS,
    "too_few_members": _MORE_MEMBERS,
    "missing_labels": _LABEL_SAMPLE,
    "labels_missing_by_decision": _LABEL_SAMPLE,
    "no_labels": NextStep("Add the true labels.", "--label COL"),
    "missing_groups": NextStep("Fill in the missing group values."),
    "unmatched_strata": _COARSER_STRATA,
    "no_common_stratum": _COARSER_STRATA,
    "incomplete_pairs": NextStep("Complete the counterfactual pairs."),
    "empty_period": NextStep("Add the rows of the empty periods."),
    "labels_overdue": NextStep("Add the recent labels, or state their usual delay.", "--label-delay N"),
    "no_other_group": NextStep("Add rows of a second group."),
}
_CONSTRAINTS = {
    "selection_rate": "demographic_parity",
    "favourable_rate": "demographic_parity",
    "true_positive_rate": "equal_opportunity",
    "false_negative_rate": "equal_opportunity",
    "false_positive_rate": "predictive_equality",
    "specificity": "predictive_equality",
    "equalized_odds": "equalized_odds",
    "average_odds": "average_odds",
}
_COMMA_SEPARATED_OPTIONS = ("bounds", "classes", "dims")


def _quote_argument(argument: str) -> str:
    """Quote for a shell. A no-break space stays as it is, and control characters become $'...' escapes."""
    if escape_unprintable(text := argument.replace("\xa0", " ")) == text:
        return shlex.quote(argument)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in argument.encode(errors="surrogateescape")) + "'"


def _list_input_flags(options: Row) -> Iterator[str]:
    for name, value in options.items():
        if name == "groups" or value is None:
            continue
        if isinstance(value, Mapping):
            arguments = [f"{key}={','.join(map(str, edges))}" for key, edges in value.items()]
        elif isinstance(value, list):
            arguments = [",".join(map(str, value))] if name in _COMMA_SEPARATED_OPTIONS else list(map(str, value))
        else:
            arguments = [str(value)]
        for argument in arguments:
            yield from ("--label" if name == "labels" else f"--{name.replace('_', '-')}", argument)


def _find_selection_rate(view: View, output: str | None) -> float:
    """Return the overall selection rate, or 0 if it is unknown. With `checks_only` there may be one of two measures."""
    if row := view.find("groups", [], "selection_rate", output=output):
        return row["estimate"] or 0
    if (row := view.find("groups", [], "favourable_rate", output=output)) and row["estimate"] is not None:
        return row["estimate"] if view.meta["favourable"] == view.meta["classes"][1] else 1 - row["estimate"]
    return 0


def _build_mitigate_command(view: View, test: Row) -> str:
    """Return the complete command if the input files are known, and otherwise only its flags."""
    meta, output = view.meta, test["output"]
    flags = ["--by", ",".join(test["by"]), "--constraint", _CONSTRAINTS[test["measure"]]]
    if test["form"] == "ratio":
        flags += ["--ratio", f"{test['limit_low'] or 1 / test['limit_high']:g}"]
    else:
        flags += ["--tolerance", f"{abs(test['limit_high'] or test['limit_low'] or 0):g}"]
    if meta["favourable_given"]:
        flags += ["--favourable", meta["favourable"]]
    if names := meta["decision_names"]:
        flags += ["--decision-names", ",".join(f"{decision}={name}" for decision, name in names.items())]
    if 0 < (selection_rate := _find_selection_rate(view, output)) < 1:
        flags += ["--select", f"{selection_rate:.4g}"]
    flags += ["--out", "trial-policy.json"]
    files = view.input_arguments or (meta["files"] if len(meta["files"]) == 1 else [])
    if files and meta.get("input_options") is not None:
        options: dict[str, Any] = {**meta["input_options"], "bins": meta.get("bins", {})}
        if output:
            for role in ("scores", "decisions"):
                options[role] = [pattern.replace("{label}", output) for pattern in options.get(role, [])]
            threshold = None if meta.get("own_decisions") else meta["outputs"][output]
            options |= {"labels": [], "label": output, "threshold": threshold}
        elif "threshold" in options or meta["threshold"] != 0.5:
            options["threshold"] = meta["threshold"]
        flags = ["evenhand", "mitigate", *files, *_list_input_flags(options), *flags]
    return " ".join(map(_quote_argument, flags))


def _suggest_for_gap(view: View, test: Row) -> NextStep:
    alternatives = "Compare other models for a less discriminatory alternative"
    if "population" not in view.document:
        return NextStep("Audit the latest periods, and find what changed in the data or the model.")
    uses_labels = test["measure"] not in ("selection_rate", "favourable_rate")
    if uses_labels and any(finding["code"] == "labels_missing_by_decision" for finding in view.findings):
        return _LABEL_SAMPLE
    if view.meta["only_decisions"]:
        return NextStep(f"{alternatives}, or get the scores behind these decisions to try post-processing.")
    groups = [row for row in view.document["population"] if row["by"] == test["by"]]
    needs_labels = uses_labels or view.meta["labelled_rows"]
    can_post_process = (
        view.is_binary
        and test["measure"] in _CONSTRAINTS
        and (test["form"] != "ratio" or (test["measure"], test["class"]) == ("favourable_rate", None))
        and not view.mitigation
        and not any(None in row["group"] or (needs_labels and row["labelled_rows"] == 0) for row in groups)
    )
    if not can_post_process:
        return NextStep(f"{alternatives}.")
    text = (
        f"{alternatives} or, where the law lets a decision use the group, try post-processing. This command fits it "
        "on the audited rows, so test it on others with --test FILE."
    )
    return NextStep(text, _build_mitigate_command(view, test))


def _suggest_for_inconclusive_test(view: View, test: Row, evidences: Sequence[Row]) -> NextStep:
    if test["reason_code"] in _STEPS_BY_REASON:
        return _STEPS_BY_REASON[test["reason_code"]]
    evidence = next(
        (row for row in evidences if (row.get("finding"), row.get("by")) == (test["finding"], test["by"])), {}
    )
    if "window" in view.meta and evidence.get("sample_multiple"):
        window = math.ceil(view.meta["window"] * evidence["sample_multiple"])
        if window > (period_count := len(view.meta["periods"])):
            return NextStep(f"Collect more periods: the window needs about {window:,}, and there are {period_count:,}.")
        return NextStep(f"Use a longer window: about {window:,} periods would have enough rows.", f"--window {window}")
    if evidence.get("left_out"):
        groups, flag = (
            join_words(list(map(format_group_name, evidence["left_out"])), 4),
            evidence.get("set_aside_with", ""),
        )
        return NextStep(f"Collect more rows of {groups}{', or exclude them' if flag else ''}.", flag)
    rows = "rows in new clusters" if view.meta["clustered"] else "rows"
    if evidence.get("rows_needed"):
        multiple = evidence["sample_multiple"]
        return NextStep(f"Collect more {rows}: the required sample size is about {multiple:.2g} times this one.")
    return NextStep(f"Collect more {rows}, or use coarser groups.")


def suggest_next_step(view: View, status: str) -> NextStep | None:
    """Return the step for the first warning, or else for the most severe test."""
    codes = [finding["code"] for finding in view.findings]
    if warning := next((code for code in codes if code in _STEPS_BY_WARNING), None):
        return _STEPS_BY_WARNING[warning]
    if status == "PASS" or not view.tests:
        return None
    if failure := next((code for code in ("alarm", "low_coverage") if code in codes), None):
        return _STEPS_BY_FAILURE[failure]
    test = view.tests[0]
    regressions = [finding["evidence"] for finding in view.findings if finding["verdict"] == "worse"]
    if regressions and all(evidence.get("lost") == [] for evidence in regressions):
        return NextStep("No group's value is significantly worse: weigh the wider gap against the gains.")
    if test["verdict"] == "exceeds":
        return _STEPS_BY_FAILURE.get(test["finding"]) or _suggest_for_gap(view, test)
    return _suggest_for_inconclusive_test(view, test, [finding["evidence"] for finding in view.findings])
