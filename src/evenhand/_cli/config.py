"""Config files: TOML whose keys are a command's flags."""

import glob
import inspect
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter

from evenhand._utils.exceptions import InputError, quote_value, suggest_names
from evenhand._utils.serialization import read_bytes, validate_document

FORMAT_VERSION = 1


def read_config(path: Path, parameters: Sequence[inspect.Parameter]) -> dict[str, Any]:
    """Return the flags that the TOML file sets, by parameter name. Paths in it are relative to its directory."""
    try:
        content = tomllib.loads(read_bytes(path).decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from error
    if (version := content.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {version!r}, and this evenhand reads 1. Upgrade evenhand.")
    if "\\x00" in repr(content):
        raise InputError(f"{path} holds a NUL character. Remove it.")
    parameter_by_key = {p.name.rstrip("_").replace("_", "-"): p for p in parameters if p.name != "config"}
    flags = {}
    for name, value in content.items():
        if (parameter := parameter_by_key.get(name.rstrip("_").replace("_", "-"))) is None:
            raise InputError(
                f"{path} sets {quote_value(name)}, which is not an option. {suggest_names(name, parameter_by_key)}"
            )
        value_type = get_args(parameter.annotation)[0]
        parsed = validate_document(
            f"{quote_value(name)} in {path}",
            TypeAdapter(value_type).validate_python,
            _convert_to_flag_value(value, value_type),
        )
        if list[Path] in get_args(value_type):
            parsed = [match for file in parsed for match in _expand_glob(path.parent, file)]
        flags[parameter.name] = path.parent / parsed if isinstance(parsed, Path) else parsed
    return flags


def _convert_to_flag_value(value: Any, value_type: Any) -> Any:
    """Convert a TOML value, including lists and tables, to the form that the flag has on the command line."""

    def format_item(item: Any) -> Any:
        if isinstance(item, list):
            return ",".join(map(str, item))
        return item if isinstance(item, dict) else str(item)

    if list[str] in get_args(value_type) or list[Path] in get_args(value_type):
        if isinstance(value, dict):
            return [f"{column}={format_item(item)}" for column, item in value.items()]
        return [format_item(item) for item in (value if isinstance(value, list) else [value])]
    if isinstance(value, dict) and str in get_args(value_type):
        value = [f"{name}={item}" for name, item in value.items()]
    # Booleans become strings, so that a numeric option rejects true instead of reading it as 1.
    return format_item(value) if str in get_args(value_type) or isinstance(value, bool) else value


def _expand_glob(directory: Path, pattern: Path) -> list[Path]:
    """Expand `pattern` relative to `directory`, as no shell does so for a config file."""
    if (directory / pattern).exists():
        return [directory / pattern]
    matches = sorted(glob.glob(str(pattern), root_dir=directory))  # noqa: PTH207
    return [directory / match for match in matches] or [directory / pattern]
