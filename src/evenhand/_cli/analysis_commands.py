"""The `evenhand compare`, `evenhand monitor` and `evenhand search` commands."""

import fnmatch
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import evenhand as eh
from evenhand._cli.flags import (
    Config,
    Options,
    Reference,
    declare_dataclass_flags,
    declare_flag,
    declare_input_flags,
    define_command,
    omit_none,
    parse_number,
    pop_options,
)
from evenhand._cli.inputs import open_predictions, open_streaming_executor, parse_reference, parse_thresholds
from evenhand._cli.output import ResultOutput, declare_output_flags
from evenhand._cli.workers import declare_worker_flags
from evenhand._schema.options import AuditOptions
from evenhand._utils.exceptions import InputError, quote_value
from evenhand._utils.text import enumerate_splits
lazy from evenhand._io.planning import read_column_names
lazy from evenhand._io.stacking import list_stacked_files
lazy from evenhand._sources.source import create_source

_COMMON_FLAGS = ("favourable", "decision_names", "confidence", "title")
_CHECK_FLAGS = ("checks", "checks_only", "against", "within", "unknown", "exclude_under", *_COMMON_FLAGS)


def _resolve_models(flags: Options, patterns: list[str]) -> dict[str, Options]:
    """Return the input flags of each model, by name."""
    files: list[Path] = flags.get("files", [])
    if not patterns:
        if flags.get("stack") and not all(path.is_dir() for path in files):
            raise InputError(
                "stacked files are one table. Name its models with --model, or give one directory per model."
            )
        names = [path.stem for path in files]
        names = names if len(set(names)) == len(names) else list(map(str, files))
        return {name: flags | {"files": [path]} for name, path in zip(names, files, strict=True)}
    if flags.keys() & {"scores", "decisions"}:
        raise InputError("--model names each model's columns, in place of --scores. Give one or the other.")
    if len(patterns) == 1 and "=" not in patterns[0]:
        return {name: flags | {"scores": [column]} for name, column in _expand_model_glob(flags, patterns[0]).items()}
    models: dict[str, Options] = {}
    for text in patterns:
        name, _, pattern = text.partition("=")
        models.setdefault(name, flags | {"scores": []})["scores"].append(pattern or name)
    return models


def _expand_model_glob(flags: Options, pattern: str) -> dict[str, str]:
    """Return each column that `pattern` matches, by model name. With several labels, use the first one's."""
    source = create_source(open_predictions(flags | {"scores": [pattern]}))
    # Keep the file's column order, as the first model is the baseline.
    files = list_stacked_files(flags["files"], flags.get("with_", [])) if flags.get("stack") else flags["files"]
    header = read_column_names(files[0], [pattern.replace("{label}", "*")], flags.get("sheet"))
    column_indices = {name: index for index, name in enumerate(header)}
    columns = sorted(
        source.first_rows.ensemble.member_names, key=lambda name: column_indices.get(name, len(column_indices))
    )
    if not source.labels:
        return dict(zip(columns, columns, strict=True))
    # A wildcard can match the label's name too, so the label is located by its position in the pattern.
    prefix, _, suffix = (
        fnmatch.translate(part).removesuffix(r"\Z").removesuffix(r"\z") for part in pattern.partition("{label}")
    )
    matches = [re.fullmatch(f"(?i)({prefix}){re.escape(source.labels[0])}({suffix})", name) for name in columns]
    return {(match[1] + match[2]).strip("_-. "): f"{match[1]}{{label}}{match[2]}" for match in matches if match}


def _parse_model_thresholds(texts: list[str], models: Collection[str]) -> Any:
    """Parse --threshold: T for all, NAME=T for a model or a label, or MODEL:LABEL=T for one model's label."""
    parsed = parse_thresholds(texts, [])
    if not isinstance(parsed, dict):
        return parsed and parse_number(parsed)
    result: dict[str, Any] = {}
    for name, text in parsed.items():
        candidates = [] if name in models else [pair for pair in enumerate_splits(name, ":") if pair[0] in models]
        model, label = candidates[0] if candidates else (name, None)
        if model in result and (label is None or not isinstance(result[model], dict)):
            raise InputError(
                f"give {quote_value(model)} one --threshold for all its labels, or one for each, and not both."
            )
        result[model] = parse_number(text) if label is None else result.get(model, {}) | {label: parse_number(text)}
    return result


