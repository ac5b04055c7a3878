"""The `evenhand` command, and its exit codes."""

import atexit
import gc
import os
import sys
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from evenhand._cli.analysis_commands import compare, monitor, search
from evenhand._cli.apply_command import apply
from evenhand._cli.audit_command import audit
from evenhand._cli.demo_command import demo
from evenhand._cli.flags import START_HERE
from evenhand._cli.mitigate_command import mitigate
from evenhand._cli.reproduce_command import reproduce
from evenhand._cli.signals import TERMINATION_SIGNALS, handle_signals
from evenhand._cli.streams import PipeTolerantStream, install_encoding_fallback
from evenhand._cli.train_commands import predict, train
from evenhand._utils.exceptions import InputError, MissingOptionsError
from evenhand._utils.text import escape_unprintable
from evenhand._utils.version import VERSION

_EXIT_INVALID_INPUT, _EXIT_INTERNAL_ERROR = 2, 3
_COMMANDS = (demo, audit, compare, monitor, search, mitigate, apply, train, predict, reproduce)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reject a single-value flag that is repeated, as the parser would ignore all values but the last."""
        parsed_parameters = self.make_parser(ctx).parse_args(list(args))[2]
        for parameter, count in Counter(parsed_parameters).items():
            if count > 1 and isinstance(parameter, TyperOption) and not (parameter.multiple or parameter.is_flag):
                raise InputError(f"{parameter.opts[0]} takes one value, but was given {count} times. Keep one.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        headings = getattr(self.callback, "headings", {})
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], START_HERE: [], "Options": []}
        for parameter in self.get_params(ctx):
            if not isinstance(parameter, TyperOption):
                sections["Arguments"].append((parameter.metavar or "", getattr(parameter, "help", "")))
            elif record := parameter.get_help_record(ctx):
                sections.setdefault(headings.get(parameter.name) or "Options", []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"evenhand {VERSION}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, description="Show the version.")
    ] = False,
) -> None:
    """Audit ensembles and Bayesian models for fairness. Start with: evenhand demo"""


def build_application(command_name: str | None = None) -> typer.Typer:
    """Build the application. If `command_name` is a command, only that one is added, to save start-up time."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_declare_global_options)
    for command in [candidate for candidate in _COMMANDS if candidate.__name__ == command_name] or _COMMANDS:
        app.command(cls=_Command)(command)
    return app


def _print_error(kind: str, message: object) -> None:
    print(f"{kind}:", "\n".join(map(escape_unprintable, str(message).split("\n"))), file=sys.stderr)


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    _print_error("Warning", message)


def _skip_final_collection() -> None:
    """Skip the garbage collection at exit, unless torch is loaded: its extensions would report leaked objects."""
    if "torch" not in sys.modules:
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    # Busy-waiting OpenMP threads make training many times slower on a loaded machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Imports allocate many objects and little garbage, so frequent collections only slow start-up and exit.
    gc.set_threshold(200_000)
    atexit.register(_skip_final_collection)
    install_encoding_fallback()
    argv = sys.argv[1:] if arguments is None else arguments
    # On SIGTERM or SIGHUP, unwind as on Ctrl-C, so that temporary files are removed and workers are stopped.
    signal_context = handle_signals(lambda signal_number: sys.exit(128 + signal_number), *TERMINATION_SIGNALS)
    try:
        with warnings.catch_warnings(), signal_context, redirect_stdout(PipeTolerantStream(sys.stdout)):
            warnings.showwarning = _show_warning
            # On Windows, column patterns must not be expanded as file globs.
            build_application(next(iter(argv), None))(argv, prog_name="evenhand", windows_expand_args=False)
    except MemoryError:
        _print_error("Error", "there is not enough memory. Try --stream, or fewer groupings, members or rows.")
        sys.exit(_EXIT_INVALID_INPUT)
    except InputError as error:
        _print_error(
            "Error", error.format_message(["evenhand", *argv]) if isinstance(error, MissingOptionsError) else error
        )
        sys.exit(_EXIT_INVALID_INPUT)
    except Exception:
        traceback.print_exc()
        _print_error("Internal error", "this is a bug in evenhand, not in your input. Please report the lines above.")
        sys.exit(_EXIT_INTERNAL_ERROR)
