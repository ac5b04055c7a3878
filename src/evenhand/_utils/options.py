"""Declaration of an option as one dataclass field that serves the Python API, the CLI and config files."""

from dataclasses import field
from typing import Any


def declare_option(default: Any, metavar: str | None, help_text: str, **metadata: Any) -> Any:
    """Create a dataclass field that is also a CLI flag.

    The `metadata` keys `flag` and `kind` override the flag's name and type, which default to the field's.
    """
    return field(default=default, metadata={"metavar": metavar, "help": help_text, **metadata})
