"""Introspection of the public Python API and the CLI commands."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import typer

from evenhand._cli.main import build_application

MODULES = (
    "evenhand",
    "evenhand.metrics",
    "evenhand.adapters",
    "evenhand.estimators",
    "evenhand.train",
    "evenhand.datasets",
)
CONSTRUCTED_CLASSES = (
    "BootstrapClassifier",
    "BootstrapRegressor",
    "Check",
    "FairClassifier",
    "FairnessMetric",
    "Measure",
    "PolicyClassifier",
    "Predictions",
)


def iter_public_objects() -> Iterator[tuple[str, Any]]:
    for module in map(import_module, MODULES):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def iter_public_members(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the public methods and properties of `cls` that evenhand defines."""
    package_bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("evenhand")]
    for name, member in {name: member for base in package_bases for name, member in vars(base).items()}.items():
        if not name.startswith(("_", "set_")) and (inspect.isfunction(member) or isinstance(member, property)):
            yield name, member


def get_parameters(function: Any) -> list[inspect.Parameter]:
    """Return the parameters of `function` without annotations. A class that users do not construct has none."""
    if inspect.isclass(function) and function.__name__ not in CONSTRUCTED_CLASSES:
        return []
    declared = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=inspect.Parameter.empty) for parameter in declared if parameter.name != "self"]


def get_commands() -> dict[str, Any]:
    return typer.main.get_command(build_application()).commands