@define_command(
    declare_input_flags,
    declare_dataclass_flags(AuditOptions, *_CHECK_FLAGS),
    declare_output_flags,
    declare_worker_flags,
    first=("model", "label", "by", "id", "html"),
)
def compare(
    flags: Options,
    model: Annotated[
        list[str] | None,
        declare_flag(
            "NAME=PATTERN",
            "A model's columns; the first is the baseline. A single glob makes each match a model. Or give "
            "one file per model.",
        ),
    ] = None,
    margin: Annotated[float | None, declare_flag("M", "The largest change that is tolerated. Default 0.01.")] = None,
    performance: Annotated[
        list[str] | None,
        declare_flag(
            "MEASURE", "An overall measure to compare and gate. Repeatable. Default: accuracy, or mean_absolute_error."
        ),
    ] = None,
    reference: Reference = None,
    fail_on: Annotated[str | None, declare_flag("VERDICT", "Exit with 1 on: worse; or inconclusive as well.")] = None,
    config: Config = None,
) -> None:
    """Test whether a new model has larger disparities than the baseline.

    Give each model its own threshold as --threshold NAME=T.

    With several labels, put {label} in each --model, and give --threshold LABEL=T or MODEL:LABEL=T.
    """
    output, options = (
        ResultOutput(flags, [config], fail_on, ("worse", "inconclusive")),
        pop_options(flags, AuditOptions),
    )
    texts = flags.pop("threshold", [])
    with open_streaming_executor(flags) as executor:
        if len(model_flags := _resolve_models(flags, model or [])) < 2:
            raise InputError("give two models or more: one file for each, or --model NAME=PATTERN for each.")
        models = {
            name: open_predictions(read_flags, options.get("within", [])) for name, read_flags in model_flags.items()
        }
        options |= omit_none(
            margin=margin, performance=performance or None, threshold=_parse_model_thresholds(texts, models)
        )
        options["reference"] = parse_reference(next(iter(models.values())), reference)
        result = eh.compare(models, by=flags.get("by"), executor=executor, **options)
    output.emit_result(result)


@define_command(
    declare_input_flags,
    declare_dataclass_flags(AuditOptions, "tolerance", "ratio_tolerance", *_CHECK_FLAGS),
    declare_output_flags,
    declare_worker_flags,
    first=("scores", "label", "by", "over", "every"),
)
def monitor(
    flags: Options,
    over: Annotated[str | None, declare_flag("COL", "Each row's period: a number or a date.")] = None,
    every: Annotated[str | None, declare_flag("UNIT", "Group dates by day, week, month or quarter.")] = None,
    horizon: Annotated[
        int | None, declare_flag("N", "The number of periods over which the false-alarm rate holds. Default 52.")
    ] = None,
    window: Annotated[int | None, declare_flag("N", "Audit the latest N periods. Default: a quarter of them.")] = None,
    label_delay: Annotated[
        int | None, declare_flag("N", "The maximum label delay, in periods. Default: the window, and at least 3.")
    ] = None,
    reference: Reference = None,
    fail_on: Annotated[
        str | None, declare_flag("VERDICT", "Exit with 1 on: exceeds, which is an alarm; or inconclusive as well.")
    ] = None,
    config: Config = None,
) -> None:
    """Test whether a gap has drifted beyond its limit. Give all the periods on each run."""
    output, options = (
        ResultOutput(flags, [config], fail_on, ("exceeds", "inconclusive")),
        pop_options(flags, AuditOptions),
    )
    if over is None:
        raise InputError("name the column of periods with --over COLUMN.")
    with open_streaming_executor(flags) as executor:
        source = open_predictions(flags, [over, *options.get("within", [])])
        options |= omit_none(
            every=every,
            horizon=horizon,
            window=window,
            label_delay=label_delay,
            reference=parse_reference(source, reference),
        )
        result = eh.monitor(source, over=over, by=flags.get("by"), executor=executor, **options)
    output.emit_result(result)


@define_command(
    declare_input_flags,
    declare_dataclass_flags(AuditOptions, *_COMMON_FLAGS),
    declare_output_flags,
    declare_worker_flags,
    first=("scores", "label", "among", "measure", "depth"),
)
def search(
    flags: Options,
    among: Annotated[
        list[str] | None, declare_flag("A,B,C", "The columns that conditions may use, in addition to any in --by.")
    ] = None,
    measure: Annotated[
        str | None, declare_flag("NAME", "A measure of each group, or benefit: the ensemble's gain.")
    ] = None,
    depth: Annotated[
        int | None, declare_flag("N", "The maximum number of conditions in a subgroup, up to 3. Default 2.")
    ] = None,
    min_rows: Annotated[int | None, declare_flag("N", "The minimum number of rows in a subgroup. Default 50.")] = None,
    fail_on: Annotated[str | None, declare_flag("exceeds", "Exit with 1 on a finding that exceeds.")] = None,
    config: Config = None,
) -> None:
    """Search for subgroups on which the model performs significantly worse."""
    output, options = ResultOutput(flags, [config], fail_on, ("exceeds",)), pop_options(flags, AuditOptions)
    among = [*(among or []), *flags.get("by", [])]
    if not among or measure is None:
        raise InputError("give --among A,B,C and --measure NAME, such as false_negative_rate.")
    options |= omit_none(depth=depth, min_rows=min_rows)
    with open_streaming_executor(flags) as executor:
        result = eh.search(open_predictions(flags, among), among=among, measure=measure, executor=executor, **options)
    output.emit_result(result)
