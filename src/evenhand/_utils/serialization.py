"""Reading and validation of evenhand's versioned file formats."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from evenhand._utils.exceptions import InputError
from evenhand._utils.filesystem import PathLike
from evenhand._utils.text import escape_unprintable, join_words


def read_bytes(path: PathLike) -> bytes:
    """Read a file, and raise InputError if that fails."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error


def validate_document[T](location: object, validate: Callable[[Any], T], content: object) -> T:
    """Run a pydantic validator on `content`, and raise its errors as one InputError that names `location`."""
    try:
        return validate(content)
    except ValidationError as error:
        messages = []
        for detail in error.errors():
            field_path = ".".join(map(str, detail["loc"]))
            messages.append(escape_unprintable(f"{field_path}: {detail['msg']}" if field_path else detail["msg"]))
        raise InputError(f"{location} cannot be used. {join_words(messages)}.") from error


def _reject_json_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def parse_versioned_json(
    location: object, text: bytes | str, kind: str, max_version: int, other_formats: Mapping[str, int] | None = None
) -> dict[str, Any]:
    """Parse a stored JSON document, and check its `format` and `format_version`.

    Args:
        location: The document's source, for error messages.
        text: The JSON text.
        kind: The expected format, without the `evenhand.` prefix.
        max_version: The newest readable version of that format.
        other_formats: Other accepted formats, each with its newest readable version.
    """
    max_versions = {
        f"evenhand.{name}": version for name, version in {kind: max_version, **(other_formats or {})}.items()
    }
    try:
        document = json.loads(text, parse_constant=_reject_json_constant)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is damaged, or is not an evenhand {kind} file: {error}.") from error
    if not isinstance(document, dict) or str(document.get("format")) not in max_versions:
        raise InputError(f'{location} is not an evenhand {kind} file: it lacks "format": "evenhand.{kind}".')
    version, max_version = document.get("format_version"), max_versions[document["format"]]
    if type(version) is not int or version < 1:
        raise InputError(f"{location} is damaged: its format_version is {version!r}.")
    if version > max_version:
        raise InputError(
            f"{location} has format version {version}, which is newer than this evenhand reads ({max_version}). "
            "Upgrade evenhand."
        )
    return document
