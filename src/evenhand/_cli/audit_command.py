"""The `evenhand audit` command."""

from pathlib import Path
from typing import Annotated

import evenhand as eh
from evenhand._cli.flags import (
    Config,
    Options,
    Reference,
    declare_dataclass_flags,
    declare_flag,
    declare_input_flags,
    define_command,
    pop_options,
)
from evenhand._cli.inputs import open_predictions, open_streaming_executor, parse_reference
from evenhand._cli.output import ResultOutput, declare_output_flags
from evenhand._cli.workers import declare_worker_flags
from evenhand._schema.options import AuditOptions


@define_command(
    declare_input_flags,
    declare_dataclass_flags(AuditOptions),
    declare_output_flags,
    declare_worker_flags,
    first=("scores", "label", "positive", "by", "html"),
)
def audit(
    flags: Options,
    reference: Reference = None,
    policy: Annotated[
        Path | None, declare_flag("P.json", "Audit a policy's decisions, alongside the ensemble's.")
    ] = None,
    fail_on: Annotated[str | None, declare_flag("VERDICT", "Exit with 1 on: exceeds; or inconclusive as well.")] = None,
    config: Config = None,
) -> None:
    """Test for disparities between groups in decisions, uncertainty and the benefit of ensembling.

    With only a FILE, shows its columns and a suggested command.
    """
    output = ResultOutput(flags, [config, policy], fail_on, ("exceeds", "inconclusive"))
    loaded_policy = None if policy is None else eh.read_policy(policy)
    options = pop_options(flags, AuditOptions)
    with open_streaming_executor(flags) as executor:
        policy_columns: tuple[str, ...] = ()
        if loaded_policy is not None:
            # With --by, a group-unaware policy does not require the columns that it was fitted on.
            policy_columns = loaded_policy.by if "by" in flags else tuple(loaded_policy._record.by)
        source = open_predictions(flags, [*policy_columns, *options.get("within", [])])
        result = eh.audit(
            source,
            by=flags.get("by") or ([policy_columns] if policy_columns else None),
            reference=parse_reference(source, reference),
            policy=loaded_policy,
            executor=executor,
            **options,
        )
    output.emit_result(result)
