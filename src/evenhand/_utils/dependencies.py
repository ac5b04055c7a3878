"""Checks that optional dependencies are installed."""

from importlib.util import find_spec

from evenhand._utils.exceptions import InputError

_MODULES_BY_EXTRA = {
    "train": ("torch", "safetensors", "PIL"),
    "timm": ("timm",),
    "sklearn": ("sklearn",),
    "dask": ("distributed",),
}


class MissingExtraError(InputError, ImportError):
    """An optional dependency is missing: a usage error in the CLI, and an ImportError in Python."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise MissingExtraError unless the modules of `extra` are installed.

    Args:
        extra: The name of the package extra.
        purpose: The feature that needs it, as the subject of the error message.
        *modules: The modules to check, instead of the extra's defaults.
    """
    for module in modules or _MODULES_BY_EXTRA[extra]:
        if find_spec(module) is None:
            raise MissingExtraError(
                f"{purpose} needs {module}, which is not installed. "
                f'In the evenhand source directory, run: pip install ".[{extra}]"'
            )
