"""Declaring and parsing flags that commands share, and merging them with config files."""

import functools
import glob
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from evenhand._io.read_arguments import ReadArguments
from evenhand._utils.exceptions import InputError, quote_value
from evenhand._utils.text import enumerate_splits
lazy from evenhand._cli.config import read_config
lazy from evenhand._data.values import normalize_key

Options = dict[str, Any]
START_HERE = "Start here"


def set_help_heading(heading: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that sets the help heading of a group of shared flags."""

    def decorate(flags: Callable[..., None]) -> Callable[..., None]:
        flags.heading = heading  # type: ignore[attr-defined]
        return flags

    return decorate


def declare_flag(metavar: str | None, help_text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, description=help_text, show_default=False)


Config = Annotated[Path | None, declare_flag("FILE", "A TOML file of these options. Flags override it.")]
Reference = Annotated[list[str] | None, declare_flag("COL=VALUE", "The group to compare with. Default: the largest.")]


def _add_read_flags(flags: Callable[..., None]) -> Callable[..., None]:
    """Insert one flag for each of `ReadArguments` after the first parameter of `flags`."""
    first, *remaining = inspect.signature(flags).parameters.values()
    parameters = [first]
    for keyword, annotation in ReadArguments.__annotations__.items():
        (declared,) = annotation.__metadata__
        name = declared.name or keyword
        option = declare_flag(declared.metavar, declared.help, f"--{name.rstrip('_').replace('_', '-')}")
        value_type: Any = Annotated[declared.value_type | None, option]
        parameters.append(first.replace(name=name, annotation=value_type))
    flags.__signature__ = inspect.Signature([*parameters, *remaining])  # type: ignore[attr-defined]
    return flags


@set_help_heading("Reading the predictions")
@_add_read_flags
def declare_input_flags(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE", description="One table; or one file per member; or a directory of Parquet files."
        ),
    ] = None,
    stream: Annotated[
        bool | None, declare_flag(None, "Read one partition at a time. Default: for a table over 100 MB.")
    ] = None,
) -> None:
    """Declare the flags for reading predictions. Only the signature is used."""


def _convert_field_to_parameter(field: Field[Any]) -> inspect.Parameter:
    value_type: Any
    if "kind" in field.metadata:
        value_type = field.metadata["kind"]
    elif isinstance(field.default, tuple):
        value_type = list[str]
    else:
        type_name = str(field.type).removeprefix("<class '")
        value_type = next((scalar for scalar in (bool, int, float) if type_name.startswith(scalar.__name__)), str)
    annotation = Annotated[value_type | None, declare_flag(field.metadata["metavar"] or None, field.metadata["help"])]
    name = field.metadata.get("flag", field.name)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def declare_dataclass_flags(options_class: type, *field_names: str) -> Callable[..., None]:
    """Declare, for `define_command`, one flag for each of a dataclass's `field_names`, or else for all fields."""

    def flags() -> None:
        """Carry the signature that is set below."""

    selected = [field for field in fields(options_class) if not field_names or field.name in field_names]
    flags.__signature__ = inspect.Signature(list(map(_convert_field_to_parameter, selected)))  # type: ignore[attr-defined]
    return flags


def pop_options(flags: Options, options_class: type) -> Options:
    """Remove the flags of `options_class` from `flags`, and return them by field name."""
    field_by_flag = {field.metadata.get("flag", field.name): field.name for field in fields(options_class)}
    return {field_name: flags.pop(name) for name, field_name in field_by_flag.items() if name in flags}


def _expand_glob(path: Path) -> list[Path]:
    """Expand a file pattern, which Windows shells leave to the program."""
    matches = [] if os.path.lexists(path) else sorted(glob.glob(os.path.expanduser(path)))  # noqa: PTH111, PTH207
    return list(map(Path, matches)) or [path]


def define_command(
    *shared: Callable[..., None], first: Sequence[str] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds the `shared` flags to a command, and reads defaults from its `--config` file.

    Args:
        *shared: Functions whose signatures declare flags. The command's first parameter receives those that were
            provided, as a dict.
        first: The flags that the help lists first. The others are under their group's heading.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        shared_parameters = [
            parameter for flags in shared for parameter in inspect.signature(flags).parameters.values()
        ]
        command_parameters = list(inspect.signature(function).parameters.values())[1:]
        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for parameter in [*shared_parameters, *command_parameters]
        ]

        @functools.wraps(function)
        def wrapper(**values: Any) -> None:
            provided = {name: value for name, value in values.items() if value is not None and value != []}
            if "files" in provided:
                provided["files"] = [match for path in provided["files"] for match in _expand_glob(path)]
            if "config" in provided:
                provided = read_config(provided["config"], parameters) | provided
            function({p.name: provided.pop(p.name) for p in shared_parameters if p.name in provided}, **provided)

        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        headings = {
            p.name: getattr(flags, "heading", None)
            for flags in shared
            for p in inspect.signature(flags).parameters.values()
        }
        wrapper.headings = headings | dict.fromkeys(first, START_HERE)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def parse_assignments(
    name: str, texts: Sequence[str] | None, example: str, columns: Sequence[str] = ()
) -> dict[str, str]:
    """Parse the COLUMN=VALUE `texts` of the flag `name`.

    A text with several equals signs is split after one of `columns`, or otherwise at the last sign.
    """
    column_keys, values = {normalize_key(column) for column in columns}, {}
    for text in texts or []:
        candidates = enumerate_splits(text, "=")
        if not candidates:
            raise InputError(f"--{name} is {quote_value(text)}. Write it as --{name} {example}.")
        matches = [
            pair
            for pair in candidates
            if {normalize_key(pair[0]), normalize_key(pair[0].rpartition(":")[2])} & column_keys
        ]
        column, value = (matches or candidates)[-1]
        values[column.strip()] = value
    return values


def parse_number(text: str) -> float | str:
    """Parse a float. Other text is returned unchanged, for the library to validate."""
    try:
        return float(text)
    except ValueError:
        return text


def omit_none(**options: Any) -> Options:
    """Return the `options` that are not None, so that the library's defaults apply to the others."""
    return {name: value for name, value in options.items() if value is not None}
