"""The `evenhand mitigate` command."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import evenhand as eh
from evenhand._cli.flags import (
    Config,
    Options,
    declare_flag,
    declare_input_flags,
    define_command,
    omit_none,
    parse_assignments,
    parse_number,
)
from evenhand._cli.inputs import open_predictions
from evenhand._cli.output import ResultOutput, declare_output_flags
from evenhand._utils.exceptions import InputError
from evenhand._utils.text import escape_unprintable
lazy from evenhand._mitigation.mitigate import PolicyCaution
lazy from evenhand._mitigation.policy_text import LEGAL_CAUTION

_CONSTRAINTS = (
    "demographic_parity, equal_opportunity, predictive_equality, equalized_odds, average_odds or equal_coverage"
)


@define_command(declare_input_flags, declare_output_flags, first=("by", "constraint", "tolerance", "test", "out"))
def mitigate(
    flags: Options,
    constraint: Annotated[str | None, declare_flag("NAME", f"{_CONSTRAINTS}.")] = None,
    tolerance: Annotated[str | None, declare_flag("T|members", "The maximum gap, or the members' mean gap.")] = None,
    ratio: Annotated[
        float | None, declare_flag("R", "Instead of --tolerance: the minimum ratio between groups, such as 0.8.")
    ] = None,
    at_least: Annotated[
        list[str] | None,
        declare_flag("RATE=X", "A lower bound in every group, such as true_positive_rate=0.9. Repeatable."),
    ] = None,
    select: Annotated[float | None, declare_flag("RATE", "The overall rate of positive decisions.")] = None,
    favourable: Annotated[
        str | None, declare_flag("VALUE", "The decision that benefits the person. --ratio then applies to its rate.")
    ] = None,
    decision_names: Annotated[
        str | None, declare_flag("0=approved,1=declined", "Display names for the decisions.")
    ] = None,
    blind: Annotated[
        bool | None, declare_flag(None, "Fit a group-unaware policy, by weighting the members.", "--blind")
    ] = None,
    coverage: Annotated[
        float | None, declare_flag("C", "For equal_coverage: the probability that a set contains the label.")
    ] = None,
    cover: Annotated[
        str | None,
        declare_flag("MODE", "For equal_coverage: calibrate in each group, in each label, or in both (default)."),
    ] = None,
    confidence: Annotated[
        str | None,
        declare_flag("C|none", "The confidence level of the guarantee on new rows. Default 0.95; none fits in-sample."),
    ] = None,
    objective: Annotated[str | None, declare_flag("NAME", "error (default) or balanced_error.")] = None,
    costs: Annotated[
        str | None, declare_flag("FP,FN", "Instead of --objective: the costs of a false positive and a false negative.")
    ] = None,
    randomise: Annotated[
        bool | None,
        typer.Option(
            description="Allow randomized decisions (default), or fit one threshold per group.", show_default=False
        ),
    ] = None,
    for_run: Annotated[int | None, declare_flag("K", "With several runs, the index of the run to fit, from 0.")] = None,
    seed: Annotated[int | None, declare_flag("N", "The seed of the policy's random draws. Default 0.")] = None,
    test: Annotated[
        list[Path] | None, declare_flag("FILE", "Held-out rows, read with the same flags. Repeatable.")
    ] = None,
    out: Annotated[Path | None, declare_flag("P.json", "Where to save the policy.")] = None,
    title: Annotated[str | None, declare_flag("TEXT", "The title of the report.")] = None,
    config: Config = None,
) -> None:
    """Fit decision rules that keep the gap between groups within a tolerance."""
    by = flags.get("by", [])
    if constraint is None or out is None or len(by) != 1:
        raise InputError("give one --by (a comma crosses columns), --constraint NAME, --tolerance T and --out P.json.")
    output = ResultOutput(flags, [config, *(test or [])], extra_outputs=[out])
    if (outputs := output.paths) and not test:
        raise InputError(f"--{next(iter(outputs))} reports on held-out rows. Give them with --test FILE.")
    if title is not None and not test:
        raise InputError("--title has no effect without --test, as there is no report. Remove it, or add --test FILE.")
    if test and "with_" in flags and "id" not in flags:
        raise InputError("a side table matched by position cannot serve --test too. Join it with --id COLUMN.")
    validation = open_predictions({"stream": False} | flags if blind else flags)
    options = omit_none(objective=objective, randomise=randomise, for_run=for_run, seed=seed)
    options |= omit_none(constraint=constraint, costs=costs and [parse_number(cost) for cost in costs.split(",")])
    lower_bounds = {
        name: parse_number(text)
        for name, text in parse_assignments("at-least", at_least, "true_positive_rate=0.9").items()
    }
    options |= omit_none(tolerance=tolerance and parse_number(tolerance), ratio=ratio, select=select, coverage=coverage)
    options |= omit_none(favourable=favourable, decision_names=decision_names, cover=cover)
    if confidence is not None:
        options["confidence"] = None if confidence.casefold() == "none" else parse_number(confidence)
    warnings.filterwarnings("ignore", category=PolicyCaution)
    policy = eh.mitigate(validation, by=by[0], **options, **omit_none(at_least=lower_bounds or None, blind=blind))
    has_model_decisions = getattr(policy._record, "own_decisions", None)
    threshold = [] if has_model_decisions or policy._record.threshold is None else [repr(policy._record.threshold)]
    held_out = open_predictions(flags | {"files": test, "threshold": threshold}) if test else None
    in_memory = validation if isinstance(validation, eh.Predictions) and isinstance(held_out, eh.Predictions) else None
    has_accuracy = policy._record.constraint != "equal_coverage" and policy._record.fit.after.accuracy is not None
    trade_off_rows = in_memory if outputs and has_accuracy else None
    result = eh.audit(held_out, by=by, policy=policy, validation=trade_off_rows, title=title) if held_out else None
    policy.write_json(out)
    if result:
        # The audit's summary includes the policy's warnings and cautions.
        output.emit_result(result, f"{replace(policy._text, warnings=[], cautions=[])}\n\n")
    else:
        print(f"{policy}\n\nTo evaluate it on held-out rows, add --test FILE.")
    is_decision_policy = constraint != "equal_coverage"
    print()
    if policy.by and not (result and is_decision_policy):
        print(LEGAL_CAUTION)
    if policy.by and is_decision_policy and policy._record.members > 1:
        print("With --blind, the policy is group-unaware.")
    print(f"Wrote {escape_unprintable(str(out.absolute()))}")
