"""The `evenhand apply` command."""

from pathlib import Path
from typing import Annotated

import evenhand as eh
from evenhand._cli.flags import Config, Options, declare_flag, declare_input_flags, define_command
from evenhand._cli.inputs import open_predictions
from evenhand._cli.output import check_outputs
from evenhand._utils.exceptions import InputError
from evenhand._utils.text import escape_unprintable, pluralize
lazy from evenhand._mitigation.decision_writer import write_decisions
lazy from evenhand._mitigation.policy import SetPolicy
lazy from evenhand._sources.source import create_source


@define_command(declare_input_flags, first=("policy", "scores", "id", "out", "unseen"))
def apply(
    flags: Options,
    policy: Annotated[Path | None, declare_flag("P.json", "A policy that mitigate saved.")] = None,
    out: Annotated[
        Path | None, declare_flag("FILE", "CSV or Parquet: each row's id, probability and decision; or its set.")
    ] = None,
    unseen: Annotated[
        str | None, declare_flag("MODE", "For a group with no rule: refuse (default), or default to the model.")
    ] = None,
    config: Config = None,
) -> None:
    """Apply a policy to new rows."""
    if policy is None or out is None:
        raise InputError("give --policy P.json and --out FILE.")
    check_outputs([out], flags, policy, config)
    if "threshold" in flags:
        raise InputError("--threshold has no effect on apply, as the policy stores its thresholds. Remove it.")
    loaded_policy = eh.read_policy(policy)
    if flags.keys() & {"classes", "label", "decisions"} and len(loaded_policy._record.classes) == 2:
        flags.setdefault("positive", loaded_policy._record.classes[1])
    if loaded_policy._record.scale == "value":
        flags.setdefault("scale", "value")
    source = open_predictions(flags, loaded_policy.by)
    first_partition = create_source(source).first_rows
    if "unmatched_rows" in first_partition.read_diagnostics and first_partition.rows.ids is None:
        raise InputError("rows were dropped, so row numbers cannot identify the decisions. Give --id COLUMN.")
    first_partition.warn_if_rows_dropped()
    partitions = [source] if isinstance(source, eh.Predictions) else source
    counts = write_decisions(loaded_policy, partitions, out, flags.get("id"), unseen or "refuse")  # type: ignore[arg-type]
    output_path, is_set_policy = escape_unprintable(str(out.absolute())), isinstance(loaded_policy, SetPolicy)
    if is_set_policy:
        print(f"Wrote {pluralize(counts.total, 'set')} to {output_path}.")
    else:
        print(f"Wrote {pluralize(counts.total, 'decision')} to {output_path}; {counts.randomized:,} were randomized.")
    if unseen == "default":
        fallback = "every outcome" if is_set_policy else "the model's own decision"
        print(f"{pluralize(counts.unseen, 'row')} of groups that the policy has no rule for got {fallback}.")
